"""Computing w·φ(x) for all of a model's subproblems at once."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from svmqp.kernels.gram import Gram
from svmqp.kernels.storage import to_csr
from svmqp.utils.arrays import Floats, Indices, Matrix, get_csr_arrays, to_dense
from svmqp.utils.matrix_ops import multiply_rows
from svmqp.utils.numba.jit import jit, jit_strict_order
from svmqp.utils.numba.simd import get_lane_count, simd_add, simd_broadcast, simd_fma, simd_load, simd_store

type OutputFunction = Callable[[Matrix], Floats]
"""Maps rows to their outputs without the intercept, as subproblems × rows."""
SUM_BLOCK_SIZE = np.uint64(64)
"""Summing in blocks gives a long sum in float32 a far smaller error bound."""


def build_linear_output(w: Matrix) -> OutputFunction:
    """Return the function that computes w·x."""
    if not sp.issparse(w):
        return lambda X: multiply_rows(X, w.T).T
    w_transposed = get_csr_arrays(w.T.tocsr())
    return lambda X: _multiply_sparse_sparse(*get_csr_arrays(to_csr(X)), *w_transposed, w.shape[0]).T


def build_precomputed_output(support: Indices, coef: Matrix, training_row_count: int) -> OutputFunction:
    """Return the function that computes Σ coef_s K[:, support_s] from a precomputed kernel's rows."""
    if coef.shape[0] == 1:
        row_coef = np.bincount(support, coef.toarray()[0], training_row_count)
        return lambda K: (K @ row_coef)[None]
    coef_arrays = get_csr_arrays(coef)
    return lambda K: multiply_sparse_dense(*coef_arrays, np.ascontiguousarray(to_dense(K[:, support]).T))


def build_kernel_output(gram: Gram, coef: Matrix) -> OutputFunction:
    """Return the function that computes Σ coef_s k(x_s, x). Each kernel value is computed once for all subproblems."""
    if coef.shape[0] == 1:
        dense_coef = coef.toarray()[0]
        return lambda X: gram.compute_cross_matvec(X, dense_coef)[None]
    coef_arrays = get_csr_arrays(coef)
    return lambda X: multiply_sparse_dense(*coef_arrays, gram.compute_cross_block(X))


@jit_strict_order  # auto-vectorizing these short sums would slow them down
def multiply_sparse_dense(indptr: Indices, indices: Indices, data: Floats, B: Floats) -> Floats:
    """Return A @ B for a CSR matrix A, one SIMD-wide strip of B's columns at a time, with the sums in registers."""
    row_count = indptr.size - 1
    width = B.shape[1]
    lane_count = get_lane_count(B)
    product = np.empty((row_count, width), B.dtype)
    if width < lane_count:
        for j in range(width):
            for i in range(row_count):
                total = 0.0  # in float64
                for k in range(indptr[i], indptr[i + 1]):
                    total += data[k] * B[indices[k], j]
                product[i, j] = total
        return product
    for strip_start in range(0, width, lane_count):
        column = min(strip_start, width - lane_count)  # the last strip overlaps the previous one
        for i in range(row_count):
            totals = simd_broadcast(B, 0)
            for start in range(indptr[i], indptr[i + 1], SUM_BLOCK_SIZE):
                block_sums = simd_broadcast(B, 0)
                for k in range(start, min(start + SUM_BLOCK_SIZE, indptr[i + 1])):
                    block_sums = simd_fma(simd_load(B, indices[k] * width + column), data[k], block_sums)
                totals = simd_add(totals, block_sums)
            simd_store(product, i * width + column, totals)
    return product


@jit
def _multiply_sparse_sparse(
    indptr: Indices, indices: Indices, data: Floats, B_indptr: Indices, B_indices: Indices, B_data: Floats, width: int
) -> Floats:
    """Return the dense product A @ B of two CSR matrices."""
    product = np.zeros((indptr.size - 1, width))
    for i in range(indptr.size - 1):
        for k in range(indptr[i], indptr[i + 1]):
            value = data[k]
            column = indices[k]
            for j in range(B_indptr[column], B_indptr[column + 1]):
                product[i, B_indices[j]] += value * B_data[j]
    return product
