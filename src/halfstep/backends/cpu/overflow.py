"""Notices, with no branch, that a kernel has rounded a finite value to infinity in FP16."""

from functools import reduce

import numpy as np

from halfstep.backends.cpu.code import Code, Pointer, Value, Variable
from halfstep.layers.expression import Watch
from halfstep.layers.overflow import LEAST_OVERFLOW
from halfstep.layers.tensor import F32, I32

_EXPONENT_STEP = 1 << 23
_LEAST_OVERFLOW_KEY = int(np.float32(LEAST_OVERFLOW).view(I32)) + _EXPONENT_STEP


class OverflowWatch:
    """Keeps the largest finite value of a task in each lane, as its bits with one added to the exponent.

    Such keys are ordered as the values are, except that an infinity or a NaN wraps round and never counts.
    """

    def __init__(self, code: Code) -> None:
        self._code = code
        self._largest = Variable(code.value(0, I32).spread(code.isa.lanes))

    def see(self, x: Value, watch: Watch, real: Value | None) -> None:
        """`real` marks the lanes that hold elements of the tensor."""
        assert x.dtype == F32
        lanes = self._code.isa.lanes
        x = real.choose(x, 0) if real and x.width else x
        x = x.padded(-(-x.width // lanes) * lanes) if x.width else x.spread(lanes)
        keys = (x.intrinsic("fabs") if watch is Watch.BOTH_SIGNS else x).bits_as(I32) + _EXPONENT_STEP
        registers = [keys.lanes(range(start, start + lanes)) for start in range(0, keys.width, lanes)]
        self._largest.set(reduce(_larger, registers, self._largest.get()))

    def report(self, word: Pointer, rank: Value) -> None:
        """At the end of the task. The word keeps the highest rank of all the layers that overflow."""
        with self._code.when(self._largest.get().fold(_larger) >= _LEAST_OVERFLOW_KEY):
            self._code.builder.atomic_rmw("max", word.raw, rank.raw, "monotonic")


def _larger(a: Value, b: Value) -> Value:
    return a.intrinsic("smax", b)
