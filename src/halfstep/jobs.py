"""Work that a cluster may share. Outside `shared_with()` it is a plain loop, and nothing is pickled."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Job(Generic[Item, Result]):
    name: str
    work: Callable[[Any], Result]
    """A function that can be pickled, and whose result follows from its argument alone."""
    argument: Callable[[Item], Any]
    trial: Callable[[Item], Any]
    """From the first item, a small argument on which a worker must give this process's arrays, bit for bit."""

    def results(self, items: Iterable[Item]) -> Iterator[tuple[Item, Result]]:
        """In the order of `items`, of which a cluster reads a bounded number ahead."""
        return (_runner.get() or Job.run_here)(self, items)

    def run_here(self, items: Iterable[Item]) -> Iterator[tuple[Item, Result]]:
        return ((item, self.work(self.argument(item))) for item in items)


Runner = Callable[[Job, Iterable[object]], Iterator[tuple[Any, Any]]]
_runner: ContextVar[Runner | None] = ContextVar("runner", default=None)


@contextmanager
def shared_with(runner: Runner) -> Iterator[None]:
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


def is_shared() -> bool:
    return _runner.get() is not None
