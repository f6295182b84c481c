"""Polishing: improving the candidates of svmqp's own backends, outside the certificate.

Each candidate is made feasible, corrected for rounding error, and sparsified. The certified solution is then refined:
near the optimum it is known which multipliers are at their bounds, and the others solve a linear system, so one
Cholesky factorization and a few pivots reach rounding accuracy.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lstsq

from svmqp.backends.progress import SolverTimer
from svmqp.backends.smo.iteration import solve_by_active_set
from svmqp.backends.smo.state import compute_violation, create_state, gather_variables
from svmqp.backends.smo.working_set import select_working_set
from svmqp.certificate.bounds import ModelEvaluation, compute_min_margin
from svmqp.certificate.certifier import Adjustment, CertifiedBounds, Certifier
from svmqp.certificate.intercepts import (
    compute_safe_residuals,
    find_intercept_intervals,
    find_intercepts,
    find_optimal_shifts,
    select_intercepts,
)
from svmqp.certificate.result import Candidate
from svmqp.problems.standard_form import StandardForm, restore_feasibility
from svmqp.solving.small_intercept import compute_off_diagonal_outputs, compute_small_intercept, is_intercept_unresolved
from svmqp.utils.arrays import Floats, Indices, Mask, Matrix, get_stored_values, to_dense
from svmqp.utils.matrix_ops import drop_empty_columns
from svmqp.utils.numba.jit import jit

_MAX_SCALE_INCREASE = 1e-6
"""Or `tol`, if that is larger."""
_LARGE_OFFSET_RATIO = 1e4
"""w·centre beyond this multiple of the targets makes the rounding of b matter."""
_MAX_GAP_TO_SNAP = 1e-2
_OFF_MARGIN_RESIDUAL = 1e-4
_NEARLY_SPARSE_FRACTION = 0.05
"""A solution is nearly sparse if at most this fraction of its free variables are off the margin."""
_MAX_REFIT_SIZE = 2000
_MAX_INTERMEDIATE_REFIT_SIZE = 300
"""For a candidate that misses `tol` or is nearly sparse, since a better one usually follows."""
FACE_IDENTIFIED_GAP = 1e-3
"""Below this relative gap, few multipliers still move to or from a bound. A solve to a looser `tol` is not refined."""
REFINED_GAP = 1e-12
"""An active-set iteration that gets below this relative gap has found the optimal face."""
_NEGLIGIBLE_WORK = 1.5e5
"""In nanoseconds: a small fraction of the Python overhead of one fit."""
_MAX_EXTENDED_SECONDS = 0.01
"""A refined solution is certified anew, which is not cheap if a longer pass in extended precision is needed."""
_MAX_WORK_FRACTION = 0.2


@jit
def find_best_scaling(form: StandardForm, evaluation: ModelEvaluation, tol: float) -> float:
    """Return the s just above 1 for which the model s · (w, b) has the lowest objective under worst-case rounding.

    Large C multiplies the rounding error in margins that should be exactly 1, and this scaling absorbs it. Since
    loss(t − s f) is the loss of t/f − s on the box f · [lo, hi], the search is the same as that for b.
    """
    variable_count = form.targets.size
    max_increase = max(tol, _MAX_SCALE_INCREASE)
    intercepts = select_intercepts(find_intercept_intervals(form, evaluation.outputs, evaluation.errors))
    residuals = compute_safe_residuals(form, evaluation.outputs, evaluation.errors, 3.0)
    slope = evaluation.squared_norm
    for group, total in enumerate(form.totals):
        slope += total * intercepts[group]
    breakpoints = np.empty(variable_count)
    lo = np.empty(variable_count)
    hi = np.empty(variable_count)
    count = 0
    last_breakpoint = 0.0
    for k in range(variable_count):
        if form.ridge[k]:  # a smooth loss does not amplify rounding error
            return 1.0
        f = evaluation.outputs[k // form.width] + intercepts[form.groups[k]]
        residual = residuals[k] - intercepts[form.groups[k]]
        if f and 0 < residual / f <= max_increase:
            breakpoints[count] = residual / f
            last_breakpoint = max(last_breakpoint, residual / f)
            lo[count] = min(f * form.lo[k], f * form.hi[k])
            hi[count] = max(f * form.lo[k], f * form.hi[k])
            count += 1
        elif f:
            slope -= f * (form.hi[k] if residual > 0 else form.lo[k])
    increase = find_optimal_shifts(breakpoints[:count], lo[:count], hi[:count], np.zeros(count), slope)[0]
    return 1 + min(max(increase, 0.0), last_breakpoint)


def polish_candidate(certifier: Certifier, candidate: Candidate, timer: SolverTimer | None = None) -> CertifiedBounds:
    """Certify a candidate after making its multipliers feasible, taking the best b, and correcting for rounding.

    `timer` is paused for the certification that the candidate would also need without polishing.
    """
    form = certifier.problem.form
    model_adjustments = () if candidate.b is None else (Adjustment.REPLACED_INTERCEPT,)
    multiplier_adjustments: tuple[Adjustment, ...] = ()
    beta = certifier.get_multipliers(candidate)
    if beta is not None:
        feasible = restore_feasibility(form, beta, True)
        if not np.array_equal(beta, feasible):
            multiplier_adjustments = (Adjustment.RESTORED_FEASIBILITY,)
        beta = feasible
    candidate = replace(candidate, alpha=None, beta=beta, b=None, slack=None, mu=None)
    if candidate.outputs is not None and candidate.norm2 is not None and not form.is_hard:
        # The backend's w is on features of its own, and gets the same scaling as the model would.
        evaluation = ModelEvaluation(
            candidate.outputs, candidate.outputs, np.zeros(len(candidate.outputs)), candidate.norm2, 0.0
        )
        scale = find_best_scaling(form, evaluation, certifier.tol)
        candidate = replace(candidate, outputs=scale * candidate.outputs, norm2=scale**2 * candidate.norm2)

    def certify(is_extended: bool) -> tuple[CertifiedBounds, float]:
        with nullcontext() if timer is None else timer.paused():
            uncorrected = certifier.compute_bounds(candidate, is_extended)
        return _correct_rounding(certifier, uncorrected, is_extended)

    bounds, scaling_cost = certify(is_extended=False)
    if certifier.needs_extended_precision(bounds, scaling_cost):
        bounds, _ = certify(is_extended=True)
    return bounds.with_adjustments(multiplier_adjustments, model_adjustments)


def normalize_margin(certifier: Certifier, bounds: CertifiedBounds, is_extended: bool = False) -> CertifiedBounds:
    """Divide a hard-margin model by its minimum margin, which gives the model that its primal bound applies to."""
    if not (certifier.problem.is_hard and bounds.gap < np.inf):
        return bounds
    min_margin = compute_min_margin(certifier.problem.form, bounds.upper.evaluation, bounds.upper.intercepts[0])[0]
    if min_margin == 1:
        return bounds
    return _scale_model(certifier, bounds, 1 / min_margin, is_extended).with_adjustments(
        (), (Adjustment.NORMALIZED_MARGIN,)
    )


def sparsify_solution(certifier: Certifier, bounds: CertifiedBounds) -> tuple[CertifiedBounds, bool]:
    """Snap multipliers to their bounds, if that is certified or nearly as good. Also return whether β is now sparse."""
    if bounds.gap > max(_MAX_GAP_TO_SNAP, certifier.tol) and bounds.upper.candidate.outputs is None:
        return bounds, False
    best = None
    for candidate, adjustments in generate_snapped_candidates(certifier, bounds):
        snapped = polish_candidate(certifier, candidate).with_adjustments(adjustments, bounds.upper.adjustments)
        if best is None or snapped.gap < best.gap:
            best = snapped
        if best.is_certified and (best.is_w_converged or best.gap <= 2 * bounds.gap):
            return best, True
    if best is None:
        return bounds, True
    if not bounds.is_certified and best.gap <= 2 * bounds.gap:
        return best, True
    return bounds, False


def generate_snapped_candidates(
    certifier: Certifier, bounds: CertifiedBounds
) -> Iterator[tuple[Candidate, tuple[Adjustment, ...]]]:
    """Yield the solution with β snapped to its bounds, and then with the free β refitted to the same model.

    An interior-point engine leaves every β strictly inside its box, and complementarity shows which belong on a bound.
    """
    problem = certifier.problem
    form = problem.form
    beta = bounds.lower.feasible
    candidate = bounds.upper.candidate
    is_free = form.is_free(beta)
    if not is_free.any() or not beta.any():
        return
    outputs = bounds.upper.evaluation.outputs
    intercepts = bounds.upper.intercepts
    if candidate.outputs is not None:
        outputs = candidate.outputs
        intercepts = find_intercepts(form, outputs, np.zeros(len(outputs)))
    residuals = form.targets - form.repeat_by_variable(outputs) - intercepts[form.groups] - form.ridge * beta
    residuals *= np.abs(beta).sum() / (abs(bounds.dual) or 1.0)
    active_bounds = np.where(residuals > 0, form.hi, form.lo)
    is_snapped = is_free & _is_near_bound(form, beta, active_bounds, residuals)

    off_margin_count = np.count_nonzero(np.abs(residuals[is_snapped]) > _OFF_MARGIN_RESIDUAL)
    is_intermediate = candidate.outputs is None and not bounds.is_certified
    is_nearly_sparse = candidate.outputs is None and off_margin_count <= _NEARLY_SPARSE_FRACTION * is_free.sum()
    if is_nearly_sparse and (is_intermediate or not off_margin_count):
        return
    snapped = restore_feasibility(form, np.where(is_snapped, active_bounds, beta), True)
    w = bounds.upper.evaluation.weights if problem.is_linear else None
    yield replace(candidate, alpha=None, beta=snapped, w=w, coef=None), (Adjustment.SNAPPED_MULTIPLIERS,)

    free_indices = np.flatnonzero(form.is_free(snapped))
    max_size = _MAX_INTERMEDIATE_REFIT_SIZE if is_intermediate or is_nearly_sparse else _MAX_REFIT_SIZE
    if 0 < len(free_indices) <= max_size:
        refitted = snapped.copy()
        refitted[free_indices] += _refit_free_multipliers(certifier, snapped, free_indices, w, outputs)
        adjustments = Adjustment.SNAPPED_MULTIPLIERS, Adjustment.REFITTED_MULTIPLIERS
        yield replace(candidate, alpha=None, beta=refitted, w=w, coef=None), adjustments


def _is_near_bound(form: StandardForm, beta: Floats, active_bounds: Floats, relative_residuals: Floats) -> Mask:
    """Of a variable's relative distance to its bound and its relative residual, the smaller one tends to zero."""
    magnitudes = np.abs(beta)
    widths = form.hi - form.lo
    typical_magnitude = magnitudes @ magnitudes / magnitudes.sum()
    typical_distances = np.where(active_bounds == 0, np.minimum(widths, typical_magnitude), widths / 2)
    return np.abs(beta - active_bounds) < typical_distances * np.minimum(np.abs(relative_residuals), 1)


