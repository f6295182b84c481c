"""Decremental learning: from the solution on all rows to the solution without one row.

The row's multiplier is moved along the exact solution path, on which every other row satisfies its KKT conditions
(Cauwenberghs and Poggio, NIPS 13, 2000). Each breakpoint is one principal pivot on a tableau that all rows share.
Nothing here is trusted: `certificate.leave_one_out` certifies each result.
"""

from typing import NamedTuple

import numpy as np

from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Indices, Mask
from svmqp.utils.numba.jit import jit

_REGULARIZATION = 1e-11
"""Added to the diagonal, relatively, so that duplicate rows and an empty free set leave the KKT matrix invertible."""
_GRADIENT_TOLERANCE = 1e-9
"""A bounded variable becomes free only once it violates its condition by this fraction of the largest target."""
_MAX_PIVOTS = 300
"""Applying the earlier pivots takes quadratic time, so a longer path costs more than solving the fold."""


class Tableau(NamedTuple):
    """The optimality conditions of a working set of variables, linearized at the solution on all rows.

    A bounded variable has an independent β and a dependent gradient, and a free variable the reverse. Column k of
    `matrix` is the response of every dependent quantity to the independent one of k: the gradient, or −β. The last
    index stands for the intercept, which is always free.
    """

    matrix: Floats
    variables: Indices
    """The index of each variable in the standard form. The free ones come last."""
    beta: Floats
    gradient: Floats
    """f + ridge · β − target, which is the gradient of the negated dual Lagrangian."""
    is_free: Mask
    gradient_tolerance: float


def build_tableau(form: StandardForm, variables: Indices, K: Floats, beta: Floats, gradient: Floats) -> Tableau:
    """Eliminate the free variables, which must come last in `variables`. K is the kernel matrix of their rows."""
    size = len(variables)
    is_free = form.is_free(beta)[variables]
    scale = float(K.diagonal().mean()) or 1.0
    matrix = np.zeros((size + 1, size + 1))
    matrix[:size, :size] = K
    matrix[range(size), range(size)] += form.ridge[variables] + _REGULARIZATION * scale
    if len(form.totals):
        matrix[size, :size] = 1.0
        matrix[:size, size] = 1.0
    matrix[size, size] = -_REGULARIZATION / scale

    bounded = slice(0, size - np.count_nonzero(is_free))
    free = slice(bounded.stop, None)
    right_hand_side = np.hstack([matrix[free, bounded], -np.eye(size + 1 - bounded.stop)])
    free_rows = np.linalg.solve(matrix[free, free], right_hand_side)
    matrix[bounded, bounded] -= matrix[bounded, free] @ free_rows[:, bounded]
    matrix[free] = free_rows
    matrix[bounded, free] = free_rows[:, bounded].T
    gradient_tolerance = _GRADIENT_TOLERANCE * float(np.abs(form.targets).max())
    return Tableau(matrix, variables, beta[variables], gradient[variables], is_free, gradient_tolerance)


