"""Launches under CUDA graphs, on side streams and on other devices."""

import contextlib

import pytest
import torch
from support.assertions import assert_close, assert_equal
from support.backends import expect_backend, run_float64_reference
from support.differentiation import apply_func_transforms, run_forward_backward, run_selective_checkpoint
from support.layers import build_layer, parametrize_layer_name
from support.tensors import DEFAULT_SHAPE, make_image

import triton_pool as tp

pytestmark = pytest.mark.gpu


def run_training_step(layer, x):
    """Detach the results, so that no surviving autograd node binds a later call to this stream."""
    results = run_forward_backward(layer, x, lambda x: layer(x) + tp.wavelet_loss(layer))
    return [result.detach() for result in results]


def run_on_side_stream(function, *args):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results = function(*args)
    stream.synchronize()
    return results


def build_pool_with_uncached_taps(seed):
    """No other test has uploaded these taps to the device."""
    return tp.WaveletPool2d(torch.rand(4, 2, generator=torch.Generator().manual_seed(1000 + seed)))


@contextlib.contextmanager
def forbid_host_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_graph_replay_matches_eager(layer, x):
    graph = torch.cuda.CUDAGraph()
    with expect_backend("kernels"), torch.cuda.graph(graph):
        graph_results = run_training_step(layer, x)
    for _ in range(2):
        with torch.no_grad():
            x.normal_()
            for parameter in layer.parameters():
                parameter *= 1.125
        eager_results = run_training_step(
            layer, x
        )  # Before the replay, so that it cannot depend on its writes.
        graph.replay()
        assert_equal(graph_results, eager_results)
        assert_close(graph_results, run_float64_reference(run_training_step, layer, x))


@parametrize_layer_name
def test_graph_replay_matches_eager(layer_name):
    layer, x = build_layer(layer_name), make_image(*DEFAULT_SHAPE)
    run_on_side_stream(run_training_step, layer, x)
    assert_graph_replay_matches_eager(layer, x)


def test_graph_captures_first_use_of_wavelet():
    x = make_image(*DEFAULT_SHAPE)
    # Loads the same kernels, with other taps.
    run_on_side_stream(run_training_step, build_pool_with_uncached_taps(0), x)
    assert_graph_replay_matches_eager(build_pool_with_uncached_taps(1), x)


@parametrize_layer_name
def test_training_step_does_not_synchronize(layer_name):
    layer, x = build_layer(layer_name), make_image(*DEFAULT_SHAPE)
    expected = run_training_step(layer, x)
    with forbid_host_synchronization(), expect_backend("kernels"):
        results = run_training_step(layer, x)
        build_pool_with_uncached_taps(2)(x)
    assert_equal(results, expected)


@pytest.mark.parametrize("function", [apply_func_transforms, run_selective_checkpoint])
def test_fixed_taps_under_transform_do_not_synchronize(function):
    layer, x = tp.WaveletPool2d("db2"), make_image(*DEFAULT_SHAPE)
    expected = function(layer, x)
    with forbid_host_synchronization():
        results = function(layer, x)
    assert_equal(results, expected)


@parametrize_layer_name
def test_kernels_run_on_current_stream(layer_name):
    def run_delayed_step():
        delayed_x = torch.zeros_like(x)
        torch.cuda._sleep(50_000_000)  # A kernel on another stream would run now, and read the zeros.
        return run_training_step(layer, delayed_x.copy_(x.detach()).requires_grad_())

    layer, x = build_layer(layer_name), make_image(*DEFAULT_SHAPE)
    expected = run_training_step(layer, x)
    with expect_backend("kernels"):
        assert_equal(run_on_side_stream(run_delayed_step), expected)


@parametrize_layer_name
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_input_device_without_changing_current_device(layer_name):
    layer = build_layer(layer_name).to("cuda:1")
    x = torch.randn(DEFAULT_SHAPE, device="cuda:1", requires_grad=True)
    with torch.cuda.device(0), expect_backend("kernels"):
        results = run_training_step(layer, x)
        assert torch.cuda.current_device() == 0
    assert {result.device for result in results} == {x.device}
    assert_close(results, run_float64_reference(run_training_step, layer, x))
