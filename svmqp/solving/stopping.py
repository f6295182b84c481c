"""Keeping the best solution so far, and deciding when to stop: on convergence, on a stall, or on infeasibility.

The Python driver and the compiled driver share the convergence test.
"""

import math
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np

from svmqp.backends.progress import SolverTimer, StallDetector
from svmqp.certificate.bounds import meets_tolerance
from svmqp.certificate.certifier import Adjustment, CertifiedBounds, Certifier, DualPoint, PrimalPoint
from svmqp.certificate.infeasibility import Witness
from svmqp.certificate.recovery import recover_multipliers
from svmqp.certificate.result import MAX_RELATIVE_W_ERROR, Candidate
from svmqp.problems.presolve import PresolvedProblem
from svmqp.problems.problem import Problem
from svmqp.problems.standard_form import StandardForm
from svmqp.solving.polish import normalize_margin, polish_candidate, refine_intercept, refine_on_face, sparsify_solution
from svmqp.utils.arrays import Floats
from svmqp.utils.numba.jit import jit
from svmqp.utils.parallel.deadline import Deadline
from svmqp.utils.parallel.threads import serial_blas

CANDIDATE_BUDGET = 100_000
"""Without a time limit, a backend that is still improving is stopped after this many candidates."""
_MIN_STALLED_CANDIDATES = 300
_STALL_FACTOR = 10
"""The best bounds of a non-monotone method improve at intervals that grow with the iteration count."""
_MAX_CHEAP_CERTIFICATION_SECONDS = 0.1
"""A cheaper certification is repeated even if only a lucky rounding could make it succeed."""
_MAX_RELATIVE_B_ERROR = 1e-3
_MAX_OFF_DIAGONAL_FRACTION = 0.1
"""K counts as nearly diagonal if its off-diagonal entries contribute at most this fraction of βᵀKβ."""
MIN_GOAL = 1e-15
"""A relative gap below this is rounding error."""
_INITIAL_SEARCH_ROWS = 600
"""The number of rows in the search before the backend runs."""
_MAX_INITIAL_SEARCH_ROWS = 2000
"""On separable data, a larger initial search would cost several times the solve."""
_FULL_SEARCH_ROWS = 4000
"""The number of rows in the search after the backend has failed to find a margin."""


@jit
def compute_target_gap(form: StandardForm, beta: Floats, squared_w_norm: float, b: float, row_norms: Floats) -> float:
    """Return the value of primal − dual at which the model predicts like the optimum, whatever `tol` is.

    The first condition is that ‖w − w*‖ ≤ √(2 (primal − dual)) is small relative to ‖w‖. The second applies to a
    classifier whose K is nearly diagonal: its decision value at a new row is nearly b, which can be far below `tol`.
    The error in b is about the mean KKT violation, which is (primal − dual) / ‖β‖₁.
    """
    target = MAX_RELATIVE_W_ERROR**2 * max(squared_w_norm, 0.0) / 2
    if form.width > 1 or form.totals.size == 0:
        return target
    diagonal_term = 0.0
    l1_norm = 0.0
    for k in range(beta.size):
        diagonal_term += (beta[k] * row_norms[k]) ** 2
        l1_norm += abs(beta[k])
    if abs(squared_w_norm - diagonal_term) <= _MAX_OFF_DIAGONAL_FRACTION * diagonal_term:
        return min(target, _MAX_RELATIVE_B_ERROR * abs(b) * l1_norm)
    return target


@jit
def has_converged(primal: float, dual: float, rounding: float, tol: float, target_gap: float) -> bool:
    """Return whether the bounds meet `tol`, and also `target_gap` as far as their rounding allowance permits."""
    return meets_tolerance(primal, dual, tol) and primal - dual <= max(target_gap, 3 * rounding)


@jit
def compute_goal(primal: float, rounding: float, target_gap: float) -> float:
    """Return the relative gap that a solver should aim for in order to reach `target_gap`."""
    return max(max(target_gap, rounding / 10) / abs(primal), MIN_GOAL)


