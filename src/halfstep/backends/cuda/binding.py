"""A program as it lies in one arena: its launches for the current input shape, and the graphs of shapes that recur."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from halfstep.backends.cuda import libraries
from halfstep.backends.cuda.driver import Event, Gpu, Pinned, Stream
from halfstep.backends.cuda.graph import Graph, Node
from halfstep.backends.cuda.launch import LibraryCall
from halfstep.backends.cuda.launch_table import Entry, LaunchTable, Words
from halfstep.backends.layout import PlacedNetwork
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.tensor import I32, I64

Entries = Sequence[Entry | LibraryCall]

_SECONDS_TO_TIME = 60e-6  # Events resolve half a microsecond, and a graph takes a few to start.
_MOST_REPEATS = 16
STATUS_BYTES = 16  # Kernels take every buffer to be aligned.
MOST_SHAPES = 64
VISITS_FOR_A_GRAPH = 3  # In varied traffic, many shapes come twice by chance.


class Stage(NamedTuple):
    """Launches that need no Python between them."""

    key: int
    """Names the stage's graph in a binding. For a stage that is timed, it is the layer's position."""
    entries: Entries
    calls: np.ndarray
    """The driver calls that launch it with no graph."""
    ends_index_checks: bool

    @staticmethod
    def of(key: int, entries: Entries, ends_index_checks: bool = False) -> "Stage":
        calls = [call for each in entries if isinstance(each, Entry) for call in (*each.descriptors, each.launch)]
        return Stage(key, entries, np.array(calls, I64), ends_index_checks)


class Needs(NamedTuple):
    arena_bytes: int
    staging_bytes: int


class Spot(NamedTuple):
    """A dense tensor that the host reads or writes, at one input shape."""

    address: int
    slot: int
    """Where it passes through pinned memory."""
    nbytes: int
    shape: Shape


class Layout(NamedTuple):
    """A program as it lies in any arena."""

    table: LaunchTable
    uploads: np.ndarray
    """The driver calls that copy its tables to the arena."""
    arguments_upload: np.ndarray
    needs: slice
    spots: Mapping[Strided, slice]
    """Both are notes in the table. A spot's has an offset in place of an address in the arena."""

    @staticmethod
    def of(
        table: LaunchTable,
        uploads: Sequence[int],
        placed: PlacedNetwork,
        lent: Container[Buffer],
        arena_bytes: int,
        alignment: int,
    ) -> "Layout":
        """It closes the table. The `lent` buffers are a context's, and never pass through the arena or the host."""
        spots, slot, arguments_upload = {}, 0, np.array(table.add_arguments_upload(), I64)
        for place in dict.fromkeys([*placed.ends, *placed.in_segments]):
            homes = table.constants if place.buffer in table.constants else table.offsets
            start = 0 if place.buffer in lent else homes[place.buffer]
            spots[place] = table.note([start + place.offset * place.dtype.itemsize, slot, place.nbytes, *place.shape])
            slot += 0 if place.buffer in lent else round_up(place.nbytes, alignment)
        needs = table.note([arena_bytes, slot])
        table.close()
        return Layout(table, np.array(uploads, I64), arguments_upload, needs, spots)


class _Captured:
    """A graph, and the addresses and sizes that its kernels were given."""

    def __init__(self, graph: Graph, entries: Entries, addresses: Mapping[Buffer, int], words: Words) -> None:
        self.graph, self.entries, self.moves = graph, entries, 0
        kernels = [(at, each) for at, each in enumerate(entries) if isinstance(each, Entry)]
        self._users: dict[Buffer, list[int]] = defaultdict(list)
        for position, entry in kernels:
            for buffer in entry.loose:
                self._users[buffer].append(position)
        self._addresses = {buffer: addresses[buffer] for buffer in self._users}
        self._varying = np.array([word for _, entry in kernels for word in entry.varying], I64)
        self._owners = np.array([position for position, entry in kernels for _ in entry.varying], I64)
        self._values = words.at(self._varying)

    def outdated(self, addresses: Mapping[Buffer, int], words: Words) -> set[int]:
        """The nodes that were given others than these. They are taken to be updated."""
        moved = {buffer: addresses[buffer] for buffer, old in self._addresses.items() if addresses[buffer] != old}
        nodes = {position for buffer in moved for position in self._users[buffer]}
        self._addresses |= moved
        if self._varying.size and (values := words.at(self._varying)).tobytes() != self._values.tobytes():
            nodes.update(self._owners[values != self._values].tolist())
            self._values = values
        return nodes


@dataclass
class _Visited:
    """An input shape. In a context, one whose caches have any lengths at which the same kernels run."""

    visits: int = 0
    graphs: dict[int, _Captured] = field(default_factory=dict)


