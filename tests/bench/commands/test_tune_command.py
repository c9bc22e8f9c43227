"""`triton-pool tune`, on real kernels with fake timings."""

import argparse
import contextlib
import importlib
import itertools
import json
import time
import typing
import warnings
from unittest import mock

import pytest
import torch
from support.tensors import DEVICE

from triton_pool.bench.cli import main
from triton_pool.bench.commands import tune, tune_search, visit
from triton_pool.bench.commands.tune_search import Trial, find_tile_keys
from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.common.workers import WorkerPool
from triton_pool.bench.speed import cases, environments, measurement, options
from triton_pool.bench.speed.timing import Timing
from triton_pool.runtime import backend, launch, tiles
from triton_pool.runtime.tiles import TileConfig, TileKey

DEVICE_NAME = "Test GPU"
HAAR_CASE = cases.BenchmarkCase("1x1x4x8", "float32", "nchw", "haar", "ours")
HAAR_KEY = TileKey("two_tap_forward", 1, "nchw", 4, 4, small=True)
DET_KEY = TileKey("det_forward", 2, "nchw", 2, 8)
DEFAULT_CONFIG = TileConfig(2, 2, 1, 4)


@pytest.fixture(autouse=True)
def isolated_tiles(tmp_path, monkeypatch):
    for module in ("determinant.forward", "two_tap.pool"):  # Importing a kernel registers its table of tiles.
        importlib.import_module(f"triton_pool.kernels.{module}")
    monkeypatch.setenv("TRITON_POOL_CACHE", str(tmp_path))
    monkeypatch.setattr(tiles, "get_default_config", lambda key: DEFAULT_CONFIG)
    tiles.read_tuned_configs_once.cache_clear()
    with backend.use_backend("kernels"):
        yield
    tiles.read_tuned_configs_once.cache_clear()
    tiles.clear_caches()


def get_active_config():
    tile = tiles.get_tile(HAAR_KEY, torch.device(DEVICE))
    return TileConfig(tile.rows, tile.cols, tile.channels, tile.num_warps)


def find_first_tile_key(case):
    return dict(itertools.islice(find_tile_keys(case).items(), 1))


def tune_with_options(option_text):
    parser = argparse.ArgumentParser()
    tune.add_arguments(parser)
    args = parser.parse_args(f"--dtype float32 --layout nchw --jobs 0 {option_text}".split())
    return tune.tune_tiles(args, torch.device(DEVICE), DEVICE_NAME)


@pytest.fixture
def timed_configs():
    """The config of each timing so far. Its length is the fake clock, so that each timing takes 1 s."""
    return []


@pytest.fixture
def run_tune(monkeypatch, timed_configs):
    """Tunes the forward kernel of `layer`, and returns the exit status.

    `microseconds` maps a config to its time, to a list of successive times, or to an exception to raise.
    """

    def run_command(microseconds, extra_options="", layer="haar", noise=0.0):
        def measure_fake_time(workload, device, seconds):
            config = get_active_config()
            timed_configs.append(config)
            value = microseconds.get(config, 100)
            if isinstance(value, list):
                value = value.pop(0)
            if isinstance(value, BaseException):
                raise value
            return {"forward_us": Timing(value, value * (1 - noise), value * (1 + noise))}

        monkeypatch.setattr(measurement, "measure_time_and_memory", measure_fake_time)
        monkeypatch.setattr(tune, "find_tile_keys", find_first_tile_key)
        for module in tune, tune_search:
            monkeypatch.setattr(module, "time", mock.Mock(monotonic=lambda: len(timed_configs)))
        return tune_with_options(f"--shape {HAAR_CASE.shape} --layer {layer} {extra_options}")

    return run_command


def write_tuned_file(configs, **changes):
    tiles.get_tuned_path(DEVICE_NAME).write_text(json.dumps(tiles.serialize_tuned_configs(configs) | changes))


def test_search_continues_from_the_best_config_and_keeps_other_keys(run_tune, capsys):
    write_tuned_file({DET_KEY: TileConfig(1, 8)})
    assert run_tune({TileConfig(1, 2): 90, TileConfig(2, 1): 95, TileConfig(1, 2, 1, 8): 80}) == 0
    assert tiles.read_tuned_configs(DEVICE_NAME) == {
        HAAR_KEY: TileConfig(1, 2, 1, 8),
        DET_KEY: TileConfig(1, 8),
    }
    output = " ".join(capsys.readouterr().out.split())
    assert (
        "two_tap_forward 1 nchw 4 4 True 1x1x4x8 haar (2, 2, 1, 4, 1, 0) (1, 2, 1, 8, 1, 0) 25.0%" in output
    )
    assert "Skipped" not in output


