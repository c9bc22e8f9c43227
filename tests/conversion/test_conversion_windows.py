"""A pool is replaced only by a layer with the same output size for every input size."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.backends import expect_backend
from support.conversion import ignore_conversion_warnings
from torch import nn

import triton_pool as tp
from triton_pool.conversion.windows import has_same_output_sizes

pytestmark = ignore_conversion_warnings


def build_pools_of_all_geometries():
    pools = []
    for size, stride, padding, ceil_mode in itertools.product(range(1, 7), (2, 3), range(4), (False, True)):
        if padding <= size // 2:
            pools.append(nn.AvgPool2d(size, stride, padding, ceil_mode))
            pools += [
                nn.MaxPool2d(size, stride, padding, dilation, ceil_mode=ceil_mode) for dilation in (1, 2)
            ]
    return pools


@pytest.mark.parametrize("pooling", ["det", "wavelet"])
def test_pool_is_replaced_iff_all_output_sizes_match(pooling):
    input_sizes = [(height, height + 1) for height in range(12, 18)]
    floor_sizes = [(height // 2, width // 2) for height, width in input_sizes]
    ceil_sizes = [((height + 1) // 2, (width + 1) // 2) for height, width in input_sizes]
    inputs = [torch.zeros(1, 1, *size) for size in input_sizes]
    pools = build_pools_of_all_geometries()
    model = nn.Sequential(*pools)
    tp.replace_pooling(model, lambda site: pooling)
    for pool, layer in zip(pools, model, strict=True):
        output_sizes = [pool(x).shape[2:] for x in inputs]
        if pooling == "det":
            is_replaceable = 2 <= pool.kernel_size <= 4 and getattr(pool, "dilation", 1) == 1
        else:
            is_replaceable = output_sizes in (floor_sizes, ceil_sizes)
        assert (layer is not pool) == is_replaceable, pool
        with expect_backend("reference"):
            assert [layer(x).shape[2:] for x in inputs] == output_sizes, pool


@pytest.mark.parametrize(
    "pool", [nn.MaxPool1d(10**12, 2), nn.MaxPool1d(10**12), nn.AvgPool2d((2, 10**12), 2)]
)
@pytest.mark.parametrize("pooling", ["wavelet", lambda _: tp.WaveletPool1d()])
def test_huge_window_is_skipped_without_enumerating_sizes(pool, pooling):
    report = tp.replace_pooling(nn.Sequential(pool, nn.Conv2d(1, 1, 1)), pooling)
    assert "size" in report.left["0"]


def build_max_pool(size, stride, padding, ceil_mode):
    return nn.MaxPool1d(size, stride, min(padding, size // 2), ceil_mode=ceil_mode)


def get_output_length(pool, input_length):
    try:
        return pool(torch.zeros(1, input_length)).shape[1]
    except RuntimeError:
        return 0


MAX_POOLS = st.builds(build_max_pool, st.integers(1, 7), st.integers(1, 4), st.integers(0, 3), st.booleans())


@given(MAX_POOLS, MAX_POOLS)
def test_output_size_comparison_matches_enumeration(old_pool, new_pool):
    lengths = [
        (get_output_length(old_pool, length), get_output_length(new_pool, length)) for length in range(1, 40)
    ]
    assert has_same_output_sizes(old_pool, new_pool) == all(
        expected in (0, actual) for expected, actual in lengths
    )
