"""Products with a symmetric kernel matrix, of which only the lower triangle is computed or cached.

The triangle is divided into panels of `PANEL_WIDTH` columns. Each panel runs from the diagonal down, and contributes to
the products of both its rows and its columns.
"""

from collections.abc import Iterator

import numpy as np

from svmqp.kernels.cache import READ_COST_PER_BYTE
from svmqp.kernels.evaluator import BLOCK_SIZE, PANEL_WIDTH, allocate_aligned
from svmqp.kernels.operands import CPUOperand, KernelOperand, scale_into_range
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.numba.jit import jit, jit_strict_order
from svmqp.utils.numba.simd import (
    get_lane_count,
    simd_abs,
    simd_add,
    simd_broadcast,
    simd_fma,
    simd_load,
    simd_multiply,
    simd_store,
    simd_sum,
)
from svmqp.utils.parallel import threads

SLAB_ROWS = 4 * PANEL_WIDTH
"""So many rows of a panel are still in the CPU cache when they are summed."""
_MIN_SYMMETRIC_ROWS = 3 * PANEL_WIDTH
"""With fewer rows, the diagonal blocks are most of the triangle."""
_MAX_TASKS = 32
"""Each task allocates its own sums for every row."""
_LOOKUP_COST = 2.0
"""Estimated nanoseconds to read one cached value at random."""