def _refit_free_multipliers(
    certifier: Certifier, beta: Floats, free_indices: Indices, w: Floats | None, outputs: Floats
) -> Floats:
    """Return the change of the free β that keeps each group's sum and best restores `w`, or else `outputs`."""
    problem = certifier.problem
    form = problem.form
    distances = np.minimum(form.hi - beta, beta - form.lo)[free_indices]
    rows = free_indices // form.width
    coef = form.sum_by_row(beta)
    group_masks = form.groups[free_indices] == np.arange(len(form.totals))[:, None]
    # In each group, the variable that is furthest from its bounds is eliminated by the equality constraint.
    pivots = np.array([np.where(mask, distances, -1).argmax() for mask in group_masks], int)

    def eliminate_pivots(columns: Floats) -> Floats:
        return columns - columns[..., pivots] @ group_masks

    if w is not None and (features := _select_dense_features(problem.X[rows])) is not None:
        X, used_columns = features
        system = eliminate_pivots(X.T)
        rhs = (w - problem.X.T @ coef)[used_columns]
    else:
        rhs = eliminate_pivots((outputs - certifier.evaluator.evaluate_multipliers(coef).outputs)[rows])
        system = eliminate_pivots(eliminate_pivots(problem.gram.block(rows)).T)
    if not system.size:
        return np.zeros(len(free_indices))
    scaling = np.sqrt(distances)
    change = scaling * lstsq(system * scaling, rhs, cond=1e-14, lapack_driver="gelsy")[0]
    np.subtract.at(change, pivots, group_masks @ change)
    return change


