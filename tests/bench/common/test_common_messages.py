"""Escaping of control characters and Markdown syntax in every kind of output."""

import io
import json
import sys
from xml.etree import ElementTree

import pytest

from triton_pool.bench.cli import main
from triton_pool.bench.common.messages import escape_text

UNPRINTABLE_NAME = "a\x1b[2J\x9b\n\udc80<b>"
ESCAPED_NAME = r"a\x1b[2J\x9b\n\udc80<b>"


def test_printable_text_is_unchanged():
    name = "写真\u3000نیم\u200cفاصله é C:\\data"
    assert escape_text(name) == name


def test_only_markdown_syntax_is_escaped():
    assert escape_text("__init__ channels_last &lt;", markdown=True) == r"\_\_init\_\_ channels_last \&lt;"


def test_tables_print_on_an_ascii_terminal(version_1_path, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main(["bench", "--load", str(version_1_path)]) == 0
    assert rb"64\xd76\xd728\xd728 (lenet1)" in terminal.buffer.getvalue()


@pytest.fixture
def unprintable_run_path(result_path, version_1_path):
    """A result file with UNPRINTABLE_NAME in its environment and in a row."""
    content = json.loads(version_1_path.read_text())
    content["environment"]["cpu"] = UNPRINTABLE_NAME
    overrides = {"note": UNPRINTABLE_NAME, "contender": f"user{UNPRINTABLE_NAME}"}
    content["results"] = [content["results"][0] | overrides]
    result_path.write_text(json.dumps(content))
    return str(result_path)


def test_control_characters_are_escaped_in_terminal_plot_and_csv(unprintable_run_path, tmp_path, capsys):
    directory = tmp_path / "b\x1bell"
    options = ["--plots", str(directory), "--plot-format", "svg", "--csv", str(directory / "rows.csv")]
    assert main(["bench", "--load", unprintable_run_path, *options]) == 0
    assert main(["bench", "--load", str(directory / "absent.json")]) == 2
    svg_text = " ".join(ElementTree.parse(directory / "contenders.svg").getroot().itertext())
    stdout, stderr = capsys.readouterr()
    for text in (stdout, svg_text, (directory / "rows.csv").read_text("utf-8")):
        assert f"CPU ({ESCAPED_NAME}" in text
        assert "\x1b" not in text
    assert stderr.count(r"b\x1bell") == 2


def test_html_tag_is_escaped_in_markdown(unprintable_run_path, capsys):
    assert main(["bench", "--load", unprintable_run_path, "--markdown"]) == 0
    stdout = capsys.readouterr().out
    assert stdout.count("<b>") == stdout.count(r"\<b>") == 4
