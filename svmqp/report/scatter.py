"""Scatter plots of a problem's rows, with their labels, support vectors, slacks and decision boundary."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patheffects import withStroke
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from svmqp.problems.problem import Problem
from svmqp.report.figures import FOREGROUND_COLOUR, escape_label
from svmqp.solving.solution import Solution
from svmqp.utils.arrays import Floats, Indices, to_dense

MAX_DRAWN_POINTS = 1000
MAX_LABELLED_POINTS = 30
SLACK_COLOUR = "#B2182B"
CLASS_STYLES: dict[int, dict[str, Any]] = {
    -1: {"marker": "o", "color": "#3B8BD0"},
    1: {"marker": "^", "color": "#E8850C"},
}
"""Colour-blind readers can distinguish the colours, and the markers differ in greyscale."""
_MAX_VECTOR_POINTS = 600
"""More points are rasterized."""
_MAX_ALPHA_LABELS = 8
_GRID_SIZE = 120
_CURVE_POINT_COUNT = 60
_ARROW_COLOUR = "#00795A"
_CIRCLE_SIZE = 1.85
"""As a multiple of the size of a row's marker."""
_CHARACTER_SIZE = np.array([0.62, 1.15])
"""The approximate width and height of a character, as multiples of the font size."""
_LABEL_DIRECTIONS = np.array([(1, 1), (-1, 1), (1, -1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1)])


class Grid(NamedTuple):
    """A function's values on a grid of the two features."""

    x1: Floats
    x2: Floats
    values: Floats


def is_planar(problem: Problem) -> bool:
    """Return whether the rows and a decision boundary can be drawn in a plane."""
    return problem.features == 2 and problem.kind.task != "regression" and not problem.kernel.is_precomputed


def draw_rows(ax: Axes, problem: Problem, points: Floats, axis_names: Sequence[str], is_plane: bool = True) -> None:
    """Draw each class with its own colour and marker. In a plane, both axes have the same scale."""
    has_weight = problem.weights > 0
    if problem.classes is None:
        _draw_markers(ax, points, np.flatnonzero(has_weight), 1, label="rows", markeredgewidth=0, **CLASS_STYLES[-1])
    else:
        for label, (sign, style) in zip(problem.classes, CLASS_STYLES.items(), strict=True):
            rows = np.flatnonzero((problem.y == sign) & has_weight)
            _draw_markers(ax, points, rows, 1, label=f"class {escape_label(label, 16)}", markeredgewidth=0, **style)
    low = points.min(axis=0)
    high = points.max(axis=0)
    spans = np.where(high > low, high - low, np.maximum(np.abs(high), 1))
    if is_plane and spans.max() < 4 * spans.min():  # equal scales keep right angles, but would flatten other data
        spans = np.maximum(spans, [1.25 * spans[1], spans[0] / 1.25])
        ax.set_aspect("equal")
    half_extent = 0.68 if len(points) <= MAX_LABELLED_POINTS else 0.56  # labels need a wider border
    xlim, ylim = ((low + high) / 2 + np.outer([-half_extent, half_extent], spans)).T
    ax.set(xlim=xlim, ylim=ylim, xlabel=escape_label(axis_names[0]), ylabel=escape_label(axis_names[1]))
    ax.grid(False)


def circle_rows(ax: Axes, points: Floats, rows: Indices, colour: str, label: str = "") -> None:
    """Draw a circle around each of `rows`."""
    style = {"marker": "o", "markerfacecolor": "none", "markeredgecolor": colour, "markeredgewidth": 1.1}
    _draw_markers(ax, points, rows, _CIRCLE_SIZE, label=label, **style)


def draw_support_vectors(ax: Axes, solution: Solution, points: Floats, colour: str) -> None:
    """Draw circles around the free support vectors, and squares around the bounded ones."""
    form = solution.problem.form
    bound = "C" if solution.problem.kind.has_C else "limit"
    circle_rows(ax, points, solution.free, colour, f"SV, α < {bound}" if np.isfinite(form.hi - form.lo).all() else "SV")
    edge_width = 0.8 if len(solution.bounded) <= MAX_LABELLED_POINTS else 0.35
    style = {"marker": "s", "markerfacecolor": "none", "markeredgecolor": colour, "markeredgewidth": edge_width}
    _draw_markers(ax, points, solution.bounded, 1.5, label=f"SV, α = {bound}", **style)


