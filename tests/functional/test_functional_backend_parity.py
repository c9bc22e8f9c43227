"""The kernels and the reference have the same signatures, results, layouts, dtypes and errors."""

import inspect

import pytest
import torch
from support.assertions import assert_close
from support.backends import BACKENDS, expect_backend, parametrize_backend
from support.serialization import copy_with_pickle
from support.tensors import make_image, make_ones

import triton_pool as tp
from triton_pool import reference
from triton_pool.testing.instrumentation import instrument_launches
from triton_pool.testing.outputs import collect_tensors

FUNCTIONS = {
    "det": lambda x: tp.det_pool2d(x, 3, 2, 1),
    "haar": lambda x: tp.wavelet_pool2d(x),
    "weighted": lambda x: tp.wavelet_pool2d(x, weights=[1, 2, 3, 4], ceil_mode=True),
    "db2": lambda x: tp.wavelet_pool2d(x, "db2"),
    "down": lambda x: tp.wavelet_down2d(x),
    "up": lambda x: tp.wavelet_up2d(x, interleave=True),
    "wavedec2": lambda x: tp.wavedec2(x, levels=2),
    "waverec2": lambda x: tp.waverec2([x, (None, x, None)]),
}
VIEW_FACTORIES = {
    "contiguous": lambda: make_image(2, 8, 3, 4),
    "channels last": lambda: make_image(2, 8, 3, 4, layout=torch.channels_last, dtype=torch.bfloat16),
    "cropped channels last": lambda: make_image(1, 9, 4, 5, layout=torch.channels_last)[:, 1:, 1:, :-1],
    "transposed": lambda: make_image(1, 8, 4, 3, dtype=torch.float16).mT,
    "expanded": lambda: make_image(1, 1, 3, 4, dtype=torch.float64).expand(2, 8, 3, 4),
    "unbatched channels last": lambda: make_image(3, 4, 8).permute(2, 0, 1),
}
parametrize_function_name = pytest.mark.parametrize("function_name", FUNCTIONS)


def compute_outputs_and_gradient(function_name, x, backend, grad_layout=torch.contiguous_format):
    with expect_backend(backend), instrument_launches():
        outputs = collect_tensors(FUNCTIONS[function_name](x))
        grad_outputs = [
            torch.ones_like(y, memory_format=grad_layout if y.ndim == 4 else None) for y in outputs
        ]
        return [*outputs, *torch.autograd.grad(outputs, x, grad_outputs)]


def get_metadata(tensor):
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.shape, tensor.dtype, strides


@pytest.mark.parametrize("view_name", VIEW_FACTORIES)
@parametrize_function_name
def test_values_shapes_dtypes_and_strides_match(function_name, view_name):
    x = VIEW_FACTORIES[view_name]()
    # The output's gradient has the opposite layout, which must not propagate to the input's gradient.
    grad_layout = torch.contiguous_format if "channels last" in view_name else torch.channels_last
    actual = compute_outputs_and_gradient(function_name, x, "kernels", grad_layout)
    expected = compute_outputs_and_gradient(function_name, x, "reference", grad_layout)
    assert list(map(get_metadata, actual)) == list(map(get_metadata, expected))
    torch.testing.assert_close(actual, expected)


