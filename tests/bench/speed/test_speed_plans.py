"""The cases of the default and full runs, and their order."""

import itertools

import pytest

from triton_pool.bench.speed import layers, measurement, plans, results, runner, shapes
from triton_pool.bench.speed.cases import CONTENDERS, LAYOUTS, BenchmarkCase, filter_cases

FULL_RUN = plans.plan_full_run(on_gpu=True)
DEFAULT_RUN = plans.add_baselines(plans.list_layer_cases(True, {}), on_gpu=True)
IMAGE_CASES = [case for case in FULL_RUN if case.part == "layers" and case.rank == 2]
IMAGE_LAYERS = [
    name for name in layers.ALL_LAYERS if name != "loss" and layers.parse_layer(name).supports_rank(2)
]


def is_large(case):
    return measurement.describe_layer_input(case)["input_bytes"] >= results.MIN_LARGE_BYTES


@pytest.mark.parametrize("layer", IMAGE_LAYERS)
def test_full_run_covers_each_layer_on_large_inputs_of_every_format(layer):
    large_cases = [case for case in IMAGE_CASES if case.variant == (layer, "ours") and is_large(case)]
    formats = {(case.dtype, case.layout) for case in large_cases}
    assert formats >= set(itertools.product(["float32", "bfloat16"], LAYOUTS))
    assert len({case.shape for case in large_cases if case.size[3] % 2 == 0}) >= 2
    assert any(case.size[3] % 2 for case in large_cases)


def test_full_run_covers_every_contender_and_every_shape_of_the_paper_layers():
    assert {case.contender for case in FULL_RUN} == {"torch", *CONTENDERS}
    pairs = itertools.product(shapes.SHAPES.keys() - shapes.CPU.keys(), layers.PAPER_LAYERS)
    expected = {(shape, layer) for shape, layer in pairs if layer != "det2" or shapes.get_rank(shape) == 2}
    assert {(case.shape, case.layer) for case in FULL_RUN if case.contender == "ours"} >= expected
    large_shapes = ("maps14", "rgb", *shapes.SEQUENCES, *shapes.VOLUMES)
    assert all(is_large(case) for case in FULL_RUN if case.shape in large_shapes)


@pytest.mark.parametrize("cases", [FULL_RUN, DEFAULT_RUN], ids=["full", "default"])
def test_first_batch_is_the_headline(cases):
    batch = runner.split_into_batches(cases, on_gpu=True)[0]
    layer_names = ["copy", "max", "avg", *layers.PAPER_LAYERS]
    expected = itertools.product(["vgg1", "odd", "lenet1"], ["bfloat16"], LAYOUTS, layer_names)
    assert [(case.shape, case.dtype, case.layout, case.layer) for case in batch] == list(expected)
    assert {case.shape for case in batch if is_large(case)} == {"vgg1", "odd"}


def test_second_batch_has_the_competitors_and_batches_keep_every_case():
    batches = runner.split_into_batches(FULL_RUN, on_gpu=True)
    assert {case.contender for case in batches[1]} >= {"reference_compiled", "ptwt", "torchwavelets"}
    assert [case for batch in batches for case in batch] == FULL_RUN
    assert max(map(len, batches)) <= runner.MAX_CASES_PER_BATCH


def test_every_case_follows_its_baselines():
    indices = {case.key: index for index, case in enumerate(FULL_RUN)}
    for case in FULL_RUN:
        if case.contender != "torch":
            for variant in case.list_baselines():
                assert indices[case.input_key, variant] <= indices[case.key], case


def test_selection_filters_the_full_run_and_keeps_the_baselines():
    selected = filter_cases(FULL_RUN, {"layer": ["db4"], "shape": ["odd"], "dtype": ["float32"]})
    assert [case.layer for case in selected] == ["copy", "max", "avg", "db4"]


def test_selection_replaces_the_defaults_of_the_default_run():
    selection = {"shape": ["2x3x9x9"], "layer": ["det3"], "dtype": ["float16"], "contender": ["ours"]}
    expected = [BenchmarkCase("2x3x9x9", "float16", layout, "det3", "ours") for layout in LAYOUTS]
    assert plans.list_layer_cases(True, selection) == expected


def test_ptwt_is_the_only_package_timed_with_learned_filters():
    assert {case.provider for case in FULL_RUN if case.layer == "adaptive2"} == {"ours", "reference", "ptwt"}
