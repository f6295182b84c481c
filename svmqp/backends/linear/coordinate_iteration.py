"""The steps of dual coordinate descent (Hsieh, Chang, Lin, Keerthi and Sundararajan, ICML 2008), as in LIBLINEAR.

With w = Σ β x stored, a step on one variable costs only its row's nonzeros. One variable cannot keep its group's
equality constraint, so each group gets an augmented Lagrangian whose multiplier is b. With e = Σ β − total,

    maximise  t·β − ½‖w‖² − ½ Σ d β² − b e − ½ penalty e²,   then   b ← b + penalty e.

A constant column c is an intercept with the regulariser b² / 2c². As a column it would shorten every step, so it is
handled as a group with e = Σ β − b / c².

Where convergence is slow, successive steps of a variable have the same sign, so each step adds a part of the previous
one (Polyak, 1964). That part is less than the exact step, so the dual still increases at every step.

As for `newton_iteration`, the caller supplies X @ w, so the steps serve both the backend and a compiled batch.
"""

from typing import Any, NamedTuple

import numpy as np

from svmqp.backends import progress
from svmqp.backends.linear.rows import (
    RowMatrix,
    add_row,
    compute_group_intercepts,
    compute_outputs,
    compute_separable_dual_and_l1_norm,
    compute_variable_residuals,
    dot_row,
    estimate_duality_gap,
    estimate_variable_gap,
    get_row_index,
    get_row_span,
    prefetch_row,
)
from svmqp.certificate.bounds import compute_relative_gap
from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.numba.indexing import copy_values
from svmqp.utils.numba.jit import jit, jit_force_inline
from svmqp.utils.numba.records import create_record_dtype
from svmqp.utils.summation import UNIT_ROUNDOFF

# The work of one outer iteration, after which the gap and the deadline are checked. That takes a pass itself.
_PASSES_PER_ITERATION = 20
_MIN_PASSES_PER_ITERATION = 4
_MIN_READS_PER_ITERATION = 5_000_000
_MAX_READS_PER_ITERATION = 60_000_000

_MAX_STALLED_ITERATIONS = 1.0
"""Outer iterations that fail to halve the gap. Such a problem is ill-conditioned, and another method is faster."""
_RELATIVE_PENALTY = 0.1
"""Relative to the mean squared row norm. It is large enough to enforce Σ β, and too small to shorten the steps."""
_SHRINKING_THRESHOLD = 0.2
"""A variable at a bound is shrunk when its gradient points outwards by this fraction of the maximum violation."""
_PASSES_WITHOUT_MOMENTUM = 6.0
"""Momentum slows down a problem that converges in so few passes."""
_MAX_RELATIVE_MOMENTUM = 0.9
"""The limit on a variable's momentum, relative to its exact step. Below 1, every step still increases the dual."""
_INITIAL_TARGET_GAP = 1e-2
"""The gap at which shrunk variables are first reactivated."""
_MIN_TARGET_GAP = 1e-17

_STATE_DTYPE = create_record_dtype(
    [
        ("gap", "f8"),  # relative, and estimated
        ("target_gap", "f8"),  # of the active variables, in the next outer iteration
        ("max_violation", "f8"),  # in the last pass
        ("mean_squared_norm", "f8"),
        ("handover_support_count", "f8"),
        ("active_count", "i8"),
        ("read_count", "i8"),  # in the last outer iteration
        ("min_reads", "i8"),  # the least value of max_reads
        ("max_reads", "i8"),  # in one outer iteration
        ("is_stopped", "?"),
    ]
)
type CoordinateState = Any
"""A record of `_STATE_DTYPE`."""


class CoordinateRows(NamedTuple):
    """The rows without a constant last column, their squared norms, and that column's value or 0."""

    X: RowMatrix
    squared_norms: Floats
    constant: float

    @classmethod
    def from_rows(cls, X: RowMatrix, row_norms: Floats, has_intercept: bool) -> CoordinateRows:
        constant = 0.0 if has_intercept else X.find_constant_last_column()
        if not constant:
            return cls(X, row_norms**2, 0.0)
        # The factor biases a cancelling difference upwards, which only shortens the steps.
        return cls(X.drop_last_column(), row_norms**2 * (1 + 64 * UNIT_ROUNDOFF) - constant**2, constant)


class CoordinateVariables(NamedTuple):
    beta: Floats
    model: Floats
    """w, followed by each group's b or by the output of the constant column."""
    equality_residuals: Floats
    active: Indices
    """Its first `active_count` entries are the variables that are not shrunk."""
    stall_state: Floats


