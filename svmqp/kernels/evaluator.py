"""The compiled CPU evaluator of the built-in kernels.

A block of source rows passes over a strip of target rows to fill a tile of dot products, which may also come from a
table. While the tile is in the L1 cache, one loop applies the kernel's formula and another sums or stores the values.
Separate loops have short dependency chains, so the CPU overlaps their iterations.
"""

import math
from typing import NamedTuple

import numpy as np

from svmqp.kernels import strips
from svmqp.kernels.strips import PackedMatrix
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.numba.jit import jit, jit_inner_step, jit_strict_order
from svmqp.utils.numba.simd import (
    SIMD_BYTES,
    get_lane_count,
    prefetch,
    simd_abs,
    simd_add,
    simd_any_not_less,
    simd_broadcast,
    simd_exp2_minus,
    simd_fma,
    simd_load,
    simd_multiply,
    simd_store,
)

POLYNOMIAL, RBF_EXPANDED, RBF_DIRECT = range(3)
BLOCK_SIZE = 5 * strips.SOURCES_PER_STEP
PANEL_WIDTH = 256
"""A sum of kernel values adds terms into blocks, blocks into panels, and panels into the result."""
PANEL_DEPTH = BLOCK_SIZE + math.ceil(PANEL_WIDTH / BLOCK_SIZE)
"""The most operations that one term passes through within its panel. The certificate relies on it."""
MAX_EXPANDED_TERM = 256.0
"""A row is far if ½‖x‖² exceeds this. Then x·z − ½‖x‖² − ½‖z‖² cancels, so the exponent is recomputed from x − z."""
NEGLIGIBLE_EXPONENT = -70.0
"""An exponent that is certainly below this is not recomputed."""
_CACHE_LINE_BYTES = 64

# The vectors in the scratch array of `evaluate_kernel`. The errors are those of an exponent that come from the target,
# for a near source and for a far one.
_TARGET_TERMS, _NEAR_ERRORS, _FAR_ERRORS, _BOUNDS, _PANEL_SUMS, _ABS_SUMS, _SCRATCH_VECTOR_COUNT = range(7)


class KernelParameters(NamedTuple):
    """The formula that the evaluator applies.

    POLYNOMIAL is (scale · x·z + coef0)^degree, and RBF_DIRECT is 2^(−scale ‖x − z‖²) − shift. RBF_EXPANDED computes the
    latter as 2^(x·z − ½‖x‖² − ½‖z‖²) − shift, on centred rows that were multiplied by √(2 scale).
    """

    method: int
    scale: float = 1.0
    coef0: float = 0.0
    degree: int = 1
    shift: float = 0.0
    table_scale: float = 0.0
    """If it is not 0, x·z is this times an entry of a table, in which each source has a column for each target."""


class PackedRows(NamedTuple):
    X: PackedMatrix
    terms: Floats
    """−½‖x‖², for RBF_EXPANDED."""
    raw: PackedMatrix
    """The rows before centring and scaling, in float64, for RBF_EXPANDED."""


class _Buffers(NamedTuple):
    """The working memory of one call of `evaluate_kernel`."""

    strips: Floats
    """A row for each strip of the group. It has no columns if the dot products come from a table."""
    feature_offsets: Indices
    """For sparse rows, the index in the strip of each feature's vector."""
    tile: Floats
    """A vector for each source of a block; or, from a table, for each strip of the group and source of the panel."""
    scratch: Floats


