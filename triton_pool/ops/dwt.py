"""One level of the discrete wavelet transform: its options, its operators and the choice between them.

Analysis goes from the signal `x` to its bands, and synthesis from the bands to the signal `y`.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from triton_pool.compat.torch_internals import is_statically_true, is_transformed
from triton_pool.core.geometry import SubbandGeometry, count_bands, get_compute_dtype
from triton_pool.core.options import PoolOptions
from triton_pool.ops import relu_mask
from triton_pool.reference import pooling, resampling, transform
from triton_pool.reference.precision import scale_gradient, upcast
from triton_pool.runtime.custom_op import RELU_MASK, DifferentiableOp, TensorMeta, TensorSpec

# With more taps than these, the accumulators of the fused kernels outgrow a thread's registers.
MAX_FUSED_TAPS = 20
MAX_FUSED_PARAM_GRAD_TAPS = 16
MAX_FUSED_3D_TAPS = 8  # In 3-D, the work grows with the square of the tap count.
MAX_FUSED_3D_SIDE = 2**29  # In 3-D, the kernels mirror depth and row indices in 32 bits.
MIN_FUSED_3D_SIDE = 32  # In a smaller plane, padding takes too much of the time with more than 4 taps.

UNWEIGHTED = -1
_BAND_NAMES = tuple(f"band{index}" for index in range(8))
_GRAD_BAND_NAMES = tuple(f"grad_{name}" for name in _BAND_NAMES)


class Scaling(NamedTuple):
    """Each band is multiplied by its weight, and by the gain that `norm` has for `axis_count` axes."""

    norm: str = "none"
    axis_count: int = 2
    weight_indices: tuple[int, ...] = (0,)  # For each band, its index into the weights, or UNWEIGHTED.
    log_weights: bool = False
    grad_scale: str = "1.0"

    @staticmethod
    def from_pool_options(options: PoolOptions) -> "Scaling":
        indices = tuple(range(count_bands(options.levels, options.dims)))
        return Scaling(options.norm, len(options.dims), indices, options.log_weights, options.grad_scale)


class LevelDtypes(NamedTuple):
    signal_dtype: torch.dtype
    low_dtype: torch.dtype
    detail_dtype: torch.dtype


class LevelOptions(NamedTuple):
    geometry: SubbandGeometry
    # The low-pass band alone, a tensor for each band, or all bands on the channels of one tensor.
    band_format: Literal["low", "separate", "blocked", "interleaved"]
    channels_last: bool
    dtypes: LevelDtypes
    scaling: Scaling
    relu: bool = False
    saves_relu_mask: bool = False

    @property
    def filter_count(self) -> int:
        """Along each axis."""
        return 1 if self.band_format == "low" else 2

    @property
    def band_count(self) -> int:
        return self.filter_count ** len(self.geometry.dims)

    @property
    def bands_per_tensor(self) -> int:
        return 1 if self.band_format == "separate" else self.band_count


def needs_param_grad(filters: Tensor, weights: Tensor | None) -> bool:
    requires_grad = filters.requires_grad or (weights is not None and weights.requires_grad)
    return requires_grad and torch.is_grad_enabled()


def analyze_level(
    options: LevelOptions, x: Tensor, filters: Tensor, weights: Tensor | None = None
) -> Sequence[Tensor]:
    if ops := select_level_ops(options, filters, weights):
        return ops.analysis(options, x, filters, weights)
    signal_pass, band_passes = _split_level(options)
    filters = filters.to(get_compute_dtype(x.dtype))
    bands: list[Tensor] = []
    for band_pass, half in zip(band_passes, analyze_level(signal_pass, x, filters), strict=True):
        bands += analyze_level(band_pass, half, filters, weights)
    return bands


def synthesize_level(
    options: LevelOptions, bands: Sequence[Tensor], filters: Tensor, weights: Tensor | None = None
) -> Tensor:
    if ops := select_level_ops(options, filters, weights):
        absent_bands = [None] * (ops.max_bands - len(bands))
        return ops.synthesis(options, *bands, *absent_bands, filters, weights)[0]
    signal_pass, band_passes = _split_level(options)
    filters = filters.to(get_compute_dtype(options.dtypes.signal_dtype))
    count = len(bands) // len(band_passes)
    halves = [
        synthesize_level(band_pass, bands[i * count : (i + 1) * count], filters, weights)
        for i, band_pass in enumerate(band_passes)
    ]
    return synthesize_level(signal_pass, halves, filters)


def select_level_ops(options: LevelOptions, filters: Tensor, weights: Tensor | None) -> "LevelOps | None":
    """Return the operators that run the level in one launch, or None if it must be split into passes."""
    dims, size, taps = options.geometry.dims, options.geometry.size, filters.shape[1]
    if len(dims) == 3:
        # Under `torch.func`, a tensor may not show that it needs a gradient.
        is_fixed = not (needs_param_grad(filters, weights) or is_transformed())
        is_fast = is_fixed or has_fused_3d_param_grad(options, taps)
        fits = is_fast and taps <= _get_max_3d_taps(options) and all(n < MAX_FUSED_3D_SIDE for n in size[:2])
        return FUSED_3D_OPS if fits else None
    # The fused kernels downsample the last axis, or one other, or both.
    has_fused_axes = len(dims) == 1 or len(size) + 1 in dims
    fits = taps <= MAX_FUSED_PARAM_GRAD_TAPS or (
        taps <= MAX_FUSED_TAPS and not needs_param_grad(filters, weights)
    )
    if has_fused_axes and fits:
        return FUSED_OPS
    return SEPARABLE_OPS if len(dims) == 1 else None


def has_fused_3d_param_grad(options: LevelOptions, taps: int) -> bool:
    """Whether the fused kernels compute the gradients of the filters and weights of this 3-D level."""
    return taps == 2 and options.band_format != "low"


def _get_max_3d_taps(options: LevelOptions) -> int:
    """Return the tap count up to which one fused launch is faster than two passes."""
    _, height, width = options.geometry.size
    dtype = options.dtypes.signal_dtype
    if dtype == torch.float64 or not all(is_statically_true(n >= MIN_FUSED_3D_SIDE) for n in (height, width)):
        return 4
    # The fused kernels load each sample many times, which is cheap only in vectors.
    is_vectorized = not options.channels_last and is_statically_true(width % 4 == 0)
    if options.band_format == "low":  # Its two passes have little intermediate data.
        return 6 if is_vectorized else 4
    return MAX_FUSED_3D_TAPS if is_vectorized and dtype.itemsize == 2 else 6


def _split_level(options: LevelOptions) -> tuple[LevelOptions, list[LevelOptions]]:
    """Return the pass next to the signal, and the pass next to the bands for each tensor between the two.

    Those tensors have the compute dtype, so that results are rounded once.
    """
    dims, mode, pad_left, size, band_size = options.geometry
    band_format, dtypes, scaling = options.band_format, options.dtypes, options.scaling
    # "blocked" has the last pass's bands outermost, and the other formats the first's. A 3-D pool downsamples
    # two axes first, which leaves least to write.
    if band_format == "blocked" or (band_format == "low" and len(dims) == 3):
        first_dims, last_dims = dims[1:], dims[:1]
    else:
        first_dims, last_dims = dims[:1], dims[1:]
    half_size = tuple([band_size[axis] if axis + 2 in first_dims else n for axis, n in enumerate(size)])
    compute_dtype = get_compute_dtype(dtypes.signal_dtype)
    signal_pass = LevelOptions(
        SubbandGeometry(first_dims, mode, pad_left, size, half_size),
        band_format,
        options.channels_last,
        LevelDtypes(dtypes.signal_dtype, compute_dtype, compute_dtype),
        Scaling(grad_scale=scaling.grad_scale),
        options.relu,
    )
    half_count = signal_pass.band_count // signal_pass.bands_per_tensor
    count = options.band_count // half_count
    band_passes = [
        LevelOptions(
            SubbandGeometry(last_dims, mode, pad_left, half_size, band_size),
            band_format,
            options.channels_last,
            LevelDtypes(compute_dtype, dtypes.detail_dtype if i else dtypes.low_dtype, dtypes.detail_dtype),
            scaling._replace(weight_indices=scaling.weight_indices[i * count : (i + 1) * count] or (0,)),
        )
        for i in range(half_count)
    ]
    return signal_pass, band_passes


# The operators


class LevelOps:
    """The operators `<name>_analysis` and `<name>_synthesis`, for levels of up to `max_bands` bands.

    Analysis and the gradient of synthesis both downsample. Synthesis and the gradient of analysis both
    upsample.
    """

    def __init__(self, name: str, max_bands: int, downsample_planner: str, upsample_planner: str) -> None:
        self.max_bands = max_bands
        self.analysis = DifferentiableOp(
            f"{name}_analysis",
            options_type=LevelOptions,
            feature_maps=("x",),
            parameters=("filters", "weights"),
            outputs=_BAND_NAMES[:max_bands],
            get_output_specs=_get_analysis_specs,
            get_input_specs=lambda options, tensors: {"x": _get_signal_spec(options, tensors["grad_band0"])},
            forward_planner=downsample_planner,
            backward_planner=upsample_planner,
            reference=_run_analysis_reference,
            is_linear=lambda options: not options.relu,
            unpack_relu_mask=_unpack_relu_mask,
        )
        self.synthesis = DifferentiableOp(
            f"{name}_synthesis",
            options_type=LevelOptions,
            feature_maps=_BAND_NAMES[:max_bands],
            parameters=("filters", "weights"),
            outputs=("y",),
            get_output_specs=lambda options, tensors: {"y": _get_signal_spec(options, tensors["band0"])},
            get_input_specs=lambda options, tensors: _get_band_specs(options, tensors["grad_y"]),
            forward_planner=upsample_planner,
            backward_planner=downsample_planner,
            reference=_run_synthesis_reference,
        )


class LevelArgs(NamedTuple):
    """The tensors of any operator of `LevelOps`, forward or backward, by how the kernels use them."""

    options: LevelOptions
    is_synthesis: bool
    tensors: dict[str, TensorMeta]  # By name, for the parameters, their gradients and the ReLU mask.
    signal_in: TensorMeta | None
    bands_in: list[TensorMeta]
    bands_out: list[TensorMeta]
    signal_out: TensorMeta | None

    @staticmethod
    def from_tensors(options: LevelOptions, tensors: dict[str, TensorMeta]) -> "LevelArgs":
        bands = [*filter(None, map(tensors.get, _BAND_NAMES))]
        grad_bands = [*filter(None, map(tensors.get, _GRAD_BAND_NAMES))]
        if "y" in tensors or "grad_y" in tensors:
            return LevelArgs(
                options, True, tensors, tensors.get("grad_y"), bands, grad_bands, tensors.get("y")
            )
        return LevelArgs(options, False, tensors, tensors.get("x"), grad_bands, bands, tensors.get("grad_x"))

    @property
    def signal(self) -> TensorMeta:
        return self.signal_out or self.signal_in  # type: ignore[return-value]


def _get_band_specs(options: LevelOptions, signal: Any) -> dict[str, TensorSpec]:
    bands_per_tensor = options.bands_per_tensor
    shape = (signal.shape[0], signal.shape[1] * bands_per_tensor, *options.geometry.band_size)
    low = TensorSpec(shape, options.dtypes.low_dtype, options.channels_last)
    detail = TensorSpec(shape, options.dtypes.detail_dtype, options.channels_last)
    return {"band0": low, **dict.fromkeys(_BAND_NAMES[1 : options.band_count // bands_per_tensor], detail)}


def _get_signal_spec(options: LevelOptions, band: Any) -> TensorSpec:
    shape = (band.shape[0], band.shape[1] // options.bands_per_tensor, *options.geometry.size)
    return TensorSpec(shape, options.dtypes.signal_dtype, options.channels_last)


def _get_analysis_specs(options: LevelOptions, tensors: dict[str, Any]) -> dict[str, TensorSpec]:
    specs = _get_band_specs(options, tensors["x"])
    if options.saves_relu_mask:
        specs[RELU_MASK] = relu_mask.get_mask_spec(
            tensors["x"], options.geometry.dims, options.geometry.pad_left % 2
        )
    return specs


def _unpack_relu_mask(options: LevelOptions, mask: Tensor, x_spec: TensorSpec) -> Tensor:
    return relu_mask.unpack_mask(mask, x_spec, options.geometry.dims, options.geometry.pad_left % 2)


def _scale_bands(bands: Tensor, filters: Tensor, weights: Tensor | None, scaling: Scaling) -> Tensor:
    if weights is not None:
        weights = weights.to(bands.dtype).exp() if scaling.log_weights else weights.to(bands.dtype)
        factors = [weights.new_ones(()) if i == UNWEIGHTED else weights[i] for i in scaling.weight_indices]
        bands = bands * torch.stack(factors).view(-1, *[1] * (bands.ndim - 3))
    return bands * pooling.compute_gain(filters, scaling.norm, scaling.axis_count)


def _run_analysis_reference(
    options: LevelOptions, x: Tensor, filters: Tensor, weights: Tensor | None
) -> Sequence[Tensor]:
    signal = upcast(x).relu() if options.relu else upcast(x)
    filters = scale_gradient(filters.to(signal.dtype), options.scaling.grad_scale)
    bands = transform.analyze_level(signal, filters[: options.filter_count], options.geometry)
    bands = _scale_bands(bands, filters, weights, options.scaling)
    if options.bands_per_tensor > 1:
        stack = resampling.stack_bands_on_channels(bands, options.band_format == "interleaved")
        return [stack.to(options.dtypes.low_dtype)]
    low, *details = bands.unbind(2)
    return [low.to(options.dtypes.low_dtype), *[band.to(options.dtypes.detail_dtype) for band in details]]


def _run_synthesis_reference(options: LevelOptions, *inputs: Any) -> Sequence[Tensor]:
    *band_inputs, filters, weights = inputs
    if options.bands_per_tensor > 1:
        interleave = options.band_format == "interleaved"
        bands = resampling.unstack_bands(upcast(band_inputs[0]), options.band_count, interleave)
    else:
        bands = transform.stack_bands([upcast(band) for band in band_inputs[: options.band_count]])
    filters = scale_gradient(filters.to(bands.dtype), options.scaling.grad_scale)
    bands = _scale_bands(bands, filters, weights, options.scaling)
    return [transform.synthesize_level(bands, filters[2:], options.geometry).to(options.dtypes.signal_dtype)]


_FUSED_PLANNERS = (
    "triton_pool.kernels.dwt.downsample:plan_downsample",
    "triton_pool.kernels.dwt.upsample:plan_upsample",
)
_SEPARABLE_PLANNER = "triton_pool.kernels.dwt.separable:plan_pass"
FUSED_OPS = LevelOps("dwt_fused", 4, *_FUSED_PLANNERS)
FUSED_3D_OPS = LevelOps("dwt_fused_3d", 8, *_FUSED_PLANNERS)
SEPARABLE_OPS = LevelOps("dwt_separable", 2, _SEPARABLE_PLANNER, _SEPARABLE_PLANNER)
