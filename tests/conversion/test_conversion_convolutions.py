"""`replace_pooling(..., convolutions=True)`: which convolutions are converted, and what they then compute."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.assertions import assert_close
from support.conversion import (
    build_batch_norm_model,
    build_torch_layer,
    convert_convolution,
    convert_model,
    copy_with_stride_1,
    ignore_conversion_warnings,
    make_odd_sized_input,
    parametrize_conversion_stride,
)
from support.layers import POOLING_NAMES, perturb_parameters
from support.tensors import make_float64_noise
from torch import nn

import triton_pool as tp

pytestmark = [ignore_conversion_warnings, pytest.mark.usefixtures("reference_backend")]


@pytest.mark.parametrize(
    "conv_options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 4, "padding": 1, "bias": False},
        {"kernel_size": (7, 1), "padding": (3, 0), "groups": 2},
        {"kernel_size": 3, "padding": 2, "dilation": 2, "groups": 4},
        {"kernel_size": (5, 3), "padding": (2, 1), "padding_mode": "reflect"},
        {"kernel_size": 3, "padding": 1, "padding_mode": "circular"},
        {"kernel_size": 1},
        {"kernel_size": 1, "padding": "valid", "padding_mode": "reflect"},
    ],
    ids=str,
)
@pytest.mark.parametrize("pooling", POOLING_NAMES)
def test_converted_convolution_equals_stride_1_convolution_then_pool(pooling, conv_options):
    conv = nn.Conv2d(4, 4, stride=2, **conv_options).double()
    original = copy.deepcopy(conv)
    model = nn.Sequential(conv)
    assert convert_model(model, pooling).replaced == {"0": model[0]}
    assert model[0].conv is conv
    assert type(conv) is nn.Conv2d
    assert conv.stride == (1, 1)
    perturb_parameters(model[0].pool, "cpu")
    for shape in ((2, 4, 7, 8), (4, 6, 9)):
        x = make_float64_noise(*shape)
        assert_close([model(x)], [model[0].pool(copy_with_stride_1(original)(x))])
        assert model(x).shape == original(x).shape


@parametrize_conversion_stride
@pytest.mark.parametrize("kernel_size", [1, 3])
def test_converted_convolution_of_any_rank_keeps_output_shape(kernel_size, stride):
    rank = len(stride)
    conv = build_torch_layer(
        "Conv", rank, 2, 4, kernel_size, stride, kernel_size // 2, groups=2, padding_mode="replicate"
    ).double()
    x = make_odd_sized_input(rank)
    dense_conv = copy_with_stride_1(conv)
    expected_shape = conv(x).shape
    report = convert_model(nn.Sequential(conv), wavelet="rbio2.2", example=x)
    wrapper = report.replaced["0"]
    assert wrapper.stride == wrapper.pool.stride == stride
    assert wrapper(x).shape == expected_shape
    assert wrapper.pools_first == (kernel_size == 1)
    assert_close([wrapper(x)], [wrapper.pool(dense_conv(x))])
    conv_output = wrapper(x) if kernel_size == 1 else dense_conv(x)
    assert report.multiply_adds[1] == conv_output.numel() * kernel_size**rank


@pytest.mark.parametrize(
    ("pooling", "options", "commutes_without_bias", "commutes_with_bias"),
    [
        ("wavelet", {"wavelet": "rbio2.2"}, True, True),
        ("wavelet", {"wavelet": "rbio2.2", "mode": "zero"}, True, False),
        ("wavelet", {"norm": "none"}, True, False),
        ("wavelet", {"wavelet": "dmey"}, True, False),
        ("scaled_wavelet", {"wavelet": "db2"}, True, False),
        ("adaptive_wavelet", {}, True, False),
        ("det", {}, False, False),
        (lambda site: tp.WaveletPool2d(ceil_mode=True, relu=True), {}, False, False),
    ],
)
def test_1x1_convolution_pools_first_only_if_it_commutes(
    pooling, options, commutes_without_bias, commutes_with_bias
):
    x = make_float64_noise(1, 2, 5, 6)
    for bias, commutes in ((False, commutes_without_bias), (True, commutes_with_bias)):
        conv = nn.Conv2d(2, 3, 1, 2, bias=bias).double()
        dense_conv = copy_with_stride_1(conv)
        wrapper = convert_convolution(conv, pooling, **options)
        perturb_parameters(wrapper.pool, "cpu")
        assert wrapper.pools_first == commutes
        assert_close([wrapper(x)], [wrapper.pool(dense_conv(x))])


@pytest.mark.parametrize(("wavelet", "shift"), [("rbio2.2", 0), ("haar", 0.5), ("rbio3.1", 0.5)])
@pytest.mark.parametrize("kernel_size", [1, 3, 4, 7])
def test_output_shift_is_independent_of_kernel_size(kernel_size, wavelet, shift):
    """Parallel branches with different kernel sizes must stay aligned."""
    conv = nn.Conv2d(1, 1, kernel_size, 2, (kernel_size - 1) // 2, bias=False).double()
    nn.init.constant_(conv.weight, kernel_size**-2)
    ramp = (torch.arange(21.0)[:, None] + torch.arange(21.0)).double()[None]
    original_output = conv(ramp)
    wrapper = convert_convolution(conv, wavelet=wavelet)
    assert (wrapper(ramp) - original_output)[0, 5, 5].item() == pytest.approx(2 * shift, abs=1e-9)


@pytest.mark.parametrize(
    ("conv", "pooling", "reason"),
    [
        (nn.Conv2d(1, 1, 2, 2), "wavelet", "patch embedding"),
        (nn.Conv2d(1, 1, 16, 16), "wavelet", "patch embedding"),
        (nn.Conv2d(1, 1, 11, 4, 2), "wavelet", "its stride is (4, 4)"),
        (nn.Conv2d(1, 1, 3, 2), "wavelet", "not half its input"),
        (nn.Conv2d(1, 1, 3, 2, "valid"), "wavelet", "padding of 'valid', its output is not half"),
        (nn.Conv2d(1, 1, 3, 2, 1, dtype=torch.complex64), "wavelet", "it is complex"),
        (nn.LazyConv2d(1, 3, 2, 1), "wavelet", "it is lazy"),
        (nn.Conv2d(1, 1, 3, 2, (1, 2)), "wavelet", "not half its input"),
        (type("Own", (nn.Conv2d,), {})(1, 1, 3, 2, 1), "wavelet", "Own is not a plain convolution"),
        (nn.utils.parametrizations.weight_norm(nn.Conv2d(1, 1, 3, 2, 1)), "wavelet", "parametrized"),
        (nn.Conv2d(1, 1, 3, (2, 1), 1), "det", "determinant"),
        (nn.Conv2d(1, 1, 3, 2, 1), lambda site: site.module, "not chosen"),
        (nn.Conv2d(1, 1, 3, 2, 1), lambda site: tp.WaveletPool2d(), "output size"),
    ],
)
def test_unsupported_convolution_is_skipped_with_reason(conv, pooling, reason):
    model = nn.Sequential(conv)
    original_stride = conv.stride
    assert reason in convert_model(model, pooling).left["0"]
    assert model[0] is conv
    assert conv.stride == original_stride


def test_root_convolution_is_skipped():
    assert "put it in an nn.Sequential" in convert_model(nn.Conv2d(1, 1, 3, 2, 1)).left[""]


@pytest.mark.parametrize(
    "make_reference", [lambda conv: [conv], lambda conv: {"stem": conv}, lambda conv: conv.forward]
)
def test_convolution_with_unregistered_reference_is_skipped(make_reference):
    model = build_batch_norm_model()
    model.steps = make_reference(model[0])
    report = convert_model(model)
    assert list(report.replaced) == ["3"]
    assert model[0].stride == (2, 2)
    assert report.left["0"].startswith("steps refers to it too")


def test_stride_and_padding_may_be_reassigned_as_integers():
    model = nn.Sequential(nn.Conv2d(1, 1, 3, 2, 1), nn.Conv2d(1, 1, 3))
    model[0].stride = 1
    model[1].stride = 2
    model[1].padding = 1
    x = torch.zeros(1, 1, 7, 8)
    report = convert_model(model, example=x)
    assert list(report.replaced) == ["1"]
    assert report.left == {}
    assert model(x).shape == (1, 1, 4, 4)


@pytest.mark.parametrize(
    ("name", "replaced_count"),
    [("resnet18", 8), ("mobilenet_v3_small", 5), ("efficientnet_b0", 5), ("regnet_y_400mf", 9)],
)
def test_converted_torchvision_model_loads_original_checkpoint_and_trains(name, replaced_count):
    model = pytest.importorskip("torchvision.models").get_model(name, num_classes=3)
    x = torch.randn(2, 3, 45, 39)
    checkpoint = model.state_dict()
    shapes = []
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_hook(lambda _, args, y: shapes.append(y.shape))
    report = convert_model(model, wavelet="rbio2.2", example=x)
    original_shapes = shapes[: len(shapes) // 2]  # The example ran before and after the conversion.
    shapes.clear()
    assert len(report.replaced) == replaced_count
    assert all("global pool" in reason for reason in report.left.values())
    model.load_state_dict(checkpoint)
    F.cross_entropy(model(x), torch.tensor([0, 1])).backward()
    assert shapes == original_shapes
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert next(model.parameters()).grad.any()
