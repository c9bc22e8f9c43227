"""`triton-pool codegen`: compile each kernel as a real call would, without a GPU, and check its code."""

import argparse
import itertools
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.common.system import check_memory
from triton_pool.bench.speed import options, shapes
from triton_pool.bench.speed.cases import DTYPES, LAYOUTS
from triton_pool.runtime import backend, tiles
from triton_pool.runtime.custom_op import TensorMeta
from triton_pool.testing.instrumentation import record_launches
from triton_pool.testing.operations import OPERATIONS, InputSpec, run_forward_backward

# Modules that import Triton are imported only where they are used, so that `require_compiler` can run first.
if TYPE_CHECKING:
    from triton_pool.runtime.launch import Launch


class Target(NamedTuple):
    backend: str
    architecture: int | str
    warp_size: int


TARGETS = {
    "sm_80": Target("cuda", 80, 32),
    "sm_90": Target("cuda", 90, 32),
    "sm_100": Target("cuda", 100, 32),
    "gfx942": Target("hip", "gfx942", 64),
}
DEFAULT_SHAPES = ("resnet", "stereo", "volume")
# These use scalar accesses by design, so they are checked only for spills.
UNVECTORIZED_OPERATIONS = (
    *("det 2/2/1", "det 3/3/0", "det 4/3/1"),
    *("fixed db12 reflect", "1-D fixed db12 reflect", "adaptive 20 taps, 1 level"),
)
# An H100's L2 cache accepts about this many stored sectors in the time that its DRAM transfers one.
L2_TO_DRAM_THROUGHPUT = 1.5
# The feature maps that each kernel writes.
_OUTPUT_POINTERS = {
    "det_forward_kernel": ("y_ptr",),
    "det_backward_kernel": ("grad_x_ptr",),
    "two_tap_forward_kernel": ("y_ptr", "relu_mask_ptr"),
    "two_tap_backward_kernel": ("grad_x_ptr",),
    "fused_downsample_kernel": ("band_ptrs", "relu_mask_ptr"),
    "fused_upsample_kernel": ("output_ptr",),
    "scale_subbands_forward_kernel": ("y_ptr",),
    "scale_subbands_backward_kernel": ("grad_band_ptrs",),
}
# The first of these that a launch has is its full-size feature map.
_FULL_SIZE_POINTERS = ("output_ptr", "x_ptr", "grad_x_ptr", "low_ptr", "grad_y_ptr")
_COLUMNS = ("operation", "input", "kernel", "loads", "stores", "registers", "spills", "shared", "store fill")


class CodegenCase(NamedTuple):
    operation_name: str
    shape_name: str
    dtype: str
    layout: str

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec(shapes.parse_shape(self.shape_name), self.dtype, self.layout)


class CodeStatistics(NamedTuple):
    """What the disassembly of a kernel shows."""

    loads: Counter[int]  # The number of global memory instructions of each width in bits.
    stores: Counter[int]
    register_count: int
    spilled_bytes: int
    shared_bytes: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        nargs="+",
        type=options.as_argument_type(options.validate_shape),
        metavar="NAME",
        help=f"as for bench; an operation takes those of its rank (default: {' '.join(DEFAULT_SHAPES)})",
    )
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["bfloat16", "float32"])
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument(
        "--operation",
        nargs="+",
        choices=OPERATIONS,
        metavar="NAME",
        help="rows of `triton-pool check` (default: all)",
    )
    parser.add_argument(
        "--target", choices=TARGETS, default="sm_90", help="only sm_90 code is checked; the rest must compile"
    )


def require_compiler() -> None:
    if not backend.HAS_TRITON or backend.INTERPRETED:
        raise UsageError("compiling needs Triton installed, and TRITON_INTERPRET unset")


def run(args: argparse.Namespace) -> int:
    require_compiler()
    cases = _select_cases(args)
    launches_by_case, compiled_kernels = _compile_cases(cases, TARGETS[args.target])
    faults = _analyze_cases(launches_by_case, compiled_kernels) if args.target == "sm_90" else []
    for fault in faults:
        print(f"FAULT: {fault}")
    print(f"{len(compiled_kernels)} kernels compiled for {args.target}.")
    return 1 if faults else 0


