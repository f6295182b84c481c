"""Kernel values and matrix-vector products in double-double arithmetic, for when float64 rounding hides a gap.

A number is the unevaluated sum high + low of two floats. That gives about 106 bits on every platform. Errors are
counted in units of `UNIT_SQUARED`.
"""

import math
from fractions import Fraction

import numpy as np
import scipy.sparse as sp

from svmqp.utils.arrays import Floats, Indices, Matrix, as_readonly, compute_mean_row_nnz, get_csr_arrays, to_dense
from svmqp.utils.summation import GAMMA_1, jit_ieee, two_product, two_sum

UNIT_SQUARED = GAMMA_1**2
TILE_SIZE = 256
MULTIPLY_ADD_ERROR = 16
"""Of `_multiply_add`, relative to |a b| + |c|."""
EXP_ERROR = 256
"""The absolute error of the exponential of a non-positive number, with its argument's scaling and reduction."""

_LN2_HIGH = 0.6931471805599453
_LN2_LOW = 2.3190468138462996e-17
_MIN_EXPONENT = -128.0
"""Its exponential is far below one unit."""
_POWERS_OF_HALF = 0.5 ** np.arange(256)
_INVERSE_FACTORIALS = [Fraction(1, math.factorial(degree)) for degree in reversed(range(23))]
_TAYLOR_COEFFICIENTS = np.array([(float(each), float(each - Fraction(float(each)))) for each in _INVERSE_FACTORIALS])
"""High and low parts, highest degree first. On |r| ≤ ½ ln 2 the remainder is below one unit."""


def bound_sum_error(term_count: float) -> float:
    """Bound the error of a double-double sum of products, relative to the sum of their absolute values."""
    return 4 * (term_count + 4.0) ** 2 * UNIT_SQUARED


def estimate_value_cost(X: Matrix) -> float:
    """Estimate the nanoseconds for one kernel value. Sparse rows are dense on the columns that a tile uses."""
    return 25 + min(X.shape[1], 2 * TILE_SIZE * compute_mean_row_nnz(X))


def compute_rbf_block(A: Matrix, B: Matrix, gamma: float) -> Floats:
    """Return the high and low parts of exp(−γ‖a − b‖²) for the rows a of A and b of B."""
    block = _compute_pairwise_sums(*_densify(A, B), True)
    _apply_exp(block.reshape(2, -1), -gamma)
    return block


def compute_polynomial_block(A: Matrix, B: Matrix, degree: int, gamma: float, coef0: float) -> Floats:
    """Return the high and low parts of (γ a·b + coef0)^degree for the rows a of A and b of B."""
    block = _compute_pairwise_sums(*_densify(A, B), False)
    _apply_power(block.reshape(2, -1), degree, gamma, coef0)
    return block


def add_matvec(X: Matrix, vector: Floats, sums: Floats, is_transposed: bool = False) -> None:
    """Add X @ vector, or Xᵀ @ vector, to the high and low parts in the two rows of `sums`."""
    if sp.issparse(X):
        indptr, indices, values = get_csr_arrays(X)
    else:
        indptr = as_readonly(np.arange(len(X) + 1, dtype=np.uint64) * np.uint64(X.shape[1]))
        indices = as_readonly(np.empty(0, np.uint32))
        values = as_readonly(X.ravel())
    _add_matvec(indptr, indices, values, as_readonly(np.ascontiguousarray(vector)), sums, is_transposed)


def _densify(A: Matrix, B: Matrix) -> tuple[Floats, Floats]:
    """Return A and Bᵀ as contiguous arrays, without the columns that are empty in both."""
    if sp.issparse(A):
        used_columns = np.union1d(A.indices, B.indices)
        A = to_dense(A[:, used_columns])
        B = to_dense(B[:, used_columns])
    return as_readonly(np.ascontiguousarray(A)), as_readonly(np.ascontiguousarray(B.T))


@jit_ieee
def _add_product(high: float, low: float, a: float, b: float) -> tuple[float, float]:
    product, product_error = two_product(a, b)
    high, sum_error = two_sum(high, product)
    return high, low + (sum_error + product_error)


