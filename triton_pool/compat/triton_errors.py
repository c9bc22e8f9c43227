"""Finds the root cause and the source location of a kernel error, behind Triton's wrapper exceptions."""

import inspect
import traceback
from collections.abc import Iterator
from typing import Any

import triton
from triton.compiler.errors import CompilationError
from triton.runtime.errors import InterpreterError


def unwrap_error(error: BaseException) -> BaseException:
    """The interpreter and the compiler wrap an error once for each kernel function on the call stack."""
    while error.__cause__ and (
        isinstance(error, InterpreterError) or isinstance(error.__cause__, CompilationError)
    ):
        error = error.__cause__
    return error


def find_compilation_error_frame(error: BaseException) -> traceback.FrameSummary | None:
    """Return the failing source line. A `CompilationError` has no file, and counts lines from the `def`."""
    kernels = list(_find_candidate_kernels(error))
    frame = None
    cause: Any = error
    while isinstance(cause, CompilationError):
        function = next((kernel.fn for kernel in kernels if kernel.src == cause.src), None)
        if function and hasattr(cause.node, "lineno"):
            lines, first_line_number = inspect.getsourcelines(function)
            def_offset = next(index for index, line in enumerate(lines) if line.lstrip().startswith("def "))
            line_number = first_line_number + def_offset + cause.node.lineno - 1
            frame = traceback.FrameSummary(function.__code__.co_filename, line_number, function.__name__)
        cause = cause.__cause__
    return frame


def _find_candidate_kernels(error: BaseException) -> Iterator[Any]:
    """Yield the kernel that was being compiled, and the JIT functions among the globals of its module."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if isinstance(source := frame.f_locals.get("src"), triton.compiler.ASTSource):
            candidates = [source.fn, *source.fn.fn.__globals__.values()]
            yield from (candidate for candidate in candidates if isinstance(candidate, triton.JITFunction))
