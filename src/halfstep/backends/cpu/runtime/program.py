"""Lays a network's launches out as native calls, with ONNX Runtime's segments between them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from halfstep.backends.cpu.launch import SLACK, Machine, round_up
from halfstep.backends.cpu.runtime.arena import CpuArena, CpuCall, Layout, SuspectedOverflowError
from halfstep.backends.cpu.runtime.launch_table import LaunchTable, NativeCall, TaskRange
from halfstep.backends.cpu.runtime.thread_pool import run_slice
from halfstep.backends.cpu.schedule.launches import LaunchGroup
from halfstep.backends.executor import Executor, HostStep, movable_buffers
from halfstep.backends.layout import PlacedNetwork
from halfstep.backends.memory import ArenaPool, plan_arena
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Layer, Network
from halfstep.layers.tensor import BF16, BYTES

_WORTH_BINDING = 64 << 10  # Copying a smaller input or output is quicker than pointing the kernels at it.
_PAGE = 4096
_READ_PAST_THE_END = (*BYTES, BF16)


class Scheduled(NamedTuple):
    layers: list[tuple[Layer, str]]
    computed_shapes: list[Shape]
    """Each layer's shape, less the results that nothing reads."""
    groups: list[LaunchGroup]
    segments: dict[int, HostStep]
    hosts: dict[Buffer, Buffer]
    """For a buffer that takes the place of another, that other."""
    overflow: Strided | None


class CpuProgram(Executor[NativeCall]):
    def __init__(
        self,
        network: Network,
        placed: PlacedNetwork,
        scheduled: Scheduled,
        machine: Machine,
        arenas: ArenaPool[CpuArena],
    ) -> None:
        layers, self.computed_shapes, groups, segments, hosts, overflow = scheduled
        self._machine, self._arenas = machine, arenas
        self._chains = [(group.layers, group.ticks) for group in groups if group.ticks is not None]
        statuses = [
            (layers[group.layers.start][0], status)
            for group in groups
            for launch in group.launches
            if isinstance(status := launch.arguments.get("status"), Strided)
        ]
        reports = [status for _, status in statuses] + ([overflow] if overflow else [])
        offsets, tensor_bytes = _offsets(placed, groups, hosts, reports)
        scratch = round_up(max((each.scratch for group in groups for each in group.launches), default=0) + SLACK, _PAGE)
        self._arena_bytes = tensor_bytes + scratch * machine.threads
        table = LaunchTable(machine.isa, offsets, tensor_bytes, scratch)
        movable = {each for each in movable_buffers(placed, _WORTH_BINDING) if each.dtype not in _READ_PAST_THE_END}
        bare_layers = [layer for layer, _ in layers]
        self._layout = Layout(network, placed, bare_layers, table, run_slice(), offsets, movable, statuses, overflow)

        stages = _stages(groups, segments, table, machine)
        super().__init__(network, layers, stages, [name for name, place in placed.outputs.items() if place])
        is_one_call = len(stages) == 1 and isinstance(stages[0], NativeCall) and not stages[0].is_parallel
        is_all_copied = all((*placed.inputs, *placed.outputs.values())) and not movable
        self._is_plain = is_one_call and is_all_copied and not statuses

    def run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        while True:
            try:
                if self._is_plain:
                    arena = self._arenas.borrow()
                    return (arena.bindings.get(id(self)) or self._bind(arena)).run_plain(inputs, out)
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

    def _open(self, inputs: Sequence[Any], out: Mapping[str, Any]) -> CpuCall:
        arena = self._arenas.borrow()
        return arena.bindings.get(id(self)) or self._bind(arena)

    def _bind(self, arena: CpuArena) -> CpuCall:
        arena.reserve(self._arena_bytes)
        return arena.bind(self, CpuCall(self._layout, self._machine, arena, self._arenas.give_back))


def _offsets(
    placed: PlacedNetwork, groups: Sequence[LaunchGroup], hosts: Mapping[Buffer, Buffer], reports: Sequence[Strided]
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in the arena, and their bytes in all. The words in `reports` last for the whole call."""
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
