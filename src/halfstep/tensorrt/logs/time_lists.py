"""Plain lists of times: one list, a labelled list to a line, or a table with a run in each column."""

import re
from itertools import takewhile, zip_longest

from halfstep.data.tables import cells_of, separator_of
from halfstep.errors import DataError
from halfstep.tensorrt.logs.runs import NUMBER, PRECISION, Run, precision_named

_UNIT = r"(?:[mu\u00b5\u03bc]?s|m?sec|(?:milli|micro)?seconds)"
_TIME = re.compile(rf"(?<![\w.-])({NUMBER}) ?{_UNIT}\b")
_NUMERIC_WORD = re.compile(rf"({NUMBER}){_UNIT}?\.?|{_UNIT}\.?|and")
_SEPARATORS = re.compile(r"[\s,;:=|\[\](){}\"']+")
_NO_VALUE = re.compile(rf"(?i)|-+|n/?a|nan|null|none|{_UNIT}")
_INDEX = re.compile(r"(?i)^(?:(?:run|iter(?:ation)?|trial) *#?\d+(?![\d.]*\d)[:.)]?|#?\d+[:.)](?=\s+\S))")
_NO_TIMES = re.compile(r"(?i)^\W*(?:mean|median|min|max|total|sum|std|avg|average)\w*(?: time)?\s*[:=,;|\t]|^[\W_]*$")
_MILLISECONDS_IN = {
    r"ms|msec|milliseconds": 1.0,
    r"[u\u00b5\u03bc]s|microseconds": 1e-3,
    r"s|sec|seconds": 1e3,
}
_LEAST_TIMES = 2
_MOST_HEADINGS = 10
_MOST_UNNAMED_COLUMNS = 3


def read_lists(path: str, text: str) -> list[Run]:
    """Empty unless most lines hold times. They are in ms unless the text names only another unit."""
    lines = [line.strip() for line in text.split("\n") if not _NO_TIMES.match(line)]
    lines = [line for line in lines if not line.startswith("#") or precision_named(line)]
    if not any(re.search(r"\.\d", line) for line in lines) and all(
        re.fullmatch(r"[^,]*(\d,\d+([\s;][^,]*|$))*", line[:200]) for line in lines if re.search(r"\d,\d", line)
    ):
        lines = [re.sub(r"(?<=\d),(?=\d)", ".", line) for line in lines]  # Decimal commas.
    series, factor = _columns(path, lines) or _rows(lines), _milliseconds_in_unit(text)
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


def _columns(path: str, lines: list[str]) -> dict[str, list[float]]:
    """Columns of words and of run numbers are left out, and so are empty cells."""
    header, rows = _table(lines)
    columns = {}
    for place, cells in enumerate(zip_longest(*rows, fillvalue="")):
        cells = tuple(cell for cell in cells if not _NO_VALUE.fullmatch(cell))
        times = [time for time in map(_time, cells) if time is not None]
        if 2 * len(times) <= len(cells):
            continue
        if cell := next((cell for cell in cells if _time(cell) is None), None):
            raise DataError(f"{path}, column {place + 1}: {cell!r:.40} is not a time. Mend it, or leave it empty.")
        if times not in (list(range(len(rows))), list(range(1, len(rows) + 1))):
            label = _label(header[place]) if place < len(header) else ""
            columns[label if label and label not in columns else f"{label} column {place + 1}".strip()] = times
    return columns


def _table(lines: list[str]) -> tuple[list[str], list[list[str]]]:
    """Its header, which may be empty, and its rows. Nothing for one list, or for a list to a line."""
    mark = separator_of(lines)
    bare = (_TIME.sub(r"\1", line).strip("|") for line in lines)
    table = [cells_of(line, mark) for line in bare]
    has_times = [_is_mostly_times(row) for row in table]
    if sum(has_times) < _LEAST_TIMES:
        return [], []
    first = has_times.index(True)
    rows, width = table[first:], max(map(len, table[first:]))
    if width < 2 or not all(has_times[first:]) or any(precision_named(row[0]) for row in rows):
        return [], []
    if not first:
        is_whole = all(len(row) == width and None not in map(_time, row) for row in rows)
        is_plain = is_whole and len(rows) > width and not re.search(r"[\[(]", lines[0])
        return [], rows if is_plain and width <= _MOST_UNNAMED_COLUMNS else []
    above = first - 2 if first > 1 and all(map(_NO_VALUE.fullmatch, table[first - 1])) else first - 1  # Past units.
    headers = (table[above], re.split(r"\s{2,}", lines[above]), PRECISION.findall(lines[above]))
    header = next((each for each in headers if len(each) == width or (mark and len(each) > width)), [])
    return header, rows if header else []


def _is_mostly_times(row: list[str]) -> bool:
    """Unlike a title or a sentence that holds a number."""
    times = [_time(cell) for cell in row if not _NO_VALUE.fullmatch(cell)]
    return 0 < len(times) >= 2 * times.count(None)


def _time(cell: str) -> float | None:
    head, numbers = _head_and_numbers(cell)
    return numbers[0] if len(numbers) == 1 and not head else None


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
    has_unit = any(map(_TIME.search, pieces))
    return series if wordy <= max(len(pieces) // 2, 1) and (has_unit or wordy <= _MOST_HEADINGS) else {}


def _one_list_each(line: str) -> list[str]:
    starts = [0, *(match.start() for match in list(PRECISION.finditer(line))[1:])]
    pieces = [line[start:end] for start, end in zip(starts, [*starts[1:], len(line)], strict=True)]
    return pieces if all(_head_and_numbers(piece)[1] for piece in pieces) else [line]
