"""The public entry points, `check`, `assert_matches` and `replay`, and the validation of their arguments."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_pool.testing.comparison import compare_with_each_config, compare_with_oracle
from triton_pool.testing.execution import Function
from triton_pool.testing.instrumentation import get_default_device
from triton_pool.testing.report import Report
from triton_pool.testing.runner import FunctionUnderTest, compare_case
from triton_pool.testing.shapes import SHAPE_GROUPS, Shape
from triton_pool.testing.tolerances import ComparisonResult

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check(
    function: Function,
    oracle: Function,
    *,
    spatial_dims: int | None = None,
    shapes: Iterable[Sequence[int]] | None = None,
    device: torch.device | str | None = None,
    dtypes: Iterable[torch.dtype] | torch.dtype = DTYPES,
    gradients: bool = True,
) -> Report:
    """Compare `function(x)` with `oracle(x)` on seeded edge cases of layout, shape, strides and values.

    An exception in `function` fails its case, and is not propagated.

    Args:
        function: The function under test. It takes one tensor of shape (N, C, ...).
        oracle: A correct implementation of the same function. It receives float64 tensors on the CPU.
        spatial_dims: The number of axes after (N, C): 1, 2 or 3. By default it is inferred from `oracle`.
        shapes: Input shapes to test in addition to the built-in ones.
        device: The device of the inputs. By default it is the GPU if one is available and Triton's
            interpreter is off, and otherwise the CPU.
        dtypes: One or more of float32, float16, bfloat16 and float64. The first runs the most cases.
        gradients: Whether to run the backward pass and compare the input gradients.

    Returns:
        A `Report` with the outcome of each case in each dtype.

    Raises:
        TypeError: If `function` or `oracle` is not callable, or `shapes` is not a list of shapes.
        ValueError: If `spatial_dims` or `dtypes` is unsupported, or a shape has fewer than two sizes or a
            size below 1.
    """
    if not (callable(function) and callable(oracle)):
        raise TypeError(
            f"function and oracle must be callable, got {type(function).__name__} and {type(oracle).__name__}"
        )
    dtypes = [dtypes] if isinstance(dtypes, torch.dtype) else list(dict.fromkeys(dtypes))
    if not dtypes or not all(dtype in DTYPES for dtype in dtypes):
        raise ValueError(f"dtypes must be one or more of {DTYPES}, got {dtypes}")
    if spatial_dims is not None and (type(spatial_dims) is not int or spatial_dims not in SHAPE_GROUPS):
        raise ValueError(f"spatial_dims must be 1, 2, 3 or None, got {spatial_dims!r}")
    user_shapes = () if shapes is None else validate_shapes(shapes)
    device = get_default_device() if device is None else torch.device(device)
    torch.zeros((), device=device)  # An unavailable device must raise here, rather than fail every case.
    target = FunctionUnderTest(function, oracle, device, gradients, spatial_dims, user_shapes)
    return target.run_check(dtypes, primary_dtype=dtypes[0])


def assert_matches(function: Function, oracle: Function, *inputs: Any) -> None:
    """Assert that `function(*inputs)` matches `oracle(*inputs)` computed in float64 on the CPU.

    A kernel under `triton.autotune` is tested with each of its configs.

    Args:
        function: The function under test.
        oracle: A correct implementation of the same function.
        *inputs: The arguments of both. Tensors may be nested in tuples, lists and dicts. Gradients are
            compared for the tensors that require them.

    Raises:
        AssertionError: If an output or a gradient is outside the tolerance, the outputs differ in structure,
            shape or dtype, or `function` modifies an input.
        OracleError: If `oracle` raises, or returns no tensor or no required gradient.
    """
    __tracebackhide__ = True
    _assert_all_passed(
        compare_with_each_config(lambda: compare_with_oracle(function, oracle, inputs), simulate_tuning=True)
    )


def replay(function: Function, oracle: Function, case: str, x: Tensor, *, gradients: bool = True) -> None:
    """Run one case of `check` on the values of `x`. A `Report` prints such a call for each failure it shows.

    Args:
        function: The function under test.
        oracle: A correct implementation of the same function.
        case: The name of the case, such as "odd sizes" or "channels_last + NaN". It sets the layout and the
            strides of the input and of the output gradient, and any calls around the compared one.
        x: The input, which sets the values, shape, dtype and device.
        gradients: Whether to run the backward pass, as in `check`.

    Raises:
        AssertionError: If the case fails.
        OracleError: If `oracle` raises, or returns no tensor or no required gradient.
        ValueError: If `case` is not the name of a case.
    """
    __tracebackhide__ = True
    _assert_all_passed(compare_case(function, oracle, case, x, gradients))


def validate_shapes(shapes: Iterable[Sequence[int]]) -> tuple[Shape, ...]:
    try:
        converted = tuple(tuple(map(operator.index, shape)) for shape in shapes)
    except TypeError:
        raise TypeError(
            f"shapes must be a list of shapes, such as [(8, 64, 56, 56)], got {shapes!r}"
        ) from None
    for shape in converted:
        if len(shape) < 2 or min(shape) < 1:
            raise ValueError(f"each of shapes must have two or more positive sizes, got {shape}")
    return converted


def _assert_all_passed(results: Iterable[ComparisonResult]) -> None:
    __tracebackhide__ = True
    if messages := [str(result) for result in results if not result.passed]:
        raise AssertionError("\n".join(messages))
