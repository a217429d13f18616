"""Each result as a person reads it: the verdict, then the figures behind it, then the findings."""

from collections.abc import Iterator
from functools import singledispatch
from itertools import starmap

from rich.console import Group, RenderableType
from rich.segment import Segment, Segments

from halfstep.findings import counted
from halfstep.progress import printable
from halfstep.report import devices, sentences, tables, widgets
from halfstep.report.explanation import explain_listings, explain_verdicts
from halfstep.report.roofline import roofline_grids
from halfstep.report.sentences import error_text, figure, shape_text, shapes_text, target_text
from halfstep.report.widgets import headline, table, text
from halfstep.results import (
    BenchResult,
    BuildResult,
    DiffResult,
    EvalResult,
    ExplainResult,
    ExportResult,
    InspectResult,
    OptimizeResult,
    ReproResult,
    Result,
    RunResult,
    TaoResult,
    VerifyResult,
)

Blocks = Iterator[RenderableType]

_SLOWEST_SHOWN = 5
_WORST_SHOWN = 10


def terminal_text(result: Result) -> str:
    return widgets.render([*_blocks(result), *map(widgets.finding_block, result.findings)])


@singledispatch
def _blocks(result: Result) -> Blocks:
    raise TypeError(f"{type(result).__name__} has no terminal form")


@_blocks.register
def _run(result: RunResult) -> Blocks:
    yield headline([f"Ran {counted(result.samples, 'sample')} and wrote {result.output}."])
    rows = [[array.name, array.dtype, shape_text(array.shape)] for array in result.arrays]
    yield table("Arrays", ["Name", "Type", "Shape"], rows[:10] + [[f"and {len(rows) - 10} more"]] * (len(rows) > 10))


@_blocks.register
def _build(result: BuildResult) -> Blocks:
    yield headline([f"Wrote {result.name}.", sentences.inspect_verdict(result, "It")])
    yield tables.interface(result)
    if result.raw_input:
        yield tables.raw_input(result)


@_blocks.register
def _inspect(result: InspectResult) -> Blocks:
    yield headline([sentences.inspect_verdict(result, result.name)])
    yield tables.interface(result)
    if result.layers:
        yield tables.layer_table(f"Layers at {shapes_text(result.shapes)}", result.layers)
    if result.time_by_precision:
        yield tables.shares(result)
    yield from starmap(table, devices.placement_grids(result))
    if reasons := tables.reasons(result.layers):
        yield table("Fallbacks", ["Reason", "Layers"], reasons)
    if result.task:
        options = ", ".join(f"{key} {value}" for key, value in result.task.items() if value is not None)
        yield text(f"Preprocessing: {options}")
    if result.raw_input:
        yield tables.raw_input(result)
    if summary := result.evidence.get("summary"):
        yield text(f"Evidence: {summary}")


@_blocks.register
def _bench(result: BenchResult) -> Blocks:
    first = result.engines[0]
    yield headline(sentences.bench_verdicts(result))
    caption = tables.timing_caption(sentences.callers_text(result), first.shapes, result.rounds)
    if result.comparisons:
        times = [(engine.name, engine.median_ms) for engine in result.engines]
        yield tables.speed_table(caption, times, [None, *result.comparisons])
    headers = ["Engine", ">Min", ">Median", ">p90", ">p99", ">Samples/s", ">95% interval", ">First call", ">Warm-up"]
    rows = [tables.latency_row(engine) for engine in result.engines]
    yield table("Latency in ms" if result.comparisons else f"{caption}, in ms", headers, rows)
    if on_gpu := [(engine.name, engine.gpu) for engine in result.engines if engine.gpu]:
        rows = [[name, *map(figure, (gpu.enqueue_ms, gpu.copies_ms, gpu.compute_ms))] for name, gpu in on_gpu]
        yield table(f"On the {on_gpu[0][1].card}, in ms", ["Engine", ">Enqueue", ">Copies", ">Compute"], rows)
    for engine in result.engines:
        if engine.roofline:
            yield from starmap(table, roofline_grids(engine.name, engine.roofline))
            yield tables.shares(engine, "  ")
        elif engine.time_by_precision:
            slowest = sorted(engine.layers, key=lambda layer: -(layer.time_ms or 0))
            slowest = slowest if result.profile else slowest[:_SLOWEST_SHOWN]
            title = f"Slowest layers of {engine.name} ({len(slowest)} of {len(engine.layers)})"
            yield Group(tables.layer_table(title, slowest, tables.time_of(engine.layers)), tables.shares(engine, "  "))


