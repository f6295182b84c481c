"""One proximal subproblem of `newton`, minimised by semismooth Newton steps (Keerthi and DeCoste, JMLR 6, 2005).

The subproblem subtracts Σ (β − center)² / (2 σ u) from the dual, where u is a variable's cost relative to the mean.
That gives every variable a ridge, which makes its loss differentiable. Then β is a function of the model:

    β = clip(weight · (σ r + center / u)),    weight = u / (1 + σ u d),    r = t − f.

So the primal has the gradient (w − Σ β x, total − Σ β), and it is quadratic wherever no β meets a bound.
"""

from typing import NamedTuple

import numpy as np

from svmqp.backends.linear.hessian import (
    Hessian,
    estimate_cholesky_cost,
    estimate_update_cost,
    factor_hessian,
    solve_conjugate_gradient,
    update_hessian,
)
from svmqp.backends.linear.rows import RowMatrix, add_augmented_row, dot_augmented_row
from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.linalg import solve_cholesky
from svmqp.utils.numba.indexing import find_true_indices, take_indices
from svmqp.utils.numba.jit import jit, jit_force_inline

_LINE_SEARCH_TOLERANCE = 0.02
"""A line search stops at this fraction of its initial slope."""
_MAX_LINE_SEARCH_TRIALS = 30
_EMPTY_GROUP_CURVATURE = 1e-3
"""The curvature of b in a group with no free variable, relative to what one free variable would contribute."""
_MAX_STEPS_PER_CALL = 25
_MIN_CG_ITERATIONS = 10
"""Conjugate gradients are skipped where a factorisation costs less than this many iterations."""
_MAX_CG_ITERATIONS = 300
_MAX_SERIAL_UPDATE_READS = 2e7
"""A costlier update of the Hessian repays returning to Python, which runs it on all threads."""

PAUSED, NEEDS_HESSIAN, FINISHED = range(3)
"""Why `minimize_subproblem` returned."""


class Subproblem(NamedTuple):
    """The `active` variables and their values. All other variables stay fixed."""

    active: Indices
    unclipped: Floats
    beta: Floats
    center: Floats
    weights: Floats
    lo: Floats
    hi: Floats
    hessian_weights: Floats
    """`weights` where β is free, and otherwise 0."""
    sigma: float


class NewtonIterate(NamedTuple):
    model: Floats
    """w, followed by each group's b."""
    dual_sums: Floats
    """Σ β x, followed by each group's Σ β − total."""
    cg_counts: Indices
    """The expected number of conjugate gradient iterations in the next step, and the total so far."""
    mean_squared_norm: float
    """The mean of ‖x‖², which converts a squared equality residual to the units of ‖w‖²."""


@jit
def build_subproblem(
    form: StandardForm,
    relative_costs: Floats,
    sigma: float,
    center: Floats,
    beta: Floats,
    residuals: Floats,
    residual_changes: Floats,
    screening_radius: float,
    hessian_weights: Floats,
) -> Subproblem:
    """Omit each variable that stays at its bound if its residual moves by its last change plus `screening_radius`."""
    is_active = np.empty(beta.size, np.bool_)
    for k in range(beta.size):
        weight, unclipped = _compute_unclipped(form, k, relative_costs[k], sigma, center[k], residuals[k])
        radius = sigma * weight * (screening_radius + abs(residual_changes[k]))
        stays_at_lo = (beta[k] == form.lo[k]) & (unclipped + radius <= form.lo[k])
        stays_at_hi = (beta[k] == form.hi[k]) & (unclipped - radius >= form.hi[k])
        is_active[k] = (hessian_weights[k] != 0) | (not (stays_at_lo | stays_at_hi))
    active = find_true_indices(is_active)
    weights = np.empty(active.size)
    unclipped_values = np.empty(active.size)
    for j, k in enumerate(active):
        weights[j], unclipped_values[j] = _compute_unclipped(form, k, relative_costs[k], sigma, center[k], residuals[k])
    return Subproblem(
        active=active,
        unclipped=unclipped_values,
        beta=take_indices(beta, active),
        center=take_indices(center, active),
        weights=weights,
        lo=take_indices(form.lo, active),
        hi=take_indices(form.hi, active),
        hessian_weights=np.empty(active.size),
        sigma=sigma,
    )


