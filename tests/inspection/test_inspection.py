"""`describe` and `plot_filters`."""

import io

import pytest
import pywt
import torch
from support.backends import expect_backend
from torch import nn

import triton_pool as tp


def describe_layer(layer):
    (row,) = tp.describe(layer).rows
    return row


def test_description_has_one_row_per_package_layer():
    model = nn.Sequential(
        nn.ReLU(), tp.DetPool2d(), nn.Sequential(tp.ScaledWaveletPool2d(levels=3)), tp.WaveletUp2d()
    )
    with torch.no_grad():
        model[2][0].log_weights.copy_(torch.arange(1.0, 8).log())
    description = tp.describe(model)
    assert [(row.name, row.layer) for row in description.rows] == [
        ("1", "DetPool2d"),
        ("2.0", "ScaledWaveletPool2d"),
        ("3", "WaveletUp2d"),
    ]
    expected_weights = {"ll3": 1, "lh3": 2, "hl3": 3, "hh3": 4, "lh2": 5, "hl2": 6, "hh2": 7}
    assert description.rows[1].weights == pytest.approx(expected_weights)
    assert all(f"{band} {weight}" in str(description) for band, weight in expected_weights.items())
    assert str(tp.describe(nn.ReLU())) == "The model has no triton_pool layer."


@pytest.mark.parametrize(("band", "pattern"), [("lh2", [[1, 1], [-1, -1]]), ("hl2", [[1, -1], [1, -1]])])
def test_reported_weight_scales_named_band(band, pattern):
    layer, x = tp.ScaledWaveletPool2d(), torch.kron(torch.tensor(pattern), torch.ones(2, 2))[None]
    layer.log_weights.data = torch.randn(4)
    with expect_backend("reference"):
        assert layer(x)[0, 0, 0].item() == pytest.approx(describe_layer(layer).weights[band], rel=1e-5)


@pytest.mark.parametrize(
    ("wavelet", "expected_delay"), [("haar", 0), ("db2", 0.9), ("db4", 2.5), ("db8", 5.7), ("rbio3.1", 0)]
)
def test_reported_delay_equals_shift_of_ramp(wavelet, expected_delay):
    layer = tp.WaveletPool2d(wavelet)
    with expect_backend("reference"):
        shift = 20.5 - layer(torch.arange(40.0).expand(1, 40, 40))[0, 10, 10].item()
    assert describe_layer(layer).delay == pytest.approx(shift, abs=1e-4)
    assert shift == pytest.approx(expected_delay, abs=0.051)


def test_reported_gain_depends_on_downsampled_axis_count():
    layers = nn.Sequential(
        tp.WaveletPool1d(), tp.WaveletDown3d(norm="mean"), tp.WaveletUp3d(norm="mean", stride=(1, 2, 2))
    )
    assert [row.gain for row in tp.describe(layers).rows] == pytest.approx([2**-0.5, 2**-1.5, 2])
    assert ["stride" in repr(layer) for layer in layers] == [False, False, True]


@pytest.mark.parametrize("wavelet", ["haar", "db3", "sym5", "coif1", "bior2.2", "rbio3.1"])
def test_nearest_wavelet_ignores_scale_sign_and_noise(wavelet):
    layer = tp.AdaptiveWaveletPool2d(wavelet)
    row = describe_layer(layer)
    assert row.nearest_wavelet == wavelet
    assert row.distance == 0

    layer.filters.data = -3 * layer.filters.data + 0.003 * torch.randn_like(layer.filters)
    row = describe_layer(layer)
    assert row.nearest_wavelet == wavelet
    assert 0 < row.distance < 0.01
    assert row.gain == pytest.approx(0.5 / layer.filters[0].square().sum().item())
    with expect_backend("reference"):
        expected_loss = tp.wavelet_loss(layer).item()
    assert row.alias_loss + row.reconstruction_loss == pytest.approx(expected_loss, rel=1e-5)


def test_plot_shows_taps_and_frequency_responses():
    figure = tp.plot_filters(nn.ModuleDict({"det": tp.DetPool2d(), "$a_": tp.WaveletPool2d("db2")}))
    taps_axes, response_axes = figure.axes
    assert [line.get_ydata().tolist() for line in taps_axes.lines] == list(pywt.Wavelet("db2").filter_bank)
    assert response_axes.lines[0].get_ydata()[[0, 128, 256]] == pytest.approx([2**0.5, 1, 0])
    figure.savefig(io.BytesIO(), format="png", dpi=20)
    with pytest.raises(ValueError, match="no wavelet layer"):
        tp.plot_filters(tp.DetPool2d())
