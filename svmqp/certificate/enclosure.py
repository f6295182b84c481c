"""How far the exact optimum's decision function can be from a certified model's. docs/theory.md has the proof."""

import math
from dataclasses import dataclass

import numpy as np

from svmqp.problems.kinds import Kind
from svmqp.problems.standard_form import (
    COST_ROUNDING_COUNT,
    StandardForm,
    bound_target_error,
    compute_equality_residual,
)
from svmqp.utils.arrays import Floats
from svmqp.utils.summation import GAMMA_1, SAFETY_FACTOR, jit_ieee


@dataclass(frozen=True)
class Enclosure:
    """Every optimum has f*(x) = s · (f(x) + δ + e), where f is the certified model and |e| ≤ radius · ‖φ(x)‖."""

    radius: float
    """A bound on the distance between the model's w and the optimum's."""
    b_low: float
    b_high: float
    """δ lies between these two."""
    scale_low: float = 1.0
    scale_high: float = 1.0
    """s lies between these two. It differs from 1 only where the kind divides its model, as nu-svc does by ρ."""


UNBOUNDED = Enclosure(math.inf, -math.inf, math.inf)


@jit_ieee
def bound_w_distance(primal: float, dual: float) -> float:
    """Bound ‖w − w*‖. The primal is 1-strongly convex in w, so that is at most √(2 (primal − dual))."""
    return SAFETY_FACTOR * np.sqrt(2 * max(primal - dual, 0.0))


@jit_ieee
def bound_optimal_intercepts(
    form: StandardForm, beta: Floats, outputs: Floats, errors: Floats, row_norms: Floats, radius: float, gap: float
) -> Floats:
    """Return a lower and an upper bound on every optimal intercept, with one row for each group.

    `beta` is feasible, and its dual value is within `gap` of the optimum. `outputs`, known to within `errors`, belong
    to a w within `radius` of w*. A variable that could still increase limits how positive its residual is at the
    optimum, and so bounds b* from below. One that could decrease bounds b* from above.
    """
    bounds = np.zeros((max(form.totals.size, 1), 2))
    l1_norm = 0.0
    for value in beta:
        l1_norm += abs(value)
    for group in range(form.totals.size):
        total = form.totals[group]
        # The exactly feasible multipliers, for which the dual bound holds, are within this of `beta`.
        beta_error = 2 * abs(compute_equality_residual(beta, form.groups, group, total))
        beta_error += 4 * (COST_ROUNDING_COUNT + 1) * GAMMA_1 * (l1_norm + abs(total))
        low = -np.inf
        high = np.inf
        for row in range(outputs.size):
            row_error = errors[row] + radius * row_norms[row] + bound_target_error(form.targets, form.width, row)
            for k in range(row * form.width, (row + 1) * form.width):
                if form.groups[k] != group:
                    continue
                ridge = form.ridge[k]
                residual = form.targets[k] - ridge * beta[k] - outputs[row]
                error = row_error + ridge * beta_error + 8 * GAMMA_1 * (abs(form.targets[k]) + abs(outputs[row]))
                low = max(low, residual - error - _bound_slope(form.hi[k] - beta[k] - beta_error, ridge, gap))
                high = min(high, residual + error + _bound_slope(beta[k] - form.lo[k] - beta_error, ridge, gap))
        bounds[group, 0] = low
        bounds[group, 1] = high
    return bounds


@jit_ieee
def _bound_slope(max_step: float, ridge: float, gap: float) -> float:
    """Bound a slope s, given that s · step − ½ ridge · step² ≤ gap for every step up to `max_step`."""
    if not max_step > 0:
        return np.inf
    if ridge == 0:
        return SAFETY_FACTOR * gap / max_step
    if ridge * max_step * max_step >= 2 * gap:
        return SAFETY_FACTOR * np.sqrt(2 * gap * ridge)
    return SAFETY_FACTOR * (gap / max_step + ridge * max_step / 2)


def build_enclosure(
    kind: Kind, intercepts: Floats, intercept_bounds: Floats, radius: float, model_scale: float, centre_norm: float = 0
) -> Enclosure:
    """Build the enclosure of a model that, times `model_scale`, has these centred `intercepts`.

    `intercept_bounds` is from `bound_optimal_intercepts`, and `centre_norm` is the norm of the rows' centre.
    """
    lows, highs = intercept_bounds.T.tolist()
    values = intercepts.tolist()
    # The user's b is the centred b minus w·centre, so an error in w moves it too.
    error = radius * centre_norm + 8 * GAMMA_1 * max(map(abs, values))
    b_low = (1 + 8 * GAMMA_1) * min((sum(lows) - sum(values)) / len(values) - error, 0)
    b_high = (1 + 8 * GAMMA_1) * max((sum(highs) - sum(values)) / len(values) + error, 0)
    min_divisor, max_divisor = kind.bound_divisor(intercept_bounds)
    if min_divisor == max_divisor == model_scale:
        scale_low = scale_high = 1.0
    else:
        scale_low = (1 - 8 * GAMMA_1) * model_scale / max_divisor if max_divisor > 0 else 0.0
        scale_high = (1 + 8 * GAMMA_1) * model_scale / min_divisor if min_divisor > 0 else math.inf
    return Enclosure(radius / model_scale, b_low / model_scale, b_high / model_scale, scale_low, scale_high)
