"""Textbook SMO, with each of the textbooks' heuristics as an option.

In the signed variables β = y α, the model is f(x) = Σ β_k k(x_k, x) + b and row i's error is E_i = f(x_i) − y_i.
Increasing β_i and decreasing β_j improves the dual at the rate E_j − E_i, in which b cancels. So β is optimal when no
variable that can increase has E < 0, and none that can decrease has E > 0.
"""

from collections.abc import Iterator
from numbers import Integral

import numpy as np

from svmqp.backends.base import Backend, Task
from svmqp.backends.smo.pair_steps import take_pair_step
from svmqp.certificate.result import Candidate
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.errors import InputError, build_unknown_name_error

_TEXTBOOK_TOLERANCE = 1e-3
"""The |E| that counts as zero if passes without a change end the solve."""
_ROUNDING_TOLERANCE = 1e-14
"""The |E| that counts as zero if the certificate ends the solve."""


class Platt(Backend):
    """Textbook SMO, short enough to teach from, with its heuristics as options.

    Parameters
    ----------
    second : {"second_order", "largest", "random"}, default="second_order"
        How j is selected: by the second-order gain, by the largest ``|E_i − E_j|``, or at random.
    errors : {"cached", "recomputed", "stale_choice", "stale_step", "zeroed"}, default="cached"
        How E is maintained. The last three reproduce common bugs.
    passes : int, optional
        Stop after so many consecutive passes without a change, regardless of the certificate.
    intercept : {"best", "last_pair"}, default="best"
        Whether b is the best one for the w found, or that of the last step.
    max_passes : int, default=2000
        The limit on passes over the rows.
    seed : int, default=0
        The seed for ``second="random"``.
    """

    interruptible = True

    def __init__(
        self,
        second: str = "second_order",
        errors: str = "cached",
        passes: int | None = None,
        intercept: str = "best",
        max_passes: int = 2000,
        seed: int = 0,
    ) -> None:
        self.second = _validate_choice("second", second, ["random", "largest", "second_order"])
        self.errors = _validate_choice("errors", errors, list(_ERROR_STRATEGIES))
        self.intercept = _validate_choice("intercept", intercept, ["best", "last_pair"])
        self.passes = None if passes is None else _validate_integer("passes", passes, minimum=1)
        self.max_passes = _validate_integer("max_passes", max_passes, minimum=1)
        self.seed = _validate_integer("seed", seed, minimum=0)

    def candidates(self, task: Task) -> Iterator[Candidate]:
        solver = _Solver(task, self)
        unchanged_passes = 0
        for pass_count in range(1, self.max_passes + 1):
            unchanged_passes = 0 if solver.run_pass() else unchanged_passes + 1
            if task.clock.remaining <= 0:
                yield solver.build_candidate("out of time")
                return
            if unchanged_passes == self.passes:
                yield solver.build_candidate("no change", claims_optimal=True)
                return
            if (self.passes is None or task.detailed) and is_checkpoint(pass_count):
                yield solver.build_candidate("still running")
        yield solver.build_candidate("out of passes", claims_optimal=False)


def is_checkpoint(pass_count: int) -> bool:
    """Return whether to yield a candidate. Late ones are sparser, so that slow convergence is not taken for a stall."""
    return pass_count <= 100 or pass_count % 10 == 0


class _Solver:
    def __init__(self, task: Task, options: Platt) -> None:
        self.task = task
        self.options = options
        signed_costs = task.problem.y * task.problem.costs
        self.beta = np.zeros(len(signed_costs))
        self.lo = np.minimum(signed_costs, 0)
        self.hi = np.maximum(signed_costs, 0)
        task.counters.update(passes=0, steps=0, kernel_evaluations=0)
        self.errors = _ERROR_STRATEGIES[options.errors](task, self.beta)
        self.tolerance = _TEXTBOOK_TOLERANCE if options.passes else _ROUNDING_TOLERANCE
        self.random = np.random.default_rng(options.seed)

    def run_pass(self) -> bool:
        """Examine every row once. Return whether any variable changed."""
        has_changed = False
        for i in range(len(self.beta)):
            has_changed |= self.examine_example(i)
            if self.task.clock.remaining <= 0:
                break
        self.task.counters["passes"] += 1
        return has_changed

    def examine_example(self, i: int) -> bool:
        """Try a step from row i if it violates its KKT condition. Return whether one was taken."""
        E_i = self.errors.get_first_error(i)
        should_increase = E_i < -self.tolerance and self.beta[i] < self.hi[i]
        should_decrease = E_i > self.tolerance and self.beta[i] > self.lo[i]
        if not (should_increase or should_decrease):
            return False
        j = self.select_second(i, E_i)
        return j != i and self.take_step(i, j, E_i, self.errors.get_second_error(j))

    def select_second(self, i: int, E_i: float) -> int:
        """Return j, or i if there is none. β_i must move against the sign of E_i, and β_j the other way."""
        if self.options.second == "random":
            return int((i + self.random.integers(1, len(self.beta))) % len(self.beta))
        can_move = self.beta > self.lo if E_i < 0 else self.beta < self.hi
        scores = np.maximum(np.sign(E_i) * (E_i - self.errors.get_all_errors()), 0) * can_move
        if self.options.second == "second_order":  # an unclipped step gains slope² / (2 curvature)
            scores = scores**2 / self.errors.compute_curvatures(i)
        return int(scores.argmax()) if scores.any() else i

    def take_step(self, i: int, j: int, E_i: float, E_j: float) -> bool:
        """Optimise the pair, and set b so that a row that stays free has no error. Return whether the pair moved."""
        if E_i > E_j:
            i, j = j, i
            E_i, E_j = E_j, E_i
        beta = self.beta
        lo = self.lo
        hi = self.hi
        if not (E_j - E_i > _ROUNDING_TOLERANCE and beta[i] < hi[i] and beta[j] > lo[j]):
            return False
        K_ii = self.errors.diagonal[i]
        K_jj = self.errors.diagonal[j]
        K_ij = self.errors.compute_kernel_values(i, np.array([j]))[0]
        t = take_pair_step(beta, lo, hi, i, j, E_j - E_i, max(K_ii + K_jj - 2 * K_ij, 0.0))
        E_i += t * (K_ii - K_ij)
        E_j += t * (K_ij - K_jj)
        if lo[i] < beta[i] < hi[i]:
            self.errors.b -= E_i
        elif lo[j] < beta[j] < hi[j]:
            self.errors.b -= E_j
        else:
            self.errors.b -= (E_i + E_j) / 2
        self.errors.record_step(i, j, t)
        self.task.counters["steps"] += 1
        return True

    def build_candidate(self, claim: str, claims_optimal: bool | None = None) -> Candidate:
        b = self.errors.b if self.options.intercept == "last_pair" else None
        return Candidate(np.abs(self.beta), b=b, claim=claim, claims_optimal=claims_optimal)


