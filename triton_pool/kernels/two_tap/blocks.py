"""The arithmetic of a 2-tap pool. A block of side 2^levels depends on no sample outside itself.

A fragment is flat here: one plane after another, each of ROWS rows and COLS columns. A level splits it into
cells of 2 samples along each downsampled axis. `phases` are the polyphase components: a tuple for each
position in a cell, in the order of the bands, with one pixel for each cell. With the two filters as the rows
of a 2×2 matrix, the bands are that matrix applied along each axis. A matrix is a tuple in row-major order.

`remaining` is the number of planes, rows and columns from the start of a fragment to the end of its tensor.
LEVELS_BELOW is the number of coarser levels.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from triton_pool.core.geometry import Size
from triton_pool.core.options import PoolOptions
from triton_pool.kernels.common.fragments import (
    add_tuples,
    ceil_log2,
    compute_dot,
    flatten_rows,
    repeat_value,
    scale_tuple,
    split_rows,
    sum_weighted_rows,
    to_tuple,
)
from triton_pool.runtime.tiles import KernelConstants


@dataclass(frozen=True, eq=False)
class BlockConfig(KernelConstants):
    levels: int
    axes: tuple[int, ...]  # The downsampled ones, in the order of `Dims`: 0 is depth, 1 height and 2 width.
    phase_count: int
    depth_step: int  # 2 if that axis is downsampled, and else 1.
    row_step: int
    col_step: int
    # Bit k is set if level k, from 0, has an odd side, which it pads with its last sample and not with zero.
    padded_levels: int
    relu: bool


def make_block_config(size: Size, options: PoolOptions) -> BlockConfig:
    axes = tuple([dim + 1 - len(size) for dim in options.dims])
    padded_levels = 0
    if options.mode != "zero":
        for dim in options.dims:
            padded_levels |= -size[dim - 2]  # Halving a size and rounding up shifts its negative.
    return BlockConfig.intern(
        levels=options.levels,
        axes=axes,
        phase_count=2 ** len(axes),
        depth_step=2 if 0 in axes else 1,
        row_step=2 if 1 in axes else 1,
        col_step=2 if 2 in axes else 1,
        padded_levels=padded_levels % 2**options.levels,
        relu=options.relu,
    )


class PoolParams(NamedTuple):
    """The parameters of a pool, or their gradients."""

    analysis: tl.tuple  # The matrix whose rows are the reversed `dec` filters.
    synthesis: tl.tuple  # The matrix whose columns are the `rec` filters.
    scales: tl.tuple  # Of the bands, coarsest first.


# Polyphase components


@triton.constexpr_function
def _get_phase_axis(axes: tuple[int, ...], bit: int) -> int:
    """Return the axis that a bit of a phase's index stands for."""
    return axes[len(axes) - 1 - bit]


