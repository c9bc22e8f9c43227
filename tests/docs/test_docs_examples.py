"""The manual's examples run, its commands parse and its relative links resolve."""

import shlex
import sys
from unittest import mock

import pytest
from support.documentation import DOCS_DIRECTORY, REPOSITORY_ROOT, find_in_page, read_code_blocks

from triton_pool.bench import cli

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
TESTING_PAGE = DOCS_DIRECTORY / "testing.md"


def find_matches_by_page(pattern):
    """Return the pytest parameters `(page, matches)` for every page that contains `pattern`."""
    return [
        pytest.param(page, matches, id=page.name)
        for page in PAGES
        if (matches := find_in_page(page, pattern))
    ]


@pytest.mark.usefixtures("reference_backend")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TESTING_PAGE and read_code_blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = read_code_blocks(page, "python")
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, page.name, "exec"), namespace)
    assert any("triton_pool" in block for block in blocks)


def test_testing_tutorial_finds_fixes_and_benchmarks_its_bug(tmp_path, monkeypatch, capsys):
    kernel_source, test_source = read_code_blocks(TESTING_PAGE, "python")
    check_args, bench_args = (shlex.split(block)[1:] for block in read_code_blocks(TESTING_PAGE, "sh"))
    buggy_line, fixed_line = (line[1:] for line in read_code_blocks(TESTING_PAGE, "diff")[0].splitlines())
    (documented_report,) = read_code_blocks(TESTING_PAGE, "text")

    def install_module(directory, source):
        directory.mkdir()
        (directory / "my_pool.py").write_text(source, encoding="utf-8")
        monkeypatch.chdir(directory)
        monkeypatch.syspath_prepend(directory)
        sys.modules.pop("my_pool", None)

    install_module(tmp_path / "buggy", kernel_source)
    assert cli.main([*check_args, "--quick", "--jobs", "0"]) == 1
    report = capsys.readouterr().out
    assert documented_report in report.replace(", device='cuda:0'", "")
    replay_line = report.splitlines()[-1].strip()
    with pytest.raises(AssertionError, match="got -10000"):
        exec(replay_line, {})

    install_module(tmp_path / "fixed", kernel_source.replace(buggy_line, fixed_line))
    assert cli.main(check_args) == 0
    exec(test_source, {})
    small_case = "--shape 2x3x8x8 --dtype float32 --layout nchw --layer det2 --seconds 0.001 --jobs 0"
    assert cli.main([*bench_args, *small_case.split(), "--skip-check"]) == 0
    assert "my_pool" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("page", "commands"), find_matches_by_page(r"^(?:triton-pool|\./run) (?!test)((?:\\\n|[^\n])*)")
)
def test_commands_parse(page, commands):
    for command in commands:
        args = shlex.split(command.replace("\\\n", " "), comments=True)
        module_name = cli.COMMANDS[args[0]][0]
        with mock.patch(f"triton_pool.bench.{module_name}.run", return_value=0):
            assert cli.main(args) == 0, command


@pytest.mark.parametrize(("page", "links"), find_matches_by_page(r"\]\((?!https?:)([^()#\s]+)[)#]"))
def test_relative_links_resolve(page, links):
    assert [link for link in links if not (page.parent / link).exists()] == []
