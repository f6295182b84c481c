"""`Problem`: one validated, immutable SVM training problem."""

import copy
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from svmqp.kernels.functions import Kernel, Linear, as_kernel, describe_kernel, resolve_gamma
from svmqp.kernels.psd_check import Definiteness, check_kernel
from svmqp.problems import validation
from svmqp.problems.kinds import KINDS, Kind, as_kind
from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Matrix, as_readonly, get_column_names, to_dense
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_count
from svmqp.utils.imports import import_report_module

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ARRAY_ATTRIBUTES = ("X", "y", "classes", "weights")


class Problem:
    """One SVM training problem: its rows, its kind and its kernel. It is immutable, and holds a copy of the data.

    Parameters
    ----------
    X : array-like, sparse matrix or data frame of shape (n_rows, n_features)
        The training rows. With a precomputed kernel, the kernel matrix.
    y : array-like of shape (n_rows,), optional
        Any two labels, of which the one that sorts last is +1; or the targets of a regression. None for "one-class".
    C : float, optional
        The cost of slack, 1 by default. For two classes, `math.inf` is the hard margin.
    kernel : Kernel, str or callable, default=Linear()
        A kernel such as ``RBF(0.5)``, its name, or a function of two matrices of rows.
    sample_weight : array-like of shape (n_rows,), optional
        A factor on each row's cost. A row of weight zero is ignored.
    class_weight : mapping or "balanced", optional
        A factor for each label. "balanced" gives both classes the same total weight.
    kind : str or Kind, default="svc"
        "svc", "squared-svc", "nu-svc", "svr", "squared-svr", "nu-svr", "quantile", "huber", "one-class", or your own.
    epsilon : float, optional
        The half-width of the tube of "svr" and "squared-svr", 0.1 by default.
    nu : float, optional
        ν for "nu-svc", "nu-svr" and "one-class", 0.5 by default.
    tau : float, optional
        The quantile level of "quantile", 0.5 by default.
    delta : float, optional
        The residual at which the loss of "huber" turns from quadratic to linear, 1 by default.
    intercept : bool, default=True
        False fixes b at 0. The kinds that have ν need their intercept.

    Attributes
    ----------
    X : ndarray or csr_array
        The rows, in float64.
    y : ndarray
        −1 or +1 for two classes, the target in a regression, and 1 in novelty detection.
    classes : ndarray or None
        The user's labels for −1 and +1, or None if the task is not classification.
    kind : Kind
        The kind, with its parameters.
    C : float
        The cost of slack. It is 1 for a kind that has no C.
    intercept : bool
        Whether the model has a b.
    weights : ndarray
        Each row's sample weight times its class weight.
    kernel : Kernel
        The kernel, with a numeric γ.
    feature_names : tuple of str or None
        The column names of a data frame.

    Examples
    --------
    >>> import svmqp
    >>> svmqp.Problem([[0, 0], [1, 1]], ["no", "yes"], C=10)
    <Problem: 2 rows × 2 features, linear kernel, soft margin, C = 10>
    """

    X: Matrix
    y: Floats
    classes: Any
    kind: Kind
    C: float
    intercept: bool
    weights: Floats
    kernel: Kernel
    feature_names: tuple[str, ...] | None
    definiteness: Definiteness

    def __init__(
        self,
        X: Any,
        y: Any = None,
        C: float | None = None,
        kernel: Any = Linear(),  # noqa: B008  # immutable
        sample_weight: Any = None,
        class_weight: Mapping[Any, float] | str | None = None,
        *,
        kind: Any = "svc",
        epsilon: float | None = None,
        nu: float | None = None,
        tau: float | None = None,
        delta: float | None = None,
        intercept: bool = True,
    ) -> None:
        kind = as_kind(kind, epsilon=epsilon, nu=nu, tau=tau, delta=delta)
        data = validate_training_data(X, y, kind, kernel, sample_weight, class_weight)
        C = validate_C(kind, C, data.weights)
        is_balanced = validate_kind(kind, data.y, data.weights, C, intercept).is_balanced
        definiteness = check_kernel(data.kernel, select_weighted_rows(data.kernel, data.X, data.weights), is_balanced)
        self.__setstate__(
            data._asdict() | {"kind": kind, "C": C, "intercept": bool(intercept), "definiteness": definiteness}
        )

    @classmethod
    def from_validated(cls, **attributes: Any) -> Problem:
        """Create a problem from all of its attributes, which the caller has validated. Nothing is copied."""
        problem = cls.__new__(cls)
        problem.__setstate__(attributes)
        return problem

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Set the attributes, with read-only arrays. Copies and unpickled problems pass through here too."""
        for name, value in state.items():
            is_array = name in _ARRAY_ATTRIBUTES and value is not None
            object.__setattr__(self, name, as_readonly(value) if is_array else value)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"A Problem is immutable, so {name} cannot change; make another, or use with_C().")

    __delattr__ = __setattr__

    def with_C(self, C: float) -> Problem:
        """Return the same problem with another C. The data is shared, and is not validated again.

        Parameters
        ----------
        C : float
            The cost of slack.

        Returns
        -------
        Problem
            The new problem.
        """
        return self.with_parameters(C=C)

    def with_parameters(self, **parameters: Any) -> Problem:
        """Return the same problem with other parameters. The data is shared, and is not validated again.

        Parameters
        ----------
        **parameters
            `C`, and the kind's own parameters, such as ``nu=0.2``.

        Returns
        -------
        Problem
            The new problem.
        """
        problem = copy.copy(self)
        if "C" in parameters:
            object.__setattr__(problem, "C", validate_C(self.kind, parameters.pop("C"), self.weights))
        if parameters:
            object.__setattr__(problem, "kind", as_kind(self.kind, **parameters))
            validate_kind(problem.kind, self.y, self.weights, problem.C, self.intercept)
        return problem

    @property
    def rows(self) -> int:
        """The number of rows."""
        return int(self.X.shape[0])

    @property
    def features(self) -> int:
        """The number of features."""
        return int(self.X.shape[1])

    @property
    def is_hard(self) -> bool:
        """Whether C is infinite."""
        return math.inf == self.C

    @property
    def is_linear(self) -> bool:
        """Whether the kernel is linear."""
        return self.kernel.is_linear

    @property
    def is_convex(self) -> bool:
        """False for an indefinite kernel, whose solutions are stationary points with no bounds on the optimum."""
        return not self.definiteness.is_indefinite

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What could not be checked about the kernel. Every certificate repeats it."""
        return self.definiteness.assumptions

    @property
    def costs(self) -> Floats:
        """C times each weight, which is zero for a row of weight zero even where C is infinite."""
        return _compute_costs(self.C, self.weights)

    @property
    def form(self) -> StandardForm:
        """The standard form, on the user's own rows."""
        return self.kind.build_standard_form(self.y, self.costs, self.intercept)

    def to_dict(self) -> dict[str, Any]:
        """Convert the problem's size and parameters to plain values.

        Returns
        -------
        dict
            Its "C" is None for a hard margin, and for a kind that has no C.
        """
        return {
            "rows": self.rows,
            "features": self.features,
            "kind": self.kind.name,
            "classes": None if self.classes is None else self.classes.tolist(),
            "C": self.C if self.kind.has_C and not self.is_hard else None,
            **self.kind.parameters,
            "intercept": self.intercept,
            "kernel": self.kernel.name,
            **self.kernel.parameters,
        }

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the rows.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, new axes are created.

        Returns
        -------
        matplotlib.axes.Axes
            The axes.
        """
        return import_report_module("plots").plot_problem(self, ax)

    def __str__(self) -> str:
        parts = [
            f"{self.rows:,} rows × {format_count(self.features, 'feature')}",
            f"{describe_kernel(self.kernel)} kernel",
        ]
        if self.is_hard:
            parts.append("hard margin")
        else:
            parts.append("soft margin" if self.kind.name == "svc" else self.kind.name)
            if self.kind.has_C:
                parts.append(f"C = {self.C:g}")
        for name, value in self.kind.parameters.items():
            parts.append(f"{name} = {value:g}" if isinstance(value, float) else f"{name} = {value}")
        if not self.intercept:
            parts.append("no intercept")
        return ", ".join(parts)

    def __repr__(self) -> str:
        return f"<Problem: {self}>"


class TrainingData(NamedTuple):
    """Validated input, under the attribute names of `Problem`."""

    X: Matrix
    y: np.ndarray
    classes: np.ndarray | None
    weights: Floats
    kernel: Kernel
    feature_names: tuple[str, ...] | None


def validate_training_data(
    X: Any, y: Any, kind: Kind, kernel: Any, sample_weight: Any, class_weight: Any, is_multiclass: bool = False
) -> TrainingData:
    """Validate the input of one problem, or of a model with many, and resolve the kernel's γ.

    With `is_multiclass`, there may be any number of classes, y becomes each row's class index, and X is not copied.
    """
    kernel = as_kernel(kernel)
    feature_names = get_column_names(X)
    X = validation.validate_features(X, copy=not is_multiclass)
    classes, y = validation.validate_targets(kind.task, y, X.shape[0], is_multiclass)
    weights = validation.compute_row_weights(sample_weight, class_weight, classes, y)
    check_training_shape(kernel, X, weights)
    if kernel.is_precomputed:
        return TrainingData(to_dense(X), y, classes, weights, kernel, None)
    kernel = resolve_gamma(kernel, select_weighted_rows(kernel, X, weights))
    return TrainingData(X, y, classes, weights, kernel, feature_names)


def check_training_shape(kernel: Kernel, X: Matrix, weights: Floats) -> None:
    """Raise InputError if a precomputed kernel is not square, or if no row has a positive weight."""
    if kernel.is_precomputed and X.shape[0] != X.shape[1]:
        raise InputError(f"A precomputed kernel must be a square matrix, but its shape is {X.shape}.")
    if not weights.any():
        raise InputError("Every row has weight zero, so there is nothing to train on.")


def select_weighted_rows(kernel: Kernel, X: Matrix, weights: Floats) -> Matrix:
    """Return X without the rows of weight zero."""
    return X if weights.all() else select_training_rows(kernel, X, np.flatnonzero(weights))


def require_convex(problem: Problem, action: str) -> None:
    """Raise InputError if the kernel is indefinite. `action` is a phrase such as "certify an answer"."""
    if not problem.is_convex:
        raise InputError(
            f"Cannot {action}: the {problem.kernel.name} kernel is not positive semi-definite on these rows, "
            "so the problem is not convex and its optimum has no bounds."
        )


def require_problem(problem: object) -> None:
    if not isinstance(problem, Problem):
        raise InputError(
            f"The first argument must be a Problem, such as Problem(X, y), not a {type(problem).__name__}."
        )


def select_training_rows(kernel: Kernel, X: Matrix, rows: np.ndarray) -> Matrix:
    """Return X for a subset of the rows. A precomputed matrix loses the other rows' columns too."""
    return X[np.ix_(rows, rows)] if kernel.is_precomputed else X[rows]


