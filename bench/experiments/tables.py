"""Prints training results as accuracy tables."""

import statistics
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from triton_pool.bench.common.messages import escape_text
from triton_pool.bench.experiments.poolings import (
    DEFAULT_GRAD_SCALE,
    POOLING_KINDS,
    has_learned_filters,
    parse_name,
)
from triton_pool.bench.experiments.results import PaperResult, TrainingResult
from triton_pool.bench.experiments.settings import NO_CONVERSION, Settings

type _Rows = dict[str, list[TrainingResult]]  # The result of each seed, by row label.


class _TableKey(NamedTuple):
    shared_settings: Settings
    machine: str  # Empty unless a run with these settings exists for several machines.


def print_tables(results: list[TrainingResult], markdown: bool) -> None:
    """Print one table per set of shared settings, with one row per pooling."""
    console = Console(markup=False, emoji=False, highlight=False, width=1000 if markdown else None)
    tables = _group_results(sorted(results, key=_get_sort_key))
    description_counts = Counter(map(_format_settings, {key.shared_settings for key in tables}))
    for key, rows in tables.items():
        settings = key.shared_settings
        table_results = [result for row in rows.values() for result in row]
        paper = _find_paper_result(table_results)
        heading = _format_settings(settings)
        if description_counts[heading] > 1:  # Two datasets have the same name.
            heading += f", data checksum {settings.data_checksum}"
        if paper and settings.epochs < paper["epochs"]:
            heading = f"Shortened: {heading}"
        machines = sorted({result.machine for result in table_results})
        heading += f". {'; '.join(machines)}."
        with console.capture() as capture:
            console.print(escape_text(heading, markdown), _build_table(rows, paper, markdown))
        print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def _build_table(rows: _Rows, paper: PaperResult | None, markdown: bool) -> Table:
    table = Table(
        "Pooling", "Seeds", "Accuracy (%)", "Diverged", box=box.MARKDOWN if markdown else box.SIMPLE
    )
    has_shift_column = any(result.shift_consistency is not None for row in rows.values() for result in row)
    if has_shift_column:
        table.add_column("Same after shift (%)")
    if paper:
        table.add_column(escape_text(f"Paper ({paper['data']}, {paper['epochs']} ep.)", markdown))
    for column in table.columns:
        column.overflow = "fold"  # A narrow terminal must not truncate names or numbers.
    for label, row in rows.items():
        cells = [
            escape_text(label, markdown),
            str(len(row)),
            _format_mean([result.accuracy for result in row]) or "diverged",
            _format_divergences(row) or "none",
        ]
        if has_shift_column:
            cells.append(_format_mean([result.shift_consistency for result in row]))
        if paper:
            row_paper = _find_paper_result(row)
            cells.append(f"{row_paper['accuracy']:g}" if row_paper else "")
        table.add_row(*cells)
    return table


def _group_results(results: list[TrainingResult]) -> dict[_TableKey, _Rows]:
    """Group `results` by table and row. If a run exists for several machines, each gets its own table."""
    run_counts = Counter(result.settings for result in results)
    split_by_machine = {_get_shared_settings(settings) for settings, count in run_counts.items() if count > 1}
    tables: dict[_TableKey, _Rows] = defaultdict(lambda: defaultdict(list))
    for result in results:
        shared_settings = _get_shared_settings(result.settings)
        key = _TableKey(shared_settings, result.machine if shared_settings in split_by_machine else "")
        tables[key][_format_row_label(result.settings)].append(result)
    return tables


def _get_shared_settings(settings: Settings) -> Settings:
    """Reset the fields that vary within one table."""
    return replace(settings, pooling="", seed=0, grad_scale=1.0, **NO_CONVERSION)


def _get_sort_key(result: TrainingResult) -> tuple:
    settings = result.settings
    kind_indices = {kind: index for index, kind in enumerate(POOLING_KINDS)}
    pooling_key = [
        (kind_indices.get(kind, len(kind_indices)), wavelet)
        for kind, wavelet in map(parse_name, settings.pooling.split(","))
    ]
    return (
        settings.model,
        settings.data,
        settings.epochs,
        pooling_key,
        settings.grad_scale,
        _format_row_label(settings),
        settings.seed,
    )


def _find_paper_result(results: list[TrainingResult]) -> PaperResult | None:
    return next((result.paper for result in results if result.paper), None)


def _format_settings(settings: Settings) -> str:
    """Describe the settings that the rows of one table share."""
    model = settings.model
    if settings.model_checksum:
        model += f" (checksum {settings.model_checksum})"
    parts = [
        f"{model} on {settings.data}",
        "1 epoch" if settings.epochs == 1 else f"{settings.epochs} epochs",
        f"batch {settings.batch_size}",
        f"rate {settings.lr:g}",
    ]
    if settings.lr_decay != 1:
        parts.append(f"times {settings.lr_decay:g} each epoch")
    if settings.lr_drops:
        parts.append("divided by 10 at 1/2 and 5/6 of the run")
    if settings.momentum:
        parts.append(f"momentum {settings.momentum:g}")
    if settings.weight_decay:
        parts.append(f"weight decay {settings.weight_decay:g}")
    parts.append("standardized inputs" if settings.standardize else "inputs in [0, 1]")
    if settings.augment != "none":
        parts.append(f"{settings.augment} augmentation")
    if settings.bfloat16:
        parts.append("bfloat16 autocast")
    return ", ".join(parts)


def _format_row_label(settings: Settings) -> str:
    notes = []
    if has_learned_filters(settings.pooling) and settings.grad_scale != DEFAULT_GRAD_SCALE:
        notes.append(f"grad_scale {settings.grad_scale:g}")
    if settings.convolutions:
        notes.append("convolutions")
    if settings.fuse_relu:
        notes.append("fuse_relu")
    notes += settings.layer_options.split()
    return f"{settings.pooling} ({', '.join(notes)})" if notes else settings.pooling


def _format_mean(values: list[float | None]) -> str:
    """Format the mean and sample standard deviation of the values that are not None, if there are any."""
    present = [value for value in values if value is not None]
    if not present:
        return ""
    text = f"{statistics.mean(present):.2f}"
    if len(present) > 1:
        text += f" ± {statistics.stdev(present):.2f}"
    if len(present) < len(values):
        text += f" ({len(present)} of {len(values)})"
    return text


def _format_divergences(results: list[TrainingResult]) -> str:
    return ", ".join(
        f"seed {result.settings.seed} in epoch {result.diverged_in_epoch}"
        for result in results
        if result.diverged_in_epoch
    )
