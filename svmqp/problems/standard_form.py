"""The standard form that every kind of SVM builds, and that every solver and bound reads.

    dual      max  t·β − ½ βᵀKβ − ½ Σ d β²        with lo ≤ β ≤ hi, and Σ β = total within each group
    primal    min  ½‖w‖² + Σ total · b + Σ loss(t − w·φ(x) − b),    loss(r) = max of β r − ½ d β² over [lo, hi]

There is one b for each group. A form with no groups has no intercept. docs/theory.md derives both problems.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from svmqp.utils.arrays import Floats, Indices, Mask, as_readonly
from svmqp.utils.numba.jit import jit, jit_force_inline
from svmqp.utils.summation import GAMMA_1, UNIT_ROUNDOFF, compute_compensated_sum, jit_ieee

COST_ROUNDING_COUNT = 4
"""Each bound, ridge and total is within this many roundings of exact: C · weight, a sum, and a kind's own factors."""
_EQUALITY_TOLERANCE = 64 * UNIT_ROUNDOFF
"""An equality residual within this fraction of Σ |β| is left as it is. The lower bound covers it."""


class StandardForm(NamedTuple):
    """Each row has `width` variables, which are adjacent. Every box [lo, hi] contains zero."""

    targets: Floats
    lo: Floats
    hi: Floats
    ridge: Floats
    groups: Indices
    totals: Floats
    width: int

    @property
    def rows(self) -> Indices:
        """The row of each variable."""
        return np.arange(len(self.targets)) // self.width

    @property
    def signs(self) -> Floats:
        """+1 where hi ≥ −lo, and −1 elsewhere. For two classes, that is y."""
        return np.where(self.hi >= -self.lo, 1.0, -1.0)

    @property
    def is_balanced(self) -> bool:
        """Whether Σ β = 0. Then moving the origin of feature space changes only b."""
        return len(self.totals) > 0 and self.totals.sum() == 0

    @property
    def is_hard(self) -> bool:
        """Whether the loss is infinite. Then each variable represents a constraint f/t ≥ 1."""
        return is_hard_margin(self)

    @property
    def is_homogeneous(self) -> bool:
        """Whether all targets are zero, so that only the totals keep w from zero."""
        return bool(self.totals.any() and not self.targets.any())

    @property
    def has_cancelling_variables(self) -> bool:
        """Whether each row's two variables can cancel at no cost, as in nu-svr, or in svr with ε = 0.

        The dual then depends only on their sum, the row's coefficient. Opposite totals only limit Σ |coef|.
        """
        if self.width != 2 or self.totals.sum() or self.ridge.any() or (self.targets[::2] != self.targets[1::2]).any():
            return False
        is_mirrored = (self.hi[::2] == -self.lo[1::2]) & (self.lo[::2] == 0) & (self.hi[1::2] == 0)
        last_group = max(len(self.totals) - 1, 0)
        return bool((is_mirrored & (self.groups[::2] == 0) & (self.groups[1::2] == last_group)).all())

    @property
    def max_coef_norm(self) -> float:
        """The limit that the totals of cancelling variables put on Σ |coef|."""
        return float(self.totals[0] - self.totals[1]) if len(self.totals) == 2 else np.inf

    def merge_variables(self) -> StandardForm:
        """Return the form with one variable for each row's cancelling variables, and without `max_coef_norm`."""
        totals = np.zeros(min(len(self.totals), 1))
        arrays = (self.targets[::2], self.lo[1::2], self.hi[::2], self.ridge[::2], self.groups[::2], totals)
        return StandardForm._make([*(as_readonly(array.copy()) for array in arrays), 1])

    def sum_by_row(self, beta: Floats) -> Floats:
        """Return the sum of each row's variables, which is its coefficient in w."""
        return beta if self.width == 1 else reduce(np.add, (beta[k :: self.width] for k in range(self.width)))

    def repeat_by_variable(self, values: Floats) -> Floats:
        """Repeat each row's value once for each of its variables."""
        return values if self.width == 1 else np.repeat(values, self.width)

    def is_free(self, beta: Floats) -> Mask:
        return (beta > self.lo) & (beta < self.hi)

    def split_coef(self, coef: Floats) -> Floats:
        """Return a β whose row sums are `coef`. What exceeds a row's boxes goes to a variable of the same sign."""
        if self.width == 1:
            return coef
        lo = self.lo.reshape(-1, self.width)
        hi = self.hi.reshape(-1, self.width)
        beta = np.zeros(lo.shape)
        remainder = np.array(coef)
        for k in range(self.width):
            beta[:, k] = np.clip(remainder, lo[:, k], hi[:, k])
            remainder -= beta[:, k]
        beta[np.arange(len(coef)), np.where(coef > 0, hi.argmax(axis=1), lo.argmin(axis=1))] += remainder
        if len(self.totals) == self.width == 2:  # a row's opposite variables can meet the totals without changing w
            max_steps = np.maximum(np.minimum(hi[:, 0] - beta[:, 0], beta[:, 1] - lo[:, 1]), 0)
            beta += np.outer(_fill_in_order(max_steps, float(self.totals[0] - beta[:, 0].sum())), [1, -1])
        return beta.ravel()