class BoundMonitor:
    """Detects a stall: a long run of candidates in which neither bound improves by more than its rounding allowance."""

    def __init__(self) -> None:
        self.candidate_count = 0
        self._count_at_improvement = 0
        self._primal = math.inf
        self._dual = -math.inf

    def record_bounds(self, lower: DualPoint | None, upper: PrimalPoint | None) -> None:
        """Count a candidate, given the best bounds so far. Small improvements accumulate until they count."""
        self.candidate_count += 1
        if lower is not None and lower.bound.value - lower.bound.rounding > self._dual:
            self._dual = lower.bound.value
            self._count_at_improvement = self.candidate_count
        if upper is not None and upper.value + upper.bound.rounding < self._primal:
            self._primal = upper.value
            self._count_at_improvement = self.candidate_count

    @property
    def has_stalled(self) -> bool:
        stalled_count = self.candidate_count - self._count_at_improvement
        return stalled_count > max(_MIN_STALLED_CANDIDATES, _STALL_FACTOR * self._count_at_improvement)


class InfeasibilityDetector:
    """Decides when to search for a witness that no margin exists. Each method returns whether one has been found."""

    def __init__(self, problem: Problem) -> None:
        self.witness: Witness | None = None
        self._has_run_full_search = False
        self._is_convex = problem.is_convex  # a witness needs a feature space
        if problem.is_hard:  # before the solve's clock starts
            _import_search()

    def search_before_solve(self, problem: PresolvedProblem, deadline: Deadline) -> bool:
        """Run a short search for a hard margin."""
        if problem.is_hard and self._is_convex:
            # A witness has at most d + 2 rows, but even random labels are usually separable on fewer than 2 d rows.
            capacity = 2 * problem.original.features
            max_rows = _INITIAL_SEARCH_ROWS
            if problem.is_linear and capacity < min(len(problem), _MAX_INITIAL_SEARCH_ROWS):
                max_rows = max(max_rows, capacity)
            self.witness = _import_search()(problem.form, problem.gram, deadline, max_rows, None)
        return self.witness is not None

    def search_after_candidate(
        self, problem: PresolvedProblem, deadline: Deadline, best: CertifiedBounds | None
    ) -> bool:
        """Run the full search once, if no model has had a margin. Rows with large multipliers are tried first."""
        if self._has_run_full_search or not (self._is_convex and (problem.is_hard or problem.form.is_homogeneous)):
            return self.witness is not None
        if best is None or not _has_margin(problem, best):
            self._has_run_full_search = True
            priorities = None if best is None else np.abs(best.lower.feasible)
            with deadline.paused():
                find_witness = _import_search()
            self.witness = find_witness(problem.form, problem.gram, deadline, _FULL_SEARCH_ROWS, priorities)
        return self.witness is not None


def _has_margin(problem: PresolvedProblem, bounds: CertifiedBounds) -> bool:
    """Return whether the model has a margin. For a homogeneous kind, one within rounding of zero does not count."""
    return bounds.upper.bound.value < (math.inf if problem.is_hard else -bounds.rounding)


def _import_search() -> Callable[..., Witness | None]:
    """Import `find_witness` on demand, because scipy.optimize is slow to load."""
    from svmqp.solving.witness_search import find_witness

    return find_witness


_MAX_STALLED_CANDIDATES_AFTER_TOL = 12
"""Once `tol` is met, a backend goes on towards the target gap only while it halves the gap this often."""
_ROW_FIELDS = ("coef", "outputs")
_VARIABLE_FIELDS = ("alpha", "beta", "slack", "mu")
_CANDIDATE_FIELDS = tuple(field.name for field in fields(Candidate))


