"""An intercept that is below the rounding error of the training outputs.

If K is nearly diagonal and the classes are balanced, the outputs are ±1 to rounding accuracy, and b computed from them
is noise. Yet b decides the label of a new row, whose kernel values are smaller still. The off-diagonal part of K @ β
has a small relative error, so b is computed from that alone.
"""

import numpy as np

from svmqp.certificate.intercepts import compute_midpoint, find_optimal_shifts
from svmqp.kernels.cache import CompiledGram, compute_gram_matvec
from svmqp.kernels.gram import Gram
from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats
from svmqp.utils.numba.jit import jit
from svmqp.utils.summation import compute_compensated_sum

_MAX_UNRESOLVED_INTERCEPT = 1e-13
_MAX_RELATIVE_DEVIATION = 1e-9
"""Of β from the solution for the diagonal of K."""
_ROWS_PER_BLOCK = 256


@jit
def is_intercept_unresolved(form: StandardForm, beta: Floats, b: float, row_norms: Floats) -> bool:
    """Return whether b is negligible, and β is nearly the solution for the diagonal of K, whose b is exactly 0."""
    if form.width > 1 or form.totals.size != 1 or not abs(b) <= _MAX_UNRESOLVED_INTERCEPT:
        return False
    diagonal_beta = np.empty(beta.size)
    for k in range(beta.size):
        diagonal_beta[k] = form.targets[k] / (row_norms[k] ** 2 + form.ridge[k])
        is_feasible = form.lo[k] <= diagonal_beta[k] <= form.hi[k]
        if not (is_feasible and abs(beta[k] - diagonal_beta[k]) < _MAX_RELATIVE_DEVIATION * abs(beta[k])):
            return False
    return compute_compensated_sum(diagonal_beta) == form.totals[0]


@jit
def compute_small_intercept(form: StandardForm, off_diagonal_outputs: Floats, row_norms: Floats) -> float:
    """Return the b at which the deviations of β from the solution for the diagonal of K sum to zero."""
    scale = 0.0
    for output in off_diagonal_outputs:
        scale = max(scale, abs(output))
    if scale == 0:
        return 0.0
    row_count = row_norms.size
    residuals = np.empty(row_count)
    lo = np.empty(row_count)
    hi = np.empty(row_count)
    curvatures = np.empty(row_count)
    for k in range(row_count):
        residuals[k] = -off_diagonal_outputs[k] / scale
        curvatures[k] = row_norms[k] ** 2 + form.ridge[k]
        # The deviations are tiny, so only an active bound restricts them.
        diagonal_beta = form.targets[k] / curvatures[k]
        lo[k] = -np.inf if diagonal_beta > form.lo[k] else 0.0
        hi[k] = np.inf if diagonal_beta < form.hi[k] else 0.0
    low, high = find_optimal_shifts(residuals, lo, hi, curvatures, 0.0)
    return scale * compute_midpoint(low, high)


def compute_off_diagonal_outputs(gram: Gram, beta: Floats) -> Floats:
    """Return K @ β without the terms on the diagonal. The cache is not used, since it may omit tiny values."""
    operand = gram.get_operand()
    outputs = np.empty(len(beta))
    for start in range(0, len(beta), _ROWS_PER_BLOCK):
        rows = np.arange(start, min(start + _ROWS_PER_BLOCK, len(beta)))
        block = gram.block(rows)
        np.fill_diagonal(block, 0)
        other_beta = beta.copy()
        other_beta[rows] = 0
        other_outputs = operand[rows].compute_matvec(operand, other_beta) + gram.shift * other_beta.sum()
        outputs[rows] = block @ beta[rows] + other_outputs
    return outputs


@jit
def compute_compiled_off_diagonal_outputs(gram: CompiledGram, beta: Floats) -> Floats:
    """Return K @ β without the terms on the diagonal, in the compiled driver."""
    outputs = np.zeros(beta.size)
    rows = np.arange(beta.size)
    for j in range(beta.size):
        column = compute_gram_matvec(gram, rows, rows[j : j + 1], beta[j : j + 1], with_abs_sum=False)
        for i in range(beta.size):
            if i != j:
                outputs[i] += column[0, i] + gram.parameters.shift * beta[j]
    return outputs
