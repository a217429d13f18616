"""The trace and the Performance summary, in the words that users' parsers look for."""

from collections.abc import Sequence
from dataclasses import replace

from halfstep.findings import Finding
from halfstep.tensorrt.timings import STAGES, UNSTABLE_VARIATION, Query, Statistics, Summary, stage_times, summarise
from halfstep.tensorrt.trtexec.log import Log
from halfstep.tensorrt.trtexec.timing import Schedule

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
