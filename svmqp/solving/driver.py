"""The driver: it runs a backend, certifies each candidate, keeps the best, and decides when to stop."""

import copy
import math
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, nullcontext
from itertools import islice
from typing import Any

import numpy as np
import scipy.sparse as sp

from svmqp.backends.base import Backend, Task, get_refusal_reason, is_builtin
from svmqp.backends.progress import SolverTimer
from svmqp.certificate.certifier import CertifiedBounds, Certifier
from svmqp.certificate.outputs import create_evaluator
from svmqp.certificate.result import Candidate, Certificate, NegativeGapError
from svmqp.problems.presolve import PresolvedProblem
from svmqp.problems.problem import Problem
from svmqp.solving import messages
from svmqp.solving.messages import StopReason
from svmqp.solving.options import SolverOptions
from svmqp.solving.solution import Solution, Status, TracePoint
from svmqp.solving.stopping import CANDIDATE_BUDGET, IncumbentTracker, InfeasibilityDetector, compute_goal
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.errors import InputError, is_system_error
from svmqp.utils.matrix_ops import drop_empty_columns
from svmqp.utils.parallel import threads
from svmqp.utils.parallel.deadline import MAX_OVERRUN_SECONDS, Deadline
from svmqp.utils.resources import get_available_bytes

MAX_UNCHECKED_BYTES = 2**28
"""A backend that needs less memory is started without querying the available memory."""
_MAX_START_DELAY = 0.02
"""No backend is started once presolve has exceeded the time limit by this many seconds."""
_CERTIFICATION_TO_PRESOLVE_RATIO = 2
"""The last certification takes about this multiple of the presolve time, which is reserved from the time limit."""
_MAX_TINY_ENTRIES = 40_000
"""If X and K are both this small, a second BLAS thread gains nothing."""
_MAX_UNCOMPACTED_FEATURES = 100_000
_MAX_START_MAGNITUDE = 1e100
_PROGRESS_DELAY = 2.0
_PROGRESS_INTERVAL = 0.2
_ERASE_LINE = "\r\x1b[K"


