"""All that reports say of the DLA and its simulator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from halfstep.backends.dla.options import ARITHMETICS
from halfstep.report.comparisons import engine_name
from halfstep.report.document import Cell, Table
from halfstep.report.sentences import distance_text
from halfstep.results import OptimizeResult

if TYPE_CHECKING:
    from halfstep.diagnose.figures import DepthDrift

CACHE_ADVICE = "TensorRT 11 takes no cache. Build it in an older one, with --useDLACore=0 for the DLA."
NO_FIT_ADVICE = "Give an engine built with --device dla-sim as the device's was."


def shares_table(result: OptimizeResult) -> Table:
    rows: list[list[Cell]] = [
        [engine_name(each.name, result.chosen), f"{each.dla_share:.1f}%", f"{each.int8_share:.1f}%"]
        for each in result.candidates
    ]
    return Table("Share of the arithmetic (a simulation has no speed)", ["Engine", ">On the DLA", ">In INT8"], rows)


def arithmetic_tables(layers: Sequence[DepthDrift]) -> Iterator[Table]:
    if names := list(layers[0].by_arithmetic):
        rows = [[str(each.depth), *(distance_text(each.by_arithmetic.get(name)) for name in names)] for each in layers]
        yield Table("The drift under each arithmetic of the DLA", [">Depth", *(f">{name}" for name in names)], rows)
        yield Table("What is known of each", ["Arithmetic", "It is"], [[name, ARITHMETICS[name]] for name in names])
