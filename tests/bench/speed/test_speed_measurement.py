"""Workloads, their verification, and the metrics that are measured on them."""

import types

import pytest
import torch

from triton_pool.bench.speed import competitors, layers, measurement, plans, timing
from triton_pool.bench.speed.cases import BenchmarkCase
from triton_pool.bench.speed.competitors import HANDWRITTEN, PACKAGES
from triton_pool.bench.speed.verification import VerificationError, verify_workload
from triton_pool.bench.speed.workload import build_workload

CPU = torch.device("cpu")
LAYERS_WITH_OPTIONS = [
    *("det4,stride=3,padding=1,ceil_mode", "sym4,mode=reflect", "db3,mode=zero,ceil_mode", "db2,mode=zero"),
    *("scaled_db2,mode=periodic,levels=1", "adaptive6,levels=3", "waverec2_db2,mode=periodization"),
]


def build_tiny_workload(layer, contender="ours"):
    case = BenchmarkCase("3x3x16x16", "float32", "nchw", layer, contender)
    return case, build_workload(case, CPU)


@pytest.mark.filterwarnings("ignore:Level value")
@pytest.mark.parametrize(("shape", "dtype"), [("3x3x33x35", "float32"), ("2x3x32x32", "bfloat16")])
@pytest.mark.parametrize("contender", ["ours", "ours_function", "reference", *PACKAGES, *HANDWRITTEN])
def test_each_contender_matches_the_reference_in_2d(contender, shape, dtype):
    if contender in PACKAGES and (failure := competitors.get_import_failure(contender)):
        pytest.skip(f"{contender} is {failure}")
    layer_names = [*layers.ALL_LAYERS, *LAYERS_WITH_OPTIONS]
    for case in plans.make_cases([(shape, dtype, "channels_last")], layer_names, [contender]):
        note = verify_workload(case, build_workload(case, CPU))
        assert note is None or contender == "pytorch_wavelets", case  # Its gradient is wrong at the border.


@pytest.mark.parametrize("contender", ["ours", "ours_function", "ptwt", *HANDWRITTEN])
@pytest.mark.parametrize(("shape", "layout"), [("3x3x19", "channels_last"), ("2x3x12x9x10", "nchw")])
def test_each_contender_matches_the_reference_in_1d_and_3d(contender, shape, layout):
    if contender == "ptwt":
        pytest.importorskip("ptwt")
    names = [*layers.TWO_TAP_LAYERS, "db2", "db4,ceil_mode", "scaled_db2,mode=reflect", "up_haar,interleave"]
    names += [name for name in (*layers.TRANSFORM_LAYERS, *layers.GROUPED_CONV_LAYERS) if "db2" in name]
    cases = plans.make_cases([(shape, "float32", layout)], names, [contender])
    assert len(cases) >= 3
    for case in cases:
        assert verify_workload(case, build_workload(case, CPU)) is None, case


@pytest.mark.parametrize(
    ("shape", "strides"),
    [("2x3x4", (12, 1, 3)), ("2x3x2x4", (24, 1, 12, 3)), ("2x3x2x2x2", (24, 1, 12, 6, 3))],
)
def test_channels_last_input_has_unit_channel_stride_at_every_rank(shape, strides):
    (x,) = build_workload(BenchmarkCase(shape, "float32", "channels_last", "haar", "ours"), CPU).inputs
    assert x.stride() == strides


@pytest.mark.parametrize("inject_fault", [lambda y: y * 1.01, lambda y: y * torch.nan, lambda y: y.flip(0)])
def test_wrong_output_fails_verification(inject_fault):
    case, workload = build_tiny_workload("det2")
    forward = workload.forward
    workload.forward = lambda: inject_fault(forward())
    with pytest.raises(VerificationError, match="output is off"):
        verify_workload(case, workload)


@pytest.mark.parametrize("leaf_index", [0, 1], ids=["input", "parameter"])
def test_wrong_gradient_fails_verification_but_is_only_a_note_for_a_package(leaf_index):
    def verify_doubled_gradient(contender):
        case, workload = build_tiny_workload("scaled_haar", contender)
        workload.leaves[leaf_index].register_hook(lambda grad: 2 * grad)
        return verify_workload(case, workload)

    with pytest.raises(VerificationError, match="gradient is off"):
        verify_doubled_gradient("ours")
    pytest.importorskip("ptwt")
    assert "gradient is off" in verify_doubled_gradient("ptwt")


