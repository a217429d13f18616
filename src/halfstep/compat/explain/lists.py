"""Plain lists of times: one list, a labelled list to a line, or a table with a run in each column."""

import re
from itertools import takewhile

from halfstep.compat.explain.runs import NUMBER, PRECISION, Run, precision_named

_UNIT = r"(?:[mu\u00b5\u03bc]?s|m?sec|(?:milli|micro)?seconds)"
_TIME = re.compile(rf"(?<![\w.-])({NUMBER}) ?{_UNIT}\b")
_NUMERIC_WORD = re.compile(rf"({NUMBER}){_UNIT}?\.?|{_UNIT}\.?|and")
_SEPARATORS = re.compile(r"[\s,;:=|\[\](){}\"']+")
_INDEX = re.compile(r"(?i)^(?:(?:run|iter(?:ation)?|trial) *#?\d+(?![\d.]*\d)[:.)]?|#?\d+[:.)](?=\s+\S))")
_NO_TIMES = re.compile(r"(?i)^\W*(?:mean|median|min|max|total|sum|std|avg|average)\w*(?: time)?\s*[:=,;|\t]|^[\W_]*$")
_MILLISECONDS_IN = {
    r"ms|msec|milliseconds": 1.0,
    r"[u\u00b5\u03bc]s|microseconds": 1e-3,
    r"s|sec|seconds": 1e3,
}
_LEAST_TIMES = 2
_MOST_UNNAMED_COLUMNS = 3


def read_lists(path: str, text: str) -> list[Run]:
    """Empty unless most lines hold times. They are in ms unless the text names only another unit."""
    lines = [line.strip() for line in text.split("\n") if not _NO_TIMES.match(line)]
    lines = [line for line in lines if not line.startswith("#") or precision_named(line)]
    if not any(re.search(r"\.\d", line) for line in lines) and all(
        re.fullmatch(r"[^,]*(\d,\d+([\s;][^,]*|$))*", line[:200]) for line in lines if re.search(r"\d,\d", line)
    ):
        lines = [re.sub(r"(?<=\d),(?=\d)", ".", line) for line in lines]  # Decimal commas.
    series, factor = _columns(lines) or _rows(lines), _milliseconds_in_unit(text)
    usable = {label: times for label, times in series.items() if len(times) >= _LEAST_TIMES and min(times) > 0}
    return [
        Run([path], label if len(usable) > 1 or precision_named(label) else "", times=[factor * each for each in times])
        for label, times in usable.items()
    ]


def _milliseconds_in_unit(text: str) -> float:
    written = r"(?i)(?:\d ?|[(\[_]|\bin )(?:{})\b"
    return next((ms for unit, ms in _MILLISECONDS_IN.items() if re.search(written.format(unit), text)), 1.0)


def _head_and_numbers(line: str) -> tuple[str, list[float]]:
    """The numbers that end the line, and the words before them."""
    words = list(filter(None, _SEPARATORS.split(line)))
    tail = list(takewhile(bool, map(_NUMERIC_WORD.fullmatch, reversed(words))))[::-1]
    return " ".join(words[: len(words) - len(tail)]), [float(each[1]) for each in tail if each and each[1]]


def _label(text: str) -> str:
    """`FP16 times (ms)` is FP16, but `FP16 DLA` stays."""
    rest = re.sub(rf"(?i)(?<![a-z])(?:{_UNIT}|times?|latency|runs?)\b|[\W_]", "", PRECISION.sub("", text))
    return (precision_named(text) or "").upper() if precision_named(text) and not rest else text.strip(' "#')


def _columns(lines: list[str]) -> dict[str, list[float]]:
    parsed = list(map(_head_and_numbers, lines))
    rows = [numbers for _, numbers in takewhile(lambda each: not each[0], reversed(parsed))][::-1]
    titles = len(lines) - len(rows)
    if len(rows) < _LEAST_TIMES or len({len(row) for row in rows}) > 1 or len(rows[0]) < 2:
        return {}
    if any(numbers and not head for head, numbers in parsed[:titles]):
        return {}
    columns = [list(column) for column in zip(*rows, strict=True)]
    is_numbered = columns[0] in (list(range(len(rows))), list(range(1, len(rows) + 1)))
    columns, header = columns[is_numbered:], lines[titles - 1].strip("| ") if titles else ""
    splits = [re.split(pattern, header) for pattern in (r"[,;\t|]", r"\s{2,}", r"\s+")] + [PRECISION.findall(header)]
    names = next((each for each in splits if header and len(each) - len(columns) in (0, is_numbered)), [])
    if not names and (is_numbered or (not header and len(columns) <= _MOST_UNNAMED_COLUMNS < len(rows))):
        names = [f"column {place}" for place in range(1, len(columns) + 1)]
    labels = list(map(_label, names[-len(columns) :]))
    if len(set(labels)) < len(labels):
        labels = [f"{label} #{place}" for place, label in enumerate(labels, start=1)]
    return dict(zip(labels, columns, strict=False))


def _rows(lines: list[str]) -> dict[str, list[float]]:
    pieces = [piece for line in lines for piece in _one_list_each(line)]
    series: dict[str, list[float]] = {}
    label, wordy = "", 0
    for piece in pieces:
        head, times = _head_and_numbers(_INDEX.sub("", piece))
        if head and len(times) < _LEAST_TIMES:
            is_named = precision_named(head) and not _label(head).count(" ")
            times = [float(each) for each in _TIME.findall(piece)[:1]] or (times if is_named else [])
            label = (precision_named(head) or "").upper() or label
        elif head:
            label = _label(head)
        wordy += not times
        series.setdefault(label, []).extend(times)
    return series if wordy <= max(len(pieces) // 2, 1) else {}


def _one_list_each(line: str) -> list[str]:
    starts = [0, *(match.start() for match in list(PRECISION.finditer(line))[1:])]
    pieces = [line[start:end] for start, end in zip(starts, [*starts[1:], len(line)], strict=True)]
    return pieces if all(_head_and_numbers(piece)[1] for piece in pieces) else [line]
