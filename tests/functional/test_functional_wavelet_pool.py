"""`wavelet_pool2d` on both backends: the centred grid, overflow and unused input elements."""

import pytest
import torch
from support.assertions import assert_close
from support.backends import expect_backend, parametrize_backend
from support.oracles import MODES
from support.tensors import DEVICE, EXAMPLE_IMAGE, make_image

import triton_pool as tp
from triton_pool.testing.instrumentation import instrument_launches


@parametrize_backend
@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (None, [[0.97892696, 1.97115474], [8.09615474, 8.21338251]]),
        ([1, 2, 0.5, 3], [[-3.39672114, -1.67674666], [9.3819075, 9.16047573]]),
    ],
)
def test_worked_examples(weights, expected, backend):
    x = torch.tensor(EXAMPLE_IMAGE, dtype=torch.float64, device=DEVICE)
    with expect_backend(backend), instrument_launches():
        y = tp.wavelet_pool2d(x, "db2", weights=weights)
    torch.testing.assert_close(y[0].cpu(), torch.tensor(expected, dtype=torch.float64), rtol=0, atol=5e-9)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("wavelet", "backend"),
    [("rbio3.1", "kernels"), *((name, "reference") for name in ("rbio3.1", "rbio1.3", "rbio3.3", "bior3.5"))],
)
def test_symmetric_filter_is_aligned_with_average_pooling(wavelet, mode, backend):
    ramp = torch.arange(18.0, device=DEVICE).expand(1, 1, 18, 18)
    with expect_backend(backend), instrument_launches():
        y = tp.wavelet_pool2d(torch.cat([ramp, ramp.mT], 1), wavelet, mode=mode)
    assert y[0, :, 4, 4].tolist() == pytest.approx([8.5, 8.5], abs=1e-5)


@parametrize_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wavelet", ["haar", "db2", "rbio3.1"])
def test_large_values_do_not_overflow(wavelet, dtype, backend):
    x = torch.full((1, 1, 4, 4), 2e38, dtype=dtype, device=DEVICE)
    with expect_backend(backend), instrument_launches():
        assert_close([tp.wavelet_pool2d(x, wavelet)], [x[..., :2, :2]])


@parametrize_backend
@pytest.mark.parametrize(
    ("taps", "levels", "size", "mode"),
    [
        *((2, 2, 5, mode) for mode in MODES),
        (2, 1, 3, "symmetric"),
        (2, 3, 9, "symmetric"),
        (2, 4, 17, "zero"),
    ],
)
def test_nan_in_unused_row_and_column_does_not_reach_gradients(taps, levels, size, mode, backend):
    def compute_results(x):
        y = tp.wavelet_pool2d(x, filters, weights=weights, levels=levels, mode=mode)
        return [y, *torch.autograd.grad(y.square().sum(), [x, filters, weights])]

    x = make_image(1, 1, size, size)
    filters = make_image(4, taps)
    weights = make_image(3 * levels - 2)
    x_with_nan = x.detach().clone()
    x_with_nan[..., -1, :] = x_with_nan[..., :, -1] = torch.nan
    with expect_backend(backend), instrument_launches():
        results = compute_results(x_with_nan.requires_grad_())
    with expect_backend("reference"):
        assert_close(results, compute_results(x))
