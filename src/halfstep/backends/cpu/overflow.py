"""Two ways for a kernel to notice that it has rounded a finite value to infinity in FP16.

The processor's overflow flag costs nothing, but FP32 arithmetic and idle lanes set it too. So it gives only a
suspicion: the layer then changes to kernels that look at each value, and the call is run again.

A program's kernels share one word. Each layer has an even rank, the first layer the highest, and a suspicion adds one.
The word keeps the highest that is reported.
"""

from functools import cache, reduce

import numpy as np
from llvmlite import ir

from halfstep.backends.cpu.codegen.code import Code, Pointer, Value, Variable
from halfstep.backends.cpu.isa import Isa
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.expression import Watch
from halfstep.layers.tensor import F32, I32
from halfstep.lowering.overflow import LEAST_OVERFLOW

WORD, BY_VALUES, BY_FLAG = "overflow", "overflow.rank", "overflow.suspect"
"""The names of a kernel's arguments: the word, and its layer's rank under one of the other two."""

_EXPONENT_STEP = 1 << 23
_LEAST_OVERFLOW_KEY = int(np.float32(LEAST_OVERFLOW).view(I32)) + _EXPONENT_STEP
_MXCSR_OVERFLOW = 1 << 3


class ValueWatch:
    """Keeps the largest finite value of a task in each lane, as its bits with one added to the exponent.

    Such keys are ordered as the values are, except that an infinity or a NaN wraps round and never counts.
    """

    def __init__(self, code: Code, word: Pointer, rank: Value) -> None:
        self._code, self._word, self._rank = code, word, rank
        self._largest = Variable(code.value(0, I32).spread(code.isa.lanes))

    def see(self, x: Value, watch: Watch, real: Value | None) -> None:
        """`real` marks the lanes that hold elements of the tensor."""
        lanes = self._code.isa.lanes
        x = real.choose(x, 0) if real and x.width else x
        x = x.padded(round_up(x.width, lanes)) if x.width else x.spread(lanes)
        keys = (x.intrinsic("fabs") if watch is Watch.BOTH_SIGNS else x).bits_as(I32) + _EXPONENT_STEP
        registers = [keys.lanes(range(start, start + lanes)) for start in range(0, keys.width, lanes)]
        self._largest.set(reduce(_larger, registers, self._largest.get()))

    def end_task(self) -> None:
        _report(self._largest.get().fold(_larger) >= _LEAST_OVERFLOW_KEY, self._word, self._rank)


class FlagWatch:
    """Clears the flag as a task starts, and reads it at the end."""

    def __init__(self, code: Code, word: Pointer, rank: Value) -> None:
        self._code, self._word, self._rank = code, word, rank
        self._status = code.stack(I32, 1)
        with code.when(self._is_set()):
            self._status.store(self._status.load() & ~_MXCSR_OVERFLOW)
            code.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), self._status)
        code.keep_order()

    def see(self, x: Value, watch: Watch, real: Value | None) -> None:
        """The conversion itself sets the flag."""

    def end_task(self) -> None:
        self._code.keep_order()
        _report(self._is_set(), self._word, self._rank + 1)

    def _is_set(self) -> Value:
        self._code.call("llvm.x86.sse.stmxcsr", ir.VoidType(), self._status)
        return (self._status.load() & _MXCSR_OVERFLOW).compare("!=", 0)


@cache
def has_overflow_flag(isa: Isa) -> bool:
    """Whether conversions to FP16 set it. Some emulators keep no flags, which NumPy's multiplication shows."""
    raised: list[str] = []
    with np.errstate(over="call", call=lambda kind, _: raised.append(kind)):
        np.square(np.full(1, 1e30, F32))
    return isa.has("f16c") and bool(raised)


def _report(condition: Value, word: Pointer, number: Value) -> None:
    with word.code.when(condition):
        word.code.builder.atomic_rmw("max", word.raw, number.raw, "monotonic")


def _larger(a: Value, b: Value) -> Value:
    return a.intrinsic("smax", b)
