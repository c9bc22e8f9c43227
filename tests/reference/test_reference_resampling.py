"""The reference's `wavelet_down` functions give the centred bands, and `wavelet_up` inverts them."""

import itertools

import numpy as np
import pytest
import pywt
import torch
import torch.nn.functional as F
from support.assertions import assert_close, assert_close_to_arrays
from support.backends import get_function_for_rank
from support.oracles import WAVELETS, compute_centred_bands, get_downsampled_axes
from support.tensors import STRIDES, make_float64_noise

from triton_pool import reference


def stack_bands(bands, interleave):
    """Stack the bands after the channel axis if `interleave` is true, and before it otherwise."""
    return np.stack(bands, axis=2 if interleave else 1)


def test_3d_worked_example():
    volume = torch.tensor([1, 2, 3, 5, 8, 13, 21, 34.0]).view(1, 2, 2, 2)
    expected = [10.875, -2.625, -4.875, 1.125, -8.125, 1.875, 3.625, -0.875]
    assert reference.wavelet_down3d(volume, norm="mean").flatten().tolist() == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("mode", ["periodization", "zero"])
@pytest.mark.parametrize("size", [(1, 1), (6, 8), (7, 5)])
def test_every_wavelet_gives_centred_bands_and_round_trips(size, mode):
    x = make_float64_noise(2, 3, *size)
    for name, interleave in zip(WAVELETS, itertools.cycle([False, True])):
        wavelet = pywt.Wavelet(name)
        y = reference.wavelet_down2d(x, name, mode=mode, interleave=interleave)
        bands = stack_bands(compute_centred_bands(x, wavelet, mode), interleave)
        assert_close_to_arrays([y], [bands.reshape(y.shape)])
        is_invertible = name != "dmey" and (mode == "periodization" or wavelet.dec_len == 2)
        if is_invertible:
            reconstructed = reference.wavelet_up2d(
                y, name, mode=mode, interleave=interleave, output_size=size
            )
            torch.testing.assert_close(reconstructed, x, rtol=0, atol=1e-9)


@pytest.mark.parametrize("stride", STRIDES, ids=str)
def test_every_stride_gives_centred_bands_and_round_trips(stride):
    rank = len(stride)
    x = make_float64_noise(2, 3, *(9, 8, 11)[:rank])
    down, up = (get_function_for_rank(reference, name, rank) for name in ("wavelet_down", "wavelet_up"))
    for name, interleave, norm in itertools.product(["haar", "bior2.2"], [False, True], ["none", "mean"]):
        options = {"interleave": interleave, "norm": norm, "stride": stride}
        y = down(x, name, **options)
        bands = stack_bands(compute_centred_bands(x, pywt.Wavelet(name), "periodization", stride), interleave)
        gain = 0.5 ** (len(get_downsampled_axes(stride)) / 2) if norm == "mean" else 1
        assert_close_to_arrays([y], [gain * bands.reshape(y.shape)])
        torch.testing.assert_close(up(y, name, **options, output_size=x.shape[2:]), x)


@pytest.mark.parametrize("taps", [2, 4, 6])
def test_upsampling_in_zero_mode_equals_transposed_convolution(taps):
    filters = make_float64_noise(4, taps)
    bands = make_float64_noise(2, 4, 3, 5)
    synthesis_filters = filters[2:]
    kernels = [
        torch.outer(height_filter, width_filter)
        for width_filter in synthesis_filters
        for height_filter in synthesis_filters
    ]
    expected = F.conv_transpose2d(bands, torch.stack(kernels)[:, None], stride=2, padding=taps // 2 - 1)
    assert_close([reference.wavelet_up2d(bands, filters, mode="zero")], [expected])
