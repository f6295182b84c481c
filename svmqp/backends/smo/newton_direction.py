"""The Newton direction on a face, from a Cholesky factor of K that is updated, or from a QR factor of the features.

Both add a ridge at the level of rounding error. A singular face therefore needs no special case: its direction is
very long where there is no curvature, and the ratio test stops the step at a bound.

The factor R, with RᵀR = M, fills the top left corner of a larger array. Its updates follow Gill, Golub, Murray and
Saunders, Math. Comp. 28, 1974.
"""

import math

import numpy as np

from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.linalg import factor_cholesky
from svmqp.utils.numba.jit import jit
from svmqp.utils.summation import EPSILON


@jit
def substitute_forward(R: Floats, start: int, stop: int, vectors: Floats) -> None:
    """Overwrite each vector[start:stop] with those entries of R⁻ᵀ vector. Earlier entries must be solved already."""
    for i in range(stop):
        first = max(i + 1, start)
        row = R[i, first:stop]
        for index in range(len(vectors)):
            if i >= start:
                vectors[index, i] /= R[i, i]
            weight = vectors[index, i]
            tail = vectors[index, first:stop]
            for k in range(row.size):
                tail[k] -= weight * row[k]


@jit
def substitute_backward(R: Floats, vector: Floats) -> None:
    """Overwrite `vector` with R⁻¹ vector."""
    for i in range(vector.size - 1, -1, -1):
        row = R[i, i + 1 : vector.size]
        solved = vector[i + 1 :]
        dot = 0.0
        for k in range(row.size):
            dot += row[k] * solved[k]
        vector[i] = (vector[i] - dot) / R[i, i]


@jit
def append_to_factor(R: Floats, size: int, column: Floats, diagonal: float, ridge: float, vectors: Floats) -> None:
    """Border M, of order `size`, with a column, given as R⁻ᵀ of it. Entry `size` of each vector is solved."""
    for i in range(size):
        R[i, size] = column[i]
        diagonal -= column[i] ** 2
    R[size, size] = math.sqrt(max(diagonal, 0.0) + ridge)
    for index in range(len(vectors)):
        vector = vectors[index]
        dot = 0.0
        for i in range(size):
            dot += column[i] * vector[i]
        vector[size] = (vector[size] - dot) / R[size, size]


@jit
def delete_from_factor(R: Floats, size: int, deleted: int, vectors: Floats) -> None:
    """Remove row and column `deleted` from M. Givens rotations restore R, and are applied to the solved `vectors`."""
    for i in range(deleted + 1):
        _shift_left(R[i, deleted:size])
    for i in range(deleted, size - 1):
        _shift_left(R[i + 1, i:size])
        upper = R[i, i : size - 1]
        lower = R[i + 1, i : size - 1]
        radius = math.sqrt(upper[0] ** 2 + lower[0] ** 2)
        cosine = upper[0] / radius
        sine = lower[0] / radius
        for k in range(upper.size):
            upper[k], lower[k] = cosine * upper[k] + sine * lower[k], cosine * lower[k] - sine * upper[k]
        for index in range(len(vectors)):
            first = vectors[index, i]
            second = vectors[index, i + 1]
            vectors[index, i] = cosine * first + sine * second
            vectors[index, i + 1] = cosine * second - sine * first


@jit
def _shift_left(values: Floats) -> None:
    for k in range(values.size - 1):
        values[k] = values[k + 1]


@jit
def make_definite(K: Floats, ridge: Floats, groups: Indices, has_intercept: bool) -> Floats:
    """Overwrite K with a definite matrix that acts as K + diag(ridge) on directions that keep the groups' sums.

    The origin moves to the shortest row, and a constant is added within each group. Return the magnitude of each
    diagonal entry's terms, to which its rounding error is relative.
    """
    size = len(K)
    origin = 0
    for k in range(size):
        if K[k, k] < K[origin, origin]:
            origin = k
    magnitudes = np.empty(size)
    offsets = np.empty(size)
    log_sum = 0.0
    positive_count = 0
    for k in range(size):
        offsets[k] = K[origin, k] - K[origin, origin] / 2 if has_intercept else 0.0
        magnitudes[k] = abs(K[k, k]) + abs(offsets[k]) + ridge[k]
        squared_distance = K[k, k] - 2 * offsets[k]
        if squared_distance > EPSILON * magnitudes[k]:
            log_sum += math.log(squared_distance)
            positive_count += 1
    if positive_count:
        typical_diagonal = math.exp(log_sum / positive_count)
    else:
        typical_diagonal = magnitudes[0] if magnitudes[0] > 0 else 1.0
    constant = typical_diagonal if has_intercept else 0.0
    for i in range(size):
        row = K[i]
        offset = offsets[i]
        group = groups[i]
        for k in range(size):
            row[k] += (constant if groups[k] == group else 0.0) - offset - offsets[k]
        row[i] += ridge[i]
        magnitudes[i] += typical_diagonal
    return magnitudes


