"""The losses that keep a learned filter bank a wavelet."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from triton_pool.compat.torch_internals import is_dtensor, is_under_fsdp
from triton_pool.core.filter_banks import check_filters
from triton_pool.core.options import LossTerms
from triton_pool.core.signatures import copy_doc_sections
from triton_pool.functional import mark_fx_leaf
from triton_pool.modules import WaveletLayer, check_bank_is_gathered
from triton_pool.ops.filter_bank_loss import filter_bank_loss_op
from triton_pool.reference import losses as reference
from triton_pool.runtime import backend

__all__ = ["alias_cancellation_loss", "orthogonality_loss", "perfect_reconstruction_loss", "wavelet_loss"]


@mark_fx_leaf
def alias_cancellation_loss(filters: Tensor) -> Tensor:
    """Return ‖(h₀·s) ∗ f₀ + (h₁·s) ∗ f₁‖², with s = (1, −1, 1, …) and ∗ the full convolution.

    Args:
        filters: A (4, taps) tensor with the rows h₀, h₁, f₀, f₁: dec_lo, dec_hi, rec_lo and rec_hi.

    Returns:
        A scalar, in float64 if `filters` is and else in float32.

    Raises:
        TypeError: `filters` is not a floating-point tensor.
        ValueError: Its shape is not (4, taps) with an even number of taps up to 128.
    """
    check_filters(filters, "filters")
    return _loss(filters, alias=True, reconstruction=False)


@mark_fx_leaf
def perfect_reconstruction_loss(filters: Tensor) -> Tensor:
    """Return ‖h₀ ∗ f₀ + h₁ ∗ f₁ − 2·e‖², with e the unit vector at index taps − 1."""
    check_filters(filters, "filters")
    return _loss(filters, alias=False, reconstruction=True)


@mark_fx_leaf
def orthogonality_loss(filters: Tensor) -> Tensor:
    """Return ‖f₀ − flip(h₀)‖² + ‖f₁ − flip(h₁)‖², which is 0 if synthesis is the transpose of analysis."""
    return reference.orthogonality_loss(filters)


copy_doc_sections(
    alias_cancellation_loss, perfect_reconstruction_loss, orthogonality_loss,
    reference.alias_cancellation_loss, reference.perfect_reconstruction_loss, reference.orthogonality_loss,
)  # fmt: skip


def wavelet_loss(module: nn.Module) -> Tensor:
    """Sum the alias cancellation and perfect reconstruction losses of every learned bank in `module`.

    Add it to the training loss, so that learned filters stay a wavelet.

    Args:
        module: A model, or a single layer. A bank that several layers share counts once.

    Returns:
        A scalar, which is 0 if `module` learns no bank.

    Raises:
        TypeError: `module` is not a module.
        RuntimeError: A bank is sharded and not gathered, as under FSDP before the forward pass.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    # Banks that stack share one launch.
    groups: dict[tuple, list[Tensor]] = {}
    seen_ids: set[int] = set()  # Layers may share a bank.
    for name, layer in module.named_modules():
        if isinstance(layer, WaveletLayer) and not isinstance(source := layer.bank_source, str):
            if id(source) in seen_ids:
                continue
            seen_ids.add(id(source))
            bank, grad_scale = _gather_bank(layer), layer.grad_scale_text
            check_bank_is_gathered(bank, name)
            groups.setdefault((grad_scale, bank.shape[1], bank.dtype, bank.device), []).append(bank)
    if not groups:
        tensors = [*module.parameters(), *module.buffers()]
        return torch.zeros((), device=tensors[0].device if tensors else None)
    terms = [
        _loss(torch.stack(banks) if len(banks) > 1 else banks[0], True, True, grad_scale)
        for (grad_scale, *_), banks in groups.items()
    ]
    return functools.reduce(operator.add, (term.to(terms[0].device) for term in terms))


def _gather_bank(layer: WaveletLayer) -> Tensor:
    """FSDP shards a bank outside its layer's forward pass."""
    if is_under_fsdp(layer) and not any(map(is_dtensor, layer.parameters())):
        if layer.bank_in_forward is None:
            raise RuntimeError(
                "under FSDP, call wavelet_loss after the model's forward pass, which gathers the filters"
            )
        return layer.bank_in_forward
    return _gather_tensor(layer.bank)


def _gather_tensor(bank: Any) -> Tensor:
    return bank.full_tensor() if is_dtensor(bank) else bank


@mark_fx_leaf
def _loss(banks: Tensor, alias: bool, reconstruction: bool, grad_scale: str = "1.0") -> Tensor:
    """Pickled `torch.fx` graphs refer to this function by its name."""
    terms, banks = LossTerms(alias, reconstruction, grad_scale), _gather_tensor(banks)
    if backend.uses_kernels(banks):
        return filter_bank_loss_op(terms, banks)[0]
    return reference.sum_losses(banks, *terms)
