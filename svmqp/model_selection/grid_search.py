"""scikit-learn's GridSearchCV, with fits that share their work."""

import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, Self

import numpy as np
from joblib import effective_n_jobs
from sklearn import model_selection
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.exceptions import ConvergenceWarning, EfficiencyWarning
from sklearn.pipeline import Pipeline
from sklearn.utils import indexable
from sklearn.utils.parallel import Parallel, delayed

from svmqp.estimators.base import BaseSVM
from svmqp.model_selection import sklearn_compat
from svmqp.model_selection.folds import (
    SearchContext,
    build_fold,
    build_leave_one_out_folds,
    generate_preprocessed_splits,
    group_candidates,
    list_per_fold_statistics,
)
from svmqp.model_selection.jobs import Fold, Trial, build_paths, get_default_memory_mb, run_locally
from svmqp.model_selection.sklearn_compat import FitRecord
from svmqp.model_selection.splits import LeaveOneOutSplits, Split
from svmqp.utils.errors import InputError
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.deadline import Deadline
from svmqp.utils.progress import show_progress


class GridSearchCV(model_selection.GridSearchCV):
    """`sklearn.model_selection.GridSearchCV`, with the same results, and shared work around svmqp's estimators.

    Parameters
    ----------
    estimator : estimator
        One of svmqp's estimators, alone or as the last step of a Pipeline. Any other estimator is fitted as in
        scikit-learn.
    param_grid : dict or list of dict
        The values of each parameter.
    scoring : str, callable, list or dict, default=None
        The name of a metric, a scorer, or several of them. The default is the estimator's `score`.
    n_jobs : int, default=None
        The number of threads for the SVMs, which defaults to every core. It is also the number of joblib workers for
        a pipeline's transformers and for other estimators, which defaults to one.
    refit : bool, str or callable, default=True
        Whether to fit the best candidate on all the rows. With several metrics, the name of the one that decides. A
        callable selects an index from `cv_results_`.
    cv : int, splitter or iterable, default=None
        The number of folds (5 by default), a splitter, or pairs of training and test rows. With `LeaveOneOut()`, most
        folds are proved from one solution on all the rows.
    verbose : int, default=0
        1 shows a progress bar, and a higher value prints a line for each fit.
    pre_dispatch : int or str, default="2*n_jobs"
        The number of fits of other estimators to queue at a time.
    error_score : float or "raise", default=nan
        The score of a fit that fails, or "raise" to end the search.
    return_train_score : bool, default=False
        Whether to score the training rows too.

    Attributes
    ----------
    cv_results_ : dict
        scikit-learn's table, with the additional column "max_gap": the largest duality gap of each candidate's fits.
        It is NaN where a fit failed or has no certificate.
    best_estimator_, best_params_, best_score_, best_index_, scorer_, n_splits_, refit_time_, multimetric_
        As in scikit-learn.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from svmqp import SVC, GridSearchCV
    >>> search = GridSearchCV(SVC(), {"C": [0.01, 10]}).fit(*load_iris(return_X_y=True))
    >>> search.best_params_
    {'C': 10}
    >>> bool(search.cv_results_["max_gap"].max() <= 1e-6)
    True
    """

    @sklearn_compat.validate_search_parameters
    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Score every candidate on every fold, and refit the best.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The rows, in any form that the estimator accepts. With a precomputed kernel, the kernel matrix.
        y : array-like of shape (n_samples,), optional
            The labels or regression targets.
        **params : dict
            `groups` for the splitter, and arguments of the estimator's `fit`, such as `sample_weight`.

        Returns
        -------
        self
            The fitted search.
        """
        if sklearn_compat.is_search_customized(self):
            return super().fit(X, y, **params)
        scorer = sklearn_compat.build_scorer(self)
        X, y = indexable(X, y)
        routed = sklearn_compat.route_parameters(self, X, params)
        splits = self._build_splits(X, y, routed.split)
        candidates = list(model_selection.ParameterGrid(self.param_grid))
        if not (candidates and splits):
            cause = "cv gave no folds" if candidates else "the grid is empty"
            raise InputError(f"No fits were performed, because {cause}.")
        fit_count = len(candidates) * len(splits)
        if self.verbose:
            print(f"Fitting {len(splits)} folds for each of {len(candidates)} candidates, totalling {fit_count} fits")

        context = SearchContext(
            X=X,
            y=y,
            splits=splits,
            scoring=self.scoring,
            scorer=scorer,
            fit_params=routed.fit,
            score_params=routed.score,
            return_train_score=self.return_train_score,
            error_score=self.error_score,
        )
        with show_progress("Fits", fit_count, shown=self.verbose == 1) as advance_progress:
            results = _Evaluation(self, context, candidates, advance_progress).run_fits()
        cv_results = sklearn_compat.tabulate_results(self, candidates, results)
        cv_results["max_gap"] = np.reshape([result["gap"] for result in results], (len(candidates), -1)).max(axis=1)
        self.multimetric_ = isinstance(results[0]["test_scores"], dict)
        if self.refit or not self.multimetric_:
            self._select_best_candidate(cv_results)
        if self.refit:
            self._refit_best_candidate(context)
        self.cv_results_ = cv_results
        self.n_splits_ = len(splits)
        self.scorer_ = sklearn_compat.get_named_scorers(scorer) or scorer
        return self

    def _build_splits(self, X: Any, y: Any, split_params: Mapping[str, Any]) -> Sequence[Split]:
        splitter = model_selection.check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        rows = np.arange(model_selection.LeaveOneOut().get_n_splits(X))  # the public way to count the rows of any X
        if type(splitter) is model_selection.LeaveOneOut and len(rows) > 1:
            return LeaveOneOutSplits(len(rows))

        def convert_to_indices(selection: Any) -> np.ndarray:
            return rows[selection] if isinstance(selection, slice) else np.asarray(selection)

        return [Split(*map(convert_to_indices, split)) for split in splitter.split(X, y, **split_params)]

    def _select_best_candidate(self, cv_results: Mapping[str, Any]) -> None:
        metric_name = self.refit if self.multimetric_ else "score"
        self.best_index_ = sklearn_compat.select_best_index(self, metric_name, cv_results)
        self.best_params_ = cv_results["params"][self.best_index_]
        if not callable(self.refit):
            self.best_score_ = cv_results[f"mean_test_{metric_name}"][self.best_index_]

    def _refit_best_candidate(self, context: SearchContext) -> None:
        self.best_estimator_ = clone(self.estimator).set_params(**clone(self.best_params_, safe=False))
        data = [context.X] if context.y is None else [context.X, context.y]
        start = time.perf_counter()
        self.best_estimator_.fit(*data, **context.fit_params)
        self.refit_time_ = time.perf_counter() - start
        if hasattr(self.best_estimator_, "feature_names_in_"):
            self.feature_names_in_ = self.best_estimator_.feature_names_in_


class _Evaluation:
    """The fits of one search. Each stage makes those that the stages before it have left."""

    def __init__(
        self,
        search: GridSearchCV,
        context: SearchContext,
        candidates: Sequence[dict[str, Any]],
        advance_progress: Callable[[int], None],
    ) -> None:
        self._search = search
        self._context = context
        self._candidates = candidates
        self._advance_progress = advance_progress
        self._groups_by_transformers = group_candidates(search.estimator, candidates)
        self._groups = [group for groups in self._groups_by_transformers for group in groups]
        self._results: list[dict[int, FitRecord]] = [{} for _ in range(len(context.splits))]
        """For each fold, the result of each candidate that is finished."""

    def run_fits(self) -> list[FitRecord]:
        """Return a result for each candidate and fold, with the folds of a candidate adjacent."""
        n_jobs = self._search.n_jobs
        with threads.limit_threads(
            None if n_jobs in (None, -1) else min(effective_n_jobs(n_jobs), threads.get_thread_count())
        ):
            if isinstance(self._context.splits, LeaveOneOutSplits):
                self._warn_about_per_fold_statistics()
                all_folds = (build_leave_one_out_folds(self._context, group) for group in self._groups)
                run_locally(filter(None, all_folds), self._record_trials, Deadline(), get_default_memory_mb())
            run_locally(self._generate_folds(), self._record_trials, Deadline(), get_default_memory_mb())
        self._warn_about_uncertified_fits()
        self._run_unshared_fits()
        return [results[candidate] for candidate in range(len(self._candidates)) for results in self._results]

    def _generate_folds(self) -> Iterator[Fold]:
        tasks = [
            (groups, fold)
            for groups in self._groups_by_transformers
            for fold, finished in enumerate(self._results)
            if not all(group.hyperparameters.keys() <= finished.keys() for group in groups)
        ]
        preprocessing_tasks = [(groups[0].estimator, fold) for groups, fold in tasks]
        splits = generate_preprocessed_splits(self._context, preprocessing_tasks, self._search.n_jobs)
        scorer_lock = threading.Lock()
        for (groups, index), split in zip(tasks, splits, strict=True):
            for group in groups:
                finished = group.hyperparameters.keys() & self._results[index].keys()
                paths = build_paths(group.hyperparameters, excluded=finished) if finished else group.paths
                if split and paths and (fold := build_fold(self._context, group, paths, index, split, scorer_lock)):
                    yield fold

    def _run_unshared_fits(self) -> None:
        """Let scikit-learn make the fits of other estimators, and those whose fold could not be built."""
        search = self._search
        keys = product(range(len(self._candidates)), range(len(self._results)))
        pending = [(candidate, fold) for candidate, fold in keys if candidate not in self._results[fold]]
        if not pending:
            return
        calls = (
            delayed(fit_and_score_unshared)(self._context, search.estimator, self._candidates[candidate], fold)
            for candidate, fold in pending
        )
        results = Parallel(search.n_jobs, pre_dispatch=search.pre_dispatch)(calls)
        for (candidate, fold), result in zip(pending, results, strict=True):
            self._record_result(candidate, fold, result)
        self._advance_progress(len(pending))

    def _record_trials(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            self._record_result(trial.candidate, trial.fold, _convert_trial(trial, self._context))
        self._advance_progress(len(trials))

    def _record_result(self, candidate: int, fold: int, result: FitRecord) -> None:
        self._results[fold][candidate] = result
        if self._search.verbose > 1:
            line = _format_result(self._candidates[candidate], result)
            print(f"[CV {fold + 1}/{len(self._results)}] END {line}\n", end="")  # one write, as threads print too

    def _warn_about_per_fold_statistics(self) -> None:
        if statistics := dict.fromkeys(name for group in self._groups for name in list_per_fold_statistics(group)):
            warnings.warn(
                f"Each leave-one-out fold has its own {' and '.join(statistics)}, so each is solved separately. "
                "With fixed values, most folds are proved from one solution on all the rows.",
                EfficiencyWarning,
                stacklevel=5,
            )

    def _warn_about_uncertified_fits(self) -> None:
        tols = {candidate: group.svm.tol for group in self._groups for candidate in group.hyperparameters}
        gaps = [(result["gap"], tols[index]) for results in self._results for index, result in results.items()]
        if uncertified_gaps := [gap for gap, tol in gaps if gap > tol]:
            warnings.warn(
                f"{len(uncertified_gaps):,} of {len(gaps):,} fits are not certified, and the largest gap is "
                f"{max(uncertified_gaps):.1e}. cv_results_['max_gap'] shows which candidates they belong to.",
                ConvergenceWarning,
                stacklevel=5,
            )


def fit_and_score_unshared(context: SearchContext, estimator: Any, parameters: dict[str, Any], fold: int) -> FitRecord:
    """Make one fit that shares nothing, exactly as scikit-learn's search does."""
    train, test = context.splits[fold]
    result, fitted = sklearn_compat.fit_and_score(
        estimator,
        context.X,
        context.y,
        scorer=context.scorer,
        train=train,
        test=test,
        parameters=parameters,
        fit_params=context.fit_params,
        score_params=context.score_params,
        return_train_score=context.return_train_score,
        error_score=context.error_score,
    )
    result["gap"] = math.nan if result["fit_error"] else max(_collect_gaps(fitted), default=math.nan)
    return result


