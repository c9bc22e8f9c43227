"""`wavelet_pool2d` on the kernels: outputs against PyWavelets, and gradients against the reference."""

import itertools
import random

import pytest
import pywt
import torch
from support.assertions import assert_kernels_match_reference
from support.backends import expect_backend
from support.kernel_cases import (
    FUSED_DOWNSAMPLE,
    FUSED_UPSAMPLE,
    MIN_SEPARABLE_TAPS,
    REDUCE_PARTIALS,
    SEPARABLE_DOWNSAMPLE,
    SEPARABLE_UPSAMPLE,
    assert_wavelet_pool_matches,
    make_band_weights,
    make_filter_bank,
    make_random_image,
)
from support.oracles import MODES, NORMS, WAVELETS
from support.tensors import DEVICE, DTYPES, LAYOUTS, make_image

import triton_pool as tp
from triton_pool.kernels.two_tap import pool as two_tap_pool
from triton_pool.ops.dwt import MAX_FUSED_TAPS
from triton_pool.runtime import tiles
from triton_pool.testing.instrumentation import record_launches

# The taps are run-time values, so one wavelet of each length covers the others.
WAVELET_BY_TAP_COUNT = {pywt.Wavelet(name).dec_len: name for name in WAVELETS}


def assert_random_case_matches(seed, taps, levels, mode, variant):
    """`variant` contains "adaptive" to learn the filters, and "scaled" to learn band weights."""
    rng = random.Random(seed)
    x = make_random_image(rng)
    if "adaptive" in variant:
        wavelet = make_filter_bank(taps, x.dtype)
    else:
        wavelet = rng.choice([name for name in WAVELETS if pywt.Wavelet(name).dec_len == taps])
    weights = make_band_weights(levels, x.dtype) if "scaled" in variant else None
    options = {"levels": levels, "mode": mode, "ceil_mode": rng.random() < 0.5, "norm": rng.choice(NORMS)}
    return assert_wavelet_pool_matches(x, wavelet, weights, **options)


