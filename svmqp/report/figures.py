"""What all figures share: each backend's line style, axes, legends, and rendering as SVG and PDF."""

import io
import math
import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from svmqp.report.document import AnyPicture, PanelGrid, Picture
from svmqp.utils.formatting import escape_control_characters
from svmqp.utils.warning_filters import ignore_warnings

FOREGROUND_COLOUR = "#222222"
REFERENCE_COLOUR = "#999999"
_LEGEND_STYLE: dict[str, Any] = {
    "frameon": False,
    "handlelength": 2.4,
    "handletextpad": 0.5,
    "labelspacing": 0.3,
    "columnspacing": 1.0,
}
_COLOURS = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000"),  # Okabe and Ito's, without yellow
    *("#332288", "#999933", "#882255", "#44AA99", "#888888"),  # from Paul Tol's muted scheme
)
_MARKERS = "os^Dv<>X*+x1P2d|p"
_THIN_MARKERS = "*+x12|"
_DASH_PATTERNS = ((), (4, 1.5), (1, 1.3), (5, 1.3, 1, 1.3), (2.2, 2.2))
"""The counts of colours, markers and dash patterns are coprime, so no style repeats."""
_FIXED_STYLE_INDICES = {"primal": 0, "dual": 1, "smo": 2}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_INCHES_PER_CATEGORY = 0.15
_MIN_LOG_SPAN = 6
"""A logarithmic axis spans at least this factor, which contains two ticks."""
_LOG_TICKS = {15: (1, 2, 5), 100: (1, 3), math.inf: (1,)}
"""The mantissas of the ticks on an axis that spans at most each factor."""
_LEGEND_WIDTH = 52
"""In characters, for a figure of one column."""
_LEGEND_HANDLE_WIDTH = 7


# Sizes are in inches. The widths are those of a column and of the text in a two-column paper.
_COLUMN_WIDTH = 3.25
_TEXT_WIDTH = 6.75
_PICTURE_HEIGHT = 2.5
_PANEL_HEIGHTS = {2: 2.2, 3: 1.75}
"""By the number of panels in a row."""
_TITLE_LINE_HEIGHT = 0.13
_TITLE_CHARACTERS_PER_INCH = 12
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_RC_PARAMS: dict[str, Any] = {
    "font.size": 8,
    "legend.fontsize": 7,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "axes.titlesize": 8.5,
    "axes.titley": 1.0,  # a fixed position saves measuring every axis again on each draw
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "lines.linewidth": 1.1,
    "savefig.dpi": 300,
    "svg.fonttype": "none",  # smaller, and the browser supplies any glyph that matplotlib's font lacks
    "svg.hashsalt": "svmqp",  # the same figure gives the same bytes
    "pdf.fonttype": 42,  # many journals reject Type 3 fonts
    "ps.fonttype": 42,  # the PDF backend reads this one to size its font subsets, and each subset is slow to build
}


class Palette:
    """A line style for each backend. The colours suit colour-blind readers, and markers and dashes suit greyscale."""

    def __init__(self, backends: Iterable[str]) -> None:
        backends = list(dict.fromkeys(backends))
        self._indices = {name: index for name, index in _FIXED_STYLE_INDICES.items() if name in backends}
        free_indices = [index for index in range(len(backends)) if index not in self._indices.values()]
        self._indices |= dict(zip([name for name in backends if name not in self._indices], free_indices, strict=False))

    def get_colour(self, backend: str) -> str:
        """Return a backend's colour in hexadecimal."""
        return _COLOURS[self._indices[backend] % len(_COLOURS)]

    def get_dash_pattern(self, backend: str) -> tuple[float, ...]:
        """Return the lengths of a backend's dashes and spaces. A solid line has none."""
        return _DASH_PATTERNS[self._indices[backend] % len(_DASH_PATTERNS)]

    def get_line_style(self, backend: str, **overrides: Any) -> dict[str, Any]:
        """Return the keywords for `Axes.plot`."""
        marker = _MARKERS[self._indices[backend] % len(_MARKERS)]
        dash_pattern = self.get_dash_pattern(backend)
        return {
            "color": self.get_colour(backend),
            "marker": marker,
            "markersize": 6 if marker in _THIN_MARKERS else 3.6,
            "linestyle": (0, dash_pattern) if dash_pattern else "solid",
            "label": escape_label(backend, _LEGEND_WIDTH - _LEGEND_HANDLE_WIDTH),
        } | overrides


