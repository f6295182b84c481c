"""Excel workbooks. A formula gives the result that was saved with it."""

import re
import zipfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from svmqp.data import table as limits
from svmqp.data.dataset import FormatOptions
from svmqp.data.formats import grid
from svmqp.data.formats.files import ZIP_ERRORS, check_zip_size, translate_read_errors
from svmqp.data.formats.grid import Row, TableRegion
from svmqp.data.table import TEXT, Block, Table, compute_block_row_count, is_number, normalize_name
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import format_list, quote_value
from svmqp.utils.warning_filters import ignore_warnings

# What openpyxl raises on a corrupt workbook. XML's ParseError is a SyntaxError.
_WORKBOOK_ERRORS = (*ZIP_ERRORS, LookupError, SyntaxError, TypeError, ValueError)
_FORMULA_END_TAG = re.compile(rb"</(?:\w+:)?f>")

type _Formulas = dict[int, dict[int, str]]  # by row number from 1, and then by column index


def read_xlsx(path: Path, options: FormatOptions) -> Table:
    """Read the table on one sheet."""
    from openpyxl import load_workbook

    decimal = options.decimal or "."
    # openpyxl warns about styles and extensions, which hold no data.
    with translate_read_errors(path, *_WORKBOOK_ERRORS), ignore_warnings(module="openpyxl"):
        check_zip_size(path)
        with closing(load_workbook(path, read_only=True, data_only=True, keep_links=False)) as workbook:
            sheet = _select_sheet(workbook.worksheets, options.sheet, path.name)
            formulas = _find_uncalculated_formulas(path, sheet)
            rows = _read_rows(sheet, path.name, decimal, formulas)
            sample = grid.take_sample(rows)
            region = grid.detect_region(sample, options.header, path.name, "row")
            table = _build_table(chain(sample, rows), region, path.name, decimal)
            notes = (f"sheet {quote_value(sheet.title)}",) if len(workbook.worksheets) > 1 else ()
    return replace(table, notes=notes + table.notes, column_errors=_describe_formulas(formulas, region))


def _select_sheet(sheets: list[Any], name: str | None, source: str) -> Any:
    if name is None:
        visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        matches = visible if len(visible) == 1 else [sheet for sheet in visible if _has_numbers(sheet, source)]
        if not matches:
            raise InputError(f"{source} has no sheet with rows of numbers; name the one to read with --sheet.")
    else:
        matches = [sheet for sheet in sheets if normalize_name(sheet.title) == normalize_name(str(name))]
    if len(matches) != 1:
        reason = "several sheets with data" if matches else f"no sheet {quote_value(name)}"
        titles = format_list([quote_value(sheet.title) for sheet in matches or sheets])
        raise InputError(f"{source} has {reason}; pick one of {titles} with --sheet.")
    return matches[0]


def _has_numbers(sheet: Any, source: str) -> bool:
    sample = grid.take_sample(_read_rows(sheet, source, ".", {}))
    return any(is_number(cell) for row in sample for cell in row.cells)


def _iterate_rows(sheet: Any, source: str, *, values_only: bool) -> Iterator[tuple[int, Any]]:
    """Yield (row number, cells) within the limits."""
    sheet.reset_dimensions()  # some programs save a wrong size, to which openpyxl would cut or pad the rows
    cell_count = 0
    for row_number, cells in enumerate(sheet.iter_rows(values_only=values_only), 1):
        cell_count += len(cells)
        limits.ROWS.check(row_number, source)
        limits.VALUES.check(cell_count, source)
        yield row_number, cells


def _read_rows(sheet: Any, source: str, decimal: str, formulas: _Formulas) -> Iterator[Row]:
    for row_number, values in _iterate_rows(sheet, source, values_only=True):
        if values.count(None) == len(values) and row_number not in formulas:
            continue
        cells = [_format_value(value, decimal) for value in values]
        for column in formulas.get(row_number, ()):
            cells[column] = "0"  # a placeholder that keeps the table's shape; `column_errors` blocks its use
        if any(cells):
            yield Row(row_number, cells)


def _format_value(value: object, decimal: str) -> str:
    """Write numeric cells with the same decimal mark as the numbers that are stored as text."""
    if isinstance(value, float):
        return repr(value).replace(".", decimal)
    return "" if value is None else str(value).strip()


def _build_table(rows: Iterable[Row], region: TableRegion, source: str, decimal: str) -> Table:
    start = region.columns.start
    stop = region.columns.stop
    row_numbers = array("i")
    blocks: list[Block] = []
    data_rows = (row for row in rows if row.line >= region.first_line)
    while batch := list(islice(data_rows, compute_block_row_count(stop))):
        for row in batch:
            if any(row.cells[stop:]) or any(row.cells[:start]):
                raise grid.build_row_length_error(row, stop, source, "row")
            row.cells.extend([""] * (stop - len(row.cells)))  # a sheet does not store trailing empty cells
        row_numbers.extend(row.line for row in batch)
        limits.check_table_size(len(row_numbers), stop, source)
        blocks.append(list(np.array([row.cells[start:stop] for row in batch], dtype=TEXT).T))
    first_row_number = region.top_line if region.names is None else region.top_line + 1
    return Table(
        source,
        region.names,
        blocks,
        lambda row: f"row {row_numbers[row]}",
        decimal,
        notes=region.notes,
        row_indices=np.array(row_numbers) - first_row_number,
    )


def _find_uncalculated_formulas(path: Path, sheet: Any) -> _Formulas:
    """Find formulas that no spreadsheet program has evaluated. openpyxl saves no result, and XlsxWriter saves 0."""
    from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:
        parts = [name for name in archive.namelist() if name.endswith(".xml")]
        if not any(_FORMULA_END_TAG.search(archive.read(name)) for name in parts if "worksheets/" in name):
            return {}
        is_stale = any(b'fullCalcOnLoad="1"' in archive.read(name) for name in parts if name.endswith("workbook.xml"))

    formulas: _Formulas = defaultdict(dict)
    zero_results = []
    calculated_columns = set()
    with closing(load_workbook(path, read_only=True, keep_links=False)) as workbook:
        formula_rows = _iterate_rows(workbook[sheet.title], path.name, values_only=False)
        result_rows = _iterate_rows(sheet, path.name, values_only=False)
        for (row_number, cells), (_, results) in zip(formula_rows, result_rows, strict=True):
            for column, (cell, result) in enumerate(zip(cells, results, strict=True)):
                if cell.data_type != "f":
                    continue
                formula = getattr(cell.value, "text", cell.value)  # an array formula is an object
                if result.value is None and result.data_type == "n":  # an empty string has the type "str"
                    formulas[row_number][column] = formula
                elif is_stale and result.value == 0:
                    zero_results.append((row_number, column, formula))
                else:
                    calculated_columns.add(column)
    for row_number, column, formula in zero_results:
        if column not in calculated_columns:
            formulas[row_number][column] = formula
    return dict(formulas)


def _describe_formulas(formulas: _Formulas, region: TableRegion) -> dict[int, str]:
    """Return an error for each column of the table that has an uncalculated formula."""
    errors: dict[int, str] = {}
    for row_number in sorted(formulas):
        for column, formula in formulas[row_number].items():
            if row_number >= region.first_line and column in region.columns:
                errors.setdefault(
                    column - region.columns.start,
                    f"the formula {quote_value(formula)} in row {row_number} has no saved result; "
                    "open and save the workbook in Excel or LibreOffice",
                )
    return errors
