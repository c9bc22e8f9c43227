"""Wavelet pooling of (N, C, ...) tensors: the choice of an algorithm, and the operators that only it uses."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from triton_pool.compat.torch_internals import is_statically_true, is_transformed
from triton_pool.core.geometry import IMAGE_DIMS, get_compute_dtype, is_channels_last
from triton_pool.core.options import PoolOptions
from triton_pool.ops import relu_mask
from triton_pool.ops.dwt import (
    MAX_FUSED_TAPS,
    LevelDtypes,
    LevelOptions,
    Scaling,
    analyze_level,
    needs_param_grad,
)
from triton_pool.ops.multilevel import compute_dwt, compute_idwt
from triton_pool.reference import pooling as reference
from triton_pool.reference.precision import restore_format, scale_gradient, upcast
from triton_pool.runtime import backend
from triton_pool.runtime.custom_op import RELU_MASK, DifferentiableOp, TensorSpec

MAX_SCALE_SUBBANDS_TAPS = 8  # With more, the accumulators of analysis and synthesis outgrow the registers.
MAX_TWO_TAP_BLOCK = 64  # The samples of one channel that a thread of the two-tap kernels can hold.


class PoolAlgorithm(enum.Enum):
    DECOMPOSED = enum.auto()  # ATen operators, for `torch.compile` to fuse.
    TWO_TAP = enum.auto()  # All levels in one launch.
    SCALE_SUBBANDS = enum.auto()  # One launch for the first level, and one for the second and its inverse.
    MULTILEVEL = enum.auto()  # Each level, and the inverse of each but the first, on its own.
    MULTILEVEL_CHECKPOINTED = enum.auto()  # The same, recomputed in the backward pass to save only `x`.


def select_pool_algorithm(
    x: Tensor, filters: Tensor, weights: Tensor | None, options: PoolOptions
) -> PoolAlgorithm:
    """Select the implementation from the tap count of `filters`, `options.levels` and the shape of `x`."""
    taps, levels, dims = filters.shape[1], options.levels, options.dims
    if taps > 2:
        if taps <= MAX_SCALE_SUBBANDS_TAPS and levels == 2 and _is_image_pool(x, options):
            return PoolAlgorithm.SCALE_SUBBANDS
        return PoolAlgorithm.MULTILEVEL
    # The compiler fuses ATen operators, and their gradient, into a batch norm or a ReLU before them. That
    # saves writing and reading the full-size tensor.
    is_fixed = levels == 1 and weights is None and not filters.requires_grad
    if (
        is_fixed
        and backend.may_decompose()
        and all(is_statically_true(x.shape[dim] % 2 == 0) for dim in dims)
    ):
        return PoolAlgorithm.DECOMPOSED
    if _are_blocks_independent(x, options) and 2 ** (levels * len(dims)) <= MAX_TWO_TAP_BLOCK:
        return PoolAlgorithm.TWO_TAP
    if needs_param_grad(filters, weights) and not is_transformed():
        return PoolAlgorithm.MULTILEVEL_CHECKPOINTED
    return PoolAlgorithm.MULTILEVEL


def _is_image_pool(x: Tensor, options: PoolOptions) -> bool:
    return len(x.shape) == 4 and options.dims == IMAGE_DIMS


def _are_blocks_independent(x: Tensor, options: PoolOptions) -> bool:
    """Whether, with 2 taps, no block of 2^levels samples needs padding that comes from another block."""
    if options.levels == 1 and not options.ceil_mode:  # Nothing is padded.
        return True
    if options.mode in ("zero", "constant", "symmetric", "periodization"):  # Zero, or the last sample.
        return True
    return all(x.shape[dim] % 2**options.levels == 0 for dim in options.dims)


def compute_pool(x: Tensor, filters: Tensor, weights: Tensor | None, options: PoolOptions) -> Tensor:
    algorithm = select_pool_algorithm(x, filters, weights, options)
    if algorithm is PoolAlgorithm.TWO_TAP:
        saves_relu_mask = options.relu and _is_relu_mask_enough(x, filters, weights)
        fused_options = FusedPoolOptions(
            options, tuple(x.shape[2:]), x.dtype, is_channels_last(x), saves_relu_mask
        )
        return two_tap_pool_op(fused_options, x, filters, weights)[0]
    if algorithm is PoolAlgorithm.DECOMPOSED:
        return _pool_decomposed(x, filters, options)
    if algorithm is PoolAlgorithm.MULTILEVEL_CHECKPOINTED:
        arguments = x, filters, weights, options, False
        return checkpoint(_pool_by_levels, *arguments, use_reentrant=False, preserve_rng_state=False)
    return _pool_by_levels(x, filters, weights, options, algorithm is PoolAlgorithm.SCALE_SUBBANDS)


def _is_relu_mask_enough(x: Tensor, filters: Tensor, weights: Tensor | None) -> bool:
    """Whether a backward pass may follow, and needs only the signs of `x`."""
    has_backward = x.requires_grad and torch.is_grad_enabled()
    return has_backward and not is_transformed() and not needs_param_grad(filters, weights)


def _pool_decomposed(x: Tensor, filters: Tensor, options: PoolOptions) -> Tensor:
    """One level of 2 fixed taps, on even sizes, is a weighted sum of each block."""
    blocks = upcast(x).relu() if options.relu else upcast(x)
    filters = filters.to(blocks.dtype)
    tap_dims = [dim + i + 1 for i, dim in enumerate(sorted(options.dims))]
    for tap_dim in tap_dims:
        blocks = blocks.unflatten(tap_dim - 1, (-1, 2))
    block_weights = reference.compute_gain(filters, options.norm, len(tap_dims))
    for tap_dim in tap_dims:
        block_weights = block_weights * filters[0].flip(0).view(2, *[1] * (blocks.ndim - 1 - tap_dim))
    return restore_format((blocks * block_weights).sum(tap_dims), x)


def _pool_by_levels(
    x: Tensor, filters: Tensor, weights: Tensor | None, options: PoolOptions, fuses_second_level: bool
) -> Tensor:
    size, taps, channels_last = tuple(x.shape[2:]), filters.shape[1], is_channels_last(x)
    geometry = options.get_first_geometry(size, taps)
    has_one_launch = _is_image_pool(x, options) and taps <= MAX_FUSED_TAPS
    saves_relu_mask = options.relu and has_one_launch and _is_relu_mask_enough(x, filters, weights)
    if options.levels == 1:
        low_dtype, first_weights, first_scaling = x.dtype, weights, Scaling.from_pool_options(options)
    else:
        low_dtype, first_weights = get_compute_dtype(x.dtype), None
        first_scaling = Scaling(grad_scale=options.grad_scale)
    dtypes = LevelDtypes(x.dtype, low_dtype, low_dtype)
    first_level = LevelOptions(
        geometry, "low", channels_last, dtypes, first_scaling, options.relu, saves_relu_mask
    )
    (low,) = analyze_level(first_level, x, filters, first_weights)
    if options.levels == 1:
        return low
    if fuses_second_level:
        return scale_subbands_op(
            FusedPoolOptions(options, size, x.dtype, channels_last), low, filters, weights
        )[0]
    dims, mode, scaling = options.dims, options.mode, Scaling.from_pool_options(options)
    low, details = compute_dwt(low, filters, options.levels - 1, dims, mode, first_scaling)
    return compute_idwt(low, details, filters, dims, mode, x, weights, scaling, options.get_output_size(size))


# The operators


class FusedPoolOptions(NamedTuple):
    """The options of a pool and the format of its input, for an operator that runs several levels."""

    pool: PoolOptions
    size: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    saves_relu_mask: bool = False

    def make_spec(self, like: Any, size: Sequence[int], dtype: torch.dtype) -> TensorSpec:
        return TensorSpec((like.shape[0], like.shape[1], *size), dtype, self.channels_last)

    def make_output_spec(self, like: Any) -> TensorSpec:
        return self.make_spec(like, self.pool.get_output_size(self.size), self.dtype)


def _get_two_tap_specs(options: FusedPoolOptions, tensors: dict[str, Any]) -> dict[str, TensorSpec]:
    specs = {"y": options.make_output_spec(tensors["x"])}
    if options.saves_relu_mask:
        specs[RELU_MASK] = relu_mask.get_mask_spec(tensors["x"], options.pool.dims)
    return specs


two_tap_pool_op = DifferentiableOp(
    "two_tap_wavelet_pool",
    options_type=FusedPoolOptions,
    feature_maps=("x",),
    parameters=("filters", "weights"),
    outputs=("y",),
    get_output_specs=_get_two_tap_specs,
    get_input_specs=lambda options, tensors: {
        "x": options.make_spec(tensors["grad_y"], options.size, options.dtype)
    },
    forward_planner="triton_pool.kernels.two_tap.pool:plan_forward",
    backward_planner="triton_pool.kernels.two_tap.pool:plan_backward",
    reference=lambda options, x, filters, weights: [
        reference.compute_pool(x, filters, weights, options.pool)
    ],
    is_linear=lambda options: not options.pool.relu,
    unpack_relu_mask=lambda options, mask, x_spec: relu_mask.unpack_mask(mask, x_spec, options.pool.dims),
)


def _get_low_specs(options: FusedPoolOptions, tensors: dict[str, Any]) -> dict[str, TensorSpec]:
    size = options.pool.get_first_geometry(options.size, tensors["filters"].shape[1]).band_size
    return {"low": options.make_spec(tensors["grad_y"], size, get_compute_dtype(options.dtype))}


def _run_scale_subbands_reference(
    options: FusedPoolOptions, low: Tensor, filters: Tensor, weights: Tensor | None
) -> list[Tensor]:
    filters = scale_gradient(filters.to(low.dtype), options.pool.grad_scale)
    y = reference.scale_subbands(
        low, filters, weights, options.pool, options.pool.get_output_size(options.size)
    )
    return [y.to(options.dtype)]


# The second level of a pool: from the low-pass band of its first level to its output.
scale_subbands_op = DifferentiableOp(
    "scale_subbands",
    options_type=FusedPoolOptions,
    feature_maps=("low",),
    parameters=("filters", "weights"),
    outputs=("y",),
    get_output_specs=lambda options, tensors: {"y": options.make_output_spec(tensors["low"])},
    get_input_specs=_get_low_specs,
    forward_planner="triton_pool.kernels.dwt.scale_subbands:plan_forward",
    backward_planner="triton_pool.kernels.dwt.scale_subbands:plan_backward",
    reference=_run_scale_subbands_reference,
)
