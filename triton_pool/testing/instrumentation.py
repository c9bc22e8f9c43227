"""Instruments calls under test: sanitizers that expose silent faults, and observers of kernel launches."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
import torch.utils.deterministic

from triton_pool.compat.torch_internals import set_deterministic
from triton_pool.runtime import backend

# Modules that import Triton are imported only where they are used, so that this one loads without it.
if TYPE_CHECKING:
    from triton_pool.runtime.launch import Launch


def is_interpreted() -> bool:
    """Whether Triton's interpreter is on. It may have been enabled after this package was imported."""
    return backend.HAS_TRITON and (backend.INTERPRETED or os.environ.get("TRITON_INTERPRET") == "1")


def is_triton_in_use() -> bool:
    """Whether the code under test can contain a kernel. If it cannot, Triton must not be imported for it."""
    return is_interpreted() or sys.modules.get("triton") is not None


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() and not is_interpreted() else "cpu")


def is_device_usable(device: torch.device) -> bool:
    """After an error such as an illegal address, every CUDA call of the process fails."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def enable_sanitizers() -> Iterator[None]:
    """Fill new tensors with NaN, and make Triton's interpreter check addresses and compute as a GPU does."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_poison_uninitialized_memory())
        if is_interpreted() or "triton.runtime.interpreter" in sys.modules:
            from triton_pool.compat.triton_interpreter import use_strict_interpreter

            stack.enter_context(use_strict_interpreter())
        yield


@contextlib.contextmanager
def observe_launches(observer: Callable[..., None]) -> Iterator[None]:
    """Call `observer(launch, tensors)` at each launch of one of this package's kernels."""
    from triton_pool.runtime import launch

    launch.observers.append(observer)
    try:
        yield
    finally:
        launch.observers.remove(observer)


@contextlib.contextmanager
def record_launches() -> Iterator[list["Launch"]]:
    """Yield a list that collects this package's launches in order, to prove that its kernels ran."""
    launches: list[Launch] = []
    with observe_launches(lambda observed_launch, _: launches.append(observed_launch)):
        yield launches


@contextlib.contextmanager
def instrument_launches() -> Iterator[list["Launch"]]:
    """Combine `enable_sanitizers` and `record_launches`."""
    with enable_sanitizers(), record_launches() as launches:
        yield launches


@contextlib.contextmanager
def _poison_uninitialized_memory() -> Iterator[None]:
    """In deterministic mode, `torch.empty` and its variants return NaN, in autograd's threads too."""
    settings = torch.utils.deterministic
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    was_filling = settings.fill_uninitialized_memory  # type: ignore[attr-defined]
    set_deterministic(True, warn_only=was_warn_only or not was_deterministic)
    settings.fill_uninitialized_memory = True  # type: ignore[attr-defined]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*[Dd]eterministic")
            yield
    finally:
        set_deterministic(was_deterministic, warn_only=was_warn_only)
        settings.fill_uninitialized_memory = was_filling  # type: ignore[attr-defined]
