"""Solving one problem with several backends, and checking that their solutions agree."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from svmqp.backends.registry import BrokenPluginError, get_backend
from svmqp.certificate.outputs import KernelEvaluator
from svmqp.problems.presolve import PresolvedProblem
from svmqp.problems.problem import Problem
from svmqp.solving.api import solve
from svmqp.solving.solution import Solution, Status
from svmqp.utils.arrays import Indices
from svmqp.utils.errors import InputError
from svmqp.utils.imports import import_report_module
from svmqp.utils.summation import UNIT_ROUNDOFF
from svmqp.utils.tables import format_as_html, format_as_text

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

DEFAULT_BACKENDS = ("primal", "dual", "smo")
_REGRESSION_TOLERANCE = 1e-2
"""Two predicted targets count as equal within this fraction of the targets' standard deviation."""


@dataclass(frozen=True)
class Pair:
    """The differences between two solutions. Each w is within √(2 (primal − dual)) of the optimal w."""

    first: str
    second: str
    distance: float
    """‖w₁ − w₂‖"""
    allowed: float
    """√(2 g₁) + √(2 g₂) for the absolute gaps g, plus the rounding error in `distance`."""
    intervals_overlap: bool
    b_difference: float
    alpha_difference: float
    """The largest difference, relative to the largest α. α need not be unique, so this does not affect `agree`."""
    support_difference: int
    """The number of rows that are support vectors of only one solution."""
    differing_predictions: int
    """The number of training rows on which the predictions differ."""
    differences_within_gaps: bool | None = None
    """Whether the two solutions' decision bounds overlap on all of those rows. None if there are none to compare."""

    @property
    def agree(self) -> bool:
        return self.intervals_overlap and self.distance <= self.allowed


