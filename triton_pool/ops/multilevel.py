"""The multilevel transform and its inverse, as chains of levels, for (N, C, ...) tensors.

The low-pass band between two levels has the compute dtype, so that results are rounded once.
"""

from torch import Tensor

from triton_pool.compat.torch_internals import is_statically_true
from triton_pool.core.coefficients import Details
from triton_pool.core.geometry import (
    Dims,
    Size,
    get_analysis_geometry,
    get_compute_dtype,
    get_synthesis_geometry,
    is_channels_last,
    set_gradient_layout,
)
from triton_pool.ops.dwt import (
    UNWEIGHTED,
    LevelDtypes,
    LevelOptions,
    Scaling,
    analyze_level,
    synthesize_level,
)

_UNSCALED = Scaling()


def compute_dwt(
    x: Tensor, filters: Tensor, levels: int, dims: Dims, mode: str, scaling: Scaling = _UNSCALED
) -> tuple[Tensor, Details]:
    """Return the low-pass band and each level's details, coarsest first, all in the dtype of `x`."""
    channels_last = is_channels_last(x)
    low = x
    details: Details = []
    for level in range(levels):
        geometry = get_analysis_geometry(low.shape[2:], dims, filters.shape[1], mode)
        low_dtype = x.dtype if level == levels - 1 else get_compute_dtype(x.dtype)
        options = LevelOptions(
            geometry, "separate", channels_last, LevelDtypes(low.dtype, low_dtype, x.dtype), scaling
        )
        low, *bands = analyze_level(options, low, filters)
        details = [bands, *details]
    return low, details


def compute_idwt(
    low: Tensor,
    details: Details,
    filters: Tensor,
    dims: Dims,
    mode: str,
    like: Tensor,
    weights: Tensor | None = None,
    scaling: Scaling = _UNSCALED,
    size: Size | None = None,
) -> Tensor:
    """Invert `compute_dwt` with weighted bands. The result is cropped to `size`, in the format of `like`."""
    channels_last = is_channels_last(like)
    coarsest_shape = details[0][0].shape
    if not all(is_statically_true(low.shape[dim] == coarsest_shape[dim]) for dim in dims):
        low = set_gradient_layout(low, channels_last)
        for dim in dims:
            low = low.narrow(dim, 0, coarsest_shape[dim])
    for level, bands in enumerate(details):
        geometry = get_synthesis_geometry(bands[0].shape[2:], dims, filters.shape[1], mode)
        level_scaling = scaling
        if weights is not None:  # A low-pass band from a coarser level has been weighted there.
            first = level * len(bands) + 1
            indices = (UNWEIGHTED if level else 0, *range(first, first + len(bands)))
            level_scaling = scaling._replace(weight_indices=indices)
        if level < len(details) - 1:
            dtype = get_compute_dtype(like.dtype)
            geometry = geometry._replace(size=tuple(details[level + 1][0].shape[2:]))
            level_scaling = level_scaling._replace(norm="none")  # Only the last level applies the gain.
        else:
            dtype = like.dtype
            geometry = geometry if size is None else geometry._replace(size=size)
        dtypes = LevelDtypes(dtype, low.dtype, bands[0].dtype)
        options = LevelOptions(geometry, "separate", channels_last, dtypes, level_scaling)
        low = synthesize_level(options, [low, *bands], filters, weights)
    return low
