"""Runs layers under `torch.compile`."""

import contextlib
import functools

import torch
from torch._functorch import config as functorch_config

from support.assertions import assert_close
from support.backends import expect_backend, run_float64_reference
from support.differentiation import run_forward_backward
from triton_pool.testing.instrumentation import instrument_launches


@contextlib.contextmanager
def use_fresh_compiler():
    """Yield a full-graph `torch.compile` without the autograd cache, whose key omits our source."""
    torch.compiler.reset()
    with functorch_config.patch(enable_autograd_cache=False):
        yield functools.partial(torch.compile, backend="aot_eager", fullgraph=True)


def assert_compiles(layer, *inputs, backend="kernels"):
    """Assert that one graph with dynamic sizes gives the reference's results for all `inputs`."""
    with use_fresh_compiler() as compile_function:
        compiled = compile_function(layer, dynamic=True)
        for index, x in enumerate(inputs):
            stance = torch.compiler.set_stance("fail_on_recompile" if index else "default")
            with stance, expect_backend(backend), instrument_launches():
                results = run_forward_backward(layer, x, compiled)
            assert_close(results, run_float64_reference(run_forward_backward, layer, x))
