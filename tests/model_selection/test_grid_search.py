"""svmqp.GridSearchCV against scikit-learn's, which makes and scores every fit on its own."""

import pickle
import threading
import warnings
from collections import Counter
from typing import ClassVar
from unittest import mock

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn
from sklearn import model_selection, svm
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.datasets import make_classification, make_friedman1
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning, EfficiencyWarning, FitFailedWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import make_scorer, matthews_corrcoef
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler, TargetEncoder
from sklearn.utils.estimator_checks import check_estimator

import svmqp
from svmqp.kernels.inputs import SharedProducts
from svmqp.model_selection import folds, grid_search, jobs
from svmqp.model_selection import jobs as scheduler
from svmqp.solving.batch import Batch

TIGHT_TOL = {"tol": 1e-10}
X, y = make_classification(90, 5, n_informative=3, weights=[0.65], flip_y=0.1, random_state=0)
X3, y3 = make_classification(90, 5, n_informative=3, n_classes=3, weights=[0.5, 0.3], flip_y=0.1, random_state=1)
Xr, yr = make_friedman1(70, 5, random_state=0)
WEIGHTS = np.random.default_rng(0).integers(0, 4, 90).astype(float)


def assert_search_matches_sklearn(estimator, grid, X, y, reference=None, fit={}, unshared_count=0, **options):  # noqa: B006
    """Compare with scikit-learn's search of `reference`, or of the same estimator. Return svmqp's search."""
    options = {"cv": 3} | options
    with mock.patch.object(
        grid_search, "fit_and_score_unshared", autospec=True, side_effect=grid_search.fit_and_score_unshared
    ) as unshared_fit:
        actual = svmqp.GridSearchCV(estimator, grid, **options).fit(X, y, **fit)
    assert unshared_fit.call_count == unshared_count
    expected = model_selection.GridSearchCV(reference or estimator, grid, **options).fit(X, y, **fit)
    assert list(actual.cv_results_) == [*expected.cv_results_, "max_gap"]
    for key, expected_column in expected.cv_results_.items():
        if key.endswith("_time"):
            assert actual.cv_results_[key].shape == expected_column.shape
        elif key.startswith("param"):
            assert str(actual.cv_results_[key]) == str(expected_column)
        else:
            np.testing.assert_allclose(actual.cv_results_[key], expected_column, atol=1e-4, err_msg=key)
    assert {name for name in vars(expected) if name.endswith("_")} == {
        name for name in vars(actual) if name.endswith("_")
    }
    assert getattr(actual, "best_index_", None) == getattr(expected, "best_index_", None)
    return actual


@pytest.mark.parametrize(
    ("name", "grid", "data"),
    [
        ("SVC", {"C": [10, 0.3], "gamma": ["scale", 0.5], "class_weight": [None, "balanced"]}, (X, y)),
        ("SVC", [{"kernel": ["poly"], "degree": [2, 3]}, {"break_ties": [False, True]}], (X3, y3)),
        ("NuSVC", {"nu": [0.4, 0.3]}, (X3, np.array(["b", "a", "c"])[y3])),
        ("SVR", {"C": [1, 10], "epsilon": [0.1, 1]}, (Xr, yr)),
        ("NuSVR", {"C": [1, 10], "nu": [0.25, 0.65]}, (Xr, yr)),
        ("LinearSVC", {"C": [0.01, 1], "fit_intercept": [True, False]}, (X3, y3)),
    ],
)
def test_scores_match_sklearn_estimators(name, grid, data):
    estimator = getattr(svmqp, name)(**TIGHT_TOL)
    reference = getattr(svm, name)(tol=1e-9)
    search = assert_search_matches_sklearn(estimator, grid, *data, reference, return_train_score=True)
    assert search.cv_results_["max_gap"].max() <= 1e-10
    assert search.best_estimator_.certificate_.gap <= 1e-10
    assert np.array_equal(pickle.loads(pickle.dumps(search)).predict(data[0]), search.predict(data[0]))


def test_pipeline_with_transformer_parameters_groups_and_weights_matches_sklearn():
    pipeline = Pipeline([("scale", StandardScaler()), ("pca", PCA()), ("svm", svmqp.SVC(**TIGHT_TOL))])
    grid = {"scale": [MinMaxScaler(), "passthrough"], "pca__n_components": [2, 4], "svm__C": [1, 30]}
    frame = pd.DataFrame(X, columns=list("abcde"), index=np.arange(90)[::-1])
    fit = {"groups": np.arange(90) % 7, "svm__sample_weight": WEIGHTS}
    search = assert_search_matches_sklearn(pipeline, grid, frame, pd.Series(y, frame.index), fit=fit, cv=GroupKFold(2))
    assert list(search.feature_names_in_) == list("abcde")


def test_training_rows_are_scored_after_transform_and_not_fit_transform():
    pipeline = make_pipeline(TargetEncoder(target_type="binary", cv=KFold(5)), svmqp.SVC(**TIGHT_TOL))
    assert_search_matches_sklearn(pipeline, {"svc__C": [5]}, X.round(1), y, return_train_score=True)


@pytest.mark.parametrize(
    ("estimator", "rows"),
    [
        (svmqp.SVC(kernel="precomputed", **TIGHT_TOL), rbf_kernel(X3)),
        (svmqp.SVC(kernel=laplacian_kernel, **TIGHT_TOL), X3),
        (svmqp.SVC(**TIGHT_TOL), sp.csr_matrix(X3 * (X3 > 0))),
        (svmqp.SVC(backend="dual"), X3.tolist()),
    ],
    ids=["precomputed", "function", "sparse", "lists"],
)
def test_every_input_format_matches_sklearn(estimator, rows):
    assert_search_matches_sklearn(estimator, {"C": [1, 10]}, rows, y3, return_train_score=True, cv=2)


def test_weighted_multimetric_scores_match_sklearn():
    scoring = ["accuracy", "f1", "roc_auc", "balanced_accuracy"]
    fit = {"sample_weight": WEIGHTS}
    assert_search_matches_sklearn(
        svmqp.SVC(**TIGHT_TOL), {"C": [1, 10]}, X, y, fit=fit, scoring=scoring, refit="f1", return_train_score=True
    )


def test_f1_uses_label_1_as_positive_even_if_it_sorts_first():
    assert_search_matches_sklearn(svmqp.SVC(**TIGHT_TOL), {"C": [1, 10]}, X, y + 1, scoring="f1")


def score_from_fitted_pipeline(pipeline, X, y):
    svc = pipeline[-1]
    return {"vectors": svc.n_support_.sum() + svc.C + svc.degree, "margin": pipeline.decision_function(X) @ y}


@pytest.mark.parametrize(
    "options",
    [
        {"scoring": make_scorer(matthews_corrcoef)},
        {"scoring": {"mine": "accuracy", "other": "average_precision"}, "refit": False},
        {"scoring": score_from_fitted_pipeline, "refit": "margin"},
        {"refit": lambda results: 1},
    ],
    ids=["scorer", "dict", "function", "refit"],
)
def test_custom_scorer_receives_a_fitted_estimator(options):
    pipeline = make_pipeline(
        StandardScaler(copy=options.get("scoring") is not score_from_fitted_pipeline), svmqp.SVC(**TIGHT_TOL)
    )
    assert_search_matches_sklearn(pipeline, {"svc__C": [1, 3], "svc__degree": [2, 3]}, 3 * X + 1, y, **options)


def test_one_class_search_uses_labels_only_for_scoring():
    assert_search_matches_sklearn(svmqp.OneClassSVM(**TIGHT_TOL), {"nu": [0.2, 0.5]}, X, 1 - 2 * y, scoring="roc_auc")


def test_absent_or_weightless_class_matches_sklearn():
    order = np.argsort(y3, kind="stable")
    assert_search_matches_sklearn(
        svmqp.SVC(**TIGHT_TOL), {"C": [1, 10]}, X3[order], y3[order], cv=KFold(3), scoring="f1_macro"
    )
    assert_search_matches_sklearn(
        svmqp.SVC(**TIGHT_TOL), {"C": [1, 10]}, X3, y3, fit={"sample_weight": 1.0 * (y3 != 1)}
    )


def test_small_memory_limit_changes_no_score(monkeypatch):
    monkeypatch.setattr(jobs, "_MAX_DECISION_VALUES", 10)
    monkeypatch.setattr(scheduler, "_MAX_FOLDS_PER_BATCH", 2)
    assert_search_matches_sklearn(svmqp.SVC(**TIGHT_TOL), {"C": [1, 10]}, X3, y3)
    with pytest.warns(EfficiencyWarning, match="gamma='scale'"):
        assert_search_matches_sklearn(svmqp.SVC(**TIGHT_TOL), {"C": [1]}, X[:11], y[:11], cv=LeaveOneOut())


def test_other_estimators_are_fitted_by_sklearn():
    steps = [LogisticRegression(), OneVsRestClassifier(svmqp.SVC()), svmqp.NuSVC(nu=0.3, **TIGHT_TOL)]
    search = assert_search_matches_sklearn(
        make_pipeline(StandardScaler(), svmqp.SVC()), {"svc": steps}, X3, y3, cv=2, unshared_count=4
    )
    assert np.isnan(search.cv_results_["max_gap"][0])
    assert (search.cv_results_["max_gap"][1:] <= 1e-6).all()


def test_explicit_metadata_requests_are_honoured():
    with sklearn.config_context(enable_metadata_routing=True):
        svc = svmqp.SVC().set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        assert_search_matches_sklearn(svc, {"C": [1, 10]}, X, y, fit={"sample_weight": WEIGHTS})


@pytest.mark.filterwarnings("ignore:One or more of the")
@pytest.mark.parametrize("error_score", [np.nan, -1])
def test_failed_candidate_gets_error_score(error_score):
    grid = [{"nu": [0.95, 0.3, 7]}, {"kernel": ["unknown"]}, {"cache_size": [-1]}]
    with pytest.warns(FitFailedWarning, match="12 fits failed") as caught:
        search = assert_search_matches_sklearn(
            svmqp.NuSVC(**TIGHT_TOL), grid, X, y, unshared_count=9, error_score=error_score
        )
    assert "nu = 0.95 is infeasible" in str(caught[0].message)
    assert np.isnan(search.cv_results_["max_gap"]).tolist() == [True, False, True, True, True]


@pytest.mark.parametrize(
    ("grid", "options", "cause"),
    [
        ({"nu": [0.3, 0.95]}, {"error_score": "raise"}, "infeasible"),
        ({"nu": [0.95, 0.99]}, {}, "All the 10 fits failed"),
        ({"C": [1]}, {}, "Invalid parameter 'C'"),
        ({"nu": []}, {}, "non-empty"),
        ([], {}, "the grid is empty"),
        ({"nu": [0.3]}, {"scoring": "acuracy"}, "'scoring' parameter"),
    ],
)
def test_errors_name_their_cause(grid, options, cause):
    with pytest.raises(ValueError, match=cause):
        svmqp.GridSearchCV(svmqp.NuSVC(), grid, **options).fit(X, y)


def test_uncertified_fits_issue_one_warning():
    with pytest.warns(ConvergenceWarning, match="3 of 6 fits are not certified"):
        search = svmqp.GridSearchCV(svmqp.SVC(C=1e3), {"max_iter": [1, -1]}, cv=3, refit=False).fit(X, y)
    assert (search.cv_results_["max_gap"] > 1e-6).tolist() == [True, False]


def test_work_is_shared_and_test_rows_do_not_leak(monkeypatch):
    fitted_rows = []
    solved = Counter()
    solve_variants = jobs.solve_variants

    class Spy(TransformerMixin, BaseEstimator):
        def fit(self, X, y=None):
            fitted_rows.append(X.copy())
            return self

        def transform(self, X):
            return X

    def count_variants(training, variants, *others):
        solved[training.kernel.name] += len(variants)
        return solve_variants(training, variants, *others)

    monkeypatch.setattr(jobs, "solve_variants", count_variants)
    grid = {"svc__kernel": ["linear", "rbf"], "svc__gamma": [0.1, 1], "svc__degree": [2, 3], "svc__C": [1, 1.0, 2]}
    svmqp.GridSearchCV(make_pipeline(Spy(), svmqp.SVC()), grid, cv=KFold(3), refit=False).fit(X, y)
    assert solved == {"linear": 3 * 2, "rbf": 3 * 2 * 2}
    for rows, (train, _) in zip(fitted_rows, KFold(3).split(X), strict=True):
        assert np.array_equal(rows, X[train])


def test_nested_cross_validation_matches_sklearn():
    actual, expected = (
        model_selection.cross_val_score(search(svmqp.SVC(**TIGHT_TOL), {"C": [0.1, 10]}, cv=2), X, y, cv=2)
        for search in (svmqp.GridSearchCV, model_selection.GridSearchCV)
    )
    assert np.array_equal(actual, expected)


def test_verbose_prints_a_progress_bar_or_each_fit(capsys):
    search = svmqp.GridSearchCV(svmqp.SVC(), {"C": [1, 2]}, cv=2, verbose=1).fit(X, y)
    assert "4/4" in capsys.readouterr().err
    search.set_params(verbose=3).fit(X, y)
    assert f"[CV 2/2] END C=2; score={search.cv_results_['split1_test_score'][1]:.3f}" in capsys.readouterr().out


def test_search_passes_every_check_that_sklearn_search_passes():
    def list_passed_checks(search):
        results = check_estimator(
            search(svmqp.SVC(), {"C": [1]}, cv=2, error_score="raise"), on_fail=None, on_skip=None
        )
        failed = {each["check_name"] for each in results if each["status"] == "failed"}
        return {each["check_name"] for each in results if each["status"] == "passed"} - failed

    with warnings.catch_warnings(action="ignore"):
        assert list_passed_checks(svmqp.GridSearchCV) >= list_passed_checks(model_selection.GridSearchCV) > set()


def generate_wide_rows(is_sparse=False):
    X, y = make_classification(120, 160, n_informative=20, n_classes=3, random_state=0)
    X[7, 3] = 1e4  # an outlier, whose RBF exponents are recomputed from differences
    return sp.csr_matrix(np.hstack([X, np.zeros((120, 900))])) if is_sparse else X + 50, y


@pytest.fixture
def table_shapes(monkeypatch):
    """The shape of each table of products that is computed."""
    shapes = []
    table = SharedProducts.get_table

    def record_table(self, family, new_rows, build):
        return table(self, family, new_rows, lambda: (shapes.append((found := build()).shape), found)[1])

    monkeypatch.setattr(SharedProducts, "get_table", record_table)
    return shapes


@pytest.mark.parametrize("is_sparse", [False, True])
def test_wide_rows_share_one_product_table_per_fold(is_sparse, table_shapes):
    (X, y) = generate_wide_rows(is_sparse)
    grid = {"gamma": [1e-9, 1e-4, 1e-3, 1e-2, 10], "C": [1, 100]}
    search = assert_search_matches_sklearn(
        svmqp.SVR(**TIGHT_TOL), grid, X, y, svm.SVR(tol=1e-9), scoring="neg_mean_absolute_error"
    )
    assert sorted(table_shapes) == 3 * [(40, 80)] + 3 * [(80, 80)]
    assert search.cv_results_["max_gap"].max() <= 1e-10


def test_poly_and_rbf_kernels_use_separate_product_tables(table_shapes):
    X, y = make_classification(120, 160, n_informative=20, n_classes=3, shift=0.3, random_state=0)
    grid = {"kernel": ["rbf", "poly"], "gamma": [1e-4, 1e-3, 1e-2], "coef0": [1]}
    assert_search_matches_sklearn(svmqp.SVC(**TIGHT_TOL), grid, X, y, svm.SVC(tol=1e-9), return_train_score=True)
    assert sorted(table_shapes) == 6 * [(80, 80)] + 6 * [(120, 80)]