class Binding:
    def __init__(self, gpu: Gpu, layout: Layout, statuses: Sequence[Buffer]) -> None:
        self._gpu, self._layout, self._words = gpu, layout, Words(layout.table)
        shape = len(statuses), STATUS_BYTES // I32.itemsize
        self._pinned = Pinned(gpu, STATUS_BYTES * len(statuses)) if statuses else None
        self.statuses = (self._pinned.view(0, shape, I32) if self._pinned else np.zeros(shape, I32))[:, 0]
        self.statuses[...] = 0
        self._addresses = dict.fromkeys(layout.table.loose, 0)
        self._addresses |= {each: self.statuses.ctypes.data + STATUS_BYTES * at for at, each in enumerate(statuses)}
        self._moves = self._moves_in_words = self._arena_address = 0
        """A count that tells whether the words, or a graph, have the present addresses."""
        self._shapes: dict[Hashable, _Visited] = {}
        """The least recent first."""
        self._retired: list[_Captured] = []
        """The graphs of forgotten shapes. A call frees one, as it makes at most one."""
        self._timed: dict[int, tuple[Graph, int]] = {}
        self._recordings: dict[LibraryCall, libraries.Recording] = {}
        self.worth_a_graph: Stage | None = None
        """A stage that this call has launched kernel by kernel, although its shape recurs."""

    def resize(self, sizes: list[int]) -> None:
        """`place` must follow, once the arena has what it `needs`."""
        self._words.evaluate(sizes)
        self.sizes, self.needs = sizes, Needs(*self._words.numbers(self._layout.needs))

    def place(self, arena_address: int) -> None:
        if arena_address != self._arena_address:
            self._arena_address, self._shapes = arena_address, {}
        table = self._layout.table
        key = (
            *compress(self.sizes, table.are_steady),
            table.switches.size and (self._words.at(table.switches) != 0).tobytes(),
        )
        self._shape = self._shapes[key] = self._shapes.pop(key, _Visited())
        if len(self._shapes) > MOST_SHAPES:
            self._retired += self._shapes.pop(next(iter(self._shapes))).graphs.values()
        self._words.point_at_arena(arena_address)
        self.spots: dict[Strided, Spot] = {}
        for place, note in self._layout.spots.items():
            start, slot, nbytes, *shape = self._words.numbers(note)
            address = start if place.buffer in table.constants else arena_address + start
            self.spots[place] = Spot(address, slot, nbytes, tuple(shape))
            if place.buffer in self._addresses:
                self._addresses[place.buffer] = address
        self._moves += 1
        self._timed.clear()

    def count_visit(self) -> None:
        self._shape.visits += 1
        self.worth_a_graph = None
        del self._retired[-1:]

    def upload_tables(self, stream: Stream) -> None:
        self._words.call(self._layout.uploads, stream)

    def upload_arguments(self, stream: Stream) -> None:
        """Once every loose buffer has its address."""
        if self._layout.arguments_upload.size:
            self._point()
            self._words.call(self._layout.arguments_upload, stream)

    def record(self, calls: Sequence[LibraryCall], homes: Mapping[Buffer, int], stream: Stream) -> None:
        """Recording runs the library calls, which overwrites the arena."""
        self._recordings = {call: libraries.record(call, homes, stream) for call in calls}

    def move(self, buffer: Buffer, address: int) -> None:
        """Point the kernels at other memory for a loose buffer."""
        if self._addresses[buffer] != address:
            self._addresses[buffer] = address
            self._moves += 1
            self._timed.clear()

    def launch(self, stage: Stage, stream: Stream) -> None:
        """A program for one shape always runs as graphs."""
        if stage.key in self._shape.graphs or not self._layout.table.sizes:
            self.graph(stage).launch(stream)
            return
        self._point()
        self._words.call(stage.calls, stream)
        if self._shape.visits >= VISITS_FOR_A_GRAPH:
            self.worth_a_graph = self.worth_a_graph or stage

    def make_graph(self) -> None:
        """For the next visit. It is made while the GPU works on this one."""
        if self.worth_a_graph:
            self.graph(self.worth_a_graph)

    def graph(self, stage: Stage) -> Graph:
        if (known := self._shape.graphs.get(stage.key)) is None:
            entries = self._with_programs(stage.entries)
            known = _Captured(self._new_graph(entries), entries, self._addresses, self._words)
            self._shape.graphs[stage.key] = known
        elif known.moves != self._moves:
            self._point()
            try:
                for position in known.outdated(self._addresses, self._words):
                    self._point(known.entries[position].descriptors)  # type: ignore[union-attr]
                    known.graph.update(position)
            except BaseException:
                del self._shape.graphs[stage.key]
                raise
        known.moves = self._moves
        return known.graph

    def time(self, stage: Stage, stream: Stream) -> float:
        """The seconds that one layer takes when run back to back. No layer overwrites what it reads."""
        if stage.key not in self._timed:
            once = self._new_graph(entries := self._with_programs(stage.entries))
            repeats = min(int(_SECONDS_TO_TIME / seconds_on_gpu(once.launch, stream)) + 1, _MOST_REPEATS)
            self._timed[stage.key] = self._new_graph([*entries] * repeats), repeats
        graph, repeats = self._timed[stage.key]
        return seconds_on_gpu(graph.launch, stream) / repeats

    def _with_programs(self, entries: Entries) -> Entries:
        return [each for each in entries if isinstance(each, LibraryCall) or self._words.has_programs(each)]

    def _new_graph(self, entries: Entries) -> Graph:
        self._point([call for each in entries if isinstance(each, Entry) for call in each.descriptors])
        return Graph(self._gpu, [*map(self._node, entries)])

    def _node(self, entry: Entry | LibraryCall) -> Node:
        if isinstance(entry, LibraryCall):
            return Node(self._recordings[entry].graph, is_kernel=False)
        return Node(self._words.address(entry.node))

    def _point(self, descriptors: Sequence[int] = ()) -> None:
        """Put the present addresses in the words, and in these descriptors."""
        if self._moves_in_words != self._moves:
            self._words.point_at_loose(self._addresses.values())
            self._moves_in_words = self._moves
        if descriptors:
            self._words.call(np.array(descriptors, I64))


def seconds_on_gpu(enqueue: Callable[[Stream], None], stream: Stream) -> float:
    """A first run keeps the GPU busy while the timed one is queued, so that the host's share is not counted."""
    start, end = Event(stream.gpu), Event(stream.gpu)
    enqueue(stream)
    start.record(stream)
    enqueue(stream)
    end.record(stream)
    stream.finish()
    return max(end.seconds_since(start), 1e-7)
