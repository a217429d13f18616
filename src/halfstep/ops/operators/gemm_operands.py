"""Chooses the arithmetic of a convolution or matmul from how its two sides are stored."""

from dataclasses import dataclass

import numpy as np

from halfstep.layers.expression import Expr, cast, load, parameter
from halfstep.layers.tensor import BYTES, F8, F16, F32, I8, I32, Tensor, constant
from halfstep.layers.value import Value
from halfstep.ops.builder import Builder, require

_LONGEST_EXACT_SUM = 2**31 // (255 * 128)


@dataclass(frozen=True)
class Operands:
    """result = sum((x - zero_point) * (weights - weight_zero)) * scale. The last two have an entry for each output."""

    x: Tensor
    weights: Tensor
    zero_point: int = 0
    weight_zero: np.ndarray | None = None
    scale: np.ndarray | None = None

    @property
    def dtype(self) -> np.dtype:
        return I32 if self.x.dtype in BYTES else F32

    def scaled(self, sums: Expr, channel_shape: tuple[int, ...]) -> Expr:
        return sums if self.scale is None else cast(sums, F32) * parameter(self.scale.reshape(channel_shape))


def operands_of(b: Builder, x: Value, w: Value, output_axis: int) -> Operands:
    """In INT8 or FP8 where both sides are dequantised from it and each output has one scale. Otherwise in float."""
    output_axis %= len(w.shape)
    outputs = w.shape[output_axis]
    per_output = w.scale is not None and all(
        size == 1 or axis == output_axis for axis, size in enumerate(w.scale.shape)
    )
    is_int8 = x.is_quantized and w.is_quantized and w.tensor.size // outputs <= _LONGEST_EXACT_SUM
    is_fp8 = x.scale is not None and x.tensor.dtype == w.tensor.dtype in (F8, F16)
    if not (per_output and x.tensor.value is None and w.tensor.value is not None and (is_int8 or is_fp8)):
        return Operands(b.floats(x), b.floats(w))
    assert x.scale is not None and w.scale is not None
    scale = np.broadcast_to(x.scale.astype(np.float64) * w.scale.ravel(), outputs)
    if is_fp8:
        return Operands(x.tensor, w.tensor, scale=scale)
    return _on_bytes(b, x, w.tensor, np.zeros(()) if w.zero_point is None else w.zero_point, outputs, scale)


def integer_operands_of(b: Builder, output_axis: int, x_zero: np.ndarray | None) -> Operands:
    """For ConvInteger and MatMulInteger, whose zero points are inputs."""
    x, w = b.input(0), b.stored(b.input(1))
    require(w.value is not None and x.tensor.value is None, "it does not multiply an activation by constant weights")
    x_zero, w_zero = (np.zeros(()) if zero is None else zero for zero in (x_zero, b.constant_input(3)))
    require(x_zero.size == 1 and w_zero.ndim <= 1, "it has a zero point for each row")
    shifted = Value(x.tensor, x.dtype, zero_point=np.array(x.zero + int(x_zero.item())))
    return _on_bytes(b, shifted, w, w_zero, w.shape[output_axis], None)


def _on_bytes(b: Builder, x: Value, w: Tensor, w_zero: np.ndarray, outputs: int, scale: np.ndarray | None) -> Operands:
    tensor, zero_point = x.tensor, x.zero
    if tensor.dtype != b.byte_dtype:
        shift = b.shift_of(tensor.dtype)
        tensor, zero_point = b.compute(cast(cast(load(tensor), I32) + shift, b.byte_dtype), x.shape), zero_point + shift
    zeros = np.broadcast_to(w_zero.astype(I32).ravel(), outputs)
    if w.dtype != I8:
        unsigned = w.array
        w, zeros = constant(b.derived.get("signed", [unsigned], lambda: (unsigned ^ 128).view(I8)), w.name), zeros - 128
    return Operands(tensor, w, zero_point, zeros if zeros.any() else None, scale)
