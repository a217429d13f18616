"""The report of `diff`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from halfstep.findings import counted
from halfstep.report.comparisons import accuracy_table, accuracy_tile, changed_samples
from halfstep.report.document import Block, Document, Table, Tile
from halfstep.report.layers import LAYER_ERRORS, error_charts, every_layer
from halfstep.report.sentences import agreement_text, cannot_compare, change_text, distance_text, error_text, figure
from halfstep.report.simulator import NO_FIT_ADVICE, arithmetic_tables
from halfstep.results import DiffResult

if TYPE_CHECKING:
    from halfstep.diagnose.figures import Drift, Fit

_WORST_SHOWN = 10
_MOST_DEPTHS = 24


def document(result: DiffResult) -> Document:
    verdicts = [_verdict(result)]
    if result.fit:
        verdicts += _fit_verdicts(result.fit, result.engines[result.devices[0] == "saved"].name)
    elif result.drift and result.drift.layers:
        verdicts += _drift_verdicts(result.drift, result.devices)
    sides = " against ".join(dict.fromkeys(result.devices))
    counts = f", layers on {result.layer_samples}, effects on {result.effect_samples}" if result.layers else ""
    return Document(
        verdicts,
        list(_blocks(result)),
        context=f"{sides}, outputs on {counted(result.samples, 'sample')}{counts}",
        tone="bad" if result.culprits else "good" if result.layers else "doubt",
        tiles=list(_tiles(result)),
    )


def _verdict(result: DiffResult) -> str:
    outputs = result.outputs
    b, a = outputs.name, outputs.baseline
    if outputs.incomparable and not result.culprits:
        scores = "" if outputs.metric == "divergence" else f" On its answers, {change_text(outputs)}."
        return cannot_compare(outputs) + scores
    if not outputs.divergence:
        return f"{b} gives the same outputs as {a} on {counted(result.samples, 'sample')}."
    if outputs.metric == "divergence" and math.isfinite(outputs.divergence):
        change = (
            f"a typical output channel is off by {figure(outputs.mean_divergence)}%, "
            f"and the worst by {figure(outputs.divergence)}%"
        )
    else:
        change = change_text(outputs)
    if any(engine.precision == "saved" for engine in result.engines):
        return f"{b} against {a}: {change}."
    if not result.layers:
        return f"The layers of {a} and {b} cannot be aligned. At the outputs, {change}."
    if not result.culprits:
        return f"No layer of {b} stands out against {a}: {change}."
    worst = result.culprits[0]
    place = f"at {' and '.join(worst.nodes[:2])}" if worst.nodes else f"at its input '{worst.tensor}'"
    return f"{b} departs from {a} most {place}: {change}."


def _tiles(result: DiffResult) -> Iterator[Tile]:
    outputs = result.outputs
    yield Tile("Typical output channel", error_text(outputs.mean_divergence), "RMS error")
    yield Tile("Worst output channel", error_text(outputs.divergence), "RMS error")
    if outputs.metric != "divergence":
        yield accuracy_tile(outputs)
    elif agreement := agreement_text(outputs):
        yield Tile("Same class", agreement, "of the samples")
    if result.layers:
        tone = "bad" if result.culprits else "good"
        yield Tile("Causes found", str(len(result.culprits)), f"in {counted(len(result.layers), 'layer')}", tone)


def _blocks(result: DiffResult) -> Iterator[Block]:
    (a, b), outputs = result.engines, result.outputs
    scores = [(a.name, a.metrics, None), (b.name, b.metrics, outputs)]
    yield accuracy_table(f"Accuracy on {counted(result.samples, 'sample')}", scores, brief=True, only="terminal")
    if result.fit:
        yield _fit_table(result.fit)
    if result.drift and result.drift.layers:
        yield from _drift_tables(result.drift)
    yield from _worst_layers(result)
    yield from error_charts(outputs.name, result.layers, result.culprits)
    yield from every_layer(outputs.name, (), result.layers, result.culprits)
    yield from changed_samples(outputs)


def _worst_layers(result: DiffResult) -> Iterator[Table]:
    worst = sorted((layer for layer in result.layers if layer.own), key=lambda layer: -(layer.effect or 0))
    rows = [
        [each.name, each.precision, *map(error_text, (each.own, each.worst_channel, each.inherited, each.effect))]
        for each in worst[:_WORST_SHOWN]
    ]
    if rows:
        caption = (
            f"The {len(rows)} of {counted(len(result.layers), 'layer')} with most effect on the outputs "
            f"(errors measured on {counted(result.layer_samples, 'sample')}, effects on {result.effect_samples})"
        )
        headers = ["Layer", "Type", ">Own error", ">Worst channel", ">Inherited", ">Effect"]
        yield Table(caption, headers, rows, footnotes=[LAYER_ERRORS], only="terminal")


def _drift_verdicts(drift: Drift, devices: tuple[str, str]) -> list[str]:
    first, last = drift.layers[0], drift.layers[-1]
    devices = ("A", "B") if devices[0] == devices[1] else devices
    verdict = (
        f"{devices[1]} drifts from {devices[0]} by {distance_text(first.drift)} at the first layer, and by "
        f"{distance_text(last.drift)} at layer {last.depth}."
    )
    if drift.worse is None:
        return [verdict, "Give the float model with --fp32-model to learn which side is the worse."]
    ending = "neither is the worse" if drift.worse == "neither" else f"{devices[drift.worse == 'b']} is the worse"
    weights = " (with the engine's rounded weights; --fp32-model gives the true ones)" * (drift.fp32 == "dequantised")
    distances = f"{devices[0]} is {distance_text(last.a_from_fp32)} and {devices[1]} {distance_text(last.b_from_fp32)}"
    return [verdict, f"There {distances} from FP32{weights}, so {ending}."]


def _drift_tables(drift: Drift) -> Iterator[Table]:
    stride = math.ceil(len(drift.layers) / _MOST_DEPTHS)
    shown = [each for each in drift.layers if (each.depth - 1) % stride == 0 or each is drift.layers[-1]]
    rows = [
        [str(each.depth), each.name, *map(distance_text, (each.drift, each.a_from_fp32, each.b_from_fp32))]
        for each in shown
    ]
    caption = (
        f"Each layer's summed absolute error, in per cent of its summed result, on {counted(drift.samples, 'sample')}"
    )
    yield Table(caption, [">Depth", "Layer", ">B from A", ">A from FP32", ">B from FP32"], rows)
    yield from arithmetic_tables(shown)
    if rows := [[str(each.depth), *map(distance_text, each.steps.values())] for each in shown if each.steps]:
        bins = next(each.steps for each in shown if each.steps)
        yield Table("Values that differ by so many INT8 steps", [">Depth", *(f">{name}" for name in bins)], rows)


def _fit_verdicts(fit: Fit, a: str) -> list[str]:
    closest, fitting = fit.arithmetics[0], [each for each in fit.arithmetics if each.fits]
    if not fitting and closest.error == fit.arithmetics[-1].error:
        verdict = f"No arithmetic fits the saved outputs, and all give {a} the same results, "
        verdict += f"{distance_text(closest.error)} from them. {NO_FIT_ADVICE}"
    elif not fitting:
        verdict = f"No arithmetic fits the saved outputs. The closest, {closest.arithmetic}, is off by "
        verdict += f"{distance_text(closest.error)}: the device computes in another way, or had other scales or inputs."
    elif len(fitting) > 1:
        names = " and ".join(each.arithmetic for each in fitting)
        verdict = f"The {names} arithmetics fit the saved outputs alike: this engine and data cannot tell them apart."
    else:
        error = distance_text(fitting[0].error)
        verdict = f"The {fit.best} arithmetic fits the saved outputs, with an error of {error}."
    if fit.saved_from_fp32 is None:
        return [verdict]
    saved, simulated = distance_text(fit.saved_from_fp32), distance_text(fit.a_from_fp32)
    return [verdict, f"They are {saved} from FP32, and {a} is {simulated}."]


def _fit_table(fit: Fit) -> Table:
    rows = [
        [each.arithmetic, distance_text(each.error), "yes" if each.fits else "no", each.standing]
        for each in fit.arithmetics
    ]
    caption = f"The saved outputs against each arithmetic, on {counted(fit.samples, 'sample')}"
    return Table(caption, ["Arithmetic", ">Error", "Fits", "What is known of it"], rows)
