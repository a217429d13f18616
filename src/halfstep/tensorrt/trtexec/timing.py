"""trtexec's timing loop: a warm-up of so many milliseconds, then queries until both minimums are met."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from halfstep.backends.overflow import overflow_ignored
from halfstep.errors import UsageError
from halfstep.ir.graph import Feed
from halfstep.runtime.engine import Engine
from halfstep.tensorrt.timings import Query, Span
from halfstep.tensorrt.trtexec.flags import Flags

Ask = Callable[[], Query]
_MOST_STREAMS = 256


@dataclass(frozen=True)
class Schedule:
    warm_up_ms: float
    duration_ms: float
    iterations: int
    sleep_ms: float
    idle_ms: float
    streams: int
    transfers: bool

    @classmethod
    def of(cls, flags: Flags) -> "Schedule":
        seconds = flags.number("duration", 3, least=-1)
        streams = flags.count("infStreams", flags.count("streams", 1, least=1), least=1)
        if streams > _MOST_STREAMS:
            raise UsageError(f"{streams} streams are too many. Give {_MOST_STREAMS} at most.")
        return cls(
            flags.number("warmUp", 200),
            1000 * seconds if seconds >= 0 else math.inf,
            max(flags.count("iterations", 10), 1),
            flags.number("sleepTime", 0),
            flags.number("idleTime", 0),
            streams,
            "noDataTransfers" not in flags or "includeDataTransfers" in flags,
        )


@overflow_ignored()
def time_queries(engine: Engine, feed: Feed, schedule: Schedule, gpu: int | None) -> tuple[int, list[Query]]:
    """How many queries warmed up, and those that count. Each stream has a thread."""
    origin = time.perf_counter()

    def now() -> float:
        return 1000 * (time.perf_counter() - origin)

    if gpu is None:
        asks: list[Ask] = [partial(_ask_host, engine, feed, now)] * schedule.streams
    else:
        from halfstep.tensorrt.trtexec.gpu import GpuStream

        asks = [GpuStream(engine, feed, gpu, schedule.transfers, now).ask for _ in range(schedule.streams)]
    origin, stop = time.perf_counter(), threading.Event()
    with ThreadPoolExecutor(max(schedule.streams - 1, 1)) as pool:
        others = [pool.submit(_repeat, ask, schedule, stop) for ask in asks[1:]]
        try:
            queries = _repeat(asks[0], schedule, stop) + [query for other in others for query in other.result()]
        finally:
            stop.set()
    kept = sorted((each for each in queries if each.compute.start >= schedule.warm_up_ms), key=lambda each: each.h2d)
    return len(queries) - len(kept), kept


@overflow_ignored()  # Again, as each stream has its own thread.
def _repeat(ask: Ask, schedule: Schedule, stop: threading.Event) -> list[Query]:
    queries: list[Query] = []
    kept, end = 0, math.inf
    stop.wait(schedule.sleep_ms / 1000)
    while not stop.is_set():
        queries.append(query := ask())
        if query.compute.start >= schedule.warm_up_ms:
            kept, end = kept + 1, min(end, query.h2d.start + schedule.duration_ms)
        if kept >= schedule.iterations and query.d2h.end >= end:
            break
        if schedule.idle_ms:
            stop.wait(schedule.idle_ms / 1000)
    return queries


def _ask_host(engine: Engine, feed: Feed, now: Callable[[], float]) -> Query:
    """On the CPU nothing is queued or copied, so the whole call is compute time."""
    start = now()
    engine.run(feed)
    end = now()
    return Query(Span(start, start), Span(start, start), Span(start, end), Span(end, end))
