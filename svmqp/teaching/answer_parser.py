"""Parse the text of a typed answer into lists of number literals by name. The text is never evaluated as code."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from svmqp.utils.errors import InputError

_UNSIGNED = r"(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?+"
_NUMBER = rf"[-+]?{_UNSIGNED}(?: *+//? *+-?{_UNSIGNED})?"
_MAX_LITERAL_LENGTH = 400
_MAX_EXPONENT = 150

_FIELD_NAMES = {
    **dict.fromkeys(("alpha", "alphas", "a", "lambda", "lambdas", "multipliers"), "alpha"),
    **dict.fromkeys(("alpha*", "alpha_star", "alphastar", "a*"), "alpha*"),
    **dict.fromkeys(("w", "w*", "weight", "weights", "theta", "theta*"), "w"),
    **dict.fromkeys(("b", "b*", "bias", "intercept", "offset", "constant", "const"), "b"),
    **dict.fromkeys(("beta", "beta*"), "beta"),
    "rho": "rho",
    "epsilon": "epsilon",
}
_QUALIFIERS = ("and", "so", "the", "optimal", "term", "vector")
"""Words that do not change the meaning of a name, as in "bias term"."""
_CHARACTER_TRANSLATION = str.maketrans(
    {"α": "alpha", "β": "beta", "θ": "theta", "λ": "lambda", "ρ": "rho", "ε": "epsilon"}
    | {"−": "-", "–": "-", "⁄": "/", "$": ""}
    | dict(zip("₀₁₂₃₄₅₆₇₈₉\N{NO-BREAK SPACE}", "0123456789 ", strict=True))
)
_VULGAR_FRACTION = re.compile(r"(?<![\d.])[¼-¾⅐-⅞]")
"""Not after a digit, where expanding it would turn 1½ into 11/2."""
_REWRITE_RULES = {
    r"[#%].*|(?:^|\s)//(?! ?\d).*": "",  # comments
    r"^\s*+(?:Columns? \d.*|\d+-element .*|```.*|[|: ]*+--[-|: ]*+)$": "",  # layout lines: MATLAB, Julia, Markdown
    r"^\s*\[\d+\](?=\s+[-\d.])|^\s*(?:[-*]|\d+[.)]) (?=[a-zA-Z])": "",  # R's index prefix, and list markers
    r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}": r"\1/\2",
    r"\\(?:hat|mathbf|vec)\{(w|b|\\?beta|\\?theta)\}": r"\1",
    r"\b(?:Fraction|Rational)\((-?\d+), *(\d+)\)": r"\1/\2",
    r"\b(?:np\.|numpy\.)?(?:array|float64|matrix|tensor|Matrix|Float64|c)(?=[(\[])|\bdtype=\w+": "",
    r"\b(?:\w++\.)?intercept_\b|\(Intercept\)": "b",  # scikit-learn and R
    r"(?i)\b(bias|intercept|offset|weights?) *\([wb]\)": r"\1",
    r"\b(?:\w++\.)?coef_\b": "w",
    r"\\(?:left|right)\b|\\(?=[a-z])|\^T\b|ᵀ|\^(?=\*)": "",
    r"([=:,;(\[]) *- +": r"\1-",  # a space between a minus sign and its number
}

_NAME = r"(?P<name>[a-zA-Z]++(?:[_ ][a-zA-Z]++){0,3}?\*?)(?:_?[\[({]?(?P<index>[0-9]{1,9})[\])}]?(?P<star>\*?))?"
_ASSIGNMENT = re.compile(rf"""["']?{_NAME}["']?\s*(?:=|:=?|<-|≈)""")
_EXPRESSION_ASSIGNMENT = re.compile(r"(?P<name>[^=≈:,;]*[^\W\d_][^=≈:,;]*)[=≈]")
"""A left-hand side that is not a plain name, such as ‖w‖, f(x) or ξ₁."""
_SEPARATORS = r"""[\s,;|()\[\]{}"']+"""
_VALUE_TOKEN = re.compile(rf"(?P<number>{_NUMBER})(?![\w./*^+-])|(?P<equals>[=≈])|{_SEPARATORS}")
_ANY_TOKEN = re.compile(r"\w+|.", re.DOTALL)
_RESTATED_FRACTION = re.compile(rf"(?<![\w.])([-+]?\d++/\d++) *[≈=] *({_NUMBER})")
_MATLAB_SCALE_FACTOR = re.compile(r"\s*1\.0+e([-+]\d{1,3}) \*\s*")
_MAX_EXPRESSION_LENGTH = 80


class FieldKey(NamedTuple):
    """A canonical field name, and the subscript if the key names a single entry."""

    name: str
    subscript: int | None = None


def parse_value(literal: str) -> Fraction:
    """Return the exact value of a number literal."""
    numerator, *denominator = (Fraction(Decimal(part)) for part in re.split(" *//? *", literal))
    return numerator / denominator[0] if denominator else numerator


def get_rounding_radius(literal: str) -> Fraction:
    """Return half a unit in the last place of a decimal, and zero for an integer or a fraction."""
    if "/" in literal or literal.lstrip("+-").isdigit():
        return Fraction(0)
    return Fraction(10) ** int(Decimal(literal).as_tuple().exponent) / 2


def split_lines(text: str) -> tuple[list[str], list[str]]:
    """Return the lines to parse, and the keys that are left out if `text` is a JSON object.

    A JSON object gives one line for each known key. Its "rows" may hold α, as in the output of `svmqp explain`.
    """
    members = _load_json_members(text)
    if not members:
        return text.split("\n"), []
    known = [(name, value) for name, value in members if _parse_key(_normalize_notation(name))]
    unknown = [name for name, value in members if value is not None and not _parse_key(_normalize_notation(name))]
    rows = dict(members).get("rows")
    has_multipliers = any(name in ("alpha", "beta") for name, _ in known)
    if not has_multipliers and isinstance(rows, list) and all(isinstance(row, dict) for row in rows):
        known.append(("alpha", [row.get("alpha", "nothing") for row in rows]))
        unknown.remove("rows")
    return [f"{name} = {value}" for name, value in known if value is not None], unknown


class AnswerParser:
    """Parses assignments such as `w = 1, 2`, a name above its numbers, tables, and bare numbers, which are α."""

    def __init__(self, lines: Iterable[str], decimal_commas: bool = False) -> None:
        self.fields: dict[FieldKey, list[str]] = {}
        self.unchecked: list[str] = []
        """The names, columns and lines whose values are in no field."""
        self._current: list[str] | None = None
        """The list to which numbers are appended."""
        self._is_discarding = False
        """True if `_current` belongs to no field, and already has its values."""
        self._columns: list[FieldKey | None] = []
        self._row_column: int | None = None
        self._row_numbers: list[str] = []
        self._delimiter = ""
        self._exponent = 0
        for self._line_number, line in enumerate(lines, 1):
            line = _normalize_notation(line)
            try:
                self._parse_line(re.sub(r"(?<=\d),(?=\d)", ".", line) if decimal_commas else line)
            except (InputError, csv.Error) as error:
                raise InputError(f"line {self._line_number}: {error}") from None
        self._sort_by_row_number()

    def _parse_line(self, line: str) -> None:
        if not line.strip(" \t,;"):
            return
        line = _RESTATED_FRACTION.sub(self._drop_restated_fraction, line)
        has_assignment = bool(re.search("[=:≈]|<-", line))
        if factor := _MATLAB_SCALE_FACTOR.fullmatch(line):
            self._exponent = int(factor[1])
        elif not has_assignment and self._parse_header(line):
            return
        elif not has_assignment and len(self._columns) > 1:
            self._parse_table_row(_split_cells(line, self._delimiter))
        else:
            self._columns = []
            self._parse_assignments(line)

    def _drop_restated_fraction(self, match: re.Match[str]) -> str:
        """Reduce "4/9 ≈ 0.444" to "4/9"."""
        self._check_restatement([match[1]], match[2])
        return match[1]

    def _parse_header(self, line: str) -> bool:
        """Start a table if `line` is a header. Below a single name, numbers may have any layout."""
        if not re.search("[a-df-zA-DF-Z]", line):
            return False
        delimiter = next((character for character in "\t;|," if character in line), "")
        cells = _split_cells(line, delimiter)
        if cells in (["", "x"], ["", "V1"]):  # R's write.csv of a vector
            cells = ["", "alpha"]
        keys = [None if cell in ("a", "A") and len(cells) > 1 else _parse_key(cell) for cell in cells]
        if not any(keys) or any(re.fullmatch(_NUMBER, cell) for cell in cells):
            return False
        self._columns = keys
        self._delimiter = delimiter
        self._row_column = next((k for k, cell in enumerate(cells) if cell.lower() in ("row", "i", "point")), None)
        for index, (key, cell) in enumerate(zip(keys, cells, strict=True)):
            if key:
                self._start_field(key, [])
            elif cell and index != self._row_column:
                self.unchecked.append(cell)
        return True

    def _parse_table_row(self, cells: list[str]) -> None:
        column_count = len(self._columns)
        if not self._delimiter and len(cells) == column_count + 1:  # R and pandas print an unnamed index
            cells = cells[1:]
        if any(cells[column_count:]) or (not self._delimiter and len(cells) < column_count):
            raise InputError(f"the header has {column_count} cells, and this line has {len(cells)}")
        if not any(key and cell for key, cell in zip(self._columns, cells, strict=False)):
            self.unchecked.append(f"line {self._line_number}")
            return
        for index, (key, cell) in enumerate(zip(self._columns, cells, strict=False)):
            if index == self._row_column:
                self._row_numbers.append(cell)
            if not (key and cell):
                continue
            is_repeated_scalar = (key.name == "b" or key.subscript is not None) and self.fields[key] == [cell]
            if not is_repeated_scalar:
                _validate_literal(cell)
                self.fields[key].append(cell)

    def _parse_assignments(self, line: str) -> None:
        """Split `line` at each `name =`, and parse the text in between as values."""
        offset = 0
        name = None
        if expression := _match_expression(line):
            name = expression["name"].strip()
            self._start_unchecked(name)
            offset = expression.end()
        is_known = name is None
        while True:
            assignment = _find_assignment(line, offset)
            text = line[offset : assignment.start() if assignment else None]
            if not is_known:
                self._is_discarding = bool(re.sub(_SEPARATORS, "", text))
            else:
                self._parse_values(text)
            if assignment is None:
                return
            key = _get_key(assignment)
            if key is None:
                self._start_unchecked(assignment["name"])
            else:
                is_chained = name is not None and is_known and self._current == []  # as in α1 = α2 = 0.5
                self._start_field(key, self._current if is_chained and self._current is not None else [])
            self._exponent = 0
            name = assignment["name"]
            is_known = key is not None
            offset = assignment.end()

    def _parse_values(self, text: str) -> None:
        offset = 0
        while offset < len(text):
            token = _VALUE_TOKEN.match(text, offset)
            if token is None:
                raise _make_literal_error(re.split(r"[,;]|\s{2}", text[offset:])[0].strip())
            offset = token.end()
            if token["number"]:
                self._append_literal(token["number"])
            elif token["equals"] and self._current:
                self._check_restatement(self._current, text[offset:])
                self._current = []
                self._is_discarding = True
                return

    def _check_restatement(self, literals: Sequence[str], text: str) -> None:
        """Record `text` as unchecked, unless it repeats `literals` up to rounding."""
        restated = re.findall(_NUMBER, text)
        for literal in (*literals, *restated):
            _validate_literal(literal)
        is_equal = len(restated) == len(literals) and all(map(_are_equal, literals, restated, strict=True))
        if not (is_equal and _has_only_numbers(text)):
            self.unchecked.append(f"'= {text.strip(' ,;')[:30]}' on line {self._line_number}")

    def _append_literal(self, literal: str) -> None:
        _validate_literal(literal)
        if self._is_discarding:
            self.unchecked.append(f"line {self._line_number}")
            return
        if self._exponent and "." in literal and "/" not in literal:  # MATLAB printed a common factor above
            literal = str(Decimal(literal).scaleb(self._exponent))
        if self._current is None:
            self._current = self.fields[FieldKey("alpha")] = []
        self._current.append(literal)

    def _start_field(self, key: FieldKey, literals: list[str]) -> None:
        if self.fields.get(key):
            raise InputError(f"{key.name}{'' if key.subscript is None else key.subscript} is given a second time")
        self._current = self.fields[key] = literals
        self._is_discarding = False

    def _start_unchecked(self, name: str) -> None:
        self.unchecked.append(name)
        self._current = []

    def _sort_by_row_number(self) -> None:
        numbers = [int(cell) for cell in self._row_numbers if re.fullmatch("[0-9]{1,9}", cell)]
        for key, literals in self.fields.items():
            is_multiplier = key.name.startswith(("alpha", "beta"))
            if is_multiplier and len(literals) == len(set(numbers)) == len(self._row_numbers):
                self.fields[key] = [literal for _, literal in sorted(zip(numbers, literals, strict=True))]


def _normalize_notation(line: str) -> str:
    """Rewrite the notation of LaTeX, Python, R, MATLAB, Julia and Unicode mathematics as plain text."""
    line = _VULGAR_FRACTION.sub(lambda match: unicodedata.normalize("NFKC", match[0]), line)
    line = line.translate(_CHARACTER_TRANSLATION)
    for pattern, replacement in _REWRITE_RULES.items():
        line = re.sub(pattern, replacement, line)
    return line


def _load_json_members(text: str) -> list[tuple[str, Any]]:
    """Return the members of a JSON object, repeated keys included, with numbers as text. Empty for any other text."""
    members: list[tuple[str, Any]] = []

    def record_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members[:] = pairs  # the outermost object is completed last
        return dict(pairs)

    if not text.lstrip().startswith("{"):
        return []
    try:
        json.loads(text, parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=record_members)
    except ValueError, RecursionError:
        return []
    return members


def _split_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if delimiter else line.split()
    return [cell.strip(" \"'") for cell in cells]


def _match_expression(line: str) -> re.Match[str] | None:
    """Match a leading expression and its `=`, unless only numbers precede the line's first plain assignment."""
    assignment = _find_assignment(line, 0)
    if assignment and _has_only_numbers(line[: assignment.start()]):
        return None
    return _EXPRESSION_ASSIGNMENT.match(line, 0, _MAX_EXPRESSION_LENGTH)


def _find_assignment(line: str, offset: int) -> re.Match[str] | None:
    """Return the next `name =` that starts at a token boundary."""
    while token := _ANY_TOKEN.match(line, offset):
        if assignment := _ASSIGNMENT.match(line, offset):
            return assignment
        offset = token.end()
    return None


def _parse_key(text: str) -> FieldKey | None:
    match = re.fullmatch(_NAME, text)
    return match and _get_key(match)


def _get_key(match: re.Match[str]) -> FieldKey | None:
    """Return the field that a match of `_NAME` refers to, if any."""
    spelling = match["name"].lower().replace(" ", "_") + (match["star"] or "")
    words = [spelling] if spelling in _FIELD_NAMES else spelling.split("_")
    names = {_FIELD_NAMES.get(word) for word in words if word not in _QUALIFIERS}
    name = names.pop() if len(names) == 1 else None
    return None if name is None else FieldKey(name, None if match["index"] is None else int(match["index"]))


def _has_only_numbers(text: str) -> bool:
    return not re.sub(f"{_NUMBER}|{_SEPARATORS}", "", text)


def _are_equal(first: str, second: str) -> bool:
    """Return whether two literals are equal up to the rounding of their decimals."""
    return abs(parse_value(first) - parse_value(second)) <= get_rounding_radius(first) + get_rounding_radius(second)


def _validate_literal(literal: str) -> None:
    """Raise InputError unless `literal` is a number of usable size."""
    if not re.fullmatch(_NUMBER, literal):
        raise _make_literal_error(literal)
    exponents = re.findall(r"[eE][-+]?(\d+)", literal)
    is_too_long = len(literal) > _MAX_LITERAL_LENGTH or any(int(exponent) > 1000 for exponent in exponents)
    _, *denominator = re.split(" *//? *", literal)
    if not is_too_long and denominator and Decimal(denominator[0]) == 0:
        raise InputError(f"{literal} divides by zero")
    if is_too_long or abs(parse_value(literal)) > 10**_MAX_EXPONENT:
        raise InputError(f"the number {literal[:24]} is too large or too long")


def _make_literal_error(text: str) -> InputError:
    return InputError(f"{text[:40]!r} is not a number; write numbers such as 2, 0.25 or 1/3")
