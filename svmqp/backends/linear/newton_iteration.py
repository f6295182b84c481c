"""The outer iteration of `newton`, which is an augmented Lagrangian method (Yan and Li, arXiv:1912.06800).

Each outer iteration is a proximal step on the dual (Rockafellar, Math. Operations Research 1, 1976), which
`newton_subproblem` solves. The proximal centre then moves to β. The iterates converge to the exact optimum for any
penalty σ, and faster as σ grows. A cold start begins with continuation: σ grows while the centre stays at zero.

The caller supplies X @ w after each subproblem. So the steps serve one large problem, driven from Python, and small
problems that are solved by the thousand in a compiled loop.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from svmqp.backends import progress
from svmqp.backends.linear.hessian import Hessian
from svmqp.backends.linear.newton_subproblem import (
    FINISHED,
    NewtonIterate,
    Subproblem,
    build_subproblem,
    minimize_subproblem,
)
from svmqp.backends.linear.rows import (
    RowMatrix,
    add_augmented_row,
    compute_separable_dual_and_l1_norm,
    compute_variable_residuals,
    dot_augmented_row,
    estimate_duality_gap,
    get_row_index,
)
from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats
from svmqp.utils.numba.jit import jit
from svmqp.utils.numba.records import create_record_dtype

_MAX_INNER_TOLERANCE = 0.1
"""A subproblem's relative tolerance is the previous gap, but at most this."""
_MAX_INNER_STEPS = 100
"""A subproblem that needs more steps has too large a σ, or is dominated by rounding error."""
_MAX_OUTER_ITERATIONS = 60
_MAX_STALLED_ITERATIONS = 3.0

_INITIAL_CONDITION = 100.0
"""The first value of σ ‖x‖². With a larger one, cold-started Newton steps oscillate on separable classes."""
_SIGMA_GROWTH = 3.0
_FAST_SIGMA_GROWTH = 10.0
_MAX_STEPS_FOR_FAST_GROWTH = 3
_MIN_CONTINUATION_LOSS_RATIO = 10.0

_STATE_DTYPE = create_record_dtype(
    [
        ("primal", "f8"),
        ("gap", "f8"),  # relative, and estimated
        ("previous_gap", "f8"),
        ("complementarity_gap", "f8"),  # `gap` without the part that is due to w ≠ Σ β x and Σ β ≠ total
        ("sigma", "f8"),
        ("reference_sigma", "f8"),
        ("screening_radius", "f8"),
        ("iterations", "i8"),
        ("inner_steps", "i8"),  # in the current subproblem
        ("steps", "i8"),
        ("is_smooth", "?"),  # every variable has a ridge
        ("is_continuation", "?"),
        ("has_retried", "?"),
        ("is_stopped", "?"),
    ]
)
type NewtonState = Any
"""A record of `_STATE_DTYPE`."""


class NewtonVariables(NamedTuple):
    iterate: NewtonIterate
    beta: Floats
    center: Floats
    residuals: Floats
    residual_changes: Floats
    """In the last outer iteration. They predict the size of the next changes."""
    relative_costs: Floats
    """Each variable's cost, divided by the mean."""
    stall_state: Floats


def create_state() -> NewtonState:
    """Return a state for `start_iterations` to initialise."""
    return np.zeros(1, _STATE_DTYPE)[0]


@jit
def start_iterations(
    X: RowMatrix,
    form: StandardForm,
    row_costs: Floats,
    row_norms: Floats,
    beta: Floats,
    model: Floats,
    outputs: Floats,
    state: NewtonState,
) -> NewtonVariables:
    """Start from `beta` and from `model`, whose w has these `outputs`. Both are then updated in place.

    If `beta` is zero, each total is distributed evenly, so that every variable is free.
    """
    size = beta.size
    center, residuals, residual_changes, relative_costs = np.zeros((4, size))
    cost_sum = squared_norm_sum = 0.0
    for row in range(row_costs.size):
        cost_sum += row_costs[row]
        squared_norm_sum += row_norms[row] ** 2
    group_costs = np.zeros(2)
    is_cold = True
    for k in range(size):
        relative_costs[k] = row_costs[get_row_index(form, k)] * row_costs.size / cost_sum
        group_costs[form.groups[k]] += relative_costs[k]
        is_cold &= beta[k] == 0
    dual_sums = np.zeros(model.size)
    for group in range(form.totals.size):
        dual_sums[X.feature_count + group] = -form.totals[group]
    for k in range(size):
        if is_cold and form.totals.size:
            beta[k] = relative_costs[k] * form.totals[form.groups[k]] / group_costs[form.groups[k]]
        center[k] = beta[k]
        if beta[k]:
            add_augmented_row(X, form, k, beta[k], dual_sums)
    iterate = NewtonIterate(model, dual_sums, np.zeros(2, np.int64), squared_norm_sum / row_costs.size or 1.0)
    variables = NewtonVariables(
        iterate, beta, center, residuals, residual_changes, relative_costs, progress.create_stall_state()
    )
    _update_residuals(form, variables, outputs)
    _reset_state(X, form, variables, not is_cold, state)
    return variables


