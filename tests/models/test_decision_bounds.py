"""Decision bounds contain the optimum's values, for any model that has a certificate."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import compute_outputs
from scipy.spatial.distance import cdist
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmqp
from svmqp.models.decision_bounds import DecisionBounds
from svmqp.testing import PROBLEM_VARIANTS, RandomCase, make_overlapping_classes


class PerturbedBackend(svmqp.Backend):
    """Yields a given β once, with relative noise."""

    kinds = None
    needs_intercept = False

    def __init__(self, noise):
        self.noise = noise

    def candidates(self, task):
        problem = task.problem
        beta = problem.sum_duplicates(svmqp.solve(problem.original).beta)
        beta *= 1 + self.noise * np.random.default_rng(0).normal(size=len(beta))
        yield svmqp.Candidate(beta=problem.form.split_coef(beta), verbatim=True)


def assert_contains(bounds, expected, slack=1e-7):
    lower, upper = bounds
    slack *= np.abs(expected).max()
    assert lower.shape == upper.shape == expected.shape
    assert (lower <= expected + slack).all()
    assert (expected - slack <= upper).all()


def solve_reference(problem):
    solution = svmqp.solve(problem, "dual", tol=1e-12)
    assert solution.certificate.gap < 1e-10
    return solution


@pytest.mark.parametrize(("kind", "intercept"), PROBLEM_VARIANTS)
@pytest.mark.parametrize("seed", range(4))
def test_bounds_contain_the_optimum_for_inexact_answers(kind, intercept, seed):
    case = RandomCase.from_seed(seed, kind, intercept)
    rows = np.vstack([case.X, 1.5 * case.X[::-1] - 0.5 * case.X])
    reference = solve_reference(case.problem)
    for noise in (0.3, 1e-3, 1e-6):
        model = svmqp.solve(case.problem, PerturbedBackend(noise)).model
        assert_contains(model.compute_decision_bounds(rows), reference.decision_function(rows))


@pytest.mark.parametrize("kernel", [svmqp.Linear(), svmqp.RBF(0.5), svmqp.Polynomial(2, 0.5, 1), rbf_kernel])
@pytest.mark.parametrize("options", [{"C": 3}, {"C": math.inf}, {"kind": "nu-svc", "nu": 0.37}, {"kind": "huber"}])
def test_bounds_are_tight_at_a_tight_tolerance(kernel, options):
    X, y = make_overlapping_classes(40, apart=3 if options.get("C") == math.inf else 1.2)
    problem = svmqp.Problem(X, y, kernel=kernel, **options)
    lower, upper = svmqp.solve(problem, "smo", tol=1e-11).model.compute_decision_bounds(X + 0.1)
    assert_contains((lower, upper), solve_reference(problem).decision_function(X + 0.1))
    assert (upper - lower).max() < 1e-2


def test_bounds_cover_every_optimal_intercept():
    """w* = ½, and every b from −½ to ½ is optimal."""
    model = svmqp.solve(svmqp.Problem([[-1], [1]], [0, 1], C=0.25), tol=1e-12).model
    lower, upper = model.compute_decision_bounds([[0], [2]])
    assert lower == pytest.approx([-0.5, 0.5], abs=1e-5)
    assert upper == pytest.approx([0.5, 1.5], abs=1e-5)
    assert model.find_certified_labels([[0.5], [2], [-2]]).tolist() == [False, True, True]


@pytest.mark.parametrize("to_matrix", [np.asarray, sp.csr_array])
def test_bounds_contain_the_optimum_on_centred_features(to_matrix):
    X, y = make_overlapping_classes(40)
    problem = svmqp.Problem(to_matrix(X + 1024), y)
    expected = solve_reference(svmqp.Problem(X, y)).decision_function(X)
    model = svmqp.solve(problem, PerturbedBackend(1e-3)).model
    assert_contains(model.compute_decision_bounds(to_matrix(X + 1024)), expected)


def test_precomputed_kernel_needs_the_diagonal():
    X, y = make_overlapping_classes(30)
    problem = svmqp.Problem(rbf_kernel(X), y, kernel="precomputed")
    model = svmqp.solve(problem, PerturbedBackend(1e-3)).model
    K = rbf_kernel(X + 0.2, X)
    assert_contains(model.compute_decision_bounds(K, np.ones(30)), solve_reference(problem).decision_function(K))
    with pytest.raises(svmqp.InputError, match="pass it as diagonal"):
        model.compute_decision_bounds(K)


def test_saved_model_gives_the_same_bounds(tmp_path):
    X, y = make_overlapping_classes(30)
    solution = svmqp.solve(svmqp.Problem(X, y, kernel="rbf", kind="nu-svc"))
    svmqp.save_model(solution, tmp_path / "saved.model")
    bounds = svmqp.load_model(tmp_path / "saved.model").compute_decision_bounds(X)
    assert np.array_equal(bounds, solution.model.compute_decision_bounds(X))


def test_bad_input_gets_a_message_that_names_the_cause():
    X, y = make_overlapping_classes(20)
    model = svmqp.solve(svmqp.Problem(X, y, kind="svr")).model
    with pytest.raises(svmqp.InputError, match="has no certificate"):
        replace(model, certificate=None).compute_decision_bounds(X)
    with pytest.raises(svmqp.InputError, match="not labels"):
        model.find_certified_labels(X)
    with pytest.raises(svmqp.InputError, match="only for a precomputed kernel"):
        model.compute_decision_bounds(X, np.ones(20))
    conditional = svmqp.solve(svmqp.Problem(X, y, kernel=lambda A, B: -cdist(A, B))).model
    with pytest.raises(svmqp.InputError, match="not positive semi-definite"):
        conditional.compute_decision_bounds(X)


@pytest.fixture(scope="module")
def four_classes():
    y = np.arange(80) % 4
    rng = np.random.default_rng(0)
    return rng.normal(size=(80, 2)) + y[:, None], y, 3 * rng.normal(size=(200, 2))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("SVC", {}),
        ("SVC", {"decision_function_shape": "ovo"}),
        ("SVC", {"break_ties": True}),
        ("SVC", {"kernel": "linear"}),
        ("SVC", {"kernel": rbf_kernel}),
        ("NuSVC", {"nu": 0.63}),
        ("LinearSVC", {"intercept_scaling": 3}),
        ("OneClassSVM", {"nu": 0.33}),
        ("SVR", {}),
        ("LinearSVR", {}),
    ],
)
def test_estimator_bounds_contain_the_optimum(name, parameters, four_classes):
    X, y, rows = four_classes
    loose, tight = (getattr(svmqp, name)(tol=tol, **parameters).fit(X, y) for tol in (1e-2, 1e-11))
    reference = getattr(svm, name)(tol=1e-10, max_iter=10**6, **parameters).fit(X, y)
    assert_contains(loose.compute_decision_bounds(rows), compute_outputs(tight, rows))
    # LIBSVM caches the kernel in float32, so its optimum is less accurate.
    assert_contains(loose.compute_decision_bounds(rows), compute_outputs(reference, rows), slack=1e-5)
    lower, upper = tight.compute_decision_bounds(rows)
    assert np.median(upper - lower) < 1e-2


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("SVC", {"C": 3}),
        ("SVC", {"kernel": "linear", "break_ties": True}),
        ("NuSVC", {"nu": 0.63}),
        ("LinearSVC", {}),
        ("OneClassSVM", {"nu": 0.33}),
    ],
)
def test_audit_certifies_only_labels_that_the_optimum_predicts(name, parameters, four_classes):
    """The optimum is scikit-learn's at a tight tolerance."""
    X, y, rows = four_classes
    optimum = getattr(svm, name)(tol=1e-10, max_iter=10**6, **parameters)
    optimum = make_pipeline(StandardScaler(), optimum).fit(X, y)
    certified_fractions = []
    for tol in (0.9, 1e-2, 1e-6):
        model = make_pipeline(StandardScaler(), getattr(svm, name)(tol=tol, **parameters)).fit(X, y)
        certificate = svmqp.audit(model, X, y)
        assert_contains(certificate.compute_decision_bounds(rows), optimum.decision_function(rows), slack=1e-5)
        is_certified = certificate.find_certified_labels(rows)
        assert np.array_equal(model.predict(rows)[is_certified], optimum.predict(rows)[is_certified])
        certified_fractions.append(is_certified.mean())
    assert certified_fractions[0] < certified_fractions[-1]
    assert certified_fractions[-1] > 0.8


