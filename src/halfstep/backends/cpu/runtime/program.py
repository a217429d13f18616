"""Runs a placed network: native calls, with ONNX Runtime's segments between them."""

import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.base import deliver, index_error
from halfstep.backends.cpu.launch import SLACK, Machine, round_up
from halfstep.backends.cpu.runtime.arena import Arena, Binding
from halfstep.backends.cpu.runtime.launch_table import Call, Image, Piece
from halfstep.backends.cpu.runtime.layer_loop import Slice
from halfstep.backends.cpu.runtime.thread_pool import borrow_team, run_slice
from halfstep.backends.cpu.schedule.launches import Work
from halfstep.backends.layout import PlacedLayer, PlacedNetwork
from halfstep.backends.memory import plan_arena
from halfstep.backends.overflow import is_overflow_ignored, overflow_error, overflow_ignored
from halfstep.backends.segments import SegmentCall
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Layer, Network
from halfstep.layers.tensor import BF16, BYTES, I64, Tensor

_WORTH_BINDING = 64 << 10  # Copying a smaller input or output is quicker than pointing the kernels at it.
_PAGE = 4096
_READ_PAST_THE_END = (*BYTES, BF16)


class Agenda(NamedTuple):
    """`segments` are by the index of their layer. `hosts` has the buffers that take the place of others."""

    layers: list[tuple[Layer, str]]
    computed_shapes: list[Shape]
    """Each layer's shape, less the results that nothing reads."""
    works: list[Work]
    segments: dict[int, tuple[PlacedLayer, SegmentCall]]
    hosts: dict[Buffer, Buffer]
    overflow: Strided | None
    """See `plan_works`. None if no layer is watched."""


class _SuspicionError(Exception):
    """A layer may have overflowed. Its kernels have been changed so that another run will tell."""


