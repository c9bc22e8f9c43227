"""Inputs, calls and assertions that the kernel tests share."""

import pywt
import torch

import triton_pool as tp
from support.assertions import assert_close_to_arrays, assert_kernels_match_reference
from support.oracles import compute_pywt_pool, is_supported_by_pywt
from support.tensors import DEVICE, DTYPES, LAYOUTS, make_image
from triton_pool.core.geometry import get_compute_dtype
from triton_pool.ops.dwt import MAX_FUSED_TAPS
from triton_pool.testing.operations import OPERATIONS, PAPER_LAYERS

MIN_SEPARABLE_TAPS = MAX_FUSED_TAPS + 2
# Keys of `OPERATIONS`, with one for each family of kernels.
REPRESENTATIVE_OPERATIONS = [*PAPER_LAYERS, "det 3/2/1", "fixed db2", "fixed db12 reflect"]

FUSED_DOWNSAMPLE = "fused_downsample_kernel"
FUSED_UPSAMPLE = "fused_upsample_kernel"
SEPARABLE_DOWNSAMPLE = "separable_downsample_kernel"
SEPARABLE_UPSAMPLE = "separable_upsample_kernel"
REDUCE_PARTIALS = "reduce_partials_kernel"


def make_random_image(rng, min_side=2, max_side=21):
    """Draw the shape, dtype and layout. Half the widths, and some channel counts, allow vector accesses."""
    width = rng.choice([8, 12, 16, 24, 32]) if rng.random() < 0.5 else rng.randint(min_side, max_side)
    shape = rng.randint(1, 2), rng.choice([1, 2, 3, 4, 8]), rng.randint(min_side, max_side), width
    return make_image(*shape, dtype=rng.choice(DTYPES), layout=rng.choice(LAYOUTS))


def make_filter_bank(taps, dtype=torch.float32, requires_grad=True):
    """The filters are random, so that no terms cancel, and have unit norm, so that deep levels don't grow."""
    filters = torch.nn.functional.normalize(torch.randn(4, taps))
    return filters.to(DEVICE, get_compute_dtype(dtype)).requires_grad_(requires_grad)


def make_band_weights(levels, dtype=torch.float32, axis_count=2):
    band_count = 1 + (2**axis_count - 1) * (levels - 1)
    return (torch.rand(band_count) + 0.5).to(DEVICE, get_compute_dtype(dtype)).requires_grad_()


def run_operation(name, x, package=tp):
    operation = OPERATIONS[name]
    return operation.call(package, *operation.make_inputs(x))


def assert_operation_matches(name, x):
    """Compare `OPERATIONS[name]` and its gradients with the reference, and return the kernels' names."""
    operation = OPERATIONS[name]
    return assert_kernels_match_reference(operation.call, *operation.make_leaf_inputs(x))


def assert_function_matches(function_name, *inputs, **options):
    """Compare `function(*inputs, **options)` and its gradients with the reference.

    Tensors must be among `inputs`. Return the kernels' names.
    """
    tensor_indices = [index for index, value in enumerate(inputs) if isinstance(value, torch.Tensor)]

    def call_function(package, *tensors):
        arguments = list(inputs)
        for index, tensor in zip(tensor_indices, tensors, strict=True):
            arguments[index] = tensor
        return getattr(package, function_name)(*arguments, **options)

    return assert_kernels_match_reference(call_function, *[inputs[index] for index in tensor_indices])


def assert_wavelet_pool_matches(x, wavelet, weights=None, **options):
    """Compare `wavelet_pool2d` with the reference and with PyWavelets, and return the kernels' names."""
    operands = {"wavelet": wavelet, "weights": weights}
    tensor_operands = {name: value for name, value in operands.items() if isinstance(value, torch.Tensor)}
    outputs = {}

    def call_pool(package, x, *tensors):
        package_operands = operands | dict(zip(tensor_operands, tensors, strict=True))
        outputs[package] = package.wavelet_pool2d(x, **package_operands, **options)
        return outputs[package]

    kernel_names = assert_kernels_match_reference(call_pool, x, *tensor_operands.values())
    y = outputs[tp]
    assert_same_tensor_options(y, x)
    taps = pywt.Wavelet(wavelet).dec_len if isinstance(wavelet, str) else wavelet.shape[1]
    if is_supported_by_pywt(x.shape[-2:], taps, options.get("levels", 2), options.get("mode")):
        assert_close_to_arrays(y, compute_pywt_pool(x, **operands, **options))
    return kernel_names


def assert_same_tensor_options(y, x):
    """Assert that `y` has the dtype, the device and the memory format of `x`."""
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert any(
        x.is_contiguous(memory_format=layout) and y.is_contiguous(memory_format=layout) for layout in LAYOUTS
    )


def collect_launch_arguments(launches, name):
    """Return the argument `name` of each launch whose kernel has such a parameter."""
    return [launch.arguments[name] for launch in launches if name in launch.arguments]
