"""SMO's outer iteration: select a working set, solve its subproblem, and update every residual.

The caller of each step supplies the kernel values. So the steps serve one large problem, driven from Python, and small
problems that are solved by the thousand in a compiled loop.
"""

import math

import numpy as np

from svmqp.backends import progress
from svmqp.backends.smo import constants
from svmqp.backends.smo.active_set import take_active_set_steps
from svmqp.backends.smo.curvatures import compute_curvatures
from svmqp.backends.smo.pair_steps import StepLimits, take_pair_steps
from svmqp.backends.smo.state import (
    SMOState,
    Variables,
    compute_violation,
)
from svmqp.backends.smo.working_set import update_ages
from svmqp.kernels.rounding import RoundingErrorModel
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.numba.jit import jit
from svmqp.utils.summation import EPSILON

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


@jit
def gather_block(variables: Variables, working_set: Indices, with_origin: bool) -> Variables:
    """Copy the working set's variables. `with_origin` appends an unbounded variable with φ(x) = 0 and residual 0.

    Without an intercept, that variable absorbs changes of the sum, so a pair step with it moves one real variable.
    """
    size = working_set.size + with_origin
    floats = np.zeros((5, size))
    groups = np.zeros(size, np.int64)
    beta = floats[0]
    residual = floats[1]
    lo = floats[2]
    hi = floats[3]
    ridge = floats[4]
    lo[size - 1] = -np.inf
    hi[size - 1] = np.inf
    for index, k in enumerate(working_set):
        beta[index] = variables.beta[k]
        residual[index] = variables.residual[k]
        lo[index] = variables.lo[k]
        hi[index] = variables.hi[k]
        ridge[index] = variables.ridge[k]
        groups[index] = variables.groups[k]
    unused = working_set  # subproblem solvers read neither rows nor ages
    return Variables(beta, residual, lo, hi, ridge, groups, unused, unused, variables.extremes, variables.has_intercept)


@jit
def compute_block_curvatures(
    variables: Variables, working_set: Indices, K: Floats, state: SMOState
) -> tuple[Floats, float]:
    """Return the pair curvatures and their unit, from the working set's block K, which may be overwritten."""
    return compute_curvatures(
        K, gather_block(variables, working_set, not variables.has_intercept).ridge, state.is_indefinite
    )


@jit
def solve_by_pair_steps(
    variables: Variables, working_set: Indices, curvatures: Floats, unit: float, state: SMOState
) -> Floats:
    """Return new values for the working set. `curvatures` and `unit` come from `compute_block_curvatures`."""
    block = gather_block(variables, working_set, not variables.has_intercept)
    beta, residual, lo, hi, _, groups = block[:6]
    size = working_set.size
    limits = _select_step_limits(size, size == variables.beta.size, state)
    step_count = take_pair_steps(curvatures, unit, residual, beta, lo, hi, groups, len(block.extremes), limits)
    state.pair_steps += step_count
    state.subproblem_cost = step_count * (25 + (0.3 if size < 3000 else 0.6) * size) + size * size

    changes = beta.copy()
    max_change = 0.0
    for index, k in enumerate(working_set):
        changes[index] -= variables.beta[k]
        max_change = max(max_change, abs(changes[index]))
    is_accurate = max_change * unit * _FLOAT32_EPSILON < state.violation
    if not is_accurate and not _compute_dual_gain(curvatures, unit, residual, changes) > 0:
        # float32 rounding error exceeds the dual gain, so reject the update and switch to the active-set method.
        state.stage_cost = np.inf
        return gather_block(variables, working_set, False).beta
    return beta[:size]


@jit
def _select_step_limits(size: int, holds_all_variables: bool, state: SMOState) -> StepLimits:
    """The less that variables outside a working set of this size can undo, the more accurately it is solved."""
    max_steps = int(min(constants.MAX_STEPS_PER_VARIABLE * size, constants.MAX_ITERATION_COST / size))
    is_face_identified = state.violator_count - state.free_count < 0.01 * state.free_count
    if holds_all_variables or (size >= state.free_count and is_face_identified):
        step_budget = max_steps
    elif size >= state.violator_count:
        step_budget = constants.BLOCK_COST_IN_STEPS * size
    else:
        step_budget = 0
    min_reduction = constants.MIN_REDUCTION if holds_all_variables else constants.FACE_REDUCTION
    max_reduction = constants.NEAR_IDENTITY_REDUCTION if state.is_near_identity else constants.REDUCTION
    return StepLimits(select_reduction(state, min_reduction, max_reduction), max_reduction, step_budget, max_steps)


@jit
def select_reduction(state: SMOState, min_reduction: float, max_reduction: float) -> float:
    """Return the reduction of the violation that reaches the target gap, which falls in proportion, within limits."""
    return min(max(state.target_gap / state.gap / 3, min_reduction), max_reduction)


@jit
def _compute_dual_gain(curvatures: Floats, unit: float, residual: Floats, changes: Floats) -> float:
    """Return the gain less its estimated rounding error. For Δ that sums to zero, ΔᵀKΔ = −½ Δᵀ curvatures Δ."""
    gain = 0.0
    sum_of_squares = 0.0
    for i in range(changes.size):
        row_sum = 0.0
        row_sum_of_squares = 0.0
        for k in range(changes.size):
            row_sum += curvatures[i, k] * changes[k]
            row_sum_of_squares += (curvatures[i, k] * changes[k]) ** 2
        gain += changes[i] * (residual[i] + unit * row_sum / 4)
        sum_of_squares += row_sum_of_squares * changes[i] ** 2
    return gain - _FLOAT32_EPSILON * unit * math.sqrt(sum_of_squares)


