"""Two logged runs against each other. They were not interleaved, and their samples are not paired."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from halfstep.findings import Finding
from halfstep.measure.statistics import (
    ACCURACY_MARGIN,
    TIME_MARGIN,
    Interval,
    Verdict,
    count_to_settle,
    judge,
    shrinking,
)
from halfstep.tensorrt.logs.figures import RunComparison
from halfstep.tensorrt.logs.runs import NARROWEST_FIRST, Run

_BLOCKS = 10
"""Neighbouring queries are alike, so a run counts as this many measurements however long it is."""
_FEWEST_FOR_BLOCKS = 30
_CLEAR_RATIO = 1.1
"""With no spread to go by, only a ratio beyond this is taken for more than drift between two runs."""
_Z = NormalDist().inv_cdf(0.975)


class _Variance(NamedTuple):
    """Of the logarithm of a run's typical time."""

    variance: float
    freedom: int


def compare_runs(baseline: Run, rival: Run) -> tuple[RunComparison, list[Finding]]:
    comparison = _with_speed(RunComparison(rival.name, baseline.name), baseline, rival)
    comparison = _with_accuracy(comparison, baseline, rival)
    findings = [*_unlike(baseline, rival, comparison), *_no_speedup(baseline, rival, comparison)]
    return comparison, [*_unrelated_outputs(baseline, rival), *_unrelated_outputs(rival, baseline), *findings]


def hides_cause(rival: Run, comparison: RunComparison) -> bool:
    """Whether a run is no faster, and its log does not say in what precision."""
    return comparison.verdict not in (None, "faster") and rival.is_trtexec_log and rival.precision is None


def _with_speed(comparison: RunComparison, baseline: Run, rival: Run) -> RunComparison:
    """Only like is held against like. Streams that share a device slow each other, so then throughput comes first."""
    before, after = baseline.typical_times, rival.typical_times
    measures = ["throughput"] * (baseline.several_streams or rival.several_streams) + list(before)
    if not (measure := next((name for name in measures if name in before and name in after), None)):
        return comparison
    speedup = before[measure] / after[measure]
    first, second = (_variance(run) if measure == "compute" else None for run in (baseline, rival))
    if first is None or second is None:
        clear = max(speedup, 1 / speedup) >= _CLEAR_RATIO
        verdict: Verdict = "undecided" if not clear else "faster" if speedup > 1 else "slower"
        return replace(comparison, speedup=speedup, verdict=verdict)
    variance = first.variance + second.variance
    freedom = variance**2 / sum(each.variance**2 / each.freedom for each in (first, second)) if variance > 1e-20 else 1
    factor = math.exp(min(float(stdtrit(freedom, 0.975)) * math.sqrt(variance), 50))
    low, high = speedup / factor, speedup * factor
    gains = 100 * (low - 1), 100 * (high - 1)
    count = min(len(baseline.times), len(rival.times))
    needed = _to_settle(100 * (speedup - 1), gains, count, TIME_MARGIN) if 0 < count < _FEWEST_FOR_BLOCKS else None
    verdict = judge(gains, TIME_MARGIN, "faster", "slower")
    return replace(comparison, speedup=speedup, interval=(low, high), verdict=verdict, runs_to_settle=needed)


def _to_settle(estimate: float, interval: Interval, count: int, margin: float) -> int | None:
    return count_to_settle(shrinking(estimate, interval, count), count, margin)


def _variance(run: Run) -> _Variance | None:
    """From the times themselves, or else from how far the summary's lowest percentile lies above its median."""
    values = np.log([each for each in run.times or run.averages if each > 0])
    if len(values) >= _FEWEST_FOR_BLOCKS:
        values = np.array([np.median(block) for block in np.array_split(values, _BLOCKS)])
    if len(values) > 1:
        return _Variance(float(values.var(ddof=1)) / len(values), len(values) - 1)
    compute = run.summary.stages.get("compute", {}) if run.summary else {}
    tails = sorted(
        (float(key[1:]), value) for key, value in compute.items() if key[0] == "p" and 75 <= float(key[1:]) < 100
    )
    if not tails or not 0 < compute.get("median", 0) <= tails[0][1]:
        return None
    deviation = math.log(tails[0][1] / compute["median"]) / NormalDist().inv_cdf(tails[0][0] / 100)
    return _Variance(deviation**2 / _BLOCKS, _BLOCKS - 1)


