"""The Markdown renderer, in the dialect of GitHub and GitLab."""

import html
import re
from collections.abc import Iterable, Mapping

from svmqp.report.document import AnyPicture, Block, Bold, Bullets, Equations, Fold, Gallery, Heading, MathText
from svmqp.report.render.latex import convert_formula, render_equation_array
from svmqp.report.render.text import to_single_line
from svmqp.utils.tables import Table

_MARKUP = re.compile(
    r"""[\\`*\[\]<>|&~$#]         # markup at any position
    | (?<![^\W_])_ | _(?![^\W_])  # emphasis, except inside a word
    | :(?=//|\w+:) | (?<=www)\.   # automatic links and emoji
    | ^[-+=]                      # the start of a list or a rule
    """,
    re.VERBOSE | re.IGNORECASE,
)
_NUMBERED_ITEM = re.compile(r"^(\d+)([.)])(?= |$)")


def render_markdown(blocks: Iterable[Block], figure_stems: Mapping[AnyPicture, str] | None = None) -> str:
    """Render blocks. `figure_stems` has the relative path of each figure's file, without the suffix."""
    return "\n\n".join(filter(None, (_render_block(block, figure_stems or {}) for block in blocks)))


def _render_block(block: Block, figure_stems: Mapping[AnyPicture, str]) -> str:
    match block:
        case str():
            return _render_inline(block)
        case Heading(text, level):
            return f"{'#' * level} {_render_inline(text)}"
        case Bullets(items):
            return "\n".join(f"- {_render_inline(item)}" for item in items)
        case Equations(title):
            return f"**{_render_inline(title)}**\n\n```math\n{render_equation_array(block)}\n```"
        case Gallery(pictures, caption):
            images = "\n".join(f"![{_render_inline(each.title)}]({figure_stems[each]}.svg)" for each in pictures)
            return f"{images}\n\n*{_render_inline(caption)}*" if caption else images
        case Fold(summary, blocks):
            if contents := render_markdown(blocks, figure_stems):
                return f"<details><summary>{html.escape(to_single_line(summary))}</summary>\n\n{contents}\n\n</details>"
        case Table():
            return _render_table(block)
    return ""


def _render_table(table: Table) -> str:
    alignments = [":--" if index < table.text_columns else "--:" for index in range(len(table.header))]
    rows = [map(_render_inline, table.header), alignments, *(map(_render_inline, row) for row in table.rows)]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"**{_render_inline(table.title)}**\n\n{grid}" if table.title else grid


def _render_inline(text: str) -> str:
    line = to_single_line(text)
    if isinstance(text, MathText):
        spans = MathText(line).split_spans()
        return "".join(f"$`{convert_formula(span)}`$" if is_formula else _escape(span) for span, is_formula in spans)
    return f"**{_escape(line)}**" if isinstance(text, Bold) else _escape(line)


def _escape(text: str) -> str:
    return _NUMBERED_ITEM.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", text))
