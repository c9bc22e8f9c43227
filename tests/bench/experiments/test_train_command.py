"""`triton-pool train`: its sweeps, result files, tables and error messages."""

import dataclasses
import json
import statistics
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from triton_pool.bench import cli
from triton_pool.bench.experiments import train_command, training
from triton_pool.bench.experiments.results import load_results

TRAIN = "train --data digits --batch-size 10 --device cpu --out out"
VERSION_1_RESULT = Path(__file__).with_name("result_version_1.json")
MISSING = object()

pytestmark = pytest.mark.usefixtures("idx_directory")


def write_result(name, changes=None):
    """Write the version 1 result with `changes`, which maps paths such as `settings.seed` to new values."""
    fields = json.loads(VERSION_1_RESULT.read_text())
    for field_path, value in (changes or {}).items():
        *parent_keys, key = field_path.split(".")
        parent = fields
        for parent_key in parent_keys:
            parent = parent[int(parent_key) if parent_key.isdigit() else parent_key]
        if value is MISSING:
            del parent[key]
        else:
            parent[key] = value
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(fields))


def read_output_files():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


def parse_row_cells(output, pooling):
    row = next(line for line in output.splitlines() if line.startswith(f"| {pooling} "))
    return [cell.strip() for cell in row.split("|")[2:-1]]


def format_mean_and_std(values):
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}"


def test_default_poolings_reach_full_accuracy(run_cli, tmp_path):
    run_cli(f"{TRAIN} --seeds 1")
    results = load_results([Path("out")])
    assert [result.accuracy for result in results] == [100] * 6
    assert not any(str(tmp_path).encode() in content for content in read_output_files().values())


def test_recipe_table_shows_mean_std_and_paper_accuracy(run_cli):
    output = run_cli(f"{TRAIN} wavelet-mnist --pooling max,max --seeds 3 --epochs 1 --markdown")
    results = load_results([Path("out")])
    accuracy = format_mean_and_std([result.accuracy for result in results])
    consistency = format_mean_and_std([result.shift_consistency for result in results])
    assert parse_row_cells(output, "max") == ["3", accuracy, "none", consistency, "99.055"]
    assert "Shortened: lenet5 on digits, 1 epoch, batch 10, rate 0.12" in output
    assert output.startswith(run_cli("train --report out out --markdown"))


def test_version_1_result_loads_and_mean_excludes_diverged_run(run_cli):
    write_result("diverged.json", {"settings.seed": 1, "diverged_in_epoch": 1, "epochs": []})
    output = run_cli(f"train --report {VERSION_1_RESULT} diverged.json --markdown")
    assert parse_row_cells(output, "det,max") == ["2", "95.50 (1 of 2)", "seed 1 in epoch 1", "95.56"]


def test_stored_results_load_with_all_fields():
    paths = sorted((Path(cli.__file__).parent / "results/training").rglob("*.json"))
    assert len(paths) > 100
    for path in paths:
        (result,) = load_results([path])
        fields = json.loads(path.read_text())
        loaded = dataclasses.asdict(result)
        assert fields["settings"].items() <= loaded.pop("settings").items()
        assert loaded.items() <= ({"shift_consistency": None} | fields).items()


def test_report_skips_unrelated_files(run_cli):
    write_result("results/custom/renamed.json")
    expected = run_cli("train --report results")
    Path("results/speed.json").write_text('{"format": "triton_pool.speed", "version": 1}')
    for name in ("speed.csv", "speed.png", "notes.json"):
        Path("results", name).write_bytes(b"\xff")
    assert run_cli("train --report results") == expected
    Path("results/max-epochs1-seed0-0123456789.json").touch()
    assert "0123456789.json is damaged" in run_cli("train --report results", expected_status=2)


