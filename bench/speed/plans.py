"""The cases of the default, headline and full runs, in the order in which they are timed."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from triton_pool.bench.common.messages import strip_directories
from triton_pool.bench.speed import layers, models, shapes, targets
from triton_pool.bench.speed.cases import LAYOUTS, BenchmarkCase, Selection
from triton_pool.bench.speed.competitors import HANDWRITTEN, PACKAGES
from triton_pool.bench.speed.layers import (
    ALL_LAYERS,
    FUSED_RELU_LAYERS,
    GROUPED_CONV_LAYERS,
    PAPER_LAYERS,
    TWO_TAP_LAYERS,
)


class BenchmarkInput(NamedTuple):
    shape: str
    dtype: str
    layout: str


# The wavelet loss has no input, so it is a single case for any list of shapes.
_NO_INPUT = BenchmarkInput("none", "float32", "nchw")
_ANY_RANK_COMPETITORS = ("ptwt", *HANDWRITTEN)


def _make_inputs(
    shape_names: Iterable[str], dtypes: Iterable[str], layouts: Iterable[str] = LAYOUTS
) -> list[BenchmarkInput]:
    return list(itertools.starmap(BenchmarkInput, itertools.product(shape_names, dtypes, layouts)))


def _make_typical_inputs(*shape_names: str) -> list[BenchmarkInput]:
    """Return each shape as contiguous float32 and as channels_last bfloat16."""
    formats = [("float32", "nchw"), ("bfloat16", "channels_last")]
    return [BenchmarkInput(name, dtype, layout) for name in shape_names for dtype, layout in formats]


def make_cases(
    inputs: Iterable[BenchmarkInput], layer_names: Iterable[str], contenders: Iterable[str]
) -> list[BenchmarkCase]:
    """Return every supported combination. "torch_compiled" runs the layer's baselines instead of it."""
    cases = []
    for input_spec, name, contender in itertools.product(inputs, layer_names, contenders):
        if contender != "torch_compiled":
            cases.append(BenchmarkCase(*(_NO_INPUT if name == "loss" else input_spec), name, contender))
        elif baseline_name := layers.get_baseline_name(name):
            cases.append(BenchmarkCase(*input_spec, baseline_name, contender))
            if baseline_name == "max":
                cases.append(BenchmarkCase(*input_spec, "avg", contender))
    return [case for case in cases if case.is_supported]


def add_baselines(cases: Sequence[BenchmarkCase], on_gpu: bool) -> list[BenchmarkCase]:
    """Insert each case's baselines before it, drop duplicates, and move the headline's cases to the front."""
    headline_keys = {case.key for case in _make_headline_cases(on_gpu)}
    cases_by_key: dict[tuple, BenchmarkCase] = {}
    for case in sorted(cases, key=lambda case: case.key not in headline_keys):
        for layer, contender in (*case.list_baselines(), case.variant):
            required_case = dataclasses.replace(case, layer=layer, contender=contender)
            cases_by_key.setdefault(required_case.key, required_case)
    return list(cases_by_key.values())


def list_inputs(on_gpu: bool, selection: Selection) -> list[BenchmarkInput]:
    """Return the inputs of the default run. Here and below, each list in `selection` replaces a default."""
    return _make_inputs(
        selection.get("shape", ["vgg1", "odd", "lenet1"] if on_gpu else ["lenet1", "cpu"]),
        selection.get("dtype", ["float32", "bfloat16"] if on_gpu else ["float32"]),
        selection.get("layout", LAYOUTS),
    )


def list_layer_cases(on_gpu: bool, selection: Selection) -> list[BenchmarkCase]:
    own_contenders = ["ours", "reference"] if on_gpu else ["ours"]  # On a CPU, "ours" runs the reference.
    return make_cases(
        list_inputs(on_gpu, selection),
        selection.get("layer", [*PAPER_LAYERS, "loss"]),
        selection.get("contender", [*own_contenders, *PACKAGES, *HANDWRITTEN]),
    )


def list_first_call_cases(on_gpu: bool, selection: Selection) -> list[BenchmarkCase]:
    defaults: Selection = {
        "shape": ["vgg4" if on_gpu else "lenet1"],
        "dtype": ["float32"],
        "layout": ["nchw"],
        "layer": PAPER_LAYERS,
        "contender": ["ours"],
    }
    cases = list_layer_cases(on_gpu, {**defaults, **selection})
    return [dataclasses.replace(case, part="first_call") for case in cases]


