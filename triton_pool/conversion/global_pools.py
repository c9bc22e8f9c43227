"""Finds pools of a local type that reduce a whole feature map to one value."""

from torch import nn

from triton_pool.conversion.example import ModuleCall
from triton_pool.conversion.windows import (
    CONVOLUTIONS,
    LOCAL_POOLS,
    TRANSPOSED_CONVOLUTIONS,
    get_per_axis,
    get_rank,
)
from triton_pool.core.validation import format_shape


def find_global_pools(model: nn.Module, calls: list[ModuleCall], guess: bool) -> dict[nn.Module, str]:
    """Return why each such pool is left. With `guess`, a heuristic covers pools that no call reached."""
    unreached = _guess_global_pools(model) - {call.module for call in calls} if guess else set()
    reasons = dict.fromkeys(
        unreached, "it may be a global pool: no convolution follows it, and no example= reached it"
    )
    for pool, _, output_shape, _ in calls:
        if isinstance(pool, LOCAL_POOLS) and len(output_shape) > get_rank(pool):
            sizes = output_shape[-get_rank(pool) :]
            axes = zip(sizes, get_per_axis(pool, "kernel_size"), get_per_axis(pool, "stride"), strict=True)
            if all(size == 1 for size, width, step in axes if max(width, step) > 1):
                reasons[pool] = f"it is a global pool: its output for the example is {format_shape(sizes)}"
    return reasons


def _guess_global_pools(model: nn.Module) -> set[nn.Module]:
    """Find mean pools wider than 2 that no convolution of their rank follows in `model.modules()`."""
    candidates: set[nn.Module] = set()
    for _, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS):
            candidates = {pool for pool in candidates if get_rank(pool) != get_rank(module)}
        elif (
            isinstance(module, nn.AvgPool1d | nn.AvgPool2d | nn.AvgPool3d)
            and max(get_per_axis(module, "kernel_size")) > 2
        ):
            candidates.add(module)
    return candidates
