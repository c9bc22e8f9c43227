"""The benchmark's cases for pytest-benchmark: `pytest --pyargs triton_pool.bench.speed.pytest_suite`.

The environment variable TRITON_POOL_BENCH selects the cases, with the options of `triton-pool bench`.
"""

import argparse
import os
import shlex
from typing import Any, NoReturn

import pytest

from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.speed import environments, measurement, options, timing
from triton_pool.bench.speed.cases import BenchmarkCase
from triton_pool.bench.speed.workload import (
    GPU_REQUIRED_NOTE,
    GpuRequiredError,
    build_workload,
    forbid_user_kernels_on_cpu,
    use_native_backend,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


try:
    _parser = _Parser(add_help=False)
    options.add_arguments(_parser, layers_only=True)
    ARGS = _parser.parse_args(shlex.split(os.environ.get("TRITON_POOL_BENCH", "")))
    DEVICE = options.select_timing_device(ARGS.device)
    ENVIRONMENT = environments.collect_run_environment(DEVICE, user_specs=options.list_user_specs(ARGS))
    CASES = options.select_cases(ARGS, DEVICE)
except (UsageError, ValueError) as error:  # `shlex` raises ValueError for an unclosed quote.
    raise pytest.Collector.CollectError(f"TRITON_POOL_BENCH: {error}") from None


def _format_test_id(case: BenchmarkCase) -> str:
    """pytest-benchmark matches saved results by this ID, so it must not change."""
    return "-".join(str(case).split())


@pytest.mark.parametrize("case", CASES, ids=_format_test_id)
def test_speed(benchmark: Any, case: BenchmarkCase) -> None:
    """pytest-benchmark measures wall time. The other metrics are stored in its `extra_info`."""

    def run_and_synchronize() -> None:
        workload.run_both_passes()
        timing.synchronize_device(DEVICE)

    with use_native_backend(DEVICE), forbid_user_kernels_on_cpu(case, DEVICE):
        try:
            workload = build_workload(case, DEVICE)
        except GpuRequiredError:
            pytest.skip(GPU_REQUIRED_NOTE)
        metrics = measurement.measure_workload(
            case, workload, DEVICE, options.get_timing_seconds(ARGS, DEVICE)
        )
        benchmark.group = f"{DEVICE.type} {case.shape} {case.dtype} {case.layout} {case.passes}"
        benchmark.extra_info.update(
            case.get_label_fields() | measurement.describe_layer_input(case) | metrics
        )
        benchmark.extra_info.update(device=DEVICE.type, environment=ENVIRONMENT)
        benchmark(run_and_synchronize)
