"""Norms, products and column selection for dense and CSR matrices.

A large dense matrix is read on all threads, in parts that depend only on its size, unlike those of a threaded BLAS.
"""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
import scipy.sparse as sp

from svmqp.utils.arrays import Floats, Indices, Mask, Matrix, as_readonly, get_csr_arrays, get_stored_values
from svmqp.utils.numba.indexing import add_at
from svmqp.utils.numba.jit import jit
from svmqp.utils.parallel import threads

_READ_COST = 0.25
"""Nanoseconds to read one value."""
_MAX_SERIAL_VALUES = 2**21
"""A smaller matrix stays in the CPU cache of the thread that solves with it."""


def has_finite_sum(X: Matrix) -> bool:
    """Return False if X contains NaN or an infinity, or values whose sum overflows."""
    return math.isfinite(sum(_map_values(lambda values: float(np.einsum("i->", values)), X)))  # faster than `sum`


def compute_max_magnitude(X: Matrix) -> float:
    """Return the largest absolute value in X, or 0 if it stores none."""
    return float(max(_map_values(lambda values: max(values.max(initial=0), -values.min(initial=0)), X)))


def compute_squared_row_norms(X: Matrix) -> Floats:
    """Return ‖x‖² for each row."""
    if sp.issparse(X):
        return _sum_row_squares(*get_csr_arrays(X))
    return _concatenate(_map_rows(lambda rows: np.einsum("ij,ij->i", X[rows], X[rows]), X))


def compute_column_norms(X: Matrix) -> Floats:
    """Return the Euclidean norm of each column."""
    if sp.issparse(X):
        return np.sqrt(_sum_column_squares(*get_csr_arrays(X), X.shape[1]))
    return np.sqrt(sum(_map_rows(lambda rows: np.einsum("ij,ij->j", X[rows], X[rows]), X)))


def multiply_rows(X: Matrix, w: Floats) -> Floats:
    """Return X @ w, for a dense vector or matrix w."""
    if sp.issparse(X):
        return X @ w
    with threads.serial_blas:
        return _concatenate(_map_rows(lambda rows: X[rows] @ w, X))


def combine_rows(X: Matrix, coef: Floats) -> Floats:
    """Return Xᵀ @ coef."""
    if sp.issparse(X):
        return _combine_sparse_rows(*get_csr_arrays(X), as_readonly(np.ascontiguousarray(coef, float)), X.shape[1])
    return reduce(np.add, _map_rows(lambda rows: coef[rows] @ X[rows], X))


def _map_values[Result](function: Callable[[Floats], Result], X: Matrix) -> list[Result]:
    values = get_stored_values(X).ravel()
    return _map_rows(lambda span: function(values[span]), values)


def _map_rows[Result](function: Callable[[slice], Result], X: Floats) -> list[Result]:
    return threads.map_spans(function, len(X), _READ_COST * (X.size - _MAX_SERIAL_VALUES))


def _concatenate(parts: list[Floats]) -> Floats:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def drop_empty_columns(X: Matrix) -> tuple[Matrix, np.ndarray]:
    """Return X without its all-zero columns, and the indices of the remaining columns."""
    columns = find_nonempty_columns(X)
    return select_columns(X, columns), columns


def find_nonempty_columns(X: Matrix) -> np.ndarray:
    """Return the indices of the columns that have a non-zero value."""
    return np.flatnonzero(_mark_nonempty_columns(*get_csr_arrays(X), X.shape[1]) if sp.issparse(X) else X.any(axis=0))


def select_columns(X: Matrix, columns: Indices, constant: float | None = None) -> Matrix:
    """Return `columns` of X, and then a column of `constant` if given.

    `columns` must be increasing, and include every column that has a non-zero value.
    """
    keeps_all = len(columns) == X.shape[1]
    if keeps_all and constant is None:
        return X
    if not sp.issparse(X):
        X = X if keeps_all else X[:, columns]
        return X if constant is None else _append_constant(X, constant)
    column_map = np.empty(X.shape[1], np.int32)
    column_map[columns] = np.arange(len(columns))
    data, indices, indptr = _remap_columns(*get_csr_arrays(X), column_map, len(columns), float(constant or 0))
    column_count = len(columns) if constant is None else len(columns) + 1
    return sp.csr_array((data, indices, indptr.astype(X.indptr.dtype)), (X.shape[0], column_count))


def _append_constant(X: Floats, constant: float) -> Floats:
    extended = np.empty((len(X), X.shape[1] + 1))

    def fill_rows(rows: slice) -> None:
        extended[rows, :-1] = X[rows]
        extended[rows, -1] = constant

    _map_rows(fill_rows, extended)
    return extended


@jit
def _combine_sparse_rows(indptr: Indices, indices: Indices, data: Floats, coef: Floats, column_count: int) -> Floats:
    """SciPy would also read the rows whose coefficient is zero, which are often most."""
    sums = np.zeros(column_count)
    for i in range(coef.size):
        if coef[i]:
            add_at(sums, indices, coef[i], data, indptr[i], indptr[i + 1])
    return sums


@jit
def _sum_row_squares(indptr: Indices, indices: Indices, data: Floats) -> Floats:
    sums = np.empty(indptr.size - 1)
    for i in range(sums.size):
        total = 0.0
        for p in range(indptr[i], indptr[i + 1]):
            total += data[p] ** 2
        sums[i] = total
    return sums


@jit
def _sum_column_squares(indptr: Indices, indices: Indices, data: Floats, column_count: int) -> Floats:
    sums = np.zeros(column_count)
    for p in range(indptr[-1]):
        sums[indices[p]] += data[p] ** 2
    return sums


@jit
def _mark_nonempty_columns(indptr: Indices, indices: Indices, data: Floats, column_count: int) -> Mask:
    is_nonempty = np.zeros(column_count, np.bool_)
    for p in range(indptr[-1]):
        if data[p] != 0:
            is_nonempty[indices[p]] = True
    return is_nonempty


@jit
def _remap_columns(
    indptr: Indices, indices: Indices, data: Floats, column_map: Indices, constant_column: int, constant: float
) -> tuple[Floats, Indices, Indices]:
    """Return CSR arrays without stored zeros, with indices mapped, and with a non-zero `constant` ending each row."""
    row_count = indptr.size - 1
    new_indptr = np.zeros(row_count + 1, np.int64)
    new_data = np.empty(data.size + row_count)
    new_indices = np.empty(data.size + row_count, np.int32)
    nnz = np.uint64(0)
    for i in range(row_count):
        for p in range(indptr[i], indptr[i + 1]):
            if data[p] != 0:
                new_data[nnz] = data[p]
                new_indices[nnz] = column_map[indices[p]]
                nnz += np.uint64(1)
        if constant:
            new_data[nnz] = constant
            new_indices[nnz] = constant_column
            nnz += np.uint64(1)
        new_indptr[i + 1] = nnz
    return new_data[:nnz], new_indices[:nnz], new_indptr
