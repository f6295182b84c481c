"""Enforce a job's limits on its worker process, and distinguish a backend's failures from the machine's."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from svmqp.experiment import provenance
from svmqp.experiment.worker import (
    Job,
    Measurement,
    PackedBackend,
    ProblemNotCachedError,
    ScoringTimeout,
    check_backend,
    check_metrics,
    measure_repeat,
    score_checkpoint,
)
from svmqp.solving import messages
from svmqp.solving.solution import Status
from svmqp.utils.errors import InputError, is_system_error
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.executors import acquire_worker
from svmqp.utils.parallel.workers import ResetTimeout, Worker, WorkerDiedError
from svmqp.utils.resources import get_available_bytes

RECOVERY_ADVICE = "The finished runs are stored; run the command again."
ALL_METRICS = "of the study"
"""The key in `score_faults` for a crash or a hang, which cannot be attributed to one metric."""

_LOAD_TIMEOUT_SECONDS = 120.0
_SIGKILL_EXIT_CODE = -9
_EXTERNAL_EXIT_CODES = (-1, -2, _SIGKILL_EXIT_CODE, -15)
"""SIGHUP, SIGINT, SIGKILL and SIGTERM come from outside a process, unlike the signals of a crash."""


@dataclass(frozen=True)
class WorkerSetup:
    """What every worker process of an experiment is started with."""

    threads: int
    files: dict[str, bytes]
    """Plug-in modules by relative path. Workers import this copy, so an edit during the experiment has no effect."""


class _WorkerKilledError(ChildProcessError):
    def __init__(self, cause: WorkerDiedError) -> None:
        super().__init__(f"The study stopped because {cause}. {RECOVERY_ADVICE}")
        self.cause = cause

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Pickle as the base class, for the return from a Dask worker."""
        return ChildProcessError, (str(self),)


def find_load_errors(setup: WorkerSetup, jobs: Collection[Job]) -> dict[str, str]:
    """Return the error message of each backend that cannot be loaded, by its digest. Run it as an executor's task."""
    backends = {job.backend.digest: job.backend for job in jobs}
    with acquire_worker(setup.threads, setup.files) as (worker, plugin_directory):
        supervisor = _Supervisor(worker, plugin_directory)
        for pickled_metrics in {job.pickled_metrics for job in jobs if job.pickled_metrics}:
            supervisor.validate_metrics(pickled_metrics)
        errors = {digest: supervisor.find_load_error(backend) for digest, backend in backends.items()}
    return {digest: message for digest, message in errors.items() if message}


def measure_job(setup: WorkerSetup, job: Job, pickled_problem: bytes) -> Measurement:
    """Run one repeat of a job in a worker process. Run it as an executor's task."""
    with acquire_worker(setup.threads, setup.files) as (worker, plugin_directory):
        return _Supervisor(worker, plugin_directory).measure_repeat(job, pickled_problem)


def measure_remote_job(setup: WorkerSetup, job: Job, pickled_problem: bytes) -> Measurement:
    """Run one repeat on a Dask worker, which must have the versions and threads that the job's key includes."""
    for package, expected in job.backend.versions.items():
        if (actual := provenance.get_version(package)) != expected:
            raise InputError(
                f"A Dask worker has {package} {actual or 'missing'}, not {expected}; install the same there."
            )
    if job.threads > threads.get_core_count():
        raise InputError(f"threads is {job.threads}, but a Dask worker has only {threads.get_core_count()} cores.")
    return measure_job(setup, job, pickled_problem)


