"""trtexec's JSON exports: layer information, profiles and timing traces."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from halfstep.tensorrt.logs.runs import Run, layer_precision
from halfstep.tensorrt.timings import summarise

_STAGE_KEYS = {
    "latency": ("latencyMs",),
    "h2d": ("h2dMs", "inMs"),
    "compute": ("computeMs",),
    "d2h": ("d2hMs", "outMs"),
}
_PROFILE_NAME = re.compile(r'("name" : ")(.*)(", "timeMs")')
_LIST_START = re.compile(r'\s*(?:\{\s*"Layers"\s*:\s*)?\[\s*(?=[{"])')


def read_export(path: str, text: str) -> list[Run]:
    """Empty if the text is no export."""
    items, whole = _items(text)
    run = Run([path], status=None if whole else "cut")
    records = [item for item in items if isinstance(item, dict)]
    try:
        if any("computeMs" in record for record in records):
            _read_trace(run, records)
        elif any("averageMs" in record for record in records):
            _read_profile(run, records)
        elif text.lstrip().startswith("{"):
            _read_layers(run, items)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        run.status = "cut"
    return [run] if run.layers or run.times else []


def _items(text: str) -> tuple[list[Any], bool]:
    """The main list's items, as far as they can be read, and whether that was all of them."""
    with suppress(ValueError, RecursionError):
        content = json.loads(text, strict=False)
        items = content.get("Layers") if isinstance(content, dict) else content
        return items if isinstance(items, list) else [], True
    if not (start := _LIST_START.match(text)):
        return [], True
    text = _PROFILE_NAME.sub(lambda name: name[1] + json.dumps(name[2])[1:-1] + name[3], text)  # Names are unescaped.
    items = list(_leading_items(text, start.end()))
    return items, bool(items) and text.rstrip().endswith("]")


def _leading_items(text: str, position: int) -> Iterator[Any]:
    decoder, start = json.JSONDecoder(strict=False), re.compile(r"[^\s,]")
    with suppress(ValueError, RecursionError):
        while True:
            item, position = decoder.raw_decode(text, position)
            yield item
            position = found.start() if (found := start.search(text, position)) else len(text)


def _time(value: float | str) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(value)
    return float(value)


def _read_trace(run: Run, records: list[dict[str, Any]]) -> None:
    first, last = records[0], records[-1]
    times = {
        stage: np.array([_time(record[key]) for record in records])
        for stage, keys in _STAGE_KEYS.items()
        for key in keys
        if key in first
    }
    if "startEnqMs" in first:
        times["enqueue"] = np.array([_time(each["endEnqMs"]) - _time(each["startEnqMs"]) for each in records])
    start, end = first.get("startH2dMs", first.get("startInMs")), last.get("endD2hMs", last.get("endOutMs"))
    run.summary = summarise(times, None if start is None or end is None else _time(end) - _time(start))
    run.times = times["compute"].tolist()


def _read_profile(run: Run, records: list[dict[str, Any]]) -> None:
    run.exports.append("profile")
    for place, record in enumerate(records):
        if "name" not in record and "averageMs" not in record:
            continue
        layer = run.layer(str(record.get("name", f"(record {place + 1}, with no name)")))
        layer.time_ms = (layer.time_ms or 0) + _time(record["averageMs"])


def _read_layers(run: Run, items: list[Any]) -> None:
    run.exports.append("layers")
    for item in items:
        if isinstance(item, str):
            run.layer(item)
            continue
        layer = run.layer(str(item["Name"]))
        tensors = [*item.get("Inputs", ()), *item.get("Outputs", ())]
        datatypes = (each.get("Format/Datatype") or each.get("Datatype", "") for each in tensors)
        layer.kind = str(item.get("LayerType", ""))
        layer.precision = layer_precision(
            item.get("Precision", ""), item.get("Weights", {}).get("Type", ""), *datatypes
        )
        layer.nodes = tuple(re.findall(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f\[]|$)", item.get("Metadata", "")))
        layer.device = "dla" if layer.kind == "DLA" else None
