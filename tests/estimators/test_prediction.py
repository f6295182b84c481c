"""The parameters that an estimator reads at prediction time, and edge cases in which it must match scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from sklearn import svm
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import linear_kernel, rbf_kernel

import svmqp

X, Y = make_blobs(100, 2, centers=4, cluster_std=2, random_state=27)
GRID = np.random.default_rng(0).uniform(-15, 15, (5000, 2))


def test_ties_and_shape_are_read_at_prediction(tmp_path):
    model = svmqp.SVC(kernel="linear").fit(X, Y)
    by_votes = model.predict(GRID)
    by_scores = model.decision_function(GRID).argmax(axis=1)
    assert (by_votes != by_scores).any()
    assert_array_equal(model.set_params(break_ties=True).predict(GRID), by_scores)
    svmqp.save_model(model, tmp_path / "model")
    assert_array_equal(svmqp.load_model(tmp_path / "model").predict(GRID), by_scores)
    assert model.set_params(decision_function_shape="ovo").decision_function(X).shape == (100, 6)
    with pytest.raises(svmqp.InputError, match="break_ties must be False"):
        model.predict(X)


@pytest.mark.parametrize(("before", "after"), [("rbf", linear_kernel), (rbf_kernel, "linear"), ("poly", "precomputed")])
def test_kernel_is_the_one_that_was_fitted(before, after):
    model = svmqp.SVC(kernel=before).fit(X, Y)
    expected = model.decision_function(GRID)
    assert_array_equal(model.set_params(kernel=after, gamma=9, degree=1).decision_function(GRID), expected)


@pytest.mark.parametrize(("name", "parameters"), [("SVC", {}), ("NuSVC", {}), ("SVC", {"break_ties": True})])
@pytest.mark.parametrize("classes", [2, 3])
def test_exact_tie_predicts_as_scikit_learn(name, parameters, classes, tmp_path):
    """By symmetry every b is 0, and a row that is like no training row has f = 0 in every pair."""
    K = np.eye(classes)
    y = np.arange(classes)
    far = np.zeros((1, classes))
    actual, reference = (getattr(module, name)(kernel="precomputed", **parameters).fit(K, y) for module in (svmqp, svm))
    assert_array_equal(actual.decision_function(far), reference.decision_function(far))
    assert actual.predict(far) == reference.predict(far)
    if name == "SVC":
        for model in (actual, reference):
            svmqp.save_model(model, tmp_path / "model")
            assert svmqp.load_model(tmp_path / "model").predict(far) == reference.predict(far)


@pytest.mark.parametrize("classes", [2, 4])
def test_exact_tie_in_linear_svc_predicts_as_scikit_learn(classes):
    actual, reference = (module.LinearSVC(fit_intercept=False).fit(X, Y % classes) for module in (svmqp, svm))
    assert actual.predict([[0, 0]]) == reference.predict([[0, 0]]) == 0


@pytest.mark.parametrize("estimator", [svmqp.SVC, svmqp.SVR, svmqp.OneClassSVM])
def test_kernel_function_of_wrong_shape_is_rejected(estimator):
    for function in (lambda A, B: rbf_kernel(B, A), lambda A, B: rbf_kernel(B)):
        model = estimator(kernel=function).fit(X, Y)
        with pytest.raises(svmqp.InputError, match=r"shape \(7, 100\), but it returned the shape \(100, "):
            model.predict(X[:7])
    for function in (lambda A, B: 1.0, lambda A, B: np.eye(3), lambda A, B: (A * B).sum(axis=1)):
        with pytest.raises(svmqp.InputError, match="kernel function must return a row for each row"):
            estimator(kernel=function).fit(X, Y)


@pytest.mark.parametrize("kernel", [rbf_kernel, linear_kernel, "precomputed", "rbf"])
def test_float32_input_predicts_as_scikit_learn(kernel):
    rows = (linear_kernel(X.astype("float32")) if kernel == "precomputed" else X).astype("float32")
    actual, reference = (module.SVC(kernel=kernel, C=0.1).fit(rows, Y) for module in (svmqp, svm))
    assert np.mean(actual.predict(rows) == reference.predict(rows)) >= 0.99
    assert actual.certificate_.gap <= 1e-6


@pytest.mark.parametrize("estimator", [svmqp.SVC(), svmqp.LinearSVC()], ids=str)
def test_new_rows_are_checked_in_every_form(estimator):
    model = estimator.fit(X, Y)
    for convert in (np.asarray, sp.csr_array, sp.coo_matrix, pd.DataFrame, np.ndarray.tolist):
        assert_array_equal(model.predict(convert(X.round().astype(int))), model.predict(X.round()))
        for rows, reason in [([[0, np.nan]], "NaN"), ([[0, np.inf]], "inf"), ([[1.0, 2, 3]], "3 features")]:
            with pytest.raises(ValueError, match=reason):
                model.predict(convert(np.array(rows)))
    with pytest.warns(UserWarning, match="feature names"):
        by_position = estimator.fit(frame := pd.DataFrame(X, columns=["a", "b"]), Y).predict(X)
    assert_array_equal(estimator.predict(frame), by_position)
    with pytest.raises(ValueError, match="feature names should match"):
        estimator.predict(frame[["b", "a"]])


def test_fit_that_fails_leaves_no_old_model():
    model = svmqp.SVC().fit(X, Y)
    with pytest.raises(svmqp.InputError):
        model.set_params(C=-1).fit(X[:, :1], Y)
    with pytest.raises(NotFittedError):
        model.predict(X)
