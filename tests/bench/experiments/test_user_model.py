"""`train --model FILE.py:FUNCTION` and `train --save`."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import triton_pool as tp
from triton_pool.bench.common import user_code
from triton_pool.bench.experiments.results import load_results
from triton_pool.bench.experiments.saved_models import load_model

TRAIN = "train --data digits --batch-size 10 --device cpu --out out --seeds 1 --epochs 1 --markdown"
TRAIN_USER_MODEL = f"{TRAIN} --model code/model.py:build_network"
SOURCE = """
from types import SimpleNamespace

from torch import nn


class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 4, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.LazyLinear(classes)

    def forward(self, x):
        return SimpleNamespace(logits=self.head(self.features(x).view(len(x), -1)))


def build_network(classes):
    return Net(classes)


def build_linear(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(256, classes))


def build_pretrained(classes):
    import torch

    model = build_linear(classes)
    model.load_state_dict(torch.load("weights.pt"))
    return model


def build_frozen(classes):
    return build_linear(classes).requires_grad_(False)


build_1000_classes = lambda classes: build_linear(1000)
build_for_rgb = lambda classes: nn.Conv2d(3, classes, 16)
return_int = lambda classes: classes
take_no_argument = lambda: build_linear(2)
"""


@pytest.fixture(autouse=True)
def user_namespace(idx_directory, monkeypatch):
    monkeypatch.syspath_prepend(".")  # Restores `sys.path`, which the loader extends, after the test.
    Path("code").mkdir()
    Path("code/model.py").write_text(SOURCE)
    return runpy.run_path("code/model.py")


def parse_row_labels(output):
    _header, *rows = (line for line in output.splitlines() if line.startswith("| "))
    return [row.split("|")[1].strip() for row in rows]


def test_user_model_and_its_conversions_share_one_table(run_cli, tmp_path):
    output = run_cli(f"{TRAIN} --model {tmp_path}/code/model.py:build_network")
    assert "0: left, as it is a strided convolution" in output
    assert "1 of 2 runs are already" in run_cli(
        f"{TRAIN_USER_MODEL} --convolutions --fuse-relu --layer-options mode=zero"
    )
    output = run_cli("train --report out --markdown")
    assert parse_row_labels(output) == [
        "unchanged",
        "rbio2.2",
        "rbio2.2 (convolutions, fuse_relu, mode=zero)",
    ]
    assert output.count("model.py:build_network") == output.count("Same after shift") == 1
    assert "…" not in run_cli("train --report out")
    results = load_results([Path("out")])
    assert [(result.accuracy, result.shift_consistency) for result in results] == [(100, 100)] * 3
    assert not any(str(tmp_path) in path.read_text() for path in Path("out").iterdir())


def test_changed_source_or_weights_invalidate_stored_run(run_cli, user_namespace):
    command_line = f"{TRAIN} --model code/model.py:build_pretrained --pooling unchanged"
    torch.save(user_namespace["build_linear"](2).state_dict(), "weights.pt")
    run_cli(command_line)
    assert "1 of 1 runs are already" in run_cli(command_line)
    torch.save(user_namespace["build_linear"](2).state_dict(), "weights.pt")
    assert "0 of 1 runs are already" in run_cli(command_line)
    Path("code/model.py").write_text(SOURCE + "\n")
    assert "0 of 1 runs are already" in run_cli(command_line)


def test_shared_model_instance_is_not_modified(run_cli, user_namespace, monkeypatch):
    model = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64, 2))
    initial_weight = model[2].weight.clone()
    monkeypatch.setattr(user_code, "load_function", lambda spec: lambda classes: model)
    run_cli(TRAIN_USER_MODEL)
    assert type(model[0]) is nn.MaxPool2d
    assert torch.equal(model[2].weight, initial_weight)


@pytest.mark.parametrize(
    ("options", "function_name", "expected_layers"),
    [
        ("--pooling det,adaptive_wavelet", None, ["DetPool2d", "AdaptiveWaveletPool2d"]),
        ("--pooling unchanged", "build_network", []),
        (
            "--pooling scaled_adaptive_wavelet:db2 --convolutions --fuse-relu --layer-options levels=3",
            "build_network",
            ["AdaptiveWaveletPool2d"] * 2,
        ),
        ("--pooling scaled_wavelet,unchanged --convolutions", "build_network", ["ScaledWaveletPool2d"]),
    ],
)
def test_saved_model_reproduces_test_loss(
    run_cli, user_namespace, samples, options, function_name, expected_layers
):
    run_cli(f"{TRAIN_USER_MODEL if function_name else TRAIN} {options} --save")
    (path,) = Path("out").glob("*.pt")
    (result,) = load_results([Path("out")])
    model, mean, std, class_names = load_model(path, user_namespace.get(function_name))
    images = (torch.tensor(samples.images[60:, None]) - mean) / std
    labels = torch.tensor(samples.labels[60:]).long()
    assert [row.layer for row in tp.describe(model).rows] == expected_layers
    assert class_names == ("0", "1")
    for is_frozen in (False, True):
        output = tp.freeze(model)(images) if is_frozen else model(images)
        loss = nn.functional.cross_entropy(getattr(output, "logits", output), labels).item()
        assert loss == pytest.approx(result.epochs[-1]["test_loss"], rel=1e-4)


def test_saved_model_exports_and_multilevel_weights_plot(run_cli):
    run_cli(f"{TRAIN} --pooling scaled_wavelet --save")
    model = load_model(next(Path("out").glob("*.pt"))).model
    x = torch.randn(2, 1, 16, 16)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    run_cli(f"{TRAIN_USER_MODEL} --pooling scaled_wavelet --layer-options levels=3 --out three_levels")
    assert "Wrote" in run_cli("figure weights three_levels")


def test_save_after_training_preserves_result_and_unrelated_file(run_cli):
    command_line = f"{TRAIN_USER_MODEL} --pooling det"
    run_cli(command_line)
    (result_path,) = Path("out").iterdir()
    result_content = result_path.read_bytes()
    path = result_path.with_suffix(".pt")
    torch.save({"unrelated": 1}, path)
    unrelated_content = path.read_bytes()
    assert "is not ours" in run_cli(f"{command_line} --save", expected_status=2)
    assert path.read_bytes() == unrelated_content
    with pytest.raises(ValueError, match="is not a model that"):
        load_model(path)
    path.unlink()
    assert parse_row_labels(run_cli(f"{command_line} --save")) == ["det"]
    assert result_path.read_bytes() == result_content
    assert path.exists()
    assert "1 of 1 runs are already" in run_cli(f"{command_line} --save")


def test_diverged_run_saves_no_model_and_is_not_retrained(run_cli):
    command_line = f"{TRAIN} --pooling scaled_adaptive_wavelet --lr 1e9 --save"
    run_cli(command_line)
    assert "1 of 1 runs are already" in run_cli(command_line)
    assert not list(Path("out").glob("*.pt"))


def test_version_1_model_loads_and_invalid_loads_raise(user_namespace):
    path = Path(__file__).with_name("model_version_1.pt")
    stored = torch.load(path)
    trained = load_model(path, user_namespace["build_network"], verify=False)
    state_dict = {key.replace(".conv.", "."): value for key, value in trained.model.state_dict().items()}
    torch.testing.assert_close(state_dict, stored["state_dict"], rtol=0, atol=0)
    assert (trained.model.features[0].pool.wavelet, trained.model.features[2].mode) == ("db2", "zero")
    with pytest.raises(ValueError, match=r"--model mine\.py:network; pass that function"):
        load_model(path)
    with pytest.raises(ValueError, match=r"it has no features\.0, features\.2 to convert"):
        load_model(path, user_namespace["build_linear"])
    torch.save(stored | {"version": 3}, "newer.pt")
    with pytest.raises(ValueError, match="upgrade triton_pool"):
        load_model("newer.pt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model resnet", "or FILE.py:FUNCTION, got 'resnet'"),
        ("--model missing.py:build_network", "there is no file missing.py"),
        ("--model code/model.py:take_no_argument", "fails to build a model of 2 classes: TypeError"),
        ("--model code/model.py:return_int", "must return a torch.nn.Module"),
        ("--model code/model.py:build_for_rgb", "fails on images of 1×16×16"),
        ("--model code/model.py:build_1000_classes", "shape (2, 2) for 2 images, got (2, 1000)"),
        (
            "--model code/model.py:build_linear",
            "rbio2.2 replaces nothing in model.py:build_linear; --convolutions",
        ),
        ("--model code/model.py:build_frozen --pooling unchanged", "fails in training"),
        ("--pooling max", "not max; unchanged keeps its layers"),
        ("--pooling det,db2", "has 1 layers to convert (features.2), but 'det,db2' names 2"),
        ("--side-by-side 2", "can't run --side-by-side"),
        ("--layer-options mode", "NAME=VALUE"),
        ("--layer-options mode=zerro", "Did you mean 'zero'"),
        ("--layer-options example=1", "example is not an option of wavelet"),
        ("--layer-options wavelet=db2", "can't set wavelet"),
        ("--model lenet5 --pooling unchanged", "a built-in model needs a pooling"),
        ("--model lenet5 --convolutions", "are for --model FILE.py:FUNCTION"),
    ],
)
def test_invalid_model_options_fail_before_training(run_cli, options, message):
    assert message in run_cli(f"{TRAIN_USER_MODEL} {options}", expected_status=2)
    assert not list(Path().rglob("*.json"))
