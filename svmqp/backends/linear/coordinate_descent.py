"""The `coordinate` backend. It runs the steps of `coordinate_iteration`, and computes X @ w on all cores."""

from collections.abc import Iterator

from svmqp.backends.base import Backend, Task
from svmqp.backends.initial_point import compute_initial_beta
from svmqp.backends.linear.coordinate_iteration import (
    CoordinateRows,
    CoordinateState,
    CoordinateVariables,
    create_state,
    extract_w,
    finish_iteration,
    run_passes,
    start_iterations,
)
from svmqp.backends.linear.rows import RowMatrix
from svmqp.certificate.result import Candidate
from svmqp.problems.standard_form import restore_feasibility
from svmqp.utils.arrays import Floats
from svmqp.utils.matrix_ops import multiply_rows
from svmqp.utils.parallel.threads import serial_blas

_APPROXIMATION_PASSES = 2


class Coordinate(Backend):
    """Dual coordinate descent with shrinking, for the linear kernel on text or with a small C."""

    kinds = None
    needs_intercept = False
    linear_only = True
    polishes = True
    interruptible = True

    max_smo_support_count = 0.0
    """`auto` sets this. Well below so many support vectors, it stops when convergence slows, since SMO is faster."""

    def candidates(self, task: Task) -> Iterator[Candidate]:
        problem = task.problem
        form = problem.form
        with serial_blas:
            state = create_state(self.max_smo_support_count)
            rows, variables = _start_from_task(task, state)
            w = extract_w(rows, variables)
            while not state.is_stopped and task.clock.remaining > 0:
                run_passes(rows, form, variables, state)
                task.counters["values_read"] = task.counters.get("values_read", 0) + int(state.read_count)
                w = extract_w(rows, variables)
                outputs = multiply_rows(problem.X, w)
                is_converged = finish_iteration(rows, form, variables, w, outputs, state, task.goal)
                task.show_gap(state.gap)
                if is_converged or task.detailed:
                    yield Candidate(beta=variables.beta, w=w, claim="converged" if is_converged else "not finished")
            yield Candidate(beta=variables.beta, w=w, claim="stopped")


def compute_approximate_alpha(task: Task) -> Floats:
    """Return feasible multipliers after a few passes, which leave most rows that are far from the margin at zero."""
    form = task.problem.form
    state = create_state()
    rows, variables = _start_from_task(task, state)
    state.target_gap = 0.0
    state.max_reads = _APPROXIMATION_PASSES * task.problem.X.size
    run_passes(rows, form, variables, state)
    return form.signs * restore_feasibility(form, variables.beta, True)


def _start_from_task(task: Task, state: CoordinateState) -> tuple[CoordinateRows, CoordinateVariables]:
    problem = task.problem
    has_intercept = len(problem.form.totals) > 0
    rows = CoordinateRows.from_rows(RowMatrix.from_matrix(problem.X), problem.gram.row_norms, has_intercept)
    return rows, start_iterations(rows, problem.form, compute_initial_beta(task), state)
