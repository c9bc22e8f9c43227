"""A benchmark case: one layer, computed by one contender, on one input."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from triton_pool.bench.common.messages import strip_directories
from triton_pool.bench.speed import competitors, layers, shapes

PARTS = ("layers", "pools", "training", "first_call")
DTYPES = ("float32", "bfloat16", "float16", "float64")
LAYOUTS = ("nchw", "channels_last")
CONTENDERS = (
    *("ours", "ours_function", "ours_compiled"),
    *("reference", "reference_compiled"),
    *competitors.PACKAGES,
    "torchwavelets_compiled",
    *(name + suffix for name in competitors.HANDWRITTEN for suffix in ("", "_compiled")),
    "torch_compiled",
)
# From the name of a command-line option, such as "dtype", to the values that the user passed.
Selection = Mapping[str, Sequence[str]]


class Variant(NamedTuple):
    """What distinguishes the cases that share an input."""

    layer: str
    contender: str


class ModelPool(NamedTuple):
    """One call of a pooling module inside a model."""

    module: nn.Module
    meta_input: Tensor  # On the meta device.
    skip_reason: str | None = None  # Why `replace_pooling` did not replace it.


@dataclasses.dataclass(frozen=True)
class CaseLabel:
    """The fields that identify a case and its result."""

    shape: str  # A name, or sizes such as 8x64x56x56. For a model: MODEL, or MODEL@SHAPE.
    dtype: str
    layout: str
    layer: str
    contender: str
    part: str
    passes: str = "both"
    site: str | None = None  # A pooling module's name in its model.

    @property
    def input_key(self) -> tuple:
        return self.part, self.shape, self.dtype, self.layout, self.passes, self.site

    @property
    def variant(self) -> Variant:
        return Variant(self.layer, self.contender)

    @property
    def key(self) -> tuple:
        return self.input_key, self.variant

    @property
    def model(self) -> str | None:
        if self.part not in ("pools", "training"):
            return None
        return self.shape.rpartition("@")[0] or self.shape

    @property
    def input_shape(self) -> str:
        """`shape` without the prefix MODEL@."""
        return self.shape.rpartition("@")[2]

    @property
    def is_compiled(self) -> bool:
        return self.contender.endswith("_compiled")

    @property
    def provider(self) -> str:
        """Whose code runs: "ours", "reference", "torch", "user", or a name from `competitors`."""
        return self.contender.removesuffix("_compiled").removesuffix("_function")

    @property
    def is_under_test(self) -> bool:
        """Whether it affects the exit status. The other cases exist only for comparison."""
        return self.provider in ("ours", "user") and self.layer != "oracle"

    @property
    def baseline(self) -> Variant | None:
        """The variant that the speed-up is relative to."""
        if self.model:  # The same model with its original pooling modules.
            return Variant("max", "torch_compiled" if self.is_compiled else "torch")
        name = layers.get_baseline_name(self.layer)
        if name is None:
            return None
        return Variant(name, "user" if name == "oracle" else "torch")

    def get_label_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LABEL_FIELDS}

    def list_baselines(self) -> list[Variant]:
        """Return every variant that must be timed on the same input to report this case."""
        if self.layer == "loss" or self.part == "first_call":
            return []
        variants = [] if self.model else [Variant(name, "torch") for name in layers.BASELINE_LAYERS]
        if self.baseline:
            variants.append(self.baseline)
        return variants

    def matches_option(self, option: str, value: str) -> bool:
        if option == "shape":
            return self.input_shape == value or shapes.SHAPES.get(self.input_shape) == shapes.parse_shape(
                value
            )
        return getattr(self, option) == strip_directories(value)

    def __str__(self) -> str:
        words = [self.shape, self.site, self.dtype, self.layout, self.layer, self.contender]
        if self.part != "layers":
            words.append(self.part)
        if self.passes != "both":
            words.append(self.passes)
        return " ".join(filter(None, words))


LABEL_FIELDS = [field.name for field in dataclasses.fields(CaseLabel)]


@dataclasses.dataclass(frozen=True)
class BenchmarkCase(CaseLabel):
    """A label, and what is needed to run it but is not stored in a result file."""

    part: str = "layers"
    # Arguments for `load_function`, with their directories. `model_spec` may also name a built-in model.
    kernel_spec: str = dataclasses.field(default="", compare=False)
    oracle_spec: str = dataclasses.field(default="", compare=False)
    model_spec: str = dataclasses.field(default="", compare=False)
    pool: ModelPool | None = dataclasses.field(default=None, compare=False)

    @property
    def size(self) -> shapes.Shape:
        return (0, 0, 0, 0) if self.layer == "loss" else shapes.parse_shape(self.input_shape)

    @property
    def rank(self) -> int:
        return len(self.size) - 2

    @property
    def is_supported(self) -> bool:
        """Whether the contender implements the layer at this rank."""
        layer = layers.parse_layer(self.layer)
        if not layer.supports_rank(self.rank):
            return False
        if self.provider in competitors.PACKAGES:
            return competitors.is_supported_by_package(self.provider, layer, self.rank)
        if self.provider in competitors.HANDWRITTEN:
            return competitors.is_supported_by_handwritten(self.provider, layer)
        # For a layer that has no module, `ours` already calls the function.
        return self.contender != "ours_function" or layer.kind in ("det", "pool", "down", "up")


def filter_cases[Label: CaseLabel](labels: Iterable[Label], selection: Selection) -> list[Label]:
    """Return the labels that match every option in `selection`, and their baselines."""

    def is_selected(label: Label) -> bool:
        return all(
            any(label.matches_option(option, value) for value in values)
            for option, values in selection.items()
        )

    candidates = list(labels)
    selected_keys = {
        (label.input_key, variant)
        for label in filter(is_selected, candidates)
        for variant in (label.variant, *label.list_baselines())
    }
    return [label for label in candidates if label.key in selected_keys]
