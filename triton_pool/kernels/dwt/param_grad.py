"""The reduction that gives the gradients of filters and weights, in a fixed order and without atomics.

Each program of a backward kernel writes one column of partial sums, whose rows `ParamConfig` describes. One
small launch then adds up the columns.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_pool.kernels.common.fragments import compute_dot, stack_pixels
from triton_pool.kernels.dwt.config import ParamConfig
from triton_pool.kernels.dwt.operands import compute_2d_energy_gain, compute_gain, get_weight_index
from triton_pool.ops.dwt import Scaling
from triton_pool.runtime.custom_op import TensorMeta
from triton_pool.runtime.launch import Launch

_BLOCK_COLS = tl.constexpr(4096)


@triton.jit
def flatten_tap_grads(grad_taps: tl.tuple, FILTERS: tl.constexpr) -> tl.tuple:
    """Convert gradients of g, as [filter][tap], to the order of the filter bank."""
    values = ()
    for filter_index in tl.static_range(FILTERS.count):
        for tap in tl.static_range(FILTERS.taps):
            values += (grad_taps[filter_index][tap if FILTERS.is_synthesis else FILTERS.taps - 1 - tap],)
    return values


@triton.jit
def compute_scale_rows(grad_scales: tl.tuple, scales: tl.tuple, PARAMS: tl.constexpr) -> tl.tuple:
    """Return the values for the scale rows and the gain row of the partial sums."""
    values = grad_scales[: PARAMS.scale_rows]
    if PARAMS.gain_rows > 0:
        values += (compute_dot(scales, grad_scales),)
    return values


@triton.jit
def store_partials(
    partials_ptr: tl.tensor,
    grad_taps: tl.tuple,
    grad_scales: tl.tuple,
    scales: tl.tuple,
    mask: tl.tensor,
    PARAMS: tl.constexpr,
) -> None:
    """Sum the gradients over the channels and the unmasked threads, into this program's column.

    `grad_taps` is in the order of the filter bank.
    """
    values = grad_taps[: PARAMS.tap_rows] + compute_scale_rows(grad_scales, scales, PARAMS)
    thread_sums = tl.sum(stack_pixels(values), 1)
    rows = tl.arange(0, thread_sums.shape[1])
    sums = tl.sum(tl.where(mask, thread_sums, 0.0), 0)
    tl.store(
        partials_ptr + rows.to(tl.int64) * tl.num_programs(0) + tl.program_id(0), sums, rows < len(values)
    )


class _RowTerm(NamedTuple):
    row: tl.tensor
    factor: tl.tensor
    mask: tl.tensor


@triton.jit
def _sum_rows(partials_ptr: tl.tensor, col_count: tl.tensor, terms: tl.tuple) -> tl.tensor:
    """Return the sum of each `_RowTerm`'s row times its factor. All rows are read in one loop."""
    total = tl.zeros((_BLOCK_COLS,), partials_ptr.dtype.element_ty)
    col_start = col_count * 0
    while col_start < col_count:
        cols = col_start + tl.arange(0, _BLOCK_COLS)
        for i in tl.static_range(len(terms)):
            mask = terms[i].mask & (cols < col_count)
            values = tl.load(partials_ptr + terms[i].row * col_count.to(tl.int64) + cols, mask, 0.0)
            total += tl.where(mask, terms[i].factor * values, 0.0)
        col_start += _BLOCK_COLS
    return tl.sum(total)


@triton.jit
def reduce_partials_kernel(
    partials_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    grad_filters_ptr: tl.tensor,
    grad_weights_ptr: tl.tensor,
    col_count: tl.tensor,
    PARAMS: tl.constexpr,
    GRAD_SCALE: tl.constexpr,
) -> None:
    """Each program computes the gradient of one parameter: first the taps, and then the weights."""
    DTYPE: tl.constexpr = partials_ptr.dtype.element_ty
    TAP_COUNT: tl.constexpr = 0 if grad_filters_ptr is None else 4 * PARAMS.taps
    index = tl.program_id(0)
    gain = compute_gain(filters_ptr, DTYPE, PARAMS)
    one = tl.full((), 1, DTYPE)
    if grad_filters_ptr is not None:  # noqa: SIM102 (one condition is static, and the other is not)
        if index < TAP_COUNT:
            row = index - PARAMS.first_tap
            tap_term = _RowTerm(row, one, (row >= 0) & (row < PARAMS.tap_rows))
            terms = (tap_term,)
            if PARAMS.norm == "energy":
                # The gain depends on dec_lo. This is the derivative of its logarithm.
                slope = -2 * PARAMS.axis_count * compute_2d_energy_gain(filters_ptr, DTYPE, PARAMS)
                slope *= tl.load(filters_ptr + index).to(DTYPE)
                terms = tap_term, _RowTerm(PARAMS.tap_rows + PARAMS.scale_rows, slope, index < PARAMS.taps)
            grad_tap = _sum_rows(partials_ptr, col_count, terms) * GRAD_SCALE
            tl.store(grad_filters_ptr + index, grad_tap.to(grad_filters_ptr.dtype.element_ty))
    if grad_weights_ptr is not None:  # noqa: SIM102
        if index >= TAP_COUNT:
            band = index * 0 - 1
            for candidate in tl.static_range(PARAMS.scale_count):
                is_match = index - TAP_COUNT == get_weight_index(PARAMS.weight_indices, candidate)
                band = tl.where(is_match, candidate, band)
            grad_weight = gain * _sum_rows(
                partials_ptr, col_count, (_RowTerm(PARAMS.tap_rows + band, one, band >= 0),)
            )
            if PARAMS.log_weights:
                grad_weight *= tl.exp(tl.load(weights_ptr + index - TAP_COUNT).to(DTYPE))
            tl.store(grad_weights_ptr + index - TAP_COUNT, grad_weight.to(grad_weights_ptr.dtype.element_ty))


def plan_reduction(
    partials: TensorMeta, params: ParamConfig, scaling: Scaling, tensors: dict[str, TensorMeta]
) -> Launch:
    grad_filters, grad_weights = tensors.get("grad_filters"), tensors.get("grad_weights")
    tap_count = 4 * params.taps if grad_filters else 0
    weight_count = grad_weights.shape[0] if grad_weights else 0
    return Launch(
        reduce_partials_kernel,
        tap_count + weight_count,
        num_warps=16,
        partials_ptr=partials,
        filters_ptr=tensors["filters"],
        weights_ptr=tensors.get("weights"),
        grad_filters_ptr=grad_filters,
        grad_weights_ptr=grad_weights,
        col_count=partials.shape[1],
        PARAMS=params,
        GRAD_SCALE=float(scaling.grad_scale),
    )
