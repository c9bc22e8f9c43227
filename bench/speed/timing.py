"""Timers for device time, host time and wall time."""

import functools
import gc
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import torch

from triton_pool.bench.speed.workload import Workload
from triton_pool.compat.torch_internals import spin_gpu

# About the highest GPU clock rate. A slower GPU only spins longer than necessary.
CYCLES_PER_SECOND = 2e9
MAX_SPIN_SECONDS = 0.02
# A burst is a series of calls without a synchronization between them.
BURST_SECONDS = 0.003
MAX_CALLS_PER_BURST = 50

Duration = Annotated[float, msgspec.Meta(gt=0, lt=1e15)]


class Timing(NamedTuple):
    """A summary of repeated measurements, in microseconds."""

    median: Duration
    first_quartile: Duration
    third_quartile: Duration

    @property
    def relative_noise(self) -> float:
        """Half the interquartile range, as a fraction of the median."""
        return (self.third_quartile - self.first_quartile) / 2 / self.median


class CallTimings(NamedTuple):
    host: Timing  # Until the call returns.
    wall: Timing  # Until the device has finished too.


class PassTimings(NamedTuple):
    forward: Timing
    backward: Timing
    both: Timing
    is_launch_bound: bool  # Whether the timings include waiting for the host.


class _PassSample(NamedTuple):
    forward_seconds: float
    backward_seconds: float
    is_launch_bound: bool


def synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_calls(function: Callable[[], Any], device: torch.device, seconds: float) -> CallTimings:
    """Call `function` back to back for about `seconds`, and return the time per call."""

    def time_burst(call_count: int) -> tuple[float, float]:
        start = time.perf_counter()
        for _ in range(call_count):
            function()
        enqueued = time.perf_counter()
        synchronize_device(device)
        return (enqueued - start) / call_count, (time.perf_counter() - start) / call_count

    synchronize_device(device)
    _, seconds_per_call = time_burst(1)
    call_count = min(int(BURST_SECONDS / seconds_per_call) + 1, MAX_CALLS_PER_BURST)
    samples = _collect_samples(lambda: time_burst(call_count), seconds, min_count=3)
    host_seconds, wall_seconds = zip(*samples, strict=True)
    return CallTimings(_summarize_samples(host_seconds), _summarize_samples(wall_seconds))


def time_passes(
    workload: Workload, device: torch.device, seconds: float, host_seconds: float = 0.0
) -> PassTimings:
    """Return the device time of each pass, sampled for about `seconds`.

    `host_seconds` is the time that the host needs to enqueue both passes.
    """
    if device.type == "cuda":
        spin_seconds = min(2 * host_seconds + 1e-3, MAX_SPIN_SECONDS)
        take_sample = functools.partial(_sample_passes_on_gpu, workload, device, spin_seconds)
    else:
        take_sample = functools.partial(_sample_passes_on_cpu, workload)
    samples = _collect_samples(take_sample, seconds, min_count=5)
    # A contender that synchronizes cannot be enqueued ahead. Its launch gaps are then part of its time.
    gapless_samples = [sample for sample in samples if not sample.is_launch_bound]
    is_launch_bound = len(gapless_samples) < 3
    if not is_launch_bound:
        samples = gapless_samples
    return PassTimings(
        forward=_summarize_samples([sample.forward_seconds for sample in samples]),
        backward=_summarize_samples([sample.backward_seconds for sample in samples]),
        both=_summarize_samples([sample.forward_seconds + sample.backward_seconds for sample in samples]),
        is_launch_bound=is_launch_bound,
    )


def _sample_passes_on_cpu(workload: Workload) -> _PassSample:
    start = time.perf_counter()
    outputs = workload.forward()
    middle = time.perf_counter()
    _grads = workload.backward(outputs)  # Kept, so that freeing them is not timed.
    return _PassSample(middle - start, time.perf_counter() - middle, is_launch_bound=False)


def _sample_passes_on_gpu(workload: Workload, device: torch.device, spin_seconds: float) -> _PassSample:
    """Time each pass from a cold L2 cache until its output has been written back to memory."""
    # The GPU spins while the host enqueues both passes, so that it never waits for a launch.
    spin_gpu(int(spin_seconds * CYCLES_PER_SECOND))
    _evict_l2_cache(device, buffer_index=0)
    outputs, forward_events = _enqueue_pass(workload.forward, device)
    _, backward_events = _enqueue_pass(lambda: workload.backward(outputs), device)
    has_started = forward_events[0].query()
    synchronize_device(device)
    return _PassSample(
        _compute_pass_seconds(forward_events), _compute_pass_seconds(backward_events), has_started
    )


def _enqueue_pass(function: Callable[[], Any], device: torch.device) -> tuple[Any, list[torch.cuda.Event]]:
    """Return the result of `function`, and the four events that delimit it and two evictions after it."""
    events = [_record_event()]
    result = function()
    events.append(_record_event())
    for buffer_index in (1, 0):  # The buffers alternate, so that no eviction gets cache hits.
        _evict_l2_cache(device, buffer_index)
        events.append(_record_event())
    return result, events


def _compute_pass_seconds(events: Sequence[torch.cuda.Event]) -> float:
    """Add the write-back time to the kernel time.

    A kernel finishes with part of its output still dirty in the L2 cache, which favours short passes. The
    first eviction after it writes those lines back and the second does not, so their difference is added.
    """
    kernel_seconds, dirty_eviction_seconds, clean_eviction_seconds = (
        start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)
    )
    return kernel_seconds + max(dirty_eviction_seconds - clean_eviction_seconds, 0)


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _evict_l2_cache(device: torch.device, buffer_index: int) -> None:
    # Evicting with a write would leave dirty lines for the timed kernel to flush.
    _get_eviction_buffers(device)[buffer_index].sum()


@functools.cache
def _get_eviction_buffers(device: torch.device) -> tuple[torch.Tensor, ...]:
    """Return two buffers. With one float32 element per byte of L2 cache, each is four times its size."""
    element_count = max(torch.cuda.get_device_properties(device).L2_cache_size, 2**24)
    return torch.ones(2, element_count, device=device).unbind()


def _collect_samples[Sample](
    take_sample: Callable[[], Sample], seconds: float, min_count: int
) -> list[Sample]:
    samples: list[Sample] = []
    deadline = time.perf_counter() + seconds
    gc.disable()
    try:
        while len(samples) < min_count or time.perf_counter() < deadline:
            samples.append(take_sample())
    finally:
        gc.enable()
    return samples


def _summarize_samples(seconds: Sequence[float]) -> Timing:
    """Return the median and the quartiles, rounded to four significant digits."""
    return Timing(*(float(f"{value * 1e6:.4g}") for value in np.percentile(seconds, [50, 25, 75])))
