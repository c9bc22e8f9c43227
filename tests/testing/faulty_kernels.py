"""Triton pools with fault injection. They are correct unless `fault` names a common bug."""

import functools

import torch
import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def get_coords(x_strides, y_strides, y_shape, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    """Return each thread's output row and column, its offsets to its plane of x and into y, and its mask."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    batch, channels, rows, cols = y_shape
    row, col = index // cols % rows, index % cols
    if FAULT == "assumes a square input":
        row = index // rows % rows
    n, c = index // (cols * rows * channels), index // (cols * rows) % channels
    mask = n < batch
    if FAULT == "masks the last element":
        mask = index < batch * channels * rows * cols - 1
    y_offsets = n * y_strides[0] + c * y_strides[1] + row * y_strides[2] + col * y_strides[3]
    return row, col, n * x_strides[0] + c * x_strides[1], y_offsets, mask


@triton.jit
def max_pool_forward_kernel(
    x_ptr, y_ptr, argmax_ptr, x_strides, y_strides, y_shape, FAULT: tl.constexpr, BLOCK: tl.constexpr
):
    row, col, plane_offsets, y_offsets, mask = get_coords(x_strides, y_strides, y_shape, FAULT, BLOCK)
    maximum = tl.full([BLOCK], float("-inf"), x_ptr.dtype.element_ty)
    if FAULT == "initializes to zero":
        maximum = tl.zeros([BLOCK], x_ptr.dtype.element_ty)
    if FAULT == "initializes to a finite value":
        maximum = tl.full([BLOCK], -65504.0, x_ptr.dtype.element_ty)
    argmax = tl.zeros([BLOCK], tl.int32)
    for k in tl.static_range(4):
        x_offsets = plane_offsets + (2 * row + k // 2) * x_strides[2] + (2 * col + k % 2) * x_strides[3]
        value = tl.load(x_ptr + x_offsets, mask | (FAULT == "loads without a mask"))
        is_greater = value >= maximum if FAULT == "selects the last of tied values" else value > maximum
        is_greater |= value != value
        argmax = tl.where(is_greater, k, argmax)
        maximum = tl.maximum(maximum, value) if FAULT == "drops NaN" else tl.where(is_greater, value, maximum)
    if FAULT == "rounds to float16":
        maximum = maximum.to(tl.float16)
    if FAULT == "rounds to float32":
        maximum = maximum.to(tl.float32)
    tl.store(y_ptr + y_offsets, maximum, mask | (FAULT == "stores without a mask"))
    tl.store(argmax_ptr + y_offsets, argmax, mask)
    if FAULT == "overwrites its input":
        tl.store(x_ptr + x_offsets, 0.0, mask)


@triton.jit
def max_pool_backward_kernel(
    dx_ptr,
    dy_ptr,
    argmax_ptr,
    x_ptr,
    x_strides,
    dy_strides,
    y_shape,
    FAULT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, col, plane_offsets, dy_offsets, mask = get_coords(x_strides, dy_strides, y_shape, FAULT, BLOCK)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    grad = tl.load(dy_ptr + (index if FAULT == "assumes a contiguous output gradient" else dy_offsets), mask)
    argmax = tl.load(argmax_ptr + index, mask)
    window_offsets = plane_offsets + 2 * row * x_strides[2] + 2 * col * x_strides[3]
    for k in tl.static_range(4):
        x_offsets = window_offsets + k // 2 * x_strides[2] + k % 2 * x_strides[3]
        is_max = argmax == (k % 2 * 2 + k // 2 if FAULT == "transposes the gradient's window" else k)
        if FAULT == "copies the gradient to all tied values":
            max_offsets = window_offsets + argmax // 2 * x_strides[2] + argmax % 2 * x_strides[3]
            is_max = tl.load(x_ptr + x_offsets, mask) == tl.load(x_ptr + max_offsets, mask)
        tl.store(dx_ptr + x_offsets, tl.where(is_max, grad, 0.0), mask)


@triton.jit
def mean_pool_kernel(
    x_ptr, y_ptr, x_strides, y_strides, y_shape,
    IS_BACKWARD: tl.constexpr, FAULT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A 3×3 mean with stride 1 and padding 1. The backward pass adds y / 9 to each window of x."""
    row, col, plane_offsets, y_offsets, mask = get_coords(x_strides, y_strides, y_shape, FAULT, BLOCK)
    height, width = y_shape[2], y_shape[3]
    compute_dtype: tl.constexpr = tl.float64 if y_ptr.dtype.element_ty == tl.float64 else tl.float32
    total = tl.zeros([BLOCK], y_ptr.dtype.element_ty if FAULT == "sums in the input dtype" else compute_dtype)
    if IS_BACKWARD:
        grad = tl.load(y_ptr + y_offsets, mask).to(compute_dtype)
        grad /= 1 if FAULT == "omits the gradient's divisor" else 9
    for k in tl.static_range(9):
        h, w = row + (k // 3 - 1), col + (k % 3 - 1)
        in_bounds = mask & (h >= 0) & (h < height) & (w >= 0) & (w < width)
        if FAULT == "masks the plane but not the row":
            in_bounds = mask & (h * width + w >= 0) & (h * width + w < height * width)
        x_offsets = plane_offsets + h * x_strides[2] + w * x_strides[3]
        if not IS_BACKWARD:
            total += tl.load(x_ptr + x_offsets, in_bounds, 0.0)
        elif FAULT == "stores where windows overlap":
            tl.store(x_ptr + x_offsets, grad, in_bounds)
        else:
            tl.atomic_add(x_ptr + x_offsets, grad, in_bounds | (FAULT == "adds without a mask"))
    if not IS_BACKWARD:
        tl.store(y_ptr + y_offsets, total / 9, mask)


def compute_grid(y, fault):
    return (min(1, y.numel()) if fault == "launches one program" else triton.cdiv(y.numel(), BLOCK),)


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        batch, channels, height, width = x.shape
        rows = triton.cdiv(height, 2) if fault == "rounds the output size up" else height // 2
        y = x.new_empty(batch, channels, rows, width // 2)
        argmax = torch.empty_like(y, dtype=torch.int8)
        x_strides = x.contiguous().stride() if fault == "ignores strides" else x.stride()
        max_pool_forward_kernel[compute_grid(y, fault)](
            x, y, argmax, x_strides, y.stride(), tuple(y.shape), fault, BLOCK
        )
        ctx.save_for_backward(x, argmax)
        ctx.fault = fault
        MaxPool.last_argmax = argmax
        return y

    @staticmethod
    def backward(ctx, dy):
        x, argmax = ctx.saved_tensors
        if ctx.fault == "saves its indices in a global":
            argmax = MaxPool.last_argmax
        dx = x.new_empty(x.shape) if ctx.fault == "leaves the odd edge unwritten" else x.new_zeros(x.shape)
        max_pool_backward_kernel[compute_grid(dy, ctx.fault)](
            dx, dy, argmax, x.contiguous(), dx.stride(), dy.stride(), tuple(dy.shape), ctx.fault, BLOCK
        )
        return dx, None


class MeanPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        y = x.new_empty(x.shape)
        ctx.fault = fault
        mean_pool_kernel[compute_grid(y, fault)](
            x, y, x.stride(), y.stride(), tuple(y.shape), False, fault, BLOCK
        )
        return y

    @staticmethod
    def backward(ctx, dy):
        dx = dy.new_zeros(dy.shape, dtype=torch.promote_types(dy.dtype, torch.float32))
        mean_pool_kernel[compute_grid(dy, ctx.fault)](
            dx, dy, dx.stride(), dy.stride(), tuple(dy.shape), True, ctx.fault, BLOCK
        )
        return dx.to(dy.dtype), None


def max_pool(x, fault=""):
    return MaxPool.apply(x, fault)


def mean_pool(x, fault=""):
    return MeanPool.apply(x, fault)


def max_pool_from_zero(x):
    """A faulty pool with an importable name, for replay lines."""
    return max_pool(x, "initializes to zero")


def max_pool_oracle(x):
    return torch.nn.functional.max_pool2d(x, 2)


mean_pool_oracle = functools.partial(torch.nn.functional.avg_pool2d, kernel_size=3, stride=1, padding=1)
