"""Weak duality at a feasible pair that is not optimal, and strong duality at the optimum, term by term."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from svmqp.backends.initial_point import compute_cold_start
from svmqp.report.document import Block, Heading, MathText
from svmqp.teaching.arithmetic import Numbers, as_fractions
from svmqp.teaching.explain.notation import Notation, Scalar, as_formula
from svmqp.teaching.optimum import Optimum
from svmqp.utils.arrays import Indices
from svmqp.utils.tables import Table

_MAX_LISTED_MULTIPLIERS = 12
_LINEAR_DUAL_TERMS = {"svc": "Σ αᵢ", "squared-svc": "Σ αᵢ", "svr": "Σ yᵢ βᵢ − ε Σ |βᵢ|", "nu-svr": "Σ yᵢ βᵢ"}


class PrimalDualPair(NamedTuple):
    """A feasible model and feasible multipliers, with the terms of their objectives."""

    beta: Numbers
    primal_terms: tuple[Scalar, Scalar, Scalar]
    """½‖w‖², the loss, and Σ total · b."""
    dual_terms: tuple[Scalar, Scalar, Scalar]
    """t·β, −½ βᵀKβ and −½ Σ d β²."""
    stationarity_gap: Scalar
    """½‖w − Σ β φ(x)‖²."""
    row_gaps: Numbers
    """loss(r) − (β r − ½ d β²) for each row. With `stationarity_gap`, they add up to primal − dual."""

    @property
    def primal(self) -> Scalar:
        return sum(self.primal_terms)

    @property
    def dual(self) -> Scalar:
        return sum(self.dual_terms)


def build_optimal_pair(optimum: Optimum) -> PrimalDualPair:
    """Return the optimal model with the optimal multipliers."""
    return _build_pair(optimum, optimum.beta, model_factor=1)


def build_trial_pair(optimum: Optimum) -> PrimalDualPair:
    """Return twice the optimal model, with the multipliers halfway from SMO's start to the optimum.

    The first is feasible even for a hard margin, and the second because the dual's feasible set is convex.
    """
    form = optimum.solution.problem.form
    start = compute_cold_start(form, np.array(form.targets))
    if optimum.arithmetic.in_fractions:
        start = as_fractions(start, float(np.abs(form.totals).sum()))
    return _build_pair(optimum, (start + optimum.beta) / 2, model_factor=2)


def describe_duality(optimum: Optimum, notation: Notation, shown_rows: Indices) -> Iterator[Block]:
    """Yield the section that compares both objectives at the trial pair and at the optimum."""
    problem = optimum.solution.problem
    errors = optimum.errors
    best = build_optimal_pair(optimum)
    trial = build_trial_pair(optimum)
    scale = float(max(np.abs([*best.primal_terms, *best.dual_terms, trial.primal])))
    # An optimal objective is known to within the gap. Its terms are known only as well as w and b are.
    rounding = 1e-13 * scale + 2 * float(abs(best.stationarity_gap) + abs(best.primal - best.dual))
    objective_error = 0.0 if optimum.arithmetic.is_exact else errors.w**2 + rounding
    term_error = (
        objective_error
        + 4 * errors.w * math.sqrt(max(optimum.squared_norm, 0))
        + errors.intercept * float(np.abs(optimum.arithmetic.form.totals).sum())
    )
    has_trial = trial.primal - trial.dual > term_error
    pairs = [trial, best] if has_trial else [best]
    columns = ["trial", "optimum"] if has_trial else ["optimum"]

    def build_row(label: str, values: Sequence[Scalar], error_at_optimum: float = objective_error) -> list[str]:
        texts = [notation.format_number(value, term_error, scale) for value in values[:-1]]
        return [label, *map(as_formula, [*texts, notation.format_number(values[-1], error_at_optimum, scale)])]

    yield Heading("Weak and strong duality")
    yield "Every feasible model has a primal objective that is at least the dual objective of any feasible multipliers."
    if has_trial:
        primal, dual = (notation.format_number(value, term_error, scale) for value in (trial.primal, trial.dual))
        yield MathText(
            f"{_describe_trial(optimum, notation, trial)} Both are feasible. Their objectives are ${primal}$ and "
            f"${dual}$, so the optimum lies between these two numbers."
        )
    primal_labels, dual_labels = _label_terms(optimum, notation)
    difference = build_row("primal − dual", [pair.primal - pair.dual for pair in pairs])
    rows = []
    for index, label in primal_labels.items():
        rows.append(build_row(label, [pair.primal_terms[index] for pair in pairs], term_error))
    rows.append(build_row("primal objective", [pair.primal for pair in pairs]))
    for index, label in dual_labels.items():
        rows.append(build_row(label, [pair.dual_terms[index] for pair in pairs], term_error))
    rows.append(build_row("dual objective", [pair.dual for pair in pairs]))
    yield Table("The two objectives, term by term", ["term", *columns], [*rows, difference], 1, "objectives")

    yield MathText(
        "The difference is a sum of non-negative parts, which proves weak duality. One part is zero where $w$ is the "
        "sum that the multipliers give. Each other part is zero where its row satisfies complementary slackness. "
        "So the two objectives are equal exactly where the KKT conditions hold."
    )
    listed_rows = [row for row in shown_rows if any(abs(pair.row_gaps[row]) > term_error for pair in pairs)]
    label = as_formula(f"½‖w − Σ {notation.coefficient} {notation.format_feature_vector()}‖²")
    rows = [build_row(label, [pair.stationarity_gap for pair in pairs])]
    rows += [build_row(f"row {row + 1}", [pair.row_gaps[row] for pair in pairs]) for row in listed_rows]
    if len(listed_rows) < problem.rows:
        rows.append(build_row("all other rows", [np.delete(pair.row_gaps, listed_rows).sum() for pair in pairs]))
    yield Table("The parts of the difference", ["part", *columns], [*rows, difference], 1, "gap")


def _build_pair(optimum: Optimum, beta: Numbers, model_factor: int) -> PrimalDualPair:
    """Evaluate `beta`, and the optimal model multiplied by `model_factor`."""
    arithmetic = optimum.arithmetic
    form = optimum.arithmetic.form
    coef = form.sum_by_row(beta)
    outputs = model_factor * optimum.outputs
    intercepts = model_factor * optimum.intercepts
    squared_norm = model_factor**2 * optimum.squared_norm
    dual_squared_norm = coef @ arithmetic.compute_outputs(coef)
    losses = arithmetic.compute_losses(outputs, intercepts)
    residuals = form.targets - form.repeat_by_variable(outputs) - intercepts[form.groups]
    return PrimalDualPair(
        beta,
        primal_terms=(squared_norm / 2, losses.sum(), form.totals @ intercepts[: len(form.totals)]),
        dual_terms=(form.targets @ beta, -dual_squared_norm / 2, -(form.ridge * beta) @ beta / 2),
        stationarity_gap=(squared_norm - 2 * coef @ outputs + dual_squared_norm) / 2,
        row_gaps=form.sum_by_row(losses - beta * (residuals - form.ridge * beta / 2)),
    )


def _describe_trial(optimum: Optimum, notation: Notation, trial: PrimalDualPair) -> str:
    problem = optimum.solution.problem
    form = optimum.arithmetic.form
    errors = optimum.errors
    model = "twice the optimal model"
    if optimum.divisor != 1:
        model += " (before its division by $ρ$)"
    if optimum.w is not None and notation.has_explicit_w:
        w = notation.format_vector(2 * optimum.w, 2 * errors.w)
        b = notation.format_number(2 * optimum.b, 2 * errors.intercept, 1.0)
        model += f", $w = {w}$ and $b = {b}$"
    if form.totals.any():
        multipliers = "the multipliers halfway from the start of SMO to the optimum"
    else:
        multipliers = "half of the optimal multipliers"
    if problem.rows <= _MAX_LISTED_MULTIPLIERS:
        coef = form.sum_by_row(trial.beta)
        symbol, values = ("β", coef) if problem.kind.task == "regression" else ("α", abs(coef))
        multipliers += f", ${symbol} = {notation.format_vector(values, optimum.beta_error)}$"
    return f"As a trial, take {model}. Take {multipliers}."


def _label_terms(optimum: Optimum, notation: Notation) -> tuple[dict[int, str], dict[int, str]]:
    """Return labels for the indices of `primal_terms` and of `dual_terms` that this problem has."""
    problem = optimum.solution.problem
    form = optimum.arithmetic.form
    primal: dict[int, str] = {0: as_formula("½‖w‖²")}
    if not problem.is_hard:
        primal[1] = "the cost of the slacks"
    if form.totals.any():
        primal[2] = as_formula(notation.format_sum(notation.sum_intercepts(form.totals)))
    dual: dict[int, str] = {}
    if form.targets.any():
        dual[0] = as_formula(_LINEAR_DUAL_TERMS.get(problem.kind.name, "Σ tᵢ βᵢ"))
    dual[1] = as_formula(f"−{notation.double_sum}")
    if form.ridge.any():
        dual[2] = as_formula("−Σ αᵢ² / (4 C)" if problem.kind.name == "squared-svc" else "−½ Σ dᵢ βᵢ²")
    return primal, dual
