"""`det_pool2d` on singular, ill-conditioned and masked windows, against exact rational arithmetic."""

import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import pytest
import torch
from support.backends import expect_backend, parametrize_backend
from support.tensors import DEVICE, DTYPES, make_image

import triton_pool as tp
from triton_pool.testing.instrumentation import instrument_launches

parametrize_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
parametrize_window_size = pytest.mark.parametrize("size", [2, 3, 4])


class ExactResult(NamedTuple):
    output: float
    gradient: list[float]
    cancellation_error: float  # The float64 error of the gradient where the terms of a cofactor cancel.


def compute_determinant(rows):
    if not rows:
        return 1
    return sum(element * compute_cofactor(rows, 0, column) for column, element in enumerate(rows[0]))


def compute_cofactor(rows, row_index, column_index):
    other_rows = rows[:row_index] + rows[row_index + 1 :]
    submatrix = [row[:column_index] + row[column_index + 1 :] for row in other_rows]
    return (-1) ** (row_index + column_index) * compute_determinant(submatrix)


def compute_exact_result(window):
    size = len(window)
    rows = [[Fraction(element) for element in row] for row in window.tolist()]
    det = compute_determinant(rows)
    window_max = window.max().item()
    gaussian = math.exp(-float(det * det) / 2) if abs(det) < 100 else 0.0
    grad_det = -det * Fraction(gaussian) * Fraction(window_max)
    gradient = [
        float(grad_det * compute_cofactor(rows, row, column)) for row in range(size) for column in range(size)
    ]
    gradient[int(window.double().argmax())] += 1 + gaussian
    cancellation_error = 2**-52 * abs(float(grad_det)) * window.abs().max().item() ** (size - 1)
    return ExactResult(window_max * (1 + gaussian), gradient, cancellation_error)


def pool_windows(windows, backend):
    """Return each window's output and gradient. They share one input, so that a thread processes several."""
    size = len(windows[0])
    x = torch.cat(windows, 1)[None, None].to(DEVICE).requires_grad_()
    with expect_backend(backend), instrument_launches():
        y = tp.det_pool2d(x, size)
        (grad_input,) = torch.autograd.grad(y, x, torch.ones_like(y))
    return y.detach().flatten().cpu(), torch.stack(grad_input[0, 0].split(size, 1)).flatten(1).cpu()


def assert_matches_exact_results(windows, backend):
    outputs, gradients = pool_windows(windows, backend)
    dtype = outputs.dtype
    exact_results = [compute_exact_result(window) for window in windows]
    tolerance = torch.finfo(dtype).eps / 2 + (1e-12 if dtype == torch.float64 else 1e-5)

    expected_outputs = torch.tensor([result.output for result in exact_results], dtype=torch.float64)
    torch.testing.assert_close(outputs.double(), expected_outputs, rtol=tolerance, atol=0)

    expected = torch.tensor([result.gradient for result in exact_results], dtype=torch.float64)
    overflows = expected.abs() > torch.finfo(dtype).max
    expected = torch.where(overflows, expected.to(dtype).double(), expected)
    scales = expected.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True).clamp(min=1)
    cancellation_errors = expected.new_tensor([[result.cancellation_error] for result in exact_results])
    errors = (gradients.double() - expected).abs().masked_fill(gradients == expected, 0)
    assert (errors <= tolerance * scales + cancellation_errors).all(), (errors / scales).max()


def assert_equals_scaled_max_pool(windows, backend, factor):
    outputs, gradients = pool_windows(windows, backend)
    elements = torch.stack(windows).flatten(1)
    assert torch.equal(outputs, factor * elements.amax(1))
    argmax = elements.double().argmax(1, keepdim=True)
    assert torch.equal(gradients, torch.zeros_like(gradients).scatter(1, argmax, factor))


@parametrize_backend
@parametrize_dtype
@parametrize_window_size
def test_duplicate_rows_or_columns_give_twice_the_maximum_at_any_scale(size, dtype, backend):
    dtype_max = torch.finfo(dtype).max
    scales = [dtype_max**-0.5, 1, 30, 4000, dtype_max**0.25, dtype_max**0.5, dtype_max / 4]
    windows = []
    for scale, (source_row, target_row) in itertools.product(scales, itertools.combinations(range(size), 2)):
        for lower_bound in (0, -1):
            uniform = torch.rand(size, size, dtype=torch.float64) * (1 - lower_bound) + lower_bound
            window = (uniform * scale).to(dtype)
            window[target_row] = window[source_row]
            windows += [window, window.T]
    assert_equals_scaled_max_pool(windows, backend, factor=2)


@parametrize_backend
@parametrize_dtype
@parametrize_window_size
def test_small_determinant_of_large_elements_is_accurate(size, dtype, backend):
    """Adding one row to another preserves the determinant, but its float32 estimate loses all precision."""
    max_element = min(2 / torch.finfo(dtype).eps, 4096)
    windows = []
    for det in [0, 1, -1, 2, 3] * 4:
        window = torch.eye(size, dtype=torch.float64)
        window[0, 0] = det
        for _ in range(80):
            target_row, source_row = torch.randperm(size)[:2]
            candidate = window.T.clone()
            candidate[target_row] += candidate[source_row]
            if candidate.abs().max() <= max_element:
                window = candidate
        windows += [window.to(dtype), torch.randn(size, size).to(dtype)]
    assert_matches_exact_results(windows, backend)


@parametrize_backend
def test_ill_conditioned_float16_window_with_determinant_2(backend):
    window = torch.tensor([[2047, 2046, 0], [2048, 2047, 0], [0, 0, 2]], dtype=torch.float16)
    outputs, _ = pool_windows([window], backend)
    assert outputs.item() == 2326


@parametrize_backend
@parametrize_dtype
@parametrize_window_size
def test_window_with_negative_infinity_gives_its_maximum(size, dtype, backend):
    single_element_masks = torch.eye(size * size).bool().view(-1, size, size)
    random_masks = torch.rand(8, size, size) < 0.5
    row_masks = [torch.arange(size)[:, None].expand(size, size) >= first_row for first_row in range(size)]
    masks = [*single_element_masks, *random_masks, *row_masks]
    windows = [torch.randn(size, size).to(dtype).masked_fill(mask, -math.inf) for mask in masks if mask.any()]
    assert_equals_scaled_max_pool(windows, backend, factor=1)


@parametrize_backend
@pytest.mark.parametrize("relu", [False, True])
def test_output_is_independent_of_requires_grad(relu, backend):
    x = (4000 * torch.rand(1, 2, 6, 6, device=DEVICE) - 1000).round()
    x[:, :, 1] = x[:, :, 2]
    with expect_backend(backend), instrument_launches():
        assert torch.equal(tp.det_pool2d(x, 3, relu=relu), tp.det_pool2d(x.requires_grad_(), 3, relu=relu))


@parametrize_backend
@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 3), (2, 3)])
def test_nan_outside_all_windows_does_not_reach_gradient(size, stride, backend):
    x = make_image(1, 1, size + stride + 1, size + stride + 1, requires_grad=False)
    x[..., -1, :] = x[..., :, -1] = torch.nan
    with expect_backend(backend), instrument_launches():
        (grad_input,) = torch.autograd.grad(tp.det_pool2d(x.requires_grad_(), size, stride).sum(), x)
    assert grad_input.isfinite().all()
    assert not grad_input[x.isnan()].any()
