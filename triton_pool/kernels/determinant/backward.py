"""The backward pass of determinant pooling.

A thread owns some columns of the input, and computes every window that overlaps them. If rows of windows
overlap, it loops over a block of rows, and carries the accumulators of the shared rows to the next step.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from triton_pool.core.options import WindowOptions
from triton_pool.kernels.common.fragments import (
    fill_fragment,
    load_fragment,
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
    ThreadCoords,
    compute_launch_grid,
    compute_row_block_grid,
    get_plane_size,
    get_row_block,
    get_thread_coords,
    make_layout,
    mask_row,
)
from triton_pool.kernels.common.relu import apply_relu, compute_relu_grad
from triton_pool.kernels.determinant.arithmetic import (
    accumulate_window_grad,
    compute_det_fp32,
    compute_det_fp64,
    compute_window_max,
    is_grad_finite,
)
from triton_pool.kernels.determinant.windows import (
    fill_padding,
    get_compile_options,
    load_fallback_window,
    load_single_channel,
    make_window_config,
    pack_fallback_bits,
    select_det_tile,
    slice_fragment,
    slice_window,
)
from triton_pool.runtime.custom_op import TensorMeta
from triton_pool.runtime.launch import Launch
from triton_pool.runtime.tiles import KernelConstants

# Up to this stride the kernel also writes the zeros between windows. Beyond it, they are filled in first.
_MAX_DENSE_STRIDE = 4


@dataclass(frozen=True, eq=False)
class StepConfig(KernelConstants):
    """What a thread computes, loads and stores in one step.

    Windows count from the thread's first output column, and pixels from that column times the stride.
    """

    window_rows: int
    window_cols: int
    first_window_col: int
    load_rows: int
    load_cols: int
    first_load_col: int
    store_rows: int
    store_cols: int
    first_store_col: int


@triton.jit
def det_backward_kernel(
    grad_y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_y_layout: TensorLayout,
    x_layout: TensorLayout,
    grad_x_layout: TensorLayout,
    index_map: IndexMap,
    row_blocks: RowBlocks,
    WINDOW: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`row_blocks` is None if rows of windows don't overlap."""
    TILE: tl.constexpr = index_map.tile
    zero = make_zero_pixel(TILE, select_compute_dtype(x_ptr.dtype))
    accumulators = fill_fragment(zero, STEP.load_rows, STEP.store_cols)
    if WINDOW.size <= WINDOW.row_stride:
        coords, tile_row, tile_col = get_thread_coords(tl.program_id(0), index_map)
        row, col = tile_row * TILE.rows, tile_col * TILE.cols
        inputs = _load_step(grad_y_ptr, x_ptr, grad_y_layout, x_layout, coords, row, col, WINDOW, STEP)
        _run_step(
            accumulators, inputs, grad_y_ptr, x_ptr, grad_x_ptr, grad_y_layout, x_layout, grad_x_layout,
            coords, row, col, True, WINDOW, STEP,
        )  # fmt: skip
    else:
        coords, col, row_start, row_stop = get_row_block(index_map, row_blocks)
        row = tl.maximum(row_start - (WINDOW.size - 1) // WINDOW.row_stride, 0)
        if TILE.prefetch:
            prefetched = _load_step(
                grad_y_ptr, x_ptr, grad_y_layout, x_layout, coords, row, col, WINDOW, STEP
            )
        while row < row_stop:
            load_row = tl.minimum(row + 1, row_stop - 1) if TILE.prefetch else row
            inputs = _load_step(
                grad_y_ptr, x_ptr, grad_y_layout, x_layout, coords, load_row, col, WINDOW, STEP
            )
            if TILE.prefetch:
                inputs, prefetched = prefetched, inputs
            accumulators = _run_step(
                accumulators, inputs, grad_y_ptr, x_ptr, grad_x_ptr, grad_y_layout, x_layout, grad_x_layout,
                coords, row, col, row >= row_start, WINDOW, STEP,
            )  # fmt: skip
            accumulators = accumulators[STEP.store_rows :] + fill_fragment(
                zero, STEP.store_rows, STEP.store_cols
            )
            row += 1


def plan_backward(window: WindowOptions, tensors: dict[str, TensorMeta]) -> list[Launch]:
    grad_y, x, grad_x = tensors["grad_y"], tensors["x"], tensors["grad_x"]
    tile = select_det_tile("det_backward", window, x)
    has_dense_rows = window.row_stride <= _MAX_DENSE_STRIDE
    has_dense_cols = window.col_stride <= _MAX_DENSE_STRIDE
    grad_x.zero_fill = not (has_dense_rows and has_dense_cols)
    batch, channels, height, width = x.shape
    rows = -(-(height + window.row_padding) // window.row_stride) if has_dense_rows else grad_y.shape[2]
    cols = -(-width // window.col_stride) if has_dense_cols else grad_y.shape[3]
    shape, feature_maps = (batch, channels, rows, cols), (grad_y, x, grad_x)
    row_blocks = None
    if prologue_steps := (window.size - 1) // window.row_stride:
        index_map, row_blocks, program_count = compute_row_block_grid(
            tile, shape, feature_maps, prologue_steps
        )
    else:
        index_map, program_count = compute_launch_grid(tile, shape, feature_maps)
    x_col_step = tile.cols * window.col_stride
    launch = Launch(
        det_backward_kernel,
        program_count,
        num_warps=tile.num_warps,
        compile_options=get_compile_options(x),
        grad_y_ptr=grad_y,
        x_ptr=x,
        grad_x_ptr=grad_x,
        grad_y_layout=make_layout(grad_y, tile, tile.cols),
        x_layout=make_layout(x, tile, x_col_step),
        grad_x_layout=make_layout(grad_x, tile, x_col_step if has_dense_cols else 1, is_output=True),
        index_map=index_map,
        row_blocks=row_blocks,
        WINDOW=make_window_config(window, x, grad_y),
        STEP=_make_step_config(window, 1 if row_blocks else tile.rows, tile.cols),
    )
    return [launch]


@functools.cache
def _make_step_config(window: WindowOptions, window_rows: int, tile_cols: int) -> StepConfig:
    size, row_stride, col_stride, pad_left = (
        window.size,
        window.row_stride,
        window.col_stride,
        window.col_padding,
    )
    # A step completes the rows down to where the windows of the next step start.
    store_rows = window_rows * row_stride if row_stride <= _MAX_DENSE_STRIDE else size
    if col_stride <= _MAX_DENSE_STRIDE:
        first_store_col, store_cols = 0, tile_cols * col_stride
        first_window_col = (pad_left - size) // col_stride + 1
        window_cols = -(-(store_cols + pad_left) // col_stride) - first_window_col
    else:  # The thread has exactly one window.
        first_store_col, store_cols = -pad_left, size
        first_window_col, window_cols = 0, 1
    first_load_col = first_window_col * col_stride - pad_left
    return StepConfig.intern(
        window_rows=window_rows,
        window_cols=window_cols,
        first_window_col=first_window_col,
        load_rows=max((window_rows - 1) * row_stride + size, store_rows),
        load_cols=max((window_cols - 1) * col_stride + size, first_store_col + store_cols - first_load_col),
        first_load_col=first_load_col,
        store_rows=store_rows,
        store_cols=store_cols,
        first_store_col=first_store_col,
    )


class _StepInputs(NamedTuple):
    x: tl.tuple
    grad_y: tl.tuple


@triton.jit
def _load_step(
    grad_y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    grad_y_layout: TensorLayout,
    x_layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    WINDOW: tl.constexpr,
    STEP: tl.constexpr,
) -> _StepInputs:
    X_STOP: tl.constexpr = STEP.first_load_col + STEP.load_cols
    Y_STOP: tl.constexpr = STEP.first_window_col + STEP.window_cols
    x_row, x_col = row * WINDOW.row_stride - WINDOW.pad_top, col * WINDOW.col_stride
    x = load_fragment(x_ptr, x_layout, coords, x_row, x_col, STEP.load_rows, STEP.first_load_col, X_STOP)
    grad_y = load_fragment(
        grad_y_ptr, grad_y_layout, coords, row, col, STEP.window_rows, STEP.first_window_col, Y_STOP
    )
    return _StepInputs(x, grad_y)


@triton.jit
def _run_step(
    accumulators: tl.tuple,
    inputs: _StepInputs,
    grad_y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_y_layout: TensorLayout,
    x_layout: TensorLayout,
    grad_x_layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    store_mask: tl.tensor,
    WINDOW: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """Add the gradients of the windows at output `row` to `accumulators`, and store the complete rows."""
    INPUT_BITS: tl.constexpr = x_ptr.dtype.element_ty.primitive_bitwidth
    x_row, x_col = row * WINDOW.row_stride, col * WINDOW.col_stride
    x = apply_relu(inputs.x) if WINDOW.relu else inputs.x
    x_for_max = fill_padding(x, x_layout, x_row, x_col, STEP.first_load_col, float("-inf"), WINDOW)
    x_for_argmax = x_for_max
    if INPUT_BITS == 64:  # Padding must not match a maximum of −∞. In float32, such a window falls back.
        x_for_argmax = fill_padding(x, x_layout, x_row, x_col, STEP.first_load_col, float("nan"), WINDOW)
    y_height, y_width = get_plane_size(grad_y_layout)
    col += STEP.first_window_col

    totals = _add_halo(accumulators, STEP)
    needs_fp64 = ()
    for i in tl.static_range(STEP.window_rows):
        for j in tl.static_range(STEP.window_cols):
            window = slice_window(x, i, j, WINDOW)
            window_max = compute_window_max(slice_window(x_for_max, i, j, WINDOW))
            grad_y = inputs.grad_y[i][j]
            mask = ((row + i >= 0) & (row + i < y_height)) & ((col + j >= 0) & (col + j < y_width))
            if INPUT_BITS == 64:
                det = compute_det_fp64(window)
            else:
                det, is_accurate = compute_det_fp32(window, window_max, INPUT_BITS == 16, FOR_GRADIENT=True)
                is_accurate &= is_grad_finite(grad_y)
                needs_fp64 += (mask & ~is_accurate,)
                mask &= is_accurate
            candidates = slice_window(x_for_argmax, i, j, WINDOW)
            window_totals = accumulate_window_grad(
                slice_window(totals, i, j, WINDOW), window, candidates, window_max, det, grad_y, mask,
                INPUT_BITS == 64,
            )  # fmt: skip
            totals = _replace_window(totals, window_totals, i, j, WINDOW)
    accumulators = _crop_halo(totals, STEP)

    if INPUT_BITS < 64:
        bits = pack_fallback_bits(needs_fp64, coords, x_layout.access.channels)
        accumulators = _accumulate_fallback_grads(
            accumulators, bits, grad_y_ptr, x_ptr, grad_y_layout, x_layout, coords, row, col, WINDOW, STEP
        )
    grad_x = accumulators[: STEP.store_rows]
    if WINDOW.relu:
        grad_x = compute_relu_grad(grad_x, _crop_halo(x, STEP))
    store_row = mask_row(x_row - WINDOW.pad_top, store_mask)
    store_fragment(grad_x_ptr, grad_x_layout, coords, store_row, x_col + STEP.first_store_col, grad_x)
    return accumulators


@triton.jit
def _accumulate_fallback_grads(
    accumulators: tl.tuple,
    bits: tl.tensor,
    grad_y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    grad_y_layout: TensorLayout,
    x_layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    WINDOW: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """Add the gradients of the windows that `bits` marks, computed in float64."""
    CHANNEL_SLOTS: tl.constexpr = accumulators[0][0].shape[1]
    while tl.max(bits) != 0:
        totals = _add_halo(accumulators, STEP)
        fallback = load_fallback_window(
            bits, x_ptr, x_layout, coords, row, col, STEP.window_rows, STEP.window_cols, CHANNEL_SLOTS, WINDOW
        )
        grad_y = load_single_channel(
            grad_y_ptr, grad_y_layout, fallback.coords, fallback.row, fallback.col, 1
        )[0][0]
        grads = accumulate_window_grad(
            repeat_value(tl.zeros_like(fallback.window_max), len(fallback.elements)),
            fallback.elements,
            fallback.argmax_candidates,
            fallback.window_max,
            compute_det_fp64(fallback.elements),
            grad_y,
            fallback.coords.mask,
            USE_FP64=True,
        )
        for i in tl.static_range(STEP.window_rows):
            for j in tl.static_range(STEP.window_cols):
                is_selected = fallback.window_index == i * STEP.window_cols + j
                previous = slice_window(totals, i, j, WINDOW)
                updated = ()
                for k in tl.static_range(len(grads)):
                    updated += (tl.where(is_selected, previous[k] + grads[k], previous[k]),)
                totals = _replace_window(totals, updated, i, j, WINDOW)
        accumulators = _crop_halo(totals, STEP)
        bits &= bits - 1
    return accumulators


@triton.jit
def _replace_window(
    fragment: tl.tuple,
    window: tl.tuple,
    WINDOW_ROW: tl.constexpr,
    WINDOW_COL: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    TOP: tl.constexpr = WINDOW_ROW * WINDOW.row_stride
    LEFT: tl.constexpr = WINDOW_COL * WINDOW.col_stride
    SIZE: tl.constexpr = WINDOW.size
    rows = ()
    for i in tl.static_range(SIZE):
        rows += (
            fragment[TOP + i][:LEFT] + window[i * SIZE : (i + 1) * SIZE] + fragment[TOP + i][LEFT + SIZE :],
        )
    return fragment[:TOP] + rows + fragment[TOP + SIZE :]


@triton.jit
def _add_halo(fragment: tl.tuple, STEP: tl.constexpr) -> tl.tuple:
    """Pad the stored columns with zeros to the loaded ones. The compiler drops the work on those."""
    LEFT: tl.constexpr = STEP.first_store_col - STEP.first_load_col
    RIGHT: tl.constexpr = STEP.load_cols - LEFT - STEP.store_cols
    zero = tl.zeros_like(fragment[0][0])
    rows = ()
    for i in tl.static_range(len(fragment)):
        rows += (repeat_value(zero, LEFT) + fragment[i] + repeat_value(zero, RIGHT),)
    return rows


@triton.jit
def _crop_halo(fragment: tl.tuple, STEP: tl.constexpr) -> tl.tuple:
    LEFT: tl.constexpr = STEP.first_store_col - STEP.first_load_col
    return split_rows(slice_fragment(fragment, 0, LEFT, len(fragment), STEP.store_cols), STEP.store_cols)
