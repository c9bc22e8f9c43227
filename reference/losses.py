"""How far a filter bank is from being a wavelet (Wolter and Garcke, section 3.6)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_pool.core.filter_banks import check_filters
from triton_pool.core.geometry import get_compute_dtype
from triton_pool.reference.precision import scale_gradient


def alias_cancellation_loss(filters: Tensor) -> Tensor:
    """Equation 13: ‖(h₀·s) ∗ f₀ + (h₁·s) ∗ f₁‖², with s = (1, −1, 1, …)."""
    return sum_losses(_check_and_upcast(filters), alias=True, reconstruction=False)


def perfect_reconstruction_loss(filters: Tensor) -> Tensor:
    """Equation 14: ‖h₀ ∗ f₀ + h₁ ∗ f₁ − 2·e‖², with e the unit vector at index taps − 1."""
    return sum_losses(_check_and_upcast(filters), alias=False, reconstruction=True)


def orthogonality_loss(filters: Tensor) -> Tensor:
    """‖f₀ − flip(h₀)‖² + ‖f₁ − flip(h₁)‖², which is 0 when synthesis is the transpose of analysis."""
    filters = _check_and_upcast(filters)
    return (filters[2:] - filters[:2].flip(1)).square().sum()


def sum_losses(banks: Tensor, alias: bool, reconstruction: bool, grad_scale: str = "1.0") -> Tensor:
    """Sum the selected losses over banks of shape (..., 4, taps)."""
    banks = scale_gradient(banks.to(get_compute_dtype(banks.dtype)), grad_scale)
    residuals = []
    if alias:
        residuals.append(compute_alias_residual(banks))
    if reconstruction:
        residuals.append(compute_reconstruction_residual(banks))
    return torch.stack(residuals).square().sum()


def compute_alias_residual(filters: Tensor) -> Tensor:
    """For banks of shape (..., 4, taps)."""
    signs = 1 - 2 * (torch.arange(filters.shape[-1], device=filters.device) % 2)
    return _convolve(filters[..., :2, :] * signs, filters[..., 2:, :]).sum(-2)


def compute_reconstruction_residual(filters: Tensor) -> Tensor:
    """For banks of shape (..., 4, taps)."""
    taps = filters.shape[-1]
    impulse = torch.arange(2 * taps - 1, device=filters.device) == taps - 1
    return _convolve(filters[..., :2, :], filters[..., 2:, :]).sum(-2) - 2 * impulse


def _convolve(h: Tensor, f: Tensor) -> Tensor:
    """Full convolution along the last dimension."""
    taps = h.shape[-1]
    products = h[..., :, None] * f[..., None, :]
    # Reshaping to rows that are one shorter shifts row k by k, so that each column is an anti-diagonal.
    sheared = F.pad(products, (0, taps)).flatten(-2)[..., : taps * (2 * taps - 1)]
    return sheared.unflatten(-1, (taps, 2 * taps - 1)).sum(-2)


def _check_and_upcast(filters: Tensor) -> Tensor:
    check_filters(filters, "filters")
    return filters.to(get_compute_dtype(filters.dtype))
