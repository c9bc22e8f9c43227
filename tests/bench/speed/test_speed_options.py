"""The options that select cases, and their error messages."""

import csv
import re

import pytest

from triton_pool.bench.cli import main
from triton_pool.bench.speed import shapes
from triton_pool.bench.speed.results import load_run


@pytest.mark.parametrize(
    "text",
    ["", "vgg9", "8x8", "1x2x3x4x5x6", "2x3x1", "1x1x1x4x4", "0x1x4x4", "1x1x-4x4", "1x1x4.0x4", "1x1x1x4"],
)
def test_malformed_shape_is_quoted_in_the_error(text):
    with pytest.raises(ValueError, match=f"'{text}' is"):
        shapes.parse_shape(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--full --shape 2x3x8x8", "leave out --full"),
        ("--layer det2 haar --contender ptwt", "--layer det2"),
        ("--part training --layer det2 wavedec2_haar", "--layer wavedec2_haar"),
        ("--part training --passes forward", "no case matches"),
        ("--part layers --model vgg16", "--model vgg16"),
        ("--part training --shape 2x1x4x4", "lenet5 needs images of 12×12"),
        ("--layer det2 haar --shape 2x3x8", "1-D shape 2x3x8: determinant pooling is 2-D only"),
        ("--layer haar,stride=1x2x2 --shape 2x3x8x8", "that stride is 3-D only"),
        ("--layer det2 --shape 2x3x8x8 video", "3-D shape video: determinant pooling is 2-D only"),
        ("--full --layer det2 --shape series", "determinant pooling is 2-D only"),
        ("--layer wavedec3_haar", "that transform is 3-D only, and needs a --shape of 5 sizes"),
        ("--shape 2x3x8 --contender torchwavelets", "no case matches"),
        ("--model lenet5 --shape 2x1x16x16x16", "lenet5 takes images"),
        ("--tune-cudnn", "--tune-cudnn needs a GPU"),
        ("--threshold 5", "--threshold needs --compare"),
        ("--plot-format svg", "--plot-format needs --plots"),
        ("--kernel torch:relu", "--kernel and --oracle go together"),
        ("--model torch.nn:Identity", "needs --shape"),
        ("--model torch.nn:Identity --shape 2x3x8x8", "no pool to replace"),
        ("--model builtins:dict --shape 2x3x8x8", "must return a torch.nn.Module"),
    ],
)
def test_option_without_effect_is_rejected(run_bench, result_path, capsys, options, message):
    assert run_bench(options) == 2
    assert message in capsys.readouterr().err
    assert not result_path.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shape 64,64", "'64,64' is neither positive sizes as NxCxL, NxCxHxW or NxCxDxHxW"),
        ("--layer sym99", "'sym99' is not a layer"),
        ("--layer det5", "kernel_size"),
        ("--layer haar,padding=1", "haar has no option 'padding'; it takes mode, ceil_mode, relu, stride"),
        ("--layer haar,stride=1x3", "stride must be 1 or 2 for each axis"),
        ("--layer wavedec2_db2,mode=wrap", "mode must be"),
        ("--layer det3,stride", "stride must be a non-negative integer"),
    ],
)
def test_malformed_option_gives_a_one_line_error(capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *options.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_baseline_is_max_pooling_with_the_geometry_of_the_layer(run_bench, result_path, capsys):
    assert run_bench("--shape 2x3x9x9 --layout nchw --layer det3,stride=2,padding=1 sym4,ceil_mode") == 0
    run = load_run([result_path])
    own_results = [result for result in run.list_results("layers") if result.contender == "ours"]
    baselines = {result.layer: run.find_baseline(result) for result in own_results}
    assert {layer: baseline.layer for layer, baseline in baselines.items()} == {
        "det3_stride2": "max3,stride=2,padding=1",
        "sym4,ceil_mode": "max,ceil_mode",
    }
    assert {baseline.forward_bytes for baseline in baselines.values()} == {2 * 3 * (81 + 25) * 4}
    assert re.search(r"det3_stride2 +ours +max3,stride=2,padding=1", capsys.readouterr().out)


def test_baseline_has_the_per_axis_stride_of_the_layer(run_bench, capsys):
    names = [f"{name},stride=1x2x2" for name in ("scaled_adaptive2", "down_db2", "up_haar")]
    assert run_bench(f"--shape 2x3x3x6x8 --layout nchw --layer {' '.join(names)}") == 0
    stdout = capsys.readouterr().out
    assert re.search(rf"{names[0]} +ours +max,stride=1x2x2", stdout)
    assert all(name in stdout for name in names)
    assert not re.search(r"1x2x2 +(ptwt|slices|grouped_conv)", stdout)


def test_baselines_of_1d_and_3d_shapes_have_the_same_rank(run_bench, result_path, capsys):
    assert run_bench("--shape 2x3x8 1x2x4x4x6 --layout channels_last --contender ours") == 0
    run = load_run([result_path])
    stdout = capsys.readouterr().out
    for size, output_fraction in ([2, 3, 8], 1 / 2), ([1, 2, 4, 4, 6], 1 / 8):
        results = [result for result in run.list_results("layers") if result.size == size]
        assert [result.layer for result in results] == [
            "copy",
            "max",
            "avg",
            "haar",
            "scaled_haar",
            "adaptive2",
        ]
        assert {result.forward_bytes / result.input_bytes for result in results[1:]} == {1 + output_fraction}
        assert "×".join(map(str, size)) in stdout


def test_options_filter_a_loaded_run(result_path, fake_gpu_run, capsys):
    fake_gpu_run.save_json(result_path)
    csv_path = result_path.with_suffix(".csv")
    selection = ["--layer", "det3", "--layout", "nchw", "--shape", "64x128x113x113"]
    assert main(["bench", "--load", str(result_path), *selection, "--csv", str(csv_path)]) == 0
    rows = list(csv.DictReader(csv_path.read_text("utf-8-sig").splitlines()))
    assert {row["layer"] for row in rows} == {"copy", "max", "avg", "max3", "det3"}
    assert {(row["shape"], row["layout"]) for row in rows} == {("odd", "nchw")}
    assert (rows[-1]["both_us"], rows[-1]["against"], rows[-1]["speedup"]) == ("100.0", "max3", "4.2")
    for option, *values in (["--layer", "sym4"], ["--jobs", "0"], ["--full"]):
        assert main(["bench", "--load", str(result_path), option, *values]) == 2
        assert option in capsys.readouterr().err
