"""Formats a run as tables, for the terminal or as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from triton_pool.bench.common.messages import escape_text
from triton_pool.bench.speed import environments, plans, shapes, targets
from triton_pool.bench.speed.cases import BenchmarkCase
from triton_pool.bench.speed.layers import PAPER_LAYERS
from triton_pool.bench.speed.results import BenchmarkResult, Run, compute_ratio, group_by_input
from triton_pool.bench.speed.timing import Timing

CPU_NOTICE = "No GPU was used: these are times of the CPU path (the reference), not of the Triton kernels."
# The headline's column title for each pooling layer.
HEADLINE_TITLES = {
    "max": "max pooling",
    "avg": "mean pooling",
    "det2": "determinant",
    "haar": "Haar",
    "scaled_haar": "scaled Haar",
    "adaptive2": "adaptive",
}

Row = dict[str, str]  # From column title to cell.


class Section(NamedTuple):
    title: str
    text_column_count: int  # These leading columns are aligned left, and the rest right.
    rows: list[Row]


def print_run(run: Run, markdown: bool = False) -> None:
    footer = [environments.format_environment(environment) for environment in run.environments]
    if not run.on_gpu:
        footer.append(CPU_NOTICE)
    print_sections(_make_sections(run), footer, markdown)


def print_sections(sections: Iterable[Section], footer: Iterable[str], markdown: bool) -> None:
    """Print each section that has rows, then the lines of `footer`."""
    # Wide enough that no cell is truncated or wrapped.
    console = Console(width=700, markup=False, highlight=False, emoji=False)
    heading_prefix = "### " if markdown else ""
    for title, text_column_count, rows in sections:
        if rows:
            console.print(f"\n{heading_prefix}{escape_text(title, markdown)}", style="bold")
            console.print(_build_table(rows, text_column_count, markdown))
    for line in footer:
        console.print(escape_text(line, markdown), soft_wrap=True)


def _build_table(rows: Sequence[Row], text_column_count: int, markdown: bool) -> Table:
    table = Table(box=box.MARKDOWN if markdown else box.SIMPLE_HEAD, pad_edge=markdown, show_edge=markdown)
    text_columns = list(rows[0])[:text_column_count]
    nonempty_columns = [column for column in rows[0] if any(row[column] for row in rows)]
    for column in nonempty_columns:
        table.add_column(column, justify="left" if column in text_columns else "right")
    for row in rows:
        table.add_row(*(escape_text(row[column], markdown) for column in nonempty_columns))
    return table


def _make_sections(run: Run) -> Iterator[Section]:
    def list_successes(part: str) -> list[BenchmarkResult]:
        return [result for result in run.list_results(part) if not result.error]

    for group in group_by_input(result for result in run.list_results("layers") if result.both_us):
        yield Section(format_input_title(group[0]), 3, [_make_layer_row(run, result) for result in group])
    pool_rows = [
        _make_pool_row(run, result)
        for result in list_successes("pools")
        if result.contender == "ours" and not run.is_unreplaced_pool(result)
    ]
    yield Section("Pools, before and after replace_pooling", 5, pool_rows)
    step_rows = [_make_training_row(run, result) for result in list_successes("training") if result.wall_us]
    yield Section("Training step", 4, step_rows)
    first_call_rows = [_make_first_call_row(result) for result in list_successes("first_call")]
    yield Section("First call, with empty compile caches", 1, first_call_rows)
    yield Section("Notes and failures", 3, list(_make_note_rows(run)))
    # The targets come last, so that they stay visible in a terminal.
    target_results = targets.evaluate_targets(run)
    if any(target_result.case_count for target_result in target_results):
        yield Section("Targets", 4, list(map(_make_target_row, target_results)))


def format_input_title(result: BenchmarkResult) -> str:
    suffix = _format_passes_suffix(result)
    if result.layer == "loss":
        return f"Wavelet loss of one layer{suffix}"
    size = format_size(result.size)
    if not result.shape[0].isdecimal():
        size += f" ({result.shape})"
    return f"{size}, {result.dtype}, {result.layout}, {_format_megabytes(result.input_bytes)} MB{suffix}"


def _make_layer_row(run: Run, result: BenchmarkResult) -> Row:
    baseline = run.find_baseline(result)
    has_launches = result.forward_launches is not None and result.backward_launches is not None
    return {
        "layer": result.layer,
        "contender": f"{result.contender}*" if result.host_gaps else result.contender,
        "against": baseline.layer if baseline else "",
        "fwd µs": _format_median(result.forward_us),
        "bwd µs": _format_median(result.backward_us),
        "both µs": _format_median(result.both_us) if result.passes == "both" else "",
        "±": _format_noise(result.both_us),
        "GB/s": format_optional(result.bandwidth, "{:.0f}" if run.on_gpu else "{:.1f}"),
        "of copy": format_optional(run.compute_bandwidth_fraction(result), "{:.0%}"),
        "speed-up": format_optional(run.compute_speedup(result), "{:.2f}×"),
        "host fwd µs": _format_median(result.forward_host_us),
        "wall µs": _format_median(result.wall_us),
        "launches": f"{result.forward_launches}+{result.backward_launches}" if has_launches else "",
        "peak MB": _format_megabytes(result.peak_bytes),
        "saved MB": _format_megabytes(result.saved_bytes),
    }


def _make_pool_row(run: Run, result: BenchmarkResult) -> Row:
    baseline = run.find_baseline(result)
    return {
        "model": f"{result.shape}, {result.dtype}, {result.layout}{_format_passes_suffix(result)}",
        "pool": result.site or "",
        "was": baseline.module_class_name if baseline else "",
        "input": format_size(result.size),
        "layer": result.layer if result.both_us else f"{result.layer}: left",
        "before µs": _format_median(baseline.both_us if baseline else None),
        "after µs": _format_median(result.both_us),
        "speed-up": format_optional(run.compute_speedup(result), "{:.2f}×"),
    }


def _make_training_row(run: Run, result: BenchmarkResult) -> Row:
    baseline = run.find_baseline(result)
    return {
        "model": result.model or "",
        "input": f"{format_size(result.size)}, {result.dtype}, {result.layout}",
        "pooling": format_layer(result),
        "contender": result.contender,
        "step µs": _format_median(result.wall_us),
        "±": _format_noise(result.wall_us),
        "time ratio": format_optional(compute_ratio(result, baseline, "wall_us"), "{:.3f}"),
        "peak MB": _format_megabytes(result.peak_bytes),
        "peak ratio": format_optional(compute_ratio(result, baseline, "peak_bytes"), "{:.3f}"),
    }


def _make_first_call_row(result: BenchmarkResult) -> Row:
    return {"case": str(result), "s": format_optional(result.first_call_s, "{:.2f}")}


def _make_note_rows(run: Run) -> Iterator[Row]:
    for result in run.results.values():
        if result.error:
            yield {"case": str(result), "outcome": "failed", "why": result.error}
        elif result.note:
            outcome = "timed, but" if result.both_us else "not timed"
            yield {"case": str(result), "outcome": outcome, "why": result.note}
    if any(result.host_gaps for result in run.results.values()):
        yield {"case": "marked *", "outcome": "timed, but", "why": "the GPU had to wait for the host"}


def _make_target_row(target_result: targets.TargetResult) -> Row:
    target = target_result.target
    met_count = target_result.case_count - target_result.miss_count
    return {
        "what": target.description,
        "target": target.bound_description,
        "status": target_result.status,
        "worst case": str(target_result.worst_case or "").removesuffix(" ours"),
        "worst": format_optional(target_result.worst_value, target.metric_format),
        "geo. mean": format_optional(target_result.geometric_mean, target.metric_format),
        "cases met": f"{met_count}/{target_result.case_count}" if target_result.case_count else "",
    }


def format_headline(run: Run) -> str:
    """Return one Markdown table of the papers' four layers, max pooling, mean pooling and a copy."""
    header = ["input", "copy", *HEADLINE_TITLES.values()]
    rows = [header, ["---"] * len(header)]
    for title, results in collect_headline_results(run).items():
        rows.append([title, *(_format_headline_cell(run, result) for result in results.values())])
    notice = "The smallest map is timed with the host's work included." if run.on_gpu else CPU_NOTICE
    environment = environments.format_short_environment(run.environments[0])
    return "\n".join(
        [
            *(f"| {' | '.join(row)} |" for row in rows),
            "",
            "Forward plus backward in bfloat16: the time, the speed against `max_pool2d`, and the share of",
            f"copy bandwidth on the fewest bytes. {notice}",
            f"{escape_text(environment, markdown=True)}.",
        ]
    )