def draw_slacks(ax: Axes, segments: Sequence[Floats]) -> None:
    """Draw a segment for each slack."""
    if len(segments):
        width = 1.4 if len(segments) <= MAX_LABELLED_POINTS else 0.7
        lines = LineCollection(segments, colors=SLACK_COLOUR, linewidths=width, alpha=0.7, label="slack", zorder=2)
        lines.set_rasterized(len(segments) > _MAX_VECTOR_POINTS)
        ax.add_collection(lines, autolim=False)


def format_alpha_labels(solution: Solution) -> dict[int, str]:
    """Return a label for each support vector, or none if there are many."""
    if solution.alpha is None or len(solution.support) > _MAX_ALPHA_LABELS:
        return {}
    digits = 3 if solution.certificate and solution.certificate.gap < 1e-9 else 2
    return {row: f"α = {solution.alpha[row]:.{digits}g}" for row in solution.support.tolist()}


def label_rows(
    ax: Axes,
    points: Floats,
    circled_rows: ArrayLike = (),
    notes: Mapping[int, str] | None = None,
    obstacles: Floats | None = None,
) -> None:
    """Write each row's number beside its point, if there are few rows. Coincident rows share a label.

    Each of `notes` is a second line for its row, unless those rows are crowded. Labels avoid the other rows, each
    other and the points `obstacles`.
    """
    if len(points) > MAX_LABELLED_POINTS:
        return
    # The layout is computed in typographic points, from the lower left corner of the axes.
    ax.apply_aspect()
    axes_size = np.array(ax.bbox.size) * 72 / ax.figure.dpi
    low, high = np.transpose([ax.get_xlim(), ax.get_ylim()])
    distinct_points, point_indices = np.unique(points, axis=0, return_inverse=True)
    anchors = (distinct_points - low) / (high - low) * axes_size
    is_circled = np.isin(np.arange(len(anchors)), point_indices[np.asarray(circled_rows, int)])
    radii = _compute_marker_size(len(points)) * np.where(is_circled, _CIRCLE_SIZE / 2 + 0.1, 0.6)
    occupied = [_Box(anchor, np.full(2, radius)) for anchor, radius in zip(anchors, radii, strict=True)]
    if obstacles is not None:
        occupied += [_Box(point, np.ones(2)) for point in (obstacles - low) / (high - low) * axes_size]
    character_size = _CHARACTER_SIZE * matplotlib.rcParams["font.size"]
    if notes and len(anchors) > 1:
        neighbour_distances = KDTree(anchors).query(anchors[point_indices[list(notes)]], k=2)[0][:, 1]
        if neighbour_distances.min() < 2 * character_size[1]:
            notes = None

    labels = {}
    for index in range(len(anchors)):
        rows = np.flatnonzero(point_indices == index).tolist()
        labels[index] = [
            ", ".join(str(row + 1) for row in rows),
            *(notes[row] for row in rows if notes and row in notes),
        ]
    for index, lines in sorted(labels.items(), key=lambda item: -len(item[1])):  # the largest labels first
        half_size = character_size * [max(map(len, lines)), len(lines)] / 2
        half_number_size = character_size * [len(lines[0]), 1] / 2
        offsets = radii[index] * _LABEL_DIRECTIONS / np.linalg.norm(_LABEL_DIRECTIONS, axis=1, keepdims=True)
        boxes = [_Box(centre, half_size) for centre in anchors[index] + offsets + _LABEL_DIRECTIONS * half_size]
        others = occupied[:index] + occupied[index + 1 :]
        costs = np.array([_compute_overlap(box, others, axes_size) for box in boxes])
        number_centres = anchors[index] + offsets + _LABEL_DIRECTIONS * half_number_size
        is_ambiguous = KDTree(anchors).query(number_centres)[1] != index
        best = int(np.lexsort((costs, is_ambiguous))[0])
        occupied.append(boxes[best])
        horizontal, vertical = _LABEL_DIRECTIONS[best]
        ax.annotate(
            "\n".join(reversed(lines) if vertical > 0 else lines),  # the number is the line next to the point
            distinct_points[index],
            offsets[best],
            textcoords="offset points",
            ha={-1: "right", 0: "center", 1: "left"}[horizontal],
            va={-1: "top", 0: "center", 1: "bottom"}[vertical],
            color=FOREGROUND_COLOUR,
            bbox={"boxstyle": "round,pad=0.05", "facecolor": "white", "edgecolor": "none", "alpha": 0.7},
            zorder=6,
        ).set_in_layout(False)


