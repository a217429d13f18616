"""Texts, and any labels that come with them, from lines, tables, JSON, folders and Python."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

from halfstep.data.folders import in_order, with_suffix
from halfstep.data.sheets import Sheet, heading_key, is_label_heading, is_sample_heading, read_sheet
from halfstep.data.tables import as_index, as_number, numbers_rows
from halfstep.errors import DataError
from halfstep.text import parse_json, parse_json_lines, read_text, read_verbatim, without_fences

_SHEETS = frozenset({".csv", ".tsv"})
JSON_LINES = frozenset({".jsonl", ".ndjson"})
TEXT_SUFFIXES = frozenset({".txt", ".text"}) | _SHEETS | JSON_LINES

_PAIRS = (
    *((f"{name}{a}", f"{name}{b}") for name in ("text", "sentence", "question") for a, b in ("12", "ab")),
    ("text", "textpair"),
    ("1string", "2string"),
    ("premise", "hypothesis"),
    *(("question", other) for other in ("sentence", "context", "passage")),
    *(("query", other) for other in ("passage", "document")),
)
_USUAL = ("text", "sentence")
_OTHERS = "texts sentences review content comment commenttext tweet message body prompt input utterance".split()  # noqa: SIM905
_TEXT_HEADINGS = frozenset({*_USUAL, *_OTHERS, *(name for pair in _PAIRS for name in pair)})
_OTHER_LABELS = ("goldlabel", "sentiment", "intent", "isduplicate", "quality")


@dataclass(frozen=True)
class Text:
    file: str
    line: int
    parts: tuple[str, ...]
    """One text, or a pair."""
    label: object = None
    """Its cell of the label column, or its value in JSON."""
    is_whole_file: bool = False
    first_token: int = 0
    """Where a window of running text begins."""
    padding: tuple[int, int] = (0, 0)
    """In a sample, how many positions before and after its tokens only fill the input."""

    @property
    def name(self) -> str:
        return f"{self.file}:{self.line}" + f"+{self.first_token}" * bool(self.first_token)


def is_text(item: object) -> TypeGuard[Sequence[str]]:
    """A string, or a pair of them."""
    if isinstance(item, tuple | list):
        return len(item) == 2 and all(isinstance(part, str) for part in item)
    return isinstance(item, str)


def is_json(file: str) -> bool:
    return bool(with_suffix([file], JSON_LINES | {".json"}))


def texts_in_list(items: Iterable[object], file: str = "text") -> list[Text]:
    texts = []
    for number, item in enumerate(items, start=1):
        if not is_text(item):
            raise DataError(f"{file}:{number} is {item!r:.40}. Among texts, give only strings or pairs of them.")
        texts.append(Text(file, number, (str(item),) if isinstance(item, str) else tuple(item)))
    return texts


def texts_in_file(path: Path, name: str, whole: bool) -> list[Text]:
    """A plain file is one text if `whole`, and otherwise has one on each line."""
    if is_json(name):
        return _in_json(path, name)
    text = without_fences(verbatim := read_verbatim(path))
    has_header = "\t" in (first := text.lstrip().partition("\n")[0]) and _is_header(first.split("\t"))
    if path.suffix.lower() in _SHEETS or has_header:  # Excel saves a sheet with tabs as .txt.
        return _in_sheet(read_sheet(text, path, _is_header), path, name)
    if whole:
        return [Text(name, 1, (verbatim,), is_whole_file=True)]
    lines = enumerate(map(str.strip, text.split("\n")), start=1)
    return [Text(name, number, (line,)) for number, line in lines if line]


def texts_in_folder(folder: Path, files: Sequence[str], running: bool) -> list[Text]:
    """Each plain file is one text, and each row of a table is one."""
    chosen = in_order(with_suffix(files, TEXT_SUFFIXES))
    texts = [text for file in chosen for text in texts_in_file(folder / file, file, whole=True)]
    if running:
        return texts
    return [Text(text.file, 1, (text.parts[0].strip(),), None, True) if text.is_whole_file else text for text in texts]


def _is_header(cells: Sequence[str]) -> bool:
    """A row of data may have a cell such as `review` too, but then also a number or a sentence."""
    keys = [heading_key(cell) for cell in cells]
    is_known = any(key in _TEXT_HEADINGS for key in keys) or (len(cells) > 1 and any(map(is_label_heading, cells)))
    return is_known and not any(as_number(cell) is not None or len(cell.split()) > 4 for cell in cells)


def _in_json(path: Path, name: str) -> list[Text]:
    text = read_text(path)
    is_list = re.match(r"\s*\[" if path.suffix.lower() == ".json" else r"\s*\[\s*\{", text)
    records = list(enumerate(parse_json(text, path), start=1)) if is_list else parse_json_lines(text, path)
    if not records or not isinstance(records[0][1], Mapping):
        plain = texts_in_list((record for _, record in records), name)
        return [Text(name, line, text.parts) for (line, _), text in zip(records, plain, strict=True)]
    keys = list(dict.fromkeys(key for _, record in records if isinstance(record, Mapping) for key in record))
    columns, label = _named_columns(keys, [isinstance(records[0][1].get(key), str) for key in keys], path)
    texts = []
    for line, record in records:
        parts = [record.get(keys[column]) if isinstance(record, Mapping) else None for column in columns]
        if lacking := [keys[column] for column, part in zip(columns, parts, strict=True) if not isinstance(part, str)]:
            raise DataError(f"{path}, line {line}, has no text under '{lacking[0]}'. Mend or remove the line.")
        texts.append(Text(name, line, tuple(map(str, parts)), None if label is None else record.get(keys[label])))
    return texts


def _in_sheet(sheet: Sheet, path: Path, name: str) -> list[Text]:
    if not sheet.rows:
        return []
    if not (has_header := sheet.header is not None):
        sheet = _without_unknown_header(sheet)
    cells = [sheet.column(column) for column in range(sheet.width)]
    has_words = [2 * sum(bool(cell) and as_number(cell) is None for cell in column) > len(column) for column in cells]
    columns, label = _named_columns(sheet.header, has_words, path) if sheet.header else _unnamed(cells, has_words, path)
    if not all(any(cells[column]) if has_header else has_words[column] for column in columns):
        raise _unclear(path, sheet.rows[0].cells)
    labels = [None] * len(sheet.rows) if label is None else sheet.with_decimal_points(cells[label])
    return [
        Text(name, row.line, tuple(row.cells[column] for column in columns), cell or None)
        for row, cell in zip(sheet.rows, labels, strict=True)
    ]


def _without_unknown_header(sheet: Sheet) -> Sheet:
    """A first row is a header if it has a word where all the others have numbers."""
    columns = (sheet.column(column) for column in range(sheet.width))
    kinds = ([as_number(cell) is not None for cell in column] for column in columns)
    if len(sheet.rows) > 1 and any(not first and all(others) for first, *others in kinds):
        return sheet._replace(rows=sheet.rows[1:])
    return sheet


def _named_columns(header: Sequence[str], has_words: Sequence[bool], path: Path) -> tuple[list[int], int | None]:
    """The text's columns, and the label's."""
    keys = [heading_key(heading) for heading in header]
    labels = [column for column, heading in enumerate(header) if is_label_heading(heading)]
    labels = labels or [column for column, key in enumerate(keys) if key in _OTHER_LABELS]
    labels.sort(key=lambda column: (has_words[column], keys[column] != "label"))
    label = next(iter(labels), None)
    if pair := next((pair for pair in _PAIRS if set(pair) <= set(keys)), None):
        return [keys.index(key) for key in pair], label
    free = [column for column, heading in enumerate(header) if column not in labels and not is_sample_heading(heading)]
    columns = [column for column in free if keys[column] in _USUAL]
    columns = columns or [column for column in free if keys[column] in _TEXT_HEADINGS]
    columns = columns or [column for column in free if has_words[column]]
    if len(columns) != 1:
        raise _unclear(path, header)
    return columns, label


def _unnamed(cells: Sequence[Sequence[str]], has_words: Sequence[bool], path: Path) -> tuple[list[int], int | None]:
    """Texts have spaces in them, and labels do not."""
    if len(cells) == 1:
        return [0], None
    worded = [column for column in range(len(cells)) if has_words[column]]
    spaced = [column for column in worded if 2 * sum(" " in cell for cell in cells[column]) > len(cells[column])]
    columns = spaced or worded
    others = [column for column in range(len(cells)) if column not in columns and not _names_the_rows(cells[column])]
    repeats = any(2 * len(set(cells[column])) <= len(cells[column]) for column in columns)
    if not columns or len(columns) > (2 if spaced and not repeats else 1) or len(others) > 1:
        raise _unclear(path, [column[0] for column in cells])
    return columns, next(iter(others), None)


def _names_the_rows(cells: Sequence[str]) -> bool:
    return len(cells) > 3 and numbers_rows([as_index(re.sub(r"^\D+", "", cell)) for cell in cells])


def _unclear(path: Path, cells: Sequence[str]) -> DataError:
    return DataError(
        f"Cannot tell which column of {path} holds the text in '{' | '.join(cells)[:80]}'. In a header, name it "
        "'text', or a pair 'text1' and 'text2', and name any labels 'label'."
    )
