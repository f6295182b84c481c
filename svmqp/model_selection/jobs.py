"""The jobs of a search, and their scheduling on this machine's cores or on Dask, within a memory limit.

A job is one fold, one kernel, and every value of the other hyperparameters. A candidate is one combination of
hyperparameters, identified by its index in the grid. A variant is a kind and a C.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from svmqp.kernels.functions import Kernel, Linear, resolve_gamma
from svmqp.kernels.gram import Gram
from svmqp.kernels.inputs import SharedProducts
from svmqp.model_selection.metrics import METRICS, EvaluationTargets
from svmqp.models.multiclass import select_classes
from svmqp.problems.kinds import Kind
from svmqp.solving.fit_result import PathResult, Variant, assemble_model
from svmqp.solving.multiclass import solve_variants
from svmqp.solving.options import SolverOptions
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Floats, Matrix, compute_mean_row_nnz
from svmqp.utils.errors import InputError
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.deadline import Deadline
from svmqp.utils.parallel.executors import DaskExecutor, get_dask_worker_limits
from svmqp.utils.parallel.threads import is_cancelled
from svmqp.utils.resources import get_available_bytes

type Score = float | dict[str, float]
"""The value of one metric, or of several under the user's keys."""

_MAX_DECISION_VALUES = 2**22
"""The most decision values that a job holds at once."""


class Hyperparameters(NamedTuple):
    """What a search can vary without validating the rows again."""

    kernel: Kernel
    """Its γ may be "scale" or "auto", which each fold resolves from its own training rows."""
    kind: Kind
    C: float
    """1 for a kind that has no C."""


class RegularizationPath(NamedTuple):
    """The candidates that share a kernel. Variants of one kind are adjacent, in order of increasing C."""

    kernel: Kernel
    variants: Sequence[Variant]
    candidates: Sequence[Sequence[int]]
    """For each variant, the indices of the candidates that are equal to it."""

    @property
    def candidate_count(self) -> int:
        return sum(map(len, self.candidates))

    def split_evenly(self, max_count: int) -> Iterator[RegularizationPath]:
        """Yield the same candidates in up to `max_count` shorter paths."""
        step = math.ceil(len(self.variants) / max_count)
        for start in range(0, len(self.variants), step):
            span = slice(start, start + step)
            yield RegularizationPath(self.kernel, self.variants[span], self.candidates[span])


def build_paths(
    hyperparameters: Mapping[int, Hyperparameters], excluded: Container[int] = ()
) -> list[RegularizationPath]:
    """Group the candidates, but for the `excluded` ones, so that each distinct problem is solved once."""
    tree: dict[Kernel, dict[Kind, dict[float, list[int]]]] = {}
    for candidate, (kernel, kind, C) in hyperparameters.items():
        if candidate not in excluded:
            tree.setdefault(kernel, {}).setdefault(kind, {}).setdefault(C, []).append(candidate)
    paths = []
    for kernel, by_kind in tree.items():
        variants = [(kind, C) for kind, by_C in by_kind.items() for C in sorted(by_C)]
        paths.append(RegularizationPath(kernel, variants, [by_kind[kind][C] for kind, C in variants]))
    return paths


class FoldScorer(ABC):
    """Holds one fold's test rows. The solver receives them only to compute their decision values."""

    @property
    def row_count(self) -> int:
        """The most rows that `select_rows` returns."""
        return 0

    def select_rows(self, training_set: TrainingSet, path: RegularizationPath) -> Matrix | None:
        """Return the rows whose decision values `compute_scores` needs, if any."""
        return None

    @abstractmethod
    def compute_scores(
        self, training_set: TrainingSet, path: RegularizationPath, result: PathResult, solved: Sequence[int]
    ) -> dict[int, Sequence[Score]]:
        """Map each candidate of the `solved` variants to its test score, followed by any training score."""


