"""A planned kernel launch: compiled once, and then started with little more than its pointers.

Triton's own launcher inspects every argument of every call, and compiles again whenever a size or stride
becomes 1 or a multiple of 16. Here the planner states what is constant, and nothing else is specialized.
"""

import inspect
import threading
import typing
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from triton_pool.compat import triton_internals
from triton_pool.compat.torch_internals import get_current_device, get_raw_stream
from triton_pool.runtime.custom_op import TensorMeta
from triton_pool.runtime.tiles import KernelConstants, Tile

CompileOptions = tuple[tuple[str, Any], ...]
# Without an explicit limit, ptxas spills a few registers in some kernels to raise their occupancy.
MAX_REGISTERS: CompileOptions = (("maxnreg", 255),)

# Each is called with every launch and views of its tensors. Tests use them to prove that a kernel ran.
observers: list[Callable[["Launch", list[Tensor]], None]] = []

_loaded_kernels: dict[tuple, Callable] = {}
# Triton shows a kernel to other threads before it is loaded, and its interpreter has global state.
_lock = threading.RLock()


class _Signature:
    """A kernel's parameters by kind. Each getter takes the arguments by name, and returns a tuple."""

    def __init__(self, function: Callable) -> None:
        parameters = inspect.signature(function, eval_str=True).parameters
        self.names = list(parameters)
        pointers = [name for name in self.names if name.endswith(("_ptr", "_ptrs"))]
        if self.names[: len(pointers)] != pointers:
            raise TypeError(f"the pointers {pointers} must be the first parameters of {function.__name__}")
        values = self.names[len(pointers) :]
        constexprs = [name for name in values if parameters[name].annotation is tl.constexpr]
        self.get_pointers = _make_tuple_getter(pointers)
        self.get_values = _make_tuple_getter(values)
        self.get_constexprs = _make_tuple_getter(constexprs)
        self.get_runtime_values = _make_tuple_getter([name for name in values if name not in constexprs])


def _make_tuple_getter(names: list[str]) -> Callable[[dict], tuple]:
    if len(names) > 1:
        return itemgetter(*names)
    return lambda arguments: tuple([arguments[name] for name in names])


_signatures: dict[Callable, _Signature] = {}


