"""`freeze`, which converts learned layers into fixed ones."""

import copy
import math

import pytest
import torch
from support.assertions import assert_close
from support.backends import expect_backend, get_launch_names, parametrize_backend, run_float64_reference
from support.compilation import assert_compiles
from support.differentiation import run_forward, run_forward_backward
from support.layers import perturb_parameters
from support.serialization import copy_with_pickle, transfer_state_dict
from support.tensors import DEVICE, make_image
from torch import nn

import triton_pool as tp
from triton_pool.testing.instrumentation import instrument_launches, record_launches

LEARNED_LAYER_FACTORIES = {
    "scaled": lambda: tp.ScaledWaveletPool2d(levels=3, relu=True),
    "adaptive": lambda: tp.AdaptiveWaveletPool2d(ceil_mode=True, mode="zero"),
    "4 taps": lambda: tp.AdaptiveWaveletPool2d(taps=4, scaled=True, mode="reflect"),
    "one level": lambda: tp.AdaptiveWaveletPool2d(levels=1, scaled=True, norm="mean"),
    "parameter": lambda: tp.WaveletPool2d(nn.Parameter(torch.rand(4, 2)), norm="energy"),
    "down": lambda: tp.WaveletDown2d(nn.Parameter(torch.rand(4, 2)), norm="mean"),
}


def build_learned_layer(layer_name):
    return perturb_parameters(LEARNED_LAYER_FACTORIES[layer_name]())


@parametrize_backend
@pytest.mark.parametrize("layer_name", LEARNED_LAYER_FACTORIES)
def test_freeze_preserves_output_and_input_gradient(layer_name, backend):
    layer, x = build_learned_layer(layer_name).double(), make_image(1, 2, 7, 10, dtype=torch.float64)
    expected_output, expected_grad_input, *_ = run_float64_reference(run_forward_backward, layer, x)
    model = nn.Sequential(layer)
    assert tp.freeze(model) is model
    assert model[0] is layer
    assert not any(parameter.requires_grad for parameter in model.parameters())
    with expect_backend(backend), instrument_launches():
        results = run_forward_backward(nn.Identity(), x, call=layer)  # Differentiates only for `x`.
    assert_close(results, [expected_output, expected_grad_input])


@pytest.mark.parametrize("layer_name", LEARNED_LAYER_FACTORIES)
def test_frozen_layer_supports_state_dict_pickle_and_deepcopy(layer_name):
    layer, x = tp.freeze(build_learned_layer(layer_name)), make_image(1, 2, 7, 10)
    reloaded = tp.freeze(LEARNED_LAYER_FACTORIES[layer_name]().to(DEVICE))  # It may freeze to fewer levels.
    transfer_state_dict(layer, reloaded)
    with expect_backend("reference"):
        for layer_copy in (reloaded, copy_with_pickle(layer), tp.freeze(copy.deepcopy(layer))):
            assert torch.equal(layer_copy(x), layer(x))
            assert repr(layer_copy) == repr(layer)


def test_frozen_state_dict_may_have_different_tap_count():
    target = tp.freeze(tp.AdaptiveWaveletPool2d("db2"))
    source = tp.freeze(tp.AdaptiveWaveletPool2d("db5"))
    target.load_state_dict(source.state_dict())
    assert tp.describe(target).rows == tp.describe(source).rows


@pytest.mark.parametrize("layer_name", ["scaled", "adaptive", "4 taps"])
def test_freeze_preserves_description(layer_name):
    layer = build_learned_layer(layer_name)
    (before,) = tp.describe(layer).rows
    (after,) = tp.describe(tp.freeze(layer)).rows
    for field in ("delay", "alias_loss", "reconstruction_loss", "nearest_wavelet", "distance"):
        assert getattr(after, field) == getattr(before, field), field
    assert {band: weight * after.gain for band, weight in after.weights.items()} == pytest.approx(
        {band: weight * before.gain for band, weight in before.weights.items()}
    )


@parametrize_backend
def test_frozen_layer_compiles(backend):
    layer = build_learned_layer("adaptive" if backend == "kernels" else "one level")
    assert_compiles(tp.freeze(layer), make_image(2, 3, 8, 12), backend=backend)


@pytest.mark.parametrize("strict", [False, True])
def test_frozen_layer_exports(strict):
    layer, x = build_learned_layer("4 taps"), make_image(1, 2, 8, 8)
    expected = run_float64_reference(run_forward, layer, x)
    program = torch.export.export(tp.freeze(layer), (x.detach(),), strict=strict)
    assert_close([program.module()(x)], expected)


def record_launch_names(layer):
    with tp.use_backend("kernels"), record_launches() as launches:
        layer(torch.empty(1, 2, 20, 20, device="meta"))
    return get_launch_names(launches)


@pytest.mark.parametrize("wavelet", ["haar", "db2", "db4"])
@pytest.mark.parametrize("layer_type", [tp.AdaptiveWaveletPool2d, tp.ScaledWaveletPool2d])
def test_freeze_removes_levels_that_cancel(layer_type, wavelet):
    layer, x = layer_type(wavelet, levels=4), torch.randn(1, 1, 11, 14)
    expected = run_float64_reference(run_forward, layer, x)
    assert record_launch_names(tp.freeze(layer)) == record_launch_names(tp.WaveletPool2d(wavelet))
    assert layer.levels == 1
    with expect_backend("reference"):
        assert_close([layer(x)], expected)


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_diverged_layer_can_be_inspected_but_not_frozen(value):
    model = nn.Sequential(build_learned_layer("scaled"), build_learned_layer("adaptive"))
    model[1].filters.data.fill_(value)
    assert tp.describe(model).rows[1].nearest_wavelet is None
    assert len(tp.plot_filters(model).axes) == 4
    with pytest.raises(ValueError, match="the bank of 1"):
        tp.freeze(model)
    assert type(model[0]) is tp.ScaledWaveletPool2d


def test_subclass_meta_layer_and_state_dict_are_rejected():
    with pytest.raises(TypeError, match="subclass"):
        tp.freeze(type("CustomPool", (tp.AdaptiveWaveletPool2d,), {})())
    for function in (tp.freeze, tp.describe, tp.plot_filters):
        with pytest.raises(ValueError, match="meta device"):
            function(tp.AdaptiveWaveletPool2d().to("meta"))
        with pytest.raises(TypeError, match="got OrderedDict"):
            function(tp.AdaptiveWaveletPool2d().state_dict())
