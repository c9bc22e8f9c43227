"""Which kernels a call launches. docs/kernels.md has the rules."""

import pytest
import torch
from support.assertions import assert_kernels_match_reference
from support.kernel_cases import (
    FUSED_DOWNSAMPLE,
    FUSED_UPSAMPLE,
    REDUCE_PARTIALS,
    SEPARABLE_DOWNSAMPLE,
    SEPARABLE_UPSAMPLE,
    assert_function_matches,
    assert_operation_matches,
    assert_wavelet_pool_matches,
    make_band_weights,
    make_filter_bank,
)
from support.tensors import DEVICE, make_image, make_signal

import triton_pool as tp
from triton_pool.core.geometry import to_layout
from triton_pool.ops.dwt import MAX_FUSED_PARAM_GRAD_TAPS
from triton_pool.testing.instrumentation import record_launches

SHAPE = (3, 2, 10, 12)


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_learned_two_tap_pool_launches_one_kernel_per_pass_and_one_reduction(levels):
    inputs = make_image(*SHAPE), make_filter_bank(2), make_band_weights(levels)
    kernel_names = assert_wavelet_pool_matches(*inputs, levels=levels, norm="energy")
    assert kernel_names == ["two_tap_forward_kernel", "two_tap_backward_kernel", REDUCE_PARTIALS]


@pytest.mark.parametrize("name", ["fixed haar", "fixed db2", "fixed db8"])
def test_fixed_pool_launches_one_kernel_per_pass(name):
    kernel_names = assert_operation_matches(name, make_image(*SHAPE))
    assert len(kernel_names) == 2


def test_fixed_pool_without_perfect_reconstruction_computes_all_levels():
    kernel_names = assert_wavelet_pool_matches(make_image(1, 1, 6, 5), "dmey", mode="zero")
    assert len(kernel_names) > 2


def test_transform_launches_one_kernel_per_level():
    def run_round_trip(package, x):
        return package.waverec2(package.wavedec2(x, "db2", levels=3), "db2")

    kernel_names = assert_kernels_match_reference(run_round_trip, make_image(*SHAPE))
    # The forward and the backward pass launch the same kernels.
    names_per_pass = [FUSED_DOWNSAMPLE] * 3 + [FUSED_UPSAMPLE] * 3
    assert kernel_names == names_per_pass * 2


@pytest.mark.parametrize(
    ("requires_grad", "expected_names"),
    [
        (False, {FUSED_DOWNSAMPLE, FUSED_UPSAMPLE}),
        (True, {SEPARABLE_DOWNSAMPLE, SEPARABLE_UPSAMPLE, REDUCE_PARTIALS}),
    ],
    ids=["fixed", "learned"],
)
def test_filters_above_param_grad_tap_limit_are_fused_only_if_fixed(requires_grad, expected_names):
    x = make_image(1, 2, 9, 12)
    filters = make_filter_bank(MAX_FUSED_PARAM_GRAD_TAPS + 2, requires_grad=requires_grad)
    kernel_names = assert_function_matches("wavelet_pool2d", x, filters, levels=1, relu=True)
    assert set(kernel_names) == expected_names


@pytest.mark.parametrize(
    ("size", "dtype", "channels_last", "max_pool_taps", "max_down_taps"),
    [
        ((2, 32, 32), torch.bfloat16, False, 6, 8),
        ((2, 32, 34), torch.bfloat16, False, 4, 6),
        ((2, 32, 32), torch.float16, True, 4, 6),
        ((2, 32, 32), torch.float32, False, 6, 6),
        ((2, 31, 32), torch.float32, False, 4, 4),
        ((2, 32, 32), torch.float64, False, 4, 4),
    ],
    ids=str,
)
def test_3d_level_above_tap_limit_launches_two_kernels(
    size, dtype, channels_last, max_pool_taps, max_down_taps
):
    x = make_signal(1, 2, *size, dtype=dtype, channels_last=channels_last).detach()
    for function_name, max_taps in (("wavelet_pool3d", max_pool_taps), ("wavelet_down3d", max_down_taps)):
        for taps, expected_count in ((max_taps, 1), (max_taps + 2, 2)):
            kernel_names = assert_function_matches(function_name, x, f"db{taps // 2}")
            assert len(kernel_names) == expected_count


@pytest.mark.parametrize("mode", ["zero", "symmetric", "reflect", "periodic"])
def test_learned_two_tap_3d_level_launches_one_kernel_per_pass_and_one_reduction(mode):
    x = make_signal(1, 2, 3, 5, 7, channels_last=mode == "reflect")
    kernel_names = assert_function_matches("wavedec3", x, make_filter_bank(2), mode=mode)
    assert kernel_names == [FUSED_DOWNSAMPLE, FUSED_UPSAMPLE, REDUCE_PARTIALS]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("layer_factory", "forward_count", "backward_count"),
    [
        (lambda: tp.WaveletPool1d("db8"), 1, 1),
        (lambda: tp.WaveletDown1d("db4"), 1, 1),
        (lambda: tp.WaveletUp1d(interleave=True), 1, 1),
        (lambda: tp.AdaptiveWaveletPool1d("haar", scaled=True), 1, 2),
        (tp.WaveletPool3d, 1, 1),
        (tp.ScaledWaveletPool3d, 1, 2),
        (tp.WaveletDown3d, 1, 1),
        (tp.WaveletUp3d, 1, 1),
        (lambda: tp.WaveletPool3d("db2"), 1, 1),
        (lambda: tp.WaveletDown3d("db2"), 1, 1),
        (lambda: tp.WaveletPool3d("db3"), 2, 2),
        (lambda: tp.WaveletDown3d("db3"), 2, 2),
        (lambda: tp.WaveletPool3d("db2", stride=(1, 2, 2)), 1, 1),
    ],
)
def test_1d_or_3d_layer_has_expected_launch_count_and_preserves_layout(
    layer_factory, forward_count, backward_count, channels_last
):
    layer = layer_factory().to(DEVICE)
    size = (4,) * layer.spatial_dims
    x = make_signal(1, 16, *size, channels_last=channels_last)
    with record_launches() as forward_launches:
        y = layer(x)
    with record_launches() as backward_launches:
        grad_x, *_ = torch.autograd.grad(y, [x, *layer.parameters()], torch.ones_like(y))
    assert len(forward_launches) == forward_count
    assert len(backward_launches) == backward_count
    for result in (y, grad_x):
        assert result.stride() == to_layout(result, channels_last).stride()
        assert not result._is_view()
