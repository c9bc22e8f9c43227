"""Selects the implementation for a tensor: the Triton kernels or the PyTorch reference."""

import contextlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from typing import Literal, get_args

import torch
from torch import Tensor

from triton_pool.compat.torch_internals import is_exporting
from triton_pool.core.options import check_choice

HAS_TRITON = importlib.util.find_spec("triton") is not None
# The values that Triton itself parses as true.
INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")

Backend = Literal["auto", "reference", "kernels"]
BACKEND_VARIABLE = "TRITON_POOL_BACKEND"


def _check_backend(backend: str, name: str) -> str:
    check_choice(get_args(Backend), backend, name)
    if backend == "kernels" and not HAS_TRITON:
        raise RuntimeError(f"{name}='kernels' needs Triton, which is not installed")
    return backend


_backend = _check_backend(os.environ.get(BACKEND_VARIABLE, "").strip().lower() or "auto", BACKEND_VARIABLE)
# The default, then each open `use_backend` block. Blocks in different threads may exit in any order.
_selections: dict[object, str] = {None: _backend}
_selection_lock = threading.Lock()


@contextlib.contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Select the implementation of every call inside the block, in all threads of the process.

    Outside any block, the environment variable `TRITON_POOL_BACKEND` selects it.

    Args:
        backend: "reference" runs plain PyTorch on every device, "kernels" always runs the Triton kernels, and
            "auto" runs the kernels on CUDA tensors, and on CPU tensors under TRITON_INTERPRET=1.

    Raises:
        ValueError: `backend` is none of these.
        RuntimeError: `backend` is "kernels" and Triton is not installed.
    """
    global _backend
    token = object()
    with _selection_lock:
        _backend = _selections[token] = _check_backend(backend, "backend")
    try:
        yield
    finally:
        with _selection_lock:
            del _selections[token]
            _backend = next(reversed(_selections.values()))


def uses_kernels(x: Tensor) -> bool:
    if _backend != "auto":
        return _backend == "kernels"
    if not (HAS_TRITON and (x.is_cuda or (INTERPRETED and x.is_cpu))):
        return False
    # An exported graph holds standard operators only, so that it runs without this package.
    return not (is_exporting() or torch.jit.is_tracing())


def may_decompose() -> bool:
    """Whether `torch.compile` may get ATen operators, which it can fuse, in place of a kernel."""
    return _backend == "auto" and torch.compiler.is_compiling()
