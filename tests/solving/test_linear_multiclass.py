"""Many linear problems on shared rows."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import svm
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale

import svmqp
from svmqp.backends.linear.coordinate_descent import Coordinate
from svmqp.solving.batch import select_batch_class
from svmqp.solving.batch.linear import NewtonBatch
from svmqp.solving.batch.smo import SMOBatch
from svmqp.solving.options import SolverOptions
from svmqp.solving.subproblems import PreparedRows
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import to_dense


def make_hashed_data(rows=600, classes=3, width=2**16):
    random = np.random.default_rng(0)
    y = np.arange(rows) % classes
    columns = random.choice(width, 300, replace=False)
    words = np.column_stack([20 * y + random.integers(30, size=rows), random.integers(300, size=(rows, 8))])
    entries = np.arange(rows, dtype=np.int32).repeat(9), columns[words.ravel()].astype(np.int32)
    return sp.csr_array((np.full(words.size, 1 / 3), entries), (rows, width)), y


@pytest.mark.parametrize("constant", [None, 2.0])
def test_prepared_rows_drop_empty_columns_and_w_is_expanded(constant):
    X, _ = make_hashed_data()
    prepared = PreparedRows.from_features(X, True, constant)
    assert prepared.X.shape[1] == len(np.unique(X.indices)) + (constant is not None)
    w = np.random.default_rng(0).normal(size=prepared.X.shape[1])
    wide = prepared.expand_w(w).toarray()[0]
    assert X @ wide[: X.shape[1]] + (constant or 0) * wide[-1] == pytest.approx(prepared.X @ w)
    assert PreparedRows.from_features(X, False, None).X is X


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_hashed_features_match_liblinear(loss, fit_intercept):
    X, y = make_hashed_data()
    options = {"loss": loss, "fit_intercept": fit_intercept, "tol": 1e-9}
    model = svmqp.LinearSVC(**options).fit(X, y)
    reference = svm.LinearSVC(**options, max_iter=10**5).fit(X, y)
    assert np.abs(model.coef_ - reference.coef_).max() < 1e-3
    assert model.intercept_ == pytest.approx(reference.intercept_, abs=1e-3)


def test_all_zero_rows_get_optimal_intercept():
    X = sp.csr_array((6, 40))
    y = [0, 0, 0, 0, 1, 1]
    assert svmqp.LinearSVC().fit(X, y).intercept_ == pytest.approx([-4 / 13], abs=1e-3)  # b + 8 (1 + b) = 4 (1 − b)


def test_batch_is_used_despite_one_large_pair(monkeypatch):
    y = np.repeat(np.arange(10), [700, 700] + [10] * 8)
    X = np.random.default_rng(0).normal(size=(len(y), 4)) + y[:, None]
    monkeypatch.setattr(TrainingSet, "build_subproblem", lambda *_: pytest.fail("a pair was solved outside the batch"))
    model = svmqp.SVC(kernel="linear").fit(X, y)
    reference = svm.SVC(kernel="linear", tol=1e-8).fit(X, y)
    assert model.coef_ == pytest.approx(reference.coef_, abs=1e-2)


@pytest.mark.parametrize("to_format", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_batch_solves_penalized_intercept_like_liblinear(loss, to_format, monkeypatch):
    y = np.arange(90) % 5
    X = to_format(np.random.default_rng(0).normal(size=(90, 6)) + np.eye(5, 6)[y] * 3 + 1)
    parameters = {"loss": loss, "intercept_scaling": 2.5, "C": 0.5}
    expected = svm.LinearSVC(**parameters, tol=1e-10, max_iter=10**6).fit(X, y)
    monkeypatch.setattr(TrainingSet, "build_subproblem", lambda *_: pytest.fail("a class was solved outside the batch"))
    actual = svmqp.LinearSVC(**parameters).fit(X, y)
    assert actual.coef_ == pytest.approx(expected.coef_, abs=1e-5)
    assert actual.intercept_ == pytest.approx(expected.intercept_, abs=1e-5)


def make_text_data(rows=400, classes=3):
    """Return sparse rows that use too many columns for a Hessian. Each class prefers one of the first columns."""
    random = np.random.default_rng(0)
    y = np.arange(rows) % classes
    X = sp.hstack(
        [sp.csr_array(np.eye(classes)[y] * random.random((rows, 1))), sp.random(rows, 1500, 0.01, rng=random)]
    )
    return sp.csr_matrix(X / 2), y


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("LinearSVC", {"intercept_scaling": 2.5}),
        ("LinearSVC", {"loss": "hinge", "fit_intercept": False}),
        ("LinearSVR", {"epsilon": 0.1}),
        ("SVC", {"kernel": "linear"}),
        ("NuSVC", {"kernel": "linear"}),
        ("NuSVR", {"kernel": "linear"}),
    ],
)
def test_coordinate_batch_matches_sklearn_on_text(name, parameters, monkeypatch):
    X, y = make_text_data()
    expected = getattr(svm, name)(**parameters, tol=1e-8, max_iter=10**7).fit(X, y)
    monkeypatch.setattr(TrainingSet, "build_subproblem", lambda *_: pytest.fail("it was solved outside the batch"))
    monkeypatch.setattr(SMOBatch, "solve", lambda *_: pytest.fail("it was solved by SMO"))
    actual = getattr(svmqp, name)(**parameters, tol=1e-10).fit(X, y)
    assert to_dense(actual.coef_) == pytest.approx(to_dense(expected.coef_), abs=1e-3)
    assert actual.intercept_ == pytest.approx(expected.intercept_, abs=1e-3)


def test_coordinate_batch_certifies_a_nearly_hard_margin_by_scaling_w(monkeypatch):
    X, y = make_text_data(classes=2)
    expected = svm.SVC(kernel="linear", C=1e9, tol=1e-8).fit(X, y)
    monkeypatch.setattr(TrainingSet, "build_subproblem", lambda *_: pytest.fail("it was solved outside the batch"))
    actual = svmqp.SVC(kernel="linear", C=1e9).fit(X, y)
    assert actual.certificate_.gap <= 1e-6
    assert to_dense(actual.coef_) == pytest.approx(to_dense(expected.coef_), abs=1e-2)


def test_search_in_the_coordinate_batch_scores_like_sklearn(monkeypatch):
    X, y = make_text_data()
    grid = {"C": [1e-2, 0.1, 1]}
    expected = GridSearchCV(svm.LinearSVC(tol=1e-8), grid, cv=2).fit(X, y)
    monkeypatch.setattr(TrainingSet, "build_subproblem", lambda *_: pytest.fail("it was solved outside the batch"))
    actual = svmqp.GridSearchCV(svmqp.LinearSVC(), grid, cv=2).fit(X, y)
    assert actual.cv_results_["mean_test_score"] == pytest.approx(expected.cv_results_["mean_test_score"], abs=1e-5)


def test_driver_finishes_ill_conditioned_text_without_repeating_coordinate_descent(monkeypatch):
    X, y = make_text_data(classes=2)
    X = sp.vstack([X, X + 1e-2 * X[::-1]], format="csr")  # nearly equal rows with opposite labels
    y = np.append(y, 1 - y)
    monkeypatch.setattr(Coordinate, "candidates", lambda *_: pytest.fail("coordinate descent ran again"))
    actual = svmqp.SVC(kernel="linear", C=1e5).fit(X, y)
    assert actual.n_iter_.min() > 1
    assert actual.certificate_.gap <= 1e-6


@pytest.mark.parametrize(
    ("estimator", "shape", "expected"),
    [
        (svmqp.SVC(), (1500, 5), SMOBatch),
        (svmqp.SVC(kernel="poly"), (1500, 5), None),
        (svmqp.SVR(), (1500, 5), None),
        (svmqp.SVC(), (1000, 500), SMOBatch),
        (svmqp.SVC(), (1000, 1500), None),
    ],
)
def test_one_problem_uses_the_batch_unless_the_driver_has_better_methods_or_more_cores_pay(estimator, shape, expected):
    X = np.random.default_rng(0).random(shape)
    training_set = estimator.build_training_set(X, np.arange(len(X)) % 2)
    assert select_batch_class(training_set, [(training_set.kind, 1.0)], SolverOptions()) is expected


def make_tall_data(to_format, class_count=3):
    """Return overlapping classes. One column is empty, so sparse rows are compacted."""
    y = np.arange(600) % class_count
    X = np.random.default_rng(0).normal(size=(600, 6)) + np.eye(class_count, 6)[y]
    X[:, 4] = 0
    return to_format(X), y


@pytest.mark.parametrize(("backend", "expected"), [("auto", NewtonBatch), ("smo", SMOBatch), ("newton", None)])
def test_only_auto_selects_the_newton_batch(backend, expected):
    training_set = svmqp.SVC(kernel="linear").build_training_set(*make_tall_data(np.asarray))
    assert select_batch_class(training_set, [(training_set.kind, 1.0)], SolverOptions(backend)) is expected


@pytest.mark.parametrize("to_format", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("LinearSVC", {"intercept_scaling": 2.5}),
        ("LinearSVC", {"loss": "hinge", "C": 0.1}),
        ("LinearSVR", {"epsilon": 0.2, "C": 0.1}),
        ("SVC", {"kernel": "linear"}),
        ("NuSVC", {"kernel": "linear", "nu": 0.7}),
        ("NuSVR", {"kernel": "linear"}),
    ],
)
def test_newton_batch_matches_sklearn_with_sample_weights(name, parameters, to_format, monkeypatch):
    X, y = make_tall_data(to_format)
    weights = np.ones(len(y)) if name.startswith("Nu") else np.random.default_rng(0).choice([0.5, 1, 3], len(y))
    expected = getattr(svm, name)(**parameters, tol=1e-8, max_iter=10**7).fit(X, y, weights)
    monkeypatch.setattr(TrainingSet, "build_subproblem", lambda *_: pytest.fail("it was solved outside the batch"))
    monkeypatch.setattr(SMOBatch, "solve", lambda *_: pytest.fail("it was solved by SMO"))
    actual = getattr(svmqp, name)(**parameters).fit(X, y, weights)
    assert to_dense(actual.coef_) == pytest.approx(to_dense(expected.coef_), abs=1e-4)
    assert actual.intercept_ == pytest.approx(expected.intercept_, abs=1e-4)


@pytest.mark.parametrize("to_format", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize(
    ("name", "parameters", "grid"),
    [
        ("LinearSVC", {"intercept_scaling": 2.5}, {"C": [1e-3, 1e-2, 1]}),
        ("NuSVC", {"kernel": "linear"}, {"nu": [0.713, 0.827, 0.911]}),  # ν n / 2 is fractional, so b is unique
        ("SVR", {"kernel": "linear"}, {"C": [1e-2, 0.1], "epsilon": [0.1, 0.4]}),
    ],
)
def test_search_in_the_newton_batch_scores_like_sklearn(name, parameters, grid, to_format, monkeypatch):
    X, y = make_tall_data(to_format)
    expected = GridSearchCV(getattr(svm, name)(**parameters, tol=1e-8), grid, cv=2).fit(X, y)
    monkeypatch.setattr(TrainingSet, "build_subproblem", lambda *_: pytest.fail("it was solved outside the batch"))
    actual = svmqp.GridSearchCV(getattr(svmqp, name)(**parameters), grid, cv=2).fit(X, y)
    assert actual.cv_results_["mean_test_score"] == pytest.approx(expected.cv_results_["mean_test_score"], abs=1e-5)


def test_driver_finishes_what_the_newton_batch_cannot_certify():
    X, y = make_tall_data(np.asarray)
    expected = svm.SVC(kernel="linear", tol=1e-8).fit(X, y)
    actual = svmqp.SVC(kernel="linear").fit(X + 1e8, y)  # only the driver centres the columns
    assert actual.n_iter_.min() > 1
    assert actual.certificate_.gap <= 1e-6
    assert actual.coef_ == pytest.approx(expected.coef_, abs=1e-2)


@pytest.mark.parametrize("seed", range(3))
def test_one_class_on_centred_rows_reports_that_no_margin_exists(seed):
    X = scale(np.random.default_rng(seed).integers(2, size=(400, 30)))
    with pytest.raises(svmqp.InputError, match="no margin"):
        svmqp.OneClassSVM(kernel="linear", nu=0.06).fit(X)
