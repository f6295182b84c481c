"""The entry points that solve one problem, or one problem along a path of parameter values.

Under a time limit, a backend that cannot be interrupted runs in a worker process that can be killed.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

from svmqp.backends.base import Backend
from svmqp.backends.registry import BrokenPluginError
from svmqp.problems import validation
from svmqp.problems.presolve import PresolvedProblem
from svmqp.problems.problem import Problem, require_problem
from svmqp.solving import messages
from svmqp.solving.driver import Driver
from svmqp.solving.options import SolverOptions
from svmqp.solving.solution import Solution, Status, TracePoint
from svmqp.utils.arrays import Floats
from svmqp.utils.errors import InputError, is_system_error
from svmqp.utils.parallel.workers import GRACE_SECONDS, WorkerPool

_CHECKPOINT_INTERVAL_SECONDS = 0.05
_UNTHROTTLED_CHECKPOINT_COUNT = 20
"""An engine yields few candidates and may then block until it is killed, so the first ones are all sent."""

_worker_pool = WorkerPool()


def solve_in_worker(problem: Problem, options: SolverOptions, start: Floats | None) -> Solution:
    """Return the solution, or the last checkpoint if the worker is killed or crashes."""
    assert options.time_limit is not None
    start_time = time.perf_counter()
    message = messages.format_time_limit(None, options.time_limit)
    solution = Solution(problem, options.label, options.backend.name, Status.TIME_LIMIT, message, options.tol, 0.0)
    try:
        with _worker_pool.acquire(partial(_warm_up, options.backend), options.time_limit + GRACE_SECONDS) as worker:
            remaining = options.time_limit - (time.perf_counter() - start_time)
            for checkpoint in worker.stream(_generate_checkpoints, problem, options, start, timeout=remaining):
                solution = Solution(problem, **checkpoint)
        return solution
    except TimeoutError:
        pass
    except Exception as error:  # the worker died, or the problem or the backend could not be sent to it
        if isinstance(error, InputError) or is_system_error(error):
            raise
        if not solution.status.meets_tol:
            solution = replace(
                solution, status=Status.FAILED, message=messages.format_failure(solution.method, str(error))
            )
    return replace(solution, seconds=time.perf_counter() - start_time)


def _warm_up(_: Backend) -> Iterator[None]:
    """Load compiled code in a new worker. Unpickling the argument has already imported the backend."""
    PresolvedProblem(Problem([[0.0], [1.0]], [0, 1]))
    yield


def _generate_checkpoints(problem: Problem, options: SolverOptions, start: Floats | None) -> Iterator[dict[str, Any]]:
    """Solve in the worker, and yield the best solution periodically and at the end."""
    driver = Driver(problem, options, start)
    next_checkpoint_time = 0.0
    for index, _ in enumerate(driver.iterate()):
        if index < _UNTHROTTLED_CHECKPOINT_COUNT or time.perf_counter() >= next_checkpoint_time:
            yield _get_fields(driver.build_solution(is_interrupted=True))
            next_checkpoint_time = time.perf_counter() + _CHECKPOINT_INTERVAL_SECONDS
    yield _get_fields(driver.build_solution())


def _get_fields(solution: Solution) -> dict[str, Any]:
    """Return the fields of `solution` except the problem, which the parent process already has."""
    return {field.name: getattr(solution, field.name) for field in fields(solution) if field.name != "problem"}


MIN_PROVABLE_GAP = 1e-13
"""About the smallest gap that float64 can prove. Its square root leaves six digits of w."""
_DEFAULT_TOL = 1e-6
_MAX_TIGHTENED_ROWS = 100


def solve(
    problem: Problem,
    backend: Any = "auto",
    tol: float = 1e-6,
    time_limit: float | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    start: Any = None,
    threads: int | None = None,
    trace: bool = False,
) -> Solution:
    """Solve a problem until its certified relative duality gap is at most `tol`.

    Parameters
    ----------
    problem : Problem
        The problem to solve.
    backend : str or Backend, default="auto"
        A name, such as "smo" or "dual:osqp", or a `Backend` subclass or instance.
    tol : float, default=1e-6
        The relative duality gap to certify.
    time_limit : float, optional
        The time in seconds after which the best solution so far is returned.
    options : mapping, optional
        Options for the backend, and through it for its engine.
    start : Solution or array-like, optional
        A solution on the same rows to start from, or its α (its β in regression).
    threads : int, optional
        The number of threads. By default, all cores are used.
    trace : bool, default=False
        Whether to certify intermediate iterates too, for a convergence curve. That takes longer.

    Returns
    -------
    Solution
        The best solution found. Every outcome other than invalid input is reported by its `status`.

    Raises
    ------
    InputError
        If an argument is invalid.

    Examples
    --------
    >>> import svmqp
    >>> problem = svmqp.Problem([[0, 0], [1, 1], [0, 1], [1, 0]], [0, 0, 1, 1], C=10, kernel=svmqp.RBF(1))
    >>> solution = svmqp.solve(problem, "smo")
    >>> print(solution.status, solution.certificate.gap <= 1e-6)
    optimal True
    """
    require_problem(problem)
    beta = _validate_start(problem, start)
    solver_options = SolverOptions(backend, tol, time_limit, backend_options=options, threads=threads, trace=trace)
    return solve_with_options(problem, solver_options, beta)


def solve_with_options(problem: Problem, options: SolverOptions, start: Floats | None = None) -> Solution:
    """Solve from the β in `start`. A plug-in that cannot be loaded gives the status failed."""
    try:
        options = options.resolve_backend()
    except BrokenPluginError as error:
        name = getattr(options.backend, "__name__", str(options.backend))
        return Solution(problem, name, name, Status.FAILED, str(error), options.tol, 0.0)
    return run_driver(problem, options, start)[0]


def run_driver(
    problem: Problem, options: SolverOptions, start: Floats | None, previous: Driver | None = None
) -> tuple[Solution, Driver | None]:
    """Solve in this process, or in a worker if the time limit needs one. Also return the next solve's `previous`."""
    if options.needs_worker:
        return solve_in_worker(problem, options, start), None
    driver = Driver(problem, options, start, previous)
    return driver.solve(), driver


