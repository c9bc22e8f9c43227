"""Determinant pooling (Giuliano et al., equation 5): y = max(X) · (1 + exp(−det(X)² / 2))."""

import functools
import itertools
import operator

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_pool.compat.torch_internals import is_exporting, is_statically_true, is_traced, is_transformed
from triton_pool.core import options, validation
from triton_pool.core.geometry import apply_batched
from triton_pool.core.options import Sizes, WindowOptions
from triton_pool.reference.precision import restore_format, upcast

# exp(−det² / 2) is 0 from here on, even in float64.
SATURATED_DET = 40.0

WindowElements = list[list[Tensor]]


def det_pool2d(
    x: Tensor,
    kernel_size: Sizes = 2,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    *,
    relu: bool = False,
) -> Tensor:
    """`triton_pool.det_pool2d` in plain PyTorch."""
    window = options.build_window_options(kernel_size, stride, padding, ceil_mode, relu)
    validation.check_poolable(x, 2, window)
    return apply_batched(compute_det_pool, x, 2, window)


def compute_det_pool(x: Tensor, window: WindowOptions) -> Tensor:
    upcast_x = upcast(x).relu() if window.relu else upcast(x)
    # Products of float32 elements need float64, or a nearly singular window loses all its digits.
    elements = extract_window_elements(upcast_x, window, torch.float32 if x.is_mps else torch.float64)
    stride, padding = (window.row_stride, window.col_stride), (window.row_padding, window.col_padding)
    is_padded = window.ceil_mode or any(padding)
    is_finite = _is_known_finite(upcast_x)
    if is_finite and not (upcast_x.requires_grad and torch.is_grad_enabled()) and not is_padded:
        # With no padding to leave out and no tie to break, this takes a fraction of the time.
        window_max = functools.reduce(torch.maximum, itertools.chain(*elements)).to(upcast_x.dtype)
    else:
        window_max = F.max_pool2d(upcast_x, window.size, stride, padding, ceil_mode=window.ceil_mode)
    if is_finite:
        det = compute_denoised_determinant(elements, None).to(upcast_x.dtype)
        det = F.hardtanh(det, -SATURATED_DET, SATURATED_DET)
    else:
        may_round_products = upcast_x.dtype == elements[0][0].dtype
        det = compute_guarded_determinant(elements, window_max.isnan(), may_round_products).to(upcast_x.dtype)
    return restore_format(window_max * (1 + torch.exp(-0.5 * det * det)), x)


def _is_known_finite(x: Tensor) -> bool:
    """Whether no determinant can overflow. Testing halves the time, but would stall a GPU or a graph."""
    if x.dtype != torch.float32 or not x.is_cpu:
        return False
    return not (is_traced() or is_transformed() or torch.jit.is_tracing()) and bool(x.sum().isfinite())


def extract_window_elements(x: Tensor, window: WindowOptions, dtype: torch.dtype) -> WindowElements:
    """`elements[i][j]` holds element (i, j) of every window. Elements outside the input are 0."""
    size, row_stride, col_stride, top, left, ceil_mode, _ = window
    rows, cols = window.get_output_size(x.shape[2:])
    if ceil_mode or top or left:  # By amounts that suit every size, so that an exported graph does too.
        x = F.pad(x, (left, size - 1 if ceil_mode else left, top, size - 1 if ceil_mode else top))
    # Windows that tile the map are a view, whose gradient is one copy.
    if (
        row_stride == col_stride == size
        and is_statically_true(x.shape[2] == rows * size)
        and is_statically_true(x.shape[3] == cols * size)
    ):
        tiles = x.unflatten(3, (cols, size)).unflatten(2, (rows, size))
        return [[element.to(dtype) for element in row.unbind(-1)] for row in tiles.unbind(3)]
    window_rows = [_subsample(x, 2, i, rows, row_stride) for i in range(size)]
    return [[_subsample(row, 3, j, cols, col_stride).to(dtype) for j in range(size)] for row in window_rows]


def _subsample(x: Tensor, dim: int, start: int, count: int, stride: int) -> Tensor:
    length = (count - 1) * stride + 1
    # A slice adds a guard on its bounds, which torch can't prove over the range of a `Dim`.
    if is_exporting() and not is_statically_true(start + length <= x.shape[dim]):
        return x.index_select(dim, start + stride * torch.arange(count, device=x.device))
    return x[(*[slice(None)] * dim, slice(start, start + length, stride))]


