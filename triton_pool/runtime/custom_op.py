"""Turns kernel launches into differentiable PyTorch operators.

A `CustomOp` allocates its outputs and runs the launches that its planner returns. Plans are cached by the
shapes, strides and dtypes of the inputs. A `DifferentiableOp` joins a forward and a backward `CustomOp`.

Eager calls bypass the dispatcher, which would cost more host time than the launch. Traced calls go through
the registered operator. `torch.func` and double backward go through `higher_order`.
"""

import functools
import pkgutil
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_pool.compat.torch_internals import (
    disable_dynamo,
    get_direct_apply,
    is_legacy_batched,
    is_traced,
    is_transformed,
    is_zero_tensor,
)
from triton_pool.runtime.higher_order import TransformableFunction

CUSTOM_OPS: dict[str, "CustomOp"] = {}
_LIBRARY = torch.library.Library("triton_pool", "DEF")
_SCHEMA_TYPES = {
    int: "SymInt",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    tuple[int, ...]: "SymInt[]",
    tuple[bool, ...]: "bool[]",
}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))
_allocate = torch.empty_strided
_import_planner = functools.cache(pkgutil.resolve_name)


class TensorSpec(NamedTuple):
    """A dense tensor that is not allocated yet. Its sizes may be symbolic."""

    shape: Sequence[int]
    dtype: torch.dtype
    channels_last: bool = False

    def compute_strides(self) -> tuple[int, ...]:
        shape = self.shape
        last_dim = len(shape) - 1
        fastest_first = (1, *range(last_dim, 1, -1), 0) if self.channels_last else range(last_dim, -1, -1)
        strides = [1] * len(shape)
        stride = 1
        for dim in fastest_first:
            strides[dim] = stride
            stride = stride * shape[dim]
        return tuple(strides)

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.compute_strides(), dtype=self.dtype, device=device)


class TensorMeta:
    """A tensor without its data, as a planner sees it.

    `arg_index` is its index among the tensors of a call: the inputs, the outputs, and then scratch space.
    `misalignment` is its address modulo 16 bytes. It is None unless the tensor is a feature map, and kernels
    then assume no alignment.
    """

    byte_offset = 0  # Of a view, from the start of the tensor at `arg_index`.
    zero_fill = False  # A planner sets it on an output that its kernels don't write completely.
    stride_info: Any = None  # Caches `analyze_strides`.

    def __init__(
        self,
        device: torch.device,
        arg_index: int,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        misalignment: int | None,
    ) -> None:
        self.device = device
        self.arg_index = arg_index
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.misalignment: Any = misalignment
        self.pointer_type = (dtype, misalignment) if misalignment else dtype

    @staticmethod
    def from_spec(
        spec: TensorSpec, device: torch.device, arg_index: int = -1, is_feature_map: bool = True
    ) -> "TensorMeta":
        """Without an `arg_index` it is scratch space, which is allocated for each call."""
        misalignment = 0 if is_feature_map else None
        return TensorMeta(device, arg_index, spec.shape, spec.compute_strides(), spec.dtype, misalignment)

    def stride(self) -> Sequence[int]:
        return self.strides

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "TensorMeta":
        """Return a view of an input or output feature map that starts `offset` elements further on."""
        byte_offset = offset * self.dtype.itemsize
        misalignment = (self.misalignment + byte_offset) & 15
        view = TensorMeta(self.device, self.arg_index, shape, strides, self.dtype, misalignment)
        view.byte_offset = self.byte_offset + byte_offset
        return view


# From the options and the tensors by name, to specs by name. The tensors may be `TensorMeta`s.
SpecFunction = Callable[[Any, dict[str, Any]], dict[str, TensorSpec]]


class Plan(NamedTuple):
    output_names: tuple[str, ...]
    allocations: list[TensorMeta]  # The outputs, and then scratch space.
    launches: list


