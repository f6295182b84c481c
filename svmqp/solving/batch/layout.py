"""The arrays that every compiled driver shares: the packed subproblems, and the result vector of each."""

from typing import NamedTuple

import numpy as np

from svmqp.certificate.bounds import Bound, ModelEvaluation, Offset, bound_delivered_model, meets_tolerance
from svmqp.certificate.enclosure import bound_optimal_intercepts, bound_w_distance
from svmqp.certificate.kkt import KKT_NAMES, compute_kkt_residuals
from svmqp.problems.standard_form import StandardForm
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.numba.jit import jit

# The columns of a subproblem's result vector.
PRIMAL, DUAL, ROUNDING, SQUARED_W_NORM, B, B_LOW, B_HIGH, CANDIDATE_COUNT, SCALE, IS_CERTIFIED, INTERCEPTS = range(11)
INTERCEPT_BOUNDS = INTERCEPTS + 2
"""A lower and an upper bound on the optimal intercept of each of up to two groups."""
KKT = INTERCEPT_BOUNDS + 4
RESULT_SIZE = KKT + len(KKT_NAMES)


class OutputTransform(NamedTuple):
    """How the user's model is computed from a subproblem's solution. The primal bound covers its rounding."""

    target_offset: float
    """It was subtracted from the targets, and is added to b."""
    is_divided: bool
    """The model may be divided by a scalar, such as ρ."""
    is_expanded: bool
    """w = Σ coef x may be formed explicitly."""


class BatchProblems(NamedTuple):
    """Some subproblems, each in several variants. `forms` concatenates them, ordered by variant and then subproblem."""

    indptr: Indices
    rows: Indices
    forms: StandardForm
    group_count: int
    """The number of `totals` in each form."""
    transform: OutputTransform


@jit
def get_form(problems: BatchProblems, variant: int, subproblem: int) -> StandardForm:
    """Return a view of one standard form."""
    forms = problems.forms
    subproblem_count = problems.indptr.size - 1
    start = (variant * problems.rows.size + problems.indptr[subproblem]) * forms.width
    stop = (variant * problems.rows.size + problems.indptr[subproblem + 1]) * forms.width
    first_total = (variant * subproblem_count + subproblem) * problems.group_count
    return StandardForm(
        forms.targets[start:stop],
        forms.lo[start:stop],
        forms.hi[start:stop],
        forms.ridge[start:stop],
        forms.groups[start:stop],
        forms.totals[first_total : first_total + problems.group_count],
        forms.width,
    )


@jit
def write_bounds(
    form: StandardForm,
    dual: Bound,
    model: ModelEvaluation,
    row_norms: Floats,
    intervals: Floats,
    intercepts: Floats,
    target_offset: float,
    w_error: float,
    tol: float,
    result: Floats,
) -> None:
    """Bound the objective of the model with these `intercepts`, and write that and `dual` to `result`.

    `intervals` is from `find_intercept_intervals`, and `w_error` is as for `bound_delivered_model`.
    """
    b = (intercepts[0] + intercepts[-1]) / 2 + target_offset  # there are at most two groups
    offset = Offset(target_offset, 0.0, 0.0)
    intercepts, primal = bound_delivered_model(form, model, row_norms, intercepts, b, offset, w_error)
    result[PRIMAL] = primal.value
    result[DUAL] = dual.value
    result[ROUNDING] = primal.rounding + dual.rounding
    result[IS_CERTIFIED] = meets_tolerance(primal.value, dual.value, tol)
    result[SQUARED_W_NORM] = model.squared_norm + model.squared_norm_error
    result[SCALE] = 1.0
    result[B] = b
    result[B_LOW] = (intervals[0, 0] + intervals[-1, 0]) / 2 + target_offset
    result[B_HIGH] = (intervals[0, 1] + intervals[-1, 1]) / 2 + target_offset
    for group in range(intercepts.size):
        result[INTERCEPTS + group] = intercepts[group]


@jit
def write_diagnostics(
    form: StandardForm, beta: Floats, model: ModelEvaluation, w_mismatch: float, row_norms: Floats, result: Floats
) -> None:
    """Write the KKT residuals and the bounds on the optimal intercepts to a `result` that has its bounds."""
    radius = bound_w_distance(result[PRIMAL], result[DUAL])
    gap = result[PRIMAL] - result[DUAL]
    intercept_bounds = bound_optimal_intercepts(form, beta, model.outputs, model.errors, row_norms, radius, gap)
    for group in range(len(intercept_bounds)):
        result[INTERCEPT_BOUNDS + 2 * group] = intercept_bounds[group, 0]
        result[INTERCEPT_BOUNDS + 2 * group + 1] = intercept_bounds[group, 1]
    empty = np.empty(0)
    intercepts = result[INTERCEPTS : INTERCEPTS + max(form.totals.size, 1)]
    residuals = compute_kkt_residuals(
        form, beta, model, intercepts, row_norms, empty, empty, w_mismatch, abs(result[PRIMAL])
    )
    for k in range(residuals.size):
        result[KKT + k] = residuals[k]