@jit_force_inline
def _compute_unclipped(
    form: StandardForm, k: int, relative_cost: float, sigma: float, center: float, residual: float
) -> tuple[float, float]:
    """Return variable k's weight, and its β before clipping."""
    damping = 1 / (1 + sigma * relative_cost * form.ridge[k])
    return damping * relative_cost, damping * (sigma * relative_cost * residual + center)


@jit
def minimize_subproblem(
    X: RowMatrix,
    form: StandardForm,
    H: Hessian,
    subproblem: Subproblem,
    iterate: NewtonIterate,
    relative_tolerance: float,
    gradient_tolerance: float,
    max_reads: float,
) -> tuple[int, int]:
    """Take Newton steps. Return their count, and why they ended. After NEEDS_HESSIAN, the caller must update H.

    The subproblem is finished when the Newton decrement is at most `relative_tolerance` times the proximal term, or
    when the squared gradient norm is at most `gradient_tolerance`.
    """
    active = subproblem.active
    sigma = subproblem.sigma
    model = iterate.model
    order = model.size
    hessian_weights = subproblem.hessian_weights
    output_changes = np.empty(active.size)
    negative_gradient, direction, diagonal = np.empty((3, order))
    value_count = np.uint64(0)
    for row in range(X.starts.size):
        value_count += X.ends[row] - X.starts[row]
    reads_per_row = value_count / X.starts.size + 8
    step_count = 0
    read_count = 0.0
    is_done = False
    while True:
        proximal_term, free_count = _update_multipliers(X, form, subproblem, iterate.dual_sums, diagonal)
        squared_gradient_norm = 0.0
        for c in range(order):
            is_feature = c < X.feature_count
            negative_gradient[c] = iterate.dual_sums[c] - (model[c] if is_feature else 0.0)
            direction[c] = negative_gradient[c]
            squared_gradient_norm += negative_gradient[c] ** 2 * (1.0 if is_feature else iterate.mean_squared_norm)
        is_done |= squared_gradient_norm <= gradient_tolerance
        if is_done or read_count > max_reads or step_count == _MAX_STEPS_PER_CALL:
            return step_count, FINISHED if is_done else PAUSED

        # Conjugate gradients get the factorisation's cost as a budget, so a step costs at most twice the cheaper one.
        update_cost, rebuild = estimate_update_cost(H, X, form, active, hessian_weights)
        factor_cost = update_cost + estimate_cholesky_cost(H)
        cg_cost = 2 * free_count * reads_per_row + 2 * order
        max_cg_count = int(min(factor_cost / cg_cost, _MAX_CG_ITERATIONS))
        is_inexact = False
        if factor_cost > max(_MIN_CG_ITERATIONS, iterate.cg_counts[0]) * cg_cost:
            cg_count = solve_conjugate_gradient(
                X, form, active, hessian_weights, sigma, diagonal, direction, max_cg_count
            )
            is_inexact = cg_count < max_cg_count or factor_cost == np.inf
            iterate.cg_counts[0] = cg_count if is_inexact else 3 * max_cg_count
            iterate.cg_counts[1] += cg_count
            read_count += cg_count * cg_cost
        if not is_inexact:
            if update_cost > _MAX_SERIAL_UPDATE_READS:
                return step_count, NEEDS_HESSIAN
            for c in range(order):
                direction[c] = negative_gradient[c]
            update_hessian(H, X, form, active, hessian_weights, rebuild)
            read_count += factor_cost
            if not factor_hessian(H, sigma, diagonal):
                return step_count, FINISHED
            solve_cholesky(H.cholesky_factor, direction)

        decrement = 0.0
        curvature = 0.0
        for c in range(order):
            decrement += direction[c] * negative_gradient[c]
            curvature += direction[c] ** 2 if c < X.feature_count else 0.0
        for j in range(active.size):
            output_changes[j] = dot_augmented_row(X, form, active[j], direction)
        step_size, is_quadratic = _search_line(subproblem, output_changes, decrement, curvature)
        for c in range(order):
            model[c] += step_size * direction[c]
        for j in range(active.size):
            subproblem.unclipped[j] -= step_size * sigma * subproblem.weights[j] * output_changes[j]
        step_count += 1
        read_count += active.size * (reads_per_row + 8)
        is_done = step_size == 0 or (is_quadratic and not is_inexact) or decrement <= relative_tolerance * proximal_term


