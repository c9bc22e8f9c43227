"""Patches to Triton's interpreter that make it faster, and strict enough to substitute for a GPU in tests."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError


class _UnquotedError(InterpreterError):
    """Each caller takes the `repr` of its callee's error, so escapes would grow exponentially with depth."""

    def __repr__(self) -> str:
        return str(self)


@contextlib.contextmanager
def use_strict_interpreter() -> Iterator[None]:
    """Make the interpreter check addresses and compute as a GPU does."""
    with (
        _emulate_gpu_arithmetic(),
        _check_addresses(),
        use_fast_interpreter(),
        mock.patch.object(interpreter, "InterpreterError", _UnquotedError),
        np.errstate(all="ignore"),
    ):
        yield


@contextlib.contextmanager
def use_fast_interpreter() -> Iterator[None]:
    """Patch `triton.language` once per launch rather than once per call, and skip unused overflow checks."""
    original_patch_language = interpreter._patch_lang
    original_launch = interpreter.GridExecutor.__call__
    original_splat = interpreter.InterpreterBuilder.create_splat
    patched_namespaces: set[int] = set()

    def patch_language_once(function: Any) -> Any:
        if id(function.__globals__) in patched_namespaces:
            return None
        patched_namespaces.add(id(function.__globals__))
        return original_patch_language(function)

    def reset_and_launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched_namespaces.clear()
        return original_launch(self, *args, **kwargs)

    def create_splat(self: Any, target_type: Any, value: Any) -> Any:
        """A comparison result carries the dtype of its operands, which Triton 3.9 rejects in a mask."""
        if value.data.dtype == bool:
            value = interpreter.TensorHandle(value.data, tl.int1)
        return original_splat(self, target_type, value)

    builder = interpreter.interpreter_builder
    with (
        _cache_types(),
        mock.patch.object(interpreter.InterpreterBuilder, "create_splat", create_splat),
        mock.patch.object(interpreter, "_patch_lang", patch_language_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", reset_and_launch),
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        yield


_original_init_block_type = tl.block_type.__init__
_original_init_tensor = tl.tensor.__init__
_original_get_numpy_dtype = interpreter._get_np_dtype
_block_type_cache: dict[tuple, dict[str, Any]] = {}
_tensor_cache: dict[str, dict[str, Any]] = {}
_numpy_dtype_cache: dict[str, np.dtype] = {}


@contextlib.contextmanager
def _cache_types() -> Iterator[None]:
    """The interpreter rebuilds the type of every value, which takes a quarter of its time."""

    def init_block_type(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, *[getattr(length, "value", length) for length in shape]
        if key not in _block_type_cache:
            _original_init_block_type(self, element_ty, shape)
            _block_type_cache[key] = dict(vars(self))
        vars(self).update(_block_type_cache[key], element_ty=element_ty)

    def init_tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in _tensor_cache:
            _original_init_tensor(self, None, type)
            _tensor_cache[type.name] = dict(vars(self))
        vars(self).update(_tensor_cache[type.name], handle=handle, type=type, dtype=type.scalar)

    def get_numpy_dtype(triton_dtype: Any) -> np.dtype:
        if triton_dtype.name not in _numpy_dtype_cache:
            _numpy_dtype_cache[triton_dtype.name] = _original_get_numpy_dtype(triton_dtype)
        return _numpy_dtype_cache[triton_dtype.name]

    with (
        mock.patch.object(tl.block_type, "__init__", init_block_type),
        mock.patch.object(tl.tensor, "__init__", init_tensor),
        mock.patch.object(interpreter, "_get_np_dtype", get_numpy_dtype),
    ):
        yield


@contextlib.contextmanager
def observe_stores(observer: Callable[[np.ndarray, np.ndarray, int], None]) -> Iterator[None]:
    """Call `observer(addresses, mask, element_size)` at each store."""
    original_store = interpreter.InterpreterBuilder.create_masked_store

    def notify_and_store(self: Any, pointers: Any, values: Any, mask: Any, *args: Any) -> Any:
        observer(pointers.data, mask.data, values.data.itemsize)
        return original_store(self, pointers, values, mask, *args)

    with mock.patch.object(interpreter.InterpreterBuilder, "create_masked_store", notify_and_store):
        yield


@contextlib.contextmanager
def _check_addresses() -> Iterator[None]:
    """Raise on an address outside the elements of the launch's tensors, before it can corrupt the process."""
    builder = interpreter.InterpreterBuilder
    original_copy_to_host = interpreter.GridExecutor._init_args_hst
    kernel_name = ""
    # The valid address ranges, sorted by start. The first is empty, so every address follows some start.
    starts = np.zeros(1, np.uint64)
    ends = np.zeros(1, np.uint64)

    def record_arguments(self: Any, *args: Any) -> Any:
        nonlocal kernel_name, starts, ends
        host_args, host_kwargs = original_copy_to_host(self, *args)
        tensor_ranges = _generate_address_ranges([*host_args, *host_kwargs.values()])
        starts, ends = np.concatenate([np.zeros((2, 1), np.uint64), *tensor_ranges], 1)
        order = starts.argsort()
        starts = starts[order]
        ends = np.maximum.accumulate(ends[order])
        kernel_name = self.fn.__name__
        return host_args, host_kwargs

    def add_address_check(
        access: Callable[..., Any], verb: str, pointer_index: int, mask_index: int | None
    ) -> Callable[..., Any]:
        def check_and_access(self: Any, *args: Any, **kwargs: Any) -> Any:
            addresses = args[pointer_index].data
            if mask_index is not None:
                addresses = addresses[np.broadcast_to(args[mask_index].data, addresses.shape).astype(bool)]
            if (addresses >= ends[starts.searchsorted(addresses, "right") - 1]).any():
                raise IndexError(f"the kernel {kernel_name} {verb} outside its tensors")
            return access(self, *args, **kwargs)

        return check_and_access

    with (
        mock.patch.multiple(
            builder,
            create_masked_load=add_address_check(builder.create_masked_load, "read", 0, mask_index=1),
            create_masked_store=add_address_check(builder.create_masked_store, "wrote", 0, mask_index=2),
            create_atomic_rmw=add_address_check(builder.create_atomic_rmw, "wrote", 1, mask_index=3),
            create_atomic_cas=add_address_check(builder.create_atomic_cas, "wrote", 0, mask_index=None),
        ),
        mock.patch.object(interpreter.GridExecutor, "_init_args_hst", record_arguments),
    ):
        yield


def _generate_address_ranges(argument: Any) -> Iterator[np.ndarray]:
    """For each tensor in a kernel argument, yield the start and end addresses of its elements as two rows."""
    if isinstance(argument, Tensor):
        offsets = np.zeros(1, np.int64)
        for size, stride in zip(argument.shape, argument.stride(), strict=True):
            offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
        yield (argument.data_ptr() + np.add.outer([0, 1], offsets) * argument.itemsize).astype(np.uint64)
    elif isinstance(argument, tuple | list):
        for item in argument:
            yield from _generate_address_ranges(item)
    elif hasattr(argument, "base"):  # A tensor descriptor, or a reinterpreted tensor.
        yield from _generate_address_ranges(argument.base)


@contextlib.contextmanager
def _emulate_gpu_arithmetic() -> Iterator[None]:
    """Unpatched, the interpreter truncates casts to bfloat16, and computes on its bits as on integers."""
    builder = interpreter.InterpreterBuilder
    original_cast = builder.cast_impl
    original_atomic = builder.create_atomic_rmw
    original_sum = interpreter.ReduceOps.sum

    def cast_with_rounding(self: Any, source: Any, target_type: Any) -> Any:
        source = _upcast_bfloat16(source)
        if target_type.scalar.is_bf16():
            return _round_to_bfloat16(source.data)
        return original_cast(self, source, target_type)

    def sum_with_rounding(self: Any, terms: Any) -> Any:
        if not _is_bfloat16(terms.handle):
            return original_sum(self, terms)
        sums = _upcast_bfloat16(terms.handle).data.sum(self.axis, keepdims=self.keep_dims)
        return self.to_tensor(_round_to_bfloat16(sums).data, terms.dtype)

    def apply_atomic(self: Any, operation: Any, pointers: Any, values: Any, mask: Any, *args: Any) -> Any:
        if not _is_bfloat16(values):
            return original_atomic(self, operation, pointers, values, mask, *args)
        # Addition is the only atomic operation in bfloat16.
        previous_values = values.clone()
        for index in map(tuple, np.argwhere(mask.data)):
            element = ctypes.c_uint16.from_address(int(pointers.data[index]))
            previous_values.data[index] = element.value
            term_bits = np.array([element.value, values.data[index]], np.uint16)
            terms = _upcast_bfloat16(interpreter.TensorHandle(term_bits, tl.bfloat16))
            element.value = _round_to_bfloat16(terms.data.sum()).data.item()
        return previous_values

    patches: dict[str, Any] = {
        "cast_impl": cast_with_rounding,
        "create_atomic_rmw": apply_atomic,
        "get_bf16": lambda _, value: _round_to_bfloat16(np.array([value], np.float32)),
        "create_dot": _wrap_in_float32(builder.create_dot, result_dtype_index=2),
        # Triton 3.6 propagates NaN here, but a GPU returns the other operand.
        "create_maxnumf": lambda self, first, second: self.binary_op(first, second, np.fmax),
        "create_minnumf": lambda self, first, second: self.binary_op(first, second, np.fmin),
    }
    for name in ("unary_op", "binary_op", "create_fma"):
        patches[name] = _wrap_in_float32(getattr(builder, name), result_dtype_index=0)
    with (
        mock.patch.multiple(builder, create=True, **patches),
        mock.patch.object(interpreter.ReduceOps, "sum", sum_with_rounding),
    ):
        yield


def _wrap_in_float32(operation: Callable[..., Any], result_dtype_index: int) -> Callable[..., Any]:
    """Compute on bfloat16 operands in float32. The result has the dtype of `args[result_dtype_index]`."""

    def compute_in_float32(self: Any, *args: Any) -> Any:
        result = operation(self, *map(_upcast_bfloat16, args))
        if _is_bfloat16(args[result_dtype_index]) and result.data.dtype != bool:
            return _round_to_bfloat16(result.data)
        return result

    return compute_in_float32


def _is_bfloat16(value: Any) -> bool:
    return (
        isinstance(value, interpreter.TensorHandle)
        and value.data.dtype == np.uint16
        and value.dtype.scalar.is_bf16()
    )


def _upcast_bfloat16(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    return interpreter.TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bfloat16(values: np.ndarray) -> Any:
    bits = torch.from_numpy(np.array(values)).bfloat16().view(torch.uint16)
    return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)
