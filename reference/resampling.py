"""Lossless downsampling and upsampling: one level of the transform, with its bands on the channels."""

from torch import Tensor

from triton_pool.core import validation
from triton_pool.core.filter_banks import Wavelet
from triton_pool.core.geometry import Size, apply_batched, get_centred_geometry
from triton_pool.core.options import ResampleOptions, Sizes, build_options, get_halved_dims
from triton_pool.core.signatures import bind_rank
from triton_pool.reference.pooling import compute_gain
from triton_pool.reference.precision import restore_format, upcast
from triton_pool.reference.transform import analyze_level, merge_band_dim, synthesize_level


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
    """Wavelet downsampling in plain PyTorch."""
    options = build_options(ResampleOptions, mode, interleave, norm, dims=get_halved_dims(stride, rank))
    validation.check_input(x, rank)
    return apply_batched(
        downsample, x, rank, validation.get_filters(x, wavelet), options, mixes_channels=True
    )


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
    """Wavelet upsampling in plain PyTorch."""
    options = build_options(ResampleOptions, mode, interleave, norm, dims=get_halved_dims(stride, rank))
    size = validation.get_upsampled_size(y, rank, options.dims, output_size)
    filters = validation.get_filters(y, wavelet, for_synthesis=True)
    return apply_batched(upsample, y, rank, filters, options, size, mixes_channels=True)


wavelet_down1d = bind_rank(_wavelet_down, 1)
wavelet_down2d = bind_rank(_wavelet_down, 2)
wavelet_down3d = bind_rank(_wavelet_down, 3)
wavelet_up1d = bind_rank(_wavelet_up, 1)
wavelet_up2d = bind_rank(_wavelet_up, 2)
wavelet_up3d = bind_rank(_wavelet_up, 3)


def downsample(x: Tensor, filters: Tensor, options: ResampleOptions) -> Tensor:
    bands = analyze_level(
        upcast(x),
        filters[:2],
        get_centred_geometry(x.shape[2:], options.dims, filters.shape[1], options.mode),
    )
    if options.norm == "mean":
        bands = bands * compute_gain(filters, "mean", len(options.dims))
    return restore_format(stack_bands_on_channels(bands, options.interleave), x)


def upsample(y: Tensor, filters: Tensor, options: ResampleOptions, size: Size) -> Tensor:
    bands = unstack_bands(upcast(y), 2 ** len(options.dims), options.interleave)
    x = synthesize_level(
        bands, filters[2:], get_centred_geometry(size, options.dims, filters.shape[1], options.mode)
    )
    return restore_format(
        x * compute_gain(filters, "double", len(options.dims)) if options.norm == "mean" else x, y
    )


def stack_bands_on_channels(bands: Tensor, interleave: bool) -> Tensor:
    """Reshape (N, C, B, ...) to (N, BC, ...)."""
    return merge_band_dim(bands if interleave else bands.transpose(1, 2))


def unstack_bands(y: Tensor, band_count: int, interleave: bool) -> Tensor:
    """Reshape (N, BC, ...) to (N, C, B, ...)."""
    batch, channels, *size = y.shape
    if interleave:
        return y.reshape(batch, channels // band_count, band_count, *size)
    return y.reshape(batch, band_count, channels // band_count, *size).transpose(1, 2)
