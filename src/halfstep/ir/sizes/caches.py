"""Caches of functions that may be given terms. One term keeps its whole trace alive, and serves no other trace."""

from collections.abc import Callable
from functools import lru_cache
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_clears: list[Callable[[], None]] = []


def size_cache(maxsize: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """An `lru_cache` that `forget_terms` empties."""

    def cached(function: Callable[P, T]) -> Callable[P, T]:
        wrapper = lru_cache(maxsize)(function)
        _clears.append(wrapper.cache_clear)
        return wrapper  # type: ignore[return-value]

    return cached


def forget_terms() -> None:
    for clear in _clears:
        clear()