@jit
def trace_paths(tableau: Tableau, form: StandardForm, indices: Indices, product_goal: float) -> tuple[Floats, Floats]:
    """Remove the row of each of the tableau's variables `indices`. Return β and the change of the intercept for each.

    With a `product_goal` of 0, the path ends where the row's β is 0. Otherwise it ends once −β · f reaches that goal,
    or its maximum. That happens before β is 0 if the row becomes misclassified, and after it if not.
    """
    size = tableau.variables.size
    betas = np.empty((indices.size, size))
    intercept_changes = np.zeros(indices.size)
    rows = tableau.variables // form.width
    lo = form.lo[tableau.variables]
    hi = form.hi[tableau.variables]
    pivots = _PivotLog(np.empty((_MAX_PIVOTS, size + 1)), np.empty(_MAX_PIVOTS, np.int64), np.empty(_MAX_PIVOTS))
    for path in range(indices.size):
        removed = indices[path]
        variable = tableau.variables[removed]
        beta = betas[path]
        for k in range(size):
            beta[k] = tableau.beta[k]
        gradient = tableau.gradient.copy()
        is_free = tableau.is_free.copy()
        response = tableau.matrix[removed].copy()
        direction = -np.sign(beta[removed] if beta[removed] else hi[removed] + lo[removed])
        blocking = removed if is_free[removed] else -1
        pivot_count = 0
        while pivot_count < _MAX_PIVOTS:
            if blocking >= 0:
                if not _append_pivot(tableau.matrix, pivots, pivot_count, blocking, is_free[blocking]):
                    break
                _apply_pivot(response, removed, pivots, pivot_count)
                is_free[blocking] = not is_free[blocking]
                pivot_count += 1

            value = gradient[removed] + form.targets[variable] - form.ridge[variable] * beta[removed]
            value_rate = direction * (response[removed] - form.ridge[variable])
            step = _compute_max_step(beta[removed], direction, value, value_rate, product_goal)
            blocking = -1
            for k in range(size):
                rate = direction * response[k]
                if is_free[k]:
                    distance = beta[k] - lo[k] if rate > 0 else hi[k] - beta[k]
                elif (rate < 0) == (beta[k] <= lo[k]):  # the gradient moves towards the sign that frees the variable
                    distance = tableau.gradient_tolerance + (gradient[k] if rate < 0 else -gradient[k])
                else:
                    continue
                if max(distance, 0.0) < step * abs(rate) and rows[k] != rows[removed]:
                    step = max(distance, 0.0) / abs(rate)
                    blocking = k

            change = direction * step
            for k in range(size):
                if is_free[k]:
                    beta[k] = min(max(beta[k] - change * response[k], lo[k]), hi[k])
                else:
                    gradient[k] += change * response[k]
            beta[removed] += change
            intercept_changes[path] -= change * response[size]
            if blocking < 0:
                break
            if is_free[blocking]:
                beta[blocking] = lo[blocking] if direction * response[blocking] > 0 else hi[blocking]
    return betas, intercept_changes


@jit
def _compute_max_step(beta: float, direction: float, value: float, value_rate: float, product_goal: float) -> float:
    """Return the step that ends the path if no variable blocks it. β and f change at `direction` and `value_rate`."""
    if product_goal == 0:
        return abs(beta)
    if -beta * value >= product_goal:
        return 0.0
    # β · f is a convex quadratic in the step.
    slope = direction * value + beta * value_rate
    curvature = max(2 * direction * value_rate, 0.0)
    if not slope < 0:
        return 0.0
    discriminant = slope**2 - 2 * curvature * (beta * value + 2 * product_goal)
    if discriminant < 0:
        return -slope / curvature
    return 2 * (beta * value + 2 * product_goal) / (np.sqrt(discriminant) - slope)


class _PivotLog(NamedTuple):
    """The pivots of one path, in product form. They are applied only to the columns that are needed."""

    columns: Floats
    indices: Indices
    signs: Floats
    """+1 where a variable became free, and −1 where it became bounded."""


@jit
def _append_pivot(matrix: Floats, pivots: _PivotLog, pivot_count: int, index: int, is_free: bool) -> bool:
    """Record a pivot on `index`. Return False if rounding error has given the pivot element the wrong sign."""
    column = pivots.columns[pivot_count]
    for k in range(column.size):
        column[k] = matrix[index, k]
    for earlier in range(pivot_count):
        _apply_pivot(column, index, pivots, earlier)
    pivots.indices[pivot_count] = index
    pivots.signs[pivot_count] = -1.0 if is_free else 1.0
    return pivots.signs[pivot_count] * column[index] > 0


@jit
def _apply_pivot(column: Floats, column_index: int, pivots: _PivotLog, pivot: int) -> None:
    """Update one column of the tableau by the sweep operator (Goodnight, The American Statistician 33, 1979)."""
    pivot_column = pivots.columns[pivot]
    index = pivots.indices[pivot]
    if column_index == index:
        factor = pivots.signs[pivot] / pivot_column[index]
        for k in range(column.size):
            column[k] = factor * pivot_column[k]
        column[index] = -1 / pivot_column[index]
    else:
        factor = column[index] / pivot_column[index]
        for k in range(column.size):
            column[k] -= factor * pivot_column[k]
        column[index] = pivots.signs[pivot] * factor
