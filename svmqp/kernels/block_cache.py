"""The cache of the linear kernel. Its solver updates w, so it needs only the blocks of successive working sets."""

import numpy as np

from svmqp.kernels.cache import gather_block_in_parallel
from svmqp.kernels.operands import KernelOperand
from svmqp.utils.arrays import Floats, Indices


class BlockCache:
    """The values among the distinct rows of the latest block of K[operand, operand]. The next has mostly the same."""

    def __init__(self, operand: KernelOperand) -> None:
        self.operand = operand
        self._values: Floats = np.empty((0, 0), operand.dtype)
        self._slot_of_row = np.full(len(operand), -1)

    def compute_block(self, rows: Indices, out: Floats) -> Floats:
        """Set `out` to K[rows, rows]."""
        if (self._slot_of_row[rows] < 0).any():
            self._replace_rows(np.unique(rows))
        slots = self._slot_of_row[rows]
        gather_block_in_parallel(self._values, slots, slots, out, np.arange(len(rows)))
        return out

    def compute_sums(self, rows: Indices, coef: Floats, with_abs_sum: bool = True) -> Floats:
        """Return `KernelOperand.compute_sums` of K[:, rows], which is not cached."""
        return self.operand.compute_sums(self.operand[rows], coef, with_abs_sum)

    def _replace_rows(self, rows: Indices) -> None:
        """Copy the values among the retained rows, and compute the lower triangle of the others."""
        is_retained = self._slot_of_row[rows] >= 0
        retained_slots = self._slot_of_row[rows[is_retained]]
        ordered_rows = np.append(rows[is_retained], rows[~is_retained])
        operand = self.operand[ordered_rows]
        values = np.empty((len(rows), len(rows)), operand.dtype)
        gather_block_in_parallel(self._values, retained_slots, retained_slots, values, np.arange(len(retained_slots)))
        operand.fill_triangle(values, len(retained_slots), is_mirrored=True)
        self._values = values
        self._slot_of_row[:] = -1
        self._slot_of_row[ordered_rows] = np.arange(len(rows))