def draw_boundary(ax: Axes, solution: Solution, colour: str, notes: Mapping[int, str]) -> None:
    """Draw f = 0, the support vectors and their slacks, with the margins of two classes or the region of one."""
    problem = solution.problem
    points = to_dense(solution.problem.X)
    grid = evaluate_on_grid(ax, solution.decision_function, problem.is_linear)
    # A white outline keeps the boundary visible among many support vectors of the same colour.
    effects = [withStroke(linewidth=3.2, foreground="white")] if len(solution.support) > _MAX_VECTOR_POINTS else []
    boundary = draw_level_curve(ax, grid, 0, edgecolor=colour, linewidths=1.8, linestyles="solid", path_effects=effects)
    ax.plot([], [], color=colour, linewidth=1.8, label="boundary")
    has_slack = solution.slacks > 1e-3 * min(1.0, np.abs(solution.outputs).max())
    slacks: list[Floats] = []
    if problem.classes is None:
        ax.contourf(*grid, [0, np.inf], colors=[colour], alpha=0.1)
        ax.fill([], [], color=colour, alpha=0.1, label="region")
        slacks.extend(_project_onto_level(solution, points[subsample_rows(np.flatnonzero(has_slack))], 0, boundary))
    else:
        ax.contourf(*grid, [-1, 1], colors=[colour], alpha=0.08)
        ax.plot([], [], color=colour, linewidth=1, linestyle="dashed", label="f = ±1")
        for sign in (-1, 1):
            margin = draw_level_curve(ax, grid, sign, edgecolor=colour, linewidths=1, linestyles="dashed")
            rows = subsample_rows(np.flatnonzero(has_slack & (problem.y == sign)))
            slacks.extend(_project_onto_level(solution, points[rows], sign, margin))
    draw_slacks(ax, slacks)
    draw_support_vectors(ax, solution, points, colour)
    arrow = _draw_normal_vector(ax, solution, boundary)
    slack_samples = [np.linspace(start, end, 6) for start, end in slacks]
    label_rows(ax, points, solution.support, notes, np.vstack([arrow, boundary, *slack_samples]))


def draw_reference_boundary(ax: Axes, solution: Solution, label: str) -> None:
    """Draw only the boundary of another solution, for comparison."""
    grid = evaluate_on_grid(ax, solution.decision_function, solution.problem.is_linear)
    draw_level_curve(ax, grid, 0, edgecolor=FOREGROUND_COLOUR, linewidths=1.3, linestyles="dotted")
    ax.plot([], [], color=FOREGROUND_COLOUR, linewidth=1.3, linestyle="dotted", label=escape_label(label))


def draw_witness(ax: Axes, solution: Solution, colour: str) -> None:
    """Draw the rows whose weighted means coincide, or whose weighted sum is the origin, so that no margin exists."""
    assert solution.witness is not None
    problem = solution.problem
    points = to_dense(solution.problem.X)
    rows = np.flatnonzero(solution.witness)
    circle_rows(ax, points, rows, colour, "witness")
    if problem.is_linear and problem.intercept:
        mean = solution.witness @ points / solution.witness.sum()
        segments = [[point, mean] for point in points[subsample_rows(rows)]]
        ax.add_collection(LineCollection(segments, colors=colour, linewidths=1), autolim=False)
        label = "their mean" if problem.classes is None else "both means"
        ax.plot(*mean, "*", color=SLACK_COLOUR, markersize=11, label=label, zorder=5)
    label_rows(ax, points, circled_rows=rows)


def evaluate_on_grid(ax: Axes, function: Callable[[Floats], Floats], is_linear: bool) -> Grid:
    """Evaluate a function of the two features over the limits of `ax`."""
    size = 2 if is_linear else _GRID_SIZE  # contours interpolate linearly, so a line needs only the corners
    x1, x2 = np.meshgrid(np.linspace(*ax.get_xlim(), size), np.linspace(*ax.get_ylim(), size))
    return Grid(x1, x2, function(np.column_stack([x1.ravel(), x2.ravel()])).reshape(x1.shape))


