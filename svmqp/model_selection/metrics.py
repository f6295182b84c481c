"""Prediction metrics, with scikit-learn's names and values. This is their only implementation.

Each function takes one row of outputs for each model, and returns one score for each. As in scikit-learn, a precision,
recall or F1 of 0/0 is 0.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.errors import InputError, build_unknown_name_error

type ClassMeasure = Literal["precision", "recall", "f1"]
CLASS_MEASURES: tuple[ClassMeasure, ...] = ("precision", "recall", "f1")


@dataclass(frozen=True, eq=False)
class EvaluationTargets:
    """The true labels or regression targets of the rows to score."""

    y: np.ndarray
    """Regression targets, or class indices. The training classes come first, followed by any others."""
    weights: Floats
    class_count: int = 0
    positive_index: int = 1
    """The class that a binary metric refers to."""

    @classmethod
    def from_labels(
        cls, y: np.ndarray, classes: np.ndarray | None, weights: Floats | None = None, positive_index: int = 1
    ) -> EvaluationTargets:
        """Encode the user's labels. `classes` are those of the training rows, or None for regression."""
        if weights is None:
            weights = np.ones(len(y))
        if classes is None:
            return cls(np.asarray(y, float), weights)
        labels, label_indices = np.unique(y, return_inverse=True)
        index_by_label = {label: index for index, label in enumerate(classes.tolist())}
        class_indices = [index_by_label.setdefault(label, len(index_by_label)) for label in labels.tolist()]
        return cls(np.array(class_indices)[label_indices], weights, len(index_by_label), positive_index)

    @cached_property
    def class_sizes(self) -> np.ndarray:
        """The total weight of each class."""
        return np.bincount(self.y, self.weights, self.class_count)

    def compute_mean(self, values: np.ndarray) -> Floats:
        """Return the weighted mean over the rows. It avoids BLAS, so that equal outputs get exactly equal scores."""
        return (values * self.weights).sum(axis=-1) / self.weights.sum()


def compute_accuracy(targets: EvaluationTargets, predictions: np.ndarray) -> Floats:
    """Return the fraction of predictions that equal the label."""
    return targets.compute_mean(predictions == targets.y)


def compute_balanced_accuracy(targets: EvaluationTargets, predictions: Indices) -> Floats:
    """Return the mean recall of the classes that occur in `targets`."""
    return compute_class_scores("recall", targets, predictions)[:, targets.class_sizes > 0].mean(axis=1)


def compute_class_scores(measure: ClassMeasure, targets: EvaluationTargets, predictions: Indices) -> Floats:
    """Return the precision, recall or F1 of each class, with the shape (models, classes)."""
    true_positives = _sum_by_class(predictions, (predictions == targets.y) * targets.weights, targets.class_count)
    weights = np.broadcast_to(targets.weights, predictions.shape)
    predicted_sizes = _sum_by_class(predictions, weights, targets.class_count)
    match measure:
        case "precision":
            denominators = predicted_sizes
        case "recall":
            denominators = targets.class_sizes
        case "f1":
            denominators = (predicted_sizes + targets.class_sizes) / 2
    return true_positives / np.where(denominators > 0, denominators, 1)


def _average_class_scores(
    measure: ClassMeasure, average: str, targets: EvaluationTargets, predictions: Indices
) -> Floats:
    scores = compute_class_scores(measure, targets, predictions)
    if average == "binary":
        return scores[:, targets.positive_index]
    if average == "weighted":
        return (scores * targets.class_sizes).sum(axis=1) / targets.class_sizes.sum()
    # The macro average is over the classes that occur among the labels or the predictions.
    predicted_counts = _sum_by_class(predictions, np.ones(predictions.shape), targets.class_count)
    true_counts = np.bincount(targets.y, minlength=targets.class_count)
    return scores.sum(axis=1) / np.count_nonzero(predicted_counts + true_counts, axis=1)


def _sum_by_class(predictions: Indices, weights: Floats, class_count: int) -> np.ndarray:
    """Return the total weight of each predicted class, with the shape (models, classes)."""
    bins = predictions + class_count * np.arange(len(predictions))[:, None]
    return np.bincount(bins.ravel(), weights.ravel(), len(predictions) * class_count).reshape(-1, class_count)


def compute_roc_auc(targets: EvaluationTargets, decision_values: Floats) -> Floats:
    """Return the probability that a positive row has a larger value than a negative row. A tie counts a half."""
    is_positive = targets.y == 1
    areas = []
    for values in decision_values:
        order = np.argsort(values[~is_positive])
        negative_values = values[~is_positive][order]
        cumulative_weights = np.append(0, np.cumsum(targets.weights[~is_positive][order]))
        weight_below = cumulative_weights[np.searchsorted(negative_values, values[is_positive], "left")]
        weight_not_above = cumulative_weights[np.searchsorted(negative_values, values[is_positive], "right")]
        areas.append(((weight_below + weight_not_above) / 2 * targets.weights[is_positive]).sum())
    return np.array(areas) / (targets.class_sizes[0] * targets.class_sizes[1])


