"""`Kind`: how a type of SVM builds the standard form, and reads its solution."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, as_readonly
from svmqp.utils.errors import InputError
from svmqp.utils.summation import compute_compensated_sum


class Variable(NamedTuple):
    """One dual variable of every row. Each field is a number, or an array with a value for each row.

    Parameters
    ----------
    target : float or ndarray
        The value of f(x) at which the variable's loss is zero.
    lo, hi : float or ndarray
        Its bounds, with lo ≤ 0 ≤ hi. They are the extreme slopes of the loss on either side of the target.
    ridge : float or ndarray, default=0.0
        d in the dual's term −½ d β², which makes the loss quadratic.
    group : int or ndarray, default=0
        0 or 1. Each group has its own intercept and its own total.

    Examples
    --------
    >>> import svmqp
    >>> svmqp.Variable(target=2.0, lo=-1.0, hi=1.0)  # the loss abs(2 − f)
    Variable(target=2.0, lo=-1.0, hi=1.0, ridge=0.0, group=0)
    """

    target: Any
    lo: Any
    hi: Any
    ridge: Any = 0.0
    group: Any = 0


class Reading(NamedTuple):
    """The intercepts of the standard form, in a kind's own terms. `Kind.read` returns it.

    Parameters
    ----------
    b : float
        The intercept of the model.
    found : mapping of str to float, optional
        The other unknowns that were solved for, such as ρ or ε.
    divisor : float, default=1.0
        The model is returned divided by this.

    Examples
    --------
    >>> from svmqp.problems.kinds import Reading
    >>> Reading(0.5, {"epsilon": 0.1}).divisor
    1.0
    """

    b: float
    found: Mapping[str, float] = {}
    divisor: float = 1.0


@dataclass(frozen=True)
class Kind(ABC):
    """A type of SVM. Subclass it as a frozen dataclass, whose fields are the kind's parameters.

    Attributes
    ----------
    name : str
        The name that messages and reports show.
    task : {"classification", "regression", "novelty"}
        Whether y is ±1, a target, or 1. Adding a constant to a regression's y must add it to each variable's target.
    has_C : bool
        Whether the kind has the parameter C. Without it, the costs are the weights.
    conditions : mapping of str to str
        The formula of each KKT condition that the kind has, by name.

    Examples
    --------
    >>> import svmqp
    >>> class AbsoluteError(svmqp.Kind):
    ...     name = "absolute-error"
    ...     task = "regression"
    ...
    ...     def variables(self, y, costs):
    ...         return [svmqp.Variable(y, -costs, costs)]
    >>> print(svmqp.solve(svmqp.Problem([[0], [1], [2]], [1, 3, 5], kind=AbsoluteError)).status)
    optimal
    """

    name: ClassVar[str]
    task: ClassVar[Literal["classification", "regression", "novelty"]] = "classification"
    has_C: ClassVar[bool] = True
    conditions: ClassVar[Mapping[str, str]] = {
        "stationary_w": "w = Σ β φ(x)",
        "stationary_b": "Σ β = its total",
        "margin_feasible": "ξ ≥ the residual",
        "alpha_nonnegative": "β is not past its nearer bound",
        "margin_complementary": "β is on that bound, or ξ = the residual",
        "stationary_slack": "μ = the distance to its other bound",
        "slack_nonnegative": "ξ ≥ 0",
        "mu_nonnegative": "μ ≥ 0",
        "slack_complementary": "μ ξ = 0",
    }

    @abstractmethod
    def variables(self, y: Floats, costs: Floats) -> Sequence[Variable]:
        """Define the dual variables. A row's may depend only on its own y and cost, and equal rows must act as one.

        Parameters
        ----------
        y : ndarray
            Each row's label of ±1, its target, or 1, according to `task`.
        costs : ndarray
            C times each row's weight.

        Returns
        -------
        sequence of Variable
            The variables that every row has.
        """

    def totals(self, cost: Any) -> Sequence[Any]:
        """Define the equality constraints. By default there is one group, with Σ β = 0.

        Parameters
        ----------
        cost : float or ndarray
            The sum of the rows' costs, or an array of such sums.

        Returns
        -------
        sequence
            Σ β for each group, with the shape of `cost`.
        """
        return [np.zeros_like(cost, float)]

    def read(self, intercepts: Floats) -> Reading:
        """Interpret the groups' intercepts. By default, b is their mean.

        Parameters
        ----------
        intercepts : ndarray
            One intercept for each group.

        Returns
        -------
        Reading
            b, and whatever else was solved for.
        """
        return Reading(float(intercepts.sum()) / len(intercepts))  # mean() takes three times as long

    def check(self, y: Floats, costs: Floats) -> None:  # noqa: B027  # most kinds suit any rows
        """Raise InputError if the parameters are infeasible on these rows.

        Parameters
        ----------
        y, costs : ndarray
            As for `variables`.
        """

    @property
    def parameters(self) -> dict[str, Any]:
        """The kind's parameters, by name."""
        return asdict(self)

    def divides_model(self, intercepts: Floats) -> bool:
        """Return whether `read` divides the model. Two scales are read, because one divisor may be exactly 1."""
        return type(self).read is not Kind.read and any(self.read(scale * intercepts).divisor != 1 for scale in (1, 2))

    def bound_divisor(self, intercept_bounds: Floats) -> tuple[float, float]:
        """Bound the divisor that `read` gives, from a lower and an upper bound on each group's intercept."""
        if type(self).read is Kind.read:
            return 1.0, 1.0
        intercepts = np.clip(intercept_bounds, -1e100, 1e100).mean(axis=1)
        return (0.0, np.inf) if self.divides_model(intercepts) else (1.0, 1.0)

    def build_standard_form(self, y: Floats, costs: Floats, intercept: bool = True) -> StandardForm:
        """Build the standard form for these rows. A row of cost zero has its variables fixed at zero."""
        with np.errstate(divide="ignore", invalid="ignore"):
            variables = [part for variable in self.variables(y, costs) for part in _split_unbounded(variable)]
        targets, lo, hi, ridge = np.empty((4, len(y), len(variables)))
        groups = np.empty((len(y), len(variables)), np.int64)
        for k, variable in enumerate(variables):
            targets[:, k] = variable.target
            lo[:, k] = variable.lo
            hi[:, k] = variable.hi
            ridge[:, k] = variable.ridge
            groups[:, k] = variable.group
        if not costs.all():
            is_ignored = costs == 0
            lo[is_ignored] = hi[is_ignored] = ridge[is_ignored] = 0
        totals = np.array(self.totals(compute_compensated_sum(as_readonly(costs))) if intercept else [], float)
        arrays = [as_readonly(array.ravel()) for array in (targets, lo, hi, ridge, groups, totals)]
        return StandardForm._make([*arrays, len(variables)])

    def __str__(self) -> str:
        return self.name


