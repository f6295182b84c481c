"""The report on two studies: which runs became faster or slower, and which statuses changed."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from svmqp.experiment import Case, Results, Run
from svmqp.report.document import Block, Bullets, Fold, Gallery, Heading, Picture
from svmqp.report.figures import FOREGROUND_COLOUR, set_category_labels, set_log_scale
from svmqp.report.formatting import (
    MISSING_CELL,
    TIE_RATIO,
    format_gap,
    format_quantity,
    format_range,
    format_tolerance,
    join_distinct,
    join_words,
    sample_evenly,
)
from svmqp.report.sections.method import describe_machine, format_time_limit
from svmqp.report.sections.summary import FORMAT_CAVEATS
from svmqp.report.study import MIN_SECONDS, Study, compute_geometric_mean, is_certified
from svmqp.report.writing import write_document
from svmqp.solving.solution import Status
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_as_csv, format_count
from svmqp.utils.tables import Table

_FINISHED_STATUSES = (Status.OPTIMAL, Status.STATIONARY, Status.INFEASIBLE, Status.INACCURATE)
_MAX_MARKERS = 30
_CONDITIONS: dict[str, Callable[[Run], str]] = {
    "machines": lambda run: describe_machine(run.machine) if run.machine else "unknown",
    "threads": lambda run: str(run.threads or "all cores"),
    "time limits": lambda run: format_time_limit(run.time_limit),
}


class TimeVerdict(StrEnum):
    """How a run's time changed. The values are written to results.csv."""

    FASTER = "faster"
    SLOWER = "slower"
    UNCHANGED = "level"
    MEASURED_ONCE = "measured once"
    NOT_COMPARABLE = "not comparable"


_TABULATED_VERDICTS = [verdict for verdict in TimeVerdict if verdict != TimeVerdict.NOT_COMPARABLE]


@dataclass(frozen=True, eq=False)
class RunChange:
    """One backend on one problem, before and after."""

    case: Case
    before: Run
    after: Run

    @property
    def is_same_problem(self) -> bool:
        """Whether the two certificates overlap. If not, the data changed although its name did not."""
        first = self.before.certificate
        second = self.after.certificate
        return first is None or second is None or max(first.dual, second.dual) <= min(first.primal, second.primal)

    @cached_property
    def ratio(self) -> float | None:
        """Solver time after over before, if both runs finished with one status and were timed in the same way."""
        is_comparable = self.before.format == self.after.format and self.before.status == self.after.status
        if not (is_comparable and self.after.status in _FINISHED_STATUSES and self.is_same_problem):
            return None
        return max(self.after.solver_seconds, MIN_SECONDS) / max(self.before.solver_seconds, MIN_SECONDS)

    @cached_property
    def ratio_range(self) -> tuple[float, float] | None:
        """The minimum and the maximum ratio of a repeat after to a repeat before, if both sides have repeats."""
        before, after = (np.maximum(run.solver_timings, MIN_SECONDS) for run in (self.before, self.after))
        if self.ratio is None or min(len(before), len(after)) < 2:
            return None
        return float(after.min() / before.max()), float(after.max() / before.min())

    @property
    def verdict(self) -> TimeVerdict:
        """A time has changed if the repeats of the two sides do not overlap, and the medians are not tied."""
        if self.ratio is None:
            return TimeVerdict.NOT_COMPARABLE
        if self.ratio_range is None:
            return TimeVerdict.MEASURED_ONCE
        if self.ratio_range[0] > 1 and self.ratio > TIE_RATIO:
            return TimeVerdict.SLOWER
        if self.ratio_range[1] < 1 and self.ratio < 1 / TIE_RATIO:
            return TimeVerdict.FASTER
        return TimeVerdict.UNCHANGED

    def to_row(self) -> dict[str, Any]:
        """Return the row of results.csv."""
        row = self.case.problem.parameters | {"backend": self.after.backend}
        for name in ("status", "gap", "solver_seconds", "seconds"):
            row[f"{name}_before"] = getattr(self.before, name)
            row[f"{name}_after"] = getattr(self.after, name)
        low, high = self.ratio_range or (None, None)
        return row | {"ratio": self.ratio, "ratio_min": low, "ratio_max": high, "verdict": self.verdict}


