"""The second level of a pool in one pass: analysis, a scale for each band, and synthesis.

Threads loop over blocks of rows as in `downsample` and `upsample`, and the bands stay in registers. The
backward pass does store the bands' gradients, because the gradient of the padding loads them again.
`upsample` then turns them into the gradient of the input.
"""

import triton
import triton.language as tl

from triton_pool.core.geometry import get_analysis_geometry
from triton_pool.kernels.common.fragments import (
    accumulate_weighted_rows,
    fill_fragment,
    flatten_rows,
    make_zero_pixel,
    repeat_value,
    select_compute_dtype,
    split_rows,
    store_fragment,
)
from triton_pool.kernels.common.indexing import (
    IndexMap,
    RowBlocks,
    TensorLayout,
    compute_row_block_grid,
    get_plane_size,
    get_row_block,
    make_layout,
    mask_row,
    select_tile,
)
from triton_pool.kernels.dwt.config import (
    PaddingModes,
    get_max_padding,
    make_band_layouts,
    make_dwt_config,
    make_param_config,
    make_partials,
    prepare_fused_level,
    resolve_padding,
)
from triton_pool.kernels.dwt.downsample import (
    accumulate_row_pair,
    accumulate_scale_grads,
    accumulate_tap_grads,
    get_oldest_rows,
    make_accumulators,
    shift_in_rows,
)
from triton_pool.kernels.dwt.operands import (
    load_row_pairs,
    load_scales,
    load_taps,
    scale_bands,
    store_band_rows,
)
from triton_pool.kernels.dwt.param_grad import flatten_tap_grads, plan_reduction, store_partials
from triton_pool.kernels.dwt.upsample import plan_upsample_level
from triton_pool.kernels.dwt.upsample_width import get_halo_start, get_halo_stop, upsample_width
from triton_pool.ops.dwt import LevelArgs, LevelDtypes, LevelOptions, Scaling
from triton_pool.ops.wavelet_pool import FusedPoolOptions
from triton_pool.runtime import tiles
from triton_pool.runtime.custom_op import TensorMeta
from triton_pool.runtime.launch import MAX_REGISTERS, Launch

tiles.register_table(
    "scale_subbands.csv",
    lambda key, config: tiles.find_loop_error(config, can_prefetch=key.kernel == "reweigh"),
)


