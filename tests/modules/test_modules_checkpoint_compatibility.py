"""Models that earlier releases saved still load, and warn if their output has changed.

Each directory of tests/stored/ is named after the commit that wrote it. `grids.pt` holds single layers, each
as a pickle and a state dict, with its output. `fused.pt` was converted with `fuse_relu=True`.
"""

import contextlib
import copy
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from support.assertions import assert_close
from support.backends import expect_backend, parametrize_backend
from support.serialization import copy_with_pickle, transfer_state_dict
from support.tensors import DEVICE, make_ones
from torch import nn

import triton_pool as tp
from triton_pool.testing.instrumentation import instrument_launches

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def load_stored_file(release, name):
    return torch.load(STORED_DIRECTORY / release / f"{name}.pt", weights_only=False)


GRID_FIXTURES = load_stored_file("8ff3dc6", "grids")
MODEL_FACTORIES = {
    "8ff3dc6": lambda: nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1),
        tp.DetPool2d(3, 2, 1),
        tp.AdaptiveWaveletPool2d(scaled=True),
        tp.ScaledWaveletPool2d(levels=3),
        tp.WaveletPool2d("db3"),
        tp.AdaptiveWaveletPool2d("db2", mode="periodization"),
    ),
    "09858b6": lambda: nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1),
        tp.DetPool2d(relu=True),
        tp.WaveletDown2d("db2", interleave=True),
        tp.AdaptiveWaveletPool2d("db2", scaled=True, grad_scale=0.5),
        tp.WaveletUp2d(norm="mean"),
        tp.ScaledWaveletPool2d("sym4"),
        tp.WaveletPool2d("rbio3.1", relu=True),
    ),
}


def load_from_state_dict(release, frozen=False):
    model = MODEL_FACTORIES[release]()
    if frozen:
        tp.freeze(model)
    model.load_state_dict(load_stored_file(release, "frozen_state_dict" if frozen else "state_dict"))
    return model


def load_from_pickle(release):
    return load_stored_file(release, "model")


@pytest.mark.filterwarnings("error:Wavelet pooling")
@pytest.mark.parametrize("release", MODEL_FACTORIES)
@pytest.mark.parametrize(
    ("load_model", "backend"),
    [(load_from_pickle, "kernels"), (load_from_pickle, "reference"), (load_from_state_dict, "reference")],
)
def test_stored_model_reproduces_its_outputs(load_model, backend, release):
    model = load_model(release).to(DEVICE)
    expected = load_stored_file(release, "expected")
    with expect_backend(backend), instrument_launches():
        results = [model(expected["x"].to(DEVICE)), tp.wavelet_loss(model)]
    assert_close(results, [expected["y"], expected["wavelet_loss"]])
    assert repr(model) == repr(load_from_state_dict(release))
    if "filters" in expected:
        assert torch.equal(model[2].filters.cpu(), expected["filters"])


@pytest.mark.filterwarnings("error:Wavelet pooling")
@pytest.mark.parametrize(
    ("load_model", "output_key"),
    [
        (lambda release: load_stored_file(release, "frozen"), "y"),
        (lambda release: load_from_state_dict(release, frozen=True), "y"),
        (lambda release: load_stored_file(release, "fused"), "fused_y"),
    ],
    ids=["frozen pickle", "frozen state dict", "fused"],
)
def test_stored_frozen_or_fused_model_reproduces_its_output(load_model, output_key):
    model = load_model("09858b6")
    expected = load_stored_file("09858b6", "expected")
    with expect_backend("reference"):
        assert_close([model(expected["x"])], [expected[output_key]])


@parametrize_backend
def test_oldest_pickle_supports_describe_and_freeze(backend):
    model = load_from_pickle("8ff3dc6")
    assert len(tp.describe(model).rows) == 5
    with expect_backend(backend), instrument_launches():
        assert tp.freeze(model)[2].to(DEVICE)(make_ones(1, 4, 4)).shape == (1, 2, 2)


