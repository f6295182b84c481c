"""SMO's variables and state, the maximal KKT violation, and the shrinking criterion.

The dual's gradient is the residual g = t − Kβ − dβ. In each group, I_up holds the variables that can increase and I_low
those that can decrease. β is optimal when max g over I_up is at most min g over I_low (Keerthi, Shevade, Bhattacharyya
and Murthy, Neural Computation 13, 2001).
"""

from typing import Any, NamedTuple

import numpy as np

from svmqp.backends.smo.constants import SHRINKING_SLACK
from svmqp.problems.standard_form import StandardForm, maximize_loss, restore_feasibility
from svmqp.utils.arrays import Floats, Indices, Mask, as_readonly
from svmqp.utils.numba.jit import jit
from svmqp.utils.numba.records import create_record_dtype

MAX_UP, MIN_LOW, INTERCEPT = range(3)
"""The columns of `Variables.extremes`."""
_STATE_FIELDS = [
    ("dual", "f8"),
    ("min_dual", "f8"),  # the |dual| below which the compiled loop stops; see `estimate_min_dual`
    ("dual_gain", "f8"),  # of the last update
    ("gap", "f8"),  # relative, and estimated as if the residuals were exact
    ("target_gap", "f8"),
    ("violation", "f8"),  # the largest over the groups
    ("stage_gap", "f8"),  # the gap at the start of the current stage
    ("stage_cost", "f8"),
    ("previous_stage_cost", "f8"),
    ("subproblem_cost", "f8"),  # of the last outer iteration
    ("total_cost", "f8"),  # of all outer iterations
    ("interior_fraction", "f8"),  # of the variables that the last update moved, those that were and stayed free
    ("free_count", "i8"),
    ("violator_count", "i8"),  # the free variables are counted too
    ("moved_count", "i8"),  # in the last update
    ("bound_changes", "i8"),  # moves to or from a bound in the current stage
    ("previous_bound_changes", "i8"),
    ("sampling_stride", "i8"),  # the last working set was selected from every stride-th variable
    ("max_sampling_stride", "i8"),  # for the next working set
    ("iterations", "i8"),
    ("pair_steps", "i8"),
    ("gradient_steps", "i8"),
    ("pivots", "i8"),
    ("active_set_steps", "i8"),
    ("can_rescale", "?"),  # scaling the model up removes small margin violations
    ("is_indefinite", "?"),
    ("is_near_identity", "?"),
    ("use_active_set", "?"),
    ("is_stalled", "?"),
]
_STATE_DTYPE = create_record_dtype(_STATE_FIELDS)
type SMOState = Any
"""A record of `_STATE_FIELDS`."""


class Variables(NamedTuple):
    """Some or all of the standard form's variables, with their current values."""

    beta: Floats
    residual: Floats
    lo: Floats
    hi: Floats
    ridge: Floats
    groups: Indices
    rows: Indices
    """Each variable's row, as an index into the rows that these variables have."""
    age: Indices
    """For how many outer iterations each variable has stayed free in the working set."""
    extremes: Floats
    """For each group, the largest residual in I_up and the least in I_low (LIBSVM's m and M), and b."""
    has_intercept: bool


def create_state(can_rescale: bool) -> SMOState:
    """Return the state for a new problem."""
    state = np.zeros(1, _STATE_DTYPE)[0]
    reset_state(state, can_rescale)
    return state


@jit
def reset_state(state: SMOState, can_rescale: bool) -> None:
    """Reset the state for another problem."""
    state.can_rescale = can_rescale
    state.use_active_set = False
    state.is_stalled = False
    state.iterations = 0
    state.max_sampling_stride = 1
    state.moved_count = 0
    state.stage_gap = np.inf
    state.total_cost = 0.0
    state.stage_cost = 0.0
    state.previous_stage_cost = 0.0
    state.bound_changes = 0
    state.previous_bound_changes = 0


@jit
def gather_variables(form: StandardForm, indices: Indices, beta: Floats, residual: Floats) -> Variables:
    """Copy the form's variables at `indices`, which must be increasing."""
    floats = np.empty((5, indices.size))
    integers = np.zeros((3, indices.size), np.int64)
    extremes = np.zeros((max(form.totals.size, 1), 3))
    variables = Variables(
        beta=floats[0],
        residual=floats[1],
        lo=floats[2],
        hi=floats[3],
        ridge=floats[4],
        groups=integers[0],
        rows=integers[1],
        age=integers[2],
        extremes=extremes,
        has_intercept=form.totals.size > 0,
    )
    row = -1
    for index, k in enumerate(indices):
        if form.width == 1 or index == 0 or k // form.width != indices[index - 1] // form.width:
            row += 1
        variables.beta[index] = beta[k]
        variables.residual[index] = residual[k]
        variables.lo[index] = form.lo[k]
        variables.hi[index] = form.hi[k]
        variables.ridge[index] = form.ridge[k]
        variables.groups[index] = form.groups[k]
        variables.rows[index] = row
    return variables


