"""A typed answer, read from a file and validated against the dimensions of its problem."""

import codecs
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from svmqp.problems.problem import Problem
from svmqp.teaching.answer_parser import AnswerParser, FieldKey, get_rounding_radius, parse_value, split_lines
from svmqp.teaching.arithmetic import Numbers
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_count

SYMBOLS = {"alpha": "α", "alpha*": "α*", "beta": "β", "w": "w", "b": "b", "rho": "ρ", "epsilon": "ε"}
MULTIPLIER_FIELDS = ("alpha", "alpha*", "beta")

_BYTES_PER_NUMBER = 300
_MAX_EXTRA_BYTES = 2**24
_MAX_EXTRA_CHARACTERS = 2**16
"""Limits beyond what the numbers need: for the file, and for the text that is left once JSON is filtered."""
_NUMPY_DECIMALS = 8
"""numpy prints 2.00000000 as "2."."""

type Literals = dict[FieldKey, list[str]]


class Field(NamedTuple):
    """Typed numbers as intervals. An integer or fraction is exact, and a decimal covers all that round to it."""

    values: Numbers
    radii: Numbers
    literals: Sequence[str]

    @classmethod
    def from_literals(cls, literals: Sequence[str]) -> Field:
        """Programs drop trailing zeros, so "0.0" and "2." get the precision of the longest decimal in the list."""
        values = np.array([parse_value(literal) for literal in literals], object)
        radii = np.array([get_rounding_radius(literal) for literal in literals], object)
        if len(literals) > 1 or literals[0].endswith("."):
            is_truncated = np.array([literal.endswith(".") for literal in literals]) | (values == 0)
            min_radius: Any = min(radii[(radii > 0) & ~is_truncated], default=Fraction(1, 2 * 10**_NUMPY_DECIMALS))
            radii = np.where(is_truncated, np.minimum(radii, min_radius), radii)
        return cls(values, radii, list(literals))

    @property
    def digits(self) -> float:
        """The precision of the longest decimal, in significant digits of the largest value. Infinite if exact."""
        return self.count_digits(min(self.radii[self.radii > 0], default=0))

    def count_digits(self, radius: Any) -> float:
        """Return how many significant digits of the largest value are correct, given an error of at most `radius`."""
        if radius == 0:
            return math.inf
        if not radius < math.inf:
            return 0
        magnitude = np.abs(self.values).max() or 1
        return math.floor(math.log10(magnitude)) + 1 - math.ceil(math.log10(2 * radius) - 1e-9)

    def multiply(self, factor: Any) -> Field:
        """Return the field times `factor`, which is a scalar or has an entry for each value."""
        return Field(self.values * factor, self.radii * np.abs(factor), self.literals)

    def limit_digits(self, digits: int, min_magnitude: Any, include_exact: bool) -> Field:
        """Return the field with radii widened to `digits` significant digits of max(|values|, min_magnitude)."""
        magnitude = max(np.abs(self.values).max(), min_magnitude) or 1
        radius: Any = Fraction(10) ** (math.floor(math.log10(magnitude)) + 1 - digits) / 2
        is_widened = (self.radii > 0) | include_exact
        return self._replace(radii=np.where(is_widened, np.maximum(self.radii, radius), self.radii))


@dataclass(frozen=True)
class Answer:
    fields: Mapping[str, Field]
    """Keyed by the names in SYMBOLS."""
    unchecked: tuple[str, ...] = ()
    """The other names, columns and lines of the file."""

    def multiply(self, factors: Mapping[str, Any]) -> Answer:
        """Return the answer with each field multiplied by its entry in `factors`, if it has one."""
        return replace(self, fields={name: field.multiply(factors.get(name, 1)) for name, field in self.fields.items()})

    def limit_digits(self, digits: int, include_exact: bool = False) -> Answer:
        """Return the answer with at most `digits` significant digits. A tiny b is measured against max |w| / 100."""
        min_magnitudes = {"b": abs(self.fields["w"].values).max() / 100} if "w" in self.fields else {}
        fields = {
            name: field.limit_digits(digits, min_magnitudes.get(name, 0), include_exact)
            for name, field in self.fields.items()
        }
        return replace(self, fields=fields)

    def to_exact(self) -> Answer:
        """Return the answer with every decimal treated as exact."""
        fields = {name: field._replace(radii=0 * field.radii) for name, field in self.fields.items()}
        return replace(self, fields=fields)


def read_answer(path: Path, problem: Problem) -> Answer:
    """Read an answer file. Raise InputError if it cannot be parsed, or if its lengths do not match `problem`."""
    number_bytes = _BYTES_PER_NUMBER * (problem.rows + problem.features)
    lines, unknown_keys = split_lines(_read_text(path, _MAX_EXTRA_BYTES + number_bytes))
    if sum(map(len, lines)) + len(lines) > _MAX_EXTRA_CHARACTERS + number_bytes:
        raise InputError(f"{path.name} is too long to be an answer for {format_count(problem.rows, 'row')}.")
    try:
        return _build_answer(AnswerParser(lines), unknown_keys, problem)
    except InputError as error:
        message = f"{path.name}, {error}." if str(error).startswith("line") else f"{path.name} {error}."
    try:  # commas are decimal separators only if no other interpretation fits
        parser = AnswerParser(lines, decimal_commas=not any("." in line for line in lines))
        return _build_answer(parser, unknown_keys, problem)
    except InputError:
        raise InputError(message) from None


