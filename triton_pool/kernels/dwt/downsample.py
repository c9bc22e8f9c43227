"""Fused downsampling: all bands of one level in one launch, and the gradients of its parameters.

A thread owns a few columns of the bands, and loops over a block of rows. Each iteration loads one pair of
rows of the signal, and adds it to the accumulators of every band row whose window contains it. So the work
of an iteration is linear in the tap count. `accumulators` is [band][row][column], with the oldest row first.

In 3-D, each row of the pair is first filtered along the depth. Threads at neighboring depths load the same
samples again from the cache, which costs less than a separate pass with a float32 result.
"""

import triton
import triton.language as tl

from triton_pool.kernels.common.fragments import (
    accumulate_dot,
    compute_dot,
    fill_fragment,
    flatten_rows,
    make_zero_pixel,
    repeat_value,
    select_compute_dtype,
    sum_weighted_rows,
    to_tuple,
)
from triton_pool.kernels.common.indexing import (
    IndexMap,
    RowBlocks,
    TensorLayout,
    ThreadCoords,
    get_row_block,
    mask_row,
)
from triton_pool.kernels.common.relu import apply_relu, store_relu_mask
from triton_pool.kernels.dwt.config import (
    get_band_col_step,
    get_max_padding,
    make_band_layouts,
    make_partials,
    make_relu_mask_layout,
    make_signal_in_layout,
    prepare_fused_level,
    swap_depth_and_height,
)
from triton_pool.kernels.dwt.operands import (
    Taps,
    load_band_rows,
    load_row_pairs,
    load_scales,
    load_taps,
    scale_bands,
    select_padded_row,
    store_band_rows,
)
from triton_pool.kernels.dwt.param_grad import flatten_tap_grads, plan_reduction, store_partials
from triton_pool.ops.dwt import LevelArgs, LevelOptions
from triton_pool.runtime.custom_op import RELU_MASK, TensorMeta
from triton_pool.runtime.launch import MAX_REGISTERS, Launch


