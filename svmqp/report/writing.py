"""Writing a report as files: HTML, Markdown and LaTeX, with each figure and table also on its own."""

import os
import re
from collections.abc import Container, Mapping, Sequence
from itertools import count
from pathlib import Path

from svmqp.experiment import Results
from svmqp.experiment.store import FIGURE_DIRECTORY, TABLE_DIRECTORY, TEXT_DIRECTORY, OutputDirectory
from svmqp.report.document import AnyPicture, Block, Bullets, Equations, Heading, flatten_blocks, list_pictures
from svmqp.report.figures import render_figure
from svmqp.report.render.html import render_html_page
from svmqp.report.render.latex import render_latex_document, render_latex_fragment
from svmqp.report.render.markdown import render_markdown
from svmqp.report.sections import SECTIONS, Section
from svmqp.report.sections.convergence import build_curve_rows
from svmqp.report.study import Study
from svmqp.utils.formatting import format_as_csv
from svmqp.utils.tables import Table

_MAX_STEM_LENGTH = 60


def write_report(results: Results, folder: str | os.PathLike[str], sections: Sequence[Section] = SECTIONS) -> Path:
    """Write the report of a study, without solving anything.

    The files are report.html, report.md, report.tex, results.csv and curves.csv, with each figure in figures/, each
    table in tables/ and the findings in text/.

    Parameters
    ----------
    results : Results
        The results of a study.
    folder : str or path-like
        The output directory. A file there that svmqp did not write is never replaced.
    sections : sequence of callable, default=SECTIONS
        The sections in order. Each is a function that takes a ``Study`` and yields blocks.

    Returns
    -------
    Path
        The path of report.html.

    Examples
    --------
    >>> import tempfile
    >>> import svmqp
    >>> comparison = svmqp.compare(svmqp.Problem([[0], [2]], ["no", "yes"]), ["dual", "smo"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     svmqp.write_report(svmqp.Results.from_comparison(comparison), directory).name
    'report.html'
    """
    study = Study(results)
    blocks = [block for section in sections for block in section(study)]
    # With tol and backend, this column joins results.csv to curves.csv and to the tables.
    names = [study.get_name(case, omitted_keys=["tol"]) for case in study.cases for _ in case.runs]
    result_rows = [{"problem": name} | row for name, row in zip(names, results.rows(), strict=True)]
    tables = {"results.csv": format_as_csv(result_rows)}
    if curve_rows := build_curve_rows(study):
        tables["curves.csv"] = format_as_csv(curve_rows)
    return write_document(results.title, blocks, folder, tables)


def write_document(
    title: str,
    blocks: Sequence[Block],
    directory: str | os.PathLike[str],
    extra: Mapping[str, str] | None = None,
    latex_name: str = "report.tex",
) -> Path:
    """Write a document into `directory`, and return the path of its report.html.

    `extra` maps the names of further files, such as results.csv, to their contents.
    """
    output = OutputDirectory(directory)
    output.check_writable()
    files: dict[str, bytes | str] = dict(extra or {})
    svgs: dict[AnyPicture, bytes] = {}
    stems: dict[AnyPicture, str] = {}
    stems_by_svg: dict[bytes, str] = {}
    for picture in list_pictures(blocks):
        svg, pdf = render_figure(picture)
        if svg not in stems_by_svg:  # a figure that is shown twice is written once
            stem = _find_unused_stem(FIGURE_DIRECTORY, picture.name, ".svg", files)
            stems_by_svg[svg] = stem
            files |= {f"{stem}.svg": svg, f"{stem}.pdf": pdf}
        svgs[picture] = svg
        stems[picture] = stems_by_svg[svg]
    files |= _render_latex_fragments(blocks)
    files[latex_name] = render_latex_document(title, blocks, stems)
    files["report.md"] = render_markdown([Heading(title, 1), *blocks], stems) + "\n"
    files["report.html"] = render_html_page(title, blocks, svgs)
    output.replace_report(files)
    return output.path / "report.html"


def _render_latex_fragments(blocks: Sequence[Block]) -> dict[str, str]:
    """Render each table and each named list as a file. A table without a name takes that of its heading."""
    files: dict[str, str] = {}
    heading = "table"
    for block in flatten_blocks(blocks):
        if isinstance(block, Heading):
            heading = block.text
        elif isinstance(block, Table | Equations):
            files[_find_unused_stem(TABLE_DIRECTORY, block.name or heading, ".tex", files) + ".tex"] = (
                render_latex_fragment(block)
            )
        elif isinstance(block, Bullets) and block.name and block.items:
            files[_find_unused_stem(TEXT_DIRECTORY, block.name, ".tex", files) + ".tex"] = render_latex_fragment(block)
    return files


def _find_unused_stem(subdirectory: str, name: str, suffix: str, used_paths: Container[str]) -> str:
    """Return a path without suffix that every file system and LaTeX accept. A repeated name gets -2, -3 and so on."""
    stem = re.sub("[^a-z0-9]+", "-", name.lower())[:_MAX_STEM_LENGTH].strip("-") or subdirectory
    candidates = (f"{subdirectory}/{stem}" + (f"-{index}" if index > 1 else "") for index in count(1))
    return next(candidate for candidate in candidates if candidate + suffix not in used_paths)
