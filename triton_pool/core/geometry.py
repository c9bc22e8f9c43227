"""The sizes, layouts and dtypes that the reference and the kernels must agree on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_pool.compat.torch_internals import is_dtensor
from triton_pool.core.sharding import map_shards, shard_like

Size = tuple[int, ...]  # The sizes of the spatial axes, which follow (N, C).
# The dimensions of (N, C, ...) that are halved. A band's index has a bit for each, the highest for the first.
# The bit is set if the band is high-pass along that dimension.
Dims = tuple[int, ...]
IMAGE_DIMS = (3, 2)  # Orders an image's bands as ll, lh, hl, hh.


class SubbandGeometry(NamedTuple):
    """The sizes of one level's input and bands, and the alignment between them."""

    dims: Dims
    mode: str
    pad_left: int  # The window of coefficient i starts at sample 2i − pad_left.
    size: Size
    band_size: Size


def halve_size(size: Sequence[int], dims: Dims, padding: int) -> Size:
    return tuple([(n + padding) // 2 if dim in dims else n for dim, n in enumerate(size, 2)])


def double_size(size: Sequence[int], dims: Dims, crop: int = 0) -> Size:
    return tuple([2 * n - crop if dim in dims else n for dim, n in enumerate(size, 2)])


def get_analysis_geometry(size: Sequence[int], dims: Dims, taps: int, mode: str) -> SubbandGeometry:
    """Return PyWavelets' geometry for an input of `size`."""
    padding, pad_left = (1, taps // 2 - 1) if mode == "periodization" else (taps - 1, taps - 2)
    return SubbandGeometry(dims, mode, pad_left, tuple(size), halve_size(size, dims, padding))


def get_synthesis_geometry(band_size: Sequence[int], dims: Dims, taps: int, mode: str) -> SubbandGeometry:
    """Return PyWavelets' geometry for bands of `band_size`."""
    crop, pad_left = (0, taps // 2 - 1) if mode == "periodization" else (taps - 2, taps - 2)
    return SubbandGeometry(dims, mode, pad_left, double_size(band_size, dims, crop), tuple(band_size))


def get_centred_geometry(
    size: Sequence[int], dims: Dims, taps: int, mode: str, band_size: Size | None = None
) -> SubbandGeometry:
    """Centre window i between samples 2i and 2i + 1. `band_size` crops the bands."""
    return SubbandGeometry(dims, mode, taps // 2 - 1, tuple(size), band_size or halve_size(size, dims, 1))


def count_bands(levels: int, dims: Dims) -> int:
    """Count the bands that a pool keeps: the low-pass band, and the details of all levels but the finest."""
    return (2 ** len(dims) - 1) * (levels - 1) + 1


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_channels_last(x: Any) -> bool:
    """Whether channels vary fastest in (N, C, ...). Unlike `is_contiguous`, this holds for slices too."""
    strides = x.stride()
    return bool(x.shape[1] > 1 and 0 < strides[1] < strides[-1])


def move_channels_last(x: Tensor) -> Tensor:
    # Not `movedim`, whose negative dimensions the older ONNX exporter writes out as they are.
    return x.permute(0, *range(2, x.ndim), 1)


def move_channels_first(x: Tensor) -> Tensor:
    return x.permute(0, x.ndim - 1, *range(1, x.ndim - 1))


def to_layout(x: Tensor, channels_last: bool) -> Tensor:
    """Make `x` dense in that layout. Sequences have no `memory_format`, and `vmap` refuses one."""
    return move_channels_first(move_channels_last(x).contiguous()) if channels_last else x.contiguous()


def add_batch_dims(x: Tensor, rank: int) -> Tensor:
    """Reshape `x` to (N, C) and `rank` spatial axes. A convolution accepts N = 0, but needs C ≥ 1."""
    batch_dim_count = x.ndim - rank
    if batch_dim_count > 0 and x.shape[batch_dim_count - 1] == 0:
        return x.reshape(0, 1, *x.shape[batch_dim_count:])
    if batch_dim_count == 2:
        return x
    if batch_dim_count > 2:
        return x.flatten(0, batch_dim_count - 2)
    return x[None] if batch_dim_count == 1 else x[None, None]


def restore_batch_dims(y: Tensor, like: Tensor) -> Tensor:
    """Give `y` the leading dimensions that `like` had before `add_batch_dims`."""
    batch_dim_count = like.ndim - y.ndim + 2
    if batch_dim_count > 0 and like.shape[batch_dim_count - 1] == 0:
        return y.reshape(*like.shape[:batch_dim_count], *y.shape[2:])
    if batch_dim_count == 2:
        return y
    if batch_dim_count > 2:
        return y.unflatten(0, like.shape[: batch_dim_count - 1])
    return y[0] if batch_dim_count == 1 else y[0, 0]


def apply_batched(
    function: Callable[..., Tensor], x: Tensor, rank: int, *operands: Any, mixes_channels: bool = False
) -> Tensor:
    """Call `function(x, *operands)` with `x` as a plain (N, C, ...) tensor of `rank` spatial axes."""
    if not is_dtensor(x):
        return restore_batch_dims(function(add_batch_dims(x, rank), *operands), x)

    def apply_to_shard(shard: Tensor, *local_operands: Any) -> Tensor:
        return apply_batched(function, shard, rank, *local_operands)

    spatial_dims = range(x.ndim - rank, x.ndim)
    if not mixes_channels:
        return map_shards(apply_to_shard, x, spatial_dims, *operands)
    y = map_shards(apply_to_shard, x, [x.ndim - rank - 1, *spatial_dims], *operands)
    return shard_like(y, x, spatial_dims)


def set_gradient_layout(x: Tensor, channels_last: bool) -> Tensor:
    """Return a view of `x` whose gradient is dense in that layout, as the gradient of a flat view is."""
    # `torch.jit.trace` requires the same graph with and without gradients.
    if not (x.requires_grad and torch.is_grad_enabled()) or torch.jit.is_tracing():
        return x
    ordered = move_channels_last(x) if channels_last else x
    ordered = ordered.flatten().view(ordered.shape)
    return move_channels_first(ordered) if channels_last else ordered
