"""The ReLU mask, one bit for each input pixel: all that the backward pass of a fixed wavelet needs.

A byte holds 2 rows of 4 pixels if the rows are downsampled, and else 8 pixels of one row. The first pixel is
the lowest bit. A bit is set where the ReLU passes the gradient on. With a `row_shift` of 1, the pairs of rows
start one row above the input.
"""

from typing import Any

import torch
from torch import Tensor

from triton_pool.core.geometry import Dims, is_channels_last
from triton_pool.runtime.custom_op import TensorSpec


def _count_byte_rows(x: Any, dims: Dims) -> int:
    return 2 if len(x.shape) - 2 in dims else 1


def get_mask_spec(x: Any, dims: Dims, row_shift: int = 0) -> TensorSpec:
    """The rows of a sequence (N, C, L) are its channels, which are never downsampled."""
    byte_rows = _count_byte_rows(x, dims)
    *planes, height, width = x.shape
    shape = (*planes, (height + row_shift + byte_rows - 1) // byte_rows, (width * byte_rows + 7) // 8)
    return TensorSpec(shape, torch.uint8, is_channels_last(x))


def unpack_mask(mask: Tensor, x_spec: TensorSpec, dims: Dims, row_shift: int = 0) -> Tensor:
    """Return a tensor of the input's shape that is 1 where a bit is set, and else 0."""
    bits = torch.arange(8, dtype=torch.uint8, device=mask.device).view(_count_byte_rows(x_spec, dims), 1, -1)
    pixels = (mask[..., None, :, None] >> bits & 1).flatten(-2).flatten(-3, -2)
    height, width = x_spec.shape[-2:]
    return pixels[..., row_shift : row_shift + height, :width]