def create_state(max_smo_support_count: float = 0.0, min_reads: int = _MIN_READS_PER_ITERATION) -> CoordinateState:
    """Return a state for `start_iterations`. With few enough support vectors, slow iterations are left to SMO."""
    state = np.zeros(1, _STATE_DTYPE)[0]
    state.handover_support_count = max_smo_support_count / 2
    state.min_reads = min_reads
    return state


@jit
def start_iterations(
    rows: CoordinateRows, form: StandardForm, beta: Floats, state: CoordinateState
) -> CoordinateVariables:
    """Start from `beta`, which is then updated in place."""
    X, squared_norms, constant = rows
    group_count = 1 if constant else form.totals.size
    model = np.zeros(X.feature_count + group_count)
    is_zero = True
    for k in range(beta.size):
        if beta[k]:
            is_zero = False
            add_row(X, form, k, beta[k], model)
            model[-1] += constant**2 * beta[k]
    if form.totals.size and not is_zero:
        copy_values(compute_group_intercepts(form, compute_outputs(X, form, model)), model[X.feature_count :])

    value_count = 0
    squared_norm_sum = 0.0
    for row in range(squared_norms.size):
        value_count += int(np.int64(X.ends[row] - X.starts[row])) + (constant != 0)
        squared_norm_sum += squared_norms[row]
    max_reads = min(max(_PASSES_PER_ITERATION * value_count, state.min_reads), _MAX_READS_PER_ITERATION)
    state.max_reads = max(max_reads, _MIN_PASSES_PER_ITERATION * value_count)
    state.mean_squared_norm = squared_norm_sum / squared_norms.size if squared_norm_sum else 1.0
    state.gap = 1.0
    state.target_gap = _INITIAL_TARGET_GAP
    state.active_count = beta.size
    state.is_stopped = False
    return CoordinateVariables(beta, model, np.zeros(group_count), np.arange(beta.size), progress.create_stall_state())


@jit
def extract_w(rows: CoordinateRows, variables: CoordinateVariables) -> Floats:
    """Return w for the original columns, which include any constant one."""
    w = variables.model[: rows.X.feature_count + (rows.constant != 0)].copy()
    if rows.constant:
        w[-1] /= rows.constant
    return w


@jit
def finish_iteration(
    rows: CoordinateRows,
    form: StandardForm,
    variables: CoordinateVariables,
    w: Floats,
    outputs: Floats,
    state: CoordinateState,
    goal: float,
) -> bool:
    """After `run_passes`, select the next active variables from w's `outputs`. Return whether the gap meets `goal`."""
    beta = variables.beta
    residuals = compute_variable_residuals(form, outputs, variables.model[w.size :])
    dual, _ = compute_separable_dual_and_l1_norm(form, beta)
    for c in range(w.size):
        dual -= w[c] ** 2 / 2
    gap = estimate_duality_gap(form, beta, residuals)
    for equality_residual in variables.equality_residuals:
        gap += (rows.constant**2 if rows.constant else state.mean_squared_norm) * equality_residual**2 / 2
    previous_gap = state.gap
    state.gap = compute_relative_gap(dual + gap, dual)

    threshold = _SHRINKING_THRESHOLD * state.max_violation
    active_count = 0
    support_count = 0
    for k in range(beta.size):
        gradient = residuals[k] - form.ridge[k] * beta[k]
        can_increase = (beta[k] < form.hi[k]) & (gradient >= -threshold)
        can_decrease = (beta[k] > form.lo[k]) & (gradient <= threshold)
        variables.active[active_count] = k
        active_count += can_increase | can_decrease
        support_count += beta[k] != 0
    state.active_count = active_count

    if state.read_count < state.max_reads:
        state.target_gap = min(state.target_gap / 2, max(state.gap / 300, goal / 2))
        state.is_stopped = not state.target_gap > _MIN_TARGET_GAP
    elif state.gap > max(previous_gap / 3, 10 * goal) and support_count <= state.handover_support_count:
        state.is_stopped = True
    else:
        progress.record_iteration(variables.stall_state, state.gap, -np.inf)
        state.is_stopped = progress.has_stalled(variables.stall_state, _MAX_STALLED_ITERATIONS, 0.0)
    return state.gap <= goal


@jit_force_inline
def _shuffle_prefix(indices: Indices, count: int, state: np.uint64) -> np.uint64:
    """Shuffle indices[:count] by Fisher–Yates with a linear congruential generator, and return its next state."""
    for i in range(count - 1, 0, -1):
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        j = np.int64(((state >> np.uint64(32)) * np.uint64(i + 1)) >> np.uint64(32))
        indices[i], indices[j] = indices[j], indices[i]
    return state