class Driver:
    """One solve of one problem.

    `start` is a β for each row to start from. `previous` solved the same rows with other parameters, and its presolved
    rows and kernel cache are reused.
    """

    def __init__(
        self, problem: Problem, options: SolverOptions, start: Floats | None = None, previous: Driver | None = None
    ) -> None:
        self._problem = problem
        self._options = options = options.resolve_backend()
        self._backend: Backend = options.backend
        self._tol = float(options.tol)
        self._is_polished = options.is_polished and problem.is_convex
        self._infeasibility = InfeasibilityDetector(problem)

        time_limit = None if options.time_limit is None else float(options.time_limit)
        self._wall_clock = Deadline(time_limit)
        self._timer = SolverTimer(time_limit)
        self._deadline = self._timer if options.limit_solver_time else self._wall_clock
        with self._timer.running():
            compact, self._used_columns = _drop_unused_features(problem, self._backend)
            presolved = PresolvedProblem(compact) if previous is None else previous._presolved.with_parameters(compact)
        self._presolved: PresolvedProblem = presolved
        evaluator = None if previous is None else previous._certifier.evaluator
        self._certifier: Certifier = Certifier(presolved, self._tol, self._deadline, evaluator)
        self._incumbent = IncumbentTracker(self._certifier, self._is_polished)
        # Which stationary point is found depends on the start, and must not depend on the other points of a path.
        self._task = self._create_task(start if problem.is_convex or previous is None else None)

        self._trace: list[TracePoint] = []
        self._certification_seconds = 0.0
        self._last_backend_seconds = 0.0
        self._seconds_to_tol: float | None = None
        self._solver_seconds_to_tol: float | None = None
        self._stop_reason = StopReason.STALLED
        self._failure: tuple[Status, str] | None = None
        self._is_constant_model = False

    def solve(self) -> Solution:
        """Run to the end, and return the solution."""
        # Each step that needs one BLAS thread would switch to it and back, which is a noticeable part of a tiny solve.
        is_tiny = self._problem.rows * max(self._problem.rows, self._problem.features) <= _MAX_TINY_ENTRIES
        with threads.serial_blas if is_tiny and is_builtin(self._backend) else nullcontext():
            for _ in self.iterate():
                pass
            return self.build_solution()

    def iterate(self) -> Iterator[None]:
        """Run to the end, yielding after each candidate so that the caller can call `build_solution`."""
        self._failure = self._check_preconditions()
        if self._failure is not None or self._certify_constant_model():
            return
        with (
            threads.limit_threads(self._options.threads),
            _ProgressLine(self._options.label, self._wall_clock) as show_gap,
        ):
            self._task.show_gap = show_gap
            if self._task.clock.remaining <= -_MAX_START_DELAY:
                return
            if not self._infeasibility.search_before_solve(self._presolved, self._deadline):
                yield from self._run_backend()
                self._postprocess_incumbent()

    def build_solution(self, is_interrupted: bool = False) -> Solution:
        """Return the best solution so far. `is_interrupted` says that the caller stopped the solve for lack of time."""
        problem = self._problem
        best = self._incumbent.best
        witness = self._infeasibility.witness
        methods = tuple(self._task.methods) or (self._backend.name,)
        if self._is_constant_model:
            methods = ("tube test",)
        fields: dict[str, Any] = {}
        if witness is not None:
            merged_weights = self._presolved.sum_duplicates(problem.weights)
            fields["witness"] = self._presolved.expand_rows(witness.weights / merged_weights) * problem.weights
            methods = ("witness search",)
            status = Status.INFEASIBLE
            message = messages.format_infeasible(problem, fields["witness"], witness.distance)
        else:
            try:
                if best is not None:
                    fields = self._postsolve(best) | {"certificate": self._certifier.issue_certificate(best)}
                status, message = self._get_status(fields.get("certificate"), methods, is_interrupted)
            except NegativeGapError as error:
                status = Status.FAILED
                message = str(error)
        if status == Status.TIME_LIMIT:  # any claim belongs to an earlier solve at a looser tolerance
            fields |= {"claims_optimal": None, "claim_tolerance": None}
        solver_seconds = max(self._timer.elapsed, self._trace[-1].seconds if self._trace else 0.0)
        if status.meets_tol and self._solver_seconds_to_tol is not None:
            solver_seconds = self._solver_seconds_to_tol
            fields["seconds_to_tol"] = self._seconds_to_tol
        return Solution(
            problem,
            self._options.label,
            messages.join_methods(methods),
            status,
            message,
            self._tol,
            self._wall_clock.elapsed,
            solver_seconds=solver_seconds,
            certification_seconds=self._certification_seconds,
            is_self_timed=self._task.is_self_timed,
            methods=methods,
            trace=tuple(self._trace),
            counters=dict(self._task.counters),
            **fields,
        )

    def _create_task(self, start: Floats | None) -> Task:
        presolved = self._presolved
        evaluator = self._certifier.evaluator
        deadline = self._deadline
        if not is_builtin(self._backend):  # a plug-in gets copies, so that it cannot modify what the certifier reads
            with self._wall_clock.paused():
                presolved = PresolvedProblem(_copy_problem(self._problem))
                evaluator = create_evaluator(presolved)
            if deadline is self._wall_clock:
                deadline = copy.copy(deadline)
        elif self._options.trace:  # otherwise the backend would reuse passes that were timed as certification
            evaluator = create_evaluator(presolved)
        reserved_seconds = _CERTIFICATION_TO_PRESOLVE_RATIO * self._wall_clock.elapsed - MAX_OVERRUN_SECONDS
        if reserved_seconds > 0 and deadline is not self._timer:
            deadline = deadline.copy_shortened(reserved_seconds)
        alpha = None if start is None else self._presolve_start(start)
        return Task(presolved, self._tol, deadline, evaluator, alpha, self._options.is_traced, timer=self._timer)

    def _presolve_start(self, start: Floats) -> Floats:
        """Convert β for the user's rows to α for the presolved variables."""
        form = self._presolved.form
        clipped = np.clip(start, -_MAX_START_MAGNITUDE, _MAX_START_MAGNITUDE)
        clipped[np.abs(start) <= 1 / _MAX_START_MAGNITUDE] = 0
        beta = form.split_coef(self._presolved.sum_duplicates(clipped))
        has_valid_sign = np.where(beta > 0, form.hi > 0, form.lo < 0)
        return form.signs * np.where(has_valid_sign, beta, 0.0)

    def _check_preconditions(self) -> tuple[Status, str] | None:
        """Return the status and the message if the backend does not apply to the problem, or lacks the memory."""
        try:
            if refusal := get_refusal_reason(self._backend, self._task.problem.original):
                return Status.FAILED, refusal
            required_bytes = self._backend.memory(self._task.problem)
        except Exception as error:
            return self._describe_error(error)
        if required_bytes > MAX_UNCHECKED_BYTES and required_bytes > (free_bytes := get_available_bytes()):
            return Status.TOO_LARGE, messages.format_too_large(self._backend.name, required_bytes, free_bytes)
        return None

    def _certify_constant_model(self) -> bool:
        """Certify w = 0 if one tube contains every target. The optimum is then 0, which no iteration reaches."""
        form = self._presolved.form
        if self._problem.kind.task != "regression" or form.targets[form.hi > 0].max() > form.targets[form.lo < 0].min():
            return False
        bounds = self._certifier(Candidate(coef=np.zeros(len(self._presolved))))
        if bounds.is_certified:
            self._is_constant_model = True
            self._incumbent.best = bounds
            self._record_point(bounds, self._timer.elapsed)
        return bounds.is_certified

    def _run_backend(self) -> Iterator[None]:
        try:
            with closing(self._generate_candidates()) as candidates:
                for candidate in islice(candidates, self._options.max_candidates):
                    self._add_candidate(candidate)
                    if self._should_stop():
                        return
                    self._update_task()
                    yield
        except InputError:
            raise
        except Exception as error:
            self._failure = self._describe_error(error)

    def _generate_candidates(self) -> Generator[Candidate]:
        """Yield the backend's candidates. The solver timer runs only while the backend has control."""
        with self._timer.running():
            for candidate in self._backend.candidates(self._task):
                with self._timer.paused():
                    yield candidate

    def _add_candidate(self, candidate: Candidate) -> None:
        start_seconds = self._wall_clock.elapsed
        bounds = self._incumbent.add_candidate(candidate)
        polishing_seconds = self._incumbent.polishing_timer.elapsed
        self._certification_seconds += self._wall_clock.elapsed - start_seconds - polishing_seconds
        if bounds is None:
            return
        # The backend does not continue from a polished candidate, so only that candidate is charged for its polishing.
        backend_seconds = self._timer.elapsed
        solver_seconds = backend_seconds + polishing_seconds
        if self._trace and backend_seconds >= self._last_backend_seconds:  # the backend has not restarted
            solver_seconds = max(solver_seconds, self._trace[-1].seconds)
        self._last_backend_seconds = backend_seconds
        self._record_point(bounds, solver_seconds)
        self._task.show_gap(bounds.gap)

    def _record_point(self, bounds: CertifiedBounds, solver_seconds: float) -> None:
        """Append a point to the trace, and record the times at which the incumbent first meets `tol`."""
        if self._seconds_to_tol is None and self._incumbent.is_certified:
            self._seconds_to_tol = self._wall_clock.elapsed
            self._solver_seconds_to_tol = solver_seconds
        scores: Mapping[str, float] = {}
        if self._options.observer is not None:
            with self._wall_clock.paused():
                iterate = Solution(self._problem, "", "", Status.INACCURATE, "", 0.0, 0.0, **self._postsolve(bounds))
                scores = self._options.observer(iterate.model)
        self._trace.append(TracePoint(solver_seconds, bounds.primal, bounds.dual, dict(self._task.counters), scores))

    def _should_stop(self) -> bool:
        options = self._options
        incumbent = self._incumbent
        # A traced backend's early iterates have no margin, which is no reason to suspect that none exists.
        if not options.is_traced and self._search_for_witness():
            return True
        if incumbent.should_stop or self._deadline.remaining <= 0 or (options.stop_at_tol and incumbent.is_certified):
            return True
        is_unlimited = self._deadline.limit == math.inf and options.max_candidates is None
        if is_unlimited and incumbent.candidate_count >= CANDIDATE_BUDGET:
            self._stop_reason = StopReason.BUDGET_EXHAUSTED
            return True
        return False

    def _update_task(self) -> None:
        """Tell the backend its certified gap, and lower its goal if `tol` is met but the model has not converged."""
        task = self._task
        best = self._incumbent.best
        if best is None:
            return
        task.gap = best.gap
        if is_builtin(self._backend):
            task.best = best
        if best.is_certified:
            task.goal = min(task.goal, compute_goal(best.primal, best.rounding, self._incumbent.target_gap))

    def _search_for_witness(self) -> bool:
        return self._infeasibility.search_after_candidate(self._presolved, self._deadline, self._incumbent.best)

    def _postprocess_incumbent(self) -> None:
        incumbent = self._incumbent
        start_seconds = self._wall_clock.elapsed
        if self._deadline.remaining > 0 and incumbent.recover_multipliers():
            assert incumbent.best is not None
            self._certification_seconds += self._wall_clock.elapsed - start_seconds
            self._record_point(incumbent.best, self._timer.elapsed)
        self._search_for_witness()
        if self._options.stop_at_tol or not (self._options.polish and incumbent.is_certified):
            return
        if self._deadline.remaining <= 0 or not self._problem.is_convex:
            return
        if not self._is_polished:
            incumbent.sparsify_incumbent()
        elif self._backend.allows_refinement:
            self._refine_incumbent()

    def _refine_incumbent(self) -> None:
        with self._timer.running():
            refined = self._incumbent.refine_incumbent()
        if refined is not None and self._options.trace:  # so that a convergence curve ends at the reported gap
            self._record_point(refined, max(self._timer.elapsed, self._trace[-1].seconds))

    def _get_status(
        self, certificate: Certificate | None, methods: tuple[str, ...], is_interrupted: bool
    ) -> tuple[Status, str]:
        if certificate is not None and self._incumbent.is_certified:
            if not certificate.is_convex:
                return Status.STATIONARY, messages.format_stationary(certificate)
            return Status.OPTIMAL, messages.format_optimal(self._problem, certificate, methods)
        if self._failure is not None:
            return self._failure
        if is_interrupted or min(self._deadline.remaining, self._task.clock.remaining) <= 0:
            return Status.TIME_LIMIT, messages.format_time_limit(certificate, self._deadline.limit)
        if certificate is None:
            return Status.FAILED, messages.format_failure(messages.join_methods(methods), "it gave no finite answer")
        message = messages.format_inaccurate(self._problem, certificate, self._tol, methods, self._stop_reason)
        return Status.INACCURATE, message

    def _describe_error(self, error: Exception) -> tuple[Status, str]:
        """Return the status and the message for an exception from the backend. System errors propagate."""
        if isinstance(error, MemoryError):
            return Status.TOO_LARGE, messages.format_too_large(self._backend.name, None, get_available_bytes())
        if is_system_error(error):
            raise error
        return Status.FAILED, messages.format_failure(self._backend.name, f"{type(error).__name__}: {error}")

    def _postsolve(self, bounds: CertifiedBounds) -> dict[str, Any]:
        """Return the fields of `Solution` for these bounds, on the user's rows and in the kind's own scale."""
        upper = bounds.upper
        candidate = upper.candidate
        is_linear = self._problem.is_linear
        merged_beta = self._presolved.form.sum_by_row(bounds.lower.beta)
        beta, coef = self._presolved.postsolve(merged_beta, None if is_linear else upper.evaluation.weights)
        reading = self._problem.kind.read(upper.intercepts)
        return {
            "beta": beta,
            "w": self._expand_w(upper.evaluation.weights / reading.divisor) if is_linear else None,
            "coef": (beta if coef is None else coef) / reading.divisor,
            "b": upper.b / reading.divisor,
            "found": dict(reading.found),
            "divisor": reading.divisor,
            "adjustments": tuple(adjustment.value for adjustment in bounds.adjustments),
            "claim": candidate.claim,
            "claims_optimal": candidate.claims_optimal,
            "claim_tolerance": candidate.claim_tolerance or (self._tol if candidate.claims_optimal else None),
        }

    def _expand_w(self, w: Floats) -> Floats:
        if self._used_columns is None:
            return w
        expanded = np.zeros(self._problem.features)
        expanded[self._used_columns] = w
        return expanded