class Launch:
    """A kernel with all its arguments. Every parameter must be given by name, even if it is None.

    A parameter named `*_ptr` takes a `TensorMeta` or None, and one named `*_ptrs` a tuple of them or None.
    A parameter annotated `tl.constexpr` is compiled in. The others are run-time values: integers, NamedTuples
    of run-time values and `KernelConstants`, tuples of those, or None.

    Raises:
        TypeError: An argument is missing or unknown.
    """

    _start_kernel: Callable | None = None

    def __init__(
        self,
        kernel: Any,
        program_count: int,
        *,
        num_warps: int,
        compile_options: CompileOptions = (),
        **arguments: Any,
    ) -> None:
        self.kernel = kernel
        self.program_count = program_count
        self.num_warps = num_warps
        self.compile_options = compile_options
        self.arguments = arguments
        function = kernel.fn
        signature = _signatures.get(function) or _signatures.setdefault(function, _Signature(function))
        self._signature = signature
        try:
            self._pointers = signature.get_pointers(arguments)
            self._values = signature.get_values(arguments)
        except KeyError:
            raise self._make_argument_error() from None
        if len(arguments) != len(signature.names):
            raise self._make_argument_error()

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    def __call__(self, tensors: Sequence[Any], device: torch.device) -> None:
        """`tensors` are those of the operator's call, which each `TensorMeta.arg_index` refers to."""
        for observer in observers:
            observer(self, [_make_view(tensors, meta) for meta in self.list_tensors()])
        if self._start_kernel is None and not self._prepare_kernel(tensors, device):
            return
        addresses: list = []
        for pointer in self._pointers:  # `_map_pointers` would cost a function call for each.
            if type(pointer) is tuple:
                addresses.append(
                    tuple([tensors[each.arg_index].data_ptr() + each.byte_offset for each in pointer])
                )
            else:
                addresses.append(pointer and tensors[pointer.arg_index].data_ptr() + pointer.byte_offset)
        start_kernel: Any = self._start_kernel
        if device.index == get_current_device():
            start_kernel(self.program_count, get_raw_stream(device.index), addresses, self._values)
        else:  # Triton launches on the current device.
            with torch.cuda.device(device):
                start_kernel(self.program_count, get_raw_stream(device.index), addresses, self._values)

    def list_tensors(self) -> list[TensorMeta]:
        tensors: list[TensorMeta] = []
        for pointer in self._pointers:
            if type(pointer) is tuple:
                tensors += pointer
            elif pointer is not None:
                tensors.append(pointer)
        return tensors

    def get_cache_key(self) -> tuple:
        """Launches with equal keys run the same code. This takes a fraction of the time of `make_source`."""
        signature = self._signature
        key = [self.kernel.fn, self.num_warps, self.compile_options, signature.get_constexprs(self.arguments)]
        for pointer in self._pointers:
            if type(pointer) is tuple:
                key.append(tuple(map(_get_pointer_type, pointer)))
            else:
                key.append(pointer and pointer.pointer_type)
        for value in signature.get_runtime_values(self.arguments):
            constants = _constant_getters[type(value)](value)
            key.append(constants)
            if type(constants) is Tile and constants.use_int64:
                # Each integer then has 32 or 64 bits, depending on its value.
                key.append(self.make_source().hash())
        return tuple(key)

    def make_source(self) -> Any:
        return triton_internals.make_source(
            self.kernel, [*self._map_pointers(_describe_pointer), *self._values]
        )

    def compile(self, target: tuple) -> Any:
        """Return the code that this launch would run on `target`. It needs no GPU."""
        return triton_internals.compile_for_target(target, self.make_source(), self._get_options())

    def _prepare_kernel(self, tensors: Sequence[Any], device: torch.device) -> bool:
        """Load the kernel and return True. On the meta device or in the interpreter, finish the launch."""
        if device.type == "meta":
            return False
        if triton_internals.is_interpreted(self.kernel):
            from triton_pool.compat.triton_interpreter import use_fast_interpreter

            # The interpreter copies every storage onto itself, which must not change a tensor's version.
            views = self._map_pointers(lambda meta: _make_view(tensors, meta).data)
            with _lock, np.errstate(all="ignore"), use_fast_interpreter():
                self.kernel[(self.program_count,)](*views, *self._values)
            return False
        if device.type != "cuda":
            raise RuntimeError(
                f"the backend 'kernels' needs a CUDA tensor or TRITON_INTERPRET=1, got a tensor on {device}"
            )
        key = self.get_cache_key(), device.index
        self._start_kernel = _loaded_kernels.get(key)
        if self._start_kernel is None:
            with _lock, torch.cuda.device(device):
                if key not in _loaded_kernels:
                    _loaded_kernels[key] = triton_internals.load_kernel(
                        self.make_source(), self._get_options()
                    )
            self._start_kernel = _loaded_kernels[key]
        return True

    def _get_options(self) -> dict[str, Any]:
        defaults = {"num_warps": self.num_warps, "num_stages": 1, "enable_fp_fusion": True}
        return defaults | dict(self.compile_options)

    def _map_pointers(self, convert: Callable[[TensorMeta], Any]) -> list[Any]:
        return [
            tuple(map(convert, pointer)) if type(pointer) is tuple else pointer and convert(pointer)
            for pointer in self._pointers
        ]

    def _make_argument_error(self) -> TypeError:
        missing = [name for name in self._signature.names if name not in self.arguments]
        unknown = [name for name in self.arguments if name not in self._signature.names]
        return TypeError(
            f"the launch of {self.name} has missing arguments {missing} and unknown ones {unknown}"
        )


class _ConstantGetters(dict[type, Callable[[Any], Any]]):
    """For each type of run-time argument, a function that returns the part of it that is compiled in."""

    def __missing__(self, value_type: type) -> Callable[[Any], Any]:
        if not hasattr(value_type, "_fields"):
            raise TypeError(
                f"a kernel argument of type {value_type.__name__} needs a parameter that is annotated "
                "tl.constexpr, or whose name ends in _ptr"
            )
        paths = list(_find_constant_fields(value_type))
        return self.setdefault(value_type, attrgetter(*paths) if paths else type)


def _find_constant_fields(record_type: type) -> Iterator[str]:
    for name, field_type in typing.get_type_hints(record_type).items():
        if hasattr(field_type, "_fields"):
            yield from (f"{name}.{path}" for path in _find_constant_fields(field_type))
        elif issubclass(field_type, KernelConstants):
            yield name


_constant_getters = _ConstantGetters({int: type, type(None): type})
_constant_getters[tuple] = lambda items: tuple([_constant_getters[type(item)](item) for item in items])
_get_pointer_type = attrgetter("pointer_type")


def _describe_pointer(meta: TensorMeta) -> triton_internals.Pointer:
    if meta.misalignment is None:
        return triton_internals.Pointer(meta.dtype, alignment=0)
    lowest_bit = meta.misalignment & -meta.misalignment
    return triton_internals.Pointer(meta.dtype, alignment=lowest_bit or 16)


def _make_view(tensors: Sequence[Tensor], meta: TensorMeta) -> Tensor:
    tensor = tensors[meta.arg_index]
    offset = tensor.storage_offset() + meta.byte_offset // tensor.itemsize
    return tensor.detach().as_strided(meta.shape, meta.strides, offset)
