"""What measurements return. Field names are JSON keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from halfstep.findings import listed
from halfstep.measure.statistics import Budget, Interval, Verdict

_NAMES_SHOWN = 3


@dataclass(frozen=True)
class LayerFigures:
    name: str
    nodes: tuple[str, ...]
    kind: str
    precision: str
    backend: str
    tactic: str
    reason: str | None
    time_ms: float | None


@dataclass(frozen=True)
class Profile:
    """The shares are in per cent of the layers' time, largest first, and empty if the layers were not timed."""

    layers: tuple[LayerFigures, ...]
    time_by_precision: dict[str, float]
    time_by_backend: dict[str, float]


@dataclass(frozen=True)
class GpuTime:
    card: str
    enqueue_ms: float
    """The host's time to launch the graphs."""
    copies_ms: float
    """What NumPy inputs and outputs add."""
    compute_ms: float
    kernels: int
    clock_mhz: int | None
    power_mode: str | None = None
    """A Jetson's."""


@dataclass(frozen=True)
class Bandwidth:
    bytes: int
    """The size of the data that was read over and over."""
    gb_per_s: float


@dataclass(frozen=True)
class LayerLimit:
    """Shares are in per cent. The least time is the longer of multiplying at the peak and moving the bytes."""

    name: str
    kind: str
    precision: str
    tactic: str
    time_ms: float
    product: str | None
    share_of_peak: float | None
    share_of_bandwidth: float
    bound: Literal["compute", "memory"]
    least_ms: float
    to_win_ms: float


@dataclass(frozen=True)
class KindLimit:
    """The layers of one kind and precision, together."""

    kind: str
    precision: str
    layers: int
    time_ms: float
    share_of_peak: float | None
    to_win_ms: float


@dataclass(frozen=True)
class Roofline:
    """Kinds and layers come by the time to be won, the most first."""

    isa: str
    peak_gmacs: dict[str, float]
    """Billions of multiply-adds a second, for each pair of operand types that the layers multiply."""
    bandwidths: tuple[Bandwidth, ...]
    kinds: tuple[KindLimit, ...]
    layers: tuple[LayerLimit, ...]


@dataclass(frozen=True)
class Traffic:
    """What one round of a replay held."""

    requests: int
    samples: int
    distinct_shapes: int


@dataclass(frozen=True)
class TokenRate:
    tokens: int
    """In each row of the batch. The rate counts those of all the rows."""
    tokens_per_s: float
    interval: Interval
    speedup: float | None
    """Over the first engine, if that one did the same work."""
    speedup_interval: Interval | None


@dataclass(frozen=True)
class DecodingSpeed:
    """Through a context: a prompt in one call, and then a token in each."""

    batch: int
    prompt: TokenRate
    decoding: TokenRate


@dataclass(frozen=True)
class EngineSpeed(Profile):
    name: str
    precision: str
    device: str
    threads: int
    shapes: dict[str, tuple[int, ...]]
    median_ms: float
    percentiles_ms: dict[str, float]
    throughput: float
    """Samples a second: at the median, with streams those of them all, and in a replay over its total time."""
    calls: int
    first_call_ms: float
    warmup_calls: int
    warmup_ms: float
    throughput_interval: Interval | None = None
    gpu: GpuTime | None = None
    roofline: Roofline | None = None
    total_ms: float | None = None
    """Of one round of a replay."""
    generation: DecodingSpeed | None = None


@dataclass(frozen=True)
class SpeedComparison:
    name: str
    baseline: str
    speedup: float
    """The baseline's time over this engine's."""
    interval: Interval
    verdict: Verdict
    rounds_to_settle: int | None
    budget: Budget | None
    rounds_to_prove: int | None = None
    """About how many rounds like these would turn an `unproven` budget into `met`."""


@dataclass(frozen=True)
class EngineAccuracy:
    name: str
    precision: str
    metrics: dict[str, float]
    """In per cent, but for perplexity and a user's own. Empty if nothing scores the outputs."""


@dataclass(frozen=True)
class ChangedSample:
    name: str
    position: int
    """In the data, as it was read."""
    divergence: float
    """The error of its worst output, in per cent of the baseline's RMS."""
    before: int | None
    after: int | None
    """The classes that the baseline and the engine pick, for a classifier."""
    label: int | None


@dataclass(frozen=True)
class AccuracyComparison:
    name: str
    baseline: str
    metric: str
    """What `difference` is of: a key of `metrics`, or without any `divergence`, which counts as a loss."""
    difference: float
    """A gain is positive, also where a lower metric is better."""
    interval: Interval
    p_value: float | None
    verdict: Verdict
    samples_to_settle: int | None
    budget: Budget | None
    agreement: float | None
    """The per cent of classes, pixels, next tokens or nearest neighbours that are the baseline's."""
    non_finite: int
    """Samples on which this engine gives NaN or infinity where the baseline gives a number."""
    divergence: float
    """The worst output channel's RMS error, in per cent of the baseline's RMS."""
    mean_divergence: float
    """The same error, as a quadratic mean over the channels of the worst output."""
    changed: tuple[ChangedSample, ...] = ()
    """The samples that changed most: first those whose class did."""
    samples_to_prove: int | None = None
    """About how many samples like these would turn an `unproven` budget into `met`."""
    overflows: bool = False
    """Whether a call overflowed FP16, which misses the budget."""
    ruined: tuple[str, ...] = ()
    """Outputs that are not finite, or that the metric does not read and are ruined. Any of them misses the budget."""
    incomparable: tuple[str, ...] = ()
    """Outputs whose divergence says nothing about the engine, as their shapes differ or they hold noise."""
    unchecked: tuple[str, ...] = ()
    """Those of them that no metric answers for, so that a budget cannot be met."""
    obstacle: str | None = None
    """Why they cannot be compared, in words."""
    lower_is_better: bool = False
    stand_in_labels: bool = False
    """Whether the baseline's answers served as the labels."""
    answer_error: float | None = field(default=None, metadata={"json": False})
    """The task's distance between the two engines' answers, in per cent. It ranks plans, and judges none."""
    has_answers: bool = field(default=True, metadata={"json": False})
    """False if the classes behind `agreement` are only the argmax of an output that may hold no class scores."""


def outputs_text(names: Sequence[str]) -> str:
    return f"the output{'s' * (len(names) > 1)} {listed(list(map(repr, names)), _NAMES_SHOWN)}"
