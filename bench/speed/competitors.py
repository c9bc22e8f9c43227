"""Other implementations of the layers: third-party wavelet packages, and handwritten PyTorch code."""

import functools
import importlib
import itertools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pywt
import torch
import torch.nn.functional as F
from torch import Tensor

from triton_pool.bench.speed.layers import LayerSpec
from triton_pool.compat.torch_internals import tree_map_only
from triton_pool.testing.operations import get_function_name
from triton_pool.testing.outputs import collect_tensors

# Downsampling and upsampling as networks commonly implement them: strided slices, or a grouped convolution.
HANDWRITTEN = ("slices", "grouped_conv")
# The padding modes that every package has, with their names in `F.pad`.
_PAD_MODES = {"zero": "constant", "reflect": "reflect", "periodic": "circular", "symmetric": None}


class Transform(NamedTuple):
    """Coefficients are [approximation, details, ...], coarsest first, in the package's own containers."""

    analyze: Callable[[Tensor], list]
    synthesize: Callable[[list], Tensor]


class Package(NamedTuple):
    build_transform: Callable[[LayerSpec, Tensor, Tensor], Transform]  # From (layer, filter_bank, example).
    has_filter_gradients: bool = False
    stacks_details: bool = True  # A level's details are one (N, C, 3, H, W) tensor instead of three.
    ranks: tuple[int, ...] = (2,)


def _build_ptwt_transform(layer: LayerSpec, filter_bank: Tensor, example: Tensor) -> Transform:
    import ptwt

    # ptwt rejects 16-bit tensors, so its users have to cast the input and the output.
    compute_dtype = torch.promote_types(example.dtype, torch.float32)
    wavedec = getattr(ptwt, get_function_name("wavedec", example.ndim - 2))
    waverec = getattr(ptwt, get_function_name("waverec", example.ndim - 2))

    def make_wavelet() -> Any:  # Taps that are already on the device save a host-to-device copy per call.
        return ptwt.WaveletTensorTuple(*filter_bank.to(compute_dtype))

    def analyze(x: Tensor) -> list:
        return list(wavedec(x.to(compute_dtype), make_wavelet(), mode=layer.mode, level=layer.levels))

    def synthesize(coeffs: list) -> Tensor:
        if coeffs[0].dtype != compute_dtype:
            coeffs = tree_map_only(Tensor, lambda band: band.to(compute_dtype), coeffs)
        return waverec(tuple(coeffs), make_wavelet())

    return Transform(analyze, synthesize)


def _build_module_transform(
    package_name: str, layer: LayerSpec, filter_bank: Tensor, example: Tensor
) -> Transform:
    """For a package that has the modules `DWT2D` and `IDWT2D`. They list the finest level first."""
    package = importlib.import_module(package_name)
    dwt = package.DWT2D(J=layer.levels, wave=layer.wavelet, mode=layer.mode).to(example.device, example.dtype)
    idwt = package.IDWT2D(wave=layer.wavelet, mode=layer.mode).to(example.device, example.dtype)

    def analyze(x: Tensor) -> list:
        approximation, details = dwt(x)
        return [approximation, *details[::-1]]

    def synthesize(coeffs: list) -> Tensor:
        approximation, *details = coeffs
        return idwt((approximation, details[::-1]))

    return Transform(analyze, synthesize)


PACKAGES = {
    "ptwt": Package(_build_ptwt_transform, has_filter_gradients=True, stacks_details=False, ranks=(1, 2, 3)),
    "pytorch_wavelets": Package(functools.partial(_build_module_transform, "pytorch_wavelets")),
    "torchwavelets": Package(functools.partial(_build_module_transform, "torchwavelets")),
}


def get_import_failure(package_name: str) -> str | None:
    """Return why the package cannot be imported, or None if it can."""
    try:
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module(package_name)
    except ImportError as error:
        return "not installed" if error.name == package_name else f"installed, but it needs {error.name}"
    return None


def is_supported_by_package(package_name: str, layer: LayerSpec, rank: int = 2) -> bool:
    package = PACKAGES[package_name]
    return (
        layer.kind in ("pool", "wavedec", "waverec")
        and layer.mode in _PAD_MODES
        and layer.has_uniform_stride
        and rank in package.ranks
        and (package.has_filter_gradients or not layer.adaptive)
    )


