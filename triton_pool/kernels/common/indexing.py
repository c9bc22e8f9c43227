"""Index arithmetic: which pixels a thread owns, where they are in memory, and how padding maps to them.

Kernels see a feature map as (N, C, H, W) or (N, C, D, H, W), with any strides. A plane is the rows and
columns at one batch, channel and depth index.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from triton_pool.runtime.custom_op import TensorMeta
from triton_pool.runtime.tiles import SMALL_SIDE, KernelConstants, Tile, get_tile

VECTOR_BYTES = 16
SECTOR_BYTES = 32
# Threads compute indices slightly past the last element, so 32-bit indices stop short of their limit.
_INT32_INDEX_LIMIT = 2**31 - 2**20
_INT32_SIDE_LIMIT = 2**29  # Mirror padding computes with twice the side.
_MAX_FRAGMENT_SIDE = 256  # With its halo.
_RESIDENT_WARPS = 4096  # About as many warps of a kernel that loops over rows run at once on a large GPU.
_MIN_BLOCK_ROWS = 4
_MASKED_ROW = tl.constexpr(-16)


# Tensor layouts


class StrideInfo(NamedTuple):
    """What a tensor's strides allow, whatever the tile."""

    strides: tuple[int, ...]  # Of (N, C, D, H, W), with 0 for an axis of size 1.
    size: tuple[int, int, int]  # (D, H, W)
    channel_alignment: int  # How many consecutive channels one aligned access can move.
    col_alignment: int  # The same for columns.
    is_packed_rgb: bool  # Three channels in channels_last, so that a row is 3 · width contiguous elements.
    needs_int64: bool  # Whether an offset or index, inside the tensor or just outside it, can overflow.


def analyze_strides(tensor: TensorMeta) -> StrideInfo:
    if tensor.stride_info is None:
        tensor.stride_info = _compute_stride_info(
            tensor.shape, tensor.strides, tensor.dtype, tensor.misalignment
        )
    return tensor.stride_info


@functools.lru_cache(maxsize=256)  # A new shape recurs as the next input, and as a gradient.
def _compute_stride_info(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, misalignment: int
) -> StrideInfo:
    if len(shape) == 4:
        shape, strides = (*shape[:2], 1, *shape[2:]), (*strides[:2], 0, *strides[2:])
    batch, channels, depth, height, width = shape
    has_contiguous_channels, has_contiguous_cols = strides[1] == 1, strides[-1] == 1
    is_packed_rgb = has_contiguous_channels and channels == 3 == strides[-1]
    strides = tuple([stride if size > 1 else 0 for size, stride in zip(shape, strides)])  # noqa: B905
    batch_stride, channel_stride, depth_stride, row_stride, col_stride = strides

    base_alignment = math.gcd(VECTOR_BYTES, misalignment) // dtype.itemsize
    row_alignment = math.gcd(base_alignment, batch_stride, depth_stride, row_stride)
    channel_alignment = math.gcd(row_alignment, channels, col_stride) if has_contiguous_channels else 1
    if has_contiguous_cols:
        col_alignment = math.gcd(row_alignment, width, channel_stride)
    else:
        col_alignment = math.gcd(row_alignment, width) if is_packed_rgb else 1

    max_offset = (batch - 1) * batch_stride + (channels - 1) * channel_stride + (depth - 1) * depth_stride
    max_offset += (height + _MAX_FRAGMENT_SIDE) * row_stride + (width + _MAX_FRAGMENT_SIDE) * col_stride
    needs_int64 = max_offset >= _INT32_INDEX_LIMIT or height + width >= _INT32_SIDE_LIMIT - 2**19
    return StrideInfo(
        strides, (depth, height, width), channel_alignment, col_alignment, is_packed_rgb, needs_int64
    )


StoreTranspose = Literal["none", "row", "fragment"]


