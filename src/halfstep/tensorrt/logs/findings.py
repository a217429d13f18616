"""What logged runs show, alone and against each other. They were not interleaved, nor their samples paired."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from halfstep.findings import Finding, about
from halfstep.measure.statistics import (
    ACCURACY_MARGIN,
    TIME_MARGIN,
    Interval,
    Verdict,
    count_to_settle,
    judge,
    shrinking,
)
from halfstep.tensorrt.logs.figures import RunComparison
from halfstep.tensorrt.logs.runs import NARROWEST_FIRST, Layer, Run, total_ms
from halfstep.tensorrt.timings import UNSTABLE_VARIATION, Summary

_REFORMAT_SHARE = 10
_FEW_RUNS = 30
_LAUNCH_MS = 2.0
"""Below this, starting the kernels from cold takes about as long as running them."""
_TOO_LONG_FOR_LAUNCHES_MS = 10.0
_COPIES = {"h2d": "inputs to the GPU", "d2h": "outputs from the GPU"}

_BLOCKS = 10
"""Neighbouring queries are alike, so a run counts as this many measurements however long it is."""
_FEWEST_FOR_BLOCKS = 30
_CLEAR_RATIO = 1.1
"""With no spread to go by, only a ratio beyond this is taken for more than drift between two runs."""
_Z = NormalDist().inv_cdf(0.975)


class _Variance(NamedTuple):
    """Of the logarithm of a run's typical time."""

    variance: float
    freedom: int


def explain_runs(runs: Sequence[Run]) -> tuple[list[RunComparison], list[Finding]]:
    """The first run is the baseline."""
    comparisons = []
    findings: list[Finding] = []
    own = {run.name: list(_run_findings(run)) for run in runs}
    for rival in runs[1:]:
        comparison, found = _compare_runs(runs[0], rival)
        comparisons += [comparison] if comparison.verdict or comparison.accuracy_verdict else []
        findings += found
        own[rival.name] += [_layers_unknown()] * _hides_cause(rival, comparison)
    for finding in dict.fromkeys(each for found in own.values() for each in found):
        names = ", ".join(name for name in own if finding in own[name])
        findings += about(names, [finding]) if len(runs) > 1 else [finding]
    return comparisons, findings


def _run_findings(run: Run) -> Iterator[Finding]:
    yield from _completeness(run)
    yield from _invented_ranges(run)
    if run.summary:
        yield from _bounds(run.summary, run.command)
    yield from _launch_cost(run)
    yield from _float_fallbacks(run)
    yield from _dla_fallbacks(run)
    yield from _reformats(run)


def _layers_unknown() -> Finding:
    return Finding(
        "layers-unknown",
        "These files do not show each layer's precision, so fallbacks to float cannot be seen.",
        "Build and run with --profilingVerbosity=detailed --exportLayerInfo=layers.json --exportProfile=profile.json "
        "--separateProfileRun, and give both files to `halfstep explain`.",
    )


def _completeness(run: Run) -> Iterator[Finding]:
    if run.status == "failed" or (run.errors and not (run.status or run.has_speed or run.metrics)):
        cause = f"Its first error: {run.errors[0]:.300}" if run.errors else "The log holds no error message."
        advice = "Mend that, and run it again." if run.errors else "Errors go to standard error: save it with 2>&1."
        yield Finding("run-failed", f"The run FAILED{'' if run.has_speed else ' before it was timed'}. {cause}", advice)
    elif run.status == "cut" and not run.window:
        yield Finding("incomplete-log", "A file is cut short, so only its start was read.", "Copy the whole of it.")
    elif run.window and not run.metrics:
        yield Finding("incomplete-log", "The log ends before this run's scores.", "Copy the whole of it.")
    elif run.status == "passed" and not (run.has_speed or run.metrics):
        skips = [flag for flag in ("--buildOnly", "--skipInference") if flag in run.command]
        advice = f"Leave out {' and '.join(skips)}." if skips else "With a profile, add --separateProfileRun."
        yield Finding("not-timed", "The run passed, but has no Performance summary.", advice)
    elif not (run.status or run.typical_ms or run.metrics or run.exports):
        yield Finding("incomplete-log", "This is a part of a log, with no times in it.", "Copy the whole of it.")


def _invented_ranges(run: Run) -> Iterator[Finding]:
    """Invented ranges do harm only in an engine that was built, and in its INT8 layers."""
    if not run.invented_ranges or (run.status == "failed" and not run.has_speed):
        return
    layers = run.layers.values()
    if any(layer.precision == "int8" for layer in layers):
        message = "It has INT8 layers and no calibration, so trtexec invented the ranges: its outputs mean nothing."
    elif run.status == "cut" or not any(layer.precision for layer in layers) or any(map(_may_be_int8, layers)):
        message = (
            "It allows INT8 with no calibration, so trtexec invented the ranges: "
            "if any layer is INT8, its outputs mean nothing."
        )
    else:
        return
    yield Finding("invented-ranges", message, "Use it for timing only, or give --calib or a Q/DQ model.")


