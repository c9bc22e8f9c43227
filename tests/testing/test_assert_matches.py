"""`assert_matches` accepts nested inputs, matches outputs by name, and describes each kind of failure."""

import collections
import dataclasses
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.tensors import DEVICE, make_image

import triton_pool
from triton_pool.testing import assert_matches

max_pool = partial(F.max_pool2d, kernel_size=2)


def test_failure_reports_the_mismatch_count_and_the_worst_element():
    x = torch.arange(32.0).view(1, 2, 4, 4)
    error = torch.zeros(1, 2, 2, 2)
    error[0, 0, 0, 1] = 0.25
    error[0, 1, 1, 0] = 0.5
    with pytest.raises(AssertionError, match=r"2 of 8 .* \(0, 1, 1, 0\): expected 29 ± .*, got 29.5$"):
        assert_matches(lambda x: max_pool(x) + error, max_pool, x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: max_pool(x)[..., 1:], "shapes"),
        (lambda x: None, "shapes"),
        (lambda x: max_pool(x).half(), "expected torch.float32, got torch.float16"),
        (lambda x: max_pool(x).detach(), "no backward pass"),
        (lambda x: 2 * max_pool(x) - max_pool(x).detach(), "^gradient of input 0"),
        (lambda x: max_pool(x) + 0 * torch.empty_like(max_pool(x)), "never written"),
    ],
)
def test_failure_message_names_the_kind_of_mismatch(function, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches(function, max_pool, make_image(1, 2, 4, 4))


def test_upcasting_oracle_does_not_turn_a_value_mismatch_into_a_dtype_mismatch():
    with pytest.raises(AssertionError, match="elements exceed the tolerance"):
        assert_matches(lambda x: max_pool(x) + 1, lambda x: max_pool(x.double()), make_image(1, 2, 4, 4))


def test_inputs_and_outputs_may_be_nested_aliased_or_non_float():
    def pool_with_indices(pair, size, bias):
        return {"pooled": F.max_pool2d(pair[0] * pair[1] + bias, size, return_indices=True), "none": None}

    def pool_with_wrong_indices(*inputs):
        values, indices = pool_with_indices(*inputs)["pooled"]
        return {"pooled": (values, indices + 1)}

    x = make_image(1, 2, 4, 4)
    gain = make_image(1)
    assert_matches(pool_with_indices, pool_with_indices, [x, gain], 2, x)
    assert x.grad is None
    with pytest.raises(AssertionError, match=r"^output 0\['pooled'\]\[1\]: 8 of 8"):
        assert_matches(pool_with_wrong_indices, pool_with_indices, [x, gain], 2, x)


def test_module_oracle_keeps_its_parameter_dtype():
    layer = triton_pool.ScaledWaveletPool2d().to(DEVICE)
    with triton_pool.use_backend("reference"):
        assert_matches(layer, layer, make_image(1, 2, 8, 8))
    assert next(layer.parameters()).dtype == torch.float32


Pair = collections.namedtuple("Pair", ["low", "high"])
SwappedPair = collections.namedtuple("SwappedPair", ["high", "low"])
Record = dataclasses.make_dataclass("Record", ["high", "low"])


def compute_bands(x):
    return {"low": x + 1, "high": 2 * x}


@pytest.mark.parametrize("container_type", [dict, Record, SimpleNamespace])
def test_named_outputs_are_matched_by_name(container_type):
    x = make_image(2, 4)
    assert_matches(lambda x: container_type(high=2 * x, low=x + 1), compute_bands, x)
    with pytest.raises(AssertionError, match=r"^output 0\['high'\]: 8 of 8"):
        assert_matches(lambda x: container_type(high=x + 1, low=2 * x), compute_bands, x)


@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (lambda x: {"low": x + 1, "hi": 2 * x}, compute_bands),
        (lambda x: compute_bands(x) | {"more": x}, compute_bands),
        (lambda x: (x + 1, 2 * x), compute_bands),
        (lambda x: SwappedPair(x + 1, 2 * x), lambda x: Pair(x + 1, 2 * x)),
        (lambda x: (None, x), lambda x: (x, None)),
        (lambda x: (x, 3), lambda x: (x, 4)),
        (lambda x: (x, np.float32(0.2501)), lambda x: (x, 0.25)),
        (lambda x: (x, 2**40 + 1), lambda x: (x, 2**40)),
        (lambda x: (x, True), lambda x: (x, False)),
        (lambda x: (x, "zero"), lambda x: (x, "reflect")),
        (lambda x: (x, x.mT.shape), lambda x: (x, x.shape)),
        (lambda x: x, lambda x: (x, 4)),
        (lambda x: {"y": x, "count": 3}, lambda x: {"y": x, "count": 4}),
    ],
)
def test_difference_in_structure_or_scalars_fails(function, oracle):
    x = make_image(2, 4)
    assert_matches(oracle, oracle, x)
    with pytest.raises(AssertionError):
        assert_matches(function, oracle, x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_sequences_may_nest_differently_and_scalars_may_be_rounded(dtype):
    assert_matches(
        lambda x: [Pair(x, -x), x.mean().item(), 1 / 3, torch.tensor(4), None],
        lambda x: (x, (-x, x.mean().item()), 1 / 3, 4),
        make_image(2, 4, dtype=dtype),
    )
