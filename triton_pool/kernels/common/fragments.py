"""Fragments: the pixels that each thread holds in registers, and how they are loaded and stored.

A pixel is one tensor of shape [threads, channels], and a fragment is a tuple of rows of pixels. Triton
unrolls code on tuples, so arithmetic on a fragment is the same in both memory layouts and needs no shared
memory. Only loads and stores depend on the layout: a vector runs along a row in NCHW, and along the channels
in channels_last.

A fragment moves in a few large accesses of shape [threads, vectors, elements]. One access for each row would
give the same code, but Triton takes a minute to coalesce a few hundred accesses.
"""

import triton
import triton.language as tl

from triton_pool.compat.triton_internals import probe_thread_axis
from triton_pool.kernels.common.indexing import (
    TensorLayout,
    ThreadCoords,
    get_plane_offsets,
    get_plane_size,
    get_source_col,
    get_source_row,
    select_channel,
)

# Which of the first two axes of an access holds the threads. The other holds each thread's vectors.
THREAD_AXIS = tl.constexpr(probe_thread_axis())
_ZERO_MODE = tl.constexpr("zero")  # Triton 3.6 takes no plain string as a default argument.
_WARP_SIZE = tl.constexpr(32)
# A transposed store passes a fragment's bounds in one word: 16 bits for the columns, and 16 for the rows.
_BOUNDS_BITS = tl.constexpr(16)
_FIRST_ROW_BIT = tl.constexpr(1 << 16)


# Tuples


@triton.constexpr_function
def ceil_log2(value: int) -> int:
    return (value - 1).bit_length()


@triton.constexpr_function
def select_compute_dtype(ptr_type: tl.pointer_type) -> tl.dtype:
    return tl.float64 if ptr_type.element_ty == tl.float64 else tl.float32


