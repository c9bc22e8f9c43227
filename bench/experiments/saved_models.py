"""Saves and loads trained models. A file contains only tensors and plain values, so loading runs no code."""

import dataclasses
import io
import warnings
import zipfile
import zlib
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from triton_pool import use_backend
from triton_pool.bench.common.file_io import check_replaceable, write_atomically
from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.experiments.datasets import Dataset
from triton_pool.bench.experiments.model_checksum import hash_initial_state
from triton_pool.bench.experiments.models import ARCHITECTURES, build_model
from triton_pool.bench.experiments.poolings import UNCHANGED
from triton_pool.bench.experiments.results import get_result_path
from triton_pool.bench.experiments.settings import Settings
from triton_pool.bench.experiments.training import Trainer
from triton_pool.bench.experiments.user_model import (
    UserModelBuilder,
    convert_model,
    create_replacement,
    unwrap_logits,
)
from triton_pool.conversion.example import fork_generators
from triton_pool.conversion.replace import Site

FORMAT = "triton_pool.trained_model"
VERSION = 2
# By training device. A GPU may round convolutions to TF32, whereas the loaded model runs on a CPU.
_PROBE_TOLERANCES = {"cpu": 1e-4, "cuda": 2e-2}


class TrainedModel(NamedTuple):
    """The result of `load_model`.

    Attributes:
        model: The classifier. It takes `(pixels - mean) / deviation`, with pixels from 0 to 255.
        mean: The value that training subtracted from each channel.
        deviation: The value by which training then divided each channel.
        class_names: The name of each class, in the order of the logits.
    """

    model: nn.Module
    mean: Tensor
    deviation: Tensor
    class_names: tuple[str, ...]


class _Probe(TypedDict):
    """A stored input and output, which verify that a loaded model computes the same function."""

    images: Tensor
    scores: Tensor  # The logits.
    tolerance: float  # Relative to the largest logit.


def load_model(
    path: str | PathLike, function: Callable[[int], nn.Module] | None = None, *, verify: bool = True
) -> TrainedModel:
    """Load a model that `triton-pool train --save` wrote, on the CPU and in evaluation mode.

    Args:
        path: The `.pt` file.
        function: The function that `--model` named, or None for a built-in model.
        verify: Whether to check that the model reproduces the logits stored in the file. If the file has
            none, a changed source file or changed initial weights cause a warning instead.

    Returns:
        The named tuple `(model, mean, deviation, class_names)`. The model takes
        `(pixels - mean) / deviation`, with pixels from 0 to 255.

    Raises:
        ValueError: The file is damaged, is not a saved model or has a newer format version; or `function` is
            missing, is given for a built-in model or builds a different model.
    """
    fields = _read_fields(path)
    settings = Settings(**fields["settings"])
    is_built_in = settings.model in ARCHITECTURES
    origin = f"{path} was trained with --model {settings.model}"
    if function is None and not is_built_in:
        raise ValueError(f"{origin}; pass that function too")
    if function is not None and is_built_in:
        raise ValueError(f"{origin}; it is built in, so pass no function")
    image_shape = fields["image_shape"]
    class_count = len(fields["class_names"])
    probe = fields.get("probe")
    model: nn.Module
    with fork_generators([]):
        if function is None:
            model, _ = build_model(
                settings.model, settings.pooling, image_shape, class_count, settings.grad_scale
            )
        else:
            builder = UserModelBuilder(function, settings.model, image_shape, class_count)
            # The run's seed reproduces any random state that the model keeps outside its state dict.
            model = builder.build_unconverted(settings.seed)
            _repeat_conversion(model, fields["converted"], settings)
            if verify and not probe:
                _warn_if_source_changed(builder, settings, path)
        try:
            model.load_state_dict(fields["state_dict"])
        except RuntimeError as error:
            raise ValueError(f"this is not the model of {settings.model}: {error}") from error
        for name, buffer in fields.get("buffers", {}).items():
            module_name, _, buffer_name = name.rpartition(".")
            model.get_submodule(module_name).register_buffer(buffer_name, buffer, persistent=False)
        if verify and probe and not _matches_probe(model, probe):
            raise ValueError(
                f"{origin}, and this function's model returns different logits with the stored weights. "
                "Pass the function that was trained, or verify=False to load the model anyway"
            )
    return TrainedModel(model.eval(), fields["mean"], fields["deviation"], fields["class_names"])


