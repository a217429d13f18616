"""The memory of one call in progress on the CPU, and a program's use of it."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cpu.launch import Machine
from halfstep.backends.cpu.runtime.launch_table import LaunchTable, NativeCall
from halfstep.backends.cpu.runtime.layer_loop import Slice
from halfstep.backends.cpu.runtime.thread_pool import borrow_team
from halfstep.backends.cpu.weights import aligned_bytes
from halfstep.backends.executor import Call, Held, deliver, index_error
from halfstep.backends.layout import PlacedNetwork
from halfstep.backends.memory import Arena
from halfstep.backends.overflow import is_overflow_ignored, overflow_error
from halfstep.backends.strided import Buffer, Strided
from halfstep.errors import DeviceError
from halfstep.layers.kinds import Layer, Network
from halfstep.layers.tensor import I64


class SuspectedOverflowError(Exception):
    """A layer may have overflowed. Its kernels have been changed so that another run will tell."""


class Layout(NamedTuple):
    """A program as it lies in any arena."""

    network: Network
    placed: PlacedNetwork
    layers: Sequence[Layer]
    table: LaunchTable
    layer_loop: Callable[[int, int], None]
    """Compiled with the program, so that its first call needs no compiler."""
    offsets: Mapping[Buffer, int]
    movable: set[Buffer]
    statuses: list[tuple[Layer, Strided]]
    """The word that each layer with indices sets when one is bad."""
    overflow: Strided | None
    """The word in which kernels report an FP16 overflow, if any layer is watched."""


class CpuArena(Arena["CpuCall"]):
    def _reallocate(self, least: int, before: int) -> tuple[int, int]:
        try:
            self.memory = aligned_bytes(max(least, before * 3 // 2))
        except MemoryError as error:
            message = f"These input shapes need {least / 2**30:.1f} GiB of working memory. Use a smaller batch."
            raise DeviceError(message) from error
        return self.memory.ctypes.data, len(self.memory)


class CpuCall(Call[NativeCall]):
    """A launch table with one arena's addresses in it. It serves each call that borrows the arena."""

    def __init__(
        self, layout: Layout, machine: Machine, arena: CpuArena, give_back: Callable[[CpuArena], None]
    ) -> None:
        self._layout, self._machine, self._arena, self._give_back = layout, machine, arena, give_back
        self._words = layout.table.relocated(arena.address)
        self._address, self._native = self._words.ctypes.data, layout.layer_loop
        self._views: dict[Strided, np.ndarray] = {}
        self._mentions = {buffer: self._words_into(buffer) for buffer in layout.movable}

        network, placed = layout.network, layout.placed
        inputs = [(tensor, place) for tensor, place in zip(network.inputs, placed.inputs, strict=True) if place]
        outputs = {name: place for name, place in placed.outputs.items() if place}
        self._copied_inputs = [(tensor, self.read(at)) for tensor, at in inputs if at.buffer not in layout.movable]
        self._moved_inputs = [(tensor, at.buffer) for tensor, at in inputs if at.buffer in layout.movable]
        self._moved_outputs = [(name, at) for name, at in outputs.items() if at.buffer in layout.movable]
        self._outputs = [(name, None if at.buffer in layout.movable else self.read(at)) for name, at in outputs.items()]
        self._statuses = [(layer, self.read(status)) for layer, status in layout.statuses]
        # Python reaches a memoryview in a third of the time of an array.
        self._overflow = (self.read(layout.overflow) if layout.overflow else np.zeros(1, I64)).data
        for position, layer in enumerate(layout.layers if machine.suspects else ()):
            if layer.name in machine.suspects:
                layout.table.watch_values(self._words, 2 * (len(layout.layers) - position))

    def run_plain(self, inputs: Sequence[np.ndarray], out: Mapping[str, Any] | None) -> dict[str, Any]:
        """A whole call that is one native call on one thread, with no indices to check and all its arrays copied.

        Such a model runs in microseconds, where each line of Python shows.
        """
        try:
            for position, (_, view) in enumerate(self._copied_inputs):
                view[...] = inputs[position]
            self._overflow[0] = 0
            self._native(self._address, 0)
            if self._overflow[0]:
                self.check()
            if out:
                return {name: deliver(name, view, out, True) for name, view in self._outputs}
            return {name: view.copy() for name, view in self._outputs}  # type: ignore[union-attr]
        finally:
            self._give_back(self._arena)

    def start(self, held: Held, out: Mapping[str, Any] | None) -> None:
        for tensor, view in self._copied_inputs:
            view[...] = held[tensor]
        for tensor, buffer in self._moved_inputs:
            held[tensor] = array = np.ascontiguousarray(held[tensor])
            self._move(buffer, array)
        for name, place in self._moved_outputs:
            held[self._layout.network.outputs[name]] = array = _target_for(place, out.get(name) if out else None, held)
            self._move(place.buffer, array)
        for _, status in self._statuses:
            status[...] = 0
        self._overflow[0] = 0

    def launch(self, stage: NativeCall) -> None:
        team = borrow_team(self._machine.threads) if stage.is_parallel else None
        try:
            self._native(self._address + 8 * stage.start, team.address if team else 0)
        finally:
            if team:
                team.give_back()

    def time(self, stage: NativeCall, seconds: list[float]) -> None:
        ticks = np.zeros(len(stage.owners) + 1, I64)
        self._words[stage.start + Slice.CLOCK] = ticks.ctypes.data
        team = borrow_team(self._machine.threads) if stage.is_parallel else None
        try:
            started = time.perf_counter()
            self._native(self._address + 8 * stage.start, team.address if team else 0)
            per_tick = (time.perf_counter() - started) / max(int(ticks[-1] - ticks[0]), 1)
        finally:
            self._words[stage.start + Slice.CLOCK] = 0
            if team:
                team.give_back()
        for owner, count in zip(stage.owners, np.diff(ticks).tolist(), strict=True):
            seconds[owner] += count * per_tick

    def read(self, place: Strided) -> np.ndarray:
        if place not in self._views:
            buffer = place.buffer
            if buffer.data is None:
                start = self._layout.offsets[buffer]
                whole = self._arena.memory[start : start + buffer.nbytes].view(buffer.dtype)
            else:
                whole = buffer.data.reshape(-1)
            self._views[place] = whole[place.offset : place.offset + math.prod(place.shape)].reshape(place.shape)
        return self._views[place]

    def write(self, place: Strided, value: np.ndarray) -> None:
        self.read(place)[...] = value

    def check(self) -> None:
        for layer, status in self._statuses:
            if status:
                raise index_error(layer)
        if self._overflow[0] and not is_overflow_ignored():
            from_end, is_suspicion = divmod(self._overflow[0], 2)
            layer = self._layout.layers[-from_end]
            if not is_suspicion:
                raise overflow_error(layer, self._layout.network.layers)
            self._machine.suspects.add(layer.name)
            self._layout.table.watch_values(self._words, 2 * from_end)
            raise SuspectedOverflowError

    def finish(self, held: Held, out: Mapping[str, Any]) -> dict[str, Any]:
        if self._statuses or self._overflow[0]:
            self.check()
        results = {}
        for name, view in self._outputs:
            if view is None:
                results[name] = deliver(name, held[self._layout.network.outputs[name]], out)
            else:
                results[name] = deliver(name, view, out, True) if out else view.copy()
        return results

    def end(self) -> None:
        self._give_back(self._arena)

    def _words_into(self, buffer: Buffer) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the words that point into a buffer, and how far into it."""
        positions = np.array(self._layout.table.mentions[buffer], np.intp)
        return positions, self._words[positions] - self._arena.address - self._layout.offsets[buffer]

    def _move(self, buffer: Buffer, array: np.ndarray) -> None:
        """Point the kernels at the caller's array."""
        positions, offsets = self._mentions[buffer]
        self._words[positions] = offsets + array.ctypes.data


def _target_for(place: Strided, given: np.ndarray | None, held: Held) -> np.ndarray:
    """The caller's array, if kernels can write it. No input is overwritten, as the call may have to be run again."""
    if given is None or given.shape != place.shape or not given.flags.c_contiguous:
        return np.empty(place.shape, place.dtype)
    is_in_use = any(isinstance(other, np.ndarray) and np.may_share_memory(given, other) for other in held.values())
    return np.empty(place.shape, place.dtype) if is_in_use else given
