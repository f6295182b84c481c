"""Weka's ARFF format, dense or sparse.

The tokenizer follows Weka's `ArffLoader`, in which commas and white space both separate values. liac-arff and SciPy
accept only commas, and reject many files that Weka reads.
"""

import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from svmqp.data import table
from svmqp.data.dataset import FormatOptions
from svmqp.data.formats.files import check_text_size, read_lines
from svmqp.data.table import TEXT, Block, Cells, Table, compute_block_row_count
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_count, format_list, quote_value

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[{}]|%.*|[^\s,{}%]+""")
_SPECIAL_CHARACTER = re.compile(r"""['"{}%]""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_MISSING = "?"
_EXPECTED_LAYOUT = "expected @relation, then each @attribute, then @data and its rows"


class _Attribute(NamedTuple):
    name: str
    type: str
    nominal_values: tuple[str, ...] = ()

    @property
    def sparse_default(self) -> str:
        """The value that a sparse row omits."""
        return self.nominal_values[0] if self.nominal_values else "0"


class _ArffError(Exception):
    """A syntax error, to which `read_arff` adds the location."""


def read_arff(path: Path, options: FormatOptions) -> Table:
    """Parse an ARFF file into a dense table."""
    check_text_size(path)
    line_number = 0
    line_numbers = array("i")

    def tokenize_lines() -> Iterator[list[str]]:
        nonlocal line_number
        for line in read_lines(path, options.encoding):
            line_number += 1
            if tokens := _tokenize(line):
                yield tokens

    def parse_rows() -> Iterator[list[str]]:
        for tokens in lines:
            line_numbers.append(line_number)
            table.check_table_size(len(line_numbers), len(attributes), path.name)
            yield _parse_row(tokens, attributes)

    lines = tokenize_lines()
    blocks: list[Block] = []
    try:
        attributes = _parse_header(lines)
        rows = parse_rows()
        while batch := list(islice(rows, compute_block_row_count(len(attributes)))):
            block = []
            for values, attribute in zip(zip(*batch, strict=True), attributes, strict=True):
                if (cells := _convert_column(values, attribute)) is None:
                    row = next(row for row, value in enumerate(values) if _convert_column([value], attribute) is None)
                    line_number = line_numbers[len(line_numbers) - len(batch) + row]
                    raise _ArffError(_describe_invalid_value(values[row], attribute))
                block.append(cells)
            blocks.append(block)
    except _ArffError as error:
        raise InputError(f"{path.name}, line {line_number}: {error}.") from None
    names = tuple(attribute.name for attribute in attributes)
    return Table(path.name, names, blocks, lambda row: f"line {line_numbers[row]}")


def _tokenize(line: str) -> list[str]:
    """Split a line into tokens, without its comment. A quoted token keeps its quotes."""
    if not _SPECIAL_CHARACTER.search(line):
        return line.replace(",", " ").split()
    return [token for token in _TOKEN.findall(line) if not token.startswith("%")]


def _unquote(token: str) -> str:
    if token[0] not in "'\"":
        return token
    if len(token) == 1 or token[-1] != token[0]:
        raise _ArffError(f"the quotation mark in {quote_value(token)} is not closed")
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1]).strip()


def _parse_header(lines: Iterator[list[str]]) -> list[_Attribute]:
    """Consume the lines up to @data."""
    attributes: dict[str, _Attribute] = {}
    for keyword, *tokens in lines:
        match keyword.lower():
            case "@relation":
                continue
            case "@attribute" if len(tokens) >= 2:
                attribute = _parse_attribute(tokens)
                if attributes.setdefault(attribute.name, attribute) is not attribute:
                    raise _ArffError(f"the attribute {quote_value(attribute.name)} is declared twice")
            case "@data" if attributes and not tokens:
                return list(attributes.values())
            case _:
                break
    raise _ArffError(_EXPECTED_LAYOUT)


def _parse_attribute(tokens: Sequence[str]) -> _Attribute:
    name = _unquote(tokens[0])
    type_name = tokens[1].lower()
    if type_name == "{" and "}" in tokens:
        return _Attribute(name, "nominal", tuple(map(_unquote, tokens[2 : tokens.index("}")])))
    if type_name in ("numeric", "real"):
        return _Attribute(name, "numeric")
    if type_name in ("string", "date", "integer"):  # as text, an integer label keeps more digits than a float has
        return _Attribute(name, "string")
    raise _ArffError(
        f"the attribute {quote_value(name)} has the type {quote_value(tokens[1])}, and must be "
        "numeric, string, date or a list "
        "of values in braces; put quotes around a name that has spaces"
    )


def _parse_row(tokens: list[str], attributes: Sequence[_Attribute]) -> list[str]:
    if len(tokens) > 3 and tokens[-3] == "{" and tokens[-1] == "}":
        weight = tokens[-2]
        if not re.fullmatch(r"1(?:\.0*)?", weight):
            raise _ArffError(
                f"this row has the instance weight {quote_value(weight)}, and svmqp reads no weights from files; "
                "remove them, or pass them as sample_weight in Python"
            )
        tokens = tokens[:-3]
    if tokens[0] == "{":
        return _parse_sparse_row(tokens, attributes)
    if len(tokens) != len(attributes):
        raise _ArffError(
            f"this row has {format_count(len(tokens), 'value')}, and needs one value for each attribute "
            f"({len(attributes):,}); write ? for a missing value, and put quotes around text that has spaces"
        )
    return [_unquote(token) if token[0] in "'\"" else token for token in tokens]


def _parse_sparse_row(tokens: Sequence[str], attributes: Sequence[_Attribute]) -> list[str]:
    if tokens[-1] != "}" or len(tokens) % 2:
        raise _ArffError("a sparse row must have the form {index value, index value, ...}")
    values = [attribute.sparse_default for attribute in attributes]
    for index, value in zip(tokens[1:-1:2], tokens[2:-1:2], strict=True):
        if not (index.isdecimal() and len(index) < 10 and int(index) < len(values)):
            raise _ArffError(f"the index {quote_value(index)} is not between 0 and {len(values) - 1:,}")
        values[int(index)] = _unquote(value)
    return values


def _convert_column(values: Sequence[str], attribute: _Attribute) -> Cells | None:
    """Return the cells of a column, or None if a value does not match the attribute's type."""
    if attribute.type == "numeric":
        try:
            return np.array(["nan" if value == _MISSING else value for value in values], dtype=np.float64)
        except ValueError:
            return None
    if attribute.type == "nominal" and set(values).difference(attribute.nominal_values, [_MISSING]):
        return None
    return np.array(values, dtype=TEXT)


def _describe_invalid_value(value: str, attribute: _Attribute) -> str:
    name = quote_value(attribute.name)
    if attribute.type == "numeric":
        return f"{quote_value(value)} is text for a numeric attribute, {name}"
    return (
        f"the attribute {name} does not list the value {quote_value(value)}, only "
        f"{format_list(attribute.nominal_values)}"
    )
