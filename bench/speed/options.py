"""The command-line options that select cases, for `triton-pool bench` and for pytest-benchmark.

An option that would have no effect is an error.
"""

import argparse
import dataclasses
import importlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from triton_pool.bench.common import system
from triton_pool.bench.common.messages import UsageError, log_message, strip_directories
from triton_pool.bench.speed import competitors, layers, models, plans, shapes
from triton_pool.bench.speed.cases import (
    CONTENDERS,
    DTYPES,
    LAYOUTS,
    PARTS,
    BenchmarkCase,
    CaseLabel,
    Selection,
    filter_cases,
)
from triton_pool.bench.speed.results import Run
from triton_pool.bench.speed.workload import is_output_detached
from triton_pool.runtime import backend

# Each is also an attribute of `CaseLabel`.
SELECTION_OPTIONS = ("shape", "dtype", "layout", "layer", "contender", "passes", "part", "model")


def add_arguments(parser: argparse.ArgumentParser, layers_only: bool = False) -> None:
    group = parser.add_argument_group(
        "cases", "Each list replaces its default in the default run, and filters any other run."
    )

    def add_list_option(name: str, help: str, metavar: str = "NAME", **kwargs: Any) -> None:
        group.add_argument(f"--{name}", nargs="+", action="extend", help=help, metavar=metavar, **kwargs)

    fixed_runs = group.add_mutually_exclusive_group()
    fixed_runs.add_argument("--full", action="store_true", help="every layer, shape and contender")
    fixed_runs.add_argument("--headline", action="store_true", help="the papers' four layers, in one table")
    shape_help = f"{shapes.SHAPE_SYNTAX}, or {', '.join(shapes.SHAPES)}"
    add_list_option("shape", shape_help, type=as_argument_type(validate_shape))
    layer_help = f"{layers.LAYER_SYNTAX}; then any options, as in sym4,mode=zero"
    add_list_option("layer", layer_help, type=as_argument_type(validate_layer))
    add_list_option("dtype", ", ".join(DTYPES), choices=DTYPES)
    add_list_option("layout", ", ".join(LAYOUTS), choices=LAYOUTS)
    add_list_option("contender", ", ".join(CONTENDERS), choices=CONTENDERS)
    add_list_option("passes", "forward or both (default: both)", choices=("forward", "both"))
    add_list_option("kernel", "your own pooling function", metavar="MODULE:FUNCTION")
    group.add_argument("--oracle", metavar="MODULE:FUNCTION", help="what --kernel must compute")
    if layers_only:
        parser.set_defaults(part=["layers"], model=None)
    else:
        add_list_option("part", ", ".join(PARTS), choices=PARTS)
        model_help = f"{', '.join(models.BUILT_IN_MODELS)} or MODULE:FUNCTION"
        add_list_option("model", model_help, type=as_argument_type(_validate_model))
    group.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU")
    group.add_argument(
        "--seconds",
        type=parse_positive_float,
        help="time spent on each timing (default: 0.02 on a GPU, 0.3 on a CPU)",
    )


