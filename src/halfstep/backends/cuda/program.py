"""Lays a network's launches out in stages, with ONNX Runtime's segments between them."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from halfstep.backends.cuda import tensors
from halfstep.backends.cuda.arena import CudaArena, choose_arena
from halfstep.backends.cuda.binding import Binding, Entries, Layout, Needs, Stage, seconds_on_gpu
from halfstep.backends.cuda.blocks import BlockPool
from halfstep.backends.cuda.call import CudaCall, Ports, Reporting
from halfstep.backends.cuda.compiler import Binary
from halfstep.backends.cuda.driver import Event, Gpu, Memory, upload
from halfstep.backends.cuda.graph import Function, KernelCall, load_function
from halfstep.backends.cuda.launch import OVERFLOW, LibraryCall, Packed, Status
from halfstep.backends.cuda.launch_table import Entry, LaunchTable, Words
from halfstep.backends.cuda.overflow import REPORT, Overflows, Tickets, spoilable_outputs
from halfstep.backends.cuda.plugins import gpu_plugins
from halfstep.backends.cuda.queue import CudaQueue
from halfstep.backends.executor import Call, Executor, Held, HostStep, movable_buffers, state_buffers
from halfstep.backends.layout import PlacedNetwork
from halfstep.backends.memory import ArenaPool, WeightStore, plan_arena
from halfstep.backends.overflow import is_overflow_ignored
from halfstep.backends.strided import Buffer
from halfstep.errors import DeviceError, TacticError
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.layers.kinds import Layer, Network
from halfstep.layers.tensor import I64

Calls = Sequence[KernelCall | LibraryCall]
T = TypeVar("T")

ALIGNMENT = 256
_WORTH_BINDING = 256 << 10  # Copying a smaller input or output is quicker than pointing the kernels at it.
_WORTH_A_GRAPH = 16  # Layers.
_LAYERS_IN_A_PIECE = 16
"""Where shapes vary, a call makes at most one graph, of so many layers, so that none is held up for long."""
_VERDICT_ALONE = -1  # The key of a stage that has nothing else.


class Resources:
    """What an engine's programs share on their GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.overflows, self.blocks = gpu, Overflows(gpu), BlockPool(gpu)
        self.arenas = ArenaPool(partial(CudaArena, gpu))
        self._weights = WeightStore[Memory]()

    def hold(self, buffer: Buffer) -> Memory:
        data = buffer.data
        assert data is not None
        if isinstance(buffer, Packed):
            return self._weights.hold(data, buffer.layout, lambda: self._upload(buffer.pack()))
        return self._weights.hold(data, None, lambda: self._upload(data))

    def load(self, binary: Binary) -> Function:
        return load_function(self.gpu, binary)

    def _upload(self, array: np.ndarray) -> Memory:
        return upload(self.gpu, array)

    def reserve(self, calls: Sequence[tuple["CudaProgram", Sequence[Shape]]]) -> None:
        """One arena for the largest of the calls, with each program bound to it. If that does not fit, none."""
        with self.gpu, suppress(DeviceError):
            needs = [program.needs(shapes) for program, shapes in calls]
            arena = self.arenas.borrow_chosen(partial(choose_arena, None))
            try:
                arena.reserve(max((each.arena_bytes for each in needs), default=0))
                arena.staging(max((each.staging_bytes for each in needs), default=0))
            finally:
                self.arenas.give_back(arena)
            for program, shapes in dict(calls).items():
                program.warm_up(shapes)


class Compiled(NamedTuple):
    layers: list[tuple[Layer, str]]
    computed_shapes: list[Shape]
    steps: list[HostStep | Calls]
    """Both have one for each layer."""
    tickets: Tickets
    verdict: KernelCall | None


class Breakdown(NamedTuple):
    """In seconds: the host's to launch the graphs, then the GPU's."""

    enqueue: float
    copies: float
    compute: float
    kernels: int
    """How many run."""


class CudaProgram(Executor[Stage]):
    def __init__(
        self,
        network: Network,
        placed: PlacedNetwork,
        compiled: Compiled,
        resources: Resources,
        without_libraries: Callable[[], "CudaProgram"],
    ) -> None:
        layers, self.computed_shapes, steps, tickets, verdict = compiled
        self.gpu, self._resources, self._without_libraries = resources.gpu, resources, without_libraries
        self._stand_in: CudaProgram | None = None
        self._plugins = gpu_plugins(steps, self.gpu.index)
        launched = [step for step in steps if not isinstance(step, HostStep)]
        self._library_calls = [call for calls in launched for call in calls if isinstance(call, LibraryCall)]
        self.ports = _ports(network, placed, self._library_calls, resources.blocks)
        state = network.state
        in_state = (*state.kept, *state.spent, *map(network.outputs.__getitem__, state.replacements)) if state else ()
        lent = state_buffers(network, placed, in_state)
        kernels = [call for calls in (*launched, [verdict]) for call in calls if isinstance(call, KernelCall)]
        arguments = Buffer(I64, sum(len(call.launch.in_memory) for call in kernels))

        used = [_buffers(step) for step in steps]
        first, last = ([at.buffer for at in places if at] for places in (placed.inputs, placed.outputs.values()))
        buffers = dict.fromkeys(each for uses in (first, *used, last) for each in uses)
        self._weights = {each: resources.hold(each) for each in buffers if isinstance(each.data, np.ndarray)}
        self.statuses = {each: at for at, uses in enumerate(used) for each in uses if isinstance(each, Status)}
        # A table has its copy in the arena for the whole call, so the next call of that shape finds it there.
        tables = {each.data: Buffer(each.dtype, each.size) for each in buffers if not is_fixed(each.data)}
        lasting = [*tables.values(), *[arguments] * bool(arguments.size)]
        planned = [[each for each in uses if each not in lent] for uses in (first + lasting, *used, last + lasting)]
        offsets, arena_bytes = plan_arena(planned, ALIGNMENT, state=state)
        self._offsets = offsets | {each: offsets[tables[each.data]] for each in buffers if not is_fixed(each.data)}

        constants = {buffer: memory.address for buffer, memory in self._weights.items()}
        loose = [*self.ports.movable, *self.statuses, REPORT, OVERFLOW]
        table = LaunchTable(self.gpu, self._offsets, constants, loose, state, arguments)
        entered: list[HostStep | Entries] = [
            step if isinstance(step, HostStep) else [table.add(at) if isinstance(at, KernelCall) else at for at in step]
            for step in steps
        ]
        last_kernel = table.add(verdict) if verdict else None
        uploads = [table.add_upload(data, copy) for data, copy in tables.items()]
        self.layout = Layout.of(table, uploads, placed, lent, arena_bytes, ALIGNMENT)

        self.reporting = Reporting(
            [layers[position][0] for position in self.statuses.values()],
            resources.overflows,
            tickets,
            last_kernel and Stage.of(_VERDICT_ALONE, [last_kernel]),
            may_return_early=bool(spoilable_outputs(placed)) and len(launched) == len(steps),
        )
        checked = max(self.statuses.values(), default=-1) + 1
        piece = _LAYERS_IN_A_PIECE if table.sizes and not state else len(steps)
        self.placed, self.stages = placed, _stages(entered, checked, piece, last_kernel)
        super().__init__(network, layers, self.stages, self.ports.outputs)
        self._timed_stages = [
            step if isinstance(step, HostStep) else Stage.of(at, step) for at, step in enumerate(entered) if step
        ]

    def run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """With any array on the GPU, the launches are queued on the caller's stream."""
        if not is_overflow_ignored():
            self._resources.overflows.raise_if_any_was_late()
        return self._attempt(Executor.run, inputs, out)

    def run_in(self, queue: CudaQueue, inputs: Sequence[Any], out: Mapping[str, Any] | None) -> dict[str, Any]:
        """A context's call."""
        with self.gpu:
            call = self._open(inputs, out or {})
            call.join(queue)
            return self._complete(call, inputs, out or {})

    def profile(self, inputs: Sequence[Any]) -> list[float]:
        return self._attempt(Executor.profile, inputs)

    def breakdown(self, inputs: Sequence[np.ndarray]) -> Breakdown:
        """The graphs run on whatever the arena holds, and ONNX Runtime's segments do not run."""
        return self._attempt(CudaProgram._breakdown, inputs)

    def needs(self, shapes: Sequence[Shape]) -> Needs:
        words, sizes = Words(self.layout.table), self.layout.table.sizes
        words.evaluate([shapes[position][axis] for position, axis in sizes.axes] if sizes else [])
        return Needs(*words.numbers(self.layout.needs))

    def warm_up(self, shapes: Sequence[Shape]) -> None:
        """Do all that a first call would, short of running kernels."""
        self._attempt(CudaProgram._warm_up, [np.broadcast_to(0, shape) for shape in shapes])

    def _attempt(self, action: Callable[..., T], *arguments: object) -> T:
        """A library fails before any of the call's launches is queued. Our own kernels then take its place for good."""
        if self._stand_in is None:
            try:
                with self.gpu:
                    return action(self, *arguments)
            except TacticError:
                self._stand_in = self._without_libraries()
                self.layers = self._stand_in.layers
        with self.gpu:
            return action(self._stand_in, *arguments)

    def _open(self, inputs: Sequence[Any], out: Mapping[str, Any]) -> CudaCall:
        is_callers = bool(self._plugins) or any(map(tensors.is_on_gpu, (*inputs, *out.values())))
        handle, arenas = tensors.current_stream(self.gpu.index) if is_callers else None, self._resources.arenas
        arena = arenas.borrow_chosen(partial(choose_arena, handle))
        stream = arena.enter(handle)
        try:
            binding = arena.bindings.get(id(self))
            if sizes := self.layout.table.sizes:
                binding = self._visit(arena, binding, sizes.sizes_of(inputs))
                if arena.last_binding != id(binding):
                    binding.upload_tables(stream)
            elif binding is None:
                binding = self._bind(arena, [])
            arena.last_binding = id(binding)
        except BaseException:
            arena.leave(stream)
            arenas.give_back(arena)
            raise
        return CudaCall(self.ports, self.reporting, arena, binding, stream, arenas.give_back)

    def _run_on_host(self, step: HostStep, call: Call[Stage], held: Held) -> None:
        if (plugin := self._plugins.get(step.position)) is None:
            super()._run_on_host(step, call, held)
            return
        assert isinstance(call, CudaCall)
        reads = zip(step.placed.layer.reads, step.placed.inputs, strict=True)
        held |= plugin.run(call, [place or self._read(tensor, held) for tensor, place in reads])

    def _visit(self, arena: CudaArena, binding: Binding | None, sizes: list[int]) -> Binding:
        if binding is None or binding.sizes != sizes:
            binding, arena.last_binding = self._bind(arena, sizes), 0
        binding.count_visit()
        return binding

    def _bind(self, arena: CudaArena, sizes: list[int]) -> Binding:
        """An arena that grows drops its bindings, and so does one whose binding is left half changed."""
        binding = arena.bindings.pop(id(self), None) or self._new_binding(arena)
        binding.resize(sizes)
        try:
            arena.reserve(binding.needs.arena_bytes)
        except DeviceError as error:
            if self._library_calls:
                raise TacticError("there is no room for a library's wide sums") from error
            raise
        binding.place(arena.address)
        if self._library_calls:
            homes = {buffer: arena.address + offset for buffer, offset in self._offsets.items()}
            homes |= {buffer: memory.address for buffer, memory in self._weights.items()}
            arena.last_use.wait()
            binding.record(self._library_calls, homes, arena.own_stream)
        return arena.bind(self, binding)

    def _new_binding(self, arena: CudaArena) -> Binding:
        binding = Binding(self.gpu, self.layout, list(self.statuses))
        if self.reporting.verdict:
            binding.move(REPORT, arena.ignored_report.address)
            binding.move(OVERFLOW, arena.overflow_word.address)
        return binding

    def _warm_up(self, inputs: Sequence[np.ndarray]) -> None:
        call = self._open(inputs, {})
        try:
            call.prepare_reports()
            for stage in () if self.layout.table.sizes else self.stages:
                if isinstance(stage, Stage):
                    call.binding.graph(stage)
        finally:
            call.end()
        call.stream.finish()

    def _breakdown(self, inputs: Sequence[np.ndarray]) -> Breakdown:
        call = self._open(inputs, {})
        try:
            binding, stream = call.binding, call.stream
            start, end = Event(self.gpu), Event(self.gpu)
            start.record(stream)
            call.start(dict(zip(self._network.inputs, inputs, strict=True)), None)
            for place in self.ports.outputs.values():
                call.read(place).copy()
            end.record(stream)
            graphs = [binding.graph(each) for each in self.stages if isinstance(each, Stage)]
            compute = sum(seconds_on_gpu(graph.launch, stream) for graph in graphs)

            started = time.perf_counter()
            for graph in graphs:
                graph.launch(stream)
            enqueue = time.perf_counter() - started
            stream.finish()
            binding.statuses[...] = 0
            return Breakdown(enqueue, end.seconds_since(start), compute, sum(len(each.nodes) for each in graphs))
        finally:
            call.end()


