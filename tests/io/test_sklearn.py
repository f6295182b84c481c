import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_blobs
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmqp


@pytest.mark.parametrize("labels", [[-1, 1], ["no", "yes"], [1, 2, 3], ["a", "b", "c"]], ids=str)
@pytest.mark.parametrize("classifier", [svmqp.SVC(), svmqp.LinearSVC(), svm.SVC()], ids=["SVC", "LinearSVC", "sklearn"])
def test_temperature_scaling_is_saved_with_the_original_labels(tmp_path, classifier, labels):
    X, indices = make_blobs(60, centers=len(labels), cluster_std=2, random_state=0)
    y = np.array(labels)[indices]
    calibrated = CalibratedClassifierCV(classifier, method="temperature", ensemble=False).fit(X, y)
    svmqp.save_model(calibrated, tmp_path / "model")
    model = svmqp.load_model(tmp_path / "model")
    assert_allclose(model.predict_proba(X), calibrated.predict_proba(X), atol=1e-9)
    assert_array_equal(model.predict(X), calibrated.predict(X))
    assert svmqp.audit(calibrated, X, y).gap < 1e-2


@pytest.mark.parametrize("class_count", [2, 3, 4])
def test_audit_bounds_follow_the_pairwise_decision_function(class_count):
    X, y = make_blobs(60, centers=class_count, cluster_std=2, random_state=0)
    approximate, exact = (
        make_pipeline(StandardScaler(), svm.SVC(tol=tol, decision_function_shape="ovo")).fit(X, y)
        for tol in (1e-2, 1e-8)
    )
    lower, upper = svmqp.audit(approximate, X, y).compute_decision_bounds(X)
    expected = exact.decision_function(X)
    assert ((lower <= expected) & (expected <= upper)).all()
    assert np.median(upper - lower) < 1
