"""Formatting of lists, of numbers with only their certified digits, and of values for JSON, CSV and terminals."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from numbers import Rational
from typing import Any

_MAX_QUOTE_LENGTH = 40


def quote_value(value: object) -> str:
    """Return `value` as a quoted string, truncated if it is long."""
    text = str(value)
    return repr(text if len(text) <= _MAX_QUOTE_LENGTH else text[:_MAX_QUOTE_LENGTH] + "...")


def format_list(items: Sequence[object], max_items: int = 12) -> str:
    """Join up to `max_items` items on one line, escaping line breaks and terminal codes."""
    joined = ", ".join(text if text.isprintable() else repr(text) for text in map(str, items[:max_items]))
    return joined if len(items) <= max_items else f"{joined} and {len(items) - max_items:,} more"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


MAX_SIGNIFICANT_DIGITS = 6
_MAX_DENOMINATOR = 9999
_MAX_EXACT_DIGITS = 10


def format_certified_digits(value: Any, error: float = 0.0, scale: float = 0.0) -> str:
    """Return the digits, at most six, to which every number within `error` of `value` rounds.

    Trailing zeros are dropped only where five or six digits hold, so "-2" says more than "-2.0". A value that may be
    zero is "0" if it is zero to six digits of `scale`. Where not even two digits hold, the error is written out.
    """
    value = float(value)
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if abs(value) <= error and abs(value) + error <= 5 * 10**-MAX_SIGNIFICANT_DIGITS * scale:
        return "0"
    for digits in range(MAX_SIGNIFICANT_DIGITS, 1, -1):
        if (text := f"{value - error:#.{digits}g}") == f"{value + error:#.{digits}g}":
            return f"{value:.{digits}g}" if digits >= MAX_SIGNIFICANT_DIGITS - 1 else text.rstrip(".")
    if not math.isfinite(error):
        return "unknown"
    unit = 10.0 ** math.floor(math.log10(error))
    middle = round(value / unit) * unit
    return f"{middle:g} ± {math.ceil((error + abs(middle - value)) / unit) * unit:g}"


def format_vector(values: Iterable[Any], error: float = 0.0) -> str:
    """Return text such as "(0.5, -1/3)". A single value has no parentheses."""
    values = list(values)
    texts = [format_number(value, error, float(max(map(abs, values)))) for value in values]
    return texts[0] if len(texts) == 1 else f"({', '.join(texts)})"


def format_number(value: Any, error: float = 0.0, scale: float = 0.0) -> str:
    """Format an exact number as a short decimal or a simple fraction, and any other by its certified digits."""
    if not error and isinstance(value, Rational):
        if Fraction(decimal := f"{float(value):.{_MAX_EXACT_DIGITS}g}") == value:
            return decimal
        if int(value.denominator) <= _MAX_DENOMINATOR and abs(int(value.numerator)) < 10**_MAX_EXACT_DIGITS:
            return str(value)
    return format_certified_digits(value, error, scale)


def format_with_decimal(value: Any, error: float = 0.0, scale: float = 0.0) -> str:
    """Return text such as "4/9 ≈ 0.444444", or only the decimal if it is not a fraction."""
    text = format_number(value, error, scale)
    return f"{text} ≈ {format_certified_digits(value, error, scale)}" if "/" in text else text


_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control codes except the newline, bidirectional overrides, and lone surrogates."""


def to_json_value(value: Any) -> Any:
    """Convert tuples and arrays to lists, numpy scalars to Python scalars, and infinity and NaN to None."""
    if hasattr(value, "tolist"):
        kind = getattr(getattr(value, "dtype", None), "kind", "O")
        if kind in "biuUT" or (kind == "f" and (abs(value) < math.inf).all()):
            return value.tolist()  # avoids visiting each element of a large array
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that text from a file cannot control a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


_FORMULA_PREFIXES = ("=", "+", "-", "@")
_SIGNS_OR_NUMBER = re.compile(r"[-+][-+/]*|[-+][0-9]+(?:\.[0-9]+)?")
"""Labels such as "+", "+/-" and "-1" start as a formula does, but have nothing to evaluate."""


def format_as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return the CSV text of rows that all have the same keys."""
    text = io.StringIO()
    lines = [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []
    csv.writer(text).writerows(map(_escape_formula, line) for line in lines)
    return text.getvalue()


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe, which marks text in a spreadsheet."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula and not _SIGNS_OR_NUMBER.fullmatch(value) else value
