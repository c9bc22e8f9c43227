"""`wavedec` and `waverec` accept the same input shapes and level counts as PyWavelets."""

import pytest
import pywt
import torch
from support.assertions import assert_close, assert_close_to_arrays
from support.backends import expect_backend, parametrize_backend
from support.oracles import compute_pywt_wavedec2, to_float64_array
from support.tensors import make_image, make_signal

import triton_pool as tp
from triton_pool.testing.instrumentation import instrument_launches
from triton_pool.testing.outputs import collect_tensors


@parametrize_backend
@pytest.mark.parametrize("batch_shape", [(), (1,), (3,), (2, 1, 2), (2, 1, 2, 1)], ids=str)
def test_any_number_of_leading_dimensions_is_accepted(batch_shape, backend):
    x = make_image(*batch_shape, 6, 8)
    with expect_backend(backend), instrument_launches():
        coeffs = tp.wavedec2(x, levels=2)
        reconstructed = tp.waverec2(coeffs)
        assert_close([reconstructed, *torch.autograd.grad(reconstructed, x, x)], [x, x])
    assert_close_to_arrays(coeffs, compute_pywt_wavedec2(x, "haar", 2, "symmetric"))


@parametrize_backend
@pytest.mark.parametrize("wavelet", ["haar", "db2"])
@pytest.mark.parametrize("batch_shape", [(0,), (0, 3), (2, 0), (0, 0), (2, 0, 3), (2, 3, 0)], ids=str)
def test_empty_leading_dimension_gives_pywt_shapes(batch_shape, wavelet, backend):
    x = make_image(*batch_shape, 12, 16)
    with tp.use_backend(backend), instrument_launches():
        coeffs = tp.wavedec2(x, wavelet, levels=2)
        approximation, coarse_details, (lh, _, hh) = coeffs
        reconstructed = tp.waverec2([approximation, coarse_details, (lh, None, hh)], wavelet)
        (grad_input,) = torch.autograd.grad(reconstructed.sum(), x)
    expected = pywt.wavedec2(to_float64_array(x), wavelet, level=2)
    assert [band.shape for band in collect_tensors(coeffs)] == [
        band.shape for band in collect_tensors(expected)
    ]
    assert reconstructed.shape == grad_input.shape == x.shape


@pytest.mark.parametrize("wavelet", ["haar", "db2", "bior2.2", "db8"])
def test_levels_none_selects_pywt_max_level(wavelet):
    for height in [*range(1, 64), 255, 256, 512, 8000]:
        coeffs = tp.wavedec2(torch.empty(height, 9000, device="meta"), wavelet, levels=None)
        assert len(coeffs) - 1 == pywt.dwtn_max_level((height, 9000), wavelet)


@parametrize_backend
def test_levels_none_matches_pywt_for_long_signal(backend):
    x = make_signal(16_000)
    with expect_backend(backend):
        coeffs = tp.wavedec(x, "db4", levels=None)
        reconstructed = tp.waverec(coeffs, "db4")
    expected = pywt.wavedec(to_float64_array(x), "db4")
    assert len(coeffs) - 1 == 11
    assert len(coeffs[0]) == 14
    assert_close([*coeffs, reconstructed], [*map(torch.from_numpy, expected), x.double()])


@parametrize_backend
@pytest.mark.parametrize("levels", [0, None])
def test_zero_levels_is_identity(levels, backend):
    x = make_image(2, 3, dtype=torch.float16)
    with tp.use_backend(backend):
        (approximation,) = tp.wavedec2(x, "db2", levels=levels)
        reconstructed = tp.waverec2([approximation], "db2")
    assert torch.equal(approximation, x)
    assert torch.equal(reconstructed, x)
    assert reconstructed.dtype == x.dtype
    assert torch.equal(torch.autograd.grad(reconstructed, x, x)[0], x)


@parametrize_backend
def test_vmap_over_subset_of_bands_equals_loop(backend):
    def reconstruct_image(approximation):
        return tp.waverec2([approximation, (None, detail, None)])

    approximations = make_image(3, 2, 2, 3)
    detail = make_image(2, 2, 3)
    with expect_backend(backend), instrument_launches():
        actual = torch.vmap(reconstruct_image)(approximations)
        assert_close([actual], [torch.stack([reconstruct_image(sample) for sample in approximations])])
