"""Wavelet and determinant pooling for PyTorch, on Triton kernels."""

from triton_pool import reference, testing
from triton_pool.description import describe, plot_filters
from triton_pool.frozen import freeze
from triton_pool.functional import (
    det_pool2d,
    wavedec2,
    wavelet_down2d,
    wavelet_pool2d,
    wavelet_up2d,
    waverec2,
)
from triton_pool.losses import (
    alias_cancellation_loss,
    orthogonality_loss,
    perfect_reconstruction_loss,
    wavelet_loss,
)
from triton_pool.modules import (
    AdaptiveWaveletPool2d,
    DetPool2d,
    ScaledWaveletPool2d,
    WaveletDown2d,
    WaveletPool2d,
    WaveletUp2d,
)
from triton_pool.replace import replace_pooling
from triton_pool.timm_hook import aa_layer

__all__ = [
    "AdaptiveWaveletPool2d",
    "DetPool2d",
    "ScaledWaveletPool2d",
    "WaveletDown2d",
    "WaveletPool2d",
    "WaveletUp2d",
    "aa_layer",
    "alias_cancellation_loss",
    "describe",
    "det_pool2d",
    "freeze",
    "orthogonality_loss",
    "perfect_reconstruction_loss",
    "plot_filters",
    "reference",
    "replace_pooling",
    "testing",
    "wavedec2",
    "wavelet_down2d",
    "wavelet_loss",
    "wavelet_pool2d",
    "wavelet_up2d",
    "waverec2",
]
