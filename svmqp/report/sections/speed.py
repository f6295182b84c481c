"""The times of the backends: ranked over the whole study, problem by problem, and run by run."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from svmqp.experiment import Run
from svmqp.report.document import Block, Fold, Gallery, Heading, Picture
from svmqp.report.figures import add_legend, escape_label, set_log_scale
from svmqp.report.formatting import (
    MISSING_CELL,
    embolden_minimum,
    format_gap,
    format_objective,
    format_quantity,
    format_range,
    format_ratio,
    format_tolerance,
    join_words,
    sample_evenly,
    truncate_table,
)
from svmqp.report.study import (
    SELF_TIMED_MARK,
    BenchmarkMatrix,
    Study,
    compute_geometric_mean,
    get_certified_seconds,
    has_time,
    is_certified,
)
from svmqp.solving.solution import Status
from svmqp.utils.tables import Table

PROFILE_CAPTION = (
    "A performance profile (Dolan and Moré): the fraction of problems that each backend solved within a factor of the "
    "fastest. Its height at the left is how often it was fastest, and at the right how often it succeeded."
)
_MAX_BENCHMARKS = 4
_MAX_MARKERS = 4
_OPEN_GAP_MARK = "†"
_TIMEOUT_MARK = "‡"
_FOOTNOTES = {
    _OPEN_GAP_MARK: "The gap did not close.",
    _TIMEOUT_MARK: "The time limit stopped it, so a complete solve takes longer.",
    SELF_TIMED_MARK: "The solver reported this time itself.",
}


def report_speed(study: Study) -> Iterator[Block]:
    """Yield the ranking and the performance profile at each tolerance, and the times on each problem."""
    if len(study.cases) == 1 or not study.benchmarks:
        return
    yield Heading("Speed")
    if study.has_solver_clock:
        yield (
            "Every ranking and ratio is of solver seconds: a backend's own work until its gap first reached the "
            "tolerance. The time that svmqp spent on certification is shown apart. Polishing a candidate includes "
            "evaluating it, and counts as the backend's work, so a polished backend may have no certification time."
        )
    for tol, part in study.by_tol.items():
        tolerance = format_tolerance(tol)
        suffix = f"-{tolerance}" if len(study.by_tol) > 1 else ""
        for benchmark in part.benchmarks[:_MAX_BENCHMARKS]:
            scope = [f"At a gap of {tolerance}"] if suffix else []
            if len(part.benchmarks) > 1:
                scope.append(join_words(benchmark.backends))
            if scope:
                yield Heading(": ".join(scope), 3)
            if ranking := benchmark.ranking:
                title = f"To a certified gap of {tolerance}"
                yield _build_ranking_table(study, ranking, title, f"speed{suffix}")
                yield from describe_marks(study)
                yield Gallery([build_profile_picture(study, ranking, f"profile{suffix}", title)], PROFILE_CAPTION)
                yield Fold("Problem by problem", list(tabulate_problems(part, benchmark, suffix)))
            else:
                yield from tabulate_problems(part, benchmark, suffix)


def report_work(study: Study) -> Iterator[Block]:
    """Yield the counters that the backends keep, such as kernel evaluations."""
    tables = []
    for tol, part in study.by_tol.items():
        rows = []
        for backend, runs in part.runs_by_backend.items():
            medians = []
            for name in dict.fromkeys(name for run in runs for name in run.counters):
                median = statistics.median(run.counters[name] for run in runs if name in run.counters)
                medians.append(f"{name.replace('_', ' ')} {format_quantity(median)}")
            if medians:
                rows.append([backend, "; ".join(medians)])
        if rows:
            title = f"The median over the problems, at a gap of {format_tolerance(tol)}" if len(study.cases) > 1 else ""
            tables.append(Table(title, ["backend", "counters"], rows, text_columns=2))
    if tables:
        yield Heading("Work")
        yield from tables


def tabulate_problems(study: Study, benchmark: BenchmarkMatrix, suffix: str = "") -> Iterator[Block]:
    """Yield tables of the times, their ratios and the gaps on each problem, whether or not the gap closed."""
    header = ["problem", *map(study.mark_self_timed, benchmark.backends)]
    time_rows = []
    ratio_rows = []
    gap_rows = []
    for case, ratios in zip(benchmark.cases, benchmark.ratios_to_first, strict=True):
        name = study.get_name(case)
        seconds = [
            format_quantity(run.solver_seconds) + _mark(run) if has_time(run) else str(run.status) for run in case.runs
        ]
        time_rows.append([name, *embolden_minimum(seconds, [get_certified_seconds(case, run) for run in case.runs])])
        cells = [
            MISSING_CELL if np.isnan(r) else format_ratio(r) + _mark(run)
            for r, run in zip(ratios, case.runs, strict=True)
        ]
        ratio_rows.append([name, *cells])
        gap_rows.append([name, *(format_gap(run.gap) for run in case.runs)])
    label = study.time_label.capitalize()
    title = f"{label}, with the fastest certified run in bold"
    yield truncate_table(Table(title, header, time_rows, name=f"seconds{suffix}"))
    table = truncate_table(
        Table(f"{label} over those of {benchmark.backends[0]}", header, ratio_rows, name=f"ratios{suffix}")
    )
    means = [_format_mean_ratio(benchmark, backend) for backend in benchmark.backends]
    yield replace(table, rows=[*table.rows, ["geometric mean, no shift", *means]])
    yield from describe_marks(study, [_mark(run) for case in benchmark.cases for run in case.runs if has_time(run)])
    yield truncate_table(Table("True gap", header, gap_rows, name=f"gaps{suffix}"))


def build_run_table(study: Study) -> Table:
    """Return the bounds and the times of every run, with the fastest certified run on each problem in bold."""
    is_single = len(study.cases) == 1
    has_repeats = any(len(run.timings) > 1 for run in study.results.runs)
    rows = []
    for case in study.cases:
        seconds = [
            format_quantity(run.solver_seconds) + (SELF_TIMED_MARK if run.is_self_timed else "") for run in case.runs
        ]
        seconds = embolden_minimum(seconds, [get_certified_seconds(case, run) for run in case.runs])
        for run, solver_seconds in zip(case.runs, seconds, strict=True):
            if is_single:
                is_redundant = run.method.startswith(run.backend.lower())
                row = [run.method if is_redundant else f"{run.backend} ({run.method})"]
            else:
                row = [study.get_name(case), run.backend]
            row.append(str(run.status))
            row.append(format_objective(run.certificate.primal if run.certificate else None))
            row.append(format_objective(run.certificate.dual if run.certificate else None))
            row.append(format_gap(run.gap))
            if is_single:
                row.append(MISSING_CELL if run.certificate is None else f"{run.support_vectors:,}")
            row.append(solver_seconds)
            if has_repeats:
                row.append(format_range(run.solver_timings))
            if study.has_solver_clock:
                row.append(format_quantity(run.certification_seconds))
            rows.append(row)

    header = ["backend", "status", "primal", "dual", "gap"]
    header = [*header, "support\nvectors"] if is_single else ["problem", *header]
    header.append(study.time_label.replace(" ", "\n"))
    if has_repeats:
        header.append("range of\nthe repeats")
    if study.has_solver_clock:
        header.append("certification\nseconds")
    title = f"Each run, with the certified run of fewest {study.time_label} in bold"
    return truncate_table(Table(title, header, rows, 2 if is_single else 3, "outcomes" if is_single else "runs"))


def describe_marks(study: Study, marks: Sequence[str] = ()) -> list[str]:
    """Return a paragraph that explains `marks` and the mark of self-timed solvers, or nothing if none is used."""
    used_marks = [*marks, SELF_TIMED_MARK] if study.self_timed_backends else marks
    notes = [f"{mark} {note}" for mark, note in _FOOTNOTES.items() if mark in used_marks]
    return [" ".join(notes)] if notes else []


def build_profile_picture(study: Study, ranking: BenchmarkMatrix, name: str, title: str) -> Picture:
    """Return the performance profile of a ranking."""
    return Picture(name, title, partial(_draw_profile, study, ranking))


def _mark(run: Run) -> str:
    if is_certified(run):
        return ""
    return _TIMEOUT_MARK if run.status == Status.TIME_LIMIT else _OPEN_GAP_MARK


def _format_mean_ratio(benchmark: BenchmarkMatrix, backend: str) -> str:
    if backend not in benchmark.mean_ratios_to_first:
        return MISSING_CELL
    text = format_ratio(benchmark.mean_ratios_to_first[backend])
    if benchmark.has_timeout(backend):
        text += _TIMEOUT_MARK
    count = np.isfinite(benchmark.ratios_to_first[:, benchmark.backends.index(backend)]).sum()
    return f"{text} over {count:,}" if count < len(benchmark.cases) else text


def _build_ranking_table(study: Study, ranking: BenchmarkMatrix, title: str, name: str) -> Table:
    backends = list(ranking.shifted_means)
    means = list(ranking.shifted_means.values())
    win_counts = dict(zip(ranking.backends, (ranking.performance_ratios == 1).sum(axis=0).tolist(), strict=True))
    competing_means = [mean if ranking.solved_counts[each] else None for each, mean in ranking.shifted_means.items()]
    columns = {
        "backend": list(map(study.mark_self_timed, backends)),
        f"certified\n(of {len(ranking.cases):,})": [f"{ranking.solved_counts[backend]:,}" for backend in backends],
        "fastest\non": [f"{win_counts[backend]:,}" for backend in backends],
        study.time_label.replace(" ", "\n"): embolden_minimum(list(map(format_quantity, means)), competing_means),
        "over\nthe best": [format_ratio(mean / means[0]) for mean in means],
    }
    if any(len(run.timings) > 1 for case in ranking.cases for run in case.runs):
        columns["spread of\nrepeats"] = [_format_spread(ranking.get_runs(backend)) for backend in backends]
    if study.has_solver_clock:
        seconds = ([run.certification_seconds or 0.0 for run in ranking.get_runs(backend)] for backend in backends)
        with np.errstate(divide="ignore"):  # a shift of 0 and a time of 0 give a mean of 0
            certification_means = [compute_geometric_mean(each, ranking.shift) for each in seconds]
        columns["certification\nseconds"] = list(map(format_quantity, certification_means))
    title += f", ranked by {study.time_label} (geometric mean, shift {ranking.shift:g} s, failures counted)"
    return Table(title, list(columns), [list(row) for row in zip(*columns.values(), strict=True)], name=name)


def _format_spread(runs: Sequence[Run]) -> str:
    """Format the geometric mean over the runs of the slowest repeat over the fastest, minus 1."""
    repeats = [run.solver_timings for run in runs if len(run.solver_timings) > 1 and min(run.solver_timings) > 0]
    return f"{compute_geometric_mean([max(each) / min(each) for each in repeats]) - 1:.0%}" if repeats else MISSING_CELL


def _draw_profile(study: Study, ranking: BenchmarkMatrix, ax: Axes) -> None:
    ratios = ranking.performance_ratios
    max_ratio = 1.5 * ratios[np.isfinite(ratios)].max(initial=4)
    for backend, column in zip(ranking.backends, ratios.T, strict=True):
        factors, counts = np.unique(column[np.isfinite(column)], return_counts=True)
        upper = np.cumsum(counts) / len(column)
        lower = np.where(factors > 1, upper - counts / len(column), upper)  # a curve starts at its fraction of wins
        # Each step has three points, so that a marker can sit at its middle, where curves seldom coincide.
        fractions = np.column_stack([lower, (lower + upper) / 2, upper]).ravel()
        x = np.array([1, *factors.repeat(3), max_ratio])
        y = np.array([np.mean(column == 1), *fractions, np.mean(np.isfinite(column))])
        marked = [*sample_evenly(range(2, len(x), 3), _MAX_MARKERS), len(x) - 1]
        style = study.palette.get_line_style(backend, label=escape_label(study.mark_self_timed(backend)))
        ax.plot(x, y, markevery=marked, clip_on=False, **style)
    ax.set(xlabel=f"{study.time_label} over the fastest", ylabel="problems solved")
    ax.set(xlim=(1, max_ratio), ylim=(-0.02, 1.02))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    set_log_scale(ax, "x")
    add_legend(ax)
