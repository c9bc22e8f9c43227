"""`triton-pool visit`: run everything that needs a GPU within a time limit, most important step first."""

import argparse
import codecs
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from triton_pool.bench.common import workers
from triton_pool.bench.common.file_io import REPORT_MARKER, check_replaceable, write_atomically
from triton_pool.bench.common.system import REPOSITORY_ROOT
from triton_pool.bench.speed import environments, options, plans, plots, tables
from triton_pool.bench.speed.results import ResultWriter, Run, load_run

# The steps in order, each with the fraction of the remaining time that it gets unless it is the last.
STEP_TIME_FRACTIONS = {
    "headline": 0.6,
    "tests": 0.45,
    "huge_tests": 0.15,
    "check": 0.25,
    "memcheck": 0.25,
    "racecheck": 0.2,
    "sizes": 0.3,
    "rest": 0.5,
}
BENCH_STEPS = ("headline", "rest")
TEST_STEPS = ("tests", "huge_tests")
SANITIZER_STEPS = ("memcheck", "racecheck")
CHECK_STEPS = ("check", *SANITIZER_STEPS)

RESERVED_SECONDS = 15  # For Python's startup and the final report.
BUDGET_MARGIN_SECONDS = 20  # For `bench` or `tune` to start, and to finish its last case.
SHUTDOWN_TIMEOUT = 4  # Seconds for a process to exit after a signal.
# An estimate: about 650 kernels, each of which takes a second or more to compile.
FULL_CHECK_CORE_SECONDS = 750

TESTS_DIRECTORY = REPOSITORY_ROOT / "tests"
# Their tensors take 4 GB each, and a process holds up to three. So they run separately, on fewer workers.
HUGE_TESTS = TESTS_DIRECTORY / "kernels" / "test_kernel_huge_tensors.py"
TEST_WORKER_BYTES = {"tests": 2.5e9, "huge_tests": 17e9}

# These find a failure in the output of a step that has not exited. A race counts even if it is a warning.
_PYTEST_FAILURE = r"^[.sxX]*[FE][.sxXFE]*( +\[ *\d+%\])?$"
_CHECK_FAILURE = r"\bFAILED\b"
_SANITIZER_FAILURE = r"^========= (?!COMPUTE-SANITIZER|\w+ SUMMARY|Warning: (?!Race))\S"
FAILURE_PATTERNS = {
    **dict.fromkeys(TEST_STEPS, _PYTEST_FAILURE),
    "check": _CHECK_FAILURE,
    **dict.fromkeys(SANITIZER_STEPS, f"{_CHECK_FAILURE}|{_SANITIZER_FAILURE}"),
}


class ProcessResult(NamedTuple):
    status: int | None  # None after a timeout.
    output: str = ""  # After a timeout, without the response to the interrupt.


class StepReport(NamedTuple):
    step: str
    outcome: str  # Starts with "passed", "failed", "unfinished" or "skipped".
    seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = list(STEP_TIME_FRACTIONS)
    parser.add_argument(
        "--minutes", type=options.parse_positive_float, default=9, help="the total time limit (default: 9)"
    )
    parser.add_argument("--step", nargs="+", choices=steps, default=steps, help="default: all")
    parser.add_argument("--tune", action="store_true", help="run `triton-pool tune` as a last step")
    parser.add_argument("--output", type=Path, metavar="DIRECTORY", help="default: one under bench/results")
    parser.add_argument("--commit", help="the commit to record, for a copy of the code without .git")


