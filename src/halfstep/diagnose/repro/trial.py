"""Whether a case shows the symptom. Each side runs in a process of its own, so that a crash is a result too."""

import faulthandler
import gc
import io
import math
import multiprocessing
import pickle
import signal
import sys
import warnings
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from halfstep.backends.overflow import overflow_ignored
from halfstep.diagnose.repro.cases import Case
from halfstep.errors import DataError, DeviceError, HalfstepError, ModelError, UsageError
from halfstep.ir.graph import Feed
from halfstep.ops.plugins.plugin import Plugin
from halfstep.runtime.engine import open_engine
from halfstep.runtime.file import EngineFile
from halfstep.runtime.fingerprint import distance
from halfstep.runtime.introspect import target_name
from halfstep.runtime.target import Target
from halfstep.timer import collector_paused

_FAINTEST_SHARE = 0.1
"""A smaller case must keep this much of the difference, or it may show some other one."""


@dataclass(frozen=True)
class Outcome:
    outputs: Feed = field(default_factory=dict)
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


@dataclass(frozen=True)
class Symptom:
    case: Case
    a: Outcome
    b: Outcome
    difference: float
    """Of the worst output, in per cent. Infinite for a crash on one side."""
    output: str

    @property
    def crashes(self) -> tuple[str, str]:
        return self.a.crash, self.b.crash

    def is_as_plain_as(self, earlier: "Symptom") -> bool:
        return self.difference > _FAINTEST_SHARE * min(earlier.difference, 100)


class _Sender(pickle.Pickler):
    """A plugin goes as its place in a list that the worker inherits, as pickle refuses a local function."""

    def __init__(self, stream: io.BytesIO, plugins: list[Plugin]) -> None:
        super().__init__(stream)
        self._plugins = plugins

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Plugin):
            return None
        if value not in self._plugins:
            self._plugins.append(value)
        return self._plugins.index(value)


class _Receiver(pickle.Unpickler):
    def __init__(self, message: bytes, plugins: list[Plugin]) -> None:
        super().__init__(io.BytesIO(message))
        self._plugins = plugins

    def persistent_load(self, place: int) -> Plugin:
        return self._plugins[place]


class Runner:
    """The process lives until it crashes or `close` is called."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._worker: tuple[BaseProcess, Connection] | None = None
        self._plugins: list[Plugin] = []

    def run(self, file: EngineFile, feed: Feed) -> Outcome:
        if not self._can_fork():
            return _attempt(file, self._target, feed)
        message, inherited = io.BytesIO(), len(self._plugins)
        _Sender(message, self._plugins).dump((file, feed))
        if len(self._plugins) > inherited:
            self.close()
        process, pipe = self._worker = self._worker or self._start()
        try:
            pipe.send_bytes(message.getbuffer())
            outcome: Outcome = pipe.recv()
        except (EOFError, OSError):
            process.join()
            code = process.exitcode or 0
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            outcome = Outcome(crash=cause, detail="the process died")
        if outcome.crash and not outcome.is_bad_input:  # The crash may have left the device unusable.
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
        has_cuda = self._target.gpu is not None and "torch" in sys.modules
        return sys.platform == "linux" and not has_cuda

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, ours, self._target, self._plugins))
        # Python warns of forking with threads, but the CPU backend starts its workers afresh in a child.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning), collector_paused():
            process.start()
        theirs.close()
        return process, ours


@dataclass(frozen=True)
class Judge:
    a: Runner
    b: Runner
    tolerance: float

    def observe(self, case: Case) -> Symptom:
        a, b = self.a.run(case.a, case.feed), self.b.run(case.b, case.feed)
        if a.refusal or b.refusal:
            return Symptom(case, a, b, 0, "")
        if a.crash or b.crash:
            return Symptom(case, a, b, math.inf, "")
        return Symptom(case, a, b, *distance(a.outputs, b.outputs))

    def confirm(self, case: Case, earlier: Symptom) -> Symptom | None:
        """The case's symptom, if it is the earlier one again."""
        found = self.trace(case, earlier)
        return found if found and found.is_as_plain_as(earlier) else None

    def trace(self, case: Case, earlier: Symptom) -> Symptom | None:
        """The case's symptom, if it is of the earlier one's kind, however faint."""
        try:
            _ = case.inferred
        except (DataError, ModelError):  # A cropped input may not fit.
            return None
        found = self.observe(case)
        return found if found.crashes == earlier.crashes and found.difference > self.tolerance else None


def _serve(pipe: Connection, parents_end: Connection, target: Target, plugins: list[Plugin]) -> None:
    gc.freeze()  # Collecting one of the parent's ONNX Runtime sessions would wait for threads that are not here.
    gc.enable()
    parents_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.disable()
    try:
        while True:
            file, feed = _Receiver(pipe.recv_bytes(), plugins).load()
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