@parametrize_function_name
def test_results_match_for_input_masked_with_negative_infinity(function_name):
    x = make_image(1, 4, 6, 6, requires_grad=False)
    x[:, 0, 5:] = x[:, 1, :, :2] = x[:, 2, 3, 3] = -torch.inf
    x.requires_grad_()
    actual = compute_outputs_and_gradient(function_name, x, "kernels")
    assert_close(actual, compute_outputs_and_gradient(function_name, x, "reference"))


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda x: tp.DetPool2d(3, 2, 1, 1), TypeError, "dilation"),
        (lambda x: tp.det_pool2d(x, 3, 2, 1, 1), TypeError, "dilation"),
        (lambda x: tp.det_pool2d(x, 3, 2, 1, (1, 1)), TypeError, "dilation"),
        (lambda x: tp.reference.det_pool2d(x, 3, 2, 1, 2), TypeError, "dilation"),
        (lambda x: tp.det_pool2d(x, relu="yes"), TypeError, "relu must be"),
        (lambda x: tp.det_pool2d(x[..., :1]), ValueError, "too small"),
        (lambda x: tp.wavelet_pool2d(x, relu=torch.nn.ReLU()), TypeError, "relu must be"),
        (lambda x: tp.wavelet_pool2d(x.long()), TypeError, "int64"),
        (lambda x: tp.wavelet_pool2d(x, weights=[1]), ValueError, "weights must hold"),
        (lambda x: tp.wavelet_down2d(x[0, 0]), ValueError, "must have shape"),
        (lambda x: tp.wavelet_down2d(x.tolist()), TypeError, "must be a tensor"),
        (lambda x: tp.wavelet_down2d(x, "hair"), ValueError, "Did you mean 'haar'"),
        (lambda x: tp.wavelet_down2d(x, mode="symmetric"), ValueError, "periodization, zero"),
        (lambda x: tp.wavelet_down2d(x, norm="energy"), ValueError, "none, mean"),
        (lambda x: tp.wavelet_down2d(x, interleave="yes"), TypeError, "interleave must be"),
        (lambda x: tp.WaveletDown2d(2), TypeError, "no kernel size"),
        (lambda x: tp.WaveletUp2d(mode="reflect"), ValueError, "periodization, zero"),
        (lambda x: tp.wavelet_up2d(x[:, :3]), ValueError, "multiple of 4, got 3"),
        (lambda x: tp.wavelet_up2d(x, output_size=(9, 8)), ValueError, r"output_size must be \(8, 8\)"),
        (lambda x: tp.wavelet_up2d(x, output_size=(8, 6)), ValueError, "one less"),
        (lambda x: tp.wavelet_up2d(x, output_size=(1, 1, 8, 8)), ValueError, "output_size.*each of 2 axes"),
        (lambda x: tp.wavelet_up2d(x, output_size=7.0), TypeError, "output_size"),
        (lambda x: tp.wavedec2(x[0, 0, 0]), ValueError, "must have shape"),
        (lambda x: tp.wavedec2(x, levels=-1), ValueError, "from 0 to 32"),
        (lambda x: tp.waverec2([None, None]), ValueError, "only None"),
        (lambda x: tp.waverec2([x, (x[0], None, None)]), ValueError, r"coeffs\[1\] must hold"),
        (lambda x: tp.AdaptiveWaveletPool2d(grad_scale=-1), ValueError, "grad_scale"),
        (lambda x: tp.AdaptiveWaveletPool2d(grad_scale=float("nan")), ValueError, "grad_scale"),
        (lambda x: tp.AdaptiveWaveletPool2d(grad_scale="0.1"), TypeError, "grad_scale"),
    ],
)
def test_error_messages_match(call, error, match):
    messages = set()
    for backend in BACKENDS:
        with tp.use_backend(backend), pytest.raises(error, match=match) as exception_info:
            call(make_ones(1, 4, 4, 4))
        messages.add(str(exception_info.value))
    assert len(messages) == 1


@pytest.mark.parametrize("function_name", [name for name in reference.__all__ if name.startswith("wave")])
def test_signatures_match_and_functions_are_picklable(function_name):
    function, reference_function = getattr(tp, function_name), getattr(reference, function_name)
    assert inspect.signature(function) == inspect.signature(reference_function)
    assert copy_with_pickle(function) is function
    assert copy_with_pickle(reference_function) is reference_function


@parametrize_backend
@pytest.mark.parametrize("view_name", ["one plane", "channels last", "unbatched"])
@parametrize_function_name
def test_outputs_may_be_modified_in_place(function_name, view_name, backend):
    x = {
        "one plane": make_image(1, 4 if function_name == "up" else 1, 4, 4),
        "channels last": make_image(1, 8, 2, 4, layout=torch.channels_last),
        "unbatched": make_image(4, 2, 4),
    }[view_name]
    with expect_backend(backend), instrument_launches():
        outputs = collect_tensors(FUNCTIONS[function_name](x))
        (grad_input,) = torch.autograd.grad(sum(y.mul_(2).sum() for y in outputs), x)
    *_, reference_grad_input = compute_outputs_and_gradient(function_name, x, "reference")
    assert_close([grad_input], [2 * reference_grad_input])


@parametrize_backend
@parametrize_function_name
def test_empty_batch_gives_empty_outputs_and_gradient(function_name, backend):
    x = make_image(0, 4, 4, 4)
    with tp.use_backend(backend), instrument_launches():
        outputs = collect_tensors(FUNCTIONS[function_name](x))
        (grad_input,) = torch.autograd.grad(sum(y.sum() for y in outputs), x)
    assert {len(y) for y in outputs} == {0}
    assert grad_input.shape == x.shape
