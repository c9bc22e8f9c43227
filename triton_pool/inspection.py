"""What a model's layers have learned, as a table and as a plot."""

import dataclasses
import io
import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pywt
from torch import nn

from triton_pool import frozen, reference
from triton_pool.core.coefficients import BAND_NAMES
from triton_pool.modules import DetPool2d, WaveletLayer, WaveletPool, WaveletUp, check_parameters_are_readable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FILTER_NAMES = ("dec_lo", "dec_hi", "rec_lo", "rec_hi")


class Row(NamedTuple):
    """The description of one layer. A field that doesn't apply to it is None."""

    name: str
    layer: str
    weights: dict[str, float] | None = None  # By band and level, as in "lh2". Level 1 is the finest.
    gain: float | None = None
    delay: float | None = None  # In input pixels, along each halved axis.
    alias_loss: float | None = None
    reconstruction_loss: float | None = None
    nearest_wavelet: str | None = None
    distance: float | None = None  # Between the two dec_lo, each scaled to length 1.


@dataclasses.dataclass(repr=False)
class Description:
    """The result of `describe`. It prints as a table, and `rows` holds the numbers."""

    rows: list[Row]

    def __repr__(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Table

        if not self.rows:
            return "The model has no triton_pool layer."
        headings = (field.replace("_", "\n") for field in Row._fields)
        table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for row in self.rows:
            table.add_row(*map(_format_cell, row._replace(name=row.name or "(model)")))
        text = io.StringIO()
        # In a notebook, rich would display the table itself and leave the text empty.
        Console(
            file=text, width=1000, markup=False, emoji=False, color_system=None, force_jupyter=False
        ).print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _format_cell(value: object) -> str:
    if isinstance(value, dict):
        low, *details = value
        levels = [[low], *(list(bands) for _, bands in itertools.groupby(details, key=lambda band: band[-1]))]
        return "\n".join(", ".join(f"{band} {value[band]:.3g}" for band in bands) for bands in levels)
    if isinstance(value, float):
        return f"{round(value, 18):.3g}"  # The losses of an exact wavelet are rounding errors, squared.
    return "" if value is None else str(value)


def describe(model: nn.Module) -> Description:
    """Describe the band weights, gain, delay, losses and nearest named wavelet of each layer.

    Args:
        model: A model, or a single layer.

    Returns:
        A printable table whose `rows` hold the numbers, one row for each of this package's layers.

    Raises:
        TypeError: `model` is not a module.
        ValueError: A layer is on the meta device.
        RuntimeError: A sharding library has freed a layer's parameters.
    """
    return Description([_build_row(name, layer) for name, layer in _find_layers(model).items()])


def _find_layers(model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers = {
        name: layer for name, layer in model.named_modules() if isinstance(layer, DetPool2d | WaveletLayer)
    }
    for name, layer in layers.items():
        check_parameters_are_readable(layer, name)
    return layers  # type: ignore[return-value]


def _build_row(name: str, layer: nn.Module) -> Row:
    if not isinstance(layer, WaveletLayer):
        return Row(name, type(layer).__name__)
    bank, weights, axis_count = layer.get_bank_values(), None, len(layer.halved_dims)
    if isinstance(layer, WaveletPool):
        low, *bands = BAND_NAMES[axis_count]
        details = [f"{band}{level}" for level in range(layer.levels, 1, -1) for band in bands]
        weights = dict(
            zip([f"{low}{layer.levels}", *details], frozen.get_band_weights(layer).tolist(), strict=True)
        )
        gain = frozen.compute_layer_gain(layer)
    else:
        inverts_gain = layer.norm == "mean" and isinstance(layer, WaveletUp)
        gain = float(
            reference.pooling.compute_gain(bank, "double" if inverts_gain else layer.norm, axis_count)
        )
    low_pass = bank[2 if isinstance(layer, WaveletUp) else 0].numpy()
    with np.errstate(all="ignore"):  # A layer that has diverged shows NaN.
        delay = round(
            float(low_pass @ (np.arange(len(low_pass)) - (len(low_pass) - 1) / 2) / low_pass.sum()), 9
        )
        nearest = _find_nearest_wavelet(bank.numpy())
    losses = (
        reference.alias_cancellation_loss(bank).item(),
        reference.perfect_reconstruction_loss(bank).item(),
    )
    return Row(name, type(layer).__name__, weights, gain, delay + 0.0, *losses, *nearest)


def _find_nearest_wavelet(bank: np.ndarray) -> tuple[str | None, float | None]:
    """Compare by dec_lo, the only filter that an unweighted pool applies. The others break ties."""

    def compute_distances(name: str) -> tuple[float, float, bool, str]:
        banks = [bank, np.array(pywt.Wavelet(name).filter_bank)]
        taps = max(b.shape[1] for b in banks)
        learned, named = (np.pad(b, [(0, 0), ((taps - b.shape[1]) // 2,) * 2]) for b in banks)
        learned, named = (b / np.linalg.norm(b, axis=1, keepdims=True) for b in (learned, named))
        filter_distances = np.minimum(*(np.linalg.norm(learned + sign * named, axis=1) for sign in (1, -1)))
        return (
            round(float(filter_distances[0]), 6),
            round(float(filter_distances[1:].sum()), 6),
            name != "haar",
            name,
        )

    if not (np.isfinite(bank).all() and bank[0].any()):
        return None, None
    distance, *_, name = min(map(compute_distances, pywt.wavelist(kind="discrete")))
    return name, distance


def plot_filters(model: nn.Module) -> "Figure":
    """Plot the filters of each wavelet layer, and their frequency responses.

    Args:
        model: A model, or a single layer.

    Returns:
        A matplotlib figure with one row for each wavelet layer.

    Raises:
        TypeError: `model` is not a module.
        ValueError: `model` has no wavelet layer, or one on the meta device.
        RuntimeError: A sharding library has freed a layer's parameters.
    """
    from matplotlib.figure import Figure

    layers = {name: layer for name, layer in _find_layers(model).items() if isinstance(layer, WaveletLayer)}
    if not layers:
        raise ValueError("model has no wavelet layer to plot")
    figure = Figure(figsize=(10, 2.8 * len(layers)), layout="constrained")
    for (tap_axes, response_axes), (name, layer) in zip(
        figure.subplots(len(layers), 2, squeeze=False), layers.items(), strict=True
    ):
        for values, label, line_style in zip(
            layer.get_bank_values().numpy(), _FILTER_NAMES, ("-", "-", "--", "--"), strict=True
        ):
            tap_axes.plot(values, line_style, marker="o", label=label)
            response_axes.plot(np.fft.rfftfreq(512), np.abs(np.fft.rfft(values, 512)), line_style)
        response_axes.axvline(0.25, color="grey", linewidth=0.8)
        tap_axes.set_title(f"{name or '(model)'}: {type(layer).__name__}", parse_math=False)
        tap_axes.locator_params("x", integer=True)
        tap_axes.set(xlabel="tap")
        response_axes.set(xlabel="cycles per pixel; halving aliases what lies past 0.25", ylabel="magnitude")
        response_axes.set_ylim(bottom=0)
    figure.legend(*tap_axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure
