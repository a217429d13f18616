"""Draws a document as one HTML file. Each string is escaped, and the page runs no other script and fetches nothing."""

import base64
import hashlib
import re
from dataclasses import replace
from importlib.resources import files

from markupsafe import Markup

import halfstep
from halfstep.files import write_text
from halfstep.overwrites import FilePath
from halfstep.progress import printable
from halfstep.report.commands import document_of
from halfstep.report.document import Block, Document, Section, Table, shown_in
from halfstep.report.selection import command_of
from halfstep.report.sentences import split_advice
from halfstep.results import Result

_LEADING_NUMBER = re.compile(r"<?([-+]?\d[\d.]*(?:e[-+]\d+)?)")
_BEYOND_ALL_NUMBERS = 1e30


def write_report(result: Result, path: FilePath | None) -> None:
    if path is not None:
        write_text(path, render(document_of(result), command_of(result)))


def render(document: Document, command: str) -> str:
    import jinja2

    folder = files(__package__)
    template, style, script = ((folder / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_visible, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(shown_in=shown_in, split_advice=split_advice, sort_key=_sort_key, type=type)
    return environment.from_string(template).render(
        command=command,
        document=document,
        sections=[_as_section(block) for block in shown_in("html", document.blocks)],
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=halfstep.__version__,
    )


def _as_section(block: Block) -> Section:
    """A block outside any section gets a panel of its own, which a table's caption names."""
    if isinstance(block, Table):
        return Section(block.caption, [replace(block, caption="")])
    return block if isinstance(block, Section) else Section("", [block])


def _sort_key(cell: str) -> float:
    """In a column of numbers, words such as `ruined` and `not finite` count as the largest."""
    number = _LEADING_NUMBER.match(cell.replace(",", ""))
    return float(number[1]) if number else _BEYOND_ALL_NUMBERS


def _visible(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
