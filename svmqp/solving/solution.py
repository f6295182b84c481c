"""The result of a solve."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from svmqp.certificate.bounds import compute_relative_gap
from svmqp.certificate.result import Certificate
from svmqp.kernels.gram import Gram
from svmqp.models.model import Model
from svmqp.problems.problem import Problem
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.errors import InputError
from svmqp.utils.imports import import_report_module
from svmqp.utils.tables import format_as_html, format_as_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_AT_BOUND_TOLERANCE = 1e-9


class Status(StrEnum):
    """The outcome of a solve. The certificate decides it, and never the backend.

    Attributes
    ----------
    OPTIMAL
        The gap is at most `tol`, on a convex problem.
    STATIONARY
        The gap is at most `tol`, with an indefinite kernel. The KKT conditions hold, and the optimum has no bounds.
    INFEASIBLE
        A checked witness proves that no margin exists.
    INACCURATE
        The backend stopped before the gap reached `tol`.
    TIME_LIMIT
        The time limit expired before the gap reached `tol`.
    TOO_LARGE
        The backend needs more memory than is available.
    FAILED
        The backend does not apply to the problem, raised an exception, or gave no finite answer.

    Examples
    --------
    >>> import svmqp
    >>> solution = svmqp.solve(svmqp.Problem([[0.0], [2.0]], [0, 1]))
    >>> solution.status == svmqp.Status.OPTIMAL == "optimal"
    True
    """

    OPTIMAL = "optimal"
    STATIONARY = "stationary"
    INFEASIBLE = "infeasible"
    INACCURATE = "inaccurate"
    TIME_LIMIT = "time_limit"
    TOO_LARGE = "too_large"
    FAILED = "failed"

    @property
    def meets_tol(self) -> bool:
        """Whether the gap is at most `tol`."""
        return self in (Status.OPTIMAL, Status.STATIONARY)


class _TimedBounds(NamedTuple):
    seconds: float
    primal: float
    dual: float


class TracePoint(_TimedBounds):
    """The certified bounds of one candidate, as a tuple (seconds, primal, dual).

    `seconds` is on the clock of `Solution.solver_seconds`. `counters` holds the backend's counters at that time, and
    `scores` the observer's scores of the candidate's model.
    """

    counters: Mapping[str, int]
    scores: Mapping[str, float]

    def __new__(
        cls,
        seconds: float,
        primal: float,
        dual: float,
        counters: Mapping[str, int] | None = None,
        scores: Mapping[str, float] | None = None,
    ) -> TracePoint:
        point = super().__new__(cls, seconds, primal, dual)
        point.counters = counters or {}
        point.scores = scores or {}
        return point

    @property
    def gap(self) -> float:
        return compute_relative_gap(self.primal, self.dual)


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """The best solution that a backend found, with its certificate. `solve` returns it.

    Arrays follow the rows of the problem. The certificate and the model's attributes are None if there is no model.

    Attributes
    ----------
    problem : Problem
        The problem that was solved.
    backend : str
        The backend as it was requested, such as "auto" or "dual".
    method : str
        What ran, such as "interior, then smo" or "dual:piqp". `methods` has its parts as a tuple.
    status : Status
        The outcome.
    message : str
        What happened, and what to do next.
    tol : float
        The relative gap that was requested.
    certificate : Certificate or None
        The bounds on the optimum, and the KKT residuals.
    beta : ndarray or None
        The signed multiplier of each row. For two classes it is y α.
    w : ndarray or None
        For the linear kernel, the model is ``X @ w + b``.
    coef : ndarray or None
        For any other kernel, the model is ``K @ coef + b``. For the linear kernel, this is β.
    b : float or None
        The intercept.
    found : mapping of str to float
        The other variables of the kind: "rho" for nu-svc, and "epsilon" for nu-svr.
    divisor : float
        The number by which `w`, `coef` and `b` were divided, which is ρ for nu-svc. β and the bounds were not.
    witness : ndarray or None
        If the status is infeasible, row weights that sum to 1 in each class, and whose two means coincide.
    adjustments : tuple of str
        The steps that svmqp applied to the backend's answer: deriving missing parts, and polishing.
    claim : str
        The backend's own status text. It does not affect `status`.
    claims_optimal : bool or None
        Whether the backend reported convergence. It is None if the backend did not say, or if the time limit expired.
    claim_tolerance : float or None
        The backend's own tolerance for that report, or infinity if it ran at defaults that svmqp does not know.
    seconds : float
        The time for presolve, solving and certification. No time here includes importing or compiling.
    seconds_to_tol : float or None
        The part of `seconds` until the gap first reached `tol`.
    solver_seconds : float or None
        The backend's own time up to the first candidate that met `tol`, or all of it if none did. It includes set-up
        and polishing, and excludes certification. It is None if it was not measured.
    is_self_timed : bool
        Whether `solver_seconds` includes a time that an external program reported itself.
    certification_seconds : float
        The time spent on certifying candidates.
    trace : tuple of (float, float, float)
        The point (seconds, primal, dual) of each candidate, on the clock of `solver_seconds`.
    counters : mapping of str to int
        The backend's counts of its work, such as "iterations".

    Examples
    --------
    >>> import svmqp
    >>> solution = svmqp.solve(svmqp.Problem([[0.0], [2.0], [5.0]], ["no", "yes", "yes"]))
    >>> solution.w.round(6), round(solution.b, 6), solution.support
    (array([1.]), -1.0, array([0, 1]))
    >>> solution.predict([[3.0]]).tolist()
    ['yes']
    """

    problem: Problem
    backend: str
    method: str
    status: Status
    message: str
    tol: float
    seconds: float
    claim: str = ""
    claims_optimal: bool | None = None
    trace: tuple[TracePoint, ...] = ()
    counters: Mapping[str, int] = field(default_factory=dict)
    certificate: Certificate | None = None
    beta: Floats | None = None
    w: Floats | None = None
    coef: Floats | None = None
    b: float | None = None
    found: Mapping[str, float] = field(default_factory=dict)
    divisor: float = 1.0
    adjustments: tuple[str, ...] = ()
    seconds_to_tol: float | None = None
    witness: Floats | None = None
    solver_seconds: float | None = None
    claim_tolerance: float | None = None
    is_self_timed: bool = False
    certification_seconds: float = 0.0
    methods: tuple[str, ...] = ()

    @cached_property
    def alpha(self) -> Floats | None:
        """The unsigned multiplier of each row. It is negative only where a backend gave one of the wrong sign."""
        if self.beta is None:
            return None
        if self.problem.kind.task == "regression":
            return np.abs(self.beta)
        return self.problem.y * self.beta + 0.0  # adding zero turns -0.0 into 0.0

    @property
    def support(self) -> Indices:
        """The indices of the rows with α > 0."""
        return np.arange(0) if self.alpha is None else np.flatnonzero(self.alpha > 0)

    @property
    def bounded(self) -> Indices:
        """The indices of the support vectors whose multipliers are at their bounds, and which may have a loss."""
        support = self.support
        if self.beta is None:
            return support
        form = self.problem.form
        bounds = np.where(self.beta > 0, form.sum_by_row(form.hi), form.sum_by_row(form.lo))[support]
        return support[np.abs(self.beta[support]) >= np.abs(bounds) * (1 - _AT_BOUND_TOLERANCE)]

    @property
    def free(self) -> Indices:
        """The indices of the other support vectors, which lie exactly on the margin or on the edge of the tube."""
        return np.setdiff1d(self.support, self.bounded)

    @property
    def margin(self) -> float | None:
        """1/‖w‖: the distance from the decision boundary to either margin, in feature space."""
        if self.certificate is None:
            return None
        return self.divisor / self.certificate.w_norm if self.certificate.w_norm else np.inf

    @cached_property
    def outputs(self) -> Floats:
        """The decision function on the training rows."""
        return self.decision_function(self.problem.X)

    @property
    def slacks(self) -> Floats:
        """How far each row violates its margin or tube, such as ξ = max(0, 1 − y f(x)) for svc."""
        form = self.problem.form
        group_offset = self.found.get("epsilon", -self.found.get("rho", 0.0)) / self.divisor
        residuals = form.targets - form.repeat_by_variable(self.outputs) - group_offset * (1 - 2 * form.groups)
        has_loss = np.where(residuals > 0, form.hi > 0, form.lo < 0)
        return form.sum_by_row(np.where(has_loss, np.abs(residuals), 0.0))

    @cached_property
    def model(self) -> Model:
        """The trained model alone, without the training data."""
        if self.coef is None or self.beta is None or self.b is None:
            raise InputError(f"There is no model, because the status is {self.status}: {self.message}")
        training_set = TrainingSet.from_problem(self.problem)
        rows = training_set.subproblems.rows
        w = None if self.w is None else self.w[None]
        return training_set.build_model(self.coef[rows], self.beta[rows], np.array([self.b]), w, self.certificate)

    def decision_function(self, X: Any) -> Floats:
        """Compute the decision values of new rows.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows, as for `predict`.

        Returns
        -------
        ndarray
            f(x) for each row.
        """
        return self.model.decision_function(X)

    def compute_decision_bounds(self, X: Any, diagonal: Any = None) -> tuple[Floats, Floats]:
        """Bound the decision values of the exact optimum at new rows.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows, as for `predict`.
        diagonal : array-like of shape (n_rows,), optional
            k(x, x) for each row. A precomputed kernel requires it.

        Returns
        -------
        lower, upper : ndarray
            The bounds for each row.
        """
        return self.model.compute_decision_bounds(X, diagonal)

    def predict(self, X: Any) -> np.ndarray:
        """Predict new rows.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            Rows with the problem's columns. With a precomputed kernel, one column for each training row.

        Returns
        -------
        ndarray
            For each row: its label, its target, or +1 for an inlier and −1 for an outlier.
        """
        return self.model.predict(X)

    def to_dict(self) -> dict[str, Any]:
        """Convert everything but the arrays to plain values.

        Returns
        -------
        dict
            The status, the bounds, the times and the counts of support vectors. A missing value is None.
        """
        certificate_keys = ("primal", "dual", "gap", "w_radius", "rounding", "b_interval", "kkt", "assumptions")
        certificate = {} if self.certificate is None else self.certificate.to_dict()
        has_model = self.certificate is not None
        return {
            "backend": self.backend,
            "method": self.method,
            "status": str(self.status),
            **{key: certificate.get(key) for key in certificate_keys},
            "tol": self.tol,
            "seconds": self.seconds,
            "solver_seconds": self.solver_seconds,
            "certification_seconds": self.certification_seconds,
            "b": self.b,
            **self.found,
            "margin": self.margin,
            "support_vectors": len(self.support) if has_model else None,
            "free": len(self.free) if has_model else None,
            "bounded": len(self.bounded) if has_model else None,
            "claim": self.claim,
            "claims_optimal": self.claims_optimal,
            "claim_tolerance": self.claim_tolerance,
            "is_self_timed": self.is_self_timed,
            "adjustments": list(self.adjustments),
            "counters": dict(self.counters),
            "message": self.message,
        }

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the model and its support vectors. With more than two features, plot a summary.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, new axes are created.

        Returns
        -------
        matplotlib.axes.Axes
            The axes.
        """
        return import_report_module("plots").plot_solution(self, ax)

    def __str__(self) -> str:
        return format_as_text(import_report_module("display").build_solution_blocks(self))

    def _repr_html_(self) -> str:
        return format_as_html(import_report_module("display").build_solution_blocks(self))

    def __repr__(self) -> str:
        gap = "" if self.certificate is None else f", gap {self.certificate.gap:.1e}"
        return f"<Solution by {self.method}: {self.status}{gap}, {self.seconds:.3g} s>"


