"""Dot products and squared distances between a strip of target rows and a block of source rows.

A strip has one target row in each SIMD lane, and is transposed into one vector for each feature. A strip of sparse rows
has vectors for only the features that they use, so wide text is never made dense. Each function writes a tile, which
has one vector for each source.
"""

from typing import Any, NamedTuple

import numpy as np

from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.numba.jit import jit_inner_step, jit_strict_order
from svmqp.utils.numba.simd import (
    get_lane_count,
    get_pointer,
    prefetch,
    simd_add,
    simd_broadcast,
    simd_broadcast_half,
    simd_fma,
    simd_load,
    simd_load_half,
    simd_store,
)

SOURCES_PER_STEP = 6
"""Their sums for half a strip fill 12 of AVX2's 16 registers. The height of a tile must be a multiple of this."""
_MAX_SEGMENT_WIDTH = 160
"""So many features of a strip fit the L1 cache. Summing each segment separately also tightens the error bound."""


class PackedMatrix(NamedTuple):
    """A CSR matrix; or a dense one in row-major order, if `indptr` is empty."""

    values: Floats
    indptr: Indices
    indices: Indices
    width: int


def get_dot_product_depths(X: PackedMatrix, rows: Indices) -> Indices | int:
    """Return the most inexact operations that one term of a dot product with each of these rows passes through."""
    if X.indptr.size:
        return X.indptr[rows + 1] - X.indptr[rows]
    return min(X.width, _MAX_SEGMENT_WIDTH) + -(-X.width // _MAX_SEGMENT_WIDTH)


@jit_strict_order
def count_strip_features(Z: PackedMatrix, rows: Indices, lane_count: int) -> int:
    """Bound the number of vectors in any one strip of `rows`."""
    if not Z.indptr.size:
        return Z.width
    max_count = count = 0
    for index, row in enumerate(rows):
        if index % lane_count == 0:
            count = 0
        count += Z.indptr[row + 1] - Z.indptr[row]
        max_count = max(max_count, count)
    return 1 + min(max_count, Z.width)


@jit_strict_order
def transpose_dense_strip(Z: PackedMatrix, rows: Indices, strip: Floats) -> None:
    """Write a vector for each feature, with a lane for each row. Further lanes are zero, or repeat the last row."""
    lane_count = get_lane_count(strip)
    if rows.size < lane_count:
        for k in range(Z.width):
            simd_store(strip, k * lane_count, simd_broadcast(strip, 0))
    for start in range(0, Z.width, _MAX_SEGMENT_WIDTH):
        for lane in range(0, rows.size, 4):
            z0 = _get_segment(Z, rows, lane, start)
            z1 = _get_segment(Z, rows, lane + 1, start)
            z2 = _get_segment(Z, rows, lane + 2, start)
            z3 = _get_segment(Z, rows, lane + 3, start)
            out = get_pointer(strip, start * lane_count + lane)
            for k in range(min(_MAX_SEGMENT_WIDTH, Z.width - start)):
                values = z0[k], z1[k], z2[k], z3[k]  # read before any store, so that LLVM can merge the stores
                out[k * lane_count] = values[0]
                out[k * lane_count + 1] = values[1]
                out[k * lane_count + 2] = values[2]
                out[k * lane_count + 3] = values[3]


@jit_strict_order
def transpose_sparse_strip(Z: PackedMatrix, rows: Indices, feature_offsets: Indices, strip: Floats) -> None:
    """Write a vector for each used feature, and record its offset. Features without one share the zeros at offset 0."""
    lane_count = get_lane_count(strip)
    zero = simd_broadcast(strip, 0)
    if _holds_every_feature(Z, strip):  # fixed offsets need no branch
        for column in range(Z.width):
            feature_offsets[column] = column * lane_count
            simd_store(strip, column * lane_count, zero)
        for lane, row in enumerate(rows):
            for p in range(np.uint64(Z.indptr[row]), np.uint64(Z.indptr[row + 1])):
                strip[np.uint64(Z.indices[p] * lane_count + lane)] = Z.values[p]
        return
    simd_store(strip, 0, zero)
    next_offset = lane_count
    for lane, row in enumerate(rows):
        for k in range(Z.indptr[row], Z.indptr[row + 1]):
            feature = np.uint32(Z.indices[np.uint64(k)])
            if not feature_offsets[feature]:
                simd_store(strip, next_offset, zero)
                feature_offsets[feature] = next_offset
                next_offset += lane_count
            strip[np.uint64(feature_offsets[feature] + lane)] = Z.values[np.uint64(k)]


@jit_strict_order
def clear_feature_offsets(Z: PackedMatrix, rows: Indices, feature_offsets: Indices, strip: Floats) -> None:
    """Undo what `transpose_sparse_strip` recorded, unless the offsets are fixed."""
    if _holds_every_feature(Z, strip):
        return
    for row in rows:
        for k in range(Z.indptr[row], Z.indptr[row + 1]):
            feature_offsets[Z.indices[k]] = 0


@jit_inner_step
def _holds_every_feature(Z: PackedMatrix, strip: Floats) -> bool:
    return strip.size > Z.width * get_lane_count(strip)


@jit_strict_order
def multiply_dense_block(X: PackedMatrix, rows: Indices, strip: Floats, is_distance: bool, tile: Floats) -> None:
    """Write each row's dot products with the strip, or its squared distances."""
    for start in range(0, X.width, _MAX_SEGMENT_WIDTH):
        for first in range(0, rows.size, SOURCES_PER_STEP):
            if is_distance:  # a constant argument removes the branch from the inlined loop
                _multiply_segment(X, rows, first, start, strip, True, tile)
            else:
                _multiply_segment(X, rows, first, start, strip, False, tile)


@jit_inner_step
def _multiply_segment(
    X: PackedMatrix, rows: Indices, first: int, start: int, strip: Floats, is_distance: bool, tile: Floats
) -> None:
    """Add the segment of features from `start` on, for the six rows from `first` on. The last row fills any gap."""
    lane_count = get_lane_count(tile)
    x0 = _get_segment(X, rows, first, start)
    x1 = _get_segment(X, rows, first + 1, start)
    x2 = _get_segment(X, rows, first + 2, start)
    x3 = _get_segment(X, rows, first + 3, start)
    x4 = _get_segment(X, rows, first + 4, start)
    x5 = _get_segment(X, rows, first + 5, start)
    for lane in range(0, lane_count, lane_count // 2):
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = simd_broadcast_half(tile, 0)
        for k in range(min(_MAX_SEGMENT_WIDTH, X.width - start)):
            z = simd_load_half(strip, (start + k) * lane_count + lane)
            sum0 = _add_feature(sum0, z, x0[k], is_distance)
            sum1 = _add_feature(sum1, z, x1[k], is_distance)
            sum2 = _add_feature(sum2, z, x2[k], is_distance)
            sum3 = _add_feature(sum3, z, x3[k], is_distance)
            sum4 = _add_feature(sum4, z, x4[k], is_distance)
            sum5 = _add_feature(sum5, z, x5[k], is_distance)
        index = first * lane_count + lane
        _store_sum(tile, index, sum0, start)
        _store_sum(tile, index + lane_count, sum1, start)
        _store_sum(tile, index + 2 * lane_count, sum2, start)
        _store_sum(tile, index + 3 * lane_count, sum3, start)
        _store_sum(tile, index + 4 * lane_count, sum4, start)
        _store_sum(tile, index + 5 * lane_count, sum5, start)


@jit_inner_step
def _get_segment(X: PackedMatrix, rows: Indices, index: int, start: int) -> Any:
    return get_pointer(X.values, rows[np.uint64(min(index, rows.size - 1))] * X.width + start)


@jit_inner_step
def _add_feature(total: Any, z: Any, x: float, is_distance: bool) -> Any:
    if is_distance:
        difference = simd_add(z, -x)
        return simd_fma(difference, difference, total)
    return simd_fma(z, x, total)


@jit_inner_step
def _store_sum(tile: Floats, index: int, total: Any, segment_start: int) -> None:
    simd_store(tile, index, simd_add(total, simd_load_half(tile, index)) if segment_start else total)


@jit_strict_order
def multiply_sparse_block(
    X: PackedMatrix, rows: Indices, strip: Floats, feature_offsets: Indices, tile: Floats
) -> None:
    """Write each row's dot products with the strip. Two accumulators hide the latency of an addition."""
    lane_count = get_lane_count(tile)
    one = np.uint64(1)  # unsigned indices need no check for a negative value
    for j in range(rows.size):
        p = np.uint64(X.indptr[np.uint64(rows[j])])
        end = np.uint64(X.indptr[np.uint64(rows[j]) + one])
        upcoming = np.uint64(X.indptr[np.uint64(rows[min(j + 2, rows.size - 1)])])  # the hardware cannot predict it
        prefetch(X.indices, upcoming)
        prefetch(X.values, upcoming)
        even = odd = simd_broadcast(tile, 0)
        while p + one < end:
            even = simd_fma(simd_load(strip, feature_offsets[np.uint32(X.indices[p])]), X.values[p], even)
            odd = simd_fma(simd_load(strip, feature_offsets[np.uint32(X.indices[p + one])]), X.values[p + one], odd)
            p += one + one
        if p < end:
            even = simd_fma(simd_load(strip, feature_offsets[np.uint32(X.indices[p])]), X.values[p], even)
        simd_store(tile, j * lane_count, simd_add(even, odd))
