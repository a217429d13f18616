"""Figures that somebody typed out, in a sentence or a small table: `FP16: 19.5 qps, median compute 50.7 ms`."""

import re

from halfstep.data.tables import cells_of, separator_of
from halfstep.errors import DataError
from halfstep.tensorrt.logs.runs import NUMBER, PRECISION, Run, as_per_cent
from halfstep.tensorrt.timings import STAGES, Summary

_SYNONYMS = {"qps": "throughput", "images": "samples"}
_STAGE = "|".join(STAGES)
_TOKEN = re.compile(
    rf"""(?ix)
    (?<![a-z]) (?P<name> qps | throughput | {_STAGE} | top[-_ ]?[15] | images | samples ) \b (?: [ ]latency )?
    | (?<![\w.-]) (?P<number> \d{{1,3}} (?:,\d{{3}})+ \b (?!\.\d) | {NUMBER} ) (?![\d.]*\d)
      (?: (?P<per_cent> [ ]?% )
        | [ ]? (?:test[ ])? (?P<unit> qps | images | samples ) \b (?![ ]?[:=])
        | [ ]?ms \b (?: [ ] (?:of[ ])? (?P<stage> {_STAGE} ) (?= [ ]? (?: [,;.)\n] | and | with | for | in\b | $ ) ) )?
        | \b )
    | (?P<word> [a-z]\w* )
    """
)
_FILLER = re.compile(
    r"(?i)acc(uracy)?|against|and|at|gave|gets|has|is|mean|median|ms|of|on|time|to|versus|vs|was|with|dla|[cg]pu"
)
_DEVICE = re.compile(r"(?i)\b(GPU|DLA|CPU)\b(?! compute| latency)")
_MOST_RUNS = 8
_LONGEST_HEADING = 80
_NUMERIC_CELL = re.compile(r"(?P<number>[0-9]{1,3}(?:[ .,'\u202f][0-9]{3})*(?:[.,][0-9]+)?|[0-9]+[.,][0-9]+) ?[a-z%]*")
_CLEARLY_DECIMAL = r"^(?:0|[0-9]{{4,}}|.*[^0-9{0}][0-9]{{3}})[{0}][0-9]+$|[{0}](?:[0-9]{{1,2}}|[0-9]{{4,}})$"
"""With a mark filled in: a number in which that mark cannot lie between thousands."""
_LONE_NUMBER = re.compile(r"[0-9]{1,3}(,[0-9]{3})*\.[0-9]+( ?[a-z]+)?")


def read_words(path: str, text: str) -> list[Run]:
    """Empty unless it names two kinds of figure, and gives each as often as the others."""
    figures = {name: values for name, values in _figures(text).items() if values}
    counts = {len(values) for values in figures.values()}
    if len(figures) < 2 or len(counts) > 1 or (count := counts.pop()) > _MOST_RUNS:
        return []
    namings = (list(dict.fromkeys(map(str.upper, pattern.findall(text)))) for pattern in (PRECISION, _DEVICE))
    labels = next((each for each in namings if len(each) == count), [""] * count)
    return [_run(path, label, {name: figures[name][at] for name in figures}) for at, label in enumerate(labels)]


def figure_named(cell: str) -> str | None:
    """The kind of figure that a heading such as `Median compute (ms)` stands for."""
    tokens = list(_TOKEN.finditer(cell[:_LONGEST_HEADING]))
    names = [token["name"].lower() for token in tokens if token["name"]]
    return names[0] if names and not any(token["number"] for token in tokens) else None


def _figures(text: str) -> dict[str, list[float]]:
    """A number with no name goes to the first name that has fewest. One after a strange word (`batch 8`) is left."""
    figures: dict[str, list[float]] = {}
    named, is_foreign = "", False
    for token in _TOKEN.finditer(text):
        if word := token["word"]:
            is_foreign = not (_FILLER.fullmatch(word) or PRECISION.fullmatch(word))
            continue
        if written := token["name"] or token["unit"] or token["stage"]:
            written = re.sub("[-_ ]", "", written.lower())
            named, is_foreign = _SYNONYMS.get(written, written), False
            figures.setdefault(named, [])
            if token["name"] and len(figures) > 1 and not any(figures.values()):  # A table's header.
                named = ""
        if token["number"] and figures and not is_foreign:
            name, named = named or min(figures, key=lambda each: len(figures[each])), ""
            value = float(token["number"].replace(",", ""))
            figures[name].append(as_per_cent(value, bool(token["per_cent"])) if name.startswith("top") else value)
        is_foreign = False
    return figures


def _run(path: str, label: str, figures: dict[str, float]) -> Run:
    run = Run([path], label, samples=int(figures.get("samples", 0)) or None)
    run.metrics = {name: figures[name] for name in ("top1", "top5") if name in figures and figures[name] <= 100}
    stages = {name: figures[name] for name in STAGES if name in figures}
    if stages or "throughput" in figures:
        run.summary = Summary({name: {"median": ms} for name, ms in stages.items()}, None, figures.get("throughput"))
        run.is_trtexec_log = True
    return run


def plain_table(path: str, text: str) -> str:
    """Without a spreadsheet's quotes, decimal commas and marks between thousands. A figure's name starts its row."""
    lines = text.split("\n")
    if not (mark := _separator(lines)):
        return text
    rows = [cells_of(line, mark) for line in lines]
    numbers = [found["number"] for row in rows for cell in row if (found := _NUMERIC_CELL.fullmatch(cell))]
    decimal = _decimal_mark(path, numbers, mark)

    def plain(cell: str) -> str:
        if not (found := _NUMERIC_CELL.fullmatch(cell)):
            return cell
        return re.sub(f"[^0-9{decimal}]", "", found["number"]).replace(",", ".") + cell[found.end("number") :]

    return "\n".join(mark.join(map(plain, _name_first(row))) for row in rows)


def figures_in_table(text: str) -> set[str]:
    """The kinds of figure that have a cell to themselves."""
    return set(filter(None, map(figure_named, re.split(r"[\n\t;|,]", text))))


def _separator(lines: list[str]) -> str | None:
    """One column of numbers such as 1,052.5 counts as a table of tabs, where it cannot be two columns."""
    lines = [line.strip() for line in lines if line.strip()]
    numeric = [line for line in lines if line[0].isdigit()]
    if all(map(_LONE_NUMBER.fullmatch, numeric)) and any(re.search(r"^[^,]*$|,0", line) for line in numeric):
        return "\t"
    return separator_of(lines)


def _decimal_mark(path: str, numbers: list[str], separator: str) -> str:
    clear = [mark for mark in ".," if any(re.search(_CLEARLY_DECIMAL.format(mark), each) for each in numbers)]
    with_comma = next((each for each in numbers if "," in each), None)
    if len(clear) == 1 or with_comma is None:
        return clear[0] if clear else "."
    if not clear and separator == ";":  # Spreadsheets separate by semicolons where the comma is the decimal mark.
        return ","
    raise DataError(f"{path}: the comma in {with_comma!r:.40} may mark decimals or thousands. Write numbers as 1234.5.")


def _name_first(row: list[str]) -> list[str]:
    names = [cell for cell in row if figure_named(cell)]
    is_late = len(names) == 1 and any(map(_NUMERIC_CELL.fullmatch, row[: row.index(names[0])]))
    return [*names, *(cell for cell in row if cell != names[0])] if is_late else row
