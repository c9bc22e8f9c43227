"""An invalid tensor raises the same error on every backend, before any launch."""

import pytest
import torch
from support.assertions import assert_both_packages_raise, assert_raises_before_launch
from support.backends import expect_backend
from support.layers import build_layer, parametrize_layer_name
from support.tensors import DEFAULT_SHAPE, DEVICE, make_ones

import triton_pool as tp
from triton_pool import reference


@parametrize_layer_name
@pytest.mark.parametrize(
    ("make_input", "error", "match"),
    [
        (
            lambda: make_ones(*DEFAULT_SHAPE, dtype=torch.uint8),
            TypeError,
            "x must be float16, .*got torch.uint8",
        ),
        (
            lambda: make_ones(*DEFAULT_SHAPE, dtype=torch.complex64),
            TypeError,
            "x must be float16, .*got torch.complex64",
        ),
        (
            lambda: make_ones(8, 8),
            ValueError,
            r"x must have shape \(N, C, H, W\) or \(C, H, W\), got \(8, 8\)",
        ),
        (lambda: make_ones(1, *DEFAULT_SHAPE), ValueError, r"x must have shape .*got \(1, 2, 2, 8, 8\)"),
        (lambda: make_ones(2, 2, 0, 8), ValueError, "x must have at least one sample along each axis"),
        (lambda: make_ones(*DEFAULT_SHAPE).to_sparse(), TypeError, "x must be a dense tensor"),
        (lambda: make_ones(*DEFAULT_SHAPE).cpu().numpy(), TypeError, "x must be a tensor, got ndarray"),
    ],
)
def test_invalid_input_is_rejected(layer_name, make_input, error, match):
    layer, x = build_layer(layer_name), make_input()
    if layer_name == "transform" and "must have shape" in match:  # It accepts any leading dimensions.
        x = make_ones(8)
        match = r"x must have shape \(..., H, W\), got \(8,\)"
    message = assert_raises_before_launch(lambda: layer(x), error, match)
    with expect_backend("reference"):
        assert assert_raises_before_launch(lambda: layer(x), error, match) == message


@pytest.mark.parametrize("function_name", ["det_pool2d", "wavelet_pool2d", "wavelet_down2d", "wavelet_up2d"])
@pytest.mark.parametrize("shape", [(2, 0, 8, 8), (0, 8, 8)], ids=str)
def test_input_without_channels_is_rejected(function_name, shape):
    x = make_ones(*shape)
    assert_both_packages_raise(
        lambda package: getattr(package, function_name)(x), ValueError, "must have at least one channel"
    )


@pytest.mark.parametrize("function_name", ["det_pool2d", "wavelet_pool2d"])
def test_input_smaller_than_window_is_rejected(function_name):
    x = make_ones(1, 1, 1, 8)
    assert_both_packages_raise(
        lambda package: getattr(package, function_name)(x), ValueError, "x is too small.*1×8.*2×2"
    )


@pytest.mark.parametrize(
    ("weights", "error", "match"),
    [
        (
            [1, 2, 3],
            ValueError,
            r"weights must hold 4 values for levels=2, one for each band, got shape \(3,\)",
        ),
        (2.0, TypeError, "weights must be one tensor, a list of numbers or None, got 2.0"),
        ({0: 1, 1: 1, 2: 1, 3: 1}, TypeError, "weights must be one tensor"),
        ([torch.ones(())] * 4, TypeError, "weights must be one tensor"),
        (torch.ones(4, dtype=torch.int32), TypeError, "weights must be floating-point, got torch.int32"),
        (torch.ones(4, device="meta"), ValueError, "weights must be on the input's device, .*got meta"),
    ],
)
def test_invalid_weights_are_rejected(weights, error, match):
    x = make_ones(*DEFAULT_SHAPE)
    assert_both_packages_raise(lambda package: package.wavelet_pool2d(x, weights=weights), error, match)


@pytest.mark.parametrize("layer_name", ["scaled", "adaptive", "long"])
def test_parameters_on_another_device_are_rejected(layer_name):
    layer = build_layer(layer_name).to("cpu" if DEVICE == "cuda" else "meta")
    x = make_ones(*DEFAULT_SHAPE)
    assert_raises_before_launch(
        lambda: layer(x), ValueError, f"on the input's device, {DEVICE}.*Move the layer"
    )


@pytest.mark.parametrize("package", [tp, reference])
@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (
            lambda package, x: package.wavelet_pool1d(x),
            ValueError,
            r"\(N, C, L\) or \(C, L\), got \(2, 6, 4, 4\)",
        ),
        (lambda package, x: package.wavelet_down3d(x[0]), ValueError, r"\(N, C, D, H, W\) or"),
        (lambda package, x: package.wavedec3(x[0, 0]), ValueError, r"\(\.\.\., D, H, W\)"),
        (
            lambda package, x: package.wavelet_pool3d(x, stride=3),
            ValueError,
            "stride must be 1 or 2 for each axis",
        ),
        (lambda package, x: package.wavelet_pool2d(x, stride=1), ValueError, "2 for at least one"),
        (lambda package, x: package.wavelet_down3d(x, stride=(2, 2)), ValueError, "one for each of 3 axes"),
        (lambda package, x: package.wavelet_pool3d(x[:, :1]), ValueError, "1×4×4 map.*2×2×2 window"),
        (
            lambda package, x: package.wavelet_pool3d(x, weights=[1] * 4),
            ValueError,
            "weights must hold 8 values",
        ),
        (lambda package, x: package.wavelet_up3d(x), ValueError, "multiple of 8, got 2"),
        (
            lambda package, x: package.wavelet_up2d(x, stride=(1, 2), output_size=(3, 8)),
            ValueError,
            r"must be \(4, 8\)",
        ),
        (lambda package, x: package.wavedec2(x, ("haar", "db2")), TypeError, "One wavelet serves all axes"),
        (
            lambda package, x: package.wavedec2(x, axes=(1, -3)),
            ValueError,
            "axes must name different dimensions",
        ),
        (lambda package, x: package.wavedec(x, axis=7), ValueError, "from -4 to 3, got 7"),
        (lambda package, x: package.wavedec3(x, axes=(0, 1)), ValueError, "axes must be 3 dimensions"),
        (lambda package, x: package.waverec3([x, {"da": x}]), TypeError, r"keys aad, .* got \['da'\]"),
        (lambda package, x: package.waverec([x, (x, x, x)]), TypeError, r"coeffs\[1\] must be a tensor"),
    ],
)
def test_arguments_inconsistent_with_rank_are_rejected(call, error, match, package):
    with pytest.raises(error, match=match):
        call(package, make_ones(2, 6, 4, 4))