class CpuProgram:
    def __init__(
        self, network: Network, placed: PlacedNetwork, agenda: Agenda, machine: Machine, arenas: list[Arena]
    ) -> None:
        """`arenas` are the idle ones, which all of an engine's programs share."""
        self.layers, self.computed_shapes, works, self._segments, hosts, self._overflow = agenda
        self._network, self._suspects = network, machine.suspects
        self._arenas, self._threads = arenas, machine.threads
        self._chains = [(work.layers, work.ticks) for work in works if work.ticks is not None]
        self._inputs = list(zip(network.inputs, placed.inputs, strict=True))
        self._outputs = {name: (tensor, placed.outputs[name]) for name, tensor in network.outputs.items()}
        self._checks = [
            (self.layers[work.layers.start][0], status)
            for work in works
            for launch in work.launches
            if isinstance(status := launch.arguments.get("status"), Strided)
        ]

        ends = [[place.buffer for place in places if place] for places in (placed.inputs, placed.outputs.values())]
        statuses = [status.buffer for _, status in self._checks]
        statuses += [self._overflow.buffer] if self._overflow else []
        uses = [ends[0] + statuses, *(work.buffers for work in works), ends[1] + statuses]
        self._offsets, tensor_bytes = plan_arena([[hosts.get(b, b) for b in used] for used in uses], 64, SLACK)
        self._offsets |= {buffer: self._offsets[host] for buffer, host in hosts.items()}
        scratch = round_up(
            max((launch.scratch for work in works for launch in work.launches), default=0) + SLACK, _PAGE
        )
        self._image = Image(machine.isa, self._offsets, round_up(tensor_bytes, _PAGE), scratch)
        self._arena_bytes = round_up(tensor_bytes, _PAGE) + scratch * machine.threads
        self._stages = self._assemble(works, machine)
        self._direct = self._bindable(placed)
        self._native = run_slice()
        is_one_call = len(self._stages) == 1 and isinstance(self._stages[0], Call) and not self._stages[0].is_parallel
        is_all_copied = all((*placed.inputs, *placed.outputs.values())) and not self._direct
        self._is_one_plain_call = is_one_call and is_all_copied and not self._checks

    def _assemble(self, works: list[Work], machine: Machine) -> list[Call | int]:
        """Native calls, and the index of each segment between them."""
        stages: list[Call | int] = []
        pieces: list[Piece] = []
        for work in works:
            index = work.layers.start
            for launch in work.launches:
                threads = min(launch.tasks, machine.workers_for(launch.cycles))
                pieces.append(Piece(index, launch, range(launch.tasks), threads))
            if index in self._segments:
                stages += [*self._image.add(pieces), index]
                pieces = []
        return [*stages, *self._image.add(pieces)]

    def _bindable(self, placed: PlacedNetwork) -> set[Buffer]:
        """The inputs and outputs that kernels can use where the caller has them."""
        ends = [place for place in (*placed.inputs, *placed.outputs.values()) if place]
        buffers = [place.buffer for place in ends]
        in_python = {place.buffer for segment, _ in self._segments.values() for place in segment.places}
        return {
            buffer
            for buffer, _, shape, _, _ in ends
            if buffer.data is None and buffer.nbytes >= _WORTH_BINDING and buffer.size == np.prod(shape)
            if buffer.dtype not in _READ_PAST_THE_END and buffers.count(buffer) == 1 and buffer not in in_python
        }

    def run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        while True:
            if out or not self._is_one_plain_call:
                try:
                    return self._execute(inputs, out, None)
                except _SuspicionError:
                    continue
            # Such a model runs in microseconds, where each line of Python shows.
            arena = self._borrow_arena()
            try:
                binding = arena.bindings.get(id(self)) or self._bind(arena)
                for index, view in enumerate(binding.inputs):
                    view[...] = inputs[index]
                overflow = binding.overflow
                overflow[0] = 0
                self._native(binding.address, 0)
                if overflow[0]:
                    self._check(binding)
                return {name: view.copy() for name, view in binding.outputs.items()}
            except _SuspicionError:
                continue
            finally:
                self._arenas.append(arena)

    def _borrow_arena(self) -> Arena:
        try:
            return self._arenas.pop()
        except IndexError:
            return Arena()

    @overflow_ignored()
    def profile(self, inputs: Sequence[Any]) -> list[float]:
        seconds = [0.0] * len(self.layers)
        for _, ticks in self._chains:
            ticks[0], ticks[1:] = 1, 0
        self._execute(inputs, None, seconds)
        for layers, ticks in self._chains:
            ticks[0] = 0
            seconds[layers.start : layers.stop] = (ticks[1:] * (seconds[layers.start] / max(ticks.sum(), 1))).tolist()
        return seconds

    def _execute(
        self, inputs: Sequence[Any], out: Mapping[str, Any] | None, seconds: list[float] | None
    ) -> dict[str, Any]:
        arena = self._borrow_arena()
        try:
            binding = arena.bindings.get(id(self)) or self._bind(arena)
            held: dict[Tensor, Any] = {}
            for (tensor, _), view, array in zip(self._inputs, binding.inputs, inputs, strict=False):
                if view is None:
                    held[tensor] = array
                else:
                    view[...] = array
            if self._direct:
                self._point_at_caller(binding, held, inputs, out)
            for status in binding.statuses:
                status[...] = 0
            binding.overflow[0] = 0

            for stage in self._stages:
                if isinstance(stage, int):
                    self._run_segment(stage, binding, held, seconds)
                elif seconds is None and not stage.is_parallel:
                    self._native(binding.address + 8 * stage.start, 0)
                else:
                    self._run_native(stage, binding, seconds)

            if self._checks or binding.overflow[0]:
                self._check(binding)
            results = {}
            for name, view in binding.outputs.items():
                result = self._unplaced(name, held) if view is None else view
                kept = deliver(name, result, out) if out else result
                results[name] = view.copy() if kept is view and view is not None else kept
            return results
        finally:
            self._arenas.append(arena)

    def _bind(self, arena: Arena) -> Binding:
        arena.reserve(self._arena_bytes)
        binding = Binding(arena, self._image.relocated(arena.address), self._offsets)
        binding.inputs = [self._copied_through(binding, place) for _, place in self._inputs]
        binding.outputs = {name: self._copied_through(binding, place) for name, (_, place) in self._outputs.items()}
        binding.statuses = [binding.view(status) for _, status in self._checks]
        if self._overflow:
            binding.overflow = binding.view(self._overflow).data
            for position, (layer, _) in enumerate(self.layers if self._suspects else ()):
                if layer.name in self._suspects:
                    self._image.watch_values(binding.words, 2 * (len(self.layers) - position))
        for buffer in self._direct:
            binding.make_movable(buffer, self._image.mentions[buffer])
        arena.bindings[id(self)] = binding
        weakref.finalize(self, arena.bindings.pop, id(self), None)
        return binding

    def _copied_through(self, binding: Binding, place: Strided | None) -> np.ndarray | None:
        return binding.view(place) if place and place.buffer not in self._direct else None

    def _point_at_caller(
        self, binding: Binding, held: dict[Tensor, Any], inputs: Sequence[Any], out: Mapping[str, Any] | None
    ) -> None:
        """No input is overwritten, as the call may have to be run again."""
        for tensor, place in self._inputs:
            if place and place.buffer in self._direct:
                held[tensor] = np.ascontiguousarray(held[tensor])
                binding.move(place.buffer, held[tensor])
        for name, (tensor, place) in self._outputs.items():
            if place and place.buffer in self._direct:
                array = out.get(name) if out else None
                usable = array is not None and array.shape == place.shape and array.flags.c_contiguous
                if not usable or any(
                    isinstance(other, np.ndarray) and np.may_share_memory(array, other)
                    for other in (*inputs, *held.values())
                ):
                    array = np.empty(place.shape, place.dtype)
                held[tensor] = array
                binding.move(place.buffer, held[tensor])

    def _unplaced(self, name: str, held: dict[Tensor, Any]) -> Any:
        """An output that is not in the arena: one written in place, a segment's own result, or an odd constant."""
        tensor, _ = self._outputs[name]
        result = held[tensor] if tensor.value is None else tensor.value
        is_shared = tensor.value is not None or tensor.opaque  # With the caller's input, or with another output.
        return result.copy() if is_shared and isinstance(result, np.ndarray) else result

    def _run_native(self, call: Call, binding: Binding, seconds: list[float] | None) -> None:
        team = borrow_team(self._threads) if call.is_parallel else None
        try:
            if seconds is None:
                self._native(binding.address + 8 * call.start, team.address if team else 0)
                return
            ticks = np.zeros(len(call.owners) + 1, I64)
            binding.words[call.start + Slice.CLOCK] = ticks.ctypes.data
            started = time.perf_counter()
            self._native(binding.address + 8 * call.start, team.address if team else 0)
            per_tick = (time.perf_counter() - started) / max(int(ticks[-1] - ticks[0]), 1)
            for owner, count in zip(call.owners, np.diff(ticks).tolist(), strict=True):
                seconds[owner] += count * per_tick
        finally:
            if seconds is not None:
                binding.words[call.start + Slice.CLOCK] = 0
            if team:
                team.give_back()

    def _run_segment(self, index: int, binding: Binding, held: dict[Tensor, Any], seconds: list[float] | None) -> None:
        started = time.perf_counter()
        self._check(binding)
        placed, call = self._segments[index]
        inputs = [
            binding.view(place) if place else held[tensor] if tensor.value is None else tensor.value
            for tensor, place in zip(placed.layer.inputs, placed.inputs, strict=True)
        ]
        for tensor, place, result in zip(placed.layer.outputs, placed.outputs, call(inputs), strict=True):
            if place:
                binding.view(place)[...] = result
            else:
                held[tensor] = result
        if seconds is not None:
            seconds[index] += time.perf_counter() - started

    def _check(self, binding: Binding) -> None:
        """Raise what the kernels have reported so far."""
        for (layer, _), status in zip(self._checks, binding.statuses, strict=True):
            if status:
                raise index_error(layer)
        if binding.overflow[0] and not is_overflow_ignored():
            from_end, is_suspicion = divmod(binding.overflow[0], 2)
            layer, _ = self.layers[-from_end]
            if not is_suspicion:
                raise overflow_error(layer, self._network.layers)
            self._suspects.add(layer.name)
            self._image.watch_values(binding.words, 2 * from_end)
            raise _SuspicionError
