"""`triton-pool figure`: reproduces figures 3 to 6 of the wavelet pooling paper."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from torch import Tensor

import triton_pool
from triton_pool import reference
from triton_pool.bench.common.messages import UsageError, escape_text
from triton_pool.bench.experiments import options
from triton_pool.bench.experiments.results import TrainingResult, load_results
from triton_pool.bench.experiments.show_command import draw_image

_MAX_IMAGE_SIZE = 600
_LEARNING_RATE = 2e-3
_CROP_SIZE = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="kind", required=True)
    subparser = subparsers.add_parser(
        "proof-of-concept", help="learn a wavelet that reconstructs an image better than Haar"
    )
    options.add_image_argument(subparser)
    options.add_output_argument(subparser, "proof-of-concept.png")
    subparser.add_argument("--steps", type=options.parse_positive_int, default=300, help="default: 300")
    for kind, trace_figure in _TRACE_FIGURES.items():
        subparser = subparsers.add_parser(kind, help=f"{trace_figure.description} during a stored run")
        subparser.add_argument(
            "results", type=Path, help=f"a result of training with {trace_figure.pooling}, or its directory"
        )
        options.add_output_argument(subparser, f"{kind}.png")


def run(args: argparse.Namespace) -> int:
    options.check_output_path(args.output, getattr(args, "image", None))
    if args.kind in _TRACE_FIGURES:
        trace_figure = _TRACE_FIGURES[args.kind]
        figure = trace_figure.plot(_select_result(args.results, trace_figure))
    else:
        image = _limit_image_size(options.load_input_image(args.image))
        fit = fit_wavelet(image, args.steps)
        print(
            f"Mean squared error: Haar {fit.errors[0]:.2e}, learned {fit.errors[-1]:.2e}. "
            f"Wavelet loss: {fit.wavelet_loss:.1e}"
        )
        figure = _plot_wavelet_fit(image, fit)
    options.save_figure(figure, args.output)
    return 0


# Figures 3 and 4: without its finest detail bands, a learned wavelet reconstructs an image better than Haar.


class WaveletFit(NamedTuple):
    haar_filters: Tensor
    learned_filters: Tensor
    errors: list[float]  # The mean squared error before each step, and after the last.
    wavelet_loss: float


def fit_wavelet(image: Tensor, step_count: int) -> WaveletFit:
    """Minimize the reconstruction error plus the wavelet loss, starting from Haar zero-padded to 6 taps."""
    haar_filters = F.pad(triton_pool.AdaptiveWaveletPool2d("haar").filters.detach(), (2, 2))
    filters = torch.nn.Parameter(haar_filters.clone())  # A layer would scale the gradient by `grad_scale`.
    optimizer = torch.optim.Adam([filters], _LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    errors = []
    for _ in track(range(step_count), "learning", console=Console(stderr=True), transient=True):
        error = F.mse_loss(_reconstruct_without_details(image, filters), image)
        errors.append(error.item())
        optimizer.zero_grad()
        (error + _compute_wavelet_loss(filters)).backward()
        optimizer.step()
        scheduler.step()
    learned_filters = filters.detach()
    errors.append(F.mse_loss(_reconstruct_without_details(image, learned_filters), image).item())
    return WaveletFit(haar_filters, learned_filters, errors, _compute_wavelet_loss(learned_filters).item())


def _limit_image_size(image: Tensor) -> Tensor:
    """Downscale a large image, which would take minutes to fit and give the same figure."""
    scale = _MAX_IMAGE_SIZE / max(image.shape[1:])
    if scale >= 1:
        return image
    output_size = [max(2, round(size * scale)) for size in image.shape[1:]]
    return F.interpolate(image[None], output_size, mode="bilinear", antialias=True)[0]


def _reconstruct_without_details(image: Tensor, filters: Tensor) -> Tensor:
    approximation, details = triton_pool.wavedec2(image, filters)
    reconstruction = triton_pool.waverec2([approximation, tuple(map(torch.zeros_like, details))], filters)
    return reconstruction[:, : image.shape[1], : image.shape[2]]


def _compute_wavelet_loss(filters: Tensor) -> Tensor:
    return triton_pool.alias_cancellation_loss(filters) + triton_pool.perfect_reconstruction_loss(filters)


def _plot_wavelet_fit(image: Tensor, fit: WaveletFit) -> Figure:
    figure = Figure(figsize=(12, 7), layout="constrained")
    panels = figure.subplot_mosaic(
        [["input", "haar", "learned", "difference"], ["errors", "errors", "filters", "filters"]],
        height_ratios=(1, 1.1),
    )
    haar_image = _reconstruct_without_details(image, fit.haar_filters)
    learned_image = _reconstruct_without_details(image, fit.learned_filters)
    # The differences are single pixels, so they are visible only in a crop from just above the centre.
    _, height, width = image.shape
    top = max(0, (height - _CROP_SIZE) // 2) * 2 // 3
    left = max(0, (width - _CROP_SIZE) // 2)
    crop = (..., slice(top, top + _CROP_SIZE), slice(left, left + _CROP_SIZE))
    draw_image(panels["input"], image[crop], "input (detail)")
    draw_image(panels["haar"], haar_image[crop], f"Haar, error {fit.errors[0]:.2e}")
    draw_image(panels["learned"], learned_image[crop], f"learned, error {fit.errors[-1]:.2e}")
    difference = (learned_image - haar_image).abs().mean(0, keepdim=True)
    difference = difference / difference.max().clamp(min=1e-12)
    draw_image(panels["difference"], difference, "their difference, scaled")

    axes = panels["errors"]
    axes.plot(fit.errors, label="learned")
    axes.axhline(fit.errors[0], color="grey", linestyle="--", label="Haar")
    axes.set(xlabel="step", ylabel="mean squared error", ylim=(0, None))
    axes.legend()

    axes = panels["filters"]
    labels = ("$h_0$, analysis low", "$h_1$, analysis high", "$f_0$, synthesis low", "$f_1$, synthesis high")
    for taps, label, style in zip(fit.learned_filters, labels, ("o-", "o-", "x--", "x--"), strict=True):
        axes.plot(taps, style, label=label)
    axes.set(xlabel="tap", title=f"learned filters, wavelet loss {fit.wavelet_loss:.1e}")
    axes.legend()
    return figure


# Figures 5 and 6: the parameters of the pooling layers during a stored run.


def compute_alternating_sign_loss(filters: Tensor) -> Tensor:
    """Equation 16: the distance from F₀(z) = H₁(−z) and F₁(z) = −H₀(−z), which suffice to cancel aliasing."""
    h0, h1, f0, f1 = filters
    signs = 1 - 2 * (torch.arange(len(h0)) % 2)
    return ((f0 - signs * h1) ** 2 + (f1 + signs * h0) ** 2).sum()


def plot_losses(result: TrainingResult) -> Figure:
    loss_functions = {
        "alias cancellation (eq. 13)": reference.alias_cancellation_loss,
        "perfect reconstruction (eq. 14)": reference.perfect_reconstruction_loss,
        "alternating signs (eq. 16)": compute_alternating_sign_loss,
    }
    figure = Figure(layout="constrained")
    for axes, history in _add_layer_panels(figure, result, "filters", y_label="loss"):
        for label, compute_loss in loss_functions.items():
            losses = [compute_loss(filters).item() for filters in history]
            axes.semilogy(result.trace["epoch"], losses, label=label)
        axes.legend()
    return figure


def plot_band_weights(result: TrainingResult) -> Figure:
    figure = Figure(layout="constrained")
    for axes, history in _add_layer_panels(figure, result, "log_weights", y_label="band weight"):
        weight_count = history.shape[1]
        if weight_count == 4:
            labels = ["ll", "lh", "hl", "hh"]
        else:
            labels = [f"weight {index}" for index in range(weight_count)]
        axes.plot(result.trace["epoch"], history.exp(), label=labels)
        axes.legend()
    return figure


class _TraceFigure(NamedTuple):
    description: str
    parameter_name: str  # The entry of `TrainingResult.trace` that it needs.
    pooling: str  # The pooling that learns that parameter.
    plot: Callable[[TrainingResult], Figure]


_TRACE_FIGURES = {
    "losses": _TraceFigure("the wavelet losses", "filters", "adaptive_wavelet", plot_losses),
    "weights": _TraceFigure("the band weights", "log_weights", "scaled_wavelet", plot_band_weights),
}


def _select_result(path: Path, trace_figure: _TraceFigure) -> TrainingResult:
    """Select a run with the parameter. Prefer more epochs, then the figure's pooling, then a lower seed."""

    def get_sort_key(result: TrainingResult) -> tuple[int, bool, int]:
        settings = result.settings
        return -settings.epochs, settings.pooling != trace_figure.pooling, settings.seed

    results = [
        result for result in load_results([path]) if _get_histories(result, trace_figure.parameter_name)
    ]
    if not results:
        raise UsageError(
            f"no run in {path} has {trace_figure.description}; "
            f"train one with --pooling {trace_figure.pooling}"
        )
    return min(results, key=get_sort_key)


