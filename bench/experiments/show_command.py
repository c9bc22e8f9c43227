"""`triton-pool show`: draws an image next to the output of each pooling."""

import argparse

import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from triton_pool import reference
from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.experiments import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_image_argument(parser)
    options.add_output_argument(parser, "poolings.png")
    parser.add_argument("--wavelet", default="db2", help="a PyWavelets name (default: db2; haar equals mean)")
    parser.add_argument(
        "--times", type=options.parse_positive_int, default=1, help="how many times to pool (default: 1)"
    )


def run(args: argparse.Namespace) -> int:
    options.check_output_path(args.output, args.image)
    image = options.load_input_image(args.image)
    options.save_figure(plot_poolings(image, args.wavelet, args.times), args.output)
    return 0


def plot_poolings(image: Tensor, wavelet: str, repeat_count: int) -> Figure:
    _, height, width = image.shape
    if min(height, width) >> repeat_count == 0:
        raise UsageError(f"a {width}×{height} image is too small to halve {repeat_count} times")
    poolings = {
        "max": lambda x: F.max_pool2d(x, 2),
        "mean": lambda x: F.avg_pool2d(x, 2),
        # Determinant pooling doubles constant regions, which would saturate to white.
        "determinant ÷ 2": lambda x: reference.det_pool2d(x) / 2,
        f"wavelet ({wavelet})": lambda x: reference.wavelet_pool2d(x, wavelet),
    }
    figure = Figure(figsize=(16, 0.5 + 3.2 * min(height / width, 3)), layout="constrained")
    input_axes, *output_axes = figure.subplots(1, 1 + len(poolings))
    draw_image(input_axes, image, f"input, {width}×{height}")
    for axes, (title, pool) in zip(output_axes, poolings.items(), strict=True):
        pooled = image
        try:
            for _ in range(repeat_count):
                pooled = pool(pooled)
        except ValueError as error:
            raise UsageError(str(error)) from error
        draw_image(axes, pooled, f"{title}, {pooled.shape[2]}×{pooled.shape[1]}")
    return figure


def draw_image(axes: Axes, image: Tensor, title: str) -> None:
    """Draw a (C, H, W) image of 1 or 3 channels, clamped to [0, 1]."""
    pixels = image.clamp(0, 1).permute(1, 2, 0).squeeze(2).numpy()
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=1)
    axes.set_title(title)
    axes.set_axis_off()
