"""`replace_pooling` skips a model's global pool, which it detects from `example` or by a heuristic."""

import pytest
import torch
from support.conversion import build_model_with_head, build_torch_layer, ignore_conversion_warnings
from torch import nn

import triton_pool as tp

pytestmark = ignore_conversion_warnings


def get_replaced_names(model, pooling="det", **options):
    return list(tp.replace_pooling(model, pooling, **options).replaced)


@pytest.mark.parametrize("pooling", ["det", "wavelet"])
@pytest.mark.parametrize(
    "last_pool", [nn.AvgPool2d(4), nn.AvgPool2d((4, 4), 2, 1), nn.AvgPool2d(3, 2, 1)], ids=str
)
def test_heuristic_skips_large_average_pool_after_last_convolution(last_pool, pooling):
    report = tp.replace_pooling(build_model_with_head(last_pool, nn.Flatten(), nn.Linear(2, 2)), pooling)
    assert list(report.replaced) == ["1"]
    assert "may be a global pool" in report.left["3"]


def test_heuristic_ignores_other_pools_and_is_overridden_by_selector():
    assert get_replaced_names(build_model_with_head(nn.AvgPool2d(2), nn.MaxPool2d(3))) == ["1", "3", "4"]
    model = build_model_with_head(nn.AvgPool2d(4))
    assert get_replaced_names(model, lambda site: "det" if site.index == 1 else None) == ["3"]


@pytest.mark.parametrize("pooling", ["det", lambda site: "det"], ids=["name", "function"])
@pytest.mark.parametrize(
    "head", [[nn.AvgPool2d(4)], [nn.MaxPool2d(4)], [nn.AvgPool2d(4), nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)]]
)
def test_example_determines_whether_pool_is_global(head, pooling):
    report = tp.replace_pooling(build_model_with_head(*head), pooling, example=torch.ones(1, 1, 8, 8))
    assert list(report.replaced) == ["1"]
    assert "its output for the example is 1×1" in report.left["3"]
    wider_example = torch.ones(1, 1, 8, 16)
    assert get_replaced_names(build_model_with_head(*head), pooling, example=wider_example) == ["1", "3"]


def test_shared_pool_is_skipped_if_any_call_is_global():
    pool = nn.AvgPool2d(2)
    model = build_model_with_head(pool, pool, nn.Upsample(8), pool)
    assert get_replaced_names(model, example=torch.ones(1, 1, 8, 8)) == ["1"]


@pytest.mark.parametrize("rank", [1, 3])
def test_1d_and_3d_global_pools_are_skipped(rank):
    def get_skip_reasons(pool_name, example=None):
        pools = [build_torch_layer(pool_name, rank, 3, 2, 1) for _ in range(2)]
        model = nn.Sequential(pools[0], build_torch_layer("Conv", rank, 1, 1, 1), pools[1])
        return tp.replace_pooling(model, "wavelet", example=example).left

    reasons = get_skip_reasons("AvgPool")
    assert list(reasons) == ["2"]
    assert "may be a global" in reasons["2"]
    # Max pools, because `AvgPool3d` rejects an input that is smaller than its window.
    reasons = get_skip_reasons("MaxPool", torch.zeros(1, 1, *[4] * rank))
    assert reasons["2"].endswith(f"is {'×'.join('1' * rank)}")
    assert get_skip_reasons("MaxPool", torch.zeros(1, 1, *[4] * (rank - 1), 8)) == {}
    assert get_skip_reasons("AvgPool", torch.zeros(1, 1, *[8] * rank)) == {}


def test_per_frame_global_pool_is_skipped():
    model = nn.Sequential(nn.MaxPool3d((1, 2, 2)), nn.MaxPool3d((1, 2, 2)))
    report = tp.replace_pooling(model, "wavelet", example=torch.zeros(1, 1, 5, 4, 4))
    assert report.left == {"1": "it is a global pool: its output for the example is 5×1×1"}
