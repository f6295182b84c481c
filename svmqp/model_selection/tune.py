"""The search of `svmqp tune`: from unscaled rows to cross-validated scores and a final model."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from svmqp.data.dataset import Layout
from svmqp.data.preprocessing import Range, Scaling, find_range_defining_rows
from svmqp.kernels.functions import Kernel, resolve_gamma
from svmqp.model_selection.calibration import fit_calibration
from svmqp.model_selection.grid import GridPoint
from svmqp.model_selection.jobs import (
    Fold,
    FoldScorer,
    Hyperparameters,
    MetricScorer,
    RegularizationPath,
    Score,
    Trial,
    build_paths,
)
from svmqp.model_selection.leave_one_out import LeaveOneOutFolds, supports_leave_one_out
from svmqp.model_selection.metrics import METRICS, EvaluationTargets
from svmqp.model_selection.splits import LeaveOneOutSplits, Split
from svmqp.models.model import Model
from svmqp.problems import validation
from svmqp.problems.kinds import Kind, NuSVC, as_kind
from svmqp.problems.problem import select_training_rows
from svmqp.solving.fit_result import PathResult, assemble_model
from svmqp.solving.multiclass import build_training_set, solve_subproblems
from svmqp.solving.options import SolverOptions
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Indices, Mask, Matrix, to_dense

type FoldRunner = Callable[[Iterable[Fold]], list[Trial]]
"""Runs the jobs of the folds, locally or on a cluster, and returns the trials that finish in time."""

_ALWAYS_FEASIBLE_NU = 1e-100
"""The ν with which rows are validated, before each job substitutes its own."""
_SCREENING_TOL = 1e-8
"""A hundredth of the default `tol`, which allows for the folds' own scaling."""


@dataclass(frozen=True, eq=False)
class ModelBuilder:
    """Trains on any subset of the rows. The scaling, γ and the class weights are fitted on that subset alone."""

    X: Matrix
    y: np.ndarray
    kind: Kind
    kernel: Kernel
    """The kernel with which rows are validated, before each job substitutes its own."""
    class_weight: Mapping[Any, float] | str | None
    intercept: bool
    is_scaled: bool
    feature_range: Range | None
    """None means standardization."""
    options: SolverOptions

    def build_training_set(self, rows: Indices) -> tuple[TrainingSet, Scaling | None]:
        """Return the scaled training set of these rows, and its scaling."""
        X = select_training_rows(self.kernel, self.X, rows)
        scaling = Scaling.fit(X, self.feature_range) if self.is_scaled else None
        training_set = build_training_set(
            X if scaling is None else scaling.apply_in_place(X),
            self.y[rows],
            kind=as_kind(self.kind, nu=_ALWAYS_FEASIBLE_NU if "nu" in self.kind.parameters else None),
            kernel=self.kernel,
            class_weight=self.class_weight,
            intercept=self.intercept,
        )
        return training_set, scaling

    def prepare_rows(self, X: Matrix, training_rows: Indices, scaling: Scaling | None) -> Matrix:
        """Return X as the input of a model that was trained on `training_rows`."""
        if self.kernel.is_precomputed:
            X = to_dense(X[:, training_rows])
        return validation.validate_features(X if scaling is None else scaling.apply(X))

    def fit_model(
        self, rows: Indices, hyperparameters: Hyperparameters, layout: Layout, calibration_seed: int | None = None
    ) -> Model:
        """Return the final model, which scales new rows itself. With a `calibration_seed`, it has probabilities."""
        training_set, scaling = self.build_training_set(rows)
        training_set = training_set.with_kernel(resolve_gamma(hyperparameters.kernel, training_set.X))
        training_set = training_set.with_variant(hyperparameters.kind, hyperparameters.C)
        model = assemble_model(training_set, solve_subproblems(training_set, self.options))
        if calibration_seed is not None:
            model = replace(model, calibration=fit_calibration(training_set, self.options, calibration_seed))
        if len(rows) < len(self.y):
            if self.kernel.is_precomputed:
                return model  # its columns are no longer those of the file
            weights = np.zeros(len(self.y))  # a held-out row has weight 0, so that the whole file verifies the model
            weights[rows] = training_set.row_weights
            support = rows[model.support]
            model = replace(model, training_rows=len(self.y), support=support, row_weights=weights, class_weights=None)
        return replace(model, layout=replace(layout, scaling=scaling))


