"""The reference's wavelet pooling matches the same computation in PyWavelets."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from support.assertions import assert_close_to_arrays
from support.backends import get_function_for_rank
from support.oracles import MODES, NORMS, WAVELETS, compute_pywt_pool, is_supported_by_pywt, to_pywt_wavelet
from support.tensors import EXAMPLE_IMAGE, STRIDES, get_pywt_filter_bank, make_float64_noise
from support.wavelet_cases import generate_wavelet_cases

from triton_pool import reference


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[3.5, 3.75], [11.5, 13.5]]),
        ({"weights": [1, 2, 0.5, 3]}, [[0.21875, -1.84375], [15.34375, 18.53125]]),
        ({"wavelet": "db2"}, [[0.97892696, 1.97115474], [8.09615474, 8.21338251]]),
    ],
)
def test_2d_worked_examples(options, expected):
    x = torch.tensor(EXAMPLE_IMAGE, dtype=torch.float64)
    torch.testing.assert_close(
        reference.wavelet_pool2d(x, **options), x.new_tensor([expected]), rtol=0, atol=1e-8
    )


def test_1d_and_3d_worked_examples():
    sequence = torch.tensor([[1, 2, 3, 4, 5, 6, 0, 8.0]], dtype=torch.float64)
    volume = (torch.arange(64.0) ** 2 % 11).view(1, 4, 4, 4)
    for y, expected in [
        (reference.wavelet_pool1d(sequence, "db2"), [0.97548095, 2.6339746, 5.27451905, 2.58493649]),
        (
            reference.wavelet_pool1d(sequence, "db2", weights=[1, 2]),
            [-0.19078493, 2.57596189, 7.53475498, 1.77221644],
        ),
        (
            reference.wavelet_pool3d(volume, weights=range(1, 9)),
            [-4.875, 9.5, 10.6875, 1.8125, 10.75, -5.75, -2.5, 12.75],
        ),
    ]:
        assert y.flatten().tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("wavelet", WAVELETS)
def test_weighted_2d_pool_matches_pywt(wavelet):
    rng = random.Random(wavelet)
    for x, levels, mode in generate_wavelet_cases(wavelet, rng):
        options = {"levels": levels, "mode": mode, "ceil_mode": rng.random() < 0.5, "norm": rng.choice(NORMS)}
        weights = make_float64_noise(3 * levels - 2)
        y = reference.wavelet_pool2d(x, wavelet, weights=weights, **options)
        assert_close_to_arrays(y, compute_pywt_pool(x, wavelet, weights=weights, **options))
        assert y.shape == F.max_pool2d(x, 2, ceil_mode=options["ceil_mode"]).shape


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("stride", STRIDES, ids=str)
def test_pool_of_any_rank_and_stride_matches_pywt(stride, mode):
    x = make_float64_noise(2, 2, *(9, 8, 11)[: len(stride)])
    pool = get_function_for_rank(reference, "wavelet_pool", len(stride))
    details_per_level = 2 ** stride.count(2) - 1
    for taps, levels, norm, ceil_mode in [
        (2, 3, "mean", 0),
        (2, 1, "energy", 1),
        (4, 2, "none", 1),
        (6, 3, "energy", 0),
    ]:
        filters = make_float64_noise(4, taps)
        weights = make_float64_noise(details_per_level * (levels - 1) + 1)
        options = {
            "levels": levels,
            "weights": weights,
            "mode": mode,
            "ceil_mode": ceil_mode,
            "norm": norm,
            "stride": stride,
        }
        assert_close_to_arrays([pool(x, filters, **options)], [compute_pywt_pool(x, filters, **options)])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("taps", [2, 4, 6, 128])
def test_arbitrary_filter_bank_matches_pywt(taps, mode):
    x = make_float64_noise(1, 1, 9, 6)
    filters = make_float64_noise(4, taps) / taps**0.5
    y = reference.wavelet_pool2d(x, filters, mode=mode, norm="energy")
    assert_close_to_arrays(y, compute_pywt_pool(x, filters, mode=mode, norm="energy"))


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_fixed_haar_equals_average_pooling(ceil_mode):
    x = make_float64_noise(2, 3, 7, 10)
    y = reference.wavelet_pool2d(x, ceil_mode=ceil_mode)
    torch.testing.assert_close(y, F.avg_pool2d(x, 2, ceil_mode=ceil_mode))


@pytest.mark.parametrize("wavelet", ["haar", "db3", "bior2.2"])
def test_mean_norm_preserves_constant_image(wavelet):
    y = reference.wavelet_pool2d(torch.full((1, 8, 9), 3.0), wavelet)
    torch.testing.assert_close(y, torch.full((1, 4, 4), 3.0))


@pytest.mark.parametrize("wavelet", WAVELETS)
def test_deeper_levels_cancel_without_weights(wavelet):
    x = make_float64_noise(1, 7, 10)
    for mode, norm in zip(MODES, 2 * NORMS, strict=True):
        y = reference.wavelet_pool2d(x, wavelet, mode=mode, norm=norm)
        expected = torch.tensor(compute_pywt_pool(x, wavelet, mode=mode, norm=norm))
        # PyWavelets' symlet coefficients reconstruct only to 1e-10, and `expected` inherits that error.
        torch.testing.assert_close(y, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("norm", NORMS)
def test_level_elimination_and_gain_folding_preserve_output(norm):
    """Both optimizations apply to a named wavelet. Neither applies to a tensor of taps, or in PyWavelets."""
    x = make_float64_noise(1, 1, 9, 12)
    cases = itertools.cycle(itertools.product(MODES, [False, True], [1, 2, 3]))
    for name, (mode, ceil_mode, levels) in zip(WAVELETS, cases, strict=False):
        options = {"mode": mode, "ceil_mode": ceil_mode, "levels": levels, "norm": norm}
        optimized = reference.wavelet_pool2d(x, name, **options)
        unoptimized = reference.wavelet_pool2d(x, get_pywt_filter_bank(name), **options)
        for expected in (unoptimized, torch.as_tensor(compute_pywt_pool(x, name, **options))):
            # PyWavelets' coefficients reconstruct only to 1e-10.
            torch.testing.assert_close(optimized, expected, rtol=0, atol=1e-9, msg=name)


@pytest.mark.parametrize("filter_index", range(4))
@pytest.mark.parametrize("name", ["haar", "db2"])
def test_levels_are_not_eliminated_for_inexact_wavelet(name, filter_index):
    x = make_float64_noise(1, 1, 8, 8)
    filters = get_pywt_filter_bank(name)
    filters[filter_index, 0] += 1e-7
    assert_close_to_arrays(
        [reference.wavelet_pool2d(x, to_pywt_wavelet(filters))], [compute_pywt_pool(x, filters)]
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("taps", [2, 4])
def test_trimming_first_band_preserves_output(taps, mode):
    filters = make_float64_noise(4, taps)
    level_counts = [1, 2, 3, 4] if taps == 2 else [2]
    for height, levels, ceil_mode in itertools.product(range(2, 20), level_counts, [False, True]):
        x = torch.randn(1, 1, height, 21 - height).double()
        weights = torch.rand(3 * levels - 2).double()
        if is_supported_by_pywt(x.shape[2:], taps, levels, mode):
            options = {"levels": levels, "weights": weights, "mode": mode, "ceil_mode": ceil_mode}
            y = reference.wavelet_pool2d(x, filters, **options)
            assert_close_to_arrays([y], [compute_pywt_pool(x, filters, **options)])
