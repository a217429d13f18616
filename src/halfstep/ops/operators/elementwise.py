"""Elementwise operators, as formulas."""

import itertools
import math
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial, reduce
from typing import TypeVar

import numpy as np

from halfstep.ir.graph import Node, Shape
from halfstep.ir.sizes.terms import broadcast_shapes
from halfstep.ir.tensors import numpy_type
from halfstep.layers.expression import Expr, apply, cast, literal, load, parameter
from halfstep.layers.kinds import Segment
from halfstep.layers.tensor import BOOL, BYTES, F32, FLOATS, NATIVE_DTYPES
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require, require_type
from halfstep.ops.op import ALL_INPUTS, BatchRule, NumPyFunction, Op, Role, Translator, in_fp32
from halfstep.ops.operators.division import check_divisor, checked_divisor, divide, modulo
from halfstep.ops.operators.rotation import rotation
from halfstep.ops.types import InvalidNodeError, MaybeShape, MisfitError, Shapes, Sizing, Values, differ

T = TypeVar("T")

_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
_NUMPY_FLOATS = ("float16", "bfloat16", "float32", "float64")
_SHAPED_AS_THE_FIRST = ("CastLike", "Clip", "Dropout")
_MOST_TERMS = 16  # A Sum, Mean, Max or Min of more is taken in parts.


def _step(op: str) -> Callable[..., Expr]:
    return partial(apply, op)


exp, log, tanh, erf, sigmoid, sqrt = map(_step, ("exp", "log", "tanh", "erf", "sigmoid", "sqrt"))
less, where, at_least, at_most = map(_step, ("less", "where", "at_least", "at_most"))


def hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return at_most(at_least(x * alpha + beta, 0), 1)


def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z).
        slope = 2 * math.sqrt(2 / math.pi)
        return x * sigmoid(x * (x * x * (0.044715 * slope) + slope))
    return x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


def softplus(x: Expr) -> Expr:
    small = exp(apply("neg", apply("abs", x)))
    return at_least(x, 0) + where(less(small, 1e-2), small * (small * (small * (1 / 3) - 0.5) + 1), log(small + 1))


def tanh_of_softplus(x: Expr) -> Expr:
    """Mish's gate, with one exponential. Past 20 it is 1 in FP32."""
    power = exp(at_most(x, 20))
    excess = power * (power + 2)
    return excess / (excess + 2)


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    series = x * (x * (x * (1 / 6) + 0.5) + 1)  # exp(x) - 1 cancels near zero.
    return where(less(x, 0), where(less(x, -1e-2), exp(x) - 1, series) * alpha, x)


def leaky_relu(x: Expr, alpha: Expr | float = 0.01) -> Expr:
    return where(less(x, 0), x * alpha, x)


def sign(x: Expr) -> Expr:
    return where(less(0, x), 1, where(less(x, 0), -1, x))


