"""The operator for the alias-cancellation and perfect-reconstruction losses of a stack of filter banks."""

from triton_pool.core.geometry import get_compute_dtype
from triton_pool.core.options import LossTerms
from triton_pool.reference import losses as reference
from triton_pool.runtime.custom_op import DifferentiableOp, TensorSpec

filter_bank_loss_op = DifferentiableOp(
    "filter_bank_loss",
    options_type=LossTerms,
    feature_maps=(),
    parameters=("banks",),
    outputs=("loss",),
    get_output_specs=lambda _, tensors: {"loss": TensorSpec((), get_compute_dtype(tensors["banks"].dtype))},
    get_input_specs=lambda *_: {},
    forward_planner="triton_pool.kernels.filter_bank_loss:plan_forward",
    backward_planner="triton_pool.kernels.filter_bank_loss:plan_backward",
    reference=lambda terms, banks: [reference.sum_losses(banks, *terms)],
)
