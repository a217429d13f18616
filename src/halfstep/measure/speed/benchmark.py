"""All that `bench` measures: interleaved timings, each engine's layers, and the verdicts against the first."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from halfstep.arguments.options import BenchOptions
from halfstep.backends.overflow import overflow_ignored
from halfstep.errors import DataError, ModelError, UsageError
from halfstep.findings import Finding, about
from halfstep.ir.graph import Feed
from halfstep.measure.figures import EngineSpeed, SpeedComparison
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.speed.gpu import time_on_gpu
from halfstep.measure.speed.latency import engine_speed, samples_in, time_engines
from halfstep.measure.speed.profile import time_layers
from halfstep.measure.speed.roofline import measure_roofline
from halfstep.measure.speed.speedup import compare_speed, find_instability
from halfstep.measure.speed.streams import time_under_load
from halfstep.timer import Timing

_PROFILE_REPEATS = 10


class Benchmark(NamedTuple):
    speeds: tuple[EngineSpeed, ...]
    comparisons: tuple[SpeedComparison, ...]
    rounds: int
    findings: list[Finding]


def run_benchmark(compared: Sequence[NamedEngine], feeds: Sequence[Feed], options: BenchOptions) -> Benchmark:
    streams, min_speedup, is_made_up = options["streams"], options["min_speedup"], options["data"] is None
    if min_speedup is not None:
        _check_equal_batches(compared, feeds)
    try:
        with overflow_ignored() if is_made_up else nullcontext():
            timings, paces = _time(compared, feeds, options["rounds"], streams)
    except (DataError, ModelError) as error:
        if is_made_up:
            raise type(error)(f"Made-up inputs failed, so give --shapes or --data. {error}") from error
        raise
    findings, speeds = [*find_instability(paces)], []
    for named, feed, timing, pace in zip(compared, feeds, timings, paces, strict=True):
        with overflow_ignored():
            layers, found = time_layers(named.engine, feed, _PROFILE_REPEATS)
            gpu, bounds = time_on_gpu(named.engine, feed)
            roofline = measure_roofline(named.engine, feed) if options["profile"] else None
        speed = engine_speed(named, feed, timing, layers, pace if streams else None)
        speeds.append(replace(speed, gpu=gpu, roofline=roofline))
        found += bounds
        findings += about(named.name, found) if len(compared) > 1 else found
    comparisons = tuple(
        compare_speed((compared[0].name, named.name), paces[0], pace, options["margin"], min_speedup)
        for named, pace in zip(compared[1:], paces[1:], strict=True)
    )
    return Benchmark(tuple(speeds), comparisons, len(timings[0].rounds), findings)


def _check_equal_batches(compared: Sequence[NamedEngine], feeds: Sequence[Feed]) -> None:
    """A call with fewer samples is quicker, and would pass the gate for that alone."""
    batches = {each.name: samples_in(each.engine, feed) for each, feed in zip(compared, feeds, strict=True)}
    if len(set(batches.values())) > 1:
        listed = ", ".join(f"{name} takes {count}" for name, count in batches.items())
        raise UsageError(f"--min-speedup needs equal batches, but {listed}. Build the engines for one batch size.")


def _time(
    compared: Sequence[NamedEngine], feeds: Sequence[Feed], rounds: int | None, streams: int | None
) -> tuple[list[Timing], list[Timing]]:
    """Each engine's latencies, and its times between results, which for one caller are the same."""
    if streams is None:
        timings = time_engines(compared, feeds, rounds)
        return timings, timings
    loads = time_under_load(compared, feeds, streams, rounds)
    return [load.latency for load in loads], [load.pace for load in loads]
