"""The reference's determinant pooling evaluates its formula on the windows of max pooling."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.tensors import make_float64_noise

from triton_pool import reference


def evaluate_formula(x, size, stride, padding, ceil_mode):
    window_max = F.max_pool2d(x, size, stride, padding, ceil_mode=ceil_mode)
    padded = F.pad(x, (padding[1], size, padding[0], size))
    windows = padded.unfold(2, size, stride[0]).unfold(3, size, stride[1])
    det = torch.linalg.det(windows[:, :, : window_max.shape[2], : window_max.shape[3]])
    return window_max * (1 + torch.exp(-(det**2) / 2))


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_values_match_formula(size, ceil_mode):
    x = make_float64_noise(2, 2, 9, 12)
    paddings = itertools.product(range(size // 2 + 1), repeat=2)
    for stride, padding in itertools.product([(1, 1), (2, 2), (3, 1), (2, 5), (7, 4)], paddings):
        actual = reference.det_pool2d(x, size, stride, padding, ceil_mode)
        expected = evaluate_formula(x, size, stride, padding, ceil_mode)
        torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_output_shapes_and_size_errors_match_max_pool(size, ceil_mode):
    for height, stride, padding in itertools.product(range(1, 10), range(1, 7), range(size // 2 + 1)):
        x = torch.zeros(1, height, 6)
        try:
            expected_shape = F.max_pool2d(x, size, stride, padding, ceil_mode=ceil_mode).shape
        except RuntimeError:
            with pytest.raises(ValueError, match="too small"):
                reference.det_pool2d(x, size, stride, padding, ceil_mode)
        else:
            assert reference.det_pool2d(x, size, stride, padding, ceil_mode).shape == expected_shape


def test_worked_example():
    x = torch.tensor([[[1, 0.5], [0.25, 1]]], dtype=torch.float64)
    assert reference.det_pool2d(x).item() == pytest.approx(1.68194075, abs=1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_infinite_gradient_reaches_only_maximum_of_saturated_window(dtype):
    x = torch.tensor([[[100, -50], [25, 200]]], dtype=dtype, requires_grad=True)
    (grad_input,) = torch.autograd.grad(reference.det_pool2d(x), x, torch.full((1, 1, 1), torch.inf))
    assert grad_input.flatten().tolist() == [0, 0, 0, torch.inf]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_gradcheck_passes_for_singular_windows(size):
    x = make_float64_noise(1, 1, 6, 6)
    x[..., 1, :] = x[..., 0, :] / 2
    assert torch.autograd.gradcheck(lambda x: reference.det_pool2d(x, size, 2, 1), x.requires_grad_())
