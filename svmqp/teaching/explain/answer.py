"""The optimum: each row's KKT case, and how w and b follow from the multipliers. Or the witness of infeasibility."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from svmqp.report.document import Block, Bullets, Heading, MathText
from svmqp.report.formatting import join_words
from svmqp.solving.solution import Solution
from svmqp.teaching.explain.notation import (
    MAX_WRITTEN_ROWS,
    Notation,
    Scalar,
    add_subscript,
    as_formula,
    build_equations,
    join_sentences,
)
from svmqp.teaching.optimum import Optimum
from svmqp.utils.arrays import Indices, to_dense
from svmqp.utils.formatting import format_certified_digits
from svmqp.utils.tables import Table

_MAX_TERMS_OF_W = 12
_MAX_ENTRIES_OF_W = 40
_SYMBOLS = {"rho": "ρ", "epsilon": "ε"}


class RowResult(NamedTuple):
    """One row at the optimum. `f` and `slack` are those of the returned model, which for nu-svc is divided by ρ."""

    beta: Scalar
    f: Scalar
    slack: Scalar
    kkt_case: MathText


class Answer:
    """The sections on a problem's optimum."""

    def __init__(self, optimum: Optimum, notation: Notation) -> None:
        self._optimum = optimum
        self._notation = notation
        self._problem = optimum.solution.problem
        self._form = optimum.arithmetic.form
        self._output_scale = float(max(np.abs(self._form.targets).max(), np.abs(optimum.intercepts).max()))
        """An output that is negligible against this is written as 0."""
        self.margin = float(optimum.divisor) / math.sqrt(optimum.squared_norm) if optimum.squared_norm > 0 else math.inf
        self.rows = self._evaluate_rows()

    def select_rows(self, max_count: int = MAX_WRITTEN_ROWS) -> Indices:
        """Return every row of a small problem, and otherwise `max_count` rows.

        Those are free support vectors, the rows with most slack and the others nearest to the margin, in the ratio
        3 : 2 : 1.
        """
        optimum = self._optimum
        form = self._problem.form
        if len(self.rows) <= MAX_WRITTEN_ROWS:
            return np.arange(len(self.rows))
        is_free = form.is_free(optimum.beta.astype(float)).reshape(-1, form.width).any(axis=1)
        is_support = optimum.coef != 0
        distances = np.abs(optimum.reduced_gradient.astype(float)).reshape(-1, form.width).min(axis=1)
        order = np.argsort(distances, kind="stable")
        groups = [
            np.flatnonzero(is_free),
            order[(is_support & ~is_free)[order]][::-1],
            order[~(is_support | is_free)[order]],
        ]
        ranks = np.concatenate([np.arange(len(rows)) / weight for rows, weight in zip(groups, (3, 2, 1), strict=True)])
        return np.sort(np.concatenate(groups)[np.argsort(ranks, kind="stable")[:max_count]])

    def describe_optimum(self) -> Iterator[Block]:
        """Yield the model, and the table of rows."""
        shown_rows = self.select_rows()
        yield Heading("The answer")
        yield Bullets([*self._describe_model(), *self._describe_uniqueness()])
        yield self._build_row_table(shown_rows)
        is_support = np.delete([row.beta != 0 for row in self.rows], shown_rows)
        if is_support.size:
            yield MathText(
                f"The table leaves out {is_support.size:,} rows: {is_support.sum():,} support vectors, and "
                f"{(~is_support).sum():,} rows with $α = 0$. It shows free support vectors, the rows with most slack, "
                "and the other rows that are nearest to the margin. The JSON has every row."
            )

    def describe_recovery(self) -> Iterator[Block]:
        """Yield the section on how w and b follow from the multipliers."""
        optimum = self._optimum
        yield Heading(f"How {'w and b follow' if self._notation.intercepts[0] else 'w follows'} from the multipliers")
        yield "Only the support vectors contribute, which are the rows whose multiplier is not 0."
        yield build_equations("w", "From the multipliers", [("", self._expand_w())])
        for group in range(len(self._form.totals)):
            yield self._describe_intercept(group)
        if len(optimum.intercepts) == 2 and (values := self._format_found_values()):
            yield join_sentences(
                f"Together these give {join_words([f'$b = {self._format_output(optimum.b)}$', *values])}.",
                "The answer above is this $w$ and $b$ divided by $ρ$, as in LIBSVM." if optimum.divisor != 1 else "",
            )

    def _evaluate_rows(self) -> list[RowResult]:
        optimum = self._optimum
        problem = self._problem
        form = self._form
        tolerance = 2 * optimum.errors.intercept
        violations = optimum.reduced_gradient + form.ridge * optimum.beta
        has_cost = np.where(violations > 0, form.hi > 0, form.lo < 0)
        violations = np.where(has_cost & (np.abs(violations) > tolerance), np.abs(violations), 0 * np.abs(violations))
        slacks = form.sum_by_row(violations) / optimum.divisor
        f = (optimum.outputs + optimum.b) / optimum.divisor
        is_on_margin = (optimum.is_on_margin & (form.lo < form.hi)).reshape(-1, form.width).any(axis=1)
        bounds = np.where(optimum.coef > 0, form.sum_by_row(form.hi), form.sum_by_row(form.lo))
        results = []
        for row, beta in enumerate(optimum.coef):
            location = self._locate_row(problem.y[row], f[row], slacks[row] > 0, is_on_margin[row])
            multiplier = self._describe_multiplier(beta, bounds[row])
            if not problem.weights[row]:
                kkt_case = "ignored, because its weight is 0"
            elif slacks[row] > 0 or not is_on_margin[row]:  # complementary slackness determines the multiplier
                kkt_case = f"{location}, so {multiplier.replace('$ at', '$ is at')}"
            else:
                kkt_case = f"{location}, with {multiplier}"
            results.append(RowResult(beta, f[row], slacks[row], MathText(kkt_case)))
        return results

    def _locate_row(self, y: float, f: Scalar, has_slack: bool, is_on_margin: bool) -> str:
        """Return where a row lies relative to the margin, the tube or the region."""
        kind = self._problem.kind
        if kind.task == "regression":
            has_tube = self._optimum.reading.found.get("epsilon", kind.parameters.get("epsilon", 0)) > 0
            if has_slack:
                return f"{'above' if y > f else 'below'} the {'tube' if has_tube else 'fit'}"
            if not has_tube:
                return "on the fit"
            return f"on the tube's {'upper' if y > f else 'lower'} edge" if is_on_margin else "inside the tube"
        if kind.task == "novelty":
            if has_slack:
                return "outside the region"
            return "on the boundary" if is_on_margin else "inside the region"
        if not has_slack:
            return "on the margin" if is_on_margin else "beyond the margin"
        if abs(f) <= 2 * self._optimum.errors.intercept:
            return "on the boundary"
        return "inside the margin" if y * f > 0 else "misclassified"

    def _describe_multiplier(self, beta: Scalar, bound: Scalar) -> str:
        if beta == 0:
            return "$α = 0$"
        if abs(bound) == math.inf:
            return "$α > 0$"
        if self._notation.is_bounded_by_C and self._notation.has_alpha:
            return "$α = C$" if beta == bound else "$0 < α < C$"
        return "$α$ at its limit" if beta == bound else "$α$ between 0 and its limit"

    def _describe_model(self) -> Iterator[str]:
        optimum = self._optimum
        problem = self._problem
        notation = self._notation
        errors = optimum.model_errors
        if optimum.w is not None:
            w = _append_decimal(notation, optimum.w[:_MAX_ENTRIES_OF_W] / optimum.divisor, errors.w)
            if problem.features <= _MAX_ENTRIES_OF_W:
                yield as_formula(f"w = {w}") if notation.has_explicit_w else _split_vector(f"$w = {w}$")
            else:
                yield _split_vector(f"The first {_MAX_ENTRIES_OF_W} entries of $w$ are ${w}$")
        b = notation.format_number(optimum.b / optimum.divisor, errors.intercept, self._output_scale)
        yield as_formula(
            f"b = {b} ≈ {format_certified_digits(optimum.b / optimum.divisor)}" if "/" in b else f"b = {b}"
        )
        if values := self._format_found_values():
            yield MathText(join_words(values))
        for name, value in optimum.reading.found.items():
            if name not in _SYMBOLS:  # named by a user's kind, so it stays plain text
                yield f"{name} = {self._format_output(value)}"
        if problem.classes is None:
            return
        norm = 1 / self.margin
        if norm > 2 * errors.w:
            margin = format_certified_digits(self.margin, errors.w * self.margin / (norm - errors.w))
            yield MathText(
                f"The margin is $1/‖w‖ {'≈' if notation.uses_fractions else '='} {margin}$. That is the distance from "
                "the boundary $f(x) = 0$ to the rows with $y f(x) = 1$, on either side."
            )
        else:
            yield MathText("$w$ is zero to within its error, so there is no boundary and no margin.")

    def _format_found_values(self) -> list[str]:
        """Return formulas for ρ or ε, which are half the distance between the two intercepts."""
        optimum = self._optimum
        half_distance = abs(optimum.intercepts[-1] - optimum.intercepts[0]) / 2
        return [
            f"${_SYMBOLS[name]} = {self._format_output(half_distance if value else value)}$"
            for name, value in optimum.reading.found.items()
            if name in _SYMBOLS
        ]

    def _describe_uniqueness(self) -> Iterator[MathText]:
        optimum = self._optimum
        low, high = optimum.b_interval
        is_b_unique = not high - low > 2 * optimum.errors.intercept
        if not is_b_unique:
            choice = "the middle" if high - low < math.inf else "the end that is finite"
            division = ", before the division by $ρ$," if optimum.divisor != 1 else ""
            yield MathText(
                f"$b$ is not unique: any $b$ from ${self._format_output(low)}$ to ${self._format_output(high)}$"
                f"{division} is optimal. svmqp takes {choice}."
            )
        if optimum.optimal_set.varying_rows.size:
            yield MathText(
                f"$α$ is not unique: rows {join_words(map(str, optimum.optimal_set.varying_rows + 1))} "
                "can have other multipliers "
                "that give the same $w$. The table shows one choice."
            )
        elif optimum.arithmetic.in_fractions:
            yield MathText("No other $α$, $w$ or $b$ is optimal." if is_b_unique else "No other $α$ is optimal.")
        elif not optimum.optimal_set.is_known:
            yield MathText("Too many rows lie on the margin to determine whether $α$ is unique.")

    def _build_row_table(self, shown_rows: Indices) -> Table:
        optimum = self._optimum
        notation = self._notation
        is_regression = self._problem.kind.task == "regression"
        output_error = 2 * optimum.model_errors.intercept
        max_multiplier = float(np.abs(optimum.coef).max())
        is_free = self._form.is_free(optimum.beta).reshape(len(self.rows), -1).any(axis=1)
        cells = []
        for row in shown_rows:
            beta, f, slack, kkt_case = self.rows[row]
            multiplier_error = optimum.beta_error if is_free[row] else 0.0
            numbers = [
                notation.format_number(beta if is_regression else abs(beta), multiplier_error, max_multiplier),
                notation.format_number(f, output_error, self._output_scale),
                notation.format_number(slack, output_error if slack > 0 else 0.0),
            ]
            cells.append([str(row + 1), kkt_case, *map(as_formula, numbers)])
        header = ["row", "KKT case", as_formula("β = ±α" if is_regression else "α"), as_formula("f(x)"), "slack"]
        return Table("Each row at the optimum", header, cells, 2, "rows")

    def _expand_w(self) -> list[str]:
        """Return the terms of w as a sum over the support vectors."""
        optimum = self._optimum
        notation = self._notation
        support = np.flatnonzero(optimum.coef)
        listed = support[:_MAX_TERMS_OF_W]
        if notation.has_explicit_w:
            points = [f"({notation.format_vector(x).strip('()')})" for x in to_dense(optimum.arithmetic.X[listed])]
        else:
            points = [notation.format_feature_vector(row) for row in listed]
        pieces = [f"w = Σ {notation.coefficient} {notation.format_feature_vector()} ="]
        pieces += notation.format_terms(zip(points, optimum.coef[listed], strict=True), optimum.beta_error)
        if len(listed) < len(support):
            pieces.append(f"+ {len(support) - len(listed)} more terms")
        if notation.has_explicit_w and optimum.w is not None:
            pieces.append(f"= {notation.format_vector(optimum.w, optimum.errors.w)}")
        return pieces

    def _describe_intercept(self, group: int) -> MathText:
        """Derive a group's intercept from a free variable. Without one, the constraints only bound it."""
        optimum = self._optimum
        notation = self._notation
        form = self._form
        beta = optimum.beta
        intercept = notation.format_sum(notation.intercepts[group])
        residuals = optimum.arithmetic.compute_gradient(beta, optimum.outputs)
        is_in_group = form.groups == group
        free_variables = np.flatnonzero(is_in_group & form.is_free(beta))
        if free_variables.size:
            k = free_variables[0]
            row = k // form.width
            output = f"w·{notation.format_feature_vector(row)}"
            target = notation.format_number(form.targets[k])
            values = f"${output} = {self._format_output(optimum.outputs[row])}$"
            if slack := form.ridge[k] * beta[k]:
                target += f" {'−' if slack > 0 else '+'} {add_subscript('ξ', row)}"
                values += f" and ${add_subscript('ξ', row)} = {self._format_output(abs(slack))}$"
            return MathText(
                f"${notation.format_variable(k)}$ is not at a bound, so the constraint of row {row + 1} is an "
                f"equality: ${output} + {intercept} = {target}$. Here {values}, so "
                f"${intercept} = {self._format_output(residuals[k])}$."
            )
        inequalities = []
        for sign, relation, is_movable in ((1, "≥", beta < form.hi), (-1, "≤", beta > form.lo)):
            if (variables := np.flatnonzero(is_in_group & is_movable)).size:
                k = variables[np.argmax(sign * residuals[variables])]
                bound = self._format_output(residuals[k])
                inequalities.append(f"row {k // form.width + 1} needs ${intercept} {relation} {bound}$")
        return MathText(
            f"Every multiplier is at a bound, so no equality determines ${intercept}$. The tightest inequalities are "
            f"these: {join_words(inequalities)}."
        )

    def _format_output(self, value: Scalar) -> str:
        """Format a value on the scale of f(x), before any division by ρ."""
        return self._notation.format_number(value, self._optimum.errors.intercept, self._output_scale)


