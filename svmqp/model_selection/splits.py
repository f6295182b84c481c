"""Seeded splits of the rows. They are scikit-learn's, so that its users can reproduce them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from svmqp.utils.arrays import Indices
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_count, quote_value

_SEED_MODULUS = 2**32


class Split(NamedTuple):
    """The row indices of a training set and of its test set."""

    train: Indices
    test: Indices


@dataclass(frozen=True)
class LeaveOneOutSplits(Sequence[Split]):
    """Split i tests on row i. Each is built on demand, because together they take quadratic memory."""

    row_count: int

    def __len__(self) -> int:
        return self.row_count

    def __getitem__(self, index: Any) -> Any:
        row = range(self.row_count)[index]
        return Split(np.delete(np.arange(self.row_count), row), np.array([row]))


def split_into_folds(y: np.ndarray, is_stratified: bool, fold_count: int, seed: int) -> list[Split]:
    """Return the splits of a shuffled `StratifiedKFold` or `KFold`."""
    from sklearn.model_selection import KFold, StratifiedKFold  # slow to import

    if fold_count < 2:
        raise InputError(f"Cross-validation needs at least 2 folds, not {fold_count}.")
    if len(y) < fold_count:
        raise InputError(f"There are {fold_count:,} folds, but only {format_count(len(y), 'row')}; use a smaller --cv.")
    if is_stratified:
        y = _encode_classes(y, min_class_size=fold_count, requirement=f"the {fold_count:,} folds")
    splitter_class = StratifiedKFold if is_stratified else KFold
    splitter = splitter_class(fold_count, shuffle=True, random_state=seed % _SEED_MODULUS)
    return [Split(train, test) for train, test in splitter.split(y, y)]


def split_leave_one_out(y: np.ndarray, is_classification: bool) -> LeaveOneOutSplits:
    """Return one split for each row."""
    if len(y) < 2:
        raise InputError(f"Leave-one-out needs at least 2 rows, not {len(y)}.")
    if is_classification:
        _encode_classes(y, min_class_size=2, requirement="the 2 that leave-one-out needs")
    return LeaveOneOutSplits(len(y))


def split_holdout(row_count: int, labels: np.ndarray | None, test_fraction: float, seed: int) -> Split:
    """Return the split of `train_test_split`, in sorted order, and stratified by any class `labels`.

    A row that is alone in its class cannot be stratified, and goes to the training set.
    """
    from sklearn.model_selection import train_test_split  # slow to import

    if not 0 < test_fraction < 1:
        raise InputError(f"The test fraction must be between 0 and 1, such as 0.2, not {test_fraction:g}.")
    rows = np.arange(row_count)
    strata = None
    min_size = 1
    if labels is not None:
        _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
        rows = rows[class_sizes[class_indices] > 1]
        strata = class_indices[rows]
        min_size = max(int(np.count_nonzero(class_sizes > 1)), 1)
    test_size = math.ceil(test_fraction * len(rows))
    if min(test_size, len(rows) - test_size) < min_size:
        raise InputError(
            f"A test fraction of {test_fraction:g} holds out {test_size:,} of {row_count:,} rows, "
            f"but the training set and the test set each need at least {format_count(min_size, 'row')}."
        )
    _, test = train_test_split(rows, test_size=test_fraction, random_state=seed % _SEED_MODULUS, stratify=strata)
    return Split(np.setdiff1d(np.arange(row_count), test), np.sort(test))


def _encode_classes(y: np.ndarray, min_class_size: int, requirement: str) -> Indices:
    """Return each row's class index. Raise InputError if a class has fewer than `min_class_size` rows."""
    classes, class_indices, class_sizes = np.unique(y, return_inverse=True, return_counts=True)
    if (size := int(class_sizes.min())) < min_class_size:
        label = quote_value(classes.tolist()[class_sizes.argmin()])
        advice = f"use --cv {size}" if size > 1 else "correct that row's label, or remove the row"
        raise InputError(
            f"The class {label} has only {format_count(size, 'row')} to tune on, fewer than {requirement}; {advice}."
        )
    return class_indices
