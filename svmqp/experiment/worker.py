"""The code that runs in a worker process: it warms up, times one solve, and scores its models."""

import contextlib
import math
import pickle
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import svmqp.solving.witness_search  # noqa: F401  # slow to import, which must not count against a time limit
from svmqp.backends.base import Backend
from svmqp.backends.registry import BrokenPluginError, get_backend, load_object
from svmqp.data import Layout
from svmqp.experiment.grid import Budget
from svmqp.experiment.problem_builder import ProblemInstance
from svmqp.experiment.records import describe_backend, restore_solution
from svmqp.model_selection.metrics import EvaluationTargets, compute_accuracy, compute_rmse
from svmqp.models.model import Model
from svmqp.solving.driver import Driver
from svmqp.solving.options import SolverOptions
from svmqp.solving.solution import Solution, Status, TracePoint
from svmqp.utils.arrays import Matrix, as_readonly
from svmqp.utils.errors import InputError, is_system_error
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.workers import ResetTimeout

CANDIDATE_COUNTER = "candidates"
"""The counter that every trace point has: its index in the whole trace, from 1."""
ABORTED_STATUSES = (Status.TIME_LIMIT, Status.TOO_LARGE, Status.FAILED)
"""A solve that ends with one of these is not repeated."""

_MAX_WARM_UP_SECONDS = 3.0
"""Warm-up effects are negligible in a solve that takes this long, so it counts as a repeat."""
_OVERHEAD_FACTOR = 3
_MIN_OVERHEAD_SECONDS = 10.0
_CHECKPOINT_INTERVAL_SECONDS = 0.05
_CHECKPOINTED_CANDIDATE_COUNT = 20
_TRACE_SEGMENT_COUNT = 400

type Metric = Callable[[Model, Matrix, Any], float]

_cached_problems: dict[str, ProblemInstance] = {}
"""The last problem that this process received, by key."""
_warm_job_keys: set[str] = set()


@dataclass(frozen=True)
class PackedBackend:
    """A backend and its options, pickled so that only a worker loads them."""

    label: str
    options: dict[str, Any]
    """As JSON values, for the record."""
    pickled: bytes
    """The arguments of `get_backend`."""
    digest: str
    versions: dict[str, str]


@dataclass(frozen=True)
class Job:
    """The inputs of one run."""

    key: str
    backend: PackedBackend
    problem_key: str
    tol: float
    budget: Budget
    threads: int
    trace: bool
    polish: bool
    pickled_metrics: bytes | None
    """The metrics by name, if the models are scored."""

    @property
    def max_overhead_seconds(self) -> float:
        """The limit on certification and scoring, which `time_limit` does not cover."""
        return max(_OVERHEAD_FACTOR * self.budget.time_limit, _MIN_OVERHEAD_SECONDS)


@dataclass(frozen=True)
class Measurement:
    """The result of one repeat."""

    solution: dict[str, Any]
    """The attributes of the Solution, without the problem, which the runner already has."""
    run_fields: dict[str, Any] = field(default_factory=dict)
    """The fields of the Run that the solution does not determine."""

    @classmethod
    def from_status(cls, job: Job, status: Status, message: str) -> Measurement:
        """Return a measurement without an answer."""
        names = {"backend": job.backend.label, "method": job.backend.label}
        times = {"seconds": 0.0, "solver_seconds": 0.0}
        return cls(names | times | {"status": status, "message": message, "tol": job.tol})

    @property
    def status(self) -> Status:
        return self.solution["status"]

    def with_solution(self, **attributes: Any) -> Measurement:
        return replace(self, solution=self.solution | attributes)

    def with_run_fields(self, **run_fields: Any) -> Measurement:
        return replace(self, run_fields=self.run_fields | run_fields)


class ScoringTimeout(ResetTimeout):
    """Until the next timeout is set, a crash or a hang is caused by the metrics and not by the backend."""


class ProblemNotCachedError(LookupError):
    """The process is new, or last solved another problem."""


def _score_accuracy(model: Model, X: Matrix, y: Any) -> float:
    return compute_accuracy(EvaluationTargets(np.asarray(y), np.ones(len(y))), model.predict(X)).item()


def _score_rmse(model: Model, X: Matrix, y: Any) -> float:
    return compute_rmse(EvaluationTargets.from_labels(y, None), model.predict(X)).item()


def _score_inlier_fraction(model: Model, X: Matrix, y: Any) -> float:
    return float(np.mean(model.predict(X) > 0))


DEFAULT_METRICS: dict[str, dict[str, Metric]] = {
    "classification": {"accuracy": _score_accuracy},
    "regression": {"rmse": _score_rmse},
    "novelty": {"inliers": _score_inlier_fraction},
}
"""By task."""


