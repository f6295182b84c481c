"""Calibrating a classifier on out-of-fold decision values, as `svm-train -b 1` does."""

from dataclasses import replace

import numpy as np

from svmqp.model_selection.splits import split_into_folds
from svmqp.models.calibration import Calibration, fit_pairwise_sigmoids
from svmqp.models.model import Model
from svmqp.models.multiclass import get_class_pairs
from svmqp.problems.problem import select_training_rows
from svmqp.solving.fit_result import assemble_model
from svmqp.solving.multiclass import solve_subproblems
from svmqp.solving.options import SolverOptions
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Indices, to_dense
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_count, quote_value

FOLD_COUNT = 5
CALIBRATION_NOTE = (
    f"Its probabilities are calibrated by {FOLD_COUNT}-fold cross-validation; no certificate covers them."
)


def check_calibration_request(training: TrainingSet, saves_model: bool) -> None:
    """Raise InputError if --probability cannot be used, before any time is spent on solving."""
    if training.classes is None:
        raise InputError(f"--probability is for classes, and the kind {training.kind.name} has none.")
    class_sizes = np.bincount(training.y, minlength=len(training.classes))
    if (size := int(class_sizes.min())) < FOLD_COUNT:
        label = quote_value(training.classes.tolist()[class_sizes.argmin()])
        raise InputError(
            f"The class {label} has only {format_count(size, 'row')}, and calibrating probabilities needs "
            f"{FOLD_COUNT} of each class, one for each fold; add rows, or leave out --probability."
        )
    if not saves_model:
        raise InputError("--probability calibrates the model that is saved; add --save FILE.")


def fit_calibration(training: TrainingSet, options: SolverOptions, seed: int) -> Calibration:
    """Return a sigmoid for each pair of classes. Class weights affect the SVM, but not the fit of the sigmoids."""
    assert training.classes is not None
    class_count = len(training.classes)
    first, second = get_class_pairs(class_count)
    values = []
    pairs = []
    is_second = []
    for train, test in split_into_folds(training.y, True, FOLD_COUNT, seed):
        model = _fit_fold(training, train, options)
        # One class at a time, because a row's values matter only in the pairs of its own class.
        for code in range(class_count):
            X = training.X[test[training.y[test] == code]]
            if training.kernel.is_precomputed:
                X = to_dense(X[:, train])
            own_pairs = np.flatnonzero((first == code) | (second == code))
            values.append(model.compute_decision_values(X)[:, own_pairs].ravel())
            pairs.append(np.tile(own_pairs, X.shape[0]))
            is_second.append(second[pairs[-1]] == code)
    return fit_pairwise_sigmoids(np.concatenate(values), np.concatenate(pairs), np.concatenate(is_second))


def _fit_fold(training: TrainingSet, rows: Indices, options: SolverOptions) -> Model:
    """Train on `rows` with the same kernel, including γ, and the same weights."""
    X = select_training_rows(training.kernel, training.X, rows)
    try:
        fold = replace(training, X=X, y=training.y[rows], weights=training.weights[rows], products=None)
        return assemble_model(fold, solve_subproblems(fold, options))
    except InputError as error:
        raise InputError(f"A fold for --probability cannot be trained. {error}") from None
