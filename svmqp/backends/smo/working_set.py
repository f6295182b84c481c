"""The selection of SMO's working sets: maximal violators, and the free variables that are retained."""

import math

import numpy as np

from svmqp.backends.smo import constants
from svmqp.backends.smo.state import MAX_UP, MIN_LOW, SMOState, Variables
from svmqp.utils.arrays import Floats, Indices, Mask
from svmqp.utils.numba.indexing import find_true_indices, take_indices
from svmqp.utils.numba.jit import jit

_MAX_AGE = 63
_MAX_BISECTIONS = 40
"""Scores that so many bisections do not separate count as equal."""


@jit
def select_working_set(variables: Variables, state: SMOState, is_for_active_set: bool) -> Indices:
    """Return, in increasing order, the retained variables and the maximal violators on each side of each group.

    The active-set method retains every free variable. Pair steps retain those that were free in recent working sets,
    so that successive subproblems do not undo each other.
    """
    beta, residual, lo, hi, _, _, _, age, extremes, _ = variables
    variable_count = beta.size
    max_size = _get_max_working_set_size(variable_count, state)
    min_size = max(constants.MIN_WORKING_SET, constants.MIN_SIZE_PER_ROOT * math.sqrt(variable_count))
    size = int(min(max_size, max(min_size, constants.SIZE_PER_MOVED * state.moved_count)))
    selects_all = not is_for_active_set and variable_count <= max(size, min(max_size, 1.5 * state.free_count))
    is_selected = np.empty(variable_count, np.bool_)
    retained_count = 0
    for k in range(np.uint64(variable_count)):
        is_selected[k] = selects_all | ((lo[k] < beta[k]) & (beta[k] < hi[k]) & (is_for_active_set | (age[k] > 0)))
        retained_count += is_selected[k]

    side_count = 2 * len(extremes)
    if is_for_active_set:
        entering_count = 2 * constants.MAX_ENTERING_PER_SIDE
    else:  # only the larger violators will move, and a variable that stays on its bound wastes a row of the block
        likely_count = (max(state.violator_count - retained_count, 0) + constants.MIN_WORKING_SET) // 2
        entering_count = min(max(size - retained_count, size // 2), likely_count)
    # A sample has about as many violators as can enter. Its stride is odd, since SVR has two variables for each row.
    bounded_violator_count = max(state.violator_count - state.free_count, 0)
    stride = min(bounded_violator_count // entering_count, state.max_sampling_stride) | 1
    state.sampling_stride = stride
    for side in range(0 if selects_all else side_count):
        sign = -1.0 if side % 2 else 1.0
        candidates = _find_candidates(variables, state, side // 2, sign, stride, is_selected)
        if not candidates.size and stride > 1:  # so that the working set is never empty
            candidates = _find_candidates(variables, state, side // 2, sign, 1, is_selected)
        _select_largest(candidates, sign, take_indices(residual, candidates), entering_count // side_count, is_selected)
    return find_true_indices(is_selected)


@jit
def _find_candidates(
    variables: Variables, state: SMOState, group: int, sign: float, stride: int, is_selected: Mask
) -> Indices:
    """Return those of every stride-th variable that may enter from the group's I_up (`sign` 1) or I_low (−1)."""
    beta, residual, lo, hi, _, groups = variables[:6]
    is_low_side = sign < 0
    bound = lo if is_low_side else hi
    # A variable that is further from violating than the maximal violation will not move.
    min_score = sign * variables.extremes[group, MAX_UP if is_low_side else MIN_LOW] - state.violation
    min_score = min_score if min_score < np.inf else -np.inf
    is_candidate = np.zeros(beta.size, np.bool_)
    step = np.uint64(stride)  # an unsigned index needs no check for a negative value
    for k in range(np.uint64(state.iterations) % step, np.uint64(beta.size), step):
        can_enter = (beta[k] != bound[k]) & (groups[k] == group) & (not is_selected[k])
        is_candidate[k] = can_enter & (sign * residual[k] > min_score)
    return find_true_indices(is_candidate)


@jit
def _select_largest(candidates: Indices, sign: float, scores: Floats, count: int, is_selected: Mask) -> None:
    """Select `count` candidates with the largest sign · score, the last eighth of them only approximately.

    Bisection on a threshold needs only counts, which vectorise, unlike the steps of a heap.
    """
    low = np.inf
    high = -np.inf
    for index in range(scores.size):
        scores[index] *= sign
        low = min(low, scores[index])
        high = max(high, scores[index])
    # So many scores are at least `low`, and so many exceed `high`.
    low_count = scores.size
    high_count = 0
    for _ in range(_MAX_BISECTIONS):
        if low_count <= count or high_count == count or low_count - high_count <= count // 8 or low == high:
            break
        middle = (low + high) / 2
        middle_count = 0
        for index in range(scores.size):
            middle_count += scores[index] > middle
        if middle_count > count:
            low = middle
            low_count = middle_count
        else:
            high = middle
            high_count = middle_count
    remaining_count = count - high_count
    for index in range(scores.size):
        is_borderline = (low <= scores[index]) & (scores[index] <= high) & (remaining_count > 0)
        remaining_count -= is_borderline
        is_selected[np.uint64(candidates[index])] = is_borderline | (scores[index] > high)


@jit
def update_ages(variables: Variables, working_set: Indices, state: SMOState) -> None:
    """Retain the working set's free variables for the next, less the oldest if they would fill over half of it."""
    age = variables.age
    counts = np.zeros(_MAX_AGE + 1, np.int64)
    for k in working_set:
        age[k] = min(age[k] + 1, _MAX_AGE) if variables.lo[k] < variables.beta[k] < variables.hi[k] else 0
        counts[age[k]] += 1
    capacity = _get_max_working_set_size(age.size, state) // 2
    for index in range(1, counts.size):
        counts[index] = min(counts[index], capacity)
        capacity -= counts[index]
    for k in working_set:
        counts[age[k]] -= 1
        if counts[age[k]] < 0:
            age[k] = 0


@jit
def _get_max_working_set_size(variable_count: int, state: SMOState) -> int:
    """Free variables are coupled unless K is near the identity, so a larger face needs a larger working set."""
    if state.is_near_identity:
        return constants.DEFAULT_WORKING_SET
    size = max(2 * state.free_count, int(constants.MAX_SIZE_PER_ROOT * math.sqrt(variable_count)))
    return min(max(constants.DEFAULT_WORKING_SET, size), constants.MAX_WORKING_SET)