def is_inf(x: Expr, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    below = apply("equal", x, -math.inf) if detect_negative else literal(False, BOOL)
    above = apply("equal", x, math.inf) if detect_positive else literal(False, BOOL)
    return apply("or", below, above)


def _translate(formula: Callable[..., Expr], dtypes: Container[np.dtype] | None, b: Builder) -> Value:
    inputs = [b.value(name) for name in b.node.inputs]
    if dtypes:
        require_type(inputs[0].dtype, dtypes)
    if b.node.op == "Add" and (rotated := rotation(b)):
        return rotated
    terms = [_compact(value.expression()) for value in inputs]
    if b.node.op in ("Div", "Mod") and b.dtype.kind in "iu":
        terms[1] = _compact(checked_divisor(b))
    while len(terms) > _MOST_TERMS:
        terms[:_MOST_TERMS] = [load(b.compute(formula(*terms[:_MOST_TERMS])))]
    result = formula(*terms, **b.node.attributes)
    return b.result(result / len(inputs) if b.node.op == "Mean" else result)


def _compact(x: Expr) -> Expr:
    """A constant that is the same everywhere, as exporters leave for a mask that hides nothing, becomes one value.

    One by channel stays, as its axes keep the result in the layout that a convolution reads.
    """
    known = x.constant
    if known is None or known.ndim < 2 or known.shape[-1] < 2 or not known.size or known.flat[0] != known.flat[-1]:
        return x
    bits = known.view(f"u{known.itemsize}")  # The two zeros differ.
    return parameter(known.flat[0], x.dtype) if (bits == bits.flat[0]).all() else x


def hyperbolic_tangent(b: Builder) -> Value:
    before = b.graph.producers.get(b.node.inputs[0])
    host = b.fuser.producers.get(b.input(0).tensor.root)
    is_native = host is not None and not isinstance(host.core, Segment)
    if before and (before.op, before.domain) == ("Softplus", "") and is_native and before.inputs[0] in b.values:
        return b.result(tanh_of_softplus(b.value(before.inputs[0]).expression()))
    return _translate(tanh, FLOATS, b)


def clip(b: Builder) -> Value:
    x = b.input(0).expression()
    for position, clamp in ((1, at_least), (2, at_most)):
        if b.has_input(position):
            require(b.input(position).tensor.size == 1, "a bound is not a single number")
            x = clamp(x, b.uniform(b.input(position)).reshape(()).expression())
    return b.result(x)


def power(b: Builder) -> Value:
    require_type(b.dtype, FLOATS)
    x, exponent = b.input(0).expression(), cast(b.input(1).expression(), F32)
    known = exponent.constant
    simple = {1: x, 2: x * x, 3: x * x * x, 0.5: sqrt(x), -1: literal(1) / x, -0.5: literal(1) / sqrt(x)}
    shortcut = simple.get(known.item()) if known is not None and known.size == 1 else None
    return b.result(shortcut or apply("pow", x, exponent))


def convert(b: Builder) -> Value:
    x = b.input(0)
    require_type(x.dtype, NATIVE_DTYPES)
    if x.dtype == b.dtype or (x.dtype in FLOATS and b.dtype in (F32, x.tensor.dtype)):
        return Value(x.tensor, b.dtype, x.scale, x.zero_point)
    require(x.dtype not in FLOATS or b.dtype not in BYTES, "it casts floats to bytes")
    if x.dtype in FLOATS and b.dtype in FLOATS and (pieces := b.pieces_of(x.tensor)):
        axis, tensors = pieces
        return Value(b.concat([b.stored(x.over(piece), b.dtype, b.watch) for piece in tensors], axis), b.dtype)
    wide = x.expression()
    return plain(b.compute(cast(cast(wide, F32) if b.dtype in FLOATS else wide, b.dtype, watch=b.watch), b.shape))


def _compute_cast(x: np.ndarray, to: int, **_: object) -> np.ndarray:
    dtype = numpy_type(to)
    if not all(side.kind in "iub" or side.type.__name__ in _NUMPY_FLOATS for side in (x.dtype, dtype)):
        raise NotImplementedError
    return x.astype(dtype, copy=False)


def _compute_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    check_divisor(b)
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _compute_modulo(a: np.ndarray, b: np.ndarray, fmod: int = 0) -> np.ndarray:
    check_divisor(b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


def _compute_clip(x: np.ndarray, low: np.ndarray | None = None, high: np.ndarray | None = None) -> np.ndarray:
    x = x if low is None else np.maximum(x, low.reshape(()))
    return x if high is None else np.minimum(x, high.reshape(()))


def _clip_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    if any(differ(size, 1) for bound in shapes[1:] for size in bound or ()):
        raise InvalidNodeError("its bounds must be single numbers")
    return result


def _prelu_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    """Runtimes broadcast both ways."""
    if shapes[1] is None:
        return result
    pairs = list(itertools.zip_longest(shapes[0][::-1], shapes[1][::-1], fillvalue=1))[::-1]
    if any(1 not in pair and differ(*pair) for pair in pairs):
        raise MisfitError("its slopes do not fit its input")
    return tuple(slopes if size == 1 else size for size, slopes in pairs)


def _broadcast_sizes(s: Sizing) -> Shape:
    return broadcast_shapes(*filter(None, s.shapes))


def elementwise(
    name: str, translate: Translator | None = None, compute: NumPyFunction | None = None, data_inputs: int = 0
) -> Op:
    """An operator that treats each position on its own. With a translator it fuses, and takes its layer's precision."""
    role = Role.ELEMENTWISE if translate else Role.OTHER
    return Op(
        name,
        translate,
        compute,
        size_rule=None if name in _SHAPED_AS_THE_FIRST else _broadcast_sizes,
        sized_by="shapes",
        role=role,
        data_inputs=data_inputs,
        batch_rule=BatchRule.SHOWN_BY_SHAPES,
    )


def _on_floats(
    name: str, formula: Callable[..., Expr], compute: NumPyFunction | None = None, data_inputs: int = 0
) -> Op:
    return elementwise(name, partial(_translate, formula, FLOATS), compute, data_inputs)


def _on_any(name: str, formula: Callable[..., Expr], compute: NumPyFunction | None = None, data_inputs: int = 0) -> Op:
    return elementwise(name, partial(_translate, formula, None), compute, data_inputs)


def _activation(name: str, formula: Callable[..., Expr], compute: NumPyFunction | None = None) -> Op:
    """A function of floats whose input may be rounded."""
    return _on_floats(name, formula, compute, data_inputs=1)


def _folding(function: Callable[[T, T], T]) -> Callable[..., T]:
    return lambda *terms: reduce(function, terms)


# A formula's keyword arguments are the operator's attributes, with ONNX's defaults.
OPS = [
    _activation("Celu", lambda x, alpha=1.0: elu(x / alpha) * alpha),
    _activation("Elu", elu),
    _activation("Gelu", gelu),
    _activation("HardSigmoid", hard_sigmoid),
    _activation("HardSwish", lambda x: x * hard_sigmoid(x, 1 / 6)),
    _activation("LeakyRelu", leaky_relu),
    _activation("Mish", lambda x: x * tanh_of_softplus(x)),
    _activation("Selu", lambda x, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: elu(x, alpha) * gamma),
    _activation("Sigmoid", sigmoid, lambda x: (1 / (1 + np.exp(-x.astype(np.float64)))).astype(x.dtype)),
    _activation("Softplus", softplus),
    _activation("Softsign", lambda x: x / (apply("abs", x) + 1)),
    _activation("Swish", lambda x, alpha=1.0: x * sigmoid(x * alpha)),
    elementwise("Tanh", hyperbolic_tangent, np.tanh, data_inputs=1),
    _activation("ThresholdedRelu", lambda x, alpha=1.0: where(less(alpha, x), x, 0)),
    replace(_activation("PRelu", leaky_relu), shape_rule=_prelu_shape),
    _on_floats("Ceil", _step("ceil"), np.ceil),
    _on_floats("Cos", _step("cos"), np.cos),
    _on_floats("Erf", erf),
    _on_floats("Exp", exp, np.exp),
    _on_floats("Floor", _step("floor"), np.floor),
    _on_floats("IsInf", is_inf),
    _on_floats("IsNaN", _step("is_nan"), np.isnan),
    _on_floats("Log", log, np.log),
    _on_floats("Mean", _folding(Expr.__add__), data_inputs=ALL_INPUTS),
    _on_floats("Reciprocal", lambda x: literal(1) / x, np.reciprocal),
    _on_floats("Sin", _step("sin"), np.sin),
    _on_floats("Sqrt", sqrt, np.sqrt),
    replace(_on_floats("Round", _step("round"), np.round), is_discontinuous=True),
    _on_any("Abs", _step("abs"), np.abs, data_inputs=1),
    _on_any("Neg", _step("neg"), np.negative, data_inputs=1),
    _on_any("Relu", lambda x: at_least(x, 0), lambda x: np.maximum(x, x.dtype.type(0)), data_inputs=1),
    _on_any("Add", _step("add"), np.add, ALL_INPUTS),
    _on_any("Sub", _step("sub"), np.subtract, ALL_INPUTS),
    _on_any("Mul", _step("mul"), np.multiply, ALL_INPUTS),
    _on_any("Div", divide, _compute_divide, data_inputs=1),
    replace(_on_any("Mod", modulo, _compute_modulo), is_discontinuous=True),
    _on_any("Max", _folding(_step("max")), _folding(np.maximum), ALL_INPUTS),
    _on_any("Min", _folding(_step("min")), _folding(np.minimum), ALL_INPUTS),
    _on_any("Sum", _folding(Expr.__add__), in_fp32(_folding(np.add)), ALL_INPUTS),
    _on_any("Equal", _step("equal"), np.equal),
    _on_any("Greater", lambda a, b: less(b, a), np.greater),
    _on_any("GreaterOrEqual", lambda a, b: apply("less_equal", b, a), np.greater_equal),
    _on_any("Less", less, np.less),
    _on_any("LessOrEqual", _step("less_equal"), np.less_equal),
    _on_any("And", _step("and"), np.logical_and),
    _on_any("Not", _step("not"), np.logical_not),
    _on_any("Or", _step("or"), np.logical_or),
    _on_any("Xor", _step("xor"), np.logical_xor),
    _on_any("Where", where, np.where),
    replace(_on_any("Sign", sign, np.sign), is_discontinuous=True),
    elementwise("Cast", convert, _compute_cast),
    elementwise("CastLike", convert),
    elementwise("Pow", power, lambda a, b: np.power(a, b).astype(a.dtype)),
    replace(elementwise("Clip", clip, _compute_clip, data_inputs=1), shape_rule=_clip_shape),
    *map(elementwise, ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan", "Shrink", "Dropout")),
    *map(elementwise, ("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")),
    *(replace(elementwise(name), draws_noise=True) for name in ("Bernoulli", "RandomNormalLike", "RandomUniformLike")),
]