@pytest.mark.parametrize(
    ("layer", "contender", "forward_factor", "backward_factor"),
    [
        ("copy", "torch", 2, 0),
        ("haar", "ours", 1.25, 1.25),
        ("det2", "ours", 1.25, 2.25),
        ("adaptive2", "ours", 1.25, 2.25),
        ("haar,relu", "ours", 1.25 + 1 / 32, 1.25 + 1 / 32),
        ("det2,relu", "ours", 1.25, 2.25),
        ("down_db2", "ours", 2, 2),
        ("up_db2", "ours", 2, 2),
        ("wavedec2_haar", "ours", 2, 2),
        ("waverec2_haar", "ours", 2, 2),
    ],
)
def test_minimum_traffic_is_a_multiple_of_the_input_size(layer, contender, forward_factor, backward_factor):
    case, workload = build_tiny_workload(layer, contender)
    metrics = measurement.measure_workload(case, workload, CPU, 1e-4)
    input_bytes = measurement.describe_layer_input(case)["input_bytes"]
    assert metrics["forward_bytes"] == forward_factor * input_bytes
    assert metrics["backward_bytes"] == backward_factor * input_bytes


def test_saved_bytes_of_max_pooling_are_its_input_and_indices():
    case, workload = build_tiny_workload("max", "torch")
    element_count = workload.inputs[0].numel()
    expected = 4 * element_count + 8 * element_count // 4
    assert measurement.measure_workload(case, workload, CPU, 1e-4)["saved_bytes"] == expected


def test_forward_only_case_builds_no_autograd_graph():
    case = BenchmarkCase("3x3x16x16", "float32", "nchw", "scaled_adaptive2", "ours", passes="forward")
    metrics = measurement.measure_layer(case, CPU, 1e-4)
    assert metrics["saved_bytes"] == metrics["backward_bytes"] == 0
    assert "backward_us" not in metrics


def test_captured_error_contains_no_directory():
    def raise_error():
        raise OSError("no such file:\n'/home/someone/cache/kernel.so', 1/2 done")

    assert measurement.capture_errors(raise_error) == {
        "error": "OSError: no such file: 'kernel.so', 1/2 done"
    }


class FakeGpu:
    """Its memory transfers 1 MB per microsecond, and its write-back cache is flushed by the next kernel."""

    CACHE_MEGABYTES = 50

    def __init__(self, monkeypatch, is_launch_bound=False):
        self.is_launch_bound = is_launch_bound
        self.log = []
        self.microseconds = 0
        self.dirty_megabytes = 0
        monkeypatch.setattr(torch.cuda, "Event", self.create_event)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device: self.log.append("sync"))
        monkeypatch.setattr(timing, "spin_gpu", lambda cycles: self.log.append("spin"))
        buffers = [
            types.SimpleNamespace(sum=self.make_kernel(name, 4 * self.CACHE_MEGABYTES, 0))
            for name in ("evict0", "evict1")
        ]
        monkeypatch.setattr(timing, "_get_eviction_buffers", lambda device: buffers)

    def make_kernel(self, name, read_megabytes, written_megabytes):
        def launch_kernel(*arguments):
            self.log.append(name)
            cached_megabytes = min(written_megabytes, self.CACHE_MEGABYTES)
            self.microseconds += self.dirty_megabytes + read_megabytes + written_megabytes - cached_megabytes
            self.dirty_megabytes = cached_megabytes

        return launch_kernel

    def create_event(self, enable_timing):
        event = types.SimpleNamespace(query=lambda: self.is_launch_bound)
        event.record = lambda: setattr(event, "timestamp", self.microseconds)
        event.elapsed_time = lambda end: (end.timestamp - event.timestamp) / 1e3
        return event

    def time_passes(self, forward_traffic, backward_traffic):
        """Each argument is the megabytes that the pass reads and writes."""
        workload = types.SimpleNamespace(
            forward=self.make_kernel("forward", *forward_traffic),
            backward=self.make_kernel("backward", *backward_traffic),
        )
        return timing.time_passes(workload, torch.device("cuda"), seconds=0)


@pytest.mark.parametrize("is_launch_bound", [False, True])
def test_gpu_passes_are_enqueued_behind_a_spin_and_start_with_a_cold_cache(monkeypatch, is_launch_bound):
    gpu = FakeGpu(monkeypatch, is_launch_bound)
    assert gpu.time_passes((1, 1), (1, 1)).is_launch_bound == is_launch_bound
    sample = ["spin", "evict0", "forward", "evict1", "evict0", "backward", "evict1", "evict0", "sync"]
    assert gpu.log == 5 * sample


@pytest.mark.parametrize(
    ("forward_traffic", "backward_traffic", "microseconds"),
    [((200, 200), (0, 0), (400, 400)), ((200, 50), (50, 200), (250, 500)), ((4, 1), (1, 4), (5, 10))],
    ids=["copy", "pool", "small pool"],
)
def test_pass_time_includes_the_write_back(monkeypatch, forward_traffic, backward_traffic, microseconds):
    passes = FakeGpu(monkeypatch).time_passes(forward_traffic, backward_traffic)
    assert (passes.forward.median, passes.both.median) == microseconds
