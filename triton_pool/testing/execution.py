"""Runs a function and its oracle on the same inputs, forward and backward."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_pool.testing.instrumentation import enable_sanitizers
from triton_pool.testing.outputs import FlatOutputs, collect_tensors
from triton_pool.testing.tolerances import ComparisonResult, are_equal, compare_tensors

Function = Callable[..., Any]
Transform = Callable[[Tensor], Tensor]
NamedTensors = dict[str, Tensor]


class OracleError(ValueError):
    """The oracle raised, or returned no usable result, so the function under test could not be compared."""


class PairedRun(NamedTuple):
    """The outputs and input gradients of a function and of its oracle, by name."""

    actual: NamedTensors
    expected: NamedTensors
    grad_outputs: NamedTensors  # One for each output.
    scalar_names: set[str]  # The outputs that were Python numbers.
    float_inputs: list[Tensor]

    @property
    def output_element_count(self) -> int:
        return sum(grad_output.numel() for grad_output in self.grad_outputs.values())

    def is_output(self, name: str) -> bool:
        """Whether `name` is an output, rather than an input gradient."""
        return name in self.grad_outputs

    def compare_result(
        self, name: str, min_scale: float, low_precision_reference: Tensor | None = None
    ) -> ComparisonResult:
        return compare_tensors(
            self.actual[name],
            self.expected[name],
            name=name,
            input_dtype=self.float_inputs[0].dtype if self.float_inputs else None,
            min_scale=min_scale,
            low_precision_reference=low_precision_reference,
        )


@torch.enable_grad()
def run_function_and_oracle(
    function: Function,
    oracle: Function,
    inputs: Sequence[Any],
    *,
    seed: int = 0,
    grad_output_view: Transform | None = None,
) -> PairedRun | ComparisonResult:
    """Return the results of both, or a failure that leaves no values to compare."""
    snapshots = [tensor.detach().clone() for tensor in collect_tensors(inputs)]
    float_inputs = [tensor for tensor in collect_tensors(inputs) if tensor.is_floating_point()]
    oracle_inputs = copy_inputs(inputs, copy_to_float64)
    oracle_outputs = run_oracle(oracle, oracle_inputs)

    with enable_sanitizers():
        outputs = FlatOutputs(function(*inputs), float_inputs[0].dtype if float_inputs else torch.float64)
        if mismatch := outputs.find_structure_mismatch(oracle_outputs):
            return mismatch
        if _requires_grad(inputs) and not _requires_grad(outputs.tensors):
            detail = "the result has no backward pass; add one, or test without gradients"
            return ComparisonResult.from_failure("no gradient", detail)
        grad_outputs = make_grad_outputs(outputs.tensors, seed, grad_output_view)
        snapshots += [grad_output.clone() for grad_output in grad_outputs.values()]
        actual = run_backward(outputs.tensors, grad_outputs, inputs)
    if not all(map(are_equal, snapshots, [*collect_tensors(inputs), *grad_outputs.values()])):
        detail = "the function modified an input or the upstream gradient"
        return ComparisonResult.from_failure("side effect", detail)

    with _wrap_oracle_errors():
        expected = run_backward(oracle_outputs.tensors, grad_outputs, oracle_inputs)
    return PairedRun(actual, expected, grad_outputs, outputs.scalar_names, float_inputs)


def run_oracle(oracle: Function, oracle_inputs: Sequence[Any]) -> FlatOutputs:
    """Run the forward pass on inputs that are already in float64 on the CPU."""
    with _wrap_oracle_errors():
        if isinstance(oracle, torch.nn.Module):
            oracle = copy.deepcopy(oracle).to("cpu", torch.float64)
        outputs = FlatOutputs(oracle(*oracle_inputs))
    if not outputs.tensors:
        raise OracleError("the oracle returned no tensor")
    if _requires_grad(oracle_inputs) and not _requires_grad(outputs.tensors):
        raise OracleError("the oracle's result has no gradient")
    return outputs


@torch.enable_grad()
def probe_oracle(oracle: Function, x: Tensor, gradients: bool = False) -> list[Tensor]:
    """Return the oracle's outputs for `x`. Raise `OracleError` if it rejects `x` or they are all empty."""
    outputs = list(run_oracle(oracle, [copy_to_float64(x).requires_grad_(gradients)]).tensors.values())
    if x.numel() and not any(map(torch.numel, outputs)):
        raise OracleError("the oracle's result is empty")
    return outputs


def run_backward(outputs: NamedTensors, grad_outputs: NamedTensors, inputs: Sequence[Any]) -> NamedTensors:
    """Return the detached `outputs`, followed by the gradient of each input that requires one."""
    results = {name: output.detach() for name, output in outputs.items()}
    leaves = {
        f"gradient of input {index}": tensor
        for index, tensor in enumerate(collect_tensors(inputs))
        if tensor.requires_grad
    }
    if leaves:
        roots = {name: output for name, output in outputs.items() if output.requires_grad}
        if not roots:  # `materialize_grads` would hide this behind zeros.
            raise RuntimeError("an input requires a gradient, but no output does")
        # `to` keeps the strides of a gradient that already has the output's dtype and device.
        root_grads = [grad_outputs[name].to(output) for name, output in roots.items()]
        gradients = torch.autograd.grad(
            list(roots.values()), list(leaves.values()), root_grads, materialize_grads=True
        )
        results.update(zip(leaves, gradients, strict=True))
    return results


def make_input_noise(shape: Sequence[int]) -> Tensor:
    """Return seeded standard normal noise in float64."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64, device="cpu")


def make_grad_outputs(outputs: NamedTensors, seed: int = 0, view: Transform | None = None) -> NamedTensors:
    """Return seeded noise as the gradient of each output."""
    generator = torch.Generator().manual_seed(seed)

    def make_grad_output(output: Tensor) -> Tensor:
        noise = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
        # The factor gives a float64 gradient digits that float32 would lose.
        grad = torch.empty_like(output).copy_(noise.double() * (1 + 2**-30))
        return view(grad) if view and grad.ndim and grad.is_floating_point() else grad

    return {name: make_grad_output(output) for name, output in outputs.items()}


def copy_to_float64(tensor: Tensor) -> Tensor:
    """Return a contiguous copy on the CPU. Only a floating-point dtype is converted."""
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.to("cpu", dtype, copy=True).contiguous()


def copy_inputs(inputs: Sequence[Any], convert: Transform) -> Sequence[Any]:
    """Return `inputs` with each tensor detached and converted. A tensor that occurs twice has one copy."""
    copies = {
        id(tensor): convert(tensor.detach()).requires_grad_(tensor.requires_grad)
        for tensor in collect_tensors(inputs)
    }

    def replace_tensors(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: replace_tensors(value) for key, value in item.items()}
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return type(item)(*map(replace_tensors, item))
        if isinstance(item, tuple | list):
            return type(item)(map(replace_tensors, item))
        return copies[id(item)] if isinstance(item, Tensor) else item

    return replace_tensors(inputs)


def format_error_message(error: BaseException) -> str:
    """Return the message of `error` on one line."""
    return " ".join(str(error).split())


@contextlib.contextmanager
def _wrap_oracle_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = f"the oracle raised {type(error).__name__}: {format_error_message(error)}"
        raise OracleError(message) from error


def _requires_grad(nested: Any) -> bool:
    return any(tensor.requires_grad for tensor in collect_tensors(nested))
