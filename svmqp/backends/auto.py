"""The default backend, and the order in which it tries methods. docs/linear.md gives the reasons."""

import copy
import math
from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from svmqp.backends.base import Backend, Task
from svmqp.backends.initial_point import MAX_START_GAP
from svmqp.backends.linear.coordinate_descent import Coordinate, compute_approximate_alpha
from svmqp.backends.linear.interior_point import Interior, estimate_step_flops
from svmqp.backends.linear.newton import Newton
from svmqp.backends.monomials import MonomialNewton, estimate_monomial_cost
from svmqp.backends.qp import Primal
from svmqp.backends.smo import SMO
from svmqp.certificate.result import Candidate
from svmqp.problems.kinds import Kind
from svmqp.problems.presolve import PresolvedProblem
from svmqp.utils.arrays import Matrix

_MAX_CHEAP_FACTOR_FEATURES = 100
"""Factoring a Hessian of this order takes negligible time."""
_MAX_FACTOR_FEATURES = 1000
"""A larger Hessian is too costly to factor at every step."""
_MAX_COORDINATE_CONDITION = 1 / 300
"""Coordinate descent needs more passes as C ‖x‖² grows, and Newton's method more work as the feature count does."""
_MAX_SMO_CONDITION = 0.1
"""Below it, SMO's steps take most surplus support vectors straight to a bound, so it can afford 2 d more of them."""
_MAX_SINGLE_BLOCK_ROWS = 300
"""SMO solves this many rows as one working set."""
_MAX_SPARSE_SUPPORT_COUNT = 4000
"""With more support vectors, SMO's dense blocks cost more than passes over sparse rows."""
_MAX_SHORT_ROW_NNZ = 50
"""A row's term of the Hessian costs the square of its nonzero count, so this many cost about as much as 20 passes."""
_MIN_INTERIOR_STEPS = 20
"""Early interior-point iterates are poor models, so the method starts only if there is time for this many steps."""


def select_linear_methods(task: Task, smo: Backend, has_run_coordinate: bool) -> Iterator[Backend]:
    """Yield the methods to try. Each is selected lazily, so the choice can use the previous method's result."""
    problem = task.problem
    X = problem.X
    row_count, feature_count = X.shape
    kind = problem.original.kind
    has_ridge = bool(problem.form.ridge.any())
    max_support_count = get_max_smo_support_count(X, row_count, kind, has_ridge)
    # With a ridge, Newton's method needs few steps, and on many short rows only text has a faster method.
    has_short_rows = sp.issparse(X) and not is_text(X) and X.nnz <= _MAX_SHORT_ROW_NNZ * row_count
    is_smooth = has_short_rows and has_ridge and row_count > _MAX_SPARSE_SUPPORT_COUNT
    prefers_newton = feature_count <= _MAX_CHEAP_FACTOR_FEATURES or is_smooth

    support_count = row_count
    if not prefers_newton and row_count > _MAX_SINGLE_BLOCK_ROWS:
        condition = _compute_relative_condition(problem)
        if not has_run_coordinate and (is_text(X) or condition <= _MAX_COORDINATE_CONDITION):
            coordinate = Coordinate()
            coordinate.max_smo_support_count = max_support_count
            yield coordinate
        if task.start is None or not task.start.any():
            task.start = compute_approximate_alpha(task)
        support_count = np.count_nonzero(task.start)
        if condition <= _MAX_SMO_CONDITION and not (has_ridge or sp.issparse(X)):
            capacity = estimate_capacity(feature_count, kind, has_ridge)
            max_support_count = max(max_support_count, capacity + 2 * feature_count)
    prefers_smo = not prefers_newton and support_count <= max_support_count
    if prefers_smo:
        yield smo
    can_factor = feature_count <= _MAX_FACTOR_FEATURES and task.has_time_for(
        operations=_MIN_INTERIOR_STEPS * estimate_step_flops(X)
    )
    if not (problem.is_hard and can_factor):
        yield Newton()
    if can_factor:
        yield Interior()
    if not prefers_smo:
        yield smo