class StudyChanges:
    """The runs of two studies, matched by problem, tolerance and label."""

    def __init__(self, before: Results, after: Results) -> None:
        self.before = before
        self.after = after
        old = _index_runs(before)
        new = _index_runs(after)
        self.matched = [RunChange(case, old[key][1], run) for key, (case, run) in new.items() if key in old]
        if not self.matched:
            raise InputError(f"The two studies have no run in common: {_explain_mismatch(before, after)}.")
        self._unmatched = {
            "before": [old[key] for key in old if key not in new],
            "after": [new[key] for key in new if key not in old],
        }
        self._cases = {(case.problem.identity, case.problem.tol): case for case in (*before.cases, *after.cases)}
        self._study = Study(replace(after, cases=tuple(self._cases.values())))

    @property
    def regressions(self) -> list[RunChange]:
        """The runs that were certified before, and are not now."""
        return [change for change in self.matched if is_certified(change.before) and not is_certified(change.after)]

    def write_report(self, directory: str | os.PathLike[str]) -> Path:
        """Write the report, with a row in results.csv for each matched run, and return the path of its page."""
        rows = [change.to_row() for change in self.matched]
        empty_row = dict.fromkeys(name for row in rows for name in row)
        warnings = [f"Warning: {warning}" for warning in self.list_warnings()]
        blocks = [
            Heading("Verdict"),
            Bullets([*warnings, *self.summarize()], name="verdict"),
            *self._report_statuses(),
            *self._report_times(),
            *self._report_unmatched(),
        ]
        title = f"Before and after: {' and '.join(dict.fromkeys([self.before.title, self.after.title]))}"
        return write_document(
            title, blocks, directory, {"results.csv": format_as_csv([empty_row | row for row in rows])}
        )

    def list_warnings(self) -> Iterator[str]:
        """Yield each other difference between the sides, which might be mistaken for a change in a backend."""
        for subject, describe in _CONDITIONS.items():
            descriptions = {(describe(change.before), describe(change.after)) for change in self.matched}
            if differences := [(before, after) for before, after in descriptions if before != after]:
                before, after = min(differences)
                yield f"The {subject} differ, which may explain a change: {before} before, and {after} after."
        pairs = [(change.before.format, change.after.format) for change in self.matched]
        if formats := {version for pair in pairs if pair[0] != pair[1] for version in pair}:
            caveats = " ".join(caveat for version, caveat in FORMAT_CAVEATS.items() if version in formats)
            yield f"The two sides have different formats, so their times get no ratio. {caveats}"
        if names := dict.fromkeys(self._get_name(each.case) for each in self.matched if not each.is_same_problem):
            problems = join_words(names, max_count=4)
            yield f"The optimum has moved, so the data has changed, and the times get no ratio: {problems}."
        for side, results in {"before": self.before, "after": self.after}.items():
            if results.missing:
                yield f"The study {side} is unfinished, and lacks {format_count(results.missing, 'run')}."

    def summarize(self) -> Iterator[str]:
        """Yield the findings as sentences."""
        rest = "".join(f" {len(runs):,} more ran only {side}." for side, runs in self._unmatched.items() if runs)
        yield f"Matched by problem and label: {format_count(len(self.matched), 'run')}.{rest}"
        if count := sum(change.before.status != change.after.status for change in self.matched):
            yield (
                f"The status changed in {format_count(count, 'run')}, of which {len(self.regressions):,} lost a "
                "certificate."
            )
        else:
            yield "No status changed."
        counts = Counter(change.verdict for change in self.matched)
        if any(change.ratio_range for change in self.matched):
            yield (
                f"Beyond their noise, {counts[TimeVerdict.FASTER]:,} became faster and {counts[TimeVerdict.SLOWER]:,} "
                f"slower; {counts[TimeVerdict.UNCHANGED]:,} stayed level."
            )
        if count := counts[TimeVerdict.MEASURED_ONCE]:
            yield f"The noise is unknown for {format_count(count, 'run')}; set repeats to 3 or more on both sides."
        versions = []
        options = []
        for change in self.matched:
            versions += _list_differences(change.before.versions, change.after.versions)
            # An option that only one side gives had its default on the other, which its settings have.
            names = change.before.options | change.after.options
            old, new = (
                {name: value for name, value in run.settings.items() if name in names} | run.options
                for run in (change.before, change.after)
            )
            differences = _list_differences(old, new)
            options += [f"{change.after.name}'s {difference}" for difference in differences]
        for subject, differences in {"Versions": versions, "Options": options}.items():
            if differences:
                yield f"{subject} changed: {join_words(dict.fromkeys(differences))}."

    def _get_name(self, case: Case) -> str:
        return self._study.get_name(self._cases[case.problem.identity, case.problem.tol])

    def _report_statuses(self) -> Iterator[Block]:
        rows = []
        for change in self.matched:
            before = change.before
            after = change.after
            if before.status != after.status:
                cells = [str(before.status), str(after.status), format_gap(before.gap), format_gap(after.gap)]
                rows.append([self._get_name(change.case), after.backend, *cells])
        if rows:
            yield Heading("Changes of status")
            yield Table("", ["problem", "backend", "before", "after", "gap\nbefore", "gap\nafter"], rows, 4, "statuses")

    def _report_times(self) -> Iterator[Block]:
        label = self._study.time_label
        groups = defaultdict(list)
        for change in sorted(self.matched, key=lambda change: -change.case.problem.tol):
            if change.ratio is not None:
                suffix = f", {format_tolerance(change.case.problem.tol)}" if len(self._study.by_tol) > 1 else ""
                groups[change.after.name + suffix].append(change)
        yield Heading("Times")
        yield (
            f"A ratio is the median {label} after over those before, for a run that finished with the same status both "
            "times. Its noise ranges from the minimum to the maximum ratio of two repeats. A run counts as faster or "
            f"slower where that range excludes 1, and its times differ by more than {TIE_RATIO - 1:.0%}."
        )
        if groups:
            header = ["backend", "runs", "ratio", "noise", *map(str, _TABULATED_VERDICTS)]
            rows = [[name, *_summarize_ratios(changes)] for name, changes in groups.items()]
            yield Table("Geometric means of the ratios, and counts of runs", header, rows, name="ratios")
            picture = Picture("ratios", "Time after over time before", partial(_draw_ratios, groups, label))
            yield Gallery([picture], "A marker for each run, with a bar for its noise. Left of the line is faster.")
        rows = []
        for change in self.matched:
            numbers = map(format_quantity, (change.before.solver_seconds, change.after.solver_seconds, change.ratio))
            noise = format_range(change.ratio_range) if change.ratio_range else MISSING_CELL
            rows.append([self._get_name(change.case), change.after.backend, str(change.verdict), *numbers, noise])
        header = ["problem", "backend", "verdict", f"{label}\nbefore", f"{label}\nafter", "ratio", "noise"]
        yield Fold("Run by run", [Table("", header, rows, 3, "runs")])

    def _report_unmatched(self) -> Iterator[Block]:
        rows = [
            [self._get_name(case), run.backend, side, str(run.status)]
            for side, runs in self._unmatched.items()
            for case, run in runs
        ]
        if rows:
            table = Table("", ["problem", "backend", "ran", "status"], rows, 4, "unmatched")
            yield Heading("Runs on one side only")
            yield Fold(format_count(len(rows), "run"), [table])


