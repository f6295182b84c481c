"""Bounds and KKT residuals of given answers, and the evaluators behind them."""

import math
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import get_model_fields
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel

import svmqp
from svmqp.certificate.certifier import Certifier
from svmqp.certificate.infeasibility import check_witness
from svmqp.certificate.outputs import KernelEvaluator
from svmqp.problems.kinds import KINDS
from svmqp.problems.presolve import PresolvedProblem
from svmqp.testing import make_overlapping_classes

CONDITIONS = list(KINDS["svc"].conditions)
TWO_POINTS = [[-1.0], [1.0]], [-1, 1]


@pytest.fixture(scope="module", params=["linear", "rbf"])
def solution(request):
    return svmqp.solve(svmqp.Problem(*make_overlapping_classes(), kernel=request.param), "smo", 1e-10)


def test_bounds_and_residuals_match_a_hand_calculation():
    # α becomes (0.2, 0.2): the dual is 0.4 − ½ 0.4². The margins are 0.25 and 0.75.
    certificate = svmqp.certify(svmqp.Problem(*TWO_POINTS, C=2), alpha=[0.2, 0.6], w=[0.5], b=0.25)
    primal = 0.125 + 2 * (0.75 + 0.25)
    assert (certificate.primal, certificate.dual) == pytest.approx((primal, 0.32))
    assert certificate.gap == pytest.approx(1 - 0.32 / primal)
    assert certificate.b_interval == pytest.approx((-0.5, 0.5))
    assert certificate.w_radius == pytest.approx(math.sqrt(2 * (primal - 0.32)) / 0.5)
    expected = {
        "stationary_w": 0.3 / 1.3,
        "stationary_b": 0.5,
        "slack_complementary": (1.8 * 0.75 + 1.4 * 0.25) / primal,
    }
    assert certificate.kkt == pytest.approx(dict.fromkeys(CONDITIONS, 0) | expected)


def test_hard_margin_has_five_residuals_and_scales_its_model():
    certificate = svmqp.certify(svmqp.Problem(*TWO_POINTS, C=math.inf), alpha=[0.5, 0.5], w=[0.5], b=0)
    assert list(certificate.kkt) == list(CONDITIONS)[:5]
    assert certificate.primal == pytest.approx(0.5)
    assert certificate.kkt["margin_feasible"] == pytest.approx(0.5)
    assert "divided by that" in certificate.notes[0]
    assert svmqp.certify(svmqp.Problem(*TWO_POINTS, C=math.inf), w=[-1.0], b=0).gap == math.inf


def test_optimal_multipliers_or_model_alone_give_a_small_gap(solution):
    assert svmqp.certify(solution.problem, alpha=solution.alpha).gap < 1e-7
    assert svmqp.certify(solution.problem, **get_model_fields(solution), b=solution.b).gap < 1e-7


@pytest.mark.parametrize(
    ("perturb", "residual"),
    [
        (lambda s: {"alpha": s.alpha / 2}, "slack_complementary"),
        (lambda s: {"alpha": s.alpha * (1 + 0.2 * s.problem.y)}, "stationary_b"),
        (lambda s: {"alpha": s.alpha - 0.1}, "alpha_nonnegative"),
        (lambda s: {"alpha": 2 * s.alpha}, "mu_nonnegative"),
        (lambda s: {"alpha": s.alpha, "b": s.b + 0.5}, "margin_complementary"),
        (lambda s: {"alpha": s.alpha, **get_model_fields(s, -1)}, "stationary_w"),
    ],
)
def test_perturbed_answer_raises_the_expected_kkt_residual(solution, perturb, residual):
    certificate = svmqp.certify(solution.problem, **perturb(solution))
    assert certificate.gap > 1e-3
    assert certificate.kkt[residual] > 1e-2 > 1e-5 > solution.certificate.kkt[residual]
    assert certificate.dual <= solution.certificate.primal


@pytest.mark.parametrize(
    ("given_values", "residual"),
    [
        ({"slack": [-0.5, 0]}, "slack_nonnegative"),
        ({"slack": [-0.5, 0]}, "margin_feasible"),
        ({"mu": [0, 0]}, "stationary_slack"),
    ],
)
def test_kkt_residuals_use_the_backends_slack_and_mu(given_values, residual):
    class FixedBackend(svmqp.Backend):
        def candidates(self, task):
            yield svmqp.Candidate(alpha=[0.5, 0.5], w=[1.0], b=0.0, **given_values)

    assert svmqp.solve(svmqp.Problem(*TWO_POINTS), FixedBackend()).certificate.kkt[residual] > 0.3


