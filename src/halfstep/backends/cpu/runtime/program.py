"""A network as native calls, with ONNX Runtime's segments between them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE
from halfstep.backends.cpu.launch import Machine
from halfstep.backends.cpu.runtime.call import CpuArena, CpuCall, Layout, Sequel, SuspectedOverflowError
from halfstep.backends.cpu.runtime.launch_table import LaunchTable, NativeCall, Scheduled
from halfstep.backends.cpu.runtime.size_program import SizeProgram
from halfstep.backends.cpu.runtime.thread_pool import native_loop
from halfstep.backends.cpu.schedule.buffer_reuse import overwritable
from halfstep.backends.cpu.schedule.launches import LaunchGroup, Scheduler
from halfstep.backends.executor import Executor, HostStep, movable_buffers, segment_steps, state_buffers
from halfstep.backends.layout import PlacedNetwork
from halfstep.backends.memory import ArenaPool, plan_arena
from halfstep.backends.segments import Segments
from halfstep.backends.strided import SLACK, Buffer, Strided, allocate
from halfstep.backends.trimming import trimmed
from halfstep.errors import DeviceError
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import largest, round_up, smallest
from halfstep.layers.kinds import Network, StatePorts
from halfstep.layers.tensor import BF16, BYTES, I64

_WORTH_BINDING = 64 << 10  # Copying a smaller input or output is quicker than pointing the kernels at it.
_PAGE = 4096
_MOST_WARMED_BYTES = 256 << 20
_READ_PAST_THE_END = (*BYTES, BF16)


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
        self._machine, self.arenas = machine, arenas
        layers, computed = [each.layer for each in placed.layers], trimmed(placed)
        self.computed_shapes = [each.layer.shape for each in computed.layers]
        """Each layer's shape, less the results that nothing reads."""
        word = allocate((1,), I64, (0,))
        groups = Scheduler(computed, tactics, machine, word).groups(in_bands)
        self._chains = [(group.layers, group.ticks) for group in groups if group.ticks is not None]
        statuses = [
            (layers[group.layers.start], status)
            for group in groups
            for launch in group.launches
            if isinstance(status := launch.arguments.get("status"), Strided)
        ]
        reports = [word, *(status for _, status in statuses)]
        movable = _movable(network, placed)
        offsets, tensor_bytes = _offsets(placed, groups, reports, movable, network.state)
        needs = dict.fromkeys(each.scratch for group in groups for each in group.launches)
        scratch = round_up(largest(*needs, 0) + SLACK, _PAGE)
        table = LaunchTable(machine.isa, offsets, tensor_bytes, scratch, machine.is_loaded)
        stages = _stages(groups, segment_steps(placed.layers, network, segments), table, machine)
        calls = [stage for stage in stages if isinstance(stage, NativeCall)]

        notes, places = [tensor_bytes + scratch * machine.threads, *(call.threads for call in calls)], {}
        for at in dict.fromkeys([*placed.ends, *placed.in_segments]):
            places[at] = slice(len(notes), len(notes) + 1 + len(at.shape))
            notes += offsets.get(at.buffer, 0) + at.offset * at.dtype.itemsize, *at.shape
        first_note, terms = table.note(notes), table.terms()
        size_program = SizeProgram(terms) if terms else None
        is_all_native = len(stages) == len(calls) == 1 and all(placed.outputs.values())
        self.layout = Layout(
            network,
            placed,
            layers,
            table,
            table.words(),
            size_program,
            native_loop(),
            calls,
            first_note,
            places,
            movable,
            [layer for layer, _ in statuses],
            _sequel(network.state, placed, table, size_program, movable) if network.state and is_all_native else None,
        )
        placed_outputs = [name for name, place in placed.outputs.items() if place]
        super().__init__(network, list(zip(layers, tactics, strict=True)), stages, placed_outputs)
        self.is_all_native = is_all_native

    def run(self, inputs: Sequence[Any], out: Mapping[str, np.ndarray] | None = None) -> dict[str, Any]:
        while True:
            try:
                if self.layout.sequel:
                    arena = self.arenas.borrow()
                    try:
                        call = arena.bindings.get(id(self))
                        if call and (results := call.run_sequel(inputs, out)) is not None:
                            return results
                    finally:
                        self.arenas.give_back(arena)
                if self.is_all_native:
                    return self._open(inputs, out or {}).run_whole(inputs, out)
                return Executor.run(self, inputs, out)
            except SuspectedOverflowError:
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

    def warm_up(self, shapes: Sequence[Shape]) -> None:
        """Lay an arena out, and fault its pages in. One that is too large is left for a call to report."""
        arena = self.arenas.borrow()
        with suppress(DeviceError):
            self._bind(arena, [np.broadcast_to(0, shape) for shape in shapes])
            arena.memory[:_MOST_WARMED_BYTES:_PAGE] = 0
        self.arenas.give_back(arena)

    def _open(self, inputs: Sequence[Any], out: Mapping[str, np.ndarray]) -> CpuCall:
        arena = self.arenas.borrow()
        call = arena.bindings.get(id(self))
        return call if call and call.fits(inputs) else self._bind(arena, inputs)

    def _bind(self, arena: CpuArena, inputs: Sequence[Any]) -> CpuCall:
        """An arena that grows drops its bindings, and so does one whose binding is left half changed."""
        known = arena.bindings.pop(id(self), None)
        call = known or CpuCall(self.layout, self._machine, arena, self.arenas.give_back)
        call.lay_out(inputs)
        return arena.bind(self, call)


