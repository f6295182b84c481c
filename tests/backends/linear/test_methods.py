"""The linear methods on every variant of the standard form, against the primal QP, which shares no code with them."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import LeastSquares
from sklearn.linear_model import Ridge

import svmqp
from svmqp.backends.linear.central_path import NormalEquations
from svmqp.backends.linear.interior_point import (
    ScreenedProblem,
    is_strictly_feasible,
    select_smallest_residuals,
    subsample_form,
)
from svmqp.backends.linear.rows import RowMatrix
from svmqp.problems.kinds.base import Variable
from svmqp.testing import make_overlapping_classes

METHODS = ["newton", "interior", "coordinate"]


@dataclass(frozen=True)
class Quantile(svmqp.Kind):
    name = "quantile"
    task = "regression"

    def variables(self, y, costs):
        return [Variable(y, -0.2 * costs, 0.8 * costs)]


@dataclass(frozen=True)
class Huber(svmqp.Kind):
    name = "huber"
    task = "regression"

    def variables(self, y, costs):
        return [Variable(y, -costs, costs, ridge=1 / costs)]


@dataclass(frozen=True)
class Censored(svmqp.Kind):
    """Every third target is only a lower bound, so one of its two boxes is a point."""

    name = "censored"
    task = "regression"

    def variables(self, y, costs):
        return [Variable(y, 0, costs), Variable(y, -costs * (np.arange(len(y)) % 3 > 0), 0)]


FORMS = {
    "svc": {},
    "hard": {"C": math.inf},
    "svc through the origin": {"intercept": False},
    "squared": {"kind": "squared-svc"},
    "squared through the origin": {"kind": "squared-svc", "intercept": False},
    "nu-svc": {"kind": "nu-svc", "nu": 0.7},
    "one-class": {"kind": "one-class", "nu": 0.2},
    "svr": {"kind": "svr", "epsilon": 0.3},
    "svr through the origin": {"kind": "svr", "intercept": False},
    "nu-svr": {"kind": "nu-svr", "nu": 0.4},
    "quantile": {"kind": Quantile()},
    "censored": {"kind": Censored()},
    "huber": {"kind": Huber()},
}


def build_problem(form_name, rows=80, features=4, is_sparse=False, **overrides):
    options = FORMS[form_name] | overrides
    X, y = make_overlapping_classes(rows, features, apart=4 if form_name == "hard" else 0.8)
    X = sp.csr_array(X * (np.abs(X) > 1.3)) / 4 if is_sparse else X / 2
    rng = np.random.default_rng(1)
    kind = str(options.get("kind"))
    if kind in ("svr", "nu-svr", "quantile", "censored", "huber"):
        y = X @ rng.normal(size=features) + 1 + rng.normal(size=rows) / 2
    if kind == "one-class":
        X = abs(X)
        y = None
    return svmqp.Problem(X, y, sample_weight=rng.choice([0.5, 1, 2], rows), **options)


def assert_agrees_with_the_primal_qp(solution):
    reference = svmqp.solve(solution.problem, "primal")
    assert (solution.status, reference.status) == ("optimal", "optimal")
    assert svmqp.Comparison(solution.problem, {"actual": solution, "reference": reference}).agree


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("form_name", FORMS)
@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
def test_method_agrees_with_primal_qp(method, form_name, is_sparse):
    assert_agrees_with_the_primal_qp(
        svmqp.solve(build_problem(form_name, 80, 40 if is_sparse else 4, is_sparse), method)
    )


@pytest.mark.parametrize("method", METHODS)
def test_unbounded_variables_give_ridge_regression(method):
    X, y = make_overlapping_classes()
    solution = svmqp.solve(svmqp.Problem(X, y + 2, C=0.125, kind=LeastSquares()), method, 1e-10)
    expected = Ridge(alpha=4).fit(X, y + 2)
    assert solution.status == "optimal"
    assert [*solution.w, solution.b] == pytest.approx([*expected.coef_, expected.intercept_], abs=1e-4)


@pytest.mark.parametrize("form_name", ["svc", "svc through the origin", "nu-svc", "nu-svr"])
@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
def test_normal_equations_match_dense_solve(form_name, is_sparse):
    problem = build_problem(form_name, 30, 20, is_sparse)
    form = problem.form
    rng = np.random.default_rng(0)
    X = problem.X.toarray() if is_sparse else problem.X
    A = np.column_stack([X[form.rows], form.groups[:, None] == np.arange(len(form.totals))])
    D = rng.uniform(0.1, 9, len(A))
    rhs = rng.normal(size=A.shape[1])
    expected = np.linalg.solve(A.T @ (D[:, None] * A) + np.diag(np.arange(A.shape[1]) < 20), rhs)
    assert NormalEquations(RowMatrix.from_matrix(problem.X), form, D).solve(rhs) == pytest.approx(expected)


SCREENED_FORMS = ["svc", "svc through the origin", "nu-svc", "one-class", "svr", "nu-svr", "quantile"]


@pytest.mark.parametrize("form_name", SCREENED_FORMS)
def test_screening_preserves_objective_until_residual_changes_sign(form_name):
    problem = build_problem(form_name, 200)
    X = problem.X
    form = problem.form
    rng = np.random.default_rng(0)

    def compute_residuals(X, form, w):
        return form.targets - (X @ w)[form.rows] - np.array([0.3, -0.2])[form.groups]

    def compute_loss(X, form, w):
        r = compute_residuals(X, form, w)
        return np.maximum(form.lo * r, form.hi * r).sum()

    w = rng.normal(size=4)
    screened = ScreenedProblem(
        X, form, compute_residuals(X, form, w), select_smallest_residuals(compute_residuals(X, form, w), 30)
    )
    assert len(screened.form.targets) <= 31 + 4
    assert not screened.find_violations(compute_residuals(X, form, w + 1e-3)).any()
    assert compute_loss(screened.X, screened.form, w + 1e-3) == pytest.approx(
        compute_loss(X, form, w + 1e-3), rel=1e-12
    )
    assert screened.find_violations(compute_residuals(X, form, -w)).any()
    assert compute_loss(screened.X, screened.form, -w) < compute_loss(X, form, -w)

    at_bounds = np.where(compute_residuals(screened.X, screened.form, w) > 0, screened.form.hi, screened.form.lo)
    assert X.T @ form.sum_by_row(screened.expand_beta(at_bounds)) == pytest.approx(screened.X.T @ at_bounds)


@pytest.mark.parametrize("form_name", SCREENED_FORMS)
def test_interior_certifies_large_problem_from_screened_rows(form_name, monkeypatch):
    sizes = []
    original = NormalEquations.__init__
    monkeypatch.setattr(
        NormalEquations, "__init__", lambda self, X, *rest: sizes.append(len(X.starts)) or original(self, X, *rest)
    )
    assert svmqp.solve(build_problem(form_name, 20_000, 3), "interior").status == "optimal"
    assert 0 < max(sizes) < 10_000


def test_subsample_preserves_bound_sums():
    form = build_problem("svc").form
    sample = subsample_form(form, np.arange(11))
    assert (sample.lo.sum(), sample.hi.sum()) == pytest.approx((form.lo.sum(), form.hi.sum()))
    assert is_strictly_feasible(sample)
    assert not is_strictly_feasible(subsample_form(form, np.flatnonzero(form.hi)))


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("constant", [1.0, -30.0, 0.01])
@pytest.mark.parametrize("kind", ["svc", "squared-svc"])
def test_constant_column_costs_under_twice_the_reads_of_an_intercept(kind, constant, is_sparse):
    X = sp.random_array((600, 1500), density=0.01, format="csr", rng=0)
    y = X @ np.random.default_rng(0).normal(size=1500) > 1
    padded = sp.hstack([X, np.full((600, 1), constant)], format="csr")
    problem = svmqp.Problem(padded if is_sparse else padded.toarray(), y, kind=kind, intercept=False)
    solution = svmqp.solve(problem, "coordinate")
    with_intercept = svmqp.solve(svmqp.Problem(X, y, kind=kind), "coordinate")
    assert solution.status == "optimal"
    assert solution.counters["values_read"] < 2 * with_intercept.counters["values_read"]
    assert solution.certificate.primal == pytest.approx(svmqp.solve(problem, "dual").certificate.primal, rel=2e-6)


@pytest.mark.parametrize(
    ("rows", "constant"), [([[1, 2], [0, 2]], 2), ([[1, 2], [2, 0]], 0), ([[0, 0], [0, 2]], 0), ([[1, 2], [1, 3]], 0)]
)
@pytest.mark.parametrize("form", [np.array, sp.csr_array])
def test_find_constant_last_column(rows, constant, form):
    assert RowMatrix.from_matrix(form(rows, dtype=float)).find_constant_last_column() == constant
