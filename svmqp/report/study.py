"""A study's results as the sections of a report use them: named problems, curves, and matrices of times."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from svmqp.experiment import Case, Results, Run
from svmqp.report.curves import Chart, Point, build_curve, compute_points
from svmqp.report.figures import Palette
from svmqp.report.formatting import format_tolerance
from svmqp.solving.solution import Status
from svmqp.utils.arrays import Floats

FAILURE_PENALTY = 10
"""With no time limit, a run that is not certified counts as this many times the slowest run."""
SELF_TIMED_MARK = "§"
MIN_SECONDS = 1e-9
"""A shorter time is raised to this, so that every ratio is finite."""
_ALWAYS_NAMED_PARAMETERS = ("kind", "kernel", "C", "intercept", "tol")
"""These appear in every problem's name if they vary anywhere in the study."""
_PARAMETER_SYMBOLS = {"gamma": "γ", "epsilon": "ε", "nu": "ν", "tau": "τ", "delta": "δ"}
_MIN_SERIES_LENGTH = 3
_MAX_COUNTER_AXES = 6


class Study:
    """What a section of a report is given.

    Parameters
    ----------
    results : Results
        The stored results.
    palette : Palette, optional
        The line style of each backend. By default, it follows the order of the backends in `results`.

    Attributes
    ----------
    results : Results
        The stored results.
    cases : tuple of Case
        Each problem, with every backend's run on it.
    runs_by_backend : dict of str to list of Run
        The runs of each backend. Its seeds share one entry.

    Examples
    --------
    >>> import svmqp
    >>> from svmqp.report.study import Study
    >>> comparison = svmqp.compare(svmqp.Problem([[0], [2]], ["no", "yes"]), ["dual", "smo"])
    >>> list(Study(svmqp.Results.from_comparison(comparison)).runs_by_backend)
    ['dual', 'smo']
    """

    def __init__(self, results: Results, palette: Palette | None = None) -> None:
        self.results = results
        self.cases = results.cases
        self.runs_by_backend = group_by_backend(results.runs)
        self.palette = palette or Palette(self.runs_by_backend)
        self.has_solver_clock = all(run.has_solver_clock for run in results.runs)
        self.time_label = "solver seconds" if self.has_solver_clock else "seconds"
        self._parameters = _collect_parameters(results.cases)
        self._distinguishing_keys = self._find_distinguishing_keys()
        self._points: dict[int, list[Point]] = {}

    def select_cases(self, cases: Iterable[Case]) -> Study:
        """Return the study of only these problems, with the same line styles."""
        return Study(replace(self.results, cases=tuple(cases)), self.palette)

    @cached_property
    def by_tol(self) -> dict[float, Study]:
        """A study for each tolerance, the loosest first. Runs at different tolerances are never pooled."""
        tols = sorted({case.problem.tol for case in self.cases}, reverse=True)
        if len(tols) == 1:
            return {tols[0]: self}
        return {tol: self.select_cases(case for case in self.cases if case.problem.tol == tol) for tol in tols}

    @cached_property
    def distinct_problems(self) -> list[Case]:
        """Each problem once, with each backend's run at the tightest tolerance."""
        groups: dict[str, list[Case]] = defaultdict(list)
        for case in self.cases:
            groups[case.problem.identity].append(case)
        return [cases[0] if len(cases) == 1 else _merge_tolerances(cases) for cases in groups.values()]

    @cached_property
    def benchmarks(self) -> list[BenchmarkMatrix]:
        """The times to a certified answer, for each set of backends that ran on the same problems."""
        return build_benchmarks(self.cases, self.results.shift)

    @cached_property
    def self_timed_backends(self) -> list[str]:
        """The backends whose solver reported its own time."""
        return [backend for backend, runs in self.runs_by_backend.items() if any(run.is_self_timed for run in runs)]

    def mark_self_timed(self, backend: str) -> str:
        """Return the name that a backend has next to its times."""
        return backend + SELF_TIMED_MARK if backend in self.self_timed_backends else backend

    def get_name(self, case: Case, omitted_keys: Collection[str] = ()) -> str:
        """Return a problem's name, with the parameters that distinguish it from the others."""
        parameters = self._parameters[id(case.problem)]
        keys = [key for key in self._distinguishing_keys[case.problem.name] if key not in omitted_keys]
        phrases = (format_parameter(key, parameters.get(key)) for key in keys)
        return ", ".join([case.problem.name, *filter(None, phrases)])

    def find_series(self, axis: str) -> list[list[Case]]:
        """Return the sets of problems that differ only in `axis` and in their seed, each sorted by `axis`."""
        groups = defaultdict(list)
        for case in self.cases:
            groups[_build_key(self._parameters[id(case.problem)], omitted_keys=(axis, "seed"))].append(case)
        return [
            sorted(cases, key=lambda case: getattr(case.problem, axis))
            for cases in groups.values()
            if len({getattr(case.problem, axis) for case in cases}) >= _MIN_SERIES_LENGTH
        ]

    def build_chart(self, case: Case, x: str, y: str, backends: Collection[str] = ()) -> Chart:
        """Return the curves of `backends`, by default of all, on one problem."""
        thresholds = [case.problem.tol, *self._accuracies]
        seeds = group_by_backend(case.runs)
        curves = {}
        for backend in backends or seeds:
            for run in seeds.get(backend, ()):
                if id(run) not in self._points:
                    self._points[id(run)] = compute_points(run.trace, self.results.lower_bound(case), thresholds)
            if curve := build_curve((self._points[id(run)] for run in seeds.get(backend, ())), x, y, thresholds):
                curves[backend] = curve
        labels = {backend: self.mark_self_timed(backend) for backend in curves} if x == "seconds" else {}
        return Chart(x, y, curves, case.problem.tol, self.time_label, labels)

    def build_standard_charts(self, case: Case) -> list[Chart]:
        """Return the non-empty charts of both gaps and each score against time and the most common counters."""
        last_points = [runs[0].trace[-1] for runs in group_by_backend(case.runs).values() if runs[0].trace]
        counters = Counter(name for point in last_points for name, count in point.counters.items() if count)
        scores = dict.fromkeys(name for point in last_points for name in point.scores)
        x_measures = ["seconds", *(name for name, _ in counters.most_common(_MAX_COUNTER_AXES))]
        axes = [(x, y) for y in ("gap", "suboptimality", *scores) for x in x_measures]
        axes += [("suboptimality", score) for score in scores]
        if not is_convex(case):  # there is no lower bound to measure suboptimality by
            axes = [pair for pair in axes if "suboptimality" not in pair]
        return [chart for x, y in axes if (chart := self.build_chart(case, x, y)).curves]

    @cached_property
    def _accuracies(self) -> list[float]:
        return self.results.accuracies

    def _find_distinguishing_keys(self) -> dict[str, list[str]]:
        """Return the parameters to mention for the problems of each name."""
        groups = defaultdict(list)
        for case in self.cases:
            groups[case.problem.name].append(self._parameters[id(case.problem)])
        study_keys = _find_varying_keys(list(self._parameters.values()))
        return {
            name: [key for key in study_keys if key in group_keys or key in _ALWAYS_NAMED_PARAMETERS]
            for name, group_keys in zip(groups, map(_find_varying_keys, groups.values()), strict=True)
        }


