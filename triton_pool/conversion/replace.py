"""Replaces the downsampling modules of an existing model with this package's pools."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from triton_pool.compat.torch_internals import has_hooks
from triton_pool.conversion import convolutions as convs
from triton_pool.conversion import custom_downsampling, global_pools, layers
from triton_pool.conversion.example import ExampleError, record_calls
from triton_pool.conversion.report import Report
from triton_pool.conversion.swapping import Replacement, apply_replacements
from triton_pool.conversion.windows import (
    ALL_POOLS,
    CONVOLUTIONS,
    LOCAL_POOLS,
    UnsupportedModuleError,
    get_per_axis,
    has_forward_of,
)
from triton_pool.core.options import check_flag
from triton_pool.fusion import fuse_relus

_FIXED_SIZE_POOLS = tuple(kind for kind in ALL_POOLS if kind.__name__.startswith("Adaptive"))


class Site(NamedTuple):
    """A module that can be converted, as the `pooling` function of `replace_pooling` receives it.

    Attributes:
        index: Counts such modules from 0, in the order of `model.modules()`.
        name: Its qualified name in the model.
        module: The pool or the convolution. `kind` says which.
    """

    index: int  # type: ignore[assignment]
    name: str
    module: nn.Module

    @property
    def kind(self) -> Literal["pool", "convolution"]:
        return "convolution" if isinstance(self.module, CONVOLUTIONS) else "pool"

    @property
    def pool(self) -> nn.Module:
        """A PyTorch pool with the output sizes that the new layer must have."""
        return self.module if self.kind == "pool" else convs.build_equivalent_pool(self.module)


def replace_pooling(
    model: nn.Module,
    pooling: str | Callable[[Site], str | nn.Module | None],
    *,
    convolutions: bool = False,
    example: Any = None,
    fuse_relu: bool = False,
    **layer_options: Any,
) -> Report:
    """Replace each local max and mean pool of `model`, in place, with a layer of the same output size.

    Create the optimiser afterwards, since the scaled and adaptive layers have parameters.

    Args:
        model: The model to convert.
        pooling: "det", "wavelet", "scaled_wavelet" or "adaptive_wavelet". It may also be a function that
            takes a `Site` and returns one of these names, a layer, or None to keep the module, such as
            `lambda site: "det" if site.index == 0 else None`.
        convolutions: Whether to convert convolutions of stride 2 too. Each is replaced with a wrapper that
            holds it at stride 1, as `conv`, and the new layer, as `pool`.
        example: An input, a tuple of arguments or a dict of keyword arguments. The model runs on it to find
            global pools, which are not converted, and again to check the conversion. Without it, a mean
            pool wider than 2 with no convolution after it counts as global, unless a function selects it.
        fuse_relu: Whether to fuse an `nn.ReLU` into the new layer after it in an `nn.Sequential`.
        **layer_options: Constructor arguments of each layer that is selected by name.

    Returns:
        A `Report` of the modules that were converted, and of why the others were not.

    Raises:
        TypeError: `model` is not a module, or an option doesn't exist.
        ValueError: An option has an invalid value, or the model fails on `example` before or after the
            conversion. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    convolutions, fuse_relu = check_flag(convolutions, "convolutions"), check_flag(fuse_relu, "fuse_relu")
    _check_pooling(pooling, layer_options, convolutions)
    try:
        calls = [] if example is None else record_calls(model, example)
    except ExampleError as error:
        raise ValueError(f"example must be an input of the model, which fails on it: {error}") from error
    skip_reasons = global_pools.find_global_pools(model, calls, guess=isinstance(pooling, str))
    skip_reasons |= custom_downsampling.find_custom_downsampling(calls)
    if convolutions:
        skip_reasons |= convs.find_unregistered_references(model)
    report, index, replacements = Report({}, {}), 0, []
    for module, (names, nearest_parameter) in _find_downsampling_modules(model, skip_reasons).items():
        try:
            _check_convertible(module, model, convolutions, skip_reasons.get(module))
            site, index = Site(index, names[0], module), index + 1
            selection = pooling if isinstance(pooling, str) else pooling(site)
            if selection is None or selection is module:
                raise UnsupportedModuleError("it was not chosen")
            layer = layers.build_matching_layer(site.pool, selection, layer_options)
        except UnsupportedModuleError as reason:
            report.left |= dict.fromkeys(names, str(reason))
        else:
            if nearest_parameter is not None:
                dtype = nearest_parameter.dtype if nearest_parameter.is_floating_point() else None
                layers.move_layer(layer, nearest_parameter.device, dtype, is_new=layer is not selection)
            layer.train(module.training)
            new = convs.wrap_convolution(module, layer) if site.kind == "convolution" else layer
            replacements.append(Replacement(names, module, new))
    # Only now does the model change, so that an error above leaves it as it was.
    new_calls = apply_replacements(model, replacements, example, calls)
    report.replaced = {name: new for names, _, new in replacements for name in names}
    if example is not None:
        report.multiply_adds = convs.count_multiply_adds(calls), convs.count_multiply_adds(new_calls)
    if fuse_relu:
        pools = [name for names, old, _ in replacements if isinstance(old, ALL_POOLS) for name in names]
        report.fused, report.unfused = fuse_relus(model, pools)
    if not report.replaced:
        warnings.warn(f"replace_pooling: {report}", stacklevel=2)
    return report


