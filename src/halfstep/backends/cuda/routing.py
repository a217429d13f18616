"""Turns copies that only move rows, such as window partitions and rolls, into addressing in the layer beside them.

The copies are run on the host, on the offsets of one sample. That gives a table of where each row starts, through
which a norm or an elementwise layer then loads its operand or stores its result.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from halfstep.backends.cuda.launch import common_factor
from halfstep.backends.layout import Copy, PlacedLayer, PlacedNetwork
from halfstep.backends.strided import Buffer, Strided, dense_strides, merged_axes, of_constant
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.kinds import Concat, Elementwise, Normalization
from halfstep.layers.tensor import I32

_SHORTEST_RUN = 32  # Bytes. Shorter runs would waste most of each sector that is fetched.
_MOST_RUNS = 1 << 22  # In one sample. More would slow the planning.

_Hop = list[tuple[Strided, Strided]]
"""The copies between two buffers: each one's side that is nearer to the layer, and its other side."""


@dataclass(frozen=True, eq=False)
class Routed(Buffer):
    """Stands for a tensor whose rows lie scattered in `real`. Only a `Tile` can address it.

    Row r starts at `r // len(table) * sample_stride + table[r % len(table)] * unit`.
    """

    real: Buffer = field(kw_only=True)
    table: Strided = field(kw_only=True)
    unit: int = field(kw_only=True)
    sample_stride: int = field(kw_only=True)
    columns: tuple[tuple[int, int], ...] = field(kw_only=True)
    """The count and the stride of each loop that walks a row, the outermost first."""

    @property
    def column_loops(self) -> list[tuple[int, tuple[int, ...]]]:
        """As few as can walk a row."""
        return merged_axes([count for count, _ in self.columns], [[stride for _, stride in self.columns]])


class RoutedLayer(PlacedLayer):
    @property
    def places(self) -> list[Strided]:
        """With the memory that is really used."""
        return [
            Strided(place.buffer.real, 0, (place.buffer.size,), (1,)) if isinstance(place.buffer, Routed) else place
            for place in super().places
        ]


def routed(network: PlacedNetwork) -> PlacedNetwork:
    if not any(isinstance(each.layer.core, Copy) for each in network.layers):
        return network
    router = _Router(network)
    layers = [router.routed(each) for each in network.layers]
    return replace(network, layers=[each for each in layers if router.is_needed(each)])


