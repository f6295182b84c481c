"""The optimum of a problem with an error bound for each quantity, and the set of all optimal multipliers."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import eigh, null_space

from svmqp.certificate.intercepts import find_intercept_intervals
from svmqp.kernels.gram import Gram
from svmqp.problems.kinds import Reading
from svmqp.problems.problem import Problem
from svmqp.solving.api import MIN_PROVABLE_GAP, solve
from svmqp.solving.solution import ErrorBounds, Solution, compute_error_bounds
from svmqp.teaching.arithmetic import Arithmetic, Numbers, compute_intercept_intervals, solve_active_set
from svmqp.utils.arrays import Floats, Indices, Mask
from svmqp.utils.summation import UNIT_ROUNDOFF

_MAX_RATIONAL_ROWS = 120
_MAX_RATIONAL_VALUES = 4000
_MAX_ROWS_AT_MIN_TOL = 2000
_LARGE_PROBLEM_TOL = 1e-9
_MAX_MARGIN_VARIABLES = 1500
_NULL_EIGENVALUE_RATIO = 1e-13
"""An eigenvalue below this fraction of the largest one is treated as zero."""
_MIN_RELATIVE_CHANGE = 1e-7


class OptimalSet:
    """The polytope of all optimal multipliers.

    Every optimal β gives the same w. Two optima therefore differ only on rows that lie on the margin, along directions
    that change neither w nor the equality constraints, and within the box.
    """

    def __init__(self, problem: Problem, beta: Floats, is_on_margin: Mask) -> None:
        """`beta` is one optimum. It and `is_on_margin` have an entry for each variable."""
        self._form = form = problem.form
        self._beta = beta
        self._scale = float(np.abs(beta).max()) or 1.0
        self._margin_indices = indices = np.flatnonzero(is_on_margin & (form.lo < form.hi))
        self._null_basis = np.zeros((len(indices), 0))
        self.is_known = len(indices) <= _MAX_MARGIN_VARIABLES
        self.min_singular_value = math.inf if self.is_known else 0.0
        """The least change of w for a unit change of the margin's multipliers, orthogonal to the null space."""
        if not (self.is_known and indices.size):
            return
        gram = Gram(problem.kernel, problem.X, form.is_balanced, problem.definiteness.is_conditional)
        K = gram.block(indices // form.width) + np.diag(form.ridge[indices])
        constraints = form.groups[indices] == np.arange(len(form.totals))[:, None]
        feasible_basis = null_space(constraints.astype(float)) if len(constraints) else np.eye(len(K))
        if feasible_basis.size:
            eigenvalues, eigenvectors = eigh(feasible_basis.T @ K @ feasible_basis)
            is_null = eigenvalues <= _NULL_EIGENVALUE_RATIO * max(eigenvalues[-1], np.abs(K).max())
            self._null_basis = feasible_basis @ eigenvectors[:, is_null]
            self.min_singular_value = math.sqrt(eigenvalues[~is_null].min(initial=math.inf))

    @cached_property
    def varying_rows(self) -> Indices:
        """The rows whose multiplier differs between optima."""
        rows, basis = self._row_basis
        varies = np.zeros(len(rows), bool)
        for index in np.flatnonzero(np.abs(basis).max(axis=1, initial=0) > _MIN_RELATIVE_CHANGE):
            for sign in (1, -1):
                if not varies[index] and (step := self._maximize_linear(sign * basis[index])) is not None:
                    varies |= np.abs(basis @ step) > _MIN_RELATIVE_CHANGE
        return rows[varies]

    def intersects_box(self, low: Floats, high: Floats) -> bool:
        """Return whether some optimum has low ≤ β ≤ high on each row whose multiplier varies."""
        if not self.varying_rows.size:
            return True
        margin_rows, basis = self._row_basis
        basis = basis[np.isin(margin_rows, self.varying_rows)]
        coef = self._form.sum_by_row(self._beta)
        limits = np.concatenate([(high - coef)[self.varying_rows], (coef - low)[self.varying_rows]]) / self._scale
        return self._maximize_linear(np.zeros(basis.shape[1]), (np.vstack([basis, -basis]), limits)) is not None

    @cached_property
    def _row_basis(self) -> tuple[Indices, Floats]:
        """The rows on the margin, and the null basis summed over each row's variables."""
        rows, inverse = np.unique(self._margin_indices // self._form.width, return_inverse=True)
        basis = np.zeros((len(rows), self._null_basis.shape[1]))
        np.add.at(basis, inverse, self._null_basis)
        return rows, basis

    def _maximize_linear(self, objective: Floats, inequalities: tuple[Floats, Floats] | None = None) -> Floats | None:
        """Solve a linear program over the null space, in units of max |β|. Return None if it is infeasible."""
        from scipy.optimize import linprog  # slow to import, and most optima are unique

        indices = self._margin_indices
        beta = self._beta[indices]
        A = np.vstack([self._null_basis, -self._null_basis])
        limits = (np.concatenate([self._form.hi[indices] - beta, beta - self._form.lo[indices]]) / self._scale).clip(0)
        if inequalities is not None:
            A = np.vstack([A, inequalities[0]])
            limits = np.concatenate([limits, inequalities[1]])
        options = {"primal_feasibility_tolerance": 1e-9}
        return linprog(-objective, A, np.minimum(limits, 1e6), bounds=(None, None), options=options).x


@dataclass(frozen=True, eq=False)
class Optimum:
    """The optimum in the standard form, before any division by ρ, in the number type of `arithmetic`."""

    arithmetic: Arithmetic
    solution: Solution
    """The floating-point solution from which it was computed."""
    beta: Numbers
    """One multiplier for each variable."""
    w: Numbers | None
    outputs: Numbers
    """w·φ(x) on each row."""
    intervals: Numbers
    """The minimum and maximum optimal intercept of each group."""
    errors: ErrorBounds
    """Zero if the optimum is exact."""

    @cached_property
    def coef(self) -> Numbers:
        """β for each row."""
        return self.arithmetic.form.sum_by_row(self.beta)

    @cached_property
    def squared_norm(self) -> Any:
        """‖w‖²."""
        return self.coef @ self.outputs if self.w is None else self.w @ self.w

    @cached_property
    def intercepts(self) -> Numbers:
        """The midpoint of each interval, or its finite endpoint."""
        finite_endpoints = [[end for end in interval if abs(end) < math.inf] for interval in self.intervals]
        return self.arithmetic.cast([sum(endpoints) / len(endpoints) for endpoints in finite_endpoints])

    @cached_property
    def reading(self) -> Reading:
        return self.solution.problem.kind.read(self.intercepts.astype(float))

    @cached_property
    def b(self) -> Any:
        return self.intercepts.sum() / len(self.intercepts)

    @cached_property
    def divisor(self) -> Any:
        """ρ, which is half the distance between the two intercepts, or 1 for a kind whose model is not divided."""
        return 1 if self.reading.divisor == 1 else abs(self.intercepts[1] - self.intercepts[0]) / 2

    @cached_property
    def b_interval(self) -> Numbers:
        return self.intervals.sum(axis=0) / len(self.intervals)

    @cached_property
    def model_errors(self) -> ErrorBounds:
        """The error bounds of the model after division by ρ."""
        magnitude = float(np.abs(self.outputs).max() + abs(self.b))
        return self.errors.divide_by(float(self.divisor), math.sqrt(max(self.squared_norm, 0)), magnitude)

    @cached_property
    def reduced_gradient(self) -> Numbers:
        """Each variable's dual gradient minus its intercept, which is zero on the margin."""
        return self.arithmetic.compute_gradient(self.beta, self.outputs) - self.intercepts[self.arithmetic.form.groups]

    @cached_property
    def is_on_margin(self) -> Mask:
        """Whether each variable lies on the margin, within the error bound."""
        return (np.abs(self.reduced_gradient) <= 2 * self.errors.intercept) | self.arithmetic.form.is_free(self.beta)

    @cached_property
    def optimal_set(self) -> OptimalSet:
        return OptimalSet(self.solution.problem, self.beta.astype(float), self.is_on_margin)

    @cached_property
    def beta_error(self) -> float:
        """A bound on the distance to the nearest optimal β, on the margin. The other multipliers are at a bound."""
        if self.arithmetic.is_exact:
            return 0.0
        singular_value = self.optimal_set.min_singular_value
        return self.errors.w / singular_value if singular_value else math.inf

    @cached_property
    def coef_errors(self) -> Floats:
        """The error bound of each row's β."""
        return np.where(self.is_on_margin.reshape(len(self.coef), -1).any(axis=1), self.beta_error, 0.0)


def solve_tightly(problem: Problem, time_limit: float | None = None) -> Solution:
    """Solve to about the smallest gap that can be certified. The status may therefore be `inaccurate`."""
    tol = MIN_PROVABLE_GAP if problem.rows <= _MAX_ROWS_AT_MIN_TOL else _LARGE_PROBLEM_TOL
    return solve(problem, tol=tol, time_limit=time_limit)


def compute_optimum(solution: Solution) -> Optimum | None:
    """Return the optimum in Fractions for a small problem, and else in floats. None if `solution` has no bounds."""
    problem = solution.problem
    errors = compute_error_bounds(solution)
    if solution.beta is None or solution.b is None or errors.w == math.inf:
        return None
    is_small = problem.rows <= _MAX_RATIONAL_ROWS and problem.rows * problem.features <= _MAX_RATIONAL_VALUES
    if is_small and (exact := _compute_rational_optimum(solution, errors)):
        return exact
    form = problem.form
    beta = form.split_coef(solution.beta)
    w = None if solution.w is None else solution.w * solution.divisor
    outputs = (solution.outputs - solution.b) * solution.divisor
    intervals = find_intercept_intervals(form, outputs, np.zeros(problem.rows))
    rounding_error = 16 * UNIT_ROUNDOFF * float(np.abs(outputs).max() + np.abs(form.targets).max())
    errors = errors._replace(intercept=errors.intercept + rounding_error)
    return Optimum(Arithmetic(problem, in_fractions=False), solution, beta, w, outputs, intervals, errors)


def _compute_rational_optimum(solution: Solution, certified_errors: ErrorBounds) -> Optimum | None:
    """Return None if the active-set method fails, or if its result is less accurate than `solution`."""
    problem = solution.problem
    arithmetic = Arithmetic(problem, in_fractions=True)
    beta = solve_active_set(arithmetic, problem.form.split_coef(np.asarray(solution.beta)))
    if beta is None:
        return None
    coef = arithmetic.form.sum_by_row(beta)
    w = arithmetic.X.T @ coef if problem.is_linear else None
    outputs = arithmetic.compute_outputs(coef)
    intervals = compute_intercept_intervals(arithmetic, beta, arithmetic.compute_gradient(beta, outputs))
    optimum = Optimum(arithmetic, solution, beta, w, outputs, intervals, ErrorBounds(0.0, 0.0))
    if arithmetic.is_exact:
        return optimum
    # This is the optimum for rounded kernel values, which perturb each row's KKT equation.
    max_row_norm = float(arithmetic.gram.row_norms.max())
    output_error = 16 * UNIT_ROUNDOFF * max_row_norm**2 * float(np.abs(coef).sum())
    w_error = output_error * math.sqrt(problem.rows) / min(optimum.optimal_set.min_singular_value, max_row_norm)
    if w_error >= certified_errors.w:
        return None
    return replace(optimum, errors=ErrorBounds(w_error, output_error + w_error * max_row_norm))