def test_saved_multiclass_model_gives_the_same_bounds(four_classes, tmp_path):
    X, y, rows = four_classes
    estimator = svmqp.SVC().fit(X, np.array(list("abcd"))[y])
    svmqp.save_model(estimator, tmp_path / "saved.model")
    bounds = svmqp.load_model(tmp_path / "saved.model").compute_decision_bounds(rows)
    assert np.array_equal(bounds, estimator.compute_decision_bounds(rows))


def test_deciding_tol_decides_the_remaining_labels():
    X, y = make_overlapping_classes(200)
    problem = svmqp.Problem(X, y, kernel="rbf")
    summary = DecisionBounds(svmqp.solve(problem, PerturbedBackend(1e-4)).model, X).summarize_labels()
    assert 0 < summary.is_certified.sum() < len(y)
    assert f"A tol of about {summary.deciding_tol:.0e}" in str(summary)
    assert svmqp.solve(problem, tol=summary.deciding_tol).model.find_certified_labels(X).all()


def test_compare_checks_differing_predictions_against_the_gaps():
    X, y = make_overlapping_classes(200)
    problem = svmqp.Problem(X, y, kernel="rbf")
    loose = svmqp.solve(problem, PerturbedBackend(0.5))
    tight = svmqp.solve(problem)
    comparison = svmqp.Comparison(problem, {"loose": loose, "tight": tight})
    assert comparison.pairs[0].differing_predictions > 0
    assert comparison.pairs[0].differences_within_gaps is True
    assert "within the gaps" in str(comparison)
    falsified = replace(loose, certificate=tight.certificate)
    assert svmqp.Comparison(problem, {"false": falsified, "tight": tight}).pairs[0].differences_within_gaps is False


def test_predict_and_verify_count_certified_labels(run, tmp_path):
    path = tmp_path / "saved.model"
    assert run("solve moons --kernel rbf --save", path).status == 0
    row_count = len(svmqp.load("moons")[1])
    predicted = json.loads(run("predict --certify --json", path, "moons").out)
    assert (predicted["certified_labels"], predicted["deciding_tol"]) == (row_count, None)
    assert json.loads(run("verify moons --json", path).out)["certified_labels"] == row_count
    assert f"{row_count} labels are proved" in run("verify moons", path).out
