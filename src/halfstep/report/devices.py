"""What is found about devices, as sentences and tables that the terminal and the HTML report share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from halfstep.backends.dla.options import ARITHMETICS
from halfstep.findings import counted
from halfstep.report.sentences import error_text, figure, shapes_text
from halfstep.results import DiffResult, DlaOptimizeResult, InspectResult, ReproResult, VerifyResult

if TYPE_CHECKING:
    from halfstep.diagnose.diff.arithmetic_fit import Fit
    from halfstep.diagnose.diff.drift import Drift

_MOST_DEPTHS = 24
_NODES_SHOWN = 6


class Grid(NamedTuple):
    """A header that starts with ">" is over numbers."""

    caption: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def placement_grids(result: InspectResult) -> Iterator[Grid]:
    if result.subgraphs:
        rows = [
            [str(index), each.backend, str(len(each.layers)), f"{each.share:.1f}%", _span(each.layers)]
            for index, each in enumerate(result.subgraphs)
        ]
        yield Grid("Subgraphs", [">#", "Runs on", ">Layers", ">Arithmetic", "From and to"], rows)
    if result.transitions:
        ends = [f"{index} ({each.backend})" for index, each in enumerate(result.subgraphs)]
        rows = [
            [each.tensor, ends[each.source], ends[each.destination], each.dtype, f"{each.bytes:,}"]
            for each in result.transitions
        ]
        yield Grid("Transitions", ["Tensor", "From", "To", "Type", ">Bytes"], rows)


def _span(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} ... {names[-1]}"


def shares_grid(result: DlaOptimizeResult) -> Grid:
    rows = [[each.name, f"{each.dla_share:.1f}%", f"{each.int8_share:.1f}%"] for each in result.candidates]
    return Grid("Share of the arithmetic (a simulation has no speed)", ["Engine", ">On the DLA", ">In INT8"], rows)


def diff_verdicts(result: DiffResult) -> list[str]:
    if result.fit:
        return _fit_verdicts(result.fit, result.engines[result.devices[0] == "saved"].name)
    return _drift_verdicts(result.drift, result.devices) if result.drift and result.drift.layers else []


def diff_grids(result: DiffResult) -> Iterator[Grid]:
    if fit := result.fit:
        rows = [
            [each.arithmetic, _per_cent(each.error), "yes" if each.fits else "no", each.standing]
            for each in fit.arithmetics
        ]
        caption = f"The saved outputs against each arithmetic, on {counted(fit.samples, 'sample')}"
        yield Grid(caption, ["Arithmetic", ">Error", "Fits", "What is known of it"], rows)
    if result.drift and result.drift.layers:
        yield from _drift_grids(result.drift)


def _drift_verdicts(drift: Drift, devices: tuple[str, str]) -> list[str]:
    first, last = drift.layers[0], drift.layers[-1]
    devices = ("A", "B") if devices[0] == devices[1] else devices
    verdict = (
        f"{devices[1]} drifts from {devices[0]} by {_per_cent(first.drift)} at the first layer, and by "
        f"{_per_cent(last.drift)} at depth {last.depth}."
    )
    if drift.worse is None:
        return [verdict, "Give the float model with --fp32-model to learn which side is the worse."]
    ending = "neither is the worse" if drift.worse == "neither" else f"{devices[drift.worse == 'b']} is the worse"
    weights = " (with the engine's rounded weights; --fp32-model gives the true ones)" * (drift.fp32 == "dequantised")
    distances = f"{devices[0]} is {_per_cent(last.a_from_fp32)} and {devices[1]} {_per_cent(last.b_from_fp32)}"
    return [verdict, f"There {distances} from FP32{weights}, so {ending}."]


def _drift_grids(drift: Drift) -> Iterator[Grid]:
    stride = math.ceil(len(drift.layers) / _MOST_DEPTHS)
    shown = [each for each in drift.layers if (each.depth - 1) % stride == 0 or each is drift.layers[-1]]
    rows = [
        [str(each.depth), each.name, *map(_per_cent, (each.drift, each.a_from_fp32, each.b_from_fp32))]
        for each in shown
    ]
    caption = f"Sum of error over sum of result by depth, on {counted(drift.samples, 'sample')}"
    yield Grid(caption, [">Depth", "Layer", ">B from A", ">A from FP32", ">B from FP32"], rows)
    if names := list(shown[0].by_arithmetic):
        rows = [[str(each.depth), *(_per_cent(each.by_arithmetic.get(name)) for name in names)] for each in shown]
        yield Grid("The drift under each arithmetic of the DLA", [">Depth", *(f">{name}" for name in names)], rows)
        yield Grid("What is known of each", ["Arithmetic", "It is"], [[name, ARITHMETICS[name]] for name in names])
    if rows := [[str(each.depth), *map(_per_cent, each.steps.values())] for each in shown if each.steps]:
        bins = next(each.steps for each in shown if each.steps)
        yield Grid("Values that differ by so many INT8 steps", [">Depth", *(f">{name}" for name in bins)], rows)


def _fit_verdicts(fit: Fit, a: str) -> list[str]:
    closest, fitting = fit.arithmetics[0], [each for each in fit.arithmetics if each.fits]
    if not fitting and closest.error == fit.arithmetics[-1].error:
        verdict = f"No arithmetic fits the saved outputs, and all give {a} the same results, "
        verdict += (
            f"{_per_cent(closest.error)} from them. Give an engine built with --device dla-sim as the device's was."
        )
    elif not fitting:
        verdict = f"No arithmetic fits the saved outputs. The closest, {closest.arithmetic}, is off by "
        verdict += f"{_per_cent(closest.error)}: the device computes in another way, or had other scales or inputs."
    elif len(fitting) > 1:
        names = " and ".join(each.arithmetic for each in fitting)
        verdict = f"The {names} arithmetics fit the saved outputs alike: this engine and data cannot tell them apart."
    else:
        verdict = f"The {fit.best} arithmetic fits the saved outputs, with an error of {_per_cent(fitting[0].error)}."
    if fit.saved_from_fp32 is None:
        return [verdict]
    return [verdict, f"They are {_per_cent(fit.saved_from_fp32)} from FP32, and {a} is {_per_cent(fit.a_from_fp32)}."]


def verify_verdict(result: VerifyResult) -> str:
    if first := result.first_departure:
        return f"{result.name} fails on {result.target}: layer {first.name} departs first, with tactic {first.tactic}."
    if not result.passed:
        return f"{result.name} fails on {result.target}: each layer is right alone, but its outputs depart."
    if not result.layers and all(each.against == "layers" or each.allowance is None for each in result.outputs):
        return f"{result.name} runs on {result.target}, but all in ONNX Runtime, so nothing could be checked."
    return (
        f"{result.name} passes on {result.target}: {counted(len(result.layers), 'layer')} checked against the "
        f"reference at {shapes_text(result.shapes)}."
    )


def verify_grids(result: VerifyResult) -> Iterator[Grid]:
    if wrong := [[each.name, each.precision, each.tactic, each.departure] for each in result.layers if each.departure]:
        yield Grid("Layers that depart", ["Layer", "Type", "Tactic", "How"], wrong)
    rows = [
        [
            "its layers, one at a time" if each.against == "layers" else f"as built on {each.against}",
            error_text(each.error),
            "any" if each.allowance is None else f"{each.allowance:.3g}%",
        ]
        for each in result.outputs
    ]
    yield Grid("Outputs of the whole engine", ["Against", ">Error", ">Allowed"], rows)


def repro_verdicts(result: ReproResult) -> list[str]:
    a, b = (f"{name} on {device}" for name, device in zip(result.engines, result.devices, strict=True))
    if not result.found:
        size = _per_cent(result.difference)
        return [f"There is nothing to shrink: {b} is within {result.tolerance:g}% of {a} (at most {size})."]
    crashes = [f"{side} crashes ({crash})." for side, crash in zip((a, b), result.crashes, strict=True) if crash]
    size = f"by {_per_cent(result.difference)}" if math.isfinite(result.difference) else "in shape, NaN or infinity"
    return crashes or [f"{b} differs from {a} {size}."]


def repro_notes(result: ReproResult) -> list[str]:
    if result.output is None:
        return []
    more = f" and {len(result.nodes) - _NODES_SHOWN} more" if len(result.nodes) > _NODES_SHOWN else ""
    return [
        f"Shrunk from {counted(result.original_nodes, 'node')} to {len(result.nodes)}: "
        f"{', '.join(result.nodes[:_NODES_SHOWN])}{more}.",
        f"The input is {shapes_text(result.shapes)}, from {shapes_text(result.original_shapes)}.",
        *["Its weights and input are random. Names, shapes and single numbers are yours."] * result.scrambled,
        f"Wrote {result.output}: {', '.join(result.files)}. Rerun it with `sh rerun.sh`.",
    ]


def _per_cent(value: float | None) -> str:
    if value is None:
        return ""
    return "not finite" if not math.isfinite(value) else f"{figure(value)}%" if value else "0"