def compute_determinant(elements: WindowElements) -> Tensor:
    """Expansion by 2×2 minors, whose gradient is right for singular windows too."""
    if len(elements) == 1:
        return elements[0][0]
    terms = [
        (sign, compute_determinant(top) * compute_determinant(rest))
        for sign, top, rest in _expand_minors(elements)
    ]
    total = terms[0][1]
    for sign, term in terms[1:]:
        total = total + term if sign > 0 else total - term
    return total


def _expand_minors(elements: WindowElements) -> list[tuple[int, WindowElements, WindowElements]]:
    """Laplace's expansion along the first row, or the first two of four: signs and complementary minors."""
    size, top_row_count = len(elements), len(elements) // 2

    def select_columns(matrix: WindowElements, columns: list[int]) -> WindowElements:
        return [[row[j] for j in columns] for row in matrix]

    return [
        (
            (-1) ** (sum(top_columns) + top_row_count - 1),
            select_columns(elements[:top_row_count], list(top_columns)),
            select_columns(elements[top_row_count:], [j for j in range(size) if j not in top_columns]),
        )
        for top_columns in itertools.combinations(range(size), top_row_count)
    ]


def _compute_error_scale(elements: WindowElements, is_rounded: Tensor | None) -> Tensor:
    """Return the magnitude whose last few digits are the determinant's rounding error.

    `is_rounded` marks the windows in which a product of two elements is itself rounded.
    """
    if len(elements) == 2:
        (a, b), (c, d) = elements
        exact = compute_determinant(elements).abs()
        return exact if is_rounded is None else torch.where(is_rounded, (a * d).abs() + (b * c).abs(), exact)
    terms = []
    for _, top, rest in _expand_minors(elements):
        terms.append(compute_determinant(top).abs() * _compute_error_scale(rest, is_rounded))
        if len(top) == 2:
            terms.append(_compute_error_scale(top, is_rounded) * compute_determinant(rest).abs())
    return functools.reduce(operator.add, terms)


def compute_denoised_determinant(elements: WindowElements, is_rounded: Tensor | None) -> Tensor:
    """A determinant within its own rounding error of 0 is 0. It keeps its derivatives."""
    det = compute_determinant(elements)
    if len(elements) == 2 and is_rounded is None:  # One rounding can't turn 0 into anything else.
        return det
    detached = [[element.detach() for element in row] for row in elements]
    error = 4 * torch.finfo(det.dtype).eps * _compute_error_scale(detached, is_rounded)
    return det - torch.where((det.abs() <= error) & (error < torch.inf), det.detach(), 0)


def compute_guarded_determinant(
    elements: WindowElements, has_nan: Tensor, may_round_products: bool
) -> Tensor:
    """Compute the determinant of any values, clamped to ±SATURATED_DET.

    One that overflows or has an infinite element counts as infinite, unless the window is finite and has two
    equal rows or columns.
    """
    detached = [[element.detach() for element in row] for row in elements]
    matrix = torch.stack([torch.stack(row) for row in detached])
    is_rounded = None
    if may_round_products:  # Products are exact if each element has at most half the bits.
        half = torch.float32 if matrix.dtype == torch.float64 else torch.float16
        is_rounded = (matrix.to(half).to(matrix.dtype) != matrix).flatten(0, 1).any(0)
    det = compute_denoised_determinant(detached, is_rounded)
    duplicates = [
        (vectors[i] == vectors[j]).all(0)
        for vectors in (matrix, matrix.transpose(0, 1))
        for i, j in itertools.combinations(range(len(elements)), 2)
    ]
    largest = matrix.abs().flatten(0, 1).amax(0)
    singular = torch.stack(duplicates).any(0) & (largest < torch.inf)
    det = torch.where(singular, 0, torch.where(det.abs() < SATURATED_DET, det, SATURATED_DET))
    # The derivatives come from a second evaluation, which leaves out what could meet 0 · ∞ or ∞ − ∞.
    largest_safe = torch.finfo(det.dtype).max ** (1 / (len(elements) + 1)) if len(elements) > 2 else torch.inf
    is_unsafe = (det == SATURATED_DET) | ~compute_determinant(detached).isfinite() | (largest > largest_safe)
    safe_det = compute_determinant(
        [[element.masked_fill(is_unsafe & ~has_nan, 0) for element in row] for row in elements]
    )
    return det + (safe_det - safe_det.detach())
