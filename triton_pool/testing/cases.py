"""The cases of `check`. Each varies one or two of: layout, shape, strides, values and call sequence."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_pool.testing.execution import Function, Transform, make_input_noise
from triton_pool.testing.shapes import (
    DEFAULT_AND_ALIGNED_SHAPES,
    DEFAULT_SHAPE,
    EMPTY_BATCH,
    SHAPE_GROUPS,
    TINY_SHAPES,
    USER_SHAPES,
    Shape,
    get_default_shape,
)

CONTIGUOUS = "contiguous"
CHANNELS_LAST = "channels_last"
PAIR_SEPARATOR = " + "
_DEFAULT_SAMPLE_SHAPE = get_default_shape(SHAPE_GROUPS[2])


# Layouts and views. A view keeps the shape and the layout of `x`, and the rest of its storage holds NaN.


def to_channels_last(x: Tensor) -> Tensor:
    """Works for any rank: a sequence is stored as (N, L, C), and a volume as `channels_last_3d`."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x


def make_strided_view(x: Tensor) -> Tensor:
    return _embed_in_buffer(x, (*x.shape[:-1], 2 * x.shape[-1]), (..., slice(1, None, 2)))


def make_cropped_view(x: Tensor) -> Tensor:
    return _embed_in_buffer(x, tuple(size + 1 for size in x.shape), (slice(1, None),) * x.ndim)


def make_channel_slice(x: Tensor) -> Tensor:
    return _embed_in_buffer(x, (len(x), x.shape[1] + 2, *x.shape[2:]), (slice(None), slice(1, -1)))


def make_transposed_view(x: Tensor) -> Tensor:
    return _match_layout(x.mT, like=x).mT


def make_offset_view(x: Tensor) -> Tensor:
    strides = torch.empty_like(x).stride()
    return x.new_full((x.numel() + 2,), torch.nan).as_strided(x.shape, strides, 1).copy_(x)


def make_expanded_view(x: Tensor) -> Tensor:
    """Broadcast the first sample, or the first channel if there is only one sample."""
    source = x[:1] if len(x) > 1 else x[:, :1]
    return _match_layout(source, like=x).clone().expand(x.shape)


def _make_expanded_ones(x: Tensor) -> Tensor:
    """Return the gradient that `x.sum()` passes back, whose strides are all 0."""
    return x.new_ones(()).expand(x.shape)


def _embed_in_buffer(x: Tensor, buffer_shape: Shape, index: Any) -> Tensor:
    return _match_layout(x.new_full(buffer_shape, torch.nan), like=x)[index].copy_(x)


def _match_layout(tensor: Tensor, like: Tensor) -> Tensor:
    is_channels_last = like.ndim > 2 and like.stride(1) == 1 and not like.is_contiguous()
    return to_channels_last(tensor) if is_channels_last else tensor.contiguous()


# Values. Each function takes standard normal noise with one row for each (N, C) plane, the last plane first.


def _make_large_values(noise: Tensor) -> Tensor:
    """Return values near the float16 maximum, with one sign in each plane, so that sums overflow."""
    values = 45000 + 15000 * noise.tanh()
    values[::2] *= -1
    return values


def _insert_nans(noise: Tensor) -> Tensor:
    noise[::2][_select_peaks(noise[::2], 1.5)] = torch.nan
    return noise


def _insert_infinities(noise: Tensor) -> Tensor:
    noise[::4] = -torch.inf
    noise[1::4][_select_peaks(noise[1::4], 1.5)] = torch.inf
    noise[2::4][_select_peaks(noise[2::4], 0.5)] = -torch.inf
    noise[4:][-1:] = -torch.inf  # In the first plane, an argmax that stays at −1 points outside the tensor.
    return noise


def _select_peaks(noise: Tensor, threshold: float) -> Tensor:
    """Return a mask of the elements that reach `threshold` or are the maximum of their plane."""
    return noise >= noise.amax(1, keepdim=True).clamp(max=threshold)


# Call sequences. They add calls around the compared one, to expose state that outlives a call.


def _add_preceding_call(function: Function) -> Function:
    def call_twice(x: Tensor) -> Any:
        x.detach().neg_()
        function(x)
        x.detach().neg_()
        return function(x)

    return call_twice


def _add_following_call(function: Function) -> Function:
    def call_twice(x: Tensor) -> Any:
        result = function(x)
        function(x.detach().neg().requires_grad_(x.requires_grad))
        return result

    return call_twice


