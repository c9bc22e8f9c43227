"""Models and shortcuts for the tests of `replace_pooling`."""

import copy

import pytest
from torch import nn

import triton_pool as tp
from support.tensors import make_float64_noise

ignore_conversion_warnings = pytest.mark.filterwarnings("ignore:replace_pooling")
parametrize_conversion_stride = pytest.mark.parametrize(
    "stride", [(2,), (2, 1), (1, 2), (2, 2, 2), (1, 2, 2), (2, 1, 1)], ids=str
)


def convert_model(model, pooling="wavelet", **options):
    """Convert the pools and the strided convolutions of `model`, and return the report."""
    return tp.replace_pooling(model, pooling, convolutions=True, **options)


def convert_convolution(conv, pooling="wavelet", **options):
    """Return the `PooledConv` that replaces `conv`."""
    return convert_model(nn.Sequential(conv), pooling, **options).replaced["0"]


def copy_with_stride_1(conv):
    dense_conv = copy.deepcopy(conv)
    dense_conv.stride = (1,) * len(conv.stride)
    return dense_conv


def build_torch_layer(name, rank, *args, **kwargs):
    """For example, build an `nn.MaxPool3d` for the name "MaxPool" and rank 3."""
    return getattr(nn, f"{name}{rank}d")(*args, **kwargs)


def build_strided_model():
    return nn.Sequential(nn.Conv2d(2, 2, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(2, 2, 1, 2))


def build_batch_norm_model():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 1, 2, bias=False),
        nn.BatchNorm2d(8),
    )
    for batch_norm in (model[1], model[4]):
        nn.init.ones_(batch_norm.bias)
    return model.eval()


def build_model_with_head(*head):
    """For an 8×8 image, `head` receives a 4×4 feature map."""
    return nn.Sequential(nn.Conv2d(1, 2, 1), nn.AvgPool2d(3, 2, 1), nn.Conv2d(2, 2, 1), *head)


def make_odd_sized_input(rank):
    return make_float64_noise(2, 2, *(7, 6, 5)[:rank])
