"""A precision plan: plain data that says where a model rounds, and to what."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches
from typing import Any

import numpy as np

from halfstep.errors import UsageError

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "fp8", "int8")
HALVES = ("fp16", "bf16")
AS_IT_IS = "model"
"""The precision of a node that the model itself has already narrowed."""
SCHEMES = ("halfstep", "tensorrt")
SCALINGS = ("tensor", "channel", "row")
STORAGES = ("fp32", "fp16")
_VERSION = 1
_FP32 = np.finfo(np.float32)

Vector = tuple[float, ...]


@dataclass(frozen=True)
class Decision:
    precision: str
    reason: str = ""
    """Why this is not the precision that was asked for."""
    scaling: str | None = None
    """How a weighted INT8 node's input is scaled: by tensor (also when None), by channel, or by row at run time."""


@dataclass(frozen=True)
class Encoding:
    """value = scale * (byte - zero_point). Bytes are uint8, or int8 in the `tensorrt` scheme."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class ChannelEncoding:
    scales: Vector
    zero_point: int
    axis: int
    """Counted from the end."""


@dataclass(frozen=True)
class Plan:
    precision: str
    nodes: Mapping[str, Decision]
    tensors: Mapping[str, Encoding] = field(default_factory=dict)
    channels: Mapping[str, ChannelEncoding] = field(default_factory=dict)
    smoothing: Mapping[str, Vector] = field(default_factory=dict)
    """By tensor: what each channel is divided by before rows are scaled. The weights are multiplied by it."""
    corrections: Mapping[str, Vector] = field(default_factory=dict)
    """By weighted INT8 node: what is added to each output channel."""
    scheme: str = SCHEMES[0]
    calibrator: str | None = None
    fp8_scales: Mapping[str, float] = field(default_factory=dict)
    """By the input of an FP8 node."""
    storage: str = STORAGES[0]
    """The type in which FP8 layers read a residual, and INT8 layers that are scaled by row read everything."""
    weights: str | None = None
    """A digest of the weights that the scales were found for."""

    @property
    def has_scales(self) -> bool:
        return bool(self.tensors or self.channels or self.smoothing or self.corrections)

    @property
    def reasons(self) -> dict[str, str]:
        return {name: decision.reason for name, decision in self.nodes.items() if decision.reason}

    def to_json(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "precision": self.precision,
            "scheme": self.scheme,
            "calibrator": self.calibrator,
            "storage": self.storage,
            "weights": self.weights,
            "nodes": {
                name: {key: value for key, value in asdict(decision).items() if value}
                for name, decision in self.nodes.items()
            },
            "tensors": {name: asdict(encoding) for name, encoding in self.tensors.items()},
            "channels": {name: {**vars(each), "scales": list(each.scales)} for name, each in self.channels.items()},
            "smoothing": {name: list(vector) for name, vector in self.smoothing.items()},
            "corrections": {name: list(vector) for name, vector in self.corrections.items()},
            "fp8_scales": dict(self.fp8_scales),
        }

    @classmethod
    def from_json(cls, data: Any) -> "Plan":
        """Read what `to_json` wrote, and a user may since have edited."""
        sections = ("tensors", "channels", "smoothing", "corrections", "fp8_scales")
        optional = ("scheme", "calibrator", "storage", "weights", *sections)
        plan = _Field(data, "the plan").record(("version", "precision", "nodes"), optional)
        if plan["version"].value != _VERSION:
            raise plan["version"].error(f"{_VERSION}, the only version that this Halfstep reads")
        scheme = plan["scheme"].choice(SCHEMES) if "scheme" in plan else SCHEMES[0]
        tensors, channels, smoothing, corrections, fp8_scales = (
            plan[key].entries() if key in plan else {} for key in sections
        )
        nodes = {name: _read_decision(entry, scheme) for name, entry in plan["nodes"].entries().items()}
        return cls(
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
        )


def did_you_mean(name: str, known: Sequence[str]) -> str:
    close = get_close_matches(name, known, n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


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
    keys = entry.record(("precision",), ("reason", "scaling"))
    return Decision(
        keys["precision"].choice((*PRECISIONS, AS_IT_IS)),
        keys["reason"].text() if "reason" in keys else "",
        keys["scaling"].choice(SCALINGS[:1] if scheme == "tensorrt" else SCALINGS) if "scaling" in keys else None,
    )


def _read_encoding(entry: _Field, scheme: str) -> Encoding:
    keys = entry.record(("scale", "zero_point"))
    return Encoding(keys["scale"].scale(), keys["zero_point"].zero_point(scheme))


def _read_channel_encoding(entry: _Field, scheme: str) -> ChannelEncoding:
    keys = entry.record(("scales", "zero_point", "axis"))
    return ChannelEncoding(
        keys["scales"].vector(_Field.scale), keys["zero_point"].zero_point(scheme), keys["axis"].integer(-8, -1)
    )
