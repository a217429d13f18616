"""Draws a document for a terminal. Every string passes through `printable`, so no name is read as an escape."""

import io
import shutil
from collections.abc import Iterable, Iterator

import rich.table
import rich.text
from rich.box import Box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments

from halfstep.findings import Finding, counted, listed
from halfstep.progress import printable
from halfstep.report.command_line import CommandLine
from halfstep.report.commands import document_of
from halfstep.report.document import Block, Code, Document, Paragraph, Section, Table, Text, shown_in
from halfstep.report.selection import MOST_IN_FULL
from halfstep.report.sentences import split_advice
from halfstep.results import Result

_MAX_WIDTH = 120
_PIPE_WIDTH = 100
_NODES_SHOWN = 5
_RULE_UNDER_HEADER = Box("\n".join(["    ", "    ", " -- ", *["    "] * 5]), ascii=True)
_COLOURS = {"good": "green", "doubt": "yellow", "bad": "red"}


def terminal_text(result: Result, line: CommandLine | None = None, verbose: bool = False) -> str:
    return render(document_of(result, line, verbose))


def render(document: Document) -> str:
    """The opening, the findings and the blocks, a blank line apart. Coloured if standard output is a terminal."""
    page = io.StringIO()
    width = min(shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns, _MAX_WIDTH)
    console = Console(file=page, width=width, force_terminal=Console().is_terminal, highlight=False)
    console.print(Group(*_opening(document)), crop=False)
    for block in (*map(_finding, document.findings), *_blocks(document.blocks), *_held_back(document)):
        console.line()
        console.print(block, crop=False)
    return "".join(line.rstrip() + "\n" for line in page.getvalue().splitlines())


def _opening(document: Document) -> Iterator[RenderableType]:
    yield from (_text(verdict, "bold") for verdict in document.verdicts)
    yield from map(_text, document.written)
    if step := document.next_step:
        yield _text(f"Next, {step.purpose}:")
        yield from (_unwrapped(f"  {command}") for command in step.commands)


def _held_back(document: Document) -> Iterator[RenderableType]:
    if not (count := len(document.held_back)):
        return
    if document.has_passed and len(document.findings) < MOST_IN_FULL:
        yield _text(f"--verbose adds {counted(count, 'note')}, with no bearing on the verdict.", "dim")
    else:
        codes = ", ".join(dict.fromkeys(each.code for each in document.held_back))
        yield _text(
            f"--verbose adds {counted(count, 'more finding')}{f': {codes}' * (not document.has_passed)}.", "dim"
        )


def _blocks(blocks: Iterable[Block]) -> Iterator[RenderableType]:
    for block in shown_in("terminal", blocks):
        match block:
            case Section():
                yield from _blocks(block.blocks)
            case Table():
                yield _table(block)
            case Paragraph():
                yield Group(*map(_text, block.shown("terminal")))
            case Code():
                yield _unwrapped(block.line)


def _table(table: Table) -> RenderableType:
    grid = rich.table.Table(
        box=_RULE_UNDER_HEADER, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False, header_style="dim"
    )
    columns = table.columns("terminal")
    for column in columns:
        grid.add_column(_text(column.header), justify="right" if column.is_numeric else "left", overflow="fold")
    for row in zip(*(column.cells for column in columns), strict=True):
        cells = (cell if isinstance(cell, Text) else Text("") for cell in row)
        grid.add_row(*(_text(cell.content, _COLOURS.get(cell.tone, "")) for cell in cells))
    notes = (Padding.indent(_text(note), 2) for note in table.footnotes)
    return Group(_text(table.caption), Padding.indent(grid, 2), *notes)


def _finding(finding: Finding) -> RenderableType:
    advice, code = split_advice(finding.advice)
    nodes = [_text(f"Nodes: {listed(finding.nodes, _NODES_SHOWN)}", "dim")] if finding.nodes else []
    details = [*nodes, *([_text(advice)] if advice else [])]
    return Group(
        _text(f"{finding.code}: ", "yellow") + _text(finding.message, "default"),
        *(Padding.indent(each, 2) for each in details),
        *([_unwrapped(f"    {code}")] if code else []),
    )


def _text(content: str, style: str = "") -> rich.text.Text:
    """A `Text`, as rich would read a string as markup."""
    return rich.text.Text(printable(content), style)


def _unwrapped(line: str) -> RenderableType:
    return Segments([Segment(f"{printable(line)}\n")])
