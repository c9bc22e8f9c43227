"""The gradient of padding, which upsampling needs when it is the backward pass of analysis.

A padding mode copies samples to indices outside the signal. The gradient at each copy must be added to its
source sample. Only the few coefficients whose windows contain padding contribute. They are the *edge* on that
side of the axis: before its start, or after its end.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from triton_pool.core.geometry import SubbandGeometry
from triton_pool.kernels.common.fragments import (
    accumulate_dot,
    expand_to_access,
    make_vector_indices,
    split_rows,
    unstack_vectors,
)
from triton_pool.kernels.common.indexing import ThreadCoords, apply_mask
from triton_pool.kernels.dwt.operands import get_tap_offset


class AxisPadding(NamedTuple):
    """The padding before and after one axis."""

    # The ranges of the samples that each side copies.
    before_start: int = 0
    before_stop: int = 0
    after_start: int = 0
    after_stop: int = 0
    # The number of coefficients in each edge.
    before_edge_count: int = 0
    after_edge_count: int = 0
    max_copies: int = 0  # Of one sample, on one side.


_NO_PADDING = AxisPadding()


class SignalPadding(NamedTuple):
    depth: AxisPadding = _NO_PADDING
    rows: AxisPadding = _NO_PADDING
    cols: AxisPadding = _NO_PADDING

    @property
    def is_multi_period(self) -> bool:
        return self.depth.max_copies > 1 or self.rows.max_copies > 1 or self.cols.max_copies > 1


_NO_SIGNAL_PADDING = SignalPadding()


def get_signal_padding(geometry: SubbandGeometry, taps: int, grad_mode: str) -> SignalPadding:
    if grad_mode == "zero":
        return _NO_SIGNAL_PADDING
    dims, mode, pad_left, size, band_size = geometry
    axes = [
        _get_axis_padding(taps, pad_left, mode, length, band_size[axis]) if axis + 2 in dims else _NO_PADDING
        for axis, length in enumerate(size)
    ]
    return SignalPadding(*axes) if len(axes) == 3 else SignalPadding(_NO_PADDING, *axes)


def get_pad_right(taps: int, pad_left: int, length: int, coefficient_count: int) -> int:
    return max(0, 2 * coefficient_count + taps - 2 - pad_left - length)


@functools.lru_cache(maxsize=4096)
def _get_axis_padding(
    taps: int, pad_left: int, mode: str, length: int, coefficient_count: int
) -> AxisPadding:
    if mode == "periodization":  # See `resolve_padding`.
        last_sample = AxisPadding(
            after_start=length - 1, after_stop=length, after_edge_count=taps // 2, max_copies=1
        )
        return last_sample if length % 2 else _NO_PADDING
    pad_right = get_pad_right(taps, pad_left, length, coefficient_count)
    copy_spacing = {"constant": 1, "symmetric": length, "reflect": max(length - 1, 1), "periodic": length}[
        mode
    ]
    before = _get_source_range(mode, length, pad_left, from_start=mode != "periodic")
    after = _get_source_range(mode, length, pad_right, from_start=mode == "periodic")
    max_copies = -(-max(pad_left, pad_right) // copy_spacing)
    return AxisPadding(*before, *after, (pad_left + 1) // 2, (pad_right + 1) // 2, max_copies)


def _get_source_range(mode: str, length: int, pad_width: int, from_start: bool) -> tuple[int, int]:
    """Return the range of the samples that `pad_width` indices copy from the start or the end of an axis."""
    if pad_width == 0:
        return 0, 0
    if mode == "constant":
        start, stop = 0, 1
    elif mode == "reflect" and pad_width < length:  # The sample on the axis of reflection is not copied.
        start, stop = 1, pad_width + 1
    else:
        start, stop = 0, min(pad_width, length)
    return (start, stop) if from_start else (length - stop, length - start)


@triton.jit
def _get_copy_index(
    sample: tl.tensor, copy_number: tl.tensor, is_after: tl.tensor, length: tl.tensor, MODE: tl.constexpr
) -> tl.tuple:
    """Return the index of a copy of `sample`, and whether it exists. Copy 0 is the nearest to the signal.

    This inverts `get_source_index`. In the mirroring modes, the even-numbered copies are the mirrored ones.
    """
    end_sample = tl.where(is_after, length - 1, 0)
    all_true = sample == sample  # In the shape of `sample`.
    if MODE == "constant":
        stride = tl.where(is_after, 1, -1)
        index, exists = sample + (copy_number + 1) * stride, sample == end_sample
    elif MODE == "periodic":
        stride = tl.where(is_after, length, -length)
        index, exists = sample + (copy_number + 1) * stride, all_true
    elif MODE == "symmetric":
        stride = tl.where(is_after, length, -length)
        index, exists = sample + (copy_number + 1) * stride, all_true
        index = tl.where(
            copy_number % 2 == 0, tl.where(is_after, 2 * length, 0) - 1 + copy_number * stride - sample, index
        )
    else:
        tl.static_assert(MODE == "reflect", "_get_copy_index has no branch for this MODE")
        period = tl.maximum(length - 1, 1)
        stride = tl.where(is_after, period, -period)
        index = sample + (copy_number + 1) * stride
        index = tl.where(
            (copy_number % 2 == 0) & (length > 1), 2 * end_sample + copy_number * stride - sample, index
        )
        reflection_axis = tl.where(copy_number % 2 == 0, end_sample, length - 1 - end_sample)
        exists = (sample != reflection_axis) | (length == 1)
    return index, exists


@triton.jit
def has_padding_grad(
    first_sample: tl.tensor, sample_count: tl.tensor, is_after: tl.tensor, padding: AxisPadding
) -> tl.tensor:
    """Return whether that side copies any of the `sample_count` samples from `first_sample` on."""
    start = tl.where(is_after, padding.after_start, padding.before_start)
    stop = tl.where(is_after, padding.after_stop, padding.before_stop)
    return (first_sample < stop) & (first_sample + sample_count > start)


@triton.jit
def select_source_threads(
    coords: ThreadCoords,
    first_sample: tl.tensor,
    sample_count: tl.tensor,
    is_after: tl.tensor,
    padding: AxisPadding,
) -> tl.tuple:
    """Return `coords` masked by `has_padding_grad`, and 1 if any thread of the program is left, else 0."""
    coords = apply_mask(coords, has_padding_grad(first_sample, sample_count, is_after, padding))
    return coords, tl.max(coords.mask.to(tl.int32))


@triton.jit
def get_edge_start(is_after: tl.tensor, length: tl.tensor, FILTERS: tl.constexpr) -> tl.tensor:
    """Return the index of the first coefficient of an edge."""
    return tl.where(is_after, (length + (FILTERS.pad_left - FILTERS.taps + 2)) >> 1, 0)


@triton.jit
def load_edge_weights(
    filters_ptr: tl.tensor,
    first_sample: tl.tensor,
    first_coefficient: tl.tensor,
    is_after: tl.tensor,
    length: tl.tensor,
    padding: AxisPadding,
    SAMPLES: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    DTYPE: tl.constexpr,
    DWT: tl.constexpr,
) -> tl.tuple:
    """Return the sums of the taps that connect coefficients to the copies of samples.

    The result is [coefficient][filter][sample]. It is one access, since each adds to Triton's compile time.
    """
    FILTERS: tl.constexpr = DWT.filters
    COUNT: tl.constexpr = COEFFICIENTS * FILTERS.count * SAMPLES
    index = make_vector_indices(COUNT)
    zeros = tl.zeros_like(first_sample)
    is_after = expand_to_access(zeros + is_after.to(first_sample.dtype)) != 0
    filter_index = index // SAMPLES % FILTERS.count
    sample = expand_to_access(first_sample) + tl.max_contiguous(index % SAMPLES, (1, 1, 1))
    coefficient = expand_to_access(zeros + first_coefficient) + index // (SAMPLES * FILTERS.count)
    weights = tl.zeros(coefficient.shape, DTYPE) * -1.0  # Adding to −0 takes no instruction.
    copy_number = padding.max_copies * 0  # A run-time zero, because the loop modifies it.
    while copy_number < (padding.max_copies if DWT.padding_grad.multi_period else 1):
        copy_index, exists = _get_copy_index(sample, copy_number, is_after, length, DWT.padding_grad.mode)
        tap = copy_index + FILTERS.pad_left - 2 * coefficient
        mask = (tap >= 0) & (tap < FILTERS.taps) & exists
        weights += tl.load(filters_ptr + get_tap_offset(tap, filter_index, FILTERS), mask, 0.0).to(DTYPE)
        copy_number += 1
    return split_rows(split_rows(unstack_vectors(weights)[:COUNT], SAMPLES), FILTERS.count)


@triton.jit
def accumulate_edge_pixel(total: tl.tensor, weights: tl.tuple, coefficients: tl.tuple) -> tl.tensor:
    """As `accumulate_dot`, but if all `weights` are 0, a NaN among the `coefficients` has no effect."""
    has_weight = weights[0] != 0
    for i in tl.static_range(1, len(weights)):
        has_weight |= weights[i] != 0
    return tl.where(has_weight, accumulate_dot(total, weights, coefficients), total)


@triton.jit
def accumulate_edge_rows(accumulators: tl.tuple, weights: tl.tuple, rows: tl.tuple) -> tl.tuple:
    """As `accumulate_weighted_rows`, with `accumulate_edge_pixel`. `weights` is [filter][accumulator]."""
    results = ()
    for i in tl.static_range(len(accumulators)):
        factors = [filter_weights[i] for filter_weights in weights]
        pixels = ()
        for col in tl.static_range(len(accumulators[0])):
            pixels += (accumulate_edge_pixel(accumulators[i][col], factors, [row[col] for row in rows]),)
        results += (pixels,)
    return results
