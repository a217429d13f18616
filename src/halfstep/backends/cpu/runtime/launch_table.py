"""Assembles launches into the words that the native layer loop reads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.jit import kernel_address
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.launch import Argument, Kernel, Launch
from halfstep.backends.cpu.overflow import BY_FLAG, BY_VALUES
from halfstep.backends.cpu.runtime.layer_loop import Header, Step
from halfstep.backends.strided import Buffer, Strided
from halfstep.layers.tensor import I64

_CYCLES_PER_CALL = 2e8  # Python sees Ctrl-C only between native calls.


class TaskRange(NamedTuple):
    """Some of a launch's tasks. `owner` is the index of its layer."""

    owner: int
    launch: Launch
    tasks: range
    threads: int


class NativeCall(NamedTuple):
    """One native call: where its words start, and the layer of each of its steps."""

    start: int
    owners: list[int]
    is_parallel: bool


class LaunchTable:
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
        self._flagged: dict[int, list[tuple[int, Kernel, tuple[str, ...]]]] = defaultdict(list)
        """By a layer's rank: where its kernels that go by the overflow flag are named, and their arguments."""

    def add(self, task_ranges: Sequence[TaskRange]) -> Iterator[NativeCall]:
        group: list[TaskRange] = []
        cycles = 0.0
        for task_range in (short for each in task_ranges for short in _bounded(each)):
            group.append(task_range)
            cycles += _cycles(task_range)
            if cycles >= _CYCLES_PER_CALL:
                yield self._add_call(group)
                group, cycles = [], 0.0
        if group:
            yield self._add_call(group)

    def relocated(self, arena: int) -> np.ndarray:
        words = np.array(self._words, I64)
        words[self._in_arena] += arena
        return words

    def watch_values(self, words: np.ndarray, rank: int) -> None:
        """In relocated words, give a layer the kernels that look at each value for overflow."""
        for position, kernel, names in self._flagged.get(rank, ()):
            words[position] = kernel_address(
                kernel, [BY_VALUES if each == BY_FLAG else each for each in names], self._isa
            )

    def _add_call(self, task_ranges: list[TaskRange]) -> NativeCall:
        start = len(self._words)
        self._in_arena.append(start + Header.SCRATCH)
        self._words += [len(Header), len(task_ranges), *self._scratch, 0] + [0] * len(Step) * len(task_ranges)
        for index, (_, launch, tasks, threads) in enumerate(task_ranges):
            step = start + len(Header) + index * len(Step)
            kernel = self._kernel(launch, step + Step.KERNEL)
            self._words[step : step + len(Step)] = kernel, len(self._words) - step, tasks.start, tasks.stop, threads
            self._add_block(list(launch.all_arguments.values()))
        is_parallel = any(each.threads > 1 for each in task_ranges)
        return NativeCall(start, [each.owner for each in task_ranges], is_parallel)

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
            return self._kernel(argument, len(self._words))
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

    def _kernel(self, launch: Launch, position: int) -> int:
        names = tuple(launch.all_arguments)
        if isinstance(rank := launch.arguments.get(BY_FLAG), int):
            self._flagged[rank].append((position, launch.kernel, names))
        return kernel_address(launch.kernel, names, self._isa)

    def _address(self, array: np.ndarray) -> int:
        """The array is kept alive for as long as the table is."""
        if id(array) not in self._arrays:
            assert array.flags.c_contiguous
            self._arrays[id(array)] = array, array.ctypes.data
        return self._arrays[id(array)][1]


def _cycles(task_range: TaskRange) -> float:
    return task_range.launch.cycles * len(task_range.tasks) / task_range.launch.tasks / task_range.threads


def _bounded(task_range: TaskRange) -> list[TaskRange]:
    """A long launch in ranges that each fit one native call."""
    count = len(task_range.tasks)
    step = task_range.threads * max(1, int(count / task_range.threads * _CYCLES_PER_CALL / max(_cycles(task_range), 1)))
    return [task_range._replace(tasks=task_range.tasks[start : start + step]) for start in range(0, count, step)]
