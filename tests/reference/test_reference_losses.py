"""The reference's losses match their definitions, evaluated with NumPy's full convolution."""

import numpy as np
import pytest
import pywt
from support.oracles import WAVELETS
from support.tensors import get_pywt_filter_bank, make_float64_noise

from triton_pool import reference


@pytest.mark.parametrize("taps", [2, 4, 6, 18, 128])
def test_losses_match_numpy(taps):
    filters = make_float64_noise(4, taps)
    dec_lo, dec_hi, rec_lo, rec_hi = filters.numpy()
    signs = (-1) ** np.arange(taps)
    impulse = np.eye(2 * taps - 1)[taps - 1]
    alias_term = np.convolve(dec_lo * signs, rec_lo) + np.convolve(dec_hi * signs, rec_hi)
    impulse_response = np.convolve(dec_lo, rec_lo) + np.convolve(dec_hi, rec_hi)
    residuals = {
        reference.alias_cancellation_loss: alias_term,
        reference.perfect_reconstruction_loss: impulse_response - 2 * impulse,
        reference.orthogonality_loss: np.concatenate([rec_lo - dec_lo[::-1], rec_hi - dec_hi[::-1]]),
    }
    for loss, residual in residuals.items():
        assert loss(filters).item() == pytest.approx(residual @ residual, rel=1e-12)


def test_losses_are_zero_for_exact_wavelets():
    for name in set(WAVELETS) - {"dmey"}:
        filters = get_pywt_filter_bank(name)
        assert reference.alias_cancellation_loss(filters) < 1e-18, name
        assert reference.perfect_reconstruction_loss(filters) < 1e-18, name
        if pywt.Wavelet(name).orthogonal:
            assert reference.orthogonality_loss(filters) < 1e-18, name
