"""`check` on functions in plain PyTorch: its oracles, skips, exceptions, side effects and arguments."""

import itertools
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.tensors import make_image
from torch import nn

import triton_pool
from triton_pool.testing import OracleError, assert_matches, check, replay, runner
from triton_pool.testing.cases import BASIC_CASES
from triton_pool.testing.instrumentation import record_launches

max_pool = partial(F.max_pool2d, kernel_size=2)
check_float32 = partial(check, dtypes=[torch.float32])


def get_failed_cases(function, oracle=max_pool, **options):
    return {failure.case for failure in check_float32(function, oracle, **options).failures}


def test_numpy_oracle_works_without_gradients():
    def reduce_in_numpy(x):
        return x.numpy().max((2, 3))

    function = partial(torch.amax, dim=(2, 3))
    check_float32(function, reduce_in_numpy, gradients=False).assert_passed()
    assert "the oracle raised" in check_float32(function, reduce_in_numpy).failures[0].message
    with pytest.raises(OracleError, match="requires grad"):
        assert_matches(function, reduce_in_numpy, make_image(1, 2, 4, 4))


def test_det_pool_kernels_pass(select_cases):
    select_cases(*BASIC_CASES)
    with record_launches() as launches:
        report = check(triton_pool.det_pool2d, triton_pool.reference.det_pool2d, dtypes=[torch.bfloat16])
    report.assert_passed()
    assert launches


def test_cases_that_the_oracle_rejects_are_skipped():
    def pool_even_sizes(x):
        return x.unflatten(3, (x.shape[3] // 2, 2)).unflatten(2, (x.shape[2] // 2, 2)).mean((3, 5))

    report = check_float32(nn.AvgPool2d(2), pool_even_sizes)
    assert report.passed
    assert all((outcome.status == "skipped") == ("odd sizes" in outcome.case) for outcome in report.outcomes)
    text = str(report)
    assert text.count("Skipped") == text.count("Skipped: odd sizes, since the oracle raised") == 1


def test_exception_fails_only_its_own_case():
    def reject_empty_batch(x):
        if not x.numel():
            raise KeyError("no pixels")
        return max_pool(x)

    report = check_float32(reject_empty_batch, max_pool)
    location = f"{__file__}:{reject_empty_batch.__code__.co_firstlineno + 2}, in reject_empty_batch"
    assert [(failure.case, failure.message) for failure in report.failures] == [
        ("empty batch", f"""raised KeyError: 'no pixels' ({location}: `raise KeyError("no pixels")`)""")
    ]
    assert not report
    with pytest.raises(AssertionError, match=r"(?s)1 of 134 cases failed.*empty batch +FAILED"):
        report.assert_passed()


def test_cache_keyed_by_data_ptr_is_detected():
    cache = {}

    def pool_with_cache(x):
        return cache.setdefault(x.data_ptr(), (x, max_pool(x)))[1]

    assert get_failed_cases(pool_with_cache, gradients=False) == {"changed input"}


def test_nondeterminism_below_the_tolerance_is_detected():
    factors = itertools.cycle([1, 1 + 1e-6])
    assert get_failed_cases(lambda x: max_pool(x) * next(factors)) == {"repeatability"}


def test_ignored_storage_offset_is_detected():
    assert "offset view" in get_failed_cases(lambda x: max_pool(x.as_strided(x.shape, x.stride(), 0)))


def test_check_is_deterministic_and_restores_global_state():
    rng_state = torch.get_rng_state()
    with torch.no_grad():
        reports = {
            str(check_float32(lambda x: 2 * max_pool(x) - max_pool(x).detach(), max_pool)) for _ in range(2)
        }
    assert len(reports) == 1
    assert "gradient of input 0" in reports.pop()
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not torch.are_deterministic_algorithms_enabled()


def test_cases_after_a_cuda_error_are_skipped(monkeypatch):
    calls = []

    def raise_cuda_error(x):
        calls.append(x)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(runner, "is_device_usable", lambda device: not calls)
    report = check(raise_cuda_error, max_pool)
    assert (len(calls), len(report.failures)) == (1, 1)
    assert "illegal memory access" in str(report)
    assert "can't use the GPU again" in str(report)


def test_invalid_arguments_raise():
    for dtypes in ([], [torch.int32], ["float32"]):
        with pytest.raises(ValueError, match="dtypes must be"):
            check(max_pool, max_pool, dtypes=dtypes)
    with pytest.raises(TypeError, match="function and oracle must be callable"):
        check(max_pool(make_image(1, 1, 2, 2)), max_pool)
    with pytest.raises(ValueError, match="case must be one of contiguous"):
        replay(max_pool, max_pool, "tie", make_image(1, 1, 2, 2))


def test_check_imports_neither_triton_nor_test_tools(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    code = """
import sys, torch, triton_pool.testing
assert str(triton_pool.testing.check(torch.abs, torch.abs, device="cpu", gradients=False))
print(*sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded_modules = process.stdout.split()
    assert "triton_pool.testing" in loaded_modules
    assert not {"triton", "triton_pool.bench", "pytest", "matplotlib"} & set(loaded_modules)
