"""Two correct pools in the styles of published Triton kernels, which `mutants.py` mutates."""

import functools

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

max_pool_oracle = functools.partial(F.max_pool2d, kernel_size=3, stride=2, padding=1)
mean_pool_oracle = functools.partial(F.avg_pool2d, kernel_size=2, ceil_mode=True)

CHANNEL_BLOCK = 32
MAX_POOL_BLOCK = 256
MEAN_POOL_BLOCK = 1024


@triton.jit
def _get_tile_coords(channels, rows, cols, BLOCK_C: tl.constexpr, BLOCK: tl.constexpr):
    """A program covers a block of channels by a block of output pixels, in one sample."""
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    pixel = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return tl.program_id(0), c, pixel // cols, pixel % cols, (c < channels) & (pixel < rows * cols)


@triton.jit
def max_pool_forward_kernel(
    x_ptr, y_ptr, argmax_ptr, x_strides, y_strides, channels, height, width, rows, cols,
    BLOCK_C: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    n, c, row, col, mask = _get_tile_coords(channels, rows, cols, BLOCK_C, BLOCK)
    plane_ptr = x_ptr + n * x_strides[0] + c * x_strides[1]
    maximum = tl.full([BLOCK_C, BLOCK], float("-inf"), x_ptr.dtype.element_ty)
    argmax = tl.full([BLOCK_C, BLOCK], -1, tl.int32)
    for k in tl.static_range(9):
        h, w = 2 * row + (k // 3 - 1), 2 * col + (k % 3 - 1)
        in_bounds = mask & (h >= 0) & (h < height) & (w >= 0) & (w < width)
        value = tl.load(plane_ptr + h * x_strides[2] + w * x_strides[3], mask=in_bounds, other=float("-inf"))
        is_greater = (value > maximum) | (value != value)
        maximum = tl.where(is_greater, value, maximum)
        argmax = tl.where(is_greater, h * width + w, argmax)
    offsets = n * y_strides[0] + c * y_strides[1] + row * y_strides[2] + col * y_strides[3]
    tl.store(y_ptr + offsets, maximum, mask=mask)
    tl.store(argmax_ptr + offsets, argmax, mask=mask)


@triton.jit
def max_pool_backward_kernel(
    dx_ptr, dy_ptr, argmax_ptr, dy_strides, argmax_strides, channels, height, width, rows, cols,
    BLOCK_C: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    n, c, row, col, mask = _get_tile_coords(channels, rows, cols, BLOCK_C, BLOCK)
    grad = tl.load(
        dy_ptr + n * dy_strides[0] + c * dy_strides[1] + row * dy_strides[2] + col * dy_strides[3], mask=mask
    )
    offsets = (
        n * argmax_strides[0] + c * argmax_strides[1] + row * argmax_strides[2] + col * argmax_strides[3]
    )
    argmax = tl.load(argmax_ptr + offsets, mask=mask)
    tl.atomic_add(dx_ptr + (n * channels + c) * height * width + argmax, grad, mask=mask & (argmax >= 0))


@triton.jit
def _upcast_value(value):
    return value.to(tl.float64 if value.dtype == tl.float64 else tl.float32)


@triton.jit
def _count_window_elements(row, col, height, width):
    return tl.where(2 * row + 1 < height, 2, 1) * tl.where(2 * col + 1 < width, 2, 1)


@triton.jit
def mean_pool_forward_kernel(x_ptr, y_ptr, strides, channels, height, width, rows, cols, BLOCK: tl.constexpr):
    """A program covers a block of output pixels in one plane."""
    n, c = tl.program_id(0), tl.program_id(1)
    pixel = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    row, col = pixel // cols, pixel % cols
    total = _upcast_value(tl.zeros([BLOCK], x_ptr.dtype.element_ty))
    for k in tl.static_range(4):
        h, w = 2 * row + k // 2, 2 * col + k % 2
        offsets = n * strides[0] + c * strides[1] + h * strides[2] + w * strides[3]
        total += _upcast_value(tl.load(x_ptr + offsets, mask=(h < height) & (w < width), other=0.0))
    mean = total / _count_window_elements(row, col, height, width)
    tl.store(y_ptr + (n * channels + c) * rows * cols + pixel, mean, mask=pixel < rows * cols)


@triton.jit
def mean_pool_backward_kernel(dx_ptr, dy_ptr, strides, channels, height, width, BLOCK: tl.constexpr):
    n, c = tl.program_id(0), tl.program_id(1)
    pixel = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    row, col = pixel // width // 2, pixel % width // 2
    mask = pixel < height * width
    dy = tl.load(dy_ptr + n * strides[0] + c * strides[1] + row * strides[2] + col * strides[3], mask=mask)
    dx = _upcast_value(dy) / _count_window_elements(row, col, height, width)
    tl.store(dx_ptr + (n * channels + c) * height * width + pixel, dx, mask=mask)


def _get_output_shape(x):
    return (*x.shape[:2], (x.shape[2] + 1) // 2, (x.shape[3] + 1) // 2)


def _compute_max_pool_grid(y):
    return len(y), triton.cdiv(y.shape[1], CHANNEL_BLOCK), triton.cdiv(y.shape[2:].numel(), MAX_POOL_BLOCK)


def _compute_mean_pool_grid(tensor):
    return *tensor.shape[:2], triton.cdiv(tensor.shape[2:].numel(), MEAN_POOL_BLOCK)


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        layout = torch.channels_last if x.stride(1) == 1 else torch.contiguous_format
        y = torch.empty(_get_output_shape(x), dtype=x.dtype, device=x.device, memory_format=layout)
        ctx.argmax = torch.empty_like(y, dtype=torch.int32)
        ctx.input_shape = x.shape
        max_pool_forward_kernel[_compute_max_pool_grid(y)](
            x,
            y,
            ctx.argmax,
            x.stride(),
            y.stride(),
            *x.shape[1:],
            *y.shape[2:],
            CHANNEL_BLOCK,
            MAX_POOL_BLOCK,
        )
        return y

    @staticmethod
    def backward(ctx, dy):
        dx = dy.new_zeros(ctx.input_shape, dtype=torch.promote_types(dy.dtype, torch.float32))
        strides = dy.stride(), ctx.argmax.stride()
        max_pool_backward_kernel[_compute_max_pool_grid(dy)](
            dx, dy, ctx.argmax, *strides, *dx.shape[1:], *dy.shape[2:], CHANNEL_BLOCK, MAX_POOL_BLOCK
        )
        return dx.to(dy.dtype)


class MeanPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.new_empty(_get_output_shape(x))
        ctx.input_shape = x.shape
        mean_pool_forward_kernel[_compute_mean_pool_grid(y)](
            x, y, x.stride(), *x.shape[1:], *y.shape[2:], MEAN_POOL_BLOCK
        )
        return y

    @staticmethod
    def backward(ctx, dy):
        dx = dy.new_empty(ctx.input_shape)
        mean_pool_backward_kernel[_compute_mean_pool_grid(dx)](
            dx, dy, dy.stride(), *dx.shape[1:], MEAN_POOL_BLOCK
        )
        return dx
