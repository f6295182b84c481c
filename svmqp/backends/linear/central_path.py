"""The predictor–corrector step (Mehrotra, SIAM J. Optimization 2, 1992), reduced to one equation for each feature.

The reduction follows Ferris and Munson (SIAM J. Optimization 13, 2002). Each β has the distance α = β − lo to its
lower bound, with a multiplier s ≥ 0, and the distance μ = hi − β to its upper bound, with a multiplier ξ ≥ 0. At the
optimum ξ − s = t − f − d β. A step targets α s = t₁ and μ ξ = t₂. Eliminating Δs and Δξ from the linearised conditions
leaves

    Δβ = D (h − Δf),    D = 1 / (d + s/α + ξ/μ),    h = t − f − d β + t₁/α − t₂/μ.

Substituting that into w = Σ β x and Σ β = total gives the normal equations. An infinite bound has weight 0 on the
central path, which fixes its distance at 1 and its multiplier at 0.
"""

import math

import numpy as np

from svmqp.backends.linear.hessian import Hessian, factor_hessian, update_hessian
from svmqp.backends.linear.rows import RowMatrix
from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Matrix
from svmqp.utils.linalg import solve_cholesky
from svmqp.utils.numba.jit import jit
from svmqp.utils.parallel import threads

_BETA, _SURPLUS, _SLACK, _ALPHA, _MU = range(5)
"""The rows of a `point`: β, s, ξ, α and μ. A `direction` has the first three."""

_FIXED_VARIABLE_RIDGE = 1e100
"""A box that is a single point has no interior, so this ridge holds its variable at zero."""
_FRACTION_TO_BOUNDARY = 0.995

# Among many rows, a few always block the step early. So the step is extended, and those few are clipped. That takes far
# fewer steps but has no convergence proof, so a long solve returns to standard steps.
_STEP_EXTENSION = 3.0
_MAX_RETAINED_FRACTION = 0.3
_MAX_EXTENDED_STEPS = 40

_VALUES_PER_CHUNK = 100_000
_MAX_CHUNKS = 16


