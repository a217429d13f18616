"""Lays a network's launches out as CUDA graphs, with ONNX Runtime's segments between them."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from halfstep.backends.cuda import tensors
from halfstep.backends.cuda.arena import Binding, Calls, CudaArena, choose_arena, seconds_on_gpu
from halfstep.backends.cuda.call import CudaCall, GraphStage, Ports, Reporting
from halfstep.backends.cuda.driver import Event, Gpu, Memory, upload
from halfstep.backends.cuda.graph import KernelCall
from halfstep.backends.cuda.launch import OVERFLOW, LibraryCall, Packed, Status
from halfstep.backends.cuda.overflow import REPORT, Overflows, Tickets, spoilable_outputs
from halfstep.backends.executor import Executor, HostStep, movable_buffers
from halfstep.backends.layout import PlacedNetwork
from halfstep.backends.memory import ArenaPool, WeightStore, plan_arena
from halfstep.backends.overflow import is_overflow_ignored
from halfstep.backends.strided import Buffer
from halfstep.errors import DeviceError, TacticError
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.kinds import Layer, Network

T = TypeVar("T")

_ALIGNMENT = 256
_WORTH_BINDING = 256 << 10  # Copying a smaller input or output is quicker than pointing the kernels at it.
_WORTH_A_GRAPH = 16  # Layers.


class Resources:
    """What an engine's programs share on their GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.overflows = gpu, Overflows(gpu)
        self.arenas = ArenaPool(partial(CudaArena, gpu))
        self._weights = WeightStore[Memory]()

    def hold(self, buffer: Buffer) -> Memory:
        data = buffer.data
        assert data is not None
        if isinstance(buffer, Packed):
            return self._weights.hold(data, buffer.layout, lambda: upload(self.gpu, buffer.pack()))
        return self._weights.hold(data, None, lambda: upload(self.gpu, data))


class Compiled(NamedTuple):
    layers: list[tuple[Layer, str]]
    steps: list[HostStep | Calls]
    """One for each layer."""
    tickets: Tickets
    verdict: KernelCall | None


class Breakdown(NamedTuple):
    """In seconds: the host's to launch the graphs, then the GPU's."""

    enqueue: float
    copies: float
    compute: float


class CudaProgram(Executor[GraphStage]):
    def __init__(
        self,
        network: Network,
        placed: PlacedNetwork,
        compiled: Compiled,
        resources: Resources,
        without_libraries: Callable[[], "CudaProgram"],
    ) -> None:
        layers, steps, tickets, verdict = compiled
        self.gpu, self._resources, self._without_libraries = resources.gpu, resources, without_libraries
        self._stand_in: CudaProgram | None = None
        launched = {position: step for position, step in enumerate(steps) if not isinstance(step, HostStep)}
        self.kernels = sum(map(len, launched.values())) + bool(verdict)
        self._library_calls = [call for calls in launched.values() for call in calls if isinstance(call, LibraryCall)]
        self._ports = _ports(network, placed, self._library_calls)

        used = [_buffers(step) for step in steps]
        first, last = ([at.buffer for at in places if at] for places in (placed.inputs, placed.outputs.values()))
        uses = [first, *used, last]
        self._offsets, self._arena_bytes = plan_arena(uses, _ALIGNMENT)
        self._weights = {each: resources.hold(each) for buffers in uses for each in buffers if each.data is not None}
        self._statuses = {each: at for at, buffers in enumerate(used) for each in buffers if isinstance(each, Status)}
        self._reporting = Reporting(
            [layers[position][0] for position in self._statuses.values()],
            resources.overflows,
            tickets,
            verdict,
            may_return_early=bool(spoilable_outputs(placed)) and len(launched) == len(steps),
        )
        stages = _stages(steps, max(self._statuses.values(), default=-1) + 1, verdict)
        super().__init__(network, layers, stages, self._ports.outputs)
        self._timed_stages = [
            step if isinstance(step, HostStep) else GraphStage(at, step) for at, step in enumerate(steps) if step
        ]

    def run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """With any array on the GPU, the launches are queued on the caller's stream."""
        if not is_overflow_ignored():
            self._resources.overflows.raise_if_any_was_late()
        return self._attempt(Executor.run, inputs, out)

    def profile(self, inputs: Sequence[Any]) -> list[float]:
        return self._attempt(Executor.profile, inputs)

    def breakdown(self, inputs: Sequence[np.ndarray]) -> Breakdown:
        """The graphs run on whatever the arena holds, and ONNX Runtime's segments do not run."""
        return self._attempt(CudaProgram._breakdown, inputs)

    def _attempt(self, action: Callable[..., T], *arguments: object) -> T:
        """A library fails before any of the call's launches is queued. Our own kernels then take its place for good."""
        if self._stand_in is None:
            try:
                with self.gpu:
                    return action(self, *arguments)
            except TacticError:
                self._stand_in = self._without_libraries()
                self.layers, self.kernels = self._stand_in.layers, self._stand_in.kernels
        with self.gpu:
            return action(self._stand_in, *arguments)

    def _open(self, inputs: Sequence[Any], out: Mapping[str, Any]) -> CudaCall:
        is_callers = any(map(tensors.is_on_gpu, (*inputs, *out.values())))
        handle, arenas = tensors.current_stream(self.gpu.index) if is_callers else None, self._resources.arenas
        arena = arenas.borrow_chosen(partial(choose_arena, handle))
        stream = arena.enter(handle)
        try:
            binding = arena.bindings.get(id(self)) or arena.bind(self, self._new_binding(arena))
        except BaseException:
            arena.leave(stream)
            arenas.give_back(arena)
            raise
        return CudaCall(self._ports, self._reporting, arena, binding, stream, arenas.give_back)

    def _new_binding(self, arena: CudaArena) -> Binding:
        try:
            arena.reserve(self._arena_bytes)
        except DeviceError as error:
            if self._library_calls:
                raise TacticError("there is no room for a library's wide sums") from error
            raise
        homes = {buffer: arena.address + offset for buffer, offset in self._offsets.items()}
        homes |= {buffer: memory.address for buffer, memory in self._weights.items()}
        homes[REPORT] = arena.ignored_report.address if self._reporting.verdict else 0
        homes[OVERFLOW] = arena.overflow_word.address if self._reporting.verdict else 0
        binding = Binding(self.gpu, homes, list(self._statuses))
        if self._library_calls:
            arena.last_use.wait()
            binding.record(self._library_calls, arena.own_stream)
        return binding

    def _breakdown(self, inputs: Sequence[np.ndarray]) -> Breakdown:
        call = self._open((), {})
        try:
            binding, stream = call.binding, call.stream
            start, end = Event(self.gpu), Event(self.gpu)
            start.record(stream)
            call.start(dict(zip(self._network.inputs, inputs, strict=True)), None)
            for place in self._ports.outputs.values():
                call.read(place).copy()
            end.record(stream)
            graphs = [binding.graph(each.key, each.calls) for each in self._stages if isinstance(each, GraphStage)]
            compute = sum(seconds_on_gpu(graph.launch, stream) for graph in graphs)

            started = time.perf_counter()
            for graph in graphs:
                graph.launch(stream)
            enqueue = time.perf_counter() - started
            stream.finish()
            binding.statuses[...] = 0
            return Breakdown(enqueue, end.seconds_since(start), compute)
        finally:
            call.end()


def _buffers(step: HostStep | Calls) -> list[Buffer]:
    if isinstance(step, HostStep):
        return [place.buffer for place in step.placed.places]
    return [buffer for call in step for buffer in call.buffers]


def _ports(network: Network, placed: PlacedNetwork, library_calls: Sequence[LibraryCall]) -> Ports:
    slots, total = {}, 0
    for place in dict.fromkeys([*placed.ends, *placed.in_segments]):
        slots[place], total = total, total + round_up(place.nbytes, _ALIGNMENT)
    recorded = {buffer for call in library_calls for buffer in call.buffers}  # A library's graph cannot be repointed.
    return Ports(
        list(zip(network.inputs, placed.inputs, strict=True)),
        {name: place for name, place in placed.outputs.items() if place},
        slots,
        total,
        movable_buffers(placed, _WORTH_BINDING) - recorded,
    )


def _stages(steps: Sequence[HostStep | Calls], checked: int, verdict: KernelCall | None) -> list[HostStep | GraphStage]:
    """The first `checked` steps hold all that check indices, for which a call waits.

    If a graph ends with them, the GPU stays busy with the next in the meantime.
    """
    cut = checked if len(steps) - checked >= _WORTH_A_GRAPH else len(steps)
    early = _joined(steps[:cut])
    joined = early + _joined(steps[cut:])
    stages: list[HostStep | GraphStage] = []
    for key, each in enumerate(joined):
        if isinstance(each, HostStep):
            stages.append(each)
        else:
            returns_to_host = key + 1 == len(joined) or isinstance(joined[key + 1], HostStep)
            calls = [*each, verdict] if verdict and returns_to_host else each
            stages.append(GraphStage(key, calls, ends_index_checks=checked > 0 and key == len(early) - 1))
    return stages


def _joined(steps: Sequence[HostStep | Calls]) -> list[HostStep | Calls]:
    """Each segment, and all the calls between two segments as one list."""
    joined: list[HostStep | Calls] = []
    for is_segment, group in groupby(steps, lambda step: isinstance(step, HostStep)):
        if is_segment:
            joined += group
        elif calls := [call for step in group if not isinstance(step, HostStep) for call in step]:
            joined.append(calls)
    return joined
