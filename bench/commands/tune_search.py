"""The search for one kernel's tile: hill climbing over its parameters, timed on a benchmark case."""

import contextlib
import functools
import time
import typing
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from triton_pool.bench.common.messages import format_error
from triton_pool.bench.common.workers import WorkerPool
from triton_pool.bench.speed import measurement, runner
from triton_pool.bench.speed.cases import BenchmarkCase
from triton_pool.bench.speed.timing import Timing
from triton_pool.bench.speed.verification import TOLERANCES, VerificationError
from triton_pool.bench.speed.workload import Workload, build_workload
from triton_pool.runtime import backend, tiles
from triton_pool.runtime.tiles import TileConfig, TileKey
from triton_pool.testing.instrumentation import enable_sanitizers, is_device_usable, record_launches
from triton_pool.testing.outputs import collect_tensors

# Consecutive samples can agree more closely than two runs do, so their noise alone is too low a threshold.
MIN_GAIN = 0.02
COMPILE_TIMEOUT_ERROR = "compilation timed out"
WORKER_CRASH_ERROR = "a worker process crashed"
_META_DEVICE = torch.device("meta")
# The values of each field of `TileConfig`, in ascending order.
_PARAMETER_VALUES = {name: typing.get_args(hint) for name, hint in typing.get_type_hints(TileConfig).items()}


class GpuFaultError(Exception):
    """A trial left the CUDA context of the main process unusable."""


class Trial(NamedTuple):
    """A benchmark case in which the kernel with `key` uses `config`."""

    case: BenchmarkCase
    key: TileKey
    config: TileConfig

    def replace_config(self, **changes: int) -> Self:
        return self._replace(config=self.config._replace(**changes))  # type: ignore[arg-type]

    def apply_config(self) -> contextlib.AbstractContextManager:
        """All other keys get their defaults, so that no trial depends on the outcome of another search."""
        return tiles.override_tiles(
            lambda key, _: self.config if key == self.key else tiles.get_default_config(key)
        )

    def plan_launches(self) -> tuple[Hashable, ...]:
        """Identify each launch. Planners clamp some parameters, so two configs can give equal launches."""
        with self.apply_config(), backend.use_backend("kernels"), record_launches() as launches:
            build_workload(self.case, _META_DEVICE).run_both_passes()
        return tuple((launch.get_cache_key(), launch.program_count) for launch in launches)

    def compute_results(self, workload: Workload) -> list[Tensor]:
        """Return the outputs and the gradients."""
        # Memory is reused, so without the sanitizers an unwritten element could hold the expected value.
        with self.apply_config(), enable_sanitizers():
            outputs = workload.forward()
            return [tensor.detach() for tensor in collect_tensors([outputs, workload.backward(outputs)])]

    def verify_results(self, workload: Workload, expected_results: Sequence[Tensor]) -> None:
        """Compare elementwise, since a norm would hide a wrong border. The order of summation may differ."""
        tolerance = TOLERANCES[self.case.dtype]
        for actual, expected in zip(self.compute_results(workload), expected_results, strict=True):
            mean_magnitude = expected.abs().mean(dtype=torch.float32).item()
            if not torch.allclose(actual, expected, rtol=tolerance, atol=tolerance * mean_magnitude):
                raise VerificationError(f"the results differ from the default tile's by over {tolerance:.0e}")


def find_tile_keys(case: BenchmarkCase) -> dict[TileKey, str]:
    """Map each key that `case` looks up to the name of the metric that times the passes that use it."""
    metric_names: dict[TileKey, str] = {}

    def record_key(metric_name: str, key: TileKey, config: TileConfig) -> TileConfig:
        if metric_names.setdefault(key, metric_name) != metric_name:
            metric_names[key] = "both_us"
        return config

    with backend.use_backend("kernels"):
        workload = build_workload(case, _META_DEVICE)
        with tiles.override_tiles(functools.partial(record_key, "forward_us")):
            outputs = workload.forward()
        with tiles.override_tiles(functools.partial(record_key, "backward_us")):
            workload.backward(outputs)
    return metric_names


def precompile_trials(workers: WorkerPool, trials: Sequence[Trial], deadline: float) -> dict[Trial, str]:
    """Run each trial once in a worker, and return the error of each one that failed or did not finish.

    That fills Triton's cache on disk, and keeps GPU faults out of the main process.
    """
    if not workers.jobs:
        return {}
    metrics_by_trial = dict(runner.run_in_workers(workers, _precompile_trial, trials, deadline))
    unfinished_error = COMPILE_TIMEOUT_ERROR if time.monotonic() >= deadline else WORKER_CRASH_ERROR
    errors = {}
    for trial in trials:
        if trial not in metrics_by_trial:
            errors[trial] = unfinished_error
        elif error := metrics_by_trial[trial].get("error"):
            errors[trial] = error
    return errors


