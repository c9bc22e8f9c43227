"""Backend selection: `use_backend`, `TRITON_POOL_BACKEND`, and machines without a GPU or without Triton."""

import os
import subprocess
import sys

import pytest
import torch
from support.assertions import assert_close
from support.documentation import REPOSITORY_ROOT
from support.tensors import DEFAULT_SHAPE, make_image

import triton_pool as tp
from triton_pool.bench import cli
from triton_pool.bench.commands import check
from triton_pool.runtime import backend
from triton_pool.testing.instrumentation import record_launches


def count_launches(function=tp.det_pool2d):
    x = make_image(*DEFAULT_SHAPE, requires_grad=False)
    with record_launches() as launches:
        y = function(x)
    assert_close([y], [tp.reference.det_pool2d(x.double())])
    return len(launches)


def run_script(script, **environment_overrides):
    return subprocess.run(
        [sys.executable, "-c", script],
        cwd=REPOSITORY_ROOT,
        env=os.environ | environment_overrides,
        capture_output=True,
        text=True,
    )


def test_innermost_context_selects_backend_and_exception_restores_it():
    with tp.use_backend("reference"):
        assert count_launches() == 0
        with pytest.raises(KeyError), tp.use_backend("auto"):  # noqa: PT012
            assert count_launches() == 1
            raise KeyError
        assert count_launches() == 0
    assert count_launches() == 1


def test_contexts_may_exit_in_any_order():
    """This happens when two threads each enter one."""
    first, second = tp.use_backend("reference"), tp.use_backend("reference")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    launch_count_inside = count_launches()
    second.__exit__(None, None, None)
    assert launch_count_inside == 0
    assert count_launches() == 1


def test_compiled_function_follows_selected_backend():
    compiled = torch.compile(lambda x: tp.det_pool2d(x), backend="eager", fullgraph=True)
    assert count_launches(compiled) == 1
    with tp.use_backend("reference"):
        assert count_launches(compiled) == 0


def test_unknown_or_unavailable_backend_is_rejected(monkeypatch):
    with pytest.raises(ValueError, match="backend must be one of auto, reference, kernels, got 'torch'"):
        tp.use_backend("torch").__enter__()
    monkeypatch.setattr(backend, "HAS_TRITON", False)
    with pytest.raises(RuntimeError, match="needs Triton"):
        tp.use_backend("kernels").__enter__()


ENVIRONMENT_VARIABLE_SCRIPT = """
import importlib, os, sys, torch, triton_pool
from triton_pool.runtime import backend
triton_pool.det_pool2d(torch.zeros(1, 2, 2))
print("triton_pool.kernels.determinant.forward" in sys.modules)
os.environ["TRITON_POOL_BACKEND"] = "referense"
importlib.reload(backend)
"""


def test_environment_variable_sets_default_backend():
    result = run_script(ENVIRONMENT_VARIABLE_SCRIPT, TRITON_POOL_BACKEND="Reference ", TRITON_INTERPRET="1")
    assert result.stdout == "False\n"
    assert "TRITON_POOL_BACKEND must be one of auto, reference, kernels, got 'referense'" in result.stderr


def test_check_command_ignores_environment_variable(monkeypatch):
    observed = []
    monkeypatch.setenv("TRITON_POOL_BACKEND", "reference")
    monkeypatch.setattr(
        check, "run", lambda args: observed.append((count_launches(), os.environ["TRITON_POOL_BACKEND"]))
    )
    with tp.use_backend("reference"):
        cli.main(["check"])
    assert observed == [(1, "auto")]


CPU_TRAINING_SCRIPT = """
import torch, triton_pool as tp
x = torch.rand(2, 2, 32, 32, requires_grad=True)
layers = tp.DetPool2d(), tp.WaveletPool2d(), tp.ScaledWaveletPool2d(), tp.AdaptiveWaveletPool2d()
model = torch.nn.Sequential(*layers)
(model(x).sum() + tp.wavelet_loss(model)).backward()
assert x.grad.any()
"""


def test_cpu_training_imports_neither_triton_nor_benchmark():
    result = run_script(f"{CPU_TRAINING_SCRIPT}\nimport sys; print(*sys.modules)", TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr
    imported_modules = set(result.stdout.split())
    assert "triton_pool" in imported_modules
    assert not {"triton", "matplotlib", "triton_pool.bench", "torch._dynamo"} & imported_modules


def test_reference_is_selected_without_triton():
    script_lines = [
        "import sys; sys.modules['triton'] = None",
        CPU_TRAINING_SCRIPT,
        "print(tp.runtime.backend.uses_kernels(x))",
    ]
    result = run_script("\n".join(script_lines), TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["False"]
