"""What one run's files show."""

from collections.abc import Iterator, Sequence

from halfstep.findings import Finding
from halfstep.tensorrt.logs.runs import NARROWEST_FIRST, Layer, Run, total_ms
from halfstep.tensorrt.timings import UNSTABLE_VARIATION, Summary

_REFORMAT_SHARE = 10
_FEW_RUNS = 30
_LAUNCH_MS = 2.0
"""Below this, starting the kernels from cold takes about as long as running them."""
_TOO_LONG_FOR_LAUNCHES_MS = 10.0
_COPIES = {"h2d": "inputs to the GPU", "d2h": "outputs from the GPU"}


def run_findings(run: Run) -> Iterator[Finding]:
    yield from _completeness(run)
    yield from _invented_ranges(run)
    if run.summary:
        yield from _bounds(run.summary)
    yield from _launch_cost(run)
    yield from _float_fallbacks(run)
    yield from _dla_fallbacks(run)
    yield from _reformats(run)


def layers_unknown() -> Finding:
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
        advice = "Leave out --buildOnly and --skipInference, and add --separateProfileRun to any profile."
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


def _bounds(summary: Summary) -> Iterator[Finding]:
    compute = summary.median("compute") or 0
    for stage in summary.bounds():
        median = summary.median(stage) or 0
        if stage != "enqueue":
            message = f"Copying the {_COPIES[stage]} takes {median:.4g} ms, and computing {compute:.4g} ms."
            yield Finding("transfer-bound", message, "Keep the data on the GPU. --noDataTransfers times that.")
            continue
        advice = "Add --useCudaGraph, or use a larger batch. Until then a narrower precision cannot show its gain."
        if median > _TOO_LONG_FOR_LAUNCHES_MS:
            advice += (
                " So long a call may also be waiting on the GPU, for a plugin or a shape that depends on the data."
            )
        message = f"It is enqueue-bound: queueing a query takes {median:.4g} ms, against {compute:.4g} ms of compute."
        yield Finding("enqueue-bound", message, advice)
    if (summary.variation or 0) > UNSTABLE_VARIATION:
        message = f"The compute time varies by {summary.variation:.1f}% of its mean."
        yield Finding("unstable-timing", message, "Lock the GPU's clocks, add --useSpinWait, and go by the median.")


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
        yield layers_unknown()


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
