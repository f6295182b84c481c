"""Kernel values, their error bounds and their cost estimates, against reference implementations."""

import time
from decimal import Decimal, localcontext

import numpy as np
import pytest
import scipy.sparse as sp
from referee import compute_exact_kernel, to_decimal
from sklearn.metrics.pairwise import linear_kernel, polynomial_kernel, rbf_kernel

import svmqp
from svmqp.kernels.evaluator import RBF_DIRECT, KernelParameters
from svmqp.kernels.functions import CallableKernel, compute_cholesky_features
from svmqp.kernels.gram import Gram
from svmqp.kernels.operands import CompiledOperand
from svmqp.kernels.rounding import bound_output_errors

KERNELS = {
    "linear": (svmqp.Linear(), linear_kernel),
    "rbf": (svmqp.RBF(0.1), lambda A, B: rbf_kernel(A, B, gamma=0.1)),
    "poly": (svmqp.Polynomial(3, 0.2, 1), lambda A, B: polynomial_kernel(A, B, 3, 0.2, 1)),
}


def make_sparse_rows(rows, features, density, seed=0):
    return sp.random_array((rows, features), density=density, format="csr", rng=seed)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("features", "density"), [(5, 1.0), (161, 0.3), (40, 0.1), (3000, 0.004)])
@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_operand_blocks_and_products_match_scikit_learn(name, features, density, dtype, error):
    (kernel, reference) = KERNELS[name]
    X = make_sparse_rows(700, features, density)
    operand = Gram(kernel, X).get_operand(dtype)
    columns = np.arange(0, 662, 2)
    K = reference(X, X[columns])
    coef = np.cos(columns)
    assert np.abs(operand.compute_block(operand[columns]) - K).max() <= error * K.max()
    assert np.abs(operand.compute_matvec(operand[columns], coef) - K @ coef).max() <= 30 * error * K.max()


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("convert", [lambda X: X, lambda X: X.toarray()], ids=["sparse", "dense"])
def test_new_rows_may_use_features_that_the_training_rows_lack(name, convert):
    (kernel, reference) = KERNELS[name]
    X = make_sparse_rows(30, 500, 0.01)
    new = make_sparse_rows(9, 500, 0.3, seed=1)
    coef = np.cos(np.arange(30))
    assert Gram(kernel, X).compute_cross_matvec(convert(new), coef) == pytest.approx(
        reference(new, X) @ coef, abs=1e-12
    )


@pytest.mark.parametrize(("dtype", "min_exponent"), [(np.float32, -60), (np.float64, -400)])
@pytest.mark.parametrize("shift", [0.0, 1.0])
def test_exponential_is_accurate_to_two_ulps(dtype, min_exponent, shift):
    """Each distance has so few digits that its square is exact. With a shift, tiny results keep all of theirs."""
    distances = np.arange(1, 2048) / 2048 * 2.0 ** np.array([[5], [0], [-20]])
    distances = distances[distances**2 <= -min_exponent]
    operand = CompiledOperand(KernelParameters(RBF_DIRECT, 1.0, shift=shift), np.append(0, distances)[:, None], dtype)
    with localcontext(prec=40):
        expected = np.exp(-(to_decimal(distances) ** 2) * Decimal(2).ln()) - Decimal(shift)
        relative_errors = to_decimal(operand[:1].compute_block(operand[1:])[0]) / expected - 1
    assert np.abs(relative_errors).max() <= 2 * float(np.finfo(dtype).eps)


def add_far_rows(X, count):
    """They are near each other, so their values with each other cancel in ‖x‖² + ‖z‖² − 2 x·z."""
    X[:count, 0] += 1e6
    return X


def make_normal_rows(rows, features):
    return np.random.default_rng(0).normal(size=(rows, features))


