"""Reads a plan's JSON, and says exactly where an edited one is wrong."""

from base64 import b64decode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfstep.errors import UsageError
from halfstep.ir.blocks import ROUNDED_BLOCKS
from halfstep.quantize.formats.table import PRECISIONS
from halfstep.quantize.plan import (
    AS_IT_IS,
    SCALINGS,
    SCHEMES,
    STORAGES,
    VERSION,
    ChannelEncoding,
    Decision,
    Encoding,
    Gains,
    Plan,
    Vector,
)

_FP32 = np.finfo(np.float32)


def plan_from_json(data: object) -> Plan:
    """Read what `Plan.to_json` wrote, and a user may since have edited."""
    sections = ("tensors", "channels", "smoothing", "corrections", "fp8_scales", "gains", "flips")
    optional = ("scheme", "calibrator", "storage", "weights", "compensated", *sections)
    plan = _Field(data, "the plan").record(("version", "precision", "nodes"), optional)
    if plan["version"].value != VERSION:
        raise plan["version"].error(f"{VERSION}, the only version that this Halfstep reads")
    scheme = plan["scheme"].choice(SCHEMES) if "scheme" in plan else SCHEMES[0]
    tensors, channels, smoothing, corrections, fp8_scales, gains, flips = (
        plan[key].entries() if key in plan else {} for key in sections
    )
    nodes = {name: _read_decision(entry, scheme) for name, entry in plan["nodes"].entries().items()}
    return Plan(
        plan["precision"].choice(PRECISIONS),
        nodes,
        {name: _read_encoding(entry, scheme) for name, entry in tensors.items()},
        {name: _read_channel_encoding(entry, scheme) for name, entry in channels.items()},
        {name: entry.vector(_Field.scale) for name, entry in smoothing.items()},
        {name: entry.vector(_Field.number) for name, entry in corrections.items()},
        scheme,
        plan["calibrator"].text() if "calibrator" in plan else None,
        {name: entry.scale() for name, entry in fp8_scales.items()},
        plan["storage"].choice(STORAGES) if "storage" in plan else STORAGES[0],
        plan["weights"].text() if "weights" in plan else None,
        {name: _read_gains(entry) for name, entry in gains.items()},
        {name: entry.bits() for name, entry in flips.items()},
        "compensated" in plan and plan["compensated"].flag(),
    )


def gains_from_json(data: object) -> dict[str, Gains]:
    return {name: _read_gains(entry) for name, entry in _Field(data, "the gains").entries().items()}


@dataclass(frozen=True)
class _Field:
    """A JSON value that knows where it stands."""

    value: Any
    place: str

    def error(self, expected: str) -> UsageError:
        return UsageError(f"Bad precision plan: {self.place} is {self.value!r:.60}. It must be {expected}.")

    def entries(self) -> dict[str, "_Field"]:
        if not isinstance(self.value, Mapping):
            raise self.error("an object")
        return {key: _Field(value, f"{key!r} of {self.place}") for key, value in self.value.items()}

    def record(self, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, "_Field"]:
        known = [*required, *optional]
        entries = {key: entry for key, entry in self.entries().items() if entry.value is not None}
        for key in entries:
            if key not in known:
                raise UsageError(f"Bad precision plan: {self.place} has an unknown key {key!r}. Its keys are {known}.")
        for key in required:
            if key not in entries:
                raise UsageError(f"Bad precision plan: {self.place} has no {key!r}. Add it.")
        return entries

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error("text")
        return self.value

    def flag(self) -> bool:
        if not isinstance(self.value, bool):
            raise self.error("true or false")
        return self.value

    def block(self) -> int:
        if self.value not in ROUNDED_BLOCKS:
            raise self.error(f"a multiple of {ROUNDED_BLOCKS.step} up to {ROUNDED_BLOCKS[-1]}")
        return int(self.value)

    def bits(self) -> bytes:
        try:
            return b64decode(self.text(), validate=True)
        except ValueError:
            raise self.error("Base64") from None

    def choice(self, choices: Sequence[str]) -> str:
        if (value := str(self.value).strip().lower()) not in choices:
            raise self.error(f"one of {', '.join(choices)}")
        return value

    def integer(self, low: int, high: int) -> int:
        if type(self.value) not in (int, float) or not low <= self.value <= high or self.value % 1:
            raise self.error(str(low) if low == high else f"a whole number from {low} to {high}")
        return int(self.value)

    def number(self) -> float:
        if type(self.value) not in (int, float) or not abs(self.value) <= float(_FP32.max):
            raise self.error("a finite number that FP32 can hold")
        return float(self.value)

    def scale(self) -> float:
        if self.number() < float(_FP32.tiny):
            raise self.error("positive")
        return float(self.value)

    def vector(self, read: Callable[["_Field"], float]) -> Vector:
        if not isinstance(self.value, list | tuple) or not self.value:
            raise self.error("a list of numbers")
        return tuple(read(_Field(value, f"item {index} of {self.place}")) for index, value in enumerate(self.value))

    def zero_point(self, scheme: str) -> int:
        return self.integer(0, 0 if scheme == "tensorrt" else 255)


def _read_decision(entry: _Field, scheme: str) -> Decision:
    keys = entry.record(("precision",), ("reason", "scaling", "block"))
    return Decision(
        keys["precision"].choice((*PRECISIONS, AS_IT_IS)),
        keys["reason"].text() if "reason" in keys else "",
        keys["scaling"].choice(SCALINGS[:1] if scheme == "tensorrt" else SCALINGS) if "scaling" in keys else None,
        keys["block"].block() if "block" in keys else 0,
    )


def _read_encoding(entry: _Field, scheme: str) -> Encoding:
    keys = entry.record(("scale", "zero_point"))
    return Encoding(keys["scale"].scale(), keys["zero_point"].zero_point(scheme))


def _read_gains(entry: _Field) -> Gains:
    keys = entry.record(("factors", "axis"))
    return Gains(keys["factors"].vector(_Field.scale), keys["axis"].integer(-8, -1))


def _read_channel_encoding(entry: _Field, scheme: str) -> ChannelEncoding:
    keys = entry.record(("scales", "zero_point", "axis"))
    return ChannelEncoding(
        keys["scales"].vector(_Field.scale), keys["zero_point"].zero_point(scheme), keys["axis"].integer(-8, -1)
    )
