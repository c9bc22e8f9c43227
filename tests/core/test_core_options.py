"""The values that `kernel_size`, `stride`, `mode`, `levels` and the other options accept."""

import pytest
import torch
from support.assertions import (
    assert_both_packages_raise,
    assert_close,
    assert_equal,
    assert_raises_before_launch,
)
from support.backends import expect_backend, parametrize_backend
from support.differentiation import run_forward_backward
from support.tensors import DEFAULT_SHAPE, get_pywt_filter_bank, make_ones, make_signal
from torch import nn

import triton_pool as tp
from triton_pool import reference
from triton_pool.core.options import PoolOptions


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"kernel_size": 1}, ValueError, "kernel_size must be square and from 2 to 4 wide, got 1"),
        ({"kernel_size": 5}, ValueError, "kernel_size .*got 5"),
        ({"kernel_size": (2, 3)}, ValueError, r"kernel_size .*got \(2, 3\)"),
        ({"kernel_size": 2.0}, TypeError, "kernel_size must be an integer, got 2.0"),
        ({"stride": 0}, ValueError, "stride must be at least 1, got 0"),
        ({"stride": (1, 2, 3)}, ValueError, "stride must be an integer, or one for each of 2"),
        ({"padding": 2}, ValueError, "padding must be from 0 to 1, .*got 2"),
        ({"ceil_mode": "no"}, TypeError, "ceil_mode must be True or False, got 'no'"),
    ],
)
def test_invalid_det_pool_option_is_rejected(options, error, match):
    x = make_ones(*DEFAULT_SHAPE)
    assert_both_packages_raise(lambda package: package.det_pool2d(x, **options), error, match)
    assert_raises_before_launch(lambda: tp.DetPool2d(**options), error, match)


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"mode": "symetric"}, ValueError, "mode must be one of zero, .*Did you mean 'symmetric'"),
        ({"norm": None}, ValueError, "norm must be one of mean, energy, none, got None"),
        ({"levels": 0}, ValueError, "levels must be from 1 to 8, got 0"),
        ({"levels": 9}, ValueError, "levels must be from 1 to 8, got 9"),
        ({"levels": True}, TypeError, "levels must be an integer, got True"),
    ],
)
def test_invalid_wavelet_pool_option_is_rejected(options, error, match):
    x = make_ones(*DEFAULT_SHAPE)
    assert_both_packages_raise(lambda package: package.wavelet_pool2d(x, **options), error, match)
    assert_raises_before_launch(lambda: tp.ScaledWaveletPool2d(**options), error, match)
    assert_raises_before_launch(lambda: tp.AdaptiveWaveletPool2d(**options), error, match)


def run_round_trip(package, x, mode):
    low, high = package.wavedec(x, "db2", mode=mode)
    return package.waverec([low, 2 * high], "db2", mode=mode)


@pytest.mark.parametrize(
    ("alias", "mode"), [("zeros", "zero"), ("replicate", "constant"), ("circular", "periodic")]
)
def test_mode_alias_matches_convolution_padding_mode(alias, mode):
    x = make_signal(2, 1, 12)
    conv = nn.Conv1d(1, 1, 4, 2, 1, bias=False, padding_mode=alias).double()
    conv.weight.data = get_pywt_filter_bank("db2")[0].flip(0).view(1, 1, 4)
    layer = tp.WaveletPool1d("db2", mode=alias, norm="none")
    canonical_layer = tp.WaveletPool1d("db2", mode=mode, norm="none")
    with expect_backend("kernels"):
        assert_close([layer(x)], [conv(x.cpu().double())])
        assert_equal(run_forward_backward(layer, x), run_forward_backward(canonical_layer, x))
    for package in (tp, reference):
        assert torch.equal(run_round_trip(package, x, alias), run_round_trip(package, x, mode))
    assert layer.mode == mode


def test_resampling_layers_accept_only_zeros_alias():
    assert tp.WaveletDown2d(mode="zeros").mode == tp.WaveletUp2d(mode="zeros").mode == "zero"
    with pytest.raises(ValueError, match="one of periodization, zero, zeros, got 'circular'"):
        tp.WaveletDown2d(mode="circular")


@parametrize_backend
def test_level_limit_is_32_for_transforms_and_8_for_pools(backend):
    x = make_signal(6, dtype=torch.float64)
    with expect_backend(backend):
        reconstructed = tp.waverec(tp.wavedec(x, levels=32, mode="zero"), mode="zero")
    assert_close([reconstructed], [x])
    with pytest.raises(ValueError, match="levels must be from 0 to 32, got 33"):
        tp.wavedec(torch.empty(2**33, device="meta"), levels=None)
    with pytest.raises(ValueError, match="levels must be from 1 to 8, got 9"):
        tp.WaveletPool1d(levels=9)


def test_first_band_is_trimmed_only_if_its_last_row_is_unused():
    options = PoolOptions(2, "zero", False, "mean")
    band_heights = [options.get_first_geometry((size, size), 2).band_size[0] for size in range(4, 10)]
    assert band_heights == [2, 2, 3, 4, 4, 4]
