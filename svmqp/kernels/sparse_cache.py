"""The cache of an RBF kernel matrix that is numerically sparse, as it is for a large γ or for unscaled rows."""

from functools import cached_property

import numpy as np
import scipy.sparse as sp

from svmqp.kernels.evaluator import BLOCK_SIZE, NEGLIGIBLE_EXPONENT, PANEL_WIDTH
from svmqp.kernels.operands import CPUOperand
from svmqp.kernels.symmetric import SLAB_ROWS
from svmqp.utils.arrays import Floats, Indices, Matrix, get_csr_arrays
from svmqp.utils.numba.jit import jit_strict_order
from svmqp.utils.parallel import threads

NEGLIGIBLE_VALUE = 2.0**NEGLIGIBLE_EXPONENT
"""The RBF kernel's rounding error model allows for this absolute error in every value."""
PEAK_BYTES_PER_VALUE = 24
"""While the matrix is assembled."""
_READ_COST = 0.4
"""Estimated nanoseconds for each stored value of a product."""


class SparseCache:
    """K[operand, operand] without its negligible values, of which about `value_count` remain."""

    def __init__(self, operand: CPUOperand, value_count: float) -> None:
        self._operand = operand
        self.matvec_cost = _READ_COST * value_count
        """Estimated nanoseconds for a product, once the first has filled the cache."""

    def compute_block(self, rows: Indices, out: Floats) -> Floats:
        """Set `out` to K[rows, rows]."""
        self._matrix[rows][:, rows].toarray(out=out)
        return out

    def compute_sums(self, rows: Indices, coef: Floats, with_abs_sum: bool = True) -> Floats:
        """Return `KernelOperand.compute_sums` of K[:, rows]."""
        row_count = len(self._operand)
        sums = np.zeros((2, row_count))
        if len(rows):
            _accumulate_sparse_rows(*get_csr_arrays(self._matrix), np.bincount(rows, coef, row_count), sums)
        return sums[: 1 + with_abs_sum]

    @cached_property
    def _matrix(self) -> Matrix:
        lefts = range(0, len(self._operand), PANEL_WIDTH)
        lower = sp.hstack(threads.parallel_map(self._compute_panel, lefts), format="csc")
        return lower.T + lower

    def _compute_panel(self, left: int) -> Matrix:
        """Return the lower triangle's panel from the column `left` on, with half of each value on the diagonal."""
        operand = self._operand
        columns = operand[left : left + PANEL_WIDTH]
        buffer = np.empty((SLAB_ROWS, len(columns)))
        values = []
        flat_indices = []
        for top in range(left, len(operand), SLAB_ROWS):
            threads.check_cancelled()
            rows = operand[top : top + SLAB_ROWS]
            columns.fill_tile(rows, buffer, np.arange(len(rows)), 0)
            if top == left:
                diagonal_block = buffer[: len(columns)]
                diagonal_block *= np.tri(len(columns)) - np.eye(len(columns)) / 2
            slab = buffer[: len(rows)].ravel()
            kept = np.flatnonzero(slab > NEGLIGIBLE_VALUE)
            values.append(slab[kept])
            flat_indices.append(top * len(columns) + kept)
        coordinates = np.divmod(np.concatenate(flat_indices), len(columns))
        index_arrays = tuple(indices.astype(np.int32) for indices in coordinates)
        return sp.csc_array((np.concatenate(values), index_arrays), (len(operand), len(columns)))


@jit_strict_order
def _accumulate_sparse_rows(indptr: Indices, indices: Indices, data: Floats, coef: Floats, sums: Floats) -> None:
    """Add K @ coef to sums[0] and K @ |coef| to sums[1], in the blocks and panels that the error model requires."""
    for i in range(indptr.size - 1):
        values = data[indptr[i] : indptr[i + 1]]
        columns = indices[indptr[i] : indptr[i + 1]]
        for panel_start in range(0, values.size, PANEL_WIDTH):
            panel_end = min(panel_start + PANEL_WIDTH, values.size)
            panel_sum = 0.0
            abs_sum = 0.0
            for block_start in range(panel_start, panel_end, BLOCK_SIZE):
                block_sum = 0.0
                for p in range(np.uint64(block_start), np.uint64(min(block_start + BLOCK_SIZE, panel_end))):
                    term = values[p] * coef[columns[p]]
                    block_sum += term
                    abs_sum += abs(term)
                panel_sum += block_sum
            sums[0, i] += panel_sum
            sums[1, i] += abs_sum
