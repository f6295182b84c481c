"""The merging of each row's two variables while a regression's tube has width zero."""

import numpy as np
import pytest
from helpers import make_regression
from sklearn import svm

import svmqp
from svmqp.backends.smo import constants
from svmqp.backends.smo.active_problem import ActiveProblem


@pytest.fixture
def form_widths(monkeypatch):
    """Record the width of each form that SMO switches to, and let it merge early."""
    widths = []
    set_form = ActiveProblem._set_form

    def record_form(active, form, beta):
        widths.append(form.width)
        set_form(active, form, beta)

    monkeypatch.setattr(constants, "LARGE_FACE", 10)
    monkeypatch.setattr(constants, "MIN_MERGED_SUPPORT_FRACTION", 0)
    monkeypatch.setattr(ActiveProblem, "_set_form", record_form)
    return widths


@pytest.mark.parametrize(
    ("kind", "parameters", "expected_widths"),
    [
        ("svr", {"epsilon": 0.0}, [1]),
        ("svr", {"epsilon": 0.01}, []),
        ("nu-svr", {"nu": 0.8}, [1]),
        ("nu-svr", {"nu": 0.2}, [1, 2]),
    ],
)
def test_merged_variables_reach_libsvms_solution(kind, parameters, expected_widths, form_widths):
    X, y, weights = make_regression(400, 4)
    problem = svmqp.Problem(X, y, 10, svmqp.RBF(0.7), kind=kind, sample_weight=weights, **parameters)
    solution = svmqp.solve(problem, "smo")
    assert form_widths == expected_widths
    assert solution.status == "optimal"
    reference = svm.SVR if kind == "svr" else svm.NuSVR
    expected = reference(C=10, gamma=0.7, tol=1e-7, **parameters).fit(X, y, weights)
    assert solution.outputs == pytest.approx(expected.predict(X), abs=1e-3)


def test_splitting_the_variables_keeps_a_linear_w_consistent(form_widths):
    X, y, _ = make_regression(400, 300)
    solution = svmqp.solve(svmqp.Problem(X, y, 0.1, kind="nu-svr", nu=0.4), "smo")
    assert form_widths == [1, 2]
    assert solution.status == "optimal"
    assert solution.w == pytest.approx(svm.NuSVR(kernel="linear", C=0.1, nu=0.4, tol=1e-7).fit(X, y).coef_[0], abs=1e-4)


def test_merged_variables_without_an_intercept_interpolate(form_widths):
    X, y, _ = make_regression(300, 8)
    solution = svmqp.solve(svmqp.Problem(X, y, 1000, svmqp.RBF(0.5), kind="svr", epsilon=0, intercept=False), "smo")
    assert form_widths == [1]
    assert solution.beta == pytest.approx(np.linalg.solve(svmqp.RBF(0.5)(X, X), y), abs=1e-4)


def test_wide_regression_with_tiny_coefficients_is_certified():
    """Each coef is a millionth of C, so it loses those digits as the sum of two variables that nearly cancel."""
    rng = np.random.default_rng(0)
    X = 30 * rng.normal(size=(40, 3000))
    y = rng.normal(size=len(X))
    solution = svmqp.solve(svmqp.Problem(X, y, 2, kind="nu-svr", nu=0.5), "smo")
    assert solution.status == "optimal"
    interpolant = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean())[0]
    assert solution.w == pytest.approx(interpolant, abs=1e-12)
