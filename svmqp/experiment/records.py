"""The records that an experiment stores: its runs, its problems and the options of its report."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import PlainValidator

from svmqp.certificate import kkt
from svmqp.certificate.bounds import compute_relative_gap
from svmqp.certificate.result import Certificate
from svmqp.data import Dataset, is_file_source
from svmqp.problems.kinds import KINDS
from svmqp.problems.problem import Problem
from svmqp.solving.compare import Comparison, Pair, check_agreement
from svmqp.solving.options import SolverOptions
from svmqp.solving.solution import Solution, Status, TracePoint

FORMAT_VERSION = 3
"""The version of the store. It changes when a field is added, or when a stored quantity changes its meaning."""
DEFAULT_SHIFT = 0.01

Trace = Annotated[tuple[TracePoint, ...], PlainValidator(lambda points: tuple(TracePoint(*each) for each in points))]


@dataclass(frozen=True)
class Run:
    """One backend on one problem, as measured in its median repeat. Without an answer, the model's fields are None."""

    backend: str
    """The label, which identifies one backend with one set of options throughout an experiment."""
    method: str
    options: dict[str, Any]
    """The options that the user gave."""
    status: Status
    message: str
    claim: str
    claims_optimal: bool | None
    certificate: Certificate | None
    b: float | None
    margin: float | None
    slack_total: float | None
    support_vectors: int | None
    free: int | None
    bounded: int | None
    timings: tuple[float, ...]
    """Each repeat's seconds with certification, until the gap first reached tol or the solve stopped."""
    trace: Trace
    counters: dict[str, int | float]
    time_limit: float | None = None
    threads: int | None = None
    peak_memory: int | None = None
    """The peak resident bytes of the worker process during this run, with its libraries and data."""
    versions: dict[str, str] = field(default_factory=dict)
    machine: dict[str, Any] = field(default_factory=dict)
    """`system`, `processor`, `cores` and `memory` (bytes)."""
    found: dict[str, float] = field(default_factory=dict)
    """The other variables of the kind, such as ρ or ε."""
    divisor: float = 1.0
    """The number by which the model was divided, which is ρ for nu-svc."""
    adjustments: tuple[str, ...] = ()
    """The steps that svmqp applied to the backend's answer: deriving missing parts, and polishing."""
    scores: dict[str, float] = field(default_factory=dict)
    """The scores of the final model, such as `test_accuracy`."""
    score_faults: dict[str, str] = field(default_factory=dict)
    """The error of each metric that failed, on the final model or along the trace."""
    is_traced_apart: bool = False
    """Whether the trace is from a separate solve, as in format 2, so that its times differ from `timings`."""
    was_killed: bool = False
    """Whether the system killed its worker twice. That may be the machine's fault, so the run is not reused."""
    seeded_label: str | None = None
    """The label that it shares with the runs that differ from it only in the option `seed`."""
    format: int = FORMAT_VERSION
    """The format under which it was measured. Format 1 timed past tol, and polished every backend."""

    # The remaining fields are new in format 3.
    solver_timings: tuple[float, ...] = ()
    """Each repeat's seconds without certification. In earlier formats, they equal `timings`."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Every setting in effect, defaults included."""
    solver_version: str = ""
    is_polished: bool | None = None
    """Whether svmqp's polishing was enabled, if that is known."""
    is_self_timed: bool = False
    """Whether the solver reported its own solve time."""
    tol: float | None = None
    claim_tolerance: float | None = None
    """The solver's own tolerance when it made its claim, if that is known."""

    @classmethod
    def from_solution(cls, solution: Solution, **overrides: Any) -> Run:
        """Return the record of a solution. Keywords give the fields that it lacks, or replace its own."""
        solver_seconds, seconds = get_timing(solution)
        values = {name: value for name, value in solution.to_dict().items() if name in cls.__annotations__}
        values |= {
            "options": {},
            "status": solution.status,
            "claim": str(solution.claim),  # a plug-in may give any type, which the store could not read back
            "claims_optimal": None if solution.claims_optimal is None else bool(solution.claims_optimal),
            "claim_tolerance": None if solution.claim_tolerance is None else float(solution.claim_tolerance),
            "is_self_timed": solution.is_self_timed,
            "counters": _normalize_counters(solution.counters),
            "certificate": solution.certificate,
            "slack_total": None if solution.certificate is None else float(solution.slacks.sum()),
            "timings": (seconds,),
            "solver_timings": (solver_seconds,),
            "trace": solution.trace,
            "found": dict(solution.found),
            "divisor": solution.divisor,
            "adjustments": solution.adjustments,
        }
        return cls(**values | overrides)

    @property
    def name(self) -> str:
        """The backend's name in a report, which its seeds share."""
        return self.seeded_label or self.backend

    @property
    def has_solver_clock(self) -> bool:
        """Whether certification was timed separately. If not, `solver_seconds` includes it."""
        return self.format >= 3

    @property
    def solver_seconds(self) -> float:
        """The solver's own time in the median repeat, which is the repeat that `trace` records."""
        return self._compute_median(self.solver_timings)

    @property
    def seconds(self) -> float:
        """The median time of the repeats, with certification."""
        return self._compute_median(self.timings)

    @property
    def certification_seconds(self) -> float | None:
        return self.seconds - self.solver_seconds if self.has_solver_clock else None

    @property
    def is_false_claim(self) -> bool:
        """Whether the solver claimed success at a tolerance of tol or tighter, and the certificate disagrees."""
        if not self.claims_optimal or self.status.meets_tol or self.status == Status.INFEASIBLE:
            return False
        if self.claim_tolerance is not None and self.tol is not None:
            return self.claim_tolerance <= self.tol
        # Without a stated tolerance, only a solver that aimed for tol and ran to its end can have claimed it.
        return self.status == Status.INACCURATE and self.options.get("tighten") is not False

    @property
    def gap(self) -> float | None:
        return None if self.certificate is None else self.certificate.gap

    def suboptimality(self, lower_bound: float) -> float | None:
        """Return the relative gap between this run's model and `lower_bound`. None for a non-convex problem."""
        if self.certificate is None or not self.certificate.is_convex:
            return None
        return compute_relative_gap(self.certificate.primal, lower_bound)

    def seconds_to(self, accuracy: float, lower_bound: float) -> float | None:
        """Return the least solver time at which a model had this suboptimality, or None if none had."""
        points = [(point.seconds, point.primal) for point in self.trace]
        if self.certificate is not None:
            points.append((self.solver_seconds, self.certificate.primal))
        times = (seconds for seconds, primal in points if compute_relative_gap(primal, lower_bound) <= accuracy)
        return min(times, default=None)

    def to_record(self) -> dict[str, Any]:
        """Return every field as the JSON values that the store holds."""
        trace = [[*point, _normalize_counters(point.counters), dict(point.scores)] for point in self.trace]
        return asdict(replace(self, trace=())) | {"trace": trace}

    def to_row(self) -> dict[str, Any]:
        """Return this run's columns of results.csv."""
        certificate = self.certificate
        return {
            "backend": self.backend,
            "method": self.method,
            "status": str(self.status),
            **{name: getattr(certificate, name, None) for name in ("gap", "primal", "dual")},
            "solver_seconds": self.solver_seconds,
            "solver_seconds_min": min(self.solver_timings),
            "solver_seconds_max": max(self.solver_timings),
            "certification_seconds": self.certification_seconds,
            "seconds": self.seconds,
            "seconds_min": min(self.timings),
            "seconds_max": max(self.timings),
            "repeats": len(self.timings),
            **self.scores,
            **{name: getattr(self, name) for name in ("claim", "claims_optimal", "claim_tolerance")},
            "false_claim": self.is_false_claim,
            **{name: getattr(self, name) for name in ("b", "margin", "slack_total")},
            **{name: getattr(self, name) for name in ("support_vectors", "free", "bounded")},
            **{f"found_{name}": value for name, value in self.found.items()},
            **{f"kkt_{name}": certificate and certificate.kkt.get(name) for name in kkt.KKT_NAMES},
            **{f"count_{name}": count for name, count in self.counters.items()},
            **{name: getattr(self, name) for name in ("peak_memory", "threads", "time_limit", "message", "format")},
            "polished": self.is_polished,
            "self_timed": self.is_self_timed,
            "solver_version": self.solver_version,
            "adjustments": "; ".join(self.adjustments),
            **{name: _format_mapping(getattr(self, name)) for name in ("options", "settings", "versions", "machine")},
        }

    def _compute_median(self, timings: tuple[float, ...]) -> float:
        """The lower median is the time of an actual repeat. Formats 1 and 2 averaged the two middle ones."""
        return statistics.median_low(timings) if self.has_solver_clock else statistics.median(timings)


