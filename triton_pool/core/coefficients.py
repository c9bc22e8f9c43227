"""Validation of the transforms' arguments, and their coefficient lists, which follow PyWavelets' format."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_pool.compat.torch_internals import is_dtensor, is_in_range
from triton_pool.core.filter_banks import Wavelet, resolve_wavelet
from triton_pool.core.geometry import (
    Dims,
    Size,
    add_batch_dims,
    get_analysis_geometry,
    get_synthesis_geometry,
    restore_batch_dims,
)
from triton_pool.core.options import (
    MAX_TRANSFORM_LEVELS,
    check_integer,
    check_level_count,
    get_halved_dims,
    resolve_mode,
)
from triton_pool.core.sharding import map_shards
from triton_pool.core.validation import check_device, check_input, get_filters

Details = list[list[Tensor]]  # Each level's, coarsest first.
# By the number of halved axes, in the bands' order.
BAND_NAMES = {
    1: ("l", "h"),
    2: ("ll", "lh", "hl", "hh"),
    3: tuple(map("".join, itertools.product("ad", repeat=3))),
}
_ENTRY_FORMATS = {1: "a tensor", 2: "three tensors (lh, hl, hh)", 3: "a dict with the keys aad, ada, ... ddd"}


def run_wavedec(
    decompose: Callable[..., tuple[Tensor, Details]], x: Tensor, rank: int, axes: Any, wavelet: Wavelet,
    levels: int | None, mode: str,
) -> list[Any]:  # fmt: skip
    """Validate the arguments of `wavedec`, call `decompose` on an (N, C, ...) view, and list its bands."""
    mode = resolve_mode(mode)
    permuted, filters, levels = _prepare_analysis_operands(x, rank, axes, wavelet, levels)
    if is_dtensor(x):
        return map_shards(
            lambda shard, bank: run_wavedec(decompose, shard, rank, axes, bank, levels, mode),
            x, _get_filtered_dims(axes, rank, x.ndim), filters,
        )  # fmt: skip
    low, details = decompose(add_batch_dims(permuted, rank), filters, levels, get_halved_dims(2, rank), mode)
    return list_bands(low, details, permuted, axes)


def run_waverec(
    reconstruct: Callable[..., Tensor], coeffs: Any, rank: int, axes: Any, wavelet: Wavelet, mode: str
) -> Tensor:
    """Validate the arguments of `waverec`, and call `reconstruct` on (N, C, ...) views of its bands."""
    mode, levels = resolve_mode(mode), _parse_levels(coeffs, rank, axes)
    for bands in levels:
        for band in bands:
            if is_dtensor(band):
                return map_shards(
                    lambda shards, bank: run_waverec(reconstruct, shards, rank, axes, bank, mode),
                    coeffs, _get_filtered_dims(axes, rank, band.ndim), resolve_wavelet(wavelet),
                )  # fmt: skip
    low, details, filters, like = _fill_missing_bands(levels, rank, wavelet, mode)
    y = reconstruct(low, details, filters, get_halved_dims(2, rank), mode, add_batch_dims(like, rank))
    return _restore_axes(y, like, axes)


def _get_filtered_dims(axes: Any, rank: int, ndim: int) -> list[int]:
    return (_get_permutation(axes, rank, ndim) or list(range(ndim)))[-rank:]


def _get_permutation(axes: Any, rank: int, ndim: int) -> list[int] | None:
    """Return the permutation that moves `axes` last, or None if they are last already."""
    name, axis_list = ("axis", (axes,)) if rank == 1 else ("axes", axes)
    if not isinstance(axis_list, (tuple, list)) or len(axis_list) != rank:
        raise ValueError(f"{name} must be {rank} dimensions, got {axes!r}")
    indices = [check_integer(axis, name) for axis in axis_list]
    dims = [axis % ndim for axis in indices]
    if dims == list(range(ndim - rank, ndim)) and -ndim <= min(indices) and max(indices) < ndim:
        return None
    if min(indices) < -ndim or max(indices) >= ndim or len(set(dims)) < rank:
        raise ValueError(f"{name} must name different dimensions from {-ndim} to {ndim - 1}, got {axes!r}")
    return [*[dim for dim in range(ndim) if dim not in dims], *dims]


def _move_axes_last(x: Any, axes: Any, rank: int, name: str) -> Tensor:
    if (
        isinstance(x, Tensor)
        and not x.is_nested
        and x.ndim >= rank
        and (order := _get_permutation(axes, rank, x.ndim))
    ):
        x = x.permute(order)
    check_input(x, rank, name, any_batch=True)
    return x


def _restore_axes(y: Tensor, like: Tensor, axes: Any) -> Tensor:
    """Give a batched result the leading dimensions of `like`, and move its spatial axes back to `axes`."""
    order, y = _get_permutation(axes, y.ndim - 2, like.ndim), restore_batch_dims(y, like)
    return y if order is None else y.permute([order.index(dim) for dim in range(y.ndim)])


def _prepare_analysis_operands(
    x: Tensor, rank: int, axes: Any, wavelet: Wavelet, levels: int | None
) -> tuple[Tensor, Tensor, int]:
    """Return `x` with `axes` last, the filters and the number of levels."""
    x = _move_axes_last(x, axes, rank, "x")
    filters = get_filters(x, wavelet)
    if levels is None:  # As `pywt.dwt_max_level`: one coefficient at least stays clear of the borders.
        min_length, levels = min(x.shape[-rank:]), 0
        while min_length >= (filters.shape[1] - 1) * 2 ** (levels + 1):
            levels += 1
    return x, filters, check_level_count(levels, "levels", 0, MAX_TRANSFORM_LEVELS)


def list_bands(low: Tensor, details: Details, like: Tensor, axes: Any) -> list[Any]:
    """Arrange batched bands in PyWavelets' format for their rank."""
    rank = low.ndim - 2
    coeffs: list[Any] = [_restore_axes(low, like, axes)]
    for level in details:
        bands = [_restore_axes(band, like, axes) for band in level]
        if rank == 1:
            coeffs.append(bands[0])
        elif rank == 2:
            coeffs.append(tuple(bands))
        else:
            coeffs.append(dict(zip(BAND_NAMES[3][1:], bands, strict=True)))
    return coeffs


