"""Decides which strided convolutions can be converted, wraps them, and counts their arithmetic."""

import inspect
import math
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from triton_pool.compat.torch_internals import has_forward_pre_hooks, tree_leaves
from triton_pool.conversion.example import ModuleCall
from triton_pool.conversion.windows import (
    CONVOLUTIONS,
    MEAN_POOLS,
    TRANSPOSED_CONVOLUTIONS,
    UnsupportedModuleError,
    get_per_axis,
    get_rank,
    get_window_extents,
    has_forward_of,
)
from triton_pool.core import filter_banks
from triton_pool.core.options import resolve_mode
from triton_pool.modules import WAVELET_POOLS
from triton_pool.pooled_conv import WRAPPER_TYPES, PooledConv


def is_strided(module: nn.Module) -> bool:
    return isinstance(module, CONVOLUTIONS) and max(get_per_axis(module, "stride")) > 1


def check_convertible(conv: Any) -> None:
    stride = get_per_axis(conv, "stride")
    axes = zip(get_window_extents(conv), get_per_axis(conv, "padding"), stride, strict=True)
    strided_axes = [(extent, padding) for extent, padding, step in axes if step > 1]
    if 1 < max(extent for extent, _ in strided_axes) <= max(stride):
        raise UnsupportedModuleError("its windows don't overlap, as in a patch embedding")
    if max(stride) > 2:
        raise UnsupportedModuleError(f"its stride is {stride}, and a pool only halves")
    if isinstance(conv, nn.modules.lazy.LazyModuleMixin):
        raise UnsupportedModuleError("it is lazy; run the model once, or pass example=")
    if parametrize.is_parametrized(conv):
        raise UnsupportedModuleError("it is parametrized; convert it before that")
    if type(conv) not in WRAPPER_TYPES or "forward" in vars(conv):
        raise UnsupportedModuleError(
            f"this {type(conv).__name__} is not a plain convolution, and its own behaviour would be lost"
        )
    if conv.weight.is_complex():
        raise UnsupportedModuleError("it is complex, and the pools take real maps")
    if any(extent - 2 * padding not in (1, 2) for extent, padding in strided_axes):
        raise UnsupportedModuleError(f"with a padding of {conv.padding!r}, its output is not half its input")


def find_unregistered_references(model: nn.Module) -> dict[nn.Module, str]:
    """Find convolutions that a plain container or a bound method holds too, and say why they are left."""
    reasons: dict[nn.Module, str] = {}
    own_attributes = vars(nn.Module()).keys()
    for path, module in model.named_modules():
        for name in vars(module).keys() - own_attributes:
            for value in tree_leaves(vars(module)[name]):
                target = value.__self__ if inspect.ismethod(value) else value
                if isinstance(target, CONVOLUTIONS) and is_strided(target):
                    attribute = f"{path}.{name}".lstrip(".")
                    reasons[target] = (
                        f"{attribute} refers to it too, and a call through that would bypass the pool"
                    )
    return reasons


def build_equivalent_pool(conv: Any) -> nn.Module:
    """Return a pool with the output sizes of `conv`. A stride keeps the even outputs, so it rounds up."""
    return MEAN_POOLS[get_rank(conv)](get_per_axis(conv, "stride"), ceil_mode=True)


def wrap_convolution(conv: Any, pool: nn.Module) -> PooledConv:
    """`conv` keeps its stride until the wrapper is installed."""
    # If the pool ran first, the pre-hooks would see another input.
    pools_first = _commutes_with_pool(conv, pool) and not has_forward_pre_hooks(conv)
    return WRAPPER_TYPES[type(conv)](conv, pool, get_per_axis(conv, "stride"), pools_first)


def _commutes_with_pool(conv: Any, pool: Any) -> bool:
    """A wavelet pool commutes with a 1×1 convolution, and with its bias if the pool keeps constants."""
    is_pointwise = max(conv.kernel_size) == 1 and max(get_per_axis(conv, "padding")) == 0
    if not (is_pointwise and has_forward_of(pool, *WAVELET_POOLS)) or pool.relu:
        return False
    return conv.bias is None or _preserves_constants(pool)


def _preserves_constants(pool: Any) -> bool:
    if not isinstance(pool.bank, str) or list(pool.parameters()):  # Training may change that.
        return False
    # Only for an exact wavelet do the deeper levels cancel.
    is_exact = filter_banks.get_fixed_bank(pool.bank).reconstructs
    is_mean = pool.norm == "mean" and math.isclose(
        pool.get_bank_values()[0].sum(), math.sqrt(2), rel_tol=1e-12
    )
    return is_exact and is_mean and resolve_mode(pool.mode) != "zero"


def get_cost_factor(layer: PooledConv) -> int:
    """Return the layer's multiply-adds over those of the strided convolution, for even sizes."""
    return 1 if layer.pools_first else math.prod(layer.pool_stride)


def count_multiply_adds(calls: list[ModuleCall]) -> int:
    """Count those of the convolutions among `calls`."""
    return sum(
        _count_call_multiply_adds(call)
        for call in calls
        if isinstance(call.module, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS)
    )


def _count_call_multiply_adds(call: ModuleCall) -> int:
    conv: Any = call.module
    if conv.transposed:
        element_count, channels = math.prod(call.input_shape), conv.out_channels
    else:
        element_count, channels = math.prod(call.output_shape), conv.in_channels
    return element_count * math.prod(conv.kernel_size) * channels // conv.groups