def _with_accuracy(comparison: RunComparison, baseline: Run, rival: Run) -> RunComparison:
    if "top1" not in baseline.metrics or "top1" not in rival.metrics:
        return comparison
    interval = _difference_interval(baseline, rival, "top1")
    same: bool | None = None
    if baseline.scored and rival.scored:
        same = baseline.scored == rival.scored
    elif baseline.samples and rival.samples and baseline.samples != rival.samples:
        same = False
    difference = round(rival.metrics["top1"] - baseline.metrics["top1"], 6)
    count = min(baseline.samples or 0, rival.samples or 0)
    return replace(
        comparison,
        difference=difference,
        samples_to_settle=_to_settle(difference, interval, count, ACCURACY_MARGIN) if interval else None,
        difference_interval=interval,
        accuracy_verdict=judge(interval, ACCURACY_MARGIN) if interval else "undecided",
        same_samples=same,
    )


def _difference_interval(baseline: Run, rival: Run, metric: str) -> Interval | None:
    """Newcombe's, for two independent samples, in points."""
    if not baseline.samples or not rival.samples:
        return None
    old, new = baseline.metrics[metric] / 100, rival.metrics[metric] / 100
    (old_low, old_high), (new_low, new_high) = _wilson(old, baseline.samples), _wilson(new, rival.samples)
    below, above = math.hypot(new - new_low, old_high - old), math.hypot(new_high - new, old - old_low)
    return 100 * (new - old - below), 100 * (new - old + above)


def _wilson(share: float, count: int) -> Interval:
    centre = share + _Z**2 / (2 * count)
    half_width = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return (centre - half_width) / (1 + _Z**2 / count), (centre + half_width) / (1 + _Z**2 / count)


def _unlike(baseline: Run, rival: Run, comparison: RunComparison) -> Iterator[Finding]:
    if comparison.same_samples is False:
        yield Finding(
            "different-samples",
            f"The samples differ: {baseline.name} scored {_scored(baseline)}, and {rival.name} {_scored(rival)}. "
            "So the difference in accuracy may lie in the data.",
            "Score both on the same samples, as `halfstep eval` does. In sampleINT8, give both the same batch=.",
        )
    if comparison.speedup is None:
        if baseline.has_speed and rival.has_speed:
            message = f"{baseline.name} and {rival.name} give no time of the same kind, so they are not compared."
            yield Finding("different-measures", message, "Give the whole Performance summary of each.")
        return
    if baseline.shapes and rival.shapes and sorted(baseline.shapes.values()) != sorted(rival.shapes.values()):
        sizes = " against ".join(", ".join(run.shapes.values()) for run in (baseline, rival))
        message = f"{baseline.name} and {rival.name} ran on inputs of different sizes: {sizes}."
        yield Finding("different-shapes", message, "Give both the same --shapes.")
    if baseline.device and rival.device and baseline.device != rival.device:
        message = f"{baseline.name} ran on {baseline.device}, and {rival.name} on {rival.device}."
        yield Finding("different-devices", message, "To compare the engines, run both on one device.")


def _scored(run: Run) -> str:
    window = f" (numbers {run.scored[0]:,} to {run.scored[1]:,})" if run.scored else ""
    return f"{run.samples:,} images{window}" if run.samples else f"images{window}"


def _no_speedup(baseline: Run, rival: Run, comparison: RunComparison) -> Iterator[Finding]:
    precisions = [baseline.precision, rival.precision]
    if comparison.speedup is None or None in precisions or precisions[0] == precisions[1]:
        return
    rival_is_narrower = NARROWEST_FIRST.index(precisions[1] or "") < NARROWEST_FIRST.index(precisions[0] or "")
    narrow, wide = (rival, baseline) if rival_is_narrower else (baseline, rival)
    speedup = comparison.speedup if rival_is_narrower else 1 / comparison.speedup
    if speedup <= 1 + TIME_MARGIN / 100:
        message = f"{narrow.name} is no faster than {wide.name}: it has {speedup:.2f}x the speed."
        yield Finding("no-speedup", message, "Look at what bounds the time, and at which layers are really narrow.")


def _unrelated_outputs(good: Run, bad: Run) -> Iterator[Finding]:
    """Rounding swaps near ties. It can push out of the top five only a label that was not already first."""
    first, second = good.metrics, bad.metrics
    if len(first) < 2 or len(second) < 2:
        return
    interval = _difference_interval(good, bad, "top5")
    loss, at_risk = first["top5"] - second["top5"], first["top5"] - first["top1"]
    if (-interval[1] if interval else loss) > max(at_risk, ACCURACY_MARGIN):
        yield Finding(
            "unrelated-outputs",
            f"Rounding does not explain the top-5 loss of {loss:.2f} points in {bad.name}. Rounding swaps near ties, "
            f"and only {at_risk:.2f}% of {good.name}'s labels were in second to fifth place. Labels that were first "
            "fell out of the top five, as when outputs have nothing to do with their inputs.",
            "Look for stale, misplaced or corrupt data, such as a batch that was cut down, before blaming precision.",
        )
