"""The active-set method, for subproblems on which pair steps converge slowly (Scheinberg, JMLR 7, 2006).

The Newton step moves the free variables until their residuals are equal within each group. If a bound blocks the step,
that variable leaves the free set. Otherwise the maximal violators enter it.
"""

import numpy as np

from svmqp.backends.smo import newton_direction
from svmqp.backends.smo.constants import FREE_PER_ENTERING, MAX_ITERATION_COST
from svmqp.backends.smo.state import Variables
from svmqp.utils.arrays import Floats, Indices, Mask
from svmqp.utils.numba.jit import jit

NOT_SEMIDEFINITE = -1


@jit
def take_active_set_steps(
    block: Variables, tolerance: float, M: Floats | None, X: Floats | None, regularization: float, w_change: Floats
) -> int:
    """Improve `block.beta` in place until no violation exceeds `tolerance` or the rounding error.

    The face is factored either from the block's kernel matrix M, which is overwritten, or from its features X with
    `regularization`, in which case Δw is added to `w_change`. numba compiles only the branches for the one that is not
    None. Return the step count, or NOT_SEMIDEFINITE.
    """
    residual = block.residual
    groups = block.groups
    size = block.beta.size
    group_count = _count_equalities(block)
    free_indices, free_count = _select_initial_face(block, size if X is None else X.shape[1] + group_count)
    excluded_mask = np.zeros(size, np.bool_)
    entering = free_indices[:0].copy()
    if M is not None:
        magnitudes = newton_direction.make_definite(M, block.ridge, groups, block.has_intercept)
        R = np.empty((size, size))
        ridge = newton_direction.factor_face(M, magnitudes, free_indices[:free_count], R)
        if ridge == np.inf:
            return NOT_SEMIDEFINITE
        pending_changes = np.zeros(size)
        solved = _extend_factor(block, M, magnitudes, ridge, R, free_indices, free_count, entering)
    step_count = 0
    cost = 0.0
    while step_count < 50 + 10 * size and cost < MAX_ITERATION_COST + free_count**3 / 50:
        step_count += 1
        face = free_indices[:free_count]
        if M is not None:
            direction = newton_direction.compute_gram_direction(R, free_count, solved)
        if X is not None:
            direction, w_direction = newton_direction.compute_feature_direction(
                X, regularization, residual, face, groups, group_count
            )
        step_length, blocking_index = _take_step(block, face, direction, group_count)
        if M is not None:  # the free residuals shrink by 1 − step_length, and the others are not needed yet
            for index in range(free_count):
                pending_changes[face[index]] += step_length * direction[index]
                solved[0, index] *= 1 - step_length
        if X is not None:
            for feature in range(X.shape[1]):
                w_change[feature] += step_length * w_direction[feature]
            for k in range(size):
                for feature in range(X.shape[1]):
                    residual[k] -= X[k, feature] * (step_length * w_direction[feature])
        cost += 0.2 * free_count * free_count if X is None else 0.3 * free_count * free_count * X.shape[1]

        if blocking_index >= 0:
            if step_length == 0 and entering.size == 1 and blocking_index == free_count - 1:
                # Only rounding error directs a single entering variable out of the box.
                excluded_mask[face[blocking_index]] = True
            entering = entering[: max(entering.size - 1, 0) if step_length == 0 else 0]
            if M is not None:
                newton_direction.delete_from_factor(R, free_count, blocking_index, solved)
            free_count -= 1
            for index in range(blocking_index, free_count):
                free_indices[index] = free_indices[index + 1]
            continue

        if M is not None:
            _apply_pending_changes(M, pending_changes, residual)
        entering = _select_entering(block, face, excluded_mask, tolerance)
        if not entering.size:
            break
        for index in range(entering.size):
            free_indices[free_count + index] = entering[index]
        if M is not None:
            solved = _extend_factor(block, M, magnitudes, ridge, R, free_indices, free_count, entering)
        free_count += entering.size
    return step_count


@jit
def _count_equalities(block: Variables) -> int:
    return len(block.extremes) if block.has_intercept else 0


@jit
def _select_initial_face(block: Variables, max_count: int) -> tuple[Indices, int]:
    """Return a buffer and its count: one variable of each group, free if possible, then the other free variables."""
    beta, residual, lo, hi, _, groups = block[:6]
    free_indices = np.empty(beta.size, np.int64)
    count = 0
    for group in range(_count_equalities(block)):
        best = -1
        best_rank = (-1, 0.0)
        for k in range(beta.size):
            is_free = lo[k] < beta[k] < hi[k]
            rank = (2, min(beta[k] - lo[k], hi[k] - beta[k])) if is_free else (int(beta[k] < hi[k]), residual[k])
            if groups[k] == group and (best < 0 or rank > best_rank):
                best = k
                best_rank = rank
        if best >= 0:
            free_indices[count] = best
            count += 1
    basic_count = count
    for k in range(beta.size):
        is_basic = basic_count > 0 and (k == free_indices[0] or k == free_indices[basic_count - 1])
        if lo[k] < beta[k] < hi[k] and not is_basic and count < max_count:
            free_indices[count] = k
            count += 1
    return free_indices, count


