"""`triton-pool tune`: find the fastest tiles on this GPU, and store them for later runs."""

import argparse
import contextlib
import itertools
import math
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from triton_pool.bench.commands.tune_search import (
    COMPILE_TIMEOUT_ERROR,
    GpuFaultError,
    TileSearch,
    Trial,
    find_tile_keys,
    precompile_trials,
)
from triton_pool.bench.common import file_io
from triton_pool.bench.common.messages import UsageError, log_message
from triton_pool.bench.common.workers import WorkerPool, get_default_jobs
from triton_pool.bench.speed import layers, options, plans, tables
from triton_pool.bench.speed.cases import DTYPES, LAYOUTS, BenchmarkCase
from triton_pool.runtime import tiles
from triton_pool.runtime.tiles import TileConfig, TileKey

# These shapes are larger than any L2 cache, and each has a different alignment.
DEFAULT_SHAPES = ("vgg1", "odd", "rgb", "maps14")
DEFAULT_DTYPES = ("bfloat16", "float32")
# Searches advance in batches. At this ratio, each worker compiles two or three candidates in a round.
WORKERS_PER_SEARCH = 3
# Seconds for one round of a batch. A tile that needs more would delay a user's first call as long.
COMPILE_TIMEOUT = 60
# The end of the budget is reserved for timing the candidates that were compiled last.
FINAL_TIMING_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list_option(name: str, help: str, **kwargs: Any) -> None:
        parser.add_argument(f"--{name}", nargs="+", action="extend", help=help, **kwargs)

    layer_help = "as for bench (default: all of its layers, the papers' first)"
    add_list_option("layer", layer_help, type=options.as_argument_type(options.validate_layer))
    shape_help = f"as for bench (default: {' '.join(DEFAULT_SHAPES)})"
    add_list_option("shape", shape_help, type=options.as_argument_type(options.validate_shape))
    add_list_option("dtype", f"default: {' '.join(DEFAULT_DTYPES)}", choices=DTYPES)
    add_list_option("layout", "default: both", choices=LAYOUTS)
    parser.add_argument(
        "--budget",
        type=options.parse_positive_float,
        default=300,
        metavar="SECONDS",
        help="total time limit (default: 300)",
    )
    parser.add_argument(
        "--seconds", type=options.parse_positive_float, help="time spent on each timing (default: 0.02)"
    )
    parser.add_argument("--jobs", type=int, help="processes that precompile; 0 for none")


def run(args: argparse.Namespace) -> int:
    if (args.jobs or 0) < 0:
        raise UsageError(f"--jobs must be 0 or more, got {args.jobs}")
    device = options.select_timing_device()
    if device.type != "cuda":
        raise UsageError("tuning times the kernels on a GPU, and PyTorch sees none")
    return tune_tiles(args, device, torch.cuda.get_device_name(device))


def tune_tiles(args: argparse.Namespace, device: torch.device, device_name: str) -> int:
    """Run the searches, store each improvement at once, print the report, and return the exit status."""
    deadline = time.monotonic() + args.budget
    compile_deadline = deadline - min(FINAL_TIMING_SECONDS, args.budget / 3)
    seconds = options.get_timing_seconds(args, device)
    _check_tuned_file_writable(device_name)
    options.check_shapes_fit(args, device)
    pending_searches = _generate_searches(_select_cases(args), tiles.read_tuned_configs_once(device_name))
    jobs = get_default_jobs(device) if args.jobs is None else args.jobs
    batch_size = max(math.ceil(jobs / WORKERS_PER_SEARCH), 1)

    searches: list[TileSearch] = []
    stop_reason = "The budget is spent. --layer and --shape choose what is tuned first."
    status = 0
    try:
        with contextlib.closing(WorkerPool(device, jobs)) as workers:
            while time.monotonic() < compile_deadline:
                active_count = sum(search.is_active for search in searches)
                searches += itertools.islice(pending_searches, batch_size - active_count)
                if not searches:
                    raise UsageError("the selected layers have no tiles to tune")
                batch = [search for search in searches if search.is_active]
                if not batch:
                    stop_reason = "Every search has ended."
                    break
                log_message(f"Tile searches: {len(batch)} active, {len(searches) - len(batch)} finished")
                for search, candidates in _precompile_batch(batch, workers, compile_deadline).items():
                    if time.monotonic() >= deadline:
                        break
                    if search.run_round(candidates, device, seconds, deadline):
                        _store_configs(device_name, {search.best.key: search.best.config})
    except GpuFaultError:
        stop_reason = "The GPU reported a fault, so tuning has stopped."
        status = 1
    except KeyboardInterrupt:
        stop_reason = "Interrupted."
        status = 130

    if any(search.timed_count for search in searches):
        _store_configs(device_name, {})  # Replaces a stale file, which would otherwise keep causing warnings.
    elif status == 0 and any(search.skip_reasons for search in searches):
        status = 1
    _print_report(searches, device_name, stop_reason)
    return status


