"""The parameter grid of `svmqp tune`, its default values, and the table of its cross-validated scores."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from svmqp.kernels.functions import RBF, Kernel, Polynomial
from svmqp.model_selection.jobs import Hyperparameters, Trial
from svmqp.problems.kinds import Kind, NuSVC, as_kind
from svmqp.problems.problem import validate_C
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Floats
from svmqp.utils.errors import InputError

type Axes = Mapping[str, Sequence[Any]]
"""The values of each parameter."""

KERNEL_PARAMETERS = ("degree", "gamma", "coef0")
_MAX_GRID_POINTS = 100_000
_MIN_GAMMA_TIMES_FEATURES = 2.0**-6
"""Below this, the RBF kernel is nearly linear."""
_DEFAULT_NU_VALUES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7)
_DOMAIN_BOUNDARIES = {("C", math.inf), ("nu", 1), ("epsilon", 0), ("degree", 1), ("coef0", 0)}
"""A search cannot be extended beyond these values."""
_KERNELS_BY_COMPLEXITY = ("precomputed", "linear", "poly", "rbf", "sigmoid")
_TIE_TOLERANCE = 1e-12
"""Means of the same scores in a different order differ by less than this, relatively."""


@dataclass(frozen=True, eq=False)
class Grid:
    """The Cartesian product of the axes. A parameter without an axis keeps its value in `kind` or `kernel`."""

    kind: Kind
    kernel: Kernel
    axes: Axes

    @property
    def varying_parameters(self) -> list[str]:
        return [name for name, values in self.axes.items() if len(values) > 1]

    def generate_points(self) -> Iterable[GridPoint]:
        """Yield every combination of the axes' values."""
        for values in product(*self.axes.values()):
            yield GridPoint(self, dict(zip(self.axes, values, strict=True)))


class GridPoint(NamedTuple):
    """One candidate of a search."""

    grid: Grid
    parameters: dict[str, Any]

    def build_hyperparameters(self) -> Hyperparameters:
        """Return the kernel, the kind and C. Raise InputError for a value that no fit could have."""
        kind_parameters = dict(self.parameters)
        C = kind_parameters.pop("C", None)
        kernel_parameters = {name: kind_parameters.pop(name) for name in KERNEL_PARAMETERS if name in kind_parameters}
        kind = as_kind(self.grid.kind, **kind_parameters)
        return Hyperparameters(replace(self.grid.kernel, **kernel_parameters), kind, validate_C(kind, C, np.ones(1)))

    def compute_complexity(self) -> list[int]:
        """Return a sort key that puts the simplest kernel first, then the most regularized and smoothest model."""
        nu_sign = -1 if isinstance(self.grid.kind, NuSVC) else 1
        signs = {"C": 1, "nu": nu_sign, "degree": 1, "gamma": 1, "epsilon": -1}
        key = [_KERNELS_BY_COMPLEXITY.index(self.grid.kernel.name)]
        for name, sign in signs.items():
            if name in self.parameters:
                key.append(sign * self.grid.axes[name].index(self.parameters[name]))
        return key

    def find_edges(self) -> dict[str, str]:
        """Map each parameter that is at an extensible end of its axis to "smallest" or "largest"."""
        edges = {}
        for name, value in self.parameters.items():
            numbers = [each for each in self.grid.axes[name] if not isinstance(each, str)]
            if len(numbers) > 1 and value in (numbers[0], numbers[-1]) and (name, value) not in _DOMAIN_BOUNDARIES:
                edges[name] = "smallest" if value == numbers[0] else "largest"
        return edges


def build_grid_points(
    training_set: TrainingSet, kind: Kind, kernels: Sequence[Kernel], user_axes: Axes
) -> list[GridPoint]:
    """Return the points of one grid for each kernel, with default values for the axes that the user did not give."""
    grids = []
    for kernel in kernels:
        axes = _build_default_axes(training_set, kind, kernel)
        for name, values in user_axes.items():
            if name in kernel.parameters or name not in KERNEL_PARAMETERS:
                axes[name] = sorted(set(values), key=lambda value: (isinstance(value, str), value))
        grids.append(Grid(kind, kernel, axes))
    point_count = sum(math.prod(map(len, grid.axes.values())) for grid in grids)
    if point_count > _MAX_GRID_POINTS:
        raise InputError(
            f"The grid has {point_count:,} settings, and the limit is {_MAX_GRID_POINTS:,}; use larger steps."
        )
    for grid in grids:
        for name, values in grid.axes.items():
            if not values:
                raise InputError(f"The grid is empty, because it has no value of {name}.")
            for value in values:
                GridPoint(grid, {name: value}).build_hyperparameters()
    return [point for grid in grids for point in grid.generate_points()]


