"""The LaTeX renderer. Its output is ASCII for pdflatex, and a table needs no package but booktabs."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from svmqp.report.document import AnyPicture, Block, Bold, Bullets, Equations, Fold, Gallery, Heading, MathText
from svmqp.report.render.text import to_plain_text, to_single_line
from svmqp.utils.tables import Table

_MAX_LINES_PER_TABULAR = 44
"""A tabular cannot break across pages, so a longer table becomes several."""
_MAX_UNWRAPPED_CELL_LENGTH = 44
_MAX_UNSCALED_TABLE_WIDTH = 64
"""In characters. A wider table may exceed the line width."""
_SCALE_TO_LINE = (
    r"{\providecommand{\resizebox}[3]{#3}\setlength{\tabcolsep}{4.5pt}% shrinks to the line width if graphicx is loaded"
    "\n"
    r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
)
_PREAMBLE = r"""\documentclass[a4paper]{article}
\usepackage{booktabs,graphicx}
\usepackage[margin=1.9cm]{geometry}
\setlength{\parindent}{0pt}\setlength{\parskip}{1ex}\sloppy\raggedright
\begin{document}"""

_TEXT_COMMANDS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # after \\, \midrule or \item, [ and * would be parsed as arguments
    "*": "{*}",
    **{"–": "{--}", "—": "{---}", "“": "{``}", "”": "{''}", "‘": "{`}", "’": "{'}", "…": r"\dots{}"},
    **{"ß": r"\ss{}", "æ": r"\ae{}", "Æ": r"\AE{}", "œ": r"\oe{}", "Œ": r"\OE{}"},
    **{"ø": r"\o{}", "Ø": r"\O{}", "ł": r"\l{}", "Ł": r"\L{}", "ı": r"\i{}"},
}
_MATH_COMMANDS = {
    **{
        letter: "\\" + unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
        for letter in "αβγδζηθικλμνξπρστυχψω"
    },
    **{
        letter: "\\" + unicodedata.name(letter).split()[-1].title().replace("Lamda", "Lambda")
        for letter in "ΓΔΘΛΞΠΣΥΦΨΩ"
    },
    **{"ε": r"\varepsilon", "φ": r"\varphi", "ϵ": r"\epsilon", "ϕ": r"\phi", "ς": r"\varsigma", "ℓ": r"\ell"},
    **{"−": "-", "±": r"\pm", "×": r"\times", "÷": r"\div", "·": r"\cdot", "√": r"\surd", "‖": r"\|", "⁄": "/"},
    **{"≤": r"\leq", "≥": r"\geq", "≠": r"\neq", "≈": r"\approx", "∈": r"\in", "∞": r"\infty", "∑": r"\Sigma"},
    **{"→": r"\rightarrow", "←": r"\leftarrow", "⇒": r"\Rightarrow", "∂": r"\partial", "∇": r"\nabla"},
    **{"†": r"^\dagger", "‡": r"^\ddagger", "°": r"^\circ", "′": "'", "½": r"\frac{1}{2}"},
    **{"⟨": r"\langle", "⟩": r"\rangle", "§": r"\mathsection"},
}
_ACCENT_COMMANDS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
_SCRIPT_COMMANDS = {"<super>": r"\textsuperscript", "<sub>": r"\textsubscript"}
_MINUS_SIGN = re.compile(r"(?<![\w-])-(?=\.?\d)")
_LIGATURE_BOUNDARY = re.compile(r"(?<=-)(?=-)|(?<=')(?=')|(?<=,)(?=,)")

_FORMULA_TOKEN = re.compile(
    r"""(?P<parenthesis>\()? (?P<numerator>\d+) / (?P<denominator>\d+) (?(parenthesis)\))
    | ∂L/∂ (?P<variable>\S+)
    | (?P<mantissa>\d[\d.]*) e (?P<exponent>[-+]?\d+)
    | (?P<number>\d[\d.]*)
    | (?P<function>\b(?:loss|max)(?=\())
    | (?P<words>\ ?\b[a-z]{2,}(?:\ [a-z]{2,})*\b\ ?)
    | (?P<symbol>[\S\N{EM SPACE}]) (?P<subscript>[₀-₉ᵢⱼ]*) (?P<superscript>\*?²?)
    """,
    re.VERBOSE,
)
_FORMULA_COMMANDS = _MATH_COMMANDS | {
    "Σ": r"\sum",
    "‖": r"\Vert",
    "|": r"\vert",
    "⇒": r"\quad\Rightarrow\quad",
    "\N{EM SPACE}": r"\qquad",
}
_BEFORE_UNARY_SIGN = frozenset(
    ["=", "<", ">", "(", ",", "+", "-", r"\approx", r"\leq", r"\geq", _FORMULA_COMMANDS["⇒"]]
)


def render_latex_document(title: str, blocks: Iterable[Block], figure_stems: Mapping[AnyPicture, str]) -> str:
    """Render a whole document. `figure_stems` has the relative path of each figure's file, without the suffix."""
    body = _render_blocks([Heading(title, 1), *blocks], figure_stems)
    return f"{_PREAMBLE}\n\n{body}\n\n\\end{{document}}\n"


def render_latex_fragment(block: Table | Bullets | Equations) -> str:
    """Render a block for `\\input`. A table is a bare `tabular`, with its title as a comment."""
    match block:
        case Bullets(items):
            lines = "".join(f"\\item {_render_inline(item)}\n" for item in items)
            return f"\\begin{{itemize}}\n{lines}\\end{{itemize}}\n"
        case Equations():
            return f"\\[{render_equation_array(block)}\\]\n"
        case Table(title):
            comment = f"% {_render_inline(title)}\n" if title else ""
            return comment + _render_table(block) + "\n"


def render_equation_array(equations: Equations) -> str:
    """Render equations as an `array` in math mode, which needs no package."""
    lines = (rf"\textrm{{{escape_latex(label)}}} & {convert_formula(formula)}" for label, formula in equations.lines)
    return "\\begin{array}{ll}\n" + " \\\\[2pt]\n".join(lines) + "\n\\end{array}"


def convert_formula(formula: str) -> str:
    """Convert a formula from the Unicode notation of `MathText` to LaTeX's math mode."""
    tokens = [_convert_token(match) for match in _FORMULA_TOKEN.finditer(formula)]
    # MathML spaces a sign as a binary operator unless it starts a group.
    for index in reversed(range(len(tokens) - 1)):
        if tokens[index] in ("-", "+") and index > 0 and tokens[index - 1] in _BEFORE_UNARY_SIGN:
            tokens[index : index + 2] = [f"{{{tokens[index]}{tokens[index + 1]}}}"]
    return " ".join(tokens)


def escape_latex(text: str) -> str:
    """Escape text as one line. A character that pdflatex cannot set becomes its code point, such as [U+6570]."""
    text = _MINUS_SIGN.sub("−", unicodedata.normalize("NFC", to_single_line(text)))
    return "{}".join("".join(map(_escape_character, part)) for part in _LIGATURE_BOUNDARY.split(text))


def _render_blocks(blocks: Iterable[Block], figure_stems: Mapping[AnyPicture, str]) -> str:
    return "\n\n".join(filter(None, (_render_block(block, figure_stems) for block in blocks)))


def _render_block(block: Block, figure_stems: Mapping[AnyPicture, str]) -> str:
    match block:
        case str():
            return _render_inline(block)
        case Heading(text, level):
            return f"\\{'sub' * (min(level, 3) - 1)}section*{{{_render_inline(text)}}}"
        case Bullets(items) if items:
            return render_latex_fragment(block).strip()
        case Equations(title):
            return f"{_render_inline(title)}:\n{render_latex_fragment(block).strip()}"
        case Gallery(pictures, caption):
            images = "\n".join(rf"\includegraphics{{{figure_stems[picture]}.pdf}}" for picture in pictures)
            return f"\\begin{{center}}\\small\n{images}\\nopagebreak\n\n{_render_inline(caption)}\n\\end{{center}}"
        case Fold(summary, blocks) if contents := _render_blocks(blocks, figure_stems):
            return f"\\subsubsection*{{{_render_inline(summary)}}}\n\n{contents}"
        case Table(title):
            heading = f"\\textbf{{{_render_inline(title)}}}\\nopagebreak\n\n" if title else ""
            return f"\\begin{{center}}\\small\\interlinepenalty=10000\n{heading}{_render_table(block)}\n\\end{{center}}"
    return ""


def _render_table(table: Table) -> str:
    cell_lengths = [_measure_column(table, index) for index in range(len(table.header))]
    columns = ""
    for index, length in enumerate(cell_lengths):
        if index >= table.text_columns:
            columns += "r"
        else:
            columns += "p{22em}" if length > _MAX_UNWRAPPED_CELL_LENGTH else "l"
    is_wide = sum(length + 2 for length in cell_lengths) > _MAX_UNSCALED_TABLE_WIDTH
    header = []
    for index, cell in enumerate(table.header):
        is_text = index < table.text_columns
        header.append(_render_header_cell(_break_line(cell) if is_wide and not is_text else cell, is_text))
    tabulars = []
    lines_per_row = math.ceil(max(*cell_lengths, 1) / _MAX_UNWRAPPED_CELL_LENGTH)
    tabular_count = math.ceil(len(table.rows) / max(_MAX_LINES_PER_TABULAR // lines_per_row, 1))
    rows_per_tabular = math.ceil(len(table.rows) / tabular_count) if table.rows else 1
    for start in range(0, max(len(table.rows), 1), rows_per_tabular):
        rows = table.rows[start : start + rows_per_tabular]
        lines = [
            rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}",
            r"\toprule",
            _join_cells(header),
            r"\midrule",
            *(_join_cells(map(_render_inline, row)) for row in rows),
            r"\bottomrule",
            r"\end{tabular}",
        ]
        tabular = "\n".join(lines)
        tabulars.append(f"{_SCALE_TO_LINE}\n{tabular}}}}}" if is_wide else tabular)
    return "\n\n".join(tabulars)


def _measure_column(table: Table, index: int) -> int:
    """Return the length of the longest line in a column."""
    cells: Sequence[str] = [*table.header[index].split("\n"), *(row[index] for row in table.rows)]
    return max(len(to_plain_text(cell)) for cell in cells)


def _break_line(heading: str) -> str:
    """Break a heading such as dual:osqp into two lines, so that a dozen columns fit on a page."""
    if "\n" in heading or isinstance(heading, MathText):
        return heading
    return heading.replace(":", ":\n", 1) if ":" in heading else heading.replace(" ", "\n", 1)


def _join_cells(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _render_header_cell(text: str, is_left_aligned: bool) -> str:
    """Render a header cell with its line breaks."""
    if "\n" not in text:
        return _render_inline(text)
    lines = r" \\ ".join(map(escape_latex, text.split("\n")))
    return rf"\begin{{tabular}}[b]{{@{{}}{'l' if is_left_aligned else 'r'}@{{}}}}{lines}\end{{tabular}}"


def _render_inline(text: str) -> str:
    if isinstance(text, Bold):
        return rf"\textbf{{{escape_latex(text)}}}"
    if not isinstance(text, MathText):
        return escape_latex(text)
    parts = []
    for span, is_formula in text.split_spans():
        if is_formula:
            parts.append(f"${convert_formula(span)}$")
        else:  # escape_latex strips the spaces next to a formula
            parts.extend(escape_latex(part) if part.strip() else part for part in re.split(r"(^ | $)", span))
    return "".join(parts)


def _convert_token(token: re.Match[str]) -> str:
    if token["numerator"]:
        return rf"\frac{{{token['numerator']}}}{{{token['denominator']}}}"
    if token["variable"]:
        return rf"\frac{{\partial L}}{{\partial {convert_formula(token['variable'])}}}"
    if token["mantissa"]:
        return rf"{token['mantissa']} \times 10^{{{int(token['exponent'])}}}"
    if token["number"]:
        return token["number"]
    if token["function"]:
        return rf"\mathrm{{{token['function']}}}"
    if token["words"]:
        return rf"\textrm{{{token['words']}}}"
    latex = _FORMULA_COMMANDS.get(token["symbol"], token["symbol"])
    if token["subscript"]:
        latex += f"_{{{unicodedata.normalize('NFKC', token['subscript'])}}}"
    if token["superscript"]:
        latex += f"^{{{unicodedata.normalize('NFKC', token['superscript'])}}}"
    return latex


def _escape_character(character: str) -> str:
    if character in _TEXT_COMMANDS or character.isascii():
        return _TEXT_COMMANDS.get(character, character)
    if character in _MATH_COMMANDS:
        return rf"\ensuremath{{{_MATH_COMMANDS[character]}}}"
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENT_COMMANDS:
        return f"\\{_ACCENT_COMMANDS[accents[0]]}{{{letter}}}"
    if (normalized := unicodedata.normalize("NFKC", character)) != character:
        script = _SCRIPT_COMMANDS.get(unicodedata.decomposition(character).partition(" ")[0], "")
        return f"{script}{{{''.join(map(_escape_character, normalized))}}}"
    return f"{{[}}U+{ord(character):04X}]"