def escape_label(text: object, max_length: int = 44) -> str:
    """Truncate text to one line, and escape it so that matplotlib does not parse it as mathematics."""
    text = escape_control_characters(str(text)).replace("\n", " ")
    return (text if len(text) <= max_length else f"{text[: max_length - 1]}…").replace("$", r"\$")


def format_superscript(power: int) -> str:
    """Format an exponent with Unicode superscripts."""
    return str(power).translate(_SUPERSCRIPTS)


def set_log_scale(ax: Axes, which: Literal["x", "y"]) -> None:
    """Make an axis logarithmic, once its data is drawn. Its labels are plain text, which is faster than mathtext."""
    axis = ax.xaxis if which == "x" else ax.yaxis
    ax.set(**{f"{which}scale": "log"})
    low, high = sorted(axis.get_view_interval())
    if high < _MIN_LOG_SPAN * low:
        high = _MIN_LOG_SPAN * low
        ax.set(**{f"{which}lim": (low, high)})
    uses_powers = not (low > 1e-5 and high < 1e5)
    mantissas = next(ticks for max_span, ticks in _LOG_TICKS.items() if high <= max_span * low)
    axis.set_major_locator(LogLocator(subs=mantissas, numticks=6))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: _format_tick(value, uses_powers)))


def add_legend(ax: Axes) -> None:
    """Add a legend below the axes, where it hides no data."""
    if entries := _collect_legend_entries([ax]):
        column_count = _count_legend_columns(entries, figure_columns=1)
        position: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4.2}
        ax.legend(entries.values(), entries, ncols=column_count, **position, **_LEGEND_STYLE)


def _collect_legend_entries(axes: Iterable[Axes]) -> dict[str, Artist]:
    """Return one artist for each label. Unlike matplotlib, keep a user's label that starts with an underscore."""
    entries = {str(artist.get_label()): artist for ax in axes for artist in (*ax.lines, *ax.collections, *ax.patches)}
    return {
        label: artist for label, artist in entries.items() if label and not label.startswith(("_child", "_nolegend"))
    }


