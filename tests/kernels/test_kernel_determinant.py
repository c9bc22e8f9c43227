"""The determinant kernels: window geometries, ties, singular windows, overflow and non-finite values."""

import random
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from support.backends import get_launch_names
from support.kernel_cases import assert_function_matches, assert_same_tensor_options, make_random_image
from support.tensors import DEVICE, DTYPES, LAYOUTS, make_image

import triton_pool as tp
from triton_pool.testing.instrumentation import instrument_launches

KERNEL_NAMES = ["det_forward_kernel", "det_backward_kernel"]
# A window is `(kernel_size, stride, padding)`, optionally followed by `ceil_mode`.
TUNED_WINDOWS = [(2, 2, 0), (3, 2, 1), (3, 2, 0)]

parametrize_package = pytest.mark.parametrize("package", [tp, tp.reference], ids=["kernels", "reference"])
parametrize_kernel_size = pytest.mark.parametrize("kernel_size", [2, 3, 4])


def assert_det_pool_matches(x, *window):
    assert assert_function_matches("det_pool2d", x.requires_grad_(), *window) == KERNEL_NAMES


def compute_output_and_gradient(pool, x, kernel_size):
    x = x.detach().requires_grad_()
    with instrument_launches() as launches:
        y = pool(x, kernel_size)
        (grad_x,) = torch.autograd.grad(y.sum(), x)
    assert bool(launches) == (pool is tp.det_pool2d)
    return y.detach(), grad_x


def assert_equals_scaled_max_pool(package, x, kernel_size, *, factor):
    y, grad_x = compute_output_and_gradient(package.det_pool2d, x, kernel_size)
    max_pool_y, max_pool_grad_x = compute_output_and_gradient(F.max_pool2d, x, kernel_size)
    assert torch.equal(y, factor * max_pool_y)
    assert torch.equal(grad_x, factor * max_pool_grad_x)


