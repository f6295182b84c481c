"""A certified solution is accurate enough to predict like the optimum."""

from unittest.mock import Mock

import numpy as np
import pytest
from sklearn import svm
from sklearn.datasets import load_digits, make_friedman1
from sklearn.model_selection import cross_val_score

import svmqp
from svmqp.kernels.gram import Gram
from svmqp.testing import make_overlapping_classes

SIX_ROWS = [[-2, -1], [-1, -1], [-1, -2], [1, 1], [1, 2], [2, 1]], [1, 1, 1, 2, 2, 2]
DIGITS = load_digits(return_X_y=True)


def split_digits(rows_per_class, classes=range(10)):
    X, y = DIGITS
    train = np.concatenate([np.flatnonzero(y == label)[:rows_per_class] for label in classes])
    test = np.setdiff1d(np.flatnonzero(np.isin(y, classes)), train)
    return X[train], y[train], X[test]


def test_batch_returns_exact_multipliers_for_small_problem():
    model = svmqp.SVC(kernel="linear").fit(*SIX_ROWS)
    np.testing.assert_allclose(model.dual_coef_, [[-0.25, 0.25]], rtol=1e-13)


@pytest.mark.parametrize("backend", ["auto", "smo", "newton", "interior", "coordinate"])
def test_driver_returns_exact_multipliers_for_small_problem(backend):
    solution = svmqp.solve(svmqp.Problem(*SIX_ROWS), backend)
    np.testing.assert_allclose(solution.alpha, [0, 0.25, 0, 0.25, 0, 0], atol=1e-13)


@pytest.mark.parametrize("kind", ["svc", "nu-svc", "svr", "nu-svr", "one-class"])
def test_free_support_vectors_lie_on_the_margin_to_rounding_accuracy(kind):
    X, y = make_overlapping_classes(60)
    targets = {"svr": X[:, 0] + y, "nu-svr": X[:, 0] + y, "one-class": None}.get(kind, y)
    solution = svmqp.solve(svmqp.Problem(X, targets, kind=kind, kernel="rbf"))
    free_outputs = solution.outputs[solution.free]
    if kind in ("svr", "nu-svr"):
        errors = np.abs(free_outputs - targets[solution.free]) - solution.found.get("epsilon", 0.1)
    else:
        errors = np.abs(free_outputs) - (kind != "one-class")
    assert len(errors) > 2
    assert np.abs(errors).max() < 1e-11


def test_qp_backends_are_not_finished_by_smo():
    problem = svmqp.Problem(*make_overlapping_classes(60), kernel="rbf")
    adjustment = "solved for the free multipliers exactly"
    assert adjustment in svmqp.solve(problem, "smo").adjustments
    assert adjustment not in svmqp.solve(problem, "dual").adjustments


@pytest.mark.parametrize(
    ("estimator", "parameters", "rows_per_class"),
    [
        ("SVC", {"gamma": 0.05}, 20),
        ("SVC", {"gamma": 0.1, "C": 10}, 20),
        ("SVC", {"gamma": 0.05}, 120),
        ("NuSVC", {"gamma": 0.05}, 20),
    ],
)
def test_near_identity_kernel_predicts_like_libsvm_at_tight_tolerance(estimator, parameters, rows_per_class):
    X, y, test_rows = split_digits(rows_per_class)
    expected = getattr(svm, estimator)(tol=1e-13, **parameters).fit(X, y).predict(test_rows)
    predicted = getattr(svmqp, estimator)(**parameters).fit(X, y).predict(test_rows)
    assert np.mean(predicted != expected) < 0.01


@pytest.mark.parametrize("C", [1, 10])
def test_near_identity_kernel_resolves_b_on_face_too_large_to_factor(C):
    X = np.random.default_rng(0).normal(size=(1500, 40))
    y = np.resize([-1, 1], len(X))
    expected = svm.SVC(C=C, gamma=0.7, tol=1e-13).fit(X, y).intercept_[0]
    assert 1e-13 < abs(expected) < 1e-7
    assert svmqp.solve(svmqp.Problem(X, y, C, svmqp.RBF(0.7))).b == pytest.approx(expected, rel=0.01, abs=0)


def test_grid_search_scores_equal_those_of_separate_classifiers():
    X, y, _ = split_digits(20, range(5))
    search = svmqp.GridSearchCV(svmqp.SVC(), {"C": [0.5, 1, 10], "gamma": [0.001, 0.05]}, cv=4).fit(X, y)
    expected = [cross_val_score(svmqp.SVC(**each), X, y, cv=4).mean() for each in search.cv_results_["params"]]
    assert search.cv_results_["mean_test_score"] == pytest.approx(expected, abs=1e-12)


def test_grid_search_scores_equal_those_of_separate_regressors():
    X, y = make_friedman1(100, 5, random_state=0)
    search = svmqp.GridSearchCV(svmqp.SVR(gamma=1), {"C": [1, 10, 100]}, cv=4).fit(X, y)
    expected = [cross_val_score(svmqp.SVR(gamma=1, C=C), X, y, cv=4).mean() for C in (1, 10, 100)]
    assert search.cv_results_["mean_test_score"] == pytest.approx(expected, abs=1e-11)


def test_long_pass_in_extended_precision_is_not_repeated_for_refinement(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 4))
    y = rng.random(3000) < 1 / (1 + np.exp(-X[:, 0]))
    X[:3, :3] += 300 * np.eye(3)
    compute_extended_matvec = Mock(wraps=Gram.compute_extended_matvec)
    monkeypatch.setattr(Gram, "compute_extended_matvec", lambda *arguments: compute_extended_matvec(*arguments))
    assert svmqp.solve(svmqp.Problem(X, y, C=200, kernel=svmqp.Polynomial(3, 0.05, 1))).status == "optimal"
    assert compute_extended_matvec.call_count == 1
