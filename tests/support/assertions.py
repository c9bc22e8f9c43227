"""Assertions on results and on errors."""

import pytest
import torch

import triton_pool as tp
from triton_pool.testing.comparison import compare_with_reference
from triton_pool.testing.instrumentation import record_launches
from triton_pool.testing.outputs import collect_tensors
from triton_pool.testing.tolerances import compare_tensors


def assert_close(results, expected):
    """Compare two sequences of tensors at the tolerance of each result's dtype."""
    assert len(results) == len(expected)
    for index, (result, expected_result) in enumerate(zip(results, expected, strict=True)):
        comparison = compare_tensors(result, expected_result, name=f"result {index}")
        assert comparison.passed, str(comparison)


def assert_equal(results, expected):
    torch.testing.assert_close(list(results), list(expected), rtol=0, atol=0)


def assert_close_to_arrays(results, expected):
    """Compare nested tensors with equally nested NumPy arrays, at the tolerance of the tensors' dtype."""
    for result, expected_result in zip(collect_tensors(results), collect_tensors(expected), strict=True):
        # The inputs are of order 1, and a band may cancel to zero.
        comparison = compare_tensors(result, expected_result, min_scale=1.0)
        assert comparison.passed, str(comparison)


def assert_kernels_match_reference(call, *inputs):
    """Assert that `call(package, *inputs)` launches kernels and matches the reference, gradients included."""
    result = compare_with_reference(call, *inputs)
    assert result.kernel_names, "no kernel was launched"
    assert result.passed, result
    return result.kernel_names


def assert_raises_before_launch(call, error, match):
    """Assert that `call()` raises `error` without launching a kernel, and return the message."""
    with record_launches() as launches, pytest.raises(error, match=match) as exception_info:
        call()
    assert not launches
    return str(exception_info.value)


def assert_both_packages_raise(call, error, match):
    """Assert that `call(package)` raises the same message for `triton_pool` and `triton_pool.reference`."""
    message = assert_raises_before_launch(lambda: call(tp), error, match)
    assert assert_raises_before_launch(lambda: call(tp.reference), error, match) == message
