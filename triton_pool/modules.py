"""The layers. Users' pickles refer to this module and its classes by name."""

import warnings
from typing import Any

import torch
from torch import Tensor, fx, nn

from triton_pool import functional
from triton_pool.compat.torch_internals import is_dtensor, is_fake, is_under_fsdp
from triton_pool.core import filter_banks, options
from triton_pool.core.filter_banks import Wavelet
from triton_pool.core.geometry import Dims, count_bands
from triton_pool.core.options import PoolOptions, ResampleOptions, Sizes, build_options, get_halved_dims
from triton_pool.random_wavelet import draw_random_bank


class DetPool2d(nn.Module):
    """Determinant pooling, with the geometry of `nn.MaxPool2d`. See `det_pool2d`.

    Args:
        kernel_size, stride, padding, ceil_mode, relu: As in `det_pool2d`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has an invalid value.
    """

    def __init__(
        self,
        kernel_size: Sizes = 2,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        *,
        relu: bool = False,
    ) -> None:
        super().__init__()
        window = options.build_window_options(kernel_size, stride, padding, ceil_mode, relu)
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.ceil_mode, self.relu = window.ceil_mode, window.relu

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"relu": False} | state | {"ceil_mode": bool(state["ceil_mode"])})

    def forward(self, x: Tensor) -> Tensor:
        return self._apply_pool(x, self.relu)

    def forward_with_relu(self, x: Tensor) -> Tensor:
        """Pool `x.relu()`, whatever the layer's own `relu` is."""
        return self._apply_pool(x, True)

    def _apply_pool(self, x: Tensor, relu: bool) -> Tensor:
        return functional.det_pool2d(
            x, self.kernel_size, self.stride, self.padding, self.ceil_mode, relu=relu
        )

    def extra_repr(self) -> str:
        return _format_attributes(self, "kernel_size", "stride", "padding", "ceil_mode")


class WaveletLayer(nn.Module):
    """A layer whose bank, `wavelet`, is fixed unless it is a module or its taps need gradients."""

    spatial_dims: int  # The axes after the channels.
    stride: tuple[int, ...] = (2, 2)  # For layers that were stored without one.
    grad_scale_text = "1.0"
    wavelet: Wavelet
    norm: str
    bank_in_forward: Tensor | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "spatial_dims" in vars(cls):  # The ranks of a layer share its docstring.
            cls.__doc__ = cls.__doc__ or cls.__bases__[0].__doc__

    def __init__(self, stride: Sizes) -> None:
        super().__init__()
        dims = get_halved_dims(stride, self.spatial_dims)
        self.stride = tuple([2 if axis + 2 in dims else 1 for axis in range(self.spatial_dims)])

    @property
    def halved_dims(self) -> Dims:
        return get_halved_dims(self.stride, self.spatial_dims)

    @property
    def bank_source(self) -> Wavelet:
        """The string, tensor or object that holds the taps. Layers may share it."""
        return self.wavelet

    @property
    def bank(self) -> str | Tensor:
        source = self.bank_source
        is_resolved = isinstance(source, str | Tensor | fx.Proxy)
        return source if is_resolved else filter_banks.resolve_wavelet(source)  # type: ignore[return-value]

    def get_bank_values(self) -> Tensor:
        """Return the bank as a (4, taps) tensor of float64, on the CPU."""
        bank = self.bank
        return (
            bank.detach().cpu().double()
            if isinstance(bank, Tensor)
            else filter_banks.deserialize_wavelet(bank)
        )

    def _set_wavelet(self, wavelet: Wavelet) -> None:
        """Serialize fixed taps, so that `.half()` can't round them and `state_dict` doesn't list them."""
        bank = filter_banks.resolve_wavelet(wavelet)
        if isinstance(bank, Tensor) and _is_learnable(wavelet):
            filter_banks.check_filters(bank, "wavelet")
            self.wavelet = wavelet
        else:
            self.wavelet = filter_banks.serialize_wavelet(bank)

    def _serialize_initial_bank(self) -> str | None:
        """Return None for a learnable bank without values, such as a placeholder for a checkpoint."""
        bank = self.bank
        if isinstance(bank, str):
            return bank
        has_values = not (bank.is_meta or is_fake(bank) or is_dtensor(bank))
        return (
            filter_banks.serialize_wavelet(bank)
            if has_values and bank.isfinite().all() and bank[0].any()
            else None
        )

    def _get_forward_bank(self) -> Wavelet:
        bank = self.bank
        # FSDP gathers the bank only during the forward pass, and `wavelet_loss` needs it afterwards.
        if type(bank) is not str and is_under_fsdp(self):
            self.bank_in_forward = bank.clone()  # type: ignore[union-attr]
        return bank