@dataclass(frozen=True)
class ProblemSummary:
    """What a report needs to know about one problem, without its data."""

    data: str
    """The data source, as the experiment gives it."""
    rows: int
    features: int
    kernel: str
    C: float
    """Infinite for a hard margin."""
    gamma: float | None
    degree: int | None
    coef0: float | None
    tol: float
    settings: dict[str, Any]
    """The other keys that the experiment set: `standardize`, `seed`, `classes`, `test`, `gamma = "scale"`, …"""
    description: str
    """The size, kernel and C in one line."""
    data_summary: str
    """The description of the data set, in one line."""
    feature_names: tuple[str, ...] | None
    class_names: tuple[str, str] | None
    """The labels of −1 and +1, for a classifier."""
    kind: str = "svc"
    kind_parameters: dict[str, Any] = field(default_factory=dict)
    task: str = "classification"
    has_C: bool = True
    intercept: bool = True
    conditions: dict[str, str] = field(default_factory=lambda: dict(KINDS["svc"]().conditions))
    """The formula of each KKT condition. It is stored, because a report must not import a user's kind."""
    name: str = ""
    """The key `name`, or else the stem of the data file."""

    @classmethod
    def from_problem(
        cls, problem: Problem, tol: float, dataset: Dataset | None = None, **replacements: Any
    ) -> ProblemSummary:
        """Summarise `problem`. Keywords replace the fields that are derived from it."""
        data = "data" if dataset is None else dataset.name
        derived: dict[str, Any] = {
            "data": data,
            "name": get_default_name(data),
            **{name: getattr(problem, name) for name in ("rows", "features", "C", "intercept")},
            "kernel": problem.kernel.name,
            **{name: problem.kernel.parameters.get(name) for name in ("gamma", "degree", "coef0")},
            "tol": tol,
            "settings": {},
            "description": str(problem),
            "data_summary": "" if dataset is None else dataset.summary(),
            "feature_names": problem.feature_names or (dataset and dataset.feature_names),
            "class_names": None if problem.classes is None else tuple(map(str, problem.classes.tolist())),
            "kind": problem.kind.name,
            "kind_parameters": to_json_dict(problem.kind.parameters),
            "task": problem.kind.task,
            "has_C": problem.kind.has_C,
            "conditions": dict(problem.kind.conditions),
        }
        return cls(**derived | replacements)

    @property
    def parameters(self) -> dict[str, Any]:
        """Every value that may vary over a grid, with γ as a number. A kind's clashing name gets the prefix kind_."""
        leading = {name: getattr(self, name) for name in ("data", "rows", "features", "kind", "kernel")}
        leading["C"] = self.C if self.has_C else None
        trailing = {name: getattr(self, name) for name in ("gamma", "degree", "coef0", "intercept", "tol")}
        reserved = {*leading, *trailing, *self.settings}
        kind_values = {
            f"kind_{name}" if name in reserved else name: value for name, value in self.kind_parameters.items()
        }
        resolved = leading | kind_values | trailing
        return resolved | {name: value for name, value in self.settings.items() if name not in resolved}

    @cached_property
    def identity(self) -> str:
        """A string that is equal for two summaries of the same problem, whatever their tol."""
        parameters = self.parameters | {"gamma": self.gamma and f"{self.gamma:.9g}"}  # "scale" is subject to rounding
        return repr(sorted((name, value) for name, value in parameters.items() if name != "tol"))

    def matches(self, expected: Mapping[str, Any]) -> bool:
        """Return whether the problem has these values. An omitted flag is False, and `data` also matches the name."""
        parameters = self.parameters
        as_written = self.settings | {"data": self.name, "name": self.name}
        return all(value in (parameters.get(key, False), as_written.get(key)) for key, value in expected.items())


