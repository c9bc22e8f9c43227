"""One level along one axis, for filters of any length. A level of several axes takes one pass for each.

A thread owns one index along the axis and a line of pixels across it, and loops over the taps at run time.
The axis is the width if ALONG_WIDTH, and else the height.
"""

import functools

import triton
import triton.language as tl

from triton_pool.core.geometry import Size
from triton_pool.kernels.common.fragments import (
    accumulate_weighted_rows,
    compute_dot,
    fill_fragment,
    flatten_rows,
    load_fragment,
    make_zero_pixel,
    repeat_value,
    scale_tuple,
    select_compute_dtype,
    split_rows,
    store_fragment,
)
from triton_pool.kernels.common.indexing import (
    IndexMap,
    TensorLayout,
    ThreadCoords,
    compute_launch_grid,
    get_plane_size,
    get_source_row,
    get_thread_coords,
    make_layout,
    select_tile,
)
from triton_pool.kernels.common.relu import apply_relu, compute_relu_grad
from triton_pool.kernels.dwt.config import (
    PaddingGradConfig,
    get_max_padding,
    make_dwt_config,
    make_level_param_config,
    make_partials,
    resolve_padding,
)
from triton_pool.kernels.dwt.operands import get_tap_offset, load_scalars, load_scales, scale_bands
from triton_pool.kernels.dwt.padding_grad import (
    AxisPadding,
    accumulate_edge_rows,
    get_edge_start,
    get_signal_padding,
    load_edge_weights,
    select_source_threads,
)
from triton_pool.kernels.dwt.param_grad import compute_scale_rows, plan_reduction
from triton_pool.ops.dwt import LevelArgs, LevelOptions
from triton_pool.ops.views import split_bands, view_as_2d
from triton_pool.runtime import tiles
from triton_pool.runtime.custom_op import TensorMeta
from triton_pool.runtime.launch import MAX_REGISTERS, Launch
from triton_pool.runtime.tiles import TileConfig, TileKey


@triton.jit
def separable_downsample_kernel(
    x_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    band_ptrs: tl.tuple,
    grad_band_ptrs: tl.tuple,
    partials_ptr: tl.tensor,
    x_layout: TensorLayout,
    band_layouts: tl.tuple,
    grad_band_layouts: tl.tuple,
    index_map: IndexMap,
    tap_count: tl.tensor,
    DWT: tl.constexpr,
    PARAMS: tl.constexpr,
    ALONG_WIDTH: tl.constexpr,
) -> None:
    """As `fused_downsample_kernel`."""
    TILE: tl.constexpr = index_map.tile
    DTYPE: tl.constexpr = select_compute_dtype(x_ptr.dtype)
    FILTERS: tl.constexpr = DWT.filters
    coords, start, index = _get_line_coords(index_map, ALONG_WIDTH)
    scales = _load_scales_or_ones(filters_ptr, weights_ptr, DTYPE, PARAMS)
    if partials_ptr is not None:
        partials_ptr += tl.program_id(0)
        partials_stride = tl.num_programs(0).to(tl.int64)
        grad_bands = _load_band_lines(
            grad_band_ptrs, grad_band_layouts, coords, start, index, "zero", TILE, ALONG_WIDTH
        )
    bands = fill_fragment(make_zero_pixel(TILE, DTYPE), FILTERS.count, TILE.rows * TILE.cols)
    tap = tap_count * 0
    while tap < tap_count:
        line = _load_line(
            x_ptr, x_layout, coords, start, 2 * index - FILTERS.pad_left + tap, DWT.mode, TILE, ALONG_WIDTH
        )
        if DWT.relu:
            line = apply_relu((line,))[0]
        bands = accumulate_weighted_rows(bands, (_load_tap(filters_ptr, tap, DTYPE, FILTERS),), (line,))
        if PARAMS.tap_rows > 0:
            for band in tl.static_range(FILTERS.count):
                row = get_tap_offset(tap, band, FILTERS) - PARAMS.first_tap
                grad_tap = _sum_threads(compute_dot(line, grad_bands[band]), coords.mask) * scales[band]
                tl.store(partials_ptr + row * partials_stride, grad_tap)
        tap += 1
    grad_scales = ()
    for band in tl.static_range(FILTERS.count):
        if band_ptrs is not None:
            line = scale_tuple(bands[band], scales[band])
            _store_line(band_ptrs[band], band_layouts[band], coords, start, index, line, TILE, ALONG_WIDTH)
        if PARAMS.scale_grad_count > 0:
            grad_scales += (_sum_threads(compute_dot(bands[band], grad_bands[band]), coords.mask),)
    if partials_ptr is not None:
        values = compute_scale_rows(grad_scales, scales, PARAMS)
        for i in tl.static_range(len(values)):
            tl.store(partials_ptr + (PARAMS.tap_rows + i) * partials_stride, values[i])


