"""Installs new modules in a model: all of them, or none if the model then fails on its example."""

import bisect
import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from triton_pool.compat.torch_internals import swap_output_hooks
from triton_pool.conversion.example import ExampleError, ModuleCall, record_calls
from triton_pool.pooled_conv import PooledConv


class Replacement(NamedTuple):
    names: list[str]  # A shared module has several.
    old: Any
    new: nn.Module


def apply_replacements(
    model: nn.Module, replacements: Sequence[Replacement], example: Any, calls: list[ModuleCall]
) -> list[ModuleCall]:
    """Return the converted model's calls for `example`, of which `calls` are those before the conversion."""

    new_calls = calls

    @functools.cache
    def find_error(count: int) -> ExampleError | None:
        """Run `example` with the first `count` replacements."""
        nonlocal new_calls
        try:
            with _install_replacements(model, replacements[:count]):
                new_calls = record_calls(model, example)
            _check_no_pool_is_bypassed(replacements[:count], new_calls)
        except ExampleError as error:
            return error
        return None

    if replacements and example is not None and find_error(len(replacements)):
        count = bisect.bisect(range(len(replacements)), False, lo=1, key=lambda n: bool(find_error(n)))
        raise ValueError(
            f"the model was left unchanged, because example fails once {replacements[count - 1].names[0]} is "
            f"converted: {find_error(count)}. To keep that module, pass a function as pooling that returns "
            "None for its site.name"
        ) from find_error(count)
    _install_replacements(model, replacements).pop_all()
    return new_calls


def _install_replacements(model: nn.Module, replacements: Sequence[Replacement]) -> contextlib.ExitStack:
    """Install the replacements. Closing the result restores the model."""
    modules = dict(model.named_modules(remove_duplicate=False))
    with contextlib.ExitStack() as undo:
        for names, old, new in replacements:
            if isinstance(new, PooledConv) and new.conv is old:
                undo.callback(setattr, old, "stride", old.stride)
                old.stride = (1,) * len(new.pool_stride)
                swap_output_hooks(old, new)
                undo.callback(swap_output_hooks, old, new)
            for name in names:
                parent_name, _, child_name = name.rpartition(".")
                setattr(modules[parent_name], child_name, new)
                undo.callback(setattr, modules[parent_name], child_name, old)
        return undo.pop_all()


def _check_no_pool_is_bypassed(replacements: Sequence[Replacement], calls: list[ModuleCall]) -> None:
    call_counts = Counter(call.module for call in calls)
    for _, old, new in replacements:
        if isinstance(new, PooledConv) and call_counts[old] > call_counts[new]:
            raise ExampleError(
                "the model calls that convolution through another reference, such as a closure, which "
                "bypasses the pool"
            )
