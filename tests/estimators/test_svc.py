"""svmqp.SVC against scikit-learn's SVC, which is run to a tight tolerance."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.datasets import make_blobs
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

import svmqp
from svmqp.utils.arrays import to_dense

LABELS = np.array(["pear", "apple", "quince", "fig", "date"])


def generate_blobs(class_count, row_count=120):
    X, codes = make_blobs(
        row_count, 4, centers=class_count, cluster_std=1.0, center_box=(-2, 2), random_state=class_count
    )
    return X, LABELS[codes]


def fit_both(X, y, sample_weight=None, **parameters):
    actual = svmqp.SVC(tol=1e-11, **parameters).fit(X, y, sample_weight)
    return actual, svm.SVC(tol=1e-9, **parameters).fit(X, y, sample_weight)


def assert_same_model(actual, expected, X):
    for name in ("classes_", "support_", "n_support_", "class_weight_", "shape_fit_", "fit_status_"):
        assert_array_equal(getattr(actual, name), getattr(expected, name), err_msg=name)
    assert_array_equal(to_dense(actual.support_vectors_), to_dense(expected.support_vectors_))
    assert_allclose(to_dense(actual.dual_coef_), to_dense(expected.dual_coef_), atol=2e-3)
    assert_allclose(actual.intercept_, expected.intercept_, atol=1e-3)
    assert_allclose(actual.decision_function(X), expected.decision_function(X), atol=1e-3)
    assert_array_equal(actual.predict(X), expected.predict(X))
    assert actual.n_iter_.shape == expected.n_iter_.shape


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"kernel": "linear", "decision_function_shape": "ovo"},
        {"kernel": "poly", "degree": 2, "coef0": 1, "gamma": "auto"},
        {"C": 5, "class_weight": "balanced", "decision_function_shape": "ovo"},
        {"class_weight": {"pear": 3}},
        {"kernel": laplacian_kernel},
    ],
    ids=["rbf", "linear", "poly", "balanced", "class weight", "callable"],
)
def test_fitted_model_matches_libsvm(class_count, parameters):
    X, y = generate_blobs(class_count, 121)
    assert_same_model(*fit_both(X, y, **parameters), X + 0.1)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_matrix])
def test_linear_coef_matches_libsvm(class_count, convert):
    X, y = generate_blobs(class_count)
    actual, expected = fit_both(convert(X), y, kernel="linear")
    assert_same_model(actual, expected, convert(X))
    assert_allclose(to_dense(actual.coef_), to_dense(expected.coef_), atol=1e-3)
    for name in ("coef_", "dual_coef_", "support_vectors_"):
        assert sp.issparse(getattr(actual, name)) == sp.issparse(getattr(expected, name))


def test_wide_sparse_model_matches_libsvm():
    X = sp.random_array((90, 300), density=0.05, rng=0, format="csr")
    y = np.arange(90) % 3
    assert_same_model(*fit_both(X, y, C=0.5), X)


def test_sample_weights_multiply_class_weights():
    X, y = generate_blobs(3, 121)
    weights = np.random.default_rng(0).uniform(0.2, 3, len(y))
    assert_same_model(*fit_both(X, y, weights, class_weight="balanced"), X)


def test_support_indices_count_rows_of_weight_zero():
    X, y = generate_blobs(3)
    kept = np.flatnonzero(np.arange(len(y)) % 3)
    actual = svmqp.SVC(gamma=0.3, tol=1e-11).fit(X, y, np.arange(len(y)) % 3 > 0)
    expected = svm.SVC(gamma=0.3, tol=1e-9).fit(X[kept], y[kept])
    assert_array_equal(actual.support_, kept[expected.support_])


@pytest.mark.parametrize("absent", ["apple", "quince"])
def test_class_without_weight_is_never_predicted(absent):
    X, y = generate_blobs(4)
    actual = svmqp.SVC(gamma=0.3, tol=1e-10).fit(X, y, y != absent)
    expected = svm.SVC(gamma=0.3, tol=1e-9).fit(X[y != absent], y[y != absent])
    assert_array_equal(actual.predict(X), expected.predict(X))
    assert [each is None for each in actual.certificates_].count(True) == 3


def test_precomputed_kernel_matches_libsvm():
    X, y = generate_blobs(3)
    assert_same_model(*fit_both(rbf_kernel(X), y, kernel="precomputed"), rbf_kernel(X[:20] + 0.1, X))


def test_callable_kernel_accepts_strings():
    def count_common_letters(words, others):
        return np.array([[len(set(word) & set(other)) for other in others] for word in words], float)

    words = ["ab", "abc", "bca", "xy", "xyz", "zy"]
    y = [0, 0, 0, 1, 1, 1]
    assert svmqp.SVC(kernel=count_common_letters).fit(words, y).predict(["cab", "yz"]).tolist() == [0, 1]


def test_tied_votes_match_libsvm_across_chunks():
    X, y = generate_blobs(5)
    new_rows = np.random.default_rng(0).normal(scale=3, size=(5000, 4))
    predictions = []
    for break_ties in (False, True):
        actual, expected = fit_both(X, y, kernel="linear", break_ties=break_ties)
        is_decisive = np.abs(new_rows @ expected.coef_.T + expected.intercept_).min(axis=1) > 0.01
        predictions.append(actual.predict(new_rows))
        assert_array_equal(predictions[-1][is_decisive], expected.predict(new_rows)[is_decisive])
    assert (predictions[0] != predictions[1]).any()


@pytest.mark.parametrize("backend", ["smo", "dual", "primal"])
def test_each_backend_matches_libsvm(backend):
    X, y = generate_blobs(3, 60)
    actual = svmqp.SVC(backend=backend).fit(X, y)
    assert max(each.gap for each in actual.certificates_) == actual.certificate_.gap <= 1e-6
    assert_allclose(actual.decision_function(X), svm.SVC(tol=1e-9).fit(X, y).decision_function(X), atol=5e-3)