@triton.jit
def separable_upsample_kernel(
    band_ptrs: tl.tuple,
    filters_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    output_ptr: tl.tensor,
    x_ptr: tl.tensor,
    band_layouts: tl.tuple,
    output_layout: TensorLayout,
    x_layout: TensorLayout,
    padding: AxisPadding,
    index_map: IndexMap,
    tap_count: tl.tensor,
    DWT: tl.constexpr,
    PARAMS: tl.constexpr,
    ALONG_WIDTH: tl.constexpr,
) -> None:
    """The transpose of `separable_downsample_kernel`. A thread computes two lines. `x` is a ReLU's input."""
    TILE: tl.constexpr = index_map.tile
    DTYPE: tl.constexpr = select_compute_dtype(output_ptr.dtype)
    FILTERS: tl.constexpr = DWT.filters
    coords, start, index = _get_line_coords(index_map, ALONG_WIDTH)
    sample = 2 * index - FILTERS.pad_left % 2
    height, width = get_plane_size(output_layout)
    length = width if ALONG_WIDTH else height
    scales = _load_scales_or_ones(filters_ptr, weights_ptr, DTYPE, PARAMS)
    pair = fill_fragment(make_zero_pixel(TILE, DTYPE), 2, TILE.rows * TILE.cols)
    step = tap_count * 0
    while 2 * step < tap_count:
        band_index = index + FILTERS.pad_left // 2 - step
        bands = _load_band_lines(
            band_ptrs, band_layouts, coords, start, band_index, DWT.bands.mode, TILE, ALONG_WIDTH
        )
        even_taps = _load_tap(filters_ptr, 2 * step, DTYPE, FILTERS)
        odd_taps = _load_tap(filters_ptr, 2 * step + 1, DTYPE, FILTERS)
        for band in tl.static_range(FILTERS.count):
            band_taps = scale_tuple((even_taps[band], odd_taps[band]), scales[band])
            pair = accumulate_weighted_rows(pair, (band_taps,), (bands[band],))
        step += 1

    if DWT.padding_grad.mode != "zero":
        for side in tl.static_range(2):
            is_after = tl.full((), side, tl.int1)
            source_coords, is_needed = select_source_threads(coords, sample, 2, is_after, padding)
            step = is_needed * (padding.after_edge_count if side == 1 else padding.before_edge_count)
            while step > 0:
                step -= 1
                edge_index = tl.zeros_like(sample) + get_edge_start(is_after, length, FILTERS) + step
                weights = load_edge_weights(
                    filters_ptr, sample, edge_index, is_after, length, padding, 2, 1, DTYPE, DWT
                )
                edge = _load_band_lines(
                    band_ptrs, band_layouts, source_coords, start, edge_index, DWT.bands.mode, TILE,
                    ALONG_WIDTH,
                )  # fmt: skip
                pair = accumulate_edge_rows(pair, scale_bands(weights[0], scales), edge)

    for i in tl.static_range(2):
        line = pair[i]
        if x_ptr is not None:
            x = _load_line(x_ptr, x_layout, coords, start, sample + i, "zero", TILE, ALONG_WIDTH)
            line = compute_relu_grad((line,), (x,))[0]
        _store_line(output_ptr, output_layout, coords, start, sample + i, line, TILE, ALONG_WIDTH)


