"""Wavelet downsampling and upsampling: one level, with all bands on the channels of one tensor."""

from collections.abc import Sequence

from torch import Tensor

from triton_pool.core.geometry import Size, get_centred_geometry, is_channels_last
from triton_pool.core.options import ResampleOptions
from triton_pool.ops.dwt import LevelDtypes, LevelOptions, Scaling, analyze_level, synthesize_level


def downsample(x: Tensor, filters: Tensor, options: ResampleOptions) -> Tensor:
    return analyze_level(_make_level_options(x, x.shape[2:], filters, options, options.norm), x, filters)[0]


def upsample(y: Tensor, filters: Tensor, options: ResampleOptions, size: Size) -> Tensor:
    inverse_norm = "double" if options.norm == "mean" else "none"
    return synthesize_level(_make_level_options(y, size, filters, options, inverse_norm), [y], filters)


def _make_level_options(
    like: Tensor, size: Sequence[int], filters: Tensor, options: ResampleOptions, norm: str
) -> LevelOptions:
    return LevelOptions(
        get_centred_geometry(size, options.dims, filters.shape[1], options.mode),
        "interleaved" if options.interleave else "blocked",
        is_channels_last(like),
        LevelDtypes(like.dtype, like.dtype, like.dtype),
        Scaling(norm, len(options.dims)),
    )