@jit
def _extend_factor(
    block: Variables,
    M: Floats,
    magnitudes: Floats,
    ridge: float,
    R: Floats,
    free_indices: Indices,
    free_count: int,
    entering: Indices,
) -> Floats:
    """Append the entering variables to R. Return the argument `solved` of `compute_gram_direction`.

    In `free_indices`, they follow the `free_count` variables that are factored already.
    """
    group_count = _count_equalities(block)
    size = free_count + entering.size
    vectors = np.empty((entering.size + 1 + group_count, len(M)))
    solved = vectors[entering.size :]
    b = np.zeros(2)  # the residual of each group's first variable; subtracting it avoids cancellation
    if group_count:
        for index in range(size - 1, -1, -1):
            b[block.groups[free_indices[index]]] = block.residual[free_indices[index]]
    for index in range(size):
        k = free_indices[index]
        solved[0, index] = block.residual[k] - b[block.groups[k]]
        for group in range(group_count):
            solved[1 + group, index] = block.groups[k] == group
    for row in range(entering.size):
        for index in range(size):
            vectors[row, index] = M[entering[row], free_indices[index]]
    newton_direction.substitute_forward(R, 0, free_count, vectors)
    for row, k in enumerate(entering):
        remaining = vectors[row + 1 :]
        newton_direction.append_to_factor(R, free_count + row, vectors[row], M[k, k], ridge * magnitudes[k], remaining)
    return solved


@jit
def _apply_pending_changes(M: Floats, changes: Floats, residual: Floats) -> None:
    """Subtract M @ changes from `residual`, and clear `changes`."""
    for i in range(changes.size):
        change = changes[i]
        if change:
            row = M[i]
            for k in range(row.size):
                residual[k] -= change * row[k]
        changes[i] = 0.0


@jit
def _take_step(block: Variables, face: Indices, direction: Floats, group_count: int) -> tuple[float, int]:
    """Move β along `direction` up to the first bound. Return the step length and the blocking index, or −1."""
    beta, _, lo, hi, _, groups = block[:6]
    for group in range(group_count):  # the largest component absorbs the rounding error of its group's sum
        total = 0.0
        largest = -1
        for index in range(face.size):
            if groups[face[index]] == group:
                total += direction[index]
                if largest < 0 or abs(direction[index]) > abs(direction[largest]):
                    largest = index
        if largest >= 0:
            direction[largest] -= total
    step_length = 1.0
    blocking_index = -1
    for index in range(face.size):
        k = face[index]
        distance_to_bound = hi[k] - beta[k] if direction[index] > 0 else beta[k] - lo[k]
        if distance_to_bound < step_length * abs(direction[index]):
            step_length = distance_to_bound / abs(direction[index])
            blocking_index = index
    for index in range(face.size):
        k = face[index]
        if index == blocking_index:
            beta[k] = hi[k] if direction[index] > 0 else lo[k]
        else:
            beta[k] = min(max(beta[k] + step_length * direction[index], lo[k]), hi[k])
    return step_length, blocking_index


@jit
def _select_entering(block: Variables, face: Indices, excluded_mask: Mask, tolerance: float) -> Indices:
    """Return the variables whose residuals are furthest on the violating side of the face's, if beyond `tolerance`."""
    beta, residual, lo, hi, _, groups = block[:6]
    face_min = np.full(2, np.inf if block.has_intercept else 0.0)
    face_max = np.full(2, -np.inf if block.has_intercept else 0.0)
    for k in face:
        face_min[groups[k]] = min(face_min[groups[k]], residual[k])
        face_max[groups[k]] = max(face_max[groups[k]], residual[k])
    violations = np.zeros(beta.size)
    for k in range(beta.size):
        face_range = face_max[groups[k]] - face_min[groups[k]]  # it measures the rounding error
        slope = residual[k] - (face_min[groups[k]] + face_range / 2 if block.has_intercept else 0.0)
        can_move = beta[k] < hi[k] if slope > 0 else beta[k] > lo[k]
        if abs(slope) > max(tolerance, face_range) and can_move and not excluded_mask[k]:
            violations[k] = abs(slope)
    entering = np.empty(1 + face.size // FREE_PER_ENTERING, np.int64)
    count = 0
    min_violation = 0.0
    while count < entering.size:
        best = 0
        for k in range(beta.size):
            best = k if violations[k] > violations[best] else best
        if not violations[best] > min_violation:
            break
        min_violation = max(min_violation, violations[best] / 4)
        violations[best] = 0.0
        entering[count] = best
        count += 1
    return entering[:count]
