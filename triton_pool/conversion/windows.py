"""The windows and output sizes of pools and convolutions of any rank."""

import bisect
import copy
from typing import Any

import torch
from torch import nn

from triton_pool.core import options
from triton_pool.core.geometry import halve_size
from triton_pool.core.validation import format_shape
from triton_pool.modules import WAVELET_POOLS, DetPool2d

# By rank.
MAX_POOLS = {1: nn.MaxPool1d, 2: nn.MaxPool2d, 3: nn.MaxPool3d}
MEAN_POOLS = {1: nn.AvgPool1d, 2: nn.AvgPool2d, 3: nn.AvgPool3d}
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
LOCAL_POOLS = (*MAX_POOLS.values(), *MEAN_POOLS.values())
ALL_POOLS = tuple(getattr(nn, name) for name in dir(nn) if "Pool" in name)


class UnsupportedModuleError(Exception):
    """A module can't be converted. The message is the reason that the report gives."""


def get_rank(layer: Any) -> int:
    """Return the number of spatial axes of a local pool or a convolution."""
    if isinstance(layer, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS):
        return len(layer.kernel_size)
    if isinstance(layer, DetPool2d):
        return 2
    return next(rank for rank in MAX_POOLS if isinstance(layer, (MAX_POOLS[rank], MEAN_POOLS[rank])))


def get_per_axis(layer: Any, name: str) -> tuple[int, ...]:
    value = getattr(layer, name, 1)  # Mean pooling has no dilation.
    if name == "stride" and not value:
        value = layer.kernel_size
    elif name == "padding" and value == "valid":
        value = 0
    return options.check_per_axis(value, name, get_rank(layer))


def get_window_extents(layer: nn.Module) -> tuple[int, ...]:
    """Return the window's extent along each axis, including the gaps of dilation."""
    axes = zip(get_per_axis(layer, "kernel_size"), get_per_axis(layer, "dilation"), strict=True)
    return tuple(dilation * (size - 1) + 1 for size, dilation in axes)


def has_forward_of(layer: nn.Module, *layer_types: type[nn.Module]) -> bool:
    """Whether `layer` is one of `layer_types`, and doesn't override that type's `forward`."""
    forward = getattr(layer.forward, "__func__", None)
    return any(isinstance(layer, layer_type) and forward is layer_type.forward for layer_type in layer_types)


def has_same_output_sizes(pool: nn.Module, layer: nn.Module) -> bool:
    """Output sizes are step functions with the stride as period, so both sides of a few steps suffice."""
    for output_length in (1, 2, 3, 4, 5, 500):
        size_at_step = [_find_min_input_size(window, output_length) for window in _get_windows(pool)]
        for size in (size_at_step, [max(n - 1, 1) for n in size_at_step]):
            expected = _compute_output_size(pool, size)
            if min(expected) > 0 and _compute_output_size(layer, size) != expected:
                return False
    return True


def _get_windows(pool: Any) -> list[options.WindowOptions]:
    """Return one square window for each axis."""
    axes = zip(
        get_window_extents(pool), get_per_axis(pool, "stride"), get_per_axis(pool, "padding"), strict=True
    )
    return [
        options.WindowOptions(extent, stride, stride, padding, padding, pool.ceil_mode)
        for extent, stride, padding in axes
    ]


def _find_min_input_size(window: options.WindowOptions, output_size: int) -> int:
    sizes = range(window.size + output_size * window.row_stride)
    return bisect.bisect_left(sizes, output_size, lo=1, key=lambda n: window.get_output_size((n, n))[0])


def _compute_output_size(layer: Any, size: list[int]) -> tuple[int, ...]:
    """Return () if `layer` has another rank or changes the channels. An unknown layer is run on `meta`."""
    if has_forward_of(layer, *WAVELET_POOLS):
        return halve_size(size, layer.halved_dims, layer.ceil_mode) if layer.spatial_dims == len(size) else ()
    if has_forward_of(layer, DetPool2d, *LOCAL_POOLS) and not getattr(layer, "return_indices", False):
        axes = zip(_get_windows(layer), size, strict=True) if get_rank(layer) == len(size) else ()
        return tuple(window.get_output_size((n, n))[0] for window, n in axes)
    x = torch.empty(1, 1, *size, device="meta")
    try:
        shape = copy.deepcopy(layer).to("meta").eval()(x).shape
    except Exception as error:  # A user's layer may raise anything.
        raise UnsupportedModuleError(
            f"{type(layer).__name__} fails on a one-channel {format_shape(x.shape[2:])} map: {error}"
        ) from error
    return shape[2:] if shape[:2] == (1, 1) else ()
