"""Convergence curves. The figures, the interactive chart and curves.csv all take their points from `Chart`."""

import math
import statistics
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from svmqp.certificate.bounds import compute_relative_gap
from svmqp.report.document import InteractiveChart
from svmqp.report.figures import REFERENCE_COLOUR, Palette, add_legend, draw_reference_line, escape_label, set_log_scale
from svmqp.solving.solution import TracePoint
from svmqp.utils.formatting import escape_control_characters

type Point = Mapping[str, float]
"""The value of each measure: "seconds", "gap", "suboptimality", "primal", "dual", and any counters and scores."""

MIN_DRAWN_GAP = 1e-16
"""A logarithmic axis cannot show zero, so a smaller gap is drawn at this value."""
GAP_MEASURES = ("gap", "suboptimality")
_MAX_POINTS = 150
_MAX_MARKERS = 5
_AXIS_END_OVER_TOL = 1e-3
"""A gap's axis ends here, because one exact answer would otherwise compress all the other curves."""


@dataclass(frozen=True)
class Chart:
    """One measure against another, as a step curve for each backend that recorded both."""

    x: str
    y: str
    curves: Mapping[str, Sequence[Point]]
    """A curve over several seeds is their median. Its points also have `{y}_min` and `{y}_max`."""
    tol: float
    time_label: str = "solver seconds"
    legend_labels: Mapping[str, str] = field(default_factory=dict)
    """By default, a backend's label is its name."""

    def get_values(self, backend: str, measure: str) -> list[float]:
        """Return one measure along a curve."""
        return [point[measure] for point in self.curves[backend]]

    def get_line_x(self, backend: str) -> list[float]:
        """Return the x at which a curve's line passes each point's y."""
        return _compute_earliest_x(self.curves[backend], self.x)

    def get_band(self, backend: str) -> list[list[float]]:
        """Return the minimum and the maximum of y over the seeds, or nothing for a single run."""
        ends = [f"{self.y}_min", f"{self.y}_max"]
        return [self.get_values(backend, end) for end in ends] if ends[0] in self.curves[backend][0] else []

    def get_axis_label(self, measure: str) -> str:
        """Return the label of a measure's axis."""
        return {"seconds": self.time_label, "gap": "certified relative gap"}.get(measure, measure.replace("_", " "))


def compute_points(trace: Iterable[TracePoint], lower_bound: float, thresholds: Iterable[float]) -> list[Point]:
    """Return what stopping at each trace point would have given: the best model and the best dual bound so far.

    Suboptimality is relative to `lower_bound`. A long trace is subsampled, but keeps the first point that reaches each
    of `thresholds`, whose times the tables quote.
    """
    points: list[Point] = []
    best = None
    dual = -math.inf
    for point in trace:
        if best is None or point.primal <= best.primal:
            best = point
        dual = max(dual, point.dual)
        measures = {
            "seconds": point.seconds,
            "gap": _clip_gap(compute_relative_gap(best.primal, dual)),
            "suboptimality": _clip_gap(compute_relative_gap(best.primal, lower_bound)),
            "primal": best.primal,
            "dual": dual,
        }
        points.append({**best.scores, **point.counters, **measures})
    return _subsample_points(points, thresholds)


def build_curve(seeds: Iterable[Sequence[Point]], x: str, y: str, thresholds: Iterable[float]) -> Sequence[Point]:
    """Return the points that have both measures, or their median over several seeds. x must suit a logarithmic axis."""
    curves = [
        [point for point in points if 0 < point.get(x, math.nan) < math.inf and math.isfinite(point.get(y, math.nan))]
        for points in seeds
    ]
    curves = [curve for curve in curves if curve]
    if len(curves) <= 1:
        return curves[0] if curves else []
    return _subsample_points(_compute_median_curve(curves, x, y), thresholds)


def draw_chart(ax: Axes, chart: Chart, palette: Palette) -> None:
    """Draw a chart with matplotlib."""
    for backend in chart.curves:
        _draw_steps(ax, chart, backend, palette.get_line_style(backend))
        if band := chart.get_band(backend):
            x = chart.get_values(backend, chart.x)
            minima, maxima = band
            ax.fill_between(x, minima, maxima, step="post", color=palette.get_colour(backend), alpha=0.25, linewidth=0)
    if chart.y == "gap":
        draw_reference_line(ax, chart.tol, "tolerance")
    ax.set(xlabel=escape_label(chart.get_axis_label(chart.x)), ylabel=escape_label(chart.get_axis_label(chart.y)))
    if chart.curves:
        set_log_scale(ax, "x")
    if chart.y in GAP_MEASURES:
        set_log_scale(ax, "y")
        low, high = ax.get_ylim()
        first_values = [curve[0][chart.y] / 3 for curve in chart.curves.values()]  # no curve may be wholly out of view
        ax.set_ylim(bottom=max(low, min([min(chart.tol, high) * _AXIS_END_OVER_TOL, *first_values])))
    if chart.x in GAP_MEASURES and chart.curves:  # reversed, so that a solve still runs from left to right
        low, high = ax.get_xlim()
        ax.set_xlim(high, max(low, min(chart.tol, high) * _AXIS_END_OVER_TOL))
    add_legend(ax)