def _select_cases(args: argparse.Namespace) -> list[BenchmarkCase]:
    shape_names = args.shape or DEFAULT_SHAPES
    options.check_ranks(args.layer or (), shape_names)
    selection = {
        "shape": shape_names,
        "dtype": args.dtype or DEFAULT_DTYPES,
        "layout": args.layout or LAYOUTS,
    }
    inputs = plans.list_inputs(on_gpu=True, selection=selection)
    cases = plans.make_cases(inputs, args.layer or layers.ALL_LAYERS, ["ours"])
    return sorted(cases, key=lambda case: case.layer not in layers.PAPER_LAYERS)


def _generate_searches(
    cases: Sequence[BenchmarkCase], stored_configs: Mapping[TileKey, TileConfig]
) -> Iterator[TileSearch]:
    """Yield one search for each tile key, on the first case that uses the key."""
    seen_keys: set[TileKey] = set()
    for case in cases:
        try:
            metric_names = find_tile_keys(case)
        except ValueError as error:
            log_message(f"Skipped {case}: {error}")
            continue
        for key, metric_name in metric_names.items():
            if key not in seen_keys:
                seen_keys.add(key)
                yield TileSearch(Trial(case, key, tiles.get_config(key, stored_configs)), metric_name)


def _precompile_batch(
    batch: Sequence[TileSearch], workers: WorkerPool, compile_deadline: float
) -> dict[TileSearch, list[Trial]]:
    """Return the candidates of each search that are ready to be timed."""
    proposals = {search: search.propose_candidates() for search in batch}
    trials = [trial for search in batch for trial in (search.default, search.best, *proposals[search])]
    batch_deadline = min(time.monotonic() + COMPILE_TIMEOUT, compile_deadline)
    errors = precompile_trials(workers, list(dict.fromkeys(trials)), batch_deadline)
    is_budget_spent = time.monotonic() >= compile_deadline

    ready_candidates = {}
    for search, candidates in proposals.items():
        for trial in (search.default, search.best, *candidates):
            error = errors.get(trial)
            # A timeout at the end of the budget says nothing about the tile, so it is not reported.
            if error and not (error == COMPILE_TIMEOUT_ERROR and is_budget_spent):
                search.skip_reasons[trial.config] = error
        if search.default in errors or search.best in errors:  # The candidates have no baseline.
            search.is_active = False
        else:
            ready_candidates[search] = [trial for trial in candidates if trial not in errors]
    return ready_candidates


def _check_tuned_file_writable(device_name: str) -> None:
    path = tiles.get_tuned_path(device_name)
    try:
        file_io.check_replaceable(path, tiles.TUNED_FORMAT)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):
            raise PermissionError("the directory is read-only")
    except (OSError, UsageError) as error:
        message = error if isinstance(error, UsageError) else f"cannot write {path}: {error}"
        raise UsageError(f"{message} (TRITON_POOL_CACHE sets the directory)") from error


def _store_configs(device_name: str, configs: dict[TileKey, TileConfig]) -> None:
    """Merge `configs` into the tuned file. It is read again, because another run may have added to it."""
    _check_tuned_file_writable(device_name)
    with warnings.catch_warnings(action="ignore"):  # An unusable file was reported at the start.
        stored_configs = tiles.read_tuned_configs(device_name)
    contents = tiles.serialize_tuned_configs(stored_configs | configs)
    file_io.save_json(tiles.get_tuned_path(device_name), contents, tiles.TUNED_FORMAT)


def _print_report(searches: Sequence[TileSearch], device_name: str, stop_reason: str) -> None:
    timed_rows = [_format_key(search) | _format_outcome(search) for search in searches if search.timed_count]
    skipped_rows = [
        _format_key(search) | {"tile": str(tuple(config)), "why": reason}
        for search in searches
        for config, reason in search.skip_reasons.items()
    ]
    text_column_count = len(TileKey._fields) + 3  # In both tables, "timed on" and the next two columns.
    title = f"Tiles on {device_name}, as ({', '.join(tiles.CONFIG_COLUMNS)})"
    sections = [
        tables.Section("Skipped", text_column_count, skipped_rows),
        tables.Section(title, text_column_count, timed_rows),
    ]
    path = tiles.get_tuned_path(device_name)
    summary = f"The tuned tiles are in {path}" if timed_rows else "Nothing was timed."
    tables.print_sections(sections, [stop_reason, summary], markdown=False)


def _format_key(search: TileSearch) -> tables.Row:
    trial = search.initial
    key_cells = {name: str(value) for name, value in trial.key._asdict().items()}
    return key_cells | {"timed on": f"{trial.case.shape} {trial.case.layer}"}


def _format_outcome(search: TileSearch) -> tables.Row:
    has_improved = search.best != search.initial
    return {
        "old": str(tuple(search.initial.config)),
        "new": str(tuple(search.best.config)) if has_improved else "kept",
        "gain": f"{search.speedup - 1:.1%}" if has_improved else "",
        "tried": str(search.timed_count),
    }
