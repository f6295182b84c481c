import math

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs

import svmqp
from svmqp.kernels.gram import Gram
from svmqp.models import screening
from svmqp.models.screening import UNDECIDED, LabelScreen, PairValues
from svmqp.utils.numba import simd


def bound_values(gamma, vectors, coef, b, rows):
    gram = Gram(svmqp.RBF(gamma), vectors)
    pairs = PairValues(gram.get_operand(np.float32), sp.csr_array(coef), b)
    return pairs.bound_values(gram.build_operand(rows, np.float32))


@pytest.mark.parametrize("subproblem_count", [1, 3])
@pytest.mark.parametrize(("feature_count", "density"), [(1, 1), (7, 1), (150, 1), (331, 1), (200, 0.05)])
@pytest.mark.parametrize("seed", range(4))
def test_bounds_contain_independent_values(seed, feature_count, density, subproblem_count):
    rng = np.random.default_rng(seed)
    shape = (700, feature_count)
    X = rng.normal(size=shape) * (rng.random(shape) < density) + (1000 * seed if density == 1 else 0)
    vectors, rows = X[:400], X[300:]
    gamma = 10.0 ** (-seed / 2) * 4 / (feature_count * density)
    coef = 10.0 ** rng.uniform(-3, 3, (subproblem_count, 400)) * (rng.choice([-1, 1], 400) if seed % 2 else 1)
    b = rng.normal(size=subproblem_count)
    expected = coef @ np.exp(-gamma * cdist(vectors, rows, "sqeuclidean")) + b[:, None]
    lower, upper = bound_values(gamma, vectors, coef, b, rows)
    assert (lower <= expected).all()
    assert (expected <= upper).all()
    assert (1e-3 * np.abs(coef).sum(axis=1) >= (upper - lower).T).all()


def test_outlying_support_vector_does_not_weaken_bounds():
    rng = np.random.default_rng(0)
    vectors, rows = rng.normal(size=(2, 300, 5))
    vectors[0, 0] = 1e5
    coef = rng.normal(size=(1, 300))
    expected = coef @ np.exp(-0.2 * cdist(vectors, rows, "sqeuclidean"))
    lower, upper = bound_values(0.2, vectors, coef, np.zeros(1), rows)
    assert ((lower <= expected) & (expected <= upper)).all()
    assert (upper - lower).max() < 0.01


@pytest.mark.parametrize("squared_distance", [1, 6, 14, 20])
def test_bounds_contain_values_that_come_from_distant_vectors(squared_distance):
    rng = np.random.default_rng(0)
    rows = 1e-3 * rng.normal(size=(100, 3))
    distant_vectors = np.full((200, 3), math.sqrt(squared_distance / 3))  # equal, so their errors do not cancel
    vectors = np.vstack([np.zeros((400, 3)), distant_vectors])
    coef = np.repeat([[1e-12, 0.3]], [400, 200], axis=1)
    expected = coef @ np.exp(-cdist(vectors, rows, "sqeuclidean"))
    lower, upper = bound_values(1.0, vectors, coef, np.zeros(1), rows)
    assert ((lower <= expected) & (expected <= upper)).all()


def test_few_distant_or_long_vectors_do_not_weaken_bounds():
    rng = np.random.default_rng(0)
    vectors, rows = rng.normal(size=(2, 300, 200)) * (rng.random((2, 300, 200)) < 0.03)
    coef = rng.normal(size=(1, 300))
    lower, upper = bound_values(0.05, vectors, coef, np.zeros(1), rows)
    vectors[0] = 2
    lower_with_outlier, upper_with_outlier = bound_values(0.05, vectors, coef, np.zeros(1), rows)
    assert (upper_with_outlier - lower_with_outlier < 3 * (upper - lower)).all()


def test_float32_exponential_is_within_half_of_its_stated_error():
    remainders = np.linspace(-0.5, 0.5, 100_001)
    coefficients = np.float32(simd._EXP2_FLOAT32_COEFFICIENTS).astype(float)
    polynomial_error = np.abs((1 + remainders * np.polyval(coefficients, remainders)) / 2**remainders - 1) * 2**24
    # In Horner's rule the term of degree k passes through at most 2 k + 1 roundings.
    weighted_terms = np.append(np.abs(coefficients), 1) * np.arange(13, 0, -2)
    rounding_error = np.polyval(weighted_terms, np.abs(remainders)) / 2**remainders
    assert (polynomial_error + rounding_error).max() <= simd.EXP2_FLOAT32_ERROR / 2


@pytest.fixture
def screened_labels(monkeypatch):
    """Every result of `decide_labels`."""
    results = []
    decide_labels = LabelScreen.decide_labels

    def record_labels(self, X):
        labels = decide_labels(self, X)
        results.append(labels.copy())
        return labels

    monkeypatch.setattr(screening, "_MIN_COST_PER_CLASS", 0)
    monkeypatch.setattr(screening, "_CHUNK_OVERHEAD", 0)
    monkeypatch.setattr(LabelScreen, "decide_labels", record_labels)
    return results


def find_boundary_rows(model, X):
    """Return rows on both sides of decision boundaries, nearer to them than float32 can resolve."""
    inside, outside = X[:150].copy(), X[150:300].copy()
    labels = model.predict(inside)
    for _ in range(32):
        middle = (inside + outside) / 2
        is_inside = model.predict(middle) == labels
        inside[is_inside] = middle[is_inside]
        outside[~is_inside] = middle[~is_inside]
    return np.vstack([inside, outside])


@pytest.mark.parametrize("to_format", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("class_count", "break_ties"), [(2, False), (4, False), (4, True)])
def test_labels_equal_those_of_float64(screened_labels, class_count, break_ties, to_format):
    X, y = make_blobs(2500, 120, centers=class_count, cluster_std=40, random_state=0)
    model = svmqp.SVC(break_ties=break_ties).fit(X[:600], y[:600])
    rows = np.vstack([X, find_boundary_rows(model, X), X[:3] * [[1e3], [1e30], [1e150]]])
    expected = np.concatenate([model.predict(chunk) for chunk in np.array_split(rows, 10)])
    assert not screened_labels
    assert_array_equal(model.predict(to_format(rows)), expected)
    assert 50 < np.count_nonzero(np.concatenate(screened_labels) == UNDECIDED) < len(rows) / 4


@pytest.mark.parametrize("to_format", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("class_weight", [None, {3: 0}])
def test_labels_of_many_overlapping_classes_have_the_most_votes(screened_labels, class_weight, to_format):
    X, y = make_blobs(3000, 20, centers=12, cluster_std=9, random_state=0)
    X = to_format(np.where(X > 10, X, 0))
    model = svmqp.SVC(C=10, class_weight=class_weight, decision_function_shape="ovo").fit(X[:1000], y[:1000])
    winners = np.where(model.decision_function(X) > 0, *np.triu_indices(12, 1))
    expected = [np.bincount(row).argmax() for row in winners]
    assert_array_equal(model.predict(X), expected)
    assert 0 < np.count_nonzero(screened_labels[-1] == UNDECIDED) < 300


def test_only_sample_is_screened_if_coefficients_cancel(screened_labels):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 2))
    model = svmqp.SVC(C=1e5, gamma=0.2).fit(X, rng.random(1000) < 0.5)
    assert_array_equal(model.predict(X), model.decision_function(X) > 0)
    assert sum(map(len, screened_labels)) in range(1, 100)