def _may_be_int8(layer: Layer) -> bool:
    return not layer.precision and (layer.is_gemm or layer.is_opaque or layer.kind is None)


def _bounds(summary: Summary, command: str) -> Iterator[Finding]:
    """No advice names a flag that the logged `command` already has."""
    compute = summary.median("compute") or 0
    for stage in summary.bounds():
        median = summary.median(stage) or 0
        if stage != "enqueue":
            message = f"Copying the {_COPIES[stage]} takes {median:.4g} ms, and computing {compute:.4g} ms."
            yield Finding("transfer-bound", message, "Keep the data on the GPU. --noDataTransfers times that.")
            continue
        advice = "Use a larger batch." if "--useCudaGraph" in command else "Add --useCudaGraph, or use a larger batch."
        advice += " Until then a lower precision cannot show its gain."
        if median > _TOO_LONG_FOR_LAUNCHES_MS:
            advice += (
                " So long a call may also be waiting on the GPU, for a plugin or a shape that depends on the data."
            )
        message = f"It is enqueue-bound: queueing a query takes {median:.4g} ms, against {compute:.4g} ms of compute."
        yield Finding("enqueue-bound", message, advice)
    if (summary.variation or 0) > UNSTABLE_VARIATION:
        message = f"The compute time varies by {summary.variation:.1f}% of its mean."
        spin = "" if "--useSpinWait" in command else " add --useSpinWait,"
        yield Finding("unstable-timing", message, f"Lock the GPU's clocks,{spin} and go by the median.")


def _launch_cost(run: Run) -> Iterator[Finding]:
    typical = run.typical_ms or 0
    if not run.summary and 0 < len(run.times) <= _FEW_RUNS and typical < _LAUNCH_MS:
        yield Finding(
            "launch-cost",
            f"{len(run.times)} runs of about {typical:.2g} ms show no warm-up. So few cold runs of so small a net "
            "measure launch cost, not arithmetic, and a narrower precision only adds conversions to launch.",
            "Warm up, time thousands of runs in turn, and use a larger batch: `halfstep bench A B --batch N` does.",
        )


def _float_fallbacks(run: Run) -> Iterator[Finding]:
    if missing := tuple(dict.fromkeys(run.missing_scales)):
        message = f"INT8 scales are missing for {len(missing)} tensors, so the layers that touch them stay float."
        yield Finding("float-fallback", message, "Calibrate on this export of the model.", missing)
    if (wanted := run.precision) in (None, "fp32") or wanted not in NARROWEST_FIRST:
        return
    layers = list(run.layers.values())
    if opaque := [layer for layer in layers if layer.is_opaque]:
        yield Finding(
            "opaque-region",
            f"{len(opaque)} compiled regions hide the precision of what runs inside them.{_cost(run, opaque)}",
            "Without Q/DQ nodes, TensorRT runs a transformer's blocks there in float. Try `halfstep export`.",
            _nodes(opaque),
        )
    gemms = [layer for layer in layers if layer.is_gemm and layer.precision]
    if wide := [
        layer for layer in gemms if NARROWEST_FIRST.index(layer.precision or "") > NARROWEST_FIRST.index(wanted)
    ]:
        yield Finding(
            "float-fallback",
            f"{len(wide)} of {len(gemms)} convolution and matmul layers are not in {wanted.upper()}."
            + _cost(run, wide),
            "A flag only permits a precision: TensorRT keeps a wider one where that is faster, or a scale is missing.",
            _nodes(wide),
        )
    if wanted == "int8" and run.has_speed and not run.metrics and not any(layer.precision for layer in layers):
        yield _layers_unknown()


def _dla_fallbacks(run: Run) -> Iterator[Finding]:
    on_dla = [layer for layer in run.layers.values() if layer.device == "dla"]
    on_gpu = [layer for layer in run.layers.values() if layer.device == "gpu"] if on_dla or run.wants_dla else []
    if not (names := tuple(layer.name for layer in on_gpu) or tuple(run.dla_refusals)):
        return
    message = f"Layers that fell back from the DLA to the GPU: {len(names)}.{_cost(run, on_gpu) if on_gpu else ''}"
    if on_gpu:
        message += f" That leaves {len(on_dla)} separate regions on the DLA." if len(on_dla) != 1 else ""
    if reasons := [f"{name}: {reason}" for name, reason in run.dla_refusals.items() if reason]:
        message += f" {reasons[0]}"
    advice = "Each change of device costs a copy. Replace those layers, or move them to the ends of the model."
    yield Finding("dla-fallback", message, advice, names)