@pytest.mark.parametrize(
    ("microseconds", "noise"),
    [(99, 0), (90, 0.06), ([50, 100, 100], 0)],
    ids=["small gain", "noisy", "outlier"],
)
def test_insignificant_gain_is_ignored_and_a_stale_file_is_replaced(run_tune, microseconds, noise):
    write_tuned_file({DET_KEY: TileConfig(1, 8)}, fingerprint="Triton 0.1")
    with pytest.warns(UserWarning, match="tuned for Triton 0.1") as caught:
        assert run_tune({TileConfig(1, 2): microseconds}, noise=noise) == 0
    assert len(caught) == 1
    assert json.loads(tiles.get_tuned_path(DEVICE_NAME).read_text()) == tiles.serialize_tuned_configs({})


@pytest.mark.parametrize(
    ("fault", "reason"), [("no output", "VerificationError"), ("exception", "out of registers")]
)
def test_faulty_candidate_is_skipped_even_if_fastest(run_tune, monkeypatch, capsys, fault, reason):
    original_call = launch.Launch.__call__

    def launch_with_fault(self, tensors, device):
        if device.type == "meta" or self.num_warps != 8:
            original_call(self, tensors, device)
        elif fault == "exception":
            raise RuntimeError("out of registers")

    monkeypatch.setattr(launch.Launch, "__call__", launch_with_fault)
    assert run_tune({TileConfig(2, 2, 1, 8): 1}) == 0
    assert tiles.read_tuned_configs(DEVICE_NAME) == {}
    assert reason in capsys.readouterr().out


def test_keyboard_interrupt_keeps_the_improvements(run_tune):
    assert run_tune({TileConfig(1, 2): 90, TileConfig(1, 2, 1, 8): KeyboardInterrupt()}) == 130
    assert tiles.read_tuned_configs(DEVICE_NAME) == {HAAR_KEY: TileConfig(1, 2)}


def test_budget_ends_a_search_after_the_fastest_candidate_is_confirmed(run_tune, timed_configs, capsys):
    assert run_tune({TileConfig(4, 2): 90}, "--budget 2") == 0
    assert len(timed_configs) == 5
    assert tiles.read_tuned_configs(DEVICE_NAME) == {HAAR_KEY: TileConfig(4, 2)}
    assert "budget is spent" in capsys.readouterr().out


@pytest.mark.parametrize("is_budget_spent", [True, False])
def test_compile_timeout_is_reported_unless_the_budget_caused_it(
    run_tune, timed_configs, monkeypatch, capsys, is_budget_spent
):
    def precompile_with_timeout(workers, trials, deadline):
        if is_budget_spent:
            timed_configs.extend([None] * 25)  # Advances the clock.
        return {
            trial: tune_search.COMPILE_TIMEOUT_ERROR for trial in trials if trial.config == TileConfig(1, 2)
        }

    monkeypatch.setattr(tune, "precompile_trials", precompile_with_timeout)
    assert run_tune({TileConfig(1, 2): 1}, "--budget 30") == 0
    assert (tune_search.COMPILE_TIMEOUT_ERROR in capsys.readouterr().out) == (not is_budget_spent)
    assert tiles.read_tuned_configs(DEVICE_NAME) == {}


@pytest.mark.parametrize(("jobs", "batch_size"), [(0, 1), (2, 1), (4, 2), (16, 6)])
def test_batch_size_follows_the_worker_count(monkeypatch, jobs, batch_size):
    """With too many searches per worker, the compile timeout would end those that were still queued."""
    searches = (mock.Mock(is_active=True, timed_count=0, skip_reasons={}) for _ in range(10))
    monkeypatch.setattr(tune, "_generate_searches", lambda *_: searches)
    monkeypatch.setattr(
        tune, "_precompile_batch", precompile_batch := mock.Mock(side_effect=KeyboardInterrupt)
    )
    assert tune_with_options(f"--jobs {jobs}") == 130
    assert len(precompile_batch.call_args.args[0]) == batch_size


def test_gpu_fault_ends_the_run_and_keeps_the_improvements(run_tune, monkeypatch, capsys):
    monkeypatch.setattr(tune_search, "is_device_usable", lambda device: False)
    assert run_tune({TileConfig(1, 2): 90, TileConfig(1, 4): RuntimeError("illegal address")}) == 1
    assert tiles.read_tuned_configs(DEVICE_NAME) == {HAAR_KEY: TileConfig(1, 2)}
    assert capsys.readouterr().out.count("illegal address") == 1


def test_search_starts_from_the_stored_config(run_tune, timed_configs):
    write_tuned_file({HAAR_KEY: TileConfig(1, 1, 1, 1)})
    assert run_tune({TileConfig(1, 1, 1, 1): 50}) == 0
    assert len(set(timed_configs)) == 4
    assert tiles.read_tuned_configs(DEVICE_NAME) == {HAAR_KEY: TileConfig(1, 1, 1, 1)}


