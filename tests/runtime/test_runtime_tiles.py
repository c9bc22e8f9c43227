"""The default tiles are valid, and any tile that `triton-pool tune` may select gives correct results."""

import importlib
import itertools
import pkgutil
import random
from pathlib import Path

import pytest
from support.kernel_cases import (
    MIN_SEPARABLE_TAPS,
    assert_function_matches,
    assert_operation_matches,
    assert_wavelet_pool_matches,
    collect_launch_arguments,
    make_band_weights,
    make_filter_bank,
)
from support.oracles import MODES
from support.tensors import DTYPES, LAYOUTS, make_image

from triton_pool import kernels
from triton_pool.kernels.common.indexing import VECTOR_BYTES
from triton_pool.ops.dwt import MAX_FUSED_3D_TAPS
from triton_pool.runtime import tiles
from triton_pool.runtime.tiles import TileConfig, TileKey
from triton_pool.testing.instrumentation import record_launches

RANDOM_TILE_OPERATIONS = [
    "det 2/2/0",
    "det 3/2/1",
    "fixed haar relu",
    "adaptive 2 taps",
    "down haar",
    "down haar interleaved",
    "fixed db2 relu",
    "down db2",
    "wavedec2 db2",
    "waverec2 db2",
    "scaled db2",
]


def load_table_names():
    """Import every kernel module, which registers its table, and return the values of `TileKey.kernel`."""
    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)
    return sorted(tiles.tables)


def list_key_sizes(table_name):
    """Return the values of `TileKey.size`: window sides, level counts or tap counts."""
    if table_name.startswith("det_"):
        return [2, 3, 4]
    if table_name.startswith("two_tap_"):
        if table_name.endswith("cubes"):
            max_levels = 2
        elif table_name.endswith(("across", "other")):
            max_levels = 6
        else:
            max_levels = 3
        return range(1, max_levels + 1)
    if table_name.endswith("learning_deep"):
        max_taps = 2
    elif table_name.endswith("deep"):
        max_taps = MAX_FUSED_3D_TAPS
    else:
        max_taps = MIN_SEPARABLE_TAPS
    return range(2, max_taps + 1, 2)


def generate_tile_keys(table_name):
    """Yield the keys that a planner can look up in this table."""
    max_rgb_size = 3 if table_name.startswith("det_") else 4
    for size, layout, itemsize, vector in itertools.product(
        list_key_sizes(table_name), ("nchw", "channels_last", "rgb"), (2, 4, 8), (1, 2, 4, 8)
    ):
        if vector * itemsize <= VECTOR_BYTES and (layout != "rgb" or size <= max_rgb_size):
            yield TileKey(table_name, size, layout, itemsize, vector)


def sample_valid_config(rng, key):
    while True:
        config = TileConfig(
            rows=rng.choice([1, 2, 4]),
            cols=rng.choice([1, 2, 4]),
            channels=rng.choice([1, 2, 8]),
            num_warps=rng.choice([1, 4]),
            unroll_factor=rng.choice([1, 2, 4]),
            prefetch=rng.randint(0, 1),
        )
        if not tiles.find_config_error(key, config) and config.rows * config.cols * config.channels <= 8:
            return config


@pytest.mark.parametrize("table_name", load_table_names())
def test_every_key_has_valid_default_config(table_name):
    for key in generate_tile_keys(table_name):
        assert tiles.find_config_error(key, tiles.get_default_config(key)) is None, key


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", RANDOM_TILE_OPERATIONS)
def test_random_tile_matches_reference(name, seed):
    rng = random.Random(f"{name} {seed}")
    shape = 2, rng.choice([3, 5, 6, 8]), rng.randint(9, 12), rng.choice([7, 10, 13, 20, 35])
    x = make_image(*shape, dtype=rng.choice(DTYPES[:3]), layout=LAYOUTS[seed])
    with tiles.override_tiles(lambda key, config: sample_valid_config(rng, key)):
        assert_operation_matches(name, x)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("levels", "size"), [(1, (13, 7)), (2, (10, 9))])
def test_multiple_row_blocks_match_reference(levels, size, mode):
    x = make_image(1, 1, *size)
    weights = make_band_weights(levels)
    with tiles.override_tiles(lambda key, config: config._replace(rows=2)), record_launches() as launches:
        assert_wavelet_pool_matches(x, make_filter_bank(4), weights, levels=levels, mode=mode, ceil_mode=True)
    block_counts = [blocks.block_count.divisor for blocks in collect_launch_arguments(launches, "row_blocks")]
    assert min(block_counts) > 1


@pytest.mark.parametrize(("unroll_factor", "mode"), list(zip([2, 4] * 3, MODES, strict=True)))
def test_unrolled_loop_matches_reference_across_row_blocks(unroll_factor, mode):
    def select_config(key, default_config):
        config = TileConfig(rows=4, cols=1, prefetch=1)
        return config._replace(unroll_factor=unroll_factor) if key.kernel == "bands_down" else config

    with tiles.override_tiles(select_config), record_launches() as launches:
        assert_function_matches("wavedec2", make_image(1, 2, 13, 5), "db2", mode=mode)
    forward_arguments = launches[0].arguments
    assert forward_arguments["row_blocks"].block_count.divisor > 1
    assert forward_arguments["index_map"].tile.unroll_factor == unroll_factor


@pytest.mark.parametrize("layout", LAYOUTS)
def test_wide_tile_stays_in_bounds(layout):
    with tiles.override_tiles(lambda key, config: TileConfig(rows=1, cols=8)):
        assert_operation_matches("fixed haar", make_image(2, 3, 4, 37, layout=layout))


def test_thread_count_follows_warp_size():
    with tiles.override_tiles(warp_size=64), record_launches() as launches:
        assert_operation_matches("fixed haar", make_image(3, 2, 10, 12))
    assert {launch.arguments["index_map"].tile.thread_count / launch.num_warps for launch in launches} == {64}


def test_fingerprint_covers_every_kernel_file(monkeypatch):
    read_paths = set()

    def record_read(path):
        read_paths.add(path)
        return b""

    monkeypatch.setattr(Path, "read_bytes", record_read)
    tiles.compute_fingerprint()
    assert read_paths >= set(Path(kernels.__file__).parent.rglob("*.py"))
