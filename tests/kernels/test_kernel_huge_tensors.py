"""Offsets and indices at or beyond the limit of int32."""

import functools
import random

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support.assertions import assert_close_to_arrays
from support.backends import expect_backend, get_function_for_rank
from support.kernel_cases import (
    REPRESENTATIVE_OPERATIONS,
    assert_function_matches,
    assert_operation_matches,
    run_operation,
)
from support.oracles import to_float64_array
from support.tensors import DEVICE, LAYOUTS

import triton_pool as tp
from triton_pool.compat.triton_internals import is_interpreted
from triton_pool.kernels.common.indexing import get_source_col, make_fast_divmod
from triton_pool.testing.instrumentation import record_launches
from triton_pool.testing.operations import OPERATIONS, PAPER_LAYERS, get_function_name


def make_strided_tensor(shape, strides):
    """On a CPU, huge strides take little memory, because untouched pages are never allocated."""
    x = torch.empty_strided(shape, strides, dtype=torch.float16, device=DEVICE)
    return x.copy_(torch.randn(shape))


@pytest.mark.parametrize("name", REPRESENTATIVE_OPERATIONS)
@pytest.mark.parametrize(
    "strides", [(2**30 + 8, 48, 8, 1), (48, 1, 2**29 + 8, 3)], ids=["samples", "channels_last rows"]
)
def test_2d_offsets_may_exceed_int32(strides, name):
    assert_operation_matches(name, make_strided_tensor((3, 3, 5, 8), strides))


@pytest.mark.parametrize("wavelet", ["haar", "db2"])
@pytest.mark.parametrize(
    ("shape", "strides"), [((1, 2, 3, 2, 8), (0, 16, 2**30 + 8, 8, 1)), ((1, 3, 8), (0, 2**30 + 8, 1))]
)
def test_1d_and_3d_offsets_may_exceed_int32(shape, strides, wavelet):
    x = make_strided_tensor(shape, strides).requires_grad_()
    rank = len(shape) - 2
    assert_function_matches(get_function_name("pool", rank), x, wavelet, ceil_mode=True)
    assert_function_matches(get_function_name("down", rank), x, wavelet)


def test_offsets_may_exceed_int32_only_in_padding():
    x = make_strided_tensor((1, 1, 3, 8), (0, 0, 2**30 - 2**20, 1)).requires_grad_()
    assert_operation_matches("det 3/2/1", x)
    assert_function_matches("wavedec2", x, "db2", mode="zero")


@triton.jit
def wrap_cols_kernel(cols_ptr, layout):
    col_ptrs = cols_ptr + tl.arange(0, 4)
    tl.store(col_ptrs, get_source_col(tl.load(col_ptrs), layout, "padded_periodic"))


@pytest.mark.skipif(
    not is_interpreted(wrap_cols_kernel), reason="Triton's own launcher takes no records with constants"
)
def test_periodic_column_index_wraps_if_width_exceeds_int32():
    y = torch.empty(1, 4, 1, 2**30 + 8, dtype=torch.float16, device="meta", requires_grad=True)
    with tp.use_backend("kernels"), record_launches() as launches:
        x = tp.wavelet_up2d(y, "db2")
        x.backward(torch.empty_like(x))
    cols = torch.tensor([-8, 0, 8, 2**31 + 16])
    wrap_cols_kernel[(1,)](cols, launches[-1].arguments["x_layout"])
    assert cols.tolist() == [2**31 + 8, 0, 8, 0]


def test_depth_too_large_to_mirror_in_int32_uses_int64_rows():
    with tp.use_backend("kernels"), record_launches() as launches:
        tp.wavedec3(torch.empty(1, 1, 2**30, 1, 1, device="meta"), "db2")
    assert launches[0].arguments["x_layout"].access.int64_sides


def test_fast_divmod_is_exact_for_non_negative_int32():
    rng = random.Random(0)
    limit = 2**31
    divisors = [*range(1, 600), limit - 1]
    divisors += [2**exponent + delta for exponent in range(2, 31) for delta in (-1, 0, 1)]
    divisors += [rng.randrange(1, limit) for _ in range(1000)]
    for divisor in divisors:
        _, multiplier, shift = make_fast_divmod(divisor)
        assert -limit <= multiplier < limit
        # The error grows with the dividend, and first changes the quotient next to a multiple of `divisor`.
        multiples = (limit // divisor - np.arange(64)) * divisor
        dividends = np.concatenate([multiples, multiples - 1, [0, limit - 1]])
        dividends = dividends.clip(0, limit - 1).astype(np.uint64)
        high_words = (dividends * np.uint64(multiplier % 2**32) >> np.uint64(32)).astype(np.uint32)
        quotients = (high_words + dividends.astype(np.uint32)) >> np.uint32(shift)
        assert (quotients == dividends // np.uint64(divisor)).all(), divisor


@pytest.fixture
def require_gpu_memory():
    free_bytes, _ = torch.cuda.mem_get_info()
    if free_bytes < 14 * 2**30:
        pytest.skip("needs 14 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def assert_samples_match_reference(call_kernels, call_reference, inputs, sample_indices):
    """Compare the output and the gradient of `inputs[0]`, only at the batch indices `sample_indices`."""
    with expect_backend("kernels"):
        y = call_kernels(*inputs)
        grad_x = torch.autograd.grad(y, inputs, y.detach())[0][sample_indices]
    y = y.detach()[sample_indices]

    reference_x = inputs[0].detach()[sample_indices].cpu().double().requires_grad_()
    expected_y = call_reference(reference_x)
    (expected_grad_x,) = torch.autograd.grad(expected_y, reference_x, y.cpu().double())
    assert_close_to_arrays([y, grad_x], [to_float64_array(expected_y), to_float64_array(expected_grad_x)])


@pytest.mark.gpu
@pytest.mark.usefixtures("require_gpu_memory")
def test_twice_the_width_may_exceed_int32():
    x = torch.randn(1, 1, 2, 2**30 + 16, dtype=torch.float16, device=DEVICE)
    with expect_backend("kernels"):
        y = run_operation("fixed db4", x)
    expected = run_operation("fixed db4", x[..., -64:].cpu().double(), tp.reference)
    assert_close_to_arrays(y[..., -16:], to_float64_array(expected[..., -16:]))


@pytest.mark.gpu
@pytest.mark.usefixtures("require_gpu_memory")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_2d_element_count_may_exceed_int32(layout):
    x = torch.empty(2**14 + 2, 8, 128, 128, dtype=torch.float16, device=DEVICE, memory_format=layout)
    x.normal_()
    for name in [*PAPER_LAYERS, "det 3/2/1", "fixed db2"]:
        assert_samples_match_reference(
            functools.partial(OPERATIONS[name].call, tp),
            functools.partial(run_operation, name, package=tp.reference),
            OPERATIONS[name].make_leaf_inputs(x),
            sample_indices=[0, 2**13, 2**14 - 1, 2**14, 2**14 + 1],
        )


@pytest.mark.gpu
@pytest.mark.usefixtures("require_gpu_memory")
@pytest.mark.parametrize("shape", [(2**10 + 2, 8, 64, 64, 64), (2**10 + 2, 2, 2**20)])
def test_1d_and_3d_element_count_may_exceed_int32(shape):
    x = torch.randn(shape, dtype=torch.float16, device=DEVICE, requires_grad=True)
    rank = len(shape) - 2
    for name in ("wavelet_pool", "wavelet_down"):
        assert_samples_match_reference(
            get_function_for_rank(tp, name, rank),
            get_function_for_rank(tp.reference, name, rank),
            [x],
            sample_indices=[0, -1],
        )