def build_package_function(
    package_name: str, layer: LayerSpec, example: Tensor, parameters: dict[str, Tensor]
) -> Callable:
    """Implement `layer` with the package, for inputs with the size, dtype and device of `example`."""
    filter_bank = parameters.get("filters")
    if filter_bank is None:
        compute_dtype = torch.promote_types(example.dtype, torch.float32)
        filter_bank = example.new_tensor(pywt.Wavelet(layer.wavelet).filter_bank, dtype=compute_dtype)
    # If no filter crosses the border, every mode gives the same result, and "zero" is the cheapest.
    needs_no_padding = layer.tap_count == 2 and all(size % 2**layer.levels == 0 for size in example.shape[2:])

    def build_transform(levels: int, mode: str = "zero" if needs_no_padding else layer.mode) -> Transform:
        return PACKAGES[package_name].build_transform(
            layer._replace(levels=levels, mode=mode), filter_bank, example
        )

    if layer.kind == "pool":
        return _build_pooling(layer, build_transform, filter_bank, parameters.get("log_weights"), example)
    analyze, synthesize = build_transform(1)
    if layer.kind == "wavedec":
        return lambda x: [band.to(example.dtype) for band in collect_tensors(analyze(x))]
    return lambda coeffs: synthesize(coeffs).to(example.dtype)


