"""The subproblems of a training set as flat arrays, and the feature matrix that they share."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from svmqp.kernels.storage import select_storage_format, to_csr
from svmqp.models.multiclass import Scheme, get_class_pairs
from svmqp.utils.arrays import Floats, Indices, Matrix, select_index_dtype
from svmqp.utils.matrix_ops import find_nonempty_columns, select_columns

REST = -1
"""The class index that stands for all other classes, or for no class if the task has none."""


@dataclass(frozen=True, eq=False)
class Subproblems:
    """Subproblem p has the entries indptr[p] … indptr[p + 1] of `rows`, `targets` and `weights`.

    Rows of weight zero are left out. A decision function has no subproblem if one of its classes has no weight.
    """

    indptr: Indices
    rows: Indices
    targets: Floats
    """Each subproblem's y, which is ±1 in classification."""
    weights: Floats
    class_pairs: Indices
    """The result of `list_class_pairs`, for all decision functions of the model."""
    pair_indices: Indices
    """Each subproblem's index in `class_pairs`."""

    def __len__(self) -> int:
        return len(self.pair_indices)

    @property
    def sizes(self) -> Indices:
        """The row count of each subproblem."""
        return self.indptr[1:] - self.indptr[:-1]

    def get_slice(self, index: int) -> slice:
        return slice(self.indptr[index], self.indptr[index + 1])


def list_class_pairs(scheme: Scheme, classes: np.ndarray | None) -> Indices:
    """Return the indices of the negative and the positive class of each decision function."""
    if classes is None:
        return np.full((1, 2), REST)
    if scheme == Scheme.ONE_VS_REST:
        return np.column_stack([np.full(len(classes), REST), np.arange(len(classes))])
    return np.column_stack(get_class_pairs(len(classes)))


def get_pair_labels(classes: np.ndarray | None, class_pairs: Indices) -> np.ndarray:
    """Replace class indices by the user's labels, and `REST` by None."""
    labels = [] if classes is None else classes.tolist()
    return np.array([*labels, None], object)[class_pairs]


def build_single_subproblem(class_pairs: Indices, targets: Floats, weights: Floats) -> Subproblems:
    rows = np.flatnonzero(weights)
    return Subproblems(np.array([0, len(rows)]), rows, targets[rows], weights[rows], class_pairs, np.arange(1))


def split_one_vs_one(class_pairs: Indices, class_indices: Indices, weights: Floats) -> Subproblems:
    """Build a subproblem for each pair of classes, with the first class's rows followed by the second's."""
    weighted_rows = np.flatnonzero(weights)
    sorted_rows = weighted_rows[np.argsort(class_indices[weighted_rows], kind="stable")]
    class_sizes = np.bincount(class_indices[weighted_rows], minlength=class_pairs.max() + 1)
    class_starts = np.cumsum(class_sizes) - class_sizes
    pair_indices = np.flatnonzero(class_sizes[class_pairs].all(axis=1))
    # A subproblem has two segments, each of which is one class's slice of `sorted_rows`.
    segment_classes = class_pairs[pair_indices].ravel()
    segment_sizes = class_sizes[segment_classes]
    segment_indptr = np.append(0, np.cumsum(segment_sizes))
    offsets = np.repeat(class_starts[segment_classes] - segment_indptr[:-1], segment_sizes)
    rows = sorted_rows[np.arange(segment_indptr[-1]) + offsets]
    targets = np.repeat(np.tile([-1.0, 1.0], len(pair_indices)), segment_sizes)
    indptr = np.ascontiguousarray(segment_indptr[::2])
    return Subproblems(indptr, rows, targets, weights[rows], class_pairs, pair_indices)


def split_one_vs_rest(
    class_pairs: Indices, class_indices: Indices, weights: Floats, class_weights: Floats
) -> Subproblems:
    """Build a subproblem on all rows for each class. As in LIBLINEAR, only the positive class's weight applies."""
    rows = np.flatnonzero(weights)
    pair_indices = np.flatnonzero(np.bincount(class_indices[rows], minlength=len(class_pairs)) * class_weights)
    is_positive = class_indices[rows] == pair_indices[:, None]
    positive_weights = (weights * class_weights[class_indices])[rows]
    return Subproblems(
        indptr=len(rows) * np.arange(len(pair_indices) + 1),
        rows=np.tile(rows, len(pair_indices)),
        targets=np.where(is_positive, 1.0, -1.0).ravel(),
        weights=np.where(is_positive, positive_weights, weights[rows]).ravel(),
        class_pairs=class_pairs,
        pair_indices=pair_indices,
    )


class PreparedRows(NamedTuple):
    """The feature matrix of the subproblems: X, followed by a constant column if the intercept is penalized."""

    X: Matrix
    columns: Indices | None
    """The original index of each column, if empty columns of a sparse X were dropped."""
    column_count: int
    """The number of columns before any were dropped."""

    @classmethod
    def from_features(cls, X: Matrix, is_compacted: bool, constant: float | None) -> PreparedRows:
        """With `is_compacted`, drop empty columns, where the optimal w is zero, and use the fastest storage format."""
        feature_count = X.shape[1]
        column_count = feature_count if constant is None else feature_count + 1
        if not (is_compacted and sp.issparse(X)):
            X = select_storage_format(X) if is_compacted else X
            return cls(select_columns(X, np.arange(feature_count), constant), None, column_count)
        used_columns = find_nonempty_columns(X) if X.data.any() else np.arange(feature_count)
        columns = used_columns if constant is None else np.append(used_columns, feature_count)
        return cls(select_storage_format(select_columns(X, used_columns, constant)), columns, column_count)

    def expand_w(self, w: Floats) -> Matrix:
        """Return one w, or a row for each of several, in the original columns. For a sparse X, the result is CSR."""
        if self.columns is None:
            return w
        compact = to_csr(np.atleast_2d(w))
        index_dtype = select_index_dtype(max(compact.nnz, self.column_count))
        arrays = compact.data, self.columns[compact.indices].astype(index_dtype), compact.indptr.astype(index_dtype)
        return sp.csr_array(arrays, (compact.shape[0], self.column_count))
