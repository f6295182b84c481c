"""Evaluation of a model's outputs on the training rows and of its norm, each with a bound on its rounding error."""

import math
from functools import cached_property

import numpy as np

from svmqp.certificate.bounds import (
    ModelEvaluation,
    Offset,
    build_kernel_evaluation,
    rescale_evaluation,
    update_outputs,
    widen_errors,
)
from svmqp.certificate.intercepts import find_intercepts
from svmqp.certificate.linear_outputs import LinearEvaluator
from svmqp.kernels import double_double
from svmqp.kernels.psd_check import build_indefinite_error
from svmqp.kernels.rounding import bound_output_errors
from svmqp.problems.presolve import PresolvedProblem
from svmqp.utils.arrays import Floats, Indices, Mask
from svmqp.utils.summation import (
    GAMMA_1,
    SAFETY_FACTOR,
    UNIT_ROUNDOFF,
    compute_compensated_sum,
)

_POSTSOLVE_ROUNDING_COUNT = 6
"""The operations that distribute one coefficient over equal rows."""
_MIN_SCREENED_NANOSECONDS = 2e6
"""An evaluation that costs less than this computes every row in float64."""
_FLOAT32_SAMPLE_ROWS = 64
_CLEARANCE = 1.25
"""A row keeps an inexact output if it is beyond the margin by this multiple of its error. That affects only speed."""
_TYPICAL_EDGE_QUANTILE = 0.9
"""The support vector at this quantile is near the margin, even for multipliers that are far from the optimum."""
_MAX_SCREENED_RESCALING = 1e-3
"""Screened rows are beyond the margin only within this relative change of the scale at which they were screened."""
_MAX_UPDATE_DRIFT = 3
"""The total relative size of incremental updates after which their errors call for a full evaluation."""
_SMALL_RELATIVE_CHANGE = 0.25
_MAX_SMALL_CHANGED_FRACTION = 1.25
"""Of the support vectors. A small update may have more columns than a full evaluation, since it can skip most rows."""
_MAX_CHANGED_FRACTION = 0.75
"""An update that is not small adds about as much error as it keeps, so it may change only this fraction of coef."""


