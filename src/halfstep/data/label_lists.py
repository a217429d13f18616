"""Finds the labels in a table, which may have titles, a header, file names and other columns."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from halfstep.data.folders import ARRAY_SUFFIXES, IMAGE_SUFFIXES, FileIndex, with_suffix
from halfstep.data.tables import Row
from halfstep.errors import DataError

_LABEL_HEADING = re.compile(r"(true|gt)?(labels?|class(es)?|category|target|y|digit|groundtruth)(id|idx|index|name)?")
_SAMPLE_HEADING = re.compile(r"(image|img|sample|row)?(id|index|file|filename|path)", re.I)
_PREAMBLE_ROWS = 10


def as_index(cell: str) -> int | None:
    """Spreadsheets and `numpy.savetxt` write 7 as 7.0, 7,0 or 7.000000e+00."""
    if not re.fullmatch(r"[+-]?[0-9]{1,18}([.,][0-9]*)?([eE]\+?[0-9])?", re.sub(r"([eE]\+)0", r"\1", cell)):
        return None
    number = float(cell.replace(",", "."))
    return int(number) if number.is_integer() and abs(number) < 2**53 else None


def labels_in_table(rows: Sequence[Row], count: int, files: Sequence[str] | None, path: Path) -> list[str]:
    """Each sample's label: by file name where the table has names, and otherwise in order."""
    header, rows = _split_header([_with_whole_file_name(row) for row in rows if row.cells])
    if not rows:
        raise DataError(f"{path} holds no labels. Write one line for each sample.")
    index = FileIndex(files or ())
    name_column = _name_column(rows, index, header) if files else None
    if name_column is not None:
        assert files
        rows = _rows_of(files, rows, index, name_column, path)
    elif header is None:
        rows = _without_titles(rows)
        if len(rows) == 1 and count > 1:
            rows = [Row(rows[0].line, (cell,)) for cell in rows[0].cells]
    column = _label_column(rows, header, name_column, path)
    if header and name_column is None:
        _check_order(rows, header, path)
    cells = [_cell(row, column) for row in rows]
    numeric = 2 * sum(as_index(cell) is not None for cell in cells) >= len(cells)
    for row, cell in zip(rows, cells, strict=True):
        if not cell or (as_index(cell) is None and (numeric or re.fullmatch(r"[-+0-9.,]+", cell))):
            raise DataError(f"{path}, line {row.line}: '{cell}' is not a class index. Mend or remove the line.")
    return cells


def _check_order(rows: Sequence[Row], header: Row, path: Path) -> None:
    """Sorting a sheet by label shuffles its row numbers, and so does shuffling the samples along with it."""
    for column, heading in enumerate(header.cells):
        numbers = [as_index(_cell(row, column)) for row in rows] if _is_sample_heading(heading) else []
        for in_order in (list(range(len(rows))), list(range(1, len(rows) + 1))):
            if numbers != in_order and set(numbers) == set(in_order):
                raise DataError(
                    f"{path} numbers the samples in column '{heading}', but not in order, so either the numbers or "
                    "the lines may give the samples' order. Sort it by that column, or remove the column."
                )


def _cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _is_file_name(cell: str) -> bool:
    return bool(with_suffix([cell], IMAGE_SUFFIXES | ARRAY_SUFFIXES))


def _with_whole_file_name(row: Row) -> Row:
    """`my cat.jpg 3` was split at every space."""
    if row.spaced and len(row.cells) > 2 and _is_file_name(row.cells[-2]) and as_index(row.cells[0]) is None:
        return Row(row.line, (" ".join(row.cells[:-1]), row.cells[-1]))
    return row


def _is_label_heading(cell: str) -> bool:
    return bool(_LABEL_HEADING.fullmatch(re.sub(r"[\W_]", "", cell.lower())))


def _is_sample_heading(cell: str) -> bool:
    return bool(_SAMPLE_HEADING.fullmatch(re.sub(r"[\W_]", "", cell)))