def collect_headline_results(run: Run) -> dict[str, dict[str, BenchmarkResult | None]]:
    """Map the title of each headline input that has any result to its results by layer."""
    results_by_title = {}
    for input_spec in plans.list_headline_inputs(run.on_gpu):
        copy_case = BenchmarkCase(*input_spec, "copy", "torch")
        results = {
            layer: run.find_variant(copy_case, layer, "ours" if layer in PAPER_LAYERS else "torch")
            for layer in ("copy", *HEADLINE_TITLES)
        }
        if any(results.values()):
            results_by_title[f"{format_size(copy_case.size)}, {input_spec.layout}"] = results
    return results_by_title


def get_headline_field(run: Run, result: BenchmarkResult) -> str:
    """Return the timing to report. Small inputs are host-bound, so their device time would be misleading."""
    return "wall_us" if run.on_gpu and result.shape in shapes.SMALL else "both_us"


def compute_headline_speedup(run: Run, result: BenchmarkResult) -> float | None:
    return compute_ratio(run.find_variant(result, "max"), result, get_headline_field(run, result))


def _format_headline_cell(run: Run, result: BenchmarkResult | None) -> str:
    if result is None:
        return "not measured"
    if result.error:
        return "**failed**"
    field = get_headline_field(run, result)
    is_device_time = field == "both_us"
    if result.layer == "copy":
        return format_optional(result.bandwidth, "{:.0f} GB/s") if is_device_time else ""
    items = []
    if timing := getattr(result, field):
        items.append(f"{_format_median(timing)} µs")
    if result.layer != "max" and (speedup := compute_headline_speedup(run, result)):
        items.append(f"{speedup:.2f}×" if speedup >= 1 else f"**{speedup:.2f}× (slower)**")
    if (
        result.layer in PAPER_LAYERS
        and is_device_time
        and (fraction := run.compute_bandwidth_fraction(result))
    ):
        items.append(f"{fraction:.0%}")
    return ", ".join(items)


def format_layer(result: BenchmarkResult) -> str:
    is_original_model = result.model and result.provider == "torch"
    return "as it comes" if is_original_model else result.layer


def format_size(size: Sequence[int]) -> str:
    return shapes.format_shape(size, "×")


def format_optional(value: float | None, template: str) -> str:
    return "" if value is None else template.format(value)


def format_microseconds(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _format_median(timing: Timing | None) -> str:
    return format_microseconds(timing.median if timing else None)


def _format_noise(timing: Timing | None) -> str:
    return f"{timing.relative_noise:.0%}" if timing else ""


def _format_megabytes(byte_count: int | None) -> str:
    return "" if byte_count is None else f"{byte_count / 1e6:.1f}"


def _format_passes_suffix(result: BenchmarkResult) -> str:
    return ", forward only" if result.passes == "forward" else ""
