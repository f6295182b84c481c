"""The HTML renderer: a fragment for a notebook, or a self-contained page."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.metadata import distribution
from importlib.resources import files

from svmqp.report.document import (
    AnyPicture,
    Block,
    Bold,
    Bullets,
    Equations,
    Fold,
    Gallery,
    Heading,
    InteractiveChart,
    MathText,
    PanelGrid,
    flatten_blocks,
)
from svmqp.report.render.latex import convert_formula
from svmqp.report.render.text import to_single_line
from svmqp.utils.tables import Table

_LONG_CELL_LENGTH = 15
_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_BOKEH_SCRIPTS = ("bokeh/server/static/js/bokeh.min.js", "bokeh/server/static/js/bokeh-api.min.js")
_PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>
{style}</style>
</head>
<body>
<h1>{title}</h1>
<nav>{links}</nav>
<main>
{contents}
</main>
{scripts}</body>
</html>
"""


def render_html(blocks: Iterable[Block], svgs: Mapping[AnyPicture, bytes] | None = None) -> str:
    """Render blocks as a fragment. `svgs` has the image of each figure."""
    return "\n".join(_render_block(block, svgs or {}) for block in blocks)


def render_html_page(title: str, blocks: Sequence[Block], svgs: Mapping[AnyPicture, bytes]) -> str:
    """Render blocks as one file with a table of contents.

    Its security policy forbids every network request, and every script but those of the interactive chart.
    """
    links = []
    parts = []
    for index, block in enumerate(blocks, 1):
        if isinstance(block, Heading) and block.level == 2:
            links.append(f'<a href="#part-{index}">{_render_inline(block.text)}</a>')
            parts.append(f'<h2 id="part-{index}">{_render_inline(block.text)}</h2>')
        else:
            parts.append(_render_block(block, svgs))
    scripts = []
    policy = _SECURITY_POLICY
    if any(isinstance(block, InteractiveChart) for block in flatten_blocks(blocks)):
        scripts = _read_chart_scripts()
        digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
        policy += "; script-src " + " ".join(f"'sha256-{digest}'" for digest in digests)
    return _PAGE.format(
        policy=policy,
        scripts="".join(f"<script>{script}</script>\n" for script in scripts),
        title=_render_inline(title),
        style=files("svmqp.report.render").joinpath("page.css").read_text(encoding="utf-8"),
        links="\n".join(links),
        contents="\n".join(parts),
    )


def _read_chart_scripts() -> list[str]:
    """Read BokehJS from the installed package, without the cost of importing it, and svmqp's own script."""
    scripts = [distribution("bokeh").locate_file(path).read_text(encoding="utf-8") for path in _BOKEH_SCRIPTS]
    return [*scripts, files("svmqp.report.render").joinpath("chart.js").read_text(encoding="utf-8")]


def _render_block(block: Block, svgs: Mapping[AnyPicture, bytes]) -> str:
    match block:
        case str():
            return f"<p>{_render_inline(block)}</p>"
        case Heading(text, level):
            return f"<h{level}>{_render_inline(text)}</h{level}>"
        case Bullets(items):
            return f"<ul>{''.join(f'<li>{_render_inline(item)}</li>' for item in items)}</ul>"
        case Equations(title, lines):
            rows = "".join(
                f"<tr><td>{_render_inline(label)}</td><td>{_render_formula(formula)}</td></tr>"
                for label, formula in lines
            )
            return _render_titled(title, f'<table class="equations" role="presentation">{rows}</table>')
        case Gallery(pictures, caption):
            images = "".join(_render_image(picture, svgs[picture]) for picture in pictures)
            figcaption = f"<figcaption>{_render_inline(caption)}</figcaption>" if caption else ""
            return f'<figure><div class="pictures">{images}</div>{figcaption}</figure>'
        case InteractiveChart(data):
            text = json.dumps(data, separators=(",", ":")).replace("<", r"\u003c")  # a name cannot end the element
            return f'<div class="chart"><script type="application/json">{text}</script></div>'
        case Fold(summary, blocks):
            return f"<details><summary>{_render_inline(summary)}</summary>\n{render_html(blocks, svgs)}</details>"
        case Table():
            return _render_table(block)


def _render_image(picture: AnyPicture, svg: bytes) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    attributes = ' class="wide"' if isinstance(picture, PanelGrid) else ""
    return f'<img{attributes} alt="{_render_inline(picture.title)}" src="{source}">'


def _render_table(table: Table) -> str:
    def render_row(cells: Sequence[str], tag: str) -> str:
        parts = []
        for index, cell in enumerate(cells):
            attributes = ' scope="col"' if tag == "th" else ""
            if index < table.text_columns:
                attributes += ' class="text long"' if len(cell) > _LONG_CELL_LENGTH else ' class="text"'
            lines = cell.split("\n") if tag == "th" and "\n" in cell else [cell]
            parts.append(f"<{tag}{attributes}>{' <br>'.join(map(_render_inline, lines))}</{tag}>")
        return f"<tr>{''.join(parts)}</tr>\n"

    header = render_row(table.header, "th")
    body = "".join(render_row(row, "td") for row in table.rows)
    return _render_titled(table.title, f"<table>\n<thead>{header}</thead>\n<tbody>\n{body}</tbody>\n</table>")


def _render_titled(title: str, contents: str) -> str:
    """Put `contents` in a box that scrolls horizontally, under its title."""
    heading = f'<p class="table-title">{_render_inline(title)}</p>\n' if title else ""
    return f'{heading}<div class="scrollable" tabindex="0">{contents}</div>'


def _render_inline(text: str) -> str:
    line = to_single_line(text)
    if isinstance(text, MathText):
        spans = MathText(line).split_spans()
        return "".join(_render_formula(span) if is_formula else escape(span) for span, is_formula in spans)
    return f"<strong>{escape(line)}</strong>" if isinstance(text, Bold) else escape(line)


def _render_formula(formula: str) -> str:
    """Convert a formula to MathML, which browsers typeset without a script."""
    from latex2mathml.converter import convert  # it parses a large symbol table on import

    return convert(convert_formula(formula))
