"""Moves one call's arrays between the caller and the arena."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cuda.arena import Arena
from halfstep.backends.cuda.binding import Binding
from halfstep.backends.cuda.driver import Stream
from halfstep.backends.cuda.launch import round_up
from halfstep.backends.strided import Buffer, Strided

ALIGNMENT = 256
_KERNEL_ALIGNMENT = 16
_WORTH_BINDING = 256 << 10  # Copying a smaller input or output is quicker than pointing the kernels at it.


def nbytes_of(place: Strided) -> int:
    return math.prod(place.shape) * place.dtype.itemsize


class Ports(NamedTuple):
    """How a program's dense tensors reach the outside."""

    slots: Mapping[Strided, int]
    """Where each passes through pinned memory."""
    staging_bytes: int
    movable: frozenset[Buffer]
    """The inputs and outputs that kernels can use where the caller has them."""

    @staticmethod
    def of(ends: Sequence[Strided], in_segments: Sequence[Strided], fixed: Set[Buffer]) -> "Ports":
        slots, total = {}, 0
        for place in dict.fromkeys([*ends, *in_segments]):
            slots[place], total = total, total + round_up(nbytes_of(place), ALIGNMENT)
        buffers = [place.buffer for place in (*ends, *in_segments)]
        whole = (place.buffer for place in ends if nbytes_of(place) == place.buffer.nbytes >= _WORTH_BINDING)
        movable = frozenset(each for each in whole if each.data is None and buffers.count(each) == 1)
        return Ports(slots, total, movable - fixed)


class Transfers:
    def __init__(self, ports: Ports, arena: Arena, binding: Binding, stream: Stream) -> None:
        self._ports, self._arena, self._binding, self._stream = ports, arena, binding, stream
        self._lent: list[tuple[int, int]] = []
        self.uses_host = False
        """Whether pinned memory is in use, so that the call must wait for the card."""

    def bind(self, place: Strided, address: int | None) -> bool:
        """Let the kernels use the caller's memory in place, if they can. Otherwise they use the arena."""
        if place.buffer not in self._ports.movable:
            return False
        if address is not None:
            start, end = address, address + place.buffer.nbytes
            if address % _KERNEL_ALIGNMENT or any(start < last and first < end for first, last in self._lent):
                address = None
            else:
                self._lent.append((start, end))
        self._binding.move(place.buffer, address)
        return address is not None

    def copy_in(self, place: Strided, address: int) -> None:
        self._stream.copy(self._binding.address(place), address, nbytes_of(place))

    def copy_out(self, place: Strided, address: int) -> None:
        self._stream.copy(address, self._binding.address(place), nbytes_of(place))

    def upload(self, place: Strided, array: Any) -> None:
        staged = self._staged(place)
        staged[...] = array
        self.copy_in(place, staged.ctypes.data)

    def download(self, place: Strided) -> np.ndarray:
        """The array is filled once the stream has finished, and is good only until the call ends."""
        staged = self._staged(place)
        self.copy_out(place, staged.ctypes.data)
        return staged

    def _staged(self, place: Strided) -> np.ndarray:
        self.uses_host = True
        return self._arena.staging(self._ports.staging_bytes).view(self._ports.slots[place], place.shape, place.dtype)
