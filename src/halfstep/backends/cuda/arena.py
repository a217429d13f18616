"""The memory that a call works in. An engine has as many arenas as it has had calls under way at once."""

import threading
import weakref
from typing import Any

import numpy as np

from halfstep.backends.cuda.driver import Card, Event, Memory, Pinned, Stream, upload
from halfstep.backends.cuda.launch import OVERFLOW
from halfstep.backends.cuda.overflow import Report
from halfstep.ir.lazy import cached_property

_MOST_QUEUED = 4  # Past this many arenas, a call on another stream waits on the card for one to be free.


class Arena:
    def __init__(self, card: Card) -> None:
        self._card = card
        self.own_stream = Stream(card)
        self.memory: Memory | None = None
        self._staging: Pinned | None = None
        self.bindings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """What each program has made for this memory."""
        self.last_stream: int | None = None
        self.last_use, self.indices_checked = Event(card, timed=False), Event(card, timed=False)

    @cached_property
    def overflow_word(self) -> Memory:
        return upload(self._card, np.zeros(OVERFLOW.size, OVERFLOW.dtype))

    @cached_property
    def awaited_report(self) -> Report:
        return Report(self._card)

    @cached_property
    def ignored_report(self) -> Report:
        return Report(self._card)

    def reserve(self, nbytes: int) -> Memory:
        """Growing frees the old memory, which waits for the card to finish with it."""
        if self.memory is None or self.memory.nbytes < nbytes:
            self.bindings.clear()
            self.memory = None
            self.memory = Memory(self._card, nbytes)
        return self.memory

    def staging(self, nbytes: int) -> Pinned:
        if self._staging is None or self._staging.nbytes < nbytes:
            self._staging = None
            self._staging = Pinned(self._card, nbytes)
        return self._staging


class Arenas:
    """An arena comes back as soon as its call is queued, so the card may still be working in an idle one."""

    def __init__(self, card: Card) -> None:
        self._card, self._lock = card, threading.Lock()
        self._idle: list[Arena] = []

    def borrow(self, handle: int | None) -> tuple[Arena, Stream]:
        """An arena that is safe to use on the caller's stream, or with None on its own."""
        with self._lock:
            arena = self._choose(handle)
            if arena:
                self._idle.remove(arena)
        arena = arena or Arena(self._card)
        stream = arena.own_stream if handle is None else Stream(self._card, handle)
        if arena.last_stream not in (None, stream.handle):
            stream.wait_for(arena.last_use)
        return arena, stream

    def _choose(self, handle: int | None) -> Arena | None:
        for arena in reversed(self._idle):
            if arena.last_stream == (arena.own_stream.handle if handle is None else handle):
                return arena
        free = next((arena for arena in self._idle if arena.last_use.has_happened), None)
        return free or (self._idle[0] if len(self._idle) >= _MOST_QUEUED else None)

    def give_back(self, arena: Arena, stream: Stream) -> None:
        arena.last_use.record(stream)
        arena.last_stream = stream.handle
        with self._lock:
            self._idle.append(arena)
