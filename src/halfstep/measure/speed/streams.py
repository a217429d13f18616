"""Times engines under load: several threads call one engine at once, each again as soon as it has its answer."""

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from halfstep.ir.graph import Feed
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.speed.latency import SECONDS_EACH
from halfstep.timer import Call, Timing, collector_paused, turns

MOST_STREAMS = 256
_TURN_S = 0.04
"""Several of the system's time slices, so that streams which share a core all get some of it."""
_MIN_ROUNDS = 12


@dataclass
class Load:
    latency: Timing
    """Each call, as its caller saw it."""
    pace: Timing = field(default_factory=lambda: Timing([]))
    """One value a round: the seconds from one finished call to the next, over all the streams."""


def time_under_load(
    engines: Sequence[NamedEngine], feeds: Sequence[Feed], streams: int, rounds: int | None = None
) -> list[Load]:
    """As `time_interleaved`, with all the streams on one engine in each turn. Each stream has its own inputs."""
    rivals = [
        [partial(named.engine.run, {name: value.copy() for name, value in feed.items()}) for _ in range(streams)]
        for named, feed in zip(engines, feeds, strict=True)
    ]
    with collector_paused(), ThreadPoolExecutor(streams, "halfstep-stream") as pool:
        loads = [Load(Timing([seconds for stream in _turn(pool, calls) for seconds in stream])) for calls in rivals]
        if rounds is None:
            started = time.perf_counter()
            for calls in rivals:
                _turn(pool, calls)
            rounds = max(_MIN_ROUNDS, int(SECONDS_EACH * len(rivals) / (time.perf_counter() - started)))
            rounds += -rounds % len(rivals)
        for rival in turns(rounds, len(rivals)):
            latencies = _turn(pool, rivals[rival])
            loads[rival].latency.rounds.append([seconds for stream in latencies for seconds in stream])
            loads[rival].pace.rounds.append([1 / sum(len(stream) / math.fsum(stream) for stream in latencies)])
    return loads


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
