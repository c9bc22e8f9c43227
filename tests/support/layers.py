"""The layers that several test files share."""

import pytest
import torch
from torch import nn

import triton_pool as tp
from support.tensors import DEVICE

POOLING_NAMES = ["det", "wavelet", "scaled_wavelet", "adaptive_wavelet"]


class TransformRoundTrip(nn.Module):
    def forward(self, x):
        low, (lh, hl, hh) = tp.wavedec2(x, "db2")
        return tp.waverec2([low, (2 * lh, hl, -hh)], "db2")


PAPER_LAYER_FACTORIES = {
    "det": tp.DetPool2d,
    "fixed": tp.WaveletPool2d,
    "scaled": tp.ScaledWaveletPool2d,
    "adaptive": lambda: tp.AdaptiveWaveletPool2d("haar", scaled=True),
}
LAYER_FACTORIES = {
    **PAPER_LAYER_FACTORIES,
    "long": lambda: tp.AdaptiveWaveletPool2d("db2", scaled=True),  # Filters of more than 2 taps.
    "transform": TransformRoundTrip,
}

parametrize_layer_name = pytest.mark.parametrize("layer_name", LAYER_FACTORIES)


def perturb_parameters(model, device=DEVICE):
    """Add noise to every parameter. At their initial values the deeper levels cancel, which hides bugs."""
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(device)


def build_layer(layer_name):
    return perturb_parameters(LAYER_FACTORIES[layer_name]())
