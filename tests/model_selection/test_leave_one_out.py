"""Leave-one-out from one solution, against n separate solves."""

import json
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection, svm
from sklearn.datasets import make_classification, make_friedman1, make_moons
from sklearn.exceptions import EfficiencyWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import LeaveOneOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import svmqp
from svmqp.model_selection import jobs, leave_one_out


@pytest.fixture
def solved_folds():
    """A mock whose calls are the jobs that took the general path."""
    with mock.patch.object(jobs, "solve_variants", side_effect=jobs.solve_variants) as solve_variants:
        yield solve_variants


def compute_fold_scores(search_class, estimator, grid, X, y, scoring=None, **fit_params):
    search = search_class(estimator, grid, cv=LeaveOneOut(), scoring=scoring, refit=False, error_score="raise")
    results = search.fit(X, y, **fit_params).cv_results_
    assert np.max(results.get("max_gap", 0)) <= estimator.get_params().get("tol", 1e-6)
    return np.array([results[f"split{row}_test_score"] for row in range(len(y))])


def compute_separate_scores(estimator, grid, X, y, scoring=None, **fit_params):
    return compute_fold_scores(model_selection.GridSearchCV, estimator, grid, X, y, scoring, **fit_params)


def draw_problem(seed):
    """Return a random estimator with data that has overlap, and often duplicate rows, weights or several classes."""
    random = np.random.default_rng(seed)
    class_count = random.choice([2, 2, 3])
    X, y = make_classification(
        36, 4, n_informative=3, n_redundant=0, n_classes=class_count, flip_y=0.15, random_state=seed
    )
    if random.random() < 0.4:
        X[-6:] = X[:6]
        y[-4:] = y[:4]
    fit_params = {"sample_weight": random.uniform(0.3, 3, len(y))} if random.random() < 0.4 else {}
    estimator = [
        svmqp.SVC(gamma=10 ** random.uniform(-2, 0.5)),
        svmqp.SVC(kernel="linear", class_weight={0: 2}),
        svmqp.SVC(kernel="poly", degree=2, gamma="auto", coef0=1),
        svmqp.SVC(kernel="precomputed"),
        svmqp.SVC(gamma=0.3, break_ties=True),
        svmqp.LinearSVC(loss="hinge"),
        svmqp.LinearSVC(),
    ][seed % 7]
    if getattr(estimator, "kernel", None) == "precomputed":
        X = rbf_kernel(X)
    elif random.random() < 0.3:
        X = sp.csr_array(X * (np.abs(X) > 0.3))
    return estimator, {"C": (10 ** random.uniform(-2, 2, 2)).tolist()}, X, y, fit_params


@pytest.mark.parametrize("seed", range(14))
def test_scores_equal_those_of_separate_solves(seed):
    estimator, grid, X, y, fit_params = draw_problem(seed)
    actual = compute_fold_scores(svmqp.GridSearchCV, estimator, grid, X, y, **fit_params)
    assert_array_equal(actual, compute_separate_scores(estimator, grid, X, y, **fit_params))


