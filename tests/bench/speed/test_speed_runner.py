"""Batches, precompilation in workers, the time budget, and resuming a run."""

import contextlib
import json
import math
import multiprocessing

import pytest
import torch

from triton_pool.bench.common.workers import WorkerPool
from triton_pool.bench.speed import measurement, plans, runner
from triton_pool.bench.speed.cases import BenchmarkCase
from triton_pool.bench.speed.layers import PAPER_LAYERS
from triton_pool.bench.speed.results import load_run

CPU = torch.device("cpu")
DET_CASE = BenchmarkCase("2x3x8x8", "float32", "nchw", "det2", "ours")
CASES = plans.add_baselines(
    plans.make_cases([("2x3x8x8", "float32", "nchw")], PAPER_LAYERS, ["ours"]), on_gpu=False
)


@pytest.fixture
def events(monkeypatch):
    """Logs each measured layer. The fake clock advances one second for each entry."""
    log = []

    def record_layer(case, *arguments):
        log.append(case.layer)
        return {}

    monkeypatch.setattr(measurement, "measure_layer", record_layer)
    monkeypatch.setattr("time.monotonic", lambda: len(log))
    return log


def test_budget_stops_a_run_and_resume_adds_only_the_missing_cases(run_bench, result_path, events, capsys):
    assert run_bench(extra_options="--budget 4") == 0
    assert events == ["copy", "max", "avg", "det2"]
    assert "3 cases are left" in capsys.readouterr().err
    assert run_bench(path_option="--resume") == 0
    assert events == ["copy", "max", "avg", "det2", "det2", "haar", "haar"]
    assert [result.layer for result in load_run([result_path]).list_results("layers")] == events


@pytest.mark.parametrize("path_option", ["--output", "--resume"])
def test_run_killed_before_its_first_result_can_be_restarted(run_bench, result_path, events, path_option):
    result_path.touch()
    assert run_bench(path_option=path_option) == 0
    assert len(load_run([result_path]).results) == 7


@pytest.mark.parametrize("key", ["cpu", "code", "cudnn_tuned", "versions"])
def test_resume_rejects_a_changed_environment(run_bench, result_path, events, capsys, key):
    run_bench(extra_options="--budget 1")
    content = json.loads(result_path.read_text())
    content["environment"][key] = {"torch": "other"} if key == "versions" else "other"
    result_path.write_text(json.dumps(content))
    assert run_bench(path_option="--resume") == 2
    assert " was other and is " in capsys.readouterr().err
    assert result_path.read_text() == json.dumps(content)


def test_each_batch_is_timed_before_the_next_is_precompiled(monkeypatch, events):
    def precompile_all(workers, cases, deadline):
        events.append(f"compile {len(cases)}")
        return [(case, {"forward_launches": 1}) for case in cases]

    monkeypatch.setattr(runner, "MAX_CASES_PER_BATCH", 4)
    monkeypatch.setattr(runner, "precompile_cases", precompile_all)
    results = list(runner.run_cases(CASES, CPU, 1e-4, jobs=2, deadline=math.inf))
    assert events == ["compile 4", "copy", "max", "avg", "det2", "compile 3", *PAPER_LAYERS[1:]]
    assert {result.forward_launches for result in results} == {1}


def test_precompiled_cases_are_timed_after_a_precompile_timeout(monkeypatch, events):
    def precompile_until_deadline(workers, cases, deadline):
        events.extend(["compiling"] * math.ceil(deadline))
        return [(case, {}) for case in cases[:2]]

    monkeypatch.setattr(runner, "precompile_cases", precompile_until_deadline)
    results = runner.run_cases(CASES, CPU, 1e-4, jobs=2, deadline=20)
    assert [result.layer for result in results] == ["copy", "max"]


def test_workers_are_reused_between_batches_and_killed_at_the_deadline():
    other_processes = set(multiprocessing.active_children())
    training_case = plans.list_training_cases("lenet5", False, {"shape": ["2x1x12x12"]})[0]
    with contextlib.closing(WorkerPool(CPU, jobs=1)) as workers:
        for case in (DET_CASE, training_case):
            assert list(dict(runner.precompile_cases(workers, [case], math.inf))) == [case]
        (worker,) = set(multiprocessing.active_children()) - other_processes
        assert len(list(runner.precompile_cases(workers, CASES, deadline=0))) < len(CASES)
        assert not worker.is_alive()


@pytest.mark.parametrize("is_gpu_fault", [False, True])
def test_precompile_error_skips_the_case_only_after_a_gpu_fault(monkeypatch, is_gpu_fault):
    def raise_error(case, device):
        monkeypatch.setattr(runner, "is_device_usable", lambda device: not is_gpu_fault)
        raise RuntimeError("illegal address")

    def precompile_in_process(workers, cases, deadline):
        return [(case, runner._precompile_case(CPU, case)) for case in cases]

    monkeypatch.setattr(runner, "_warm_up_and_count_launches", raise_error)
    monkeypatch.setattr(runner, "precompile_cases", precompile_in_process)
    (result,) = runner.run_cases([DET_CASE], CPU, 1e-4, jobs=1, deadline=math.inf)
    assert result.error == ("RuntimeError: illegal address" if is_gpu_fault else None)


def test_first_call_is_measured_in_a_worker():
    ((case, metrics),) = runner.measure_first_calls([DET_CASE], CPU, jobs=1, deadline=math.inf)
    assert case == DET_CASE
    assert list(metrics) == ["first_call_s"]
