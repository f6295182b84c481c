"""The sparse inverse factor, against dense linear algebra on scikit-learn's kernel matrices."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel

import svmqp
from svmqp.kernels.gram import Gram
from svmqp.kernels.inverse_factor import compute_inverse_factor
from svmqp.kernels.symmetric import SymmetricCache
from svmqp.utils.parallel import threads

X = np.random.default_rng(0).normal(size=(1300, 3))


def compute_dense_factor(kernel, points, ridge, budget_bytes=1e9, row_count=None):
    gram = Gram(kernel, points)
    K = SymmetricCache(gram.get_operand(np.float32), budget_bytes)
    return compute_inverse_factor(K, gram.row_norms, 0.0, np.full(len(K), ridge), row_count or len(K)).toarray()


@pytest.mark.parametrize("to_matrix", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("kernel", "K"),
    [
        (svmqp.RBF(0.5), rbf_kernel(X[:40], gamma=0.5)),
        (svmqp.Polynomial(3, 0.2, 1), polynomial_kernel(X[:40], gamma=0.2)),
    ],
)
def test_factor_of_few_rows_is_exact(kernel, K, to_matrix):
    G = compute_dense_factor(kernel, to_matrix(X[:40]), 0.1)
    assert pytest.approx(np.linalg.inv(K + 0.1 * np.eye(40)), abs=1e-3) == G.T @ G


def test_each_row_regresses_on_the_nearest_later_rows():
    K = rbf_kernel(X, gamma=2) + 0.01 * np.eye(len(X))
    G = compute_dense_factor(svmqp.RBF(2), X, 0.01)
    for row in (0, 255, 256, 1100, 1290):
        pattern = row + np.argsort(-K[row, row:])[:64]
        expected = np.linalg.inv(K[np.ix_(pattern, pattern)])[0]
        assert np.flatnonzero(G[row]).tolist() == sorted(pattern)
        assert G[row, pattern] == pytest.approx(expected / np.sqrt(expected[0]), abs=2e-3)
    assert np.linalg.cond(G @ K @ G.T) < 10 < np.linalg.cond(K) / 100


def test_factor_does_not_depend_on_the_budget_the_threads_or_the_row_count():
    expected = compute_dense_factor(svmqp.RBF(2), X, 0.01)
    with threads.limit_threads(1):
        assert (compute_dense_factor(svmqp.RBF(2), X, 0.01, budget_bytes=0, row_count=300) == expected[:300]).all()


def test_indefinite_block_raises_linalg_error():
    with pytest.raises(np.linalg.LinAlgError):
        compute_dense_factor(svmqp.RBF(0.5), X[:100], -0.5)
