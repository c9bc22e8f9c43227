"""Makes a case runnable: creates its random operands, and binds the contender's function to them."""

import contextlib
import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import pywt
import torch
from torch import Tensor, nn

import triton_pool
from triton_pool import reference
from triton_pool.bench.common import user_code
from triton_pool.bench.speed import competitors, layers
from triton_pool.bench.speed.cases import BenchmarkCase
from triton_pool.bench.speed.layers import LayerSpec
from triton_pool.compat.torch_internals import compile_in_one_thread
from triton_pool.core.coefficients import list_bands
from triton_pool.core.geometry import count_bands, halve_size
from triton_pool.runtime import backend
from triton_pool.runtime.custom_op import TensorSpec
from triton_pool.testing.operations import get_function_name
from triton_pool.testing.outputs import collect_tensors

GPU_REQUIRED_NOTE = (
    "it launches a Triton kernel, which only a GPU can time; `triton-pool check` tests it here"
)


class GpuRequiredError(Exception):
    """A user's function launched a Triton kernel in a CPU run."""


@dataclasses.dataclass
class Workload:
    """A forward and a backward pass that can be repeated on the same operands."""

    forward: Callable[[], Any]
    inputs: list[Tensor]
    parameters: dict[str, Tensor]
    output_grads: list[Tensor]

    def __post_init__(self) -> None:
        self.leaves = [leaf for leaf in (*self.inputs, *self.parameters.values()) if leaf.requires_grad]

    def backward(self, outputs: Any) -> tuple[Tensor, ...]:
        return (
            torch.autograd.grad(collect_tensors(outputs), self.leaves, self.output_grads)
            if self.leaves
            else ()
        )

    def run_both_passes(self) -> None:
        self.backward(self.forward())


class PreparedCall(NamedTuple):
    """A forward call that has not run yet."""

    function: Callable
    arguments: list
    parameters: dict[str, Tensor]  # Those that `function` holds.

    def run_forward(self) -> Any:
        return self.function(*self.arguments)

    def to_workload(self) -> Workload:
        """This runs the forward pass once, which compiles it and gives the shapes of the output gradients."""
        forward = functools.partial(self.function, *self.arguments)
        output_grads = [torch.randn_like(output) for output in collect_tensors(forward())]
        return Workload(forward, collect_tensors(self.arguments), self.parameters, output_grads)


def use_native_backend(device: torch.device) -> contextlib.AbstractContextManager:
    """Keep CPU tensors out of Triton's interpreter, whose timings are meaningless."""
    return backend.use_backend("reference" if device.type == "cpu" else "auto")


def forbid_user_kernels_on_cpu(
    case: BenchmarkCase, device: torch.device
) -> contextlib.AbstractContextManager:
    """Make a user's Triton launch raise `GpuRequiredError`. On a CPU it would fail or be interpreted."""
    if case.provider != "user" or device.type == "cuda" or not importlib.util.find_spec("triton"):
        return contextlib.nullcontext()
    from triton_pool.compat.triton_launchers import forbid_launches

    return forbid_launches(GpuRequiredError)


def is_output_detached(case: BenchmarkCase, device: torch.device) -> bool:
    """Whether the output has no gradient, as that of a kernel without an autograd function."""
    with forbid_user_kernels_on_cpu(case, device), use_native_backend(device):
        try:
            return not prepare_call(case, device).run_forward().requires_grad
        except Exception:  # It is reported when the case is measured.
            return False


def build_workload(case: BenchmarkCase, device: torch.device) -> Workload:
    return prepare_call(case, device).to_workload()


def prepare_call(case: BenchmarkCase, device: torch.device) -> PreparedCall:
    torch.manual_seed(0)
    layer = layers.parse_layer(case.layer)
    arguments = _make_arguments(case, layer, device)
    parameters = _make_parameters(case, layer, device)
    if case.provider == "user":
        function = user_code.load_function(case.oracle_spec if case.layer == "oracle" else case.kernel_spec)
    elif case.provider in competitors.PACKAGES:
        example = collect_tensors(arguments)[0]
        function = competitors.build_package_function(case.provider, layer, example, parameters)
    elif case.provider in competitors.HANDWRITTEN:
        function = competitors.build_handwritten_function(case.provider, layer, arguments[0])
    elif case.provider == "reference":
        function = bind_function(reference, layer, case.rank, parameters)
    elif case.contender == "ours_function":
        function = bind_function(triton_pool, layer, case.rank, parameters)
    else:
        function = _bind_module(layer, case.rank, parameters)
    return PreparedCall(compile_function(function) if case.is_compiled else function, arguments, parameters)


