"""The lower and upper bounds on the optimum, each moved outwards by a worst-case bound on its rounding error.

They are compiled, so that one solve and a batch of thousands use the same arithmetic. The bounds are on the user's own
problem: they also cover the rounding in the standard form's costs, totals and targets.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from svmqp.kernels.rounding import RoundingErrorModel, bound_output_errors
from svmqp.problems.standard_form import (
    COST_ROUNDING_COUNT,
    StandardForm,
    bound_target_error,
    compute_equality_residual,
    is_hard_margin,
    maximize_loss,
)
from svmqp.utils.arrays import Floats
from svmqp.utils.numba.jit import jit
from svmqp.utils.summation import GAMMA_1, add_compensated, bound_compensated_error, jit_ieee, two_sum

_TERM_ROUNDING_COUNT = 8
"""The operations that compute one term of an objective, add the sums of terms, and apply the allowance."""


class ModelEvaluation(NamedTuple):
    """A vector w in feature space, with its outputs and its squared norm, and bounds on their errors."""

    weights: Floats
    """w itself for the linear kernel; otherwise coef, where w = Σ coef_i φ(x_i)."""
    outputs: Floats
    """w·φ(x_i), on the centred rows. A row far beyond the margin may have a stale value, which `errors` covers."""
    errors: Floats
    squared_norm: float
    squared_norm_error: float


class Bound(NamedTuple):
    value: float
    rounding: float
    """How far `value` was moved outwards."""


class Offset(NamedTuple):
    """The user's b minus the centred b. It is within `error` of high + low."""

    high: float
    low: float
    error: float


@register_jitable
def compute_relative_gap(primal: float, dual: float) -> float:
    """Return (primal − dual) / |primal|, or 0 if both are 0."""
    if primal == 0 and dual == 0:
        return 0.0
    return (primal - dual) / abs(primal) if 0 < abs(primal) < np.inf else np.inf


@register_jitable
def is_gap_mostly_rounding(primal: float, dual: float, rounding: float) -> bool:
    """Return whether the allowance `rounding` is at least half of primal − dual."""
    return primal - dual <= 2 * rounding


@jit_ieee
def meets_tolerance(primal: float, dual: float, tol: float) -> bool:
    """Return whether 0 ≤ gap ≤ tol. A negative gap is an internal error, and never meets a tolerance."""
    return 0 <= compute_relative_gap(primal, dual) <= tol


@jit_ieee
def build_kernel_evaluation(coef: Floats, outputs: Floats, errors: Floats) -> ModelEvaluation:
    """Return the evaluation of w = Σ coef φ(x), whose squared norm is coef · outputs."""
    squared_norm = correction = abs_sum = error = 0.0
    for i in range(coef.size):
        term = coef[i] * outputs[i]
        squared_norm, correction = add_compensated(squared_norm, correction, term)
        abs_sum += abs(term)
        error += abs(coef[i]) * errors[i]
    squared_norm += correction
    error += GAMMA_1 * abs_sum + bound_compensated_error(squared_norm, abs_sum, coef.size)
    return ModelEvaluation(coef, outputs, errors, squared_norm, error)


@jit
def bound_expansion_error(coef: Floats, row_norms: Floats, rounding_count: int | np.int64) -> float:
    """Bound the change in w = Σ coef φ(x) when each term passes through `rounding_count` operations."""
    weighted_l1_norm = 0.0
    for i in range(coef.size):
        weighted_l1_norm += abs(coef[i]) * row_norms[i]
    return rounding_count * GAMMA_1 * weighted_l1_norm


@jit
def widen_errors(evaluation: ModelEvaluation, row_norms: Floats, w_error: float, b_error: float) -> ModelEvaluation:
    """Return an evaluation that holds for every model within `w_error` of w and `b_error` of b."""
    errors = np.empty(evaluation.errors.size)
    for i in range(errors.size):
        errors[i] = evaluation.errors[i] + w_error * row_norms[i] + b_error
    norm = np.sqrt(abs(evaluation.squared_norm) + evaluation.squared_norm_error)
    return ModelEvaluation(
        evaluation.weights,
        evaluation.outputs,
        errors,
        evaluation.squared_norm,
        evaluation.squared_norm_error + w_error * (2 * norm + w_error),
    )


@jit
def rescale_evaluation(evaluation: ModelEvaluation, coef: Floats, ratio: float, row_norms: Floats) -> ModelEvaluation:
    """Return the evaluation of `coef`, which is `ratio` times `evaluation.weights` to within five roundings."""
    w_error = bound_expansion_error(coef, row_norms, np.int64(5))
    outputs = np.empty(coef.size)
    errors = np.empty(coef.size)
    for i in range(coef.size):
        outputs[i] = ratio * evaluation.outputs[i]
        errors[i] = abs(ratio) * evaluation.errors[i] + w_error * row_norms[i] + GAMMA_1 * abs(outputs[i])
    return build_kernel_evaluation(coef, outputs, errors)