def _count_legend_columns(labels: Collection[str], figure_columns: int) -> int:
    """Return how many legend entries fit side by side in a figure that spans `figure_columns` of a paper."""
    max_columns = max(1, figure_columns * _LEGEND_WIDTH // (max(map(len, labels)) + _LEGEND_HANDLE_WIDTH))
    row_count = math.ceil(len(labels) / min(max_columns, 4 * figure_columns))
    return math.ceil(len(labels) / row_count)


def set_category_labels(ax: Axes, names: Sequence[str]) -> None:
    """Label the vertical axis with a row for each name, from the top. The figure grows to fit them."""
    ax.set_yticks(range(len(names)), [escape_label(name, 22) for name in names])
    ax.set_ylim(len(names) - 0.5, -0.5)
    if isinstance(ax.figure, Figure):
        ax.figure.set_figheight(max(ax.figure.get_figheight(), _INCHES_PER_CATEGORY * (len(names) + 5)))


def draw_reference_line(ax: Axes, level: float, label: str) -> None:
    """Draw a dotted horizontal line."""
    ax.axhline(level, color=REFERENCE_COLOUR, linestyle=":", linewidth=1.2, label=label, zorder=1)


def _format_tick(value: float, uses_powers: bool) -> str:
    if not uses_powers or value == 1:
        return f"{value:,g}"
    mantissa, exponent = f"{value:.1e}".split("e")
    power = f"10{format_superscript(int(exponent))}"
    return power if mantissa == "1.0" else f"{float(mantissa):g}·{power}"


class RenderedFigure(NamedTuple):
    """The contents of a figure's two files."""

    svg: bytes
    pdf: bytes


def render_figure(picture: AnyPicture) -> RenderedFigure:
    """Render a figure without the user's matplotlib settings. With usetex, for example, names would be LaTeX."""
    with matplotlib.style.context(["default", _RC_PARAMS]), ignore_warnings(UserWarning, "Glyph .* missing"):
        figure = build_figure(picture)
        svg = io.BytesIO()
        pdf = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return RenderedFigure(svg.getvalue(), pdf.getvalue())


def build_figure(picture: AnyPicture) -> Figure:
    """Draw a picture, and fix its layout so that it is not computed again for each format."""
    figure = _draw_grid(picture) if isinstance(picture, PanelGrid) else _draw_picture(picture)
    for text in figure.findobj(Text):
        text.set_fontfeatures(["-liga"])  # a ligature needs a second font subset in the PDF
    if layout_engine := figure.get_layout_engine():
        layout_engine.execute(figure)
    figure.set_layout_engine(None)
    return figure


def _draw_picture(picture: Picture) -> Figure:
    figure = Figure((_COLUMN_WIDTH, _PICTURE_HEIGHT), layout="compressed")  # "constrained" can clip equal axes' titles
    ax = figure.subplots()
    picture.draw(ax)
    extra_height = _TITLE_LINE_HEIGHT * (_set_title(ax, picture.title, _COLUMN_WIDTH) - 1)
    if legend := ax.get_legend():
        extra_height += legend.get_window_extent().height / figure.dpi
    figure.set_figheight(figure.get_figheight() + extra_height)
    return figure


def _draw_grid(grid: PanelGrid) -> Figure:
    """Draw the panels in rows. An axis label that they all share is written only along the edge of the grid."""
    panel_count = len(grid.panels)
    column_count = 2 if panel_count in (2, 4) else 3
    row_count = math.ceil(panel_count / column_count)
    figure = Figure((_TEXT_WIDTH, row_count * _PANEL_HEIGHTS[column_count]), layout="constrained")
    grid_spec = figure.add_gridspec(row_count, column_count)
    axes = [figure.add_subplot(grid_spec[index]) for index in range(panel_count)]
    title_line_count = 1
    for ax, panel in zip(axes, grid.panels, strict=True):
        panel.draw(ax)
        title_line_count = max(title_line_count, _set_title(ax, panel.title, _TEXT_WIDTH / column_count))
        if legend := ax.get_legend():
            legend.remove()

    shares_xlabel = len({ax.get_xlabel() for ax in axes}) == 1
    shares_ylabel = len({ax.get_ylabel() for ax in axes}) == 1
    for index, ax in enumerate(axes):
        if shares_xlabel and index + column_count < panel_count:
            ax.set_xlabel("")
        if shares_ylabel and index % column_count:
            ax.set_ylabel("")

    extra_height = _TITLE_LINE_HEIGHT * (1 + row_count * (title_line_count - 1))
    figure.suptitle(escape_label(grid.title, round(_TITLE_CHARACTERS_PER_INCH * _TEXT_WIDTH)), size=9.5)
    if entries := _collect_legend_entries(axes):
        legend_columns = _count_legend_columns(entries, figure_columns=2)
        legend = figure.legend(
            entries.values(), entries, loc="outside lower center", ncols=legend_columns, **_LEGEND_STYLE
        )
        extra_height += legend.get_window_extent().height / figure.dpi
    figure.set_figheight(figure.get_figheight() + extra_height)
    return figure


def _set_title(ax: Axes, title: str, width: float) -> int:
    """Set a title that is wrapped to `width` inches, never at an equals sign, and return its line count."""
    line_length = round(_TITLE_CHARACTERS_PER_INCH * width)
    unbroken = title.replace(" = ", f"{_NO_BREAK_SPACE}={_NO_BREAK_SPACE}")
    lines = textwrap.wrap(unbroken, line_length, max_lines=3, placeholder="…")
    ax.set_title("\n".join(escape_label(line.replace(_NO_BREAK_SPACE, " "), line_length) for line in lines))
    return len(lines)
