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
    """Inside, every loop that shows progress stops with `OutOfTimeError` once the deadline has passed."""
    token = _deadline.set(min(deadline, _deadline.get()))
    try:
        yield
    finally:
        _deadline.reset(token)


def check_time() -> None:
    if time.monotonic() > _deadline.get():
        raise OutOfTimeError


def part_way(deadline: float, share: float) -> float:
    now = time.monotonic()
    return now + (deadline - now) * share
