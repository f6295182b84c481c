"""Newton steps by preconditioned conjugate gradients, on a face that is too large to factor quickly."""

from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse as sp

from svmqp.backends.smo import constants
from svmqp.backends.smo.block_pivoting import NewtonStep
from svmqp.kernels.symmetric import SymmetricCache
from svmqp.utils.arrays import Floats, Indices, Mask, Matrix
from svmqp.utils.linalg import factor_cholesky, solve_cholesky


class IterativeSystem:
    """The `NewtonSystem` of the Hessian K + diag(ridge), whose inverse is about GᵀG for a sparse G.

    `indicators` has a row for each group, with ones at its variables. Each set of fixed variables continues from the
    step for the previous set.
    """

    def __init__(self, K: SymmetricCache, ridge: Floats, G: Matrix, indicators: Floats) -> None:
        self._K = K
        self._ridge = ridge
        self._G = sp.csc_array(G)
        self._indicators = indicators
        self.set_limits(constants.MIN_REDUCTION, lambda _: True)

    def set_limits(self, reduction: float, has_time_for: Callable[[int], bool]) -> None:
        """Refine the next steps until the norm of the slopes has fallen by `reduction`.

        `has_time_for` takes a number of columns of K. The caller needs one for each variable to apply the step.
        """
        self._reduction = reduction
        self._has_time_for = has_time_for
        self.product_count = 0

    def set_residual(self, residual: Floats, is_fixed: Mask) -> None:
        self._initial_residual = residual
        self._residual = residual.copy()
        self._changes = np.zeros(len(residual))
        self._target_norm = self._reduction * np.linalg.norm(residual[~is_fixed])

    def generate_steps(self, fixed: Indices, fixed_changes: Floats) -> Iterator[NewtonStep]:
        """Projected conjugate gradients (Gould, Hribar and Nocedal, SIAM J. Sci. Comput. 23, 2001)."""
        changes = self._changes
        residual = self._residual
        if not self._has_time_for(len(changes)):
            return
        preconditioner = _ConstraintPreconditioner(self._G, self._indicators, fixed)
        if not preconditioner.is_regular:
            return
        if (fixed_changes != changes[fixed]).any():
            correction = preconditioner.compute_correction(fixed_changes - changes[fixed])
            changes += correction
            changes[fixed] = fixed_changes
            residual -= self._multiply_hessian(correction)
        direction, slopes, multipliers = preconditioner.compute_step(residual)
        rho = direction @ slopes
        is_finished = False
        while not is_finished:
            checkpoint_norm = constants.CHECKPOINT_REDUCTION * np.linalg.norm(slopes)
            while not (is_finished := self._should_stop(slopes)) and np.linalg.norm(slopes) > checkpoint_norm:
                product = self._multiply_hessian(direction)
                if not (curvature := direction @ product) > 0:
                    return
                changes += rho / curvature * direction
                residual -= rho / curvature * product
                preconditioned, slopes, multipliers = preconditioner.compute_step(residual)
                previous_rho = rho
                rho = preconditioned @ slopes
                direction = preconditioned + rho / previous_rho * direction
            yield NewtonStep(changes, multipliers, float(changes @ (self._initial_residual + residual) / 2))

    def _should_stop(self, slopes: Floats) -> bool:
        can_continue = self.product_count < constants.MAX_PRODUCTS and self._has_time_for(2 * len(slopes))
        return not (can_continue and np.linalg.norm(slopes) > self._target_norm)

    def _multiply_hessian(self, vector: Floats) -> Floats:
        self.product_count += 1
        return self._K.compute_sums(np.arange(len(vector)), vector, with_abs_sum=False)[0] + self._ridge * vector


class _ConstraintPreconditioner:
    """Newton steps for the Hessian (GᵀG)⁻¹. They are those of `DirectSystem`, with G in place of L⁻¹."""

    def __init__(self, G: Matrix, indicators: Floats, fixed: Indices) -> None:
        self._indicators = indicators
        self._fixed = fixed
        self._G = G
        self._G_transposed = G.T
        self._Y_transposed = sp.hstack([sp.csc_array(G @ indicators.T), G[:, fixed]], format="csc")
        self._Y = self._Y_transposed.T
        self._factor = (self._Y @ self._Y_transposed).toarray(order="C")
        self.is_regular = not self._factor.size or factor_cholesky(self._factor, len(self._factor))
        """False if rounding has made the constraints dependent."""

    def compute_correction(self, fixed_changes: Floats) -> Floats:
        """Return the step of least curvature that makes these changes and keeps each group's sum."""
        multipliers = self._solve_multipliers(np.append(np.zeros(len(self._indicators)), fixed_changes))
        return self._G_transposed @ (self._Y_transposed @ multipliers)

    def compute_step(self, residual: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the step that moves no fixed variable, the other variables' slopes, and the fixed ones' λ."""
        z = self._G @ residual
        multipliers = self._solve_multipliers(self._Y @ z)
        intercepts, fixed_multipliers = np.split(multipliers, [len(self._indicators)])
        step = self._G_transposed @ (z - self._Y_transposed @ multipliers)
        slopes = residual - intercepts @ self._indicators
        step[self._fixed] = slopes[self._fixed] = 0
        return step, slopes, fixed_multipliers

    def _solve_multipliers(self, rhs: Floats) -> Floats:
        """Overwrite `rhs` with (Y Yᵀ)⁻¹ rhs."""
        if rhs.size:
            solve_cholesky(self._factor, rhs)
        return rhs
