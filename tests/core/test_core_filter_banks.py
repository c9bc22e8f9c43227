"""The forms of `wavelet` that functions and layers accept: names, objects, tensors and learnable modules."""

import copy
import functools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import pywt
import torch
import torch.nn.functional as F
from support.assertions import (
    assert_both_packages_raise,
    assert_close,
    assert_equal,
    assert_raises_before_launch,
)
from support.backends import expect_backend, parametrize_backend
from support.compilation import assert_compiles
from support.oracles import WAVELETS
from support.serialization import copy_with_pickle
from support.tensors import (
    DEFAULT_SHAPE,
    DEVICE,
    get_pywt_filter_bank,
    make_float64_noise,
    make_image,
    make_ones,
    make_signal,
)
from torch import fx, nn

import triton_pool as tp
from triton_pool import reference

DB2_FILTERS = get_pywt_filter_bank("db2")
# The 5/3 wavelet of JPEG 2000, whose filters have odd lengths.
LE_GALL_FILTERS = [
    [-1 / 8, 1 / 4, 3 / 4, 1 / 4, -1 / 8],
    [0, -1 / 2, 1, -1 / 2, 0],
    [0, 1 / 2, 1, 1 / 2, 0],
    [-1 / 8, -1 / 4, 3 / 4, -1 / 4, -1 / 8],
]
LOW_PASS_ONLY_FILTERS = torch.tensor([[1.0, 3, 3, 1], [0] * 4, [0] * 4, [0] * 4]) / 8
CANCELLING_FILTERS = torch.tensor([[1.0, 1], [1, 1], [1, 1], [-1, -1]])


def make_wavelet(*taps):
    """Return a wavelet whose four filters all equal `taps`."""
    return pywt.Wavelet("custom", filter_bank=[taps] * 4)


def build_learnable_wavelet():
    wavelets_learnable = pytest.importorskip("ptwt.wavelets_learnable")
    return wavelets_learnable.ProductFilter(*(DB2_FILTERS + 0.1 * torch.randn(4, 4)).float()).to(DEVICE)


def test_wavelet_names_are_case_insensitive():
    x = make_image(*DEFAULT_SHAPE)
    with expect_backend("kernels"):
        assert_equal([tp.WaveletPool2d("Haar")(x), tp.wavelet_pool2d(x, "HAAR")], [tp.wavelet_pool2d(x)] * 2)


def test_every_discrete_wavelet_object_is_accepted():
    for wavelet in map(pywt.Wavelet, WAVELETS):
        assert tp.WaveletPool2d(wavelet).get_bank_values().tolist() == list(wavelet.filter_bank)


@pytest.mark.parametrize(
    "wavelet", ["db2", pywt.Wavelet("db2"), DB2_FILTERS], ids=["name", "object", "tensor"]
)
def test_name_object_and_tensor_give_same_layer(wavelet):
    x = make_image(*DEFAULT_SHAPE)
    assert_equal([tp.AdaptiveWaveletPool2d(wavelet).filters], [DB2_FILTERS.float()])
    with expect_backend("kernels"):
        assert_equal([tp.WaveletPool2d(wavelet)(x)], [tp.wavelet_pool2d(x, "db2")])


@pytest.mark.parametrize(
    "convert_row", [list, np.array, functools.partial(torch.tensor, dtype=torch.float64)]
)
def test_filter_bank_rows_may_be_lists_arrays_or_tensors(convert_row):
    wavelet = SimpleNamespace(filter_bank=[convert_row(row) for row in pywt.Wavelet("db2").filter_bank])
    layer, x = tp.WaveletPool2d(wavelet), make_float64_noise(*DEFAULT_SHAPE)
    with expect_backend("reference"):
        assert_close([layer(x), tp.wavelet_pool2d(x, wavelet)], [tp.wavelet_pool2d(x, "db2")] * 2)
    assert not layer.state_dict()
    assert torch.equal(tp.AdaptiveWaveletPool2d(wavelet).filters, DB2_FILTERS.float())


