"""Parses the names that `--pooling` accepts, and creates their layers. Each halves the height and width.

A *name* such as `max`, `db2` or `scaled_wavelet:db2` selects one layer. A *pooling* is one name for all
layers, or a comma-separated mixture of names such as `det,max`.
"""

import difflib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import pywt
import torch.nn.functional as F
from torch import Tensor, nn

from triton_pool import AdaptiveWaveletPool2d, DetPool2d, ScaledWaveletPool2d, WaveletPool2d
from triton_pool.bench.common.messages import UsageError


class _DoubledMaxPool(nn.Module):
    """The control for determinant pooling, which computes the same on windows whose determinant is 0."""

    def forward(self, x: Tensor) -> Tensor:
        return 2 * F.max_pool2d(x, 2)


class _HalvingAdaptivePool(nn.Module):
    def __init__(self, adaptive_pool: Callable[..., Tensor]) -> None:
        super().__init__()
        self.adaptive_pool = adaptive_pool

    def forward(self, x: Tensor) -> Tensor:
        return self.adaptive_pool(x, (x.shape[-2] // 2, x.shape[-1] // 2))


LAYER_FACTORIES: dict[str, Callable[..., nn.Module]] = {
    "max": functools.partial(nn.MaxPool2d, 2),
    "mean": functools.partial(nn.AvgPool2d, 2),
    "adaptive_max": functools.partial(_HalvingAdaptivePool, F.adaptive_max_pool2d),
    "adaptive_mean": functools.partial(_HalvingAdaptivePool, F.adaptive_avg_pool2d),
    "wavelet": WaveletPool2d,
    "scaled_wavelet": ScaledWaveletPool2d,
    "adaptive_wavelet": AdaptiveWaveletPool2d,
    "scaled_adaptive_wavelet": functools.partial(AdaptiveWaveletPool2d, scaled=True),
    "det": DetPool2d,
    "2max": _DoubledMaxPool,
}
UNCHANGED = "unchanged"  # Keeps the original layer of a user model.
POOLING_KINDS = (UNCHANGED, *LAYER_FACTORIES)
DEFAULT_GRAD_SCALE = 0.1
_WAVELET_NAMES = pywt.wavelist(kind="discrete")


class ParsedName(NamedTuple):
    kind: str
    wavelet: str  # Empty if the name includes none.


def parse_name(name: str) -> ParsedName:
    if name in _WAVELET_NAMES:
        return ParsedName("wavelet", name)
    kind, _, wavelet = name.partition(":")
    return ParsedName(kind, wavelet)


def has_learned_filters(pooling: str) -> bool:
    return "adaptive_wavelet" in pooling


def normalize_pooling(pooling: str) -> str:
    """Validate `pooling` and return its canonical form, so that `det,det` and `det` identify the same run."""
    names = [_normalize_layer_name(name.strip()) for name in pooling.lower().split(",")]
    return names[0] if len(set(names)) == 1 else ",".join(names)


def _normalize_layer_name(name: str) -> str:
    kind, wavelet = parse_name(name)
    has_valid_wavelet = kind.endswith("wavelet") and wavelet in _WAVELET_NAMES
    if kind not in POOLING_KINDS or (":" in name and not has_valid_wavelet):
        suggestions = difflib.get_close_matches(wavelet or name, [*POOLING_KINDS, *_WAVELET_NAMES])
        hint = f". Did you mean {' or '.join(suggestions)}?" if suggestions else ""
        raise UsageError(
            f"unknown pooling {name!r}; choose from {', '.join(POOLING_KINDS)}, or name one of PyWavelets' "
            f"discrete wavelets, as in db2 or scaled_wavelet:db2{hint}"
        )
    return wavelet if kind == "wavelet" and wavelet else name


def check_pooling_supported(pooling: str, is_user_model: bool) -> None:
    for kind, _ in map(parse_name, pooling.split(",")):
        if is_user_model and not kind.endswith((UNCHANGED, "det", "wavelet")):
            raise UsageError(
                f"--model FILE.py:FUNCTION supports det and wavelet poolings, not {kind}; {UNCHANGED} keeps "
                "its layers, and wavelet equals mean"
            )
        if not is_user_model and kind == UNCHANGED:
            raise UsageError(f"{UNCHANGED} is for --model FILE.py:FUNCTION; a built-in model needs a pooling")


def create_pooling_layer(name: str, grad_scale: float) -> nn.Module:
    kind, wavelet = parse_name(name)
    args = [wavelet] if wavelet else []
    kwargs = {"grad_scale": grad_scale} if has_learned_filters(name) else {}
    return LAYER_FACTORIES[kind](*args, **kwargs)


def get_replacement_arguments(name: str, grad_scale: float) -> tuple[str, dict[str, Any]]:
    """Return the `pooling` argument and the layer options with which `replace_pooling` creates `name`."""
    kind, wavelet = parse_name(name)
    if not has_learned_filters(name):
        return kind, {"wavelet": wavelet} if wavelet else {}
    options: dict[str, Any] = {"init": wavelet} if wavelet else {}
    if kind.startswith("scaled"):
        options["scaled"] = True
    options["grad_scale"] = grad_scale
    return "adaptive_wavelet", options