def _buffers(step: HostStep | Calls) -> list[Buffer]:
    if isinstance(step, HostStep):
        return [place.buffer for place in step.placed.places]
    return [buffer for call in step for buffer in call.buffers]


def movable_ends(network: Network, placed: PlacedNetwork) -> set[Buffer]:
    """A context's kernels find these addresses in memory, so pointing them at the smallest array costs nothing."""
    return movable_buffers(placed, 0 if network.state else _WORTH_BINDING)


def _ports(network: Network, placed: PlacedNetwork, library_calls: Sequence[LibraryCall], blocks: BlockPool) -> Ports:
    recorded = {buffer for call in library_calls for buffer in call.buffers}  # A library's graph cannot be repointed.
    return Ports(
        list(zip(network.inputs, placed.inputs, strict=True)),
        {name: place for name, place in placed.outputs.items() if place},
        movable_ends(network, placed) - recorded,
        network.state.replacements if network.state else (),
        blocks,
    )


def _stages(
    steps: Sequence[HostStep | Entries], checked: int, piece: int, verdict: Entry | None
) -> list[HostStep | Stage]:
    """The first `checked` steps hold all that check indices, for which a call waits.

    If a stage ends with them, the GPU stays busy with the next in the meantime.
    """
    cut = checked if len(steps) - checked >= _WORTH_A_GRAPH else len(steps)
    early = _joined(steps[:cut], piece)
    joined = early + _joined(steps[cut:], piece)
    stages: list[HostStep | Stage] = []
    for key, each in enumerate(joined):
        if isinstance(each, HostStep):
            stages.append(each)
        else:
            returns_to_host = key + 1 == len(joined) or isinstance(joined[key + 1], HostStep)
            entries = [*each, verdict] if verdict and returns_to_host else each
            stages.append(Stage.of(key, entries, ends_index_checks=checked > 0 and key == len(early) - 1))
    return stages


def _joined(steps: Sequence[HostStep | Entries], piece: int) -> list[HostStep | Entries]:
    """Each segment, and the launches between two segments as one list for every `piece` layers."""
    joined: list[HostStep | Entries] = []
    for is_segment, group in groupby(steps, lambda step: isinstance(step, HostStep)):
        if is_segment:
            joined += group
        else:
            layers = [step for step in group if step and not isinstance(step, HostStep)]
            joined += (
                [at for step in layers[start : start + piece] for at in step] for start in range(0, len(layers), piece)
            )
    return joined
