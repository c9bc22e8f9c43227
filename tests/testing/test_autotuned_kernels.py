"""Each config of an autotuned kernel is checked, and a kernel's exception is reported with its line."""

import inspect
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from support.tensors import make_image

from triton_pool.compat import triton_internals
from triton_pool.runtime import backend
from triton_pool.testing import assert_matches, check
from triton_pool.testing.report import describe_exception

CONFIGS = [
    triton.Config({"BLOCK": block}, num_warps=warps) for block in (2048, 1024, 512) for warps in (4, 8)
]
check_forward = partial(check, dtypes=[torch.float32], gradients=False)
requires_interpreter = pytest.mark.skipif(not backend.INTERPRETED, reason="a GPU doesn't check addresses")


@triton.jit
def load_block(x_ptr, offsets, mask):
    return tl.load(x_ptr + offsets, mask)


@triton.jit
def double_kernel(x_ptr, y_ptr, count, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(FAULT != "one valid config" or BLOCK == 1024)
    tl.static_assert(FAULT != "no valid config")
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    value = load_block(x_ptr, offsets, mask | (FAULT == "unmasked load" and BLOCK == 512))
    tl.atomic_add(y_ptr + offsets, value * (3 if FAULT == "wrong factor" and BLOCK == 512 else 2), mask)


def make_doubling_function(fault="", used_blocks=None, reset_to_zero=("y_ptr",), **options):
    kernel = triton.autotune(CONFIGS, ["count"], reset_to_zero=reset_to_zero, **options)(double_kernel)

    def launch_kernel(x):
        y = x.new_zeros(x.shape)
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x.contiguous(), y, x.numel(), fault)
        if used_blocks is not None:
            used_blocks.append(kernel.best_config.kwargs["BLOCK"])
        return y

    return launch_kernel


def double_values(x):
    return 2 * x


def find_line_number(kernel, text):
    lines, first_line_number = inspect.getsourcelines(kernel.fn)
    return first_line_number + next(index for index, line in enumerate(lines) if text in line)


def test_correct_kernel_passes_with_every_config():
    used_blocks = []
    check_forward(make_doubling_function(used_blocks=used_blocks), double_values).assert_passed()
    assert set(used_blocks) == {2048, 1024, 512}


@requires_interpreter
def test_configs_that_are_identical_in_the_interpreter_run_once():
    used_blocks = []
    assert_matches(
        make_doubling_function(used_blocks=used_blocks), double_values, make_image(8, requires_grad=False)
    )
    assert used_blocks == [2048, 1024, 512, 2048]  # The last call simulates autotuning.


def test_failure_names_its_config_and_replays(select_cases):
    select_cases("odd sizes")
    function = make_doubling_function("wrong factor")
    (failure,) = check_forward(function, double_values).failures
    assert "(with double_kernel[BLOCK=512, num_warps=4" in failure.message
    with pytest.raises(AssertionError, match="BLOCK=512"):
        exec(failure.line, {"function": function})


def test_configs_in_the_backward_pass_are_checked():
    def double_with_faulty_gradient(x):
        y = x.clone()
        y.register_hook(make_doubling_function("wrong factor"))
        return y + x.detach()

    with pytest.raises(AssertionError, match=r"^gradient of input 0.*BLOCK=512"):
        assert_matches(double_with_faulty_gradient, double_values, make_image(8))


def test_pruned_and_invalid_configs_are_skipped():
    x = make_image(8, requires_grad=False)
    used_blocks = []
    pruning = {"early_config_prune": lambda configs, *_, **__: configs[:4]}
    assert_matches(make_doubling_function("wrong factor", prune_configs_by=pruning), double_values, x)
    assert_matches(make_doubling_function("one valid config", used_blocks), double_values, x)
    assert set(used_blocks) == {1024}
    with pytest.raises(triton.TritonError):
        assert_matches(make_doubling_function("no valid config"), double_values, x)


def test_missing_reset_to_zero_is_detected(select_cases):
    select_cases("contiguous", "repeatability")
    (failure,) = check_forward(make_doubling_function(reset_to_zero=None), double_values).failures
    assert failure.case == "repeatability"
    assert "during autotuning; it may need reset_to_zero" in failure.message


@requires_interpreter
def test_kernel_exception_reports_file_line_and_config(select_cases):
    select_cases("odd sizes")
    (failure,) = check_forward(make_doubling_function("unmasked load"), double_values).failures
    assert failure.message.startswith(
        "raised IndexError: the kernel double_kernel read outside its tensors "
        f"({__file__}:{find_line_number(load_block, 'tl.load')}, "
        "in load_block: `return tl.load(x_ptr + offsets, mask)`) "
        "(with double_kernel[BLOCK=512"
    )


@triton.jit
def recursive_kernel(x_ptr, DEPTH: tl.constexpr):
    if DEPTH == 0:
        tl.load(x_ptr - 1)
    recursive_kernel(x_ptr, DEPTH - 1)


@requires_interpreter
def test_error_message_does_not_grow_with_call_depth():
    with pytest.raises(triton.TritonError) as exc_info:
        assert_matches(lambda x: recursive_kernel[1,](x, 12), double_values, make_image(8))
    assert str(exc_info.value) == "IndexError('the kernel recursive_kernel read outside its tensors')"


@triton.JITFunction
def read_undefined_name(x_ptr):
    """It computes nothing, since the interpreter leaves some of Triton's arithmetic patched."""
    return valeu  # noqa: F821


@triton.JITFunction
def invalid_kernel(x_ptr):
    read_undefined_name(x_ptr)


def test_compilation_error_reports_file_and_line():
    source = triton_internals.make_source(invalid_kernel, [1])
    with pytest.raises(triton.CompilationError) as exc_info:
        triton_internals.compile_for_target(("cuda", 90, 32), source, {})
    message = str(describe_exception(exc_info.value, on_cpu=False))
    assert "valeu is not defined" in message
    assert f"({__file__}:{find_line_number(read_undefined_name, 'valeu')}, in read_undefined_name" in message