@jit
def update_outputs(
    rounding_model: RoundingErrorModel, outputs: Floats, errors: Floats, ratio: float, change: Floats, sums: Floats
) -> None:
    """Update `outputs` and `errors` in place, from some coef to ratio · coef + change.

    `sums` holds K @ change and |K| @ |change|. An output's error bound counts at least nine roundings of each term. So
    a third more covers three roundings of ratio · coef, and a ninth more covers the rounding of `change`.
    """
    change_errors = bound_output_errors(rounding_model, change, sums[1])
    growth = 1.0 if ratio == 1 else abs(ratio) * 4 / 3
    for i in range(outputs.size):
        outputs[i] = ratio * outputs[i] + sums[0, i]
        errors[i] = growth * errors[i] + change_errors[i] * (10 / 9) + GAMMA_1 * abs(outputs[i])


@jit_ieee
def compute_dual_bound(form: StandardForm, beta: Floats, evaluation: ModelEvaluation, row_norms: Floats) -> Bound:
    """Return t·β − ½‖Σ β φ(x)‖² − ½ Σ d β², which by weak duality is at most the optimum.

    `evaluation` evaluates β, which satisfies the constraints up to rounding. The allowance includes the largest loss in
    dual value from making β exactly feasible.
    """
    value = correction = abs_sum = target_error = l1_norm = weighted_l1_norm = 0.0
    for row in range(row_norms.size):
        for k in range(row * form.width, (row + 1) * form.width):
            term = beta[k] * (form.targets[k] - form.ridge[k] * beta[k] / 2)
            value, correction = add_compensated(value, correction, term)
            magnitude = abs(beta[k])
            abs_output = abs(evaluation.outputs[row]) + evaluation.errors[row]
            abs_sum += magnitude * (abs(form.targets[k]) + abs_output + form.ridge[k] * magnitude)
            target_error += magnitude * bound_target_error(form.targets, form.width, row)
            l1_norm += magnitude
            weighted_l1_norm += magnitude * row_norms[row]
    value += correction
    # Clipping β to the exact box moves each variable by a few roundings, and so does adding a row's variables.
    clipping = (COST_ROUNDING_COUNT + 1) * GAMMA_1
    rounding = (clipping + _TERM_ROUNDING_COUNT * GAMMA_1) * abs_sum + (clipping * weighted_l1_norm) ** 2
    rounding += bound_compensated_error(value, abs_sum, beta.size) + target_error
    rounding += evaluation.squared_norm_error / 2 + GAMMA_1 * abs(evaluation.squared_norm)
    for group in range(form.totals.size):
        total = form.totals[group]
        residual = compute_equality_residual(beta, form.groups, group, total)
        residual_error = bound_compensated_error(residual, l1_norm + abs(total), beta.size + 1)
        residual_error += clipping * (l1_norm + abs(total))
        rounding += _bound_balancing_cost(form, beta, evaluation, row_norms, group, residual, residual_error)
    return Bound(value - evaluation.squared_norm / 2 - rounding, rounding)


@jit_ieee
def _bound_balancing_cost(
    form: StandardForm,
    beta: Floats,
    evaluation: ModelEvaluation,
    row_norms: Floats,
    group: int,
    residual: float,
    residual_error: float,
) -> float:
    """Bound the loss in dual value from removing a group's equality residual, which is known to `residual_error`.

    For each possible sign, one variable can absorb the residual if it is far enough from its bound. Otherwise several
    absorb it, at a cost of at most the highest for any one, because the dual is concave.
    """
    step = abs(residual) + residual_error
    if step == 0:
        return 0.0
    decrease_cost = increase_cost = np.inf
    max_cost = 0.0
    for row in range(row_norms.size):
        output_error = evaluation.errors[row] + 4 * GAMMA_1 * abs(evaluation.outputs[row])
        for k in range(row * form.width, (row + 1) * form.width):
            if form.groups[k] != group:
                continue
            slope = abs(form.targets[k] - evaluation.outputs[row] - form.ridge[k] * beta[k]) + output_error
            cost = step * slope + 2 * step**2 * (row_norms[row] ** 2 + form.ridge[k])
            max_cost = max(max_cost, cost)
            decrease_cost = min(decrease_cost, cost if beta[k] - form.lo[k] >= 3 * step else np.inf)
            increase_cost = min(increase_cost, cost if form.hi[k] - beta[k] >= 3 * step else np.inf)
    return min(max(decrease_cost, increase_cost), max_cost)


