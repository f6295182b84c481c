"""Figures of a search's scores: a heat map over two parameters, or a curve over one."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import axes, axis, colormaps

from svmqp.model_selection.grid import Axes, CVResults
from svmqp.report.document import Gallery, Picture
from svmqp.report.figures import FOREGROUND_COLOUR, REFERENCE_COLOUR, format_superscript
from svmqp.report.formatting import join_words
from svmqp.utils.arrays import Floats

_SYMBOLS = {"gamma": "γ", "nu": "ν", "epsilon": "ε"}
_AXIS_PRIORITIES = {"C": -3, "gamma": -2, "nu": -1}
"""These parameters are plotted in preference to the others."""
_MAX_TICKS = 6
_COLOR_SCALE_QUANTILE = 0.4
"""Scores below this quantile get the darkest colour, so that poor candidates do not use up the scale."""
_BEST_MARKER: dict[str, Any] = {
    "marker": "*",
    "markersize": 10,
    "color": "white",
    "markeredgecolor": FOREGROUND_COLOUR,
    "linestyle": "",
}


def build_score_galleries(results: CVResults, metric_name: str) -> list[Gallery]:
    """Return a figure for each kernel that has a score and more than one candidate."""
    best_by_grid = {results.points[index].grid: index for index in reversed(results.ranking)}
    grids = [grid for grid in results.grids if grid in best_by_grid and grid.varying_parameters]
    return [_build_gallery(results, best_by_grid[grid], metric_name) for grid in grids]


def _build_gallery(results: CVResults, best_index: int, metric_name: str) -> Gallery:
    """With more than two parameters, the figure shows the slice through the best candidate."""
    grid, best = results.points[best_index]
    names = sorted(grid.varying_parameters, key=lambda name: _AXIS_PRIORITIES.get(name, 0))
    plotted = {name: grid.axes[name] for name in names[:2]}
    fixed = {name: best[name] for name in names[2:]}

    def find_cell(parameters: dict[str, Any]) -> tuple[int, ...]:
        return tuple(values.index(parameters[name]) for name, values in plotted.items())

    fold_count = len(results.compared_folds)
    means = np.full([len(values) for values in plotted.values()], np.nan)
    standard_errors = means.copy()
    for index, point in enumerate(results.points):
        if point.grid is grid and fixed.items() <= point.parameters.items():
            means[find_cell(point.parameters)] = results.means[index]
            standard_errors[find_cell(point.parameters)] = results.standard_deviations[index] / math.sqrt(fold_count)

    sentences = ["The star marks the best setting."]
    if len(plotted) == 2:
        name = "heat-map"
        draw = partial(_draw_heat_map, plotted=plotted, means=means, best_cell=find_cell(best))
        sentences.append(
            f"Brighter is better, and the worst {_COLOR_SCALE_QUANTILE:.0%} of the scores have the darkest colour."
        )
        if np.isnan(means).any():
            sentences.append("A grey cell has no score.")
    else:
        name = "scores"
        draw = partial(_draw_curve, plotted=plotted, means=means, errors=standard_errors, best_cell=find_cell(best))
        sentences.append("The error bars show one standard error of the mean over the folds.")
    if fixed:
        values = join_words(f"{_SYMBOLS.get(each, each)} = {_format_tick(value)}" for each, value in fixed.items())
        sentences.append(f"The other parameters have their best values: {values}.")
    title = f"Cross-validated {metric_name}"
    if len(results.grids) > 1:
        name += f"-{grid.kernel.name}"
        title += f" ({grid.kernel.name})"
    return Gallery([Picture(name, title, draw)], " ".join(sentences))


def _draw_heat_map(ax: axes.Axes, plotted: Axes, means: Floats, best_cell: tuple[int, ...]) -> None:
    low, high = np.nanquantile(means, [_COLOR_SCALE_QUANTILE, 1]).tolist()
    if low >= high:
        low = float(np.nanmin(means))
    edges = [np.arange(size + 1) - 0.5 for size in means.shape]
    colormap = colormaps["viridis"].with_extremes(bad="#dddddd")
    mesh = ax.pcolormesh(*edges, means.T, cmap=colormap, vmin=low, vmax=high, edgecolors="face", linewidth=0.2)
    ax.figure.colorbar(mesh, ax=ax, extend="min" if np.nanmin(means) < low else "neither", pad=0.03)
    ax.plot(*best_cell, **_BEST_MARKER, clip_on=False)
    ax.grid(False)
    for plot_axis, (name, values) in zip((ax.xaxis, ax.yaxis), plotted.items(), strict=True):
        _label_axis(plot_axis, name, values)


def _draw_curve(ax: axes.Axes, plotted: Axes, means: Floats, errors: Floats, best_cell: tuple[int, ...]) -> None:
    ax.errorbar(
        range(len(means)), means, errors, color=FOREGROUND_COLOUR, ecolor=REFERENCE_COLOUR, marker="o", markersize=3
    )
    ax.plot(best_cell[0], means[best_cell], **_BEST_MARKER, zorder=3)
    ((name, values),) = plotted.items()
    _label_axis(ax.xaxis, name, values)


def _label_axis(plot_axis: axis.Axis, name: str, values: Sequence[Any]) -> None:
    """The values are evenly spaced, whatever their magnitudes."""
    indices = range(0, len(values), math.ceil(len(values) / _MAX_TICKS))
    if all(isinstance(value, float) and math.frexp(value)[0] == 0.5 for value in values):
        labels = [f"2{format_superscript(round(math.log2(values[index])))}" for index in indices]
    else:
        labels = [_format_tick(values[index]) for index in indices]
    plot_axis.set_ticks(indices, labels, parse_math=False)
    plot_axis.set_label_text(_SYMBOLS.get(name, name))


def _format_tick(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
