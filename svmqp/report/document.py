"""The document model: the blocks of every printed solution, report and worked example.

A string is plain text, which each renderer in `svmqp.report.render` escapes for its format.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from svmqp.utils.tables import Table

if TYPE_CHECKING:  # printing a solution must not import matplotlib
    from matplotlib.axes import Axes


class Bold(str):
    """A table cell that is set in bold, such as the best value of its row."""

    __slots__ = ()


class MathText(str):
    """Text with formulas between dollar signs, in Unicode notation: `The slack $ξᵢ$ is at least $0$.`

    A formula is typeset and not escaped, so it must never contain text from a user's data.
    """

    __slots__ = ()

    def split_spans(self) -> Iterator[tuple[str, bool]]:
        """Yield each non-empty span, and whether it is a formula."""
        for index, span in enumerate(self.split("$")):
            if span:
                yield span, index % 2 == 1


@dataclass(frozen=True)
class Heading:
    """The heading of a section.

    Parameters
    ----------
    text : str
        Plain text.
    level : int, default=2
        2 for a section and 3 for a subsection. The document's title has level 1.

    Examples
    --------
    >>> from svmqp.report.document import Heading
    >>> from svmqp.report.render.markdown import render_markdown
    >>> render_markdown([Heading("Sparsity")])
    '## Sparsity'
    """

    text: str
    level: int = 2


@dataclass(frozen=True)
class Bullets:
    """An unordered list."""

    items: Sequence[str]
    name: str = ""
    """If given, the list is also written to text/NAME.tex."""


@dataclass(frozen=True)
class Equations:
    """Displayed formulas, in the notation of `MathText` without the dollar signs."""

    title: str
    lines: Sequence[tuple[str, str]]
    """The label of each line, such as "subject to", and its formula."""
    name: str = ""
    """The formulas are also written to tables/NAME.tex."""


@dataclass(frozen=True, eq=False)
class Picture:
    """A figure with one pair of axes, as wide as one column of a two-column paper."""

    name: str
    """The stem of its file names."""
    title: str
    draw: Callable[[Axes], object]


@dataclass(frozen=True, eq=False)
class PanelGrid:
    """A figure of two or more panels with one legend, as wide as the text of a two-column paper."""

    name: str
    """The stem of its file names."""
    title: str
    panels: Sequence[Picture]


type AnyPicture = Picture | PanelGrid


@dataclass(frozen=True)
class Gallery:
    """Figures that share a caption."""

    pictures: Sequence[AnyPicture]
    caption: str


@dataclass(frozen=True)
class InteractiveChart:
    """A chart that only the HTML page shows."""

    data: Mapping[str, Any]
    """The JSON that render/chart.js reads."""


@dataclass(frozen=True)
class Fold:
    """Blocks that are collapsed until the reader clicks on `summary`."""

    summary: str
    blocks: Sequence[Block]


type Block = Heading | Bullets | Equations | Gallery | InteractiveChart | Fold | Table | str


def flatten_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield the blocks in reading order, with each `Fold` replaced by its contents."""
    for block in blocks:
        if isinstance(block, Fold):
            yield from flatten_blocks(block.blocks)
        else:
            yield block


def list_pictures(blocks: Iterable[Block]) -> list[AnyPicture]:
    """Return the figures of every `Gallery`, in reading order."""
    return [picture for block in flatten_blocks(blocks) if isinstance(block, Gallery) for picture in block.pictures]
