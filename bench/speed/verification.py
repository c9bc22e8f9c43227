"""Checks a contender's outputs and gradients against a float64 oracle before it is timed."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triton_pool import reference
from triton_pool.bench.common import user_code
from triton_pool.bench.speed import competitors, layers
from triton_pool.bench.speed.cases import BenchmarkCase
from triton_pool.bench.speed.workload import Workload, bind_function, pack_coefficients
from triton_pool.testing.outputs import collect_tensors
from triton_pool.testing.tolerances import compare_tensors

# Relative to the largest element. Competitors may use TF32 convolutions and round intermediate results.
TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 3e-3, "bfloat16": 2e-2}
COMPETITOR_TOLERANCES = {"float64": 1e-6, "float32": 5e-3, "float16": 2e-2, "bfloat16": 6e-2}


class VerificationError(Exception):
    """An output or a gradient differs from the expected one by more than the tolerance."""


class _Sampler(NamedTuple):
    """Selects what is checked of a tensor: the first and last channel of the first and last sample."""

    rank: int
    selects_all: bool = False
    band_count: int = 1
    band_axis: int | None = None  # If the channels hold subbands: 1 for blocked, 2 for interleaved.

    def select_view(self, tensor: Tensor) -> Tensor:
        if self.selects_all or tensor.ndim < 3:  # Parameters and losses are checked in full.
            return tensor
        if self.band_axis:
            sizes = (self.band_count, -1) if self.band_axis == 1 else (-1, self.band_count)
            tensor = tensor.unflatten(1, sizes).movedim(self.band_axis, 2)
        batch_size, channel_count = tensor.shape[:2]
        return tensor[:: max(batch_size - 1, 1), :: max(channel_count - 1, 1)]

    def copy_to_float64(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Copy the selected parts in the reference's format, which unstacks a package's stacked details."""
        views = [self.select_view(tensor.detach()) for tensor in tensors]
        if self.selects_all:
            return [view.to(torch.float64, copy=True) for view in views]
        if self.band_axis:
            views = [view.movedim(2, self.band_axis).flatten(1, 2) for view in views]
        bands: list[Tensor] = []
        for view in views:
            bands += view.unbind(2) if view.ndim == self.rank + 3 else [view]
        return [band.to("cpu", torch.float64, copy=True).contiguous() for band in bands]


def verify_workload(case: BenchmarkCase, workload: Workload) -> str | None:
    """Raise `VerificationError` if the results of `workload` are wrong.

    A third-party package with a wrong gradient is still timed. The mismatch is then returned as a note.
    """
    input_sampler, output_sampler = _make_samplers(layers.parse_layer(case.layer), case.rank)
    # With zero gradients elsewhere, the sampled channels alone determine the parameters' gradients too.
    masked_grads = [torch.zeros_like(grad) for grad in workload.output_grads]
    for masked_grad, grad in zip(masked_grads, workload.output_grads, strict=True):
        output_sampler.select_view(masked_grad).copy_(output_sampler.select_view(grad))
    outputs = workload.forward()
    oracle = _build_oracle(case, workload, input_sampler, output_sampler.copy_to_float64(masked_grads))
    expected_outputs = oracle.forward()
    tolerance = (TOLERANCES if case.is_under_test else COMPETITOR_TOLERANCES)[case.dtype]

    actual_outputs = output_sampler.copy_to_float64(collect_tensors(outputs))
    if mismatch := _find_mismatch("output", actual_outputs, collect_tensors(expected_outputs), tolerance):
        raise VerificationError(mismatch)

    grads = dataclasses.replace(workload, output_grads=masked_grads).backward(outputs)
    actual_grads = input_sampler.copy_to_float64(grads)
    mismatch = _find_mismatch("gradient", actual_grads, oracle.backward(expected_outputs), tolerance)
    if mismatch and case.provider not in competitors.PACKAGES:
        raise VerificationError(mismatch)
    return mismatch


def _make_samplers(layer: layers.LayerSpec, rank: int) -> tuple[_Sampler, _Sampler]:
    """Return the samplers of the input and of the output."""
    default = _Sampler(rank, selects_all=layer.kind == "user")  # A user's function may mix channels.
    stacked = _Sampler(rank, band_count=layer.count_level_bands(rank), band_axis=2 if layer.interleave else 1)
    if layer.kind == "up":
        return stacked, default
    if layer.kind == "down":
        return default, stacked
    return default, default


def _build_oracle(
    case: BenchmarkCase, workload: Workload, input_sampler: _Sampler, output_grads: list[Tensor]
) -> Workload:
    """Return the reference, or the user's oracle, on float64 copies of the operands of `workload`."""
    layer = layers.parse_layer(case.layer)
    needs_grad = bool(workload.leaves)
    inputs = [tensor.requires_grad_(needs_grad) for tensor in input_sampler.copy_to_float64(workload.inputs)]
    parameters = {
        name: input_sampler.copy_to_float64([parameter])[0].requires_grad_(parameter.requires_grad)
        for name, parameter in workload.parameters.items()
    }
    if layer.adaptive and needs_grad and case.contender in ("ours", "ours_compiled"):
        grad_scale = layers.build_module(layer).grad_scale  # type: ignore[union-attr]
        parameters["filters"].register_hook(lambda grad: grad_scale * grad)  # As the module does.
    if layer.kind == "user":
        function = user_code.load_function(case.oracle_spec)
    else:
        function = bind_function(reference, layer, case.rank, parameters)
    arguments = [pack_coefficients(*inputs)] if layer.kind == "waverec" else inputs
    return Workload(lambda: function(*arguments), inputs, parameters, output_grads)


def _find_mismatch(
    quantity: str, actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float
) -> str | None:
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        difference = compare_tensors(actual_tensor, expected_tensor)
        if difference.error > tolerance:
            return (
                f"{quantity} is off by {difference.error:.1e}, over the tolerance of {tolerance:.0e}. "
                f"{difference.detail}"
            )
    return None
