"""What the compiled linear drivers share: their arrays, their warm start, and the certification of a candidate."""

import math
from typing import NamedTuple

import numpy as np

from svmqp.backends.initial_point import MAX_START_GAP, compute_warm_start, compute_warm_start_scale
from svmqp.backends.linear.rows import RowMatrix, add_row, compute_outputs, slice_rows
from svmqp.certificate.bounds import compute_dual_bound, compute_relative_gap, meets_tolerance
from svmqp.certificate.intercepts import find_intercept_intervals, select_intercepts
from svmqp.certificate.linear_outputs import LinearErrorModel, add_expansion_errors, build_linear_evaluation
from svmqp.problems.standard_form import StandardForm, restore_feasibility
from svmqp.solving.batch import layout
from svmqp.solving.batch.layout import BatchProblems, OutputTransform
from svmqp.solving.polish import find_best_scaling
from svmqp.solving.stopping import compute_goal, compute_target_gap, has_converged
from svmqp.utils.arrays import Floats
from svmqp.utils.numba.indexing import copy_values
from svmqp.utils.numba.jit import jit
from svmqp.utils.summation import GAMMA_1


class BatchRows(NamedTuple):
    """The rows of one subproblem, or of several with one for each of `BatchProblems.rows`."""

    X: RowMatrix
    error_model: LinearErrorModel
    weights: Floats


class Solutions(NamedTuple):
    """The solution of one subproblem, or those of several with a leading axis for the variants."""

    beta: Floats
    """One for each variable."""
    w: Floats
    result: Floats


class LinearProblem(NamedTuple):
    """One variant of one subproblem."""

    rows: BatchRows
    form: StandardForm
    transform: OutputTransform
    start: Solutions
    """The previous variant's solution. It is valid only if `is_warm`."""
    is_warm: bool
    best: Solutions


@jit
def get_problem(
    problems: BatchProblems, rows: BatchRows, solutions: Solutions, variant: int, subproblem: int
) -> LinearProblem:
    """Return views of the arrays of one problem."""
    previous = _get_solution(problems, solutions, max(variant - 1, 0), subproblem)
    return LinearProblem(
        _slice_batch_rows(rows, problems.indptr[subproblem], problems.indptr[subproblem + 1]),
        layout.get_form(problems, variant, subproblem),
        problems.transform,
        previous,
        variant > 0 and previous.result[layout.IS_CERTIFIED] == 1,
        _get_solution(problems, solutions, variant, subproblem),
    )


@jit
def _slice_batch_rows(rows: BatchRows, start: int, stop: int) -> BatchRows:
    row_norms, column_norms, relative_errors = rows.error_model
    return BatchRows(
        slice_rows(rows.X, start, stop),
        LinearErrorModel(row_norms[start:stop], column_norms, relative_errors[start:stop]),
        rows.weights[start:stop],
    )


@jit
def _get_solution(problems: BatchProblems, solutions: Solutions, variant: int, subproblem: int) -> Solutions:
    width = problems.forms.width
    beta = solutions.beta[variant, problems.indptr[subproblem] * width : problems.indptr[subproblem + 1] * width]
    return Solutions(beta, solutions.w[variant, subproblem], solutions.result[variant, subproblem])


@jit
def compute_warm_beta(problem: LinearProblem) -> Floats:
    """Return a feasible β from `problem.start`."""
    beta, _, result = problem.start
    scale = compute_warm_start_scale(problem.form, beta, result[layout.SQUARED_W_NORM])
    return compute_warm_start(problem.form, beta, scale)


@jit
def add_candidate(
    problem: LinearProblem, proposed_beta: Floats, w: Floats, outputs: Floats, tol: float
) -> tuple[bool, float]:
    """Certify β and w, and store them in `problem.best` if they are of any use and better.

    Return whether they have converged, and the largest gap that a further candidate should aim for.
    """
    rows, form, transform, _, _, best = problem
    beta = restore_feasibility(form, proposed_beta, True)
    result = np.zeros(layout.RESULT_SIZE)
    target_gap = _certify_iterate(rows, form, transform, beta, w, outputs, tol, result)
    if not result[layout.IS_CERTIFIED]:  # with a large C, a slightly larger w removes tiny margin violations
        scale = find_best_scaling(form, build_linear_evaluation(w, outputs, rows.error_model), tol)
        if scale != 1:
            w = w.copy()
            for c in range(w.size):
                w[c] *= scale
            target_gap = _certify_iterate(rows, form, transform, beta, w, compute_outputs(rows.X, form, w), tol, result)
    primal = result[layout.PRIMAL]
    dual = result[layout.DUAL]
    best_gap = compute_relative_gap(best.result[layout.PRIMAL], best.result[layout.DUAL])
    candidate_count = np.fmax(best.result[layout.CANDIDATE_COUNT], 0.0) + 1  # a result starts as NaN
    if meets_tolerance(primal, dual, min(best_gap, max(MAX_START_GAP, tol))):
        copy_values(beta, best.beta)
        copy_values(w, best.w)
        copy_values(result, best.result)
    best.result[layout.CANDIDATE_COUNT] = candidate_count
    rounding = result[layout.ROUNDING]
    goal = compute_goal(primal, rounding, target_gap) if result[layout.IS_CERTIFIED] else tol
    return has_converged(primal, dual, rounding, tol, target_gap), goal


@jit
def _certify_iterate(
    rows: BatchRows,
    form: StandardForm,
    transform: OutputTransform,
    beta: Floats,
    w: Floats,
    outputs: Floats,
    tol: float,
    result: Floats,
) -> float:
    """Fill `result` for a feasible β and for w, which has these `outputs`. Return `compute_target_gap`."""
    X, error_model, _ = rows
    row_norms = error_model.row_norms
    coef = np.zeros(row_norms.size)
    dual_w = np.zeros(w.size)
    term_count = 0
    for row in range(coef.size):
        for k in range(row * form.width, (row + 1) * form.width):
            coef[row] += beta[k]
        if coef[row]:
            add_row(X, form, row * form.width, coef[row], dual_w)
            term_count += 1
    expansion = build_linear_evaluation(dual_w, compute_outputs(X, form, dual_w), error_model)
    expansion = add_expansion_errors(expansion, coef, GAMMA_1 * term_count, error_model)
    dual = compute_dual_bound(form, beta, expansion, row_norms)

    model = build_linear_evaluation(w, outputs, error_model)
    intervals = find_intercept_intervals(form, outputs, model.errors)
    intercepts = select_intercepts(intervals)
    w_error = GAMMA_1 * math.sqrt(model.squared_norm) if transform.is_divided else 0.0
    layout.write_bounds(
        form, dual, model, row_norms, intervals, intercepts, transform.target_offset, w_error, tol, result
    )
    squared_mismatch = 0.0
    for c in range(w.size):
        squared_mismatch += (w[c] - dual_w[c]) ** 2
    layout.write_diagnostics(form, beta, model, math.sqrt(squared_mismatch), row_norms, result)
    return compute_target_gap(form, beta, model.squared_norm, result[layout.B], row_norms)