@dataclass(frozen=True, eq=False)
class MetricScorer(FoldScorer):
    """Scores all variants at once, with the functions of `METRICS`."""

    rows: Matrix
    """The rows of each element of `targets`, stacked."""
    targets: Sequence[EvaluationTargets]
    metrics: str | Mapping[str, str]
    """A key of `METRICS`, or several under the user's own keys."""
    break_ties: bool = False

    @property
    def row_count(self) -> int:
        return int(self.rows.shape[0])

    def select_rows(self, training_set: TrainingSet, path: RegularizationPath) -> Matrix | None:
        """With very many classes the decision values would fill the memory, so each model then predicts in chunks."""
        subproblems = training_set.subproblems
        is_small = (
            len(subproblems) == 1 or len(path.variants) * self.row_count * len(subproblems) <= _MAX_DECISION_VALUES
        )
        return self.rows if is_small and len(subproblems) == len(subproblems.class_pairs) else None

    def compute_scores(
        self, training_set: TrainingSet, path: RegularizationPath, result: PathResult, solved: Sequence[int]
    ) -> dict[int, Sequence[Score]]:
        boundaries = np.cumsum([len(targets.y) for targets in self.targets[:-1]], dtype=int)
        predictions = np.split(self._predict_rows(training_set, path, result, solved), boundaries, axis=1)
        decision_values = np.split(result.values[solved, :, 0], boundaries, axis=1)
        scores_by_set = map(self.score_outputs, self.targets, predictions, decision_values, strict=True)
        return {
            candidate: scores
            for variant, scores in zip(solved, zip(*scores_by_set, strict=True), strict=True)
            for candidate in path.candidates[variant]
        }

    def score_outputs(
        self, targets: EvaluationTargets, predictions: np.ndarray, decision_values: Floats
    ) -> list[Score]:
        """Return the score of each row of `predictions` and `decision_values`."""

        def compute_metric(name: str) -> list[Any]:
            metric = METRICS[name]
            return metric.compute(targets, decision_values if metric.uses_decision_values else predictions).tolist()

        if isinstance(self.metrics, str):
            return compute_metric(self.metrics)
        columns = map(compute_metric, self.metrics.values())
        return [dict(zip(self.metrics, row, strict=True)) for row in zip(*columns, strict=True)]

    def convert_to_predictions(self, training_set: TrainingSet, decision_values: Floats) -> np.ndarray:
        """Return a target or a class index for each column of `decision_values`, whose rows are the subproblems."""
        if training_set.classes is None:
            return decision_values[0]
        class_count = len(training_set.classes)
        return select_classes(
            decision_values, training_set.scheme, class_count, training_set.zero_is_positive, self.break_ties
        )

    def _predict_rows(
        self, training_set: TrainingSet, path: RegularizationPath, result: PathResult, solved: Sequence[int]
    ) -> np.ndarray:
        """Return targets or class indices, with the shape (solved variants, rows)."""
        if self.select_rows(training_set, path) is None:
            models = (
                assemble_model(training_set.with_variant(*path.variants[each]), result.get_fit_result(each))
                for each in solved
            )
            return np.array([model.predict_encoded(self.rows, self.break_ties) for model in models])
        decision_values = np.ascontiguousarray(result.values[solved].reshape(-1, len(training_set.subproblems)).T)
        return self.convert_to_predictions(training_set, decision_values).reshape(len(solved), -1)


class Trial(NamedTuple):
    """The result of one candidate on one fold."""

    candidate: int
    fold: int
    scores: Sequence[Score] | None
    """The test score, followed by any training score. It is None after an error."""
    gap: float
    """The largest relative duality gap of the fit's subproblems."""
    error: Exception | None = None
    fit_seconds: float = 0.0
    """An equal fraction of the job's time, because the fits of a job are not made one by one."""
    score_seconds: float = 0.0
    is_convex: bool = True
    """False for an indefinite kernel, whose gap measures complementarity and bounds nothing."""


@dataclass(frozen=True, eq=False)
class Fold:
    """One split of the rows, validated and ready to train on."""

    index: int
    training_set: TrainingSet
    """Each job substitutes its own kernel, kind and C."""
    scorer: FoldScorer
    paths: Sequence[RegularizationPath]
    options: SolverOptions

    def evaluate_path(
        self, path: RegularizationPath, options: SolverOptions, products: SharedProducts | None
    ) -> list[Trial]:
        """Return a trial for each candidate, except those that the time limit or a cancellation interrupts."""
        deadline = Deadline(options.time_limit)
        errors: Sequence[InputError | None]
        try:
            training_set = self.training_set.with_kernel(resolve_gamma(path.kernel, self.training_set.X), products)
            result = solve_variants(training_set, path.variants, options, self.scorer.select_rows(training_set, path))
            gaps = result.gaps.tolist()
            errors = result.errors
            is_convex = not training_set.definiteness.is_indefinite
        except InputError as error:
            gaps = [math.nan] * len(path.variants)
            errors = [error] * len(path.variants)
            is_convex = True
        fit_seconds = deadline.elapsed
        is_interrupted = fit_seconds >= deadline.limit or is_cancelled()
        finished = [variant for variant, gap in enumerate(gaps) if gap <= options.tol or not is_interrupted]
        errors = [error and error.with_traceback(None) for error in errors]  # the frames reference the kernel cache
        solved = [variant for variant in finished if errors[variant] is None]
        scores = self.scorer.compute_scores(training_set, path, result, solved) if solved else {}
        timings = fit_seconds / path.candidate_count, (deadline.elapsed - fit_seconds) / path.candidate_count
        return [
            Trial(candidate, self.index, scores.get(candidate), gaps[variant], errors[variant], *timings, is_convex)
            for variant in finished
            for candidate in path.candidates[variant]
        ]


