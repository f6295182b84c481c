import importlib.util
import math

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.svm import SVC, SVR, LinearSVC, NuSVC, NuSVR, OneClassSVM

import svmqp
from svmqp.backends.base import generate_tolerances

needs_intelex = pytest.mark.skipif(importlib.util.find_spec("sklearnex") is None, reason="needs the extra intelex")
parametrize_peers = pytest.mark.parametrize("peer", ["libsvm", pytest.param("intelex", marks=needs_intelex)])
X, y = svmqp.load("moons", rows=80)


@parametrize_peers
@pytest.mark.parametrize("kernel", ["linear", "rbf", svmqp.Polynomial(2, 0.5, 1), lambda A, B: (A @ B.T + 1) ** 2])
def test_agrees_with_dual_on_duplicate_and_weighted_rows(peer, kernel):
    rows = np.r_[0:80, 0:10]
    problem = svmqp.Problem(X[rows], y[rows], kernel=kernel, sample_weight=np.arange(90) % 3)
    comparison = svmqp.compare(problem, [peer, "dual"], tol=1e-5)
    assert comparison.agree, comparison.verdict


@parametrize_peers
@pytest.mark.parametrize(("convert", "empty_columns"), [(np.array, 0), (sp.csr_array, 0), (sp.csr_array, 200)])
def test_hard_margin_far_from_origin_matches_closed_form(peer, convert, empty_columns):
    points = convert(np.c_[np.zeros((4, empty_columns)), [[100.0, 0], [99, 1], [102, 0], [103, 1]]])
    solution = svmqp.solve(svmqp.Problem(points, [0, 0, 1, 1], C=math.inf), peer)
    assert solution.status == "optimal"
    assert [*solution.w[-2:], solution.b] == pytest.approx([1, 0, -101], abs=1e-3)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_untightened_libsvm_returns_sklearn_model_and_claim(kernel):
    solution = svmqp.solve(svmqp.Problem(X + 5, y, kernel=kernel), "libsvm", tol=1e-10, options={"tighten": False})
    reference = SVC(kernel=kernel).fit(X + 5, y)
    assert solution.outputs == pytest.approx(reference.decision_function(X + 5), abs=1e-9)
    assert (solution.status, solution.claims_optimal) == ("inaccurate", True)
    assert solution.counters == {"iterations": reference.n_iter_[0]}


@parametrize_peers
def test_loose_tol_is_tightened_until_optimal(peer):
    assert svmqp.solve(svmqp.Problem(X, y, kernel="rbf"), peer, tol=1e-5, options={"tol": 0.5}).status == "optimal"


def test_iteration_limit_is_reported():
    solution = svmqp.solve(svmqp.Problem(X, y), "libsvm", options={"max_iter": 3})
    assert (solution.status, solution.claim, solution.claims_optimal) == ("inaccurate", "iteration limit", False)


def test_unknown_option_gets_suggestion():
    with pytest.raises(svmqp.InputError, match="did you mean 'shrinking'"):
        svmqp.solve(svmqp.Problem(X, y), "libsvm", options={"shrinkin": False})


def test_invalid_option_value_is_bad_input():
    with pytest.raises(svmqp.InputError, match="cache_size"):
        svmqp.solve(svmqp.Problem(X, y), "libsvm", options={"cache_size": -1})


def build_problem(kind, rows=slice(None), convert=np.array, **options):
    """Rows away from the origin, and targets away from zero, so that a wrong intercept shows."""
    targets = {"svr": 7 + np.sin(3 * X[:, 0]), "nu-svr": 7 + np.sin(3 * X[:, 0])}.get(kind, y)
    return svmqp.Problem(convert(X[rows] + 2), None if kind == "one-class" else targets[rows], kind=kind, **options)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize(
    ("kind", "estimator"), [("nu-svc", NuSVC), ("svr", SVR), ("nu-svr", NuSVR), ("one-class", OneClassSVM)]
)
def test_each_kind_matches_sklearn_model(kind, estimator, kernel):
    problem = build_problem(kind, kernel=kernel)
    solution = svmqp.solve(problem, "libsvm", options={"tighten": False})
    reference = estimator(kernel=kernel).fit(problem.X, problem.y)
    outputs = getattr(reference, "decision_function", reference.predict)(problem.X)
    assert solution.outputs == pytest.approx(outputs, abs=1e-9)
    assert solution.adjustments == ()


@parametrize_peers
@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("kind", ["nu-svc", "svr", "nu-svr", "one-class"])
def test_each_kind_agrees_with_dual_on_duplicate_and_weighted_rows(peer, kind, kernel, trace):
    problem = build_problem(kind, np.r_[0:80, 0:10], kernel=kernel, sample_weight=np.arange(90) % 3)
    solution = svmqp.solve(problem, peer, tol=1e-5, trace=trace)
    dual = svmqp.solve(problem, "dual")
    if (peer, kind) == ("intelex", "one-class"):
        assert solution.status == "failed"
        assert "not one-class" in solution.message
    else:
        assert solution.status == "optimal", solution.message
        assert solution.certificate.primal == pytest.approx(dual.certificate.primal, rel=2e-5)


def test_tolerance_scales_with_tiny_targets():
    problem = svmqp.Problem(X, 1e-9 * np.sin(3 * X[:, 0]), C=1e-9, kind="svr", epsilon=1e-10, kernel="rbf")
    assert svmqp.solve(problem, "libsvm", tol=1e-5).status == "optimal"


@pytest.mark.parametrize(("kind", "loss"), [("svc", "hinge"), ("squared-svc", "squared_hinge")])
def test_untightened_liblinear_returns_sklearn_model(kind, loss):
    solution = svmqp.solve(svmqp.Problem(X, y, kind=kind, intercept=False), "liblinear", options={"tighten": False})
    reference = LinearSVC(loss=loss, fit_intercept=False, random_state=0).fit(X, y)
    assert solution.w.tolist() == reference.coef_[0].tolist()


@pytest.mark.parametrize("options", [{}, {"tol": 0.5}])
@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
@pytest.mark.parametrize("kind", ["svc", "squared-svc"])
def test_liblinear_agrees_with_the_dual(kind, convert, options):
    problem = build_problem(kind, np.r_[0:80, 0:10], convert, intercept=False, sample_weight=np.arange(90) % 3)
    comparison = svmqp.compare(problem, ["liblinear", "dual"], options={"liblinear": options})
    assert comparison.agree, comparison.verdict


def test_liblinear_solves_a_hard_margin():
    problem = svmqp.Problem([[2.0, 1], [-2, 1], [3, 0]], [1, 0, 1], C=math.inf, intercept=False)
    assert svmqp.solve(problem, "liblinear").w == pytest.approx([0.5, 0], abs=1e-4)


def test_liblinear_refuses_intercept():
    assert "intercept=False" in svmqp.solve(svmqp.Problem(X, y), "liblinear").message


def test_generate_tolerances_starts_loose_and_stops_at_minimum():
    assert list(generate_tolerances(2e-3, True, iter([10, 4, None]).__next__)) == pytest.approx(
        [1, 0.1, 0.01, 2e-3, 2e-4, 5e-5]
    )
    assert list(generate_tolerances(1e-12, False, lambda: 1000)) == [1e-12, 1e-14]


def test_iterations_exclude_fits_at_looser_tolerances():
    solution = svmqp.solve(svmqp.Problem(X, y, kernel="rbf"), "libsvm", trace=True)
    reference = SVC(tol=solution.claim_tolerance).fit(X, y)
    assert len(solution.trace) > 2
    assert solution.counters == {"iterations": reference.n_iter_[0]}
