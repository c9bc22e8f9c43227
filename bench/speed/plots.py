"""Plots of a run, with one panel for each input."""

import itertools
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from triton_pool.bench.common.file_io import FIGURE_MARKER, check_replaceable, write_figure
from triton_pool.bench.common.messages import UsageError, escape_text
from triton_pool.bench.speed import environments, shapes, tables
from triton_pool.bench.speed.results import BenchmarkResult, Run, compute_ratio, group_by_input

_UNDER_TEST_COLOR = "#1f77b4"
_SLOWER_COLOR = "#d62728"
_COMPETITOR_COLOR = "#9e9e9e"
# In inches.
_PANEL_WIDTH = 6.5
_BAR_HEIGHT = 0.2
_MARGIN = 1.0
_CHARACTERS_PER_INCH = 14
# Text in an SVG stays text, and a dollar sign in a user's name does not start a formula.
_STYLE = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 8, "axes.titlesize": 9}
_ERROR_BAR_CAPTION = (
    "Error bars: half the interquartile range of a time; for a ratio, that of both times added."
)


class _Bar(NamedTuple):
    label: str
    value: float
    error: float
    color: str


class _Panel(NamedTuple):
    title: str
    bars: list[_Bar]


def check_output_directory(directory: Path, file_format: str, headline_only: bool) -> None:
    if directory.is_file():
        raise UsageError(f"cannot write plots into {directory}: it is a file")
    for name in _get_plot_functions(headline_only):
        check_replaceable(directory / f"{name}.{file_format}", FIGURE_MARKER)


def write_plots(
    run: Run, directory: Path, file_format: str = "png", headline_only: bool = False
) -> Iterator[Path]:
    """Write each plot that the run has data for, and yield its path."""
    check_output_directory(directory, file_format, headline_only)
    for name, plot in _get_plot_functions(headline_only).items():
        path = directory / f"{name}.{file_format}"
        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
            figure = plot(run)
            if figure is None:
                continue
            write_figure(path, figure)
        yield path


def _get_plot_functions(headline_only: bool) -> dict[str, Callable[[Run], Figure | None]]:
    """The keys are the file names."""
    if headline_only:
        return {"headline": plot_headline}
    return {
        "bandwidth": plot_bandwidth,
        "against_max": plot_speedups,
        "contenders": plot_times,
        "sweep": plot_size_sweep,
        "training": plot_training_steps,
    }


def plot_headline(run: Run) -> Figure | None:
    panels = []
    for input_title, results in tables.collect_headline_results(run).items():
        bars = []
        for layer, label in tables.HEADLINE_TITLES.items():
            result = results[layer]
            if result and (speedup := tables.compute_headline_speedup(run, result)):
                noise = _compute_ratio_noise(result, results["max"], tables.get_headline_field(run, result))
                bars.append(_make_bar(result, speedup, noise, is_slower=speedup < 1)._replace(label=label))
        panels.append(_Panel(f"Input {input_title}", bars))
    title = "Speed against max_pool2d, forward plus backward in bfloat16 (longer is faster)"
    return _plot_panels(run, panels, title, "{:.2f}×", panel_width=4.5)


def plot_bandwidth(run: Run) -> Figure | None:
    def make_bandwidth_bar(result: BenchmarkResult) -> _Bar | None:
        fraction = run.compute_bandwidth_fraction(result)
        if not fraction or result.provider not in ("ours", "user", "torch"):
            return None
        return _make_bar(result, fraction, _compute_ratio_noise(result, run.find_variant(result, "copy")))

    title = "Bytes that must move in a second, as a share of a copy's (longer is better)"
    return _plot_panels(run, _make_panels(run, make_bandwidth_bar), title, "{:.0%}")


def plot_speedups(run: Run) -> Figure | None:
    def make_speedup_bar(result: BenchmarkResult) -> _Bar | None:
        speedup = run.compute_speedup(result)
        if not speedup or not result.is_under_test:
            return None
        noise = _compute_ratio_noise(result, run.find_baseline(result))
        return _make_bar(result, speedup, noise, is_slower=speedup < 1)

    title = "Speed against max pooling of the same geometry, a model's own pool or a kernel's oracle"
    return _plot_panels(run, _make_panels(run, make_speedup_bar), f"{title} (longer is faster)", "{:.2f}×")


def plot_times(run: Run) -> Figure | None:
    def make_time_bar(result: BenchmarkResult) -> _Bar | None:
        timing = result.both_us
        return _make_bar(result, timing.median / 1e3, timing.relative_noise) if timing else None

    title = "Time of each implementation (shorter is faster)"
    return _plot_panels(run, _make_panels(run, make_time_bar), title, "{:.3g} ms", is_ratio=False)


def plot_training_steps(run: Run) -> Figure | None:
    def make_step_bar(result: BenchmarkResult) -> _Bar | None:
        baseline = run.find_baseline(result)
        ratio = compute_ratio(result, baseline, "wall_us")
        if not ratio or result.part != "training":
            return None
        return _make_bar(
            result, ratio, _compute_ratio_noise(result, baseline, "wall_us"), is_slower=ratio > 1
        )

    title = "Time of a training step, against the model as it comes (shorter is faster)"
    return _plot_panels(run, _make_panels(run, make_step_bar), title, "{:.3f}×")


