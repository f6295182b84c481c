"""Tables of how well a model's predictions match the true labels or targets."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from svmqp.model_selection import metrics
from svmqp.model_selection.metrics import EvaluationTargets
from svmqp.models.model import Model
from svmqp.solving.training_set import encode_labels
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.tables import Table, TextBlock

_MAX_CONFUSION_MATRIX_CLASSES = 26
_MAX_LISTED_CONFUSIONS = 20
_NOVELTY_CLASSES = np.array([-1, 1])


@dataclass(frozen=True)
class PredictionReport:
    """The same scores as `values` for JSON, and as `blocks` for a terminal or a page. The first block is a sentence."""

    values: dict[str, Any]
    blocks: list[TextBlock]


def evaluate_predictions(model: Model, y: np.ndarray, predictions: np.ndarray) -> PredictionReport:
    """Return the confusion matrix and each class's precision, recall and F1, or a regression's errors and R².

    A one-class model is scored as a classifier with the classes −1 (an outlier) and 1.
    """
    if model.task == "regression":
        return _evaluate_regression(EvaluationTargets.from_labels(y, None), predictions)
    classes = _NOVELTY_CLASSES if model.classes is None else model.classes
    return _evaluate_classification(classes, np.asarray(y), encode_labels(classes, predictions))


def _evaluate_regression(targets: EvaluationTargets, predictions: Floats) -> PredictionReport:
    errors = {
        "rmse": ("root mean squared error", metrics.compute_rmse(targets, predictions).item()),
        "mse": ("mean squared error", metrics.compute_mse(targets, predictions).item()),
        "mae": ("mean absolute error", metrics.compute_mae(targets, predictions).item()),
        "max_error": ("largest error", np.abs(predictions - targets.y).max().item()),
    }
    r2 = metrics.compute_r2(targets, predictions[None]).item()
    summary = "R² is undefined on one row." if math.isnan(r2) else f"R² is {r2:.4f} on {len(targets.y):,} rows."
    table = Table(
        "Errors", ["error", "size"], [[name, f"{value:.6g}"] for name, value in errors.values()], name="errors"
    )
    return PredictionReport({key: value for key, (_, value) in errors.items()} | {"r2": r2}, [summary, table])


def _evaluate_classification(classes: np.ndarray, y: np.ndarray, predicted: Indices) -> PredictionReport:
    """A row whose label is not among the model's classes counts as misclassified."""
    class_count = len(classes)
    names = [str(label) for label in classes.tolist()]
    true = encode_labels(classes, y) % (class_count + 1)  # an unknown label has the code −1, and so comes last
    targets = EvaluationTargets(true, np.ones(len(y)), class_count + 1)
    cells = true * class_count + predicted
    counts = np.bincount(cells, minlength=(class_count + 1) * class_count).reshape(-1, class_count)
    confusion_matrix = counts[:-1]
    unknown_count = int(counts[-1].sum())
    accuracy = metrics.compute_accuracy(targets, predicted).item()
    scores = {name: metrics.compute_class_scores(name, targets, predicted[None])[0] for name in metrics.CLASS_MEASURES}
    records = [
        {"label": label, **{name: float(scores[name][index]) for name in scores}, "rows": int(counts[index].sum())}
        for index, label in enumerate(classes.tolist())
    ]

    summary = f"Accuracy {accuracy:.2%}: {np.trace(confusion_matrix):,} of {len(y):,} rows are right."
    if unknown_count:
        summary += f" The model knows no class for the labels of {unknown_count:,} rows, which count as wrong."
    blocks: list[TextBlock] = [summary]
    if class_count <= _MAX_CONFUSION_MATRIX_CLASSES:
        blocks.append(_build_confusion_table(names, counts))
    elif (table := _list_frequent_confusions(names, confusion_matrix)).rows:
        blocks.append(table)
    rows = [[str(each["label"]), *(f"{each[name]:.3f}" for name in scores), f"{each['rows']:,}"] for each in records]
    blocks.append(Table("Scores of each class", ["class", "precision", "recall", "F1", "rows"], rows, name="classes"))
    values = {
        "accuracy": accuracy,
        "unknown_labels": unknown_count,
        "classes": records,
        "confusion_matrix": confusion_matrix.tolist(),
    }
    return PredictionReport(values, blocks)


def _build_confusion_table(names: list[str], counts: np.ndarray) -> Table:
    """The last row of `counts` is for unknown labels, and is shown only if there are any."""
    rows = [
        [name, *(f"{count:,}" for count in row_counts)]
        for name, row_counts in zip([*names, "(another label)"], counts.tolist(), strict=True)
    ]
    return Table(
        "Confusion matrix", ["true \\ predicted", *names], rows if counts[-1].any() else rows[:-1], name="confusion"
    )


def _list_frequent_confusions(names: list[str], confusion_matrix: np.ndarray) -> Table:
    """Return the largest off-diagonal entries of a confusion matrix that is too wide to print."""
    true, predicted = np.nonzero(confusion_matrix - np.diag(np.diag(confusion_matrix)))
    counts = confusion_matrix[true, predicted]
    order = np.argsort(-counts, kind="stable")[:_MAX_LISTED_CONFUSIONS]
    rows = [[names[true[index]], names[predicted[index]], f"{counts[index]:,}"] for index in order]
    return Table("The most common mistakes", ["true", "predicted", "rows"], rows, 2, name="confusion")
