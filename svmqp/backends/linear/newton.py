"""The `newton` backend. It runs the steps of `newton_iteration`, and gives their large products to all cores."""

from collections.abc import Generator, Iterator

import numpy as np
import scipy.sparse as sp

from svmqp.backends.base import Backend, Task
from svmqp.backends.initial_point import compute_initial_beta
from svmqp.backends.linear import newton_iteration
from svmqp.backends.linear.hessian import (
    Hessian,
    count_update_parts,
    estimate_factorization_flops,
    update_hessian_in_parallel,
)
from svmqp.backends.linear.newton_iteration import NewtonVariables
from svmqp.backends.linear.newton_subproblem import FINISHED, NEEDS_HESSIAN, PAUSED
from svmqp.backends.linear.rows import RowMatrix, compute_group_intercepts
from svmqp.certificate.result import Candidate
from svmqp.problems.presolve import PresolvedProblem
from svmqp.utils.arrays import Floats, Indices, as_readonly
from svmqp.utils.matrix_ops import combine_rows, drop_empty_columns, multiply_rows
from svmqp.utils.parallel.threads import serial_blas

_MAX_HESSIAN_ORDER = 2000
_MAX_READS_PER_CALL = 1e8
"""The work between two checks of the deadline."""


class Newton(Backend):
    """Newton's method on the primal, for the linear kernel: a step costs one pass and the rows near the margin."""

    kinds = None
    needs_intercept = False
    linear_only = True
    polishes = True
    interruptible = True

    def memory(self, problem: PresolvedProblem) -> float:
        order = min(problem.X.shape[1], _MAX_HESSIAN_ORDER)
        variable_count = len(problem.form.targets)
        return 8 * ((2 + count_update_parts(variable_count, order)) * order**2 + 20 * variable_count)

    def candidates(self, task: Task) -> Generator[Candidate]:
        with serial_blas:
            yield from _Solver(task).generate_candidates()


class _Solver:
    """One run of Newton's method, on the columns of X that are not empty."""

    def __init__(self, task: Task) -> None:
        problem = task.problem
        self._task = task
        self._form = problem.form
        self._X = problem.X
        self._used_columns: Indices | slice = slice(None)
        if sp.issparse(problem.X):
            self._X, self._used_columns = drop_empty_columns(problem.X)
        self._rows = RowMatrix.from_matrix(self._X)
        order = self._X.shape[1] + len(self._form.totals)
        can_factor = order <= _MAX_HESSIAN_ORDER and task.has_time_for(
            operations=4 * estimate_factorization_flops(self._X)
        )
        self._hessian = Hessian.allocate(order if can_factor else 0, len(self._form.targets))
        self._state = newton_iteration.create_state()
        self._variables = self._start_iterations()
        self._w: Floats = self._variables.iterate.model[: self._X.shape[1]]

    def generate_candidates(self) -> Iterator[Candidate]:
        task = self._task
        state = self._state
        while not state.is_stopped and task.clock.remaining > 0:
            yield from self._solve_subproblem()
            if task.clock.remaining <= 0:
                break
            outputs = multiply_rows(self._X, self._w)
            is_converged = newton_iteration.finish_subproblem(self._form, self._variables, outputs, state, task.goal)
            task.show_gap(state.gap)
            if is_converged:
                yield self._build_candidate("converged")
        yield self._build_candidate("stopped")

    def _start_iterations(self) -> NewtonVariables:
        task = self._task
        problem = task.problem
        form = self._form
        beta: Floats = np.zeros(len(form.targets))
        model: Floats = np.zeros(self._X.shape[1] + len(form.totals))
        outputs: Floats = np.zeros(len(problem))
        if task.start is not None and task.start.any():
            beta = compute_initial_beta(task)
            w = combine_rows(self._X, form.sum_by_row(task.start * form.signs))
            outputs = multiply_rows(self._X, w)
            model = np.append(w, compute_group_intercepts(form, outputs))
        costs = as_readonly(np.ones(len(problem))) if problem.is_hard else problem.costs
        return newton_iteration.start_iterations(
            self._rows, form, costs, problem.gram.row_norms, beta, model, outputs, self._state
        )

    def _solve_subproblem(self) -> Iterator[Candidate]:
        """Minimise the smoothed primal. Yield the iterate after each step if the task asks for that."""
        task = self._task
        form = self._form
        hessian = self._hessian
        state = self._state
        subproblem = newton_iteration.start_subproblem(form, hessian, self._variables, state)
        max_reads = 0.0 if task.detailed else _MAX_READS_PER_CALL
        status = PAUSED
        while status != FINISHED and task.clock.remaining > 0:
            status = newton_iteration.continue_subproblem(
                self._rows, form, hessian, subproblem, self._variables, state, task.goal, max_reads
            )
            if status == NEEDS_HESSIAN:
                update_hessian_in_parallel(hessian, self._rows, form, subproblem.active, subproblem.hessian_weights)
            task.counters["newton_steps"] = int(state.steps)
            task.counters["conjugate_gradients"] = int(self._variables.iterate.cg_counts[1])
            if task.detailed:
                yield self._build_candidate("not finished")

    def _build_candidate(self, claim: str) -> Candidate:
        w = np.zeros(self._task.problem.X.shape[1])
        w[self._used_columns] = self._w
        return Candidate(beta=self._variables.beta, w=w, claim=claim)
