"""The table of the document model, which any layer may build and print. `svmqp.report.render` has the renderers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from svmqp.utils.imports import import_report_module


@dataclass(frozen=True)
class Table:
    """A table of formatted cells."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    """The number of leading columns, which are aligned left. The others hold numbers."""
    name: str = ""
    """The stem of its file in a report. The default is the heading above it."""


type TextBlock = Table | str


def format_scientific(value: float) -> str:
    """Format a value with two significant digits and an exponent."""
    if value == 0:
        return "0"
    return "inf" if math.isinf(value) else f"{value:.1e}"


def format_as_text(blocks: Sequence[TextBlock]) -> str:
    """Render paragraphs and tables for a terminal."""
    return import_report_module("render.text").render_text(blocks)


def format_as_html(blocks: Sequence[TextBlock]) -> str:
    """Render paragraphs and tables for a notebook."""
    return import_report_module("render.html").render_html(blocks)
