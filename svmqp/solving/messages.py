"""The message for each status: what happened, and what to do next."""

import math
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from svmqp.certificate.result import INDEFINITE_NOTE, MAX_RELATIVE_W_ERROR, Certificate
from svmqp.problems.problem import Problem
from svmqp.solving.stopping import CANDIDATE_BUDGET
from svmqp.utils.arrays import Floats, Indices

_MAX_LISTED_ROWS = 8


class StopReason(Enum):
    """Why a backend stopped before it reached `tol`, although it had time left."""

    STALLED = auto()
    """It returned, or neither bound improved any more."""
    BUDGET_EXHAUSTED = auto()
    """There was no time limit, and it used up `CANDIDATE_BUDGET`."""


def join_methods(methods: Sequence[str]) -> str:
    """Return the value of `Solution.method` for the methods that ran, in order."""
    return ", then ".join(methods)


def format_optimal(problem: Problem, certificate: Certificate, methods: Sequence[str]) -> str:
    return " ".join([f"Certified: the gap is {certificate.gap:.1e}.", *list_remarks(problem, certificate, methods)])


def format_stationary(certificate: Certificate) -> str:
    return f"Stationary: the KKT conditions hold to a complementarity gap of {certificate.gap:.1e}. {INDEFINITE_NOTE}"


def list_remarks(problem: Problem, certificate: Certificate, methods: Sequence[str]) -> list[str]:
    """Return the sentences that qualify a certified solution."""
    remarks = []
    if len(methods) > 1:
        remarks.append(f"{methods[0]} was slow or stalled, so {' and then '.join(methods[1:])} went on.")
    if problem.kind.task == "regression" and certificate.primal == 0:
        target_range = np.ptp(problem.y[problem.weights > 0])
        remarks.append("Every target lies inside one flat tube, so the model is a constant.")
        if target_range:
            remarks.append(f"The targets span only {target_range:.3g}: lower epsilon, or scale them up.")
    elif certificate.w_radius > MAX_RELATIVE_W_ERROR:
        radius = math.sqrt(2 * (certificate.primal - certificate.dual))
        remarks.append(
            f"The direction of w is not proved, because w is a tiny part of the objective: ‖w‖ is "
            f"{certificate.w_norm:.1e}, and the optimal w is only known to lie within {radius:.1e} of it."
        )
    return [*remarks, *certificate.assumptions]


def format_infeasible(problem: Problem, witness: Floats, distance: float) -> str:
    all_rows = _format_rows(np.flatnonzero(witness))
    if problem.classes is None:
        return (
            f"No margin exists: a weighted mean of {all_rows} is the origin of feature space, "
            "so the optimal w is zero. Raise nu, or change the kernel."
        )
    if problem.intercept:
        negative_label, positive_label = problem.classes.tolist()
        positive = f"{_format_rows(np.flatnonzero(witness * problem.y > 0))} of class {positive_label!r}"
        negative = f"{_format_rows(np.flatnonzero(witness * problem.y < 0))} of class {negative_label!r}"
        evidence = f"a weighted mean of {positive} coincides with one of {negative}"
    else:
        evidence = f"a weighted mean of y x over {all_rows} is zero"
    if problem.is_hard:
        return f"No hard margin exists: {evidence}, so no margin exceeds {distance / 2:.2g}. Use a finite C, such as 1."
    return f"No margin exists at this nu: {evidence}, so the optimal w is zero. Raise nu, or change the kernel."


def format_inaccurate(
    problem: Problem, certificate: Certificate, tol: float, methods: Sequence[str], reason: StopReason
) -> str:
    method = join_methods(methods)
    shortfall = f"The gap that can be proved is {certificate.gap:.1e}, not {tol:.1e}"
    if reason is StopReason.BUDGET_EXHAUSTED:
        return (
            f"{shortfall}: {method} used up the budget of {CANDIDATE_BUDGET:,} candidates, which applies when there "
            "is no time limit. To run longer, set time_limit."
        )
    remedy = _get_remedy(problem)
    if certificate.primal == math.inf or (not problem.kind.has_C and certificate.primal >= 0):
        return (
            f"{method} found no model with a margin, and there is no proof that none exists: "
            f"the margin may be too thin for float64. To go on, {remedy}."
        )
    if certificate.rounding > (certificate.primal - certificate.dual) / 10:
        return f"{shortfall}: rounding in float64 is too large. Standardize the features, {remedy}, or raise tol."
    advice = "standardize the features" if "smo" in methods else "try the backend auto, standardize the features"
    return f"{shortfall}: {method} stopped improving. To get further, {advice}, {remedy}, or raise tol."


def format_time_limit(certificate: Certificate | None, limit: float) -> str:
    progress = "with no answer yet" if certificate is None else f"at a gap of {certificate.gap:.1e}"
    return f"Stopped by the time limit of {limit:g} s, {progress}. Allow more time, or raise tol."


def format_too_large(backend_name: str, required_bytes: float | None, free_bytes: float) -> str:
    demand = "ran out of memory" if required_bytes is None else f"would need about {required_bytes / 2**30:,.1f} GiB"
    return (
        f"{backend_name} {demand}, and {free_bytes / 2**30:,.1f} GiB is free. "
        "Use smo or auto, whose memory is linear in the data."
    )


def format_failure(backend_name: str, cause: str) -> str:
    return f"{backend_name} failed ({cause.rstrip('.')}). Try another backend."


def _get_remedy(problem: Problem) -> str:
    """Return the change of parameter that makes the problem better conditioned."""
    if problem.is_hard:
        return "use a finite C"
    return "lower C" if problem.kind.has_C else "raise nu"


def _format_rows(indices: Indices) -> str:
    """Return text such as "rows 1, 4 and 2 more", with the rows counted from 1."""
    noun = "rows" if len(indices) > 1 else "row"
    text = f"{noun} {', '.join(map(str, indices[:_MAX_LISTED_ROWS] + 1))}"
    return text if len(indices) <= _MAX_LISTED_ROWS else f"{text} and {len(indices) - _MAX_LISTED_ROWS} more"
