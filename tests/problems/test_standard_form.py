"""Operations on the standard form: optimal intercepts, feasible multipliers, and initial points."""

import math

import numpy as np
import pytest
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import minmax_scale

import svmqp
from svmqp.backends.initial_point import (
    compute_cold_start,
    compute_herding_start,
    compute_warm_start,
    compute_warm_start_scale,
)
from svmqp.certificate.intercepts import compute_midpoint, find_optimal_shifts
from svmqp.problems.standard_form import restore_feasibility
from svmqp.testing import PROBLEM_VARIANTS, RandomCase, make_overlapping_classes

parametrize_variants = pytest.mark.parametrize(("kind", "intercept"), PROBLEM_VARIANTS)


def build_forms(kind, intercept):
    return [RandomCase.from_seed(seed, kind, intercept).problem.form for seed in range(8)]


def assert_feasible(form, beta, proposed=0.0):
    size = np.abs(beta).sum() + np.abs(np.clip(proposed, form.lo, form.hi)).sum()
    assert ((form.lo <= beta) & (beta <= form.hi)).all()
    for group, total in enumerate(form.totals):
        assert abs(math.fsum(beta[form.groups == group]) - total) <= 1e-14 * size


@pytest.mark.parametrize("size", [1, 2, 5, 12])
def test_optimal_shifts_match_brute_force(size):
    """Small whole numbers make ties and flat segments common, and every sum exact."""
    rng = np.random.default_rng(size)
    shifts = np.arange(-4.0, 5)
    for _ in range(200):
        r, lo, hi = (1.0 * rng.integers(*span, size) for span in ((-3, 4), (-2, 1), (0, 3)))
        total = float(rng.integers(lo.sum(), hi.sum() + 1))
        values = total * shifts + np.maximum(lo * (r - shifts[:, None]), hi * (r - shifts[:, None])).sum(axis=1)
        best = shifts[values == values.min()]
        expected = tuple(end if abs(end) < 4 else end * math.inf for end in (best[0], best[-1]))
        assert find_optimal_shifts(r, lo, hi, np.zeros(size), total) == expected


@pytest.mark.parametrize("size", [2, 5, 30])
def test_optimal_shift_with_ridge_satisfies_the_equality_constraint(size):
    rng = np.random.default_rng(size)
    for _ in range(200):
        r = rng.normal(size=size).round(1)
        ridge = rng.uniform(0.1, 3, size)
        costs = rng.choice([0.5, math.inf], size)
        signs = np.resize([1, -1], size)
        lo = np.minimum(signs * costs, 0)
        hi = np.maximum(signs * costs, 0)
        total = rng.choice([0, 0.3])
        low, high = find_optimal_shifts(r, lo, hi, ridge, total)
        beta_sums = [np.clip((r - s) / ridge, lo, hi).sum() for s in (low - 1e-6, low, high, high + 1e-6)]
        assert beta_sums[1:3] == pytest.approx([total, total], abs=1e-12)
        assert beta_sums[0] > total or low == -math.inf
        assert beta_sums[3] < total or high == math.inf


def test_optimal_shifts_with_ridge_cover_the_whole_zero_loss_interval():
    rng = np.random.default_rng(0)
    lo = np.array([0, -math.inf])
    hi = np.array([math.inf, 0])
    for _ in range(200):
        r = np.sort(rng.normal(size=2))
        assert find_optimal_shifts(r, lo, hi, rng.uniform(0.1, 3, 2), 0.0) == pytest.approx(r)


def test_midpoint_of_half_infinite_interval_is_its_finite_end():
    ends = [(1.0, 4.0), (-math.inf, 4.0), (1.0, math.inf), (-math.inf, math.inf)]
    assert [compute_midpoint(*each) for each in ends] == [2.5, 4, 1, 0]


@pytest.mark.parametrize("fit", ["solve", "SVC"])
def test_intercept_is_insensitive_to_rounding_in_balanced_weights(fit):
    """Every α is at its bound, so the primal is flat in b but for the rounding of the two classes' costs."""
    X = minmax_scale(make_overlapping_classes(307)[0], (-1, 1))
    y = np.arange(307) % 7 < 2
    results = []
    for C in 2**-5 * (1 + 1e-9 * np.arange(20)):
        if fit == "solve":
            solution = svmqp.solve(svmqp.Problem(X, y, C, svmqp.RBF(2**-7), class_weight="balanced"))
            results.append((solution.b, *solution.certificate.b_interval))
        else:
            fitted = svmqp.SVC(C=C, gamma=2**-7, class_weight="balanced").fit(X, y)
            results.append((fitted.intercept_[0], *fitted.certificate_.b_interval))
    b, low, high = np.array(results).T
    assert (high - low).min() > 1.5
    assert np.ptp(b) < 1e-6
    assert b == pytest.approx((low + high) / 2)


