"""Assembles launches into the words that the native layer loop reads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.jit import kernel_address
from halfstep.backends.cpu.launch import Argument, Launch
from halfstep.backends.cpu.scheduler import Slice, Step
from halfstep.backends.strided import Buffer, Strided
from halfstep.layers.tensor import I64

_CYCLES_PER_SLICE = 2e8  # Python sees Ctrl-C only between native calls.


class Piece(NamedTuple):
    """Some of a launch's tasks. `owner` is the index of its layer."""

    owner: int
    launch: Launch
    tasks: range
    threads: int


class Call(NamedTuple):
    """One native call: where its words start, and the layer of each of its steps."""

    start: int
    owners: list[int]
    is_parallel: bool


class Image:
    """Addresses in the arena stand as offsets until `relocated` is given the arena."""

    def __init__(
        self, isa: Isa, buffer_offsets: Mapping[Buffer, int], scratch_offset: int, scratch_stride: int
    ) -> None:
        self._isa, self._buffer_offsets = isa, buffer_offsets
        self._scratch = scratch_offset, scratch_stride
        self._words: list[int] = []
        self._in_arena: list[int] = []
        self.mentions: dict[Buffer, list[int]] = defaultdict(list)
        """The words that point into each buffer."""
        self._arrays: dict[int, tuple[np.ndarray, int]] = {}

    def add(self, pieces: Sequence[Piece]) -> Iterator[Call]:
        group: list[Piece] = []
        cycles = 0.0
        for piece in (part for each in pieces for part in _bounded(each)):
            group.append(piece)
            cycles += _cycles(piece)
            if cycles >= _CYCLES_PER_SLICE:
                yield self._add_call(group)
                group, cycles = [], 0.0
        if group:
            yield self._add_call(group)

    def relocated(self, arena: int) -> np.ndarray:
        words = np.array(self._words, I64)
        words[self._in_arena] += arena
        return words

    def _add_call(self, pieces: list[Piece]) -> Call:
        start = len(self._words)
        self._in_arena.append(start + Slice.SCRATCH)
        self._words += [len(Slice), len(pieces), *self._scratch, 0] + [0] * len(Step) * len(pieces)
        for index, (_, launch, tasks, threads) in enumerate(pieces):
            step = start + len(Slice) + index * len(Step)
            kernel = self._word(launch)
            self._words[step : step + len(Step)] = kernel, len(self._words) - step, tasks.start, tasks.stop, threads
            self._add_block(list(launch.all_arguments.values()))
        return Call(start, [piece.owner for piece in pieces], any(piece.threads > 1 for piece in pieces))

    def _add_block(self, arguments: list[Argument]) -> None:
        start = len(self._words)
        for argument in arguments:
            self._words.append(0 if isinstance(argument, list) else self._word(argument))
        for index, argument in enumerate(arguments):
            if isinstance(argument, list):
                self._words[start + index] = len(self._words) - start
                self._add_block(argument)

    def _word(self, argument: int | np.ndarray | Strided | Launch) -> int:
        if isinstance(argument, Launch):
            return kernel_address(argument.kernel, tuple(argument.all_arguments), self._isa)
        if isinstance(argument, np.ndarray):
            return self._address(argument)
        if not isinstance(argument, Strided):
            return argument
        buffer, offset = argument.buffer, argument.offset * argument.dtype.itemsize
        if buffer.data is not None:
            return self._address(buffer.data) + offset
        self._in_arena.append(len(self._words))
        self.mentions[buffer].append(len(self._words))
        return self._buffer_offsets[buffer] + offset

    def _address(self, array: np.ndarray) -> int:
        """The array is kept alive for as long as the image is."""
        if id(array) not in self._arrays:
            assert array.flags.c_contiguous
            self._arrays[id(array)] = array, array.ctypes.data
        return self._arrays[id(array)][1]


def _cycles(piece: Piece) -> float:
    return piece.launch.cycles * len(piece.tasks) / piece.launch.tasks / piece.threads


def _bounded(piece: Piece) -> list[Piece]:
    """A long launch in parts that each fit a slice."""
    count = len(piece.tasks)
    step = piece.threads * max(1, int(count / piece.threads * _CYCLES_PER_SLICE / max(_cycles(piece), 1)))
    return [piece._replace(tasks=piece.tasks[start : start + step]) for start in range(0, count, step)]
