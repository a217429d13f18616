"""A network as native calls, with ONNX Runtime's segments between them, and the arena that a call works in."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cpu.launch import SLACK, Machine
from halfstep.backends.cpu.runtime.launch_table import LaunchTable, NativeCall, TaskRange
from halfstep.backends.cpu.runtime.layer_loop import Header
from halfstep.backends.cpu.runtime.thread_pool import borrow_team, native_loop
from halfstep.backends.cpu.schedule.buffer_reuse import overwritable
from halfstep.backends.cpu.schedule.launches import LaunchGroup, Scheduler
from halfstep.backends.cpu.schedule.trimming import trimmed
from halfstep.backends.cpu.weights import aligned_bytes
from halfstep.backends.executor import (
    Call,
    Executor,
    Held,
    HostStep,
    deliver,
    index_error,
    movable_buffers,
    segment_steps,
)
from halfstep.backends.layout import PlacedNetwork
from halfstep.backends.memory import Arena, ArenaPool, plan_arena
from halfstep.backends.overflow import is_overflow_ignored, overflow_error
from halfstep.backends.segments import Segments
from halfstep.backends.strided import Buffer, Strided, allocate, round_up
from halfstep.errors import DeviceError
from halfstep.layers.kinds import Layer, Network
from halfstep.layers.tensor import BF16, BYTES, I64
from halfstep.lowering.overflow import is_watched

_WORTH_BINDING = 64 << 10  # Copying a smaller input or output is quicker than pointing the kernels at it.
_PAGE = 4096
_READ_PAST_THE_END = (*BYTES, BF16)


class _SuspectedOverflowError(Exception):
    """A layer may have overflowed. Its kernels have been changed so that another run will tell."""


class _Layout(NamedTuple):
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


class CpuArena(Arena["_CpuCall"]):
    def _reallocate(self, least: int, before: int) -> tuple[int, int]:
        try:
            self.memory = aligned_bytes(max(least, before * 3 // 2))
        except MemoryError as error:
            message = f"These input shapes need {least / 2**30:.1f} GiB of working memory. Use a smaller batch."
            raise DeviceError(message) from error
        return self.memory.ctypes.data, len(self.memory)


class _CpuCall(Call[NativeCall]):
    """A launch table with one arena's addresses in it. It serves each call that borrows the arena."""

    def __init__(
        self, layout: _Layout, machine: Machine, arena: CpuArena, give_back: Callable[[CpuArena], None]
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

    def run_plain(self, inputs: Sequence[np.ndarray], out: Mapping[str, np.ndarray] | None) -> dict[str, np.ndarray]:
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

    def start(self, held: Held, out: Mapping[str, np.ndarray] | None) -> None:
        for tensor, view in self._copied_inputs:
            view[...] = held[tensor]
        for name, place in self._moved_outputs:  # First, while `held` has the inputs as the caller gave them.
            held[self._layout.network.outputs[name]] = array = _target_for(place, out.get(name) if out else None, held)
            self._move(place.buffer, array)
        for tensor, buffer in self._moved_inputs:
            held[tensor] = array = np.ascontiguousarray(held[tensor])
            self._move(buffer, array)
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
        self._words[stage.start + Header.CLOCK] = ticks.ctypes.data
        team = borrow_team(self._machine.threads) if stage.is_parallel else None
        try:
            started = time.perf_counter()
            self._native(self._address + 8 * stage.start, team.address if team else 0)
            per_tick = (time.perf_counter() - started) / max(int(ticks[-1] - ticks[0]), 1)
        finally:
            self._words[stage.start + Header.CLOCK] = 0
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
            raise _SuspectedOverflowError

    def finish(self, held: Held, out: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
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


class CpuProgram(Executor[NativeCall]):
    def __init__(
        self,
        network: Network,
        placed: PlacedNetwork,
        tactics: Sequence[str],
        in_bands: bool,
        segments: Segments,
        machine: Machine,
        arenas: ArenaPool[CpuArena],
    ) -> None:
        """`tactics` has one for each placed layer."""
        self._machine, self._arenas = machine, arenas
        layers, computed = [each.layer for each in placed.layers], trimmed(placed)
        self.computed_shapes = [each.layer.shape for each in computed.layers]
        """Each layer's shape, less the results that nothing reads."""
        word = allocate((1,), I64, (0,))
        overflow = word if any(map(is_watched, network.layers)) else None
        groups = Scheduler(computed, tactics, machine, word).groups(in_bands)
        self._chains = [(group.layers, group.ticks) for group in groups if group.ticks is not None]
        statuses = [
            (layers[group.layers.start], status)
            for group in groups
            for launch in group.launches
            if isinstance(status := launch.arguments.get("status"), Strided)
        ]
        reports = [status for _, status in statuses] + ([overflow] if overflow else [])
        offsets, tensor_bytes = _offsets(placed, groups, reports)
        scratch = round_up(max((each.scratch for group in groups for each in group.launches), default=0) + SLACK, _PAGE)
        self._arena_bytes = tensor_bytes + scratch * machine.threads
        table = LaunchTable(machine.isa, offsets, tensor_bytes, scratch)
        movable = {each for each in movable_buffers(placed, _WORTH_BINDING) if each.dtype not in _READ_PAST_THE_END}
        self._layout = _Layout(network, placed, layers, table, native_loop(), offsets, movable, statuses, overflow)

        stages = _stages(groups, segment_steps(placed.layers, network, segments), table, machine)
        placed_outputs = [name for name, place in placed.outputs.items() if place]
        super().__init__(network, list(zip(layers, tactics, strict=True)), stages, placed_outputs)
        is_one_call = len(stages) == 1 and isinstance(stages[0], NativeCall) and not stages[0].is_parallel
        is_all_copied = all((*placed.inputs, *placed.outputs.values())) and not movable
        self._is_plain = is_one_call and is_all_copied and not statuses

    def run(self, inputs: Sequence[Any], out: Mapping[str, np.ndarray] | None = None) -> dict[str, Any]:
        while True:
            try:
                if self._is_plain:
                    arena = self._arenas.borrow()
                    return (arena.bindings.get(id(self)) or self._bind(arena)).run_plain(inputs, out)
                return Executor.run(self, inputs, out)
            except _SuspectedOverflowError:
                continue

    def profile(self, inputs: Sequence[Any]) -> list[float]:
        """A chain's time is shared among its layers by the cycles that its kernel counted for each."""
        for _, ticks in self._chains:
            ticks[0], ticks[1:] = 1, 0
        seconds = super().profile(inputs)
        for layers, ticks in self._chains:
            ticks[0] = 0
            seconds[layers.start : layers.stop] = (ticks[1:] * (seconds[layers.start] / max(ticks.sum(), 1))).tolist()
        return seconds

    def _open(self, inputs: Sequence[object], out: Mapping[str, np.ndarray]) -> _CpuCall:
        arena = self._arenas.borrow()
        return arena.bindings.get(id(self)) or self._bind(arena)

    def _bind(self, arena: CpuArena) -> _CpuCall:
        arena.reserve(self._arena_bytes)
        return arena.bind(self, _CpuCall(self._layout, self._machine, arena, self._arenas.give_back))


def _offsets(
    placed: PlacedNetwork, groups: Sequence[LaunchGroup], reports: Sequence[Strided]
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in the arena, and their bytes in all. The words in `reports` last for the whole call."""
    hosts = overwritable(placed, {group.layers.start for group in groups if len(group.layers) == 1})
    first, last = (
        [at.buffer for at in (*places, *reports) if at] for places in (placed.inputs, placed.outputs.values())
    )
    uses = [first, *(group.buffers for group in groups), last]
    offsets, nbytes = plan_arena([[hosts.get(each, each) for each in used] for used in uses], 64, SLACK)
    return offsets | {buffer: offsets[host] for buffer, host in hosts.items()}, round_up(nbytes, _PAGE)


def _stages(
    groups: Sequence[LaunchGroup], segments: Mapping[int, HostStep], table: LaunchTable, machine: Machine
) -> list[NativeCall | HostStep]:
    stages: list[NativeCall | HostStep] = []
    waiting: list[TaskRange] = []
    for group in groups:
        position = group.layers.start
        for launch in group.launches:
            threads = min(launch.tasks, machine.workers_for(launch.cycles))
            waiting.append(TaskRange(position, launch, range(launch.tasks), threads))
        if position in segments:
            stages += [*table.add(waiting), segments[position]]
            waiting = []
    return [*stages, *table.add(waiting)]
