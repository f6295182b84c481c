"""Proofs about leave-one-out folds, from any point of the problem on all the rows.

Let β satisfy the constraints of the dual, except that the left-out row i may have any βᵢ. Let w = Σ β φ(x), let b be
any intercept, and let G be the sum of the other rows' complementarity terms. Then weak duality gives two results.

* If βᵢ = 0, G is the duality gap of (w, b) on the fold, which certifies the decision value f(xᵢ).
* Otherwise β is feasible for the dual of the fold with the extra constraint f(xᵢ) = 0, and the objective of (w, b)
  exceeds that dual's value by G + βᵢ f(xᵢ). If this is negative, every model with f(xᵢ) = 0 is worse than (w, b). By
  convexity, every optimum of the fold then gives xᵢ the same label as (w, b).
"""

import math
from typing import NamedTuple

import numpy as np

from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Mask
from svmqp.utils.numba.jit import jit
from svmqp.utils.summation import GAMMA_1, bound_compensated_error, compute_compensated_sum

NO_ROW = -1
_SAFETY_FACTOR = 2.0
"""A label is proved with this much to spare, which covers the rounding of the few operations in the final test."""
_MIN_RELATIVE_SLACK = 1e-6
"""A variable determines the intercept if it is this far inside its bounds, as a fraction of the largest |β|."""


class EvaluatedPoint(NamedTuple):
    """Multipliers β, and the model with w = Σ β φ(x). The form has one intercept with Σ β = 0, or none."""

    beta: Floats
    intercept: float
    outputs: Floats
    """w·φ(x) on every row."""
    errors: Floats
    """A bound on the rounding error of each output."""


class GapBound(NamedTuple):
    """Bounds that allow for worst-case rounding error."""

    gap: float
    """An upper bound on G."""
    relative_gap: float
    """An upper bound on the relative duality gap if βᵢ = 0. It is infinite unless the best intercept is unique."""
    excess: float
    """An upper bound on |Σ β|, which is added to one multiplier to make the sum exactly 0."""
    shift: float
    """An upper bound on how far that correction moves w."""


@jit
def bound_fold_gap(form: StandardForm, point: EvaluatedPoint, row_norms: Floats, left_out: int) -> GapBound:
    """Bound the complementarity terms of every row but `left_out`, which may be `NO_ROW`."""
    beta, intercept, outputs, errors = point
    abs_sum = max_multiplier = max_norm = excess = 0.0
    for k in range(beta.size):
        abs_sum += abs(beta[k])
        max_multiplier = max(max_multiplier, abs(beta[k]))
    for row in range(row_norms.size):
        max_norm = max(max_norm, row_norms[row])
    if form.totals.size:
        total = compute_compensated_sum(beta)
        excess = abs(total) + bound_compensated_error(total, abs_sum, beta.size)
    shift = excess * max_norm
    summation_error = (beta.size + 8) * GAMMA_1
    min_slack = max(_MIN_RELATIVE_SLACK * max_multiplier, excess)

    gap = dual = 0.0
    correction_cost = np.inf if form.totals.size else 0.0  # of adding the excess to the best free variable
    for row in range(outputs.size):
        if row == left_out:
            continue
        for k in range(row * form.width, (row + 1) * form.width):
            ridge = form.ridge[k]
            residual = form.targets[k] - outputs[row] - intercept - ridge * beta[k]
            magnitude = abs(form.targets[k]) + abs(outputs[row]) + abs(intercept) + ridge * abs(beta[k])
            error = errors[row] + shift * row_norms[row] + 4 * GAMMA_1 * magnitude
            increase_term = _bound_complementarity(residual + error, form.hi[k] - beta[k], ridge)
            decrease_term = _bound_complementarity(error - residual, beta[k] - form.lo[k], ridge)
            if not (form.lo[k] <= beta[k] <= form.hi[k] and increase_term >= 0 and decrease_term >= 0):  # or NaN
                return GapBound(np.inf, np.inf, excess, shift)
            gap += max(increase_term, decrease_term)
            dual += beta[k] * (form.targets[k] - (outputs[row] + ridge * beta[k]) / 2)
            dual -= abs(beta[k]) * (error + summation_error * magnitude)
            if min(form.hi[k] - beta[k], beta[k] - form.lo[k]) > min_slack:
                correction_cost = min(correction_cost, excess * (2 * magnitude + error + ridge * excess))
    gap *= 1 + summation_error
    dual -= correction_cost
    return GapBound(gap, (gap + correction_cost) / dual if dual > 0 else np.inf, excess, shift)


