"""What lowering computes from weights. Every input shape shares it, and so what a backend packs of it."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, cast

import numpy as np

from halfstep.ir.onnx.mapped import reading
from halfstep.layers.tensor import identity_of

T = TypeVar("T")


class Derived:
    """A cache that drops a result when one of its source arrays is freed, as those of one input shape soon are."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[object, list[weakref.ref]]] = {}

    def get(self, how: Hashable, sources: Sequence[np.ndarray], make: Callable[[], T]) -> T:
        key = how, *map(identity_of, sources)
        if (entry := self._entries.get(key)) is None:
            store = weakref.ref(self)

            def forget(_: object) -> None:
                if alive := store():
                    alive._entries.pop(key, None)

            with reading(sources):
                made = make()
            entry = self._entries[key] = made, [weakref.ref(_owner(source), forget) for source in sources]
        return cast(T, entry[0])


def _owner(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
