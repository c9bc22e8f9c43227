"""A new input size seldom compiles a new kernel variant.

Interpreted kernels have no source to hash, so the test runs this file as a script without TRITON_INTERPRET.
"""

import json
import os
import subprocess
import sys

import torch
from support.kernel_cases import REPRESENTATIVE_OPERATIONS

import triton_pool as tp
from triton_pool.bench.commands import new_sizes
from triton_pool.runtime import custom_op
from triton_pool.testing.instrumentation import record_launches
from triton_pool.testing.operations import OPERATIONS

MAX_VARIANT_COUNT = 16
# The second list has other sizes than the first, but the same heights and widths modulo 16.
INITIAL_SHAPES = [(2, 3, side, side) for side in range(64, 80)]
LATER_SHAPES = [(2 + side % 5, 16 + side % 3, side + 32, side) for side in range(208, 224)]


def collect_source_hashes(launches):
    """Return a hash for each kernel variant, and assert that no two variants share a cache key."""
    key_hash_pairs = {(launch.get_cache_key(), launch.make_source().hash()) for launch in launches}
    hash_by_key = dict(key_hash_pairs)
    assert len(hash_by_key) == len(key_hash_pairs)
    return set(hash_by_key.values())


def collect_operation_variants(name, shapes):
    with tp.use_backend("kernels"), record_launches() as launches:
        for shape in shapes:
            inputs = OPERATIONS[name].make_leaf_inputs(torch.empty(shape, device="meta"))
            y = OPERATIONS[name].call(tp, *inputs)
            torch.autograd.grad(y, inputs, torch.empty_like(y))
    return collect_source_hashes(launches)


def count_operation_variants(name):
    initial_variants = collect_operation_variants(name, INITIAL_SHAPES)
    later_variants = collect_operation_variants(name, LATER_SHAPES)
    return {"initial": len(initial_variants), "added": len(later_variants - initial_variants)}


def count_transform_variants(wavelet):
    launches = new_sizes.plan_launches(new_sizes.generate_random_sizes(), wavelet, torch.float32)
    return len(collect_source_hashes(launches))


def count_round_trip_variants():
    """The gradient of `sum` has strides of 0."""
    with tp.use_backend("kernels"), record_launches() as launches:
        for size in new_sizes.generate_random_sizes():
            x = torch.empty(1, 3, *size, device="meta", requires_grad=True)
            tp.waverec2(tp.wavedec2(x, "sym4", levels=3), "sym4").sum().backward()
    return len(collect_source_hashes(launches))


def print_variant_counts():
    operation_counts = {name: count_operation_variants(name) for name in REPRESENTATIVE_OPERATIONS}
    transform_counts = {wavelet: count_transform_variants(wavelet) for wavelet in ("haar", "db2", "db4")}
    transform_counts["sym4 round trip"] = count_round_trip_variants()
    print(json.dumps([operation_counts, transform_counts]))


def test_kernel_variants_depend_only_on_size_remainders():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    operation_counts, transform_counts = json.loads(result.stdout)
    assert max(transform_counts.values()) <= MAX_VARIANT_COUNT, transform_counts
    assert list(operation_counts) == REPRESENTATIVE_OPERATIONS
    for name, counts in operation_counts.items():
        # The 16 initial shapes make at least 32 launches.
        assert 2 <= counts["initial"] <= MAX_VARIANT_COUNT, name
        assert counts["added"] == 0, name


def test_host_time_includes_planning_only_for_new_size(monkeypatch):
    """The mocked clock advances by 1 at each miss of the plan cache."""
    monkeypatch.setattr(new_sizes.time, "perf_counter", lambda: custom_op.get_plan.cache_info().misses)
    custom_op.get_plan.cache_clear()
    with tp.use_backend("kernels"):
        assert new_sizes.measure_host_seconds([(40, 48)], [(101, 77)], "db2", torch.float32, "meta") == [6, 0]


if __name__ == "__main__":
    print_variant_counts()
