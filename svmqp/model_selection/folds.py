"""The folds of a `GridSearchCV`, whose candidates share fitted transformers and validated rows."""

import copy
import math
import threading
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from typing import Any, NamedTuple, Self

import numpy as np
from joblib import effective_n_jobs
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.parallel import Parallel, delayed

from svmqp.estimators.base import BaseSVM
from svmqp.estimators.kernel_base import is_callable_kernel
from svmqp.model_selection import sklearn_compat
from svmqp.model_selection.jobs import (
    Fold,
    FoldScorer,
    Hyperparameters,
    MetricScorer,
    RegularizationPath,
    Score,
    build_paths,
)
from svmqp.model_selection.leave_one_out import LeaveOneOutFolds, supports_leave_one_out
from svmqp.model_selection.metrics import DEFAULT_METRICS, METRICS, EvaluationTargets
from svmqp.model_selection.splits import Split
from svmqp.solving.fit_result import PathResult
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Indices, stack_rows
from svmqp.utils.errors import is_system_error

_PATH_PARAMETERS = {"C", "nu", "epsilon", "gamma", "degree", "coef0"}
"""The estimator parameters that `Hyperparameters` represents."""
_IGNORED_PARAMETERS = {"shrinking", "random_state"}
_MIN_PARALLEL_SPLIT_SECONDS = 0.02
"""Faster transformers do not repay sending a split to a worker process."""
_MIN_PARALLEL_TOTAL_SECONDS = 0.5
"""Less remaining work does not repay starting the worker processes."""


@dataclass(frozen=True, eq=False)
class SearchContext:
    """What all the fits of one search have in common."""

    X: Any
    y: Any
    splits: Sequence[Split]
    scoring: Any
    """The search's parameter."""
    scorer: Any
    """The same, as a callable."""
    fit_params: dict[str, Any]
    score_params: dict[str, Any]
    return_train_score: bool
    error_score: Any

    @property
    def has_routed_score_params(self) -> bool:
        """Whether only the scorer and the whole estimator can tell where `score_params` go."""
        return bool(self.score_params and get_config()["enable_metadata_routing"])


@dataclass(eq=False)
class CandidateGroup:
    """Candidates that have the same training set, and differ only in their `Hyperparameters`."""

    estimator: Any
    """The user's estimator or pipeline, unfitted, with the parameters that the candidates have in common."""
    svm_parameters: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The remaining parameters of each candidate, which are all the SVM's."""
    hyperparameters: dict[int, Hyperparameters] = field(default_factory=dict)

    @cached_property
    def svm(self) -> Any:
        """The final step of a pipeline, or else the estimator itself."""
        return self.estimator.steps[-1][1] if is_plain_pipeline(self.estimator) else self.estimator

    @cached_property
    def paths(self) -> list[RegularizationPath]:
        return build_paths(self.hyperparameters)

    @cached_property
    def is_pairwise(self) -> bool:
        return bool(get_tags(self.estimator).input_tags.pairwise)

    @cached_property
    def smallest_nu_candidate(self) -> int:
        """A candidate that is feasible if any is, since only too large a ν is refused because of the rows."""
        return min(self.hyperparameters, key=lambda index: self.hyperparameters[index].kind.parameters.get("nu", 0))

    def add_candidate(self, index: int, svm_parameters: dict[str, Any]) -> None:
        """Add the candidate, unless the estimator is not svmqp's or `fit` would refuse a value."""
        is_builtin = isinstance(self.svm, BaseSVM) and type(self.svm).__module__.startswith("svmqp.")
        if not (is_builtin and svm_parameters.keys() <= vars(self.svm).keys()):
            return
        try:
            kernel, kind, C = copy_with_attributes(self.svm, svm_parameters).build_hyperparameters()
        except ValueError, TypeError:
            return
        self.hyperparameters[index] = Hyperparameters(kernel, kind, C)
        self.svm_parameters[index] = svm_parameters


