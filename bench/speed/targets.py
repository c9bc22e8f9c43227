"""The project's speed targets, and the evaluation of a run against them."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from triton_pool.bench.speed import competitors, layers, shapes
from triton_pool.bench.speed.cases import BenchmarkCase
from triton_pool.bench.speed.layers import LayerSpec, parse_layer
from triton_pool.bench.speed.results import BenchmarkResult, Run, compute_ratio

LayerFilter = Callable[[LayerSpec], bool]
ResultFilter = Callable[[Run, BenchmarkResult], bool]
MetricFunction = Callable[[Run, BenchmarkResult], float | None]

# The smallest spatial size that a target applies to. On smaller maps, a long filter mostly reads padding.
_MIN_SIDE = 7
_MIN_SIDE_FOR_LONG_FILTERS = 56
_SINGLE_LEVEL_KINDS = ("wavedec", "waverec", "down", "up")


class Target(NamedTuple):
    """A bound on one metric, which every case that the target applies to must meet."""

    description: str
    bound_description: str
    applies_to: ResultFilter
    compute_metric: MetricFunction
    bound: float
    is_upper_bound: bool = False
    metric_format: str = "{:.2f}×"


class TargetResult(NamedTuple):
    target: Target
    status: str  # "met", "short", "failed" or "not measured"
    case_count: int = 0
    miss_count: int = 0
    worst_value: float | None = None
    worst_case: BenchmarkResult | None = None
    geometric_mean: float | None = None


class _LayerGroup(NamedTuple):
    """Layers of one rank that have the same bandwidth and launch targets."""

    description: str
    includes: LayerFilter
    min_bandwidth_fraction: float
    min_side: int = _MIN_SIDE
    rank: int = 2
    max_launches: int | None = None


def evaluate_targets(run: Run) -> list[TargetResult]:
    return [evaluate_target(target, run) for target in (GPU_TARGETS if run.on_gpu else CPU_TARGETS)]


def evaluate_target(target: Target, run: Run) -> TargetResult:
    results = [
        result
        for result in run.results.values()
        if result.provider == "ours" and result.passes == "both" and target.applies_to(run, result)
    ]
    failure_count = sum(bool(result.error) for result in results)
    values = {result.key: value for result in results if (value := target.compute_metric(run, result))}
    if not values:
        return TargetResult(
            target, "failed" if failure_count else "not measured", failure_count, failure_count
        )
    if target.is_upper_bound:
        worst_key = max(values, key=lambda key: values[key])
        miss_count = sum(value > target.bound for value in values.values())
    else:
        worst_key = min(values, key=lambda key: values[key])
        miss_count = sum(value < target.bound for value in values.values())
    status = "short" if miss_count else "met"
    return TargetResult(
        target,
        status="failed" if failure_count else status,
        case_count=len(values) + failure_count,
        miss_count=miss_count + failure_count,
        worst_value=values[worst_key],
        worst_case=run.results[worst_key],
        geometric_mean=statistics.geometric_mean(values.values()),
    )


def has_bandwidth_target(case: BenchmarkCase) -> bool:
    layer = parse_layer(case.layer)
    return any(
        group.rank == case.rank and group.includes(layer) and min(case.size[2:]) >= group.min_side
        for group in _LAYER_GROUPS
    )


def _match_names(*names: str) -> LayerFilter:
    specs = {parse_layer(name) for name in names}
    return lambda layer: layer in specs


def _match_single_level(tap_count: int) -> LayerFilter:
    return lambda layer: layer.kind in _SINGLE_LEVEL_KINDS and layer.tap_count == tap_count


def _match_fixed_filters(min_taps: int, max_taps: int) -> LayerFilter:
    def is_match(layer: LayerSpec) -> bool:
        is_fixed = layer.kind in (*_SINGLE_LEVEL_KINDS, "pool") and not layer.is_learned and not layer.relu
        return is_fixed and min_taps <= layer.tap_count <= max_taps

    return is_match


def _match_learned(tap_count: int) -> LayerFilter:
    return lambda layer: layer.is_learned and layer.tap_count == tap_count


def _is_two_tap_resampling(layer: LayerSpec) -> bool:
    return layer.kind in ("down", "up") and layer.tap_count == 2


def _is_fixed_4_tap_pool(layer: LayerSpec) -> bool:
    return layer.kind == "pool" and layer.tap_count == 4 and not layer.is_learned


def _is_3x3_det_with_stride_2(layer: LayerSpec) -> bool:
    return layer.kind == "det" and layer.kernel_size == 3 and layer.stride == 2


_is_paper_layer = _match_names(*layers.PAPER_LAYERS)
_is_fused_relu_layer = _match_names(*layers.FUSED_RELU_LAYERS)
_is_two_tap_layer = _match_names(*layers.TWO_TAP_LAYERS)


def _select_layer_results(includes: LayerFilter, rank: int = 2) -> ResultFilter:
    def is_selected(run: Run, result: BenchmarkResult) -> bool:
        return result.part == "layers" and result.rank == rank and includes(parse_layer(result.layer))

    return is_selected


def _select_large_results(includes: LayerFilter, rank: int, min_side: int = _MIN_SIDE) -> ResultFilter:
    is_layer_selected = _select_layer_results(includes, rank)

    def is_selected(run: Run, result: BenchmarkResult) -> bool:
        is_large = run.has_large_input(result) and min(result.size[2:]) >= min_side
        return is_large and result.dtype != "float64" and is_layer_selected(run, result)

    return is_selected


def _select_training_results(model: str, contender: str) -> ResultFilter:
    return lambda run, result: (result.part, result.model, result.contender) == ("training", model, contender)


def _is_small_eager_result(run: Run, result: BenchmarkResult) -> bool:
    is_paper_result = _select_layer_results(_is_paper_layer)
    return is_paper_result(run, result) and result.shape in shapes.SMALL and not result.is_compiled


def _compute_speedup_over_max_pool(run: Run, result: BenchmarkResult) -> float | None:
    """Unlike `Run.compute_speedup`, this is also defined for down and up, which have no baseline."""
    return compute_ratio(run.find_variant(result, "max"), result)


def _compute_speedup_over_compiled_baseline(run: Run, result: BenchmarkResult) -> float | None:
    baseline_name = layers.get_baseline_name(result.layer) or ""
    return compute_ratio(run.find_variant(result, baseline_name, "torch_compiled"), result)


def _compute_speedup_over_compiled_reference(run: Run, result: BenchmarkResult) -> float | None:
    return compute_ratio(run.find_variant(result, result.layer, "reference_compiled"), result)


def _compute_speedup_over_fastest_package(run: Run, result: BenchmarkResult) -> float | None:
    contenders = [name + suffix for name in competitors.PACKAGES for suffix in ("", "_compiled")]
    speedups = [compute_ratio(run.find_variant(result, result.layer, name), result) for name in contenders]
    return min(filter(None, speedups), default=None)


def _count_launches_per_pass(run: Run, result: BenchmarkResult) -> float | None:
    layer = parse_layer(result.layer)
    backward_count = result.backward_launches or 0
    if layer.kind == "pool" and layer.is_learned:  # The reduction of the parameters' gradients is exempt.
        backward_count -= 1
    return max(result.forward_launches or 0, backward_count)


def _make_bandwidth_target(group: _LayerGroup) -> Target:
    scope = f"from {group.min_side}×{group.min_side}" if group.rank == 2 else f"{group.rank}-D"
    return Target(
        f"large, {scope}: {group.description}",
        f"≥ {group.min_bandwidth_fraction:.0%} of copy",
        _select_large_results(group.includes, group.rank, group.min_side),
        Run.compute_bandwidth_fraction,
        group.min_bandwidth_fraction,
        metric_format="{:.0%}",
    )


def _make_speedup_target(
    description: str, includes: LayerFilter, compute_speedup: MetricFunction, bound: float, rank: int = 2
) -> Target:
    scope = "large" if rank == 2 else f"large, {rank}-D"
    applies_to = _select_large_results(includes, rank)
    return Target(f"{scope}: {description}", f"≥ {bound:g}× its speed", applies_to, compute_speedup, bound)


def _make_cost_target(
    description: str, applies_to: ResultFilter, field: str, bound: float = 1, contender: str | None = None
) -> Target:
    """Bound `field` relative to `contender` on the same layer, or by default to max pooling."""

    def compute_cost(run: Run, result: BenchmarkResult) -> float | None:
        other = run.find_variant(result, result.layer, contender) if contender else run.find_baseline(result)
        return compute_ratio(result, other, field)

    bound_description = f"≤ {bound:g}× {contender or 'max'}"
    return Target(description, bound_description, applies_to, compute_cost, bound, is_upper_bound=True)


def _make_launch_target(description: str, includes: LayerFilter, bound: int, rank: int = 2) -> Target:
    return Target(
        f"{description}: launches each way",
        f"≤ {bound}",
        _select_layer_results(includes, rank),
        _count_launches_per_pass,
        bound,
        is_upper_bound=True,
        metric_format="{:.0f}",
    )


_LAYER_GROUPS = [
    _LayerGroup("the papers' four layers", _is_paper_layer, 0.9),
    _LayerGroup("the same with relu=True", _is_fused_relu_layer, 0.9),
    _LayerGroup("Haar down and up", _is_two_tap_resampling, 0.9),
    _LayerGroup("fixed pool, 4 taps", _is_fixed_4_tap_pool, 0.85),
    _LayerGroup("one level, down and up, 4 taps", _match_single_level(4), 0.85),
    _LayerGroup("3×3 determinant, stride 2", _is_3x3_det_with_stride_2, 0.75),
    _LayerGroup("one level, down and up, 8 taps", _match_single_level(8), 0.7, _MIN_SIDE_FOR_LONG_FILTERS),
    _LayerGroup("one level, down and up, 10 taps", _match_single_level(10), 0.65, _MIN_SIDE_FOR_LONG_FILTERS),
    _LayerGroup("one level, down and up, 16 taps", _match_single_level(16), 0.4, _MIN_SIDE_FOR_LONG_FILTERS),
    _LayerGroup("learned pools, 4 taps", _match_learned(4), 0.55, _MIN_SIDE_FOR_LONG_FILTERS),
    _LayerGroup("learned pools, 8 taps", _match_learned(8), 0.35, _MIN_SIDE_FOR_LONG_FILTERS),
    _LayerGroup("2 taps", _is_two_tap_layer, 0.9, rank=1, max_launches=1),
    _LayerGroup("fixed, up to 8 taps", _match_fixed_filters(2, 8), 0.85, rank=1, max_launches=1),
    _LayerGroup("fixed, 10 to 16 taps", _match_fixed_filters(10, 16), 0.7, rank=1, max_launches=1),
    _LayerGroup("2 taps", _is_two_tap_layer, 0.9, rank=3, max_launches=1),
    _LayerGroup("fixed, 4 taps", _match_fixed_filters(4, 4), 0.4, rank=3, max_launches=2),
    _LayerGroup("fixed, 6 to 8 taps", _match_fixed_filters(6, 8), 0.3, rank=3, max_launches=2),
]
GPU_TARGETS = [
    *map(_make_bandwidth_target, _LAYER_GROUPS),
    _make_speedup_target(
        "the papers' four layers against eager max pooling", _is_paper_layer, Run.compute_speedup, 3
    ),
    *(
        _make_speedup_target(
            "2 taps against eager max pooling", _is_two_tap_layer, _compute_speedup_over_max_pool, 3, rank
        )
        for rank in (1, 3)
    ),
    _make_speedup_target(
        "relu=True against eager ReLU and max pooling", _is_fused_relu_layer, Run.compute_speedup, 4
    ),
    _make_speedup_target(
        "relu=True against that pair compiled",
        _is_fused_relu_layer,
        _compute_speedup_over_compiled_baseline,
        1,
    ),
    _make_speedup_target(
        "against the fastest wavelet package",
        lambda layer: competitors.is_supported_by_package("ptwt", layer),
        _compute_speedup_over_fastest_package,
        10,
    ),
    _make_speedup_target(
        "against the compiled reference", lambda layer: True, _compute_speedup_over_compiled_reference, 1
    ),
    _make_cost_target("small: wall time", _is_small_eager_result, "wall_us", bound=1.2),
    _make_launch_target("wavelet loss", _match_names("loss"), 1),
    *(
        _make_launch_target(
            f"{group.rank}-D, {group.description}", group.includes, group.max_launches, group.rank
        )
        for group in _LAYER_GROUPS
        if group.max_launches
    ),
    *(
        _make_cost_target(f"{step}: {quantity}", _select_training_results("vgg16", contender), field)
        for step, contender in [("VGG-16 step", "ours"), ("compiled VGG-16 step", "ours_compiled")]
        for quantity, field in [("time", "wall_us"), ("peak memory", "peak_bytes")]
    ),
    _make_cost_target(
        "compiled block: time",
        _select_training_results("block", "ours_compiled"),
        "wall_us",
        contender="reference_compiled",
    ),
]
CPU_TARGETS = [
    _make_cost_target(
        "CPU: time of the wavelet layers",
        _select_layer_results(lambda layer: layer.kind == "pool"),
        "both_us",
        bound=0.5,
        contender="ptwt",
    ),
    _make_cost_target(
        "CPU: time of 2×2 determinant pooling",
        _select_layer_results(_match_names("det2")),
        "both_us",
        bound=3,
    ),
]
