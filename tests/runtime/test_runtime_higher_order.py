"""Second derivatives, forward-mode differentiation and the transforms of `torch.func`."""

import pytest
import torch
from support.assertions import assert_close
from support.backends import expect_backend, parametrize_backend, run_float64_reference
from support.differentiation import (
    apply_vmap,
    compute_hessian_vector_product,
    compute_input_gradient,
    compute_penalty_gradients,
    run_forward_ad,
    run_forward_backward,
)
from support.layers import build_layer, parametrize_layer_name
from support.tensors import DEFAULT_SHAPE, make_image
from torch.func import functional_call, grad, vmap


def run_backward_through_vmap(layer, x):
    return run_forward_backward(layer, x, vmap(layer))


def compute_per_sample_gradients(layer, x):
    def compute_loss(parameters, sample):
        return functional_call(layer, parameters, sample).square().sum()

    compute_gradients = vmap(grad(compute_loss, argnums=(0, 1)), in_dims=(None, 0))
    grad_parameters, grad_input = compute_gradients(dict(layer.named_parameters()), x)
    return [grad_input, *grad_parameters.values()]


def run_ensemble(layer, x):
    stacked = {name: torch.stack([parameter, 2 * parameter]) for name, parameter in layer.named_parameters()}
    return [vmap(lambda parameters, x: functional_call(layer, parameters, x))(stacked, torch.stack([x, -x]))]


def compute_batched_gradients(layer, x):
    y = layer(x)
    return torch.autograd.grad(y, [x, *layer.parameters()], torch.stack([y, y.cos()]), is_grads_batched=True)


@parametrize_backend
@parametrize_layer_name
@pytest.mark.parametrize(
    "function",
    [
        compute_penalty_gradients,
        compute_input_gradient,
        apply_vmap,
        run_backward_through_vmap,
        compute_per_sample_gradients,
        run_ensemble,
        compute_hessian_vector_product,
        run_forward_ad,
        compute_batched_gradients,
    ],
)
def test_derivatives_and_func_transforms_match_reference(function, layer_name, backend):
    layer, x = build_layer(layer_name).double(), make_image(*DEFAULT_SHAPE, dtype=torch.float64)
    with expect_backend(backend):
        results = function(layer, x)
    assert_close(results, run_float64_reference(function, layer, x))


@parametrize_layer_name
def test_reference_vmap_equals_loop(layer_name):
    layer, x = build_layer(layer_name).double(), make_image(*DEFAULT_SHAPE, dtype=torch.float64)
    with expect_backend("reference"):
        assert_close([vmap(layer)(x)], [torch.stack([layer(sample) for sample in x])])
