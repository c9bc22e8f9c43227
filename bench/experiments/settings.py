"""The settings that determine the result of a training run, and the recipes that preset them."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from msgspec import Meta


@dataclass(frozen=True)
class Settings:
    """Result files store these fields, and their names contain a digest of this class's `repr`.

    No field has a default, so a file that lacks one fails validation.
    """

    data: str
    data_checksum: str
    model: str
    pooling: str
    seed: int
    epochs: Annotated[int, Meta(ge=1)]
    batch_size: int
    lr: float
    momentum: float
    weight_decay: float
    lr_decay: float
    lr_drops: bool
    standardize: bool
    augment: str
    bfloat16: bool
    grad_scale: float  # For the layers that learn filters; 1 in a run without any.
    # The remaining fields apply only to a user model.
    model_checksum: str
    convolutions: bool
    fuse_relu: bool
    layer_options: str  # NAME=VALUE pairs, separated by spaces.

    def compute_learning_rate(self, step: int, steps_per_epoch: int) -> float:
        """Apply `lr_decay` each epoch, and `lr_drops` at 1/2 and 5/6 of the run (150 and 250 of 300)."""
        completed_sixths = 6 * step // (self.epochs * steps_per_epoch)
        drop_count = 0
        if self.lr_drops:
            drop_count = sum(completed_sixths >= milestone for milestone in (3, 5))
        return self.lr * self.lr_decay ** (step // steps_per_epoch) / 10**drop_count


NO_CONVERSION: dict[str, Any] = {"convolutions": False, "fuse_relu": False, "layer_options": ""}

DEFAULT_SETTINGS = Settings(
    data="mnist",
    data_checksum="",
    model="lenet5",
    pooling="max",
    seed=0,
    epochs=5,
    batch_size=64,
    lr=0.05,
    momentum=0.0,
    weight_decay=0.0,
    lr_decay=1.0,
    lr_drops=False,
    standardize=True,
    augment="none",
    bfloat16=False,
    grad_scale=1.0,
    model_checksum="",
    **NO_CONVERSION,
)


@dataclass(frozen=True)
class Sweep:
    """The runs of one table, which differ only in their pooling and seed."""

    settings: Settings
    seed_count: int
    paper_accuracies: dict[str, float | None]  # By pooling; None if the paper has no such row.


_WAVELET_PAPER_POOLINGS = ("max", "mean", "wavelet", "scaled_wavelet", "adaptive_wavelet")
_DET_PAPER_POOLINGS = ("max", "det", "det,max")
_DET_CONTROL_POOLINGS = ("2max", "2max,max")


def _label_wavelet_accuracies(*accuracies: float) -> dict[str, float | None]:
    return dict(zip(_WAVELET_PAPER_POOLINGS, accuracies, strict=True))


def _make_det_sweep(data: str, epochs: int, lr: float, accuracies: tuple[float, ...]) -> Sweep:
    paper_accuracies = dict(zip(_DET_PAPER_POOLINGS, accuracies, strict=True))
    return Sweep(
        replace(DEFAULT_SETTINGS, data=data, model="two-conv", epochs=epochs, lr=lr, standardize=False),
        seed_count=5 if epochs == 1 else 3,
        paper_accuracies=paper_accuracies | dict.fromkeys(_DET_CONTROL_POOLINGS),
    )


_ALEXNET_SETTINGS = replace(
    DEFAULT_SETTINGS,
    data="cifar10",
    model="alexnet",
    epochs=300,
    batch_size=128,
    lr=0.06,
    momentum=0.6,
    lr_drops=True,
    augment="crop-flip",
)

RECIPES = {
    "custom": [
        Sweep(
            replace(DEFAULT_SETTINGS, momentum=0.6, lr_decay=0.95),
            seed_count=3,
            paper_accuracies=dict.fromkeys((*_WAVELET_PAPER_POOLINGS, "det")),
        )
    ],
    "wavelet-mnist": [
        Sweep(
            replace(DEFAULT_SETTINGS, epochs=25, lr=0.12, momentum=0.6, lr_decay=0.95),
            seed_count=10,
            paper_accuracies=_label_wavelet_accuracies(99.055, 99.059, 99.073, 99.075, 99.173)
            | {"adaptive_max": 98.809, "adaptive_mean": 99.064},
        )
    ],
    "wavelet-cifar-alexnet": [
        Sweep(
            _ALEXNET_SETTINGS,
            seed_count=1,
            paper_accuracies=_label_wavelet_accuracies(89.64, 89.24, 89.01, 88.94, 89.79),
        )
    ],
    "wavelet-cifar-densenet": [
        Sweep(
            replace(_ALEXNET_SETTINGS, model="densenet", lr=0.05, weight_decay=1e-4),
            seed_count=1,
            paper_accuracies=_label_wavelet_accuracies(94.37, 94.17, 94.22, 94.30, 94.41),
        )
    ],
    "wavelet-svhn": [
        Sweep(
            replace(_ALEXNET_SETTINGS, data="svhn", lr=0.08, momentum=0.0, augment="crop"),
            seed_count=1,
            paper_accuracies=_label_wavelet_accuracies(94.87, 94.42, 94.29, 94.66, 94.87),
        )
    ],
    "det-mnist": [
        _make_det_sweep("mnist", epochs=1, lr=0.05, accuracies=(96.9, 92.67, 95.56)),
        _make_det_sweep("mnist", epochs=10, lr=0.025, accuracies=(98.66, 95.04, 98.07)),
    ],
    "det-fashion-mnist": [
        _make_det_sweep("fashion-mnist", epochs=1, lr=0.05, accuracies=(77.85, 75.99, 78.56)),
        _make_det_sweep("fashion-mnist", epochs=10, lr=0.025, accuracies=(84.72, 81.13, 83.46)),
    ],
    "det-eurosat": [
        _make_det_sweep("eurosat", epochs=1, lr=0.05, accuracies=(32.23, 36.15, 40.68)),
        _make_det_sweep("eurosat", epochs=20, lr=0.1, accuracies=(58.07, 51.3, 68.67)),
    ],
}