ROWS = {
    "one row": make_normal_rows(1, 1),
    "odd sizes": make_normal_rows(37, 3),
    "past a panel": make_normal_rows(259, 2),
    "the widest strip": make_normal_rows(33, 96) / 4,
    "wide enough for BLAS": make_normal_rows(67, 97) / 4,
    "sparse": make_sparse_rows(71, 60, 0.1),
    "sparse, with empty rows": make_sparse_rows(71, 60, 0.01),
    "hashed": make_sparse_rows(40, 2**14, 4e-4),
    "an offset": make_normal_rows(50, 3) + 1e7,
    "two far rows": add_far_rows(make_normal_rows(150, 3), 2),
    "many far rows": add_far_rows(make_normal_rows(50, 3), 20),
    "wide, with far rows": add_far_rows(make_normal_rows(40, 100) / 4, 9),
    "sparse, with far rows": sp.csr_array(add_far_rows(make_sparse_rows(60, 60, 0.1).toarray(), 3)),
    "nearly one point": make_normal_rows(50, 3) * 1e-6,
    "nearly one point, and wide": make_normal_rows(20, 130) * 1e-6,
}


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("name", KERNELS)
def test_matvec_errors_are_within_their_bounds(rows, name):
    X = ROWS[rows]
    kernel = KERNELS[name][0]
    gram = Gram(kernel, X, is_balanced=name == "rbf")
    K = compute_exact_kernel(kernel, X)
    coef = np.cos(np.arange(len(K))) * (np.arange(len(K)) % 7 < 6)
    outputs, abs_sums = gram.compute_sums(coef)
    errors = bound_output_errors(gram.rounding_model, coef, abs_sums)
    scale = np.outer(gram.row_norms, gram.row_norms)
    assert (np.abs(to_decimal(outputs) - K @ to_decimal(coef)) <= to_decimal(errors)).all()
    K = K.astype(float)
    assert (errors <= 1e-11 * scale @ np.abs(coef)).all()
    assert (np.abs(gram.block() - K) <= 1e-12 * scale).all()
    if gram.supports_float32:
        float32_operand = gram.get_operand(np.float32)
        assert (np.abs(float32_operand.compute_block(float32_operand) + gram.shift - K) <= 3e-4 * scale).all()


@pytest.mark.parametrize("features", [3, 130])
@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-4), (np.float64, 1e-12)])
def test_rbf_with_tiny_gamma_computes_k_minus_one_accurately(features, dtype, error):
    X = make_normal_rows(30, features)
    gram = Gram(svmqp.RBF(1e-12), X, is_balanced=True)
    distances = ((X[:, None] - X) ** 2).sum(axis=2)
    operand = gram.get_operand(dtype)
    expected = np.expm1(-1e-12 * distances)
    assert np.abs(operand.compute_block(operand) - expected).max() <= error * np.abs(expected).max()
    assert Gram(svmqp.RBF(1e-12), X, is_balanced=False).shift == 0


def test_centring_restores_sparsity_of_standardized_rows():
    X = make_sparse_rows(200, 50, 0.05).toarray() - 0.3
    new = np.ones((3, 50))
    coef = np.cos(np.arange(200))
    assert sp.issparse(Gram(svmqp.Linear(), X, is_balanced=True).X)
    for rows in (new, sp.csr_array(new), X):
        assert Gram(svmqp.RBF(0.1), X).compute_cross_matvec(rows, coef) == pytest.approx(
            rbf_kernel(rows, X, gamma=0.1) @ coef
        )


def test_far_apart_clusters_do_not_cancel():
    X = np.array([[0.0], [1.0], [1e9], [1e9 + 1]])
    block = np.exp(-np.array([[0, 1], [1, 0]]))
    assert Gram(svmqp.RBF(1.0), X).block() == pytest.approx(np.kron(np.eye(2), block), abs=1e-15)


def test_cholesky_features_have_the_rank_of_the_kernel():
    X = np.random.default_rng(0).normal(size=(50, 2))
    K = polynomial_kernel(X, degree=2)
    features = compute_cholesky_features(K)
    assert features.shape == (50, 6)
    assert features @ features.T == pytest.approx(K, abs=1e-12)


@pytest.mark.parametrize(("indices", "expected"), [([], 0), ([0, 1, 2], 0), ([9], 8), (range(10), 7)])
def test_column_cost_is_proportional_to_sparse_row_length(indices, expected):
    X = np.zeros((10, 51_000))
    X[:, 0] = np.arange(1, 11)
    X[9, :1000] = 1
    assert Gram(svmqp.RBF(1.0), sp.csr_array(X)).estimate_uncached_columns(np.array(indices, int)) == expected


def test_one_delay_in_the_timing_sample_does_not_inflate_seconds_per_column():
    delays = [0.5]

    def compute_kernel(A, B):
        time.sleep(delays.pop() if delays else 0)
        return A @ B.T

    gram = Gram(CallableKernel(compute_kernel), make_normal_rows(256, 2))
    assert gram.seconds_per_column < 0.1 * 0.5 / 128
    assert not delays