class CheckCase(NamedTuple):
    """How one case of `check` builds its input and calls the function under test."""

    shape_group: str = DEFAULT_SHAPE
    apply_layout: Transform = lambda x: x
    make_view: Transform = lambda x: x
    make_values: Transform = lambda noise: noise
    grad_output_view: Transform | None = None
    wrap_function: Callable[[Function], Function] = lambda function: function
    # Correct implementations differ in the gradients of extreme values, so that backward pass need only run.
    compare_gradients: bool = True
    check_repeatability: bool = False


def _make_pairs(
    first_cases: dict[str, CheckCase], second_cases: dict[str, CheckCase]
) -> dict[str, CheckCase]:
    """There are no triples: a third variation can hide a bug, as a view disables most kernels' fast path."""
    pairs = {}
    for first_name, second_name in itertools.product(first_cases, second_cases):
        overrides = {
            field: value
            for field, value in second_cases[second_name]._asdict().items()
            if value != CheckCase._field_defaults[field]
        }
        pairs[first_name + PAIR_SEPARATOR + second_name] = first_cases[first_name]._replace(**overrides)
    return pairs


_SHAPE_CASES = {
    name: CheckCase(shape_group=name)
    for name in ("odd sizes", TINY_SHAPES, "large sizes", "many channels", "many samples", USER_SHAPES)
}
_VIEW_CASES = {
    "strided view": CheckCase(make_view=make_strided_view),
    "cropped view": CheckCase(make_view=make_cropped_view),
    "transposed view": CheckCase(make_view=make_transposed_view),
    "offset view": CheckCase(make_view=make_offset_view),
    "channel slice": CheckCase(make_view=make_channel_slice),
    "expanded view": CheckCase(make_view=make_expanded_view),
}
_VALUE_CASES = {
    "all negative": CheckCase(make_values=lambda noise: -1 - noise.abs()),
    "ties": CheckCase(make_values=lambda noise: noise.round().clamp(-1, 1)),
    "large values": CheckCase(make_values=_make_large_values, compare_gradients=False),
    "NaN": CheckCase(make_values=_insert_nans, compare_gradients=False),
    "infinities": CheckCase(make_values=_insert_infinities, compare_gradients=False),
}
_OTHER_CASES = {
    EMPTY_BATCH: CheckCase(shape_group=EMPTY_BATCH),
    "contiguous upstream": CheckCase(grad_output_view=Tensor.contiguous),
    "channels_last upstream": CheckCase(grad_output_view=to_channels_last),
    "strided upstream": CheckCase(grad_output_view=make_strided_view),
    "expanded upstream": CheckCase(grad_output_view=_make_expanded_ones),
    "changed input": CheckCase(wrap_function=_add_preceding_call),
    "second call": CheckCase(wrap_function=_add_following_call),
    "repeatability": CheckCase(check_repeatability=True),
}
_SINGLE_CASES = _VIEW_CASES | _SHAPE_CASES | _VALUE_CASES | _OTHER_CASES

# These run in every dtype. Each layout often has its own kernel, so every single case runs in both.
BASIC_CASES = {
    CONTIGUOUS: CheckCase(shape_group=DEFAULT_AND_ALIGNED_SHAPES),
    CHANNELS_LAST: CheckCase(shape_group=DEFAULT_AND_ALIGNED_SHAPES, apply_layout=to_channels_last),
    **_SINGLE_CASES,
    **_make_pairs({CHANNELS_LAST: CheckCase(apply_layout=to_channels_last)}, _SINGLE_CASES),
}
CASES = {
    **BASIC_CASES,
    **_make_pairs(_VIEW_CASES, _VALUE_CASES),
    **_make_pairs(_SHAPE_CASES, _VIEW_CASES | _VALUE_CASES),
}


def is_pair(case_name: str) -> bool:
    return PAIR_SEPARATOR in case_name


def get_case(case_name: str) -> CheckCase:
    if case_name not in CASES:
        single_names = ", ".join(name for name in CASES if not is_pair(name))
        raise ValueError(
            f"case must be one of {single_names}, or a pair such as 'odd sizes{PAIR_SEPARATOR}NaN', "
            f"got {case_name!r}"
        )
    return CASES[case_name]


def sample(case: str, shape: Shape = _DEFAULT_SAMPLE_SHAPE) -> Tensor:
    """Return the input values that `check` uses for a case. They are the same on every call.

    Args:
        case: The name of the case, such as "ties" or "odd sizes + NaN".
        shape: The shape of the result, as (N, C, ...).

    Returns:
        A contiguous float64 tensor on the CPU. `replay` applies the case's layout and view to it.

    Raises:
        ValueError: If `case` is not the name of a case.
    """
    make_values = get_case(case).make_values
    noise = make_input_noise(shape)
    if not noise.numel():
        return noise
    planes = noise.view(noise.shape[:2].numel(), -1)
    return make_values(planes.flip(0)).flip(0).view(shape)
