"""The row, symmetric and sparse caches, against scikit-learn's kernel matrices."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel

import svmqp
from svmqp.kernels import symmetric
from svmqp.kernels.cache import (
    CompiledGram,
    RowCache,
    allocate_slot_table,
    clear_slot_table,
    compute_gram_matvec,
    fill_gram_block,
)
from svmqp.kernels.gram import Gram
from svmqp.kernels.operands import CompiledOperand
from svmqp.kernels.rounding import bound_output_errors
from svmqp.kernels.sparse_cache import SparseCache
from svmqp.utils.parallel import threads

X = np.random.default_rng(0).normal(size=(41, 5))
K = polynomial_kernel(X, degree=3, gamma=0.5, coef0=0)
OPERAND = Gram(svmqp.Polynomial(3, 0.5, 0), X).get_operand()


def create_cache(capacity):
    return RowCache(OPERAND, capacity * K[0].nbytes + 7)


def approximate_sums(K, rows, coef):
    return pytest.approx(np.array([K[:, rows] @ coef, np.abs(K[:, rows]) @ np.abs(coef)]))


def test_row_cache_evicts_least_recently_used_row_and_recomputes_no_cached_row(monkeypatch):
    cache = create_cache(3)
    computed = []
    fill = CompiledOperand.fill_block
    monkeypatch.setattr(
        CompiledOperand, "fill_block", lambda rows, *rest: (computed.extend(rows.rows.tolist()), fill(rows, *rest))
    )
    for rows in ([4, 5], [6], [4], [7], [6, 4, 7]):
        cache.compute_sums(np.array(rows), np.ones(len(rows)))
    assert computed == [4, 5, 6, 7]
    cache.compute_block(np.arange(3, 9), np.empty((6, 6)))
    assert computed[4:] == [3, 5, 8]


@pytest.mark.parametrize("capacity", [1, 7, 41])
def test_row_cache_is_correct_after_random_requests_beyond_its_capacity(capacity):
    cache = create_cache(capacity)
    random = np.random.default_rng(capacity)
    assert cache.capacity == capacity
    for _ in range(40):
        rows = random.integers(41, size=random.integers(1, capacity + 1))  # a regression's rows come twice
        assert cache.compute_block(rows, np.empty((len(rows),) * 2)) == pytest.approx(K[np.ix_(rows, rows)])
        rows = random.permutation(41)[: random.integers(1, 20)]
        assert cache.compute_sums(rows, np.cos(rows)) == approximate_sums(K, rows, np.cos(rows))


@pytest.mark.parametrize("capacity", [1, 7, 41])
def test_shrunk_row_cache_keeps_its_rows(capacity, monkeypatch):
    cache = create_cache(capacity)
    random = np.random.default_rng(capacity)
    kept = np.arange(41)
    for size in (40, 25, 9):
        loaded = random.permutation(kept)[:capacity]
        cache.compute_sums(np.searchsorted(kept, loaded), np.ones(len(loaded)))
        selection = np.sort(random.permutation(len(kept))[:size])
        cache.shrink(selection)
        kept = kept[selection]
        rows = np.flatnonzero(np.isin(kept, loaded))
        with monkeypatch.context() as patch:
            patch.delattr(CompiledOperand, "fill_tile")  # no value may be recomputed
            assert cache.compute_sums(rows, np.cos(rows)) == approximate_sums(K[np.ix_(kept, kept)], rows, np.cos(rows))
        rows = np.arange(size)
        assert cache.compute_sums(rows, np.cos(rows)) == approximate_sums(K[np.ix_(kept, kept)], rows, np.cos(rows))


@pytest.mark.parametrize("kernel", [svmqp.RBF(0.2), svmqp.Sigmoid(0.1)], ids=["compiled", "callable"])
def test_sums_are_identical_without_absolute_values(kernel):
    operand = Gram(kernel, np.random.default_rng(0).normal(size=(600, 5))).get_operand()
    rows = np.arange(590)
    for cache in (RowCache(operand, 0), RowCache(operand, 1e9), symmetric.SymmetricCache(operand, 1e9)):
        expected = cache.compute_sums(rows, np.cos(rows))[:1]
        assert np.array_equal(cache.compute_sums(rows, np.cos(rows), with_abs_sum=False), expected)


def test_an_interrupted_fill_leaves_no_invalid_row_in_the_cache(monkeypatch):
    def interrupt_fill(operand, columns, out, out_rows):
        out[out_rows] = np.nan
        raise KeyboardInterrupt

    cache = create_cache(3)
    cache.compute_sums(np.arange(3), np.ones(3))
    monkeypatch.setattr(CompiledOperand, "fill_block", interrupt_fill)
    with pytest.raises(KeyboardInterrupt):
        cache.compute_sums(np.array([2, 7, 8]), np.ones(3))
    monkeypatch.undo()
    for rows in (np.array([7, 0, 2]), np.array([8, 1, 7])):
        assert cache.compute_sums(rows, np.cos(rows)) == approximate_sums(K, rows, np.cos(rows))


def test_row_cache_of_zero_capacity_computes_products():
    rows = np.arange(9)
    assert create_cache(0).compute_sums(rows, np.cos(rows)) == approximate_sums(K, rows, np.cos(rows))


@pytest.mark.parametrize("uses_symmetry", [False, True])
@pytest.mark.parametrize("capacity", [0, 14], ids=["uncached", "cached"])
def test_compiled_gram_indexes_within_its_subproblem(capacity, uses_symmetry):
    subproblem_rows = np.arange(40, 0, -3)
    random = np.random.default_rng(0)
    gram = CompiledGram(
        OPERAND.parameters,
        OPERAND.data,
        subproblem_rows,
        np.empty((capacity, capacity)),
        allocate_slot_table(14),
        uses_symmetry,
    )
    clear_slot_table(gram.slot_table, capacity)
    submatrix = K[np.ix_(subproblem_rows, subproblem_rows)]
    used = set()
    for size in (0, 1, 3, 3, 5, 5, 9, 20):
        columns, sources = random.integers(14, size=(2, size))
        rows = random.integers(14, size=size * 2 // 3)
        block = np.full((len(rows), size), np.nan)
        fill_gram_block(gram, rows, columns, block)
        assert block == pytest.approx(submatrix[np.ix_(rows, columns)])
        assert compute_gram_matvec(gram, np.arange(14), sources, np.cos(sources), True) == approximate_sums(
            submatrix, sources, np.cos(sources)
        )
        used |= {*sources, *(rows if size > 7 else ())}  # a small block caches no rows
        assert np.count_nonzero(gram.slot_table[:, 0] >= 0) == (len(used) if capacity else 0)


def test_rows_that_are_completed_by_symmetry_in_several_groups_match_the_full_matrix():
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 5))
    operand = Gram(svmqp.RBF(0.1), X).get_operand()
    all_rows = np.arange(200)
    gram = CompiledGram(
        operand.parameters, operand.data, all_rows, np.empty((200, 200)), allocate_slot_table(200), True
    )
    clear_slot_table(gram.slot_table, 200)
    for rows in (random.permutation(200)[:110], all_rows):
        sums = compute_gram_matvec(gram, all_rows, rows, np.cos(rows), True)
        assert sums == approximate_sums(rbf_kernel(X, gamma=0.1), rows, np.cos(rows))


@pytest.mark.parametrize("budget", [0, 3e6, 1e9], ids=["uncached", "partly cached", "cached"])
@pytest.mark.parametrize(("n", "features"), [(256, 3), (1301, 3), (700, 150)])
def test_symmetric_cache_matches_the_full_matrix(n, features, budget):
    random = np.random.default_rng(n)
    X = random.normal(size=(n, features))
    reference = polynomial_kernel(X, degree=3, gamma=0.1, coef0=0)
    kernel = svmqp.Polynomial(3, 0.1, 0)
    triangle = symmetric.SymmetricCache(Gram(kernel, X).get_operand(), budget)
    for count in (n, 3, n - 7):
        rows = np.sort(random.permutation(n)[:count])
        assert triangle.compute_sums(rows, np.cos(rows)) == approximate_sums(reference, rows, np.cos(rows))
        rows = np.sort(random.integers(n, size=70))
        np.testing.assert_allclose(
            triangle.compute_block(rows, np.empty((70, 70))), reference[np.ix_(rows, rows)], atol=1e-11
        )


def test_symmetric_matvec_is_identical_for_any_thread_count():
    random = np.random.default_rng(1)
    X = random.normal(size=(2500, 20))
    targets = random.permutation(2500)[:2300]
    sources = np.arange(100, 2400)
    arguments = Gram(svmqp.RBF(0.1), X).get_operand(), targets, sources, np.cos(sources)
    actual = symmetric.compute_symmetric_matvec(*arguments)
    assert actual == approximate_sums(rbf_kernel(X[targets], X, gamma=0.1), sources, np.cos(sources))
    with threads.limit_threads(1):
        assert np.array_equal(symmetric.compute_symmetric_matvec(*arguments), actual)


def test_cached_block_serves_later_products_with_rows_on_both_sides_of_it(monkeypatch):
    random = np.random.default_rng(2)
    X = random.normal(size=(900, 100))
    reference = rbf_kernel(X, gamma=0.01)
    gram = Gram(svmqp.RBF(0.01), X)
    gram.reserve_block(np.arange(100, 800), 1e9)
    gram.multiply(np.ones(900))
    monkeypatch.setattr(CompiledOperand, "fill_tile", lambda *_: pytest.fail("the block was computed again"))
    coef = random.normal(size=900) * (random.random(900) < 0.9)
    targets = random.permutation(900)[:850]
    assert gram.compute_sums(coef, targets) == approximate_sums(reference[targets], np.arange(900), coef)


def make_clustered_rows(row_count):
    """Return rows in one cluster that is wider than a panel, and others at distances from near to negligible."""
    random = np.random.default_rng(row_count)
    X = 30 * random.normal(size=(row_count, 2))
    X[random.permutation(row_count)[:300]] /= 100
    return X


@pytest.mark.parametrize("row_count", [1024, 1301])
def test_sparse_cache_matches_the_full_matrix(row_count):
    X = make_clustered_rows(row_count)
    reference = np.exp(-cdist(X, X, "sqeuclidean"))
    cache = SparseCache(Gram(svmqp.RBF(1), X).get_operand(), value_count=0)
    rows = np.sort(np.random.default_rng(0).integers(row_count, size=200))
    assert cache.compute_sums(rows, np.cos(rows)) == approximate_sums(reference, rows, np.cos(rows))
    block = cache.compute_block(rows, np.full((200, 200), np.nan))
    np.testing.assert_allclose(block, reference[np.ix_(rows, rows)], rtol=1e-12, atol=1e-20)


def test_error_bounds_cover_the_values_that_the_sparse_cache_omits():
    X = (make_clustered_rows(1400) * 8).round()
    reference = np.exp(-cdist(X, X, "sqeuclidean").astype(np.longdouble) / 16)
    gram = Gram(svmqp.RBF(1 / 16), X)
    gram.reserve_cache(1e9, is_near_identity=True)
    coef = np.cos(np.arange(1400)) * (np.arange(1400) % 2)
    outputs, abs_sums = gram.compute_sums(coef)
    expected = reference @ coef
    assert ((outputs == 0) & (np.abs(expected) > 1e-30)).any()
    assert (np.abs(outputs - expected) <= bound_output_errors(gram.rounding_model, coef, abs_sums)).all()


def test_strided_selection_has_contiguous_rows_so_that_nothing_is_compiled_again():
    assert OPERAND[::2].rows.flags.c_contiguous
    assert OPERAND[::2].compute_block(OPERAND[1::3]) == pytest.approx(K[::2, 1::3])


@pytest.mark.parametrize("replaced", [[], [0], [255, 256], [699]])
def test_symmetric_block_with_replaced_rows_matches_a_dense_product(replaced):
    points = np.random.default_rng(0).normal(size=(800, 3))
    expected = rbf_kernel(points, gamma=0.5) @ np.cos(np.arange(800))
    rows = np.arange(700)
    block = symmetric.SymmetricBlock(Gram(svmqp.RBF(0.5), points).get_operand(), rows, 1e9)
    block.compute_sums(rows, rows, np.ones(700), False)
    rows = rows.copy()
    rows[replaced] = 700 + np.arange(len(replaced))
    block.replace_rows(rows)
    assert block.compute_sums(np.arange(800), np.arange(800), np.cos(np.arange(800)), False)[0] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_float32_triangle_accepts_coefficients_beyond_the_float32_range(scale):
    points = np.random.default_rng(0).normal(size=(800, 3))
    triangle = symmetric.SymmetricCache(Gram(svmqp.RBF(0.5), points).get_operand(np.float32), 1e9)
    product = triangle.compute_sums(np.arange(800), np.full(800, scale))[0]
    assert product / scale == pytest.approx(rbf_kernel(points, gamma=0.5).sum(axis=1), rel=1e-5)
