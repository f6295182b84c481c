"""The estimators inside scikit-learn's checks and meta-estimators, and the parameters that SVC refuses."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris, load_wine, make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import svmqp

ESTIMATORS = [
    svmqp.SVC(),
    svmqp.NuSVC(),
    svmqp.SVR(),
    svmqp.NuSVR(),
    svmqp.OneClassSVM(),
    svmqp.LinearSVC(),
    svmqp.LinearSVR(),
]


def get_expected_failures(estimator):
    """scikit-learn's own estimators have each of these too."""
    checks = ["check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"]
    if isinstance(estimator, svmqp.LinearSVC | svmqp.LinearSVR):
        return {}
    failures = dict.fromkeys(checks, "gamma='scale' takes no account of weights.")
    if isinstance(estimator, svmqp.NuSVC):
        failures["check_class_weight_classifiers"] = "class_weight has no effect."
    return failures


@pytest.mark.filterwarnings("ignore:class_weight has no effect")
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=get_expected_failures, xfail_strict=True)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_sklearn_grid_search_in_two_processes_matches_libsvm():
    X, y = load_wine(return_X_y=True, as_frame=True)
    grid = {"svc__C": [0.01, 1], "svc__gamma": [0.01, 0.1]}
    actual = GridSearchCV(make_pipeline(StandardScaler(), svmqp.SVC()), grid, cv=3, n_jobs=2).fit(X, y)
    expected = GridSearchCV(make_pipeline(StandardScaler(), svm.SVC(tol=1e-9)), grid, cv=3).fit(X, y)
    assert_allclose(actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])


def test_calibrated_probabilities_match_libsvm():
    X, y = load_iris(return_X_y=True)
    actual, expected = (
        CalibratedClassifierCV(svc, ensemble=False, cv=3).fit(X, y).predict_proba(X)
        for svc in (svmqp.SVC(), svm.SVC(tol=1e-9))
    )
    assert_allclose(actual, expected, atol=1e-3)
    with pytest.raises(AttributeError, match="CalibratedClassifierCV"):
        svmqp.SVC().fit(X, y).predict_proba(X)


def test_uncertified_fit_warns_with_its_true_gap():
    X, y = make_moons(1500, noise=0.3, random_state=0)
    with pytest.warns(ConvergenceWarning, match="max_iter=1") as caught:
        model = svmqp.SVC(gamma=1, max_iter=1).fit(X, y)
    coef = model.dual_coef_[0]
    values = model.decision_function(X)
    norm2 = coef @ (values[model.support_] - model.intercept_)
    primal = norm2 / 2 + np.maximum(1 - (2 * y - 1) * values, 0).sum()
    dual = np.abs(coef).sum() - norm2 / 2
    stated = float(re.search(r"gap is (\S+\d)", str(caught[0].message))[1])
    assert stated == pytest.approx((primal - dual) / primal, rel=0.06)
    assert model.fit_status_ == 1


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"kernel": "rfb"}, "did you mean 'rbf'"),
        ({"probability": True}, "CalibratedClassifierCV"),
        ({"C": -1}, "C must be a positive number"),
        ({"tol": 0}, "tol must be a positive number"),
        ({"max_iter": 0.5}, "max_iter must be an integer"),
        ({"backend": "smoo"}, "did you mean 'smo'"),
        ({"backend": "interior"}, "linear kernel only"),
        ({"class_weight": {0: -1}}, "Class weights must be"),
        ({"decision_function_shape": "ovx"}, "decision_function_shape"),
        ({"kernel": "precomputed"}, "square matrix"),
        ({"kernel": "linear", "C": np.inf}, "No hard margin separates the classes 1 and 2"),
    ],
)
def test_invalid_svc_parameter_raises_input_error(parameters, message):
    with pytest.raises(svmqp.InputError, match=message):
        svmqp.SVC(**parameters).fit(*load_iris(return_X_y=True))
