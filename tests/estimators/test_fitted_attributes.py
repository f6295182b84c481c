"""Edits of fitted attributes, pickles, metadata routing and data frames, for every estimator."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn
from helpers import compute_outputs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmqp

X, Y = make_blobs(60, 3, centers=3, cluster_std=3, random_state=0)
KERNEL_ESTIMATORS = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]
ESTIMATORS = [*KERNEL_ESTIMATORS, "LinearSVC", "LinearSVR"]
EDITABLE_ATTRIBUTES = [
    *((name, each) for name in KERNEL_ESTIMATORS for each in ("intercept_", "dual_coef_", "support_vectors_")),
    *((name, each) for name in ("LinearSVC", "LinearSVR") for each in ("coef_", "intercept_")),
]


@pytest.mark.parametrize(("name", "attribute"), EDITABLE_ATTRIBUTES)
@pytest.mark.parametrize("is_in_place", [True, False])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_matrix])
def test_edit_changes_predictions_and_removes_certificate(name, attribute, is_in_place, convert):
    estimator = getattr(svmqp, name)().fit(convert(X), Y)
    original_model = estimator.model_
    original_outputs = compute_outputs(estimator, X)
    array = getattr(estimator, attribute)
    assert estimator.certificate_.gap <= 1e-6
    if is_in_place:
        array *= 1.5
    else:
        setattr(estimator, attribute, 1.5 * array)
    for edited in (pickle.loads(pickle.dumps(estimator)), copy.deepcopy(estimator), estimator):
        assert (edited.certificate_, edited.model_.certificate, edited.fit_status_) == (None, None, 1)
        assert not any(edited.certificates_)
        assert not np.allclose(compute_outputs(edited, X), original_outputs)
    assert_array_equal(compute_outputs(original_model, X), original_outputs)
    assert estimator.fit(convert(X), Y).certificate_.gap <= 1e-6


def test_reference_stays_live_after_first_edit():
    estimator = svmqp.LinearSVC(fit_intercept=False).fit(X, Y)
    coef = estimator.coef_
    for value in (1.0, 2.0):
        coef[:] = value
        assert_allclose(estimator.decision_function(X)[:, 0], value * X.sum(axis=1))


def test_pruned_support_vectors_give_the_remaining_kernel_expansion():
    estimator = svmqp.SVR(gamma=0.1).fit(X, Y)
    estimator.dual_coef_ = estimator.dual_coef_[:, :5]
    with pytest.raises(svmqp.InputError, match="dual_coef_ must have the shape"):
        estimator.predict(X)
    estimator.support_ = estimator.support_[:5]
    estimator.support_vectors_ = estimator.support_vectors_[:5]
    expected = rbf_kernel(X, X[estimator.support_], gamma=0.1) @ estimator.dual_coef_[0] + estimator.intercept_
    assert_allclose(estimator.predict(X), expected)


def test_offset_assignment_moves_the_one_class_threshold():
    estimator = svmqp.OneClassSVM().fit(X)
    expected = estimator.decision_function(X) - 1
    estimator.offset_ += 1
    assert_allclose(estimator.decision_function(X), expected)
    assert estimator.certificate_ is None


@pytest.mark.parametrize("name", ["SVC", "LinearSVC"])
def test_assigned_classes_relabel_predictions(name):
    estimator = getattr(svmqp, name)().fit(X, Y)
    expected = np.array(["a", "b", "c"])[estimator.predict(X)]
    estimator.classes_ = ["a", "b", "c"]
    assert_array_equal(estimator.predict(X), expected)


@pytest.mark.parametrize("y", [Y, Y == 1], ids=["multiclass", "binary"])
@pytest.mark.parametrize("is_fitted", [False, True])
def test_linear_svc_predicts_from_assigned_coefficients(y, is_fitted, tmp_path):
    reference = svm.LinearSVC().fit(X, y)
    estimator = svmqp.LinearSVC()
    if is_fitted:
        estimator.fit(X, Y == 2)
    estimator.coef_ = reference.coef_.tolist()
    estimator.intercept_ = reference.intercept_
    estimator.classes_ = reference.classes_
    assert_allclose(estimator.decision_function(X), reference.decision_function(X))
    svmqp.save_model(estimator, tmp_path / "model")
    assert_array_equal(svmqp.load_model(tmp_path / "model").predict(X), reference.predict(X))
    with pytest.raises(ValueError, match="4 features"):
        estimator.predict(np.ones((1, 4)))


def test_incomplete_assignment_names_the_missing_attribute():
    estimator = svmqp.LinearSVC()
    estimator.coef_ = np.ones(3)
    estimator.intercept_ = 0.0
    with pytest.raises(NotFittedError, match="assign classes_"):
        estimator.predict(X)


def test_sparsify_and_densify_keep_the_certificate():
    estimator = svmqp.LinearSVC().fit(X, Y)
    coef = estimator.coef_
    assert_array_equal(estimator.sparsify().coef_.toarray(), coef)
    assert_array_equal(estimator.densify().coef_, coef, strict=True)
    assert estimator.certificate_.gap <= 1e-6


@pytest.mark.parametrize("name", ESTIMATORS)
def test_reading_attributes_does_not_enlarge_the_pickle(name):
    estimator = getattr(svmqp, name)().fit(X, Y)
    size = len(pickle.dumps(estimator))
    for attribute in ("support_", "support_vectors_", "dual_coef_", "coef_", "intercept_", "classes_"):
        getattr(estimator, attribute, None)
    assert len(pickle.dumps(estimator)) == size


@pytest.mark.parametrize("name", ESTIMATORS)
def test_sample_weight_is_routed_by_default(name):
    weights = 1 + (Y == 1) / 2
    with sklearn.config_context(enable_metadata_routing=True):
        expected, actual = (
            make_pipeline(StandardScaler(), getattr(module, name)(tol=1e-9, max_iter=10**7)).fit(
                X, Y, sample_weight=weights
            )
            for module in (svm, svmqp)
        )
        assert_allclose(compute_outputs(actual, X), compute_outputs(expected, X), atol=2e-3)
        if name != "OneClassSVM":
            expected_score = expected.score(X, Y, sample_weight=weights)
            assert actual.score(X, Y, sample_weight=weights) == pytest.approx(expected_score, abs=1e-3)


@pytest.mark.parametrize("name", ["SVC", "LinearSVC"])
def test_arrow_table_columns_are_checked_by_name(name):
    pyarrow = pytest.importorskip("pyarrow")
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    table = pyarrow.Table.from_pandas(frame)
    estimator = getattr(svmqp, name)().fit(table, Y)
    assert estimator.model_.feature_names == ("a", "b", "c")
    assert_array_equal(estimator.predict(table), estimator.predict(frame))
    with pytest.raises(ValueError, match="feature names should match"):
        estimator.predict(table.select(["c", "b", "a"]))
