"""The tensors that pass between a library's steps, by number."""

from dataclasses import dataclass

import numpy as np

from halfstep.errors import ModelError

MOST_RANK = 8


@dataclass
class Slot:
    name: str
    dtype: np.dtype | None = None
    """None if no case has reached it."""
    rank: int = 0
    constant: np.ndarray | None = None


class Slots(list[Slot]):
    def add(self, name: str, constant: np.ndarray | None = None) -> int:
        self.append(Slot(name, constant=constant))
        return len(self) - 1

    def describe_like(self, number: int, source: int, more_axes: int = 0) -> None:
        self.describe(number, np.dtype(self[source].dtype), self[source].rank + more_axes)

    def describe(self, number: int, dtype: np.dtype, rank: int) -> None:
        slot = self[number]
        if slot.dtype is not None and (slot.dtype, slot.rank) != (dtype, rank):
            raise ModelError(f"Tensor {slot.name!r} changes its rank from call to call, which a C library cannot take.")
        if rank > MOST_RANK or dtype.hasobject:
            raise ModelError(f"A C library takes numbers on up to {MOST_RANK} axes, which {slot.name!r} is not.")
        slot.dtype, slot.rank = dtype, rank
