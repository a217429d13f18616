"""QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear."""

from functools import partial
from typing import Literal

import ml_dtypes
import numpy as np

from halfstep.ir.graph import Node
from halfstep.ir.quantization import FLOAT8
from halfstep.ir.tensors import numpy_type
from halfstep.layers.expression import Expr, apply, cast, load, parameter
from halfstep.layers.requantize import quantize
from halfstep.layers.tensor import BYTES, F8, F16, F32, I32, NATIVE_DTYPES, U8, Tensor, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require, require_type
from halfstep.ops.op import BatchRule, Op
from halfstep.ops.operators.normalization import reduced
from halfstep.ops.types import InvalidNodeError, MaybeShape, MisfitError, Shapes, Values

_MOST_CONCAT_LEVELS = 4  # How far a Q is pushed up into nested concatenations, whose pieces each gain an output.
_GEMMS = ("Conv", "Gemm", "MatMul")


def _scale_and_zero(b: Builder) -> tuple[np.ndarray, np.ndarray]:
    """Both as scalars, or both shaped to broadcast along the operator's axis."""
    require(not b.attribute("block_size"), "its scales are per block")
    scale, zero = np.asarray(b.constant_input(1), F32), b.constant_input(2)
    zero = np.zeros((), I32) if zero is None else zero.astype(I32)
    require(zero.size in (1, scale.size), "its zero points do not fit its scales")
    if scale.size == 1:
        return scale.reshape(()), zero.reshape(())
    shape, axis = [1] * len(b.shape), b.attribute("axis", 1)
    require(-len(shape) <= axis < len(shape) and scale.shape == (b.shape[axis],), "its scales do not fit its axis")
    shape[axis] = scale.size
    return scale.reshape(shape), np.broadcast_to(zero, scale.shape).reshape(shape)


def dequantize(b: Builder) -> Value:
    x = b.input(0)
    require_type(x.dtype, (*NATIVE_DTYPES, *FLOAT8))
    scale, zero = _scale_and_zero(b)
    if x.dtype in FLOAT8:
        return _dequantize_fp8(b, scale)
    if x.dtype in BYTES and (scale > 0 if scale.ndim == 0 else x.tensor.value is not None):
        zero = np.asarray(zero + x.zero, I32)
        return Value(x.tensor, b.dtype, scale, zero if zero.any() else None)
    return b.result((cast(x.expression(), F32) - parameter(zero)) * parameter(scale))


def quantize_linear(b: Builder) -> Value:
    require_type(b.dtype, (*BYTES, *FLOAT8))
    scale, zero = _scale_and_zero(b)
    require(np.all(np.isfinite(scale) & (scale > 0)), "a scale is not positive")
    if b.dtype in FLOAT8:
        return _quantize_fp8(b, scale)
    return _as_output(b, _quantized(b, b.input(0), scale, np.asarray(zero + b.shift_of(b.dtype))))


def quantize_dynamically(b: Builder) -> list[Value]:
    x = b.input(0)
    real, leading = x.expression(), tuple(range(len(x.shape) - 1))

    def extreme(op: Literal["min", "max"]) -> Expr:
        """Along rows first, which fuses into a norm."""
        rows = b.compute(reduced(b, op, real, x.shape, (len(leading),)[: len(x.shape)]))
        return apply(op, reduced(b, op, load(rows), (*x.shape[:-1], 1), leading), 0)

    low, high = extreme("min"), extreme("max")
    scale = b.compute(apply("where", apply("equal", low, high), 1, (high - low) / 255))
    zero = b.compute(apply("round", apply("at_most", apply("neg", low) / load(scale), 255)))
    scale, zero = scale.reshape(()), zero.reshape(())
    steps = Expr("quantize", (real / load(scale), load(zero) + b.shift_of(U8)), b.byte_dtype, real.shape)
    return [_as_output(b, b.compute(steps, x.shape)), plain(scale), plain(b.compute(cast(cast(load(zero), I32), U8)))]


def _as_output(b: Builder, stored: Tensor) -> Value:
    shift = b.shift_of(b.dtype)
    return Value(stored, b.dtype, zero_point=np.array(shift, I32) if shift else None)


def _quantized(b: Builder, x: Value, scale: np.ndarray, zero: np.ndarray, levels: int = _MOST_CONCAT_LEVELS) -> Tensor:
    tensor, finish = x.tensor, partial(quantize, scale=scale, zero_point=zero, dtype=b.byte_dtype)
    if tensor.value is not None:
        limits = np.iinfo(b.byte_dtype)
        steps = np.rint(x.decode(tensor.value).astype(F32) / scale) + zero
        return constant(np.clip(steps, limits.min, limits.max).astype(b.byte_dtype), tensor.name)
    if scale.ndim:
        return b.fuser.compute(cast(x.expression(), F32), x.shape, tensor.name, finish)
    if tensor.dtype == b.byte_dtype and x.scale == scale and x.zero == zero:
        return tensor
    if tensor.source and tensor.view and tensor.view.op != "slice":
        return _quantized(b, x.over(tensor.source), scale, zero, levels).viewed(tensor.view)

    def make() -> Tensor:
        if levels and (pieces := b.pieces_of(tensor)):
            axis, tensors = pieces
            return b.concat(
                [_quantized(b, b.origin_of(x.over(each)), scale, zero, levels - 1) for each in tensors], axis
            )
        return b.compute(cast(x.expression(), F32), x.shape, finish)

    return b.once((tensor, x.encoding, float(scale), int(zero)), make)


