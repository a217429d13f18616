"""Lets long work be abandoned at a set time. Deadlines are on the clock of `time.monotonic`."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline = ContextVar("deadline", default=math.inf)


class OutOfTimeError(Exception):
    """The work's share of the time is spent."""


@contextmanager
def until(deadline: float) -> Iterator[None]:
    """The deadline for each `check_time` inside, and so for the tuning, timing and scoring that call it."""
    token = _deadline.set(min(deadline, _deadline.get()))
    try:
        yield
    finally:
        _deadline.reset(token)


def check_time(deadline: float = math.inf) -> None:
    """Marks a place where work may stop: it raises once `deadline`, or that of an enclosing `until`, has passed."""
    if time.monotonic() > min(deadline, _deadline.get()):
        raise OutOfTimeError


def part_way(deadline: float, share: float) -> float:
    now = time.monotonic()
    return now + (deadline - now) * share