@triton.constexpr_function
def _get_coordinate(axes: tuple[int, ...], axis: int, phase: int, cell: int, rows: int, cols: int) -> int:
    cell_rows = rows // 2 if 1 in axes else rows
    cell_cols = cols // 2 if 2 in axes else cols
    position = (cell // (cell_rows * cell_cols), cell // cell_cols % cell_rows, cell % cell_cols)[axis]
    if axis not in axes:
        return position
    return 2 * position + (phase >> (len(axes) - 1 - axes.index(axis)) & 1)


@triton.constexpr_function
def _get_fragment_index(axes: tuple[int, ...], phase: int, cell: int, rows: int, cols: int) -> int:
    depth, row, col = [_get_coordinate(axes, axis, phase, cell, rows, cols) for axis in range(3)]
    return (depth * rows + row) * cols + col


@triton.constexpr_function
def _get_polyphase_index(axes: tuple[int, ...], index: int, count: int, rows: int, cols: int) -> int:
    """Invert `_get_fragment_index` for a fragment of `count` pixels. Return phase · cells + cell."""
    cells = count >> len(axes)
    return [_get_fragment_index(axes, i // cells, i % cells, rows, cols) for i in range(count)].index(index)


@triton.jit
def _split_phases(
    fragment: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    CELLS: tl.constexpr = len(fragment) // BLOCK.phase_count
    pixels = ()
    for i in tl.static_range(len(fragment)):
        pixels += (fragment[_get_fragment_index(BLOCK.axes, i // CELLS, i % CELLS, ROWS, COLS)],)
    return split_rows(pixels, CELLS)


@triton.jit
def _merge_phases(phases: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    pixels = flatten_rows(phases)
    fragment = ()
    for i in tl.static_range(len(pixels)):
        fragment += (pixels[_get_polyphase_index(BLOCK.axes, i, len(pixels), ROWS, COLS)],)
    return fragment


@triton.jit
def halve_remaining(remaining: tl.tuple) -> tl.tuple:
    return to_tuple([(length + 1) >> 1 for length in remaining])


@triton.jit
def _pad_to_even(
    phases: tl.tuple,
    remaining: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LEVELS_BELOW: tl.constexpr,
    IS_GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Copy the last sample of an odd side into the next, or if IS_GRADIENT, add the next to the last."""
    if (BLOCK.padded_levels >> (BLOCK.levels - 1 - LEVELS_BELOW)) % 2 == 1:
        for bit in tl.static_range(ceil_log2(BLOCK.phase_count)):
            pixels = ()
            for phase in tl.static_range(BLOCK.phase_count):
                for cell in tl.static_range(len(phases[0])):
                    odd_index = _get_coordinate(
                        BLOCK.axes, _get_phase_axis(BLOCK.axes, bit), BLOCK.phase_count - 1, cell, ROWS, COLS
                    )
                    is_padding = remaining[_get_phase_axis(BLOCK.axes, bit)] <= odd_index
                    pixel, neighbor = phases[phase][cell], phases[phase ^ (1 << bit)][cell]
                    if IS_GRADIENT and (phase >> bit) % 2 == 0:
                        pixel += tl.where(is_padding, neighbor, 0.0)
                    if not IS_GRADIENT and (phase >> bit) % 2 == 1:
                        pixel = tl.where(is_padding, neighbor, pixel)
                    pixels += (pixel,)
            phases = split_rows(pixels, len(phases[0]))
    return phases


@triton.jit
def split_padded_phases(
    fragment: tl.tuple,
    remaining: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LEVELS_BELOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    return _pad_to_even(
        _split_phases(fragment, ROWS, COLS, BLOCK), remaining, ROWS, COLS, LEVELS_BELOW, False, BLOCK
    )


@triton.jit
def merge_phase_grads(
    grad_phases: tl.tuple,
    remaining: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LEVELS_BELOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The transpose of `split_padded_phases`. Pixels out of bounds keep values that are never stored."""
    return _merge_phases(
        _pad_to_even(grad_phases, remaining, ROWS, COLS, LEVELS_BELOW, True, BLOCK), ROWS, COLS, BLOCK
    )


# The first level, of which only the low-pass band is needed


@triton.constexpr_function
def _count_odd_axes(phase: int) -> int:
    return phase.bit_count()


@triton.jit
def _compute_tap_products(taps: tl.tuple, FACTORS: tl.constexpr) -> tl.tuple:
    """Return taps[0]^(FACTORS − k) · taps[1]^k for each k."""
    products = (tl.full((), 1, taps[0].dtype),)
    for _ in tl.static_range(FACTORS):
        products = scale_tuple(products, taps[0]) + (products[len(products) - 1] * taps[1],)
    return products


@triton.jit
def compute_phase_weights(analysis: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """Return the weight of each phase in the low-pass band."""
    products = _compute_tap_products(analysis, ceil_log2(BLOCK.phase_count))
    weights = ()
    for phase in tl.static_range(BLOCK.phase_count):
        weights += (products[_count_odd_axes(phase)],)
    return weights


@triton.jit
def compute_low_band(analysis: tl.tuple, phases: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """Each sample is weighted before any is added, so that a mean can't overflow."""
    return sum_weighted_rows(compute_phase_weights(analysis, BLOCK), phases)


@triton.jit
def compute_low_tap_grads(
    analysis: tl.tuple, phases: tl.tuple, grad_low: tl.tuple, BLOCK: tl.constexpr
) -> tl.tuple:
    """Return the gradient of `compute_low_band` by the first row of `analysis`."""
    AXES: tl.constexpr = ceil_log2(BLOCK.phase_count)
    grad_products = ()
    for odd_axes in tl.static_range(AXES + 1):
        grads, pixels = (), ()
        for phase in tl.static_range(BLOCK.phase_count):
            if _count_odd_axes(phase) == odd_axes:
                grads += grad_low
                pixels += phases[phase]
        grad_products += (compute_dot(grads, pixels),)
    products = _compute_tap_products(analysis, AXES - 1)
    first_slopes, second_slopes = (), ()
    for odd_axes in tl.static_range(AXES):
        first_slopes += ((AXES - odd_axes) * products[odd_axes],)
        second_slopes += ((odd_axes + 1) * products[odd_axes],)
    return compute_dot(first_slopes, grad_products), compute_dot(second_slopes, grad_products[1:])


# The other levels


@triton.jit
def transpose_matrix(matrix: tl.tuple) -> tl.tuple:
    return matrix[0], matrix[2], matrix[1], matrix[3]


@triton.jit
def _apply_matrix(matrix: tl.tuple, phases: tl.tuple, SKIPPED_BIT: tl.constexpr = -1) -> tl.tuple:
    """Apply `matrix` along each axis but that of SKIPPED_BIT."""
    for bit in tl.static_range(ceil_log2(len(phases)) - 1, -1, -1):
        if bit != SKIPPED_BIT:
            results = ()
            for phase in tl.static_range(len(phases)):
                taps = matrix[(phase >> bit) % 2 * 2 :]
                evens, odds = phases[phase & ~(1 << bit)], phases[phase | (1 << bit)]
                pixels = ()
                for cell in tl.static_range(len(evens)):
                    pixels += (taps[0] * evens[cell] + taps[1] * odds[cell],)
                results += (pixels,)
            phases = results
    return phases


@triton.jit
def _compute_matrix_grad(matrix: tl.tuple, phases: tl.tuple, grad_results: tl.tuple) -> tl.tuple:
    """Return the gradient of `_apply_matrix` by `matrix`."""
    partial_results = ()  # For each axis, with the matrix applied along all others.
    for bit in tl.static_range(ceil_log2(len(phases))):
        partial_results += (_apply_matrix(matrix, phases, bit),)
    grad_matrix = ()
    for entry in tl.static_range(4):
        grads, pixels = (), ()
        for bit in tl.static_range(len(partial_results)):
            for phase in tl.static_range(len(phases)):
                if (phase >> bit) % 2 == entry // 2:
                    grads += grad_results[phase]
                    pixels += partial_results[bit][phase & ~(1 << bit) | (entry % 2 << bit)]
        grad_matrix += (compute_dot(grads, pixels),)
    return grad_matrix


@triton.jit
def _scale_details(low: tl.tuple, bands: tl.tuple, scales: tl.tuple, LEVELS_BELOW: tl.constexpr) -> tl.tuple:
    """Return `low`, and then the detail bands of `bands` times their scales."""
    results = (low,)
    for band in tl.static_range(1, len(bands)):
        results += (scale_tuple(bands[band], scales[(len(bands) - 1) * LEVELS_BELOW + band]),)
    return results


@triton.jit
def scale_subbands(
    fragment: tl.tuple,
    remaining: tl.tuple,
    params: PoolParams,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Transform `fragment` over LEVELS levels, scale the bands, and transform back."""
    if LEVELS == 0:
        result = scale_tuple(fragment, params.scales[0])
    else:
        LOW_ROWS: tl.constexpr = ROWS // BLOCK.row_step
        LOW_COLS: tl.constexpr = COLS // BLOCK.col_step
        bands = _apply_matrix(
            params.analysis, split_padded_phases(fragment, remaining, ROWS, COLS, LEVELS - 1, BLOCK)
        )
        low = scale_subbands(
            bands[0], halve_remaining(remaining), params, LOW_ROWS, LOW_COLS, LEVELS - 1, BLOCK
        )
        phases = _apply_matrix(params.synthesis, _scale_details(low, bands, params.scales, LEVELS - 1))
        result = _merge_phases(phases, ROWS, COLS, BLOCK)
    return result


@triton.jit
def compute_subband_grads(
    fragment: tl.tuple,
    grad_result: tl.tuple,
    remaining: tl.tuple,
    params: PoolParams,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Return the gradients of `scale_subbands` by `fragment` and by `params`."""
    if LEVELS == 0:
        grad_fragment = scale_tuple(grad_result, params.scales[0])
        zeros = repeat_value(tl.zeros_like(grad_fragment[0]), 4)
        grad_params = PoolParams(zeros, zeros, (compute_dot(fragment, grad_result),))
    else:
        LOW_ROWS: tl.constexpr = ROWS // BLOCK.row_step
        LOW_COLS: tl.constexpr = COLS // BLOCK.col_step
        phases = split_padded_phases(fragment, remaining, ROWS, COLS, LEVELS - 1, BLOCK)
        grad_phases = _split_phases(grad_result, ROWS, COLS, BLOCK)
        bands = _apply_matrix(params.analysis, phases)
        grad_scaled = _apply_matrix(transpose_matrix(params.synthesis), grad_phases)
        low_remaining = halve_remaining(remaining)
        low = scale_subbands(bands[0], low_remaining, params, LOW_ROWS, LOW_COLS, LEVELS - 1, BLOCK)
        grad_low, coarser = compute_subband_grads(
            bands[0], grad_scaled[0], low_remaining, params, LOW_ROWS, LOW_COLS, LEVELS - 1, BLOCK
        )
        grad_bands = _scale_details(grad_low, grad_scaled, params.scales, LEVELS - 1)
        grad_fragment = merge_phase_grads(
            _apply_matrix(transpose_matrix(params.analysis), grad_bands), remaining, ROWS, COLS, LEVELS - 1,
            BLOCK,
        )  # fmt: skip
        grad_analysis = add_tuples(
            coarser.analysis, _compute_matrix_grad(params.analysis, phases, grad_bands)
        )
        scaled = _scale_details(low, bands, params.scales, LEVELS - 1)
        grad_synthesis = add_tuples(
            coarser.synthesis, _compute_matrix_grad(params.synthesis, scaled, grad_phases)
        )
        grad_scales = coarser.scales
        for band in tl.static_range(1, BLOCK.phase_count):
            grad_scales += (compute_dot(bands[band], grad_scaled[band]),)
        grad_params = PoolParams(grad_analysis, grad_synthesis, grad_scales)
    return grad_fragment, grad_params
