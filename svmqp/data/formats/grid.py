"""Locating the table in rows of text from a delimited file or a spreadsheet: its title, header and decimal mark."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from svmqp.data import table
from svmqp.data.table import MIXED_DELIMITERS, has_several_numbers, is_mostly_text, is_number, is_text, looks_numeric
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_count, quote_value

_MIN_SAMPLE_ROWS = 30
_MAX_SAMPLE_ROWS = 500
_MAX_SAMPLE_CELLS = 20_000
_MIN_ROWS_FOR_ROW_NAMES = 10
_POSSIBLE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Row(NamedTuple):
    """A row that is not blank, with stripped cells."""

    line: int
    cells: list[str]

    @property
    def length(self) -> int:
        """The number of cells, without trailing empty ones."""
        return next(length for length in range(len(self.cells), 0, -1) if self.cells[length - 1])

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def quote(self) -> str:
        return quote_value(", ".join(self.cells[: self.length]))


@dataclass(frozen=True)
class TableRegion:
    """Where the data lies. In a spreadsheet, there may be empty columns to its left."""

    first_line: int
    top_line: int  # the header's, or else `first_line`; empty rows may lie between the two
    columns: range
    names: tuple[str, ...] | None
    notes: tuple[str, ...]


def take_sample(rows: Iterator[Row]) -> list[Row]:
    """Consume enough leading rows to detect the format."""
    sample = []
    cell_count = 0
    for row in rows:
        sample.append(row)
        cell_count += len(row.cells)
        max_cell_count = _MAX_SAMPLE_CELLS if len(sample) >= _MIN_SAMPLE_ROWS else table.COLUMNS.maximum
        if len(sample) >= _MAX_SAMPLE_ROWS or cell_count >= max_cell_count:
            break
    return sample


def detect_region(sample: Sequence[Row], header: bool | None, source: str, row_noun: str) -> TableRegion:
    """Locate the table. `row_noun` is "line" or "row", for messages."""
    width = _detect_width(sample, source, row_noun)
    table.COLUMNS.check(width, source)
    if header is not False:
        sample = _pad_header_for_row_names(sample, width)

    start = next(index for index in range(len(sample)) if _starts_table(sample, index, width))
    first, *below = sample[start:]
    if header is None:
        columns_below = [[row.get_cell(column) for row in below] for column in range(width)]
        header = bool(below) and _is_header(first.cells, columns_below, f"{source}, {row_noun} {first.line}")
    for row in sample[:start]:
        if not _is_title(row, width, header):
            raise build_row_length_error(row, width, source, row_noun)
    if header and not below:
        raise InputError(f"{source} has no rows of data.")

    first_column = next(column for column in range(width) if any(row.get_cell(column) for row in sample[start:]))
    notes = (f"skipped {format_count(start, row_noun)} above the table",) if start else ()
    if not header:
        return TableRegion(first.line, first.line, range(first_column, width), None, notes)
    names = tuple(first.cells[first_column : first.length])
    return TableRegion(below[0].line, first.line, range(first_column, first.length), names, notes)


def detect_decimal_mark(rows: Sequence[Row], source: str, *, expects_commas: bool) -> str:
    """Return "." or ",", or raise InputError if every comma could also separate thousands."""
    numbers = [(row.line, cell) for row in rows for cell in row.cells if is_number(cell)]
    with_comma = [(line, cell) for line, cell in numbers if "," in cell]
    if len(with_comma) <= sum("." in cell for _, cell in numbers):
        return "."
    if not expects_commas and all(_POSSIBLE_THOUSANDS.fullmatch(cell) for _, cell in with_comma):
        line, cell = with_comma[0]
        raise InputError(
            f"{source}, line {line}: the comma in {quote_value(cell)} may mark decimals or thousands; "
            "use --decimal , for decimals, or remove the thousands separators."
        )
    return ","


def build_row_length_error(row: Row, width: int, source: str, row_noun: str) -> InputError:
    location = f"{source}, {row_noun} {row.line}"
    if row.length < width and (cell := next(filter(has_several_numbers, row.cells), None)):
        return InputError(f"{location}: {quote_value(cell)} {MIXED_DELIMITERS}, or delete the row if it is not data.")
    return InputError(
        f"{location}: {row.quote()} fills {format_count(row.length, 'column')}, but the table has {width:,}; "
        "correct the row, or delete it if it is not data."
    )


def _detect_width(sample: Sequence[Row], source: str, row_noun: str) -> int:
    """Return the most common row length, or the length of a header above rows whose last cells are mostly empty."""
    lengths = Counter(row.length for row in sample if any(map(looks_numeric, row.cells)))
    if not lengths and len(sample) < 2:
        raise InputError(f"{source} has no rows of data.")
    if 2 * lengths.total() < len(sample):  # the table may hold only text
        lengths = Counter(row.length for row in sample if row.length > 1) or lengths
    if not lengths:
        last = sample[-1]
        raise InputError(f"{source}, {row_noun} {last.line}: found no numbers here or above, only {last.quote()}.")

    common_length = max(lengths, key=lambda length: (lengths[length], length))
    for row, next_row in pairwise(sample):
        if row.length == common_length:
            break
        if common_length < row.length <= len(next_row.cells) and all(map(is_text, row.cells[1 : row.length])):
            has_full_row = any(other.length == row.length for other in sample if other is not row)
            return row.length if has_full_row else common_length
    return common_length


def _pad_header_for_row_names(sample: Sequence[Row], width: int) -> Sequence[Row]:
    """R's write.table gives its column of row names no heading, so its header is one cell short."""
    first, *below = sample
    if not (first.length == width - 1 > 1 and all(map(is_text, first.cells[: first.length]))):
        return sample
    names = [row.cells[0] for row in below]
    is_sequence = names == [str(index + 1) for index in range(len(names))]
    are_unique = len(set(names)) == len(names) >= _MIN_ROWS_FOR_ROW_NAMES
    if is_sequence or (are_unique and all(name.isdecimal() or is_text(name) for name in names)):
        return [Row(first.line, ["", *first.cells]), *below]
    return sample


