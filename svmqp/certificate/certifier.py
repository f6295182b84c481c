"""From a candidate to certified bounds. The certifier only evaluates: it trusts no claim, and alters no answer."""

import math
from enum import Enum
from typing import NamedTuple

import numpy as np

from svmqp.certificate.bounds import (
    Bound,
    ModelEvaluation,
    Offset,
    bound_delivered_model,
    compute_dual_bound,
    compute_min_margin,
    compute_primal_bound,
    compute_relative_gap,
    is_gap_mostly_rounding,
    meets_tolerance,
)
from svmqp.certificate.enclosure import (
    UNBOUNDED,
    Enclosure,
    bound_optimal_intercepts,
    bound_w_distance,
    build_enclosure,
)
from svmqp.certificate.intercepts import (
    find_intercept_intervals,
    find_intercepts,
    find_intercepts_with_mean,
    select_intercepts,
)
from svmqp.certificate.kkt import compute_kkt_residuals
from svmqp.certificate.outputs import OutputEvaluator, create_evaluator
from svmqp.certificate.result import (
    MAX_RELATIVE_W_ERROR,
    Candidate,
    Certificate,
    build_certificate,
    compute_relative_radius,
)
from svmqp.problems.presolve import PresolvedProblem
from svmqp.problems.standard_form import StandardForm, restore_feasibility
from svmqp.utils.arrays import Floats
from svmqp.utils.parallel.deadline import Deadline
from svmqp.utils.parallel.threads import serial_blas
from svmqp.utils.summation import SAFETY_FACTOR

_CHEAP_EXTENDED_SECONDS = 0.5
_MAX_EXTENDED_SECONDS = 20
_EMPTY = np.empty(0)


class Adjustment(Enum):
    """A step that svmqp applied to a backend's answer. The value is its description in `Solution.adjustments`."""

    DERIVED_MODEL = "derived the model from the multipliers"
    DERIVED_INTERCEPT = "derived b from w"
    NORMALIZED_MARGIN = "divided the model by its least margin"
    RECOVERED_MULTIPLIERS = "fitted the multipliers to w"
    RESTORED_FEASIBILITY = "made the multipliers feasible"
    REPLACED_INTERCEPT = "replaced b by the best for w"
    SNAPPED_MULTIPLIERS = "snapped multipliers to their bounds"
    REFITTED_MULTIPLIERS = "refitted the free multipliers"
    REFINED_ON_FACE = "solved for the free multipliers exactly"
    SCALED_MODEL = "scaled the model to absorb rounding error"


class DualPoint(NamedTuple):
    """Multipliers, and the lower bound that they prove."""

    beta: Floats
    """The multipliers as they were given."""
    feasible: Floats
    """The multipliers after restoring feasibility. `evaluation` and `bound` are for these."""
    evaluation: ModelEvaluation
    bound: Bound
    is_extended: bool
    """Whether `evaluation` is in extended precision."""
    adjustments: tuple[Adjustment, ...] = ()


class PrimalPoint(NamedTuple):
    """A model, and the upper bound that it proves."""

    evaluation: ModelEvaluation
    intercepts: Floats
    """One for each group, on the centred rows and targets."""
    b: float
    """The mean of the intercepts, on the user's rows and targets."""
    b_interval: tuple[float, float]
    bound: Bound
    candidate: Candidate
    backend_objective: float = -math.inf
    """The objective of the backend's own w, if that is on explicit features and the model only represents it."""
    adjustments: tuple[Adjustment, ...] = ()

    @property
    def value(self) -> float:
        return max(self.bound.value, self.backend_objective)


