"""Pieces of a terminal report. Every string passes through `text`, so no name is read as markup or an escape."""

import io
import shutil
from collections.abc import Iterable, Sequence

from rich.box import Box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from halfstep.findings import Finding
from halfstep.progress import printable
from halfstep.report.sentences import split_advice

_MAX_WIDTH = 120
_PIPE_WIDTH = 100
_NODES_SHOWN = 5
_RULE_UNDER_HEADER = Box("\n".join(["    ", "    ", " -- ", *["    "] * 5]), ascii=True)
_COLOURS = {
    **dict.fromkeys(["faster", "better", "same", "met"], "green"),
    **dict.fromkeys(["undecided", "unproven"], "yellow"),
    **dict.fromkeys(["slower", "worse", "missed"], "red"),
}


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def headline(sentences: Iterable[str]) -> RenderableType:
    return Group(*(text(sentence, "bold") for sentence in sentences))


def verdict(word: str | None) -> Text:
    return text(word or "", _COLOURS.get(word or "", ""))


def table(caption: str, headers: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> RenderableType:
    """A header that starts with ">" is set to the right. Rows may be short, and empty columns are left out."""
    cells = [[*row, *[""] * (len(headers) - len(row))] for row in rows]
    used = [column for column in range(len(headers)) if any(row[column] for row in cells)]
    grid = Table(box=_RULE_UNDER_HEADER, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False, header_style="dim")
    for header in (headers[column] for column in used):
        numeric = header.startswith(">")
        grid.add_column(text(header.lstrip(">")), justify="right" if numeric else "left", overflow="fold")
    for row in cells:
        grid.add_row(*(cell if isinstance(cell := row[column], Text) else text(cell) for column in used))
    return Group(text(caption), Padding.indent(grid, 2))


def finding_block(finding: Finding) -> RenderableType:
    advice, code = split_advice(finding.advice)
    lines = [text(advice)]
    if finding.nodes:
        more = len(finding.nodes) - _NODES_SHOWN
        names = ", ".join(finding.nodes[:_NODES_SHOWN]) + (f" and {more} more" if more > 0 else "")
        lines.insert(0, text(f"Nodes: {names}", "dim"))
    return Group(
        text(f"{finding.code}: ", "yellow") + text(finding.message, "default"),
        Padding.indent(Group(*lines), 2),
        Segments([Segment(f"    {printable(code)}\n")] if code else []),  # Wrapping would break it when pasted.
    )


def render(blocks: Iterable[RenderableType]) -> str:
    """The blocks with a blank line between them, coloured if standard output is a terminal."""
    page = io.StringIO()
    width = min(shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns, _MAX_WIDTH)
    console = Console(file=page, width=width, force_terminal=Console().is_terminal, highlight=False)
    for index, block in enumerate(blocks):
        if index:
            console.line()
        console.print(block, crop=False)
    return "".join(line.rstrip() + "\n" for line in page.getvalue().splitlines())