def plan_pass(options: LevelOptions, tensors: dict[str, TensorMeta]) -> list[Launch]:
    """Plan analysis or synthesis, forward or backward. The gradient of analysis may need both kernels."""
    args = LevelArgs.from_tensors(options, tensors)
    args = args._replace(
        bands_in=split_bands(options, args.bands_in), bands_out=split_bands(options, args.bands_out)
    )
    args = view_as_2d(args)
    geometry = args.options.geometry
    params = make_level_param_config(args)
    along_width = geometry.dims == (3,)
    tile = select_tile(
        "along_rows" if along_width else "down_columns", params.taps, args.signal, options.channels_last
    )
    padding = resolve_padding(geometry, params.taps, args.is_synthesis, args.signal_out is not None)
    dwt = make_dwt_config(args.options, params.taps, args.is_synthesis, padding)
    feature_maps = [args.signal_in, args.signal_out, *args.bands_in, *args.bands_out]

    def make_line_layout(tensor: TensorMeta, mode: str = "zero", periods: Size = (0, 0)) -> TensorLayout:
        return make_layout(
            tensor, tile, tile.cols, max_padding=get_max_padding(mode, dwt.filters), periods=periods
        )

    launch = functools.partial(
        Launch,
        num_warps=tile.num_warps,
        compile_options=MAX_REGISTERS,
        filters_ptr=tensors["filters"],
        weights_ptr=tensors.get("weights"),
        tap_count=params.taps,
        PARAMS=params,
        ALONG_WIDTH=along_width,
    )
    launches = []
    if args.signal_out:
        shape = list(args.signal_out.shape)
        axis = -1 if along_width else -2
        shape[axis] = (shape[axis] + geometry.pad_left % 2 + 1) // 2
        index_map, program_count = compute_launch_grid(tile, shape, feature_maps)
        x = args.signal_in if options.relu else None
        signal_padding = get_signal_padding(geometry, params.taps, padding.grad_mode)
        padding_grad = PaddingGradConfig.intern(
            mode=padding.grad_mode, multi_period=signal_padding.is_multi_period
        )
        upsample = launch(
            separable_upsample_kernel,
            program_count,
            band_ptrs=tuple(args.bands_in),
            output_ptr=args.signal_out,
            x_ptr=x,
            band_layouts=tuple(
                [make_line_layout(band, padding.band_mode, padding.band_periods) for band in args.bands_in]
            ),
            output_layout=make_line_layout(args.signal_out),
            x_layout=x and make_line_layout(x),
            padding=signal_padding.cols if along_width else signal_padding.rows,
            index_map=index_map,
            DWT=dwt.replace(padding_grad=padding_grad),
        )
        launches.append(upsample)
    if args.signal_in and (args.bands_out or params.needs_grad):
        grad_bands = args.bands_in if params.needs_grad else []
        index_map, program_count = compute_launch_grid(
            tile, (args.bands_out or grad_bands)[0].shape, feature_maps
        )
        partials = make_partials(params, program_count, args.signal)
        downsample = launch(
            separable_downsample_kernel,
            program_count,
            x_ptr=args.signal_in,
            band_ptrs=tuple(args.bands_out) or None,
            grad_band_ptrs=tuple(grad_bands) or None,
            partials_ptr=partials,
            x_layout=make_line_layout(args.signal_in, padding.mode, padding.periods),
            band_layouts=tuple(map(make_line_layout, args.bands_out)) or None,
            grad_band_layouts=tuple(map(make_line_layout, grad_bands)) or None,
            index_map=index_map,
            DWT=dwt,
        )
        launches.append(downsample)
        if partials:
            launches.append(plan_reduction(partials, params, options.scaling, tensors))
    return launches


