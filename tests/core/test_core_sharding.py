"""For a sharded DTensor, values and gradients equal those of the full tensor."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from support.assertions import assert_close
from support.backends import expect_backend
from support.distributed import SHARDING_BACKENDS, WORLD_SIZE, run_on_ranks
from support.layers import perturb_parameters
from support.tensors import make_float64_noise
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor

import triton_pool as tp
from triton_pool import reference

SHAPES_AND_SHARD_DIMS = [
    ((2, 4, 6, 8), 0),  # Even shards of the batch.
    ((3, 4, 6, 8), 0),  # Uneven shards.
    ((1, 4, 6, 8), 0),  # An empty shard.
    ((2, 4, 6, 8), 1),  # Even shards of the channels.
    ((1, 4, 6, 8), 3),  # A filtered axis, which is gathered.
    ((2, 3, 6, 8), 1),  # Uneven shards.
    ((2, 1, 6, 8), 1),  # An empty shard.
    ((3, 6, 8), 0),  # No batch dimension.
]


class FunctionWithFilters(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.filters = nn.Parameter(torch.rand(4, 4))

    def forward(self, x):
        return self.function(x, self.filters)


def run_round_trip(package, x, filters):
    low, (lh, _, hh) = package.wavedec2(x, filters, axes=(-1, -2))
    return package.waverec2([low, (2 * lh, None, hh)], filters, axes=(-1, -2))


def build_layer_backend_pairs():
    torch.manual_seed(0)
    layers = [
        tp.DetPool2d(),
        tp.WaveletPool2d("rbio2.2", relu=True),
        tp.AdaptiveWaveletPool2d("haar", scaled=True),
        tp.WaveletDown2d(),
        nn.Sequential(tp.WaveletDown2d(interleave=True), tp.WaveletUp2d(nn.Parameter(torch.rand(4, 2)))),
        FunctionWithFilters(lambda x, filters: run_round_trip(tp, x, filters)),
    ]
    reference_functions = [
        lambda x, filters: run_round_trip(reference, x, filters),
        lambda x, filters: reference.wavelet_pool2d(reference.wavelet_down2d(x, filters), filters),
        lambda x, filters: reference.det_pool2d(reference.wavelet_pool2d(x, filters)),
    ]
    reference_layers = [FunctionWithFilters(function) for function in reference_functions]
    for layer in layers + reference_layers:
        perturb_parameters(layer, "cpu").double()
    return [
        *itertools.product(layers, SHARDING_BACKENDS),
        *itertools.product(reference_layers, ["reference"]),
    ]


def gather_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def run_and_gather(layer, x):
    """Return the output as it is, and a list of the gathered output and gradients."""
    y = layer(x.requires_grad_())
    full_y = gather_tensor(y)
    loss = (full_y * torch.arange(full_y.numel()).view(full_y.shape).sin()).sum() + tp.wavelet_loss(layer)
    return y, [full_y, *map(gather_tensor, torch.autograd.grad(loss, [x, *layer.parameters()]))]


def check_layer(layer, backend, mesh, shape, shard_dim, has_dtensor_parameters):
    x = make_float64_noise(*shape)
    with expect_backend("reference"):
        _, expected = run_and_gather(layer, x.clone())
    if has_dtensor_parameters:
        layer = distribute_module(copy.deepcopy(layer), mesh)
    # A rank with an empty shard launches nothing.
    with expect_backend(backend) if shape[shard_dim] > 1 else tp.use_backend(backend):
        y, actual = run_and_gather(layer, distribute_tensor(x, mesh, [Shard(shard_dim)]))
    is_filtered_axis = shard_dim >= len(shape) - 2
    assert y.placements == (Replicate() if is_filtered_axis else Shard(shard_dim),)
    assert_close(actual, expected)


def check_partial_compiled_and_mixed_inputs(mesh):
    x = make_float64_noise(2, 4, 6, 8).contiguous(memory_format=torch.channels_last)
    partial = DTensor.from_local(x / WORLD_SIZE, mesh, [Partial()])
    sharded = DTensor.from_local(x.chunk(WORLD_SIZE)[dist.get_rank()], mesh, [Shard(0)])
    compiled = torch.compile(tp.DetPool2d(), backend="aot_eager", fullgraph=True)
    actual = [tp.det_pool2d(partial), tp.det_pool2d(sharded), compiled(sharded)]
    assert_close([y.full_tensor() for y in actual], [reference.det_pool2d(x)] * 3)
    assert actual[1].is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(TypeError, match="only DTensors or only plain tensors"):
        tp.waverec([x, sharded])


def run_all_checks(rank):
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    for pair_index, (layer, backend) in enumerate(build_layer_backend_pairs()):
        # The two backends of a layer each take half of the inputs.
        for input_index, (shape, shard_dim) in enumerate(SHAPES_AND_SHARD_DIMS[pair_index % 2 :: 2]):
            check_layer(layer, backend, mesh, shape, shard_dim, has_dtensor_parameters=input_index % 2 == 0)
    check_partial_compiled_and_mixed_inputs(mesh)
    return "passed"


def test_sharded_inputs_match_full_tensors(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # For the worker processes.
    assert run_on_ranks(run_all_checks, tmp_path) == ["passed"] * WORLD_SIZE
