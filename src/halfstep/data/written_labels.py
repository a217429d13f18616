"""Labels for a user's own score, which gets them as they were written: numbers, text, arrays or any objects."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from halfstep.data.folders import ARRAY_SUFFIXES, IMAGE_SUFFIXES, FileIndex, with_suffix
from halfstep.data.labels import Cell, Labels, LabelSource, cells_by_file, check_count
from halfstep.data.sheets import Sheet, find_header, heading_key, is_label_heading, is_sample_heading, read_sheet
from halfstep.data.tables import as_number, numbers_rows_out_of_order
from halfstep.errors import DataError

_LABEL_KEYS = ("transcript", "transcription", "text", "sentence", "reference", "answer", "answers", "caption", "value")
_FILE_KEY = re.compile(r"(audio|wav|utt|utterance|image|img)?(id|file|filename|filepath|path|name)|audio|wav|image|utt")
_AFTER_NAME = re.compile(r"\s*[,;|\t]\s*|\s+")
_SPOILED_NUMBER = re.compile(r"#N/A|#[A-Z/0]+[!?]|[+-]?\d{1,3}([,.\xa0\u202f']\d{3})+([.,]\d+)?")
"""A spreadsheet's error, or its marks between thousands."""
_MOST_WORDS_IN_A_NAME = 6
_SAMPLE_SUFFIXES = IMAGE_SUFFIXES | ARRAY_SUFFIXES | {".wav", ".flac", ".mp3", ".ogg"}

_Entry = tuple[str | None, Cell]
"""A label, after the name of its sample if it has one."""


def typed_column(cells: Sequence[Cell]) -> list[Any]:
    """Numbers if every cell is one, and otherwise text throughout."""
    texts = ["" if cell.value is None else str(cell.value) for cell in cells]
    numbers = list(map(as_number, texts))
    others = [(cell, text) for cell, text, number in zip(cells, texts, numbers, strict=True) if text and number is None]
    spoiled = [(cell, text) for cell, text in others if _SPOILED_NUMBER.fullmatch(text)]
    if spoiled and len(others) < len(cells) and all(re.fullmatch(r"#\S+|[-+\d,.'\s]+", text) for _, text in others):
        cell, text = spoiled[0]
        raise DataError(
            f"{cell.file}, line {cell.line}: '{text}' is not a plain number, as the other labels are. Write it as in "
            "1234.5, or give the labels as JSON strings if they are text."
        )
    if others:
        return list(texts)
    return complete([cell._replace(value=number) for cell, number in zip(cells, numbers, strict=True)])


def complete(cells: Sequence[Cell]) -> list[Any]:
    if empty := next((cell for cell in cells if cell.value is None), None):
        raise DataError(f"{empty.file}, line {empty.line}, has no label. Mend or remove the line.")
    return [cell.value for cell in cells]


def labels_in_text(texts: Mapping[Path, str], origin: Path) -> LabelSource:
    """Sheets, or lists that have a label on each line, perhaps after its file's name."""

    def labels(count: int, files: Sequence[str] | None) -> Labels:
        index = FileIndex(files or ())
        entries = [entry for path, text in texts.items() for entry in _in_text(text, path, index)]
        return Labels(typed_column(_matched(entries, count, files, origin)).__getitem__)

    return labels


def labels_in_json(records: Sequence[tuple[int, Any]], path: Path) -> LabelSource:
    """Labels, pairs of a file and its label, or objects that have those under usual keys."""

    def labels(count: int, files: Sequence[str] | None) -> Labels:
        entries = _in_json(records, path, FileIndex(files or ()))
        return Labels(complete(_matched(entries, count, files, path)).__getitem__)

    return labels


def labels_by_name(named: Mapping[Any, Any], origin: Path | str) -> LabelSource:
    entries: list[_Entry] = [(str(name), Cell(origin, n, named[name])) for n, name in enumerate(named, start=1)]
    return lambda count, files: Labels(complete(_matched(entries, count, files, origin)).__getitem__)


def _matched(entries: Sequence[_Entry], count: int, files: Sequence[str] | None, origin: Path | str) -> list[Cell]:
    named = [(name, cell) for name, cell in entries if name is not None]
    if files and named:
        return cells_by_file(files, named, origin)
    check_count(len(entries), count, str(origin))
    if numbers_rows_out_of_order([as_number(name) for name, _ in named], count):
        raise DataError(f"{origin} numbers the samples, but not in order. Sort it by those numbers, or remove them.")
    return [cell for _, cell in entries]


