"""A problem in rational or floating-point arithmetic, and an exact active-set solver for the rational case."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from svmqp.kernels.functions import Polynomial
from svmqp.kernels.gram import Gram
from svmqp.problems.problem import Problem, require_convex
from svmqp.utils.arrays import Floats, Indices, to_dense
from svmqp.utils.summation import UNIT_ROUNDOFF

type Numbers = Any
"""An array of floats, or an object array of Fractions in which only an infinite bound is a float."""

_MAX_DECIMAL_DIGITS = 12
_MAX_DENOMINATOR = 10**4
_MAX_EXACT_DEGREE = 8
_QUANTIZATION_LEVELS = 2**60
"""Irrational kernel values are rounded to multiples of max |K| divided by this number."""
_MAX_FREE_VARIABLES = 50
_MAX_ACTIVE_SET_ITERATIONS = 60
_BOUND_TOLERANCE = 1e-9


def find_simple_fraction(value: float, magnitude: float = 0.0) -> Fraction | None:
    """Return the short decimal or simple fraction, such as 1/10 or 1/3, that rounds to `value`, if there is one.

    `magnitude` is that of the operands from which `value` was computed, which sets its rounding error.
    """
    magnitude = max(magnitude, abs(value))
    if magnitude == 0:
        return Fraction(0)
    exact = Fraction(value)
    tolerance = 8 * UNIT_ROUNDOFF * magnitude
    decimal = round(exact, _MAX_DECIMAL_DIGITS - 1 - math.floor(math.log10(magnitude)))
    if abs(decimal - exact) <= tolerance:
        return decimal
    simple = exact.limit_denominator(_MAX_DENOMINATOR)
    return simple if magnitude < _MAX_DENOMINATOR and abs(simple - exact) <= tolerance else None


def as_fractions(values: Any, magnitude: float = 0.0) -> Numbers:
    """Convert floats to Fractions, preferring simple ones. Infinite values stay floats."""

    def to_fraction(value: float) -> Fraction | float:
        if math.isinf(value):
            return value
        simple = find_simple_fraction(value, magnitude)
        return Fraction(value) if simple is None else simple

    return np.vectorize(to_fraction, otypes=[object])(np.asarray(values, float))


class Arithmetic:
    """The standard form and the kernel on the original rows, without presolve, in Fractions or in floats."""

    def __init__(self, problem: Problem, in_fractions: bool) -> None:
        require_convex(problem, "find the exact optimum")
        self.problem = problem
        self.in_fractions = in_fractions
        self.gram = Gram(problem.kernel, problem.X, is_conditional=problem.definiteness.is_conditional)
        self.form: Any = problem.form
        self.X: Numbers = problem.X
        self.is_exact = in_fractions
        """False in floats, and also in Fractions if the kernel values had to be rounded."""
        if in_fractions:
            fields = {name: as_fractions(getattr(self.form, name)) for name in ("lo", "hi", "ridge", "totals")}
            targets = as_fractions(self.form.targets, float(np.abs(problem.y).max()))
            self.form = self.form._replace(targets=targets, **fields)
            if problem.is_linear:
                self.X = as_fractions(to_dense(problem.X))
            else:
                self._K, self.is_exact = self._compute_rational_kernel()

    def cast(self, values: Any) -> Numbers:
        """Convert Fractions to an array of this arithmetic's number type."""
        return np.array(values, object if self.in_fractions else float)

    def compute_kernel_block(self, rows: Indices) -> Numbers:
        """Return K[rows, rows]."""
        if not self.in_fractions:
            return self.gram.block(rows)
        return self.X[rows] @ self.X[rows].T if self.problem.is_linear else self._K[np.ix_(rows, rows)]

    def compute_outputs(self, coef: Numbers) -> Numbers:
        """Return w·φ(x) on every row, for w = Σ coef φ(x)."""
        if self.problem.is_linear:
            return self.X @ (self.X.T @ coef)
        if not self.in_fractions:
            return self.gram.multiply(coef)
        support = np.flatnonzero(coef)
        return self._K[:, support] @ coef[support] + Fraction(0)

    def compute_gradient(self, beta: Numbers, outputs: Numbers) -> Numbers:
        """Return the dual gradient t − Kβ − dβ, which equals the intercept at a free variable."""
        return self.form.targets - self.form.repeat_by_variable(outputs) - self.form.ridge * beta

    def compute_losses(self, outputs: Numbers, intercepts: Numbers) -> Numbers:
        """Return each variable's term of the primal loss. A hard margin has constraints instead, so all are zero."""
        form = self.form
        residuals = form.targets - form.repeat_by_variable(outputs) - intercepts[form.groups]
        if self.problem.form.is_hard:
            return 0 * residuals
        is_smooth = form.ridge > 0
        bounds = np.where(residuals > 0, form.hi, form.lo)
        unclipped = np.where(is_smooth, residuals / np.where(is_smooth, form.ridge, 1), bounds)
        beta = np.where(residuals == 0, 0 * residuals, np.minimum(np.maximum(unclipped, form.lo), form.hi))
        return beta * (residuals - form.ridge * beta / 2)

    def _compute_rational_kernel(self) -> tuple[Numbers, bool]:
        """Return K in Fractions, and whether its values are exact."""
        kernel = self.problem.kernel
        if isinstance(kernel, Polynomial) and kernel.degree <= _MAX_EXACT_DEGREE:
            X = to_dense(self.problem.X)
            parameters = [float(kernel.gamma), kernel.coef0]
            if _are_simple_fractions(X) and _are_simple_fractions(parameters):
                X = as_fractions(X)
                gamma, coef0 = as_fractions(parameters)
                return (X @ X.T * gamma + coef0) ** kernel.degree, True
        K = self.gram.block()
        K = np.triu(K) + np.triu(K, 1).T
        if not kernel.has_formula and _are_simple_fractions(K):
            return as_fractions(K), True
        quantum = Fraction(2) ** math.frexp(np.abs(K).max())[1] / _QUANTIZATION_LEVELS
        return np.rint(K / float(quantum)).astype(np.int64).astype(object) * quantum, False


