"""The kernels on sequences and volumes, and with a stride of 1 along some axes."""

import random

import pytest
import torch
from support.assertions import assert_kernels_match_reference
from support.backends import get_function_for_rank
from support.kernel_cases import (
    MIN_SEPARABLE_TAPS,
    assert_function_matches,
    make_band_weights,
    make_filter_bank,
)
from support.oracles import MODES, NORMS
from support.tensors import DTYPES, STRIDES, make_signal

import triton_pool as tp
from triton_pool.ops import dwt
from triton_pool.testing.instrumentation import record_launches
from triton_pool.testing.operations import get_function_name

MAX_SIDE_BY_RANK = {1: 40, 2: 12, 3: 7}
# The default strides, which have no 1, get most of the cases.
STRIDE_CASES = [(stride, seed) for stride in STRIDES for seed in range(1 if 1 in stride else 8)]


@pytest.fixture
def fuse_small_planes(monkeypatch):
    monkeypatch.setattr(dwt, "MIN_FUSED_3D_SIDE", 1)


def make_random_signal(rng, rank):
    """Draw the shape, dtype and layout. Half the widths, and some channel counts, allow vector accesses."""
    size = [rng.randint(2, MAX_SIDE_BY_RANK[rank]) for _ in range(rank)]
    if rng.random() < 0.5:
        size[-1] = rng.choice([8, 12, 16])
    shape = rng.randint(1, 2), rng.choice([1, 2, 3, 4, 8]), *size
    return make_signal(*shape, dtype=rng.choice(DTYPES), channels_last=rng.random() < 0.5)


def make_random_filter_bank(rng, tap_counts, dtype):
    return make_filter_bank(rng.choice(tap_counts), dtype, requires_grad=rng.random() < 0.6)


def assert_waverec_matches(x, filters, mode):
    """Compare the synthesis of one level of coefficients of `x` with the reference."""
    rank = x.ndim - 2
    approximation, details = get_function_for_rank(tp.reference, "wavedec", rank)(x, filters, mode=mode)

    def call_waverec(package, filters, approximation, *detail_bands):
        level = dict(zip(details, detail_bands, strict=True)) if rank == 3 else detail_bands[0]
        return get_function_for_rank(package, "waverec", rank)([approximation, level], filters, mode=mode)

    detail_bands = details.values() if rank == 3 else [details]
    bands = [band.detach().requires_grad_() for band in (approximation, *detail_bands)]
    assert_kernels_match_reference(call_waverec, filters, *bands)


def assert_all_fused_3d(launches, expected_count):
    assert [launch.arguments["DWT"].is_3d for launch in launches] == [True] * expected_count


@pytest.mark.parametrize(("stride", "seed"), STRIDE_CASES, ids=str)
def test_pool_matches_reference(stride, seed):
    rng = random.Random(f"{stride}{seed}")
    rank = len(stride)
    x = make_random_signal(rng, rank)
    levels = rng.choice([1, 2, 2, 3])
    filters = make_random_filter_bank(rng, [2, 2, 2, 4, 6], x.dtype)
    options = {
        "levels": levels,
        "stride": stride,
        "mode": rng.choice(MODES),
        "norm": rng.choice(NORMS),
        "ceil_mode": rng.random() < 0.5,
        "relu": rng.random() < 0.3,
    }
    weights = make_band_weights(levels, x.dtype, axis_count=stride.count(2))
    weights.requires_grad_(rng.random() < 0.6)

    def call_pool(package, x, filters, weights):
        return get_function_for_rank(package, "wavelet_pool", rank)(x, filters, weights=weights, **options)

    assert_kernels_match_reference(call_pool, x, filters, weights)


@pytest.mark.parametrize(("stride", "seed"), STRIDE_CASES, ids=str)
def test_down_and_up_match_reference(stride, seed):
    rng = random.Random(f"{stride}{-seed - 1}")  # The pool test uses the non-negative seeds.
    rank = len(stride)
    x = make_random_signal(rng, rank)
    filters = make_random_filter_bank(rng, [2, 2, 4, 8], x.dtype)
    options = {
        "stride": stride,
        "mode": rng.choice(["periodization", "zero"]),
        "norm": rng.choice(["none", "mean"]),
        "interleave": rng.random() < 0.5,
    }
    assert_function_matches(get_function_name("down", rank), x, filters, **options)
    y = get_function_for_rank(tp.reference, "wavelet_down", rank)(x, filters, **options)
    y = y.detach().requires_grad_()
    assert_function_matches(get_function_name("up", rank), y, filters, output_size=x.shape[2:], **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("rank", "taps"), [(1, 2), (1, 4), (1, 16), (1, MIN_SEPARABLE_TAPS), (3, 2), (3, 4)])
def test_wavedec_and_waverec_match_reference(rank, taps, mode):
    rng = random.Random(f"{(2,) * rank}{taps}{mode}")
    x = make_random_signal(rng, rank)
    filters = make_random_filter_bank(rng, [taps], x.dtype)
    levels = rng.choice([1, 2]) if rank * taps <= 6 else 1
    assert_function_matches(get_function_name("wavedec", rank), x, filters, levels=levels, mode=mode)
    assert_waverec_matches(x, filters, mode)