def list_original_model_cases(model_spec: str, on_gpu: bool, selection: Selection) -> list[BenchmarkCase]:
    """Return a training case of the unmodified model for each input."""
    default = models.get_default_input(model_spec, on_gpu)
    model_name = strip_directories(model_spec)
    inputs = _make_inputs(
        [f"{model_name}@{shape}" for shape in selection.get("shape", ())] or [model_name],
        selection.get("dtype", [default.dtype]),
        selection.get("layout", [default.layout]),
    )
    return [
        BenchmarkCase(*input_spec, "max", "torch", "training", model_spec=model_spec) for input_spec in inputs
    ]


def list_replacement_layers(selection: Selection) -> list[str]:
    return [name for name in selection.get("layer", PAPER_LAYERS) if models.is_valid_replacement(name)]


def list_training_cases(model_spec: str, on_gpu: bool, selection: Selection) -> list[BenchmarkCase]:
    return [
        dataclasses.replace(model_case, layer=layer, contender=contender)
        for model_case in list_original_model_cases(model_spec, on_gpu, selection)
        for layer in list_replacement_layers(selection)
        for contender in selection.get("contender", ["ours"])
        if contender in models.TRAINING_CONTENDERS
    ]


def list_headline_inputs(on_gpu: bool) -> list[BenchmarkInput]:
    """Return a large, an odd-sized and a small feature map, in both layouts."""
    return _make_inputs(["vgg1", "odd", "lenet1"] if on_gpu else ["cpu", "cpu_odd", "lenet1"], ["bfloat16"])


def _make_headline_cases(on_gpu: bool) -> list[BenchmarkCase]:
    return make_cases(list_headline_inputs(on_gpu), PAPER_LAYERS, ["ours"])


def plan_headline_run(on_gpu: bool) -> list[BenchmarkCase]:
    return add_baselines(_make_headline_cases(on_gpu), on_gpu)


def plan_full_run(on_gpu: bool) -> list[BenchmarkCase]:
    other_cases = _list_full_gpu_cases() if on_gpu else _list_full_cpu_cases()
    return add_baselines(_make_headline_cases(on_gpu) + other_cases, on_gpu)


def _list_full_cpu_cases() -> list[BenchmarkCase]:
    inputs = _make_inputs(["lenet1", "cpu"], ["float32"])
    contiguous_input, channels_last_input = _make_inputs(["cpu"], ["float32"])
    other_rank_inputs = _make_inputs(["cpu_series", "cpu_volume"], ["float32"], ["nchw"])
    return [
        *make_cases(inputs, ALL_LAYERS, ["ours", *PACKAGES, *HANDWRITTEN]),
        *make_cases([contiguous_input], PAPER_LAYERS, ["ours_function", "ours_compiled", "torch_compiled"]),
        *make_cases([channels_last_input], ["det2"], ["ours_compiled"]),
        *list_training_cases("lenet5", False, {}),
        *make_cases(other_rank_inputs, TWO_TAP_LAYERS, ["ours", *_ANY_RANK_COMPETITORS]),
    ]


