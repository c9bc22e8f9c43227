"""The sanitizers and the comparison that the kernel tests rely on detect injected faults."""

import pytest
import torch
import triton
import triton.language as tl
from support.tensors import DEVICE, make_image

import triton_pool as tp
from triton_pool.runtime import backend
from triton_pool.runtime.launch import Launch
from triton_pool.testing.comparison import compare_with_reference
from triton_pool.testing.instrumentation import instrument_launches

requires_interpreter = pytest.mark.skipif(not backend.INTERPRETED, reason="needs Triton's interpreter")


@triton.jit
def copy_element_kernel(input_ptr, output_ptr, LOAD_OFFSET: tl.constexpr, STORE_OFFSET: tl.constexpr):
    tl.store(output_ptr + STORE_OFFSET, tl.load(input_ptr + LOAD_OFFSET).to(output_ptr.dtype.element_ty))


def copy_element(source, destination, load_offset=0, store_offset=0):
    with instrument_launches():
        copy_element_kernel[(1,)](source, destination, load_offset, store_offset)


def call_det_pool(package, x):
    return package.det_pool2d(x)


@requires_interpreter
@pytest.mark.parametrize("offset", [-1, 1, 3], ids=["before", "between", "after"])
@pytest.mark.parametrize(
    ("parameter", "match"), [("load_offset", "read outside"), ("store_offset", "wrote outside")]
)
def test_out_of_bounds_access_is_detected(parameter, match, offset):
    source, destination = torch.zeros(2, 8)[:, 2:6:2]  # Each has elements at the offsets 0 and 2.
    with pytest.raises(triton.runtime.errors.InterpreterError, match=match):
        copy_element(source, destination, **{parameter: offset})


@requires_interpreter
def test_interpreter_rounds_to_nearest_bfloat16():
    destination = torch.zeros(1, dtype=torch.bfloat16)
    copy_element(torch.tensor([1.007]), destination)
    assert destination.item() == 1.0078125


@pytest.mark.parametrize("skipped_kernel", ["det_forward_kernel", "det_backward_kernel"])
def test_unwritten_result_is_detected(skipped_kernel, monkeypatch):
    run_launch = Launch.__call__

    def run_unless_skipped(launch, *args):
        if launch.name != skipped_kernel:
            run_launch(launch, *args)

    monkeypatch.setattr(Launch, "__call__", run_unless_skipped)
    # The correct output is zero, which uninitialized memory often holds too.
    x = torch.zeros(1, 2, 4, 8, device=DEVICE, requires_grad=True)
    assert compare_with_reference(call_det_pool, x).tolerance_ratio == torch.inf


def test_small_relative_error_is_detected():
    def call_with_output_error(package, x):
        factor = 1.0001 if package is tp else 1
        return package.det_pool2d(x) * factor

    x = make_image(1, 2, 4, 8)
    assert compare_with_reference(call_det_pool, x).passed
    assert not compare_with_reference(call_with_output_error, x).passed


@pytest.mark.parametrize("shape", [(64,), (4, 64)], ids=str)
def test_large_1d_or_2d_input_does_not_widen_gradient_tolerance(shape):
    def call_with_gradient_error(package, x):
        error = 0.001 if package is tp else 0
        return x + (x - x.detach()) * error

    x = 65535 * make_image(*shape, requires_grad=False)
    assert compare_with_reference(call_with_gradient_error, x.requires_grad_()).tolerance_ratio > 1


def test_comparison_fails_if_no_kernel_ran():
    with tp.use_backend("reference"):
        result = compare_with_reference(call_det_pool, make_image(1, 2, 4, 8))
    assert result.tolerance_ratio <= 1
    assert not result.passed


def test_rounding_error_of_reference_does_not_widen_tolerance():
    def call_with_extra_roundings(package, x):
        return package.det_pool2d(x) * 1.1 * 1.3

    x = make_image(1, 2, 8, 8, dtype=torch.bfloat16)
    assert not compare_with_reference(call_with_extra_roundings, x).passed
