"""The wavelet transform and its inverse (Wolter and Garcke, section 3.2), one axis after the other.

Copies are made with their channels last in memory only because that halves the convolutions' time on a CPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_pool.compat.torch_internals import is_exporting, is_statically_true
from triton_pool.core.coefficients import Details, run_wavedec, run_waverec
from triton_pool.core.filter_banks import Wavelet
from triton_pool.core.geometry import (
    Dims,
    SubbandGeometry,
    get_analysis_geometry,
    get_synthesis_geometry,
    is_channels_last,
    move_channels_first,
    move_channels_last,
)
from triton_pool.reference.precision import disable_autocast, restore_format, upcast


def wavedec(
    x: Tensor, wavelet: Wavelet = "haar", *, levels: int | None = 1, mode: str = "symmetric", axis: int = -1
) -> list[Any]:
    """`triton_pool.wavedec` in plain PyTorch."""
    return run_wavedec(compute_dwt, x, 1, axis, wavelet, levels, mode)


def wavedec2(
    x: Tensor,
    wavelet: Wavelet = "haar",
    *,
    levels: int | None = 1,
    mode: str = "symmetric",
    axes: Sequence[int] = (-2, -1),
) -> list[Any]:
    """`triton_pool.wavedec2` in plain PyTorch."""
    return run_wavedec(compute_dwt, x, 2, axes, wavelet, levels, mode)


def wavedec3(
    x: Tensor,
    wavelet: Wavelet = "haar",
    *,
    levels: int | None = 1,
    mode: str = "symmetric",
    axes: Sequence[int] = (-3, -2, -1),
) -> list[Any]:
    """`triton_pool.wavedec3` in plain PyTorch."""
    return run_wavedec(compute_dwt, x, 3, axes, wavelet, levels, mode)


def waverec(
    coeffs: Sequence[Any], wavelet: Wavelet = "haar", *, mode: str = "symmetric", axis: int = -1
) -> Tensor:
    """`triton_pool.waverec` in plain PyTorch."""
    return run_waverec(compute_idwt, coeffs, 1, axis, wavelet, mode)


def waverec2(
    coeffs: Sequence[Any],
    wavelet: Wavelet = "haar",
    *,
    mode: str = "symmetric",
    axes: Sequence[int] = (-2, -1),
) -> Tensor:
    """`triton_pool.waverec2` in plain PyTorch."""
    return run_waverec(compute_idwt, coeffs, 2, axes, wavelet, mode)


def waverec3(
    coeffs: Sequence[Any],
    wavelet: Wavelet = "haar",
    *,
    mode: str = "symmetric",
    axes: Sequence[int] = (-3, -2, -1),
) -> Tensor:
    """`triton_pool.waverec3` in plain PyTorch."""
    return run_waverec(compute_idwt, coeffs, 3, axes, wavelet, mode)


def compute_dwt(x: Tensor, filters: Tensor, levels: int, dims: Dims, mode: str) -> tuple[Tensor, Details]:
    """Run `decompose` in the compute dtype, and return the bands in the dtype and layout of `x`."""
    low, details = decompose(upcast(x), filters, levels, dims, mode)

    def restore_band(band: Tensor) -> Tensor:
        # The bands of a single channel stay views of `unbind`, which autograd forbids modifying.
        return restore_format(
            band.clone() if is_statically_true(band.shape[0] * band.shape[1] == 1) else band, x
        )

    return restore_band(low), [[restore_band(band) for band in bands] for bands in details]


def compute_idwt(
    low: Tensor, details: Details, filters: Tensor, dims: Dims, mode: str, like: Tensor
) -> Tensor:
    """Run `reconstruct` in the compute dtype, and return its result in the dtype and layout of `like`."""
    upcast_details = [[upcast(band, like) for band in bands] for bands in details]
    return restore_format(reconstruct(upcast(low, like), upcast_details, filters, dims, mode), like)


def decompose(x: Tensor, filters: Tensor, levels: int, dims: Dims, mode: str) -> tuple[Tensor, Details]:
    """Return the low-pass band and each level's details, coarsest first."""
    low = x
    details: Details = []
    for _ in range(levels):
        geometry = get_analysis_geometry(low.shape[2:], dims, filters.shape[1], mode)
        low, *bands = analyze_level(low, filters[:2], geometry).unbind(2)
        details = [bands, *details]
    return low, details


def reconstruct(low: Tensor, details: Details, filters: Tensor, dims: Dims, mode: str) -> Tensor:
    for bands in details:
        geometry = get_synthesis_geometry(bands[0].shape[2:], dims, filters.shape[1], mode)
        # The low-pass band may have one extra sample.
        low = synthesize_level(
            stack_bands([crop_to_size(low, geometry.band_size), *bands]), filters[2:], geometry
        )
    return low