def restore_block_feasibility(block: Variables, beta: Floats) -> Floats:
    """Return `beta` clipped to the block's bounds, with each group's sum equal to that of `block.beta`."""
    totals = np.bincount(block.groups, block.beta, len(block.extremes)) if block.has_intercept else np.empty(0)
    targets, lo, hi, ridge, groups = map(as_readonly, (block.residual, block.lo, block.hi, block.ridge, block.groups))
    return restore_feasibility(StandardForm(targets, lo, hi, ridge, groups, as_readonly(totals), 1), beta, True)


@jit
def _to_sort_key(value: float) -> np.int64:
    """Return an integer that orders like `value`. LLVM vectorises the maximum of integers but not that of floats."""
    bits = np.float64(value).view(np.int64)
    return bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)


@jit
def _from_sort_key(key: np.int64) -> float:
    return np.int64(key ^ ((key >> 63) & 0x7FFFFFFFFFFFFFFF)).view(np.float64)


@jit
def compute_violation(variables: Variables, state: SMOState) -> None:
    """Update `variables.extremes`, and the state's violation, counts and gap. The loops have no branches."""
    beta, residual, lo, hi, ridge, groups = variables[:6]
    min_key = _to_sort_key(-np.inf)
    max_key = _to_sort_key(np.inf)
    violation = 0.0
    gap = 0.0
    rescaled_gap = 0.0
    total_free_count = 0
    violator_count = 0
    for group in range(len(variables.extremes)):
        max_up_key = min_key
        min_low_key = max_key
        free_count = 0
        free_residual_sum = 0.0
        free_l1_norm = 0.0
        for k in range(beta.size):
            key = _to_sort_key(residual[k])
            is_up = (groups[k] == group) & (beta[k] < hi[k])
            is_low = (groups[k] == group) & (beta[k] > lo[k])
            max_up_key = max(max_up_key, key if is_up else min_key)
            min_low_key = min(min_low_key, key if is_low else max_key)
            free_count += is_up & is_low
            free_residual_sum += residual[k] if is_up & is_low else 0.0
            free_l1_norm += abs(beta[k]) if is_up & is_low else 0.0
        max_up = _from_sort_key(max_up_key)
        min_low = _from_sort_key(min_low_key)
        b = free_residual_sum / free_count if free_count else (max_up + min_low) / 2  # LIBSVM's calculate_rho
        if not variables.has_intercept:
            max_up = max(max_up, 0.0)
            min_low = min(min_low, 0.0)
            b = 0.0
        variables.extremes[group, MAX_UP] = max_up
        variables.extremes[group, MIN_LOW] = min_low
        variables.extremes[group, INTERCEPT] = b
        total_free_count += free_count
        if max_up > min_low:
            violation = max(violation, max_up - min_low)
            rescaled_gap += (max_up - min_low) * free_l1_norm
            for k in range(beta.size):
                # A variable's term of primal − dual is the gain of its best step with b and the outputs fixed.
                slope = residual[k] - b
                step = maximize_loss(slope, lo[k] - beta[k], hi[k] - beta[k], ridge[k])
                term = step * (slope - (ridge[k] * step / 2 if ridge[k] > 0 else 0.0))
                term = term if groups[k] == group else 0.0
                gap += term
                violator_count += term > 0
                rescaled_gap += term if abs(beta[k]) == hi[k] - lo[k] else 0.0
    if state.can_rescale and (gap == np.inf or violation < 1e-6):
        gap = min(gap, rescaled_gap)
    state.free_count = total_free_count
    state.violator_count = violator_count
    state.violation = violation
    if violation == 0:
        state.gap = 0.0
    else:
        state.gap = gap / abs(state.dual) if gap > 0 and state.dual != 0 else np.inf


@jit
def compute_shrinking_mask(variables: Variables, state: SMOState) -> Mask:
    """Return True for each variable that stays active: all but those on a bound and far from violating.

    See Joachims, Making large-scale SVM learning practical, 1999.
    """
    beta, residual, lo, hi, _, groups = variables[:6]
    slack = SHRINKING_SLACK * state.violation
    mask = np.empty(beta.size, np.bool_)
    for k in range(beta.size):
        max_up = variables.extremes[groups[k], MAX_UP]
        min_low = variables.extremes[groups[k], MIN_LOW]
        may_increase = (beta[k] < hi[k]) & (residual[k] >= min(max_up, min_low) - slack)
        may_decrease = (beta[k] > lo[k]) & (residual[k] <= max(max_up, min_low) + slack)
        mask[k] = may_increase | may_decrease
    return mask
