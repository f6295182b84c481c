"""Kinds that a user defines, with no edit to svmqp."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import LeastSquares
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel

import svmqp

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-2, 2, (50, 2))
y = 5 + np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * RANDOM.normal(size=50)
ANY_KERNEL = ["primal", "dual", "smo", "auto"]
LINEAR_ONLY = ["interior", "newton", "coordinate"]


@dataclass(frozen=True)
class Quantile(svmqp.Kind):
    tau: float = 0.5
    name = "quantile"
    task = "regression"

    def variables(self, y, costs):
        return [svmqp.Variable(y, (self.tau - 1) * costs, self.tau * costs)]


@pytest.mark.parametrize("tau", [0.11, 0.5, 0.87])
@pytest.mark.parametrize(("kernel", "backends"), [("rbf", ANY_KERNEL), ("linear", ANY_KERNEL + LINEAR_ONLY)])
def test_quantile_kind_has_a_fraction_tau_of_the_rows_below_it(tau, kernel, backends):
    comparison = svmqp.compare(svmqp.Problem(X, y, 3, kernel, kind=Quantile(tau)), backends, tol=1e-8)
    assert comparison.agree
    for solution in comparison.solutions.values():
        residuals = y - solution.predict(X)
        assert np.mean(residuals < -1e-4) <= tau <= np.mean(residuals < 1e-4)
        pinball = 3 * np.maximum(tau * residuals, (tau - 1) * residuals).sum()
        assert solution.certificate.primal == pytest.approx(solution.certificate.w_norm**2 / 2 + pinball, rel=1e-9)


@pytest.mark.parametrize("backend", ANY_KERNEL + LINEAR_ONLY)
@pytest.mark.parametrize("intercept", [True, False])
def test_linear_least_squares_is_ridge_regression(backend, intercept):
    rows = np.arange(60) % 50
    weights = np.arange(60) % 4
    problem = svmqp.Problem(X[rows], y[rows], 2, sample_weight=weights, kind=LeastSquares(), intercept=intercept)
    solution = svmqp.solve(problem, backend, 1e-9)
    assert solution.status == "optimal"
    reference = Ridge(alpha=0.25, fit_intercept=intercept).fit(X[rows], y[rows], weights)
    assert solution.predict(X) == pytest.approx(reference.predict(X), abs=1e-3)


@pytest.mark.parametrize("backend", ANY_KERNEL)
def test_kernel_least_squares_solves_its_linear_system(backend):
    solution = svmqp.solve(svmqp.Problem(X, y, 2, svmqp.RBF(0.5), kind=LeastSquares()), backend, 1e-10)
    system = np.block([[rbf_kernel(X, gamma=0.5) + np.eye(50) / 4, np.ones((50, 1))], [np.ones(50), 0]])
    assert solution.status == "optimal"
    assert [*solution.beta, solution.b] == pytest.approx(np.linalg.solve(system, [*y, 0]), abs=1e-3)


@pytest.mark.parametrize("backend", ["libsvm", "platt"])
def test_backend_rejects_undeclared_kind(backend):
    solution = svmqp.solve(svmqp.Problem(X, y, kind=Quantile()), backend)
    assert (solution.status, "not quantile" in solution.message) == ("failed", True)


@pytest.mark.parametrize(
    ("variable", "totals", "cause"),
    [
        ({"lo": 0.5}, [0], "lo ≤ 0 ≤ hi"),
        ({"hi": math.inf}, [0], "needs a ridge"),
        ({"ridge": -1}, [0], "0 or more"),
        ({"target": math.nan}, [0], "finite"),
        ({"group": 1}, [0], "groups"),
        ({}, [51], "cannot reach"),
    ],
)
def test_invalid_standard_form_is_rejected(variable, totals, cause):
    class Faulty(Quantile):
        def variables(self, y, costs):
            return [svmqp.Variable(y, -1, 1)._replace(**variable)]

        def totals(self, cost):
            return totals

    with pytest.raises(svmqp.InputError, match=cause):
        svmqp.Problem(X, y, kind=Faulty())
