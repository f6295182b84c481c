"""Feasible initial points for the dual: cold starts and warm starts."""

from collections.abc import Callable

import numpy as np

from svmqp.backends.base import Task
from svmqp.certificate.intercepts import find_optimal_shifts
from svmqp.problems.standard_form import StandardForm, restore_feasibility
from svmqp.utils.arrays import Floats, Indices, as_readonly
from svmqp.utils.numba.jit import jit
from svmqp.utils.summation import UNIT_ROUNDOFF

MAX_START_GAP = 0.1
"""An iterate with a larger relative gap is seldom a useful start for another method."""
_HERDING_ROUNDS = 8
"""More rounds give a slightly better start, but multiply by K in smaller pieces."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def compute_initial_beta(task: Task) -> Floats:
    """Return a warm start from `task.start` if there is one and time to evaluate it, and otherwise a cold start."""
    form = task.problem.form
    alpha = task.start
    if alpha is None or not alpha.any() or not task.has_time_for(2 * int(np.count_nonzero(alpha))):
        return compute_cold_start(form, np.array(form.targets))
    beta = alpha * form.signs
    squared_norm = task.images.evaluate_multipliers(form.sum_by_row(beta)).squared_norm
    return compute_warm_start(form, beta, compute_warm_start_scale(form, beta, squared_norm))


def compute_herding_start(
    form: StandardForm, compute_matvec: Callable[[Indices, Floats], Floats]
) -> tuple[Floats, Floats]:
    """Return a cold start and its outputs, where compute_matvec(rows, coef) is K[:, rows] @ coef.

    The totals are filled in rounds, each at the largest residuals that the earlier rounds leave, as in kernel herding
    (Chen, Welling and Smola, UAI 2010). That needs no more kernel values than the outputs of any other start.
    """
    beta = np.zeros(len(form.targets))
    outputs = np.zeros(len(beta) // form.width)
    totals = as_readonly(form.totals / _HERDING_ROUNDS)
    for _ in range(_HERDING_ROUNDS):
        step_form = form._replace(lo=as_readonly(form.lo - beta), hi=as_readonly(form.hi - beta), totals=totals)
        step = compute_cold_start(step_form, form.targets - form.repeat_by_variable(outputs))
        coef = form.sum_by_row(step)
        rows = np.flatnonzero(coef)
        beta += step
        outputs += compute_matvec(rows, coef[rows])
    return restore_feasibility(form, beta, True), outputs


@jit
def compute_warm_start_scale(form: StandardForm, beta: Floats, squared_norm: float) -> float:
    """Return the multiple of another problem's β that suits this one, or 0. `squared_norm` is that β's ‖w‖².

    When C grows, bounded multipliers grow with it, and those of a separable problem do not change. Maximising the dual
    along the ray, within the box, covers both cases. An equality with a non-zero total determines the scale.
    """
    slope = 0.0
    curvature = max(squared_norm, 0.0)
    max_scale = np.inf
    first_group_sum = 0.0
    for k in range(beta.size):
        slope += form.targets[k] * beta[k]
        curvature += form.ridge[k] * beta[k] ** 2
        if form.groups[k] == 0:
            first_group_sum += beta[k]
        if beta[k]:
            max_scale = min(max_scale, max(form.hi[k] / beta[k], form.lo[k] / beta[k]))
    if form.totals.size and form.totals[0]:
        scale = form.totals[0] / first_group_sum
    else:
        scale = max_scale if curvature * max_scale <= slope else slope / curvature
    return scale if 0 < scale < np.inf else 0.0


@jit
def compute_warm_start(form: StandardForm, beta: Floats, scale: float) -> Floats:
    """Return scale · β made feasible. Values within rounding error of a bound are set to that bound."""
    scaled = np.empty(beta.size)
    for k in range(beta.size):
        scaled[k] = scale * beta[k]
        if not form.lo[k] <= scaled[k] * (1 + 16 * UNIT_ROUNDOFF) <= form.hi[k]:
            scaled[k] = form.hi[k] if scaled[k] > 0 else form.lo[k]
    return restore_feasibility(form, scaled, True)


@jit
def compute_cold_start(form: StandardForm, residual: Floats) -> Floats:
    """Return zero if it is feasible. Otherwise fill each group's total greedily, in the order of `residual`."""
    size = residual.size
    max_residual = 0.0
    for k in range(size):
        max_residual = max(max_residual, abs(residual[k]))
    jitter = 1e-9 * max_residual if max_residual else 1.0
    beta = np.zeros(size)
    scores = np.empty(size)
    lo = np.empty(size)
    hi = np.empty(size)
    for group, total in enumerate(form.totals):
        if total == 0:
            continue
        for k in range(size):  # a low-discrepancy sequence spreads ties over the rows, which may be sorted
            scores[k] = residual[k] + jitter * (k * _GOLDEN_RATIO % 1)
            lo[k] = max(form.lo[k], min(total, 0.0)) if form.groups[k] == group else 0.0
            hi[k] = min(form.hi[k], max(total, 0.0)) if form.groups[k] == group else 0.0
        threshold = find_optimal_shifts(scores, lo, hi, np.zeros(size), total)[0]
        remainder = total
        threshold_index = 0
        for k in range(size):
            if scores[k] == threshold:
                threshold_index = k
            else:
                value = hi[k] if scores[k] > threshold else lo[k]
                beta[k] += value
                remainder -= value
        if form.groups[threshold_index] == group:
            beta[threshold_index] += remainder
    return restore_feasibility(form, beta, True)
