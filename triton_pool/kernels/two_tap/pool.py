"""The kernels of a 2-tap pool. A thread's fragment is a whole number of blocks; see `blocks`."""

from collections.abc import Sequence

import triton
import triton.language as tl

from triton_pool.core.geometry import Size, count_bands, double_size, halve_size
from triton_pool.kernels.common.fragments import (
    add_tuples,
    flatten_rows,
    load_fragment,
    repeat_value,
    scale_tuple,
    select_compute_dtype,
    split_channels,
    split_rows,
    store_fragment,
    to_tuple,
)
from triton_pool.kernels.common.indexing import (
    IndexMap,
    TensorLayout,
    ThreadCoords,
    compute_launch_grid,
    get_plane_size,
    get_thread_coords,
    make_layout,
    select_depth,
    select_tile,
)
from triton_pool.kernels.common.relu import apply_relu, apply_relu_mask, compute_relu_grad, store_relu_mask
from triton_pool.kernels.dwt.config import ParamConfig, make_param_config, make_partials
from triton_pool.kernels.dwt.operands import load_scalars, load_scales
from triton_pool.kernels.dwt.param_grad import plan_reduction, store_partials
from triton_pool.kernels.two_tap.blocks import (
    BlockConfig,
    PoolParams,
    compute_low_band,
    compute_low_tap_grads,
    compute_phase_weights,
    compute_subband_grads,
    halve_remaining,
    make_block_config,
    merge_phase_grads,
    scale_subbands,
    split_padded_phases,
    transpose_matrix,
)
from triton_pool.ops.dwt import Scaling
from triton_pool.ops.views import view_sequences_as_rows
from triton_pool.ops.wavelet_pool import FusedPoolOptions
from triton_pool.runtime import tiles
from triton_pool.runtime.custom_op import RELU_MASK, TensorMeta
from triton_pool.runtime.launch import Launch
from triton_pool.runtime.tiles import Tile

# Enough programs to fill a GPU many times over, and few enough for a short reduction.
MAX_PARAM_GRAD_PROGRAMS = 4096
_TILE_SUFFIXES = {(2, 1): "", (2,): "_across", (0, 1, 2): "_cubes"}  # By `BlockConfig.axes`.

tiles.register_table("two_tap.csv", lambda _, config: tiles.find_loop_error(config))


@triton.jit
def two_tap_forward_kernel(
    x_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    y_ptr: tl.tensor,
    relu_mask_ptr: tl.tensor,
    x_layout: TensorLayout,
    y_layout: TensorLayout,
    relu_mask_layout: TensorLayout,
    index_map: IndexMap,
    BLOCK: tl.constexpr,
    PARAMS: tl.constexpr,
) -> None:
    TILE: tl.constexpr = index_map.tile
    PLANES: tl.constexpr = BLOCK.depth_step**BLOCK.levels
    ROWS: tl.constexpr = BLOCK.row_step * TILE.rows
    COLS: tl.constexpr = BLOCK.col_step * TILE.cols
    coords, tile_row, tile_col = get_thread_coords(tl.program_id(0), index_map)
    y_row, y_col = tile_row * TILE.rows, tile_col * TILE.cols
    x_row, x_col = tile_row * ROWS, tile_col * COLS
    x = _load_planes(x_ptr, x_layout, coords, x_row, x_col, PLANES, ROWS, COLS)
    if relu_mask_ptr is not None:
        planes = split_rows(split_rows(x, COLS), ROWS)
        for plane in tl.static_range(PLANES):
            plane_coords = select_depth(coords, coords.depth * PLANES + plane, relu_mask_layout)
            store_relu_mask(
                relu_mask_ptr, relu_mask_layout, plane_coords, y_row, x_col, planes[plane], BLOCK.row_step
            )
    params = _load_params(filters_ptr, weights_ptr, select_compute_dtype(x_ptr.dtype), PARAMS)
    remaining = _get_remaining_size(x_layout, coords, x_row, x_col, PLANES)
    if BLOCK.relu:
        x = apply_relu((x,))[0]
    phases = split_padded_phases(x, remaining, ROWS, COLS, BLOCK.levels - 1, BLOCK)
    low = compute_low_band(params.analysis, phases, BLOCK)
    y = scale_subbands(low, halve_remaining(remaining), params, TILE.rows, TILE.cols, BLOCK.levels - 1, BLOCK)
    _store_planes(y_ptr, y_layout, coords, y_row, y_col, y, TILE.rows, TILE.cols)