class Job(NamedTuple):
    """One path on one fold."""

    fold: Fold
    path: RegularizationPath

    def run(
        self, memory_mb: float, time_limit: float | None = None, products: SharedProducts | None = None
    ) -> list[Trial]:
        """Evaluate the path with at most `memory_mb` of kernel values. The jobs of a fold share `products`."""
        cache_mb = min(self.fold.options.cache_mb or math.inf, memory_mb)
        options = replace(self.fold.options, cache_mb=cache_mb, time_limit=time_limit)
        return self.fold.evaluate_path(self.path, options, products)


type TrialRecorder = Callable[[list[Trial]], object]
"""Receives each job's trials as soon as the job ends, on that job's thread."""

_BYTES_PER_MB = 2**20
_DEFAULT_MEMORY_FRACTION = 0.5
"""The default memory limit, as a fraction of the available memory."""
_FOLD_MEMORY_FRACTION = 0.25
"""The fraction of the limit for the folds' copies of the rows. The rest is for kernel values."""
_MAX_PRODUCT_MEMORY_FRACTION = 0.5
"""The largest fraction of the limit for tables of shared products. It reduces the memory for kernel values."""
_MIN_KERNELS_PER_TABLE = 3
"""Fewer kernels do not amortize a table of all dot products."""
_MAX_TABLE_ENTRIES = 1e8
"""A larger table would delay the first result too long."""
_MIN_VALUES_PER_ROW_TO_SHARE = 50
_MIN_NANOSECONDS_PER_PRODUCT = 2.5
"""A table lookup is much faster than a dot product only if the product takes longer than this."""
_FOLD_BYTES_PER_VALUE = 24
"""A fold holds each training value, perhaps with its index, and its test rows, which may include the training rows."""
_MAX_FOLDS_PER_BATCH = 256


def get_default_memory_mb() -> float:
    """Return the default memory limit of a search."""
    return _DEFAULT_MEMORY_FRACTION * get_available_bytes() / _BYTES_PER_MB


def _compute_job_cache_mb(concurrent_jobs: int, memory_mb: float) -> float:
    """Return the megabytes of kernel values that each job may cache."""
    return (1 - _FOLD_MEMORY_FRACTION) * memory_mb / concurrent_jobs


def run_locally(folds: Iterable[Fold], record_trials: TrialRecorder, deadline: Deadline, memory_mb: float) -> None:
    """Run jobs until all are done or the time limit expires. `folds` is consumed only as `memory_mb` allows."""
    for jobs in _batch_jobs(folds, memory_mb, threads.get_thread_count()):
        _run_batch(jobs, record_trials, deadline, memory_mb)
        if deadline.remaining <= 0:
            return
        jobs.clear()  # free this batch's rows before the next batch is built


def run_on_cluster(
    address: str, folds: Iterable[Fold], record_trials: TrialRecorder, deadline: Deadline, memory_mb: float | None
) -> None:
    """Run each job on one thread of a Dask worker. `memory_mb` applies to this process and to each worker."""

    def generate_tasks(thread_count: int) -> Iterator[tuple[None, Callable[[], list[Trial]]]]:
        for jobs in _batch_jobs(folds, memory_mb or get_default_memory_mb(), thread_count):
            while jobs:  # dropping a submitted job frees its rows
                yield None, partial(_run_on_dask_worker, jobs.pop(0), memory_mb)

    with DaskExecutor(address) as executor:
        for _, trials in executor.run_unordered(generate_tasks(max(executor.count_threads(), 1)), deadline):
            record_trials(trials)


