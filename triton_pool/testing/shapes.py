"""Selects the input shapes of `check`, from the spatial rank and the window size of the oracle."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from triton_pool.testing.execution import Function, OracleError, make_input_noise, probe_oracle

Shape = tuple[int, ...]

# The names of shape groups. All but the first two are also the names of cases.
DEFAULT_SHAPE = "default"
DEFAULT_AND_ALIGNED_SHAPES = "default and aligned"
USER_SHAPES = "given shapes"
TINY_SHAPES = "tiny sizes"
EMPTY_BATCH = "empty batch"

_GROWTH_FACTORS = (1, 2, 3, 4, 5, 7, 8)
_MAX_GROWABLE_LENGTH = 96
_MAX_ELEMENT_COUNT = 2**21


class ShapeGroup(NamedTuple):
    shapes: tuple[Shape, ...]
    expensive_shapes: tuple[Shape, ...] = ()  # Too slow in the interpreter for every case to run them.


def _make_shape_groups(
    default: Shape, aligned: Shape, small: Shape, odd: ShapeGroup, tiny: ShapeGroup, large: ShapeGroup
) -> dict[str, ShapeGroup]:
    """`default`, `aligned` and `small` are spatial sizes.

    Batch and channel counts slightly exceed a power of two, so they cross every smaller block boundary too.
    """
    return {
        DEFAULT_SHAPE: ShapeGroup(((2, 3, *default),)),
        DEFAULT_AND_ALIGNED_SHAPES: ShapeGroup(((2, 3, *default), (2, 8, *aligned))),
        "odd sizes": odd,
        TINY_SHAPES: tiny,
        EMPTY_BATCH: ShapeGroup(((0, 3, *default),)),
        "large sizes": large,
        "many channels": ShapeGroup(((1, 131, *small),), expensive_shapes=((2, 264, *small),)),
        "many samples": ShapeGroup(((19, 2, *small),), expensive_shapes=((131, 2, *small),)),
    }


# By the number of spatial axes.
SHAPE_GROUPS = {
    1: _make_shape_groups(
        default=(96,),
        aligned=(64,),
        small=(12,),
        odd=ShapeGroup(((3, 2, 29), (1, 3, 11))),
        tiny=ShapeGroup(((1, 1, 1), (2, 3, 2), (1, 2, 3), (2, 1, 4))),
        large=ShapeGroup(((1, 2, 2208),), expensive_shapes=((1, 2, 8448),)),
    ),
    2: _make_shape_groups(
        default=(12, 24),
        aligned=(8, 16),
        small=(4, 6),
        odd=ShapeGroup(((3, 2, 13, 9), (1, 3, 10, 11))),
        tiny=ShapeGroup(((1, 1, 1, 1), (2, 3, 2, 2), (1, 2, 3, 3), (2, 1, 4, 1))),
        large=ShapeGroup(((1, 2, 48, 96),), expensive_shapes=((1, 2, 288, 36), (1, 2, 4, 1056))),
    ),
    3: _make_shape_groups(
        default=(6, 8, 12),
        aligned=(4, 8, 16),
        small=(4, 4, 6),
        odd=ShapeGroup(((3, 2, 7, 5, 9), (1, 3, 5, 6, 7))),
        tiny=ShapeGroup(((1, 1, 1, 1, 1), (2, 3, 2, 2, 2), (1, 2, 3, 3, 3), (2, 1, 1, 4, 2))),
        large=ShapeGroup(
            ((1, 2, 8, 24, 48),),
            expensive_shapes=((1, 2, 144, 4, 6), (1, 2, 4, 144, 6), (1, 2, 4, 4, 528)),
        ),
    ),
}


def get_default_shape(shape_groups: dict[str, ShapeGroup]) -> Shape:
    (shape,) = shape_groups[DEFAULT_SHAPE].shapes
    return shape


def select_spatial_dims(oracle: Function, user_shapes: tuple[Shape, ...]) -> int:
    """Return the oracle's spatial rank, or else that of the first user shape, or else 2."""
    if spatial_dims := infer_spatial_dims(oracle):
        return spatial_dims
    if user_shapes and len(user_shapes[0]) - 2 in SHAPE_GROUPS:
        return len(user_shapes[0]) - 2
    return 2