@pytest.mark.usefixtures("fuse_small_planes")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("taps", "size"), [(4, (2, 3, 8)), (4, (7, 4, 5)), (6, (9, 5, 12)), (8, (3, 4, 16))], ids=str
)
def test_fused_3d_pool_and_transform_match_reference(taps, size, mode):
    rng = random.Random(f"{size}{mode}")
    # Longer filters are fused only for narrower dtypes, and only in the contiguous format.
    max_itemsize = {4: 8, 6: 4, 8: 2}[taps]
    dtype = rng.choice([dtype for dtype in DTYPES if dtype.itemsize <= max_itemsize])
    channel_count = rng.choice([1, 2, 3])
    channels_last = taps == 4 and rng.random() < 0.5
    x = make_signal(2, channel_count, *size, dtype=dtype, channels_last=channels_last)
    filters = make_filter_bank(taps, dtype, requires_grad=False)
    is_pool_fused = taps < 8

    with record_launches() as launches:
        if is_pool_fused:
            assert_function_matches(
                "wavelet_pool3d", x, filters, levels=1, mode=mode, relu=rng.random() < 0.5
            )
        assert_function_matches("wavedec3", x, filters, mode=mode)
        assert_waverec_matches(x, filters, mode)
    assert_all_fused_3d(launches, expected_count=6 if is_pool_fused else 4)


@pytest.mark.usefixtures("fuse_small_planes")
@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize(
    ("taps", "width", "channels_last"), [(4, 7, False), (4, 7, True), (6, 7, True), (8, 8, False)]
)
def test_fused_3d_down_and_up_match_reference(taps, width, channels_last, interleave):
    dtype = torch.float16 if taps == 8 else torch.float32
    x = make_signal(1, 2, 5, 4, width, dtype=dtype, channels_last=channels_last)
    y = make_signal(1, 16, 3, 2, 4, dtype=dtype, channels_last=channels_last)
    filters = make_filter_bank(taps, requires_grad=False)
    options = {"interleave": interleave, "norm": "mean"}
    with record_launches() as launches:
        assert_function_matches("wavelet_down3d", x, filters, **options)
        assert_function_matches("wavelet_up3d", y, filters, output_size=x.shape[2:], **options)
    assert_all_fused_3d(launches, expected_count=4)


def test_fixed_weights_scale_all_eight_bands():
    filters = make_filter_bank(4, requires_grad=False)
    weights = make_band_weights(2, axis_count=3).detach()
    x = make_signal(1, 1, 6, 5, 8)
    assert_kernels_match_reference(lambda package, x: package.wavelet_pool3d(x, filters, weights=weights), x)


@pytest.mark.parametrize("interleave", [False, True])
def test_separable_3d_down_matches_reference(interleave):
    x = make_signal(1, 2, 3, 4, 4)
    assert_function_matches("wavelet_down3d", x, make_filter_bank(MIN_SEPARABLE_TAPS), interleave=interleave)


@pytest.mark.parametrize("taps", [2, 4])
def test_volume_may_have_any_strides(taps):
    base = make_signal(2, 5, 7, 6, 10).detach()
    sliced = base[:, 1::2, 1:, :5, 1:9]
    transposed = base[:1, :2].transpose(2, 4)
    expanded = base[:1, :1, :1].expand(1, 2, 3, 6, 10)
    levels = 2 if taps == 2 else 1
    for x in (sliced, transposed, expanded):
        x.requires_grad_()
        assert_function_matches("wavelet_down3d", x, make_filter_bank(taps))
        assert_function_matches("wavelet_pool3d", x, make_filter_bank(taps), levels=levels)


@pytest.mark.parametrize("mode", ["symmetric", "periodic", "periodization"])
def test_nan_in_last_depth_slice_of_grad_output_propagates_as_in_reference(mode):
    x = make_signal(1, 1, 9, 4, 4)

    def compute_gradient(package):
        approximation, _ = package.wavedec3(x, "db2", mode=mode)
        grad_output = torch.ones_like(approximation)
        grad_output[0, 0, -1, 0, 0] = torch.nan
        return torch.autograd.grad(approximation, x, grad_output)[0]

    expected = compute_gradient(tp.reference)
    assert 0 < expected.isnan().sum() < x.numel()
    torch.testing.assert_close(compute_gradient(tp), expected, equal_nan=True)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("stride", STRIDES, ids=str)
def test_fixed_haar_with_relu_saves_only_relu_mask(stride, channels_last):
    rng = random.Random(f"{stride}{channels_last}")
    rank = len(stride)
    channel_count = rng.choice([2, 3, 8])
    size = (5, 7, rng.choice([16, 19]))[-rank:]
    x = make_signal(2, channel_count, *size, channels_last=channels_last)
    options = {"stride": stride, "relu": True, "ceil_mode": rng.random() < 0.5}
    saved_tensors = []

    def call_pool(package, x):
        return get_function_for_rank(package, "wavelet_pool", rank)(x, **options)

    def record_saved_tensor(tensor):
        saved_tensors.append(tensor)
        return tensor

    def compute_second_derivative(y, grad_output):
        grad_x = torch.autograd.grad(y, x, grad_output, create_graph=True)
        return torch.autograd.grad(grad_x, grad_output, x)

    assert_kernels_match_reference(call_pool, x)
    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
        y = call_pool(tp, x)
    assert [tensor.dtype for tensor in saved_tensors if tensor.ndim > 2] == [torch.uint8]

    # With `create_graph=True`, the backward pass unpacks the mask.
    grad_output = torch.randn_like(y).requires_grad_()
    expected = compute_second_derivative(call_pool(tp.reference, x), grad_output)
    torch.testing.assert_close(compute_second_derivative(y, grad_output), expected)


@pytest.mark.parametrize("mode", MODES)
def test_long_sequence_computes_padding_grad_only_in_boundary_programs(mode):
    with record_launches() as launches:
        assert_function_matches("wavedec", make_signal(1, 1, 8195), "db3", mode=mode)
    backward_launch = launches[1]
    has_padding_grad = mode not in ("zero", "periodization")
    assert backward_launch.arguments["DWT"].padding_grad.has_long_rows == has_padding_grad