def _precompile_trial(device: torch.device, trial: Trial) -> measurement.Metrics:
    def run_trial() -> measurement.Metrics:
        with trial.apply_config():
            build_workload(trial.case, device).run_both_passes()
        return {}

    metrics = measurement.capture_errors(run_trial)
    if not is_device_usable(device):
        return {"error": "the GPU reported a fault"}
    torch.cuda.empty_cache()
    return metrics


class TileSearch:
    """Each round times the neighbors of the best config. The search ends when none of them is faster."""

    def __init__(self, initial: Trial, metric_name: str) -> None:
        self.initial = initial
        self.best = initial
        self.default = initial._replace(config=tiles.get_default_config(initial.key))
        self.metric_name = metric_name
        self.speedup = 1.0  # Of `best` over `initial`.
        self.timed_count = 0
        self.skip_reasons: dict[TileConfig, str] = {}
        self.is_active = True
        self._seen_launches = {initial.plan_launches()}

    def propose_candidates(self) -> list[Trial]:
        """Return the valid neighbors of the best config whose launches were not proposed before.

        A neighbor has the nearest larger or smaller value of one parameter that changes a launch.
        """
        best_launches = self.best.plan_launches()
        candidates = []
        for name, values in _PARAMETER_VALUES.items():
            index = values.index(getattr(self.best.config, name))
            for ordered_values in (values[index + 1 :], reversed(values[:index])):
                for value in ordered_values:
                    trial = self.best.replace_config(**{name: value})
                    launches = _plan_launches_if_valid(trial)
                    if launches == best_launches:
                        continue
                    if launches and launches not in self._seen_launches:
                        self._seen_launches.add(launches)
                        candidates.append(trial)
                    break
        return candidates

    def run_round(
        self, candidates: Sequence[Trial], device: torch.device, seconds: float, deadline: float
    ) -> bool:
        """Time `candidates`, and return whether one of them became the best. If not, the search ends."""
        has_improved = False
        if candidates:
            with self._skip_on_error(self.best, device):
                has_improved = self._update_best(candidates, device, seconds, deadline)
        self.is_active = has_improved
        return has_improved

    def _update_best(
        self, candidates: Sequence[Trial], device: torch.device, seconds: float, deadline: float
    ) -> bool:
        workload = build_workload(self.default.case, device)
        expected_results = self.default.compute_results(workload)

        def time_trial(trial: Trial) -> Timing:
            with trial.apply_config():
                return measurement.measure_time_and_memory(workload, device, seconds)[self.metric_name]

        timings = {}
        for trial in candidates:
            if time.monotonic() >= deadline:
                break
            with self._skip_on_error(trial, device):
                trial.verify_results(workload, expected_results)
                timings[trial] = time_trial(trial)
                self.timed_count += 1
        if not timings:
            return False

        # The minimum of noisy timings is biased low, so that trial is timed again, before and after the best.
        fastest = min(timings, key=lambda trial: timings[trial].median)
        timing_before = time_trial(fastest)
        best_timing = time_trial(self.best)
        timing_after = time_trial(fastest)
        if not (_is_faster(timing_before, best_timing) and _is_faster(timing_after, best_timing)):
            return False
        self.best = fastest
        self.speedup *= best_timing.median / max(timing_before.median, timing_after.median)
        return True

    @contextlib.contextmanager
    def _skip_on_error(self, trial: Trial, device: torch.device) -> Iterator[None]:
        """Record an error in the block as the skip reason of `trial`. Only a GPU fault propagates."""
        try:
            yield
        except GpuFaultError:
            raise
        except Exception as error:
            self.skip_reasons[trial.config] = format_error(error)
            if not is_device_usable(device):
                raise GpuFaultError from error


def _is_faster(timing: Timing, baseline: Timing) -> bool:
    gain = baseline.median / timing.median - 1
    return gain > max(timing.relative_noise + baseline.relative_noise, MIN_GAIN)


def _plan_launches_if_valid(trial: Trial) -> tuple[Hashable, ...] | None:
    if tiles.find_config_error(trial.key, trial.config):
        return None
    try:
        return trial.plan_launches()
    except ValueError:
        return None