class _RecomputedErrors:
    """No error cache: each E costs one kernel evaluation for each support vector. `beta` is the solver's own array."""

    def __init__(self, task: Task, beta: Floats) -> None:
        gram = task.problem.gram
        self.beta = beta
        self.b = 0.0
        self.y = task.problem.y
        self.diagonal = (gram.diagonal if gram.is_conditional else gram.row_norms**2) - gram.shift
        self.cache = -self.y
        """E − b, as last written. At β = 0 it is −y."""
        self._operand = gram.get_operand()
        self._counters = task.counters
        self._last_index = -1
        self._last_row: Floats = np.empty(0)

    def get_first_error(self, i: int) -> float:
        support = np.flatnonzero(self.beta)
        return float(self.compute_kernel_values(i, support) @ self.beta[support] + self.b - self.y[i])

    def get_second_error(self, j: int) -> float:
        """Return the E_j that the step uses."""
        return self.get_first_error(j)

    def get_all_errors(self) -> Floats:
        """Return the errors from which j is selected."""
        support = np.flatnonzero(self.beta)
        self._counters["kernel_evaluations"] += len(self.beta) * len(support)
        return self._operand.compute_matvec(self._operand[support], self.beta[support]) + self.b - self.y

    def record_step(self, i: int, j: int, t: float) -> None:
        """Account for an increase of β_i and a decrease of β_j by t."""

    def compute_curvatures(self, i: int) -> Floats:
        """Return K_ii + K_jj − 2 K_ij for every j, clipped to its rounding error."""
        diagonal_sums = self.diagonal[i] + self.diagonal
        return np.maximum(diagonal_sums - 2 * self.get_kernel_row(i), np.finfo(float).eps * (diagonal_sums.max() or 1))

    def get_kernel_row(self, i: int) -> Floats:
        """Return K[i]. The last row is kept, because selecting j and updating the cache both need it."""
        if self._last_index != i:
            self._last_row = self.compute_kernel_values(i)
            self._last_index = i
        return self._last_row

    def compute_kernel_values(self, i: int, rows: Indices | None = None) -> Floats:
        operand = self._operand if rows is None else self._operand[rows]
        self._counters["kernel_evaluations"] += len(operand)
        return operand.compute_block(self._operand[np.array([i])])[:, 0]


class _CachedErrors(_RecomputedErrors):
    """Every E is cached, and each step updates all of them from two rows of K."""

    def get_first_error(self, i: int) -> float:
        return float(self.cache[i] + self.b)

    def get_all_errors(self) -> Floats:
        return self.cache + self.b

    def record_step(self, i: int, j: int, t: float) -> None:
        if self._last_index == j:  # use the kept row before it is replaced
            i, j = j, i
            t = -t
        self.cache += t * (self.get_kernel_row(i) - self.get_kernel_row(j))


class _StaleChoiceErrors(_RecomputedErrors):
    """An E is cached when its row is visited, and never updated. j is selected from those, and E_j is recomputed."""

    def get_first_error(self, i: int) -> float:
        error = super().get_first_error(i)
        self.cache[i] = error - self.b
        return error

    def get_all_errors(self) -> Floats:
        return self.cache + self.b


class _StaleStepErrors(_StaleChoiceErrors):
    """The step uses the stale E_j too."""

    def get_second_error(self, j: int) -> float:
        return float(self.cache[j] + self.b)


class _ZeroedErrors(_CachedErrors):
    """E_i is recomputed. E_j is read from a cache that is updated correctly but initialised to 0 instead of −y."""

    def __init__(self, task: Task, beta: Floats) -> None:
        super().__init__(task, beta)
        self.cache = np.zeros(len(beta))

    def get_first_error(self, i: int) -> float:
        return _RecomputedErrors.get_first_error(self, i)

    def get_second_error(self, j: int) -> float:
        return super().get_first_error(j)


_ERROR_STRATEGIES: dict[str, type[_RecomputedErrors]] = {
    "cached": _CachedErrors,
    "recomputed": _RecomputedErrors,
    "stale_choice": _StaleChoiceErrors,
    "stale_step": _StaleStepErrors,
    "zeroed": _ZeroedErrors,
}


def _validate_choice(option: str, value: str, choices: list[str]) -> str:
    if value not in choices:
        raise build_unknown_name_error(f"value of platt's {option}", value, choices)
    return value


def _validate_integer(option: str, value: int, minimum: int) -> int:
    if isinstance(value, bool) or not (isinstance(value, Integral) and value >= minimum):
        raise InputError(f"platt's {option} must be a whole number, {minimum} or more, not {value!r}.")
    return value