@triton.jit
def make_zero_pixel(TILE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Triton's axes are powers of two. Three channels get a fourth, which the compiler drops."""
    return tl.zeros((TILE.thread_count, 4 if TILE.channels == 3 else TILE.channels), DTYPE)


@triton.jit
def to_tuple(values: tl.tuple) -> tl.tuple:
    """A comprehension makes a tuple when compiled, but a list in the interpreter."""
    result = ()
    for i in tl.static_range(len(values)):
        result += (values[i],)
    return result


@triton.jit
def repeat_value(value: tl.core.base_value, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def fill_fragment(pixel: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    return repeat_value(repeat_value(pixel, COLS), ROWS)


@triton.jit
def split_rows(values: tl.tuple, COLS: tl.constexpr) -> tl.tuple:
    rows = ()
    for i in tl.static_range(0, len(values), COLS):
        rows += (to_tuple(values[i : i + COLS]),)
    return rows


@triton.jit
def flatten_rows(rows: tl.tuple) -> tl.tuple:
    values = ()
    for i in tl.static_range(len(rows)):
        values += rows[i]
    return values


@triton.jit
def add_tuples(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    sums = ()
    for i in tl.static_range(len(left)):
        sums += (left[i] + right[i],)
    return sums


@triton.jit
def scale_tuple(values: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return to_tuple([value * factor for value in values])


@triton.jit
def compute_dot(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """Return Σ left[i] · right[i] over the length of `left`."""
    total = left[0] * right[0]
    for i in tl.static_range(1, len(left)):
        total = tl.fma(left[i], right[i], total)
    return total


@triton.jit
def accumulate_dot(total: tl.tensor, left: tl.tuple, right: tl.tuple) -> tl.tensor:
    for i in tl.static_range(len(left)):
        total = tl.fma(left[i], right[i], total)
    return total


@triton.jit
def sum_weighted_rows(weights: tl.tuple, rows: tl.tuple) -> tl.tuple:
    """Return the row Σₖ weights[k] · rows[k]."""
    pixels = ()
    for col in tl.static_range(len(rows[0])):
        pixels += (compute_dot(weights, [row[col] for row in rows]),)
    return pixels


@triton.jit
def accumulate_weighted_rows(accumulators: tl.tuple, weights: tl.tuple, rows: tl.tuple) -> tl.tuple:
    """Return the rows accumulators[i] + Σₖ weights[k][i] · rows[k]. Missing accumulators count as zeros."""
    results = ()
    for i in tl.static_range(len(weights[0])):
        factors = [row_weights[i] for row_weights in weights]
        if i < len(accumulators):
            pixels = ()
            for col in tl.static_range(len(rows[0])):
                pixels += (accumulate_dot(accumulators[i][col], factors, [row[col] for row in rows]),)
        else:
            pixels = sum_weighted_rows(factors, rows)
        results += (pixels,)
    return results


# Between tuples and tensors


@triton.constexpr_function
def _append_bit_axes(threads: int, channels: int, bits: int) -> list[int]:
    return [threads, channels] + [2] * bits


@triton.jit
def _unstack_pixels(stack: tl.tensor) -> tl.tuple:
    """Split [threads, channels, n] into n pixels."""
    BITS: tl.constexpr = ceil_log2(stack.shape[2])
    parts = (tl.reshape(stack, _append_bit_axes(stack.shape[0], stack.shape[1], BITS)),)
    for _ in tl.static_range(BITS):
        evens, odds = (), ()
        for i in tl.static_range(len(parts)):
            even, odd = tl.split(parts[i])
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    return parts


@triton.jit
def stack_pixels(pixels: tl.tuple) -> tl.tensor:
    """Join n pixels into [threads, channels, n], with repeats that pad n to a power of two."""
    BITS: tl.constexpr = ceil_log2(len(pixels))
    parts = ()
    for i in tl.static_range(1 << BITS):
        parts += (pixels[i % len(pixels)],)
    for _ in tl.static_range(BITS):
        pairs = ()
        for i in tl.static_range(len(parts) // 2):
            pairs += (tl.join(parts[i], parts[i + len(parts) // 2]),)
        parts = pairs
    return tl.reshape(parts[0], (pixels[0].shape[0], pixels[0].shape[1], 1 << BITS))


@triton.jit
def split_channels(pixel: tl.tensor) -> tl.tuple:
    return _unstack_pixels(tl.reshape(pixel, (pixel.shape[0], 1, pixel.shape[1])))


@triton.jit
def join_channels(channels: tl.tuple) -> tl.tensor:
    return tl.reshape(stack_pixels(channels), (channels[0].shape[0], len(channels)))


@triton.jit
def _join_rgb(channels: tl.tuple) -> tl.tensor:
    return join_channels(channels + (tl.zeros_like(channels[0]),))


@triton.jit
def _permute_access(values: tl.tensor) -> tl.tensor:
    """Convert from the axis order of an access to [threads, vectors, elements], or back."""
    return values if THREAD_AXIS == 0 else tl.permute(values, (1, 0, 2))


@triton.jit
def make_vector_indices(COUNT: tl.constexpr) -> tl.tensor:
    """Return 0, 1, ... up to the power of two that holds COUNT, along the vector axis of an access."""
    return tl.expand_dims(tl.arange(0, 1 << ceil_log2(COUNT))[:, None], THREAD_AXIS)


@triton.jit
def expand_to_access(thread_values: tl.tensor) -> tl.tensor:
    return tl.expand_dims(thread_values, 1 - THREAD_AXIS)


@triton.jit
def unstack_vectors(values: tl.tensor) -> tl.tuple:
    """Split an access whose vectors are single columns into one pixel for each vector."""
    return _unstack_pixels(tl.permute(_permute_access(values), (0, 2, 1)))


# Addresses


@triton.jit
def _select_base_ptrs(ptrs: tl.tuple, tensor_index: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    base_ptrs = ptrs[0]
    for i in tl.static_range(1, len(ptrs)):  # Each vector's index is a constant, so this costs nothing.
        base_ptrs = tl.where(tensor_index == i, ptrs[i], base_ptrs)
    if len(ptrs) > 1:
        BYTES: tl.constexpr = ALIGNMENT * ptrs[0].dtype.element_ty.primitive_bitwidth // 8
        base_ptrs = tl.multiple_of(base_ptrs, (BYTES, BYTES, BYTES))
    return base_ptrs


@triton.constexpr_function
def _count_packed_channels(channels: int) -> int:
    """Return how many channels of a pixel are accessed along the row: all of packed RGB, and else one."""
    return 3 if channels == 3 else 1


@triton.jit
def _compute_addresses(
    ptrs: tl.tuple,
    layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    ROWS: tl.constexpr,
    COL_START: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR_COLS: tl.constexpr,
    CHANNELS: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tuple:
    """Return the addresses and mask of ROWS × COLS pixels from (`row`, `col` + COL_START) in each tensor."""
    ACCESS: tl.constexpr = layout.access
    UNSIGNED: tl.constexpr = tl.uint64 if row.dtype == tl.int64 else tl.uint32
    PACKED: tl.constexpr = _count_packed_channels(CHANNELS)
    ROW_VECTORS: tl.constexpr = COLS // VECTOR_COLS * PACKED
    VECTOR_COUNT: tl.constexpr = len(ptrs) * ROWS * ROW_VECTORS
    offsets = expand_to_access(get_plane_offsets(layout, coords, CHANNELS // PACKED))
    height, width = get_plane_size(layout)
    vector = make_vector_indices(VECTOR_COUNT).to(row.dtype)
    vector_row = vector // ROW_VECTORS % ROWS
    # Without the hint, Triton would take single columns as the contiguous axis and split them among threads.
    vector_col = tl.max_contiguous(vector % ROW_VECTORS, (1, 1, 1))
    element = tl.arange(0, VECTOR_COLS)[None, None, :]
    thread_mask = expand_to_access(coords.mask)
    row, col = expand_to_access(row), expand_to_access(col)
    base_ptrs = _select_base_ptrs(ptrs, vector // (ROWS * ROW_VECTORS), ACCESS.alignment)
    row_stride = layout.row_stride.to(row.dtype) * ACCESS.alignment
    if ACCESS.packed_rgb:
        col_stride = 3 // PACKED
    elif ACCESS.contiguous_cols:
        col_stride = 1
    else:
        col_stride = layout.col_stride.to(row.dtype) * ACCESS.alignment
    mask = vector < VECTOR_COUNT

    if MODE == "zero":
        col *= PACKED
        col_delta = vector_col * VECTOR_COLS + COL_START * PACKED
        width *= PACKED
        # An unsigned comparison checks both ends at once, and each bound includes the mask before it.
        col_mask = (col + col_delta).to(UNSIGNED) < tl.where(thread_mask, width, 0).to(UNSIGNED)
        if ACCESS.rows_in_bounds:
            mask &= col_mask | (col_delta < ACCESS.in_bounds_cols * PACKED)
        else:
            height = tl.where(col_mask, height, 0)
            mask = (row + vector_row).to(UNSIGNED) < tl.where(mask, height, 0).to(UNSIGNED)
        offsets += col * col_stride + (row + vector_row) * row_stride
        if ACCESS.contiguous_cols:  # The last term is constant, and becomes the instruction's offset.
            addresses = base_ptrs + offsets + (col_delta + element) * col_stride
        else:
            addresses = base_ptrs + (offsets + (col_delta + element) * col_stride)
    else:  # Even masked threads get addresses in bounds, which saves the mask.
        source_col = get_source_col(col + COL_START + vector_col // PACKED * VECTOR_COLS, layout, MODE)
        source_row = get_source_row(row + vector_row, layout, MODE)
        source_vector = (source_col >> ceil_log2(VECTOR_COLS)) * PACKED + vector_col % PACKED
        elements = source_vector * VECTOR_COLS + element
        # A 64-bit sum takes one instruction in a loop only if the term that changes comes last.
        if not ACCESS.depth_as_rows:
            addresses = base_ptrs + offsets + elements * col_stride + source_row * row_stride
        elif len(ptrs) == 1:
            addresses = base_ptrs + source_row * row_stride + (offsets + elements * col_stride)
        else:  # There would be too many pointers to keep in registers.
            addresses = base_ptrs + (source_row * row_stride + offsets + elements * col_stride)
        if MODE == "padded_periodic":
            mask = thread_mask & mask & (source_col < width) & (source_row < height)
    return addresses, mask


# Loads


@triton.jit
def load_fragment(
    ptr: tl.tensor,
    layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    ROWS: tl.constexpr,
    COL_START: tl.constexpr,
    COL_STOP: tl.constexpr,
    MODE: tl.constexpr = _ZERO_MODE,
) -> tl.tuple:
    """Load ROWS rows from `row` on, and the columns [`col` + COL_START, `col` + COL_STOP), as compute dtype.

    The tensor is padded as MODE says. `col` must be a multiple of the layout's `vector_cols`.
    """
    CHANNELS: tl.constexpr = layout.access.channels
    return load_fragments((ptr,), layout, coords, row, col, ROWS, COL_START, COL_STOP, MODE, CHANNELS, True)


@triton.jit
def load_fragments(
    ptrs: tl.tuple,
    layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    ROWS: tl.constexpr,
    COL_START: tl.constexpr,
    COL_STOP: tl.constexpr,
    MODE: tl.constexpr,
    CHANNELS: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Load the same fragment from tensors of one dtype and layout, and concatenate their rows.

    Each thread loads CHANNELS channels. Unless IS_ALIGNED, `col` may be any column.
    """
    row += tl.zeros_like(col)
    if CHANNELS == 3 and not layout.access.packed_rgb:
        planes = ()
        for channel in tl.static_range(3):
            plane_coords = select_channel(coords, coords.channel + channel)
            plane = load_fragments(
                ptrs, layout, plane_coords, row, col, ROWS, COL_START, COL_STOP, MODE, 1, IS_ALIGNED
            )
            planes += (flatten_rows(plane),)
        pixels = ()
        for i in tl.static_range(len(planes[0])):
            pixels += (_join_rgb((planes[0][i], planes[1][i], planes[2][i])),)
        fragment = split_rows(pixels, COL_STOP - COL_START)
    else:
        VECTOR_COLS: tl.constexpr = layout.access.vector_cols if IS_ALIGNED else 1
        fragment = repeat_value((), len(ptrs) * ROWS)
        for part in tl.static_range(3):
            fragment = _append_part(
                fragment, ptrs, layout, coords, row, col, part, COL_START, COL_STOP, VECTOR_COLS, CHANNELS,
                MODE,
            )  # fmt: skip
    return fragment


@triton.constexpr_function
def _preserves_vectors(mode: str) -> bool:
    """Whether the padding of an aligned vector is an aligned vector of the tensor, perhaps reversed."""
    return mode in ("zero", "symmetric", "periodic", "periodization", "padded_periodic")


@triton.constexpr_function
def _get_part_start(
    part: int, start: int, stop: int, vector_cols: int, in_bounds_cols: int, mode: str
) -> int:
    """A fragment is loaded in up to three parts: its left halo, whole vectors, and its right halo."""
    if vector_cols == 1:
        return stop if part > 0 else start
    vectors_stop = stop // vector_cols * vector_cols if _preserves_vectors(mode) else in_bounds_cols
    return min(max((start, 0, vectors_stop, stop)[part], start), stop)


@triton.constexpr_function
def _get_part_vector_cols(part: int, col_count: int, vector_cols: int, mode: str) -> int:
    if part == 1:
        return vector_cols
    return min(vector_cols, 1 << (col_count - 1).bit_length()) if _preserves_vectors(mode) else 1


@triton.jit
def _append_part(
    fragment: tl.tuple,
    ptrs: tl.tuple,
    layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    PART: tl.constexpr,
    COL_START: tl.constexpr,
    COL_STOP: tl.constexpr,
    VECTOR_COLS: tl.constexpr,
    CHANNELS: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tuple:
    """Load one of the parts of `_get_part_start`, and append it to the rows of `fragment`."""
    IN_BOUNDS_COLS: tl.constexpr = layout.access.in_bounds_cols
    PART_START: tl.constexpr = _get_part_start(PART, COL_START, COL_STOP, VECTOR_COLS, IN_BOUNDS_COLS, MODE)
    PART_STOP: tl.constexpr = _get_part_start(
        PART + 1, COL_START, COL_STOP, VECTOR_COLS, IN_BOUNDS_COLS, MODE
    )
    if PART_START < PART_STOP:
        # Load the aligned vectors that contain the part.
        ROWS: tl.constexpr = len(fragment) // len(ptrs)
        LOAD_WIDTH: tl.constexpr = _get_part_vector_cols(PART, PART_STOP - PART_START, VECTOR_COLS, MODE)
        LOAD_START: tl.constexpr = PART_START // LOAD_WIDTH * LOAD_WIDTH
        LOAD_COLS: tl.constexpr = (PART_STOP - LOAD_START + LOAD_WIDTH - 1) // LOAD_WIDTH * LOAD_WIDTH
        addresses, mask = _compute_addresses(
            ptrs, layout, coords, row, col, ROWS, LOAD_START, LOAD_COLS, LOAD_WIDTH, CHANNELS, MODE
        )
        values = _upcast_values(tl.load(addresses, mask, 0))
        if LOAD_WIDTH > 1:
            values = _permute_access(values)
            pixels = _unstack_pixels(tl.reshape(values, (values.shape[0], 1, values.shape[1] * LOAD_WIDTH)))
        else:
            pixels = unstack_vectors(values)
        if CHANNELS == 3:
            pixels = [
                _join_rgb(channels) for channels in split_rows(pixels[: 3 * len(fragment) * LOAD_COLS], 3)
            ]

        # pixels[i * LOAD_COLS + j] is at (row + i % ROWS, col + LOAD_START + j) in the tensor i // ROWS.
        is_reversed = ()
        if MODE == "symmetric" and LOAD_WIDTH > 1:
            # A mirrored vector starts at its last column, which is odd.
            for j in tl.static_range(LOAD_START, PART_STOP, LOAD_WIDTH):
                is_reversed += ((get_source_col(col + j, layout, MODE) & 1) == 1,)
        rows = ()
        for i in tl.static_range(len(fragment)):
            row_pixels = fragment[i]
            for j in tl.static_range(PART_START - LOAD_START, PART_STOP - LOAD_START):
                pixel = pixels[i * LOAD_COLS + j]
                if len(is_reversed) > 0 and (LOAD_START + j < 0 or LOAD_START + j >= IN_BOUNDS_COLS):
                    # The XOR gives the index of column j in the reversed vector.
                    mirrored = pixels[i * LOAD_COLS + (j ^ (LOAD_WIDTH - 1))]
                    pixel = tl.where(is_reversed[j // LOAD_WIDTH], mirrored, pixel)
                row_pixels += (pixel,)
            rows += (row_pixels,)
        fragment = rows
    return fragment


@triton.jit
def _upcast_values(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.bfloat16:  # As bits, the upper value of a pair takes one instruction, not two.
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif values.dtype == tl.float16:
        values = values.to(tl.float32)
    return values


# Stores
#
# Memory is written in sectors of 32 bytes, and an instruction that fills part of one pays for all of it. A
# thread whose row takes several stores would leave gaps in each. So a warp first transposes its vectors: with
# n vectors in each thread, n consecutive threads then write all n vectors of one source thread in one store.
#
#     thread     0    1    2    3            thread     0    1    2    3
#     vector 0   a0   b0   c0   d0     →     store 0    a0   a1   b0   b1
#     vector 1   a1   b1   c1   d1           store 1    c0   c1   d0   d1


@triton.jit
def store_fragment(
    ptr: tl.tensor,
    layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    fragment: tl.tuple,
    vector_stop: tl.tensor = None,
) -> None:
    """Round `fragment` to the tensor's dtype, and store the part of it that is in bounds at (`row`, `col`).

    `row` should be a scalar if all threads share it, which keeps most of the work outside a loop over rows.
    `vector_stop` replaces the width for each thread, and counts vectors.
    """
    store_fragments((ptr,), layout, coords, row, col, fragment, layout.access.channels, vector_stop)


@triton.jit
def store_fragments(
    ptrs: tl.tuple,
    layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    fragment: tl.tuple,
    CHANNELS: tl.constexpr,
    vector_stop: tl.tensor = None,
) -> None:
    """Store to tensors of one dtype and layout. `fragment` has the rows of one tensor after another."""
    ROWS: tl.constexpr = len(fragment) // len(ptrs)
    COLS: tl.constexpr = len(fragment[0])
    VECTOR_COLS: tl.constexpr = layout.access.vector_cols
    PACKED: tl.constexpr = _count_packed_channels(CHANNELS)
    GROUP: tl.constexpr = _get_transpose_size(
        layout.access.store_transpose, ROWS, COLS // VECTOR_COLS, PACKED
    )
    if CHANNELS == 3 and not layout.access.packed_rgb:
        pixels = [split_channels(pixel) for pixel in flatten_rows(fragment)]
        for channel in tl.static_range(3):
            plane = split_rows([channels[channel] for channels in pixels], COLS)
            plane_coords = select_channel(coords, coords.channel + channel)
            store_fragments(ptrs, layout, plane_coords, row, col, plane, 1, vector_stop)
    else:
        if PACKED == 3:
            elements = flatten_rows([split_channels(pixel)[:3] for pixel in flatten_rows(fragment)])
            fragment = split_rows(elements, 3 * COLS)
        if GROUP > 1:
            stop = layout.width if vector_stop is None else vector_stop
            addresses, mask = _compute_transposed_addresses(
                ptrs, layout, coords, row, col, stop, ROWS, COLS // VECTOR_COLS, CHANNELS, GROUP
            )
            vectors = _stack_vectors(_pad_to_powers_of_two(fragment, ROWS), ptrs[0], VECTOR_COLS)
            vectors = _transpose_vectors(vectors, GROUP)
        else:
            row += tl.zeros_like(col)
            addresses, mask = _compute_addresses(
                ptrs, layout, coords, row, col, ROWS, 0, COLS, VECTOR_COLS, CHANNELS, "zero"
            )
            if vector_stop is not None:
                ROW_VECTORS: tl.constexpr = COLS // VECTOR_COLS * PACKED
                vector_col = make_vector_indices(len(fragment) * ROW_VECTORS) % ROW_VECTORS
                mask &= vector_col < expand_to_access(vector_stop - (col >> ceil_log2(VECTOR_COLS))) * PACKED
            vectors = _stack_vectors(fragment, ptrs[0], VECTOR_COLS)
        tl.store(addresses, _permute_access(vectors), mask)


@triton.constexpr_function
def _get_transpose_size(store_transpose: str, rows: int, col_vectors: int, packed_channels: int) -> int:
    """Return how many vectors of one source thread a store writes. 1 means no transpose."""
    row_vectors, rows = 1 << ceil_log2(col_vectors * packed_channels), 1 << ceil_log2(rows)
    bounds_fit = row_vectors <= _BOUNDS_BITS.value * packed_channels and rows <= _BOUNDS_BITS.value
    if store_transpose == "none" or not bounds_fit:
        return 1
    return min(row_vectors * rows if store_transpose == "fragment" else row_vectors, _WARP_SIZE.value)


@triton.jit
def _stack_vectors(fragment: tl.tuple, ptr: tl.tensor, VECTOR_COLS: tl.constexpr) -> tl.tensor:
    """Return `fragment` as [threads, vectors, elements], in the dtype that `ptr` points to."""
    stack = stack_pixels(flatten_rows(fragment)).to(ptr.dtype.element_ty)
    if VECTOR_COLS > 1:
        vectors = tl.reshape(stack, (stack.shape[0], stack.shape[2] // VECTOR_COLS, VECTOR_COLS))
    else:
        vectors = tl.permute(stack, (0, 2, 1))
    return vectors


@triton.jit
def _pad_to_powers_of_two(fragment: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """Pad the columns, and each tensor's ROWS rows."""
    rows = ()
    for first in tl.static_range(0, len(fragment), ROWS):
        for i in tl.static_range(1 << ceil_log2(ROWS)):
            row = fragment[first + i % ROWS]
            rows += (row + repeat_value(row[0], (1 << ceil_log2(len(row))) - len(row)),)
    return rows


@triton.jit
def _transpose_vectors(vectors: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Triton moves the vectors through shared memory."""
    THREADS: tl.constexpr = vectors.shape[0]
    COUNT: tl.constexpr = vectors.shape[1]
    ELEMENTS: tl.constexpr = vectors.shape[2]
    # The axes are (warp, store, source thread of the store, group of vectors, vector of the group, element).
    split = tl.reshape(
        vectors, (THREADS // _WARP_SIZE, GROUP, _WARP_SIZE // GROUP, COUNT // GROUP, GROUP, ELEMENTS)
    )
    return tl.reshape(tl.permute(split, (0, 2, 4, 3, 1, 5)), (THREADS, COUNT, ELEMENTS))


@triton.jit
def _gather_from_source_threads(
    thread_values: tl.tensor, GROUP: tl.constexpr, VECTOR_COUNT: tl.constexpr
) -> tl.tensor:
    """For each vector of a transposed access, return the value of the thread that it came from."""
    warp_values = tl.reshape(thread_values, (thread_values.shape[0] // _WARP_SIZE, _WARP_SIZE))
    source_lane = tl.broadcast_to(tl.arange(0, _WARP_SIZE)[None, :] // GROUP, warp_values.shape)
    values = ()
    for store in tl.static_range(GROUP):
        gathered = tl.gather(warp_values, source_lane + store * (_WARP_SIZE // GROUP), 1)
        values += (tl.reshape(gathered, thread_values.shape),)
    values = flatten_rows(repeat_value(values, (1 << ceil_log2(VECTOR_COUNT)) // GROUP))
    return _permute_access(tl.permute(stack_pixels(values), (0, 2, 1)))


@triton.jit
def _compute_bounds_bits(start: tl.tensor, COUNT: tl.constexpr, length: tl.tensor) -> tl.tensor:
    """Return a bit for each of the COUNT indices from `start` on, set if the index is in [0, length)."""
    first = tl.minimum(tl.maximum(-start, 0), COUNT).to(tl.int32)
    stop = tl.minimum(tl.maximum(length - start, 0), COUNT).to(tl.int32)
    return (1 << stop) - (1 << first)


@triton.jit
def _compute_transposed_addresses(
    ptrs: tl.tuple,
    layout: TensorLayout,
    coords: ThreadCoords,
    row: tl.tensor,
    col: tl.tensor,
    vector_stop: tl.tensor,
    ROWS: tl.constexpr,
    COL_VECTORS: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """Each source thread passes its fragment's offset and bounds bits to the threads that store it."""
    ACCESS: tl.constexpr = layout.access
    PACKED: tl.constexpr = _count_packed_channels(CHANNELS)
    ROW_VECTORS: tl.constexpr = 1 << ceil_log2(COL_VECTORS * PACKED)
    PADDED_ROWS: tl.constexpr = 1 << ceil_log2(ROWS)
    VECTOR_COUNT: tl.constexpr = len(ptrs) * PADDED_ROWS * ROW_VECTORS
    ROW_IS_SCALAR: tl.constexpr = len(row.shape) == 0
    height, _ = get_plane_size(layout)
    store = make_vector_indices(VECTOR_COUNT)
    vector = store // GROUP * GROUP | expand_to_access(tl.arange(0, col.shape[0])[:, None] % GROUP)
    vector_row, vector_col = vector // ROW_VECTORS % PADDED_ROWS, vector % ROW_VECTORS

    # Offsets are divided by the alignment, so that the compiler still knows it after the transpose.
    row_stride = layout.row_stride.to(col.dtype)
    vector_stride = 1 if ACCESS.contiguous_cols else layout.col_stride.to(col.dtype)
    first_vector = col >> ceil_log2(ACCESS.vector_cols)
    offsets = get_plane_offsets(layout, coords, 1) >> ceil_log2(ACCESS.alignment)
    offsets += first_vector * PACKED * vector_stride
    bounds_bits = tl.where(coords.mask, _compute_bounds_bits(first_vector, COL_VECTORS, vector_stop), 0)
    required_bits = 1 << vector_col // PACKED
    mask = vector < VECTOR_COUNT
    if ROW_IS_SCALAR:  # No row bit is ever set, so requiring one masks the store.
        row_mask = (vector_row < ROWS) & (row + vector_row >= 0) & (row + vector_row < height)
        required_bits = tl.where(row_mask, required_bits, _FIRST_ROW_BIT)
        vector_row += row
    else:
        offsets += row * row_stride
        bounds_bits |= _compute_bounds_bits(row, ROWS, height) << _BOUNDS_BITS
        required_bits |= _FIRST_ROW_BIT << vector_row
    mask &= _gather_from_source_threads(~bounds_bits, GROUP, VECTOR_COUNT) & required_bits == 0

    element_offsets = tl.arange(0, ACCESS.vector_cols * CHANNELS // PACKED)[None, None, :]
    if not (ACCESS.contiguous_cols or ACCESS.contiguous_channels):
        element_offsets *= layout.channel_stride
    base_ptrs = _select_base_ptrs(ptrs, vector // (PADDED_ROWS * ROW_VECTORS), ACCESS.alignment)
    offsets = _gather_from_source_threads(offsets, GROUP, VECTOR_COUNT)
    vector_offsets = vector_row * row_stride + vector_col * vector_stride
    if ROW_IS_SCALAR:  # In a loop, a shared partial sum would hold a pointer in registers for each store.
        addresses = base_ptrs + (offsets + vector_offsets) * ACCESS.alignment
    else:
        addresses = base_ptrs + vector_offsets * ACCESS.alignment + offsets * ACCESS.alignment
    return addresses + element_offsets, mask
