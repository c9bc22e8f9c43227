"""`triton-pool bench`: time the layers, or report and compare stored results."""

import argparse
import contextlib
import datetime
import math
import time
from collections.abc import Iterable
from pathlib import Path

import torch

from triton_pool.bench.common import workers
from triton_pool.bench.common.messages import UsageError, log_message
from triton_pool.bench.speed import comparison, csv_export, environments, options, runner, tables
from triton_pool.bench.speed.cases import BenchmarkCase
from triton_pool.bench.speed.results import ResultWriter, Run, load_run
from triton_pool.bench.speed.workload import use_native_backend
from triton_pool.testing.instrumentation import is_device_usable

# The options that have no effect on stored results.
_NEW_RUN_OPTIONS = (
    *("full", "kernel", "oracle", "device", "seconds"),
    *("budget", "jobs", "tune_cudnn", "skip_check", "commit"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_arguments(parser)
    group = parser.add_argument_group("run")
    group.add_argument(
        "--budget", type=options.parse_positive_float, metavar="SECONDS", help="start no case after this time"
    )
    group.add_argument("--jobs", type=int, help="processes that precompile and count launches; 0 for none")
    group.add_argument("--tune-cudnn", action="store_true", help="let cuDNN search its algorithms (slow)")
    group.add_argument("--skip-check", action="store_true", help="skip the initial `check --quick`")
    group.add_argument("--commit", help="the commit to record, for a copy of the code without .git")
    group = parser.add_argument_group("results")
    files = group.add_mutually_exclusive_group()
    files.add_argument("--output", type=Path, metavar="JSON", help="default: results/bench-DATE-TIME.json")
    files.add_argument("--resume", type=Path, metavar="JSON", help="add the rows that this file lacks")
    files.add_argument("--load", type=Path, nargs="+", metavar="JSON", help="show stored results")
    files.add_argument("--compare", type=Path, nargs=2, metavar=("BEFORE", "AFTER"), help="two stored runs")
    group.add_argument(
        "--threshold",
        type=options.parse_positive_float,
        metavar="PERCENT",
        help=f"the slowdown at which --compare fails (default: {comparison.DEFAULT_THRESHOLD_PERCENT})",
    )
    group.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    group.add_argument("--csv", type=Path, metavar="FILE", help="write the rows to this file")
    group.add_argument("--plots", type=Path, metavar="DIRECTORY", help="write the plots to this directory")
    group.add_argument("--plot-format", choices=("png", "svg"), help="default: png")


def run(args: argparse.Namespace) -> int:
    _check_option_combination(args)
    _check_output_paths(args)
    if args.compare:
        before, after = (options.select_results(load_run([path]), args) for path in args.compare)
        threshold_percent = args.threshold or comparison.DEFAULT_THRESHOLD_PERCENT
        return comparison.compare_runs(before, after, threshold_percent, args.markdown, args.csv)
    if args.load:
        _report_run(options.select_results(load_run(args.load), args), args)
        return 0
    return _run_benchmark(args)


def _check_option_combination(args: argparse.Namespace) -> None:
    def reject_options(names: Iterable[str], reason: str) -> None:
        for name in names:
            value = getattr(args, name)
            if value is not None and value is not False:  # `--jobs 0` counts as given.
                raise UsageError(f"--{name.replace('_', '-')} {reason}")

    if args.load or args.compare:
        reject_options(_NEW_RUN_OPTIONS, "applies only to a new run, not to --load or --compare")
    if args.compare:
        reject_options(["plots"], "cannot be combined with --compare")
    else:
        reject_options(["threshold"], "needs --compare")
    if not args.plots:
        reject_options(["plot_format"], "needs --plots")
    if (args.jobs or 0) < 0:
        raise UsageError(f"--jobs must be 0 or more, got {args.jobs}")


def _check_output_paths(args: argparse.Namespace) -> None:
    """Fail before minutes of timing instead of after them."""
    if args.csv:
        csv_export.check_output_file(args.csv)
    if args.plots:
        from triton_pool.bench.speed import plots  # It imports matplotlib, which timing doesn't need.

        plots.check_output_directory(args.plots, args.plot_format or "png", args.headline)


def _run_benchmark(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + (args.budget or math.inf)
    device = options.select_timing_device(args.device)
    if args.tune_cudnn and device.type != "cuda":
        raise UsageError("--tune-cudnn needs a GPU")
    user_specs = options.list_user_specs(args)
    environment = environments.collect_run_environment(device, args.tune_cudnn, user_specs, args.commit)
    with use_native_backend(device):
        cases = options.select_cases(args, device)
    default_path = Path("results", f"bench-{datetime.datetime.now():%Y%m%d-%H%M%S}.json")
    path = args.resume or args.output or default_path
    with contextlib.closing(ResultWriter(path, environment, resume=bool(args.resume))) as writer:
        saved = writer.run.results
        pending_cases = [case for case in cases if case.key not in saved]
        if pending_cases and not args.skip_check and not _check_kernels():
            log_message("The kernels disagree with the reference, so nothing was timed.")
            return 1
        try:
            is_completed = _record_results(pending_cases, writer, args, device, deadline)
        finally:
            if saved:
                log_message(f"Results are in {path}")
            if pending_count := sum(case.key not in saved for case in cases):
                log_message(
                    f"{pending_count} cases are left. The same options with --resume {path} add them."
                )
    selected_run = Run(writer.run.environments, (saved[case.key] for case in cases if case.key in saved))
    _report_run(selected_run, args)
    return 0 if is_completed and not selected_run.list_failures() else 1


def _check_kernels() -> bool:
    # It imports matplotlib, which timing doesn't need.
    from triton_pool.bench.commands.check import run_quick_check

    return run_quick_check()


def _record_results(
    cases: list[BenchmarkCase],
    writer: ResultWriter,
    args: argparse.Namespace,
    device: torch.device,
    deadline: float,
) -> bool:
    """Run `cases` and save each result. Return whether the device is still usable."""
    if device.type == "cpu":
        log_message(tables.CPU_NOTICE)
    torch.backends.cudnn.benchmark = args.tune_cudnn
    jobs = workers.get_default_jobs(device) if args.jobs is None else args.jobs
    seconds = options.get_timing_seconds(args, device)
    with use_native_backend(device):
        for result in runner.run_cases(cases, device, seconds, jobs, deadline):
            writer.write_result(result)
            if result.error and not is_device_usable(device):
                log_message(f"The GPU is unusable after {result}, so the run ends.")
                return False
    return True


def _report_run(benchmark_run: Run, args: argparse.Namespace) -> None:
    if args.headline:
        print(tables.format_headline(benchmark_run))
    else:
        tables.print_run(benchmark_run, args.markdown)
    if args.csv:
        csv_export.write_run(args.csv, benchmark_run)
    if args.plots:
        from triton_pool.bench.speed import plots

        for path in plots.write_plots(benchmark_run, args.plots, args.plot_format or "png", args.headline):
            log_message(f"Wrote {path}")
