"""`triton-pool train`: trains the runs of a recipe, or prints the tables of stored results."""

import argparse
import dataclasses
import functools
import os
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from triton_pool.bench.common import system
from triton_pool.bench.common.messages import UsageError, escape_text, log_message
from triton_pool.bench.experiments.datasets import NAMED_DATASETS, DataOptions, Dataset, load_dataset
from triton_pool.bench.experiments.models import ARCHITECTURES, expand_pooling
from triton_pool.bench.experiments.options import make_number_parser, parse_positive_int
from triton_pool.bench.experiments.poolings import (
    DEFAULT_GRAD_SCALE,
    POOLING_KINDS,
    UNCHANGED,
    check_pooling_supported,
    has_learned_filters,
    normalize_pooling,
)
from triton_pool.bench.experiments.results import PaperResult, TrainingResult, load_results, save_result
from triton_pool.bench.experiments.saved_models import refresh_saved_model, save_model
from triton_pool.bench.experiments.settings import NO_CONVERSION, RECIPES, Settings, Sweep
from triton_pool.bench.experiments.tables import print_tables
from triton_pool.bench.experiments.training import AUGMENTATIONS, RunProgress, train_models
from triton_pool.bench.experiments.user_model import (
    DEFAULT_POOLINGS,
    UserModelBuilder,
    load_model_function,
    normalize_layer_option,
)

type _Plan = dict[Settings, PaperResult | None]  # Each run, and the published result of its row.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parse_nonnegative_float = make_number_parser(float, minimum=0)
    parser.add_argument("recipe", nargs="?", choices=RECIPES, metavar="RECIPE", help=", ".join(RECIPES))

    # The destinations of this group are the fields of `DataOptions`.
    add = parser.add_argument_group("data").add_argument
    add("--data", help=f"{', '.join(NAMED_DATASETS)}, or a directory of IDX files or of class directories")
    add("--data-root", type=Path, default=Path("data"), help="directory of named datasets (default: data)")
    add("--download", action="store_true", help="fetch a named dataset that is missing")
    add("--size", type=parse_positive_int, help="scale and centre-crop image files to this many pixels")
    add("--test-data", type=Path, help="class directories to test on; --data is then the training split")
    add(
        "--folders-are-classes",
        action="store_true",
        dest="directories_are_classes",
        help="treat each subdirectory of --data as a class",
    )

    # An option whose destination is a field of `Settings` overrides that field.
    add = parser.add_argument_group("overrides of the recipe").add_argument
    add("--model", help=f"{', '.join(ARCHITECTURES)}; or FILE.py:FUNCTION, which takes the number of classes")
    add(
        "--pooling",
        nargs="+",
        dest="poolings",
        help=f"{', '.join(POOLING_KINDS)}; a wavelet, as in db2 or scaled_wavelet:db2; or a mixture, det,max",
    )
    add("--seeds", type=parse_positive_int, help="number of runs per pooling, with seeds 0, 1, ...")
    add("--epochs", type=parse_positive_int)
    add("--batch-size", type=parse_positive_int)
    add("--lr", type=parse_nonnegative_float, help="learning rate")
    add("--lr-decay", type=parse_nonnegative_float, help="factor on the learning rate after each epoch")
    add(
        "--lr-drops",
        action=argparse.BooleanOptionalAction,
        help="divide the learning rate by 10 at 1/2 and at 5/6 of the run",
    )
    add("--momentum", type=parse_nonnegative_float)
    add("--weight-decay", type=parse_nonnegative_float)
    add(
        "--standardize",
        action=argparse.BooleanOptionalAction,
        help="scale each channel to mean 0 and standard deviation 1, instead of to [0, 1]",
    )
    add("--augment", choices=AUGMENTATIONS)
    add("--bfloat16", action="store_true", help="run the model under bfloat16 autocast")
    add(
        "--grad-scale",
        type=parse_nonnegative_float,
        default=DEFAULT_GRAD_SCALE,
        help=f"factor on the gradient of learned filters (default: {DEFAULT_GRAD_SCALE})",
    )

    add = parser.add_argument_group("converting your own model").add_argument
    add("--convolutions", action="store_true", help="also convert convolutions of stride 2")
    add("--fuse-relu", action="store_true", help="fuse each ReLU with the pooling layer that follows it")
    add(
        "--layer-options",
        nargs="+",
        default=[],
        metavar="NAME=VALUE",
        help="arguments of the new layers, as in mode=reflect",
    )

    add = parser.add_argument_group("running").add_argument
    add("--device", choices=("cpu", "cuda"), help="default: cuda if it is available")
    add(
        "--graphs",
        action=argparse.BooleanOptionalAction,
        help="replay each step as a CUDA graph (default: on for built-in models)",
    )
    add(
        "--side-by-side",
        type=parse_positive_int,
        default=1,
        dest="concurrent_runs",
        metavar="N",
        help="train N runs concurrently; intended for small models on a GPU",
    )

    add = parser.add_argument_group("results").add_argument
    add("--out", type=Path, help="directory for the results (default: results/RECIPE)")
    add("--save", action="store_true", help="save each trained model next to its result")
    add(
        "--report", nargs="+", type=Path, metavar="PATH", help="only print the tables of these stored results"
    )
    add("--markdown", action="store_true", help="print the tables as Markdown")


