"""What the linear methods share: compiled access to dense and sparse rows, residuals, and a duality gap estimate.

A `model` is one vector: w, followed by each group's b. The augmented row a of a variable is its row x, followed by the
indicator of its group. So its decision value is a · model, and Σ β a holds both Σ β x and each group's Σ β.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from svmqp.certificate import intercepts
from svmqp.certificate.bounds import compute_loss
from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Indices, Matrix, as_readonly, get_csr_arrays
from svmqp.utils.numba.indexing import add_at
from svmqp.utils.numba.jit import jit, jit_force_inline
from svmqp.utils.numba.simd import prefetch


class RowMatrix(NamedTuple):
    """Rows of a CSR matrix, or of a dense one if `indices` is empty. With one type, each loop compiles once."""

    starts: Indices
    ends: Indices
    """Each row's span in `data`. Rows need not be adjacent, so selecting some copies no values."""
    indices: Indices
    data: Floats
    feature_count: int

    @classmethod
    def from_matrix(cls, X: Matrix) -> RowMatrix:
        if sp.issparse(X):
            indptr, indices, data = get_csr_arrays(X)
        else:
            indptr = as_readonly(np.arange(len(X) + 1, dtype=np.uint64) * np.uint64(X.shape[1]))
            indices = as_readonly(np.empty(0, np.uint32))
            data = as_readonly(X.ravel())
        return cls(indptr[:-1], indptr[1:], indices, data, X.shape[1])

    def select_rows(self, rows: Indices) -> RowMatrix:
        """Return a view of these rows."""
        return self._replace(starts=as_readonly(self.starts[rows]), ends=as_readonly(self.ends[rows]))

    def drop_last_column(self) -> RowMatrix:
        """Return a view without the last column, in which every row must have an entry."""
        return self._replace(ends=as_readonly(self.ends - np.uint64(1)), feature_count=self.feature_count - 1)

    def find_constant_last_column(self) -> float:
        """Return the value of the last column if it is the same in every row, and otherwise 0."""
        if (self.starts == self.ends).any():
            return 0.0
        last_entries = self.ends.astype(int) - 1
        if self.indices.size and (self.indices[last_entries] != self.feature_count - 1).any():
            return 0.0
        values = self.data[last_entries]
        return float(values[0]) if (values == values[0]).all() else 0.0


@jit_force_inline
def get_row_index(form: StandardForm, k: int) -> np.uint64:
    """Return the row of variable k. The shift avoids a division, which costs as much as a short dot product."""
    return np.uint64(k >> (form.width - 1) if form.width <= 2 else k // form.width)


@jit_force_inline
def get_row_span(X: RowMatrix, form: StandardForm, k: int) -> tuple[np.uint64, np.uint64]:
    """Return the start and the end of variable k's row in `X.data`."""
    row = get_row_index(form, k)
    return X.starts[row], X.ends[row]


@jit_force_inline
def prefetch_row(X: RowMatrix, form: StandardForm, k: int) -> None:
    """Load the first cache lines of variable k's row. The hardware prefetcher cannot predict a shuffled order."""
    start = X.starts[get_row_index(form, k)]
    for line in range(4):
        prefetch(X.data, start + np.uint64(8 * line))
    if X.indices.size:
        for line in range(2):
            prefetch(X.indices, start + np.uint64(16 * line))


@jit_force_inline
def dot_row(X: RowMatrix, form: StandardForm, k: int, model: Floats) -> float:
    """Return x_k · w, for the w in `model`."""
    start, end = get_row_span(X, form, k)
    total = 0.0
    if X.indices.size:
        for p in range(start, end):
            total += X.data[p] * model[X.indices[p]]
    else:
        for p in range(end - start):
            total += X.data[start + p] * model[p]
    return total


@jit_force_inline
def dot_augmented_row(X: RowMatrix, form: StandardForm, k: int, model: Floats) -> float:
    """Return a_k · model."""
    output = dot_row(X, form, k, model)
    return output + model[X.feature_count + form.groups[k]] if form.totals.size else output


@jit_force_inline
def add_row(X: RowMatrix, form: StandardForm, k: int, factor: float, model: Floats) -> None:
    """Add factor · x_k to the w in `model`."""
    start, end = get_row_span(X, form, k)
    if X.indices.size:
        add_at(model, X.indices, factor, X.data, start, end)
    else:
        for p in range(end - start):
            model[p] += factor * X.data[start + p]


@jit_force_inline
def add_augmented_row(X: RowMatrix, form: StandardForm, k: int, factor: float, model: Floats) -> None:
    """Add factor · a_k to `model`."""
    add_row(X, form, k, factor, model)
    if form.totals.size:
        model[X.feature_count + form.groups[k]] += factor


@jit
def slice_rows(X: RowMatrix, start: int, stop: int) -> RowMatrix:
    return RowMatrix(X.starts[start:stop], X.ends[start:stop], X.indices, X.data, X.feature_count)


@jit
def compute_outputs(X: RowMatrix, form: StandardForm, model: Floats) -> Floats:
    """Return X @ w, for the w in `model`."""
    outputs = np.empty(X.starts.size)
    for row in range(outputs.size):
        outputs[row] = dot_row(X, form, row * form.width, model)
    return outputs


@jit
def compute_group_intercepts(form: StandardForm, outputs: Floats) -> Floats:
    """Return each group's optimal b, given the `outputs` w · x."""
    intervals = intercepts.find_intercept_intervals(form, outputs, np.zeros(len(outputs)))
    return intercepts.select_intercepts(intervals)[: len(form.totals)]


@jit
def compute_variable_residuals(form: StandardForm, outputs: Floats, b: Floats) -> Floats:
    """Return t − w · x − b for each variable."""
    residuals = np.empty(form.targets.size)
    for k in range(residuals.size):
        residuals[k] = form.targets[k] - outputs[get_row_index(form, k)] - (b[form.groups[k]] if b.size else 0.0)
    return residuals


@jit
def compute_separable_dual_and_l1_norm(form: StandardForm, beta: Floats) -> tuple[float, float]:
    """Return the dual objective without its term −½‖w‖², and Σ |β|, or infinity where that is 0."""
    separable_dual = 0.0
    l1_norm = 0.0
    for k in range(beta.size):
        separable_dual += beta[k] * (form.targets[k] - form.ridge[k] * beta[k] / 2)
        l1_norm += abs(beta[k])
    return separable_dual, l1_norm or np.inf


@jit_force_inline
def estimate_variable_gap(form: StandardForm, k: int, beta: float, residual: float, l1_norm: float) -> float:
    """Return variable k's term of the duality gap, where w = Σ β x.

    Rescaling the model removes a unit of margin violation at a cost of `l1_norm`, however large C is, so the box is
    clipped to ±`l1_norm`.
    """
    lo = max(form.lo[k], -l1_norm)
    hi = min(form.hi[k], l1_norm)
    return compute_loss(residual, lo, hi, form.ridge[k]) - beta * (residual - form.ridge[k] * beta / 2)


@jit
def estimate_duality_gap(form: StandardForm, beta: Floats, residuals: Floats) -> float:
    """Return an uncertified absolute gap, from which a method decides when to yield a candidate."""
    _, l1_norm = compute_separable_dual_and_l1_norm(form, beta)
    gap = 0.0
    for k in range(beta.size):
        gap += estimate_variable_gap(form, k, beta[k], residuals[k], l1_norm)
    return gap
