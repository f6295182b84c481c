"""Multiclass schemes: the order of class pairs, one-vs-one voting, and LIBSVM's layout of the coefficients."""

from enum import StrEnum
from functools import lru_cache

import numpy as np
import scipy.sparse as sp

from svmqp.utils.arrays import Floats, Indices, Matrix, as_readonly
from svmqp.utils.numba.jit import jit


class Scheme(StrEnum):
    """How a model's subproblems combine into one prediction. Model files store the values."""

    SINGLE = "single"
    ONE_VS_ONE = "one against one"
    """A subproblem for each pair of classes, in the order of `get_class_pairs`. The most votes win."""
    ONE_VS_REST = "one against the rest"
    """A subproblem for each class. The largest decision value wins."""

    @classmethod
    def from_class_count(cls, class_count: int) -> Scheme:
        """Return the scheme of a model that has a subproblem for each pair."""
        return cls.SINGLE if class_count == 2 else cls.ONE_VS_ONE


@lru_cache(maxsize=1)
def get_class_pairs(class_count: int) -> tuple[Indices, Indices]:
    """Return each pair's first and second class, in LIBSVM's order: (0, 1), (0, 2), … (1, 2), … The second is +1."""
    first, second = np.triu_indices(class_count, 1)
    return as_readonly(first), as_readonly(second)


def select_classes(
    values: Floats, scheme: Scheme, class_count: int, zero_is_positive: bool, break_ties: bool
) -> Indices:
    """Return each row's class index. `values` is subproblems × rows, and the other arguments are as in `Model`."""
    if scheme == Scheme.SINGLE:
        return (values[0] >= 0 if zero_is_positive else values[0] > 0).astype(np.intp)
    if scheme == Scheme.ONE_VS_REST:
        return values.argmax(axis=0)
    if break_ties:
        return compute_class_scores(values, class_count).argmax(axis=0)
    return count_votes(values, class_count, zero_is_positive).argmax(axis=0)


def count_votes(values: Floats, class_count: int, zero_is_positive: bool) -> Floats:
    """Return the number of pairs that each class wins, as classes × rows. `values` is pairs × rows."""
    second_wins = values >= 0 if zero_is_positive else values > 0
    pairs_as_first = np.arange(class_count)[::-1, None]
    return _sum_by_class(second_wins, class_count) + pairs_as_first


def compute_class_scores(values: Floats, class_count: int) -> Floats:
    """Return scikit-learn's scores: each class's votes, plus less than a third of a vote for its decision values."""
    confidence = _sum_by_class(values, class_count)
    return count_votes(values, class_count, False) + confidence / (3 * (1 + np.abs(confidence)))


@jit
def _sum_by_class(values: np.ndarray, class_count: int) -> Floats:
    """Return, for each class, the sum of its pairs' values, negated where it is the first class of the pair."""
    row_count = values.shape[1]
    sums = np.zeros((class_count, row_count))
    if row_count == 0:
        return sums
    flat_values = values.reshape(-1)
    start = 0
    for first in range(class_count - 1):
        # The pairs of this class are contiguous and ordered by their second class, so one flat loop covers them.
        second_sums = sums[first + 1 :].reshape(-1)
        block = flat_values[start : start + second_sums.size]
        for k in range(second_sums.size):
            second_sums[k] += block[k]
        first_sums = sums[first]
        if row_count == 1:
            first_sums[0] -= block.sum()
        else:
            for pair_values in block.reshape(-1, row_count):
                for row in range(row_count):
                    first_sums[row] -= pair_values[row]
        start += second_sums.size
    return sums


def to_libsvm_coef(coef: Matrix, counts: Indices) -> Floats:
    """Convert pairs × vectors to LIBSVM's `sv_coef`, which has a row for each class except the vector's own.

    The vectors are grouped by class, and `counts` has the size of each group.
    """
    first, second = get_class_pairs(len(counts))
    own_class = np.repeat(np.arange(len(counts)), counts)[coef.indices]
    other_class = np.repeat(first + second, np.diff(coef.indptr)) - own_class
    sv_coef = np.zeros((len(counts) - 1, coef.shape[1]))
    sv_coef[other_class - (other_class > own_class), coef.indices] = coef.data
    return sv_coef


def from_libsvm_coef(sv_coef: Floats, counts: Indices) -> Matrix:
    """Invert `to_libsvm_coef`. Raise ValueError if the shape does not match `counts`."""
    class_count = len(counts)
    if counts.min() < 0 or sv_coef.shape != (class_count - 1, counts.sum()):
        raise ValueError("its coefficients do not match its counts of support vectors")
    rows, vectors = np.nonzero(sv_coef)
    own_class = np.repeat(np.arange(class_count), counts)[vectors]
    other_class = rows + (rows >= own_class)
    first = np.minimum(own_class, other_class)
    second = np.maximum(own_class, other_class)
    pairs = first * class_count - first * (first + 1) // 2 + second - first - 1
    shape = (class_count * (class_count - 1) // 2, sv_coef.shape[1])
    return sp.csr_array((sv_coef[rows, vectors], (pairs, vectors)), shape)
