"""`replace_pooling(..., fuse_relu=True)` changes no result, however the model is used."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from support.assertions import assert_close
from support.backends import expect_backend
from support.compilation import assert_compiles
from support.conversion import build_torch_layer, make_odd_sized_input
from support.differentiation import run_forward, run_forward_backward
from support.layers import POOLING_NAMES, perturb_parameters
from support.serialization import copy_with_pickle
from support.tensors import DEVICE, make_image
from torch import fx, nn
from torch.overrides import TorchFunctionMode

import triton_pool as tp

parametrize_inplace = pytest.mark.parametrize("inplace", [False, True])


def build_block(inplace=True):
    return nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(inplace), nn.MaxPool2d(2))


def convert_with_and_without_fusion(model, pooling="wavelet"):
    """Return `model` converted with `fuse_relu`, a copy converted without it, and the report of the first."""
    unfused = copy.deepcopy(model)
    tp.replace_pooling(unfused, pooling)
    report = tp.replace_pooling(model, pooling, fuse_relu=True)
    assert {*report.fused, *report.unfused} == {*report.replaced}
    unfused.load_state_dict(perturb_parameters(model).state_dict())
    return model, unfused.to(DEVICE), report


def assert_same_results(run_model, fused, unfused, channels=2):
    """Compare the tensors that `run_model(model, x)` returns, and the gradient of `x`."""
    x = make_image(2, channels, 16, 16)

    def compute_results(model):
        with tp.use_backend("reference"):
            outputs = run_model(model, x.clone())  # An in-place ReLU may modify the input.
            return [*outputs, *torch.autograd.grad(sum(y.square().sum() for y in outputs), x)]

    assert_close(compute_results(fused), compute_results(unfused))


class ReluCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.relu:
            self.count += 1
        return function(*args, **(kwargs or {}))


def count_relu_calls(model):
    with ReluCounter() as counter, tp.use_backend("reference"):
        model(make_image(1, 2, 8, 8))
    return counter.count


@parametrize_inplace
@pytest.mark.parametrize("pooling", POOLING_NAMES)
def test_relu_is_fused_into_pool(pooling, inplace):
    fused, unfused, report = convert_with_and_without_fusion(build_block(inplace), pooling)
    assert "2: fused with the ReLU 1" in str(report)
    x = make_image(1, 2, 4, 4)
    with expect_backend("kernels"):
        assert_close(run_forward_backward(fused, x), run_forward_backward(unfused, x))
    for transform in (tp.freeze, copy.deepcopy, copy_with_pickle):
        fused, unfused = transform(fused), transform(unfused)
        assert count_relu_calls(fused) == 0
        assert count_relu_calls(unfused) == 1
        assert_same_results(run_forward, fused, unfused)


@pytest.mark.usefixtures("reference_backend")
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("producer_name", ["Conv", "BatchNorm", "InstanceNorm"])
def test_relu_is_fused_into_1d_and_3d_pools(producer_name, rank, monkeypatch):
    producer_args = (2, 2, 1) if producer_name == "Conv" else (2,)
    producer = build_torch_layer(producer_name, rank, *producer_args)
    model = nn.Sequential(producer, nn.ReLU(), build_torch_layer("MaxPool", rank, 2)).double()
    assert tp.replace_pooling(model, "scaled_wavelet", fuse_relu=True).fused == {"2": "1"}
    x = make_odd_sized_input(rank)
    expected = model[2](producer(x).relu())
    monkeypatch.delattr(F, "relu")  # Calling the `nn.ReLU` would now raise.
    assert_close([model(x)], [expected])


@pytest.mark.parametrize("pooling", ["det", "scaled_wavelet"])
def test_compiled_graph_has_no_relu_node(pooling):
    graphs = []

    def record_graph(graph_module, example_inputs):
        graphs.append(graph_module.graph)
        return graph_module

    fused, _, _ = convert_with_and_without_fusion(build_block(), pooling)
    assert_compiles(fused, make_image(2, 2, 6, 8))
    torch.compile(fused, backend=record_graph)(make_image(2, 2, 6, 8))
    assert [node for node in graphs[0].nodes if "relu" in node.name] == []


def run_layer_by_layer(model, x):
    outputs = []
    for layer in model:
        x = layer(x)
        outputs.append(x.clone())
    return outputs


def run_with_hook(model, x, register_hook):
    """Return the output, and what the hook observes: a module's output, or its input for a pre-hook."""
    observed = []

    def record_tensor(module, args, output=None):
        observed.append(args[-1] if output is None else output)

    with register_hook(record_tensor):
        y = model(x)
    return [y, *observed]


def run_with_replaced_layer(model, x, index, layer):
    model[index] = layer
    return [model(x), x]


def run_with_patched_relu(model, x):
    model[1].forward = torch.tanh
    return [model(x)]


def run_traced_up_to_relu(model, x):
    traced = fx.symbolic_trace(model)
    (relu,) = traced.graph.find_nodes(op="call_module", target="1")
    traced.graph.output_node().args = (relu,)
    traced.recompile()
    return [traced(x)]