class IncumbentTracker:
    """Holds the incumbent: the best pair of bounds so far, with the model and the multipliers that prove them."""

    def __init__(self, certifier: Certifier, is_polished: bool) -> None:
        self._certifier = certifier
        self._is_polished = is_polished
        self.best: CertifiedBounds | None = None
        self.polishing_timer = SolverTimer()
        """Measures the polishing of the latest candidate."""
        self._is_best_sparse = False
        self._best_lower: DualPoint | None = None
        self._best_upper: PrimalPoint | None = None
        self._bound_monitor = BoundMonitor()
        self._gap_monitor = StallDetector()

    @property
    def is_certified(self) -> bool:
        return self.best is not None and self.best.is_certified

    @property
    def candidate_count(self) -> int:
        return self._bound_monitor.candidate_count

    @property
    def target_gap(self) -> float:
        """`compute_target_gap` for the incumbent."""
        assert self.best is not None
        problem = self._certifier.problem
        lower, upper, _ = self.best
        return compute_target_gap(
            problem.form, lower.feasible, upper.evaluation.squared_norm, upper.b, problem.gram.row_norms
        )

    @property
    def should_stop(self) -> bool:
        """Whether the incumbent is sparse and has converged, or the backend has stalled."""
        best = self.best
        if best is None or not best.is_certified:
            return self._bound_monitor.has_stalled or self._is_stalled_in_extended_precision()
        if not self._certifier.problem.original.is_convex:  # the gap does not bound the distance to any optimum
            return True
        if self._is_best_sparse and has_converged(best.primal, best.dual, best.rounding, best.tol, self.target_gap):
            return True
        return self._gap_monitor.has_stalled(_MAX_STALLED_CANDIDATES_AFTER_TOL, 1)

    @serial_blas
    def add_candidate(self, candidate: Candidate) -> CertifiedBounds | None:
        """Certify a candidate and update the incumbent. Return its bounds, or None if it is not finite."""
        self.polishing_timer.reset(0.0)
        bounds = None
        copy = _copy_candidate(self._certifier.problem, candidate)
        if copy is not None:
            with np.errstate(all="ignore"):  # a diverging candidate gets infinite bounds, not warnings
                bounds, is_sparse = self._certify_candidate(copy)
            if math.isnan(bounds.gap + bounds.dual + bounds.upper.b):
                bounds = None
            else:
                self._update_incumbent(bounds, is_sparse)
        self._bound_monitor.record_bounds(self._best_lower, self._best_upper)
        self._gap_monitor.record_iteration(math.inf if self.best is None else self.best.gap)
        return bounds

    @serial_blas
    def recover_multipliers(self) -> bool:
        """Fit multipliers to an uncertified best model that came without any. Return whether there was such a model."""
        upper = self._best_upper
        if upper is None or self.best is None or self.best.is_certified or not self._lacks_multipliers(upper):
            return False
        with np.errstate(all="ignore"):
            self._update_incumbent(self._add_multipliers(self.best._replace(upper=upper)), is_sparse=True)
        return True

    @serial_blas
    def sparsify_incumbent(self) -> None:
        """Replace the certified, unpolished incumbent by one with fewer support vectors, if that is certified too."""
        best = self.best
        assert best is not None
        if best.upper.candidate.verbatim:
            return
        with np.errstate(all="ignore"):
            sparse, _ = sparsify_solution(self._certifier, best)
        if sparse.is_certified and np.count_nonzero(sparse.lower.beta) < np.count_nonzero(best.lower.beta):
            self.best = sparse

    @serial_blas
    def refine_incumbent(self) -> CertifiedBounds | None:
        """Take the certified incumbent to rounding accuracy where that is cheap. Return it if it was replaced."""
        assert self.best is not None
        with np.errstate(all="ignore"):
            refined = refine_on_face(self._certifier, self.best)
            best = refine_intercept(self._certifier, refined or self.best)
        is_replaced = best is not self.best
        self.best = best
        return best if is_replaced else None

    def _is_stalled_in_extended_precision(self) -> bool:
        """Return whether the gap is rounding error far above `tol`, and certifying another candidate is costly.

        Every model near the optimum has about the same rounding allowance, so another method would not help either.
        """
        best = self.best
        if best is None:
            return False
        is_rounding = 4 * best.tol * abs(best.primal) < best.rounding and best.is_limited_by_rounding
        return is_rounding and self._certifier.estimate_extended_seconds(best) > _MAX_CHEAP_CERTIFICATION_SECONDS

    def _certify_candidate(self, candidate: Candidate) -> tuple[CertifiedBounds, bool]:
        """Return the candidate's bounds, and whether it needs no further sparsification."""
        certifier = self._certifier
        if self._is_polished:
            with self.polishing_timer.running():
                bounds = polish_candidate(certifier, candidate, self.polishing_timer)
        else:
            bounds = normalize_margin(certifier, certifier(candidate))
        derivations = []
        if candidate.w is None and candidate.coef is None:
            derivations.append(Adjustment.DERIVED_MODEL)
        if candidate.b is None and certifier.problem.original.intercept:
            derivations.append(Adjustment.DERIVED_INTERCEPT)
        bounds = bounds.with_adjustments((), tuple(derivations))
        if self._lacks_multipliers(bounds.upper) and self._is_recovery_due(bounds):
            bounds = self._add_multipliers(bounds)
        if not self._is_polished:
            return bounds, True
        with self.polishing_timer.running():
            return sparsify_solution(certifier, bounds)

    def _lacks_multipliers(self, upper: PrimalPoint) -> bool:
        return self._certifier.problem.is_linear and self._certifier.get_multipliers(upper.candidate) is None

    def _is_recovery_due(self, bounds: CertifiedBounds) -> bool:
        """Fitting multipliers costs far more than a bound, so it waits until the primal has nearly converged."""
        if self._best_upper is None:
            return True
        relative_decrease = 1 - bounds.primal / self._best_upper.value
        return 0 < relative_decrease < 100 * self._certifier.tol

    def _add_multipliers(self, bounds: CertifiedBounds) -> CertifiedBounds:
        lower = recover_multipliers(self._certifier, bounds)._replace(adjustments=(Adjustment.RECOVERED_MULTIPLIERS,))
        return bounds._replace(lower=lower)

    def _update_incumbent(self, bounds: CertifiedBounds, is_sparse: bool) -> None:
        if self._best_lower is None or bounds.dual > self._best_lower.bound.value:
            self._best_lower = bounds.lower
        upper = self._best_upper
        if upper is None or bounds.upper.value < upper.value or upper.value == math.inf:
            upper = self._best_upper = bounds.upper
        choices = [(bounds, is_sparse)]
        if self.best is not None:
            choices.append((self.best, self._is_best_sparse))
        # Bounds hold separately, so the best may come from different candidates. Complementarity is of one point.
        if self._certifier.problem.original.is_convex and not (bounds.is_certified or self.is_certified):
            choices.append((CertifiedBounds(self._best_lower, upper, bounds.tol), not self._is_polished))
        self.best, self._is_best_sparse = choices[0] if len(choices) == 1 else min(choices, key=_get_sort_key)


