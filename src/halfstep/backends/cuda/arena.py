"""The GPU memory that a call works in, and the stream that it is queued on."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from halfstep.backends.cuda.binding import Binding
from halfstep.backends.cuda.driver import Event, Gpu, Memory, Pinned, Stream, upload
from halfstep.backends.cuda.launch import OVERFLOW
from halfstep.backends.cuda.overflow import Report
from halfstep.backends.memory import Arena
from halfstep.errors import DeviceError
from halfstep.ir.lazy import cached_property

Block = TypeVar("Block", Memory, Pinned)

_MOST_QUEUED = 4  # Past this many arenas, a call on another stream waits on the GPU for one to be free.
_GROWTH = 1.5  # Growing waits for the GPU, and drops every graph.


class CudaArena(Arena[Binding]):
    """An arena comes back as soon as its call is queued, so the GPU may still be working in an idle one."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu
        self.own_stream = Stream(gpu)
        self._memory: Memory | None = None
        self._staging: Pinned | None = None
        self.last_stream: int | None = None
        self.last_binding = 0
        """The id of the one whose tables it still holds."""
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
            before, self._staging = self._staging.nbytes if self._staging else 0, None
            self._staging = self._grown(Pinned, nbytes, before)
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
        self._memory = self._grown(Memory, least, before)
        return self._memory.address, self._memory.nbytes

    def _grown(self, allocate: Callable[[Gpu, int], Block], least: int, before: int) -> Block:
        if (ample := int(before * _GROWTH)) > least:
            with suppress(DeviceError):
                return allocate(self._gpu, ample)
        return allocate(self._gpu, least)


def choose_arena(handle: int | None, idle: Sequence[CudaArena]) -> CudaArena | None:
    """For a call on this stream, one that it need not wait for, unless there are enough arenas already."""
    for arena in reversed(idle):
        if arena.last_stream == (arena.own_stream.handle if handle is None else handle):
            return arena
    free = next((arena for arena in idle if arena.last_use.has_happened), None)
    return free or (idle[0] if len(idle) >= _MOST_QUEUED else None)
