"""The least-recently-used cache of kernel rows.

As in LIBSVM, the slots form a circular doubly linked list. The list is one integer array, so that `RowCache`, which
computes missing rows on all threads, and `CompiledGram`, which stays in compiled code, share `reserve_slots`.
"""

from typing import NamedTuple

import numpy as np

from svmqp.kernels.evaluator import BLOCK_SIZE, PANEL_WIDTH, KernelParameters, PackedRows, evaluate_kernel
from svmqp.kernels.operands import KernelOperand
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.numba.indexing import find_true_indices, take_indices
from svmqp.utils.numba.jit import jit, jit_force_inline, jit_strict_order
from svmqp.utils.parallel import threads

READ_COST_PER_BYTE = 0.035
"""Estimated nanoseconds to read one byte of a cached row."""
MIN_SYMMETRY_COST = 1.5
"""Estimated nanoseconds for a value, above which reading it from a column of the cache is faster than computing it."""
_SYMMETRIC_GROUP_ROWS = 48
"""New rows are computed in groups, so that each uses the earlier ones. Every group transposes all the target rows."""
_SLOT_OF_ROW, _ROW_OF_SLOT, _PREVIOUS, _NEXT = range(4)
"""The columns of a slot table. Its entry `capacity` is the list's head, whose next slot is the least recently used."""
_MISSING = -1
_PENDING = -2


def allocate_slot_table(row_count: int) -> Indices:
    """Return an uninitialised slot table. Its first n + 1 entries can serve any n ≤ row_count."""
    return np.empty((row_count + 1, 4), np.int64)


@jit
def clear_slot_table(table: Indices, capacity: int) -> None:
    """Mark every row as missing, and link the slots in increasing order."""
    for index in range(len(table)):
        table[index, _SLOT_OF_ROW] = _MISSING
        table[index, _ROW_OF_SLOT] = 0
        table[index, _PREVIOUS] = index - 1
        table[index, _NEXT] = index + 1
    table[0, _PREVIOUS] = capacity
    table[capacity, _NEXT] = 0


@jit
def reserve_slots(table: Indices, capacity: int, rows: Indices) -> tuple[Indices, Indices]:
    """Mark `rows` as used, and return the missing ones with the slots that were freed for them.

    At most `capacity` of the rows may be distinct. The caller fills the slots and only then records them in the
    table, so an interrupted fill leaves no invalid row in the cache.
    """
    if capacity < len(table) - 1:  # a cache that holds every row never evicts
        for row in rows:
            if table[row, _SLOT_OF_ROW] >= 0:
                _mark_recently_used(table, capacity, table[row, _SLOT_OF_ROW])
    missing_rows = np.empty(rows.size, np.int64)
    slots = np.empty(rows.size, np.int64)
    count = 0
    for row in rows:
        if table[row, _SLOT_OF_ROW] == _MISSING:
            slot = table[capacity, _NEXT]
            evicted_row = table[slot, _ROW_OF_SLOT]
            if table[evicted_row, _SLOT_OF_ROW] == slot:
                table[evicted_row, _SLOT_OF_ROW] = _MISSING
            _mark_recently_used(table, capacity, slot)
            table[slot, _ROW_OF_SLOT] = row
            table[row, _SLOT_OF_ROW] = _PENDING
            missing_rows[count] = row
            slots[count] = slot
            count += 1
    for index in range(count):
        table[missing_rows[index], _SLOT_OF_ROW] = _MISSING
    return missing_rows[:count], slots[:count]


@jit_force_inline
def _mark_recently_used(table: Indices, head: int, slot: int) -> None:
    table[table[slot, _PREVIOUS], _NEXT] = table[slot, _NEXT]
    table[table[slot, _NEXT], _PREVIOUS] = table[slot, _PREVIOUS]
    last = table[head, _PREVIOUS]
    table[last, _NEXT] = slot
    table[slot, _PREVIOUS] = last
    table[slot, _NEXT] = head
    table[head, _PREVIOUS] = slot


