"""The public functions. They validate their arguments and select a backend.

An input is (N, C, L), (N, C, H, W) or (N, C, D, H, W), or the same without N, with any strides, in float16,
bfloat16, float32 or float64. Results keep its dtype, device and layout.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from triton_pool import reference
from triton_pool.core import validation
from triton_pool.core.coefficients import Details, run_wavedec, run_waverec
from triton_pool.core.filter_banks import Wavelet, get_constant
from triton_pool.core.geometry import Dims, apply_batched
from triton_pool.core.options import (
    PoolOptions,
    ResampleOptions,
    Sizes,
    WindowOptions,
    build_options,
    build_window_options,
    get_halved_dims,
)
from triton_pool.core.signatures import bind_rank, copy_doc_sections
from triton_pool.core.validation import Weights
from triton_pool.ops import multilevel, wavelet_pool, wavelet_resampling
from triton_pool.ops.det_pool import det_pool_op
from triton_pool.reference import determinant, pooling, resampling, transform
from triton_pool.runtime import backend


def mark_fx_leaf[Function: Callable](function: Function) -> Function:
    """Make `function` one node under `torch.fx.symbolic_trace`, whose proxies have no shape to validate.

    `fx.wrap` would apply only to callers in this file.
    """

    @functools.wraps(function)
    def call_or_record(*args: Any, **kwargs: Any) -> Any:
        if (
            not (args and type(args[0]) is Tensor)
            and (proxy := _find_proxy([*args, *kwargs.values()])) is not None
        ):
            return proxy.tracer.create_proxy("call_function", call_or_record, args, kwargs)
        return function(*args, **kwargs)

    # The compiler keeps a few graphs for each code object, so each function gets its own.
    call_or_record.__code__ = call_or_record.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return call_or_record  # type: ignore[return-value]


def _find_proxy(values: Sequence[Any]) -> fx.Proxy | None:
    for value in values:
        value = list(value.values()) if isinstance(value, dict) else value
        found = _find_proxy(value) if isinstance(value, (list, tuple)) else value
        if isinstance(found, fx.Proxy):
            return found
    return None


@mark_fx_leaf
def det_pool2d(
    x: Tensor,
    kernel_size: Sizes = 2,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    *,
    relu: bool = False,
) -> Tensor:
    """Determinant pooling: `max(X) * (1 + exp(-det(X)**2 / 2))` for each window X.

    Windows lie where `F.max_pool2d` puts them. Padding is −∞ for the maximum and 0 for the determinant.

    Args:
        x: A floating-point tensor of shape (N, C, H, W) or (C, H, W).
        kernel_size: The side of the square window, from 2 to 4.
        stride: The step between windows, for both axes or for each. It defaults to `kernel_size`.
        padding: The padding on each side, at most half of `kernel_size`.
        ceil_mode: Whether the output size rounds up.
        relu: Whether to pool `x.relu()`, in the same launch.

    Returns:
        A tensor with the shape that `F.max_pool2d` gives, and the dtype and layout of `x`.

    Raises:
        TypeError: `x` is not a dense floating-point tensor, or an option has the wrong type.
        ValueError: `x` has the wrong rank or is smaller than a window, or an option is out of range.
    """
    options = build_window_options(kernel_size, stride, padding, ceil_mode, relu)
    validation.check_poolable(x, 2, options)
    return apply_batched(
        _run_det_kernels if backend.uses_kernels(x) else determinant.compute_det_pool, x, 2, options
    )


def _run_det_kernels(x: Tensor, options: WindowOptions) -> Tensor:
    return det_pool_op(options, x)[0]


def _wavelet_pool(
    rank: int,
    x: Tensor,
    wavelet: Wavelet = "haar",
    *,
    levels: int = 2,
    weights: Weights = None,
    mode: str = "symmetric",
    ceil_mode: bool = False,
    norm: str = "mean",
    relu: bool = False,
    stride: Sizes = 2,
) -> Tensor:
    """Wavelet pooling: transform `x` over `levels` scales, drop the finest details, and invert the rest.

    Args:
        x: A floating-point tensor of shape (N, C, ...) or (C, ...), with as many spatial axes as the
            function's name says.
        wavelet: A PyWavelets name, a (4, taps) tensor with the rows dec_lo, dec_hi, rec_lo and rec_hi, or an
            object whose `filter_bank` holds those rows. Taps in tensors get their gradients.
        levels: The number of scales, from 1 to 8. With 1, only dec_lo is used.
        weights: A factor for each remaining band, coarsest first: (2ᵏ − 1)(levels − 1) + 1 of them for k
            halved axes. None means ones.
        mode: The padding mode: "zero", "constant", "symmetric", "reflect", "periodic" or
            "periodization" as in PyWavelets, or a `padding_mode` of `nn.Conv2d`.
        ceil_mode: Whether half of an odd size rounds up.
        norm: The gain for each halved axis: √½ for "mean", √½ / ‖dec_lo‖ for "energy", and 1 for "none".
        relu: Whether to pool `x.relu()`, in the same launches.
        stride: 2, or 1 or 2 for each axis. An axis of stride 1 is not filtered.

    Returns:
        A tensor of half the size along each axis of stride 2, with the dtype and layout of `x`.

    Raises:
        TypeError: `x` is not a dense floating-point tensor, or another argument has the wrong type.
        ValueError: `x` has the wrong rank or is too small, a tensor is on another device, or another
            argument has an invalid value.
    """
    options = build_options(
        PoolOptions, levels, mode, ceil_mode, norm, relu, dims=get_halved_dims(stride, rank)
    )
    return _run_pool(x, rank, wavelet, weights, options)


@mark_fx_leaf
def pool_for_layer(
    x: Tensor, wavelet: Wavelet, weights: Tensor | str | None, *options: Any, stride: Sequence[int] = (2, 2)
) -> Tensor:
    """The layers' entry point. Pickled `torch.fx` graphs refer to it by its name and signature.

    `options` are the fields of `PoolOptions`, of which layers set two more than the functions can. A frozen
    layer passes `weights` as JSON.
    """
    rank = len(stride)
    if isinstance(weights, str):
        validation.check_input(x, rank)
        weights = get_constant(weights, x)
    return _run_pool(
        x, rank, wavelet, weights, build_options(PoolOptions, *options, dims=get_halved_dims(stride, rank))
    )


def _run_pool(x: Tensor, rank: int, wavelet: Wavelet, weights: Weights, options: PoolOptions) -> Tensor:
    operands = validation.prepare_pool_operands(x, rank, wavelet, weights, options)
    pool = wavelet_pool.compute_pool if backend.uses_kernels(x) else pooling.compute_pool
    return apply_batched(pool, x, rank, *operands)


def _wavelet_down(
    rank: int,
    x: Tensor,
    wavelet: Wavelet = "haar",
    *,
    mode: str = "periodization",
    interleave: bool = False,
    norm: str = "none",
    stride: Sizes = 2,
) -> Tensor:
    """Lossless downsampling: one level of the wavelet transform, with its bands stacked on the channels.

    Args:
        x: A floating-point tensor of shape (N, C, ...) or (C, ...), with as many spatial axes as the
            function's name says.
        wavelet: As in `wavelet_pool2d`.
        mode: The padding mode, "periodization" or "zero".
        interleave: Whether each channel's bands are adjacent. Otherwise each band is a block of C channels.
        norm: "mean" multiplies all bands by √½ for each halved axis, and "none" doesn't scale them.
        stride: 2, or 1 or 2 for each axis. An axis of stride 1 is not filtered.

    Returns:
        A tensor with the dtype and layout of `x`. Each axis of stride 2 is halved, rounding up, and doubles
        the number of channels.

    Raises:
        TypeError: `x` is not a dense floating-point tensor, or another argument has the wrong type.
        ValueError: `x` has the wrong rank, or another argument has an invalid value.
    """
    options = build_options(ResampleOptions, mode, interleave, norm, dims=get_halved_dims(stride, rank))
    validation.check_input(x, rank)
    down = wavelet_resampling.downsample if backend.uses_kernels(x) else resampling.downsample
    return apply_batched(down, x, rank, validation.get_filters(x, wavelet), options, mixes_channels=True)


def _wavelet_up(
    rank: int,
    y: Tensor,
    wavelet: Wavelet = "haar",
    *,
    mode: str = "periodization",
    interleave: bool = False,
    norm: str = "none",
    output_size: Sizes | None = None,
    stride: Sizes = 2,
) -> Tensor:
    """The inverse of wavelet downsampling with the same options.

    Args:
        y: The stacked bands, as `wavelet_down2d` or its 1-D or 3-D form returns them.
        wavelet, mode, interleave, norm, stride: Those of the downsampling.
        output_size: The spatial size of the result. Along an axis of stride 2 it is twice that of `y`, which
            is the default, or one less.

    Returns:
        A tensor with the dtype and layout of `y`. Each axis of stride 2 halves the number of channels.

    Raises:
        TypeError: `y` is not a dense floating-point tensor, or another argument has the wrong type.
        ValueError: The channels of `y` are not a multiple of the number of bands, or another argument has
            an invalid value.
    """
    options = build_options(ResampleOptions, mode, interleave, norm, dims=get_halved_dims(stride, rank))
    size = validation.get_upsampled_size(y, rank, options.dims, output_size)
    filters = validation.get_filters(y, wavelet, for_synthesis=True)
    up = wavelet_resampling.upsample if backend.uses_kernels(y) else resampling.upsample
    return apply_batched(up, y, rank, filters, options, size, mixes_channels=True)


wavelet_pool1d = mark_fx_leaf(bind_rank(_wavelet_pool, 1))
wavelet_pool2d = mark_fx_leaf(bind_rank(_wavelet_pool, 2))
wavelet_pool3d = mark_fx_leaf(bind_rank(_wavelet_pool, 3))
wavelet_down1d = mark_fx_leaf(bind_rank(_wavelet_down, 1))
wavelet_down2d = mark_fx_leaf(bind_rank(_wavelet_down, 2))
wavelet_down3d = mark_fx_leaf(bind_rank(_wavelet_down, 3))
wavelet_up1d = mark_fx_leaf(bind_rank(_wavelet_up, 1))
wavelet_up2d = mark_fx_leaf(bind_rank(_wavelet_up, 2))
wavelet_up3d = mark_fx_leaf(bind_rank(_wavelet_up, 3))


@mark_fx_leaf
def wavedec(
    x: Tensor, wavelet: Wavelet = "haar", *, levels: int | None = 1, mode: str = "symmetric", axis: int = -1
) -> list[Any]:
    """The wavelet transform along one axis, as `pywt.wavedec` gives it: `[low, high, ...]`.

    Args:
        x: A floating-point tensor. Its other dimensions are batch dimensions, and may be empty.
        wavelet, mode: As in `wavelet_pool2d`.
        levels: The number of levels, from 0 to 32. None takes as many as `pywt.dwtn_max_level` allows.
        axis or axes: The dimension or dimensions to transform.

    Returns:
        A list of the low-pass band and then each level's details, coarsest first, in the dtype of `x`.

    Raises:
        TypeError: `x` is not a dense floating-point tensor, or another argument has the wrong type.
        ValueError: A transformed axis is missing or empty, or another argument has an invalid value.
    """
    return run_wavedec(_decompose, x, 1, axis, wavelet, levels, mode)


@mark_fx_leaf
def wavedec2(
    x: Tensor,
    wavelet: Wavelet = "haar",
    *,
    levels: int | None = 1,
    mode: str = "symmetric",
    axes: Sequence[int] = (-2, -1),
) -> list[Any]:
    """The wavelet transform along two axes, as `pywt.wavedec2` gives it: `[ll, (lh, hl, hh), ...]`."""
    return run_wavedec(_decompose, x, 2, axes, wavelet, levels, mode)


@mark_fx_leaf
def wavedec3(
    x: Tensor,
    wavelet: Wavelet = "haar",
    *,
    levels: int | None = 1,
    mode: str = "symmetric",
    axes: Sequence[int] = (-3, -2, -1),
) -> list[Any]:
    """The wavelet transform along three axes, as `pywt.wavedecn` gives it: `[low, {"aad": ...}, ...]`."""
    return run_wavedec(_decompose, x, 3, axes, wavelet, levels, mode)


@mark_fx_leaf
def waverec(
    coeffs: Sequence[Any], wavelet: Wavelet = "haar", *, mode: str = "symmetric", axis: int = -1
) -> Tensor:
    """The inverse of `wavedec`.

    Args:
        coeffs: The list that the transform returns. None, or a missing key of a dict, stands for zeros.
        wavelet, mode: Those of the transform.
        axis or axes: The dimension or dimensions that were transformed.

    Returns:
        The signal, in the promoted dtype of the bands. As in PyWavelets, an odd size comes back one larger.

    Raises:
        TypeError: An entry of `coeffs` or another argument has the wrong type.
        ValueError: The bands' shapes or devices don't match, or another argument has an invalid value.
    """
    return run_waverec(_reconstruct, coeffs, 1, axis, wavelet, mode)


@mark_fx_leaf
def waverec2(
    coeffs: Sequence[Any],
    wavelet: Wavelet = "haar",
    *,
    mode: str = "symmetric",
    axes: Sequence[int] = (-2, -1),
) -> Tensor:
    """The inverse of `wavedec2`."""
    return run_waverec(_reconstruct, coeffs, 2, axes, wavelet, mode)


@mark_fx_leaf
def waverec3(
    coeffs: Sequence[Any],
    wavelet: Wavelet = "haar",
    *,
    mode: str = "symmetric",
    axes: Sequence[int] = (-3, -2, -1),
) -> Tensor:
    """The inverse of `wavedec3`."""
    return run_waverec(_reconstruct, coeffs, 3, axes, wavelet, mode)


def _decompose(x: Tensor, filters: Tensor, levels: int, dims: Dims, mode: str) -> tuple[Tensor, Details]:
    implementation = multilevel if levels and backend.uses_kernels(x) else transform
    return implementation.compute_dwt(x, filters, levels, dims, mode)


def _reconstruct(low: Tensor, details: Details, *arguments: Any) -> Tensor:
    implementation = multilevel if details and backend.uses_kernels(low) else transform
    return implementation.compute_idwt(low, details, *arguments)


copy_doc_sections(wavedec, wavedec2, wavedec3)
copy_doc_sections(waverec, waverec2, waverec3)
for _name in globals().keys() & set(reference.__all__):
    copy_doc_sections(globals()[_name], getattr(reference, _name))
