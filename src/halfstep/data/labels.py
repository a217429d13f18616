"""Labels from arrays, class folders, tables and JSON, and the check that they fit a classifier."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from halfstep.data.arrays import Array
from halfstep.data.folders import ARRAY_SUFFIXES, IMAGE_SUFFIXES, FileIndex, with_suffix
from halfstep.data.sheets import is_label_heading, is_sample_heading
from halfstep.data.tables import Row, as_index, numbers_rows, numbers_rows_out_of_order, parse_table, plain_number
from halfstep.errors import DataError
from halfstep.overwrites import FilePath

LabelsLike: TypeAlias = FilePath | ArrayLike | Iterable[object]
"""A path, or a label for each sample."""
Label = Callable[[int], Any]
"""A class index, an array or `Annotations`. For a user's own score, anything."""

_PREAMBLE_ROWS = 10


class Labels(NamedTuple):
    of: Label
    classes: tuple[str, ...] | None = None


class Cell(NamedTuple):
    """A label, and where it is written."""

    file: FilePath
    line: int
    value: Any


LabelSource = Callable[[int, Sequence[str] | None], Labels]
"""From the number of samples, and each one's file where they have files."""


def label_key(names: Iterable[str]) -> str | None:
    return next((name for name in names if name.lower() in ("labels", "label")), None)


def labels_of_array(array: Array, count: int, origin: str, as_written: bool) -> Labels:
    label = labels_in_array(array, count, origin, as_written)
    if as_written or not isinstance(label(0), str):
        return Labels(label)
    return class_labels([Cell(origin, index + 1, label(index)) for index in range(count)])


def labels_in_array(array: Array, count: int, origin: str, as_written: bool) -> Label:
    """Class indices, also from a column or one-hot rows, or else names. Other labels (masks, targets) stay arrays."""
    if not array.shape:
        array = array[...].reshape(1)
    check_count(array.shape[0], count, origin)
    if as_written:
        return lambda index: _as_written(array[index], origin)
    if array.dtype.kind in "OSTU" and math.prod(array.shape) == count:
        names = [_as_written(each, origin) for each in array[...].reshape(count)]
        if all(isinstance(name, str | int) for name in names):
            return list(map(str, names)).__getitem__
    if array.dtype.kind not in "biuf":
        raise DataError(f"The labels in {origin} have type {array.dtype}. Save them as class indices or names.")
    indices = []
    for row in range(count) if any(size != 1 for size in array.shape[1:]) else ():
        value = array[row]
        if value.ndim != 1 or np.count_nonzero(value) != 1 or value.max() != 1:
            return lambda index: array[index]
        indices.append(value.argmax())
    values = np.array(indices) if indices else array[...].reshape(count)
    if not (np.isfinite(values) & (values == np.rint(values))).all():
        return lambda index: np.asarray(values[index])
    return values.astype(np.int64).item


def _as_written(value: object, origin: str) -> object:
    value = value.item() if isinstance(value, np.generic) else value
    try:
        return (
            value.decode() if isinstance(value, bytes) else plain_number(value) if isinstance(value, float) else value
        )
    except UnicodeDecodeError as error:
        raise DataError(f"The labels in {origin} are bytes that are not UTF-8. Save them as strings.") from error


def labels_from_folders(files: Sequence[str]) -> Labels | None:
    """None unless every file lies in a sub-folder, and there are several of those or one that is a number."""
    if not all("/" in file for file in files):
        return None
    folders = [file.partition("/")[0] for file in files]
    return _indexed(folders) if len(set(folders)) > 1 or as_index(folders[0]) is not None else None


def labels_in_table(text: str, path: Path) -> LabelSource:
    return partial(_labels_in_rows, parse_table(text), path)


def labels_in_json_table(content: Mapping[str, object] | Sequence[object], path: Path) -> LabelSource:
    return partial(_labels_in_rows, _json_rows(content), path)


def _labels_in_rows(rows: Sequence[Row], path: Path, count: int, files: Sequence[str] | None) -> Labels:
    cells = _label_cells(rows, count, files, path)
    labels = class_labels(cells)
    check_count(len(cells), count, str(path))
    return labels


def class_labels(cells: Sequence[Cell]) -> Labels:
    """From a column of indices, or of names."""
    texts = ["" if cell.value is None else str(cell.value) for cell in cells]
    numeric = 2 * sum(as_index(text) is not None for text in texts) >= len(texts)
    for cell, text in zip(cells, texts, strict=True):
        is_name = not (numeric or re.fullmatch(r"[-+0-9.,]*", text) or isinstance(cell.value, list | dict))
        if not is_name and as_index(text) is None:
            raise DataError(f"{cell.file}, line {cell.line}: '{text}' is not a class index. Mend or remove the line.")
    return _indexed(_spelled_alike(texts))


def check_class_labels(
    labels: np.ndarray, predictions: np.ndarray, class_count: int, classes: Sequence[str] | None = None
) -> None:
    """Refuse labels that cannot be this model's, given its top-1 `predictions` and `Dataset.classes`."""
    if classes is not None and len(classes) != class_count:
        raise DataError(
            f"The labels name {len(classes)} classes but the model has {class_count}, so their indices are unknown. "
            "Name the classes by index, or give --labels with a list of 'file index' lines."
        )
    lowest, highest = int(labels.min()), int(labels.max())
    hits, shifted_hits = (int((predictions == labels - shift).sum()) for shift in (0, 1))
    matches_when_shifted = len(labels) >= 20 and shifted_hits > max(len(labels) / 2, 4 * hits)
    if lowest >= 1 and (highest == class_count or matches_when_shifted):
        raise DataError(
            f"The labels run from {lowest} to {highest} and seem to be counted from 1, but the model's classes "
            "are counted from 0. Subtract 1 from every label."
        )
    if lowest < 0 or highest >= class_count:
        raise DataError(
            f"The labels run from {lowest} to {highest}, but the model's classes are 0 to {class_count - 1}. "
            "Check that they belong to this model."
        )