@jit
def run_passes(
    rows: CoordinateRows, form: StandardForm, variables: CoordinateVariables, state: CoordinateState
) -> None:
    """Pass over the active variables until their relative gap is about `state.target_gap`, or `state.max_reads` is met.

    The b in the model includes penalty · e, so a variable's gradient needs only a · model. The equality residual e
    grows by `damping` for each unit of Σ β. That factor is below 1 where b is regularised.
    """
    X, squared_norms, constant = rows
    beta, model, equality_residuals, active, _ = variables
    penalty = _RELATIVE_PENALTY * state.mean_squared_norm if equality_residuals.size else 0.0
    damping = constant**2 / (constant**2 + penalty) if constant else 1.0
    dual, l1_norm = compute_separable_dual_and_l1_norm(form, beta)
    for c in range(X.feature_count):
        dual -= model[c] ** 2 / 2
    read_count = 0
    active_count = state.active_count
    previous_violation = np.inf
    random_state = np.uint64(1)
    is_group_unchanged = np.empty(equality_residuals.size, np.bool_)
    previous_steps = np.zeros(beta.size)
    pass_count = 0
    stall_state = progress.create_stall_state()
    has_momentum = True
    gap = np.inf
    while active_count > 0 and read_count < state.max_reads and not gap <= state.target_gap * abs(dual):
        pass_count += 1
        progress.record_iteration(stall_state, gap, -np.inf)
        has_momentum &= not progress.has_stalled(stall_state, _PASSES_WITHOUT_MOMENTUM, 1.0)  # b may be oscillating
        momentum_factor = max(1 - _PASSES_WITHOUT_MOMENTUM / pass_count, 0.0) if has_momentum else 0.0
        random_state = _shuffle_prefix(active, active_count, random_state)  # a cyclic order can be far slower
        max_violation = 0.0
        kept_count = 0
        gap = 0.0
        is_group_unchanged.fill(True)
        for index in range(active_count):
            k = active[index]
            prefetch_row(X, form, active[min(index + 2, active_count - 1)])
            start, end = get_row_span(X, form, k)
            read_count += int(np.int64(end - start)) + 8
            lo = form.lo[k]
            hi = form.hi[k]
            ridge = form.ridge[k]
            b = model[X.feature_count + form.groups[k]] if equality_residuals.size else 0.0
            residual = form.targets[k] - (dot_row(X, form, k, model) + b)
            gradient = residual - ridge * beta[k]
            is_optimal = gradient == 0 or beta[k] == (hi if gradient > 0 else lo)
            if not is_optimal:
                gap += estimate_variable_gap(form, k, beta[k], residual, l1_norm)
                curvature = squared_norms[get_row_index(form, k)] + ridge + penalty * damping
                exact_step = gradient / curvature
                max_momentum = _MAX_RELATIVE_MOMENTUM * abs(exact_step)
                momentum = min(max(momentum_factor * previous_steps[k], -max_momentum), max_momentum)
                new_beta = min(max(beta[k] + (exact_step + momentum), lo), hi)
                step = new_beta - beta[k]
                previous_steps[k] = step
                beta[k] = new_beta
                dual += step * (gradient - step * curvature / 2)
                max_violation = max(max_violation, abs(gradient))
                add_row(X, form, k, step, model)
                if equality_residuals.size:
                    group = form.groups[k]
                    model[X.feature_count + group] += penalty * damping * step
                    equality_residuals[group] += damping * step
                    is_group_unchanged[group] = False
            if not is_optimal or abs(gradient) <= _SHRINKING_THRESHOLD * previous_violation:
                active[index] = active[kept_count]
                active[kept_count] = k
                kept_count += 1
        active_count = kept_count
        if l1_norm == np.inf:
            _, l1_norm = compute_separable_dual_and_l1_norm(form, beta)
        for group in range(equality_residuals.size):
            equality_residuals[group] *= damping
            model[X.feature_count + group] += penalty * equality_residuals[group]
            max_violation = max(max_violation, abs(penalty * equality_residuals[group]))
            gap += penalty / _RELATIVE_PENALTY * equality_residuals[group] ** 2
            # Only shrunk variables can meet this group's total. Without them, b would diverge.
            if is_group_unchanged[group] and equality_residuals[group]:
                active_count = state.active_count
        previous_violation = max_violation
    state.read_count = read_count
    state.max_violation = previous_violation
