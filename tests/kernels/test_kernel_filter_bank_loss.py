"""The kernels of the alias-cancellation and perfect-reconstruction losses."""

import pytest
import torch
from support.assertions import assert_kernels_match_reference
from support.kernel_cases import assert_function_matches, make_filter_bank
from support.tensors import DEVICE

import triton_pool as tp


class WaveletLossModule(torch.nn.ModuleList):
    def forward(self):
        return tp.wavelet_loss(self)


@pytest.mark.parametrize("loss_name", ["alias_cancellation_loss", "perfect_reconstruction_loss"])
@pytest.mark.parametrize(
    ("taps", "dtype"),
    [(2, torch.float16), (4, torch.bfloat16), (6, torch.float32), (16, torch.float64), (18, torch.float32)],
)
def test_loss_matches_reference(taps, dtype, loss_name):
    filters = make_filter_bank(taps, requires_grad=False).to(dtype).requires_grad_()
    assert assert_function_matches(loss_name, filters) == ["loss_forward_kernel", "loss_backward_kernel"]


def test_column_major_filter_bank_with_max_taps_matches_reference():
    filters = make_filter_bank(128, requires_grad=False).T.contiguous().T
    assert_function_matches("perfect_reconstruction_loss", filters)


def test_wavelet_loss_launches_at_most_one_kernel_per_layer_and_pass():
    layers = [tp.AdaptiveWaveletPool2d(wavelet, grad_scale=1) for wavelet in ("haar", "db2", "haar")]
    module = WaveletLossModule(layers).to(DEVICE)

    def compute_loss(package, *filter_banks):
        if package is tp:
            parameters = {f"{index}.filters": filters for index, filters in enumerate(filter_banks)}
            return torch.func.functional_call(module, parameters)
        return sum(
            package.alias_cancellation_loss(filters) + package.perfect_reconstruction_loss(filters)
            for filters in filter_banks
        )

    filter_banks = [make_filter_bank(taps) for taps in (2, 4, 2)]
    kernel_names = assert_kernels_match_reference(compute_loss, *filter_banks)
    assert kernel_names.count("loss_forward_kernel") == kernel_names.count("loss_backward_kernel")
    assert kernel_names.count("loss_forward_kernel") <= len(layers)
