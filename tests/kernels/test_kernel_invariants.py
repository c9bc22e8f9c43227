"""Properties of every kernel family: saved tensors, determinism and independence of samples."""

import pytest
import torch
from support.backends import expect_backend
from support.kernel_cases import REPRESENTATIVE_OPERATIONS, run_operation
from support.tensors import make_image

import triton_pool as tp
from triton_pool.testing.operations import OPERATIONS, PAPER_LAYERS

SHAPE = (3, 2, 10, 12)


@pytest.mark.parametrize("name", REPRESENTATIVE_OPERATIONS)
def test_no_feature_map_except_input_is_saved_for_backward(name):
    x = make_image(*SHAPE)
    inputs = OPERATIONS[name].make_leaf_inputs(x)
    saved_tensors = []
    with (
        expect_backend("kernels"),
        torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda _: None),
    ):
        OPERATIONS[name].call(tp, *inputs)
    expected_addresses = [] if "fixed" in name else [x.data_ptr()]
    assert [tensor.data_ptr() for tensor in saved_tensors if tensor.ndim == 4] == expected_addresses


@pytest.mark.parametrize("name", [*PAPER_LAYERS, "det 3/2/1", "scaled adaptive 4 taps"])
def test_output_and_gradients_are_deterministic(name):
    inputs = OPERATIONS[name].make_leaf_inputs(make_image(*SHAPE))

    def compute_results():
        with expect_backend("kernels"):
            y = OPERATIONS[name].call(tp, *inputs)
            return [y, *torch.autograd.grad(y, inputs, y.detach().sin())]

    assert all(map(torch.equal, compute_results(), compute_results()))


@pytest.mark.parametrize("name", REPRESENTATIVE_OPERATIONS)
def test_sample_does_not_depend_on_rest_of_batch(name):
    x = make_image(*SHAPE, requires_grad=False)
    x[0] = torch.nan
    x[2] = 1e30
    with expect_backend("kernels"):
        assert torch.equal(run_operation(name, x)[1:2], run_operation(name, x[1:2].clone()))