# All separable lengths run the same loop, so the three shortest and the longest cover them.
@pytest.mark.parametrize("taps", [*range(2, MIN_SEPARABLE_TAPS + 5, 2), max(WAVELET_BY_TAP_COUNT)])
def test_named_wavelet_matches_reference(taps):
    # The backward pass of a long filter is slow in the interpreter.
    x = make_image(1, 2, 7, 10, requires_grad=taps <= 12)
    assert_wavelet_pool_matches(x, WAVELET_BY_TAP_COUNT[taps], mode=MODES[taps // 2 % 6])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("variant", "levels"), [("adaptive", 1), ("scaled", 2), ("scaled adaptive", 2), ("scaled adaptive", 3)]
)
def test_two_tap_pool_matches_reference(variant, levels, mode):
    assert_random_case_matches(f"{variant} {levels} {mode}", 2, levels, mode, variant)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_fixed_haar_matches_reference_with_vector_accesses(dtype, layout):
    assert_wavelet_pool_matches(make_image(2, 8, 6, 16, dtype=dtype, layout=layout), "haar")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("taps", [4, 6, MAX_FUSED_TAPS, MIN_SEPARABLE_TAPS])
def test_fixed_long_filters_match_reference(taps, mode):
    kernel_names = assert_random_case_matches(f"{taps} {mode}", taps, 2, mode, "fixed")
    if taps <= MAX_FUSED_TAPS:
        assert kernel_names == [FUSED_DOWNSAMPLE, FUSED_UPSAMPLE]
    else:
        assert kernel_names == [SEPARABLE_DOWNSAMPLE] * 2 + [SEPARABLE_UPSAMPLE] * 2


@pytest.mark.parametrize("mode", MODES)
def test_scale_subbands_kernels_match_reference(mode):
    kernel_names = assert_random_case_matches(seed=mode, taps=6, levels=2, mode=mode, variant="scaled")
    forward_names = [FUSED_DOWNSAMPLE, "scale_subbands_forward_kernel"]
    backward_names = ["scale_subbands_backward_kernel", FUSED_UPSAMPLE, REDUCE_PARTIALS, FUSED_UPSAMPLE]
    assert kernel_names == forward_names + backward_names


@pytest.mark.parametrize(
    ("taps", "levels", "mode"),
    [
        *((4, 2, mode) for mode in MODES),
        *((8, 1, mode) for mode in MODES),
        (MIN_SEPARABLE_TAPS, 2, "periodization"),
    ],
)
def test_learned_long_filters_match_reference(taps, levels, mode):
    assert_random_case_matches(f"{taps} {mode}", taps, levels, mode, "scaled adaptive")


@pytest.mark.parametrize(
    ("taps", "levels", "mode", "variant"),
    [
        (8, 2, "symmetric", "scaled adaptive"),
        (12, 2, "symmetric", "adaptive"),
        (14, 2, "zero", "scaled"),
        (6, 3, "periodization", "scaled"),
        (2, 4, "symmetric", "scaled adaptive"),
        (4, 5, "reflect", "scaled"),
        (2, 6, "periodic", "adaptive"),
        (4, 7, "zero", "scaled"),
        (2, 8, "constant", "scaled"),
    ],
)
def test_multilevel_pool_matches_reference(taps, levels, mode, variant):
    assert_random_case_matches(seed=levels, taps=taps, levels=levels, mode=mode, variant=variant)


def test_filter_bank_with_max_taps_matches_reference():
    assert_wavelet_pool_matches(make_image(1, 1, 5, 6), make_filter_bank(128), levels=1)


@pytest.mark.parametrize("mode", MODES)
def test_input_smaller_than_filter_matches_reference(mode):
    assert_wavelet_pool_matches(make_image(2, 3, 2, 2), "db4", mode=mode)
    assert_wavelet_pool_matches(make_image(2, 3, 1, 3), "db12", mode=mode, ceil_mode=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("levels", "size"), [(1, (6, 7)), (1, (7, 5)), (2, (12, 11))])
def test_input_size_near_tap_count_matches_reference(levels, size, mode):
    """These sizes are on both sides of the threshold of `multi_period_padding`."""
    x = make_image(1, 2, *size)
    weights = make_band_weights(levels)
    filters = make_filter_bank(6, requires_grad=False)
    assert_wavelet_pool_matches(x, filters, weights, levels=levels, mode=mode, ceil_mode=True)


@pytest.mark.parametrize("taps", [2, 4])
@pytest.mark.parametrize("requires_grad_flags", list(itertools.product([False, True], repeat=3)), ids=str)
def test_any_subset_of_inputs_may_require_gradients(requires_grad_flags, taps):
    inputs = make_image(2, 2, 7, 8), make_filter_bank(taps), make_band_weights(2)
    for tensor, requires_grad in zip(inputs, requires_grad_flags, strict=True):
        tensor.requires_grad_(requires_grad)
    assert_wavelet_pool_matches(*inputs, norm="energy")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_parameter_dtype_may_differ_from_input_dtype(dtype):
    filters = make_filter_bank(2).detach().to(dtype).requires_grad_()
    weights = make_band_weights(2).detach().to(dtype).requires_grad_()
    assert_wavelet_pool_matches(make_image(2, 2, 6, 8), filters, weights)


@pytest.mark.parametrize("taps", [2, 4])
def test_log_weights_of_layer_match_reference(taps):
    layer = tp.AdaptiveWaveletPool2d(f"db{taps // 2}", scaled=True, grad_scale=1).to(DEVICE)

    def call_pool(package, x, filters, log_weights):
        if package is tp:
            return torch.func.functional_call(layer, {"filters": filters, "log_weights": log_weights}, x)
        return package.wavelet_pool2d(x, filters, weights=log_weights.exp(), norm="energy")

    assert_kernels_match_reference(
        call_pool, make_image(2, 2, 7, 8), make_filter_bank(taps), make_band_weights(2)
    )


def test_two_tap_backward_program_may_loop_over_many_blocks(monkeypatch):
    monkeypatch.setattr(two_tap_pool, "MAX_PARAM_GRAD_PROGRAMS", 2)
    inputs = make_image(5, 7, 31, 33), make_filter_bank(2), make_band_weights(1)
    # `override_tiles` clears the plan cache on entry and on exit.
    with tiles.override_tiles(), record_launches() as launches:
        assert_wavelet_pool_matches(*inputs, levels=1, norm="energy")
    forward_launch, backward_launch, *_ = launches
    assert backward_launch.program_count == 2 < forward_launch.program_count


@pytest.mark.parametrize(("taps", "shape"), [(4, (3, 7, 35, 49)), (MIN_SEPARABLE_TAPS, (5, 7, 31, 33))])
def test_parameter_gradients_are_reduced_over_many_programs(taps, shape):
    inputs = make_image(*shape), make_filter_bank(taps), make_band_weights(1)
    with record_launches() as launches:
        assert_wavelet_pool_matches(*inputs, levels=1, norm="energy")
    reduction_launch = launches[-1]
    assert reduction_launch.arguments["col_count"] > 4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("taps", "levels"), [(2, 2), (4, 1)])
def test_gradcheck_passes_on_input_dominated_by_padding(taps, levels, mode):
    def call_pool(x, filters, weights):
        options = {"levels": levels, "mode": mode, "ceil_mode": True, "norm": "energy"}
        return tp.wavelet_pool2d(x, filters, weights=weights, **options)

    dtype = torch.float64
    inputs = (
        make_image(1, 1, 3, 5, dtype=dtype),
        make_filter_bank(taps, dtype),
        make_band_weights(levels, dtype),
    )
    with expect_backend("kernels"):
        assert torch.autograd.gradcheck(call_pool, inputs, fast_mode=True, atol=1e-7, rtol=1e-6)
