"""Tensors without ordinary storage: zero tensors, sparse gradients, lazy views, wrappers and freed memory."""

import math

import pytest
import torch
from support.assertions import assert_close
from support.backends import expect_backend, parametrize_backend, run_float64_reference
from support.differentiation import compute_input_gradient, compute_penalty_gradients, run_forward
from support.layers import PAPER_LAYER_FACTORIES, build_layer
from support.tensors import DEVICE, make_image
from torch.func import functionalize, grad

import triton_pool as tp
from triton_pool.testing.instrumentation import instrument_launches

SMALL_SHAPE = (1, 2, 4, 4)
LAYER_NAMES = ["det", "fixed", "adaptive", "long", "transform"]


@pytest.fixture(autouse=True)
def check_memory_accesses():
    with instrument_launches():
        yield


def compute_l1_penalty_gradients(layer, x):
    """The derivative of `sign` is a ZeroTensor, which has no storage."""
    (grad_input,) = torch.autograd.grad(layer(x).abs().sum(), x, create_graph=True)
    return torch.autograd.grad((grad_input * x).sum(), [x, *layer.parameters()])


def run_on_escaped_grad_wrapper(layer, x):
    escaped = []

    def leak_tensor(x):
        escaped.append(2 * x)
        return escaped[0].sum()

    grad(leak_tensor)(x.detach())
    with torch.no_grad():
        return [layer(escaped[0])]


def run_on_negated_view(layer, x):
    view = torch.complex(x, x).detach().conj().imag
    assert view.is_neg()
    return [layer(view)]


def compute_penalty_gradients_with_offloading(layer, x):
    with torch.autograd.graph.save_on_cpu():
        return compute_penalty_gradients(layer, x)


@pytest.mark.parametrize("layer_name", LAYER_NAMES)
@pytest.mark.parametrize(
    "function",
    [
        compute_l1_penalty_gradients,
        run_on_escaped_grad_wrapper,
        run_on_negated_view,
        compute_penalty_gradients_with_offloading,
    ],
)
def test_tensor_is_materialized_before_launch(function, layer_name):
    layer, x = build_layer(layer_name).double(), make_image(*SMALL_SHAPE, dtype=torch.float64)
    with expect_backend("kernels"):
        results = function(layer, x)
    assert_close(results, run_float64_reference(function, layer, x))


@pytest.mark.parametrize("layer_name", LAYER_NAMES)
def test_sparse_output_gradient_is_accepted(layer_name):
    def compute_dense_gradients(layer, x):  # PyTorch's own operators reject a sparse gradient.
        return torch.autograd.grad(layer(x).relu().sum(), [x, *layer.parameters()])

    layer, x = build_layer(layer_name).double(), make_image(*SMALL_SHAPE, dtype=torch.float64)
    with expect_backend("kernels"):
        y = layer(x)
        results = torch.autograd.grad(y, [x, *layer.parameters()], (y > 0).to(y.dtype).to_sparse())
    assert_close(results, run_float64_reference(compute_dense_gradients, layer, x))


@pytest.mark.parametrize("layer_name", LAYER_NAMES)
def test_functionalize_matches_reference(layer_name):
    layer, x = build_layer(layer_name).double(), make_image(*SMALL_SHAPE, dtype=torch.float64)
    (expected_output,) = run_float64_reference(run_forward, layer, x)
    (expected_grad_input,) = run_float64_reference(compute_input_gradient, layer, x)
    y = functionalize(layer)(x)
    grad_input = grad(functionalize(lambda x: layer(x).square().sum()))(x)
    assert_close([y, grad_input], [expected_output, expected_grad_input])


@parametrize_backend
@pytest.mark.parametrize("layer_name", PAPER_LAYER_FACTORIES)
def test_zero_tensor_is_accepted_as_input(layer_name, backend):
    layer = build_layer(layer_name)
    with expect_backend(backend), torch.no_grad():
        y = layer(torch._efficientzerotensor(SMALL_SHAPE, device=DEVICE))
    assert_close([y], run_float64_reference(run_forward, layer, torch.zeros(SMALL_SHAPE)))


def test_zero_tensor_is_accepted_as_gradient_of_loss():
    filters = make_image(4, 4)
    with expect_backend("kernels"):
        tp.alias_cancellation_loss(filters).sgn().backward()
    assert torch.equal(filters.grad, torch.zeros_like(filters))


@pytest.mark.parametrize("storage_offset", [0, 8])
@pytest.mark.parametrize("freed_name", ["x", "filters", "weights"])
def test_freed_storage_is_rejected(freed_name, storage_offset):
    def make_view(*shape):
        return make_image(storage_offset + math.prod(shape), requires_grad=False)[storage_offset:].view(shape)

    tensors = {"x": make_view(*SMALL_SHAPE), "filters": make_view(4, 2), "weights": make_view(4)}
    tensors[freed_name].untyped_storage().resize_(0)
    message = ""
    try:  # Not `pytest.raises`: printing its traceback would read the freed tensor.
        tp.wavelet_pool2d(tensors["x"], tensors["filters"], weights=tensors["weights"])
    except RuntimeError as error:
        message = str(error)
    assert "memory freed" in message
