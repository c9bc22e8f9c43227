"""The evaluation of a run against the speed targets, and the headline table."""

import itertools

import pytest

from triton_pool.bench.speed import tables, targets

LARGE_INPUT = "vgg1 bfloat16 channels_last"


def evaluate_target(run, description):
    (target,) = (target for target in targets.GPU_TARGETS if target.description.endswith(description))
    return targets.evaluate_target(target, run)


def test_full_run_measures_every_target(fake_gpu_run):
    assert {actual.status for actual in targets.evaluate_targets(fake_gpu_run)} == {"met"}


@pytest.mark.parametrize(
    ("label", "max_microseconds", "description"),
    [
        ("maps7 bfloat16 nchw det2", 100 / 0.9, "the papers' four layers"),
        ("rgb bfloat16 channels_last haar,relu", 100 / 0.9, "the same with relu=True"),
        ("maps14 float32 nchw up_haar", 100 / 0.9, "Haar down and up"),
        ("odd bfloat16 nchw db2", 100 / 0.85, "fixed pool, 4 taps"),
        ("maps7 float32 channels_last wavedec2_db2", 100 / 0.85, "up, 4 taps"),
        ("five_bands bfloat16 nchw down_db2", 100 / 0.85, "up, 4 taps"),
        ("maps75 bfloat16 nchw det3_stride2", 100 / 0.75, "stride 2"),
        ("vgg3 bfloat16 nchw wavedec2_db4", 100 / 0.7, "up, 8 taps"),
        (f"{LARGE_INPUT} waverec2_db5", 100 / 0.65, "up, 10 taps"),
        (f"{LARGE_INPUT} down_db8", 100 / 0.4, "up, 16 taps"),
        (f"{LARGE_INPUT} adaptive4", 100 / 0.55, "learned pools, 4 taps"),
        (f"{LARGE_INPUT} scaled_db4", 100 / 0.35, "learned pools, 8 taps"),
        (f"{LARGE_INPUT} haar", 420 / 3, "layers against eager max pooling"),
        ("series bfloat16 channels_last adaptive2", 100 / 0.9, "1-D: 2 taps"),
        ("stereo float32 nchw up_db4", 100 / 0.85, "1-D: fixed, up to 8 taps"),
        ("stereo float32 nchw wavedec_db8", 100 / 0.7, "1-D: fixed, 10 to 16 taps"),
        ("video bfloat16 nchw down_haar", 100 / 0.9, "3-D: 2 taps"),
        ("volume float32 nchw db2", 100 / 0.4, "3-D: fixed, 4 taps"),
        ("volume float32 nchw up_db4", 100 / 0.3, "3-D: fixed, 6 to 8 taps"),
        ("mono float32 nchw haar", 420 / 3, "1-D: 2 taps against eager max pooling"),
        ("mri bfloat16 nchw up_haar", 420 / 3, "3-D: 2 taps against eager max pooling"),
        (f"{LARGE_INPUT} det2,relu", 420 / 4, "eager ReLU and max pooling"),
        (f"{LARGE_INPUT} det2,relu", 420, "that pair compiled"),
        (f"{LARGE_INPUT} haar", 2000 / 10, "fastest wavelet package"),
        (f"{LARGE_INPUT} haar", 500, "compiled reference"),
    ],
)
def test_target_is_missed_just_above_its_time_limit(
    fake_gpu_run, set_timing, label, max_microseconds, description
):
    set_timing(f"{label} ours", 0.99 * max_microseconds)
    assert evaluate_target(fake_gpu_run, description).status == "met"
    result = set_timing(f"{label} ours", 1.01 * max_microseconds)
    actual = evaluate_target(fake_gpu_run, description)
    assert (actual.status, actual.miss_count, actual.worst_case) == ("short", 1, result)


def test_each_bandwidth_target_is_measured_in_every_format_on_its_edge_cases(fake_gpu_run):
    run = fake_gpu_run
    bandwidth_targets = [
        target for target in targets.GPU_TARGETS if target.description.startswith("large, from")
    ]
    formats = itertools.product(["bfloat16", "float32"], ["nchw", "channels_last"])
    for target, (dtype, layout) in itertools.product(bandwidth_targets, formats):
        results = [
            result
            for result in run.list_results("layers")
            if (result.dtype, result.layout, result.contender) == (dtype, layout, "ours")
        ]
        sizes = [result.size for result in results if target.applies_to(run, result)]
        min_width = min(size[3] for size in sizes)
        assert f"from {min_width}×{min_width}:" in target.description
        assert any(size[1] == 3 for size in sizes), target.description
        assert any(size[3] % 2 and size[3] > min_width for size in sizes), target.description
    assert len(bandwidth_targets) == 11


