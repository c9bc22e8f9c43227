"""Converts learned layers into fixed ones, for inference."""

import contextlib
import json

import torch
from torch import Tensor, nn

from triton_pool import functional, modules
from triton_pool.core import filter_banks
from triton_pool.core.geometry import count_bands
from triton_pool.modules import FixedPool, WaveletLayer, WaveletPool, check_parameters_are_readable
from triton_pool.reference import pooling


class FrozenPool(FixedPool):
    """A learned pool after `freeze`. Its bank and its weights, which include the gain, are serialized.

    No constructor call could reproduce them, so its state dict holds them as one float64 tensor: the number
    of taps, the bank and the weights.
    """

    weights: str

    def _apply_pool(self, x: Tensor, log_weights: Tensor | None, relu: bool) -> Tensor:
        options = self.levels, self.mode, self.ceil_mode, self.norm, relu
        return functional.pool_for_layer(x, self.wavelet, self.weights, *options, stride=self.stride)

    def get_extra_state(self) -> Tensor:
        bank = self.get_bank_values()
        return bank.new_tensor([bank.shape[1], *bank.flatten().tolist(), *json.loads(self.weights)])

    def set_extra_state(self, state: Tensor) -> None:
        taps = int(state[0])
        bank, weights = state[1 : 1 + 4 * taps].view(4, taps), state[1 + 4 * taps :].tolist()
        if bank.tolist() != self.get_bank_values().tolist():  # Otherwise it keeps its name.
            self.wavelet = filter_banks.serialize_wavelet(bank)
        self.weights, self.levels = json.dumps(weights), _count_levels(len(weights), self)


class FrozenWaveletPool1d(FrozenPool, modules.WaveletPool1d):
    pass


class FrozenWaveletPool2d(FrozenPool, modules.WaveletPool2d):
    pass


class FrozenWaveletPool3d(FrozenPool, modules.WaveletPool3d):
    pass


_FROZEN_TYPES = (FrozenWaveletPool1d, FrozenWaveletPool2d, FrozenWaveletPool3d)


def _count_levels(band_count: int, layer: WaveletPool) -> int:
    return (band_count - 1) // (count_bands(2, layer.halved_dims) - 1) + 1


def get_band_weights(layer: WaveletPool) -> Tensor:
    """Return the weights in float64, coarsest band first."""
    if isinstance(layer, FrozenPool):
        return torch.tensor(json.loads(layer.weights), dtype=torch.float64)
    log_weights = getattr(layer, "log_weights", None)
    return (
        torch.ones(layer.band_count, dtype=torch.float64)
        if log_weights is None
        else log_weights.detach().cpu().double().exp()
    )


def compute_layer_gain(layer: WaveletPool) -> float:
    return float(pooling.compute_gain(layer.get_bank_values(), layer.norm, len(layer.halved_dims)))


def freeze[Model: nn.Module](model: Model) -> Model:
    """Convert every learned wavelet layer into a fixed one with the same output, in place.

    Where the deeper levels cancel, a frozen layer computes only the first low-pass band.

    Args:
        model: A model, or a single layer.

    Returns:
        `model`.

    Raises:
        TypeError: `model` is not a module, or holds a subclass of a learned layer.
        ValueError: A layer's parameters are not finite, or are on the meta device.
        RuntimeError: A sharding library has freed a layer's parameters.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers = {
        name or "the model": layer
        for name, layer in model.named_modules()
        if isinstance(layer, WaveletPool) and (isinstance(layer.bank, Tensor) or list(layer.parameters()))
    }
    # All states are computed first, so that an error leaves the model as it was.
    states = {layer: _build_frozen_state(layer, name) for name, layer in layers.items()}
    for layer, state in states.items():
        for name in ("wavelet", "filters", "log_weights", "taps", "init", "scaled", "grad_scale_text"):
            with contextlib.suppress(AttributeError):  # Each kind of layer has some of them.
                delattr(layer, name)
        # The same object, so that hooks and other references hold.
        layer.__class__ = _FROZEN_TYPES[layer.spatial_dims - 1]
        vars(layer).update(state)
    for module in model.modules():  # Down- and up-sampling run the same kernels either way.
        if isinstance(module, WaveletLayer) and isinstance(module.bank, Tensor):
            module.requires_grad_(False)
    return model


def _build_frozen_state(layer: WaveletPool, name: str) -> dict[str, object]:
    if type(layer).__module__ != modules.__name__:
        raise TypeError(
            f"{name} is a {type(layer).__name__}, and a subclass's behaviour would be lost by freezing"
        )
    check_parameters_are_readable(layer, name)
    bank = layer.bank
    serialized = (
        filter_banks.serialize_wavelet(bank.detach(), f"the bank of {name}")
        if isinstance(bank, Tensor)
        else bank
    )
    scales = get_band_weights(layer) * compute_layer_gain(layer)
    if not scales.isfinite().all():
        raise ValueError(f"{name} must have finite band weights, got {scales.tolist()}")
    # What is left of the deeper levels must be below the rounding of the layer's own arithmetic.
    is_float64 = any(parameter.dtype == torch.float64 for parameter in layer.parameters())
    error = filter_banks.compute_reconstruction_error(layer.get_bank_values().numpy())
    if (scales == scales[0]).all() and error * (layer.levels - 1) < (1e-13 if is_float64 else 2e-7):
        scales = scales[:1]
    weights = json.dumps(scales.tolist())
    return {
        "wavelet": serialized,
        "weights": weights,
        "levels": _count_levels(len(scales), layer),
        "norm": "none",
    }
