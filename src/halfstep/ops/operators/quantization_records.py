"""The records of the quantisation operators."""

from functools import partial

import numpy as np

from halfstep.ir.graph import Node
from halfstep.ops.op import BatchRule, Op
from halfstep.ops.operators.quantization import dequantize, quantize_dynamically, quantize_linear
from halfstep.ops.types import InvalidNodeError, MaybeShape, MisfitError, Shapes, Values


def _along(parameter: np.ndarray, x: np.ndarray, axis: int) -> np.ndarray:
    """A scale or zero point, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter.reshape([-1 if i == axis % x.ndim else 1 for i in range(x.ndim)])


def _compute_dequantize(
    x: np.ndarray, scale: np.ndarray, zero: np.ndarray | None = None, *, axis: int = 1, **others: int
) -> np.ndarray:
    if any(others.values()):
        raise NotImplementedError
    centred = x.astype(np.float32) - (0 if zero is None else _along(zero, x, axis).astype(np.float32))
    return (centred * _along(scale, x, axis).astype(np.float32)).astype(scale.dtype)


def _compute_quantize(
    x: np.ndarray, scale: np.ndarray, zero: np.ndarray | None = None, *, axis: int = 1, saturate: int = 1
) -> np.ndarray:
    zero = np.zeros((), np.uint8) if zero is None else zero
    if zero.dtype.kind not in "iu" or x.dtype != np.float32:
        raise NotImplementedError
    limits = np.iinfo(zero.dtype)
    steps = np.rint(x / _along(scale, x, axis)) + _along(zero, x, axis)
    return np.clip(steps, limits.min, limits.max).astype(zero.dtype)


def _quantization_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    parts = [tuple(size for size in shape if size != 1) for shape in shapes[1:] if shape and None not in shape]
    if any(0 in part for part in parts) and 0 not in shapes[0] and None not in shapes[0]:
        raise MisfitError("its scale or zero point is empty, and its input is not")
    if len(set(filter(None, parts))) > 1:
        raise InvalidNodeError("its zero points do not fit its scales")
    return result


_conversion = partial(Op, shape_rule=_quantization_shape, sized_by="shapes", batch_rule=BatchRule.SHOWN_BY_SHAPES)

OPS = [
    _conversion("DequantizeLinear", dequantize, _compute_dequantize),
    _conversion("QuantizeLinear", quantize_linear, _compute_quantize),
    Op("DynamicQuantizeLinear", quantize_dynamically, batch_rule=BatchRule.SHOWN_BY_SHAPES),
]
