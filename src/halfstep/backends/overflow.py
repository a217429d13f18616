"""What a call does when a finite value is rounded to infinity in FP16."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_ignored = ContextVar("overflow_is_ignored", default=False)
is_overflow_ignored = _is_ignored.get


@contextmanager
def overflow_ignored() -> Iterator[None]:
    """This thread's calls go on with the infinity, as those on made-up inputs must. It is also a decorator."""
    token = _is_ignored.set(True)
    try:
        yield
    finally:
        _is_ignored.reset(token)
