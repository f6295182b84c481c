"""Small, ill-conditioned problems whose exact answers are known."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from referee import Referee

import svmqp
from svmqp.kernels.functions import create_kernel
from svmqp.testing import make_overlapping_classes

CASES = json.loads(Path(__file__).with_name("hard_cases.json").read_text())
ROBUST_BACKENDS = ["auto", "smo", "primal", "dual"]
OTHER_BACKENDS = ["newton", "interior", "coordinate", "primal:osqp", "dual:osqp", "dual:clarabel"]


def parametrize_cases(status):
    selected = [case for case in CASES if case["expect"]["status"] == status]
    return pytest.mark.parametrize("case", selected, ids=[case["name"] for case in selected])


def build_problem(case):
    kernel = create_kernel(case["kernel"], case.get("gamma"), case.get("degree"), case.get("coef0"))
    X = np.array(case["X"], dtype=float)
    return svmqp.Problem(X, case["y"], case["C"] or math.inf, kernel, case["sample_weight"])


def compute_exact_objective(solution):
    return Referee(solution.problem).compute_primal(solution.b, solution.w, solution.coef)


@parametrize_cases("optimal")
@pytest.mark.parametrize("backend", ROBUST_BACKENDS)
def test_model_matches_exact_optimum(case, backend):
    expect = case["expect"]
    solution = svmqp.solve(build_problem(case), backend, expect["rel_tol"])
    assert solution.status == "optimal"
    assert solution.certificate.dual <= expect["objective"]
    assert (
        compute_exact_objective(solution)
        <= solution.certificate.primal
        <= expect["objective"] / (1 - expect["rel_tol"])
    )
    if np.any(expect.get("w", 0)):
        assert np.linalg.norm(solution.w - expect["w"]) <= 0.1 * np.linalg.norm(expect["w"])


@parametrize_cases("optimal")
@pytest.mark.parametrize("backend", OTHER_BACKENDS)
def test_bounds_contain_optimum_even_if_backend_is_inaccurate(case, backend):
    problem = build_problem(case)
    expect = case["expect"]
    solution = svmqp.solve(problem, backend, expect["rel_tol"])
    if backend in ("newton", "interior", "coordinate") and not problem.is_linear:
        assert solution.status == "failed"
        return
    assert solution.certificate.dual <= expect["objective"] <= solution.certificate.primal
    assert solution.status == ("optimal" if solution.certificate.gap <= expect["rel_tol"] else "inaccurate")


@parametrize_cases("infeasible")
@pytest.mark.parametrize("backend", ROBUST_BACKENDS)
def test_witness_proves_infeasibility(case, backend):
    problem = build_problem(case)
    solution = svmqp.solve(problem, backend)
    assert solution.status == "infeasible"
    assert solution.witness.min() >= 0
    assert [solution.witness[problem.y == sign].sum() for sign in (-1, 1)] == pytest.approx([1, 1])
    assert (solution.witness * problem.y) @ problem.X == pytest.approx(0, abs=1e-13)
    assert "finite C" in solution.message
    assert re.search(rf"rows? {np.flatnonzero(solution.witness)[0] + 1}\b", solution.message)


@parametrize_cases("refused")
def test_input_error_names_the_cause(case):
    with pytest.raises(svmqp.InputError, match=case["expect"]["message_names"]):
        build_problem(case)


@pytest.mark.parametrize("offset", [1.7e9, 1e10])
def test_large_feature_offset_does_not_change_objective(offset):
    X, y = make_overlapping_classes(20, apart=2)
    near, far = (svmqp.solve(svmqp.Problem(rows, y, C=100)) for rows in (X, X + offset))
    assert far.status == "optimal"
    assert compute_exact_objective(far) <= far.certificate.primal
    assert far.certificate.primal == pytest.approx(near.certificate.primal, rel=2e-6)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("backend", ROBUST_BACKENDS)
def test_class_weight_ratio_of_1e16_is_certified(kernel, backend):
    problem = svmqp.Problem(*make_overlapping_classes(20), kernel=kernel, class_weight={1: 1e8, -1: 1e-8})
    solution = svmqp.solve(problem, backend)
    assert solution.status == "optimal"
    assert compute_exact_objective(solution) <= solution.certificate.primal


def test_problem_beyond_float64_precision_is_inaccurate():
    X, y = make_overlapping_classes(40, 2)
    solution = svmqp.solve(svmqp.Problem(X + 100, y, kernel=svmqp.Polynomial(3, 8.0, 1)))
    assert solution.status == "inaccurate"
    assert compute_exact_objective(solution) <= solution.certificate.primal
    assert "tandardize" in solution.message


@pytest.mark.parametrize("backend", ["smo", "primal", "dual"])
def test_wide_data_is_proved_inseparable_before_the_backend_runs(backend):
    X = np.random.default_rng(0).normal(size=(1100, 330))
    y = np.resize([-1, 1], 1100)
    solution = svmqp.solve(svmqp.Problem(X, y, math.inf), backend)
    assert (solution.status, solution.trace) == ("infeasible", ())
    assert (solution.witness * y) @ X == pytest.approx(0, abs=1e-13)


def test_distinct_rows_are_never_infeasible_under_rbf():
    X, y = make_overlapping_classes(300, 1)
    X = X + np.random.default_rng(0).uniform(0, 1e-3, X.shape)
    solution = svmqp.solve(svmqp.Problem(X, y, math.inf, svmqp.RBF(0.5)), "smo")
    assert solution.status == "inaccurate"
    assert "finite C" in solution.message


@pytest.mark.parametrize("kernel", [svmqp.Linear(), svmqp.Polynomial(2, 1.0, 1), lambda A, B: A @ B.T])
def test_witness_finds_single_mislabelled_row(kernel):
    X, y = make_overlapping_classes(2000, 4, apart=6)
    y[1234] = -1
    X[1234] = X[y > 0].mean(axis=0)
    solution = svmqp.solve(svmqp.Problem(X, y, math.inf, kernel))
    assert solution.status == "infeasible"
    assert solution.witness[1234] > 0


def make_unscaled_problem(scale):
    X, y = make_overlapping_classes(features=2, apart=5)
    return svmqp.Problem(X * [1, scale], y, math.inf, svmqp.Polynomial(2, 1, 1))


def make_thin_margin_problem(distance):
    return svmqp.Problem([[-1], [0], [distance], [1]], [0, 0, 1, 1], math.inf, svmqp.Polynomial(2, 1, 1))


@pytest.mark.parametrize("problem", [make_unscaled_problem(30), make_thin_margin_problem(2**-10)])
def test_small_monomials_separate_the_classes(problem):
    solution = svmqp.solve(problem)
    assert solution.status == "optimal"
    assert solution.predict(problem.X).tolist() == problem.classes[(problem.y > 0).astype(int)].tolist()


@pytest.mark.parametrize("problem", [make_unscaled_problem(1e5), make_thin_margin_problem(2**-32)])
def test_separable_problem_beyond_float64_precision_is_not_reported_infeasible(problem):
    """K's rounding error hides the linear monomials √2 x, with which half the linear objective is feasible."""
    linear = svmqp.solve(svmqp.Problem(problem.X, problem.y, math.inf))
    assert linear.status == "optimal"
    solution = svmqp.solve(problem)
    assert (solution.status, solution.witness) == ("inaccurate", None)
    assert "too thin for float64" in solution.message
    assert solution.certificate.dual <= linear.certificate.primal / 2


def test_explicit_zero_does_not_hide_duplicate_row_with_both_labels():
    X = sp.csr_array(([1.0, 1.0, 0.0, 2.0], [3, 3, 7, 5], [0, 1, 3, 4]), (3, 40))
    assert svmqp.solve(svmqp.Problem(X, [0, 1, 1], math.inf, "rbf")).witness.tolist() == [1, 1, 0]
