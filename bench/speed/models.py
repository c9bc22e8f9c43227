"""Benchmarks of a built-in or user model, before and after `replace_pooling`.

The part "pools" times each pooling module on its real input shape. The part "training" times a training step.
"""

import contextlib
import copy
import dataclasses
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import triton_pool
from triton_pool.bench.common import user_code
from triton_pool.bench.common.messages import UsageError, format_error
from triton_pool.bench.speed import layers, timing
from triton_pool.bench.speed.cases import BenchmarkCase, ModelPool
from triton_pool.bench.speed.measurement import Metrics, measure_peak_bytes, measure_time_and_memory
from triton_pool.bench.speed.shapes import Shape, format_shape
from triton_pool.bench.speed.workload import PreparedCall, compile_function
from triton_pool.conversion.windows import ALL_POOLS
from triton_pool.runtime import backend
from triton_pool.runtime.custom_op import TensorSpec
from triton_pool.testing.outputs import collect_tensors


class ModelInput(NamedTuple):
    size: Shape
    dtype: str  # A 16-bit dtype means autocast.
    layout: str


BUILT_IN_MODELS = {
    "lenet5": ModelInput((64, 1, 28, 28), "float32", "nchw"),
    "vgg16": ModelInput((32, 3, 224, 224), "bfloat16", "channels_last"),
    "resnet18": ModelInput((128, 3, 224, 224), "bfloat16", "channels_last"),
    "block": ModelInput((128, 64, 112, 112), "bfloat16", "channels_last"),
}
TORCHVISION_MODELS = ("vgg16", "resnet18")
TRAINING_CONTENDERS = ("ours", "ours_compiled", "reference", "reference_compiled")
_CLASS_COUNT = 10
# On a GPU, a training step is sampled this many times as long as a layer.
_GPU_SAMPLING_FACTOR = 25


class _StepSkipped(Exception):
    """The case has no training step to time. This is not a failure."""


def get_default_input(model_name: str, on_gpu: bool) -> ModelInput:
    default = BUILT_IN_MODELS.get(model_name, BUILT_IN_MODELS["lenet5"])
    if on_gpu or default.dtype == "float32":
        return default
    return ModelInput((2, *default.size[1:]), "float32", default.layout)


def get_input_size(case: BenchmarkCase, device: torch.device) -> Shape:
    if case.shape in BUILT_IN_MODELS:
        return get_default_input(case.shape, on_gpu=device.type == "cuda").size
    return case.size


def build_model_and_input(case: BenchmarkCase, device: torch.device) -> tuple[nn.Module, Tensor]:
    """Return the model with its original pooling modules, and a random input."""
    torch.manual_seed(0)
    size = get_input_size(case, device)
    dtype = torch.float64 if case.dtype == "float64" else torch.float32
    channels_last = case.layout == "channels_last"

    def copy_to_layout(tensor: Tensor) -> Tensor:
        return TensorSpec(tensor.shape, tensor.dtype, channels_last).empty(device).copy_(tensor)

    model = _build_model(case.model_spec, size, device).to(device, dtype)
    # `to(memory_format=...)` handles only one rank, and a model may have convolutions of several.
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.ndim in (4, 5):
            tensor.data = copy_to_layout(tensor.data)
    return model, copy_to_layout(torch.randn(size, device=device).to(dtype))


def _build_model(spec: str, size: Shape, device: torch.device) -> nn.Module:
    if spec in BUILT_IN_MODELS and len(size) != 4:
        raise UsageError(f"{spec} takes images, so it needs a --shape of 4 sizes, got {len(size)}")
    if spec == "lenet5":
        from triton_pool.bench.experiments.models import build_model

        return build_model(spec, "max", size[1:], _CLASS_COUNT)[0]
    if spec == "block":
        channel_count = size[1]
        convolution = nn.Conv2d(channel_count, channel_count, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(channel_count), nn.ReLU(), nn.MaxPool2d(2))
    if spec in TORCHVISION_MODELS:
        import torchvision

        with device:  # Initializing VGG-16 on a CPU takes seconds.
            return torchvision.models.get_model(spec, weights=None)
    model_or_factory = user_code.load_function(spec)
    model = model_or_factory if isinstance(model_or_factory, nn.Module) else model_or_factory()
    if not isinstance(model, nn.Module):
        raise UsageError(f"{spec} must return a torch.nn.Module, got a {type(model).__name__}")
    return copy.deepcopy(model)  # The factory may return the same instance every time.


