"""CSV and TSV files whose cells hold text, and so may hold separators, quotes and line breaks."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from halfstep.data.tables import Row, as_number, cells_of, separator_of
from halfstep.errors import DataError

_SEPARATORS = "\t,;|"
_PREAMBLE_LINES = 10
_LABEL_HEADING = re.compile(r"(true|gt)?(labels?|class(es)?|category|target|y|digit|groundtruth)(id|idx|index|name)?")
_SAMPLE_HEADING = re.compile(r"(image|img|sample|row)?(id|index|file|filename|path)")


class Sheet(NamedTuple):
    header: tuple[str, ...] | None
    rows: Sequence[Row]
    """All of one width."""
    separator: str | None

    @property
    def width(self) -> int:
        return len(self.rows[0].cells)

    def column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows]

    def with_decimal_points(self, cells: Sequence[str]) -> Sequence[str]:
        """A spreadsheet that separates cells with semicolons writes 2.5 as 2,5."""
        pointed = [cell.replace(",", ".") for cell in cells]
        are_numbers = all(not cell or as_number(cell) is not None for cell in pointed)
        return pointed if self.separator == ";" and are_numbers else cells


def heading_key(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def is_label_heading(cell: str) -> bool:
    return bool(_LABEL_HEADING.fullmatch(heading_key(cell)))


def is_sample_heading(cell: str) -> bool:
    return bool(_SAMPLE_HEADING.fullmatch(heading_key(cell)))


def read_sheet(text: str, path: Path, is_header: Callable[[Sequence[str]], bool]) -> Sheet:
    """Titles above the header, empty rows and columns, repeats of the header and `#` comments are left out."""
    lines = text.split("\n")
    if found := find_header(lines, is_header):
        start, separator = found
    else:
        marks = "\t" if path.suffix.lower() == ".tsv" else _SEPARATORS
        start, separator = int(lines[0].startswith("sep=")), separator_of(lines, marks)
    rows = _rows(lines, start, separator, path)
    if separator:
        rows = [row for row in rows if len(row.cells) > 1 or not row.cells[0].startswith("#") or row is rows[0]]
    if not rows:
        return Sheet(None, [], separator)
    width = len(rows[0].cells) if found else Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    if long := next((row for row in rows if any(row.cells[width:])), None):
        raise DataError(
            f"{path}, line {long.line}, has more columns than the others. Put text that holds {separator!r} in quotes."
        )
    rows = [Row(row.line, (*row.cells, *[""] * width)[:width]) for row in rows]
    used = [column for column in range(width) if any(row.cells[column] for row in rows)]
    rows = [Row(row.line, tuple(row.cells[column] for column in used)) for row in rows]
    header = rows[0].cells if found else None
    return Sheet(header, [row for row in rows if row.cells != header], separator)


def find_header(lines: Sequence[str], is_header: Callable[[Sequence[str]], bool]) -> tuple[int, str | None] | None:
    """Its place, and its separator. A header of one cell must come first, as it could be a text like any other."""
    filled = [place for place, line in enumerate(lines[: 10 * _PREAMBLE_LINES]) if line.strip()][:_PREAMBLE_LINES]
    for place in filled:
        for separator in _SEPARATORS:
            cells = cells_of(lines[place], separator)
            below = [separator in line for line in lines[place + 1 :][:_PREAMBLE_LINES] if line.strip()]
            fits = place == filled[0] or (sum(map(bool, cells)) > 1 and 2 * sum(below) > len(below))
            if len(cells) > 1 and fits and is_header(cells):
                return place, separator
    return (filled[0], None) if filled and is_header([lines[filled[0]].strip().strip('"')]) else None


def _rows(lines: Sequence[str], start: int, separator: str | None, path: Path) -> list[Row]:
    """Many TSV files, such as GLUE's, use quotes only as part of their text, and so do lists of one column."""
    numbered = enumerate(lines[start:], start=start + 1)
    plain = _filled([Row(number, tuple(line.split(separator or "\n"))) for number, line in numbered])
    is_even = separator == "\t" and len({len(row.cells) for row in plain}) == 1
    try:
        quoted = _filled(_quoted_rows(lines, start, separator or "\0", path))
    except DataError:
        if separator in ("\t", None):
            return plain
        raise
    return plain if is_even and len(quoted) != len(plain) else quoted


def _quoted_rows(lines: Sequence[str], start: int, separator: str, path: Path) -> list[Row]:
    ended = (f"{line.rstrip(' ')}\n" for line in lines[start:])
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = [], start + 1
    limit = csv.field_size_limit(2**31 - 1)
    try:
        for cells in reader:
            rows.append(Row(line, tuple(cells)))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}, has a stray quote ({error}). Put the cell in quotes, and double those inside it."
        ) from error
    finally:
        csv.field_size_limit(limit)
    return rows


def _filled(rows: Sequence[Row]) -> list[Row]:
    stripped = (Row(row.line, tuple(cell.strip() for cell in row.cells)) for row in rows)
    return [row for row in stripped if any(row.cells)]
