"""Test data, scores and metrics, against scikit-learn's models on the same rows."""

import sys

import numpy as np
import pytest
from sklearn import svm
from sklearn.metrics import root_mean_squared_error

import svmqp
from svmqp import InputError
from svmqp.experiment.problem_builder import read_training_and_test

TRAINING = "x,y,class\n0,0,a\n1,0,a\n3,3,b\n4,3,b\n"
MEDIAN = """
from svmqp.problems.kinds import Kind, Variable

class Median(Kind):
    name, task = "median", "regression"

    def variables(self, y, costs):
        return [Variable(y, -costs, costs)]
"""


def test_holdout_is_stratified_and_does_not_affect_scaling(tmp_path):
    original = svmqp.read("wdbc")
    raw, raw_test = read_training_and_test("wdbc", {}, 0.25, tmp_path)
    assert np.unique(raw_test.y, return_counts=True)[1].tolist() == [53, 90]  # of 212 and 357
    assert sorted(map(tuple, [*raw.X, *raw_test.X])) == sorted(map(tuple, original.X))

    training, test = read_training_and_test("wdbc", {"standardize": True}, 0.25, tmp_path)
    mean = raw.X.mean(axis=0)
    deviation = raw.X.std(axis=0)
    assert np.allclose(training.X, (raw.X - mean) / deviation)
    assert np.allclose(test.X, (raw_test.X - mean) / deviation)


def test_a_kernel_matrix_keeps_only_the_training_columns(tmp_path):
    x = np.arange(1.0, 9)
    np.savetxt(tmp_path / "K.csv", np.c_[np.outer(x, x), x > 4], delimiter=",")
    training, test = read_training_and_test("K.csv", {"precomputed": True}, 0.25, tmp_path)
    kept = np.sqrt(np.diag(training.X))
    assert np.allclose(test.X, np.outer(np.setdiff1d(x, kept), kept))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,class\n0,a\n", r"test file.*'y'"),
        ("0,0,0,0,a\n1,1,1,1,b\n", r"test file.*\b5 columns"),
        ("x,y\n0,0\n", "none is left for its labels"),
        ("x,y,class\n0,0,c\n", "labels that train.csv lacks: c"),
    ],
)
def test_a_test_file_that_does_not_fit_is_refused(tmp_path, text, message):
    (tmp_path / "train.csv").write_text(TRAINING)
    (tmp_path / "test.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_training_and_test("train.csv", {}, "test.csv", tmp_path)


def test_a_user_defined_kind_and_a_killed_run_are_scored(study, monkeypatch):
    monkeypatch.delitem(sys.modules, "median", raising=False)
    (study.directory / "median.py").write_text(MEDIAN)
    (study.directory / "flat.csv").write_text("x,y\n0,1.5\n0,2.5\n0,10.5\n")
    text = (
        "trace = false\n[[problems]]\ndata = 'flat.csv'\ntest = 'flat.csv'\nkind = 'median:Median'\nbackends = 'dual'\n"
        "[[problems]]\ndata = 'moons'\nrows = 20\ntest = 0.5\nbackends = 'plugins:Hangs'\ntime_limit = 0.1"
    )
    median, killed = svmqp.run(study.write(text), study.out, report=False, progress=False).runs
    assert (median.status, median.b) == ("optimal", pytest.approx(2.5, abs=1e-4))
    assert median.scores["test_rmse"] == pytest.approx(np.sqrt((1 + 64) / 3), rel=1e-4)
    assert (killed.status, list(killed.scores)) == ("time_limit", ["test_accuracy"])


def test_each_task_is_scored_at_the_end_and_along_the_trace(study, caplog):
    (study.directory / "train.svm").write_text("-1 1:-1\n-1 1:-2\n1 1:1\n1 1:3\n")
    (study.directory / "wider.svm").write_text("-1 1:-1 2:5\n1 1:2\n1 1:-3\n1 1:1 2:1\n")
    table = "[[problems]]\nrows = 80\ntest = 0.25\nkernel = 'rbf'\ngamma = 1\n"
    text = (
        "backends = 'dual'\ntol = 1e-9\nmetrics = ['plugins:count_rows', 'plugins:raises']\n"
        f"{table}data = 'overlap'\n{table}data = 'sinc'\nkind = 'svr'\n{table}data = 'moons'\nkind = 'one-class'\n"
        "[[problems]]\ndata = 'train.svm'\ntest = 'wider.svm'\n[[problems]]\ndata = 'train.svm'\nC = 2"
    )
    results = svmqp.run(study.write(text), study.out, progress=False)
    classifier, regression, novelty, wider, untested = results.runs

    def predict_test_rows(estimator, data, task):
        training, test = read_training_and_test(data, {"rows": 80, "task": task}, 0.25, study.directory)
        return estimator.set_params(gamma=1, tol=1e-9).fit(training.X, training.y).predict(test.X), test.y

    accuracy = np.mean(np.equal(*predict_test_rows(svm.SVC(), "overlap", "classification")))
    assert classifier.scores == {"test_accuracy": accuracy, "test_count_rows": 20}
    assert classifier.trace[-1].scores == classifier.scores
    error = root_mean_squared_error(*predict_test_rows(svm.SVR(), "sinc", "regression"))
    assert regression.scores["test_rmse"] == pytest.approx(error, rel=1e-3)
    assert novelty.scores["test_inliers"] == np.mean(predict_test_rows(svm.OneClassSVM(), "moons", "novelty")[0] > 0)
    assert (wider.scores["test_accuracy"], untested.scores["train_accuracy"]) == (0.75, 1)
    assert results.to_frame()["test_accuracy"][0] == accuracy

    assert results.agree  # the metric that raises costs only its own scores
    for output in (caplog.text, (study.out / "report.md").read_text(encoding="utf-8")):
        assert "KeyError: 'no such column'" in output
    assert "wider.svm has 2 features, and train.svm has 1" in caplog.text