class KernelEvaluator:
    """Evaluates w = Σ coef φ(x). It keeps its last results, so that a nearby coef costs only what has changed.

    A row far beyond the margin has no loss, whatever the last digits of its output are. Such a row may therefore get
    float32 values, or keep a stale output. Its error bound covers either.
    """

    centre_norm = 0.0

    def __init__(self, problem: PresolvedProblem) -> None:
        self._problem = problem
        self._gram = problem.gram
        row_count = len(problem)
        self._last = ModelEvaluation(np.zeros(row_count), np.zeros(row_count), np.zeros(row_count), 0.0, 0.0)
        self._last_complete = self._last
        """The latest evaluation that was neither rescaled nor screened. The backend's next iterate is near it."""
        self._is_float32 = np.zeros(row_count, bool)
        """The rows whose outputs in `_last_complete` go back to float32 values."""
        self._drift = 0.0

    def evaluate_model(self, coef: Floats, is_extended: bool = False) -> ModelEvaluation:
        if not np.array_equal(coef, self._last.weights):
            coef = coef.copy()
            evaluation = None
            if self._last is not self._last_complete:
                evaluation = self._try_rescaling(self._last, coef, _MAX_SCREENED_RESCALING)
            if evaluation is None:
                evaluation = self._try_rescaling(self._last_complete, coef, math.inf)
            if evaluation is None:
                evaluation = (
                    self._update_evaluation(coef) if self._should_update(coef) else self._evaluate_in_full(coef)
                )
            self._last = self._recompute_rows_near_margin(evaluation)
        return self._add_postsolve_error(self._refine_support(self._last) if is_extended else self._last)

    evaluate_multipliers = evaluate_model

    def estimate_pass_columns(self, coef: Floats) -> float:
        """Estimate the cost of evaluating `coef` next, in float64 columns of K. A float32 value costs half as much."""
        if self._should_update(coef):
            return self._gram.estimate_uncached_columns(np.flatnonzero(coef != self._last_complete.weights))
        return (1 - float(self._is_float32.mean()) / 2) * self._gram.estimate_uncached_columns(np.flatnonzero(coef))

    def bound_weight_rounding(self, evaluation: ModelEvaluation) -> tuple[float, Floats]:
        """Bound the change in w from rounding each coef once, and the change in each output per unit of that."""
        return GAMMA_1 * self._compute_l1_norm(evaluation.weights), self._gram.row_norms

    def compute_centre_output(self, coef: Floats) -> float:
        return 0.0

    def compute_offset(self, coef: Floats) -> Offset:
        return Offset(self._problem.offset, 0.0, 0.0)

    def estimate_extended_seconds(self, coef: Floats) -> float:
        return 1e-9 * max(int(np.count_nonzero(coef)), 1) ** 2 * self._gram.extended_cost

    def _evaluate_in_full(self, coef: Floats) -> ModelEvaluation:
        """Evaluate every row. One that is not a support vector gets float32 values, if most such rows need no more."""
        gram = self._gram
        outputs = np.zeros(len(coef))
        errors = np.zeros(len(coef))
        is_support = coef != 0
        other_rows = np.flatnonzero(~is_support)
        cost = len(other_rows) * (len(coef) - len(other_rows)) * gram.get_operand().cost
        self._is_float32 = np.zeros(len(coef), bool)
        self._drift = 0.0
        if gram.is_cached or cost < _MIN_SCREENED_NANOSECONDS or not gram.has_float32_bound:
            self._fill_float64_rows(coef, None, outputs, errors)
        else:
            self._fill_float64_rows(coef, np.flatnonzero(is_support), outputs, errors)
            sample = other_rows[:: 1 + len(other_rows) // _FLOAT32_SAMPLE_ROWS]
            outputs[sample], errors[sample] = gram.compute_float32_matvec(coef, sample)
            if np.mean(self._is_beyond_margin(coef, outputs, errors, _TYPICAL_EDGE_QUANTILE)[sample]) > 0.5:
                outputs[other_rows], errors[other_rows] = gram.compute_float32_matvec(coef, other_rows)
                self._is_float32 = ~is_support
            else:
                self._fill_float64_rows(coef, other_rows, outputs, errors)
        self._last_complete = build_kernel_evaluation(coef, outputs, errors)
        return self._last_complete

    def _recompute_rows_near_margin(self, evaluation: ModelEvaluation) -> ModelEvaluation:
        """Recompute in float64 each row whose float32 error could affect a bound."""
        if not self._is_float32.any():
            return evaluation
        coef = evaluation.weights
        outputs = evaluation.outputs.copy()
        errors = evaluation.errors.copy()
        is_near = self._is_float32 & ~self._is_beyond_margin(coef, outputs, errors)
        # Far from the optimum, the outermost support vector can lie beyond most rows.
        is_costly = 4 * np.count_nonzero(is_near) > np.count_nonzero(self._is_float32)
        if is_costly and not self._problem.is_hard and np.isfinite(errors).all():
            is_near &= self._may_have_loss(coef, outputs, errors)
        rows = np.flatnonzero(is_near)
        self._fill_float64_rows(coef, rows, outputs, errors)
        recomputed = build_kernel_evaluation(coef, outputs, errors)
        if evaluation is self._last_complete:
            self._last_complete = recomputed
            self._is_float32[rows] = False
        return recomputed

    def _fill_float64_rows(self, coef: Floats, rows: Indices | None, outputs: Floats, errors: Floats) -> None:
        """Compute the outputs and errors of `rows`, or of all rows."""
        selection = slice(None) if rows is None else rows
        abs_sums = np.zeros(len(coef))
        outputs[selection], abs_sums[selection] = self._gram.compute_sums(coef, rows)
        errors[selection] = bound_output_errors(self._gram.rounding_model, coef, abs_sums)[selection]

    def _try_rescaling(self, base: ModelEvaluation, coef: Floats, max_change: float) -> ModelEvaluation | None:
        """Rescale `base`, if `coef` is a multiple of its weights by a factor within `max_change` of 1."""
        largest = np.abs(base.weights).argmax()
        ratio = coef[largest] / base.weights[largest] if base.weights[largest] else 0.0
        if abs(ratio - 1) > max_change:
            return None
        if not (np.abs(coef - ratio * base.weights) <= 4 * UNIT_ROUNDOFF * np.abs(coef)).all():
            return None
        evaluation = rescale_evaluation(base, coef, ratio, self._gram.row_norms)
        is_float64 = ~self._is_float32
        is_accurate = evaluation.errors[is_float64].max() <= 3 * abs(ratio) * base.errors[is_float64].max()
        return evaluation if is_accurate else None

    def _should_update(self, coef: Floats) -> bool:
        """Return whether updating the last complete evaluation is cheaper than a full one, and about as accurate."""
        if not self._last_complete.weights.any() or self._drift > _MAX_UPDATE_DRIFT:
            return False
        change, relative_size = self._compute_change(coef)
        max_fraction = _MAX_SMALL_CHANGED_FRACTION if relative_size <= _SMALL_RELATIVE_CHANGE else _MAX_CHANGED_FRACTION
        return bool(relative_size < 1 and np.count_nonzero(change) <= max_fraction * np.count_nonzero(coef))

    def _compute_change(self, coef: Floats) -> tuple[Floats, float]:
        """Return `coef` minus the last complete evaluation's, and the size of that change relative to `coef`."""
        change = coef - self._last_complete.weights
        l1_norm = self._compute_l1_norm(coef)
        return change, self._compute_l1_norm(change) / l1_norm if l1_norm else math.inf

    def _update_evaluation(self, coef: Floats) -> ModelEvaluation:
        """Add the effect of the change to the last complete evaluation."""
        gram = self._gram
        change, relative_size = self._compute_change(coef)
        changed_count = np.count_nonzero(change)
        self._drift += relative_size
        original = self._problem.original
        is_cheap = gram.is_cached or len(coef) * changed_count * gram.get_operand().cost < _MIN_SCREENED_NANOSECONDS
        is_surely_semidefinite = original.is_convex and not (original.assumptions or gram.is_conditional)
        if is_surely_semidefinite and not is_cheap:
            return self._update_with_screening(coef, change)
        self._last_complete = self._apply_change(coef, change, gram.compute_sums(change))
        return self._last_complete

    def _update_with_screening(self, coef: Floats, change: Floats) -> ModelEvaluation:
        """Update only the rows that may have a loss.

        No output moves by more than ‖φ(x)‖ ‖Δw‖. A row that is beyond the margin even after such a move keeps its old
        output, and that distance is added to its error.
        """
        gram = self._gram
        is_active = (change != 0) | (coef != 0)
        sums = np.zeros((2, len(coef)))
        sums[:, is_active] = gram.compute_sums(change, np.flatnonzero(is_active))
        partial = self._apply_change(coef, change, sums)
        step = build_kernel_evaluation(change, sums[0], partial.errors)
        step_norm = math.sqrt(max(step.squared_norm, 0) + step.squared_norm_error)
        max_moves = SAFETY_FACTOR * (step_norm + GAMMA_1 * self._compute_l1_norm(change)) * gram.row_norms
        is_screened = ~is_active & self._is_beyond_margin(coef, partial.outputs, partial.errors + max_moves)
        if 2 * np.count_nonzero(is_screened) <= np.count_nonzero(~is_active):
            is_screened[:] = False  # a complete evaluation is worth its cost, since later updates start from it

        remaining_rows = np.flatnonzero(~is_active & ~is_screened)
        sums[:, remaining_rows] = gram.compute_sums(change, remaining_rows)
        evaluation = self._apply_change(coef, change, sums)
        if is_screened.any():
            return build_kernel_evaluation(coef, evaluation.outputs, evaluation.errors + max_moves * is_screened)
        self._last_complete = evaluation
        return evaluation

    def _apply_change(self, coef: Floats, change: Floats, sums: Floats) -> ModelEvaluation:
        """Add `sums`, which holds K @ change and |K| @ |change|, to the last complete evaluation."""
        base = self._last_complete
        outputs = base.outputs.copy()
        errors = base.errors.copy()
        update_outputs(self._gram.rounding_model, outputs, errors, 1.0, change, sums)
        if self._gram.shift:  # `update_outputs` covers the rounding of `change` only for K − shift
            errors += 2 * abs(compute_compensated_sum(np.concatenate([coef, -base.weights, -change])))
            errors += double_double.bound_sum_error(3 * len(coef)) * self._compute_l1_norm(coef)
        return build_kernel_evaluation(coef, outputs, errors)

    def _may_have_loss(self, coef: Floats, outputs: Floats, errors: Floats) -> Mask:
        """Return whether each row is a support vector, or is not clear of a loss at the best b. See `_CLEARANCE`."""
        form = self._problem.form
        intercepts = find_intercepts(form, outputs, errors)
        residuals = form.targets - form.repeat_by_variable(outputs) - intercepts[form.groups]
        radii = _CLEARANCE * form.repeat_by_variable(errors)
        is_safe = ((form.hi == 0) | (residuals < -radii)) & ((form.lo == 0) | (residuals > radii))
        return ~is_safe.reshape(-1, form.width).all(axis=1) | (coef != 0)

    def _is_beyond_margin(self, coef: Floats, outputs: Floats, errors: Floats, quantile: float = 1.0) -> Mask:
        """Return whether each row is clear of this quantile of the support vectors on its side. See `_CLEARANCE`."""
        form = self._problem.form
        signs = form.signs
        margins = signs * (form.repeat_by_variable(outputs) - form.targets)
        sides = 2 * form.groups + (signs > 0)
        is_support = form.repeat_by_variable(coef) * signs > 0
        side_margins = [margins[is_support & (sides == side)] for side in range(4)]
        edges = np.array([np.quantile(each, quantile) if each.size else -np.inf for each in side_margins])
        is_one_sided = (form.lo == 0) | (form.hi == 0)
        surplus = np.where(is_one_sided & (edges[sides] > -np.inf), margins - edges[sides], 0)
        return (surplus.reshape(-1, form.width).min(axis=1) > _CLEARANCE * errors) & (coef == 0)

    def _compute_l1_norm(self, coef: Floats) -> float:
        """Return Σ |coef| ‖φ(x)‖."""
        return float(np.abs(coef) @ self._gram.row_norms)

    def _refine_support(self, evaluation: ModelEvaluation) -> ModelEvaluation:
        """Recompute the support vectors' outputs in extended precision. The other rows seldom affect a bound."""
        coef = evaluation.weights
        support = np.flatnonzero(coef)
        support_outputs, support_errors = self._gram.compute_extended_matvec(support, coef[support])
        is_better = support_errors < evaluation.errors[support]
        outputs = evaluation.outputs.copy()
        errors = evaluation.errors.copy()
        outputs[support[is_better]] = support_outputs[is_better]
        errors[support[is_better]] = support_errors[is_better]
        return build_kernel_evaluation(coef, outputs, errors)

    def _add_postsolve_error(self, evaluation: ModelEvaluation) -> ModelEvaluation:
        """Widen the errors to cover the differences between this expansion and the user's model."""
        coef = evaluation.weights
        gram = self._gram
        original = self._problem.original
        if original.assumptions and evaluation.squared_norm < -1e-5 * self._compute_l1_norm(coef) ** 2:
            raise build_indefinite_error("a negative curvature appeared while solving")
        w_error = 0.0
        if len(self._problem) < original.rows:
            w_error = _POSTSOLVE_ROUNDING_COUNT * GAMMA_1 * self._compute_l1_norm(np.where(self._is_merged, coef, 0))
        if gram.is_conditional:
            # Only coefficients that sum to zero are a vector in feature space, so no change to them has a norm. Its
            # effect on ‖w‖² is bounded through the outputs, for the postsolve and for a division by ρ too.
            w_error += 3 * abs(compute_compensated_sum(coef)) * float(gram.row_norms.max())
            w_error += 16 * GAMMA_1 * self._compute_l1_norm(coef)
            return build_kernel_evaluation(coef, evaluation.outputs, evaluation.errors + w_error * gram.row_norms)
        return widen_errors(evaluation, gram.row_norms, w_error, 0.0) if w_error else evaluation

    @cached_property
    def _is_merged(self) -> Mask:
        return self._problem.duplicate_counts > 1


type OutputEvaluator = LinearEvaluator | KernelEvaluator


def create_evaluator(problem: PresolvedProblem) -> OutputEvaluator:
    return LinearEvaluator(problem) if problem.is_linear else KernelEvaluator(problem)