def _starts_table(sample: Sequence[Row], index: int, width: int) -> bool:
    """Return whether the row has the table's width, or is longer and is not a title above the header."""
    row = sample[index]
    if row.length <= width:
        return row.length == width
    next_row = sample[min(index + 1, len(sample) - 1)]
    return not is_mostly_text(row.cells) or any(map(is_number, next_row.cells))


def _is_title(row: Row, width: int, is_above_header: bool) -> bool:
    """Without a header below it, a row with numbers is incomplete data, and one a cell short is an invalid header."""
    if is_above_header:
        return any(map(is_text, row.cells))
    return not any(map(is_number, row.cells)) and (row.length == 1 or row.length != width - 1)


def _is_header(first: Sequence[str], columns: Sequence[Sequence[str]], location: str) -> bool:
    """Return whether the row has text above numeric columns. Ambiguity is an error, since a guess could lose a row."""
    if all(map(is_mostly_text, columns)):
        return _is_header_of_text_table(first, columns, location)
    above_numbers = []
    unseen_categories = []
    for cell, column in zip(first, columns, strict=False):
        if not is_mostly_text(column):
            above_numbers.append(cell)
        elif is_text(cell) and 10 * len(set(column)) <= len(column) and cell.lower() not in map(str.lower, column):
            unseen_categories.append(cell)
    texts = list(filter(is_text, above_numbers))
    numbers = list(filter(looks_numeric, above_numbers))
    is_sequence = len(numbers) > 1 and numbers == [str(index) for index in range(len(numbers))]
    has_pandas_index = not first[0] and all(columns[0])
    if len(texts) > len(numbers) or (is_sequence and has_pandas_index):
        return True
    if texts or unseen_categories:
        reason = f"has {quote_value((texts + unseen_categories)[0])} among numbers"
    elif is_sequence and len(numbers) > 2:
        reason = "counts 0, 1, 2 as a header from pandas does"
    else:
        return False
    raise InputError(f"{location}: this may be a header or data, as it {reason}; use --header or --no-header.")


def _is_header_of_text_table(first: Sequence[str], columns: Sequence[Sequence[str]], location: str) -> bool:
    """Above a table without numbers, the cells of a header never occur again in their columns."""
    is_unseen = [
        cell.lower() not in map(str.lower, column)
        for cell, column in zip(first, columns, strict=False)
        if len(set(column)) < len(column)
    ]
    if is_unseen and (all(is_unseen) or 2 * sum(is_unseen) < len(is_unseen)):
        return all(is_unseen)
    raise InputError(
        f"{location}: this may be a header or data, as the table has no numbers; use --header or --no-header."
    )
