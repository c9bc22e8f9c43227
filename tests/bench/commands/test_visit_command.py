"""`triton-pool visit`, without a GPU."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from triton_pool.bench.cli import main
from triton_pool.bench.commands import visit
from triton_pool.bench.commands.visit import ProcessResult
from triton_pool.bench.speed import environments, options, shapes
from triton_pool.bench.speed.results import BenchmarkResult, Run, load_run

pytestmark = pytest.mark.usefixtures("reference_backend")

CPU = torch.device("cpu")


class StartedStep(NamedTuple):
    command: list[str]
    variables: dict[str, str]
    timeout: float


class VisitResult(NamedTuple):
    status: int
    report: str
    commands: list[list[str]]


@pytest.fixture
def started_steps(monkeypatch):
    """Each step uses up its timeout on a fake clock. Only the headline runs, in process on tiny inputs."""
    steps = []

    def run_fake_process(command, variables, timeout):
        steps.append(StartedStep(command, variables, timeout))
        return ProcessResult(main([*command[3:], "--seconds", "1e-4"]) if "--headline" in command else 0)

    monkeypatch.setattr(visit, "run_with_timeout", run_fake_process)
    monkeypatch.setattr(visit, "time", mock.Mock(monotonic=lambda: sum(step.timeout for step in steps)))
    monkeypatch.setattr(signal, "signal", mock.Mock())
    monkeypatch.setattr(options, "select_timing_device", lambda name=None: CPU)
    for name, side in ("cpu", 8), ("cpu_odd", 9), ("lenet1", 4):
        monkeypatch.setitem(shapes.SHAPES, name, (2, 3, side, side))
    return steps


@pytest.fixture
def visit_fake_gpu(started_steps, tmp_path, monkeypatch, capsys):
    """Runs `visit` on a fake GPU. With `process_result`, every step returns that."""

    def run_command(steps, core_count=16, gigabytes=80, process_result=None):
        environment = environments.collect_run_environment(CPU)
        monkeypatch.setattr(environments, "collect_run_environment", lambda *args, **kwargs: environment)
        monkeypatch.setattr(options, "select_timing_device", lambda: torch.device("cuda"))
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(core_count), raising=False)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (gigabytes * 1e9, gigabytes * 1e9))
        monkeypatch.setattr(visit, "_find_sanitizer", lambda: "compute-sanitizer")
        if process_result:
            monkeypatch.setattr(visit, "run_with_timeout", lambda *arguments: process_result)
        status = main(["visit", "--step", *steps.split(), "--output", str(tmp_path)])
        report = " ".join(capsys.readouterr().out.split())
        return VisitResult(status, report, [step.command for step in started_steps])

    return run_command


def test_dry_run_writes_the_headline_with_the_cpu_notice(started_steps, tmp_path, capsys):
    assert main(["visit", "--output", str(tmp_path)]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"bench.json", "headline.md", "headline.png"}
    results = load_run([tmp_path / "bench.json"]).list_results("layers")
    assert sum(bool(result.both_us) for result in results) == 42
    table = (tmp_path / "headline.md").read_text()
    assert "No GPU was used" in table
    assert "not measured" not in table
    assert "memcheck skipped: it needs a GPU" in " ".join(capsys.readouterr().out.split())


def test_steps_run_in_a_fixed_order_within_the_time_limit(started_steps, tmp_path, monkeypatch):
    monkeypatch.setattr(visit, "_get_skip_reason", lambda step, device: None)
    monkeypatch.setattr(visit, "_find_sanitizer", lambda: "compute-sanitizer")
    reversed_steps = [step for step in reversed(visit.STEP_TIME_FRACTIONS) if step != "headline"]
    assert main(["visit", "--minutes", "5", "--step", *reversed_steps, "--output", str(tmp_path)]) == 0
    arguments = ["pytest", str(visit.HUGE_TESTS), "check", "memcheck", "racecheck", "sizes", "--full"]
    steps_by_argument = dict(zip(arguments, started_steps, strict=True))
    assert all(argument in step.command for argument, step in steps_by_argument.items())
    assert steps_by_argument["memcheck"].variables == {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    assert sum(step.timeout for step in started_steps) == pytest.approx(300 - visit.RESERVED_SECONDS)
    full_run = steps_by_argument["--full"]
    with mock.patch("triton_pool.bench.commands.benchmark.run", return_value=0) as run:
        main(full_run.command[3:])
    assert run.call_args.args[0].budget < full_run.timeout


def test_failed_step_sets_the_exit_status_and_later_steps_still_run(started_steps, tmp_path, monkeypatch):
    run_with_timeout = mock.Mock(side_effect=[ProcessResult(1), ProcessResult(0)])
    monkeypatch.setattr(visit, "run_with_timeout", run_with_timeout)
    assert main(["visit", "--step", "tests", "rest", "--output", str(tmp_path)]) == 1
    assert run_with_timeout.call_count == 2


def test_incomplete_headline_fails(started_steps, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(visit, "run_with_timeout", lambda *arguments: ProcessResult(0))
    assert main(["visit", "--step", "headline", "--output", str(tmp_path)]) == 1
    assert "unfinished, with 0 of 42 cases timed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("core_count", "gigabytes", "jobs", "huge_jobs"),
    [(64, 80, 16, 4), (16, 15, 6, 1), (2, 15, 2, 1), (8, 2, 1, 1)],
)
def test_pytest_workers_are_limited_by_gpu_memory(visit_fake_gpu, core_count, gigabytes, jobs, huge_jobs):
    command, huge_command = visit_fake_gpu("tests huge_tests", core_count, gigabytes).commands
    assert f"--numprocesses={jobs}" in command
    assert f"--numprocesses={huge_jobs}" in huge_command
    assert command[-1] == f"--ignore={huge_command[-1]}"
    assert Path(huge_command[-1]).is_file()


@pytest.mark.parametrize(("core_count", "is_quick"), [(2, True), (16, False)])
def test_few_cores_select_the_quick_check_and_report_it(visit_fake_gpu, core_count, is_quick):
    status, report, commands = visit_fake_gpu("check memcheck racecheck rest", core_count)
    assert status == 0
    assert ["--quick" in command for command in commands[:3]] == [is_quick] * 3
    assert report.count("only the papers' four layers") == (3 if is_quick else 0)
    assert "racecheck passed for shared memory" in report


@pytest.mark.parametrize(
    ("step", "output", "expected_status"),
    [
        ("tests", "bringing up nodes...\n....s.. [ 4%]\n..x", 0),
        ("tests", "....... [ 4%]\n.F.", 1),
        ("huge_tests", "..E.... [ 4%]\n...", 1),
        ("check", "[1/8, 9 s] det 2/2/0, float32, NCHW: ok\n", 0),
        ("memcheck", "========= COMPUTE-SANITIZER\n", 0),
        ("memcheck", "========= COMPUTE-SANITIZER\n========= Invalid __global__ read of size 4 bytes\n", 1),
        ("racecheck", "========= Warning: Race reported between Write access at kernel+0x80\n", 1),
    ],
)
def test_timed_out_step_fails_only_if_its_output_has_a_failure(visit_fake_gpu, step, output, expected_status):
    status, report, _ = visit_fake_gpu(step, process_result=ProcessResult(None, output))
    assert status == expected_status
    assert "passed" not in report
    assert (f"pass more --minutes and --step {step}" in report) == (expected_status == 0)


def test_clean_sanitizer_summary_is_not_a_failure(visit_fake_gpu):
    summary = "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)\n"
    assert visit_fake_gpu("racecheck", process_result=ProcessResult(0, summary)).status == 0


@pytest.mark.parametrize(("oracle", "outcome"), [("clone", "unfinished"), ("neg", "failed")])
def test_failure_pattern_matches_the_progress_output_of_check(capsys, oracle, outcome):
    main(["check", "--kernel", "torch:clone", "--oracle", f"torch:{oracle}", "--quick", "--jobs", "0"])
    assert visit._describe_outcome("check", ProcessResult(None, capsys.readouterr().err)).startswith(outcome)


def test_case_that_failed_before_the_timeout_fails_the_visit(visit_fake_gpu, tmp_path):
    failure = BenchmarkResult(
        "cpu", "float32", "nchw", "haar", "ours", part="layers", size=[1] * 4, error="Error"
    )
    Run([environments.collect_run_environment(CPU)], [failure]).save_json(tmp_path / "bench.json")
    status, report, _ = visit_fake_gpu("rest", process_result=ProcessResult(None))
    assert status == 1
    assert "rest failed in 1 cases" in report


def test_results_of_other_hardware_are_rejected_before_any_step(started_steps, tmp_path, fake_gpu_run):
    fake_gpu_run.save_json(tmp_path / "bench.json")
    assert main(["visit", "--output", str(tmp_path)]) == 2
    assert started_steps == []


def test_default_directory_is_named_after_the_gpu_and_the_code_hash():
    environment = {"device": "cuda", "gpu": "NVIDIA H100 80GB", "code": "0123456789ab"}
    expected = Path(__file__).resolve().parents[3] / "bench" / "results" / "nvidia-h100-80gb-01234567"
    assert visit._get_default_directory(environment) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="the kernels need Linux")
def test_timeout_kills_the_process_and_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(visit, "SHUTDOWN_TIMEOUT", 0.1)
    sentinel = tmp_path / "sentinel"
    script = 'trap "" INT; echo started; (sleep 1; touch "$SENTINEL") & wait'
    assert visit.run_with_timeout(["sh", "-c", script], {"SENTINEL": str(sentinel)}, 0.4) == (
        None,
        "started\n",
    )
    assert visit.run_with_timeout(["sh", "-c", "echo reason >&2; exit 3"], {}, 30) == (3, "reason\n")
    time.sleep(1)
    assert not sentinel.exists()
