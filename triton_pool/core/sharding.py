"""Runs a function of plain tensors on each rank's shard of a DTensor."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from triton_pool.compat.torch_internals import is_dtensor, tree_leaves, tree_map_only


def map_shards(function: Callable, inputs: Any, filtered_dims: Collection[int], *operands: Any) -> Any:
    """Call `function(inputs, *operands)` on local tensors, and return its results as DTensors.

    `inputs` and the results may be nested. Sharding along `filtered_dims` is gathered first, and any other
    dimension keeps its size and its sharding. Tensors among `operands` are parameters that all ranks share.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate

    first_input = next(filter(is_dtensor, tree_leaves(inputs)))
    mesh, placements = first_input.device_mesh, _get_placements(first_input, filtered_dims)
    replicated = [Replicate()] * mesh.ndim

    def get_input_shard(tensor: Any) -> Tensor:
        if not is_dtensor(tensor):
            raise TypeError("coeffs must hold only DTensors or only plain tensors, got both")
        return tensor.redistribute(mesh, placements).to_local()

    def get_local_parameter(tensor: Any) -> Tensor:
        if not is_dtensor(tensor):
            if not tensor.requires_grad:
                return tensor
            tensor = DTensor.from_local(tensor, mesh, replicated, run_check=False)
        # Each shard contributes one term of the gradient.
        grad_placements = [Partial() if placement.is_shard() else placement for placement in placements]
        return tensor.redistribute(mesh, replicated).to_local(grad_placements=grad_placements)

    def assemble_result(shard: Tensor) -> Tensor:
        sharded_dims = [placement.dim for placement in placements if placement.is_shard()]
        shape = [
            first_input.shape[dim] if dim in sharded_dims else size for dim, size in enumerate(shard.shape)
        ]
        global_tensor = torch.empty_permuted(shape, shard.dim_order(), device="meta")
        return DTensor.from_local(
            shard, mesh, placements, shape=global_tensor.shape, stride=global_tensor.stride()
        )

    local_operands = [get_local_parameter(item) if isinstance(item, Tensor) else item for item in operands]
    results = function(tree_map_only(Tensor, get_input_shard, inputs), *local_operands)
    return tree_map_only(Tensor, assemble_result, results)


def shard_like(y: Any, x: Any, filtered_dims: Collection[int]) -> Tensor:
    """Redistribute the DTensor `y` to the sharding that `x` has outside `filtered_dims`."""
    return y.redistribute(placements=_get_placements(x, filtered_dims))


def _get_placements(x: Any, filtered_dims: Collection[int]) -> list[Any]:
    """Return the placements of `x`, with partial sums reduced and `filtered_dims` replicated."""
    from torch.distributed.tensor import Replicate, Shard

    return [p if type(p) is Shard and p.dim not in filtered_dims else Replicate() for p in x.placements]
