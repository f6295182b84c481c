"""Plots of a problem, a solution and convergence. Each draws on `ax`, or on new axes, and returns the axes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import scipy.sparse as sp
from matplotlib.axes import Axes

from svmqp.problems.problem import Problem
from svmqp.report import scatter
from svmqp.report.curves import Chart, build_curve, compute_points, draw_chart
from svmqp.report.figures import FOREGROUND_COLOUR, REFERENCE_COLOUR, Palette, add_legend, escape_label
from svmqp.solving.solution import Solution
from svmqp.utils.arrays import Floats, to_dense
from svmqp.utils.errors import InputError

_BIN_COUNT = 40
_FIT_POINT_COUNT = 300
_FIGURE_SIZE = (4.6, 4.4)
"""In inches. A small figure has large text when it fills a slide."""


def plot_problem(problem: Problem, ax: Axes | None = None) -> Axes:
    """Draw the rows of a problem.

    One or two features are drawn as they are, and more on their first principal components. The targets of a
    regression are on the vertical axis.

    Parameters
    ----------
    problem : Problem
        The problem to draw.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, new axes are created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import svmqp
    >>> from svmqp.report.plots import plot_problem
    >>> plot_problem(svmqp.Problem([[0, 0], [2, 1]], ["no", "yes"])).get_xlabel()
    'feature 1'
    """
    ax = ax or _create_axes()
    scatter.label_rows(ax, draw_problem(ax, problem))
    add_legend(ax)
    return ax


def plot_solution(
    solution: Solution, ax: Axes | None = None, *, colour: str | None = None, feature_names: Sequence[str] | None = None
) -> Axes:
    """Draw a solution.

    With two features, the plot shows the boundary and its margins, the region of one class, or the witness that no
    margin exists. With any other number, it is a histogram of the rows' outputs. A regression shows its tube.

    Parameters
    ----------
    solution : Solution
        The solution to draw.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, new axes are created.
    colour : str, optional
        The colour of the boundary or the fit. The default is black.
    feature_names : sequence of str, optional
        Labels for the axes. The default is the problem's own names.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import svmqp
    >>> from svmqp.report.plots import plot_solution
    >>> solution = svmqp.solve(svmqp.Problem([[0, 0], [2, 1]], ["no", "yes"]))
    >>> plot_solution(solution, feature_names=["length", "width"]).get_ylabel()
    'width'
    """
    if not can_draw_solution(solution):
        raise InputError(f"There is no model to plot, because the status is {solution.status}: {solution.message}")
    ax = ax or _create_axes()
    draw_solution(ax, solution, colour or FOREGROUND_COLOUR, feature_names)
    return ax


def plot_convergence(solutions: Mapping[str, Solution], ax: Axes | None = None) -> Axes:
    """Draw the certified gap of each solution against solver time.

    Parameters
    ----------
    solutions : mapping of str to Solution
        Each solution, under its label in the legend. Solve with ``trace=True`` to get a point for every candidate.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, new axes are created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import svmqp
    >>> from svmqp.report.plots import plot_convergence
    >>> solution = svmqp.solve(svmqp.Problem([[0, 0], [2, 1]], ["no", "yes"]), "smo", trace=True)
    >>> plot_convergence({"smo": solution}).get_ylabel()
    'certified relative gap'
    """
    if not solutions:
        raise InputError("There is no solution to plot.")
    ax = ax or _create_axes()
    tol = min(solution.tol for solution in solutions.values())
    curves = {}
    for name, solution in solutions.items():
        if curve := build_curve([compute_points(solution.trace, -math.inf, [tol])], "seconds", "gap", [tol]):
            curves[name] = curve
    draw_chart(ax, Chart("seconds", "gap", curves, tol), Palette(solutions))
    return ax


def can_draw_solution(solution: Solution) -> bool:
    """Return whether a solution has a model, or a witness in a plane."""
    return solution.coef is not None or (solution.witness is not None and scatter.is_planar(solution.problem))


def draw_solution(
    ax: Axes,
    solution: Solution,
    colour: str = FOREGROUND_COLOUR,
    feature_names: Sequence[str] | None = None,
    labels_alpha: bool = True,
) -> None:
    """Draw what `plot_solution` describes. With `labels_alpha`, a few support vectors are labelled with their α."""
    problem = solution.problem
    notes = scatter.format_alpha_labels(solution) if labels_alpha else {}
    if problem.kind.task == "regression":
        _draw_tube(ax, solution, colour, _get_axis_names(problem, feature_names)[0], notes)
    elif not scatter.is_planar(problem):
        _draw_output_histogram(ax, solution)
    elif solution.witness is None:
        draw_problem(ax, problem, feature_names)
        scatter.draw_boundary(ax, solution, colour, notes)
    else:
        draw_problem(ax, problem, feature_names)
        scatter.draw_witness(ax, solution, colour)
    add_legend(ax)


def draw_problem(ax: Axes, problem: Problem, feature_names: Sequence[str] | None = None) -> Floats:
    """Draw only the rows, and return their coordinates."""
    is_regression = problem.kind.task == "regression"
    dimension = 1 if is_regression else 2
    if problem.features > dimension:
        points = _compute_principal_components(problem, dimension)
        names: Sequence[str] = ("principal component 1", "principal component 2")
    else:
        points = to_dense(problem.X)
        names = _get_axis_names(problem, feature_names)
    is_plane = points.shape[1] == 2
    if not is_plane:
        points = np.column_stack([points, problem.y if is_regression else np.arange(1, problem.rows + 1)])
        names = (names[0], "target y" if is_regression else "row")
    scatter.draw_rows(ax, problem, points, names, is_plane)
    return points


def _create_axes() -> Axes:
    import matplotlib.pyplot as plt  # reports do not import it, so they need no display

    return plt.subplots(figsize=_FIGURE_SIZE, layout="constrained")[1]


def _get_axis_names(problem: Problem, feature_names: Sequence[str] | None) -> Sequence[str]:
    return feature_names or problem.feature_names or ("feature 1", "feature 2")


def _compute_principal_components(problem: Problem, count: int) -> Floats:
    from sklearn.decomposition import PCA

    X = to_dense(problem.X) if problem.rows < 3 or not sp.issparse(problem.X) else problem.X
    with np.errstate(invalid="ignore"):  # constant data has a total variance of zero
        return np.asarray(PCA(min(count, problem.rows), random_state=0).fit_transform(X))


def _draw_tube(ax: Axes, solution: Solution, colour: str, feature_name: str, notes: Mapping[int, str]) -> None:
    """Draw the targets against a single feature, or otherwise against f(x), where the fit is the diagonal."""
    problem = solution.problem
    has_feature_axis = problem.features == 1 and not problem.kernel.is_precomputed
    points = np.column_stack([to_dense(problem.X) if has_feature_axis else solution.outputs, problem.y])
    axis_names = (feature_name if has_feature_axis else "prediction f(x)", "target y")
    scatter.draw_rows(ax, problem, points, axis_names, is_plane=False)
    x = np.linspace(*ax.get_xlim(), _FIT_POINT_COUNT)
    fit = solution.decision_function(x[:, None]) if has_feature_axis else x
    zorder = 2 if len(points) <= scatter.MAX_LABELLED_POINTS else 4
    ax.plot(x, fit, color=colour, linewidth=1.8, label="f(x)", zorder=zorder)
    if epsilon := solution.found.get("epsilon", problem.kind.parameters.get("epsilon", 0.0)):
        ax.fill_between(x, fit - epsilon, fit + epsilon, color=colour, alpha=0.08, linewidth=0)
        ax.plot(x, fit - epsilon, color=colour, linewidth=1, linestyle="dashed", label="tube, f ± ε")
        ax.plot(x, fit + epsilon, color=colour, linewidth=1, linestyle="dashed")
    rows = scatter.subsample_rows(np.flatnonzero(solution.slacks > 1e-3 * np.ptp(problem.y)))
    signed_slacks = np.sign(problem.y - solution.outputs)[rows] * solution.slacks[rows]
    scatter.draw_slacks(ax, list(np.stack([points[rows], points[rows] - np.outer(signed_slacks, [0, 1])], axis=1)))
    scatter.draw_support_vectors(ax, solution, points, colour)
    scatter.label_rows(ax, points, solution.support, notes, np.column_stack([x, fit])[::5])


def _draw_output_histogram(ax: Axes, solution: Solution) -> None:
    """Draw a histogram of y f(x) for each class, or of f(x) for one class."""
    problem = solution.problem
    has_weight = problem.weights > 0
    values = (problem.y * solution.outputs)[has_weight]
    y = problem.y[has_weight]
    ax.axvline(0, color=REFERENCE_COLOUR, label="boundary")
    if problem.classes is None:
        ax.stairs(*np.histogram(values, _BIN_COUNT), fill=True, color=scatter.CLASS_STYLES[-1]["color"], label="rows")
        ax.set(xlabel="f(x): an outlier has less than 0", ylabel="rows")
        return
    edges = np.linspace(min(values.min(), -0.1), max(values.max(), 1.1), _BIN_COUNT + 1)
    for label, (sign, style) in zip(problem.classes, scatter.CLASS_STYLES.items(), strict=True):
        counts, _ = np.histogram(values[y == sign], edges)
        histogram = ax.stairs(counts, edges, color=style["color"], label=f"class {escape_label(label, 16)}")
        histogram.set(**({"fill": True, "alpha": 0.55} if sign < 0 else {"linewidth": 1.6}))
    ax.axvline(1, color=REFERENCE_COLOUR, linestyle="dashed", label="y f = 1")
    ax.set(xlabel="y f(x): under 1 is slack, under 0 an error", ylabel="rows")