def _build_pooling(
    layer: LayerSpec,
    build_transform: Callable[..., Transform],
    filter_bank: Tensor,
    log_weights: Tensor | None,
    example: Tensor,
) -> Callable:
    """The packages have no pooling, so compose it from their transforms with the fewest operations."""
    # With 2, 6, 10, ... taps, the package's subband contains the centred one. Otherwise padding shifts it.
    margin = 0 if layer.tap_count % 4 else layer.tap_count // 2 - 1
    first_level = build_transform(1, "zero") if margin else build_transform(1)
    coarser_levels = build_transform(max(layer.levels - 1, 1))
    offset = margin or layer.tap_count // 4
    centred_slices = [slice(offset, offset + (size + 1) // 2) for size in example.shape[2:]]
    output_slices = [slice((size + layer.ceil_mode) // 2) for size in example.shape[2:]]
    rank = example.ndim - 2

    def pool(x: Tensor) -> Tensor:
        x = _pad_input(x.relu() if layer.relu else x, margin, layer.mode)
        y = first_level.analyze(x)[0][..., *centred_slices]
        gain: Any = (2 * filter_bank[0].square().sum() if layer.adaptive else 2) ** (-rank / 2)
        if layer.levels == 1:  # As in triton_pool, a fixed wavelet skips the levels that cancel.
            y = y * (gain if log_weights is None else gain * log_weights.exp()[0])
        elif log_weights is None:  # All subbands have the same scale, so one product applies it.
            y = coarser_levels.synthesize(coarser_levels.analyze(y)) * gain
        else:
            approximation, *details = coarser_levels.analyze(y)
            scales = (gain * log_weights.exp()).to(y.dtype)
            scaled_details = map(_scale_details, details, scales[1:].split(2**rank - 1))
            y = coarser_levels.synthesize([approximation * scales[0], *scaled_details])
        return y[..., *output_slices].to(example.dtype)

    return pool


def _pad_input(x: Tensor, margin: int, mode: str) -> Tensor:
    """Extend each spatial axis by `margin` samples on both sides, and one more at the end of an odd size."""
    if not margin:
        return x
    end_margins = [margin + size % 2 for size in x.shape[2:]]
    pad_mode = _PAD_MODES[mode]
    if pad_mode is None and max(end_margins) == 1:  # Symmetric extension by one sample repeats the edge.
        pad_mode = "replicate"
    if pad_mode:
        return F.pad(x, [amount for end in reversed(end_margins) for amount in (margin, end)], pad_mode)
    for dim, end_margin in enumerate(end_margins, start=2):
        start, middle, end = x.split([margin, x.shape[dim] - margin - end_margin, end_margin], dim)
        x = torch.cat([start.flip(dim), start, middle, end, end.flip(dim)], dim)
    return x


def _scale_details(details: Tensor | tuple | dict, scales: Tensor) -> Any:
    if isinstance(details, Tensor):
        return details * scales[:, None, None]
    if isinstance(details, dict):
        return {name: details[name] * scale for name, scale in zip(details, scales, strict=True)}
    return tuple(band * scale for band, scale in zip(details, scales, strict=True))


def is_supported_by_handwritten(name: str, layer: LayerSpec) -> bool:
    if layer.kind not in ("down", "up") or not layer.has_uniform_stride:
        return False
    return layer.wavelet == "haar" or (name == "grouped_conv" and layer.mode == "zero")


def build_handwritten_function(name: str, layer: LayerSpec, example: Tensor) -> Callable:
    """Implement `layer` in plain PyTorch, for inputs with the size, dtype and device of `example`."""
    if name == "grouped_conv":
        resample = _build_grouped_convolution(layer, example)
    else:
        resample = _build_haar_with_slices(layer, example.ndim - 2)
    padding = [amount for size in reversed(example.shape[2:]) for amount in (0, size % 2)]
    if layer.kind == "up" or not any(padding):
        return resample
    pad_mode = "constant" if layer.mode == "zero" else "replicate"
    return lambda x: resample(F.pad(x, padding, pad_mode))


def _build_haar_with_slices(layer: LayerSpec, rank: int) -> Callable:
    dims = layer.get_strided_dims(rank)
    band_count = 2**rank
    # The index of each polyphase component, in the order of the subbands.
    phase_indices = [
        (slice(None), slice(None), *(slice(phase[dims.index(dim)], None, 2) for dim in sorted(dims)))
        for phase in itertools.product((0, 1), repeat=rank)
    ]
    # In (N, C, a phase axis for each of `dims`, the spatial axes), moves each phase behind its spatial axis.
    permutation = [axis for dim in sorted(dims) for axis in (rank + dim, 2 + dims.index(dim))]

    def apply_butterflies(values: Sequence[Tensor]) -> list[Tensor]:
        """Map polyphase components to subbands. The map is its own inverse."""
        for _ in dims:
            pairs = zip(values[: band_count // 2], values[band_count // 2 :], strict=True)
            values = [combine(a, b) for a, b in pairs for combine in (operator.add, operator.sub)]
        return [value * band_count**-0.5 for value in values]

    def downsample(x: Tensor) -> Tensor:
        bands = apply_butterflies([x[index] for index in phase_indices])
        return torch.stack(bands, 2).flatten(1, 2) if layer.interleave else torch.cat(bands, 1)

    def upsample(y: Tensor) -> Tensor:
        bands = y.unflatten(1, (-1, band_count)).unbind(2) if layer.interleave else y.chunk(band_count, 1)
        blocks = torch.stack(apply_butterflies(bands), 2).unflatten(2, [2] * rank).permute(0, 1, *permutation)
        return blocks.reshape(*blocks.shape[:2], *(2 * size for size in y.shape[2:]))

    return downsample if layer.kind == "down" else upsample


def _build_grouped_convolution(layer: LayerSpec, example: Tensor) -> Callable:
    rank = example.ndim - 2
    dims = layer.get_strided_dims(rank)
    band_count = 2**rank
    filter_bank = torch.tensor(pywt.Wavelet(layer.wavelet).filter_bank, dtype=torch.float64)
    if layer.kind == "down":
        convolution = getattr(F, f"conv{rank}d")
        filter_pair = filter_bank[:2].flip(1)
        channel_count = example.shape[1]
    else:
        convolution = getattr(F, f"conv_transpose{rank}d")
        filter_pair = filter_bank[2:]
        channel_count = example.shape[1] // band_count
    pairs_by_axis = [
        filter_pair.view(2, *(-1 if axis == dim else 1 for axis in sorted(dims))) for dim in dims
    ]
    band_filters = [functools.reduce(operator.mul, filters) for filters in itertools.product(*pairs_by_axis)]
    convolve = functools.partial(
        convolution,
        weight=torch.stack(band_filters * channel_count)[:, None].to(example),
        stride=2,
        padding=layer.tap_count // 2 - 1,
        groups=channel_count,
    )
    if layer.interleave:
        return lambda x: convolve(x)
    if layer.kind == "down":
        return lambda x: F.channel_shuffle(convolve(x), channel_count)
    return lambda y: convolve(F.channel_shuffle(y, band_count))
