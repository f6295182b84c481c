"""Delimited text: cells separated by commas, semicolons, tabs or runs of white space.

pyarrow requires rows of equal length, and has a high cost for each column. So it is given one cell on each line, with
a marker after each row. It still handles the quoting and parses the numbers.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from svmqp.data import table as limits
from svmqp.data.dataset import FormatOptions
from svmqp.data.formats import grid
from svmqp.data.formats.files import check_text_size, is_compressed, read_lines, read_text_chunks
from svmqp.data.formats.grid import Row, TableRegion
from svmqp.data.table import (
    MAX_FIXED_WIDTH,
    MISSING_VALUES,
    TEXT,
    Block,
    Cells,
    Table,
    has_several_numbers,
    is_number,
    is_text,
)
from svmqp.utils.arrays import Indices
from svmqp.utils.errors import InputError

# "#" starts a comment only before a space, because a row may start with #N/A or #17.
_COMMENT = re.compile(r"^ *(?:#+(?: |$)|```).*", re.MULTILINE)
_MISSING_PATTERN = f"(?i)^(?:{'|'.join(map(re.escape, sorted(MISSING_VALUES)))})$"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")
_END_OF_ROW = "\0"  # decoded text never contains this, nor a carriage return
_WHITE_SPACE = " "  # as a delimiter, it stands for any run of spaces and tabs
_DELIMITER_SAMPLE_LINES = 50
_DELIMITER_SAMPLE_LINE_LENGTH = 2000
_CHARACTERS_PER_SAMPLE_CHUNK = 2**14
_CHARACTERS_PER_CHUNK = 2**20
_MAX_THREADS = 8


def read_delimited(path: Path, options: FormatOptions) -> Table:
    """Detect the delimiter, the header and the decimal mark, and parse the file."""
    source = path.name
    if is_compressed(path):  # a small file may expand far beyond the limit
        check_text_size(path)
    delimiter = _detect_delimiter(read_lines(path, options.encoding))
    chunks = read_text_chunks(path, options.encoding, _CHARACTERS_PER_SAMPLE_CHUNK)
    sample = grid.take_sample(
        row for line, text in chunks for row in _Chunk.from_text(text, line, delimiter, source).get_rows()
    )
    region = grid.detect_region(sample, options.header, source, "line")
    data_rows = [row for row in sample if row.line >= region.first_line]
    decimal = options.decimal or grid.detect_decimal_mark(data_rows, source, expects_commas=delimiter == ";")
    parser = _BodyParser(path, options.encoding, delimiter, decimal, region)
    blocks, line_numbers, empty_lines = parser.parse_columns(
        region.columns, _select_text_columns(data_rows, region.columns)
    )
    row_indices = (
        np.arange(len(line_numbers)) + np.searchsorted(empty_lines, line_numbers) if len(empty_lines) else None
    )

    def read_raw_text(index: int) -> Cells:
        column = region.columns[index]
        raw_blocks, _, _ = parser.parse_columns([column], {column})
        return np.concatenate([cells.astype(TEXT, copy=False) for (cells,) in raw_blocks])

    def describe_row(row: int) -> str:
        return f"line {line_numbers[row]}"

    return Table(
        source,
        region.names,
        blocks,
        describe_row,
        decimal,
        notes=region.notes,
        read_raw_text=read_raw_text,
        row_indices=row_indices,
    )


def _select_text_columns(sample: Sequence[Row], columns: range) -> set[int]:
    """Return the columns with text, and any likely label at either end, whose raw text would need a second pass."""
    rows = [row.cells for row in sample if len(row.cells) >= columns.stop]
    ends = {end for end in (columns[0], columns[-1]) if 2 * len({row[end] for row in rows}) <= len(rows)}
    return ends | {column for row in rows[:1] for column in columns if is_text(row[column])}


def _detect_delimiter(lines: Iterable[str]) -> str:
    """Return the delimiter that isolates the most numbers. White space comes last, since it also occurs in cells."""
    content = (line for line in lines if line.strip() and not _COMMENT.match(line))
    leading_lines = list(islice(content, 2 * _DELIMITER_SAMPLE_LINES))
    sample = [line[:_DELIMITER_SAMPLE_LINE_LENGTH] for line in leading_lines[-_DELIMITER_SAMPLE_LINES:]]
    with_digits = [line for line in sample if re.search(r"\d", line)]

    def count_isolated_numbers(delimiter: str) -> int:
        rows = [_split_line(line, delimiter) for line in with_digits]
        counts = [sum(map(is_number, row)) for row in rows if len(row) > 1]
        return sum(counts) if 2 * sum(map(bool, counts)) >= len(sample) else 0

    def count_consistent_splits(delimiter: str) -> int:
        lengths = Counter(len(_split_line(line, delimiter)) for line in sample)
        length, line_count = max(lengths.items(), key=itemgetter(1), default=(1, 0))
        return length - 1 if 2 * line_count > len(sample) else 0

    for delimiters in ("\t;,", _WHITE_SPACE):
        for compute_score in (count_isolated_numbers, count_consistent_splits):
            best = max(delimiters, key=compute_score)
            if compute_score(best):
                return _WHITE_SPACE if best == "\t" and _has_mixed_white_space(leading_lines) else best
    return ","


def _has_mixed_white_space(lines: Sequence[str]) -> bool:
    """Return whether runs of spaces and tabs split these lines into a table, and single tabs do not."""
    tab_rows = [line.strip("\n").split("\t") for line in lines]
    if len({len(row) for row in tab_rows}) == 1 and " " not in lines[-1].strip():
        return False  # the usual case, which may have very long lines
    space_rows = [_split_line(line, _WHITE_SPACE) for line in lines]
    start = next((index for index, row in enumerate(space_rows) if sum(map(is_number, row)) > 1), None)
    if start is None or len({len(row) for row in space_rows[start:]}) > 1:
        return False
    cells = [cell for row in tab_rows[start:] for cell in row if " " in cell.strip()]
    if any(re.search(r"[^\W\d] +[^\W\d]", cell) and '"' not in cell for cell in cells):
        return False  # spaces would split an unquoted phrase
    if len({len(row) for row in tab_rows[start:]}) > 1:
        return True
    has_tab_header = start > 0 and len(tab_rows[start - 1]) == len(tab_rows[start])
    if has_tab_header and len(space_rows[start - 1]) != len(space_rows[start]):
        return False
    return any(has_several_numbers(cell) for cell in cells if '"' not in cell)


def _split_line(line: str, delimiter: str) -> list[str]:
    """Return the non-empty cells of a line. This approximates the parser, for delimiter detection."""
    if delimiter == _WHITE_SPACE:
        line = line.replace("\t", " ")
    cells = (cell.strip(' "\n') for cell in re.findall(rf'(?:"[^"]*"|[^{delimiter}])+', line))
    return [cell for cell in cells if cell]


@dataclass(frozen=True)
class _BodyParser:
    """Parses the data rows of a file whose format is known."""

    path: Path
    encoding: str | None
    delimiter: str
    decimal: str
    region: TableRegion

    def parse_columns(self, columns: Sequence[int], text_columns: set[int]) -> tuple[list[Block], Indices, Indices]:
        """Return these columns in blocks, the line number of each row, and those of the rows of empty cells."""

        def parse_chunk(chunk: tuple[int, str]) -> tuple[Block, Indices, Indices]:
            return self._parse_block(*chunk, columns, text_columns)

        thread_count = min(os.process_cpu_count() or 1, _MAX_THREADS)
        chunks = read_text_chunks(self.path, self.encoding, _CHARACTERS_PER_CHUNK)
        blocks = []
        line_numbers = []
        empty_lines = []
        row_count = 0
        with ThreadPoolExecutor(thread_count) as pool:
            for block, block_lines, block_empty_lines in pool.map(parse_chunk, chunks, buffersize=thread_count + 1):
                row_count += len(block_lines)
                limits.check_table_size(row_count, len(columns), self.path.name)
                if len(block_lines):
                    blocks.append(block)
                line_numbers.append(block_lines)
                empty_lines.append(block_empty_lines)
        return blocks, np.concatenate(line_numbers), np.concatenate(empty_lines)

    def _parse_block(
        self, first_line: int, text: str, columns: Sequence[int], text_columns: set[int]
    ) -> tuple[Block, Indices, Indices]:
        width = self.region.columns.stop
        chunk = _Chunk.from_text(text, first_line, self.delimiter, self.path.name)
        filled_counts = chunk.count_filled_cells()
        is_data = (chunk.lines >= self.region.first_line) & (filled_counts > 0)
        is_valid = (chunk.lengths >= width) & (chunk.count_filled_cells(self.region.columns) == filled_counts)
        if invalid_rows := chunk.get_rows(np.flatnonzero(is_data & ~is_valid)):
            raise grid.build_row_length_error(invalid_rows[0], width, self.path.name, "line")
        rows = np.flatnonzero(is_data & is_valid)
        numbers = iter(chunk.parse_numbers(rows, [each for each in columns if each not in text_columns], self.decimal))
        block = [chunk.get_text(rows, each) if each in text_columns else next(numbers) for each in columns]
        is_empty = (chunk.lines > self.region.top_line) & (chunk.lengths > 1) & (filled_counts == 0)
        return block, chunk.lines[rows], chunk.lines[is_empty]


@dataclass(frozen=True)
class _Chunk:
    """Consecutive rows of cells, including blank rows.

    pyarrow's own conversions to and from numpy import pandas, which is slow, so this uses DLPack and buffers.
    """

    cells: Any  # a pyarrow string array, in row-major order
    starts: Indices  # the index in `cells` at which each row starts
    lengths: Indices
    lines: Indices  # the line on which each row starts
    cumulative_filled: Indices  # for each index in `cells`, the number of non-empty cells before it

    @classmethod
    def from_text(cls, text: str, first_line: int, delimiter: str, source: str) -> _Chunk:
        import pyarrow.compute as pc

        text = _normalize_lines(text, delimiter)
        cells = _tokenize(text, delimiter)
        ends = _find_true_indices(pc.starts_with(cells, _END_OF_ROW))
        newline_counts = np.zeros(len(ends) + 1, int)
        if '"' in text:  # restore the newlines and delimiters inside quoted cells
            cells = pc.replace_substring(cells, f"\n{_END_OF_ROW}\n", "\r")
            cells = pc.replace_substring(pc.replace_substring(cells, "\n", delimiter), "\r", "\n")
            multiline = _find_true_indices(pc.match_substring(cells, "\n"))
            counts = np.from_dlpack(pc.count_substring(cells, "\n"))[multiline]
            np.add.at(newline_counts, np.searchsorted(ends, multiline), counts)
        if " " in text or (delimiter != "\t" and "\t" in text):
            cells = pc.ascii_trim_whitespace(cells)
        starts = np.r_[0, ends + 1]
        lines = first_line + np.arange(len(newline_counts)) + np.cumsum(newline_counts) - newline_counts
        if starts[-1] < len(cells):
            raise _build_quote_error(source, lines[-1])

        cumulative_filled = np.r_[0, np.cumsum(np.from_dlpack(pc.binary_length(cells)) > 0, dtype=np.int32)]
        chunk = cls(cells, starts[:-1], ends - starts[:-1], lines[:-1], cumulative_filled)
        for row in chunk.get_rows(np.flatnonzero(newline_counts)):
            if any(cell.partition("\n")[2].count(delimiter) >= len(row.cells) - 1 for cell in row.cells):
                raise _build_quote_error(source, row.line)
        return chunk

    def count_filled_cells(self, columns: range | None = None) -> Indices:
        """Return each row's number of non-empty cells, in `columns` or in all."""
        if columns is None:
            return self.cumulative_filled[self.starts + self.lengths] - self.cumulative_filled[self.starts]
        starts = self.starts + np.minimum(self.lengths, columns.start)
        stops = self.starts + np.minimum(self.lengths, columns.stop)
        return self.cumulative_filled[stops] - self.cumulative_filled[starts]

    def get_rows(self, indices: Indices | None = None) -> list[Row]:
        """Return the rows that are not blank, among `indices` or among all."""
        rows = []
        for index in range(len(self.starts)) if indices is None else indices.tolist():
            cells = [cell.strip() for cell in self.cells.slice(self.starts[index], self.lengths[index]).to_pylist()]
            if any(cells):
                rows.append(Row(int(self.lines[index]), cells))
        return rows

    def parse_numbers(self, rows: Indices, columns: Sequence[int], decimal: str) -> list[Cells]:
        """Return each column as numbers, or else as text, in which `Table` later locates the invalid cell."""
        import pyarrow.compute as pc

        strings = self._take_cells(self.starts[rows, None] + np.array(columns, int))
        if decimal == ",":  # a point may then separate thousands, and must not parse
            strings = pc.replace_substring(pc.replace_substring(strings, ".", "x"), ",", ".")
        values = _cast_to_floats(strings)
        if values is None and len(columns) == 1:
            values = _cast_to_floats(pc.replace_substring_regex(strings, _MISSING_PATTERN, "nan"))
        if values is not None:
            return list(values.reshape(len(rows), len(columns)).T)
        if len(columns) == 1:
            return [self.get_text(rows, columns[0])]
        return [self.parse_numbers(rows, [column], decimal)[0] for column in columns]

    def get_text(self, rows: Indices, column: int) -> Cells:
        """Return a column without losing its spelling: as text, or as integers, which are much faster to process."""
        encoded = self._take_cells(self.starts[rows] + column).dictionary_encode()
        values = [value.strip() for value in encoded.dictionary.to_pylist()]
        codes = np.from_dlpack(encoded.indices).astype(np.intp)
        if all(map(_PLAIN_INTEGER.fullmatch, values)):
            return np.array(values, np.int64)[codes]
        is_short = max(map(len, values), default=0) <= MAX_FIXED_WIDTH
        return np.array(values, str if is_short else TEXT)[codes].astype(TEXT, copy=False)

    def _take_cells(self, indices: Indices) -> Any:
        import pyarrow as pa

        buffer = pa.py_buffer(indices.astype(np.int64, copy=False).ravel())
        return self.cells.take(pa.Array.from_buffers(pa.int64(), indices.size, [None, buffer]))