def _find_config_error(key: TileKey, config: TileConfig) -> str | None:
    name, count = ("cols", config.cols) if key.kernel == "along_rows" else ("rows", config.rows)
    if count > 1:
        return f"{name} must be 1, since a thread has one index along its axis, got {count}"
    return tiles.find_loop_error(config)


tiles.register_table("dwt_separable.csv", _find_config_error)


@triton.jit
def _get_line_coords(index_map: IndexMap, ALONG_WIDTH: tl.constexpr) -> tl.tuple:
    """Return the `ThreadCoords`, where each thread's line starts, and its index along the axis."""
    TILE: tl.constexpr = index_map.tile
    coords, row, col = get_thread_coords(tl.program_id(0), index_map)
    return (coords, row * TILE.rows, col) if ALONG_WIDTH else (coords, col * TILE.cols, row)


@triton.jit
def _load_line(
    ptr: tl.tensor,
    layout: TensorLayout,
    coords: ThreadCoords,
    start: tl.tensor,
    index: tl.tensor,
    MODE: tl.constexpr,
    TILE: tl.constexpr,
    ALONG_WIDTH: tl.constexpr,
) -> tl.tuple:
    """Load the line at `index` of the axis, which is padded as MODE says."""
    if ALONG_WIDTH:
        fragment = load_fragment(ptr, layout, coords, start, index, TILE.rows, 0, 1, MODE)
    else:
        fragment = load_fragment(
            ptr, layout, coords, get_source_row(index, layout, MODE), start, 1, 0, TILE.cols
        )
    return flatten_rows(fragment)


@triton.jit
def _load_band_lines(
    ptrs: tl.tuple,
    layouts: tl.tuple,
    coords: ThreadCoords,
    start: tl.tensor,
    index: tl.tensor,
    MODE: tl.constexpr,
    TILE: tl.constexpr,
    ALONG_WIDTH: tl.constexpr,
) -> tl.tuple:
    lines = ()
    for band in tl.static_range(len(ptrs)):
        lines += (_load_line(ptrs[band], layouts[band], coords, start, index, MODE, TILE, ALONG_WIDTH),)
    return lines


@triton.jit
def _store_line(
    ptr: tl.tensor,
    layout: TensorLayout,
    coords: ThreadCoords,
    start: tl.tensor,
    index: tl.tensor,
    line: tl.tuple,
    TILE: tl.constexpr,
    ALONG_WIDTH: tl.constexpr,
) -> None:
    row, col = (start, index) if ALONG_WIDTH else (index, start)
    store_fragment(ptr, layout, coords, row, col, split_rows(line, TILE.cols))


@triton.jit
def _load_tap(filters_ptr: tl.tensor, tap: tl.tensor, DTYPE: tl.constexpr, FILTERS: tl.constexpr) -> tl.tuple:
    """Load g[tap] of each filter."""
    return load_scalars(filters_ptr + get_tap_offset(tap, 0, FILTERS), FILTERS.count, FILTERS.taps, DTYPE)


@triton.jit
def _load_scales_or_ones(
    filters_ptr: tl.tensor, weights_ptr: tl.tensor, DTYPE: tl.constexpr, PARAMS: tl.constexpr
) -> tl.tuple:
    if PARAMS.scale_count > 0:
        scales = load_scales(filters_ptr, weights_ptr, DTYPE, PARAMS)
    else:
        scales = repeat_value(tl.full((), 1, DTYPE), 2)
    return scales


@triton.jit
def _sum_threads(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Masked threads repeat pixels with a gradient of 0, whose product is NaN if a pixel is infinite."""
    return tl.sum(tl.where(mask, values, 0.0))
