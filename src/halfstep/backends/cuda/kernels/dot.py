"""The arithmetic of a block product."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from halfstep.backends.cuda.formulas import converted
from halfstep.backends.cuda.launch import Machine
from halfstep.layers.tensor import BYTES, F32, I32, Tensor


class Dot(NamedTuple):
    """Both sides are multiplied as `dtype`. For float32, `method` is Triton's input precision."""

    dtype: np.dtype
    method: str
    is_overlapped: bool = False
    """Whether it is `intrinsics.overlapped_int8_dot`, whose running total only claims to be FP32."""
    flushed_every: int = 0
    """If not 0, a sum of FP8 products is added to a true FP32 total after so many terms."""

    @staticmethod
    def of(sides: Sequence[Tensor], machine: Machine) -> "Dot":
        """An FP32 engine uses no tensor cores. A narrower one keeps FP32's accuracy with three TF32 products."""
        dtypes = {side.dtype for side in sides}
        dtype = dtypes.pop() if len(dtypes) == 1 else F32
        return Dot(dtype, {"fp32": "ieee", "tf32": "tf32"}.get(machine.precision, "tf32x3") if dtype == F32 else "")

    @property
    def sum_dtype(self) -> np.dtype:
        return I32 if self.dtype in BYTES else F32

    @property
    def least_depth(self) -> int:
        return 32 if self.dtype.itemsize == 1 else 16

    def side(self, value: str, dtype: np.dtype) -> str:
        value = value if self.is_overlapped else converted(value, dtype, self.dtype)
        return f"hs.to_tf32({value})" if self.method == "tf32" else value

    def begun(self, sums: str) -> str:
        return f"{sums}.to(tl.float32, bitcast=True)" if self.is_overlapped else sums

    def ended(self, total: str) -> str:
        return f"{total}.to(tl.int32, bitcast=True)" if self.is_overlapped else total

    def product(self, a: str, b: str, total: str) -> str:
        """total + a @ b, of values that `side` gave."""
        if self.is_overlapped:
            return f"hs.overlapped_int8_dot({a}, {b}, {total})"
        if self.flushed_every:
            return f"tl.dot({a}, {b}, {total}, max_num_imprecise_acc={self.flushed_every})"
        if self.dtype in BYTES:
            return f"tl.dot({a}, {b}, {total}, out_dtype=tl.int32)"
        return f'tl.dot({a}, {b}, {total}, input_precision="{self.method or "ieee"}")'
