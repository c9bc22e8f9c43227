"""`wavelet_loss` sums over a model's learned filter banks, and the losses validate their arguments."""

import pytest
import torch
from support.assertions import assert_close, assert_equal, assert_raises_before_launch
from support.backends import expect_backend, parametrize_backend
from support.layers import build_layer, perturb_parameters
from support.tensors import DEVICE, make_ones
from torch import nn

import triton_pool as tp
from triton_pool import reference
from triton_pool.testing.instrumentation import instrument_launches


def compute_expected_loss(filter_banks):
    return sum(
        reference.alias_cancellation_loss(filters.double())
        + reference.perfect_reconstruction_loss(filters.double())
        for filters in filter_banks
    )


def test_wavelet_loss_sums_over_distinct_adaptive_layers():
    layers = [build_layer(layer_name) for layer_name in ("adaptive", "adaptive", "long")]
    with expect_backend("kernels"):
        loss = tp.wavelet_loss(nn.Sequential(*layers, layers[0], build_layer("scaled")))
    assert_close([loss], [compute_expected_loss(layer.filters for layer in layers)])
    assert_equal([tp.wavelet_loss(build_layer("scaled"))], [torch.zeros((), device=DEVICE)])


@parametrize_backend
def test_wavelet_loss_counts_every_learned_filter_bank_once(backend):
    filter_banks = [nn.Parameter(torch.randn(4, taps, device=DEVICE)) for taps in (2, 2, 4, 2)]
    adaptive_layer = perturb_parameters(tp.AdaptiveWaveletPool2d(taps=2, scaled=True, mode="zero"))
    model = nn.Sequential(
        tp.WaveletPool2d(filter_banks[0]),
        tp.ScaledWaveletPool2d(filter_banks[1]),
        tp.WaveletDown2d(filter_banks[2]),
        tp.WaveletUp2d(filter_banks[2]),
        tp.WaveletUp2d(filter_banks[3]),
        tp.WaveletPool2d(torch.randn(4, 2)),
        adaptive_layer,
    )
    filter_banks.append(adaptive_layer.filters)
    with expect_backend(backend), instrument_launches():
        loss = tp.wavelet_loss(model)
        results = [loss, *torch.autograd.grad(loss, filter_banks)]
    expected_loss = compute_expected_loss(filter_banks)
    *expected_gradients, adaptive_gradient = torch.autograd.grad(expected_loss, filter_banks)
    # Only the adaptive layer applies `grad_scale`, which defaults to 0.1.
    assert_close(results, [expected_loss, *expected_gradients, 0.1 * adaptive_gradient])


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: tp.wavelet_loss(make_ones(4, 2)), TypeError, "module must be a torch.nn.Module, got Tensor"),
        (lambda: tp.alias_cancellation_loss(make_ones(4, 3)), ValueError, "filters: .*got 3"),
        (lambda: tp.perfect_reconstruction_loss("haar"), TypeError, "filters must be .*got str"),
        (lambda: tp.orthogonality_loss(make_ones(3, 2)), ValueError, "filters must have shape"),
    ],
)
def test_invalid_argument_is_rejected(call, error, match):
    assert_raises_before_launch(call, error, match)
