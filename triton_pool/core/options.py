"""The options of the public functions, as named tuples. Each field's annotation selects its validation."""

import functools
import itertools
import math
import numbers
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import torch

from triton_pool.core.filter_banks import format_suggestion
from triton_pool.core.geometry import (
    IMAGE_DIMS,
    Dims,
    Size,
    SubbandGeometry,
    get_centred_geometry,
    halve_size,
)

MAX_POOL_LEVELS = 8
MAX_TRANSFORM_LEVELS = 32

Sizes = int | Sequence[int]


def check_integer(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return int(value)


def check_length(value: Any, name: str) -> int:
    """Check an integer that may come from a traced shape, without specializing it."""
    is_traced = isinstance(value, torch.SymInt) or (
        isinstance(value, torch.Tensor) and torch.jit.is_tracing()
    )
    return value if is_traced else check_integer(value, name)


def check_per_axis(
    value: Any, name: str, rank: int = 2, check: Callable[[Any, str], int] = check_integer
) -> Size:
    values = value if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must be an integer, or one for each of {rank} axes, got {value!r}")
    return tuple([check(item, name) for item in values]) * (rank // len(values))


def _order_halved_dims(stride: Size) -> Dims:
    dims = tuple([dim for dim, step in enumerate(stride, 2) if step == 2])
    return dims[::-1] if len(dims) == 2 else dims


# For each rank, the strides with their halved dimensions. The first halves all.
_STRIDES = {
    rank: [
        (stride, _order_halved_dims(stride))
        for stride in itertools.product((2, 1), repeat=rank)
        if 2 in stride
    ]
    for rank in (1, 2, 3)
}


def get_halved_dims(stride: Sizes, rank: int) -> Dims:
    if type(stride) is int and stride == 2:
        return _STRIDES[rank][0][1]
    steps = (
        stride if type(stride) is tuple and len(stride) == rank else check_per_axis(stride, "stride", rank)
    )
    for valid_steps, dims in _STRIDES[rank]:
        if steps == valid_steps:
            return dims
    raise ValueError(f"stride must be 1 or 2 for each axis, and 2 for at least one, got {stride!r}")


def check_flag(value: Any, name: str) -> bool:
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_choice(choices: tuple[str, ...], value: Any, name: str) -> str:
    if value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(choices)}, got {value!r}{format_suggestion(value, choices)}"
        )
    return value


def check_level_count(value: Any, name: str, minimum: int = 1, maximum: int = MAX_POOL_LEVELS) -> int:
    value = check_integer(value, name)
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be from {minimum} to {maximum}, got {value}")
    return value


def serialize_factor(value: Any, name: str) -> str:
    """Validate a factor and return it as text: a dynamic `torch.compile` compiles twice for a float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")
    return repr(float(value))


Mode = Literal["zero", "constant", "symmetric", "reflect", "periodic", "periodization"]
MODES = typing.get_args(Mode)
_PADDING_MODES = {"zeros": "zero", "replicate": "constant", "circular": "periodic"}  # As in `nn.Conv2d`.


def resolve_mode(value: Any, name: str = "mode", modes: tuple[str, ...] = MODES) -> str:
    """Return PyWavelets' name for one of `modes`, given that or its `padding_mode` name."""
    if value in modes:  # The common case, which each call of a transform pays for.
        return value
    aliases = [alias for alias, mode in _PADDING_MODES.items() if mode in modes]
    return _PADDING_MODES[check_choice((*modes, *aliases), value, name)]


_SCALAR_TYPES = frozenset({type, type(None), bool, int, float, str})
_FIELD_CHECKS: dict[type, list[tuple[str, Callable]]] = {}


def _register_checks[Record: type](options_type: Record) -> Record:
    def select_check(name: str, hint: Any) -> Callable:
        if name == "mode":
            return functools.partial(resolve_mode, modes=typing.get_args(hint))
        if typing.get_origin(hint) is Annotated:
            return hint.__metadata__[0]
        return check_flag if hint is bool else functools.partial(check_choice, typing.get_args(hint))

    hints = typing.get_type_hints(options_type, include_extras=True)
    _FIELD_CHECKS[options_type] = [
        (name, select_check(name, hint)) for name, hint in hints.items() if name != "dims"
    ]
    return options_type