def _use_autocast(case: BenchmarkCase, device: torch.device) -> torch.autocast:
    is_16_bit = case.dtype in ("float16", "bfloat16")
    return torch.autocast(device.type, getattr(torch, case.dtype) if is_16_bit else None, enabled=is_16_bit)


def is_valid_replacement(layer_name: str) -> bool:
    """`replace_pooling` takes the window and `ceil_mode` from each module, so a layer must not set them."""
    layer = layers.parse_layer(layer_name)
    if layer.kind == "pool":
        return layer.has_uniform_stride and not layer.ceil_mode
    return layer._replace(relu=False) == layers.parse_layer("det2")


def replace_pools(model: nn.Module, layer_name: str) -> Any:
    """Call `replace_pooling` with the named layer, and return its report."""
    layer = layers.parse_layer(layer_name)
    options = {key: value for key, value in layer.options.items() if key in ("mode", "levels")}
    if layer.kind == "det":
        pooling = "det"
    elif layer.adaptive:
        pooling = "adaptive_wavelet"
        options |= {"init": layer.wavelet, "scaled": layer.scaled}
    else:
        pooling = "scaled_wavelet" if layer.scaled else "wavelet"
        options["wavelet"] = layer.wavelet
    with warnings.catch_warnings(action="ignore"):  # The tables list the modules that were not replaced.
        report = triton_pool.replace_pooling(model, pooling, fuse_relu=layer.relu, **options)
    if report.unfused and not report.fused:
        first_reason = next(iter(report.unfused.values()))
        raise UsageError(f"--layer {layer_name} fuses no ReLU in this model: {first_reason}")
    return report


def list_pool_cases(
    model_case: BenchmarkCase, layer_names: list[str], device: torch.device
) -> list[BenchmarkCase]:
    """For each call of a pooling module in the model, return a baseline case and one case per layer."""
    try:
        model, model_input = build_model_and_input(model_case, device)
        reports = {name: replace_pools(copy.deepcopy(model), name) for name in layer_names}
        reported_names = {name for report in reports.values() for name in (*report.replaced, *report.left)}
        pool_names = {name for name in reported_names if isinstance(model.get_submodule(name), ALL_POOLS)}
        with _use_autocast(model_case, device):
            calls = _trace_pool_calls(model, model_input, pool_names)
    except (UsageError, ModuleNotFoundError):
        raise
    except Exception as error:  # A user's model may fail in any way.
        size = format_shape(get_input_size(model_case, device))
        raise UsageError(f"{model_case.model} fails on an input of {size}: {format_error(error)}") from error

    cases = []
    skipped = []
    for site, (module_name, meta_input) in calls.items():
        original = ModelPool(model.get_submodule(module_name), meta_input)
        baseline = dataclasses.replace(model_case, part="pools", site=site, pool=original)
        reasons = [report.left.get(module_name) for report in reports.values()]
        if all(reasons):  # There is nothing to compare, so the baseline gets a note and is not timed.
            reason = ", and ".join(dict.fromkeys(reasons))
            cases.append(dataclasses.replace(baseline, pool=original._replace(skip_reason=reason)))
            skipped.append(f"{site!r} is left, as {reason}")
            continue
        cases.append(baseline)
        for layer_name, report in reports.items():
            module = report.replaced.get(module_name, original.module)
            pool = ModelPool(module, meta_input, report.left.get(module_name))
            cases.append(dataclasses.replace(baseline, layer=layer_name, contender="ours", pool=pool))
    if len(skipped) == len(calls):
        details = "; ".join(skipped[:3]) or "it calls no max or mean pooling module"
        raise UsageError(f"{model_case.model} has no pool to replace: {details}")
    return cases