def _in_text(text: str, path: Path, index: FileIndex) -> list[_Entry]:
    lines = text.split("\n")
    if path.suffix.lower() in (".csv", ".tsv") or find_header(lines, _is_plainly_a_header):
        return _in_sheet(read_sheet(text, path, _is_header), path, index)
    filled = {number: line.strip() for number, line in enumerate(lines, start=1) if line.strip()}
    split = {number: _name_and_label(line, index) for number, line in filled.items()}
    names = {found[0] for found in split.values() if found and found[1]}
    are_ids = any(re.search(r"\d\D|\D\d|\.", name) for name in names)  # A sentence may start as 1.wav or a.wav do.
    if are_ids or 2 * len(names) > min(len(filled), len(index)) > 0:
        return [(found[0], Cell(path, number, found[1])) for number, found in split.items() if found]
    has_words = any(as_number(line) is None and not line.startswith("#") for line in filled.values())
    return [(None, Cell(path, number, line)) for number, line in filled.items() if has_words or line[0] != "#"]


def _name_and_label(line: str, index: FileIndex) -> tuple[str, str] | None:
    """Kaldi writes a name alone where nothing is said."""
    for _, gap in zip(range(_MOST_WORDS_IN_A_NAME), _AFTER_NAME.finditer(f"{line} "), strict=False):
        name = line[: gap.start()]
        if index.find(name) or (gap.start() < len(line) and with_suffix([name], _SAMPLE_SUFFIXES) and " " not in name):
            return name, line[gap.end() :]
    return None


def _is_header(cells: Sequence[str]) -> bool:
    is_known = any(is_label_heading(cell) or heading_key(cell) in _LABEL_KEYS or _names_files(cell) for cell in cells)
    return is_known and not any(as_number(cell) is not None or "." in cell or len(cell.split()) > 3 for cell in cells)


def _is_plainly_a_header(cells: Sequence[str]) -> bool:
    """In a plain list, `answer` or `well, name it` is likelier to be a label."""
    if len(cells) == 1:
        return heading_key(cells[0]) in ("label", "labels")
    return _is_header(cells) and sum(_is_header([cell]) for cell in cells) > 1


def _names_files(heading: str) -> bool:
    return is_sample_heading(heading) or bool(_FILE_KEY.fullmatch(heading_key(heading)))


def _in_sheet(sheet: Sheet, path: Path, index: FileIndex) -> list[_Entry]:
    if not sheet.rows:
        return []
    columns = [sheet.column(column) for column in range(sheet.width)]
    name, label = _columns(sheet.header or [""] * sheet.width, columns, index)
    if label is None:
        raise DataError(
            f"Cannot tell which column of {path} holds the labels in '{' | '.join(sheet.rows[0].cells)[:80]}'. "
            "Add a header line in which just that column is named 'label'."
        )
    cells = zip(sheet.rows, sheet.with_decimal_points(columns[label]), strict=True)
    return [(None if name is None else row.cells[name], Cell(path, row.line, cell)) for row, cell in cells]


def _in_json(records: Sequence[tuple[int, Any]], path: Path, index: FileIndex) -> list[_Entry]:
    values = [value for _, value in records]
    names: list[Any] = [None] * len(values)
    if values and all(isinstance(value, Mapping) for value in values):
        keys = list(dict.fromkeys(key for value in values for key in value))
        columns = [[value.get(key) for value in values] for key in keys]
        name, label = _columns(keys, columns, index)
        names = names if name is None else list(map(str, columns[name]))
        values = values if label is None or (name is None and not is_label_heading(keys[label])) else columns[label]
    elif all(isinstance(each, list) and len(each) == 2 for each in values) and any(
        index.find(a) for a, _ in values if isinstance(a, str)
    ):
        names, values = [str(name) for name, _ in values], [label for _, label in values]
    return [(name, Cell(path, line, value)) for name, (line, _), value in zip(names, records, values, strict=True)]


def _columns(
    header: Sequence[str], columns: Sequence[Sequence[Any]], index: FileIndex
) -> tuple[int | None, int | None]:
    """The column that names the samples, and the labels' own, as far as they can be told."""
    keys, places = list(map(heading_key, header)), range(len(header))
    headed = [place for place in places if keys[place] in ("label", "labels")]
    headed = headed or [place for place in places if is_label_heading(header[place])]
    headed = headed or [keys.index(key) for key in _LABEL_KEYS if key in keys][:1]
    others = [place for place in places if place not in headed] if len(header) > 1 else []
    found = {place: len({index.find(str(cell)) for cell in columns[place]} - {None}) for place in others}
    name = max(found, key=found.__getitem__) if any(found.values()) else None
    name = next((place for place in others if _names_files(header[place])), None) if name is None else name
    left = headed or [place for place in places if place != name and not _names_files(header[place])]
    if len(left) > 1 and not keys[0] and [as_number(str(cell)) for cell in columns[0]] == [*range(len(columns[0]))]:
        left = [place for place in left if place]  # As pandas numbers its rows.
    return name, left[0] if len(left) == 1 else None
