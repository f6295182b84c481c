import string
import subprocess
from pathlib import Path

import pytest

import svmqp
from svmqp.report.document import Bullets
from svmqp.report.render.latex import convert_formula, escape_latex, render_latex_fragment
from svmqp.report.sections import report_speed
from svmqp.utils.tables import Table


def test_commands_in_names_are_escaped(typeset):
    names = [r"\input{secret}", "[3em]a", "*b", "50% & #1", "a--b", "$x$", "<a|b>", "^^5cfoo", r"\end{tabular}"]
    table = Table("two\nlines \\input{secret}", ["[name", "two\n[lines]"], [[name, "-1.5"] for name in names])
    text = typeset(render_latex_fragment(table) + render_latex_fragment(Bullets(["[first] item"])))
    for name in [*names[:-2], names[-1], "5cfoo", "[name", "[lines]", "−1.5", "[first] item"]:
        assert name in text


def test_every_source_character_compiles(typeset):
    sources = "".join(path.read_text(encoding="utf-8") for path in Path(svmqp.__file__).parent.rglob("*.py"))
    svmqp_characters = "αβγδεηλμνξρσφΣΔ−±×·√‖≤≥≠≈∞→†‡°½²ᵀ₁₂⁻⁶…–“”’éü"
    assert "U+" not in escape_latex(svmqp_characters)
    characters = sorted({*sources, *svmqp_characters, *string.printable, *map(chr, range(0x250))})
    text = typeset(render_latex_fragment(Table("", ["character"], [[character] for character in characters])))
    assert {"α", "ν", "≤", "∞"} <= set(text)


def test_unsupported_characters_become_code_points():
    assert escape_latex("数据") == "{[}U+6570]{[}U+636E]"


def test_long_table_keeps_every_row(typeset):
    text = typeset(render_latex_fragment(Table("", ["row"], [[f"r{number}x"] for number in range(1500)])))
    assert all(f"r{number}x" in text for number in range(1500))


def test_every_table_of_a_report_compiles(markup_report, typeset):
    tables = sorted(path.name for path in (markup_report / "tables").iterdir())
    assert "outcomes.tex" in tables
    assert all(r"\toprule" in (markup_report / "tables" / name).read_text() for name in tables)
    assert "=<script>alert(1)</script>" in typeset("".join(rf"\input{{tables/{n}}}\par" for n in tables), markup_report)


@pytest.mark.usefixtures("typeset")  # skips without pdflatex
def test_whole_report_compiles(markup_report, tmp_path):
    command = ["pdflatex", "-halt-on-error", f"-output-directory={tmp_path}", "report.tex"]
    subprocess.run(command, cwd=markup_report, check=True, capture_output=True, input=b"")
    text = subprocess.check_output(["pdftotext", tmp_path / "report.pdf", "-"], encoding="utf-8")
    assert text.index("What was solved") < text.index("Bounds") < text.index("Verdict")


def test_table_of_twelve_backends_fits_the_line(make_results, typeset, tmp_path):
    results = make_results(*[{f"dual:engine{index}": 0.00123 * (index + 1) for index in range(12)}] * 2)
    svmqp.write_report(results, tmp_path / "out", [report_speed])
    assert [path.name for path in tmp_path.glob("out/tables/seconds*")] == ["seconds.tex"]
    body = r"\sbox0{\input{tables/seconds}\unskip}\ifdim\wd0>1.02\linewidth too wide\else fits\fi\par\usebox0"
    text = typeset(body, tmp_path / "out")
    assert "fits" in text
    assert all(f"engine{index}" in text for index in range(12))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("b = -31/13", r"b = {-\frac{31}{13}}"),
        ("(5/2) α₁₂*² − 1.5e-07", r"\frac{5}{2} \alpha_{12}^{*2} - 1.5 \times 10^{-7}"),
        ("ξᵢ ≥ 0 and ‖w‖²", r"\xi_{i} \geq 0 \textrm{ and } \Vert w \Vert^{2}"),
    ],
)
def test_formula_is_converted_to_math_mode(formula, expected):
    assert convert_formula(formula) == expected
