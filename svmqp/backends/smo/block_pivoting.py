"""Block principal pivoting (Júdice and Pires, Computers & OR 21, 1994): Newton steps within a box."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from svmqp.backends.smo import constants
from svmqp.backends.smo.state import Variables, restore_block_feasibility
from svmqp.utils.arrays import Floats, Indices, Mask


class NewtonStep(NamedTuple):
    """The step Δ that keeps each group's sum, changes the fixed variables as required, and ignores the other bounds."""

    changes: Floats
    multipliers: Floats
    """Each fixed variable's slope after the step."""
    gain: float


class NewtonSystem(Protocol):
    """The Hessian of one block. It serves several residuals, and for each of them several sets of fixed variables."""

    def set_residual(self, residual: Floats, is_fixed: Mask) -> None:
        """Start from Δ = 0, at which the variables `is_fixed` are on a bound."""

    def generate_steps(self, fixed: Indices, fixed_changes: Floats) -> Iterator[NewtonStep]:
        """Yield ever closer approximations of the step, or none if it cannot be computed."""


def solve_by_pivoting(system: NewtonSystem, block: Variables, max_newly_fixed: float = np.inf) -> tuple[Floats, int]:
    """Return improved values for the block's variables, and the pivot count.

    Each pivot fixes every variable that the step takes out of its box, and releases every one whose slope points
    inwards. The values are unchanged if no feasible step is found before `max_newly_fixed` more variables are fixed.
    """
    beta, residual, lo, hi = block[:4]
    _centre_residuals(block)
    is_fixed = ((beta == hi) & (residual > 0)) | ((beta == lo) & (residual < 0))
    system.set_residual(residual, is_fixed)
    fixed_values = beta.copy()
    best_beta = beta
    best_gain = 0.0
    max_fixed_count = np.count_nonzero(is_fixed) + max_newly_fixed
    for pivot_count in range(1, constants.MAX_PIVOTS + 1):
        fixed = np.flatnonzero(is_fixed)
        if len(fixed) > max_fixed_count:
            break
        may_release = pivot_count <= constants.MAX_PIVOTS // 2  # without releases, pivoting cannot cycle
        for step in system.generate_steps(fixed, (fixed_values - beta)[fixed]):
            trial = np.where(is_fixed, fixed_values, beta + step.changes)
            is_infeasible = (trial < lo) | (trial > hi)
            if not is_infeasible.any() and step.gain > best_gain:
                best_beta = trial
                best_gain = step.gain
            points_inwards = np.where(fixed_values[fixed] == hi[fixed], step.multipliers < 0, step.multipliers > 0)
            released = fixed[points_inwards & may_release]
            if is_infeasible.any() or len(released) > len(fixed) // 50:
                break
        else:
            break
        fixed_values[is_infeasible] = np.clip(trial, lo, hi)[is_infeasible]
        is_fixed |= is_infeasible
        is_fixed[released] = False
    return (restore_block_feasibility(block, best_beta) if best_gain else beta), pivot_count


def _centre_residuals(block: Variables) -> None:
    """Subtract each group's b, which does not change the step but would cost precision."""
    is_free = (block.beta > block.lo) & (block.beta < block.hi)
    for group in range(len(block.extremes) if block.has_intercept else 0):
        is_member = block.groups == group
        if is_member.any():
            is_counted = is_member & is_free
            block.residual[is_member] -= block.residual[is_counted if is_counted.any() else is_member].mean()
