"""Builds the reproducer of a failed case: shrinks its input, and formats a line of Python that replays it."""

import re
import site
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from triton_pool.testing.execution import Function
from triton_pool.testing.instrumentation import is_interpreted

MAX_SHRINK_ATTEMPTS = 100
# The limit on the total size of all attempts, in multiples of the original input. A bug that needs a large
# input, such as one past the end of the first block, would otherwise use up every attempt at full size.
_MAX_SHRINK_COST = 12
# A larger input is formatted as a slice of its case's `sample`, rather than as a literal.
_MAX_LITERAL_ELEMENTS = 64

Region = tuple[slice, ...]


def shrink_input(case_name: str, x: Tensor, still_fails: Callable[[Tensor], bool]) -> str:
    """Return a Python expression for a small failing slice of `x`, which is the `sample` of the case.

    The last call of `still_fails` that returned True received the value of that expression.
    """
    region = _find_minimal_region(x, still_fails)
    shrunk = x[region]
    if shrunk.numel() > _MAX_LITERAL_ELEMENTS or shrunk.numel() == 0:
        return format_sample_expression(case_name, x, region)
    rounded_candidates = (shrunk.round(), (shrunk * 16).round() / 16)
    shrunk = next(filter(still_fails, rounded_candidates), shrunk)
    values = re.sub("nan|inf", r"torch.\g<0>", str(shrunk.tolist()))
    device_argument = "" if x.is_cpu else f", device={str(x.device)!r}"
    return f"torch.tensor({values}, dtype={x.dtype}{device_argument})"


def _find_minimal_region(x: Tensor, still_fails: Callable[[Tensor], bool]) -> Region:
    region = tuple(slice(0, size) for size in x.shape)
    attempt_count = 0
    cost = 0
    for axis in [*range(x.ndim), *range(x.ndim)]:  # Shrinking one axis may allow an earlier one to shrink.
        while attempt_count < MAX_SHRINK_ATTEMPTS and cost < _MAX_SHRINK_COST * x.numel():
            for shorter in _generate_shorter_slices(region[axis]):
                candidate = (*region[:axis], shorter, *region[axis + 1 :])
                attempt_count += 1
                cost += x[candidate].numel()
                if still_fails(x[candidate]):
                    region = candidate
                    break
            else:
                break  # This axis is minimal.
    return region


def _generate_shorter_slices(extent: slice) -> Iterator[slice]:
    """Trim either end by decreasing amounts. Even amounts preserve the alignment of stride-2 windows."""
    length = extent.stop - extent.start
    amounts = {length - 1, length - 2, length // 2, length // 4 * 2, length // 8 * 2, 2, 1}
    for amount in sorted(amounts, reverse=True):
        if 0 < amount < length:
            yield slice(extent.start, extent.stop - amount)
            yield slice(extent.start + amount, extent.stop)


def format_sample_expression(case_name: str, x: Tensor, region: Region = ()) -> str:
    """Return a Python expression for `x[region]`, where `x` is the `sample` of the case."""
    slices = ", ".join(f"{extent.start}:{extent.stop}" for extent in region)
    index = f"[{slices}]" if region else ""
    sample_call = f"triton_pool.testing.sample({case_name!r}, {tuple(x.shape)})"
    return f"{sample_call}{index}.to({str(x.device)!r}, {x.dtype})"


def format_replay_line(
    function: Function, oracle: Function, case_name: str, input_expression: str, gradients: bool
) -> str:
    """Return one line of Python that replays the case, in a new process too."""
    symbols = [
        _resolve_symbol(function, placeholder="function"),
        _resolve_symbol(oracle, placeholder="oracle"),
    ]
    statements = []
    if is_interpreted():  # Triton reads the variable at import, so this comes first.
        statements.append("import os; os.environ['TRITON_INTERPRET'] = '1'")
    if directories := list(dict.fromkeys(symbol.directory for symbol in symbols if symbol.directory)):
        statements.append(f"import sys; sys.path[:0] = {directories!r}")

    modules = ["torch", "triton_pool.testing", *(symbol.module for symbol in symbols if symbol.module)]
    statements.append(f"import {', '.join(dict.fromkeys(modules))}")

    arguments = [*(symbol.expression for symbol in symbols), repr(case_name), input_expression]
    if not gradients:
        arguments.append("gradients=False")
    statements.append(f"triton_pool.testing.replay({', '.join(arguments)})")
    return "; ".join(statements)


class _Symbol(NamedTuple):
    """How a replay line refers to a callable."""

    expression: str
    module: str | None = None  # The module to import.
    directory: str | None = None  # The directory to add to `sys.path`.


def _resolve_symbol(function: Function, placeholder: str) -> _Symbol:
    """A lambda, a partial or an `nn.Module` has no importable name, and is written as `placeholder`."""
    module_name = getattr(function, "__module__", None) or ""
    name = getattr(function, "__name__", "")
    module = sys.modules.get(module_name)
    if getattr(module, name, None) is not function:
        return _Symbol(placeholder)
    if module_name == "__main__":
        return _Symbol(name)

    import_name = module_name
    if "." not in module_name and not hasattr(module, "__path__"):
        # A file may have been loaded under a name other than its own.
        import_name = Path(getattr(module, "__file__", None) or module_name).name.partition(".")[0]
    if not all(map(str.isidentifier, import_name.split("."))):
        return _Symbol(placeholder)
    return _Symbol(f"{import_name}.{name}", import_name, _find_import_directory(module_name))


def _find_import_directory(module_name: str) -> str | None:
    """Return the module's `sys.path` entry, or None if a new process in this directory already has it."""
    top_level = sys.modules.get(module_name.partition(".")[0])
    path = next(iter(getattr(top_level, "__path__", [])), getattr(top_level, "__file__", None))
    if not path:
        return None
    directory = Path(path).absolute().parent
    default_directories = [Path.cwd(), *map(Path, [*site.getsitepackages(), site.getusersitepackages()])]
    return None if directory in default_directories else str(directory)
