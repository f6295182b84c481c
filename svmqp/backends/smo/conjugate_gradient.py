"""Projected conjugate gradient steps on all variables, for a kernel matrix that is near the identity.

Most eigenvalues of such a K are clustered, so a few steps converge in all their directions, where pair steps would
visit every variable again for each digit. Pair steps are fast in the other directions, which belong to nearly equal
rows. The two methods therefore alternate, and the one with the larger recent gain per cost runs next.
"""

import numpy as np

from svmqp.backends.smo import constants
from svmqp.backends.smo.active_problem import ActiveProblem
from svmqp.backends.smo.state import Variables
from svmqp.certificate.intercepts import compute_midpoint, find_optimal_shifts
from svmqp.utils.arrays import Floats
from svmqp.utils.numba.jit import jit


class ConjugateGradient:
    """Each step is projected on the constraints (Dai and Fletcher, Math. Programming 106, 2006)."""

    def __init__(self, active: ActiveProblem) -> None:
        self._active = active
        self._step_scale = 1.0
        self._previous: tuple[Floats, Floats] | None = None
        """The previous step, and its product with the Hessian."""
        self._consecutive_steps = 0
        self._gain_rate = np.inf
        self._pair_gain_rate = np.inf

    @property
    def is_preferred(self) -> bool:
        """Whether the next outer iteration should be a gradient step."""
        if 0 < self._consecutive_steps < constants.MIN_CONSECUTIVE_GRADIENT_STEPS:
            return True
        is_faster = self._gain_rate >= self._pair_gain_rate
        return is_faster and self._consecutive_steps < constants.MAX_CONSECUTIVE_GRADIENT_STEPS

    def record_pair_iteration(self, gain_rate: float) -> None:
        """Restart after an outer iteration of pair steps, whose dual gain per cost was `gain_rate`."""
        self._previous = None
        self._consecutive_steps = 0
        self._pair_gain_rate = gain_rate

    def run_iteration(self) -> None:
        """Take one step, with an exact line search."""
        active = self._active
        variables = active.variables
        all_indices = np.arange(len(active))
        slopes = active.compute_slopes()
        diagonal = 1 + variables.ridge
        beta = _project_step(variables, self._conjugate_slopes(slopes, diagonal), diagonal / self._step_scale)
        step = beta - variables.beta
        output_changes = active.compute_output_changes(all_indices, beta)
        hessian_product = output_changes[variables.rows] + variables.ridge * step
        slope = float(step @ slopes)
        curvature = float(step @ hessian_product)
        if slope > 0 and curvature > 0:
            step_length = min(slope / curvature, _compute_max_step_length(variables, step))
            self._previous = step, hessian_product
            self._step_scale = self._step_scale * slope / curvature
        else:
            step_length = 0.0
            self._previous = None
            self._step_scale = 1.0
        if step_length != 1:  # a full step ends exactly on the bounds that it reaches
            beta = np.clip(variables.beta + step_length * step, variables.lo, variables.hi)
        active.update_variables(all_indices, beta, step_length * output_changes)

        gain_rate = step_length * (slope - step_length * curvature / 2) / active.gram.estimate_matvec_cost(len(active))
        self._gain_rate = (gain_rate + self._gain_rate) / 2 if self._consecutive_steps else gain_rate
        self._consecutive_steps += 1
        active.state.gradient_steps += 1
        active.state.subproblem_cost = 0.0
        variables.age[:] = 0

    def _conjugate_slopes(self, slopes: Floats, diagonal: Floats) -> Floats:
        """Return the slopes, adjusted so that the preconditioned step is conjugate to the previous one."""
        if self._previous is None or len(self._previous[0]) != len(slopes):
            return slopes
        variables = self._active.variables
        step, hessian_product = self._previous
        can_move = np.where(slopes > 0, variables.beta < variables.hi, variables.beta > variables.lo)
        weight = (slopes * can_move) @ (hessian_product / diagonal) / (step @ hessian_product)
        return slopes - diagonal * step * weight


@jit
def _project_step(variables: Variables, slopes: Floats, diagonal: Floats) -> Floats:
    """Return β + (slopes − b) / diagonal, clipped to the box, with the b that keeps each group's sum."""
    beta, _, lo, hi, _, groups = variables[:6]
    projected = np.empty(beta.size)
    min_steps = np.empty(beta.size)
    max_steps = np.empty(beta.size)
    for group in range(len(variables.extremes)):
        for k in range(beta.size):
            min_steps[k] = lo[k] - beta[k] if groups[k] == group else 0.0
            max_steps[k] = hi[k] - beta[k] if groups[k] == group else 0.0
        b = 0.0
        if variables.has_intercept:
            low, high = find_optimal_shifts(slopes, min_steps, max_steps, diagonal, 0.0)
            b = compute_midpoint(low, high)
        for k in range(beta.size):
            if groups[k] == group:
                projected[k] = min(max(beta[k] + (slopes[k] - b) / diagonal[k], lo[k]), hi[k])
    return projected


def _compute_max_step_length(variables: Variables, step: Floats) -> float:
    """Return the largest multiple of `step` that stays in the box."""
    distances = np.where(step > 0, variables.hi, variables.lo) - variables.beta
    return max(float(np.divide(distances, step, out=np.full(len(step), np.inf), where=step != 0).min()), 1.0)
