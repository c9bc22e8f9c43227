"""The layers that the benchmark times. A name such as `det3,stride=2,padding=1` fully specifies one."""

import functools
import re
from typing import Any, NamedTuple

import pywt
from torch import nn

import triton_pool
from triton_pool.bench.speed.shapes import format_shape
from triton_pool.core.geometry import Dims
from triton_pool.core.options import get_halved_dims
from triton_pool.testing.operations import get_function_name

_WINDOW_OPTIONS = ("stride", "padding", "ceil_mode", "relu")
# The options that may follow a layer's name.
_OPTIONS_BY_KIND = {
    **dict.fromkeys(("det", "max", "avg"), _WINDOW_OPTIONS),
    "pool": ("mode", "levels", "ceil_mode", "relu", "stride"),
    **dict.fromkeys(("wavedec", "waverec"), ("mode",)),
    **dict.fromkeys(("down", "up"), ("mode", "interleave", "stride")),
    **dict.fromkeys(("loss", "copy", "user"), ()),
}
_ALIASES = {"det3_stride2": "det3,stride=2,padding=1", "scaled_haar_3levels": "scaled_haar,levels=3"}
# From a prefix such as "wavedec2" to its kind and rank.
_TRANSFORM_PREFIXES = {
    get_function_name(kind, rank): (kind, rank) for rank in (1, 2, 3) for kind in ("wavedec", "waverec")
}
LAYER_SYNTAX = (
    "det2 to det4, a wavelet such as sym4, scaled_WAVELET, adaptiveTAPS, scaled_adaptiveTAPS, "
    "wavedec2_WAVELET, waverec2_WAVELET (1-D: no digit; 3-D: a 3), down_WAVELET, up_WAVELET or loss"
)

_WAVELETS = ("haar", "db2", "db4", "db5", "db8")  # 2, 4, 8, 10 and 16 taps
BASELINE_LAYERS = ("copy", "max", "avg")
PAPER_LAYERS = ("det2", "haar", "scaled_haar", "adaptive2")
TWO_TAP_LAYERS = ("haar", "scaled_haar", "adaptive2", "down_haar", "up_haar")
FUSED_RELU_LAYERS = tuple(f"{name},relu" for name in PAPER_LAYERS)
TRANSFORM_LAYERS = tuple(f"{prefix}_{wavelet}" for prefix in _TRANSFORM_PREFIXES for wavelet in _WAVELETS)
RESAMPLING_LAYERS = tuple(f"{kind}_{wavelet}" for kind in ("down", "up") for wavelet in _WAVELETS)
# With these options, resampling equals a single grouped convolution.
GROUPED_CONV_LAYERS = tuple(f"{name},mode=zero,interleave" for name in RESAMPLING_LAYERS)
ALL_LAYERS = (
    *PAPER_LAYERS,
    *FUSED_RELU_LAYERS,
    *("det3_stride2", "db2"),
    *TRANSFORM_LAYERS,
    *("scaled_db2", "adaptive4", "scaled_db4", "adaptive8"),
    *RESAMPLING_LAYERS,
    *GROUPED_CONV_LAYERS,
    *("det3", "db4", "scaled_adaptive2", "scaled_haar_3levels", "loss"),
)


class LayerSpec(NamedTuple):
    """A parsed layer name."""

    kind: str  # A key of _OPTIONS_BY_KIND. "pool" is wavelet pooling.
    wavelet: str = "haar"
    levels: int = 1
    scaled: bool = False
    adaptive: bool = False
    kernel_size: int = 2
    stride: int | tuple[int, ...] = 2  # A tuple if the stride differs between axes.
    padding: int = 0
    ceil_mode: bool = False
    mode: str = "symmetric"
    relu: bool = False
    interleave: bool = False
    required_rank: int | None = None  # None if the layer supports any number of spatial axes.

    @property
    def has_uniform_stride(self) -> bool:
        return not isinstance(self.stride, tuple)

    @property
    def tap_count(self) -> int:
        return pywt.Wavelet(self.wavelet).dec_len

    @property
    def is_learned(self) -> bool:
        return self.scaled or self.adaptive

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that the layer's function and its module both take."""
        options = {name: getattr(self, name) for name in _OPTIONS_BY_KIND[self.kind]}
        if not self.is_learned:
            options.pop("levels", None)
        if not self.relu:
            options.pop("relu", None)
        return options

    def supports_rank(self, rank: int) -> bool:
        return self.required_rank in (None, rank)

    def get_strided_dims(self, rank: int) -> Dims:
        return get_halved_dims(2 if self.has_uniform_stride else self.stride, rank)

    def count_level_bands(self, rank: int) -> int:
        """Return the number of subbands of one transform level."""
        return 2 ** len(self.get_strided_dims(rank))