def _split_unbounded(variable: Variable) -> list[Variable]:
    """Write a variable with no bounds, as in least squares, as the sum of a non-negative and a non-positive one."""
    is_unbounded = np.ndim(variable.lo) == np.ndim(variable.hi) == 0 and -variable.lo == variable.hi == np.inf
    return [variable._replace(lo=0.0), variable._replace(hi=0.0)] if is_unbounded else [variable]


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def validate_epsilon(epsilon: Any) -> float:
    if not (is_number(epsilon) and 0 <= epsilon < np.inf):
        raise InputError(f"epsilon must be a finite number, 0 or more, not {epsilon!r}.")
    return float(epsilon)


def validate_nu(nu: Any) -> float:
    if not (is_number(nu) and 0 < nu <= 1):
        raise InputError(f"nu is a fraction of the rows, so it must be above 0 and at most 1, not {nu!r}.")
    return float(nu)


def build_hinge_bounds(y: Floats, costs: Any) -> tuple[Floats, Floats]:
    """Return the bounds on β = y α, from 0 ≤ α ≤ cost."""
    return np.where(y > 0, 0.0, -costs), np.where(y > 0, costs, 0.0)


def build_hinge_conditions(w: str, b: str, surplus: str, **others: str) -> dict[str, str]:
    """Return the KKT conditions of a hinge loss, from the formulas of w, of Σ β and of a constraint's surplus."""
    return {
        "stationary_w": f"w = {w}",
        "stationary_b": b,
        **others,
        "margin_feasible": f"{surplus} ≥ 0",
        "alpha_nonnegative": "α ≥ 0",
        "margin_complementary": f"α ({surplus}) = 0",
        "stationary_slack": "C − α − μ = 0",
        "slack_nonnegative": "ξ ≥ 0",
        "mu_nonnegative": "μ ≥ 0",
        "slack_complementary": "μ ξ = 0",
    }
