"""The reference's `wavedec` and `waverec` functions match PyWavelets."""

import random
import warnings

import pytest
import pywt
import torch
from support.assertions import assert_close_to_arrays
from support.backends import get_function_for_rank
from support.oracles import MODES, WAVELETS, compute_pywt_wavedec2, to_float64_array, to_pywt_wavelet
from support.tensors import make_float64_noise
from support.wavelet_cases import generate_wavelet_cases

from triton_pool import reference


def test_every_discrete_wavelet_is_covered():
    assert len(WAVELETS) == 106


@pytest.mark.parametrize("wavelet", WAVELETS)
def test_2d_transform_matches_pywt(wavelet):
    for x, levels, mode in generate_wavelet_cases(wavelet, random.Random(wavelet)):
        coeffs = reference.wavedec2(x, wavelet, levels=levels, mode=mode)
        assert_close_to_arrays(coeffs, compute_pywt_wavedec2(x, wavelet, levels, mode))
        # Random coefficients, because the true ones would let errors in the two directions cancel.
        approximation = make_float64_noise(*coeffs[0].shape)
        details = [tuple(make_float64_noise(*band.shape) for band in level) for level in coeffs[1:]]
        arrays = [approximation.numpy(), *(tuple(band.numpy() for band in level) for level in details)]
        reconstructed = reference.waverec2([approximation, *details], wavelet, mode=mode)
        assert_close_to_arrays(reconstructed, pywt.waverec2(arrays, wavelet, mode))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("taps", [2, 4, 10])
def test_2d_transform_equals_two_1d_transforms(taps, mode):
    x = make_float64_noise(2, 11, 8)
    filters = make_float64_noise(4, taps)
    wavelet = to_pywt_wavelet(filters)
    width_bands = pywt.dwt(x.numpy(), wavelet, mode, axis=-1)
    expected = [pywt.dwt(band, wavelet, mode, axis=-2) for band in width_bands]
    assert_close_to_arrays(reference.wavedec2(x, filters, mode=mode), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "axes", [(-1,), (0,), (2,), (-2, -1), (3, 1), (0, 2), (1, 2, 3), (-1, 0, 1)], ids=str
)
def test_transform_along_any_axes_matches_pywt(axes, mode):
    x = make_float64_noise(6, 9, 8, 11)
    rank = len(axes)
    axis_options = {"axis": axes[0]} if rank == 1 else {"axes": axes}
    wavedec, waverec = (get_function_for_rank(reference, name, rank) for name in ("wavedec", "waverec"))
    pywt_wavedec, pywt_waverec, detail_type = {
        1: (pywt.wavedec, pywt.waverec, torch.Tensor),
        2: (pywt.wavedec2, pywt.waverec2, tuple),
        3: (pywt.wavedecn, pywt.waverecn, dict),
    }[rank]
    for wavelet, levels in [("haar", None), ("db2", 2), ("bior2.2", 1), ("db2", 0)]:
        with warnings.catch_warnings(action="ignore"):
            expected = pywt_wavedec(to_float64_array(x), wavelet, mode, levels, **axis_options)
        coeffs = wavedec(x, wavelet, levels=levels, mode=mode, **axis_options)
        assert [type(level) for level in coeffs[1:]] == [detail_type] * (len(expected) - 1)
        if rank == 3:
            expected[1:] = [dict(sorted(level.items())) for level in expected[1:]]
            assert [list(level) for level in coeffs[1:]] == [list(level) for level in expected[1:]]
        assert_close_to_arrays(coeffs, expected)
        reconstructed = waverec(coeffs, wavelet, mode=mode, **axis_options)
        assert_close_to_arrays([reconstructed], [pywt_waverec(expected, wavelet, mode, **axis_options)])


def test_missing_band_is_treated_as_zeros():
    approximation, details = reference.wavedec3(make_float64_noise(9, 8, 11), "db2")
    details = {key: details[key] for key in ("ada", "ddd")}
    detail_arrays = {key: to_float64_array(band) for key, band in details.items()}
    expected = pywt.waverecn([to_float64_array(approximation), detail_arrays], "db2")
    assert_close_to_arrays([reference.waverec3([approximation, details], "db2")], [expected])

    approximation, coarse_detail, _ = reference.wavedec(make_float64_noise(16), levels=2)
    expected = pywt.waverec([to_float64_array(approximation), to_float64_array(coarse_detail), None], "haar")
    assert_close_to_arrays([reference.waverec([approximation, coarse_detail, None])], [expected])
