"""What an ONNX tensor is lowered to."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from halfstep.layers.expression import Expr, cast, load, parameter
from halfstep.layers.tensor import BOOL, BYTES, F32, FLOATS, I8, I32, Tensor


@dataclass(eq=False)
class Value:
    """(tensor - zero_point) * scale, which ONNX sees as `dtype`.

    So a DQ or a widening Cast needs no layer: its readers take the narrow tensor. Only a constant has
    more than one scale or zero point, and those have its rank.
    """

    tensor: Tensor
    dtype: np.dtype
    scale: np.ndarray | None = None
    zero_point: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def is_plain(self) -> bool:
        return self.tensor.dtype == self.dtype and self.scale is None and self.zero_point is None

    @property
    def is_quantized(self) -> bool:
        return self.scale is not None and self.tensor.dtype in BYTES

    @property
    def is_uniform(self) -> bool:
        return all(part is None or part.ndim == 0 for part in (self.scale, self.zero_point))

    @property
    def zero(self) -> int:
        return 0 if self.zero_point is None else int(self.zero_point)

    @property
    def encoding(self) -> Hashable:
        """Equal for values in which the same stored bytes mean the same."""
        parts = (None if part is None else (part.shape, part.tobytes()) for part in (self.scale, self.zero_point))
        return self.tensor.dtype, self.dtype, *parts

    def over(self, tensor: Tensor) -> "Value":
        return Value(tensor, self.dtype, self.scale, self.zero_point)

    def transpose(self, axes: list[int]) -> "Value":
        parts = (x.transpose(axes) if x is not None and x.ndim else x for x in (self.scale, self.zero_point))
        return Value(self.tensor.transpose(axes), self.dtype, *parts)

    def reshape(self, shape: Sequence[int]) -> "Value":
        """Only for a uniform value."""
        return self.over(self.tensor.reshape(shape))

    def decode(self, stored: np.ndarray) -> np.ndarray:
        real = stored if self.zero_point is None else stored.astype(I32) - self.zero_point
        return (real if self.scale is None else real.astype(F32) * self.scale).astype(self.dtype, copy=False)

    def expression(self) -> Expr:
        """The value in the type that arithmetic on it uses."""
        if self.tensor.dtype == F32 and self.scale is None:
            return load(self.tensor)
        if self.tensor.dtype == self.dtype == BOOL and (mask := self.tensor.value) is not None and mask.size:
            return parameter(_without_repeats(mask), BOOL)
        wide = F32 if self.dtype in FLOATS else I32 if self.dtype in BYTES else self.dtype
        if self.tensor.value is not None and not self.is_plain:
            return parameter(self.decode(self.tensor.value), wide)
        stored, zero = load(self.tensor), self.zero
        if self.tensor.dtype == I8 and self.scale is not None:
            # Folding rounds the zero point into other constants, so it must not depend on how a backend stores bytes.
            stored, zero = cast(stored, I32) + 128, zero + 128
        real = cast(stored, wide)
        if zero:
            real = real - parameter(zero, wide)
        return real if self.scale is None else real * parameter(self.scale)


def _without_repeats(array: np.ndarray) -> np.ndarray:
    """Cut to size 1 along each axis on which nothing changes, so that what is computed from it is as small."""
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        array = first if not array.strides[axis] or (array == first).all() else array
    return array


def plain(tensor: Tensor) -> Value:
    return Value(tensor, tensor.dtype)
