"""Run the jobs that an experiment still lacks, with their repeats interleaved, and store each run when it ends."""

import logging
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from pathlib import Path

import cloudpickle

from svmqp.experiment.grid import Budget
from svmqp.experiment.plan import Plan, PlannedCase
from svmqp.experiment.records import FigureSpec, Run, get_timing, restore_solution
from svmqp.experiment.results import Results
from svmqp.experiment.spec import Experiment
from svmqp.experiment.store import OutputDirectory, Store
from svmqp.experiment.supervisor import ALL_METRICS, RECOVERY_ADVICE, find_load_errors, measure_job, measure_remote_job
from svmqp.experiment.worker import ABORTED_STATUSES, Job, Measurement
from svmqp.problems.problem import Problem
from svmqp.solving.solution import Solution, Status, TracePoint
from svmqp.utils.errors import InputError, build_unknown_name_error
from svmqp.utils.imports import import_report_module
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.executors import DaskExecutor, Executor, LocalExecutor
from svmqp.utils.progress import show_progress

_PROBE_TIME_LIMIT = 2.0
_logger = logging.getLogger("svmqp")

type MeasureFunction = Callable[[Job, bytes], Measurement]


def run(
    experiment: Experiment | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    jobs: int = 1,
    scheduler: str | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    retry: bool = False,
    report: bool = True,
    progress: bool = True,
) -> Results:
    """Execute the runs of an experiment that are not yet stored in `out`, and write its report there.

    Parameters
    ----------
    experiment : Experiment, str or path-like
        The experiment, or its TOML file.
    out : str or path-like
        The directory for the stored runs and the report.
    jobs : int, default=1
        The number of concurrent solves on this machine. It is limited to the number of cores divided by ``threads``.
    scheduler : str, optional
        The address of a Dask scheduler, whose workers then execute the runs.
    data_dir : str or path-like, optional
        The base directory of relative data paths. By default it is that of the TOML file.
    retry : bool, default=False
        Repeat the stored runs whose status is ``failed``, ``too_large`` or ``time_limit``.
    report : bool, default=True
        If False, store the results without writing a report.
    progress : bool, default=True
        Show a progress bar on stderr.

    Returns
    -------
    Results
        Every run of the experiment, whether it is new or was already stored.

    Examples
    --------
    >>> import tempfile
    >>> import svmqp
    >>> experiment = svmqp.Experiment(backends=["dual", "smo"], problems=[{"data": "moons", "rows": 20}])
    >>> with tempfile.TemporaryDirectory() as out:
    ...     results = svmqp.run(experiment, out, report=False, progress=False)
    >>> results.agree
    True
    """
    experiment = experiment if isinstance(experiment, Experiment) else Experiment.read(experiment)
    jobs = _limit_job_count(jobs, experiment.threads) if scheduler is None else 1
    if report:
        OutputDirectory(out).check_writable()
    plan = Plan(experiment, None if data_dir is None else Path(data_dir))
    store = Store(Path(out))
    pending = PendingRuns(plan, store, retry)

    with ExitStack() as lock_stack:
        with ExitStack() as executor_stack:
            executor: Executor = executor_stack.enter_context(LocalExecutor(jobs))
            load_errors = executor.submit(partial(find_load_errors, plan.setup, list(pending.jobs.values()))).result()
            for figure, counter in plan.list_required_counters():
                _validate_counter(plan, store, executor, figure, counter)
            measure = partial(measure_job, plan.setup)
            if scheduler is not None and pending.jobs:
                executor.close()
                executor = executor_stack.enter_context(DaskExecutor(scheduler, RECOVERY_ADVICE))
                measure = partial(measure_remote_job, plan.setup)

            lock_stack.enter_context(store.acquire_lock())
            store.write_index(plan.index)
            with threads.limit_threads(experiment.threads):  # this process computes only while a worker is idle
                pending.synchronize()
                with show_progress("Runs", len(pending.jobs), progress, pending.describe_stored()) as advance:
                    for _ in pending.execute(executor, measure, load_errors):
                        advance(1)
        results = Results.open(out)
        for message in results.score_faults:
            _logger.warning(message)
        if report:
            import_report_module("writing").write_report(results, out)
    return results


