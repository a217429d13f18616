"""All that `bench` measures: timings on real or made-up inputs, each engine's layers, and the verdicts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from halfstep.arguments.data import find_task, open_data
from halfstep.arguments.engines import Source, shared_graph
from halfstep.arguments.options import BenchOptions
from halfstep.backends.overflow import overflow_ignored
from halfstep.data.batching import batching_by_shapes
from halfstep.data.dataset import Dataset
from halfstep.data.preprocessing import Normalisation
from halfstep.errors import DataError, ModelError, UsageError
from halfstep.findings import Finding, about
from halfstep.ir.feeds import paired_names, shapes_of
from halfstep.ir.graph import Feed, Graph, Shape
from halfstep.measure.figures import EngineSpeed, Profile, SpeedComparison, Traffic
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.speed.decoding import time_decoding
from halfstep.measure.speed.gpu import time_on_gpu
from halfstep.measure.speed.latency import (
    compare_speed,
    compare_totals,
    find_instability,
    rate_of,
    time_engines,
    time_under_load,
    total_ms,
)
from halfstep.measure.speed.profile import time_layers
from halfstep.measure.speed.replay import Request, reloaded, replay_engines, request_batches
from halfstep.measure.speed.roofline import measure_roofline
from halfstep.ops.shapes import default_shapes
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of
from halfstep.runtime.synthetic_inputs import synthetic_feed
from halfstep.tasks.raw_input import folded_task, shapes_for
from halfstep.timer import Timing

_PROFILE_REPEATS = 10
_MOST_EMPTY_REQUESTS = 16
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


class Benchmark(NamedTuple):
    speeds: tuple[EngineSpeed, ...]
    comparisons: tuple[SpeedComparison, ...]
    rounds: int
    findings: list[Finding]
    traffic: Traffic | None


@dataclass(frozen=True)
class Workload:
    sources: list[Source]
    """They take every input that the data has."""
    feeds: list[Feed]
    """One for each engine. In a replay they serve only to tune it and to time its layers."""
    replayed: Dataset | None = None
    batch: int | None = None

    def requests(self) -> Iterator[Request]:
        for each in request_batches(self.replayed, self.batch) if self.replayed else ():
            yield Request(_real_feeds(self.sources, each.feed), each.count)


def run_benchmark(compared: Sequence[NamedEngine], workload: Workload, options: BenchOptions) -> Benchmark:
    feeds, traffic = workload.feeds, None
    streams, min_speedup, is_made_up = options["streams"], options["min_speedup"], options["data"] is None
    if min_speedup is not None:
        _check_equal_batches(compared, feeds)
    try:
        with overflow_ignored() if is_made_up else nullcontext():
            if workload.replayed:
                timings, traffic = replay_engines(compared, workload.requests, options["rounds"])
                paces, compared = timings, [reloaded(named) for named in compared]
            elif streams is None:
                timings = paces = time_engines(compared, feeds, options["rounds"])
            else:
                timings, paces = time_under_load(compared, feeds, streams, options["rounds"])
    except (DataError, ModelError) as error:
        if is_made_up:
            raise type(error)(f"Made-up inputs failed, so give --shapes or --data. {error}") from error
        raise
    findings, speeds = [*find_instability(paces, compared[0])], []
    with overflow_ignored():
        generations, untimed = time_decoding(compared, feeds)
    findings += untimed
    for named, feed, timing, pace, generation in zip(compared, feeds, timings, paces, generations, strict=True):
        with overflow_ignored():
            layers, found = time_layers(named.engine, feed, _PROFILE_REPEATS)
            gpu, bounds = time_on_gpu(named.engine, feed)
            roofline = measure_roofline(named.engine, feed) if options["profile"] else None
        speed = _engine_speed(named, feed, timing, layers, pace if streams else None)
        if traffic:
            total = total_ms(timing)
            speed = replace(speed, total_ms=total, throughput=1000 * traffic.samples / total)
        speeds.append(replace(speed, gpu=gpu, roofline=roofline, generation=generation))
        found += bounds
        findings += about(named.name, found) if len(compared) > 1 else found
    compare = compare_totals if traffic else compare_speed
    comparisons = tuple(
        compare((compared[0].name, named.name), paces[0], pace, options["margin"], min_speedup)
        for named, pace in zip(compared[1:], paces[1:], strict=True)
    )
    return Benchmark(tuple(speeds), comparisons, len(timings[0].rounds), findings, traffic)


def _check_equal_batches(compared: Sequence[NamedEngine], feeds: Sequence[Feed]) -> None:
    """A call with fewer samples is quicker, and would pass the gate for that alone."""
    batches = {each.name: _samples_in(each.engine, feed) for each, feed in zip(compared, feeds, strict=True)}
    if len(set(batches.values())) > 1:
        listed = ", ".join(f"{name} takes {count}" for name, count in batches.items())
        raise UsageError(f"--min-speedup needs equal batches, but {listed}. Build the engines for one batch size.")


def _samples_in(engine: Engine, feed: Feed) -> int:
    axes = batching_by_shapes(file_of(engine).graph, shapes_of(feed)).axes
    return next((feed[name].shape[axis] for name, axis in axes.items() if axis is not None), 1)


def _engine_speed(named: NamedEngine, feed: Feed, timing: Timing, profile: Profile, pace: Timing | None) -> EngineSpeed:
    """`pace` is the time between results, where calls overlap."""
    engine = named.engine
    calls_ms = 1000 * np.fromiter(chain.from_iterable(timing.rounds), float)
    percentiles = dict(zip(_PERCENTILES, np.percentile(calls_ms, list(_PERCENTILES.values())).tolist(), strict=True))
    samples = _samples_in(engine, feed)
    throughput, interval = rate_of(pace, samples) if pace else (samples / timing.median, None)
    return EngineSpeed(
        **vars(profile),
        name=named.name,
        precision=engine.precision,
        device=engine.device,
        threads=engine.threads,
        shapes=shapes_of(feed),
        median_ms=1000 * timing.median,
        percentiles_ms=percentiles,
        throughput=throughput,
        throughput_interval=interval,
        calls=len(calls_ms),
        first_call_ms=1000 * timing.warmup[0],
        warmup_calls=len(timing.warmup),
        warmup_ms=1000 * sum(timing.warmup),
    )


def find_workload(sources: list[Source], shapes: Mapping[str, Shape], options: BenchOptions) -> Workload:
    """Made-up inputs, the data's first batch, or for a replay all of it."""
    data, batch, seed = options["data"], options["batch"], options["seed"]
    task = find_task(options, {source.name: source.file for source in sources})
    if data is None:
        feeds = [synthetic_feed(each.file.graph, _shapes(each, sources, shapes, batch), seed) for each in sources]
        return Workload(sources, list(feeds))
    dataset = open_data(data, shared_graph(_raw_first(sources)), task=task)
    sources = [source.fed(dataset.array_names) for source in sources]
    if not options["replay"]:
        return Workload(sources, _real_feeds(sources, dataset.first_feed(batch)))
    first = (each.feed for each in islice(request_batches(dataset, batch), _MOST_EMPTY_REQUESTS))
    filled = next((feed for feed in first if all(value.size for value in feed.values())), None)
    return Workload(sources, _real_feeds(sources, filled or dataset.first_feed(batch)), dataset, batch)