def solve_path(
    problem: Problem,
    Cs: Iterable[float] | None = None,
    backend: Any = "auto",
    tol: float = 1e-6,
    time_limit: float | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    threads: int | None = None,
    nus: Iterable[float] | None = None,
) -> list[Solution]:
    """Solve a problem for several values of C or ν, in increasing order, each warm-started from the previous one.

    Parameters
    ----------
    problem : Problem
        The problem. Its own value of the parameter is ignored.
    Cs : iterable of float, optional
        The values of C.
    backend, tol, time_limit, options, threads
        As for `solve`. The time limit applies to each value.
    nus : iterable of float, optional
        The values of ν, instead of `Cs`, for a kind that has ν.

    Returns
    -------
    list of Solution
        One solution for each value, in the order given.

    Examples
    --------
    >>> import svmqp
    >>> problem = svmqp.Problem([[0.0], [2.0]], [0, 1])
    >>> [round(solution.margin, 3) for solution in svmqp.solve_path(problem, [1, 0.25])]
    [1.0, 2.0]
    """
    require_problem(problem)
    given_values = Cs if nus is None else nus
    if given_values is None or (Cs is not None and nus is not None):
        raise InputError("A path needs the values of one parameter: pass Cs or nus.")
    solver_options = SolverOptions(backend, tol, time_limit, backend_options=options, threads=threads).resolve_backend()
    name = "C" if nus is None else "nu"
    values = list(given_values)
    problems = [problem.with_parameters(**{name: value}) for value in values]
    solutions: dict[int, Solution] = {}
    driver = None
    beta = None
    for index in sorted(range(len(values)), key=values.__getitem__):
        solutions[index], driver = run_driver(problems[index], solver_options, beta, driver)
        beta = solutions[index].beta
    return [solutions[index] for index in range(len(values))]


def tighten_solution(solution: Solution, options: SolverOptions) -> Solution:
    """Continue a small problem with its own backend, so that about six digits of its solution are proved.

    The status stays as `tol` decided it, and the extra time is added to `seconds`. A solution is returned unchanged if
    its backend is not polished, or if `tol` is looser than the default.
    """
    problem = solution.problem
    certificate = solution.certificate
    if certificate is None or solution.status != Status.OPTIMAL or problem.rows > _MAX_TIGHTENED_ROWS:
        return solution
    if solution.tol > _DEFAULT_TOL or certificate.gap <= MIN_PROVABLE_GAP or not options.is_polished:
        return solution
    remaining_seconds = None if options.time_limit is None else options.time_limit - solution.seconds
    if remaining_seconds is not None and remaining_seconds <= 0:
        return solution
    tight_options = replace(options, tol=MIN_PROVABLE_GAP, time_limit=remaining_seconds, trace=False)
    tighter = solve_with_options(problem, tight_options, solution.beta)
    if tighter.certificate is None or not tighter.certificate.gap < certificate.gap:
        return solution
    methods = tuple(dict.fromkeys(solution.methods + tighter.methods))
    counters = Counter(solution.counters)
    counters.update(tighter.counters)
    total_solver_seconds = solution.trace[-1].seconds + (tighter.solver_seconds or 0.0)
    last_point = TracePoint(total_solver_seconds, tighter.certificate.primal, tighter.certificate.dual, dict(counters))
    return replace(
        tighter,
        method=messages.join_methods(methods),
        methods=methods,
        status=solution.status,
        message=messages.format_optimal(problem, tighter.certificate, solution.methods),
        tol=solution.tol,
        seconds=solution.seconds + tighter.seconds,
        seconds_to_tol=solution.seconds_to_tol,
        solver_seconds=solution.solver_seconds,
        certification_seconds=solution.certification_seconds + tighter.certification_seconds,
        trace=(*solution.trace, last_point),
        counters=dict(counters),
    )


def _validate_start(problem: Problem, start: Any) -> Floats | None:
    """Return the β for the `start` argument of `solve`."""
    values = start.beta if isinstance(start, Solution) else start
    if values is None:
        return None
    multipliers = validation.validate_vector(values, problem.rows, "start")
    is_alpha = not isinstance(start, Solution) and problem.classes is not None
    return multipliers * problem.y if is_alpha else multipliers
