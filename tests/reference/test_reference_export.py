"""`torch.export`, `torch.jit.trace` and both ONNX exporters record the reference's standard operators."""

import io

import pytest
import torch
from support.assertions import assert_close
from support.backends import expect_backend, get_function_for_rank, run_float64_reference
from support.differentiation import run_forward
from support.layers import LAYER_FACTORIES, PAPER_LAYER_FACTORIES, build_layer, parametrize_layer_name
from support.serialization import load_onnx_model
from support.tensors import DEFAULT_SHAPE, DEVICE, make_image, make_signal
from torch import nn
from torch.export import Dim

import triton_pool as tp

DYNAMIC_SHAPES = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
requires_dynamic_max_pool = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="an exported F.max_pool2d is specialized to the parity of its sizes"
)


def assert_output_matches_reference(exported_model, layer, x):
    assert_close([exported_model(x)], run_float64_reference(run_forward, layer, x))


@pytest.mark.parametrize(
    ("layer_name", "strict"), [*((name, False) for name in LAYER_FACTORIES), ("fixed", True)]
)
def test_export_supports_dynamic_sizes(layer_name, strict):
    layer, x = build_layer(layer_name).eval(), make_image(2, 3, 16, 24, requires_grad=False)
    program = torch.export.export(layer, (x,), dynamic_shapes=DYNAMIC_SHAPES, strict=strict)
    assert not [node for node in program.graph.nodes if "triton_pool" in str(node.target)]
    # `F.max_pool2d` specializes an exported program to the parity of its sizes, as in `nn.MaxPool2d`.
    other_size = (22, 14) if layer_name == "det" else (21, 15)
    for sample in (x, make_image(3, 3, *other_size)):
        assert_output_matches_reference(program.module(), layer, sample)
    with expect_backend("kernels"):  # The layer itself still runs the kernels.
        assert_close([layer(x)], run_float64_reference(run_forward, layer, x))


class TwoLevelRoundTrip(nn.Module):
    def __init__(self, rank=1, mode="symmetric"):
        super().__init__()
        self.rank = rank
        self.mode = mode

    def forward(self, x):
        coeffs = get_function_for_rank(tp, "wavedec", self.rank)(x, "db2", levels=2, mode=self.mode)
        return get_function_for_rank(tp, "waverec", self.rank)(coeffs, "db2", mode=self.mode)


def build_converted_conv1d():
    model = nn.Sequential(nn.Conv1d(3, 3, 3, 2, 1), nn.Conv1d(3, 3, 1, 2))
    tp.replace_pooling(model, "wavelet", wavelet="rbio2.2", convolutions=True)
    return model


@pytest.mark.parametrize(
    ("rank", "layer_factory"),
    [
        (1, lambda: tp.WaveletPool1d("rbio2.2")),
        (1, build_converted_conv1d),
        (1, TwoLevelRoundTrip),
        (1, lambda: TwoLevelRoundTrip(mode="periodization")),
        (1, lambda: nn.Sequential(tp.WaveletDown1d("db2"), tp.WaveletUp1d("db2"))),
        (2, lambda: TwoLevelRoundTrip(2)),
        (2, tp.ScaledWaveletPool2d),
        (3, tp.WaveletPool3d),
        pytest.param(2, lambda: tp.DetPool2d(3, 2, 1), marks=requires_dynamic_max_pool),
    ],
)
def test_export_supports_named_size_ranges(rank, layer_factory):
    layer = layer_factory().to(DEVICE)
    x = make_signal(2, 3, *[32, 36, 40][:rank], channels_last=True).detach()
    size_ranges = {2 + axis: Dim(f"length{axis}", min=16, max=256) for axis in range(rank)}
    exported_model = torch.export.export(layer, (x,), dynamic_shapes=(size_ranges,)).module()
    for length in (16, 17, 18, 19):
        assert_output_matches_reference(
            exported_model, layer, make_signal(2, 3, *range(length, length + rank))
        )


class InverseTransform(nn.Module):
    def forward(self, low, high):
        return tp.waverec([low, high])


def test_exported_waverec_checks_band_sizes_at_run_time():
    size_ranges = [{0: Dim(name, min=4, max=64)} for name in ("low", "high")]
    example = (torch.ones(9), torch.ones(8))
    exported_model = torch.export.export(InverseTransform(), example, dynamic_shapes=size_ranges).module()
    assert exported_model(torch.ones(5), torch.ones(5)).shape == (10,)
    with pytest.raises(RuntimeError, match=r"sizes of coeffs\[1\] don't match"):
        exported_model(torch.ones(7), torch.ones(5))


@pytest.mark.parametrize("layer_name", PAPER_LAYER_FACTORIES)
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_jit_trace_supports_other_sizes(layer_name):
    layer, x = build_layer(layer_name), make_image(3, 2, 11, 14)
    assert_output_matches_reference(torch.jit.trace(layer, make_image(*DEFAULT_SHAPE)), layer, x)


@parametrize_layer_name
def test_dynamo_onnx_export_matches_reference(layer_name, tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    layer, x = build_layer(layer_name).eval(), make_image(2, 3, 16, 24, requires_grad=False)
    program = torch.onnx.export(layer, (x,), dynamic_shapes=DYNAMIC_SHAPES, input_names=["x"], verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    program.save(tmp_path / "layer.onnx")
    onnx_model = load_onnx_model(tmp_path / "layer.onnx")
    for sample in (x, make_image(3, 3, 21, 15)):
        assert_output_matches_reference(onnx_model, layer, sample)


EXTRA_LAYER_FACTORIES = {
    "det3": lambda: tp.DetPool2d(3, 2, 1, True, relu=True),
    "det4": lambda: tp.DetPool2d(4, 2, 1),
    "zero": lambda: tp.WaveletPool2d("db3", mode="zero", ceil_mode=True, relu=True),
    "reflect": lambda: tp.ScaledWaveletPool2d(levels=3, mode="reflect"),
    "frozen": lambda: tp.freeze(build_layer("adaptive")),
    "down and up": lambda: nn.Sequential(tp.WaveletDown2d("db2"), tp.WaveletUp2d("sym3", interleave=True)),
}


@pytest.mark.filterwarnings(
    "ignore:Converting a tensor", "ignore::DeprecationWarning", "ignore:Constant folding"
)
@pytest.mark.parametrize(
    ("layer_name", "is_dynamic"),
    [
        *((name, True) for name in [*LAYER_FACTORIES, *EXTRA_LAYER_FACTORIES]),
        *((name, False) for name in ("det", "fixed", "long", "down and up")),
    ],
)
def test_torchscript_onnx_export_matches_reference(layer_name, is_dynamic):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")
    if layer_name in LAYER_FACTORIES:
        layer = build_layer(layer_name)
    else:
        layer = EXTRA_LAYER_FACTORIES[layer_name]().to(DEVICE)
    layout = torch.contiguous_format if is_dynamic else torch.channels_last
    x = make_image(2, 3, 16, 24, layout=layout, requires_grad=False)
    dynamic_axes = {"x": {0: "batch", 2: "height", 3: "width"}} if is_dynamic else None
    buffer = io.BytesIO()
    torch.onnx.export(layer, (x,), buffer, dynamo=False, input_names=["x"], dynamic_axes=dynamic_axes)
    onnx_model = load_onnx_model(buffer.getvalue())
    samples = [x, make_image(3, 3, 21, 15), make_image(1, 3, 6, 35)] if is_dynamic else [x]
    for sample in samples:
        assert_output_matches_reference(onnx_model, layer, sample)