class WaveletPool(WaveletLayer):
    """The options that the three wavelet pools share."""

    _version = 2  # State dicts record it. Version 1 aligned the windows differently.

    def __init__(self, levels: int, mode: str, ceil_mode: bool, norm: str, relu: bool, stride: Sizes) -> None:
        super().__init__(stride)
        self.levels, self.mode, self.ceil_mode, self.norm, self.relu, *_ = build_options(
            PoolOptions, levels, mode, ceil_mode, norm, relu
        )

    @property
    def band_count(self) -> int:
        return count_bands(self.levels, self.halved_dims)

    def forward_with_relu(self, x: Tensor) -> Tensor:
        """Pool `x.relu()`, whatever the layer's own `relu` is."""
        return self._apply_pool(x, getattr(self, "log_weights", None), True)

    def _apply_pool(self, x: Tensor, log_weights: Tensor | None, relu: bool) -> Tensor:
        option_values = self.levels, self.mode, self.ceil_mode, self.norm, relu
        has_log_weights = log_weights is not None
        return functional.pool_for_layer(
            x, self._get_forward_bank(), log_weights, *option_values, has_log_weights, self.grad_scale_text,
            stride=self.stride,
        )  # fmt: skip

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"relu": False} | state)
        if "relu" not in state:
            self._warn_if_alignment_changed()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any) -> None:
        # Without keys it may as well be a max pool's, which has version 1 too.
        if local_metadata.get("version") == 1 and any(key.startswith(prefix) for key in state_dict):
            self._warn_if_alignment_changed()
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def _warn_if_alignment_changed(self) -> None:
        bank = self.bank
        taps = (bank if isinstance(bank, Tensor) else filter_banks.deserialize_wavelet(bank)).shape[-1]
        is_exact = isinstance(bank, str) and filter_banks.get_fixed_bank(bank).reconstructs
        levels_cancel = self.levels == 1 or (is_exact and not list(self.parameters()))
        if taps > 2 and self.mode != "periodization" and not (levels_cancel and taps % 4 == 2):
            # One message from one line, so that Python shows it once however many layers there are.
            warnings.warn(
                "Wavelet pooling with more than 2 taps now lies on the centred grid. If this model was "
                "trained with such layers of triton_pool 0.1, its output changes: "
                "fine-tune it and save it again",
                stacklevel=1,
            )


class FixedPool(WaveletPool):
    """Wavelet pooling with a fixed wavelet. It halves each spatial axis. See `wavelet_pool2d`.

    Args:
        wavelet: As in `wavelet_pool2d`. The layer copies the taps, unless they require grad or `wavelet` is a
            module. Then it keeps the object, and the taps are learned.
        levels, mode, ceil_mode, norm, relu, stride: As in `wavelet_pool2d`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has an invalid value, or the bank can only give zeros.
    """

    def __init__(
        self,
        wavelet: Wavelet = "haar",
        *,
        levels: int = 2,
        mode: str = "symmetric",
        ceil_mode: bool = False,
        norm: str = "mean",
        relu: bool = False,
        stride: Sizes = 2,
    ) -> None:
        super().__init__(levels, mode, ceil_mode, norm, relu, stride)
        self._set_wavelet(wavelet)
        if initial_bank := self._serialize_initial_bank():
            filter_banks.check_pool_output(initial_bank, self.levels, is_weighted=False)

    def forward(self, x: Tensor) -> Tensor:
        return self._apply_pool(x, None, self.relu)

    def extra_repr(self) -> str:
        levels = ["levels"] if self.levels != 2 else []
        return _format_attributes(self, "wavelet", *levels, "mode", "ceil_mode", "norm")


class ScaledPool(WaveletPool):
    """Wavelet pooling that learns a positive weight for each band. See `wavelet_pool2d`.

    Args:
        wavelet: As in `WaveletPool2d`.
        levels, mode, ceil_mode, norm, relu, stride: As in `wavelet_pool2d`.

    Attributes:
        log_weights: The logarithms of the band weights, coarsest band first. They start at 0.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has an invalid value, or the bank can only give zeros.
    """

    def __init__(
        self,
        wavelet: Wavelet = "haar",
        *,
        levels: int = 2,
        mode: str = "symmetric",
        ceil_mode: bool = False,
        norm: str = "mean",
        relu: bool = False,
        stride: Sizes = 2,
    ) -> None:
        super().__init__(levels, mode, ceil_mode, norm, relu, stride)
        self._set_wavelet(wavelet)
        if initial_bank := self._serialize_initial_bank():
            filter_banks.check_pool_output(initial_bank, self.levels, is_weighted=True)
        self.log_weights = nn.Parameter(torch.zeros(self.band_count))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.log_weights)

    def forward(self, x: Tensor) -> Tensor:
        return self._apply_pool(x, self.log_weights, self.relu)

    def extra_repr(self) -> str:
        return _format_attributes(self, "wavelet", "levels", "mode", "ceil_mode", "norm")


