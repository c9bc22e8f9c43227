"""Benchmark results, and the JSON file that stores them."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from triton_pool.bench.common import file_io
from triton_pool.bench.common.messages import UsageError, log_message
from triton_pool.bench.speed import layers
from triton_pool.bench.speed.cases import CaseLabel, Variant
from triton_pool.bench.speed.environments import Environment, find_differences, format_hardware
from triton_pool.bench.speed.timing import Timing

FORMAT = "triton_pool.speed"
VERSION = 1
MIN_LARGE_BYTES = 100e6

Count = Annotated[int, msgspec.Meta(ge=0)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchmarkResult(CaseLabel):
    """One row of a result file. docs/benchmark.md defines the fields. New ones may be added, none changed."""

    part: Literal["layers", "pools", "training", "first_call"]
    passes: Literal["both", "forward"] = "both"
    size: Annotated[list[Count], msgspec.Meta(min_length=3, max_length=5)]
    module: str | None = None
    input_bytes: Count = 0
    forward_bytes: Count = 0
    backward_bytes: Count = 0
    forward_us: Timing | None = None
    backward_us: Timing | None = None
    both_us: Timing | None = None
    forward_host_us: Timing | None = None
    wall_us: Timing | None = None
    host_gaps: bool | None = None
    forward_launches: Count | None = None
    backward_launches: Count | None = None
    peak_bytes: Count | None = None
    saved_bytes: Count | None = None
    first_call_s: float | None = None
    note: str | None = None
    error: str | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        layers.parse_layer(self.layer)  # Rejects a file that has an invalid layer name.

    @property
    def rank(self) -> int:
        return len(self.size) - 2

    @property
    def bandwidth(self) -> float | None:
        """The minimum memory traffic divided by the time, in GB/s."""
        if self.both_us is None or not self.input_bytes or not self.forward_bytes:
            return None
        return (self.forward_bytes + self.backward_bytes) / self.both_us.median / 1e3

    @property
    def module_class_name(self) -> str:
        return (self.module or "").partition("(")[0]

    def to_dict(self) -> dict[str, Any]:
        """Unlike `vars`, this includes the fields that a file left at their defaults."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@dataclasses.dataclass
class _EnvironmentSchema:
    """The entries of a stored environment that the reports read."""

    date: str
    device: Literal["cuda", "cpu"]
    gpu: str | None
    cpu: str
    threads: int
    versions: dict[str, str]
    commit: str | None
    l2_bytes: Count = 0


@dataclasses.dataclass
class _FileSchema:
    environment: _EnvironmentSchema
    results: list[BenchmarkResult]


class Run:
    """Results from one kind of hardware, with the environment of each file that they came from."""

    def __init__(self, environments: list[Environment], results: Iterable[BenchmarkResult] = ()) -> None:
        self.environments = environments
        self.results = {result.key: result for result in results}

    @property
    def on_gpu(self) -> bool:
        return self.environments[0]["device"] == "cuda"

    @property
    def hardware(self) -> str:
        return format_hardware(self.environments[0])

    def add_result(self, result: BenchmarkResult) -> None:
        self.results[result.key] = result

    def list_results(self, part: str) -> list[BenchmarkResult]:
        return [result for result in self.results.values() if result.part == part]

    def list_failures(self) -> list[BenchmarkResult]:
        """Return the failed cases that affect the exit status."""
        return [result for result in self.results.values() if result.error and result.is_under_test]

    def is_unreplaced_pool(self, result: BenchmarkResult) -> bool:
        """Whether `result` is for a model's pooling module that no layer replaced, such as a global one."""
        return result.part == "pools" and not any(
            other.input_key == result.input_key and other.contender == "ours" and not other.note
            for other in self.results.values()
        )

    def has_large_input(self, result: BenchmarkResult) -> bool:
        l2_bytes = self.environments[0].get("l2_bytes", 0)
        return result.input_bytes >= MIN_LARGE_BYTES and result.input_bytes > l2_bytes

    def find_variant(self, label: CaseLabel, layer: str, contender: str = "torch") -> BenchmarkResult | None:
        """Return the result of `layer` and `contender` on the same input as `label`."""
        return self.results.get((label.input_key, Variant(layer, contender)))

    def find_baseline(self, result: BenchmarkResult) -> BenchmarkResult | None:
        return self.find_variant(result, *result.baseline) if result.baseline else None

    def compute_speedup(self, result: BenchmarkResult) -> float | None:
        return compute_ratio(self.find_baseline(result), result)

    def compute_bandwidth_fraction(self, result: BenchmarkResult) -> float | None:
        """Return the bandwidth of `result` as a fraction of a copy's on the same input."""
        return compute_ratio(result, self.find_variant(result, "copy"), "bandwidth")

    def save_json(self, path: Path) -> None:
        rows = [
            {name: value for name, value in result.to_dict().items() if value is not None}
            for result in self.results.values()
        ]
        header = {"format": FORMAT, "version": VERSION, "environment": self.environments[0]}
        file_io.save_json(path, header | {"results": rows})