def _collect_gaps(fitted: Any) -> list[float]:
    """Return the gaps of svmqp's estimators anywhere inside a fitted one, such as a OneVsRestClassifier."""
    if isinstance(fitted, BaseSVM):
        certificate = fitted.certificate_ if fitted.__sklearn_is_fitted__() else None
        return [] if certificate is None else [certificate.gap]
    if isinstance(fitted, Pipeline):
        children = [step for _, step in fitted.steps]
    elif isinstance(fitted, BaseEstimator) or hasattr(fitted, "estimator"):
        children = list(vars(fitted).values())
    else:
        children = fitted if isinstance(fitted, list) else []
    return [gap for child in children for gap in _collect_gaps(child)]


def _convert_trial(trial: Trial, context: SearchContext) -> FitRecord:
    result: FitRecord = {
        "fit_time": trial.fit_seconds,
        "score_time": trial.score_seconds,
        "fit_error": None,
        "gap": trial.gap,
    }
    scores = trial.scores
    if scores is None:
        assert trial.error is not None
        if context.error_score == "raise":
            raise trial.error
        named_scorers = sklearn_compat.get_named_scorers(context.scorer)
        error_score = (
            context.error_score if named_scorers is None else dict.fromkeys(named_scorers, context.error_score)
        )
        scores = [error_score, error_score]
        result["fit_error"] = f"{type(trial.error).__name__}: {trial.error}"
        result["gap"] = math.nan
    result["test_scores"] = scores[0]
    if context.return_train_score:
        result["train_scores"] = scores[1]
    return result


def _format_result(parameters: Mapping[str, Any], result: FitRecord) -> str:
    """Return one fit's parameters and scores in scikit-learn's format, followed by its gap."""
    test_scores, train_scores = (
        scores if isinstance(scores, dict) else {"score": scores}
        for scores in (result["test_scores"], result.get("train_scores"))
    )
    fields = []
    for name, test_score in test_scores.items():
        if train_scores.get(name) is None:
            fields.append(f"{name}={test_score:.3f}")
        else:
            fields.append(f"{name}=(train={train_scores[name]:.3f}, test={test_score:.3f})")
    formatted_parameters = ", ".join(f"{name}={parameters[name]}" for name in sorted(parameters))
    return f"{formatted_parameters}; {', '.join(fields)}, gap={result['gap']:.1e}"
