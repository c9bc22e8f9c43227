"""The annotated kernel in docs/kernels.md."""

import runpy
from types import SimpleNamespace

import pytest
import torch
from support.documentation import DOCS_DIRECTORY, read_code_blocks
from support.tensors import LAYOUTS, make_image

from triton_pool.kernels.two_tap import pool  # noqa: F401 (it registers the tiles that the example uses)
from triton_pool.runtime.custom_op import TensorMeta, TensorSpec


@pytest.mark.parametrize("layout", LAYOUTS)
def test_annotated_kernel_computes_average_pool(layout, tmp_path):
    (source,) = read_code_blocks(DOCS_DIRECTORY / "kernels.md", "py")
    path = tmp_path / "example.py"  # Triton reads a kernel's source from its file.
    path.write_text(source, encoding="utf-8")
    plan_forward = runpy.run_path(str(path))["plan_forward"]

    x = make_image(2, 4, 5, 12, layout=layout, requires_grad=False)
    expected = torch.nn.functional.avg_pool2d(x, 2, ceil_mode=True)
    options = SimpleNamespace(channels_last=layout == torch.channels_last, mode="constant")
    x_spec = TensorSpec(x.shape, x.dtype, options.channels_last)
    y_spec = TensorSpec(expected.shape, expected.dtype, options.channels_last)
    tensors = {
        "x": TensorMeta.from_spec(x_spec, x.device, arg_index=0),
        "y": TensorMeta.from_spec(y_spec, x.device, arg_index=1),
    }

    (launch,) = plan_forward(options, tensors)
    y = y_spec.empty(x.device)
    launch([x, y], x.device)
    torch.testing.assert_close(y, expected)