class Scorer:
    """Scores models on fixed rows. If a metric raises, only its own score is missing, and `faults` has the error."""

    def __init__(self, metrics: Mapping[str, Metric | str], X: Matrix, y: Any) -> None:
        self._metrics = {name: _load_metric(metric) for name, metric in metrics.items()}
        self._X = as_readonly(X)
        self._y = None if y is None else as_readonly(y)
        self.faults: dict[str, str] = {}

    def __call__(self, model: Model) -> dict[str, float]:
        feature_count = self._X.shape[1]
        if feature_count > model.features:  # an svmlight test file may have features that no training row has
            layout = Layout(feature_count, task=model.layout.task)
            model = replace(model.with_feature_count(feature_count), layout=layout)
        scores = {}
        for name, metric in self._metrics.items():
            try:
                scores[name] = float(metric(model, self._X, self._y))
            except Exception as error:
                if is_system_error(error):
                    raise
                self.faults.setdefault(name, f"{type(error).__name__}: {error}")
        return scores


def check_backend(pickled_backend: bytes, plugin_directory: str) -> Iterator[None]:
    """Raise any error from creating the backend or from validating its options."""
    _add_to_path(plugin_directory)
    _load_backend(pickled_backend).check_options()
    yield


def check_metrics(pickled_metrics: bytes, plugin_directory: str) -> Iterator[None]:
    """Raise InputError if a metric cannot be imported."""
    _add_to_path(plugin_directory)
    try:
        for metric in pickle.loads(pickled_metrics).values():
            _load_metric(metric)
    except BrokenPluginError as error:
        raise InputError(str(error)) from None
    yield


def measure_repeat(
    job: Job, plugin_directory: str, pickled_problem: bytes | None
) -> Iterator[Measurement | ResetTimeout]:
    """Time one solve, after a warm-up solve if this process has not run the job before.

    Yields timeouts for the supervisor, checkpoints in case the process is killed, and last the final measurement.
    """
    _add_to_path(plugin_directory)
    instance = _load_problem(job.problem_key, pickled_problem)
    timed_solve = _TimedSolve(job, instance)
    solution = yield from timed_solve.iterate()
    if job.key not in _warm_job_keys:
        _warm_job_keys.add(job.key)
        if solution.status not in ABORTED_STATUSES and (solution.solver_seconds or 0) < _MAX_WARM_UP_SECONDS:
            timed_solve = _TimedSolve(job, instance)
            solution = yield from timed_solve.iterate()
    yield from timed_solve.finish(solution)


def score_checkpoint(
    job: Job, checkpoint: Measurement, plugin_directory: str, pickled_problem: bytes
) -> Iterator[Measurement | ResetTimeout]:
    """Score the last answer of a solve whose process was killed or crashed."""
    _add_to_path(plugin_directory)
    instance = _load_problem(job.problem_key, pickled_problem)
    solution = restore_solution(instance.problem, checkpoint.solution)
    yield from _score_solution(job, _create_scorer(job, instance), solution, checkpoint)