def _fill_missing_bands(
    levels: list[list], rank: int, wavelet: Wavelet, mode: str
) -> tuple[Tensor, Details, Tensor, Tensor]:
    """Return the low-pass band, the details, the filters, and the finest band that is not None.

    The bands are batched and promoted to one dtype, with zeros for None. The result of the inverse transform
    takes its layout and leading dimensions from that finest band.
    """
    dims = get_halved_dims(2, rank)
    present_bands = [band for bands in levels for band in bands[::-1] if band is not None]
    if not present_bands:
        raise ValueError("coeffs must hold at least one tensor, got only None")
    dtype = present_bands[0].dtype
    for index, bands in enumerate(levels):
        for band in bands:
            if band is not None:
                check_device(band, present_bands[0], f"coeffs[{index}]")
                dtype = torch.promote_types(dtype, band.dtype)
    like = present_bands[-1].to(dtype)
    filters = get_filters(like, wavelet, for_synthesis=True)

    def fill_band(band: Tensor | None, size: Size) -> Tensor:
        values = like.new_zeros(()).expand(*like.shape[:-rank], *size) if band is None else band.to(dtype)
        return add_batch_dims(values, rank)

    sizes = _infer_band_sizes(levels, present_bands[0].shape[:-rank], dims, filters.shape[1], mode)
    details = [[fill_band(band, sizes[i]) for band in levels[i]] for i in range(1, len(levels))]
    return fill_band(levels[0][0], sizes[0]), details, filters, like


def _parse_levels(coeffs: Any, rank: int, axes: Any) -> list[list]:
    """Return the validated bands of each entry of `coeffs`, with `axes` last."""
    if not isinstance(coeffs, (list, tuple)) or not coeffs:
        raise TypeError(
            f"coeffs must be a list: the low-pass band, then {_ENTRY_FORMATS[rank]} for each level, "
            f"got {type(coeffs).__name__}"
        )
    if len(coeffs) - 1 > MAX_TRANSFORM_LEVELS:
        raise ValueError(f"coeffs must hold at most {MAX_TRANSFORM_LEVELS} levels, got {len(coeffs) - 1}")
    levels = [[coeffs[0]], *[_parse_details(entry, rank, index) for index, entry in enumerate(coeffs[1:], 1)]]
    return [
        [None if band is None else _move_axes_last(band, axes, rank, f"coeffs[{index}]") for band in bands]
        for index, bands in enumerate(levels)
    ]


def _parse_details(entry: Any, rank: int, index: int) -> Sequence[Any]:
    names = BAND_NAMES[rank][1:]
    if entry is None or rank == 1:
        return [entry] * len(names)
    if rank == 2 and isinstance(entry, (list, tuple)) and len(entry) == len(names):
        return entry
    if rank == 3 and isinstance(entry, dict) and all(key in names for key in entry):
        return [entry.get(name) for name in names]
    actual: Any = type(entry).__name__
    if isinstance(entry, (list, tuple)) and entry:
        actual = len(entry)
    elif isinstance(entry, dict) and entry:
        actual = list(entry)
    raise TypeError(f"coeffs[{index}] must be {_ENTRY_FORMATS[rank]} or None, got {actual}")


def _infer_band_sizes(
    levels: list[list], batch_shape: torch.Size, dims: Dims, taps: int, mode: str
) -> list[Any]:
    """Return each entry's band size. An entry that is all None infers it from a finer or coarser one."""
    shapes = [[band.shape for band in bands if band is not None] for bands in levels]
    sizes: list[Any] = [
        tuple(level_shapes[0][-len(dims) :]) if level_shapes else None for level_shapes in shapes
    ]
    for index in range(len(sizes) - 2, -1, -1):
        if sizes[index] is None and (finer := sizes[index + 1]) is not None:
            sizes[index] = get_analysis_geometry(finer, dims, taps, mode).band_size if index else finer
    low_size = sizes[0]
    for index in range(1, len(sizes)):
        size = sizes[index] = sizes[index] or low_size
        # As in PyWavelets, the low-pass band may have one extra sample along each axis.
        message = f"the sizes of coeffs[{index}] don't match those of the coarser bands"
        fits = all(is_in_range(low_size[axis] - size[axis], 0, 1, message) for axis in range(len(dims)))
        for shape in shapes[index] or [(*batch_shape, *size)]:
            if not fits or shape != (*batch_shape, *size):
                raise ValueError(
                    f"coeffs[{index}] must hold bands of shape {(*batch_shape, *low_size)}, or one less "
                    f"along any axis, got {tuple(shape)}. Use the wavelet and mode that made them"
                )
        low_size = get_synthesis_geometry(size, dims, taps, mode).size
        if any(n < 1 for n in low_size):
            raise ValueError(
                f"coeffs[{index}] is too small for {taps} taps: its bands must be at least "
                f"{taps // 2} long on each axis, got {size}"
            )
    return sizes