def test_zero_padded_filters_reconstruct_input():
    dec_lo, dec_hi, rec_lo, rec_hi = LE_GALL_FILTERS
    le_gall = pywt.Wavelet(filter_bank=[[0, *dec_lo], [*dec_hi, 0], [*rec_lo, 0], [0, *rec_hi]])
    padded_haar = pywt.Wavelet(filter_bank=[[0, *row, 0] for row in pywt.Wavelet("haar").filter_bank])
    x = make_float64_noise(8, 8)
    for wavelet in (le_gall, padded_haar):
        torch.testing.assert_close(reference.waverec2(reference.wavedec2(x, wavelet), wavelet), x)


@pytest.mark.parametrize(
    ("wavelet", "error", "match_suffix"),
    [
        ("har", ValueError, " must be one of pywt.wavelist.*got 'har'. Did you mean 'haar'"),
        ("morl", ValueError, " must be one of pywt.wavelist"),
        ("[[1, 2", ValueError, " must be one of pywt.wavelist"),
        ("[[1, 2]]", ValueError, " must be one of pywt.wavelist"),
        (2, TypeError, " must be a PyWavelets name.*got 2.*takes no kernel size"),
        (torch.ones(4, 3), ValueError, ": the filter length must be even .*got 3"),
        (torch.ones(4, 130), ValueError, ": .*to 128 taps, got 130"),
        (torch.ones(2, 4), ValueError, r" must have shape \(4, taps\).*got \(2, 4\)"),
        (torch.ones(4, 2, dtype=torch.int64), TypeError, " must be a floating-point .*got torch.int64"),
        (make_wavelet(*[1.0] * 130), ValueError, ": .*to 128 taps, got 130"),
        (
            pywt.Wavelet(filter_bank=LE_GALL_FILTERS),
            ValueError,
            ": the filter length must be even .*got 5 and the zero",
        ),
        (make_wavelet(1, 2, 1), ValueError, ": the filter length must be even .*got 3"),
        (make_wavelet(1, math.nan), ValueError, " must have finite taps"),
        (make_wavelet(0, 0), ValueError, " must have .*dec_lo that is not all zeros"),
    ],
)
def test_invalid_wavelet_is_rejected(wavelet, error, match_suffix):
    x = make_ones(*DEFAULT_SHAPE)
    match = "wavelet" + match_suffix
    assert_both_packages_raise(lambda package: package.wavelet_pool2d(x, wavelet), error, match)
    assert_both_packages_raise(lambda package: package.wavedec2(x, wavelet), error, match)
    assert_both_packages_raise(lambda package: package.waverec2([x, (x, x, x)], wavelet), error, match)
    assert_raises_before_launch(lambda: tp.WaveletPool2d(wavelet), error, match)
    assert_raises_before_launch(lambda: tp.ScaledWaveletPool2d(wavelet), error, match)
    assert_raises_before_launch(lambda: tp.AdaptiveWaveletPool2d(wavelet), error, "init" + match_suffix)


@pytest.mark.parametrize(
    ("filter_bank", "error"),
    [
        ([[1.0, 1.0]] * 3, ValueError),
        ([[1.0, 1.0]] * 3 + [[1.0] * 4], ValueError),
        ([torch.ones(1, 2)] * 4, ValueError),
        (None, TypeError),
    ],
)
def test_malformed_filter_bank_is_rejected(filter_bank, error):
    with pytest.raises(error, match=r"wavelet\.filter_bank must hold four 1-D filters of one length"):
        tp.wavedec(torch.zeros(8), SimpleNamespace(filter_bank=filter_bank))


@parametrize_backend
def test_single_level_pool_needs_only_dec_lo(backend):
    layer = tp.WaveletPool1d(LOW_PASS_ONLY_FILTERS, levels=1, mode="zero", norm="none")
    x = make_signal(2, 1, 12)
    with expect_backend(backend):
        y = layer(x)
    weight = LOW_PASS_ONLY_FILTERS[None, :1].double()
    assert_close([y], [F.conv1d(x.cpu().double(), weight, stride=2, padding=1)])
    assert "levels=1" in repr(layer)