def _select_dense_features(X: Matrix) -> tuple[Floats, Indices] | None:
    """Return X's non-empty columns and their indices, or None if making them dense would take more memory than K.

    They are preferable to K, which squares the condition number.
    """
    X, columns = drop_empty_columns(X)
    return None if sp.issparse(X) and X.shape[1] > X.shape[0] else (to_dense(X), columns)


def _correct_rounding(
    certifier: Certifier, bounds: CertifiedBounds, is_extended: bool
) -> tuple[CertifiedBounds, float]:
    """Correct the model for rounding error. Also return an upper estimate of what scaling added to the primal."""
    bounds = _reduce_intercept_rounding(certifier, bounds, is_extended)
    if certifier.problem.is_hard:
        normalized = normalize_margin(certifier, bounds, is_extended)
        return _reduce_intercept_rounding(certifier, normalized, is_extended), 0.0
    if bounds.is_certified:
        return bounds, 0.0
    upper = bounds.upper
    scale = find_best_scaling(certifier.problem.form, upper.evaluation, certifier.tol)
    if scale == 1:
        return bounds, 0.0
    scaled = _reduce_intercept_rounding(certifier, _scale_model(certifier, bounds, scale, is_extended), is_extended)
    if not scaled.upper.bound.value < upper.bound.value:
        return bounds, 0.0
    scaling_cost = min(upper.bound.rounding, (scale - 1) * upper.evaluation.squared_norm)
    return scaled.with_adjustments((), (Adjustment.SCALED_MODEL,)), scaling_cost