def _list_full_gpu_cases() -> list[BenchmarkCase]:
    """Cover every target, most important first. A full cross product would take too long to compile."""

    def make_own_cases(inputs: list[BenchmarkInput], layer_names: Iterable[str]) -> list[BenchmarkCase]:
        return make_cases(inputs, layer_names, ["ours"])

    def make_target_cases(inputs: list[BenchmarkInput]) -> list[BenchmarkCase]:
        names = [name for name in ALL_LAYERS if name not in GROUPED_CONV_LAYERS]
        return list(filter(targets.has_bandwidth_target, make_own_cases(inputs, names)))

    def make_training_cases(model_name: str, **selection: Sequence[str]) -> list[BenchmarkCase]:
        return list_training_cases(model_name, True, selection)

    # The targets are hardest to meet on the smallest maps that they apply to, odd widths and few channels.
    hardest_shapes = ("maps7", "maps14", "vgg3", "odd", "rgb")
    hardest_bfloat16 = _make_inputs(hardest_shapes, ["bfloat16"])
    large_inputs = _make_typical_inputs("vgg1")
    large_contiguous, large_channels_last = large_inputs
    large_bfloat16 = _make_inputs(["vgg1"], ["bfloat16"])
    other_rank_inputs = _make_inputs(["video", "volume", "stereo", "series"], ["bfloat16"])
    mono_and_mri = [BenchmarkInput("mono", "float32", "nchw"), BenchmarkInput("mri", "bfloat16", "nchw")]
    video_and_stereo = _make_inputs(["video", "stereo"], ["bfloat16"], ["nchw"])
    small_input = BenchmarkInput("lenet1", "float32", "nchw")
    competitors = ["reference_compiled", *PACKAGES]
    other_2d_layers = [
        name
        for name in ALL_LAYERS
        if name not in (*PAPER_LAYERS, *GROUPED_CONV_LAYERS) and layers.parse_layer(name).supports_rank(2)
    ]
    return [
        *make_cases(large_inputs, PAPER_LAYERS, ["ours", *competitors]),
        *make_target_cases(large_bfloat16),
        *make_own_cases(hardest_bfloat16, PAPER_LAYERS),
        *make_cases(large_bfloat16, FUSED_RELU_LAYERS, ["torch_compiled"]),
        *make_training_cases("vgg16", layer=PAPER_LAYERS + FUSED_RELU_LAYERS),
        *make_own_cases(other_rank_inputs, TWO_TAP_LAYERS),
        *make_target_cases(hardest_bfloat16),
        *make_cases(large_inputs, ["down_haar", "up_haar"], ["ours", "slices", "slices_compiled"]),
        *make_cases(large_inputs, GROUPED_CONV_LAYERS, ["ours", "grouped_conv"]),
        *make_training_cases(
            "block", layer=FUSED_RELU_LAYERS, contender=["ours_compiled", "reference_compiled"]
        ),
        *make_training_cases("vgg16", layer=FUSED_RELU_LAYERS, contender=["ours_compiled"]),
        *make_own_cases(_make_inputs(["vgg1"], ["float32", "bfloat16"]), ALL_LAYERS),
        *make_target_cases(_make_inputs(hardest_shapes, ["float32"])),
        *make_own_cases(_make_typical_inputs("stereo"), ["db4", "down_db2", "up_db4", "wavedec_db8", "db8"]),
        *make_own_cases(_make_typical_inputs("volume"), ["db2", "down_db2", "up_db4", "wavedec3_db2"]),
        *make_own_cases(mono_and_mri, TWO_TAP_LAYERS),
        *make_own_cases(_make_typical_inputs("resnet", "odd"), ALL_LAYERS),
        *make_target_cases(_make_inputs(["maps75", "five_bands"], ["bfloat16"])),
        *make_own_cases(_make_typical_inputs(*shapes.SMALL, *shapes.NETWORKS), PAPER_LAYERS),
        *make_cases(video_and_stereo, ["haar", "down_haar", "up_haar"], _ANY_RANK_COMPETITORS),
        *make_cases([large_contiguous], other_2d_layers[::2], competitors),
        *make_cases([large_channels_last], other_2d_layers[1::2], competitors),
        *make_cases([large_channels_last], GROUPED_CONV_LAYERS, ["grouped_conv_compiled"]),
        *make_cases(large_inputs, PAPER_LAYERS, ["torch_compiled"]),
        *make_cases(
            [large_contiguous], PAPER_LAYERS, ["ours_function", "ours_compiled", "torchwavelets_compiled"]
        ),
        *make_cases([small_input], PAPER_LAYERS, ["ours_function", "reference", *PACKAGES]),
        *make_own_cases(_make_inputs(["vgg1"], ["float16"]), PAPER_LAYERS),
        *make_own_cases(_make_inputs(shapes.SWEEP, ["float32"], ["nchw"]), PAPER_LAYERS),
        *make_cases([large_contiguous], [*PAPER_LAYERS, *other_2d_layers], ["reference"]),
        *make_training_cases("lenet5"),
        *make_training_cases("resnet18"),
        *list_first_call_cases(True, {"layer": [*PAPER_LAYERS, "det3", "db4", "scaled_db4", "adaptive8"]}),
    ]