def _movable(network: Network, placed: PlacedNetwork) -> set[Buffer]:
    """In a context, an input that grows is bound however small it is, so that nothing has to move in the arena."""
    state, movable = network.state, movable_buffers(placed, _WORTH_BINDING)
    if state:
        movable |= state_buffers(network, placed, [each for each in network.inputs if state.varies(each.size)])
    movable = {each for each in movable if each.dtype not in _READ_PAST_THE_END}
    return movable | state_buffers(network, placed, state.kept if state else ())


def _sequel(
    state: StatePorts, placed: PlacedNetwork, table: LaunchTable, whole: SizeProgram | None, movable: set[Buffer]
) -> Sequel | None:
    """None if an output or a copied input follows the state's length."""
    outputs, inputs = ([at for at in places if at] for places in (placed.outputs.values(), placed.inputs))
    copied = (at for at in inputs if at.buffer not in movable)
    if any(state.varies(each) for at in (*outputs, *copied) for each in (at.buffer.size, at.offset, *at.shape)):
        return None
    moved = [at.buffer for at in (*outputs, *inputs) if at.buffer in movable]
    program = SizeProgram(table.changing_words(state.varies, moved), bases=1 + len(moved))
    return Sequel(program, [each for each in (whole.axes if whole else ()) if each in state.steady_axes])


def _offsets(
    placed: PlacedNetwork,
    groups: Sequence[LaunchGroup],
    reports: Sequence[Strided],
    movable: set[Buffer],
    state: StatePorts | None,
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in the arena, and their bytes in all. The words in `reports` come first, in a row."""
    hosts = overwritable(placed, {group.layers.start for group in groups if len(group.layers) == 1})
    first, last = ([at.buffer for at in places if at] for places in (placed.inputs, placed.outputs.values()))
    uses = [first, *(group.buffers for group in groups), last]
    planned, nbytes = plan_arena(
        [[hosts.get(each, each) for each in used if each not in movable] for used in uses], CACHE_LINE, SLACK, state
    )
    start = round_up(len(reports) * I64.itemsize, CACHE_LINE)
    offsets = {buffer: start + planned[hosts.get(buffer, buffer)] for buffer in (*planned, *hosts)}
    offsets |= {report.buffer: number * I64.itemsize for number, report in enumerate(reports)}
    return offsets, round_up(start + nbytes, _PAGE)


def _stages(
    groups: Sequence[LaunchGroup], segments: Mapping[int, HostStep], table: LaunchTable, machine: Machine
) -> list[NativeCall | HostStep]:
    stages: list[NativeCall | HostStep] = []
    waiting: list[Scheduled] = []
    for group in groups:
        position = group.layers.start
        for launch in group.launches:
            workers = machine.workers_for(launch.cycles) if launch.threads is None else launch.threads
            threads = largest(smallest(launch.tasks, workers), 1)
            waiting.append(Scheduled(position, launch, threads))
        if position in segments:
            stages += [table.add(waiting), segments[position]] if waiting else [segments[position]]
            waiting = []
    return [*stages, table.add(waiting)] if waiting else stages
