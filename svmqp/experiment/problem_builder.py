"""Build the problem and the test set of each point of the grid, with a key that depends only on their numbers."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import scipy.sparse as sp

from svmqp.data import Dataset, is_file_source, read, read_like
from svmqp.data.dataset import FormatKeywords
from svmqp.data.preprocessing import Scaling, parse_range
from svmqp.experiment.grid import ProblemConfig
from svmqp.experiment.provenance import compute_digest
from svmqp.model_selection.splits import split_holdout
from svmqp.problems.problem import Problem
from svmqp.utils.arrays import Indices, Matrix
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_count, format_list

_SCALING_OPTIONS = ("standardize", "scale_to")


class EvaluationSet(NamedTuple):
    X: Matrix
    y: Any


@dataclass(frozen=True)
class ProblemInstance:
    """The data that a worker receives for one point of the grid."""

    problem: Problem
    evaluation_set: EvaluationSet | None
    """The test rows, or the training rows if the experiment has metrics and no test set."""
    key: str


class ProblemBuilder:
    """Builds problem instances. It caches the last data set and problem, which adjacent points of the grid share."""

    def __init__(self, data_directory: Path, has_metrics: bool) -> None:
        self._data_directory = data_directory
        self._has_metrics = has_metrics
        self._data_cache_key: object = None
        self._problem_cache_key: object = None
        self._warned_test_files: set[str] = set()

    def build_instance(self, config: ProblemConfig) -> tuple[Dataset, ProblemInstance]:
        """Return the training data and the instance, whose key does not depend on the name or format of the file."""
        options = config.read_options | {"task": config.kind.task, "precomputed": config.kernel.is_precomputed}
        data_key = repr((config.data, options, config.test))
        if data_key != self._data_cache_key:
            self._training, test = read_training_and_test(config.data, options, config.test, self._data_directory)
            self._warn_about_extra_features(test)
            evaluated = test or (self._training if self._has_metrics else None)
            self._evaluation_set = EvaluationSet(evaluated.X, evaluated.y) if evaluated else None
            self._data_cache_key = data_key
        problem_key = data_key, config.kernel, config.kind, config.intercept, config.balanced
        if problem_key != self._problem_cache_key:
            self._problem = _build_problem(self._training, config)
            self._digest = _compute_problem_digest(self._problem, self._evaluation_set)
            self._problem_cache_key = problem_key
        problem = self._problem if config.C is None else self._problem.with_C(config.C)
        return self._training, ProblemInstance(problem, self._evaluation_set, compute_digest(self._digest, config.C))

    def _warn_about_extra_features(self, test: Dataset | None) -> None:
        """An svmlight file does not declare its feature count, so a wider test file is not an error."""
        training = self._training
        if test and test.X.shape[1] > training.X.shape[1] and test.name not in self._warned_test_files:
            self._warned_test_files.add(test.name)
            logging.getLogger("svmqp").warning(
                "The test file %s has %d features, and %s has %d; the others count as 0 in every training row.",
                *(test.name, test.X.shape[1], training.name, training.X.shape[1]),
            )


def read_training_and_test(
    source: str, options: Mapping[str, Any], test: float | str | None, directory: Path
) -> tuple[Dataset, Dataset | None]:
    """Read the training and test data. `test` is a fraction or a file. Scaling is fitted to the training rows."""
    location = directory / Path(source).expanduser() if is_file_source(source) else source
    if isinstance(test, float):
        unscaled = read(location, **{name: value for name, value in options.items() if name not in _SCALING_OPTIONS})
        unscaled.require_two_classes()
        return _scale_features(*_split_dataset(unscaled, test), options)
    training = read(location, **options)
    training.require_two_classes()
    return training, None if test is None else _read_test_file(directory / Path(test).expanduser(), training, options)


def _split_dataset(dataset: Dataset, test_fraction: float) -> tuple[Dataset, Dataset]:
    """Split as `svmqp tune --test` does, with the data's seed."""
    labels = dataset.y if dataset.task == "classification" else None
    training_indices, test_indices = split_holdout(dataset.X.shape[0], labels, test_fraction, dataset.layout.seed)
    notes = (*dataset.notes, f"{format_count(len(test_indices), 'more row')} held out for testing")

    def select_rows(indices: Indices) -> Dataset:
        X = dataset.X[indices][:, training_indices] if dataset.layout.precomputed else dataset.X[indices]
        return replace(dataset, X=X, y=None if dataset.y is None else dataset.y[indices], notes=notes)

    return select_rows(training_indices), select_rows(test_indices)


def _scale_features(training: Dataset, test: Dataset, options: Mapping[str, Any]) -> tuple[Dataset, Dataset]:
    scale_to = options.get("scale_to")
    if not (options.get("standardize") or scale_to):
        return training, test
    scaling = Scaling.fit(training.X, scale_to and parse_range(scale_to))
    notes = (*training.notes, "scaled by the training rows alone")
    return replace(training, X=scaling.apply(training.X), notes=notes), replace(test, X=scaling.apply(test.X))


def _read_test_file(path: Path, training: Dataset, options: Mapping[str, Any]) -> Dataset:
    format_options = {name: value for name, value in options.items() if name in FormatKeywords.__annotations__}
    try:
        test = read_like(path, replace(training.layout, rows=None), training_rows=True, **format_options)
    except InputError as error:
        raise InputError(f"The test file cannot be read like {training.name}: {error}") from None
    if training.task != "novelty" and test.y is None:
        raise InputError(
            f"The test file {test.name} has {format_count(test.X.shape[1], 'column')}, as many as {training.name} has "
            "features, so none is left for its labels."
        )
    if training.task == "classification" and (unknown_labels := set(test.y.tolist()) - set(training.y.tolist())):
        raise InputError(
            f"The test file {test.name} has labels that {training.name} lacks: {format_list(sorted(unknown_labels))}."
        )
    return test


def _build_problem(training: Dataset, config: ProblemConfig) -> Problem:
    return Problem(
        training.X,
        None if config.kind.task == "novelty" else training.y,
        config.C,
        config.kernel,
        class_weight="balanced" if config.balanced else None,
        kind=config.kind,
        intercept=config.intercept,
    )


def _compute_problem_digest(problem: Problem, evaluation_set: EvaluationSet | None) -> str:
    """Hash everything but C."""
    classes = None if problem.classes is None else problem.classes.tolist()
    parts = [*_list_arrays(problem.X), problem.y, problem.weights]
    if evaluation_set is not None:
        parts += [*_list_arrays(evaluation_set.X), evaluation_set.y]
    return compute_digest(*parts, problem.intercept, classes, repr((problem.kernel, problem.kind)))


def _list_arrays(X: Any) -> list[Any]:
    return [X.data, X.indices, X.indptr, X.shape] if sp.issparse(X) else [X]
