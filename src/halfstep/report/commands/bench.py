"""The report of `bench`."""

from collections.abc import Iterator
from dataclasses import replace

from halfstep.findings import counted
from halfstep.measure.figures import EngineSpeed, Roofline, SpeedComparison, TokenRate
from halfstep.report.charts import Estimate
from halfstep.report.comparisons import (
    MOST_TILES,
    engine_name,
    interval_chart,
    speed_table,
    speed_tile,
    timing_caption,
    tone_of,
)
from halfstep.report.document import Block, Cell, Document, Paragraph, Section, Table, Tile, worst_tone
from halfstep.report.layers import every_layer, time_charts, time_shares, time_table
from halfstep.report.sentences import figure, shapes_text, target_text, traffic_text
from halfstep.results import BenchResult

_SLOWEST_SHOWN = 5


def document(result: BenchResult) -> Document:
    first, comparisons = result.engines[0], result.comparisons
    latency = Tile("Median latency", f"{figure(first.median_ms)} ms", first.name)
    if first.total_ms is not None:
        latency = Tile("Total time", f"{figure(first.total_ms)} ms", first.name)
    inputs = traffic_text(result.replay) if result.replay else shapes_text(first.shapes)
    return Document(
        [*_verdicts(result), *_token_verdicts(result)],
        [
            Section("Speed", list(_speed(result))),
            *time_charts({engine.name: engine.layers for engine in result.engines}),
            *(block for engine in result.engines for block in _layers(engine, result.profile)),
        ],
        context=f"{_callers(result)}, {inputs}, {counted(result.rounds, 'round')}",
        tone=worst_tone(each.budget or each.verdict for each in comparisons),
        tiles=[latency, *(speed_tile(each, named=True) for each in comparisons)][:MOST_TILES],
    )


def _verdicts(result: BenchResult) -> list[str]:
    if not result.comparisons:
        (engine,) = result.engines
        if result.replay and engine.total_ms is not None:
            return [
                f"{engine.name} takes {figure(engine.total_ms)} ms for {traffic_text(result.replay)}, first calls "
                f"counted: {figure(engine.throughput)} samples/s."
            ]
        if engine.throughput_interval:
            return [
                f"{engine.name} gives {counted(result.streams or 1, 'stream')} {figure(engine.throughput)} samples/s "
                f"in all (95% interval {_throughput_range(engine)}), at {figure(engine.median_ms)} ms a call."
            ]
        return [f"{engine.name} takes {figure(engine.median_ms)} ms a call: {figure(engine.throughput)} samples/s."]
    return [_speed_verdict(each, result.margin) + _speed_gate(each, result) for each in result.comparisons]


def _token_verdicts(result: BenchResult) -> Iterator[str]:
    for engine in result.engines:
        if speed := engine.generation:
            prompt, decoding = (figure(each.tokens_per_s) for each in (speed.prompt, speed.decoding))
            yield f"In a context, {engine.name} reads a prompt at {prompt} tokens/s and decodes {decoding} tokens/s."


def _speed_verdict(comparison: SpeedComparison, margin: float) -> str:
    name, baseline, (low, high) = comparison.name, comparison.baseline, comparison.interval
    ratio = f"{comparison.speedup:.2f}x the speed (95% interval {low:.2f} to {high:.2f})"
    if comparison.verdict == "undecided":
        rounds = None if comparison.budget == "unproven" else comparison.rounds_to_settle
        settle = f" About {rounds:,} rounds would settle it (--rounds {rounds})." if rounds else ""
        return f"It is undecided whether {name} is faster than {baseline}: {ratio}.{settle}"
    if comparison.verdict == "same":
        return f"{name} has the same speed as {baseline}, to within {margin:g}%: {ratio}."
    return f"{name} is {comparison.verdict} than {baseline}: {ratio}."


def _speed_gate(comparison: SpeedComparison, result: BenchResult) -> str:
    if not comparison.budget:
        return ""
    gate = f" The required speed-up of {result.min_speedup or 0:g}x is {comparison.budget}."
    if comparison.budget == "unproven" and result.strict:
        rounds = comparison.rounds_to_prove
        count = f"About {rounds:,} rounds (--rounds {rounds})" if rounds else "Only more rounds"
        gate += f" {count} would settle it, and --no-strict passes it now."
    return gate


def _callers(result: BenchResult) -> str:
    first = result.engines[0]
    if not result.streams:
        return target_text(first.device, first.threads)
    each = f" of {counted(first.threads, 'thread')}" if first.device == "cpu" else ""
    return f"{first.device} with {counted(result.streams, 'stream')}{each}"


def _throughput_range(engine: EngineSpeed) -> str:
    return " to ".join(map(figure, engine.throughput_interval or ()))


