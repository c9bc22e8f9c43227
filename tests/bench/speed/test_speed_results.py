"""The result file, its environment and its CSV export."""

import csv
import json
import types

import pytest
import torch

import triton_pool
from triton_pool.bench.cli import main
from triton_pool.bench.common import system
from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.speed import csv_export, environments
from triton_pool.bench.speed.results import ResultWriter, Run, load_run

CPU = torch.device("cpu")


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_version_1_file_loads_completely_and_can_be_compared(stored_run_path, capsys):
    assert len(load_run([stored_run_path]).results) == len(json.loads(stored_run_path.read_text())["results"])
    assert main(["bench", "--load", str(stored_run_path), "--markdown"]) == 0
    assert "| det2 " in capsys.readouterr().out
    assert main(["bench", "--compare", str(stored_run_path), str(stored_run_path)]) == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_with_a_byte_order_mark_gives_the_same_results(result_path, version_1_path, encoding):
    result_path.write_text(version_1_path.read_text(), encoding)
    assert load_run([result_path]).results == load_run([version_1_path]).results


def test_duplicate_cases_are_reported_on_load(version_1_path, capsys):
    assert main(["bench", "--load", str(version_1_path), str(version_1_path)]) == 0
    assert "earlier rows. --compare shows both" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:-40], "damaged or is not JSON"),
        (lambda text: "[]", "not a result file"),
        (lambda text: text.replace('"version":1', '"version":99'), "format version 99"),
        (lambda text: text.replace('"version":1', '"version":"1"'), "got `str` - at `$.version`"),
        (lambda text: text.replace('"layer":', '"lair":'), "missing required field `layer`"),
        (lambda text: text.replace('"both_us":[', '"both_us":["fast",'), "results[0].both_us"),
        (lambda text: text.replace('"both_us":[', '"both_us":[-'), "results[0].both_us"),
        (lambda text: text.replace('"part":', '"pert":'), "missing required field `part`"),
        (lambda text: text.replace('"gpu":', '"gnu":'), "missing required field `gpu`"),
        (lambda text: text.replace('"det2"', '"dot2"'), "'dot2' is not a layer"),
        (lambda text: text.replace('"size":[', '"size":[1,1,'), "results[0].size"),
        (lambda text: text.replace('"environment":', '"environment":7,"other":'), "is damaged"),
    ],
)
def test_error_names_a_corrupt_file_and_the_cause(result_path, version_1_path, capsys, corrupt, message):
    result_path.write_text(corrupt(version_1_path.read_text()))
    assert main(["bench", "--load", str(result_path)]) == 2
    stderr = capsys.readouterr().err
    assert str(result_path) in stderr
    assert message in stderr


def test_files_are_merged_unless_their_hardware_differs(result_path, version_1_path, fake_gpu_run, capsys):
    training_path = result_path.with_name("training.json")
    training_run = Run(fake_gpu_run.environments)
    for result in fake_gpu_run.list_results("training"):
        training_run.add_result(fake_gpu_run.results.pop(result.key))
    fake_gpu_run.save_json(result_path)
    training_run.save_json(training_path)
    assert load_run([result_path, training_path]).results == fake_gpu_run.results | training_run.results
    assert main(["bench", "--load", str(result_path), str(version_1_path)]) == 2
    assert "use --compare" in capsys.readouterr().err


def test_second_writer_of_one_file_is_rejected(result_path, fake_gpu_run):
    first, second = (ResultWriter(result_path, fake_gpu_run.environments[0], resume=False) for _ in range(2))
    results = fake_gpu_run.list_results("layers")
    first.write_result(results[0])
    with pytest.raises(UsageError, match="another run is writing"):
        second.write_result(results[1])
    assert load_run([result_path]).list_results("layers") == results[:1]


def test_commit_is_unknown_outside_a_checkout(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "REPOSITORY_ROOT", tmp_path)
    monkeypatch.setattr(system.importlib.metadata, "distributions", lambda name: iter(()))
    assert system.collect_environment(CPU)["commit"] is None


def test_commit_option_is_recorded_unless_it_contradicts_the_checkout(monkeypatch):
    monkeypatch.setattr(system, "_get_commit", lambda: None)
    assert environments.collect_run_environment(CPU, commit="abc123")["commit"] == "abc123"
    monkeypatch.setattr(system, "_get_commit", lambda: "def456")
    with pytest.raises(UsageError, match="this checkout is at def456"):
        environments.collect_run_environment(CPU, commit="abc123")


@pytest.mark.parametrize(
    ("path", "is_hashed"),
    [("kernels/configs.csv", True), ("bench/speed/timing.py", True), ("bench/commands/check.py", False)],
)
def test_code_hash_covers_only_what_affects_timings(tmp_path, monkeypatch, path, is_hashed):
    monkeypatch.setattr(triton_pool, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(system, "collect_environment", lambda *arguments: {"commit": None})
    old_hash = environments.collect_run_environment(CPU)["code"]
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text("edited")
    assert (environments.collect_run_environment(CPU)["code"] != old_hash) == is_hashed


def test_gpu_environment_has_the_device_name_and_l2_size(monkeypatch):
    properties = types.SimpleNamespace(name="Test GPU", L2_cache_size=50 * 2**20)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    environment = environments.collect_run_environment(torch.device("cuda"))
    assert environments.format_hardware(environment) == "Test GPU"
    assert environment["l2_bytes"] == 50 * 2**20


def test_csv_has_every_row_of_a_stored_run(stored_run_path, tmp_path):
    assert main(["bench", "--load", str(stored_run_path), "--csv", str(tmp_path / "rows.csv")]) == 0
    stored_rows = json.loads(stored_run_path.read_text())["results"]
    expected = [str(row.get("backward_us", [""])[0]) for row in stored_rows]
    assert [row["backward_us"] for row in read_csv(tmp_path / "rows.csv")] == expected


def test_resumed_run_gives_the_same_csv(run_bench, tmp_path):
    assert run_bench(extra_options=f"--csv {tmp_path / 'first.csv'}") == 0
    assert run_bench(extra_options=f"--csv {tmp_path / 'second.csv'}", path_option="--resume") == 0
    first_rows = read_csv(tmp_path / "first.csv")
    assert len(first_rows) == 7
    assert read_csv(tmp_path / "second.csv") == first_rows


def test_csv_escapes_a_name_that_starts_like_a_formula(tmp_path):
    csv_export.write_rows(tmp_path / "rows.csv", [{"layer": "=user.py:f", "time": -1}])
    (row,) = read_csv(tmp_path / "rows.csv")
    assert (row["layer"], row["time"]) == ("'=user.py:f", "-1")
