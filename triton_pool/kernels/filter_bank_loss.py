"""The alias-cancellation and perfect-reconstruction losses of a stack of (4, taps) filter banks.

The tensors are tiny. These kernels exist to save host time: the reference takes about 50 operators.
"""

import math

import triton
import triton.language as tl

from triton_pool.core.options import LossTerms
from triton_pool.runtime.custom_op import TensorMeta
from triton_pool.runtime.launch import Launch


@triton.jit
def loss_forward_kernel(
    banks_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    bank_count: tl.tensor,
    tap_count: tl.tensor,
    BLOCK: tl.constexpr,
    ALIAS: tl.constexpr,
    RECONSTRUCTION: tl.constexpr,
) -> None:
    """One program sums over all banks."""
    DTYPE: tl.constexpr = loss_ptr.dtype.element_ty
    total = tl.zeros((BLOCK,), DTYPE)
    bank = bank_count * 0
    while bank < bank_count:
        bank_ptr = banks_ptr + bank * 4 * tap_count
        alias, reconstruction = _compute_residuals(
            bank_ptr, tap_count, tl.arange(0, BLOCK), DTYPE, ALIAS, RECONSTRUCTION
        )
        total += alias * alias + reconstruction * reconstruction
        bank += 1
    tl.store(loss_ptr, tl.sum(total))


def plan_forward(terms: LossTerms, tensors: dict[str, TensorMeta]) -> list[Launch]:
    *stack_shape, _, tap_count = tensors["banks"].shape
    launch = Launch(
        loss_forward_kernel,
        1,
        num_warps=1,
        banks_ptr=tensors["banks"],
        loss_ptr=tensors["loss"],
        bank_count=math.prod(stack_shape),
        tap_count=tap_count,
        BLOCK=_get_block_size(tap_count),
        ALIAS=terms.alias,
        RECONSTRUCTION=terms.reconstruction,
    )
    return [launch]


@triton.jit
def loss_backward_kernel(
    grad_loss_ptr: tl.tensor,
    banks_ptr: tl.tensor,
    grad_banks_ptr: tl.tensor,
    tap_count: tl.tensor,
    BLOCK: tl.constexpr,
    ALIAS: tl.constexpr,
    RECONSTRUCTION: tl.constexpr,
    GRAD_SCALE: tl.constexpr,
) -> None:
    """Each program computes the gradient at one tap index, in all four filters of one bank."""
    DTYPE: tl.constexpr = grad_loss_ptr.dtype.element_ty
    bank_offset = tl.program_id(0) // tap_count * 4 * tap_count
    tap = tl.program_id(0) % tap_count
    other_taps = tl.arange(0, BLOCK)  # Of the filter that this one is convolved with.
    bank_ptr = banks_ptr + bank_offset
    alias, reconstruction = _compute_residuals(
        bank_ptr, tap_count, tap + other_taps, DTYPE, ALIAS, RECONSTRUCTION
    )
    for row in tl.static_range(4):
        other_filter = tl.load(
            bank_ptr + (row + 2) % 4 * tap_count + other_taps, other_taps < tap_count, 0.0
        ).to(DTYPE)
        dec_tap = tap if row < 2 else other_taps
        residual = reconstruction + tl.where(dec_tap % 2 == 0, alias, -alias)
        grad = tl.load(grad_loss_ptr) * (2 * GRAD_SCALE) * tl.sum(residual * other_filter)
        tl.store(
            grad_banks_ptr + bank_offset + row * tap_count + tap, grad.to(grad_banks_ptr.dtype.element_ty)
        )


def plan_backward(terms: LossTerms, tensors: dict[str, TensorMeta]) -> list[Launch]:
    *stack_shape, _, tap_count = tensors["banks"].shape
    launch = Launch(
        loss_backward_kernel,
        math.prod(stack_shape) * tap_count,
        num_warps=1,
        grad_loss_ptr=tensors["grad_loss"],
        banks_ptr=tensors["banks"],
        grad_banks_ptr=tensors["grad_banks"],
        tap_count=tap_count,
        BLOCK=_get_block_size(tap_count),
        ALIAS=terms.alias,
        RECONSTRUCTION=terms.reconstruction,
        GRAD_SCALE=float(terms.grad_scale),
    )
    return [launch]


def _get_block_size(tap_count: int) -> int:
    """A block holds the full convolution of two filters."""
    return max(32, triton.next_power_of_2(2 * tap_count))


@triton.jit
def _compute_residuals(
    bank_ptr: tl.tensor,
    tap_count: tl.tensor,
    indices: tl.tensor,
    DTYPE: tl.constexpr,
    ALIAS: tl.constexpr,
    RECONSTRUCTION: tl.constexpr,
) -> tl.tuple:
    """Return both residuals at `indices`, with zeros for one whose flag is false."""
    alias, reconstruction = tl.zeros(indices.shape, DTYPE), tl.zeros(indices.shape, DTYPE)
    tap = tap_count * 0
    while tap < tap_count:
        mask = (indices >= tap) & (indices - tap < tap_count)
        for filter_index in tl.static_range(2):
            rec = tl.load(bank_ptr + (2 + filter_index) * tap_count + indices - tap, mask, 0.0).to(DTYPE)
            product = tl.load(bank_ptr + filter_index * tap_count + tap).to(DTYPE) * rec
            if ALIAS:
                alias += tl.where(tap % 2 == 0, product, -product)
            if RECONSTRUCTION:
                reconstruction += product
        tap += 1
    if RECONSTRUCTION:
        reconstruction -= tl.where(indices == tap_count - 1, 2.0, 0.0)
    return alias, reconstruction
