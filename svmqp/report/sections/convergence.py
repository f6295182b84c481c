"""The convergence curves of every problem, the figures that a study requests, and the rows of curves.csv."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

from svmqp.experiment import Case
from svmqp.experiment.records import FigureSpec
from svmqp.report.curves import GAP_MEASURES, Chart, build_interactive_chart, draw_bounds, draw_chart
from svmqp.report.document import AnyPicture, Block, Gallery, Heading, PanelGrid, Picture
from svmqp.report.formatting import describe_selection, format_tolerance, join_words, sample_evenly
from svmqp.report.sections.speed import PROFILE_CAPTION, build_profile_picture
from svmqp.report.study import SELF_TIMED_MARK, Study, group_by_backend, is_certified, is_convex

BOUNDS_CAPTION = "The optimum lies between each backend's primal bound (solid) and its dual bound (dashed)."
_MAX_PANELS = 12


def report_convergence(study: Study) -> Iterator[Block]:
    """Yield the interactive chart of every problem, and figures of the gap against time."""
    cases = [case for case in study.cases if study.build_chart(case, "seconds", "gap").curves]
    if not cases:
        return
    yield Heading("Convergence")
    yield describe_curves(cases)
    yield build_interactive_chart(
        [(study.get_name(case), study.build_standard_charts(case)) for case in cases], study.palette
    )
    if len(study.cases) == 1:
        pictures = [build_chart_picture(study, cases[0], chart) for chart in _select_charts(study, cases[0])]
        if is_convex(cases[0]):
            yield Gallery([build_bounds_picture(study, cases[0]), *pictures], BOUNDS_CAPTION)
        else:
            yield Gallery(pictures, "")
        return
    for tol in study.by_tol:
        if candidates := [case for case in cases if case.problem.tol == tol]:
            yield _build_overview(study, candidates)


def report_requested_figures(study: Study) -> Iterator[Block]:
    """Yield the figures of the study's `[[figures]]` tables."""
    specs = study.results.focus.figures
    if not (study.cases and specs):
        return
    yield Heading("Figures")
    pictures: list[AnyPicture] = []
    for spec in specs:
        part = study.select_cases(_select_backends(case, spec) for case in study.cases if spec.shows(case.problem))
        if spec.y == "profile":
            title = "Performance profiles"
            panels = _build_requested_profiles(part, spec)
        else:
            charts = _build_requested_charts(study, spec)
            title = _format_chart_title(charts[0][1]) if charts else ""
            panels = [build_chart_picture(study, case, chart) for case, chart in charts]
        pictures += [combine_panels(spec.name, title, batch) for batch in batched(panels, _MAX_PANELS, strict=False)]
        if not panels:
            yield f"The figure {spec.name} is empty, because {_explain_empty_figure(part, spec)}."
    captions = []
    if any(spec.y != "profile" for spec in specs):
        captions.append(describe_curves(study.cases))
    if any(spec.y == "profile" for spec in specs):
        captions.append(PROFILE_CAPTION)
    if pictures:
        yield Gallery(pictures, " ".join(captions))


def build_curve_rows(study: Study) -> list[dict[str, Any]]:
    """Return a row for each point that a standard or a requested chart draws. All rows have the same keys."""
    charts = [(case, chart) for case in study.cases for chart in study.build_standard_charts(case)]
    for spec in study.results.focus.figures:
        charts += _build_requested_charts(study, spec)
    if len(study.cases) == 1:
        charts += [(study.cases[0], study.build_chart(study.cases[0], "seconds", y)) for y in ("primal", "dual")]
    # A run's point has every measure, so its charts share it. A median over seeds has its own points in each chart.
    curves: dict[tuple[str, float, str], dict[int, Any]] = {}
    for case, chart in charts:
        name = study.get_name(case, omitted_keys=["tol"])
        for backend, points in chart.curves.items():
            curves.setdefault((name, case.problem.tol, backend), {}).update({id(point): point for point in points})
    rows = []
    for (name, tol, backend), points_by_id in curves.items():
        for point in points_by_id.values():
            measures = {"solver_seconds" if key == "seconds" else key: value for key, value in point.items()}
            rows.append(measures | {"problem": name, "tol": tol, "backend": backend})
    leading = ("problem", "tol", "backend", "solver_seconds", "gap", "suboptimality", "primal", "dual")
    empty_row = dict.fromkeys([*leading, *(key for row in rows for key in row)])
    return [empty_row | row for row in rows]


def describe_curves(cases: Sequence[Case]) -> str:
    """Return the caption that defines the curves of these problems."""
    runs = [run for case in cases for run in case.runs if run.trace]
    sentences = [
        "A curve shows the best answer so far. The gap is between a backend's own two bounds, and suboptimality is the "
        "gap between its model and the best lower bound that any backend proved. Values over 1 are drawn at 1."
    ]
    if any(run.is_traced_apart for run in runs):
        sentences.append(
            "Each curve comes from a separate solve, whose clock omits the time spent on certifying and scoring its "
            "points, so its times differ from those of the tables."
        )
        if others := dict.fromkeys(run.name for run in runs if not run.is_traced_apart):
            sentences.append(f"Some curves of {join_words(others)} are of the timed solve.")
    elif all(run.has_solver_clock for run in runs):
        sentences.append(
            "A curve is the median repeat, which the tables also quote, without certification time. An engine that "
            "cannot resume has one point for each tolerance, at the time of that solve alone, and a point lies off "
            "the line if a better one took less time."
        )
        if not all(map(is_certified, runs)):
            sentences.append("For an uncertified run, the tables give the time when it stopped, after its last point.")
    if any(run.seeded_label for run in runs):
        sentences.append("With several seeds, the line is their median and the band covers them all.")
    if self_timed := dict.fromkeys(run.name for run in runs if run.is_self_timed):
        sentences.append(
            f"The times of {join_words(self_timed)} ({SELF_TIMED_MARK}) were reported by the solver itself."
        )
    return " ".join(sentences)