@jit
def solve_by_active_set(
    variables: Variables,
    working_set: Indices,
    K: Floats | None,
    X: Floats | None,
    regularization: float,
    w_change: Floats,
    state: SMOState,
) -> tuple[Floats, int]:
    """Return new values for the working set, and the step count. See `take_active_set_steps` for the parameters."""
    block = gather_block(variables, working_set, False)
    step_count = take_active_set_steps(block, 1e-3 * state.violation, K, X, regularization, w_change)
    state.active_set_steps += max(step_count, 0)
    state.subproblem_cost = working_set.size**2 * (3 + 0.15 * step_count) + state.free_count**3 / 200
    return block.beta, step_count


@jit
def compute_coef_changes(variables: Variables, working_set: Indices, beta: Floats) -> tuple[Indices, Floats]:
    """Return the rows whose coefficients the working set's new values `beta` change, and the changes."""
    rows = np.empty(working_set.size, np.int64)
    changes = np.zeros(working_set.size)
    count = 0
    for index, k in enumerate(working_set):
        change = beta[index] - variables.beta[k]
        if change:
            if count == 0 or rows[count - 1] != variables.rows[k]:
                rows[count] = variables.rows[k]
                count += 1
            changes[count - 1] += change
    return rows[:count], changes[:count]


@jit
def update_variables(
    variables: Variables, working_set: Indices, beta: Floats, output_changes: Floats, state: SMOState
) -> None:
    """Assign `beta` to the working set. `output_changes` is the resulting change of each row's w·φ(x)."""
    _, residual, lo, hi, ridge, _, rows = variables[:7]
    dual_gain = 0.0
    moved_count = 0
    bound_changes = 0
    for index, k in enumerate(working_set):
        previous = variables.beta[k]
        change = beta[index] - previous
        if change:
            dual_gain += change * (residual[k] - (output_changes[rows[k]] + ridge[k] * change) / 2)
            residual[k] -= ridge[k] * change
            variables.beta[k] = beta[index]
            moved_count += 1
            bound_changes += not (lo[k] < previous < hi[k] and lo[k] < beta[index] < hi[k])
    for k in range(residual.size):
        residual[k] -= output_changes[np.uint64(rows[k])]
    state.dual_gain = dual_gain
    state.dual += dual_gain
    state.moved_count = moved_count
    state.bound_changes += bound_changes
    state.interior_fraction = 1 - bound_changes / max(moved_count, 1)
    compute_violation(variables, state)
    update_ages(variables, working_set, state)

    # Under a smooth kernel the maximal violators are nearly equal rows, and moving a few of them satisfies all. The
    # next working sets are then selected from a sample of the violators, which is more diverse.
    state.max_sampling_stride = residual.size if moved_count < working_set.size / 2 else state.sampling_stride
    state.iterations += 1


@jit
def estimate_min_dual(rounding_model: RoundingErrorModel, coef: Floats) -> float:
    """Return the |dual| below which the float64 rounding errors of K @ coef make steps meaningless."""
    weighted_l1_norm = 0.0
    for i in range(coef.size):
        weighted_l1_norm += abs(coef[i]) * rounding_model.row_norms[i] * math.sqrt(2 * rounding_model.magnitudes[i])
    return EPSILON * weighted_l1_norm**2 / constants.MAX_RELATIVE_ROUNDING


@jit
def estimate_pair_step_cost(state: SMOState, gap_ratio: float) -> float:
    """Return the cost of dividing the gap by `gap_ratio`, at the rate of the latest stages."""
    return max(state.stage_cost, state.previous_stage_cost) * math.log(gap_ratio) / math.log(constants.STAGE_REDUCTION)


@jit
def update_strategy(
    state: SMOState, stall_detector: Floats, goal: float, active_count: int, face_size: int, value_cost: float
) -> None:
    """Detect a stall, and switch to the active-set method once it is estimated to reach the gap `goal` sooner.

    `value_cost` is the cost of one kernel value.
    """
    can_factor = face_size <= constants.MAX_FACE_SIZE
    max_stalled_iterations = constants.MAX_STALLED_ITERATIONS
    if not (state.use_active_set and can_factor):
        max_stalled_iterations = max(max_stalled_iterations, state.iterations // 4)
    progress.record_iteration(stall_detector, state.gap, state.dual)
    state.is_stalled |= progress.has_stalled(stall_detector, float(max_stalled_iterations), 1.0)

    # Moves to or from a bound are not counted, because the active-set method would need them too.
    iteration_cost = state.subproblem_cost + state.moved_count * active_count * value_cost + 3 * active_count
    state.total_cost += iteration_cost
    state.stage_cost += state.interior_fraction * iteration_cost
    if state.gap < state.stage_gap / constants.STAGE_REDUCTION:
        state.stage_gap = state.gap
        state.previous_stage_cost = state.stage_cost
        state.stage_cost = 0.0
        state.previous_bound_changes = state.bound_changes
        state.bound_changes = 0
    is_steady = 0 < state.stage_gap < constants.MAX_STEADY_GAP
    pair_step_cost = estimate_pair_step_cost(state, state.stage_gap / goal if is_steady else constants.STAGE_REDUCTION)

    block_size = min(face_size + 2 * constants.MAX_ENTERING_PER_SIDE, active_count)
    setup_cost = block_size**2 * (2 + 2 * value_cost) + face_size**3 / 200 + 2 * face_size * active_count * value_cost
    step_count = 3 + (state.bound_changes + state.previous_bound_changes) / 2
    active_set_cost = 2 * setup_cost + step_count * (1000 + 0.15 * face_size * block_size)
    state.use_active_set |= can_factor and pair_step_cost > active_set_cost