@dataclass(frozen=True, eq=False)
class AccessConfig(KernelConstants):
    """What is known at compile time about how threads access a tensor."""

    channels: int  # That a thread accesses.
    alignment: int  # In elements, along the fastest axis. That axis is contiguous if this is over 1.
    vector_cols: int  # Columns that one load or store instruction moves.
    contiguous_cols: bool
    contiguous_channels: bool
    packed_rgb: bool  # A thread accesses a row of 3-channel pixels as contiguous elements.
    has_depth: bool
    int64_sides: bool  # Twice the height or the width needs 64 bits.
    in_bounds_cols: int  # Columns at the start of a fragment that are never out of bounds.
    rows_in_bounds: bool  # No row that a thread loads is out of bounds.
    multi_period_padding: bool  # A side is shorter than the filter, so padding may repeat the whole axis.
    store_transpose: StoreTranspose  # How much of a thread's fragment one store writes; see `fragments`.
    depth_as_rows: bool = False  # Depth and height are swapped; see `swap_depth_and_height`.


class TensorLayout(NamedTuple):
    """Strides are divided by `access.alignment`, and `width` and `col_period` by `access.vector_cols`.

    Kernels multiply them back, which proves their alignment to the compiler.
    """

    batch_stride: int
    channel_stride: int
    depth_stride: int
    row_stride: int
    col_stride: int
    depth: int
    height: int
    width: int
    # For the mode "padded_periodic", which pads each axis with zeros up to its period and then repeats it.
    depth_period: int
    row_period: int
    col_period: int
    access: AccessConfig


def select_tile(
    kernel: str,
    size: int,
    feature_map: TensorMeta,
    channels_last: bool,
    *,
    min_rows: int = 1,
    min_cols: int = 1,
    max_channels: int = 8,
    allow_rgb: bool = False,
) -> Tile:
    """`kernel` and `size` are those of a `TileKey`, and `feature_map` is the full-size tensor."""
    info = analyze_strides(feature_map)
    if not channels_last:
        layout, vector = "nchw", 1 if info.is_packed_rgb else info.col_alignment
    elif allow_rgb and info.is_packed_rgb:
        layout, vector = "rgb", info.col_alignment
    else:
        layout, vector = "channels_last", info.channel_alignment
    _, height, width = info.size
    key_fields = kernel, size, layout, feature_map.dtype.itemsize, vector, min(height, width) < SMALL_SIDE
    return get_tile(key_fields, feature_map.device, min_rows, min_cols, max_channels)