def solve_active_set(arithmetic: Arithmetic, start: Floats) -> Numbers | None:
    """Return the optimal β in Fractions, with linearly independent free variables, from a nearly optimal `start`.

    This is the active-set method (Nocedal and Wright, Numerical Optimization, section 16.5). Without rounding, it
    terminates only where the KKT conditions hold exactly. Returns None if there are too many free variables, or if
    `start` is too far from the optimum.
    """
    form = arithmetic.form
    float_form = arithmetic.problem.form
    tolerance = _BOUND_TOLERANCE * np.minimum(float_form.hi - float_form.lo, np.abs(start).max())
    beta = np.array([Fraction(value) for value in start], object)
    beta = np.where(start >= float_form.hi - tolerance, form.hi, beta)
    beta = np.where(start <= float_form.lo + tolerance, form.lo, beta)
    is_free = form.is_free(beta)
    for _ in range(_MAX_ACTIVE_SET_ITERATIONS):
        if is_free.sum() > _MAX_FREE_VARIABLES:
            return None
        free_indices = np.flatnonzero(is_free)
        if free_indices.size and (blocking_index := _take_newton_step(arithmetic, beta, free_indices)) is not None:
            is_free[blocking_index] = False
            continue
        if any(beta[form.groups == group].sum() != total for group, total in enumerate(form.totals)):
            return None
        violators = _select_maximal_violators(arithmetic, beta)
        if not violators:
            return beta
        is_free[violators] = True
    return None


def compute_intercept_intervals(arithmetic: Arithmetic, beta: Numbers, residuals: Numbers) -> Numbers:
    """Return each group's [low, high]: b ≥ the residual of each variable that can increase, and ≤ for a decrease."""
    form = arithmetic.form
    intervals = []
    for group in range(len(form.totals)):
        is_member = form.groups == group
        low = residuals[is_member & (beta < form.hi)].max(initial=-math.inf)
        high = residuals[is_member & (beta > form.lo)].min(initial=math.inf)
        intervals.append([low, high])
    return np.array(intervals or [[Fraction(0)] * 2], object)