@jit
def _reset_state(
    X: RowMatrix, form: StandardForm, variables: NewtonVariables, is_warm: bool, state: NewtonState
) -> None:
    """Select the first σ. At the reference σ, a typical residual moves β across its box, or the ridge matters."""
    size = variables.beta.size
    target_sum = width_sum = ridge_sum = l1_norm = 0.0
    support_count = ridge_count = 0
    for k in range(size):
        target_sum += abs(form.targets[k])
        width_sum += form.hi[k] - form.lo[k]
        ridge_sum += form.ridge[k] * variables.relative_costs[k]
        ridge_count += form.ridge[k] != 0
        l1_norm += abs(variables.beta[k])
        support_count += variables.beta[k] != 0
    target_scale = target_sum / size or _compute_output_deviation(X, form, variables.iterate.dual_sums) or 1.0
    state.is_smooth = ridge_count == size
    state.reference_sigma = width_sum / size / target_scale
    if state.is_smooth:
        state.reference_sigma = min(state.reference_sigma, 0.1 * size / ridge_sum)
    state.sigma = min(_INITIAL_CONDITION / variables.iterate.mean_squared_norm, state.reference_sigma)
    if is_warm:  # the start shows the magnitude of β
        typical_sigma = min(l1_norm / support_count / target_scale, state.reference_sigma)
        state.sigma = _SIGMA_GROWTH * max(state.sigma, typical_sigma)
    state.is_continuation = support_count == 0
    state.primal = 0.0
    state.gap = state.complementarity_gap = state.screening_radius = np.inf
    state.iterations = state.steps = 0
    state.has_retried = state.is_stopped = False


@jit
def _compute_output_deviation(X: RowMatrix, form: StandardForm, model: Floats) -> float:
    """Return the standard deviation of the variables' decision values, by Welford's method."""
    mean = sum_of_squares = 0.0
    for k in range(form.targets.size):
        deviation = dot_augmented_row(X, form, k, model) - mean
        mean += deviation / (k + 1)
        sum_of_squares += deviation**2 * k / (k + 1)
    return math.sqrt(sum_of_squares / form.targets.size)


@jit
def start_subproblem(form: StandardForm, H: Hessian, variables: NewtonVariables, state: NewtonState) -> Subproblem:
    """Return the subproblem of the next outer iteration."""
    if state.is_smooth and state.sigma >= state.reference_sigma:  # the proximal term can vanish
        state.sigma = max(state.sigma, 1e13 * state.reference_sigma)
    state.inner_steps = 0
    return build_subproblem(
        form,
        variables.relative_costs,
        state.sigma,
        variables.center,
        variables.beta,
        variables.residuals,
        variables.residual_changes,
        state.screening_radius,
        H.weights,
    )


@jit
def continue_subproblem(
    X: RowMatrix,
    form: StandardForm,
    H: Hessian,
    subproblem: Subproblem,
    variables: NewtonVariables,
    state: NewtonState,
    goal: float,
    max_reads: float,
) -> int:
    """Take Newton steps that suit the relative gap `goal`, and return why they ended, as `minimize_subproblem` does."""
    gap = state.complementarity_gap
    relative_tolerance = min(gap, _MAX_INNER_TOLERANCE) if gap > goal else 0.0
    gradient_tolerance = goal * abs(state.primal) / 20
    step_count, status = minimize_subproblem(
        X, form, H, subproblem, variables.iterate, relative_tolerance, gradient_tolerance, max_reads
    )
    for index, k in enumerate(subproblem.active):
        variables.beta[k] = subproblem.beta[index]
    state.inner_steps += step_count
    state.steps += step_count
    return FINISHED if state.inner_steps >= _MAX_INNER_STEPS else status


