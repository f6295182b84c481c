import numpy as np
import pytest
from sklearn.metrics import get_scorer

from svmqp.model_selection.metrics import METRICS, EvaluationTargets


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", METRICS)
def test_metric_matches_sklearn(name):
    """With ties, weights of zero, and classes that the rows, the predictions or the training rows lack."""
    metric = METRICS[name]
    scorer = get_scorer(name)
    for seed in range(12):
        random = np.random.default_rng(seed)
        weights = np.append([1, 2], random.integers(0, 3, 8)) * 0.3
        classes = np.arange(2) if metric.is_binary else np.array([0, 1, 3, 5])
        y = np.append([0, 1], random.integers(0, 2 if metric.is_binary else 4, 8))
        outputs = random.integers(0, random.integers(1, len(classes) + 1), (3, 10))
        predictions = classes[outputs]
        if metric.task == "regression":
            classes = None
            y = y * (seed % 3)
            outputs = predictions = outputs * (seed % 2) / 2
        expected = [
            scorer._sign * scorer._score_func(y, row, sample_weight=weights, **scorer._kwargs) for row in predictions
        ]
        assert metric.compute(EvaluationTargets.from_labels(y, classes, weights), outputs) == pytest.approx(
            expected, abs=1e-12
        )
