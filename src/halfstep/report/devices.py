"""Terminal forms of what is found about devices: placement on the DLA, drift, saved outputs, checks and repros."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from halfstep.report.results import InspectResult
from halfstep.report.widgets import table

Blocks = Iterator[RenderableType]


def placement(result: InspectResult) -> Blocks:
    if result.subgraphs:
        rows = [
            [str(index), each.backend, str(len(each.layers)), f"{each.work:.1f}%", _span(each.layers)]
            for index, each in enumerate(result.subgraphs)
        ]
        yield table("Subgraphs", [">#", "Runs on", ">Layers", ">Arithmetic", "From and to"], rows)
    if result.transitions:
        ends = [f"{index} ({each.backend})" for index, each in enumerate(result.subgraphs)]
        rows = [
            [each.tensor, ends[each.source], ends[each.destination], each.dtype, f"{each.bytes:,}"]
            for each in result.transitions
        ]
        yield table("Transitions", ["Tensor", "From", "To", "Type", ">Bytes"], rows)


def _span(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} ... {names[-1]}"
