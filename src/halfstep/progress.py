"""Progress on standard error. Nothing is shown, and rich is not imported, outside `shown()`."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
_Advance = Callable[[int], None]

_LOG_EVERY_S = 10.0


class _Bars:
    """Live bars for a terminal. They vanish when their work ends."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._bars = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,  # Drawing takes the GIL, perhaps from a call that is being timed.
            redirect_stdout=False,
        )

    @contextmanager
    def task(self, description: str, total: int | None) -> Iterator[_Advance]:
        self._bars.start()
        task = self._bars.add_task(description, total=total)
        try:
            yield partial(self._bars.advance, task)
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks:
                self.close()

    def close(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()


class _Log:
    """An occasional plain line for a pipe or a file, so that short work prints nothing."""

    def __init__(self) -> None:
        self._printed_at: float | None = None

    @contextmanager
    def task(self, description: str, total: int | None) -> Iterator[_Advance]:
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            now = time.monotonic()
            self._printed_at = self._printed_at or now
            if now - self._printed_at >= _LOG_EVERY_S:
                self._printed_at = now
                count = f": {done:,} of {total:,}" if total and done else ""
                with suppress(OSError):
                    print(description + count, file=sys.stderr, flush=True)

        advance(0)
        yield advance

    def close(self) -> None:
        """A log has nothing to take down."""


_display: ContextVar[_Bars | _Log | None] = ContextVar("display", default=None)


@contextmanager
def shown() -> Iterator[None]:
    display = _Bars() if sys.stderr and sys.stderr.isatty() else _Log()
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
        display.close()


def track(
    items: Iterable[Item], description: str, total: int | None = None, size: Callable[[Item], int] = lambda _: 1
) -> Iterator[Item]:
    """Yield `items`, counting the `size` of each as done when the next is asked for."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    with step(description, total) as advance:
        for item in items:
            yield item
            advance(size(item))


def step(description: str, total: int | None = None) -> AbstractContextManager[_Advance]:
    """Show that work is going on. Without a `total`, its length is unknown."""
    display = _display.get()
    return display.task(printable(description), total) if display else nullcontext(lambda _: None)


def note(text: str) -> None:
    """A line that stays, for what the user should know before long work begins."""
    if _display.get():
        with suppress(OSError):
            print(f"Note: {printable(text)}", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot drive the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