def _run_on_dask_worker(job: Job, memory_mb: float | None) -> list[Trial]:
    thread_count, limit_bytes = get_dask_worker_limits()
    default_mb = min(get_default_memory_mb(), _DEFAULT_MEMORY_FRACTION * limit_bytes / _BYTES_PER_MB)
    with threads.limit_threads(1):
        return job.run(_compute_job_cache_mb(thread_count, memory_mb or default_mb))


def _batch_jobs(folds: Iterable[Fold], memory_mb: float, worker_count: int) -> Iterator[list[Job]]:
    """Yield the jobs of as many folds at a time as fit in `memory_mb`, which is usually all of them."""
    batch = []
    batch_mb = 0.0
    for fold in folds:
        batch.append(fold)
        X = fold.training_set.X
        batch_mb += _FOLD_BYTES_PER_VALUE * X.shape[0] * compute_mean_row_nnz(X) / _BYTES_PER_MB
        is_full = batch_mb * (1 + 1 / len(batch)) > _FOLD_MEMORY_FRACTION * memory_mb
        if is_full or len(batch) == _MAX_FOLDS_PER_BATCH:
            jobs = _build_jobs(batch, worker_count)
            batch = []
            batch_mb = 0.0
            yield jobs
    if batch:
        yield _build_jobs(batch, worker_count)


def _run_batch(jobs: Sequence[Job], record_trials: TrialRecorder, deadline: Deadline, memory_mb: float) -> None:
    products, products_mb = _allocate_shared_products(jobs, _MAX_PRODUCT_MEMORY_FRACTION * memory_mb)
    cache_mb = _compute_job_cache_mb(threads.get_thread_count(), memory_mb) - products_mb / threads.get_thread_count()

    def run_job(job: Job) -> None:
        if (seconds := deadline.remaining) > 0:
            record_trials(job.run(cache_mb, None if seconds == math.inf else seconds, products.get(job.fold)))

    if all(job.fold.options.is_thread_safe and not job.path.kernel.is_user_defined for job in jobs):
        threads.parallel_map(run_job, jobs)
    else:
        for job in jobs:
            run_job(job)


def _allocate_shared_products(jobs: Sequence[Job], max_mb: float) -> tuple[dict[Fold, SharedProducts], float]:
    """Return a table for each fold that benefits from one, as far as `max_mb` allows, and their total megabytes."""
    products = {}
    total_mb = 0.0
    for fold in dict.fromkeys(job.fold for job in jobs):
        kernel_types = [type(path.kernel) for path in fold.paths if path.kernel.can_share_products]
        table_count = len(set(kernel_types))
        if not kernel_types or len(kernel_types) < _MIN_KERNELS_PER_TABLE * table_count:
            continue
        row_count = len(fold.training_set.y)
        entry_count = table_count * row_count * (row_count + fold.scorer.row_count)
        table_mb = 8 * entry_count / _BYTES_PER_MB
        if entry_count <= _MAX_TABLE_ENTRIES and total_mb + table_mb <= max_mb and _has_expensive_products(fold):
            products[fold] = SharedProducts()
            total_mb += table_mb
    return products, total_mb


def _has_expensive_products(fold: Fold) -> bool:
    """The cost is measured after centring, which restores the zeros of standardized sparse rows."""
    X = fold.training_set.X
    if compute_mean_row_nnz(X) <= _MIN_VALUES_PER_ROW_TO_SHARE:
        return False
    return Gram(Linear(), X, is_balanced=True).get_operand().cost > _MIN_NANOSECONDS_PER_PRODUCT


def _build_jobs(folds: Sequence[Fold], worker_count: int) -> list[Job]:
    """Return the jobs in order of priority. A path is split only if a worker would otherwise be idle."""
    jobs_per_path = math.ceil(worker_count / sum(len(fold.paths) for fold in folds))
    jobs = [Job(fold, part) for fold in folds for path in fold.paths for part in path.split_evenly(jobs_per_path)]
    return sorted(jobs, key=_compute_priority)


def _compute_priority(job: Job) -> tuple[float, ...]:
    """Long jobs go first, so that the cores finish together, and the folds of one candidate are adjacent.

    A γ near 1 / n_features is both the slowest at a large C and the most likely to win, so it goes before other values.
    """
    gamma = job.path.kernel.parameters.get("gamma", "auto")
    feature_count = job.fold.training_set.X.shape[1]
    gamma_distance = 0.0 if isinstance(gamma, str) else abs(math.log(gamma) + math.log(feature_count))
    return -len(job.path.variants), gamma_distance, job.path.candidates[0][0], job.fold.index
