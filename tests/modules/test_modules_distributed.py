"""Training under DDP and under both implementations of FSDP equals training in one process."""

import copy
import itertools

import pytest
import torch
from support.assertions import assert_close
from support.backends import expect_backend
from support.distributed import SHARDING_BACKENDS, WORLD_SIZE, run_on_ranks
from support.layers import PAPER_LAYER_FACTORIES, build_layer, perturb_parameters
from support.tensors import DEFAULT_SHAPE, DEVICE, make_float64_noise, make_image
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import triton_pool as tp
from triton_pool.testing.instrumentation import instrument_launches

FSDP_VARIANTS = ["fully_shard", "flat", "original parameters"]


class ParallelPools(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(build_layer(layer_name) for layer_name in PAPER_LAYER_FACTORIES)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return sum(layer(self.gain * x) for layer in self.layers)


def build_ddp_model_and_batches():
    torch.manual_seed(0)
    return ParallelPools().to(DEVICE), [make_image(*DEFAULT_SHAPE) for _ in range(WORLD_SIZE)]


def compute_parameter_gradients(model, x):
    with expect_backend("kernels"):
        for _ in range(2):  # DDP reports an unreduced parameter only in the second iteration.
            model.zero_grad()
            (model(x).square().mean() + tp.wavelet_loss(model)).backward()
    return [parameter.grad.cpu() for parameter in model.parameters()]


def run_ddp_rank(rank):
    model, batches = build_ddp_model_and_batches()
    return compute_parameter_gradients(nn.parallel.DistributedDataParallel(model), batches[rank])


def test_ddp_gradients_match_full_batch(tmp_path):
    model, batches = build_ddp_model_and_batches()
    expected = compute_parameter_gradients(model, torch.cat(batches))
    for gradients in run_on_ranks(run_ddp_rank, tmp_path):
        assert_close(gradients, expected)


def build_fsdp_model_and_batches():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Sequential(nn.Conv2d(1, 2, 1), tp.AdaptiveWaveletPool2d(scaled=True)),
        tp.WaveletPool2d(nn.Parameter(torch.rand(4, 2))),
        tp.AdaptiveWaveletPool3d(grad_scale=0.5, levels=1, stride=(1, 2, 2)),
    )
    return perturb_parameters(model, "cpu").double(), make_float64_noise(WORLD_SIZE, 1, 1, 8, 8)


def train_model(model, x):
    """The parameters then reflect the gradients. The second step would expose a stale filter bank."""
    optimizer = torch.optim.SGD(model.parameters(), 0.125)
    for _ in range(2):
        optimizer.zero_grad()
        (model(x).square().mean() + tp.wavelet_loss(model)).backward()
        optimizer.step()


def train_with_fsdp(variant, model, x):
    """Shard `model` and two of its children, train it, and return the gathered parameters."""
    if variant == "fully_shard":
        mesh = init_device_mesh("cpu", (WORLD_SIZE,))
        for module in (model[0], model[1], model):
            fully_shard(module, mesh=mesh)
        train_model(model, x)
        return [parameter.full_tensor().detach() for parameter in model.parameters()]
    options = {"device_id": torch.device("cpu"), "use_orig_params": variant != "flat"}
    for index in (0, 1):
        model[index] = FullyShardedDataParallel(model[index], **options)
    model = FullyShardedDataParallel(model, **options)
    with pytest.raises(RuntimeError, match="after the model's forward pass"):
        tp.wavelet_loss(model)
    train_model(model, x)
    with FullyShardedDataParallel.summon_full_params(model):
        return [parameter.detach().clone() for parameter in model.parameters()]


def run_fsdp_rank(rank):
    model, batches = build_fsdp_model_and_batches()
    results = {}
    for backend, variant in itertools.product(SHARDING_BACKENDS, FSDP_VARIANTS):
        with tp.use_backend(backend), instrument_launches():
            results[backend, variant] = train_with_fsdp(variant, copy.deepcopy(model), batches[rank])
    return results


def test_fsdp_training_matches_unsharded_training(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # For the worker processes.
    model, batches = build_fsdp_model_and_batches()
    with tp.use_backend("reference"):
        train_model(model, batches.flatten(0, 1))
    for results in run_on_ranks(run_fsdp_rank, tmp_path):
        assert len(results) == len(SHARDING_BACKENDS) * len(FSDP_VARIANTS)
        for parameters in results.values():
            assert_close(parameters, list(model.parameters()))


@pytest.mark.parametrize("shard_size", [0, 3])
@pytest.mark.parametrize(
    ("layer_factory", "function"),
    [
        (tp.AdaptiveWaveletPool2d, tp.wavelet_loss),
        (lambda: tp.WaveletDown2d(nn.Parameter(torch.rand(4, 2))), tp.wavelet_loss),
        (tp.AdaptiveWaveletPool2d, tp.describe),
        (tp.AdaptiveWaveletPool2d, tp.plot_filters),
        (tp.AdaptiveWaveletPool2d, tp.freeze),
        (tp.ScaledWaveletPool2d, tp.describe),
        (tp.ScaledWaveletPool2d, tp.freeze),
    ],
)
def test_reading_emptied_or_flattened_parameters_raises(layer_factory, function, shard_size):
    model = nn.Sequential(nn.ReLU(), layer_factory())
    for parameter in model.parameters():
        parameter.data = parameter.data.flatten()[:shard_size]
    assert type(model[1]).__name__ in repr(model)
    with pytest.raises(RuntimeError, match=rf"of 1 have shape \({shard_size},\), so a sharding library"):
        function(model)