def plot_size_sweep(run: Run) -> Figure | None:
    series_by_title: dict[str, dict[str, list]] = {}
    for result in run.list_results("layers"):
        if result.shape in shapes.SWEEP and result.both_us and (bandwidth := result.bandwidth):
            series = series_by_title.setdefault(f"Batches of 64×64×64 in {_format_conditions(result)}", {})
            point = result.input_bytes / 1e6, bandwidth, bandwidth * result.both_us.relative_noise
            series.setdefault(_format_label(result), []).append(point)
    if not series_by_title:
        return None
    panel_count = len(series_by_title)
    figure = _create_figure(run, "Bandwidth by the input's size (higher is better)", 9, 4 * panel_count)
    all_axes = figure.subplots(panel_count, squeeze=False).flat
    for axes, (title, series) in zip(all_axes, series_by_title.items(), strict=True):
        for label, points in series.items():
            megabytes, bandwidths, errors = zip(*sorted(points), strict=True)
            axes.errorbar(megabytes, bandwidths, errors, fmt="o-", markersize=3, capsize=2, label=label)
        axes.set(title=title, xlabel="input, MB", ylabel="bytes that must move, GB/s", xscale="log")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.legend(frameon=False)
    return figure


def _format_label(result: BenchmarkResult) -> str:
    label = tables.format_layer(result)
    if result.contender not in ("ours", "user", "torch"):
        label += f" by {result.contender}"
    return escape_text(label)


def _format_conditions(result: BenchmarkResult) -> str:
    passes = "forward plus backward" if result.passes == "both" else "forward only"
    return f"{result.dtype}, {result.layout}, {passes}"


def _format_panel_title(run: Run, result: BenchmarkResult) -> str:
    if result.layer == "loss":
        return tables.format_input_title(result)
    input_description = f"{tables.format_size(result.size)} in {_format_conditions(result)}"
    if result.part == "pools":
        class_name = (run.find_baseline(result) or result).module_class_name or "pool"
        return f"The {class_name} named “{result.site}” in {result.model}, on {input_description}"
    if result.model:
        return f"{result.model} on {input_description}"
    return f"Input {input_description}"


def _compute_ratio_noise(
    result: BenchmarkResult, other: BenchmarkResult | None, field: str = "both_us"
) -> float:
    """Return the relative noise of the ratio of two timings."""
    if result is other:
        return 0
    return getattr(result, field).relative_noise + getattr(other, field).relative_noise


def _make_bar(result: BenchmarkResult, value: float, relative_noise: float, is_slower: bool = False) -> _Bar:
    color = _COMPETITOR_COLOR
    if result.is_under_test:
        color = _SLOWER_COLOR if is_slower else _UNDER_TEST_COLOR
    return _Bar(_format_label(result), value, value * relative_noise, color)


def _make_panels(run: Run, make_bar: Callable[[BenchmarkResult], _Bar | None]) -> list[_Panel]:
    return [
        _Panel(_format_panel_title(run, group[0]), list(filter(None, map(make_bar, group))))
        for group in group_by_input(run.results.values())
        if not run.is_unreplaced_pool(group[0])
    ]


def _create_figure(run: Run, title: str, width: float, height: float) -> Figure:
    figure = Figure(figsize=(width, height + _MARGIN), layout="constrained")
    figure.suptitle(title if run.on_gpu else f"{title}\n{tables.CPU_NOTICE}", fontsize=10)
    environment = environments.format_short_environment(run.environments[0])
    figure.supxlabel(f"{_ERROR_BAR_CAPTION}\n{_wrap_text(environment, width)}", fontsize=8)
    return figure


def _wrap_text(text: str, width_inches: float) -> str:
    return textwrap.fill(escape_text(text), int(width_inches * _CHARACTERS_PER_INCH))


def _plot_panels(
    run: Run,
    panels: list[_Panel],
    title: str,
    value_format: str,
    is_ratio: bool = True,
    panel_width: float = _PANEL_WIDTH,
) -> Figure | None:
    """Draw two panels per row. Ratios share one scale, whereas times differ too much between inputs."""
    panels = [panel for panel in panels if panel.bars]
    if not panels:
        return None
    bar_counts = [max(len(panel.bars) for panel in row) for row in itertools.batched(panels, 2)]
    row_count = len(bar_counts)
    figure = _create_figure(
        run, title, 2 * panel_width, _BAR_HEIGHT * sum(bar_counts) + _MARGIN / 2 * row_count
    )
    grid = figure.add_gridspec(row_count, min(len(panels), 2), height_ratios=bar_counts)
    title_width = 0.62 * 2 * panel_width / grid.ncols  # The bars' labels may take the rest.
    extents = [max(bar.value + bar.error for bar in panel.bars) for panel in panels]
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(grid[index])
        _draw_bars(axes, panel.bars, value_format)
        axes.axvline(1 if is_ratio else 0, color="black", linewidth=0.6, zorder=0)
        axes.set_title(_wrap_text(panel.title, title_width), loc="left")
        extent = max(1, *extents) if is_ratio else extents[index]
        axes.set(xlim=(0, 1.2 * extent), ylim=(bar_counts[index // 2] - 0.5, -0.5))
    return figure


def _draw_bars(axes: Axes, bars: list[_Bar], value_format: str) -> None:
    container = axes.barh(
        range(len(bars)),
        [bar.value for bar in bars],
        xerr=[bar.error for bar in bars],
        error_kw={"elinewidth": 0.8, "capthick": 0.8, "capsize": 2},
        color=[bar.color for bar in bars],
        tick_label=[bar.label for bar in bars],
    )
    background = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}  # Covers the vertical line.
    axes.bar_label(container, [value_format.format(bar.value) for bar in bars], padding=3, bbox=background)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