def _are_simple_fractions(values: Any) -> bool:
    return all(find_simple_fraction(value) is not None for value in np.unique(values).tolist())


def _select_maximal_violators(arithmetic: Arithmetic, beta: Numbers) -> list[int]:
    """Return the maximal violating pair, or the single worst violator if there is no equality constraint."""
    form = arithmetic.form
    residuals = arithmetic.compute_gradient(beta, arithmetic.compute_outputs(form.sum_by_row(beta)))
    can_increase = beta < form.hi
    can_decrease = beta > form.lo
    if not len(form.totals):
        violations = np.where(np.where(residuals > 0, can_increase, can_decrease), np.abs(residuals), 0)
        return [int(violations.argmax())] if violations.any() else []
    for group, (low, high) in enumerate(compute_intercept_intervals(arithmetic, beta, residuals)):
        if low > high:
            endpoint_masks = can_increase & (residuals == low), can_decrease & (residuals == high)
            return [int(np.argmax(mask & (form.groups == group))) for mask in endpoint_masks]
    return []


def _take_newton_step(arithmetic: Arithmetic, beta: Numbers, free_indices: Indices) -> int | None:
    """Update the free variables of `beta` in place. Return the index of the variable that blocks the step, if any."""
    form = arithmetic.form
    groups = np.unique(form.groups[free_indices])[: len(form.totals)]
    constraints = (form.groups[free_indices] == groups[:, None]).astype(int).astype(object)
    hessian = arithmetic.compute_kernel_block(free_indices // form.width) + np.diag(form.ridge[free_indices])
    kkt_matrix = np.block([[hessian, constraints.T], [constraints, np.zeros((len(groups), len(groups)), object)]])
    gradient = arithmetic.compute_gradient(beta, arithmetic.compute_outputs(form.sum_by_row(beta)))[free_indices]
    equality_residuals = [form.totals[group] - beta[form.groups == group].sum() for group in groups]
    solution, is_singular = _solve_bareiss(kkt_matrix, np.array([*gradient, *equality_residuals], object))
    step = solution[: len(free_indices)]
    if is_singular and gradient @ step < 0:  # the dual is linear along a null vector, so ascend until a bound blocks
        step = -step
    nonzero = np.flatnonzero(step)
    distances = np.where(step > 0, form.hi[free_indices], form.lo[free_indices]) - beta[free_indices]
    max_lengths = distances[nonzero] / step[nonzero]
    length = max_lengths.min(initial=math.inf if is_singular else 1)
    if length == math.inf:
        return int(free_indices[nonzero[0]])
    beta[free_indices] += length * step
    return int(free_indices[nonzero[max_lengths.argmin()]]) if is_singular or length < 1 else None


def _solve_bareiss(matrix: Numbers, rhs: Numbers) -> tuple[Numbers, bool]:
    """Return (x, False) with matrix @ x = rhs, or (a null vector, True) if the matrix is singular.

    Bareiss's fraction-free elimination (Mathematics of Computation 22, 1968) keeps the integers small.
    """
    size = len(matrix)
    matrix_scale = math.lcm(*(value.denominator for value in matrix.flat))
    rhs_scale = math.lcm(*(value.denominator for value in rhs.flat))
    augmented = np.vectorize(int, otypes=[object])(np.column_stack([matrix * matrix_scale, rhs * rhs_scale]))
    pivot = 1
    for column in range(size):
        nonzero = np.flatnonzero(augmented[column:, column])
        if not nonzero.size:
            leading = [Fraction(-value, pivot) for value in augmented[:column, column]]
            return np.array([*leading, Fraction(1), *[Fraction(0)] * (size - column - 1)], object), True
        pivot_index = column + nonzero[0]
        augmented[[column, pivot_index]] = augmented[[pivot_index, column]]
        pivot_row = augmented[column, column:].copy()
        trailing = augmented[:, column:]
        trailing[:] = (trailing * pivot_row[0] - np.outer(trailing[:, 0], pivot_row)) // pivot
        trailing[column] = pivot_row
        pivot = pivot_row[0]
    return np.array([Fraction(value * matrix_scale, pivot * rhs_scale) for value in augmented[:, size]], object), False
