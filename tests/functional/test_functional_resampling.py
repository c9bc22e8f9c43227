"""`wavelet_down2d`, `wavelet_up2d` and their layers."""

import itertools

import pytest
import torch
from support.assertions import assert_close, assert_kernels_match_reference
from support.backends import expect_backend, get_launch_names, parametrize_backend, run_float64_reference
from support.compilation import assert_compiles
from support.differentiation import (
    apply_func_transforms,
    compute_second_derivatives,
    run_forward,
    run_forward_backward,
)
from support.tensors import DEVICE, EXAMPLE_IMAGE, LAYOUTS, get_pywt_filter_bank, make_image
from torch import nn
from torch.export import Dim

import triton_pool as tp
from triton_pool.testing.instrumentation import instrument_launches, record_launches

EXAMPLE_BANDS = [[[7, 7.5], [23, 27]], [[-4, -0.5], [-4, -4]], [[-1, -4.5], [-1, -1]], [[0, 3.5], [0, 0.0]]]
RESAMPLING_MODES = ["periodization", "zero"]


def make_filter_parameter(wavelet, noise_std=0.0):
    filters = get_pywt_filter_bank(wavelet).float()
    return nn.Parameter((filters + noise_std * torch.randn_like(filters)).to(DEVICE))


class DownAndUp(nn.Module):
    def __init__(self, wavelet, **options):
        super().__init__()
        self.down = tp.WaveletDown2d(wavelet, **options)
        self.up = tp.WaveletUp2d(wavelet, **options)

    def forward(self, x):
        return self.up(self.down(x).flip(-3), x.shape[-2:])


@parametrize_backend
def test_worked_examples(backend):
    x = torch.tensor(EXAMPLE_IMAGE, device=DEVICE)
    bands = torch.tensor(EXAMPLE_BANDS, device=DEVICE)
    with expect_backend(backend), instrument_launches():
        assert_close([tp.WaveletDown2d()(x), tp.WaveletUp2d()(bands)], [bands, x])
        assert_close(
            [tp.wavelet_down2d(x, norm="mean"), tp.wavelet_up2d(bands, norm="mean")], [bands / 2, 2 * x]
        )


@pytest.mark.parametrize(
    ("wavelet", "layout", "interleave", "mode", "norm", "is_learned"),
    [
        *(
            ("haar", *case, "none", False)
            for case in itertools.product(LAYOUTS, [False, True], RESAMPLING_MODES)
        ),
        ("haar", torch.contiguous_format, True, "periodization", "mean", True),
        ("haar", torch.channels_last, False, "zero", "none", True),
        ("db2", torch.contiguous_format, False, "periodization", "mean", True),
        ("db2", torch.channels_last, True, "periodization", "none", False),
        ("db2", torch.channels_last, False, "zero", "none", True),
        ("bior2.2", torch.contiguous_format, True, "zero", "mean", False),
        ("db11", torch.channels_last, True, "periodization", "mean", True),
    ],
    ids=str,
)
def test_kernels_match_reference_for_odd_sizes(wavelet, layout, interleave, mode, norm, is_learned):
    options = {"mode": mode, "interleave": interleave, "norm": norm}
    filters = make_filter_parameter(wavelet, noise_std=0.1).requires_grad_(is_learned)
    x = make_image(1, 2, 5, 6, layout=layout)
    bands = make_image(1, 8, 3, 3, layout=layout)
    assert_kernels_match_reference(
        lambda package, *inputs: package.wavelet_down2d(*inputs, **options), x, filters
    )
    assert_kernels_match_reference(
        lambda package, *inputs: package.wavelet_up2d(*inputs, **options, output_size=(6, 5)), bands, filters
    )


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("wavelet", ["haar", "db2", "db8"])
def test_forward_and_input_gradient_take_one_launch_each(wavelet, interleave, layout):
    for layer_type, is_learned in itertools.product([tp.WaveletDown2d, tp.WaveletUp2d], [False, True]):
        layer = layer_type(make_filter_parameter(wavelet) if is_learned else wavelet, interleave=interleave)
        layer.to("meta")
        x = torch.empty(2, 8, 33, 35, device="meta", memory_format=layout).requires_grad_()
        with tp.use_backend("kernels"), record_launches() as launches:
            y = layer(x)
            assert len(launches) == 1
            y.backward(torch.empty_like(y))
        assert len(launches) == (3 if is_learned else 2), get_launch_names(launches)
        assert y.is_contiguous(memory_format=layout)


@pytest.mark.parametrize(
    ("function", "wavelet", "backend"),
    [
        (compute_second_derivatives, "haar", "kernels"),
        (compute_second_derivatives, "db2", "kernels"),
        (compute_second_derivatives, "db2", "reference"),
        (apply_func_transforms, "haar", "kernels"),
        (apply_func_transforms, "db2", "reference"),
    ],
)
def test_second_derivatives_and_func_transforms_match_reference(function, wavelet, backend):
    filters = make_filter_parameter(wavelet, noise_std=0.1)
    layer = DownAndUp(filters, norm="mean", interleave=function is apply_func_transforms).double()
    x = make_image(2, 2, 3, 4, dtype=torch.float64)
    with expect_backend(backend), instrument_launches():
        results = function(layer, x)
    assert_close(results, run_float64_reference(function, layer, x))


@parametrize_backend
def test_autocast_preserves_input_dtype(backend):
    layers = [tp.WaveletDown2d(), tp.WaveletUp2d()]
    for layer, dtype in itertools.product(layers, [torch.bfloat16, torch.float32]):
        x = make_image(1, 4, 3, 4, dtype=dtype)
        with expect_backend(backend), instrument_launches():
            results = run_forward_backward(layer, x, torch.autocast(DEVICE, torch.bfloat16)(layer.forward))
        assert [result.dtype for result in results] == [dtype, dtype]
        assert_close(results, run_float64_reference(run_forward_backward, layer, x))


@parametrize_backend
def test_layers_compile_with_dynamic_sizes(backend):
    layer = DownAndUp(make_filter_parameter("haar", noise_std=0.1), interleave=True)
    assert_compiles(layer, make_image(2, 3, 8, 12), make_image(2, 3, 7, 9), backend=backend)


@pytest.mark.parametrize("mode", RESAMPLING_MODES)
def test_layers_export_with_dynamic_sizes(mode):
    layer, x = DownAndUp("db2", mode=mode), make_image(2, 3, 16, 24, requires_grad=False)
    program = torch.export.export(layer, (x,), dynamic_shapes=({0: Dim.DYNAMIC, 2: Dim.AUTO, 3: Dim.AUTO},))
    assert "triton_pool" not in str([node.target for node in program.graph.nodes])
    for sample in (x, make_image(3, 3, 21, 15)):
        assert_close([program.module()(sample)], run_float64_reference(run_forward, layer, sample))
