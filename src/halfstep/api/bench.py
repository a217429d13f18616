from collections.abc import Sequence
from typing import Unpack

from halfstep.arguments.checks import check_count, parse_shapes
from halfstep.arguments.declaration import command
from halfstep.arguments.engines import EngineLike, read_sources
from halfstep.arguments.options import BenchOptions
from halfstep.build.pipeline import open_tuned
from halfstep.errors import UsageError
from halfstep.findings import Finding, ranked
from halfstep.ir.feeds import shapes_of
from halfstep.ir.graph import Feed
from halfstep.measure.gate import check_gate
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.speed.benchmark import find_workload, run_benchmark, unit_size_findings
from halfstep.measure.speed.latency import MOST_STREAMS
from halfstep.measure.statistics import MIN_ROUNDS, passes
from halfstep.report.html import write_report
from halfstep.report.sentences import shapes_text
from halfstep.results import BenchResult
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of
from halfstep.runtime.target import allowed_cores
from halfstep.tasks.raw_input import shapes_for


@command
def bench(*engines: EngineLike, **options: Unpack[BenchOptions]) -> BenchResult:
    """Time the engines in interleaved rounds, and judge each against the first. An unmet speed-up clears `passed`."""
    data, batch, streams, seed = options["data"], options["batch"], options["streams"], options["seed"]
    check_gate("--min-speedup", options["min_speedup"], len(engines))
    check_count("--rounds", options["rounds"], 1 if options["replay"] else MIN_ROUNDS)
    if options["replay"] and data is None:
        raise UsageError("--replay times real requests in their order. Give them with --data.")
    if options["replay"] and streams:
        raise UsageError("--replay makes one call at a time, so it cannot go with --streams. Give one of them.")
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
    workload = find_workload(sources, given, options)
    sources, feeds = workload.sources, workload.feeds
    compared = [
        NamedEngine(each.name, open_tuned(each, shapes_of(feed), seed))
        for each, feed in zip(sources, feeds, strict=True)
    ]
    measured = run_benchmark(compared, workload, options)
    findings = [*_different_shapes(compared, feeds), *measured.findings]
    if data is None:
        findings += unit_size_findings(sources[0].file.graph, feeds[0], given)
    result = BenchResult(
        engines=measured.speeds,
        comparisons=measured.comparisons,
        rounds=measured.rounds,
        margin=options["margin"],
        min_speedup=options["min_speedup"],
        profile=options["profile"],
        streams=streams,
        replay=measured.traffic,
        passed=all(passes(comparison.budget, options["strict"]) for comparison in measured.comparisons),
        strict=options["strict"],
        findings=ranked(findings),
    )
    write_report(result, options["report"])
    return result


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
