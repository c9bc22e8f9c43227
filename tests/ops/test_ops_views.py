"""Which dimension of an (N, C, L) input becomes the rows that a thread loops over."""

import pytest
import torch
from support.kernel_cases import assert_function_matches, make_filter_bank
from support.tensors import make_signal

from triton_pool.ops import views
from triton_pool.runtime import tiles
from triton_pool.testing.instrumentation import record_launches


@pytest.mark.parametrize(
    ("shape", "channels_last", "expected_height"),
    [((5, 2, 40), False, 5), ((5, 2, 40), True, 5), ((2, 5, 40), False, 5), ((2, 5, 40), True, 1)],
    ids=str,
)
def test_batch_or_channels_become_rows(shape, channels_last, expected_height, monkeypatch):
    monkeypatch.setattr(views, "_MIN_ROW_ELEMENTS", 80)
    x = make_signal(*shape, channels_last=channels_last)
    # `override_tiles` clears the plan cache on entry and on exit.
    with tiles.override_tiles(), record_launches() as launches:
        assert_function_matches("wavelet_pool1d", x, make_filter_bank(4), levels=1, relu=True)
    assert launches[0].arguments["x_layout"].height == expected_height


@pytest.mark.parametrize(
    ("shape", "dtype", "expected_tile_cols"),
    [((4, 128, 7), torch.float32, 1), ((49, 33, 49), torch.float16, 4)],
    ids=str,
)
def test_length_becomes_rows_if_many_channels_are_contiguous(shape, dtype, expected_tile_cols):
    x = make_signal(*shape, dtype=dtype, channels_last=True)
    with record_launches() as launches:
        assert_function_matches("wavelet_down1d", x, make_filter_bank(4))
    forward_arguments = launches[0].arguments
    assert forward_arguments["x_layout"].height == shape[-1]
    assert forward_arguments["index_map"].tile.cols == expected_tile_cols
