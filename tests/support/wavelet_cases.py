"""Random inputs for comparing the reference with PyWavelets."""

import pywt

from support.oracles import MODES, is_supported_by_pywt
from support.tensors import make_float64_noise


def generate_wavelet_cases(wavelet, rng):
    """Yield `(x, levels, mode)` for a tiny and an odd-sized image in every mode."""
    taps = pywt.Wavelet(wavelet).dec_len
    # Long filters get fewer levels, because each level costs taps⁴.
    if taps <= 12:
        max_levels = 8
    elif taps <= 40:
        max_levels = 2
    else:
        max_levels = 1
    for mode in MODES:
        tiny_size = rng.randint(2, 4), rng.randint(2, 4)
        odd_size = 2 * rng.randint(2, 9) + 1, rng.randint(5, 20)
        for size in (tiny_size, odd_size):
            levels = rng.randint(1, max_levels)
            if not is_supported_by_pywt(size, taps, levels, mode):
                levels = 1
            yield make_float64_noise(1, *size), levels, mode
