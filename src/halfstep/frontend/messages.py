"""Protobuf messages read without their schema, from the binary form and from the text form."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from halfstep.ir.limits import MAX_NESTING

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|\S""")
_CLOSERS = {"{": "}", "<": ">"}
_Scalar = TypeVar("_Scalar", bool, int, float, str)


class MalformedError(ValueError):
    """The bytes or the text are not a whole message."""


class Binary:
    """Fields by number. A repeated number may be packed or not."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.fields: dict[int, list[int | memoryview]] = {}
        for number, value in _fields(memoryview(data)):
            self.fields.setdefault(number, []).append(value)

    def blobs(self, number: int) -> list[memoryview]:
        values = self.fields.get(number, [])
        if any(isinstance(value, int) for value in values):
            raise MalformedError(f"field {number} holds a number")
        return [value for value in values if isinstance(value, memoryview)]

    def children(self, number: int) -> list["Binary"]:
        return [Binary(blob) for blob in self.blobs(number)]

    def child(self, number: int) -> "Binary":
        return Binary(blobs[-1] if (blobs := self.blobs(number)) else b"")

    def texts(self, number: int) -> list[str]:
        return [bytes(blob).decode(errors="replace") for blob in self.blobs(number)]

    def text(self, number: int) -> str:
        return (self.texts(number) or [""])[-1]

    def integers(self, number: int) -> list[int]:
        values = self.fields.get(number, [])
        return [each for value in values for each in ([value] if isinstance(value, int) else _packed(value))]

    def array(self, number: int, dtype: DTypeLike) -> np.ndarray:
        return np.frombuffer(b"".join(self.blobs(number)), dtype)


class Text:
    """Fields by name. Every value is a string or another `Text`."""

    def __init__(self) -> None:
        self.fields: dict[str, list[Any]] = {}

    @classmethod
    def parse(cls, text: str) -> "Text":
        tokens = [
            (match[0], line)
            for line, content in enumerate(text.split("\n"), start=1)
            for match in _TOKEN.finditer(content)
            if match[0][0] not in "#,;"
        ]
        return _read_text(iter(tokens), None, 0)

    def all(self, name: str) -> list[Any]:
        return self.fields.get(name, [])

    def child(self, name: str) -> "Text":
        return (self.all(name) or [Text()])[-1]

    def integers(self, name: str) -> list[int]:
        return [int(value) for value in self.all(name)]

    def get(self, name: str, default: _Scalar) -> _Scalar:
        """The value in the type of `default`."""
        if not (values := self.all(name)):
            return default
        value: str = values[-1]
        return value.lower() in ("true", "t", "1") if isinstance(default, bool) else type(default)(value)


def _fields(data: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        number, kind = divmod(key, 8)
        if number <= 0 or kind not in (_VARINT, _DELIMITED, *_FIXED_SIZES):
            raise MalformedError("it has bytes that are not a field")
        size, position = (_FIXED_SIZES[kind], position) if kind in _FIXED_SIZES else _varint(data, position)
        if kind == _VARINT:
            yield number, size
            continue
        if not 0 <= size <= len(data) - position:
            raise MalformedError("it ends inside a field")
        yield number, data[position : position + size]
        position += size


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value - (value >> 63 << 64), start + count + 1
    raise MalformedError("it ends inside a number")


def _packed(data: memoryview) -> Iterator[int]:
    position = 0
    while position < len(data):
        value, position = _varint(data, position)
        yield value


def _read_text(tokens: Iterator[tuple[str, int]], closer: str | None, depth: int) -> Text:
    message = Text()
    for name, line in tokens:
        if name == closer:
            return message
        token = next(tokens, ("", line))[0]
        token = next(tokens, ("", line))[0] if (colon := token == ":") else token
        if not name.isidentifier() or not (token in _CLOSERS or (colon and token)) or depth > MAX_NESTING:
            raise MalformedError(f"line {line} has {name!r} where a field should be")
        values = message.fields.setdefault(name, [])
        if token in _CLOSERS:
            values.append(_read_text(tokens, _CLOSERS[token], depth + 1))
        elif token == "[":
            values += map(_unquoted, iter(lambda: next(tokens, ("]", 0))[0], "]"))
        else:
            values.append(_unquoted(token))
    if closer:
        raise MalformedError(f"it ends before a closing {closer}")
    return message


def _unquoted(token: str) -> str:
    return token[1:-1] if token[0] in "\"'" else token