def _reformats(run: Run) -> Iterator[Finding]:
    reformats = [layer for layer in run.layers.values() if layer.is_reformat]
    if (_share_of_time(run, reformats) or 0) > _REFORMAT_SHARE:
        yield Finding(
            "conversion-overhead",
            f"{len(reformats)} of {len(run.layers)} layers only change a tensor's type or layout."
            + _cost(run, reformats),
            "Give neighbouring layers one precision. In a Q/DQ model, quantise the inputs of residual additions too.",
            _nodes(sorted(reformats, key=lambda layer: -(layer.time_ms or 0))),
        )


def _share_of_time(run: Run, layers: list[Layer]) -> float | None:
    whole = total_ms(run.layers.values())
    return 100 * total_ms(layers) / whole if whole else None


def _cost(run: Run, layers: list[Layer]) -> str:
    share = _share_of_time(run, layers)
    return "" if share is None else f" They take {share:.1f}% of the time."


def _nodes(layers: Sequence[Layer]) -> tuple[str, ...]:
    return tuple(node for layer in layers for node in layer.nodes or (layer.name,))


def _compare_runs(baseline: Run, rival: Run) -> tuple[RunComparison, list[Finding]]:
    comparison = _with_speed(RunComparison(rival.name, baseline.name), baseline, rival)
    comparison = _with_accuracy(comparison, baseline, rival)
    findings = [*_unlike(baseline, rival, comparison), *_no_speedup(baseline, rival, comparison)]
    return comparison, [*_unrelated_outputs(baseline, rival), *_unrelated_outputs(rival, baseline), *findings]


def _hides_cause(rival: Run, comparison: RunComparison) -> bool:
    """Whether a run is no faster, and its log does not say in what precision."""
    return comparison.verdict not in (None, "faster") and rival.is_trtexec_log and rival.precision is None


def _with_speed(comparison: RunComparison, baseline: Run, rival: Run) -> RunComparison:
    """Only like is held against like. Streams that share a device slow each other, so then throughput comes first."""
    before, after = baseline.typical_times, rival.typical_times
    measures = ["throughput"] * (baseline.several_streams or rival.several_streams) + list(before)
    if not (measure := next((name for name in measures if name in before and name in after), None)):
        return comparison
    speedup = before[measure] / after[measure]
    first, second = (_variance(run) if measure == "compute" else None for run in (baseline, rival))
    if first is None or second is None:
        clear = max(speedup, 1 / speedup) >= _CLEAR_RATIO
        verdict: Verdict = "undecided" if not clear else "faster" if speedup > 1 else "slower"
        return replace(comparison, speedup=speedup, verdict=verdict)
    variance = first.variance + second.variance
    freedom = variance**2 / sum(each.variance**2 / each.freedom for each in (first, second)) if variance > 1e-20 else 1
    factor = math.exp(min(float(stdtrit(freedom, 0.975)) * math.sqrt(variance), 50))
    low, high = speedup / factor, speedup * factor
    gains = 100 * (low - 1), 100 * (high - 1)
    count = min(len(baseline.times), len(rival.times))
    needed = _to_settle(100 * (speedup - 1), gains, count, TIME_MARGIN) if 0 < count < _FEWEST_FOR_BLOCKS else None
    verdict = judge(gains, TIME_MARGIN, "faster", "slower")
    return replace(comparison, speedup=speedup, interval=(low, high), verdict=verdict, runs_to_settle=needed)


def _to_settle(estimate: float, interval: Interval, count: int, margin: float) -> int | None:
    return count_to_settle(shrinking(estimate, interval, count), count, margin)


def _variance(run: Run) -> _Variance | None:
    """From the times themselves, or else from how far the summary's lowest percentile lies above its median."""
    values = np.log([each for each in run.times or run.averages if each > 0])
    if len(values) >= _FEWEST_FOR_BLOCKS:
        values = np.array([np.median(block) for block in np.array_split(values, _BLOCKS)])
    if len(values) > 1:
        return _Variance(float(values.var(ddof=1)) / len(values), len(values) - 1)
    compute = run.summary.stages.get("compute", {}) if run.summary else {}
    tails = sorted(
        (float(key[1:]), value) for key, value in compute.items() if key[0] == "p" and 75 <= float(key[1:]) < 100
    )
    if not tails or not 0 < compute.get("median", 0) <= tails[0][1]:
        return None
    deviation = math.log(tails[0][1] / compute["median"]) / NormalDist().inv_cdf(tails[0][0] / 100)
    return _Variance(deviation**2 / _BLOCKS, _BLOCKS - 1)


