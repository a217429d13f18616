"""Plain lists of milliseconds: one list, a labelled list to a line, or a table with a run in each column."""

import re

from halfstep.compat.explain.runs import NUMBER, Run

_TIME = re.compile(rf"(?<![\w.-])({NUMBER}) ?(?:ms|msec|milliseconds)\b")
_ONLY_NUMBERS = re.compile(rf"(?:{NUMBER}(?:ms)?|ms)")
_SEPARATORS = re.compile(r"[\s,;|\[\]()\"]+")
_PRECISION = re.compile(r"(?i)(?<![a-z])(fp32|fp16|bf16|int8)(?!\d)")
_LEAST_TIMES = 2


def read_lists(path: str, text: str) -> list[Run]:
    """Empty unless most lines hold times."""
    lines = [line.strip() for line in text.split("\n") if line.strip() and not line.lstrip().startswith("#")]
    if not any("." in line for line in lines) and all(
        re.fullmatch(r"[^,]*(\d,\d+([\s;][^,]*|$))*", line[:200]) for line in lines
    ):
        lines = [line.replace(",", ".") for line in lines]  # Decimal commas.
    series = _columns(lines) or _rows(lines)
    usable = {label: times for label, times in series.items() if len(times) >= _LEAST_TIMES and min(times) > 0}
    return [Run([path], label if len(usable) > 1 else "", times=times) for label, times in usable.items()]


def precision_named(text: str) -> str | None:
    return match[1].lower() if (match := _PRECISION.search(text)) else None


def _numbers(text: str) -> list[float]:
    """Empty unless the text holds nothing else."""
    words = list(filter(None, _SEPARATORS.split(text)))
    if not all(map(_ONLY_NUMBERS.fullmatch, words)):
        return []
    return [float(word.removesuffix("ms")) for word in words if word != "ms"]


def _columns(lines: list[str]) -> dict[str, list[float]]:
    has_header = bool(lines) and not _numbers(lines[0])
    rows = [_numbers(line) for line in lines[has_header:]]
    if len(rows) < _LEAST_TIMES or len({len(row) for row in rows}) > 1 or len(rows[0]) < 2:
        return {}
    columns = [list(column) for column in zip(*rows, strict=True)]
    names = [name.strip(' "') for name in re.split(r"[,;\t|]" if re.search(r"[,;\t|]", lines[0]) else r"\s+", lines[0])]
    is_numbered = columns[0] in (list(range(len(rows))), list(range(1, len(rows) + 1)))
    if not has_header or len(names) != len(columns):
        if not is_numbered:
            return {}
        names = [f"column {place}" for place in range(1, len(columns) + 1)]
    return dict(list(zip(names, columns, strict=True))[is_numbered:])


def _rows(lines: list[str]) -> dict[str, list[float]]:
    series: dict[str, list[float]] = {}
    label, wordy = "", 0
    for line in lines:
        head, rest = [*re.split(r"\s*[:=,;\t]\s*|\s+", line, maxsplit=1), ""][:2]
        if not (times := _numbers(line)):
            times = _numbers(rest) or [float(each) for each in _TIME.findall(line)[:1]]
            if precision_named(line) or len(times) > 1:
                label = head if len(times) > 1 else (precision_named(line) or "").upper()
        wordy += not times
        series.setdefault(label, []).extend(times)
    return series if wordy <= max(len(lines) // 2, 1) else {}
