"""The solutions of a training set's subproblems, and the model that they make up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from svmqp.certificate.result import Certificate, CertificateSet, combine_certificates
from svmqp.models.model import Model
from svmqp.problems.kinds import Kind
from svmqp.solving.solution import Solution, Status
from svmqp.solving.training_set import TrainingSet
from svmqp.utils.arrays import Floats, Indices, Matrix, stack_rows
from svmqp.utils.errors import InputError

type Variant = tuple[Kind, float]
"""A kind with its parameters, and C, which is 1 for a kind that has none."""


class SubproblemSolution(NamedTuple):
    """What is kept of a subproblem's `Solution`, which would also hold a copy of its rows."""

    status: Status
    message: str
    certificate: Certificate
    coef: Floats
    beta: Floats
    b: float
    w: Matrix | None
    candidate_count: int

    @classmethod
    def from_solution(cls, solution: Solution, training_set: TrainingSet) -> SubproblemSolution | None:
        """Return None if the solution has no model."""
        if solution.certificate is None or solution.coef is None or solution.beta is None or solution.b is None:
            return None
        return cls(
            status=solution.status,
            message=solution.message,
            certificate=solution.certificate,
            coef=solution.coef,
            beta=solution.beta,
            b=solution.b,
            w=None if solution.w is None else training_set.prepared_rows.expand_w(solution.w),
            candidate_count=max(len(solution.trace), 1),
        )


@dataclass(frozen=True, eq=False)
class FitResult:
    """The solutions of all subproblems of a training set."""

    coef: Floats
    """One for each entry of `Subproblems.rows`."""
    beta: Floats
    """The multipliers, in the same layout. It may be the same array as `coef`."""
    b: Floats
    w: Matrix | None
    """One row for each subproblem, dense or CSR, including any constant column. A linear model may omit it."""
    certificates: CertificateSet
    iterations: Indices
    """The number of candidates that were certified for each subproblem."""
    messages: Mapping[int, str]
    """The message of each subproblem whose status is not optimal, by its index."""
    statuses: Mapping[int, Status]
    """The status of each subproblem in `messages`."""

    @classmethod
    def from_solutions(cls, solutions: Mapping[int, SubproblemSolution]) -> FitResult:
        """Concatenate the solutions of all subproblems."""
        ordered = [solutions[index] for index in range(len(solutions))]
        coef = np.concatenate([solution.coef for solution in ordered])
        beta = np.concatenate([solution.beta for solution in ordered])
        messages, statuses = collect_failures(solutions)
        return cls(
            coef=coef,
            beta=coef if np.array_equal(coef, beta) else beta,
            b=np.array([solution.b for solution in ordered]),
            w=None if ordered[0].w is None else stack_rows([solution.w for solution in ordered]),
            certificates=CertificateSet.from_certificates([solution.certificate for solution in ordered]),
            iterations=np.array([solution.candidate_count for solution in ordered]),
            messages=messages,
            statuses=statuses,
        )


@dataclass(frozen=True, eq=False)
class PathResult:
    """The results for several variants of one training set."""

    values: Floats
    """The decision values at the new rows, as variants × rows × subproblems."""
    gaps: Floats
    """The largest gap among each variant's subproblems."""
    errors: Sequence[InputError | None]
    """The reason why a variant has no model. Its values and its gap are then NaN."""
    get_fit_result: Callable[[int], FitResult]
    """Returns the complete result of the variant with this index."""


def assemble_model(training_set: TrainingSet, result: FitResult) -> Model:
    """Build the model, with a certificate that covers all its subproblems."""
    certificate = combine_certificates(result.certificates, training_set.pair_labels)
    return training_set.build_model(result.coef, result.beta, result.b, result.w, certificate)


def collect_failures(solutions: Mapping[int, SubproblemSolution]) -> tuple[dict[int, str], dict[int, Status]]:
    """Return the messages and the statuses of the solutions that are not optimal."""
    indices = [index for index, solution in solutions.items() if solution.status != Status.OPTIMAL]
    return {i: solutions[i].message for i in indices}, {i: solutions[i].status for i in indices}