def _scale_model(certifier: Certifier, bounds: CertifiedBounds, scale: float, is_extended: bool) -> CertifiedBounds:
    upper = bounds.upper
    candidate = upper.candidate
    if candidate.b is not None:
        candidate = replace(candidate, b=scale * upper.intercepts)
    scaled = certifier.bound_primal(
        certifier.evaluator.evaluate_model(scale * upper.evaluation.weights, is_extended), candidate
    )
    return bounds._replace(
        upper=scaled._replace(backend_objective=upper.backend_objective, adjustments=upper.adjustments)
    )


def _reduce_intercept_rounding(certifier: Certifier, bounds: CertifiedBounds, is_extended: bool) -> CertifiedBounds:
    """Change the last digits of one entry of w, so that b = centred b − w·centre has the least rounding error.

    With a large offset, b is large and its rounding shifts every margin. The change in w hardly affects the outputs.
    """
    form = certifier.problem.form
    upper = bounds.upper
    centre_output = abs(certifier.evaluator.compute_centre_output(upper.evaluation.weights))
    if not centre_output:
        return bounds
    target_scale = np.ptp(form.targets) / 2 or np.abs(upper.intercepts).max()
    if not centre_output > _LARGE_OFFSET_RATIO * target_scale:
        return bounds
    w = upper.evaluation.weights.copy()
    centre = certifier.problem.gram.centre
    k = np.abs(centre * w).argmax()
    centred_b = find_intercepts(form, upper.evaluation.outputs, upper.evaluation.errors).mean()
    choices = w[k] + np.spacing(w[k]) * np.arange(-500, 500)
    offset = certifier.evaluator.compute_offset(w)
    remainders = offset.low + centred_b - centre[k] * (choices - w[k])  # the user's b is offset.high plus one of these
    w[k] = choices[np.abs((offset.high + remainders) - offset.high - remainders).argmin()]
    adjusted = certifier.bound_primal(certifier.evaluator.evaluate_model(w, is_extended), upper.candidate)
    return bounds._replace(upper=adjusted._replace(adjustments=upper.adjustments))