def select_shape_groups(
    oracle: Function, spatial_dims: int, user_shapes: tuple[Shape, ...]
) -> dict[str, ShapeGroup]:
    def fit_shapes(shapes: tuple[Shape, ...]) -> tuple[Shape, ...]:
        # A shape that cannot be fitted is kept, so that its case can report why it was skipped.
        return tuple(_fit_shape(oracle, shape) or shape for shape in shapes)

    groups = dict(SHAPE_GROUPS[spatial_dims])
    for name, group in groups.items():
        if name != TINY_SHAPES:
            groups[name] = ShapeGroup(fit_shapes(group.shapes), fit_shapes(group.expensive_shapes))
    if user_shapes:
        groups[USER_SHAPES] = ShapeGroup(user_shapes)
        # An oracle with a parameter for each channel accepts only the user's channel count.
        if len(user_shapes[0]) - 2 == spatial_dims and not _accepts_shape(oracle, get_default_shape(groups)):
            groups[DEFAULT_SHAPE] = groups[DEFAULT_AND_ALIGNED_SHAPES] = ShapeGroup(user_shapes[:1])
    return groups


def infer_spatial_dims(oracle: Function) -> int | None:
    """Return the number of axes that the oracle pools, or None if it accepts no default shape."""
    shapes = {
        spatial_dims: shape
        for spatial_dims, groups in SHAPE_GROUPS.items()
        if (shape := _fit_shape(oracle, get_default_shape(groups)))
    }
    accepts_any_rank = (
        2 in shapes
        and 3 in shapes
        and (_accepts_shape(oracle, (1, *shapes[3])) or _accepts_shape(oracle, (*shapes[3], 1)))
    )
    if not accepts_any_rank:
        return max(shapes, default=None)  # PyTorch's pools also accept one axis fewer, as an unbatched input.

    # Such an oracle counts as 2-D, unless it pools exactly the last axis or the last three.
    axes_in_2d = _find_pooled_axes(oracle, shapes[2])
    axes_in_3d = _find_pooled_axes(oracle, shapes[3])
    if axes_in_2d == axes_in_3d == [-1] and 1 in shapes:
        return 1
    return 3 if axes_in_2d == axes_in_3d == [-3, -2, -1] else 2


def _find_pooled_axes(oracle: Function, shape: Shape) -> list[int]:
    """Return the axes along which splitting the input changes the oracle's output values."""
    x = make_input_noise(shape)

    def compute_sorted_outputs(*chunks: Tensor) -> Tensor:
        outputs = [output for chunk in chunks for output in probe_oracle(oracle, chunk)]
        values = [output.detach().flatten() for output in outputs if output.is_floating_point()]
        return torch.cat([x.new_empty(0), *values]).sort().values

    def is_pooled(axis: int) -> bool:
        try:
            unsplit = compute_sorted_outputs(x)
            split = compute_sorted_outputs(*x.tensor_split([1], axis))
        except OracleError:
            return True
        return unsplit.shape != split.shape or not torch.allclose(unsplit, split, equal_nan=True)

    return [axis for axis in range(-x.ndim, 0) if is_pooled(axis)]


def _accepts_shape(oracle: Function, shape: Shape) -> bool:
    try:
        probe_oracle(oracle, torch.ones((), device="cpu").expand(shape))
    except OracleError:
        return False
    return True


def _fit_shape(oracle: Function, shape: Shape) -> Shape | None:
    """Return `shape` with its short spatial axes enlarged until the oracle accepts it, or None."""
    return next((grown for grown in _generate_grown_shapes(shape) if _accepts_shape(oracle, grown)), None)


def _generate_grown_shapes(shape: Shape) -> Iterator[Shape]:
    for factor in _GROWTH_FACTORS:
        # Setting the low bit keeps an odd length odd.
        lengths = (
            length if length > _MAX_GROWABLE_LENGTH else (length * factor) | (length % 2)
            for length in shape[2:]
        )
        grown = (*shape[:2], *lengths)
        if math.prod(grown) <= _MAX_ELEMENT_COUNT:
            yield grown