def plan_forward(options: FusedPoolOptions, tensors: dict[str, TensorMeta]) -> list[Launch]:
    used_size = _get_used_size(options)
    block = make_block_config(used_size, options.pool)
    tensors = view_sequences_as_rows(tensors) if len(used_size) == 1 else tensors
    x, y = tensors["x"], tensors["y"]
    tile = _select_tile("two_tap_forward", x, options, block, RELU_MASK in tensors)
    # The mask also has the last pixels of an odd side, which may have no output.
    grid_size = halve_size(options.size, options.pool.dims, 1) if options.saves_relu_mask else y.shape[2:]
    index_map, program_count = compute_launch_grid(tile, _get_grid_shape(x, grid_size, block), (x, y))
    launch = Launch(
        two_tap_forward_kernel,
        program_count,
        num_warps=tile.num_warps,
        x_ptr=x,
        filters_ptr=tensors["filters"],
        weights_ptr=tensors.get("weights"),
        y_ptr=y,
        relu_mask_ptr=tensors.get(RELU_MASK),
        x_layout=make_layout(x, tile, block.col_step * tile.cols, size=used_size),
        y_layout=make_layout(y, tile, tile.cols, is_output=True),
        relu_mask_layout=_make_relu_mask_layout(tensors, tile, block),
        index_map=index_map,
        BLOCK=block,
        PARAMS=_make_param_config(options, tensors),
    )
    return [launch]


@triton.jit
def two_tap_backward_kernel(
    grad_y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    relu_mask_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    grad_y_layout: TensorLayout,
    x_layout: TensorLayout,
    relu_mask_layout: TensorLayout,
    grad_x_layout: TensorLayout,
    index_map: IndexMap,
    step_count: tl.tensor,
    BLOCK: tl.constexpr,
    PARAMS: tl.constexpr,
) -> None:
    """With `partials`, each program does the work of `step_count` programs, to leave fewer sums to add."""
    TILE: tl.constexpr = index_map.tile
    DTYPE: tl.constexpr = select_compute_dtype(grad_y_ptr.dtype)
    params = _load_params(filters_ptr, weights_ptr, DTYPE, PARAMS)
    if partials_ptr is None:
        _run_backward_step(
            tl.program_id(0), grad_y_ptr, x_ptr, relu_mask_ptr, grad_x_ptr, grad_y_layout, x_layout,
            relu_mask_layout, grad_x_layout, index_map, params, BLOCK,
        )  # fmt: skip
    else:
        zero = tl.zeros((TILE.thread_count, 1), DTYPE)
        grad_taps, grad_scales = repeat_value(zero, 8), repeat_value(zero, PARAMS.scale_count)
        program_index = tl.program_id(0) * step_count
        while program_index < (tl.program_id(0) + 1) * step_count:
            step_grad_taps, step_grad_scales = _run_backward_step(
                program_index, grad_y_ptr, x_ptr, relu_mask_ptr, grad_x_ptr, grad_y_layout, x_layout,
                relu_mask_layout, grad_x_layout, index_map, params, BLOCK,
            )  # fmt: skip
            step_grad_taps = [_sum_channels(grad, TILE.channels) for grad in step_grad_taps]
            step_grad_scales = [_sum_channels(grad, TILE.channels) for grad in step_grad_scales]
            grad_taps = add_tuples(grad_taps, step_grad_taps)
            grad_scales = add_tuples(grad_scales, step_grad_scales)
            program_index += 1
        store_partials(partials_ptr, grad_taps, grad_scales, params.scales, True, PARAMS)


