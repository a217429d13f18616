"""Elementwise operators, as formulas."""

import math
from collections.abc import Callable
from functools import partial, reduce

from halfstep.layers.expression import Expr, apply, cast, literal, load, parameter
from halfstep.layers.tensor import BOOL, BYTES, F32, FLOATS, NATIVE_DTYPES
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require, require_type
from halfstep.ops.operators.registry import operator

_MOST_TERMS = 16  # A Sum, Mean, Max or Min of more is taken in parts.

exp, log, tanh, erf, sigmoid, sqrt = (partial(apply, op) for op in ("exp", "log", "tanh", "erf", "sigmoid", "sqrt"))
less, where, at_least, at_most = (partial(apply, op) for op in ("less", "where", "at_least", "at_most"))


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


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    series = x * (x * (x * (1 / 6) + 0.5) + 1)  # exp(x) - 1 cancels near zero.
    return where(less(x, 0), where(less(x, -1e-2), exp(x) - 1, series) * alpha, x)


# A function's keyword arguments are the operator's attributes, with ONNX's defaults.
_ON_FLOATS: dict[str, Callable[..., Expr]] = {
    **{op: partial(apply, op.lower()) for op in ("Exp", "Log", "Sqrt", "Tanh", "Erf", "Sigmoid", "Sin", "Cos")},
    **{op: partial(apply, op.lower()) for op in ("Div", "Floor", "Ceil", "Round")},
    "Celu": lambda x, alpha=1.0: elu(x / alpha) * alpha,
    "Elu": elu,
    "Gelu": gelu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda x: x * hard_sigmoid(x, 1 / 6),
    "IsInf": lambda x, detect_negative=1, detect_positive=1: apply(
        "or",
        apply("equal", x, -math.inf) if detect_negative else literal(False, BOOL),
        apply("equal", x, math.inf) if detect_positive else literal(False, BOOL),
    ),
    "IsNaN": partial(apply, "is_nan"),
    "LeakyRelu": lambda x, alpha=0.01: where(less(x, 0), x * alpha, x),
    "Mean": lambda *terms: reduce(Expr.__add__, terms),
    "Mish": lambda x: x * tanh(softplus(x)),
    "PRelu": lambda x, slope: where(less(x, 0), x * slope, x),
    "Reciprocal": lambda x: literal(1) / x,
    "Selu": lambda x, alpha=1.67326319217681884765625, gamma=1.05070102214813232421875: elu(x, alpha) * gamma,
    "Softplus": softplus,
    "Softsign": lambda x: x / (apply("abs", x) + 1),
    "Swish": lambda x, alpha=1.0: x * sigmoid(x * alpha),
    "ThresholdedRelu": lambda x, alpha=1.0: where(less(alpha, x), x, 0),
}
_ON_ANY: dict[str, Callable[..., Expr]] = {
    **{op: partial(apply, op.lower()) for op in ("Add", "Sub", "Mul", "Neg", "Abs", "Less", "Equal", "Where")},
    **{op: partial(apply, op.lower()) for op in ("And", "Or", "Xor", "Not")},
    "Greater": lambda a, b: less(b, a),
    "GreaterOrEqual": lambda a, b: apply("less_equal", b, a),
    "LessOrEqual": partial(apply, "less_equal"),
    "Max": lambda *terms: reduce(partial(apply, "max"), terms),
    "Min": lambda *terms: reduce(partial(apply, "min"), terms),
    "Relu": lambda x: at_least(x, 0),
    "Sign": lambda x: where(less(0, x), 1, where(less(x, 0), -1, x)),
    "Sum": lambda *terms: reduce(Expr.__add__, terms),
}


@operator(*_ON_FLOATS, *_ON_ANY)
def elementwise(b: Builder) -> Value:
    inputs = [b.value(name) for name in b.node.inputs]
    if b.node.op in _ON_FLOATS:
        require_type(inputs[0].dtype, FLOATS)
    function = _ON_FLOATS.get(b.node.op) or _ON_ANY[b.node.op]
    terms = [_compact(value.expression()) for value in inputs]
    while len(terms) > _MOST_TERMS:
        terms[:_MOST_TERMS] = [load(b.compute(function(*terms[:_MOST_TERMS])))]
    result = function(*terms, **b.node.attributes)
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


@operator("Clip")
def clip(b: Builder) -> Value:
    x = b.input(0).expression()
    for position, clamp in ((1, at_least), (2, at_most)):
        if b.has_input(position):
            require(b.input(position).tensor.size == 1, "a bound is not a single number")
            bound = b.uniform(b.input(position))
            x = clamp(x, bound.over(bound.tensor.reshape(())).expression())
    return b.result(x)


@operator("Pow")
def power(b: Builder) -> Value:
    require_type(b.dtype, FLOATS)
    x, exponent = b.input(0).expression(), cast(b.input(1).expression(), F32)
    known = exponent.constant
    simple = {1: x, 2: x * x, 3: x * x * x, 0.5: sqrt(x), -1: literal(1) / x, -0.5: literal(1) / sqrt(x)}
    shortcut = simple.get(known.item()) if known is not None and known.size == 1 else None
    return b.result(shortcut or apply("pow", x, exponent))


@operator("Cast", "CastLike")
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
