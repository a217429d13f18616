"""Calibration caches, and the other files in which tools keep each tensor's INT8 range."""

import math
import os
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.arguments.options import TensorRanges
from halfstep.errors import DataError, OutputError, UsageError
from halfstep.files import write_text
from halfstep.overwrites import FilePath
from halfstep.text import decode_text, parse_json, read_bytes

LEVELS = 127
ENTROPY_HEADER = "TRT-8600-EntropyCalibration2"
"""The only kind that trtexec and the DLA take, so it is written whichever calibrator found the scales."""

_CALIBRATORS = {"entropycalibration2": "entropy", "entropycalibration": "entropy", "minmaxcalibration": "minmax"}
_CALIBRATOR_ENTRY = re.compile(r"\(Calibrator\* (\w+)\)")
"""Says what the header cannot. Like TensorRT's own unnamed tensors, it matches nothing in a model."""
_UNKNOWN = "unknown"
_HEADER = re.compile(r"(?i)TRT-\d+-\w+|[1-3]|0 [0-9a-f]{16} [0-9a-f]{16}")
_HEX_SCALE = re.compile("[0-9a-fA-F]{8}|0")
_HEX_LINE = re.compile(r":\s*[0-7][0-9a-fA-F]{7}$")
_NO_ENTRY = re.compile(r"[,;\s]*|(#|//)\s.*|sep=.")
_SEPARATORS = ":,; \t"
_LAST_CELL = re.compile(rf"[^{_SEPARATORS}]*")
_COMMA_IN_NUMBER = re.compile(rf"(?!:0,[0-9]+\.)[{_SEPARATORS}]\"?-?[0-9.]+, ?[0-9.]+\"?$")
"""TensorFlow's names end in `:0`, so `x:0,1.5` is a name and a number."""


@dataclass(frozen=True)
class Ranges:
    """A tensor's values are taken to lie within 127 times its scale, on either side of zero."""

    source: str
    scales: Mapping[str, np.float32]
    header: str = ENTROPY_HEADER
    calibrator: str | None = None

    @property
    def short_source(self) -> str:
        """For what an engine stores, which must not tell of the user's folders."""
        return Path(self.source).name

    def overridden(self, other: "Ranges") -> "Ranges":
        return Ranges(f"{self.source} and {other.source}", {**self.scales, **other.scales}, self.header)


def read_ranges(path: FilePath) -> Ranges:
    """The form is told from the contents, as the same suffix serves several."""
    name, content = os.fspath(path), read_bytes(path)
    if (strings := _flatbuffer_strings(content)) is not None:
        ranges = Ranges(name, {key: _scale_of(value, f"{name}, key {key!r}") for key, value in strings})
    elif (text := decode_text(content, path)).lstrip().startswith("{"):
        ranges = Ranges(name, _json_scales(name, text))
    else:
        numbered = enumerate(map(str.strip, text.split("\n")), 1)
        ranges = _read_lines(name, [(number, line) for number, line in numbered if not _NO_ENTRY.fullmatch(line)])
    if not ranges.scales:
        raise DataError(f"{name} holds no ranges. Calibrate again, or give samples with --calib.")
    return ranges


def given_ranges(ranges: TensorRanges) -> Ranges:
    """Each is a magnitude, or a minimum and a maximum as `setDynamicRange` takes them."""
    if not isinstance(ranges, Mapping) or not ranges:
        raise UsageError("`ranges` must map tensor names to (min, max) or to a magnitude. Give at least one.")
    return Ranges("`ranges`", {name: _scale_of(value, f"`ranges`, key {name!r}") for name, value in ranges.items()})


def write_cache(ranges: Ranges, path: FilePath) -> None:
    write_text(path, cache_text(ranges))


def cache_text(ranges: Ranges) -> str:
    if name := next((name for name in ranges.scales if name != name.strip() or not name.isprintable()), None):
        raise OutputError(f"A calibration cache cannot hold the tensor name {name!r}. Rename it in the model.")
    scales = dict(ranges.scales)
    if ranges.calibrator != _calibrator_of(ranges.header):
        scales[f"(Calibrator* {ranges.calibrator or _UNKNOWN})"] = np.float32(1 / LEVELS)
    lines = (f"{name}: {int(scale.view(np.uint32)):08x}" for name, scale in scales.items())
    return "\n".join([ranges.header, *lines, ""])


def _read_lines(name: str, lines: list[tuple[int, str]]) -> Ranges:
    for place, (_, line) in enumerate(lines):
        if _HEADER.fullmatch(line):  # What comes before it is a title.
            return _read_cache(name, line, lines[place + 1 :])
        if _HEX_LINE.search(line) or _has_range(line):
            break
    if lines and all(_HEX_LINE.search(line) for _, line in lines[1:] or lines):  # Its header is lost or damaged.
        return _read_cache(name, None, lines)
    first = next((place for place, (_, line) in enumerate(lines) if _has_range(line)), 0)
    return Ranges(name, _unique(name, _decimal_entries(name, lines[first:])))


def _name_and_value(line: str) -> tuple[str, str]:
    line = line.rstrip(_SEPARATORS)
    value = _LAST_CELL.findall(line[::-1])[0][::-1]
    return line.removesuffix(value).rstrip(_SEPARATORS).strip('"'), value.strip('"')


