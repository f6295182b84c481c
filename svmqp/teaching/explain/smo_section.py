"""The section on SMO: its method, its steps in words and tables, and their figures."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from svmqp.kernels.gram import Gram
from svmqp.report import scatter
from svmqp.report.document import Block, Gallery, Heading, MathText, Picture
from svmqp.report.figures import FOREGROUND_COLOUR, Palette, add_legend, draw_reference_line
from svmqp.report.formatting import MISSING_CELL, join_words
from svmqp.report.plots import draw_problem
from svmqp.teaching.explain.notation import MAX_SIMPLE_DENOMINATOR, Notation, add_subscript, as_formula, join_sentences
from svmqp.teaching.explain.smo_trace import SMOTrace, Step, VariableUpdate
from svmqp.utils.formatting import format_certified_digits, format_count
from svmqp.utils.tables import Table

_MAX_LISTED_STEPS = 16
_LISTED_FIRST_STEPS = 8
_MAX_BOUNDARY_FIGURES = 6
_MAX_MARKED_STEPS = 40
_RELATIVE_ROUNDING = 1e-12
"""The assumed error of an iterate. It is generous, because each step inherits the rounding of the earlier ones."""
_MAX_ERROR_OF_FRACTION = 1e-9
"""Simple fractions are at least 1e-8 apart, so a larger error does not identify one."""
_ERROR_TERMS = {
    "svc": " − yᵢ",
    "squared-svc": " − yᵢ + βᵢ / (2 C)",
    "svr": " − yᵢ ± ε",
    "nu-svr": " − yᵢ",
    "nu-svc": "",
    "one-class": "",
}


class _NotASimpleFractionError(ArithmeticError):
    """An iterate cannot be written in the notation of the rest of the example."""


class SMOSection:
    """The steps of an `SMOTrace`, written out."""

    def __init__(self, trace: SMOTrace, notation: Notation, has_optimum: bool) -> None:
        self._trace = trace
        self._notation = notation
        self._has_optimum = has_optimum
        self._uses_fractions = notation.uses_fractions
        self._width = trace.problem.form.width
        iterates = trace.iterates
        self._objective_scale = max(abs(iterate.dual) for iterate in iterates) or min(abs(iterates[0].primal), 1.0)
        self._multiplier_scale = max((abs(update.beta) for step in trace.steps for update in step.updates), default=0.0)
        # The tables list the first steps, the last, and those between with the largest gains.
        gains = np.diff([iterate.dual for iterate in iterates])
        gains[:_LISTED_FIRST_STEPS] = np.inf
        gains[-1:] = np.inf
        self._listed_steps = sorted(np.argsort(-gains, kind="stable")[:_MAX_LISTED_STEPS].tolist())

    def build_blocks(self) -> Iterator[Block]:
        """Yield the text and the tables."""
        yield Heading("SMO, step by step")
        yield from self._describe_method()
        try:
            blocks = list(self._describe_steps())
        except _NotASimpleFractionError:
            self._uses_fractions = False
            blocks = ["The iterates are not simple fractions, so the steps are rounded to decimals."]
            blocks += self._describe_steps()
        yield from blocks
        yield self._describe_outcome()

    def build_galleries(self, optimal_value: float | None, feature_names: Sequence[str] | None) -> Iterator[Gallery]:
        """Yield the figure of both bounds and, for two features, the boundary after some steps."""
        trace = self._trace
        step_count = len(self._trace.steps)
        if not step_count:
            return
        caption = "Every step increases the dual. The primal may increase or decrease, and is never below the dual."
        picture = Picture("bounds", "Both bounds, step by step", partial(_draw_bounds, trace, optimal_value))
        yield Gallery([picture], caption)
        if scatter.is_planar(trace.problem):
            counts = np.arange(1, step_count + 1)
            if step_count > _MAX_BOUNDARY_FIGURES:
                counts = np.unique(np.geomspace(1, step_count, _MAX_BOUNDARY_FIGURES).round().astype(int))
            pictures = [
                Picture(f"step-{count}", f"After step {count}", partial(_draw_boundary, trace, count, feature_names))
                for count in counts.tolist()
            ]
            yield Gallery(
                pictures, MathText("The boundary of each step's $w$, with the best $b$. Its pair is circled.")
            )

    def to_records(self) -> list[dict[str, Any]]:
        """Return every step for JSON. Rows count from 1, and a variable that moves alone is always i."""
        records = []
        for step in self._trace.steps:
            record: dict[str, Any] = {}
            for name, update in zip("ij", [*step.updates, None], strict=False):
                record[name] = update and self._get_row(update) + 1
                record[f"error_{name}"] = update and update.error
                record[f"alpha_{name}"] = update and abs(update.beta)
                record[f"beta_{name}"] = update and update.beta
            record["curvature"] = step.curvature
            record["unclipped"] = step.unclipped_length
            record["t"] = step.length
            record["clipped"] = step.is_clipped
            records.append(record | step.iterate._asdict())
        return records

    def _describe_method(self) -> Iterator[MathText]:
        problem = self._trace.problem
        notation = self._notation
        form = self._trace.problem.form
        signed = "$βᵢ = αᵢ$ or $βᵢ = −αᵢ*$" if self._width == 2 else f"$βᵢ = {notation.coefficient}$"
        error = f"w·{notation.format_feature_vector()}{_ERROR_TERMS.get(problem.kind.name, ' − tᵢ + dᵢ βᵢ')}"
        yield join_sentences(
            "SMO improves the dual two multipliers at a time.",
            f"Write {signed}." if notation.has_alpha else "",
            "A step raises $βᵢ$ by $t$ and lowers $βⱼ$ by $t$, which keeps their sum.",
            "Both come from the same group, and the two groups alternate." if len(form.totals) == 2 else "",
            ""
            if problem.intercept
            else "With no $b$, one may also move alone, as if its partner had $E = 0$ and $x = 0$.",
            f"The error of a row is $Eᵢ = {error}$.",
            "It omits $b$, which would cancel." if problem.intercept else "",
        )
        curvature = "Kᵢᵢ + Kⱼⱼ − 2 Kᵢⱼ + dᵢ + dⱼ" if form.ridge.any() else "Kᵢᵢ + Kⱼⱼ − 2 Kᵢⱼ"
        yield join_sentences(
            "Among the multipliers that can rise, $i$ has the lowest error.",
            "Among those that can fall, $j$ has the greatest gain, $(Eⱼ − Eᵢ)² / (2 η)$,",
            f"where the curvature is $η = {curvature}$.",
            "Each row has $d = 1 / (2 C)$." if problem.kind.name == "squared-svc" else "",
            "A tie, or nearly one, goes to the later row.",
            "The best step is $t = (Eⱼ − Eᵢ) / η$, and it is clipped if a multiplier would pass its bound.",
        )

    def _describe_steps(self) -> Iterator[Block]:
        trace = self._trace
        start = trace.compute_beta(0)
        nonzero = [self._format_multiplier(k, start[k], np.abs(start).max()) for k in np.flatnonzero(start).tolist()]
        yield join_sentences(
            f"It starts from {join_words(nonzero)}, with the rest at 0."
            if nonzero
            else "Every multiplier starts at 0.",
            "After each step, the dual objective is a lower bound on the optimum.",
            "The primal objective of the step's $w$, with the best $b$, is an upper bound.",
            "For a hard margin, that model is first scaled until its minimum $y f(x)$ is 1. The bound is $∞$ until the "
            "model separates the classes."
            if trace.problem.is_hard
            else "",
        )
        if trace.steps:
            first_clipped = next((index for index in self._listed_steps if trace.steps[index].is_clipped), 0)
            yield from map(self._describe_step, sorted({0, first_clipped}))
            yield self._build_pair_table()
            yield self._build_bound_table()

    def _describe_step(self, index: int) -> MathText:
        step = self._trace.steps[index]
        rows = join_words(f"row {self._get_row(update) + 1}" for update in step.updates)
        errors = join_words(
            f"${add_subscript('E', self._get_row(update))} = {self._format_error(update)}$" for update in step.updates
        )
        if step.curvature == 0:
            length = "With no curvature the dual increases without limit"
        else:
            length = f"The best step is $t = {self._format_length(step.unclipped_length, step)}$"
        if step.is_clipped:
            blocking = min(step.updates, key=lambda update: update.distance_to_bound)
            clipping = (
                f"but ${self._notation.format_variable(blocking.variable)}$ reaches its bound first, so $t$ is clipped "
                f"to ${self._format_length(step.length, step)}$"
            )
        else:
            clipping = "which passes no bound"
        return MathText(
            f"Step {index + 1} takes {rows}, with {errors}, and $η = {self._format_value(step.curvature)}$. "
            f"{length}, {clipping}. Now {join_words(self._format_new_multipliers(step))}."
        )

    def _build_pair_table(self) -> Table:
        rows = []
        for index in self._listed_steps:
            step = self._trace.steps[index]
            names = []
            errors = []
            for update in (step.increase, step.decrease):
                if update is None:
                    names.append(MISSING_CELL)
                    errors.append(MISSING_CELL)
                else:
                    names.append(str(self._get_row(update) + 1) + "*" * (update.variable % self._width))
                    errors.append(as_formula(self._format_error(update)))
            curvature = as_formula(self._format_value(step.curvature))
            unclipped = as_formula(self._format_length(step.unclipped_length, step))
            clipped = as_formula(self._format_length(step.length, step)) if step.is_clipped else "no"
            rows.append([str(index + 1), *names, *errors, curvature, unclipped, clipped])
        header = ["step", *map(as_formula, ["i", "j", "Eᵢ", "Eⱼ", "η"]), MathText("best $t$"), "clipped to"]
        return Table("The pairs", header, rows, 1, "smo-pairs")

    def _build_bound_table(self) -> Table:
        rows = []
        iterates = self._trace.iterates
        for count in [0, *(index + 1 for index in self._listed_steps)]:
            multipliers = self._format_new_multipliers(self._trace.steps[count - 1]) if count else ["the start"]
            bounds = (iterates[count].dual, iterates[count].primal)
            cells = [as_formula(self._format_value(bound, self._objective_scale)) for bound in bounds]
            rows.append([str(count), MathText(", ".join(multipliers)), *cells])
        header = ["step", "new multipliers", "dual\n(lower bound)", "primal\n(upper bound)"]
        return Table("After each step", header, rows, 2, "smo-bounds")

    def _describe_outcome(self) -> str:
        step_count = len(self._trace.steps)
        steps = format_count(step_count, "step")
        if self._trace.gap <= 1e-7:
            outcome = f"After {steps}, the bounds agree to six digits." if step_count else "The start is optimal."
        elif self._has_optimum:
            outcome = (
                f"The example stops after {steps}, before the bounds meet. The backend smo would continue by moving "
                "many multipliers at once."
            )
        else:
            outcome = (
                f"The example stops after {steps}, before the bounds meet. SMO does not terminate where there is no "
                "margin, which is why svmqp searches for a witness."
            )
        if omitted_count := step_count - len(self._listed_steps):
            outcome += f" The tables leave out {omitted_count:,} steps with small gains; the JSON has all."
        return outcome

    def _get_row(self, update: VariableUpdate) -> int:
        return update.variable // self._width

    def _format_new_multipliers(self, step: Step) -> list[str]:
        return [self._format_multiplier(each.variable, each.beta, self._multiplier_scale) for each in step.updates]

    def _format_multiplier(self, variable: int, beta: float, scale: float) -> str:
        value = self._format_value(beta * self._notation.signs[variable], scale)
        return f"${self._notation.format_variable(variable)} = {value}$"

    def _format_error(self, update: VariableUpdate) -> str:
        return self._format_value(update.error, self._trace.error_scale)

    def _format_length(self, length: float, step: Step) -> str:
        is_quotient = length == step.unclipped_length and step.curvature > 0
        scale = self._trace.error_scale / step.curvature if is_quotient else self._multiplier_scale
        return self._format_value(length, scale)

    def _format_value(self, value: float, scale: float = 0.0) -> str:
        """Format a value that was computed in floating point from terms of magnitude `scale`."""
        if math.isinf(value):
            return format_certified_digits(value)
        error = _RELATIVE_ROUNDING * max(scale, abs(value))
        if abs(value) <= 1000 * error:
            return "0"
        if not self._uses_fractions:
            return format_certified_digits(value, error)
        fraction = Fraction(value).limit_denominator(MAX_SIMPLE_DENOMINATOR)
        if not abs(fraction - value) <= error <= _MAX_ERROR_OF_FRACTION:
            raise _NotASimpleFractionError
        return str(fraction)


def _draw_bounds(trace: SMOTrace, optimal_value: float | None, ax: Axes) -> None:
    palette = Palette(["primal", "dual"])
    primal, dual, _ = np.transpose(trace.iterates)
    is_finite = np.isfinite(primal)
    style = {"marker": "none"} if len(dual) > _MAX_MARKED_STEPS else {"markersize": 5}
    if is_finite.any():
        ax.plot(np.where(is_finite, primal, np.nan), **palette.get_line_style("primal", **style))
    ax.plot(dual, **palette.get_line_style("dual", **style))
    if optimal_value is not None:
        draw_reference_line(ax, optimal_value, "optimum")
        typical_primal = np.median(primal[is_finite]) if is_finite.any() else optimal_value
        span = max(optimal_value - dual[0], typical_primal - optimal_value)
        if ax.get_ylim()[1] > optimal_value + 8 * span > optimal_value:  # an early primal can dwarf all the others
            ax.set_ylim(dual[0] - 0.2 * span, optimal_value + 4 * span)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
    ax.set(xlabel="step", ylabel="objective")
    add_legend(ax)


def _draw_boundary(trace: SMOTrace, step_count: int, feature_names: Sequence[str] | None, ax: Axes) -> None:
    problem = trace.problem
    step = trace.steps[step_count - 1]
    coef = problem.form.sum_by_row(trace.compute_beta(step_count))
    points = draw_problem(ax, problem, feature_names)
    gram = Gram(problem.kernel, problem.X)
    grid = scatter.evaluate_on_grid(
        ax, lambda X: gram.compute_cross_matvec(X, coef) + step.iterate.b, problem.is_linear
    )
    boundary = scatter.draw_level_curve(ax, grid, 0, edgecolor=FOREGROUND_COLOUR, linewidths=1.8, linestyles="solid")
    if problem.form.targets.any():
        for level in (-1, 1):
            scatter.draw_level_curve(ax, grid, level, edgecolor=FOREGROUND_COLOUR, linewidths=1, linestyles="dashed")
    pair_rows = np.array([update.variable // problem.form.width for update in step.updates])
    scatter.circle_rows(ax, points, pair_rows, scatter.SLACK_COLOUR)
    scatter.label_rows(ax, points, circled_rows=pair_rows, obstacles=boundary)
