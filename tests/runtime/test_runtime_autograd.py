"""The backward pass under autocast, checkpointing, compiled autograd and PyTorch's global modes."""

import pytest
import torch
from support.assertions import assert_close, assert_equal
from support.backends import expect_backend, parametrize_backend, run_float64_reference
from support.differentiation import run_forward, run_forward_backward
from support.layers import build_layer, parametrize_layer_name
from support.tensors import DEFAULT_SHAPE, DEVICE, make_image
from torch.utils.checkpoint import checkpoint

import triton_pool as tp
from triton_pool.testing.instrumentation import instrument_launches


@parametrize_backend
@parametrize_layer_name
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_forward_with_backward_outside_context(layer_name, dtype, backend):
    layer, x = build_layer(layer_name), make_image(*DEFAULT_SHAPE, dtype=dtype)
    with expect_backend(backend), instrument_launches():  # The unpatched interpreter truncates to bfloat16.
        results = run_forward_backward(layer, x, torch.autocast(DEVICE, dtype)(layer.forward))
        y, grad_input, *grad_parameters = results
        assert_equal([y], [layer(x)])
    assert y.dtype == grad_input.dtype == dtype
    assert all(gradient.dtype == torch.float32 for gradient in grad_parameters)
    if layer_name != "transform":  # It rounds its bands to `dtype` between two calls.
        assert_close(results, run_float64_reference(run_forward_backward, layer, x))


@parametrize_backend
@parametrize_layer_name
def test_autocast_does_not_downcast_float32_input(layer_name, backend):
    layer, x = build_layer(layer_name), make_image(*DEFAULT_SHAPE)
    with expect_backend(backend):
        results = run_forward_backward(layer, x, torch.autocast(DEVICE, torch.bfloat16)(layer.forward))
    assert results[0].dtype == torch.float32
    assert_close(results, run_float64_reference(run_forward_backward, layer, x))


@parametrize_layer_name
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_preserves_gradients(layer_name, use_reentrant):
    layer, x = build_layer(layer_name), make_image(*DEFAULT_SHAPE)
    inputs = [x, *layer.parameters()]
    expected = torch.autograd.grad(layer(x).square().sum(), inputs)
    with expect_backend("kernels"):
        checkpoint(layer, x, use_reentrant=use_reentrant).square().sum().backward()
    assert_equal([tensor.grad for tensor in inputs], expected)


@parametrize_backend
@parametrize_layer_name
def test_inference_mode_matches_reference(layer_name, backend):
    layer, x = build_layer(layer_name), make_image(*DEFAULT_SHAPE)
    with expect_backend(backend), torch.inference_mode():
        y = layer(x.clone())
    assert_close([y], run_float64_reference(run_forward, layer, x))


@parametrize_layer_name
def test_meta_device_gives_same_shapes_and_dtypes(layer_name):
    layer, x = build_layer(layer_name), make_image(*DEFAULT_SHAPE)
    expected = [(tensor.shape, tensor.dtype) for tensor in run_forward_backward(layer, x)]
    results = run_forward_backward(layer.to("meta"), x.detach().to("meta").requires_grad_())
    assert all(result.is_meta for result in results)
    assert [(result.shape, result.dtype) for result in results] == expected
    assert tp.wavelet_loss(layer).shape == ()


@parametrize_layer_name
def test_deterministic_mode_gives_identical_results(layer_name):
    layer, x = build_layer(layer_name), make_image(*DEFAULT_SHAPE)
    expected = run_forward_backward(layer, x)
    torch.use_deterministic_algorithms(True)
    try:
        with expect_backend("kernels"):
            assert_equal(run_forward_backward(layer, x), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@parametrize_layer_name
def test_modifying_input_before_backward_raises_only_if_it_was_saved(layer_name):
    layer, x = build_layer(layer_name), make_image(*DEFAULT_SHAPE)
    activation = x.clone()
    with expect_backend("kernels"):
        y = layer(activation)
    activation.zero_()
    if layer_name in ("fixed", "transform"):
        assert_equal(torch.autograd.grad(y.sum(), x), torch.autograd.grad(layer(x).sum(), x))
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def run_backward_in_compiled_function(loss):
    torch.compiler.reset()
    torch.compile(lambda: loss.backward(), backend="aot_eager")()


def run_backward_with_compiled_autograd(loss):
    with torch._dynamo.config.patch(compiled_autograd=True):
        run_backward_in_compiled_function(loss)


def run_backward_in_inference_mode(loss):
    with torch.inference_mode():
        loss.backward()


parametrize_backward_mode = pytest.mark.parametrize(
    "run_backward",
    [run_backward_with_compiled_autograd, run_backward_in_compiled_function, run_backward_in_inference_mode],
)
fail_on_dynamo_warning = pytest.mark.filterwarnings("error:Dynamo")


@fail_on_dynamo_warning
@parametrize_backend
@parametrize_backward_mode
def test_gradient_is_correct_in_every_backward_mode(run_backward, backend):
    x = torch.tensor([[[1, 0.5], [0.25, 1.5]]], device=DEVICE, requires_grad=True)
    with expect_backend(backend):
        run_backward(tp.DetPool2d()(x).sum())
    assert x.grad.flatten().tolist() == pytest.approx([-1.202, 0.200, 0.401, 0.587], abs=5e-4)


@fail_on_dynamo_warning
@parametrize_backward_mode
@pytest.mark.parametrize("layer_name", ["det", "fixed", "adaptive", "transform"])
def test_gradient_penalty_is_correct_in_every_backward_mode(layer_name, run_backward):
    def compute_gradients(layer, x, run_backward=torch.Tensor.backward):
        inputs = [x, *layer.parameters()]
        loss = layer(x).square().sum() + tp.wavelet_loss(layer)
        penalty = sum(
            gradient.square().sum() for gradient in torch.autograd.grad(loss, inputs, create_graph=True)
        )
        run_backward(loss + penalty)
        return [tensor.grad for tensor in inputs]

    layer, x = build_layer(layer_name).double(), make_image(1, 1, 4, 4, dtype=torch.float64)
    expected = run_float64_reference(compute_gradients, layer, x)
    with expect_backend("kernels"):
        assert_close(compute_gradients(layer, x, run_backward), expected)


@fail_on_dynamo_warning
@pytest.mark.parametrize("run_backward", [torch.Tensor.backward, run_backward_in_inference_mode])
def test_penalty_on_constant_gradient_is_differentiable(run_backward):
    layer, x = build_layer("scaled").requires_grad_(False), make_image(1, 1, 4, 4)
    with expect_backend("kernels"):
        (grad_input,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
        run_backward((grad_input * x).sum())
    assert_close([x.grad], [grad_input])
