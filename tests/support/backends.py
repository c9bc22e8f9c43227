"""Runs code on the kernels or on the reference, and verifies which of them ran."""

import contextlib
import copy

import pytest

import triton_pool as tp
from triton_pool.testing.instrumentation import record_launches
from triton_pool.testing.operations import get_function_name

BACKENDS = ["kernels", "reference"]

parametrize_backend = pytest.mark.parametrize("backend", BACKENDS)


@contextlib.contextmanager
def expect_backend(backend="kernels"):
    """Yield the block's launches, and assert that there are some for "kernels" and none for "reference".

    Only the reference is selected explicitly, so "kernels" also tests the automatic selection.
    """
    selection = tp.use_backend(backend) if backend == "reference" else contextlib.nullcontext()
    with selection, record_launches() as launches:
        yield launches
    assert bool(launches) == (backend == "kernels"), f"{len(launches)} launches with backend={backend!r}"


def run_float64_reference(function, layer, x):
    """Return `function(layer, x)` for float64 CPU copies of both arguments, on the reference backend."""
    with tp.use_backend("reference"):
        return function(copy.deepcopy(layer).cpu().double(), x.detach().cpu().double().requires_grad_())


def get_function_for_rank(package, name, rank):
    """For rank 3, return `package.wavelet_pool3d` for "wavelet_pool" and `package.wavedec3` for "wavedec"."""
    return getattr(package, get_function_name(name.removeprefix("wavelet_"), rank))


def get_launch_names(launches):
    return [launch.name for launch in launches]