class AdaptivePool(WaveletPool):
    """Wavelet pooling that learns its filters. See `wavelet_pool2d`.

    Add `wavelet_loss(model)` to the training loss, so that the filters stay a wavelet.

    Args:
        init: The initial wavelet, in any form that `wavelet` takes. None draws a random one.
        taps: The filter length of that random wavelet, which is even and at most 128.
        scaled: Whether to learn the band weights too.
        grad_scale: A factor on the gradient of `filters`. Every output depends on these few taps, so at 1
            ordinary learning rates make them diverge.
        levels, mode, ceil_mode, norm, relu, stride: As in `wavelet_pool2d`.

    Attributes:
        filters: The (4, taps) bank, with the rows dec_lo, dec_hi, rec_lo and rec_hi.
        log_weights: With `scaled`, the logarithms of the band weights, and else None.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has an invalid value, or the bank can only give zeros.
    """

    grad_scale_text = "0.1"  # For layers that were stored without one.

    def __init__(
        self,
        init: Wavelet | None = None,
        *,
        taps: int = 2,
        levels: int = 2,
        scaled: bool = False,
        mode: str = "symmetric",
        ceil_mode: bool = False,
        norm: str = "energy",
        relu: bool = False,
        grad_scale: float = 0.1,
        stride: Sizes = 2,
    ) -> None:
        super().__init__(levels, mode, ceil_mode, norm, relu, stride)
        self.grad_scale = grad_scale
        self.taps = options.check_integer(taps, "taps")
        filter_banks.check_tap_count(self.taps, "taps")
        self.init = None if init is None else filter_banks.serialize_wavelet(init, "init")
        if self.init is not None:
            filter_banks.check_pool_output(self.init, self.levels, is_weighted=True, name="init")
            self.taps = filter_banks.deserialize_wavelet(self.init).shape[1]
            if taps not in (2, self.taps):
                raise ValueError(f"taps must be left out or match the {self.taps} taps of init, got {taps}")
        self.scaled = options.check_flag(scaled, "scaled")
        self.filters = nn.Parameter(torch.empty(4, self.taps))
        self.log_weights: nn.Parameter | None
        self.register_parameter("log_weights", nn.Parameter(torch.empty(self.band_count)) if scaled else None)
        self.reset_parameters()

    @property
    def bank_source(self) -> Tensor:
        return self.filters

    @property
    def grad_scale(self) -> float:
        return float(self.grad_scale_text)

    @grad_scale.setter
    def grad_scale(self, value: float) -> None:
        self.grad_scale_text = options.serialize_factor(value, "grad_scale")

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.filters.is_meta or is_fake(self.filters):  # Nothing to fill in.
            return
        self.filters.copy_(
            draw_random_bank(self.taps) if self.init is None else filter_banks.deserialize_wavelet(self.init)
        )
        if self.log_weights is not None:
            self.log_weights.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return self._apply_pool(x, self.log_weights, self.relu)

    def extra_repr(self) -> str:
        return _format_attributes(self, "taps", "levels", "scaled", "mode", "ceil_mode", "norm", "grad_scale")


class _ResamplingLayer(WaveletLayer):
    def __init__(
        self,
        wavelet: Wavelet = "haar",
        *,
        mode: str = "periodization",
        interleave: bool = False,
        norm: str = "none",
        stride: Sizes = 2,
    ) -> None:
        super().__init__(stride)
        self.mode, self.interleave, self.norm, _ = build_options(ResampleOptions, mode, interleave, norm)
        self._set_wavelet(wavelet)
        if isinstance(self, WaveletUp) and (initial_bank := self._serialize_initial_bank()):
            filter_banks.check_synthesis_output(initial_bank)

    def _get_options(self) -> dict[str, Any]:
        return {"mode": self.mode, "interleave": self.interleave, "norm": self.norm, "stride": self.stride}

    def extra_repr(self) -> str:
        return _format_attributes(self, "wavelet", "mode", "interleave", "norm")


