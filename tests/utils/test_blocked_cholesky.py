import numpy as np
import pytest
from scipy.linalg import cholesky, solve_triangular

from svmqp.utils.blocked_cholesky import BlockedCholesky
from svmqp.utils.parallel import threads


def make_definite_matrix(size, dtype):
    A = np.random.default_rng(0).normal(size=(size, size))
    return (A @ A.T / size + np.eye(size)).astype(dtype)


def factor_in_stages(M, sizes):
    """Factor leading blocks of these sizes inside a larger buffer, whose upper triangle must not be read."""
    buffer = np.full((len(M) + 3, len(M) + 3), np.nan, M.dtype)
    lower_indices = np.tril_indices(len(M))
    buffer[lower_indices] = M[lower_indices]
    factor = BlockedCholesky()
    for size in sizes:
        factor.factor(buffer[:size, :size])
    return factor, np.tril(buffer[: len(M), : len(M)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sizes", [[1], [40], [193], [650], [200, 200, 201, 450]])
def test_factor_and_solutions_match_lapack(sizes, dtype):
    M = make_definite_matrix(sizes[-1], dtype)
    factor, L = factor_in_stages(M, sizes)
    expected = cholesky(M.astype(float), lower=True)
    tolerance = 200 * np.finfo(dtype).eps
    np.testing.assert_allclose(L, expected, atol=tolerance)

    first = len(M) // 3
    vectors = np.random.default_rng(1).normal(size=(70, len(M)))
    vectors[:, :first] = 0
    for count in (0, 1, 70):
        solutions = solve_triangular(expected, vectors[:count].T, lower=True).T
        np.testing.assert_allclose(factor.solve_forward(vectors[:count], first), solutions, atol=tolerance)
    np.testing.assert_allclose(
        factor.solve_backward(vectors[0]), np.linalg.solve(expected.T, vectors[0]), atol=tolerance
    )


def test_factor_does_not_depend_on_the_thread_count():
    M = make_definite_matrix(700, np.float32)
    factors = []
    for thread_count in (1, 3):
        with threads.limit_threads(thread_count):
            factors.append(factor_in_stages(M, [700])[1])
    np.testing.assert_array_equal(*factors)


@pytest.mark.parametrize("row", [0, 399])
def test_indefinite_matrix_raises(row):
    M = make_definite_matrix(400, np.float64)
    M[row, row] = -1
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        factor_in_stages(M, [400])
