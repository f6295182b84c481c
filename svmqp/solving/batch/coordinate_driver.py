"""The compiled driver for subproblems on text: `coordinate` proposes, and the certificate's own functions certify."""

from svmqp.backends.initial_point import compute_cold_start
from svmqp.backends.linear import coordinate_iteration
from svmqp.backends.linear.coordinate_iteration import CoordinateRows, CoordinateState
from svmqp.backends.linear.rows import compute_outputs, slice_rows
from svmqp.solving.batch.layout import BatchProblems
from svmqp.solving.batch.linear_candidates import (
    BatchRows,
    LinearProblem,
    Solutions,
    add_candidate,
    compute_warm_beta,
    get_problem,
)
from svmqp.utils.numba.jit import jit

_MAX_READS = 500_000_000
"""The values that one problem may read, during which Ctrl-C must wait. A harder problem is solved individually."""


@jit
def solve_batch(
    problems: BatchProblems,
    rows: BatchRows,
    first_variant: int,
    stop_variant: int,
    tol: float,
    all_step_rows: CoordinateRows,
    state: CoordinateState,
    solutions: Solutions,
) -> None:
    """Solve a range of variants of every subproblem, each warm-started from the previous one, into the solutions."""
    X, squared_norms, constant = all_step_rows
    for subproblem in range(problems.indptr.size - 1):
        start = problems.indptr[subproblem]
        stop = problems.indptr[subproblem + 1]
        step_rows = CoordinateRows(slice_rows(X, start, stop), squared_norms[start:stop], constant)
        for variant in range(first_variant, stop_variant):
            _solve_problem(get_problem(problems, rows, solutions, variant, subproblem), step_rows, state, tol)


@jit
def _solve_problem(problem: LinearProblem, step_rows: CoordinateRows, state: CoordinateState, tol: float) -> None:
    """Alternate between outer iterations and certification, and keep the best candidate."""
    form = problem.form
    beta = compute_warm_beta(problem) if problem.is_warm else compute_cold_start(form, form.targets.copy())
    variables = coordinate_iteration.start_iterations(step_rows, form, beta, state)
    goal = tol
    read_count = 0
    while not state.is_stopped:
        coordinate_iteration.run_passes(step_rows, form, variables, state)
        w = coordinate_iteration.extract_w(step_rows, variables)
        outputs = compute_outputs(problem.rows.X, form, w)
        is_converged = coordinate_iteration.finish_iteration(step_rows, form, variables, w, outputs, state, goal)
        read_count += state.read_count
        state.is_stopped |= read_count > _MAX_READS
        if is_converged or state.is_stopped:
            is_done, max_goal = add_candidate(problem, beta, w, outputs, tol)
            if is_done:
                return
            goal = min(goal, max_goal)
