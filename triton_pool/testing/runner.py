"""Runs the cases of `check` on a function, and shrinks the inputs of its first failures."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triton_pool.testing.cases import (
    BASIC_CASES,
    CASES,
    CONTIGUOUS,
    PAIR_SEPARATOR,
    get_case,
    is_pair,
    sample,
)
from triton_pool.testing.comparison import (
    compare_repeated_calls,
    compare_with_config,
    compare_with_each_config,
    compare_with_oracle,
)
from triton_pool.testing.execution import Function, OracleError, format_error_message, probe_oracle
from triton_pool.testing.instrumentation import is_device_usable
from triton_pool.testing.report import (
    Outcome,
    Report,
    describe_device,
    describe_exception,
    select_detailed_failures,
)
from triton_pool.testing.reproducer import format_replay_line, format_sample_expression, shrink_input
from triton_pool.testing.shapes import (
    USER_SHAPES,
    Shape,
    get_default_shape,
    select_shape_groups,
    select_spatial_dims,
)
from triton_pool.testing.tolerances import ComparisonResult, compute_rms, have_all_passed


def compare_case(
    function: Function,
    oracle: Function,
    case_name: str,
    x: Tensor,
    gradients: bool,
    config_index: int | None = None,
) -> list[ComparisonResult]:
    """Run one case on the values of `x`. An autotuned kernel runs every config if `config_index` is None."""
    case = get_case(case_name)
    x = case.make_view(case.apply_layout(x.detach().clone(memory_format=torch.contiguous_format)))
    x = x.detach().requires_grad_(gradients)
    # A result may nearly cancel, as a high-pass band of a tiny input does.
    min_scale = 0.1 * min(1, compute_rms(x))

    def compare_once() -> list[ComparisonResult]:
        results = compare_with_oracle(
            case.wrap_function(function),
            oracle,
            [x],
            grad_output_view=case.grad_output_view,
            min_scale=min_scale,
            compare_gradients=case.compare_gradients,
        )
        if case.check_repeatability and have_all_passed(results):
            results += compare_repeated_calls(function, x)
        return results

    if config_index is None:
        return compare_with_each_config(compare_once, simulate_tuning=case.check_repeatability)
    results, _ = compare_with_config(compare_once, config_index)
    return results


class Counterexample(NamedTuple):
    x: Tensor
    failure: ComparisonResult


class CaseRun(NamedTuple):
    outcome: Outcome
    counterexample: Counterexample | None = None


class _UnsupportedDtypeError(OracleError):
    """Both functions lack an operator for the dtype, as `avg_pool3d` does for 16-bit dtypes on the CPU."""


class FunctionUnderTest:
    """A function, its oracle, and the input shapes that the oracle accepts."""

    def __init__(
        self,
        function: Function,
        oracle: Function,
        device: torch.device,
        gradients: bool = True,
        spatial_dims: int | None = None,
        user_shapes: tuple[Shape, ...] = (),
    ) -> None:
        self.function = function
        self.oracle = oracle
        self.device = device
        self.gradients = gradients
        self.spatial_dims = spatial_dims or select_spatial_dims(oracle, user_shapes)
        self.shape_groups = select_shape_groups(oracle, self.spatial_dims, user_shapes)
        self.default_shape = get_default_shape(self.shape_groups)

    def run_check(self, dtypes: Sequence[torch.dtype], primary_dtype: torch.dtype) -> Report:
        """`primary_dtype` is the first dtype of the whole check, which workers may have split by dtype."""
        try:
            probe_oracle(self.oracle, sample(CONTIGUOUS, self.default_shape), self.gradients)
        except OracleError as error:
            message = f"on a float64 CPU tensor of shape {self.default_shape}, {error}"
            outcomes = [Outcome(CONTIGUOUS, dtypes[0], "FAILED", message)]
        else:
            runs = [run for dtype in dtypes for run in self.run_cases(dtype, dtype == primary_dtype)]
            detailed = select_detailed_failures(run.outcome for run in runs if run.outcome.status == "FAILED")
            outcomes = [self._shrink_failure(run) if run.outcome in detailed else run.outcome for run in runs]
        return Report(describe_device(self.device), outcomes, self.spatial_dims)

    def run_cases(self, dtype: torch.dtype, is_primary_dtype: bool) -> Iterator[CaseRun]:
        """Run every case in the primary dtype, and only the basic cases in any other.

        In the primary dtype, the basic cases run every autotune config and the expensive shapes. All other
        runs rotate through the configs.
        """
        outcomes: dict[str, Outcome] = {}
        for case_index, (case_name, case) in enumerate(CASES.items()):
            is_basic = case_name in BASIC_CASES
            is_selected = (is_primary_dtype or is_basic) and (self.gradients or not case.grad_output_view)
            if not is_selected or case.shape_group not in self.shape_groups:
                continue
            if reason := self._get_skip_reason(case_name, outcomes):
                run = CaseRun(Outcome(case_name, dtype, "skipped", reason))
            else:
                group = self.shape_groups[case.shape_group]
                if is_primary_dtype and is_basic:
                    run = self._run_case(case_name, dtype, group.shapes + group.expensive_shapes)
                else:
                    run = self._run_case(case_name, dtype, group.shapes, config_index=case_index)
            outcomes[case_name] = run.outcome
            yield run

    def _get_skip_reason(self, case_name: str, earlier_outcomes: dict[str, Outcome]) -> str | None:
        if not is_device_usable(self.device):
            return "after a CUDA error, this process can't use the GPU again"
        if not is_pair(case_name):
            return None
        component_names = (CONTIGUOUS, *case_name.split(PAIR_SEPARATOR))
        components = [earlier_outcomes[name] for name in component_names if name in earlier_outcomes]
        if any(outcome.status == "FAILED" for outcome in components):
            return "pairs with a case that failed alone"
        return next((outcome.message for outcome in components if outcome.status == "skipped"), None)

    def _run_case(
        self, case_name: str, dtype: torch.dtype, shapes: Sequence[Shape], config_index: int | None = None
    ) -> CaseRun:
        """The case fails at the first failing shape, and is skipped if the oracle rejects every shape."""
        rejections = []
        for shape in shapes:
            x = sample(case_name, shape).to(self.device, dtype)
            try:
                failure = self._find_failure(case_name, x, config_index)
            except _UnsupportedDtypeError as error:
                return CaseRun(Outcome(case_name, dtype, "skipped", str(error)))
            except OracleError as error:
                # Skipping these would pass a check that compared nothing, or not what the user requested.
                is_required = case_name == USER_SHAPES or (
                    case_name == CONTIGUOUS and shape == self.default_shape
                )
                if not is_required:
                    rejections.append(f"{case_name}, since {error}")
                    continue
                failure = ComparisonResult.from_failure("oracle", f"on the shape {shape}, {error}")
            if failure:
                line = self._format_replay_line(case_name, format_sample_expression(case_name, x))
                outcome = Outcome(case_name, dtype, "FAILED", str(failure), line)
                return CaseRun(outcome, Counterexample(x, failure))
        if len(rejections) == len(shapes):
            return CaseRun(Outcome(case_name, dtype, "skipped", rejections[0]))
        return CaseRun(Outcome(case_name, dtype, "ok"))

    def _find_failure(
        self, case_name: str, x: Tensor, config_index: int | None = None
    ) -> ComparisonResult | None:
        try:
            probe_oracle(self.oracle, x)
            results = compare_case(self.function, self.oracle, case_name, x, self.gradients, config_index)
        except OracleError:
            raise
        except Exception as error:
            if isinstance(error, NotImplementedError) and self._is_raised_by_oracle(error, x):
                message = f"the oracle also raises {format_error_message(error)}"
                raise _UnsupportedDtypeError(message) from error
            return describe_exception(error, x.is_cpu)
        return next((result for result in results if not result.passed), None)

    def _is_raised_by_oracle(self, error: Exception, x: Tensor) -> bool:
        try:
            self.oracle(x.clone())
        except Exception as oracle_error:
            return repr(oracle_error) == repr(error)
        return False

    def _shrink_failure(self, run: CaseRun) -> Outcome:
        outcome, counterexample = run
        if counterexample is None or not is_device_usable(self.device):
            return outcome
        last_failure = counterexample.failure

        def still_fails(x: Tensor) -> bool:
            """The same result must fail, so that a smaller input does not lead to a different bug."""
            nonlocal last_failure
            try:
                failure = self._find_failure(outcome.case, x)
            except OracleError:
                return False
            if failure is None or failure.name != last_failure.name:
                return False
            last_failure = failure
            return True

        try:
            input_expression = shrink_input(outcome.case, counterexample.x, still_fails)
        except RuntimeError:
            if is_device_usable(self.device):
                raise
            return outcome
        line = self._format_replay_line(outcome.case, input_expression)
        return outcome._replace(message=str(last_failure), line=line, is_shrunk=True)

    def _format_replay_line(self, case_name: str, input_expression: str) -> str:
        return format_replay_line(self.function, self.oracle, case_name, input_expression, self.gradients)
