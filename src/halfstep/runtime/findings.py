"""What a user should know about how an engine was built, and how it was laid on its device."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

from halfstep.errors import ModelError
from halfstep.findings import PASTE, Finding, counted, listed, target_in_words
from halfstep.ir.quantization import FLOAT8, PRECISION_OF
from halfstep.layers.kinds import Attention, Layer, Segment, is_fallback
from halfstep.quantize.plan import QUICKER_IN_FP16
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.file import Metadata

UNCHECKED = "unchecked_ranges"
_CHECK = "check_findings"
_UNUSED = "unused_options"
_EMULATED_IN_FP16 = {PRECISION_OF[dtype] for dtype in FLOAT8}
"""The precisions whose values a device that lacks them holds in FP16."""
INVENTED = "invented_ranges"
IMPORTED = "imported_ranges"
_ROUNDED = "rounded_weights"
FROM_THE_MODEL = (
    "Build from the original model by this engine's plan, adding any options for its task and shapes, "
    f"and any --layer-precision{PASTE}halfstep build MODEL --plan ENGINE -o NEW"
)


def check_evidence(findings: Sequence[Finding]) -> dict[str, object]:
    """What an engine remembers of the check that its build made."""
    return {_CHECK: [asdict(each) | {"nodes": list(each.nodes)} for each in findings]}


def unused_evidence(options: Sequence[str]) -> dict[str, object]:
    return {_UNUSED: list(options)} if options else {}


def lasting_evidence(metadata: Metadata, rounded: Sequence[str]) -> dict[str, object]:
    """What still holds once some layers have another precision. `rounded` are the ones whose weights were narrow."""
    evidence = metadata.evidence
    kept = {key: evidence[key] for key in (UNCHECKED, IMPORTED) if key in evidence}
    if repairs := [each for each in _build_findings(metadata) if each.code in ("repaired", "odd-samples")]:
        kept |= check_evidence(repairs)
    names = list(dict.fromkeys([*evidence.get(_ROUNDED, ()), *rounded]))
    return kept | ({_ROUNDED: names} if names else {})


def user_names(layer: Layer) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in layer.nodes for name in node.user_names))


def reason_for(layer: Layer, metadata: Metadata) -> str:
    """Why a layer is not native, or not in the precision that was asked for. Empty if it is both."""
    if isinstance(layer.core, Segment):
        return layer.core.reason
    if layer.precision == metadata.precision or (layer.precision, metadata.precision) == ("fp32", "tf32"):
        return ""
    if isinstance(layer.core, Attention) and metadata.precision == "int8":
        return "attention multiplies two activations, and stays float"
    if layer.precision == "fp16" and metadata.precision in _EMULATED_IN_FP16 and not metadata.reasons.get(layer.name):
        return "this device holds its FP8 values in FP16" if layer.macs else "it reads and writes no FP8 tensor"
    nodes = sorted(layer.nodes, key=lambda node: node.name != layer.name)
    if planned := next((metadata.reasons[node.name] for node in nodes if metadata.reasons.get(node.name)), ""):
        return planned
    if metadata.precision == "fp32":
        return f"the model itself is {layer.precision.upper()} here"
    return "its two sides are not both narrow" if layer.macs else "it reads and writes no narrow tensor"


def _build_findings(metadata: Metadata) -> list[Finding]:
    evidence = metadata.evidence
    try:
        findings = [
            Finding(str(each["code"]), str(each["message"]), str(each["advice"]), tuple(map(str, each["nodes"])))
            for each in evidence.get(_CHECK, ())
        ]
        unused, rounded = ", ".join(evidence.get(_UNUSED, ())), tuple(map(str, evidence.get(_ROUNDED, ())))
    except (KeyError, TypeError) as error:
        raise ModelError(f"The engine's record of its build cannot be read ({error!r}). Build it again.") from error
    if evidence.get(UNCHECKED):
        message = (
            "The FP16 layers were not checked on samples. A tensor that passes FP16's largest value, 65504, "
            "will make the call fail, and one that is too small for FP16 will lose its digits."
        )
        advice = "Build from the original model with --calib and no --plan, which keeps such layers in FP32."
        findings.append(Finding("unchecked-ranges", message, advice))
    if rounded:
        message = (
            f"The weights of {listed([*map(repr, rounded)], 3)} are still rounded as in the engine that this one was "
            "built from, which held no others. Any error that their rounding makes remains."
        )
        findings.append(Finding("rounded-weights", message, FROM_THE_MODEL, rounded))
    if unused:
        message = f"These options changed no precision or scale in this {metadata.precision.upper()} engine: {unused}."
        other = "" if metadata.precision == "int8" else ", or build the original model with --precision int8"
        findings.append(Finding("unused-options", message, f"Leave them out{other}."))
    return findings


def engine_findings(compiler: Compiler, layers: Sequence[Layer]) -> Iterator[Finding]:
    metadata, backend = compiler.file.metadata, compiler.backend
    precision = metadata.precision
    yield from _build_findings(metadata)
    yield from backend.findings(layers)
    if not backend.is_simulated and precision not in backend.fast_precisions:
        yield Finding(
            "no-native-precision",
            f"This device has no {precision.upper()} arithmetic, so there is no speed-up to be had. "
            "Values are still rounded as on a device that has it.",
            f"The precisions that are fast on this device are {', '.join(backend.fast_precisions)}.",
        )

    gemms = [layer for layer in layers if layer.macs]
    reasons = {layer: reason_for(layer, metadata) for layer in gemms if precision != "fp32"}
    wide = [layer for layer, reason in reasons.items() if reason and not reason.startswith(QUICKER_IN_FP16)]
    if precision == "int4":  # It narrows only weights, and keeps some in 8 bits on purpose.
        wide = [layer for layer in wide if layer.precision != "int8" and not isinstance(layer.core, Attention)]
    if wide and (precision not in _EMULATED_IN_FP16 or precision in backend.fast_precisions):
        share = sum(layer.macs for layer in wide) / sum(layer.macs for layer in gemms)
        largest = max(wide, key=lambda layer: layer.macs)
        yield Finding(
            "float-fallback",
            f"{len(wide)} of {len(gemms)} convolution, matmul and attention layers, with {share:.0%} of the "
            f"arithmetic, are not in {precision.upper()}. "
            f"The largest is {largest.name}: {reason_for(largest, metadata)}.",
            "`halfstep inspect` gives the reason for each.",
            tuple(name for layer in wide for name in user_names(layer)),
        )

    if segments := [layer for layer in layers if is_fallback(layer.core)]:
        nodes = tuple(name for layer in segments for name in user_names(layer))
        yield Finding(
            "onnxruntime-segment",
            f"ONNX Runtime runs {len(nodes)} of the model's nodes, in {counted(len(segments), 'subgraph')}. "
            f"{reason_for(segments[0], metadata)}.",
            "`halfstep bench` shows the time spent there. --no-fallback makes this an error.",
            nodes,
        )

    if backend.target not in metadata.tactics and any(len(backend.tactics(layer)) > 1 for layer in gemms):
        yield _untuned(backend.target, list(metadata.tactics))


def _untuned(target: str, tuned_for: Sequence[str]) -> Finding:
    here, elsewhere = target_in_words(target), listed([*map(target_in_words, tuned_for)], 2)
    cause = f"They were timed on {elsewhere}, and this is {here}." if elsewhere else f"None were timed on {here}."
    return Finding(
        "untuned-target",
        f"The layers run with default tactics, which may not be the fastest. {cause}",
        "Building this file here times them, and keeps its precisions and scales.",
    )


def refuse_invented_ranges(name: str, metadata: Metadata) -> None:
    if metadata.evidence.get(INVENTED):
        raise ModelError(
            f"{name} was built with invented INT8 ranges, so it can be timed but its outputs mean nothing. "
            "Build it again with a calibration cache, or with `halfstep build --precision int8 --calib DATA`."
        )


def range_findings(evidence: Mapping[str, object]) -> list[Finding]:
    if evidence.get(INVENTED):
        message = "The INT8 ranges are invented, so this engine is for timing only: `run` and `eval` refuse it."
        return [Finding("invented-ranges", message, "Give a calibration cache, or calibrate with `halfstep build`.")]
    if not isinstance(report := evidence.get(IMPORTED), dict):
        return []
    try:
        left = tuple(map(str, report["float_layers"]))
        matched, entries, source, layers = (report[key] for key in ("matched", "entries", "source", "layers"))
    except (KeyError, TypeError) as error:
        raise ModelError(f"The engine's record of its ranges cannot be read ({error!r}). Build it again.") from error
    message = (
        f"{matched} of the {entries} tensors in {source} matched the model. "
        f"{len(left) or 'None'} of its {layers} convolution and linear layers stay float for want of a range."
    )
    advice = "Calibrate with --calib to cover them." if left else "Check the accuracy with `halfstep eval`."
    return [Finding("imported-ranges", message, advice, left)]
