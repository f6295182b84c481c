"""The parts of Newton's method, against dense algebra, since a later iteration or method could hide their faults."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.svm import LinearSVC

import svmqp
from svmqp.backends.linear import newton
from svmqp.backends.linear.hessian import (
    Hessian,
    estimate_update_cost,
    solve_conjugate_gradient,
    update_hessian,
    update_hessian_in_parallel,
)
from svmqp.backends.linear.newton_subproblem import build_subproblem
from svmqp.backends.linear.rows import RowMatrix
from svmqp.testing import make_overlapping_classes


def build_inputs(is_sparse, kind="nu-svr"):
    """Rows of very different lengths, so that sparse ones are summed both by loops and by BLAS."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 40)) * (rng.random((300, 40)) < rng.choice([0.03, 0.6], (300, 1)))
    problem = svmqp.Problem(sp.csr_array(X) if is_sparse else X, rng.integers(2, size=300), kind=kind)
    form = problem.form
    A = np.column_stack([X[form.rows], form.groups[:, None] == np.arange(len(form.totals))])
    return RowMatrix.from_matrix(problem.X), form, A, rng


@pytest.mark.parametrize("is_parallel", [False, True])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_updated_hessian_matches_dense_product(is_sparse, is_parallel):
    rows, form, A, rng = build_inputs(is_sparse)
    H = Hessian.allocate(A.shape[1], len(A))
    all_indices = np.arange(len(A))
    weights = np.zeros(len(A))
    rebuilds = []
    for changed_fraction, nonzero_fraction in [(1, 0.9), (0.05, 0.5), (0.3, 0.5), (1, 0.05), (0.02, 1)]:
        new_weights = rng.uniform(1, 2, len(A)) * (rng.random(len(A)) < nonzero_fraction)
        weights = np.where(rng.random(len(A)) < changed_fraction, new_weights, weights)
        rebuilds.append(estimate_update_cost(H, rows, form, all_indices, weights)[1])
        if is_parallel:
            update_hessian_in_parallel(H, rows, form, all_indices, weights)
        else:
            update_hessian(H, rows, form, all_indices, weights, rebuilds[-1])
        assert np.triu(H.outer_products) == pytest.approx(np.triu(A.T @ (weights[:, None] * A)), abs=1e-10)
    assert rebuilds == [True, False, False, True, False]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_conjugate_gradient_reduces_residual(is_sparse):
    rows, form, A, rng = build_inputs(is_sparse)
    weights = 1.0 * (rng.random(len(A)) < 0.3)
    diagonal = 1.0 * (np.arange(A.shape[1]) < 40)
    matrix = np.diag(diagonal) + 5 * A.T @ (weights[:, None] * A)
    rhs = rng.normal(size=A.shape[1])
    step = rhs.copy()
    assert solve_conjugate_gradient(rows, form, np.arange(len(A)), weights, 5.0, diagonal, step, 100) < 20
    assert np.linalg.norm(matrix @ step - rhs) < 0.15 * np.linalg.norm(rhs)


def test_large_hessian_gives_the_same_stationary_model_on_any_thread_count(monkeypatch):
    calls = []
    monkeypatch.setattr(
        newton, "update_hessian_in_parallel", lambda *args: calls.append(update_hessian_in_parallel(*args))
    )
    rng = np.random.default_rng(0)
    X = rng.normal(size=(7000, 400)) * np.geomspace(1, 0.01, 400)
    y = X.sum(axis=1) + 10 * rng.normal(size=len(X)) > 0
    problem = svmqp.Problem(X, y, kind="squared-svc", intercept=False)
    serial, parallel = (svmqp.solve(problem, "newton", threads=count) for count in (1, 3))
    assert calls
    assert np.array_equal(serial.w, parallel.w)
    signs = np.where(y, 1.0, -1.0)
    loss_gradient = -2 * (signs * np.maximum(1 - signs * (X @ serial.w), 0)) @ X
    assert np.linalg.norm(serial.w + loss_gradient) < 1e-4  # the objective is 1-strongly convex: this bounds ‖w − w*‖


def test_subproblem_omits_only_variables_that_stay_at_bounds():
    form = svmqp.Problem(np.eye(7), [1, 1, 1, 1, 1, 1, 0]).form
    beta = np.array([0, 0, 0, 1, 0, 0, 0.0])
    residuals = np.array([-3, -0.5, -3, 3, 3, -3, 3])
    residual_changes = np.array([0, 0, 2.5, 0, 0, 0, 0])
    hessian_weights = np.array([0, 0, 0, 0, 0, 1.0, 0])
    subproblem = build_subproblem(form, np.ones(7), 2.0, beta, beta, residuals, residual_changes, 1.0, hessian_weights)
    assert subproblem.active.tolist() == [1, 2, 4, 5]  # near zero; large change; wrong bound; in the Hessian
    assert subproblem.unclipped.tolist() == [-1, -6, 6, -6]


def test_squared_hinge_matches_liblinear_in_few_steps():
    X, y = make_overlapping_classes(3000, 20)
    solution = svmqp.solve(svmqp.Problem(X, y, kind="squared-svc", intercept=False), "newton")
    assert solution.w == pytest.approx(LinearSVC(fit_intercept=False, tol=1e-10).fit(X, y).coef_[0], abs=1e-5)
    assert solution.counters["newton_steps"] <= 8


@pytest.mark.parametrize("kind", ["svc", "squared-svc", "nu-svr"])
def test_wide_problem_uses_conjugate_gradient(kind):
    X = sp.random_array((1000, 4000), density=0.005, format="csr", rng=0)
    solution = svmqp.solve(svmqp.Problem(X, np.arange(1000) % 2, kind=kind), "newton")
    assert solution.status == "optimal"
    assert solution.counters["conjugate_gradients"] > solution.counters["newton_steps"]


@pytest.mark.parametrize("C", [1e-6, 1e-2, 1e2, 1e5])
@pytest.mark.parametrize("kind", ["svc", "squared-svc", "svr"])
def test_unscaled_real_data_is_certified_at_any_cost(kind, C):
    X, y = svmqp.load("progression" if kind == "svr" else "wdbc")
    assert svmqp.solve(svmqp.Problem(X, y, C, kind=kind), "newton").status == "optimal"


def test_warm_path_takes_fewer_steps_than_cold_solves():
    problem = svmqp.Problem(*make_overlapping_classes(2000, 20), kind="squared-svc")
    Cs = 2.0 ** np.arange(-6, 4)
    warm = svmqp.solve_path(problem, Cs, "newton")
    cold = [svmqp.solve(problem.with_C(C), "newton") for C in Cs]
    assert {solution.status for solution in warm} == {"optimal"}
    assert sum(s.counters["newton_steps"] for s in warm) < 0.7 * sum(s.counters["newton_steps"] for s in cold)


@pytest.mark.parametrize("digit", range(10))
def test_squared_hinge_is_certified_after_every_hessian_weight_falls(digit):
    """The last σ divides the weights by 1e13. For the digit 0, an updated Hessian would then be indefinite."""
    X, y = svmqp.load("digits")
    problem = svmqp.Problem(6 * X[:400, 18:46:2], y[:400] == digit, C=10, kind="squared-svc", intercept=False)
    assert svmqp.solve(problem, "newton").status == "optimal"
