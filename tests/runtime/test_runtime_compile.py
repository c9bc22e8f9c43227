"""`torch.compile`, and the custom operators that it calls."""

import re

import pytest
import pywt
import torch
from support.assertions import assert_close
from support.backends import expect_backend, parametrize_backend, run_float64_reference
from support.differentiation import run_forward, run_forward_backward
from support.layers import LAYER_FACTORIES, PAPER_LAYER_FACTORIES, build_layer, parametrize_layer_name
from support.tensors import DEFAULT_SHAPE, DEVICE, LAYOUTS, make_image
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config
from torch.utils._python_dispatch import TorchDispatchMode

import triton_pool as tp
from triton_pool.runtime.custom_op import CUSTOM_OPS
from triton_pool.testing.instrumentation import record_launches

ODD_SHAPE = (2, 2, 7, 8)  # On even sizes, compiled Haar pooling is decomposed into ATen operators.


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    # The keys of these caches ignore this package's source.
    with inductor_config.patch(fx_graph_cache=False), functorch_config.patch(enable_autograd_cache=False):
        yield


def compile_full_graph(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.mark.parametrize(
    ("layer_name", "backend"),
    [
        *((layer_name, "kernels") for layer_name in LAYER_FACTORIES),
        ("fixed", "reference"),
        ("adaptive", "reference"),
    ],
)
def test_dynamic_graph_is_not_recompiled_for_new_size(layer_name, backend):
    layer = build_layer(layer_name)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = compile_full_graph(layer, counter, dynamic=True)
    for shape in [(2, 3, 16, 24), (3, 3, 13, 11)]:
        x = make_image(*shape)
        with expect_backend(backend):
            results = run_forward_backward(layer, x, compiled)
        assert_close(results, run_float64_reference(run_forward_backward, layer, x))
    assert counter.frame_count == 1


class LayersWithLoss(nn.Module):
    def __init__(self, layer_names):
        super().__init__()
        self.layers = nn.ModuleList(build_layer(layer_name) for layer_name in layer_names)

    def forward(self, x):
        return torch.cat([layer(x.sin()).flatten() for layer in self.layers]) + tp.wavelet_loss(self)


@pytest.mark.parametrize("mode", ["default", pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_inductor_compiles_every_layer_and_wavelet_loss(mode):
    model = LayersWithLoss([*PAPER_LAYER_FACTORIES, "long"])
    compiled = compile_full_graph(model, "inductor", mode=mode)
    step_count = 1 if mode == "default" else 3  # A CUDA graph is warmed up, captured and replayed.
    with expect_backend():
        for _ in range(step_count):
            torch.compiler.cudagraph_mark_step_begin()
            x = make_image(*DEFAULT_SHAPE, layout=torch.channels_last)
            results = [result.detach().cpu() for result in run_forward_backward(model, x, compiled)]
            assert_close(results, run_float64_reference(run_forward_backward, model, x))


@parametrize_backend
def test_compiled_layers_of_same_class_use_their_own_options(backend):
    x = make_image(*ODD_SHAPE)
    haar_filters = torch.tensor(pywt.Wavelet("haar").filter_bank)
    layers = [
        tp.WaveletPool2d(),
        tp.WaveletPool2d(norm="none"),
        tp.WaveletPool2d("db2"),
        tp.WaveletPool2d("db2", mode="zero"),
        tp.WaveletPool2d(2 * haar_filters),
        tp.WaveletPool2d(3 * haar_filters),
        tp.ScaledWaveletPool2d(levels=1).to(DEVICE),
        tp.ScaledWaveletPool2d(levels=2).to(DEVICE),
        tp.DetPool2d(2),
        tp.DetPool2d(3, 2, 1),
        tp.DetPool2d(3, 1, 0),
    ]
    for layer in layers:
        with expect_backend(backend):
            y = compile_full_graph(layer, "eager")(x)
        assert_close([y], run_float64_reference(run_forward, layer, x))


@parametrize_backend
@pytest.mark.parametrize(
    ("parameter", "values"),
    [
        ("wavelet", ["Haar", "db2"]),
        ("wavelet", [pywt.Wavelet("haar"), pywt.Wavelet("db2"), pywt.Wavelet("rbio1.1")]),
        ("weights", [[1, 2, 0.5, 3], [2, 1, 0.25, 3], (3.0, 1.5, 0.75, 2.0)]),
        ("levels", [1, 2, 3]),
    ],
    ids=["names", "objects", "weights", "levels"],
)
def test_compiled_function_uses_current_argument_value(parameter, values, backend):
    x = make_image(*ODD_SHAPE)
    compiled = compile_full_graph(lambda x, value: tp.wavelet_pool2d(x, **{parameter: value}))
    for value in values:
        with expect_backend(backend):
            y = compiled(x, value)
        assert_close([y], [tp.reference.wavelet_pool2d(x.cpu().double(), **{parameter: value})])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("relu", [False, True])
def test_compiled_fixed_two_tap_pool_is_decomposed_into_aten_operators(relu, layout):
    # The filters are asymmetric and reconstruct perfectly, so the deeper levels cancel.
    filters = torch.tensor([[1, 0.5], [0, 2], [0, 2], [0.5, -1]], dtype=torch.float64)
    filters[2:] = torch.linalg.inv(filters[:2].flip(1)).T
    layer = tp.WaveletPool2d(filters, relu=relu)
    x = make_image(*DEFAULT_SHAPE, dtype=torch.bfloat16, layout=layout)
    with record_launches() as launches:
        results = run_forward_backward(layer, x, compile_full_graph(layer))
    assert not launches
    assert all(result.is_contiguous(memory_format=layout) for result in results)
    assert_close(results, run_float64_reference(run_forward_backward, layer, x))


@pytest.mark.parametrize("layer_name", ["det", "fixed", "adaptive"])
def test_compiled_grad_and_vmap_match_reference(layer_name):
    def apply_grad_and_vmap(layer, x):
        return [torch.func.grad(lambda x: layer(x).square().sum())(x), torch.func.vmap(layer)(x)]

    layer = build_layer(layer_name).requires_grad_(False)
    x = make_image(*DEFAULT_SHAPE, requires_grad=False)
    results = compile_full_graph(apply_grad_and_vmap)(layer, x)
    assert_close(results, run_float64_reference(apply_grad_and_vmap, layer, x))


def test_compiled_multilevel_pool_matches_reference():
    layer = tp.ScaledWaveletPool2d(levels=4).to(DEVICE)  # The 2-tap kernels fuse at most 3 levels.
    x = make_image(1, 1, 16, 16)
    with expect_backend():
        results = run_forward_backward(layer, x, compile_full_graph(layer))
    assert_close(results, run_float64_reference(run_forward_backward, layer, x))


class CustomOpRecorder(TorchDispatchMode):
    """Records the arguments of the last call of each `triton_pool` operator."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "triton_pool":
            self.arguments[operator] = args
        return operator(*args, **(kwargs or {}))


def build_model_for_op_family(family):
    """Return a model whose forward and backward passes call every operator of `family`."""
    if family == "dwt_separable":
        return nn.Sequential(tp.WaveletDown2d("db11", stride=(2, 1)), tp.WaveletUp2d("db11", stride=(2, 1)))
    if family == "dwt_fused_3d":
        return nn.Sequential(tp.WaveletDown3d("db2"), tp.WaveletUp3d("db2"))
    layer_names = {"determinant_pool": "det", "scale_subbands": "long", "dwt_fused": "transform"}
    return LayersWithLoss([layer_names.get(family, "adaptive")])


@pytest.mark.parametrize("op_name", CUSTOM_OPS)
def test_custom_op_passes_opcheck(op_name):
    operator = CUSTOM_OPS[op_name].overload
    family = re.sub("_(analysis|synthesis|backward)", "", op_name)
    with CustomOpRecorder() as recorder:
        run_forward_backward(build_model_for_op_family(family), make_image(*DEFAULT_SHAPE))

    def detach_argument(value):
        if not isinstance(value, torch.Tensor):
            return value
        # The fused 3-D operators have no gradients for 4-tap filters.
        is_fixed_parameter = family == "dwt_fused_3d" and value.ndim < 3
        return value.detach().requires_grad_(not op_name.endswith("backward") and not is_fixed_parameter)

    arguments = [detach_argument(value) for value in recorder.arguments[operator]]
    with expect_backend():
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_fused_3d_op_rejects_gradient_of_long_filters():
    with CustomOpRecorder() as recorder:
        tp.wavelet_down3d(make_image(*DEFAULT_SHAPE), "db2")
    (operator,) = recorder.arguments
    x, filters, *options = recorder.arguments[operator]
    (y,) = operator(x, filters.clone().requires_grad_(), *options)
    with pytest.raises(ValueError, match="no gradients for filters"):
        y.sum().backward()


@parametrize_layer_name
def test_eager_call_bypasses_custom_ops(layer_name):
    layer = build_layer(layer_name)
    x = make_image(*DEFAULT_SHAPE)
    with expect_backend(), torch.autograd.profiler.profile() as profile:
        run_forward_backward(layer, x)
    assert not [event.name for event in profile.function_events if event.name.startswith("triton_pool::")]