class _Supervisor:
    def __init__(self, worker: Worker, plugin_directory: str) -> None:
        self._worker = worker
        self._plugin_directory = plugin_directory

    def find_load_error(self, backend: PackedBackend) -> str | None:
        """Return why the backend cannot be loaded, if it cannot. An unknown name or option raises InputError."""
        cause = _retry_if_killed(lambda: self._run_check(check_backend, backend.pickled))
        return cause and messages.format_failure(backend.label, f"it could not be loaded: {cause}")

    def validate_metrics(self, pickled_metrics: bytes) -> None:
        if cause := _retry_if_killed(lambda: self._run_check(check_metrics, pickled_metrics)):
            raise InputError(f"The study's metrics could not be loaded: {cause}.")

    def measure_repeat(self, job: Job, pickled_problem: bytes) -> Measurement:
        """Return a backend's failure as a measurement. Raise only for a failure of the machine."""
        try:
            measurement = _retry_if_killed(lambda: self._supervise_solve(job, pickled_problem))
        except _WorkerKilledError as error:
            if error.cause.exit_code != _SIGKILL_EXIT_CODE:
                raise
            cause = f"{error.cause} twice, as happens when memory runs out; the next command will try it again"
            measurement = Measurement.from_status(job, Status.FAILED, messages.format_failure(job.backend.label, cause))
            measurement = measurement.with_run_fields(was_killed=True)
        return measurement.with_run_fields(machine=provenance.get_machine_info())

    def _run_check(self, check: Callable[[bytes, str], Iterator[None]], pickled: bytes) -> str | None:
        try:
            list(self._worker.stream(check, pickled, self._plugin_directory, timeout=_LOAD_TIMEOUT_SECONDS))
        except InputError:
            raise
        except Exception as error:
            _raise_if_external(error)
            return str(error) or type(error).__name__
        return None

    def _supervise_solve(self, job: Job, pickled_problem: bytes) -> Measurement:
        checkpoint = None
        is_scoring = False
        try:
            for message in self._stream_messages(job, pickled_problem):
                is_scoring = isinstance(message, ScoringTimeout)
                if isinstance(message, Measurement):
                    checkpoint = message
        except Exception as error:
            _raise_if_external(error)
            if not is_scoring:
                return self._score_checkpoint(job, self._record_failure(job, checkpoint, error), pickled_problem)
            measurement = self._supervise_solve(replace(job, pickled_metrics=None), pickled_problem)
            return measurement.with_run_fields(score_faults={ALL_METRICS: str(error)})
        assert checkpoint is not None
        return checkpoint

    def _score_checkpoint(self, job: Job, checkpoint: Measurement, pickled_problem: bytes) -> Measurement:
        if not job.pickled_metrics or checkpoint.solution.get("certificate") is None:
            return checkpoint
        call = score_checkpoint, job, checkpoint, self._plugin_directory, pickled_problem
        try:
            *_, measurement = self._worker.stream(*call, timeout=_LOAD_TIMEOUT_SECONDS)
        except (TimeoutError, WorkerDiedError) as error:
            _raise_if_external(error)
            return checkpoint.with_run_fields(score_faults={ALL_METRICS: str(error)})
        assert isinstance(measurement, Measurement)
        return measurement

    def _stream_messages(self, job: Job, pickled_problem: bytes) -> Iterator[Measurement | ResetTimeout]:
        """Run the repeat. The problem is sent only to a process that lacks it."""
        call = measure_repeat, job, self._plugin_directory
        try:
            yield from self._worker.stream(*call, None, timeout=_LOAD_TIMEOUT_SECONDS)
        except ProblemNotCachedError:
            yield from self._worker.stream(*call, pickled_problem, timeout=_LOAD_TIMEOUT_SECONDS)

    def _record_failure(self, job: Job, checkpoint: Measurement | None, error: Exception) -> Measurement:
        """Return the last checkpoint with the status that `error` implies. None means that no solve started."""
        label = job.backend.label
        if isinstance(error, MemoryError):
            status = Status.TOO_LARGE
            message = messages.format_too_large(label, None, get_available_bytes())
        elif isinstance(error, TimeoutError) and checkpoint is not None:
            certificate = checkpoint.solution.get("certificate")
            status = Status.TIME_LIMIT
            message = messages.format_time_limit(certificate, job.budget.time_limit)
        else:
            status = Status.FAILED
            message = messages.format_failure(label, str(error))
        if checkpoint is None:
            return Measurement.from_status(job, status, message)
        elapsed = self._worker.elapsed
        return checkpoint.with_solution(
            status=status,
            message=message,
            seconds=checkpoint.solution["seconds"] + elapsed,
            solver_seconds=min(checkpoint.solution["solver_seconds"] + elapsed, job.budget.time_limit),
        )


def _retry_if_killed[Result](function: Callable[[], Result]) -> Result:
    try:
        return function()
    except _WorkerKilledError:
        return function()


def _raise_if_external(error: Exception) -> None:
    """Raise unless the code in the worker is to blame for `error`."""
    if isinstance(error, WorkerDiedError) and error.exit_code in _EXTERNAL_EXIT_CODES:
        raise _WorkerKilledError(error) from None
    if is_system_error(error):
        raise error