def group_candidates(estimator: Any, candidates: Sequence[Mapping[str, Any]]) -> list[list[CandidateGroup]]:
    """Return the groups, in lists that have the same transformers. A candidate that can share nothing is omitted."""
    step_name = estimator.steps[-1][0] if is_plain_pipeline(estimator) else ""
    prefix = f"{step_name}__" if step_name else ""
    svm_names = {prefix + name: name for name in _PATH_PARAMETERS | _IGNORED_PARAMETERS}
    groups: dict[Hashable, CandidateGroup] = {}
    transformer_keys: dict[CandidateGroup, Hashable] = {}
    for index, candidate in enumerate(candidates):
        common = {name: value for name, value in candidate.items() if name not in svm_names}
        key = _build_key(common)
        if key not in groups:
            groups[key] = CandidateGroup(clone(estimator).set_params(**clone(common, safe=False)))
            transformer_keys[groups[key]] = _build_key(
                {name: value for name, value in common.items() if name != step_name and not name.startswith(prefix)}
            )
        if "steps" not in common:
            groups[key].add_candidate(index, {svm_names[name]: candidate[name] for name in candidate.keys() - common})
    groups_by_transformers: dict[Hashable, list[CandidateGroup]] = {}
    for group, transformer_key in transformer_keys.items():
        if group.hyperparameters:
            groups_by_transformers.setdefault((transformer_key, group.is_pairwise), []).append(group)
    return list(groups_by_transformers.values())


def is_plain_pipeline(estimator: Any) -> bool:
    """A subclass of Pipeline may do anything in `fit`, so its steps are not fitted separately."""
    return type(estimator) is Pipeline


def copy_with_attributes(estimator: Any, attributes: Mapping[str, Any]) -> Any:
    """Return a modified shallow copy, which is far faster than `clone` followed by `set_params`."""
    other = copy.copy(estimator)
    for name, value in attributes.items():
        setattr(other, name, value)
    return other


def _build_key(parameters: Mapping[str, Any]) -> Hashable:
    """Strings and numbers are compared by value, and all other objects by identity."""
    return frozenset(
        (name, type(value), value if isinstance(value, str | int | float) else id(value))
        for name, value in parameters.items()
    )


class EvaluationSet(NamedTuple):
    """Rows to score on."""

    rows: Indices
    X: Any
    """The rows after the transformers."""
    y: Any
    score_params: dict[str, Any]


class PreprocessedSplit(NamedTuple):
    """One split after the transformers: the arguments of the SVM's `fit`, and the rows to score on."""

    train: Indices
    X: Any
    y: Any
    fit_params: dict[str, Any]
    evaluation_sets: list[EvaluationSet]
    """The test rows, followed by the training rows if they are scored too."""
    transformers: list[tuple[str, Any]]
    """The fitted steps before the SVM."""


class _FitRecorder(BaseEstimator):
    """Replaces the SVM in a pipeline, so that `Pipeline.fit` itself applies `memory` and routes the metadata."""

    def __init__(self, svm: Any) -> None:
        self.svm = svm

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        self.arguments_ = X, y, params
        return self

    def get_metadata_routing(self) -> Any:
        return get_routing_for_object(self.svm)


def preprocess_split(context: SearchContext, estimator: Any, split: Split) -> PreprocessedSplit | None:
    """Fit and apply the transformers. Return None if that fails, so that scikit-learn's own fit reports the error."""
    try:
        X, y = sklearn_compat.select_rows(estimator, context.X, context.y, split.train)
        fit_params = sklearn_compat.select_row_parameters(context.X, context.fit_params, split.train)
        transformers = []
        if is_plain_pipeline(estimator):
            name, svm = estimator.steps[-1]
            recorder = _FitRecorder(svm)
            steps = [*clone(estimator.steps[:-1], safe=False), (name, recorder)]
            transformers = copy_with_attributes(estimator, {"steps": steps}).fit(X, y, **fit_params).steps[:-1]
            X, y, fit_params = recorder.arguments_
        evaluation_sets = []
        for rows in [split.test, split.train] if context.return_train_score else [split.test]:
            X_scored, y_scored = sklearn_compat.select_rows(estimator, context.X, context.y, rows, split.train)
            for _, transformer in transformers:
                if transformer not in (None, "passthrough"):
                    X_scored = transformer.transform(X_scored)
            score_params = sklearn_compat.select_row_parameters(context.X, context.score_params, rows)
            evaluation_sets.append(EvaluationSet(rows, X_scored, y_scored, score_params))
    except Exception as error:
        if is_system_error(error):
            raise
        return None
    return PreprocessedSplit(split.train, X, y, fit_params, evaluation_sets, transformers)


