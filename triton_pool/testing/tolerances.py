"""Compares a tensor with its float64 value, at a tolerance that follows from its dtype."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


class ComparisonResult(NamedTuple):
    name: str  # The output or gradient that was compared, or the kind of failure.
    error: float  # The largest absolute error, divided by the largest expected magnitude.
    tolerance_ratio: float  # The largest ratio of an element's error to its tolerance.
    detail: str = ""

    @classmethod
    def from_failure(cls, name: str, detail: str) -> Self:
        """Return a failure that has no numerical error, such as a shape mismatch."""
        return cls(name, math.inf, math.inf, detail)

    @property
    def passed(self) -> bool:
        return self.tolerance_ratio <= 1

    def __str__(self) -> str:
        return f"{self.name}: {self.detail or 'within tolerance'}"


def have_all_passed(results: Iterable[ComparisonResult]) -> bool:
    return all(result.passed for result in results)


def compare_tensors(
    actual: Tensor,
    expected: Tensor,
    *,
    name: str = "result",
    input_dtype: torch.dtype | None = None,
    min_scale: float = 0.0,
    low_precision_reference: Tensor | None = None,
) -> ComparisonResult:
    """Allow each element one rounding to its dtype, plus an arithmetic error. Integers must be equal.

    Args:
        actual: The tensor under test.
        expected: The exact value.
        name: The name of the tensor in the result.
        input_dtype: The dtype that sets the arithmetic error. By default it is that of `actual`.
        min_scale: A floor for the largest expected magnitude, to which the arithmetic error is relative.
        low_precision_reference: The oracle's result in the tested dtype. If it exceeds the tolerance too,
            `actual` may have twice its error.
    """
    if actual.shape != expected.shape:
        detail = f"expected shape {tuple(expected.shape)}, got {tuple(actual.shape)}"
        return ComparisonResult.from_failure(name, detail)
    if actual.numel() == 0:
        return ComparisonResult(name, 0.0, 0.0)
    actual = actual.detach().to(expected.device)
    expected = expected.detach()

    if actual.is_floating_point():
        expected = expected.double()
        finfo = torch.finfo(actual.dtype)
        magnitudes = compute_finite_magnitudes(expected)
        scale = max(magnitudes.max().item(), min_scale, finfo.tiny)
        tolerances = finfo.eps / 2 * magnitudes.clamp(min=finfo.tiny)
        tolerances += _get_arithmetic_tolerance(input_dtype or actual.dtype) * scale
        errors = _compute_errors(actual, expected)
    else:
        differs = actual != expected
        errors = differs.double().masked_fill(differs, math.inf)
        scale = 1.0
        tolerances = torch.full_like(errors, torch.finfo(errors.dtype).tiny)

    if low_precision_reference is not None and low_precision_reference.shape == actual.shape:
        reference = low_precision_reference.detach().to(expected.device)
        reference_errors = _compute_errors(reference, expected)
        errors = errors.masked_fill(_compute_equality_mask(actual, reference) & (errors > tolerances), 0)
        excessive_errors = reference_errors.where(reference_errors > tolerances, 0).nan_to_num(0, 0)
        tolerances = tolerances.clamp(min=2 * excessive_errors.max())

    ratios = errors / tolerances
    result = ComparisonResult(name, errors.max().item() / scale, ratios.max().item())
    if result.passed:
        return result
    return result._replace(detail=_describe_mismatch(actual, expected, ratios, tolerances))


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Like `torch.equal`, but NaN equals NaN."""
    return first.shape == second.shape and bool(_compute_equality_mask(first, second).all())


def compute_finite_magnitudes(tensor: Tensor) -> Tensor:
    """Return the absolute values in float64, with 0 for NaN and infinities."""
    return tensor.detach().double().abs().nan_to_num(0, 0, 0)


def compute_rms(tensor: Tensor) -> float:
    """Return the root mean square, with NaN and infinities counted as 0."""
    return compute_finite_magnitudes(tensor).norm().item() / math.sqrt(max(tensor.numel(), 1))


def _get_arithmetic_tolerance(dtype: torch.dtype) -> float:
    """Return the error allowed before the final rounding, relative to the largest expected magnitude."""
    return 1e-12 if dtype == torch.float64 else 1e-5


def _compute_equality_mask(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _compute_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return absolute errors. A non-finite value has an error of 0 if it is expected, and else infinity."""
    rounded = expected.to(actual.dtype)
    is_expected_nonfinite = _compute_equality_mask(actual, rounded) & ~rounded.isfinite()
    errors = (actual.double() - expected).abs().masked_fill(is_expected_nonfinite, 0)
    return errors.nan_to_num(math.inf, math.inf)


def _describe_mismatch(actual: Tensor, expected: Tensor, ratios: Tensor, tolerances: Tensor) -> str:
    index = tuple(map(int, np.unravel_index(int(ratios.argmax()), ratios.shape)))
    expected_value = expected[index].item()
    actual_value = actual[index].item()
    digits = 16 if actual.dtype == torch.float64 else 8
    has_tolerance = actual.is_floating_point() and math.isfinite(expected_value)
    tolerance = f" ± {tolerances[index]:.1e}" if has_tolerance else ""
    hint = " (memory that was never written holds NaN)" if math.isnan(actual_value) else ""
    return (
        f"{int((ratios > 1).sum())} of {ratios.numel()} elements exceed the tolerance. "
        f"The worst is at {index}: expected {expected_value:.{digits}g}{tolerance}, "
        f"got {actual_value:.{digits}g}{hint}"
    )
