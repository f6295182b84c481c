"""The leave-one-out proofs at points that are not optimal, against LIBSVM's solution of each fold."""

import numpy as np
import pytest
from sklearn import svm
from sklearn.datasets import make_moons
from sklearn.metrics.pairwise import rbf_kernel

import svmqp
from svmqp.certificate.leave_one_out import EvaluatedPoint, certify_fold, screen_labels

ROW_COUNT = 24


def solve_with_libsvm(K, y, C, rows):
    """Return β on every row and the intercept, for training on `rows`."""
    model = svm.SVC(C=C, kernel="precomputed", tol=1e-10).fit(K[np.ix_(rows, rows)], y[rows])
    beta = np.zeros(len(y))
    beta[rows[model.support_]] = model.dual_coef_[0]
    return beta, model.intercept_[0]


@pytest.mark.parametrize("seed", range(8))
def test_proved_labels_and_gaps_hold_for_the_optimum_of_the_fold(seed):
    rng = np.random.default_rng(seed)
    X, y = make_moons(ROW_COUNT, noise=0.4, random_state=seed)
    K = rbf_kernel(X, gamma=2)
    C = 10 ** rng.uniform(0, 1.5)
    signs = 2.0 * y - 1
    form = svmqp.Problem(K, y, C=C, kernel="precomputed").form
    row_norms = np.ones(ROW_COUNT)
    all_rows = np.arange(ROW_COUNT)

    def evaluate_point(beta, intercept):
        return EvaluatedPoint(beta, intercept, K @ beta, np.full(ROW_COUNT, 1e-12))

    def compute_objective(beta, intercept, rows):
        return beta @ K @ beta / 2 + C * np.maximum(1 - signs * (K @ beta + intercept), 0)[rows].sum()

    full_beta, full_intercept = solve_with_libsvm(K, y, C, all_rows)
    is_screened = screen_labels(form, evaluate_point(full_beta, full_intercept), row_norms)
    proof_count = 0
    for row in all_rows:
        train = np.delete(all_rows, row)
        fold_beta, fold_intercept = solve_with_libsvm(K, y, C, train)
        expected_sign = np.sign(K[row] @ fold_beta + fold_intercept)
        assert not is_screened[row] or np.sign(K[row] @ full_beta + full_intercept) == expected_sign
        for fraction, noise in zip([0, 0, 0.3, 0.7, 1], rng.normal(0, [0.01, 1, 0.1, 0.01, 0]), strict=True):
            beta = np.clip(fold_beta + fraction * (full_beta - fold_beta), form.lo, form.hi)
            intercept = fold_intercept + fraction * (full_intercept - fold_intercept) + noise
            value, is_proved, gap = certify_fold(form, evaluate_point(beta, intercept), row_norms, row)
            assert not is_proved or np.sign(value) == expected_sign
            objective = compute_objective(beta, intercept, train)
            assert gap >= 1 - compute_objective(fold_beta, fold_intercept, train) / objective
            proof_count += is_proved
    assert is_screened.any()
    assert proof_count > 0