def _check_pooling(pooling: Any, options: dict[str, Any], convolutions: bool) -> None:
    if isinstance(pooling, str):
        layers.build_layer(pooling, options)  # Validates the options, even if no pool is converted.
    elif not callable(pooling) or isinstance(pooling, type | nn.Module):
        raise TypeError(
            f"pooling must be one of {', '.join(layers.POOLING_NAMES)} or a function such as "
            f"`lambda site: DetPool2d()`, got {pooling!r}"
        )
    else:
        layers.check_option_names(layers.POOLING_NAMES, options)
    if convolutions and options.get("relu"):
        raise ValueError(
            "relu=True with convolutions=True would put a ReLU right after each convolution; "
            "convert the pools in a call of their own"
        )


def _find_downsampling_modules(
    model: nn.Module, skip_reasons: dict[nn.Module, str]
) -> dict[nn.Module, tuple[list[str], Tensor | None]]:
    """Return each one's names, and the nearest parameter before it, which gives a device and a dtype."""
    modules: dict[nn.Module, tuple[list[str], Tensor | None]] = {}
    nearest_parameter = next(iter([*model.parameters(), *model.buffers()]), None)
    for name, module in model.named_modules(remove_duplicate=False):
        nearest_parameter = next(module.parameters(recurse=False), nearest_parameter)
        if (
            isinstance(module, (*ALL_POOLS, nn.PixelUnshuffle))
            or convs.is_strided(module)
            or module in skip_reasons
        ):
            modules.setdefault(module, ([], nearest_parameter))[0].append(name)
    return modules


def _check_convertible(
    module: nn.Module, model: nn.Module, convolutions: bool, skip_reason: str | None
) -> None:
    """`skip_reason` comes from the module's shapes or from its position in the model."""
    if isinstance(module, CONVOLUTIONS):
        convs.check_convertible(module)
        if not convolutions:
            raise UnsupportedModuleError("it is a strided convolution, which convolutions=True converts")
    elif isinstance(module, nn.PixelUnshuffle):
        raise UnsupportedModuleError("it moves pixels into channels, which a pool doesn't do")
    elif isinstance(module, ALL_POOLS):
        _check_pool(module)
    if module is model and isinstance(module, CONVOLUTIONS + ALL_POOLS):
        raise UnsupportedModuleError("the model itself can't be swapped in place; put it in an nn.Sequential")
    if skip_reason:
        raise UnsupportedModuleError(skip_reason)


def _check_pool(pool: nn.Module) -> None:
    if isinstance(pool, _FIXED_SIZE_POOLS):
        raise UnsupportedModuleError("it is a global pool, whose output size is fixed")
    if not isinstance(pool, LOCAL_POOLS):
        raise UnsupportedModuleError(f"a {type(pool).__name__} is not a local max or mean pool")
    if not has_forward_of(pool, *LOCAL_POOLS):
        raise UnsupportedModuleError(f"this {type(pool).__name__} has a forward method of its own")
    if getattr(pool, "return_indices", False):
        raise UnsupportedModuleError("it returns indices")
    if getattr(pool, "divisor_override", None) is not None:
        raise UnsupportedModuleError("it has a divisor_override, so it is not a mean")
    if has_hooks(pool):
        raise UnsupportedModuleError("it has hooks, which would be lost")
    if max(get_per_axis(pool, "stride")) == 1:
        raise UnsupportedModuleError("its stride is 1")
