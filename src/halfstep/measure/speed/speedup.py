"""A paired interval on a speed-up, from interleaved rounds."""

import math
from collections.abc import Sequence

import numpy as np

from halfstep.findings import Finding
from halfstep.measure.figures import SpeedComparison
from halfstep.measure.statistics import (
    TIME_MARGIN,
    Interval,
    block_interval,
    count_to_prove,
    count_to_settle,
    judge,
    judge_budget,
    shrinking,
)
from halfstep.timer import Timing

_UNSTABLE_SPREAD = 1.3


def compare_speed(
    names: tuple[str, str],
    baseline: Timing,
    rival: Timing,
    margin: float = TIME_MARGIN,
    min_speedup: float | None = None,
) -> SpeedComparison:
    log_ratios = np.log(baseline.round_medians) - np.log(rival.round_medians)
    centre, half_width = block_interval(log_ratios)
    log_interval = (centre - half_width, centre + half_width)
    log_interval_at = shrinking(centre, log_interval, len(log_ratios))
    speedup, interval = math.exp(centre), (math.exp(log_interval[0]), math.exp(log_interval[1]))
    budget = None if min_speedup is None else judge_budget(speedup, interval, min_speedup)
    to_prove = None
    if min_speedup and budget == "unproven":
        to_prove = count_to_prove(log_interval_at, len(log_ratios), math.log(min_speedup))
    return SpeedComparison(
        name=names[1],
        baseline=names[0],
        speedup=speedup,
        interval=interval,
        verdict=judge(_in_per_cent(log_interval), margin, "faster", "slower"),
        rounds_to_settle=count_to_settle(lambda rounds: _in_per_cent(log_interval_at(rounds)), len(log_ratios), margin),
        budget=budget,
        rounds_to_prove=to_prove,
    )


def rate_of(timing: Timing, work: float) -> tuple[float, Interval]:
    """How much is done in a second if each time is that of `work`, with its interval."""
    centre, half_width = block_interval(np.log(work) - np.log(timing.round_medians))
    return math.exp(centre), (math.exp(centre - half_width), math.exp(centre + half_width))


def find_instability(timings: Sequence[Timing]) -> list[Finding]:
    spreads = [np.percentile(timing.round_medians, [10, 90]) for timing in timings]
    spread = max(slow / fast for fast, slow in spreads)
    if spread <= _UNSTABLE_SPREAD:
        return []
    message = f"Slow rounds took {spread:.1f} times as long as fast ones, so the times in ms are rough."
    if len(timings) > 1:
        message += " Speed-ups are paired by round, and their intervals include this noise."
    return [Finding("unstable-timing", message, "Stop other work on this machine, or lower --threads.")]


def _in_per_cent(log_interval: Interval) -> Interval:
    return 100 * math.expm1(log_interval[0]), 100 * math.expm1(log_interval[1])
