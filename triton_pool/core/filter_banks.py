"""Filter banks: from a user's `wavelet` to a serialized bank, and from that to a tensor on a device.

A serialized bank is a PyWavelets name, or the four filters as JSON. Unlike a tensor or a list of floats, a
string hashes once, is not affected by `Module.half()`, and is never made symbolic by `torch.compile`.
"""

import difflib
import functools
import json
from typing import Any, NamedTuple, Protocol

import numpy as np
import pywt
import torch
from torch import Tensor
from torch.overrides import is_tensor_like

from triton_pool.compat.torch_internals import (
    assume_constant_result,
    disable_modes,
    get_raw_stream,
    is_building_graph,
    specialize_float,
)
from triton_pool.core.geometry import get_compute_dtype

MAX_TAPS = 128
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class HasFilterBank(Protocol):
    """A `pywt.Wavelet`, one of ptwt's learnable wavelets, or the like."""

    @property
    def filter_bank(self) -> Any:
        """dec_lo, dec_hi, rec_lo and rec_hi, each as a sequence of numbers or a tensor."""


type Wavelet = str | HasFilterBank | Tensor


class FixedBank(NamedTuple):
    """A bank whose taps are known on the host. Each set of taps is JSON, for `get_constant`."""

    taps: str
    reconstructs: bool  # Whether synthesis inverts analysis.
    # The taps with the gain of each norm folded in, which is all that low-pass pooling needs.
    mean_taps: str
    energy_taps: str
    has_synthesis: bool  # Whether rec_lo or rec_hi has a nonzero tap.
    has_band_path: bool  # Whether some band is both analysed and synthesised by nonzero filters.
    has_round_trip: bool  # Whether those bands don't cancel.


def check_tap_count(taps: int, name: str) -> None:
    if taps < 2 or taps % 2 or taps > MAX_TAPS:
        raise ValueError(_explain_wrong_length(taps, name))


def _explain_wrong_length(taps: int, name: str) -> str:
    return f"{name}: the filter length must be even and from 2 to {MAX_TAPS} taps, got {taps}"


def check_filters(filters: Tensor, name: str) -> None:
    if not isinstance(filters, Tensor) or filters.dtype not in FLOAT_DTYPES:
        kind = filters.dtype if isinstance(filters, Tensor) else type(filters).__name__
        raise TypeError(f"{name} must be a floating-point tensor of shape (4, taps), got {kind}")
    if filters.ndim != 2 or filters.shape[0] != 4:
        raise ValueError(
            f"{name} must have shape (4, taps), with rows dec_lo, dec_hi, rec_lo, rec_hi, "
            f"got {tuple(filters.shape)}"
        )
    check_tap_count(filters.shape[1], name)


def resolve_wavelet(wavelet: Wavelet, name: str = "wavelet") -> str | Tensor:
    """Return taps that are held in tensors as one tensor, with their gradients, and others serialized."""
    if isinstance(wavelet, str):
        return wavelet if wavelet in _WAVELET_NAMES else _validate_serialized(wavelet, name)
    if isinstance(wavelet, Tensor):
        return wavelet
    if isinstance(wavelet, pywt.Wavelet):
        return _validate_serialized(to_json(_convert_rows(wavelet.filter_bank)), name, may_be_padded=True)
    if not hasattr(wavelet, "filter_bank"):
        raise TypeError(_explain_wrong_type(wavelet, name))
    rows = _check_rows(wavelet.filter_bank, name)
    tensors = [row for row in rows if is_tensor_like(row)]  # Under `torch.fx` they are proxies.
    if not tensors:
        return _validate_serialized(to_json(_convert_rows(rows)), name)
    return torch.stack([row if is_tensor_like(row) else tensors[0].new_tensor(row) for row in rows])


def _check_rows(filter_bank: Any, name: str) -> list[Any]:
    expected = f"{name}.filter_bank must hold four 1-D filters of one length: dec_lo, dec_hi, rec_lo, rec_hi"
    if not hasattr(filter_bank, "__len__"):
        raise TypeError(f"{expected}, got {filter_bank!r}")
    rows = list(filter_bank)
    shapes = [
        tuple(row.shape if isinstance(row, Tensor) else np.shape(row))
        for row in rows
        if not isinstance(row, torch.fx.Proxy)
    ]
    if len(rows) != 4 or any(len(shape) != 1 or shape != shapes[0] for shape in shapes):
        raise ValueError(f"{expected}, got the shapes {shapes}")
    return rows


