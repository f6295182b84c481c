"""The `interior` backend, and the screening that gives it a smaller problem with the same optimum.

Screening (Portnoy and Koenker, Statistical Science 12, 1997) starts from an approximate model. A variable whose
residual is far from zero will end at a bound. If that bound is zero, the variable is removed. Otherwise its loss is
linear, so all such variables of one sign and group are aggregated: their mean row, with the sum of their bounds.
"""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from svmqp.backends.base import Backend, Task
from svmqp.backends.linear.central_path import CentralPath
from svmqp.backends.linear.hessian import estimate_factorization_flops
from svmqp.backends.linear.rows import compute_group_intercepts, compute_variable_residuals
from svmqp.certificate.result import Candidate
from svmqp.problems.presolve import PresolvedProblem
from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Indices, Mask, Matrix, as_readonly
from svmqp.utils.matrix_ops import combine_rows, multiply_rows
from svmqp.utils.parallel.threads import serial_blas

_MAX_STEPS = 300
_FLOPS_PER_ROW = 2000
"""The cost of a step's elementwise loops, as BLAS operations that take the same time."""

# Screening keeps this multiple of n^⅔ d^⅓ variables. At that size, a sample's error matches the band's width.
_BAND_FACTOR_AFTER_SAMPLE = 2.5
_BAND_FACTOR_AFTER_WARM_START = 1.0
_MAX_SCREENING_ATTEMPTS = 3
_SAMPLE_GAP = 1e-2


class Interior(Backend):
    """An interior-point method for the linear kernel with many rows: each step solves only d + 1 equations."""

    kinds = None
    needs_intercept = False
    linear_only = True
    polishes = True
    interruptible = True

    def memory(self, problem: PresolvedProblem) -> float:
        return 8 * (32 * problem.X.shape[1] ** 2 + 32 * len(problem.form.targets))

    def candidates(self, task: Task) -> Iterator[Candidate]:
        problem = task.problem
        with serial_blas:
            if not (problem.is_hard or task.detailed or problem.form.ridge.any()):
                yield from _solve_screened(task)
            if task.clock.remaining <= 0 or not task.has_time_for(operations=estimate_step_flops(problem.X)):
                task.clock.expire()
                yield Candidate(beta=np.zeros(len(problem.form.targets)))
                return
            path = _start_path(task, problem.X, problem.form)
            for gap in _follow_path(path, task):
                if gap <= task.goal / 2 or task.detailed:
                    yield Candidate(beta=path.beta, w=path.w)
            yield Candidate(beta=path.beta, w=path.w)


