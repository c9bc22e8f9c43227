"""Builds the layer that replaces a pool."""

import inspect
from typing import Any

from torch import nn

from triton_pool import modules
from triton_pool.conversion.windows import (
    UnsupportedModuleError,
    get_per_axis,
    get_rank,
    get_window_extents,
    has_same_output_sizes,
)
from triton_pool.core import filter_banks
from triton_pool.core.options import check_choice, check_integer

# By name, then by rank.
_LAYER_TYPES: dict[str, dict[int, type[nn.Module]]] = {
    "det": {2: modules.DetPool2d},
    "wavelet": {1: modules.WaveletPool1d, 2: modules.WaveletPool2d, 3: modules.WaveletPool3d},
    "scaled_wavelet": {
        1: modules.ScaledWaveletPool1d,
        2: modules.ScaledWaveletPool2d,
        3: modules.ScaledWaveletPool3d,
    },
    "adaptive_wavelet": {
        1: modules.AdaptiveWaveletPool1d,
        2: modules.AdaptiveWaveletPool2d,
        3: modules.AdaptiveWaveletPool3d,
    },
}
POOLING_NAMES = tuple(_LAYER_TYPES)
_WINDOW_OPTIONS = ("kernel_size", "stride", "padding")
# A new layer takes these from the pool that it replaces.
_GEOMETRY_OPTIONS = (*_WINDOW_OPTIONS, "ceil_mode")


def check_option_names(poolings: tuple[str, ...], options: dict[str, Any]) -> None:
    signatures = [inspect.signature(_LAYER_TYPES[pooling][2]) for pooling in poolings]
    known = {name for signature in signatures for name in signature.parameters} - set(_GEOMETRY_OPTIONS)
    for name in options:
        if name in _GEOMETRY_OPTIONS:
            raise TypeError(f"{name} can't be set, since each new layer keeps the output size of its pool")
        if name not in known:
            raise TypeError(
                f"{name} is not an option of {' or '.join(poolings)} pooling, which takes "
                f"{', '.join(sorted(known))}"
            )


def build_layer(pooling: str, options: dict[str, Any], rank: int = 2, **geometry: Any) -> nn.Module:
    check_option_names((check_choice(POOLING_NAMES, pooling, "pooling"),), options)
    # Starting from Haar, an adaptive layer computes mean pooling.
    if pooling == "adaptive_wavelet" and "init" not in options:
        taps = check_integer(options.get("taps", 2), "taps")
        filter_banks.check_tap_count(taps, "taps")
        padding = taps // 2 - 1
        haar = nn.functional.pad(filter_banks.deserialize_wavelet("haar"), (padding, padding))
        options = options | {"init": haar}
    return _LAYER_TYPES[pooling][rank](**geometry, **options)


def move_layer(layer: nn.Module, device: Any, dtype: Any, is_new: bool = True) -> nn.Module:
    layer.to(device, dtype)
    if is_new and isinstance(layer, modules.AdaptivePool):
        layer.reset_parameters()  # So that the taps of a float64 layer aren't rounded to float32.
    return layer


def build_matching_layer(pool: nn.Module, selection: Any, options: dict[str, Any]) -> nn.Module:
    """Return a layer with the output sizes of `pool`. `selection` is a pooling's name, or the layer."""
    if isinstance(selection, nn.Module):
        if not has_same_output_sizes(pool, selection):
            raise UnsupportedModuleError(f"{selection} would change the output size")
        return selection
    check_choice(POOLING_NAMES, selection, "what pooling returns, if not a layer or None,")
    if get_rank(pool) not in _LAYER_TYPES[selection]:
        raise UnsupportedModuleError(f"{selection} pooling has no {get_rank(pool)}-D form")
    return (
        _build_det_layer(pool, options)
        if selection == "det"
        else _build_wavelet_layer(pool, selection, options)
    )


def _build_det_layer(pool: Any, options: dict[str, Any]) -> nn.Module:
    if get_per_axis(pool, "dilation") != (1, 1):
        raise UnsupportedModuleError("determinant windows have no dilation")
    window = {name: getattr(pool, name) for name in _WINDOW_OPTIONS}
    try:
        return build_layer("det", options, **window, ceil_mode=bool(pool.ceil_mode))
    except ValueError as error:
        raise UnsupportedModuleError(f"a determinant's {error}") from error


def _build_wavelet_layer(pool: nn.Module, pooling: str, options: dict[str, Any]) -> nn.Module:
    stride, rank = get_per_axis(pool, "stride"), get_rank(pool)
    if any(step == 1 and extent > 1 for step, extent in zip(stride, get_window_extents(pool), strict=True)):
        raise UnsupportedModuleError(
            "it also pools along an axis of stride 1, which wavelet pooling would leave alone"
        )
    if max(stride) == 2:
        for ceil_mode in (False, True):
            if has_same_output_sizes(
                pool, build_layer("wavelet", {}, rank, stride=stride, ceil_mode=ceil_mode)
            ):
                return build_layer(pooling, options, rank, stride=stride, ceil_mode=ceil_mode)
    raise UnsupportedModuleError(
        f"wavelet pooling gives half of every size that it changes, and {pool} does not"
    )
