"""Exports results as CSV. Each row ends with a checksum, so that an edited file is not overwritten."""

import csv
import io
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from triton_pool.bench.common.file_io import check_replaceable, write_atomically
from triton_pool.bench.common.messages import escape_text
from triton_pool.bench.speed.cases import LABEL_FIELDS
from triton_pool.bench.speed.results import BenchmarkResult, Run
from triton_pool.bench.speed.shapes import format_shape

_MARKER = ",".join(LABEL_FIELDS)  # The start of the header.
_ENCODING = "utf-8-sig"  # Excel needs the byte-order mark to detect UTF-8.


def check_output_file(path: Path) -> None:
    check_replaceable(path, _MARKER, _is_unedited)


def write_run(path: Path, run: Run) -> None:
    write_rows(path, [_make_row(run, result) for result in run.results.values()])


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    check_output_file(path)
    columns = list(rows[0]) if rows else LABEL_FIELDS
    header = [*columns, "checksum"]
    body = [_append_checksum(header, [_format_cell(row.get(column)) for column in columns]) for row in rows]
    buffer = io.StringIO()
    csv.writer(buffer).writerows([header, *body])
    write_atomically(path, buffer.getvalue().encode(_ENCODING), _MARKER)


def _make_row(run: Run, result: BenchmarkResult) -> dict[str, Any]:
    row = {}
    for name, value in result.to_dict().items():
        if name.endswith("_us"):
            row[name], row[f"{name}_q1"], row[f"{name}_q3"] = value or (None, None, None)
        else:
            row[name] = value
    baseline = run.find_baseline(result)
    return row | {
        "size": format_shape(result.size),
        "gb_per_s": result.bandwidth,
        "share_of_copy": run.compute_bandwidth_fraction(result),
        "against": baseline.layer if baseline else None,
        "speedup": run.compute_speedup(result),
        "hardware": run.hardware,
    }


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        return str(value)
    if value.startswith(("=", "+", "-", "@")):  # A spreadsheet would evaluate it as a formula.
        return f"'{escape_text(value)}"
    return escape_text(value)


def _append_checksum(header: list[str], cells: list[str]) -> list[str]:
    checksum = zlib.crc32(json.dumps([header, cells]).encode())
    return [*cells, f"crc{checksum:08x}"]  # The prefix keeps a spreadsheet from parsing it as a number.


def _is_unedited(content: bytes) -> bool:
    """Sorting or deleting rows does not count as an edit, because overwriting then loses no data."""
    try:
        header, *body = csv.reader(io.StringIO(content.decode(_ENCODING), newline=""))
    except (ValueError, csv.Error):
        return False
    if header[-1:] != ["checksum"]:
        return False
    return all(row == _append_checksum(header, row[:-1]) for row in body if row)
