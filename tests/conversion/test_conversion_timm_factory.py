"""`aa_layer`, the layer factory for timm's models."""

import pytest
import torch
from support.serialization import copy_with_pickle

import triton_pool as tp

pytestmark = pytest.mark.usefixtures("reference_backend")


@pytest.mark.parametrize(
    ("name", "options", "pool_count"),
    [("resnet10t", {}, 4), ("resnet18", {"output_stride": 16}, 3), ("mobilenetv3_small_050", {}, 4)],
)
def test_timm_model_uses_factory_and_keeps_feature_shape(name, options, pool_count):
    timm = pytest.importorskip("timm")
    model = timm.create_model(
        name, aa_layer=tp.aa_layer("scaled_wavelet", wavelet="rbio2.2"), **options
    ).eval()
    assert [row.layer for row in tp.describe(model).rows] == ["ScaledWaveletPool2d"] * pool_count
    x = torch.randn(1, 3, 45, 39)
    baseline = timm.create_model(name, **options).eval()
    assert model.forward_features(x).shape == baseline.forward_features(x).shape


@pytest.mark.parametrize("name", ["resnet10t", "test_efficientnet"])
def test_factory_honors_device_and_dtype_and_is_picklable(name):
    timm = pytest.importorskip("timm")
    factory = tp.aa_layer("adaptive_wavelet", init="db2")
    meta_model = timm.create_model(name, aa_layer=factory, device="meta")
    assert all(parameter.is_meta for parameter in meta_model.parameters())

    model = timm.create_model(name, aa_layer=factory, dtype=torch.float64).eval()
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float64}
    assert 0 <= tp.wavelet_loss(model) < 1e-25  # Taps that were rounded to float32 give 1e-15.

    x = torch.randn(1, 3, 33, 32).double()
    loaded_model, loaded_factory = copy_with_pickle((model, factory))
    assert torch.equal(loaded_model(x), model(x))
    assert repr(loaded_factory()) == repr(factory())


def test_factory_rejects_unknown_option_and_unsupported_stride():
    pytest.importorskip("timm")
    with pytest.raises(TypeError, match="wavelet is not an option of det"):
        tp.aa_layer("det", wavelet="db2")
    with pytest.raises(ValueError, match="stride of 4"):
        tp.aa_layer("det")(channels=3, stride=4)
