"""Runs a placed network: a CUDA graph for each run of native layers, with ONNX Runtime's segments between them."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from halfstep.backends.base import deliver, index_error
from halfstep.backends.cuda import tensors
from halfstep.backends.cuda.arena import Arena, Arenas
from halfstep.backends.cuda.binding import Binding, Calls, seconds_on_card
from halfstep.backends.cuda.driver import Card, Event, Stream
from halfstep.backends.cuda.graph import KernelCall
from halfstep.backends.cuda.launch import OVERFLOW, LibraryCall, Status
from halfstep.backends.cuda.overflow import REPORT, Overflows, Report, spoilable_outputs
from halfstep.backends.cuda.transfers import ALIGNMENT, Ports, Transfers
from halfstep.backends.cuda.weights import WeightStore
from halfstep.backends.layout import PlacedLayer, PlacedNetwork
from halfstep.backends.memory import plan_arena
from halfstep.backends.overflow import is_overflow_ignored, overflow_error, overflow_ignored
from halfstep.backends.segments import SegmentCall
from halfstep.backends.strided import Buffer
from halfstep.errors import DeviceError, TacticError
from halfstep.layers.kinds import Network
from halfstep.layers.tensor import Tensor

T = TypeVar("T")

_WORTH_A_GRAPH = 16  # Layers.


class Work(NamedTuple):
    """What one layer does: kernel calls, or a segment's call."""

    placed: PlacedLayer
    tactic: str
    calls: Calls
    segment: SegmentCall | None = None

    @property
    def buffers(self) -> list[Buffer]:
        if self.segment:
            return [place.buffer for place in self.placed.places]
        return [buffer for call in self.calls for buffer in call.buffers]


def _stages_of(works: Sequence[Work]) -> list[Work | Calls]:
    """Each segment, and the calls of each graph."""
    stages: list[Work | Calls] = []
    for is_segment, group in itertools.groupby(works, lambda work: work.segment is not None):
        members = list(group)
        stages += members if is_segment else filter(None, [[call for work in members for call in work.calls]])
    return stages


class Watching(NamedTuple):
    """A program's part in reporting overflows. It has no verdict if none of its kernels can meet one."""

    overflows: Overflows
    first_ticket: int
    verdict: KernelCall | None


class Breakdown(NamedTuple):
    """In seconds: the host's to launch the graphs, then the card's."""

    enqueue: float
    copies: float
    compute: float


class _Call(NamedTuple):
    binding: Binding
    stream: Stream
    transfers: Transfers
    indices_checked: Event
    held: dict[Tensor, Any]
    """The tensors that only ONNX Runtime handles."""
    awaited: Report | None = None
    """Where the call will look for an overflow before it returns."""