def _select_cases(args: argparse.Namespace) -> list[CodegenCase]:
    pairs = _match_ranks(args.operation, args.shape)
    cases = [
        CodegenCase(operation_name, shape_name, dtype, layout)
        for (operation_name, shape_name), dtype, layout in itertools.product(pairs, args.dtype, args.layout)
    ]
    for case in cases:  # Measuring store efficiency allocates one sample and its gradient.
        sample_bytes = math.prod(case.input_spec.shape[1:]) * getattr(torch, case.dtype).itemsize
        check_memory(f"--shape {case.shape_name}", 2 * sample_bytes)
    return cases


def _match_ranks(
    operation_names: Sequence[str] | None, shape_names: Sequence[str] | None
) -> list[tuple[str, str]]:
    """Pair each operation with the shapes of its rank. An explicit name without a match is an error."""
    pairs = [
        (name, shape)
        for name, shape in itertools.product(operation_names or OPERATIONS, shape_names or DEFAULT_SHAPES)
        if OPERATIONS[name].rank == shapes.get_rank(shape)
    ]
    matched_operations = {name for name, _ in pairs}
    matched_shapes = {shape for _, shape in pairs}
    for name in operation_names or ():
        if name not in matched_operations:
            raise UsageError(f"--operation {name!r} needs a --shape of {OPERATIONS[name].rank + 2} sizes")
    for shape in shape_names or ():
        if shape not in matched_shapes:
            raise UsageError(f"--shape {shape} is {shapes.get_rank(shape)}-D, and no selected operation is")
    return pairs


def _compile_cases(
    cases: Sequence[CodegenCase], target: Target
) -> tuple[dict[CodegenCase, list["Launch"]], dict[tuple, Any]]:
    """Return the launches of each case, and the compiled kernels by `Launch.get_cache_key`."""
    launches_by_case = {}
    compiled_kernels = {}
    with tiles.override_tiles(warp_size=target.warp_size):
        for case in track(cases, "Compiling", transient=True, console=Console(stderr=True)):
            with record_launches() as launches:
                run_forward_backward(case.operation_name, case.input_spec, "meta")
            launches_by_case[case] = launches
            for launch in launches:
                if (cache_key := launch.get_cache_key()) not in compiled_kernels:
                    compiled_kernels[cache_key] = launch.compile(target)
    return launches_by_case, compiled_kernels


def _analyze_cases(
    launches_by_case: dict[CodegenCase, list["Launch"]], compiled_kernels: dict[tuple, Any]
) -> list[str]:
    """Print a table with a row for each launch, and return the faults."""
    from triton_pool.bench.commands.store_efficiency import measure_in_subprocess

    calls = [(case.operation_name, case.input_spec) for case in launches_by_case]
    efficiencies_by_case = dict(zip(launches_by_case, measure_in_subprocess(calls), strict=True))
    kernels = track(compiled_kernels.items(), "Disassembling", transient=True, console=Console(stderr=True))
    statistics_by_key = {cache_key: _read_code_statistics(kernel) for cache_key, kernel in kernels}

    table = Table(*_COLUMNS, box=None)
    faults = []
    for case, launches in launches_by_case.items():
        labels = case.operation_name, f"{case.shape_name} {case.dtype} {case.layout}"
        for launch, efficiency in zip(launches, efficiencies_by_case[case], strict=True):
            statistics = statistics_by_key[launch.get_cache_key()]
            table.add_row(*labels, launch.name, *_format_statistics(statistics), f"{efficiency:.0%}")
            for fault in find_faults(case.operation_name, launch, statistics, efficiency):
                faults.append(f"{', '.join(labels)}, {launch.name}: {fault}")
    Console(width=190).print(table)
    print("Loads and stores are count×bits, for one thread. Spills and shared memory are in bytes.")
    print("Store fill is the fraction of a 32-byte sector that a store writes. Nothing here is a timing.")
    return faults


def _read_code_statistics(compiled_kernel: Any) -> CodeStatistics:
    from triton_pool.compat.triton_internals import disassemble_kernel

    with tempfile.TemporaryDirectory() as directory:
        disassembly = disassemble_kernel(compiled_kernel, directory)

    def count_access_widths(opcode: str) -> Counter[int]:
        return Counter(map(_parse_access_bits, re.findall(rf"\b{opcode}\.E(\S*)", disassembly)))

    def read_resource_usage(field: str) -> int:
        return int(re.findall(rf"\b{field}:(\d+)", disassembly)[0])

    return CodeStatistics(
        loads=count_access_widths("LDG"),
        stores=count_access_widths("STG"),
        register_count=read_resource_usage("REG"),
        spilled_bytes=read_resource_usage("STACK"),
        shared_bytes=compiled_kernel.metadata.shared,
    )


