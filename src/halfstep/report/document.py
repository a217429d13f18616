"""What a report is made of. A result becomes a document once, and the terminal and HTML renderers each draw it.

Every string is plain text, which a renderer escapes. A part that has `only` set is left out of the other medium.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from markupsafe import Markup

from halfstep.findings import Finding

Medium = Literal["terminal", "html"]
Drawing = Callable[[], Markup]
"""Makes an SVG, once a page needs it."""

TONES = {
    **dict.fromkeys(["faster", "better", "same", "met"], "good"),
    **dict.fromkeys(["undecided", "unproven"], "doubt"),
    **dict.fromkeys(["slower", "worse", "missed"], "bad"),
}


class Text(NamedTuple):
    """A cell or a line that needs more than a string."""

    content: str
    style: str = ""
    """Classes in the page's style sheet."""
    tone: str = ""
    """`good`, `doubt`, `bad` or a precision, each of which has a colour."""
    hint: str = ""
    """A tooltip."""
    only: Medium | None = None


Cell = str | Text | Drawing


class Column(NamedTuple):
    header: str
    is_numeric: bool
    cells: Sequence[Text | Drawing]


@dataclass(frozen=True)
class Table:
    """A header that starts with ">" is over numbers. Rows may be short."""

    caption: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    _: KW_ONLY
    footnotes: Sequence[str] = ()
    only: Medium | None = None

    def columns(self, medium: Medium) -> list[Column]:
        """Without those that are empty in this medium."""
        columns = []
        for index, header in enumerate(self.headers):
            given = (row[index] if index < len(row) else "" for row in self.rows)
            cells = [cell if callable(cell) else _text_in(medium, cell) for cell in given]
            if any(callable(cell) or cell.content for cell in cells):
                columns.append(Column(header.removeprefix(">"), header.startswith(">"), cells))
        return columns


@dataclass(frozen=True)
class Paragraph:
    lines: Sequence[str | Text]
    only: Medium | None = None

    def shown(self, medium: Medium) -> list[str]:
        return [content for line in self.lines if (content := _text_in(medium, line).content)]


@dataclass(frozen=True)
class Code:
    """A line to paste, which is never wrapped."""

    line: str
    only: Medium | None = None


@dataclass(frozen=True)
class Chart:
    draw: Drawing
    title: str = ""
    caption: str = ""
    legend: Sequence[tuple[str, str]] = ()
    """Each entry's style and label."""
    only: Medium = "html"


@dataclass(frozen=True)
class Section:
    """Blocks that share a panel on a page. A terminal shows the blocks without the title and the lead."""

    title: str
    blocks: Sequence["Block"]
    lead: str = ""
    _: KW_ONLY
    side_by_side: bool = False
    only: Medium | None = None


Block = Table | Paragraph | Code | Chart | Section


class Tile(NamedTuple):
    """A headline figure."""

    label: str
    value: str
    detail: str = ""
    tone: str = ""


class Step(NamedTuple):
    purpose: str
    """It follows the word "Next", as in "to run it"."""
    commands: Sequence[str]


@dataclass(frozen=True)
class Document:
    """Only a page shows the context, the tone and the tiles, which stand around the verdicts."""

    verdicts: Sequence[str]
    blocks: Sequence[Block]
    _: KW_ONLY
    context: str = ""
    tone: str = ""
    tiles: Sequence[Tile] = ()
    written: Sequence[str] = ()
    """What the command wrote, and in which precision. Like the next step, it is for a terminal alone."""
    next_step: Step | None = None
    findings: Sequence[Finding] = ()
    held_back: Sequence[Finding] = ()
    """The findings that a terminal only counts, and that a page folds away."""
    has_passed: bool = False


def shown_in(medium: Medium, blocks: Iterable[Block]) -> list[Block]:
    return [block for block in blocks if block.only in (None, medium)]


def badge(verdict: str | None) -> Text:
    return Text(verdict or "", "badge", TONES.get(verdict or "", ""))


def worst_tone(verdicts: Iterable[str | None]) -> str:
    tones = {TONES[verdict] for verdict in verdicts if verdict}
    return next((tone for tone in ("bad", "doubt", "good") if tone in tones), "")


def _text_in(medium: Medium, text: str | Text) -> Text:
    if isinstance(text, str):
        return Text(text)
    return text if text.only in (None, medium) else Text("")