@triton.jit
def scale_subbands_forward_kernel(
    low_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    y_ptr: tl.tensor,
    low_layout: TensorLayout,
    y_layout: TensorLayout,
    index_map: IndexMap,
    row_blocks: RowBlocks,
    ANALYSIS: tl.constexpr,
    SYNTHESIS: tl.constexpr,
    PARAMS: tl.constexpr,
) -> None:
    """A thread computes every coefficient that its columns need, so neighbors repeat some of that work."""
    TILE: tl.constexpr = index_map.tile
    DTYPE: tl.constexpr = low_ptr.dtype.element_ty
    PAD_LEFT: tl.constexpr = ANALYSIS.filters.pad_left
    OVERLAP: tl.constexpr = ANALYSIS.filters.height.overlap
    START: tl.constexpr = get_halo_start(ANALYSIS.filters.taps, PAD_LEFT)
    STOP: tl.constexpr = get_halo_stop(TILE.cols, PAD_LEFT)
    dec_taps = load_taps(filters_ptr, DTYPE, ANALYSIS.filters)
    rec_taps = load_taps(filters_ptr, DTYPE, SYNTHESIS.filters)
    scales = load_scales(filters_ptr, weights_ptr, DTYPE, PARAMS)
    zero = make_zero_pixel(TILE, DTYPE)
    coords, col, pair_start, pair_stop = get_row_block(index_map, row_blocks)
    band_accumulators = make_accumulators(zero, STOP - START, ANALYSIS)
    y_accumulators = fill_fragment(zero, ANALYSIS.filters.taps, 2 * TILE.cols)
    pair = pair_start - 2 * OVERLAP  # The pair of rows of `y` that an iteration completes.
    step = pair + (PAD_LEFT // 2 + OVERLAP)
    if TILE.prefetch:
        prefetched = load_row_pairs(low_ptr, low_layout, coords, step, col, START, STOP, ANALYSIS)
    while pair < pair_stop:
        step = (tl.minimum(pair + 1, pair_stop - 1) if TILE.prefetch else pair) + (PAD_LEFT // 2 + OVERLAP)
        low = load_row_pairs(low_ptr, low_layout, coords, step, col, START, STOP, ANALYSIS)
        if TILE.prefetch:
            low, prefetched = prefetched, low
        band_accumulators = accumulate_row_pair(band_accumulators, low, dec_taps)
        bands = scale_bands(get_oldest_rows(band_accumulators), scales)
        rows = upsample_width(bands, rec_taps, 0, 2 * TILE.cols, PAD_LEFT)
        y_accumulators = accumulate_weighted_rows(y_accumulators[2:], rec_taps.height, rows)
        top_row = mask_row(2 * pair - PAD_LEFT % 2, pair >= pair_start)
        store_fragment(y_ptr, y_layout, coords, top_row, 2 * col, y_accumulators[:2])
        pair += 1


def plan_forward(options: FusedPoolOptions, tensors: dict[str, TensorMeta]) -> list[Launch]:
    low, y = tensors["low"], tensors["y"]
    params = make_param_config(Scaling.from_pool_options(options.pool), 4, range(4), tensors)
    taps = params.taps
    level = _make_level_options(options, low, taps)
    analysis = make_dwt_config(level, taps, False, PaddingModes(options.pool.mode))
    tile = select_tile("reweigh", taps, low, options.channels_last)
    batch, channels, height, width = y.shape
    shape = batch, channels, (height + level.geometry.pad_left % 2 + 1) // 2, (width + 1) // 2
    index_map, row_blocks, program_count = compute_row_block_grid(
        tile, shape, (low, y), prologue_steps=taps - 2, register_pressure=taps // 2 - 1
    )
    launch = Launch(
        scale_subbands_forward_kernel,
        program_count,
        num_warps=tile.num_warps,
        compile_options=MAX_REGISTERS if taps > 4 else (),
        low_ptr=low,
        filters_ptr=tensors["filters"],
        weights_ptr=tensors.get("weights"),
        y_ptr=y,
        low_layout=make_layout(
            low, tile, 2 * tile.cols, max_padding=get_max_padding(analysis.mode, analysis.filters)
        ),
        y_layout=make_layout(y, tile, 2 * tile.cols, is_output=True),
        index_map=index_map,
        row_blocks=row_blocks,
        ANALYSIS=analysis,
        SYNTHESIS=make_dwt_config(level, taps, True, PaddingModes("zero")),
        PARAMS=params,
    )
    return [launch]


def _make_level_options(options: FusedPoolOptions, low: TensorMeta, taps: int) -> LevelOptions:
    geometry = get_analysis_geometry(low.shape[2:], options.pool.dims, taps, options.pool.mode)
    dtypes = LevelDtypes(low.dtype, low.dtype, low.dtype)
    return LevelOptions(geometry, "separate", options.channels_last, dtypes, Scaling())


@triton.jit
def _mask_bands(bands: tl.tuple, row_mask: tl.tensor, remaining_cols: tl.tensor) -> tl.tuple:
    """Zero a row of each band, except where `row_mask` is true and in the first `remaining_cols` columns."""
    COLS: tl.constexpr = len(bands[0])
    pixels = flatten_rows(bands)
    results = ()
    for i in tl.static_range(len(pixels)):
        results += (tl.where(row_mask & (i % COLS < remaining_cols), pixels[i], 0.0),)
    return split_rows(results, COLS)


@triton.jit
def scale_subbands_backward_kernel(
    grad_y_ptr: tl.tensor,
    low_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    grad_band_ptrs: tl.tuple,
    partials_ptr: tl.tensor,
    grad_y_layout: TensorLayout,
    low_layout: TensorLayout,
    grad_band_layouts: tl.tuple,
    index_map: IndexMap,
    row_blocks: RowBlocks,
    ANALYSIS: tl.constexpr,
    SYNTHESIS: tl.constexpr,
    PARAMS: tl.constexpr,
) -> None:
    """Store the gradients of the bands and, if `low` is given, the partial sums for the parameters."""
    TILE: tl.constexpr = index_map.tile
    DTYPE: tl.constexpr = select_compute_dtype(grad_y_ptr.dtype)
    OVERLAP: tl.constexpr = ANALYSIS.filters.height.overlap
    dec_taps = load_taps(filters_ptr, DTYPE, ANALYSIS.filters)
    rec_taps = load_taps(filters_ptr, DTYPE, SYNTHESIS.filters)
    scales = load_scales(filters_ptr, weights_ptr, DTYPE, PARAMS)
    zero = make_zero_pixel(TILE, DTYPE)
    coords, col, row_start, row_stop = get_row_block(index_map, row_blocks)
    height, width = get_plane_size(grad_band_layouts[0])
    row_stop = tl.minimum(row_stop, height).to(row_start.dtype)
    zeros = make_accumulators(zero, TILE.cols, ANALYSIS)
    band_accumulators, grad_accumulators = zeros, zeros
    band_window, grad_window = zeros, zeros
    grad_scales = repeat_value(zero, 4)
    grad_dec = fill_fragment(zero, 2, ANALYSIS.filters.taps)
    grad_rec = grad_dec
    row = row_start - OVERLAP  # The row of the bands that an iteration completes.
    while row < row_stop + (OVERLAP if PARAMS.tap_rows > 0 else 0):
        is_in_block = (row >= row_start) & (row < row_stop)
        pair = load_row_pairs(grad_y_ptr, grad_y_layout, coords, row + OVERLAP, col, 0, TILE.cols, SYNTHESIS)
        grad_accumulators = accumulate_row_pair(grad_accumulators, pair, rec_taps)
        grad_bands = get_oldest_rows(grad_accumulators)
        if low_ptr is not None:
            grad_bands = _mask_bands(grad_bands, is_in_block, width - col)
        if grad_band_ptrs is not None:
            store_row = mask_row(row, is_in_block)
            rows = (scale_bands(grad_bands, scales),)
            store_band_rows(grad_band_ptrs, grad_band_layouts, coords, store_row, col, rows, ANALYSIS.bands)
        if low_ptr is not None:
            pair = load_row_pairs(low_ptr, low_layout, coords, row + OVERLAP, col, 0, TILE.cols, ANALYSIS)
            band_accumulators = accumulate_row_pair(band_accumulators, pair, dec_taps)
            bands = _mask_bands(get_oldest_rows(band_accumulators), is_in_block, width - col)
            grad_scales = accumulate_scale_grads(grad_scales, bands, grad_bands)
        if PARAMS.tap_rows > 0:  # Only now are all band rows known whose windows contain this earlier pair.
            grad_window = shift_in_rows(grad_window, scale_bands(grad_bands, scales))
            band_window = shift_in_rows(band_window, scale_bands(bands, scales))
            pair = load_row_pairs(low_ptr, low_layout, coords, row, col, 0, TILE.cols, ANALYSIS)
            grad_dec = accumulate_tap_grads(grad_dec, pair, grad_window, dec_taps)
            pair = load_row_pairs(grad_y_ptr, grad_y_layout, coords, row, col, 0, TILE.cols, SYNTHESIS)
            grad_rec = accumulate_tap_grads(grad_rec, pair, band_window, rec_taps)
        row += 1
    if partials_ptr is not None:
        grad_taps = flatten_tap_grads(grad_dec, ANALYSIS.filters) + flatten_tap_grads(
            grad_rec, SYNTHESIS.filters
        )
        store_partials(partials_ptr, grad_taps, grad_scales, scales, coords.mask, PARAMS)


def plan_backward(options: FusedPoolOptions, tensors: dict[str, TensorMeta]) -> list[Launch]:
    grad_y, low, grad_low = tensors["grad_y"], tensors.get("low"), tensors.get("grad_low")
    signal = low or tensors["grad_low"]
    scaling = Scaling.from_pool_options(options.pool)
    params = make_param_config(scaling, 4, range(4), tensors)
    taps = params.taps
    level = _make_level_options(options, signal, taps)
    y_geometry = level.geometry._replace(size=tuple(grad_y.shape[2:]))
    y_padding = resolve_padding(y_geometry, taps, is_synthesis=True, is_upsampling=False)
    analysis = make_dwt_config(level, taps, False, PaddingModes(options.pool.mode))
    synthesis = make_dwt_config(level, taps, True, y_padding)
    kernel = "reweigh_learning" if params.tap_rows else "reweigh_backward"
    tile = select_tile(kernel, taps, signal, options.channels_last)
    band_spec = options.make_spec(grad_y, level.geometry.band_size, signal.dtype)
    grad_bands = [TensorMeta.from_spec(band_spec, grad_y.device) for _ in range(4)]
    index_map, row_blocks, program_count = compute_row_block_grid(
        tile, band_spec.shape, (grad_y, low, grad_bands[0]), prologue_steps=taps - 2, register_pressure=3
    )

    def make_input_layout(tensor: TensorMeta, padding: PaddingModes) -> TensorLayout:
        max_padding = get_max_padding(padding.mode, analysis.filters)
        return make_layout(
            tensor,
            tile,
            2 * tile.cols,
            max_padding=max_padding,
            periods=padding.periods,
            starts_in_bounds=False,
        )

    partials = make_partials(params, program_count, grad_y)
    launches = [
        Launch(
            scale_subbands_backward_kernel,
            program_count,
            num_warps=tile.num_warps,
            compile_options=MAX_REGISTERS,
            grad_y_ptr=grad_y,
            low_ptr=low,
            filters_ptr=tensors["filters"],
            weights_ptr=tensors.get("weights"),
            grad_band_ptrs=tuple(grad_bands) if grad_low else None,
            partials_ptr=partials,
            grad_y_layout=make_input_layout(grad_y, y_padding),
            low_layout=low and make_input_layout(low, PaddingModes(analysis.mode)),
            grad_band_layouts=make_band_layouts(grad_bands, tile, tile.cols, analysis.bands, is_output=True),
            index_map=index_map,
            row_blocks=row_blocks,
            ANALYSIS=analysis,
            SYNTHESIS=synthesis,
            PARAMS=params,
        )
    ]
    if grad_low:
        parameters = {"filters": tensors["filters"]}
        args = LevelArgs(
            level, False, parameters, signal_in=None, bands_in=grad_bands, bands_out=[], signal_out=grad_low
        )
        launches += plan_upsample_level(prepare_fused_level(args))
    if partials:
        launches.append(plan_reduction(partials, params, scaling, tensors))
    return launches
