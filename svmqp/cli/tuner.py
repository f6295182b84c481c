"""The steps of `svmqp tune`: validate the input, search the grid, then fit and test the best model."""

import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from svmqp.cli.options import FileOptions, TrainingOptions
from svmqp.cli.terminal import print_error
from svmqp.cli.tune_options import GridOptions, SearchOptions
from svmqp.data import read_like
from svmqp.data.preprocessing import parse_range
from svmqp.model_selection.calibration import check_calibration_request
from svmqp.model_selection.grid import CVResults, build_grid_points
from svmqp.model_selection.jobs import Fold, Trial, get_default_memory_mb, run_locally, run_on_cluster
from svmqp.model_selection.metrics import resolve_metric
from svmqp.model_selection.splits import Split, split_holdout, split_into_folds, split_leave_one_out
from svmqp.model_selection.tune import CrossValidation, FoldRunner, ModelBuilder, score_model
from svmqp.problems.kinds import NuSVC
from svmqp.problems.validation import validate_positive
from svmqp.report.formatting import join_words
from svmqp.report.predictions import evaluate_predictions
from svmqp.report.tuning import StopReason, TuningResult, describe_candidate
from svmqp.solving.options import SolverOptions
from svmqp.utils.arrays import Indices, Matrix
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_count
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.deadline import Deadline
from svmqp.utils.progress import show_progress

_SCREENING_TIME_FRACTION = 0.25
"""The fraction of --time-limit that screening the default values of ν may take."""


class _TestSet(NamedTuple):
    X: Matrix
    y: np.ndarray


