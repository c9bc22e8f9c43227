"""This package's pools as the `aa_layer` of timm's models."""

import copyreg
from typing import Any

from torch import nn

from triton_pool.conversion import layers


class _FactoryType(type):
    """The type of what `aa_layer` returns. timm's models keep that class, so it pickles as the call."""

    arguments: tuple[str, dict[str, Any]]


def aa_layer(pooling: str, **layer_options: Any) -> type:
    """Return a layer factory for `timm.create_model(..., aa_layer=...)`, which puts a pool at each stride.

    The model gets plain layers, which round odd sizes up as its strided shortcuts do. This needs timm.

    Args:
        pooling: "det", "wavelet", "scaled_wavelet" or "adaptive_wavelet".
        **layer_options: Constructor arguments of each layer, such as `wavelet="rbio2.2"`.

    Returns:
        A class that timm calls to build each layer.

    Raises:
        TypeError: An option doesn't exist.
        ValueError: `pooling` or an option has an invalid value.
    """
    # Validate now: timm catches a TypeError from the factory, and calls it again with other arguments.
    layers.build_layer(pooling, layer_options)
    return _create_factory(pooling, layer_options)


def _create_factory(pooling: str, layer_options: dict[str, Any]) -> _FactoryType:
    """Pickled models refer to this function by its name."""
    from timm.layers import BlurPool2d

    # timm passes `device` and `dtype` only to a subclass of its own layer. No instance of it is ever made.
    class Factory(BlurPool2d, metaclass=_FactoryType):
        arguments = pooling, layer_options

        def __new__(
            cls, channels: int | None = None, stride: int = 2, device: Any = None, dtype: Any = None
        ) -> Any:
            if stride not in (1, 2):
                raise ValueError(f"the model asks for a stride of {stride}, and a pool only halves")
            if stride == 1:  # A stage that is dilated instead.
                return nn.Identity()
            return layers.move_layer(
                layers.build_layer(pooling, layer_options, ceil_mode=True), device, dtype
            )

    return Factory


copyreg.pickle(_FactoryType, lambda factory: (_create_factory, factory.arguments))
