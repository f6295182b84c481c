"""Polynomial kernels that `auto` solves on their monomials."""

import math

import numpy as np
import pytest
from helpers import compute_outputs, make_regression
from sklearn import svm

import svmqp
from svmqp.backends import auto
from svmqp.backends.base import Task
from svmqp.testing import PROBLEM_VARIANTS


@pytest.fixture
def immediate_handover(monkeypatch):
    monkeypatch.setattr(auto, "_HANDOVER_COST_FRACTION", 0)


@pytest.mark.usefixtures("immediate_handover")
@pytest.mark.parametrize(("kind", "reference"), [("svc", svm.SVC), ("svr", svm.SVR), ("nu-svr", svm.NuSVR)])
@pytest.mark.parametrize(("degree", "coef0"), [(2, 0), (3, 2)])
def test_monomials_give_libsvms_model(kind, reference, degree, coef0):
    X, y, _ = make_regression(300, 3)
    X = np.vstack([X, X[:20]])
    y = np.append(y, y[:20])
    y = y * X[:, 0] > 0 if kind == "svc" else y
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    problem = svmqp.Problem(X, y, 1, svmqp.Polynomial(degree, 0.3, coef0), weights, kind=kind)
    solution = svmqp.solve(problem)
    assert (solution.status, solution.methods) == ("optimal", ("smo", "newton"))
    expected = reference(kernel="poly", degree=degree, gamma=0.3, coef0=coef0, tol=1e-7).fit(X, y, weights)
    assert solution.outputs == pytest.approx(compute_outputs(expected, X), abs=1e-3)


@pytest.mark.usefixtures("immediate_handover")
@pytest.mark.parametrize(("kind", "intercept"), PROBLEM_VARIANTS)
def test_monomials_agree_with_the_dual_qp(kind, intercept):
    X, y, _ = make_regression(120, 3)
    targets = {"classification": y > 0, "regression": y}.get(svmqp.problems.kinds.as_kind(kind).task)
    problem = svmqp.Problem(X, targets, kernel=svmqp.Polynomial(3, 0.3, 1), kind=kind, intercept=intercept)
    solution = svmqp.solve(problem)
    assert (solution.status, solution.methods) == ("optimal", ("smo", "newton"))
    assert solution.certificate.primal == pytest.approx(svmqp.solve(problem, "dual").certificate.primal, rel=2e-6)


def test_only_a_costly_smo_solve_is_handed_over():
    X, y, _ = make_regression(1500, 3)
    kernel = svmqp.Polynomial(3, 0.3, 1)
    costly = svmqp.solve(svmqp.Problem(X, y, 1000, kernel, kind="svr"))
    assert (costly.status, costly.methods) == ("optimal", ("smo", "newton"))
    assert costly.counters["pair_steps"] > 0
    assert svmqp.solve(svmqp.Problem(X + 3 * np.sign(y)[:, None], y > 0, 1, kernel)).methods == ("smo",)


@pytest.mark.usefixtures("immediate_handover")
@pytest.mark.parametrize("obstacle", ["negative coef0", "hard margin", "many monomials", "small cache", "time limit"])
def test_monomials_are_not_used_where_they_do_not_apply(obstacle, monkeypatch):
    X, _, _ = make_regression(100, 3)
    degree, coef0 = {"many monomials": (6, 1), "negative coef0": (1, -1)}.get(obstacle, (2, 1))
    kernel = svmqp.Polynomial(degree, 0.3, coef0)
    problem = svmqp.Problem(X, X[:, 0] > 0, math.inf if obstacle == "hard margin" else 1, kernel)
    if obstacle == "time limit":
        monkeypatch.setattr(Task, "has_time_for", lambda task, columns=0, operations=0: columns <= len(X))
    assert svmqp.solve(problem, options={"cache_mb": 0.01 if obstacle == "small cache" else 10}).methods == ("smo",)


@pytest.mark.usefixtures("immediate_handover")
def test_empty_columns_add_no_monomials():
    X, y, _ = make_regression(100, 3)
    kernel = svmqp.Polynomial(3, 0.3, 1)
    solution = svmqp.solve(svmqp.Problem(np.hstack([np.zeros((100, 40)), X]), y, kernel=kernel, kind="svr"))
    assert (solution.status, solution.methods) == ("optimal", ("smo", "newton"))
    assert solution.outputs == pytest.approx(svmqp.solve(svmqp.Problem(X, y, kernel=kernel, kind="svr")).outputs)