class Tuner:
    """One run of the command. The constructor raises any InputError that the options and the data can cause."""

    def __init__(
        self,
        source: str,
        grid_options: GridOptions,
        options: SearchOptions,
        training_options: TrainingOptions,
        file_options: FileOptions,
        saves_model: bool,
    ) -> None:
        self._options = options
        self._saves_model = saves_model
        self._seed = training_options.seed
        self._kernels = grid_options.parse_kernels()
        kind = grid_options.build_kind()
        axes = grid_options.parse_axes()
        fold_count = options.parse_fold_count()
        is_precomputed = self._kernels[0].is_precomputed
        if kind.task == "novelty":
            raise InputError(f"The kind {kind.name} has no labels to score against; train it with `svmqp solve`.")
        _validate_options(options, training_options, is_precomputed)

        unscaled_options = replace(training_options, standardize=False, scale_to=None)
        self.dataset = dataset = grid_options.read_dataset(source, unscaled_options, file_options, many_classes=True)
        self._builder = ModelBuilder(
            X=dataset.X,
            y=dataset.y,
            kind=kind,
            kernel=self._kernels[0],
            class_weight=grid_options.resolve_class_weight(dataset),
            intercept=not grid_options.no_intercept,
            is_scaled=not (options.no_scaling or is_precomputed),
            feature_range=None if training_options.standardize else parse_range(training_options.scale_to or (-1, 1)),
            options=SolverOptions(tol=options.tol, cache_mb=options.memory),
        )
        rows, self._test_set = self._split_test_set(source, file_options)
        splits: Sequence[Split]
        if fold_count is None:
            splits = split_leave_one_out(dataset.y[rows], kind.task == "classification")
        else:
            splits = split_into_folds(dataset.y[rows], kind.task == "classification", fold_count, self._seed)
        training_set, _ = self._builder.build_training_set(rows)
        if options.probability:
            check_calibration_request(training_set, saves_model)
        class_count = 0 if training_set.classes is None else len(training_set.classes)
        metric_name = resolve_metric(options.metric, kind.task, class_count, min_test_rows=len(rows) // len(splits))
        self._cross_validation = CrossValidation(self._builder, rows, splits, metric_name)
        self._points = build_grid_points(training_set, kind, self._kernels, axes)
        self._screens_nu = isinstance(kind, NuSVC) and "nu" not in axes

    def describe_method(self) -> str:
        """Return sentences that state what is searched, and how."""
        builder = self._builder
        cross_validation = self._cross_validation
        kernels = f"{join_words(kernel.name for kernel in self._kernels)} kernel{'s' if len(self._kernels) > 1 else ''}"
        rows = f"{len(cross_validation.rows):,} rows"
        if cross_validation.is_leave_one_out:
            folds = f"by leave-one-out on {rows}"
        else:
            folds = f"on {len(cross_validation.splits):,} folds of {rows} (seed {self._seed})"
        settings = format_count(len(self._points), "setting")
        sentences = [f"The search tries {settings} of {builder.kind.name} with the {kernels}, {folds}."]
        if builder.is_scaled and builder.feature_range is None:
            sentences.append("The features are standardized within each fold.")
        elif builder.is_scaled and builder.feature_range is not None:
            low, high = builder.feature_range
            sentences.append(f"The features are scaled to {low:g},{high:g} within each fold.")
        if cross_validation.is_leave_one_out and (names := cross_validation.list_per_fold_statistics(self._points)):
            sentences.append(f"Each fold has its own {join_words(names)}, so each is solved separately.")
        elif cross_validation.is_leave_one_out:
            sentences.append("A fold is solved only if its result cannot be proved from the solution on all the rows.")
        return " ".join(sentences)

    def run_search(self) -> TuningResult:
        """Search until the grid is done, the time limit expires, or the user presses Ctrl-C."""
        cross_validation = self._cross_validation
        time_limit = self._options.time_limit
        deadline = Deadline(time_limit)
        points = self._points
        trials: list[Trial] = []
        stopped_by: StopReason | None = StopReason.INTERRUPT
        with threads.cancellation_scope() as cancel, _handle_interrupt(cancel):
            if self._screens_nu:
                screening_deadline = Deadline(time_limit and _SCREENING_TIME_FRACTION * time_limit)
                with self._open_runner("Screening nu", len(points), screening_deadline, []) as run_folds:
                    points = cross_validation.drop_degenerate_points(points, run_folds)
            fit_count = len(points) * len(cross_validation.splits)
            with self._open_runner("Fits", fit_count, deadline, trials) as run_folds:
                cross_validation.evaluate_points(points, run_folds)
            stopped_by = StopReason.TIME_LIMIT if len(trials) < fit_count else None
        results = CVResults(points, len(cross_validation.splits), trials)
        if len(results.errors) == len(points):
            raise InputError(
                f"Every setting failed. The first is {describe_candidate(results, 0)}: {results.errors[0]}"
            )
        return TuningResult(
            results,
            cross_validation.metric_name,
            self._options.tol,
            self.describe_method(),
            stopped_by,
            skipped_count=len(self._points) - len(points),
        )

    def fit_best_model(self, result: TuningResult) -> TuningResult:
        """Add the final model and its test score. After an early stop, do so only for --save or --test."""
        best_indices = result.cv_results.best_indices
        if not best_indices or (result.stopped_by and not self._saves_model and self._test_set is None):
            return result
        hyperparameters = result.cv_results.points[best_indices[0]].build_hyperparameters()
        description = describe_candidate(result.cv_results, best_indices[0])
        rows = self._cross_validation.rows
        calibration_seed = self._seed if self._options.probability else None
        if result.stopped_by:
            print_error(f"Training the best setting so far, {description}. Ctrl-C skips this.")
        with threads.cancellation_scope() as cancel, _handle_interrupt(cancel):
            try:
                model = self._builder.fit_model(rows, hyperparameters, self.dataset.layout, calibration_seed)
            except InputError as error:
                raise InputError(f"The best setting, {description}, fails on all the rows. {error}") from None
            if self._test_set is None:
                return replace(result, model=model)
            X = self._builder.prepare_rows(self._test_set.X, rows, model.layout.scaling)
            y = self._test_set.y
            test_score = score_model(result.metric_name, model, X, y)
            return replace(
                result,
                model=model,
                test_score=test_score,
                test=evaluate_predictions(model, y, model.predict_prepared(X)),
            )
        return replace(result, stopped_by=StopReason.INTERRUPT)

    @contextmanager
    def _open_runner(self, label: str, fit_count: int, deadline: Deadline, trials: list[Trial]) -> Iterator[FoldRunner]:
        """Show a progress bar, and yield a runner that appends to `trials`, so that they survive an interrupt."""
        options = self._options
        with show_progress(label, fit_count) as advance_progress:

            def record_trials(finished: list[Trial]) -> None:
                trials.extend(finished)
                advance_progress(len(finished))

            def run_folds(folds: Iterable[Fold]) -> list[Trial]:
                previous_count = len(trials)
                if options.scheduler is None:
                    run_locally(folds, record_trials, deadline, options.memory or get_default_memory_mb())
                else:
                    run_on_cluster(options.scheduler, folds, record_trials, deadline, options.memory)
                return trials[previous_count:]

            yield run_folds

    def _split_test_set(self, source: str, file_options: FileOptions) -> tuple[Indices, _TestSet | None]:
        """Return the rows to tune on, and the data for the final score."""
        dataset = self.dataset
        all_rows = np.arange(len(dataset.y))
        if self._options.test is None:
            return all_rows, None
        try:
            test_fraction = float(self._options.test)
        except ValueError:
            return all_rows, self._read_test_file(self._options.test, source, file_options)
        if self._saves_model and dataset.layout.precomputed:
            raise InputError("A model of some of a kernel file's rows cannot be saved; give --test a file of its own.")
        labels = dataset.y if dataset.task == "classification" else None
        train, test = split_holdout(len(all_rows), labels, test_fraction, self._seed)
        return train, _TestSet(dataset.X[test], dataset.y[test])

    def _read_test_file(self, path: str, source: str, file_options: FileOptions) -> _TestSet:
        if Path(path).expanduser().resolve() == Path(source).expanduser().resolve():
            raise InputError("--test names the training data, which is not held out; give another file, or --test 0.2.")
        test = read_like(path, self.dataset.layout, **file_options.to_keywords())
        if test.y is None:
            raise InputError(f"{test.name} has no labels, so it cannot give a final score.")
        selected_classes = self.dataset.layout.classes
        rows = np.flatnonzero([len(selected_classes) < 2 or label in selected_classes for label in test.y.tolist()])
        if not len(rows):
            raise InputError(f"{test.name} has no row of the classes that were selected.")
        return _TestSet(test.X[rows], test.y[rows])


def _validate_options(options: SearchOptions, training_options: TrainingOptions, is_precomputed: bool) -> None:
    for name, value in {"--tol": options.tol, "--time-limit": options.time_limit, "--memory": options.memory}.items():
        if value is not None:
            validate_positive(value, name)
    scaling_flags = [training_options.standardize, training_options.scale_to is not None]
    if [*scaling_flags, options.no_scaling].count(True) > 1:
        raise InputError("Choose only one of --standardize, --scale-to and --no-scaling.")
    if any(scaling_flags) and is_precomputed:
        raise InputError("A precomputed kernel has no features to scale; drop --standardize and --scale-to.")


@contextmanager
def _handle_interrupt(cancel: Callable[[], None]) -> Iterator[None]:
    """The first Ctrl-C calls `cancel`, and a second one terminates the process."""

    def handle_signal(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        cancel()

    previous_handler = signal.signal(signal.SIGINT, handle_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
