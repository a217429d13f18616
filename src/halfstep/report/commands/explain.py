"""The report of `explain`."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from halfstep.findings import counted
from halfstep.measure.statistics import TIME_MARGIN
from halfstep.report.charts import Estimate, LayerTime, time_by_layer
from halfstep.report.comparisons import MOST_TILES, interval_chart
from halfstep.report.document import TONES, Chart, Document, Section, Table, Tile, worst_tone
from halfstep.report.sentences import figure, metric_name, per_cent, points
from halfstep.results import ExplainResult
from halfstep.tensorrt.logs.figures import LoggedLayer, LoggedRun, RunComparison

_SLOWEST_SHOWN = 10


def document(result: ExplainResult) -> Document:
    runs, comparisons = result.runs, result.comparisons
    verdicts = [sentence for each in comparisons for sentence in (_speed(each), _accuracy(each)) if sentence]
    drawn = list(_charts(result))
    tiles = [
        Tile(run.name, f"{figure(run.median_ms)} ms", f"bound by {run.bound}" if run.bound else "")
        for run in runs
        if run.median_ms
    ]
    return Document(
        verdicts or [_description(run) for run in runs],
        [*([Section("Time", drawn)] if drawn else []), *(table for table in _tables(result) if table.rows)],
        context=counted(len(runs), "run"),
        tone=worst_tone(verdict for each in comparisons for verdict in (each.verdict, each.accuracy_verdict)),
        tiles=tiles[:MOST_TILES],
    )


def _description(run: LoggedRun) -> str:
    facts = ["failed"] * (run.status == "failed")
    if run.median_ms:
        facts.append(f"takes {figure(run.median_ms)} ms" + (f", bound by {run.bound}" if run.bound else ""))
    facts += [f"scores {score:.2f}% {metric_name(name)}" for name, score in run.metrics.items()]
    facts += [f"has {counted(len(run.layers), 'layer')}"] * bool(run.layers)
    return f"{run.name} {' and '.join(facts) or 'holds no measurement'}."


def _speed(each: RunComparison) -> str:
    if each.speedup is None:
        return ""
    doubt = "95% interval {:.2f} to {:.2f}".format(*each.interval) if each.interval else "the files allow no interval"
    ratio = f"{each.speedup:.2f}x the speed ({doubt})"
    if each.verdict == "same":
        return f"{each.name} has the same speed as {each.baseline}: {ratio}."
    if each.verdict != "undecided":
        return f"{each.name} is {each.verdict} than {each.baseline}: {ratio}."
    claim = f"{each.name} is {'no' if each.speedup <= 1 else 'not shown to be'} faster than {each.baseline}"
    return f"{claim}: {ratio}.{_to_settle(each.runs_to_settle, 'runs')}"


def _accuracy(each: RunComparison) -> str:
    if each.difference is None:
        return ""
    interval = each.difference_interval
    doubt = f"unpaired 95% interval {points(interval[0])} to {points(interval[1])}" if interval else "no sample counts"
    verdict = {"same": "the same as", "undecided": "not shown to differ from"}.get(each.accuracy_verdict or "")
    caveat = ", but the samples differ" if each.same_samples is False else ""
    return (
        f"In accuracy {each.name} is {verdict or f'{each.accuracy_verdict} than'} {each.baseline}{caveat}: "
        f"top-1 changes by {points(each.difference)} points ({doubt}).{_to_settle(each.samples_to_settle, 'samples')}"
    )


def _to_settle(count: int | None, what: str) -> str:
    return f" About {count:,} {what} of each would settle it." if count else ""


def _charts(result: ExplainResult) -> Iterator[Chart]:
    estimates = [
        Estimate(each.name, each.speedup, each.interval, TONES[each.verdict])
        for each in result.comparisons
        if each.speedup and each.interval and each.verdict
    ]
    if estimates:
        yield interval_chart(f"Speed-up over {result.runs[0].name}", estimates, 1, TIME_MARGIN / 100, None, "x")
    longest = max((layer.time_ms or 0 for run in result.runs for layer in run.layers), default=0)
    for run in result.runs:
        if run.time_by_precision:
            times = [LayerTime(layer.name, layer.category, layer.time_ms or 0) for layer in run.layers]
            legend = [(f"bar {name}", f"{name} {share:.1f}%") for name, share in run.time_by_precision.items()]
            yield Chart(partial(time_by_layer, times, longest), f"{run.name}, ms by layer", legend=legend)


def _tables(result: ExplainResult) -> Iterator[Table]:
    runs = result.runs
    yield Table("Runs", ["Run", "Files", "Version", "Device", "Status"], [_origin(run) for run in runs])
    headers = ["Run", ">Queries", ">qps", ">Median", ">p99", ">Enqueue", ">H2D", ">D2H", "Bound"]
    yield Table("Speed, in ms", headers, [_speed_row(run) for run in runs if run.median_ms])
    yield Table("Accuracy", ["Run", ">Top-1", ">Top-5", ">Samples"], [_scores(run) for run in runs if run.metrics])
    for run in runs:
        yield from _layer_tables(run)


def _origin(run: LoggedRun) -> list[str]:
    return [run.name, ", ".join(run.files), run.version or "", run.device or "", run.status or ""]


def _speed_row(run: LoggedRun) -> list[str]:
    if not (summary := run.summary):
        return [run.name, "", "", _figure(run.median_ms)]
    values = [summary.throughput, run.median_ms, summary.stages.get("compute", {}).get("p99")]
    values += map(summary.median, ("enqueue", "h2d", "d2h"))
    return [run.name, f"{summary.queries:,}" if summary.queries else "", *map(_figure, values), run.bound or ""]


def _scores(run: LoggedRun) -> list[str]:
    scores = (per_cent(run.metrics.get(name)) for name in ("top1", "top5"))
    return [run.name, *scores, f"{run.samples:,}" if run.samples else ""]


def _layer_tables(run: LoggedRun) -> Iterator[Table]:
    counts, shares = Counter(layer.category for layer in run.layers), run.time_by_precision
    if set(counts) != {"unknown"}:
        rows = [
            [name, str(counts[name]), f"{shares.get(name, 0):.1f}%" if shares else ""] for name in {**shares, **counts}
        ]
        caption = f"{'Time' if shares else 'Layers'} by precision in {run.name}"
        yield Table(caption, ["Precision", ">Layers", ">Time"], rows)
    caption, headers = f"Layers of {run.name}", ["Layer", "Kind", "Type", "Device", ">ms"]
    yield Table(caption, headers, list(map(_layer, run.layers)), only="html")
    slowest = sorted(run.layers, key=lambda layer: -(layer.time_ms or 0))[:_SLOWEST_SHOWN]
    if len(slowest) < len(run.layers):
        caption += f" ({'the slowest ' if shares else ''}{len(slowest)} of {len(run.layers)})"
    yield Table(caption, headers, list(map(_layer, slowest)), only="terminal")


def _layer(layer: LoggedLayer) -> list[str]:
    return [layer.name, layer.kind or "", layer.precision or "", layer.device or "", _figure(layer.time_ms)]


def _figure(value: float | None) -> str:
    return "" if value is None else figure(value)