def validate_C(kind: Kind, C: float | None, weights: Floats) -> float:
    """Return C as a float, or raise InputError if this kind cannot have it."""
    if C is not None and not kind.has_C:
        raise InputError(f"The kind {kind.name} has no parameter C; leave it out, and set nu instead.")
    C = validation.validate_positive(1.0 if C is None else C, "C")
    if math.inf == C and kind.task != "classification":
        raise InputError(f"The kind {kind.name} needs a finite C: only two classes can have a hard margin.")
    if math.inf > C and not (C * float(weights[weights > 0].min()) > 1e-150 and C * float(weights.max()) < 1e150):
        raise InputError("C times each weight must lie between 1e-150 and 1e150; use C = inf for a hard margin.")
    return C


def validate_kind(kind: Kind, y: Floats, weights: Floats, C: float, intercept: bool) -> StandardForm:
    """Check that `kind` suits these rows, and return a standard form that shows its groups."""
    costs = _compute_costs(C, weights)
    kind.check(y, costs)
    if type(kind) in KINDS.values():  # its form is known to be valid, so any one row will do
        form = _build_one_row_form(kind, math.inf if math.inf == C else 1.0)
    else:
        form = kind.build_standard_form(y, costs)
        validation.validate_standard_form(form, kind.name)
    if not intercept and form.totals.tolist() != [0]:
        raise InputError(f"The kind {kind.name} needs its intercept; leave out intercept=False (--no-intercept).")
    return form if intercept else form._replace(totals=form.totals[:0])


@lru_cache
def _build_one_row_form(kind: Kind, cost: float) -> StandardForm:
    return kind.build_standard_form(np.ones(1), np.full(1, cost))


def _compute_costs(C: float, weights: Floats) -> Floats:
    return np.where(weights > 0, C, 0.0) if math.inf == C else C * weights
