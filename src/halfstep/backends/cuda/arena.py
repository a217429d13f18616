"""The GPU memory that a call works in, the stream that it is queued on, and each program's graphs that point there."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from halfstep.backends.cuda import libraries
from halfstep.backends.cuda.driver import Event, Gpu, Memory, Pinned, Stream, upload
from halfstep.backends.cuda.graph import Graph, KernelCall
from halfstep.backends.cuda.launch import OVERFLOW, LibraryCall
from halfstep.backends.cuda.overflow import Report
from halfstep.backends.memory import Arena
from halfstep.backends.strided import Buffer, Strided
from halfstep.ir.lazy import cached_property
from halfstep.layers.tensor import I32

Calls = Sequence[KernelCall | LibraryCall]

_SECONDS_TO_TIME = 60e-6  # Events resolve half a microsecond, and a graph takes a few to start.
_MOST_REPEATS = 16
_STATUS_BYTES = 16  # Kernels take every buffer to be aligned.
_MOST_QUEUED = 4  # Past this many arenas, a call on another stream waits on the GPU for one to be free.


class Binding:
    """A program laid out in one arena: where each buffer is, and the graphs that point there."""

    def __init__(self, gpu: Gpu, homes: Mapping[Buffer, int], statuses: Sequence[Buffer]) -> None:
        self._gpu = gpu
        shape = len(statuses), _STATUS_BYTES // I32.itemsize
        self._words = Pinned(gpu, _STATUS_BYTES * len(statuses)) if statuses else None
        self.statuses = (self._words.view(0, shape, I32) if self._words else np.zeros(shape, I32))[:, 0]
        self.statuses[...] = 0
        self._homes = dict(homes)
        self._homes |= {each: self.statuses.ctypes.data + _STATUS_BYTES * at for at, each in enumerate(statuses)}
        self._addresses = dict(self._homes)
        self._graphs: dict[int, Graph] = {}
        self._timed: dict[int, tuple[Graph, int]] = {}
        self._recordings: dict[LibraryCall, libraries.Recording] = {}

    def record(self, calls: Sequence[LibraryCall], stream: Stream) -> None:
        """Recording runs the library calls, which overwrites the arena."""
        self._recordings = {call: libraries.record(call, self._homes, stream) for call in calls}

    def _new_graph(self, calls: Calls) -> Graph:
        nodes = [self._recordings[call].graph if isinstance(call, LibraryCall) else call for call in calls]
        return Graph(self._gpu, nodes, self._addresses)

    def address(self, place: Strided) -> int:
        return self._addresses[place.buffer] + place.offset * place.dtype.itemsize

    def move(self, buffer: Buffer, address: int | None) -> None:
        """Point the kernels at the caller's memory, or with None back at the arena."""
        address = address or self._homes[buffer]
        if self._addresses[buffer] != address:
            self._addresses[buffer] = address
            self._timed.clear()
            for graph in self._graphs.values():
                graph.move(buffer, address)

    def graph(self, key: int, calls: Calls) -> Graph:
        if key not in self._graphs:
            self._graphs[key] = self._new_graph(calls)
        return self._graphs[key]

    def time(self, key: int, calls: Calls, stream: Stream) -> float:
        """The seconds that one layer takes when run back to back. No layer overwrites what it reads."""
        if key not in self._timed:
            once = self._new_graph(calls)
            repeats = min(int(_SECONDS_TO_TIME / seconds_on_gpu(once.launch, stream)) + 1, _MOST_REPEATS)
            self._timed[key] = self._new_graph([*calls] * repeats), repeats
        graph, repeats = self._timed[key]
        return seconds_on_gpu(graph.launch, stream) / repeats


def seconds_on_gpu(enqueue: Callable[[Stream], None], stream: Stream) -> float:
    """A first run keeps the GPU busy while the timed one is queued, so that the host's share is not counted."""
    start, end = Event(stream.gpu), Event(stream.gpu)
    enqueue(stream)
    start.record(stream)
    enqueue(stream)
    end.record(stream)
    stream.finish()
    return max(end.seconds_since(start), 1e-7)


class CudaArena(Arena[Binding]):
    """An arena comes back as soon as its call is queued, so the GPU may still be working in an idle one."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu
        self.own_stream = Stream(gpu)
        self._memory: Memory | None = None
        self._staging: Pinned | None = None
        self.last_stream: int | None = None
        self.last_use, self.indices_checked = Event(gpu, timed=False), Event(gpu, timed=False)

    @cached_property
    def overflow_word(self) -> Memory:
        return upload(self._gpu, np.zeros(OVERFLOW.size, OVERFLOW.dtype))

    @cached_property
    def awaited_report(self) -> Report:
        return Report(self._gpu)

    @cached_property
    def ignored_report(self) -> Report:
        return Report(self._gpu)

    def staging(self, nbytes: int) -> Pinned:
        if self._staging is None or self._staging.nbytes < nbytes:
            self._staging = None
            self._staging = Pinned(self._gpu, nbytes)
        return self._staging

    def enter(self, handle: int | None) -> Stream:
        """The caller's stream, or with None the arena's own, made to wait for the arena's last call."""
        stream = self.own_stream if handle is None else Stream(self._gpu, handle)
        if self.last_stream not in (None, stream.handle):
            stream.wait_for(self.last_use)
        return stream

    def leave(self, stream: Stream) -> None:
        self.last_use.record(stream)
        self.last_stream = stream.handle

    def _reallocate(self, least: int, before: int) -> tuple[int, int]:
        self._memory = None  # Freeing waits for the GPU to finish with the old memory.
        self._memory = Memory(self._gpu, least)
        return self._memory.address, least


def choose_arena(handle: int | None, idle: Sequence[CudaArena]) -> CudaArena | None:
    """For a call on this stream, one that it need not wait for, unless there are enough arenas already."""
    for arena in reversed(idle):
        if arena.last_stream == (arena.own_stream.handle if handle is None else handle):
            return arena
    free = next((arena for arena in idle if arena.last_use.has_happened), None)
    return free or (idle[0] if len(idle) >= _MOST_QUEUED else None)