def check_agreement(statuses: set[Status], pairs: Sequence[Pair]) -> bool:
    """Return whether all solutions are infeasible, or all are optimal and every pair agrees."""
    return statuses == {Status.INFEASIBLE} or (statuses == {Status.OPTIMAL} and all(pair.agree for pair in pairs))


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The solutions of several backends to one problem. `compare` returns it.

    Parameters
    ----------
    problem : Problem
        The problem that was solved.
    solutions : mapping of str to Solution
        The solution of each backend, by its label.

    Examples
    --------
    >>> import svmqp
    >>> problem = svmqp.Problem([[0.0], [2.0], [5.0]], [0, 1, 1])
    >>> solutions = {"loose": svmqp.solve(problem, tol=1e-2), "tight": svmqp.solve(problem, tol=1e-9)}
    >>> svmqp.Comparison(problem, solutions).agree
    True
    """

    problem: Problem
    solutions: Mapping[str, Solution]

    @cached_property
    def pairs(self) -> tuple[Pair, ...]:
        """The differences between every two solutions that have a finite gap. An indefinite kernel has none."""
        if not self.problem.is_convex:
            return ()
        labels = [
            label
            for label, solution in self.solutions.items()
            if solution.certificate is not None and solution.certificate.gap < math.inf
        ]
        return tuple(self._compare_pair(first, second) for first, second in combinations(labels, 2))

    @property
    def agree(self) -> bool:
        """Whether all solutions are optimal and as close as their gaps require, or all are proved infeasible."""
        return check_agreement({solution.status for solution in self.solutions.values()}, self.pairs)

    @property
    def verdict(self) -> str:
        """The outcome in one sentence."""
        solutions = self.solutions.values()
        if not self.agree:
            reasons = [
                f"{label} is {solution.status}"
                for label, solution in self.solutions.items()
                if solution.status != Status.OPTIMAL
            ]
            reasons += [
                f"{pair.first} and {pair.second} differ by more than their gaps allow"
                for pair in self.pairs
                if not pair.agree
            ]
            if not self.problem.is_convex:
                reasons.append("the kernel is not positive semi-definite, so stationary points may differ")
            return f"No agreement is proved: {'; '.join(reasons)}."
        subject = {1: "The backend", 2: "Both backends"}.get(len(solutions), f"All {len(solutions)} backends")
        if all(solution.status == Status.INFEASIBLE for solution in solutions):
            margin = "hard margin" if self.problem.is_hard else "margin"
            return f"{subject} ended infeasible: it is proved that no {margin} exists."
        outcome = f"{subject} closed the gap to {max(solution.tol for solution in solutions):g}"
        return f"{outcome}, and their solutions agree." if len(solutions) > 1 else f"{outcome}."

    def to_dict(self) -> dict[str, Any]:
        """Convert the comparison to plain values.

        Returns
        -------
        dict
            The keys are "problem", "solutions", "pairs", "agree" and "verdict".
        """
        return {
            "problem": self.problem.to_dict(),
            "solutions": [solution.to_dict() | {"backend": label} for label, solution in self.solutions.items()],
            "pairs": [asdict(pair) | {"agree": pair.agree} for pair in self.pairs],
            "agree": self.agree,
            "verdict": self.verdict,
        }

    def to_frame(self) -> pd.DataFrame:
        """Convert the solutions to a table.

        Returns
        -------
        pandas.DataFrame
            One row for each backend, with the keys of `Solution.to_dict` and a column for each KKT residual.
        """
        import pandas as pd

        rows = []
        for row in self.to_dict()["solutions"]:
            residuals = row.pop("kkt") or {}
            rows.append(row | residuals)
        return pd.DataFrame(rows)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot each backend's gap against its solver time. Pass ``trace=True`` to `compare` for whole curves.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, new axes are created.

        Returns
        -------
        matplotlib.axes.Axes
            The axes.
        """
        return import_report_module("plots").plot_convergence(self.solutions, ax)

    def __str__(self) -> str:
        return format_as_text(import_report_module("display").build_comparison_blocks(self))

    def _repr_html_(self) -> str:
        return format_as_html(import_report_module("display").build_comparison_blocks(self))

    def __repr__(self) -> str:
        return f"<Comparison: {self.verdict}>"

    @cached_property
    def _presolved(self) -> PresolvedProblem:
        return PresolvedProblem(self.problem)

    def _compare_pair(self, first_label: str, second_label: str) -> Pair:
        first = self.solutions[first_label]
        second = self.solutions[second_label]
        assert first.certificate is not None
        assert second.certificate is not None
        certificates = first.certificate, second.certificate
        distance, distance_error = self._compute_distance(first, second)
        radii = [math.sqrt(2 * max(certificate.primal - certificate.dual, 0)) for certificate in certificates]
        betas = np.array([first.beta, second.beta])
        differing_rows = self._find_differing_rows(first, second)
        return Pair(
            first_label,
            second_label,
            distance,
            allowed=sum(radii) + distance_error,
            intervals_overlap=max(each.dual for each in certificates) <= min(each.primal for each in certificates),
            b_difference=abs(first.model.b[0] - second.model.b[0]),
            alpha_difference=float(np.ptp(betas, axis=0).max() / (np.abs(betas).max() or 1)),
            support_difference=len(np.setxor1d(first.support, second.support)),
            differing_predictions=len(differing_rows),
            differences_within_gaps=self._check_decision_bounds(first, second, differing_rows),
        )

    def _find_differing_rows(self, first: Solution, second: Solution) -> Indices:
        has_weight = self.problem.weights > 0
        if self.problem.kind.task == "regression":
            tolerance = _REGRESSION_TOLERANCE * (self.problem.y[has_weight].std() or 1)
            differs = np.abs(first.outputs - second.outputs) > tolerance
        else:
            differs = (first.outputs > 0) != (second.outputs > 0)
        return np.flatnonzero(differs & has_weight)

    def _check_decision_bounds(self, first: Solution, second: Solution, rows: Indices) -> bool | None:
        """Both solutions' intervals contain the optimum's value, so they must overlap."""
        if not rows.size or self.problem.definiteness.is_conditional:
            return None
        X = self.problem.X[rows]
        diagonal = self.problem.X.diagonal()[rows] if self.problem.kernel.is_precomputed else None
        first_lower, first_upper = first.compute_decision_bounds(X, diagonal)
        second_lower, second_upper = second.compute_decision_bounds(X, diagonal)
        return bool(((first_lower <= second_upper) & (second_lower <= first_upper)).all())

    def _compute_distance(self, first: Solution, second: Solution) -> tuple[float, float]:
        """Return ‖w₁ − w₂‖, and an allowance for its rounding error."""
        first_weights = self._get_certified_weights(first)
        second_weights = self._get_certified_weights(second)
        if self.problem.is_linear:
            distance = float(np.linalg.norm(first_weights - second_weights))
            return distance, 4 * UNIT_ROUNDOFF * float(np.linalg.norm(first_weights))
        presolved = self._presolved
        difference = presolved.sum_duplicates(first_weights) - presolved.sum_duplicates(second_weights)
        evaluation = KernelEvaluator(presolved).evaluate_model(difference)
        squared_distance = max(evaluation.squared_norm, 0)
        distance = math.sqrt(squared_distance)
        merge_error = (
            8 * UNIT_ROUNDOFF * float(presolved.sum_duplicates(np.abs(first_weights)) @ presolved.gram.row_norms)
        )
        return distance, math.sqrt(squared_distance + evaluation.squared_norm_error) - distance + merge_error

    def _get_certified_weights(self, solution: Solution) -> np.ndarray:
        """Return w or coef at the scale of the primal bound: divided by a hard margin's minimum, but not by ρ."""
        weights = np.asarray(solution.w if self.problem.is_linear else solution.coef)
        if not self.problem.is_hard:
            return weights * solution.divisor
        min_margin = (self.problem.y * solution.outputs)[self.problem.weights > 0].min()
        return weights / min_margin if abs(min_margin - 1) > solution.tol else weights


