"""The backends `primal` and `dual`, which tighten an engine's tolerance until the certificate passes."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from svmqp.backends.base import Backend, Task, generate_tolerances, is_builtin
from svmqp.backends.qp.engines import get_engine
from svmqp.backends.qp.engines.command import Command
from svmqp.backends.qp.formulations import DualForm, Formulation, PrimalForm, estimate_output_scale
from svmqp.backends.qp.program import EngineError
from svmqp.backends.registry import DEFAULT_ENGINE
from svmqp.certificate.result import Candidate
from svmqp.problems.presolve import PresolvedProblem
from svmqp.utils.formatting import to_json_value

_MAX_SCALE_ATTEMPTS = 5
_MAX_ROWS_FOR_SCALE_SEARCH = 500
"""On a larger problem, only a scale that the engine's own multipliers suggest is worth another solve."""
_TOLERANCE_DIVISOR = 300


class _QPBackend(Backend):
    """Runs `engine` on a formulation. With `tighten=False`, the engine runs once at its own defaults."""

    formulation_class: type[Formulation]
    kinds = None
    needs_intercept = False
    allows_refinement = False  # the QP backends use none of svmqp's own solvers

    def __init__(self, engine: Any = DEFAULT_ENGINE, tighten: bool = True, **engine_options: Any) -> None:
        self.engine = get_engine(engine)
        self.tighten = tighten
        self.engine_options = engine_options
        is_command = isinstance(self.engine, Command)
        self._is_external_engine = is_command or not is_builtin(self.engine)
        self.polishes = tighten and not self._is_external_engine
        if is_command:
            self.interruptible = is_builtin(self.engine) and is_builtin(self)
            self.check_options()

    @property
    def name(self) -> str:
        return f"{super().name}:{self.engine.name}"

    def get_settings(self) -> dict[str, Any]:
        return to_json_value({"tighten": self.tighten} | self.engine.get_settings(self.engine_options, self.tighten))

    def get_version(self) -> str:
        if isinstance(self.engine, Command):
            return str(self.engine_options.get("version", ""))
        return self.engine.get_version()

    def check_options(self) -> None:
        if self.engine_options or isinstance(self.engine, Command):
            self.engine.check_options(self.engine_options)

    def memory(self, problem: PresolvedProblem) -> float:
        return self.formulation_class(problem).estimate_bytes()

    def candidates(self, task: Task) -> Iterator[Candidate]:
        """If the engine stalls, rescale the multipliers and solve again."""
        problem = task.problem
        formulation = self.formulation_class(problem)
        tried_scales: list[float] = []
        alpha_scale: float | None = _estimate_initial_scale(problem)
        while alpha_scale is not None:
            tried_scales.append(alpha_scale)
            observed_scale = failure = None
            try:
                observed_scale = yield from self._solve_at_scale(formulation, alpha_scale, task)
            except EngineError as error:
                failure = error
            except TimeoutError:
                if task.clock.remaining > 0:
                    raise
                return
            alpha_scale = _choose_next_scale(problem, tried_scales, observed_scale) if self.tighten else None
        if task.gap == math.inf and failure is not None:
            raise failure

    def _solve_at_scale(
        self, formulation: Formulation, alpha_scale: float, task: Task
    ) -> Generator[Candidate, None, float | None]:
        """Yield a candidate for each tolerance, and return the typical magnitude of the last multipliers."""
        engine = self.engine._bind_clocks(task.clock, task.timer)
        solve = engine.solver(formulation.build_qp(alpha_scale), self.engine_options)
        setup_seconds = task.timer.elapsed
        start_iterations = task.counters.get("iterations", 0)
        accepts_tolerance = self.engine.accepts_tolerance(self.engine_options)
        for tolerance in self._generate_tolerances(task) if self.tighten and accepts_tolerance else [None]:
            if not self.engine.resumes:  # this solve gains nothing from the earlier ones, so it is measured alone
                task.timer.reset(setup_seconds)
            start_seconds = task.timer.elapsed
            result = solve(tolerance)
            if result.solver_seconds is not None:
                task.timer.reset(start_seconds + result.solver_seconds)
                task.is_self_timed = True
            if result.iterations is not None:
                task.counters["iterations"] = start_iterations + int(result.iterations)
                if self.engine.resumes:
                    start_iterations += int(result.iterations)
            with task.timer.paused() if result.bound is None else nullcontext():  # deriving multipliers is certifying
                candidate = formulation.read_candidate(result, alpha_scale)
            yield replace(
                candidate,
                claim=result.claim,
                claims_optimal=result.claims_optimal,
                claim_tolerance=result.tolerance or tolerance or math.inf,
                verbatim=self._is_external_engine,
            )
            observed_scale = _compute_typical_alpha(candidate)
            if result.claims_optimal is not None and not result.claims_optimal:
                break
            is_accurate = tolerance is not None and tolerance < 1e-6
            if is_accurate and observed_scale is not None and not 1e-3 < observed_scale / alpha_scale < 1e3:
                break
        return observed_scale

    def _generate_tolerances(self, task: Task) -> Iterable[float | None]:
        start_loose = task.detailed or self.engine.resumes
        return generate_tolerances(task.goal / self.engine.headroom, start_loose, lambda: _TOLERANCE_DIVISOR)


class Primal(_QPBackend):
    """The primal QP in (w, b, ξ), on an engine. With a kernel, it is posed on explicit features."""

    formulation_class = PrimalForm


class Dual(_QPBackend):
    """The dual QP in α, with box constraints, on an engine."""

    formulation_class = DualForm


def _estimate_initial_scale(problem: PresolvedProblem) -> float:
    """Estimate the magnitude of α. Where the classes overlap, it is the smaller of their median costs."""
    if problem.is_hard:
        return _estimate_separable_scale(problem)
    signs = problem.form.signs
    costs = problem.form.repeat_by_variable(problem.costs)
    return min(float(np.median(costs[signs == sign])) for sign in np.unique(signs))


def _choose_next_scale(problem: PresolvedProblem, tried_scales: list[float], observed: float | None) -> float | None:
    if len(tried_scales) >= _MAX_SCALE_ATTEMPTS:
        return None
    scales = [] if observed is None else [observed]
    if observed is None or len(problem) <= _MAX_ROWS_FOR_SCALE_SEARCH:
        scales += [_estimate_separable_scale(problem), max(tried_scales) * 1e4, min(tried_scales) / 1e4]
    return next((scale for scale in scales if not any(0.1 < scale / tried < 10 for tried in tried_scales)), None)


def _estimate_separable_scale(problem: PresolvedProblem) -> float:
    """Estimate the magnitude of α if the margin is about as wide as the data."""
    return estimate_output_scale(problem) / (float(np.mean(problem.gram.row_norms**2)) or 1.0)


def _compute_typical_alpha(candidate: Candidate) -> float | None:
    """Return the mean of α weighted by α, or None if there is no usable value."""
    if candidate.beta is None:
        return None
    alpha = np.abs(candidate.beta)
    with np.errstate(all="ignore"):
        typical_alpha = float(alpha @ alpha / alpha.sum())
    return typical_alpha if 1e-200 < typical_alpha < 1e200 else None
