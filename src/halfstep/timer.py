"""Times rivals in interleaved rounds, so that a machine's drift falls on all of them alike."""

import gc
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from halfstep import progress
from halfstep.deadline import check_time

Call = Callable[[], object]
Clock = Callable[[], float]

_TURN_S = 0.002
"""A rival's share of a round: short enough for the machine to stand still, long enough to warm the caches again."""
_MAX_CALLS_PER_TURN = 200
_MAX_ROUNDS = 2000
_MAX_WARMUP_CALLS = 1000


@dataclass
class Timing:
    """One rival's times, in seconds. A call must return only when its work is done."""

    warmup: list[float]
    rounds: list[list[float]] = field(default_factory=list)

    @property
    def round_medians(self) -> list[float]:
        return [statistics.median(turn) for turn in self.rounds]

    @property
    def median(self) -> float:
        return statistics.median(self.round_medians)


def time_interleaved(
    calls: Sequence[Call],
    *,
    seconds: float = 1.0,
    min_rounds: int = 30,
    rounds: int | None = None,
    clock: Clock = time.perf_counter,
) -> list[Timing]:
    """Warm every call up, then give each a turn in every round, in rotating order.

    Unless `rounds` is given there are as many as fit in `seconds`, and at least `min_rounds`. The count is fixed
    before the first round: stopping when the result looks good would bias an interval.
    """
    with collector_paused():
        timings = [Timing(_warm_up(call, seconds / 10 / len(calls), clock)) for call in calls]
        latencies = [max(statistics.median(timing.warmup[1:]), 1e-9) for timing in timings]
        counts = [min(math.ceil(_TURN_S / latency), _MAX_CALLS_PER_TURN) for latency in latencies]
        if rounds is None:
            round_s = sum(count * latency for count, latency in zip(counts, latencies, strict=True))
            rounds = max(min_rounds, min(int(seconds / round_s), _MAX_ROUNDS))
            rounds += -rounds % len(calls)
        for rival in turns(rounds, len(calls)):
            check_time()
            timings[rival].rounds.append([_time(calls[rival], clock) for _ in range(counts[rival])])
    return timings


def turns(rounds: int, rivals: int) -> Iterator[int]:
    """Whose turn it is. Each round starts one rival later, so that none is always first."""
    for index in progress.track(range(rounds), "Timing"):
        yield from ((index + place) % rivals for place in range(rivals))


def _warm_up(call: Call, seconds: float, clock: Clock) -> list[float]:
    """The first call may compile or allocate, so it does not count towards `seconds`."""
    times = [_time(call, clock) for _ in range(2)]
    end = clock() + seconds - times[1]
    while clock() < end and len(times) < _MAX_WARMUP_CALLS:
        times.append(_time(call, clock))
    return times


def _time(call: Call, clock: Clock) -> float:
    start = clock()
    call()
    return clock() - start


_pauses: list[None] = []


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector. Only the thread that paused it resumes it, or two could leave it off for ever."""
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        del _pauses[-1:]


def _resume_collector() -> None:
    """The thread that paused the garbage collector does not exist in a forked child."""
    if _pauses:
        _pauses.clear()
        gc.freeze()  # The pause may be what keeps the child from collecting its parent's garbage.
        gc.enable()


os.register_at_fork(after_in_child=_resume_collector)
