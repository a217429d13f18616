"""Arithmetic, comparisons, activations and conversions."""

from functools import partial, reduce

import sympy
import torch

from halfstep.frontend.aten.translation import Translation, translates, widened
from halfstep.frontend.aten.values import Number, Operand, Tensor, UntranslatableError

_SAME_IN_ONNX = {
    **{op.lower(): op for op in ("Abs", "Neg", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Relu", "Sigmoid", "Mish")},
    **{op.lower(): op for op in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Mul")},
    **{op.lower(): op for op in ("Asinh", "Acosh", "Atanh")},
    "hardswish": "HardSwish",
    "maximum": "Max",
    "minimum": "Min",
}
_ROUNDINGS = {"floor": "Floor", "ceil": "Ceil", "round.default": "Round"}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_LOGIC = "And", "Or", "Xor", "Not"
_MOST_FACTORS = 8


def _plain(op: str, t: Translation, *operands: Operand) -> str:
    return t.add(op, *map(t.read, operands))


def _rounding(op: str, t: Translation, x: Tensor) -> str:
    return t.add(op, t.read(x)) if x.dtype.is_floating_point else t.read(x)


def _comparison(op: str, t: Translation, a: Operand, b: Operand) -> str:
    common = torch.result_type(_stand_in(a), _stand_in(b))
    operands = [t.read(each, common) for each in (a, b)]
    return t.add(op, *(each if widened(common) == common else t.cast(each, widened(common)) for each in operands))


def _stand_in(operand: Operand) -> torch.Tensor | int | float:
    """It has the operand's weight in type promotion."""
    if isinstance(operand, Tensor):
        return torch.empty([0] * operand.rank, dtype=operand.dtype, device="meta")
    return (1 if operand.is_integer else 1.0) if isinstance(operand, sympy.Basic) else operand


def _bitwise(op: str, t: Translation, *operands: Operand) -> str:
    return _plain(op if t.dtype == torch.bool else f"Bitwise{op}", t, *operands)


for _write, _ops, _widens in (
    (_plain, _SAME_IN_ONNX, True),
    (_rounding, _ROUNDINGS, True),
    (_comparison, _COMPARISONS, False),
    (_plain, {f"logical_{op.lower()}": op for op in _LOGIC}, False),
    (_bitwise, {f"bitwise_{op.lower()}": op for op in _LOGIC}, False),
):
    for _name, _op in _ops.items():
        translates(_name, widens=_widens)(partial(_write, _op))


@translates("ne")
def _unequal(t: Translation, a: Operand, b: Operand) -> str:
    return t.add("Not", _comparison("Equal", t, a, b))


@translates("isnan")
def _is_nan(t: Translation, x: Tensor) -> str:
    return t.add("IsNaN", t.read(x, torch.float32))


@translates("isinf")
def _is_infinite(t: Translation, x: Tensor) -> str:
    return t.add("IsInf", t.read(x, torch.float32))


@translates("where.self")
def _where(t: Translation, condition: Tensor, a: Operand, b: Operand) -> str:
    return t.add("Where", t.read(condition, torch.bool), t.read(a), t.read(b))


@translates("_to_copy", "convert_element_type", "clone", "alias", "detach", "lift_fresh_copy")
def _copy(t: Translation, x: Tensor, *_: object, **__: object) -> str:
    return t.read(x)


def scaled(t: Translation, name: str, factor: Number) -> str:
    return name if factor == 1 else t.add("Mul", name, t.read(factor))


@translates("add", widens=True)
def _add(t: Translation, a: Operand, b: Operand, alpha: Number = 1) -> str:
    return t.add("Add", t.read(a), scaled(t, t.read(b), alpha))


@translates("sub", widens=True)
def _subtract(t: Translation, a: Operand, b: Operand, alpha: Number = 1) -> str:
    return t.add("Sub", t.read(a), scaled(t, t.read(b), alpha))


@translates("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode", widens=True)
def _divide(t: Translation, a: Operand, b: Operand, rounding_mode: str | None = None) -> str:
    if rounding_mode == "floor":
        rest = _fmod(t, a, b)
        truncated = t.add("Div", t.add("Sub", t.read(a), rest), t.read(b))
        exact = t.add("Sub", truncated, t.cast(_has_other_sign(t, rest, b), t.dtype))
        if not t.dtype.is_floating_point:
            return exact
        return t.add("Where", _plain("Equal", t, b, 0), _plain("Div", t, a, b), t.add("Round", exact))
    quotient = _plain("Div", t, a, b)
    return _truncated(t, quotient) if rounding_mode else quotient


@translates("remainder", widens=True)
def _remainder(t: Translation, a: Operand, b: Operand) -> str:
    if not t.dtype.is_floating_point:
        return _plain("Mod", t, a, b)
    rest = _fmod(t, a, b)
    return t.add("Where", _has_other_sign(t, rest, b), t.add("Add", rest, t.read(b)), rest)


def _has_other_sign(t: Translation, rest: str, divisor: Operand) -> str:
    return t.add("Less", t.add("Mul", rest, _plain("Sign", t, divisor)), t.read(0))


@translates("fmod", widens=True)
def _fmod(t: Translation, a: Operand, b: Operand) -> str:
    return t.add("Mod", t.read(a), t.read(b), fmod=1)


@translates("trunc", widens=True)
def _truncate(t: Translation, x: Tensor) -> str:
    return _truncated(t, t.read(x))


def _truncated(t: Translation, x: str) -> str:
    if not t.dtype.is_floating_point:
        return x
    return t.add("Where", t.add("Less", x, t.read(0)), t.add("Ceil", x), t.add("Floor", x))


@translates("sign", widens=True)
def _sign(t: Translation, x: Tensor) -> str:
    """That of NaN is 0."""
    return t.add("Sub", *(t.cast(_plain(op, t, x, 0), t.dtype) for op in ("Greater", "Less")))


@translates("pow", widens=True)
def _power(t: Translation, base: Operand, exponent: Operand) -> str:
    if t.dtype.is_floating_point:
        return _plain("Pow", t, base, exponent)
    if not isinstance(exponent, int) or not 0 < exponent <= _MOST_FACTORS:
        raise UntranslatableError("a power of integers")
    return reduce(partial(t.add, "Mul"), [t.read(base)] * exponent)


@translates("rsqrt", widens=True)
def _reciprocal_root(t: Translation, x: Tensor) -> str:
    return t.add("Reciprocal", _plain("Sqrt", t, x))


@translates("log1p", widens=True)
def _log_of_one_plus(t: Translation, x: Tensor) -> str:
    """The logarithm is corrected by as much as the sum was rounded, so a small x keeps its digits."""
    total = _plain("Add", t, x, 1)
    kept = t.add("Sub", total, t.read(1))
    correction = t.add("Where", t.add("Equal", kept, t.read(x)), t.read(1), t.add("Div", t.read(x), kept))
    return t.add("Where", t.add("Equal", kept, t.read(0)), t.read(x), t.add("Mul", t.add("Log", total), correction))


@translates("expm1", widens=True)
def _exp_minus_one(t: Translation, x: Tensor) -> str:
    """In a form that cancels nothing."""
    return t.add("Mul", t.add("Tanh", _plain("Mul", t, x, 0.5)), t.add("Add", _plain("Exp", t, x), t.read(1)))


@translates("clamp", "hardtanh", widens=True)
def _clamp(t: Translation, x: Tensor, low: Operand | None = None, high: Operand | None = None) -> str:
    if isinstance(low, int | float) and isinstance(high, int | float) and low <= high:
        return _plain("Clip", t, x, low, high)
    raised = t.read(x) if low is None else _plain("Max", t, x, low)
    return raised if high is None else t.add("Min", raised, t.read(high))


@translates("gelu", widens=True)
def _gelu(t: Translation, x: Tensor, approximate: str = "none") -> str:
    return t.add("Gelu", t.read(x), approximate=approximate)


@translates("silu", widens=True)
def _silu(t: Translation, x: Tensor) -> str:
    return t.add("Mul", t.read(x), _plain("Sigmoid", t, x))


@translates("hardsigmoid", widens=True)
def _hard_sigmoid(t: Translation, x: Tensor) -> str:
    return t.add("HardSigmoid", t.read(x), alpha=1 / 6, beta=0.5)


@translates("leaky_relu", widens=True)
def _leaky_relu(t: Translation, x: Tensor, negative_slope: Number) -> str:
    if isinstance(negative_slope, sympy.Basic):
        return _plain("PRelu", t, x, negative_slope)
    return t.add("LeakyRelu", t.read(x), alpha=float(negative_slope))