def _build_default_axes(training_set: TrainingSet, kind: Kind, kernel: Kernel) -> dict[str, Sequence[Any]]:
    """For an RBF classifier, this is the grid of LIBSVM's grid.py.

    In regression, C and ε have the units of the targets, so they are multiples of the targets' standard deviation.
    """
    is_regression = kind.task == "regression"
    target_std = float(np.std(training_set.y)) if is_regression else 0.0
    unit = 2.0 ** round(math.log2(target_std)) if 0 < target_std < math.inf else 1.0
    axes: dict[str, Sequence[Any]] = {}
    if kind.has_C:
        axes["C"] = _list_powers_of_two(-5, 15 if isinstance(kernel, RBF) and not is_regression else 9, unit)
    if "nu" in kind.parameters:
        axes["nu"] = (0.25, 0.5, 0.75) if is_regression else _list_feasible_nu_values(training_set)
    if "epsilon" in kind.parameters:
        axes["epsilon"] = _list_powers_of_two(-5, -1, unit)
    if isinstance(kernel, RBF):
        # Without a C to compensate for it, every tiny γ gives the same nearly linear model.
        min_gamma = 0 if kind.has_C else _MIN_GAMMA_TIMES_FEATURES / training_set.X.shape[1]
        axes["gamma"] = [gamma for gamma in _list_powers_of_two(-15, 3) if gamma >= min_gamma]
    elif isinstance(kernel, Polynomial):  # with coef0 = 0, γ would only rescale the kernel, as C does
        axes |= {"degree": [kernel.degree], "gamma": _list_powers_of_two(-9, -1), "coef0": [1.0]}
    elif "gamma" in kernel.parameters:
        axes["gamma"] = _list_powers_of_two(-9, -1)
    return axes


def _list_powers_of_two(first_exponent: int, last_exponent: int, factor: float = 1.0) -> list[float]:
    return [factor * 2.0**exponent for exponent in range(first_exponent, last_exponent + 1, 2)]


def _list_feasible_nu_values(training_set: TrainingSet) -> list[float]:
    """For each pair of classes, ν can be at most twice the smaller class's fraction of the weight."""
    class_sizes = np.bincount(training_set.y, training_set.weights)
    min_size = class_sizes[class_sizes > 0].min()
    max_nu = 2 * min_size / (min_size + class_sizes.max())
    factor = 1 if max_nu > 0.8 else max_nu
    return [float(f"{factor * nu:.2g}") for nu in _DEFAULT_NU_VALUES]


class CVResults:
    """The scores of a search, which may be unfinished. Candidates are compared only on the same folds."""

    def __init__(self, points: Sequence[GridPoint], fold_count: int, trials: Iterable[Trial]) -> None:
        self.points = points
        self.grids = list(dict.fromkeys(point.grid for point in points))
        self.scores = np.full((len(points), fold_count), np.nan)
        self.gaps = np.full((len(points), fold_count), np.nan)
        self.is_done = np.zeros((len(points), fold_count), bool)
        self.errors: dict[int, str] = {}
        """The first error of each candidate that failed on some fold."""
        self.nonconvex_count = 0
        """The number of fits with an indefinite kernel."""
        for trial in sorted(trials, key=lambda trial: (trial.candidate, trial.fold)):
            self.is_done[trial.candidate, trial.fold] = True
            if trial.scores is None:
                self.errors.setdefault(trial.candidate, str(trial.error))
            else:
                self.scores[trial.candidate, trial.fold] = trial.scores[0]
                self.gaps[trial.candidate, trial.fold] = trial.gap
                if not trial.is_convex:
                    self.nonconvex_count += 1

        has_score = np.isfinite(self.scores)
        has_score[list(self.errors)] = False
        self.compared_folds = np.flatnonzero(has_score[has_score.sum(axis=1).argmax()])
        """All the folds, unless the search stopped before any candidate had completed them."""
        is_ranked = has_score[:, self.compared_folds].all(axis=1) & (len(self.compared_folds) > 0)
        self.means = np.full(len(points), np.nan)
        self.standard_deviations = np.full(len(points), np.nan)
        if is_ranked.any():
            compared_scores = self.scores[is_ranked][:, self.compared_folds]
            self.means[is_ranked] = compared_scores.mean(axis=1)
            self.standard_deviations[is_ranked] = compared_scores.std(axis=1)

    @property
    def best_indices(self) -> list[int]:
        """The candidates that tie for the best score, with the simplest first. It is empty if nothing was scored."""
        if not len(self.compared_folds):
            return []
        best_score = np.nanmax(self.means)
        tied = np.flatnonzero(self.means >= best_score - _TIE_TOLERANCE * abs(best_score)).tolist()
        return sorted(tied, key=lambda index: self.points[index].compute_complexity())

    @property
    def ranking(self) -> list[int]:
        """The candidates that have a score, from the best to the worst."""
        best_indices = self.best_indices
        scored = np.argsort(-self.means, kind="stable")[: np.isfinite(self.means).sum()]
        return best_indices + scored[len(best_indices) :].tolist()

    @property
    def max_gaps(self) -> Floats:
        """The largest gap of each candidate, or NaN if it has no fit."""
        return np.fmax.reduce(self.gaps, axis=1)
