"""`replace_pooling` on whole models: selector functions, argument errors and training afterwards."""

import pytest
import torch
import torch.nn.functional as F
from support.assertions import assert_raises_before_launch
from support.backends import expect_backend
from support.conversion import build_strided_model, convert_model, ignore_conversion_warnings
from support.tensors import DEVICE, make_image
from torch import nn

import triton_pool as tp

POOL_TYPES = {
    "det": tp.DetPool2d,
    "wavelet": tp.WaveletPool2d,
    "scaled_wavelet": tp.ScaledWaveletPool2d,
    "adaptive_wavelet": tp.AdaptiveWaveletPool2d,
}


class UNet2d(nn.Module):
    """Both levels share one pool."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(in_channels, 2, 3, padding=1) for in_channels in (3, 2, 2))
        self.pool = nn.MaxPool2d(2)
        self.up = nn.ModuleList(nn.Conv2d(4, 2, 3, padding=1) for _ in range(2))

    def forward(self, x):
        skips = [self.down[0](x)]
        for conv in self.down[1:]:
            skips.append(conv(self.pool(skips[-1].relu())))
        x = skips.pop()
        for conv in self.up:
            x = conv(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return x


class UNet3d(nn.Module):
    """Alternates pools and a strided convolution, so both must keep the sizes of the skip connections."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([nn.MaxPool3d((1, 2, 2)), nn.Conv3d(2, 2, 3, 2, 1), nn.MaxPool3d(2)])
        self.up = nn.ModuleList(nn.ConvTranspose3d(2, 2, stride, stride) for stride in (2, 2, (1, 2, 2)))

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up in self.up:
            x = up(x) + skips.pop()
        return x


def assert_trains(model, x, report):
    (model(x).square().mean() + tp.wavelet_loss(model)).backward()
    assert all(
        parameter.grad is not None and parameter.grad.isfinite().all() for parameter in model.parameters()
    )
    assert all(model.get_submodule(name) is layer for name, layer in report.replaced.items())
    initial_weight = next(model.parameters()).clone()
    torch.optim.SGD(model.parameters(), 1e3).step()
    assert not torch.equal(initial_weight, next(model.parameters()))


@pytest.mark.parametrize("pooling", POOL_TYPES)
def test_converted_2d_unet_trains_on_kernels(pooling):
    model = UNet2d().to(DEVICE)
    report = tp.replace_pooling(model, pooling)
    assert type(model.pool) is POOL_TYPES[pooling]
    with expect_backend("kernels"):
        assert_trains(model, make_image(2, 3, 8, 8), report)


@pytest.mark.usefixtures("reference_backend")
@ignore_conversion_warnings
def test_converted_3d_unet_trains():
    model, x = UNet3d(), torch.randn(1, 2, 8, 16, 16)
    report = convert_model(model, "adaptive_wavelet", init="rbio2.2", example=x)
    assert list(report.replaced) == ["down.0", "down.1", "down.2"]
    assert report.left == {}
    (model(x).square().mean() + tp.wavelet_loss(model)).backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "options", "det_count", "wavelet_count"),
    [
        ("vgg11", {}, 5, 5),
        ("resnet18", {}, 1, 1),
        ("densenet121", {}, 4, 4),
        ("alexnet", {}, 3, 0),
        ("googlenet", {"aux_logits": False, "init_weights": False}, 4, 4),
        ("squeezenet1_1", {}, 3, 3),
    ],
)
@ignore_conversion_warnings
def test_converted_torchvision_model_trains(name, options, det_count, wavelet_count):
    def build_meta_model():
        torchvision = pytest.importorskip("torchvision")
        with torch.device("meta"):
            return torchvision.models.get_model(name, num_classes=4, **options)

    def select_pooling(site):
        return "adaptive_wavelet" if wavelet_count and site.index % 2 else "det"

    for pooling in POOL_TYPES:
        model = build_meta_model()
        with torch.device("meta"):
            report = tp.replace_pooling(model, pooling)
        assert len(report.replaced) == (det_count if pooling == "det" else wavelet_count)

    model = build_meta_model()
    if name in ("vgg11", "alexnet"):  # Their classifiers alone take half a gigabyte to train.
        model.classifier = nn.Identity()
    for layer in model.to_empty(device=DEVICE).modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    report = tp.replace_pooling(model, select_pooling)
    assert len(report.replaced) == det_count
    # The interpreter would take minutes for feature maps of this size.
    with expect_backend("kernels" if DEVICE == "cuda" else "reference"):
        assert_trains(model, make_image(2, 3, 64, 64), report)


