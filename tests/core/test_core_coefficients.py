"""The coefficient lists that `waverec2` accepts: missing bands, mixed dtypes and invalid structures."""

import itertools

import pytest
import pywt
import torch
from support.assertions import assert_both_packages_raise, assert_close_to_arrays
from support.backends import expect_backend, parametrize_backend
from support.oracles import compute_pywt_wavedec2, to_float64_array
from support.tensors import DEFAULT_SHAPE, DEVICE, make_image, make_ones
from torch import nn

import triton_pool as tp
from triton_pool import reference
from triton_pool.testing.instrumentation import instrument_launches
from triton_pool.testing.outputs import collect_tensors


def to_pywt_coeffs(coeffs):
    approximation, *details = coeffs
    return [to_float64_array(approximation), *(tuple(map(to_float64_array, level)) for level in details)]


@pytest.mark.parametrize(
    ("wavelet", "mode", "backend"),
    [("haar", "zero", "kernels"), ("db2", "symmetric", "reference"), ("db3", "periodization", "reference")],
)
@pytest.mark.parametrize(
    "missing_indices", [{0}, {1}, {4, 6}, {1, 2, 3}, {4, 5, 6}, {0, 1, 2, 3}, {1, 2, 3, 4, 5, 6}], ids=str
)
def test_none_is_treated_as_zeros(missing_indices, wavelet, mode, backend):
    x = make_image(2, 12, 20 if mode == "periodization" else 16)
    bands = collect_tensors(reference.wavedec2(x, wavelet, levels=2, mode=mode))
    if missing_indices >= {
        4,
        5,
        6,
    }:  # Without the finest bands, their size is inferred from the coarser level.
        inferred_shape = reference.waverec2([bands[0], tuple(bands[1:4])], wavelet, mode=mode).shape
        bands[4:] = [bands[0].new_zeros(inferred_shape)] * 3

    def build_coeffs(make_placeholder):
        approximation, *details = [
            make_placeholder(band) if index in missing_indices else band for index, band in enumerate(bands)
        ]
        return [approximation, tuple(details[:3]), tuple(details[3:])]

    expected = pywt.waverec2(to_pywt_coeffs(build_coeffs(torch.zeros_like)), wavelet, mode)
    with_none_bands = build_coeffs(lambda band: None)
    with_none_levels = [entry if collect_tensors(entry) else None for entry in with_none_bands]
    with expect_backend(backend), instrument_launches():
        results = [tp.waverec2(coeffs, wavelet, mode=mode) for coeffs in (with_none_bands, with_none_levels)]
    assert_close_to_arrays(results, [expected] * 2)


@parametrize_backend
@pytest.mark.parametrize(
    ("first_dtype", "second_dtype"),
    list(itertools.permutations([torch.float16, torch.bfloat16, torch.float64], 2)),
    ids=str,
)
def test_mixed_dtypes_are_promoted(first_dtype, second_dtype, backend):
    bands = [make_image(1, 2, 2, 3, dtype=dtype) for dtype in (first_dtype, second_dtype) * 2]
    coeffs = [bands[0], tuple(bands[1:])]
    # Exact in every dtype. None of its bands cancels to 0, where any rounding would exceed the tolerance.
    grad_output = (torch.arange(48, device=DEVICE) ** 2 % 23).view(1, 2, 4, 6)
    with expect_backend(backend), instrument_launches():
        y = tp.waverec2(coeffs)
        gradients = torch.autograd.grad(y, bands, grad_output.to(y.dtype))
    assert y.dtype == torch.promote_types(first_dtype, second_dtype)
    assert_close_to_arrays([y], [pywt.waverec2(to_pywt_coeffs(coeffs), "haar")])
    assert [gradient.dtype for gradient in gradients] == [band.dtype for band in bands]
    # Haar is orthogonal, so the gradient of the inverse is the forward transform.
    assert_close_to_arrays(gradients, compute_pywt_wavedec2(grad_output, "haar", 1, "symmetric"))


@parametrize_backend
def test_band_downcast_by_autocast_is_promoted(backend):
    x = make_image(1, 2, 4, 4)
    conv = nn.Conv2d(2, 2, 1).to(DEVICE)
    with expect_backend(backend), instrument_launches(), torch.autocast(DEVICE, torch.bfloat16):
        approximation, details = tp.wavedec2(x)
        downcast = conv(approximation)
        y = tp.waverec2([downcast, details])
    assert downcast.dtype == torch.bfloat16
    assert y.dtype == torch.float32
    assert_close_to_arrays([y], [pywt.waverec2(to_pywt_coeffs([downcast, details]), "haar")])


@pytest.mark.parametrize(
    ("make_coeffs", "error", "match"),
    [
        (lambda x: x, TypeError, "coeffs must be a list"),
        (lambda x: [x, (x, x)], TypeError, r"coeffs\[1\] must be three tensors.*got 2"),
        (lambda x: [x, (x, x, x.long())], TypeError, r"coeffs\[1\] must be float16"),
        (lambda x: [x, (x, x, x), (x, x, x)], ValueError, r"coeffs\[2\] must hold bands of shape"),
        (lambda x: [x] + [(x, x, x)] * 33, ValueError, "at most 32 levels, got 33"),
    ],
)
def test_invalid_coefficients_are_rejected(make_coeffs, error, match):
    coeffs = make_coeffs(make_ones(*DEFAULT_SHAPE))
    assert_both_packages_raise(lambda package: package.waverec2(coeffs), error, match)
