"""Solving with the Hessian diag(I, 0) + σ Σ weight · a aᵀ, where a is an augmented row as `rows` defines it.

The direct solver keeps the sum between steps, and updates only the terms whose weights change. The iterative solver
needs only products with the rows of nonzero weight.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from svmqp.backends.linear.rows import RowMatrix, add_augmented_row, dot_augmented_row, get_row_span
from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Indices, Matrix
from svmqp.utils.linalg import add_rank_k_update, factor_cholesky
from svmqp.utils.numba.indexing import add_at
from svmqp.utils.numba.jit import jit, jit_force_inline
from svmqp.utils.parallel import threads

_BLAS_FLOPS_PER_READ = 30
"""Costs are counted in values read by a loop. BLAS does this many operations in the time of one read."""
_SYRK_BLOCK_ROWS = 128
_MAX_UPDATE_PARTS = 8
_PRECONDITIONER_WEIGHT = 0.01
"""The weight of the Hessian's diagonal in the preconditioner (Hsia, Chiang and Lin, ACML 2018)."""
_CG_RELATIVE_TOLERANCE = 0.1


class Hessian(NamedTuple):
    outer_products: Floats
    """The upper triangle of Σ weight · a aᵀ. It is empty where the Hessian is too large to form."""
    weights: Floats
    """Each variable's current weight in `outer_products`."""
    cholesky_factor: Floats
    row_buffer: Floats

    @classmethod
    def allocate(cls, order: int, variable_count: int) -> Hessian:
        shape = (order, order)
        return cls(np.zeros(shape), np.zeros(variable_count), np.empty(shape), np.empty((_SYRK_BLOCK_ROWS, order)))


def estimate_factorization_flops(X: Matrix) -> float:
    """Return the cost of forming and factoring the Hessian of all rows. A few long sparse rows can dominate it."""
    n, d = X.shape
    if not sp.issparse(X):
        return n * d**2 + d**3 / 3
    row_flops = np.minimum(_BLAS_FLOPS_PER_READ * np.square(np.diff(X.indptr), dtype=float), d**2)
    return float(row_flops.sum() + d**3 / 3)


@jit
def estimate_update_cost(
    H: Hessian, X: RowMatrix, form: StandardForm, active: Indices, weights: Floats
) -> tuple[float, bool]:
    """Return the cost of `update_hessian`, and whether to rebuild instead of updating.

    If every weight changes, the costs are equal. The weights may fall by many digits, so an update would cancel.
    """
    order = float(len(H.outer_products))
    if order == 0:
        return np.inf, False
    update_cost = 0.0
    rebuild_cost = 0.0
    for j in range(active.size):
        if weights[j] or H.weights[active[j]]:
            term_cost = min(_get_sparse_term_cost(X, form, active[j]), order**2 / _BLAS_FLOPS_PER_READ + order)
            if weights[j] != H.weights[active[j]]:
                update_cost += term_cost
            if weights[j]:
                rebuild_cost += term_cost
    return min(update_cost, rebuild_cost), rebuild_cost <= update_cost


@jit_force_inline
def estimate_cholesky_cost(H: Hessian) -> float:
    order = float(len(H.outer_products))
    return order**3 / (2 * _BLAS_FLOPS_PER_READ) + order**2


def update_hessian_in_parallel(H: Hessian, X: RowMatrix, form: StandardForm, active: Indices, weights: Floats) -> None:
    """Run `update_hessian` on parts of `active`, whose number does not depend on the thread count."""
    if estimate_update_cost(H, X, form, active, weights)[1]:
        update_hessian(H, X, form, active[:0], weights, True)
    changed = np.flatnonzero(weights != H.weights[active])

    def compute_change(part: Indices) -> Floats:
        change = H._replace(outer_products=np.zeros_like(H.outer_products), row_buffer=np.empty_like(H.row_buffer))
        update_hessian(change, X, form, active[part], weights[part], False)
        return change.outer_products

    parts = np.array_split(changed, count_update_parts(len(changed), len(H.outer_products)))
    for change in threads.parallel_map(compute_change, parts):
        np.add(H.outer_products, change, out=H.outer_products)


