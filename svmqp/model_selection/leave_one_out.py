"""Leave-one-out cross-validation from one solution on all the rows.

`decremental` proposes a point for each fold, and `certificate.leave_one_out` proves what it can from that point. A fold
that is not proved gets no trial here, and the caller solves it in the general way.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from svmqp.certificate.intercepts import find_intercepts
from svmqp.certificate.leave_one_out import NO_ROW, EvaluatedPoint, bound_fold_gap, certify_fold, screen_labels
from svmqp.kernels.functions import resolve_gamma
from svmqp.kernels.gram import Gram
from svmqp.kernels.inputs import SharedProducts
from svmqp.kernels.rounding import bound_output_errors
from svmqp.kernels.storage import select_storage_format
from svmqp.model_selection.decremental import Tableau, build_tableau, trace_paths
from svmqp.model_selection.jobs import Fold, Hyperparameters, MetricScorer, RegularizationPath, Score, Trial
from svmqp.model_selection.metrics import METRICS, EvaluationTargets
from svmqp.models.multiclass import Scheme
from svmqp.problems.kinds import KINDS
from svmqp.problems.problem import Problem
from svmqp.problems.standard_form import StandardForm
from svmqp.solving.fit_result import FitResult, assemble_model
from svmqp.solving.multiclass import solve_variants
from svmqp.solving.options import SolverOptions
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Floats, Indices, Mask
from svmqp.utils.errors import InputError
from svmqp.utils.numba.jit import jit
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.deadline import Deadline
from svmqp.utils.summation import GAMMA_1

_FULL_SOLVE_TOL = 1e-9
"""Every fold inherits the gap of the solution on all the rows, so that one is solved more accurately."""
_GOAL_FACTOR = 1e3
"""A path continues until −βᵢ f(xᵢ) is this multiple of the initial gap, since the gap grows along the path."""
_MIN_RELATIVE_GOAL = 1e-2
"""The least such goal, as a fraction of the mean |β| of the support vectors."""
_MIN_NEIGHBOUR_COUNT = 128
_WORKING_SET_GROWTH = 2
_MAX_FOLDS_PER_CHUNK = 128
_TABLEAU_COPIES = 3
"""The peak memory of building a tableau, in multiples of its size."""
_ARRAYS_PER_CHUNK = 6
"""The peak memory of certifying a chunk of folds, in multiples of the size of its decision values."""


def supports_leave_one_out(hyperparameters: Hyperparameters, options: SolverOptions) -> bool:
    """Return whether each fold's problem is the full problem less one row, and the user left the solver open."""
    kernel, kind, C = hyperparameters
    is_row_separable = type(kind) in KINDS.values() and "nu" not in kind.parameters  # ν scales with the row count
    return is_row_separable and math.isfinite(C) and kernel.parameters.get("gamma") != "scale" and options.allows_batch


class _FoldBounds(NamedTuple):
    """What one primal-dual point proves about each of several folds."""

    values: Floats
    """f at the left-out row."""
    is_label_proved: Mask
    gaps: Floats
    """The relative duality gap, or infinity where the point does not determine the fold's decision value."""


class _PathEnds(NamedTuple):
    """The points at which several paths end, with one row for each."""

    betas: Floats
    """The multipliers of the tableau's variables."""
    intercepts: Floats
    outputs: Floats
    errors: Floats
    """One bound for the outputs of all the points."""