def _cast_to_floats(strings: Any) -> Cells | None:
    import pyarrow as pa

    try:
        return np.from_dlpack(strings.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def _find_true_indices(mask: Any) -> Indices:
    import pyarrow.compute as pc

    return np.from_dlpack(pc.indices_nonzero(mask)).astype(np.intp)


def _normalize_lines(text: str, delimiter: str) -> str:
    """Remove comments, and spaces that only align cells or that precede an opening quote."""
    if "#" in text or "`" in text:
        text = _COMMENT.sub("", text)
    if delimiter == _WHITE_SPACE:
        return "\n".join([" ".join(line.split()) for line in text.split("\n")])
    return re.sub(f'(?<![^{delimiter}\n]) +"', '"', text) if '"' in text and ' "' in text else text


def _tokenize(text: str, delimiter: str) -> Any:
    """Return every cell in one pyarrow array, with an `_END_OF_ROW` cell after each row."""
    import pyarrow as pa
    from pyarrow import csv

    content = text.replace("\n", f"\n{_END_OF_ROW}\n").replace(delimiter, "\n").encode()
    table = csv.read_csv(
        pa.BufferReader(content),
        csv.ReadOptions(column_names=["cells"], use_threads=False, block_size=len(content) + 1),
        csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
        csv.ConvertOptions(column_types={"cells": pa.string()}, check_utf8=False),
    )
    return table.column(0).combine_chunks()


def _build_quote_error(source: str, line: object) -> InputError:
    return InputError(f"{source}, line {line}: a quotation mark opens here and is not closed in this row.")