class ErrorBounds(NamedTuple):
    """Bounds on the distance between a solution and the optimum, before any division by ρ."""

    w: float
    intercept: float
    """It applies to each end of the interval of optimal intercepts, and to each training row's w·φ(x)."""

    def divide_by(self, divisor: float, norm: float, b: float) -> ErrorBounds:
        """Return the bounds for the model divided by ρ = `divisor`, which has the same error as an intercept."""
        if divisor == 1:
            return self
        min_divisor = divisor - self.intercept
        if min_divisor <= 0:
            return ErrorBounds(math.inf, math.inf)
        relative_error = self.intercept / divisor
        w_error = (self.w + relative_error * norm) / min_divisor
        return ErrorBounds(w_error, (self.intercept + relative_error * abs(b)) / min_divisor)


def compute_error_bounds(solution: Solution) -> ErrorBounds:
    """Apply ‖w − w*‖ ≤ √(2 (primal − dual)). An output, and so the optimal b, moves by at most ‖φ(x)‖ times that."""
    problem = solution.problem
    certificate = solution.certificate
    if certificate is None or certificate.primal == math.inf:
        return ErrorBounds(math.inf, math.inf)
    radius = math.sqrt(2 * max(certificate.primal - certificate.dual, 0))
    row_norms = Gram(problem.kernel, problem.X, is_conditional=problem.definiteness.is_conditional).row_norms
    return ErrorBounds(radius, radius * float(row_norms[problem.weights > 0].max()))
