"""Every private or experimental name that the package takes from torch. Known to work on 2.11 to 2.16."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.utils import _pytree

# The public forms build a Python object in every call. A build without CUDA has neither, and needs neither.
get_current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
get_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
# The public form imports the compiler, and with it Triton, and overwrites one of the compiler's settings.
set_deterministic = torch._C._set_deterministic_algorithms

# `is_grads_batched` and `jacobian(vectorize=True)` use an older vmap, which takes no custom rules.
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
is_under_functorch = torch._C._are_functorch_transforms_active
is_zero_tensor = torch.Tensor._is_zerotensor
has_global_hooks = nn.modules.module._has_any_global_hook
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
spin_gpu = torch.cuda._sleep
# A decorator. The public form imports the compiler at once, which takes a second.
disable_dynamo = torch._disable_dynamo
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode (fake tensors, `make_fx`) must see each operator."""
    return torch.compiler.is_compiling() or _count_dispatch_modes() > 0


def is_building_graph() -> bool:
    """Whether tensors may be fake or proxies. A mode such as selective checkpointing sees real ones."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    modes = _count_dispatch_modes()
    return modes > 0 and any(torch._C._get_dispatch_stack_at(index).is_infra_mode() for index in range(modes))


@contextlib.contextmanager
def disable_modes() -> Iterator[None]:
    """Create ordinary tensors that may outlive the call, unseen by any dispatch mode or transform."""
    with torch.inference_mode(False), torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        yield


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return is_under_functorch() or forward_ad._current_level >= 0


def is_functionalizing() -> bool:
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return any(transform.key().name == "Functionalize" for transform in transforms)


def is_allocation_error(error: BaseException) -> bool:
    """The CPU allocator raises a plain `RuntimeError`."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_dtensor(value: Any) -> bool:
    """Test for a DTensor without importing `torch.distributed.tensor`, which some builds lack."""
    return isinstance(value, torch.Tensor) and hasattr(type(value), "full_tensor")


def is_under_fsdp(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in module.__dict__  # A `getattr` that misses takes microseconds.


def has_hooks(module: nn.Module) -> bool:
    attribute_names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, name) for name in attribute_names)


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def swap_output_hooks(first: nn.Module, second: nn.Module) -> None:
    """Exchange all forward and backward hooks but the forward pre-hooks. Their handles stay valid."""
    forward = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
    for name in (*forward, "_backward_hooks", "_backward_pre_hooks", "_is_full_backward_hook"):
        vars(first)[name], vars(second)[name] = vars(second)[name], vars(first)[name]


def assume_constant_result[Function: Callable](function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which takes a second to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@assume_constant_result
def is_exporting() -> bool:
    """Evaluated, not traced: torch 2.11 traces `is_exporting()` as true under `torch.compile` too."""
    return torch.compiler.is_exporting()


def is_in_range(size: int, minimum: int, maximum: int, message: str) -> bool:
    """Check a size. If it is symbolic in an export, the graph raises `message` at run time instead.

    A guard would have to be proved over the range of each `Dim`, and torch can't do that for floor divisions.
    """
    if (
        not is_exporting()
        or is_statically_true(size < minimum)
        or is_statically_true(size > maximum)
        or is_statically_true(size == minimum)
    ):
        return minimum <= size <= maximum
    value = torch.full((), size, device="cpu")
    torch._assert_async((value >= minimum) & (value <= maximum), message)
    return True


def get_direct_apply(function: type[torch.autograd.Function]) -> Callable:
    """Return `function.apply` without its `torch.func` handling, which takes a tenth of a call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[arg-type, attr-defined, misc]


def compile_in_one_thread() -> None:
    importlib.import_module("torch._inductor.config").compile_threads = 1  # type: ignore[attr-defined]


def is_statically_true(condition: bool) -> bool:
    """Whether `condition` holds for all values of its symbolic sizes. It adds no guard."""
    if not torch.compiler.is_compiling():
        return condition is True  # `torch.jit.trace` makes it a tensor.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def specialize_float(value: float) -> float:
    """Tie the graph to `value`, which `torch.compile` makes symbolic once it has seen it change."""
    if not torch.compiler.is_compiling():
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)
