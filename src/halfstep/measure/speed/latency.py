"""Times whole calls of engines in interleaved rounds, alone or under load, and puts an interval on a speed-up."""

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from itertools import pairwise

import numpy as np

from halfstep.findings import Finding
from halfstep.ir.graph import Feed
from halfstep.measure.figures import SpeedComparison
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.statistics import (
    TIME_MARGIN,
    Interval,
    block_interval,
    count_to_prove,
    count_to_settle,
    judge,
    judge_budget,
    shrinking,
    total_ratio_interval,
)
from halfstep.timer import Call, Timing, collector_paused, time_interleaved, turns

SECONDS_EACH = 1.5
MOST_STREAMS = 256
_TURN_S = 0.04
"""Several of the system's time slices, so that streams which share a core all get some of it."""
_MIN_ROUNDS = 12
_UNSTABLE_SPREAD = 1.3


def time_engines(
    engines: Sequence[NamedEngine], feeds: Sequence[Feed], rounds: int | None = None, seconds_each: float = SECONDS_EACH
) -> list[Timing]:
    calls = [partial(named.engine.run, feed) for named, feed in zip(engines, feeds, strict=True)]
    return time_interleaved(calls, seconds=seconds_each * len(calls), rounds=rounds)


def time_under_load(
    engines: Sequence[NamedEngine], feeds: Sequence[Feed], streams: int, rounds: int | None = None
) -> tuple[list[Timing], list[Timing]]:
    """In an engine's turn, several threads call it with their own inputs, each again as soon as it has its answer.

    Gives each engine's latencies as callers saw them, and its pace: in each round, the seconds between two results.
    """
    rivals = [
        [partial(named.engine.run, {name: value.copy() for name, value in feed.items()}) for _ in range(streams)]
        for named, feed in zip(engines, feeds, strict=True)
    ]
    with collector_paused(), ThreadPoolExecutor(streams, "halfstep-stream") as pool:
        timings = [Timing([seconds for stream in _turn(pool, calls) for seconds in stream]) for calls in rivals]
        paces = [Timing([]) for _ in rivals]
        if rounds is None:
            started = time.perf_counter()
            for calls in rivals:
                _turn(pool, calls)
            rounds = max(_MIN_ROUNDS, int(SECONDS_EACH * len(rivals) / (time.perf_counter() - started)))
            rounds += -rounds % len(rivals)
        for rival in turns(rounds, len(rivals)):
            latencies = _turn(pool, rivals[rival])
            timings[rival].rounds.append([seconds for stream in latencies for seconds in stream])
            paces[rival].rounds.append([1 / sum(len(stream) / math.fsum(stream) for stream in latencies)])
    return timings, paces


def _turn(pool: ThreadPoolExecutor, calls: Sequence[Call]) -> list[list[float]]:
    """Each stream's latencies. One that is done calls on uncounted, so that no call meets a lighter load."""
    start, stop = threading.Barrier(len(calls)), threading.Event()
    counted: list[list[float]] = []

    def stream(call: Call) -> None:
        try:
            start.wait()
            times = [time.perf_counter()]
            while len(times) < 2 or (times[-1] - times[0] < _TURN_S and not stop.is_set()):
                call()
                times.append(time.perf_counter())
            counted.append([end - begin for begin, end in pairwise(times)])
            while len(counted) < len(calls) and not stop.is_set():
                call()
        finally:
            stop.set()

    try:
        for future in [pool.submit(copy_context().run, stream, call) for call in calls]:
            future.result()
    finally:
        stop.set()
        start.abort()
    return counted


def compare_speed(
    names: tuple[str, str],
    baseline: Timing,
    rival: Timing,
    margin: float = TIME_MARGIN,
    min_speedup: float | None = None,
) -> SpeedComparison:
    log_ratios = np.log(baseline.round_medians) - np.log(rival.round_medians)
    return _judge_speed(names, block_interval(log_ratios), len(log_ratios), margin, min_speedup)


def compare_totals(
    names: tuple[str, str],
    baseline: Timing,
    rival: Timing,
    margin: float = TIME_MARGIN,
    min_speedup: float | None = None,
) -> SpeedComparison:
    """For replays, whose slow calls must count in full, where a median would drop them."""
    log_ratio = total_ratio_interval(np.array(baseline.rounds), np.array(rival.rounds))
    return _judge_speed(names, log_ratio, len(baseline.rounds), margin, min_speedup)


def total_ms(timing: Timing) -> float:
    """Of all the calls in a round, on average."""
    return 1000 * math.fsum(map(math.fsum, timing.rounds)) / len(timing.rounds)


def _judge_speed(
    names: tuple[str, str], log_ratio: tuple[float, float], rounds: int, margin: float, min_speedup: float | None
) -> SpeedComparison:
    centre, half_width = log_ratio
    log_interval = (centre - half_width, centre + half_width)
    log_interval_at = shrinking(centre, log_interval, rounds)
    speedup, interval = math.exp(centre), (math.exp(log_interval[0]), math.exp(log_interval[1]))
    budget = None if min_speedup is None else judge_budget(speedup, interval, min_speedup)
    to_prove = None
    if min_speedup and budget == "unproven":
        to_prove = count_to_prove(log_interval_at, rounds, math.log(min_speedup))
    return SpeedComparison(
        name=names[1],
        baseline=names[0],
        speedup=speedup,
        interval=interval,
        verdict=judge(_in_per_cent(log_interval), margin, "faster", "slower"),
        rounds_to_settle=count_to_settle(lambda count: _in_per_cent(log_interval_at(count)), rounds, margin),
        budget=budget,
        rounds_to_prove=to_prove,
    )


def rate_of(timing: Timing, work: float) -> tuple[float, Interval]:
    """How much is done in a second if each time is that of `work`, with its interval."""
    centre, half_width = block_interval(np.log(work) - np.log(timing.round_medians))
    return math.exp(centre), (math.exp(centre - half_width), math.exp(centre + half_width))


def find_instability(timings: Sequence[Timing], baseline: NamedEngine) -> list[Finding]:
    spreads = [np.percentile(timing.round_medians, [10, 90]) for timing in timings]
    spread = max(slow / fast for fast, slow in spreads)
    if spread <= _UNSTABLE_SPREAD:
        return []
    message = f"The machine's speed varied by a factor of {spread:.1f} during the timing, so the times in ms are rough."
    if len(timings) > 1:
        message += " The engines took turns, so the speed-ups still hold, and their intervals include this noise."
    fewer_threads = ", or lower --threads" * (baseline.engine.device == "cpu" and baseline.engine.threads > 1)
    return [Finding("unstable-timing", message, f"Stop other work on this machine{fewer_threads}.")]


def _in_per_cent(log_interval: Interval) -> Interval:
    return 100 * math.expm1(log_interval[0]), 100 * math.expm1(log_interval[1])
