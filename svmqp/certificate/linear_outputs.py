"""Evaluation of an explicit w on the training rows, with bounds on the rounding errors of its outputs and its norm."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from svmqp.certificate.bounds import ModelEvaluation, Offset
from svmqp.kernels import double_double
from svmqp.kernels.rounding import count_row_terms
from svmqp.problems.presolve import PresolvedProblem
from svmqp.utils.arrays import Floats, Matrix, compute_mean_row_nnz, to_dense
from svmqp.utils.matrix_ops import combine_rows, compute_column_norms, multiply_rows
from svmqp.utils.numba.jit import jit
from svmqp.utils.summation import GAMMA_1, compute_compensated_dot, two_sum


class LinearErrorModel(NamedTuple):
    """The rounding error model of products with the rows. The norms may be overestimates."""

    row_norms: Floats
    column_norms: Floats
    relative_errors: Floats
    """For each row, the error of x·w relative to Σ_k |x_k w_k|."""


@jit
def build_linear_evaluation(w: Floats, outputs: Floats, error_model: LinearErrorModel) -> ModelEvaluation:
    """Return the evaluation of w, whose computed products with the rows are `outputs`."""
    squared_norm, low, error = compute_compensated_dot(w, w)
    # Two bounds on Σ_k |x_ik w_k|: one from the row suits sparse rows, and one from the columns suits unscaled ones.
    norm = math.sqrt(squared_norm)
    from_columns = 0.0
    for k in range(w.size):
        from_columns += error_model.column_norms[k] * abs(w[k])
    errors = np.empty(outputs.size)
    for i in range(outputs.size):
        errors[i] = error_model.relative_errors[i] * min(error_model.row_norms[i] * norm, from_columns)
    return ModelEvaluation(w, outputs, errors, squared_norm, abs(low) + error)


@jit
def add_expansion_errors(
    evaluation: ModelEvaluation, coef: Floats, relative_error: float, error_model: LinearErrorModel
) -> ModelEvaluation:
    """Widen the evaluation of a computed w = Σ coef_i x_i to the exact sum. Each term has this `relative_error`."""
    w = evaluation.weights
    row_norms, column_norms, _ = error_model
    squared_coef_norm = weighted_l1_norm = 0.0
    for i in range(coef.size):
        squared_coef_norm += coef[i] ** 2
        weighted_l1_norm += abs(coef[i]) * row_norms[i]
    # Two bounds on the error in w: one on its norm, and one for each column.
    norm = math.sqrt(evaluation.squared_norm)
    w_error = relative_error * weighted_l1_norm + GAMMA_1 * norm
    squared_norm_error = output_error = 0.0
    for k in range(w.size):
        column_error = relative_error * math.sqrt(squared_coef_norm) * column_norms[k] + GAMMA_1 * abs(w[k])
        squared_norm_error += column_error * (2 * abs(w[k]) + column_error)
        output_error += column_error * column_norms[k]
    squared_norm_error = evaluation.squared_norm_error + min(squared_norm_error, w_error * (2 * norm + w_error))
    errors = np.empty(coef.size)
    for i in range(coef.size):
        errors[i] = evaluation.errors[i] + min(w_error * row_norms[i], output_error)
    return ModelEvaluation(w, evaluation.outputs, errors, evaluation.squared_norm, squared_norm_error)


class LinearEvaluator:
    """Evaluates an explicit w on the centred rows."""

    def __init__(self, problem: PresolvedProblem) -> None:
        self._gram = problem.gram
        self._X = problem.X
        self._target_offset = problem.offset
        self._centred_columns = np.flatnonzero(self._gram.centre)
        self.centre_norm = math.hypot(*self._gram.centre[self._centred_columns].tolist())

    def evaluate_model(self, w: Floats, is_extended: bool = False) -> ModelEvaluation:
        w = np.array(w)
        if not is_extended:
            return build_linear_evaluation(w, multiply_rows(self._X, w), self._error_model)
        outputs = self._compute_extended_matvec(w, is_transposed=False)
        relative_error = double_double.bound_sum_error(2 * float(self._term_counts.max()))
        error_model = self._error_model._replace(relative_errors=np.full(len(outputs), relative_error))
        evaluation = build_linear_evaluation(w, outputs, error_model)
        return evaluation._replace(errors=evaluation.errors + GAMMA_1 * np.abs(outputs))

    def evaluate_multipliers(self, coef: Floats, is_extended: bool = False) -> ModelEvaluation:
        """Evaluate the exact w = Σ coef_i x_i. That sum can cancel badly, which the error bounds cover."""
        term_count = int(np.count_nonzero(coef)) + 1  # centring rounds each x once
        if is_extended:
            w = self._compute_extended_matvec(coef, is_transposed=True)
            relative_error = double_double.bound_sum_error(2 * term_count)
        else:
            w = combine_rows(self._X, coef)
            relative_error = GAMMA_1 * term_count
        evaluation = self.evaluate_model(w, is_extended)
        return add_expansion_errors(evaluation, np.array(coef, float), relative_error, self._error_model)

    def bound_weight_rounding(self, evaluation: ModelEvaluation) -> tuple[float, Floats]:
        """Bound the change in w from rounding each entry once, and the change in each output per unit of that."""
        norm = math.sqrt(evaluation.squared_norm)
        if norm == 0:
            return 0.0, self._gram.row_norms
        abs_w = np.abs(evaluation.weights)
        row_norms = np.minimum(self._gram.row_norms, self._error_model.column_norms @ abs_w / norm)
        return GAMMA_1 * norm, row_norms + np.abs(self._gram.centre) @ abs_w / norm  # w acts on the uncentred rows

    def compute_centre_output(self, w: Floats) -> float:
        """Return w·centre, which turns the centred outputs into the user's."""
        return float(self._gram.centre[self._centred_columns] @ w[self._centred_columns])

    def compute_offset(self, w: Floats) -> Offset:
        """Return the targets' offset minus w·centre."""
        columns = self._centred_columns
        if not columns.size:
            return Offset(self._target_offset, 0.0, 0.0)
        centre = np.append(-self._gram.centre[columns], self._target_offset)
        return Offset(*compute_compensated_dot(centre, np.append(w[columns], 1.0)))

    def estimate_pass_columns(self, coef: Floats) -> float:
        return 0.0

    def estimate_extended_seconds(self, weights: Floats) -> float:
        """Estimate the time of one evaluation in extended precision."""
        return 5e-9 * len(self._gram) * compute_mean_row_nnz(self._X)

    def _compute_extended_matvec(self, vector: Floats, is_transposed: bool) -> Floats:
        """Multiply by the exactly centred rows, with compensated sums."""
        sums = np.zeros((2, self._X.shape[1 if is_transposed else 0]))
        double_double.add_matvec(self._X, vector, sums, is_transposed)
        if self._centred_columns.size:
            double_double.add_matvec(self._centring_errors, vector, sums, is_transposed)
        return sums[0] + sums[1]

    @cached_property
    def _error_model(self) -> LinearErrorModel:
        return LinearErrorModel(self._gram.row_norms, compute_column_norms(self._X), GAMMA_1 * self._term_counts)

    @cached_property
    def _term_counts(self) -> Floats:
        """The operations that one term of x·w passes through, of which centring is one."""
        return count_row_terms(self._X) + min(self._centred_columns.size, 1)

    @cached_property
    def _centring_errors(self) -> Matrix:
        """The exact centred rows minus the stored ones."""
        columns = self._centred_columns
        two_sum_of_arrays = two_sum.py_func  # type: ignore[attr-defined]
        errors = sp.csr_array(two_sum_of_arrays(to_dense(self._gram.raw[:, columns]), -self._gram.centre[columns])[1])
        return sp.csr_array((errors.data, columns[errors.indices], errors.indptr), self._X.shape)