def _trace_pool_calls(
    model: nn.Module, model_input: Tensor, pool_names: set[str]
) -> dict[str, tuple[str, Tensor]]:
    """Map the `site` of each call to the module's name and meta input. Repeated calls are numbered."""
    names_by_module = {module: name for name, module in model.named_modules() if name in pool_names}
    calls: dict[str, tuple[str, Tensor]] = {}
    call_counts = dict.fromkeys(pool_names, 0)

    def record_call(module: nn.Module, arguments: tuple) -> None:
        if name := names_by_module.get(module):
            call_counts[name] += 1
            site = name if call_counts[name] == 1 else f"{name} #{call_counts[name]}"
            calls[site] = name, torch.empty_like(arguments[0], device="meta")

    with torch.no_grad(), nn.modules.module.register_module_forward_pre_hook(record_call):
        model(model_input)
    return calls


def describe_pool(pool: ModelPool) -> Metrics:
    size = list(pool.meta_input.shape)
    while len(size) < 3:  # An unbatched sequence.
        size.insert(0, 1)
    return {
        "size": size,
        "input_bytes": pool.meta_input.nbytes,
        "module": " ".join(repr(pool.module).split()),
    }


def measure_pool(pool: ModelPool, passes: str, device: torch.device, seconds: float) -> Metrics:
    if pool.skip_reason:
        return {"note": f"left, as {pool.skip_reason}"}
    requires_grad = passes == "both"
    pool.module.requires_grad_(requires_grad)
    x = torch.empty_like(pool.meta_input, device=device).normal_().requires_grad_(requires_grad)
    workload = PreparedCall(pool.module, [x], dict(pool.module.named_parameters())).to_workload()
    return measure_time_and_memory(workload, device, seconds)


def measure_training_step(case: BenchmarkCase, device: torch.device, seconds: float) -> Metrics:
    if device.type == "cuda":
        seconds *= _GPU_SAMPLING_FACTOR
    try:
        with prepare_training_step(case, device) as run_step:
            gc.collect()  # An earlier model that was freed during the step would lower its peak.
            peak_bytes = measure_peak_bytes(run_step, device)
            return {"peak_bytes": peak_bytes, "wall_us": timing.time_calls(run_step, device, seconds).wall}
    except _StepSkipped as reason:
        return {"note": str(reason)}


@contextlib.contextmanager
def prepare_training_step(case: BenchmarkCase, device: torch.device) -> Iterator[Callable]:
    """Select the contender's backend, and yield its training step after two warm-up calls."""
    with backend.use_backend("reference") if case.provider == "reference" else contextlib.nullcontext():
        run_step = _build_training_step(case, device)
        for _ in range(2):
            if not all(tensor.isfinite().all() for tensor in run_step()):
                raise ArithmeticError("the model's output or loss is not finite")
        yield run_step


def _build_training_step(case: BenchmarkCase, device: torch.device) -> Callable[[], list[Tensor]]:
    model, model_input = build_model_and_input(case, device)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise _StepSkipped("the model has no parameter to train")
    if case.provider != "torch" and not replace_pools(model, case.layer).replaced:
        raise _StepSkipped("this layer fits none of the model's pools")
    forward = compile_function(model, fullgraph=case.model in BUILT_IN_MODELS) if case.is_compiled else model
    is_classifier = case.model in ("lenet5", *TORCHVISION_MODELS)
    labels = torch.randint(_CLASS_COUNT, model_input.shape[:1], device=device)
    has_wavelet_loss = layers.parse_layer(case.layer).adaptive
    # The tiny learning rate keeps the activations at their initial scale, however many steps are timed.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
    output_grads: list[Tensor] = []

    def run_step() -> list[Tensor]:
        with _use_autocast(case, device):
            result = F.cross_entropy(forward(model_input), labels) if is_classifier else forward(model_input)
        outputs = [output for output in collect_tensors(result) if output.requires_grad]
        if has_wavelet_loss:
            outputs.append(triton_pool.wavelet_loss(model))
        if not output_grads:
            output_grads.extend(map(_make_output_grad, outputs))
        torch.autograd.backward(outputs, output_grads)
        optimizer.step()
        optimizer.zero_grad()
        return outputs

    return run_step


def _make_output_grad(output: Tensor) -> Tensor:
    """A scalar is a loss. For any other output the loss is unknown, so its gradient is random."""
    return torch.randn_like(output) / output.numel() if output.ndim else output.new_ones(())
