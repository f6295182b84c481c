"""Recovery of multipliers for a linear model that has none."""

import numpy as np
import scipy.linalg

from svmqp.certificate.certifier import CertifiedBounds, Certifier, DualPoint
from svmqp.problems.presolve import PresolvedProblem
from svmqp.problems.standard_form import compute_loss_slopes
from svmqp.utils.arrays import Floats, Indices, to_dense
from svmqp.utils.matrix_ops import drop_empty_columns

_MAX_FREE_VARIABLES = 1000
_RESIDUAL_THRESHOLDS = (1e-9, 1e-6, 1e-4, 1e-2, 1e-1)


def recover_multipliers(certifier: Certifier, bounds: CertifiedBounds) -> DualPoint:
    """Return multipliers for the model of `bounds`, from complementarity.

    A variable lies on the bound that the sign of its residual selects. Those whose residuals are near zero are free,
    and are fitted to w = Σ β x. What is near depends on the model's accuracy, so several thresholds are tried. Any β
    gives a valid lower bound, and the best is kept.
    """
    form = certifier.problem.form
    model = bounds.upper
    residuals = form.targets - form.repeat_by_variable(model.evaluation.outputs) - model.intercepts[form.groups]
    beta = compute_loss_slopes(form, residuals)
    if form.ridge.all():
        return max(bounds.lower, certifier.bound_dual(beta), key=lambda point: point.bound.value)

    beta[np.isinf(beta)] = 0
    distances = np.abs(residuals) / (np.ptp(form.targets) / 2 or np.abs(model.intercepts).max() or 1.0)
    nearest = np.argsort(distances)[:_MAX_FREE_VARIABLES]
    best = bounds
    free_count = 0
    for threshold in _RESIDUAL_THRESHOLDS:
        if best.gap <= certifier.tol / 100 or _reproduces_w(best):
            break
        min_count = len(model.intercepts) * (2 if free_count else 1)  # one too many can make the fit ambiguous
        free = nearest[: max(min_count, int(np.count_nonzero(distances <= threshold)))]
        if len(free) > free_count:
            free_count = len(free)
            lower = certifier.bound_dual(_fit_free_variables(certifier.problem, model.evaluation.weights, beta, free))
            if lower.bound.value > best.dual:
                best = bounds._replace(lower=lower)
    return best.lower._replace(beta=best.lower.feasible)


def _reproduces_w(bounds: CertifiedBounds) -> bool:
    """Return whether ½‖w − Σ β x‖² is a negligible part of the gap. More free variables would reduce only that part."""
    difference = bounds.upper.evaluation.weights - bounds.lower.evaluation.weights
    return bool(difference @ difference / 2 < (bounds.primal - bounds.dual) / 1e6 < np.inf)


def _fit_free_variables(problem: PresolvedProblem, w: Floats, beta: Floats, free: Indices) -> Floats:
    """Return `beta` with its `free` entries fitted to w = Σ β x and to the equality constraints."""
    form = problem.form
    beta = beta.copy()
    beta[free] = 0
    rows = free // form.width
    X, columns = drop_empty_columns(problem.X[rows])
    scale = problem.gram.row_norms[rows].max() or 1.0  # puts the rows on the scale of the equality constraints
    is_member = form.groups == np.arange(len(form.totals))[:, None]
    A = np.vstack([to_dense(X).T / scale, is_member[:, free]])
    rhs = np.append((w - problem.X.T @ form.sum_by_row(beta))[columns] / scale, form.totals - is_member @ beta)
    if A.size and rhs.any():
        beta[free] = _solve_bounded_least_squares(A, rhs, form.lo[free], form.hi[free])
    return beta


def _solve_bounded_least_squares(A: Floats, rhs: Floats, lo: Floats, hi: Floats) -> Floats:
    """Return the x in [lo, hi] that minimises ‖A x − rhs‖."""
    from scipy.optimize import lsq_linear  # slow to import, and needed only here

    scale = np.linalg.norm(rhs)
    # R in [A rhs] = Q R defines the same problem, and makes each BVLS step independent of the height of A.
    R = scipy.linalg.qr(np.column_stack([A, rhs / scale]), overwrite_a=True, mode="raw", check_finite=False)[1]
    return scale * lsq_linear(R[:, :-1], R[:, -1], (lo / scale, hi / scale), "bvls", 1e-14).x
