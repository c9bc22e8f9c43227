"""Folding, quantization, LoRA and reloading preserve a converted model's output, or raise an error."""

import copy

import pytest
import torch
from support.assertions import assert_close
from support.conversion import build_batch_norm_model, convert_model
from support.layers import POOLING_NAMES, perturb_parameters
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.nn.utils import fuse_conv_bn_eval

pytestmark = pytest.mark.usefixtures("reference_backend")

MISSING_WEIGHT_PATTERN = r"PooledConv2d has no weight.*\.conv\.weight"


def build_converted_model(pooling):
    model = build_batch_norm_model()
    convert_model(model, pooling)
    return model


@pytest.mark.parametrize(
    ("pooling", "options"), [("det", {}), ("wavelet", {"wavelet": "rbio2.2", "mode": "zero"})]
)
def test_batch_norm_is_not_folded_across_pool(pooling, options):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8)).eval()
    nn.init.ones_(model[1].bias)
    convert_model(model, pooling, **options)
    with pytest.raises(AttributeError, match=MISSING_WEIGHT_PATTERN):
        fuse_conv_bn_eval(*model)
    assert torch.equal(fuse(model)(torch.zeros(1, 3, 8, 8)), torch.ones(1, 8, 4, 4))


@pytest.mark.parametrize("pooling", POOLING_NAMES)
def test_fx_batch_norm_folding_preserves_output(pooling):
    model, x = perturb_parameters(build_converted_model(pooling), "cpu"), torch.randn(2, 3, 9, 8)
    folded = fuse(model)
    assert_close([folded(x)], [model(x)])
    norm_count = sum(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    assert norm_count == (1 if model[3].pools_first else 2)


@pytest.mark.parametrize("name", ["repvgg_a0", "mobileone_s0", "fastvit_t8"])
def test_timm_reparameterization_works_before_conversion_and_raises_after(name):
    timm = pytest.importorskip("timm")
    model = timm.create_model(name).eval()
    reparameterized = timm.utils.reparameterize_model(model)
    convert_model(model)
    with pytest.raises(AttributeError, match=MISSING_WEIGHT_PATTERN):
        timm.utils.reparameterize_model(model)
    assert len(convert_model(reparameterized).replaced) == 5


@pytest.mark.parametrize("pooling", POOLING_NAMES)
@pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")
def test_fx_quantization_preserves_pools(pooling):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    model, x = build_converted_model(pooling), torch.randn(8, 3, 16, 16)
    qconfig = get_default_qconfig_mapping(torch.backends.quantized.engine)
    prepared = quantize_fx.prepare_fx(copy.deepcopy(model), qconfig, (x,))
    prepared(x)  # Calibrates the observers.
    quantized = quantize_fx.convert_fx(prepared)
    expected = model(x)
    assert sum(isinstance(module, torch.ao.nn.quantized.Conv2d) for module in quantized.modules()) == 2
    assert (quantized(x) - expected).norm() < 0.1 * (expected - expected.mean()).norm()


@pytest.mark.parametrize("pooling", POOLING_NAMES)
def test_lora_trains_and_merges_on_inner_convolutions(pooling):
    peft = pytest.importorskip("peft")
    model, x = build_converted_model(pooling), torch.randn(2, 3, 9, 8)
    with pytest.raises(ValueError, match=r"(?s)PooledConv2d.* is not supported"):
        peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["0"]))

    initial_output = model(x)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0.conv", "3.conv"]))
    assert_close([adapted(x)], [initial_output])
    assert (model[0].stride, model[0].kernel_size, model[0].out_channels) == ((2, 2), (3, 3), 8)

    adapted(x).square().mean().backward()
    torch.optim.SGD(adapted.parameters(), 1.0).step()
    trained_output = adapted(x)
    assert not torch.allclose(trained_output, initial_output, atol=1e-3)

    merged = adapted.merge_and_unload()
    assert type(merged[0].conv) is nn.Conv2d
    assert_close([merged(x)], [trained_output])


def test_from_pretrained_reports_converted_keys_as_unexpected(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic"
    )
    model, x = transformers.ResNetModel(config).eval(), torch.randn(1, 3, 32, 32)
    report = convert_model(model, example={"pixel_values": x})
    model.save_pretrained(tmp_path)
    _, loading_info = transformers.ResNetModel.from_pretrained(tmp_path, output_loading_info=True)
    converted_keys = {f"{name}.conv.weight" for name in report.replaced if "pooler" not in name}
    assert set(loading_info["unexpected_keys"]) == converted_keys
    assert len(loading_info["missing_keys"]) == 3
