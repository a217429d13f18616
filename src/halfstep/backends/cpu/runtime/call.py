"""A program as it lies in one arena for one input shape, and the calls that it serves there."""

import ctypes
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cpu.launch import Machine
from halfstep.backends.cpu.runtime.launch_table import LaunchTable, NativeCall
from halfstep.backends.cpu.runtime.layer_loop import Header
from halfstep.backends.cpu.runtime.size_program import SizeProgram
from halfstep.backends.cpu.runtime.thread_pool import borrow_team
from halfstep.backends.cpu.weights import aligned_bytes
from halfstep.backends.executor import Call, Held, deliver, index_error
from halfstep.backends.layout import PlacedNetwork
from halfstep.backends.memory import Arena
from halfstep.backends.overflow import is_overflow_ignored, overflow_error
from halfstep.backends.strided import Buffer, Strided
from halfstep.errors import DeviceError
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Layer, Network
from halfstep.layers.tensor import I64

_ROOM_TO_GROW = 8
_MOST_SPARE_BYTES = 1 << 30
_word_at = ctypes.c_size_t.from_address


class SuspectedOverflowError(Exception):
    """A layer may have overflowed. Its kernels have been changed so that another run will tell."""


class Sequel(NamedTuple):
    """For a context's call with the batch and the number of tokens of the last: all that has to be written again."""

    size_program: SizeProgram
    """Its bases are the arena, and then the outputs and the inputs that are moved."""
    steady_axes: Sequence[tuple[int, int]]


class Layout(NamedTuple):
    """A program as it lies in any arena."""

    network: Network
    placed: PlacedNetwork
    layers: Sequence[Layer]
    table: LaunchTable
    words: np.ndarray
    size_program: SizeProgram | None
    """It fills in the words that depend on the inputs' sizes, if any do."""
    layer_loop: Callable[[int, int, int], int]
    """Compiled with the program, so that its first call needs no compiler."""
    calls: Sequence[NativeCall]
    notes: int
    """The words from here on are for the host: the arena's bytes, the threads of each of `calls`, and `places`."""
    places: Mapping[Strided, slice]
    """For each tensor that the host reads or writes, the notes that have its first byte and then its shape."""
    movable: set[Buffer]
    indexed_layers: Sequence[Layer]
    """The arena starts with a word in which kernels report an FP16 overflow, then one for each of these layers."""
    sequel: Sequel | None


