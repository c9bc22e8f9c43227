"""The layers as `nn.Module`s: construction, state, casts, saved tensors and training."""

import copy
import math

import pytest
import pywt
import torch
import torch.nn.functional as F
from support.assertions import assert_close, assert_equal, assert_raises_before_launch
from support.backends import expect_backend, parametrize_backend
from support.differentiation import run_forward_backward
from support.layers import PAPER_LAYER_FACTORIES, build_layer, parametrize_layer_name
from support.serialization import copy_with_pickle, transfer_state_dict
from support.tensors import DEFAULT_SHAPE, DEVICE, get_pywt_filter_bank, make_image, make_ones
from torch import nn

import triton_pool as tp

DB2_FILTERS = get_pywt_filter_bank("db2")


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: tp.AdaptiveWaveletPool2d(taps=3), ValueError, "taps: the filter length must be even"),
        (lambda: tp.AdaptiveWaveletPool2d("db2", taps=6), ValueError, "match the 4 taps of init, got 6"),
        (lambda: tp.AdaptiveWaveletPool2d(scaled="no"), TypeError, "scaled must be True or False"),
        (lambda: tp.WaveletPool2d(torch.zeros(4, 2)), ValueError, "wavelet must have .*not all zeros"),
        (lambda: tp.WaveletPool2d(torch.full((4, 2), math.inf)), ValueError, "wavelet must have finite"),
        (lambda: tp.WaveletPool2d(make_ones(4, 2, device="meta")), ValueError, "wavelet must .*meta"),
        (lambda: tp.ScaledWaveletPool3d(stride=(1, 4, 4)), ValueError, "stride must be 1 or 2"),
    ],
)
def test_constructor_rejects_invalid_argument(call, error, match):
    assert_raises_before_launch(call, error, match)


def test_parameter_passed_as_wavelet_receives_gradient():
    layer = tp.WaveletPool2d(nn.Parameter(DB2_FILTERS.float())).to(DEVICE)
    with expect_backend("kernels"):
        layer(make_image(*DEFAULT_SHAPE)).sum().backward()
    assert layer.wavelet.grad.any()


@pytest.mark.parametrize(
    ("wavelet", "wavelet_text"),
    [
        ("Haar", "'haar'"),
        (pywt.Wavelet("db2"), "<4 taps>"),
        (DB2_FILTERS, "<4 taps>"),
        (nn.Parameter(DB2_FILTERS), "<4 taps>"),
    ],
)
def test_repr_abbreviates_wavelet(wavelet, wavelet_text):
    expected = f"WaveletPool2d(wavelet={wavelet_text}, mode='symmetric', ceil_mode=False, norm='mean')"
    assert repr(tp.WaveletPool2d(wavelet)) == expected


@parametrize_layer_name
def test_deepcopy_pickle_and_state_dict_preserve_results(layer_name):
    layer, x = build_layer(layer_name), make_image(*DEFAULT_SHAPE)
    expected = run_forward_backward(layer, x)
    copies = [
        copy.deepcopy(layer),
        copy_with_pickle(layer),
        transfer_state_dict(layer, build_layer(layer_name)),
    ]
    for layer_copy in copies:
        with expect_backend("kernels"):
            assert_equal(run_forward_backward(layer_copy, x), expected)


def test_state_dict_contains_only_parameters():
    keys = {name: list(factory().state_dict()) for name, factory in PAPER_LAYER_FACTORIES.items()}
    assert keys == {"det": [], "fixed": [], "scaled": ["log_weights"], "adaptive": ["filters", "log_weights"]}
    checkpoint = nn.Sequential(nn.Conv2d(1, 1, 1), nn.MaxPool2d(2), nn.MaxPool2d(2)).state_dict()
    nn.Sequential(nn.Conv2d(1, 1, 1), tp.DetPool2d(), tp.WaveletPool2d(DB2_FILTERS)).load_state_dict(
        checkpoint
    )


@parametrize_backend
@pytest.mark.parametrize("cast_method", ["half", "bfloat16"])
@pytest.mark.parametrize("layer_type", [tp.WaveletPool2d, tp.ScaledWaveletPool2d])
def test_casting_layer_does_not_round_fixed_taps(layer_type, cast_method, backend):
    layer, x = layer_type("db2").to(DEVICE), make_image(*DEFAULT_SHAPE)
    with expect_backend(backend):
        expected = layer(x)
        assert_equal([getattr(layer, cast_method)().float()(x)], [expected])


@pytest.mark.parametrize(
    ("layer_factory", "saves_input"),
    [
        (tp.DetPool2d, True),
        (tp.WaveletPool2d, False),
        (lambda: tp.WaveletPool2d("db2"), False),
        (lambda: tp.ScaledWaveletPool2d().requires_grad_(False), False),
        (tp.ScaledWaveletPool2d, True),
        (PAPER_LAYER_FACTORIES["adaptive"], True),
        (lambda: tp.AdaptiveWaveletPool2d(levels=4), True),
    ],
)
def test_backward_saves_only_input_and_parameters(layer_factory, saves_input):
    layer, x = layer_factory().to(DEVICE), make_image(*DEFAULT_SHAPE)
    saved_tensors = []
    with (
        expect_backend("kernels"),
        torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None),
    ):
        layer(x)
    large_addresses = [tensor.data_ptr() for tensor in saved_tensors if tensor.numel() > DB2_FILTERS.numel()]
    assert large_addresses == ([x.data_ptr()] if saves_input else [])


def train_model(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.12, momentum=0.6)
    for x, labels in batches:
        optimizer.zero_grad()
        (F.cross_entropy(model(x), labels) + tp.wavelet_loss(model)).backward()
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("layer_name", PAPER_LAYER_FACTORIES)
def test_first_training_steps_match_reference(layer_name):
    build_pool = PAPER_LAYER_FACTORIES[layer_name]
    stages = [(nn.Conv2d(in_channels, 2, 5), nn.ReLU(), build_pool()) for in_channels in (1, 2)]
    lenet = nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(32, 10)).to(DEVICE, torch.float64)
    batches = [
        (make_image(2, 1, 28, 28, dtype=torch.float64), torch.randint(10, (2,)).to(DEVICE)) for _ in range(3)
    ]
    with expect_backend("kernels"):
        trained_parameters = train_model(copy.deepcopy(lenet), batches)
    assert not torch.equal(trained_parameters[0], lenet[0].weight)
    with expect_backend("reference"):
        assert_close(trained_parameters, train_model(lenet, batches))
