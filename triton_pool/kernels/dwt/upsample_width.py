"""Upsampling along the width, with the gradient of the padding there; see `PaddingGradConfig.col_method`.

The first and the last thread of a row usually hold every coefficient whose window contains padding, and apply
the plain taps to them ("in_registers"). Otherwise threads load the edges, and weight them for each of their
samples ("reload").
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from triton_pool.kernels.common.fragments import compute_dot, flatten_rows, split_rows
from triton_pool.kernels.common.indexing import TensorLayout, ThreadCoords, get_plane_size
from triton_pool.kernels.dwt.downsample import get_axis_step
from triton_pool.kernels.dwt.operands import Taps, scale_bands
from triton_pool.kernels.dwt.padding_grad import (
    AxisPadding,
    accumulate_edge_pixel,
    get_edge_start,
    has_padding_grad,
    load_edge_weights,
    select_source_threads,
)
from triton_pool.kernels.dwt.upsample_depth import DepthContext, load_plane_bands


@triton.constexpr_function
def get_halo_start(taps: int, pad_left: int) -> int:
    """Return the first coefficient whose window contains sample 0."""
    return -((taps - 1 - pad_left) // 2)


@triton.constexpr_function
def get_halo_stop(cols: int, pad_left: int) -> int:
    """Return the first coefficient whose window starts after the first 2 · `cols` samples."""
    return (2 * cols - 1 + pad_left) // 2 + 1


@triton.constexpr_function
def _get_coefficient_index(sample: int, tap: int, taps: int, pad_left: int) -> int:
    """Return the coefficient that has `sample` at `tap` of its window, counted from `get_halo_start`."""
    return (sample + pad_left - tap) // get_axis_step(taps) - get_halo_start(taps, pad_left)


@triton.jit
def upsample_width(
    bands: tl.tuple, taps: Taps, START: tl.constexpr, STOP: tl.constexpr, PAD_LEFT: tl.constexpr
) -> tl.tuple:
    """From a row of each band, return the samples [START, STOP) of a row for each height filter.

    The rows of `bands` start at `get_halo_start`. Coefficients outside them count as zeros.
    """
    TAPS: tl.constexpr = len(taps.width[0])
    STEP: tl.constexpr = get_axis_step(TAPS)
    rows = ()
    for height_filter in tl.static_range(len(taps.height)):
        pixels = ()
        for sample in tl.static_range(START, STOP):
            factors, terms = (), ()
            for width_filter in tl.static_range(len(taps.width)):
                band = bands[len(taps.height) * width_filter + height_filter]
                for tap in tl.static_range((sample + PAD_LEFT) % STEP, TAPS, STEP):
                    if _is_in_range(_get_coefficient_index(sample, tap, TAPS, PAD_LEFT), len(band)):
                        factors += (taps.width[width_filter][tap],)
                        terms += (band[_get_coefficient_index(sample, tap, TAPS, PAD_LEFT)],)
            pixels += (compute_dot(factors, terms),)
        rows += (pixels,)
    return rows


@triton.constexpr_function
def _is_in_range(index: int, length: int) -> bool:
    return 0 <= index < length


# The method "in_pair"


@triton.jit
def add_last_col_grad(rows: tl.tuple, remaining_cols: tl.tensor) -> tl.tuple:
    """The last sample of an odd row shares its pair of columns with its only copy."""
    COLS: tl.constexpr = len(rows[0])
    pixels = flatten_rows(rows)
    results = ()
    for i in tl.static_range(0, len(pixels), 2):
        is_last = remaining_cols == i % COLS + 1
        results += (tl.where(is_last, pixels[i] + pixels[i + 1], pixels[i]), pixels[i + 1])
    return split_rows(results, COLS)


# The method "in_registers"


class RowEnds(NamedTuple):
    is_first: tl.tensor  # For each thread, whether it has the start of its row.
    is_last: tl.tensor
    has_any: tl.tensor  # Whether the program has such a thread.
    vector_stop: tl.tensor  # For `store_fragment`. It keeps the other threads off the last thread's samples.


@triton.constexpr_function
def get_shifted_col_step(vector_cols: int, cols: int) -> int:
    """Return what the threads' band columns are still multiples of after `align_to_row_end`."""
    return math.gcd(cols, max(vector_cols // 2, 1))


@triton.jit
def align_to_row_end(
    layout: TensorLayout, col: tl.tensor, COLS: tl.constexpr, PADDING_GRAD: tl.constexpr
) -> tl.tuple:
    """Shift the last thread of each row left until it ends with the row, so that its boundary is static.

    Return the threads' band columns, and their `RowEnds`.
    """
    _, width = get_plane_size(layout)
    last_col = ((width + PADDING_GRAD.odd_width) >> 1).to(col.dtype) - COLS
    is_first = col == 0
    is_last = (col >= last_col) & (col < last_col + COLS)
    vector_stop = tl.where(is_last, layout.width, 2 * last_col // layout.access.vector_cols)
    ends = RowEnds(is_first, is_last, tl.max((is_first | is_last).to(tl.int32)) > 0, vector_stop)
    STEP: tl.constexpr = get_shifted_col_step(layout.access.vector_cols, COLS)
    return tl.multiple_of(tl.where(is_last, last_col, col), (STEP, STEP)), ends


@triton.constexpr_function
def _get_source_distance(copy_distance: int, mode: str) -> int:
    """Return the distance from a boundary to the source of a copy. Both distances count from 0."""
    return {"symmetric": copy_distance, "reflect": copy_distance + 1, "constant": 0}[mode]


@triton.jit
def _reverse_tuple(values: tl.tuple) -> tl.tuple:
    results = ()
    for i in tl.static_range(len(values)):
        results = (values[i],) + results
    return results


@triton.jit
def _add_copies(pixels: tl.tuple, copies: tl.tuple, mask: tl.tensor, MODE: tl.constexpr) -> tl.tuple:
    """Add each of `copies` to its source among `pixels`. Both tuples start at the boundary."""
    results = ()
    for i in tl.static_range(len(pixels)):
        total = pixels[i]
        for distance in tl.static_range(len(copies)):
            if _get_source_distance(distance, MODE) == i:
                total = tl.where(mask, total + copies[distance], total)
        results += (total,)
    return results


@triton.jit
def add_row_end_grads(
    rows: tl.tuple, bands: tl.tuple, taps: Taps, ends: RowEnds, DWT: tl.constexpr
) -> tl.tuple:
    """Upsample `bands` into the padding on both sides of `rows`, and add that to its sources."""
    PADDING_GRAD: tl.constexpr = DWT.padding_grad
    WIDTH: tl.constexpr = len(rows[0]) - PADDING_GRAD.odd_width
    left = upsample_width(bands, taps, -PADDING_GRAD.left_cols, 0, DWT.filters.pad_left)
    right = upsample_width(bands, taps, WIDTH, WIDTH + PADDING_GRAD.right_cols, DWT.filters.pad_left)
    results = ()
    for i in tl.static_range(len(rows)):
        pixels = _add_copies(rows[i], _reverse_tuple(left[i]), ends.is_first, PADDING_GRAD.mode)
        from_right = _add_copies(_reverse_tuple(pixels[:WIDTH]), right[i], ends.is_last, PADDING_GRAD.mode)
        results += (_reverse_tuple(from_right) + pixels[WIDTH:],)
    return results


# The method "reload"


class ColEdge(NamedTuple):
    """An edge of the rows. If no thread needs both edges, each thread has the one that it does need."""

    is_needed: tl.tensor  # By any thread of the program.
    coords: ThreadCoords  # Masked to the threads that need it.
    is_after: tl.tensor
    start: tl.tensor  # Its first band column.
    weights: tl.tuple  # From `load_edge_weights`. With long rows, they are loaded only when needed.


@triton.jit
def make_col_edges(
    filters_ptr: tl.tensor,
    coords: ThreadCoords,
    col: tl.tensor,
    width: tl.tensor,
    padding: AxisPadding,
    COLS: tl.constexpr,
    DTYPE: tl.constexpr,
    DWT: tl.constexpr,
) -> tl.tuple:
    """Return `edge_count` of `ColEdge`."""
    if DWT.padding_grad.edge_count == 0:
        edges = ()
    elif DWT.padding_grad.edge_count == 1:
        is_after = has_padding_grad(2 * col, 2 * COLS, True, padding)
        edges = (_make_col_edge(filters_ptr, coords, col, width, padding, is_after, COLS, DTYPE, DWT),)
    else:
        false, true = tl.full(col.shape, 0, tl.int1), tl.full(col.shape, 1, tl.int1)
        before = _make_col_edge(filters_ptr, coords, col, width, padding, false, COLS, DTYPE, DWT)
        after = _make_col_edge(filters_ptr, coords, col, width, padding, true, COLS, DTYPE, DWT)
        edges = before, after
    return edges


@triton.jit
def _make_col_edge(
    filters_ptr: tl.tensor,
    coords: ThreadCoords,
    col: tl.tensor,
    width: tl.tensor,
    padding: AxisPadding,
    is_after: tl.tensor,
    COLS: tl.constexpr,
    DTYPE: tl.constexpr,
    DWT: tl.constexpr,
) -> ColEdge:
    EDGE_COLS: tl.constexpr = DWT.padding_grad.edge_cols
    start = get_edge_start(is_after, width, DWT.filters).to(col.dtype)
    weights = ()
    if not DWT.padding_grad.has_long_rows:
        weights = load_edge_weights(
            filters_ptr, 2 * col, start, is_after, width, padding, 2 * COLS, EDGE_COLS, DTYPE, DWT
        )
    source_coords, is_needed = select_source_threads(coords, 2 * col, 2 * COLS, is_after, padding)
    return ColEdge(is_needed > 0, source_coords, is_after, start, weights)


@triton.jit
def add_edge_grads(
    rows: tl.tuple,
    band_ptrs: tl.tuple,
    band_layouts: tl.tuple,
    depth: DepthContext,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    weights: tl.tuple,
    scales: tl.tuple,
    DWT: tl.constexpr,
) -> tl.tuple:
    """Load a band column from `col` on for each of `weights`, and add its weighted values to `rows`."""
    HEIGHT_FILTERS: tl.constexpr = DWT.filters.height.filter_count
    bands = load_plane_bands(band_ptrs, band_layouts, depth, coords, row, col, 0, len(weights), False, DWT)
    bands = scale_bands(bands, scales)
    pixels = ()
    for height_filter in tl.static_range(HEIGHT_FILTERS):
        for sample in tl.static_range(len(rows[0])):
            total = rows[height_filter][sample]
            for i in tl.static_range(len(weights)):
                coefficients = ()
                for band in tl.static_range(height_filter, len(bands), HEIGHT_FILTERS):
                    coefficients += (bands[band][i],)
                factors = [filter_weights[sample] for filter_weights in weights[i]]
                total = accumulate_edge_pixel(total, factors, coefficients)
            pixels += (total,)
    return split_rows(pixels, len(rows[0]))


@triton.jit
def add_edge_grads_serially(
    rows: tl.tuple,
    band_ptrs: tl.tuple,
    band_layouts: tl.tuple,
    depth: DepthContext,
    edge: ColEdge,
    row: tl.tensor,
    col: tl.tensor,
    scales: tl.tuple,
    filters_ptr: tl.tensor,
    width: tl.tensor,
    padding: AxisPadding,
    DWT: tl.constexpr,
) -> tl.tuple:
    """As `add_edge_grads`, one column at a time. That takes few registers where the edge is seldom needed."""
    COLS: tl.constexpr = len(rows[0])
    DTYPE: tl.constexpr = rows[0][0].dtype
    i = tl.where(edge.is_needed, 0, DWT.padding_grad.edge_cols)
    while i < DWT.padding_grad.edge_cols:
        edge_col = edge.start + i
        weights = load_edge_weights(
            filters_ptr, 2 * col, edge_col, edge.is_after, width, padding, COLS, 1, DTYPE, DWT
        )
        rows = add_edge_grads(
            rows, band_ptrs, band_layouts, depth, edge.coords, row, edge_col, weights, scales, DWT
        )
        i += 1
    return rows
