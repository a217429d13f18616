"""The arithmetic of a block's dot product, in GEMMs and attention."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from halfstep.backends.cuda.launch import Machine, power_of_two
from halfstep.backends.cuda.values import InputPrecision, Value, call
from halfstep.layers.tensor import BYTES, F32, I32, Tensor

_IN_ENGINES = {"fp32": InputPrecision.IEEE, "tf32": InputPrecision.TF32}


class Dot(NamedTuple):
    """Both sides are multiplied as `dtype`."""

    dtype: np.dtype
    fp32_precision: InputPrecision | None
    """None unless the sides are FP32."""
    is_overlapped: bool = False
    """Whether the dot is `intrinsics.overlapped_int8_dot`, whose running total only claims to be FP32."""
    flushed_every: int = 0
    """If not 0, a sum of FP8 products is added to a true FP32 total after so many terms."""

    @staticmethod
    def of(sides: Sequence[Tensor], machine: Machine) -> "Dot":
        """An FP32 engine uses no tensor cores. A narrower one keeps FP32's accuracy with three TF32 products."""
        dtypes = {side.dtype for side in sides}
        dtype = dtypes.pop() if len(dtypes) == 1 else F32
        return Dot(dtype, _IN_ENGINES.get(machine.precision, InputPrecision.TF32X3) if dtype == F32 else None)

    @property
    def sum_dtype(self) -> np.dtype:
        return I32 if self.dtype in BYTES else F32

    @property
    def least_depth(self) -> int:
        return 32 if self.dtype.itemsize == 1 else 16

    def depth_holding(self, count: int) -> int:
        """The least depth of a block that has room for so many terms."""
        return max(power_of_two(count), self.least_depth)

    def side(self, value: Value) -> Value:
        value = value if self.is_overlapped else value.converted(self.dtype)
        return call("hs.to_tf32", value) if self.fp32_precision is InputPrecision.TF32 else value

    def begun(self, sums: Value) -> Value:
        return sums.bits_as(F32) if self.is_overlapped else sums

    def ended(self, total: Value) -> Value:
        return total.bits_as(I32) if self.is_overlapped else total

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        """a @ b + total, of values that `side` gave."""
        if self.is_overlapped:
            return call("hs.overlapped_int8_dot", a, b, total, returns=F32)
        if self.flushed_every:
            return call("tl.dot", a, b, total, max_num_imprecise_acc=self.flushed_every, returns=F32)
        if self.dtype in BYTES:
            return call("tl.dot", a, b, total, out_dtype=I32, returns=I32)
        return call("tl.dot", a, b, total, input_precision=self.fp32_precision or InputPrecision.IEEE, returns=F32)