def _cache_validation(check: Callable[..., Any]) -> Callable[..., Any]:
    """Cache `check` for scalar arguments. Without that, validation takes a sixth of a call's host time."""
    cached = functools.lru_cache(maxsize=1024, typed=True)(check)

    @functools.wraps(check)
    def check_with_cache(*values: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or not _SCALAR_TYPES.issuperset(map(type, values)):
            return check(*values, **keywords)
        return cached(*values, **keywords)

    return check_with_cache


@_cache_validation
def build_options(options_type: Any, *values: Any, dims: Dims = IMAGE_DIMS) -> Any:
    """Return `options_type(*values)`, or raise an error that names the invalid field."""
    fields = [check(value, name) for (name, check), value in zip(_FIELD_CHECKS[options_type], values)]  # noqa: B905
    return options_type(*fields, dims=dims)


@_register_checks
class PoolOptions(NamedTuple):
    """The options of wavelet pooling."""

    levels: Annotated[int, check_level_count]
    mode: Mode
    ceil_mode: bool
    norm: Literal["mean", "energy", "none"]
    relu: bool = False
    log_weights: bool = False  # Whether the weights are given as their logarithms.
    grad_scale: Annotated[str, lambda text, _: text] = (
        "1.0"  # On the filters' gradient; from `serialize_factor`.
    )
    dims: Dims = IMAGE_DIMS

    def get_output_size(self, size: Sequence[int]) -> Size:
        return halve_size(size, self.dims, int(self.ceil_mode))

    def get_first_geometry(self, size: Sequence[int], taps: int) -> SubbandGeometry:
        """Return the first level's geometry, without a last coefficient that no output depends on."""
        band_size = None
        if self.levels == 1 or self.ceil_mode:
            band_size = self.get_output_size(size)
        elif taps == 2:
            # Coefficients interact only within a block. An odd length's last one is needed if it shares its
            # block with an output. The quotient tests that without a branch on a symbolic size.
            block = 2 ** (self.levels - 1)
            lengths = [(n + (n // 2 % block + block - 1) // block) // 2 for n in size]
            band_size = tuple([lengths[axis] if axis + 2 in self.dims else n for axis, n in enumerate(size)])
        return get_centred_geometry(size, self.dims, taps, self.mode, band_size)


@_register_checks
class ResampleOptions(NamedTuple):
    """The options of `wavelet_down2d` and `wavelet_up2d`."""

    mode: Literal["periodization", "zero"]
    interleave: bool
    norm: Literal["none", "mean"]
    dims: Dims = IMAGE_DIMS


class LossTerms(NamedTuple):
    alias: bool
    reconstruction: bool
    grad_scale: str = "1.0"


class WindowOptions(NamedTuple):
    """The window of determinant pooling, with strides and padding as in `F.max_pool2d`."""

    size: int
    row_stride: int
    col_stride: int
    row_padding: int
    col_padding: int
    ceil_mode: bool
    relu: bool = False

    def get_output_size(self, size: Sequence[int]) -> Size:
        return (
            self._count_windows(size[0], self.row_stride, self.row_padding),
            self._count_windows(size[1], self.col_stride, self.col_padding),
        )

    def _count_windows(self, length: int, stride: int, padding: int) -> int:
        if not self.ceil_mode:
            return (length + 2 * padding - self.size) // stride + 1
        # The last window may extend past the end, but must start inside the input.
        return (length + min(2 * padding - self.size + stride, padding) - 1) // stride + 1


@_cache_validation
def build_window_options(
    kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool, relu: bool
) -> WindowOptions:
    """Validate arguments in the form that max pooling takes them."""
    size, width = check_per_axis(kernel_size, "kernel_size")
    if size != width or not 2 <= size <= 4:
        raise ValueError(f"kernel_size must be square and from 2 to 4 wide, got {kernel_size!r}")
    is_default = stride is None or (isinstance(stride, (tuple, list)) and not stride)
    strides = (size, size) if is_default else check_per_axis(stride, "stride")
    if min(strides) < 1:
        raise ValueError(f"stride must be at least 1, got {stride!r}")
    paddings = check_per_axis(padding, "padding")
    if min(paddings) < 0 or max(paddings) > size // 2:
        raise ValueError(f"padding must be from 0 to {size // 2}, half the kernel size, got {padding!r}")
    if type(ceil_mode) is not bool and isinstance(ceil_mode, (numbers.Integral, tuple, list)) and ceil_mode:
        raise TypeError(
            f"ceil_mode must be True or False, got {ceil_mode!r}. Max pooling takes its dilation at this "
            "position; determinant windows have none, so leave it out"
        )
    return WindowOptions(
        size=size, row_stride=strides[0], col_stride=strides[1], row_padding=paddings[0],
        col_padding=paddings[1], ceil_mode=check_flag(ceil_mode, "ceil_mode"), relu=check_flag(relu, "relu"),
    )  # fmt: skip
