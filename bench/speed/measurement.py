"""Measures the time, memory use and minimum memory traffic of a workload."""

import gc
import math
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_pool.bench.common.messages import format_error
from triton_pool.bench.speed import layers, shapes, timing
from triton_pool.bench.speed.cases import BenchmarkCase
from triton_pool.bench.speed.verification import verify_workload
from triton_pool.bench.speed.workload import Workload, build_workload
from triton_pool.compat.torch_internals import is_allocation_error

# Values for fields of a `BenchmarkResult`, by field name.
Metrics = dict[str, Any]


def capture_errors(measure: Callable[[], Metrics], show_traceback: bool = False) -> Metrics:
    """Return the metrics from `measure`, or its error as a metric, so that a failure does not end the run."""
    try:
        return measure()
    except Exception as error:
        if show_traceback and not is_allocation_error(error):
            traceback.print_exception(error, limit=-6)
        return {"error": format_error(error)}


def describe_layer_input(case: BenchmarkCase) -> Metrics:
    input_bytes = math.prod(case.size) * getattr(torch, case.dtype).itemsize
    return {"size": list(case.size), "input_bytes": input_bytes}


def measure_layer(case: BenchmarkCase, device: torch.device, seconds: float) -> Metrics:
    return measure_workload(case, build_workload(case, device), device, seconds)


def measure_workload(
    case: BenchmarkCase, workload: Workload, device: torch.device, seconds: float
) -> Metrics:
    """Verify the results of `workload`, then spend about `seconds` on each of its timings."""
    if case.is_compiled:
        gc.collect()  # The compiler's reference cycles hold large tensors.
    return {
        "note": verify_workload(case, workload),
        **_compute_min_traffic(case, workload),
        "saved_bytes": _measure_saved_bytes(workload),
        **measure_time_and_memory(workload, device, seconds, is_small=case.shape in shapes.SMALL),
    }


def measure_time_and_memory(
    workload: Workload, device: torch.device, seconds: float, is_small: bool = False
) -> Metrics:
    metrics: Metrics = {"peak_bytes": measure_peak_bytes(workload.run_both_passes, device)}
    host_seconds = 0.0
    if device.type == "cuda":
        # Host time is noisy, and it is the decisive metric on small shapes.
        sampling_seconds = 5 * seconds if is_small else seconds / 2
        metrics["forward_host_us"] = timing.time_calls(workload.forward, device, sampling_seconds).host
        call_timings = timing.time_calls(workload.run_both_passes, device, sampling_seconds)
        metrics["wall_us"] = call_timings.wall
        host_seconds = call_timings.host.median / 1e6
    passes = timing.time_passes(workload, device, seconds, host_seconds)
    metrics["forward_us"] = passes.forward
    metrics["both_us"] = passes.both if workload.leaves else passes.forward
    metrics["host_gaps"] = passes.is_launch_bound or None
    if workload.leaves:
        metrics["backward_us"] = passes.backward
    return metrics


def measure_peak_bytes(function: Callable[[], Any], device: torch.device) -> int | None:
    """Return the peak GPU memory of one call, beyond what was allocated before it."""
    if device.type != "cuda":
        function()  # The call also serves as the last warm-up.
        return None
    torch.cuda.reset_peak_memory_stats(device)
    initial_bytes = torch.cuda.memory_allocated(device)
    function()
    return torch.cuda.max_memory_allocated(device) - initial_bytes


def _compute_min_traffic(case: BenchmarkCase, workload: Workload) -> Metrics:
    """Each pass transfers every input and output once, and the input again if the gradient depends on it."""
    layer = layers.parse_layer(case.layer)
    input_bytes = sum(tensor.nbytes for tensor in workload.inputs)
    pass_bytes = input_bytes + sum(tensor.nbytes for tensor in workload.output_grads)
    if not workload.leaves:
        return {"forward_bytes": pass_bytes, "backward_bytes": 0}
    if layer.kind == "det" or layer.is_learned:
        return {"forward_bytes": pass_bytes, "backward_bytes": pass_bytes + input_bytes}
    if layer.relu:  # Its gradient needs one bit per input element.
        pass_bytes += math.ceil(workload.inputs[0].numel() / 8)
    return {"forward_bytes": pass_bytes, "backward_bytes": pass_bytes}


def _measure_saved_bytes(workload: Workload) -> int:
    """Return the size of the storages that are saved for the backward pass, including the input's."""
    bytes_by_address = {}

    def record_storage(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        workload.forward()
    return sum(bytes_by_address.values())
