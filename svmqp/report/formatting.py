"""Numbers, lists and tables in the formats that a report uses."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from svmqp.report.document import Bold
from svmqp.utils.tables import Table, format_scientific

TIE_RATIO = 1.15
"""Two times within this ratio count as equal."""
MAX_TABLE_ROWS = 100
MISSING_CELL = "–"


def format_quantity(value: float | None) -> str:
    """Format a value with three significant digits, and without an exponent if its size is ordinary."""
    if value is None:
        return MISSING_CELL
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:.3g}"


def format_ratio(ratio: float) -> str:
    """Format a ratio such as 2.5×."""
    if ratio >= 9.95:
        return f"{ratio:,.0f}×"
    return f"{ratio:.1f}×" if ratio >= 0.995 else f"{ratio:.2g}×"


def format_gap(value: float | None) -> str:
    """Format a gap or a residual, such as 1.2e-07."""
    return MISSING_CELL if value is None else format_scientific(value)


def format_objective(value: float | None) -> str:
    """Format a primal or dual bound."""
    return MISSING_CELL if value is None else f"{value:.9g}"


def format_tolerance(value: float) -> str:
    """Format a tolerance in the same way whatever its size: 1e-02, 2.5e-06."""
    mantissa, exponent = f"{value:e}".split("e")
    return f"{float(mantissa):g}e{exponent}"


def format_range(values: Iterable[float], format_value: Callable[[float], str] = format_quantity) -> str:
    """Format the minimum and the maximum, such as "0.5 to 2", or one value if they look the same."""
    values = list(values)
    return " to ".join(dict.fromkeys([format_value(min(values)), format_value(max(values))]))


def describe_runner_up(name: str, ratio: float) -> str:
    """Return a sentence on the second fastest backend, whose time is `ratio` times the fastest's."""
    return f"Next is {name}, " + ("about equal." if ratio < TIE_RATIO else f"at {format_ratio(ratio)} that.")


def describe_selection(shown_count: int, total_count: int, plural_noun: str) -> str:
    """Return the sentence that ends a caption if only some items are shown."""
    return f" Shown are {shown_count} of {total_count:,} {plural_noun}." if shown_count < total_count else ""


def join_words(items: Iterable[str], max_count: int = 8, conjunction: str = "and") -> str:
    """Join items as in a sentence, with semicolons if any has a comma. A long list ends with a count of the rest."""
    items = list(items)
    if len(items) > max_count:
        items = [*items[: max_count - 1], f"{len(items) - max_count + 1:,} more"]
    *others, last = items
    if not others:
        return last
    if len(others) > 1 and any(", " in item for item in items):
        return f"{'; '.join(others)}; {conjunction} {last}"
    return f"{', '.join(others)} {conjunction} {last}"


def join_distinct(values: Iterable[str]) -> str:
    """Join the distinct values with "or"."""
    return join_words(dict.fromkeys(values), conjunction="or")


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced items, with the first and the last."""
    if len(items) <= max_count:
        return list(items)
    return [items[round(index * (len(items) - 1) / max(max_count - 1, 1))] for index in range(max_count)]


def truncate_table(table: Table) -> Table:
    """Return evenly spaced rows of a long table, with a title that says so."""
    if len(table.rows) <= MAX_TABLE_ROWS:
        return table
    notice = f"{MAX_TABLE_ROWS} of {len(table.rows):,} rows, evenly spaced; results.csv has every run"
    return replace(table, title=f"{table.title} ({notice})", rows=sample_evenly(table.rows, MAX_TABLE_ROWS))


def embolden_minimum(cells: Sequence[str], values: Sequence[float | None]) -> list[str]:
    """Make the cell of the minimum value bold, and any that reads the same, unless all do. None does not compete."""
    competitors = [(value, cell) for cell, value in zip(cells, values, strict=True) if value is not None]
    if len(set(cells)) < 2 or not competitors:
        return list(cells)
    _, best_cell = min(competitors)
    pairs = zip(cells, values, strict=True)
    return [Bold(cell) if value is not None and cell == best_cell else cell for cell, value in pairs]
