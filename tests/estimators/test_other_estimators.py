"""The estimators other than SVC against scikit-learn's, which are run to a tight tolerance."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import compute_outputs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.datasets import load_iris, make_blobs
from sklearn.metrics.pairwise import laplacian_kernel

import svmqp
from svmqp.utils.arrays import to_dense

X, Y = make_blobs(91, 4, centers=3, center_box=(-1, 3), random_state=2)
TARGETS = np.sin(X[:, 0]) + X[:, 1] / 2 + np.random.default_rng(1).normal(0, 0.2, len(X))
WEIGHTS = np.random.default_rng(0).uniform(0.2, 3, len(X))
ESTIMATOR_NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "LinearSVC", "LinearSVR"]


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_default_parameters_match_sklearn(name):
    actual, expected = (getattr(module, name)().get_params() for module in (svmqp, svm))
    cache_parameters = {"cache_size": 512} if "cache_size" in expected else {}
    assert actual == expected | {"tol": 1e-6, "max_iter": -1, "backend": "auto"} | cache_parameters


@pytest.mark.parametrize(
    ("name", "y", "parameters"),
    [
        ("NuSVC", Y == 1, {"nu": 0.55}),
        ("NuSVC", Y, {"nu": 0.73, "decision_function_shape": "ovo"}),
        ("SVR", TARGETS, {"C": 2, "epsilon": 0.2}),
        ("NuSVR", TARGETS, {"C": 2, "nu": 0.3}),
        ("OneClassSVM", None, {"nu": 0.3}),
    ],
    ids=["NuSVC", "NuSVC on three classes", "SVR", "NuSVR", "OneClassSVM"],
)
@pytest.mark.parametrize(
    ("kernel", "convert", "weights"),
    [("rbf", np.asarray, WEIGHTS), ("linear", sp.csr_matrix, None), (laplacian_kernel, np.asarray, None)],
    ids=["weighted", "sparse and linear", "function"],
)
def test_fitted_model_matches_libsvm(name, y, parameters, kernel, convert, weights):
    actual = getattr(svmqp, name)(kernel=kernel, tol=1e-10, **parameters).fit(convert(X), y, weights)
    expected = getattr(svm, name)(kernel=kernel, tol=1e-9, **parameters).fit(convert(X), y, weights)
    for attribute in ("support_", "n_support_", "shape_fit_", "fit_status_"):
        assert_array_equal(getattr(actual, attribute), getattr(expected, attribute), err_msg=attribute)
    for attribute in ("support_vectors_", "dual_coef_", "intercept_", "coef_", "offset_"):
        assert hasattr(actual, attribute) == hasattr(expected, attribute)
        if hasattr(expected, attribute):
            actual_value = getattr(actual, attribute)
            expected_value = getattr(expected, attribute)
            assert sp.issparse(actual_value) == sp.issparse(expected_value)
            assert_allclose(
                to_dense(actual_value), to_dense(expected_value), atol=2e-3, rtol=1e-3, err_msg=attribute, strict=True
            )
    new_rows = convert(X + 0.1)
    assert_allclose(compute_outputs(actual, new_rows), compute_outputs(expected, new_rows), atol=1e-3, strict=True)
    assert_allclose(actual.predict(new_rows), expected.predict(new_rows), atol=1e-3, strict=True)
    assert type(actual.n_iter_) is type(expected.n_iter_)
    assert actual.certificate_.gap == max(each.gap for each in actual.certificates_) <= 1e-10


def test_infeasible_nu_error_states_the_maximum_over_all_pairs():
    y = np.repeat([0, 1, 2], [30, 51, 10])
    with pytest.raises(svmqp.InputError, match=r"infeasible.*0\.327868"):  # 2 · 10 / (10 + 51)
        svmqp.NuSVC(nu=0.9).fit(X, y)


def test_nu_svc_warns_that_class_weight_is_ignored():
    with pytest.warns(UserWarning, match="no effect"):
        actual = svmqp.NuSVC(class_weight={0: 5}).fit(X, Y)
    assert_allclose(
        actual.decision_function(X), svm.NuSVC(class_weight={0: 5}).fit(X, Y).decision_function(X), atol=0.01
    )


def test_svr_predicts_the_midrange_if_the_tube_contains_every_target():
    model = svmqp.SVR(epsilon=100).fit(sp.csr_array(X), TARGETS)
    assert model.support_vectors_.shape == (0, 4)
    assert_allclose(model.predict(X), (TARGETS.min() + TARGETS.max()) / 2)


@pytest.mark.parametrize("y", [Y == 1, Y], ids=["two classes", "three"])
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize(
    ("parameters", "convert", "weights"),
    [
        ({}, np.asarray, None),
        ({"fit_intercept": False, "C": 0.1}, sp.csr_matrix, None),
        ({"intercept_scaling": 3, "class_weight": {1: 4}}, sp.csr_array, WEIGHTS * (np.arange(91) % 5 > 0)),
        ({"class_weight": "balanced"}, np.asarray, None),
    ],
    ids=["default", "no intercept", "weights", "balanced"],
)
def test_linear_svc_matches_liblinear(y, loss, parameters, convert, weights):
    actual = svmqp.LinearSVC(loss=loss, tol=1e-10, **parameters).fit(convert(X), y, weights)
    expected = svm.LinearSVC(loss=loss, tol=1e-9, max_iter=10**6, dual=True, **parameters).fit(convert(X), y, weights)
    for attribute in ("coef_", "intercept_"):
        assert_allclose(getattr(actual, attribute), getattr(expected, attribute), atol=1e-3, strict=True)
    assert_allclose(actual.decision_function(X), expected.decision_function(X), atol=2e-3, strict=True)
    assert_array_equal(actual.predict(X), expected.predict(X))
    assert actual.certificate_.gap <= 1e-10
    assert len(actual.certificates_) == len(expected.coef_)


@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared_epsilon_insensitive"])
@pytest.mark.parametrize(
    ("parameters", "convert", "weights"),
    [
        ({}, np.asarray, None),
        ({"fit_intercept": False, "C": 0.1, "epsilon": 0.2}, sp.csr_matrix, None),
        ({"intercept_scaling": 3, "epsilon": 0.1}, sp.csr_array, WEIGHTS * (np.arange(91) % 5 > 0)),
    ],
    ids=["default", "no intercept", "weights"],
)
def test_linear_svr_matches_liblinear(loss, parameters, convert, weights, tmp_path):
    data = convert(X), TARGETS, weights
    actual = svmqp.LinearSVR(loss=loss, tol=1e-10, **parameters).fit(*data)
    expected = svm.LinearSVR(loss=loss, tol=1e-10, max_iter=10**6, dual=True, **parameters).fit(*data)
    for attribute in ("coef_", "intercept_"):
        assert_allclose(getattr(actual, attribute), getattr(expected, attribute), atol=1e-3, strict=True)
    assert actual.certificate_.gap <= 1e-10
    svmqp.save_model(actual, tmp_path / "model")
    assert_allclose(svmqp.load_model(tmp_path / "model").predict(X), expected.predict(X), atol=5e-3, strict=True)
    assert svmqp.audit(actual, X, TARGETS).gap <= 1e-9


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_linear_svc_converges_on_unscaled_columns(loss):
    rows, y = load_iris(return_X_y=True)
    assert svmqp.LinearSVC(loss=loss, C=10).fit(rows * [1, 1000, 0.01, 30], y).certificate_.gap <= 1e-6


def test_linear_svc_never_predicts_a_class_without_weight():
    actual = svmqp.LinearSVC(class_weight="balanced").fit(X, Y, Y != 1)
    assert 1 not in actual.predict(np.random.default_rng(0).normal(scale=50, size=(500, 4)))
    assert [each is None for each in actual.certificates_] == [False, True, False]


def test_assigned_coefficients_determine_linear_svc_decision_values():
    model = svmqp.LinearSVC().fit(X, Y)
    model.coef_ = np.eye(3, 4)
    model.intercept_ = [1, 2, 3]
    assert_allclose(model.decision_function(X), X[:, :3] + [1, 2, 3])
    assert model.certificate_ is None


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (svmqp.LinearSVC(penalty="l1"), "L1 penalty"),
        (svmqp.LinearSVC(multi_class="crammer_singer"), "Crammer-Singer"),
        (svmqp.LinearSVC(loss="hige"), "did you mean 'hinge'"),
        (svmqp.LinearSVC(intercept_scaling=0), "intercept_scaling must be a positive number"),
        (svmqp.LinearSVC(fit_intercept="no"), "fit_intercept"),
        (svmqp.LinearSVR(loss="hinge"), "Unknown loss"),
        (svmqp.LinearSVR(epsilon=-1), "epsilon must be"),
        (svmqp.SVR(epsilon=-1), "epsilon must be"),
        (svmqp.SVR(C=None), "C must be a positive number"),
        (svmqp.NuSVR(nu=0), "nu is a fraction"),
        (svmqp.OneClassSVM(nu=2), "nu is a fraction"),
        (svmqp.NuSVC(probability=True), r"CalibratedClassifierCV\(svmqp.NuSVC"),
    ],
    ids=str,
)
def test_invalid_parameter_raises_input_error(estimator, message):
    with pytest.raises(svmqp.InputError, match=message):
        estimator.fit(X, Y)


@pytest.mark.parametrize(("target", "message"), [("high", "must be numbers"), (np.nan, "NaN")])
def test_non_numeric_target_raises_value_error(target, message):
    with pytest.raises(ValueError, match=message):
        svmqp.SVR().fit(X, np.array([*TARGETS[1:], target], object))
