"""Input tensors, and the dtypes, layouts and strides that tests are parametrized over."""

import itertools

import pywt
import torch

from triton_pool.core.geometry import to_layout

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LAYOUTS = [torch.contiguous_format, torch.channels_last]
# Every valid stride of a wavelet layer except (2, 2), which the 2-D tests cover.
STRIDES = [(2,), (2, 1), (1, 2), *(stride for stride in itertools.product((2, 1), repeat=3) if 2 in stride)]
# Most tests share one shape, because a GPU compiles each new kernel variant.
DEFAULT_SHAPE = (2, 2, 8, 8)
# The input of the 2-D worked examples.
EXAMPLE_IMAGE = [[[1, 2, 3, 4], [5, 6, 0, 8], [9, 10, 11, 12], [13, 14, 15, 16.0]]]


def make_image(*shape, dtype=torch.float32, layout=torch.contiguous_format, requires_grad=True):
    """Return a random tensor on `DEVICE` with the memory format `layout`."""
    x = torch.randn(shape).to(DEVICE, dtype)
    return x.contiguous(memory_format=layout).requires_grad_(requires_grad)


def make_signal(*shape, dtype=torch.float32, channels_last=False):
    """Return a random tensor on `DEVICE` that requires gradients. `channels_last` works for any rank."""
    return to_layout(torch.randn(shape).to(DEVICE, dtype), channels_last).requires_grad_()


def make_float64_noise(*shape):
    """Return a random float64 tensor on the CPU."""
    return torch.randn(shape, dtype=torch.float64)


def make_ones(*shape, dtype=torch.float32, device=DEVICE):
    return torch.ones(shape, dtype=dtype, device=device)


def get_pywt_filter_bank(name):
    return torch.tensor(pywt.Wavelet(name).filter_bank, dtype=torch.float64)
