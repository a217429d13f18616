"""What a diagnosis returns. Field names are JSON keys, and errors are in per cent of A's RMS."""

from dataclasses import dataclass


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
    """Of a typical output channel, on calibration data."""
