"""Fixtures for the tests of the speed benchmark. None is autouse, because other commands' tests see them."""

import dataclasses
from pathlib import Path

import pytest
import torch

from triton_pool.bench.cli import main
from triton_pool.bench.speed import plans, runner
from triton_pool.bench.speed.results import Run
from triton_pool.bench.speed.timing import Timing
from triton_pool.runtime import backend

TINY_CASES = "--shape 2x3x8x8 --layout nchw --layer det2 haar --contender ours reference"


@pytest.fixture
def reference_backend():
    """The kernels have their own tests, and are slow in the interpreter."""
    with backend.use_backend("reference"):
        yield


@pytest.fixture
def result_path(tmp_path):
    return tmp_path / "run.json"


@pytest.fixture
def version_1_path():
    """A result file from the first release, which every later release must read."""
    return Path(__file__).parent / "speed" / "version1.json"


@pytest.fixture(params=["tests/bench/speed/version1.json", "bench/results/cpu.json"])
def stored_run_path(request):
    return Path(__file__).parents[2] / request.param


@pytest.fixture
def run_bench(result_path):
    """Runs `triton-pool bench` on the CPU into `result_path`, and returns the exit status."""

    def run_command(options=TINY_CASES, extra_options="", path_option="--output"):
        argv = f"bench --device cpu --seconds 1e-4 --skip-check {options} {extra_options}".split()
        return main([*argv, path_option, str(result_path)])

    return run_command


@pytest.fixture
def fake_gpu_run():
    """The full GPU run, with fake metrics that meet every target."""
    environment = {
        "device": "cuda",
        "gpu": "Test GPU",
        "cpu": "Test CPU",
        "threads": 1,
        "l2_bytes": 50 * 2**20,
        "date": "2027-01-01",
        "commit": "abc123",
        "versions": {"torch": "2.11.0"},
    }
    run = Run([environment])
    microseconds_by_provider = {"ours": 100, "torch": 420, "reference": 500}
    for case in plans.plan_full_run(on_gpu=True):
        microseconds = 100 if case.layer == "copy" else microseconds_by_provider.get(case.provider, 2000)
        timing = Timing(microseconds, microseconds, microseconds)
        metrics = {"wall_us": timing, "peak_bytes": 10**9}
        if case.part == "layers":
            metrics |= dict.fromkeys(["forward_us", "backward_us", "both_us"], timing)
            metrics |= {"forward_launches": 1, "backward_launches": 1}
            metrics |= {"forward_bytes": 10**8, "backward_bytes": 10**8}
        run.add_result(runner.make_result(case, torch.device("cuda"), metrics))
    return run


@pytest.fixture
def set_timing(fake_gpu_run):
    """Changes the result of `fake_gpu_run` whose string form is `label`, and returns it."""

    def update_result(label, microseconds, field="both_us", **other_fields):
        (result,) = (result for result in fake_gpu_run.results.values() if str(result) == label)
        timing = Timing(microseconds, microseconds, microseconds) if microseconds else None
        result = dataclasses.replace(result, **{field: timing}, **other_fields)
        fake_gpu_run.add_result(result)
        return result

    return update_result