def _parse_access_bits(opcode_modifiers: str) -> int:
    match = re.search(r"\.[US]?(8|16|64|128)\b", opcode_modifiers)
    return int(match[1]) if match else 32


def _format_statistics(statistics: CodeStatistics) -> list[str]:
    def format_widths(counts: Counter[int]) -> str:
        return " ".join(f"{count}×{bits}" for bits, count in sorted(counts.items(), reverse=True))

    return [
        format_widths(statistics.loads),
        format_widths(statistics.stores),
        str(statistics.register_count),
        str(statistics.spilled_bytes),
        str(statistics.shared_bytes),
    ]


def find_faults(
    operation_name: str, launch: "Launch", statistics: CodeStatistics, store_efficiency: float
) -> Iterator[str]:
    """Yield a message for register spills, for narrow accesses and for a low store efficiency."""
    if statistics.spilled_bytes:
        yield f"spills {statistics.spilled_bytes} bytes"
    if "index_map" not in launch.arguments or operation_name in UNVECTORIZED_OPERATIONS:
        return
    feature_maps = _get_feature_maps(launch)
    pointer_name = next(name for name in _FULL_SIZE_POINTERS if name in feature_maps)
    is_output = pointer_name in _OUTPUT_POINTERS[launch.name]
    widest_bits = max(statistics.stores if is_output else statistics.loads)
    expected_bits = _compute_expected_access_bits(launch, feature_maps[pointer_name][0])
    if widest_bits < expected_bits:
        yield f"the widest access is {widest_bits} bits, expected {expected_bits}"
    min_efficiency = _compute_min_store_efficiency(launch)
    if store_efficiency < min_efficiency:
        yield f"store fill is {store_efficiency:.0%}, expected at least {min_efficiency:.0%}"


def _get_feature_maps(launch: "Launch") -> dict[str, tuple[TensorMeta, ...]]:
    """Return the feature maps by parameter name. Kernels get sequences as 4-D tensors, and volumes as 5-D."""
    feature_maps = {}
    for name, argument in launch.arguments.items():
        if name.endswith(("_ptr", "_ptrs")) and argument:
            tensors = argument if isinstance(argument, tuple) else (argument,)
            if len(tensors[0].shape) >= 4:
                feature_maps[name] = tensors
    return feature_maps


def _compute_expected_access_bits(launch: "Launch", full_size_map: TensorMeta) -> int:
    """Return the widest access that the alignment of `full_size_map` and a thread's fragment allow."""
    from triton_pool.kernels.common.indexing import analyze_strides

    tile = launch.arguments["index_map"].tile
    stride_info = analyze_strides(full_size_map)
    if tile.channels_last and tile.channels != 3:  # Packed RGB is vectorized along the columns.
        vector_width = math.gcd(stride_info.channel_alignment, tile.channels)
    else:
        vector_width = math.gcd(stride_info.col_alignment, _get_col_step(launch) * tile.cols)
    return 8 * full_size_map.dtype.itemsize * vector_width


def _get_col_step(launch: "Launch") -> int:
    """Return the full-size columns per subband column, which is 1 if the last axis is not downsampled."""
    if launch.name.startswith("fused"):
        return launch.arguments["DWT"].filters.width.step
    if launch.name.startswith("two_tap"):
        return launch.arguments["BLOCK"].col_step
    return 2


def _compute_min_store_efficiency(launch: "Launch") -> float:
    """Below this, the stores take longer than transferring all feature maps of `launch` through DRAM once."""
    bytes_by_pointer = {
        name: sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)
        for name, tensors in _get_feature_maps(launch).items()
    }
    output_bytes = sum(bytes_by_pointer.get(name, 0) for name in _OUTPUT_POINTERS[launch.name])
    return output_bytes / sum(bytes_by_pointer.values()) / L2_TO_DRAM_THROUGHPUT
