"""Fused upsampling, the transpose of `downsample`: the signal from all bands of one level, in one launch.

A thread owns a few columns, and loops over a block of rows. Each iteration upsamples one row of the bands
along the width, and adds it to the accumulators of the output rows in its window. That completes two rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_pool.core.geometry import SubbandGeometry
from triton_pool.kernels.common.fragments import (
    accumulate_weighted_rows,
    fill_fragment,
    load_fragment,
    make_zero_pixel,
    select_compute_dtype,
    store_fragment,
)
from triton_pool.kernels.common.indexing import (
    IndexMap,
    RowBlocks,
    TensorLayout,
    ThreadCoords,
    get_plane_size,
    get_row_block,
    make_layout,
    mask_row,
    select_depth,
)
from triton_pool.kernels.common.relu import apply_relu_mask, compute_relu_grad
from triton_pool.kernels.dwt.config import (
    FilterConfig,
    FusedLevel,
    PaddingGradConfig,
    get_band_col_step,
    get_max_padding,
    get_window_stop,
    make_band_layouts,
    make_partials,
    make_relu_mask_layout,
    make_signal_in_layout,
    prepare_fused_level,
    swap_depth_and_height,
)
from triton_pool.kernels.dwt.downsample import fused_downsample_kernel, plan_downsample
from triton_pool.kernels.dwt.operands import load_scales, load_taps, scale_bands
from triton_pool.kernels.dwt.padding_grad import (
    AxisPadding,
    SignalPadding,
    accumulate_edge_rows,
    get_edge_start,
    get_pad_right,
    get_signal_padding,
    load_edge_weights,
)
from triton_pool.kernels.dwt.param_grad import plan_reduction
from triton_pool.kernels.dwt.upsample_depth import (
    DepthContext,
    concat_channels,
    get_first_depth,
    load_plane_bands,
    make_depth_context,
    select_plane,
)
from triton_pool.kernels.dwt.upsample_width import (
    add_edge_grads,
    add_edge_grads_serially,
    add_last_col_grad,
    add_row_end_grads,
    align_to_row_end,
    get_halo_start,
    get_halo_stop,
    get_shifted_col_step,
    make_col_edges,
    upsample_width,
)
from triton_pool.ops.dwt import LevelArgs, LevelOptions
from triton_pool.runtime.custom_op import RELU_MASK, TensorMeta
from triton_pool.runtime.launch import MAX_REGISTERS, Launch

_LONG_ROW = 8192


@triton.jit
def fused_upsample_kernel(
    band_ptrs: tl.tuple,
    filters_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    output_ptr: tl.tensor,
    x_ptr: tl.tensor,
    relu_mask_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    band_layouts: tl.tuple,
    output_layout: TensorLayout,
    x_layout: TensorLayout,
    relu_mask_layout: TensorLayout,
    padding: SignalPadding,
    index_map: IndexMap,
    row_blocks: RowBlocks,
    DWT: tl.constexpr,
    PARAMS: tl.constexpr,
) -> None:
    """Upsample the bands to `output`.

    As the backward pass of analysis, it may need that pass's input `x` or its ReLU mask.
    """
    TILE: tl.constexpr = index_map.tile
    DTYPE: tl.constexpr = select_compute_dtype(output_ptr.dtype)
    HEIGHT: tl.constexpr = DWT.filters.height
    WIDTH: tl.constexpr = DWT.filters.width
    PADDING_GRAD: tl.constexpr = DWT.padding_grad
    COLS: tl.constexpr = WIDTH.step * TILE.cols
    # In NCHW nearly every program has a thread at each end of a row, and a branch would only delay its loads.
    SKIPS_ROW_ENDS: tl.constexpr = PADDING_GRAD.has_long_rows or (TILE.channels_last and TILE.channels != 3)
    taps = load_taps(filters_ptr, DTYPE, DWT.filters)
    scales = load_scales(filters_ptr, weights_ptr, DTYPE, PARAMS)
    coords, col, pair_start, pair_stop = get_row_block(index_map, row_blocks)
    zero = make_zero_pixel(TILE, DTYPE)
    depth = None
    if DWT.is_3d:
        # Without weights all bands have one scale, which is cheaper to apply after the depth filters.
        IS_WEIGHTED: tl.constexpr = len(PARAMS.weight_indices) > 0
        depth_scales, scales = (scales, ()) if IS_WEIGHTED else ((), scales)
        depth = make_depth_context(
            filters_ptr, taps, depth_scales, output_layout.depth, padding.depth, coords, DWT
        )
        zero = concat_channels(zero, zero)
    height, width = get_plane_size(output_layout)
    vector_stop = None
    if PADDING_GRAD.col_method == "in_registers":
        col, row_ends = align_to_row_end(output_layout, col, TILE.cols, PADDING_GRAD)
        vector_stop = row_ends.vector_stop
    col_edges = make_col_edges(filters_ptr, coords, col, width, padding.cols, TILE.cols, DTYPE, DWT)
    accumulators = fill_fragment(zero, HEIGHT.taps, COLS)

    # Output row 0 is the second of pair 0 if `pad_left` is odd. Each pair takes one or more substeps.
    pair_index = pair_start - HEIGHT.overlap
    if DWT.bands.mode == "zero":
        pair_index = tl.maximum(pair_index, -(HEIGHT.pad_left // 2))
    substep = pair_index * 0  # A run-time zero, because the loop modifies it.
    pair_count = (height + (HEIGHT.step - 1 + HEIGHT.pad_left % 2)) >> (HEIGHT.step - 1)
    pair_stop = tl.minimum(pair_stop, pair_count).to(pair_index.dtype)
    if TILE.prefetch:
        loaded = _load_substep(
            band_ptrs, band_layouts, depth, coords, tl.minimum(pair_index, pair_stop - 1), substep, col,
            height, padding.rows, TILE, DWT,
        )  # fmt: skip
    while pair_index < pair_stop:
        if not TILE.prefetch:
            loaded = _load_substep(
                band_ptrs,
                band_layouts,
                depth,
                coords,
                pair_index,
                substep,
                col,
                height,
                padding.rows,
                TILE,
                DWT,
            )
        current = loaded
        next_pair = pair_index + tl.where(current.is_last, 1, 0)
        next_substep = tl.where(current.is_last, 0, substep + 1)
        if TILE.prefetch:
            load_pair = tl.minimum(next_pair, pair_stop - 1)
            loaded = _load_substep(
                band_ptrs, band_layouts, depth, coords, load_pair, next_substep, col, height, padding.rows,
                TILE, DWT,
            )  # fmt: skip
        top_row = HEIGHT.step * pair_index - HEIGHT.pad_left % 2

        # Along the width.
        bands = scale_bands(current.bands, scales)
        rows = upsample_width(bands, taps, 0, COLS, WIDTH.pad_left)
        if PADDING_GRAD.col_method == "in_pair":
            rows = add_last_col_grad(rows, width - 2 * col)
        if PADDING_GRAD.col_method == "in_registers" and (not SKIPS_ROW_ENDS or row_ends.has_any):
            rows = add_row_end_grads(rows, bands, taps, row_ends, DWT)
        for side in tl.static_range(PADDING_GRAD.edge_count):
            edge = col_edges[side]
            if PADDING_GRAD.has_long_rows:
                rows = add_edge_grads_serially(
                    rows, band_ptrs, band_layouts, depth, edge, current.row, col, scales, filters_ptr, width,
                    padding.cols, DWT,
                )  # fmt: skip
            elif not SKIPS_ROW_ENDS or edge.is_needed:
                rows = add_edge_grads(
                    rows, band_ptrs, band_layouts, depth, edge.coords, current.row, edge.start, edge.weights,
                    scales, DWT,
                )  # fmt: skip

        # Along the height.
        if PADDING_GRAD.row_method == "reload" and substep > 0:
            top_rows = tl.zeros_like(col) + top_row
            row_weights = load_edge_weights(
                filters_ptr, top_rows, current.row, current.is_after, height, padding.rows, HEIGHT.taps, 1,
                DTYPE, DWT,
            )  # fmt: skip
            accumulators = accumulate_edge_rows(accumulators, row_weights[0], rows)
        else:
            accumulators = accumulate_weighted_rows(accumulators[HEIGHT.step :], taps.height, rows)
        result = accumulators[: HEIGHT.step]
        is_complete = (pair_index >= pair_start) & current.is_last
        if PADDING_GRAD.row_method == "in_pair":
            result = _add_pair_grads(result, top_row, height, HEIGHT.pad_left)

        top_row = mask_row(top_row, is_complete)
        if relu_mask_ptr is not None:
            byte_row = mask_row(pair_index, is_complete)
            result = apply_relu_mask(relu_mask_ptr, relu_mask_layout, coords, byte_row, 2 * col, result, 2)
        for plane in tl.static_range(2 if DWT.is_3d else 1):
            plane_coords, fragment = coords, result
            if DWT.is_3d:
                plane_coords = select_depth(coords, get_first_depth(coords, DWT) + plane, output_layout)
                fragment = select_plane(result, plane)
            if DWT.relu and relu_mask_ptr is None:
                x = load_fragment(
                    x_ptr, x_layout, plane_coords, top_row, WIDTH.step * col, HEIGHT.step, 0, COLS
                )
                fragment = compute_relu_grad(fragment, x)
            store_fragment(
                output_ptr, output_layout, plane_coords, top_row, WIDTH.step * col, fragment, vector_stop
            )
        pair_index, substep = next_pair, next_substep

    if partials_ptr is not None:  # The block's rows of the bands are still in the cache.
        fused_downsample_kernel(
            x_ptr,
            filters_ptr,
            weights_ptr,
            band_ptrs=None,
            relu_mask_ptr=None,
            grad_band_ptrs=band_ptrs,
            partials_ptr=partials_ptr,
            x_layout=x_layout,
            band_layouts=None,
            relu_mask_layout=None,
            grad_band_layouts=band_layouts,
            index_map=index_map,
            row_blocks=row_blocks,
            DWT=DWT,
            PARAMS=PARAMS,
        )


class _Substep(NamedTuple):
    row: tl.tensor  # Of the bands.
    is_after: tl.tensor  # For a row of an edge, which edge it is.
    is_last: tl.tensor  # Of its pair.
    bands: tl.tuple


@triton.jit
def _load_substep(
    band_ptrs: tl.tuple,
    band_layouts: tl.tuple,
    depth: DepthContext,
    coords: ThreadCoords,
    pair: tl.tensor,
    substep: tl.tensor,
    col: tl.tensor,
    height: tl.tensor,
    padding: AxisPadding,
    TILE: tl.constexpr,
    DWT: tl.constexpr,
) -> _Substep:
    """Substep 0 loads the band row that completes `pair`.

    With the row method "reload", more substeps load the rows of an edge. They belong to the pair at which the
    accumulators hold all the rows that the padding on that side copies.
    """
    FILTERS: tl.constexpr = DWT.filters
    row = pair + FILTERS.height.pad_left // 2
    if DWT.padding_grad.row_method == "reload":
        before_count = tl.where(
            row == (padding.before_start + FILTERS.pad_left) >> 1, padding.before_edge_count, 0
        )
        after_count = tl.where(
            row == (padding.after_start + FILTERS.pad_left) >> 1, padding.after_edge_count, 0
        )
        last_substep = before_count + after_count
        is_after = substep > before_count
        edge_row = tl.where(is_after, get_edge_start(True, height, FILTERS) - before_count, 0) + substep - 1
        row = tl.where(substep == 0, row, edge_row).to(row.dtype)
        is_last = substep == last_substep
    else:
        is_after, is_last = tl.full((), 0, tl.int1), tl.full((), 1, tl.int1)
    START: tl.constexpr = get_halo_start(FILTERS.width.taps, FILTERS.width.pad_left)
    STOP: tl.constexpr = get_halo_stop(TILE.cols, FILTERS.width.pad_left)
    bands = load_plane_bands(band_ptrs, band_layouts, depth, coords, row, col, START, STOP, True, DWT)
    return _Substep(row, is_after, is_last, bands)


@triton.jit
def _add_pair_grads(
    pair: tl.tuple, top_row: tl.tensor, height: tl.tensor, PAD_LEFT: tl.constexpr
) -> tl.tuple:
    """The row method "in_pair": rows −1 and `height` are copies of the first and the last row."""
    upper, lower = (), ()
    for col in tl.static_range(len(pair[0])):
        total = pair[0][col] + pair[1][col]
        upper += (tl.where(top_row == height - 1, total, pair[0][col]),)
        lower += (tl.where(top_row < 0, total, pair[1][col]) if PAD_LEFT > 0 else pair[1][col],)
    return upper, lower


def plan_upsample(options: LevelOptions, tensors: dict[str, TensorMeta]) -> list[Launch]:
    args = LevelArgs.from_tensors(options, tensors)
    if args.signal_out is None:  # Only the parameters need gradients.
        return plan_downsample(options, tensors)
    return plan_upsample_level(prepare_fused_level(args))


def plan_upsample_level(level: FusedLevel) -> list[Launch]:
    args, dwt, params, tile = level.args, level.dwt, level.params, level.tile
    geometry, tensors, filters = args.options.geometry, args.tensors, dwt.filters
    thread_cols = filters.width.step * tile.cols
    output_layout = make_layout(args.signal, tile, thread_cols, is_output=True)
    x_layout = make_signal_in_layout(level)
    padding = get_signal_padding(geometry, filters.taps, level.padding.grad_mode)
    if level.padding.grad_mode != "zero":
        # The ReLU mask has a fixed byte for each column, so that a thread can't shift.
        can_shift = RELU_MASK not in tensors
        padding_grad = _select_padding_grad(
            level.padding.grad_mode, padding, geometry, filters, thread_cols, can_shift
        )
        dwt = dwt.replace(padding_grad=padding_grad)

    col_step = get_band_col_step(level)
    in_bounds_cols = filters.width.overlap + 1 if _are_band_loads_in_bounds(level) else 0
    if dwt.padding_grad.col_method == "in_registers":  # The last thread ends with the row.
        col_step = get_shifted_col_step(output_layout.access.vector_cols, col_step)
        in_bounds_cols = in_bounds_cols and filters.width.overlap + tile.cols
    max_padding = get_max_padding(dwt.bands.mode, filters, of_bands=True)
    band_layouts = make_band_layouts(
        args.bands_in,
        tile,
        col_step,
        dwt.bands,
        max_padding=max_padding,
        periods=level.padding.band_periods,
        in_bounds_cols=in_bounds_cols,
    )
    if dwt.is_3d:
        band_layouts = tuple([swap_depth_and_height(layout, max_padding[0]) for layout in band_layouts])
        if x_layout and params.needs_grad:
            x_layout = swap_depth_and_height(x_layout, get_max_padding(dwt.mode, filters)[0])

    partials = make_partials(params, level.program_count, args.signal)
    has_low_register_pressure = filters.taps <= 10 and not (dwt.is_3d or params.needs_grad)
    launch = Launch(
        fused_upsample_kernel,
        level.program_count,
        num_warps=tile.num_warps,
        compile_options=() if has_low_register_pressure else MAX_REGISTERS,
        band_ptrs=tuple(args.bands_in),
        filters_ptr=tensors["filters"],
        weights_ptr=tensors.get("weights"),
        output_ptr=args.signal_out,
        x_ptr=args.signal_in,
        relu_mask_ptr=tensors.get(RELU_MASK),
        partials_ptr=partials,
        band_layouts=band_layouts,
        output_layout=output_layout,
        x_layout=x_layout,
        relu_mask_layout=make_relu_mask_layout(level),
        padding=padding,
        index_map=level.index_map,
        row_blocks=level.row_blocks,
        DWT=dwt,
        PARAMS=params,
    )
    return [launch, plan_reduction(partials, params, args.options.scaling, tensors)] if partials else [launch]


def _are_band_loads_in_bounds(level: FusedLevel) -> bool:
    """With PyWavelets' sizes, the bands hold every coefficient that a sample needs. That saves most masks."""
    filters, band_size, grid_shape = (
        level.dwt.filters,
        level.args.options.geometry.band_size,
        level.grid_shape,
    )
    return (
        filters.pad_left == filters.taps - 2
        and level.dwt.bands.mode == "zero"
        and not level.params.needs_grad
        and band_size[-1] >= grid_shape[-1] + filters.width.overlap
        and band_size[-2] >= grid_shape[-2] + filters.height.overlap
        and (not level.dwt.is_3d or band_size[0] >= grid_shape[2] + filters.height.overlap)
    )


