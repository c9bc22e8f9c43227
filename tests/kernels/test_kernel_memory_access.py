"""Specialized loads and stores: transposed stores, and RGB inputs (3 channels in channels_last)."""

import pytest
import torch
from support.kernel_cases import (
    assert_function_matches,
    assert_operation_matches,
    assert_wavelet_pool_matches,
    collect_launch_arguments,
    make_filter_bank,
)
from support.oracles import MODES
from support.tensors import make_image

from triton_pool.testing.instrumentation import record_launches
from triton_pool.testing.operations import PAPER_LAYERS


def make_rgb_image(size, dtype):
    return make_image(2, 3, *size, dtype=dtype, layout=torch.channels_last)


@pytest.mark.parametrize(
    ("shape", "layout", "store_transpose"),
    [
        ((2, 3, 5, 37), torch.contiguous_format, "row"),
        ((2, 3, 5, 7), torch.contiguous_format, "fragment"),
        ((2, 5, 5, 9), torch.channels_last, "row"),
        ((2, 16, 5, 7), torch.channels_last, "none"),
    ],
)
def test_stores_are_transposed_if_few_elements_are_contiguous(shape, layout, store_transpose):
    with record_launches() as launches:
        assert_operation_matches("fixed haar", make_image(*shape, dtype=torch.bfloat16, layout=layout))
    backward_launch = launches[1]
    assert backward_launch.arguments["grad_x_layout"].access.store_transpose == store_transpose


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [(6, 16), (5, 7)])
@pytest.mark.parametrize(
    "name", [*PAPER_LAYERS, "det 3/2/1", "fixed haar relu", "wavedec2 haar", "fixed db2 relu"]
)
def test_one_thread_processes_all_rgb_channels(name, size, dtype):
    with record_launches() as launches:
        assert_operation_matches(name, make_rgb_image(size, dtype))
    assert launches[0].arguments["index_map"].tile.channels == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [(6, 16), (5, 7)])
@pytest.mark.parametrize(
    ("name", "packing"),
    [("down haar", "columns"), ("down db2", "columns"), ("down haar interleaved", "channels")],
)
def test_stacked_rgb_bands_are_stored_together(name, packing, size, dtype):
    with record_launches() as launches:
        assert_operation_matches(name, make_rgb_image(size, dtype))
    assert launches[0].arguments["DWT"].bands.packing == packing


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [(5, 16), (6, 12), (3, 7)])
def test_rgb_padding_matches_reference(size, mode):
    x = make_rgb_image(size, torch.bfloat16)
    with record_launches() as launches:
        assert_wavelet_pool_matches(x, make_filter_bank(4), levels=1, mode=mode, ceil_mode=True)
        assert_function_matches("wavedec2", x, "db2", mode=mode)
    assert {index_map.tile.channels for index_map in collect_launch_arguments(launches, "index_map")} == {3}
