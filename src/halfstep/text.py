"""Reads text and JSON files: UTF-8, unless a byte-order mark says otherwise, with any line ending."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from halfstep.errors import DataError, HalfstepError
from halfstep.overwrites import note_read

Failure = type[HalfstepError]

_MARKED_ENCODINGS = {  # UTF-32 comes first, as its little-endian mark begins with UTF-16's.
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_CHUNK = 1 << 16
_CODE_FENCE = re.compile(r"(?m)^```\w*[ \t]*$")

LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: str | os.PathLike[str], failure: Failure = DataError, limit: int = -1) -> bytes:
    with _opened(path, failure) as file:
        return file.read(limit)


def read_text(path: str | os.PathLike[str], failure: Failure = DataError) -> str:
    """The file's text, with every line ending made "\\n". Problems are raised as `failure`."""
    return without_fences(read_verbatim(path, failure))


def read_verbatim(path: str | os.PathLike[str], failure: Failure = DataError) -> str:
    """For prose, in which a code fence is part of the text."""
    with _opened(path, failure) as file:
        return _text_of(file, path, failure)


def decode_text(content: bytes, path: str | os.PathLike[str], failure: Failure = DataError) -> str:
    return without_fences(_text_of(io.BufferedReader(io.BytesIO(content)), path, failure))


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


def parse_json_lines(text: str, path: str | os.PathLike[str]) -> list[tuple[int, Any]]:
    """Each value, after the number of its line."""
    lines = enumerate(text.split("\n"), start=1)
    return [(number, parse_json(line, f"{path}, line {number},")) for number, line in lines if line.strip()]


@contextmanager
def _opened(path: str | os.PathLike[str], failure: Failure) -> Iterator[io.BufferedReader]:
    note_read(path)
    try:
        with Path(path).open("rb") as file:
            if file.peek().startswith(LFS_POINTER):
                raise failure(f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")
            yield file
    except OSError as error:
        raise failure(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


def _text_of(file: io.BufferedReader, path: str | os.PathLike[str], failure: Failure) -> str:
    encoding = next((name for marks, name in _MARKED_ENCODINGS.items() if file.peek().startswith(marks)), "utf-8")
    chunks = []
    try:
        with io.TextIOWrapper(file, encoding, newline="") as stream:
            while chunk := stream.read(_CHUNK):
                if "\0" in chunk:
                    raise failure(f"{path} is not a text file. Check the path, or save it as UTF-8.")
                chunks.append(chunk)
    except UnicodeDecodeError as error:
        raise failure(
            f"{path} is not a text file in {encoding.upper()}. Check the path, or save it as UTF-8."
        ) from error
    return re.sub(r"\r\r?\n|\r", "\n", "".join(chunks)).replace("\ufeff", "").rstrip("\x1a")


def without_fences(text: str) -> str:
    """Markdown's code fences, which come along when a file is copied from a web page, become blank lines."""
    return _CODE_FENCE.sub("", text) if "```" in text else text
