"""QuantizeLinear and DequantizeLinear in FP8 (E4M3)."""

import numpy as np

from halfstep.layers.expression import Expr, apply, cast, load, parameter
from halfstep.layers.tensor import F8, F16, F32, LARGEST_F8, Tensor, constant
from halfstep.layers.value import Value
from halfstep.ops.builder import Builder, require

_PRODUCTS = ("Conv", "Gemm", "MatMul")
_SMALLEST_NORMAL = 2.0**-6


def quantized(b: Builder, scale: np.ndarray) -> Value:
    require(b.attribute("saturate", 1), "its FP8 values do not saturate")
    x = b.input(0)
    real = cast(x.expression(), F32)
    is_exact = np.all(np.frexp(scale)[0] == 0.5)
    scaled = real * parameter(1 / scale) if is_exact else real / parameter(scale)
    clamped = apply("at_most", apply("at_least", scaled, -LARGEST_F8), LARGEST_F8)
    if x.tensor.value is not None:
        values = np.clip(x.decode(x.tensor.value).astype(F32) / scale, -LARGEST_F8, LARGEST_F8)
        return Value(constant(values.astype(F8), x.tensor.name), F8)
    stored = cast(clamped, F8) if b.abilities.fp8 else cast(_rounded(clamped), F16)
    return Value(b.compute(stored, x.shape), F8)


def dequantized(b: Builder, scale: np.ndarray) -> Value:
    """Only products take a float with a scale left to apply."""
    tensor = _held(b, b.input(0).tensor)
    readers = b.graph.consumers.get(b.node.outputs[0], ())
    if tensor.value is not None or (scale.ndim == 0 and all(node.op in _PRODUCTS for node in readers)):
        return Value(tensor, b.dtype, scale)
    return b.result(cast(load(tensor), F32) * parameter(scale))


def _held(b: Builder, tensor: Tensor) -> Tensor:
    require(not tensor.opaque, f"it works on {F8}")
    if (weights := tensor.value) is None or b.abilities.fp8:
        return tensor
    return constant(b.derived.get(F16, [weights], lambda: weights.astype(F16)), tensor.name)


def _rounded(x: Expr) -> Expr:
    """To FP8's values, ties to even, in plain arithmetic: adding a large number pushes the lower bits out."""
    spread = x * (2.0**23 + 1)
    leading_bit = apply("abs", spread - spread * (1 - 2.0**-24))  # Rump's unit in the first place.
    large = apply("max", leading_bit, _SMALLEST_NORMAL) * (1.5 * 2.0**20)
    return (x + large) - large
