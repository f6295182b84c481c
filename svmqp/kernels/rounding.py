"""Worst-case bounds on the error of a computed K @ coef. docs/certificate.md derives them.

Errors are counted in units of `GAMMA_1`. A dot product of n non-zero terms costs n units, in any order.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from svmqp.kernels.evaluator import MAX_EXPANDED_TERM, NEGLIGIBLE_EXPONENT, RBF_EXPANDED
from svmqp.kernels.operands import CompiledOperand, KernelOperand
from svmqp.kernels.strips import get_dot_product_depths
from svmqp.utils.arrays import Floats, Indices, Matrix
from svmqp.utils.numba.jit import jit
from svmqp.utils.numba.simd import EXP2_FLOAT32_ERROR
from svmqp.utils.summation import GAMMA_1, bound_compensated_error, compute_compensated_sum

MIN_SUMMATION_DEPTH = 9
"""No sum is charged fewer units, so that the rounding of its coefficients is a known fraction of its error bound."""
_MAX_RELATIVE_EXPONENT = 12.0
"""τ in x e⁻ˣ ≤ τ e⁻ˣ + τ e^(−τ), which splits an error proportional to the exponent into a relative and a tiny part."""
_FLOAT32_ROUNDOFF = 2.0**-24
_MAX_FLOAT32_ERROR = 1 / 32
_MAX_FLOAT32_EXPONENT = 30.0
"""Two rows are near if their kernel value is at least 2 to the minus this."""
_FLOAT32_SAFETY_FACTOR = 1.125
"""Up to `_MAX_FLOAT32_ERROR`, it covers the second-order terms and the relative error of a result in float64."""


class RoundingErrorModel(NamedTuple):
    """The rounding error model of a kernel operand, which computes the values K − shift."""

    row_norms: Floats
    """|K[i, j]| ≤ row_norms[i] · row_norms[j]. For a positive semi-definite kernel they are ‖φ(x_i)‖."""
    magnitudes: Floats
    """A value is at most (magnitudes[i] + magnitudes[j]) · row_norms[i] · row_norms[j]."""
    value_errors: Floats
    """Its error is at most (value_errors[i] + value_errors[j]) · row_norms[i] · row_norms[j] units."""
    relative_error: float
    """Its error is also at most relative_error · |value| units, plus `absolute_error`. This may be infinite."""
    absolute_error: float
    summation_depth: int
    """The most operations that one term of K @ coef passes through."""
    shift: float


def build_exact_value_model(row_norms: Floats, summation_depth: int) -> RoundingErrorModel:
    """Build the model of a precomputed or callable kernel, whose values are exact by definition."""
    row_count = len(row_norms)
    return RoundingErrorModel(row_norms, np.full(row_count, 0.5), np.zeros(row_count), 0.0, 0.0, summation_depth, 0.0)


def build_power_model(row_norms: Floats, X: Matrix, degree: int, summation_depth: int) -> RoundingErrorModel:
    """Build the model of (γ x·z + coef0)^degree on the rows X. The linear kernel has degree 1."""
    # Each factor rounds in its dot product, twice in γ and coef0 (or in centring), and once in the power.
    value_errors = degree * (count_row_terms(X) + 3) / 2
    return RoundingErrorModel(
        row_norms, np.full(len(row_norms), 0.5), value_errors, math.inf, 0.0, summation_depth, 0.0
    )


def build_gaussian_model(
    exponents: Floats, X: Matrix, shift: float, uses_differences: bool, exp2_error: float, summation_depth: int
) -> RoundingErrorModel:
    """Build the model of exp(−γ‖x − z‖²) − shift, where X is centred and exponents = 2 γ ‖x‖² / ln 2.

    An absolute error in the exponent is a relative error in the value. From x − z, the exponent has a small relative
    error. In the expanded form, which is used only between near rows, its error is proportional to ‖x‖² + ‖z‖².
    """
    term_counts = count_row_terms(X)
    is_far = np.full(len(exponents), True) if uses_differences else ~(exponents <= 2 * MAX_EXPANDED_TERM)
    near_exponents = math.log(2) * np.where(is_far, 0.0, exponents)
    # A dot product, a squared norm, and ten operations that centre, scale and add them.
    cancellation = (term_counts + 5) * near_exponents
    # Relative to the exponent: γ / ln 2 and the last operation; from differences, also their squares and their sum.
    expanded_error = 3.0
    difference_error = 5.0 + (X.shape[1] if uses_differences else min(X.shape[1], 2 * int(term_counts.max(initial=0))))
    row_norms = np.ones(len(exponents))
    if shift:  # x e⁻ˣ ≤ 1 − e⁻ˣ ≤ min(x, 1), and x is at most the sum of the two rows' own exponents
        magnitudes = np.minimum(math.log(2) * exponents, 1)
        value_errors = cancellation + (np.where(is_far, difference_error, expanded_error) + exp2_error) * magnitudes
        relative_error = difference_error + exp2_error if uses_differences else math.inf
        return RoundingErrorModel(row_norms, magnitudes, value_errors, relative_error, 0.0, summation_depth, shift)
    far_error = (difference_error / math.e + exp2_error) / (2 if uses_differences else 1)  # x e⁻ˣ ≤ 1 / e
    value_errors = np.where(is_far, far_error, cancellation + (expanded_error / math.e + exp2_error) / 2)
    exponent_error = _MAX_RELATIVE_EXPONENT * (difference_error if is_far.any() else expanded_error)
    relative_error = float(exponent_error + exp2_error + 2 * cancellation.max(initial=0))
    absolute_error = float(
        GAMMA_1 * exponent_error * math.exp(-_MAX_RELATIVE_EXPONENT) + 2 ** (NEGLIGIBLE_EXPONENT + 1)
    )
    return RoundingErrorModel(
        row_norms, np.full(len(exponents), 0.5), value_errors, relative_error, absolute_error, summation_depth, 0.0
    )


def has_float32_bound(operand: KernelOperand) -> bool:
    """Return whether `bound_float32_errors` covers this operand's formula and device."""
    if not isinstance(operand, CompiledOperand):
        return False
    parameters = operand.parameters
    return parameters.method == RBF_EXPANDED and not (parameters.shift or parameters.table_scale)