class SymmetricCache:
    """K[operand, operand]. As many panels as fit `budget_bytes` are cached, and the others are recomputed."""

    def __init__(self, operand: CPUOperand, budget_bytes: float = 0.0) -> None:
        self.operand = operand
        itemsize = operand.dtype.itemsize
        heights = len(operand) - np.arange(0, len(operand), PANEL_WIDTH)
        stops = np.cumsum(heights)
        is_cached = stops * PANEL_WIDTH * itemsize <= budget_bytes
        self._panel_starts = (stops - heights)[is_cached]
        """The row of `_values` at which each cached panel starts."""
        self._is_filled = np.zeros(len(heights), bool)
        self._values: Floats = np.empty((heights[is_cached].sum(), PANEL_WIDTH), operand.dtype)
        uncached_height = stops[-1] - len(self._values)
        self.matvec_cost = PANEL_WIDTH * (stops[-1] * READ_COST_PER_BYTE * itemsize + uncached_height * operand.cost)
        """Estimated nanoseconds for a product, once the cached panels are filled."""

    def __len__(self) -> int:
        return len(self.operand)

    def replace_operand(self, operand: CPUOperand) -> None:
        """Become the cache of as many other rows. The panels after the last row that differs are kept."""
        last_index = np.flatnonzero(operand.rows != self.operand.rows).max(initial=-1)
        self._is_filled[: last_index // PANEL_WIDTH + 1] = False
        self.operand = operand

    def compute_block(self, rows: Indices, out: Floats) -> Floats:
        """Set `out` to K[rows, rows], for rows in increasing order."""
        if self.operand.cost < _LOOKUP_COST or not self._is_filled.all():
            operand = self.operand[rows]
            return operand.compute_block(operand, out)
        _gather_symmetric_block(self._values, self._panel_starts, rows, out)
        return out

    def compute_sums(self, rows: Indices, coef: Floats, with_abs_sum: bool = True) -> Floats:
        """Return `KernelOperand.compute_sums` of K[:, rows]. The summation order depends only on the sizes."""
        operand = self.operand
        if len(rows) * len(operand) * operand.cost < self.matvec_cost:
            return operand.compute_sums(operand[rows], coef, with_abs_sum)
        dense_coef, exponent = scale_into_range(np.bincount(rows, coef, len(operand)), operand.dtype)
        panels = np.arange(len(self._is_filled))
        task_count = min(threads.count_chunks(self.matvec_cost), len(panels), _MAX_TASKS)
        # The panels get shorter, so they are assigned to the tasks forwards and backwards alternately.
        phases = panels % (2 * task_count)
        tasks = np.minimum(phases, 2 * task_count - 1 - phases)
        task_panels = [panels[tasks == task] for task in range(task_count)]
        sums = threads.parallel_map(lambda some: self._multiply_panels(some, dense_coef, with_abs_sum), task_panels)
        return np.ldexp(np.sum(sums, axis=0), exponent)

    def generate_slabs(self, left: int) -> Iterator[tuple[int, Floats]]:
        """Yield the panel from the column `left` on as pairs (top, slab), and fill it if it is cached.

        A slab holds some rows from `top` on, and the next may overwrite it. The last panel is padded with columns.
        """
        threads.check_cancelled()
        operand = self.operand
        panel = left // PANEL_WIDTH
        is_cached = panel < len(self._panel_starts)
        if is_cached:
            values = self._values[self._panel_starts[panel] :][: len(operand) - left]
        else:
            values = np.empty((SLAB_ROWS, PANEL_WIDTH), operand.dtype)
        if self._is_filled[panel]:
            yield left, values
            return
        columns = operand[np.arange(left, left + PANEL_WIDTH) % len(operand)]
        for top in range(left, len(operand), SLAB_ROWS):
            rows = operand[top : top + SLAB_ROWS]
            slab = values[top - left if is_cached else 0 :][: len(rows)]
            columns.fill_tile(rows, slab, np.arange(len(rows)), 0)
            yield top, slab
        self._is_filled[panel] = is_cached

    def _multiply_panels(self, panels: Indices, coef: Floats, with_abs_sum: bool) -> Floats:
        """Return these panels' terms of the sums."""
        sums = np.zeros((1 + with_abs_sum, len(self)))
        for left in (PANEL_WIDTH * panels).tolist():
            for top, slab in self.generate_slabs(left):
                _accumulate_panel(slab, top, left, coef, sums)
        return sums


class SymmetricBlock:
    """A `SymmetricCache` of K[rows, rows], for products whose targets and sources may also lie outside `rows`."""

    def __init__(self, operand: CPUOperand, rows: Indices, budget_bytes: float = 0.0) -> None:
        self._operand = operand
        self.triangle = SymmetricCache(operand[rows], budget_bytes)
        self._set_block_indices(rows)

    def replace_rows(self, rows: Indices) -> None:
        """See `SymmetricCache.replace_operand`."""
        self.triangle.replace_operand(self._operand[rows])
        self._set_block_indices(rows)

    def contains_rows(self, rows: Indices) -> bool:
        return bool((self._block_indices[rows] >= 0).all())

    def estimate_saving(self, targets: Indices, sources: Indices) -> float:
        """Return the nanoseconds that `compute_sums` saves over computing every value, once the cache is filled."""
        is_inside = self._block_indices >= 0
        value_count = np.count_nonzero(is_inside[targets]) * np.count_nonzero(is_inside[sources])
        return float(value_count * self._operand.cost - self.triangle.matvec_cost)

    def compute_sums(self, targets: Indices, sources: Indices, coef: Floats, with_abs_sum: bool) -> Floats:
        """Return `KernelOperand.compute_sums` of K[targets, sources]."""
        operand = self._operand
        indices = self._block_indices
        is_inner_target = indices[targets] >= 0
        is_inner_source = indices[sources] >= 0
        inner_targets = targets[is_inner_target]
        block_sums = self.triangle.compute_sums(indices[sources[is_inner_source]], coef[is_inner_source], with_abs_sum)
        outer_sources = operand[sources[~is_inner_source]]
        outer_sums = operand[inner_targets].compute_sums(outer_sources, coef[~is_inner_source], with_abs_sum)
        sums = np.empty((1 + with_abs_sum, len(targets)))
        sums[:, is_inner_target] = block_sums[:, indices[inner_targets]] + outer_sums
        outer_targets = operand[targets[~is_inner_target]]
        sums[:, ~is_inner_target] = outer_targets.compute_sums(operand[sources], coef, with_abs_sum)
        return sums

    def _set_block_indices(self, rows: Indices) -> None:
        self._block_indices = np.full(len(self._operand), -1)
        self._block_indices[rows] = np.arange(len(rows))


def compute_symmetric_matvec(
    operand: KernelOperand,
    targets: Indices,
    sources: Indices,
    coef: Floats,
    with_abs_sum: bool = True,
    cached_block: SymmetricBlock | None = None,
) -> Floats:
    """Return `KernelOperand.compute_sums` of K[targets, sources], using symmetry or `cached_block` if either pays."""
    blocks = [] if cached_block is None else [cached_block]
    if len(sources) >= _MIN_SYMMETRIC_ROWS and isinstance(operand, CPUOperand) and operand.is_thread_safe:
        blocks.append(SymmetricBlock(operand, sources))
    savings = [block.estimate_saving(targets, sources) for block in blocks]
    if max(savings, default=0) > 0:
        return blocks[np.argmax(savings)].compute_sums(targets, sources, coef, with_abs_sum)
    return operand[targets].compute_sums(operand[sources], coef, with_abs_sum)


@jit_strict_order
def _accumulate_panel(values: Floats, top: int, left: int, coef: Floats, sums: Floats) -> None:
    """Add the terms from `values`, which is K[top:, left:], to its columns' sums, and below the diagonal to its rows'.

    The columns are summed in blocks of `BLOCK_SIZE` terms, as the rounding error model requires.
    """
    lane_count = get_lane_count(values)
    with_abs_sum = len(sums) > 1
    zero = simd_broadcast(values, 0)
    workspace = allocate_aligned(4 * PANEL_WIDTH, values).reshape(4, PANEL_WIDTH)
    column_coef = workspace[0]
    block_sums = workspace[1]
    abs_sums = workspace[2]
    panel_sums = workspace[3]
    for j in range(PANEL_WIDTH):
        column_coef[j] = coef[left + j] if left + j < coef.size else 0.0
    for first in range(0, len(values), PANEL_WIDTH):
        block_sums[:] = 0.0
        abs_sums[:] = 0.0
        panel_sums[:] = 0.0
        for i in range(first, min(first + PANEL_WIDTH, len(values))):
            row_coef = coef[top + i]
            row_sum = zero
            row_abs_sum = zero
            for j in range(0, PANEL_WIDTH, lane_count):
                value = simd_load(values, i * PANEL_WIDTH + j)
                simd_store(block_sums, j, simd_fma(value, row_coef, simd_load(block_sums, j)))
                term = simd_multiply(value, simd_load(column_coef, j))
                row_sum = simd_add(row_sum, term)
                if with_abs_sum:
                    simd_store(abs_sums, j, simd_fma(simd_abs(value), abs(row_coef), simd_load(abs_sums, j)))
                    row_abs_sum = simd_add(row_abs_sum, simd_abs(term))
            if top + first > left:
                sums[0, top + i] += simd_sum(row_sum)
                if with_abs_sum:
                    sums[1, top + i] += simd_sum(row_abs_sum)
            if (i - first) % BLOCK_SIZE == BLOCK_SIZE - 1:
                for j in range(0, PANEL_WIDTH, lane_count):
                    simd_store(panel_sums, j, simd_add(simd_load(panel_sums, j), simd_load(block_sums, j)))
                    simd_store(block_sums, j, zero)
        for j in range(min(PANEL_WIDTH, coef.size - left)):
            sums[0, left + j] += panel_sums[j] + block_sums[j]
            if with_abs_sum:
                sums[1, left + j] += abs_sums[j]


@jit
def _gather_symmetric_block(values: Floats, panel_starts: Indices, rows: Indices, out: Floats) -> None:
    for first in range(0, rows.size, 16):  # in strips, so that the transposed entries stay in the CPU cache
        for i in range(first, rows.size):
            for j in range(first, min(first + 16, i + 1)):
                panel, column = divmod(rows[j], PANEL_WIDTH)
                out[i, j] = out[j, i] = values[panel_starts[panel] + rows[i] - panel * PANEL_WIDTH, column]
