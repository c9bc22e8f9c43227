"""Runs a model on an example to record its modules' shapes, without changing the model."""

import contextlib
import inspect
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from triton_pool.runtime.backend import use_backend


class ModuleCall(NamedTuple):
    """A call's first input and first output. One that is not a dense tensor has the shape ()."""

    module: nn.Module
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    nested_calls: list["ModuleCall"]  # The calls that it made, at any depth.


class ExampleError(Exception):
    """The model fails on the example."""


def record_calls(model: nn.Module, example: Any) -> list[ModuleCall]:
    if isinstance(model, nn.DataParallel):  # It would call copies of the modules.
        return record_calls(model.module, example)
    calls: list[ModuleCall] = []
    open_calls: dict[nn.Module, list[tuple[tuple[int, ...], int]]] = {}

    def record_input(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        open_calls.setdefault(module, []).append((_get_first_shape([*args, *kwargs.values()]), len(calls)))

    def record_output(module: nn.Module, _: Any, output: Any) -> None:
        input_shape, start = open_calls[module].pop()
        calls.append(ModuleCall(module, input_shape, _get_first_shape(output), calls[start:]))

    args, kwargs = _split_arguments(model, example)
    # A single call isn't worth compiling a kernel.
    with contextlib.ExitStack() as stack, torch.no_grad(), use_backend("reference"):
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                stack.enter_context(module.register_forward_pre_hook(record_input, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(record_output))
        stack.enter_context(_use_eval_mode(model))
        stack.enter_context(fork_generators([*model.parameters(), *model.buffers(), *args, *kwargs.values()]))
        try:
            buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if not is_lazy(buffer)}
            keywords = {name: _clone_tensor(value) for name, value in kwargs.items()}
            torch.func.functional_call(model, buffers, tuple(map(_clone_tensor, args)), keywords)
        except Exception as error:  # A user's forward method may raise anything.
            raise ExampleError(f"{type(error).__name__}: {error}") from error
    return calls


def _split_arguments(model: nn.Module, example: Any) -> tuple[tuple, Mapping[str, Any]]:
    """A mapping holds keyword arguments if `forward` takes those, and else is the model's one input."""
    if isinstance(example, Mapping):
        with contextlib.suppress(TypeError):
            inspect.signature(model.forward).bind(**example)
            return (), example
    return example if isinstance(example, tuple) else (example,), {}


def _clone_tensor(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _get_first_shape(values: Any) -> tuple[int, ...]:
    values = values if isinstance(values, tuple | list) else [values]
    return next(
        (tuple(value.shape) for value in values if isinstance(value, Tensor) and not value.is_nested), ()
    )


@contextlib.contextmanager
def _use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Batch norm can't train on one 1×1 sample. `eval()` is avoided: an override may merge weights."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def fork_generators(values: Iterable[Any]) -> Iterator[None]:
    """Restore the random state of Python, NumPy, and torch on the CPU and on the devices of `values`."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([]))
        for device in {value.device for value in values if isinstance(value, Tensor) and not value.is_cpu}:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield
