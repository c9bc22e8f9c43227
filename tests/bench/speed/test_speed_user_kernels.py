"""`triton-pool bench --kernel`, and the loading of a user's function."""

import sys

import pytest

from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.common.user_code import load_function
from triton_pool.bench.speed.results import load_run
from triton_pool.runtime import backend

SOURCE = """
import torch
from torch import nn

oracle = nn.MaxPool2d(2)
constant = 42

def correct(x):
    return -torch.nn.functional.max_pool2d(x, 2).neg()

def detached(x):
    return correct(x.detach())

def wrong_interior(x):
    y = correct(x)
    y[1, 1] += 1
    return y

def wrong_gradient(x):
    return correct(2 * x - x.detach())

def launch_triton(x):
    import triton

    triton.jit(correct)[(1,)](x)
"""
# Ends with the option whose value each test appends.
OPTIONS = "--shape 3x3x8x8 --layout nchw --layer det2 --oracle user_pool.py:oracle --kernel"


@pytest.fixture(autouse=True)
def source_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    sys.modules.pop("user_pool", None)  # Another test file may have imported a module of this name.
    (tmp_path / "user_pool.py").write_text(SOURCE)
    yield tmp_path / "user_pool.py"
    sys.modules.pop("user_pool", None)


def load_kernel_result(result_path):
    (result,) = (result for result in load_run([result_path]).list_results("layers") if ":" in result.layer)
    return result


@pytest.mark.parametrize("spec", ["user_pool:correct", "user_pool.py:correct", "./user_pool.py:correct"])
def test_function_loads_from_the_current_directory(spec):
    assert load_function(spec).__name__ == "correct"


def test_file_with_windows_encoding_and_line_endings_loads(source_path):
    source_path.with_name("POOL.PY").write_text(SOURCE, "utf-8-sig", newline="\r\n")
    assert load_function("POOL.PY:correct").__name__ == "correct"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("user_pool", "neither module:function"),
        ("absent.py:correct", "there is no file absent.py"),
        ("absent:correct", "No module named 'absent'"),
        ("user_pool:absent", "no attribute 'absent'"),
        ("user_pool:constant", "not a function"),
    ],
)
def test_load_error_names_the_cause(spec, message):
    with pytest.raises(UsageError, match=message):
        load_function(spec)


def test_kernel_is_timed_against_its_oracle_and_stored_without_its_directory(
    run_bench, result_path, source_path, capsys
):
    assert run_bench(f"{OPTIONS} {source_path}:correct") == 0
    run = load_run([result_path])
    expected_layers = {"copy", "max", "avg", "oracle", "user_pool.py:correct", "det2"}
    assert {result.layer for result in run.list_results("layers")} == expected_layers
    kernel_result = load_kernel_result(result_path)
    oracle_result = run.find_variant(kernel_result, "oracle", "user")
    assert run.compute_speedup(kernel_result) == oracle_result.both_us.median / kernel_result.both_us.median
    assert "user_pool.py:correct" in capsys.readouterr().out
    assert str(source_path.parent) not in result_path.read_text()


@pytest.mark.parametrize(("name", "quantity"), [("wrong_interior", "output"), ("wrong_gradient", "gradient")])
def test_wrong_kernel_is_not_timed(run_bench, result_path, name, quantity):
    assert run_bench(f"{OPTIONS} user_pool.py:{name}") == 1
    result = load_kernel_result(result_path)
    assert result.both_us is None
    assert f"{quantity} is off" in result.error


def test_kernel_without_gradient_makes_the_run_forward_only(run_bench, result_path, capsys):
    assert run_bench(f"{OPTIONS} user_pool.py:detached --passes both") == 2
    assert "use --passes forward" in capsys.readouterr().err
    assert run_bench(f"{OPTIONS} user_pool.py:detached") == 0
    assert {result.passes for result in load_run([result_path]).list_results("layers")} == {"forward"}


@pytest.mark.skipif(not backend.HAS_TRITON, reason="needs Triton")
def test_triton_kernel_is_never_timed_on_a_cpu(run_bench, result_path):
    assert run_bench(f"{OPTIONS} user_pool.py:launch_triton") == 0
    result = load_kernel_result(result_path)
    assert result.both_us is None
    assert "only a GPU can time" in result.note


def test_resume_rejects_an_edited_kernel(run_bench, source_path, capsys):
    run_bench(f"{OPTIONS} user_pool.py:correct")
    source_path.write_text(SOURCE + "# edited")
    assert run_bench(f"{OPTIONS} user_pool.py:correct", path_option="--resume") == 2
    assert "user_pool.py:correct was" in capsys.readouterr().err