@np.errstate(divide="ignore", invalid="ignore")
def bound_float32_errors(
    rows: KernelOperand, columns: KernelOperand, summation_depth: int, abs_sums: Floats, l1_norms: Floats | float
) -> Floats:
    """Bound how far coef @ K[columns, rows] in float32 is from both the exact value and that in float64, for RBF.

    `abs_sums` is |coef| @ K as computed in float32, and `l1_norms` has Σ |coef| for each row of coef. The exponent
    x·z − ½‖x‖² − ½‖z‖² has an error of at most (n + 6) u (½‖x‖² + ½‖z‖²): n units come from the depth of the dot
    product, two from rounding the rows, and four from rounding and adding the norms, which were computed in float64.

    If K = 2^(−e), then ½‖z‖² ≤ (‖x‖ / √2 + √e)² by the triangle inequality, which is concave in e. By Jensen's
    inequality, the mean of e with the weights |coef| K is at most log₂(Σ |coef| / Σ |coef| K). So an outlier among the
    columns does not weaken the bound.
    """
    assert isinstance(rows, CompiledOperand)
    assert isinstance(columns, CompiledOperand)
    term_counts = get_dot_product_depths(rows.data.X, rows.rows)
    row_terms = -rows.data.terms[rows.rows].astype(float)
    max_column_term = -float(columns.data.terms.min())

    def bound_relative_errors(exponents: Floats | float) -> Floats:
        column_terms = np.minimum(np.square(np.sqrt(row_terms) + np.sqrt(exponents)), max_column_term)
        value_errors = math.log(2) * (term_counts + 6) * (row_terms + column_terms) + EXP2_FLOAT32_ERROR
        return _FLOAT32_ROUNDOFF * (value_errors + summation_depth + 2)  # a coefficient and its product round

    # These cover the values of columns that are not near, in both precisions, and terms that underflow float32.
    absolute_errors = 2.0 ** (1 - _MAX_FLOAT32_EXPONENT) * l1_norms + len(columns) * 2.0**-120
    min_mean_values = np.atleast_2d((abs_sums / _FLOAT32_SAFETY_FACTOR - absolute_errors) / l1_norms).min(axis=0)
    relative_errors = bound_relative_errors(np.fmin(-np.log2(min_mean_values), _MAX_FLOAT32_EXPONENT))
    relative_errors[~(bound_relative_errors(_MAX_FLOAT32_EXPONENT) <= _MAX_FLOAT32_ERROR)] = np.inf
    return _FLOAT32_SAFETY_FACTOR * relative_errors * abs_sums + absolute_errors


def count_row_terms(X: Matrix) -> Floats:
    """Return the number of values that each row stores, which bounds the terms of any dot product with it."""
    return np.diff(X.indptr).astype(float) if sp.issparse(X) else np.full(X.shape[0], float(X.shape[1]))


@jit
def select_rows(model: RoundingErrorModel, rows: Indices) -> RoundingErrorModel:
    """Return the model for a subset of the rows."""
    row_norms = np.empty(rows.size)
    magnitudes = np.empty(rows.size)
    value_errors = np.empty(rows.size)
    for index, row in enumerate(rows):
        row_norms[index] = model.row_norms[row]
        magnitudes[index] = model.magnitudes[row]
        value_errors[index] = model.value_errors[row]
    return RoundingErrorModel(
        row_norms,
        magnitudes,
        value_errors,
        model.relative_error,
        model.absolute_error,
        model.summation_depth,
        model.shift,
    )


@jit
def bound_output_errors(model: RoundingErrorModel, coef: Floats, abs_sums: Floats) -> Floats:
    """Bound the error in each entry of K @ coef, where `abs_sums` is the computed |K − shift| @ |coef|.

    There is one bound from the rows' norms and one from `abs_sums`, and each entry gets the smaller.
    """
    row_norms = model.row_norms
    term_count = 0
    for j in range(coef.size):
        term_count += coef[j] != 0
    depth = max(min(term_count, model.summation_depth) + 1, MIN_SUMMATION_DEPTH)  # one more adds the shift back
    errors = np.empty(coef.size)
    weighted_l1_norm = column_error = 0.0
    for j in range(coef.size):
        errors[j] = model.value_errors[j] + depth * model.magnitudes[j]
        weighted_l1_norm += abs(coef[j]) * row_norms[j]
        column_error += abs(coef[j]) * row_norms[j] * errors[j]
    shift_error = 0.0
    if model.shift:  # the row norms are then 1
        shift_error = bound_compensated_error(2 * compute_compensated_sum(coef), weighted_l1_norm, term_count)
    for i in range(coef.size):
        from_norms = GAMMA_1 * row_norms[i] * (weighted_l1_norm * errors[i] + column_error)
        from_values = GAMMA_1 * (model.relative_error + depth) * abs_sums[i] + model.absolute_error * weighted_l1_norm
        # Given values may exceed their row norms slightly, if the matrix is semi-definite only up to rounding.
        uses_values = model.relative_error == 0 or from_values < from_norms
        errors[i] = (from_values if uses_values else from_norms) + shift_error
    return errors
