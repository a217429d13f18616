"""Depth-first execution: one band of rows of one sample passes through a chain of layers before the next band does.

What only the chain uses then lies in the thread's scratch memory and stays in its cache, and no thread waits for
another between the layers. Each band computes for itself the rows that its windows share with its neighbours.
The chains are chosen by an estimate of the cycles that each would save.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from halfstep.backends.cpu.isa import level2_bytes
from halfstep.backends.cpu.launch import Machine
from halfstep.backends.layer_slices import ROWS, WINDOWED, has_rows, hull, sample_strides, slice_of, within
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import round_up, typical
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.kinds import Concat

_CYCLES_PER_MISSED_BYTE = 0.1
_CACHE_SHARE = 0.4  # The share of L2 beyond which tensors start to miss it. A band's get a little less.
_BAND_SHARE = 0.3
_CYCLES_PER_WEIGHT_BYTE = 0.25, 0.04  # With the fetch of weights exposed, and hidden behind the multiplying.
_CYCLES_PER_LAUNCH = 400
_SPARE_PIXELS = 4
_CYCLES_PER_BARRIER = 2000
_CYCLES_PER_SHARED_BYTE = 0.08  # The arena's lines pass from one core to another as its buffers are reused.
_LEAST_GAIN = 0.02
_MOST_BANDS = 128
_LONGEST = 16, 64  # Layers in a chain with several bands to a sample, and with one.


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
                    rows = hull(rows, range(height * band // bands, height * (band + 1) // bands))
                rows = hull(rows, _rows_within(place, wanted.get(place.buffer, range(0))))
            if rows:
                whole = range(rows.start - rows.start % link.granule, min(round_up(rows.stop, link.granule), height))
                sliced = slice_of(link.sample, ROWS, whole)
                for place in filter(None, sliced.inputs + sliced.operands):
                    wanted[place.buffer] = hull(wanted.get(place.buffer, range(0)), _extent(place))
        yield index, sliced


def _extent(place: Strided) -> range:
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
            found[place.buffer] = hull(found.get(place.buffer, range(0)), _extent(place))
    return found


def _rows_within(place: Strided, offsets: range) -> range:
    """The rows that may have an element among the offsets."""
    height, stride = place.shape[ROWS], place.strides[ROWS]
    if not offsets or stride <= 0:
        return range(height if offsets else 0)
    first = _extent(within(place, ROWS, range(1)))
    return range(
        max(0, (offsets.start - first.stop) // stride + 1), min(height, -((first.start - offsets.stop) // stride))
    )


class Candidate(NamedTuple):
    """A layer, the part of it that is planned for, its link if it can be in a chain, and that part's cycles."""

    placed: PlacedLayer
    planned: PlacedLayer
    link: Link | None
    cycles: float


def is_worth_planning(layers: Sequence[PlacedLayer], threads: int) -> bool:
    windows = [each for each in layers if isinstance(each.layer.core, WINDOWED)]
    return any(threads > 1 or _spill(_bytes(each)) for each in windows)


def choose_chains(candidates: Sequence[Candidate], lives: Mapping[Buffer, range], machine: Machine) -> list[Chain]:
    costs = _CostModel(candidates, lives, machine)
    best: list[tuple[float, tuple[Chain, ...]]] = [(0, ())]
    for end in range(1, len(candidates) + 1):
        options = [
            (best[chain.layers.start][0] + gain, (*best[chain.layers.start][1], chain))
            for bands in costs.band_counts(end)
            for chain, gain in costs.gains(end, bands)
        ]
        best.append(max(best[-1], *options, key=lambda option: option[0]) if options else best[-1])
    return list(best[-1][1])


def _sizes(placed: PlacedLayer) -> dict[Buffer, int]:
    """The bytes that a layer uses of each buffer in the arena."""
    counts = {place.buffer: math.prod(place.shape) for place in placed.places if place.buffer.data is None}
    return {buffer: min(count, typical(buffer.size)) * buffer.dtype.itemsize for buffer, count in counts.items()}


def _bytes(placed: PlacedLayer) -> int:
    return sum(_sizes(placed).values())


def _spill(size: float, beside: float = 0) -> float:
    """The cycles lost to misses in passing once over so many bytes, while `beside` others share the cache."""
    return size * _CYCLES_PER_MISSED_BYTE * min(max((size + beside) / level2_bytes() - _CACHE_SHARE, 0), 1)


