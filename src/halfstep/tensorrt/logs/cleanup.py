"""Undoes what terminals, forums and spreadsheets do to text.

A log gains colours, quoting and other loggers' prefixes, and its line breaks move. A table gains quotes, decimal commas
and separators between thousands.
"""

import re
from typing import NamedTuple

from halfstep.data.tables import cells_of, separator_of
from halfstep.errors import DataError
from halfstep.tensorrt.logs.typed_figures import figure_named

_LONGEST_LINE = 20_000
_DECORATION = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\*\*|`")
_ENDLESS_NUMBER = re.compile(r"\d{60,}")
"""No figure is this long, and patterns would take hours over some."""
_STAMP = re.compile(r"\[\d\d/\d\d/\d{4}-[\d:]+\]")
_LEVEL = r"\[(?:TRT|TensorRT|[VIWEF])\]:? ?"
_QUOTING = re.compile(r"(?:\s*(?:>|[*\u2022-] ))*\s*")
_PREFIX = re.compile(rf"(?:[^&]{{0,90}}?(?:{_STAMP.pattern} ?|(?={_LEVEL})))?(?:{_LEVEL}|(?:WARNING|INFO|ERROR): )*")
_REST_OF_STATISTICS = re.compile(r"(?:min|max|mean|median|percentile|ms|[\d.e%()=,\s-])+")
_NUMERIC_CELL = re.compile(r"(?P<number>[0-9]{1,3}(?:[ .,'\u202f][0-9]{3})*(?:[.,][0-9]+)?|[0-9]+[.,][0-9]+) ?[a-z%]*")
_CLEARLY_DECIMAL = r"^(?:0|[0-9]{{4,}}|.*[^0-9{0}][0-9]{{3}})[{0}][0-9]+$|[{0}](?:[0-9]{{1,2}}|[0-9]{{4,}})$"
"""With a mark filled in: a number in which that mark cannot lie between thousands."""
_LONE_NUMBER = re.compile(r"[0-9]{1,3}(,[0-9]{3})*\.[0-9]+( ?[a-z]+)?")


class Line(NamedTuple):
    prefix: str
    """The logger's, if there is one."""
    text: str

    @property
    def is_error(self) -> bool:
        return bool(re.search(r"\[[EF]\]|ERROR: \[TRT\]|RT\] ERROR:", self.prefix))


def pasted_lines(text: str) -> list[Line]:
    """A log's lines, without the empty ones."""
    lines: list[Line] = []
    for raw in _ENDLESS_NUMBER.sub("?", _DECORATION.sub("", text)).replace("\xa0", " ").split("\n"):
        starts = [0, *(stamp.start() for stamp in list(_STAMP.finditer(raw))[1:])]
        for start, end in zip(starts, [*starts[1:], len(raw)], strict=True):
            line = _split(raw[start:end][:_LONGEST_LINE])
            if lines and ": min =" in lines[-1].text and not line.prefix and _REST_OF_STATISTICS.fullmatch(line.text):
                lines[-1] = lines[-1]._replace(text=f"{lines[-1].text} {line.text}"[:_LONGEST_LINE])
            elif line.text:
                lines.append(line)
    return lines


def _split(raw: str) -> Line:
    raw = _QUOTING.sub("", raw, count=1)
    text = _PREFIX.sub("", raw, count=1)
    return Line(raw[: len(raw) - len(text)], text.strip())


def plain_table(path: str, text: str) -> str:
    """The text with plain numbers, and with any names of figures at the start of their rows."""
    lines = text.split("\n")
    if not (mark := _separator(lines)):
        return text
    rows = [cells_of(line, mark) for line in lines]
    numbers = [found["number"] for row in rows for cell in row if (found := _NUMERIC_CELL.fullmatch(cell))]
    decimal = _decimal_mark(path, numbers, mark)

    def plain(cell: str) -> str:
        if not (found := _NUMERIC_CELL.fullmatch(cell)):
            return cell
        return re.sub(f"[^0-9{decimal}]", "", found["number"]).replace(",", ".") + cell[found.end("number") :]

    return "\n".join(mark.join(map(plain, _name_first(row))) for row in rows)


def figures_in_table(text: str) -> set[str]:
    """The kinds of figure that have a cell to themselves."""
    return set(filter(None, map(figure_named, re.split(r"[\n\t;|,]", text))))


def _separator(lines: list[str]) -> str | None:
    """One column of numbers such as 1,052.5 counts as a table of tabs, where it cannot be two columns."""
    lines = [line.strip() for line in lines if line.strip()]
    numeric = [line for line in lines if line[0].isdigit()]
    if all(map(_LONE_NUMBER.fullmatch, numeric)) and any(re.search(r"^[^,]*$|,0", line) for line in numeric):
        return "\t"
    return separator_of(lines)


def _decimal_mark(path: str, numbers: list[str], separator: str) -> str:
    clear = [mark for mark in ".," if any(re.search(_CLEARLY_DECIMAL.format(mark), each) for each in numbers)]
    with_comma = next((each for each in numbers if "," in each), None)
    if len(clear) == 1 or with_comma is None:
        return clear[0] if clear else "."
    if not clear and separator == ";":  # Spreadsheets separate by semicolons where the comma is the decimal mark.
        return ","
    raise DataError(f"{path}: the comma in {with_comma!r:.40} may mark decimals or thousands. Write numbers as 1234.5.")


def _name_first(row: list[str]) -> list[str]:
    names = [cell for cell in row if figure_named(cell)]
    is_late = len(names) == 1 and any(map(_NUMERIC_CELL.fullmatch, row[: row.index(names[0])]))
    return [*names, *(cell for cell in row if cell != names[0])] if is_late else row