def test_seconds_per_column_follows_the_work_done_so_far():
    gram = Gram(svmqp.RBF(1.0), make_normal_rows(4000, 60))
    sampled_seconds = gram.seconds_per_column
    gram.multiply(np.repeat([1.0, 0.0], [700, 3300]))
    work_log = gram.get_operand().work_log
    assert work_log.value_count == 4000 * 700
    work_log.value_count = round(100 / sampled_seconds) * 4000
    work_log.seconds = 300.0
    assert gram.seconds_per_column == pytest.approx(3 * sampled_seconds, rel=0.01)


@pytest.mark.parametrize(
    ("budget_bytes", "is_near_identity", "expected"), [(8 * 2000 * 600, False, 900), (1e9, False, 0), (1e9, True, 68)]
)
def test_cached_columns_are_not_counted_as_work(budget_bytes, is_near_identity, expected):
    gram = Gram(svmqp.RBF(0.01), make_normal_rows(2000, 300))
    gram.is_reused = True  # so that the cache is in float64
    gram.reserve_cache(budget_bytes, is_near_identity)
    assert gram.estimate_uncached_columns(np.arange(1500)) == pytest.approx(expected, abs=30)


@pytest.mark.parametrize("is_near_identity", [False, True])
def test_writing_to_returned_arrays_does_not_change_the_cache(is_near_identity):
    X = make_normal_rows(300, 200)
    rows = np.arange(300)
    gram = Gram(svmqp.RBF(0.01), X)
    K = rbf_kernel(X, gamma=0.01)
    gram.is_reused = True
    gram.reserve_cache(1e9, is_near_identity)
    assert gram.is_cached
    subset = gram.select_rows(rows, np.float64, 1e9)
    subset.compute_matvec(rows, np.ones(300))[:] = 0
    subset.compute_block(rows, np.empty((300, 300)))[:] = 0
    gram.block(rows)[:] = 0
    assert gram.multiply(np.cos(rows)) == pytest.approx(K @ np.cos(rows))


def test_subset_of_a_float32_triangle_stays_correct_and_gets_cheaper_as_it_shrinks():
    X = make_normal_rows(1500, 20)
    K = rbf_kernel(X, gamma=0.2)
    gram = Gram(svmqp.RBF(0.2), X)
    gram.reserve_cache(1e9, is_near_identity=True)
    rows = np.arange(1500)
    subset = gram.select_rows(rows, np.float32, 1e9)
    for kept_count in (1400, 900, 800, 500):
        kept = np.sort(np.random.default_rng(0).choice(len(rows), kept_count, replace=False))
        subset.shrink(kept)
        rows = rows[kept]
        product = subset.compute_matvec(np.arange(kept_count), np.cos(rows))
        assert product == pytest.approx(K[np.ix_(rows, rows)] @ np.cos(rows), abs=1e-4)
    assert subset.estimate_matvec_cost(500) < 500**2 * subset.operand.cost / 2


def test_writing_to_returned_arrays_does_not_change_the_float32_cache():
    X = make_normal_rows(300, 200)
    rows = np.arange(300)
    gram = Gram(svmqp.RBF(0.01), X)
    gram.reserve_cache(1e9)
    subset = gram.select_rows(rows, np.float32, 0)
    assert subset.is_cached
    subset.compute_matvec(rows, np.ones(300))[:] = 0
    subset.compute_block(rows, np.empty((300, 300), np.float32))[:] = 0
    outputs, errors = gram.compute_float32_matvec(np.cos(rows), rows)
    assert (np.abs(outputs - rbf_kernel(X, gamma=0.01) @ np.cos(rows)) <= errors).all()
    assert errors.max() < 1e-3


def test_subset_narrows_a_shared_float32_cache_only_once_it_is_full():
    X = make_normal_rows(600, 200)
    K = rbf_kernel(X, gamma=0.01)
    gram = Gram(svmqp.RBF(0.01), X)
    gram.reserve_cache(50 * 600 * 4)
    rows = np.arange(0, 600, 3)
    subset = gram.select_rows(rows, np.float32, 0)
    for column_count, is_shared in [(30, True), (49, True), (60, True), (140, False)]:
        columns = np.arange(column_count)
        product = subset.compute_matvec(columns, np.cos(columns))
        assert product == pytest.approx(K[np.ix_(rows, rows[columns])] @ np.cos(columns), abs=1e-4)
        assert (gram._float32_cache is not None) == is_shared
        outputs, errors = gram.compute_float32_matvec(np.eye(600)[0], np.arange(600))
        assert (np.abs(outputs - K[0]) <= errors).all()