def draw_level_curve(ax: Axes, grid: Grid, level: float, **style: Any) -> Floats:
    """Draw the curve on which the function equals `level`, and return closely spaced points on it."""
    if not grid.values.min() < level < grid.values.max():
        return np.empty((0, 2))
    contours = ax.contour(*grid, [level])
    contours.set(zorder=4 if style.get("path_effects") else 2.5, **style)
    points = np.concatenate(contours.allsegs[0])
    is_straight = grid.values.shape == (2, 2)
    return np.linspace(points[0], points[-1], _CURVE_POINT_COUNT) if is_straight else points


def subsample_rows(rows: Indices) -> Indices:
    """Return at most `MAX_DRAWN_POINTS` of the rows, evenly spaced."""
    return rows[:: 1 + len(rows) // MAX_DRAWN_POINTS]


class _Box(NamedTuple):
    centre: Floats
    half_size: Floats


def _compute_overlap(box: _Box, others: Sequence[_Box], axes_size: Floats) -> float:
    """Return the area that `box` shares with `others`, plus three times its area outside the axes."""
    low = box.centre - box.half_size
    high = box.centre + box.half_size
    centres, half_sizes = np.reshape(others, (-1, 2, 2)).transpose(1, 0, 2)
    overlaps = np.minimum(high, centres + half_sizes) - np.maximum(low, centres - half_sizes)
    inside = np.minimum(high, axes_size) - np.maximum(low, 0)
    outside_area = (high - low).prod() - inside.clip(0).prod()
    return round(float(overlaps.clip(0).prod(axis=1).sum() + 3 * outside_area), 6)


def _draw_markers(ax: Axes, points: Floats, rows: Indices, relative_size: float, **style: Any) -> None:
    if rows.size:
        (markers,) = ax.plot(*points[subsample_rows(rows)].T, linestyle="none", zorder=3)
        size = relative_size * _compute_marker_size(len(points))
        markers.set(markersize=size, rasterized=len(points) > _MAX_VECTOR_POINTS, **style)


def _compute_marker_size(point_count: int) -> float:
    """Return a size in proportion to the font, so that the larger font of a slide gives larger markers."""
    fraction = np.interp(np.log(point_count), np.log([10, 30, 150, 1000]), [0.9, 0.62, 0.45, 0.26])
    return float(fraction * matplotlib.rcParams["font.size"])


def _draw_normal_vector(ax: Axes, solution: Solution, boundary: Floats) -> Floats:
    """Draw an arrow along w, from the part of the boundary furthest from the rows. Return points along it."""
    w = solution.w
    points = to_dense(solution.problem.X)
    if w is None or len(points) > MAX_LABELLED_POINTS or len(boundary) < 2:
        return np.empty((0, 2))
    low, high = np.transpose([ax.get_xlim(), ax.get_ylim()])
    spans = high - low
    arrow = 0.2 * w / np.linalg.norm(w / spans)
    starts = boundary[0] + np.outer(np.linspace(0.15, 0.85, 15), boundary[-1] - boundary[0])
    paths = starts[:, None] + np.outer([0, 0.4, 0.8, 1.2], arrow)
    clearances = KDTree(points / spans).query(paths / spans)[0].min(axis=1)
    leaves_axes = (np.abs((paths - low) / spans - 0.5) > 0.45).any(axis=(1, 2))
    path = paths[np.argmax(np.where(leaves_axes, clearances - 1, clearances))]
    style = {"arrowstyle": "-|>", "color": _ARROW_COLOUR, "linewidth": 1.6, "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", path[0] + arrow, path[0], arrowprops=style, zorder=5).set_in_layout(False)
    ax.annotate("w", path[-1], color=_ARROW_COLOUR, weight="bold", ha="center", va="center").set_in_layout(False)
    return np.linspace(path[0], path[-1], 12)


def _project_onto_level(solution: Solution, points: Floats, level: int, curve: Floats) -> Floats:
    """Return a segment from each point to the nearest point of `curve`, on which f equals `level`."""
    w = solution.w
    if w is not None and w.any() and len(points):
        return np.stack([points, points + np.outer(level - solution.decision_function(points), w / (w @ w))], axis=1)
    if len(curve) and len(points):
        return np.stack([points, curve[KDTree(curve).query(points)[1]]], axis=1)
    return np.empty((0, 2, 2))