def _split_header(rows: Sequence[Row]) -> tuple[Row | None, Sequence[Row]]:
    """The header is the last row that names a label or sample column. It may be repeated further down."""
    width = max((len(row.cells) for row in rows[-_PREAMBLE_ROWS:]), default=0)
    for position in reversed(range(min(len(rows), _PREAMBLE_ROWS))):
        header = rows[position]
        has_data = any(as_index(cell) is not None or _is_file_name(cell) for cell in header.cells)
        fits = len(header.cells) == width or not header.spaced
        if fits and not has_data and any(_is_label_heading(cell) or _is_sample_heading(cell) for cell in header.cells):
            above = [row for row in rows[:position] if _kinds(row) == _kinds(rows[-1]) and any(_kinds(row))]
            return header, [*above, *(row for row in rows[position:] if row.cells != header.cells)]
    return None, rows


def _kinds(row: Row) -> tuple[bool, ...]:
    return tuple(as_index(cell) is not None for cell in row.cells)


def _without_titles(rows: Sequence[Row]) -> Sequence[Row]:
    """Drop leading rows that have words where most rows have numbers."""
    usual = Counter(map(_kinds, reversed(rows))).most_common(1)[0][0]
    first = 0
    while any(usual) and _kinds(rows[first]) != usual and not all(_kinds(rows[first])):
        first += 1
    return rows[first:]


def _name_column(rows: Sequence[Row], index: FileIndex, header: Row | None) -> int | None:
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    columns = [column for column in range(width) if not (header and _is_label_heading(_cell(header, column)))]
    for column in columns:
        if 2 * sum(_is_file_name(_cell(row, column)) for row in rows) > len(rows):
            return column
    found = {column: len({index.find(_cell(row, column)) for row in rows} - {None}) for column in columns}
    return max(found, key=found.__getitem__) if width > 1 and any(found.values()) else None


def _rows_of(files: Sequence[str], rows: Sequence[Row], index: FileIndex, column: int, path: Path) -> list[Row]:
    """Rows for files that are not in the folder are passed over, so one list serves any part of a data set."""
    by_file: dict[str, Row] = {}
    for row in rows:
        if file := index.find(_cell(row, column)):
            earlier = by_file.setdefault(file, row)
            if earlier.cells != row.cells:
                raise DataError(f"{path} labels {file} twice, on lines {earlier.line} and {row.line}. Remove one.")
    if missing := [file for file in files if file not in by_file]:
        raise DataError(
            f"{path} has labels for {len(files) - len(missing)} of the {len(files)} samples, and none for "
            f"{missing[0]}. Give one label for each file."
        )
    return [by_file[file] for file in files]


def _label_column(rows: Sequence[Row], header: Row | None, name_column: int | None, path: Path) -> int:
    def numeric(column: int) -> bool:
        return 2 * sum(as_index(_cell(row, column)) is not None for row in rows) > len(rows)

    def numbers_the_rows(column: int) -> bool:
        numbers = [as_index(_cell(row, column)) for row in rows]
        return column == 0 and numbers in (list(range(len(rows))), list(range(1, len(rows) + 1)))

    if header:
        columns = [column for column, cell in enumerate(header.cells) if _is_label_heading(cell)] or [
            column
            for column, cell in enumerate(header.cells)
            if cell and column != name_column and not _is_sample_heading(cell)
        ]
    else:
        width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
        if long := [row for row in rows if len(row.cells) > width]:
            raise DataError(f"{path}, line {long[0].line}, has more columns than the others. Give one label a line.")
        columns = [column for column in range(width) if column != name_column]
        columns = [column for column in columns if not numbers_the_rows(column)] or columns
    columns = [column for column in columns if numeric(column)] or columns
    if len(columns) != 1 or _is_file_name(_cell(rows[0], columns[0])):
        raise DataError(
            f"Cannot tell which column of {path} holds the labels in '{' '.join(rows[0].cells)[:80]}'. "
            "Add a header line in which just that column is named 'label'."
        )
    return columns[0]