def _select_padding_grad(
    mode: str,
    padding: SignalPadding,
    geometry: SubbandGeometry,
    filters: FilterConfig,
    thread_cols: int,
    can_shift: bool,
) -> PaddingGradConfig:
    """Select the cheapest method for each axis. "reload" serves every mode.

    A thread has `thread_cols` output columns, which may start at any even column if `can_shift`.
    """
    height, width = geometry.size[-2:]
    band_height, band_width = geometry.band_size[-2:]
    is_periodization = geometry.mode == "periodization"
    repeats_edge = mode in ("symmetric", "constant")  # The nearest copy is of the sample next to it.
    row_method = "none"
    if filters.height.step == 2:
        pads_one_row = filters.pad_left == 1 and get_window_stop(filters.height, band_height) <= height + 1
        is_in_pair = repeats_edge and (filters.taps == 2 or (pads_one_row and not is_periodization))
        row_method = "in_pair" if is_in_pair else "reload"
    config = PaddingGradConfig.intern(mode=mode, multi_period=padding.is_multi_period, row_method=row_method)
    if repeats_edge and filters.width.step == 2 and (filters.taps == 2 or is_periodization):
        return config.replace(col_method="in_pair")
    cols = padding.cols
    if not cols.max_copies:
        return config

    has_long_rows = filters.height.step == 1 and width >= _LONG_ROW
    last_start = width + width % 2 - thread_cols
    # Whether the first and the last thread of a row own all the samples that the padding copies.
    first_owns_sources = cols.before_stop <= min(thread_cols, last_start)
    last_owns_sources = cols.after_start >= last_start or not cols.after_edge_count
    ends_own_sources = (
        mode in ("symmetric", "reflect", "constant") and first_owns_sources and last_owns_sources
    )
    if can_shift and ends_own_sources and filters.taps > 2:
        return config.replace(
            col_method="in_registers",
            has_long_rows=has_long_rows,
            left_cols=filters.pad_left,
            right_cols=get_pad_right(filters.taps, filters.pad_left, width, band_width),
            odd_width=width % 2,
        )
    return config.replace(
        col_method="reload",
        has_long_rows=has_long_rows,
        edge_cols=max(cols.before_edge_count, cols.after_edge_count),
        edge_count=_count_thread_edges(cols, thread_cols),
    )


def _count_thread_edges(padding: AxisPadding, thread_cols: int) -> int:
    """Return 2 if one thread may have sources of both sides, and else 1."""
    if not (padding.before_edge_count and padding.after_edge_count):
        return 1
    start = max(padding.before_start, padding.after_start)
    stop = min(padding.before_stop, padding.after_stop)
    return 2 if start // thread_cols <= (stop - 1) // thread_cols else 1