class _CostModel:
    """All figures are cycles, summed over the threads."""

    def __init__(self, candidates: Sequence[Candidate], lives: Mapping[Buffer, range], machine: Machine) -> None:
        self._candidates, self._lives, self._machine = candidates, lives, machine
        self._links = [each.link and each.link._replace(granule=1) for each in candidates]
        self._sizes = [_bytes(each.planned) for each in candidates]
        self._spills = [_spill(size / machine.threads) * machine.threads for size in self._sizes]
        self._weights = [sum(t.nbytes for t in each.placed.layer.inputs if t.value is not None) for each in candidates]

    def band_counts(self, end: int) -> set[int]:
        """For a chain that ends there: whole samples, and as many bands as fit the cache and share out evenly."""
        if not self._links[end - 1]:
            return set()
        batch, threads = self._candidates[end - 1].planned.layer.shape[0], self._machine.threads
        even = threads // math.gcd(threads, batch)
        counts = {1, even} if batch > 1 else {even} - {1}
        if any(self._spills[max(0, end - 3) : end]):
            largest = max(self._sizes[max(0, end - _LONGEST[0] // 2) : end]) / batch
            fitting = math.ceil(largest / (_BAND_SHARE * level2_bytes()))
            counts.add(min(round_up(fitting, even), _MOST_BANDS))
        return counts

    def _sharing(self, size: float) -> float:
        """For a step that several threads take, on so many bytes of the arena."""
        return _CYCLES_PER_BARRIER * self._machine.threads + _CYCLES_PER_SHARED_BYTE * size

    def gains(self, end: int, bands: int) -> Iterator[tuple[Chain, float]]:
        """The chains that end there and save anything."""
        last, threads = self._candidates[end - 1], self._machine.threads
        batch, tasks = last.placed.layer.shape[0], last.planned.layer.shape[0] * bands
        strides: dict[Buffer, int] = {}
        crossing: dict[Buffer, int] = {}
        unevenness = round_up(tasks, threads) / tasks
        apart = together = refetching = weights = band_bytes = 0.0
        slices = backwards(self._links, end, bands // 2, bands, self._lives)
        for index in range(end - 1, max(end - _LONGEST[bands == 1], 0) - 1, -1):
            whole, placed, link, cycles = self._candidates[index]
            if not isinstance(placed.layer.core, Concat):
                if not link or not same(whole.layer.shape[0], batch) or not _keeps_samples_apart(whole, link, strides):
                    return
                if bands > 1 and not (has_rows(placed) and placed.layer.shape[ROWS] >= bands):
                    return
            _, sliced = next(slices)
            if sliced is None:
                continue
            share = math.prod(sliced.layer.shape) / math.prod(placed.layer.shape)
            workers = self._machine.workers_for(cycles)
            apart += (
                cycles * threads / workers + self._sharing(self._sizes[index]) * (workers > 1) + self._spills[index]
            )
            spare = _spare_share(placed.layer.shape, link) if bands > 1 and link else 0
            together += tasks * (cycles * (share + spare) + _CYCLES_PER_LAUNCH + _spill(self._sizes[index] * share))
            exposed, hidden = (self._weights[index] * rate for rate in _CYCLES_PER_WEIGHT_BYTE)
            refetching += (tasks - 1) * (max(exposed - cycles * share, 0) + hidden)
            weights += self._weights[index]
            for buffer, size in _sizes(placed).items():
                life = self._lives[buffer]
                crossing[buffer] = 0 if life.start == index and life.stop <= end else max(size, crossing.get(buffer, 0))
            outer, band_bytes = sum(crossing.values()), max(band_bytes, self._sizes[index] * share)
            edges = _spill(outer / threads, band_bytes) * threads + self._sharing(outer) * (threads > 1)
            cost = (together + edges + refetching * (weights > level2_bytes() / 4)) * unevenness
            if index < end - 1 and cost < apart * (1 - _LEAST_GAIN):
                yield Chain(range(index, end), bands), apart - cost


def _spare_share(shape: Shape, link: Link) -> float:
    """The share of a layer that each band computes only to make whole tiles and granules."""
    return (_SPARE_PIXELS / math.prod(shape[ROWS:]) + (link.granule - 1) / shape[ROWS]) / shape[0]


def _keeps_samples_apart(placed: PlacedLayer, link: Link, strides: dict[Buffer, int]) -> bool:
    """Whether each sample has a stretch of its own in each buffer, the same for all layers. `strides` notes them."""
    if is_one(placed.layer.shape[0]):
        return True
    steps = sample_strides(placed)
    is_alike = all(strides.setdefault(buffer, step) == step for buffer, step in steps)
    firsts = ((place.buffer, _extent(place)) for place in link.sample.places if place.buffer.data is None)
    return is_alike and all(first.stop <= strides[buffer] or not strides[buffer] for buffer, first in firsts)