class WaveletDown(_ResamplingLayer):
    """Lossless downsampling, which stacks the bands of one level on the channels. See `wavelet_down2d`.

    Args:
        wavelet: As in `WaveletPool2d`.
        mode, interleave, norm, stride: As in `wavelet_down2d`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has an invalid value.
    """

    def forward(self, x: Tensor) -> Tensor:
        down = (functional.wavelet_down1d, functional.wavelet_down2d, functional.wavelet_down3d)
        return down[self.spatial_dims - 1](x, self._get_forward_bank(), **self._get_options())


class WaveletUp(_ResamplingLayer):
    """The inverse of wavelet downsampling with the same options. See `wavelet_up2d`.

    Call it as `layer(y, output_size=None)`.

    Args:
        wavelet: As in `WaveletPool2d`.
        mode, interleave, norm, stride: As in `wavelet_down2d`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has an invalid value, or the bank can only give zeros.
    """

    def forward(self, y: Tensor, output_size: Sizes | None = None) -> Tensor:
        up = (functional.wavelet_up1d, functional.wavelet_up2d, functional.wavelet_up3d)
        return up[self.spatial_dims - 1](
            y, self._get_forward_bank(), **self._get_options(), output_size=output_size
        )


class WaveletPool1d(FixedPool):
    spatial_dims = 1


class WaveletPool2d(FixedPool):
    spatial_dims = 2


class WaveletPool3d(FixedPool):
    spatial_dims = 3


class ScaledWaveletPool1d(ScaledPool):
    spatial_dims = 1


class ScaledWaveletPool2d(ScaledPool):
    spatial_dims = 2


class ScaledWaveletPool3d(ScaledPool):
    spatial_dims = 3


class AdaptiveWaveletPool1d(AdaptivePool):
    spatial_dims = 1


class AdaptiveWaveletPool2d(AdaptivePool):
    spatial_dims = 2


class AdaptiveWaveletPool3d(AdaptivePool):
    spatial_dims = 3


class WaveletDown1d(WaveletDown):
    spatial_dims = 1


class WaveletDown2d(WaveletDown):
    spatial_dims = 2


class WaveletDown3d(WaveletDown):
    spatial_dims = 3


class WaveletUp1d(WaveletUp):
    spatial_dims = 1


class WaveletUp2d(WaveletUp):
    spatial_dims = 2


class WaveletUp3d(WaveletUp):
    spatial_dims = 3


def _is_learnable(wavelet: Any) -> bool:
    if isinstance(wavelet, nn.Module):  # A frozen one may be unfrozen, or loaded from a checkpoint.
        return True
    rows = [wavelet] if isinstance(wavelet, Tensor) else wavelet.filter_bank
    return any(isinstance(row, Tensor) and row.requires_grad for row in rows)


def check_parameters_are_readable(layer: nn.Module, name: str) -> None:
    """Refuse a layer whose parameters are on the meta device or have been freed by sharding."""
    if any(parameter.is_meta for parameter in layer.parameters()):
        raise ValueError(f"{name or 'the model'} is on the meta device, so it has no values to read")
    if isinstance(layer, WaveletLayer):
        check_bank_is_gathered(layer.bank, name)
    if isinstance(layer, WaveletPool):
        log_weights = getattr(layer, "log_weights", None)
        if log_weights is not None and len(log_weights) != layer.band_count:
            raise _build_sharding_error(log_weights, "band weights", name)


def check_bank_is_gathered(bank: Wavelet, name: str) -> None:
    if isinstance(bank, Tensor) and (bank.ndim != 2 or bank.numel() == 0):
        raise _build_sharding_error(bank, "filters", name)


def _build_sharding_error(parameter: Tensor, description: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"the {description} of {name or 'the model'} have shape {tuple(parameter.shape)}, so a sharding "
        "library has freed their values, as ZeRO-3 does outside the layer's forward pass. Gather the layer's "
        "parameters first, or leave them out of the sharding"
    )


def _format_attributes(module: nn.Module, *names: str) -> str:
    if getattr(module, "relu", False):
        names += ("relu",)
    if isinstance(module, WaveletLayer) and 1 in module.stride:
        names += ("stride",)
    formatters = {"wavelet": filter_banks.format_wavelet}
    return ", ".join(f"{name}={formatters.get(name, repr)(getattr(module, name))}" for name in names)


WAVELET_POOLS = (FixedPool, ScaledPool, AdaptivePool)  # The bases of every rank's layers.
