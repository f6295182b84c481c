"""Error-free transformations and compensated sums (Ogita, Rump and Oishi, SIAM J. Sci. Comput. 26, 2005)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.numba.jit import jit
from svmqp.utils.numba.simd import scalar_fma

EPSILON = float(np.finfo(float).eps)
"""The spacing of float64 numbers at 1."""
UNIT_ROUNDOFF = EPSILON / 2
"""u, the largest relative error of one float64 operation."""
SAFETY_FACTOR = 1 + 2**-10
"""It covers the second-order terms of an error bound, and the rounding in evaluating that bound."""
GAMMA_1 = UNIT_ROUNDOFF * SAFETY_FACTOR
"""n · GAMMA_1 bounds Higham's γₙ = n u / (1 − n u), the relative error of n operations, for any n below 2⁴⁰."""


def jit_ieee[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with no reordering and no contraction, so that each operation rounds exactly as it is written."""
    return jit(function, set())


@jit_ieee
def two_sum(a: float, b: float) -> tuple[float, float]:
    """Return a + b and its exact rounding error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


@jit_ieee
def two_product(a: float, b: float) -> tuple[float, float]:
    """Return a · b and its exact rounding error."""
    product = a * b
    return product, scalar_fma(a, b, -product)


@jit_ieee
def add_compensated(total: float, correction: float, term: float) -> tuple[float, float]:
    """Add `term` to a running sum, whose value is total + correction."""
    total, error = two_sum(total, term)
    return total, correction + error


@jit_ieee
def bound_compensated_error(total: float, abs_sum: float, term_count: int) -> float:
    """Bound the error of a compensated sum whose terms' absolute values add up to `abs_sum`."""
    return GAMMA_1 * abs(total) + (term_count * GAMMA_1) ** 2 * abs_sum


@jit_ieee
def compute_compensated_sum(terms: Floats) -> float:
    """Return the compensated sum of `terms`."""
    total = correction = 0.0
    for term in terms:
        total, correction = add_compensated(total, correction, term)
    return total + correction if abs(total) < np.inf else total


@jit_ieee
def compute_binned_sums(terms: Floats, bins: Indices, bin_count: int) -> Floats:
    """Return the compensated sum of the terms in each bin."""
    totals = np.zeros(bin_count)
    corrections = np.zeros(bin_count)
    for k in range(terms.size):
        index = bins[k]
        totals[index], corrections[index] = add_compensated(totals[index], corrections[index], terms[k])
    for index in range(bin_count):
        if abs(totals[index]) < np.inf:
            totals[index] += corrections[index]
    return totals


@jit_ieee
def compute_compensated_dot(a: Floats, b: Floats) -> tuple[float, float, float]:
    """Return high, low and error, with |a·b − (high + low)| ≤ error. The error is 0 if no operation rounded."""
    total = correction = abs_correction = 0.0
    for k in range(a.size):
        product, product_error = two_product(a[k], b[k])
        total, sum_error = two_sum(total, product)
        correction += product_error + sum_error
        abs_correction += abs(product_error) + abs(sum_error)
    high, low = two_sum(total, correction)
    return high, low, (a.size + 1) * GAMMA_1 * abs_correction
