"""A seeded sample of the mutants with which `mutation_score.py` measures `check`."""

import inspect
import itertools

import pytest
from mutants import MUTATION_OPERATORS, generate_mutants
from mutation_score import (
    POOLS,
    MutantStatus,
    evaluate_mutants,
    find_exclusion_reason,
    find_first_failure,
    run_on_random_input,
)

from triton_pool.runtime import backend

pytestmark = pytest.mark.skipif(
    not backend.INTERPRETED, reason="on a GPU, a mutant would corrupt the process"
)


@pytest.mark.parametrize(("name", "count"), [("max", 6), ("mean", 6), ("determinant", 4)])
def test_check_kills_non_equivalent_mutants(name, count):
    scored = (
        (mutant, status)
        for mutant, status in evaluate_mutants(POOLS[name], input_count=3)
        if status in (MutantStatus.KILLED, MutantStatus.SURVIVED)
    )
    sample = list(itertools.islice(scored, count))
    descriptions = [mutant.description for mutant, _ in sample]
    assert [status for _, status in sample] == [MutantStatus.KILLED] * count, descriptions


def test_every_operator_generates_mutants_and_patches_are_reverted():
    pool = POOLS["mean"]
    mutants = generate_mutants(lambda: run_on_random_input(pool.function, 0))
    assert {mutant.operator for mutant in mutants} == set(MUTATION_OPERATORS)
    non_equivalent = next(mutant for mutant in mutants if find_exclusion_reason(pool, mutant, 1) is None)
    unchanged = non_equivalent._replace(source=inspect.getsource(non_equivalent.kernel.fn))
    assert find_exclusion_reason(pool, unchanged, 1) == MutantStatus.EQUIVALENT


def test_unset_argmax_is_detected_as_an_out_of_bounds_access(select_cases):
    select_cases("infinities")
    pool = POOLS["max"]
    mutants = generate_mutants(lambda: run_on_random_input(pool.function, 0))
    (unguarded,) = (mutant for mutant in mutants if mutant.description.endswith("(argmax >= 0)  ->  mask"))
    assert find_first_failure(pool) is None
    with unguarded.patch_kernel():
        assert find_first_failure(pool) == 0
