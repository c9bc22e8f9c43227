"""`triton-pool bench` from start to finish, and the same cases under pytest-benchmark."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from triton_pool.bench.cli import main
from triton_pool.bench.commands import benchmark
from triton_pool.bench.speed import environments, measurement, plots
from triton_pool.bench.speed.results import load_run
from triton_pool.runtime import backend

pytestmark = pytest.mark.usefixtures("reference_backend")

ROOT = Path(__file__).parents[3]


def inject_error(monkeypatch, layer, contender, error):
    measure_layer = measurement.measure_layer

    def measure_or_raise(case, *arguments):
        if case.variant == (layer, contender):
            raise error
        return measure_layer(case, *arguments)

    monkeypatch.setattr(measurement, "measure_layer", measure_or_raise)


def test_cpu_run_prints_a_notice_and_its_file_gives_the_same_tables(run_bench, result_path, capsys):
    assert run_bench() == 0
    stdout = capsys.readouterr().out
    assert "No GPU was used" in stdout
    assert "CPU: time of the wavelet layers" in stdout
    assert main(["bench", "--load", str(result_path)]) == 0
    assert capsys.readouterr().out == stdout
    assert [path.name for path in result_path.parent.iterdir()] == ["run.json"]


def test_interpreter_is_never_timed(run_bench, monkeypatch):
    active_backends = set()

    def record_backend(*arguments):
        active_backends.add(backend._backend)
        return {}

    monkeypatch.setattr(backend, "_backend", "kernels")
    monkeypatch.setattr(measurement, "measure_layer", record_backend)
    run_bench()
    assert active_backends == {"reference"}


def test_failed_kernel_check_stops_the_run(result_path, monkeypatch):
    monkeypatch.setattr(benchmark, "_check_kernels", lambda: False)
    assert main(["bench", "--device", "cpu", "--layer", "det2", "--output", str(result_path)]) == 1
    assert not result_path.exists()


@pytest.mark.parametrize(("layer", "contender", "status"), [("det2", "ours", 1), ("haar", "reference", 0)])
def test_failure_is_recorded_and_the_run_continues(
    run_bench, result_path, monkeypatch, capsys, layer, contender, status
):
    inject_error(monkeypatch, layer, contender, RuntimeError("invalid [index]"))
    assert run_bench() == status
    results = load_run([result_path]).list_results("layers")
    assert [result.variant for result in results if not result.both_us] == [(layer, contender)]
    assert len(results) == 7
    assert "RuntimeError: invalid [index]" in capsys.readouterr().out


def test_interrupted_run_keeps_its_results(run_bench, result_path, monkeypatch):
    inject_error(monkeypatch, "haar", "ours", KeyboardInterrupt())
    assert run_bench() == 130
    results = load_run([result_path]).list_results("layers")
    assert [result.layer for result in results] == ["copy", "max", "avg", "det2", "det2"]


def test_existing_result_file_is_not_overwritten(run_bench, result_path, capsys):
    result_path.write_text("earlier")
    assert run_bench() == 2
    assert "exists already" in capsys.readouterr().err
    assert result_path.read_text() == "earlier"


@pytest.mark.parametrize(("option", "file_name"), [("--csv", "rows.csv"), ("--plots", "bandwidth.png")])
def test_foreign_output_file_is_rejected_before_the_run(run_bench, result_path, option, file_name):
    foreign_file = result_path.with_name(file_name)
    foreign_file.write_text("user data")
    argument = foreign_file if option == "--csv" else foreign_file.parent
    assert run_bench(extra_options=f"{option} {argument}") == 2
    assert foreign_file.read_text() == "user data"
    assert not result_path.exists()


def test_gpu_result_file_gives_tables_and_plots_of_every_input(result_path, tmp_path, fake_gpu_run, capsys):
    fake_gpu_run.save_json(result_path)
    plot_directory = tmp_path / "plots"
    options = ["--layer", "adaptive2", "--shape", "lenet2", "sweep1", "--plot-format", "svg"]
    assert main(["bench", "--load", str(result_path), *options, "--plots", str(plot_directory)]) == 0
    assert "No GPU" not in capsys.readouterr().out
    svg_by_name = {path.stem: path.read_text() for path in plot_directory.iterdir()}
    assert set(svg_by_name) == {"bandwidth", "against_max", "contenders", "sweep"}
    for name in ("bandwidth", "against_max", "contenders"):
        assert len(re.findall(r"Input (?:64×16×10×10|1×64×64×64) in \w+, \w+", svg_by_name[name])) == 3
    plots.check_output_directory(plot_directory, "svg", headline_only=False)  # The plots are replaceable.
    assert len(plots.plot_training_steps(fake_gpu_run).axes) == 4


def test_pytest_suite_accepts_pytest_benchmark_options_and_saves_the_environment(result_path):
    command = [sys.executable, "-m", "pytest", "-q", "--pyargs", "triton_pool.bench.speed.pytest_suite"]
    command += [f"--benchmark-json={result_path}", "--benchmark-min-rounds=23", "--benchmark-max-time=1e-9"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    variables["TRITON_POOL_BENCH"] = "--device cpu --shape 2x3x8x8 --layout nchw --layer det2 --seconds 1e-4"
    variables["OMP_NUM_THREADS"] = "1"
    subprocess.run(command, env=variables, cwd=ROOT, check=True)
    entries = json.loads(result_path.read_text())["benchmarks"]
    assert [entry["extra_info"]["layer"] for entry in entries] == ["copy", "max", "avg", "det2"]
    assert {entry["stats"]["rounds"] for entry in entries} == {23}
    expected_keys = environments.collect_run_environment(torch.device("cpu")).keys()
    assert entries[0]["extra_info"]["environment"].keys() == expected_keys


def test_pytest_suite_gives_a_one_line_error_for_an_unknown_option(monkeypatch):
    monkeypatch.setenv("TRITON_POOL_BENCH", "--lair det2")
    with pytest.raises(pytest.Collector.CollectError, match=r"^TRITON_POOL_BENCH: unrecognized .* det2$"):
        runpy.run_module("triton_pool.bench.speed.pytest_suite")
