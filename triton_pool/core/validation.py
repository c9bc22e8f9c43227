"""Validation of the public functions' tensors. Both backends call it before any work starts."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triton_pool.core import filter_banks
from triton_pool.core.filter_banks import FLOAT_DTYPES, Wavelet, get_constant
from triton_pool.core.geometry import Dims, Size, count_bands, double_size
from triton_pool.core.options import PoolOptions, Sizes, WindowOptions, check_length, check_per_axis

Weights = Tensor | Sequence[float] | None
_AXIS_NAMES = {1: "L", 2: "H, W", 3: "D, H, W"}


def check_input(x: Tensor, rank: int, name: str = "x", any_batch: bool = False) -> None:
    """Check an input of `rank` spatial axes. With `any_batch`, it may have any leading dimensions."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if x.is_nested else x.layout} one")
    shape = x.shape
    if not (0 < len(shape) - rank < 3 or (any_batch and len(shape) >= rank)):
        axes = _AXIS_NAMES[rank]
        expected = f"(..., {axes})" if any_batch else f"(N, C, {axes}) or (C, {axes})"
        raise ValueError(f"{name} must have shape {expected}, got {tuple(shape)}")
    for axis in range(-rank, 0):
        if shape[axis] == 0:
            raise ValueError(
                f"{name} must have at least one sample along each axis, got shape {tuple(shape)}"
            )
    if not any_batch and shape[-rank - 1] == 0:
        raise ValueError(f"{name} must have at least one channel, got shape {tuple(shape)}")


def format_shape(size: Sequence[int]) -> str:
    return "×".join([f"{n}" for n in size])


def check_device(tensor: Tensor, x: Tensor, name: str) -> None:
    if tensor.device != x.device:
        raise ValueError(
            f"{name} must be on the input's device, {x.device}, got {tensor.device}. "
            f"Move the layer or the tensor with .to('{x.device}')"
        )


def check_poolable(x: Tensor, rank: int, options: WindowOptions | PoolOptions) -> None:
    check_input(x, rank)
    size = x.shape[-rank:]
    for output_length in options.get_output_size(size):
        if output_length < 1:
            window = (
                [options.size] * 2
                if isinstance(options, WindowOptions)
                else double_size([1] * rank, options.dims)
            )
            raise ValueError(
                f"x is too small for one output: its {format_shape(size)} map, with any padding, "
                f"must hold a {format_shape(window)} window"
            )


def get_filters(x: Tensor, wavelet: Wavelet, for_synthesis: bool = False) -> Tensor:
    """Return the (4, taps) bank of `wavelet` on the device of `x`."""
    wavelet = filter_banks.resolve_wavelet(wavelet)
    if isinstance(wavelet, str):
        if for_synthesis:
            filter_banks.check_synthesis_output(wavelet)
        return get_constant(filter_banks.get_fixed_bank(wavelet).taps, x)
    filter_banks.check_filters(wavelet, "wavelet")
    check_device(wavelet, x, "wavelet (the filters)")
    return wavelet


def _get_weights(x: Tensor, weights: Tensor | Sequence[float], options: PoolOptions) -> Tensor:
    if isinstance(weights, Tensor):
        if weights.dtype not in FLOAT_DTYPES:
            raise TypeError(f"weights must be floating-point, got {weights.dtype}")
        check_device(weights, x, "weights")
    else:
        weights = _convert_weight_list(x, weights)
    if weights.shape != (count := count_bands(options.levels, options.dims),):
        raise ValueError(
            f"weights must hold {count} values for levels={options.levels}, one for each band, "
            f"got shape {tuple(weights.shape)}"
        )
    return weights


def _convert_weight_list(x: Tensor, weights: Any) -> Tensor:
    if isinstance(weights, np.ndarray):
        weights = weights.tolist()
    if not isinstance(weights, (list, tuple, range)) or not all(isinstance(w, numbers.Real) for w in weights):
        raise TypeError(f"weights must be one tensor, a list of numbers or None, got {weights!r}")
    if torch.compiler.is_compiling():  # The numbers may be symbolic.
        return torch.tensor(weights, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
    return get_constant(filter_banks.to_json([float(w) for w in weights]), x)


def prepare_pool_operands(
    x: Tensor, rank: int, wavelet: Wavelet, weights: Weights, options: PoolOptions
) -> tuple[Tensor, Tensor | None, PoolOptions]:
    """Validate a pool's arguments. Return its filters, its weights and the options to run them with."""
    check_poolable(x, rank, options)
    wavelet = filter_banks.resolve_wavelet(wavelet)
    if isinstance(wavelet, str):
        bank = filter_banks.get_fixed_bank(wavelet)
        if not bank.reconstructs:
            filter_banks.check_pool_output(wavelet, options.levels, weights is not None)
        elif weights is None:  # The deeper levels cancel, and only the first low-pass band is left.
            taps = {"mean": bank.mean_taps, "energy": bank.energy_taps, "none": bank.taps}[options.norm]
            low_pass_options = PoolOptions(
                1, options.mode, options.ceil_mode, "none", options.relu, dims=options.dims
            )
            return get_constant(taps, x), None, low_pass_options
    return get_filters(x, wavelet), None if weights is None else _get_weights(x, weights, options), options


def get_upsampled_size(y: Tensor, rank: int, dims: Dims, output_size: Sizes | None) -> Size:
    """Validate the arguments of upsampling, and return the spatial size of its result."""
    check_input(y, rank, "y")
    band_count, channels, full_size = 2 ** len(dims), y.shape[-rank - 1], double_size(y.shape[-rank:], dims)
    if channels % band_count:
        raise ValueError(
            f"y must hold {band_count} bands, so its channels must be a multiple of {band_count}, "
            f"got {channels}"
        )
    if output_size is None:
        return full_size
    size = check_per_axis(output_size, "output_size", rank, check_length)
    for axis in range(rank):
        if not 0 <= full_size[axis] - size[axis] <= int(axis + 2 in dims):
            raise ValueError(
                f"output_size must be {full_size}, or one less along any halved axis, for bands of "
                f"{format_shape(y.shape[-rank:])}, got {size}"
            )
    return size
