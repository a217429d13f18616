"""trtexec's figures: the times of one query, their summary, and what the summary says bounds the speed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

PERCENTILES = (90.0, 95.0, 99.0)
STAGES = {
    "latency": "Latency",
    "enqueue": "Enqueue Time",
    "h2d": "H2D Latency",
    "compute": "GPU Compute Time",
    "d2h": "D2H Latency",
}
UNSTABLE_VARIATION = 2.5
"""The coefficient of variation, in per cent, above which trtexec warns since 10.14."""

_ENQUEUE_SHARE = 0.8

Statistics = Mapping[str, float]
"""In ms: `min`, `max`, `mean`, `median` and percentiles such as `p99`, as far as they are known."""


class Span(NamedTuple):
    start: float
    end: float

    @property
    def ms(self) -> float:
        return self.end - self.start


class Query(NamedTuple):
    enqueue: Span
    h2d: Span
    compute: Span
    d2h: Span


@dataclass(frozen=True)
class Summary:
    stages: dict[str, Statistics]
    queries: int | None = None
    throughput: float | None = None
    walltime_s: float | None = None
    variation: float | None = None
    """Of the compute time: its standard deviation in per cent of its mean."""

    def median(self, stage: str) -> float | None:
        statistics = self.stages.get(stage, {})
        return statistics.get("median", statistics.get("mean"))

    def bounds(self) -> list[str]:
        """The stages that may hold the device up, by trtexec's own conditions."""
        if not (compute := self.median("compute")):
            return []
        slow = {"enqueue": (self.median("enqueue") or 0) > _ENQUEUE_SHARE * compute}
        slow |= {stage: (self.median(stage) or 0) >= compute for stage in ("h2d", "d2h")}
        return [stage for stage, is_slow in slow.items() if is_slow]


def percentile(ordered: np.ndarray, per_cent: float) -> float:
    """With no interpolation, and with the index computed in float32, which changes it at round counts."""
    excluded = int((np.float32(1) - np.float32(per_cent) / np.float32(100)) * np.float32(len(ordered)))
    return float(ordered[max(len(ordered) - 1 - excluded, 0)])


def stage_times(queries: Sequence[Query]) -> dict[str, np.ndarray]:
    times = {stage: np.array([getattr(query, stage).ms for query in queries]) for stage in Query._fields}
    return {"latency": times["h2d"] + times["compute"] + times["d2h"]} | times


def summarise(
    times: Mapping[str, np.ndarray], walltime_ms: float | None, percentiles: Sequence[float] = PERCENTILES
) -> Summary:
    stages: dict[str, Statistics] = {}
    for stage, values in times.items():
        ordered = np.sort(values)
        ends = {"min": ordered[0], "max": ordered[-1], "mean": ordered.mean(), "median": np.median(ordered)}
        tails = {f"p{each:g}": percentile(ordered, each) for each in percentiles}
        stages[stage] = {name: float(value) for name, value in ends.items()} | tails
    compute = times["compute"]
    return Summary(
        stages,
        len(compute),
        1000 * len(compute) / walltime_ms if walltime_ms else None,
        walltime_ms / 1000 if walltime_ms else None,
        float(100 * compute.std() / compute.mean()) if compute.any() else 0.0,
    )
