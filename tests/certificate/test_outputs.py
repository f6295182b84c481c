"""The kernel evaluator's shortcuts for rows far beyond the margin, against outputs from SciPy's distances."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.spatial.distance import cdist
from sklearn.svm import SVC

import svmqp
from svmqp.certificate import outputs
from svmqp.problems.presolve import PresolvedProblem

MAX_FLOAT64_ERROR = 1e-9


@pytest.fixture(autouse=True)
def screen_small_problems(monkeypatch):
    monkeypatch.setattr(outputs, "_MIN_SCREENED_NANOSECONDS", 0.0)


def make_classes(feature_count, seed):
    rng = np.random.default_rng(seed)
    y = np.resize([-1.0, 1.0], 900)
    X = rng.normal(size=(900, feature_count)) * (rng.random((900, feature_count)) < 5 / feature_count)
    X[:, 0] += 2 * y
    X[7, 1] = 1e3
    return X, y, np.exp(-0.05 * cdist(X, X, "sqeuclidean"))


@pytest.mark.parametrize("feature_count", [5, 300])
@pytest.mark.parametrize("seed", range(3))
def test_errors_cover_outputs_and_only_rows_without_loss_are_inexact(feature_count, seed):
    X, y, K = make_classes(feature_count, seed)
    problem = PresolvedProblem(svmqp.Problem(X, y, kernel=svmqp.RBF(0.05)), merge=False)
    evaluator = outputs.KernelEvaluator(problem)
    reference = SVC(kernel="precomputed", tol=1e-8).fit(K, y)
    coef = np.bincount(reference.support_, reference.dual_coef_[0], len(y))
    nearby = coef.copy()
    nearby[np.flatnonzero(coef == 0)[:20]] = 1e-3 * y[coef == 0][:20]
    inexact_counts = []
    for each in (coef, coef * (1 + 1e-7), nearby, coef, coef / 2):
        evaluation = evaluator.evaluate_model(each)
        is_inexact = evaluation.errors > MAX_FLOAT64_ERROR
        assert (np.abs(evaluation.outputs - K @ each) <= evaluation.errors + 1e-13).all()
        assert not each[is_inexact].any()
        inexact_counts.append(np.count_nonzero(is_inexact))
        if each is coef:
            assert ((y * (K @ coef + reference.intercept_) - evaluation.errors)[is_inexact] > 1).all()
    assert inexact_counts[0] > len(y) / 2


@pytest.mark.parametrize("to_format", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("feature_count", "offset"), [(5, 0.0), (300, 0.0), (300, 0.3)])
def test_bounds_enclose_objectives_from_independent_kernel_values(feature_count, offset, to_format):
    X, y, _ = make_classes(feature_count, 0)
    X += offset * np.random.default_rng(1).normal(size=X.shape)  # dense long rows get a float32 cache
    K = np.exp(-0.02 * cdist(X, X, "sqeuclidean"))
    for solution in svmqp.solve_path(svmqp.Problem(to_format(X), y, kernel=svmqp.RBF(0.02)), [1, 3, 30]):
        losses = np.maximum(1 - y * (K @ solution.coef + solution.b), 0)
        primal = solution.coef @ K @ solution.coef / 2 + solution.problem.C * losses.sum()
        dual = solution.beta @ y - solution.beta @ K @ solution.beta / 2
        assert solution.status == "optimal"
        assert solution.certificate.dual <= dual * (1 + 1e-13)
        assert primal * (1 - 1e-13) <= solution.certificate.primal


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("weight", [1e-60, 1e60])
@pytest.mark.parametrize("kind", ["svc", "nu-svc"])
def test_coefficients_beyond_the_range_of_float32_are_bounded(kind, weight):
    X, y, K = make_classes(5, 0)
    problem = svmqp.Problem(X, y, kernel=svmqp.RBF(0.05), kind=kind)
    coef = weight * svmqp.solve(problem).beta
    evaluation = outputs.KernelEvaluator(PresolvedProblem(problem, merge=False)).evaluate_model(coef)
    assert (np.abs(evaluation.outputs - K @ coef) <= evaluation.errors + 1e-13 * weight).all()
    assert evaluation.errors.max() < weight


def test_far_support_vector_leaves_other_rows_in_float32_and_the_primal_accurate():
    X, y, K = make_classes(5, 0)
    problem = svmqp.Problem(X, y, kernel=svmqp.RBF(0.05))
    coef = svmqp.solve(problem).coef.copy()
    margins = y * (K @ coef)
    for label in (-1, 1):
        coef[np.where(y == label, margins, 0).argmax()] = label * 1e-3
    evaluation = outputs.KernelEvaluator(PresolvedProblem(problem, merge=False)).evaluate_model(coef)
    expected = coef @ K @ coef / 2 + min(np.maximum(1 - y * (K @ coef + b), 0).sum() for b in y - K @ coef)
    assert np.count_nonzero(evaluation.errors > MAX_FLOAT64_ERROR) > len(y) / 2
    assert svmqp.certify(problem, coef=coef).primal == pytest.approx(expected, rel=1e-10)


def test_many_new_support_vectors_are_estimated_and_evaluated_as_an_update(monkeypatch):
    X, y, K = make_classes(5, 0)
    evaluator = outputs.KernelEvaluator(PresolvedProblem(svmqp.Problem(X, y, kernel=svmqp.RBF(0.05)), merge=False))
    evaluator.evaluate_model(y * (np.arange(900) < 100))
    coef = y * (np.arange(900) < 200)
    assert 90 <= evaluator.estimate_pass_columns(coef) <= 100
    monkeypatch.delattr(outputs.KernelEvaluator, "_evaluate_in_full")
    evaluation = evaluator.evaluate_model(coef)
    assert (np.abs(evaluation.outputs - K @ coef) <= evaluation.errors + 1e-13).all()
    assert evaluation.errors[:200].max() < MAX_FLOAT64_ERROR


def test_rescaled_model_does_not_displace_the_base_of_the_next_update():
    X, y, K = make_classes(5, 0)
    evaluator = outputs.KernelEvaluator(PresolvedProblem(svmqp.Problem(X, y, kernel=svmqp.RBF(0.05)), merge=False))
    coef = y * (np.arange(len(y)) < 300)
    evaluator.evaluate_model(coef)
    evaluator.evaluate_model(coef / 10)
    coef[:10] = 0
    assert evaluator.estimate_pass_columns(coef) <= 10
    evaluation = evaluator.evaluate_model(coef)
    assert (np.abs(evaluation.outputs - K @ coef) <= evaluation.errors + 1e-13).all()