class CustomOp:
    """The operator `triton_pool::<name>`, called with an options record and a tensor or None for each input.

    Args:
        options_type: The NamedTuple of the options. Its fields become the schema's last arguments.
        feature_map_names: The inputs and outputs of shape (N, C, ...), which may have any strides.
        planner: Takes the options and a `TensorMeta` for each input and output by name. Returns launches.
    """

    def __init__(
        self,
        name: str,
        *,
        options_type: type,
        input_names: Sequence[str],
        feature_map_names: Collection[str],
        get_output_specs: SpecFunction,
        planner: Callable[[Any, dict[str, TensorMeta]], list],
    ) -> None:
        self.options_type = options_type
        self.input_names = input_names
        self.feature_map_names = feature_map_names
        self.get_output_specs = get_output_specs
        self.planner = planner
        schema = [*[f"Tensor? {input_name}" for input_name in input_names], *_format_schema(options_type)]
        _LIBRARY.define(f"{name}({', '.join(schema)}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
        self.overload = getattr(torch.ops.triton_pool, name).default
        _LIBRARY.impl(name, lambda *args: self.run(*self.split_args(args))[1], "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, self._make_fake_outputs, lib=_LIBRARY)
        CUSTOM_OPS[name] = self

    def __call__(self, options: Any, inputs: Sequence[Tensor | None]) -> tuple[Sequence[str], list[Tensor]]:
        """Return the names and the values of the outputs."""
        if _can_bypass_dispatcher(inputs):
            return self.run(options, inputs)
        return list(self.infer_outputs(options, inputs)), self.overload(*inputs, *_flatten_options(options))

    def infer_outputs(self, options: Any, inputs: Sequence[Any]) -> dict[str, TensorSpec]:
        named = zip(self.input_names, inputs, strict=True)
        return self.get_output_specs(options, {name: tensor for name, tensor in named if tensor is not None})

    def split_args(self, args: Sequence[Any]) -> tuple[Any, Sequence[Tensor | None]]:
        """Return the options and the inputs among the arguments of the registered operator."""
        input_count = len(self.input_names)
        return _unflatten_options(self.options_type, iter(args[input_count:])), args[:input_count]

    def _make_fake_outputs(self, *args: Any) -> list[Tensor]:
        options, inputs = self.split_args(args)
        device = next(tensor.device for tensor in inputs if tensor is not None)
        return [spec.empty(device) for spec in self.infer_outputs(options, inputs).values()]

    def run(self, options: Any, inputs: Iterable[Any]) -> tuple[tuple[str, ...], list[Tensor]]:
        """Allocate the outputs and launch the kernels. Every eager call pays for each line here."""
        tensors, input_keys = [], []
        for name, tensor in zip(self.input_names, inputs):  # noqa: B905
            input_key = None
            if tensor is not None:
                is_feature_map = name in self.feature_map_names
                try:
                    address = tensor.data_ptr()
                    has_storage = address > 8 * tensor.storage_offset()  # Else it is the byte offset, or 0.
                except RuntimeError:
                    has_storage = False
                if not (has_storage and (is_feature_map or tensor.is_contiguous())) or tensor.is_neg():
                    tensor = _materialize_tensor(tensor)
                    tensor = tensor if is_feature_map else tensor.contiguous()
                    address = tensor.data_ptr()
                input_key = (
                    tensor.shape,
                    tensor.stride(),
                    tensor.dtype,
                    address & 15 if is_feature_map else None,
                )
                last_input = tensor
            tensors.append(tensor)
            input_keys.append(input_key)
        device = last_input.device
        output_names, allocations, launches = get_plan(self, options, device, *input_keys)
        for meta in allocations:
            tensor = _allocate(meta.shape, meta.strides, dtype=meta.dtype, device=device)
            tensors.append(tensor.zero_() if meta.zero_fill else tensor)
        for launch in launches:
            launch(tensors, device)
        return output_names, tensors[len(input_keys) : len(input_keys) + len(output_names)]


@functools.lru_cache(maxsize=4096)
def get_plan(op: CustomOp, options: Any, device: torch.device, *input_keys: Any) -> Plan:
    """Each of `input_keys` is the (shape, strides, dtype, misalignment) of an input, or None."""
    tensors, allocations = {}, []
    for arg_index, input_key in enumerate(input_keys):
        if input_key:
            tensors[op.input_names[arg_index]] = TensorMeta(device, arg_index, *input_key)
    output_specs = op.get_output_specs(options, tensors)
    for arg_index, (name, spec) in enumerate(output_specs.items(), len(input_keys)):
        tensors[name] = output = TensorMeta.from_spec(spec, device, arg_index, name in op.feature_map_names)
        allocations.append(output)
    launches = op.planner(options, tensors)
    if len(launches) > 1:  # Scratch space only serves to pass data from one launch to another.
        for launch in launches:
            for meta in launch.list_tensors():
                if meta.arg_index < 0:
                    meta.arg_index = len(input_keys) + len(allocations)
                    allocations.append(meta)
    return Plan(tuple(output_specs), allocations, launches)


def _can_bypass_dispatcher(tensors: Iterable[Tensor | None]) -> bool:
    if is_traced():
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator costs more than the comparisons)
        if type(tensor) not in _PLAIN_TYPES:
            return False
    return True


def _materialize_tensor(tensor: Tensor) -> Tensor:
    """Return a strided tensor whose memory holds the values of `tensor`."""
    if tensor.layout != torch.strided:  # A gradient may be sparse.
        return tensor.to_dense()
    if is_zero_tensor(tensor):  # Autograd's zero gradient without storage.
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    tensor = tensor.detach()  # Unwraps a tensor that has outlived a `torch.func` transform.
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} has had its memory freed, as FSDP frees a "
            "parameter's outside the forward pass of the module that holds it"
        )
    return tensor.resolve_neg()