def save_model(trainer: Trainer, directory: Path) -> None:
    state_dict = trainer.model.state_dict()
    buffers = trainer.model.named_buffers(remove_duplicate=False)
    fields = {
        "format": FORMAT,
        "version": VERSION,
        "settings": dataclasses.asdict(trainer.settings),
        "image_shape": trainer.dataset.image_shape,
        "class_names": trainer.dataset.class_names,
        "mean": trainer.loader.mean,
        "deviation": trainer.loader.std,
        # Stored so that loading doesn't depend on which layers a later release would convert.
        "converted": trainer.layer_poolings,
        "state_dict": state_dict,
        "buffers": {name: buffer for name, buffer in buffers if name not in state_dict},
        "probe": _record_probe(trainer.model, trainer.dataset),
    }
    _write_fields(_get_model_path(trainer.settings, directory), fields)


def refresh_saved_model(settings: Settings, dataset: Dataset, directory: Path) -> bool:
    """Return whether the run has an intact model file, and update the class names in that file.

    A file that triton-pool did not write raises UsageError here, before any training.
    """
    path = _get_model_path(settings, directory)
    check_replaceable(path, FORMAT)
    if not path.exists() or not _is_intact(path):
        return False
    try:
        fields = _read_fields(path)
    except ValueError as error:
        raise UsageError(str(error)) from error
    if fields["class_names"] != dataset.class_names:  # The data checksum covers the labels, not their names.
        _write_fields(path, fields | {"class_names": dataset.class_names})
    return True


def _get_model_path(settings: Settings, directory: Path) -> Path:
    return get_result_path(settings, directory).with_suffix(".pt")


def _is_intact(path: str | PathLike) -> bool:
    """Verify the checksums of the ZIP archive that `torch.save` writes, which `torch.load` ignores."""
    with open(path, "rb") as file:
        try:
            return zipfile.ZipFile(file).testzip() is None
        except (zipfile.BadZipFile, EOFError, OSError, ValueError, NotImplementedError, zlib.error):
            return False


def _read_fields(path: str | PathLike) -> dict[str, Any]:
    if not _is_intact(path):
        raise ValueError(f"{path} is truncated or damaged; run `triton-pool train --save` again")
    fields = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError(f"{path} is not a model that `triton-pool train --save` wrote")
    if fields["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {fields['version']}, and this release reads up to {VERSION}; "
            "upgrade triton_pool"
        )
    return fields


def _write_fields(path: Path, fields: dict[str, Any]) -> None:
    content = io.BytesIO()
    torch.save(fields, content)
    write_atomically(path, content.getvalue(), FORMAT)


@torch.no_grad()
def _compute_reference_logits(model: nn.Module, images: Tensor) -> Tensor:
    with use_backend("reference"):
        return unwrap_logits(model.eval()(images.clone())).float().cpu()


def _record_probe(model: nn.Module, dataset: Dataset) -> _Probe | None:
    """Return two noise images and their logits, or None if the model is not deterministic."""
    images = torch.randn(2, *dataset.image_shape, generator=torch.Generator().manual_seed(0))
    device_images = images.to(dataset.device)
    logits = _compute_reference_logits(model, device_images)
    tolerance = _PROBE_TOLERANCES[dataset.device.type]
    if not _matches_probe(model, _Probe(images=device_images, scores=logits, tolerance=tolerance / 10)):
        return None
    return _Probe(images=images, scores=logits, tolerance=tolerance)


def _matches_probe(model: nn.Module, probe: _Probe) -> bool:
    expected = probe["scores"]
    actual = _compute_reference_logits(model, probe["images"])
    return bool((actual - expected).abs().max() <= probe["tolerance"] * expected.abs().max())


def _warn_if_source_changed(builder: UserModelBuilder, settings: Settings, path: str | PathLike) -> None:
    """Compare the first half of the model checksum, which covers the source file and the initial weights."""
    code = getattr(builder.function, "__code__", None)
    source_path = Path(getattr(code, "co_filename", ""))
    source = source_path.read_bytes() if source_path.is_file() else b""
    checksum = hash_initial_state(builder.build_unconverted(seed=0), source)
    if f"{checksum:08x}" != settings.model_checksum[:8]:
        warnings.warn(
            f"the source file or the initial weights of this function differ from those of {settings.model} "
            f"when {path} was saved. Check that it builds the same model, and pass verify=False",
            stacklevel=3,
        )


def _repeat_conversion(model: nn.Module, layer_poolings: dict[str, str], settings: Settings) -> None:
    def select_layer(candidate: Site) -> nn.Module | None:
        return create_replacement(candidate, layer_poolings.get(candidate.name, UNCHANGED), settings)

    report = convert_model(model, select_layer, settings)
    if missing := [name for name in layer_poolings if name not in report.replaced]:
        raise ValueError(
            f"this is not the model of {settings.model}: it has no {', '.join(missing)} to convert"
        )