def _speed(result: BenchResult) -> Iterator[Block]:
    first, comparisons = result.engines[0], result.comparisons
    caption = timing_caption(_callers(result), first.shapes, result.replay, result.rounds)
    if comparisons:
        estimates = [Estimate(each.name, each.speedup, each.interval, tone_of(each)) for each in comparisons]
        yield interval_chart(f"Speed-up over {first.name}", estimates, 1, result.margin / 100, result.min_speedup, "x")
        pairs = zip(result.engines, [None, *comparisons], strict=True)
        yield speed_table(caption, [(engine.name, engine.total_ms, engine.median_ms, each) for engine, each in pairs])
    headers = ["Engine", ">Min", ">Median", ">p90", ">p99", ">Samples/s", ">95% interval", ">First call", ">Warm-up"]
    if result.replay:
        headers = ["Engine", ">Min", ">Median", ">p90", ">p99", ">Max", ">Samples/s", ">Warm-up pass"]
    latencies = map(_replay_latencies if result.replay else _latencies, result.engines)
    yield Table("Latency in ms" if comparisons else f"{caption}, in ms", headers, list(latencies))
    if result.replay:
        layers = f"Layers were timed at {shapes_text(first.shapes)}."
        yield Paragraph([f"Each round starts from a fresh load, and counts every call. {layers}"])
    yield from _token_table(result)
    if on_gpu := [(engine.name, engine.gpu) for engine in result.engines if engine.gpu]:
        rows = [[name, *map(figure, (gpu.enqueue_ms, gpu.copies_ms, gpu.compute_ms))] for name, gpu in on_gpu]
        yield Table(f"On the {on_gpu[0][1].card}, in ms", ["Engine", ">Enqueue", ">Copies", ">Compute"], rows)


def _token_table(result: BenchResult) -> Iterator[Table]:
    rows = [
        [engine_name(engine.name), phase, str(speed.batch), *_token_cells(rate)]
        for engine in result.engines
        if (speed := engine.generation)
        for phase, rate in (("Prompt", speed.prompt), ("Decoding", speed.decoding))
    ]
    if rows:
        headers = ["Engine", "Phase", ">Batch", ">Tokens", ">Tokens/s", ">95% interval", ">Speed-up"]
        yield Table("Tokens through a context", headers, rows)


def _token_cells(rate: TokenRate) -> list[Cell]:
    cells: list[Cell] = [str(rate.tokens), figure(rate.tokens_per_s), " to ".join(map(figure, rate.interval))]
    if rate.speedup and rate.speedup_interval:
        cells.append("{:.2f}x ({:.2f} to {:.2f})".format(rate.speedup, *rate.speedup_interval))
    return cells


def _latencies(engine: EngineSpeed) -> list[Cell]:
    low, p90, p99 = (engine.percentiles_ms[key] for key in ("min", "p90", "p99"))
    values = [low, engine.median_ms, p90, p99, engine.throughput]
    cells = [*map(figure, values), _throughput_range(engine), figure(engine.first_call_ms)]
    return [engine_name(engine.name), *cells, counted(engine.warmup_calls, "call")]


def _replay_latencies(engine: EngineSpeed) -> list[Cell]:
    low, p90, p99, high = (engine.percentiles_ms[key] for key in ("min", "p90", "p99", "max"))
    values = [low, engine.median_ms, p90, p99, high, engine.throughput, engine.warmup_ms]
    return [engine_name(engine.name), *map(figure, values)]


def _layers(engine: EngineSpeed, is_profile: bool) -> Iterator[Block]:
    if engine.roofline:
        yield from _roofline_tables(engine.name, engine.roofline)
        yield Paragraph([f"  {line}" for line in time_shares(engine)], only="terminal")
    elif engine.time_by_precision:
        slowest = sorted(engine.layers, key=lambda layer: -(layer.time_ms or 0))
        slowest = slowest if is_profile else slowest[:_SLOWEST_SHOWN]
        table = time_table(f"Slowest layers of {engine.name} ({len(slowest)} of {len(engine.layers)})", slowest, engine)
        yield replace(table, footnotes=time_shares(engine), only="terminal")
    yield from every_layer(engine.name, engine.layers)


def _roofline_tables(name: str, roofline: Roofline) -> Iterator[Table]:
    rows = [[f"{product} products", figure(rate), "GMAC/s"] for product, rate in roofline.peak_gmacs.items()]
    rows += [[f"Reading {_size_text(each.bytes)}", figure(each.gb_per_s), "GB/s"] for each in roofline.bandwidths]
    yield Table(f"Measured limits for {name}, with {roofline.isa}", ["Work", ">Rate", "Unit"], rows)
    decimals = 4 if sum(kind.time_ms for kind in roofline.kinds) < 10 else 3
    rows = [
        [
            *(each.kind, each.precision, str(each.layers), f"{each.time_ms:.{decimals}f}"),
            *(_share(each.share_of_peak), f"{each.to_win_ms:.{decimals}f}"),
        ]
        for each in roofline.kinds
    ]
    yield Table(f"Kinds of layer in {name}", ["Kind", "Type", ">Layers", ">ms", ">Of peak", ">To win, ms"], rows)
    rows = [
        [
            *(each.name, each.tactic.removesuffix(f"_{roofline.isa}"), f"{each.time_ms:.{decimals}f}"),
            *(_share(each.share_of_peak), _share(each.share_of_bandwidth), each.bound),
            f"{each.to_win_ms:.{decimals}f}",
        ]
        for each in roofline.layers
    ]
    headers = ["Layer", "Tactic", ">ms", ">Of peak", ">Of bandwidth", "Bound", ">To win, ms"]
    note = (
        "Of peak and Of bandwidth are the shares of the measured limits that a layer reaches. "
        "To win is the time that it would save at the limit that binds it."
    )
    yield Table(f"Layers of {name}, by the time to be won", headers, rows, footnotes=[note])


def _share(per_cent: float | None) -> str:
    return "" if per_cent is None else f"{per_cent:.0f}%"


def _size_text(nbytes: int) -> str:
    return f"{nbytes >> 20} MiB" if nbytes >> 20 else f"{nbytes >> 10} KiB"
