"""The reports of `inspect` and `build`."""

from collections.abc import Iterator, Sequence

from halfstep.findings import counted, listed
from halfstep.report.document import Block, Document, Paragraph, Table
from halfstep.report.layers import time_shares, time_table
from halfstep.report.sentences import precisions_text, shape_text, shapes_text, target_text
from halfstep.results import BuildResult, InspectResult, Tensor

_NODES_SHOWN = 3


def document(result: InspectResult) -> Document:
    return Document([_verdict(result, result.name)], list(_blocks(result)))


def build_document(result: BuildResult) -> Document:
    verdicts = [f"Wrote {result.name}: {_verdict(result, 'the engine')}"]
    codes = {each.code: each for each in result.findings}
    if "repaired" in codes and "ruined-output" not in codes:
        nodes = listed(codes["repaired"].nodes, _NODES_SHOWN)
        verdicts.append(f"It passed its check against FP32, once the build had adjusted {nodes or 'its scales'}.")
    return Document(verdicts, [_interface(result), *_raw_input(result)])


def _verdict(result: InspectResult, subject: str) -> str:
    precisions = [layer.precision for layer in result.layers]
    split = precisions_text(precisions)
    segments = sum(layer.backend == "onnxruntime" for layer in result.layers)
    sets_its_own = result.precision == "fp32" and set(precisions) - {"fp32"}
    origin = "keeps the model's own precisions" if sets_its_own else f"is built for {result.precision.upper()}"
    return (
        f"{subject} {origin} and runs on {target_text(result.device, result.threads)} as "
        f"{counted(len(result.layers), 'layer')}{f' ({split})' if split else ''}."
        + (f" ONNX Runtime runs {segments} of them." if segments else "")
    )


def _blocks(result: InspectResult) -> Iterator[Block]:
    yield _interface(result)
    if result.layers:
        yield time_table(f"Layers at {shapes_text(result.shapes)}", result.layers, result)
    if result.time_by_precision:
        yield Paragraph(time_shares(result))
    yield from _placement(result)
    yield from _fallbacks(result)
    if result.task:
        options = ", ".join(f"{key} {value}" for key, value in result.task.items() if value is not None)
        yield Paragraph([f"Preprocessing: {options}"])
    yield from _raw_input(result)
    if summary := result.evidence.get("summary"):
        yield Paragraph([f"When it was chosen, `halfstep optimize` said: {summary}"])


def _interface(result: InspectResult) -> Table:
    rows = [["input", *_tensor_cells(tensor)] for tensor in result.inputs]
    rows += [["output", *_tensor_cells(tensor)] for tensor in result.outputs]
    return Table("Inputs and outputs", ["", "Name", "Type", "Shape", "Smallest", "Largest"], rows)


def _tensor_cells(tensor: Tensor) -> list[str]:
    limits = [shape_text(limit) if limit else "" for limit in (tensor.min_shape, tensor.max_shape)]
    return [tensor.name, tensor.dtype, shape_text(tensor.shape), *limits]


def _raw_input(result: InspectResult) -> Iterator[Paragraph]:
    if result.raw_input:
        recipe = (result.task or {}).get("preprocessing", {})
        mean, std, divisor = (recipe.get(key) for key in ("mean", "std", "divisor"))
        order = "swaps them to BGR, " if recipe.get("channel_order") == "bgr" else ""
        formula = f"(pixel / {divisor} - {mean}) / {std}"
        yield Paragraph([f"It takes uint8 RGB pixels in NHWC order, {order}and computes {formula}."])


def _fallbacks(result: InspectResult) -> Iterator[Table]:
    names: dict[str, list[str]] = {}
    for layer in result.layers:
        if layer.reason:
            names.setdefault(layer.reason, []).append(layer.name)
    if names:
        yield Table("Fallbacks", ["Reason", "Layers"], [[reason, ", ".join(each)] for reason, each in names.items()])


def _placement(result: InspectResult) -> Iterator[Table]:
    if result.subgraphs:
        rows = [
            [str(index), each.backend, str(len(each.layers)), f"{each.share:.1f}%", _span(each.layers)]
            for index, each in enumerate(result.subgraphs)
        ]
        yield Table("Subgraphs", [">#", "Runs on", ">Layers", ">Arithmetic", "From and to"], rows)
    if result.transitions:
        ends = [f"{index} ({each.backend})" for index, each in enumerate(result.subgraphs)]
        rows = [
            [each.tensor, ends[each.source], ends[each.destination], each.dtype, f"{each.bytes:,}"]
            for each in result.transitions
        ]
        yield Table("Transitions", ["Tensor", "From", "To", "Type", ">Bytes"], rows)


def _span(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} ... {names[-1]}"