USAGES = {
    "slice to the ReLU": lambda model, x: [model[:2](x)],
    "slice from the ReLU": lambda model, x: [model[1:](x), x],
    "slice from the pool": lambda model, x: [model[2:](x)],
    "pool alone": lambda model, x: [model[2](x)],
    "loop": run_layer_by_layer,
    "hook on the convolution": lambda model, x: run_with_hook(model, x, model[0].register_forward_hook),
    "hook on the ReLU": lambda model, x: run_with_hook(model, x, model[1].register_forward_hook),
    "hook before the pool": lambda model, x: run_with_hook(model, x, model[2].register_forward_pre_hook),
    "global hook": lambda model, x: run_with_hook(model, x, nn.modules.module.register_module_forward_hook),
    "convolution removed": lambda model, x: run_with_replaced_layer(model, x, 0, nn.Identity()),
    "ReLU swapped": lambda model, x: run_with_replaced_layer(model, x, 1, nn.Tanh()),
    "pool swapped": lambda model, x: run_with_replaced_layer(model, x, 2, nn.AvgPool2d(2)),
    "patched forward": run_with_patched_relu,
    "fx": run_traced_up_to_relu,
}


@parametrize_inplace
@pytest.mark.parametrize("usage", USAGES)
def test_fusion_is_transparent_to_slices_hooks_and_edits(usage, inplace):
    fused, unfused, report = convert_with_and_without_fusion(build_block(inplace))
    assert report.fused == {"2": "1"}
    assert_same_results(USAGES[usage], fused, unfused)


def test_shared_layers_are_fused_only_where_adjacent():
    conv, relu, pool = build_block()
    model = nn.Sequential(conv, relu, pool, conv, pool, conv, relu, conv, relu, pool)
    fused, unfused, report = convert_with_and_without_fusion(model)
    assert report.fused == {"2": "1", "9": "8"}
    assert list(report.unfused) == ["4"]
    assert count_relu_calls(fused) == 1
    assert_same_results(run_forward, fused, unfused)


def forward_with_optional_pool(self, x):
    y = self.relu(self.conv(x))
    return y if self.skip_pool else self.pool(y)


def forward_with_stored_activation(self, x):
    self.activations.append(self.relu(self.conv(x)))
    return self.pool(self.activations[-1]) + self.activations.pop()[..., :8, :8]


def forward_with_modified_conv_output(self, x):
    y = self.conv(x)
    pooled = self.pool(self.relu(y))
    y += x
    return pooled + y[..., :8, :8]


@pytest.mark.parametrize(
    "forward", [forward_with_optional_pool, forward_with_stored_activation, forward_with_modified_conv_output]
)
@pytest.mark.parametrize("base_type", [nn.Module, nn.Sequential])
def test_custom_forward_method_is_not_fused(forward, base_type):
    model = type("Model", (base_type,), {"forward": forward, "skip_pool": False})()
    model.conv, model.relu, model.pool = build_block(inplace=False)
    model.activations = collections.deque()
    fused, unfused, report = convert_with_and_without_fusion(model, "det")
    assert "pool: not fused with a ReLU, as it is not a step of a plain nn.Sequential" in str(report)
    fused.skip_pool = unfused.skip_pool = True
    assert_same_results(run_forward, fused, unfused)


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ([], "no nn.ReLU"),
        ([nn.Conv2d(2, 2, 1), nn.ReLU6()], "no nn.ReLU"),
        ([nn.Conv2d(2, 2, 1), type("CustomReLU", (nn.ReLU,), {"forward": lambda _, x: -x})()], "no nn.ReLU"),
        ([nn.ReLU()], "others may hold"),
        ([nn.Identity(), nn.ReLU()], "others may hold"),
    ],
)
def test_report_gives_reason_for_unfused_pool(layers, reason):
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Conv2d(2, 2, 1))
    _, _, report = convert_with_and_without_fusion(model)
    assert reason in report.unfused[str(len(layers))]
    assert type(model) is nn.Sequential


def test_third_party_pool_is_not_fused():
    _, _, report = convert_with_and_without_fusion(build_block(), lambda site: nn.AvgPool2d(2))
    assert "own pools" in report.unfused["2"]


@pytest.mark.parametrize(
    ("build_model", "expected_fused", "expected_unfused"),
    [
        (lambda models: models.vgg.make_layers([4, "M", 4, 4, "M"]), {"2": "1", "7": "6"}, []),
        (lambda models: models.vgg.make_layers([4, "M"], batch_norm=True), {"3": "2"}, []),
        (lambda models: models.ResNet(models.resnet.BasicBlock, [1] * 4).eval(), {}, ["maxpool"]),
        (
            lambda models: models.DenseNet(2, (1, 1), 4),
            {"features.pool0": "features.relu0"},
            ["features.transition1.pool"],
        ),
    ],
    ids=["vgg", "vgg with batch norm", "resnet", "densenet"],
)
def test_fusion_in_torchvision_models(build_model, expected_fused, expected_unfused):
    model = build_model(pytest.importorskip("torchvision.models"))
    fused, unfused, report = convert_with_and_without_fusion(model)
    assert report.fused == expected_fused
    assert list(report.unfused) == expected_unfused
    assert_same_results(run_forward, fused, unfused, channels=3)


def test_every_pool_of_vgg16_is_fused():
    with torch.device("meta"):
        model = pytest.importorskip("torchvision.models").vgg16()
    assert len(tp.replace_pooling(model, "wavelet", fuse_relu=True).fused) == 5
