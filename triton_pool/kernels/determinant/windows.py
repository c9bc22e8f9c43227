"""What both determinant kernels share: the windows in a fragment, their float64 fallback, and their tiles."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from triton_pool.core.geometry import is_channels_last
from triton_pool.core.options import WindowOptions
from triton_pool.kernels.common.fragments import flatten_rows, load_fragments
from triton_pool.kernels.common.indexing import TensorLayout, ThreadCoords, get_plane_size, select_tile
from triton_pool.kernels.common.relu import apply_relu
from triton_pool.kernels.determinant.arithmetic import compute_window_max
from triton_pool.runtime import tiles
from triton_pool.runtime.custom_op import TensorMeta
from triton_pool.runtime.launch import CompileOptions
from triton_pool.runtime.tiles import KernelConstants, Tile, TileConfig, TileKey


@dataclass(frozen=True, eq=False)
class WindowConfig(KernelConstants):
    size: int
    row_stride: int
    col_stride: int
    pad_top: int
    pad_left: int
    pad_bottom: int  # An upper bound, so that it doesn't depend on the size of the input.
    pad_right: int
    relu: bool


def make_window_config(window: WindowOptions, x: TensorMeta, y: TensorMeta) -> WindowConfig:
    row_stop = (y.shape[2] - 1) * window.row_stride + window.size - window.row_padding
    col_stop = (y.shape[3] - 1) * window.col_stride + window.size - window.col_padding
    if row_stop <= x.shape[2] and col_stop <= x.shape[3]:
        pad_bottom = pad_right = 0
    elif window.ceil_mode:
        pad_bottom = pad_right = window.size - 1
    else:
        pad_bottom, pad_right = window.row_padding, window.col_padding
    return WindowConfig.intern(
        size=window.size,
        row_stride=window.row_stride,
        col_stride=window.col_stride,
        pad_top=window.row_padding,
        pad_left=window.col_padding,
        pad_bottom=pad_bottom,
        pad_right=pad_right,
        relu=window.relu,
    )


def select_det_tile(kernel: str, window: WindowOptions, x: TensorMeta) -> Tile:
    """`kernel` is "det_forward" or "det_backward", which have tiles for the common windows only."""
    size = window.size
    is_padded_2x2 = size == 2 and (window.row_padding or window.col_padding)
    is_common = window.row_stride == 2 == window.col_stride and not is_padded_2x2
    if not is_common:
        kernel = "det_other_strips" if kernel == "det_backward" and size > window.row_stride else "det_other"
    allow_rgb = is_common and (size == 2 or (size == 3 and x.dtype.itemsize < 8))
    return select_tile(kernel, size, x, is_channels_last(x), allow_rgb=allow_rgb)


def _find_config_error(key: TileKey, config: TileConfig) -> str | None:
    loops_over_rows = key.kernel == "det_other_strips" or (key.kernel == "det_backward" and key.size > 2)
    rows = 1 if loops_over_rows else config.rows
    if key.kernel.startswith("det_other") and (rows, config.cols) != (1, 1):
        return f"long strides need one window for each thread, got rows={rows} and cols={config.cols}"
    # In the backward pass, a thread also computes the neighboring windows that overlap its pixels.
    halo = {"det_forward": 0, "det_backward": key.size - 2}.get(key.kernel, key.size - 1)
    window_count = rows * (config.cols + halo) * tiles.count_thread_channels(key, config)
    if window_count > 32:
        return f"a thread has fallback bits for 32 windows, got {window_count} windows"
    return tiles.find_loop_error(config, can_prefetch=loops_over_rows)


tiles.register_table("determinant.csv", _find_config_error)


def get_compile_options(x: TensorMeta) -> CompileOptions:
    """Products of float64 elements are rounded, and an FMA would round differently from the reference."""
    return (("enable_fp_fusion", x.dtype.itemsize < 8),)


@triton.jit
def slice_fragment(
    fragment: tl.tuple, TOP: tl.constexpr, LEFT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tuple:
    """Return the pixels of a rectangle in row-major order."""
    pixels = ()
    for row in tl.static_range(ROWS):
        pixels += fragment[TOP + row][LEFT : LEFT + COLS]
    return pixels


@triton.jit
def slice_window(
    fragment: tl.tuple, WINDOW_ROW: tl.constexpr, WINDOW_COL: tl.constexpr, WINDOW: tl.constexpr
) -> tl.tuple:
    TOP: tl.constexpr = WINDOW_ROW * WINDOW.row_stride
    LEFT: tl.constexpr = WINDOW_COL * WINDOW.col_stride
    return slice_fragment(fragment, TOP, LEFT, WINDOW.size, WINDOW.size)


@triton.constexpr_function
def _may_be_end_padding(index: int, size: int, stride: int, max_padding: int) -> bool:
    """Whether this row or column of a fragment is among the last `max_padding` of one of its windows."""
    return any(size - max_padding <= index - start < size for start in range(0, index + 1, stride))


@triton.jit
def fill_padding(
    fragment: tl.tuple,
    layout: TensorLayout,
    row: tl.tensor,
    col: tl.tensor,
    LEFT: tl.constexpr,
    FILL: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """Replace the zeros that were loaded out of bounds with FILL.

    `fragment` starts at (`row` − `WINDOW.pad_top`, `col` + LEFT).
    """
    TOP: tl.constexpr = -WINDOW.pad_top
    height, width = get_plane_size(layout)
    rows = ()
    for i in tl.static_range(len(fragment)):
        pixels = ()
        for j in tl.static_range(len(fragment[0])):
            pixel = fragment[i][j]  # Adding to it is twice as fast as a select.
            if _may_be_end_padding(i, WINDOW.size, WINDOW.row_stride, WINDOW.pad_bottom) or TOP + i < 0:
                pixel += tl.where((row + TOP + i >= 0) & (row + TOP + i < height), 0.0, FILL)
            if _may_be_end_padding(j, WINDOW.size, WINDOW.col_stride, WINDOW.pad_right) or (
                WINDOW.pad_left > 0 and LEFT + j < 0
            ):
                pixel += tl.where((col + LEFT + j >= 0) & (col + LEFT + j < width), 0.0, FILL)
            pixels += (pixel,)
        rows += (pixels,)
    return rows


@triton.jit
def pack_fallback_bits(needs_fp64: tl.tuple, coords: ThreadCoords, CHANNELS: tl.constexpr) -> tl.tensor:
    """Return one word for each thread, with a bit for each window of each of its channels."""
    bits = tl.zeros(needs_fp64[0].shape, tl.uint32)
    for i in tl.static_range(len(needs_fp64)):
        bits = tl.where(needs_fp64[i], bits | (1 << i), bits)
    channel = tl.arange(0, bits.shape[1])[None, :]
    bits = tl.where(channel < CHANNELS, bits << (channel * len(needs_fp64) % 32).to(tl.uint32), 0)
    return tl.where(coords.mask, tl.sum(bits, 1, keep_dims=True), 0)


class FallbackWindow(NamedTuple):
    """One window of one channel for each thread."""

    window_index: tl.tensor  # Among the thread's windows. It is out of range for the other channels.
    coords: ThreadCoords  # Masked for the threads that have no window left.
    row: tl.tensor  # In the output.
    col: tl.tensor
    elements: tl.tuple
    argmax_candidates: tl.tuple  # The elements, with NaN for the padding.
    window_max: tl.tensor


@triton.jit
def load_fallback_window(
    bits: tl.tensor,
    x_ptr: tl.tensor,
    x_layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    CHANNEL_SLOTS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> FallbackWindow:
    """Of the ROWS × COLS windows from output (`row`, `col`) on, load the one of the lowest bit of `bits`."""
    # The exponent of a power of two is its logarithm.
    lowest_bit = (bits ^ (bits & (bits - 1))).to(tl.float32).to(tl.int32, bitcast=True)
    bit_index = tl.where(bits != 0, (lowest_bit >> 23) - 127, 2**10)
    coords = ThreadCoords(coords.batch, coords.depth, coords.channel + bit_index // (ROWS * COLS), bits != 0)
    row, col = row + bit_index // COLS % ROWS, col + bit_index % COLS
    top, left = row * WINDOW.row_stride - WINDOW.pad_top, col * WINDOW.col_stride - WINDOW.pad_left
    fragment = load_single_channel(x_ptr, x_layout, coords, top, left, WINDOW.size)
    if WINDOW.relu:
        fragment = apply_relu(fragment)
    height, width = get_plane_size(x_layout)
    argmax_candidates, max_candidates = (), ()
    for i in tl.static_range(WINDOW.size):
        for j in tl.static_range(WINDOW.size):
            in_bounds = (top + i >= 0) & (top + i < height) & (left + j >= 0) & (left + j < width)
            argmax_candidates += (tl.where(in_bounds, fragment[i][j], float("nan")),)
            max_candidates += (tl.where(in_bounds, fragment[i][j], float("-inf")),)
    index = bit_index - tl.arange(0, CHANNEL_SLOTS)[None, :] * (ROWS * COLS)
    window_max = compute_window_max(max_candidates)
    return FallbackWindow(index, coords, row, col, flatten_rows(fragment), argmax_candidates, window_max)


@triton.jit
def load_single_channel(
    ptr: tl.tensor,
    layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    SIDE: tl.constexpr,
) -> tl.tuple:
    """Load a square of one channel, at any column."""
    return load_fragments(
        (ptr,), layout, coords, row, col, SIDE, 0, SIDE, "zero", CHANNELS=1, IS_ALIGNED=False
    )