@jit
def factor_face(M: Floats, magnitudes: Floats, free_indices: Indices, R: Floats) -> float:
    """Factor M[free_indices, free_indices] into R. Return the ridge needed, relative to `magnitudes`, or infinity."""
    size = free_indices.size
    ridge = EPSILON * (2 + math.sqrt(size))
    while ridge < 1e-2:
        for i in range(size):
            row = R[i]
            source = M[free_indices[i]]
            for k in range(i, size):
                row[k] = source[np.uint64(free_indices[k])]
            row[i] += ridge * magnitudes[free_indices[i]]
        if factor_cholesky(R, size):
            return ridge
        ridge *= 30  # the entries have less precision than float64
    return np.inf


@jit
def compute_gram_direction(R: Floats, size: int, solved: Floats) -> Floats:
    """Return the Δ with M Δ = g − b that keeps each group's sum. `solved` is R⁻ᵀ of g and of each group's indicator.

    The rows of `solved` are orthogonalised in place, from the last to the first, which eliminates b from g.
    """
    for pivot in range(len(solved) - 1, 0, -1):
        u = solved[pivot]
        for other in range(pivot):
            v = solved[other]
            dot = 0.0
            squared_norm = 0.0
            for k in range(size):
                dot += u[k] * v[k]
                squared_norm += u[k] * u[k]
            weight = dot / squared_norm if squared_norm > 0 else 0.0
            for k in range(size):
                v[k] -= weight * u[k]
    direction = solved[0, :size].copy()
    substitute_backward(R, direction)
    return direction


@jit
def compute_feature_direction(
    X: Floats, regularization: float, residual: Floats, free_indices: Indices, groups: Indices, group_count: int
) -> tuple[Floats, Floats]:
    """Return the same Δ, and Δw, for the linear kernel on unscaled columns, where forming K would lose the small ones.

    The columns of X must be in decreasing order of magnitude. Δw comes from the factor, since Σ Δβ x would cancel.
    """
    feature_count = X.shape[1]
    size = free_indices.size
    basic = np.full(2, -1)  # for each group, the variable that is eliminated by the group's equality
    nonbasic = free_indices.copy()
    augmented = np.zeros((size, feature_count + size))
    rhs = np.zeros((1, size))
    count = 0
    for index, k in enumerate(free_indices):
        base = basic[groups[k]]
        if group_count and base < 0:
            basic[groups[k]] = index
            continue
        for feature in range(feature_count):
            augmented[count, feature] = X[k, feature] - (X[free_indices[base], feature] if group_count else 0.0)
        augmented[count, feature_count + count] = regularization
        rhs[0, count] = residual[k] - (residual[free_indices[base]] if group_count else 0.0)
        nonbasic[count] = index
        count += 1
    direction = np.zeros(size)
    w_direction = np.zeros(feature_count)
    if count:
        Q, fortran_R = np.linalg.qr(augmented[:count].T)
        R = np.ascontiguousarray(fortran_R)
        substitute_forward(R, 0, count, rhs)
        for index in range(count):
            for feature in range(feature_count):
                w_direction[feature] += Q[feature, index] * rhs[0, index]
        substitute_backward(R, rhs[0, :count])
        for index in range(count):
            direction[nonbasic[index]] = rhs[0, index]
            if group_count:
                direction[basic[groups[free_indices[nonbasic[index]]]]] -= rhs[0, index]
    return direction, w_direction