class _Router:
    def __init__(self, network: PlacedNetwork) -> None:
        self._ends = {place.buffer for place in (*network.ends, *network.haloed)}
        self._writers: dict[Buffer, list[PlacedLayer]] = defaultdict(list)
        self._readers: dict[Buffer, list[PlacedLayer]] = defaultdict(list)
        self._skipped: set[Buffer] = set()
        """The buffers whose copies, into them or out of them, have become addressing."""
        self._tables: dict[bytes, Strided] = {}
        for each in network.layers:
            for place in filter(None, each.inputs + each.operands):
                self._readers[place.buffer].append(each)
            for place in filter(None, () if isinstance(each.layer.core, Concat) else each.outputs):
                self._writers[place.buffer].append(each)

    def is_needed(self, placed: PlacedLayer) -> bool:
        return not isinstance(placed.layer.core, Copy) or self._skipped.isdisjoint(at.buffer for at in placed.places)

    def routed(self, placed: PlacedLayer) -> PlacedLayer:
        if not _works_by_rows(placed):
            return placed
        operands = tuple(self._route(placed, place, is_stored=False) or place for place in placed.operands)
        outputs = tuple(place and (self._route(placed, place, is_stored=True) or place) for place in placed.outputs)
        is_routed = any(place and isinstance(place.buffer, Routed) for place in operands + outputs)
        return RoutedLayer(placed.layer, (), operands, outputs) if is_routed else placed

    def _route(self, placed: PlacedLayer, place: Strided, is_stored: bool) -> Strided | None:
        if not same(place.shape[:-1], placed.layer.shape[:-1]) or not (hops := self._hops(place.buffer, is_stored)):
            return None
        places = [place, *(side for hop in hops for pair in hop for side in pair)]
        if (sample := _Sample.of(places)) is None or (runs := sample.followed(place, hops, is_stored)) is None:
            return None
        starts, within = runs[:, 0], runs - runs[:, :1]
        if (within != within[0]).any() or (columns := _loops(within[0])) is None:
            return None
        real, unit = hops[-1][0][1].buffer, int(np.gcd.reduce(starts)) or 1
        table = (starts // unit).astype(I32)
        buffer = Routed(
            real.dtype,
            real.size,
            real=real,
            table=self._tables.setdefault(table.tobytes(), of_constant(table, (0,))),
            unit=unit * sample.run,
            sample_stride=sample.size_of(real),
            columns=(*((count, stride * sample.run) for count, stride in columns), (sample.run, 1)),
        )
        self._skipped.update(hop[0][0].buffer for hop in hops)
        return Strided(buffer, 0, place.shape, dense_strides(place.shape, tuple(range(len(place.shape)))))

    def _hops(self, buffer: Buffer, is_stored: bool) -> list[_Hop]:
        """The copies that lead on from a result, or back from an operand, through buffers that nothing else uses."""
        onward, backward = (self._readers, self._writers) if is_stored else (self._writers, self._readers)
        hops: list[_Hop] = []
        while buffer not in self._ends and len(backward[buffer]) == (len(hops[-1]) if hops else 1):
            copies = onward[buffer]
            if not all(isinstance(each.layer.core, Copy) and self.is_needed(each) for each in copies):
                break
            pairs = [each.places for each in copies]
            hop = [(source, target) if is_stored else (target, source) for source, target in pairs]
            further = {far.buffer for _, far in hop}
            if len(further) != 1 or (buffer := further.pop()).data is not None:
                break
            if not all(_has_runs(near) and _has_runs(far) and same(near.shape, far.shape) for near, far in hop):
                break
            hops.append(hop)
        return hops


def _works_by_rows(placed: PlacedLayer) -> bool:
    core, shape = placed.layer.core, placed.layer.shape
    if isinstance(core, Copy) or len(shape) < 2 or not is_fixed(shape[-1]):
        return False
    if isinstance(core, Elementwise):
        return shape[-1] > 1 and all(
            same(at.strides[-1], 0) or is_one(at.strides[-1]) for at in placed.places if at.shape
        )
    return isinstance(core, Normalization)


def _has_runs(place: Strided) -> bool:
    """Whether its last axis is one number, such as a row's scale, or a run that is long enough."""
    if len(place.shape) < 2 or not is_fixed(length := place.shape[-1]):
        return False
    return length == 1 or (is_one(place.strides[-1]) and length * place.dtype.itemsize >= _SHORTEST_RUN)


@dataclass(frozen=True)
class _Sample:
    """Some places' buffers as `count` equal parts, in which elements move `run` at a time and never change part."""

    count: int
    run: int

    @staticmethod
    def of(places: Sequence[Strided]) -> "_Sample | None":
        """Only the count may be a term."""
        if not all(is_fixed(at.offset, *at.shape[1:], *at.strides) and _has_runs(at) for at in places):
            return None
        leading = [place.shape[0] for place in places]
        term = leading[0] // common_factor(leading[0])
        run = math.gcd(*(each for at in places for each in (at.offset, at.shape[-1], *at.strides[:-1])))
        samples = (_Sample(count, run) for count in (term * common_factor(*leading), term))
        return next((sample for sample in samples if all(map(sample._holds, places))), None)

    def size_of(self, buffer: Buffer) -> int:
        return buffer.size // self.count

    def followed(self, place: Strided, hops: Iterable[_Hop], is_stored: bool) -> np.ndarray | None:
        """Where each run of each of the place's rows lies after the hops. None unless each has one such place."""
        runs = self._runs(place)
        for hop in hops:
            moved = np.full(self.size_of(hop[0][0].buffer) // self.run, -1)
            pairs = [(self._runs(near), self._runs(far)) for near, far in hop]
            for near, far in pairs:
                moved[near] = far
            runs = moved[runs]
            if (runs < 0).any() or (is_stored and sum(near.size for near, _ in pairs) != runs.size):
                return None
        return runs.reshape(-1, runs.shape[-1])

    def _holds(self, place: Strided) -> bool:
        rows, size = place.shape[0] // self.count, self.size_of(place.buffer)
        if not is_fixed(rows, size) or not same(
            (rows * self.count, size * self.count), (place.shape[0], place.buffer.size)
        ):
            return False
        reaches = [(count - 1) * stride for count, stride in zip((rows, *place.shape[1:]), place.strides, strict=True)]
        first, last = (place.offset + sum(side(reach, 0) for reach in reaches) for side in (min, max))
        is_in_step = is_one(self.count) or rows * place.strides[0] == size
        is_small = max(size, rows * math.prod(place.shape[1:])) <= _MOST_RUNS * self.run
        return is_in_step and is_small and 0 <= first <= last < size

    def _runs(self, place: Strided) -> np.ndarray:
        """The offset of each run of the first part, counted in runs."""
        sizes = (place.shape[0] // self.count, *place.shape[1:-1])
        axes = [np.arange(size) * (stride // self.run) for size, stride in zip(sizes, place.strides, strict=False)]
        return reduce(np.add.outer, [*axes, np.arange(place.shape[-1] // self.run) + place.offset // self.run])


def _loops(offsets: np.ndarray) -> list[tuple[int, int]] | None:
    """Nested loops that give the offsets, which start at 0, if there are any."""
    if len(offsets) == 1:
        return []
    stride = int(offsets[1])
    departures = np.flatnonzero(offsets != np.arange(len(offsets)) * stride)
    count = int(departures[0]) if departures.size else len(offsets)
    if not np.array_equal(offsets, np.add.outer(offsets[::count], offsets[:count]).ravel()):
        return None
    outer = _loops(offsets[::count])
    return None if outer is None else [*outer, (count, stride)]