def serialize_wavelet(wavelet: Wavelet, name: str = "wavelet") -> str:
    """Validate `wavelet`, and return its PyWavelets name or else its taps as JSON."""
    bank = resolve_wavelet(wavelet, name)
    if isinstance(bank, str):
        return bank
    check_filters(bank, name)
    if bank.is_meta:
        raise ValueError(f"{name} must hold its taps, got a meta tensor. Make it with device='cpu'")
    return _validate_serialized(to_json(bank.tolist()), name)


def _explain_wrong_type(wavelet: Any, name: str) -> str:
    hint = ""
    if isinstance(wavelet, tuple | list) and any(isinstance(item, str | pywt.Wavelet) for item in wavelet):
        hint = ". One wavelet serves all axes; for one on each, make a call for each axis"
    elif isinstance(wavelet, int | tuple):
        hint = ". Wavelet pooling always halves the map, so it takes no kernel size"
    return (
        f"{name} must be a PyWavelets name such as 'haar', a (4, taps) tensor, or an object with a "
        f"filter_bank such as a pywt.Wavelet, got {wavelet!r}{hint}"
    )


def check_pool_output(serialized: str, levels: int, is_weighted: bool, name: str = "wavelet") -> None:
    """Refuse a bank with which a pool can only return zeros. Past one level, it synthesises too."""
    bank = get_fixed_bank(serialized)
    if levels > 1 and not (bank.has_round_trip or (bank.has_band_path and (is_weighted or levels > 2))):
        raise ValueError(
            f"{name} can only give zeros with levels={levels}, since its filters reconstruct nothing. Fill "
            "in rec_lo, dec_hi and rec_hi, or pass levels=1 to filter with dec_lo alone"
        )


def check_synthesis_output(serialized: str) -> None:
    if not get_fixed_bank(serialized).has_synthesis:
        raise ValueError("wavelet can only give zeros, since its rec_lo and rec_hi are all zeros")


@assume_constant_result
def to_json(values: tuple | list) -> str:
    return json.dumps(values)


_WAVELET_NAMES = frozenset(pywt.wavelist(kind="discrete"))


def _convert_rows(rows: Any) -> tuple:
    if not torch.compiler.is_compiling():
        return tuple([np.asarray(row, dtype=float).tolist() for row in rows])
    return tuple(tuple(specialize_float(tap) for tap in row) for row in rows)


@assume_constant_result
def _validate_serialized(text: str, name: str, may_be_padded: bool = False) -> str:
    return _validate_serialized_cached(text, name, may_be_padded)


@functools.lru_cache(maxsize=256)
def _validate_serialized_cached(text: str, name: str, may_be_padded: bool) -> str:
    """Layers pass their serialized bank to the functions, so taps as JSON are valid too."""
    if text.lower() in _WAVELET_NAMES:
        return text.lower()
    try:
        taps = np.array(json.loads(text), dtype=float)
    except (TypeError, ValueError):
        taps = np.empty(0)
    if taps.ndim != 2 or len(taps) != 4:
        raise ValueError(
            f"{name} must be one of pywt.wavelist(kind='discrete'), got {text!r}"
            f"{format_suggestion(text, _WAVELET_NAMES)}"
        )
    check_tap_count(taps.shape[1], name)
    if not np.isfinite(taps).all():
        raise ValueError(f"{name} must have finite taps, got {taps[~np.isfinite(taps)][0]}")
    if not taps[0].any():
        raise ValueError(f"{name} must have a low-pass filter dec_lo that is not all zeros, got {taps[0]}")
    # PyWavelets ends odd filters with a zero, which moves the round trip by a pixel: an error matches 1.
    if may_be_padded and not taps[:, -1].any() and compute_reconstruction_error(taps) > 0.1:
        raise ValueError(
            f"{_explain_wrong_length(taps.shape[1] - 1, name)} and the zero that pywt.Wavelet appends. "
            "Pad the filters yourself so that they reconstruct, or pass a (4, taps) tensor to use them "
            "as they are"
        )
    return text


