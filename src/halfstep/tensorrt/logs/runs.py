"""One run, as far as its files tell of it."""

import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from halfstep.tensorrt.timings import Summary

_SPELLINGS = {
    "int4": "int4",
    "int8": "int8",
    "fp8": "fp8",
    "fp16": "fp16|half",
    "bf16": "bf16|bfloat",
    "fp32": "fp32|float",
}
"""How TensorRT writes each precision, as patterns."""
NARROWEST_FIRST = tuple(_SPELLINGS)
NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
PRECISION = re.compile(r"(?i)(?<![a-z])(fp32|fp16|bf16|fp8|int8)(?!\d)")


@dataclass
class Layer:
    name: str
    kind: str | None = None
    precision: str | None = None
    device: str | None = None
    """`dla` or `gpu`, where a log places it."""
    time_ms: float | None = None
    nodes: tuple[str, ...] = ()

    @property
    def is_reformat(self) -> bool:
        return (self.kind or "").lower() == "reformat" or bool(re.search("^Reformatting |put reformatter", self.name))

    @property
    def is_opaque(self) -> bool:
        """A compiled region, whose own tensors do not tell what runs inside it."""
        return self.device != "dla" and (self.kind == "Myelin" or self.name.startswith("{ForeignNode"))

    @property
    def is_gemm(self) -> bool:
        return bool(re.search("conv|gemm|mat_?mul|matrixmul|fullyconn|depthwise|attention", self.kind or "", re.I))


@dataclass(frozen=True)
class Window:
    """Which images sampleINT8 scored: it skips and scores whole batches."""

    batches: int
    batch_size: int
    skipped: int


@dataclass
class Run:
    files: list[str]
    label: str = ""
    """What its file calls it, if the file holds several runs."""
    name: str = ""
    """What tells it from the other runs, once all files are read."""
    exports: list[str] = field(default_factory=list)
    """Which of `layers` and `profile` it has a file for."""
    command: str = ""
    version: str | None = None
    device: str | None = None
    status: str | None = None
    """`passed`, `failed`, or `cut` for a log that started and has no last line."""
    permitted: tuple[str, ...] = ()
    shapes: dict[str, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    is_trtexec_log: bool = False

    summary: Summary | None = None
    times: list[float] = field(default_factory=list)
    """Of single queries, in ms and in order."""
    averages: list[float] = field(default_factory=list)
    """The mean time of each group of queries."""
    ms_per_image: float | None = None

    metrics: dict[str, float] = field(default_factory=dict)
    """In per cent."""
    samples: int | None = None
    window: Window | None = None

    layers: dict[str, Layer] = field(default_factory=dict)
    missing_scales: list[str] = field(default_factory=list)
    dla_refusals: dict[str, str] = field(default_factory=dict)
    """Why a layer left the DLA, by its name."""
    wants_dla: bool = False
    most_batch: int | None = None
    """What sampleINT8 cut its batches down to."""
    several_streams: bool = False
    invented_ranges: bool = False

    def layer(self, name: str) -> Layer:
        return self.layers.setdefault(name, Layer(name))

    @property
    def has_speed(self) -> bool:
        return bool(self.summary or self.times or self.averages or self.ms_per_image)

    @property
    def is_empty(self) -> bool:
        told = (self.status, self.metrics, self.layers, self.missing_scales, self.dla_refusals, self.errors)
        return not (self.has_speed or self.is_trtexec_log or self.window or any(told))

    @property
    def precision(self) -> str | None:
        """The narrowest that was permitted, or else that a layer has."""
        known = self.permitted or [layer.precision for layer in self.layers.values()]
        return next((name for name in NARROWEST_FIRST if name in known), None)

    @property
    def typical_times(self) -> dict[str, float]:
        """In ms, by what was measured, the best guide to an engine's speed first."""
        summary, measured = self.summary or Summary({}), self.times or self.averages
        times = {
            "compute": summary.median("compute") or (statistics.median(measured) if measured else None),
            "latency": summary.median("latency"),
            "throughput": 1000 / summary.throughput if summary.throughput else None,
            "image": self.ms_per_image,
            "layers": total_ms(self.layers.values()),
        }
        return {name: ms for name, ms in times.items() if ms}

    @property
    def typical_ms(self) -> float | None:
        return next(iter(self.typical_times.values()), None)

    @property
    def scored(self) -> tuple[int, int] | None:
        """The first image and the last. A batch that was cut down shows only in the number of images."""
        if not self.window or not self.window.batches:
            return None
        size = self.samples // self.window.batches if self.samples else self.window.batch_size
        return self.window.skipped * size, (self.window.skipped + self.window.batches) * size - 1


def total_ms(layers: Iterable[Layer]) -> float:
    return sum(layer.time_ms or 0 for layer in layers)


def precision_named(text: str) -> str | None:
    return match[1].lower() if (match := PRECISION.search(text)) else None


def as_per_cent(score: float, has_sign: bool) -> float:
    """A bare score of 1 or less is a fraction."""
    return score if has_sign or score > 1 else round(100 * score, 6)


def layer_precision(*datatypes: str) -> str | None:
    """The first precision that a layer's types name, as a bare `Half` or in prose. Indices and masks name none."""
    named = (name for each in datatypes for name, pattern in _SPELLINGS.items() if re.search(pattern, each, re.I))
    return next(named, None)
