"""`triton-pool check`, on this package's kernels and on a user's, with and without workers."""

import collections
import functools
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.tensors import make_image

import triton_pool
from triton_pool.bench.cli import main
from triton_pool.bench.commands import check
from triton_pool.bench.common import workers
from triton_pool.core.geometry import is_channels_last
from triton_pool.runtime import backend
from triton_pool.testing.operations import OPERATIONS, PAPER_LAYERS, SampleCall

USER_CODE = """
import torch
def oracle(x): return torch.nn.functional.max_pool2d(x, 2)
def pool_and_clamp(x): return oracle(x).clamp(min=-100)
def fail_at_7_channels(x): return oracle(x) * (x.shape[1] != 7)
def pool_and_detach(x): return oracle(x).detach()
"""


@pytest.fixture
def check_user_kernel(tmp_path, monkeypatch):
    """Return a function that runs the command on a function of `USER_CODE`, and returns the exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("user_pools.py").write_text(USER_CODE)
    return lambda name, *options: main(
        ["check", "--kernel", f"user_pools.py:{name}", "--oracle", "user_pools.py:oracle", *options]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda package, x: package.det_pool2d(x) * (1.0001 if package is triton_pool else 1),
            "elements exceed the tolerance",
        ),
        (lambda package, x: 2 * x, "no kernel ran"),
        (lambda package, x: x if package is not triton_pool else 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_mismatch_fails_the_command(call, message, monkeypatch, capsys):
    for table in ("PAPER_LAYERS", "OPERATIONS"):
        monkeypatch.setattr(check, table, {"faulty": SampleCall(call)})
    monkeypatch.setattr(check, "_make_input", lambda quick, layout, rank: make_image(1, 2, 4, 8))
    assert main(["check", "--quick", "--jobs", "0"]) == 1
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.startswith("MISMATCH: faulty, float32, channels_last")
    assert message in last_line


def test_workers_check_operations_and_progress_is_logged(monkeypatch, capsys):
    monkeypatch.setattr(check, "OPERATIONS", {"alias loss": None})  # The workers import the real table.
    assert main(["check", "--jobs", "2"]) == 0
    output, progress = capsys.readouterr()
    assert "All within tolerance." in output
    assert "in 2 worker processes" in progress
    assert [line[:4] for line in progress.splitlines()[1:]] == ["[1/4", "[2/4", "[3/4", "[4/4"]


@pytest.mark.parametrize("options", [[], ["--full"]], ids=["default", "full"])
def test_every_operation_runs_in_every_dtype_and_both_layouts(options, monkeypatch):
    tasks_by_name = collections.defaultdict(list)

    def record_task(task, quick):
        tasks_by_name[task.name].append(task)
        return check.OperationResult(error=0)

    monkeypatch.setattr(check, "_run_operation_task", record_task)
    assert main(["check", "--jobs", "0", *options]) == 0
    for name in OPERATIONS:
        tasks = tasks_by_name[name]
        assert len({task.dtype for task in tasks}) == 4
        assert len({task.layout for task in tasks}) == 2
        assert len(tasks) == (8 if "--full" in options or name in PAPER_LAYERS else 4)


@pytest.mark.parametrize(("name", "rank"), [("1-D up db2 interleaved", 1), ("3-D fixed haar", 3)])
def test_1d_and_3d_operations_are_checked_in_both_layouts(name, rank):
    inputs = [check._make_input(False, layout, rank) for layout in check.LAYOUTS]
    assert [x.ndim - 2 for x in inputs] == [rank, rank]
    assert [is_channels_last(x) for x in inputs] == [False, True]
    assert [x.shape[-1] % 2 for x in inputs] == [0, 1]
    task = check.CheckTask(name, torch.float32, "channels_last")
    assert check._run_operation_task(task, quick=False).failure_message == ""


def test_worker_crash_fails_its_task(monkeypatch, capsys):
    monkeypatch.setattr(
        workers.WorkerPool, "run_tasks", lambda self, _, tasks: [(task, None) for task in tasks]
    )
    assert main(["check", "--quick"]) == 1
    assert "its worker process crashed" in capsys.readouterr().out


def test_worker_checks_a_user_kernel_and_the_replay_line_fails(check_user_kernel, capsys):
    assert check_user_kernel("pool_and_clamp", "--jobs", "1") == 1
    report = capsys.readouterr().out
    assert "8 of 255 cases failed" in report
    with pytest.raises(AssertionError, match="expected -inf, got -100"):
        exec(report.splitlines()[-1].strip(), {})


def test_kernel_without_a_backward_pass_needs_no_gradients_option(check_user_kernel):
    run_command = functools.partial(check_user_kernel, "pool_and_detach", "--quick", "--jobs", "0")
    assert run_command() == 1
    assert run_command("--no-gradients") == 0


def test_shape_and_spatial_dims_options_are_applied(check_user_kernel, capsys):
    run_command = functools.partial(check_user_kernel, "fail_at_7_channels", "--quick", "--jobs", "0")
    assert run_command() == 0
    assert run_command("--shape", "1x2x4x4", "2x7x4x4") == 1
    assert run_command("--spatial-dims", "1") == 0
    assert "Tested as a 1-D pool" in capsys.readouterr().out


@pytest.mark.parametrize("shape", ["8", "2x0x4x4", "2,3,4,4", "2x3x-4x4"])
def test_invalid_shape_is_rejected(shape, check_user_kernel, capsys):
    with pytest.raises(SystemExit, match="2"):
        check_user_kernel("oracle", "--shape", shape)
    assert f"{shape!r} is not two or more positive sizes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--kernel torch:abs", "must be given together"),
        ("--kernel torch:abs --oracle torch:missing", "cannot load torch:missing"),
        ("--no-gradients", "needs --kernel"),
        ("--shape 1x2x4x4", "--shape needs --kernel"),
        ("--spatial-dims 3", "--spatial-dims needs --kernel"),
        ("--jobs -1", "0 or more"),
    ],
)
def test_usage_error_prints_one_line(options, message, capsys):
    assert main(["check", *options.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_options_are_forwarded_to_the_interpreter_process_without_a_gpu(monkeypatch):
    monkeypatch.setattr(backend, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    options = ["--quick", "--no-gradients", "--kernel=a:b", "--oracle=a:c", "--spatial-dims=1", "--jobs=0"]
    options += ["--shape=2x3x8", "--shape=1x1x9"]
    with mock.patch.object(subprocess, "run", return_value=mock.Mock(returncode=1)) as mock_run:
        assert main(["check", *options]) == 1
    assert mock_run.call_args.args[0][3:] == ["check", *options]
    assert mock_run.call_args.kwargs["env"]["TRITON_INTERPRET"] == "1"