@pytest.mark.parametrize(
    ("changes", "expected_heading"),
    [
        ({"environment.gpu": "Other GPU"}, "Other GPU, torch"),
        ({"environment.backend": "kernels"}, "2.11.0, kernels"),
        ({"settings.data_checksum": "0000abcd"}, "data checksum 0000abcd"),
    ],
)
def test_different_machine_or_data_gets_separate_table(run_cli, changes, expected_heading):
    write_result("runs/a.json")
    write_result("runs/b.json", changes | {"epochs.0.accuracy": 50})
    output = run_cli("train --report runs --markdown")
    other_table = output[output.index(expected_heading) :]
    assert parse_row_cells(other_table, "det,max")[:2] == ["1", "50.00"]
    assert "95.50" in output


def test_repeated_run_on_one_machine_counts_once(run_cli):
    write_result("runs/a.json", {"environment.date": "2027-01-01"})
    write_result("runs/b.json", {"environment.date": "2027-01-02", "epochs.0.accuracy": 50})
    output = run_cli("train --report runs --markdown")
    assert parse_row_cells(output, "det,max")[:2] == ["1", "50.00"]
    assert "Skipped runs/a.json" in output


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 99}, "upgrade"),
        ({"version": 2, "settings.bfloat16": False}, "grad_scale"),
        ({"epochs": []}, "0 of 1"),
        ({"epochs": [], "settings.epochs": 0}, "settings.epochs"),
        ({"settings": 3}, "damaged"),
        ({"epochs.0.accuracy": float("nan")}, "accuracy"),
        ({"trace": {"filters.1": [[[1.0, 1.0]] * 4]}}, "trace of filters.1"),
        ({"trace": {"epoch": [0], "filters.1": [[[1.0, 1.0]] * 3]}}, "trace of filters.1"),
        *(
            ({field: MISSING}, field.split(".")[-1])
            for field in (
                *("format", "settings.pooling", "settings.seed", "environment.versions.torch"),
                *("paper.epochs", "epochs.0.accuracy", "diverged_in_epoch"),
            )
        ),
    ],
)
def test_invalid_result_error_names_file_and_cause(run_cli, changes, message):
    write_result("runs/bad.json", changes)
    output = run_cli("train --report runs", expected_status=2)
    assert "bad.json" in output
    assert message in output