def _has_range(line: str) -> bool:
    """Unlike a title or a header. A value that is wrong, such as NaN, still counts."""
    tensor, value = _name_and_value(line)
    return bool(tensor and re.match(r"(?i)[-+]?(\.?\d|#|(nan|inf|n/a|null|none)$)", value))


def _unique(name: str, entries: Iterable[tuple[str, np.float32]]) -> dict[str, np.float32]:
    scales: dict[str, np.float32] = {}
    for tensor, scale in entries:
        if scales.setdefault(tensor, scale).tobytes() != scale.tobytes():
            raise DataError(f"{name} gives two different ranges for {tensor!r:.80}. Remove one.")
    return scales


def _decimal_entries(name: str, lines: Iterable[tuple[int, str]]) -> Iterable[tuple[str, np.float32]]:
    for number, line in lines:
        tensor, value = _name_and_value(line)
        if _COMMA_IN_NUMBER.search(line[-80:].rstrip(_SEPARATORS)):
            raise DataError(
                f"{name}, line {number}: {line!r:.60} ends in two numbers, or in one with a comma. Write a tensor's "
                "name, a colon and one number such as 1234.5."
            )
        if not tensor:
            raise DataError(
                f"{name}, line {number}: {line!r:.60} is neither a calibration cache's header nor a tensor's name "
                "and range. Check that this is the right file."
            )
        yield tensor, _scale_of(value, f"{name}, line {number}")


def _read_cache(name: str, header: str | None, lines: list[tuple[int, str]]) -> Ranges:
    scales, calibrator = {}, _calibrator_of(header or "")
    for tensor, scale in _unique(name, _cache_entries(name, lines)).items():
        if entry := _CALIBRATOR_ENTRY.fullmatch(tensor):
            calibrator = None if entry[1] == _UNKNOWN else entry[1]
        else:
            scales[tensor] = scale
    return Ranges(name, scales, header or ENTROPY_HEADER, calibrator)


def _calibrator_of(header: str) -> str | None:
    return _CALIBRATORS.get(header.rpartition("-")[2].lower())


def _cache_entries(name: str, lines: Iterable[tuple[int, str]]) -> Iterable[tuple[str, np.float32]]:
    for number, line in lines:
        tensor, _, digits = (part.strip() for part in line.rpartition(":"))
        if not tensor or not _HEX_SCALE.fullmatch(digits) or (int(digits, 16) >> 31 and not _is_nan(digits)):
            raise DataError(
                f"{name}, line {number}: {digits!r:.60} is not the scale of a tensor. A line is a name, a colon and "
                "the 8 hex digits of a positive FP32 number. Mend the line, or calibrate again."
            )
        yield tensor, np.uint32(int(digits, 16)).view(np.float32)


def _is_nan(digits: str) -> bool:
    return bool(np.isnan(np.uint32(int(digits, 16)).view(np.float32)))


def _json_scales(name: str, text: str) -> dict[str, np.float32]:
    table = parse_json(text, name)
    for key in ("tensorrt", "blob_range"):  # MQBench
        table = table[key] if isinstance(table.get(key), dict) else table
    if table.get("CLS") == "TensorsData" and isinstance(table.get("data"), dict):  # ONNX Runtime
        table = table["data"]
    return {key: _json_scale(value, f"{name}, key {key!r}") for key, value in table.items()}


def _json_scale(value: object, place: str) -> np.float32:
    if not isinstance(value, dict):
        return _scale_of(value, place)
    if "scale" in value:  # NVDLA's, whose min and max are often left at 0.
        return _scale_of(value["scale"], place, levels=1)
    ends = [value.get(key) for key in (("lowest", "highest") if "lowest" in value else ("min", "max"))]
    return _scale_of([end.get("data") if isinstance(end, dict) else end for end in ends], place)


def _scale_of(value: Any, place: str, levels: int = LEVELS) -> np.float32:
    try:
        ends = [float(end) for end in np.ravel(value)]
    except (TypeError, ValueError, OverflowError):
        ends = []
    ordered = ends[0] >= 0 if len(ends) == 1 else len(ends) == 2 and ends[0] <= ends[1]
    if not ordered or not all(math.isfinite(end) and abs(end) <= float(np.finfo(np.float32).max) for end in ends):
        raise DataError(
            f"{place}: {value!r:.60} is not a range. Give a finite number of 0 or more, or a minimum and a maximum."
        )
    return np.float32(max(map(abs, ends)) / levels)


def _flatbuffer_strings(content: bytes) -> list[tuple[str, str]] | None:
    """The pairs of ONNX Runtime's table, or None if this is no flatbuffer. Its root holds a vector of string pairs."""

    def number(code: str, at: int) -> int:
        return struct.unpack_from(f"<{code}", content, at)[0]

    def field(table: int, index: int) -> int:
        slot = table + number("H", table - number("i", table) + 4 + 2 * index)
        return slot + number("I", slot)

    def string(at: int) -> str:
        return content[at + 4 : at + 4 + number("I", at)].decode()

    if content[1:4] != b"\0\0\0":
        return None
    try:
        vector = field(number("I", 0), 0)
        slots = range(vector + 4, vector + 4 + 4 * number("I", vector), 4)
        pairs = [slot + number("I", slot) for slot in slots]
        return [(string(field(pair, 0)), string(field(pair, 1))) for pair in pairs]
    except (struct.error, UnicodeDecodeError):
        return None
