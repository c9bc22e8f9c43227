"""A stored run or a saved model is reused only for the model that produced it."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from triton_pool.bench.experiments.results import load_results
from triton_pool.bench.experiments.saved_models import load_model

RELEASE_DIRECTORY = Path(__file__).parents[2] / "stored" / "8fbe6f8"
TRAIN = "train --data photos --batch-size 10 --device cpu --out out --seeds 1 --epochs 1"
TRAIN_USER_MODEL = f"{TRAIN} --model model.py:build_network --pooling unchanged"
MODEL_SOURCE = """
from blocks import Net

def build_network(classes):
    return Net(classes)
"""
CONSTANTS_SOURCE = """
from pathlib import Path

SCALE = 1 * float(Path("scale.txt").read_text())
GAIN = 1.0
"""
BLOCKS_SOURCE = """
import random
import torch
from torch import nn
from constants import GAIN, SCALE

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.head = nn.Linear(256, classes)
        self.order = random.sample(range(256), 256)
        self.register_buffer("projection", torch.randn(256), persistent=False)
        self.register_buffer("running_mean", torch.zeros(()), persistent=False)

    def forward(self, x):
        if self.training:
            self.running_mean.lerp_(x[:, :, :8].mean(), 0.5)
        if x.any():
            x = x * 1 * GAIN
        logits = self.head((SCALE * x.flatten(1)[:, self.order] - self.running_mean) * self.projection)
        if self.training:
            logits.register_hook(lambda grad: grad.clamp(-1, 1))
        return logits
"""


def reimport_function():
    """Import the user's function and its dependencies again, as a new process would."""
    for name in ("blocks", "constants"):
        sys.modules.pop(name, None)
    return runpy.run_path("model.py")["build_network"]


@pytest.fixture(autouse=True)
def _user_code(image_directory, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("triton_pool.bench.common.user_code.load_function", lambda spec: reimport_function())
    for name, source in {
        "model": MODEL_SOURCE,
        "blocks": BLOCKS_SOURCE,
        "constants": CONSTANTS_SOURCE,
    }.items():
        Path(f"{name}.py").write_text(source)
    Path("scale.txt").write_text("1")
    monkeypatch.setattr("triton_pool.bench.common.user_code.search_directories", {Path.cwd()})


def edit_file(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def find_saved_model():
    (path,) = Path("out").glob("*.pt")
    return path


@pytest.mark.parametrize(
    ("file_name", "old", "new"),
    [
        ("blocks.py", "x * 1", "x * 0"),
        ("constants.py", "SCALE = 1", "SCALE = 0"),
        ("constants.py", "1.0", "0.0"),
        ("scale.txt", "1", "0"),
    ],
    ids=["unreached branch", "constant", "constant in unreached branch", "data file"],
)
def test_edited_dependency_invalidates_stored_run(run_cli, file_name, old, new):
    assert "100.00%" in run_cli(TRAIN_USER_MODEL)
    assert "1 of 1 runs are already" in run_cli(TRAIN_USER_MODEL)
    edit_file(file_name, old, new)
    assert "0 of 1 runs are already" in run_cli(TRAIN_USER_MODEL)
    assert sorted(result.accuracy for result in load_results([Path("out")])) == [50, 100]


def test_load_model_restores_state_outside_state_dict(run_cli, samples):
    run_cli(f"{TRAIN_USER_MODEL} --save")
    generator_state = torch.get_rng_state()
    model, mean, std, _ = load_model(find_saved_model(), reimport_function())
    assert torch.equal(torch.get_rng_state(), generator_state)
    test_indices = [index for index in range(80) if index // 2 % 5 == 0]
    images = torch.tensor(samples.images[test_indices])
    labels = torch.tensor(samples.labels[test_indices])
    loss = nn.functional.cross_entropy(model((images[:, None] - mean) / std), labels.long())
    (result,) = load_results([Path("out")])
    assert loss.item() == pytest.approx(result.epochs[-1]["test_loss"], rel=1e-4)
    assert model.running_mean != 0


def test_load_model_rejects_function_with_different_logits(run_cli):
    run_cli(f"{TRAIN_USER_MODEL} --save")
    edit_file("blocks.py", "x * 1", "1 * x * 1")
    assert load_model(find_saved_model(), reimport_function()).class_names == ("a", "b")
    edit_file("blocks.py", "x * 1", "x.tanh()")
    with pytest.raises(ValueError, match="this function's model returns different logits"):
        load_model(find_saved_model(), reimport_function())
    assert load_model(find_saved_model(), reimport_function(), verify=False).class_names == ("a", "b")


@pytest.mark.filterwarnings("error:the source file")
def test_nondeterministic_model_is_verified_by_source_checksum(run_cli):
    edit_file("blocks.py", "x * 1", "nn.functional.dropout(x, 0.1)")
    run_cli(f"{TRAIN_USER_MODEL} --save")
    assert load_model(find_saved_model(), reimport_function()).class_names == ("a", "b")
    edit_file("model.py", "Net(classes)", "Net(classes=classes)")
    with pytest.warns(UserWarning, match="the source file or the initial weights"):
        load_model(find_saved_model(), reimport_function())


def test_load_model_rejects_function_with_different_state_dict_keys(run_cli):
    run_cli(f"{TRAIN_USER_MODEL} --save")
    with pytest.raises(ValueError, match=r"(?s)not the model of model\.py:build_network.*head\.weight"):
        load_model(find_saved_model(), lambda classes: nn.Sequential(nn.Flatten(), nn.Linear(256, classes)))


def test_renamed_classes_update_saved_model_without_retraining(run_cli):
    run_cli(f"{TRAIN} --pooling max --save")
    original_state = load_model(find_saved_model()).model.state_dict()
    Path("photos/a").rename("photos/ant")
    assert "1 of 1 runs are already" in run_cli(f"{TRAIN} --pooling max --save")
    refreshed = load_model(find_saved_model())
    assert refreshed.class_names == ("ant", "b")
    torch.testing.assert_close(refreshed.model.state_dict(), original_state, rtol=0, atol=0)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:50_000] + b"damage" + content[50_006:],
    ],
)
def test_corrupt_model_file_is_rejected_and_retrained(run_cli, corrupt):
    run_cli(f"{TRAIN} --pooling max --save")
    path = find_saved_model()
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ValueError, match="is truncated or damaged"):
        load_model(path)
    assert "0 of 1 runs are already" in run_cli(f"{TRAIN} --pooling max --save")
    assert load_model(path).class_names == ("a", "b")


@pytest.mark.filterwarnings("error:the source file")
def test_model_from_earlier_release_reproduces_stored_output():
    (path,) = RELEASE_DIRECTORY.glob("training/*.pt")
    (result,) = load_results([RELEASE_DIRECTORY / "training"])
    expected = torch.load(RELEASE_DIRECTORY / "expected.pt")["trained"]
    trained = load_model(
        path, runpy.run_path(shutil.copy(RELEASE_DIRECTORY / "user_model.py", "."))["build_model"]
    )
    torch.testing.assert_close(trained.model(expected["x"]), expected["y"])
    assert (result.accuracy, result.shift_consistency, result.settings.convolutions) == (50, 100, True)
    edit_file("user_model.py", "nn.ReLU()", "nn.Tanh()")
    with pytest.warns(UserWarning, match="the source file or the initial weights"):
        load_model(path, runpy.run_path("user_model.py")["build_model"])
