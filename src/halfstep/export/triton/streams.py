"""A context for each of Triton's sequences."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from halfstep.errors import UsageError
from halfstep.ir.graph import Feed
from halfstep.runtime.state.context import Context


class Turn(NamedTuple):
    """A request's place in its sequence."""

    sequence: int | str
    starts: bool
    ends: bool


class Streams:
    """Triton does not say when it gives a sequence up, so a context is dropped after `patience_s` without a request."""

    def __init__(
        self, new_context: Callable[[], Context], patience_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._new_context, self._patience_s, self._clock = new_context, patience_s, clock
        self._open: OrderedDict[int | str, tuple[Context, float]] = OrderedDict()
        """With the time of each one's last request, the oldest first."""

    def __len__(self) -> int:
        return len(self._open)

    def run(self, turn: Turn, feed: Feed) -> Feed:
        """A request that fails leaves the state as it was, but still starts or ends its sequence."""
        held = self._open.pop(turn.sequence, None)
        while self._open and self._clock() - next(iter(self._open.values()))[1] > self._patience_s:
            self._open.popitem(last=False)
        if turn.starts:
            context = self._new_context()
        elif held:
            context = held[0]
        else:
            raise UsageError(f"Sequence {turn.sequence!r} has no state here. Send it again from its start.")
        try:
            # The feed lies in the request's memory, which the state must outlive.
            return context.run({name: np.array(value) for name, value in feed.items()})
        finally:
            if not turn.ends:
                self._open[turn.sequence] = context, self._clock()
