"""One call on a GPU: it moves arrays between the caller and the arena, launches kernels and reads their reports."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cuda import tensors
from halfstep.backends.cuda.arena import CudaArena
from halfstep.backends.cuda.binding import Binding, Spot, Stage
from halfstep.backends.cuda.blocks import BlockPool, GpuBlock
from halfstep.backends.cuda.driver import Stream
from halfstep.backends.cuda.overflow import REPORT, Overflows, Report, Tickets
from halfstep.backends.cuda.queue import CudaQueue
from halfstep.backends.executor import Call, Held, deliver, index_error
from halfstep.backends.overflow import is_overflow_ignored
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Layer
from halfstep.layers.tensor import Tensor

KERNEL_ALIGNMENT = 16


class Ports(NamedTuple):
    """How a program's tensors reach the outside."""

    inputs: Sequence[tuple[Tensor, Strided | None]]
    outputs: Mapping[str, Strided]
    movable: set[Buffer]
    replacements: Container[str]
    """The outputs that are a context's next state, for which `blocks` has the memory."""
    blocks: BlockPool


class Reporting(NamedTuple):
    """What a program's kernels can report."""

    indexed_layers: Sequence[Layer]
    """In the order of a binding's statuses."""
    overflows: Overflows
    tickets: Tickets
    verdict: Stage | None
    """The verdict on its own. None if no kernel can meet an overflow."""
    may_return_early: bool
    """Whether NaN outputs can show an overflow, so that a call need not wait for the verdict."""


