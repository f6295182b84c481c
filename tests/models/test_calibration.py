import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import save_and_load
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmqp
from svmqp.models.calibration import fit_pairwise_sigmoids


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def generate_data(class_count):
    """Return 200 training rows and 400 test rows."""
    X, y = make_classification(600, 6, n_informative=4, n_classes=class_count, flip_y=0.1, random_state=0)
    return X[:200], y[:200], X[200:], y[200:]


def write_csv(name, X, y):
    pd.DataFrame(X).add_prefix("f").assign(label=y).to_csv(name, index=False)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
@pytest.mark.parametrize("separation", [0, 1, 20])
def test_sigmoids_maximize_platts_likelihood(scale, separation):
    random = np.random.default_rng(0)
    pairs = np.repeat([0, 1, 2], [12, 40, 300])
    is_second = random.random(len(pairs)) < 0.3
    values = random.normal(size=len(pairs)) + separation * is_second
    calibration = fit_pairwise_sigmoids(scale * values, pairs, is_second)

    for pair in range(3):
        f = values[pairs == pair]
        positive = is_second[pairs == pair]
        targets = np.where(positive, (positive.sum() + 1) / (positive.sum() + 2), 1 / ((~positive).sum() + 2))

        def compute_loss(parameters, f=f, targets=targets):
            logits = parameters[0] * f + parameters[1]
            return np.sum(np.logaddexp(0, logits) - targets * logits)

        expected = minimize(compute_loss, [0, 0], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-12}).x
        assert_allclose([-scale * calibration["probA"][pair], calibration["probB"][pair]], expected, atol=1e-3)


def test_constant_decision_values_give_the_class_prior():
    calibration = fit_pairwise_sigmoids(np.full(40, 0.1), np.zeros(40, int), np.arange(40) < 10)
    assert calibration["probA"] == 0
    assert 1 / (1 + np.exp(-calibration["probB"])) == pytest.approx((10 * 11 / 12 + 30 / 32) / 40, abs=1e-5)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("command", ["solve", "tune --C 1 --gamma scale"])
def test_command_calibrates_as_well_as_scikit_learn(run, command, class_count):
    X, y, X_test, y_test = generate_data(class_count)
    write_csv("train.csv", X, y)
    write_csv("test.csv", X_test, y_test)
    outcome = run(f"{command} train.csv --kernel rbf --standardize --probability --save model")
    assert outcome.status == 0
    assert "no certificate covers them" in " ".join(outcome.out.split())

    assert run("predict model test.csv --probabilities --out out.csv").status == 0
    probabilities = pd.read_csv("out.csv")[[f"probability_{label}" for label in range(class_count)]]
    assert_allclose(probabilities, svmqp.load_model("model").predict_proba(X_test))
    assert_allclose(probabilities.sum(axis=1), 1)
    reference = CalibratedClassifierCV(make_pipeline(StandardScaler(), svm.SVC()), ensemble=False).fit(X, y)
    assert log_loss(y_test, probabilities) < 1.05 * log_loss(y_test, reference.predict_proba(X_test))


def test_calibration_uses_out_of_fold_values(run):
    """This model memorizes its random labels, so its in-sample values would give probabilities near 0 and 1."""
    X = np.random.default_rng(0).normal(size=(100, 10))
    write_csv("noise.csv", X, np.arange(100) % 2)
    run("solve noise.csv --kernel rbf --C 1000 --probability --save model")
    assert np.abs(svmqp.load_model("model").predict_proba(X) - 0.5).max() < 0.3


def test_precomputed_kernel_gives_the_same_probabilities(run):
    X, y, X_test, _ = generate_data(3)
    np.savez("rows.npz", X=X, y=y)
    np.savez("kernel.npz", X=rbf_kernel(X, gamma=0.1), y=y)
    run("solve rows.npz --kernel rbf --gamma 0.1 --probability --save rbf")
    run("solve kernel.npz --kernel precomputed --probability --save precomputed")
    actual = svmqp.load_model("precomputed").predict_proba(rbf_kernel(X_test, X, gamma=0.1))
    assert_allclose(actual, svmqp.load_model("rbf").predict_proba(X_test), atol=2e-3)