def _get_histories(result: TrainingResult, parameter_name: str) -> dict[str, Tensor]:
    """Return the values of a parameter over time, keyed by the number of each pooling layer that has it."""
    prefix = f"{parameter_name}."
    return {
        key.removeprefix(prefix): torch.tensor(values, dtype=torch.float64)
        for key, values in result.trace.items()
        if key.startswith(prefix)
    }


def _add_layer_panels(
    figure: Figure, result: TrainingResult, parameter_name: str, y_label: str
) -> Iterator[tuple[Axes, Tensor]]:
    """Yield labelled axes and the parameter's history for each pooling layer that has the parameter."""
    histories = _get_histories(result, parameter_name)
    settings = result.settings
    title = f"{settings.model} on {settings.data}, {settings.pooling}, seed {settings.seed}"
    if result.diverged_in_epoch:
        title += f", diverged in epoch {result.diverged_in_epoch}"
    figure.set_size_inches(5.5 * len(histories), 4)
    figure.suptitle(escape_text(title), parse_math=False)
    (panels,) = figure.subplots(1, len(histories), squeeze=False, sharey=True)
    for axes, (layer_number, history) in zip(panels, histories.items(), strict=True):
        axes.set_title(escape_text(f"pooling layer {layer_number}"), parse_math=False)
        axes.set(xlabel="epoch", ylabel=y_label)
        yield axes, history
