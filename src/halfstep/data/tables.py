"""Splits text into rows and cells, whatever separates them."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

_SEPARATORS = "\t;|,"
_SAMPLED_LINES = 200


class Row(NamedTuple):
    line: int
    cells: tuple[str, ...]
    spaced: bool = False
    """Whether it was split at white space, which may have cut a name in two."""


def separator_of(lines: Sequence[str], marks: str = _SEPARATORS) -> str | None:
    """Of the marks that split most lines, the first that gives most of them one number of cells."""
    lines = [line for line in lines if line.strip()][:_SAMPLED_LINES]
    widths = {mark: Counter(n for line in lines if (n := len(cells_of(line, mark))) > 1) for mark in marks}
    common = [mark for mark in marks if 2 * widths[mark].total() > len(lines)]
    regular = [mark for mark in common if 2 * max(widths[mark].values()) > len(lines)]
    return max(regular, key=lambda mark: widths[mark].total(), default=next(iter(common), None))


def cells_of(line: str, separator: str | None) -> list[str]:
    """Without their quotes and spaces. With no separator, white space is one."""
    if separator is None:
        line, separator = " ".join(line.split()), " "
    cells = line.split(separator)
    if line and line.count('"') % 2 == 0:
        with suppress(csv.Error):  # It has a limit on a cell's length.
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [_unquoted(cell.strip()) for cell in cells]


def parse_table(text: str) -> list[Row]:
    """The rows of a list, without blank lines and `#` comments. Titles and headers are the caller's to tell."""
    numbered = enumerate(text.split("\n"), start=1)
    lines = {number: line for number, line in numbered if line.strip() and not re.match(r"\s*#(?![,;\t])|sep=", line)}
    has_drive_letters = any(re.match(r'"?[A-Za-z]:[\\/]', line) for line in lines.values())
    separator = separator_of(list(lines.values()), "\t;,|" if has_drive_letters else "\t;,|:")
    rows = []
    for number, line in lines.items():
        cells = cells_of(line, separator)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(number, tuple(cells), separator is None))
    return rows


def _unquoted(cell: str) -> str:
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell


def numbers_rows(numbers: Sequence[object]) -> bool:
    """Whether they count up from 0 or from 1."""
    return list(numbers) in _countings(len(numbers))


def numbers_rows_out_of_order(numbers: Sequence[object], count: int) -> bool:
    return any(set(numbers) == set(each) and list(numbers) != each for each in _countings(count))


def _countings(count: int) -> tuple[list[int], list[int]]:
    return list(range(count)), list(range(1, count + 1))


def as_number(cell: str) -> int | float | None:
    """Whole numbers are integers. Digits with a leading zero are a code, and no number."""
    if not re.fullmatch(r"[+-]?((0|[1-9][0-9]{0,30})(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?", cell):
        return None
    return int(cell) if cell.lstrip("+-").isdigit() else plain_number(float(cell))


def plain_number(number: float) -> int | float:
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def as_index(cell: str) -> int | None:
    """Spreadsheets and `numpy.savetxt` write 7 as 7.0, 7,0 or 7.000000e+00."""
    if not re.fullmatch(r"[+-]?[0-9]{1,18}([.,][0-9]*)?([eE]\+?[0-9])?", re.sub(r"([eE]\+)0", r"\1", cell)):
        return None
    number = float(cell.replace(",", "."))
    return int(number) if number.is_integer() and abs(number) < 2**53 else None
