"""What each command returns. Field names are JSON keys, so none may be renamed or removed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from halfstep.diagnose.figures import Culprit, LayerError, Repair
from halfstep.findings import Finding
from halfstep.measure.figures import (
    AccuracyComparison,
    EngineAccuracy,
    EngineSpeed,
    LayerFigures,
    Profile,
    SpeedComparison,
    Traffic,
)
from halfstep.measure.statistics import Budget

if TYPE_CHECKING:
    import numpy as np

    from halfstep.backends.base import Subgraph, Transition
    from halfstep.diagnose.figures import Drift, Fit, LayerCheck, OutputCheck
    from halfstep.measure.accuracy.unrelated_outputs import RowCheck
    from halfstep.runtime.engine import Engine
    from halfstep.tensorrt.logs.figures import LoggedRun, RunComparison
    from halfstep.tensorrt.timings import Summary

PYTHON_ONLY = {"json": False}
UNLESS_NONE = {"unless_none": True}
"""Marks a field whose JSON key is left out, and not null, when it has no value."""


@dataclass(frozen=True, kw_only=True)
class Result:
    schema_version: int = 1
    findings: tuple[Finding, ...]
    """Most important first."""


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int | str, ...] | None
    min_shape: tuple[int, ...] | None
    max_shape: tuple[int, ...] | None


@dataclass(frozen=True)
class StackedArray:
    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class InspectResult(Profile, Result):
    name: str
    precision: str
    device: str
    threads: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    shapes: dict[str, tuple[int, ...]]
    """The input shapes that the layers were listed for."""
    task: dict[str, Any] | None
    evidence: dict[str, Any]
    """What `optimize` measured when it chose this engine."""
    raw_input: bool = False
    """Whether it takes uint8 RGB pixels in NHWC order, and normalises them as `task` says."""
    subgraphs: tuple[Subgraph, ...] = ()
    """On a device of several units: the runs of layers that each unit takes."""
    transitions: tuple[Transition, ...] = ()


class BuildResult(InspectResult):
    """The layers of an engine that was just written, untimed."""


@dataclass(frozen=True, kw_only=True)
class RunResult(Result):
    samples: int
    output: str | None
    arrays: tuple[StackedArray, ...]
    outputs: dict[str, np.ndarray] = field(repr=False, compare=False, metadata=PYTHON_ONLY)
    """Empty if they went to a file instead."""
    answers: int | None = None
    """The entries in a JSON file of answers."""
    draw: str | None = None


@dataclass(frozen=True, kw_only=True)
class BenchResult(Result):
    engines: tuple[EngineSpeed, ...]
    comparisons: tuple[SpeedComparison, ...]
    rounds: int
    margin: float
    min_speedup: float | None
    passed: bool
    strict: bool = True
    profile: bool = False
    streams: int | None = None
    """If given, times are under the load of this many callers, and speed-ups are of throughput."""
    replay: Traffic | None = None
    """If given, speed-ups are of the total time for these requests."""


@dataclass(frozen=True, kw_only=True)
class EvalResult(Result):
    samples: int
    """Distinct samples: the repeats are in `duplicates`."""
    duplicates: int
    engines: tuple[EngineAccuracy, ...]
    comparisons: tuple[AccuracyComparison, ...]
    margin: float
    max_drop: float | None
    passed: bool
    strict: bool = True
    saved: tuple[RowCheck, ...] = ()
    """For each file of saved outputs, which rows are not their sample's."""


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """The first candidate is the baseline, so it has no comparisons."""

    name: str
    precision: str
    calibrator: str | None
    median_ms: float
    metrics: dict[str, float]
    bench: SpeedComparison | None
    eval: AccuracyComparison | None
    reason: str
    """Why it was chosen, or was not."""
    repairs: tuple[Repair, ...] = ()
    widened: tuple[str, ...] = ()
    """The layers that the search took out of `precision`, most worthwhile first."""
    layers: tuple[LayerFigures, ...] = ()
    total_ms: float | None = None
    """Of one round of a replay."""
    dla_share: float | None = field(default=None, metadata=UNLESS_NONE)
    int8_share: float | None = field(default=None, metadata=UNLESS_NONE)
    """Both are in per cent of the multiplications, on a simulator. There `median_ms` is NaN and `bench` is None."""

    @property
    def placement(self) -> str:
        """What ranks a candidate that was not timed, in words. Empty for one that was."""
        return "" if self.dla_share is None else f"{self.dla_share:.0f}% of the arithmetic on the DLA"


