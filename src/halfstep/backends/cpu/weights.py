"""Lays packed weights out in slabs of huge pages."""

import math
from collections.abc import Callable, Hashable

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE
from halfstep.backends.memory import WeightStore
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import round_up

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 16 << 20
_UNSUITED = np.empty(0)  # It never dies, so the store remembers the verdict.

Allocator = Callable[[Shape, np.dtype], np.ndarray]


def aligned_bytes(count: int) -> np.ndarray:
    """Memory that starts on a huge page, and so can be backed by them. Pages that are never touched cost nothing."""
    block = np.empty(count + 2 * _HUGE_PAGE, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE
    return block[start : start + count]


class CpuWeights(WeightStore[np.ndarray]):
    """Weights lie in the order of their layers, so a kernel that prefetches past its own warms the next layer's."""

    def __init__(self) -> None:
        super().__init__()
        self._free = np.empty(0, np.uint8)

    def packed(self, source: np.ndarray, layout: Hashable, pack: Callable[[], np.ndarray]) -> np.ndarray:
        """`pack`'s result, copied into a slab. To avoid the copy, give `hold` a function that calls `allocate`."""

        def copy() -> np.ndarray:
            array = pack()
            stored = self.allocate(array.shape, array.dtype)
            stored[...] = array
            return stored

        return self.hold(source, layout, copy)

    def hold_if_suited(
        self, source: np.ndarray, layout: Hashable, pack: Callable[[], np.ndarray | None]
    ) -> np.ndarray | None:
        """`pack` gives None for weights that do not suit its kernel. What it allocated is then free again."""

        def attempt() -> np.ndarray:
            free = self._free
            if (packed := pack()) is not None:
                return packed
            self._free = free
            return _UNSUITED

        held = self.hold(source, layout, attempt)
        return None if held is _UNSUITED else held

    def start_afresh(self) -> None:
        """Keep what is packed next apart from what was packed so far, so that either can be freed alone."""
        self._free = np.empty(0, np.uint8)

    def allocate(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        size = round_up(nbytes, CACHE_LINE)
        if size > len(self._free):
            self._free = aligned_bytes(max(size, _SLAB_BYTES))
        stored, self._free = self._free[:nbytes].view(dtype).reshape(shape), self._free[size:]
        return stored
