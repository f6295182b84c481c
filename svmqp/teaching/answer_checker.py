"""Check an answer against the KKT conditions and against the optimum, allowing for the rounding of its decimals."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from svmqp.teaching.answer_file import MULTIPLIER_FIELDS, SYMBOLS, Answer, Field
from svmqp.teaching.arithmetic import Numbers
from svmqp.teaching.optimum import Optimum
from svmqp.utils.arrays import Mask
from svmqp.utils.formatting import format_count, format_number, format_vector, format_with_decimal

_MAX_LISTED_VIOLATIONS = 5
_MAX_LISTED_VALUES = 10
_RELATIVE_ROUNDING = 1e-12
"""The tolerance for a floating-point sum, relative to the magnitude of its terms."""
_MAX_NEGLIGIBLE_VALUE = 1e-4
"""A field below this size that is also zero within the optimum's error has no significant digits to count."""


class AnswerChecker:
    """Compares one answer with one optimum. `scale` undoes the answer's division by ρ."""

    def __init__(self, optimum: Optimum, answer: Answer, scale: Any = 1) -> None:
        self.optimum = optimum
        self.problem = optimum.solution.problem
        self._scale = scale
        self._form = optimum.arithmetic.form
        cast = optimum.arithmetic.cast
        self.fields = {
            name: Field(cast(field.values), cast(field.radii), field.literals)
            for name, field in answer.multiply({"w": scale, "b": scale}).fields.items()
        }
        self._symbol = "α − α*" if "alpha*" in self.fields else "β" if "beta" in self.fields else "α"
        self.coef = self._derive_signed_multipliers()
        """β for each row, with the literals that were typed."""

    @property
    def is_optimal(self) -> bool:
        return not any(self.find_differences()) and not any(self.find_violations())

    def find_violations(self) -> Iterator[str]:
        """Yield the violated KKT conditions. If dual feasibility fails, the others are not meaningful."""
        infeasibilities = [*self._check_box(), *self.check_tube_multipliers(), *self._check_equalities()]
        yield from infeasibilities or [*self._check_stationarity(), *self._check_complementarity()]

    def find_differences(self) -> Iterator[str]:
        """Yield each value that is not an optimal value, rounded. If α or b is not unique, any optimum counts."""
        yield from self._compare_multipliers()
        yield from self._compare_w()
        yield from self._compare_scalar("b", *self.optimum.b_interval)
        yield from self.compare_rho_or_epsilon()

    def compare_rho_or_epsilon(self, tolerance: Any = 0) -> Iterator[str]:
        low, high = self._offset_interval
        yield from self._compare_scalar("rho", -high, -low, tolerance)
        yield from self._compare_scalar("epsilon", max(low, 0), max(high, 0), tolerance)

    def count_correct_digits(self) -> float:
        """For an answer without differences: the minimum over its fields, limited by the optimum's own accuracy."""
        return min(self._count_field_digits(name, field) for name, field in self.fields.items())

    def check_tube_multipliers(self) -> Iterator[str]:
        """Check α and α* separately, if a regression answer gives both."""
        if "alpha*" not in self.fields:
            return
        yield from self._check_tube_side("alpha")
        yield from self._check_tube_side("alpha*")
        if self.optimum.reading.found.get("epsilon", self.problem.kind.parameters.get("epsilon")):
            upper = self.fields["alpha"]
            lower = self.fields["alpha*"]
            are_both_positive = (upper.values > upper.radii) & (lower.values > lower.radii)
            yield from _list_violations(
                are_both_positive, lambda row: f"row {row + 1}: α and α* cannot both be above 0"
            )

    def _get_tolerance(self, error: Any, magnitude: Any = 0) -> Any:
        """Return the tolerance for an inexact quantity. In exact arithmetic it is the integer 0, so nothing rounds."""
        return 0 if self.optimum.arithmetic.is_exact else error + _RELATIVE_ROUNDING * magnitude

    def _get_radii(self, field: Field, error: Any = 0) -> Numbers:
        return field.radii + self._get_tolerance(error, np.abs(field.values))

    @cached_property
    def _offset_interval(self) -> tuple[Any, Any]:
        """The range of the optimal −ρ or ε, which is half the difference between the two intercepts."""
        if len(self._form.totals) < 2:
            return 0, 0
        (first_low, first_high), (second_low, second_high) = self.optimum.intervals
        error = self._get_tolerance(self.optimum.errors.intercept)
        return (first_low - second_high) / 2 - error, (first_high - second_low) / 2 + error

    def _derive_signed_multipliers(self) -> Field | None:
        if "alpha" not in self.fields:
            return self.fields.get("beta")
        alpha = self.fields["alpha"]
        if self.problem.kind.task != "regression":
            return alpha.multiply(np.where(self.problem.y > 0, 1, -1))
        if "alpha*" in self.fields:
            values = alpha.values - self.fields["alpha*"].values
            return Field(values, alpha.radii + self.fields["alpha*"].radii, list(map(format_number, values)))
        if (alpha.values < 0).any():
            return alpha
        # The answer gives absolute values, so the signs come from the optimum.
        optimum = self.optimum
        is_negative = np.where(optimum.coef == 0, self.problem.y < optimum.outputs + optimum.b, optimum.coef < 0)
        return alpha.multiply(np.where(is_negative, -1, 1))

    def _describe_multiplier(self, row: int) -> str:
        assert self.coef is not None
        return f"row {row + 1}: {self._symbol} = {self.coef.literals[row]}"

    def _check_box(self) -> Iterator[str]:
        if self.coef is None:
            return
        beta = self.coef.values
        radii = self._get_radii(self.coef)
        lo = self._form.sum_by_row(self._form.lo)
        hi = self._form.sum_by_row(self._form.hi)

        def describe_row(row: int) -> str:
            bound = abs(hi[row] if beta[row] > 0 else lo[row])
            subject = self._describe_multiplier(row)
            if bound == 0:
                return f"{subject} {'is negative' if self._symbol == 'α' else 'has the wrong sign'}"
            is_C = self.problem.kind.has_C and bound == Fraction(str(self.problem.C))
            relation = "above" if self._symbol == "α" else "larger in magnitude than"
            return f"{subject} is {relation} {'C = ' if is_C else 'its bound, '}{format_number(bound)}"

        yield from _list_violations((beta + radii < lo) | (beta - radii > hi), describe_row)

    def _check_tube_side(self, name: str) -> Iterator[str]:
        values, radii, literals = self.fields[name]
        is_outside = (values + radii < 0) | (values - radii > self.problem.costs * (1 + _RELATIVE_ROUNDING))
        yield from _list_violations(
            is_outside, lambda row: f"row {row + 1}: {SYMBOLS[name]} = {literals[row]} is not between 0 and C"
        )

    def _check_equalities(self) -> Iterator[str]:
        totals = self._form.totals
        if self.coef is None or not len(totals):
            return
        beta = self.coef.values
        l1_norm = np.abs(beta).sum()
        tolerance = self.coef.radii.sum() + self._get_tolerance(0, l1_norm)
        if abs(beta.sum() - totals.sum()) > tolerance:
            name = {"classification": "Σ α y", "regression": "Σ β", "novelty": "Σ α"}[self.problem.kind.task]
            yield f"{name} = {format_number(beta.sum())}, but it must be {format_number(totals.sum())}"
        expected_norm = np.abs(totals).sum()
        excess = l1_norm - expected_norm
        if len(totals) == 2 and (excess > tolerance or (-excess > tolerance and self._form.width == 1)):
            yield f"Σ α = {format_number(l1_norm)}, but ν makes it {format_number(expected_norm)}"

    def _check_stationarity(self) -> Iterator[str]:
        if self.coef is None or "w" not in self.fields:
            return
        X = self.optimum.arithmetic.X
        w = self.fields["w"]
        expected = X.T @ self.coef.values
        if (np.abs(expected - w.values) > w.radii + abs(X).T @ self._get_radii(self.coef)).any():
            suffix = (
                f", which is {format_vector(expected / self._scale)}" if len(expected) <= _MAX_LISTED_VALUES else ""
            )
            yield f"w is not the sum of the rows that these multipliers give{suffix}"

    def _compute_outputs(self) -> tuple[Numbers, Numbers]:
        """Return w·φ(x) on each row, and a bound on its error from the rounding of the answer."""
        arithmetic = self.optimum.arithmetic
        if "w" in self.fields:
            w = self.fields["w"]
            return arithmetic.X @ w.values, abs(arithmetic.X) @ self._get_radii(w)
        assert self.coef is not None
        row_norms = arithmetic.gram.row_norms
        w_error = row_norms @ self._get_radii(self.coef).astype(float)
        errors = row_norms * w_error * (1 + _RELATIVE_ROUNDING) if w_error else 0 * self.coef.values
        return arithmetic.compute_outputs(self.coef.values), errors

    def _compute_decision_ranges(self) -> tuple[Numbers, Numbers, Numbers]:
        """Return the minimum and maximum f(x) that complementarity allows for each variable, and their error.

        A variable above its lower bound limits f(x) from above, and one below its upper bound limits it from below.
        An answer without multipliers is checked with the optimal ones.
        """
        form = self._form
        if self.coef is None:
            beta = self.optimum.coef
            radii = self._get_tolerance(self.optimum.coef_errors) + np.zeros(self.problem.rows, int)
        else:
            beta = self.coef.values
            radii = self._get_radii(self.coef)
        beta = form.repeat_by_variable(beta)
        radii = form.repeat_by_variable(radii)
        targets = form.targets - form.ridge * beta
        errors = form.ridge * np.where(form.ridge > 0, radii, 0) + self._get_tolerance(0, np.abs(targets))
        low, high = self._offset_interval  # each variable's intercept is b plus or minus the offset
        is_active = form.lo < form.hi
        is_first = form.groups == 0
        minima = np.where(is_active & (beta + radii < form.hi), targets - np.where(is_first, high, -low), -math.inf)
        maxima = np.where(is_active & (beta - radii > form.lo), targets - np.where(is_first, low, -high), math.inf)
        return minima, maxima, errors

    def _check_complementarity(self) -> Iterator[str]:
        form = self._form
        if form.width > 1 and (form.width > 2 or (form.lo[::2] != 0).any() or (form.hi[1::2] != 0).any()):
            return  # a row's β does not determine its variables
        minima, maxima, range_errors = self._compute_decision_ranges()
        outputs, output_errors = map(form.repeat_by_variable, self._compute_outputs())
        errors = output_errors + range_errors
        if "b" not in self.fields and self.problem.intercept:
            yield from self._check_intercept_exists(minima - outputs, maxima - outputs, errors)
            return
        decisions = outputs
        if "b" in self.fields:
            decisions = outputs + self.fields["b"].values[0]
            errors = errors + self._get_radii(self.fields["b"])[0]
        is_violated = ((decisions + errors < minima) | (decisions - errors > maxima)).reshape(-1, form.width)

        def describe_row(row: int) -> str:
            index = row * form.width + int(is_violated[row].argmax())
            return self._describe_complementarity(row, decisions[index], minima[index], maxima[index])

        yield from _list_violations(is_violated.any(axis=1), describe_row)

    def _check_intercept_exists(self, lower_bounds: Numbers, upper_bounds: Numbers, errors: Numbers) -> Iterator[str]:
        i = np.argmax(lower_bounds - errors)
        j = np.argmin(upper_bounds + errors)
        if lower_bounds[i] - errors[i] > upper_bounds[j] + errors[j]:
            low, high = self._format_distinct(lower_bounds[i], upper_bounds[j])
            row_i, row_j = (index // self._form.width + 1 for index in (i, j))
            yield f"no b meets the KKT conditions: row {row_i} needs b ≥ {low}, but row {row_j} needs b ≤ {high}"

    def _describe_complementarity(self, row: int, decision: Any, minimum: Any, maximum: Any) -> str:
        is_classifier = self.problem.classes is not None
        sign = -1 if is_classifier and self.problem.y[row] < 0 else 1
        limit = minimum if decision < minimum else maximum
        is_too_small = sign * decision < sign * limit
        expected, actual = self._format_distinct(sign * limit, sign * decision)
        if self.problem.is_hard and is_too_small:
            return f"row {row + 1}: a hard margin needs y f(x) ≥ 1, but it is {actual}"
        is_free = math.isfinite(minimum) and math.isfinite(maximum)
        relation = "" if is_free else "at least " if is_too_small else "at most "
        requirement = f"{'y f(x)' if is_classifier else 'f(x)'} must be {relation}{expected}, but it is {actual}"
        if self.coef is None:
            return f"row {row + 1}: at the optimum {requirement}"
        reason = " is strictly between its bounds" if is_free else " is at its bound" if self.coef.values[row] else ""
        return f"{self._describe_multiplier(row)}{reason}, so {requirement}"

    def _format_distinct(self, *values: Any) -> list[str]:
        """Format two different numbers, with 15 digits if six do not distinguish them."""
        texts = [format_number(value / self._scale, self._get_tolerance(0, 1), 1.0) for value in values]
        return texts if texts[0] != texts[1] else [f"{float(value / self._scale):.15g}" for value in values]

    def _compare_multipliers(self) -> Iterator[str]:
        if self.coef is None:
            return
        optimum = self.optimum
        beta = self.coef.values
        radii = self._get_radii(self.coef, optimum.coef_errors)
        varying_rows = optimum.optimal_set.varying_rows
        is_different = np.abs(beta - optimum.coef) > radii
        differs_on_varying_rows = is_different[varying_rows].any()
        is_different[varying_rows] = False
        is_signed = self.problem.kind.task == "regression" and any(text.startswith("-") for text in self.coef.literals)
        expected = optimum.coef if is_signed or self._symbol != "α" else np.abs(optimum.coef)

        def describe_row(row: int) -> str:
            value = format_with_decimal(expected[row], optimum.coef_errors[row])
            return f"{self._describe_multiplier(row)}, but the optimum has {value}"

        yield from _list_violations(is_different, describe_row)
        box = (beta - radii).astype(float), (beta + radii).astype(float)
        if differs_on_varying_rows and not optimum.optimal_set.intersects_box(*box):
            rows = ", ".join(map(str, varying_rows[:_MAX_LISTED_VALUES] + 1))
            if len(varying_rows) > _MAX_LISTED_VALUES:
                rows += ", …"
            yield f"α is not unique on rows {rows}, but these values match no optimum"

    def _compare_w(self) -> Iterator[str]:
        expected = self.optimum.w
        if "w" not in self.fields or expected is None:
            return
        w = self.fields["w"]
        error = self.optimum.errors.w

        def describe_entry(index: int) -> str:
            magnitude = float(np.abs(expected).max() / self._scale)
            value = format_with_decimal(expected[index] / self._scale, error / float(self._scale), magnitude)
            return f"entry {index + 1} of w is {w.literals[index]}, but the optimum has {value}"

        yield from _list_violations(np.abs(w.values - expected) > self._get_radii(w, error), describe_entry, "value")

    def _compare_scalar(self, name: str, low: Any, high: Any, tolerance: Any = 0) -> Iterator[str]:
        if name not in self.fields:
            return
        field = self.fields[name]
        error = self.optimum.errors.intercept
        radius = self._get_radii(field, error)[0] + tolerance
        if low - radius <= field.values[0] <= high + radius:
            return
        scale = self._scale if name == "b" else 1
        first, last = (format_with_decimal(end / scale, error / float(scale), 1.0) for end in (low, high))
        expected = f"the optimum has {first}" if high - low <= 4 * error else f"it must lie between {first} and {last}"
        yield f"{SYMBOLS[name]} = {field.literals[0]}, but {expected}"

    def _count_field_digits(self, name: str, field: Field) -> float:
        optimum = self.optimum
        expected: Any
        if name in MULTIPLIER_FIELDS:
            expected = optimum.coef
            error = optimum.beta_error
        elif name == "w":
            expected = optimum.w
            error = optimum.errors.w
        else:
            expected = optimum.b
            error = optimum.errors.intercept
        magnitudes = np.abs(field.values)
        if magnitudes.max() <= self._get_tolerance(min(100 * error, _MAX_NEGLIGIBLE_VALUE)):
            return math.inf
        is_rounded = np.abs(magnitudes - np.abs(expected)) > self._get_tolerance(error, magnitudes)
        radius = max(field.radii[is_rounded].max(initial=0), error)
        # Digits are counted in the largest rounded value, unless that value is only a solver's noise around zero.
        digits = field._replace(values=field.values[is_rounded]).count_digits(radius) if is_rounded.any() else 0
        return digits if digits >= 1 else field.count_digits(radius)


def _list_violations(is_violated: Mask, describe: Callable[[int], str], noun: str = "row") -> Iterator[str]:
    """Yield a description of each of the first few violations, and then a count of the others."""
    indices = np.flatnonzero(is_violated).tolist()
    yield from map(describe, indices[:_MAX_LISTED_VIOLATIONS])
    if len(indices) > _MAX_LISTED_VIOLATIONS:
        yield f"and the same for {format_count(len(indices) - _MAX_LISTED_VIOLATIONS, f'more {noun}')}"
