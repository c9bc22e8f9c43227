"""A table of sample calls that reaches every kernel, for `triton-pool check` and `triton-pool codegen`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pywt
import torch
from torch import Tensor

import triton_pool
from triton_pool.core.geometry import (
    IMAGE_DIMS,
    count_bands,
    get_analysis_geometry,
    get_compute_dtype,
    is_channels_last,
    to_layout,
)
from triton_pool.core.options import get_halved_dims
from triton_pool.runtime import backend
from triton_pool.runtime.custom_op import TensorSpec
from triton_pool.testing.outputs import collect_tensors


class SampleCall(NamedTuple):
    """Run it as `call(package, *make_inputs(x))`, where `package` is `triton_pool` or its reference."""

    call: Callable[..., Any]
    make_inputs: Callable[[Tensor], list[Tensor]] = lambda x: [x]
    rank: int = 2  # The number of axes of `x` after (N, C).

    def make_leaf_inputs(self, x: Tensor) -> list[Tensor]:
        """Return the inputs as autograd leaves that require gradients."""
        return [tensor.detach().requires_grad_() for tensor in self.make_inputs(x)]


def get_function_name(kind: str, rank: int) -> str:
    """Return the public function's name, such as "wavelet_pool3d" for "pool" or "wavedec3" for "wavedec"."""
    if kind in ("wavedec", "waverec"):
        return kind if rank == 1 else f"{kind}{rank}"
    return f"wavelet_{kind}{rank}d"


def _get_function(package: Any, kind: str, x: Tensor) -> Callable[..., Any]:
    return getattr(package, get_function_name(kind, x.ndim - 2))


def _make_parameter(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x.device, get_compute_dtype(x.dtype))


def _make_filter_bank(wavelet: str, x: Tensor) -> Tensor:
    """The taps are perturbed, as after training, so that the deeper levels do not cancel."""
    taps = torch.tensor(pywt.Wavelet(wavelet).filter_bank)
    return _make_parameter(taps + 0.05 * torch.arange(taps.numel()).view_as(taps).sin(), x)


def _make_band_weights(levels: int, x: Tensor) -> Tensor:
    band_count = count_bands(levels, get_halved_dims(2, x.ndim - 2))
    return _make_parameter(torch.linspace(0.5, 1.5, band_count), x)


def _make_det_pool_call(*window_args: Any, relu: bool = False) -> SampleCall:
    return SampleCall(lambda package, x: package.det_pool2d(x, *window_args, relu=relu))


def _make_fixed_pool_call(wavelet: str, **options: Any) -> SampleCall:
    return SampleCall(lambda package, x: _get_function(package, "pool", x)(x, wavelet, **options))


def _make_scaled_pool_call(wavelet: str) -> SampleCall:
    return SampleCall(
        lambda package, x, weights: _get_function(package, "pool", x)(x, wavelet, weights=weights),
        lambda x: [x, _make_band_weights(2, x)],
    )


def _make_adaptive_pool_call(wavelet: str, levels: int = 2, scaled: bool = False) -> SampleCall:
    def call_pool(package: Any, x: Tensor, filters: Tensor, weights: Tensor | None = None) -> Tensor:
        return _get_function(package, "pool", x)(x, filters, levels=levels, weights=weights, norm="energy")

    def make_inputs(x: Tensor) -> list[Tensor]:
        inputs = [x, _make_filter_bank(wavelet, x)]
        return [*inputs, _make_band_weights(levels, x)] if scaled else inputs

    return SampleCall(call_pool, make_inputs)


def _make_wavedec_call(wavelet: str, learned: bool = False) -> SampleCall:
    def call_wavedec(package: Any, x: Tensor, filters: Tensor | str = wavelet) -> list[Any]:
        return _get_function(package, "wavedec", x)(x, filters)

    return SampleCall(call_wavedec, lambda x: [x, _make_filter_bank(wavelet, x)] if learned else [x])


def _make_waverec2_call(wavelet: str) -> SampleCall:
    def call_waverec2(package: Any, approximation: Tensor, *details: Tensor) -> Tensor:
        return package.waverec2([approximation, details], wavelet)

    def make_subbands(x: Tensor) -> list[Tensor]:
        tap_count = pywt.Wavelet(wavelet).dec_len
        height, width = get_analysis_geometry(x.shape[2:], IMAGE_DIMS, tap_count, "symmetric").band_size
        return [x[..., shift : shift + height, :width].clone() for shift in range(4)]

    return SampleCall(call_waverec2, make_subbands)


def _make_down_call(wavelet: str, **options: Any) -> SampleCall:
    return SampleCall(lambda package, x: _get_function(package, "down", x)(x, wavelet, **options))


def _make_up_call(wavelet: str, **options: Any) -> SampleCall:
    def stack_phases(x: Tensor) -> list[Tensor]:
        """Use the polyphase components of `x` as subbands, concatenated on the channel axis."""
        phases = [[slice(0, size - 1, 2), slice(1, size, 2)] for size in x.shape[2:]]
        subbands = [x[:, :, *phase] for phase in itertools.product(*phases)]
        return [to_layout(torch.cat(subbands, 1), is_channels_last(x))]

    return SampleCall(lambda package, x: _get_function(package, "up", x)(x, wavelet, **options), stack_phases)


def _make_loss_call(function_name: str) -> SampleCall:
    return SampleCall(
        lambda package, filters: getattr(package, function_name)(filters),
        lambda x: [_make_filter_bank("db3", x).to(x.dtype)],
    )


