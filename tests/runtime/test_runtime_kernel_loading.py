"""How `Launch` loads and starts a compiled kernel. Triton's compiler and the CUDA runtime are mocked."""

import contextlib
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import triton
from support.tensors import LAYOUTS
from triton.runtime import build

import triton_pool as tp
from triton_pool.compat import triton_internals
from triton_pool.runtime import launch as launch_module
from triton_pool.runtime import tiles
from triton_pool.runtime.custom_op import TensorMeta, TensorSpec
from triton_pool.runtime.launch import Launch

CUDA_DEVICE = torch.device("cuda", 0)
# Among the launcher's arguments: the launch metadata, the enter hook and the exit hook.
HOOK_ARGUMENTS = slice(6, 9)


class FakeCompiledKernel:
    """Like Triton's `CompiledKernel`, it sets its launcher before it has loaded its binary."""

    packed_metadata = "metadata"

    def __init__(self):
        self.function = None
        self.launcher_calls = []
        self.load_count = 0
        self._launcher = None

    @property
    def run(self):
        if self._launcher is None:
            self._launcher = lambda *args: self.launcher_calls.append(args)
            self.load_count += 1
            time.sleep(0.05)
            self.function = "binary"
        return self._launcher


@pytest.fixture
def make_launch(monkeypatch):
    """A factory for launches of one kernel on `CUDA_DEVICE`, which need not exist."""
    monkeypatch.setattr(launch_module, "_loaded_kernels", {})
    monkeypatch.setattr(launch_module, "get_current_device", lambda: 0)
    monkeypatch.setattr(launch_module, "get_raw_stream", lambda index: "stream")
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(triton_internals, "is_interpreted", lambda kernel: False)
    monkeypatch.setattr(triton_internals, "make_source", lambda kernel, values: "source")
    x_meta = TensorMeta.from_spec(TensorSpec((4,), torch.float32), CUDA_DEVICE, arg_index=0)
    kernel = SimpleNamespace(fn=lambda x_ptr, count: None)
    return lambda: Launch(kernel, program_count=3, num_warps=4, x_ptr=x_meta, count=7)


@pytest.fixture
def compiled_kernel(monkeypatch):
    """The `FakeCompiledKernel` that `triton.compile` returns."""
    kernel = FakeCompiledKernel()
    monkeypatch.setattr(triton, "compile", lambda *args, **kwargs: kernel)
    return kernel


@pytest.mark.parametrize("shares_launch", [False, True])
def test_no_thread_starts_partially_loaded_kernel(make_launch, compiled_kernel, shares_launch):
    thread_count = 4
    x = torch.zeros(4)
    barrier = threading.Barrier(thread_count)

    def run_after_barrier(launch):
        barrier.wait()
        launch([x], CUDA_DEVICE)

    launches = (
        [make_launch()] * thread_count if shares_launch else [make_launch() for _ in range(thread_count)]
    )
    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(run_after_barrier, launches))
    assert compiled_kernel.load_count == 1
    expected_call = (3, 1, 1, "stream", "binary", "metadata", None, None, None, x.data_ptr(), 7)
    assert compiled_kernel.launcher_calls == [expected_call] * thread_count


@pytest.mark.parametrize("c_compiler", [None, "no-such-compiler", "/bin/false"])
@pytest.mark.parametrize("c_extension", ["driver", "launcher"])
def test_missing_c_compiler_is_reported(
    make_launch, compiled_kernel, c_compiler, c_extension, monkeypatch, tmp_path
):
    def build_extension():
        return build._build("launcher", "launcher.c", str(tmp_path), [], [], [], [])

    class KernelWithUnbuiltLauncher:
        @property
        def run(self):
            return build_extension()

    def compile_kernel(*args, **kwargs):
        return build_extension() if c_extension == "driver" else KernelWithUnbuiltLauncher()

    launch = make_launch()
    x = torch.zeros(4)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        if c_compiler:
            patch.setenv("CC", c_compiler)
        else:
            patch.delenv("CC", raising=False)
        if hasattr(build, "_find_compiler"):  # It caches its result.
            patch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
        patch.setattr(triton, "compile", compile_kernel)
        with pytest.raises(RuntimeError, match=r"C compiler and Python's headers.*apt install gcc"):
            launch([x], CUDA_DEVICE)

    launch([x], CUDA_DEVICE)  # The failure is not cached.
    assert len(compiled_kernel.launcher_calls) == 1


