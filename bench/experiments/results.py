"""Writes and reads result files, one JSON file per training run."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypedDict

import numpy as np
from msgspec import Meta

from triton_pool.bench.common import file_io
from triton_pool.bench.common.messages import UsageError, log_message
from triton_pool.bench.experiments.settings import NO_CONVERSION, Settings

FORMAT = "triton_pool.training"
VERSION = 3
# The settings that each version added, with the values that they implicitly had in earlier versions.
_ADDED_SETTINGS = {2: {"bfloat16": False, "grad_scale": 1.0}, 3: {"model_checksum": "", **NO_CONVERSION}}
_MAX_POOLING_LENGTH = 150  # A long mixture would exceed the length limit of a file name.
_FILE_NAME_REGEX = re.compile(r"-epochs\d+-seed\d+-[0-9a-f]{10}\.json")


class PaperResult(TypedDict):
    data: str
    epochs: int
    accuracy: float


class EpochMetrics(TypedDict):
    train_loss: float
    test_loss: float
    accuracy: Annotated[float, Meta(ge=0, le=100)]


class _RequiredVersions(TypedDict):
    torch: str


class _RequiredEnvironment(TypedDict):
    """The entries of `TrainingResult.environment` that `TrainingResult.machine` reads."""

    gpu: str | None
    cpu: str
    versions: _RequiredVersions
    backend: str


@dataclass
class TrainingResult:
    settings: Settings
    environment: dict[str, Any]
    paper: PaperResult | None
    diverged_in_epoch: Annotated[int, Meta(ge=1)] | None
    seconds: float
    epochs: list[EpochMetrics]
    # The history of each pooling parameter, as in `filters.1`, at the times listed under `epoch`.
    trace: dict[str, list[float | list[float | list[float]]]]
    # The percentage of predictions that a shift by one pixel doesn't change.
    shift_consistency: Annotated[float, Meta(ge=0, le=100)] | None

    @property
    def accuracy(self) -> float | None:
        """The test accuracy after the last epoch, in percent, or None if the run diverged."""
        return None if self.diverged_in_epoch else self.epochs[-1]["accuracy"]

    @property
    def machine(self) -> str:
        """The processor, the torch version and the backend."""
        processor = self.environment["gpu"] or self.environment["cpu"]
        return f"{processor}, torch {self.environment['versions']['torch']}, {self.environment['backend']}"


def get_result_path(settings: Settings, directory: Path) -> Path:
    """Return a path that contains a digest of `settings`, so that different runs never share a file."""
    digest = hashlib.sha256(repr(settings).encode()).hexdigest()[:10]
    pooling = re.sub("[,:]", "-", settings.pooling)[:_MAX_POOLING_LENGTH]
    return directory / f"{pooling}-epochs{settings.epochs}-seed{settings.seed}-{digest}.json"


def save_result(result: TrainingResult, directory: Path) -> None:
    fields = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(result)}
    file_io.save_json(get_result_path(result.settings, directory), fields, FORMAT)


def load_results(paths: Iterable[Path]) -> list[TrainingResult]:
    """Load files and, recursively, directories. Of the repeats of a run on one machine, keep the newest."""
    files = []
    for path in paths:
        files += _find_result_files(path) if path.is_dir() else [path]
    results = {file: _load_result(file) for file in files}
    newest_files: dict[tuple[Settings, str], Path] = {}
    for file in sorted(results, key=lambda file: str(results[file].environment.get("date")), reverse=True):
        result = results[file]
        newest_file = newest_files.setdefault((result.settings, result.machine), file)
        if results[newest_file].epochs != result.epochs:
            log_message(f"Skipped {file}: {newest_file} repeats that run on the same machine")
    return [results[file] for file in newest_files.values()]


def _find_result_files(directory: Path) -> list[Path]:
    """Skip other JSON files, such as the benchmark's, but keep corrupt results so that they are reported."""
    files = sorted(path for path in directory.rglob("[!.]*.[jJ][sS][oO][nN]") if path.is_file())
    return [path for path in files if _FILE_NAME_REGEX.search(path.name) or _has_result_keys(path)]


def _has_result_keys(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    text = content.decode(json.detect_encoding(content), "replace")
    return f'"{FORMAT}"' in text or '"diverged_in_epoch"' in text


def _load_result(path: Path) -> TrainingResult:
    fields = file_io.load_json(path, FORMAT, VERSION)
    for version, added_settings in _ADDED_SETTINGS.items():
        if fields["version"] < version and isinstance(fields.get("settings"), dict):
            fields["settings"] = added_settings | fields["settings"]
    if fields["version"] < 3:
        fields["shift_consistency"] = None
    result = file_io.validate_record(fields, TrainingResult, path)
    file_io.validate_record(result.environment, _RequiredEnvironment, path)
    if not result.diverged_in_epoch and len(result.epochs) != result.settings.epochs:
        raise UsageError(f"{path} is damaged: it has {len(result.epochs)} of {result.settings.epochs} epochs")
    _check_trace_shapes(result, path)
    return result


def _check_trace_shapes(result: TrainingResult, path: Path) -> None:
    snapshot_count = len(result.trace.get("epoch", []))
    for name, values in result.trace.items():
        # In an object array, ragged lists remain elements, so the shape then has fewer dimensions.
        shape = np.array(values, object).shape
        expected: tuple[int, ...]
        if name == "epoch":
            expected = (snapshot_count,)
        elif name.startswith("filters"):
            expected = (snapshot_count, 4, shape[-1])
        else:
            expected = (snapshot_count, shape[-1])
        if shape != expected:
            raise UsageError(f"{path} is damaged: its trace of {name} has shape {shape}, expected {expected}")
