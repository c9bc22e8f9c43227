"""Generates mutants of Triton functions from their current source, each with one changed expression."""

import ast
import contextlib
import copy
import inspect
import linecache
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import triton

_TOGGLED_STRICTNESS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_NARROWER_DTYPES = {"float64": "float32", "float32": "float16"}
_MASK_ARGUMENT_INDEX = {"load": 1, "store": 2, "atomic_add": 2}
_FILL_ARGUMENT_INDEX = {"full": 1, "load": 2, "where": 2}

Replacements = Iterator[str]  # The source of each expression that may replace a node.


def _get_callee_name(node: ast.AST) -> str:
    return ast.unparse(node.func).removeprefix("tl.") if isinstance(node, ast.Call) else ""


def _get_argument(call: ast.Call, index: int, keyword: str) -> ast.expr | None:
    if index < len(call.args):
        return call.args[index]
    return next((argument.value for argument in call.keywords if argument.arg == keyword), None)


def _replace_node(tree: ast.AST, node: ast.AST, replacement: str) -> str:
    """Return the source of `tree`, with the expression `replacement` instead of `node`."""
    return ast.unparse(copy.deepcopy(tree, {id(node): ast.parse(replacement, mode="eval").body}))


def _is_product(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)


def _shift_bound(node: Any, _: ast.AST) -> Replacements:
    if isinstance(node, ast.Compare) and type(node.ops[0]) in _TOGGLED_STRICTNESS:
        operator = _TOGGLED_STRICTNESS[type(node.ops[0])]()
        yield ast.unparse(ast.Compare(node.left, [operator, *node.ops[1:]], node.comparators))
        sign = "-" if isinstance(node.ops[0], ast.Lt | ast.GtE) else "+"  # Shifts the bound the opposite way.
        yield _replace_node(node, node.comparators[0], f"({ast.unparse(node.comparators[0])}) {sign} 1")
    if _get_callee_name(node) in ("range", "static_range"):
        stop = node.args[min(1, len(node.args) - 1)]
        yield _replace_node(node, stop, f"({ast.unparse(stop)}) - 1")


def _drop_mask(node: Any, _: ast.AST) -> Replacements:
    callee = _get_callee_name(node)
    if callee in _MASK_ARGUMENT_INDEX and (mask := _get_argument(node, _MASK_ARGUMENT_INDEX[callee], "mask")):
        yield _replace_node(node, mask, f"({ast.unparse(mask)}) | True")
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        yield from map(ast.unparse, (node.left, node.right))


def _find_strides(tree: ast.AST) -> list[str]:
    """Return the factors of products that have "stride" in their name, sorted."""
    factors = (factor for node in ast.walk(tree) if _is_product(node) for factor in (node.left, node.right))
    names = (
        ast.unparse(factor)
        for factor in factors
        if isinstance(factor, ast.Name | ast.Attribute | ast.Subscript)
    )
    return sorted({name for name in names if "stride" in name})


def _swap_stride(node: Any, function: ast.AST) -> Replacements:
    """Replace a stride with each of its neighbors in alphabetical order."""
    if _is_product(node):
        strides = _find_strides(function)
        for factor in (node.left, node.right):
            if (name := ast.unparse(factor)) in strides:
                neighbors = {strides[(strides.index(name) + step) % len(strides)] for step in (-1, 1)}
                yield from (_replace_node(node, factor, neighbor) for neighbor in sorted(neighbors - {name}))


def _change_initial_value(node: Any, _: ast.AST) -> Replacements:
    callee = _get_callee_name(node)
    if callee in ("zeros", "zeros_like"):
        yield f"{ast.unparse(node)} + 1"
    if callee in _FILL_ARGUMENT_INDEX and (
        fill := _get_argument(node, _FILL_ARGUMENT_INDEX[callee], "other")
    ):
        text = ast.unparse(fill)
        if "inf" in text.lower():
            yield from (_replace_node(node, fill, number) for number in ("0.0", "-10000.0", "-65504.0"))
        elif text.lstrip("-").replace(".", "").isdigit():
            yield _replace_node(node, fill, f"{text} + 1")


def _reduce_precision(node: Any, _: ast.AST) -> Replacements:
    if isinstance(node, ast.Attribute) and node.attr in _NARROWER_DTYPES:
        yield f"tl.{_NARROWER_DTYPES[node.attr]}"
    if _get_callee_name(node) == "load":
        for dtype in ("float32", "float16", "bfloat16"):
            yield f"(lambda value: value.to(tl.{dtype}).to(value.dtype))({ast.unparse(node)})"


MUTATION_OPERATORS: dict[str, Callable[[Any, ast.AST], Replacements]] = {
    "off-by-one bound": _shift_bound,
    "dropped mask": _drop_mask,
    "swapped stride": _swap_stride,
    "wrong initial value": _change_initial_value,
    "reduced precision": _reduce_precision,
}


class Mutant(NamedTuple):
    kernel: Any
    operator: str  # A key of `MUTATION_OPERATORS`.
    description: str
    source: str

    @contextlib.contextmanager
    def patch_kernel(self) -> Iterator[None]:
        """Modify the kernel object in place, so that every module and plan that holds it runs the mutant."""
        filename = f"<mutant {hash(self.source)}>"
        # Triton reads a function's source through this cache.
        linecache.cache[filename] = len(self.source), None, f"{self.source}\n".splitlines(True), filename
        namespace = {}
        exec(compile(self.source, filename, "exec"), self.kernel.fn.__globals__, namespace)
        with mock.patch.dict(vars(self.kernel), vars(namespace[self.kernel.fn.__name__])):
            yield


def generate_mutants(run: Callable[[], Any]) -> list[Mutant]:
    """Return every mutant of the lines of Triton code that `run` executes, outside Triton's own functions."""
    covered_lines: dict[tuple[str, str], set[int]] = {}
    kernels = {
        (kernel.fn.__code__.co_filename, kernel.fn.__name__): kernel
        for name, module in sorted(sys.modules.items())
        if name.startswith(("triton_pool.", "correct_kernels"))
        for kernel in vars(module).values()
        if isinstance(kernel, triton.KernelInterface)
    }

    def record_line(frame: Any, *_: Any) -> Any:
        if (key := (frame.f_code.co_filename, frame.f_code.co_name)) not in kernels:
            return None
        covered_lines.setdefault(key, set()).add(frame.f_lineno)
        return record_line

    previous_trace = sys.gettrace()
    sys.settrace(record_line)
    try:
        run()
    finally:
        sys.settrace(previous_trace)
    return [
        mutant for key in sorted(covered_lines) for mutant in _mutate_kernel(kernels[key], covered_lines[key])
    ]


def _mutate_kernel(kernel: Any, covered_lines: set[int]) -> Iterator[Mutant]:
    lines, first_line_number = inspect.getsourcelines(kernel.fn)
    function = ast.parse(textwrap.dedent("".join(lines))).body[0]
    for node in ast.walk(function):
        if isinstance(node, ast.expr) and (line := first_line_number + node.lineno - 1) in covered_lines:
            for operator, generate_replacements in MUTATION_OPERATORS.items():
                for replacement in generate_replacements(node, function):
                    description = f"{kernel.fn.__name__}, line {line}: {ast.unparse(node)}  ->  {replacement}"
                    yield Mutant(kernel, operator, description, _replace_node(function, node, replacement))