def build_chart_picture(study: Study, case: Case, chart: Chart) -> Picture:
    """Return the figure of one chart, titled with its problem's name."""
    name = "gaps" if chart.y == "gap" else chart.y
    if chart.x != "seconds":
        name += f"-by-{chart.x}"
    return Picture(name, study.get_name(case), partial(draw_chart, chart=chart, palette=study.palette))


def build_bounds_picture(study: Study, case: Case) -> Picture:
    """Return the figure of each backend's primal and dual bounds against time."""
    primal, dual = (study.build_chart(case, "seconds", y) for y in ("primal", "dual"))
    return Picture(
        "bounds", study.get_name(case), partial(draw_bounds, primal=primal, dual=dual, palette=study.palette)
    )


def combine_panels(name: str, title: str, panels: Sequence[Picture]) -> AnyPicture:
    """Return one figure with these panels. A single panel keeps its own title, and the width of one column."""
    return replace(panels[0], name=name) if len(panels) == 1 else PanelGrid(name, title, panels)


def _build_overview(study: Study, cases: Sequence[Case]) -> Gallery:
    """Return the gaps of problems at one tolerance. Where a gap stayed open, suboptimality gets a figure too."""
    shown_cases = sample_evenly(cases, _MAX_PANELS)
    tolerance = format_tolerance(cases[0].problem.tol)
    has_open_gap = any(
        run.trace and not is_certified(run) for case in filter(is_convex, shown_cases) for run in case.runs
    )
    pictures = []
    for y in GAP_MEASURES if has_open_gap else ["gap"]:
        charts = [study.build_chart(case, "seconds", y) for case in shown_cases]
        panels = [build_chart_picture(study, case, chart) for case, chart in zip(shown_cases, charts, strict=True)]
        name = f"{panels[0].name}-{tolerance}" if len(study.by_tol) > 1 else panels[0].name
        if len(panels) > 1:  # the figure's title has the tolerance
            titles = (study.get_name(case, omitted_keys=["tol"]) for case in shown_cases)
            panels = [replace(panel, title=title) for panel, title in zip(panels, titles, strict=True)]
        pictures.append(combine_panels(name, f"{_format_chart_title(charts[0])}, at tol = {tolerance}", panels))
    return Gallery(pictures, describe_selection(len(shown_cases), len(cases), "problems").strip())


def _select_charts(study: Study, case: Case) -> list[Chart]:
    """Return both gaps against time, suboptimality against the most common counter, and the first score against it."""
    charts = study.build_standard_charts(case)
    by_time = [chart for chart in charts if chart.x == "seconds" and chart.y in GAP_MEASURES]
    by_counter = [chart for chart in charts if chart.x != "seconds" and chart.y == "suboptimality"]
    scores = [chart for chart in charts if chart.x == "suboptimality"]
    return [*by_time, *by_counter[:1], *scores[:1]]


def _format_chart_title(chart: Chart) -> str:
    title = f"{chart.get_axis_label(chart.y)} against {chart.get_axis_label(chart.x)}"
    return title[0].upper() + title[1:]


def _select_backends(case: Case, spec: FigureSpec) -> Case:
    seeds = group_by_backend(case.runs)
    return replace(case, runs=tuple(run for backend in spec.backends or seeds for run in seeds.get(backend, ())))


def _build_requested_charts(study: Study, spec: FigureSpec) -> list[tuple[Case, Chart]]:
    """Return the non-empty chart of each problem that `spec` selects, at the tightest of its selected tolerances."""
    cases = study.select_cases(case for case in study.cases if spec.shows(case.problem)).distinct_problems
    charts = [(case, study.build_chart(case, spec.x, spec.y, spec.backends)) for case in cases]
    return [(case, chart) for case, chart in charts if chart.curves]


def _build_requested_profiles(part: Study, spec: FigureSpec) -> list[Picture]:
    return [
        build_profile_picture(part, benchmark.ranking, spec.name, f"To a certified gap of {format_tolerance(tol)}")
        for tol, tol_part in part.by_tol.items()
        for benchmark in tol_part.benchmarks
        if benchmark.ranking
    ]


def _explain_empty_figure(part: Study, spec: FigureSpec) -> str:
    """A new study refuses an empty figure before it runs, but stored results and failed runs can still have one."""
    if spec.y == "profile":
        return "it has no two backends that aimed for the gap on one problem"
    last_points = [run.trace[-1] for run in part.results.runs if run.trace]
    if not last_points:
        return "none of its runs has a trace"
    recorded = (name for point in last_points for name in (*point.counters, *point.scores))
    measures = dict.fromkeys(["seconds", *GAP_MEASURES, *recorded])
    return f"no trace has both {spec.x} and {spec.y}. The traces have {join_words(measures, max_count=30)}"