def _raw_first(sources: Sequence[Source]) -> list[Source]:
    return sorted(sources, key=lambda source: not source.file.metadata.raw_input)


def _real_feeds(sources: Sequence[Source], feed: Feed) -> list[Feed]:
    """Beside a raw engine, a float one gets the same pixels normalised beforehand."""
    first = _raw_first(sources)[0].file
    feeds: list[Feed] = []
    for file in (source.file for source in sources):
        own = {ours: feed[theirs] for theirs, ours in paired_names(first.graph.inputs, file.graph.inputs).items()}
        if first.metadata.raw_input and not file.metadata.raw_input:
            normalisation = Normalisation.of(file.graph.inputs, folded_task(first).recipe)
            own[normalisation.name] = normalisation.apply(own[normalisation.name])
        feeds.append(own)
    return feeds


def _shapes(
    source: Source, rivals: Sequence[Source], given: Mapping[str, Shape], batch: int | None
) -> dict[str, Shape]:
    """Those given, or else the first that any of the engines was tuned for and this one accepts."""
    graph = source.file.graph
    has_raw = any(rival.file.metadata.raw_input for rival in rivals)
    if given:
        return default_shapes(graph, shapes_for(graph, given) if has_raw else given)
    for tuned in filter(None, (rival.file.metadata.shapes for rival in rivals)):
        with suppress(DataError):
            return _with_batch(graph, default_shapes(graph, shapes_for(graph, tuned) if has_raw else tuned), batch)
    return _with_batch(graph, default_shapes(graph, {}), batch)


def _with_batch(graph: Graph, shapes: dict[str, Shape], batch: int | None) -> dict[str, Shape]:
    batching = batching_by_shapes(graph, shapes)
    if batch is None or batch == batching.fixed:
        return shapes
    if batching.fixed:
        raise UsageError(f"The model's batch is fixed at {batching.fixed}. Leave out --batch, or export a free batch.")
    resized = {
        name: tuple(batch if axis == batching.axes[name] else size for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }
    return default_shapes(graph, resized)


def unit_size_findings(graph: Graph, feed: Feed, given: Mapping[str, Shape]) -> list[Finding]:
    """A free dimension that is not the batch is seldom 1 in real use."""
    batch_axes = batching_by_shapes(graph, shapes_of(feed)).axes
    free = dict.fromkeys(
        size
        for spec in graph.inputs
        for axis, size in enumerate(spec.shape or ())
        if isinstance(size, str) and axis != batch_axes[spec.name] and feed[spec.name].shape[axis] == 1
    )
    if given or not free:
        return []
    message = f"These free dimensions were timed at size 1: {', '.join(free)}."
    return [Finding("unit-shapes", message, "Give real sizes with --shapes, or real samples with --data.")]