def describe_witness(solution: Solution, notation: Notation) -> Iterator[Block]:
    """Yield the section that proves a problem infeasible."""
    assert solution.witness is not None
    problem = solution.problem
    weights = solution.witness
    nonzero_count = np.count_nonzero(weights)
    rows = np.sort(np.argsort(-weights, kind="stable")[: min(nonzero_count, MAX_WRITTEN_ROWS)])
    yield Heading("There is no answer")
    yield solution.message
    cells = [
        [str(row + 1), as_formula(f"{problem.y[row]:+g}"), as_formula(format_certified_digits(weights[row]))]
        for row in rows
    ]
    title = "The witness" if len(rows) == nonzero_count else f"The witness (the {len(rows)} largest weights)"
    yield Table(title, ["row", as_formula("y"), "weight"], cells, 1, "witness")
    if notation.has_explicit_w and problem.intercept and problem.classes is not None:
        positive_mean = problem.X.T @ np.where(problem.y > 0, weights, 0.0)
        mean = notation.format_vector(positive_mean, 1e-12 * float(abs(problem.X).max()))
        yield MathText(
            f"With these weights, both classes have the mean ${mean}$. No boundary has that point on both sides."
        )
    if problem.is_hard:
        conclusion = (
            "So any multiple of them is feasible, and the dual is unbounded. By weak duality, the primal then has no "
            "feasible point."
        )
    else:
        conclusion = "A multiple of them is feasible, and has the dual value 0, which is the maximum possible."
    yield join_sentences("Taken as multipliers, these weights give $w = 0$.", conclusion)


def _append_decimal(notation: Notation, values: Sequence[Scalar], error: float) -> str:
    """Format a vector, followed by its decimal approximation if it has fractions."""
    exact = notation.format_vector(values, error)
    return f"{exact} ≈ {notation.format_vector(map(float, values))}" if "/" in exact else exact


def _split_vector(text: str) -> MathText:
    """Make each entry of a long vector a formula of its own, because a line cannot break inside a formula."""
    return MathText(text.replace(", ", "$, $"))
