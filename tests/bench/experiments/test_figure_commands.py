"""`triton-pool show` and `triton-pool figure`."""

from pathlib import Path

import numpy as np
import pytest
import pywt
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image

from triton_pool import det_pool2d, wavelet_pool2d
from triton_pool.bench.common.file_io import SAVEFIG_OPTIONS
from triton_pool.bench.common.sample_image import load_sample_image
from triton_pool.bench.experiments import figure_command, options
from triton_pool.bench.experiments.results import load_results
from triton_pool.bench.experiments.show_command import plot_poolings
from triton_pool.bench.experiments.split_detection import scan_directory

GRAYSCALE = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_show_draws_each_pooling(channel_count):
    image = torch.rand(channel_count, 9, 12)
    pooled = [
        F.max_pool2d(image, 2),
        F.avg_pool2d(image, 2),
        det_pool2d(image) / 2,
        wavelet_pool2d(image, "db2"),
    ]
    for axes, expected in zip(plot_poolings(image, "db2", 1).axes, [image, *pooled], strict=True):
        assert np.allclose(np.atleast_3d(axes.images[0].get_array()), expected.clamp(0, 1).permute(1, 2, 0))


@pytest.mark.parametrize("suffix", SAVEFIG_OPTIONS)
def test_generated_figure_is_replaceable_and_excluded_from_datasets(suffix):
    path = Path(f"figure{suffix}")
    options.save_figure(Figure(figsize=(1, 1)), path)
    options.check_output_path(path, None)
    assert not scan_directory(Path()).images


def test_show_defaults_to_sample_image(run_cli):
    assert "Wrote poolings.png" in run_cli("show")
    with Image.open("poolings.png") as figure:
        assert figure.width > 3 * figure.height


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("show missing.png", "cannot read the image missing.png"),
        ("show float.tiff", "values outside the supported range"),
        ("show small.png -o small.png", "is the input"),
        ("show small.png -o other.png", "is not ours"),
        ("figure proof-of-concept -o other.png", "is not ours"),
        ("show small.png -o out.docx", "must end in one of"),
        ("show small.png --times 3", "too small to halve 3 times"),
        ("show small.png --wavelet nonesuch", "nonesuch"),
        ("show small.png -o small.png/out.png", "cannot write"),
        ("figure losses .", "train one with --pooling adaptive_wavelet"),
        ("figure weights missing.json", "cannot read missing.json"),
    ],
)
def test_invalid_arguments_are_reported_and_modify_no_file(run_cli, command_line, message):
    for name in ("small.png", "other.png"):
        Image.fromarray(GRAYSCALE).save(name)
    Image.fromarray(GRAYSCALE.astype(np.float32)).save("float.tiff")
    files_before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run_cli(command_line, expected_status=2)
    assert {path: path.read_bytes() for path in Path().iterdir()} == files_before


def test_learned_wavelet_has_lower_error_than_haar_and_small_wavelet_loss():
    image = load_sample_image()[:1, 180:244, 200:264]
    fit = figure_command.fit_wavelet(image, 150)
    block_means = F.interpolate(F.avg_pool2d(image, 2)[None], scale_factor=2)[0]
    assert fit.errors[0] == pytest.approx(F.mse_loss(block_means, image).item(), rel=1e-3)
    assert fit.errors[-1] < 0.85 * fit.errors[0]
    assert fit.learned_filters.shape == (4, 6)
    assert fit.wavelet_loss < 1e-5


def test_proof_of_concept_accepts_odd_sized_grayscale_image(run_cli):
    Image.fromarray(GRAYSCALE[:3, :5]).save("odd.png")
    assert "Mean squared error" in run_cli("figure proof-of-concept odd.png --steps 2 -o figures/proof.svg")
    assert "<svg" in Path("figures/proof.svg").read_text()


def test_alternating_sign_loss_can_be_nonzero_for_valid_wavelet():
    haar = torch.tensor(pywt.Wavelet("haar").filter_bank)
    negated_high_pass = haar * torch.tensor([[1], [-1], [1], [-1]])
    assert figure_command.compute_alternating_sign_loss(negated_high_pass) == 0
    assert figure_command.compute_alternating_sign_loss(haar).item() == pytest.approx(8)


@pytest.mark.usefixtures("idx_directory")
def test_loss_and_weight_figures_plot_stored_trace(run_cli):
    run_cli(
        "train --data digits --pooling max,scaled_adaptive_wavelet --seeds 1 --batch-size 10 --device cpu"
    )
    (result,) = load_results([Path("results")])
    (weight_axes,) = figure_command.plot_band_weights(result).axes
    (loss_axes,) = figure_command.plot_losses(result).axes
    assert weight_axes.get_title() == "pooling layer 2"
    assert [line.get_ydata()[0] for line in weight_axes.lines] == [1] * 4
    assert weight_axes.lines[0].get_ydata()[-1] == pytest.approx(np.exp(result.trace["log_weights.2"][-1][0]))
    assert [line.get_xdata()[-1] for line in loss_axes.lines] == [5] * 3
    for kind in ("losses", "weights"):
        assert f"Wrote {kind}.png" in run_cli(f"figure {kind} results")
