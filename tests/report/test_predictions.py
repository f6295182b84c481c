"""The scores of predictions, against scikit-learn's metrics."""

import numpy as np
import pytest
from sklearn import metrics

import svmqp
from svmqp.report.predictions import evaluate_predictions
from svmqp.utils.tables import format_as_text

RANDOM = np.random.default_rng(0)


def fit_classifier(labels):
    return svmqp.SVC().fit(np.arange(len(labels))[:, None], labels).model_


def test_class_scores_match_sklearn_with_unpredicted_and_unknown_labels():
    labels = ["a", "b", "c"]
    y = RANDOM.choice([*labels, "z"], 200)
    predictions = RANDOM.choice(labels[:2], 200)
    actual = evaluate_predictions(fit_classifier(labels), y, predictions)
    expected = metrics.precision_recall_fscore_support(y, predictions, labels=labels, average=None, zero_division=0)
    for name, scores in zip(("precision", "recall", "f1", "rows"), expected, strict=True):
        assert [each[name] for each in actual.values["classes"]] == pytest.approx(scores)
    assert actual.values["confusion_matrix"] == metrics.confusion_matrix(y, predictions, labels=labels).tolist()
    assert actual.values["accuracy"] == metrics.accuracy_score(y, predictions)
    assert actual.values["unknown_labels"] == (y == "z").sum()
    assert "(another label)" in format_as_text(actual.blocks)


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_wide_confusion_matrix_is_replaced_by_its_largest_entries():
    actual = evaluate_predictions(fit_classifier(np.arange(30)), np.array([3, 3, 4, 5]), np.array([7, 7, 9, 5]))
    assert actual.blocks[1].rows == [["3", "7", "2"], ["4", "9", "1"]]


def test_regression_scores_match_sklearn():
    model = svmqp.solve(svmqp.Problem([[0], [1]], [0, 1], kind="svr")).model
    y, predictions = RANDOM.normal(size=(2, 50))
    assert evaluate_predictions(model, y, predictions).values == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(y, predictions),
            "mse": metrics.mean_squared_error(y, predictions),
            "mae": metrics.mean_absolute_error(y, predictions),
            "max_error": metrics.max_error(y, predictions),
            "r2": metrics.r2_score(y, predictions),
        }
    )
    constant = np.full(50, 0.5)
    for outputs in (predictions, constant):
        assert evaluate_predictions(model, constant, outputs).values["r2"] == metrics.r2_score(constant, outputs)
    assert "undefined" in evaluate_predictions(model, y[:1], predictions[:1]).blocks[0]
