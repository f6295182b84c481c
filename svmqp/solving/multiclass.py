"""Training a model with any number of subproblems: small ones in the compiled batch, and the rest with the driver."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from svmqp.backends.initial_point import MAX_START_GAP
from svmqp.backends.smo import SMO
from svmqp.certificate.result import describe_pair
from svmqp.kernels.functions import Linear, Polynomial
from svmqp.models.model import Model
from svmqp.problems.kinds import as_kind
from svmqp.problems.problem import validate_training_data
from svmqp.solving import messages
from svmqp.solving.api import run_driver
from svmqp.solving.batch import Batch, select_batch_class
from svmqp.solving.batch.linear import CoordinateBatch
from svmqp.solving.driver import MAX_UNCHECKED_BYTES, Driver
from svmqp.solving.fit_result import FitResult, PathResult, SubproblemSolution, Variant, assemble_model
from svmqp.solving.options import SolverOptions
from svmqp.solving.solution import Solution, Status
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Floats, Matrix
from svmqp.utils.errors import InputError
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.deadline import Deadline
from svmqp.utils.resources import get_available_bytes

_IMPLICIT_LINEAR = Polynomial(degree=1, gamma=1.0, coef0=0.0)
"""The linear kernel, in a form for which the driver computes no w."""
_MAX_TABLE_ENTRIES = 2e7
"""In the dense table of coefficients with which a batch predicts for all its variants at once."""
_MIN_TIME_SLICE = 1e-3


class TimeLimitError(InputError):
    """The time limit expired before some subproblem had any solution, so there is no model."""


def build_training_set(
    X: Any,
    y: Any = None,
    *,
    kind: Any = "svc",
    C: float | None = None,
    kernel: Any = Linear(),  # noqa: B008  # immutable
    sample_weight: Any = None,
    class_weight: Mapping[Any, float] | str | None = None,
    intercept: bool = True,
) -> TrainingSet:
    """Validate the arguments of `Problem`, allowing any number of classes. `kind` carries its own ε or ν."""
    kind = as_kind(kind)
    data = validate_training_data(X, y, kind, kernel, sample_weight, class_weight, is_multiclass=True)
    return TrainingSet(**data._asdict(), kind=kind, C=C, intercept=intercept)


def train_model(
    training_set: TrainingSet, backend: Any = "auto", tol: float = 1e-6, time_limit: float | None = None
) -> Model:
    """Return the best model found, with its certificate, even if its gap exceeds `tol`."""
    return assemble_model(training_set, solve_subproblems(training_set, SolverOptions(backend, tol, time_limit)))


def solve_subproblems(training_set: TrainingSet, options: SolverOptions) -> FitResult:
    """Solve every subproblem. Raise InputError if one of them ends without a model."""
    solver = _VariantSolver(training_set, [training_set], options)
    with threads.limit_threads(options.threads), threads.serial_blas if options.allows_batch else nullcontext():
        solver.run_batch()
        return solver.get_fit_result(0)


def solve_variants(
    training_set: TrainingSet, variants: Sequence[Variant], options: SolverOptions, new_rows: Matrix | None
) -> PathResult:
    """Solve each variant, warm-started from the previous one, and compute its decision values at `new_rows`.

    An invalid or unsolved variant gets an entry in `PathResult.errors`, and does not affect the others. The time limit
    applies to all variants together. After a timeout or a cancellation, the finished variants are still returned.
    """
    errors: list[InputError | None] = [None] * len(variants)
    valid_sets: dict[int, TrainingSet] = {}
    for index, (kind, C) in enumerate(variants):
        try:
            valid_sets[index] = training_set.with_variant(kind, C)
        except InputError as error:
            errors[index] = error
    valid_indices = list(valid_sets)

    solver = _VariantSolver(training_set, list(valid_sets.values()), options)
    with suppress(threads.Cancelled):
        solver.run_batch()
    valid_gaps, valid_errors = solver.finish_variants()
    gaps = np.full(len(variants), np.nan)
    gaps[valid_indices] = valid_gaps
    for index, valid_error in zip(valid_indices, valid_errors, strict=True):
        errors[index] = valid_error

    row_count = 0 if new_rows is None else new_rows.shape[0]
    values = np.full((len(variants), row_count, len(training_set.subproblems)), np.nan)
    solved = np.flatnonzero(~np.isnan(valid_gaps)).tolist()
    if new_rows is not None and solved:
        with threads.shield_from_cancellation():
            values[[valid_indices[each] for each in solved]] = solver.compute_decision_values(solved, new_rows)
    return PathResult(values, gaps, errors, lambda index: solver.get_fit_result(valid_indices.index(index)))


class _VariantSolver:
    """Solves valid variants of a training set: first all in one batch, if that suits, and then each as needed."""

    def __init__(self, base: TrainingSet, training_sets: Sequence[TrainingSet], options: SolverOptions) -> None:
        self._base = base
        self._training_sets = training_sets
        self._options = options
        self._deadline = Deadline(options.time_limit)
        self._sequential = _SequentialSolver(options, self._deadline)
        self._batch: Batch | None = None
        self._results: dict[int, FitResult] = {}

    def run_batch(self) -> None:
        variants = [(training_set.kind, training_set.effective_C) for training_set in self._training_sets]
        if (batch_class := select_batch_class(self._base, variants, self._options)) is not None:
            self._batch = batch_class(self._base, variants, self._options)
            self._sequential.has_run_coordinate = batch_class is CoordinateBatch
            self._batch.solve(self._deadline)

    def finish_variants(self) -> tuple[Floats, list[InputError | None]]:
        """Solve what the batch did not certify. Return each variant's largest gap, or NaN and an error."""
        gaps = np.full(len(self._training_sets), np.nan)
        errors: list[InputError | None] = [None] * len(gaps)
        if self._batch is not None:
            batch_gaps = self._batch.gaps.max(axis=1)
            gaps = np.where(batch_gaps <= self._options.tol, batch_gaps, np.nan)
        for variant in np.flatnonzero(np.isnan(gaps)).tolist():
            try:
                if self._deadline.remaining <= 0:
                    raise TimeLimitError(f"The time limit of {self._deadline.limit:g} s expired before this fit began.")
                gaps[variant] = self.get_fit_result(variant).certificates.gaps.max()
            except InputError as error:
                errors[variant] = error
            except threads.Cancelled:
                errors[variant] = InputError("The fit was cancelled.")
        self._sequential.clear_state()
        return gaps, errors

    def get_fit_result(self, variant: int) -> FitResult:
        """Return a variant's result, solving its remaining subproblems on the first call."""
        if variant not in self._results:
            if self._batch is None:
                self._results[variant] = self._solve_without_batch(self._training_sets[variant])
            else:
                self._results[variant] = self._finish_batch(self._batch, variant)
        return self._results[variant]

    def compute_decision_values(self, variants: list[int], X: Matrix) -> Floats:
        """Return the decision values of solved variants, as variants × rows × subproblems."""
        subproblems = self._base.subproblems
        values = np.empty((len(variants), X.shape[0], len(subproblems)))
        fits_table = len(variants) * len(subproblems) * len(self._base.y) <= _MAX_TABLE_ENTRIES
        batch = self._batch if fits_table else None
        expansions: dict[int, tuple[Floats, Floats]] = {}
        for index, variant in enumerate(variants):
            result = self._results.get(variant)
            if batch is not None and result is None:
                expansions[index] = batch.compute_model(variant)
            elif batch is not None and result is not None and result.w is None:
                expansions[index] = result.coef, result.b
            else:
                model = assemble_model(self._training_sets[variant], self.get_fit_result(variant))
                values[index] = model.compute_decision_values(X)[:, subproblems.pair_indices]
        if batch is not None and expansions:  # these share one evaluation of the kernel
            weights = np.array([weights for weights, _ in expansions.values()])
            b = np.array([b for _, b in expansions.values()])
            values[list(expansions)] = batch.compute_outputs(X, weights) + b[:, None]
        return values

    def _finish_batch(self, batch: Batch, variant: int) -> FitResult:
        training_set = self._training_sets[variant]
        gaps = batch.gaps[variant]
        uncertified = np.flatnonzero(gaps > self._options.tol).tolist()
        for index in uncertified:
            beta = batch.beta[variant, training_set.subproblems.get_slice(index)]
            self._sequential.propose_start(index, beta, gaps[index])
        return batch.build_fit_result(variant, self._sequential.solve(training_set, uncertified))

    def _solve_without_batch(self, training_set: TrainingSet) -> FitResult:
        indices = list(range(len(training_set.subproblems)))
        if training_set.omits_w and self._options.allows_batch:
            solutions = self._sequential.solve(training_set.with_kernel(_IMPLICIT_LINEAR), indices)
            if all(solution.status != Status.INACCURATE for solution in solutions.values()):
                return FitResult.from_solutions(solutions)
            self._sequential.clear_state()
        return FitResult.from_solutions(self._sequential.solve(training_set, indices))