def _read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path.name} could not be read ({error.strerror}).") from None
    if len(content) > max_bytes:
        raise InputError(f"{path.name} is too long to be an answer to this problem: it has over {max_bytes:,} bytes.")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's default encoding
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path.name} is not a model, and it is not text either; save the answer as text or as CSV.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _build_answer(parser: AnswerParser, unknown_keys: Sequence[str], problem: Problem) -> Answer:
    lengths = _get_field_lengths(problem)
    literals = _resolve_intercept(parser.fields, problem)
    if problem.kind.task != "regression" and not _select_entries(literals, "alpha"):
        literals = _rename_field(literals, "alpha*", "alpha")  # the asterisk then marks the optimum
    names = list(dict.fromkeys(key.name for key in literals))
    fields = {
        name: Field.from_literals(_assemble_vector(literals, name, lengths[name])) for name in names if name in lengths
    }
    if {"alpha", "beta"} <= fields.keys() or ("alpha*" in fields and "alpha" not in fields):
        raise InputError("must give the multipliers in one way: as alpha, as beta, or as alpha with alpha*")
    if not fields.keys() & {"alpha", "beta", "w"}:
        hint = "or lines such as w = 1, 2 and b = -3" if problem.is_linear else "since only a linear kernel has a w"
        raise InputError(f"has no answer in it: give a column named alpha, {hint}")
    inapplicable = [name for name in names if name not in lengths]
    return Answer(fields, tuple(dict.fromkeys([*inapplicable, *parser.unchecked, *unknown_keys])))


def _get_field_lengths(problem: Problem) -> dict[str, int]:
    """Return the length of each field that an answer to `problem` may have."""
    lengths = {"alpha": problem.rows, "beta": problem.rows, "b": 1}
    if problem.is_linear:
        lengths["w"] = problem.features
    if problem.kind.task == "regression":
        lengths["alpha*"] = problem.rows
    return lengths | {"nu-svc": {"rho": 1}, "nu-svr": {"epsilon": 1}}.get(problem.kind.name, {})


def _resolve_intercept(literals: Literals, problem: Problem) -> Literals:
    """Rename w₀, θ₀ or β₀ to b, unless it is the first entry of a zero-based vector.

    In the notation f(x) = x·β + β₀, the other entries of β are w.
    """
    for name in ("w", "beta"):
        entries = _select_entries(literals, name)
        if 0 not in entries or _is_zero_based_vector(literals, name, problem):
            continue
        if _select_entries(literals, "b"):
            raise InputError(f"gives the intercept twice, as b and as {SYMBOLS[name]}0")
        literals = {FieldKey("b") if key == (name, 0) else key: values for key, values in literals.items()}
        entry_count = sum(len(values) for index, values in entries.items() if index != 0)
        if problem.is_linear and entry_count == problem.features and not _select_entries(literals, "w"):
            literals = _rename_field(literals, "beta", "w")
    return literals


def _is_zero_based_vector(literals: Literals, name: str, problem: Problem) -> bool:
    entries = _select_entries(literals, name)
    if name == "w":
        return entries.keys() == set(range(problem.features))
    if entries.keys() != set(range(problem.rows)) or _select_entries(literals, "alpha"):
        return False
    has_model = bool(_select_entries(literals, "w") or _select_entries(literals, "b"))
    if has_model or not (problem.is_linear and problem.intercept) or problem.rows != problem.features + 1:
        return True
    # Both interpretations have the right length, so the equality constraint on the multipliers decides.
    beta = Field.from_literals(_assemble_vector(literals, name, problem.rows))
    return abs(beta.values.sum() - problem.form.totals.sum()) <= beta.radii.sum() + 1e-6 * abs(beta.values).sum()


def _select_entries(literals: Literals, name: str) -> dict[int | None, list[str]]:
    return {key.subscript: values for key, values in literals.items() if key.name == name}


def _rename_field(literals: Literals, old: str, new: str) -> Literals:
    return {FieldKey(new, key.subscript) if key.name == old else key: values for key, values in literals.items()}


def _assemble_vector(literals: Literals, name: str, length: int) -> list[str]:
    """Return a field's literals, from a whole list or from single entries that are indexed from 0 or from 1."""
    symbol = SYMBOLS[name]
    entries = _select_entries(literals, name)
    intercept_hint = "; give the intercept separately, as b" if name == "w" else ""
    vector = entries.get(None, [])
    if entries.keys() != {None}:
        indices = range(length) if 0 in entries else range(1, length + 1)
        if entries.keys() != set(indices) or any(len(values) != 1 for values in entries.values()):
            span = f"{symbol}{indices[0]} to {symbol}{indices[-1]}"
            raise InputError(f"must give each of {span} one value, even if 0{intercept_hint}")
        vector = [entries[index][0] for index in indices]
    row_numberings = [[str(first + index) for index in range(length)] for first in (0, 1)]
    if length > 2 and len(vector) == 2 * length and vector[::2] in row_numberings:
        vector = vector[1::2]
    if len(vector) == length:
        return vector
    if name in MULTIPLIER_FIELDS:
        expected = f"the data has {format_count(length, 'row')}; give one for each row, with 0 where it is 0"
    elif name == "w":
        expected = f"the data has {format_count(length, 'feature')}{intercept_hint}"
    else:
        expected = "it is one number"
    raise InputError(f"has {format_count(len(vector), 'value')} for {symbol}, but {expected}")