@jit
def is_refinement_cheap(free_count: int, row_count: int, support_count: int) -> bool:
    """Return whether refining a face is cheap, either absolutely or beside computing the support vectors' K columns.

    The estimate depends on sizes alone, so that a warm-started solve and a cold one make the same decision.
    """
    work = free_count**3 / 20 + 4.0 * free_count**2 + free_count * row_count
    return work <= max(_NEGLIGIBLE_WORK, _MAX_WORK_FRACTION * support_count * row_count)


def refine_on_face(certifier: Certifier, bounds: CertifiedBounds) -> CertifiedBounds | None:
    """Return the bounds of the exact solution on the face of `bounds`, or None if that is costly or no better."""
    if not _should_refine(certifier, bounds):
        return None
    problem = certifier.problem
    form = problem.form
    beta = bounds.lower.feasible.copy()
    gradient = form.targets - form.repeat_by_variable(bounds.lower.evaluation.outputs) - form.ridge * beta
    variables = gather_variables(form, np.arange(len(beta)), beta, gradient)
    state = create_state(False)
    compute_violation(variables, state)
    indices = select_working_set(variables, state, True)
    if not indices.size:
        return None
    state.violation = 0.0  # makes the active-set method pivot until only rounding error is left
    K = problem.gram.block(indices // form.width)
    beta[indices], _ = solve_by_active_set(variables, indices, K, None, 0.0, np.empty(0), state)
    original = bounds.upper.candidate
    refined = polish_candidate(
        certifier,
        Candidate(
            beta=beta,
            claim=original.claim,
            claims_optimal=original.claims_optimal,
            claim_tolerance=original.claim_tolerance,
        ),
    )
    if not (refined.is_certified and refined.gap < bounds.gap):
        return None
    return refined.with_adjustments((*bounds.lower.adjustments, Adjustment.REFINED_ON_FACE))


def refine_intercept(certifier: Certifier, bounds: CertifiedBounds) -> CertifiedBounds:
    """Recompute a b that is below the rounding error of the outputs, if the result is still certified."""
    problem = certifier.problem
    gram = problem.gram
    upper = bounds.upper
    beta = bounds.lower.feasible
    if problem.is_linear or not is_intercept_unresolved(problem.form, beta, upper.intercepts[0], gram.row_norms):
        return bounds
    b = compute_small_intercept(problem.form, compute_off_diagonal_outputs(gram, beta), gram.row_norms)
    adjusted = certifier.bound_primal(upper.evaluation, replace(upper.candidate, b=b))
    refined = bounds._replace(upper=adjusted._replace(adjustments=upper.adjustments))
    return refined if refined.is_certified else bounds


def _should_refine(certifier: Certifier, bounds: CertifiedBounds) -> bool:
    if certifier.tol > FACE_IDENTIFIED_GAP or bounds.is_limited_by_rounding:
        return False
    if certifier.estimate_extended_seconds(bounds) > _MAX_EXTENDED_SECONDS:
        return False
    problem = certifier.problem
    beta = bounds.lower.feasible
    free_count = int(np.count_nonzero(problem.form.is_free(beta)))
    if not problem.is_linear:
        return is_refinement_cheap(free_count, len(problem), int(np.count_nonzero(beta)))
    # A linear solver computes no K columns, and may need hardly more passes over X than another certificate does.
    return get_stored_values(problem.X).size <= _NEGLIGIBLE_WORK and is_refinement_cheap(free_count, len(problem), 0)