def _index_runs(results: Results) -> dict[tuple[str, float, str], tuple[Case, Run]]:
    return {
        (case.problem.identity, case.problem.tol, run.backend): (case, run)
        for case in results.cases
        for run in case.runs
    }


def _explain_mismatch(before: Results, after: Results) -> str:
    if not (before.cases and after.cases):
        return f"the {'second' if before.cases else 'first'} has no finished problem"
    if not set(before.backends) & set(after.backends):
        return f"the first has the labels {join_words(before.backends)}, and the second {join_words(after.backends)}"
    old, new = ([case.problem.parameters for case in results.cases] for results in (before, after))
    for name in dict.fromkeys(name for parameters in (*old, *new) for name in parameters):
        first, second = ([str(parameters.get(name)) for parameters in side] for side in (old, new))
        if set(first).isdisjoint(second):
            return f"{name} is {join_distinct(first)} in the first, and {join_distinct(second)} in the second"
    return "no problem was run under the same label in both"


def _list_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    return [f"{name} from {old.get(name, 'none')} to {new.get(name, 'none')}" for name in names]


def _summarize_ratios(changes: Sequence[RunChange]) -> list[str]:
    ranges = [change.ratio_range for change in changes if change.ratio_range]
    noise = MISSING_CELL
    if len(ranges) == len(changes):
        noise = format_range(compute_geometric_mean(ends) for ends in zip(*ranges, strict=True))
    mean = compute_geometric_mean([change.ratio or 1 for change in changes])
    counts = Counter(change.verdict for change in changes)
    return [f"{len(changes):,}", format_quantity(mean), noise, *(f"{counts[each]:,}" for each in _TABULATED_VERDICTS)]


def _draw_ratios(groups: Mapping[str, Sequence[RunChange]], time_label: str, ax: Axes) -> None:
    max_factor = 2.5
    for index, changes in enumerate(groups.values()):
        shown = sample_evenly(sorted(changes, key=lambda change: change.ratio or 1), _MAX_MARKERS)
        y = index + np.linspace(-0.4, 0.4, len(shown) + 2)[1:-1]
        ratios, lows, highs = np.array([[each.ratio, *(each.ratio_range or [each.ratio] * 2)] for each in shown]).T
        ax.hlines(y, lows, highs, color=FOREGROUND_COLOUR, linewidth=0.6)
        ax.plot(ratios, y, "o", color=FOREGROUND_COLOUR, markersize=2.5)
        max_factor = max(max_factor, 1.2 * ratios.max(), 1.2 / ratios.min())
    ax.axvline(1, color=FOREGROUND_COLOUR, linestyle="dotted", linewidth=1)
    set_category_labels(ax, list(groups))
    ax.set(xlabel=f"ratio of {time_label}", xlim=(1 / max_factor, max_factor))
    set_log_scale(ax, "x")
