"""Runs models in a process of their own, so that a crash in native code is a result like any other."""

import faulthandler
import gc
import multiprocessing
import signal
import sys
import warnings
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from halfstep.backends.overflow import overflow_ignored
from halfstep.errors import DataError, DeviceError, HalfstepError, UsageError
from halfstep.ir.graph import Feed
from halfstep.runtime.engine import open_engine
from halfstep.runtime.file import EngineFile
from halfstep.runtime.introspect import target_name
from halfstep.runtime.target import Target
from halfstep.timer import collector_paused


@dataclass(frozen=True)
class Outcome:
    outputs: dict[str, Any] = field(default_factory=dict)
    crash: str = ""
    """The exception's type or the signal's name, which stays the same as the model shrinks."""
    detail: str = ""
    refusal: HalfstepError | None = None
    """The device is absent, or its rules forbid the model."""
    target: str | None = None
    is_bad_input: bool = False

    @property
    def failure(self) -> str | None:
        return f"{self.crash}: {self.detail}" if self.crash else None


class Runner:
    """The process lives until it crashes or `close` is called."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._worker: tuple[Any, Connection] | None = None

    def run(self, file: EngineFile, feed: Feed) -> Outcome:
        if not self._can_fork():
            return _attempt(file, self._target, feed)
        process, pipe = self._worker = self._worker or self._start()
        try:
            pipe.send((file, feed))
            outcome: Outcome = pipe.recv()
        except (EOFError, OSError):
            process.join()
            code = process.exitcode
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            outcome = Outcome(crash=cause, detail="the process died")
        if outcome.crash and not outcome.is_bad_input:  # It may have left the device unusable.
            self.close()
        return outcome

    def close(self) -> None:
        if self._worker:
            (process, pipe), self._worker = self._worker, None
            pipe.close()
            process.kill()
            process.join()

    def _can_fork(self) -> bool:
        """CUDA does not work in the child of a process that has loaded it."""
        has_cuda = self._target.card is not None and "torch" in sys.modules
        return sys.platform == "linux" and not has_cuda

    def _start(self) -> tuple[Any, Connection]:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, ours, self._target))
        # The warning is about threads, and ours survive a fork.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning), collector_paused():
            process.start()
        theirs.close()
        return process, ours


def _serve(pipe: Connection, parents_end: Connection, target: Target) -> None:
    gc.freeze()  # Collecting one of the parent's ONNX Runtime sessions would wait for threads that are not here.
    gc.enable()
    parents_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.disable()
    try:
        while True:
            file, feed = pipe.recv()
            pipe.send(_attempt(file, target, feed))
    except (EOFError, OSError):
        return


@overflow_ignored()
def _attempt(file: EngineFile, target: Target, feed: Feed) -> Outcome:
    try:
        try:
            engine = open_engine(file, target)
        except (DeviceError, UsageError) as refusal:
            return Outcome(refusal=refusal)
        return Outcome(engine.run(feed), target=target_name(engine))
    except Exception as error:
        return Outcome(crash=type(error).__name__, detail=str(error), is_bad_input=isinstance(error, DataError))
