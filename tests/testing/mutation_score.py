"""Measures how many mutants of three correct pools `check` kills. docs/testing.md has the command."""

import collections
import contextlib
import enum
import functools
import itertools
import random
import signal
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import correct_kernels
import torch
from mutants import Mutant, generate_mutants

import triton_pool
from triton_pool.runtime import backend
from triton_pool.testing.api import DTYPES
from triton_pool.testing.instrumentation import enable_sanitizers
from triton_pool.testing.runner import FunctionUnderTest
from triton_pool.testing.tolerances import are_equal

MIN_SCORE = 0.95
RANDOM_INPUT_COUNT = 50
# In seconds of CPU time. A mutant that exceeds one counts as an infinite loop.
INPUT_TIMEOUT = 3
CHECK_TIMEOUT = 180


class MutantStatus(enum.StrEnum):
    """Only killed and surviving mutants count toward the score."""

    KILLED = "killed"
    SURVIVED = "survived"
    EQUIVALENT = "equivalent"
    RAISED = "raised"
    TIMED_OUT = "timed out"


class Pool(NamedTuple):
    function: Callable
    oracle: Callable
    max_mutants: int | None = None


POOLS = {
    "max": Pool(correct_kernels.MaxPool.apply, correct_kernels.max_pool_oracle),
    "mean": Pool(correct_kernels.MeanPool.apply, correct_kernels.mean_pool_oracle),
    "determinant": Pool(triton_pool.det_pool2d, triton_pool.reference.det_pool2d, max_mutants=50),
}


def make_random_input(seed: int) -> torch.Tensor:
    """The distribution is independent of the cases of `check`, so that it can find what they miss."""
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    shape = [rng.randint(1, 3), rng.randint(1, 4), rng.randint(2, 17), rng.randint(2, 17)]
    if rng.random() < 0.3:
        shape[rng.randrange(4)] = rng.choice([8, 16, 32, rng.randint(20, 300)])
    steps = [rng.choice([1, 1, 1, 1, 1, 2]) for _ in shape]
    buffer_shape = [size * step for size, step in zip(shape, steps, strict=True)]

    x = torch.randn(buffer_shape, generator=generator, dtype=torch.float64)
    if rng.random() < 0.2:
        x = x.round()
    x = x * rng.choice([1, 1, 1, 1e-3, 30, 3e4]) + rng.choice([0, 0, -3, 100])
    if rng.random() < 0.25:
        nonfinite_mask = torch.rand(x.shape, generator=generator) < rng.choice([0.05, 0.5, 0.95])
        x[nonfinite_mask] = rng.choice([torch.nan, torch.inf, -torch.inf])

    x = x.to(rng.choice(DTYPES))
    x = x.contiguous(memory_format=rng.choice([torch.contiguous_format, torch.channels_last]))
    return x[tuple(slice(None, None, step) for step in steps)]


def run_on_random_input(function: Callable, seed: int) -> list[torch.Tensor]:
    """Return the output, and the gradient if the input is finite."""
    x = make_random_input(seed).requires_grad_()
    with enable_sanitizers():
        y = function(x)
        dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(y)
        (dx,) = torch.autograd.grad(y, x, dy)
    return [y.detach(), dx] if x.isfinite().all() else [y.detach()]


get_unmutated_results = functools.cache(run_on_random_input)


class MutantTimeout(BaseException):
    """It is not an `Exception`, because the interpreter would wrap one."""


@contextlib.contextmanager
def limit_cpu_time(seconds: float) -> Iterator[None]:
    def raise_timeout(*_: Any) -> None:
        raise MutantTimeout

    previous_handler = signal.signal(signal.SIGVTALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


def find_exclusion_reason(pool: Pool, mutant: Mutant, input_count: int) -> MutantStatus | None:
    """Return None if the mutant counts: it changes a bit of some result, or accesses memory out of bounds."""
    for seed in range(input_count):
        expected = get_unmutated_results(pool.function, seed)
        try:
            with mutant.patch_kernel(), limit_cpu_time(INPUT_TIMEOUT):
                if not all(map(are_equal, run_on_random_input(pool.function, seed), expected)):
                    return None
        except Exception as error:
            return None if "outside its tensors" in str(error) else MutantStatus.RAISED
    return MutantStatus.EQUIVALENT


def generate_case_statuses(pool: Pool) -> Iterator[str]:
    """Run a default `check` lazily. Each dtype's first case runs early, as it detects reduced precision."""
    target = FunctionUnderTest(pool.function, pool.oracle, torch.device("cpu"))
    runs_by_dtype = [target.run_cases(dtype, dtype == DTYPES[0]) for dtype in DTYPES]
    return (run.outcome.status for run in itertools.chain(map(next, runs_by_dtype), *runs_by_dtype))


def find_first_failure(pool: Pool) -> int | None:
    statuses = generate_case_statuses(pool)
    return next((index for index, status in enumerate(statuses) if status == "FAILED"), None)


def evaluate_mutants(
    pool: Pool, input_count: int = RANDOM_INPUT_COUNT
) -> Iterator[tuple[Mutant, MutantStatus]]:
    """Yield the pool's mutants in a seeded random order."""
    get_unmutated_results(pool.function, 0)  # This package's kernels are imported at their first launch.
    mutants = generate_mutants(
        lambda: [run_on_random_input(pool.function, seed) for seed in range(min(input_count, 20))]
    )
    random.Random(0).shuffle(mutants)
    unmutated_statuses = generate_case_statuses(pool)
    verified_case_count = 0
    for mutant in mutants[: pool.max_mutants]:
        try:
            status = find_exclusion_reason(pool, mutant, input_count)
            if status is None:
                with mutant.patch_kernel(), limit_cpu_time(CHECK_TIMEOUT):
                    failure_index = find_first_failure(pool)
                status = MutantStatus.SURVIVED if failure_index is None else MutantStatus.KILLED
                while failure_index is not None and verified_case_count <= failure_index:
                    assert next(unmutated_statuses) != "FAILED", "the pool fails without a mutation"
                    verified_case_count += 1
        except MutantTimeout:
            status = MutantStatus.TIMED_OUT
        yield mutant, status


def main() -> None:
    if not backend.INTERPRETED:
        raise SystemExit("Set TRITON_INTERPRET=1: on a GPU, a mutant would corrupt the process.")
    torch.set_num_threads(1)
    totals: collections.Counter[str] = collections.Counter()
    for name, pool in POOLS.items():
        counts: collections.Counter[str] = collections.Counter()
        for mutant, status in evaluate_mutants(pool):
            counts[status.value] += 1
            print(f"  {status}: {mutant.operator}, in {mutant.description}", flush=True)
        print(f"{name}: {dict(counts)}", flush=True)
        totals += counts
    killed_count = totals[MutantStatus.KILLED]
    scored_count = killed_count + totals[MutantStatus.SURVIVED]
    print(f"check killed {killed_count} of the {scored_count} non-equivalent mutants. All: {dict(totals)}")
    raise SystemExit(killed_count < MIN_SCORE * scored_count)


if __name__ == "__main__":
    main()
