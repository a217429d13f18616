"""Models of the DLA's arithmetic, as rewrites of a layer's epilogue. The sums stay with the CPU's kernels."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from halfstep.backends.dla.options import GPU, DlaOptions
from halfstep.layers.expression import Expr, apply, cast, flatten, parameter, unflatten
from halfstep.layers.kinds import Concat, Layer, Segment
from halfstep.layers.tensor import BYTES, F16, F32, I32, I64

_LARGEST_HALF = 65504.0
_HALF_DIGITS = 11
_INT16 = np.iinfo(np.int16)
_LONGEST_SHIFT = 62
_CLAMPS = ("at_least", "at_most")


class _Rescale(NamedTuple):
    """sums * multiplier + bias, with a multiplier and a bias for each output channel."""

    sums: Expr
    multiplier: np.ndarray
    bias: np.ndarray


def simulated(layer: Layer, options: DlaOptions) -> Layer:
    """The layer, computing as the DLA is taken to."""
    if options.arithmetic == GPU or isinstance(layer.core, Concat | Segment):
        return layer
    is_int8 = any(tensor.dtype in BYTES for tensor in layer.reads)
    rule = _INT8_RULES[options.arithmetic] if is_int8 else _fp16_rule(options.chip)
    results = map(_rewriter(rule), map(_saturating, unflatten(layer.epilogue, layer.operands, layer.shape)))
    epilogue, operands = flatten([_stored(result) for result in results])
    return replace(layer, epilogue=epilogue, operands=operands)


_Rule = Callable[[Expr], Expr | None]


def _rewriter(rule: _Rule) -> Callable[[Expr], Expr]:
    """Replaces the outermost parts of an expression for which the rule has something."""

    @cache
    def rewrite(x: Expr) -> Expr:
        return rule(x) or (replace(x, args=tuple(map(rewrite, x.args))) if x.args else x)

    return rewrite


def _half(x: Expr) -> Expr:
    """NVDLA saturates where a GPU gives infinity."""
    return cast(apply("at_most", apply("at_least", x, -_LARGEST_HALF), _LARGEST_HALF), F16)


def _saturating(result: Expr) -> Expr:
    """With the roundings inside an epilogue saturating too."""

    @cache
    def rewrite(x: Expr) -> Expr:
        args = tuple(map(rewrite, x.args))
        return _half(args[0]) if x.op == "cast" and x.number and x is not result else replace(x, args=args)

    return rewrite(result)


def _rounded_to_half(x: Expr) -> Expr:
    return cast(_half(x), F32)


def _stored(result: Expr) -> Expr:
    """The DLA writes no FP32."""
    if result.dtype == F32:
        return _rounded_to_half(result)
    return _half(cast(result.args[0], F32)) if result.dtype == F16 and result.op == "cast" else result


def _with_half_digits(values: np.ndarray) -> np.ndarray:
    """FP16's significand with FP32's range, which is what Orin's FP19 is guessed to be."""
    fraction, exponent = np.frexp(values.astype(np.float64))
    return np.ldexp(np.rint(np.ldexp(fraction, _HALF_DIGITS)), exponent - _HALF_DIGITS)


def _fp16_rule(chip: str) -> _Rule:
    def narrowed(x: Expr) -> Expr | None:
        if x.op != "load" or x.dtype != F32:
            return None
        if x.constant is None:
            return _rounded_to_half(x)
        if chip == "orin":
            return parameter(_with_half_digits(x.constant))
        return parameter(np.clip(x.constant, -_LARGEST_HALF, _LARGEST_HALF).astype(F16))

    return narrowed


def _as_rescale(x: Expr) -> _Rescale | None:
    bias = np.zeros((), F32)
    if x.op == "add" and (added := x.args[1].constant) is not None:
        x, bias = x.args[0], added
    if x.op != "mul" or x.args[0].op != "cast" or (multiplier := x.args[1].constant) is None:
        return None
    sums = x.args[0].args[0]
    is_usable = sums.op == "core" and sums.dtype == I32 and np.isfinite(multiplier + bias).all() and multiplier.all()
    return _Rescale(sums, multiplier, bias) if is_usable else None


def _fp16_rescale(x: Expr) -> Expr | None:
    if not (found := _as_rescale(x)):
        return None
    multiplier, bias = (parameter(_with_half_digits(part)) for part in (found.multiplier, found.bias))
    return _rounded_to_half(cast(found.sums, F32) * multiplier + bias)


def _int16_accumulator(x: Expr) -> Expr | None:
    if x.op != "core" or x.dtype != I32:
        return None
    return apply("at_most", apply("at_least", x, int(_INT16.min)), int(_INT16.max))


def _convertor(rescale: _Rescale) -> tuple[np.ndarray, np.ndarray, int]:
    """NVDLA's integer bias, int16 multiplier and shift. The shifts are the layer's, set by its largest values."""
    real = rescale.multiplier.astype(np.float64)
    shift = min(max(15 - math.frexp(np.abs(real).max())[1], 1), _LONGEST_SHIFT)
    multiplier = np.clip(np.trunc(np.ldexp(real, shift)), -_INT16.max, _INT16.max)
    bias = np.clip(rescale.bias / real, -(2.0**31), 2.0**31)
    bias_shift = max(math.frexp(np.abs(bias).max())[1] - 15, 0)
    stored = np.clip(np.rint(np.ldexp(bias, -bias_shift)), -_INT16.max, _INT16.max)
    return np.ldexp(stored, bias_shift), multiplier, shift


def _nvdla(x: Expr) -> Expr | None:
    if x.op == "quantize" and (whole := _whole_steps(x.args[0])):
        return replace(x, args=(whole, x.args[1]))
    if not (found := _as_rescale(x)):
        return None
    # More is fused after the rescale, and the DLA keeps extra precision for that, so nothing is rounded here.
    bias, multiplier, shift = _convertor(found)
    return (cast(found.sums, F32) + parameter(bias)) * parameter(np.ldexp(multiplier, -shift))


def _whole_steps(x: Expr) -> Expr | None:
    """A rescale, and the clamps after it, in integers. The shift rounds half away from zero."""
    if x.op in _CLAMPS:
        inner = _whole_steps(x.args[0])
        return inner and replace(x, args=(inner, x.args[1]))
    if not (found := _as_rescale(x)):
        return None
    bias, multiplier, shift = _convertor(found)
    product = (cast(found.sums, I64) + parameter(bias, I64)) * parameter(multiplier, I64)
    nudged = product + apply("shift_right", product, 63) + parameter(1 << (shift - 1), I64)
    steps = apply("shift_right", nudged, parameter(shift, I64))
    return cast(cast(apply("at_most", apply("at_least", steps, int(_INT16.min)), int(_INT16.max)), I32), F32)


_INT8_RULES: dict[str, _Rule] = {
    "nvdla": _nvdla,
    "fp16-rescale": _fp16_rescale,
    "int16-accumulator": _int16_accumulator,
}
