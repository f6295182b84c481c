"""The notation of a worked example: textbook symbols for the standard form's variables, and one format for numbers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from numbers import Rational
from typing import Any

import numpy as np

from svmqp.problems.problem import Problem
from svmqp.report.document import Equations, MathText
from svmqp.teaching.optimum import Optimum
from svmqp.utils.formatting import format_certified_digits

type Scalar = Any
"""A float, or a Fraction where the arithmetic is exact."""
type Terms = Mapping[str, Scalar] | Iterable[tuple[str, Scalar]]
"""The coefficient of each symbol in a sum. The symbol "" stands for the constant term."""
type EquationLine = tuple[str, Sequence[str]]
"""A label, and the pieces of a formula. A line may break between two pieces."""

MAX_WRITTEN_FEATURES = 8
MAX_WRITTEN_ROWS = 30
MAX_SIMPLE_DENOMINATOR = 9999
_MAX_EXACT_DIGITS = 10
_CONTINUATION_INDENT = "\N{EM SPACE}"
_MAX_LINE_LENGTH = 72
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_GROUP_INTERCEPTS: dict[str, list[dict[str, int]]] = {
    "nu-svc": [{"b": 1, "ρ": -1}, {"b": 1, "ρ": 1}],
    "nu-svr": [{"b": 1, "ε": 1}, {"b": 1, "ε": -1}],
}


class Notation:
    """How one problem's variables and numbers are written.

    A variable whose box lies on one side of zero is written as α ≥ 0, and any other as β. Numbers are fractions if the
    exact answer needs them, such as 12/13, and decimals otherwise.
    """

    def __init__(self, problem: Problem, optimum: Optimum | None) -> None:
        form = problem.form
        self.problem = problem
        self.uses_fractions = optimum is not None and _needs_fractions(optimum)
        row_signs = form.signs.reshape(-1, form.width)[problem.weights > 0]
        is_paired = form.width == 2 and (row_signs == [1, -1]).all()
        self.has_alpha = bool(((form.lo == 0) | (form.hi == 0)).all() and (form.width == 1 or is_paired))
        self.signs = np.where(self.has_alpha, form.signs, 1).astype(int)
        """β is the written variable times its sign."""
        group_count = len(form.totals)
        names = [add_subscript("b", group) if group_count > 1 else "b" for group in range(group_count)]
        self.intercepts = _GROUP_INTERCEPTS.get(problem.kind.name, [{name: 1} for name in names] or [{}])
        """The intercept of each group, as a sum of the kind's own unknowns."""
        self.is_bounded_by_C = problem.kind.has_C and bool((problem.weights == 1).all())
        task = problem.kind.task
        self.coefficient = {"classification": "αᵢ yᵢ", "regression": "βᵢ", "novelty": "αᵢ"}[task]
        """The coefficient of row i in w."""
        products = {"classification": "αᵢ αⱼ yᵢ yⱼ", "regression": "βᵢ βⱼ", "novelty": "αᵢ αⱼ"}[task]
        self.double_sum = f"½ Σ Σ {products} Kᵢⱼ"
        """½‖w‖² in terms of the multipliers."""
        self.has_explicit_w = problem.is_linear and problem.features <= MAX_WRITTEN_FEATURES

    def format_variable(self, variable: int, letter: str = "") -> str:
        """Return the symbol of a variable, such as α₃. A row's second variable has a star."""
        row, offset = divmod(int(variable), self.problem.form.width)
        return add_subscript(letter or ("α" if self.has_alpha else "β"), row) + "*" * offset

    def format_feature_vector(self, row: int | None = None) -> str:
        """Return the symbol of a row in feature space, by default of the generic row i."""
        x = "xᵢ" if row is None else add_subscript("x", row)
        return x if self.problem.is_linear else f"φ({x})"

    def format_number(self, value: Scalar, error: float = 0.0, scale: float = 0.0) -> str:
        """Format an exact value exactly if that is short, and any other with the digits that `error` leaves certain."""
        if not error and isinstance(value, Rational):
            if self.uses_fractions and max(abs(int(value.numerator)), int(value.denominator)) < 10**_MAX_EXACT_DIGITS:
                return str(value)
            if decimal := _format_terminating_decimal(value):
                return decimal
        return format_certified_digits(value, error, scale)

    def format_vector(self, values: Iterable[Scalar], error: float = 0.0) -> str:
        """Format values such as "(1/2, -1/3)". A single value has no parentheses."""
        values = list(values)
        scale = float(max(map(abs, values)))
        texts = [self.format_number(value, error, scale) for value in values]
        return texts[0] if len(texts) == 1 else f"({', '.join(texts)})"

    def format_terms(self, terms: Terms, error: float = 0.0) -> list[str]:
        """Format each non-zero term of a sum with its sign, such as "2 w₁" and "− b"."""
        texts: list[str] = []
        for symbol, value in terms.items() if isinstance(terms, Mapping) else terms:
            if value == 0:
                continue
            factor = self.format_number(abs(value), error)
            if not symbol:
                term = factor
            elif factor == "1":
                term = symbol
            else:
                term = f"({factor}) {symbol}" if "/" in factor or "±" in factor else f"{factor} {symbol}"
            if texts:
                texts.append(f"− {term}" if value < 0 else f"+ {term}")
            else:
                texts.append(f"−{term}" if value < 0 else term)
        return texts or ["0"]

    def format_sum(self, terms: Terms) -> str:
        """Format a sum on one line."""
        return " ".join(self.format_terms(terms))

    def sum_intercepts(self, group_weights: Iterable[Scalar]) -> dict[str, Scalar]:
        """Return the coefficient of each unknown, such as b or ρ, in a weighted sum of the groups' intercepts."""
        coefficients: dict[str, Scalar] = {}
        for weight, intercept in zip(group_weights, self.intercepts, strict=False):
            for name, sign in intercept.items():
                coefficients[name] = coefficients.get(name, 0) + sign * weight
        return coefficients


