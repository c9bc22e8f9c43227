"""Finds the modules that downsample in their own code, as with a call of `F.max_pool2d`."""

import math

from torch import nn

from triton_pool.conversion.example import ModuleCall
from triton_pool.conversion.windows import ALL_POOLS, CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from triton_pool.core.validation import format_shape
from triton_pool.modules import DetPool2d, WaveletLayer

# Their type says whether they downsample. A convolution that only trims the border does not.
_KNOWN_TYPES = (
    *CONVOLUTIONS,
    *TRANSPOSED_CONVOLUTIONS,
    *ALL_POOLS,
    nn.Linear,
    nn.RNNBase,
    nn.PixelUnshuffle,
    DetPool2d,
    WaveletLayer,
)


def find_custom_downsampling(calls: list[ModuleCall]) -> dict[nn.Module, str]:
    """Return why each such module is left."""
    reasons: dict[nn.Module, str] = {}
    for call in calls:
        if not isinstance(call.module, _KNOWN_TYPES) and _downsamples_in_own_code(call):
            shapes = f"{format_shape(call.input_shape)} into {format_shape(call.output_shape)}"
            reasons.setdefault(call.module, f"it turns {shapes} by code of its own")
    return reasons


def _downsamples_in_own_code(call: ModuleCall) -> bool:
    reduced = [(old, new) for old, new in _pair_sizes(call) if new < old]
    if not reduced or sorted(call.input_shape) == sorted(call.output_shape):  # It may be a permutation.
        return False
    return not any(new in _collect_reachable_sizes(old, call.nested_calls) for old, new in reduced)


def _pair_sizes(call: ModuleCall) -> list[tuple[int, int]]:
    """Pair the input's length along each spatial axis with the output's."""
    if len(call.input_shape) != len(call.output_shape):
        return []
    # Merged tokens, (N, L, C), become fewer and wider.
    merges_tokens = len(call.input_shape) == 3 and call.output_shape[2] > call.input_shape[2]
    first_dim = 1 if merges_tokens and math.prod(call.output_shape) <= math.prod(call.input_shape) else 2
    return list(zip(call.input_shape[first_dim:], call.output_shape[first_dim:], strict=True))


def _collect_reachable_sizes(length: int, calls: list[ModuleCall]) -> set[int]:
    """Return the lengths that `calls` turn `length` into. It may be a token count that they view as 2-D."""
    lengths = {length}
    for call in calls:
        token_counts = math.prod(call.input_shape[2:]), math.prod(call.output_shape[2:])
        lengths |= {new for old, new in (*_pair_sizes(call), token_counts) if old in lengths}
    return lengths
