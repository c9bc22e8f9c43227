"""The private Triton APIs that compile and launch a kernel. Known to work on 3.6 to 3.9."""

import dataclasses
import re
import subprocess
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, code_generator

_POINTER_TYPES = {
    torch.uint8: "*u8",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}


@dataclasses.dataclass(frozen=True)
class Pointer:
    dtype: torch.dtype
    alignment: int  # In bytes, or 0 if it is unknown.


class _NestingContext(NamedTuple):
    """A caller context. Triton appends its `mangle()` to the name of the function that it calls."""

    nesting: str

    def mangle(self) -> str:
        return self.nesting

    def initialize_callee(self, *_: Any) -> None:
        pass


def _format_nesting(value: Any) -> str:
    if isinstance(value, tl.tuple | tuple | list):
        return f"T{''.join(map(_format_nesting, value))}E"
    return "x"


def _patch_name_mangling() -> None:
    """Triton 3.6 names a function by its arguments' leaves, so f((a, b)) and f(((a, b),)) share one body."""
    call = code_generator.CodeGenerator.call_JitFunction

    def call_with_nesting(self: Any, fn: Any, args: Any, kwargs: Any, caller_context: Any = None) -> Any:
        if caller_context is None and fn.fn.__module__.startswith("triton_pool."):
            caller_context = _NestingContext(_format_nesting([*args, *kwargs.values()]))
        return call(self, fn, args, kwargs, caller_context)

    code_generator.CodeGenerator.call_JitFunction = call_with_nesting


if hasattr(code_generator, "mangle_fn") and "constants" in code_generator.mangle_fn.__code__.co_varnames:
    _patch_name_mangling()


def is_interpreted(kernel: Any) -> bool:
    return not isinstance(kernel, triton.JITFunction)


def make_source(kernel: Any, arguments: Sequence[Any]) -> Any:
    """Specialize `kernel` for `arguments`. Unlike in Triton's launcher, no integer's value is compiled in."""
    # Both are keyed by a path: the index of the parameter, and then the indices into nested tuples.
    constants: dict[tuple[int, ...], Any] = {}
    attributes: dict[tuple[int, ...], Any] = {}

    def infer_type(value: Any, path: tuple[int, ...]) -> Any:
        if isinstance(value, int):
            return "i32" if -(2**31) <= value < 2**31 else "i64"
        if isinstance(value, Pointer):
            if value.alignment:
                attributes[path] = [["tt.divisibility", value.alignment]]
            return _POINTER_TYPES[value.dtype]
        if isinstance(value, tuple):
            types = [infer_type(item, (*path, index)) for index, item in enumerate(value)]
            return type(value)(*types) if hasattr(value, "_fields") else tuple(types)
        return add_constant(value, path)

    def add_constant(value: Any, path: tuple[int, ...]) -> str:
        constants[path] = _wrap_fields(value)
        return "constexpr"

    signature = {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        get_type = add_constant if parameter.is_constexpr else infer_type
        signature[parameter.name] = get_type(value, (index,))
    return ASTSource(kernel, signature, constants, attributes)


def compile_for_target(target: tuple, source: Any, options: dict[str, Any]) -> Any:
    """`target` is (backend, architecture, warp size). It needs no GPU."""
    return triton.compile(source, target=GPUTarget(*target), options=options)


def load_kernel(source: Any, options: dict[str, Any]) -> Callable[[int, int, Sequence, Sequence], None]:
    """Compile for the current device, and return a function that launches the kernel."""
    try:
        kernel = triton.compile(source, options=options)
        run = kernel.run  # Reading it loads the binary.
    except (RuntimeError, FileNotFoundError, subprocess.CalledProcessError) as error:
        if not _is_from_c_build(error):
            raise
        raise RuntimeError(
            "Triton builds its launcher with a C compiler and Python's headers, and that failed. Install "
            "them (on Debian: apt install gcc python3-dev), set CC to a working compiler, or set "
            f"TRITON_POOL_BACKEND=reference to run without the kernels. Cause: {error}"
        ) from error
    knobs = triton.knobs.runtime

    # It must hold `kernel` itself: Triton 3.8 unloads the binary when that object is dropped.
    def launch_kernel(program_count: int, stream: int, addresses: Sequence, values: Sequence) -> None:
        on_enter, on_exit = knobs.launch_enter_hook, knobs.launch_exit_hook
        # Each is a chain of `calls` unless a profiler assigned a function. Empty chains would cost host time.
        if getattr(on_enter, "calls", on_enter) or getattr(on_exit, "calls", on_exit):
            metadata = kernel.launch_metadata((program_count, 1, 1), stream, *addresses, *values)
        else:
            metadata = on_enter = on_exit = None
        run(
            program_count, 1, 1, stream, kernel.function, kernel.packed_metadata, metadata, on_enter, on_exit,
            *addresses, *values,
        )  # fmt: skip

    return launch_kernel


def disassemble_kernel(compiled: Any, directory: str) -> str:
    """Return the machine code and resource usage of a kernel compiled for CUDA."""
    with open(path := f"{directory}/kernel.cubin", "wb") as cubin:
        cubin.write(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", path]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _is_from_c_build(error: BaseException) -> bool:
    """Triton has no error class for it, so this reads the traceback."""
    return any(
        frame.filename.endswith("runtime/build.py") for frame in traceback.extract_tb(error.__traceback__)
    )


def _wrap_fields(value: Any) -> Any:
    """The fields of a constant must be `tl.constexpr` too, for a kernel to use them in ranges and calls."""
    if not dataclasses.is_dataclass(value):
        return value
    fields = {name: tl.constexpr(_wrap_fields(field)) for name, field in vars(value).items()}
    return dataclasses.replace(value, **fields)  # type: ignore[type-var]


@triton.jit
def _probe_kernel(output_ptr: tl.tensor) -> None:
    """A store like a fragment's: two axes of scattered offsets, and then a contiguous vector."""
    offsets = tl.arange(0, 64)[:, None, None] * 1024 + tl.arange(0, 64)[None, :, None] * 8
    tl.store(output_ptr + offsets + tl.arange(0, 2)[None, None, :], 0.0)


def probe_thread_axis() -> int:
    """Return which of an access's first two axes Triton distributes over threads. It differs by version."""
    if is_interpreted(_probe_kernel):
        return 1
    backend, architecture, warp_size = ("hip", "gfx942", 64) if torch.version.hip else ("cuda", 90, 32)
    target = backend, architecture, warp_size
    source = make_source(_probe_kernel, [Pointer(torch.float32, 16)])
    gpu_ir = compile_for_target(target, source, {"num_warps": 1, "enable_fp_fusion": True}).asm["ttgir"]
    thread_layouts = set(re.findall(r"threadsPerWarp = \[(\d+), (\d+), 1]", gpu_ir))
    for axis, expected in enumerate([(str(warp_size), "1"), ("1", str(warp_size))]):
        if thread_layouts == {expected}:
            return axis
    warnings.warn(
        f"Triton {triton.__version__} has an unknown thread layout, so the kernels are correct but may be "
        "slow. Upgrade triton_pool, install Triton 3.6 to 3.9, or set TRITON_POOL_BACKEND=reference",
        RuntimeWarning,
        stacklevel=1,
    )
    return 1
