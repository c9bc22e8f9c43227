"""Every output file is replaced atomically, and only if it is unedited."""

import errno
import os
from unittest import mock

import pytest
from matplotlib.figure import Figure

from triton_pool.bench.commands import visit
from triton_pool.bench.common import file_io
from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.experiments import options
from triton_pool.bench.speed import csv_export, plots
from triton_pool.bench.speed.results import Run, load_run

WRITERS = {
    "run.json": lambda path, run: run.save_json(path),
    "rows.csv": csv_export.write_run,
    "bandwidth.svg": lambda path, run: next(plots.write_plots(run, path.parent, "svg")),
    "figure.pdf": lambda path, run: options.save_figure(Figure(), path),
    "headline.md": lambda path, run: visit._write_headline(path.parent),
}


@pytest.fixture
def short_run(version_1_path, tmp_path):
    """A run of two results, saved where `visit` reads it."""
    stored_run = load_run([version_1_path])
    run = Run(stored_run.environments, list(stored_run.results.values())[:2])
    run.save_json(tmp_path / "bench.json")
    return run


@pytest.mark.parametrize(
    ("file_name", "edit"),
    [
        ("rows.csv", lambda content: content.replace(b"\r\n", b",extra\r\n")),
        ("rows.csv", lambda content: content.replace(b"\r\n", b",extra\r\n", 1)),
        ("rows.csv", lambda content: content.replace(b"hardware,", b"my hardware,")),
        ("rows.csv", lambda content: content.replace(b",,", b",my note,", 1)),
        ("rows.csv", lambda content: content + b"total,=SUM(H2:H3)\r\n"),
        ("rows.csv", lambda content: content + "remarqué".encode("cp1252")),
        ("headline.md", lambda content: content + b"My notes\n"),
        ("bandwidth.svg", lambda content: content.replace(b"</svg>", b"<text>extra</text></svg>")),
    ],
)
def test_unedited_file_is_replaced_and_edited_file_is_kept(file_name, edit, short_run, tmp_path):
    path = tmp_path / file_name
    for _ in range(2):
        WRITERS[file_name](path, short_run)
    edited_content = edit(path.read_bytes())
    path.write_bytes(edited_content)
    with pytest.raises(UsageError, match=f"{file_name}: it may have been edited"):
        WRITERS[file_name](path, short_run)
    assert path.read_bytes() == edited_content


def test_csv_file_with_reordered_rows_is_replaced(short_run, tmp_path):
    path = tmp_path / "rows.csv"
    csv_export.write_run(path, short_run)
    original_content = path.read_bytes()
    header, *body = original_content.splitlines()
    path.write_bytes(b"\n".join([header, *body[::-1], b"", b""]))
    csv_export.write_run(path, short_run)
    assert path.read_bytes() == original_content


@pytest.mark.parametrize("file_name", WRITERS)
def test_full_disk_leaves_the_old_file_and_no_temporary_file(file_name, short_run, tmp_path, monkeypatch):
    path = tmp_path / file_name
    WRITERS[file_name](path, short_run)
    old_content = path.read_bytes()
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(UsageError, match=f"cannot write .*{file_name}: No space left"):
        WRITERS[file_name](path, short_run)
    assert path.read_bytes() == old_content
    assert not list(tmp_path.glob(".*"))


def test_interrupt_leaves_the_old_file_and_no_temporary_file(result_path, monkeypatch):
    file_io.save_json(result_path, [1])
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        file_io.save_json(result_path, [2])
    assert [path.read_text() for path in result_path.parent.iterdir()] == ["[1]\n"]


def test_symlink_and_permissions_are_preserved(result_path, tmp_path):
    result_path.touch(0o600)
    link = tmp_path / "latest.json"
    link.symlink_to(result_path)
    file_io.write_atomically(link, b"new")
    assert link.is_symlink()
    assert result_path.read_bytes() == b"new"
    assert result_path.stat().st_mode & 0o777 == 0o600


def test_named_pipe_is_not_replaced(run_bench, result_path, capsys):
    os.mkfifo(result_path)
    assert run_bench() == 2
    assert "not a regular file" in capsys.readouterr().err
    assert result_path.is_fifo()
