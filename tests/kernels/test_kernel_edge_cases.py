"""The kernels match the reference on unusual shapes, strides and values."""

import pytest
import torch
from support.assertions import assert_kernels_match_reference
from support.backends import expect_backend
from support.kernel_cases import (
    MIN_SEPARABLE_TAPS,
    REPRESENTATIVE_OPERATIONS,
    assert_operation_matches,
    make_filter_bank,
    run_operation,
)
from support.oracles import MODES
from support.tensors import DEVICE, make_image, make_ones

import triton_pool as tp
from triton_pool.testing import cases
from triton_pool.testing.operations import OPERATIONS, PAPER_LAYERS

SHAPE = (2, 4, 6, 8)
# Each returns a tensor of the same shape.
VIEW_FACTORIES = {
    "strided": cases.make_strided_view,
    "transposed": cases.make_transposed_view,
    "expanded": cases.make_expanded_view,
    "offset": cases.make_offset_view,
    "channel_slice": cases.make_channel_slice,
    "channels_last_slice": lambda x: cases.make_channel_slice(cases.to_channels_last(x)),
}


@pytest.mark.parametrize("name", PAPER_LAYERS)
@pytest.mark.parametrize("shape", [(3, 10, 12), (2, 1, 10, 12), (2, 3, 2, 2), (2, 3, 5, 7)], ids=str)
def test_small_input_matches_reference(shape, name):
    assert_operation_matches(name, make_image(*shape))


@pytest.mark.parametrize("name", [*REPRESENTATIVE_OPERATIONS, "scaled adaptive 4 taps"])
def test_empty_batch_matches_reference(name):
    assert_operation_matches(name, make_image(0, 2, 10, 12))


@pytest.mark.gpu
@pytest.mark.parametrize("name", PAPER_LAYERS)
def test_plane_count_may_exceed_cuda_grid_y_limit(name):
    assert_operation_matches(name, make_image(2, 2**15 + 1, 2, 2))


def test_channels_last_plane_count_may_exceed_cuda_grid_y_limit():
    """With this dtype and layout, the program count is low enough for the interpreter."""
    x = make_image(2, 2**15 + 8, 2, 2, dtype=torch.float16, layout=torch.channels_last)
    assert_operation_matches("fixed haar", x)


@pytest.mark.parametrize("name", REPRESENTATIVE_OPERATIONS)
@pytest.mark.parametrize("view_name", VIEW_FACTORIES)
def test_input_and_grad_output_may_have_any_strides(view_name, name):
    operation = OPERATIONS[name]
    make_view = VIEW_FACTORIES[view_name]

    def call_with_strided_grad_output(package, *inputs):
        y = operation.call(package, *inputs)
        y.register_hook(make_view)
        return y

    x = make_view(make_image(*SHAPE, requires_grad=False))
    assert_kernels_match_reference(call_with_strided_grad_output, *operation.make_leaf_inputs(x))


@pytest.mark.parametrize("name", REPRESENTATIVE_OPERATIONS)
def test_grad_output_may_have_zero_strides(name):
    """The gradient of `sum` is an expanded scalar."""
    operation = OPERATIONS[name]
    inputs = operation.make_leaf_inputs(make_image(*SHAPE))
    assert_kernels_match_reference(lambda *arguments: operation.call(*arguments).sum(), *inputs)


def test_lazily_negated_input_matches_reference():
    x = torch.randn(SHAPE, dtype=torch.complex64, device=DEVICE).conj().imag
    assert x.is_neg()
    assert_operation_matches("det 2/2/0", x)


@pytest.mark.parametrize("name", REPRESENTATIVE_OPERATIONS)
@pytest.mark.parametrize("shape", [SHAPE, SHAPE[1:]], ids=str)
def test_output_may_be_modified_in_place(shape, name):
    operation = OPERATIONS[name]
    inputs = operation.make_leaf_inputs(make_image(*shape))
    assert_kernels_match_reference(lambda *arguments: operation.call(*arguments).relu_(), *inputs)


@pytest.mark.parametrize("name", PAPER_LAYERS)
@pytest.mark.parametrize(
    ("value", "dtype"), [(0, torch.float32), (300, torch.float16), (65535, torch.float32)]
)
def test_constant_input_matches_reference(value, dtype, name):
    assert_operation_matches(name, torch.full(SHAPE, value, dtype=dtype, device=DEVICE))


@pytest.mark.parametrize("name", PAPER_LAYERS)
def test_unnormalized_16_bit_input_matches_reference(name):
    assert_operation_matches(name, torch.randint(2**16, SHAPE, device=DEVICE).float())


@pytest.mark.parametrize("name", REPRESENTATIVE_OPERATIONS)
def test_nan_in_input_propagates_as_in_reference(name):
    x = make_image(8, 8, 8, 8, requires_grad=False)
    x.view(64, 64).fill_diagonal_(torch.nan)  # Each of the 64 planes has its NaN at another index.
    assert_kernels_match_reference(OPERATIONS[name].call, *OPERATIONS[name].make_inputs(x))
    assert run_operation(name, x).isnan().flatten(2).any(2).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("taps", "size"), [(2, (7, 9)), (4, (13, 17)), (MIN_SEPARABLE_TAPS, (41, 43))])
def test_nan_in_corner_of_grad_output_propagates_as_in_reference(taps, size, mode):
    x = make_image(1, 2, *size)
    filters = make_filter_bank(taps, requires_grad=False)

    def compute_nan_mask(package):
        approximation, _ = package.wavedec2(x, filters, mode=mode)
        grad_output = torch.ones_like(approximation)
        grad_output[0, 0, 0, 0] = grad_output[0, 1, -1, -1] = torch.nan
        (grad_x,) = torch.autograd.grad(approximation, x, grad_output)
        return grad_x.isnan()

    with expect_backend("kernels"):
        nan_mask = compute_nan_mask(tp)
    assert torch.equal(nan_mask, compute_nan_mask(tp.reference))
    assert 0 < nan_mask.sum() < x.numel() // 2


@pytest.mark.parametrize("taps", [4, MIN_SEPARABLE_TAPS])
def test_masked_threads_do_not_turn_infinite_gradient_into_nan(taps):
    x = make_ones(1, 1, 16, 16)
    x[0, 0, -1, -1] = torch.inf
    weights = make_ones(1).requires_grad_()
    with expect_backend("kernels"):
        tp.wavelet_pool2d(x, make_ones(4, taps), levels=1, weights=weights, mode="reflect").sum().backward()
    assert weights.grad.item() == torch.inf
