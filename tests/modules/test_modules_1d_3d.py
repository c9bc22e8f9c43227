"""The 1-D, 3-D and partially strided layers support the same PyTorch features as the 2-D ones."""

import pytest
import torch
from support.assertions import assert_close, assert_equal
from support.backends import expect_backend, parametrize_backend, run_float64_reference
from support.compilation import assert_compiles, use_fresh_compiler
from support.differentiation import (
    apply_func_transforms,
    compute_second_derivatives,
    run_forward,
    run_forward_backward,
)
from support.layers import perturb_parameters
from support.serialization import copy_with_pickle, load_onnx_model
from support.tensors import DEVICE, make_signal
from torch import fx, nn
from torch.export import Dim

import triton_pool as tp
from triton_pool.testing.instrumentation import instrument_launches, record_launches


class TransformRoundTrip1d(nn.Module):
    spatial_dims = 1

    def forward(self, x):
        low, high = tp.wavedec(x.mT, "db2", axis=-2)
        return tp.waverec([low, -high], "db2", axis=-2)


class TransformRoundTrip3d(nn.Module):
    spatial_dims = 3

    def forward(self, x):
        low, details = tp.wavedec3(x)
        return tp.waverec3([low, {"aad": details["dda"], "ddd": details["ada"]}])


class DownAndUp3d(nn.Module):
    spatial_dims = 3

    def __init__(self, wavelet):
        super().__init__()
        self.down = tp.WaveletDown3d(wavelet, norm="mean")
        self.up = tp.WaveletUp3d(wavelet, interleave=True)

    def forward(self, x):
        return self.up(self.down(x), x.shape[-3:])


ND_LAYER_FACTORIES = {
    "adaptive 1d": lambda: tp.AdaptiveWaveletPool1d("db2", scaled=True),
    "adaptive 3d": lambda: tp.AdaptiveWaveletPool3d("haar", scaled=True, relu=True),
    "per frame": lambda: tp.WaveletPool3d("db2", stride=(1, 2, 2)),
    "height only": lambda: tp.ScaledWaveletPool2d(stride=(2, 1)),
    "down and up": lambda: DownAndUp3d("db2"),
    "transform 1d": TransformRoundTrip1d,
    "transform 3d": TransformRoundTrip3d,
}


def build_nd_layer(layer_name):
    return perturb_parameters(ND_LAYER_FACTORIES[layer_name]())


def make_input(layer, sizes=(4, 6, 8), dtype=torch.float32):
    return make_signal(2, 2, *sizes[-layer.spatial_dims :], dtype=dtype)


@pytest.mark.parametrize("layer_name", ND_LAYER_FACTORIES)
def test_layer_compiles_with_dynamic_sizes(layer_name):
    layer = build_nd_layer(layer_name)
    assert_compiles(layer, make_input(layer, (6, 10, 12)), make_input(layer, (7, 9, 13)))


@pytest.mark.parametrize("stride", [(2,), (2, 2, 2), (2, 1, 2)], ids=str)
def test_compiled_fixed_haar_pool_is_decomposed_into_aten_operators(stride):
    layer = getattr(tp, f"WaveletPool{len(stride)}d")(stride=stride, relu=True)
    x = make_signal(2, 3, *(4, 6, 8)[: len(stride)], channels_last=True)
    with use_fresh_compiler() as compile_function, record_launches() as launches:
        results = run_forward_backward(layer, x, compile_function(layer))
    assert not launches
    assert [result.stride(1) for result in results] == [1, 1]
    assert_close(results, run_float64_reference(run_forward_backward, layer, x))


@pytest.mark.parametrize("layer_name", ND_LAYER_FACTORIES)
@pytest.mark.parametrize("function", [compute_second_derivatives, apply_func_transforms])
def test_second_derivatives_and_func_transforms_match_reference(function, layer_name):
    layer = build_nd_layer(layer_name).double()
    x = make_input(layer, (2, 4, 4), torch.float64)
    with expect_backend("kernels"):
        results = function(layer, x)
    assert_close(results, run_float64_reference(function, layer, x))


@parametrize_backend
@pytest.mark.parametrize("layer_name", ["adaptive 1d", "adaptive 3d"])
def test_autocast_preserves_input_dtype(layer_name, backend):
    layer = build_nd_layer(layer_name)
    x = make_input(layer, dtype=torch.bfloat16)
    with expect_backend(backend), instrument_launches():
        results = run_forward_backward(layer, x, torch.autocast(DEVICE, torch.float16)(layer.forward))
    assert [result.dtype for result in results] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert_close(results, run_float64_reference(run_forward_backward, layer, x))


@pytest.mark.parametrize("layer_name", ["transform 1d", "adaptive 3d", "down and up"])
def test_exported_and_onnx_models_accept_other_sizes(layer_name, tmp_path):
    pytest.importorskip("onnxruntime")
    layer = build_nd_layer(layer_name).eval()
    example = make_input(layer, (8, 12, 16)).detach()
    x = make_input(layer, (9, 7, 11)).detach()
    dynamic_shapes = (dict.fromkeys([0, *range(2, x.ndim)], Dim.DYNAMIC),)
    program = torch.export.export(layer, (example,), dynamic_shapes=dynamic_shapes)
    torch.onnx.export(program, verbose=False).save(tmp_path / "layer.onnx")
    onnx_model = load_onnx_model(tmp_path / "layer.onnx")
    (expected,) = run_float64_reference(run_forward, layer, x)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_close([program.module()(x), onnx_model(x)], [expected] * 2)


@pytest.mark.usefixtures("reference_backend")
@pytest.mark.parametrize("layer_name", ND_LAYER_FACTORIES)
def test_symbolic_trace_and_pickle_preserve_output(layer_name):
    layer = build_nd_layer(layer_name)
    x = make_input(layer, (2, 2, 4))
    traced = copy_with_pickle(fx.symbolic_trace(nn.Sequential(layer)))
    assert_equal([traced(x), copy_with_pickle(layer)(x)], [layer(x)] * 2)


@pytest.mark.parametrize(
    ("layer_name", "band_names"),
    [
        ("adaptive 1d", "l2 h2"),
        ("height only", "l2 h2"),
        ("adaptive 3d", "aaa2 aad2 ada2 add2 daa2 dad2 dda2 ddd2"),
    ],
)
def test_layer_supports_describe_freeze_and_wavelet_loss(layer_name, band_names):
    layer = build_nd_layer(layer_name)
    x = make_input(layer)
    assert list(tp.describe(layer).rows[0].weights) == band_names.split()
    assert (tp.wavelet_loss(layer) > 0) == ("adaptive" in layer_name)
    (expected,) = run_float64_reference(run_forward, layer, x)
    reloaded = tp.freeze(ND_LAYER_FACTORIES[layer_name]())
    reloaded.load_state_dict(tp.freeze(layer).state_dict())
    assert not list(layer.parameters())
    assert isinstance(layer, getattr(tp, f"WaveletPool{layer.spatial_dims}d"))
    with expect_backend("kernels"):
        assert_close([layer(x), reloaded(x)], [expected] * 2)