@dataclass(frozen=True, eq=False)
class Case:
    """One problem, and each backend's run on it."""

    problem: ProblemSummary
    runs: tuple[Run, ...]
    pairs: tuple[Pair, ...]
    """The agreement of each two runs, by their labels."""
    comparison: Comparison | None = None
    """The data and each backend's whole Solution, if the problem `is_drawable`."""

    @property
    def agree(self) -> bool:
        return check_agreement({run.status for run in self.runs}, self.pairs)


@dataclass(frozen=True)
class FigureSpec:
    """A `[[figures]]` table. Empty `problems` or `backends` select all of them."""

    name: str
    x: str = "seconds"
    y: str = "suboptimality"
    problems: Sequence[dict[str, Any]] = ()
    backends: Sequence[str] = ()

    def shows(self, problem: ProblemSummary) -> bool:
        return not self.problems or any(map(problem.matches, self.problems))


@dataclass(frozen=True)
class ReportOptions:
    """The options of a report. They affect no run, so they can change without solving again."""

    accuracies: Sequence[float] = ()
    """The suboptimalities whose times are read from the traces. If empty, they follow from tol."""
    figures: Sequence[FigureSpec] = ()
    shift: float = DEFAULT_SHIFT
    """The seconds added to each time in the shifted geometric mean, so that the fastest problems do not dominate."""


def get_default_name(source: str) -> str:
    """Return the stem of a data file without any compression suffix, or the name of any other source."""
    if not is_file_source(source):
        return source
    path = PurePath(source)
    return (PurePath(path.stem) if path.suffix.lower() in (".gz", ".bz2", ".xz") else path).stem


def is_drawable(problem: Problem) -> bool:
    """Return whether the problem fits in a 2D plot, and its kind and kernel can be stored without code."""
    is_planar = problem.features == (1 if problem.kind.task == "regression" else 2)
    is_built_in = type(problem.kind) is KINDS.get(problem.kind.name)
    return is_planar and is_built_in and problem.kernel.has_formula


def get_timing(solution: Solution) -> tuple[float, float]:
    """Return the solver's seconds, and the seconds with certification, until the gap first reached tol."""
    if solution.solver_seconds is None:
        return solution.seconds, solution.seconds
    total = solution.solver_seconds + solution.certification_seconds
    if solution.status == Status.INFEASIBLE:  # the witness search is the certification
        total = max(total, solution.seconds)
    return solution.solver_seconds, total


def describe_backend(options: SolverOptions) -> dict[str, Any]:
    """Return the fields of `Run` that describe `options.backend`, which must be a `Backend` instance."""
    return {
        "settings": to_json_dict(options.backend.get_settings()),
        "solver_version": str(options.backend.get_version()),
        "is_polished": options.is_polished,
    }


def restore_solution(problem: Problem, attributes: Mapping[str, Any]) -> Solution:
    """Create a solution from its attributes. `outputs`, if present, saves a pass over the kernel matrix."""
    solution = Solution(problem, **{name: attributes[name] for name in attributes.keys() & Solution.__annotations__})
    if "outputs" in attributes:
        object.__setattr__(solution, "outputs", attributes["outputs"])  # fills the cached property
    return solution


def to_json_dict(options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert options to JSON values. Any other object becomes its repr."""
    return json.loads(json.dumps(dict(options), default=repr))


def _normalize_counters(counters: Mapping[str, Any]) -> dict[str, float]:
    return {str(name): int(count) if float(count).is_integer() else float(count) for name, count in counters.items()}


def _format_mapping(values: Mapping[str, Any]) -> str:
    return "; ".join(f"{name}={value}" for name, value in values.items())
