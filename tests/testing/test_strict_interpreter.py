"""Kernels that compute in bfloat16 give the same results in the interpreter as on a GPU."""

import pytest
import torch
import triton
import triton.language as tl
from support.tensors import make_image

from triton_pool.testing import assert_matches

ORACLES = {
    "add": lambda a, b: a + b,
    "multiply by a constant": lambda a, b: a * 0.75,
    "negate": lambda a, b: -a,
    "compare": torch.maximum,
    "fma": lambda a, b: a * b + a,
    "through float64": lambda a, b: a,
    "atomic add": lambda a, b: a + b,
    "dot": torch.matmul,
    "sum": lambda a, b: (a[:, :1] + a[:, 1:2]).expand_as(a),
}


@triton.jit
def arithmetic_kernel(a_ptr, b_ptr, y_ptr, OPERATION: tl.constexpr):
    cols = tl.arange(0, 16)[None, :]
    offsets = tl.arange(0, 16)[:, None] * 16 + cols
    a, b = tl.load(a_ptr + offsets), tl.load(b_ptr + offsets)
    if OPERATION == "add":
        y = a + b
    elif OPERATION == "multiply by a constant":
        y = a * 0.75
    elif OPERATION == "negate":
        y = -a
    elif OPERATION == "compare":
        y = tl.where(a > b, a, b)
    elif OPERATION == "fma":
        y = tl.fma(a, b, a)
    elif OPERATION == "through float64":
        y = a.to(tl.float64)
    elif OPERATION == "atomic add":
        tl.store(y_ptr + offsets, a)
        tl.debug_barrier()
        tl.atomic_add(y_ptr + offsets, b)
        tl.debug_barrier()
        y = tl.load(y_ptr + offsets)
    elif OPERATION == "dot":
        y = tl.dot(a, b)
    else:
        y = tl.sum(tl.where(cols < 2, a, 0.0), 1, keep_dims=True)
    tl.store(y_ptr + offsets, y)


@pytest.mark.parametrize("operation", ORACLES)
def test_bfloat16_arithmetic_matches_the_oracle(operation):
    def launch_kernel(a, b):
        result = torch.empty_like(a)
        arithmetic_kernel[1,](a, b, result, operation)
        return result

    a, b = (make_image(16, 16, dtype=torch.bfloat16, requires_grad=False) for _ in range(2))
    assert_matches(launch_kernel, ORACLES[operation], a, b)