def test_selector_chooses_each_replacement():
    model = nn.Sequential(nn.MaxPool2d(3, 1), nn.MaxPool2d(2), nn.Sequential(nn.MaxPool2d(2)))
    report = tp.replace_pooling(model, lambda site: "det" if site.index == 0 else None)
    assert str(report).splitlines() == [
        "Replaced 1, left 2.",
        "  1: now DetPool2d(kernel_size=2, stride=2, padding=0, ceil_mode=False)",
        "  0: left, as its stride is 1",
        "  2.0: left, as it was not chosen",
    ]
    layer = nn.Sequential(tp.WaveletPool2d("db2"), nn.Dropout())
    tp.replace_pooling(model, lambda site: layer if site.name == "2.0" else site.module)
    assert model[2][0] is layer


@ignore_conversion_warnings
def test_selector_receives_index_name_and_kind():
    sites = []
    convert_model(build_strided_model(), sites.append)
    assert [(site.index, site.name, site.kind) for site in sites] == [
        (0, "0", "convolution"),
        (1, "2", "pool"),
        (2, "3", "convolution"),
    ]
    report = convert_model(build_strided_model(), lambda site: site.pool if site.index == 0 else None)
    assert list(report.replaced) == ["0"]


def test_shared_pool_subclass_is_replaced_by_one_shared_layer():
    pool = type("Named", (nn.MaxPool2d,), {})(2)
    block = nn.Sequential(pool)
    model = nn.Sequential(pool, pool, block, block, nn.AvgPool2d(2))
    assert list(tp.replace_pooling(model, "scaled_wavelet").replaced) == ["0", "1", "2.0", "3.0", "4"]
    assert model[0] is model[1] is block[0] is not model[4]
    assert len(list(model.parameters())) == 2


def test_model_must_be_module():
    assert_raises_before_launch(
        lambda: tp.replace_pooling({}, "det"), TypeError, "model must be a torch.nn.Module, got dict"
    )


@pytest.mark.parametrize(
    ("pooling", "error", "match"),
    [
        ("wavlet", ValueError, "pooling must be one of det, .*Did you mean 'wavelet'"),
        (None, TypeError, "pooling must be .*got None"),
        (tp.DetPool2d, TypeError, "lambda site"),
        (tp.DetPool2d(), TypeError, "lambda site"),
        (lambda site: ["det", "max"][site.index], ValueError, "pooling returns.*got 'max'"),
        (lambda site: ["det"][site.index], IndexError, "out of range"),
    ],
)
def test_invalid_pooling_leaves_model_unchanged(pooling, error, match):
    pools = [nn.MaxPool2d(2), nn.MaxPool2d(2)]
    model = nn.Sequential(*pools)
    with pytest.raises(error, match=match):
        tp.replace_pooling(model, pooling)
    assert list(model) == pools


@pytest.mark.parametrize(
    ("pooling", "options", "error", "match"),
    [
        ("det", {"wavelet": "db2"}, TypeError, "wavelet is not an option of det"),
        ("det", {"kernel_size": 3}, TypeError, "keeps the output size"),
        ("wavelet", {"ceil_mode": True}, TypeError, "keeps the output size"),
        ("wavelet", {"wavelet": "db0"}, ValueError, "db0"),
        ("adaptive_wavelet", {"taps": 3}, ValueError, "even"),
        ("wavelet", {"fuse_relu": "yes"}, TypeError, "fuse_relu"),
        (lambda site: None, {"wavlet": "db2"}, TypeError, "wavlet is not an option"),
        (
            lambda site: ["wavelet", "det"][site.index],
            {"mode": "zero"},
            TypeError,
            "mode is not an option of det",
        ),
    ],
)
def test_invalid_option_leaves_model_unchanged(pooling, options, error, match):
    blocks = [nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(), nn.AvgPool2d(2)) for _ in range(2)]
    model = nn.Sequential(*blocks)
    original_modules = list(model.modules())
    with pytest.raises(error, match=match):
        tp.replace_pooling(model, pooling, **options)
    assert list(model.modules()) == original_modules


@pytest.mark.parametrize(
    ("pooling", "options", "error", "match"),
    [
        (lambda site: ["det", "det", "max"][site.index], {}, ValueError, "got 'max'"),
        ("wavelet", {"relu": True}, ValueError, "a ReLU right after each convolution"),
        ("wavelet", {"convolutions": "yes"}, TypeError, "convolutions must be True or False"),
    ],
)
def test_invalid_argument_leaves_convolutions_unchanged(pooling, options, error, match):
    model = build_strided_model()
    options = {"convolutions": True} | options
    with pytest.raises(error, match=match):
        tp.replace_pooling(model, pooling, **options)
    assert str(model) == str(build_strided_model())
