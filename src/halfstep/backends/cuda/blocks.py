"""A context's state in the GPU's memory, with no need of PyTorch."""

import math
from collections import deque
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from halfstep.backends.cuda.driver import Event, Gpu, Memory, Rows, Stream
from halfstep.backends.strided import SLACK, Strided, allocate, merged_axes
from halfstep.errors import DeviceError
from halfstep.ir.graph import Shape
from halfstep.ir.lazy import cached_property
from halfstep.ir.sizes.arithmetic import round_up

_MOST_IDLE, _LARGEST_IDLE = 4, 1 << 28
_LONGEST_PITCH = 2**31 - 1


class BlockPool:
    """Keeps a little of the memory that blocks have left, as the driver is slow to allocate and waits to free."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.idle: deque[tuple[Memory, Event | None]] = deque(maxlen=_MOST_IDLE)

    @cached_property
    def stream(self) -> Stream:
        return Stream(self.gpu)

    def empty(self, shape: Shape, dtype: np.dtype) -> "GpuBlock":
        place = _dense(shape, dtype)
        needed = place.nbytes + SLACK
        nbytes = round_up(needed, 1 << max(needed.bit_length() - 4, 8))  # So that state which grows finds its size.
        with self.gpu:
            return GpuBlock(Lease(self, self._reused(nbytes) or self._allocated(nbytes)), place)

    def _reused(self, nbytes: int) -> Memory | None:
        with suppress(IndexError):
            for _ in range(len(self.idle)):
                memory, last_use = idle = self.idle.popleft()
                if memory.nbytes == nbytes:
                    if last_use:
                        last_use.wait()
                    return memory
                self.idle.append(idle)
        return None

    def _allocated(self, nbytes: int) -> Memory:
        with suppress(DeviceError):
            return Memory(self.gpu, nbytes)
        self.idle.clear()
        return Memory(self.gpu, nbytes)


class Lease:
    """Memory that goes back to its pool when no block or view refers to it."""

    def __init__(self, pool: BlockPool, memory: Memory) -> None:
        self.pool, self.memory = pool, memory
        self.last_use: Event | None = None

    def __del__(self) -> None:
        if self.memory.nbytes <= _LARGEST_IDLE:
            self.pool.idle.append((self.memory, self.last_use))


class GpuBlock:
    """It is indexed with slices. A copy to it or from it is done when that returns, and waits for no call."""

    def __init__(self, lease: Lease, place: Strided) -> None:
        self.lease, self._place, self.shape, self.dtype = lease, place, place.shape, place.dtype
        self.address = lease.memory.address + place.offset * place.dtype.itemsize

    def __getitem__(self, index: tuple[slice, ...]) -> "GpuBlock":
        spans = [range(size)[part] for size, part in zip(self.shape, index, strict=True)]
        return GpuBlock(self.lease, self._place.sliced(spans))

    def __setitem__(self, index: tuple[slice, ...], value: "GpuBlock | np.ndarray") -> None:
        target = self[index]
        assert (target.shape, target.dtype) == (value.shape, value.dtype)
        self._copy(target, value if isinstance(value, GpuBlock) else np.ascontiguousarray(value))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        self._copy(array := np.empty(self.shape, self.dtype), self)
        return array

    def _copy(self, *sides: "GpuBlock | np.ndarray") -> None:
        """The driver takes rows that are evenly spaced, so the longest outer axis goes to it and the others loop."""
        shape, itemsize, pool = sides[0].shape, self.dtype.itemsize, self.lease.pool
        if not math.prod(shape):
            return
        starts = [side.address if isinstance(side, GpuBlock) else side.ctypes.data for side in sides]
        places = [side._place if isinstance(side, GpuBlock) else _dense(shape, self.dtype) for side in sides]
        loops = merged_axes((*shape, itemsize), [(*(n * itemsize for n in at.strides), 1) for at in places])
        width = loops.pop()[0] if loops and loops[-1][1] == (1, 1) else 1
        rows = max((each for each in loops if max(each[1]) <= _LONGEST_PITCH), default=(1, (width, width)))
        loops = [each for each in loops if each is not rows]
        with pool.gpu:
            for index in product(*(range(count) for count, _ in loops)):
                offsets = (sum(at * steps[n] for at, (_, steps) in zip(index, loops, strict=True)) for n in (0, 1))
                target, source = (
                    Rows(start + offset, pitch, isinstance(side, GpuBlock))
                    for side, start, offset, pitch in zip(sides, starts, offsets, rows[1], strict=True)
                )
                pool.stream.copy_rows(target, source, width, rows[0])
            pool.stream.finish()


def _dense(shape: Shape, dtype: np.dtype) -> Strided:
    return allocate(shape, dtype, tuple(range(len(shape))))
