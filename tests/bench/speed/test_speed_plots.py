"""Error bars, titles and notices of the plots."""

import dataclasses
from pathlib import Path

import pytest

from triton_pool.bench.speed import plots, tables
from triton_pool.bench.speed.results import BenchmarkResult, Run, load_run
from triton_pool.bench.speed.timing import Timing

ENVIRONMENT = load_run([Path(__file__).with_name("version1.json")]).environments[0]
FAST = Timing(100, 90, 110)  # ±10%
SLOW = Timing(200, 190, 210)  # ±5%


def make_result(layer, contender, timing, part="layers", shape="sweep1", **other_fields):
    fields = {"size": [1, 64, 64, 64], "input_bytes": 10**6, "forward_bytes": 10**6}
    fields |= {"both_us": timing, "wall_us": timing}
    return BenchmarkResult(shape, "float32", "nchw", layer, contender, part=part, **fields, **other_fields)


def get_last_error_bar(figure):
    """Return its two end points as rows of (x, y)."""
    return figure.axes[0].collections[-1].get_segments()[-1]


LAYER_RESULTS = [
    make_result("copy", "torch", SLOW),
    make_result("max", "torch", SLOW),
    make_result("haar", "ours", FAST),
]
TRAINING_RESULTS = [
    dataclasses.replace(result, part="training", shape="lenet5") for result in LAYER_RESULTS[1:]
]
HEADLINE_RESULTS = [dataclasses.replace(result, shape="cpu", dtype="bfloat16") for result in LAYER_RESULTS]


@pytest.mark.parametrize(
    ("plot", "results", "expected_interval"),
    [
        (plots.plot_times, LAYER_RESULTS, [0.09, 0.11]),
        (plots.plot_bandwidth, LAYER_RESULTS, [1.7, 2.3]),
        (plots.plot_speedups, LAYER_RESULTS, [1.7, 2.3]),
        (plots.plot_headline, HEADLINE_RESULTS, [1.7, 2.3]),
        (plots.plot_training_steps, TRAINING_RESULTS, [0.425, 0.575]),
        (plots.plot_size_sweep, LAYER_RESULTS, [9, 11]),
    ],
)
def test_each_plot_has_error_bars_and_the_cpu_notice(plot, results, expected_interval):
    figure = plot(Run([ENVIRONMENT], results))
    value_axis = 1 if plot is plots.plot_size_sweep else 0
    assert get_last_error_bar(figure)[:, value_axis] == pytest.approx(expected_interval)
    assert tables.CPU_NOTICE in figure.get_suptitle()


def test_gpu_plot_has_no_cpu_notice():
    run = Run([ENVIRONMENT | {"device": "cuda", "gpu": "Test GPU"}], LAYER_RESULTS)
    assert "reference" not in plots.plot_times(run).get_suptitle()


def test_pool_panel_names_the_module_and_an_unreplaced_pool_is_omitted(capsys):
    model = {"part": "pools", "shape": "m.py:net@1x3x64x64"}
    results = [
        make_result("max", "torch", SLOW, site="3", module="MaxPool2d(kernel_size=2)", **model),
        make_result("haar", "ours", FAST, site="3", **model),
        make_result("max", "torch", SLOW, site="5", module="AdaptiveAvgPool2d(output_size=1)", **model),
        make_result("haar", "ours", None, site="5", note="left, as it is a global pool", **model),
    ]
    run = Run([ENVIRONMENT], results)
    assert [axes.get_title("left") for axes in plots.plot_times(run).axes] == [
        "The MaxPool2d named “3” in m.py:net, on 1×64×64×64 in float32, nchw, forward plus backward"
    ]
    tables.print_run(run)
    stdout = capsys.readouterr().out
    assert "MaxPool2d" in stdout
    assert "AdaptiveAvgPool2d" not in stdout