def make_log_spaced_values(dtype, count):
    """Span the smallest normal number to a quarter of the largest, with values that aren't powers of 2."""
    limits = torch.finfo(dtype)
    log_bounds = torch.tensor([limits.tiny, limits.max / 4], dtype=torch.float64).log()
    return torch.linspace(*log_bounds, count, dtype=torch.float64).exp().to(DEVICE, dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", TUNED_WINDOWS[:2], ids=str)
def test_tuned_window_matches_reference_with_vector_accesses(window, dtype, layout):
    assert_det_pool_matches(make_image(2, 8, 6, 16, dtype=dtype, layout=layout), *window)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("window", TUNED_WINDOWS, ids=str)
def test_tuned_window_matches_reference_on_random_shape(window, seed, ceil_mode):
    rng = random.Random(f"{window} {seed} {ceil_mode}")
    assert_det_pool_matches(make_random_image(rng, min_side=3), *window, ceil_mode)


@pytest.mark.parametrize("stride", [(1, 1), (2, 2), (3, 4), (2, 5), (8, 3), (6, 8)], ids=str)
@parametrize_kernel_size
def test_any_stride_and_padding_match_reference(kernel_size, stride):
    rng = random.Random(f"{kernel_size} {stride}")
    x = make_random_image(rng, min_side=kernel_size)
    padding = rng.randint(0, kernel_size // 2), rng.randint(0, kernel_size // 2)
    ceil_mode = rng.random() < 0.5
    assert_det_pool_matches(x, kernel_size, stride, padding, ceil_mode)
    y = tp.det_pool2d(x, kernel_size, stride, padding, ceil_mode)
    assert y.shape == F.max_pool2d(x, kernel_size, stride, padding, ceil_mode=ceil_mode).shape
    assert_same_tensor_options(y, x)


@pytest.mark.parametrize("window", [*TUNED_WINDOWS, (4, 3, 2)], ids=str)
def test_ties_select_first_maximum(window):
    assert_det_pool_matches(torch.randint(-1, 2, (2, 8, 6, 16), device=DEVICE).float(), *window)


@pytest.mark.parametrize("window", [(2, 2, 1), (3, 2, 1), (3, 2, 0, True), (4, 3, 2)], ids=str)
def test_maximum_ignores_padding(window):
    x = -0.1 - torch.rand(2, 8, 6, 16, device=DEVICE)
    assert_det_pool_matches(x, *window)
    assert (tp.det_pool2d(x, *window) < 0).all()


@parametrize_package
@pytest.mark.parametrize("dtype", DTYPES)
@parametrize_kernel_size
def test_constant_window_gives_twice_its_maximum(kernel_size, dtype, package):
    magnitudes = make_log_spaced_values(dtype, 61)
    values = torch.cat([magnitudes, -magnitudes, magnitudes.new_tensor([0, 300, 12345])])
    x = values.view(-1, 1, 1, 1).repeat(1, 1, kernel_size, kernel_size)
    assert_equals_scaled_max_pool(package, x, kernel_size, factor=2)


@parametrize_package
@pytest.mark.parametrize("dtype", DTYPES)
def test_window_with_equal_rows_or_columns_gives_twice_its_maximum(dtype, package):
    values = make_log_spaced_values(dtype, 61)
    equal_rows = torch.stack([values, values * 0.7], 1).view(-1, 1, 1, 2).repeat(1, 1, 2, 1)
    assert_equals_scaled_max_pool(package, torch.cat([equal_rows, equal_rows.mT]), kernel_size=2, factor=2)


@parametrize_package
@pytest.mark.parametrize("dtype", DTYPES)
@parametrize_kernel_size
def test_overflowing_determinant_gives_max_pool(kernel_size, dtype, package):
    # The windows are diagonally dominant, so none is singular, and their elements are in [0, 1].
    windows = torch.rand(50, 1, kernel_size, kernel_size) + kernel_size * torch.eye(kernel_size)
    windows /= kernel_size + 1
    x = (windows.double() * torch.finfo(dtype).max).to(DEVICE, dtype)
    assert_equals_scaled_max_pool(package, x, kernel_size, factor=1)


@parametrize_package
@pytest.mark.parametrize("dtype", DTYPES)
@parametrize_kernel_size
def test_finite_input_never_gives_nan(kernel_size, dtype, package):
    shape = (1500, 1, kernel_size, kernel_size)
    magnitudes = make_log_spaced_values(dtype, 9)[torch.randint(9, shape)]
    signs = torch.randint(-1, 2, shape, device=DEVICE)
    y, grad_x = compute_output_and_gradient(package.det_pool2d, magnitudes * signs, kernel_size)
    assert not y.isnan().any()
    assert not grad_x.isnan().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@parametrize_kernel_size
def test_cancelling_products_of_16_bit_pixels_match_reference(kernel_size, dtype):
    """The pixels are large and nearly equal, so their products need at least 32 bits and then cancel."""
    windows = 60_000 + torch.randint(4, (20_000, 1, kernel_size, kernel_size), dtype=torch.float64)
    if kernel_size == 2:  # (n + 1)(n − 1) − n² = −1
        windows[:100] = windows[:100, :, :1, :1] + torch.tensor([[1, 0], [0, -1]])
    ill_conditioned = windows[torch.linalg.det(windows).abs() < 3.5][:256]
    assert (torch.linalg.det(ill_conditioned).abs() > 0.5).any()
    x = ill_conditioned.to(DEVICE, dtype).view(-1, 1, kernel_size, kernel_size)
    # The reference's gradient is accurate only to 1e-7 here, so it is no oracle for float64.
    assert_function_matches("det_pool2d", x.requires_grad_(dtype == torch.float32), kernel_size)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_equal_rows_of_large_half_precision_values_match_reference(dtype):
    x = 300 * torch.rand(100, 1, 3, 3)
    x[:, :, 1] = x[:, :, 0]
    assert_det_pool_matches(x.to(DEVICE, dtype), 3)


@pytest.mark.parametrize("dtype", DTYPES)
@parametrize_kernel_size
def test_nan_at_any_index_affects_only_its_window(kernel_size, dtype):
    # Window i has a NaN at index i, and the last window has none.
    element_count = kernel_size**2
    windows = torch.randn(element_count + 1, element_count).to(DEVICE, dtype).fill_diagonal_(torch.nan)
    x = windows.view(-1, 1, kernel_size, kernel_size)
    y, grad_x = compute_output_and_gradient(tp.det_pool2d, x, kernel_size)
    expected = [True] * element_count + [False]
    assert y.isnan().flatten().tolist() == expected
    assert grad_x.isnan().flatten(1).any(1).tolist() == expected


@pytest.mark.parametrize("window", [(2, 2, 0, True), (3, 2, 1)], ids=str)
def test_recomputed_rgb_window_reads_nothing_past_last_pixel(window):
    x = make_image(1, 3, 3, 3, layout=torch.channels_last, requires_grad=False)
    x[0, :, -1, -1] = -torch.inf
    assert_function_matches("det_pool2d", x, *window)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("elements", "grad_output", "expected"),
    [
        ([100, -50, 25, 200], inf, [0, 0, 0, inf]),
        ([200, -50, 25, 100], -inf, [-inf, 0, 0, 0]),
        ([100, -50, 25, 200], nan, [0, 0, 0, nan]),
        ([1, 0.5, 0.25, 1.5], inf, [-inf, inf, inf, nan]),
        ([4, 1, 2, 5], inf, [-inf, inf, inf, nan]),  # exp(−det² / 2) underflows in float32.
        ([1, 2, 2, 4], inf, [nan] * 4),
    ],
)
def test_non_finite_grad_output_propagates_as_in_reference(elements, grad_output, expected, dtype):
    def compute_gradient(package, dtype):
        x = torch.tensor(elements, dtype=dtype, device=DEVICE).view(1, 1, 2, 2).requires_grad_()
        y = package.det_pool2d(x)
        (grad_x,) = torch.autograd.grad(y, x, torch.full_like(y, grad_output))
        return grad_x.flatten().double().cpu()

    with instrument_launches() as launches:
        grad_x = compute_gradient(tp, dtype)
    assert get_launch_names(launches) == KERNEL_NAMES
    for expected_grad_x in (torch.tensor(expected).double(), compute_gradient(tp.reference, torch.float64)):
        torch.testing.assert_close(grad_x, expected_grad_x, rtol=0, atol=0, equal_nan=True)
