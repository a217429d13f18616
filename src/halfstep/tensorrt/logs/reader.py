"""Reads each file, and puts the exports of one run together with its log."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from halfstep.errors import DataError
from halfstep.tensorrt.logs.json_exports import read_export
from halfstep.tensorrt.logs.log_parser import pasted_lines, read_log
from halfstep.tensorrt.logs.runs import Run, precision_named
from halfstep.tensorrt.logs.time_lists import read_lists
from halfstep.tensorrt.logs.typed_figures import figure_named, figures_in_table, plain_table, read_words
from halfstep.text import read_text

_SAME_MEDIAN = 1e-3
_ONLY_IN_LOGS = re.compile(
    r"(?m)&&&&|^=== [A-Z][a-z]|ms, \w+ =|percentile|^min: .*\nmax: |batches of size|ms/image|^Average o|\(ms\)\s+Avg"
)
_FEWEST_IN_A_LIST = 3
"""Ten lines of `Latency: 0.6 ms` are one list, and two are two summaries."""


def read_runs(paths: Sequence[str]) -> list[Run]:
    """The runs, each with a name of its own, in the order of their first files."""
    runs: list[Run] = []
    parts: list[Run] = []
    for path in paths:
        text = read_text(path)
        if exported := read_export(path, text):
            parts += exported
        elif found := _runs_in_text(path, text):
            runs += found
        else:
            raise DataError(
                f"{path} holds nothing that `explain` knows. Give a log of trtexec or sampleINT8, a file from "
                "--exportLayerInfo, --exportProfile or --exportTimes, or a list of times in ms."
            )
    for part in parts:
        if owner := _owner(part, runs, paths):
            _merge(owner, part)
        else:
            runs.append(part)
    runs.sort(key=lambda run: min(map(paths.index, run.files)))
    for run in runs:
        named = precision_named(run.label) or precision_named(" ".join([Path(run.files[0]).name, *_engine(run)]))
        run.permitted = run.permitted or ((named,) if named and not run.precision else ())
    for run, name in zip(runs, _names(runs), strict=True):
        run.name = name
    return runs


def _runs_in_text(path: str, text: str) -> list[Run]:
    lines = pasted_lines(text)
    plain = "\n".join(line.text for line in lines)
    if any(line.prefix for line in lines) or _ONLY_IN_LOGS.search(plain):
        return read_log(path, lines) or read_lists(path, plain)
    plain = plain_table(path, plain)
    if typed := read_words(path, plain):
        return typed
    lists = read_lists(path, plain)
    kinds = figures_in_table(plain) - {"images", "samples"}
    if len(kinds) > 1 and not all(figure_named(run.label) for run in lists):
        raise DataError(
            f"{path} does not give every run one figure each of {', '.join(sorted(kinds))}. Mend the table."
        )
    return lists if any(len(run.times) >= _FEWEST_IN_A_LIST for run in lists) else read_log(path, lines) or lists


def _engine(run: Run) -> list[str]:
    return [Path(path).name for path in re.findall(r"--loadEngine=(\S+)", run.command)]


def _owner(part: Run, runs: Sequence[Run], paths: Sequence[str]) -> Run | None:
    """The run whose command names the file, or else whose files are named most like it, or else the one before it."""
    path = part.files[0]

    def likeness(run: Run) -> tuple[bool, int, int]:
        before = [place for place in map(paths.index, run.files) if place < paths.index(path)]
        shared = max(len(os.path.commonprefix([path, other])) for other in run.files)  # noqa: RUF071
        return (
            f"={Path(path).name}" in run.command or f"/{Path(path).name}" in run.command,
            shared,
            max(before, default=-1),
        )

    return max((run for run in runs if _fits(part, run)), key=likeness, default=None)


def _fits(part: Run, run: Run) -> bool:
    if run.metrics or (run.times and not run.summary):
        return False
    ours, theirs = (precision_named(Path(each.files[0]).name) for each in (part, run))
    if ours and theirs and ours != theirs:
        return False
    if part.summary:
        known, traced = run.summary and run.summary.median("compute"), part.summary.median("compute") or 0
        return not run.times and (not known or abs(known - traced) <= _SAME_MEDIAN * known)
    if set(part.exports) & set(run.exports):
        return False
    return not run.layers or 2 * len(part.layers.keys() & run.layers.keys()) > min(len(part.layers), len(run.layers))


def _merge(run: Run, part: Run) -> None:
    run.files += part.files
    run.exports += part.exports
    run.status = run.status or part.status
    if part.times:
        run.times, run.summary = part.times, part.summary
    for name, layer in part.layers.items():
        vars(run.layer(name)).update({key: value for key, value in vars(layer).items() if value not in (None, ())})


def _names(runs: Sequence[Run]) -> list[str]:
    """The first way of naming that tells them all apart."""
    ways = [
        [run.label for run in runs],
        [(run.precision or "").upper() if len(runs) > 1 else "" for run in runs],
        [f"{Path(run.files[0]).name} {run.label}".strip() for run in runs],
        [f"{run.files[0]} {run.label}".strip() for run in runs],
    ]
    for names in ways:
        if all(names) and len(set(names)) == len(runs):
            return names
    return [f"{name} #{place}" for place, name in enumerate(ways[2], start=1)]