@dataclass(frozen=True, kw_only=True)
class OptimizeResult(Result):
    chosen: str
    budget: Budget
    candidates: tuple[Candidate, ...]
    plans_scored: int
    """How many narrow plans were held against the budget, up to and including the first that passed."""
    max_drop: float
    samples: int
    calibration_samples: int
    rounds: int
    shapes: dict[str, tuple[int, ...]]
    device: str
    threads: int
    timings_cached: bool
    diagnosed: str | None
    """The candidate that `layers` and `culprits` are about, as `diff` gives them."""
    layers: tuple[LayerError, ...]
    culprits: tuple[Culprit, ...]
    output: str | None
    engine: Engine = field(repr=False, compare=False, metadata=PYTHON_ONLY)
    unproven: str | None = None
    """The candidate that would have been chosen without `strict`, if that is another."""
    samples_to_prove: int | None = None
    """About how many held-out samples would prove its budget."""
    replay: Traffic | None = None
    """If given, speed-ups are of the total time for these requests, and only layers were timed at `shapes`."""


@dataclass(frozen=True, kw_only=True)
class VerifyResult(Result):
    name: str
    target: str
    shapes: dict[str, tuple[int, ...]]
    layers: tuple[LayerCheck, ...]
    first_departure: LayerCheck | None
    outputs: tuple[OutputCheck, ...]
    passed: bool


@dataclass(frozen=True, kw_only=True)
class ReproResult(Result):
    """Of the smallest case, but for what is called original."""

    engines: tuple[str, str]
    devices: tuple[str, str]
    found: bool
    difference: float
    """Of the worst output, in per cent."""
    tolerance: float
    crashes: tuple[str | None, str | None]
    nodes: tuple[str, ...]
    shapes: dict[str, tuple[int, ...]]
    original_difference: float
    original_nodes: int
    original_shapes: dict[str, tuple[int, ...]]
    output: str | None = None
    """The folder, if one was written."""
    files: tuple[str, ...] = ()
    command: str | None = None
    scrambled: bool = False
    """Whether every weight and input was replaced."""
    passed: bool = True


@dataclass(frozen=True, kw_only=True)
class DiffResult(Result):
    engines: tuple[EngineAccuracy, ...]
    devices: tuple[str, str]
    outputs: AccuracyComparison
    samples: int
    """Those that the outputs were compared on."""
    layer_samples: int
    effect_samples: int
    layers: tuple[LayerError, ...]
    """B's, in running order. Empty if the two cannot be aligned."""
    culprits: tuple[Culprit, ...]
    """Worst first."""
    drift: Drift | None = None
    """If the two ran on different devices."""
    fit: Fit | None = None
    """If one side is saved outputs."""


@dataclass(frozen=True, kw_only=True)
class ExportResult(Result):
    format: str
    output: str
    calib_cache: str | None = None
    opset: int | None = None
    """Of the model for TensorRT, if one was written."""
    command: str
    """What to run next, such as the trtexec line that builds it."""
    layer_precisions: dict[str, str] = field(default_factory=dict)
    files: tuple[str, ...] = ()
    """For a format that fills a folder, the paths in it."""
    precision: str | None = None
    """The engine's. None for a model that sets its own precisions."""


@dataclass(frozen=True, kw_only=True)
class TrtexecResult(Result):
    precision: str
    device: str
    threads: int
    shapes: dict[str, tuple[int, ...]]
    summary: Summary | None
    """None if nothing was timed."""
    log: str = field(repr=False, metadata=PYTHON_ONLY)
    engine: Engine = field(repr=False, compare=False, metadata=PYTHON_ONLY)


@dataclass(frozen=True, kw_only=True)
class TaoResult(Result):
    output: str
    precision: str
    device: str
    threads: int
    shapes: dict[str, tuple[int, ...]]
    calib_cache: str | None
    calibration_samples: int
    """0 if the cache was there already, or none is needed."""
    engine: Engine = field(repr=False, compare=False, metadata=PYTHON_ONLY)


@dataclass(frozen=True, kw_only=True)
class ExplainResult(Result):
    runs: tuple[LoggedRun, ...]
    comparisons: tuple[RunComparison, ...]
