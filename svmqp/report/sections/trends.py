"""Figures of the problems themselves: their boundaries, the solution against C, and time against size."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from svmqp.experiment import Case, Run
from svmqp.report.document import Block, Gallery, Heading, Picture
from svmqp.report.figures import FOREGROUND_COLOUR, REFERENCE_COLOUR, add_legend, draw_reference_line, set_log_scale
from svmqp.report.formatting import describe_selection, join_words, sample_evenly
from svmqp.report.plots import can_draw_solution, plot_solution
from svmqp.report.scatter import MAX_DRAWN_POINTS
from svmqp.report.sections.convergence import combine_panels
from svmqp.report.study import Study, has_time, is_certified, uses_default_tolerances
from svmqp.solving.solution import Solution, Status

type Measure = Callable[[Case, Run], float | None]

SCALING_CAPTION = (
    "Bars span the repeats and seeds, where there are several. A hollow marker is a run that was not certified, at the "
    "time when it stopped."
)
PATH_CAPTION = "Each point is a certified solution. A dotted line is the hard margin's value, where there is one."
BOUNDARY_CAPTION = (
    "The solid line is the boundary f(x) = 0, and the dashed ones are f(x) = ±1. Support vectors (SV) are circled "
    "where α < C, which at the optimum puts them on a dashed line, and boxed where α = C. A red line joins a row "
    "with slack to its own dashed line."
)
_BOUNDARY_CAPTIONS = {
    "classification": BOUNDARY_CAPTION,
    "squared-svc": "With the squared hinge, α is unbounded, so every support vector is circled, and each has slack.",
    "regression": "For a regression, the solid line is the fitted function, and the dashed ones bound its tube.",
    "novelty": "For one class, the solid line f(x) = 0 encloses the region of inliers.",
    "witness": "Where no margin exists, the circled rows are the witness: a weighted sum of them that makes w zero.",
}
_MAX_BOUNDARIES = 6
_MAX_SIZE_SERIES = 6
_MAX_PATHS = 2


def report_boundaries(study: Study) -> Iterator[Block]:
    """Yield the solutions of problems in a plane. A large study shows a few, with some that were not certified."""
    cases = [case for case in study.distinct_problems if _list_drawable_backends(case)]
    if not cases:
        return
    failures = sample_evenly([case for case in cases if _list_failed_backends(case)], _MAX_BOUNDARIES // 2)
    others = sample_evenly([case for case in cases if case not in failures], _MAX_BOUNDARIES - len(failures))
    shown_cases = [case for case in cases if case in failures or case in others]
    if len(study.cases) == 1 and any(run.certificate for run in cases[0].runs):
        duplicates = _list_agreeing_backends(cases[0])[1:]
        backends = [backend for backend in _list_drawable_backends(cases[0]) if backend not in duplicates]
        selection = [(cases[0], backend) for backend in backends[:_MAX_BOUNDARIES]]
    else:
        selection = [
            (case, _list_failed_backends(case)[0] if case in failures else _list_drawable_backends(case)[-1])
            for case in shown_cases
        ]
    yield Heading("In the plane")
    yield build_boundary_gallery(study, selection, describe_selection(len(shown_cases), len(cases), "problems"))


def report_path_in_C(study: Study) -> Iterator[Block]:
    """Yield the margin, the slack and the support vectors of problems that differ only in C."""
    paths = [
        series for series in study.find_series("C") if sum(_find_best_run(case) is not None for case in series) > 2
    ]
    if paths:
        pictures = [each for series in sample_evenly(paths, _MAX_PATHS) for each in build_path_pictures(study, series)]
        yield Heading("The path in C")
        yield Gallery(pictures, PATH_CAPTION + describe_selection(_MAX_PATHS, len(paths), "paths"))


def report_scaling(study: Study) -> Iterator[Block]:
    """Yield the times on problems that differ only in their number of rows or of features."""
    all_series = [(series, axis) for axis in ("rows", "features") for series in study.find_series(axis)]
    if panels := [build_scaling_picture(study, *each) for each in sample_evenly(all_series, _MAX_SIZE_SERIES)]:
        name = panels[0].name if len(panels) == 1 else "time-by-size"
        caption = SCALING_CAPTION + describe_selection(len(panels), len(all_series), "series")
        yield Heading("Time against size")
        yield Gallery([combine_panels(name, "Time against size", panels)], caption)


def build_boundary_gallery(study: Study, selection: Sequence[tuple[Case, str]], caption_end: str = "") -> Gallery:
    """Return a figure for each problem and backend, with a caption for only what they show."""
    subjects = {case.problem.kind for case, _ in selection}
    for case, backend in selection:
        subjects.add(case.problem.task if _get_solutions(case)[backend].witness is None else "witness")
    captions = [caption for subject, caption in _BOUNDARY_CAPTIONS.items() if subject in subjects]
    if any(case.problem.rows > MAX_DRAWN_POINTS for case, _ in selection):
        captions.append(f"Of each kind of row, at most {MAX_DRAWN_POINTS:,} are drawn.")
    pictures = [build_boundary_picture(study, case, backend) for case, backend in selection]
    return Gallery(pictures, " ".join(captions) + caption_end)


def build_boundary_picture(study: Study, case: Case, backend: str) -> Picture:
    """Return the figure of a solution. In a study of one problem, it stands for all the backends that agree."""
    solution = _get_solutions(case)[backend]
    agreeing_backends = _list_agreeing_backends(case)
    if len(study.cases) == 1 and len(agreeing_backends) > 1 and backend in agreeing_backends:
        subject = f"{join_words(agreeing_backends, max_count=3)} agree"
        colour = FOREGROUND_COLOUR
    elif solution.status == Status.OPTIMAL:  # the backend's colour may have little contrast with those of the classes
        subject = f"{backend}, {solution.status}"
        colour = FOREGROUND_COLOUR
    else:
        subject = f"{backend}, {solution.status}"
        colour = study.palette.get_colour(next(run.name for run in case.runs if run.backend == backend))
    draw = partial(plot_solution, solution, colour=colour, feature_names=case.problem.feature_names)
    return Picture("boundary", f"{study.get_name(case)}: {subject}", draw)


def build_path_pictures(study: Study, series: Sequence[Case]) -> list[Picture]:
    """Return the figures of the margin and of the support vectors against C."""
    name = study.get_name(series[0], omitted_keys=("C", "seed"))
    return [
        Picture("path-margin", f"Margin and slack: {name}", partial(_draw_margin_and_slack, series)),
        Picture("path-support", f"Support vectors: {name}", partial(_draw_support_fractions, series)),
    ]


def build_scaling_picture(study: Study, series: Sequence[Case], axis: str) -> Picture:
    """Return the figure of time against `axis`, which is "rows" or "features"."""
    title = f"Time: {study.get_name(series[0], omitted_keys=(axis, 'seed'))}"
    return Picture(f"time-{axis}", title, partial(_draw_times, study, series, axis))


def _get_solutions(case: Case) -> dict[str, Solution]:
    """Only a problem in a plane stores whole solutions."""
    return dict(case.comparison.solutions) if case.comparison else {}


def _list_agreeing_backends(case: Case) -> list[str]:
    """Return the optimal backends if all of them agree, and otherwise none."""
    optimal = [run.backend for run in case.runs if run.status == Status.OPTIMAL]
    pairs = [pair for pair in case.pairs if pair.first in optimal and pair.second in optimal]
    return optimal if all(pair.agree for pair in pairs) else []


def _list_drawable_backends(case: Case) -> list[str]:
    """Return the backends whose solutions can be drawn, with the optimal ones last."""
    solutions = _get_solutions(case)
    drawable = [backend for backend, solution in solutions.items() if can_draw_solution(solution)]
    return sorted(drawable, key=lambda backend: solutions[backend].status == Status.OPTIMAL)


def _list_failed_backends(case: Case) -> list[str]:
    """Return the backends with a drawable solution that aimed for the gap and missed it."""
    missed = {run.backend for run in case.runs if not (is_certified(run) or uses_default_tolerances(run))}
    return [backend for backend in _list_drawable_backends(case) if backend in missed]


def _find_best_run(case: Case) -> Run | None:
    """Return the optimal run with the smallest gap."""
    return min((run for run in case.runs if run.status == Status.OPTIMAL), key=lambda run: run.gap or 0, default=None)


def _draw_times(study: Study, series: Sequence[Case], axis: str, ax: Axes) -> None:
    runs: dict[str, dict[int, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for case in series:
        for run in filter(has_time, case.runs):
            runs[run.name][getattr(case.problem, axis)].append(run)
    for backend, runs_by_size in runs.items():
        sizes = np.array(list(runs_by_size))
        groups = list(runs_by_size.values())
        medians = np.array([statistics.median_high(run.solver_seconds for run in group) for group in groups])
        timings = [[seconds for run in group for seconds in run.solver_timings] for group in groups]
        is_uncertified = np.array([not all(map(is_certified, group)) for group in groups])
        style = study.palette.get_line_style(backend)
        ax.plot(sizes, medians, **style)
        ax.vlines(sizes, list(map(min, timings)), list(map(max, timings)), color=style["color"], linewidth=1)
        ax.plot(sizes[is_uncertified], medians[is_uncertified], "o", color=style["color"], markerfacecolor="white")
    ax.set(xlabel={"rows": "rows, n", "features": "features, d"}[axis], ylabel=study.time_label)
    set_log_scale(ax, "x")
    set_log_scale(ax, "y")
    add_legend(ax)


def _draw_margin_and_slack(series: Sequence[Case], ax: Axes) -> None:
    def get_mean_slack(case: Case, run: Run) -> float | None:
        mean = (run.slack_total or 0) / case.problem.rows
        return mean if mean > case.problem.tol else None  # a slack of almost 0 would add a dozen decades to the axis

    hard_margin = _draw_path(
        ax, series, lambda _, run: run.margin, label="margin 1/‖w‖", color=FOREGROUND_COLOUR, marker="o"
    )
    _draw_path(ax, series, get_mean_slack, label="mean slack ξ, if not 0", color=REFERENCE_COLOUR, marker="s")
    if hard_margin is not None:
        draw_reference_line(ax, hard_margin, "hard margin")
    set_log_scale(ax, "y")
    add_legend(ax)


def _draw_support_fractions(series: Sequence[Case], ax: Axes) -> None:
    def get_support_fraction(case: Case, run: Run) -> float:
        return (run.support_vectors or 0) / case.problem.rows

    def get_bounded_fraction(case: Case, run: Run) -> float:
        return (run.bounded or 0) / case.problem.rows

    hard_fraction = _draw_path(ax, series, get_support_fraction, label="all", color=FOREGROUND_COLOUR, marker="o")
    _draw_path(ax, series, get_bounded_fraction, label="α = C", color=REFERENCE_COLOUR, marker="s")
    if hard_fraction is not None:
        draw_reference_line(ax, hard_fraction, "hard margin")
    ax.set(ylabel="fraction of the rows", ylim=(-0.03, 1.03))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(ax)


def _draw_path(ax: Axes, series: Sequence[Case], measure: Measure, **style: str) -> float | None:
    """Draw a measure's median over the seeds against C, and return its value for the hard margin."""
    values = defaultdict(list)
    for case in series:
        if (run := _find_best_run(case)) and (value := measure(case, run)) is not None:
            values[case.problem.C].append(value)
    medians = {C: statistics.median(each) for C, each in values.items()}
    hard_margin_value = medians.pop(math.inf, None)
    if medians:
        (line,) = ax.plot(list(medians), list(medians.values()), markersize=4)
        line.set(**style)
        set_log_scale(ax, "x")
    ax.set_xlabel("C")
    return hard_margin_value
