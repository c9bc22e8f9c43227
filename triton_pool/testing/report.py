"""The result of `check`, and the text that describes its outcomes, devices and exceptions."""

import dataclasses
import io
import sys
import traceback
from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch

from triton_pool.testing.cases import is_pair
from triton_pool.testing.execution import format_error_message
from triton_pool.testing.instrumentation import is_interpreted, is_triton_in_use
from triton_pool.testing.tolerances import ComparisonResult

_MAX_DETAILED_FAILURES = 3
_AXIS_NAMES = {1: "(N, C, L)", 2: "(N, C, H, W)", 3: "(N, C, D, H, W)"}
# Frames of these packages and of the standard library are skipped when an exception is located.
_LIBRARY_PREFIXES = ("torch.", "triton.", "numpy.", "triton_pool.testing.", "triton_pool.compat.")


class Outcome(NamedTuple):
    """The result of one case in one dtype.

    Attributes:
        case: The name of the case.
        dtype: The dtype of the input.
        status: "ok", "FAILED" or "skipped".
        message: Why the case failed or was skipped.
        line: A line of Python that reproduces the failure.
        is_shrunk: Whether `message` and `line` refer to a minimized input.
    """

    case: str
    dtype: torch.dtype
    status: Literal["ok", "FAILED", "skipped"]
    message: str = ""
    line: str = ""
    is_shrunk: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `check`. It is truthy if it passed, and prints as a table followed by the first failures.

    Attributes:
        place: A description of the device, such as "on the CPU, with Triton's interpreter".
        outcomes: An `Outcome` for each case in each dtype.
        spatial_dims: The number of axes after (N, C) in the inputs, if it is known.
    """

    place: str
    outcomes: list[Outcome]
    spatial_dims: int | None = None

    @property
    def failures(self) -> list[Outcome]:
        """The outcomes whose status is "FAILED"."""
        return [outcome for outcome in self.outcomes if outcome.status == "FAILED"]

    @property
    def passed(self) -> bool:
        """Whether no case failed and at least one case ran."""
        return not self.failures and any(outcome.status == "ok" for outcome in self.outcomes)

    def __bool__(self) -> bool:
        return self.passed

    def assert_passed(self) -> None:
        """Assert that no case failed and at least one case ran.

        Raises:
            AssertionError: If the check did not pass. The message is the whole report.
        """
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(str(self))

    def __repr__(self) -> str:
        sections = [self._format_summary(), self._format_table()]
        skip_reasons = dict.fromkeys(
            outcome.message for outcome in self.outcomes if outcome.status == "skipped"
        )
        sections += [f"Skipped: {reason}" for reason in skip_reasons]
        shrunk_failures = [failure for failure in self.failures if failure.is_shrunk]
        for failure in select_detailed_failures(shrunk_failures or self.failures):
            heading = f"{failure.case}, {format_dtype(failure.dtype)}"
            sections.append(f"{heading}\n  {failure.message}\n  {failure.line}".rstrip())
        return "\n\n".join(sections)

    def _format_summary(self) -> str:
        run_count = sum(outcome.status != "skipped" for outcome in self.outcomes)
        if not run_count:
            summary = f"No case could run {self.place}."
        elif self.passed:
            summary = f"All {run_count} cases passed {self.place}."
        else:
            summary = f"{len(self.failures)} of {run_count} cases failed {self.place}."
        if self.spatial_dims:
            summary += f" Tested as a {self.spatial_dims}-D pool, on {_AXIS_NAMES[self.spatial_dims]}."
        return summary

    def _format_table(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Table

        statuses = {(outcome.case, outcome.dtype): outcome.status for outcome in self.outcomes}
        cases = dict.fromkeys(outcome.case for outcome in self.outcomes)
        dtypes = dict.fromkeys(outcome.dtype for outcome in self.outcomes)
        failed_cases = {failure.case for failure in self.failures}
        # There are too many pairs for a row each, so those that did not fail share one.
        collapsed_cases = [case for case in cases if is_pair(case) and case not in failed_cases]

        table = Table("case", *map(format_dtype, dtypes), box=box.SIMPLE, show_edge=False, pad_edge=False)
        for case in cases:
            if case not in collapsed_cases:
                table.add_row(case, *(statuses.get((case, dtype), "") for dtype in dtypes))
        if collapsed_cases:
            counts = (
                sum(statuses.get((case, dtype)) == "ok" for case in collapsed_cases) for dtype in dtypes
            )
            label = "other pairs" if any(map(is_pair, failed_cases)) else "pairs of these"
            table.add_row(label, *(f"{count} ok" for count in counts))
        buffer = io.StringIO()
        Console(file=buffer, width=120, color_system=None, force_jupyter=False).print(table)
        return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def select_detailed_failures(failures: Iterable[Outcome]) -> list[Outcome]:
    """Return the first failure of each of the first few cases. One bug often fails many cases."""
    first_by_case: dict[str, Outcome] = {}
    for failure in failures:
        first_by_case.setdefault(failure.case, failure)
    return list(first_by_case.values())[:_MAX_DETAILED_FAILURES]


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_device(device: torch.device) -> str:
    """Return the text of `Report.place`."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type.upper()}"
    return f"on {name}, with Triton's interpreter" if is_interpreted() else f"on {name}"


def describe_exception(error: BaseException, on_cpu: bool) -> ComparisonResult:
    """Return a failure with the root cause of `error`, and its location in the code under test."""
    cause = error
    frame = None
    if is_triton_in_use():
        from triton_pool.compat.triton_errors import find_compilation_error_frame, unwrap_error

        cause = unwrap_error(error)
        frame = find_compilation_error_frame(error)

    details = [format_error_message(cause) or "no message"]
    if frame := frame or _find_user_frame(cause) or _find_user_frame(error):
        source = f": `{frame.line}`" if frame.line else ""
        details.append(f"({frame.filename}:{frame.lineno}, in {frame.name}{source})")
    details += getattr(error, "__notes__", [])
    if on_cpu and "triton.runtime.jit" in _get_frame_modules(error) and not is_interpreted():
        details.append("(on a CPU, Triton kernels need TRITON_INTERPRET=1)")
    return ComparisonResult.from_failure(f"raised {type(cause).__name__}", " ".join(details))


def _get_frame_modules(error: BaseException) -> list[str]:
    return [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]


def _find_user_frame(error: BaseException) -> traceback.FrameSummary | None:
    """Return the innermost frame that does not belong to a library."""
    frames = zip(_get_frame_modules(error), traceback.extract_tb(error.__traceback__), strict=True)
    user_frames = [frame for module_name, frame in frames if not _is_library(module_name)]
    return user_frames[-1] if user_frames else None


def _is_library(module_name: str) -> bool:
    is_standard_library = module_name.partition(".")[0] in sys.stdlib_module_names
    return is_standard_library or f"{module_name}.".startswith(_LIBRARY_PREFIXES)
