"""How `upsample` loads a row of the bands. In 3-D, that includes upsampling along the depth.

A thread then produces the two planes that the same coefficients contribute to. It keeps their pixels
concatenated along the channels, so that the rest of the kernel is the same as in 2-D.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_pool.kernels.common.fragments import (
    flatten_rows,
    join_channels,
    split_channels,
    split_rows,
    sum_weighted_rows,
)
from triton_pool.kernels.common.indexing import ThreadCoords
from triton_pool.kernels.dwt.operands import Taps, load_band_rows, scale_bands, select_padded_row
from triton_pool.kernels.dwt.padding_grad import (
    AxisPadding,
    accumulate_edge_rows,
    get_edge_start,
    load_edge_weights,
    select_source_threads,
)


class DepthContext(NamedTuple):
    """What upsampling along the depth needs for every row."""

    filters_ptr: tl.tensor
    taps: tl.tuple  # [filter][tap]
    scales: tl.tuple
    length: tl.tensor  # The depth of the output.
    padding: AxisPadding
    # How many coefficients of each edge this program needs.
    before_count: tl.tensor
    after_count: tl.tensor


@triton.jit
def get_first_depth(coords: ThreadCoords, DWT: tl.constexpr) -> tl.tensor:
    """Return the depth index of the first of a thread's two output planes."""
    return 2 * coords.depth - DWT.filters.pad_left % 2


@triton.jit
def make_depth_context(
    filters_ptr: tl.tensor,
    taps: Taps,
    scales: tl.tuple,
    length: tl.tensor,
    padding: AxisPadding,
    coords: ThreadCoords,
    DWT: tl.constexpr,
) -> DepthContext:
    first_depth = get_first_depth(coords, DWT)
    _, needs_before = select_source_threads(coords, first_depth, 2, False, padding)
    before_count = needs_before * padding.before_edge_count
    _, needs_after = select_source_threads(coords, first_depth, 2, True, padding)
    after_count = needs_after * padding.after_edge_count
    return DepthContext(filters_ptr, taps.height, scales, length, padding, before_count, after_count)


@triton.jit
def concat_channels(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return join_channels(split_channels(first) + split_channels(second))


@triton.jit
def select_plane(fragment: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    """Return one of the two planes that `concat_channels` has joined."""
    CHANNELS: tl.constexpr = fragment[0][0].shape[1] // 2
    pixels = [
        join_channels(split_channels(pixel)[INDEX * CHANNELS :][:CHANNELS])
        for pixel in flatten_rows(fragment)
    ]
    return split_rows(pixels, len(fragment[0]))


@triton.jit
def load_plane_bands(
    ptrs: tl.tuple,
    layouts: tl.tuple,
    depth: DepthContext,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    COL_START: tl.constexpr,
    COL_STOP: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
    DWT: tl.constexpr,
) -> tl.tuple:
    """Return one row of each 2-D band of the thread's planes, as [band][column]. `depth` is None in 2-D."""
    if not DWT.is_3d:
        bands = load_band_rows(
            ptrs, layouts, coords, row, col, COL_START, COL_STOP, DWT.bands.mode, DWT.bands, IS_ALIGNED
        )
    else:
        COUNT: tl.constexpr = DWT.filters.taps // 2
        row_coords = select_padded_row(coords, row, layouts[0], DWT.bands.mode)
        band_depth = coords.depth + (DWT.filters.pad_left // 2 - COUNT + 1)
        rows = _load_depth_rows(
            ptrs, layouts, depth.scales, row_coords, band_depth, col, COUNT, COL_START, COL_STOP, IS_ALIGNED,
            DWT,
        )  # fmt: skip
        planes = ()
        for plane in tl.static_range(2):  # The last coefficient has the first two taps.
            factors = ()
            for i in tl.static_range(len(rows)):
                factors += (depth.taps[i // COUNT][2 * (COUNT - 1 - i % COUNT) + plane],)
            planes += (sum_weighted_rows(factors, rows),)

        if DWT.padding_grad.mode != "zero":
            DTYPE: tl.constexpr = planes[0][0].dtype
            first_depth = get_first_depth(coords, DWT)
            step = depth.before_count * 0
            while step < depth.before_count + depth.after_count:
                is_after = step >= depth.before_count
                after_start = get_edge_start(True, depth.length, DWT.filters) - depth.before_count
                band_depth = tl.zeros_like(first_depth) + tl.where(is_after, after_start, 0) + step
                weights = load_edge_weights(
                    depth.filters_ptr, first_depth, band_depth, is_after, depth.length, depth.padding, 2, 1,
                    DTYPE, DWT,
                )  # fmt: skip
                source_coords, _ = select_source_threads(row_coords, first_depth, 2, is_after, depth.padding)
                edge = _load_depth_rows(
                    ptrs, layouts, depth.scales, source_coords, band_depth, col, 1, COL_START, COL_STOP,
                    IS_ALIGNED, DWT,
                )  # fmt: skip
                planes = accumulate_edge_rows(planes, weights[0], edge)
                step += 1

        pixels = ()
        for i in tl.static_range(len(planes[0])):
            pixels += (concat_channels(planes[0][i], planes[1][i]),)
        bands = split_rows(pixels, COL_STOP - COL_START)
    return bands


@triton.jit
def _load_depth_rows(
    ptrs: tl.tuple,
    layouts: tl.tuple,
    scales: tl.tuple,
    row_coords: ThreadCoords,
    band_depth: tl.tensor,
    col: tl.tensor,
    COUNT: tl.constexpr,
    COL_START: tl.constexpr,
    COL_STOP: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
    DWT: tl.constexpr,
) -> tl.tuple:
    """For each depth filter, and each of COUNT depths from `band_depth` on, concatenate its bands' rows."""
    COLS: tl.constexpr = COL_STOP - COL_START
    bands = load_band_rows(
        ptrs, layouts, row_coords, band_depth, col, COL_START, COL_STOP, DWT.bands.mode, DWT.bands,
        IS_ALIGNED, COUNT,
    )  # fmt: skip
    bands_by_filter = split_rows(scale_bands(bands, scales), DWT.bands.count // DWT.filters.count)
    rows = ()
    for depth_filter in tl.static_range(DWT.filters.count):
        for first in tl.static_range(0, COUNT * COLS, COLS):
            rows += (flatten_rows([band[first : first + COLS] for band in bands_by_filter[depth_filter]]),)
    return rows
