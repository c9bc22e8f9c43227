"""The random wavelet that initializes an adaptive layer."""

import pytest
import torch
from support.tensors import DEVICE
from torch._subclasses import FakeTensorMode

import triton_pool as tp
from triton_pool import reference


def is_wavelet(filters):
    return reference.alias_cancellation_loss(filters) + reference.perfect_reconstruction_loss(filters) < 1e-6


def sample_filters(seed, **options):
    torch.manual_seed(seed)
    return tp.AdaptiveWaveletPool2d(**options).filters


@pytest.mark.parametrize("taps", [2, 4, 6, 8])
def test_initial_filters_are_low_pass_wavelet(taps):
    for seed in range(25):
        filters = sample_filters(seed, taps=taps)
        assert filters.shape == (4, taps)
        assert is_wavelet(filters), seed
        assert filters[0].sum().item() == pytest.approx(2**0.5, abs=1e-3), seed


def test_initial_filters_are_determined_by_torch_seed():
    filters = sample_filters(seed=1)
    assert torch.equal(filters, sample_filters(seed=1))
    assert not torch.equal(filters, sample_filters(seed=2))


@pytest.mark.parametrize("make_context", [torch.no_grad, torch.inference_mode, lambda: torch.device(DEVICE)])
def test_initialization_works_in_grad_and_device_contexts(make_context):
    with make_context():
        assert is_wavelet(tp.AdaptiveWaveletPool2d().filters)


@pytest.mark.parametrize("init", [None, "db2"])
def test_initialization_is_deferred_for_fake_and_meta_tensors(init):
    with FakeTensorMode():
        assert tp.AdaptiveWaveletPool2d(init, taps=4).filters.shape == (4, 4)
    with torch.device("meta"):
        layer = tp.AdaptiveWaveletPool2d(init, scaled=True)
    assert layer.filters.is_meta
    layer.to_empty(device=DEVICE).reset_parameters()
    assert is_wavelet(layer.filters)
    assert not layer.log_weights.any()
