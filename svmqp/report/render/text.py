"""The plain-text renderer, for a terminal."""

import io
import re
import textwrap
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from svmqp.report.document import Block, Bullets, Equations, Heading, MathText, flatten_blocks
from svmqp.utils.formatting import escape_control_characters
from svmqp.utils.tables import Table

_CONSOLE_WIDTH = 10_000
"""Wider than any table, so that rich never truncates a number."""
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_SPACE_AT_RELATION = re.compile(r" (?=[=≈≤≥] )|(?<= [=≈≤≥]) |(?<=\by) (?=f)")


def render_text(blocks: Iterable[Block], width: int | None = None) -> str:
    """Render blocks without their figures. Paragraphs are wrapped at `width`, if given; tables never are."""
    return "\n\n".join(filter(None, (_render_block(block, width) for block in flatten_blocks(blocks))))


def to_plain_text(text: str) -> str:
    """Remove the formula delimiters of a `MathText`, and escape control characters."""
    return escape_control_characters(text.replace("$", "") if isinstance(text, MathText) else text)


def to_single_line(text: object) -> str:
    """Collapse white space, and escape control characters."""
    return escape_control_characters(" ".join(str(text).split()))


def _render_block(block: Block, width: int | None) -> str:
    match block:
        case str():
            return _wrap_text(block, width)
        case Heading(text):
            text = to_plain_text(text)
            return f"{text}\n{'═' * len(text)}"
        case Bullets(items):
            return "\n".join(_wrap_text(item, width, prefix="- ") for item in items)
        case Equations(title, lines):
            return _render_table(Table("", ["", title], lines, text_columns=2))
        case Table():
            return _render_table(block)
    return ""


def _wrap_text(text: str, width: int | None, prefix: str = "") -> str:
    """Wrap a paragraph, never next to a relation such as = or ≤."""
    text = to_plain_text(text)
    if width is None:
        return prefix + text
    wrapped = textwrap.fill(
        _SPACE_AT_RELATION.sub(_NO_BREAK_SPACE, text),
        width,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_on_hyphens=False,
        break_long_words=False,
    )
    return wrapped.replace(_NO_BREAK_SPACE, " ")


def _render_table(table: Table) -> str:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(table.header):
        grid.add_column(Text(to_plain_text(heading)), justify="left" if index < table.text_columns else "right")
    for row in table.rows:
        grid.add_row(*(Text(to_plain_text(cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=_CONSOLE_WIDTH, color_system=None, force_jupyter=False).print(grid)
    lines = [to_plain_text(table.title), *output.getvalue().splitlines()]
    return "\n".join(line.rstrip() for line in lines if line.strip())
