"""`PooledConv`, the wrapper of a converted convolution: attributes, state dicts, tracing and compilation."""

import copy

import pytest
import torch
from support.assertions import assert_close
from support.backends import expect_backend, run_float64_reference
from support.compilation import assert_compiles
from support.conversion import build_batch_norm_model, build_strided_model, convert_convolution, convert_model
from support.differentiation import run_forward_backward
from support.layers import perturb_parameters
from support.serialization import copy_with_pickle
from support.tensors import DEVICE, make_image
from torch import fx, nn
from torch.nn.utils import prune

import triton_pool as tp

pytestmark = pytest.mark.usefixtures("reference_backend")

GEOMETRY_ATTRIBUTES = [
    "stride",
    "pool_stride",
    "kernel_size",
    "padding",
    "dilation",
    "in_channels",
    "out_channels",
]


def test_wrapper_has_read_only_geometry_and_no_weight_or_bias():
    wrapper = convert_model(build_batch_norm_model()).replaced["0"]
    assert not isinstance(wrapper, nn.Conv2d)
    assert (wrapper.stride, wrapper.kernel_size) == ((2, 2), (3, 3))
    assert (wrapper.in_channels, wrapper.out_channels) == (3, 8)
    for name in ("weight", "bias"):
        with pytest.raises(AttributeError, match=rf"has no {name}.*\.conv\.{name}"):
            getattr(wrapper, name)
        with pytest.raises(AttributeError, match=rf"has no {name}"):
            setattr(wrapper, name, nn.Parameter(torch.zeros(1)))
    for name in GEOMETRY_ATTRIBUTES:
        with pytest.raises(AttributeError, match=rf"cannot set PooledConv2d.{name} to \(1, 1\)"):
            setattr(wrapper, name, (1, 1))


def test_state_dict_loads_only_from_original_into_converted_model():
    original, converted = build_batch_norm_model(), build_batch_norm_model()
    convert_model(converted)
    x = torch.randn(2, 3, 8, 8)
    original[0].observer = nn.Linear(1, 1)
    converted[0].conv.observer = nn.Linear(1, 1)
    checkpoint = original.state_dict()
    keys = list(checkpoint)
    converted.load_state_dict(checkpoint)
    assert list(checkpoint) == keys
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"0\.conv\.weight"'):
        build_batch_norm_model().load_state_dict(converted.state_dict())
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"0\.weight"'):
        converted.load_state_dict(converted.state_dict() | checkpoint)
    convert_model(original)
    assert torch.equal(converted(x), original(x))


@pytest.mark.parametrize("index", [0, 3])
def test_pruned_convolution_keeps_its_mask(index):
    model, x = build_batch_norm_model(), torch.randn(2, 3, 8, 8)
    expected_model = copy.deepcopy(model)
    prune.l1_unstructured(model[index], "weight", 0.5)
    prune.l1_unstructured(expected_model[index], "weight", 0.5)
    prune.remove(expected_model[index], "weight")
    checkpoint = copy.deepcopy(model.state_dict())
    nn.init.zeros_(model[index].weight_orig)
    convert_model(model)
    convert_model(expected_model)
    model.load_state_dict(checkpoint)
    assert_close([model(x)], [expected_model(x)])


def test_converted_model_supports_kernels_pickle_fx_freeze_and_export():
    model, x = build_strided_model(), make_image(2, 2, 9, 12)
    assert convert_model(model, "scaled_wavelet", fuse_relu=True).fused == {"2": "1"}
    perturb_parameters(model)
    with tp.use_backend("kernels"), expect_backend("kernels"):
        results = run_forward_backward(model, x)
    assert_close(results, run_float64_reference(run_forward_backward, model, x))
    assert [row.name for row in tp.describe(model).rows] == ["0.pool", "2", "3.pool"]
    variants = [
        copy_with_pickle(model),
        fx.symbolic_trace(model),
        tp.freeze(copy.deepcopy(model)),
        torch.export.export(model, (x,)).module(),
    ]
    assert_close([variant(x) for variant in variants], [model(x)] * len(variants))


def test_wrapper_compiles_without_graph_breaks():
    wrapper = convert_convolution(nn.Conv2d(2, 2, 3, 2, 1, device=DEVICE))
    assert_compiles(wrapper, make_image(2, 2, 7, 8), backend="reference")
