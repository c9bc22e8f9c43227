"""Declares, validates and applies the command-line options that several of the commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from triton_pool.bench.common.file_io import FIGURE_MARKER, SAVEFIG_OPTIONS, check_replaceable, write_figure
from triton_pool.bench.common.messages import UsageError, escape_text
from triton_pool.bench.common.sample_image import load_sample_image
from triton_pool.bench.experiments.images import read_image

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def make_number_parser(number_type: type, minimum: float) -> Callable[[str], float]:
    """Return an argparse `type` that accepts finite numbers of at least `minimum`."""

    def parse_number(text: str) -> float:
        value = number_type(text)
        if not minimum <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be a finite number of at least {minimum:g}, got {text}")
        return value

    parse_number.__name__ = number_type.__name__  # argparse prints it, as in "invalid int value".
    return parse_number


parse_positive_int = make_number_parser(int, minimum=1)


def add_image_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", nargs="?", type=Path, help="default: a sample photograph")


def load_input_image(path: Path | None) -> Tensor:
    """Return the image at `path`, or the sample image for None, as float32 (C, H, W) in [0, 1]."""
    image = load_sample_image() if path is None else torch.tensor(read_image(path).pixels).contiguous()
    channel_count, height, width = image.shape
    if min(height, width) < 2:
        raise UsageError(f"{path} is {width}×{height}; pooling needs 2×2 pixels or more")
    if channel_count not in (1, 3):
        raise UsageError(f"{path} has {channel_count} channels, and only 1 or 3 can be drawn")
    return image


def add_output_argument(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path(default),
        help=f"a file that ends in one of {' '.join(SAVEFIG_OPTIONS)} (default: {default})",
    )


def check_output_path(output_path: Path, input_path: Path | None) -> None:
    """Raise UsageError unless a figure may be written to `output_path`. Call it before any computation."""
    if output_path.suffix.lower() not in SAVEFIG_OPTIONS:
        raise UsageError(f"{output_path} must end in one of {' '.join(SAVEFIG_OPTIONS)}")
    if input_path and input_path.exists() and output_path.exists() and output_path.samefile(input_path):
        raise UsageError(f"{output_path} is the input; choose another --output")
    check_replaceable(output_path, FIGURE_MARKER)


def save_figure(figure: "Figure", output_path: Path) -> None:
    write_figure(output_path, figure)
    print(escape_text(f"Wrote {output_path}"))
