"""SMO, one pair at a time. The backend's own code selects and updates each pair, and the certificate bounds it."""

import math
from typing import NamedTuple

import numpy as np

from svmqp.backends.initial_point import compute_cold_start
from svmqp.backends.smo import constants
from svmqp.backends.smo.curvatures import compute_curvatures
from svmqp.backends.smo.pair_steps import StepLimits, take_pair_step, take_pair_steps
from svmqp.certificate.bounds import compute_relative_gap
from svmqp.certificate.certifier import Certifier
from svmqp.certificate.result import Candidate
from svmqp.problems.presolve import PresolvedProblem
from svmqp.problems.problem import Problem
from svmqp.utils.arrays import Floats, Indices
from svmqp.utils.parallel.threads import serial_blas

_FINAL_GAP = 1e-9
_MIN_RELATIVE_SLOPE = 1e-12
"""A smaller difference between two errors is rounding."""
_MIN_RELATIVE_CURVATURE = 1e-14
_MAX_STEPS = 10_000
_MAX_WORK = 10**6
"""The limit on steps times variables, which applies from `_MIN_STEP_LIMIT` steps on."""
_MIN_STEP_LIMIT = 200
_WORKING_SET_SIZE = 256


class Iterate(NamedTuple):
    """The certificate's evaluation of the multipliers after a step."""

    primal: float
    dual: float
    b: float
    """The best intercept for their w."""


class VariableUpdate(NamedTuple):
    """One variable's part in a step."""

    variable: int
    """Its index in the user's problem."""
    error: float
    """E = w·φ(x) − t + d β before the step, which is the dual's negative gradient."""
    distance_to_bound: float
    beta: float
    """Its value after the step."""


class Step(NamedTuple):
    """One β increases by `length` and another decreases. With no intercept, one may move alone."""

    increase: VariableUpdate | None
    decrease: VariableUpdate | None
    curvature: float
    unclipped_length: float
    length: float
    iterate: Iterate

    @property
    def updates(self) -> list[VariableUpdate]:
        return [update for update in (self.increase, self.decrease) if update is not None]

    @property
    def is_clipped(self) -> bool:
        return self.length < self.unclipped_length * (1 - 1e-12)


class _WorkingSet(NamedTuple):
    """Variables with their Hessian. With no intercept, the origin of feature space is one more variable."""

    variables: Indices
    hessian: Floats
    curvatures: tuple[Floats, float]