def _with_accuracy(comparison: RunComparison, baseline: Run, rival: Run) -> RunComparison:
    if "top1" not in baseline.metrics or "top1" not in rival.metrics:
        return comparison
    interval = _difference_interval(baseline, rival, "top1")
    same: bool | None = None
    if baseline.scored and rival.scored:
        same = baseline.scored == rival.scored
    elif baseline.samples and rival.samples and baseline.samples != rival.samples:
        same = False
    difference = round(rival.metrics["top1"] - baseline.metrics["top1"], 6)
    count = min(baseline.samples or 0, rival.samples or 0)
    return replace(
        comparison,
        difference=difference,
        samples_to_settle=_to_settle(difference, interval, count, ACCURACY_MARGIN) if interval else None,
        difference_interval=interval,
        accuracy_verdict=judge(interval, ACCURACY_MARGIN) if interval else "undecided",
        same_samples=same,
    )


def _difference_interval(baseline: Run, rival: Run, metric: str) -> Interval | None:
    """Newcombe's, for two independent samples, in points."""
    if not baseline.samples or not rival.samples:
        return None
    old, new = baseline.metrics[metric] / 100, rival.metrics[metric] / 100
    (old_low, old_high), (new_low, new_high) = _wilson(old, baseline.samples), _wilson(new, rival.samples)
    below, above = math.hypot(new - new_low, old_high - old), math.hypot(new_high - new, old - old_low)
    return 100 * (new - old - below), 100 * (new - old + above)


def _wilson(share: float, count: int) -> Interval:
    centre = share + _Z**2 / (2 * count)
    half_width = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return (centre - half_width) / (1 + _Z**2 / count), (centre + half_width) / (1 + _Z**2 / count)


def _unlike(baseline: Run, rival: Run, comparison: RunComparison) -> Iterator[Finding]:
    if comparison.same_samples is False:
        yield Finding(
            "different-samples",
            f"The samples differ: {baseline.name} scored {_scored(baseline)}, and {rival.name} {_scored(rival)}. "
            "So the difference in accuracy may lie in the data.",
            "Score both on the same samples, as `halfstep eval` does. In sampleINT8, give both the same batch=.",
        )
    if comparison.speedup is None:
        if baseline.has_speed and rival.has_speed:
            message = f"{baseline.name} and {rival.name} give no time of the same kind, so they are not compared."
            yield Finding("different-measures", message, "Give the whole Performance summary of each.")
        return
    if baseline.shapes and rival.shapes and sorted(baseline.shapes.values()) != sorted(rival.shapes.values()):
        sizes = " against ".join(", ".join(run.shapes.values()) for run in (baseline, rival))
        message = f"{baseline.name} and {rival.name} ran on inputs of different sizes: {sizes}."
        yield Finding("different-shapes", message, "Give both the same --shapes.")
    if baseline.device and rival.device and baseline.device != rival.device:
        message = f"{baseline.name} ran on {baseline.device}, and {rival.name} on {rival.device}."
        yield Finding("different-devices", message, "To compare the engines, run both on one device.")


def _scored(run: Run) -> str:
    window = f" (numbers {run.scored[0]:,} to {run.scored[1]:,})" if run.scored else ""
    return f"{run.samples:,} images{window}" if run.samples else f"images{window}"


def _no_speedup(baseline: Run, rival: Run, comparison: RunComparison) -> Iterator[Finding]:
    precisions = [baseline.precision, rival.precision]
    if comparison.speedup is None or None in precisions or precisions[0] == precisions[1]:
        return
    rival_is_narrower = NARROWEST_FIRST.index(precisions[1] or "") < NARROWEST_FIRST.index(precisions[0] or "")
    narrow, wide = (rival, baseline) if rival_is_narrower else (baseline, rival)
    speedup = comparison.speedup if rival_is_narrower else 1 / comparison.speedup
    if speedup <= 1 + TIME_MARGIN / 100:
        message = f"{narrow.name} is no faster than {wide.name}: it has {speedup:.2f}x the speed."
        yield Finding("no-speedup", message, "Look at what bounds the time, and at which layers are really narrow.")


def _unrelated_outputs(good: Run, bad: Run) -> Iterator[Finding]:
    """Rounding swaps near ties. It can push out of the top five only a label that was not already first."""
    first, second = good.metrics, bad.metrics
    if len(first) < 2 or len(second) < 2:
        return
    interval = _difference_interval(good, bad, "top5")
    loss, at_risk = first["top5"] - second["top5"], first["top5"] - first["top1"]
    if (-interval[1] if interval else loss) > max(at_risk, ACCURACY_MARGIN):
        yield Finding(
            "unrelated-outputs",
            f"Rounding does not explain the top-5 loss of {loss:.2f} points in {bad.name}. Rounding swaps near ties, "
            f"and only {at_risk:.2f}% of {good.name}'s labels were in second to fifth place. Labels that were first "
            "fell out of the top five, as when outputs have nothing to do with their inputs.",
            "Look for stale, misplaced or corrupt data, such as a batch that was cut down, before blaming precision.",
        )
