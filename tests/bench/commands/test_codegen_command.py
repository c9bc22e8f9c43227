"""`triton-pool codegen` and `triton-pool sizes`. Compiling needs a process without the interpreter."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import triton_pool
from triton_pool.bench.cli import main
from triton_pool.bench.commands import codegen, store_efficiency
from triton_pool.compat import triton_internals
from triton_pool.kernels.common import indexing
from triton_pool.runtime import backend, tiles
from triton_pool.runtime.tiles import TileConfig
from triton_pool.testing.instrumentation import record_launches
from triton_pool.testing.operations import OPERATIONS, InputSpec, run_forward_backward

# A small set of operations that together launch every kernel.
COVERING_OPERATIONS = [
    "det 2/2/0",
    "fixed haar",
    "scaled db2",
    "1-D fixed db12 reflect",
    "alias loss",
    "3-D down haar",
]
SHORT_STORE_OPERATIONS = ["fixed haar relu", "down db2"]
# Only the operations that use the most registers. `triton-pool codegen` without options checks all.
HIGH_REGISTER_OPERATIONS = {
    "nchw": ["det 3/2/1", "wavedec2 db10", "scaled adaptive 4 taps", "1-D fixed db4"],
    "channels_last": ["adaptive 2 taps", "wavedec2 db4", "3-D wavedec3 learned 2 taps"],
}


def run_command(*options, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "triton_pool", *options]
    result = subprocess.run(command, env=environment | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def run_codegen(operation_names, *options, **variables):
    output = run_command("codegen", *options, "--operation", *operation_names, **variables)
    assert int(re.findall(r"(\d+) kernels compiled", output)[0]) >= 2 * len(operation_names)
    return output


@pytest.mark.parametrize(
    ("dtype", "layout"), [("bfloat16", "nchw"), ("bfloat16", "channels_last"), ("float32", "nchw")]
)
def test_sm_90_code_has_vector_accesses_and_no_spills(dtype, layout):
    operation_names = [
        "det 2/2/0",
        "fixed haar",
        *(HIGH_REGISTER_OPERATIONS[layout] if dtype == "bfloat16" else ["down db2"]),
    ]
    output = run_codegen(operation_names, "--dtype", dtype, "--layout", layout)
    for row_pattern in (
        "det 2/2/0 .* det_forward_kernel",
        "det 2/2/0 .* det_backward_kernel",
        "fixed haar .* two_tap_forward_kernel",
    ):
        assert re.search(rf"{row_pattern} +\d+×128", output), row_pattern


@pytest.mark.parametrize(
    ("target", "dtype", "layout"),
    [("sm_80", "float16", "nchw"), ("sm_100", "float32", "channels_last"), ("gfx942", "float32", "nchw")],
)
def test_kernels_compile_for_other_targets(target, dtype, layout):
    # The NVIDIA targets share their compiler with sm_90, so a subset suffices for them.
    operation_names = COVERING_OPERATIONS if target == "gfx942" else ["det 2/2/0", "down db2"]
    assert f"compiled for {target}" in run_codegen(
        operation_names, "--target", target, "--dtype", dtype, "--layout", layout
    )


@pytest.mark.skipif("OLDEST_TRITON" not in os.environ, reason="`./run test` installs the oldest Triton")
def test_every_kernel_compiles_on_the_oldest_triton():
    """The interpreter hides most differences between releases."""
    path = os.environ["OLDEST_TRITON"]
    assert list(Path(path).glob("triton-3.6.*"))
    options = "--dtype", "bfloat16", "--layout", "nchw"
    assert "compiled for sm_90" in run_codegen(
        [*COVERING_OPERATIONS, "adaptive 2 taps"], *options, PYTHONPATH=path
    )


@pytest.mark.parametrize("use_oldest_triton", [False, True])
def test_packed_rgb_has_vector_accesses_and_efficient_stores(use_oldest_triton):
    if use_oldest_triton and "OLDEST_TRITON" not in os.environ:
        pytest.skip("`./run test` installs the oldest Triton")
    options = "--shape", "rgb", "--dtype", "bfloat16", "--layout", "channels_last", "--operation"
    variables = {"PYTHONPATH": os.environ["OLDEST_TRITON"]} if use_oldest_triton else {}
    operation_names = ["fixed db2"] if use_oldest_triton else ["fixed db2", *SHORT_STORE_OPERATIONS]
    output = run_command("codegen", *options, "det 3/2/1", *operation_names, **variables)
    # The default tiles give a thread four pixels of a row, which are three 64-bit words.
    for row_pattern in ("det 3/2/1 .* det_forward_kernel", "fixed db2 .* fused_downsample_kernel"):
        assert re.search(rf"{row_pattern} +\d+×(64|128) ", output), row_pattern


def test_sizes_command_reports_kernel_count_and_compile_time():
    output = run_command("sizes", "--wavelet", "haar")
    assert 2 <= int(re.findall(r"120 sizes take (\d+) kernel versions", output)[0]) <= 16
    assert re.search(r"slowest compiles for sm_90 in \d+\.\d s", output)
    assert ("times as long" in output) == torch.cuda.is_available()


@pytest.mark.parametrize(
    ("changes", "expected_faults"),
    [
        ({}, []),
        ({"spilled_bytes": 8}, ["spills 8 bytes"]),
        ({"loads": Counter({64: 4})}, ["the widest access is 64 bits, expected 128"]),
        ({"shared_bytes": 4096}, []),
        ({"store_efficiency": 0.125}, ["store fill is 12%, expected at least 13%"]),
    ],
)
def test_each_fault_is_reported(changes, expected_faults):
    with backend.use_backend("kernels"), record_launches() as launches:
        triton_pool.det_pool2d(torch.empty(64, 64, 112, 112, device="meta"))
    efficiency = changes.pop("store_efficiency", 0.14)
    statistics = make_statistics(loads={128: 2}, stores={64: 1})._replace(**changes)
    assert list(codegen.find_faults("det 2/2/0", launches[0], statistics, efficiency)) == expected_faults


def make_statistics(loads, stores):
    return codegen.CodeStatistics(
        Counter(loads), Counter(stores), register_count=32, spilled_bytes=0, shared_bytes=0
    )


def plan_launches(name, shape):
    with record_launches() as launches:
        run_forward_backward(name, InputSpec(shape, "bfloat16", "nchw"), "meta")
    return launches


def test_3d_launches_are_checked_on_their_full_size_feature_map():
    statistics = make_statistics(loads={16: 8}, stores={32: 8})
    with tiles.override_tiles(lambda key, config: TileConfig(1, 4)):
        launches = plan_launches("3-D down haar", (2, 4, 16, 16, 16))
    assert [list(codegen.find_faults("3-D down haar", launch, statistics, 0.3)) for launch in launches] == [
        [f"the widest access is {bits} bits, expected 128", "store fill is 30%, expected at least 33%"]
        for bits in (16, 32)
    ]


def test_1d_and_3d_operations_launch_their_kernels():
    shapes = {1: (2, 4, 64), 3: (2, 4, 16, 16, 16)}
    kernels_by_rank = {1: set(), 3: set()}
    for name, operation in OPERATIONS.items():
        if operation.rank != 2:
            launches = plan_launches(name, shapes[operation.rank])
            kernels_by_rank[operation.rank] |= {launch.name for launch in launches}
    assert kernels_by_rank[1] >= {
        "two_tap_forward_kernel",
        "two_tap_backward_kernel",
        "fused_downsample_kernel",
        "fused_upsample_kernel",
        "separable_downsample_kernel",
        "separable_upsample_kernel",
    }
    assert kernels_by_rank[3] >= {
        "two_tap_forward_kernel",
        "two_tap_backward_kernel",
        "fused_downsample_kernel",
        "fused_upsample_kernel",
    }


@pytest.mark.parametrize(
    ("operations", "shapes", "message"),
    [
        (["3-D down haar"], ["rgb"], "needs a --shape of 5 sizes"),
        (["down haar"], ["rgb", "mono"], "mono is 1-D"),
    ],
)
def test_operation_or_shape_without_a_matching_rank_is_rejected(
    monkeypatch, capsys, operations, shapes, message
):
    monkeypatch.setattr(codegen, "require_compiler", lambda: None)
    assert main(["codegen", "--operation", *operations, "--shape", *shapes]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stride", "start", "sector_count"), [(2, 0, 2), (2, 2, 3), (16, 0, 16), (64, 0, 32)]
)
def test_sectors_are_counted_for_each_warp_and_store(stride, start, sector_count):
    addresses = np.broadcast_to((start + stride * np.arange(64))[None, :, None], (3, 64, 1))
    mask = np.ones(addresses.shape, dtype=bool)
    mask[2] = False  # That leaves two stores by each of two warps.
    assert store_efficiency.count_sectors(addresses, mask, itemsize=2) == 2 * 2 * sector_count


def test_odd_and_small_feature_maps_have_efficient_stores():
    options = "--shape", "odd", "maps14", "--dtype", "bfloat16", "--layout", "nchw"
    output = run_command("codegen", *options, "--operation", *SHORT_STORE_OPERATIONS)
    assert len(re.findall(r"down db2 .* fused_upsample_kernel .* \d+%", output)) == 2


@pytest.mark.skipif(not backend.INTERPRETED, reason="the addresses come from the interpreter")
def test_store_efficiency_is_low_without_the_transpose(monkeypatch):
    def measure_backward_efficiency():
        with tiles.override_tiles(lambda key, config: TileConfig(1, 4)):
            input_spec = InputSpec((1, 8, 113, 113), "bfloat16", "nchw")
            _, backward_efficiency = store_efficiency.measure_store_efficiency("fixed haar", input_spec)
        return backward_efficiency

    assert measure_backward_efficiency() > 0.6
    monkeypatch.setattr(indexing, "underfills_sectors", lambda byte_count: False)
    assert measure_backward_efficiency() < 0.15


@pytest.mark.parametrize(("threads_per_warp", "axis"), [("32, 1", 0), ("1, 32", 1), ("4, 8", None)])
def test_probe_detects_the_thread_axis(monkeypatch, threads_per_warp, axis):
    compiled = SimpleNamespace(asm={"ttgir": f"#ttg.blocked<{{threadsPerWarp = [{threads_per_warp}, 1]}}>"})
    monkeypatch.setattr(triton_internals, "is_interpreted", lambda kernel: False)
    monkeypatch.setattr(triton_internals, "make_source", lambda kernel, values: None)
    monkeypatch.setattr(triton_internals, "compile_for_target", lambda *_: compiled)
    if axis is None:
        with pytest.warns(RuntimeWarning, match="unknown thread layout") as caught:
            assert triton_internals.probe_thread_axis() == 1
        assert len(caught) == 1
    else:
        assert triton_internals.probe_thread_axis() == axis
