"""Classification of kernel matrices as semi-definite, conditionally definite, indefinite or asymmetric."""

import numpy as np
import pytest
from helpers import compute_outputs
from sklearn.metrics.pairwise import additive_chi2_kernel, euclidean_distances, rbf_kernel
from sklearn.svm import SVC, SVR, NuSVC, NuSVR

import svmqp
from svmqp.kernels import psd_check
from svmqp.testing import make_overlapping_classes

X, y = make_overlapping_classes(40, apart=1.2)
X = np.exp(X / 2)


MAX_CHOLESKY_ROWS = 1500


@pytest.fixture(autouse=True)
def _lower_the_cholesky_limit(monkeypatch):
    monkeypatch.setattr(psd_check, "MAX_CHOLESKY_ROWS", MAX_CHOLESKY_ROWS)


@pytest.fixture(scope="module")
def large_kernel():
    rows, labels = make_overlapping_classes(MAX_CHOLESKY_ROWS + 100, 2, apart=2)
    return rbf_kernel(rows, gamma=1), labels


@pytest.mark.parametrize("kernel_form", ["precomputed", "callable"])
@pytest.mark.parametrize(("upper", "lower"), [(1e4, 1e4), (-1.5, -1.5), (0.9, -0.9)])
def test_one_invalid_entry_is_found_above_the_cholesky_limit(large_kernel, kernel_form, upper, lower):
    K = large_kernel[0].copy()
    labels = large_kernel[1]
    K[17, 1400] = upper
    K[1400, 17] = lower
    rows, kernel = create_kernel_arguments(K, kernel_form)
    if upper == lower:
        assert not svmqp.Problem(rows, labels, kernel=kernel).is_convex
    else:
        with pytest.raises(svmqp.InputError, match="not symmetric"):
            svmqp.Problem(rows, labels, kernel=kernel)


def create_kernel_arguments(K, kernel_form):
    if kernel_form == "precomputed":
        return K, kernel_form
    return np.arange(len(K))[:, None], lambda A, B: K[A.astype(int), B.astype(int).T]


@pytest.mark.parametrize("kernel_form", ["precomputed", "callable"])
@pytest.mark.parametrize("row_count", [MAX_CHOLESKY_ROWS, MAX_CHOLESKY_ROWS + 1])
@pytest.mark.parametrize("eigenvalue", [-0.3, -1e-3, 1e-3])
def test_a_negative_eigenvalue_is_found_on_both_sides_of_the_cholesky_limit(kernel_form, row_count, eigenvalue):
    """K = I + (λ − 1) v vᵀ + a graph Laplacian whose null space holds v. Every sample of its rows is definite."""
    signs = (-1.0) ** np.arange(row_count)
    shift = np.roll(np.eye(row_count), 1, axis=0)
    K = (3 * np.eye(row_count) - shift - shift.T + (eigenvalue - 1) / row_count) * np.outer(signs, signs)
    rows, kernel = create_kernel_arguments(K, kernel_form)
    problem = svmqp.Problem(rows, signs, kernel=kernel)
    assert problem.is_convex == (eigenvalue > 0)
    assert bool(problem.assumptions) == (eigenvalue > 0 and row_count > MAX_CHOLESKY_ROWS)


@pytest.mark.parametrize("rank", [0, 1, 5])
def test_lanczos_accepts_a_matrix_of_low_rank(rank):
    features = np.random.default_rng(0).normal(size=(MAX_CHOLESKY_ROWS + 1, rank))
    result = psd_check.check_kernel(svmqp.Precomputed(), features @ features.T)
    assert not result.is_conditional
    assert not result.is_indefinite


def compute_negative_distances(A, B):
    return -np.linalg.norm(A[:, None] - B, axis=2)


@pytest.mark.parametrize("backend", ["auto", "smo", "primal", "dual", "libsvm"])
@pytest.mark.parametrize("kernel", [additive_chi2_kernel, compute_negative_distances])
@pytest.mark.parametrize(("kind", "estimator"), [("svc", SVC), ("nu-svc", NuSVC), ("svr", SVR), ("nu-svr", NuSVR)])
def test_conditionally_definite_kernel_is_certified(backend, kernel, kind, estimator):
    targets = y + X[:, 1] * ("svr" in kind)
    K = kernel(X, X)
    reference = estimator(kernel="precomputed", tol=1e-9).fit(K, targets)
    expected = compute_outputs(reference, K)
    for rows, given in ((X, kernel), (K, "precomputed")):
        solution = svmqp.solve(svmqp.Problem(rows, targets, kernel=given, kind=kind), backend)
        assert solution.status == "optimal", solution.message
        assert solution.outputs == pytest.approx(expected, abs=1e-2)


def test_platt_solves_a_conditionally_definite_kernel():
    assert svmqp.compare(svmqp.Problem(X, y, kernel=compute_negative_distances), ["platt", "dual"]).agree


def test_conditional_definiteness_is_detected_above_the_cholesky_limit():
    rows, labels = make_overlapping_classes(MAX_CHOLESKY_ROWS + 1, 2, apart=3)
    distances = euclidean_distances(rows)
    assert svmqp.solve(svmqp.Problem(-distances, labels, kernel="precomputed")).status == "optimal"
    assert not svmqp.Problem(-(distances**3), labels, kernel="precomputed").is_convex


@pytest.mark.parametrize("change", [{"kind": "one-class", "y": None}, {"intercept": False}])
def test_a_conditional_kernel_is_indefinite_where_beta_need_not_sum_to_zero(change):
    assert not svmqp.Problem(**{"X": X, "y": y, "kernel": compute_negative_distances} | change).is_convex


def test_coefficients_with_nonzero_sum_get_a_valid_upper_bound():
    """Their βᵀKβ is negative, which would pass for a short w."""
    problem = svmqp.Problem(X, y, kernel=compute_negative_distances)
    best = svmqp.solve(problem)
    for added in (1e-3, 1, -100):
        assert svmqp.certify(problem, coef=best.coef + added).primal >= best.certificate.dual


def test_indefinite_polynomial_kernel_is_refused_with_a_remedy():
    with pytest.raises(svmqp.InputError, match="not positive semi-definite on these rows; use coef0 ≥ 0"):
        svmqp.Problem(X, y, kernel=svmqp.Polynomial(2, 1.0, -30.0))