def format_wavelet(wavelet: Wavelet) -> str:
    """Format `wavelet` for a layer's repr: by name if it has one, and never by its taps."""
    if isinstance(wavelet, Tensor):
        return f"<{wavelet.shape[1]} taps>" if wavelet.ndim == 2 else "<sharded>"
    if not isinstance(wavelet, str):
        return f"<{type(wavelet).__name__}>"
    serialized = serialize_wavelet(wavelet)
    return repr(serialized) if serialized in _WAVELET_NAMES else f"<{len(json.loads(serialized)[0])} taps>"


def format_suggestion(word: object, choices: frozenset[str] | tuple[str, ...]) -> str:
    matches = difflib.get_close_matches(str(word).lower(), sorted(choices))
    return f". Did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def deserialize_wavelet(serialized: str) -> Tensor:
    return torch.tensor(json.loads(get_fixed_bank(serialized).taps), dtype=torch.float64, device="cpu")


@assume_constant_result
def get_fixed_bank(serialized: str) -> FixedBank:
    return _build_fixed_bank(serialized)


@functools.lru_cache(maxsize=256)
def _build_fixed_bank(serialized: str) -> FixedBank:
    taps = np.array(
        pywt.Wavelet(serialized).filter_bank if serialized in _WAVELET_NAMES else json.loads(serialized)
    )
    return FixedBank(
        taps=to_json(taps.tolist()),
        # PyWavelets' tables have errors up to 1e-10, and dmey has 1e-3.
        reconstructs=compute_reconstruction_error(taps) < 1e-9,
        mean_taps=to_json((taps / np.sqrt(2)).tolist()),
        energy_taps=to_json((taps / np.sqrt(2 * taps[0] @ taps[0])).tolist()),
        has_synthesis=bool(taps[2:].any()),
        has_band_path=bool((taps[:2].any(1) & taps[2:].any(1)).any()),
        has_round_trip=bool(_compute_round_trips(taps).any()),
    )


def compute_reconstruction_error(taps: np.ndarray) -> float:
    """Return the largest deviation of a round trip from the identity, which is 0 for a wavelet."""
    impulse = np.arange(2 * taps.shape[1] - 1) == taps.shape[1] - 1
    return float(np.abs(_compute_round_trips(taps) - impulse).max())


def _compute_round_trips(taps: np.ndarray) -> np.ndarray:
    """The response of analysis and then synthesis to an impulse at an even and at an odd index."""
    dec_lo, dec_hi, rec_lo, rec_hi = taps
    phases = [np.arange(len(dec_lo)) % 2 == phase for phase in (0, 1)]
    return np.array([np.convolve(dec_lo * p, rec_lo) + np.convolve(dec_hi * p, rec_hi) for p in phases])


@assume_constant_result
def _parse_values(text: str) -> tuple:
    return tuple(tuple(item) if isinstance(item, list) else item for item in json.loads(text))


def get_constant(text: str, like: Tensor) -> Tensor:
    """Return the JSON `text` as a cached tensor with the device and the compute dtype of `like`."""
    dtype = get_compute_dtype(like.dtype)
    if is_building_graph():
        return torch.tensor(_parse_values(text), dtype=dtype, device=like.device)
    copies = _get_stream_copies(text, dtype, like.device)
    stream = get_raw_stream(like.get_device()) if like.is_cuda else 0
    capturing = like.is_cuda and torch.cuda.is_current_stream_capturing()
    if capturing and copies:  # A capture starts by waiting for the device.
        return _graph_constants.setdefault((text, dtype, like.device), next(iter(copies.values())))
    # One copy for each stream, since only the stream that uploaded it is sure to see it.
    if stream in copies:
        return copies[stream]
    with disable_modes():  # Selective checkpointing requires the same operators when it recomputes.
        host = torch.tensor(_parse_values(text), dtype=dtype, device="cpu")
        if capturing:  # Nothing runs during a capture, so the graph fills in its own copy.
            elements = [
                torch.full((), value, dtype=dtype, device=like.device) for value in host.flatten().tolist()
            ]
            return torch.stack(elements).view(host.shape)
        return copies.setdefault(stream, host.to(like.device, non_blocking=like.is_cuda))


@functools.lru_cache(maxsize=1024)
def _get_stream_copies(text: str, dtype: torch.dtype, device: torch.device) -> dict[int, Tensor]:
    return {}


# A CUDA graph keeps addresses, not tensors, so these must outlive the cache of `_get_stream_copies`.
_graph_constants: dict[tuple, Tensor] = {}
