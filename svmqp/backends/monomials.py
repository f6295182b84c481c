"""Newton's method on a polynomial kernel's monomials, where they are few.

K then has a low rank, so SMO's faces are singular and its steps zigzag, while the equivalent linear problem is easy.
"""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

from svmqp.backends.base import Task
from svmqp.backends.linear.newton import Newton
from svmqp.certificate.outputs import create_evaluator
from svmqp.certificate.result import Candidate
from svmqp.kernels.functions import Polynomial, compute_monomial_features, count_monomials
from svmqp.utils.arrays import to_dense
from svmqp.utils.matrix_ops import drop_empty_columns, find_nonempty_columns

_GOAL_FACTOR = 1e-4
"""The kernel's model is Σ β φ(x) and not Newton's w, and its gap is of first order in their difference."""
_BYTES_PER_VALUE = 16
"""The monomials and their centred copy."""
_RESERVED_OPERATIONS_PER_COST = 500
"""A time limit must allow ten times the estimated cost, which varies with the number of steps."""

# The nanoseconds of a typical solve: its overhead, and those for each value and for each product of two in a row.
_FIXED_COST = 1.5e6
_PASSES_COST = 6.0
_HESSIANS_COST = 0.1


class MonomialNewton(Newton):
    """Solves the linear problem on the monomials. Its one candidate is certified with the kernel, like any other."""

    linear_only = False

    @property
    def name(self) -> str:
        return "newton"

    def candidates(self, task: Task) -> Generator[Candidate]:
        problem = task.problem
        kernel = problem.gram.kernel
        assert isinstance(kernel, Polynomial)
        X, _ = drop_empty_columns(problem.X)
        linear = problem.with_features(compute_monomial_features(kernel, to_dense(X)))
        linear_task = replace(
            task, problem=linear, goal=_GOAL_FACTOR * task.goal, images=create_evaluator(linear), detailed=False
        )
        with closing(super().candidates(linear_task)) as candidates:
            candidate = next(candidates)
        yield Candidate(beta=candidate.beta, claim=candidate.claim)


def estimate_monomial_cost(task: Task, budget_bytes: float) -> float:
    """Return the nanoseconds that `MonomialNewton` takes, or infinity if it does not apply or might exceed a limit."""
    problem = task.problem
    kernel = problem.gram.kernel
    if not isinstance(kernel, Polynomial) or kernel.coef0 < 0 or kernel.degree < 1 or problem.is_hard:
        return math.inf
    monomial_count = count_monomials(kernel, len(find_nonempty_columns(problem.X)))
    value_count = len(problem) * monomial_count
    if not 0 < 2 * monomial_count <= len(problem) or _BYTES_PER_VALUE * value_count > budget_bytes:
        return math.inf
    cost = _FIXED_COST + value_count * (_PASSES_COST + _HESSIANS_COST * monomial_count)
    # An interrupted solve would leave a worse model than SMO's, and no time to certify it.
    return cost if task.has_time_for(2 * len(problem), _RESERVED_OPERATIONS_PER_COST * cost) else math.inf
