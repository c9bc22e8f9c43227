"""The module that `replace_pooling` puts in the place of a convolution of stride 2."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from triton_pool.compat.torch_internals import swap_output_hooks

_PARAMETER_NAMES = ("weight", "bias")
_CONV_GEOMETRY = (
    *("in_channels", "out_channels", "kernel_size", "padding", "dilation", "groups", "padding_mode"),
    *("transposed", "output_padding"),
)


class PooledConv(nn.Module):
    """An ordinary convolution, `conv`, and a `pool`, which runs before it if `pools_first`.

    It is not a convolution and has no `weight` or `bias`, because tools that fold or rewrite convolutions
    would drop the pool. Its geometry is read-only, and `stride` is that of both steps together.
    """

    conv_type: type[nn.Module]
    conv: Any  # Tools such as PEFT swap it for a module of their own.

    def __init__(self, conv: Any, pool: nn.Module, pool_stride: tuple[int, ...], pools_first: bool) -> None:
        super().__init__()
        self.conv, self.pool, self.pools_first = conv, pool, pools_first
        vars(self)["pool_stride"] = pool_stride
        self.training = conv.training

    def forward(self, input: Tensor) -> Tensor:  # The name is that of `nn.Conv2d`.
        return self.conv(self.pool(input)) if self.pools_first else self.pool(self.conv(input))

    def extra_repr(self) -> str:
        return f"pool_stride={self.pool_stride}, pools_first={self.pools_first}"

    def __getattr__(self, name: str) -> Any:
        if name in _PARAMETER_NAMES:
            raise AttributeError(self._explain_missing_parameter(name))
        if name in _CONV_GEOMETRY:
            return getattr(self._get_base_conv(), name)
        if name == "stride":
            conv_stride = self._get_base_conv().stride
            steps = conv_stride if isinstance(conv_stride, tuple) else (conv_stride,) * len(self.pool_stride)
            return tuple([a * b for a, b in zip(steps, self.pool_stride, strict=True)])
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _PARAMETER_NAMES:
            raise AttributeError(self._explain_missing_parameter(name))
        if name in (*_CONV_GEOMETRY, "stride", "pool_stride"):
            raise AttributeError(
                f"cannot set {type(self).__name__}.{name} to {value!r}: its pool was chosen for the present "
                "geometry. Change the convolution before calling replace_pooling"
            )
        super().__setattr__(name, value)

    def _get_base_conv(self) -> Any:
        """An adapter such as LoRA replaces `conv`, and holds it as its first child."""
        convs = [module for module in self.conv.modules() if isinstance(module, self.conv_type)]
        return convs[0] if convs else self.conv

    def _explain_missing_parameter(self, name: str) -> str:
        return (
            f"{type(self).__name__} has no {name}: it is a convolution and a pool, and code that reads the "
            f"{name} would drop the pool. The inner convolution's is .conv.{name}. Fold or reparameterize "
            "before calling replace_pooling, and add adapters such as LoRA to .conv afterwards"
        )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Also accept the keys of the unconverted convolution. `state_dict` is PyTorch's own copy."""
        for key in [key for key in state_dict if key.startswith(prefix)]:
            name = key.removeprefix(prefix)
            conv_key = f"{prefix}conv.{name}"
            if not name.startswith(("conv.", "pool.")) and conv_key not in state_dict:
                state_dict[conv_key] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "pool_stride" in state:
            super().__setstate__(state)
            return
        # Model format 3 pickled the convolution itself, with the pool as its child.
        children = OrderedDict(state["_modules"])
        pool, conv = children.pop("pool"), self.conv_type.__new__(self.conv_type)
        conv.__setstate__(state | {"_modules": children, "stride": (1,) * len(state["kernel_size"])})
        PooledConv.__init__(self, conv, pool, state["stride"], vars(conv).pop("pools_first"))
        swap_output_hooks(conv, self)


class PooledConv1d(PooledConv):
    conv_type = nn.Conv1d


class PooledConv2d(PooledConv):
    conv_type = nn.Conv2d


class PooledConv3d(PooledConv):
    conv_type = nn.Conv3d


WRAPPER_TYPES = {wrapper.conv_type: wrapper for wrapper in (PooledConv1d, PooledConv2d, PooledConv3d)}
