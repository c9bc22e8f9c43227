"""The `example` argument of `replace_pooling`: its accepted forms, and the absence of side effects."""

import copy
import random

import numpy as np
import pytest
import torch
from support.assertions import assert_equal
from support.conversion import build_model_with_head, convert_model, ignore_conversion_warnings
from support.tensors import DEVICE, make_ones
from torch import nn

import triton_pool as tp

pytestmark = ignore_conversion_warnings


class ModelWithSideEffects(nn.Module):
    """Modifies its input, its buffers and every random number generator, even in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(1)
        self.pool = nn.MaxPool2d(2)
        self.unused = nn.AvgPool2d(4)
        self.call_count = nn.Buffer(torch.zeros(()))
        self.last_sum = nn.Buffer(torch.zeros(()))

    def forward(self, x, scale):
        self.call_count += 1
        self.last_sum = x.add_(torch.rand_like(x) + torch.rand(()) + random.random() + np.random.rand()).sum()
        return self.pool(self.norm(x * scale))


def seed_generators():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def sample_generators():
    return [torch.rand(()).item(), torch.rand((), device=DEVICE).item(), random.random(), np.random.rand()]


def test_example_has_no_side_effects():
    model, x = ModelWithSideEffects().to(DEVICE), make_ones(2, 1, 4, 4)
    model.unused.eval()
    original = copy.deepcopy(model)
    seed_generators()
    expected_samples = sample_generators()
    seed_generators()
    report = tp.replace_pooling(model, "det", example=(x, 2))
    assert sample_generators() == expected_samples
    assert_equal([x, *model.buffers()], [torch.ones_like(x), *original.buffers()])
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert list(report.replaced) == ["pool"]
    assert "may be a global pool" in report.left["unused"]


def test_example_may_be_on_meta_device():
    model = build_model_with_head(nn.MaxPool2d(4)).to("meta")
    report = tp.replace_pooling(model, "det", example=torch.empty(1, 1, 8, 8, device="meta"))
    assert list(report.replaced) == ["1"]


@pytest.mark.parametrize(
    "example", [torch.ones(1, 3, 8, 8), (1, 1, 8, 8), "image.png"], ids=["channels", "shape", "text"]
)
def test_invalid_example_leaves_model_unchanged(example):
    model = build_model_with_head()
    with pytest.raises(ValueError, match="example must be an input of the model, which fails on it"):
        tp.replace_pooling(model, "det", example=example)
    assert model.training
    assert list(tp.replace_pooling(model, "det").replaced) == ["1"]  # A leftover hook would prevent this.


def test_example_runs_through_data_parallel():
    model = nn.DataParallel(nn.Sequential(nn.MaxPool2d(2), nn.MaxPool2d(2)))
    report = tp.replace_pooling(model, "wavelet", example=torch.zeros(1, 1, 4, 4))
    assert list(report.replaced) == ["module.0"]
    assert list(report.left) == ["module.1"]


@pytest.mark.usefixtures("reference_backend")
def test_example_materializes_lazy_layers_before_conversion():
    model, x = nn.Sequential(nn.LazyConv2d(2, 3, 2, 1), nn.LazyBatchNorm2d()), torch.ones(1, 1, 7, 8)
    assert list(convert_model(model, example=x).replaced) == ["0"]
    assert model[1].running_mean.tolist() == [0, 0]
    assert model(x).shape == (1, 2, 4, 4)


class KeywordInputModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.MaxPool2d(2)

    def forward(self, x, *, mask):
        return self.pool(x.mul_(mask))


class DictInputModel(KeywordInputModel):
    def forward(self, batch):
        return self.pool(batch["x"])


@pytest.mark.usefixtures("reference_backend")
@pytest.mark.parametrize("model_type", [KeywordInputModel, DictInputModel])
def test_dict_example_is_passed_as_keywords_or_as_single_argument(model_type):
    example = {"mask": torch.zeros(1), "x": torch.ones(1, 1, 4, 4)}
    assert list(tp.replace_pooling(model_type(), "det", example=example).replaced) == ["pool"]
    assert example["x"].all()
