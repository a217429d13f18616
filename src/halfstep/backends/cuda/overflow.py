"""How an overflow in FP16 gets from a kernel to the caller.

The first kernel to meet one leaves its layer's ticket in a word on the GPU. The last kernel of a graph, the verdict,
moves that to a report in the host's memory. If the caller is not waiting for it, it also spoils the call's outputs.
"""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from halfstep.backends.cuda.driver import Gpu, Pinned
from halfstep.backends.cuda.launch import OVERFLOW, Launch, Machine, Pointer
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, block_walk
from halfstep.backends.layout import PlacedNetwork
from halfstep.backends.overflow import overflow_error
from halfstep.backends.strided import Buffer, Strided
from halfstep.errors import Fp16OverflowError
from halfstep.layers.kinds import Layer
from halfstep.layers.tensor import FLOATS, I32

REPORT = Buffer(I32, 2)
"""The ticket, and whether outputs are to be spoiled."""

_MOST_SPOILED = 64  # Each takes two of the verdict's arguments.
_BLOCK = 128


class Tickets(NamedTuple):
    """A program's layers have tickets that count on from `first`."""

    first: int
    layers: Sequence[Layer]
    network_layers: Sequence[Layer]

    def error(self, ticket: int, preface: str = "") -> Fp16OverflowError:
        return overflow_error(self.layers[ticket - self.first], self.network_layers, preface)


def with_ticket(launch: Launch, ticket: int) -> Launch:
    for at, argument in enumerate(launch.arguments, 1):
        if isinstance(argument, Pointer) and argument.buffer is OVERFLOW:
            return launch._replace(arguments=(*launch.arguments[:at], np.int32(ticket), *launch.arguments[at + 1 :]))
    return launch


def spoilable_outputs(network: PlacedNetwork) -> list[Strided]:
    """Empty if no NaN could show an overflow, and then a call waits for the verdict."""
    places = [place for place in dict.fromkeys(network.outputs.values()) if place and place.buffer.data is None]
    return places if len(places) <= _MOST_SPOILED and any(place.dtype in FLOATS for place in places) else []


def verdict_launch(outputs: Sequence[Strided], machine: Machine) -> Launch:
    source = Source("overflow_verdict", machine, outputs)
    word, report = (source.pointer(Strided(buffer, 0, (), ())) for buffer in (OVERFLOW, REPORT))
    ticket = source.let(word.load())
    with source.when(ticket.differs_from(0)):
        source.run("tl.debug_barrier")  # Each thread must have read the word before one clears it.
        source.run("tl.store", word, 0)
        source.run("tl.store", report, ticket)
        for place in outputs:
            with source.when((report + 1).load().differs_from(0)):
                _spoil(source, place)
    return source.launch(1, warps=1)


def _spoil(source: Source, place: Strided) -> None:
    """Fill an output with NaN, or with -1 or 0 if its type has none."""
    size = math.prod(place.shape)
    fill = source.full(math.nan if place.dtype in FLOATS else -(place.dtype.kind == "i"), place.dtype)
    count = source.count(size)
    with source.loop(0, count, _BLOCK) as start:
        tile = Tile(source, (size,), (block_walk(source, start, _BLOCK, [0], count),))
        tile.store(place.with_axes([size], [1]), fill)


class Report:
    def __init__(self, gpu: Gpu, spoils: bool = False) -> None:
        self._words = Pinned(gpu, REPORT.nbytes).view(0, (REPORT.size,), I32)
        self._words[...] = 0, spoils
        self.address = self._words.ctypes.data

    def take(self) -> int:
        """The ticket, or 0 if nothing has overflowed since the last time."""
        if ticket := self._words.item(0):
            self._words[0] = 0
        return ticket


class Overflows:
    """An engine's tickets, and the report of its calls that returned before their work was done."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._lock = gpu, threading.Lock()
        self._firsts: dict[tuple[str, ...], int] = {}
        self._issued = 0
        self._unheard: dict[int, Tickets] = {}
        self._late: Report | None = None

    def issue(self, layers: Sequence[Layer], network_layers: Sequence[Layer]) -> Tickets:
        """Programs for other input shapes mostly have the same layers and tickets."""
        with self._lock:
            if (names := tuple(layer.name for layer in layers)) not in self._firsts:
                self._firsts[names] = self._issued + 1
                self._issued += len(names)
            return Tickets(self._firsts[names], layers, network_layers)

    def late_report(self, tickets: Tickets) -> Report:
        with self._lock:
            self._unheard[tickets.first] = tickets
            self._late = self._late or Report(self._gpu, spoils=True)
            return self._late

    def raise_if_any_was_late(self) -> None:
        if self._late and (ticket := self._late.take()):
            with self._lock:
                first = max(each for each in self._unheard if each <= ticket)
            preface = "An earlier call failed after it had returned, and its outputs were set to NaN. "
            raise self._unheard[first].error(ticket, preface)
