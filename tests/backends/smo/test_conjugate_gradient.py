"""Kernels near the identity, where SMO moves every variable at once."""

import numpy as np
import pytest
from sklearn import svm

import svmqp
from svmqp.backends.smo import constants
from svmqp.kernels.gram import Gram

ROWS = 1200


def make_rows_with_near_duplicates(features=6):
    random = np.random.default_rng(0)
    X = random.normal(size=(ROWS, features))
    X[:100] = X[100:200] + 0.01 * random.normal(size=(100, features))
    return X, X[:, 0] + random.normal(size=ROWS) - 0.5


@pytest.mark.parametrize("copies", [1, 3, 1000, 20_000])
def test_off_diagonal_mass_counts_duplicates_of_isolated_rows(copies):
    X = 10.0 * (np.arange(60_000 if copies > 3 else 6000) // copies)[:, None]
    assert Gram(svmqp.RBF(1), X).off_diagonal_mass == pytest.approx(copies - 1, rel=0.02, abs=1e-9)


@pytest.mark.parametrize(("features", "gamma"), [(6, 3.0), (200, 0.02)], ids=["float32", "float64"])
@pytest.mark.parametrize(
    ("kind", "peer", "parameters"),
    [
        ("svc", svm.SVC, {"C": 100}),
        ("svc", svm.SVC, {"C": 1}),
        ("svr", svm.SVR, {"C": 2, "epsilon": 0.3}),
        ("nu-svr", svm.NuSVR, {"C": 2, "nu": 0.6}),
        ("nu-svc", svm.NuSVC, {"nu": 0.4}),
        ("one-class", svm.OneClassSVM, {"nu": 0.2}),
    ],
)
def test_gradient_steps_reach_the_model_of_libsvm(kind, peer, parameters, features, gamma):
    X, target = make_rows_with_near_duplicates(features)
    y = None if kind == "one-class" else target if "svr" in kind else target > 0
    solution = svmqp.solve(svmqp.Problem(X, y, kernel=svmqp.RBF(gamma), kind=kind, **parameters), "smo", tol=1e-10)
    assert solution.status == "optimal"
    assert solution.counters["gradient_steps"] > 0
    reference = peer(gamma=gamma, tol=1e-9, **parameters).fit(X, y)
    expected = reference.predict(X) if "svr" in kind else reference.decision_function(X)
    assert solution.decision_function(X) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("C", [3.0, np.inf])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("kind", ["svc", "squared-svc"])
def test_the_identity_has_its_closed_form(kind, intercept, C):
    y = np.where(np.arange(ROWS) % 3, 1.0, -1.0)
    problem = svmqp.Problem(np.arange(ROWS)[:, None], y, C, svmqp.RBF(1000), kind=kind, intercept=intercept)
    solution = svmqp.solve(problem, "smo")
    ridge = 1 / (2 * C) if kind == "squared-svc" else 0
    assert solution.status == "optimal"
    assert solution.beta == pytest.approx((y - y.mean() * intercept) / (1 + ridge), abs=1e-5)
    assert solution.counters["pair_steps"] == 0


def test_optimum_is_the_same_without_a_cache_and_after_gradient_steps_are_disabled(monkeypatch):
    X, target = make_rows_with_near_duplicates()
    problem = svmqp.Problem(X, target > 0, 100, svmqp.RBF(3.0))
    baseline = svmqp.solve(problem, "smo")
    uncached = svmqp.solve(problem, "smo", options={"cache_mb": 0.01})
    monkeypatch.setattr(constants, "MAX_GRADIENT_STEPS", 1)
    interrupted = svmqp.solve(problem, "smo")
    assert interrupted.counters["gradient_steps"] == 2
    for other in (uncached, interrupted):
        assert other.status == "optimal"
        assert other.certificate.primal == pytest.approx(baseline.certificate.primal, rel=2e-6)
