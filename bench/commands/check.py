"""`triton-pool check`: compares every kernel with the float64 reference, or a user's with its oracle."""

import argparse
import contextlib
import functools
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from triton_pool.bench.common import user_code, workers
from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.common.sample_image import load_sample_image
from triton_pool.bench.common.system import check_memory
from triton_pool.core.geometry import to_layout
from triton_pool.runtime import backend
from triton_pool.testing.api import DTYPES, validate_shapes
from triton_pool.testing.comparison import compare_with_reference
from triton_pool.testing.instrumentation import get_default_device
from triton_pool.testing.operations import OPERATIONS, PAPER_LAYERS
from triton_pool.testing.report import Outcome, Report, describe_device, describe_exception, format_dtype
from triton_pool.testing.runner import FunctionUnderTest
from triton_pool.testing.shapes import SHAPE_GROUPS, Shape

MIN_BYTES_PER_ELEMENT = 64  # A check holds several float64 copies of its input and gradient.
LAYOUTS = ("NCHW", "channels_last")
WORKER_CRASH_MESSAGE = "its worker process crashed, or could not use the GPU"


class CheckTask(NamedTuple):
    """The unit of work of a worker process."""

    name: str  # A key of `OPERATIONS`, or the value of `--kernel`.
    dtype: torch.dtype
    layout: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.name, format_dtype(self.dtype), self.layout]))


class OperationResult(NamedTuple):
    """The result of comparing one of this package's operations with the reference."""

    error: float
    failure_message: str = ""

    @property
    def passed(self) -> bool:
        return not self.failure_message


def add_arguments(parser: argparse.ArgumentParser) -> None:
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument(
        "--quick", action="store_true", help="only the papers' four layers, or your kernel, in float32"
    )
    scope.add_argument(
        "--full", action="store_true", help="both layouts in every dtype; by default they alternate"
    )
    parser.add_argument(
        "--kernel",
        metavar="MODULE:FUNCTION",
        help="check this function of one tensor, instead of the package's kernels",
    )
    parser.add_argument(
        "--oracle",
        metavar="MODULE:FUNCTION",
        help="a plain function that computes your kernel's expected result",
    )
    parser.add_argument("--no-gradients", action="store_true", help="your kernel has no backward pass")
    parser.add_argument(
        "--spatial-dims",
        type=int,
        choices=SHAPE_GROUPS,
        help="the number of axes after N and C (default: inferred from the oracle)",
    )
    parser.add_argument(
        "--shape",
        nargs="+",
        action="extend",
        type=_parse_shape,
        help="additional shapes for your kernel, such as 8x64x56x56",
    )
    parser.add_argument(
        "--jobs", type=int, help="worker processes (default: one for each core with a GPU, and none without)"
    )


def run(args: argparse.Namespace) -> int:
    _validate_arguments(args)
    if backend.HAS_TRITON and not backend.INTERPRETED and not torch.cuda.is_available():
        return _rerun_in_interpreter(args)
    dtypes = DTYPES[:1] if args.quick else DTYPES
    passed = _check_operations(args, dtypes) if args.kernel is None else _check_user_kernel(args, dtypes)
    return 0 if passed else 1


def run_quick_check() -> bool:
    """Run `triton-pool check --quick`, as a benchmark does first, and return whether it passed."""
    if not backend.HAS_TRITON:
        print("Triton is not installed, so there are no kernels to check.")
        return True
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return run(parser.parse_args(["--quick"])) == 0


def _parse_shape(text: str) -> Shape:
    try:
        (shape,) = validate_shapes([[int(size) for size in text.split("x")]])
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not two or more positive sizes, as in 8x64x56x56"
        ) from None
    return shape


def _format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _get_option(args: argparse.Namespace, name: str) -> Any:
    return getattr(args, name.replace("-", "_"))


def _validate_arguments(args: argparse.Namespace) -> None:
    if (args.kernel is None) != (args.oracle is None):
        raise UsageError("--kernel and --oracle must be given together")
    for name in ("no-gradients", "spatial-dims", "shape"):
        if _get_option(args, name) and args.kernel is None:
            raise UsageError(f"--{name} needs --kernel")
    if args.jobs is not None and args.jobs < 0:
        raise UsageError(f"--jobs must be 0 or more, got {args.jobs}")
    for shape in args.shape or ():
        check_memory(f"--shape {_format_shape(shape)}", MIN_BYTES_PER_ELEMENT * math.prod(shape))
    if not backend.HAS_TRITON and args.kernel is None:
        raise UsageError("Triton is not installed, so there are no kernels to check")


def _rerun_in_interpreter(args: argparse.Namespace) -> int:
    """Triton selects its interpreter at import, so this needs a new process."""
    command = [sys.executable, "-m", "triton_pool", "check"]
    command += [f"--{name}" for name in ("quick", "full", "no-gradients") if _get_option(args, name)]
    command += [
        f"--{name}={value}"
        for name in ("kernel", "oracle", "spatial-dims", "jobs")
        if (value := _get_option(args, name)) is not None
    ]
    command += [f"--shape={_format_shape(shape)}" for shape in args.shape or ()]
    return subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=False).returncode