class ScreenedProblem:
    """The variables in `keep_mask`, followed by the aggregated ones. Each has its own row in `X`."""

    def __init__(self, X: Matrix, form: StandardForm, residuals: Floats, keep_mask: Mask) -> None:
        self._keep_mask = keep_mask
        self._is_positive = residuals > 0
        self._fixed_beta = np.where(keep_mask, 0, np.where(self._is_positive, form.hi, form.lo))
        mean_rows = []
        aggregates = []
        for group in range(len(form.totals) or 1):
            for side_mask in (self._is_positive, ~self._is_positive):
                bounds = np.where(side_mask & (form.groups == group), self._fixed_beta, 0)
                if total := float(bounds.sum()):
                    mean_rows.append(combine_rows(X, form.sum_by_row(bounds)) / total)
                    aggregates.append((form.targets @ bounds / total, min(total, 0), max(total, 0), group))

        kept = np.flatnonzero(keep_mask)
        kept_rows = X[kept // form.width]
        extra_rows = np.array(mean_rows).reshape(-1, X.shape[1])
        if sp.issparse(X):
            self.X = sp.vstack([kept_rows, sp.csr_array(extra_rows)], "csr")
        else:
            self.X = np.vstack([kept_rows, extra_rows])
        targets, lo, hi, groups = np.array(aggregates).reshape(-1, 4).T
        self.form = StandardForm(
            as_readonly(np.append(form.targets[kept], targets)),
            as_readonly(np.append(form.lo[kept], lo)),
            as_readonly(np.append(form.hi[kept], hi)),
            as_readonly(np.append(form.ridge[kept], np.zeros(len(aggregates)))),
            as_readonly(np.append(form.groups[kept], groups.astype(form.groups.dtype))),
            form.totals,
            1,
        )

    def find_violations(self, residuals: Floats) -> Mask:
        """Return the screened-out variables whose residual has changed sign. With none, the two optima are equal."""
        return ~self._keep_mask & (self._is_positive != (residuals > 0))

    def expand_beta(self, beta: Floats) -> Floats:
        full_beta = self._fixed_beta.copy()
        full_beta[self._keep_mask] = beta[: np.count_nonzero(self._keep_mask)]
        return full_beta


def estimate_step_flops(X: Matrix) -> float:
    return estimate_factorization_flops(X) + _FLOPS_PER_ROW * X.shape[0]


def select_smallest_residuals(residuals: Floats, count: int) -> Mask:
    magnitudes = np.abs(residuals)
    return magnitudes <= np.partition(magnitudes, count)[count]


def subsample_form(form: StandardForm, indices: Indices) -> StandardForm:
    """Return these variables, with boxes scaled so that each group keeps the sums of its bounds."""
    groups = form.groups[indices]

    def scale_bounds(bounds: Floats) -> Floats:
        full_sums = np.bincount(form.groups, bounds, 2)
        sample_sums = np.bincount(groups, bounds[indices], 2)
        return as_readonly(bounds[indices] * (full_sums / np.where(sample_sums, sample_sums, 1))[groups])

    targets = as_readonly(form.targets[indices])
    ridge = as_readonly(form.ridge[indices])
    return StandardForm(
        targets, scale_bounds(form.lo), scale_bounds(form.hi), ridge, as_readonly(groups), form.totals, 1
    )


def is_strictly_feasible(form: StandardForm) -> bool:
    """Return whether every total can be met with each β strictly inside its box."""
    min_sums = np.bincount(form.groups, form.lo, 2)[: len(form.totals)]
    max_sums = np.bincount(form.groups, form.hi, 2)[: len(form.totals)]
    return bool(((min_sums < form.totals) & (form.totals < max_sums)).all())


def _solve_screened(task: Task) -> Iterator[Candidate]:
    """Yield the solution of a screened problem, if that is much smaller and has the same optimum."""
    X = task.problem.X
    form = task.problem.form
    n = len(form.targets)
    band_factor = _BAND_FACTOR_AFTER_SAMPLE if task.start is None else _BAND_FACTOR_AFTER_WARM_START
    keep_count = int(band_factor * n ** (2 / 3) * (X.shape[1] + 1) ** (1 / 3))
    if 3 * keep_count > n or task.clock.remaining <= 0:
        return
    w = _compute_initial_w(task, keep_count)
    if w is None:
        return
    if task.clock.remaining <= 0:
        yield Candidate(beta=np.zeros(n), w=w)
        return

    outputs = multiply_rows(X, w)
    initial_residuals = compute_variable_residuals(form, outputs, compute_group_intercepts(form, outputs))
    keep_mask = select_smallest_residuals(initial_residuals, keep_count)
    for _ in range(_MAX_SCREENING_ATTEMPTS):
        screened = ScreenedProblem(X, form, initial_residuals, keep_mask)
        if 2 * len(screened.form.targets) > n or not is_strictly_feasible(screened.form):
            return
        path = _solve_to_gap(task, screened.X, screened.form, task.goal / 1000)
        violations = screened.find_violations(compute_variable_residuals(form, multiply_rows(X, path.w), path.b))
        if not violations.any() or task.clock.remaining <= 0:
            yield Candidate(beta=screened.expand_beta(path.beta), w=path.w)
            return
        if violations.sum() < keep_count:
            keep_mask = keep_mask | violations
        else:  # the band was too narrow to determine the model
            wider_count = min(2 * int(keep_mask.sum()), n - 1)
            keep_mask = keep_mask | select_smallest_residuals(initial_residuals, wider_count)


def _compute_initial_w(task: Task, sample_size: int) -> Floats | None:
    """Return w from the warm start, or else from a sample. A sample of sparse rows would miss rare features."""
    X = task.problem.X
    form = task.problem.form
    if task.start is not None:
        return combine_rows(X, form.sum_by_row(task.start * form.signs))
    if sp.issparse(X):
        return None
    indices = np.random.default_rng(0).integers(len(form.targets), size=sample_size)
    sample = subsample_form(form, indices)
    if not is_strictly_feasible(sample):
        return None
    return _solve_to_gap(task, X[indices // form.width], sample, _SAMPLE_GAP).w


def _start_path(task: Task, X: Matrix, form: StandardForm) -> CentralPath:
    return CentralPath(X, form, float(np.mean(task.problem.gram.row_norms**2)) or 1.0)


def _solve_to_gap(task: Task, X: Matrix, form: StandardForm, target_gap: float) -> CentralPath:
    path = _start_path(task, X, form)
    for gap in _follow_path(path, task):
        if gap <= target_gap:
            break
    return path


def _follow_path(path: CentralPath, task: Task) -> Iterator[float]:
    """Yield the estimated gap after each step, until the deadline or the limit of precision."""
    step_flops = estimate_step_flops(path.X)
    min_complementarity = 1e-60 * path.complementarity
    for _ in range(_MAX_STEPS):
        if not task.has_time_for(operations=step_flops):
            task.clock.expire()
            return
        try:
            path.take_step()
        except np.linalg.LinAlgError:
            return
        task.counters["interior_steps"] = task.counters.get("interior_steps", 0) + 1
        gap = path.estimate_gap()
        task.show_gap(gap)
        can_improve = gap > 1e-18 and path.complementarity > min_complementarity
        if task.clock.remaining <= 0 or not can_improve or (task.problem.is_hard and _has_diverged(path, task)):
            return
        yield gap


def _has_diverged(path: CentralPath, task: Task) -> bool:
    """At a hard margin's optimum Σ |β| = ‖w‖². Where the classes overlap, β grows without bound and w does not."""
    min_squared_w_norm = 1 / (task.problem.gram.row_norms.max() ** 2 or 1)
    return bool(np.abs(path.beta).mean() > 1e8 * (path.w @ path.w + min_squared_w_norm))