def _quantize_fp8(b: Builder, scale: np.ndarray) -> Value:
    """A device that lacks FP8 holds its values in FP16, which has them all."""
    require(b.attribute("saturate", 1), "its FP8 values do not saturate")
    x, largest = b.input(0), float(ml_dtypes.finfo(b.dtype).max)
    real = cast(x.expression(), F32)
    is_exact = np.all(np.frexp(scale)[0] == 0.5)
    scaled = real * parameter(1 / scale) if is_exact else real / parameter(scale)
    clamped = apply("at_most", apply("at_least", scaled, -largest), largest)
    if x.tensor.value is not None:
        values = np.clip(x.decode(x.tensor.value).astype(F32) / scale, -largest, largest)
        return Value(constant(values.astype(b.dtype), x.tensor.name), b.dtype)
    stored = cast(clamped, b.dtype) if _has_fp8(b, b.dtype) else cast(_rounded_to_fp8(clamped, b.dtype), F16)
    return Value(b.compute(stored, x.shape), b.dtype)


def _dequantize_fp8(b: Builder, scale: np.ndarray) -> Value:
    """Only GEMMs and convolutions take a float with a scale left to apply."""
    tensor = _held_fp8(b, b.input(0).tensor)
    readers = b.graph.consumers.get(b.node.outputs[0], ())
    if tensor.value is not None or (scale.ndim == 0 and all(node.op in _GEMMS for node in readers)):
        return Value(tensor, b.dtype, scale)
    return b.result(cast(load(tensor), F32) * parameter(scale))


def _has_fp8(b: Builder, dtype: np.dtype) -> bool:
    return b.abilities.fp8 and dtype == F8


def _held_fp8(b: Builder, tensor: Tensor) -> Tensor:
    require(not tensor.opaque, f"it works on {tensor.dtype}")
    if (weights := tensor.value) is None or _has_fp8(b, tensor.dtype):
        return tensor
    return constant(b.derived.get(F16, [weights], lambda: weights.astype(F16)), tensor.name)


def _rounded_to_fp8(x: Expr, dtype: np.dtype) -> Expr:
    """To FP8's values, ties to even, in plain arithmetic: adding a large number pushes the lower bits out."""
    facts = ml_dtypes.finfo(dtype)
    spread = x * (2.0**23 + 1)
    leading_bit = apply("abs", spread - spread * (1 - 2.0**-24))  # Rump's unit in the first place.
    large = apply("max", leading_bit, float(facts.smallest_normal)) * (1.5 * 2.0 ** (23 - facts.nmant))
    return (x + large) - large


def _along(parameter: np.ndarray, x: np.ndarray, axis: int, block_size: int = 0) -> np.ndarray:
    """A scale or zero point, shaped to broadcast against `x`."""
    if block_size and parameter.size > 1:
        if parameter.ndim != x.ndim or parameter.shape[axis] != -(-x.shape[axis] // block_size):
            raise NotImplementedError
        return np.take(parameter, np.arange(x.shape[axis]) // block_size, axis)
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter.reshape([-1 if i == axis % x.ndim else 1 for i in range(x.ndim)])


def _compute_dequantize(
    x: np.ndarray,
    scale: np.ndarray,
    zero: np.ndarray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    **others: int,
) -> np.ndarray:
    if any(others.values()):
        raise NotImplementedError
    centred = x.astype(np.float32) - (0 if zero is None else _along(zero.astype(np.float32), x, axis, block_size))
    return (centred * _along(scale.astype(np.float32), x, axis, block_size)).astype(scale.dtype)


def _compute_quantize(
    x: np.ndarray,
    scale: np.ndarray,
    zero: np.ndarray | None = None,
    *,
    axis: int = 1,
    saturate: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> np.ndarray:
    zero = np.zeros((), numpy_type(output_dtype) if output_dtype else np.uint8) if zero is None else zero
    is_nibble = zero.dtype in (ml_dtypes.int4, ml_dtypes.uint4)
    if not is_nibble and (zero.dtype.kind not in "iu" or x.dtype != np.float32):
        raise NotImplementedError
    limits = ml_dtypes.iinfo(zero.dtype)
    ratio = x.astype(np.float32) / _along(scale.astype(np.float32), x, axis, block_size)
    steps = np.rint(ratio) + _along(zero.astype(np.int8) if is_nibble else zero, x, axis, block_size)
    return np.clip(steps, int(limits.min), int(limits.max)).astype(zero.dtype)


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
