"""What `explain` returns. Field names are JSON keys."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from halfstep.measure.statistics import Interval, Verdict
from halfstep.tensorrt.logs.runs import Layer, Run
from halfstep.tensorrt.timings import Summary, summarise

_BOUNDS = {"enqueue": "enqueue", "h2d": "transfer", "d2h": "transfer"}


@dataclass(frozen=True)
class LoggedLayer:
    name: str
    kind: str | None
    precision: str | None
    device: str | None
    reformat: bool
    time_ms: float | None

    @property
    def category(self) -> str:
        """What its time counts towards: its precision, `reformat` or `unknown`."""
        return "reformat" if self.reformat else self.precision or "unknown"


@dataclass(frozen=True)
class LoggedRun:
    """Whatever the files do not tell is None or empty."""

    name: str
    files: tuple[str, ...]
    version: str | None
    device: str | None
    status: str | None
    precision: str | None
    median_ms: float | None
    """Of the compute time, or for sampleINT8 the mean time of an image."""
    summary: Summary | None
    bound: str | None
    """`enqueue`, `transfer` or `compute`."""
    metrics: dict[str, float]
    samples: int | None
    scored: tuple[int, int] | None
    layers: tuple[LoggedLayer, ...]
    time_by_precision: dict[str, float]
    """In per cent of the layers' time. Reformats count apart, as `reformat`."""
    reformat_ms: float | None


@dataclass(frozen=True)
class RunComparison:
    """`speedup` is the baseline's time over this run's, and `difference` this run's top-1 less the baseline's."""

    name: str
    baseline: str
    speedup: float | None = None
    interval: Interval | None = None
    verdict: Verdict | None = None
    runs_to_settle: int | None = None
    """About how many runs of each would end an `undecided`, where the runs were few."""
    difference: float | None = None
    difference_interval: Interval | None = None
    accuracy_verdict: Verdict | None = None
    samples_to_settle: int | None = None
    same_samples: bool | None = None


def figures_of(run: Run) -> LoggedRun:
    summary = run.summary or (summarise({"compute": np.array(run.times)}, None) if run.times else None)
    layers = tuple(map(_logged, run.layers.values()))
    timed = [layer for layer in layers if layer.time_ms is not None]
    return LoggedRun(
        name=run.name,
        files=tuple(run.files),
        version=run.version,
        device=run.device,
        status=run.status,
        precision=run.precision,
        median_ms=run.typical_ms,
        summary=summary,
        bound=_bound(run.summary),
        metrics=run.metrics,
        samples=run.samples,
        scored=run.scored,
        layers=layers,
        time_by_precision=_time_by_category(timed),
        reformat_ms=sum(layer.time_ms or 0 for layer in timed if layer.reformat) if timed else None,
    )


def _bound(summary: Summary | None) -> str | None:
    if not summary or not summary.median("compute") or summary.median("enqueue") is None:
        return None
    return next((_BOUNDS[stage] for stage in summary.bounds()), "compute")


def _logged(layer: Layer) -> LoggedLayer:
    precision = None if layer.is_opaque else layer.precision
    return LoggedLayer(layer.name, layer.kind, precision, layer.device, layer.is_reformat, layer.time_ms)


def _time_by_category(layers: Iterable[LoggedLayer]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for layer in layers:
        totals[layer.category] += layer.time_ms or 0
    whole = sum(totals.values())
    return {name: 100 * ms / whole for name, ms in sorted(totals.items(), key=lambda item: -item[1]) if ms}
