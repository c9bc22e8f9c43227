"""The definitions in plain PyTorch: the oracle for the kernels, and the back end where they can't run."""

from triton_pool.reference.determinant import det_pool2d
from triton_pool.reference.losses import (
    alias_cancellation_loss,
    orthogonality_loss,
    perfect_reconstruction_loss,
)
from triton_pool.reference.pooling import wavelet_pool1d, wavelet_pool2d, wavelet_pool3d
from triton_pool.reference.resampling import (
    wavelet_down1d,
    wavelet_down2d,
    wavelet_down3d,
    wavelet_up1d,
    wavelet_up2d,
    wavelet_up3d,
)
from triton_pool.reference.transform import wavedec, wavedec2, wavedec3, waverec, waverec2, waverec3

__all__ = [
    "alias_cancellation_loss",
    "det_pool2d",
    "orthogonality_loss",
    "perfect_reconstruction_loss",
    "wavedec",
    "wavedec2",
    "wavedec3",
    "wavelet_down1d",
    "wavelet_down2d",
    "wavelet_down3d",
    "wavelet_pool1d",
    "wavelet_pool2d",
    "wavelet_pool3d",
    "wavelet_up1d",
    "wavelet_up2d",
    "wavelet_up3d",
    "waverec",
    "waverec2",
    "waverec3",
]