@pytest.mark.parametrize(
    "call",
    [
        lambda: tp.WaveletPool2d(LOW_PASS_ONLY_FILTERS),
        lambda: tp.WaveletPool1d(LOW_PASS_ONLY_FILTERS, levels=3),
        lambda: tp.WaveletPool2d(CANCELLING_FILTERS),
        lambda: tp.WaveletPool2d(nn.Parameter(LOW_PASS_ONLY_FILTERS)),
        lambda: tp.ScaledWaveletPool3d(LOW_PASS_ONLY_FILTERS),
        lambda: tp.AdaptiveWaveletPool2d(LOW_PASS_ONLY_FILTERS),
        lambda: tp.WaveletUp2d(LOW_PASS_ONLY_FILTERS),
        lambda: tp.wavelet_pool1d(
            torch.ones(1, 8), SimpleNamespace(filter_bank=LOW_PASS_ONLY_FILTERS.tolist())
        ),
        lambda: tp.waverec([torch.ones(8)] * 2, SimpleNamespace(filter_bank=LOW_PASS_ONLY_FILTERS.tolist())),
    ],
)
def test_filter_bank_with_identically_zero_output_is_rejected(call):
    with pytest.raises(ValueError, match="can only give zeros"):
        call()


def test_cancelling_filters_are_accepted_with_band_weights_or_more_levels():
    x = torch.randn(DEFAULT_SHAPE)
    scaled_layer = tp.ScaledWaveletPool2d(CANCELLING_FILTERS)
    nn.init.normal_(scaled_layer.log_weights)
    with expect_backend("reference"):
        assert scaled_layer(x).abs().max() > 0.1
        assert tp.WaveletPool2d(CANCELLING_FILTERS, levels=3)(x).abs().max() > 0.1


def run_round_trip(x, wavelet):
    low, high = tp.wavedec(x, wavelet)
    return tp.waverec([low, 2 * high], wavelet)


@parametrize_backend
@pytest.mark.parametrize("function", [run_round_trip, tp.wavelet_pool1d])
def test_learnable_wavelet_receives_gradients_of_stacked_filters(function, backend):
    wavelet, x = build_learnable_wavelet(), make_signal(2, 2, 12)
    filters = torch.stack(wavelet.filter_bank).detach().cpu().double().requires_grad_()
    with expect_backend(backend):
        y = function(x, wavelet)
        y.square().sum().backward()
    with expect_backend("reference"):
        expected = function(x.detach().cpu().double(), filters)
        expected.square().sum().backward()
    assert_close([y, torch.stack([row.grad for row in wavelet.filter_bank])], [expected, filters.grad])


def test_learnable_wavelet_matches_ptwt():
    wavelet, x = build_learnable_wavelet().cpu().double(), make_float64_noise(2, 20)
    expected = pytest.importorskip("ptwt").wavedec(x, wavelet, level=2, mode="zero")
    assert_close(reference.wavedec(x, wavelet, levels=2, mode="zero"), expected)


@pytest.mark.parametrize(
    "layer_type", [tp.WaveletPool2d, tp.ScaledWaveletPool2d, tp.WaveletDown2d, tp.WaveletUp2d]
)
def test_layer_registers_learnable_wavelet_as_submodule(layer_type):
    wavelet, x = build_learnable_wavelet(), make_image(2, 4, 8, 8)
    with torch.no_grad():
        layer = layer_type(wavelet).to(DEVICE)
    assert {f"wavelet.{name}" for name in wavelet.state_dict()} <= set(layer.state_dict())
    assert "wavelet=<ProductFilter>" in repr(layer)
    filters = torch.stack(wavelet.filter_bank)
    with expect_backend("reference"):
        expected = layer_type(filters.detach()).to(DEVICE)(x)
        variants = [
            layer,
            copy_with_pickle(layer),
            tp.freeze(copy.deepcopy(layer)),
            fx.symbolic_trace(nn.Sequential(layer)),
        ]
        assert_close([variant(x) for variant in variants], [expected] * 4)
        assert any(gradient.any() for gradient in torch.autograd.grad(layer(x).sum(), wavelet.filter_bank))
        loss = tp.wavelet_loss(nn.Sequential(layer, layer_type(wavelet)))  # A shared wavelet counts once.
        assert_close([loss], [tp.alias_cancellation_loss(filters) + tp.perfect_reconstruction_loss(filters)])
    assert tp.describe(layer).rows[0].nearest_wavelet == "db2"


def test_layer_with_learnable_wavelet_compiles():
    assert_compiles(
        tp.WaveletPool2d(build_learnable_wavelet()), make_image(*DEFAULT_SHAPE), backend="reference"
    )
