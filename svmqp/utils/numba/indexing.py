"""numpy's indexing for compiled code. numba's own versions take far longer to compile.

Selection goes through bit masks. A branch on each value is mispredicted, and a store whose index depends on the
previous value stalls a CPU that may not speculate past stores, as in many virtual machines.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from svmqp.utils.arrays import Floats, Indices, Mask
from svmqp.utils.numba.jit import jit, jit_force_inline

WORD_BITS = 64


def _type_trailing_zeros(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.cttz(values[0], context.get_constant(types.boolean, False))

    return types.uint64(types.uint64), generate


_count_trailing_zeros: Any = intrinsic(_type_trailing_zeros)


@jit_force_inline
def pack_nonzero_bits(values: np.ndarray) -> np.uint64:
    """Return the word whose bit k says whether values[k] is nonzero, for at most `WORD_BITS` values."""
    word = np.uint64(0)
    for k in range(values.size):
        word |= np.uint64(values[k] != 0) << np.uint64(k)
    return word


@jit_force_inline
def pop_lowest_bit(word: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return the index of the lowest set bit, and the word without that bit."""
    return _count_trailing_zeros(word), word & (word - np.uint64(1))


@jit
def find_true_indices(mask: Mask) -> Indices:
    """Return np.flatnonzero(mask)."""
    indices = np.empty(mask.size, np.int64)
    count = 0
    for start in range(0, mask.size, WORD_BITS):
        word = pack_nonzero_bits(mask[start : start + WORD_BITS])
        while word:
            offset, word = pop_lowest_bit(word)
            indices[count] = start + np.int64(offset)
            count += 1
    return indices[:count]


@jit
def take_indices(values: np.ndarray, indices: Indices) -> np.ndarray:
    """Return values[indices], for indices that are not negative."""
    result = np.empty(indices.size, values.dtype)
    for k in range(indices.size):
        result[k] = values[np.uint64(indices[k])]
    return result


@jit_force_inline
def copy_values(source: Floats, target: Floats) -> None:
    """Copy as many leading values as the shorter array has."""
    for k in range(min(source.size, target.size)):
        target[k] = source[k]


@jit_force_inline
def add_at(target: Floats, indices: Indices, factor: float, values: Floats, start: np.uint64, stop: np.uint64) -> None:
    """Add factor · values[start:stop] to target[indices[start:stop]], for unsigned indices.

    Reading four indices before any of their stores halves the time on a CPU that may not speculate past stores.
    """
    one = np.uint64(1)
    two = np.uint64(2)
    three = np.uint64(3)
    while start + three < stop:
        first = indices[start]
        second = indices[start + one]
        third = indices[start + two]
        fourth = indices[start + three]
        target[first] += factor * values[start]
        target[second] += factor * values[start + one]
        target[third] += factor * values[start + two]
        target[fourth] += factor * values[start + three]
        start += np.uint64(4)
    for p in range(start, stop):
        target[indices[p]] += factor * values[p]