def test_unrelated_file_is_not_overwritten(run_tune, timed_configs):
    tiles.get_tuned_path(DEVICE_NAME).write_text("my notes")
    with pytest.raises(UsageError, match=r"not ours.*TRITON_POOL_CACHE"):
        run_tune({})
    assert tiles.get_tuned_path(DEVICE_NAME).read_text() == "my notes"
    assert timed_configs == []


def test_layer_without_tiles_is_rejected(run_tune):
    with pytest.raises(UsageError, match="no tiles"):
        run_tune({}, layer="loss")


def test_det_pool_on_a_1d_shape_is_rejected(run_tune):
    with pytest.raises(UsageError, match="determinant pooling is 2-D only"):
        run_tune({}, "--shape series", layer="det2")


@pytest.mark.parametrize(
    ("shape", "kernel"), [("1x1x8", "bands_down_across"), ("1x1x2x2x4", "bands_down_deep")]
)
def test_1d_and_3d_shapes_are_tuned(monkeypatch, capsys, shape, kernel):
    monkeypatch.setattr(tiles, "get_default_config", lambda key: TileConfig(1, 2))
    monkeypatch.setattr(tune, "find_tile_keys", find_first_tile_key)
    monkeypatch.setattr(measurement, "measure_time_and_memory", lambda *_: {"forward_us": Timing(1, 1, 1)})
    assert tune_with_options(f"--shape {shape} --layer down_haar") == 0
    output = capsys.readouterr().out
    assert kernel in output
    assert "kept" in output
    assert "Skipped" not in output


