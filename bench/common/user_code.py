"""Loads a user's function from a spec of the form `module:function` or `path/file.py:function`."""

import functools
import importlib
import importlib.machinery
import importlib.util
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from triton_pool.bench.common.messages import UsageError

search_directories: set[Path] = set()  # Those that `load_function` has added to the import path.


def load_function(spec: str) -> Callable:
    """Return the callable that `spec` names. The current directory is searched for modules first."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise UsageError(f"{spec!r} is neither module:function nor path/file.py:function")
    is_file = source.lower().endswith(".py")
    if is_file and not Path(source).is_file():
        raise UsageError(f"cannot load {spec}: there is no file {source}")
    try:
        _add_search_directory(Path.cwd())
        module = _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
        function = operator.attrgetter(name)(module)
    except (Exception, SystemExit) as error:  # A script may parse its own arguments when it is imported.
        reason = " ".join(str(error).split())
        raise UsageError(f"cannot load {spec}: {type(error).__name__}: {reason}") from error
    if not callable(function):
        raise UsageError(f"cannot load {spec}: {name} is a {type(function).__name__}, not a function")
    return function


def _add_search_directory(directory: Path) -> None:
    search_directories.add(directory.resolve())
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    importlib.invalidate_caches()


@functools.cache
def _import_file(path: Path) -> ModuleType:
    """Import the file once, under a name that shadows no other module. It may import sibling files."""
    _add_search_directory(path.parent)
    name = f"{path.stem.replace('.', '_')}_{_import_file.cache_info().misses}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module_spec: Any = importlib.util.spec_from_file_location(name, path, loader=loader)
    module = importlib.util.module_from_spec(module_spec)
    sys.modules[name] = module  # Dataclasses, Triton and torch.compile look up a function's module by name.
    loader.exec_module(module)
    return module