class _TimedSolve:
    """One solve, whose trace, times and scores all come from the same candidates."""

    def __init__(self, job: Job, instance: ProblemInstance) -> None:
        self._job = job
        self._problem = instance.problem
        self._scorer = _create_scorer(job, instance)
        self._unscored_models: list[Model] = []
        self._trace_scores: list[dict[str, float]] = []
        self._options = SolverOptions(
            _load_backend(job.backend.pickled),
            job.tol,
            job.budget.time_limit,
            threads=job.threads,
            trace=job.trace,
            stop_at_tol=True,
            polish=job.polish,
            limit_solver_time=True,
            observer=self._queue_model if self._scorer and job.trace else None,
            label=job.backend.label,
        )
        self._run_fields = describe_backend(self._options)

    def iterate(self) -> Generator[Measurement | ResetTimeout, None, Solution]:
        """Solve, yielding timeouts and checkpoints between candidates, while the solver's clock is stopped."""
        job = self._job
        timeout = job.budget.time_limit
        if not self._options.needs_worker:  # the backend stops by itself, so its last candidate may be certified
            timeout += job.max_overhead_seconds
        _reset_peak_memory()
        no_answer = Measurement.from_status(job, Status.TIME_LIMIT, "").with_solution(method=self._options.backend.name)
        yield no_answer.with_run_fields(**self._run_fields)
        yield ResetTimeout(timeout)
        driver = Driver(self._problem, self._options)
        next_checkpoint = 0.0
        with contextlib.closing(step for step in driver.iterate()) as steps:
            for index, _ in enumerate(steps):
                yield from self._score_queued_models(next_timeout=timeout)
                if index >= _CHECKPOINTED_CANDIDATE_COUNT and time.monotonic() < next_checkpoint:
                    continue
                yield ResetTimeout(math.inf)  # building a solution is svmqp's own work
                start = time.monotonic()
                solution = driver.build_solution(is_interrupted=True)
                if solution.seconds > job.budget.time_limit + job.max_overhead_seconds:
                    message = (
                        f"The solve was stopped after {solution.solver_seconds:.3g} s of solver time, because it took "
                        f"{solution.seconds:.3g} s with the certification and scoring of {index + 1:,} candidates. "
                        "Yield fewer candidates, or raise time_limit."
                    )
                    return replace(solution, message=message) if solution.status == Status.TIME_LIMIT else solution
                if self._options.needs_worker:
                    yield self._to_measurement(solution)
                # A checkpoint of a long trace is slow, so the interval grows with its cost.
                next_checkpoint = time.monotonic() + max(_CHECKPOINT_INTERVAL_SECONDS, 10 * (time.monotonic() - start))
                yield ResetTimeout(timeout + max(next_checkpoint - time.monotonic(), 0))
        yield from self._score_queued_models(next_timeout=math.inf)
        return driver.build_solution()

    def finish(self, solution: Solution) -> Iterator[Measurement | ResetTimeout]:
        """Yield the final measurement, with the model's outputs and scores."""
        yield ResetTimeout(math.inf)
        measurement = self._to_measurement(solution).with_run_fields(peak_memory=_get_peak_memory())
        if solution.certificate is not None:
            with threads.limit_threads(self._job.threads):
                measurement = measurement.with_solution(outputs=solution.outputs)
        yield from _score_solution(self._job, self._scorer, solution, measurement)

    def _queue_model(self, model: Model) -> Mapping[str, float]:
        """Defer scoring until `iterate` has control, and can tell the supervisor about it."""
        self._unscored_models.append(model)
        return {}

    def _score_queued_models(self, next_timeout: float) -> Iterator[ResetTimeout]:
        if self._scorer and self._unscored_models:
            yield ScoringTimeout(self._job.max_overhead_seconds)
            with threads.limit_threads(self._job.threads):
                self._trace_scores += map(self._scorer, self._unscored_models)
            self._unscored_models.clear()
            yield ResetTimeout(next_timeout)

    def _to_measurement(self, solution: Solution) -> Measurement:
        trace = solution.trace if self._job.trace else ()
        points = tuple(
            TracePoint(
                *trace[index],
                {CANDIDATE_COUNTER: index + 1, **trace[index].counters},
                self._trace_scores[index] if index < len(self._trace_scores) else {},
            )
            for index in select_trace_indices(trace)
        )
        attributes = {each.name: getattr(solution, each.name) for each in fields(solution) if each.name != "problem"}
        return Measurement(attributes | {"trace": points}, self._run_fields)


def select_trace_indices(trace: Sequence[TracePoint]) -> list[int]:
    """Downsample a long trace to its endpoints and the best bounds in each of a series of geometric segments."""
    if len(trace) <= 2 * _TRACE_SEGMENT_COUNT:
        return list(range(len(trace)))
    primal, dual = np.array([(point.primal, point.dual) for point in trace]).T
    indices = {0, len(trace) - 1}
    for start, end in pairwise(np.unique(np.geomspace(1, len(trace), _TRACE_SEGMENT_COUNT).round().astype(int))):
        indices |= {int(start + primal[start:end].argmin()), int(start + dual[start:end].argmax())}
    return sorted(indices)


def _load_metric(metric: Metric | str) -> Metric:
    function = load_object(metric, "metric") if isinstance(metric, str) else metric
    if not callable(function):
        raise InputError(f"The metric {metric} is not a function; it should take (model, X, y) and return a number.")
    return function


def _create_scorer(job: Job, instance: ProblemInstance) -> Scorer | None:
    if job.pickled_metrics and instance.evaluation_set:
        return Scorer(pickle.loads(job.pickled_metrics), *instance.evaluation_set)
    return None


def _score_solution(
    job: Job, scorer: Scorer | None, solution: Solution, measurement: Measurement
) -> Iterator[Measurement | ResetTimeout]:
    """Yield `measurement` with the scores of the solution's model, if there are a model and metrics."""
    if scorer and solution.certificate is not None:
        yield ScoringTimeout(job.max_overhead_seconds)
        with threads.limit_threads(job.threads):
            scores = scorer(solution.model)
        measurement = measurement.with_run_fields(scores=scores, score_faults=scorer.faults)
    yield measurement


def _load_problem(key: str, pickled_problem: bytes | None) -> ProblemInstance:
    if pickled_problem is not None:
        _cached_problems.clear()
        _cached_problems[key] = pickle.loads(pickled_problem)
    if key not in _cached_problems:
        raise ProblemNotCachedError
    return _cached_problems[key]


def _add_to_path(plugin_directory: str) -> None:
    if plugin_directory and plugin_directory not in sys.path:
        sys.path.insert(0, plugin_directory)


@cache
def _load_backend(pickled_backend: bytes) -> Backend:
    return get_backend(*pickle.loads(pickled_backend))


def _reset_peak_memory() -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def _get_peak_memory() -> int | None:
    """Return the peak resident bytes since the last reset, which only Linux supports."""
    if sys.platform != "linux":
        return None
    kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()
    return 1024 * int(kibibytes[0]) if kibibytes else None
