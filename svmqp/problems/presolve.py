"""Presolve: an equivalent problem with no rows of weight zero, no duplicate rows and no large offsets."""

import copy
import math

import numpy as np
import scipy.sparse as sp

from svmqp.kernels.functions import Linear
from svmqp.kernels.gram import Gram
from svmqp.kernels.storage import select_storage_format
from svmqp.problems.problem import Problem, select_training_rows
from svmqp.utils.arrays import Floats, Indices, Matrix, as_readonly
from svmqp.utils.numba.jit import jit_strict_order
from svmqp.utils.numba.simd import prefetch
from svmqp.utils.summation import UNIT_ROUNDOFF, add_compensated, compute_binned_sums

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""2⁶⁴ divided by the golden ratio."""
_PREFETCH_DISTANCE = 16
"""In rows. A large hash table is in main memory, and its slots are read at random."""
_MIN_LARGE_VALUE_COUNT = 100_000
_MIN_DUPLICATE_FRACTION = 0.05
"""A large linear problem may be solved in a few passes, so a copy of its rows must drop at least this fraction."""


class PresolvedProblem:
    """The problem that backends solve. Equal rows with equal y become one row with the sum of their costs."""

    def __init__(self, original: Problem, merge: bool = True) -> None:
        kernel = original.kernel
        X = select_storage_format(original.X) if kernel.has_formula else original.X
        all_rows = np.arange(original.rows)
        has_weight = original.weights > 0
        representatives = _find_representatives(original, X) if merge and not kernel.is_precomputed else all_rows
        is_kept = has_weight & (representatives == all_rows)

        self.original_rows = np.flatnonzero(is_kept)
        """The first original row that each presolved row represents."""
        self._has_all_rows = len(self.original_rows) == original.rows
        self._presolved_rows = all_rows
        """The presolved row of each original row. Rows of weight zero map to one past the end."""
        if not self._has_all_rows:
            self._presolved_rows = np.where(has_weight, (np.cumsum(is_kept) - 1)[representatives], len(self))
            X = select_training_rows(kernel, X, self.original_rows)
        y = original.y[self.original_rows]
        self.offset = float(np.median(y)) if original.kind.task == "regression" and original.intercept else 0.0
        """It is subtracted from the targets, and must be added to b."""
        self.y = as_readonly(y - self.offset)
        self._set_parameters(original)
        self.gram = Gram(
            kernel, X, self.form.is_balanced, original.definiteness.is_conditional, is_indefinite=not original.is_convex
        )

    def __len__(self) -> int:
        return len(self.original_rows)

    @property
    def X(self) -> Matrix:
        """The rows minus `gram.centre`, as a dense array or a CSR array, whichever is faster."""
        return self.gram.X

    @property
    def duplicate_counts(self) -> Floats:
        """The number of original rows that each row represents."""
        return self.sum_duplicates(np.ones(self.original.rows))

    def with_parameters(self, original: Problem) -> PresolvedProblem:
        """Presolve a problem that differs only in its parameters. The Gram matrix and its cache are shared."""
        presolved = copy.copy(self)
        presolved._set_parameters(original)
        self.gram.is_reused = True
        return presolved

    def with_features(self, features: Floats) -> PresolvedProblem:
        """Return the problem with the same standard form, and the linear kernel on these rows of features."""
        presolved = copy.copy(self)
        presolved.is_linear = True
        presolved.gram = Gram(Linear(), features, self.form.is_balanced)
        return presolved

    def sum_duplicates(self, values: Floats) -> Floats:
        """Sum the values of the original rows into one for each presolved row."""
        values = np.array(values, float)
        return values if self._has_all_rows else compute_binned_sums(values, self._presolved_rows, len(self) + 1)[:-1]

    def expand_rows(self, values: Floats) -> Floats:
        """Copy each presolved row's value to the original rows that it represents."""
        return values if self._has_all_rows else np.append(values, 0)[self._presolved_rows]

    def postsolve(self, beta: Floats, coef: Floats | None = None) -> tuple[Floats, Floats | None]:
        """Distribute each presolved row's β and coef over its original rows."""
        if self._has_all_rows:
            return beta.copy(), None if coef is None else coef.copy()
        form = self.original.form
        original_beta: Floats
        if form.ridge.any():  # the dual is strictly concave, so each row's β is proportional to its weight
            weights = self.original.weights
            original_beta = self.expand_rows(beta / self.sum_duplicates(weights)) * weights
        else:  # greedily, so that few rows are support vectors
            lo = np.array(form.sum_by_row(form.lo))
            hi = np.array(form.sum_by_row(form.hi))
            original_beta = _distribute_greedily(np.append(beta, 0), self._presolved_rows, self.original_rows, lo, hi)
        if coef is None:
            return original_beta, None
        original_coef = original_beta * self.expand_rows(
            np.divide(coef, beta, out=np.zeros_like(coef), where=beta != 0)
        )
        is_undivided = (original_beta[self.original_rows] == beta) | (beta == 0)
        original_coef[self.original_rows[is_undivided]] = coef[is_undivided]
        return original_beta, original_coef

    def has_zero_objective(self, b: float) -> bool:
        """Return whether the constant model f = b of a regression has no loss, in exact arithmetic.

        A relative gap can certify an optimum of 0 only if the upper bound carries no allowance.
        """
        original = self.original
        if original.kind.task != "regression" or self.form.totals.any():
            return False
        form = original.kind.build_standard_form(np.zeros(len(self)), self.costs, original.intercept)
        y = form.repeat_by_variable(original.y[self.original_rows])
        residuals = np.array([math.fsum((*terms, -b)) for terms in zip(y.tolist(), form.targets.tolist(), strict=True)])
        return not (form.hi[residuals > 0].any() or form.lo[residuals < 0].any())

    def _set_parameters(self, original: Problem) -> None:
        self.original = original
        self.is_hard = original.is_hard
        self.is_linear = original.is_linear
        self.costs = as_readonly(self.sum_duplicates(original.costs))
        self.form = original.kind.build_standard_form(self.y, self.costs, original.intercept)


