"""Every use of scikit-learn's private API. Check this module first when a scikit-learn release breaks svmqp."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import _fit_context, clone
from sklearn.metrics._scorer import _BaseScorer, _MultimetricScorer
from sklearn.model_selection import GridSearchCV
from sklearn.model_selection._validation import (
    _fit_and_score,
    _insert_error_scores,
    _score,
    _warn_or_raise_about_fit_failures,
)
from sklearn.utils.metaestimators import _safe_split
from sklearn.utils.validation import _check_method_params

from svmqp.utils.arrays import Floats, Indices

type FitRecord = dict[str, Any]
"""The scores, timings and error of one fit, under the keys of scikit-learn's `_fit_and_score`."""

validate_search_parameters = _fit_context(prefer_skip_nested_validation=False)
"""The decorator of a search's `fit`."""


class RoutedParameters(NamedTuple):
    """The keyword arguments of a search's `fit`, by their consumer."""

    fit: dict[str, Any]
    score: dict[str, Any]
    split: dict[str, Any]


def is_search_customized(search: GridSearchCV) -> bool:
    """Return whether the search has callbacks or its own `_run_search`. Both need scikit-learn's loop over fits."""
    return type(search)._run_search is not GridSearchCV._run_search or bool(getattr(search, "_skl_callbacks", None))


def build_scorer(search: GridSearchCV) -> Any:
    """Return `search.scoring` as one callable."""
    scorer, _ = search._get_scorers()
    return scorer


def route_parameters(search: GridSearchCV, X: Any, parameters: Mapping[str, Any]) -> RoutedParameters:
    """Distribute the keyword arguments of the search's `fit`."""
    routed = search._get_routed_params_for_fit(_check_method_params(X, parameters))
    return RoutedParameters(dict(routed.estimator.fit), dict(routed.scorer.score), dict(routed.splitter.split))


def tabulate_results(
    search: GridSearchCV, candidates: Sequence[Mapping[str, Any]], results: Sequence[FitRecord]
) -> dict[str, Any]:
    """Return `cv_results_`, after warning about failed fits. The folds of each candidate must be adjacent."""
    _warn_or_raise_about_fit_failures(results, search.error_score)
    if callable(search.scoring):  # the metrics of a callable are known only after it has run
        _insert_error_scores(results, search.error_score)
        if isinstance(results[0]["test_scores"], dict):
            search._check_refit_for_multimetric(results[0]["test_scores"])
    return search._format_results(candidates, len(results) // len(candidates), results)


def select_best_index(search: GridSearchCV, metric_name: Any, cv_results: Mapping[str, Any]) -> int:
    """Return the index of the best candidate, or the index that a callable `refit` selects."""
    return search._select_best_index(search.refit, metric_name, cv_results)


def get_named_scorers(scorer: Any) -> dict[str, Any] | None:
    """Return the scorers inside a multimetric scorer, or None for any other."""
    return scorer._scorers if isinstance(scorer, _MultimetricScorer) else None


def is_builtin_scorer(scorer: Any) -> bool:
    """Return whether the scorer comes from `make_scorer`, and therefore reads only the estimator's outputs."""
    named_scorers = get_named_scorers(scorer) or {"score": scorer}
    return all(isinstance(each, _BaseScorer) for each in named_scorers.values())


def select_rows(estimator: Any, X: Any, y: Any, rows: Indices, train: Indices | None = None) -> tuple[Any, Any]:
    """Return these rows of X and y. A kernel matrix keeps only the columns `train`, which default to `rows`."""
    return _safe_split(estimator, X, y, rows, train)


def select_row_parameters(X: Any, parameters: Mapping[str, Any], rows: Indices) -> dict[str, Any]:
    """Return the parameters, with those that have a value for each row of X reduced to `rows`."""
    return _check_method_params(X, parameters, rows)


def call_scorer(estimator: Any, X: Any, y: Any, scorer: Any, parameters: Mapping[str, Any], error_score: Any) -> Any:
    """Return the score, or `error_score` with a warning if the scorer raises an exception."""
    return _score(estimator, X, y, scorer, parameters, error_score)


def fit_and_score(estimator: Any, X: Any, y: Any, **options: Any) -> tuple[FitRecord, Any]:
    """Fit and score a clone as scikit-learn's search does. Return the result and the fitted clone."""
    result = _fit_and_score(clone(estimator), X, y, verbose=0, return_times=True, return_estimator=True, **options)
    fitted = result.pop("estimator")
    return result, fitted


def get_fitted_gamma(estimator: Any) -> float:
    """Return the numeric γ that a LIBSVM estimator was fitted with."""
    return estimator._gamma


def get_platt_coefficients(estimator: Any) -> dict[str, Floats]:
    """Return the sigmoid coefficients of a LIBSVM estimator with `probability=True`, under LIBSVM's keywords."""
    stored = {"probA": getattr(estimator, "_probA", ()), "probB": getattr(estimator, "_probB", ())}
    return {name: np.array(values, float) for name, values in stored.items() if values is not None and np.size(values)}


def is_solved_by_onedal(estimator: Any) -> bool:
    """Return whether scikit-learn-intelex solved the problem itself. It delegates some problems to scikit-learn."""
    return hasattr(estimator, "_onedal_estimator")
