from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Unpack

from halfstep.arguments.checks import check_count
from halfstep.arguments.command import command
from halfstep.arguments.data import open_data
from halfstep.arguments.engines import EngineLike, Source, read_sources
from halfstep.arguments.options import BenchOptions
from halfstep.arguments.task import find_task, first_feed, shapes_of, shared_graph
from halfstep.arguments.text_forms import parse_shapes
from halfstep.backends.overflow import overflow_ignored
from halfstep.build.pipeline import open_tuned
from halfstep.data.batching import batching_by_shapes
from halfstep.data.pixels import Normalisation
from halfstep.errors import DataError, ModelError, UsageError
from halfstep.findings import Finding, about, ranked
from halfstep.ir.feeds import paired_names
from halfstep.ir.graph import Feed, Graph, Shape
from halfstep.measure.gate import check_gate
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.speed.gpu import time_on_gpu
from halfstep.measure.speed.latency import engine_speed, samples_in, time_engines
from halfstep.measure.speed.profile import time_layers
from halfstep.measure.speed.roofline import measure_roofline
from halfstep.measure.speed.speedup import compare_speed, find_instability
from halfstep.measure.speed.streams import MOST_STREAMS, time_under_load
from halfstep.measure.statistics import MIN_ROUNDS, passes
from halfstep.ops.shapes import default_shapes
from halfstep.report.html import write_report
from halfstep.report.sentences import shapes_text
from halfstep.results import BenchResult
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of
from halfstep.runtime.synthetic_inputs import synthetic_feed
from halfstep.runtime.target import allowed_cores
from halfstep.tasks.raw_input import folded_task, shapes_for
from halfstep.timer import Timing

_PROFILE_REPEATS = 10


@command
def bench(*engines: EngineLike, **options: Unpack[BenchOptions]) -> BenchResult:
    """Time the engines in interleaved rounds, and judge each against the first. An unmet speed-up clears `passed`."""
    data, batch, streams, seed = options["data"], options["batch"], options["streams"], options["seed"]
    min_speedup, margin, strict = options["min_speedup"], options["margin"], options["strict"]
    check_gate("--min-speedup", min_speedup, len(engines))
    check_count("--rounds", options["rounds"], MIN_ROUNDS)
    if streams and streams > MOST_STREAMS:
        raise UsageError(f"--streams can be at most {MOST_STREAMS}, not {streams}.")
    if streams and options["threads"] is None and not any(isinstance(engine, Engine) for engine in engines):
        options["threads"] = max(1, allowed_cores() // streams)
    given = parse_shapes("--shapes", options["shapes"])
    if given and (data is not None or batch):
        raise UsageError(
            f"--shapes and {'--batch' if batch else '--data'} both set the inputs' sizes. Give one of them."
        )
    sources = read_sources(engines, options, for_timing=True)
    for source in sources:
        source.target.backend.check_timeable()
    found_task = find_task(options, {source.name: source.file for source in sources})
    feeds: Sequence[Feed]
    if data is None:
        feeds = [synthetic_feed(each.file.graph, _shapes(each, sources, given, batch), seed) for each in sources]
    else:
        dataset = open_data(data, shared_graph(_raw_first(sources)), task=found_task)
        sources = [source.fed(dataset.array_names) for source in sources]
        feeds = _real_feeds(sources, first_feed(dataset, batch))
    compared = [
        NamedEngine(each.name, open_tuned(each, shapes_of(feed), seed))
        for each, feed in zip(sources, feeds, strict=True)
    ]
    if min_speedup is not None:
        _check_equal_batches(compared, feeds)
    try:
        with overflow_ignored() if data is None else nullcontext():
            timings, paces = _time(compared, feeds, options["rounds"], streams)
    except (DataError, ModelError) as error:
        if data is None:
            raise type(error)(f"Made-up inputs failed, so give --shapes or --data. {error}") from error
        raise
    findings, speeds = [*_different_shapes(compared, feeds), *find_instability(paces)], []
    for named, feed, timing, pace in zip(compared, feeds, timings, paces, strict=True):
        with overflow_ignored():
            layers, found = time_layers(named.engine, feed, _PROFILE_REPEATS)
            gpu, bounds = time_on_gpu(named.engine, feed)
            roofline = measure_roofline(named.engine, feed) if options["profile"] else None
        speed = engine_speed(named, feed, timing, layers, pace if streams else None)
        speeds.append(replace(speed, gpu=gpu, roofline=roofline))
        found += bounds
        findings += about(named.name, found) if len(compared) > 1 else found
    if data is None:
        findings += _unit_sizes(sources[0].file.graph, feeds[0], given)
    comparisons = tuple(
        compare_speed((compared[0].name, named.name), paces[0], pace, margin, min_speedup)
        for named, pace in zip(compared[1:], paces[1:], strict=True)
    )
    result = BenchResult(
        engines=tuple(speeds),
        comparisons=comparisons,
        rounds=len(timings[0].rounds),
        margin=margin,
        min_speedup=min_speedup,
        profile=options["profile"],
        streams=streams,
        passed=all(passes(comparison.budget, strict) for comparison in comparisons),
        strict=strict,
        findings=ranked(findings),
    )
    write_report(result, options["report"])
    return result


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


def _unit_sizes(graph: Graph, feed: Feed, given: Mapping[str, Shape]) -> list[Finding]:
    """Nobody runs a sentence of one token, or an image of one pixel."""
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


def _different_shapes(compared: Sequence[NamedEngine], feeds: Sequence[Feed]) -> list[Finding]:
    first = file_of(compared[0].engine).graph  # A raw engine has the same images in another layout.
    sizes = [sorted(shapes_for(first, shapes_of(feed)).values()) for feed in feeds]
    if all(each == sizes[0] for each in sizes):
        return []
    listed = "; ".join(
        f"{each.name} {shapes_text(shapes_of(feed))}" for each, feed in zip(compared, feeds, strict=True)
    )
    message = f"The engines were timed on inputs of different sizes ({listed})."
    return [Finding("different-shapes", message, "Compare their throughput, or build them for the same shapes.")]
