"""The report that `replace_pooling` returns."""

import copy

import pytest
import torch
from support.conversion import convert_model, ignore_conversion_warnings
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import triton_pool as tp

pytestmark = pytest.mark.usefixtures("reference_backend")


@pytest.mark.parametrize(
    ("model", "match"), [(nn.ReLU(), "no MaxPool, AvgPool or strided"), (nn.MaxPool2d(2), "model itself")]
)
def test_warning_explains_why_nothing_was_replaced(model, match):
    with pytest.warns(UserWarning, match=match):
        assert "Replaced nothing" in str(tp.replace_pooling(model, "det"))


def test_report_lists_every_skipped_pool():
    pools_by_reason = {
        "half of every size": nn.MaxPool2d(3),
        "LPPool2d is not a local": nn.LPPool2d(2, 2),
        "FractionalMaxPool2d is not a local": nn.FractionalMaxPool2d(2, 3),
        "output size is fixed": nn.AdaptiveAvgPool3d(1),
        "global": nn.AdaptiveMaxPool2d(1),
        "divisor_override": nn.AvgPool2d(2, divisor_override=1),
    }
    model = nn.Sequential(*pools_by_reason.values(), nn.MaxPool2d(2))
    report = tp.replace_pooling(model, "wavelet")
    assert list(model)[:-1] == list(pools_by_reason.values())
    for index, reason in enumerate(pools_by_reason):
        assert reason in report.left[str(index)]
        assert f"{index}: left, as {report.left[str(index)]}" in str(report)


def count_multiply_adds(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    flops_by_module = counter.get_flop_counts()
    # The reference implements the pools with convolutions too, which the report does not count.
    pool_flops = sum(sum(flops.values()) for name, flops in flops_by_module.items() if name.endswith(".pool"))
    return (flops_by_module["Global"][torch.ops.aten.convolution] - pool_flops) // 2


@ignore_conversion_warnings
def test_multiply_adds_match_pytorch_flop_counter():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 4, 2, 1, groups=2), nn.ConvTranspose2d(4, 6, 3), nn.Conv2d(6, 2, 1, 2)
    )
    x = torch.zeros(3, 2, 9, 12)
    assert "pass an example=" in str(convert_model(copy.deepcopy(model)))
    before = count_multiply_adds(model, x)
    report = convert_model(model, example=x)
    after = count_multiply_adds(model, x)
    assert report.multiply_adds == (before, after)
    assert f"{after / before:.2f} times the multiply-adds: {after:,}, from {before:,}" in str(report)
    assert "0: now stride 1 (4 times the multiply-adds), then WaveletPool2d" in str(report)
    assert "then stride 1 (the same multiply-adds)" in str(report)