def _get_sort_key(choice: tuple[CertifiedBounds, bool]) -> tuple[bool, bool, bool, float, float]:
    """Order by: certified, w converged, sparse, and then the gap."""
    bounds, is_sparse = choice
    is_certified = bounds.is_certified
    return not is_certified, not bounds.is_w_converged, not (is_certified and is_sparse), bounds.gap, -bounds.dual


def _copy_candidate(problem: PresolvedProblem, candidate: Candidate) -> Candidate | None:
    """Return a validated copy that the backend cannot modify afterwards, or None if a value is not finite."""
    if not isinstance(candidate, Candidate):
        raise TypeError(f"a backend must yield svmqp.Candidate objects, not {type(candidate).__name__}")
    values: dict[str, Any] = {name: getattr(candidate, name) for name in _CANDIDATE_FIELDS}
    arrays = {
        name: _validate_array(problem, name, values[name])
        for name in ("w", *_ROW_FIELDS, *_VARIABLE_FIELDS)
        if values[name] is not None
    }
    if candidate.b is not None:
        arrays["b"] = np.array(candidate.b, dtype=float).ravel()
        if len(arrays["b"]) not in (1, len(problem.form.totals) or 1):
            raise ValueError(f"the candidate's b has {len(arrays['b'])} values, not one for each group")
    if not all(np.isfinite(array).all() for array in arrays.values()):
        return None
    values.update(arrays)
    return Candidate(**values)


def _validate_array(problem: PresolvedProblem, name: str, values: Any) -> Floats:
    """Return a copy of the candidate's field `name`. Values for the user's rows are mapped to presolved rows."""
    array = np.array(values, dtype=float)
    width = problem.form.width if name in _VARIABLE_FIELDS else 1
    expected_length = problem.X.shape[1] if name == "w" else width * len(problem)
    if array.shape == (expected_length,):
        return array
    if name == "w" or array.shape != (width * problem.original.rows,):
        raise ValueError(f"the candidate's {name} has shape {array.shape}, not ({expected_length},)")
    table = array.reshape(-1, width)
    if name in ("slack", "outputs"):  # duplicate rows have the same value, whereas their multipliers add up
        return table[problem.original_rows].ravel()
    return np.column_stack([problem.sum_duplicates(column) for column in table.T]).ravel()