def test_product_tables_respect_the_memory_limit(table_shapes, monkeypatch):
    monkeypatch.setattr(scheduler, "_MAX_PRODUCT_MEMORY_FRACTION", 0.1 / 1000)  # one fold's take 0.07 MB
    monkeypatch.setattr(grid_search, "get_default_memory_mb", lambda: 1000)
    assert_search_matches_sklearn(svmqp.SVC(), {"gamma": [1e-4, 1e-3, 1e-2]}, *generate_wide_rows())
    assert sorted(table_shapes) == [(40, 80), (80, 80)]


def test_candidates_unfinished_by_the_batch_are_solved_and_scored(monkeypatch):
    solve = Batch.solve

    def discard_alternate_results(self, clock):
        solve(self, clock)
        self.results[::2] = np.nan
        self.beta[::2] = 0

    monkeypatch.setattr(Batch, "solve", discard_alternate_results)
    assert_search_matches_sklearn(
        svmqp.NuSVC(**TIGHT_TOL), {"nu": [0.1, 0.2, 0.3]}, X, y, svm.NuSVC(tol=1e-9), scoring="roc_auc"
    )
    assert_search_matches_sklearn(
        svmqp.SVR(**TIGHT_TOL), {"C": [1, 3, 9], "kernel": ["rbf", "linear"]}, Xr, yr, svm.SVR(tol=1e-9)
    )


def test_slices_are_accepted_as_splits():
    assert_search_matches_sklearn(
        svmqp.SVC(**TIGHT_TOL), {"C": [1, 10]}, X, y, cv=[(slice(0, 60), slice(60, None)), (slice(30, None), [0, 5])]
    )


@pytest.mark.parametrize("scoring", [None, "balanced_accuracy"])
def test_routed_sample_weights_reach_transformers_svm_and_scorer(scoring):
    with sklearn.config_context(enable_metadata_routing=True):
        estimator, reference = (make_pipeline(StandardScaler(), module.SVC(tol=1e-9)) for module in (svmqp, svm))
        assert_search_matches_sklearn(
            estimator, {"svc__C": [1, 10]}, X, y, reference, {"sample_weight": WEIGHTS + 1}, scoring=scoring
        )


class LoggingTransformer(TransformerMixin, BaseEstimator):
    """The identity, which logs the thread of each fit."""

    thread_ids: ClassVar[list[int]] = []

    def fit(self, X, y=None):
        self.thread_ids.append(threading.get_ident())
        self.is_fitted_ = True
        return self

    def transform(self, X):
        return X


def test_pipeline_memory_caches_transformers_between_searches(tmp_path, monkeypatch):
    monkeypatch.setattr(LoggingTransformer, "thread_ids", [])
    pipeline = make_pipeline(LoggingTransformer(), svmqp.SVC(), memory=str(tmp_path))
    for C in (1, 10):
        svmqp.GridSearchCV(pipeline, {"svc__C": [C]}, cv=3).fit(X, y)
        assert len(LoggingTransformer.thread_ids) == 4


@pytest.mark.parametrize(("n_jobs", "worker_fit_count"), [(None, 0), (2, 4)])
def test_slow_transformers_run_on_n_jobs_workers(n_jobs, worker_fit_count, monkeypatch):
    monkeypatch.setattr(LoggingTransformer, "thread_ids", [])
    monkeypatch.setattr(folds, "_MIN_PARALLEL_SPLIT_SECONDS", 0)
    monkeypatch.setattr(folds, "_MIN_PARALLEL_TOTAL_SECONDS", 0)
    pipeline = make_pipeline(LoggingTransformer(), StandardScaler(), svmqp.SVC(**TIGHT_TOL))
    with joblib.parallel_config("threading"):
        search = svmqp.GridSearchCV(pipeline, {}, n_jobs=n_jobs, refit=False).fit(X, y)
    assert sum(each != threading.get_ident() for each in LoggingTransformer.thread_ids) == worker_fit_count
    scores = [search.cv_results_[f"split{fold}_test_score"][0] for fold in range(5)]
    assert scores == pytest.approx(model_selection.cross_val_score(pipeline, X, y))