def run(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + 60 * args.minutes - RESERVED_SECONDS
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running step is stopped too.
    device = options.select_timing_device()
    environment = environments.collect_run_environment(device, commit=args.commit)
    output_directory = (args.output or _get_default_directory(environment)).resolve()
    # Files that cannot be replaced or resumed are reported before any step runs.
    check_replaceable(output_directory / "headline.md", REPORT_MARKER)
    plots.check_output_directory(output_directory, "png", headline_only=True)
    ResultWriter(output_directory / "bench.json", environment, resume=True).close()

    steps = [step for step in STEP_TIME_FRACTIONS if step in args.step]
    if args.tune:
        steps.append("tune")
    runner = _StepRunner(device, output_directory, args.commit)
    reports = []
    for step in steps:
        start = time.monotonic()
        time_fraction = 1 if step == steps[-1] else STEP_TIME_FRACTIONS[step]
        outcome = runner.run_step(step, timeout=(deadline - start) * time_fraction)
        reports.append(StepReport(step, outcome, time.monotonic() - start))

    unfinished_steps = [
        report.step for report in reports if report.outcome.startswith("unfinished") and report.step != "tune"
    ]
    _print_report(reports, unfinished_steps, device, output_directory)
    has_failure = any(report.outcome.startswith("failed") for report in reports)
    return 1 if has_failure or "headline" in unfinished_steps else 0


class _StepRunner:
    def __init__(self, device: torch.device, output_directory: Path, commit: str | None) -> None:
        self.device = device
        self.output_directory = output_directory
        self.commit = commit
        self.is_cache_warm = False  # Whether a full check has finished, and so has compiled every kernel.

    def run_step(self, step: str, timeout: float) -> str:
        """Run `step` for at most `timeout` seconds, and return its outcome."""
        if reason := _get_skip_reason(step, self.device):
            outcome = f"skipped: {reason}"
        elif timeout <= SHUTDOWN_TIMEOUT:
            outcome = "unfinished: no time was left to begin"
        else:
            outcome = self._run_command(step, timeout)
        if step == "headline":  # Written now, in case a later step never returns.
            _write_headline(self.output_directory)
        if step in BENCH_STEPS and not outcome.startswith("failed"):
            return _describe_bench_progress(step, self.output_directory, self.device)
        return outcome

    def _run_command(self, step: str, timeout: float) -> str:
        core_count = workers.get_default_jobs(self.device, workers.CHECK_WORKER_BYTES) or 1
        has_time_for_full_check = self.is_cache_warm or core_count * timeout >= FULL_CHECK_CORE_SECONDS
        is_quick_check = step in CHECK_STEPS and not has_time_for_full_check
        command = self._build_command(step, timeout)
        if is_quick_check:
            command.append("--quick")
        print(f"\n== {step}, within {timeout:.0f} s ==", flush=True)
        result = run_with_timeout(command, self._get_environment_variables(step), timeout)
        outcome = _describe_outcome(step, result)
        if is_quick_check:
            return f"{outcome}; only the papers' four layers, in float32"
        if step in CHECK_STEPS and result.status is not None:
            self.is_cache_warm = True
        return outcome

    def _build_command(self, step: str, timeout: float) -> list[str]:
        triton_pool = [sys.executable, "-m", "triton_pool"]
        if step in TEST_STEPS:
            jobs = workers.get_default_jobs(self.device, TEST_WORKER_BYTES[step]) or "auto"
            pytest = [sys.executable, "-m", "pytest", "--quiet", "--color=no", "--dist=worksteal"]
            paths = [str(TESTS_DIRECTORY), f"--ignore={HUGE_TESTS}"] if step == "tests" else [str(HUGE_TESTS)]
            return [*pytest, f"--numprocesses={jobs}", f"--maxprocesses={workers.MAX_JOBS}", *paths]
        if step in ("check", "sizes"):
            return [*triton_pool, step]
        if step in SANITIZER_STEPS:
            sanitizer = [str(_find_sanitizer()), "--tool", step, "--error-exitcode", "1"]
            sanitizer += ["--target-processes", "all", "--report-api-errors", "no"]
            sanitizer += ["--kernel-name-exclude", "kns=at6native"]  # PyTorch's kernels are not under test.
            return [*sanitizer, *triton_pool, "check"]
        budget = ["--budget", f"{max(timeout - BUDGET_MARGIN_SECONDS, 1):.0f}"]
        if step == "tune":
            return [*triton_pool, "tune", *budget]
        command = [*triton_pool, "bench", "--headline" if step == "headline" else "--full", "--skip-check"]
        command += ["--resume", str(self.output_directory / "bench.json"), *budget]
        if self.commit:
            command += ["--commit", self.commit]
        return command

    def _get_environment_variables(self, step: str) -> dict[str, str]:
        if step in SANITIZER_STEPS:  # The caching allocator would hide an access past the end of a tensor.
            return {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        if step == "tune":  # Configs in the default cache would change the rows that a second visit adds.
            return {"TRITON_POOL_CACHE": str(self.output_directory)}
        return {}


def run_with_timeout(command: list[str], variables: dict[str, str], timeout: float) -> ProcessResult:
    """Run `command` with the environment `variables` added, echo its output, and kill its process group."""
    process: Any = subprocess.Popen(
        command,
        env=os.environ | variables | {"PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    chunks: list[str] = []

    def echo_output() -> None:
        with process.stdout, contextlib.suppress(BrokenPipeError):  # As under `| head`.
            for chunk in codecs.iterdecode(iter(process.stdout.read1, b""), "utf-8", "replace"):
                chunks.append(chunk)
                sys.stdout.write(chunk)
                sys.stdout.flush()

    reader = threading.Thread(target=echo_output, daemon=True)
    reader.start()
    try:
        status = process.wait(timeout - SHUTDOWN_TIMEOUT)
    except subprocess.TimeoutExpired:
        return ProcessResult(None, "".join(chunks))
    finally:
        # SIGINT comes first, so that pytest reports the failures that it has seen.
        for signal_number in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal_number)
                process.wait(SHUTDOWN_TIMEOUT)
        reader.join(SHUTDOWN_TIMEOUT)
    return ProcessResult(status, "".join(chunks))


def _get_default_directory(environment: environments.Environment) -> Path:
    """The same GPU and source code give the same directory, so a second visit resumes the first."""
    name = re.sub(r"\W+", "-", f"{environment['gpu'] or 'dry-run'} {environment['code'][:8]}").lower()
    if environment["device"] == "cuda" and TESTS_DIRECTORY.is_dir():
        return REPOSITORY_ROOT / "bench" / "results" / name
    return Path("results", name)


def _find_sanitizer() -> str | None:
    toolkit_directory = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit_directory)


def _get_skip_reason(step: str, device: torch.device) -> str | None:
    if step in TEST_STEPS and not TESTS_DIRECTORY.is_dir():
        return "the tests come only with a clone"
    if step in (*SANITIZER_STEPS, "sizes", "tune") and device.type != "cuda":
        return "it needs a GPU"
    if step in SANITIZER_STEPS and not _find_sanitizer():
        return "compute-sanitizer is not installed"
    return None


def _describe_outcome(step: str, result: ProcessResult) -> str:
    """A step that timed out has no exit status, so only its output shows whether anything had failed."""
    if result.status:
        return f"failed with status {result.status}"
    failure_pattern = FAILURE_PATTERNS.get(step)
    if failure_pattern and re.search(failure_pattern, result.output, re.MULTILINE):
        return "failed; see its output"
    if result.status is None:
        return "unfinished, with no failure so far" if failure_pattern else "unfinished"
    return "passed for shared memory, which is all that it sees" if step == "racecheck" else "passed"


def _describe_bench_progress(step: str, output_directory: Path, device: torch.device) -> str:
    """`bench` exits with 0 when its budget is spent, so only its result file shows whether it finished."""
    stored_run = _load_stored_run(output_directory)
    if failures := stored_run.list_failures():
        return f"failed in {len(failures)} cases"
    on_gpu = device.type == "cuda"
    cases = plans.plan_headline_run(on_gpu) if step == "headline" else plans.plan_full_run(on_gpu)
    timed_count = sum(case.key in stored_run.results for case in cases)
    status = "passed" if timed_count == len(cases) else "unfinished"
    return f"{status}, with {timed_count} of {len(cases)} cases timed"


def _load_stored_run(output_directory: Path) -> Run:
    path = output_directory / "bench.json"
    return load_run([path] if path.exists() and path.stat().st_size else [])


def _write_headline(output_directory: Path) -> str:
    """Write headline.md and headline.png, and return the table."""
    stored_run = _load_stored_run(output_directory)
    if not stored_run.results:
        return "No row has been timed."
    table = tables.format_headline(stored_run)
    content = f"<!-- {REPORT_MARKER} -->\n{table}\n"
    write_atomically(output_directory / "headline.md", content.encode(), REPORT_MARKER)
    list(plots.write_plots(stored_run, output_directory, headline_only=True))
    return table


def _print_report(
    reports: list[StepReport], unfinished_steps: list[str], device: torch.device, output_directory: Path
) -> None:
    rows = [
        {"step": report.step, "outcome": report.outcome, "seconds": f"{report.seconds:.0f}"}
        for report in reports
    ]
    footer = [f"Results are in {output_directory}. The same command again adds the rows that are missing."]
    if unfinished_steps:
        footer.append(f"To finish, pass more --minutes and --step {' '.join(unfinished_steps)}")
    if device.type == "cpu":
        footer.append(f"This was a dry run. {tables.CPU_NOTICE}")
    print(f"\n{_write_headline(output_directory)}")
    tables.print_sections([tables.Section("Visit", 2, rows)], footer, markdown=False)