class CertifiedBounds(NamedTuple):
    """A lower and an upper bound, which may come from different candidates."""

    lower: DualPoint
    upper: PrimalPoint
    tol: float

    @property
    def primal(self) -> float:
        """The model's objective; or the larger of that and the backend's own, if the larger misses `tol`."""
        upper = self.upper
        return upper.bound.value if compute_relative_gap(upper.value, self.dual) <= self.tol else upper.value

    @property
    def dual(self) -> float:
        return self.lower.bound.value

    @property
    def gap(self) -> float:
        return compute_relative_gap(self.primal, self.dual)

    @property
    def is_certified(self) -> bool:
        return meets_tolerance(self.primal, self.dual, self.tol)

    @property
    def rounding(self) -> float:
        return self.upper.bound.rounding + self.lower.bound.rounding

    @property
    def is_limited_by_rounding(self) -> bool:
        return is_gap_mostly_rounding(self.primal, self.dual, self.rounding)

    @property
    def w_radius(self) -> float:
        return compute_relative_radius(self.primal, self.dual, math.sqrt(max(self.upper.evaluation.squared_norm, 0)))

    @property
    def is_w_converged(self) -> bool:
        return self.is_certified and self.w_radius <= MAX_RELATIVE_W_ERROR

    @property
    def adjustments(self) -> tuple[Adjustment, ...]:
        return tuple(dict.fromkeys(self.lower.adjustments + self.upper.adjustments))

    def with_adjustments(
        self, to_multipliers: tuple[Adjustment, ...] = (), to_model: tuple[Adjustment, ...] = ()
    ) -> CertifiedBounds:
        """Return these bounds with earlier adjustments prepended to their records."""
        lower = self.lower._replace(adjustments=to_multipliers + self.lower.adjustments)
        upper = self.upper._replace(adjustments=to_model + self.upper.adjustments)
        return CertifiedBounds(lower, upper, self.tol)