def _find_representatives(problem: Problem, X: Matrix) -> Indices:
    """Return the row into which each row is merged."""
    bits = np.where(problem.weights > 0, problem.y + 0.0, np.nan).view(np.uint64)  # adding 0.0 turns −0.0 into 0.0
    representatives = find_first_equal_rows(X, bits ^ (bits >> np.uint64(32)))
    if problem.is_linear and X.size > _MIN_LARGE_VALUE_COUNT:
        all_rows = np.arange(problem.rows)
        if np.mean(representatives != all_rows) < _MIN_DUPLICATE_FRACTION:
            return all_rows
    return representatives


@jit_strict_order
def _distribute_greedily(remainders: Floats, bins: Indices, first_rows: Indices, lo: Floats, hi: Floats) -> Floats:
    """Give each row as much of its bin's remainder as its box allows. What is left goes to the bin's first row."""
    beta = np.zeros(lo.size)
    corrections = np.zeros(remainders.size)
    tolerances = np.empty(remainders.size)
    for k in range(remainders.size):
        tolerances[k] = 2 * UNIT_ROUNDOFF * abs(remainders[k])
    for row in range(lo.size):
        k = bins[row]
        remainder = remainders[k] + corrections[k]
        if abs(remainder) > tolerances[k]:
            bound = hi[row] if remainder > 0 else lo[row]
            beta[row] = bound if abs(remainder) >= abs(bound) - tolerances[k] else remainder
            remainders[k], corrections[k] = add_compensated(remainders[k], corrections[k], -beta[row])
    for k in range(first_rows.size):
        remainder = remainders[k] + corrections[k]
        if abs(remainder) > tolerances[k]:
            beta[first_rows[k]] += remainder
    return beta


def find_first_equal_rows(X: Matrix, keys: np.ndarray) -> Indices:
    """Return, for each row, the first row that has the same values and the same integer key."""
    if sp.issparse(X):
        indptr = X.indptr.astype(np.int64)
        indices = X.indices.astype(np.int32, copy=False)
        values = X.data
    else:
        indptr = np.arange(len(X) + 1) * X.shape[1]
        indices = np.empty(0, np.int32)
        values = X.ravel()
    return _find_first_equal_rows(indptr, as_readonly(indices), as_readonly(values), keys.astype(np.uint64))


@jit_strict_order  # fast-math may ignore the sign of zero, and so drop the step that removes it
def _find_first_equal_rows(indptr: Indices, indices: Indices, values: np.ndarray, keys: np.ndarray) -> Indices:
    """Use a hash table with linear probing, and confirm each match by value. `indices` is empty for dense rows."""
    table_size = 2
    while table_size < 2 * keys.size:
        table_size *= 2
    table = np.zeros(table_size, np.int64)  # a row's index plus one
    hashes = np.empty(keys.size, np.uint64)
    first_rows = np.empty(keys.size, np.int64)
    for i in range(keys.size):
        start = indptr[i]
        row = values[start : indptr[i + 1]]
        row_hash = keys[i] * _HASH_MULTIPLIER
        for k in range(row.size):
            bits = np.float64(row[k] if row[k] != 0 else 0.0).view(np.uint64)
            column = np.uint64(indices[start + k] if indices.size else k)
            mixed = (bits ^ (bits >> np.uint64(32)) ^ (column * _HASH_MULTIPLIER)) * _HASH_MULTIPLIER
            row_hash += mixed ^ (mixed >> np.uint64(29))
        hashes[i] = row_hash * _HASH_MULTIPLIER
    for i in range(keys.size):
        start = indptr[i]
        row = values[start : indptr[i + 1]]
        upcoming_hash = hashes[min(i + _PREFETCH_DISTANCE, keys.size - 1)]
        prefetch(table, (upcoming_hash >> np.uint64(32)) & np.uint64(table_size - 1))
        first_rows[i] = i
        slot = np.int64(hashes[i] >> np.uint64(32)) & (table_size - 1)
        while table[slot] and first_rows[i] == i:
            j = table[slot] - 1
            if hashes[j] == hashes[i] and keys[j] == keys[i] and indptr[j + 1] - indptr[j] == row.size:
                difference_count = 0
                for k in range(row.size):
                    difference_count += values[indptr[j] + k] != row[k]
                    difference_count += indices.size > 0 and indices[indptr[j] + k] != indices[start + k]
                if difference_count == 0:
                    first_rows[i] = j
            slot = (slot + 1) & (table_size - 1)
        if first_rows[i] == i:
            table[slot] = i + 1
    return first_rows
