"""Reads text files as people save them: any line ending, a BOM, UTF-16 or UTF-32, and tables with any separator."""

import codecs
import csv
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from halfstep.errors import DataError, HalfstepError
from halfstep.overwrites import note_read

Failure = type[HalfstepError]

_BOMS = (  # UTF-32 comes first, as its little-endian mark begins with UTF-16's.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_SEPARATORS = "\t;,|:"
_SNIFFED_LINES = 200
_SNIFFED_BYTES = 1 << 16
_CODE_FENCE = re.compile(r"(?m)^```\w*[ \t]*$")

LFS_POINTER = b"version https://git-lfs"


class Row(NamedTuple):
    line: int
    cells: tuple[str, ...]
    spaced: bool = False
    """Whether it was split at white space, which may have cut a name in two."""


def read_bytes(path: str | os.PathLike[str], failure: Failure = DataError, limit: int = -1) -> bytes:
    with _opened(path, failure) as file:
        return file.read(limit)


def read_text(path: str | os.PathLike[str], failure: Failure = DataError) -> str:
    """The file's text, with every line ending made "\\n". Problems are raised as `failure`."""
    with _opened(path, failure) as file:
        start = file.read(_SNIFFED_BYTES)
        is_binary = b"\0" in start and _encoding(start).startswith("utf-8")
        return decode_text(start if is_binary else start + file.read(), path, failure)


def decode_text(content: bytes, path: str | os.PathLike[str], failure: Failure = DataError) -> str:
    """Markdown's code fences, which come along when a file is copied from a web page, become blank lines."""
    encoding = _encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise failure(f"{path} is cut or is not valid {encoding.upper()} text. Save it as UTF-8.") from error
        text = content.decode("cp1252", errors="replace")  # What Windows calls ANSI.
    if "\0" in text:
        raise failure(f"{path} is not a text file. Check the path, or save it as UTF-8.")
    text = re.sub(r"\r\r?\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a")
    return _CODE_FENCE.sub("", text) if "```" in text else text


def read_json(path: str | os.PathLike[str], failure: Failure = DataError) -> Any:
    return parse_json(read_text(path, failure), path, failure)


def parse_json(text: str, path: str | os.PathLike[str], failure: Failure = DataError) -> Any:
    """A key with two values is refused, as one of them would be lost without a word."""

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries = dict(pairs)
        for key, value in pairs if len(entries) < len(pairs) else ():
            if entries[key] is not value and entries[key] != value:
                raise failure(f"{path} gives {key!r:.80} twice, with different values. Remove one.")
        return entries

    try:
        return json.loads(text, object_pairs_hook=as_object)
    except (ValueError, RecursionError) as error:
        raise failure(f"{path} is not valid JSON: {error}. Mend it or write it again.") from error


def parse_table(text: str, path: str | os.PathLike[str], failure: Failure = DataError) -> list[Row]:
    """Rows of trimmed cells, without blank lines and `#` comments. Titles and headers are the caller's to tell."""
    numbered = enumerate(text.split("\n"), start=1)
    lines = [(number, line) for number, line in numbered if line.strip() and not re.match(r"\s*#(?![,;\t])|sep=", line)]
    try:
        separator = _separator([line for _, line in lines[:_SNIFFED_LINES]])
        rows = [Row(number, _split(line, separator), separator == " ") for number, line in lines]
    except csv.Error as error:
        raise failure(f"{path} is not a table: {error}. Save it as CSV.") from error
    return [row for row in rows if row.cells]


@contextmanager
def _opened(path: str | os.PathLike[str], failure: Failure) -> Iterator[BinaryIO]:
    note_read(path)
    try:
        with Path(path).open("rb") as file:
            if file.peek().startswith(LFS_POINTER):
                raise failure(f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")
            yield file
    except OSError as error:
        raise failure(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


def _encoding(content: bytes) -> str:
    for mark, encoding in _BOMS:
        if content.startswith(mark):
            return encoding
    even, odd = content[0:400:2], content[1:400:2]
    if odd.count(0) > len(odd) / 2 and 0 not in even:
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and 0 not in odd:
        return "utf-16-be"
    return "utf-8"


def _separator(lines: list[str]) -> str:
    """The mark that splits most lines into one number of cells, or a space if none splits half of them."""

    def agreeing_lines(separator: str) -> int:
        widths = Counter(len(next(csv.reader([line], delimiter=separator))) for line in lines)
        return max((count for width, count in widths.items() if width > 1), default=0)

    best = max(_SEPARATORS, key=agreeing_lines)
    drive_letters = best == ":" and any(re.match(r'"?[A-Za-z]:[\\/]', line) for line in lines)
    return best if 2 * agreeing_lines(best) > len(lines) and not drive_letters else " "


def _split(line: str, separator: str) -> tuple[str, ...]:
    if separator == " ":
        line = " ".join(line.split())
    cells = [_trim(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    return tuple(cells)


def _trim(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell
