"""Layers multiply their filters' gradient by `grad_scale`, and functions do not."""

import copy

import pytest
import torch
from support.assertions import assert_close
from support.backends import expect_backend, get_launch_names, parametrize_backend
from support.compilation import use_fresh_compiler
from support.layers import perturb_parameters
from support.serialization import copy_with_pickle
from support.tensors import make_image

import triton_pool as tp
from triton_pool import reference
from triton_pool.testing.instrumentation import instrument_launches, record_launches

# These cover every sequence of kernels that a learned pool can launch.
TAPS_AND_LEVELS = [(2, 1), (2, 2), (2, 3), (2, 4), (4, 1), (4, 2), (4, 3), (10, 2), (18, 1)]


def build_adaptive_pool(taps=2, levels=2, **options):
    layer = tp.AdaptiveWaveletPool2d(taps=taps, levels=levels, scaled=True, mode="zero", **options)
    return perturb_parameters(layer).double()


def compute_layer_losses(layer, x):
    return layer(x).square().sum(), tp.wavelet_loss(layer)


def compute_functional_losses(package, layer, x):
    """The same losses as `compute_layer_losses`, from the functions of `package`."""
    filters = layer.filters
    y = package.wavelet_pool2d(
        x, filters, levels=layer.levels, weights=layer.log_weights.exp(), mode="zero", norm="energy"
    )
    filter_loss = package.alias_cancellation_loss(filters) + package.perfect_reconstruction_loss(filters)
    return y.square().sum(), filter_loss


def compute_gradients(layer, x, losses, filter_grad_factor=1):
    """Return both losses and their gradients, with the filters' multiplied by `filter_grad_factor`."""
    output_loss, filter_loss = losses
    grad_input, grad_log_weights, grad_filters = torch.autograd.grad(
        output_loss, [x, layer.log_weights, layer.filters], retain_graph=True
    )
    (filter_loss_grad,) = torch.autograd.grad(filter_loss, layer.filters)
    filter_gradients = [filter_grad_factor * grad_filters, filter_grad_factor * filter_loss_grad]
    return [output_loss, filter_loss, grad_input, grad_log_weights, *filter_gradients]


def compute_expected_gradients(layer, x, grad_scale):
    return compute_gradients(layer, x, compute_functional_losses(reference, layer, x), grad_scale)


@parametrize_backend
@pytest.mark.parametrize(("taps", "levels"), TAPS_AND_LEVELS)
def test_default_grad_scale_applies_only_to_filters(taps, levels, backend):
    layer, x = build_adaptive_pool(taps, levels), make_image(1, 1, 4, 6, dtype=torch.float64)
    with expect_backend(backend), instrument_launches():
        results = compute_gradients(layer, x, compute_layer_losses(layer, x))
    assert_close(results, compute_expected_gradients(layer, x, grad_scale=0.1))


@parametrize_backend
@pytest.mark.parametrize("grad_scale", [0, 1, 2.5])
def test_custom_grad_scale_is_preserved_by_pickle(grad_scale, backend):
    layer = copy_with_pickle(build_adaptive_pool(grad_scale=grad_scale))
    x = make_image(1, 1, 4, 6, dtype=torch.float64)
    with expect_backend(backend), instrument_launches():
        results = compute_gradients(layer, x, compute_layer_losses(layer, x))
    assert_close(results, compute_expected_gradients(layer, x, grad_scale))


def test_functions_return_unscaled_gradients():
    layer, x = build_adaptive_pool(), make_image(1, 1, 4, 6, dtype=torch.float64)
    with expect_backend("kernels"), instrument_launches():
        results = compute_gradients(layer, x, compute_functional_losses(tp, layer, x))
    assert_close(results, compute_expected_gradients(layer, x, grad_scale=1))
    assert torch.autograd.gradcheck(
        lambda filters: reference.wavelet_pool2d(x, filters, norm="energy"), layer.filters
    )


@pytest.mark.parametrize(("taps", "levels", "backend"), [(2, 2, "kernels"), (2, 1, "reference")])
def test_compiled_function_uses_grad_scale_of_each_layer(taps, levels, backend):
    x = make_image(2, 2, 4, 6, dtype=torch.float64)
    with use_fresh_compiler() as compile_function:
        compute_losses = compile_function(compute_layer_losses, dynamic=True)
        for grad_scale in (0.1, 0.5):
            layer = build_adaptive_pool(taps, levels, grad_scale=grad_scale)
            with (
                expect_backend(backend),
                instrument_launches(),
                torch._functorch.config.patch(donated_buffer=False),
            ):
                results = compute_gradients(layer, x, compute_losses(layer, x))
            assert_close(results, compute_expected_gradients(layer, x, grad_scale))


@pytest.mark.parametrize(("taps", "levels"), TAPS_AND_LEVELS)
def test_grad_scale_adds_no_launch_or_multiplication(taps, levels):
    def profile_operations(grad_scale):
        layer = build_adaptive_pool(taps, levels, grad_scale=grad_scale).to("meta")
        x = torch.empty(2, 2, 16, 16, device="meta", requires_grad=True)
        with (
            tp.use_backend("kernels"),
            record_launches() as launches,
            torch.autograd.profiler.profile() as profile,
        ):
            sum(compute_layer_losses(layer, x)).backward()
        multiplication_count = [event.name for event in profile.function_events].count("aten::mul")
        return get_launch_names(launches), multiplication_count

    assert profile_operations(0.1) == profile_operations(1)


def test_layer_can_be_deep_copied_after_forward():
    layer = build_adaptive_pool()
    with expect_backend("reference"):
        layer(make_image(1, 1, 4, 4))
    assert copy.deepcopy(layer).grad_scale == 0.1