@jit_ieee
def _multiply_add(
    a_high: float, a_low: float, b_high: float, b_low: float, c_high: float, c_low: float
) -> tuple[float, float]:
    """Return a · b + c. Each low part must be at most one rounding of its high part, and so is the result's."""
    high, low = _add_product(c_high, c_low + (a_high * b_low + a_low * b_high), a_high, b_high)
    return two_sum(high, low)


@jit_ieee
def _add_matvec(
    indptr: Indices, indices: Indices, values: Floats, vector: Floats, sums: Floats, is_transposed: bool
) -> None:
    """`indices` is empty for a dense matrix."""
    for row in range(indptr.size - 1):
        start = np.int64(indptr[row])
        for k in range(start, np.int64(indptr[row + 1])):
            column = np.int64(indices[k]) if indices.size else k - start
            target, source = (column, row) if is_transposed else (row, column)
            if vector[source] != 0:
                sums[0, target], sums[1, target] = _add_product(
                    sums[0, target], sums[1, target], values[k], vector[source]
                )


@jit_ieee
def _compute_pairwise_sums(A: Floats, B_transposed: Floats, is_distance: bool) -> Floats:
    """Return the high and low parts of ‖a − b‖², or of a·b, for each row a of A and b of B."""
    block = np.zeros((2, A.shape[0], B_transposed.shape[1]))
    for i in range(A.shape[0]):
        high = block[0, i]
        low = block[1, i]
        for feature in range(A.shape[1]):
            a = A[i, feature]
            b = B_transposed[feature]
            if is_distance:
                for j in range(b.size):
                    difference, error = two_sum(a, -b[j])
                    high[j], low[j] = _add_product(high[j], low[j] + 2 * difference * error, difference, difference)
            else:
                for j in range(b.size):
                    high[j], low[j] = _add_product(high[j], low[j], a, b[j])
    return block


@jit_ieee
def _apply_exp(numbers: Floats, scale: float) -> None:
    """Replace each x by exp(scale · x), where scale · x ≤ 0, as 2^(−k) exp(r) with |r| ≤ ½ ln 2."""
    high = numbers[0]
    low = numbers[1]
    r_high = np.empty(high.size)
    r_low = np.empty(high.size)
    powers = np.empty(high.size)
    for j in range(high.size):
        x_high = _MIN_EXPONENT
        x_low = 0.0
        if scale * high[j] > _MIN_EXPONENT:  # also false for a distance that overflowed
            x_high, x_low = two_sum(high[j], low[j])
            x_high, x_low = _multiply_add(x_high, x_low, scale, 0.0, 0.0, 0.0)
        k = int(0.5 - x_high / _LN2_HIGH)
        r_high[j], r_low[j] = _multiply_add(_LN2_HIGH, _LN2_LOW, float(k), 0.0, x_high, x_low)
        powers[j] = _POWERS_OF_HALF[k]
        high[j] = low[j] = 0.0
    for degree in range(len(_TAYLOR_COEFFICIENTS)):
        c_high = _TAYLOR_COEFFICIENTS[degree, 0]
        c_low = _TAYLOR_COEFFICIENTS[degree, 1]
        for j in range(high.size):
            high[j], low[j] = _multiply_add(high[j], low[j], r_high[j], r_low[j], c_high, c_low)
    for j in range(high.size):
        high[j] *= powers[j]
        low[j] *= powers[j]


@jit_ieee
def _apply_power(numbers: Floats, degree: int, scale: float, constant: float) -> None:
    """Replace each x by (scale · x + constant)^degree."""
    for j in range(numbers.shape[1]):
        x_high, x_low = two_sum(numbers[0, j], numbers[1, j])
        base_high, base_low = _multiply_add(x_high, x_low, scale, 0.0, constant, 0.0)
        high = 1.0
        low = 0.0
        for _ in range(degree):
            high, low = _multiply_add(high, low, base_high, base_low, 0.0, 0.0)
        numbers[0, j] = high
        numbers[1, j] = low