class Certifier:
    """Computes bounds for the candidates of one presolved problem.

    `is_b_centred` is False if a candidate's b applies to the user's rows and targets, and not to the presolved ones.
    """

    def __init__(
        self,
        problem: PresolvedProblem,
        tol: float,
        deadline: Deadline | None = None,
        evaluator: OutputEvaluator | None = None,
        *,
        is_b_centred: bool = True,
    ) -> None:
        self.problem = problem
        self.tol = float(tol)
        self.evaluator = evaluator or create_evaluator(problem)
        self._deadline = deadline or Deadline()
        self._is_b_centred = is_b_centred

    @serial_blas
    def __call__(self, candidate: Candidate) -> CertifiedBounds:
        """Compute the bounds in float64, and again in extended precision if rounding keeps them apart."""
        bounds = self.compute_bounds(candidate)
        return self.compute_bounds(candidate, is_extended=True) if self.needs_extended_precision(bounds) else bounds

    def compute_bounds(self, candidate: Candidate, is_extended: bool = False) -> CertifiedBounds:
        """Compute both bounds. What the candidate lacks is derived: w from β, β from coef, and b from w."""
        beta = self.get_multipliers(candidate)
        lower = self.bound_dual(np.zeros(len(self.problem.form.lo)) if beta is None else beta, is_extended)
        evaluation = self._evaluate_candidate_model(candidate, lower, is_extended)
        return CertifiedBounds(lower, self.bound_primal(evaluation, candidate), self.tol)

    def get_multipliers(self, candidate: Candidate) -> Floats | None:
        """Return the candidate's β, or None if it has only w."""
        form = self.problem.form
        if candidate.beta is not None:
            return candidate.beta
        if candidate.alpha is not None:
            return candidate.alpha * form.signs
        return None if candidate.coef is None else form.split_coef(candidate.coef)

    def bound_dual(self, beta: Floats, is_extended: bool = False) -> DualPoint:
        """Compute the lower bound that `beta` proves once it is made feasible."""
        form = self.problem.form
        feasible = restore_feasibility(form, beta, False)
        evaluation = self.evaluator.evaluate_multipliers(form.sum_by_row(feasible), is_extended)
        if not evaluation.weights.any() and form.is_homogeneous and form.has_cancelling_variables:
            bound = Bound(0.0, 0.0)  # some β with w = 0 is exactly feasible
        else:
            bound = compute_dual_bound(form, feasible, evaluation, self.problem.gram.row_norms)
        return DualPoint(beta, feasible, evaluation, bound, is_extended)

    def bound_primal(self, evaluation: ModelEvaluation, candidate: Candidate) -> PrimalPoint:
        """Compute the upper bound for the evaluated w, with the candidate's b if it has one."""
        problem = self.problem
        form = problem.form
        offset = self.evaluator.compute_offset(evaluation.weights)
        intervals = find_intercept_intervals(form, evaluation.outputs, evaluation.errors)
        if candidate.b is None:
            intercepts = select_intercepts(intervals)
            b = _to_user_b(intercepts, offset)
        elif self._is_b_centred:
            intercepts = _complete_intercepts(form, evaluation, candidate.b)
            b = _to_user_b(intercepts, offset)
        else:
            b = float(candidate.b)
            intercepts = _complete_intercepts(form, evaluation, b - offset.high - offset.low)

        if problem.original.kind.divides_model(intercepts):
            w_error, row_norms = self.evaluator.bound_weight_rounding(evaluation)
        else:
            w_error = 0.0
            row_norms = problem.gram.row_norms
        intercepts, bound = bound_delivered_model(form, evaluation, row_norms, intercepts, b, offset, w_error)
        may_be_zero = 0 < bound.value <= 2 * bound.rounding and not evaluation.weights.any()
        if may_be_zero and problem.has_zero_objective(b):
            bound = Bound(0.0, 0.0)
        b_interval = _to_user_b(intervals[:, 0], offset), _to_user_b(intervals[:, 1], offset)
        backend_objective = self._compute_backend_objective(candidate)
        return PrimalPoint(evaluation, intercepts, b, b_interval, bound, candidate, backend_objective)

    def needs_extended_precision(self, bounds: CertifiedBounds, scaling_cost: float = 0.0) -> bool:
        """Return whether extended precision could help `bounds` to meet tol, in an affordable time.

        `scaling_cost` is what was added to the objective to absorb rounding error.
        """
        if bounds.is_w_converged or not 0 < abs(bounds.primal) < math.inf:
            return False
        rounding = bounds.rounding + scaling_cost + self._estimate_intercept_cost(bounds)
        relative_rounding = rounding / abs(bounds.primal)
        if not (relative_rounding > self.tol / 20 and bounds.gap < 2 * self.tol + 4 * relative_rounding):
            return False
        # While rounding leaves half of tol, more iterations of the backend are usually cheaper.
        max_seconds = _MAX_EXTENDED_SECONDS if relative_rounding > self.tol / 2 else _CHEAP_EXTENDED_SECONDS
        seconds = 3 * self.evaluator.estimate_extended_seconds(bounds.upper.evaluation.weights)
        return seconds < min(max_seconds, self._deadline.remaining + 0.2)

    def _estimate_intercept_cost(self, bounds: CertifiedBounds) -> float:
        """Estimate what the objective pays for each group's b, which moves to absorb the errors of the outputs."""
        form = self.problem.form
        if not form.totals.any():
            return 0.0
        support_errors = form.repeat_by_variable(bounds.upper.evaluation.errors)[bounds.lower.feasible != 0]
        return float(np.abs(form.totals).sum() * support_errors.mean())

    def estimate_extended_seconds(self, bounds: CertifiedBounds) -> float:
        """Estimate the time that a candidate near `bounds` needs in extended precision. It is 0 if they needed none."""
        if not bounds.lower.is_extended:
            return 0.0
        return self.evaluator.estimate_extended_seconds(bounds.upper.evaluation.weights)

    @serial_blas
    def issue_certificate(
        self,
        bounds: CertifiedBounds,
        original_multipliers: tuple[StandardForm, Floats] | None = None,
        model_scale: float | None = None,
    ) -> Certificate:
        """Return the certificate of `bounds`, with the KKT residuals of the answer as it was given.

        `original_multipliers` is the standard form of the user's own rows and β for it, if β was given that way.
        `model_scale` times the user's model is the one that was evaluated; by default it is the kind's divisor.
        """
        original = self.problem.original
        upper = bounds.upper
        if original.is_hard and bounds.primal < math.inf:
            w_norm = math.sqrt(2 * upper.bound.value)  # of the model divided by its minimum margin
        else:
            w_norm = math.sqrt(max(upper.evaluation.squared_norm, 0))
        divisor = original.kind.read(upper.intercepts).divisor
        return build_certificate(
            original.kind,
            original.is_hard,
            original.intercept,
            original.assumptions,
            primal=bounds.primal,
            dual=bounds.dual,
            rounding=bounds.rounding,
            w_norm=w_norm,
            b_interval=upper.b_interval,
            divisor=divisor,
            residuals=self._compute_residuals(bounds, original_multipliers),
            enclosure=self._build_enclosure(bounds, model_scale or divisor),
            is_convex=original.is_convex,
        )

    def _evaluate_candidate_model(self, candidate: Candidate, lower: DualPoint, is_extended: bool) -> ModelEvaluation:
        problem = self.problem
        if problem.is_linear and candidate.w is not None:
            return self.evaluator.evaluate_model(candidate.w, is_extended)
        coef = problem.form.sum_by_row(lower.beta) if candidate.coef is None else candidate.coef
        is_evaluated = np.array_equal(coef, problem.form.sum_by_row(lower.feasible))
        if not problem.is_linear:
            return lower.evaluation if is_evaluated else self.evaluator.evaluate_model(coef, is_extended)
        # A linear model is the rounded w itself, whose norm is known better than that of the sum it came from.
        w = lower.evaluation.weights if is_evaluated else problem.X.T @ coef
        return self.evaluator.evaluate_model(w, is_extended)

    def _compute_backend_objective(self, candidate: Candidate) -> float:
        if candidate.outputs is None or candidate.norm2 is None:
            return -math.inf
        form = self.problem.form
        evaluation = ModelEvaluation(_EMPTY, candidate.outputs, np.zeros(len(self.problem)), candidate.norm2, 0.0)
        if candidate.b is None:
            intercepts = find_intercepts(form, evaluation.outputs, evaluation.errors)
        else:
            intercepts = _complete_intercepts(form, evaluation, candidate.b)
        return compute_primal_bound(form, evaluation, intercepts).value

    def _compute_residuals(
        self, bounds: CertifiedBounds, original_multipliers: tuple[StandardForm, Floats] | None
    ) -> Floats:
        problem = self.problem
        model = bounds.upper.evaluation
        row_norms = problem.gram.row_norms
        form, beta = original_multipliers or (problem.form, bounds.lower.beta)
        if original_multipliers is None:
            w_mismatch = self._compute_w_mismatch(model, form.sum_by_row(beta), bounds.lower)
        else:
            w_mismatch = self._compute_w_mismatch(model, problem.sum_duplicates(form.sum_by_row(beta)), bounds.lower)
            model = model._replace(outputs=problem.expand_rows(model.outputs))
            row_norms = problem.expand_rows(row_norms)
        candidate = bounds.upper.candidate
        slack = _EMPTY if candidate.slack is None else candidate.slack
        mu = _EMPTY if candidate.mu is None else candidate.mu
        objective = abs(bounds.primal) if bounds.primal < math.inf else max(abs(bounds.dual), model.squared_norm / 2)
        intercepts = bounds.upper.intercepts
        return compute_kkt_residuals(form, beta, model, intercepts, row_norms, slack, mu, w_mismatch, objective)

    def _compute_w_mismatch(self, model: ModelEvaluation, coef: Floats, lower: DualPoint) -> float:
        """Return ‖w − Σ coef φ(x)‖."""
        is_evaluated = np.array_equal(coef, self.problem.form.sum_by_row(lower.feasible))
        expansion = lower.evaluation if is_evaluated else self.evaluator.evaluate_multipliers(coef)
        difference = model.weights - expansion.weights
        if self.problem.is_linear:
            return math.sqrt(difference @ difference)
        return math.sqrt(abs(difference @ (model.outputs - expansion.outputs)))

    def _build_enclosure(self, bounds: CertifiedBounds, model_scale: float) -> Enclosure | None:
        problem = self.problem
        if problem.gram.is_conditional or not problem.original.is_convex:  # the rows have no norm in feature space
            return None
        upper = bounds.upper
        model = upper.evaluation
        gap = upper.bound.value - bounds.dual
        if not gap < math.inf:
            return UNBOUNDED
        radius = bound_w_distance(upper.bound.value, bounds.dual)
        if problem.is_hard:  # the upper bound is for the model divided by its minimum margin
            margin, margin_bound = compute_min_margin(problem.form, model, upper.intercepts[0])
            max_change = max(abs(1 - 1 / margin_bound), abs(1 - 1 / (2 * margin - margin_bound)))
            radius += SAFETY_FACTOR * max_change * math.sqrt(abs(model.squared_norm) + model.squared_norm_error)
        intercept_bounds = bound_optimal_intercepts(
            problem.form, bounds.lower.feasible, model.outputs, model.errors, problem.gram.row_norms, radius, gap
        )
        return build_enclosure(
            problem.original.kind, upper.intercepts, intercept_bounds, radius, model_scale, self.evaluator.centre_norm
        )


def _to_user_b(intercepts: Floats, offset: Offset) -> float:
    """Return the mean of the centred `intercepts`, on the user's rows and targets."""
    return offset.high + (offset.low + float(intercepts[0] + intercepts[-1]) / 2)  # there are at most two groups


def _complete_intercepts(form: StandardForm, evaluation: ModelEvaluation, b: float | Floats) -> Floats:
    """Return one intercept for each group: those in `b`, or the best ones whose mean is `b`."""
    given = np.array(b, float).ravel()
    if len(given) == len(form.totals):
        return given
    return find_intercepts_with_mean(form, evaluation.outputs, evaluation.errors, float(given[0]))