@jit
def _update_multipliers(
    X: RowMatrix,
    form: StandardForm,
    subproblem: Subproblem,
    dual_sums: Floats,
    diagonal: Floats,
) -> tuple[float, int]:
    """Update β, `dual_sums` and the Hessian's weights and diagonal. Return the proximal term and the free count."""
    unclipped = subproblem.unclipped
    beta = subproblem.beta
    weights = subproblem.weights
    lo = subproblem.lo
    hi = subproblem.hi
    hessian_weights = subproblem.hessian_weights
    for c in range(diagonal.size):
        diagonal[c] = 1.0 if c < X.feature_count else _EMPTY_GROUP_CURVATURE * subproblem.sigma
    squared_distance = 0.0
    free_count = 0
    for j in range(beta.size):
        is_free = (lo[j] < unclipped[j]) & (unclipped[j] < hi[j])
        hessian_weights[j] = weights[j] if is_free else 0.0
        free_count += is_free
        squared_distance += (min(max(unclipped[j], lo[j]), hi[j]) - subproblem.center[j]) ** 2 / weights[j]
    for j in range(beta.size):
        clipped = min(max(unclipped[j], lo[j]), hi[j])
        if (clipped != beta[j]) | (hessian_weights[j] != 0):
            add_augmented_row(X, form, subproblem.active[j], clipped - beta[j], dual_sums)
            beta[j] = clipped
            if form.totals.size and hessian_weights[j]:
                diagonal[X.feature_count + form.groups[subproblem.active[j]]] = 0.0
    return squared_distance / subproblem.sigma, free_count


@jit
def _search_line(
    subproblem: Subproblem, output_changes: Floats, decrement: float, curvature: float
) -> tuple[float, bool]:
    """Return a step size at which the slope is nearly zero, and whether no β meets or leaves a bound before it.

    The slope is piecewise linear and starts at −`decrement`. Its root is found by Newton's method in a bracket.
    """
    if not decrement > 0:
        return 0.0, False
    unclipped = subproblem.unclipped
    beta = subproblem.beta
    weights = subproblem.weights
    lo = subproblem.lo
    hi = subproblem.hi
    step_size = 1.0
    lower = 0.0
    upper = np.inf
    for trial in range(_MAX_LINE_SEARCH_TRIALS):
        slope = step_size * curvature - decrement
        second_derivative = curvature
        crossing_count = 0
        for j in range(output_changes.size):
            rate = subproblem.sigma * weights[j] * output_changes[j]
            value = unclipped[j] - step_size * rate
            clipped = min(max(value, lo[j]), hi[j])
            slope += (beta[j] - clipped) * output_changes[j]
            second_derivative += rate * output_changes[j] if clipped == value else 0.0
            crossing_count += (clipped != beta[j]) & ((clipped != value) | (beta[j] != unclipped[j]))
        if abs(slope) <= _LINE_SEARCH_TOLERANCE * decrement:
            return step_size, crossing_count == 0 and trial == 0
        if slope < 0:
            lower = step_size
        else:
            upper = step_size
        step_size -= slope / second_derivative
        if lower < step_size < min(upper, 100 * max(lower, 1.0)):
            continue
        if upper == np.inf:
            step_size = 10 * lower
        elif lower:
            step_size = np.sqrt(lower * upper)
        else:
            step_size = upper / 4
    return lower, False