def test_missing_gpu_gives_a_one_line_error(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["tune"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "GPU" in line


def test_tile_is_timed_in_the_passes_that_use_it(monkeypatch):
    monkeypatch.setattr(tiles, "get_default_config", lambda key: TileConfig(1, 1))
    metric_names = find_tile_keys(cases.BenchmarkCase("vgg1", "bfloat16", "nchw", "det2", "ours"))
    assert metric_names == {DET_KEY: "forward_us", DET_KEY._replace(kernel="det_backward"): "backward_us"}
    metric_names = find_tile_keys(cases.BenchmarkCase("vgg1", "float32", "nchw", "db12", "ours"))
    assert set(metric_names.values()) == {"both_us"}


def test_candidates_are_valid_and_change_a_launch():
    def list_candidate_sizes(layer, layout, config):
        case = cases.BenchmarkCase("vgg1", "float32", layout, layer, "ours")
        (key,) = find_first_tile_key(case)
        candidates = tune_search.TileSearch(Trial(case, key, config), "both_us").propose_candidates()
        sizes = {(trial.config.rows, trial.config.cols, trial.config.channels) for trial in candidates}
        return sizes - {(config.rows, config.cols, config.channels)}

    # Two levels need at least two rows and columns, and a vector holds four channels.
    sizes = list_candidate_sizes("scaled_haar", "channels_last", TileConfig(1, 1, 8))
    assert sizes == {(4, 1, 8), (1, 4, 8), (1, 1, 2)}
    assert list_candidate_sizes("det2", "nchw", TileConfig(4, 8)) == {(2, 8, 1), (4, 4, 1)}


def test_workers_report_the_errors_of_trials():
    valid_trial = Trial(HAAR_CASE, HAAR_KEY, DEFAULT_CONFIG)
    invalid_trial = valid_trial._replace(
        case=cases.BenchmarkCase("1x1x2x2", "float32", "nchw", "det4", "ours")
    )
    with contextlib.closing(WorkerPool(torch.device(DEVICE), jobs=1)) as workers:
        errors = tune_search.precompile_trials(workers, [invalid_trial, valid_trial], time.monotonic() + 300)
    assert list(errors) == [invalid_trial]
    assert errors[invalid_trial].startswith("ValueError:")


@pytest.mark.parametrize(
    ("remaining_seconds", "expected_error"),
    [(300, tune_search.WORKER_CRASH_ERROR), (0, tune_search.COMPILE_TIMEOUT_ERROR)],
)
def test_worker_crash_is_distinguished_from_a_timeout(remaining_seconds, expected_error):
    trial = Trial(HAAR_CASE, HAAR_KEY, DEFAULT_CONFIG)
    workers = mock.Mock(jobs=1, run_tasks=lambda *_: [(trial, None)])
    errors = tune_search.precompile_trials(workers, [trial], time.monotonic() + remaining_seconds)
    assert errors == {trial: expected_error}


def test_worker_reports_a_gpu_fault(monkeypatch):
    monkeypatch.setattr(tune_search, "is_device_usable", lambda device: False)
    metrics = tune_search._precompile_trial(torch.device(DEVICE), Trial(HAAR_CASE, HAAR_KEY, DEFAULT_CONFIG))
    assert metrics == {"error": "the GPU reported a fault"}


@pytest.mark.parametrize(
    ("corrupt_text", "cause"),
    [
        (lambda text: text[:-9], "damaged"),
        (lambda text: text.replace("nchw", "nch\udcff"), "damaged"),
        (lambda text: text.replace("[1, 8, 1, 4,", "[3, 8, 1, 4,"), "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "not version 1"),
    ],
)
def test_unusable_file_is_ignored_with_one_warning(corrupt_text, cause):
    write_tuned_file({DET_KEY: TileConfig(1, 8)})
    path = tiles.get_tuned_path(DEVICE_NAME)
    path.write_text(corrupt_text(path.read_text()), errors="surrogateescape")
    with pytest.warns(UserWarning, match=cause) as caught:
        assert [tiles.read_tuned_configs_once(DEVICE_NAME), tiles.read_tuned_configs_once(DEVICE_NAME)] == [
            {},
            {},
        ]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("kernel", "config", "cause"),
    [("det_forward", TileConfig(8, 8), "64 windows"), ("det_other", TileConfig(1, 8), "one window")],
)
def test_invalid_stored_config_falls_back_to_the_default(kernel, config, cause):
    key = DET_KEY._replace(kernel=kernel)
    with pytest.warns(UserWarning, match=cause):
        assert tiles.get_config(key, {key: config}) == tiles.get_default_config(key)


def test_file_from_an_earlier_release_is_read():
    """Its keys and configs lack the fields that were added later, which take their defaults."""
    write_tuned_file({}, tiles=[[["det_forward", 2, "nchw", 2, 8], [1, 8, 1, 4]]])
    assert tiles.read_tuned_configs(DEVICE_NAME) == {DET_KEY: TileConfig(1, 8)}


def test_edited_file_is_used_and_recorded_in_the_benchmark_environment(monkeypatch):
    monkeypatch.setattr(tiles, "get_tuned_configs", lambda device: tiles.read_tuned_configs(DEVICE_NAME))
    before = environments.collect_run_environment(torch.device("cpu"))
    text = json.dumps(tiles.serialize_tuned_configs({HAAR_KEY: TileConfig(1, 8)}), indent=2)
    tiles.get_tuned_path(DEVICE_NAME).write_text(text, encoding="utf-8-sig", newline="\r\n")
    tiles.clear_caches()
    with warnings.catch_warnings(action="error"):
        assert get_active_config() == TileConfig(1, 8)
    after = environments.collect_run_environment(torch.device("cpu"))
    assert list(environments.find_differences(before, after)) == ["tuned_tiles"]
    assert ["tuned tiles" in environments.format_environment(run) for run in (before, after)] == [False, True]


@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
def test_valid_config_can_be_planned_for_every_window_with_its_key(layout, monkeypatch):
    monkeypatch.setattr(tiles, "get_default_config", lambda key: TileConfig(1, 1))
    col_counts = typing.get_args(TileConfig.__annotations__["cols"])
    launch_count = 0
    for size, stride, padding in itertools.product((2, 3, 4), (1, 2), (0, 1)):
        case = cases.BenchmarkCase("1x8x16x16", "bfloat16", layout, f"det{size},{stride=},{padding=}", "ours")
        for key, rows, channels in itertools.product(find_tile_keys(case), (1, 2), (1, 2, 8)):
            configs = [TileConfig(rows, cols, channels) for cols in col_counts]
            if valid_configs := [config for config in configs if not tiles.find_config_error(key, config)]:
                launch_count += len(Trial(case, key, valid_configs[-1]).plan_launches())
    assert launch_count > 50


def test_visit_tunes_last_and_into_its_output_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(
        visit, "run_with_timeout", run_process := mock.Mock(return_value=visit.ProcessResult(0))
    )
    monkeypatch.setattr(visit, "signal", mock.Mock())
    monkeypatch.setattr(visit, "_get_skip_reason", lambda step, device: None)
    monkeypatch.setattr(options, "select_timing_device", lambda: torch.device("cpu"))
    assert main(["visit", "--step", "rest", "--tune", "--output", str(tmp_path)]) == 0
    rest_call, tune_call = run_process.call_args_list
    *_, rest_timeout = rest_call.args
    command, variables, tune_timeout = tune_call.args
    assert variables == {"TRITON_POOL_CACHE": str(tmp_path)}
    assert rest_timeout < 0.6 * tune_timeout
    with mock.patch.object(tune, "run", return_value=0) as run:
        main(command[3:])
    assert run.call_args.args[0].budget < tune_timeout
