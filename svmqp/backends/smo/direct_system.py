"""Newton steps on a large face, with one factorisation for all the sets of bounds that are tried."""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import get_lapack_funcs

from svmqp.backends.smo.block_pivoting import NewtonStep
from svmqp.utils.arrays import Floats, Indices, Mask
from svmqp.utils.blocked_cholesky import BlockedCholesky
from svmqp.utils.parallel import threads

_CHUNK_ROWS = 128


class DirectSystem:
    """The `NewtonSystem` of a factored Hessian M = L Lᵀ.

    With constraints A Δ = c, which keep each group's sum and fix some variables at their bounds, the Newton step is

        Δ = L⁻ᵀ (z − Yᵀλ),   where z = L⁻¹ g,   the rows of Y are L⁻¹ of those of A,   and  Y Yᵀ λ = Y z − c.

    `indicators` has a row for each group, with ones at its variables. Variables that are likely to be fixed should
    come last, where their rows of Y are cheapest.
    """

    def __init__(self, factor: BlockedCholesky, indicators: Floats) -> None:
        self._factor = factor
        self._group_count, size = indicators.shape
        capacity = self._group_count + size
        self._Y_buffer = np.empty((capacity, size), factor.dtype)  # pages are mapped on first write
        self._Y = self._Y_buffer[: self._group_count]
        self._Y[:] = factor.solve_forward(indicators)
        self._schur_complement = self._Y @ self._Y.T
        self._constraint_rows = np.full(size, -1)
        """Each variable's row of Y, once it has been fixed."""

    def set_residual(self, residual: Floats, is_fixed: Mask) -> None:
        # A fixed variable's residual only adds to its λ. Near the optimum it is far larger than the others, and would
        # cancel in float32, so it enters z only if that variable is released.
        self._deferred = np.where(is_fixed, residual, 0.0)
        self._z = self._factor.solve_forward((residual - self._deferred)[None])[0]

    def generate_steps(self, fixed: Indices, fixed_changes: Floats) -> Iterator[NewtonStep]:
        z = self._z
        released = np.setdiff1d(np.flatnonzero(self._deferred), fixed, assume_unique=True)
        z += self._deferred[released].astype(z.dtype) @ self._Y[self._constraint_rows[released]]
        self._deferred[released] = 0
        fixed_rows = self._get_constraint_rows(fixed)
        multipliers = self._solve_multipliers(z, fixed_rows, fixed_changes)
        if multipliers is not None:
            u = z - multipliers @ self._Y
            gain = float(u.astype(float) @ (z - u / 2))
            yield NewtonStep(self._factor.solve_backward(u), multipliers[fixed_rows] + self._deferred[fixed], gain)

    def _solve_multipliers(self, z: Floats, fixed_rows: Indices, fixed_changes: Floats) -> Floats | None:
        """Return λ for every row of Y, or None if rounding has made the active constraints dependent."""
        multipliers = np.zeros(len(self._Y), z.dtype)
        rows = np.append(np.arange(self._group_count), fixed_rows)
        if not rows.size:
            return multipliers
        system = self._schur_complement[rows].take(rows, axis=1).T
        rhs = (self._Y @ z)[rows] - np.append(np.zeros(self._group_count), fixed_changes)
        *_, multipliers[rows], info = get_lapack_funcs("posv", [system])(system, rhs, overwrite_a=True)
        return None if info else multipliers

    def _get_constraint_rows(self, fixed: Indices) -> Indices:
        """Return the rows of Y for these variables, after computing any that are missing."""
        new = fixed[self._constraint_rows[fixed] < 0]
        if new.size:
            old_count = len(self._Y)
            unit_vectors = np.zeros((len(new), len(self._constraint_rows)))
            unit_vectors[np.arange(len(new)), new] = 1
            # A chunk's rows of Y are zero before its first variable, so only a corner of L is needed.
            chunks = np.array_split(np.arange(len(new)), 1 + len(new) // _CHUNK_ROWS)
            new_rows = [self._factor.solve_forward(unit_vectors[chunk], new[chunk[0]]) for chunk in chunks]
            Y = self._Y = self._Y_buffer[: old_count + len(new)]
            np.concatenate(new_rows, out=Y[old_count:])

            def compute_border(chunk: Indices) -> Floats:
                first = new[chunk[0]]
                return Y[old_count + chunk, first:] @ Y[:, first:].T

            border = np.vstack(threads.parallel_map(compute_border, chunks))
            self._schur_complement = np.block([[self._schur_complement, border[:, :old_count].T], [border]])
            self._constraint_rows[new] = old_count + np.arange(len(new))
        return self._constraint_rows[fixed]
