"""Compares two stored runs, to detect performance regressions."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.speed import csv_export, environments, options, tables
from triton_pool.bench.speed.results import BenchmarkResult, Run
from triton_pool.bench.speed.tables import Section
from triton_pool.bench.speed.timing import Timing

DEFAULT_THRESHOLD_PERCENT = 10
_REGRESSION_VERDICTS = ("missing", "fails", "slower")


class Change(NamedTuple):
    """How one case differs between the runs. The fields are CSV columns."""

    before_us: float | None
    after_us: float | None
    ratio: float | None = None
    noise: float | None = None
    verdict: str = ""


def compare_runs(
    before: Run, after: Run, threshold_percent: float, markdown: bool, csv_path: Path | None
) -> int:
    """Print the comparison. Return 1 if a case under test is slower, fails or is missing, and 0 otherwise."""
    setting_rows = _make_setting_rows(before, after)
    _check_comparable(before, after, [row["setting"] for row in setting_rows])
    changes = [
        (result, _compare_results(result, after.results.get(key), threshold_percent / 100))
        for key, result in before.results.items()
    ]
    added_rows = [{"case": str(result)} for key, result in after.results.items() if key not in before.results]
    differences = environments.find_differences(before.environments[0], after.environments[0])
    environment_rows = [
        {"what": name, "before": str(old), "after": str(new)} for name, (old, new) in differences.items()
    ]
    sections = [
        Section("Only in the second run", 1, added_rows),
        Section("Before and after", 2, [_make_change_row(result, change) for result, change in changes]),
        Section("Differences between the settings", 3, setting_rows),
        Section("Differences between the environments", 3, environment_rows),
    ]

    verdicts = Counter(change.verdict for result, change in changes if result.is_under_test)
    footer = []
    if not environment_rows and not setting_rows:
        footer.append("The settings and environments differ only in their dates.")
    if not (before.on_gpu and after.on_gpu):
        footer.append(tables.CPU_NOTICE)
    footer.append(
        f"Of {verdicts.total()} cases of ours or yours, {verdicts['missing']} are missing from the second "
        f"run, {verdicts['fails']} now fail, and {verdicts['slower']} are slower by more than both "
        f"{threshold_percent:g}% and the noise."
    )
    if verdicts["missing"]:
        footer.append("To compare only a part of the first run, name it with --layer, --shape and so on.")
    tables.print_sections(sections, footer, markdown)
    if csv_path:
        rows = [result.get_label_fields() | change._asdict() for result, change in changes]
        csv_export.write_rows(csv_path, rows)
    return 1 if any(verdicts[verdict] for verdict in _REGRESSION_VERDICTS) else 0


def _check_comparable(before: Run, after: Run, differing_options: list[str]) -> None:
    def has_case_under_test(run: Run) -> bool:
        return any(result.is_under_test for result in run.results.values())

    if not before.results.keys() & after.results.keys():
        details = f"; they differ in {', '.join(differing_options)}" if differing_options else ""
        raise UsageError(f"the two runs have no case in common{details}")
    if has_case_under_test(after) and not has_case_under_test(before):
        raise UsageError("the first run has no case of ours or yours, so there is nothing to compare with")


def _make_setting_rows(before: Run, after: Run) -> list[tables.Row]:
    """Return a row for each option that has values in only one of the runs."""

    def collect_values(run: Run, option: str) -> set[str]:
        return {str(value) for result in run.results.values() if (value := getattr(result, option))}

    rows = []
    for option in (*options.SELECTION_OPTIONS, "seconds"):
        old, new = collect_values(before, option), collect_values(after, option)
        if old != new:
            rows.append(
                {
                    "setting": f"--{option}",
                    "only before": " ".join(sorted(old - new)),
                    "only after": " ".join(sorted(new - old)),
                }
            )
    return rows


def _compare_results(old: BenchmarkResult, new: BenchmarkResult | None, threshold: float) -> Change:
    before = _get_timing(old)
    after = _get_timing(new) if new else None
    if before is None or after is None:
        verdict = ""
        if new and new.error:
            verdict = "" if old.error else "fails"
        elif before:
            verdict = "missing"
        elif old.error and after:
            verdict = "mended"
        return Change(before.median if before else None, after.median if after else None, verdict=verdict)
    ratio = after.median / before.median
    if old.part == "first_call":  # A single sample gives no estimate of the noise.
        return Change(before.median, after.median, ratio)
    noise = before.relative_noise + after.relative_noise
    max_ratio = 1 + max(threshold, noise)
    verdict = ""
    if ratio > max_ratio:
        verdict = "slower"
    elif ratio < 1 / max_ratio:
        verdict = "faster"
    return Change(before.median, after.median, ratio, noise, verdict)


def _get_timing(result: BenchmarkResult) -> Timing | None:
    if result.first_call_s:
        microseconds = result.first_call_s * 1e6
        return Timing(microseconds, microseconds, microseconds)
    return result.both_us or result.wall_us


def _make_change_row(result: BenchmarkResult, change: Change) -> tables.Row:
    return {
        "case": str(result),
        "verdict": change.verdict,
        "before µs": tables.format_microseconds(change.before_us),
        "after µs": tables.format_microseconds(change.after_us),
        "after / before": tables.format_optional(change.ratio, "{:.2f}×"),
        "noise": tables.format_optional(change.noise, "±{:.0%}"),
    }