@jit
def finish_subproblem(
    form: StandardForm, variables: NewtonVariables, outputs: Floats, state: NewtonState, goal: float
) -> bool:
    """Estimate the gap from the `outputs` of w, and prepare the next iteration. Return whether to certify now."""
    model, dual_sums, _, mean_squared_norm = variables.iterate
    feature_count = model.size - form.totals.size
    state.screening_radius = _update_residuals(form, variables, outputs)
    gap = estimate_duality_gap(form, variables.beta, variables.residuals)
    primal = compute_separable_dual_and_l1_norm(form, variables.beta)[0] + gap
    infeasibility = squared_w_norm = 0.0
    for c in range(model.size):
        primal -= model[c] * dual_sums[c]
        if c < feature_count:
            squared_w_norm += model[c] ** 2
            infeasibility += (model[c] - dual_sums[c]) ** 2 / 2
        else:
            infeasibility += mean_squared_norm * dual_sums[c] ** 2 / 2
    state.primal = primal + squared_w_norm / 2
    state.previous_gap = state.gap
    state.gap = state.complementarity_gap = np.inf
    if 0 < abs(state.primal) < np.inf:
        state.complementarity_gap = gap / abs(state.primal)
        state.gap = (gap + infeasibility) / abs(state.primal)

    state.iterations += 1
    state.is_stopped = not state.gap > 1e-16 or state.iterations == _MAX_OUTER_ITERATIONS
    state.is_stopped |= progress.has_stalled(variables.stall_state, _MAX_STALLED_ITERATIONS, 0.0)
    _update_penalty(variables, squared_w_norm, state)
    # A late iteration costs less than a rejected certificate, so a marginal gap gets one more.
    return bool(state.gap <= goal / 10 or (state.gap <= goal and state.previous_gap <= goal))


@jit
def _update_residuals(form: StandardForm, variables: NewtonVariables, outputs: Floats) -> float:
    """Recompute every residual, and return the root mean square of their changes."""
    model = variables.iterate.model
    residuals = compute_variable_residuals(form, outputs, model[model.size - form.totals.size :])
    sum_of_squares = 0.0
    for k in range(residuals.size):
        variables.residual_changes[k] = residuals[k] - variables.residuals[k]
        variables.residuals[k] = residuals[k]
        sum_of_squares += variables.residual_changes[k] ** 2
    return math.sqrt(sum_of_squares / variables.beta.size)


@jit
def _update_penalty(variables: NewtonVariables, squared_w_norm: float, state: NewtonState) -> None:
    """Select the next σ, and move the proximal centre unless σ is still in continuation."""
    beta = variables.beta
    if state.inner_steps >= _MAX_INNER_STEPS:
        state.is_stopped |= state.has_retried
        state.has_retried = True
        state.sigma = min(state.sigma, state.reference_sigma) / _FAST_SIGMA_GROWTH
        return

    # Where the loss dominates ½‖w‖², a larger σ leaves w unchanged and only scales β, so σ can grow by that ratio.
    smoothed_loss = 0.0
    for k in range(beta.size):
        smoothed_loss += beta[k] ** 2 / variables.relative_costs[k] / state.sigma
    is_below_reference = state.sigma < state.reference_sigma
    state.is_continuation &= is_below_reference and smoothed_loss > _MIN_CONTINUATION_LOSS_RATIO * squared_w_norm > 0
    if state.is_continuation:
        state.sigma = min(state.sigma * _SIGMA_GROWTH * smoothed_loss / squared_w_norm, state.reference_sigma)
        return

    gap = state.complementarity_gap
    progress.record_iteration(variables.stall_state, gap, state.primal - gap * abs(state.primal))
    # A loosely solved subproblem always takes few steps, so its step count says nothing.
    is_easy = state.inner_steps <= _MAX_STEPS_FOR_FAST_GROWTH and (gap < _MAX_INNER_TOLERANCE or is_below_reference)
    state.sigma *= _FAST_SIGMA_GROWTH if is_easy else _SIGMA_GROWTH
    for k in range(beta.size):
        variables.center[k] = beta[k]