def compute_ratio(
    numerator: BenchmarkResult | None, denominator: BenchmarkResult | None, field: str = "both_us"
) -> float | None:
    """Divide `field` of two results, using the medians of timings. Return None unless both were measured."""

    def get_value(result: BenchmarkResult | None) -> float | None:
        value = getattr(result, field, None)
        return value.median if isinstance(value, Timing) else value

    dividend, divisor = get_value(numerator), get_value(denominator)
    return dividend / divisor if dividend and divisor else None


def group_by_input(results: Iterable[BenchmarkResult]) -> list[list[BenchmarkResult]]:
    groups: dict[tuple, list[BenchmarkResult]] = {}
    for result in results:
        groups.setdefault(result.input_key, []).append(result)
    return list(groups.values())


def load_run(paths: Sequence[Path]) -> Run:
    """Merge result files. If several contain the same case, the last one takes precedence."""
    run = Run([])
    for path in paths:
        content = file_io.load_json(path, FORMAT, VERSION)
        results = file_io.validate_record(content, _FileSchema, path).results
        run.environments.append(content["environment"])
        hardware = format_hardware(content["environment"])
        if hardware != run.hardware:
            raise UsageError(
                f"{path} was measured on {hardware} and {paths[0]} on {run.hardware}; "
                "load them one at a time, or use --compare"
            )
        if duplicate_count := sum(result.key in run.results for result in results):
            log_message(f"{path} replaces {duplicate_count} earlier rows. --compare shows both.")
        run.results |= {result.key: result for result in results}
    return run


class ResultWriter:
    """Saves a run after every result. With `resume`, it continues the run that `path` already holds."""

    def __init__(self, path: Path, environment: Environment, resume: bool) -> None:
        self.path = path
        self.run = Run([environment])
        file_io.check_replaceable(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error
        self._saved_content = path.read_bytes()
        if not self._saved_content:  # A new file, or one from a run that was killed before its first result.
            return
        if not resume:
            raise UsageError(f"cannot write {path}: it exists already; choose another name, or --resume it")
        self.run = load_run([path])
        differences = find_differences(self.run.environments[0], environment)
        differences.pop("commit", None)  # The entry "code" shows whether the source has changed.
        if differences:
            details = "; ".join(f"{name} was {old} and is {new}" for name, (old, new) in differences.items())
            raise UsageError(f"cannot resume {path}, because the environment has changed: {details}")

    def write_result(self, result: BenchmarkResult) -> None:
        if self.path.exists() and self.path.read_bytes() != self._saved_content:
            raise UsageError(f"another run is writing {self.path}, so this one ends")
        self.run.add_result(result)
        self.run.save_json(self.path)
        self._saved_content = self.path.read_bytes()

    def close(self) -> None:
        if self.path.exists() and not self.path.stat().st_size:
            self.path.unlink()
