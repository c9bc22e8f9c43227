"""`triton-pool bench --compare`."""

import dataclasses
import re

import pytest

from triton_pool.bench.cli import main
from triton_pool.bench.speed.timing import Timing

LABEL = "vgg1 float32 nchw haar ours"


@pytest.fixture
def run_comparison(fake_gpu_run, tmp_path):
    """Compares the initial state of `fake_gpu_run` with its current one, and returns the exit status."""
    before_path, after_path = tmp_path / "before.json", tmp_path / "after.json"
    fake_gpu_run.save_json(before_path)

    def run_command(*options):
        fake_gpu_run.save_json(after_path)
        selection = ["--shape", "vgg1", "--layer", "haar"]
        return main(["bench", "--compare", str(before_path), str(after_path), *selection, *options])

    return run_command


def test_slowdown_above_the_threshold_fails(run_comparison, set_timing, capsys):
    set_timing(LABEL, 125)
    assert run_comparison() == 1
    assert re.search(rf"{LABEL} +slower +100 +125 +1.25× +±0%", capsys.readouterr().out)
    assert run_comparison("--threshold", "30") == 0


def test_slowdown_within_the_noise_passes(run_comparison, set_timing, fake_gpu_run):
    fake_gpu_run.add_result(dataclasses.replace(set_timing(LABEL, 125), both_us=Timing(125, 80, 160)))
    assert run_comparison() == 0


def test_slower_competitor_is_reported_but_passes(run_comparison, set_timing, capsys):
    set_timing("vgg1 float32 nchw haar ptwt", 4000)
    assert run_comparison() == 0
    assert re.search("haar ptwt +slower", capsys.readouterr().out)


def test_new_error_fails(run_comparison, set_timing):
    set_timing(LABEL, None, wall_us=None, error="VerificationError")
    assert run_comparison() == 1


def test_environment_differences_except_the_date_are_listed(run_comparison, fake_gpu_run, capsys):
    fake_gpu_run.environments[0] |= {"gpu": "Other GPU", "versions": {"torch": "2.14.1"}, "date": "later"}
    assert run_comparison() == 0
    stdout = " ".join(capsys.readouterr().out.split())
    assert "gpu Test GPU Other GPU" in stdout
    assert "torch 2.11.0 2.14.1" in stdout
    assert "later" not in stdout


@pytest.mark.parametrize("has_note", [False, True])
def test_case_that_is_no_longer_timed_fails(run_comparison, set_timing, fake_gpu_run, capsys, has_note):
    result = set_timing(LABEL, None, wall_us=None, note="only a GPU can time it")
    if not has_note:
        del fake_gpu_run.results[result.key]
    assert run_comparison() == 1
    assert re.search(rf"{LABEL} +missing +100", capsys.readouterr().out)
    assert run_comparison("--layout", "channels_last") == 0


def test_option_differences_are_listed(run_bench, result_path, capsys):
    run_bench("--shape 2x3x8x8 --layout nchw --layer haar --contender ours")
    first_path = result_path.rename(result_path.with_name("first.json"))
    run_bench("--shape 2x3x8x8 --layout nchw --layer haar --contender reference --seconds 2e-4")
    capsys.readouterr()
    assert main(["bench", "--compare", str(first_path), str(result_path)]) == 1
    stdout = " ".join(capsys.readouterr().out.split())
    assert "--contender ours reference --seconds 0.0001 0.0002" in stdout
    assert "Of 1 cases of ours or yours, 1 are missing" in stdout
    assert main(["bench", "--compare", str(result_path), str(first_path)]) == 2
    assert "the first run has no case of ours" in capsys.readouterr().err