def count_update_parts(variable_count: int, order: int) -> int:
    """Each part of a parallel update fills a matrix of its own, which takes a few terms for each row to repay."""
    return min(_MAX_UPDATE_PARTS, 2 * (1 + variable_count // (4 * order)))


@jit
def update_hessian(
    H: Hessian, X: RowMatrix, form: StandardForm, active: Indices, weights: Floats, rebuild: bool
) -> None:
    """Give the `active` variables these `weights`. All other variables must have weight 0."""
    if rebuild:
        H.outer_products.fill(0.0)
        H.weights.fill(0.0)
    order = len(H.outer_products)
    dense_term_cost = order**2 / _BLAS_FLOPS_PER_READ + order
    for sign in (1.0, -1.0):
        buffered_count = 0
        for j in range(active.size):
            k = active[j]
            change = weights[j] - H.weights[k]
            if change * sign > 0:
                H.weights[k] = weights[j]
                if _get_sparse_term_cost(X, form, k) < dense_term_cost:
                    _add_sparse_term(X, form, k, change, H.outer_products)
                else:
                    _write_scaled_row(X, form, k, np.sqrt(abs(change)), H.row_buffer, buffered_count)
                    buffered_count += 1
            if buffered_count == _SYRK_BLOCK_ROWS or (buffered_count and j == active.size - 1):
                add_rank_k_update(H.row_buffer, buffered_count, sign, H.outer_products)
                buffered_count = 0


@jit
def factor_hessian(H: Hessian, sigma: float, diagonal: Floats) -> bool:
    """Factor diag(`diagonal`) + σ · H.outer_products. Return False if rounding has made that matrix indefinite."""
    factor = H.cholesky_factor
    for jitter in (0.0, 1e-15, 1e-13, 1e-11, 1e-8):  # large weights make `diagonal` vanish in rounding
        for row in range(diagonal.size):
            for column in range(np.uint64(row), np.uint64(diagonal.size)):
                factor[row, column] = sigma * H.outer_products[row, column]
            factor[row, row] = abs(factor[row, row]) * (1 + jitter) + diagonal[row]
        if factor_cholesky(factor, diagonal.size):
            return True
    return False


@jit
def solve_conjugate_gradient(
    X: RowMatrix,
    form: StandardForm,
    active: Indices,
    weights: Floats,
    sigma: float,
    diagonal: Floats,
    x: Floats,
    max_iterations: int,
) -> int:
    """Replace the right-hand side `x` by an approximate solution, and return the iteration count."""
    residual, direction, product, preconditioner = np.empty((4, x.size))
    for c in range(x.size):
        residual[c] = x[c]
        x[c] = 0.0
        direction[c] = 0.0
        preconditioner[c] = diagonal[c]
    free_indices = np.empty(active.size, np.int64)
    free_count = 0
    for j in range(active.size):
        if weights[j]:
            free_indices[free_count] = j
            free_count += 1
            start, end = get_row_span(X, form, active[j])
            weight = _PRECONDITIONER_WEIGHT * sigma * weights[j]
            for p in range(start, end):
                preconditioner[X.indices[p] if X.indices.size else p - start] += weight * X.data[p] ** 2
            if form.totals.size:
                preconditioner[X.feature_count + form.groups[active[j]]] += weight

    initial_rho = 0.0
    previous_rho = 0.0
    for iteration in range(max_iterations):
        rho = 0.0  # the squared norm of the preconditioned residual
        for c in range(x.size):
            rho += residual[c] ** 2 / preconditioner[c]
        if iteration == 0:
            initial_rho = rho
        if rho <= _CG_RELATIVE_TOLERANCE**2 * initial_rho:
            return iteration
        momentum = rho / previous_rho if iteration else 0.0
        for c in range(x.size):
            direction[c] = residual[c] / preconditioner[c] + momentum * direction[c]
            product[c] = diagonal[c] * direction[c]
        for j in free_indices[:free_count]:
            factor = sigma * weights[j] * dot_augmented_row(X, form, active[j], direction)
            add_augmented_row(X, form, active[j], factor, product)
        curvature = 0.0
        for c in range(x.size):
            curvature += direction[c] * product[c]
        for c in range(x.size):
            x[c] += rho / curvature * direction[c]
            residual[c] -= rho / curvature * product[c]
        previous_rho = rho
    return max_iterations


@jit_force_inline
def _get_sparse_term_cost(X: RowMatrix, form: StandardForm, k: int) -> float:
    start, end = get_row_span(X, form, k)
    return float(end - start) ** 2 if X.indices.size else np.inf


@jit_force_inline
def _add_sparse_term(X: RowMatrix, form: StandardForm, k: int, weight: float, out: Floats) -> None:
    """Add weight · a_k a_kᵀ to the upper triangle of `out`. The indices of a row must be sorted."""
    start, end = get_row_span(X, form, k)
    intercept_index = X.feature_count + form.groups[k]
    for p in range(start, end):
        row = X.indices[p]
        scaled = weight * X.data[p]
        add_at(out[row], X.indices, scaled, X.data, np.uint64(p), end)
        if form.totals.size:
            out[row, intercept_index] += scaled
    if form.totals.size:
        out[intercept_index, intercept_index] += weight


@jit_force_inline
def _write_scaled_row(X: RowMatrix, form: StandardForm, k: int, scale: float, buffer: Floats, index: int) -> None:
    out = buffer[index]
    for column in range(out.size):
        out[column] = 0.0
    add_augmented_row(X, form, k, scale, out)
