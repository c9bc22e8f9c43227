"""The operator for determinant pooling."""

from typing import Any

from triton_pool.core.geometry import is_channels_last
from triton_pool.core.options import WindowOptions
from triton_pool.reference import determinant as reference
from triton_pool.runtime.custom_op import DifferentiableOp, TensorSpec


def _get_output_specs(window: WindowOptions, tensors: dict[str, Any]) -> dict[str, TensorSpec]:
    x = tensors["x"]
    return {
        "y": TensorSpec((*x.shape[:2], *window.get_output_size(x.shape[2:])), x.dtype, is_channels_last(x))
    }


def _get_input_specs(window: WindowOptions, tensors: dict[str, Any]) -> dict[str, TensorSpec]:
    x = tensors["x"]
    return {"x": TensorSpec(tuple(x.shape), x.dtype, is_channels_last(x))}


det_pool_op = DifferentiableOp(
    "determinant_pool",
    options_type=WindowOptions,
    feature_maps=("x",),
    parameters=(),
    outputs=("y",),
    get_output_specs=_get_output_specs,
    get_input_specs=_get_input_specs,
    forward_planner="triton_pool.kernels.determinant.forward:plan_forward",
    backward_planner="triton_pool.kernels.determinant.backward:plan_backward",
    reference=lambda window, x: [reference.compute_det_pool(x, window)],
    is_linear=lambda _: False,
)