def _assign_rank(rank: int, calls: dict[str, SampleCall]) -> dict[str, SampleCall]:
    return {f"{rank}-D {name}": call._replace(rank=rank) for name, call in calls.items()}


_TWO_TAP_POOLS = {
    "fixed haar": _make_fixed_pool_call("haar"),
    "scaled haar": _make_scaled_pool_call("haar"),
    "adaptive 2 taps": _make_adaptive_pool_call("haar"),
}
PAPER_LAYERS = {"det 2/2/0": _make_det_pool_call(2)} | _TWO_TAP_POOLS
OPERATIONS = PAPER_LAYERS | {
    "scaled adaptive 2 taps, 3 levels": _make_adaptive_pool_call("haar", levels=3, scaled=True),
    "det 2/2/1": _make_det_pool_call(2, 2, 1),
    "det 3/3/0": _make_det_pool_call(3),
    "det 3/2/1": _make_det_pool_call(3, 2, 1),
    "det 3/2/0 ceil": _make_det_pool_call(3, 2, 0, True),
    "det 4/3/1": _make_det_pool_call(4, 3, 1),
    "det 2/2/0 relu": _make_det_pool_call(2, relu=True),
    "fixed haar relu": _make_fixed_pool_call("haar", relu=True),
    "fixed db2 relu": _make_fixed_pool_call("db2", relu=True),
    "fixed db2": _make_fixed_pool_call("db2"),
    "fixed db4": _make_fixed_pool_call("db4"),
    "fixed db8": _make_fixed_pool_call("db8"),
    "fixed db12 reflect": _make_fixed_pool_call("db12", mode="reflect"),
    "scaled db2": _make_scaled_pool_call("db2"),
    "scaled adaptive 4 taps": _make_adaptive_pool_call("db2", scaled=True),
    "scaled adaptive 8 taps": _make_adaptive_pool_call("db4", scaled=True),
    "adaptive 16 taps, 1 level": _make_adaptive_pool_call("db8", levels=1),
    "adaptive 20 taps, 1 level": _make_adaptive_pool_call("db10", levels=1),
    "down haar": _make_down_call("haar"),
    "down haar interleaved": _make_down_call("haar", interleave=True),
    "down db2": _make_down_call("db2"),
    "wavedec2 haar": _make_wavedec_call("haar"),
    "wavedec2 db2": _make_wavedec_call("db2"),
    "waverec2 db2": _make_waverec2_call("db2"),
    "wavedec2 db4": _make_wavedec_call("db4"),
    "waverec2 db4": _make_waverec2_call("db4"),
    "wavedec2 db5": _make_wavedec_call("db5"),
    "wavedec2 db8": _make_wavedec_call("db8"),
    "wavedec2 db10": _make_wavedec_call("db10"),
    "alias loss": _make_loss_call("alias_cancellation_loss"),
    "reconstruction loss": _make_loss_call("perfect_reconstruction_loss"),
}
_OPERATIONS_1D = {
    "fixed haar relu": _make_fixed_pool_call("haar", relu=True),
    "fixed db4": _make_fixed_pool_call("db4"),
    "fixed db12 reflect": _make_fixed_pool_call("db12", mode="reflect"),
    "scaled adaptive 4 taps": _make_adaptive_pool_call("db2", scaled=True),
    "down haar": _make_down_call("haar"),
    "up db2 interleaved": _make_up_call("db2", interleave=True),
    "wavedec db8": _make_wavedec_call("db8"),
}
_OPERATIONS_3D = {
    "fixed haar relu": _make_fixed_pool_call("haar", relu=True),
    "fixed haar, stride 2/1/1": _make_fixed_pool_call("haar", stride=(2, 1, 1)),
    "fixed db2": _make_fixed_pool_call("db2"),
    "scaled adaptive 4 taps": _make_adaptive_pool_call("db2", scaled=True),
    "down haar": _make_down_call("haar"),
    "up haar interleaved": _make_up_call("haar", interleave=True),
    "down db2": _make_down_call("db2"),
    "fixed db3": _make_fixed_pool_call("db3"),
    "down db3": _make_down_call("db3"),
    "down db4": _make_down_call("db4"),
    "wavedec3 db2": _make_wavedec_call("db2"),
    "wavedec3 db4": _make_wavedec_call("db4"),
    "wavedec3 learned 2 taps": _make_wavedec_call("haar", learned=True),
}
OPERATIONS |= _assign_rank(1, _TWO_TAP_POOLS | _OPERATIONS_1D)
OPERATIONS |= _assign_rank(3, _TWO_TAP_POOLS | _OPERATIONS_3D)


class InputSpec(NamedTuple):
    shape: Sequence[int]
    dtype: str
    layout: str


def run_forward_backward(operation_name: str, input_spec: InputSpec, device: str) -> None:
    """Launch the forward and backward kernels of an entry of `OPERATIONS`, on zeros."""
    form = TensorSpec(
        input_spec.shape, getattr(torch, input_spec.dtype), input_spec.layout == "channels_last"
    )
    x = form.empty(torch.device(device)).zero_()
    operation = OPERATIONS[operation_name]
    with backend.use_backend("kernels"):
        outputs = collect_tensors(operation.call(triton_pool, *operation.make_leaf_inputs(x)))
        torch.autograd.backward(outputs, [torch.zeros_like(output) for output in outputs])