class _SequentialSolver:
    """Solves subproblems with one `Driver` each. A later call for the same rows starts from the earlier solutions."""

    def __init__(self, options: SolverOptions, deadline: Deadline) -> None:
        self._options = options
        self._deadline = deadline
        self.has_run_coordinate = False
        """See `Auto.has_run_coordinate`."""
        self._starts: dict[int, Floats] = {}
        self._previous_driver: Driver | None = None
        """It is kept only if there is one subproblem, for its presolved rows and its kernel cache."""

    def propose_start(self, index: int, beta: Floats, gap: float) -> None:
        """Start a subproblem from `beta`, if it has no earlier solution or `gap` is small."""
        if beta.any() and (index not in self._starts or gap < MAX_START_GAP):
            self._starts[index] = beta

    def clear_state(self) -> None:
        self._starts = {}
        self._previous_driver = None

    def solve(self, training_set: TrainingSet, indices: list[int]) -> dict[int, SubproblemSolution]:
        """Solve these subproblems. Raise InputError if one of them ends without a model.

        Each first gets an equal share of the remaining time. Those that timed out then share what is left of it.
        """
        solutions: dict[int, SubproblemSolution] = {}
        if indices:
            self._run_pass(training_set, indices, solutions)
        timed_out = [i for i in indices if i not in solutions or solutions[i].status == Status.TIME_LIMIT]
        if timed_out and len(indices) > 1 and self._deadline.remaining > 0:
            self._run_pass(training_set, timed_out, solutions)
        for index in indices:
            if index not in solutions:
                subject = _describe_subproblem(training_set, index)
                limit = self._deadline.limit
                raise TimeLimitError(f"The time limit of {limit:g} s expired before there was a model{subject}.")
        return solutions

    def _run_pass(
        self, training_set: TrainingSet, indices: list[int], solutions: dict[int, SubproblemSolution]
    ) -> None:
        """Solve each subproblem once, and store its solution in `solutions` unless an earlier one is better."""
        options = self._driver_options
        unstarted = set(indices)

        def solve_one(index: int) -> None:
            sliced_options = options
            if options.time_limit is not None:
                time_slice = max(self._deadline.remaining / len(unstarted), _MIN_TIME_SLICE)
                sliced_options = replace(options, time_limit=time_slice)
            unstarted.discard(index)
            solution = self._solve_subproblem(training_set, index, sliced_options)
            earlier = solutions.get(index)
            if solution is not None and (earlier is None or not earlier.certificate.gap < solution.certificate.gap):
                solutions[index] = solution
                self._starts[index] = solution.beta

        is_concurrent = self._options.is_thread_safe and _has_memory_for_threads(training_set, self._options)
        training_set.map_subproblems(solve_one, is_concurrent, indices)

    def _solve_subproblem(
        self, training_set: TrainingSet, index: int, options: SolverOptions
    ) -> SubproblemSolution | None:
        """Return the solution, or None if the time slice expired without one."""
        problem, _ = training_set.build_subproblem(index)
        solution, driver = run_driver(problem, options, self._starts.get(index), self._previous_driver)
        if len(training_set.subproblems) == 1:
            self._previous_driver = driver
        if solution.status == Status.TIME_LIMIT:  # the driver's message names the time slice, not the user's limit
            solution = replace(solution, message=messages.format_time_limit(solution.certificate, self._deadline.limit))
        elif solution.certificate is None:
            raise InputError(_format_missing_model(training_set, index, solution))
        return SubproblemSolution.from_solution(solution, training_set)

    @cached_property
    def _driver_options(self) -> SolverOptions:
        """The caller applies the thread limit once, for all subproblems."""
        options = replace(self._options, threads=None).resolve_backend()
        if self.has_run_coordinate:
            options.backend.has_run_coordinate = True
        return options


