"""Builds, validates and converts the classifier of `--model FILE.py:FUNCTION`."""

import ast
import contextlib
import copy
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from triton_pool import replace_pooling, use_backend
from triton_pool.bench.common import user_code
from triton_pool.bench.common.messages import UsageError
from triton_pool.bench.experiments.model_checksum import hash_behavior, hash_initial_state
from triton_pool.bench.experiments.poolings import UNCHANGED, get_replacement_arguments
from triton_pool.bench.experiments.settings import Settings
from triton_pool.compat.torch_internals import is_allocation_error
from triton_pool.conversion import layers
from triton_pool.conversion.replace import Report, Site

DEFAULT_POOLINGS = (UNCHANGED, "rbio2.2")


class ModelFunction(NamedTuple):
    function: Callable
    source: bytes  # The content of the file that defines it.


class ConvertedModel(NamedTuple):
    model: nn.Module
    report: Report
    layer_poolings: dict[str, str]  # The pooling of each converted layer, by its qualified name.


@dataclass(frozen=True)
class UserModelBuilder:
    function: Callable  # Takes the class count, and returns the classifier.
    name: str
    image_shape: tuple[int, ...]
    class_count: int

    def build_unconverted(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        with wrap_user_errors(f"{self.name} fails to build a model of {self.class_count} classes"):
            model = self.function(self.class_count)
            if not isinstance(model, nn.Module):
                raise UsageError(f"{self.name} must return a torch.nn.Module, got {type(model).__name__}")
            model = copy.deepcopy(model).cpu()  # The function may return the same instance on every call.
        self._check_output_shape(model)
        return model.train()

    def build_converted(self, settings: Settings) -> ConvertedModel:
        model = self.build_unconverted(settings.seed)
        if settings.pooling == UNCHANGED:
            return ConvertedModel(model, Report({}, {}), {})
        if "," in settings.pooling:
            return self._convert_to_mixture(model, settings)
        # Given a name instead of a callback, `replace_pooling` skips pools that may be global.
        kind, options = _resolve_layer_arguments(settings.pooling, settings)
        report = convert_model(model, kind, settings, example=self._make_images(1), **options)
        return ConvertedModel(model, report, dict.fromkeys(report.replaced, settings.pooling))

    def compute_checksum(self, source: bytes) -> str:
        """Hash `source` and the initial weights into 8 digits, and what the model executes into 8 more."""
        model = self.build_unconverted(seed=0)
        images = self._make_images(2)
        state_checksum = hash_initial_state(model, source)
        with (
            wrap_user_errors(f"{self.name} fails in training"),
            use_backend("reference"),
            torch.compiler.set_stance("force_eager"),
        ):
            return f"{state_checksum:08x}{hash_behavior(model, images):08x}"

    def _make_images(self, batch_size: int) -> Tensor:
        return torch.zeros(batch_size, *self.image_shape)

    def _check_output_shape(self, model: nn.Module) -> None:
        """Run `model` once, which also initializes its lazy layers."""
        size = "×".join(map(str, self.image_shape))
        context = f"{self.name} fails on images of {size} (channels × height × width)"
        with wrap_user_errors(context), torch.no_grad():
            logits = unwrap_logits(model.eval()(self._make_images(2)))
        expected = (2, self.class_count)
        actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        if actual != expected:
            raise UsageError(f"{self.name} must return logits of shape {expected} for 2 images, got {actual}")

    def _convert_to_mixture(self, model: nn.Module, settings: Settings) -> ConvertedModel:
        names = settings.pooling.split(",")
        assigned: dict[str, str] = {}

        def select_layer(candidate: Site) -> nn.Module | None:
            assigned[candidate.name] = names[candidate.index] if candidate.index < len(names) else UNCHANGED
            return create_replacement(candidate, assigned[candidate.name], settings)

        report = convert_model(model, select_layer, settings, example=self._make_images(1))
        if len(assigned) != len(names):
            raise UsageError(
                f"{self.name} has {len(assigned)} layers to convert ({', '.join(assigned)}), "
                f"but {settings.pooling!r} names {len(names)}"
            )
        layer_poolings = {name: pooling for name, pooling in assigned.items() if name in report.replaced}
        return ConvertedModel(model, report, layer_poolings)


def load_model_function(spec: str) -> ModelFunction:
    """Load `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    function = user_code.load_function(spec)
    location, _, _ = spec.rpartition(":")
    path = location if location.lower().endswith(".py") else getattr(sys.modules[location], "__file__", None)
    return ModelFunction(function, Path(path).read_bytes() if path else b"")


def unwrap_logits(output: Any) -> Any:
    """Return the logits. Hugging Face models and torchvision's Inception wrap theirs in an object."""
    return getattr(output, "logits", output)


def normalize_layer_option(text: str) -> str:
    """Validate `NAME=VALUE` and return its canonical form."""
    name, _, value = text.partition("=")
    if not name.isidentifier() or not value or any(map(str.isspace, text)):
        raise UsageError(f"--layer-options takes NAME=VALUE without spaces, as in mode=reflect, got {text!r}")
    return f"{name}={_parse_option_value(value)}"


def _parse_option_value(text: str) -> Any:
    """Return `text` as a Python literal, or as a string if it is not one."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _resolve_layer_arguments(pooling: str, settings: Settings) -> tuple[str, dict[str, Any]]:
    """Return the arguments of `replace_pooling` for `pooling`, including `settings.layer_options`."""
    kind, options = get_replacement_arguments(pooling, settings.grad_scale)
    for option in settings.layer_options.split():
        name, _, value = option.partition("=")
        if name in options:
            raise UsageError(f"--layer-options can't set {name}, which is {options[name]} for {pooling}")
        options[name] = _parse_option_value(value)
    with wrap_user_errors(f"--layer-options is invalid for {pooling}"):
        layers.check_option_names((kind,), options)
    return kind, options


def create_replacement(candidate: Site, pooling: str, settings: Settings) -> nn.Module | None:
    """Return the layer that replaces `candidate`, or None to keep it."""
    if pooling == UNCHANGED:
        return None
    kind, options = _resolve_layer_arguments(pooling, settings)
    return layers.build_matching_layer(candidate.pool, kind, options)


def convert_model(model: nn.Module, pooling: Any, settings: Settings, **options: Any) -> Report:
    """Call `replace_pooling` with the conversion flags of `settings`."""
    context = f"cannot convert {settings.model} to {settings.pooling}"
    with wrap_user_errors(context), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "replace_pooling")  # The report has the same information.
        return replace_pooling(
            model, pooling, convolutions=settings.convolutions, fuse_relu=settings.fuse_relu, **options
        )


@contextlib.contextmanager
def wrap_user_errors(context: str) -> Iterator[None]:
    """Re-raise an exception from user code as a one-line UsageError that starts with `context`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) or is_allocation_error(error):
            raise
        raise UsageError(f"{context}: {type(error).__name__}: {' '.join(str(error).split())}") from error
