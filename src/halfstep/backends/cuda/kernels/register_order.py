"""Orders of a tile's rows and columns in which a GEMM's results pass straight from registers to memory.

A tensor core leaves each thread pairs of columns, which is too few for a wide store, so Triton would move the tile
through shared memory. Weights are instead packed with their columns in an order that makes a thread's pairs
neighbours. Results are the same on any GPU, and only their speed depends on Hopper's layout of registers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from halfstep.backends.cuda.launch import common_factor
from halfstep.backends.cuda.values import DOWN, Value, arange, call
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.terms import same

_THREADS_IN_A_ROW = 4
_WIDEST_ACCESS = 16
_SHORTEST_RUN = 4


class RegisterOrder(NamedTuple):
    run: int
    """The neighbouring columns that a thread holds."""
    warps: int

    @staticmethod
    def of(places: Sequence[Strided], rows: int, columns: int, warps: int) -> "RegisterOrder | None":
        """For a tile of the places that an epilogue reads and writes, whose columns are their last axis."""
        whole = [each for each in places if each.buffer.data is None and not same(each.strides[-1], 0)]
        sizes = (size for each in whole for size in (each.offset, *each.strides[:-1], each.shape[-1]))
        widest = max(each.dtype.itemsize for each in whole) if whole else _WIDEST_ACCESS
        run = common_factor(_WIDEST_ACCESS // widest, columns // _THREADS_IN_A_ROW, *sizes)
        return RegisterOrder(run, warps) if run >= _SHORTEST_RUN and rows >= 16 * warps >= 64 else None

    @property
    def width(self) -> int:
        """The columns that the epilogue takes at a time."""
        return self.run * _THREADS_IN_A_ROW

    def rows(self, count: int) -> Value:
        """The row of the tile that each row of a piece is."""
        at, warps = arange(count), self.warps
        return (at // (16 * warps) * (16 * warps) + at // 8 % warps * 16 + at // (8 * warps) % 2 * 8 + at % 8)[DOWN]

    def in_memory_order(self, sums: Value) -> Value:
        return call("hs.in_memory_order", sums, self.run, self.warps)

    def as_left_side(self, results: Value) -> Value:
        """A piece as the next GEMM multiplies it, whose weights have their depth in the order `packing(its type)`."""
        return call("hs.in_operand_order", results, self.run, self.warps, _word(results.dtype))

    def packing(self, count: int, left_side: np.dtype | None = None) -> np.ndarray:
        """The column that lies at each place of a tile of sums, or of a left side. `count` is a multiple of `width`."""
        group = 2 if left_side is None else _word(left_side)
        return np.arange(count).reshape(-1, _THREADS_IN_A_ROW, self.run // group, group).swapaxes(1, 2).ravel()


def _word(dtype: np.dtype) -> int:
    return 4 // dtype.itemsize
