"""Loads and stores of the wavelet kernels' operands: taps, scales, and rows of the signal and the bands."""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_pool.kernels.common.fragments import (
    compute_dot,
    flatten_rows,
    join_channels,
    load_fragment,
    load_fragments,
    scale_tuple,
    split_channels,
    split_rows,
    store_fragment,
    store_fragments,
)
from triton_pool.kernels.common.indexing import (
    TensorLayout,
    ThreadCoords,
    get_source_index,
    select_channel,
    select_depth,
)
from triton_pool.ops.dwt import UNWEIGHTED

# Taps and scales


class Taps(NamedTuple):
    """The filters g along each axis, as [filter][tap]. In 3-D, `height` also serves the depth."""

    height: tl.tuple
    width: tl.tuple


@triton.jit
def load_scalars(ptr: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    values = ()
    for i in tl.static_range(COUNT):
        values += (tl.load(ptr + i * STEP).to(DTYPE),)
    return values


@triton.jit
def get_tap_offset(tap: tl.tensor, filter_index: tl.tensor, FILTERS: tl.constexpr) -> tl.tensor:
    """Return the offset of g[tap] in the filter bank. `filter_index` is 1 for the high-pass filter."""
    if FILTERS.is_synthesis:
        offset = (2 + filter_index) * FILTERS.taps + tap
    else:
        offset = (filter_index + 1) * FILTERS.taps - 1 - tap
    return offset


@triton.jit
def load_taps(filters_ptr: tl.tensor, DTYPE: tl.constexpr, FILTERS: tl.constexpr) -> Taps:
    filters = ()
    for filter_index in tl.static_range(FILTERS.count):
        first_ptr = filters_ptr + get_tap_offset(0, filter_index, FILTERS)
        filters += (load_scalars(first_ptr, FILTERS.taps, 1 if FILTERS.is_synthesis else -1, DTYPE),)
    identity = ((tl.full((), 1, DTYPE),),)
    return Taps(
        filters if FILTERS.height.step == 2 else identity, filters if FILTERS.width.step == 2 else identity
    )


@triton.constexpr_function
def get_weight_index(weight_indices: tuple[int, ...], band: int) -> int:
    return weight_indices[band] if weight_indices else UNWEIGHTED


@triton.constexpr_function
def _is_weighted(weight_indices: tuple[int, ...], band: int) -> bool:
    return bool(weight_indices) and weight_indices[band] != UNWEIGHTED


@triton.constexpr_function
def _get_fixed_gain(norm: str, axis_count: int) -> float:
    return 2.0 ** ({"none": 0, "mean": -axis_count, "double": axis_count}[norm] / 2)


@triton.jit
def compute_2d_energy_gain(filters_ptr: tl.tensor, DTYPE: tl.constexpr, PARAMS: tl.constexpr) -> tl.tensor:
    dec_lo = load_scalars(filters_ptr, PARAMS.taps, 1, DTYPE)
    return 0.5 / compute_dot(dec_lo, dec_lo)


@triton.jit
def compute_gain(filters_ptr: tl.tensor, DTYPE: tl.constexpr, PARAMS: tl.constexpr) -> tl.tensor:
    if PARAMS.norm == "energy":
        gain = compute_2d_energy_gain(filters_ptr, DTYPE, PARAMS)
        if PARAMS.axis_count != 2:
            gain = tl.sqrt(gain) * (gain if PARAMS.axis_count == 3 else 1.0)
    else:
        gain = tl.full((), _get_fixed_gain(PARAMS.norm, PARAMS.axis_count), DTYPE)
    return gain


@triton.jit
def load_scales(
    filters_ptr: tl.tensor, weights_ptr: tl.tensor, DTYPE: tl.constexpr, PARAMS: tl.constexpr
) -> tl.tuple:
    """Return each band's weight times the gain, or an empty tuple if all are 1."""
    gain = compute_gain(filters_ptr, DTYPE, PARAMS)
    scales = ()
    for band in tl.static_range(PARAMS.scale_count):
        if _is_weighted(PARAMS.weight_indices, band):
            weight = tl.load(weights_ptr + get_weight_index(PARAMS.weight_indices, band)).to(DTYPE)
            scales += (gain * (tl.exp(weight) if PARAMS.log_weights else weight),)
        else:
            scales += (gain,)
    return scales


@triton.jit
def scale_bands(bands: tl.tuple, scales: tl.tuple) -> tl.tuple:
    """Multiply a row of each band by that band's scale, if there are `scales`."""
    results = ()
    for band in tl.static_range(len(bands)):
        results += (scale_tuple(bands[band], scales[band]) if len(scales) > 0 else bands[band],)
    return results


# The signal


@triton.jit
def load_row_pairs(
    ptr: tl.tensor,
    layout: TensorLayout,
    coords: ThreadCoords,
    band_row: tl.tensor,
    band_col: tl.tensor,
    COL_START: tl.constexpr,
    COL_STOP: tl.constexpr,
    DWT: tl.constexpr,
    PAIR_COUNT: tl.constexpr = 1,
) -> tl.tuple:
    """Load the first pair of rows in the windows of each of PAIR_COUNT band rows, from `band_row` on.

    The rows cover the windows of the band columns [`band_col` + COL_START, `band_col` + COL_STOP). If the
    height isn't downsampled, a pair is one row.
    """
    HEIGHT: tl.constexpr = DWT.filters.height
    WIDTH: tl.constexpr = DWT.filters.width
    START: tl.constexpr = WIDTH.step * COL_START - WIDTH.pad_left
    STOP: tl.constexpr = WIDTH.step * (COL_STOP - 1) + WIDTH.taps - WIDTH.pad_left
    row, col = HEIGHT.step * band_row - HEIGHT.pad_left, WIDTH.step * band_col
    return load_fragment(ptr, layout, coords, row, col, HEIGHT.step * PAIR_COUNT, START, STOP, DWT.mode)


@triton.jit
def select_padded_row(
    coords: ThreadCoords, row: tl.tensor, layout: TensorLayout, MODE: tl.constexpr
) -> ThreadCoords:
    """Return `coords` at `row` of the padded tensor, for a `layout` whose depth and height are swapped."""
    return select_depth(coords, get_source_index(row, layout.depth, layout.depth_period, MODE, True), layout)


# The bands


@triton.constexpr_function
def _get_band_index(order: tuple[int, ...], band: int) -> int:
    return order[band]


@triton.jit
def _reorder_bands(bands: tl.tuple, BANDS: tl.constexpr) -> tl.tuple:
    results = ()
    for band in tl.static_range(len(bands)):
        results += (bands[_get_band_index(BANDS.order, band)],)
    return results


@triton.constexpr_function
def _count_ungrouped_bands(layout_count: int, band_count: int, low_has_own_dtype: bool) -> int:
    """Return how many of the first bands need their own access. The rest share offsets and masks.

    Between the levels of a 16-bit transform, the low-pass band has a dtype of its own.
    """
    return band_count if layout_count > 1 else int(low_has_own_dtype)


@triton.jit
def load_band_rows(
    ptrs: tl.tuple,
    layouts: tl.tuple,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    COL_START: tl.constexpr,
    COL_STOP: tl.constexpr,
    MODE: tl.constexpr,
    BANDS: tl.constexpr,
    IS_ALIGNED: tl.constexpr = True,
    ROWS: tl.constexpr = 1,
) -> tl.tuple:
    """Return [band][pixel], where a band's pixels are those of ROWS rows, one after the other."""
    CHANNELS: tl.constexpr = layouts[0].access.channels
    if BANDS.packing == "channels":
        coords = select_channel(coords, coords.channel * BANDS.count)
        rows = load_fragments(
            ptrs, layouts[0], coords, row, col, ROWS, COL_START, COL_STOP, MODE, CHANNELS, IS_ALIGNED
        )
        stacked_pixels = [split_channels(pixel) for pixel in flatten_rows(rows)]
        pixels = ()
        for band in tl.static_range(BANDS.count):
            for i in tl.static_range(len(stacked_pixels)):
                channels = ()
                for channel in tl.static_range(band, CHANNELS, BANDS.count):
                    channels += (stacked_pixels[i][channel],)
                pixels += (join_channels(channels),)
    else:
        LAYOUT_COUNT: tl.constexpr = layouts.__len__()  # Triton 3.6's `len` fails on a tuple of layouts.
        UNGROUPED: tl.constexpr = _count_ungrouped_bands(
            LAYOUT_COUNT, BANDS.count, ptrs[0].dtype != ptrs[BANDS.count - 1].dtype
        )
        rows = ()
        for band in tl.static_range(UNGROUPED):
            rows += load_fragments(
                (ptrs[band],), layouts[band % LAYOUT_COUNT], coords, row, col, ROWS, COL_START, COL_STOP,
                MODE, CHANNELS, IS_ALIGNED,
            )  # fmt: skip
        if UNGROUPED < BANDS.count:
            rows += load_fragments(
                ptrs[UNGROUPED:], layouts[0], coords, row, col, ROWS, COL_START, COL_STOP, MODE, CHANNELS,
                IS_ALIGNED,
            )  # fmt: skip
        pixels = flatten_rows(rows)
    return _reorder_bands(split_rows(pixels, ROWS * (COL_STOP - COL_START)), BANDS)


@triton.jit
def store_band_rows(
    ptrs: tl.tuple,
    layouts: tl.tuple,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tuple,
    BANDS: tl.constexpr,
) -> None:
    """`rows` is [row][band][column], from (`row`, `col`) on."""
    ROWS: tl.constexpr = len(rows)
    COLS: tl.constexpr = len(rows[0][0])
    rows = [_reorder_bands(bands, BANDS) for bands in rows]
    if BANDS.packing == "separate":
        fragment = ()
        for band in tl.static_range(BANDS.count):
            for i in tl.static_range(ROWS):
                fragment += (rows[i][band],)
        LAYOUT_COUNT: tl.constexpr = layouts.__len__()
        UNGROUPED: tl.constexpr = _count_ungrouped_bands(
            LAYOUT_COUNT, BANDS.count, ptrs[0].dtype != ptrs[BANDS.count - 1].dtype
        )
        for band in tl.static_range(UNGROUPED):
            band_rows = fragment[band * ROWS : (band + 1) * ROWS]
            store_fragment(ptrs[band], layouts[band % LAYOUT_COUNT], coords, row, col, band_rows)
        if UNGROUPED < BANDS.count:
            CHANNELS: tl.constexpr = layouts[0].access.channels
            store_fragments(
                ptrs[UNGROUPED:], layouts[0], coords, row, col, fragment[UNGROUPED * ROWS :], CHANNELS
            )
    else:
        pixels = ()
        for i in tl.static_range(ROWS * COLS):
            band_pixels = flatten_rows([(band_row[i % COLS],) for band_row in rows[i // COLS]])
            pixels += band_pixels if BANDS.packing == "columns" else (_interleave_bands(band_pixels),)
        if BANDS.packing == "columns":
            col *= BANDS.count
        else:
            coords = select_channel(coords, coords.channel * BANDS.count)
        store_fragment(ptrs[0], layouts[0], coords, row, col, split_rows(pixels, len(pixels) // ROWS))


@triton.jit
def _interleave_bands(band_pixels: tl.tuple) -> tl.tensor:
    bands = [split_channels(pixel) for pixel in band_pixels]
    channels = ()
    for i in tl.static_range(len(bands) * len(bands[0])):
        channels += (bands[i % len(bands)][i // len(bands)],)
    return join_channels(channels)
