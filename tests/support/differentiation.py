"""Functions of `(layer, x)` that run one autograd feature and return a list of tensors to compare."""

import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import triton_pool as tp


def run_forward(layer, x):
    return [layer(x)]


def run_forward_backward(layer, x, call=None):
    """Return the output, then the gradients of `x` and of the parameters. `call` replaces `layer(x)`."""
    y = layer(x) if call is None else call(x)
    grad_output = torch.arange(y.numel(), device=y.device).view(y.shape) % 7 - 2
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], grad_output.to(y.dtype))]


def compute_input_gradient(layer, x):
    return [grad(lambda x: layer(x).square().sum())(x)]


def differentiate_twice(loss, inputs):
    """Return the gradients of `loss`, then the gradients of their squared norm."""
    gradients = torch.autograd.grad(loss, inputs, create_graph=True)
    penalty = sum(gradient.square().sum() for gradient in gradients)
    return [*gradients, *torch.autograd.grad(penalty, inputs)]


def compute_second_derivatives(layer, x):
    return differentiate_twice(layer(x).pow(3).sum(), [x, *layer.parameters()])


def compute_penalty_gradients(layer, x):
    loss = layer(x).square().sum() + tp.wavelet_loss(layer)
    return differentiate_twice(loss, [x, *layer.parameters()])


def apply_vmap(layer, x):
    return [vmap(layer)(x), vmap(layer, in_dims=1, out_dims=2)(torch.stack([x, -x], 1))]


def compute_hessian_vector_product(layer, x):
    return jvp(lambda x: compute_input_gradient(layer, x)[0], (x,), (x.cos(),))


def run_forward_ad(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos())))


def apply_func_transforms(layer, x):
    """Return the results of `vmap(grad(...))`, of a backward pass through `vmap`, and of `jvp`."""
    per_sample_gradients = vmap(grad(lambda sample: layer(sample).square().sum()))(x)
    return [per_sample_gradients, *run_forward_backward(layer, x, vmap(layer)), *jvp(layer, (x,), (x.cos(),))]


def run_selective_checkpoint(layer, x):
    def create_contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.convolution.default])

    def run_checkpointed(x):
        return checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False, context_fn=create_contexts)

    return run_forward_backward(layer, x, run_checkpointed)