@jit_ieee
def bound_delivered_model(
    form: StandardForm,
    evaluation: ModelEvaluation,
    row_norms: Floats,
    intercepts: Floats,
    b: float,
    offset: Offset,
    w_error: float,
) -> tuple[Floats, Bound]:
    """Bound the objective of the model that the user gets, after every rounding on the way.

    `b` is the user's intercept, about mean(intercepts) + offset. `w_error` bounds the distance between the evaluated
    w and the delivered one. If it is not 0, b may be rounded once more, as in a division by ρ.

    Return the centred intercepts whose mean corresponds to `b`, and the bound.
    """
    shift, correction = two_sum(b, -offset.high)
    abs_correction = abs(correction)
    for index in range(intercepts.size + 1):
        shift, error = two_sum(shift, -intercepts[index] / intercepts.size if index < intercepts.size else -offset.low)
        correction += error
        abs_correction += abs(error)
    shift, error = two_sum(shift, correction)
    shift_error = abs(error) + (intercepts.size + 1) * GAMMA_1 * abs_correction + offset.error

    shifted = np.empty(intercepts.size)
    b_error = 0.0
    for group in range(intercepts.size):
        shifted[group], error = two_sum(intercepts[group], shift)
        b_error = max(b_error, abs(error) + shift_error)
    if w_error > 0:
        b_error += GAMMA_1 * abs(b)
    bound = compute_primal_bound(form, widen_errors(evaluation, row_norms, w_error, b_error), shifted)
    total_error = 0.0
    for total in form.totals:
        total_error += abs(total) * b_error
    return shifted, Bound(bound.value + total_error, bound.rounding + total_error)


@jit_ieee
def compute_primal_bound(form: StandardForm, evaluation: ModelEvaluation, intercepts: Floats) -> Bound:
    """Bound the objective of the model (w, b). A hard margin's is that of the model divided by its minimum margin."""
    if is_hard_margin(form):
        squared_norm = max(evaluation.squared_norm, 0.0)
        margin, margin_bound = compute_min_margin(form, evaluation, intercepts[0])
        if not margin_bound > 0:
            return Bound(np.inf, 0.0)
        value = (
            (squared_norm + evaluation.squared_norm_error)
            / 2
            / margin_bound
            / margin_bound
            * (1 + _TERM_ROUNDING_COUNT * GAMMA_1)
        )
        return Bound(value, value - squared_norm / 2 / margin / margin)
    max_loss = correction = loss_error = 0.0
    for row in range(evaluation.outputs.size):
        row_error = evaluation.errors[row] + bound_target_error(form.targets, form.width, row)
        for k in range(row * form.width, (row + 1) * form.width):
            shifted_target = form.targets[k] - intercepts[form.groups[k]]
            r = shifted_target - evaluation.outputs[row]
            error = row_error + GAMMA_1 * (abs(shifted_target) + 2 * abs(r))
            lo = form.lo[k]
            hi = form.hi[k]
            ridge = form.ridge[k]
            term = max(compute_loss(r - error, lo, hi, ridge), compute_loss(r + error, lo, hi, ridge))  # by convexity
            max_loss, correction = add_compensated(max_loss, correction, term)
            loss_error += term - compute_loss(r, lo, hi, ridge)
    value = evaluation.squared_norm / 2 + (
        max_loss + correction
    )  # an indefinite kernel can make the first term negative
    abs_sum = abs(evaluation.squared_norm) / 2 + (max_loss + correction)
    for group in range(form.totals.size):
        value += form.totals[group] * intercepts[group]
        abs_sum += abs(form.totals[group] * intercepts[group])
    rounding = (COST_ROUNDING_COUNT + _TERM_ROUNDING_COUNT) * GAMMA_1 * abs_sum + evaluation.squared_norm_error / 2
    rounding += bound_compensated_error(max_loss, max_loss, form.targets.size)
    return Bound(value + rounding, loss_error + rounding)


@jit_ieee
def compute_loss(r: float, lo: float, hi: float, ridge: float) -> float:
    """Return the maximum of β r − ½ ridge β² over [lo, hi]."""
    beta = maximize_loss(r, lo, hi, ridge)
    return beta * (r - ridge * beta / 2)


@jit_ieee
def compute_min_margin(form: StandardForm, evaluation: ModelEvaluation, b: float) -> tuple[float, float]:
    """Return a hard margin's minimum f/t as computed, and a lower bound on its exact value."""
    margin = margin_bound = np.inf
    for row in range(evaluation.outputs.size):
        for k in range(row * form.width, (row + 1) * form.width):
            if form.lo[k] < form.hi[k]:
                f = evaluation.outputs[row] + b
                error = evaluation.errors[row] + 3 * GAMMA_1 * abs(f)
                margin = min(margin, f / form.targets[k])
                margin_bound = min(margin_bound, f / form.targets[k] - error / abs(form.targets[k]))
    return margin, margin_bound