def test_broken_pipe_exits_without_traceback():
    command_line = [sys.executable, "-m", "triton_pool", "train", "--report", VERSION_1_RESULT]
    with subprocess.Popen(command_line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_interrupted_sweep_resumes(run_cli, monkeypatch):
    command_line = f"{TRAIN} --pooling max det --seeds 1 --epochs 1"
    save_result = train_command.save_result

    def save_and_interrupt(*arguments):
        save_result(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(train_command, "save_result", save_and_interrupt)
        run_cli(command_line, expected_status=130)
    files_before = read_output_files()
    output = run_cli(command_line)
    assert "1 of 2 runs are already in out" in output
    assert "max, seed 0" not in output
    assert files_before.items() < read_output_files().items()


def test_different_settings_or_data_do_not_overwrite_result(run_cli, image_directory, idx_directory):
    command_line = f"{TRAIN} --pooling max --seeds 1 --epochs 1"
    run_cli(command_line)
    files_before = read_output_files()
    run_cli(f"{command_line} --lr 0.01")
    idx_directory.rename("moved")
    image_directory.rename("digits")
    run_cli(command_line)
    assert len(read_output_files()) == 3
    assert files_before.items() < read_output_files().items()


def test_diverged_run_is_stored_and_reported(run_cli):
    output = run_cli(f"{TRAIN} --pooling scaled_adaptive_wavelet --seeds 1 --lr 1e9 --markdown")
    assert parse_row_cells(output, "scaled_adaptive_wavelet") == ["1", "diverged", "seed 0 in epoch 1"]
    (content,) = read_output_files().values()
    assert json.loads(content, parse_constant=pytest.fail)["diverged_in_epoch"] == 1


def test_resnet_trains_with_mixture_of_named_wavelets(run_cli, monkeypatch):
    monkeypatch.setattr(training, "_WARMUP_STEPS", 0)  # The warm-up would dominate the run time.
    poolings = "db2,max,det,scaled_wavelet:sym4"
    output = run_cli(f"{TRAIN} --model resnet18 --pooling {poolings} --seeds 1 --epochs 1 --batch-size 31")
    assert "resnet18 on digits" in output
    (name,) = read_output_files()
    assert name.startswith("db2-max-det-scaled_wavelet-sym4-epochs1-seed0-")


def test_grad_scale_distinguishes_only_runs_with_learned_filters(run_cli):
    command_line = f"{TRAIN} --pooling max adaptive_wavelet --seeds 1 --epochs 1"
    run_cli(f"{command_line} --grad-scale 1")
    assert "1 of 2 runs are already" in run_cli(command_line)
    output = run_cli("train --report out --markdown")
    assert output.count("lenet5 on digits") == 1
    for label in ("max", "adaptive_wavelet  ", "adaptive_wavelet (grad_scale 1)"):
        seed_count, *_ = parse_row_cells(output, label)
        assert seed_count == "1"


def test_train_prints_summary_and_ignores_its_output_in_data_directory(run_cli, image_directory, monkeypatch):
    monkeypatch.chdir(image_directory)
    command_line = "train --data . --pooling max --seeds 1 --epochs 1 --device cpu"
    output = run_cli(command_line)
    assert "photos: 64 training and 16 test images, 16×16 pixels, 1 channel, 8 bits" in output
    assert "2 classes (training + test images): a 32 + 8, b 32 + 8" in output
    run_cli("show a/00.png -o results/poolings.png")
    assert "1 of 1 runs are already" in run_cli(command_line)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train", "name a recipe"),
        ("train --report digits", "no result files"),
        (f"{TRAIN} --pooling det,avg", "unknown pooling 'avg'"),
        (f"{TRAIN} --pooling max det,max,max", "lenet5 has 2 pooling layers"),
        (f"{TRAIN} --model alexnet --side-by-side 2", "dropout"),
        (f"{TRAIN} --pooling rbio31", "Did you mean rbio3.1"),
        (f"{TRAIN} --pooling max:db2", "unknown pooling 'max:db2'"),
        (f"{TRAIN} --pooling scaled_wavelet:morl", "discrete wavelets"),
        (f"{TRAIN} --model resnet18 --batch-size 1", "--batch-size of 2"),
        (f"{TRAIN} --test-data digits", "--test-data applies to class directories only"),
        (f"{TRAIN} --size 20", "--size applies to class directories only"),
        (f"{TRAIN} --out digits/t10k-labels-idx1-ubyte.gz", "cannot store results in"),
    ],
)
def test_invalid_options_fail_before_training(run_cli, command_line, message):
    assert message in run_cli(command_line, expected_status=2)
    assert not list(Path().rglob("*.json"))


@pytest.mark.parametrize("option", ["--epochs 0", "--lr nan", "--momentum -1"])
def test_out_of_range_number_is_rejected(run_cli, capsys, option):
    with pytest.raises(SystemExit):
        run_cli(f"{TRAIN} {option}")
    assert "must be a finite number" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_renamed_result_with_byte_order_mark_is_reported(run_cli, encoding):
    Path("runs").mkdir()
    Path("runs/RENAMED.JSON").write_text(VERSION_1_RESULT.read_text(), encoding)
    assert run_cli("train --report runs") == run_cli(f"train --report {VERSION_1_RESULT}")


def test_control_characters_in_directory_names_are_escaped(run_cli, image_directory):
    (image_directory / "a").rename(image_directory / "a\x1b[2J")
    image_directory.rename("x\x1b<b>")
    options = "--pooling scaled_wavelet --seeds 1 --epochs 1 --device cpu --markdown"
    output = run_cli(f"train --data x\x1b<b> --out o\x1b {options}")
    output += run_cli("figure weights o\x1b -o w\x1b.svg")
    assert "\x1b" not in output
    assert all(name in output for name in (r"a\x1b[2J 32 + 8", r"lenet5 on x\\x1b\<b>", r"Wrote w\x1b.svg"))
    assert ElementTree.parse("w\x1b.svg").getroot().tag.endswith("svg")