class SMOTrace:
    """The steps from SMO's cold start until the bounds meet, or until `max_steps`."""

    def __init__(self, problem: Problem, max_steps: int = _MAX_STEPS) -> None:
        self.problem = problem
        self.steps: list[Step] = []
        self.error_scale = float(np.abs(problem.form.targets).max())
        """The magnitude of the terms of an error E, which determines its rounding."""
        self._presolved = PresolvedProblem(problem, merge=False)
        self._certifier = Certifier(self._presolved, 1e-6)
        form = self._presolved.form
        self._original_variables = (self._presolved.original_rows[:, None] * form.width + np.arange(form.width)).ravel()
        self._initial_beta = compute_cold_start(form, np.array(form.targets))
        self._beta = self._initial_beta.copy()
        self._run(min(max_steps, max(_MAX_WORK // len(form.lo), _MIN_STEP_LIMIT)))

    @property
    def iterates(self) -> list[Iterate]:
        """The start, and the result of each step."""
        return [self._initial_iterate, *(step.iterate for step in self.steps)]

    @property
    def gap(self) -> float:
        last = self.iterates[-1]
        return compute_relative_gap(last.primal, last.dual)

    def compute_beta(self, step_count: int) -> Floats:
        """Return the variables of the user's problem after `step_count` steps."""
        beta = np.zeros(self.problem.rows * self._presolved.form.width)
        beta[self._original_variables] = self._initial_beta
        for step in self.steps[:step_count]:
            for update in step.updates:
                beta[update.variable] = update.beta
        return beta

    @serial_blas
    def _run(self, max_steps: int) -> None:
        form = self._presolved.form
        self._outputs = self._presolved.gram.multiply(form.sum_by_row(self._beta))
        self._initial_iterate = self._evaluate_iterate()
        iterate = self._initial_iterate
        full_set = self._build_working_set(np.arange(len(form.lo))) if len(form.lo) < constants.MAX_BLOCK_SIZE else None
        while len(self.steps) < max_steps and compute_relative_gap(iterate.primal, iterate.dual) > _FINAL_GAP:
            gradient = form.targets - form.repeat_by_variable(self._outputs) - form.ridge * self._beta
            step = self._take_step(full_set or self._build_working_set(self._select_violators(gradient)), gradient)
            if step is None:
                return
            # The last gains can be smaller than the rounding allowance of the dual bound.
            iterate = step.iterate._replace(dual=max(step.iterate.dual, iterate.dual))
            self.steps.append(step._replace(iterate=iterate))

    def _evaluate_iterate(self) -> Iterate:
        bounds = self._certifier(Candidate(beta=self._beta.copy()))
        self._output_shift = (
            float(self._certifier.evaluator.compute_centre_output(bounds.upper.evaluation.weights))
            - self._presolved.offset
        )
        self.error_scale = max(self.error_scale, float(np.abs(self._outputs).max()) + abs(self._output_shift))
        return Iterate(bounds.primal, bounds.dual, bounds.upper.b)

    def _select_violators(self, gradient: Floats) -> Indices:
        """Return the variables that violate the KKT conditions most, in each direction and group."""
        form = self._presolved.form
        beta = self._beta
        selected = []
        for group in range(max(len(form.totals), 1)):
            for sign, is_movable in ((1, beta < form.hi), (-1, beta > form.lo)):
                variables = np.flatnonzero(is_movable & (form.groups == group))
                selected.append(variables[np.argsort(-sign * gradient[variables])[: _WORKING_SET_SIZE // 4]])
        return np.unique(np.concatenate(selected))

    def _build_working_set(self, variables: Indices) -> _WorkingSet:
        form = self._presolved.form
        K = self._presolved.gram.block(variables // form.width)
        ridge = self._append_origin(form.ridge[variables], 0)
        return _WorkingSet(
            variables, np.pad(K, (0, len(ridge) - len(K))) + np.diag(ridge), compute_curvatures(K, ridge, False)
        )

    def _append_origin(self, values: np.ndarray, origin_value: float) -> np.ndarray:
        return values if self.problem.intercept else np.append(values, origin_value)

    def _take_step(self, working_set: _WorkingSet, gradient: Floats) -> Step | None:
        """Update the best pair of the working set. Return None if no pair improves the dual."""
        form = self._presolved.form
        variables, H, curvatures = working_set
        group_count = max(len(form.totals), 1)
        beta = self._append_origin(self._beta[variables], 0)
        g = self._append_origin(gradient[variables], 0)
        lo = self._append_origin(form.lo[variables], -np.inf)
        hi = self._append_origin(form.hi[variables], np.inf)
        rotated_groups = (self._append_origin(form.groups[variables], 0) + len(self.steps)) % group_count

        # The backend selects in float32. So it updates a copy, and the same pair is then updated in float64.
        trial = beta.copy()
        limits = StepLimits(constants.FACE_REDUCTION, constants.FACE_REDUCTION, step_budget=1, max_steps=1)
        take_pair_steps(*curvatures, g, trial, lo, hi, rotated_groups, group_count, limits)
        if not ((trial > beta).any() and (trial < beta).any()):
            return None
        i = int(np.argmax(trial > beta))
        j = int(np.argmax(trial < beta))
        slope = g[i] - g[j]
        curvature = float(H[i, i] + H[j, j] - 2 * H[i, j])
        if curvature <= _MIN_RELATIVE_CURVATURE * (abs(H[i, i]) + abs(H[j, j])):
            curvature = 0.0
        distances = (hi[i] - beta[i], beta[j] - lo[j])
        if slope <= _MIN_RELATIVE_SLOPE * self.error_scale or (curvature == 0 and min(distances) == math.inf):
            return None
        length = take_pair_step(beta, lo, hi, i, j, slope, curvature)

        def record_update(k: int, distance: float) -> VariableUpdate | None:
            if k == len(variables):  # the origin
                return None
            return VariableUpdate(
                int(self._original_variables[variables[k]]), self._output_shift - g[k], distance, beta[k]
            )

        increase = record_update(i, distances[0])
        decrease = record_update(j, distances[1])
        change = np.zeros(len(self._beta))
        change[variables] = beta[: len(variables)] - self._beta[variables]
        self._beta[variables] = beta[: len(variables)]
        self._outputs += self._presolved.gram.multiply(form.sum_by_row(change))
        unclipped_length = slope / curvature if curvature else math.inf
        return Step(increase, decrease, curvature, unclipped_length, length, self._evaluate_iterate())