def make_layout(
    tensor: TensorMeta,
    tile: Tile,
    col_step: int,
    *,
    is_output: bool = False,
    size: Sequence[int] | None = None,
    max_padding: tuple[int, int] = (0, 0),
    periods: Sequence[int] = (0, 0),
    starts_in_bounds: bool = True,
    in_bounds_cols: int = 0,
) -> TensorLayout:
    """Describe `tensor` to threads whose fragments start at multiples of `col_step` columns.

    Args:
        is_output: Whether threads store to it.
        size: Crops its last axes.
        max_padding: Bounds how far the padding mode extends its height and its width.
        periods: Of its last axes, for the mode "padded_periodic".
        starts_in_bounds: Whether the first column of every fragment is in bounds.
        in_bounds_cols: If not 0, this many columns of every fragment, and all its rows, are in bounds.
    """
    info = analyze_strides(tensor)
    depth, height, width = (*info.size[: -len(size)], *size) if size else info.size
    depth_period, row_period, col_period = periods if len(periods) == 3 else (0, *periods)
    packed_rgb = info.is_packed_rgb and tile.channels == 3
    if tile.channels_last and not packed_rgb:
        contiguous_cols = False
        alignment = math.gcd(info.channel_alignment, tile.channels)
        vector_cols = 1
    else:
        contiguous_cols = packed_rgb or tensor.strides[-1] == 1
        alignment = math.gcd(info.col_alignment, col_step, width, col_period) if contiguous_cols else 1
        vector_cols = alignment
    max_row_padding, max_col_padding = max_padding
    access = AccessConfig.intern(
        channels=tile.channels,
        alignment=alignment,
        vector_cols=vector_cols,
        contiguous_cols=contiguous_cols,
        contiguous_channels=packed_rgb or (tile.channels_last and alignment > 1),
        packed_rgb=packed_rgb,
        has_depth=len(tensor.shape) == 5,
        int64_sides=info.needs_int64 and max(height, width) >= _INT32_SIDE_LIMIT,
        in_bounds_cols=in_bounds_cols or (vector_cols if starts_in_bounds else 0),
        rows_in_bounds=in_bounds_cols > 0,
        multi_period_padding=(row_period or height) < max_row_padding
        or (col_period or width) < max_col_padding,
        store_transpose=_select_store_transpose(tensor, tile) if is_output else "none",
    )
    strides = [stride // alignment for stride in info.strides]
    size = depth, height, width // vector_cols
    return TensorLayout._make((*strides, *size, depth_period, row_period, col_period // vector_cols, access))


def underfills_sectors(byte_count: int) -> bool:
    """Whether stores of `byte_count` contiguous bytes fill too little of the sectors that they touch."""
    return byte_count < 2 * SECTOR_BYTES and byte_count % SECTOR_BYTES > 0


def _select_store_transpose(tensor: TensorMeta, tile: Tile) -> StoreTranspose:
    pixel_bytes = tensor.dtype.itemsize * (tensor.shape[1] if tile.channels_last else 1)
    if not underfills_sectors(pixel_bytes):
        return "none"
    return "fragment" if underfills_sectors(pixel_bytes * tensor.shape[-1]) else "row"


@triton.jit
def get_plane_size(layout: TensorLayout) -> tl.tuple:
    height, width = layout.height, layout.width
    if layout.access.int64_sides:
        height, width = height.to(tl.int64), width.to(tl.int64)
    return height, width * layout.access.vector_cols


# From threads to pixels


class FastDivmod(NamedTuple):
    """n // divisor == (umulhi(n, multiplier) + n) >> shift for n < 2³¹, at a fifth of a division's cost."""

    divisor: int
    multiplier: int
    shift: int


@functools.lru_cache(maxsize=4096)
def make_fast_divmod(divisor: int) -> FastDivmod:
    shift = (divisor - 1).bit_length()
    multiplier = (2**32 * (2**shift - divisor)) // divisor + 1
    return FastDivmod(divisor, multiplier - 2**32 if multiplier >= 2**31 else multiplier, shift)


@triton.jit
def fast_divmod(dividend: tl.tensor, divisor: FastDivmod, USE_INT64: tl.constexpr) -> tl.tuple:
    if USE_INT64:
        quotient = dividend // divisor.divisor
    else:
        unsigned = dividend.to(tl.uint32)
        high = tl.umulhi(unsigned, divisor.multiplier.to(tl.uint32))
        quotient = ((high + unsigned) >> divisor.shift.to(tl.uint32)).to(tl.int32)
    return quotient, dividend - quotient * divisor.divisor


class IndexMap(NamedTuple):
    """The tile counts that unflatten a thread index. A program may span several small planes."""

    thread_count: int
    channels: FastDivmod
    depth: FastDivmod
    rows: FastDivmod
    cols: FastDivmod
    tile: Tile


class ThreadCoords(NamedTuple):
    """The planes of a program's threads. Each field has the shape [threads, 1]."""

    batch: tl.tensor
    depth: tl.tensor  # Unused for 4-D tensors.
    channel: tl.tensor  # The first of the thread's channels.
    mask: tl.tensor  # Threads for which it is false store nothing.


def compute_launch_grid(
    tile: Tile, shape: Sequence[int], tensors: Iterable[TensorMeta | None]
) -> tuple[IndexMap, int]:
    """Return the index map whose tiles cover `shape`, and the program count. It must index `tensors`."""
    has_depth = len(shape) == 5
    batch, channels, *_, height, width = shape
    depth = shape[2] if has_depth else 1
    channels //= tile.channels
    rows, cols = -(-height // tile.rows), -(-width // tile.cols)
    thread_count = batch * channels * depth * rows * cols
    use_int64 = thread_count >= _INT32_INDEX_LIMIT
    for tensor in filter(None, tensors):
        use_int64 = use_int64 or analyze_strides(tensor).needs_int64
    if use_int64 or has_depth:
        tile = tile.replace(has_depth=has_depth, use_int64=use_int64)
    index_map = IndexMap._make((thread_count, *map(make_fast_divmod, (channels, depth, rows, cols)), tile))
    return index_map, -(-thread_count // tile.thread_count)


@triton.jit
def get_thread_coords(program_index: tl.tensor, index_map: IndexMap) -> tl.tuple:
    """Return the `ThreadCoords` of a program's threads, and the row and column indices of their tiles.

    Consecutive threads follow the order of memory. Threads past the last one repeat it, and are masked.
    """
    TILE: tl.constexpr = index_map.tile
    if TILE.use_int64:
        program_index = program_index.to(tl.int64)
    thread_index = program_index * TILE.thread_count + tl.arange(0, TILE.thread_count)[:, None]
    index = tl.minimum(thread_index, index_map.thread_count - 1)
    if TILE.channels_last:
        index, channel = fast_divmod(index, index_map.channels, TILE.use_int64)
    index, tile_col = fast_divmod(index, index_map.cols, TILE.use_int64)
    index, tile_row = fast_divmod(index, index_map.rows, TILE.use_int64)
    depth = tl.zeros_like(index)
    if TILE.has_depth:
        index, depth = fast_divmod(index, index_map.depth, TILE.use_int64)
    if not TILE.channels_last:
        index, channel = fast_divmod(index, index_map.channels, TILE.use_int64)
    # With 3 channels the compiler must see that the first is 0, to prove a row's alignment.
    channel = tl.zeros_like(channel) if TILE.channels == 3 else channel * TILE.channels
    return ThreadCoords(index, depth, channel, thread_index < index_map.thread_count), tile_row, tile_col


@triton.jit
def apply_mask(coords: ThreadCoords, mask: tl.tensor) -> ThreadCoords:
    return ThreadCoords(coords.batch, coords.depth, coords.channel, coords.mask & mask)


@triton.jit
def select_channel(coords: ThreadCoords, channel: tl.tensor) -> ThreadCoords:
    return ThreadCoords(coords.batch, coords.depth, channel, coords.mask)


@triton.jit
def select_depth(coords: ThreadCoords, depth: tl.tensor, layout: TensorLayout) -> ThreadCoords:
    """Return `coords` at index `depth`, masked where that is out of bounds. 4-D tensors ignore it."""
    if layout.access.has_depth:
        UNSIGNED: tl.constexpr = tl.uint64 if depth.dtype == tl.int64 else tl.uint32
        in_bounds = depth.to(UNSIGNED) < layout.depth.to(UNSIGNED)
        coords = ThreadCoords(coords.batch, depth, coords.channel, coords.mask & in_bounds)
    return coords


@triton.jit
def get_plane_offsets(layout: TensorLayout, coords: ThreadCoords, CHANNELS: tl.constexpr) -> tl.tensor:
    """Return the offsets of the threads' planes in elements, as [threads, CHANNELS]."""
    ACCESS: tl.constexpr = layout.access
    channel_offsets = coords.channel
    if CHANNELS > 1:
        channel_offsets = channel_offsets + tl.arange(0, CHANNELS)[None, :]
    if not ACCESS.contiguous_channels:
        channel_offsets = channel_offsets * layout.channel_stride * ACCESS.alignment
    offsets = coords.batch * layout.batch_stride
    if ACCESS.has_depth:
        offsets += coords.depth * layout.depth_stride
    return offsets * ACCESS.alignment + channel_offsets


class RowBlocks(NamedTuple):
    """Where windows overlap, a thread loops over a block of rows. A program's threads share the block."""

    block_count: FastDivmod
    height: int  # In rows of the downsampled tensor.


def compute_row_block_grid(
    tile: Tile,
    shape: Sequence[int],
    tensors: Iterable[TensorMeta | None],
    prologue_steps: int,
    register_pressure: int = 1,
) -> tuple[IndexMap, RowBlocks, int]:
    """As `compute_launch_grid`, for a kernel that loops over rows.

    Args:
        prologue_steps: The iterations before a block's first row is complete.
        register_pressure: The kernel's register count as a multiple of the default, which lowers occupancy.
    """
    *planes, height, width = shape
    index_map, programs_per_block = compute_launch_grid(tile, (*planes, 1, width), tensors)
    # Each block spends its prologue, and about one more step, before its first row. But the GPU is half idle
    # while the last blocks run. This height makes the two losses equal, which minimizes their sum.
    warp_rows = height * programs_per_block * tile.num_warps
    best_height = math.isqrt(2 * (prologue_steps + 1) * warp_rows * register_pressure // _RESIDENT_WARPS)
    max_height = min(tile.rows, max(best_height, _MIN_BLOCK_ROWS))
    block_count = -(-height // max_height)
    row_blocks = RowBlocks(make_fast_divmod(block_count), -(-height // block_count))
    return index_map, row_blocks, programs_per_block * block_count


@triton.jit
def get_row_block(index_map: IndexMap, row_blocks: RowBlocks) -> tl.tuple:
    """Return the program's `ThreadCoords`, their first columns, and the start and stop of its rows."""
    program_index, block_index = fast_divmod(tl.program_id(0), row_blocks.block_count, False)
    coords, _, tile_col = get_thread_coords(program_index, index_map)
    row_start = block_index.to(tile_col.dtype) * row_blocks.height
    return coords, tile_col * index_map.tile.cols, row_start, row_start + row_blocks.height


@triton.jit
def mask_row(row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `row` where `mask` is true, and else a row so far above the tensor that accesses are masked.

    Unlike `apply_mask`, this lets the compiler hoist the bounds checks of the columns out of a loop.
    """
    return tl.where(mask, row, _MASKED_ROW)


# Padding modes


@triton.jit
def get_source_row(row: tl.tensor, layout: TensorLayout, MODE: tl.constexpr) -> tl.tensor:
    height, _ = get_plane_size(layout)
    return get_source_index(row, height, layout.row_period, MODE, layout.access.multi_period_padding)


@triton.jit
def get_source_col(col: tl.tensor, layout: TensorLayout, MODE: tl.constexpr) -> tl.tensor:
    _, width = get_plane_size(layout)
    period = layout.col_period.to(width.dtype) * layout.access.vector_cols
    return get_source_index(col, width, period, MODE, layout.access.multi_period_padding)


@triton.jit
def get_source_index(
    index: tl.tensor, length: tl.tensor, period: tl.tensor, MODE: tl.constexpr, MULTI_PERIOD: tl.constexpr
) -> tl.tensor:
    """Return the index of the sample that the padded axis has at `index`.

    Unless MULTI_PERIOD, the result is correct only within one period of the axis. Beyond that it must still
    be in [0, length), because loads are not masked. The exceptions are "zero" and "padded_periodic", whose
    loads are masked: they return an index that is out of bounds where the padding is zero.
    """
    if MODE == "constant":
        index = _clamp_index(index, length)
    elif MODE == "symmetric":
        index = _mirror_index(index, length, 1, MULTI_PERIOD)
    elif MODE == "reflect":
        index = _mirror_index(index, length, 0, MULTI_PERIOD)
    elif MODE == "periodic":
        index = _clamp_index(_wrap_index(index, length, MULTI_PERIOD), length)
    elif MODE == "periodization":  # An axis of odd length first repeats its last sample.
        index = _clamp_index(_wrap_index(index, length + (length & 1), MULTI_PERIOD), length)
    elif MODE == "padded_periodic":
        index = tl.maximum(_wrap_index(index, period, MULTI_PERIOD), 0)
    else:
        tl.static_assert(MODE == "zero", "get_source_index has no branch for this MODE")
    return index


@triton.jit
def _clamp_index(index: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(index, 0), length - 1)


@triton.jit
def _mirror_index(
    index: tl.tensor, length: tl.tensor, REPEATS_EDGE: tl.constexpr, MULTI_PERIOD: tl.constexpr
) -> tl.tensor:
    """REPEATS_EDGE is 1 if the axis of reflection lies between two samples, and 0 if on the end sample."""
    index = tl.maximum(index, -REPEATS_EDGE - index)
    period = 2 * (length - 1 + REPEATS_EDGE)
    if MULTI_PERIOD:
        index = _subtract_periods(index, tl.maximum(period, 1))
    return tl.maximum(tl.minimum(index, period - REPEATS_EDGE - index), 0)


@triton.jit
def _wrap_index(index: tl.tensor, period: tl.tensor, MULTI_PERIOD: tl.constexpr) -> tl.tensor:
    if MULTI_PERIOD:
        index = _subtract_periods(index, period)
    return index + tl.where(index < 0, period, tl.where(index >= period, -period, 0))


@triton.jit
def _subtract_periods(index: tl.tensor, period: tl.tensor) -> tl.tensor:
    """Bring `index` to within one period of 0, in a fifth of the time of `%`."""
    return index - (index.to(tl.float32) * (1.0 / period.to(tl.float32))).to(index.dtype) * period