@pytest.mark.parametrize(
    ("layer", "description", "overrides", "status"),
    [
        ("haar", "four layers", {"input_bytes": 100_000_000}, "short"),
        ("haar", "four layers", {"input_bytes": 99_000_000}, "met"),
        ("haar", "four layers", {"size": [10**5, 64, 6, 224]}, "met"),
        ("adaptive4", "pools, 4 taps", {"size": [10**3, 64, 56, 56]}, "short"),
        ("adaptive4", "pools, 4 taps", {"size": [10**3, 64, 56, 55]}, "met"),
    ],
)
def test_slow_case_counts_only_if_the_target_applies_to_it(
    fake_gpu_run, set_timing, layer, description, overrides, status
):
    set_timing(f"{LARGE_INPUT} {layer} ours", 1000, **overrides)
    assert evaluate_target(fake_gpu_run, description).status == status


@pytest.mark.parametrize(
    ("label", "max_launches", "description"),
    [
        ("series bfloat16 nchw haar", 1, "1-D, 2 taps"),
        ("video bfloat16 nchw scaled_haar", 2, "3-D, 2 taps"),
        ("volume float32 nchw down_db2", 2, "3-D, fixed, 4 taps"),
    ],
)
def test_launch_target_is_missed_by_one_extra_launch(
    fake_gpu_run, set_timing, label, max_launches, description
):
    for launches, status in (max_launches, "met"), (max_launches + 1, "short"):
        set_timing(f"{label} ours", 100, backward_launches=launches)
        assert evaluate_target(fake_gpu_run, f"{description}: launches each way").status == status


def test_slow_3d_case_misses_only_3d_targets(fake_gpu_run, set_timing):
    set_timing("video bfloat16 nchw haar ours", 10**4)
    missed = [
        actual.target.description
        for actual in targets.evaluate_targets(fake_gpu_run)
        if actual.status != "met"
    ]
    assert missed == ["large, 3-D: 2 taps", "large, 3-D: 2 taps against eager max pooling"]


def test_package_target_uses_the_fastest_package(fake_gpu_run, set_timing):
    set_timing("vgg1 float32 nchw haar torchwavelets_compiled", 400)
    actual = evaluate_target(fake_gpu_run, "fastest wavelet package")
    assert (actual.status, actual.worst_value) == ("short", 4)


@pytest.mark.parametrize(
    ("label", "description", "worst"),
    [
        ("lenet1 float32 nchw haar ours", "small: wall time", 600 / 420),
        (
            "vgg16 bfloat16 channels_last haar,relu ours_compiled training",
            "compiled VGG-16 step: time",
            600 / 420,
        ),
        ("block bfloat16 channels_last haar,relu ours_compiled training", "compiled block: time", 1.2),
    ],
)
def test_worst_value_of_an_upper_bound_is_the_largest(fake_gpu_run, set_timing, label, description, worst):
    set_timing(label, 600, "wall_us")
    actual = evaluate_target(fake_gpu_run, description)
    assert (actual.status, actual.worst_value) == ("short", worst)


def test_target_with_a_failed_or_missing_case_is_not_met(fake_gpu_run, set_timing):
    set_timing(f"{LARGE_INPUT} adaptive8 ours", None, error="VerificationError")
    del fake_gpu_run.results[set_timing("none float32 nchw loss ours", 1).key]
    assert evaluate_target(fake_gpu_run, "learned pools, 8 taps").status == "failed"
    assert evaluate_target(fake_gpu_run, "loss: launches each way").status == "not measured"


def test_input_that_fits_in_the_l2_cache_is_not_large(fake_gpu_run):
    fake_gpu_run.environments[0]["l2_bytes"] = 10**10
    assert evaluate_target(fake_gpu_run, "four layers").status == "not measured"


def test_headline_marks_slower_failed_and_missing_cases(fake_gpu_run, set_timing):
    set_timing("vgg1 bfloat16 nchw det2 ours", 560)
    set_timing("vgg1 bfloat16 nchw scaled_haar ours", None, error="VerificationError")
    del fake_gpu_run.results[set_timing("vgg1 bfloat16 nchw adaptive2 ours", 1).key]
    set_timing("lenet1 bfloat16 nchw haar ours", 600, "wall_us")
    lines = tables.format_headline(fake_gpu_run).splitlines()
    assert lines[2].strip("| ").split(" | ") == [
        *("32×64×224×224, nchw", "2000 GB/s", "420 µs", "420 µs, 1.00×"),
        *("560 µs, **0.75× (slower)**, 18%", "100 µs, 4.20×, 100%", "**failed**", "not measured"),
    ]
    assert "| 600 µs, **0.70× (slower)** |" in lines[6]
    assert lines[-1] == "Test GPU, torch 2.11.0, commit abc123, 2027-01-01."
