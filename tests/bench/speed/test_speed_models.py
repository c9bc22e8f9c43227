"""The parts "pools" and "training", on built-in models and a user's."""

import sys

import pytest
import torch

from triton_pool.bench.speed import models
from triton_pool.bench.speed.cases import BenchmarkCase
from triton_pool.bench.speed.results import load_run

CPU = torch.device("cpu")
SOURCE = """
from torch import nn

model_1d = nn.Sequential(nn.Conv1d(3, 3, 1), nn.MaxPool1d(2))
model_3d = nn.Sequential(nn.Conv3d(3, 3, 1), nn.MaxPool3d(2))

def network():
    shared = nn.AvgPool2d(2)
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(3, 2, 1), shared, shared, nn.MaxPool2d(2, 1))

def only_global():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1))

def overlapping():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(3, 2), nn.AdaptiveAvgPool2d(1))

def frozen():
    return overlapping().requires_grad_(False)
"""


@pytest.fixture(autouse=True)
def _user_model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "networks.py").write_text(SOURCE)


@pytest.mark.parametrize(
    ("layer", "class_name"),
    [
        ("max", "MaxPool2d"),
        ("det2", "DetPool2d"),
        ("haar", "WaveletPool2d"),
        ("scaled_haar", "ScaledWaveletPool2d"),
        ("adaptive2", "AdaptiveWaveletPool2d"),
    ],
)
def test_training_step_runs_the_named_pooling(layer, class_name):
    called_classes = set()

    def record_call(module, inputs):
        if inputs[0].requires_grad:
            called_classes.add(type(module).__name__)

    contender = "torch" if layer == "max" else "ours"
    case = BenchmarkCase(
        "lenet5@2x1x12x12", "float32", "nchw", layer, contender, "training", model_spec="lenet5"
    )
    with torch.nn.modules.module.register_module_forward_pre_hook(record_call):
        models.measure_training_step(case, CPU, 1e-4)
    assert {name for name in called_classes if "Pool" in name} == {class_name}


def test_relu_option_fuses_the_relu_into_the_replacement():
    case = BenchmarkCase("block@2x4x8x8", "float32", "nchw", "max", "torch", model_spec="block")
    model, _ = models.build_model_and_input(case, CPU)
    report = models.replace_pools(model, "scaled_db2,relu,levels=3")
    (pool,) = report.replaced.values()
    assert (report.fused, pool.levels, pool.wavelet) == ({"3": "2"}, 3, "db2")


def test_training_step_uses_the_selected_shape_layer_and_dtype(run_bench, result_path):
    assert run_bench("--part training --shape 2x3x16x16 --layer db2 --dtype float64") == 0
    results = load_run([result_path]).list_results("training")
    assert [(result.layer, result.size, result.dtype) for result in results] == [
        ("max", [2, 3, 16, 16], "float64"),
        ("db2", [2, 3, 16, 16], "float64"),
    ]


@pytest.mark.parametrize(("name", "size"), [("model_1d", [2, 3, 8]), ("model_3d", [2, 3, 4, 4, 4])])
def test_1d_and_3d_models_are_timed(run_bench, result_path, tmp_path, name, size):
    options = f"--shape {'x'.join(map(str, size))} --layout channels_last --layer haar"
    assert run_bench(f"--model {tmp_path / 'networks.py'}:{name} {options}") == 0
    timed = [
        result for result in load_run([result_path]).results.values() if result.both_us or result.wall_us
    ]
    actual = [(result.part, result.size) for result in timed if result.layer == "haar"]
    assert actual == [("pools", size), ("training", size)]


def test_each_pool_call_is_timed_on_its_real_input_shape(run_bench, result_path, capsys):
    assert run_bench("--model networks.py:network --shape 2x3x32x32 --layer det2") == 0
    run = load_run([result_path])
    replacements = [result for result in run.list_results("pools") if result.contender == "ours"]
    assert [(result.site, result.size[1:]) for result in replacements] == [
        ("1", [4, 32, 32]),
        ("2", [4, 16, 16]),
        ("2 #2", [4, 8, 8]),
    ]
    assert all(run.compute_speedup(result) for result in replacements)
    assert replacements[0].module.startswith("DetPool2d(kernel_size=3")
    assert [result.layer for result in run.list_results("training") if result.wall_us] == ["max", "det2"]
    assert "left, as its stride is 1" in capsys.readouterr().out


def test_model_with_only_a_global_pool_gives_a_one_line_error(run_bench, result_path, capsys):
    assert run_bench("--model networks.py:only_global --shape 2x3x8x8") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "has no pool to replace: '1' is left, as it is a global pool" in line
    assert not result_path.exists()


@pytest.mark.parametrize(
    ("name", "timed_layers", "note"),
    [("overlapping", ["max", "det2"], "fits none of the model's pools"), ("frozen", [], "no parameter")],
)
def test_skipped_training_step_gets_a_note(run_bench, result_path, capsys, name, timed_layers, note):
    assert run_bench(f"--model networks.py:{name} --shape 2x3x8x8 --layer det2 haar") == 0
    run = load_run([result_path])
    assert [result.layer for result in run.list_results("training") if result.wall_us] == timed_layers
    assert [result.site for result in run.list_results("pools")] == ["1", "1", "1", "2"]
    stdout = capsys.readouterr().out
    assert note in stdout
    assert stdout.count("it is a global pool") == 1


def test_model_that_rejects_the_shape_gives_a_usage_error(run_bench, capsys):
    assert run_bench("--model networks.py:network --shape 2x5x32x32") == 2
    assert "networks.py:network fails on an input of 2x5x32x32: RuntimeError" in capsys.readouterr().err


def test_relu_option_is_rejected_if_no_relu_can_be_fused(run_bench, capsys):
    assert run_bench("--model networks.py:network --shape 2x3x32x32 --layer haar,relu") == 2
    assert "fuses no ReLU in this model: no nn.ReLU comes right before it" in capsys.readouterr().err