class CudaProgram:
    def __init__(
        self,
        network: Network,
        placed: PlacedNetwork,
        works: list[Work],
        card: Card,
        arenas: Arenas,
        store: WeightStore,
        watching: Watching,
        without_libraries: Callable[[], "CudaProgram"],
    ) -> None:
        self._without_libraries = without_libraries
        self._stand_in: CudaProgram | None = None
        self.layers = [(work.placed.layer, work.tactic) for work in works]
        self._works, self.card, self._arenas = works, card, arenas
        self._overflows, self._first_ticket, self._verdict = watching
        self._network_layers, self._placed_layers = network.layers, [layer for layer, _ in self.layers]
        self._may_return_early = bool(spoilable_outputs(placed)) and not any(work.segment for work in works)
        self.kernels = sum(len(work.calls) for work in works) + bool(self._verdict)
        self._inputs = list(zip(network.inputs, placed.inputs, strict=True))
        self._outputs = {name: (tensor, placed.outputs[name]) for name, tensor in network.outputs.items()}
        self._checks = {each: work.placed.layer for work in works for each in work.buffers if isinstance(each, Status)}

        inputs, outputs = ([*filter(None, places)] for places in (placed.inputs, placed.outputs.values()))
        self._library_calls = [call for work in works for call in work.calls if isinstance(call, LibraryCall)]
        self._ports = Ports.of(
            inputs + outputs,
            [each for work in works if work.segment for each in work.placed.places],
            {buffer for call in self._library_calls for buffer in call.buffers},
        )
        uses = [[each.buffer for each in inputs], *(work.buffers for work in works), [each.buffer for each in outputs]]
        self._offsets, self._arena_bytes = plan_arena(uses, ALIGNMENT)
        self._weights = {each: store.hold(each) for buffers in uses for each in buffers if each.data is not None}

        # A call waits until its indices are checked. If a graph ends there, the card stays busy in the meantime.
        checked = max(
            (at + 1 for at, work in enumerate(works) if work.placed.layer in self._checks.values()), default=0
        )
        checked = checked if len(works) - checked >= _WORTH_A_GRAPH else len(works)
        self._stages = _stages_of(works[:checked])
        self._last_to_check = len(self._stages) - 1 if self._checks else None
        self._stages += _stages_of(works[checked:])
        for at, (stage, following) in enumerate(itertools.zip_longest(self._stages, self._stages[1:])):
            if self._verdict and not isinstance(stage, Work) and isinstance(following, Work | None):
                self._stages[at] = [*stage, self._verdict]

    def run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """With any input on the card, the work is queued on the caller's stream and the results stay on the card."""
        self._raise_late_overflow()
        return self._attempt(CudaProgram._run, inputs, out)

    @overflow_ignored()
    def profile(self, inputs: Sequence[Any]) -> list[float]:
        return self._attempt(CudaProgram._profile, inputs)

    def breakdown(self, inputs: Sequence[np.ndarray]) -> Breakdown:
        """The graphs run on whatever the arena holds, and ONNX Runtime's segments do not run."""
        return self._attempt(CudaProgram._breakdown, inputs)

    def _attempt(self, action: Callable[..., T], *arguments: Any) -> T:
        """A library fails before any of the call's work is queued. Our own kernels then take its place for good."""
        if self._stand_in is None:
            try:
                return action(self, *arguments)
            except TacticError:
                self._stand_in = self._without_libraries()
                self.layers, self.kernels = self._stand_in.layers, self._stand_in.kernels
        return action(self._stand_in, *arguments)

    def _run(self, inputs: Sequence[Any], out: Mapping[str, Any] | None) -> dict[str, Any]:
        on_card = any(map(tensors.is_on_card, inputs))
        with self._borrowed(on_card or any(map(tensors.is_on_card, (out or {}).values()))) as (arena, stream):
            call = self._begin(arena, stream, inputs)
            targets = self._targets(out or {}, on_card)
            unbound = self._bind_outputs(call, targets)
            if self._verdict and not is_overflow_ignored():
                call = self._heeding_overflow(call, arena, targets)
            elif self._verdict:
                call.binding.move(REPORT, None)
            for key, stage in enumerate(self._stages):
                if isinstance(stage, Work):
                    self._run_segment(stage, call)
                else:
                    call.binding.graph(key, stage).launch(stream)
                if key == self._last_to_check:
                    arena.indices_checked.record(stream)
            return self._results(call, targets, unbound, out, on_card)

    def _profile(self, inputs: Sequence[Any]) -> list[float]:
        with self._borrowed(any(map(tensors.is_on_card, inputs))) as (arena, stream):
            call = self._begin(arena, stream, inputs)
            self._bind_outputs(call, {})
            call.binding.move(REPORT, None)
            try:
                seconds = [self._time(key, work, call) for key, work in enumerate(self._works)]
            finally:
                if self._verdict:  # It clears the word for the next call.
                    call.binding.graph(len(self._stages), [self._verdict]).launch(stream)
            self._finish(call)
            return seconds

    def _breakdown(self, inputs: Sequence[np.ndarray]) -> Breakdown:
        with self._borrowed(False) as (arena, stream):
            start, end = Event(self.card), Event(self.card)
            start.record(stream)
            call = self._begin(arena, stream, inputs)
            self._bind_outputs(call, {})
            call.binding.move(REPORT, None)
            for place in filter(None, (place for _, place in self._outputs.values())):
                call.transfers.download(place).copy()
            end.record(stream)
            graphs = [
                call.binding.graph(at, each) for at, each in enumerate(self._stages) if not isinstance(each, Work)
            ]
            compute = sum(seconds_on_card(graph.launch, stream) for graph in graphs)

            started = time.perf_counter()
            for graph in graphs:
                graph.launch(stream)
            enqueue = time.perf_counter() - started
            stream.finish()
            call.binding.statuses[...] = 0
            return Breakdown(enqueue, end.seconds_since(start), compute)

    @contextmanager
    def _borrowed(self, on_callers_stream: bool) -> Iterator[tuple[Arena, Stream]]:
        with self.card:
            arena, stream = self._arenas.borrow(tensors.current_stream(self.card.index) if on_callers_stream else None)
            try:
                yield arena, stream
            finally:
                self._arenas.give_back(arena, stream)

    def _bind(self, arena: Arena) -> Binding:
        try:
            base = arena.reserve(self._arena_bytes).address
        except DeviceError as error:
            if self._library_calls:
                raise TacticError("there is no room for a library's wide sums") from error
            raise
        homes = {buffer: base + offset for buffer, offset in self._offsets.items()}
        homes |= {buffer: weights.address for buffer, weights in self._weights.items()}
        homes[REPORT] = arena.ignored_report.address if self._verdict else 0
        homes[OVERFLOW] = arena.overflow_word.address if self._verdict else 0
        binding = Binding(self.card, homes, list(self._checks))
        if self._library_calls:
            arena.last_use.wait()
            binding.record(self._library_calls, arena.own_stream)
        arena.bindings[self] = binding
        return binding

    def _begin(self, arena: Arena, stream: Stream, inputs: Sequence[Any]) -> _Call:
        binding, index = arena.bindings.get(self) or self._bind(arena), self.card.index
        transfers, held = Transfers(self._ports, arena, binding, stream), {}
        for (tensor, place), value in zip(self._inputs, inputs, strict=True):
            if place is None:
                held[tensor] = tensors.to_host(value, tensor.name, index) if tensors.is_on_card(value) else value
            elif tensors.is_on_card(value):
                held[tensor] = array = tensors.resident(value, tensor.name, index)
                if not transfers.bind(place, array.address):
                    transfers.copy_in(place, array.address)
            else:
                transfers.bind(place, None)
                transfers.upload(place, value)
        return _Call(binding, stream, transfers, arena.indices_checked, held)

    def _heeding_overflow(self, call: _Call, arena: Arena, targets: Mapping[str, Any]) -> _Call:
        """Point the verdict at the call's own report if the call will wait, and otherwise at the engine's."""
        stays_on_card = all(name in targets for name, (_, place) in self._outputs.items() if place)
        if self._may_return_early and stays_on_card and not call.transfers.uses_host:
            report = self._overflows.late_report(self._first_ticket, self._placed_layers, self._network_layers)
            call.binding.move(REPORT, report.address)
            return call
        arena.awaited_report.take()  # A call that ended in another error may have left one.
        call.binding.move(REPORT, arena.awaited_report.address)
        return call._replace(awaited=arena.awaited_report)

    def _targets(self, out: Mapping[str, Any], on_card: bool) -> dict[str, Any]:
        """The arrays on the card that are to hold results."""
        targets = {}
        for name, (_, place) in self._outputs.items():
            given = out.get(name)
            if place and given is not None and tuple(given.shape) == place.shape:
                if tensors.is_on_card(given):
                    targets[name] = given
            elif place and on_card:
                targets[name] = tensors.empty(place.shape, place.dtype, self.card.index)
        return targets

    def _bind_outputs(self, call: _Call, targets: Mapping[str, Any]) -> dict[str, int]:
        """The addresses of the targets that kernels cannot write themselves."""
        unbound = {}
        for name, (_, place) in self._outputs.items():
            address = tensors.resident(targets[name], name, self.card.index).address if name in targets else None
            if place and not call.transfers.bind(place, address) and address:
                unbound[name] = address
        return unbound

    def _results(
        self,
        call: _Call,
        targets: dict[str, Any],
        unbound: dict[str, int],
        out: Mapping[str, Any] | None,
        on_card: bool,
    ) -> dict[str, Any]:
        staged = {}
        for name, (_, place) in self._outputs.items():
            if place and name in unbound:
                call.transfers.copy_out(place, unbound[name])
            elif place and name not in targets:
                staged[name] = call.transfers.download(place)
        if call.transfers.uses_host or call.awaited:
            self._finish(call)
        elif self._checks:
            call.indices_checked.wait()
            self._report_bad_index(call)

        results = {}
        for name, (tensor, _) in self._outputs.items():
            if name in targets:
                results[name] = targets[name]
            elif name in staged:
                kept = deliver(name, staged[name], out)
                results[name] = kept.copy() if kept is staged[name] else kept
            else:
                made = copy.deepcopy(call.held[tensor] if tensor.value is None else tensor.value)
                kept = deliver(name, made, out)
                results[name] = tensors.to_card(made, self.card.index) if on_card and kept is made else kept
        return results

    def _finish(self, call: _Call) -> None:
        call.stream.finish()
        self._report_bad_index(call)
        self._raise_late_overflow()
        if call.awaited and (ticket := call.awaited.take()):
            raise overflow_error(self._placed_layers[ticket - self._first_ticket], self._network_layers)

    def _raise_late_overflow(self) -> None:
        if not is_overflow_ignored():
            self._overflows.raise_if_any_was_late()

    def _report_bad_index(self, call: _Call) -> None:
        if self._checks and call.binding.statuses.any():
            layer = list(self._checks.values())[int(np.argmax(call.binding.statuses))]
            call.binding.statuses[...] = 0
            raise index_error(layer)

    def _run_segment(self, work: Work, call: _Call) -> None:
        assert work.segment
        placed = work.placed
        inputs = [
            tensor.value if tensor.value is not None else call.transfers.download(place) if place else call.held[tensor]
            for tensor, place in zip(placed.layer.inputs, placed.inputs, strict=True)
        ]
        self._finish(call)
        for tensor, place, result in zip(placed.layer.outputs, placed.outputs, work.segment(inputs), strict=True):
            if place:
                call.transfers.upload(place, result)
            else:
                call.held[tensor] = result

    def _time(self, key: int, work: Work, call: _Call) -> float:
        if not work.segment:
            return call.binding.time(key, work.calls, call.stream) if work.calls else 0.0
        started = time.perf_counter()
        self._run_segment(work, call)
        call.stream.finish()
        return time.perf_counter() - started
