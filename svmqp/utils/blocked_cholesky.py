"""A Cholesky factorisation on all cores. Unlike a threaded LAPACK, it gives the same result on any thread count."""

import ctypes
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from svmqp.utils.arrays import Floats
from svmqp.utils.linalg import BlasInt, get_routine_address
from svmqp.utils.parallel import threads

_BLOCK_SIZE = 192
_MAX_SLAB_ROWS = 256


class BlockedCholesky:
    """The factor L Lᵀ = M, stored over the lower triangle of M. M may gain rows between factorisations.

    Fortran sees a C-ordered array as its transpose, so the routines work on the upper triangle Lᵀ.
    """

    def __init__(self) -> None:
        self._L: Floats = np.empty((0, 0))

    def __len__(self) -> int:
        return len(self._L)

    @property
    def dtype(self) -> np.dtype:
        return self._L.dtype

    def factor(self, lower: Floats) -> None:
        """Factor `lower`, which holds L in the first len(self) rows and M in the rest. Its rows must be contiguous.

        Raise LinAlgError if M is not positive definite.
        """
        size = len(lower)
        first = len(self)
        self._L = lower
        if first:
            threads.parallel_map(partial(self._finish_rows, slice(0, first)), _split_rows(first, size))
        blocks = [slice(start, min(start + _BLOCK_SIZE, size)) for start in range(first, size, _BLOCK_SIZE)]
        if blocks:
            self._factor_diagonal(blocks[0])
        for block, next_block in pairwise(blocks):
            slabs = [next_block, *_split_rows(next_block.stop, size)]
            threads.parallel_map(partial(self._finish_slab, block, next_block), slabs)

    def solve_forward(self, vectors: Floats, first: int = 0) -> Floats:
        """Return L⁻¹ v for each row v of `vectors`, whose entries before the index `first` must be zero."""
        solutions = vectors.astype(self.dtype, order="C")
        corner = self._L[first:, first:]
        threads.parallel_map(lambda rows: _solve_rows(corner, solutions[rows, first:]), _split_rows(0, len(solutions)))
        return solutions

    def solve_backward(self, vector: Floats) -> Floats:
        """Return L⁻ᵀ vector."""
        solution = vector.astype(self.dtype)
        _call_routine("blas", "trsv", self.dtype, "U", "N", "N", len(self), self._L, solution, 1)
        return solution.astype(float)

    def _finish_slab(self, block: slice, next_block: slice, rows: slice) -> None:
        """The slab that has the next diagonal block also factors it, so that no thread waits for that."""
        self._finish_rows(block, rows)
        if rows == next_block:
            self._factor_diagonal(next_block)

    def _finish_rows(self, columns: slice, rows: slice) -> None:
        """Compute L[rows, columns], given the earlier columns and the diagonal block."""
        L = self._L
        out = L[rows, columns]
        shape = out.shape[1], len(out), columns.start
        _call_routine("blas", "gemm", self.dtype, "T", "N", *shape, -1.0, L[columns], L[rows], 1.0, out)
        _solve_rows(L[columns, columns], out)

    def _factor_diagonal(self, block: slice) -> None:
        out = self._L[block, block]
        _call_routine("blas", "syrk", self.dtype, "U", "T", len(out), block.start, -1.0, self._L[block], 1.0, out)
        info = np.zeros(1, BlasInt)
        _call_routine("lapack", "potrf", self.dtype, "U", len(out), out, info)
        if info[0]:
            raise np.linalg.LinAlgError("the matrix is not positive definite")


def _solve_rows(L: Floats, vectors: Floats) -> None:
    """Overwrite each row v of `vectors` with L⁻¹ v."""
    if len(vectors) == 1:
        _call_routine("blas", "trsv", L.dtype, "U", "T", "N", len(L), L, vectors[0], 1)
    else:
        _call_routine("blas", "trsm", L.dtype, "L", "U", "T", "N", len(L), len(vectors), 1.0, L, vectors)


def _split_rows(start: int, stop: int) -> list[slice]:
    """Split a range into an even number of slabs, unless it is very short."""
    count = min(stop - start, 1) if stop - start < 32 else 2 * (1 + (stop - start) // (2 * _MAX_SLAB_ROWS))
    return [slice(*span) for span in pairwise(np.linspace(start, stop, count + 1).astype(int).tolist())]


def _call_routine(library: str, name: str, dtype: np.dtype, *arguments: str | float | np.ndarray) -> None:
    """Call a Fortran routine without the GIL. A matrix stands for its address and its leading dimension.

    SciPy's own wrappers would copy a block of a larger matrix.
    """
    arrays = []
    for argument in arguments:
        match argument:
            case np.ndarray(ndim=2):
                arrays += [argument, np.array(argument.strides[0] // argument.itemsize, BlasInt)]
            case np.ndarray():
                arrays.append(argument)
            case str():
                arrays.append(np.array(argument, "S1"))
            case _:
                arrays.append(np.array(argument, dtype if isinstance(argument, float) else BlasInt))
    routine = _get_routine(library, ("s" if dtype == np.float32 else "d") + name, len(arrays))
    routine(*(array.ctypes.data for array in arrays))


@cache
def _get_routine(library: str, name: str, argument_count: int) -> Any:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(get_routine_address(library, name))
