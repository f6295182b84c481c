"""Deciding the labels of an RBF model with less work than its decision values take.

Values are computed in float32, and a label is accepted only if it holds within a worst-case error bound. A class that
wins all of its own pairs has the most votes, so a row of a one-vs-one model needs only the pairs of one candidate.
"""

import numpy as np
import scipy.sparse as sp

from svmqp.kernels.gram import Gram
from svmqp.kernels.operands import KernelOperand
from svmqp.kernels.rounding import bound_float32_errors
from svmqp.models.multiclass import get_class_pairs
from svmqp.models.prediction import SUM_BLOCK_SIZE, build_linear_output, multiply_sparse_dense
from svmqp.utils.arrays import Floats, Indices, Matrix, get_csr_arrays
from svmqp.utils.matrix_ops import compute_squared_row_norms, drop_empty_columns
from svmqp.utils.parallel import threads

UNDECIDED = -1
MIN_VECTOR_COUNT = 256
"""With fewer support vectors, preparing the rows costs as much as the kernel values."""
MIN_ROW_COUNT = 512
_MIN_COST_PER_CLASS = 3e5
"""In nanoseconds, of a prediction in float64. A shorter one would not repay the sample and the further passes."""
_TERM_COST = 0.06
"""In nanoseconds, to multiply a kernel value by one coefficient."""
_CHUNK_OVERHEAD = 1e5
"""In nanoseconds."""
_SAMPLE_ROWS = 64
_MAX_UNDECIDED_FRACTION = 0.25
_MAX_CANDIDATES = 4
"""A row that has lost with so many classes probably has none that wins every pair."""
_VALUES_PER_CHUNK = 2**20
_MIN_CHUNK_ROWS = 128


class PairValues:
    """The decision functions coef @ K[vectors, ·] + b of some pairs of classes, in float32."""

    @np.errstate(over="ignore")
    def __init__(self, vectors: KernelOperand, coef: Matrix, b: Floats) -> None:
        self._coef, used_vectors = drop_empty_columns(coef)
        self.vectors = vectors[used_vectors]
        self._b = b[:, None]
        self._indptr, self._indices, data = get_csr_arrays(self._coef)
        self._float32_coef = data.astype(np.float32)
        term_counts = np.diff(self._coef.indptr)
        self._l1_norms = np.bincount(np.repeat(np.arange(len(b)), term_counts), np.abs(data), len(b))[:, None]
        self._summation_depth = int(SUM_BLOCK_SIZE) + int(term_counts.max()) // int(SUM_BLOCK_SIZE) + 1

    @np.errstate(over="ignore", invalid="ignore")
    def bound_values(self, rows: KernelOperand) -> tuple[Floats, Floats]:
        """Return bounds, as pairs × rows, on the decision values that float64 gives."""
        if len(self._b) == 1:
            outputs, abs_sums = rows.compute_sums(self.vectors, self._coef.toarray()[0])[:, None]
            summation_depth = self.vectors.float32_summation_depth
        else:
            K = self.vectors.compute_block(rows)
            outputs = multiply_sparse_dense(self._indptr, self._indices, self._float32_coef, K)
            abs_sums = multiply_sparse_dense(self._indptr, self._indices, np.abs(self._float32_coef), K)
            summation_depth = self._summation_depth
        errors = bound_float32_errors(rows, self.vectors, summation_depth, abs_sums, self._l1_norms)
        values = outputs + self._b
        return values - errors, values + errors


