"""A sparse approximation of the inverse Cholesky factor of a kernel matrix, for use as a preconditioner.

Row i of the factor regresses φ(x_i) on the nearest of the later rows (Vecchia, J. R. Stat. Soc. B 50, 1988; Kolotilina
and Yeremin, SIAM J. Matrix Anal. Appl. 14, 1993). In a random order the last rows have distant neighbours, so the
factor covers every length scale (Guinness, Technometrics 60, 2018).
"""

import numpy as np
import scipy.sparse as sp

from svmqp.kernels.evaluator import PANEL_WIDTH
from svmqp.kernels.operands import CompiledOperand
from svmqp.kernels.symmetric import SymmetricCache
from svmqp.utils.arrays import Floats, Indices, Matrix
from svmqp.utils.linalg import factor_cholesky, solve_cholesky
from svmqp.utils.numba.jit import jit
from svmqp.utils.parallel import threads

_ROW_SIZE = 64
"""The entries in a row of the factor. Their cost grows with the cube, and more of them save few iterations."""


def compute_inverse_factor(
    K: SymmetricCache, row_norms: Floats, constant: float, ridge: Floats, row_count: int
) -> Matrix:
    """Return the first rows of an upper triangular G such that GᵀG is about the inverse of K + constant + diag(ridge).

    The rows of K should be in random order. Raise LinAlgError if a block of that matrix is not positive definite.
    """
    operand = K.operand
    assert isinstance(operand, CompiledOperand)
    scales = (1 / np.where(row_norms > 0, row_norms, 1)).astype(np.float32)

    def compute_panel(left: int) -> tuple[Indices, Floats]:
        rows = np.arange(left, min(left + PANEL_WIDTH, row_count))
        scores = np.full((len(rows), _ROW_SIZE), -np.inf, np.float32)
        scores[:, 0] = np.inf
        pattern = np.repeat(rows[:, None], _ROW_SIZE, axis=1)
        for top, slab in K.generate_slabs(left):
            _insert_neighbours(slab, top, left, scales, scores, pattern)
        values = np.zeros(pattern.shape)
        if not _solve_blocks(operand.compute_small_blocks(pattern), pattern, constant, ridge, values):
            raise np.linalg.LinAlgError("a block of the kernel matrix is not positive definite")
        return pattern, values

    patterns, values = zip(*threads.parallel_map(compute_panel, range(0, row_count, PANEL_WIDTH)), strict=True)
    indices = np.concatenate(patterns, axis=None, dtype=np.int32)
    indptr = _ROW_SIZE * np.arange(row_count + 1, dtype=np.int32)
    return sp.csr_array((np.concatenate(values, axis=None), indices, indptr), (row_count, len(K)))


@jit
def _insert_neighbours(slab: Floats, top: int, left: int, scales: Floats, scores: Floats, pattern: Indices) -> None:
    """Update `pattern`, each column's nearest later rows by decreasing score, from slab = K[top:, left:]."""
    min_scores = np.empty(len(scores), np.float32)
    for j in range(len(scores)):
        min_scores[j] = scores[j, -1]
    for i in range(top, top + len(slab)):
        row = slab[i - top]
        scale = scales[i]
        for j in range(np.uint64(min(len(scores), i - left))):
            score = row[j] * scale
            if score > min_scores[j]:
                _insert_sorted(scores[j], pattern[j], score, i)
                min_scores[j] = scores[j, -1]


@jit
def _insert_sorted(scores: Floats, rows: Indices, score: np.float32, row: int) -> None:
    """Insert a row and drop the last. The first score must be infinite."""
    one = np.uint64(1)
    index = np.uint64(scores.size - 1)
    while scores[index - one] < score:
        scores[index] = scores[index - one]
        rows[index] = rows[index - one]
        index -= one
    scores[index] = score
    rows[index] = row


@jit
def _solve_blocks(blocks: Floats, pattern: Indices, constant: float, ridge: Floats, values: Floats) -> bool:
    """Set each row of `values` to the first column of its block's inverse, normalised. Return whether all exist."""
    M = np.empty(blocks.shape[1:])
    for index, rows in enumerate(pattern):
        size = min(rows.size, ridge.size - rows[0])  # the last rows have fewer later rows
        for i in range(size):
            for j in range(np.uint64(size)):
                M[i, j] = blocks[index, i, j] + constant
            M[i, i] += ridge[rows[i]]
        if not factor_cholesky(M, size):
            return False
        solution = values[index, :size]
        solution[0] = 1.0
        solve_cholesky(M, solution)
        norm = np.sqrt(solution[0])
        for i in range(size):
            solution[i] /= norm
    return True
