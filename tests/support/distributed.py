"""Runs a function on every rank of a Gloo process group."""

import os

import torch
import torch.distributed as dist

from triton_pool.runtime import backend

WORLD_SIZE = 2
# Processes that share one GPU cannot shard over it, so the kernels run only in the interpreter.
SHARDING_BACKENDS = ["reference", "kernels"] if backend.INTERPRETED else ["reference"]


def run_on_ranks(function, directory):
    """Return `function(rank)` for every rank, each in its own process. `directory` is for temporary files."""
    torch.multiprocessing.spawn(_run_rank, (function, directory), nprocs=WORLD_SIZE)
    return [torch.load(directory / f"{rank}.pt") for rank in range(WORLD_SIZE)]


def _run_rank(rank, function, directory):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store_uri = (directory / "store").as_uri()
    dist.init_process_group("gloo", init_method=store_uri, rank=rank, world_size=WORLD_SIZE)
    torch.save(function(rank), directory / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