@pytest.mark.parametrize("scoring", ["accuracy", "f1", "precision_macro"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
def test_no_fold_is_solved_and_scores_equal_libsvm(scoring, solved_folds):
    X, y = make_moons(60, noise=0.35, random_state=0)
    grid = {"C": [0.7, 30]}
    actual = compute_fold_scores(svmqp.GridSearchCV, svmqp.SVC(gamma=1.0), grid, X, y, scoring)
    assert solved_folds.call_count == 0
    assert_array_equal(actual, compute_separate_scores(svm.SVC(gamma=1.0, tol=1e-9), grid, X, y, scoring))


@pytest.mark.parametrize("epsilon", [0, 1])
def test_regression_errors_equal_libsvm(epsilon, solved_folds):
    X, y = make_friedman1(50, 5, noise=1, random_state=0)
    arguments = {"C": [3, 30]}, X, y, "neg_mean_absolute_error"
    actual = compute_fold_scores(svmqp.GridSearchCV, svmqp.SVR(gamma=1.0, epsilon=epsilon), *arguments)
    assert solved_folds.call_count <= 25
    assert_allclose(
        actual, compute_separate_scores(svm.SVR(gamma=1.0, epsilon=epsilon, tol=1e-9), *arguments), atol=1e-3
    )


@pytest.mark.parametrize("noise", [1e-3, 0.1, 3])
def test_wrong_paths_cause_fallbacks_and_no_wrong_score(noise, monkeypatch, solved_folds):
    random = np.random.default_rng(0)
    trace_paths = leave_one_out.trace_paths

    def trace_wrong_paths(tableau, *arguments):
        betas, intercept_changes = trace_paths(tableau, *arguments)
        betas[::2] *= 1 + noise  # these violate their bounds
        return betas, intercept_changes + random.normal(0, noise, len(betas))

    monkeypatch.setattr(leave_one_out, "trace_paths", trace_wrong_paths)
    arguments = {"C": [10]}, *make_moons(60, noise=0.35, random_state=1)
    actual = compute_fold_scores(svmqp.GridSearchCV, svmqp.SVC(gamma=2.0), *arguments)
    assert solved_folds.call_count > 0
    assert_array_equal(actual, compute_separate_scores(svm.SVC(gamma=2.0, tol=1e-9), *arguments))


def test_class_with_one_row_and_rows_without_weight():
    X, y = make_moons(30, noise=0.3, random_state=0)
    y[0] = 2
    arguments = make_pipeline("passthrough", svmqp.SVC(gamma=1.0)), {"svc__C": [5]}, X, y
    fit_params = {"svc__sample_weight": (np.arange(30) % 7 != 3).astype(float)}
    actual = compute_fold_scores(svmqp.GridSearchCV, *arguments, **fit_params)
    assert_array_equal(actual, compute_separate_scores(*arguments, **fit_params))


@pytest.mark.parametrize(
    ("estimator", "cause"),
    [
        (make_pipeline(StandardScaler(), svmqp.SVC(gamma=1.0)), "fitted transformers"),
        (svmqp.SVC(), "gamma='scale'"),
        (svmqp.SVC(gamma=1.0, class_weight="balanced"), "class_weight='balanced'"),
    ],
)
def test_per_fold_statistics_warn_and_solve_every_fold(estimator, cause, solved_folds):
    with pytest.warns(EfficiencyWarning, match=cause):
        compute_fold_scores(svmqp.GridSearchCV, estimator, {}, *make_moons(12, noise=0.3, random_state=0))
    assert solved_folds.call_count == 12


def test_callable_kernel_receives_each_folds_own_rows():
    def compute_kernel(rows, training_rows):
        return rbf_kernel(rows, training_rows, gamma=1.0 if len(training_rows) == 20 else 30.0)

    arguments = svmqp.SVC(kernel=compute_kernel), {}, *make_moons(20, noise=0.3, random_state=0)
    assert_array_equal(compute_fold_scores(svmqp.GridSearchCV, *arguments), compute_separate_scores(*arguments))


def test_small_cache_bounds_memory_and_changes_no_score(solved_folds):
    X, y = make_moons(1500, noise=0.3, random_state=0)
    expected = compute_fold_scores(svmqp.GridSearchCV, svmqp.SVC(gamma=1.0), {}, X, y)
    tracemalloc.start()
    actual = compute_fold_scores(svmqp.GridSearchCV, svmqp.SVC(gamma=1.0, cache_size=3), {}, X, y)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_array_equal(actual, expected)
    assert solved_folds.call_count < 30
    assert peak_bytes < 5 * 2**20  # the kernel matrix takes 17 MB, and the table of results about 1 MB


def test_tune_scales_each_fold_and_solves_only_folds_with_another_range(run, tmp_path, solved_folds):
    X, y = make_moons(50, noise=0.35, random_state=0)
    np.savez(tmp_path / "moons.npz", X=X, y=y)
    status, out, _ = run("tune --cv loo --C 1,20 --gamma 2 --json", tmp_path / "moons.npz")
    assert (status, solved_folds.call_count) == (0, len({*X.argmin(axis=0), *X.argmax(axis=0)}))
    pipeline = make_pipeline(MinMaxScaler((-1, 1)), svm.SVC(gamma=2, tol=1e-9))
    expected = compute_separate_scores(pipeline, {"svc__C": [1, 20]}, X, y)
    assert_array_equal([each["scores"] for each in json.loads(out)["grid"]], expected.T)


def test_tune_reports_that_standardization_needs_separate_solves(run):
    status, out, _ = run("tune moons --rows 12 --cv loo --C 1 --gamma 2 --standardize")
    assert status == 0
    assert "Each fold has its own standardization, so each is solved separately" in " ".join(out.split())
