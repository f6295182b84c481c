"""With balanced classes and a nearly diagonal K, an intercept far below 1e-16 decides the labels."""

from itertools import combinations

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

import svmqp
from svmqp.kernels.sparse_cache import NEGLIGIBLE_VALUE
from svmqp.solving.batch.smo import SMOBatch
from svmqp.solving.multiclass import build_training_set
from svmqp.solving.options import SolverOptions
from svmqp.utils.parallel.deadline import Deadline

DIGITS, LABELS = load_digits(return_X_y=True)


def select_rows(rows_per_class, classes):
    return np.concatenate([np.flatnonzero(label == LABELS)[:rows_per_class] for label in classes])


def compute_first_order_intercept(X, signs, gamma, C):
    """Solve Σ y α = 0, where α = min(C, 1 − y (b + E y)) and E is K without its diagonal."""
    E = np.exp(-gamma * cdist(X, X, "sqeuclidean"))
    np.fill_diagonal(E, 0)
    outputs = E @ signs
    limit = 2 * np.abs(outputs).max()
    return brentq(lambda b: signs @ np.minimum(C - 1, -signs * (b + outputs)), -limit, limit, xtol=1e-300)


@pytest.mark.parametrize("backend", ["auto", "smo"])
@pytest.mark.parametrize("C", [1, 10])
@pytest.mark.parametrize(("rows_per_class", "gamma"), [(20, 0.3), (150, 0.5)])
def test_intercept_has_small_relative_error(rows_per_class, gamma, C, backend):
    rows = select_rows(rows_per_class, [3, 8])
    X, signs = DIGITS[rows], np.where(LABELS[rows] == 8, 1.0, -1.0)
    expected = compute_first_order_intercept(X, signs, gamma, C)
    solution = svmqp.solve(svmqp.Problem(X, signs, kernel=svmqp.RBF(gamma), C=C), backend)
    estimator = svmqp.SVC(gamma=gamma, C=C, backend=backend).fit(X, signs)
    assert 0 < abs(expected) < 1e-16
    assert solution.status == "optimal"
    np.testing.assert_allclose([solution.b, estimator.intercept_[0]], expected, rtol=1e-6)


def test_intercept_includes_the_values_that_a_sparse_cache_omits():
    X = (10 * np.arange(1200) + np.random.default_rng(0).random(1200))[:, None]
    signs = np.repeat([1.0, -1.0], 600)
    expected = compute_first_order_intercept(X, signs, 1.0, 10)
    assert 0 < abs(expected) < NEGLIGIBLE_VALUE
    solution = svmqp.solve(svmqp.Problem(X, signs, kernel=svmqp.RBF(1), C=10))
    np.testing.assert_allclose(solution.b, expected, rtol=1e-6)


@pytest.mark.parametrize("gamma", [0.15, 0.3])
def test_multiclass_labels_are_the_optimum_labels(gamma):
    rows = select_rows(20, range(10))
    X, y, X_test = DIGITS[rows], LABELS[rows], DIGITS[-300:]
    K_test = np.exp(-gamma * cdist(X_test, X, "sqeuclidean"))
    votes = np.zeros((len(X_test), 10))
    for negative, positive in combinations(range(10), 2):
        signs = 1.0 * (y == positive) - (y == negative)
        is_in_pair = signs != 0
        values = K_test @ signs + compute_first_order_intercept(X[is_in_pair], signs[is_in_pair], gamma, 10)
        votes[:, positive] += values > 0
        votes[:, negative] += values < 0
    np.testing.assert_array_equal(svmqp.SVC(gamma=gamma, C=10).fit(X, y).predict(X_test), votes.argmax(axis=1))


@pytest.mark.parametrize("gamma", [0.3, 1.0])
def test_batch_certifies_without_fallback(gamma):
    rows = select_rows(20, range(4))
    training_set = build_training_set(DIGITS[rows], LABELS[rows], C=10, kernel=svmqp.RBF(gamma))
    batch = SMOBatch(training_set, [(training_set.kind, 10.0)], SolverOptions())
    batch.solve(Deadline())
    assert batch.gaps.max() <= 1e-6
