"""trtexec's timing loop, and its trace and Performance summary in the words that users' parsers look for."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from halfstep.backends.overflow import overflow_ignored
from halfstep.errors import UsageError
from halfstep.findings import Finding
from halfstep.ir.graph import Feed
from halfstep.runtime.engine import Engine
from halfstep.tensorrt.timings import (
    STAGES,
    UNSTABLE_VARIATION,
    Query,
    Span,
    Statistics,
    Summary,
    stage_times,
    summarise,
)
from halfstep.tensorrt.trtexec.flags import Flags
from halfstep.tensorrt.trtexec.log import Log

_RunQuery = Callable[[], Query]
_MOST_STREAMS = 256
_MOST_TRACE_LINES = 400
_BOUND_WARNINGS = {
    "enqueue": Finding(
        "enqueue-bound",
        "* Throughput may be bound by Enqueue Time rather than GPU Compute and the GPU may be under-utilized.",
        "A CUDA graph is already in use, so only a larger batch gives the GPU more to do.",
    ),
    "h2d": Finding(
        "transfer-bound",
        "* Throughput may be bound by host-to-device transfers for the inputs rather than GPU Compute.",
        "Add --noDataTransfers to leave the copies out.",
    ),
    "d2h": Finding(
        "transfer-bound",
        "* Throughput may be bound by device-to-host transfers for the outputs rather than GPU Compute.",
        "Add --noDataTransfers to leave the copies out.",
    ),
}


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
        runners: list[_RunQuery] = [partial(_run_on_host, engine, feed, now)] * schedule.streams
    else:
        from halfstep.tensorrt.trtexec.gpu import GpuStream

        runners = [GpuStream(engine, feed, gpu, schedule.transfers, now).run_query for _ in range(schedule.streams)]
    origin, stop = time.perf_counter(), threading.Event()
    with ThreadPoolExecutor(max(schedule.streams - 1, 1)) as pool:
        others = [pool.submit(_repeat, each, schedule, stop) for each in runners[1:]]
        try:
            queries = _repeat(runners[0], schedule, stop) + [query for other in others for query in other.result()]
        finally:
            stop.set()
    kept = sorted((each for each in queries if each.compute.start >= schedule.warm_up_ms), key=lambda each: each.h2d)
    return len(queries) - len(kept), kept


@overflow_ignored()  # Again, as each stream has its own thread.
def _repeat(run_query: _RunQuery, schedule: Schedule, stop: threading.Event) -> list[Query]:
    queries: list[Query] = []
    kept, end = 0, math.inf
    stop.wait(schedule.sleep_ms / 1000)
    while not stop.is_set():
        queries.append(query := run_query())
        if query.compute.start >= schedule.warm_up_ms:
            kept, end = kept + 1, min(end, query.h2d.start + schedule.duration_ms)
        if kept >= schedule.iterations and query.d2h.end >= end:
            break
        if schedule.idle_ms:
            stop.wait(schedule.idle_ms / 1000)
    return queries


def _run_on_host(engine: Engine, feed: Feed, now: Callable[[], float]) -> Query:
    """On the CPU nothing is queued or copied, so the whole call is compute time."""
    start = now()
    engine.run(feed)
    end = now()
    return Query(Span(start, start), Span(start, start), Span(start, end), Span(end, end))


def log_trace(log: Log, queries: Sequence[Query], warm_ups: int, schedule: Schedule, group: int) -> None:
    log.info(
        f"Warmup completed {warm_ups} queries over {schedule.warm_up_ms:g} ms",
        f"Timing trace has {len(queries)} queries over {_walltime_ms(queries) / 1000:g} s",
        "",
        "=== Trace details ===",
        f"Trace averages of {group} runs:",
    )
    times, starts = stage_times(queries), range(0, len(queries) - group + 1, group)
    omitted = starts[_MOST_TRACE_LINES // 2 : -_MOST_TRACE_LINES // 2]
    for start in starts:
        if start not in omitted:
            compute, host, enqueue = (
                times[each][start : start + group].mean() for each in ("compute", "latency", "enqueue")
            )
            log.info(
                f"Average on {group} runs - GPU latency: {compute:g} ms - Host latency: {host:g} ms "
                f"(enqueue {enqueue:g} ms)"
            )
        elif start == omitted[0]:
            log.info(f"... Omitting {len(omitted)} lines")


def log_summary(log: Log, queries: Sequence[Query], percentiles: Sequence[float], streams: int, batch: int) -> Summary:
    """`batch` is the implicit one of older models, the only kind that multiplies the throughput."""
    summary = summarise(stage_times(queries), _walltime_ms(queries), percentiles)
    summary = replace(summary, throughput=batch * (summary.throughput or 0))
    log.info(
        "",
        "=== Performance summary ===",
        f"Throughput: {summary.throughput:g} qps",
        *(f"{title}: {_statistics_text(summary.stages[stage])}" for stage, title in STAGES.items()),
        f"Total Host Walltime: {summary.walltime_s or 0:g} s",
        f"Total GPU Compute Time: {len(queries) * summary.stages['compute']['mean'] / 1000:g} s",
    )
    warnings = [_BOUND_WARNINGS[stage] for stage in summary.bounds()]
    if (summary.variation or 0) > UNSTABLE_VARIATION:
        message = f"* GPU compute time is unstable, with coefficient of variance = {summary.variation:g}%."
        warnings.append(Finding("unstable-timing", message, "Stop other work. `halfstep bench` compares despite it."))
    if streams > 1:
        advice = "They share the device, so go by the throughput and not by the latencies."
        warnings.append(Finding("several-streams", "* Multiple inference streams are used.", advice))
    for warning in warnings:
        log.findings.append(warning)
        log.say("W", warning.message, f"  {warning.advice}")
    log.info("")
    return summary


def _walltime_ms(queries: Sequence[Query]) -> float:
    return max(query.d2h.end for query in queries) - queries[0].h2d.start


def _statistics_text(statistics: Statistics) -> str:
    names = {key: f"percentile({key[1:]}%)" if key.startswith("p") else key for key in statistics}
    return ", ".join(f"{names[key]} = {value:g} ms" for key, value in statistics.items())
