"""The cases of `check` cover every pair of variations, at the spatial rank that the oracle pools."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triton_pool
from triton_pool.testing import check, replay, sample
from triton_pool.testing.api import DTYPES
from triton_pool.testing.cases import CASES, CONTIGUOUS
from triton_pool.testing.shapes import infer_spatial_dims

MAX_POOLS = {spatial_dims: getattr(nn, f"MaxPool{spatial_dims}d")(2) for spatial_dims in (1, 2, 3)}
check_float32 = partial(check, dtypes=[torch.float32])


def is_channels_last(x):
    return x.movedim(1, -1).is_contiguous() and not x.is_contiguous()


def make_zeroing_fault(count, axis):
    def zero_tail(x):
        x = x.clone()
        x.movedim(axis, 0)[count:] = 0
        return x

    return zero_tail


def replace_nan(x):
    return x.nan_to_num(-torch.inf, torch.inf, -torch.inf)


def round_strides_down(x):
    """Use the strides that `x` would have if an odd width were one smaller."""
    channels, width = x.shape[1], x.shape[-1]
    even_width = width // 2 * 2
    strides = [stride if stride < channels * width else stride // width * even_width for stride in x.stride()]
    return x.as_strided(x.shape, strides)


# The condition that triggers the fault, its effect on the input, and the case that must fail.
FAULTS = [
    (is_channels_last, round_strides_down, "channels_last + odd sizes"),
    (is_channels_last, replace_nan, "channels_last + NaN"),
    (is_channels_last, make_zeroing_fault(32, 1), "channels_last + many channels"),
    (is_channels_last, make_zeroing_fault(128, 0), "channels_last + many samples"),
    (lambda x: True, make_zeroing_fault(4, 0), "many samples"),
    (lambda x: True, make_zeroing_fault(128, 1), "many channels"),
    (lambda x: True, make_zeroing_fault(256, 1), "many channels"),
    (lambda x: is_channels_last(x) and x.storage_offset(), torch.neg, "channels_last + offset view"),
    (lambda x: x.stride(-1) == 2 and x.shape[-1] in (7, 11), torch.neg, "odd sizes + strided view"),
    (lambda x: x.shape[1] > 128, replace_nan, "many channels + NaN"),
    (lambda x: not x.stride(0), replace_nan, "expanded view + NaN"),
]


@pytest.mark.parametrize("spatial_dims", MAX_POOLS)
@pytest.mark.parametrize(
    ("is_triggered", "inject_fault", "case"), FAULTS, ids=[case for _, _, case in FAULTS]
)
def test_fault_that_needs_two_conditions_is_detected(
    is_triggered, inject_fault, case, spatial_dims, select_cases
):
    select_cases(CONTIGUOUS, *case.split(" + "), case)
    pool = MAX_POOLS[spatial_dims]
    report = check_float32(lambda x: pool(inject_fault(x) if is_triggered(x) else x), pool)
    assert case in {failure.case for failure in report.failures}, report
    assert f"\n{case} " in str(report)


def test_channels_last_pairs_run_in_every_dtype():
    def pool_with_fault(x):
        return F.max_pool2d(replace_nan(x) if is_channels_last(x) and x.dtype == torch.float16 else x, 2)

    failures = check(pool_with_fault, MAX_POOLS[2]).failures
    assert [(failure.case, failure.dtype) for failure in failures] == [("channels_last + NaN", torch.float16)]


def test_every_pair_of_layout_size_view_and_values_is_a_case():
    kinds = [
        ["channels_last"],
        ["odd sizes", "tiny sizes", "large sizes", "many channels", "many samples", "given shapes"],
        [
            *(f"{kind} view" for kind in ("strided", "cropped", "transposed", "offset", "expanded")),
            "channel slice",
        ],
        ["all negative", "ties", "large values", "NaN", "infinities"],
    ]
    pairs = [pair for two_kinds in itertools.combinations(kinds, 2) for pair in itertools.product(*two_kinds)]
    assert {" + ".join(pair) for pair in pairs} <= set(CASES)


@pytest.mark.parametrize("view", ["strided view", "cropped view", "offset view", "channel slice"])
@pytest.mark.parametrize("layout", ["", "channels_last + "])
def test_view_preserves_values_and_layout(layout, view):
    inputs = []

    def record_input(x):
        inputs.append(x)
        return x.clone()

    x = sample(view, (2, 3, 4, 6))
    replay(record_input, torch.clone, layout + view, x)
    assert torch.equal(inputs[0], x)
    assert (inputs[0].stride(1) < inputs[0].stride(3)) == bool(layout)
    assert inputs[0].storage_offset() > 0


def test_gradients_of_extreme_values_are_computed_but_not_compared():
    def pool_with_hook(x, nan_hook):
        y = F.max_pool2d(x, 2)
        y.register_hook(nan_hook if x.isnan().any() else torch.clone)
        return y

    assert check_float32(partial(pool_with_hook, nan_hook=torch.neg), MAX_POOLS[2])
    report = check_float32(partial(pool_with_hook, nan_hook=lambda grad: grad[99]), MAX_POOLS[2])
    assert [failure.case for failure in report.failures] == ["NaN"]


def test_many_channels_case_grows_to_fit_a_large_window():
    pool = nn.AvgPool2d(7)
    assert "many channels" in str(check_float32(lambda x: pool(make_zeroing_fault(128, 1)(x)), pool).failures)


@pytest.mark.parametrize("spatial_dims", MAX_POOLS)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("MaxPool", {"kernel_size": 2}),
        ("MaxPool", {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True, "return_indices": True}),
        ("AvgPool", {"kernel_size": 3, "stride": 1, "padding": 1, "count_include_pad": False}),
        ("AvgPool", {"kernel_size": 14}),
        ("AdaptiveAvgPool", {"output_size": 5}),
        ("AdaptiveAvgPool", {"output_size": 1}),
        ("AdaptiveMaxPool", {"output_size": 5}),
        ("LPPool", {"norm_type": 2, "kernel_size": 2}),
    ],
)
def test_pytorch_pools_pass_at_their_rank(kind, options, spatial_dims):
    layer = getattr(nn, f"{kind}{spatial_dims}d")(**options)
    # Each rank tests a different second dtype.
    report = check(layer, layer, dtypes=[DTYPES[0], DTYPES[spatial_dims]])
    report.assert_passed()
    assert f"Tested as a {spatial_dims}-D pool" in str(report)


@pytest.mark.parametrize("spatial_dims", MAX_POOLS)
def test_reversed_batch_is_detected_at_every_rank(spatial_dims):
    pool = MAX_POOLS[spatial_dims]
    assert not check_float32(lambda x: pool(x.flip(0) if x.ndim == spatial_dims + 2 else x), pool)


@pytest.mark.parametrize(
    ("oracle", "spatial_dims"),
    [
        (nn.MaxPool3d((1, 2, 2)), 3),
        (lambda x: x[..., ::2, ::2, ::2], 3),
        (lambda x: x.amax((2, 3, 4)), 3),
        (lambda x: x[..., ::2, ::2], 2),
        (lambda x: x.amax((2, 3)), 2),
        (lambda x: x.flatten(2).mean(2), 2),
        (lambda x: x.mean((1, 2, 3)), 2),
        (torch.abs, 2),
        (triton_pool.reference.det_pool2d, 2),
        (triton_pool.reference.wavelet_down2d, 2),
        (lambda x: x.unfold(-1, 3, 2).mean(-1), 1),
        (lambda x: 1 / 0, None),
    ],
)
def test_spatial_dims_is_inferred_from_the_oracle(oracle, spatial_dims):
    assert infer_spatial_dims(oracle) == spatial_dims


def test_spatial_dims_argument_overrides_inference():
    ranks = set()

    def record_rank(x):
        ranks.add(x.ndim)
        return x.abs()

    report = check_float32(record_rank, torch.abs, spatial_dims=3)
    assert report.passed
    assert report.spatial_dims == 3
    assert ranks == {5}
    assert "the oracle raised" in str(check_float32(MAX_POOLS[2], MAX_POOLS[2], spatial_dims=3))


def test_user_shapes_are_paired_with_other_cases():
    def pool_with_fault(x):
        return F.max_pool2d(replace_nan(x) if x.shape[1] == 7 else x, 2)

    assert check_float32(pool_with_fault, MAX_POOLS[2])
    report = check_float32(pool_with_fault, MAX_POOLS[2], shapes=[(3, 8, 8), (2, 7, 8, 8)])
    assert [failure.case for failure in report.failures] == ["given shapes + NaN"]


def test_user_shape_that_the_oracle_rejects_fails():
    (failure,) = check_float32(MAX_POOLS[2], MAX_POOLS[2], shapes=[(2, 3, 4, 4), (2, 3, 1, 1)]).failures
    assert "on the shape (2, 3, 1, 1), the oracle raised" in failure.message


def test_user_shape_replaces_a_rejected_default_shape():
    def pool_five_channels(x):
        return F.max_pool1d(x, 2) * torch.arange(5, device=x.device).view(5, 1)

    assert not check_float32(pool_five_channels, pool_five_channels)
    report = check_float32(pool_five_channels, pool_five_channels, shapes=[(2, 5, 8)])
    assert report.passed
    assert report.spatial_dims == 1
    assert not check_float32(
        lambda x: pool_five_channels(replace_nan(x)), pool_five_channels, shapes=[(2, 5, 8)]
    )


def test_unsupported_dtype_is_skipped_only_if_the_oracle_also_raises():
    def reject_float16(x):
        if x.dtype == torch.float16:
            raise NotImplementedError("no half")
        return x.abs()

    assert check(reject_float16, reject_float16, dtypes=[torch.float32, torch.float16])
    assert check(reject_float16, torch.abs, dtypes=[torch.float32, torch.float16]).failures
    report = check(reject_float16, reject_float16, dtypes=[torch.float16])
    assert not report
    assert str(report).startswith("No case could run")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"spatial_dims": 4}, ValueError, "spatial_dims must be"),
        ({"spatial_dims": True}, ValueError, "spatial_dims must be"),
        ({"shapes": (2, 3, 8, 8)}, TypeError, "a list of shapes"),
        ({"shapes": ["2x3x8x8"]}, TypeError, "a list of shapes"),
        ({"shapes": [(8,)]}, ValueError, "two or more positive sizes"),
        ({"shapes": [(2, 3, -1, 8)]}, ValueError, "two or more positive sizes"),
    ],
)
def test_invalid_spatial_dims_or_shapes_raise(options, error, message):
    with pytest.raises(error, match=message):
        check(torch.abs, torch.abs, **options)
