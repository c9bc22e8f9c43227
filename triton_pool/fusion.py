"""Fuses a ReLU into the pool that follows it, in calls where no other code can observe the difference."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from triton_pool.compat.torch_internals import has_global_hooks, has_hooks
from triton_pool.modules import WAVELET_POOLS, DetPool2d
from triton_pool.pooled_conv import WRAPPER_TYPES

# No other code holds their outputs, so none can miss an in-place ReLU or modify what the pool has saved.
_ALLOCATING_TYPES = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.Linear, nn.SyncBatchNorm, nn.GroupNorm),
)
_POOL_FORWARDS = tuple(pool_type.forward for pool_type in (DetPool2d, *WAVELET_POOLS))


class FusedSequential(nn.Sequential):
    """An `nn.Sequential` that runs a ReLU and the pool after it as one step.

    It decides in every call and changes no layer, so slices, loops, hooks and later edits all see the ReLU.
    """

    def forward(self, input: Any) -> Any:  # The name is that of `nn.Sequential`.
        layers: list[Any] = list(self)
        is_relu_deferred = False
        for index, layer in enumerate(layers):
            if is_relu_deferred:
                input, is_relu_deferred = layer.forward_with_relu(input), False
            # A `torch.fx` proxy is not a tensor. Its graph needs the ReLU, which a tool may select.
            elif (
                type(layer) is nn.ReLU
                and isinstance(input, Tensor)
                and not _find_fusion_blocker(layers, index + 1)
            ):
                is_relu_deferred = True
            else:
                input = layer(input)
        return input


def fuse_relus(model: nn.Module, pools: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Fuse the named `pools`. Return the ReLU that each has fused, and why each other has none."""
    modules = dict(model.named_modules(remove_duplicate=False))
    # By container: its steps' names, and the steps. `named_children` would list a shared layer once.
    step_names: defaultdict[str, list[str]] = defaultdict(list)
    steps: defaultdict[str, list[nn.Module]] = defaultdict(list)
    indices = {}
    for name in filter(None, modules):
        path = name.rpartition(".")[0]
        indices[name] = len(steps[path])
        step_names[path].append(name)
        steps[path].append(modules[name])
    fused, unfused = {}, {}
    for name in pools:
        path = name.rpartition(".")[0]
        parent = modules[path]
        if type(parent) not in (nn.Sequential, FusedSequential) or "forward" in vars(parent):
            unfused[name] = "it is not a step of a plain nn.Sequential; you may give it relu=True yourself"
        elif blocker := _find_fusion_blocker(steps[path], indices[name]):
            unfused[name] = blocker
        else:
            parent.__class__ = FusedSequential  # The same object, so that hooks and other references hold.
            fused[name] = step_names[path][indices[name] - 1]
    return fused, unfused


def _find_fusion_blocker(layers: Sequence[nn.Module], index: int) -> str | None:
    """Return why the layer at `index` can't fuse the step before it, or None if it can."""
    if index == len(layers) or type(layers[index]).forward not in _POOL_FORWARDS:
        return "only this package's own pools can"
    if index < 1 or type(layers[index - 1]) is not nn.ReLU:
        return "no nn.ReLU comes right before it"
    if index < 2 or not _allocates_output(layers[index - 2]):
        return "no convolution or normalisation comes right before the ReLU, so others may hold its input"
    for layer in layers[index - 2 : index + 1]:
        if _is_intercepted(layer):
            return "a hook or a patched forward method may read the ReLU's input or result"
    return None


def _allocates_output(layer: Any) -> bool:
    if type(layer) in WRAPPER_TYPES.values():
        last = layer.conv if layer.pools_first else layer.pool
        return (type(last).forward in _POOL_FORWARDS or _allocates_output(last)) and not _is_intercepted(last)
    return type(layer) in _ALLOCATING_TYPES


def _is_intercepted(layer: nn.Module) -> bool:
    return has_hooks(layer) or has_global_hooks() or "forward" in layer.__dict__