@functools.cache
def parse_layer(name: str) -> LayerSpec:
    if ":" in name or name == "oracle":
        return LayerSpec("user")
    base_name, *options = name.split(",")
    if base_name in _ALIASES:
        return parse_layer(",".join([_ALIASES[base_name], *options]))
    layer = _parse_base_name(base_name)
    supported_keys = layer._replace(relu=True).options
    for option in options:
        key, has_value, text = option.partition("=")
        if key not in supported_keys:
            raise ValueError(
                f"{base_name} has no option {key!r}; it takes {', '.join(supported_keys) or 'none'}"
            )
        if key == "stride" and layer.kind != "det" and re.fullmatch(r"\d+(x\d+){1,2}", text):
            strides = tuple(map(int, text.split("x")))
            layer = layer._replace(stride=2 if set(strides) == {2} else strides, required_rank=len(strides))
        else:
            layer = layer._replace(**{key: _parse_option_value(key, text if has_value else "True")})
    return layer


def _parse_base_name(name: str) -> LayerSpec:
    if name in ("loss", "copy"):
        return LayerSpec(name, adaptive=name == "loss")
    if window_match := re.fullmatch(r"(det|max|avg)([1-9]?)", name):
        kind, digit = window_match.groups()
        size = int(digit or 2)
        return LayerSpec(kind, kernel_size=size, stride=size, required_rank=2 if kind == "det" else None)
    prefix, _, wavelet = name.rpartition("_")
    adaptive_match = re.fullmatch(r"adaptive(?P<taps>\d*[02468])", wavelet)
    if adaptive_match:
        wavelet = "haar" if adaptive_match["taps"] == "2" else f"db{int(adaptive_match['taps']) // 2}"
    if wavelet in pywt.wavelist(kind="discrete"):
        if prefix in ("", "scaled"):
            layer = LayerSpec("pool", wavelet, scaled=prefix == "scaled", adaptive=bool(adaptive_match))
            return layer._replace(levels=2) if layer.is_learned else layer
        if prefix in ("down", "up") and not adaptive_match:
            return LayerSpec(prefix, wavelet, mode="periodization")
        if prefix in _TRANSFORM_PREFIXES and not adaptive_match:
            kind, rank = _TRANSFORM_PREFIXES[prefix]
            return LayerSpec(kind, wavelet, required_rank=rank)
    raise ValueError(f"{name!r} is not a layer; use {LAYER_SYNTAX}")


def _parse_option_value(key: str, text: str) -> Any:
    default = LayerSpec._field_defaults[key]
    if isinstance(default, bool):
        if text.lower() not in ("true", "false"):
            raise ValueError(f"{key} must be True or False, got {text!r}")
        return text.lower() == "true"
    if isinstance(default, int) and not text.isdecimal():
        raise ValueError(f"{key} must be a non-negative integer, as in {key}=2, got {text!r}")
    return type(default)(text)


def _format_option(key: str, value: Any) -> str:
    if value is True:
        return key
    return f"{key}={format_shape(value) if isinstance(value, tuple) else value}"


def normalize_name(name: str) -> str:
    """Return the name in `ALL_LAYERS` for the same layer, if there is one, so that stored rows match."""
    layer = parse_layer(name)
    return next((candidate for candidate in ALL_LAYERS if parse_layer(candidate) == layer), name)


def get_baseline_name(name: str) -> str | None:
    """Return the layer that `name` is compared with: max pooling of the same geometry, or a user's oracle."""
    layer = parse_layer(name)
    if layer.kind == "user":
        return None if name == "oracle" else "oracle"
    if layer.kind not in ("det", "pool", "avg"):
        return None
    default = LayerSpec("max", stride=layer.kernel_size)
    changed_keys = [key for key in _WINDOW_OPTIONS if getattr(layer, key) != getattr(default, key)]
    base_name = "max" if layer.kernel_size == 2 else f"max{layer.kernel_size}"
    return ",".join([base_name, *(_format_option(key, getattr(layer, key)) for key in changed_keys)])


def build_module(layer: LayerSpec, rank: int | None = None) -> nn.Module | None:
    """Return the `triton_pool` module for `layer`, or None if there is none."""
    rank = rank or layer.required_rank or 2
    options = layer.options
    if layer.kind == "det":
        return triton_pool.DetPool2d(layer.kernel_size, **options)
    if layer.kind in ("down", "up"):
        class_prefix = f"Wavelet{layer.kind.title()}"
    elif layer.kind not in ("pool", "loss"):
        return None
    elif layer.adaptive:
        class_prefix = "AdaptiveWaveletPool"
        options["scaled"] = layer.scaled
    else:
        class_prefix = "ScaledWaveletPool" if layer.scaled else "WaveletPool"
    return getattr(triton_pool, f"{class_prefix}{rank}d")(layer.wavelet, **options)