def _drop_unused_features(problem: Problem, backend: Backend) -> tuple[Problem, Indices | None]:
    """Return a very wide, sparse linear problem without its empty columns, and the indices of the remaining ones.

    The optimal w is zero there, and every vector of the solve would store them. A plug-in gets the user's columns.
    """
    X = problem.X
    is_mostly_empty = sp.issparse(X) and problem.features > max(X.nnz, _MAX_UNCOMPACTED_FEATURES) and X.data.any()
    if not (is_mostly_empty and problem.is_linear and is_builtin(backend)):
        return problem, None
    X, used_columns = drop_empty_columns(X)
    return Problem.from_validated(**vars(problem) | {"X": X, "feature_names": None}), used_columns


def _copy_problem(problem: Problem) -> Problem:
    """Return a problem that shares no array with `problem`."""
    copies = {
        name: value.copy() if hasattr(value, "copy") else copy.copy(value) for name, value in vars(problem).items()
    }
    return Problem.from_validated(**copies)


class _ProgressLine:
    """A context manager whose value shows the gap of a long solve on one line of stderr, if that is a terminal."""

    def __init__(self, label: str, clock: Deadline) -> None:
        self._label = label
        self._clock = clock
        self._next_update = _PROGRESS_DELAY
        self._is_visible = False

    def __enter__(self) -> Callable[[float], None]:
        is_interactive = threading.current_thread() is threading.main_thread() and sys.stderr and sys.stderr.isatty()
        return self._show_gap if is_interactive else lambda gap: None

    def __exit__(self, *_: object) -> None:
        if self._is_visible:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)

    def _show_gap(self, gap: float) -> None:
        elapsed = self._clock.elapsed
        if elapsed >= self._next_update:
            self._next_update = elapsed + _PROGRESS_INTERVAL
            self._is_visible = True
            line = f"{_ERASE_LINE}{self._label}: gap about {min(gap, 1):.1e} after {elapsed:.0f} s"
            print(line, end="", file=sys.stderr, flush=True)
