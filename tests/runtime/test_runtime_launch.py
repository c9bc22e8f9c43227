"""`Launch` checks its arguments against the kernel's signature, and its cache key covers every constant."""

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from support.tensors import DEVICE

from triton_pool import kernels
from triton_pool.runtime.custom_op import TensorMeta, TensorSpec
from triton_pool.runtime.launch import Launch
from triton_pool.runtime.tiles import KernelConstants


@dataclass(frozen=True, eq=False)
class FactorConfig(KernelConstants):
    factor: int


class InnerRecord(NamedTuple):
    config: FactorConfig  # A constant need not be the last field.
    addend: int


class OuterRecord(NamedTuple):
    inner: InnerRecord
    unused: int


@triton.jit
def affine_kernel(input_ptrs, output_ptr, bias_ptr, record: OuterRecord, records, N, scale: tl.constexpr):
    """`N` is a run-time value and `scale` a constexpr, to test that the case of a name is ignored."""
    total = (tl.load(input_ptrs[0]) + tl.load(input_ptrs[1])) * scale * record.inner.config.factor
    total += record.inner.addend + records[0].addend * records[0].config.factor + N
    if bias_ptr is not None:
        total += tl.load(bias_ptr)
    tl.store(output_ptr, total)


def make_tensor_meta(arg_index, dtype=torch.float32):
    return TensorMeta.from_spec(TensorSpec((1,), dtype), torch.device(DEVICE), arg_index)


def make_inner_record(factor=1, addend=0):
    return InnerRecord(FactorConfig.intern(factor=factor), addend)


def make_arguments(**overrides):
    defaults = {
        "input_ptrs": (make_tensor_meta(0), make_tensor_meta(1)),
        "output_ptr": make_tensor_meta(2),
        "bias_ptr": None,
        "record": OuterRecord(make_inner_record(), 0),
        "records": (make_inner_record(),),
        "N": 0,
        "scale": 1,
    }
    return defaults | overrides


def make_launch(**overrides):
    return Launch(affine_kernel, 1, num_warps=1, **make_arguments(**overrides))


def test_arguments_are_passed_by_name():
    tensors = [torch.tensor([value], device=DEVICE) for value in (1.0, 2.0, 0.0)]
    record = OuterRecord(make_inner_record(factor=3, addend=1), 0)
    records = (make_inner_record(factor=10, addend=10),)
    launch = make_launch(scale=2, N=1000, records=records, record=record)
    launch(tensors, tensors[0].device)
    assert tensors[2].item() == (1 + 2) * 2 * 3 + 1 + 10 * 10 + 1000


@pytest.mark.parametrize("name", list(make_arguments()))
def test_missing_argument_is_rejected(name):
    arguments = make_arguments()
    del arguments[name]
    with pytest.raises(TypeError, match=rf"affine_kernel has missing arguments \['{name}'\]"):
        Launch(affine_kernel, 1, num_warps=1, **arguments)


def test_unknown_argument_is_rejected():
    with pytest.raises(TypeError, match=r"missing arguments \[\] and unknown ones \['mask_ptr'\]"):
        make_launch(mask_ptr=None)


def test_renamed_argument_is_rejected():
    arguments = make_arguments()
    arguments["offset_ptr"] = arguments.pop("bias_ptr")
    with pytest.raises(
        TypeError, match=r"missing arguments \['bias_ptr'\] and unknown ones \['offset_ptr'\]"
    ):
        Launch(affine_kernel, 1, num_warps=1, **arguments)


def test_pointers_must_be_first_parameters():
    @triton.jit
    def misordered_kernel(count, x_ptr):
        pass

    with pytest.raises(TypeError, match=r"\['x_ptr'\] must be the first parameters of misordered_kernel"):
        Launch(misordered_kernel, 1, num_warps=1, count=1, x_ptr=None)


@pytest.mark.parametrize(
    "value",
    [make_tensor_meta(0), FactorConfig.intern(factor=1), 0.5, True, "zero"],
    ids=lambda value: type(value).__name__,
)
def test_runtime_parameter_rejects_tensor_or_constant(value):
    with pytest.raises(
        TypeError, match=f"of type {type(value).__name__} needs a parameter that is annotated"
    ):
        make_launch(N=value).get_cache_key()


@pytest.mark.parametrize(
    "overrides",
    [
        {"scale": 2},
        {"record": OuterRecord(make_inner_record(factor=2), 0)},
        {"records": (make_inner_record(factor=2),)},
        {"records": (make_inner_record(), make_inner_record())},
        {"records": None},
        {"bias_ptr": make_tensor_meta(0)},
        {"input_ptrs": (make_tensor_meta(0), make_tensor_meta(1, torch.float16))},
        {"input_ptrs": (make_tensor_meta(0), make_tensor_meta(1).as_strided((1,), (1,), offset=1))},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_each_constant_changes_cache_key(overrides):
    assert make_launch(**overrides).get_cache_key() != make_launch().get_cache_key()


def test_runtime_values_do_not_change_cache_key():
    record = OuterRecord(make_inner_record(addend=1), 5)
    launch = make_launch(N=16, record=record, records=(make_inner_record(addend=7),))
    assert launch.get_cache_key() == make_launch().get_cache_key()


def test_kernels_with_same_name_have_distinct_cache_keys():
    def make_kernel():
        @triton.jit
        def forward_kernel(x_ptr):
            pass

        return forward_kernel

    @triton.jit
    def forward_kernel(y_ptr):
        pass

    launches = [Launch(make_kernel(), 1, num_warps=1, x_ptr=None) for _ in range(2)]
    launches.append(Launch(forward_kernel, 1, num_warps=1, y_ptr=None))
    assert len({launch.get_cache_key() for launch in launches}) == 3


def test_no_kernel_function_has_more_than_16_parameters():
    functions = []
    for path in Path(kernels.__file__).parent.rglob("*.py"):
        module = ast.parse(path.read_text("utf-8"))
        functions += [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)]
    assert functions
    assert [node.name for node in functions if len(node.args.args + node.args.kwonlyargs) > 16] == []
