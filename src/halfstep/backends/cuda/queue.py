"""A context's calls on a GPU. One may return before it is done, so that the host prepares a token ahead."""

from collections.abc import Mapping, Sequence
from typing import Any

from halfstep.backends.arrays import CallQueue
from halfstep.backends.cuda.driver import Event, Gpu, Stream
from halfstep.backends.cuda.overflow import Report, Tickets
from halfstep.errors import HalfstepError

_LATE = "An earlier call failed after it had returned. Its outputs were set to NaN, and the context has undone it. "


class Turn:
    """One call's place in the queue. The GPU must be current for its methods."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.done = gpu, Event(gpu, timed=False)
        self._stream: int | None = None
        """The one that the call was queued on, until it is known to be done."""
        self._report: Report | None = None
        self._tickets: Tickets | None = None

    def late_report(self, tickets: Tickets) -> Report:
        self._report, self._tickets = self._report or Report(self._gpu, spoils=True), tickets
        return self._report

    def end(self, stream: Stream) -> None:
        self.done.record(stream)
        self._stream = stream.handle

    def precede(self, stream: Stream) -> None:
        if self._stream not in (None, stream.handle):
            stream.wait_for(self.done)

    def wait(self) -> None:
        if self._stream is not None:
            self.done.wait()
            self._stream = None

    def take_failure(self) -> HalfstepError | None:
        self.wait()
        ticket = self._report.take() if self._report else 0
        return self._tickets.error(ticket, _LATE) if ticket and self._tickets else None


class CudaQueue(CallQueue):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        with gpu:
            self.current, self.returned = Turn(gpu), Turn(gpu)

    def run(self, program: Any, inputs: Sequence[Any], out: Mapping[str, Any] | None) -> dict[str, Any]:
        return program.run_in(self, inputs, out)

    def wait(self) -> None:
        with self._gpu:
            self.current.take_failure()
            self.returned.wait()

    def accept(self) -> HalfstepError | None:
        with self._gpu:
            if failure := self.returned.take_failure():
                return failure
        self.current, self.returned = self.returned, self.current
        return None

    def settle(self) -> HalfstepError | None:
        with self._gpu:
            self.current.take_failure()
            return self.returned.take_failure()
