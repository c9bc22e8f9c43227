"""The dtypes and layouts of the reference: it computes in at least float32, and rounds once."""

import contextlib

import torch
from torch import Tensor

from triton_pool.compat.torch_internals import is_exporting
from triton_pool.core.geometry import get_compute_dtype, is_channels_last, set_gradient_layout, to_layout


def upcast(x: Tensor, like: Tensor | None = None) -> Tensor:
    """Cast `x` to its compute dtype. Its gradient gets the layout of `like`, or else of `x`."""
    if is_exporting():  # For other strides, torch adds guards that it can't prove over the range of a `Dim`.
        return x.contiguous().to(get_compute_dtype(x.dtype))
    return set_gradient_layout(x, is_channels_last(x if like is None else like)).to(
        get_compute_dtype(x.dtype)
    )


def restore_format(y: Tensor, x: Tensor) -> Tensor:
    """Give `y` the dtype and the layout of `x`."""
    return to_layout(y.to(x.dtype), is_channels_last(x))


def scale_gradient(filters: Tensor, grad_scale: str) -> Tensor:
    """Return `filters` with their gradient multiplied by `grad_scale`."""
    if grad_scale == "1.0" or not (torch.is_grad_enabled() or torch.jit.is_tracing()):
        return filters
    return filters.detach() + float(grad_scale) * (filters - filters.detach())


def disable_autocast(x: Tensor) -> contextlib.AbstractContextManager:
    device_type = x.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return contextlib.nullcontext()
    return torch.autocast(device_type, enabled=False)
