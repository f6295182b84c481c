"""The results of an experiment: everything that a report needs, without a solver or the original data."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from svmqp.backends.registry import BackendName, BrokenPluginError, get_backend
from svmqp.data import Dataset
from svmqp.experiment.provenance import get_machine_info, get_versions
from svmqp.experiment.records import (
    Case,
    ProblemSummary,
    ReportOptions,
    Run,
    describe_backend,
    is_drawable,
    to_json_dict,
)
from svmqp.experiment.store import Store
from svmqp.solving.compare import Comparison
from svmqp.solving.options import SolverOptions
from svmqp.solving.solution import TracePoint
from svmqp.utils.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_DEFAULT_ACCURACIES = (1e-2, 1e-4)


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """The runs of an experiment. `run` returns it, and `Results.open` reads it from a directory.

    Attributes
    ----------
    title, description : str
        The text that opens the report.
    cases : tuple of Case
        The finished problems, in the experiment's order. Each has a ``problem``, its ``runs`` and their ``pairs``.
    missing : int
        The number of runs that are left out because the experiment was interrupted.
    focus : ReportOptions
        The experiment's ``accuracies``, ``shift`` and ``figures``.

    Examples
    --------
    >>> import svmqp
    >>> comparison = svmqp.compare(svmqp.Problem([[0.0], [2.0]], [0, 1]), ["dual", "smo"])
    >>> results = svmqp.Results.from_comparison(comparison)
    >>> [(row["backend"], row["status"]) for row in results.rows()]
    [('dual', 'optimal'), ('smo', 'optimal')]
    """

    title: str
    description: str
    cases: tuple[Case, ...]
    missing: int = 0
    focus: ReportOptions = field(default_factory=ReportOptions)

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Results:
        """Read the experiment that was last run or saved in a directory.

        Parameters
        ----------
        folder : str or path-like
            The output directory.

        Returns
        -------
        Results
        """
        index, cases = Store(Path(folder)).read_cases()
        missing = sum(len(entry.keys) for entry in index.entries) - sum(len(case.runs) for case in cases)
        return cls(index.title, index.description, cases, missing, index.focus)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Store these results, so that `open` reads them.

        Parameters
        ----------
        folder : str or path-like
            The output directory, which is created if necessary.
        """
        Store(Path(folder)).write_cases(self.title, self.description, self.cases, self.focus)

    @classmethod
    def from_comparison(
        cls,
        comparison: Comparison,
        dataset: Dataset | None = None,
        *,
        title: str | None = None,
        description: str = "",
        traces: Mapping[str, Sequence[TracePoint]] | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        time_limit: float | None = None,
        threads: int | None = None,
    ) -> Results:
        """Convert a comparison to the results of an experiment with one problem.

        Parameters
        ----------
        comparison : Comparison
            The problem, and each backend's solution.
        dataset : Dataset, optional
            The source of the problem, for its name and its feature names.
        title, description : str, optional
            The text that opens the report.
        traces : mapping of str to sequence, optional
            Traces from separate solves, by label. By default each solution's own is used, which agrees with its times.
        options : mapping of str to mapping, optional
            The options that `compare` was given, by label. If this is given, even empty, the backends are taken to
            have been chosen by name, and their settings and versions are recorded.
        time_limit : float, optional
            The limit that `compare` was given.
        threads : int, optional
            The thread count that `compare` was given.

        Returns
        -------
        Results
        """
        traces = traces or {}
        runs = tuple(
            Run.from_solution(
                solution,
                backend=label,
                trace=tuple(traces.get(label, solution.trace)),
                is_traced_apart=label in traces,
                time_limit=time_limit,
                threads=threads,
                versions=get_versions(BackendName.parse(solution.method)),
                machine=get_machine_info(),
                **({} if options is None else _describe_named_backend(solution.backend, options.get(label, {}))),
            )
            for label, solution in comparison.solutions.items()
        )
        tol = max(solution.tol for solution in comparison.solutions.values())
        summary = ProblemSummary.from_problem(comparison.problem, tol, dataset)
        case = Case(summary, runs, comparison.pairs, comparison if is_drawable(comparison.problem) else None)
        return cls(title or f"Backends compared on {summary.name}", description, (case,))

    @property
    def runs(self) -> list[Run]:
        """The runs of all cases."""
        return [run for case in self.cases for run in case.runs]

    @property
    def backends(self) -> list[str]:
        """The backends' labels, in the experiment's order."""
        return list(dict.fromkeys(run.backend for run in self.runs))

    @property
    def agree(self) -> bool:
        """Whether the experiment is complete, and the backends agree on every problem."""
        return not self.missing and all(case.agree for case in self.cases)

    @property
    def score_faults(self) -> list[str]:
        """A message for each metric that failed in any run."""
        causes = {name: cause for run in self.runs for name, cause in run.score_faults.items()}
        return [f"The metric {name} failed, so some scores are missing ({cause})." for name, cause in causes.items()]

    @property
    def accuracies(self) -> list[float]:
        """The suboptimalities to which times are reported, in descending order."""
        tols = {case.problem.tol for case in self.cases}
        defaults = tols | {accuracy for accuracy in _DEFAULT_ACCURACIES if accuracy > min(tols, default=1)}
        return sorted(set(self.focus.accuracies) or defaults, reverse=True)

    @property
    def shift(self) -> float:
        """The seconds that are added to each time in the shifted geometric mean."""
        return self.focus.shift

    def lower_bound(self, case: Case) -> float:
        """Return the best lower bound that any run proved for a problem, at any `tol`.

        Parameters
        ----------
        case : Case
            One of `cases`.

        Returns
        -------
        float
            The bound, or −∞ if there is none, as with an indefinite kernel.
        """
        return self._lower_bounds.get(case.problem.identity, -math.inf)

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of ``results.csv``.

        Returns
        -------
        list of dict
            One for each run. All have the same keys, and their text is not escaped.
        """
        accuracies = self.accuracies
        column_groups = []
        for case in self.cases:
            parameters = {"name": case.problem.name} | case.problem.parameters
            bound = self.lower_bound(case)
            for run in case.runs:
                times = {f"seconds_to_{accuracy:g}": run.seconds_to(accuracy, bound) for accuracy in accuracies}
                outcome = run.to_row()
                # A parameter of a user-defined kind may have the name of a result, such as "margin".
                inputs = {f"kind_{name}" if name in outcome else name: value for name, value in parameters.items()}
                column_groups.append((inputs, outcome, {"suboptimality": run.suboptimality(bound)} | times))
        empty_row = {name: None for group in zip(*column_groups, strict=True) for values in group for name in values}
        return [empty_row | inputs | outcome | progress for inputs, outcome, progress in column_groups]

    def to_frame(self) -> pd.DataFrame:
        """Return `rows` as a data frame.

        Returns
        -------
        pandas.DataFrame
        """
        import pandas as pd

        return pd.DataFrame(self.rows())

    def __repr__(self) -> str:
        return f"<Results {self.title!r}: {len(self.runs):,} runs on {len(self.cases):,} problems>"

    @cached_property
    def _lower_bounds(self) -> dict[str, float]:
        bounds: dict[str, float] = {}
        for case in self.cases:
            duals = [bounds.get(case.problem.identity, -math.inf)]
            for run in case.runs:
                if run.certificate is not None and run.certificate.is_convex:
                    duals += [run.certificate.dual, *(point.dual for point in run.trace)]
            bounds[case.problem.identity] = max(duals)
        return bounds


def _describe_named_backend(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `Run` that describe a backend. If `name` cannot be loaded, only its options are known."""
    fields: dict[str, Any] = {"options": to_json_dict(options)}
    try:
        return fields | describe_backend(SolverOptions(get_backend(name, options)))
    except InputError, BrokenPluginError:
        return fields
