"""Kernel operands: rows of X, stored in the form and on the device that evaluates the kernel.

Solvers, the certificate and prediction request whole blocks and whole matrix-vector products. How a request is tiled
and distributed over threads is private to the operand, so another device needs only a subclass of `KernelOperand` and a
branch in `create_operand`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse as sp

from svmqp.kernels import evaluator
from svmqp.kernels.evaluator import PANEL_WIDTH, KernelParameters, PackedRows
from svmqp.kernels.strips import PackedMatrix
from svmqp.utils.arrays import Floats, Indices, Matrix, as_readonly, compute_mean_row_nnz
from svmqp.utils.numba.simd import EXP2_ERROR
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.deadline import Deadline

_NO_INDPTR = as_readonly(np.empty(0, np.int64))
_NO_INDICES = as_readonly(np.empty(0, np.int32))
_NO_OUT_ROWS = np.empty(0, np.int64)
_NO_SUMS = np.empty((2, 0))
_CALLABLE_TILE_ROWS = 512
_TRIANGLE_SLAB_ROWS = 192
"""Each slab transposes all of its columns, and also computes both halves of its part of the diagonal."""
_MIN_TIMED_COST = 2e6
"""In nanoseconds. The time of a shorter request is mostly overhead and noise."""


@dataclass
class WorkLog:
    """The totals of an operand's large requests so far, from which time limits estimate its speed."""

    value_count: int = 0
    seconds: float = 0.0


