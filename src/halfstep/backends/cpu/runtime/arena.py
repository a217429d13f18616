"""The memory of one call in progress, and a program's view of it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from halfstep.backends.cpu.weights import aligned_bytes
from halfstep.backends.strided import Buffer, Strided
from halfstep.errors import DeviceError


class Arena:
    """It grows to the largest program that it has served."""

    def __init__(self) -> None:
        self.memory = np.empty(0, np.uint8)
        self.address = 0
        self.bindings: dict[int, Binding] = {}
        """By the id of their program."""

    def reserve(self, size: int) -> None:
        if size > len(self.memory):
            self.bindings.clear()
            try:
                self.memory = aligned_bytes(max(size, len(self.memory) * 3 // 2))
            except MemoryError as error:
                message = f"These input shapes need {size / 2**30:.1f} GiB of working memory. Use a smaller batch."
                raise DeviceError(message) from error
            self.address = self.memory.ctypes.data


class Binding:
    """A program's words with one arena's addresses in them, and arrays over the tensors that Python touches."""

    def __init__(self, arena: Arena, words: np.ndarray, offsets: Mapping[Buffer, int]) -> None:
        self._memory, self._base, self._offsets = arena.memory, arena.address, offsets
        self.words, self.address = words, words.ctypes.data
        self.inputs: list[Any] = []
        self.outputs: dict[str, Any] = {}
        """Each is an array in the arena, or None where the tensor is not copied through it."""
        self.statuses: list[np.ndarray] = []
        self.overflow = np.zeros(1, np.int64).data
        """The word in which kernels report it. Python reaches a memoryview in a third of the time of an array."""
        self._views: dict[Strided, np.ndarray] = {}
        self._movable: dict[Buffer, tuple[np.ndarray, np.ndarray]] = {}

    def view(self, place: Strided) -> np.ndarray:
        """`place` is dense."""
        if place not in self._views:
            buffer = place.buffer
            if buffer.data is None:
                start = self._offsets[buffer]
                whole = self._memory[start : start + buffer.nbytes].view(buffer.dtype)
            else:
                whole = buffer.data.reshape(-1)
            self._views[place] = whole[place.offset : place.offset + math.prod(place.shape)].reshape(place.shape)
        return self._views[place]

    def make_movable(self, buffer: Buffer, mentions: list[int]) -> None:
        self._movable[buffer] = np.array(mentions, np.intp), self.words[mentions] - self._base - self._offsets[buffer]

    def move(self, buffer: Buffer, array: np.ndarray) -> None:
        """Point the kernels at the caller's array."""
        mentions, offsets = self._movable[buffer]
        self.words[mentions] = offsets + array.ctypes.data
