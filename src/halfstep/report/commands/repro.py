"""The report of `repro`."""

import math

from halfstep.findings import counted, listed
from halfstep.report.document import Document, Paragraph
from halfstep.report.sentences import distance_text, shapes_text
from halfstep.results import ReproResult

_NODES_SHOWN = 6


def document(result: ReproResult) -> Document:
    if result.output is None:
        return Document(_verdicts(result), [])
    written = f"Wrote {result.output}: a small case that shows it, in the engines' own precisions."
    return Document(_verdicts(result), [Paragraph(_notes(result))], written=[written])


def _verdicts(result: ReproResult) -> list[str]:
    a, b = (f"{name} on {device}" for name, device in zip(result.engines, result.devices, strict=True))
    if not result.found:
        size = distance_text(result.difference)
        return [f"There is nothing to shrink: {b} is within {result.tolerance:g}% of {a} (at most {size})."]
    crashes = [f"{side} crashes ({crash})." for side, crash in zip((a, b), result.crashes, strict=True) if crash]
    is_finite = math.isfinite(result.difference)
    size = f"by {distance_text(result.difference)}" if is_finite else "in shape, NaN or infinity"
    return crashes or [f"{b} differs from {a} {size}."]


def _notes(result: ReproResult) -> list[str]:
    nodes = listed(result.nodes, _NODES_SHOWN)
    return [
        f"Shrunk from {counted(result.original_nodes, 'node')} to {len(result.nodes)}: {nodes}.",
        f"The input is {shapes_text(result.shapes)}, from {shapes_text(result.original_shapes)}.",
        *["Its weights and input are random. Names, shapes and single numbers are yours."] * result.scrambled,
        f"The folder holds {', '.join(result.files)}.",
    ]
