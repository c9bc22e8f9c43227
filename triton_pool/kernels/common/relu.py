"""A ReLU on a fragment, and its gradient from the input or from a bit mask.

`triton_pool.ops.relu_mask` defines the mask's format. A byte holds BYTE_ROWS rows of pixels.
"""

import triton
import triton.language as tl

from triton_pool.kernels.common.fragments import (
    ceil_log2,
    flatten_rows,
    load_fragment,
    split_rows,
    store_fragment,
)
from triton_pool.kernels.common.indexing import TensorLayout, ThreadCoords


@triton.jit
def apply_relu(fragment: tl.tuple) -> tl.tuple:
    pixels = [tl.maximum(pixel, 0.0, propagate_nan=tl.PropagateNan.ALL) for pixel in flatten_rows(fragment)]
    return split_rows(pixels, len(fragment[0]))


@triton.jit
def compute_relu_grad(grad: tl.tuple, fragment: tl.tuple) -> tl.tuple:
    """`fragment` is the ReLU's input or output. As in PyTorch, a NaN passes the gradient on."""
    grads, pixels = flatten_rows(grad), flatten_rows(fragment)
    results = ()
    for i in tl.static_range(len(grads)):
        results += (tl.where(pixels[i] <= 0, 0.0, grads[i]),)
    return split_rows(results, len(grad[0]))


@triton.jit
def store_relu_mask(
    mask_ptr: tl.tensor,
    layout: TensorLayout,
    coords: ThreadCoords,
    byte_row: tl.tensor,
    col: tl.tensor,
    fragment: tl.tuple,
    BYTE_ROWS: tl.constexpr,
) -> None:
    """`fragment` is the ReLU's input, from row `byte_row` of the mask and column `col` of the input on."""
    BYTE_COLS: tl.constexpr = 8 // BYTE_ROWS
    mask_bytes = ()
    for i in tl.static_range(0, len(fragment), BYTE_ROWS):
        for j in tl.static_range(0, len(fragment[0]), BYTE_COLS):
            bits = tl.zeros(fragment[0][0].shape, tl.int32)
            for bit in tl.static_range(8):
                pixel = fragment[i + bit // BYTE_COLS][j + bit % BYTE_COLS]
                bits = tl.where(pixel <= 0, bits, bits | (1 << bit))
            mask_bytes += (bits,)
    mask_rows = split_rows(mask_bytes, len(fragment[0]) // BYTE_COLS)
    store_fragment(mask_ptr, layout, coords, byte_row, col >> ceil_log2(BYTE_COLS), mask_rows)


@triton.jit
def apply_relu_mask(
    mask_ptr: tl.tensor,
    layout: TensorLayout,
    coords: ThreadCoords,
    byte_row: tl.tensor,
    col: tl.tensor,
    grad: tl.tuple,
    BYTE_ROWS: tl.constexpr,
) -> tl.tuple:
    """As `compute_relu_grad`, from what `store_relu_mask` wrote."""
    BYTE_COLS: tl.constexpr = 8 // BYTE_ROWS
    COLS: tl.constexpr = len(grad[0])
    byte_col = col >> ceil_log2(BYTE_COLS)
    mask_rows = load_fragment(
        mask_ptr, layout, coords, byte_row, byte_col, len(grad) // BYTE_ROWS, 0, COLS // BYTE_COLS
    )
    results = ()
    for i in tl.static_range(len(grad)):
        for j in tl.static_range(COLS):
            bits = mask_rows[i // BYTE_ROWS][j // BYTE_COLS].to(tl.int32)
            bit = bits & (1 << (i % BYTE_ROWS * BYTE_COLS + j % BYTE_COLS))
            results += (tl.where(bit == 0, 0.0, grad[i][j]),)
    return split_rows(results, COLS)
