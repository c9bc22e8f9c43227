"""The recommendations and the table in docs/choosing.md are correct."""

import re
from typing import NamedTuple

import pytest
import pywt
import torch
import torch.nn.functional as F
from support.documentation import DOCS_DIRECTORY
from support.tensors import make_float64_noise
from torch import nn

import triton_pool as tp

pytestmark = pytest.mark.usefixtures("reference_backend")

PAGE_TEXT = (DOCS_DIRECTORY / "choosing.md").read_text(encoding="utf-8")


class WaveletMetrics(NamedTuple):
    """Both are relative to average pooling."""

    aliasing: float
    delay: float


def measure_wavelet(wavelet):
    pool = tp.WaveletPool2d(wavelet, mode="periodization")
    image = torch.tensor(pywt.data.camera(), dtype=torch.float64)[None]
    is_high_frequency = torch.fft.fftfreq(image.shape[-1]).abs() > 1 / 4
    high_pass_mask = is_high_frequency[:, None] | is_high_frequency
    high_pass_image = torch.fft.ifft2(torch.fft.fft2(image) * high_pass_mask).real
    aliasing = pool(high_pass_image).square().sum() / F.avg_pool2d(high_pass_image, 2).square().sum()
    ramp = torch.arange(64, dtype=torch.float64).expand(1, 64, 64)
    delay = (F.avg_pool2d(ramp, 2) - pool(ramp))[0, 16, 16]
    return WaveletMetrics(aliasing.item(), delay.item())


def test_table_is_correct_and_recommended_wavelet_has_least_aliasing():
    rows = re.findall(r"^\| `([\w.]+)`[^|]*\| (\d+) \| ([\d.]+) \| ([-\d.]+) \|$", PAGE_TEXT, re.MULTILINE)
    metrics = {name: measure_wavelet(name) for name, *_ in rows}
    for name, taps, aliasing, delay in rows:
        assert pywt.Wavelet(name).dec_len == int(taps), name
        assert round(metrics[name].aliasing, 2) == float(aliasing), name
        assert round(metrics[name].delay, 1) == float(delay), name
    (recommended,) = re.findall(r'less aliasing.*WaveletPool2d\("(.+?)"\)', PAGE_TEXT)
    assert recommended == min(metrics, key=metrics.get)
    assert metrics[recommended].aliasing < metrics["haar"].aliasing / 2
    assert metrics[recommended].delay == pytest.approx(0, abs=1e-9)


def test_wavelet_recommended_for_resnet_is_aligned_with_its_pool():
    (recommended,) = re.findall(r'ResNet.*WaveletPool2d\("(.+?)", ceil_mode=True\)', PAGE_TEXT)
    ramp = torch.arange(33, dtype=torch.float64).expand(1, 33, 33)
    window_centres = F.avg_pool2d(ramp, 3, 2, 1)
    for wavelet, expected_shift in ((recommended, 0), ("rbio3.1", 0.5)):
        shifts = tp.WaveletPool2d(wavelet, ceil_mode=True)(ramp) - window_centres
        assert shifts[0, 8, 8].item() == pytest.approx(expected_shift, abs=1e-9)


@pytest.mark.parametrize(("optimizer_name", "expected_ratio"), [("SGD", 0.1), ("Adam", 1), ("AdamW", 1)])
def test_grad_scale_scales_sgd_step_but_not_adam_step(optimizer_name, expected_ratio):
    def measure_step_norm(grad_scale):
        layer = tp.AdaptiveWaveletPool2d("haar", grad_scale=grad_scale).double()
        initial_filters = layer.filters.detach().clone()
        (layer(x) - 1).square().sum().backward()
        getattr(torch.optim, optimizer_name)(layer.parameters(), lr=1e-3).step()
        return (layer.filters.detach() - initial_filters).norm().item()

    x = make_float64_noise(2, 2, 8, 8)
    assert measure_step_norm(0.1) / measure_step_norm(1) == pytest.approx(expected_ratio, rel=1e-3)


def train_and_measure_accuracy(seed, **pool_options):
    """Train a small network without batch norm to classify ten smooth patterns with added noise."""
    torch.manual_seed(seed)
    patterns = F.interpolate(torch.randn(10, 1, 4, 4), size=12, mode="bilinear").relu() * 2
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        tp.AdaptiveWaveletPool2d(**pool_options),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.ReLU(),
        tp.AdaptiveWaveletPool2d(**pool_options),
        nn.Flatten(),
        nn.Linear(144, 10),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)

    def sample_batch(batch_size):
        labels = torch.randint(10, (batch_size,))
        return patterns[labels] + 0.5 * torch.randn(batch_size, 1, 12, 12), labels

    for _ in range(60):
        images, labels = sample_batch(32)
        optimizer.zero_grad()
        (F.cross_entropy(model(images), labels) + tp.wavelet_loss(model)).backward()
        optimizer.step()
    images, labels = sample_batch(200)
    return (model(images).argmax(1) == labels).float().mean().item()


def test_adaptive_layers_converge_at_default_grad_scale_but_not_at_1():
    assert min(train_and_measure_accuracy(seed) for seed in range(4)) > 0.9
    assert any(train_and_measure_accuracy(seed, grad_scale=1) < 0.7 for seed in range(4))