def analyze_level(x: Tensor, dec: Tensor, geometry: SubbandGeometry) -> Tensor:
    """One level (equation 7): band[i] = Σₜ dec[taps − 1 − t] · x[2i − pad_left + t], along each halved axis.

    `dec` holds dec_lo and dec_hi, and the result is (N, C, band, ...). With dec_lo alone, it has one band.
    """
    channels, taps = _to_static_size(x.shape[1]), dec.shape[1]
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3]
    for dims in _group_dims(geometry.dims, taps):
        for dim in dims:
            x = extend_axis(
                x,
                dim,
                -geometry.pad_left,
                2 * geometry.band_size[dim - 2] + taps - 2 - geometry.pad_left,
                geometry.mode,
            )
        weight, stride = _build_conv_weight(dims, x.ndim, dec.flip(1).to(x.dtype))
        with disable_autocast(x):
            x = convolve(x, _repeat_weight(weight, x.shape[1]), stride=stride, groups=x.shape[1])
    return x.reshape(x.shape[0], channels, _to_static_size(x.shape[1]) // channels, *x.shape[2:])


def synthesize_level(bands: Tensor, rec: Tensor, geometry: SubbandGeometry) -> Tensor:
    """One level back, from (N, C, band, ...): y[2i − pad_left + t] += rec[t] · band[i], along each axis."""
    y, margin = merge_band_dim(bands), rec.shape[1] // 2 if geometry.mode == "periodization" else 0
    conv_transpose = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[y.ndim - 3]
    for dims in _group_dims(geometry.dims, rec.shape[1])[::-1]:
        for dim in dims if margin else ():
            y = extend_axis(y, dim, -margin, y.shape[dim] + margin, "periodic")
        weight, stride = _build_conv_weight(dims, y.ndim, rec.to(y.dtype))
        groups = y.shape[1] // weight.shape[0]
        with disable_autocast(y):
            y = conv_transpose(y, _repeat_weight(weight, groups), stride=stride, groups=groups)
        for dim in dims:
            y = extend_axis(
                y,
                dim,
                geometry.pad_left + 2 * margin,
                geometry.pad_left + 2 * margin + geometry.size[dim - 2],
                "zero",
            )
    return y


def merge_band_dim(bands: Tensor) -> Tensor:
    """Reshape (N, C, B, ...) to (N, CB, ...)."""
    batch, channels, count, *size = bands.shape
    if is_exporting() and len(size) == 1:  # torch 2.11 adds a guard to `flatten` that it can't prove.
        return bands.contiguous().view(-1).view(batch, channels * count, *size)
    return bands.flatten(1, 2)


def _group_dims(dims: Dims, taps: int) -> list[Dims]:
    """Return the axes of each convolution. One for each axis keeps the work linear in the taps."""
    return [dims] if taps == 2 else [(dim,) for dim in dims]


def _build_conv_weight(dims: Dims, ndim: int, filters: Tensor) -> tuple[Tensor, list[int]]:
    """Return a weight and a stride. Along several axes the weight is an outer product (equations 5 and 6)."""
    weight, *others = [
        filters[(slice(None), *[slice(None) if d == dim else None for d in range(1, ndim)])] for dim in dims
    ]
    for other in others:
        weight = (weight[:, None] * other[None]).flatten(0, 1)
    return weight, [2 if dim in dims else 1 for dim in range(2, ndim)]


def _repeat_weight(weight: Tensor, groups: int) -> Tensor:
    return weight.repeat(_to_static_size(groups), *[1] * (weight.ndim - 1))


def _to_static_size(size: int) -> int:
    """`torch.jit.trace` makes sizes tensors, and the older ONNX exporter must know a weight's shape."""
    return int(size) if torch.jit.is_tracing() else size


def stack_bands(bands: Sequence[Tensor]) -> Tensor:
    """Stack `bands` as (N, C, B, ...), in their own layout."""
    if is_channels_last(bands[1]):
        last = bands[0].ndim
        return torch.stack([move_channels_last(b) for b in bands], last).permute(
            0, last - 1, last, *range(1, last - 1)
        )
    return torch.stack(list(bands), 2)


def crop_to_size(x: Tensor, size: Sequence[int]) -> Tensor:
    """Unlike a slice, this doesn't tie a traced graph to the sizes at which nothing is cut."""
    for dim, length in enumerate(size, 2):
        x = extend_axis(x, dim, 0, length, "constant")
    return x


def extend_axis(x: Tensor, dim: int, start: int, stop: int, mode: str) -> Tensor:
    """Return indices `start` to `stop` along `dim` of `x`, padded at both ends as `mode` says."""
    length = x.shape[dim]
    if start >= 0 and is_statically_true(stop <= length):
        return x if is_statically_true(stop - start == length) else x.narrow(dim, start, stop - start)
    if mode == "zero":
        return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (-start, stop - length))
    sources = get_source_indices(torch.arange(start, stop, device=x.device), length, mode)
    if is_exporting():  # See `upcast`.
        return x.index_select(dim, sources)
    return move_channels_first(move_channels_last(x).index_select(dim - 1, sources))


def get_source_indices(position: Tensor, length: int, mode: str) -> Tensor:
    """Map each index of the padded signal to the sample that it copies, in every mode but `zero`."""
    size = position.new_full((), length)  # ONNX has no remainder by a symbolic number.
    if mode == "constant":
        return torch.minimum(position.clamp(min=0), size - 1)
    if mode == "periodic":
        return position % size
    if mode == "periodization":  # An odd signal repeats its last sample first.
        return torch.minimum(position % (size + size % 2), size - 1)
    if mode == "symmetric":
        phase = position % (2 * size)
        return torch.minimum(phase, 2 * size - 1 - phase)
    if mode == "reflect":
        period = (2 * size - 2).clamp(min=1)
        return torch.minimum(position % period, -position % period)
    raise ValueError(f"get_source_indices has no branch for mode={mode!r}")
