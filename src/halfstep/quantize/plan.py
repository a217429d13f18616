"""A precision plan: plain data that says where a model rounds, and to what. A search steers it by `Adjustments`."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches
from typing import Any

import numpy as np

from halfstep.quantize.block_rounding import Rounded
from halfstep.quantize.weighted import SMALLEST_SCALE

AS_IT_IS = "model"
"""The precision of a node that the model itself has already narrowed."""
QUICKER_IN_FP16 = "it is quicker in FP16"
"""Starts the reason of a layer that is wide for the sake of speed, which is no cause for a finding."""
SCHEMES = ("halfstep", "tensorrt")
SCALINGS = ("tensor", "channel", "row", "block")
STORAGES = ("fp32", "fp16")
VERSION = 1

Vector = tuple[float, ...]


@dataclass(frozen=True)
class Decision:
    precision: str
    reason: str = ""
    """Why this is not the precision that was asked for."""
    scaling: str | None = None
    """How a weighted INT8 node's input is scaled: by tensor (also when None), by channel, or by row at run time.

    With weights in blocks, the input is scaled by block at run time, or with None stays float.
    """
    block: int = 0
    """How many inputs share a scale, if the layer's weights are in blocks."""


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
class Gains:
    factors: Vector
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
    gains: Mapping[str, Gains] = field(default_factory=dict)
    """By tensor: what its channels are multiplied by. The weights that they reach are divided by it."""
    flips: Mapping[str, bytes] = field(default_factory=dict)
    """By weighted INT8 node: a bit for each weight, which is set if that goes to its second nearest level."""
    compensated: bool = False
    """Whether its 4-bit weights were rounded with the help of calibration data."""
    rounded: Mapping[str, Rounded] = field(default_factory=dict, compare=False, repr=False)
    """Those weights, by node. They are as large as the engine, so only the engine keeps them, and JSON does not."""

    @property
    def has_scales(self) -> bool:
        scales = self.tensors, self.channels, self.smoothing, self.corrections, self.fp8_scales
        return any(scales) or self.compensated

    @property
    def reasons(self) -> dict[str, str]:
        return {name: decision.reason for name, decision in self.nodes.items() if decision.reason}

    def to_json(self) -> dict[str, Any]:
        refinements = {
            "gains": {name: {**vars(each), "factors": list(each.factors)} for name, each in self.gains.items()},
            "flips": {name: b64encode(bits).decode() for name, bits in self.flips.items()},
            "compensated": self.compensated,
        }
        return {
            "version": VERSION,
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
            # Without these keys, the first release can read the plan too.
            **{key: entries for key, entries in refinements.items() if entries},
        }


def as_vector(values: np.ndarray) -> Vector:
    return tuple(short_scale(value) for value in values)


def short_scale(scale: float) -> float:
    """The number with the fewest digits that gives the same FP32 scale."""
    return float(str(np.float32(max(scale, SMALLEST_SCALE))))


def did_you_mean(name: str, known: Sequence[str]) -> str:
    close = get_close_matches(name, known, n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


@dataclass(frozen=True)
class Treatment:
    """How the input of some weighted INT8 layers is rounded. None leaves a choice to the planner."""

    calibrator: str | None = None
    balanced: bool | None = None
    """Whether its channels are evened out: by scales of their own, by gains, or by smoothing if its rows are scaled."""
    corrected: bool = True
    """Whether its readers' biases are corrected."""
    by_row: bool = False
    """Whether the linear layers that read it find each row's scale at run time, as a transformer's do."""
    compensated: bool = False
    """Whether its readers' weights are rounded so that their errors cancel."""
    kept_share: float = 1.0
    """How much of its range its one scale covers. The rest is clipped."""


@dataclass(frozen=True)
class Adjustments:
    treatments: Mapping[str, Treatment] = field(default_factory=dict)
    """By tensor."""
    widened: Mapping[str, Decision] = field(default_factory=dict)
    """By the node that heads a layer."""

    def treatment(self, tensor: str) -> Treatment:
        return self.treatments.get(tensor, Treatment())
