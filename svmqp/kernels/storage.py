"""The storage of rows for arithmetic: dense or sparse, centred where an offset would cancel, and compacted."""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse as sp

from svmqp.utils.arrays import Floats, Indices, Mask, Matrix, as_readonly, select_index_dtype, to_dense
from svmqp.utils.numba.indexing import WORD_BITS, pack_nonzero_bits, pop_lowest_bit
from svmqp.utils.numba.jit import jit, jit_strict_order
from svmqp.utils.parallel import threads

_MAX_SPARSE_DENSITY = 0.25
"""The fraction of non-zeros below which sparse loops are faster than dense ones."""
_ALWAYS_DENSE_FEATURES = 16
_SAMPLE_ROWS = 48
_MIN_SAMPLE_ROWS = 9
_SAMPLE_VALUES = 2**15
"""A sample of long dense rows has fewer rows, since sorting its columns could otherwise take longer than the solve."""
_PASS_COST = 0.4
"""Estimated nanoseconds to centre one value."""


def select_storage_format(X: Matrix) -> Matrix:
    """Return X as a dense array or a CSR array, whichever is faster to multiply."""
    row_count, feature_count = X.shape
    if feature_count <= _ALWAYS_DENSE_FEATURES:
        return to_dense(X)
    if sp.issparse(X):
        return X if X.nnz < _MAX_SPARSE_DENSITY * row_count * feature_count else to_dense(X)
    return to_csr(X) if _is_sparse_pattern(_sample_rows(X) != 0) else X


def _is_sparse_pattern(is_nonzero: Mask) -> bool:
    return bool(np.count_nonzero(is_nonzero) < _MAX_SPARSE_DENSITY * is_nonzero.size)


def to_csr(X: Matrix) -> Matrix:
    """Return X as a CSR array. This is several times faster than SciPy's conversion."""
    if sp.issparse(X):
        return X
    X = np.ascontiguousarray(X)
    nnz = int(np.count_nonzero(X != 0))
    index_dtype = select_index_dtype(nnz)
    indptr = np.zeros(len(X) + 1, index_dtype)
    indices = np.empty(nnz, index_dtype)
    data = np.empty(nnz)
    _fill_csr_arrays(as_readonly(X), indptr, indices, data)
    return sp.csr_array((data, indices, indptr), X.shape)


@jit
def _fill_csr_arrays(X: Floats, indptr: Indices, indices: Indices, data: Floats) -> None:
    count = 0
    for i in range(X.shape[0]):
        for start in range(0, X.shape[1], WORD_BITS):
            values = X[i, start : start + WORD_BITS]
            word = pack_nonzero_bits(values)
            while word:
                offset, word = pop_lowest_bit(word)
                indices[count] = start + np.int64(offset)
                data[count] = values[offset]
                count += 1
        indptr[i + 1] = count


def compute_centre(X: Matrix, every_column: bool = False) -> Floats:
    """Return a sample's median for each column whose offset far exceeds its spread, and zero for the others.

    A median is robust to outliers, and makes a constant column exactly zero. Sparse data that was standardized into a
    dense array is centred in every column, which restores its zeros.
    """
    sample = _sample_rows(X)
    if sp.issparse(X):
        return _compute_sparse_centre(sample)
    sorted_sample = np.sort(sample, axis=0)
    median = sorted_sample[len(sample) // 2]
    was_sparse = X.shape[1] > _ALWAYS_DENSE_FEATURES and np.count_nonzero(sample != median) < sample.size / 2
    if every_column or was_sparse:
        return median
    decile = len(sample) // 10
    interdecile_range = sorted_sample[-1 - decile] - sorted_sample[decile]
    return np.where(np.abs(median) > 4 * interdecile_range, median, 0.0)


def _compute_sparse_centre(sample: Matrix) -> Floats:
    """Consider only columns that are mostly non-zero, so that X stays sparse, and large beside the other values."""
    centre = np.zeros(sample.shape[1])
    if not sample.nnz:
        return centre
    magnitudes = np.abs(sample.data)
    large_value_columns = sample.indices[magnitudes > 16 * np.quantile(magnitudes, 0.25)]
    columns = np.flatnonzero(np.bincount(large_value_columns) > sample.shape[0] / 2)
    if columns.size:
        centre[columns] = compute_centre(to_dense(sample[:, columns]))
    return centre


def subtract_centre(X: Matrix, centre: Floats) -> Matrix:
    """Return X − centre."""
    if sp.issparse(X):
        centred = X - sp.csr_array(np.ones((X.shape[0], 1))) @ sp.csr_array(centre[None, :])
        centred.sort_indices()
        return centred
    return X - centre


def is_dense_when_centred(X: Matrix, centre: Floats) -> bool:
    """Return whether X is dense, and `select_storage_format` would keep X − centre dense."""
    if sp.issparse(X):
        return False
    return X.shape[1] <= _ALWAYS_DENSE_FEATURES or not _is_sparse_pattern(_sample_rows(X) != centre)


def compute_centred_squared_norms(X: Floats, centre: Floats) -> Floats:
    """Return ‖x − centre‖² for each dense row, without a centred copy."""
    norms = np.empty(len(X))
    _map_dense_rows(_sum_centred_squares, X, centre, norms)
    return norms


def scale_centred_rows(X: Floats, centre: Floats, scale: float, dtype: type) -> Floats:
    """Return scale · (X − centre) for dense rows. It is computed in float64, and then rounded to `dtype`."""
    out: Floats = np.empty(X.shape, dtype)
    _map_dense_rows(partial(_fill_scaled_rows, scale), X, centre, out)
    return out


def _map_dense_rows(function: Callable[[Floats, Floats, Floats], None], X: Floats, centre: Floats, out: Floats) -> None:
    """Call function(X, centre, out) on spans of the rows. The arrays get one layout, so that it is compiled once."""
    centre = as_readonly(np.ascontiguousarray(centre))

    def process_span(span: slice) -> None:
        function(as_readonly(np.ascontiguousarray(X[span])), centre, out[span])

    threads.map_spans(process_span, len(X), _PASS_COST * X.size)


@jit
def _sum_centred_squares(X: Floats, centre: Floats, sums: Floats) -> None:
    for i in range(X.shape[0]):
        total = 0.0
        for k in range(X.shape[1]):
            total += (X[i, k] - centre[k]) ** 2
        sums[i] = total


@jit_strict_order
def _fill_scaled_rows(scale: float, X: Floats, centre: Floats, out: Floats) -> None:
    for i in range(X.shape[0]):
        for k in range(X.shape[1]):
            out[i, k] = (X[i, k] - centre[k]) * scale


def compact_columns(X: Matrix, columns: Indices) -> Matrix:
    """Return these sorted columns of a CSR array, and one more that holds the other entries as explicit zeros."""
    indices = np.searchsorted(columns, X.indices)
    is_kept = columns[np.minimum(indices, len(columns) - 1)] == X.indices
    arrays = np.where(is_kept, X.data, 0.0), np.where(is_kept, indices, len(columns)), X.indptr
    return sp.csr_array(arrays, (X.shape[0], len(columns) + 1))


def _sample_rows(X: Matrix) -> Matrix:
    count = _SAMPLE_ROWS if sp.issparse(X) else min(max(_SAMPLE_VALUES // X.shape[1], _MIN_SAMPLE_ROWS), _SAMPLE_ROWS)
    return X[:: max(1, X.shape[0] // count)]
