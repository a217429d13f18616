"""A device's memory: the arenas that calls work in, how buffers are packed into one, and the weights."""

import threading
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from halfstep.backends.strided import Buffer
from halfstep.ir.onnx.mapped import reading
from halfstep.ir.sizes.arithmetic import always, is_fixed, largest, round_up, typical
from halfstep.layers.kinds import StatePorts
from halfstep.layers.tensor import identity_of

T = TypeVar("T")


class Arena(ABC, Generic[T]):
    """The memory of one call in progress. It grows to the largest program that it has served."""

    def __init__(self) -> None:
        self.address = self.nbytes = 0
        self.bindings: dict[int, T] = {}
        """What each program has made for this memory, by the program's id."""
        self._served: weakref.WeakSet[object] = weakref.WeakSet()

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.nbytes or not self.address:
            self.bindings.clear()
            before, self.address, self.nbytes = self.nbytes, 0, 0
            self.address, self.nbytes = self._reallocate(nbytes, before)

    def bind(self, program: object, binding: T) -> T:
        """The binding is dropped with the program, so it must not refer to the program."""
        self.bindings[id(program)] = binding
        if program not in self._served:
            self._served.add(program)
            weakref.finalize(program, self.bindings.pop, id(program), None).atexit = False
        return binding

    @abstractmethod
    def _reallocate(self, least: int, before: int) -> tuple[int, int]:
        """Replace the memory, which had `before` bytes. Gives the new address and size."""


class ArenaPool(Generic[T]):
    """An engine's idle arenas, which its programs share. It has as many as it has had calls under way at once."""

    def __init__(self, new: Callable[[], T]) -> None:
        self._new, self._lock = new, threading.Lock()
        self._idle: list[T] = []
        self.give_back = self._idle.append

    def borrow(self) -> T:
        """The one used last, which is the likeliest to be in cache."""
        try:
            return self._idle.pop()
        except IndexError:
            return self._new()

    def borrow_chosen(self, choose: Callable[[Sequence[T]], T | None]) -> T:
        """A new one, if none is chosen. A pool is borrowed from either in this way or with `borrow`."""
        with self._lock:
            if arena := choose(self._idle):
                self._idle.remove(arena)
        return arena or self._new()


class WeightStore(Generic[T]):
    """Packed weights. All the programs of an engine share them, and each lasts as long as a program uses it."""

    def __init__(self) -> None:
        self._packed: dict[Hashable, weakref.ref[T]] = {}

    def hold(self, source: np.ndarray, layout: Hashable, pack: Callable[[], T]) -> T:
        key = identity_of(source), layout
        known = self._packed.get(key)
        packed = known() if known else None
        if packed is None:
            with reading([source]):
                packed = pack()
            # The callback keeps the source alive, so that its address cannot come to mean other weights.
            self._packed[key] = weakref.ref(packed, lambda _, kept=source: self._packed.pop(key, None))  # type: ignore[misc]
        return packed


def plan_arena(
    uses: Sequence[Iterable[Buffer]], alignment: int, slack: int = 0, state: StatePorts | None = None
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size. `uses` lists what each step touches; `slack` follows each buffer.

    Buffers that are never live together share bytes. The largest go first, each into the lowest gap that is free for
    its whole life. Low addresses are thus used again and again, and stay in cache. Sizes that are terms are packed
    at their typical values, and keep that order at all others. Those whose sizes follow the `state` lie on top, so that
    no other moves as it grows.
    """
    lives: dict[Buffer, range] = {}
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.data is None:
                lives[buffer] = range(lives[buffer].start if buffer in lives else step, step + 1)

    sizes = {buffer: round_up(buffer.nbytes + slack, alignment) for buffer in lives}
    taken, offsets = _Taken(len(uses)), {}
    for buffer in sorted(lives, key=lambda buffer: -typical(buffer.nbytes)):
        offsets[buffer] = taken.take_lowest(lives[buffer], typical(sizes[buffer]))
    if not is_fixed(*sizes.values()):
        order = sorted(lives, key=lambda buffer: (bool(state and state.varies(buffer.size)), offsets[buffer]))
        offsets = _stacked(order, lives, sizes, len(uses))
    return offsets, _highest(offsets[buffer] + size for buffer, size in sizes.items())


def _stacked(
    buffers: Sequence[Buffer], lives: Mapping[Buffer, range], sizes: Mapping[Buffer, int], steps: int
) -> dict[Buffer, int]:
    """Offsets for any sizes: each buffer in turn lies just above the earlier ones that are live with it."""
    tops, offsets = [0] * steps, {}
    for buffer in buffers:
        life = lives[buffer]
        offsets[buffer] = _highest(tops[life.start : life.stop])
        tops[life.start : life.stop] = [offsets[buffer] + sizes[buffer]] * len(life)
    return offsets


def _highest(ends: Iterable[int]) -> int:
    """The likeliest comes first, as it is then often seen to be above the others at all sizes."""
    kept: list[int] = []
    for end in sorted(dict.fromkeys(ends), key=lambda end: -typical(end)):
        if not any(always(end <= other) for other in kept):
            kept.append(end)
    return largest(*kept, 0)


class _Taken:
    """The bytes in use at each step, as a segment tree, so that a long life costs little more than a short one.

    Node 1 covers all steps, and node n's halves are 2n and 2n + 1. Spans are sorted lists of starts and ends in turn.
    """

    def __init__(self, steps: int) -> None:
        self._leaves = 1 << steps.bit_length()
        self._throughout: dict[int, list[int]] = {}
        self._sometime: dict[int, list[int]] = {}
        """What is taken throughout a node, or throughout any node below it."""

    def take_lowest(self, life: range, size: int) -> int:
        nodes = list(self._covering(life))
        above = {node >> up for node in nodes for up in range(1, node.bit_length())}
        lists = [self._sometime.get(node, []) for node in nodes]
        lists += [self._throughout[node] for node in self._throughout.keys() & above]
        offset = 0
        for start, end in sorted(span for edges in lists for span in zip(edges[::2], edges[1::2], strict=True)):
            if start - offset >= size:
                break
            offset = max(offset, end)
        for node in nodes:
            _add_span(self._throughout.setdefault(node, []), offset, offset + size)
            while node and _add_span(self._sometime.setdefault(node, []), offset, offset + size):
                node >>= 1
        return offset

    def _covering(self, life: range) -> Iterator[int]:
        low, high = self._leaves + life.start, self._leaves + life.stop
        while low < high:
            if low & 1:
                yield low
            if high & 1:
                yield high - 1
            low, high = (low + 1) >> 1, high >> 1


def _add_span(edges: list[int], start: int, end: int) -> bool:
    """Spans that touch are joined. False if it was all there already."""
    first, last = bisect_left(edges, start), bisect_right(edges, end)
    joined = [start] * (1 - first % 2) + [end] * (1 - last % 2)
    is_new = edges[first:last] != joined
    edges[first:last] = joined
    return is_new