def generate_preprocessed_splits(
    context: SearchContext, tasks: Sequence[tuple[Any, int]], n_jobs: int | None
) -> Iterator[PreprocessedSplit | None]:
    """Yield the result of each pair of an estimator and a split index. Slow transformers run on `n_jobs` workers."""
    worker_count = effective_n_jobs(n_jobs)
    remaining_count = len(tasks)
    for estimator, split_index in tasks:
        start = time.perf_counter()
        preprocessed = preprocess_split(context, estimator, context.splits[split_index])
        remaining_count -= 1
        seconds = time.perf_counter() - start
        is_slow = seconds > _MIN_PARALLEL_SPLIT_SECONDS and remaining_count * seconds > _MIN_PARALLEL_TOTAL_SECONDS
        yield preprocessed
        if is_slow and preprocessed and preprocessed.transformers and min(worker_count, remaining_count) > 1:
            break
    # Small batches bound the memory, since joblib would otherwise compute every result before it is consumed.
    for batch in batched(tasks[len(tasks) - remaining_count :], 2 * worker_count, strict=False):
        calls = (delayed(preprocess_split)(context, estimator, context.splits[index]) for estimator, index in batch)
        yield from Parallel(n_jobs)(calls)


def build_fold(
    context: SearchContext,
    group: CandidateGroup,
    paths: Sequence[RegularizationPath],
    split_index: int,
    preprocessed: PreprocessedSplit,
    scorer_lock: threading.Lock,
) -> Fold | None:
    """Validate the rows for a group. Return None if that fails, so that scikit-learn's own fit reports the error."""
    try:
        svm = copy_with_attributes(group.svm, group.svm_parameters[group.smallest_nu_candidate])
        training_set = svm.build_training_set(preprocessed.X, preprocessed.y, **preprocessed.fit_params)
        scorer: FoldScorer | None = build_metric_scorer(context, svm, training_set, preprocessed.evaluation_sets)
        if scorer is None:
            scorer = EstimatorScorer(context, group, svm, preprocessed._replace(X=None), scorer_lock)
        return Fold(split_index, training_set, scorer, paths, svm.build_solver_options())
    except Exception as error:
        if is_system_error(error):
            raise
        return None


def list_per_fold_statistics(group: CandidateGroup) -> list[str]:
    """Return what each fold estimates from its own rows, so that its problem is not a subset of the full problem."""
    statistics = []
    steps = group.estimator.steps[:-1] if is_plain_pipeline(group.estimator) else []
    if any(step not in (None, "passthrough") for _, step in steps):
        statistics.append("fitted transformers")
    if any(each.kernel.parameters.get("gamma") == "scale" for each in group.hyperparameters.values()):
        statistics.append("gamma='scale'")
    if getattr(group.svm, "class_weight", None) == "balanced":
        statistics.append("class_weight='balanced'")
    return statistics


def build_leave_one_out_folds(context: SearchContext, group: CandidateGroup) -> LeaveOneOutFolds | None:
    """Return the folds that can be derived from one solution on all the rows, or None if there are none."""
    if context.return_train_score or set(list_per_fold_statistics(group)) - {"gamma='scale'"}:
        return None
    if is_callable_kernel(getattr(group.svm, "kernel", None)):  # its values may depend on all the training rows
        return None
    all_rows = np.arange(len(context.splits))
    split = preprocess_split(context, group.estimator, Split(all_rows, all_rows))
    fold = split and build_fold(context, group, group.paths, 0, split, threading.Lock())
    if not (fold and isinstance(fold.scorer, MetricScorer) and LeaveOneOutFolds.supports_scorer(fold.scorer)):
        return None
    unsupported = {
        index for index, each in group.hyperparameters.items() if not supports_leave_one_out(each, fold.options)
    }
    paths = build_paths(group.hyperparameters, excluded=unsupported)
    is_eligible = fold.scorer.targets[0].weights > 0  # a test set without weight has no score
    return LeaveOneOutFolds(0, fold.training_set, fold.scorer, paths, fold.options, is_eligible) if paths else None