def _has_memory_for_threads(training_set: TrainingSet, options: SolverOptions) -> bool:
    """Return whether every thread could fill a kernel cache, and hold as much again for the free variables' block."""
    if len(training_set.subproblems) == 1 or training_set.kernel.is_linear:  # querying the memory takes a millisecond
        return True
    cache_bytes = (options.cache_mb or SMO.DEFAULT_CACHE_MB) * 2**20
    matrix_bytes = 8.0 * float(training_set.subproblems.sizes.max()) ** 2
    required_bytes = 2 * threads.get_thread_count() * min(cache_bytes, matrix_bytes)
    return required_bytes <= MAX_UNCHECKED_BYTES or required_bytes <= get_available_bytes()


def _describe_subproblem(training_set: TrainingSet, index: int) -> str:
    """Return text such as " for 'a' against 'b'", which is empty if the model has one decision function."""
    if len(training_set.subproblems.class_pairs) == 1:
        return ""
    return f" for {describe_pair(tuple(training_set.pair_labels[index]))}"


def _format_missing_model(training_set: TrainingSet, index: int, solution: Solution) -> str:
    subject = _describe_subproblem(training_set, index)
    if solution.status != Status.INFEASIBLE:
        return f"There is no model{subject}. {solution.message}"
    if training_set.effective_C < math.inf:
        return f"This nu leaves no margin{subject}, so the optimal w is zero. Raise nu, or change the kernel."
    negative, positive = training_set.pair_labels[index]
    classes = f"{positive!r} from the rest" if negative is None else f"the classes {negative!r} and {positive!r}"
    return f"No hard margin separates {classes}. Use a finite C, such as 1."
