"""Load and validate everything that an experiment refers to, and key each run by a hash of its inputs."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from svmqp.backends.registry import BackendName
from svmqp.experiment.grid import BackendConfig, ProblemConfig, expand_grid
from svmqp.experiment.problem_builder import ProblemBuilder, ProblemInstance
from svmqp.experiment.provenance import (
    PackedObject,
    compute_command_digest,
    compute_digest,
    compute_svmqp_digest,
    get_versions,
    pack_object,
)
from svmqp.experiment.records import FigureSpec, ProblemSummary, ReportOptions, to_json_dict
from svmqp.experiment.spec import Experiment
from svmqp.experiment.store import Index, IndexEntry
from svmqp.experiment.supervisor import WorkerSetup
from svmqp.experiment.worker import CANDIDATE_COUNTER, DEFAULT_METRICS, Job, PackedBackend
from svmqp.problems.kinds import Kind
from svmqp.utils.errors import InputError, build_unknown_name_error

_UNIVERSAL_MEASURES = ("seconds", "gap", "suboptimality", CANDIDATE_COUNTER)


@dataclass(frozen=True, eq=False)
class PlannedCase:
    """One problem of the grid, and its jobs by label."""

    config: ProblemConfig
    entry: IndexEntry
    problem_key: str
    jobs: dict[str, Job]
    score_names: tuple[str, ...]

    def select_jobs(self, figure: FigureSpec) -> dict[str, Job]:
        """Return a job for each backend that `figure` shows on this problem, with a backend's seeds counted once."""
        if not figure.shows(self.entry.problem):
            return {}
        jobs = {self.entry.seeded_labels.get(label, label): job for label, job in self.jobs.items()}
        return {name: job for name, job in jobs.items() if not figure.backends or name in figure.backends}


