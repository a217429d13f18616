"""Undoes what terminals and forums do to a log: colours, quoting, other loggers' prefixes, lost and added breaks."""

import re
from typing import NamedTuple

_LONGEST_LINE = 20_000
_DECORATION = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\*\*|`")
_ENDLESS_NUMBER = re.compile(r"\d{60,}")
"""No figure is this long, and patterns would take hours over some."""
_STAMP = re.compile(r"\[\d\d/\d\d/\d{4}-[\d:]+\]")
_LEVEL = r"\[(?:TRT|TensorRT|[VIWEF])\]:? ?"
_QUOTING = re.compile(r"(?:\s*(?:>|[*\u2022-] ))*\s*")
_PREFIX = re.compile(rf"(?:[^&]{{0,90}}?(?:{_STAMP.pattern} ?|(?={_LEVEL})))?(?:{_LEVEL}|(?:WARNING|INFO|ERROR): )*")
_REST_OF_STATISTICS = re.compile(r"(?:min|max|mean|median|percentile|ms|[\d.e%()=,\s-])+")


class Line(NamedTuple):
    prefix: str
    """The logger's, if there is one."""
    text: str

    @property
    def is_error(self) -> bool:
        return bool(re.search(r"\[[EF]\]|ERROR: \[TRT\]|RT\] ERROR:", self.prefix))


def pasted_lines(text: str) -> list[Line]:
    """Without the empty ones."""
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