def get_certified_seconds(case: Case, run: Run) -> float | None:
    """Return a run's solver time if it is certified."""
    return run.solver_seconds if is_certified(run) else None


class BenchmarkMatrix:
    """The times of the same backends on the same problems. Arrays have a row per problem and a column per backend.

    `get_seconds` returns the solver time at which a run reached the goal, or None if it never did. A backend with
    several seeds is represented by the median one, where a seed that missed the goal ranks last.
    """

    def __init__(
        self,
        cases: Sequence[Case],
        shift: float,
        get_seconds: Callable[[Case, Run], float | None] = get_certified_seconds,
    ) -> None:
        self.shift = shift
        self._get_seconds = get_seconds
        self.cases = [self._select_median_seeds(case) for case in cases]
        self.backends = [run.name for run in self.cases[0].runs]
        goal_seconds = np.array([[get_seconds(case, run) for run in case.runs] for case in self.cases], float)
        final_seconds = np.array([[run.solver_seconds for run in case.runs] for case in self.cases])
        self.is_solved = ~np.isnan(goal_seconds)
        self.seconds = np.maximum(np.where(self.is_solved, goal_seconds, final_seconds), MIN_SECONDS)

    @cached_property
    def ranking(self) -> BenchmarkMatrix | None:
        """The matrix of the backends that aimed for the gap, or None if there are fewer than two."""
        is_ranked = [not uses_default_tolerances(run) for run in self.cases[0].runs]
        if sum(is_ranked) < 2:
            return None
        if all(is_ranked):
            return self
        cases = [replace(case, runs=tuple(compress(case.runs, is_ranked))) for case in self.cases]
        return BenchmarkMatrix(cases, self.shift, self._get_seconds)

    @cached_property
    def shifted_means(self) -> dict[str, float]:
        """The shifted geometric mean of each backend's times, ascending. A miss counts as its time limit."""
        limits = np.array([[run.time_limit or np.inf for run in case.runs] for case in self.cases])
        penalties = np.where(limits < np.inf, limits, FAILURE_PENALTY * self.seconds.max())
        columns = np.where(self.is_solved, self.seconds, penalties).T
        means = [compute_geometric_mean(column, self.shift) for column in columns]
        return dict(sorted(zip(self.backends, means, strict=True), key=lambda item: item[1]))

    @cached_property
    def solved_counts(self) -> dict[str, int]:
        """The number of problems on which each backend reached the goal."""
        return dict(zip(self.backends, self.is_solved.sum(axis=0).tolist(), strict=True))

    @cached_property
    def performance_ratios(self) -> Floats:
        """Dolan and Moré's ratios: each time over the fastest on its problem, and infinite for a miss."""
        fastest = np.where(self.is_solved, self.seconds, np.inf).min(axis=1, keepdims=True)
        return np.where(self.is_solved, self.seconds / fastest, np.inf)

    @cached_property
    def ratios_to_first(self) -> Floats:
        """Each time over the first backend's, whatever gaps they reached. NaN where either has no time."""
        seconds = np.where([list(map(has_time, case.runs)) for case in self.cases], self.seconds, np.nan)
        return seconds / seconds[:, :1]

    @cached_property
    def mean_ratios_to_first(self) -> dict[str, float]:
        """The geometric means of `ratios_to_first`, for the backends that have any."""
        columns = (column[~np.isnan(column)] for column in self.ratios_to_first.T)
        pairs = zip(self.backends, columns, strict=True)
        return {backend: compute_geometric_mean(ratios) for backend, ratios in pairs if ratios.size}

    def get_runs(self, backend: str) -> list[Run]:
        """Return a backend's run on each problem."""
        return [case.runs[self.backends.index(backend)] for case in self.cases]

    def has_timeout(self, backend: str) -> bool:
        """Return whether the time limit stopped this backend or the first, which distorts their ratio."""
        return any(
            run.status == Status.TIME_LIMIT for name in (self.backends[0], backend) for run in self.get_runs(name)
        )

    def _select_median_seeds(self, case: Case) -> Case:
        def compute_rank(run: Run) -> tuple[bool, float]:
            if (seconds := self._get_seconds(case, run)) is not None:
                return False, seconds
            return True, math.inf if run.gap is None else run.gap

        medians = (sorted(seeds, key=compute_rank)[len(seeds) // 2] for seeds in group_by_backend(case.runs).values())
        return replace(case, runs=tuple(medians))


def build_benchmarks(
    cases: Iterable[Case], shift: float, get_seconds: Callable[[Case, Run], float | None] = get_certified_seconds
) -> list[BenchmarkMatrix]:
    """Return a matrix for each set of backends that ran on the same problems, the one with most problems first.

    A problem is omitted if a step that all backends share solved it: it is infeasible, or its optimal w is 0. So
    is one that is not convex.
    """
    groups = defaultdict(list)
    for case in cases:
        backends = tuple(group_by_backend(case.runs))
        is_presolved = any(run.status == Status.INFEASIBLE or run.method == "tube test" for run in case.runs)
        if len(backends) > 1 and not is_presolved and is_convex(case):
            groups[backends].append(case)
    return [BenchmarkMatrix(group, shift, get_seconds) for group in sorted(groups.values(), key=len, reverse=True)]


def is_certified(run: Run) -> bool:
    """Return whether a run proved optimality or infeasibility."""
    return run.status in (Status.OPTIMAL, Status.INFEASIBLE)


def is_convex(case: Case) -> bool:
    """Return False if the problem's kernel is indefinite, so that its runs may end at different stationary points."""
    return all(run.certificate.is_convex for run in case.runs if run.certificate)


def has_time(run: Run) -> bool:
    """Return whether a run's time is that of a solve, and not of a crash or a refusal."""
    return run.status not in (Status.FAILED, Status.TOO_LARGE)


def uses_default_tolerances(run: Run) -> bool:
    """Return whether a run stopped at its solver's own tolerances, without aiming for the gap."""
    return run.options.get("tighten") is False


def group_by_backend(runs: Iterable[Run]) -> dict[str, list[Run]]:
    """Return the runs of each backend. Its seeds share one entry."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.name, []).append(run)
    return groups


def compute_geometric_mean(values: Sequence[float] | Floats, shift: float = 0.0) -> float:
    """Return exp(mean(log(values + shift))) − shift."""
    if shift:  # this form has no cancellation where the values are far below the shift
        return shift * math.expm1(np.mean(np.log1p(np.divide(values, shift))))
    return math.exp(np.mean(np.log(values)))


def format_parameter(key: str, value: Any) -> str:
    """Format a problem's parameter, such as "γ = 0.5". One that is absent or switched off gives ""."""
    if key == "intercept":
        return "" if value else "no intercept"
    if value is None or value is False:
        return ""
    if value is True:
        return "standardized" if key == "standardize" else key
    if key in ("kind", "kernel"):
        return str(value)
    if key == "C" and value == math.inf:
        return "hard margin"
    if key == "tol":
        return f"tol = {format_tolerance(value)}"
    if key in ("rows", "features"):
        return f"{value:,} {key}"
    return f"{_PARAMETER_SYMBOLS.get(key, key)} = {format(value, 'g') if isinstance(value, float) else value}"


def _merge_tolerances(cases: Sequence[Case]) -> Case:
    loosest_first = sorted(cases, key=lambda case: -case.problem.tol)
    runs = {run.backend: run for case in loosest_first for run in case.runs}
    return replace(loosest_first[-1], runs=tuple(runs.values()))


def _collect_parameters(cases: Sequence[Case]) -> dict[int, dict[str, Any]]:
    """Return the parameters by the id of each summary. γ usually follows from the data, so it may be omitted."""
    parameters = {id(case.problem): case.problem.parameters for case in cases}
    needs_gamma = len({_build_key(each, omitted_keys=("gamma",)) for each in parameters.values()}) < len(parameters)
    for problem in (case.problem for case in cases):
        parameters[id(problem)]["gamma"] = problem.settings.get("gamma", problem.gamma) if needs_gamma else None
    return parameters


def _build_key(parameters: Mapping[str, Any], omitted_keys: Collection[str]) -> str:
    return repr(sorted((key, value) for key, value in parameters.items() if key not in omitted_keys))


def _find_varying_keys(parameter_sets: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for parameters in parameter_sets for key in parameters)
    return [key for key in keys if len({repr(parameters.get(key)) for parameters in parameter_sets}) > 1]
