"""What a diagnosis returns.

Field names are JSON keys, and errors are in per cent: of A's RMS, unless said otherwise.
"""

from dataclasses import dataclass

_REPAIRS_IN_WORDS = {
    "scales by row": "a scale for each row, found at run time",
    "channel scales": "a scale for each channel",
    "equalisation": "channels rescaled to similar ranges",
    "equalisation after activations": "channels rescaled to similar ranges",
    "compensated rounding": "weights rounded to fit the calibration data",
    "clipping": "a range that clips outliers",
    "smoothing": "outlier channels scaled down, and their weights up",
    "no smoothing": "outlier channels left unscaled",
}


@dataclass(frozen=True)
class LayerError:
    """One of B's layers. Its figures are None if A has no tensor to hold it against: a later layer answers for it."""

    name: str
    nodes: tuple[str, ...]
    kind: str
    precision: str
    tensor: str | None = None
    """A's name for the result that was compared."""
    own: float | None = None
    """The error when the layer is fed A's inputs."""
    inherited: float | None = None
    """How far B's inputs, in place of A's, move the layer's result."""
    total: float | None = None
    worst_channel: float | None = None
    """The own error of the channel that has most."""
    effect: float | None = None
    """How far the layer's own error alone moves a typical channel of A's outputs."""
    worst_effect: float | None = None
    """The same for the channel that it moves most."""
    non_finite: int = 0
    """Values that are NaN or infinite when the layer is fed A's inputs, where A has numbers."""


@dataclass(frozen=True)
class Distribution:
    """A's values in equal bins from `low` to `high`, and the range that B's format holds."""

    low: float
    high: float
    counts: tuple[int, ...]
    clip_low: float
    clip_high: float


@dataclass(frozen=True)
class Culprit:
    """A place where B departs from A enough to matter."""

    code: str
    nodes: tuple[str, ...]
    tensor: str | None
    """None if the fault is in a layer's weights or arithmetic."""
    precision: str
    effect: float
    worst_effect: float
    evidence: str
    histogram: Distribution | None = None


@dataclass(frozen=True)
class Repair:
    """A change to a plan that leaves every layer narrow."""

    kind: str
    tensors: tuple[str, ...]
    divergence_before: float
    divergence_after: float
    """On calibration data: of the decoded answers if the search steers by those, else of a typical output channel."""

    @property
    def in_words(self) -> str:
        return _REPAIRS_IN_WORDS.get(self.kind, self.kind)


@dataclass(frozen=True)
class DepthDrift:
    """One of B's layers, with all that it inherits. Errors are the sum of |error| over that of |result|, in %."""

    depth: int
    name: str
    tensor: str
    drift: float
    """Of B from A."""
    steps: dict[str, float] | None
    """Where B stores INT8: the per cent of values that differ from A's by so many steps."""
    a_from_fp32: float | None
    b_from_fp32: float | None
    by_arithmetic: dict[str, float]
    """The drift between the two sides when the simulated one has each of its arithmetics."""


@dataclass(frozen=True)
class Drift:
    layers: tuple[DepthDrift, ...]
    samples: int
    fp32: str | None
    """`model` for the float model, `dequantised` for an engine's rounded weights with unrounded activations."""
    worse: str | None
    """The side that is further from FP32 at the last layer: `a`, `b` or `neither`."""


@dataclass(frozen=True)
class ArithmeticFit:
    arithmetic: str
    standing: str
    error: float
    fits: bool


@dataclass(frozen=True)
class Fit:
    arithmetics: tuple[ArithmeticFit, ...]
    """The closest first."""
    best: str | None
    """None if none fits."""
    samples: int
    saved_from_fp32: float | None
    a_from_fp32: float | None


@dataclass(frozen=True)
class LayerCheck:
    name: str
    nodes: tuple[str, ...]
    kind: str
    precision: str
    tactic: str
    departure: str | None
    """How it breaks the numerical rules, given the same input bytes as the reference."""


@dataclass(frozen=True)
class OutputCheck:
    against: str
    """The target that the engine was built on, or `layers` for its own layers run one at a time."""
    output: str
    error: float
    """Of the output that has most, in per cent."""
    allowance: float | None
    """None where any error can be honest."""

    @property
    def passed(self) -> bool:
        return self.allowance is None or self.error <= self.allowance
