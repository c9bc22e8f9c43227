"""The cache of constant tensors, such as fixed taps, works in every tracing and autograd mode."""

import zlib
from unittest import mock

import pytest
import torch
from support.assertions import assert_close, assert_equal
from support.backends import expect_backend, parametrize_backend, run_float64_reference
from support.differentiation import (
    apply_vmap,
    compute_hessian_vector_product,
    compute_input_gradient,
    run_forward_ad,
    run_forward_backward,
    run_selective_checkpoint,
)
from support.tensors import DEFAULT_SHAPE, make_image
from torch._subclasses import FakeTensorMode
from torch.func import functionalize, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import triton_pool as tp
from triton_pool.core import filter_banks


@pytest.fixture
def unique_seed(request):
    """Seed each test differently, so that its random constants are not in the cache yet."""
    torch.manual_seed(zlib.crc32(request.node.name.encode()))


def call_in_mode(mode, function, x):
    match mode:
        case "inference":
            with torch.inference_mode():
                function(x)
        case "fake":
            with FakeTensorMode() as fake_mode:
                function(fake_mode.from_tensor(x))
        case "meta default":
            with torch.device("meta"):
                function(x)
        case "grad":
            grad(lambda x: function(x).sum())(x)
        case "vmap":
            vmap(function)(x)
        case "compile":
            torch.compile(function, backend="eager", fullgraph=True)(x)


@pytest.mark.usefixtures("unique_seed")
@parametrize_backend
@pytest.mark.parametrize("first_call_mode", ["inference", "fake", "grad", "vmap", "meta default", "compile"])
def test_mode_of_first_call_does_not_affect_later_calls(first_call_mode, backend):
    def run_pool(x):
        return tp.wavelet_pool2d(x, layer.wavelet, weights=weights)

    def compute_results(layer, x):
        return run_forward_backward(layer, x, run_pool)

    layer = tp.WaveletPool2d(torch.rand(4, 2))
    weights = torch.rand(4).tolist()
    x = make_image(*DEFAULT_SHAPE)
    with expect_backend(backend):
        call_in_mode(first_call_mode, run_pool, x)
        results = compute_results(layer, x)
    assert_close(results, run_float64_reference(compute_results, layer, x))


def run_functionalized(layer, x):
    return [functionalize(layer)(x)]


@pytest.mark.usefixtures("unique_seed")
@parametrize_backend
@pytest.mark.parametrize(
    "function",
    [
        compute_input_gradient,
        apply_vmap,
        compute_hessian_vector_product,
        run_forward_ad,
        run_functionalized,
        run_selective_checkpoint,
    ],
)
def test_fixed_taps_are_uploaded_once(function, backend):
    layer, x = tp.WaveletPool2d(torch.rand(4, 2)), make_image(1, 1, 4, 4, dtype=torch.float64)
    with (
        tp.use_backend(backend),
        mock.patch.object(filter_banks, "_parse_values", wraps=filter_banks._parse_values) as parse_spy,
    ):
        first_results = function(layer, x)
        second_results = function(layer, x)
        eager_results = run_forward_backward(layer, x)
    assert parse_spy.call_count == 1
    assert_equal(first_results, second_results)
    assert_close(first_results, run_float64_reference(function, layer, x))
    assert_close(eager_results, run_float64_reference(run_forward_backward, layer, x))


@pytest.mark.parametrize("tracing_mode", ["real", "fake"])
def test_traced_graph_embeds_fixed_taps(tracing_mode):
    layer, x = tp.WaveletPool2d("db2"), make_image(*DEFAULT_SHAPE)
    with expect_backend("reference"):
        expected = compute_input_gradient(layer, x)
        graph = make_fx(lambda x: compute_input_gradient(layer, x), tracing_mode=tracing_mode)(x)
    assert_close(graph(x), expected)