class LabelScreen:
    """Decides labels of a binary or one-vs-one model.

    `gram` is the Gram matrix of its support vectors. They are grouped by class, and `counts` has each group's size.
    """

    def __init__(self, gram: Gram, coef: Matrix, b: Floats, counts: Indices | None) -> None:
        self._gram = gram
        self._coef = coef
        self._b = b
        self._counts = counts
        self._class_count = 2 if counts is None else len(counts)
        self._row_cost = len(gram) * gram.get_operand().cost + _TERM_COST * coef.nnz
        """In nanoseconds, of one row's decision values in float64."""
        self._pairs_by_class: dict[int, PairValues] = {}

    def is_worthwhile(self, X: Matrix) -> bool:
        """Return whether screening X is expected to save time. A large C can leave most rows undecided."""
        if X.shape[0] * self._row_cost < _MIN_COST_PER_CLASS * self._class_count or not self._gram.has_float32_bound:
            return False
        if self._class_count > 2:  # testing one candidate in vain costs little more than the sample would
            return True
        labels = self.decide_labels(X[:: X.shape[0] // _SAMPLE_ROWS])
        return bool(np.mean(labels == UNDECIDED) <= _MAX_UNDECIDED_FRACTION)

    def decide_labels(self, X: Matrix) -> Indices:
        """Return each row's class index, or UNDECIDED."""
        rows = self._gram.build_operand(X, np.float32)
        if self._class_count == 2:
            lower, upper = self._get_pairs(1).bound_values(rows)
            return np.select([lower[0] > 0, upper[0] < 0], [1, 0], UNDECIDED)
        labels = np.full(len(rows), UNDECIDED)
        candidates = self._guess_classes(X)

        def test_candidate(chunk: Indices) -> None:
            """Accept the rows' common candidate, or replace it by the class that surely beats it by the most."""
            candidate = int(candidates[chunk[0]])
            lower, upper = self._get_pairs(candidate).bound_values(rows[chunk])
            labels[chunk[(lower > 0).all(axis=0)]] = candidate
            opponents = upper.argmin(axis=0)
            candidates[chunk] = np.where(upper.min(axis=0) < 0, opponents + (opponents >= candidate), UNDECIDED)

        for _ in range(_MAX_CANDIDATES):
            threads.parallel_map(test_candidate, self._split_by_candidate(candidates))
        return labels

    @np.errstate(over="ignore", invalid="ignore")
    def _guess_classes(self, X: Matrix) -> Indices:
        """Return, for each row, the class whose support vectors have the nearest mean."""
        assert self._counts is not None
        counts = self._counts
        weights = np.repeat(1 / np.maximum(counts, 1), counts)
        means = sp.csr_array((weights, np.arange(len(weights)), np.append(0, np.cumsum(counts)))) @ self._gram.raw
        compute_products = build_linear_output(means)
        offsets = compute_squared_row_norms(means)[:, None] / 2
        chunk_size = max(_VALUES_PER_CHUNK // len(counts), _MIN_CHUNK_ROWS)

        def guess_chunk(start: int) -> Indices:
            return (compute_products(X[start : start + chunk_size]) - offsets).argmax(axis=0)

        return np.concatenate(threads.parallel_map(guess_chunk, range(0, X.shape[0], chunk_size)))

    def _split_by_candidate(self, candidates: Indices) -> list[Indices]:
        """Return the indices of the rows that have a candidate, in chunks whose rows have the same one."""
        order = np.argsort(candidates, kind="stable")
        _, *groups = np.split(order, np.searchsorted(candidates[order], np.arange(self._class_count)))
        chunks: list[Indices] = []
        for candidate, group in enumerate(groups):
            if len(group) * self._row_cost > _CHUNK_OVERHEAD:  # float64 decides a few rows sooner
                chunk_size = max(_VALUES_PER_CHUNK // (len(self._get_pairs(candidate).vectors) + 1), _MIN_CHUNK_ROWS)
                chunk_size -= chunk_size % _MIN_CHUNK_ROWS
                chunks += [group[start : start + chunk_size] for start in range(0, len(group), chunk_size)]
        return chunks

    def _get_pairs(self, class_index: int) -> PairValues:
        """Return this class's pairs in the order of its opponents, with values that are positive where it wins."""
        if class_index not in self._pairs_by_class:
            first, second = get_class_pairs(self._class_count)
            pairs = np.flatnonzero((first == class_index) | (second == class_index))
            signs = np.where(second[pairs] == class_index, 1.0, -1.0)
            coef = self._coef[pairs]
            coef.data *= np.repeat(signs, np.diff(coef.indptr))
            vectors = self._gram.get_operand(np.float32)
            self._pairs_by_class[class_index] = PairValues(vectors, coef, signs * self._b[pairs])
        return self._pairs_by_class[class_index]