def build_metric_scorer(
    context: SearchContext, svm: Any, training_set: TrainingSet, evaluation_sets: Sequence[EvaluationSet]
) -> MetricScorer | None:
    """Return the vectorized scorer, or None wherever scikit-learn's scorer might warn, fail or differ from it."""
    task = training_set.kind.task
    metrics: Any = DEFAULT_METRICS.get(task) if context.scoring is None else context.scoring
    if isinstance(metrics, list | tuple | set):
        metrics = {name: name for name in metrics}
    names: list[Any] = list(metrics.values()) if isinstance(metrics, dict) else [metrics]
    if not all(isinstance(name, str) and name in METRICS and METRICS[name].task == task for name in names):
        return None
    break_ties = bool(getattr(svm, "break_ties", False))
    if context.has_routed_score_params or (break_ties and svm.decision_function_shape == "ovo"):
        return None
    all_targets = []
    for evaluation_set in evaluation_sets:
        targets = _build_targets(evaluation_set, training_set.classes)
        if targets is None or not all(METRICS[name].is_defined(targets) for name in names):
            return None
        all_targets.append(targets)
    blocks = [svm.validate_rows(each.X, training_set.X.shape[1]) for each in evaluation_sets]
    return MetricScorer(blocks[0] if len(blocks) == 1 else stack_rows(blocks), all_targets, metrics, break_ties)


def _build_targets(evaluation_set: EvaluationSet, classes: np.ndarray | None) -> EvaluationTargets | None:
    """Return None if scikit-learn's metrics might refuse the labels or the weights."""
    y = np.asarray(evaluation_set.y)
    weights = np.asarray(evaluation_set.score_params.get("sample_weight", np.ones(len(y))), float)
    if y.ndim != 1 or weights.shape != y.shape or not 0 < weights.sum() < math.inf:
        return None
    if classes is None:
        is_valid = y.dtype.kind in "iuf" and np.isfinite(y).all()
        return EvaluationTargets.from_labels(y, None, weights) if is_valid else None
    if y.dtype.kind not in "biuU" and type_of_target(y) not in ("binary", "multiclass"):
        return None
    labels = classes.tolist()
    positive_index = labels.index(1) if 1 in labels else -1  # scikit-learn's pos_label is 1
    return EvaluationTargets.from_labels(y, classes, weights, positive_index)


@dataclass(frozen=True, eq=False)
class EstimatorScorer(FoldScorer):
    """Calls scikit-learn's scorer on a fitted estimator for each candidate."""

    context: SearchContext
    group: CandidateGroup
    svm: Any
    """The SVM that built this fold's training set, and therefore has the attributes that describe its input."""
    split: PreprocessedSplit
    lock: threading.Lock
    """One for the whole search, because a user's scorer or transformer may not be thread-safe."""
    sklearn_config: Mapping[str, Any] = field(default_factory=get_config)
    """The configuration of the calling thread, since scikit-learn's is thread-local."""

    def compute_scores(
        self, training_set: TrainingSet, path: RegularizationPath, result: PathResult, solved: Sequence[int]
    ) -> dict[int, Sequence[Score]]:
        scores: dict[int, Sequence[Score]] = {}
        for variant in solved:
            fitted = copy_with_attributes(self.svm, {})
            fitted.set_fit_result(training_set.with_variant(*path.variants[variant]), result.get_fit_result(variant))
            for candidate in path.candidates[variant]:
                svm = copy_with_attributes(fitted, vars(self.group.svm) | self.group.svm_parameters[candidate])
                with self.lock, config_context(**self.sklearn_config):
                    scores[candidate] = [self._call_scorer(svm, each) for each in self.split.evaluation_sets]
        return scores

    def _call_scorer(self, svm: Any, evaluation_set: EvaluationSet) -> Score:
        context = self.context
        estimator = svm
        X = evaluation_set.X
        reads_only_outputs = context.scoring is None or sklearn_compat.is_builtin_scorer(context.scorer)
        if is_plain_pipeline(self.group.estimator) and (context.has_routed_score_params or not reads_only_outputs):
            pipeline = self.group.estimator
            steps = [*self.split.transformers, (pipeline.steps[-1][0], svm)]
            estimator = copy_with_attributes(pipeline, {"steps": steps})
            # The rows are selected again for each call, because a transformer may modify them in place.
            X, _ = sklearn_compat.select_rows(pipeline, context.X, None, evaluation_set.rows, self.split.train)
        return sklearn_compat.call_scorer(
            estimator, X, evaluation_set.y, context.scorer, evaluation_set.score_params, context.error_score
        )
