"""Executes cases in batches: workers precompile a batch and go idle, then the main process times it."""

import contextlib
import functools
import gc
import itertools
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch.profiler import ProfilerActivity

from triton_pool.bench.common.messages import log_message
from triton_pool.bench.common.workers import WorkerPool
from triton_pool.bench.speed import measurement, models, plans
from triton_pool.bench.speed.cases import BenchmarkCase
from triton_pool.bench.speed.measurement import Metrics, capture_errors
from triton_pool.bench.speed.results import BenchmarkResult
from triton_pool.bench.speed.timing import synchronize_device
from triton_pool.bench.speed.workload import (
    GPU_REQUIRED_NOTE,
    GpuRequiredError,
    build_workload,
    forbid_user_kernels_on_cpu,
    prepare_call,
    use_native_backend,
)
from triton_pool.testing.instrumentation import is_device_usable
from triton_pool.testing.outputs import collect_tensors

MAX_CASES_PER_BATCH = 48
# Precompiling a batch may take this fraction of the remaining time, so that its finished cases get timed.
PRECOMPILE_TIME_FRACTION = 0.7
# Seconds without any result after which the workers count as hung.
WORKER_IDLE_TIMEOUT = 120
# The profiler drops a launch whose GPU timestamp is outside the profile, so both ends get a margin.
PROFILE_MARGIN_SECONDS = 0.005


def run_cases(
    cases: Sequence[BenchmarkCase], device: torch.device, seconds: float, jobs: int, deadline: float
) -> Iterator[BenchmarkResult]:
    """Yield each result when it is measured. No case starts after `deadline`, a `time.monotonic()` value."""
    batches = split_into_batches(cases, on_gpu=device.type == "cuda")
    with contextlib.closing(WorkerPool(device, jobs)) as workers:
        for number, batch in enumerate(batches, start=1):
            if time.monotonic() >= deadline:
                return
            log_message(f"Batch {number} of {len(batches)}: {len(batch)} cases")
            if batch[0].part == "first_call":
                yield from _run_first_call_batch(batch, device, jobs, deadline)
            else:
                yield from _run_batch(batch, workers, seconds, deadline)


def split_into_batches(cases: Sequence[BenchmarkCase], on_gpu: bool) -> list[list[BenchmarkCase]]:
    """Split `cases` in order. A batch holds one part, and the headline does not wait for other cases."""
    groups = [list(group) for _, group in itertools.groupby(cases, key=lambda case: case.part)]
    if groups:
        headline_keys = {case.key for case in plans.plan_headline_run(on_gpu)}
        headline_cases = list(itertools.takewhile(lambda case: case.key in headline_keys, groups[0]))
        groups = [headline_cases, groups[0][len(headline_cases) :], *groups[1:]]
    return [list(batch) for group in groups for batch in itertools.batched(group, MAX_CASES_PER_BATCH)]


def make_result(case: BenchmarkCase, device: torch.device, metrics: Metrics) -> BenchmarkResult:
    if case.pool:
        input_fields = models.describe_pool(case.pool)
    elif case.part == "training":
        input_fields = {"size": list(models.get_input_size(case, device))}
    else:
        input_fields = measurement.describe_layer_input(case)
    return BenchmarkResult(**case.get_label_fields(), **input_fields, **metrics)


def _run_batch(
    cases: list[BenchmarkCase], workers: WorkerPool, seconds: float, deadline: float
) -> Iterator[BenchmarkResult]:
    precompiled = {}
    if workers.jobs and cases[0].part != "pools":  # A user's modules may not be picklable.
        now = time.monotonic()
        precompile_deadline = now + PRECOMPILE_TIME_FRACTION * (deadline - now)
        completions = precompile_cases(workers, cases, precompile_deadline)
        precompiled = dict(_show_progress(completions, len(cases), "Compiling"))
        if time.monotonic() >= precompile_deadline:
            cases = [case for case in cases if case in precompiled]
    for case in _show_progress(cases, len(cases), "Timing"):
        if time.monotonic() >= deadline:
            return
        metrics = precompiled.get(case, {})
        if "error" not in metrics:
            measure = functools.partial(_measure_case, case, workers.device, seconds)
            metrics |= capture_errors(measure, show_traceback=case.provider == "ours")
        yield make_result(case, workers.device, metrics | {"seconds": seconds})


def _measure_case(case: BenchmarkCase, device: torch.device, seconds: float) -> Metrics:
    if case.pool:
        return models.measure_pool(case.pool, case.passes, device, seconds)
    if case.part == "training":
        return models.measure_training_step(case, device, seconds)
    try:
        with forbid_user_kernels_on_cpu(case, device):
            return measurement.measure_layer(case, device, seconds)
    except GpuRequiredError:
        return {"note": GPU_REQUIRED_NOTE}