def _run_tasks[Result: (OperationResult, Report)](
    run_task: Callable[[CheckTask], Result], tasks: Sequence[CheckTask], jobs: int | None
) -> dict[CheckTask, Result | None]:
    """Return each task's result, or None if its worker crashed. Progress is printed as lines, for logs."""
    device = get_default_device()
    start_time = time.monotonic()
    if jobs is None:
        jobs = workers.get_default_jobs(device, workers.CHECK_WORKER_BYTES)
    jobs = min(jobs, len(tasks))
    heading = f"Checking {describe_device(device)}"
    if jobs:
        heading += f", in {jobs} worker {'processes' if jobs > 1 else 'process'}"
    print(f"{heading} ...", file=sys.stderr, flush=True)

    results = {}
    with contextlib.closing(workers.WorkerPool(device, jobs)) as pool:
        for task, result in pool.run_tasks(run_task, tasks):
            results[task] = result
            progress = f"[{len(results)}/{len(tasks)}, {time.monotonic() - start_time:.0f} s]"
            print(progress, f"{task}: {_get_status(result)}", file=sys.stderr, flush=True)
    return results


def _get_status(result: OperationResult | Report | None) -> str:
    if result is not None and result.passed:
        return "ok"
    return "skipped" if isinstance(result, Report) and not result.failures else "FAILED"


def _check_user_kernel(args: argparse.Namespace, dtypes: Sequence[torch.dtype]) -> bool:
    for spec in (args.kernel, args.oracle):  # A load error is reported before any worker starts.
        user_code.load_function(spec)
    run_task = functools.partial(
        _run_user_kernel_task,
        oracle_spec=args.oracle,
        gradients=not args.no_gradients,
        spatial_dims=args.spatial_dims,
        user_shapes=tuple(args.shape or ()),
    )
    tasks = [CheckTask(args.kernel, dtype) for dtype in dtypes]
    reports = _run_tasks(run_task, tasks, args.jobs)

    outcomes = []
    for task in tasks:
        if (report := reports[task]) is None:
            outcomes.append(Outcome("every case", task.dtype, "FAILED", WORKER_CRASH_MESSAGE))
        else:
            outcomes += report.outcomes
    spatial_dims = next((report.spatial_dims for report in reports.values() if report is not None), None)
    merged_report = Report(describe_device(get_default_device()), outcomes, spatial_dims)
    print(merged_report)
    return merged_report.passed


def _run_user_kernel_task(
    task: CheckTask,
    oracle_spec: str,
    gradients: bool,
    spatial_dims: int | None,
    user_shapes: tuple[Shape, ...],
) -> Report:
    function = user_code.load_function(task.name)
    oracle = user_code.load_function(oracle_spec)
    target = FunctionUnderTest(function, oracle, get_default_device(), gradients, spatial_dims, user_shapes)
    return target.run_check([task.dtype], primary_dtype=DTYPES[0])


def _check_operations(args: argparse.Namespace, dtypes: Sequence[torch.dtype]) -> bool:
    names = list(PAPER_LAYERS if args.quick else OPERATIONS)
    tasks = [
        CheckTask(name, dtype, layout)
        for row, name in enumerate(names)
        for column, dtype in enumerate(dtypes)
        for layout in (LAYOUTS if args.full or name in PAPER_LAYERS else [LAYOUTS[(row + column) % 2]])
    ]
    # Long filters come late in the table and take longest to compile, so the tasks start in reverse order.
    worker_results = _run_tasks(
        functools.partial(_run_operation_task, quick=args.quick), tasks[::-1], args.jobs
    )
    crash_result = OperationResult(torch.inf, WORKER_CRASH_MESSAGE)
    results = {task: worker_results[task] or crash_result for task in tasks}

    table = Table("operation", *map(format_dtype, dtypes))
    for name in names:
        table.add_row(name, *(_format_cell(results, name, dtype) for dtype in dtypes))
    print(f"Kernels {describe_device(get_default_device())}, against the float64 reference on a photograph.")
    print("Largest error of values and gradients, relative to the largest element:")
    Console().print(table)
    failures = [
        f"MISMATCH: {task}: {result.failure_message}" for task, result in results.items() if not result.passed
    ]
    print("\n".join(failures) or "All within tolerance.")
    return not failures


def _format_cell(results: dict[CheckTask, OperationResult], name: str, dtype: torch.dtype) -> str:
    """Return the largest error of an operation in one dtype, over its layouts."""
    cell_results = [result for task, result in results.items() if task.name == name and task.dtype == dtype]
    text = f"{max(result.error for result in cell_results):.1e}"
    return text if all(result.passed for result in cell_results) else f"{text} MISMATCH"


def _run_operation_task(task: CheckTask, quick: bool) -> OperationResult:
    operation = OPERATIONS[task.name]
    device = get_default_device()
    try:
        x = _make_input(quick, task.layout, operation.rank).to(device, task.dtype)
        comparison = compare_with_reference(operation.call, *operation.make_leaf_inputs(x))
    except Exception as error:
        return OperationResult(torch.inf, str(describe_exception(error, on_cpu=device.type == "cpu")))
    if not comparison.kernel_names:
        return OperationResult(comparison.error, "no kernel ran")
    return OperationResult(comparison.error, "" if comparison.passed else comparison.worst_result)


@functools.cache
def _make_input(quick: bool, layout: str, rank: int) -> torch.Tensor:
    """Return a crop of the photograph as a small batch: aligned in NCHW, and odd-sized in channels_last."""
    # A thread loops over several sequences only if they are long, which would take the interpreter minutes.
    step = 2 if quick or (rank == 1 and not backend.INTERPRETED) else 8
    crop = load_sample_image()[:, 100:356, 130:386] * 4 - 2
    x = torch.nn.functional.pixel_unshuffle(crop[None, :, ::step, ::step], 2).contiguous()
    x = x.view({1: (4, 12, -1), 2: x.shape, 3: (1, 8, 6, 8, -1)}[rank])
    if layout == "NCHW":
        return x
    outer_slices = [slice(1, None)] * (rank - 1)
    return to_layout(x[:, :, *outer_slices, 3:], channels_last=True)