@functools.cache
def _get_field_types(options_type: type) -> dict[str, Any]:
    return typing.get_type_hints(options_type)


def _format_schema(options_type: type) -> Iterator[str]:
    for name, field_type in _get_field_types(options_type).items():
        if hasattr(field_type, "_fields"):
            yield from _format_schema(field_type)
        elif typing.get_origin(field_type) is typing.Literal:
            yield f"str {name}"
        else:
            yield f"{_SCHEMA_TYPES[field_type]} {name}"


def _flatten_options(value: Any) -> list:
    is_record = isinstance(value, tuple) and type(value) is not tuple
    return [leaf for field in value for leaf in _flatten_options(field)] if is_record else [value]


def _unflatten_options(value_type: Any, leaves: Iterator[Any]) -> Any:
    if hasattr(value_type, "_fields"):
        field_types = _get_field_types(value_type).values()
        return value_type(*[_unflatten_options(field_type, leaves) for field_type in field_types])
    leaf = next(leaves)
    return tuple(leaf) if isinstance(leaf, list) else leaf


RELU_MASK = "relu_mask"


class DifferentiableOp:
    """A forward and a backward `CustomOp`, called as `op(options, *feature_maps, *parameters)`.

    The backward operator takes the saved inputs and the gradients of the outputs. The gradient of the tensor
    named `y` is named `grad_y`. The forward operator may add a last output named `RELU_MASK`, which is then
    saved in place of the input feature maps.

    Args:
        get_input_specs: The specs of the input feature maps, from the inputs of the backward operator.
        forward_planner: A `CustomOp` planner as "module:function". It is imported at the first launch, and
            Triton with it.
        backward_planner: The same for the backward operator. It gets the options of the forward pass.
        reference: Computes the outputs from `(options, *inputs)` in PyTorch, for higher derivatives.
        is_linear: Whether, with these options, the input gradient is independent of the input feature maps.
            If so, they are saved only when a parameter needs a gradient.
        unpack_relu_mask: From `(options, mask, input_spec)`, makes an input that has the same gradient.
    """

    def __init__(
        self,
        name: str,
        *,
        options_type: type,
        feature_maps: Sequence[str],
        parameters: Sequence[str],
        outputs: Sequence[str],
        get_output_specs: SpecFunction,
        get_input_specs: SpecFunction,
        forward_planner: str,
        backward_planner: str,
        reference: Callable[..., Sequence[Tensor]],
        is_linear: Callable[[Any], bool] = lambda _: True,
        unpack_relu_mask: Callable[[Any, Tensor, TensorSpec], Tensor] | None = None,
    ) -> None:
        self.input_names = (*feature_maps, *parameters)
        self.feature_map_count = len(feature_maps)
        self.get_input_specs = get_input_specs
        self.reference = reference
        self.is_linear = is_linear
        self.unpack_relu_mask = unpack_relu_mask
        self._grad_input_names = [f"grad_{name}" for name in self.input_names]
        self._absent_grads = (None,) * len(outputs)

        batched = [*feature_maps, *outputs] if feature_maps else []
        feature_map_names = frozenset([*batched, *[f"grad_{name}" for name in batched], RELU_MASK])
        self.forward = CustomOp(
            name,
            options_type=options_type,
            input_names=self.input_names,
            feature_map_names=feature_map_names,
            get_output_specs=get_output_specs,
            planner=lambda options, tensors: _import_planner(forward_planner)(options, tensors),
        )
        backward_fields: Any = [("forward", options_type), ("needs_input_grad", tuple[bool, ...])]
        self.backward = CustomOp(
            f"{name}_backward",
            options_type=NamedTuple("BackwardOptions", backward_fields),  # type: ignore[arg-type, misc]
            input_names=(*self.input_names, RELU_MASK, *[f"grad_{name}" for name in outputs]),
            feature_map_names=feature_map_names,
            get_output_specs=self._get_gradient_specs,
            planner=lambda options, tensors: _import_planner(backward_planner)(options.forward, tensors),
        )
        torch.library.register_autograd(
            self.forward.overload, self._run_traced_backward, setup_context=self._set_up_traced_context
        )

    def __call__(self, options: Any, *inputs: Tensor | None) -> Sequence[Tensor]:
        if is_transformed():
            if torch.compiler.is_compiling():  # Registered operators can't be traced under `torch.func.grad`.
                return self.reference(options, *inputs)
            return self._make_transformable(options)(*inputs)
        if torch.is_grad_enabled() and _can_bypass_dispatcher(inputs):
            for tensor in inputs:
                if tensor is not None and tensor.requires_grad:
                    return _apply_eager_function(*inputs, (self, options))
        return _drop_relu_mask(*self.forward(options, inputs))

    def save_context(
        self, ctx: Any, options: Any, inputs: Sequence[Any], output_names: Sequence[str], outputs: Any
    ) -> None:
        needs_input_grad = ctx.needs_input_grad[: len(inputs)]
        relu_mask = outputs[-1] if output_names[-1] == RELU_MASK else None
        output_count = len(output_names) - (relu_mask is not None)
        ctx.call = self, options, needs_input_grad, output_count
        ctx.save_for_backward(*self._select_saved_tensors(options, needs_input_grad, inputs, relu_mask))

    def compute_gradients(self, ctx: Any, grad_outputs: Sequence[Tensor]) -> list[Tensor | None]:
        if torch.compiler.is_dynamo_compiling():  # Compiled autograd, after an eager forward pass.
            return _compute_gradients_eagerly(self, ctx, grad_outputs)
        _, options, needs_input_grad, output_count = ctx.call
        grad_outputs = grad_outputs[:output_count]
        saved = ctx.saved_tensors
        if not (torch.is_grad_enabled() or is_transformed() or any(map(is_legacy_batched, grad_outputs))):
            return self._launch_backward(options, needs_input_grad, saved, grad_outputs)

        # The gradients must be differentiable or batched themselves, which takes every input.
        tensors = dict(zip(self.backward.input_names, (*saved, *grad_outputs), strict=False))
        for name, spec in self.get_input_specs(options, tensors).items():
            if tensors[name] is None:  # It wasn't saved, since the gradient doesn't depend on its values.
                tensors[name] = spec.empty(grad_outputs[0].device).zero_()
                if self.unpack_relu_mask and tensors[RELU_MASK] is not None:
                    tensors[name].copy_(self.unpack_relu_mask(options, tensors[RELU_MASK], spec))
        backward = self._make_transformable(options).make_backward(needs_input_grad, output_count)
        grads = iter(backward(*grad_outputs, *map(tensors.get, self.input_names)))
        return [next(grads) if is_needed else None for is_needed in needs_input_grad]

    def _get_gradient_specs(self, options: Any, tensors: dict[str, Any]) -> dict[str, TensorSpec]:
        """The kernels compute the gradients of all input feature maps, or of none."""
        count, needs_input_grad = self.feature_map_count, options.needs_input_grad
        specs = self.get_input_specs(options.forward, tensors) if any(needs_input_grad[:count]) else {}
        for name, is_needed in zip(self.input_names[count:], needs_input_grad[count:], strict=True):
            if is_needed:
                specs[name] = TensorSpec(tensors[name].shape, tensors[name].dtype)
        return {f"grad_{name}": spec for name, spec in specs.items()}

    def _select_saved_tensors(
        self, options: Any, needs_input_grad: Sequence[bool], inputs: Sequence[Any], relu_mask: Tensor | None
    ) -> tuple:
        """Return the inputs of the backward operator that precede the gradients of the outputs."""
        count = self.feature_map_count
        if any(needs_input_grad[count:]) or (relu_mask is None and not self.is_linear(options)):
            return (*inputs, None)
        return (*[None] * count, *inputs[count:], relu_mask)

    def _launch_backward(
        self, options: Any, needs_input_grad: tuple, saved: Sequence, grad_outputs: Sequence
    ) -> list:
        inputs = (*saved, *grad_outputs, *self._absent_grads[len(grad_outputs) :])
        backward_options = self.backward.options_type(options, needs_input_grad)
        grads = dict(zip(*self.backward(backward_options, inputs)))  # noqa: B905
        requests = zip(self._grad_input_names, needs_input_grad)  # noqa: B905
        return [grads[name] if is_needed else None for name, is_needed in requests]

    def _make_transformable(self, options: Any) -> TransformableFunction:
        def run_backward(needs_input_grad: Sequence[bool], grad_outputs: Sequence, *inputs: Any) -> list:
            saved = self._select_saved_tensors(options, needs_input_grad, inputs, None)
            grads = self._launch_backward(options, tuple(needs_input_grad), saved, grad_outputs)
            return [grad for grad in grads if grad is not None]

        return TransformableFunction(
            run_kernels=lambda *inputs: _drop_relu_mask(*self.forward(options, inputs)),
            run_reference=functools.partial(self.reference, options),
            run_backward_kernels=run_backward,
            is_feature_map=[name in self.forward.feature_map_names for name in self.input_names],
        )

    def _set_up_traced_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        options, tensors = self.forward.split_args(inputs)
        ctx.option_count = len(inputs) - len(tensors)
        self.save_context(ctx, options, tensors, list(self.forward.infer_outputs(options, tensors)), output)

    def _run_traced_backward(self, ctx: Any, grad_outputs: Sequence[Tensor]) -> tuple:
        return (*self.compute_gradients(ctx, grad_outputs), *[None] * ctx.option_count)


def _drop_relu_mask(output_names: Sequence[str], outputs: list[Tensor]) -> list[Tensor]:
    return outputs[:-1] if output_names[-1] == RELU_MASK else outputs


class _EagerFunction(torch.autograd.Function):
    """Its last argument is the pair of a `DifferentiableOp` and its options."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        inputs = args[:-1]
        op, options = args[-1]
        output_names, outputs = op.forward.run(options, inputs)
        op.save_context(ctx, options, inputs, output_names, outputs)
        return tuple(_drop_relu_mask(output_names, outputs))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple:
        op = ctx.call[0]
        return (*op.compute_gradients(ctx, grad_outputs), None)


_apply_eager_function = get_direct_apply(_EagerFunction)
_compute_gradients_eagerly = disable_dynamo(DifferentiableOp.compute_gradients)
