"""Kernel tests run on CUDA if it is available, and in Triton's interpreter otherwise."""

import gc
import os

import pytest
import torch

os.environ.pop("TRITON_POOL_BACKEND", None)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton and the package are imported.

from hypothesis import settings

import triton_pool

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(100_000)  # The interpreter allocates millions of short-lived objects.


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def disable_cudnn(request, monkeypatch):
    """cuDNN would round the reference's convolutions to TF32. Command tests keep it enabled, as users do."""
    if not request.path.is_relative_to(request.config.rootpath / "tests" / "bench"):
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


@pytest.fixture
def reference_backend():
    with triton_pool.use_backend("reference"):
        yield