@jit_strict_order
def evaluate_kernel(
    parameters: KernelParameters,
    targets: PackedRows,
    target_rows: Indices,
    sources: PackedRows,
    source_rows: Indices,
    coef: Floats,
    sums: Floats,
    out: Floats,
    out_rows: Indices,
    start: int,
) -> None:
    """Evaluate K = K[source_rows, target_rows] into the columns from `start` on.

    If `coef` is empty, store K in out[out_rows]. Otherwise add coef @ K to sums[0], and |coef| @ |K| to sums[1] if
    there is such a row.
    """
    Z = targets.X
    lane_count = get_lane_count(out)
    is_sparse = Z.indptr.size > 0
    is_table = parameters.table_scale != 0
    # The strips of a group share each panel while it is in the CPU cache.
    strip_count = 1 if is_sparse else -(-min(target_rows.size, PANEL_WIDTH) // lane_count)
    group_size = max(strip_count, 1) * lane_count
    strip_size = 0 if is_table else strips.count_strip_features(Z, target_rows, lane_count) * lane_count
    tile_size = min(source_rows.size, PANEL_WIDTH) * group_size if is_table else BLOCK_SIZE * lane_count
    buffers = _Buffers(
        strips=allocate_aligned(strip_count * strip_size, out).reshape(strip_count, strip_size),
        feature_offsets=np.zeros(Z.width if is_sparse else 0, np.int32),
        tile=allocate_aligned(tile_size, out),
        scratch=allocate_aligned(_SCRATCH_VECTOR_COUNT * lane_count, out),
    )
    source_terms = np.empty(source_rows.size if sources.terms.size else 0, out.dtype)
    for j in range(source_terms.size):
        source_terms[j] = sources.terms[source_rows[j]]
    for group_start in range(0, target_rows.size, group_size):
        group = target_rows[group_start : group_start + group_size]
        if is_sparse:
            strips.transpose_sparse_strip(Z, group, buffers.feature_offsets, buffers.strips[0])
        elif not is_table:
            for index, first in enumerate(range(0, group.size, lane_count)):
                strips.transpose_dense_strip(Z, group[first : first + lane_count], buffers.strips[index])
        for first in range(0, source_rows.size, PANEL_WIDTH):
            panel = slice(first, first + PANEL_WIDTH)
            if is_table:
                _read_table(parameters.table_scale, sources.X, source_rows[panel], group, buffers.tile)
            _evaluate_panel(
                parameters,
                targets,
                group,
                sources,
                source_rows[panel],
                source_terms[panel],
                coef[panel],
                sums,
                out,
                out_rows[panel],
                start + group_start,
                buffers,
            )
        if is_sparse:
            strips.clear_feature_offsets(Z, group, buffers.feature_offsets, buffers.strips[0])


@jit
def fill_blocks(parameters: KernelParameters, data: PackedRows, selections: Indices, blocks: Floats) -> None:
    """Set blocks[i] to K[selections[i], selections[i]]."""
    no_coef = np.empty(0, blocks.dtype)
    no_sums = np.empty((0, 0))
    out_rows = np.arange(selections.shape[1])
    for index, rows in enumerate(selections):
        evaluate_kernel(parameters, data, rows, data, rows, no_coef, no_sums, blocks[index], out_rows, 0)


@jit_strict_order
def _evaluate_panel(
    parameters: KernelParameters,
    targets: PackedRows,
    group: Indices,
    sources: PackedRows,
    panel: Indices,
    source_terms: Floats,
    coef: Floats,
    sums: Floats,
    out: Floats,
    out_rows: Indices,
    start: int,
    buffers: _Buffers,
) -> None:
    """`evaluate_kernel` for one group of targets and one panel of sources."""
    _, feature_offsets, tile, scratch = buffers
    method = parameters.method
    lane_count = get_lane_count(out)
    term_error = _bound_term_error(sources.raw, out)
    has_far_source = _has_far_row(source_terms)
    for index, strip_start in enumerate(range(0, group.size, lane_count)):
        strip = buffers.strips[index]
        strip_rows = group[strip_start : strip_start + lane_count]
        first_column = start + strip_start
        has_far_target = False
        if method == RBF_EXPANDED:
            has_far_target = _load_target_terms(targets.terms, strip_rows, term_error, scratch, lane_count)
        simd_store(scratch, _PANEL_SUMS * lane_count, simd_broadcast(out, 0))
        simd_store(scratch, _ABS_SUMS * lane_count, simd_broadcast(out, 0))
        for block_start in range(0, panel.size, BLOCK_SIZE):
            span = slice(block_start, min(block_start + BLOCK_SIZE, panel.size))
            block = panel[span]
            values = tile[(index * panel.size + block_start) * lane_count if parameters.table_scale else 0 :]
            if sources.X.indptr.size:
                strips.multiply_sparse_block(sources.X, block, strip, feature_offsets, values)
            elif not parameters.table_scale:
                strips.multiply_dense_block(sources.X, block, strip, method == RBF_DIRECT, values)
            terms = source_terms[span]
            if has_far_target or (has_far_source and _has_far_row(terms)):
                _compute_far_exponents(parameters.scale, targets, strip_rows, sources, block, terms, values, scratch)
                terms = terms[:0]
            _apply_formula(parameters, terms, scratch, values, block.size)
            if coef.size:
                _accumulate_block(values, coef[span], len(sums) > 1, scratch)
            else:
                _store_block(values, out_rows[span], first_column, strip_rows.size, out)
        for row in range(len(sums) if coef.size else 0):  # `_ABS_SUMS` follows `_PANEL_SUMS`
            for lane in range(strip_rows.size):
                sums[row, first_column + lane] += scratch[(_PANEL_SUMS + row) * lane_count + lane]


@jit_inner_step
def _apply_formula(parameters: KernelParameters, terms: Floats, scratch: Floats, tile: Floats, height: int) -> None:
    """Replace the tile by kernel values. For RBF_EXPANDED, it holds exponents if the sources' `terms` are empty."""
    lane_count = get_lane_count(tile)
    if parameters.method == POLYNOMIAL:
        for j in range(height):
            base = simd_fma(simd_load(tile, j * lane_count), parameters.scale, parameters.coef0)
            value = simd_broadcast(tile, 1)
            for _ in range(parameters.degree):
                value = simd_multiply(value, base)
            simd_store(tile, j * lane_count, value)
        return
    factor = -parameters.scale if parameters.method == RBF_DIRECT else 1.0
    for j in range(height):
        exponent = simd_load(tile, j * lane_count)
        if terms.size:
            exponent = simd_add(exponent, simd_add(simd_load(scratch, _TARGET_TERMS * lane_count), terms[j]))
        else:
            exponent = simd_multiply(exponent, factor)
        simd_store(tile, j * lane_count, simd_exp2_minus(exponent, parameters.shift))


@jit_inner_step
def _accumulate_block(tile: Floats, coef: Floats, with_abs_sum: bool, scratch: Floats) -> None:
    """Add coef @ tile, and optionally |coef| @ |tile|, to the panel's sums."""
    lane_count = get_lane_count(tile)
    block_sum = simd_broadcast(tile, 0)
    abs_sum = simd_load(scratch, _ABS_SUMS * lane_count)
    for j in range(coef.size):
        value = simd_load(tile, j * lane_count)
        block_sum = simd_fma(value, coef[j], block_sum)
        if with_abs_sum:
            abs_sum = simd_fma(simd_abs(value), abs(coef[j]), abs_sum)
    simd_store(scratch, _PANEL_SUMS * lane_count, simd_add(simd_load(scratch, _PANEL_SUMS * lane_count), block_sum))
    simd_store(scratch, _ABS_SUMS * lane_count, abs_sum)


@jit_inner_step
def _store_block(tile: Floats, out_rows: Indices, first_column: int, width: int, out: Floats) -> None:
    """Copy the first `width` lanes of the tile to out[out_rows, first_column:]."""
    lane_count = get_lane_count(tile)
    for j, row in enumerate(out_rows):
        if width == lane_count:
            index = row * out.shape[1] + first_column
            simd_store(out, index, simd_load(tile, j * lane_count))
            for line in range(SIMD_BYTES // _CACHE_LINE_BYTES):  # the next strip's; the hardware follows too few rows
                prefetch(out, np.uint64(index + lane_count + line * lane_count * _CACHE_LINE_BYTES // SIMD_BYTES))
        else:
            for lane in range(width):
                out[row, first_column + lane] = tile[j * lane_count + lane]


@jit_strict_order
def _has_far_row(terms: Floats) -> bool:
    has_far_row = False
    for j in range(terms.size):
        has_far_row |= not terms[j] >= -MAX_EXPANDED_TERM  # true for NaN too
    return has_far_row


@jit_strict_order
def _bound_term_error(raw: PackedMatrix, like: Floats) -> float:
    """Return the error of an expanded exponent in the dtype of `like`, relative to ½‖x‖²."""
    return (256 + raw.width) * float(np.finfo(like.dtype).eps)


@jit_strict_order
def allocate_aligned(size: int, like: Floats) -> Floats:
    """Return an uninitialised array with the dtype of `like` that starts on a cache line."""
    memory = np.empty(size + 16, like.dtype)
    offset = -np.int64(memory.ctypes.data) % _CACHE_LINE_BYTES // like.itemsize
    return memory[offset : offset + size]


@jit_inner_step
def _load_target_terms(terms: Floats, rows: Indices, term_error: float, scratch: Floats, lane_count: int) -> bool:
    """Write a strip's terms and their error bounds to `scratch`, and return whether any of its rows is far."""
    has_far_row = False
    for lane in range(lane_count):
        term = terms[rows[lane]] if lane < rows.size else 0.0
        is_far = not term >= -MAX_EXPANDED_TERM
        has_far_row |= is_far
        # An error of −∞ marks a pair whose exponent is never recomputed.
        scratch[_TARGET_TERMS * lane_count + lane] = term
        scratch[_NEAR_ERRORS * lane_count + lane] = -term_error * term if is_far else -np.inf
        scratch[_FAR_ERRORS * lane_count + lane] = -term_error * term if lane < rows.size else -np.inf
    return has_far_row


@jit_strict_order
def _read_table(scale: float, table: PackedMatrix, rows: Indices, columns: Indices, tile: Floats) -> None:
    """Write scale · table[rows, columns] as one tile for each strip of `columns`. Further lanes are zero."""
    lane_count = get_lane_count(tile)
    for j, row in enumerate(rows):
        upcoming_row = rows[min(j + 2, rows.size - 1)]  # the hardware prefetcher cannot predict it
        for k in range(0, columns.size, 8):
            prefetch(table.values, np.uint64(upcoming_row * table.width + columns[k]))
        for first in range(0, columns.size, lane_count):
            vector = tile[first * rows.size + j * lane_count :]
            simd_store(vector, 0, simd_broadcast(tile, 0))
            for lane, column in enumerate(columns[first : first + lane_count]):
                vector[np.uint64(lane)] = scale * table.values[np.uint64(row * table.width + column)]


@jit_strict_order
def _compute_far_exponents(
    scale: float,
    targets: PackedRows,
    strip_rows: Indices,
    sources: PackedRows,
    rows: Indices,
    source_terms: Floats,
    tile: Floats,
    scratch: Floats,
) -> None:
    """Replace dot products by exponents. One with a far row is recomputed from x − z, unless it is negligible."""
    term_error = _bound_term_error(sources.raw, scratch)
    lane_count = get_lane_count(scratch)
    for j in range(rows.size):
        term = source_terms[j]
        terms = simd_add(simd_load(scratch, _TARGET_TERMS * lane_count), term)
        exponents = simd_add(simd_load(tile, j * lane_count), terms)
        errors = simd_load(scratch, (_NEAR_ERRORS if term >= -MAX_EXPANDED_TERM else _FAR_ERRORS) * lane_count)
        upper_bounds = simd_add(exponents, errors)
        threshold = NEGLIGIBLE_EXPONENT + term_error * term
        simd_store(tile, j * lane_count, exponents)
        if simd_any_not_less(upper_bounds, threshold):
            simd_store(scratch, _BOUNDS * lane_count, upper_bounds)
            for lane in range(strip_rows.size):
                if not scratch[_BOUNDS * lane_count + lane] < threshold:
                    distance = _compute_squared_distance(sources.raw, rows[j], targets.raw, strip_rows[lane])
                    tile[j * lane_count + lane] = max(-scale * distance, -1e30)


@jit
def _compute_squared_distance(X: PackedMatrix, x_row: int, Z: PackedMatrix, z_row: int) -> float:
    total = 0.0
    if not X.indptr.size:
        x = X.values[x_row * X.width :]
        z = Z.values[z_row * X.width :]
        for k in range(X.width):
            total += (x[k] - z[k]) ** 2
        return total
    p, p_end = X.indptr[x_row], X.indptr[x_row + 1]
    q, q_end = Z.indptr[z_row], Z.indptr[z_row + 1]
    while p < p_end or q < q_end:
        is_in_x = q == q_end or (p < p_end and X.indices[p] <= Z.indices[q])
        is_in_z = p == p_end or (q < q_end and Z.indices[q] <= X.indices[p])
        total += ((X.values[p] if is_in_x else 0.0) - (Z.values[q] if is_in_z else 0.0)) ** 2
        p += is_in_x
        q += is_in_z
    return total
