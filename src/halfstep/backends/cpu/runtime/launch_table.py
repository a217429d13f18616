"""Assembles launches into the words that the native layer loop reads."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.jit import kernel_address
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.launch import Argument, Kernel, Launch
from halfstep.backends.cpu.overflow import BY_FLAG, BY_VALUES
from halfstep.backends.cpu.runtime.layer_loop import CYCLES_PER_CALL, Header, Step
from halfstep.backends.cpu.runtime.size_program import Address, TableAddress
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.sizes.arithmetic import divide_up, largest, smallest
from halfstep.ir.sizes.caches import size_cache
from halfstep.ir.sizes.terms import Table, Term
from halfstep.layers.tensor import I64

_COMPUTED = Term, TableAddress


class Scheduled(NamedTuple):
    """`owner` is the index of the launch's layer."""

    owner: int
    launch: Launch
    threads: int


class NativeCall(NamedTuple):
    """One run of the layer loop: where its words start, the layer of each of its steps, and the most threads."""

    start: int
    owners: list[int]
    threads: int


class LaunchTable:
    """An address in the arena stands as its offset there, and one in a buffer with no offset as how far into that."""

    def __init__(
        self,
        isa: Isa,
        buffer_offsets: Mapping[Buffer, int],
        scratch_offset: int,
        scratch_stride: int,
        is_loaded: bool = True,
    ) -> None:
        """Unless it `is_loaded`, kernels and constants have the address 0, and it notes the words that need theirs."""
        self._isa, self._buffer_offsets, self._is_loaded = isa, buffer_offsets, is_loaded
        self._scratch = scratch_offset, scratch_stride
        self._words: list[Any] = []
        self.in_arena: list[int] = []
        self.mentions: dict[Buffer, list[int]] = defaultdict(list)
        """The words that point into each buffer that has no offset."""
        self.kernels: dict[int, tuple[Kernel, tuple[str, ...]]] = {}
        self.in_constants: dict[int, np.ndarray] = {}
        self._arrays: dict[int, tuple[np.ndarray, int]] = {}
        self._flagged: dict[int, list[tuple[int, Kernel, tuple[str, ...]]]] = defaultdict(list)
        """By a layer's rank: where its kernels that go by the overflow flag are named, and their arguments."""

    def add(self, steps: Sequence[Scheduled]) -> NativeCall:
        start = len(self._words)
        self.in_arena.append(start + Header.SCRATCH)
        self._words += [len(Header), len(steps), *self._scratch, 0] + [0] * len(Step) * len(steps)
        for index, ((_, launch, threads), later) in enumerate(zip(steps, self._streamed_after(steps), strict=True)):
            step = start + len(Header) + index * len(Step)
            kernel, timing = self._kernel(launch, step + Step.KERNEL), _in_parts(launch.tasks, launch.cycles, threads)
            offset, ahead = len(self._words) - step, (0, 0)
            if later and later.streams is not None:
                address = self._address(later.streams, step + Step.AHEAD)
                ahead = address, later.streams.nbytes * smallest(later.tasks, 1)
            self._words[step : step + len(Step)] = kernel, offset, launch.tasks, threads, *timing, *ahead
            self._add_block(list(launch.all_arguments.values()))
        return NativeCall(
            start, [each.owner for each in steps], largest(*dict.fromkeys(each.threads for each in steps))
        )

    def _streamed_after(self, steps: Sequence[Scheduled]) -> list[Launch | None]:
        """For each step, the next launch that streams its weights."""
        found, ahead = list[Launch | None](), None
        for _, launch, _ in reversed(steps):
            found.append(ahead)
            if launch.streams is not None:
                ahead = launch
        return found[::-1]

    def note(self, numbers: Sequence[int]) -> int:
        """Words that no kernel reads, for the host to find these numbers in. Gives the position of the first."""
        self._words += numbers
        return len(self._words) - len(numbers)

    def words(self) -> np.ndarray:
        """With 0 for each of `terms`."""
        return np.array([0 if isinstance(word, _COMPUTED) else word for word in self._words], I64)

    def terms(self) -> dict[int, Any]:
        return {position: word for position, word in enumerate(self._words) if isinstance(word, _COMPUTED)}

    def changing_words(self, varies: Callable[[Any], bool], moved: Sequence[Buffer]) -> dict[int, Any]:
        """The words that vary, and all that point into the `moved`. Their bases are the arena and then those."""
        bases = {position: base for base, buffer in enumerate(moved, 1) for position in self.mentions.get(buffer, ())}
        found = {at: word for at, word in self.terms().items() if any(map(varies, _parts_of(word)))}
        bases |= dict.fromkeys(found.keys() & self.in_arena, 0)
        found |= {position: Address(base, self._words[position]) for position, base in bases.items()}
        return dict(sorted(found.items()))

    def watch_values(self, words: np.ndarray, rank: int) -> None:
        """Give a layer the kernels that look at each value for overflow."""
        for position, kernel, names in self._flagged.get(rank, ()):
            words[position] = kernel_address(
                kernel, [BY_VALUES if each == BY_FLAG else each for each in names], self._isa
            )

    def _add_block(self, arguments: list[Argument]) -> None:
        start = len(self._words)
        for argument in arguments:
            self._words.append(0 if isinstance(argument, list) else self._word(argument))
        for index, argument in enumerate(arguments):
            if isinstance(argument, list):
                self._words[start + index] = len(self._words) - start
                self._add_block(argument)

    def _word(self, argument: int | np.ndarray | Strided | Launch) -> int | TableAddress:
        if isinstance(argument, Launch):
            return self._kernel(argument, len(self._words))
        if isinstance(argument, np.ndarray):
            return self._address(argument, len(self._words))
        if not isinstance(argument, Strided):
            return argument
        buffer, offset = argument.buffer, argument.offset * argument.dtype.itemsize
        if isinstance(buffer.data, Table):
            return TableAddress(buffer.data, offset)
        if buffer.data is not None:
            return self._address(buffer.data, len(self._words)) + offset
        (self.in_arena if buffer in self._buffer_offsets else self.mentions[buffer]).append(len(self._words))
        return self._buffer_offsets.get(buffer, 0) + offset

    def _kernel(self, launch: Launch, position: int) -> int:
        names = tuple(launch.all_arguments)
        if not self._is_loaded:
            self.kernels[position] = launch.kernel, names
            return 0
        if isinstance(rank := launch.arguments.get(BY_FLAG), int):
            self._flagged[rank].append((position, launch.kernel, names))
        return kernel_address(launch.kernel, names, self._isa)

    def _address(self, array: np.ndarray, position: int) -> int:
        """The array is kept alive for as long as the table is."""
        if not self._is_loaded:
            self.in_constants[position] = array
            return 0
        if id(array) not in self._arrays:
            assert array.flags.c_contiguous
            self._arrays[id(array)] = array, array.ctypes.data
        return self._arrays[id(array)][1]


def _parts_of(word: Term | TableAddress) -> tuple[Any, ...]:
    return word if isinstance(word, TableAddress) else (word,)


@size_cache(maxsize=256)
def _in_parts(tasks: int, cycles: float, threads: int) -> tuple[int, int]:
    """How many of a launch's tasks fit one native call, and their cycles."""
    whole = math.ceil(cycles / threads)
    parts = divide_up(largest(whole, 1), CYCLES_PER_CALL)
    return threads * largest(tasks // (threads * parts), 1), whole // parts
