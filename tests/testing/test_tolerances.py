"""The tolerance follows from the dtype. Large inputs do not widen it, and cancellation does not shrink it."""

import pytest
import torch
from support.tensors import DEVICE, make_image
from torch import nn

from triton_pool.testing import assert_matches


def make_uniform_input(shape, max_value):
    return (torch.rand(shape, device=DEVICE) * max_value).requires_grad_()


def scale_gradient(factor, y):
    return y.detach() + factor * (y - y.detach())


def group_pairs(x):
    return x.unflatten(-1, (-1, 2))


@pytest.mark.parametrize(
    ("dtype", "allowed_error", "excessive_error"),
    [
        (torch.float64, 1e-13, 1e-11),
        (torch.float32, 1e-6, 1e-4),
        (torch.float16, 0, 2e-3),
        (torch.bfloat16, 0, 2e-2),
    ],
)
def test_tolerance_follows_from_the_dtype(dtype, allowed_error, excessive_error):
    x = make_image(2, 2, 8, 8, dtype=dtype)
    mean_pool = nn.AvgPool2d(2)
    assert_matches(lambda x: mean_pool(x) * (1 + allowed_error), mean_pool, x)
    with pytest.raises(AssertionError, match="output 0"):
        assert_matches(lambda x: mean_pool(x) * (1 + excessive_error), mean_pool, x)


def test_two_dimensional_tensor_has_no_wider_tolerance():
    with pytest.raises(AssertionError, match="output 0"):
        assert_matches(lambda x: x * 1.0001, torch.clone, make_image(300, 300))


@pytest.mark.parametrize("shape", [(64,), (16, 16), (1, 2, 8, 8)], ids=str)
@pytest.mark.parametrize("max_value", [1, 65535, 1e6, 1e12])
@pytest.mark.parametrize("factor", [0, 1.001])
@pytest.mark.parametrize("pool", [lambda x: group_pairs(x).amax(-1), torch.mean], ids=["pairwise", "global"])
def test_wrong_gradient_fails_at_any_input_magnitude(pool, factor, max_value, shape):
    x = make_uniform_input(shape, max_value)
    assert_matches(pool, pool, x)
    with pytest.raises(AssertionError, match=r"^gradient of input 0"):
        assert_matches(lambda x: scale_gradient(factor, pool(x)), pool, x)


def test_large_inputs_do_not_hide_a_wrong_bias_gradient_or_normalized_output():
    x = make_uniform_input((16, 16), 1e6)
    with pytest.raises(AssertionError, match=r"^gradient of input 1"):
        assert_matches(lambda x, bias: x + scale_gradient(1.01, bias), torch.add, x, make_image(1))
    for normalize in (lambda x: x / x.max(), lambda x: x.mean() / x.max()):
        with pytest.raises(AssertionError, match=r"^output 0"):
            assert_matches(lambda x, normalize=normalize: normalize(x) * 1.001, normalize, x.detach())


def test_catastrophic_cancellation_in_a_variance_fails():
    def compute_naive_variance(x):
        return group_pairs(x * x).mean(-1) - group_pairs(x).mean(-1) ** 2

    x = 3000 + make_image(8, 8).detach()
    with pytest.raises(AssertionError, match=r"^output 0"):
        assert_matches(compute_naive_variance, lambda x: group_pairs(x).var(-1, correction=0), x)


def apply_high_pass(x):
    return x[..., 1:] - x[..., :-1]


@pytest.mark.parametrize("value", [0, 1e-3, 0.7, 65535])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("oracle", [apply_high_pass, lambda x: x - x], ids=["constant input", "any input"])
def test_zero_result_allows_a_rounding_error_but_not_a_large_one(oracle, dtype, value):
    x = torch.full((1, 2, 4, 8), value, dtype=dtype, device=DEVICE)
    rounding_error = torch.finfo(dtype).eps * (value or 1)
    assert_matches(lambda x: oracle(x) + rounding_error, oracle, x)
    with pytest.raises(AssertionError, match="output 0"):
        assert_matches(lambda x: oracle(x) + 2000 * rounding_error, oracle, x)


@pytest.mark.parametrize("max_value", [1, 1e6])
def test_zero_gradient_has_the_tolerance_of_the_output_gradient(max_value):
    x = make_uniform_input((4, 8), max_value)
    assert_matches(lambda x: scale_gradient(1e-7, x), lambda x: scale_gradient(0, x), x)
    with pytest.raises(AssertionError, match="gradient of input 0"):
        assert_matches(lambda x: scale_gradient(1e-4, x), lambda x: scale_gradient(0, x), x)


def test_weight_gradient_may_cancel_to_the_rounding_error_of_its_terms():
    x = torch.full((1, 2, 4, 8), 1000.0, device=DEVICE)

    def compute_with_residue(x, weight):
        return (apply_high_pass(x) + 1e-4) * weight - 1e-4 * weight.detach()

    assert_matches(compute_with_residue, lambda x, weight: apply_high_pass(x) * weight, x, make_image(1))


def test_global_mean_may_cancel_to_near_zero():
    x = make_image(1, 1, 8, 8).detach()
    x += 1e-6 - x.mean()
    assert_matches(lambda x: x.double().mean((2, 3)).float() + 5e-8, lambda x: x.double().mean((2, 3)), x)