@jit
def _gather_block(table: Floats, rows: Indices, columns: Indices, out: Floats, out_rows: Indices) -> None:
    """Set out[out_rows] to table[rows, columns], several times faster than numpy's indexing."""
    for i in range(rows.size):
        _gather_row(table[rows[i]], columns, out[out_rows[i]])


def gather_block_in_parallel(table: Floats, rows: Indices, columns: Indices, out: Floats, out_rows: Indices) -> None:
    """Set out[out_rows, : len(columns)] to table[rows, columns]."""

    def gather_span(span: slice) -> None:
        _gather_block(table, rows[span], columns, out, out_rows[span])

    threads.map_spans(gather_span, len(rows), len(rows) * len(columns), 16)


@jit_force_inline
def _gather_row(row: Floats, columns: Indices, out: Floats) -> None:
    for j in range(columns.size):
        out[j] = row[np.uint64(columns[j])]


@jit
def _complete_missing_rows(
    table: Floats, column_slots: Indices, column_misses: Indices, missing_rows: Indices, out: Floats, out_rows: Indices
) -> None:
    """Complete out[out_rows], which starts with the values of `missing_rows` in the columns `column_misses`.

    K is symmetric, so each other column is read from its own row of `table`.
    """
    if column_misses.size == column_slots.size:
        return
    for i in out_rows:
        for j in range(column_misses.size - 1, -1, -1):  # backwards, so that no value is overwritten before it is moved
            out[i, np.uint64(column_misses[j])] = out[i, np.uint64(j)]
    for j, slot in enumerate(column_slots):
        if slot >= 0:
            cached_row = table[slot]
            for index, i in enumerate(out_rows):
                out[np.uint64(i), j] = cached_row[np.uint64(missing_rows[index])]


@jit_strict_order
def _accumulate_rows(table: Floats, rows: Indices, coef: Floats, start: int, stop: int, sums: Floats) -> None:
    """Add coef @ table[rows, start:stop] to sums[0, start:stop], and its terms' absolute values to any second row.

    Four rows are added at a time, which keeps more memory reads in flight. A block is `BLOCK_SIZE` such groups.
    """
    n = min(stop, sums.shape[1]) - start
    totals = sums[0, start:stop]
    with_abs_sum = len(sums) > 1
    block = np.zeros(n)
    panel = np.zeros(n)
    abs_total = np.zeros(n)
    last = rows.size - 1
    for k in range(0, rows.size, 4):
        k1 = min(k + 1, last)
        k2 = min(k + 2, last)
        k3 = min(k + 3, last)
        row0 = table[rows[k], start : start + n]
        row1 = table[rows[k1], start : start + n]
        row2 = table[rows[k2], start : start + n]
        row3 = table[rows[k3], start : start + n]
        c0 = coef[k]
        c1 = coef[k1] if k1 > k else 0.0
        c2 = coef[k2] if k2 > k1 else 0.0
        c3 = coef[k3] if k3 > k2 else 0.0
        for j in range(n):
            a = c0 * row0[j]
            b = c1 * row1[j]
            c = c2 * row2[j]
            d = c3 * row3[j]
            block[j] += (a + b) + (c + d)
            if with_abs_sum:
                abs_total[j] += (abs(a) + abs(b)) + (abs(c) + abs(d))
        if k3 == last or (k + 4) % PANEL_WIDTH == 0:
            for j in range(n):
                totals[j] += panel[j] + block[j]
                panel[j] = block[j] = 0.0
        elif (k + 4) % (4 * BLOCK_SIZE) == 0:
            for j in range(n):
                panel[j] += block[j]
                block[j] = 0.0
    for j in range(n if with_abs_sum else 0):
        sums[1, start + j] += abs_total[j]