@parametrize_variants
@pytest.mark.parametrize("keep_bounded", [False, True])
def test_restore_feasibility_is_feasible_and_idempotent(kind, intercept, keep_bounded):
    for form in build_forms(kind, intercept):
        noise = np.random.default_rng(0).normal(size=len(form.lo))
        for proposed in (0 * noise, 1e-9 * noise, noise, 1e9 * noise, np.abs(noise), -np.abs(noise)):
            assert_feasible(form, restore_feasibility(form, proposed, keep_bounded), proposed)
        beta = restore_feasibility(form, np.abs(noise) * form.signs, keep_bounded)
        assert np.array_equal(restore_feasibility(form, beta, keep_bounded), beta)


def test_restore_feasibility_moves_free_or_same_sign_variables():
    form = svmqp.Problem(np.eye(5), [1, 1, 1, -1, -1]).form
    beta = np.array([1, 0.5, 0, -1, -0.25])
    assert restore_feasibility(form, beta, False) == pytest.approx([5 / 6, 5 / 12, 0, -1, -0.25])
    assert restore_feasibility(form, beta, True) == pytest.approx([1, 1 / 3, 0, -1, -1 / 3])


@parametrize_variants
def test_cold_start_is_feasible_and_nearly_a_vertex(kind, intercept):
    for form in build_forms(kind, intercept):
        beta = compute_cold_start(form, np.array(form.targets))
        assert_feasible(form, beta)
        assert np.count_nonzero(form.is_free(beta) & (beta != 0)) <= np.count_nonzero(form.totals)
        assert beta.any() == form.totals.any()


@parametrize_variants
def test_herding_start_is_feasible_and_has_its_outputs(kind, intercept):
    for form in build_forms(kind, intercept):
        K = rbf_kernel(np.random.default_rng(0).normal(size=(len(form.targets) // form.width, 3)))
        beta, outputs = compute_herding_start(form, lambda rows, coef, K=K: K[:, rows] @ coef)
        assert_feasible(form, beta)
        assert outputs == pytest.approx(K @ form.sum_by_row(beta), abs=1e-12 * np.abs(beta).sum())


def test_herding_start_finds_most_of_libsvms_support_vectors():
    X = np.random.default_rng(0).normal(size=(1000, 5))
    K = rbf_kernel(X, gamma=0.1)
    support = svm.OneClassSVM(gamma=0.1, nu=0.2).fit(X).support_
    form = svmqp.Problem(X, None, kind="one-class", nu=0.2).form
    beta, _ = compute_herding_start(form, lambda rows, coef: K[:, rows] @ coef)
    assert np.mean(beta[support] != 0) > 0.75  # a random start finds about ν


@pytest.mark.parametrize(("C", "scale"), [(0.2, 2), (100, 5), (0.05, 0.5)])
def test_warm_start_scale_maximizes_the_dual_within_the_box(C, scale):
    """On the points ±1, the dual 2α − 2α² is greatest at α = ½."""
    form = svmqp.Problem([[-1.0], [1.0]], [0, 1], C).form
    beta = np.array([-0.1, 0.1])
    assert compute_warm_start_scale(form, beta, 0.2**2) == pytest.approx(scale)


def test_warm_start_keeps_bounded_multipliers_on_their_bounds():
    for C in np.geomspace(0.11, 0.4, 30):
        form = svmqp.Problem([[-1.0], [1.0]], [0, 1], C).form
        beta = np.array([-0.1, 0.1])
        assert compute_warm_start(form, beta, compute_warm_start_scale(form, beta, 0.2**2)) == pytest.approx(
            [-C, C], rel=1e-15
        )


@pytest.mark.parametrize("kind", ["nu-svc", "nu-svr", "one-class"])
def test_warm_start_meets_the_totals_of_another_nu(kind):
    problem = RandomCase.from_seed(0, kind).problem
    small = problem.with_parameters(nu=problem.kind.nu / 3).form
    large = problem.form
    for old, new in ((small, large), (large, small)):
        beta = compute_cold_start(old, np.array(old.targets))
        assert compute_warm_start_scale(new, beta, 1.0) == pytest.approx(new.totals[0] / old.totals[0])
        assert_feasible(new, compute_warm_start(new, beta, compute_warm_start_scale(new, beta, 1.0)))


@pytest.mark.parametrize("nu", [0.01, 0.5, 1])
def test_split_of_zero_coefficients_is_feasible_and_frees_at_most_one_row(nu):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(51, 2))
    form = svmqp.Problem(X, X[:, 0], 3, sample_weight=rng.integers(3, size=51), kind="nu-svr", nu=nu).form
    beta = form.split_coef(np.zeros(51))
    assert_feasible(form, beta)
    assert not form.sum_by_row(beta).any()
    assert np.count_nonzero(form.is_free(beta)) <= 2