def score_model(metric_name: str, model: Model, X: Matrix, y: np.ndarray) -> float:
    """Return the metric on prepared rows, or NaN if it is undefined for their labels."""
    metric = METRICS[metric_name]
    targets = EvaluationTargets.from_labels(y, model.classes)
    if not metric.is_defined(targets):
        return math.nan
    outputs = model.compute_scores(X) if metric.uses_decision_values else model.predict_encoded(X)
    return float(metric.compute(targets, outputs[None])[0])


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The folds of a search."""

    builder: ModelBuilder
    rows: Indices
    """The rows to tune on. The splits index into this array."""
    splits: Sequence[Split]
    metric_name: str

    @property
    def is_leave_one_out(self) -> bool:
        return isinstance(self.splits, LeaveOneOutSplits)

    def list_per_fold_statistics(self, points: Sequence[GridPoint]) -> list[str]:
        """Return what every leave-one-out fold estimates for itself, so that no fold shares the full solution."""
        builder = self.builder
        statistics = []
        if builder.is_scaled and builder.feature_range is None:
            statistics.append("standardization")
        if any(point.parameters.get("gamma") == "scale" for point in points):
            statistics.append("gamma=scale")
        if builder.class_weight == "balanced":
            statistics.append("balanced class weights")
        return statistics

    def evaluate_points(self, points: Sequence[GridPoint], run_folds: FoldRunner) -> None:
        """Pass every fold to `run_folds`. For leave-one-out, those that the full solution proves are not solved."""
        hyperparameters = {index: point.build_hyperparameters() for index, point in enumerate(points)}
        finished = defaultdict[int, set[int]](set)
        if self.is_leave_one_out:
            for trial in run_folds(self._generate_leave_one_out_folds(hyperparameters)):
                finished[trial.fold].add(trial.candidate)
        run_folds(
            self._build_fold(index, build_paths(hyperparameters, excluded=finished[index]))
            for index in range(len(self.splits))
            if len(finished[index]) < len(points)
        )

    def drop_degenerate_points(self, points: Sequence[GridPoint], run_folds: FoldRunner) -> list[GridPoint]:
        """Return the points of a ν-SVC grid, without those whose margin may be lost in rounding error.

        The margin is the distance between the classes' reduced convex hulls. Those of a fold lie inside those of all
        the rows at ν times the fold's fraction of the rows. So one fit there bounds the margin on every fold.
        """
        fraction = 1 - 1 / len(self.splits)
        hyperparameters = {
            index: point.build_hyperparameters()._replace(kind=NuSVC(fraction * point.parameters["nu"]))
            for index, point in enumerate(points)
        }
        training_set, _ = self.builder.build_training_set(self.rows)
        options = replace(self.builder.options, tol=_SCREENING_TOL)
        trials = run_folds([Fold(0, training_set, _NullScorer(), build_paths(hyperparameters), options)])
        degenerate = {trial.candidate for trial in trials if not trial.gap <= _SCREENING_TOL}
        # If no point has a margin, the search itself reports why.
        return [point for index, point in enumerate(points) if index not in degenerate] or list(points)

    def _build_fold(self, index: int, paths: Sequence[RegularizationPath]) -> Fold:
        builder = self.builder
        train = self.rows[self.splits[index].train]
        test = self.rows[self.splits[index].test]
        training_set, scaling = builder.build_training_set(train)
        targets = EvaluationTargets.from_labels(builder.y[test], training_set.classes)
        scorer = MetricScorer(builder.prepare_rows(builder.X[test], train, scaling), [targets], self.metric_name)
        return Fold(index, training_set, scorer, paths, builder.options)

    def _generate_leave_one_out_folds(self, hyperparameters: Mapping[int, Hyperparameters]) -> Iterator[Fold]:
        builder = self.builder
        supported = {
            index: each for index, each in hyperparameters.items() if supports_leave_one_out(each, builder.options)
        }
        if not supported or self.list_per_fold_statistics([]):
            return
        training_set, scaling = builder.build_training_set(self.rows)
        targets = EvaluationTargets.from_labels(builder.y[self.rows], training_set.classes)
        scorer = MetricScorer(training_set.X, [targets], self.metric_name)
        is_eligible = self._find_rows_with_same_scaling(scaling)
        yield LeaveOneOutFolds(0, training_set, scorer, build_paths(supported), builder.options, is_eligible)

    def _find_rows_with_same_scaling(self, scaling: Scaling | None) -> Mask:
        """Return the rows whose fold has this range scaling."""
        is_same = np.ones(len(self.rows), bool)
        if scaling is not None:
            X = self.builder.X[self.rows]
            for row in find_range_defining_rows(X).tolist():
                is_same[row] = Scaling.fit(X[self.splits[row].train], self.builder.feature_range) == scaling
        return is_same


class _NullScorer(FoldScorer):
    """For fits of which only the gap is needed."""

    def compute_scores(
        self, training_set: TrainingSet, path: RegularizationPath, result: PathResult, solved: Sequence[int]
    ) -> dict[int, Sequence[Score]]:
        return {}