def _json_rows(content: Mapping[str, object] | Sequence[object]) -> list[Row]:
    """A list of labels, pairs or records, or a mapping from file to label, as a table."""
    entries: list[Any] = list(content.items() if isinstance(content, Mapping) else content)
    if entries and all(isinstance(entry, Mapping) for entry in entries):
        entries = [list(entries[0]), *([entry.get(key, "") for key in entries[0]] for entry in entries)]
    return [
        Row(number, tuple(map(str, entry)) if isinstance(entry, list | tuple) else (str(entry),))
        for number, entry in enumerate(entries, start=1)
    ]


def _spelled_alike(names: Sequence[str]) -> list[str]:
    """`Cat` and `cat` are one class, under its commonest spelling."""
    keys = {name: " ".join(unicodedata.normalize("NFKC", name).casefold().split()) for name in set(names)}
    spellings = {keys[name]: name for name, _ in reversed(Counter(names).most_common())}
    return [spellings[keys[name]] for name in names]


def _indexed(cells: Sequence[str]) -> Labels:
    """Numbers are indices. Names are numbered in sorted order, as PyTorch and Keras number class folders."""
    indices = [as_index(cell) for cell in cells]
    if None not in indices:
        return Labels(indices.__getitem__)
    classes = {name: index for index, name in enumerate(sorted(set(cells)))}
    return Labels(lambda sample: classes[cells[sample]], tuple(classes))


def check_count(labels: int, samples: int, origin: str) -> None:
    if labels != samples:
        raise DataError(
            f"There are {labels} labels in {origin}, but {samples} samples. Give one label for each sample."
        )


def _label_cells(rows: Sequence[Row], count: int, files: Sequence[str] | None, path: Path) -> list[Cell]:
    """Each sample's label: by file name where the table has names, and otherwise in order.

    The table may have titles, a header and other columns.
    """
    header, rows = _split_header([_with_whole_file_name(row) for row in rows if row.cells])
    if not rows:
        raise DataError(f"{path} holds no labels. Write one line for each sample.")
    index = FileIndex(files or ())
    name_column = _name_column(rows, index, header) if files else None
    if name_column is not None:
        assert files
        named = [(_cell(row, name_column), Cell(path, row.line, row.cells)) for row in rows]
        rows = [Row(cell.line, cell.value) for cell in cells_by_file(files, named, path)]
    elif header is None:
        rows = _without_titles(rows)
        if len(rows) == 1 and count > 1:
            rows = [Row(rows[0].line, (cell,)) for cell in rows[0].cells]
    column = _label_column(rows, header, name_column, path)
    if header and name_column is None:
        _check_order(rows, header, path)
    return [Cell(path, row.line, _cell(row, column)) for row in rows]


def _check_order(rows: Sequence[Row], header: Row, path: Path) -> None:
    """Sorting a sheet by label shuffles its row numbers, and so does shuffling the samples along with it."""
    for column, heading in enumerate(header.cells):
        numbers = [as_index(_cell(row, column)) for row in rows] if is_sample_heading(heading) else []
        if numbers_rows_out_of_order(numbers, len(rows)):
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


def _split_header(rows: Sequence[Row]) -> tuple[Row | None, Sequence[Row]]:
    """The header is the last row that names a label or sample column. It may be repeated further down."""
    width = max((len(row.cells) for row in rows[-_PREAMBLE_ROWS:]), default=0)
    for position in reversed(range(min(len(rows), _PREAMBLE_ROWS))):
        header = rows[position]
        has_data = any(as_index(cell) is not None or _is_file_name(cell) for cell in header.cells)
        fits = len(header.cells) == width or not header.spaced
        if fits and not has_data and any(is_label_heading(cell) or is_sample_heading(cell) for cell in header.cells):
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
    columns = [column for column in range(width) if not (header and is_label_heading(_cell(header, column)))]
    for column in columns:
        if 2 * sum(_is_file_name(_cell(row, column)) for row in rows) > len(rows):
            return column
    found = {column: len({index.find(_cell(row, column)) for row in rows} - {None}) for column in columns}
    return max(found, key=found.__getitem__) if width > 1 and any(found.values()) else None


def cells_by_file(files: Sequence[str], named: Iterable[tuple[str, Cell]], path: FilePath) -> list[Cell]:
    """Those of files that are not in the folder are passed over, so one list serves any part of a data set."""
    index = FileIndex(files)
    by_file: dict[str, Cell] = {}
    for name, cell in named:
        if file := index.find(name):
            earlier = by_file.setdefault(file, cell)
            if earlier is not cell and repr(earlier.value) != repr(cell.value):
                raise DataError(f"{path} labels {file} twice, on lines {earlier.line} and {cell.line}. Remove one.")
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
        return column == 0 and numbers_rows([as_index(_cell(row, column)) for row in rows])

    if header:
        columns = [column for column, cell in enumerate(header.cells) if is_label_heading(cell)] or [
            column
            for column, cell in enumerate(header.cells)
            if cell and column != name_column and not is_sample_heading(cell)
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