class NormalEquations:
    """The factored matrix diag(I, 0) + Σ D a aᵀ. All of D changes at each step, so the sum is formed in parallel."""

    def __init__(self, X: RowMatrix, form: StandardForm, D: Floats) -> None:
        variable_count = len(D)
        order = X.feature_count + len(form.totals)
        weights = np.zeros(variable_count)
        max_chunks_by_work = 2 * (X.data.size // _VALUES_PER_CHUNK)
        max_chunks_by_order = 2 * (variable_count // (8 * order) or 1)
        chunk_count = min(_MAX_CHUNKS, max_chunks_by_work, max_chunks_by_order) or 1

        def sum_chunk(chunk: int) -> Hessian:
            start = chunk * variable_count // chunk_count
            stop = (chunk + 1) * variable_count // chunk_count
            partial_sum = Hessian.allocate(order, 0)._replace(weights=weights)
            update_hessian(partial_sum, X, form, np.arange(start, stop), D[start:stop], False)
            return partial_sum

        self._hessian, *partial_sums = threads.parallel_map(sum_chunk, range(chunk_count))
        for partial_sum in partial_sums:
            self._hessian.outer_products[:] += partial_sum.outer_products
        if not factor_hessian(self._hessian, 1.0, (np.arange(order) < X.feature_count).astype(float)):
            raise np.linalg.LinAlgError("The normal equations are not positive definite.")

    def solve(self, rhs: Floats) -> Floats:
        solution = rhs.copy()
        solve_cholesky(self._hessian.cholesky_factor, solution)
        return solution


class CentralPath:
    """A point (w, b, β, s, ξ), strictly inside its bounds, that `take_step` moves towards the optimum."""

    def __init__(self, X: Matrix, form: StandardForm, mean_squared_norm: float) -> None:
        """`mean_squared_norm` is the mean of ‖x‖², which sets the initial magnitude of an unbounded β."""
        variable_count = len(form.targets)
        self.X = X
        self._X_transposed = X.T
        self._rows = RowMatrix.from_matrix(X)
        self._form = form
        self.w = np.zeros(X.shape[1])
        self.b = np.zeros(len(form.totals))
        self._residuals = np.array(form.targets)
        self._group_indicators = (form.groups == np.arange(len(form.totals))[:, None]).astype(float)
        is_bounded = np.isfinite([form.lo, form.hi]) & (form.lo < form.hi)
        self._ridge = np.where(form.lo < form.hi, form.ridge, _FIXED_VARIABLE_RIDGE)
        self._bounds = np.where(is_bounded, [form.lo, form.hi], 0)

        beta = self._compute_initial_beta(mean_squared_norm)
        typical_outputs = form.targets if form.targets.any() else X @ (X.T @ form.sum_by_row(beta))
        target_scale = float(np.abs(typical_outputs).mean()) or 1.0
        distances = np.where(is_bounded, [beta - form.lo, form.hi - beta], 1)
        multipliers = np.where(is_bounded, 2 * target_scale, 0.0)
        self._point = np.vstack([beta, multipliers, distances])
        self._next_point = np.empty_like(self._point)
        self.complementarity = float(np.vdot(distances, multipliers))

        # On the weighted central path, a row with twice the cost acts as two equal rows.
        self._path_weights = np.where(is_bounded, np.where(is_bounded, distances, np.inf).min(axis=0), 0)
        self._path_weights /= self._path_weights.sum() or 1.0
        self._direction = np.zeros((3, variable_count))
        self._centering = np.zeros((2, variable_count))
        self._D, self._h, self._shifted_beta = np.empty((3, variable_count))
        self._step_count = 0

    @property
    def beta(self) -> Floats:
        return self._point[_BETA]

    def estimate_gap(self) -> float:
        """Return the relative gap, assuming that the point is feasible."""
        form = self._form
        lo, hi = self._bounds
        total_loss = hi @ self._point[_SLACK] - lo @ self._point[_SURPLUS]
        if form.ridge.any():
            total_loss += self.beta @ (form.ridge * self.beta) / 2
        objective = abs(float(self.w @ self.w / 2 + form.totals @ self.b + total_loss))
        return self.complementarity / objective if objective > 0 else math.inf

    def take_step(self) -> None:
        point = self._point
        extension = _STEP_EXTENSION if self._step_count < _MAX_EXTENDED_STEPS else 1.0
        _prepare_predictor(point, self._residuals, self._ridge, self._D, self._h, self._shifted_beta)
        equations = NormalEquations(self._rows, self._form, self._D)
        self._centering.fill(0)
        _, _, max_step = self._compute_direction(equations)

        # Mehrotra's heuristic: the more the predictor reduces complementarity, the less the corrector centres.
        predicted = _apply_step(point, self._direction, min(extension * max_step, 1.0), 0.0, self._next_point)
        target = self.complementarity * min(predicted / (self.complementarity or 1.0), 1) ** 3
        _compute_centering(point, self._direction, self._path_weights, target, self._centering)
        _prepare_corrector(point, self._centering, self._D, self._h, self._shifted_beta)
        model_change, output_changes, max_step = self._compute_direction(equations)

        step_size = min(extension * _FRACTION_TO_BOUNDARY * max_step, 1.0)
        retained_fraction = 1 - _FRACTION_TO_BOUNDARY
        if extension > 1:
            retained_fraction = max(retained_fraction, min(1 - max_step, _MAX_RETAINED_FRACTION))
        self.complementarity = _apply_step(point, self._direction, step_size, retained_fraction, self._next_point)
        self._point = self._next_point
        self._next_point = point
        feature_count = len(self.w)
        self.w = self.w + step_size * model_change[:feature_count]
        self.b = self.b + step_size * model_change[feature_count:]
        output_changes *= step_size
        self._residuals -= output_changes
        self._step_count += 1

    def _compute_direction(self, equations: NormalEquations) -> tuple[Floats, Floats, float]:
        """Fill `self._direction`. Return (Δw, Δb), Δf and the maximum step size."""
        form = self._form
        feature_count = len(self.w)
        w_residual = self._X_transposed @ form.sum_by_row(self._shifted_beta) - self.w
        equality_residuals = self._group_indicators @ self._shifted_beta - form.totals
        model_change = equations.solve(np.concatenate([w_residual, equality_residuals]))
        output_changes = form.repeat_by_variable(self.X @ model_change[:feature_count])
        if len(self.b) == 1:
            output_changes += model_change[feature_count]
        elif len(self.b) > 1:
            output_changes += model_change[feature_count:] @ self._group_indicators
        max_step = _back_substitute(self._point, self._centering, self._D, self._h, output_changes, self._direction)
        return model_change, output_changes, max_step

    def _compute_initial_beta(self, mean_squared_norm: float) -> Floats:
        """Return β a quarter of the way across each box from the bound nearer zero, or as far as a total requires."""
        form = self._form
        signs = form.signs
        widths = form.hi - form.lo
        fractions = np.full(len(widths), 0.25)
        for group_mask, total in zip(self._group_indicators > 0, form.totals, strict=True):
            if total:
                fractions[group_mask] = np.clip(abs(total) / widths[group_mask].sum(), 1e-3, 0.75)
        if form.targets.any():
            unbounded_distances = np.abs(form.targets).mean() / (form.ridge + mean_squared_norm)
        else:
            unbounded_distances = np.ones(len(widths))
        nearer_bounds = np.where(signs > 0, *self._bounds)
        return nearer_bounds + signs * np.where(np.isfinite(widths), fractions * widths, unbounded_distances)


@jit
def _prepare_predictor(
    point: Floats, residuals: Floats, ridge: Floats, D: Floats, h: Floats, shifted_beta: Floats
) -> None:
    """Fill D, h and shifted_beta = β + D h for t₁ = t₂ = 0, where `residuals` is t − f."""
    beta = point[_BETA]
    surplus = point[_SURPLUS]
    slack = point[_SLACK]
    alpha = point[_ALPHA]
    mu = point[_MU]
    for k in range(h.size):
        D[k] = alpha[k] * mu[k] / (ridge[k] * alpha[k] * mu[k] + surplus[k] * mu[k] + slack[k] * alpha[k])
    for k in range(h.size):
        h[k] = residuals[k] - ridge[k] * beta[k]
        shifted_beta[k] = beta[k] + D[k] * h[k]


@jit
def _compute_centering(point: Floats, direction: Floats, path_weights: Floats, target: float, out: Floats) -> None:
    """Fill out = (t₁/α, t₂/μ): the central path at `target`, less the second-order terms of the predictor."""
    beta_change = direction[_BETA]
    for side in range(2):
        sign = 2 * side - 1
        distance = point[_ALPHA + side]
        multiplier_change = direction[_SURPLUS + side]
        weights = path_weights[side]
        centering = out[side]
        for k in range(distance.size):
            centering[k] = (target * weights[k] + sign * beta_change[k] * multiplier_change[k]) / distance[k]


@jit
def _prepare_corrector(point: Floats, centering: Floats, D: Floats, h: Floats, shifted_beta: Floats) -> None:
    """Add the centering terms to the predictor's h and shifted_beta."""
    beta = point[_BETA]
    lower_terms = centering[0]
    upper_terms = centering[1]
    for k in range(h.size):
        h[k] += lower_terms[k] - upper_terms[k]
        shifted_beta[k] = beta[k] + D[k] * h[k]


@jit
def _back_substitute(
    point: Floats, centering: Floats, D: Floats, h: Floats, output_changes: Floats, direction: Floats
) -> float:
    """Fill `direction` from Δf. Return the largest step size that keeps every distance and multiplier positive."""
    beta_change = direction[_BETA]
    for k in range(h.size):
        beta_change[k] = D[k] * (h[k] - output_changes[k])
    max_decrease_bits = np.int64(0)  # a maximum over bit patterns vectorises, and one over floats does not
    for side in range(2):
        sign = 2 * side - 1
        distance = point[_ALPHA + side]
        multiplier = point[_SURPLUS + side]
        multiplier_change = direction[_SURPLUS + side]
        centering_terms = centering[side]
        for k in range(h.size):
            distance_decrease = sign * beta_change[k] / distance[k]
            multiplier_change[k] = centering_terms[k] - multiplier[k] * (1 - distance_decrease)
            decrease = max(distance_decrease, -multiplier_change[k] / multiplier[k]) if multiplier[k] > 0 else 0.0
            max_decrease_bits = max(max_decrease_bits, np.float64(decrease).view(np.int64))
    return 1 / np.int64(max_decrease_bits).view(np.float64)


@jit
def _apply_step(point: Floats, direction: Floats, step_size: float, retained_fraction: float, out: Floats) -> float:
    """Write the next point to `out`, clipped so that each distance and multiplier keeps `retained_fraction` of itself.

    Return Σ α s + Σ μ ξ there, which at a feasible point is the duality gap.
    """
    beta = point[_BETA]
    surplus = point[_SURPLUS]
    slack = point[_SLACK]
    alpha = point[_ALPHA]
    mu = point[_MU]
    beta_change = direction[_BETA]
    step = out[_BETA]  # this row holds Δβ until the last loop
    for k in range(beta.size):
        change = max(step_size * beta_change[k], (retained_fraction - 1) * alpha[k] if surplus[k] > 0 else -np.inf)
        step[k] = min(change, (1 - retained_fraction) * mu[k] if slack[k] > 0 else np.inf)
    complementarity = 0.0
    for side in range(2):
        sign = 1 - 2 * side
        distance = point[_ALPHA + side]
        multiplier = point[_SURPLUS + side]
        multiplier_change = direction[_SURPLUS + side]
        new_distance = out[_ALPHA + side]
        new_multiplier = out[_SURPLUS + side]
        for k in range(beta.size):
            new_distance[k] = distance[k] + sign * step[k] if multiplier[k] > 0 else 1.0
            new_multiplier[k] = max(multiplier[k] + step_size * multiplier_change[k], retained_fraction * multiplier[k])
            complementarity += new_distance[k] * new_multiplier[k]
    for k in range(beta.size):
        step[k] += beta[k]
    return complementarity
