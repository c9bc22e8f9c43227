"""Checksums that distinguish the versions of a user model."""

import re
import sys
import zlib
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from triton_pool.bench.common import user_code
from triton_pool.compat.torch_internals import tree_leaves

# Their code is not hashed: it is the same for every model, and may differ between the machines of one sweep.
_EXCLUDED_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "triton", "triton_pool"}
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages", f"python3.{sys.version_info.minor}"}


def hash_initial_state(model: nn.Module, source: bytes) -> int:
    """Hash `source`, and also the layers and initial weights, which other files may define."""
    checksum = zlib.crc32(_remove_addresses(repr(model)), zlib.crc32(source))
    for tensor in (*model.parameters(), *model.buffers()):
        checksum = _hash_tensor(tensor, checksum)
    return checksum


def hash_behavior(model: nn.Module, images: Tensor) -> int:
    """Hash the source files that `model` depends on, and its torch calls in training and evaluation mode.

    The files cover branches that `images` doesn't reach. The calls cover constants from any other origin.
    """
    executed_paths: set[str] = set()

    def record_file(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and _get_package(frame.f_globals.get("__name__", "")) not in _EXCLUDED_PACKAGES:
            executed_paths.add(frame.f_code.co_filename)

    def run_model() -> None:
        for is_training in (False, True):
            model.train(is_training)(images)

    checksum = zlib.crc32(bytes(parameter.requires_grad for parameter in model.parameters()))
    run_model()  # Not recorded, since lazy imports and caches execute code only on the first call.
    recorder = _CallRecorder(checksum, [*model.parameters(), *model.buffers()])
    previous_profiler = sys.getprofile()
    sys.setprofile(record_file)
    try:
        with recorder:
            run_model()
    finally:
        sys.setprofile(previous_profiler)
    files = {Path(path).resolve() for path in executed_paths} | _find_imported_user_files()
    sources = sorted(file.read_bytes() for file in files if file.is_file())
    return zlib.crc32(b"".join(sources), recorder.checksum)


def _get_package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _find_imported_user_files() -> set[Path]:
    """Return the imported files in the user's search directories, excluding any Python environment there."""
    excluded_packages = {*_EXCLUDED_PACKAGES, "__main__", "__mp_main__"}
    user_files = set()
    for module_name, module in list(sys.modules.items()):
        if _get_package(module_name) in excluded_packages:
            continue
        file_name = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file_name, str):
            path = Path(file_name).resolve()
            is_in_search_directory = any(map(path.is_relative_to, user_code.search_directories))
            if is_in_search_directory and _INSTALL_DIRECTORIES.isdisjoint(path.parts):
                user_files.add(path)
    return user_files


class _CallRecorder(TorchFunctionMode):
    """Adds the name and the constant arguments of each torch call to `checksum`."""

    def __init__(self, checksum: int, state: list[Tensor]) -> None:
        super().__init__()
        self.checksum = checksum
        # State and intermediate values, by id. They are not hashed, since rounding depends on the machine.
        self.variables: dict[int, Any] = {id(tensor): tensor for tensor in state}

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.checksum = zlib.crc32(getattr(function, "__name__", "").encode(), self.checksum)
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, np.ndarray):  # Its `repr` omits elements.
                self.checksum = zlib.crc32(value.tobytes(), self.checksum)
            elif not isinstance(value, Tensor):
                self.checksum = zlib.crc32(_remove_addresses(repr(value)), self.checksum)
            elif id(value) not in self.variables:
                self.checksum = _hash_tensor(value, self.checksum)
        result = function(*args, **(kwargs or {}))
        self.variables |= {id(value): value for value in tree_leaves(result)}
        return result


def _remove_addresses(text: str) -> bytes:
    return re.sub(r" at 0x\w+", "", text).encode()


def _hash_tensor(tensor: Tensor, checksum: int) -> int:
    raw_bytes = tensor.detach().to_dense().flatten().contiguous().view(torch.uint8)
    return zlib.crc32(raw_bytes.numpy().data, checksum)