@triton.jit
def fused_downsample_kernel(
    x_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    band_ptrs: tl.tuple,
    relu_mask_ptr: tl.tensor,
    grad_band_ptrs: tl.tuple,
    partials_ptr: tl.tensor,
    x_layout: TensorLayout,
    band_layouts: tl.tuple,
    relu_mask_layout: TensorLayout,
    grad_band_layouts: tl.tuple,
    index_map: IndexMap,
    row_blocks: RowBlocks,
    DWT: tl.constexpr,
    PARAMS: tl.constexpr,
) -> None:
    """Store the bands of `x`, and the partial sums of the gradient of Σ grad_band · band by the parameters.

    Each output is optional.
    """
    TILE: tl.constexpr = index_map.tile
    DTYPE: tl.constexpr = select_compute_dtype(x_ptr.dtype)
    FILTERS: tl.constexpr = DWT.filters
    UNROLL: tl.constexpr = TILE.unroll_factor
    PROLOGUE: tl.constexpr = FILTERS.height.overlap  # Steps before the first row is complete.
    taps = load_taps(filters_ptr, DTYPE, FILTERS)
    scales = load_scales(filters_ptr, weights_ptr, DTYPE, PARAMS)
    coords, col, row_start, row_stop = get_row_block(index_map, row_blocks)
    zero = make_zero_pixel(TILE, DTYPE)
    accumulators = make_accumulators(zero, TILE.cols, DWT)
    grad_band_window = accumulators
    grad_taps = fill_fragment(zero, FILTERS.count, FILTERS.taps)
    grad_scales = repeat_value(zero, DWT.bands.count)

    # Step i loads the first pair in the window of band row i, and completes band row i − PROLOGUE. The first
    # step is rounded down so that an unrolled iteration completes either only rows of the block, or none.
    step = tl.maximum(row_start - (UNROLL - PROLOGUE % UNROLL) % UNROLL, 0)
    step_stop = row_stop + PROLOGUE
    if TILE.prefetch:
        prefetched = load_row_pairs(x_ptr, x_layout, coords, step, col, 0, TILE.cols, DWT, UNROLL)
    while step < step_stop:
        if DWT.is_3d:
            depth_windows = _load_depth_windows(x_ptr, x_layout, coords, step, col, TILE.cols, DWT)
            pairs = _filter_depth(depth_windows, taps)
        else:
            load_step = tl.minimum(step + UNROLL, step_stop - 1) if TILE.prefetch else step
            pairs = load_row_pairs(x_ptr, x_layout, coords, load_step, col, 0, TILE.cols, DWT, UNROLL)
            if TILE.prefetch:
                pairs, prefetched = prefetched, pairs
            if relu_mask_ptr is not None:
                interior = [pixels[FILTERS.pad_left : FILTERS.pad_left + 2 * TILE.cols] for pixels in pairs]
                store_relu_mask(
                    relu_mask_ptr, relu_mask_layout, coords, step - FILTERS.pad_left // 2, 2 * col, interior,
                    2,
                )  # fmt: skip
            if DWT.relu:
                pairs = apply_relu(pairs)

        complete_row = mask_row(step - PROLOGUE, step - PROLOGUE + UNROLL > row_start)
        if band_ptrs is not None or PARAMS.scale_grad_count > 0:
            rows = ()
            for i in tl.static_range(0, len(pairs), len(pairs) // UNROLL):
                accumulators = accumulate_row_pair(accumulators, pairs[i : i + len(pairs) // UNROLL], taps)
                rows += (scale_bands(get_oldest_rows(accumulators), scales),)
        if band_ptrs is not None:
            store_band_rows(band_ptrs, band_layouts, coords, complete_row, col, rows, DWT.bands)

        if PARAMS.scale_grad_count > 0:
            grad_bands = _load_grad_bands(
                grad_band_ptrs, grad_band_layouts, coords, complete_row, col, TILE.cols, DWT
            )
            grad_scales = accumulate_scale_grads(grad_scales, get_oldest_rows(accumulators), grad_bands)
        if PARAMS.tap_rows > 0:
            newest_row = mask_row(step, step < row_stop)
            grad_bands = _load_grad_bands(
                grad_band_ptrs, grad_band_layouts, coords, newest_row, col, TILE.cols, DWT
            )
            grad_band_window = shift_in_rows(grad_band_window, scale_bands(grad_bands, scales))
            if DWT.is_3d:
                grad_taps = _accumulate_3d_tap_grads(grad_taps, depth_windows, pairs, grad_band_window, taps)
            else:
                grad_taps = accumulate_tap_grads(grad_taps, pairs, grad_band_window, taps)
        step += UNROLL
    if partials_ptr is not None:
        store_partials(
            partials_ptr, flatten_tap_grads(grad_taps, FILTERS), grad_scales, scales, coords.mask, PARAMS
        )


def plan_downsample(options: LevelOptions, tensors: dict[str, TensorMeta]) -> list[Launch]:
    level = prepare_fused_level(LevelArgs.from_tensors(options, tensors))
    args, dwt, params, tile = level.args, level.dwt, level.params, level.tile
    col_step = get_band_col_step(level)
    x_layout = make_signal_in_layout(level)
    assert x_layout is not None
    band_layouts = grad_band_layouts = None
    if args.bands_out:
        band_layouts = make_band_layouts(args.bands_out, tile, col_step, dwt.bands, is_output=True)
    if params.needs_grad:
        grad_band_layouts = make_band_layouts(args.bands_in, tile, col_step, dwt.bands)
    if dwt.is_3d:
        x_layout = swap_depth_and_height(x_layout, get_max_padding(dwt.mode, dwt.filters)[0])
        if grad_band_layouts:
            grad_band_layouts = tuple([swap_depth_and_height(layout, 0) for layout in grad_band_layouts])
    partials = make_partials(params, level.program_count, args.signal)
    launch = Launch(
        fused_downsample_kernel,
        level.program_count,
        num_warps=tile.num_warps,
        compile_options=MAX_REGISTERS,
        x_ptr=args.signal_in,
        filters_ptr=tensors["filters"],
        weights_ptr=tensors.get("weights"),
        band_ptrs=tuple(args.bands_out) or None,
        relu_mask_ptr=tensors.get(RELU_MASK),
        grad_band_ptrs=tuple(args.bands_in) if params.needs_grad else None,
        partials_ptr=partials,
        x_layout=x_layout,
        band_layouts=band_layouts,
        relu_mask_layout=make_relu_mask_layout(level),
        grad_band_layouts=grad_band_layouts,
        index_map=level.index_map,
        row_blocks=level.row_blocks,
        DWT=dwt,
        PARAMS=params,
    )
    return [launch, plan_reduction(partials, params, options.scaling, tensors)] if partials else [launch]


# Filtering


@triton.constexpr_function
def get_axis_step(taps: int) -> int:
    """An axis that isn't downsampled has one tap."""
    return min(taps, 2)


@triton.jit
def make_accumulators(zero: tl.tensor, COLS: tl.constexpr, DWT: tl.constexpr) -> tl.tuple:
    return repeat_value(fill_fragment(zero, DWT.filters.height.overlap + 1, COLS), DWT.bands.count)


@triton.jit
def _filter_width(pair: tl.tuple, filter_taps: tl.tuple) -> tl.tuple:
    """Downsample each row of `pair`. The result is [column][row]."""
    columns = ()
    for col in tl.static_range(0, len(pair[0]) - len(filter_taps) + 1, get_axis_step(len(filter_taps))):
        column = ()
        for row in tl.static_range(len(pair)):
            column += (compute_dot(filter_taps, pair[row][col : col + len(filter_taps)]),)
        columns += (column,)
    return columns


@triton.jit
def accumulate_row_pair(accumulators: tl.tuple, pair: tl.tuple, taps: Taps) -> tl.tuple:
    """Drop each band's oldest row, append a new one, and add `pair` to all. That completes the oldest row.

    In 3-D, `pair` has a pair of rows for each depth filter.
    """
    ROWS: tl.constexpr = len(accumulators[0])
    STEP: tl.constexpr = get_axis_step(len(taps.height[0]))
    bands = ()
    for first in tl.static_range(0, len(pair), STEP):
        for width_filter in tl.static_range(len(taps.width)):
            columns = _filter_width(pair[first : first + STEP], taps.width[width_filter])
            for height_filter in tl.static_range(len(taps.height)):
                previous_rows = accumulators[len(bands)]
                rows = ()
                for row in tl.static_range(ROWS):
                    row_taps = taps.height[height_filter][STEP * (ROWS - 1 - row) : STEP * (ROWS - row)]
                    pixels = ()
                    for col in tl.static_range(len(columns)):
                        if row == ROWS - 1:
                            pixels += (compute_dot(row_taps, columns[col]),)
                        else:
                            pixels += (accumulate_dot(previous_rows[row + 1][col], row_taps, columns[col]),)
                    rows += (pixels,)
                bands += (rows,)
    return bands


@triton.jit
def get_oldest_rows(accumulators: tl.tuple) -> tl.tuple:
    return to_tuple([rows[0] for rows in accumulators])


@triton.jit
def _load_depth_windows(
    x_ptr: tl.tensor,
    x_layout: TensorLayout,
    coords: ThreadCoords,
    band_row: tl.tensor,
    band_col: tl.tensor,
    COLS: tl.constexpr,
    DWT: tl.constexpr,
) -> tl.tuple:
    """As `load_row_pairs`, at each depth in the thread's window. The result is [row][depth][column]."""
    windows = ()
    for i in tl.static_range(2):
        row_coords = select_padded_row(coords, 2 * band_row - DWT.filters.pad_left + i, x_layout, DWT.mode)
        window = load_row_pairs(
            x_ptr, x_layout, row_coords, coords.depth, band_col, 0, COLS, DWT, DWT.filters.taps // 2
        )
        windows += (apply_relu(window) if DWT.relu else window,)
    return windows


@triton.jit
def _filter_depth(depth_windows: tl.tuple, taps: Taps) -> tl.tuple:
    """Return a pair of rows for each depth filter, one after the other."""
    rows = ()
    for depth_filter in tl.static_range(len(taps.height)):
        for i in tl.static_range(2):
            rows += (sum_weighted_rows(taps.height[depth_filter], depth_windows[i]),)
    return rows


# The gradients of the parameters


@triton.jit
def _load_grad_bands(
    ptrs: tl.tuple,
    layouts: tl.tuple,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    COLS: tl.constexpr,
    DWT: tl.constexpr,
) -> tl.tuple:
    if DWT.is_3d:  # The layouts have their depth and height swapped.
        coords, row = select_padded_row(coords, row, layouts[0], "zero"), coords.depth
    return load_band_rows(ptrs, layouts, coords, row, col, 0, COLS, "zero", DWT.bands)


@triton.jit
def shift_in_rows(window: tl.tuple, bands: tl.tuple) -> tl.tuple:
    """Drop each band's oldest row from `window`, and append its row of `bands`."""
    results = ()
    for band in tl.static_range(len(window)):
        results += (window[band][1:] + (bands[band],),)
    return results


@triton.jit
def accumulate_scale_grads(grad_scales: tl.tuple, bands: tl.tuple, grad_bands: tl.tuple) -> tl.tuple:
    results = ()
    for band in tl.static_range(len(grad_scales)):
        results += (accumulate_dot(grad_scales[band], bands[band], grad_bands[band]),)
    return results


@triton.jit
def accumulate_tap_grads(grad_taps: tl.tuple, pair: tl.tuple, grad_window: tl.tuple, taps: Taps) -> tl.tuple:
    """Add the contribution of `pair` to the gradient of Σ grad_band · band by g, as [filter][tap].

    `grad_window` has the gradients of the band rows whose windows contain `pair`, laid out as accumulators.
    """
    ROWS: tl.constexpr = len(grad_window[0])
    COLS: tl.constexpr = len(grad_window[0][0])
    HEIGHT_FILTERS: tl.constexpr = len(taps.height)
    # For each width filter: `pair` after that filter, and the gradient of that result.
    filtered, grad_filtered = (), ()
    for width_filter in tl.static_range(len(taps.width)):
        filtered += (_filter_width(pair, taps.width[width_filter]),)
        pixels = ()
        for i in tl.static_range(len(pair)):
            for col in tl.static_range(COLS):
                factors, terms = (), ()
                for height_filter in tl.static_range(HEIGHT_FILTERS):
                    for row in tl.static_range(ROWS):
                        factors += (taps.height[height_filter][len(pair) * (ROWS - 1 - row) + i],)
                        terms += (grad_window[HEIGHT_FILTERS * width_filter + height_filter][row][col],)
                pixels += (compute_dot(factors, terms),)
        grad_filtered += (pixels,)

    results = ()
    for filter_index in tl.static_range(len(grad_taps)):
        totals = ()
        for tap in tl.static_range(len(grad_taps[0])):
            total = grad_taps[filter_index][tap]
            if len(pair) == 2:  # The tap's use along the height.
                for width_filter in tl.static_range(len(taps.width)):
                    grad_row = grad_window[HEIGHT_FILTERS * width_filter + filter_index][ROWS - 1 - tap // 2]
                    total = accumulate_dot(
                        total, grad_row, [column[tap % 2] for column in filtered[width_filter]]
                    )
            if len(taps.width[0]) > 1:  # Its use along the width.
                for i in tl.static_range(len(pair) * COLS):
                    total += grad_filtered[filter_index][i] * pair[i // COLS][2 * (i % COLS) + tap]
            totals += (total,)
        results += (totals,)
    return results


@triton.jit
def _accumulate_3d_tap_grads(
    grad_taps: tl.tuple, depth_windows: tl.tuple, pairs: tl.tuple, grad_window: tl.tuple, taps: Taps
) -> tl.tuple:
    """As `accumulate_tap_grads`, for two filters of 2 taps along three axes."""
    for depth_filter in tl.static_range(2):  # The taps' uses along the height and the width.
        pair = pairs[2 * depth_filter : 2 * depth_filter + 2]
        grad_taps = accumulate_tap_grads(
            grad_taps, pair, grad_window[4 * depth_filter : 4 * depth_filter + 4], taps
        )
    # A depth tap multiplies the 2-D bands of its plane. With 2 taps, no accumulator is carried over.
    planes = ()
    for tap in tl.static_range(2):
        bands = accumulate_row_pair(grad_window, (depth_windows[0][tap], depth_windows[1][tap]), taps)
        planes += (flatten_rows(get_oldest_rows(bands)),)
    results = ()
    for depth_filter in tl.static_range(2):
        grads = flatten_rows(get_oldest_rows(grad_window[4 * depth_filter : 4 * depth_filter + 4]))
        totals = ()
        for tap in tl.static_range(2):
            totals += (accumulate_dot(grad_taps[depth_filter][tap], planes[tap], grads),)
        results += (totals,)
    return results
