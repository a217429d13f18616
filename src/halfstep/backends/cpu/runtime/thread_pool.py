"""The process's worker threads, in teams that one call at a time borrows.

Workers are daemons, so they never hold up the exit. They spin in native code while there is work and briefly after,
and then sleep in Python, using no CPU.
"""

import ctypes
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial

from halfstep.backends.cpu.codegen.code import Code
from halfstep.backends.cpu.codegen.elf_loader import keep_forever
from halfstep.backends.cpu.codegen.jit import function_address
from halfstep.backends.cpu.isa import Isa, host_isas
from halfstep.backends.cpu.runtime import layer_loop
from halfstep.backends.cpu.runtime.layer_loop import Team as Word

_most_teams = 128  # Of each size, as far as the cores go. Further concurrent calls run on their own thread alone.


def _native(build: Callable[[Isa, str], Code], parameters: int) -> Callable[..., int]:
    """ctypes releases the GIL for the length of the call."""
    isa = host_isas()[0]
    address = function_address((build.__name__, isa), partial(build, isa))
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * parameters)(address)


@cache
def native_loop() -> Callable[[int, int, int], int]:
    return _native(layer_loop.caller_loop, 3)


class Team:
    def __init__(self, size: int) -> None:
        self.size = size
        self._memory = (ctypes.c_char * (8 * layer_loop.team_words(size) + 128))()
        keep_forever(self._memory)
        skipped = -ctypes.addressof(self._memory) % 128
        self._words = (ctypes.c_int64 * layer_loop.team_words(size)).from_buffer(self._memory, skipped)
        self._words[Word.SIZE] = size
        self.address = ctypes.addressof(self._words)
        self._sleepers: list[threading.Lock] = []
        work = _native(layer_loop.worker_loop, 2)
        for thread in range(1, size):
            try:
                threading.Thread(target=self._serve, args=(work, thread), name="halfstep-worker", daemon=True).start()
            except RuntimeError:  # The system allows no more threads. The others take this one's tasks.
                break

    def _serve(self, work: Callable[[int, int], int], thread: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            work(self.address, thread)
            self._sleepers.append(alarm)
            if self._words[Word.BUSY]:  # A call began after this worker gave up, and may have missed it.
                self._wake()
            alarm.acquire()

    def _wake(self) -> None:
        try:
            while True:
                self._sleepers.pop().release()
        except IndexError:
            pass

    def begin(self) -> None:
        self._words[Word.BUSY] = 1
        if self._sleepers:
            self._wake()

    def give_back(self) -> None:
        self._words[Word.BUSY] = 0
        _idle[self.size].append(self)


_idle: dict[int, list[Team]] = defaultdict(list)
_made: dict[int, int] = defaultdict(int)


def borrow_team(size: int) -> Team | None:
    try:
        team = _idle[size].pop()
    except IndexError:
        if _made[size] >= min(_most_teams, max(1, (os.cpu_count() or 1) // size)):
            return None
        _made[size] += 1
        team = Team(size)
    team.begin()
    return team


def work_alone() -> None:
    """From now on, every call in this process does all its tasks on its own thread."""
    global _most_teams
    _most_teams = 0
    _idle.clear()


def _forget_teams() -> None:
    """Threads do not survive a fork, so the child starts its own."""
    _idle.clear()
    _made.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_teams)
