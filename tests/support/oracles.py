"""The definitions in PyWavelets and NumPy. They share no code with the package."""

import itertools
import math
import warnings

import numpy as np
import pywt

WAVELETS = pywt.wavelist(kind="discrete")
MODES = ["zero", "constant", "symmetric", "reflect", "periodic", "periodization"]
NORMS = ["mean", "energy", "none"]


def to_float64_array(tensor):
    return tensor.detach().cpu().double().numpy()


def to_pywt_wavelet(wavelet):
    if isinstance(wavelet, str):
        return pywt.Wavelet(wavelet)
    return pywt.Wavelet(filter_bank=wavelet.tolist())


def compute_pywt_wavedec2(x, wavelet, levels, mode):
    with warnings.catch_warnings(
        action="ignore"
    ):  # PyWavelets warns if every coefficient has boundary effects.
        return pywt.wavedec2(to_float64_array(x), to_pywt_wavelet(wavelet), mode, level=levels)


def get_downsampled_axes(stride):
    return [axis for axis in range(-len(stride), 0) if stride[axis] == 2]


def get_band_keys(axis_count):
    """Return PyWavelets' band names, in the package's order."""
    if axis_count == 2:
        return ["aa", "da", "ad", "dd"]
    return sorted(map("".join, itertools.product("ad", repeat=axis_count)))


def _downsample_axis(values, taps, axis, mode):
    """band[i] = Σₜ taps[t] · values[2i + len(taps)/2 − t], with `values` extended as in PyWavelets."""
    tap_count, length = len(taps), values.shape[axis]
    if mode == "periodization" and length % 2:
        values = np.concatenate([values, values.take([-1], axis)], axis)
    pad_widths = [(0, 0)] * values.ndim
    pad_widths[axis] = (tap_count, tap_count)
    padded = pywt.pad(values, pad_widths, "periodic" if mode == "periodization" else mode)
    centres = tap_count + 2 * np.arange((length + 1) // 2) + tap_count // 2
    return sum(tap * padded.take(centres - offset, axis) for offset, tap in enumerate(taps))


def compute_centred_bands(x, wavelet, mode, stride=(2, 2)):
    """Return the bands of one level on the centred grid. `wavelet` is a `pywt.Wavelet`."""
    axes = get_downsampled_axes(stride)
    filters = {"a": wavelet.dec_lo, "d": wavelet.dec_hi}
    bands = []
    for key in get_band_keys(len(axes)):
        band = to_float64_array(x)
        for letter, axis in zip(key, axes, strict=True):
            band = _downsample_axis(band, filters[letter], axis, mode)
        bands.append(band)
    return bands


def compute_pywt_pool(
    x, wavelet="haar", levels=2, weights=None, mode="symmetric", ceil_mode=False, norm="mean", stride=(2, 2)
):
    wavelet = to_pywt_wavelet(wavelet)
    axes = get_downsampled_axes(stride)
    first_approximation = compute_centred_bands(x, wavelet, mode, stride)[0]
    with warnings.catch_warnings(action="ignore"):
        approximation, *details = pywt.wavedecn(first_approximation, wavelet, mode, levels - 1, axes)

    factors = itertools.repeat(1) if weights is None else iter(to_float64_array(weights))
    detail_keys = get_band_keys(len(axes))[1:]
    coeffs = [approximation * next(factors)]
    coeffs += [{key: level[key] * next(factors) for key in detail_keys} for level in details]

    y = pywt.waverecn(coeffs, wavelet, mode, axes)
    for axis in axes:
        output_length = math.ceil(x.shape[axis] / 2) if ceil_mode else x.shape[axis] // 2
        y = y.take(range(output_length), axis)
    gains_2d = {"mean": 0.5, "energy": 0.5 / np.square(wavelet.dec_lo).sum(), "none": 1}
    return y * gains_2d[norm] ** (len(axes) / 2)


def is_supported_by_pywt(size, taps, levels, mode):
    """PyWavelets cannot reflect a single sample."""
    min_length = min(size)
    for level in range(levels - 1):
        band_length = (min_length + 1) // 2 if level == 0 else (min_length + taps - 1) // 2
        min_length = min(min_length, band_length)
    return mode != "reflect" or min_length > 1