class CudaCall(Call[Stage]):
    """With any input on the GPU, the results stay there, and the call waits only for what it must know."""

    def __init__(
        self,
        ports: Ports,
        reporting: Reporting,
        arena: CudaArena,
        binding: Binding,
        stream: Stream,
        give_back: Callable[[CudaArena], None],
    ) -> None:
        self._ports, self._reporting, self._arena, self._give_back = ports, reporting, arena, give_back
        self.binding, self.stream, self._ordinal = binding, stream, stream.gpu.index
        self._lent: list[tuple[int, int]] = []
        """The spans of the caller's memory that kernels use in place."""
        self._targets: dict[str, object] = {}
        """The arrays on the GPU that are to hold results."""
        self._unbound: dict[str, int] = {}
        """The addresses of the targets that kernels cannot write themselves."""
        self._awaited: Report | None = None
        """Where the call will look for an overflow before it returns."""
        self._queue: CudaQueue | None = None
        self._is_fed_on_gpu = self._uses_pinned_memory = self._was_timed = False

    def join(self, queue: CudaQueue) -> None:
        """The call is a context's, and follows its last one."""
        self._queue = queue
        queue.returned.precede(self.stream)

    def start(self, held: Held, out: Mapping[str, Any] | None) -> None:
        for tensor, place in self._ports.inputs:
            held[tensor] = self._take_input(tensor.name, held[tensor], place)
        for name, place in self._ports.outputs.items():
            target: object
            address: int | None
            if name in self._ports.replacements:
                target = block = self._ports.blocks.empty(self.shape(place), place.dtype)
                address = self._address_of(block)
            else:
                target = None if out is None else self._target_for(place, out.get(name))
                address = None if target is None else tensors.resident(target, name, self._ordinal).address
            if target is not None:
                self._targets[name] = target
            if not self._bind(place, address) and address:
                self._unbound[name] = address
        if self._reporting.verdict:
            report = None if out is None or is_overflow_ignored() else self._choose_report()
            self.binding.move(REPORT, (report or self._arena.ignored_report).address)
        self.binding.upload_arguments(self.stream)

    def launch(self, stage: Stage) -> None:
        self.binding.launch(stage, self.stream)
        if stage.ends_index_checks:
            self._arena.indices_checked.record(self.stream)

    def time(self, stage: Stage, seconds: list[float]) -> None:
        self._was_timed = True
        seconds[stage.key] += self.binding.time(stage, self.stream)

    def shape(self, place: Strided) -> Shape:
        return self.binding.spots[place].shape

    def read(self, place: Strided) -> np.ndarray:
        staged = self._staged(spot := self.binding.spots[place], place.dtype)
        self.stream.copy(staged.ctypes.data, spot.address, spot.nbytes)
        return staged

    def write(self, place: Strided, value: np.ndarray) -> None:
        staged = self._staged(spot := self.binding.spots[place], place.dtype)
        staged[...] = value
        self.stream.copy(spot.address, staged.ctypes.data, spot.nbytes)

    def check(self) -> None:
        self.stream.finish()
        self._raise_bad_index()
        if not is_overflow_ignored():
            self._reporting.overflows.raise_if_any_was_late()
        if self._awaited and (ticket := self._awaited.take()):
            raise self._reporting.tickets.error(ticket)

    def check_if_watched(self) -> None:
        """Wait only if a kernel may have something to report."""
        if self._awaited or self._reporting.indexed_layers:
            self.check()

    def finish(self, held: Held, out: Mapping[str, Any]) -> dict[str, Any]:
        staged = {}
        for name, place in self._ports.outputs.items():
            if name in self._unbound:
                spot = self.binding.spots[place]
                self.stream.copy(self._unbound[name], spot.address, spot.nbytes)
            elif name not in self._targets:
                staged[name] = self.read(place)
        if self.binding.worth_a_graph:
            self.binding.make_graph()
        if self._uses_pinned_memory or self._awaited:
            self.check()
        elif self._reporting.indexed_layers:
            self._arena.indices_checked.wait()
            self._raise_bad_index()
        return {
            name: deliver(name, staged[name], out, True) if name in staged else self._targets[name]
            for name in self._ports.outputs
        }

    def exported(self, result: object) -> object:
        return tensors.to_gpu(result, self._ordinal) if self._is_fed_on_gpu else result

    def end(self) -> None:
        if self._was_timed and self._reporting.verdict:  # The verdict clears the overflow word for the next call.
            self.binding.graph(self._reporting.verdict).launch(self.stream)
            self.stream.finish()
        if self._queue:
            self._queue.current.end(self.stream)
        self._arena.leave(self.stream)
        self._give_back(self._arena)

    def prepare_reports(self) -> None:
        """Their pinned memory is slow to allocate."""
        if self._reporting.verdict:
            self._reporting.overflows.late_report(self._reporting.tickets)
            self._arena.awaited_report.take()

    def _take_input(self, name: str, value: Any, place: Strided | None) -> object:
        """What the host is to hold: an input with no place as its own array, and any other to keep it alive."""
        if isinstance(value, GpuBlock):
            if place:
                self._place_input(place, self._address_of(value))
            return value if place else np.asarray(value)
        if not tensors.is_on_gpu(value):
            if place:
                self._bind(place, None)
                self.write(place, value)
            return value
        self._is_fed_on_gpu = True
        if place is None:
            return tensors.to_host(value, name, self._ordinal)
        array = tensors.resident(value, name, self._ordinal)
        self._place_input(place, array.address)
        return array

    def _place_input(self, place: Strided, address: int) -> None:
        if not self._bind(place, address):
            spot = self.binding.spots[place]
            self.stream.copy(spot.address, address, spot.nbytes)

    def _address_of(self, block: GpuBlock) -> int:
        """Its memory goes to no other block until the call is done."""
        assert self._queue
        block.lease.last_use = self._queue.current.done
        return block.address

    def _target_for(self, place: Strided, given: Any) -> object:
        """The array on the GPU that is to hold an output, or None if the output goes to the host."""
        shape = self.binding.spots[place].shape
        if given is not None and tuple(given.shape) == shape:
            return given if tensors.is_on_gpu(given) else None
        return tensors.empty(shape, place.dtype, self._ordinal) if self._is_fed_on_gpu else None

    def _bind(self, place: Strided, address: int | None) -> bool:
        """Let the kernels use the caller's memory in place, if they can. Otherwise they use the arena."""
        if place.buffer not in self._ports.movable:
            return False
        spot = self.binding.spots[place]
        if address is not None:
            start, end = address, address + spot.nbytes
            if address % KERNEL_ALIGNMENT or any(start < last and first < end for first, last in self._lent):
                address = None
            else:
                self._lent.append((start, end))
        self.binding.move(place.buffer, address or spot.address)
        return address is not None

    def _choose_report(self) -> Report:
        """The call's own report if the call will wait, and otherwise its context's or the engine's."""
        reporting, stays_on_gpu = self._reporting, len(self._targets) == len(self._ports.outputs)
        if reporting.may_return_early and stays_on_gpu and not self._uses_pinned_memory:
            return (self._queue.current if self._queue else reporting.overflows).late_report(reporting.tickets)
        self._awaited = self._arena.awaited_report
        self._awaited.take()  # A call that ended in another error may have left a ticket.
        return self._awaited

    def _staged(self, spot: Spot, dtype: np.dtype) -> np.ndarray:
        self._uses_pinned_memory = True
        return self._arena.staging(self.binding.needs.staging_bytes).view(spot.slot, spot.shape, dtype)

    def _raise_bad_index(self) -> None:
        if self._reporting.indexed_layers and self.binding.statuses.any():
            layer = self._reporting.indexed_layers[int(np.argmax(self.binding.statuses))]
            self.binding.statuses[...] = 0
            raise index_error(layer)