def as_argument_type(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap `parse` so that argparse prints the message of its `ValueError` instead of a generic one."""

    def parse_argument(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_argument


@as_argument_type
def parse_positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"must be a positive number, got {text}")
    return float(text)


def validate_shape(text: str) -> str:
    shapes.parse_shape(text)
    return text


def validate_layer(text: str) -> str:
    """Return the normalized name of the layer, or raise `ValueError`."""
    layer = layers.parse_layer(text)
    if layer.kind in layers.BASELINE_LAYERS:
        raise ValueError(f"{text} is a baseline, and is timed automatically with the layers that need it")
    if layer.kind == "user":
        raise ValueError(f"{text} is not a triton_pool layer; pass your own function with --kernel")
    # The constructor validates the options. The transforms have no module, but take the modes of pooling.
    layers.build_module(layer._replace(kind="pool") if layer.kind in ("wavedec", "waverec") else layer)
    return layers.normalize_name(text)


def _validate_model(text: str) -> str:
    if text not in models.BUILT_IN_MODELS and ":" not in text:
        raise ValueError(
            f"{text!r} is neither MODULE:FUNCTION nor one of {', '.join(models.BUILT_IN_MODELS)}"
        )
    return text


def select_timing_device(name: str | None = None) -> torch.device:
    device = system.select_device(name)
    if device.type == "cuda" and backend.INTERPRETED:
        raise UsageError("TRITON_INTERPRET is set, so the GPU would run Triton's interpreter; unset it")
    return device


def get_timing_seconds(args: argparse.Namespace, device: torch.device) -> float:
    return args.seconds or (0.02 if device.type == "cuda" else 0.3)


def list_user_specs(args: argparse.Namespace) -> list[str]:
    """Return every MODULE:FUNCTION among the options."""
    values = [*(args.kernel or ()), args.oracle or "", *(args.model or ())]
    return [value for value in values if ":" in value]


def check_shapes_fit(args: argparse.Namespace, device: torch.device) -> None:
    """Every run needs memory for at least the input, its gradient and a copy."""
    itemsize = max(getattr(torch, name).itemsize for name in args.dtype or ["float32"])
    for shape in args.shape or ():
        system.check_memory(f"--shape {shape}", 3 * itemsize * math.prod(shapes.parse_shape(shape)), device)


def check_ranks(layer_names: Sequence[str], shape_names: Sequence[str]) -> None:
    """Raise `UsageError` if a layer supports none of the shapes, or no layer supports one of the shapes."""

    def is_supported(layer_name: str, shape: str) -> bool:
        return layers.parse_layer(layer_name).supports_rank(shapes.get_rank(shape))

    for layer_name, shape in itertools.product(layer_names, shape_names):
        is_layer_used = any(is_supported(layer_name, other) for other in shape_names)
        is_shape_used = any(is_supported(other, shape) for other in layer_names)
        if is_layer_used and is_shape_used:
            continue
        layer = layers.parse_layer(layer_name)
        causes = {"det": "determinant pooling", "wavedec": "that transform", "waverec": "that transform"}
        cause = causes.get(layer.kind, "that stride")
        rank = layer.required_rank or 0
        raise UsageError(
            f"--layer {layer_name} doesn't take the {shapes.get_rank(shape)}-D shape {shape}: "
            f"{cause} is {rank}-D only, and needs a --shape of {rank + 2} sizes"
        )


def select_cases(args: argparse.Namespace, device: torch.device) -> list[BenchmarkCase]:
    """Return the cases of a new run, in the order in which they are timed."""
    selection = _get_selection(args)
    check_shapes_fit(args, device)
    if bool(args.kernel) != bool(args.oracle):
        raise UsageError("--kernel and --oracle go together: a kernel is checked before it is timed")
    if args.full or args.headline:
        cases = _filter_fixed_run(args, selection, on_gpu=device.type == "cuda")
        hint = "leave out --full and --headline to time any combination"
    else:
        cases = _plan_default_run(args, selection, device)
        hint = "not every contender has every layer, and a model takes only det2 and wavelet pools"
    _check_options_match(cases, selection, hint)
    if any(case.model in models.TORCHVISION_MODELS for case in cases):
        importlib.import_module("torchvision")  # If it is missing, fail before the run starts.
    return _drop_missing_packages(cases, args.contender or ())


def select_results(run: Run, args: argparse.Namespace) -> Run:
    """Return the rows of a stored run that the options select."""
    selection = _get_selection(args)
    results = list(run.results.values())
    if args.headline:
        headline_keys = {case.key for case in plans.plan_headline_run(run.on_gpu)}
        results = [result for result in results if result.key in headline_keys]
        if not results:
            raise UsageError("these results have no row of the headline")
    results = filter_cases(results, selection)
    _check_options_match(results, selection, "these results have no such row")
    return Run(run.environments, results)


def _get_selection(args: argparse.Namespace) -> Selection:
    return {option: getattr(args, option) for option in SELECTION_OPTIONS if getattr(args, option)}


def _filter_fixed_run(args: argparse.Namespace, selection: Selection, on_gpu: bool) -> list[BenchmarkCase]:
    if args.kernel:
        raise UsageError("--full and --headline are fixed lists, so leave them out to time a --kernel")
    check_ranks(args.layer or (), args.shape or ())
    cases = plans.plan_full_run(on_gpu) if args.full else plans.plan_headline_run(on_gpu)
    if args.model and not args.part:  # Then --model filters only the cases that have a model.
        cases = [case for case in cases if case.model in (None, *args.model)]
        selection = {option: values for option, values in selection.items() if option != "model"}
    return filter_cases(cases, selection)


def _plan_default_run(
    args: argparse.Namespace, selection: Selection, device: torch.device
) -> list[BenchmarkCase]:
    on_gpu = device.type == "cuda"
    parts = args.part or _get_default_parts(args, selection, on_gpu)
    inputs = plans.list_inputs(on_gpu, selection)
    if args.kernel and "layers" not in parts:
        raise UsageError("--kernel is timed in the part `layers`, which this run doesn't have")
    if args.layer and ("layers" in parts or "first_call" in parts):
        check_ranks(args.layer, [input_spec.shape for input_spec in inputs])

    cases = []
    pass_modes = args.passes or ["both"]
    if args.kernel:
        cases += _list_user_kernel_cases(args, inputs)
        cases += plans.list_layer_cases(
            on_gpu, {"layer": layers.PAPER_LAYERS, "contender": ["ours"], **selection}
        )
        pass_modes = _select_user_kernel_passes(args, inputs[0], device)
    elif "layers" in parts:
        cases += plans.list_layer_cases(on_gpu, selection)
    for model_spec in args.model or ["lenet5"]:
        cases += _list_model_cases(model_spec, parts, selection, device)
    if "first_call" in parts:
        cases += plans.list_first_call_cases(on_gpu, selection)
    cases = [
        dataclasses.replace(case, passes=passes)
        for passes, case in itertools.product(pass_modes, cases)
        if passes == "both" or case.part != "training"
    ]
    return plans.add_baselines(cases, on_gpu)


def _get_default_parts(args: argparse.Namespace, selection: Selection, on_gpu: bool) -> list[str]:
    if args.model:
        return ["pools", "training", "layers"] if args.kernel else ["pools", "training"]
    if selection or args.kernel:
        return ["layers"]
    return ["layers", "training", "first_call"] if on_gpu else ["layers", "training"]


def _list_user_kernel_cases(
    args: argparse.Namespace, inputs: list[plans.BenchmarkInput]
) -> list[BenchmarkCase]:
    return [
        BenchmarkCase(
            shape, dtype, layout, strip_directories(spec), "user", kernel_spec=spec, oracle_spec=args.oracle
        )
        for shape, dtype, layout in inputs
        for spec in args.kernel
    ]


def _select_user_kernel_passes(
    args: argparse.Namespace, input_spec: plans.BenchmarkInput, device: torch.device
) -> list[str]:
    """A kernel without a gradient makes the whole run forward only."""
    for case in _list_user_kernel_cases(args, [input_spec]):
        if is_output_detached(case, device):
            if "both" in (args.passes or ()):
                raise UsageError(f"the output of {case.layer} has no gradient; use --passes forward")
            log_message(f"The output of {case.layer} has no gradient, so only forward is timed.")
            return ["forward"]
    return args.passes or ["both"]


def _list_model_cases(
    model_spec: str, parts: Sequence[str], selection: Selection, device: torch.device
) -> list[BenchmarkCase]:
    if ":" in model_spec and "shape" not in selection:
        raise UsageError(f"--model {model_spec} needs --shape, the size of its input")
    layer_names = plans.list_replacement_layers(selection)
    if not layer_names or ("pools" not in parts and "training" not in parts):
        return []
    on_gpu = device.type == "cuda"
    cases = []
    for model_case in plans.list_original_model_cases(model_spec, on_gpu, selection):
        # Called for either part, because it runs the model and so reports a bad input before the run starts.
        pool_cases = models.list_pool_cases(model_case, layer_names, device)
        if "pools" in parts and "ours" in selection.get("contender", ["ours"]):
            cases += pool_cases
    if "training" in parts:
        cases += plans.list_training_cases(model_spec, on_gpu, selection)
    return cases


def _check_options_match(labels: Sequence[CaseLabel], selection: Selection, hint: str) -> None:
    for option, values in selection.items():
        for value in values:
            if not any(label.matches_option(option, value) for label in labels):
                unmatched = f"--{option} {value}" if labels or len(selection) == 1 else "these options"
                raise UsageError(f"no case matches {unmatched}: {hint}")


def _drop_missing_packages(
    cases: list[BenchmarkCase], requested_contenders: Sequence[str]
) -> list[BenchmarkCase]:
    for package in sorted(competitors.PACKAGES.keys() & {case.provider for case in cases}):
        if failure := competitors.get_import_failure(package):
            if any(contender.startswith(package) for contender in requested_contenders):
                raise UsageError(f"{package} is {failure}; install the extra with: pip install '.[peers]'")
            log_message(f"Skipping {package}, which is {failure}.")
            cases = [case for case in cases if case.provider != package]
    return cases