def _fill_in_order(capacities: Floats, total: float) -> Floats:
    """Return values in [0, capacity] whose sum is nearest to `total`. At most one lies strictly inside its interval."""
    values = np.where(np.cumsum(capacities) <= total, capacities, 0.0)
    index = np.argmax(values < capacities)
    values[index] = np.clip(values[index] + (total - values.sum()), 0, capacities[index])
    return values


@jit_force_inline
def maximize_loss(r: float, lo: float, hi: float, ridge: float) -> float:
    """Return the β in [lo, hi] that maximises β r − ½ ridge β². It is the slope of the loss at the residual r."""
    if ridge > 0:
        return min(max(r / ridge, lo), hi)
    return hi if r > 0 else lo if r < 0 else 0.0


@jit_ieee
def compute_loss_slopes(form: StandardForm, residuals: Floats) -> Floats:
    """Apply `maximize_loss` to each variable's residual."""
    slopes = np.empty(residuals.size)
    for k in range(slopes.size):
        slopes[k] = maximize_loss(residuals[k], form.lo[k], form.hi[k], form.ridge[k])
    return slopes


@jit_force_inline
def bound_target_error(targets: Floats, width: int, row: int) -> float:
    """Bound the error in a row's targets, from subtracting the offset from y and adding a kind's ±ε."""
    max_target = abs(targets[row * width])
    for k in range(row * width + 1, (row + 1) * width):
        max_target = max(max_target, abs(targets[k]))
    return 2 * GAMMA_1 * max_target


@jit
def is_hard_margin(form: StandardForm) -> bool:
    k = 0
    while k + 1 < form.lo.size and form.hi[k] == form.lo[k]:  # skip rows of weight zero
        k += 1
    return form.hi[k] - form.lo[k] == np.inf and form.ridge[k] == 0


@jit
def compute_equality_residual(beta: Floats, groups: Indices, group: int, total: float) -> float:
    """Return Σ β − total for one group, from a compensated sum."""
    terms = np.empty(beta.size + 1)
    for k in range(beta.size):
        terms[k] = beta[k] if groups[k] == group else 0.0
    terms[beta.size] = -total
    return compute_compensated_sum(terms)


@jit
def restore_feasibility(form: StandardForm, proposed: Floats, keep_bounded: bool | np.bool_) -> Floats:
    """Clip β to its box, and then move it until each group has its total.

    A group's residual is removed in up to three passes, each in proportion to the variables' largest steps. The first,
    only with `keep_bounded`, moves the free variables. The second shrinks the variables of the residual's sign towards
    zero. The third moves all variables.
    """
    lo = form.lo
    hi = form.hi
    groups = form.groups
    beta = np.empty(lo.size)
    max_steps = np.empty(lo.size)
    l1_norm = 0.0
    for k in range(beta.size):
        beta[k] = min(max(proposed[k], lo[k]), hi[k])
        l1_norm += abs(beta[k])
    for group in range(form.totals.size):
        total = form.totals[group]
        for pass_index in range(0 if keep_bounded else 1, 3):
            residual = compute_equality_residual(beta, groups, group, total)
            if abs(residual) <= _EQUALITY_TOLERANCE * l1_norm:
                break
            sign = np.sign(residual)
            capacity = 0.0
            for k in range(beta.size):
                if pass_index == 0:
                    max_step = min(beta[k] - lo[k], hi[k] - beta[k])
                elif pass_index == 1:
                    max_step = max(sign * beta[k], 0.0)
                else:
                    max_step = min(beta[k] - lo[k] if sign > 0 else hi[k] - beta[k], abs(total) + l1_norm)
                max_steps[k] = max_step if groups[k] == group else 0.0
                capacity += max_steps[k]
            fraction = abs(residual) / capacity if abs(residual) < capacity * (1 - _EQUALITY_TOLERANCE / 2) else 1.0
            for k in range(beta.size):
                beta[k] = min(max(beta[k] - sign * fraction * max_steps[k], lo[k]), hi[k])
    return beta
