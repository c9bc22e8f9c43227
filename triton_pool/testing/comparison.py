"""Compares a function's outputs and gradients with those of an oracle, the reference or a repeated call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton_pool
from triton_pool import reference
from triton_pool.testing.cancellation import estimate_reduction_scale, measure_min_scales
from triton_pool.testing.execution import (
    Function,
    NamedTensors,
    PairedRun,
    Transform,
    copy_inputs,
    make_grad_outputs,
    run_backward,
    run_function_and_oracle,
)
from triton_pool.testing.instrumentation import enable_sanitizers, is_triton_in_use, record_launches
from triton_pool.testing.outputs import FlatOutputs
from triton_pool.testing.tolerances import ComparisonResult, are_equal, have_all_passed


def compare_with_oracle(
    function: Function,
    oracle: Function,
    inputs: Sequence[Any],
    *,
    grad_output_view: Transform | None = None,
    min_scale: float = 0.0,
    compare_gradients: bool = True,
) -> list[ComparisonResult]:
    """Return a result for each output and gradient. The oracle itself always passes, in any dtype."""
    run = run_function_and_oracle(function, oracle, inputs, grad_output_view=grad_output_view)
    if isinstance(run, ComparisonResult):
        return [run]
    low_precision_references: NamedTensors = {}
    measured_scales: dict[str, float] = {}

    def compare_result(name: str) -> ComparisonResult:
        low_precision_reference = low_precision_references.get(name)
        if mismatch := _find_dtype_mismatch(name, run, low_precision_reference):
            return mismatch
        scale = max(min_scale, measured_scales.get(name, 0.0))
        return run.compare_result(name, scale, low_precision_reference)

    # Each widening of the tolerance needs more runs of the oracle, so it is computed only after a failure.
    results = [compare_result(name) for name in run.actual if compare_gradients or run.is_output(name)]
    if not have_all_passed(results):
        low_precision_references = _run_oracle_in_input_dtype(oracle, inputs, run.grad_outputs)
        results = [result if result.passed else compare_result(result.name) for result in results]
    if not have_all_passed(results):
        measured_scales = measure_min_scales(oracle, inputs, run)
        results = [result if result.passed else compare_result(result.name) for result in results]
    return results


@torch.enable_grad()
def _run_oracle_in_input_dtype(
    oracle: Function, inputs: Sequence[Any], grad_outputs: NamedTensors
) -> NamedTensors:
    inputs = copy_inputs(inputs, torch.clone)
    try:
        with enable_sanitizers():
            return run_backward(FlatOutputs(oracle(*inputs)).tensors, grad_outputs, inputs)
    except Exception:  # An oracle is only required to work in float64.
        return {}


def _find_dtype_mismatch(
    name: str, run: PairedRun, low_precision_reference: Tensor | None
) -> ComparisonResult | None:
    """The tolerance follows from the result's dtype, so that must be an input's or the oracle's."""
    if not run.float_inputs or name in run.scalar_names or not run.expected[name].is_floating_point():
        return None
    allowed_dtypes = [tensor.dtype for tensor in run.float_inputs]
    if low_precision_reference is not None:
        allowed_dtypes.append(low_precision_reference.dtype)
    dtype = run.actual[name].dtype
    if dtype in allowed_dtypes:
        return None
    return ComparisonResult.from_failure(name, f"expected {allowed_dtypes[0]}, got {dtype}")


@torch.enable_grad()
def compare_repeated_calls(function: Function, x: Tensor) -> list[ComparisonResult]:
    """Return a failure for each result that differs between two calls.

    Gradients on a GPU are excluded, since atomic adds, including PyTorch's, sum in any order.
    """

    def run_function() -> NamedTensors:
        with enable_sanitizers():
            outputs = FlatOutputs(function(x)).tensors
            results = run_backward(outputs, make_grad_outputs(outputs), [x] if x.is_cpu else [])
        return {name: result.clone() for name, result in results.items()}

    first, second = run_function(), run_function()
    detail = "two calls on the same input gave different results"
    return [
        ComparisonResult.from_failure(f"repeated {name}", detail)
        for name in first
        if not are_equal(first[name], second[name])
    ]


class ReferenceComparison(NamedTuple):
    error: float  # The largest `ComparisonResult.error` of any output or gradient.
    tolerance_ratio: float
    worst_result: str  # Describes the output or gradient with the highest `tolerance_ratio`.
    kernel_names: list[str]  # One for each launch.

    @property
    def passed(self) -> bool:
        return self.tolerance_ratio <= 1 and bool(self.kernel_names)


def compare_with_reference(call: Function, *inputs: Tensor, seed: int = 0) -> ReferenceComparison:
    """Run `call(package, *inputs)` and its backward pass on this package's kernels and on its reference.

    Gradients are compared for the inputs that require them. NaN and infinities must match exactly. Unlike in
    `compare_with_oracle`, the reference's own error in the input dtype does not widen the tolerance.
    """
    with record_launches() as launches:
        run = run_function_and_oracle(partial(call, triton_pool), partial(call, reference), inputs, seed=seed)
    if isinstance(run, ComparisonResult):
        results = [run]
    else:
        results = [run.compare_result(name, estimate_reduction_scale(name, run)) for name in run.actual]
    worst = max(results, key=lambda result: result.tolerance_ratio)
    return ReferenceComparison(
        error=max(result.error for result in results),
        tolerance_ratio=worst.tolerance_ratio,
        worst_result=str(worst),
        kernel_names=[launch.name for launch in launches],
    )


def compare_with_each_config(
    compare: Callable[[], list[ComparisonResult]], *, simulate_tuning: bool = False
) -> list[ComparisonResult]:
    """Call `compare` for each `triton.autotune` config. Return the first failing results, or else the last.

    `simulate_tuning` adds a call in which the autotuner launches each kernel repeatedly, as on a first call.
    """
    results, config_count = compare_with_config(compare, 0)
    config_index = 1
    while config_index < config_count and have_all_passed(results):
        results, latest_count = compare_with_config(compare, config_index)
        config_count = max(config_count, latest_count)
        config_index += 1
    if simulate_tuning and config_count and have_all_passed(results):
        results, _ = compare_with_config(compare, 0, simulate_tuning=True)
    return results


def compare_with_config(
    compare: Callable[[], list[ComparisonResult]], config_index: int, *, simulate_tuning: bool = False
) -> tuple[list[ComparisonResult], int]:
    """Call `compare` once, and add the autotune configs in use to its failures and exceptions.

    Returns:
        The results, and the largest number of configs of any autotuned kernel that ran.
    """
    if not is_triton_in_use():
        return compare(), 0
    from triton_pool.compat.triton_launchers import force_autotune_config

    def describe_configs() -> str:
        hint = ", during autotuning; it may need reset_to_zero or restore_value" if simulate_tuning else ""
        return f"(with {' and '.join(used_configs)}{hint})"

    with force_autotune_config(config_index, simulate_tuning) as used_configs:
        try:
            results = compare()
        except Exception as error:
            if used_configs:
                error.add_note(describe_configs())
            raise
    if used_configs:
        results = [
            result if result.passed else result._replace(detail=f"{result.detail} {describe_configs()}")
            for result in results
        ]
    return results, max(used_configs.values(), default=0)
