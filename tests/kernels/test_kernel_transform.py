"""`wavedec2` and `waverec2` on the kernels."""

import random

import pytest
import pywt
import torch
from support.assertions import assert_close_to_arrays, assert_kernels_match_reference
from support.kernel_cases import (
    FUSED_DOWNSAMPLE,
    FUSED_UPSAMPLE,
    MIN_SEPARABLE_TAPS,
    assert_function_matches,
    assert_same_tensor_options,
    make_filter_bank,
    make_random_image,
)
from support.oracles import (
    MODES,
    compute_pywt_wavedec2,
    is_supported_by_pywt,
    to_float64_array,
    to_pywt_wavelet,
)
from support.tensors import DTYPES, LAYOUTS, make_image

import triton_pool as tp
from triton_pool.runtime import tiles
from triton_pool.testing.instrumentation import instrument_launches, record_launches
from triton_pool.testing.outputs import collect_tensors

ANALYSIS_CASES = [
    *((6, 1, mode) for mode in MODES),
    (MIN_SEPARABLE_TAPS, 1, "symmetric"),
    (MIN_SEPARABLE_TAPS, 1, "periodization"),
    (2, 3, "symmetric"),
    (4, 2, "periodization"),
]
# Synthesis is the same in every mode but periodization.
SYNTHESIS_CASES = [
    (taps, levels, mode) for taps, levels, mode in ANALYSIS_CASES if mode in ("symmetric", "periodization")
]


def unflatten_bands(bands):
    """Return the list that `waverec2` takes: the approximation, then three detail bands for each level."""
    approximation, *details = bands
    return [approximation, *(tuple(details[start : start + 3]) for start in range(0, len(details), 3))]


def assert_waverec2_matches(bands, wavelet):
    assert_kernels_match_reference(
        lambda package, *bands: package.waverec2(unflatten_bands(bands), wavelet), *bands
    )


@pytest.mark.parametrize(("taps", "levels", "mode"), ANALYSIS_CASES)
def test_analysis_matches_reference_and_pywt(taps, levels, mode):
    x = make_random_image(random.Random(f"analysis {taps} {mode}"))
    filters = make_filter_bank(taps, x.dtype)
    assert_function_matches("wavedec2", x, filters, levels=levels, mode=mode)
    with instrument_launches():
        coeffs = tp.wavedec2(x, filters, levels=levels, mode=mode)
    for band in collect_tensors(coeffs):
        assert_same_tensor_options(band, x)
    if is_supported_by_pywt(x.shape[2:], taps, levels, mode):
        assert_close_to_arrays(coeffs, compute_pywt_wavedec2(x, filters, levels, mode))


@pytest.mark.parametrize(("taps", "levels", "mode"), SYNTHESIS_CASES)
def test_synthesis_matches_reference_and_pywt(taps, levels, mode):
    def call_waverec2(package, *inputs):
        *bands, filters = inputs
        return package.waverec2(unflatten_bands(bands), filters, mode=mode)

    x = make_random_image(random.Random(f"synthesis {taps} {mode}"))
    filters = make_filter_bank(taps, x.dtype)
    coeffs = tp.reference.wavedec2(x, filters, levels=levels, mode=mode)
    bands = [torch.randn_like(band).requires_grad_() for band in collect_tensors(coeffs)]
    assert_kernels_match_reference(call_waverec2, *bands, filters)
    with instrument_launches():
        y = call_waverec2(tp, *bands, filters)
    assert_same_tensor_options(y, x)
    arrays = [to_float64_array(band) for band in bands]
    assert_close_to_arrays(y, pywt.waverec2(unflatten_bands(arrays), to_pywt_wavelet(filters), mode))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bfloat16_synthesis_matches_reference_with_vector_accesses(layout):
    bands = [make_image(1, 2, 9, 11, dtype=torch.bfloat16, layout=layout) for _ in range(4)]
    assert_waverec2_matches(bands, "db4")


def test_bands_may_differ_in_layout_and_requires_grad():
    bands = [
        make_image(2, 4, 6, 9, requires_grad=False),
        make_image(2, 4, 5, 8, layout=torch.channels_last),
        make_image(2, 4, 8, 5, requires_grad=False).mT,
        make_image(2, 4, 5, 8),
    ]
    assert_waverec2_matches(bands, "db2")


def test_unused_bands_contribute_no_gradient():
    def compute_one_band(package, x):
        _, _, finest_details = package.wavedec2(x, "db2", levels=2)
        return finest_details[1]

    assert_kernels_match_reference(compute_one_band, make_image(1, 2, 9, 8))


@pytest.mark.parametrize(
    ("index", "mode"), list(enumerate(["symmetric"] * 4 + ["reflect"] * 4 + ["constant", "periodic"]))
)
def test_padding_grad_matches_reference_for_each_size_modulo_tile(index, mode):
    """The size modulo the tile decides which threads accumulate the gradient of the padding."""
    x = make_image(1, 2, 17 + index, 21 + index, dtype=DTYPES[index % 3], layout=LAYOUTS[index % 2])
    assert assert_function_matches("wavedec2", x, "db4", mode=mode) == [FUSED_DOWNSAMPLE, FUSED_UPSAMPLE]


@pytest.mark.parametrize("mode", ["symmetric", "reflect", "constant"])
@pytest.mark.parametrize(("taps", "width"), [(4, 13), (4, 14), (4, 16), (6, 17), (6, 20), (8, 22)])
def test_first_and_last_thread_of_row_accumulate_padding_grad_in_registers(taps, width, mode):
    rng = random.Random(f"{taps}{width}{mode}")
    x = make_image(2, rng.choice([1, 2, 3]), 5, width, dtype=rng.choice(DTYPES), layout=rng.choice(LAYOUTS))
    filters = make_filter_bank(taps, x.dtype, requires_grad=rng.random() < 0.3)
    options = {"levels": 1, "mode": mode, "ceil_mode": rng.random() < 0.5, "relu": filters.requires_grad}
    with tiles.override_tiles(lambda key, config: config._replace(cols=4)), record_launches() as launches:
        assert_function_matches("wavelet_pool2d", x, filters, **options)
        assert_function_matches("wavedec2", x, filters, mode=mode)
    dwt_configs = [launch.arguments["DWT"] for launch in launches if launch.name == FUSED_UPSAMPLE]
    assert [config.padding_grad.left_cols for config in dwt_configs] == [taps // 2 - 1, taps - 2]