class RowCache:
    """Rows of K[operand, operand], within a memory budget."""

    def __init__(self, operand: KernelOperand, budget_bytes: float) -> None:
        value_count = int(min(len(operand) ** 2, budget_bytes // operand.dtype.itemsize))
        self._memory: Floats = np.empty(value_count, operand.dtype)  # pages are mapped on first write
        self._clear(operand)

    @classmethod
    def from_matrix(cls, operand: KernelOperand, K: Floats) -> RowCache:
        """Return a cache that already holds every row, as a view of K."""
        cache = cls(operand, 0)
        cache.capacity = len(K)
        cache._values = K
        cache._slot_of_row[:] = np.arange(len(K))
        return cache

    def __len__(self) -> int:
        return len(self._operand)

    @property
    def is_full(self) -> bool:
        return bool(np.count_nonzero(self._slot_of_row >= 0) == self.capacity)

    def shrink(self, rows: Indices) -> None:
        """Become the cache of K[rows, rows], for rows in increasing order. Cached values are compacted in place."""
        old_values = self._values
        old_slots = self._slot_of_row[rows]
        hits = np.flatnonzero(old_slots >= 0)
        hits = hits[np.argsort(old_slots[hits])]  # so that no value is overwritten before it is read
        self._clear(self._operand[rows])
        _, new_slots = reserve_slots(self._table, self.capacity, hits)
        _gather_block(old_values, old_slots[hits], rows, self._values, new_slots)
        self._slot_of_row[hits] = new_slots

    def compute_block(self, rows: Indices, out: Floats) -> Floats:
        """Set `out` to K[rows, rows]. Missing rows are not cached, since many variables of a working set never move."""
        slots = self._slot_of_row[rows]
        hits = np.flatnonzero(slots >= 0)
        misses = np.flatnonzero(slots < 0)
        missing_rows = self._operand[rows[misses]]
        missing_rows.fill_block(missing_rows, out, misses)
        gather_block_in_parallel(self._values, slots[hits], rows, out, hits)
        _complete_missing_rows(self._values, slots, misses, rows[misses], out, misses)
        return out

    def compute_sums(self, rows: Indices, coef: Floats, with_abs_sum: bool = True) -> Floats:
        """Return `KernelOperand.compute_sums` of K[:, rows]. Rows beyond the capacity are computed and not cached."""
        operand = self._operand
        sums: Floats = np.zeros((1 + with_abs_sum, len(operand)))
        if len(rows) > self.capacity:
            order = np.argsort(self._slot_of_row[rows] < 0, kind="stable")
            cached, uncached = np.split(order, [self.capacity])
            sums = operand.compute_sums(operand[rows[uncached]], coef[uncached], with_abs_sum)
            rows = rows[cached]
            coef = coef[cached]
        missing_rows, new_slots = reserve_slots(self._table, self.capacity, rows)
        if missing_rows.size:
            operand[missing_rows].fill_block(operand, self._values, new_slots)
            self._slot_of_row[missing_rows] = new_slots
        slots = self._slot_of_row[rows]

        def add_span(span: slice) -> None:
            _accumulate_rows(self._values, slots, coef, span.start, span.stop, sums)

        cost = READ_COST_PER_BYTE * len(rows) * self._values[:1].nbytes
        threads.map_spans(add_span, len(operand), cost, 1024)
        return sums

    def _clear(self, operand: KernelOperand) -> None:
        """Divide the memory into empty slots for the rows of `operand`."""
        row_count = len(operand)
        self._operand = operand
        self.capacity = min(row_count, len(self._memory) // row_count)
        self._values = self._memory[: self.capacity * row_count].reshape(self.capacity, row_count)
        self._table = allocate_slot_table(row_count)
        self._slot_of_row = self._table[:-1, _SLOT_OF_ROW]
        clear_slot_table(self._table, self.capacity)


class CompiledGram(NamedTuple):
    """The Gram matrix of one subproblem, for compiled code on one thread. Row indices count within `rows`."""

    parameters: KernelParameters
    data: PackedRows
    rows: Indices
    """The subproblem's rows, as indices into `data`."""
    cached_rows: Floats
    """The cached rows: a square array with a slot for every row, or an empty one to recompute every value."""
    slot_table: Indices
    """The slot table, with len(rows) + 1 entries."""
    uses_symmetry: bool
    """Whether a new row reads its values in the cached rows' columns from those rows. See `MIN_SYMMETRY_COST`."""


@jit
def fill_gram_block(gram: CompiledGram, rows: Indices, columns: Indices, out: Floats) -> None:
    """Set `out` to K[rows, columns]. As in `RowCache`, missing rows are not cached, unless it holds most of each."""
    if gram.cached_rows.size and 2 * columns.size > gram.rows.size:
        _load_rows(gram, rows)
    is_missing = np.empty(rows.size, np.bool_)
    for i, row in enumerate(rows):
        slot = gram.slot_table[row, _SLOT_OF_ROW]
        is_missing[i] = slot < 0
        if slot >= 0:
            _gather_row(gram.cached_rows[slot], columns, out[i])
    misses = find_true_indices(is_missing)
    if misses.size:
        _compute_missing_rows(gram, take_indices(rows, misses), columns, out, misses)


@jit
def _compute_missing_rows(gram: CompiledGram, rows: Indices, columns: Indices, out: Floats, out_rows: Indices) -> None:
    """Set out[out_rows] to K[rows, columns]. A column whose own row is cached is read from that row."""
    column_slots = np.empty(columns.size, np.int64)
    is_missing = np.empty(columns.size, np.bool_)
    for j, column in enumerate(columns):
        column_slots[j] = gram.slot_table[column, _SLOT_OF_ROW]
        is_missing[j] = column_slots[j] < 0
    column_misses = find_true_indices(is_missing)
    missing_columns = take_indices(columns, column_misses)
    _fill_rows(gram, take_indices(gram.rows, rows), take_indices(gram.rows, missing_columns), out, out_rows)
    _complete_missing_rows(gram.cached_rows, column_slots, column_misses, rows, out, out_rows)


@jit
def compute_gram_matvec(
    gram: CompiledGram, targets: Indices, rows: Indices, coef: Floats, with_abs_sum: bool
) -> Floats:
    """Return K[targets, rows] @ coef, and optionally its sum of absolute values. A cache makes every row a target."""
    sums = np.zeros((1 + with_abs_sum, gram.rows.size if gram.cached_rows.size else targets.size))
    if gram.cached_rows.size:
        _accumulate_rows(gram.cached_rows, _load_rows(gram, rows), coef, 0, sums.shape[1], sums)
    elif rows.size:
        target_rows = take_indices(gram.rows, targets)
        source_rows = take_indices(gram.rows, rows)
        # With coef, the evaluator reads only the types of `out` and `out_rows`.
        evaluate_kernel(gram.parameters, gram.data, target_rows, gram.data, source_rows, coef, sums, sums, rows, 0)
    return sums


@jit
def _load_rows(gram: CompiledGram, rows: Indices) -> Indices:
    """Compute the rows that the cache lacks, and return the slot of each of `rows`."""
    table = gram.slot_table
    missing_rows, new_slots = reserve_slots(table, len(gram.cached_rows), rows)
    group_size = _SYMMETRIC_GROUP_ROWS if gram.uses_symmetry else rows.size + 1
    for start in range(0, missing_rows.size, group_size):
        group = missing_rows[start : start + group_size]
        group_slots = new_slots[start : start + group_size]
        if gram.uses_symmetry:
            _compute_missing_rows(gram, group, np.arange(gram.rows.size), gram.cached_rows, group_slots)
        else:
            _fill_rows(gram, take_indices(gram.rows, group), gram.rows, gram.cached_rows, group_slots)
        for index, row in enumerate(group):
            table[row, _SLOT_OF_ROW] = group_slots[index]
    slots = np.empty(rows.size, np.int64)
    for index, row in enumerate(rows):
        slots[index] = table[row, _SLOT_OF_ROW]
    return slots


@jit
def _fill_rows(gram: CompiledGram, rows: Indices, columns: Indices, out: Floats, out_rows: Indices) -> None:
    """Set out[out_rows] to K[rows, columns], where both are indices into `gram.data`."""
    evaluate_kernel(gram.parameters, gram.data, columns, gram.data, rows, np.empty(0), out, out, out_rows, 0)