def draw_bounds(ax: Axes, primal: Chart, dual: Chart, palette: Palette) -> None:
    """Draw the charts of the primal bound and of the dual bound on one pair of axes."""
    for backend in primal.curves:
        _draw_steps(ax, primal, backend, palette.get_line_style(backend, linestyle="solid"))
    for backend in dual.curves:
        _draw_steps(ax, dual, backend, palette.get_line_style(backend, label="", linestyle="dashed", fillstyle="none"))
    ax.plot([], [], color=REFERENCE_COLOUR, label="primal bound")
    ax.plot([], [], color=REFERENCE_COLOUR, linestyle="dashed", label="dual bound")
    ax.set(xlabel=primal.get_axis_label(primal.x), ylabel="objective")
    set_log_scale(ax, "x")
    if optimum := min((curve[-1]["primal"] for curve in primal.curves.values()), default=0):
        # The first candidates can be far off, and would flatten all the later ones.
        offsets = np.clip((np.array(ax.get_ylim()) - optimum) / abs(optimum), [-1.05, 0.05], [-0.05, 1.5])
        ax.set_ylim(*optimum + abs(optimum) * offsets)
    add_legend(ax)


def build_interactive_chart(problems: Sequence[tuple[str, Sequence[Chart]]], palette: Palette) -> InteractiveChart:
    """Return the block in which a reader chooses among the charts of each named problem."""
    backends = list(dict.fromkeys(backend for _, charts in problems for chart in charts for backend in chart.curves))
    column_indices: dict[tuple[float, ...], int] = {}  # charts share most columns, so each is stored once

    def encode_curve(chart: Chart, backend: str) -> list[int]:
        columns = [chart.get_values(backend, chart.x), chart.get_values(backend, chart.y), chart.get_line_x(backend)]
        columns += chart.get_band(backend)
        return [backends.index(backend), *(column_indices.setdefault(tuple(c), len(column_indices)) for c in columns)]

    def encode_chart(chart: Chart) -> dict[str, Any]:
        return {
            "x": escape_control_characters(chart.get_axis_label(chart.x)),
            "y": escape_control_characters(chart.get_axis_label(chart.y)),
            "isXGap": chart.x in GAP_MEASURES,
            "isYGap": chart.y in GAP_MEASURES,
            "tolerance": chart.tol if chart.y == "gap" else None,
            "curves": [encode_curve(chart, backend) for backend in chart.curves],
        }

    encoded = [
        {"name": escape_control_characters(name), "charts": list(map(encode_chart, charts))}
        for name, charts in problems
    ]
    styles = [
        {
            "name": escape_control_characters(name),
            "colour": palette.get_colour(name),
            "dashes": palette.get_dash_pattern(name),
        }
        for name in backends
    ]
    columns = [[float(f"{value:.6g}") for value in column] for column in column_indices]
    return InteractiveChart({"backends": styles, "problems": encoded, "columns": columns})


def _clip_gap(gap: float) -> float:
    return min(max(gap, MIN_DRAWN_GAP), 1.0)


def _compute_earliest_x(points: Sequence[Point], x: str) -> list[float]:
    """Return for each point the earliest x of it and all later points.

    A solver that cannot resume solves anew for each point, so a later and better point may take less time.
    """
    return list(accumulate((point[x] for point in reversed(points)), max if x in GAP_MEASURES else min))[::-1]


def _compute_median_curve(curves: Sequence[Sequence[Point]], x: str, y: str) -> list[Point]:
    """Return the pointwise median, minimum and maximum of step curves. A curve that has ended keeps its last value.

    The upper median of gaps reaches a threshold exactly when the median seed of the tables does.
    """
    direction = -1 if x in GAP_MEASURES else 1
    positions = [[direction * value for value in _compute_earliest_x(curve, x)] for curve in curves]
    starts = [curve_positions[0] for curve_positions in positions]
    start = min(starts) if y in GAP_MEASURES else max(starts)  # before its first point, a run has the maximum gap
    points: list[Point] = []
    for position in sorted({each for curve_positions in positions for each in curve_positions if each >= start}):
        counts = [bisect_right(curve_positions, position) for curve_positions in positions]
        values = [curve[count - 1][y] if count else 1.0 for curve, count in zip(curves, counts, strict=True)]
        median = statistics.median_high(values)
        points.append({x: direction * position, y: median, f"{y}_min": min(values), f"{y}_max": max(values)})
    return points


def _subsample_points(points: list[Point], thresholds: Iterable[float]) -> list[Point]:
    """Keep points that are evenly spaced on a logarithmic axis, and the first at which a gap reaches a threshold."""
    if len(points) <= _MAX_POINTS:
        return points
    indices = {round(len(points) ** (step / _MAX_POINTS)) - 1 for step in range(_MAX_POINTS + 1)}
    for threshold in thresholds:
        for measure in GAP_MEASURES:
            indices.add(next((i for i, point in enumerate(points) if point.get(measure, 1.0) <= threshold), 0))
    return [points[index] for index in sorted(indices)]


def _draw_steps(ax: Axes, chart: Chart, backend: str, style: Mapping[str, Any]) -> None:
    """Draw a curve on which each value holds until the next, with a few evenly spaced markers."""
    if style["label"] and chart.legend_labels.get(backend, backend) != backend:
        style = {**style, "label": escape_label(chart.legend_labels[backend])}
    x, y = (np.array(chart.get_values(backend, measure)) for measure in (chart.x, chart.y))
    line_x = np.array(chart.get_line_x(backend))
    is_on_line = x == line_x
    indices = np.flatnonzero(is_on_line)
    if len(indices) > _MAX_MARKERS:
        distances = np.abs(np.log(x[indices] / line_x[0]))
        positions = np.searchsorted(distances, np.linspace(0, distances[-1], _MAX_MARKERS))
        indices = np.union1d(indices[positions.clip(max=len(indices) - 1)], indices[-1:])
    ax.plot(line_x, y, drawstyle="steps-post", markevery=indices.tolist(), **style)
    if not is_on_line.all():
        ax.plot(x[~is_on_line], y[~is_on_line], **{**style, "label": "", "linestyle": "none"})