class _FoldPredictor:
    """Derives the folds of one binary or regression problem from its solution."""

    def __init__(self, problem: Problem, coef: Floats, cache_bytes: float, deadline: Deadline) -> None:
        form = problem.form
        gram = Gram(problem.kernel, select_storage_format(problem.X) if problem.kernel.has_formula else problem.X)
        beta = np.clip(form.split_coef(coef), form.lo, form.hi)
        coef = form.sum_by_row(beta)
        outputs, abs_sums = gram.compute_sums(coef)
        errors = bound_output_errors(gram.rounding_model, coef, abs_sums) + form.width * GAMMA_1 * abs_sums
        intercept = float(find_intercepts(form, outputs, errors)[0])
        max_abs_sums = gram.row_norms * gram.row_norms.sum()
        self._form = form
        self._gram = gram
        self._cache_bytes = cache_bytes
        self._deadline = deadline
        self._solution = EvaluatedPoint(beta, intercept, outputs, errors)
        self._gradient = form.repeat_by_variable(outputs + intercept) + form.ridge * beta - form.targets
        self._is_free = form.is_free(beta)
        self._entry_errors = bound_output_errors(gram.rounding_model, np.ones(len(gram)), max_abs_sums)
        """For each row of K, a bound on the sum of the errors of its entries."""

    def predict_left_out(self, rows: Indices, tol: float | None) -> tuple[Floats, Floats]:
        """Return f(xᵢ) on the fold of each of `rows`, or NaN where it is not proved, and the gap of that fold.

        Without a `tol`, only the sign of each value is proved, and the gaps are 0.
        """
        form = self._form
        solution = self._solution
        bound = bound_fold_gap(form, solution, self._gram.row_norms, NO_ROW)
        gaps = np.zeros(len(self._gram))
        if tol is None:
            is_screened = screen_labels(form, solution, self._gram.row_norms)
            mean_multiplier = np.abs(solution.beta).sum() / max(np.count_nonzero(solution.beta), 1)
            product_goal = max(_GOAL_FACTOR * bound.gap, _MIN_RELATIVE_GOAL * mean_multiplier)
        else:
            is_screened = (form.sum_by_row(np.abs(solution.beta)) == 0) & (bound.relative_gap <= tol)
            gaps[is_screened] = bound.relative_gap
            product_goal = 0.0
        values = np.where(is_screened, solution.outputs + solution.intercept, np.nan)

        for neighbour_count, batch_size in self._generate_working_set_sizes():
            pending = rows[np.isnan(values[rows])]
            for start in range(0, len(pending), batch_size):
                for chunk, bounds in self._solve_folds(
                    pending[start : start + batch_size], neighbour_count, product_goal
                ):
                    is_proved = bounds.is_label_proved if tol is None else bounds.gaps <= tol
                    values[chunk[is_proved]] = bounds.values[is_proved]
                    if tol is not None:
                        gaps[chunk[is_proved]] = bounds.gaps[is_proved]
        return values[rows], gaps[rows]

    def _generate_working_set_sizes(self) -> Iterator[tuple[int, int]]:
        """Yield a growing number of variables near the margin, with the number of folds that fit beside them."""
        variable_count = len(self._is_free)
        free_count = int(np.count_nonzero(self._is_free))
        max_size = math.isqrt(int(self._cache_bytes / (8 * _TABLEAU_COPIES)))
        max_neighbour_count = variable_count if variable_count <= max_size else 3 * max_size // 4
        if free_count > max_neighbour_count:
            return
        neighbour_count = 2 * free_count + _MIN_NEIGHBOUR_COUNT
        while neighbour_count < max_neighbour_count:
            yield neighbour_count, max_size - neighbour_count
            neighbour_count *= _WORKING_SET_GROWTH
        yield max_neighbour_count, max(max_size - max_neighbour_count, 1) if variable_count > max_size else max_size

    def _solve_folds(
        self, rows: Indices, neighbour_count: int, product_goal: float
    ) -> list[tuple[Indices, _FoldBounds]]:
        """Trace and certify the folds of `rows` on one tableau. Return the chunks that finish before the deadline."""
        if self._deadline.remaining <= 0:
            return []
        form = self._form
        beta = self._solution.beta
        removed_variables = rows * form.width + np.abs(beta).reshape(-1, form.width)[rows].argmax(axis=1)
        is_included = np.zeros(len(beta), bool)
        is_included[np.argsort(np.where(self._is_free, -1, np.abs(self._gradient)))[:neighbour_count]] = True
        is_included[removed_variables] = True
        variables = np.concatenate([np.flatnonzero(is_included & ~self._is_free), np.flatnonzero(self._is_free)])
        operand = self._gram.get_operand()[variables // form.width]
        try:
            tableau = build_tableau(form, variables, operand.compute_block(operand), beta, self._gradient)
        except np.linalg.LinAlgError:
            return []
        tableau_indices = np.zeros(len(beta), int)
        tableau_indices[variables] = np.arange(len(variables))

        bytes_per_fold = 8 * _ARRAYS_PER_CHUNK * len(beta) * threads.get_thread_count()
        chunk_size = max(min(int(self._cache_bytes / 2 / bytes_per_fold), _MAX_FOLDS_PER_CHUNK), 1)

        def solve_chunk(start: int) -> tuple[Indices, _FoldBounds] | None:
            if self._deadline.remaining <= 0:
                return None
            chunk = slice(start, start + chunk_size)
            betas, intercept_changes = trace_paths(
                tableau, form, tableau_indices[removed_variables[chunk]], product_goal
            )
            outputs, errors = self._evaluate_outputs(tableau, betas, chunk_size)
            ends = _PathEnds(betas, self._solution.intercept + intercept_changes, outputs, errors)
            return rows[chunk], _certify_paths(form, beta, variables, ends, self._gram.row_norms, rows[chunk])

        with threads.limit_threads(None if operand.is_thread_safe else 1):
            return list(filter(None, threads.parallel_map(solve_chunk, range(0, len(rows), chunk_size))))

    def _evaluate_outputs(self, tableau: Tableau, betas: Floats, tile_size: int) -> tuple[Floats, Floats]:
        """Return w·φ(x) on every row for each of `betas`, from the kernel itself, and one error bound for them all."""
        solution = self._solution
        operand = self._gram.get_operand()
        row_norms = self._gram.row_norms
        changes = betas - solution.beta[tableau.variables]
        is_changed = changes.any(axis=0)
        changes = changes[:, is_changed]
        changed_rows = tableau.variables[is_changed] // self._form.width
        outputs = np.tile(solution.outputs, (len(betas), 1))
        for start in range(0, len(changed_rows), tile_size):
            tile = slice(start, start + tile_size)
            outputs += changes[:, tile] @ operand[changed_rows[tile]].compute_block(operand)

        # The summation bound holds for any order, so it does not matter how BLAS evaluates the products.
        abs_changes = np.abs(changes)
        entry_errors = self._form.width * abs_changes.max(initial=0) * self._entry_errors
        abs_sums = np.abs(solution.outputs) + (abs_changes @ row_norms[changed_rows]).max() * row_norms + entry_errors
        return outputs, solution.errors + entry_errors + (len(changed_rows) + 2) * GAMMA_1 * abs_sums


@jit
def _certify_paths(
    form: StandardForm,
    full_beta: Floats,
    variables: Indices,
    paths: _PathEnds,
    row_norms: Floats,
    rows: Indices,
) -> _FoldBounds:
    """Certify the folds of `rows`, whose multipliers differ from `full_beta` only on `variables`."""
    values = np.empty(rows.size)
    is_label_proved = np.empty(rows.size, np.bool_)
    gaps = np.empty(rows.size)
    beta = full_beta.copy()
    for fold in range(rows.size):
        for k in range(variables.size):
            beta[variables[k]] = paths.betas[fold, k]
        point = EvaluatedPoint(beta, paths.intercepts[fold], paths.outputs[fold], paths.errors)
        values[fold], is_label_proved[fold], gaps[fold] = certify_fold(form, point, row_norms, rows[fold])
    return _FoldBounds(values, is_label_proved, gaps)


@dataclass(frozen=True, eq=False)
class LeaveOneOutFolds(Fold):
    """All the leave-one-out folds of a training set. The scorer holds every row, and trial i leaves out row i."""

    scorer: MetricScorer
    is_eligible: Mask
    """The rows whose fold has the same preprocessing as the whole training set."""

    @staticmethod
    def supports_scorer(scorer: MetricScorer) -> bool:
        """Return whether every metric has a value on a single row."""
        names = [scorer.metrics] if isinstance(scorer.metrics, str) else scorer.metrics.values()
        return not any(name == "r2" or METRICS[name].uses_decision_values for name in names)

    def evaluate_path(
        self, path: RegularizationPath, options: SolverOptions, products: SharedProducts | None
    ) -> list[Trial]:
        """Return a trial for each candidate and each fold that is proved."""
        deadline = Deadline(options.time_limit)
        trials: list[Trial] = []
        with suppress(InputError, threads.Cancelled), threads.serial_blas:  # the general path reports any error
            base = self.training_set.with_kernel(resolve_gamma(path.kernel, self.training_set.X), products)
            if base.definiteness.is_conditional or base.definiteness.is_indefinite:
                return []
            result = solve_variants(base, path.variants, replace(options, tol=min(options.tol, _FULL_SOLVE_TOL)), None)
            for variant in np.flatnonzero(result.gaps <= options.tol).tolist():
                training_set = base.with_variant(*path.variants[variant])
                rows, values, gaps = self._predict_folds(
                    training_set, result.get_fit_result(variant), options, deadline
                )
                scores = self._score_rows(rows, self.scorer.convert_to_predictions(training_set, values))
                gaps = np.maximum(gaps, result.gaps[variant])
                for candidate in path.candidates[variant]:
                    trials += (
                        Trial(candidate, row, [score], gap)
                        for row, score, gap in zip(rows.tolist(), scores, gaps.tolist(), strict=True)
                    )
        fit_seconds = deadline.elapsed / max(len(trials), 1)
        return [Trial(each.candidate, each.fold, each.scores, each.gap, None, fit_seconds) for each in trials]

    def _predict_folds(
        self, training_set: TrainingSet, fit_result: FitResult, options: SolverOptions, deadline: Deadline
    ) -> tuple[Indices, Floats, Floats]:
        """Return the rows whose folds are proved, their decision values by subproblem, and their gaps."""
        assert options.cache_mb is not None
        subproblems = training_set.subproblems
        cache_bytes = options.cache_mb * 2**20
        is_proved = self.is_eligible.copy()
        if training_set.classes is not None:  # a fold that loses a class has different subproblems
            class_sizes = np.bincount(training_set.y[training_set.row_weights > 0], minlength=len(training_set.classes))
            is_proved &= class_sizes[training_set.y] > 1
        if len(subproblems) < len(subproblems.class_pairs) or 8 * len(subproblems) * len(is_proved) > cache_bytes:
            return np.empty(0, int), np.empty((len(subproblems.class_pairs), 0)), np.empty(0)
        is_voting = training_set.scheme == Scheme.ONE_VS_ONE and not self.scorer.break_ties
        needs_only_signs = training_set.classes is not None and (training_set.scheme == Scheme.SINGLE or is_voting)

        # A subproblem that does not contain the left-out row is the same as on all the rows.
        values = assemble_model(training_set, fit_result).compute_decision_values(self.scorer.rows).T
        gaps = np.zeros(len(is_proved))
        tol = None if needs_only_signs else options.tol
        for index in range(len(subproblems)):
            problem, problem_rows = training_set.build_subproblem(index)
            predictor = _FoldPredictor(problem, fit_result.beta[subproblems.get_slice(index)], cache_bytes, deadline)
            selected = np.flatnonzero(is_proved[problem_rows])
            rows = problem_rows[selected]
            values[index, rows], subproblem_gaps = predictor.predict_left_out(selected, tol)
            gaps[rows] = np.maximum(gaps[rows], subproblem_gaps)
            is_proved[rows] = ~np.isnan(values[index, rows])
        rows = np.flatnonzero(is_proved)
        return rows, np.ascontiguousarray(values[:, rows]), gaps[rows]

    def _score_rows(self, rows: Indices, predictions: np.ndarray) -> list[Score]:
        """Return the score of each row as a test set of its own. Rows with equal targets are scored together."""
        (targets,) = self.scorer.targets
        scores = np.empty(len(rows), object)
        for y in np.unique(targets.y[rows]):
            selected = np.flatnonzero(targets.y[rows] == y)
            row_targets = EvaluationTargets(np.array([y]), np.ones(1), targets.class_count, targets.positive_index)
            scores[selected] = self.scorer.score_outputs(row_targets, predictions[selected, None], np.empty(0))
        return scores.tolist()
