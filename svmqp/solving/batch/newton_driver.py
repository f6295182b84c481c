"""The compiled driver for tall linear subproblems: `newton` proposes, and the certificate's own functions certify."""

import numpy as np

from svmqp.backends.linear import newton_iteration
from svmqp.backends.linear.hessian import Hessian
from svmqp.backends.linear.newton_iteration import NewtonState, NewtonVariables
from svmqp.backends.linear.newton_subproblem import NEEDS_HESSIAN, PAUSED
from svmqp.backends.linear.rows import compute_outputs
from svmqp.solving.batch import layout
from svmqp.solving.batch.layout import BatchProblems
from svmqp.solving.batch.linear_candidates import (
    BatchRows,
    LinearProblem,
    Solutions,
    add_candidate,
    compute_warm_beta,
    get_problem,
)
from svmqp.solving.polish import FACE_IDENTIFIED_GAP, REFINED_GAP
from svmqp.utils.arrays import Floats
from svmqp.utils.numba.indexing import copy_values
from svmqp.utils.numba.jit import jit

_MAX_STEPS = 300
"""The Newton steps of one problem, during which Ctrl-C must wait. A harder problem is solved individually."""
_MAX_REFINED_VALUES = 20_000
"""On so few values, going on to rounding accuracy costs a small fraction of the Python overhead of one fit."""


@jit
def solve_batch(
    problems: BatchProblems,
    rows: BatchRows,
    first_variant: int,
    stop_variant: int,
    tol: float,
    H: Hessian,
    state: NewtonState,
    solutions: Solutions,
) -> None:
    """Solve a range of variants of every subproblem, each warm-started from the previous one, into the solutions."""
    for subproblem in range(problems.indptr.size - 1):
        for variant in range(first_variant, stop_variant):
            _solve_problem(get_problem(problems, rows, solutions, variant, subproblem), H, state, tol)


@jit
def _start_iterations(problem: LinearProblem, state: NewtonState) -> NewtonVariables:
    rows, form, _, previous, is_warm, _ = problem
    X = rows.X
    beta: Floats = np.zeros(form.targets.size)
    model = np.zeros(X.feature_count + form.totals.size)
    outputs: Floats = np.zeros(X.starts.size)
    if is_warm:
        beta = compute_warm_beta(problem)
        copy_values(previous.w, model)
        copy_values(previous.result[layout.INTERCEPTS :], model[X.feature_count :])
        outputs = compute_outputs(X, form, model)
    row_norms = rows.error_model.row_norms
    return newton_iteration.start_iterations(X, form, rows.weights, row_norms, beta, model, outputs, state)


@jit
def _solve_problem(problem: LinearProblem, H: Hessian, state: NewtonState, tol: float) -> None:
    """Alternate between outer iterations and certification, and keep the best candidate if it is of any use."""
    X = problem.rows.X
    form = problem.form
    variables = _start_iterations(problem, state)
    H.outer_products.fill(0.0)
    H.weights[: form.targets.size].fill(0.0)
    w = variables.iterate.model[: X.feature_count]
    is_refined = tol <= FACE_IDENTIFIED_GAP and X.starts.size * X.feature_count <= _MAX_REFINED_VALUES
    goal = min(tol, REFINED_GAP) if is_refined else tol
    while not state.is_stopped:
        subproblem = newton_iteration.start_subproblem(form, H, variables, state)
        status = PAUSED
        while status == PAUSED:
            status = newton_iteration.continue_subproblem(X, form, H, subproblem, variables, state, goal, np.inf)
        outputs = compute_outputs(X, form, w)
        is_converged = newton_iteration.finish_subproblem(form, variables, outputs, state, goal)
        state.is_stopped |= status == NEEDS_HESSIAN or state.steps > _MAX_STEPS
        if not (is_converged or state.is_stopped):
            continue

        is_done, max_goal = add_candidate(problem, variables.beta, w, outputs, tol)
        if is_done:
            return
        goal = min(goal, max_goal)
