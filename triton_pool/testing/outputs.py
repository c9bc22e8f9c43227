"""Flattens a nested result, and names its leaves so that two results can be matched."""

import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triton_pool.testing.tolerances import ComparisonResult


def collect_tensors(nested: Any) -> list[Tensor]:
    """Return the tensors in nested iterables and mappings, in order. NumPy arrays are copied to tensors."""
    if isinstance(nested, Tensor):
        return [nested]
    if isinstance(nested, np.ndarray):
        return [torch.from_numpy(nested.copy())]
    if isinstance(nested, str) or not isinstance(nested, Iterable):
        return []
    items = nested.values() if isinstance(nested, Mapping) else nested
    return [tensor for item in items for tensor in collect_tensors(item)]


class FlatOutputs:
    """The leaves of a result. Sequence items are named by flat index, and dict and record items by key."""

    def __init__(self, result: Any, input_dtype: torch.dtype = torch.float64) -> None:
        """A Python float in `result` may have been rounded to `input_dtype`."""
        self.tensors: dict[str, Tensor] = {}
        self.scalar_names: set[str] = set()  # The keys of `tensors` that were Python numbers.
        self.strings: dict[str, str] = {}
        self._input_dtype = input_dtype
        self._field_orders: dict[frozenset[str], tuple[str, ...]] = {}  # Of named tuples.
        for index, item in enumerate(self._flatten_sequences(result)):
            self._add_item(f"output {index}", item)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}

    def find_structure_mismatch(self, expected: "FlatOutputs") -> ComparisonResult | None:
        """Return the first difference from `expected`, ignoring the values of the tensors."""
        if self.shapes != expected.shapes:
            detail = f"expected the shapes {expected.shapes}, got {self.shapes}"
            return ComparisonResult.from_failure("shape", detail)
        if self.strings != expected.strings:
            return ComparisonResult.from_failure("text", f"expected {expected.strings}, got {self.strings}")
        for fields, order in self._field_orders.items():
            expected_order = expected._field_orders.get(fields, order)
            if order != expected_order:
                detail = f"expected the order {expected_order}, got {order}"
                return ComparisonResult.from_failure("fields", detail)
        return None

    def _flatten_sequences(self, nested: Any) -> Iterator[Any]:
        if isinstance(nested, Tensor | np.ndarray | str | Mapping) or not isinstance(nested, Iterable):
            yield nested
            return
        if fields := getattr(nested, "_fields", None):
            self._field_orders[frozenset(fields)] = fields
        for item in nested:
            yield from self._flatten_sequences(item)

    def _add_item(self, name: str, item: Any) -> None:
        if isinstance(item, Tensor | np.ndarray):
            (self.tensors[name],) = collect_tensors(item)
        elif isinstance(item, str):
            self.strings[name] = item
        elif isinstance(item, numbers.Real | np.bool_):
            self.tensors[name] = _convert_scalar(item, self._input_dtype)
            self.scalar_names.add(name)
        for key, value in _get_members(item).items():
            children = list(self._flatten_sequences(value))
            for index, child in enumerate(children):
                suffix = f"[{index}]" if len(children) > 1 else ""
                self._add_item(f"{name}[{key!r}]{suffix}", child)


def _get_members(item: Any) -> Mapping[Any, Any]:
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, SimpleNamespace):
        return vars(item)
    return item if isinstance(item, Mapping) else {}


def _convert_scalar(scalar: Any, dtype: torch.dtype) -> Tensor:
    """A float becomes a tensor of `dtype` if that represents it exactly, and otherwise of float64."""
    if isinstance(scalar, numbers.Integral | np.bool_):
        return torch.tensor(int(scalar), device="cpu")
    exact = torch.tensor(float(scalar), dtype=torch.float64, device="cpu")
    return exact.to(dtype) if exact.to(dtype).double() == exact else exact