@parametrize_backend
@pytest.mark.parametrize("name", ["converted", "volume", "sequence", "frozen_sequence"])
def test_format_3_model_reproduces_its_output(name, backend):
    model = load_stored_file("8fbe6f8", name).to(DEVICE)
    expected = load_stored_file("8fbe6f8", "expected")[name]
    with expect_backend(backend), instrument_launches():
        assert_close([model(expected["x"].to(DEVICE))], [expected["y"]])


def build_converted_model():
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3, 2, 1),
        nn.BatchNorm2d(3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(3, 4, 1, 2, bias=False),
    ).eval()
    tp.replace_pooling(model, "scaled_wavelet", convolutions=True, fuse_relu=True)
    return model


def test_stored_converted_convolutions_are_migrated_to_wrappers():
    migrated = load_stored_file("8fbe6f8", "converted")
    expected = load_stored_file("8fbe6f8", "expected")["converted"]
    rebuilt = build_converted_model()
    rebuilt.load_state_dict(load_stored_file("8fbe6f8", "converted_state_dict"))
    assert repr(migrated) == repr(rebuilt)
    assert not any(module.training for module in migrated.modules())
    torch.testing.assert_close(migrated.state_dict(), rebuilt.state_dict(), rtol=0, atol=0)
    with expect_backend("reference"):
        for model in (rebuilt, copy_with_pickle(migrated)):
            assert_close([model(expected["x"])], [expected["y"]])


@contextlib.contextmanager
def record_grid_warnings():
    """Yield a list that holds the block's warnings about the centred grid once the block exits."""
    messages = []
    with warnings.catch_warnings(record=True, action="default") as caught:
        yield messages
    messages += [str(warning.message) for warning in caught if "centred grid" in str(warning.message)]


@pytest.mark.parametrize("name", GRID_FIXTURES["layers"])
def test_stored_layer_warns_iff_its_output_changed(name):
    saved = GRID_FIXTURES["layers"][name]
    with record_grid_warnings() as pickle_warnings:
        layer = pickle.loads(saved["pickle"])
    with record_grid_warnings() as state_dict_warnings:
        layer.load_state_dict(saved["state_dict"])
    with expect_backend("reference"):
        has_changed = not torch.allclose(layer(GRID_FIXTURES["x"]), saved["y"], rtol=0, atol=1e-5)
    assert len(pickle_warnings) == (1 if has_changed else 0)
    # An empty state dict may come from any kind of pool.
    assert len(state_dict_warnings) == (1 if has_changed and saved["state_dict"] else 0)


@pytest.mark.parametrize(
    ("pooling", "options"),
    [
        ("wavelet", {"wavelet": "rbio3.1"}),
        ("scaled_wavelet", {"wavelet": "db2"}),
        ("adaptive_wavelet", {"taps": 4}),
    ],
)
def test_max_pool_checkpoint_loads_without_warning(pooling, options):
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.MaxPool2d(2), nn.Conv2d(1, 1, 1))
    checkpoint = model.state_dict()
    tp.replace_pooling(model, pooling, **options)
    with record_grid_warnings() as messages:
        model.load_state_dict(checkpoint, strict=pooling == "wavelet")
    assert messages == []


def test_changed_layers_warn_once_and_not_after_saving_again():
    saved_layers = GRID_FIXTURES["layers"].values()
    with record_grid_warnings() as messages:
        model = nn.ModuleList(pickle.loads(saved["pickle"]) for saved in saved_layers)
        for layer, saved in zip(model, saved_layers, strict=True):
            layer.load_state_dict(saved["state_dict"])
    assert len(messages) == 1

    with record_grid_warnings() as messages:
        transfer_state_dict(model, model)
        model.load_state_dict(dict(model.state_dict()))  # Without version metadata, as from safetensors.
        copy_with_pickle(copy.deepcopy(model))
    assert messages == []
