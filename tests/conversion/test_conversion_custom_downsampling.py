"""The report lists every unconverted module that downsamples, and no other module."""

import pytest
import torch
import torch.nn.functional as F
from support.conversion import ignore_conversion_warnings
from torch import nn

import triton_pool as tp

pytestmark = ignore_conversion_warnings


class Lambda(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function = function
        self.inner = inner or nn.Identity()

    def forward(self, x):
        return self.function(self.inner(x))


def get_skip_reasons(*layers, input_shape=(1, 4, 8, 8)):
    model = nn.Sequential(nn.Sequential(*layers))
    return tp.replace_pooling(model, lambda site: None, example=torch.zeros(input_shape)).left


def test_strided_convolutions_and_pixel_unshuffle_are_listed_without_example():
    model = nn.Sequential(
        nn.Conv2d(1, 1, 3, 2, 1), nn.Conv2d(1, 1, 4, 4), nn.PixelUnshuffle(2), nn.Conv2d(4, 1, 3)
    )
    report = tp.replace_pooling(model, "wavelet")
    assert list(report.left) == ["0", "1", "2"]
    assert ["convolutions=True" in reason for reason in report.left.values()] == [True, False, False]
    assert "pixels into channels" in report.left["2"]


@pytest.mark.parametrize(
    ("layer", "input_shape", "output_shape_text"),
    [
        (Lambda(lambda x: F.max_pool2d(x, 2)), (1, 4, 8, 8), "1×4×4×4"),
        (Lambda(lambda x: F.max_pool2d(x, 2), nn.Conv2d(4, 4, 3)), (1, 4, 8, 8), "1×4×3×3"),
        (nn.Upsample(scale_factor=0.5), (1, 4, 8), "1×4×4"),
        (Lambda(lambda x: x[:, :, ::2]), (1, 1, 4, 3, 3), "1×1×2×3×3"),
        (Lambda(lambda x: x.reshape(1, 4, 4, 12)), (1, 8, 8, 3), "1×4×4×12"),
        (Lambda(lambda x: x.reshape(1, 4, 12)), (1, 16, 3), "1×4×12"),
    ],
    ids=["function", "after a convolution", "resize", "frames", "channels last", "tokens"],
)
def test_example_identifies_innermost_downsampling_module(layer, input_shape, output_shape_text):
    assert get_skip_reasons(layer, input_shape=input_shape) == {
        "0.0": f"it turns {'×'.join(map(str, input_shape))} into {output_shape_text} by code of its own"
    }


def test_parent_that_also_downsamples_is_listed_with_its_child():
    block = Lambda(lambda x: x[..., ::2, ::2], nn.MaxPool2d(2))
    assert list(get_skip_reasons(block)) == ["0.0", "0.0.inner"]


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 1, 5),
        nn.Linear(8, 2),
        nn.Flatten(),
        nn.PixelShuffle(2),
        Lambda(lambda x: x.permute(0, 2, 3, 1)),
        Lambda(lambda x: {"x": x}),
        tp.WaveletPool2d(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_other_shape_changes_are_not_listed(layer):
    assert get_skip_reasons(layer) == {}


def test_feature_reduction_of_sequence_is_not_listed():
    lstm = Lambda(lambda outputs: outputs[0], nn.LSTM(8, 2))
    assert get_skip_reasons(lstm, input_shape=(3, 1, 8)) == {}


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no jit.script")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_detection_tolerates_scripted_submodule():
    assert list(get_skip_reasons(torch.jit.script(nn.ReLU()), nn.MaxPool2d(2))) == ["0.1"]
