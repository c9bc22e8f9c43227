"""Estimates the scale of a result whose terms cancel, so that its tolerance does not shrink with it.

The estimate is the `min_scale` of `compare_tensors`.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_pool.testing.execution import (
    Function,
    NamedTensors,
    OracleError,
    PairedRun,
    copy_inputs,
    copy_to_float64,
    make_grad_outputs,
    run_backward,
    run_oracle,
)
from triton_pool.testing.tolerances import compute_finite_magnitudes, compute_rms

_PERTURBATION_COUNT = 3
# The float64 residue of terms that cancel, relative to the terms. Published filters have about 12 digits.
_RELATIVE_RESIDUE = 1e-11


def measure_min_scales(oracle: Function, inputs: Sequence[Any], run: PairedRun) -> dict[str, float]:
    """Return a scale for each result of any oracle, from runs on perturbed inputs that no longer cancel."""
    if not run.float_inputs:
        return {}
    perturbed_runs = _run_on_perturbed_inputs(oracle, inputs)
    min_scales = {}
    for name in run.actual:
        scales = [_compute_typical_magnitude(results[name]) for results in perturbed_runs if name in results]
        min_scales[name] = _select_min_scale(name, run, perturbed_scale=max(scales, default=0.0))
    return min_scales


def estimate_reduction_scale(name: str, run: PairedRun) -> float:
    """Return a scale for a result of this package's own functions, from its shape and the input.

    A scalar output and a parameter's gradient are long sums, which may be far smaller than their terms.
    """
    actual = run.actual[name]
    if actual.ndim > 2 or not run.float_inputs:
        return 0.0
    x = run.float_inputs[0]
    is_parameter_grad = not run.is_output(name) and actual.shape[:-1] != x.shape[:-1]
    if actual.ndim and not is_parameter_grad:  # An unbatched sequence, or the gradient of a filter bank loss.
        return min(1, compute_rms(x))
    return compute_rms(x) * math.sqrt(run.output_element_count)


def _select_min_scale(name: str, run: PairedRun, perturbed_scale: float) -> float:
    expected = run.expected[name]
    expected_scale = _compute_max_magnitude(expected)
    x = max(run.float_inputs, key=torch.numel)
    is_output = run.is_output(name)

    # An oracle may return 0 for all values. Its terms are then the inputs, or the unit-variance grad_outputs.
    term_scale = (_compute_max_magnitude(x) or 1.0) if is_output else 1.0
    relative_residue = _RELATIVE_RESIDUE if is_output else 1e-15
    if max(expected_scale, perturbed_scale) <= relative_residue * term_scale:
        return 0.2 * term_scale
    if expected_scale <= _RELATIVE_RESIDUE * perturbed_scale:
        return 0.2 * perturbed_scale

    # A global pool and a parameter's gradient consist of a few long sums, any of which may be close to 0.
    if is_output and expected.ndim < min(3, x.ndim):
        return min(perturbed_scale, 0.1 * compute_rms(x))
    if not is_output and expected.ndim < 3 and 0 < expected.numel() < x.numel():
        term_count = run.output_element_count / expected.numel()
        return min(perturbed_scale, max(1, compute_rms(x)) * math.sqrt(term_count))
    return 0.0


@torch.enable_grad()
def _run_on_perturbed_inputs(oracle: Function, inputs: Sequence[Any]) -> list[NamedTensors]:
    generator = torch.Generator().manual_seed(0)

    def perturb_tensor(tensor: Tensor) -> Tensor:
        """Signs are preserved, since an oracle may accept only positive values."""
        tensor = copy_to_float64(tensor)
        if not tensor.is_floating_point():
            return tensor
        factors = torch.empty_like(tensor).uniform_(0.5, 1.5, generator=generator)
        return tensor * factors if tensor.any() else factors

    runs = []
    for seed in range(1, _PERTURBATION_COUNT + 1):
        perturbed_inputs = copy_inputs(inputs, perturb_tensor)
        with contextlib.suppress(OracleError, RuntimeError):
            outputs = run_oracle(oracle, perturbed_inputs).tensors
            runs.append(run_backward(outputs, make_grad_outputs(outputs, seed), perturbed_inputs))
    return runs


def _compute_max_magnitude(tensor: Tensor) -> float:
    return compute_finite_magnitudes(tensor).max().item() if tensor.numel() else 0.0


def _compute_typical_magnitude(tensor: Tensor) -> float:
    """Return the 90th percentile of the nonzero magnitudes. The maximum may lie at a pole of the oracle."""
    magnitudes = compute_finite_magnitudes(tensor)
    magnitudes = magnitudes[magnitudes > 0]
    return magnitudes.kthvalue(math.ceil(0.9 * len(magnitudes))).values.item() if len(magnitudes) else 0.0
