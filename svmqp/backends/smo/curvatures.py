"""The curvatures K_ii + K_jj − 2 K_ij of all pairs in a working set, in float32 and clipped to their rounding error.

Pair steps need nothing else, and unlike K the curvatures lose no precision to an offset that the rows share. A
`diagonal` here includes the ridge. If it has one more entry than K has columns, that variable lies at the origin of
feature space. With `is_indefinite`, negative curvatures are kept.
"""

import numpy as np

from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.numba.jit import jit

TAU = 1e-20
"""The least curvature, relative to the block's largest. It is LIBSVM's τ."""


@jit
def compute_curvatures(K: Floats, ridge: Floats, is_indefinite: bool) -> tuple[Floats, float]:
    """Return the curvatures of the square block K, and their unit. K may be overwritten."""
    size = ridge.size
    diagonal = np.zeros(size, K.dtype)
    for k in range(len(K)):
        diagonal[k] = K[k, k] + ridge[k]
    unit = estimate_unit(K[0], diagonal, is_indefinite)
    curvatures = view_as_matrix(K.reshape(K.size).view(np.float32), size, size)
    fill_curvature_rows(K, np.arange(len(K)), diagonal, unit, is_indefinite, curvatures)
    return curvatures, unit


@jit
def view_as_matrix(memory: Floats, row_count: int, column_count: int) -> Floats:
    """Return a matrix in `memory` if it fits, since new memory causes page faults and cache misses."""
    size = row_count * column_count
    return (memory if size <= memory.size else np.empty(size, memory.dtype))[:size].reshape(row_count, column_count)


@jit
def estimate_unit(first_row: Floats, diagonal: Floats, is_indefinite: bool) -> float:
    """Return the largest curvature in the first row. No other exceeds it fourfold, if K is semi-definite."""
    epsilon = np.finfo(first_row.dtype).eps
    unit = 0.0
    for k in range(diagonal.size):
        curvature = diagonal[0] + diagonal[k] - (2 * first_row[k] if k < first_row.size else 0.0)
        unit = max(unit, (abs(curvature) if is_indefinite else curvature) + epsilon * abs(diagonal[k]))
    return unit if unit > 0 else 1.0


@jit
def fill_curvature_rows(
    K: Floats, rows: Indices, diagonal: Floats, unit: float, is_indefinite: bool, out: Floats
) -> None:
    """Fill out[rows] from those rows of the block, which are K, and fill the origin's row and column if it has any.

    `out` may start at the same address as K.
    """
    column_count = K.shape[1]
    real = K.dtype.type
    epsilon = real(np.finfo(K.dtype).eps)
    scale = real(1 / unit)
    buffer = np.empty(column_count, np.float32)
    for index, i in enumerate(rows):
        K_i = K[index]
        K_ii = diagonal[i]
        for k in range(column_count):
            diagonal_sum = K_ii + diagonal[k]
            curvature = diagonal_sum - K_i[k] - K_i[k]
            clipped = max(max(curvature, epsilon * abs(diagonal_sum)) * scale, real(TAU))
            buffer[k] = curvature * scale if is_indefinite else clipped
        row = out[i]
        for k in range(column_count):  # the loop above would not vectorise if it wrote over K
            row[k] = buffer[k]
        row[i] = TAU
    for origin in range(column_count, diagonal.size):
        for k in range(column_count):
            out[origin, k] = out[k, origin] = diagonal[k] * scale if is_indefinite else max(diagonal[k] * scale, TAU)
        out[origin, origin] = TAU


@jit
def copy_retained_rows(previous: Floats, previous_indices: Indices, entering: Indices, out: Floats) -> None:
    """Fill the row of each variable that has an index into `previous`. The rows `entering` must be filled already."""
    columns = np.empty(previous_indices.size, np.uint32)
    for k in range(previous_indices.size):
        columns[k] = max(previous_indices[k], 0)
    for i in range(columns.size):
        if previous_indices[i] < 0:
            continue
        row = out[i]
        previous_row = previous[previous_indices[i]]
        for k in range(columns.size):
            row[k] = previous_row[columns[k]]
        for k in entering:
            row[np.uint64(k)] = out[np.uint64(k), np.uint64(i)]
