"""The batches that solve linear subproblems for w: by Newton's method, or by coordinate descent."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from svmqp.backends.auto import get_max_smo_support_count
from svmqp.backends.linear import coordinate_iteration, newton_iteration
from svmqp.backends.linear.coordinate_iteration import CoordinateRows
from svmqp.backends.linear.hessian import Hessian
from svmqp.backends.linear.rows import RowMatrix
from svmqp.certificate.linear_outputs import LinearErrorModel
from svmqp.kernels.rounding import count_row_terms
from svmqp.solving.batch import coordinate_driver, newton_driver
from svmqp.solving.batch.base import Batch
from svmqp.solving.batch.layout import BatchProblems
from svmqp.solving.batch.linear_candidates import BatchRows, Solutions
from svmqp.solving.fit_result import Variant
from svmqp.solving.options import SolverOptions
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Floats, Indices, Matrix, as_readonly
from svmqp.utils.matrix_ops import compute_column_norms, compute_squared_row_norms
from svmqp.utils.summation import GAMMA_1

_WORK_PER_VALUE = 10
"""Estimated nanoseconds of a whole solve for each unit of `TrainingSet.row_cost`."""
_MIN_COORDINATE_READS = 1_000_000
"""The work before a small problem can count as slow. It costs about as much as handing the problem over."""


type _Driver = Callable[[range, Solutions], None]


class LinearBatch(Batch):
    """Its weights are w, on the columns of `TrainingSet.prepared_rows`."""

    def __init__(self, training_set: TrainingSet, variants: Sequence[Variant], options: SolverOptions) -> None:
        super().__init__(training_set, variants, options)
        X = training_set.prepared_rows.X
        self._rows = RowMatrix.from_matrix(X)
        self._error_model = LinearErrorModel(
            np.sqrt(compute_squared_row_norms(X)), compute_column_norms(X), GAMMA_1 * count_row_terms(X)
        )
        self._w = np.zeros((len(variants), len(self._subproblems), X.shape[1]))

    def compute_model(self, variant: int) -> tuple[Floats, Floats]:
        return self._w[variant] / self._divisors[variant, :, None], self._compute_b(variant)

    def compute_outputs(self, X: Matrix, weights: Floats) -> Floats:
        X = self._append_constant(X)
        columns = self._training_set.prepared_rows.columns
        outputs = (X if columns is None else X[:, columns]) @ weights.reshape(-1, weights.shape[2]).T
        return outputs.reshape(-1, *weights.shape[:2]).transpose(1, 0, 2)

    def _compute_w(self, variant: int, coef: Floats) -> Matrix:
        return self._training_set.prepared_rows.expand_w(self.compute_model(variant)[0])

    def _estimate_work(self, sizes: Indices) -> Floats:
        return _WORK_PER_VALUE * sizes * self._training_set.row_cost

    def _solve_variants(
        self, problems: BatchProblems, subproblems: slice, ranges: Iterator[range], beta: Floats, results: Floats
    ) -> None:
        indptr = self._subproblems.indptr
        row_norms, column_norms, relative_errors = self._error_model
        rows = BatchRows(
            self._rows.select_rows(problems.rows),
            LinearErrorModel(row_norms[problems.rows], column_norms, relative_errors[problems.rows]),
            as_readonly(self._subproblems.weights[indptr[subproblems.start] : indptr[subproblems.stop]]),
        )
        form = problems.forms
        variable_beta = np.zeros((len(results), form.width * len(problems.rows)))
        solutions = Solutions(variable_beta, np.zeros(self._w[:, subproblems].shape), results)
        solve = self._create_driver(problems, rows)
        try:
            for variants in ranges:
                solve(variants, solutions)
        finally:
            beta[:] = form.sum_by_row(variable_beta.ravel()).reshape(beta.shape)
            self._w[:, subproblems] = solutions.w

    @abstractmethod
    def _create_driver(self, problems: BatchProblems, rows: BatchRows) -> _Driver:
        """Return the function that solves a range of the variants of these problems."""


class NewtonBatch(LinearBatch):
    """For many rows for each feature."""

    def _create_driver(self, problems: BatchProblems, rows: BatchRows) -> _Driver:
        max_size = problems.forms.width * int(np.diff(problems.indptr).max())
        hessian = Hessian.allocate(rows.X.feature_count + problems.group_count, max_size)
        state = newton_iteration.create_state()
        return lambda variants, solutions: newton_driver.solve_batch(
            problems, rows, variants.start, variants.stop, self._tol, hessian, state, solutions
        )


class CoordinateBatch(LinearBatch):
    """For text."""

    def _create_driver(self, problems: BatchProblems, rows: BatchRows) -> _Driver:
        step_rows = CoordinateRows.from_rows(rows.X, rows.error_model.row_norms, problems.group_count > 0)
        training_set = self._training_set
        max_support_count = get_max_smo_support_count(
            training_set.prepared_rows.X, int(self._subproblems.sizes.max()), training_set.kind, training_set.has_ridge
        )
        state = coordinate_iteration.create_state(max_support_count, _MIN_COORDINATE_READS)
        return lambda variants, solutions: coordinate_driver.solve_batch(
            problems, rows, variants.start, variants.stop, self._tol, step_rows, state, solutions
        )
