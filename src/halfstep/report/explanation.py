"""What `explain` found, as the sentences and tables that both the terminal and the HTML report show."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from halfstep.findings import counted
from halfstep.report.sentences import METRIC_NAMES, figure, points
from halfstep.results import ExplainResult
from halfstep.tensorrt.logs.figures import LoggedLayer, LoggedRun, RunComparison


class Listing(NamedTuple):
    """A header that starts with ">" is over numbers."""

    caption: str
    headers: list[str]
    rows: list[list[str]]


def explain_verdicts(result: ExplainResult) -> list[str]:
    sentences = [sentence for each in result.comparisons for sentence in (_speed(each), _accuracy(each)) if sentence]
    return sentences or [_description(run) for run in result.runs]


def explain_listings(result: ExplainResult, most_layers: int | None = None) -> Iterator[Listing]:
    runs = result.runs
    listings = [
        Listing("Runs", ["Run", "Files", "Version", "Device", "Status"], [_origin(run) for run in runs]),
        Listing(
            "Speed, in ms",
            ["Run", ">Queries", ">qps", ">Median", ">p99", ">Enqueue", ">H2D", ">D2H", "Bound"],
            [_speed_row(run) for run in runs if run.median_ms],
        ),
        Listing("Accuracy", ["Run", ">Top-1", ">Top-5", ">Samples"], [_scores(run) for run in runs if run.metrics]),
        *(listing for run in runs for listing in _layer_listings(run, most_layers)),
    ]
    return (listing for listing in listings if listing.rows)


def _description(run: LoggedRun) -> str:
    facts = ["failed"] * (run.status == "failed")
    if run.median_ms:
        facts.append(f"takes {figure(run.median_ms)} ms" + (f", bound by {run.bound}" if run.bound else ""))
    facts += [f"scores {score:.2f}% {METRIC_NAMES[name]}" for name, score in run.metrics.items()]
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


def _to_settle(count: int | None, what: str) -> str:
    return f" About {count:,} {what} of each would settle it." if count else ""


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


def _origin(run: LoggedRun) -> list[str]:
    return [run.name, ", ".join(run.files), run.version or "", run.device or "", run.status or ""]


def _speed_row(run: LoggedRun) -> list[str]:
    if not (summary := run.summary):
        return [run.name, "", "", _figure(run.median_ms), *[""] * 5]
    values = [summary.throughput, run.median_ms, summary.stages.get("compute", {}).get("p99")]
    values += map(summary.median, ("enqueue", "h2d", "d2h"))
    return [run.name, f"{summary.queries:,}" if summary.queries else "", *map(_figure, values), run.bound or ""]


def _scores(run: LoggedRun) -> list[str]:
    scores = (f"{run.metrics[name]:.2f}%" if name in run.metrics else "" for name in ("top1", "top5"))
    return [run.name, *scores, f"{run.samples:,}" if run.samples else ""]


def _layer_listings(run: LoggedRun, most: int | None) -> Iterator[Listing]:
    counts = Counter("reformat" if layer.reformat else layer.precision or "unknown" for layer in run.layers)
    shares = run.time_by_precision
    if set(counts) != {"unknown"}:
        rows = [
            [name, str(counts[name]), f"{shares.get(name, 0):.1f}%" if shares else ""] for name in {**shares, **counts}
        ]
        yield Listing(
            f"{'Time' if shares else 'Layers'} by precision in {run.name}", ["Precision", ">Layers", ">Time"], rows
        )
    shown = sorted(run.layers, key=lambda layer: -(layer.time_ms or 0))[:most] if most else run.layers
    part = f" ({'the slowest ' if shares else ''}{len(shown)} of {len(run.layers)})" * (len(shown) < len(run.layers))
    yield Listing(f"Layers of {run.name}{part}", ["Layer", "Kind", "Type", "Device", ">ms"], list(map(_layer, shown)))


def _layer(layer: LoggedLayer) -> list[str]:
    return [layer.name, layer.kind or "", layer.precision or "", layer.device or "", _figure(layer.time_ms)]


def _figure(value: float | None) -> str:
    return "" if value is None else figure(value)