class KernelOperand(ABC):
    """A selection of rows on which a kernel can be evaluated. Indexing selects rows and copies no data.

    All arguments and results are host arrays. A block has the operand's `dtype`, and sums are float64.
    """

    is_thread_safe = True
    panel_depth = evaluator.PANEL_DEPTH
    """The most operations that one term of K @ coef passes through within a panel of `PANEL_WIDTH` terms."""
    exp2_error = EXP2_ERROR
    """The relative error of the operand's exponential, in units of roundoff."""

    def __init__(self, row_count: int, dtype: type, cost: float) -> None:
        self.rows: Indices = np.arange(row_count)
        """Indices of the selected rows in the matrix from which the operand was created."""
        self.dtype = np.dtype(dtype)
        self.cost = cost
        """Estimated nanoseconds per kernel value. Methods are chosen from it, so results do not depend on timing."""
        self.work_log = WorkLog()
        """All selections share it."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: Indices | slice) -> Self:
        operand = object.__new__(type(self))  # copy.copy takes several times longer
        rows = np.ascontiguousarray(self.rows[selection])  # numba would compile the evaluator again for a strided view
        operand.__dict__.update(self.__dict__, rows=rows)
        return operand

    @property
    def summation_depth(self) -> int:
        """The most operations that one term of K @ coef passes through. A cache may add one partial panel."""
        return self.panel_depth + math.ceil(len(self) / PANEL_WIDTH) + 1

    @property
    def float32_summation_depth(self) -> int:
        """The most float32 operations that one term of K @ coef passes through. Panels are added in float64."""
        return self.panel_depth + 1

    @abstractmethod
    def fill_block(self, columns: Self, out: Floats, out_rows: Indices) -> None:
        """Set out[out_rows, : len(columns)] to K[self, columns]."""

    @abstractmethod
    def compute_sums(self, columns: Self, coef: Floats, with_abs_sum: bool = True) -> Floats:
        """Return K @ coef as a row, and optionally |K| @ |coef| as another. K = K[self, columns] is never stored."""

    def compute_block(self, columns: Self, out: Floats | None = None) -> Floats:
        """Return K[self, columns], in `out` if it is given."""
        K = np.empty((len(self), len(columns)), self.dtype) if out is None else out
        self.fill_block(columns, K, np.arange(len(self)))
        return K

    def fill_triangle(self, out: Floats, first_row: int, is_mirrored: bool) -> None:
        """Set out[first_row:] to those rows of the lower triangle of K[self, self], and optionally mirror them."""

        def fill_slab(top: int) -> None:
            stop = min(top + _TRIANGLE_SLAB_ROWS, len(self))
            self[top:stop].fill_block(self[:stop], out, np.arange(top, stop))
            if is_mirrored:
                out[:top, top:stop] = out[top:stop, :top].T

        threads.parallel_map(fill_slab, range(first_row, len(self), _TRIANGLE_SLAB_ROWS)[::-1])

    def compute_matvec(self, columns: Self, coef: Floats) -> Floats:
        """Return K[self, columns] @ coef."""
        return self.compute_sums(columns, coef, with_abs_sum=False)[0]


class CPUOperand(KernelOperand):
    """An operand that splits each request into tiles for the thread pool.

    The summation order depends only on the sizes, so results are identical for any number of threads.
    """

    @abstractmethod
    def fill_tile(self, sources: Self, out: Floats, out_rows: Indices, start: int) -> None:
        """Set out[out_rows, start : start + len(self)] to K[sources, self], on the calling thread."""

    @abstractmethod
    def accumulate_tile(self, sources: Self, coef: Floats, sums: Floats, start: int) -> None:
        """Add the rows of `compute_sums` that `sums` has to its columns from `start` on, on the calling thread."""

    def fill_block(self, columns: Self, out: Floats, out_rows: Indices) -> None:
        columns._map_tiles(len(self), lambda tile, start: tile.fill_tile(self, out, out_rows, start))

    def compute_sums(self, columns: Self, coef: Floats, with_abs_sum: bool = True) -> Floats:
        sums = np.zeros((1 + with_abs_sum, len(self)))
        coef, exponent = scale_into_range(coef, self.dtype)
        self._map_tiles(len(columns), lambda tile, start: tile.accumulate_tile(columns, coef, sums, start))
        return np.ldexp(sums, exponent) if exponent else sums

    def _map_tiles(self, source_count: int, function: Callable[[Self, int], None]) -> None:
        """Call function(tile, start) for consecutive tiles of these rows."""
        if not (source_count and len(self)):
            return
        value_count = len(self) * source_count
        timer = Deadline() if value_count * self.cost >= _MIN_TIMED_COST else None
        spans = threads.split_work(len(self), value_count * self.cost, PANEL_WIDTH // 4)
        if len(spans) > 1 and self.is_thread_safe:
            threads.parallel_map(lambda span: function(self[span], span.start), spans)
        else:
            function(self, 0)
        if timer is not None:
            self.work_log.seconds += timer.elapsed
            self.work_log.value_count += value_count


class CompiledOperand(CPUOperand):
    """The operand of the compiled CPU evaluator. See `create_operand` for the parameters."""

    def __init__(
        self,
        parameters: KernelParameters,
        X: Matrix,
        dtype: type,
        terms: Floats | None = None,
        raw: Matrix | None = None,
    ) -> None:
        if parameters.table_scale:
            cost = 1.3 if parameters.method == evaluator.RBF_EXPANDED else 1.0
        else:
            cost_per_feature = 0.02 if sp.issparse(X) or parameters.method == evaluator.RBF_DIRECT else 0.011
            cost = (0.15 + cost_per_feature * compute_mean_row_nnz(X)) * np.dtype(dtype).itemsize / 4
        super().__init__(X.shape[0], dtype, cost)
        self.parameters = parameters
        self.data = PackedRows(
            _pack_matrix(X, dtype),
            as_readonly(np.asarray(() if terms is None else terms, dtype)),
            _pack_matrix(np.empty((0, 0)) if raw is None else raw, np.float64),
        )

    def fill_tile(self, sources: Self, out: Floats, out_rows: Indices, start: int) -> None:
        no_coef = np.empty(0, self.dtype)
        evaluator.evaluate_kernel(
            self.parameters, self.data, self.rows, sources.data, sources.rows, no_coef, _NO_SUMS, out, out_rows, start
        )

    def accumulate_tile(self, sources: Self, coef: Floats, sums: Floats, start: int) -> None:
        no_out = np.empty((0, 0), self.dtype)
        evaluator.evaluate_kernel(
            self.parameters, self.data, self.rows, sources.data, sources.rows, coef, sums, no_out, _NO_OUT_ROWS, start
        )

    def compute_small_blocks(self, selections: Indices) -> Floats:
        """Return K[rows, rows] for each row of `selections`, on the calling thread."""
        blocks = np.empty((*selections.shape, selections.shape[1]), self.dtype)
        evaluator.fill_blocks(self.parameters, self.data, self.rows[selections], blocks)
        return blocks


class CallableOperand(CPUOperand):
    """An operand that calls function(A, B) on blocks of the rows of X."""

    panel_depth = PANEL_WIDTH  # BLAS may add a panel in any order

    def __init__(
        self, X: Matrix, function: Callable[[Matrix, Matrix], Floats], cost: float, is_thread_safe: bool
    ) -> None:
        super().__init__(X.shape[0], np.float64, cost)
        self.X = X
        self.function = function
        self.is_thread_safe = is_thread_safe

    def fill_tile(self, sources: Self, out: Floats, out_rows: Indices, start: int) -> None:
        for top in range(0, len(sources), PANEL_WIDTH):
            panel = sources.X[sources.rows[top : top + PANEL_WIDTH]]
            for left in range(0, len(self), _CALLABLE_TILE_ROWS):
                tile = self.function(panel, self.X[self.rows[left : left + _CALLABLE_TILE_ROWS]])
                out[out_rows[top : top + PANEL_WIDTH], start + left : start + left + tile.shape[1]] = tile

    def accumulate_tile(self, sources: Self, coef: Floats, sums: Floats, start: int) -> None:
        for left in range(0, len(self), _CALLABLE_TILE_ROWS):
            targets = self.X[self.rows[left : left + _CALLABLE_TILE_ROWS]]
            span = slice(start + left, start + left + targets.shape[0])
            for top in range(0, len(sources), PANEL_WIDTH):
                tile = self.function(targets, sources.X[sources.rows[top : top + PANEL_WIDTH]])
                sums[0, span] += tile @ coef[top : top + PANEL_WIDTH]
                if len(sums) > 1:
                    sums[1, span] += np.abs(tile) @ np.abs(coef[top : top + PANEL_WIDTH])


def create_operand(
    parameters: KernelParameters, X: Matrix, dtype: type, terms: Floats | None = None, raw: Matrix | None = None
) -> KernelOperand:
    """Return the operand that evaluates a built-in kernel. This is the only place where its class is chosen.

    X holds the preprocessed rows, or the table of dot products if `parameters.table_scale` is not 0. The RBF kernel's
    expanded form also needs `terms`, which is −½‖x‖² for each row of X, and `raw`, the rows before centring and
    scaling, from which exponents that cancel are recomputed.
    """
    return CompiledOperand(parameters, X, dtype, terms, raw)


def scale_into_range(coef: Floats, dtype: np.dtype) -> tuple[Floats, int]:
    """Return coef / 2^exponent as `dtype`, and the exponent. That scaling is exact, and prevents a float32 overflow."""
    exponent = math.frexp(np.abs(coef).max(initial=0))[1] if dtype == np.float32 else 0
    return np.ldexp(coef, -exponent).astype(dtype), exponent


def _pack_matrix(X: Matrix, dtype: type) -> PackedMatrix:
    """Pack dense and sparse matrices into one type, so that the evaluator is compiled once for each dtype."""
    if sp.issparse(X):
        indptr = as_readonly(np.asarray(X.indptr, np.int64))
        indices = as_readonly(np.asarray(X.indices, np.int32))
        return PackedMatrix(as_readonly(np.asarray(X.data, dtype)), indptr, indices, X.shape[1])
    values: Floats = np.ascontiguousarray(X, dtype)
    return PackedMatrix(as_readonly(values.reshape(-1)), _NO_INDPTR, _NO_INDICES, values.shape[1])