class CpuArena(Arena["CpuCall"]):
    """It grows into addresses that it has set aside, as a page's first use can cost more than the layers on it."""

    _room = np.empty(0, np.uint8)

    def _reallocate(self, least: int, before: int) -> tuple[int, int]:
        nbytes = max(least, before * 9 // 8)
        if nbytes > len(self._room):
            self._room = _room_for(nbytes)
        self.memory = self._room[:nbytes]
        return self.memory.ctypes.data, nbytes


def _room_for(nbytes: int) -> np.ndarray:
    for count in (min(_ROOM_TO_GROW * nbytes, nbytes + _MOST_SPARE_BYTES), nbytes):
        with suppress(MemoryError):
            return aligned_bytes(count)
    raise DeviceError(f"These input shapes need {nbytes / 2**30:.1f} GiB of working memory. Use a smaller batch.")


class CpuCall(Call[NativeCall]):
    """A launch table with one arena's addresses in it. It serves each call that borrows the arena."""

    def __init__(
        self, layout: Layout, machine: Machine, arena: CpuArena, give_back: Callable[[CpuArena], None]
    ) -> None:
        self._layout, self._machine, self._arena, self._give_back = layout, machine, arena, give_back
        self._unplaced, self._words = layout.words.copy(), np.empty_like(layout.words)
        """The first has offsets where the second has addresses."""
        self._unplaced_address, self.address = self._unplaced.ctypes.data, self._words.ctypes.data
        self._native, self._workspace = layout.layer_loop, layout.size_program and layout.size_program.workspace()
        self._sizes: list[int] | None = []
        self._steady_sizes: list[int] = []
        self._sequel_workspace = layout.sequel and layout.sequel.size_program.workspace()
        self._noted = self._words[layout.notes :].data
        self._bases, self._base = np.zeros_like(layout.words), 0
        """What is added to each word: the arena's address, or nothing."""
        self._no_reports = bytes(8 * (1 + len(layout.indexed_layers)))
        self._call_numbers = {call.start: number for number, call in enumerate(layout.calls, 1)}

        network, placed, table = layout.network, layout.placed, layout.table
        inputs = [(position, place) for position, place in enumerate(placed.inputs) if place]
        self._placed_outputs = [(name, place) for name, place in placed.outputs.items() if place]
        self._placed_inputs = [(position, at) for position, at in inputs if at.buffer not in layout.movable]
        self._moved_positions = [position for position, at in inputs if at.buffer in layout.movable]
        moved = [(network.outputs[name], at) for name, at in self._placed_outputs if at.buffer in layout.movable]
        moved += ((network.inputs[position], at) for position, at in inputs if at.buffer in layout.movable)
        self._moved_tensors = [tensor for tensor, _ in moved]
        mentions = [table.mentions.get(at.buffer, []) for _, at in moved]
        self._in_moved = np.array([position for each in mentions for position in each], np.intp)
        self._owners = np.repeat(np.arange(len(mentions)), [*map(len, mentions)] or 0)
        """For each word that points into one of the caller's arrays, which."""
        for position, layer in enumerate(layout.layers if machine.suspects else ()):
            if layer.name in machine.suspects:
                table.watch_values(self._unplaced, 2 * (len(layout.layers) - position))

    def fits(self, inputs: Sequence[Any]) -> bool:
        """Whether it is laid out for inputs of these shapes."""
        return (program := self._layout.size_program) is None or program.sizes_of(inputs) == self._sizes

    def lay_out(self, inputs: Sequence[Any]) -> None:
        layout = self._layout
        if layout.size_program and self._workspace:
            self._sizes = layout.size_program.sizes_of(inputs)
            has_failed = self._workspace.evaluate(self._sizes, self._unplaced_address)
            assert not has_failed
        if layout.sequel:
            self._steady_sizes = [inputs[position].shape[axis] for position, axis in layout.sequel.steady_axes]
        self._notes = self._unplaced[layout.notes :].tolist()
        self._arena.reserve(self._notes[0])
        if self._base != self._arena.address:
            self._bases[layout.table.in_arena] = self._base = self._arena.address
        np.add(self._unplaced, self._bases, self._words)
        self._within_moved = self._unplaced[self._in_moved]
        # Python reaches a memoryview in a third of the time of an array.
        self._reports = self._arena.memory.data[: len(self._no_reports)]
        self.copied_inputs = [(position, self.read(at)) for position, at in self._placed_inputs]
        self._moved_outputs: list[tuple[str, Shape, np.dtype]] = []
        self.outputs: list[tuple[str, np.ndarray | None, int]] = []
        """Each with its view of the arena, or else its number among the moved."""
        for name, at in self._placed_outputs:
            self.outputs.append(
                (name, None if at.buffer in layout.movable else self.read(at), len(self._moved_outputs))
            )
            if at.buffer in layout.movable:
                self._moved_outputs.append((name, self.shape(at), at.dtype))

    def run_whole(self, inputs: Sequence[np.ndarray], out: Mapping[str, np.ndarray] | None) -> dict[str, np.ndarray]:
        """A call that has no host steps, and so needs no record of what the host holds."""
        try:
            for position, view in self.copied_inputs:
                view[...] = inputs[position]
            moved = self._point_at(inputs, out) if self._moved_tensors else ()
            self._reports[:] = self._no_reports
            self.run_layers(self.address, self._noted[1])
            return self._results(moved, out)
        finally:
            self._give_back(self._arena)

    def run_sequel(self, inputs: Sequence[Any], out: Mapping[str, np.ndarray] | None) -> dict[str, np.ndarray] | None:
        """A decoder's next token, or None if the call is not like the last. No input shares memory with `out`.

        The weights have emptied the processor's caches, so each line of Python takes several times as long as usual.
        """
        layout, workspace = self._layout, self._sequel_workspace
        assert layout.sequel and workspace
        size_program, steady_axes = layout.sequel
        for (position, axis), size in zip(steady_axes, self._steady_sizes, strict=True):
            if inputs[position].shape[axis] != size:
                return None
        sizes, moved, self._sizes = size_program.sizes_of(inputs), [], None
        sizes.append(self._base)
        for name, shape, dtype in self._moved_outputs:
            moved.append(target := _target_for(shape, dtype, out.get(name) if out else None))
            sizes.append(_address_of(target))
        for position in self._moved_positions:
            if not inputs[position].flags.c_contiguous:
                return None
            sizes.append(_address_of(inputs[position]))
        if workspace.evaluate(sizes, self.address) or self._noted[0] > self._arena.nbytes:
            return None
        for position, view in self.copied_inputs:
            view[...] = inputs[position]
        self._reports[:] = self._no_reports
        self.run_layers(self.address, self._noted[1])
        return self._results(moved, out)

    def start(self, held: Held, out: Mapping[str, np.ndarray] | None) -> None:
        inputs = [*map(held.__getitem__, self._layout.network.inputs)]
        for position, view in self.copied_inputs:
            view[...] = inputs[position]
        if self._moved_tensors:
            held.update(zip(self._moved_tensors, self._point_at(inputs, out), strict=True))
        self._reports[:] = self._no_reports

    def _point_at(self, inputs: Sequence[Any], out: Mapping[str, np.ndarray] | None) -> list[np.ndarray]:
        """The outputs and then the inputs that kernels use outside the arena. Keep them until the call ends."""
        moved: list[np.ndarray] = []
        for name, shape, dtype in self._moved_outputs:
            given, others = (out.get(name), [*inputs, *moved]) if out else (None, [])
            moved.append(_target_for(shape, dtype, given, others))
        for position in self._moved_positions:
            moved.append(np.ascontiguousarray(inputs[position]))
        self._words[self._in_moved] = self._within_moved + np.array([*map(_address_of, moved)])[self._owners]
        return moved

    def launch(self, stage: NativeCall) -> None:
        self.run_layers(self.address + 8 * stage.start, self._threads_of(stage))

    def run_layers(self, address: int, threads: int) -> None:
        team, cursor = borrow_team(self._machine.threads) if threads > 1 else None, 0
        try:
            while cursor := self._native(address, team.address if team else 0, cursor):
                pass
        finally:
            if team:
                team.give_back()

    def time(self, stage: NativeCall, seconds: list[float]) -> None:
        ticks = np.zeros(len(stage.owners) + 1, I64)
        self._words[stage.start + Header.CLOCK] = ticks.ctypes.data
        team = borrow_team(self._machine.threads) if self._threads_of(stage) > 1 else None
        try:
            cursor, started = 0, time.perf_counter()
            while cursor := self._native(self.address + 8 * stage.start, team.address if team else 0, cursor):
                pass
            per_tick = (time.perf_counter() - started) / max(int(ticks[-1] - ticks[0]), 1)
        finally:
            self._words[stage.start + Header.CLOCK] = 0
            if team:
                team.give_back()
        for owner, count in zip(stage.owners, np.diff(ticks).tolist(), strict=True):
            seconds[owner] += count * per_tick

    def shape(self, place: Strided) -> Shape:
        return tuple(self._notes[self._layout.places[place]][1:])

    def read(self, place: Strided) -> np.ndarray:
        start, *shape = self._notes[self._layout.places[place]]
        memory = self._arena.memory if place.buffer.data is None else place.buffer.data.reshape(-1).view(np.uint8)
        return np.ndarray(shape, place.dtype, memory, start)

    def write(self, place: Strided, value: np.ndarray) -> None:
        self.read(place)[...] = value

    def check(self) -> None:
        overflow, *statuses = self._reports.cast("q")
        for layer, status in zip(self._layout.indexed_layers, statuses, strict=True):
            if status:
                raise index_error(layer)
        if overflow and not is_overflow_ignored():
            from_end, is_suspicion = divmod(overflow, 2)
            layer = self._layout.layers[-from_end]
            if not is_suspicion:
                raise overflow_error(layer, self._layout.network.layers)
            self._machine.suspects.add(layer.name)
            for words in (self._unplaced, self._words):
                self._layout.table.watch_values(words, 2 * from_end)
            raise SuspectedOverflowError

    def finish(self, held: Held, out: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self._results([*map(held.get, self._moved_tensors)], out)

    def _results(self, moved: Sequence[Any], out: Mapping[str, np.ndarray] | None) -> dict[str, np.ndarray]:
        if self._reports != self._no_reports:
            self.check()
        results = {}
        for name, view, number in self.outputs:
            if out:
                results[name] = deliver(name, moved[number] if view is None else view, out, view is not None)
            else:
                results[name] = moved[number] if view is None else view.copy()
        return results

    def end(self) -> None:
        self._give_back(self._arena)

    def _threads_of(self, stage: NativeCall) -> int:
        return self._noted[self._call_numbers[stage.start]]


def _address_of(array: np.ndarray) -> int:
    """As PyArray_DATA, which reads the first field after the header. `array.ctypes` takes ten times as long."""
    return _word_at(id(array) + object.__basicsize__).value


def _target_for(shape: Shape, dtype: np.dtype, given: np.ndarray | None, others: Sequence[Any] = ()) -> np.ndarray:
    """The caller's array, if kernels can write it. No input is overwritten, as the call may have to be run again."""
    if given is None or given.shape != shape or not given.flags.c_contiguous:
        return np.empty(shape, dtype)
    is_in_use = any(isinstance(other, np.ndarray) and np.may_share_memory(given, other) for other in others)
    return np.empty(shape, dtype) if is_in_use else given