def compare(
    problem: Problem,
    backends: Sequence[Any] | Mapping[str, Any] = DEFAULT_BACKENDS,
    tol: float = 1e-6,
    time_limit: float | None = None,
    *,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    threads: int | None = None,
    trace: bool = False,
) -> Comparison:
    """Solve a problem with each backend in turn, and check that their solutions agree.

    Parameters
    ----------
    problem : Problem
        The problem to solve.
    backends : sequence or mapping, default=("primal", "dual", "smo")
        Names or `Backend` objects, or a mapping from a label to each.
    tol : float, default=1e-6
        The relative duality gap that each backend must reach.
    time_limit : float, optional
        The time limit for each backend, in seconds.
    options : mapping, optional
        The options of each backend, by its name or label.
    threads : int, optional
        The number of threads. By default, all cores are used.
    trace : bool, default=False
        Whether to certify intermediate iterates too, for convergence curves.

    Returns
    -------
    Comparison
        All solutions. If one backend fails, the others still run.

    Examples
    --------
    >>> import svmqp
    >>> svmqp.compare(svmqp.Problem([[0.0], [2.0], [5.0]], [0, 1, 1])).verdict
    'All 3 backends closed the gap to 1e-06, and their solutions agree.'
    """
    backend_by_label = _label_backends(backends)
    options = options or {}
    for label in options:
        if label not in backend_by_label:
            raise InputError(f"options has {label!r}, which is not among the backends {list(backend_by_label)}.")
    for label, backend in backend_by_label.items():  # an invalid name is rejected before any backend runs
        with suppress(BrokenPluginError):
            get_backend(backend, options.get(label))
    solutions = {
        label: solve(problem, backend, tol, time_limit, options=options.get(label), threads=threads, trace=trace)
        for label, backend in backend_by_label.items()
    }
    return Comparison(problem, solutions)


def _label_backends(backends: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(backends, str):
        backends = backends.split(",")
    if not backends:
        raise InputError("There is nothing to compare: name at least one backend.")
    if isinstance(backends, Mapping):
        return dict(backends)
    backend_by_label = {}
    for backend in backends:
        if isinstance(backend, type):
            label = backend.__name__.lower()
        else:
            label = getattr(backend, "name", str(backend).strip())
        if label in backend_by_label:
            raise InputError(f"The backend {label} is listed twice; to compare settings, map a label to each backend.")
        backend_by_label[label] = backend
    return backend_by_label