@jit
def _bound_complementarity(slope: float, distance_to_bound: float, ridge: float) -> float:
    """Bound what the dual Lagrangian gains from moving one variable in a direction with this slope."""
    if slope <= 0:
        return 0.0
    return slope * (min(distance_to_bound, slope / (2 * ridge)) if ridge > 0 else distance_to_bound)


@jit
def certify_fold(
    form: StandardForm, point: EvaluatedPoint, row_norms: Floats, left_out: int
) -> tuple[float, bool, float]:
    """Return f at the row `left_out`, whether its sign is proved, and the fold's relative gap.

    The gap is infinite unless the point determines the fold's decision value.
    """
    bound = bound_fold_gap(form, point, row_norms, left_out)
    value = point.outputs[left_out] + point.intercept
    margin = abs(value) * (1 - GAMMA_1) - point.errors[left_out] - bound.shift * row_norms[left_out]
    multiplier = abs_multiplier = 0.0
    for k in range(left_out * form.width, (left_out + 1) * form.width):
        multiplier += point.beta[k]
        abs_multiplier += abs(point.beta[k])
    gain = (abs(multiplier) - bound.excess) * margin if multiplier * value < 0 < margin else 0.0
    return value, gain > _SAFETY_FACTOR * bound.gap, bound.relative_gap if abs_multiplier == 0 else np.inf


def screen_labels(form: StandardForm, point: EvaluatedPoint, row_norms: Floats) -> Mask:
    """Return the rows of a classifier whose fold is proved in constant time: training errors, and rows with β = 0."""
    bound = bound_fold_gap(form, point, row_norms, NO_ROW)
    beta = point.beta
    values = point.outputs + point.intercept
    errors = point.errors + bound.shift * row_norms + GAMMA_1 * np.abs(values)
    margins = np.maximum(np.abs(values) - errors, 0)
    gaps = bound.gap + bound.excess * (np.abs(values) + errors)
    gains = np.where(beta * values < 0, np.abs(beta) * margins, 0.0)

    # One dual step moves βᵢ from 0 against the sign of f(xᵢ). With an intercept, a partner keeps Σ β = 0.
    magnitudes = np.abs(form.targets) + np.abs(values) + form.ridge * np.abs(beta)
    abs_gradients = np.abs(values + form.ridge * beta - form.targets) + errors + 4 * GAMMA_1 * magnitudes
    for sign in (-1, 1):
        if len(form.totals):
            # A partner must be a support vector, so that it is never the left-out row.
            distances = np.where(beta == 0, 0.0, form.hi - beta if sign > 0 else beta - form.lo)
            partner = _compute_step_gain(1 - abs_gradients, 4 * row_norms**2 + form.ridge, distances).argmax()
            curvatures = (row_norms + row_norms[partner]) ** 2 + form.ridge[partner]
            step_gains = _compute_step_gain(margins - abs_gradients[partner], curvatures, distances[partner])
        else:
            step_gains = _compute_step_gain(margins, row_norms**2, math.inf)
        is_selected = (beta == 0) & (sign * values > 0)
        gains[is_selected] = step_gains[is_selected]
    return gains > _SAFETY_FACTOR * gaps


def _compute_step_gain(slopes: Floats, curvatures: Floats, max_steps: Floats | float) -> Floats:
    """Return the maximum of slope · s − curvature · s² / 2 over 0 ≤ s ≤ max_step, or 0 without curvature."""
    steps = np.divide(slopes, curvatures, out=np.zeros(len(slopes)), where=curvatures > 0).clip(0, max_steps)
    return steps * (slopes - curvatures * steps / 2)
