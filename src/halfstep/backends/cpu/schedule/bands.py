"""Depth-first execution: one band of rows of one sample passes through a chain of layers before the next band does.

What only the chain uses then lies in the thread's scratch memory and stays in its cache, and no thread waits for
another between the layers. Each band computes for itself the rows that its windows share with its neighbours.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from halfstep.backends.cpu.launch import round_up
from halfstep.backends.cpu.schedule.layer_slices import ROWS, WINDOWED, slice_of
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Buffer, Strided


class Link(NamedTuple):
    """A layer's slice for the first sample. Its results are computed in multiples of `granule` rows."""

    sample: PlacedLayer
    granule: int = 1


class Chain(NamedTuple):
    """Each sample passes through the `layers` in so many `bands`."""

    layers: range
    bands: int


def backwards(
    links: Sequence[Link | None], end: int, band: int, bands: int, lives: Mapping[Buffer, range]
) -> Iterator[tuple[int, PlacedLayer | None]]:
    """Each layer's slice in a band, from the one before `end` back. None is for one that has nothing to do in it."""
    wanted: dict[Buffer, range] = {}
    for index in range(end - 1, -1, -1):
        link, sliced = links[index], None
        if link and bands == 1:
            sliced = link.sample
        elif link:
            height = link.sample.layer.shape[ROWS]
            rows = range(0)
            for place in filter(None, link.sample.outputs):
                if lives[place.buffer].stop > end:
                    rows = _hull(rows, range(height * band // bands, height * (band + 1) // bands))
                rows = _hull(rows, _rows_within(place, wanted.get(place.buffer, range(0))))
            if rows:
                whole = range(rows.start - rows.start % link.granule, min(round_up(rows.stop, link.granule), height))
                sliced = slice_of(link.sample, ROWS, whole)
                for place in filter(None, sliced.inputs + sliced.operands):
                    wanted[place.buffer] = _hull(wanted.get(place.buffer, range(0)), extent(place))
        yield index, sliced


def extent(place: Strided) -> range:
    """The offsets from its lowest element to its highest."""
    reaches = [(size - 1) * stride for size, stride in zip(place.shape, place.strides, strict=True)]
    backward = sum(reach for reach in reaches if reach < 0)
    return range(place.offset + backward, place.offset + sum(reaches) - backward + 1)


def touched(slices: Sequence[PlacedLayer]) -> dict[Buffer, range]:
    """The offsets that the slices use in each buffer, with what their windows read of its halo."""
    found: dict[Buffer, range] = {}
    for sliced in slices:
        core, places = sliced.layer.core, sliced.places
        if isinstance(core, WINDOWED) and (x := places[0]).halo:
            sides = zip(((0, 0), (0, 0), *core.window.pads), x.halo.pads, strict=True)
            pads = [tuple(min(max(pad, 0), most) for pad, most in zip(*side, strict=True)) for side in sides]
            corner = sum(before * stride for (before, _), stride in zip(pads, x.strides, strict=True))
            shape = tuple(size + sum(both) for size, both in zip(x.shape, pads, strict=True))
            places[0] = x._replace(offset=x.offset - corner, shape=shape)
        for place in places:
            found[place.buffer] = _hull(found.get(place.buffer, range(0)), extent(place))
    return found


def _hull(a: range, b: range) -> range:
    return range(min(a.start, b.start), max(a.stop, b.stop)) if a and b else a or b


def _rows_within(place: Strided, offsets: range) -> range:
    """The rows that may have an element among the offsets."""
    height, stride = place.shape[ROWS], place.strides[ROWS]
    if not offsets or stride <= 0:
        return range(height if offsets else 0)
    first = extent(place._replace(shape=(*place.shape[:ROWS], 1, *place.shape[ROWS + 1 :])))
    return range(
        max(0, (offsets.start - first.stop) // stride + 1), min(height, -((first.start - offsets.stop) // stride))
    )
