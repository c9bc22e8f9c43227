"""A layer with `relu=True` equals the same layer on `x.relu()`, with no additional launch."""

import copy
from functools import partial
from typing import NamedTuple

import pytest
import torch
from support.assertions import assert_close
from support.backends import expect_backend, get_launch_names, parametrize_backend, run_float64_reference
from support.compilation import assert_compiles
from support.differentiation import apply_func_transforms, compute_second_derivatives, run_forward_backward
from support.layers import perturb_parameters
from support.tensors import LAYOUTS, make_image
from torch import nn

import triton_pool as tp
from triton_pool.testing.instrumentation import instrument_launches, record_launches

POOL_FACTORIES = {
    "det2": tp.DetPool2d,
    "det3": partial(tp.DetPool2d, 3, 2, 1),
    "det4": partial(tp.DetPool2d, 4, 3, 2, True),
    "haar": tp.WaveletPool2d,
    "haar ceil": partial(tp.WaveletPool2d, ceil_mode=True),
    "haar periodic": partial(tp.WaveletPool2d, ceil_mode=True, mode="periodic"),
    "db2": partial(tp.WaveletPool2d, "db2"),
    "db3": partial(tp.WaveletPool2d, "db3", mode="periodization"),
    "db11": partial(tp.WaveletPool2d, "db11", mode="zero"),
    "scaled": partial(tp.ScaledWaveletPool2d, levels=3),
    "adaptive": partial(tp.AdaptiveWaveletPool2d, scaled=True),
    "adaptive db2": partial(tp.AdaptiveWaveletPool2d, "db2", scaled=True),
    "fixed weights": lambda relu: tp.ScaledWaveletPool2d(relu=relu).requires_grad_(False),
}


def build_fused_pool(pool_name):
    pool = perturb_parameters(POOL_FACTORIES[pool_name](relu=True))
    if pool_name == "fixed weights":
        tp.freeze(pool)
    return pool


def copy_without_relu(fused_pool):
    pool = copy.deepcopy(fused_pool)
    pool.relu = False
    return pool


def run_unfused_reference(function, fused_pool, x):
    return run_float64_reference(function, nn.Sequential(nn.ReLU(), copy_without_relu(fused_pool)), x)


@parametrize_backend
@pytest.mark.parametrize(
    ("pool_name", "has_nan"),
    [
        *((name, True) for name in POOL_FACTORIES),
        # A NaN reaches every parameter's gradient, which would hide other errors.
        *((name, False) for name in ("haar", "db2", "scaled", "adaptive", "adaptive db2")),
    ],
)
def test_values_and_gradients_match_separate_relu(pool_name, has_nan, backend):
    pool = build_fused_pool(pool_name)
    layout = torch.channels_last if has_nan else torch.contiguous_format
    x = make_image(1, 4, 7, 9, layout=layout, requires_grad=False)
    x[:, 0, 2, 2:5] = torch.tensor([0.0, -0.0, -torch.inf])
    x[:, 1, :4] = -1
    if has_nan:
        x[:, 2, 3, 4] = torch.nan
    original_x = x.clone()
    with expect_backend(backend), instrument_launches():
        results = run_forward_backward(pool, x.requires_grad_())
    assert_close(results, run_unfused_reference(run_forward_backward, pool, x))
    torch.testing.assert_close(x, original_x, rtol=0, atol=0, equal_nan=True)


class Profile(NamedTuple):
    launch_names: list[str]
    saved_bytes: int  # Of the feature maps that are saved for the backward pass.


def profile_pool(pool, x):
    """Run both passes on the meta device, where launches are planned but not executed."""
    saved_tensors = []

    def record_tensor(tensor):
        saved_tensors.append(tensor)
        return tensor

    with tp.use_backend("kernels"), record_launches() as launches:
        with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
            y = pool.to("meta")(x.to("meta").requires_grad_())
        y.backward(torch.empty_like(y))
    saved_bytes = sum(tensor.nbytes for tensor in saved_tensors if tensor.ndim == 4)
    return Profile(get_launch_names(launches), saved_bytes)


@pytest.mark.parametrize("pool_name", POOL_FACTORIES)
def test_relu_adds_no_launch(pool_name):
    pool, x = build_fused_pool(pool_name), torch.empty(2, 4, 15, 16)
    expected = profile_pool(copy_without_relu(pool), x).launch_names
    assert expected
    assert profile_pool(pool, x).launch_names == expected


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("wavelet", ["haar", "db2", "bior2.2", "db4", "db7", "db8"])
def test_fixed_wavelet_saves_one_bit_per_pixel(wavelet, layout):
    x = torch.empty(2, 8, 32, 32, memory_format=layout)
    assert 0 < profile_pool(tp.WaveletPool2d(wavelet, relu=True), x).saved_bytes <= 2 * 8 * 34 * 32 / 8


@pytest.mark.parametrize("function", [compute_second_derivatives, apply_func_transforms])
@pytest.mark.parametrize("pool_name", ["det2", "haar", "db2", "adaptive"])
def test_second_derivatives_and_func_transforms_match_separate_relu(pool_name, function):
    pool, x = build_fused_pool(pool_name).double(), make_image(2, 2, 5, 6, dtype=torch.float64)
    with expect_backend("kernels"), instrument_launches():
        results = function(pool, x)
    assert_close(results, run_unfused_reference(function, pool, x))


@pytest.mark.parametrize("pool_name", ["det2", "haar", "db2", "adaptive"])
def test_fused_pool_compiles_with_dynamic_sizes(pool_name):
    assert_compiles(build_fused_pool(pool_name), make_image(2, 3, 8, 12), make_image(2, 3, 7, 9))


def test_repr_shows_relu_only_if_enabled():
    assert all("relu=True" in repr(build_pool(relu=True)) for build_pool in POOL_FACTORIES.values())
    assert not any("relu" in repr(build_pool(relu=False)) for build_pool in POOL_FACTORIES.values())
