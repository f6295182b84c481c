"""The compiled passes over a matrix, against numpy on the dense one."""

import numpy as np
import pytest
import scipy.sparse as sp

from svmqp.utils import matrix_ops
from svmqp.utils.arrays import to_dense
from svmqp.utils.parallel import threads


def with_stored_zeros(X):
    stored = sp.csr_array(np.where(X == 0, np.eye(*X.shape) * 7, X))
    stored.data[stored.data == 7] = 0
    return stored


@pytest.mark.parametrize("convert", [np.array, sp.csr_array, with_stored_zeros])
@pytest.mark.parametrize("seed", range(5))
def test_norms_and_column_selection_match_numpy(seed, convert):
    random = np.random.default_rng(seed)
    X = random.normal(size=(12, 9)) * (random.random((12, 9)) < 0.15)
    assert matrix_ops.compute_squared_row_norms(convert(X)) == pytest.approx((X**2).sum(axis=1))
    assert matrix_ops.compute_column_norms(convert(X)) == pytest.approx(np.linalg.norm(X, axis=0))
    narrowed, used = matrix_ops.drop_empty_columns(convert(X))
    assert used.tolist() == np.flatnonzero(X.any(axis=0)).tolist()
    assert np.array_equal(to_dense(narrowed), X[:, used])
    assert np.array_equal(
        to_dense(matrix_ops.select_columns(convert(X), used, -2.0)), np.c_[X[:, used], np.full(12, -2)]
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("index", [0, 2**20, -1])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
def test_nonfinite_value_is_found_in_any_chunk(value, index):
    X = np.ones((2100, 1000))
    X.flat[index] = value
    assert matrix_ops.has_finite_sum(X) == np.isfinite(value)


def test_large_matrix_gives_numpys_results_on_any_thread_count():
    random = np.random.default_rng(0)
    X = random.normal(size=(5003, 701))
    X[4321, 5] = -9
    w = random.normal(size=701)
    coef = random.normal(size=5003)
    cases = [
        (lambda: matrix_ops.multiply_rows(X, w), X @ w),
        (lambda: matrix_ops.combine_rows(X, coef), coef @ X),
        (lambda: matrix_ops.compute_squared_row_norms(X), (X**2).sum(axis=1)),
        (lambda: matrix_ops.compute_column_norms(X), np.linalg.norm(X, axis=0)),
        (lambda: matrix_ops.compute_max_magnitude(X), 9),
        (lambda: matrix_ops.select_columns(X, np.arange(701), 2.0), np.c_[X, np.full(5003, 2)]),
    ]
    for compute, expected in cases:
        with threads.limit_threads(1):
            serial = compute()
        np.testing.assert_allclose(serial, expected, atol=1e-11)
        with threads.limit_threads(3):
            assert np.array_equal(compute(), serial)