@pytest.mark.parametrize("command", ["solve", "tune --cv 2"])
@pytest.mark.parametrize(
    ("rare_count", "options", "message"),
    [
        (4, "--save model", "The class '1' has only 4 rows, and calibrating probabilities needs 5"),
        (5, "", "add --save"),
        (5, "--kind svr --save model", "the kind svr has none"),
    ],
)
def test_invalid_calibration_request_gets_one_sentence(run, command, rare_count, options, message):
    write_csv("train.csv", generate_data(2)[0], (np.arange(200) < rare_count).astype(int))
    outcome = run(f"{command} train.csv --probability {options}")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert message in outcome.err
    assert not Path("model").exists()


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
@pytest.mark.parametrize("classifier", [svmqp.SVC(), svmqp.LinearSVC(), svm.SVC()], ids=["SVC", "LinearSVC", "sklearn"])
def test_saved_calibrated_classifier_predicts_as_the_original(classifier, method, class_count):
    X, y, X_test, _ = generate_data(class_count)
    calibrated = CalibratedClassifierCV(make_pipeline(StandardScaler(), classifier), method=method, ensemble=False)
    model = save_and_load(calibrated.fit(X, y))
    assert_allclose(model.predict_proba(X_test), calibrated.predict_proba(X_test), atol=1e-9)
    assert_array_equal(model.predict(X_test), calibrated.predict(X_test))


def test_calibrator_may_end_a_pipeline_and_wrap_a_frozen_estimator():
    X, y, X_test, _ = generate_data(3)
    frozen = FrozenEstimator(svmqp.SVC().fit(StandardScaler().fit_transform(X), y))
    pipeline = make_pipeline(StandardScaler(), CalibratedClassifierCV(frozen)).fit(X, y)
    model = save_and_load(pipeline)
    assert_allclose(model.predict_proba(X_test), pipeline.predict_proba(X_test), atol=1e-9)
    with pytest.raises(svmqp.InputError, match="no certificate covers"):
        model.find_certified_labels(X_test)
    with pytest.warns(UserWarning, match="no probabilities"):
        svmqp.export_libsvm(model, "exported", X_test)


def test_calibrated_ensemble_is_rejected():
    X, y, _, _ = generate_data(2)
    with pytest.raises(svmqp.InputError, match=r"averages 5 SVMs.*ensemble=False"):
        svmqp.save_model(CalibratedClassifierCV(svmqp.SVC()).fit(X, y), "model")


@pytest.mark.parametrize(("estimator", "message"), [(svmqp.SVC(), "not calibrated"), (svmqp.SVR(), "regression")])
def test_uncalibrated_model_has_no_probabilities(estimator, message):
    X, y, _, _ = generate_data(2)
    with pytest.raises(svmqp.InputError, match=message):
        save_and_load(estimator.fit(X, y)).predict_proba(X)


def test_one_class_probabilities_follow_libsvms_density_marks(run):
    marks = "-4.5 -3.5 -2.5 -1.5 -0.5 0.5 1.5 2.5 3.5 4.5"
    header = f"svm_type one_class\nkernel_type linear\nnr_class 2\ntotal_sv 1\nrho 0\nprob_density_marks {marks}\n"
    Path("model").write_text(header + "SV\n0.5 1:2\n")
    Path("rows.svm").write_text("1 1:-5\n1 1:-4\n1 1:0.25\n1 1:4\n1 1:5\n")
    result = json.loads(run("predict model rows.svm --probabilities --json").out)
    assert result["probability_labels"] == [-1, 1]
    assert_allclose(np.array(result["probabilities"])[:, 1], [0.001, 0.1, 0.5, 0.9, 0.999])