def bind_function(api: ModuleType, layer: LayerSpec, rank: int, parameters: dict[str, Tensor]) -> Callable:
    """Return `layer` as a function of its input. `api` is `triton_pool` or `triton_pool.reference`."""
    wavelet = parameters.get("filters", layer.wavelet)
    options = layer.options
    if layer.kind == "copy":
        return torch.clone
    if layer.kind in ("max", "avg"):
        options.pop("relu", None)
        kernel_size = layer.kernel_size if layer.has_uniform_stride else layer.stride
        module = getattr(nn, f"{layer.kind.title()}Pool{rank}d")(kernel_size, **options)
        return (lambda x: module(x.relu())) if layer.relu else module
    if layer.kind == "det":
        return lambda x: api.det_pool2d(x, layer.kernel_size, **options)
    if layer.kind == "loss":
        return lambda: api.alias_cancellation_loss(wavelet) + api.perfect_reconstruction_loss(wavelet)
    function = getattr(api, get_function_name(layer.kind, rank))  # Looked up once, outside the timed call.
    if layer.kind != "pool":
        return lambda x: function(x, wavelet, **options)
    options |= {"levels": layer.levels, "norm": "energy" if layer.adaptive else "mean"}
    if "log_weights" in parameters:
        return lambda x: function(x, wavelet, weights=parameters["log_weights"].exp(), **options)
    return lambda x: function(x, wavelet, weights=parameters.get("weights"), **options)


def _bind_module(layer: LayerSpec, rank: int, parameters: dict[str, Tensor]) -> Callable:
    """Return the layer's module holding `parameters`, or its function if it has no module."""
    module = layers.build_module(layer, rank)
    if module is None:
        return bind_function(triton_pool, layer, rank, parameters)
    for name, parameter in parameters.items():
        setattr(module, name, parameter)
    return (lambda: triton_pool.wavelet_loss(module)) if layer.kind == "loss" else module


def compile_function(function: Callable, fullgraph: bool = True) -> Callable:
    compile_in_one_thread()  # A compiler process pool would occupy the cores while later cases are timed.
    # The reset and `fullgraph` prevent Dynamo's silent fallback to eager mode after eight recompilations.
    torch.compiler.reset()
    # Block sizes that were autotuned while several workers shared the GPU must not be reused for timing.
    return torch.compile(
        function, fullgraph=fullgraph, dynamic=False, options={"autotune_local_cache": False}
    )


def pack_coefficients(approximation: Tensor, *details: Tensor) -> list:
    """Arrange the subbands of one level as the inverse transform of their rank takes them."""
    axes = tuple(range(2, approximation.ndim)) if approximation.ndim > 3 else -1
    return list_bands(approximation, [list(details)], approximation, axes)


def _make_arguments(case: BenchmarkCase, layer: LayerSpec, device: torch.device) -> list:
    def make_random_tensor(*size: int) -> Tensor:
        channels_last = case.layout == "channels_last" and len(size) == len(case.size)
        tensor = TensorSpec(size, getattr(torch, case.dtype), channels_last).empty(device)
        return tensor.normal_().requires_grad_(layer.kind != "copy" and case.passes == "both")

    if layer.kind == "loss":
        return []
    if layer.kind not in ("waverec", "up"):
        return [make_random_tensor(*case.size)]
    # For the inverse operations, `case.size` is the size of the output.
    batch_size, channel_count, *spatial_size = case.size
    band_count = layer.count_level_bands(case.rank)
    if layer.kind == "up":
        halved_size = halve_size(spatial_size, layer.get_strided_dims(case.rank), 1)
        return [make_random_tensor(batch_size, band_count * channel_count, *halved_size)]
    band_size = [pywt.dwt_coeff_len(size, layer.tap_count, layer.mode) for size in spatial_size]
    if case.provider in competitors.PACKAGES and competitors.PACKAGES[case.provider].stacks_details:
        approximation = make_random_tensor(batch_size, channel_count, *band_size)
        details = make_random_tensor(batch_size, channel_count, band_count - 1, *band_size)
        return [[approximation, details]]
    bands = [make_random_tensor(batch_size, channel_count, *band_size) for _ in range(band_count)]
    return [pack_coefficients(*bands)]


def _make_parameters(case: BenchmarkCase, layer: LayerSpec, device: torch.device) -> dict[str, Tensor]:
    """The initial values are perturbed, as after training, because most subbands cancel at initialization."""
    band_count = count_bands(layer.levels, layer.get_strided_dims(case.rank))
    initial_values = {}
    if layer.adaptive:
        initial_values["filters"] = torch.tensor(pywt.Wavelet(layer.wavelet).filter_bank)
    if layer.scaled and case.contender == "ours_function":
        initial_values["weights"] = torch.ones(band_count)
    elif layer.scaled:
        initial_values["log_weights"] = torch.zeros(band_count)
    dtype = torch.promote_types(getattr(torch, case.dtype), torch.float32)
    requires_grad = case.passes == "both"
    return {
        name: nn.Parameter((value + 0.1 * torch.randn_like(value)).to(device, dtype), requires_grad)
        for name, value in initial_values.items()
    }