def _run_first_call_batch(
    cases: Sequence[BenchmarkCase], device: torch.device, jobs: int, deadline: float
) -> Iterator[BenchmarkResult]:
    pending = list(cases)
    # Half as many workers, so that each compiler has a core to itself.
    completions = measure_first_calls(cases, device, max(jobs // 2, 1), deadline)
    for case, metrics in _show_progress(completions, len(cases), "First calls"):
        pending.remove(case)
        yield make_result(case, device, metrics)
    if time.monotonic() < deadline:
        for case in pending:
            yield make_result(case, device, {"error": "its worker died or hung"})


def _show_progress(items: Iterable, total: int, description: str) -> Iterable:
    # With `auto_refresh`, a thread would redraw the bar while a call is being timed.
    return track(items, description, total, auto_refresh=False, console=Console(stderr=True))


def precompile_cases(
    workers: WorkerPool, cases: Sequence[BenchmarkCase], deadline: float
) -> Iterator[tuple[BenchmarkCase, Metrics]]:
    """Run each case once in a worker, which fills the compile caches on disk, and count its launches.

    Launches are counted there because the profiler slows down every later launch in its process.
    """
    # If it is unset, Inductor moves Triton's cache when it first compiles, and the processes don't share it.
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache"))
    slowest_first = sorted(cases, key=lambda case: (not case.is_compiled, case.provider != "ours"))
    return run_in_workers(workers, _precompile_case, slowest_first, deadline)


def measure_first_calls(
    cases: Sequence[BenchmarkCase], device: torch.device, jobs: int, deadline: float
) -> Iterator[tuple[BenchmarkCase, Metrics]]:
    """Time the first forward and backward pass of each case, in a new process with empty compile caches."""
    with contextlib.closing(WorkerPool(device, jobs, one_task_each=True)) as workers:
        yield from run_in_workers(workers, _measure_first_call, cases, deadline)


def run_in_workers[Task](
    workers: WorkerPool,
    function: Callable[[torch.device, Task], Metrics],
    tasks: Sequence[Task],
    deadline: float,
) -> Iterator[tuple[Task, Metrics]]:
    """Yield each task that finishes before `deadline`, with the metrics that `function` returned for it."""
    torch.cuda.empty_cache()  # The workers need the memory that the last timing reserved.
    unfinished_count = len(tasks)
    run_task = functools.partial(_call_without_warnings, function, workers.device)
    for task, metrics in workers.run_tasks(run_task, tasks, deadline, WORKER_IDLE_TIMEOUT):
        if metrics is not None:
            unfinished_count -= 1
            yield task, metrics
    if unfinished_count:
        log_message(f"Stopped waiting for the workers, with {unfinished_count} cases unfinished.")


# The functions below run in a worker process.


def _call_without_warnings(function: Callable[..., Metrics], *arguments: Any) -> Metrics:
    with warnings.catch_warnings(action="ignore"):  # The main process shows each warning once.
        return function(*arguments)


def _precompile_case(device: torch.device, case: BenchmarkCase) -> Metrics:
    with use_native_backend(device):
        metrics = capture_errors(lambda: _warm_up_and_count_launches(case, device))
    if not is_device_usable(device):  # The main process must skip this case, or its CUDA context is lost too.
        return {"error": metrics.get("error", "the GPU reported a fault")}
    if case.is_compiled or case.model:
        gc.collect()
    torch.cuda.empty_cache()
    # Any other error may come from sharing the GPU. If it doesn't, the main process raises it again.
    return {} if "error" in metrics else metrics


def _warm_up_and_count_launches(case: BenchmarkCase, device: torch.device) -> Metrics:
    if case.part == "training":
        with models.prepare_training_step(case, device):
            return {}
    workload = build_workload(case, device)
    workload.run_both_passes()
    outputs, forward_count = _count_launches(workload.forward, device)
    _, backward_count = _count_launches(lambda: workload.backward(outputs), device)
    if not forward_count:  # The profiler cannot trace this device.
        return {}
    return {"forward_launches": forward_count, "backward_launches": backward_count}


def _count_launches(function: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """Return the result of `function`, and the number of kernels, copies and fills that it ran on the GPU."""
    activity = ProfilerActivity.CUDA if device.type == "cuda" else ProfilerActivity.CPU
    synchronize_device(device)
    with torch.profiler.profile(activities=[activity]) as profile:
        time.sleep(PROFILE_MARGIN_SECONDS)
        result = function()
        synchronize_device(device)
        time.sleep(PROFILE_MARGIN_SECONDS)
    gpu_events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return result, sum(not event.is_user_annotation for event in gpu_events)


def _measure_first_call(device: torch.device, case: BenchmarkCase) -> Metrics:
    def time_passes() -> Metrics:
        # PyTorch's own lazy initialization is not part of the layer's cost.
        build_workload(BenchmarkCase("lenet2", "float32", "nchw", "max", "torch"), device).run_both_passes()
        call = prepare_call(case, device)
        synchronize_device(device)
        start = time.perf_counter()
        outputs = collect_tensors(call.run_forward())
        if case.passes == "both":
            torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
        synchronize_device(device)
        return {"first_call_s": round(time.perf_counter() - start, 3)}

    with tempfile.TemporaryDirectory() as cache_directory, use_native_backend(device):
        os.environ.update(TRITON_CACHE_DIR=cache_directory, TORCHINDUCTOR_CACHE_DIR=cache_directory)
        return capture_errors(time_passes, show_traceback=True)
