"""`torch.fx.symbolic_trace` records each public function as one node, which still runs the kernels."""

import pytest
from support.assertions import assert_equal
from support.backends import expect_backend, parametrize_backend
from support.differentiation import run_forward_backward
from support.layers import PAPER_LAYER_FACTORIES, build_layer
from support.serialization import copy_with_pickle
from support.tensors import DEFAULT_SHAPE, make_image
from torch import fx, nn

import triton_pool as tp
from triton_pool.testing.instrumentation import instrument_launches


class ModelWithEveryFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = build_layer("adaptive")

    def forward(self, x):
        low, (lh, _, hh) = tp.wavedec2(x)
        y = tp.waverec2(coeffs=[low, (lh, None, 2 * hh)])
        y = tp.wavelet_up2d(tp.wavelet_down2d(y).abs(), output_size=x.shape[2:])
        y = tp.det_pool2d(y, relu=True) + tp.wavelet_pool2d(x=y, weights=[1, 2, 3, 4]) + self.pool(y)
        losses = (tp.alias_cancellation_loss, tp.perfect_reconstruction_loss, tp.orthogonality_loss)
        return y + sum(loss(self.pool.filters) for loss in losses) + tp.wavelet_loss(self)


@parametrize_backend
def test_traced_functions_match_eager_and_are_picklable(backend):
    model, x = ModelWithEveryFunction(), make_image(1, 2, 4, 4)
    traced = fx.symbolic_trace(model)
    with expect_backend(backend), instrument_launches():
        assert_equal(run_forward_backward(model, x, traced), run_forward_backward(model, x))
        assert_equal([copy_with_pickle(traced)(x)], [model(x)])


@pytest.mark.parametrize("layer_name", PAPER_LAYER_FACTORIES)
def test_traced_layer_runs_kernels(layer_name):
    layer, x = build_layer(layer_name), make_image(*DEFAULT_SHAPE)
    traced = fx.symbolic_trace(nn.Sequential(layer))
    with expect_backend("kernels"):
        results = run_forward_backward(layer, x, traced)
    assert_equal(results, run_forward_backward(layer, x))
