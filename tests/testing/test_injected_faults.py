"""`check` passes correct Triton kernels, and detects each common bug in the case that is designed for it."""

from functools import partial

import pytest
import torch
from faulty_kernels import max_pool, max_pool_oracle, mean_pool, mean_pool_oracle

from triton_pool.runtime import backend
from triton_pool.testing import check, reproducer

POOLS = {"max": (max_pool, max_pool_oracle), "mean": (mean_pool, mean_pool_oracle)}
GRADIENT = "gradient of input 0"


def make_fault_param(pool, fault, case, message, dtype=torch.float32):
    return pytest.param(pool, fault, case, message, dtype, id=f"{fault}, {case}")


FAULTS = [
    make_fault_param("max", "assumes a square input", "contiguous", "output 0"),
    make_fault_param("max", "ignores strides", "channels_last", "output 0"),
    make_fault_param("max", "launches one program", "large sizes", "never written"),
    make_fault_param("max", "masks the last element", "contiguous", "never written"),
    make_fault_param("mean", "masks the plane but not the row", "contiguous", "output 0"),
    make_fault_param("max", "initializes to zero", "all negative", "got 0"),
    make_fault_param("max", "initializes to a finite value", "infinities", "expected -inf"),
    make_fault_param("max", "drops NaN", "NaN", "expected nan"),
    make_fault_param("max", "rounds to float16", "contiguous", "output 0"),
    make_fault_param("max", "rounds to float32", "contiguous", "output 0", torch.float64),
    make_fault_param("mean", "sums in the input dtype", "contiguous", "output 0", torch.bfloat16),
    make_fault_param("mean", "sums in the input dtype", "large values", "inf", torch.float16),
    make_fault_param("max", "overwrites its input", "contiguous", "modified an input"),
    make_fault_param("max", "selects the last of tied values", "ties", GRADIENT),
    make_fault_param("max", "copies the gradient to all tied values", "ties", GRADIENT),
    make_fault_param("max", "transposes the gradient's window", "contiguous", GRADIENT),
    make_fault_param("max", "assumes a contiguous output gradient", "channels_last upstream", GRADIENT),
    make_fault_param("max", "leaves the odd edge unwritten", "odd sizes", "never written"),
    make_fault_param("max", "saves its indices in a global", "second call", GRADIENT),
    make_fault_param("mean", "omits the gradient's divisor", "contiguous", GRADIENT),
    make_fault_param("mean", "stores where windows overlap", "contiguous", GRADIENT),
]
if backend.INTERPRETED:  # On a GPU, these out-of-bounds accesses would corrupt the test process.
    FAULTS += [
        make_fault_param("max", "loads without a mask", "contiguous", "forward_kernel read outside"),
        make_fault_param("max", "stores without a mask", "contiguous", "forward_kernel wrote outside"),
        make_fault_param("mean", "adds without a mask", "contiguous", "mean_pool_kernel wrote outside"),
        make_fault_param("max", "rounds the output size up", "odd sizes", "read outside"),
        make_fault_param("max", "ignores strides", "strided view", "read outside"),
        make_fault_param("max", "assumes a contiguous output gradient", "expanded upstream", "read outside"),
    ]


@pytest.mark.parametrize(("pool", "fault", "case", "message", "dtype"), FAULTS)
def test_injected_fault_is_detected(pool, fault, case, message, dtype, select_cases, monkeypatch):
    select_cases(case)
    monkeypatch.setattr(reproducer, "MAX_SHRINK_ATTEMPTS", 0)
    function, oracle = POOLS[pool]
    (failure,) = check(partial(function, fault=fault), oracle, dtypes=[dtype]).failures
    assert message in failure.message


@pytest.mark.parametrize(("pool", "dtype"), [("max", torch.bfloat16), ("mean", torch.float16)], ids=str)
def test_correct_kernel_passes_every_case(pool, dtype):
    report = check(*POOLS[pool], dtypes=[dtype])
    assert {outcome.status for outcome in report.outcomes} == {"ok"}, report


@pytest.mark.parametrize("pool", POOLS)
def test_correct_kernel_passes_in_every_dtype(pool, select_cases):
    select_cases("odd sizes", "large values")
    check(*POOLS[pool]).assert_passed()
