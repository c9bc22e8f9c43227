"""The result of `replace_pooling`."""

import dataclasses

from torch import nn

from triton_pool.conversion.convolutions import get_cost_factor
from triton_pool.pooled_conv import PooledConv


@dataclasses.dataclass(repr=False)
class Report:
    """What `replace_pooling` converted and skipped. Print it for a summary.

    Attributes:
        replaced: The new modules, by name.
        left: Why each other module that downsamples was not converted.
        fused: With `fuse_relu`, the name of the ReLU that was fused into each new pool.
        unfused: With `fuse_relu`, why each other new pool has no fused ReLU.
        multiply_adds: With `example`, those of all the model's convolutions, before and after.
    """

    replaced: dict[str, nn.Module]
    left: dict[str, str]
    fused: dict[str, str] = dataclasses.field(default_factory=dict)
    unfused: dict[str, str] = dataclasses.field(default_factory=dict)
    multiply_adds: tuple[int, int] | None = None

    def __repr__(self) -> str:
        if not self.replaced and not self.left:
            return "Replaced nothing: no MaxPool, AvgPool or strided convolution found."
        counts = f"Replaced {len(self.replaced) or 'nothing'}, left {len(self.left)}."
        lines = [counts + self._format_multiply_adds()]
        lines += [
            f"  {name or '(model)'}: now {_format_layer(layer)}" for name, layer in self.replaced.items()
        ]
        lines += [f"  {name or '(model)'}: left, as {reason}" for name, reason in self.left.items()]
        lines += [f"  {name}: fused with the ReLU {relu}" for name, relu in self.fused.items()]
        lines += [f"  {name}: not fused with a ReLU, as {reason}" for name, reason in self.unfused.items()]
        return "\n".join(lines)

    def _format_multiply_adds(self) -> str:
        if not any(isinstance(layer, PooledConv) for layer in self.replaced.values()):
            return ""
        before, after = self.multiply_adds or (0, 0)
        if not before:
            return " For the convolutions' total multiply-adds, pass an example= that reaches them."
        factor = f"{after / before:.2f} times the multiply-adds"
        return f" The convolutions take {factor}: {after:,}, from {before:,}."


def _format_layer(layer: nn.Module) -> str:
    if not isinstance(layer, PooledConv):
        return str(layer)
    if layer.pools_first:
        return f"{layer.pool}, then stride 1 (the same multiply-adds)"
    return f"stride 1 ({get_cost_factor(layer)} times the multiply-adds), then {layer.pool}"
