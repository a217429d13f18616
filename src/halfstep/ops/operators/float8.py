"""Q and DQ nodes in FP8. A device that lacks the type holds its values in FP16, which has them all."""

import ml_dtypes
import numpy as np

from halfstep.layers.expression import Expr, apply, cast, load, parameter
from halfstep.layers.tensor import F8, F16, F32, Tensor, constant
from halfstep.layers.value import Value
from halfstep.ops.builder import Builder, require

_GEMMS = ("Conv", "Gemm", "MatMul")


def quantized(b: Builder, scale: np.ndarray) -> Value:
    require(b.attribute("saturate", 1), "its FP8 values do not saturate")
    x, largest = b.input(0), float(ml_dtypes.finfo(b.dtype).max)
    real = cast(x.expression(), F32)
    is_exact = np.all(np.frexp(scale)[0] == 0.5)
    scaled = real * parameter(1 / scale) if is_exact else real / parameter(scale)
    clamped = apply("at_most", apply("at_least", scaled, -largest), largest)
    if x.tensor.value is not None:
        values = np.clip(x.decode(x.tensor.value).astype(F32) / scale, -largest, largest)
        return Value(constant(values.astype(b.dtype), x.tensor.name), b.dtype)
    stored = cast(clamped, b.dtype) if _is_native(b, b.dtype) else cast(_rounded(clamped, b.dtype), F16)
    return Value(b.compute(stored, x.shape), b.dtype)


def dequantized(b: Builder, scale: np.ndarray) -> Value:
    """Only GEMMs and convolutions take a float with a scale left to apply."""
    tensor = _held(b, b.input(0).tensor)
    readers = b.graph.consumers.get(b.node.outputs[0], ())
    if tensor.value is not None or (scale.ndim == 0 and all(node.op in _GEMMS for node in readers)):
        return Value(tensor, b.dtype, scale)
    return b.result(cast(load(tensor), F32) * parameter(scale))


def _is_native(b: Builder, dtype: np.dtype) -> bool:
    return b.abilities.fp8 and dtype == F8


def _held(b: Builder, tensor: Tensor) -> Tensor:
    require(not tensor.opaque, f"it works on {tensor.dtype}")
    if (weights := tensor.value) is None or _is_native(b, tensor.dtype):
        return tensor
    return constant(b.derived.get(F16, [weights], lambda: weights.astype(F16)), tensor.name)


def _rounded(x: Expr, dtype: np.dtype) -> Expr:
    """To FP8's values, ties to even, in plain arithmetic: adding a large number pushes the lower bits out."""
    facts = ml_dtypes.finfo(dtype)
    spread = x * (2.0**23 + 1)
    leading_bit = apply("abs", spread - spread * (1 - 2.0**-24))  # Rump's unit in the first place.
    large = apply("max", leading_bit, float(facts.smallest_normal)) * (1.5 * 2.0 ** (23 - facts.nmant))
    return (x + large) - large
