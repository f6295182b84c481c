import numpy as np
import pytest
import scipy.sparse as sp
from scipy.spatial.distance import pdist
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import svmqp
from svmqp.data import Scaling, read, read_like
from svmqp.data.preprocessing import parse_range
from svmqp.utils.arrays import to_dense
from svmqp.utils.errors import InputError


def scale_in_place(X, feature_range=None):
    scaling = Scaling.fit(X, feature_range)
    return scaling.apply_in_place(X), scaling


@pytest.mark.parametrize("seed", range(5))
def test_dense_columns_of_any_size_reach_mean_0_and_variance_1(seed):
    original = np.random.default_rng(seed).normal(3, 1, (50, 3)) * [1e-200, 1, 1e200]
    X, scaling = scale_in_place(original.copy())
    np.testing.assert_allclose(X.mean(axis=0), 0, atol=1e-12)
    np.testing.assert_allclose(X.std(axis=0), 1)
    np.testing.assert_array_equal(scaling.apply(original), X)


@pytest.mark.parametrize("feature_range", [None, (-1, 1), (2, 3)])
@pytest.mark.parametrize("storage", [np.array, sp.csr_array])
def test_constant_feature_maps_to_zero_in_new_rows(storage, feature_range):
    scaling = Scaling.fit(storage([[2024, 0, 0.3, 1], [2024, 0, 0.1 + 0.2, 2]]), feature_range)
    scaled = to_dense(scaling.apply(storage([[2026.0, 5, 9, 2, 8]])))
    assert scaled.tolist() == [[0, 0, 0, 1 if feature_range is None else feature_range[1], 0]]


def test_saved_model_ignores_feature_that_was_constant(write_file, tmp_path):
    data = read(write_file("1 1:7 3:1\n1 1:7 3:2\n-1 1:7 3:8\n-1 1:7 3:9\n", "data.svm"), standardize=True)
    svmqp.save_model(svmqp.SVC().fit(data.X, data.y), tmp_path / "model", data)
    model = svmqp.load_model(tmp_path / "model")
    assert model.layout == data.layout == type(data.layout).from_dict(data.layout.to_dict())
    values = model.decision_function(sp.csr_array([[7, 0, 2, 0], [90, 50, 2, 60]]))
    assert values[0] == values[1] > 0


@pytest.mark.parametrize("feature_range", [None, (-1, 1), (0, 1)])
@pytest.mark.parametrize("column_count", [40, 3000])
def test_sparse_and_dense_storage_scale_identically(column_count, feature_range):
    random = np.random.default_rng(0)
    X = random.standard_normal((30, column_count)) * (random.random((30, column_count)) < 0.05)
    X[:, 0] = random.integers(2010, 2021, 30)
    from_dense = Scaling.fit(X, feature_range).apply(X)
    from_sparse = Scaling.fit(sp.csr_array(X), feature_range).apply(sp.csr_array(X))
    np.testing.assert_allclose(to_dense(from_sparse), from_dense, atol=1e-12)

    reference = (StandardScaler() if feature_range is None else MinMaxScaler(feature_range)).fit_transform(X)
    np.testing.assert_allclose(pdist(from_dense), pdist(reference))
    shifted = np.flatnonzero(X.any(axis=0)) if column_count == 40 else [0]
    np.testing.assert_allclose(from_dense[:, shifted], reference[:, shifted], atol=1e-12)
    if column_count == 3000:
        assert from_sparse.nnz <= np.count_nonzero(X)


def test_dense_data_in_a_sparse_format_is_centred(write_file):
    assert read(write_file("1 1:1 2:4\n-1 1:3\n", "data.svm"), standardize=True).X.tolist() == [[-1, 1], [1, -1]]


@pytest.mark.parametrize(("mean", "expected"), [(0.0, [[2, 0, 7]]), (1.0, [[1.5, 0, 7]])])
def test_further_columns_pass_through(mean, expected):
    scaling = Scaling(np.array([mean]), np.array([2.0]))
    X = sp.csr_array([[4.0, 0, 7]])
    assert to_dense(scaling.apply(X)).tolist() == scaling.apply(X.toarray()).tolist() == expected
    assert X.toarray().tolist() == [[4, 0, 7]]


def test_scaling_rejects_too_few_columns():
    with pytest.raises(InputError, match="scaling is for 2"):
        Scaling(np.zeros(2), np.ones(2)).apply([[1.0]])


@pytest.mark.parametrize("ends", [(-1, 1), "0,1", " 2, 5.5"])
def test_range_scaling_matches_sklearn_and_applies_to_new_data(ends):
    data = read("wine", scale_to=ends, rows=60)
    scaler = MinMaxScaler(parse_range(ends)).fit(read("wine", rows=60).X)
    np.testing.assert_allclose(data.X, scaler.transform(read("wine", rows=60).X), atol=1e-12)
    np.testing.assert_allclose(read_like("wine", data.layout).X, scaler.transform(read("wine").X), atol=1e-12)


@pytest.mark.parametrize("ends", ["1,-1", "1", "a,b", (0, np.inf), (1, 1), 3])
def test_invalid_range_is_rejected(ends):
    with pytest.raises(InputError, match="--scale-to takes two numbers"):
        read("iris", scale_to=ends)


def test_standardize_and_scale_to_are_exclusive():
    with pytest.raises(InputError, match="only one"):
        read("iris", scale_to=(0, 1), standardize=True)