class Plan:
    """The jobs of an experiment. Creating it builds every problem, so that bad input is rejected before any run."""

    def __init__(self, experiment: Experiment, data_directory: Path | None = None) -> None:
        self._experiment = experiment
        self._builder = ProblemBuilder(data_directory or experiment.folder, has_metrics=bool(experiment.metrics))
        self._get_packed_metrics = cache(self._pack_metrics)
        self._get_kind_digest = cache(self._compute_kind_digest)
        self.setup = WorkerSetup(experiment.threads, {})
        problems, backends = expand_grid(experiment)
        self._backends = {backend.label: self._pack_backend(backend) for backend in backends}
        self._seeded_labels = {backend.label: backend.seeded_label for backend in backends if backend.seeded_label}
        self.cases = [self._plan_case(problem) for problem in problems]
        figures = [
            FigureSpec(table.name, table.x, table.y, table.problems or (), table.backends or ())
            for table in experiment.figures
        ]
        for figure in figures:
            self._validate_figure(figure)
        options = ReportOptions(experiment.accuracies or (), figures, experiment.shift)
        self.index = Index(experiment.title, experiment.description, tuple(case.entry for case in self.cases), options)

    def rebuild_problem(self, case: PlannedCase) -> ProblemInstance:
        """Build a case's problem again. The plan keeps none, because they need not all fit in memory together."""
        _, instance = self._builder.build_instance(case.config)
        if instance.key != case.problem_key:
            raise InputError(f"{case.config.data} changed while the study ran; run the command again.")
        return instance

    def list_required_counters(self) -> Iterator[tuple[FigureSpec, str]]:
        """Yield each axis of a figure that must be a backend's counter. Only a solve shows whether it is one."""
        for figure in self.index.focus.figures:
            if figure.y != "profile":
                known = self.list_measures(figure)
                yield from ((figure, measure) for measure in (figure.x, figure.y) if measure not in known)

    def list_measures(self, figure: FigureSpec) -> list[str]:
        """Return the measures that the figure's traces have, apart from the backends' own counters."""
        scores = (name for case in self.cases if case.select_jobs(figure) for name in case.score_names)
        return [*_UNIVERSAL_MEASURES, *dict.fromkeys(scores)]

    def _plan_case(self, config: ProblemConfig) -> PlannedCase:
        experiment = self._experiment
        dataset, instance = self._builder.build_instance(config)
        scoring = config.kind.task, config.test is not None
        metrics = self._get_packed_metrics(*scoring) if instance.evaluation_set else None
        settings = experiment.threads, experiment.trace, experiment.polish
        kind_digest = self._get_kind_digest(type(config.kind))
        case_digest = compute_digest(instance.key, kind_digest, metrics and metrics.digest, config.tol, settings)
        jobs = {
            label: Job(
                key=compute_digest(case_digest, self._backends[label].digest, asdict(budget)),
                backend=self._backends[label],
                problem_key=instance.key,
                tol=config.tol,
                budget=budget,
                threads=experiment.threads,
                trace=experiment.trace,
                polish=experiment.polish,
                pickled_metrics=metrics.pickled if metrics else None,
            )
            for label, budget in config.budgets.items()
        }
        summary = ProblemSummary.from_problem(
            instance.problem, config.tol, dataset, data=config.data, name=config.name, settings=config.settings
        )
        seeded_labels = {label: self._seeded_labels[label] for label in jobs if label in self._seeded_labels}
        entry = IndexEntry(summary, {label: job.key for label, job in jobs.items()}, seeded_labels)
        return PlannedCase(config, entry, instance.key, jobs, tuple(self._get_metrics(*scoring)) if metrics else ())

    def _pack_backend(self, config: BackendConfig) -> PackedBackend:
        name = BackendName.parse(config.backend if isinstance(config.backend, str) else "")
        name = name.with_engine_from(config.options)
        plugins = [*name.plugin_paths, getattr(config.backend, "__module__", None)]
        arguments = config.backend, dict(sorted(config.options.items()))
        packed = self._pack_object(arguments, plugins, f"backend {config.label}")
        versions = get_versions(name, sorted(packed.sources.distributions))
        command_digest = compute_command_digest(config.options["command"]) if "command" in config.options else None
        digest = compute_digest(packed.digest, command_digest, versions, compute_svmqp_digest())
        return PackedBackend(config.label, to_json_dict(config.options), packed.pickled, digest, versions)

    def _get_metrics(self, task: str, has_test_set: bool) -> dict[str, Any]:
        prefix = "test" if has_test_set else "train"
        metrics = DEFAULT_METRICS[task] | self._experiment.metrics
        return {f"{prefix}_{name}": metric for name, metric in metrics.items()}

    def _pack_metrics(self, task: str, has_test_set: bool) -> PackedObject:
        metrics = self._experiment.metrics.values()
        plugins = [metric if isinstance(metric, str) else getattr(metric, "__module__", None) for metric in metrics]
        return self._pack_object(self._get_metrics(task, has_test_set), plugins, "metrics")

    def _compute_kind_digest(self, kind: type[Kind]) -> str:
        return self._pack_object(kind, [kind.__module__], f"kind {kind.__name__}").digest

    def _pack_object(self, value: Any, plugins: Iterable[str | None], description: str) -> PackedObject:
        packed = pack_object(value, plugins, self._experiment.folder, description)
        self.setup.files.update(packed.sources.local)
        return packed

    def _validate_figure(self, figure: FigureSpec) -> None:
        """Raise InputError if the figure refers to something that the experiment lacks, or would be empty."""
        names = dict.fromkeys(self._seeded_labels.get(label, label) for label in self._backends)
        for backend in figure.backends:
            if backend not in names:
                raise InputError(f"The figure {figure.name}: {build_unknown_name_error('backend', backend, names)}")
        for expected in figure.problems:
            if not any(case.entry.problem.matches(expected) for case in self.cases):
                values = ", ".join(f"{name} = {value!r}" for name, value in expected.items())
                raise InputError(f"The figure {figure.name} asks for a problem with {values}, and the study has none.")
        selections = [case.select_jobs(figure).values() for case in self.cases]
        if not any(selections):
            cause = "none of its backends runs on any of its problems"
        elif figure.y == "profile":
            if any(sum(job.backend.options.get("tighten") is not False for job in jobs) > 1 for jobs in selections):
                return
            cause = "a profile needs two backends on one problem, without tighten = false"
        elif not self._experiment.trace:
            cause = "its curves need trace = true"
        else:
            return
        raise InputError(f"The figure {figure.name} would be empty, because {cause}.")
