"""The forward pass of determinant pooling. A thread computes a tile of outputs."""

import triton
import triton.language as tl

from triton_pool.core.options import WindowOptions
from triton_pool.kernels.common.fragments import load_fragment, split_rows, store_fragment
from triton_pool.kernels.common.indexing import (
    IndexMap,
    TensorLayout,
    compute_launch_grid,
    get_thread_coords,
    make_layout,
)
from triton_pool.kernels.common.relu import apply_relu
from triton_pool.kernels.determinant.arithmetic import (
    compute_det_fp32,
    compute_det_fp64,
    compute_gaussian,
    compute_window_max,
)
from triton_pool.kernels.determinant.windows import (
    fill_padding,
    get_compile_options,
    load_fallback_window,
    make_window_config,
    pack_fallback_bits,
    select_det_tile,
    slice_window,
)
from triton_pool.runtime.custom_op import TensorMeta
from triton_pool.runtime.launch import Launch


@triton.jit
def det_forward_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    x_layout: TensorLayout,
    y_layout: TensorLayout,
    index_map: IndexMap,
    WINDOW: tl.constexpr,
) -> None:
    TILE: tl.constexpr = index_map.tile
    INPUT_BITS: tl.constexpr = x_ptr.dtype.element_ty.primitive_bitwidth
    ROWS: tl.constexpr = (TILE.rows - 1) * WINDOW.row_stride + WINDOW.size
    COLS: tl.constexpr = (TILE.cols - 1) * WINDOW.col_stride + WINDOW.size
    LEFT: tl.constexpr = -WINDOW.pad_left
    coords, tile_row, tile_col = get_thread_coords(tl.program_id(0), index_map)
    y_row, y_col = tile_row * TILE.rows, tile_col * TILE.cols
    x_row, x_col = y_row * WINDOW.row_stride, y_col * WINDOW.col_stride
    x = load_fragment(x_ptr, x_layout, coords, x_row - WINDOW.pad_top, x_col, ROWS, LEFT, LEFT + COLS)
    if WINDOW.relu:
        x = apply_relu(x)
    x_for_max = fill_padding(x, x_layout, x_row, x_col, LEFT, float("-inf"), WINDOW)

    outputs, needs_fp64 = (), ()
    for i in tl.static_range(TILE.rows):
        for j in tl.static_range(TILE.cols):
            window = slice_window(x, i, j, WINDOW)
            window_max = compute_window_max(slice_window(x_for_max, i, j, WINDOW))
            if INPUT_BITS == 64:
                det = compute_det_fp64(window)
            else:
                det, is_accurate = compute_det_fp32(window, window_max, INPUT_BITS == 16, FOR_GRADIENT=False)
                needs_fp64 += (~is_accurate,)
            outputs += (window_max * (1 + compute_gaussian(det)),)

    if INPUT_BITS < 64:
        bits = pack_fallback_bits(needs_fp64, coords, TILE.channels)
        while tl.max(bits) != 0:
            fallback = load_fallback_window(
                bits, x_ptr, x_layout, coords, y_row, y_col, TILE.rows, TILE.cols, outputs[0].shape[1], WINDOW
            )
            output = fallback.window_max * (1 + compute_gaussian(compute_det_fp64(fallback.elements)))
            bits &= bits - 1
            updated = ()
            for index in tl.static_range(len(outputs)):
                updated += (tl.where(fallback.window_index == index, output, outputs[index]),)
            outputs = updated
    store_fragment(y_ptr, y_layout, coords, y_row, y_col, split_rows(outputs, TILE.cols))


def plan_forward(window: WindowOptions, tensors: dict[str, TensorMeta]) -> list[Launch]:
    x, y = tensors["x"], tensors["y"]
    tile = select_det_tile("det_forward", window, x)
    index_map, program_count = compute_launch_grid(tile, y.shape, (x, y))
    launch = Launch(
        det_forward_kernel,
        program_count,
        num_warps=tile.num_warps,
        compile_options=get_compile_options(x),
        x_ptr=x,
        y_ptr=y,
        x_layout=make_layout(x, tile, tile.cols * window.col_stride),
        y_layout=make_layout(y, tile, tile.cols, is_output=True),
        index_map=index_map,
        WINDOW=make_window_config(window, x, y),
    )
    return [launch]
