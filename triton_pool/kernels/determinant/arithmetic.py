"""The arithmetic on one window, which is a tuple of its elements in row-major order.

`compute_det_fp32` also checks its error bound. `compute_det_fp64` computes as the reference does, for any
values.
"""

import itertools
import math

import triton
import triton.language as tl

_SATURATED_DET = tl.constexpr(40.0)  # exp(−det² / 2) is 0 from here on, even in float64.
_LOG2_E = tl.constexpr(1 / math.log(2))
_INFINITY = tl.constexpr(math.inf)
_ALL_BITS = tl.constexpr(0b1111)  # One for each row or column of the largest window.


@triton.constexpr_function
def _get_side(element_count: int) -> int:
    return math.isqrt(element_count)


@triton.constexpr_function
def _get_term_cols(side: int, term: int) -> int:
    """Return, as bits, the columns that the top `side // 2` rows have in a term of the Laplace expansion."""
    return sum(1 << col for col in list(itertools.combinations(range(side), side // 2))[term])


@triton.constexpr_function
def _is_term_negative(side: int, term: int) -> bool:
    return (sum(list(itertools.combinations(range(side), side // 2))[term]) + side // 2) % 2 == 0


@triton.jit
def _select_minor(window: tl.tuple, ROW_BITS: tl.constexpr, COL_BITS: tl.constexpr) -> tl.tuple:
    SIDE: tl.constexpr = _get_side(len(window))
    elements = ()
    for i in tl.static_range(len(window)):
        if (ROW_BITS >> (i // SIDE)) % 2 == 1 and (COL_BITS >> (i % SIDE)) % 2 == 1:
            elements += (window[i],)
    return elements


@triton.jit
def _expand_det(window: tl.tuple, EXACT_PRODUCTS: tl.constexpr) -> tl.tuple:
    """Return the Laplace expansion, and a magnitude. The error is under 5 rounding errors of the magnitude.

    EXACT_PRODUCTS says that a product of two elements is not rounded.
    """
    SIDE: tl.constexpr = _get_side(len(window))
    if SIDE == 1:
        det, magnitude = window[0], tl.abs(window[0])
    elif SIDE == 2:
        antidiagonal = window[1] * window[2]
        det = window[0] * window[3] - antidiagonal
        magnitude = (
            tl.abs(det) if EXACT_PRODUCTS else tl.abs(window[0]) * tl.abs(window[3]) + tl.abs(antidiagonal)
        )
    else:
        TOP_ROWS: tl.constexpr = 0b01 if SIDE == 3 else 0b11
        for term in tl.static_range(3 if SIDE == 3 else 6):
            top_minor = _select_minor(window, TOP_ROWS, _get_term_cols(SIDE, term))
            top, top_magnitude = _expand_det(top_minor, EXACT_PRODUCTS)
            bottom_minor = _select_minor(window, _ALL_BITS - TOP_ROWS, _ALL_BITS - _get_term_cols(SIDE, term))
            bottom, bottom_magnitude = _expand_det(bottom_minor, EXACT_PRODUCTS)
            term_magnitude = tl.abs(top) * bottom_magnitude
            if SIDE == 4:
                term_magnitude += top_magnitude * tl.abs(bottom)
            if term == 0:
                det, magnitude = top * bottom, term_magnitude
            else:
                det = det - top * bottom if _is_term_negative(SIDE, term) else det + top * bottom
                magnitude += term_magnitude
    return det, magnitude


@triton.jit
def _compute_cofactor(window: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    SIDE: tl.constexpr = _get_side(len(window))
    ROW: tl.constexpr = INDEX // SIDE
    COL: tl.constexpr = INDEX % SIDE
    minor, _ = _expand_det(_select_minor(window, _ALL_BITS - (1 << ROW), _ALL_BITS - (1 << COL)), True)
    # Triton compiles −x as 0 − x, which costs an instruction. x · −1 costs none.
    return minor * -1.0 if (ROW + COL) % 2 == 1 else minor


@triton.jit
def compute_window_max(window: tl.tuple) -> tl.tensor:
    """Columns are reduced first, since overlapping windows share them."""
    SIDE: tl.constexpr = _get_side(len(window))
    for col in tl.static_range(SIDE):
        col_max = window[col]
        for i in tl.static_range(col + SIDE, len(window), SIDE):
            col_max = tl.maximum(col_max, window[i], propagate_nan=tl.PropagateNan.ALL)
        if col == 0:
            window_max = col_max
        else:
            window_max = tl.maximum(window_max, col_max, propagate_nan=tl.PropagateNan.ALL)
    return window_max


@triton.jit
def compute_gaussian(det: tl.tensor) -> tl.tensor:
    return tl.exp2(det * det * (-0.5 * _LOG2_E))


@triton.jit
def compute_det_fp32(
    window: tl.tuple, window_max: tl.tensor, IS_16_BIT: tl.constexpr, FOR_GRADIENT: tl.constexpr
) -> tl.tuple:
    """Return the determinant, and whether its error is within tolerance. IS_16_BIT refers to the input."""
    SIDE: tl.constexpr = _get_side(len(window))
    det, magnitude = _expand_det(window, IS_16_BIT)
    if SIDE == 2 and IS_16_BIT:  # It is rounded once, and its cofactors are elements.
        is_accurate = tl.abs(det) < _INFINITY
    else:
        error = magnitude * (5 * 2.0**-24)
        # Wherever the true determinant is, the Gaussian and det times it have slopes under twice this.
        min_det = tl.maximum(tl.abs(det) - error, 0.0)
        slope = tl.exp2(min_det * min_det * (-0.25 * _LOG2_E))
        if FOR_GRADIENT:  # Its errors are multiplied by the maximum and by a cofactor, which is rounded too.
            largest = compute_window_max([tl.abs(element) for element in window])
            max_cofactor = largest
            if SIDE > 2:
                max_cofactor = largest * largest * (2.0 if SIDE == 3 else 6 * largest)
            det = tl.where(tl.abs(det) <= error, 0.0, det)
            error = (error + (SIDE - 2) * 2.0**-24) * (1 + max_cofactor * tl.abs(window_max))
            is_accurate = error * slope <= (2.0**-12 if IS_16_BIT else 2.0**-15)
        else:
            is_accurate = error * slope <= 2.0**-16
    return det, is_accurate


@triton.jit
def _has_duplicate_rows_or_cols(window: tl.tuple) -> tl.tensor:
    SIDE: tl.constexpr = _get_side(len(window))
    has_duplicates = tl.zeros(window[0].shape, tl.int1)
    for i in tl.static_range(SIDE):
        for j in tl.static_range(i + 1, SIDE):
            rows_equal, cols_equal = window[i * SIDE] == window[j * SIDE], window[i] == window[j]
            for k in tl.static_range(1, SIDE):
                rows_equal &= window[i * SIDE + k] == window[j * SIDE + k]
                cols_equal &= window[k * SIDE + i] == window[k * SIDE + j]
            has_duplicates |= rows_equal | cols_equal
    return has_duplicates


@triton.jit
def compute_det_fp64(window: tl.tuple) -> tl.tensor:
    """The result is 0 if within its rounding error of 0, and saturated if it is large, overflowed or NaN."""
    det, magnitude = _expand_det([element.to(tl.float64) for element in window], True)
    if window[0].dtype == tl.float64:
        has_rounded_products = tl.zeros(window[0].shape, tl.int1)
        for i in tl.static_range(len(window)):
            has_rounded_products |= window[i].to(tl.float32).to(tl.float64) != window[i]
        _, rounded_magnitude = _expand_det(window, False)
        magnitude = tl.where(has_rounded_products, rounded_magnitude, magnitude)
        is_singular = _has_duplicate_rows_or_cols(window)
        is_singular &= compute_window_max([tl.abs(element) for element in window]) < _INFINITY
        det = tl.where(is_singular, 0.0, det)
    det = tl.where((tl.abs(det) <= magnitude * 2.0**-50) & (magnitude < _INFINITY), 0.0, det)
    return tl.where(tl.abs(det) < _SATURATED_DET, det, _SATURATED_DET).to(window[0].dtype)


@triton.jit
def accumulate_window_grad(
    totals: tl.tuple,
    window: tl.tuple,
    argmax_candidates: tl.tuple,
    window_max: tl.tensor,
    det: tl.tensor,
    grad_y: tl.tensor,
    mask: tl.tensor,
    USE_FP64: tl.constexpr,
) -> tl.tuple:
    """Add the gradient of each element of `window` to `totals`, where `mask` is true.

    The first of `argmax_candidates` that equals `window_max` gets the gradient of the maximum.
    """
    gaussian = compute_gaussian(det)
    grad_det = det * gaussian * window_max * grad_y * -1.0
    grad_max = grad_y * (1 + gaussian)  # It becomes 0 once an element has taken it.
    if USE_FP64:
        # An infinite `grad_y` outweighs a Gaussian that underflows. An infinite maximum affects only itself.
        grad_det = tl.where(tl.abs(grad_y) == _INFINITY, det * window_max * grad_y * -1.0, grad_det)
        grad_det = tl.where(det == _SATURATED_DET, 0.0, grad_det)
        grad_det = tl.where(window_max == window_max, grad_det, window_max)  # A NaN affects every element.
        window = [element.to(tl.float64) for element in window]
    results = ()
    for i in tl.static_range(len(window)):
        is_max = argmax_candidates[i] == window_max
        cofactor = _compute_cofactor(window, i).to(grad_y.dtype)
        if USE_FP64:  # A cofactor that overflows contributes nothing, which avoids 0 · ∞ and ∞ − ∞.
            cofactor = tl.where(tl.abs(cofactor) < _INFINITY, cofactor, 0.0)
            total = totals[i] + tl.where(is_max, grad_max, 0.0)
            grad_max = tl.where(is_max, 0.0, grad_max)
        else:  # Products are quicker than selects, and `is_grad_finite` has excluded infinities.
            indicator = is_max.to(grad_y.dtype)
            total = tl.fma(indicator, grad_max, totals[i])
            grad_max = tl.fma(indicator * -1.0, grad_max, grad_max)
        results += (tl.where(mask, tl.fma(grad_det, cofactor, total), totals[i]),)
    return results


@triton.jit
def is_grad_finite(grad_y: tl.tensor) -> tl.tensor:
    """Whether twice `grad_y` is finite, which `accumulate_window_grad` assumes unless USE_FP64."""
    return tl.abs(grad_y) < 2.0**127
