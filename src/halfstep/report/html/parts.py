"""What a page is made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

TONES = {
    **dict.fromkeys(["faster", "better", "same", "met"], "good"),
    **dict.fromkeys(["undecided", "unproven"], "doubt"),
    **dict.fromkeys(["slower", "worse", "missed"], "bad"),
}


class Cell(NamedTuple):
    content: str = ""
    order: float | None = None
    """What a numeric column sorts by."""
    style: str = ""
    hint: str = ""


class Row(NamedTuple):
    cells: Sequence[Cell]
    style: str = ""


@dataclass(frozen=True)
class Table:
    """A header that starts with ">" is over numbers."""

    headers: Sequence[str]
    rows: Sequence[Row]

    @property
    def used(self) -> list[int]:
        return [column for column in range(len(self.headers)) if any(row.cells[column].content for row in self.rows)]


class Figure(NamedTuple):
    chart: Markup
    title: str = ""
    caption: str = ""
    legend: Sequence[tuple[str, str]] = ()
    """Each entry's style and label."""


class Tile(NamedTuple):
    label: str
    value: str
    detail: str = ""
    tone: str = ""


@dataclass(frozen=True)
class Section:
    title: str
    lead: str = ""
    figures: Sequence[Figure] = ()
    cards: Sequence[Figure] = ()
    table: Table | None = None
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Page:
    command: str
    context: str
    verdicts: Sequence[str]
    tone: str
    tiles: Sequence[Tile]
    sections: Sequence[Section]


def badge(word: str | None) -> Cell:
    return Cell(word or "", style=f"badge {TONES.get(word or '', word or '')}")
