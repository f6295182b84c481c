"""The backend protocol: what a solver receives, declares and yields."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from svmqp.backends.progress import SolverTimer
from svmqp.certificate.certifier import CertifiedBounds
from svmqp.certificate.outputs import OutputEvaluator
from svmqp.certificate.result import Candidate
from svmqp.problems.presolve import PresolvedProblem
from svmqp.problems.problem import Problem
from svmqp.utils.arrays import Floats
from svmqp.utils.formatting import to_json_value
from svmqp.utils.imports import describe_distribution
from svmqp.utils.parallel.deadline import MAX_OVERRUN_SECONDS, Deadline

MIN_TOLERANCE = 1e-14
TIGHTENED = "tightened"
"""The value that `get_settings` reports for a tolerance that svmqp varies."""
_OPERATIONS_PER_SECOND = 5e10
_ESTIMATE_MARGIN = 1.3
"""A long step may take this multiple of its estimate, because its data outgrows the CPU cache and speeds drift."""


@dataclass(eq=False)
class Task:
    """One solve, as its backend sees it. Candidates refer to the rows of `problem`, and to its standard form.

    Attributes
    ----------
    problem : PresolvedProblem
        The rows `X`, the targets `y`, the `costs`, the standard form `form`, the kernel matrix `gram`, and the user's
        `original` problem.
    goal : float
        The relative gap to aim for. It starts at `tol`, and falls if that does not determine the model accurately.
    clock : Deadline
        `clock.remaining` is the number of seconds until the time limit.
    images : OutputEvaluator
        The certifier's float64 evaluator. Outputs that a backend requests from it are not computed twice.
    start : ndarray or None
        A warm start α = β · `form.signs` from a similar problem. It may lie outside this problem's box.
    detailed : bool
        Whether to yield intermediate iterates, because the user wants a convergence curve.
    gap : float
        The certified gap so far.
    best : CertifiedBounds or None
        The best bounds so far. It is set only for svmqp's own backends.
    methods : list of str
        A backend that delegates appends the name of each method that it runs.
    counters : dict of str to int
        A backend's counts of its own work, such as "iterations". They are reported with the solution.
    show_gap : callable
        Displays an estimate of the gap during a long solve.
    timer : SolverTimer
        Measures `Solution.solver_seconds`. A backend may pause it, or reset it when its solver restarts.
    is_self_timed : bool
        A backend sets this if `timer` holds a time that the solver reported itself.

    Examples
    --------
    >>> import svmqp
    >>> class Inspector(svmqp.Backend):
    ...     def candidates(self, task):
    ...         print(task.goal, task.problem.y.tolist())
    ...         yield svmqp.Candidate(alpha=task.problem.costs)
    >>> solution = svmqp.solve(svmqp.Problem([[0.0], [1.0]], [0, 1]), Inspector, tol=0.001)
    0.001 [-1.0, 1.0]
    """

    problem: PresolvedProblem
    goal: float
    clock: Deadline
    images: OutputEvaluator
    start: Floats | None = None
    detailed: bool = False
    gap: float = math.inf
    best: CertifiedBounds | None = None
    methods: list[str] = field(default_factory=list)
    counters: dict[str, int] = field(default_factory=dict)
    show_gap: Callable[[float], None] = lambda gap: None
    timer: SolverTimer = field(default_factory=SolverTimer)
    is_self_timed: bool = False

    def has_time_for(self, kernel_columns: int = 0, operations: float = 0) -> bool:
        """Return whether a step of the given size is expected to end about within the time limit.

        Parameters
        ----------
        kernel_columns : int, default=0
            The number of columns of K that the step computes.
        operations : float, default=0
            The number of floating-point operations that it performs in BLAS.

        Returns
        -------
        bool
            Always True if there is no time limit.
        """
        if self.clock.limit == math.inf:
            return True
        seconds = operations / _OPERATIONS_PER_SECOND
        if kernel_columns and not self.problem.is_linear:
            seconds += kernel_columns * self.problem.gram.seconds_per_column
        return _ESTIMATE_MARGIN * seconds <= self.clock.remaining + MAX_OVERRUN_SECONDS


class Backend(ABC):
    """The base class of a solver. It yields candidates; svmqp certifies them, and decides when to stop.

    Attributes
    ----------
    kinds : collection of str or None, default=("svc",)
        The kinds that it solves. None means any, for a backend that reads only `task.problem.form`.
    needs_intercept : bool, default=True
        False if it also solves problems without an intercept.
    linear_only : bool, default=False
        True if it solves only the linear kernel.
    convex_only : bool, default=True
        False if it can take a problem with an indefinite kernel to a stationary point.
    interruptible : bool, default=False
        True if it checks `task.clock`. Under a time limit, any other backend runs in a process that can be killed.
    polishes : bool, default=False
        Whether its candidates are polished, at its own expense. It is ignored for a plug-in.
    allows_refinement : bool, default=True
        Whether polishing may finish a certified solution with SMO's active-set method.

    Examples
    --------
    >>> import svmqp
    >>> class AllAtBound(svmqp.Backend):
    ...     def candidates(self, task):
    ...         yield svmqp.Candidate(alpha=task.problem.costs)
    >>> print(svmqp.solve(svmqp.Problem([[0.0], [1.0]], [0, 1]), AllAtBound).status)
    optimal
    """

    kinds: Collection[str] | None = ("svc",)
    needs_intercept = True
    linear_only = False
    convex_only = True
    interruptible = False
    polishes = False
    allows_refinement = True
    _constructor_options: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        """The name in results and reports."""
        return type(self).__name__.lower()

    def refusal(self, problem: Problem) -> str | None:
        """Return why this backend cannot solve a problem, beyond what its attributes declare.

        Parameters
        ----------
        problem : Problem
            The user's problem.

        Returns
        -------
        str or None
            One sentence, or None if the backend applies.
        """
        return None

    def memory(self, problem: PresolvedProblem) -> float:
        """Estimate the memory that a solve needs. If that is not free, the status is `too_large`.

        Parameters
        ----------
        problem : PresolvedProblem
            The same problem as `Task.problem`.

        Returns
        -------
        float
            The number of bytes, beyond the data.
        """
        return 0

    def get_settings(self) -> dict[str, Any]:
        """Return every setting in effect, for reports.

        Returns
        -------
        dict
            By default, each constructor parameter, including those that were left at their default values. A tolerance
            that svmqp varies has the value "tightened".
        """
        options = self._constructor_options
        settings = dict(options or {})
        for name, parameter in inspect.signature(type(self)).parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or name in settings:
                continue
            if options is not None:
                settings[name] = parameter.default
            elif hasattr(self, name):  # the user constructed the instance, so the default may not apply
                settings[name] = getattr(self, name)
        return to_json_value(settings)

    def get_version(self) -> str:
        """Return the solver's name and version, for reports.

        Returns
        -------
        str
            By default, the distribution that provides the class, or "" if there is none.
        """
        return describe_distribution(type(self).__module__)

    def check_options(self) -> None:  # noqa: B027
        """Raise `InputError` for an invalid option that the constructor cannot detect. A study calls this first."""

    @abstractmethod
    def candidates(self, task: Task) -> Iterator[Candidate]:
        """Solve the problem, yielding candidates until there is no better one.

        Parameters
        ----------
        task : Task
            The problem, the target gap and the clock.

        Yields
        ------
        Candidate
            Multipliers, a model, or both.
        """


def get_refusal_reason(backend: Backend, problem: Problem) -> str | None:
    """Return why `backend` does not apply to `problem`, or None if it does."""
    if not problem.is_convex:
        cause = f"The {problem.kernel.name} kernel is not positive semi-definite on these rows"
        if np.isinf(problem.form.hi - problem.form.lo).any():
            return f"{cause}, so the dual may be unbounded; use a finite C and a loss that is not squared."
        if backend.convex_only:
            return f"{cause}, and {backend.name} solves only convex problems; use smo or auto."
    if backend.kinds is not None and problem.kind.name not in backend.kinds:
        return f"{backend.name} solves only {', '.join(backend.kinds)}, and not {problem.kind.name}; use auto."
    if backend.needs_intercept and not problem.intercept:
        return f"{backend.name} solves only problems with an intercept; use auto."
    if backend.linear_only and not problem.is_linear:
        return f"{backend.name} solves the linear kernel only; use smo or auto."
    return backend.refusal(problem)


def is_builtin(solver: object) -> bool:
    """Return whether a backend or an engine is one of svmqp's, and not a plug-in or a plug-in's subclass."""
    return type(solver).__module__.startswith(f"{__package__}.")


def generate_tolerances(
    target: float, start_loose: bool, choose_divisor: Callable[[], float | None]
) -> Iterator[float]:
    """Yield `target`, which is expected to suffice, and then decreasing tolerances.

    With `start_loose`, each looser power of ten comes first. After each later solve, `choose_divisor` returns the
    factor by which to tighten, or None to stop.
    """
    tolerance = max(target, MIN_TOLERANCE)
    if start_loose:
        yield from (power for power in (10.0**-digits for digits in range(14)) if power > 3 * tolerance)
    yield tolerance
    while tolerance > MIN_TOLERANCE and (divisor := choose_divisor()) is not None:
        tolerance = max(tolerance / divisor, MIN_TOLERANCE)
        yield tolerance
