"""The kernels under `torch.func`, forward-mode differentiation and double backward.

Values and first gradients come from the kernels. Their derivatives come from the reference.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_pool.compat.torch_internals import (
    disable_dynamo,
    is_functionalizing,
    is_legacy_batched,
    is_under_functorch,
)

TensorFunction = Callable[..., Sequence[Tensor]]


@dataclasses.dataclass(frozen=True)
class TransformableFunction:
    """A function of tensors (or None), implemented both by kernels and by its reference."""

    run_kernels: TensorFunction
    run_reference: TensorFunction
    is_feature_map: Sequence[bool]  # For each input. The outputs have a batch dimension if any input has.
    run_backward_kernels: TensorFunction | None = None
    reduces_batch: bool = False  # Whether it sums over the samples, as the gradient of a parameter does.

    def __call__(self, *inputs: Tensor | None) -> Sequence[Tensor]:
        # Neither functionalization nor the legacy vmap supports an `autograd.Function`.
        if is_functionalizing() or any(tensor is not None and is_legacy_batched(tensor) for tensor in inputs):
            return self.run_reference(*inputs)
        return _AutogradFunction.apply(self, *inputs)

    def make_backward(self, needs_input_grad: Sequence[bool], output_count: int) -> TensorFunction:
        """Return the function from `(*grad_outputs, *inputs)` to the gradients that are needed."""

        def run_reference(*tensors: Any) -> Sequence[Tensor]:
            _, pull_back = _compute_partial_vjp(self.run_reference, needs_input_grad, tensors[output_count:])
            return pull_back(tensors[:output_count])

        def run_kernels(*tensors: Any) -> Sequence[Tensor]:
            assert self.run_backward_kernels is not None
            return self.run_backward_kernels(
                needs_input_grad, tensors[:output_count], *tensors[output_count:]
            )

        if self.run_backward_kernels is None:
            return run_reference
        flags = zip(needs_input_grad, self.is_feature_map, strict=True)
        return TransformableFunction(
            run_kernels,
            run_reference,
            is_feature_map=[*[any(self.is_feature_map)] * output_count, *self.is_feature_map],
            reduces_batch=any(is_needed and not is_feature_map for is_needed, is_feature_map in flags),
        )


def _compute_partial_vjp(
    function: TensorFunction, is_primal: Sequence[bool], inputs: Sequence[Any]
) -> tuple[Any, Callable]:
    """As `_compute_vjp`, with the inputs for which `is_primal` is false held constant."""
    flagged = list(zip(inputs, is_primal, strict=True))

    def call_with_primals(*primals: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(primals)
        return tuple(function(*(next(remaining) if flag else tensor for tensor, flag in flagged)))

    return _compute_vjp(call_with_primals, *(tensor for tensor, flag in flagged if flag))


@disable_dynamo
def _compute_vjp(function: Callable, *primals: Tensor) -> tuple[Any, Callable]:
    """As `torch.func.vjp`, which refuses to run under hooks on saved tensors, such as `save_on_cpu`.

    An output with no path to an input is assumed not to depend on it. That holds only if autograd records
    every step, so Dynamo, whose graphs hide the paths inside them, and inference mode are both disabled.
    """
    if is_under_functorch():
        return torch.func.vjp(function, *primals)  # type: ignore[return-value]
    with torch.inference_mode(False), torch.enable_grad():
        # The views give separate gradients to a tensor that is passed twice.
        leaves = [
            primal.view_as(primal) if primal.requires_grad else primal.clone().requires_grad_()
            for primal in primals
        ]
        outputs = function(*leaves)

    def pull_back(grad_outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        pairs = [
            (output, grad) for output, grad in zip(outputs, grad_outputs, strict=True) if output.requires_grad
        ]
        if not pairs:
            return tuple(torch.zeros_like(leaf) for leaf in leaves)
        roots, grads = zip(*pairs, strict=True)
        create_graph = torch.is_grad_enabled()
        return torch.autograd.grad(roots, leaves, grads, create_graph=create_graph, materialize_grads=True)

    return outputs, pull_back


def _move_mapped_dim_first(tensor: Tensor | None, dim: int | None, size: int) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


class _AutogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(function: TransformableFunction, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(function.run_kernels(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.function, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    @disable_dynamo
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple:
        needs_input_grad = ctx.needs_input_grad[1:]
        backward = ctx.function.make_backward(needs_input_grad, len(grad_outputs))
        grads = iter(backward(*grad_outputs, *ctx.saved_tensors))
        return (None, *(next(grads) if is_needed else None for is_needed in needs_input_grad))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        # Forward mode doesn't nest. But the pullback is linear, and its own pullback is the pushforward.
        has_tangent = [tangent is not None for tangent in tangents]
        outputs, pull_back = _compute_partial_vjp(ctx.function.run_reference, has_tangent, ctx.saved_tensors)
        _, push_forward = _compute_vjp(lambda *grads: pull_back(grads), *map(torch.zeros_like, outputs))
        return push_forward(tuple(tangent for tangent in tangents if tangent is not None))

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple, function: TransformableFunction, *inputs: Any
    ) -> tuple[tuple[Tensor, ...], int]:
        size, dims = info.batch_size, in_dims[1:]
        stacks = [_move_mapped_dim_first(tensor, dim, size) for tensor, dim in zip(inputs, dims, strict=True)]
        flagged_dims = zip(dims, function.is_feature_map, strict=True)
        maps_a_parameter = any(dim is not None and not is_feature_map for dim, is_feature_map in flagged_dims)
        if function.reduces_batch or maps_a_parameter:
            results = [
                function(*(None if stack is None else stack[i] for stack in stacks)) for i in range(size)
            ]
            return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), 0
        # Samples are independent, so the mapped dimension can be merged into the batch.
        batch_size = stacks[0].shape[1]  # type: ignore[union-attr]
        merged = [
            stack.flatten(0, 1) if stack is not None and is_feature_map else tensor
            for tensor, stack, is_feature_map in zip(inputs, stacks, function.is_feature_map, strict=True)
        ]
        return tuple(output.unflatten(0, (size, batch_size)) for output in function(*merged)), 0