def run(args: argparse.Namespace) -> int:
    if args.report:
        results = load_results(args.report)
        if not results:
            raise UsageError(f"no result files of training runs in {', '.join(map(str, args.report))}")
    elif args.recipe or args.data:
        results = _run_recipe(args, args.recipe or "custom")
    else:
        raise UsageError(f"name a recipe ({', '.join(RECIPES)}), or pass --data or --report")
    print_tables(results, args.markdown)
    return 0


def _run_recipe(args: argparse.Namespace, recipe: str) -> list[TrainingResult]:
    plan = _plan_runs(args, recipe)
    first_run = next(iter(plan))  # All runs of a recipe share their dataset and model.
    device = system.select_device(args.device)
    output_directory = args.out or Path("results", recipe)
    model_function = load_model_function(args.model) if _is_user_model(args.model) else None
    data_options = DataOptions(**{name: getattr(args, name) for name in DataOptions._fields})
    try:
        dataset = load_dataset(data_options._replace(data=first_run.data), device)
        builder = None
        model_checksum = ""
        if model_function:
            builder = UserModelBuilder(
                model_function.function, first_run.model, dataset.image_shape, dataset.class_count
            )
            model_checksum = builder.compute_checksum(model_function.source)
            _report_conversions(plan, builder)
        plan = {
            replace(
                settings, data=dataset.name, data_checksum=dataset.checksum, model_checksum=model_checksum
            ): paper
            for settings, paper in plan.items()
        }
        output_directory.mkdir(parents=True, exist_ok=True)
        if not os.access(output_directory, os.W_OK):
            raise PermissionError("the directory is read-only")
        return _train_missing_runs(plan, dataset, builder, output_directory, args)
    except torch.OutOfMemoryError as error:
        raise UsageError("the GPU is out of memory; lower --batch-size, --size or --side-by-side") from error
    except OSError as error:
        raise UsageError(f"cannot store results in {output_directory}: {error}") from error


def _plan_runs(args: argparse.Namespace, recipe: str) -> _Plan:
    """Apply the command-line overrides to `recipe`, and validate the runs before any data is read."""
    overrides = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(Settings)}
    overrides["layer_options"] = " ".join(sorted(map(normalize_layer_option, args.layer_options)))
    is_user_model = _is_user_model(args.model)
    if is_user_model:
        overrides["model"] = Path(args.model).name  # Result files get shared, so they contain no directories.
    given_overrides = {name: value for name, value in overrides.items() if value is not None}
    plan: _Plan = {}
    for sweep in RECIPES[recipe]:
        shared_settings = replace(sweep.settings, **given_overrides)
        _check_model_options(shared_settings, args.concurrent_runs, is_user_model)
        default_poolings = DEFAULT_POOLINGS if is_user_model else sweep.paper_accuracies
        # Seeds are the outer loop, so that an interrupted sweep has a result for every pooling.
        for seed in range(args.seeds or sweep.seed_count):
            for pooling in map(normalize_pooling, args.poolings or default_poolings):
                check_pooling_supported(pooling, is_user_model)
                if not is_user_model:
                    expand_pooling(shared_settings.model, pooling)  # Validates the length of a mixture.
                settings = _reset_unused_settings(replace(shared_settings, pooling=pooling, seed=seed))
                plan[settings] = _get_paper_result(sweep, settings)
    return plan


def _reset_unused_settings(settings: Settings) -> Settings:
    """Reset the fields that have no effect with `settings.pooling`, so that equal runs share one file."""
    if not has_learned_filters(settings.pooling):
        settings = replace(settings, grad_scale=1.0)
    if settings.pooling == UNCHANGED:
        settings = replace(settings, **NO_CONVERSION)
    return settings


