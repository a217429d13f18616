"""Packed weights. All the programs of an engine share them, and each lasts as long as a program uses it."""

import math
import weakref
from collections.abc import Callable, Hashable

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE
from halfstep.ir.graph import Shape
from halfstep.ir.onnx.mapped import reading
from halfstep.layers.tensor import identity_of

Allocator = Callable[[Shape, np.dtype], np.ndarray]

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 16 << 20


def aligned_bytes(count: int) -> np.ndarray:
    """Memory that starts on a huge page, and so can be backed by them. Pages that are never touched cost nothing."""
    block = np.empty(count + 2 * _HUGE_PAGE, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE
    return block[start : start + count]


class WeightStore:
    """Weights lie in the order of their layers, so a kernel that prefetches past its own warms the next layer's."""

    def __init__(self) -> None:
        self._packed: dict[Hashable, weakref.ref[np.ndarray]] = {}
        self._free = np.empty(0, np.uint8)

    def packed(self, source: np.ndarray, layout: Hashable, pack: Callable[[], np.ndarray]) -> np.ndarray:
        def copy(allocate: Allocator) -> np.ndarray:
            array = pack()
            stored = allocate(array.shape, array.dtype)
            stored[...] = array
            return stored

        return self.packed_in_place(source, layout, copy)

    def packed_in_place(
        self, source: np.ndarray, layout: Hashable, pack: Callable[[Allocator], np.ndarray]
    ) -> np.ndarray:
        """`pack` allocates its result once and fills it, so no copy of that size is ever held."""
        key = identity_of(source), layout
        known = self._packed.get(key)
        array = known() if known else None
        if array is None:
            with reading([source]):
                array = pack(self._allocate)
            # The callback keeps the source alive, so that its address cannot come to mean other weights.
            self._packed[key] = weakref.ref(array, lambda _, kept=source: self._packed.pop(key, None))  # type: ignore[misc]
        return array

    def start_afresh(self) -> None:
        """Keep what is packed next apart from what was packed so far, so that either can be freed alone."""
        self._free = np.empty(0, np.uint8)

    def _allocate(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        size = -(-nbytes // CACHE_LINE) * CACHE_LINE
        if size > len(self._free):
            self._free = aligned_bytes(max(size, _SLAB_BYTES))
        stored, self._free = self._free[:nbytes].view(dtype).reshape(shape), self._free[size:]
        return stored