@triton.jit
def _run_backward_step(
    program_index: tl.tensor,
    grad_y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    relu_mask_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_y_layout: TensorLayout,
    x_layout: TensorLayout,
    relu_mask_layout: TensorLayout,
    grad_x_layout: TensorLayout,
    index_map: IndexMap,
    params: PoolParams,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Store `grad_x`. Return each thread's gradients of the taps, in the bank's order, and of the scales."""
    TILE: tl.constexpr = index_map.tile
    PLANES: tl.constexpr = BLOCK.depth_step**BLOCK.levels
    ROWS: tl.constexpr = BLOCK.row_step * TILE.rows
    COLS: tl.constexpr = BLOCK.col_step * TILE.cols
    coords, tile_row, tile_col = get_thread_coords(program_index, index_map)
    y_row, y_col = tile_row * TILE.rows, tile_col * TILE.cols
    x_row, x_col = tile_row * ROWS, tile_col * COLS
    grad_y = _load_planes(
        grad_y_ptr, grad_y_layout, coords, y_row, y_col, PLANES // BLOCK.depth_step, TILE.rows, TILE.cols
    )
    remaining = _get_remaining_size(x_layout, coords, x_row, x_col, PLANES)
    if x_ptr is None:  # Only the gradients of the parameters depend on `low`, and the compiler drops them.
        low = grad_y
    else:
        x = _load_planes(x_ptr, x_layout, coords, x_row, x_col, PLANES, ROWS, COLS)
        if BLOCK.relu:
            x = apply_relu((x,))[0]
        phases = split_padded_phases(x, remaining, ROWS, COLS, BLOCK.levels - 1, BLOCK)
        low = compute_low_band(params.analysis, phases, BLOCK)
    grad_low, grad_params = compute_subband_grads(
        low, grad_y, halve_remaining(remaining), params, TILE.rows, TILE.cols, BLOCK.levels - 1, BLOCK
    )

    if grad_x_ptr is not None:
        grad_phases = to_tuple(
            [scale_tuple(grad_low, weight) for weight in compute_phase_weights(params.analysis, BLOCK)]
        )
        grad_x = merge_phase_grads(grad_phases, remaining, ROWS, COLS, BLOCK.levels - 1, BLOCK)
        if relu_mask_ptr is not None:
            planes = split_rows(split_rows(grad_x, COLS), ROWS)
            grad_x = ()
            for plane in tl.static_range(PLANES):
                plane_coords = select_depth(coords, coords.depth * PLANES + plane, relu_mask_layout)
                grad_x += flatten_rows(
                    apply_relu_mask(
                        relu_mask_ptr,
                        relu_mask_layout,
                        plane_coords,
                        y_row,
                        x_col,
                        planes[plane],
                        BLOCK.row_step,
                    )
                )
        elif BLOCK.relu:
            grad_x = compute_relu_grad((grad_x,), (x,))[0]
        _store_planes(grad_x_ptr, grad_x_layout, coords, x_row, x_col, grad_x, ROWS, COLS)

    grad_analysis = grad_params.analysis
    if x_ptr is not None:
        grad_low_taps = compute_low_tap_grads(params.analysis, phases, grad_low, BLOCK)
        grad_analysis = add_tuples(grad_analysis[:2], grad_low_taps) + grad_analysis[2:]
    return _reverse_rows(grad_analysis) + transpose_matrix(grad_params.synthesis), grad_params.scales


def plan_backward(options: FusedPoolOptions, tensors: dict[str, TensorMeta]) -> list[Launch]:
    used_size = _get_used_size(options)
    block = make_block_config(used_size, options.pool)
    tensors = view_sequences_as_rows(tensors) if len(used_size) == 1 else tensors
    grad_y, x, grad_x = tensors["grad_y"], tensors.get("x"), tensors.get("grad_x")
    signal = x or tensors["grad_x"]
    params = _make_param_config(options, tensors)
    kernel = "two_tap_learning" if params.needs_grad else "two_tap_backward"
    tile = _select_tile(kernel, signal, options, block, RELU_MASK in tensors)
    grid_shape = _get_grid_shape(signal, halve_size(options.size, options.pool.dims, 1), block)
    index_map, program_count = compute_launch_grid(tile, grid_shape, (grad_y, x, grad_x))
    step_count = program_count // MAX_PARAM_GRAD_PROGRAMS + 1 if params.needs_grad else 1
    program_count = -(-program_count // step_count)
    partials = make_partials(params, program_count, grad_y)
    launch = Launch(
        two_tap_backward_kernel,
        program_count,
        num_warps=tile.num_warps,
        grad_y_ptr=grad_y,
        x_ptr=x,
        relu_mask_ptr=tensors.get(RELU_MASK),
        filters_ptr=tensors["filters"],
        weights_ptr=tensors.get("weights"),
        grad_x_ptr=grad_x,
        partials_ptr=partials,
        grad_y_layout=make_layout(grad_y, tile, tile.cols),
        x_layout=make_layout(signal, tile, block.col_step * tile.cols, size=used_size),
        relu_mask_layout=_make_relu_mask_layout(tensors, tile, block),
        grad_x_layout=grad_x and make_layout(grad_x, tile, block.col_step * tile.cols, is_output=True),
        index_map=index_map,
        step_count=step_count,
        BLOCK=block,
        PARAMS=params,
    )
    if partials is None:
        return [launch]
    return [launch, plan_reduction(partials, params, Scaling.from_pool_options(options.pool), tensors)]


def _get_used_size(options: FusedPoolOptions) -> Size:
    """The input is cropped to what the outputs read, so that a NaN beyond that can't reach a gradient."""
    low_size = options.pool.get_first_geometry(options.size, 2).band_size
    return tuple(map(min, options.size, double_size(low_size, options.pool.dims)))


def _select_tile(
    kernel: str, signal: TensorMeta, options: FusedPoolOptions, block: BlockConfig, has_relu_mask: bool
) -> Tile:
    min_cols, max_channels = block.col_step ** (block.levels - 1), 8
    if has_relu_mask:  # A thread needs whole bytes of it, which in 3-D leaves registers for fewer channels.
        min_cols = max(min_cols, 8 // (block.row_step * block.col_step))
        max_channels //= block.depth_step
    return select_tile(
        kernel + _TILE_SUFFIXES[block.axes] if block.axes in _TILE_SUFFIXES else "two_tap_other",
        block.levels,
        signal,
        options.channels_last,
        min_rows=block.row_step ** (block.levels - 1),
        min_cols=min_cols,
        max_channels=max_channels,
        allow_rgb=block.phase_count**block.levels <= 16,
    )


def _get_grid_shape(signal: TensorMeta, output_size: Sequence[int], block: BlockConfig) -> tuple[int, ...]:
    """A thread has all the planes of its blocks."""
    *depth, height, width = output_size if len(output_size) > 1 else (1, *output_size)
    block_depth = block.depth_step ** (block.levels - 1)
    return *signal.shape[:2], *[-(-length // block_depth) for length in depth], height, width


def _make_relu_mask_layout(
    tensors: dict[str, TensorMeta], tile: Tile, block: BlockConfig
) -> TensorLayout | None:
    mask = tensors.get(RELU_MASK)
    return mask and make_layout(mask, tile, tile.cols * block.col_step * block.row_step // 8)


def _make_param_config(options: FusedPoolOptions, tensors: dict[str, TensorMeta]) -> ParamConfig:
    band_count = count_bands(options.pool.levels, options.pool.dims)
    return make_param_config(
        Scaling.from_pool_options(options.pool), band_count, range(4), tensors, always_scale=True
    )


@triton.jit
def _reverse_rows(matrix: tl.tuple) -> tl.tuple:
    return matrix[1], matrix[0], matrix[3], matrix[2]


@triton.jit
def _load_params(
    filters_ptr: tl.tensor, weights_ptr: tl.tensor, DTYPE: tl.constexpr, PARAMS: tl.constexpr
) -> PoolParams:
    taps = load_scalars(filters_ptr, 8, 1, DTYPE)
    scales = load_scales(filters_ptr, weights_ptr, DTYPE, PARAMS)
    return PoolParams(_reverse_rows(taps[:4]), transpose_matrix(taps[4:]), scales)


@triton.jit
def _load_planes(
    ptr: tl.tensor,
    layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    PLANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tuple:
    pixels = ()
    for plane in tl.static_range(PLANES):
        plane_coords = select_depth(coords, coords.depth * PLANES + plane, layout)
        pixels += flatten_rows(load_fragment(ptr, layout, plane_coords, row, col, ROWS, 0, COLS))
    return pixels


@triton.jit
def _store_planes(
    ptr: tl.tensor,
    layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    pixels: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    planes = split_rows(split_rows(pixels, COLS), ROWS)
    for plane in tl.static_range(len(planes)):
        plane_coords = select_depth(coords, coords.depth * len(planes) + plane, layout)
        store_fragment(ptr, layout, plane_coords, row, col, planes[plane])


@triton.jit
def _get_remaining_size(
    layout: TensorLayout, coords: ThreadCoords, row: tl.tensor, col: tl.tensor, PLANES: tl.constexpr
) -> tl.tuple:
    height, width = get_plane_size(layout)
    return layout.depth - coords.depth * PLANES, height - row, width - col


@triton.jit
def _sum_channels(pixel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    if CHANNELS == 3:
        red, green, blue, _ = split_channels(pixel)
        total = red + green + blue
    else:
        total = tl.sum(pixel, 1, keep_dims=True)
    return total