def _get_paper_result(sweep: Sweep, settings: Settings) -> PaperResult | None:
    accuracy = sweep.paper_accuracies.get(settings.pooling)
    if accuracy is None or settings.model != sweep.settings.model:
        return None
    return PaperResult(data=sweep.settings.data, epochs=sweep.settings.epochs, accuracy=accuracy)


def _is_user_model(model: str | None) -> bool:
    if model is None or model in ARCHITECTURES:
        return False
    if ":" not in model:
        raise UsageError(
            f"--model must be one of {', '.join(ARCHITECTURES)} or FILE.py:FUNCTION, got {model!r}"
        )
    return True


def _check_model_options(settings: Settings, concurrent_runs: int, is_user_model: bool) -> None:
    may_use_dropout = is_user_model or ARCHITECTURES[settings.model].has_dropout
    if concurrent_runs > 1 and may_use_dropout:
        raise UsageError(
            f"{settings.model} can't run --side-by-side: the runs would share dropout's random generator"
        )
    if is_user_model:
        return
    min_batch_size = ARCHITECTURES[settings.model].min_batch_size
    if settings.batch_size < min_batch_size:
        raise UsageError(
            f"{settings.model} needs a --batch-size of {min_batch_size} or more, got {settings.batch_size}"
        )
    if settings != replace(settings, **NO_CONVERSION):
        raise UsageError("--convolutions, --fuse-relu and --layer-options are for --model FILE.py:FUNCTION")


def _report_conversions(plan: _Plan, builder: UserModelBuilder) -> None:
    """Print the conversion report of each pooling, and raise UsageError if one replaces no layer."""
    settings_by_pooling = {settings.pooling: settings for settings in plan if settings.pooling != UNCHANGED}
    for pooling, settings in settings_by_pooling.items():
        report = builder.build_converted(settings).report
        for line in f"{pooling}: {report}".splitlines():
            log_message(line)
        if not report.replaced:
            hint = "" if settings.convolutions else "; --convolutions also converts convolutions of stride 2"
            raise UsageError(f"{pooling} replaces nothing in {settings.model}{hint}")


def _train_missing_runs(
    plan: _Plan,
    dataset: Dataset,
    builder: UserModelBuilder | None,
    output_directory: Path,
    args: argparse.Namespace,
) -> list[TrainingResult]:
    """Train the runs that `output_directory` lacks, and return the results of all planned runs."""
    results = [result for result in load_results([output_directory]) if result.settings in plan]
    stored_runs = {result.settings for result in results}
    complete_runs = stored_runs
    on_trained = None
    if args.save:
        on_trained = functools.partial(save_model, directory=output_directory)
        saved_runs = {
            settings for settings in plan if refresh_saved_model(settings, dataset, output_directory)
        }
        diverged_runs = {result.settings for result in results if result.diverged_in_epoch}
        complete_runs = (stored_runs & saved_runs) | diverged_runs  # A diverged run has no model to save.
    missing_runs = [settings for settings in plan if settings not in complete_runs]
    use_graphs = args.graphs
    if use_graphs is None:
        use_graphs = builder is None  # A user model may synchronize with the host, which a graph forbids.
    environment = system.collect_environment(dataset.device)

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    console.print(dataset.summary)
    console.print(
        f"{len(complete_runs)} of {len(plan)} runs are already in {escape_text(str(output_directory))}"
    )
    with Progress(console=console, transient=True) as progress:
        overall_task = progress.add_task("all runs", total=len(plan), completed=len(complete_runs))
        for start in range(0, len(missing_runs), args.concurrent_runs):
            group = missing_runs[start : start + args.concurrent_runs]
            tasks = {settings: progress.add_task(_format_run_label(settings), total=1) for settings in group}
            for event in train_models(group, dataset, use_graphs, builder, on_trained):
                if isinstance(event, RunProgress):
                    progress.update(tasks[event.settings], completed=event.completed_fraction)
                    continue
                result = event
                result.paper = plan[result.settings]
                result.environment |= environment | {"side_by_side": len(group)}
                if result.settings not in stored_runs:  # A stored run is repeated only to save its model.
                    save_result(result, output_directory)
                    results.append(result)
                progress.remove_task(tasks[result.settings])
                progress.advance(overall_task)
                outcome = "diverged" if result.accuracy is None else f"{result.accuracy:.2f}%"
                console.print(f"{_format_run_label(result.settings)}: {outcome} ({result.seconds:.1f} s)")
    return results


def _format_run_label(settings: Settings) -> str:
    return f"{settings.pooling}, seed {settings.seed}, {settings.epochs} ep."
