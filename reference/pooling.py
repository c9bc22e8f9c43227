"""Wavelet pooling (Wolter and Garcke, sections 3.3 and 3.4)."""

from torch import Tensor

from triton_pool.core import validation
from triton_pool.core.filter_banks import Wavelet
from triton_pool.core.geometry import Size, apply_batched, count_bands
from triton_pool.core.options import PoolOptions, Sizes, build_options, get_halved_dims
from triton_pool.core.signatures import bind_rank
from triton_pool.core.validation import Weights
from triton_pool.reference.precision import restore_format, scale_gradient, upcast
from triton_pool.reference.transform import analyze_level, crop_to_size, decompose, reconstruct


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
    """Wavelet pooling in plain PyTorch."""
    options = build_options(
        PoolOptions, levels, mode, ceil_mode, norm, relu, dims=get_halved_dims(stride, rank)
    )
    operands = validation.prepare_pool_operands(x, rank, wavelet, weights, options)
    return apply_batched(compute_pool, x, rank, *operands)


wavelet_pool1d = bind_rank(_wavelet_pool, 1)
wavelet_pool2d = bind_rank(_wavelet_pool, 2)
wavelet_pool3d = bind_rank(_wavelet_pool, 3)


def compute_pool(x: Tensor, filters: Tensor, weights: Tensor | None, options: PoolOptions) -> Tensor:
    upcast_x = upcast(x).relu() if options.relu else upcast(x)
    filters = scale_gradient(filters.to(upcast_x.dtype), options.grad_scale)
    # The finest details are dropped, so they are never computed.
    low = analyze_level(
        upcast_x, filters[:1], options.get_first_geometry(x.shape[2:], filters.shape[1])
    ).squeeze(2)
    return restore_format(
        scale_subbands(low, filters, weights, options, options.get_output_size(x.shape[2:])), x
    )


def scale_subbands(
    low: Tensor, filters: Tensor, weights: Tensor | None, options: PoolOptions, size: Size
) -> Tensor:
    """Transform the first low-pass band over the other levels, weight their bands, and transform back."""
    low, details = decompose(low, filters, options.levels - 1, options.dims, options.mode)
    if weights is not None or options.norm != "none":
        scales = filters.new_ones(count_bands(options.levels, options.dims))
        if weights is not None:
            scales = weights.to(filters.dtype).exp() if options.log_weights else weights.to(filters.dtype)
        scales = scales * compute_gain(filters, options.norm, len(options.dims))
        low = low * scales[0]
        details = [
            [band * scales[len(bands) * i + b] for b, band in enumerate(bands, 1)]
            for i, bands in enumerate(details)
        ]
    return crop_to_size(reconstruct(low, details, filters, options.dims, options.mode), size)


def compute_gain(filters: Tensor, norm: str, axis_count: int) -> Tensor | float:
    """Return the gain for `axis_count` halved axes. The norm "double" inverts "mean"."""
    if norm == "energy":
        return (2 * filters[0].square().sum()) ** (-axis_count / 2)
    return 2 ** {"none": 0, "mean": -axis_count / 2, "double": axis_count / 2}[norm]