def add_subscript(symbol: str, index: int) -> str:
    """Return a symbol with a subscript that counts from 1, such as α₃ for index 2."""
    return symbol + str(index + 1).translate(_SUBSCRIPTS)


def as_formula(formula: str) -> MathText:
    """Return a table cell or a list item that is one formula."""
    return MathText(f"${formula}$")


def join_sentences(*sentences: str) -> MathText:
    """Join the non-empty sentences into a paragraph with formulas."""
    return MathText(" ".join(filter(None, sentences)))


def build_equations(name: str, title: str, lines: Iterable[EquationLine]) -> Equations:
    """Return displayed equations, in which a long formula continues on indented lines."""
    wrapped = []
    for label, pieces in lines:
        formula = ""
        for piece in pieces:
            if formula and len(formula) + len(piece) > _MAX_LINE_LENGTH:
                wrapped.append((label, formula))
                label = ""
                formula = _CONTINUATION_INDENT
            formula = f"{formula} {piece}".strip(" ")
        wrapped.append((label, formula))
    return Equations(title, wrapped, name)


def _needs_fractions(optimum: Optimum) -> bool:
    """Return whether the answer consists of simple fractions, not all of which are terminating decimals."""
    if not optimum.arithmetic.is_exact:
        return False
    model = [*optimum.outputs, *([] if optimum.w is None else optimum.w), optimum.b]
    values = [Fraction(value) for value in (*optimum.coef, *(value / optimum.divisor for value in model))]
    if any(value.denominator > MAX_SIMPLE_DENOMINATOR for value in values):
        return False
    return not all(map(_format_terminating_decimal, values))


def _format_terminating_decimal(value: Scalar) -> str | None:
    """Return the decimal that equals a fraction, or None if it has more than `_MAX_EXACT_DIGITS` digits."""
    decimal = f"{float(value):.{_MAX_EXACT_DIGITS}g}"
    return decimal if math.isfinite(value) and Fraction(decimal) == value else None