def compute_mse(targets: EvaluationTargets, predictions: Floats) -> Floats:
    """Return the mean squared error."""
    return targets.compute_mean((predictions - targets.y) ** 2)


def compute_rmse(targets: EvaluationTargets, predictions: Floats) -> Floats:
    """Return the root mean squared error."""
    return np.sqrt(compute_mse(targets, predictions))


def compute_mae(targets: EvaluationTargets, predictions: Floats) -> Floats:
    """Return the mean absolute error."""
    return targets.compute_mean(np.abs(predictions - targets.y))


def compute_r2(targets: EvaluationTargets, predictions: Floats) -> Floats:
    """Return R². It is NaN for one row. For constant targets it is 1 if the predictions are exact, and otherwise 0."""
    if len(targets.y) < 2:
        return np.full(len(predictions), np.nan)
    mse = compute_mse(targets, predictions)
    variance = compute_mse(targets, targets.compute_mean(targets.y))
    return 1 - mse / variance if variance > 0 else np.where(mse == 0, 1.0, 0.0)


class Metric(NamedTuple):
    """A score to maximize."""

    task: str
    compute: Callable[[EvaluationTargets, np.ndarray], Floats]
    is_binary: bool = False
    uses_decision_values: bool = False
    """Its input is the decision values, not the predictions."""

    def is_defined(self, targets: EvaluationTargets) -> bool:
        """Return whether scikit-learn's scorer gives a value for these targets without an error."""
        if not self.is_binary:
            return self.compute is not compute_r2 or len(targets.y) > 1
        has_both_classes = targets.class_count == 2 and bool(targets.class_sizes.all())
        return has_both_classes and (self.uses_decision_values or targets.positive_index >= 0)


def _build_negated_error(compute_error: Callable[[EvaluationTargets, Floats], Floats]) -> Metric:
    return Metric("regression", lambda targets, predictions: -compute_error(targets, predictions))


METRICS = {
    "accuracy": Metric("classification", compute_accuracy),
    "balanced_accuracy": Metric("classification", compute_balanced_accuracy),
    **{
        f"{measure}_{average}".removesuffix("_binary"): Metric(
            "classification", partial(_average_class_scores, measure, average), is_binary=average == "binary"
        )
        for measure in CLASS_MEASURES
        for average in ("binary", "macro", "weighted")
    },
    "roc_auc": Metric("classification", compute_roc_auc, is_binary=True, uses_decision_values=True),
    "r2": Metric("regression", compute_r2),
    "neg_mean_squared_error": _build_negated_error(compute_mse),
    "neg_root_mean_squared_error": _build_negated_error(compute_rmse),
    "neg_mean_absolute_error": _build_negated_error(compute_mae),
}
DEFAULT_METRICS = {"classification": "accuracy", "regression": "r2"}
_ABBREVIATIONS = {
    "auc": "roc_auc",
    "mse": "neg_mean_squared_error",
    "rmse": "neg_root_mean_squared_error",
    "mae": "neg_mean_absolute_error",
}


def resolve_metric(name: str | None, task: str, class_count: int, min_test_rows: int) -> str:
    """Return the key of `METRICS` for a name or an abbreviation. Raise InputError if it does not suit the folds."""
    if name is None:
        return "neg_mean_squared_error" if task == "regression" and min_test_rows < 2 else DEFAULT_METRICS[task]
    key = name.strip().lower().replace("-", "_")
    key = _ABBREVIATIONS.get(key, key)
    valid_keys = [each for each, metric in METRICS.items() if metric.task == task]
    if key not in METRICS:
        raise build_unknown_name_error(
            "metric", name, [*valid_keys, *(each for each in _ABBREVIATIONS if _ABBREVIATIONS[each] in valid_keys)]
        )
    if key not in valid_keys:
        raise InputError(f"The metric {name} is for {METRICS[key].task}; for {task}, use {', '.join(valid_keys)}.")
    if METRICS[key].is_binary and class_count > 2:
        alternative = f"{key}_macro" if f"{key}_macro" in METRICS else "balanced_accuracy"
        raise InputError(f"The metric {name} is for two classes, and there are {class_count:,}; use {alternative}.")
    if min_test_rows < 2 and (key == "r2" or METRICS[key].is_binary):
        alternative = "mse" if key == "r2" else "accuracy"
        raise InputError(
            f"The metric {name} is undefined on a fold of one row; use a smaller --cv, or --metric {alternative}."
        )
    return key
