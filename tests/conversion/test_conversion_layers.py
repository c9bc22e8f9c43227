"""The layer that replaces a pool, and the pools that no layer can replace."""

import pytest
import torch
from support.assertions import assert_close
from support.conversion import (
    build_torch_layer,
    ignore_conversion_warnings,
    make_odd_sized_input,
    parametrize_conversion_stride,
)
from support.tensors import DEVICE
from torch import nn

import triton_pool as tp

pytestmark = pytest.mark.usefixtures("reference_backend")

TYPE_NAME_PREFIXES = {
    "wavelet": "WaveletPool",
    "scaled_wavelet": "ScaledWaveletPool",
    "adaptive_wavelet": "AdaptiveWaveletPool",
}


def build_block(ceil_mode=False):
    return nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(), nn.AvgPool2d(2, ceil_mode=ceil_mode))


@pytest.mark.parametrize(
    ("pooling", "options"),
    [
        ("det", {"relu": True}),
        ("wavelet", {"wavelet": "rbio3.1", "mode": "zero"}),
        ("scaled_wavelet", {"levels": 3, "norm": "none"}),
        ("adaptive_wavelet", {"init": "db2", "scaled": True, "grad_scale": 0.5}),
        (lambda site: "wavelet", {"wavelet": "db2"}),
    ],
)
def test_options_are_forwarded_to_new_layer(pooling, options):
    model = build_block()
    tp.replace_pooling(model, pooling, **options)
    assert {name: getattr(model[2], name) for name in options} == options


@parametrize_conversion_stride
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("pooling", TYPE_NAME_PREFIXES)
def test_new_layer_initially_equals_average_pool(pooling, ceil_mode, stride):
    rank = len(stride)
    model = nn.Sequential(
        build_torch_layer("Conv", rank, 2, 2, 1),
        build_torch_layer("AvgPool", rank, stride, ceil_mode=ceil_mode),
    ).double()
    x = make_odd_sized_input(rank)
    expected = model(x)
    tp.replace_pooling(model, pooling)
    assert type(model[1]).__name__ == f"{TYPE_NAME_PREFIXES[pooling]}{rank}d"
    assert model[1].stride == stride
    assert_close([model(x)], [expected])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("options", [{}, {"taps": 4}, {"taps": 6, "levels": 3, "scaled": True}], ids=str)
def test_adaptive_layer_of_any_length_initially_equals_average_pool(options, ceil_mode, dtype):
    model, x = build_block(ceil_mode).to(dtype), torch.randn(2, 2, 9, 12, dtype=dtype)
    expected = model(x)
    tp.replace_pooling(model, "adaptive_wavelet", **options)
    assert_close([model(x)], [expected])
    assert tp.wavelet_loss(model) < 1e-12


def test_new_layers_inherit_device_dtype_and_training_mode():
    model = nn.Sequential(
        nn.MaxPool2d(2),
        nn.Conv2d(1, 1, 1, device=DEVICE),
        nn.MaxPool2d(2).eval(),
        nn.Conv2d(1, 1, 1, device="meta", dtype=torch.float64),
        nn.MaxPool2d(2),
    )
    tp.replace_pooling(model, "adaptive_wavelet")
    assert [(pool.filters.device.type, pool.filters.dtype, pool.training) for pool in model[::2]] == [
        (DEVICE, torch.float32, True),
        (DEVICE, torch.float32, False),
        ("meta", torch.float64, True),
    ]


class Shifted(nn.MaxPool2d):
    def forward(self, x):
        return super().forward(x) + 1


def build_pool_with_hook():
    pool = nn.MaxPool2d(2)
    pool.register_forward_hook(lambda *_: None)
    return pool


@pytest.mark.parametrize(
    ("pool", "pooling", "reason"),
    [
        (nn.MaxPool2d(3, 1, 1), "det", "stride is 1"),
        (nn.AdaptiveAvgPool2d(1), "det", "global"),
        (nn.AvgPool2d(7), "det", "may be a global pool"),
        (nn.MaxPool2d(7), "det", "from 2 to 4 wide, got 7"),
        (nn.MaxPool2d((2, 3)), "det", "square"),
        (nn.MaxPool2d(2, dilation=2), "det", "dilation"),
        (nn.MaxPool2d(2, return_indices=True), "det", "indices"),
        (Shifted(2), "det", "Shifted has a forward method"),
        (build_pool_with_hook(), "det", "hooks"),
        (nn.MaxPool2d(3, 2), "wavelet", "half of every size"),
        (nn.MaxPool2d(2, padding=(0, 1)), "wavelet", "half of every size"),
        (nn.MaxPool2d(2), lambda _: None, "not chosen"),
        (nn.MaxPool2d(2), lambda _: tp.WaveletPool2d(ceil_mode=True), "output size"),
        (nn.MaxPool2d(2), lambda _: nn.Identity(), "output size"),
        (nn.MaxPool2d(2), lambda _: nn.MaxPool2d(2, return_indices=True), "fails on"),
    ],
)
def test_unsupported_2d_pool_is_skipped_with_reason(pool, pooling, reason):
    model = nn.Sequential(pool)
    with pytest.warns(UserWarning, match="Replaced nothing"):
        report = tp.replace_pooling(model, pooling)
    assert model[0] is pool
    assert reason in report.left["0"]
    assert report.left["0"] in str(report)


@ignore_conversion_warnings
@pytest.mark.parametrize(
    ("pool", "pooling", "reason"),
    [
        (nn.MaxPool1d(2), "det", "no 1-D form"),
        (nn.MaxPool3d((1, 2, 2)), "det", "no 3-D form"),
        (nn.MaxPool1d(4), "wavelet", "half of every size"),
        (nn.MaxPool3d((2, 2, 3)), "wavelet", "half of every size"),
        (nn.MaxPool2d((2, 1), padding=(1, 0)), "wavelet", "half of every size"),
        (nn.MaxPool3d(3, (1, 2, 2), 1), "wavelet", "also pools along an axis of stride 1"),
        (nn.MaxPool3d(3, 1, 1), "wavelet", "its stride is 1"),
        (nn.MaxPool1d(2, return_indices=True), "wavelet", "indices"),
        (nn.AvgPool3d(2, divisor_override=1), "wavelet", "divisor_override"),
        (nn.MaxPool3d(2), lambda _: tp.WaveletPool2d(), "output size"),
        (nn.MaxPool3d(2), lambda _: tp.WaveletPool3d(stride=(1, 2, 2)), "output size"),
        (nn.MaxPool1d(2), lambda _: nn.Sequential(tp.WaveletPool3d()), "fails on"),
    ],
)
def test_unsupported_pool_of_any_rank_is_skipped_with_reason(pool, pooling, reason):
    model = nn.Sequential(pool)
    assert reason in tp.replace_pooling(model, pooling).left["0"]
    assert model[0] is pool