@_blocks.register
def _eval(result: EvalResult) -> Blocks:
    yield headline(sentences.eval_verdicts(result))
    repeats = f" ({counted(result.duplicates, 'duplicate')} left out)" if result.duplicates else ""
    if result.comparisons or repeats:
        scores = [(engine.name, engine.metrics) for engine in result.engines]
        caption = f"Accuracy on {counted(result.samples, 'sample')}{repeats}"
        yield tables.accuracy_table(caption, scores, [None, *result.comparisons])
    if result.comparisons and result.engines[0].metrics:
        rows = [
            [each.name, tables.per_cent(each.agreement), f"{figure(each.divergence)}%"] for each in result.comparisons
        ]
        yield table(f"Outputs against {result.engines[0].name}", ["Engine", ">Agreement", ">Worst channel"], rows)


@_blocks.register
def _optimize(result: OptimizeResult) -> Blocks:
    candidates = result.candidates
    yield headline([sentences.optimize_verdict(result)])
    caption = tables.timing_caption(target_text(result.device, result.threads), result.shapes, result.rounds)
    if candidates[0].dla_share is not None:
        yield table(*devices.shares_grid(result))
    else:
        times = [(each.name, each.median_ms) for each in candidates]
        yield tables.speed_table(caption, times, [each.bench for each in candidates])
    scores = [(each.name, dict(list(each.metrics.items())[:1])) for each in candidates]
    caption = f"Accuracy on {counted(result.samples, 'held-out sample')}"
    if candidates[0].metrics or len(candidates) > 1:
        yield tables.accuracy_table(caption, scores, [each.eval for each in candidates])
    notes = sentences.search_notes(result)
    notes.append(f"Wrote {result.output}." if result.output else f"Add -o FILE to save the {result.chosen} engine.")
    yield Group(*map(text, notes))


@_blocks.register
def _diff(result: DiffResult) -> Blocks:
    yield headline([sentences.diff_verdict(result), *devices.diff_verdicts(result)])
    scores = [(engine.name, dict(list(engine.metrics.items())[:1])) for engine in result.engines]
    yield tables.accuracy_table(f"Accuracy on {counted(result.samples, 'sample')}", scores, [None, result.outputs])
    yield from starmap(table, devices.diff_grids(result))
    worst = sorted((layer for layer in result.layers if layer.own), key=lambda layer: -(layer.effect or 0))
    rows = [
        [each.name, each.precision, *map(error_text, (each.own, each.worst_channel, each.inherited, each.effect))]
        for each in worst[:_WORST_SHOWN]
    ]
    if rows:
        caption = (
            f"The {len(rows)} of {counted(len(result.layers), 'layer')} with most effect on the outputs "
            f"(errors on {counted(result.layer_samples, 'sample')}, effects on {result.effect_samples})"
        )
        yield table(caption, ["Layer", "Type", ">Own error", ">Worst channel", ">Inherited", ">Effect"], rows)


@_blocks.register
def _export(result: ExportResult) -> Blocks:
    files = f"{result.output} and {result.calib_cache}" if result.calib_cache else result.output
    yield headline([f"Wrote {files}, at opset {result.opset}."])
    if result.format == "qdq":
        yield text("For TensorRT 11, leave out the precision flags. Build it with:")
    else:
        yield text("TensorRT 11 takes no cache. Build it in an older one, with --useDLACore=0 for the DLA:")
    yield Segments([Segment(f"{printable(result.command)}\n")])


@_blocks.register
def _tao(result: TaoResult) -> Blocks:
    target = target_text(result.device, result.threads)
    yield headline([f"Wrote {result.output}: {result.precision} on {target}, tuned for {shapes_text(result.shapes)}."])
    if result.calibration_samples:
        yield text(f"Calibrated on {counted(result.calibration_samples, 'image')}, and wrote {result.calib_cache}.")
    elif result.calib_cache:
        yield text(f"{result.calib_cache} exists, so no image was read. Delete it to calibrate again.")


@_blocks.register
def _explain(result: ExplainResult) -> Blocks:
    yield headline(explain_verdicts(result))
    yield from (table(*listing) for listing in explain_listings(result, _WORST_SHOWN))


@_blocks.register
def _verify(result: VerifyResult) -> Blocks:
    yield headline([devices.verify_verdict(result)])
    yield from starmap(table, devices.verify_grids(result))


@_blocks.register
def _repro(result: ReproResult) -> Blocks:
    yield headline(devices.repro_verdicts(result))
    if notes := devices.repro_notes(result):
        yield Group(*map(text, notes))
