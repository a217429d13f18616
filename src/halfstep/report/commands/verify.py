"""The report of `verify`."""

from collections.abc import Iterator

from halfstep.findings import counted, target_in_words
from halfstep.report.document import Document, Table
from halfstep.report.sentences import error_text, shapes_text
from halfstep.results import VerifyResult


def document(result: VerifyResult) -> Document:
    return Document([_verdict(result)], list(_tables(result)))


def _verdict(result: VerifyResult) -> str:
    target = target_in_words(result.target)
    if first := result.first_departure:
        return f"{result.name} fails on {target}: layer {first.name} departs first, with tactic {first.tactic}."
    if not result.passed:
        return f"{result.name} fails on {target}: each layer is right alone, but its outputs depart."
    if not result.layers and all(each.against == "layers" or each.allowance is None for each in result.outputs):
        return f"{result.name} runs on {target}, but all in ONNX Runtime, so nothing could be checked."
    return (
        f"{result.name} passes on {target}: {counted(len(result.layers), 'layer')} checked against their "
        f"definitions in NumPy, at {shapes_text(result.shapes)}."
    )


def _tables(result: VerifyResult) -> Iterator[Table]:
    if wrong := [[each.name, each.precision, each.tactic, each.departure] for each in result.layers if each.departure]:
        yield Table("Layers that depart", ["Layer", "Type", "Tactic", "How"], wrong)
    rows = [
        [
            "its layers, one at a time" if each.against == "layers" else f"as built on {target_in_words(each.against)}",
            error_text(each.error),
            "any" if each.allowance is None else f"{each.allowance:.3g}%",
        ]
        for each in result.outputs
    ]
    yield Table("Outputs of the whole engine", ["Against", ">Error", ">Allowed"], rows)
