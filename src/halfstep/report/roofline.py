"""A roofline as tables that the terminal and the HTML report share."""

from collections.abc import Iterator

from halfstep.measure.figures import Roofline
from halfstep.report.devices import Grid
from halfstep.report.sentences import figure


def roofline_grids(name: str, roofline: Roofline) -> Iterator[Grid]:
    rows = [[f"{product} products", figure(rate), "GMAC/s"] for product, rate in roofline.peak_gmacs.items()]
    rows += [[f"Reading {_size_text(each.bytes)}", figure(each.gb_per_s), "GB/s"] for each in roofline.bandwidths]
    yield Grid(f"Measured limits for {name}, with {roofline.isa}", ["Work", ">Rate", "Unit"], rows)
    decimals = 4 if sum(kind.time_ms for kind in roofline.kinds) < 10 else 3
    rows = [
        [
            *(each.kind, each.precision, str(each.layers), f"{each.time_ms:.{decimals}f}"),
            *(_share(each.share_of_peak), f"{each.to_win_ms:.{decimals}f}"),
        ]
        for each in roofline.kinds
    ]
    yield Grid(f"Kinds of layer in {name}", ["Kind", "Type", ">Layers", ">ms", ">Of peak", ">To win, ms"], rows)
    rows = [
        [
            *(each.name, each.tactic.removesuffix(f"_{roofline.isa}"), f"{each.time_ms:.{decimals}f}"),
            *(_share(each.share_of_peak), _share(each.share_of_bandwidth), each.bound),
            f"{each.to_win_ms:.{decimals}f}",
        ]
        for each in roofline.layers
    ]
    headers = ["Layer", "Tactic", ">ms", ">Of peak", ">Of bandwidth", "Bound", ">To win, ms"]
    yield Grid(f"Layers of {name}, by the time to be won", headers, rows)


def _share(per_cent: float | None) -> str:
    return "" if per_cent is None else f"{per_cent:.0f}%"


def _size_text(nbytes: int) -> str:
    return f"{nbytes >> 20} MiB" if nbytes >> 20 else f"{nbytes >> 10} KiB"
