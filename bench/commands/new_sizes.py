"""`triton-pool sizes`: measure the compile and planning cost of new input sizes, on a three-level DWT."""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING
from unittest import mock

import torch

import triton_pool
from triton_pool.bench.commands.codegen import TARGETS, require_compiler
from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.speed.cases import DTYPES
from triton_pool.core import filter_banks
from triton_pool.runtime import backend
from triton_pool.testing.instrumentation import record_launches
from triton_pool.testing.outputs import collect_tensors

if TYPE_CHECKING:  # It imports Triton, whose absence `require_compiler` must be able to report.
    from triton_pool.runtime.launch import Launch

ImageSize = tuple[int, int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--wavelet", default="db4", help="default: db4")
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="default: float32")


def run(args: argparse.Namespace) -> int:
    require_compiler()
    try:
        filter_banks.serialize_wavelet(args.wavelet)
    except ValueError as error:
        raise UsageError(str(error)) from error
    dtype = getattr(torch, args.dtype)
    sizes = generate_random_sizes()

    launches_by_key = {launch.get_cache_key(): launch for launch in plan_launches(sizes, args.wavelet, dtype)}
    print(f"{len(sizes)} sizes take {len(launches_by_key)} kernel versions. The target is 16.", flush=True)
    with (
        tempfile.TemporaryDirectory() as empty_cache,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=empty_cache),
    ):
        max_compile_seconds = max(map(_time_compilation, launches_by_key.values()))
    print(f"The slowest compiles for sm_90 in {max_compile_seconds:.1f} s. The target is 2 s.", flush=True)

    if not torch.cuda.is_available():
        print("Host time is not measured, because PyTorch sees no GPU.")
        return 0
    new_seconds, cached_seconds = measure_host_seconds(
        sizes, generate_random_sizes(seed=1), args.wavelet, dtype, "cuda"
    )
    print(
        f"On the host, a new size takes {new_seconds * 1e6:.0f} µs and a cached one "
        f"{cached_seconds * 1e6:.0f} µs: {new_seconds / cached_seconds:.1f} times as long. "
        "The target is twice."
    )
    return 0


def generate_random_sizes(seed: int = 0) -> list[ImageSize]:
    generator = random.Random(seed)
    return [(generator.randint(200, 800), generator.randint(200, 800)) for _ in range(120)]


def plan_launches(sizes: Sequence[ImageSize], wavelet: str, dtype: torch.dtype) -> list["Launch"]:
    with backend.use_backend("kernels"), record_launches() as launches:
        for size in sizes:
            _time_both_passes(size, wavelet, dtype, "meta")
    return launches


def measure_host_seconds(
    warmup_sizes: Sequence[ImageSize],
    sizes: Sequence[ImageSize],
    wavelet: str,
    dtype: torch.dtype,
    device: str,
) -> list[float]:
    """Return the median host time of the first call with each of `sizes`, and that of the second call."""

    def measure_median(image_sizes: Sequence[ImageSize]) -> float:
        return statistics.median(_time_both_passes(size, wavelet, dtype, device) for size in image_sizes)

    measure_median(warmup_sizes)  # Loads the kernels.
    return [measure_median(sizes), measure_median(sizes)]


def _time_both_passes(size: ImageSize, wavelet: str, dtype: torch.dtype, device: str) -> float:
    """Return the seconds that the host takes to enqueue the forward and the backward pass."""
    x = torch.empty(1, 3, *size, dtype=dtype, device=device, requires_grad=True)
    if x.is_cuda:  # A full launch queue would block the host.
        torch.cuda.synchronize()
    start = time.perf_counter()
    bands = collect_tensors(triton_pool.wavedec2(x, wavelet, levels=3))
    torch.autograd.grad(bands, x, bands)
    return time.perf_counter() - start


def _time_compilation(launch: "Launch") -> float:
    start = time.perf_counter()
    launch.compile(TARGETS["sm_90"])
    return time.perf_counter() - start