@settings(derandomize=True, deadline=None, max_examples=60)
@given(seed=st.integers(0, 10**6), decades=st.integers(-8, 8), offset=st.sampled_from([0, 1e3, 1e9]))
def test_bounds_enclose_exact_arithmetic(seed, decades, offset):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(6, 2)) * 10.0**decades + offset
    y = np.resize([1, -1], 6)
    alpha = np.repeat(rng.random(3), 2)
    w = rng.normal(size=2) / 10.0**decades
    b = -offset * w.sum()
    certificate = svmqp.certify(svmqp.Problem(X, y), alpha=alpha, w=w, b=b)
    to_fraction = np.vectorize(Fraction, otypes=[object])
    X = to_fraction(X)
    alpha = to_fraction(alpha)
    w = to_fraction(w)
    y = y.astype(object)
    v = (alpha * y) @ X
    assert certificate.dual <= alpha.sum() - v @ v / 2
    assert certificate.primal >= w @ w / 2 + np.maximum(1 - y * (X @ w + Fraction(b)), 0).sum()


def test_row_of_weight_zero_does_not_narrow_b():
    problem = svmqp.Problem([[0.1], [-1], [1]], [1, -1, 1], C=0.25, sample_weight=[0, 1, 1])
    solution = svmqp.solve(problem)
    assert solution.support.tolist() == [1, 2]
    assert solution.certificate.b_interval == pytest.approx((-0.5, 0.5), abs=1e-5)
    assert solution.b == pytest.approx(0, abs=1e-9)


def test_incremental_outputs_stay_within_their_error_bounds():
    X, y = make_overlapping_classes(30000, apart=2.5)
    problem = svmqp.Problem(X, y, 100, svmqp.RBF(1.0))
    coef = svmqp.solve(problem).coef
    evaluator = KernelEvaluator(PresolvedProblem(problem, merge=False))
    support = np.flatnonzero(coef)
    K = rbf_kernel(X, X[support], gamma=1.0)
    skipped_rows = False
    for step in (1, 1 + 1e-5 * np.cos(np.arange(len(y))), 1 + 1e-6, 3, 1 + np.cos(np.arange(len(y))) / 2):
        coef = coef * step
        evaluation = evaluator.evaluate_model(coef)
        assert (np.abs(evaluation.outputs - K @ coef[support]) <= evaluation.errors).all()
        assert evaluation.errors[support].max() < 1e-8
        skipped_rows |= evaluation.errors.max() > 1e-5
    assert skipped_rows


@pytest.mark.parametrize("kernel", [svmqp.RBF(0.5), svmqp.Polynomial(2, 0.5, 1), rbf_kernel])
def test_extended_precision_reduces_the_rounding_allowance(kernel, monkeypatch):
    problem = svmqp.Problem(*make_overlapping_classes(200, 2, apart=0.3), 1e4, kernel)
    extended = svmqp.solve(problem, "smo", tol=1e-11)
    monkeypatch.setattr(Certifier, "needs_extended_precision", lambda *_: False)
    plain = svmqp.solve(problem, "smo", tol=1e-11)
    assert extended.certificate.rounding < plain.certificate.rounding / 10
    assert extended.certificate.gap < plain.certificate.gap


def test_extended_precision_is_skipped_for_a_certified_answer(monkeypatch):
    monkeypatch.delattr(KernelEvaluator, "_refine_support")
    assert svmqp.solve(svmqp.Problem(*svmqp.load("moons"), 1e7, "rbf"), "smo").status == "optimal"


def test_extended_precision_cost_of_sparse_rows_equals_that_of_dense_rows():
    X = sp.random_array((500, 120), density=0.1, rng=0)
    coef = np.ones(500)
    sparse, full = (
        KernelEvaluator(
            PresolvedProblem(svmqp.Problem(rows, np.arange(500) % 2, kernel="rbf"))
        ).estimate_extended_seconds(coef)
        for rows in (X, X.toarray() + 1)
    )
    assert sparse == pytest.approx(full)


def test_tiny_positive_margin_is_not_a_witness():
    def find_witness(margin):
        problem = svmqp.Problem([[0, -1], [0, 1], [margin, 0]], [0, 0, 1], math.inf)
        presolved = PresolvedProblem(problem)
        return check_witness(presolved.form, presolved.gram, problem.y)

    assert find_witness(0).distance == 0
    assert find_witness(1e-30) is None


@pytest.mark.parametrize(
    ("answer", "cause"),
    [({}, "nothing to certify"), ({"alpha": [1]}, "one number for each row"), ({"w": [math.nan]}, "NaN")],
)
def test_certify_rejects_malformed_answer(answer, cause):
    with pytest.raises(svmqp.InputError, match=cause):
        svmqp.certify(svmqp.Problem(*TWO_POINTS), **answer)
