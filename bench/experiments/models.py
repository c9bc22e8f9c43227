"""The built-in models: the papers' networks and a ResNet-18, for images of any size."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.experiments.poolings import DEFAULT_GRAD_SCALE, create_pooling_layer


def _make_placeholder() -> nn.Module:
    """Return a pooling layer that `build_model` replaces with the requested one."""
    return nn.MaxPool2d(2)


def _build_lenet5(in_channels: int, image_size: int) -> list[nn.Module]:
    return [
        *(nn.Conv2d(in_channels, 6, 5, padding=2), nn.ReLU(), _make_placeholder()),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), _make_placeholder()),
        *(nn.Flatten(), nn.LazyLinear(120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()),
    ]


def _build_two_conv(in_channels: int, image_size: int) -> list[nn.Module]:
    return [
        *(nn.Conv2d(in_channels, 16, 5), _make_placeholder(), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), _make_placeholder(), nn.ReLU()),
        *(nn.Flatten(), nn.LazyLinear(128), nn.ReLU()),
    ]


def _build_alexnet(in_channels: int, image_size: int) -> list[nn.Module]:
    return [
        *(nn.Conv2d(in_channels, 64, 3, padding=2), nn.ReLU(), _make_placeholder()),
        *(nn.LazyConv2d(192, 3, padding=1), nn.ReLU(), _make_placeholder()),
        *(nn.LazyConv2d(384, 3, padding=1), nn.ReLU()),
        *(nn.LazyConv2d(256, 3, padding=1), nn.ReLU()),
        *(nn.LazyConv2d(256, 3, padding=1), nn.ReLU(), _make_placeholder()),
        nn.Flatten(),
        *(nn.Dropout(), nn.LazyLinear(4096), nn.ReLU()),
        *(nn.Dropout(), nn.LazyLinear(4096), nn.ReLU()),
    ]


def _make_conv(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return conv


def _make_norm_relu_conv(in_channels: int, out_channels: int, kernel_size: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(in_channels), nn.ReLU(), _make_conv(in_channels, out_channels, kernel_size)]


def _make_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> list[nn.Module]:
    return [_make_conv(in_channels, out_channels, kernel_size, stride), nn.BatchNorm2d(out_channels)]


class _DenseLayer(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], 1)


def _build_densenet(in_channels: int, image_size: int) -> list[nn.Module]:
    """Build a DenseNet-BC of 100 layers."""
    growth_rate = 12
    channels = 2 * growth_rate
    layers: list[nn.Module] = [nn.Conv2d(in_channels, channels, 3, padding=1, bias=False)]
    for block_index in range(3):
        if block_index > 0:
            layers += [*_make_norm_relu_conv(channels, channels // 2, 1), _make_placeholder()]
            channels //= 2
        for _ in range(16):
            bottleneck = _make_norm_relu_conv(channels, 4 * growth_rate, 1)
            layers.append(_DenseLayer(*bottleneck, *_make_norm_relu_conv(4 * growth_rate, growth_rate, 3)))
            channels += growth_rate
    return [*layers, nn.BatchNorm2d(channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_make_conv_norm(in_channels, out_channels, 3),
            nn.ReLU(),
            *_make_conv_norm(out_channels, out_channels, 3),
        )
        projection = _make_conv_norm(in_channels, out_channels, 1) if in_channels != out_channels else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return (self.residual(x) + self.shortcut(x)).relu()


def _build_resnet18(in_channels: int, image_size: int) -> list[nn.Module]:
    """Build a ResNet-18 that pools before each stage instead of striding, so that the pooling matters."""
    kernel_size, stride = (7, 2) if image_size >= 128 else (3, 1)
    layers: list[nn.Module] = [*_make_conv_norm(in_channels, 64, kernel_size, stride), nn.ReLU()]
    for previous_channels, channels in itertools.pairwise((64, 64, 128, 256, 512)):
        layers += [
            _make_placeholder(),
            _ResidualBlock(previous_channels, channels),
            _ResidualBlock(channels, channels),
        ]
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()]


class Architecture(NamedTuple):
    # Takes the channel count and the shorter side of an image, and returns all layers but the classifier.
    build_features: Callable[[int, int], list[nn.Module]]
    pool_count: int
    min_image_size: int
    has_dropout: bool = False
    min_batch_size: int = 1


ARCHITECTURES = {
    "lenet5": Architecture(_build_lenet5, pool_count=2, min_image_size=12),
    "two-conv": Architecture(_build_two_conv, pool_count=2, min_image_size=16),
    "alexnet": Architecture(_build_alexnet, pool_count=3, min_image_size=6, has_dropout=True),
    "densenet": Architecture(_build_densenet, pool_count=2, min_image_size=8),
    # Batch norm needs two values per channel, and the last feature map may have one pixel.
    "resnet18": Architecture(_build_resnet18, pool_count=4, min_image_size=16, min_batch_size=2),
}


def expand_pooling(model_name: str, pooling: str) -> list[str]:
    """Return one name per pooling layer of the model. Raise UsageError for a mixture of another length."""
    names = pooling.split(",")
    pool_count = ARCHITECTURES[model_name].pool_count
    if len(names) == 1:
        return names * pool_count
    if len(names) != pool_count:
        raise UsageError(f"{model_name} has {pool_count} pooling layers, but {pooling!r} names {len(names)}")
    return names


def build_model(
    name: str,
    pooling: str,
    image_shape: Sequence[int],
    class_count: int,
    grad_scale: float = DEFAULT_GRAD_SCALE,
) -> tuple[nn.Sequential, list[nn.Module]]:
    """Return the model and its pooling layers.

    The pooling layers are created last, so a seed gives the other layers the same weights for every pooling.
    """
    architecture = ARCHITECTURES[name]
    in_channels, height, width = image_shape
    min_size = architecture.min_image_size
    if min(height, width) < min_size:
        raise UsageError(f"{name} needs images of {min_size}×{min_size} or more, got {width}×{height}")
    features = architecture.build_features(in_channels, min(height, width))
    model = nn.Sequential(*features, nn.LazyLinear(class_count))
    with torch.no_grad():
        model.eval()(torch.zeros(1, *image_shape))  # Initializes the lazy layers.
    pool_indices = [index for index, layer in enumerate(model) if isinstance(layer, nn.MaxPool2d)]
    for index, layer_name in zip(pool_indices, expand_pooling(name, pooling), strict=True):
        model[index] = create_pooling_layer(layer_name, grad_scale)
    return model.train(), [model[index] for index in pool_indices]