def test_other_compile_errors_propagate_unchanged(make_launch, monkeypatch):
    def raise_compile_error(*args, **kwargs):
        raise RuntimeError("out of registers")

    monkeypatch.setattr(triton, "compile", raise_compile_error)
    with pytest.raises(RuntimeError, match=r"^out of registers$"):
        make_launch()([torch.zeros(4)], CUDA_DEVICE)


def test_loaded_kernel_is_not_garbage_collected(make_launch, monkeypatch):
    """Triton unloads the binary when its `CompiledKernel` is freed."""
    live_kernels = weakref.WeakSet()

    def compile_kernel(*args, **kwargs):
        kernel = FakeCompiledKernel()
        live_kernels.add(kernel)
        return kernel

    monkeypatch.setattr(triton, "compile", compile_kernel)
    # This launcher holds no reference to the kernel.
    monkeypatch.setattr(FakeCompiledKernel, "run", staticmethod(lambda *args: None))
    make_launch()([torch.zeros(4)], CUDA_DEVICE)
    gc.collect()
    assert len(live_kernels) == 1


@pytest.mark.parametrize("hook_name", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("is_chained", [True, False])
def test_launch_hooks_are_passed_only_while_one_is_set(
    make_launch, compiled_kernel, hook_name, is_chained, monkeypatch
):
    compiled_kernel.launch_metadata = lambda *arguments: arguments
    knobs = triton.knobs.runtime
    launch = make_launch()
    x = torch.zeros(4)

    launch([x], CUDA_DEVICE)
    with monkeypatch.context() as patch:
        if is_chained:
            patch.setattr(getattr(knobs, hook_name), "calls", [print])
        else:
            patch.setattr(knobs, hook_name, print)
        launch([x], CUDA_DEVICE)
        metadata = ((3, 1, 1), "stream", x.data_ptr(), 7)
        with_hooks = (metadata, knobs.launch_enter_hook, knobs.launch_exit_hook)
    launch([x], CUDA_DEVICE)

    without_hooks = (None, None, None)
    hook_arguments = [call[HOOK_ARGUMENTS] for call in compiled_kernel.launcher_calls]
    assert hook_arguments == [without_hooks, with_hooks, without_hooks]


@pytest.mark.gpu
def test_launch_hook_receives_kernel_name(monkeypatch):
    kernel_names = []
    hooks = [lambda metadata: kernel_names.append(metadata.get()["name"])]
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", hooks)
    tp.det_pool2d(torch.zeros(2, 2, 8, 8, device=CUDA_DEVICE))
    assert kernel_names == ["det_forward_kernel"]


def test_compiled_kernel_rejects_cpu_tensor(make_launch):
    with pytest.raises(RuntimeError, match="needs a CUDA tensor or TRITON_INTERPRET=1, got a tensor on cpu"):
        make_launch()([torch.zeros(4)], torch.device("cpu"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_stacked_band_gets_its_own_address(layout, monkeypatch):
    """Only the launch of a compiled kernel computes addresses. The interpreter receives views."""
    addresses_by_launch = []

    def prepare_fake_kernel(launch, tensors, device):
        def record_addresses(program_count, stream, addresses, values):
            addresses_by_launch.append(dict(zip(launch.kernel.arg_names, addresses, strict=False)))

        launch._start_kernel = record_addresses
        return True

    monkeypatch.setattr(Launch, "_prepare_kernel", prepare_fake_kernel)
    monkeypatch.setattr(launch_module, "get_current_device", lambda: None)
    monkeypatch.setattr(launch_module, "get_raw_stream", lambda index: "stream")
    x = torch.zeros(3, 16, 6, 10).contiguous(memory_format=layout)[1:].requires_grad_()
    # `override_tiles` clears the plan cache on entry and on exit.
    with tp.use_backend("kernels"), tiles.override_tiles():
        y = tp.wavelet_down2d(x)
        grad_y = torch.zeros_like(y)
        (grad_x,) = torch.autograd.grad(y, x, grad_y)
    for addresses, image, stacked_bands in zip(addresses_by_launch, (x, grad_x), (y, grad_y), strict=True):
        assert addresses.get("output_ptr", addresses["x_ptr"]) == image.data_ptr()
        assert addresses["band_ptrs"] == tuple(band.data_ptr() for band in stacked_bands.chunk(4, 1))
