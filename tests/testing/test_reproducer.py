"""A failure's input is shrunk, and its replay line reproduces it."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import faulty_kernels
import pytest
import torch
import torch.nn.functional as F
from faulty_kernels import max_pool_from_zero, max_pool_oracle

from triton_pool.bench.cli import main
from triton_pool.testing import check

max_pool = partial(F.max_pool2d, kernel_size=2)


def test_failure_shrinks_to_one_window_and_replays(select_cases):
    select_cases("all negative")
    (failure,) = check(max_pool_from_zero, max_pool_oracle, dtypes=[torch.float32]).failures
    assert "1 of 1 elements exceed the tolerance. The worst is at (0, 0, 0, 0)" in failure.message
    functions = "faulty_kernels.max_pool_from_zero, faulty_kernels.max_pool_oracle"
    assert f"replay({functions}, 'all negative', torch.tensor(" in failure.line
    with pytest.raises(AssertionError) as exc_info:
        exec(failure.line, {})
    assert str(exc_info.value) == failure.message
    exec(failure.line.replace("max_pool_from_zero", "max_pool"), {})


@pytest.mark.parametrize(
    "function",
    [
        lambda x: max_pool(x.nan_to_num(0, torch.inf, -torch.inf)),
        lambda x: max_pool(x) * (x.shape[3] <= 512),
        lambda x: max_pool(x) * (x.stride(3) == 1),
        lambda x: max_pool(x) * (len(x) // len(x)),
    ],
    ids=["NaN", "too large for a literal", "view", "exception"],
)
def test_every_replay_line_reproduces_its_failure(function):
    failures = check(function, max_pool, dtypes=[torch.float64, torch.bfloat16]).failures
    assert failures[0].is_shrunk
    for failure in failures:
        with pytest.raises((AssertionError, ZeroDivisionError)) as exc_info:
            exec(failure.line, {"function": function, "oracle": max_pool})
        assert str(exc_info.value).splitlines()[0] in failure.message


def test_replay_line_fails_in_a_new_process_until_the_kernel_is_fixed(
    tmp_path, monkeypatch, select_cases, capsys
):
    directory = tmp_path / "it's a $directory"
    directory.mkdir()
    source = Path(faulty_kernels.__file__).read_text(encoding="utf-8")
    path = directory / "copied_kernels.py"
    path.write_text(source, encoding="utf-8")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    select_cases("all negative")

    assert main(
        ["check", f"--kernel={path}:max_pool_from_zero", f"--oracle={path}:max_pool_oracle", "--jobs=0"]
    )
    line = capsys.readouterr().out.splitlines()[-1].strip()
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    run_line = partial(subprocess.run, [sys.executable, "-c", line], capture_output=True, text=True)
    assert run_line().stderr.splitlines()[-1].endswith("got 0")

    path.write_text(source.replace('max_pool(x, "initializes to zero")', "max_pool(x)"), encoding="utf-8")
    assert run_line().returncode == 0
