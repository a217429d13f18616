"""TopK. A heap holds a row's best K so far, and a vector with no better value than the heap's worst is skipped."""

import math
import operator
from dataclasses import dataclass

from halfstep.backends.cpu.codegen.code import Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, bind
from halfstep.backends.cpu.launch import Argument, KernelCode, KernelGenerator, Launch, Machine, only_tactic
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.layers.kinds import TopK
from halfstep.layers.tensor import F32, FLOATS, I32, I64

_Entry = tuple[Value, ...]
"""A 32-bit key above its position in one word, or a 64-bit key and its position. The lower entry is the better."""


def _is_worse(a: _Entry, b: _Entry) -> Value:
    return a[0] > b[0] if len(a) == 1 else (a[0] > b[0]) | (a[0].compare("==", b[0]) & (a[1] > b[1]))


class _Heap:
    """Entries in the thread's scratch memory, with the worst at the root."""

    def __init__(self, code: KernelCode, words: int) -> None:
        self._code, self._words = code, words
        self.memory = code.scratch.of(I64)

    def entry(self, key: Value, position: Value) -> _Entry:
        return (key, position) if self._words == 2 else (convert(key, I64) << 32 | position,)

    def position(self, at: Value) -> Value:
        return self[at][1] if self._words == 2 else self[at][0] & 0xFFFFFFFF

    @property
    def worst_key(self) -> Value:
        return self.memory[0] if self._words == 2 else convert(self.memory[0] >> 32, I32)

    def __getitem__(self, at: Value) -> _Entry:
        return tuple(self.memory[at * self._words + word] for word in range(self._words))

    def __setitem__(self, at: Value, entry: _Entry) -> None:
        for word, value in enumerate(entry):
            (self.memory + at * self._words + word).store(value)

    def sift(self, entry: _Entry, top: Value, size: Value) -> None:
        """Replace the entry at `top`. The hole sinks to a leaf with no branch to mispredict, and then rises."""
        hole = Variable(top)
        with self._code.repeat_while(lambda: hole.get() * 2 + 1 < size):
            left = hole.get() * 2 + 1
            right = (left + 1).at_most(size - 1)
            child = left + convert(_is_worse(self[right], self[left]), I64)
            self[hole.get()] = self[child]
            hole.set(child)

        def parent() -> Value:
            return (hole.get() - 1).at_least(0) >> 1

        with self._code.repeat_while(lambda: (hole.get() > top) & _is_worse(entry, self[parent()])):
            self[hole.get()] = self[parent()]
            hole.set(parent())
        self[hole.get()] = entry


@dataclass(frozen=True)
class Select:
    largest: bool
    x: Access
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        zero, count, length, width = code.value(0, I64), code.number("count"), code.number("length"), code.isa.lanes
        heap = _Heap(code, 2 if self.x.dtype == I64 else 1)
        for row in code.my_range("rows"):
            values = self.x.at(code, zero, row)
            for at in code.range(count):
                heap[at] = heap.entry(self._key(values[at]), at)
            for step in code.range(count >> 1):
                top = (count >> 1) - 1 - step
                heap.sift(heap[top], top, count)

            for first in code.range(count, length, width):
                keys = self._key((values + first).load(code.first_lanes(length - first, width)))
                with code.when((keys < heap.worst_key).fold(operator.or_)):
                    for at in code.range(first, (first + width).at_most(length)):
                        key = self._key(values[at])
                        with code.when(key < heap.worst_key):
                            heap.sift(heap.entry(key, at), zero, count)

            for step in code.range(1, count):
                last = count - step
                entry, heap[last] = heap[last], heap[zero]
                heap.sift(entry, zero, last)
            for at in code.range(count):
                (heap.memory + at).store(heap.position(at))
            for lane, span in code.spans(count, width):
                self.epilogue.along(code, zero, lane, span).row(row, (heap.memory + lane).load(Span(span.width)))

    def _key(self, x: Value) -> Value:
        """Integers that rise from the best value to the worst. NaN is the largest float, and the zeros are equal."""
        if x.dtype in FLOATS:
            x = convert(x, F32)
            bits = x.compare("==", 0).choose(x.code.value(0, I32), x.bits_as(I32))
            x = x.is_nan().choose(0x7FFFFFFF, bits ^ (bits.shifted_right(31) & 0x7FFFFFFF))
        key = x if x.dtype == I64 else convert(x, I32)
        return ~key if self.largest else key


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, shape, (x,) = placed.layer.core, placed.layer.shape, placed.inputs
    assert isinstance(core, TopK) and x
    rows, count = math.prod(shape[:-1]), shape[-1]
    arguments: dict[str, Argument] = {"rows": rows, "count": count, "length": x.shape[-1]}
    kernel = Select(core.largest, bind("x", x, 0, arguments), Epilogue.bound(placed, lambda place: place, 0, arguments))
    cycles, scratch = rows * (x.shape[-1] + 200 * count), I64.itemsize * (2 * count + machine.isa.lanes)
    return [Launch(kernel, arguments, machine.tasks_for(rows, cycles), cycles, scratch)]


GENERATOR = KernelGenerator(lambda layer: Needs(-1, (Need(-1),)), only_tactic("top_k"), _launches)