def is_text(X: Matrix) -> bool:
    """Return whether X is sparse and too wide for a Hessian, as text is. Coordinate descent suits such rows."""
    return sp.issparse(X) and X.shape[1] > _MAX_FACTOR_FEATURES


def estimate_capacity(feature_count: int, kind: Kind, has_ridge: bool) -> int:
    """Return the number of rows that a hyperplane can fit, whatever their y.

    It separates up to 2 d rows. It interpolates only d, and a ridge makes all support vectors free.
    """
    return feature_count if kind.task == "regression" or has_ridge else 2 * feature_count


def _compute_relative_condition(problem: PresolvedProblem) -> float:
    """Return the mean of C ‖x‖² for each feature, in units of the targets. It is infinite if they are all zero."""
    scale = problem.X.shape[1] * float(np.abs(problem.form.targets).mean())
    return float(np.mean(problem.costs * problem.gram.row_norms**2)) / scale if scale else math.inf


def get_max_smo_support_count(X: Matrix, row_count: int, kind: Kind, has_ridge: bool) -> float:
    """Return the largest support vector count for which SMO is fast on so many rows of X."""
    capacity = estimate_capacity(X.shape[1], kind, has_ridge)
    # An approximate solution has surplus support vectors where most rows are far from the margin.
    max_count = max(capacity, min(2 * capacity, row_count / 4))
    return min(max_count, _MAX_SPARSE_SUPPORT_COUNT) if sp.issparse(X) else max_count


_MAX_PRIMAL_ROWS = 400
"""A QP engine cannot be interrupted, but at this size it returns well within a second."""
_HANDOVER_COST_FRACTION = 0.3
"""SMO gets this fraction of the cost of a solve on the monomials, which suffices where support vectors are few."""
_MAX_ROWS_TO_CONVERGE_W = 5000
"""A w that is nearly zero may never converge, so a larger problem gets no further method once it is certified."""


class Auto(Backend):
    """The fastest of svmqp's own methods for the problem's shape, and then the next if that one stalls.

    Parameters
    ----------
    cache_mb : float, default=512
        The size of SMO's kernel cache, in megabytes.
    """

    kinds = None
    needs_intercept = False
    convex_only = False
    polishes = True
    interruptible = True
    has_run_coordinate = False
    """Whether a batch has already taken coordinate descent as far as it pays."""

    def __init__(self, cache_mb: float = SMO.DEFAULT_CACHE_MB) -> None:
        self._smo = SMO(cache_mb)

    def candidates(self, task: Task) -> Iterator[Candidate]:
        tol = task.goal
        for method in self._select_methods(task):
            task.methods.append(method.name)
            yield from method.candidates(task)
            is_certified = task.gap <= tol
            if task.clock.remaining <= 0 or (is_certified and len(task.problem) > _MAX_ROWS_TO_CONVERGE_W):
                return
            if (best := task.best) is None:
                continue
            if best.lower.is_extended and best.is_limited_by_rounding:  # no method's float64 model would do better
                return
            # Rounding in the kernel can give an exact solution on the monomials a large gap.
            if best.gap < MAX_START_GAP or isinstance(method, MonomialNewton):
                task.start = best.lower.feasible * task.problem.form.signs

    def _select_methods(self, task: Task) -> Iterator[Backend]:
        if task.problem.is_linear:
            yield from select_linear_methods(task, self._smo, self.has_run_coordinate)
            return
        if (cost := estimate_monomial_cost(task, self._smo.cache_bytes)) < math.inf:
            first_smo = copy.copy(self._smo)
            first_smo.handover_cost = _HANDOVER_COST_FRACTION * cost
            yield first_smo
            yield MonomialNewton()
        yield self._smo
        if len(task.problem) <= _MAX_PRIMAL_ROWS and task.problem.original.is_convex:
            yield Primal()