@dataclass(eq=False)
class _ActiveRun:
    """A run that has started, and the repeats that it has finished."""

    job: Job
    problem: Problem
    pickled_problem: bytes
    repeats: list[Measurement] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        statuses = {repeat.status for repeat in self.repeats}
        is_aborted = len(statuses) > 1 or not statuses.isdisjoint(ABORTED_STATUSES)
        return is_aborted or len(self.repeats) >= self.job.budget.repeats

    @property
    def next_job(self) -> Job:
        """The job for the next repeat. Metrics that crashed or hung a worker are not tried again."""
        return replace(self.job, pickled_metrics=None) if ALL_METRICS in self._score_faults else self.job

    def build_record(self) -> tuple[Run, Solution]:
        """Return the record and the solution of the median repeat, so that its trace and its times agree.

        If the last repeat ended with another status than the others, it alone is reported.
        """
        repeats = [repeat for repeat in self.repeats if repeat.status == self.repeats[-1].status]
        solutions = [restore_solution(self.problem, repeat.solution) for repeat in repeats]
        solver_timings, timings = zip(*map(get_timing, solutions), strict=True)
        median_index = sorted(range(len(repeats)), key=solver_timings.__getitem__)[(len(repeats) - 1) // 2]
        job = self.job
        run_fields = repeats[median_index].run_fields | {
            "options": job.backend.options,
            "versions": job.backend.versions,
            "time_limit": job.budget.time_limit,
            "threads": job.threads,
            "timings": timings,
            "solver_timings": solver_timings,
            "score_faults": self._score_faults,
            "peak_memory": max(repeat.run_fields.get("peak_memory") or 0 for repeat in repeats) or None,
        }
        return Run.from_solution(solutions[median_index], **run_fields), solutions[median_index]

    @property
    def _score_faults(self) -> dict[str, str]:
        return {name: cause for each in self.repeats for name, cause in each.run_fields.get("score_faults", {}).items()}


class PendingRuns:
    """The runs of a plan that are not in the store."""

    def __init__(self, plan: Plan, store: Store, retry: bool) -> None:
        self._plan = plan
        self._store = store
        self._retry = retry
        self._cases_by_key: dict[str, list[PlannedCase]] = defaultdict(list)
        """A run belongs to several cases if they have the same numbers."""
        jobs: dict[str, Job] = {}
        for case in plan.cases:
            for job in case.jobs.values():
                self._cases_by_key[job.key].append(case)
                jobs.setdefault(job.key, job)
        self.jobs = {key: job for key, job in jobs.items() if self._is_missing(key)}
        self._ready_runs: deque[_ActiveRun] = deque()

    def describe_stored(self) -> str:
        total = len(self._cases_by_key)
        stored_count = total - len(self.jobs)
        return f"Runs stored already: {stored_count:,} of {total:,}." if stored_count else ""

    def synchronize(self) -> None:
        """With the store locked: skip what another command has stored, and finish what an interrupted one left."""
        self.jobs = {key: job for key, job in self.jobs.items() if self._is_missing(key)}
        for key in self.jobs:
            self._store.delete_run(key, [case.entry for case in self._cases_by_key[key]])
        for case in self._plan.cases:
            if self._is_complete(case) and not self._store.has_agreement(case.entry):
                self._store.write_agreement(case.entry, self._plan.rebuild_problem(case).problem)

    def execute(self, executor: Executor, measure: MeasureFunction, load_errors: Mapping[str, str]) -> Iterator[None]:
        """Execute and store every pending run, and yield after each.

        A run returns to the back of the queue after each repeat. The backends of a problem therefore take turns, and a
        drift in the machine's speed affects them all alike.
        """
        for active, measurement in executor.run_unordered(self._generate_tasks(measure, load_errors)):
            active.repeats.append(measurement)
            if active.is_finished:
                self._store_run(active)
                yield
            else:
                self._ready_runs.append(active)

    def _generate_tasks(
        self, measure: MeasureFunction, load_errors: Mapping[str, str]
    ) -> Iterator[tuple[_ActiveRun, Callable[[], Measurement]] | None]:
        """Yield the next repeat, or None while every unfinished run has a repeat in progress."""
        unstarted_cases = deque(self._plan.cases)
        while self.jobs:
            if self._ready_runs:
                active = self._ready_runs.popleft()
                if message := load_errors.get(active.job.backend.digest):
                    yield active, partial(Measurement.from_status, active.job, Status.FAILED, message)
                else:
                    yield active, partial(measure, active.next_job, active.pickled_problem)
            elif unstarted_cases:
                self._start_case(unstarted_cases.popleft())
            else:
                yield None

    def _start_case(self, case: PlannedCase) -> None:
        keys = dict.fromkeys(job.key for job in case.jobs.values())
        jobs = [self.jobs[key] for key in keys if key in self.jobs and self._cases_by_key[key][0] is case]
        if jobs:
            instance = self._plan.rebuild_problem(case)
            pickled_problem = cloudpickle.dumps(instance)
            self._ready_runs.extend(_ActiveRun(job, instance.problem, pickled_problem) for job in jobs)

    def _store_run(self, active: _ActiveRun) -> None:
        key = active.job.key
        self._store.write_run(key, *active.build_record())
        del self.jobs[key]
        for case in filter(self._is_complete, self._cases_by_key[key]):
            self._store.write_agreement(case.entry, active.problem)

    def _is_missing(self, key: str) -> bool:
        stored = self._store.read_run(key)
        return stored is None or stored.was_killed or (self._retry and stored.status in ABORTED_STATUSES)

    def _is_complete(self, case: PlannedCase) -> bool:
        return not any(job.key in self.jobs for job in case.jobs.values())


def _limit_job_count(job_count: int, threads_per_job: int) -> int:
    if not (isinstance(job_count, Integral) and job_count >= 1):
        raise InputError(f"jobs must be an integer of at least 1, not {job_count!r}.")
    max_job_count = threads.get_core_count() // threads_per_job
    if max_job_count == 0:
        raise InputError(f"threads is {threads_per_job}, but this machine has only {threads.get_core_count()} cores.")
    if job_count > max_job_count:
        _logger.warning("Running %d at once, not %d: there are no more cores.", max_job_count, job_count)
    return min(job_count, max_job_count)


def _validate_counter(plan: Plan, store: Store, executor: Executor, figure: FigureSpec, counter: str) -> None:
    """Raise InputError if none of the figure's backends records `counter`.

    A backend declares no counters, so they are read from stored runs or from short probe solves. If a backend gives no
    candidate in any probe, its counters are unknown, and the figure is accepted.
    """
    counters: dict[str, set[str]] = {}
    for case in _select_probe_cases(plan, figure):
        for name, job in case.select_jobs(figure).items():
            stored = store.read_run(job.key)
            trace = stored.trace if stored else _run_probe(plan, executor, case, job)
            recorded = {key for point in trace for key, count in point.counters.items() if count}
            if counter in recorded:
                return
            counters.setdefault(name, set()).update(recorded)
    if all(counters.values()):
        choices = dict.fromkeys([*plan.list_measures(figure), *sorted(set().union(*counters.values()))])
        raise InputError(
            f"The figure {figure.name} would be empty. {build_unknown_name_error('measure', counter, choices)}"
        )


def _select_probe_cases(plan: Plan, figure: FigureSpec) -> list[PlannedCase]:
    """Return the smallest and largest problem of each kind, kernel and set of backends, which may decide the method."""
    groups: dict[tuple[str, ...], list[PlannedCase]] = defaultdict(list)
    for case in sorted(plan.cases, key=lambda case: case.entry.problem.rows):
        if jobs := case.select_jobs(figure):
            groups[case.entry.problem.kind, case.entry.problem.kernel, *jobs].append(case)
    return list(dict.fromkeys(cases[index] for index in (0, -1) for cases in groups.values()))


def _run_probe(plan: Plan, executor: Executor, case: PlannedCase, job: Job) -> tuple[TracePoint, ...]:
    probe = replace(job, budget=Budget(min(job.budget.time_limit, _PROBE_TIME_LIMIT), 1), pickled_metrics=None)
    task = partial(measure_job, plan.setup, probe, cloudpickle.dumps(plan.rebuild_problem(case)))
    return executor.submit(task).result().solution.get("trace", ())
