"""Smooth functions on vectors, good to a few units in the last place. Coefficients run from the constant term up."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numpy.typing import ArrayLike

from halfstep.backends.cpu.codegen.code import F64, Operand, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import by_register, convert
from halfstep.layers.tensor import F32, I32, I64

ROUNDER = 1.5 * 2**23  # A float plus this is rounded to a whole number, which is left in the low bits.
ROUGH_SIGMOID_ERROR = 2e-4  # Of its value.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # The high part of ln 2 has so few bits that its multiples are exact.
_HALF_PI = 1.5703125, 4.837512969970703e-4, 7.549533620476723e-08, 2.563344151594519e-12  # In parts, likewise.
_WIDEST_ANGLE = 2.0**13  # Past it, multiples of those parts would round.
_DOUBLE_ROUNDER, _DOUBLE_BIAS, _DOUBLE_FRACTION_BITS = 1.5 * 2**52, 1023, 52

# Minimax fits of f(x) / x as a ratio of polynomials in x squared, up to where f rounds to its limit.
_ERF = (
    3.9,
    (1.12837915, 0.189668049, 0.0526682464, 0.00373839888, 0.000285063424, 2.06646444e-06),
    (1.0, 0.501421714, 0.113819466, 0.014914383, 0.00115738903, 3.82699933e-05),
)
_NORMAL = (  # The normal distribution, less a half.
    5.4,
    (0.398941715, 0.0549014588, 0.00590643633, 0.000373119518, 6.76297094e-06),
    (1.0, 0.304275159, 0.0405341914, 0.00304674586, 0.000133887242, 5.63406654e-07),
)
_TANH = (
    8.7,
    (1.0, 0.134004677, 0.00351874531, 2.09938556e-05, 1.3897665e-08),
    (1.0, 0.467337879, 0.0259648987, 0.000332365017, 7.99654081e-07),
)


def polynomial(x: Value, coefficients: Sequence[Operand] | np.ndarray) -> Value:
    result = x.code.value(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result.times_plus(x, coefficient)
    return result


def fit(function: Callable[[np.ndarray], np.ndarray], low: ArrayLike, high: ArrayLike, degree: int) -> np.ndarray:
    """Interpolation at Chebyshev's points, which is close to the best polynomial. Several ranges give a row each."""
    shares = (1 + np.polynomial.chebyshev.chebpts1(degree + 1)) / 2
    points = np.multiply.outer(low, 1 - shares) + np.multiply.outer(high, shares)
    return np.linalg.solve(np.polynomial.polynomial.polyvander(points, degree), function(points)[..., None])[..., 0]


def _power_of_two(rounded: Value) -> Value:
    return (rounded.bits_as(I32) << 23).bits_as(F32)


def exp(x: Value) -> Value:
    """2**(n - 1) * 2 exp(r), for x = n ln 2 + r. It reaches infinity, and gives zero where it would be subnormal."""
    x = x.at_least(-87.5).at_most(89.2)
    rounded = x.times_plus(math.log2(math.e), ROUNDER + 126)
    n = rounded - (ROUNDER + 126)
    r = n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x))
    return polynomial(r, [2, *fit(lambda r: 2 * np.expm1(r) / r, -0.347, 0.347, 5)]) * _power_of_two(rounded)


def exp_of_negative(x: Value, degree: int) -> Value:
    """For a softmax. What is under 2**-63.5 is zero, as subnormal numbers are slow to make and to multiply."""
    x = x.at_least(-64 * math.log(2))
    rounded = x.times_plus(math.log2(math.e), ROUNDER + 64)  # Its power is 2**(n - 63), and zero at the limit.
    fraction = x.times_plus(math.log2(math.e), x.code.value(ROUNDER + 64, F32) - rounded)
    return polynomial(fraction, fit(lambda y: np.exp2(y + 63), -0.5, 0.5, degree)) * _power_of_two(rounded)


def _one_plus_exp_of_minus(x: Value, degree: int) -> Value:
    if in_avx512(x):
        return by_register(lambda y: _scaled_power(y, degree), x * -math.log2(math.e)) + 1
    x = x.at_least(-128 * math.log(2)).at_most(69)  # The power is infinite at the limit, so that a gate closes fully.
    rounded = x.times_plus(-math.log2(math.e), ROUNDER + 127)
    fraction = x.times_plus(-math.log2(math.e), x.code.value(ROUNDER + 127, F32) - rounded)
    return polynomial(fraction, fit(np.exp2, -0.5, 0.5, degree)).times_plus(_power_of_two(rounded), 1)


def _scaled_power(y: Value, degree: int) -> Value:
    """2**y, by AVX-512's instructions for the fraction above the floor and for scaling by 2**floor."""
    code, every_lane, rounding = y.code, ir.IntType(16)(-1), ir.IntType(32)(4)
    round_quietly, round_down_quietly = ir.IntType(32)(8), ir.IntType(32)(9)  # These modes set no flags.
    fraction = y.like(
        code.call("llvm.x86.avx512.mask.reduce.ps.512", y.raw.type, y, round_down_quietly, y, every_lane, rounding)
    )
    power = polynomial(fraction, fit(np.exp2, 0, 1, degree))
    return y.like(code.call("llvm.x86.avx512.mask.scalef.ps.512", y.raw.type, power, y, y, every_lane, round_quietly))


def sigmoid(x: Value) -> Value:
    denominator = _one_plus_exp_of_minus(x, 5)
    if not in_avx512(x):
        return x.code.value(1, F32) / denominator
    # One step of Newton's method takes a third of the time of a division. An infinity makes its error NaN.
    estimate = by_register(_rough_reciprocal, denominator)
    error = (-denominator).times_plus(estimate, 1)
    return estimate.times_plus((error < 1).choose(error, 1), estimate)


def rough_sigmoid(x: Value) -> Value:
    """Within `ROUGH_SIGMOID_ERROR`."""
    denominator = _one_plus_exp_of_minus(x, 3)
    return by_register(_rough_reciprocal, denominator) if in_avx512(x) else x.code.value(1, F32) / denominator


def in_avx512(x: Value) -> bool:
    return x.width > 0 and x.code.isa.has("avx512dq")


def _rough_reciprocal(x: Value) -> Value:
    return x.like(x.code.call("llvm.x86.avx512.rcp14.ps.512", x.raw.type, x, x, ir.IntType(16)(-1)))


def _odd_and_saturating(x: Value, limit: float, top: Sequence[float], bottom: Sequence[float]) -> Value:
    square = x * x
    ratio = x * polynomial(square, top) / polynomial(square, bottom)
    return (square > limit**2).choose(x.code.value(1, F32).intrinsic("copysign", x), ratio)


def erf(x: Value) -> Value:
    return _odd_and_saturating(x, *_ERF)


def tanh(x: Value) -> Value:
    return _odd_and_saturating(x, *_TANH)


def normal_distribution(x: Value) -> Value:
    """Within 3e-7, and no closer where it is small."""
    (limit, top, bottom), square = _NORMAL, x * x
    ratio = x * polynomial(square, top) / polynomial(square, bottom)
    return (square > limit**2).choose(x, ratio).at_least(-0.5).at_most(0.5) + 0.5


def log(x: Value) -> Value:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)), for x = 2**n * m with m within a factor of the square root of 2 of 1."""
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.choose(x * 2.0**24, x).bits_as(I32)
    exponent = (bits + (0x3F800000 - 0x3F3504F3)) >> 23
    m = (bits - ((exponent - 127) << 23)).bits_as(F32)
    n = convert(exponent - is_subnormal.choose(x.code.value(127 + 24, I32), 127), F32)
    z = (m - 1) / (m + 1)
    result = n.times_plus(_LN2_HIGH, n.times_plus(_LN2_LOW, z * polynomial(z * z, [2 / k for k in (1, 3, 5, 7, 9)])))
    special = x.compare("==", 0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, special)


def sine(x: Value, name: str) -> Value:
    """`name` is sin or cos. Both come from r, for x = n pi / 2 + r. The C library takes any lane that is too large."""
    rounded = x.times_plus(2 / math.pi, ROUNDER)
    n, r, quadrant = rounded - ROUNDER, x, rounded.bits_as(I32) + int(name == "cos")
    for part in _HALF_PI:
        r = n.times_plus(-part, r)
    square, reach = r * r, 0.79**2
    sin = r * polynomial(square, [1, *fit(lambda s: (np.sinc(np.sqrt(s) / math.pi) - 1) / s, 0, reach, 2)])
    cos = polynomial(square, [1, *fit(lambda s: (np.cos(np.sqrt(s)) - 1) / s, 0, reach, 3)])
    size = (quadrant & 1).compare("==", 0).choose(sin, cos)
    result = Variable((size.bits_as(I32) ^ (quadrant & 2) << 30).bits_as(F32))
    is_too_large = x.intrinsic("fabs") > _WIDEST_ANGLE
    with x.code.when(is_too_large.any(), likely=False):
        lanes = x.code.stack(F32, x.width or 1)
        lanes.store(x)
        for lane in x.code.range(x.width or 1):
            (lanes + lane).store(lanes[lane].intrinsic(name))
        result.set(is_too_large.choose(lanes.load(Span(x.width)), result.get()))
    return result.get()


def power(x: Value, y: Value) -> Value:
    """C's pow. It works in float64, so that a result that a float32 can hold, such as 10**2, is exact."""
    x, y = x.code.aligned(x, y)
    size, half = x.intrinsic("fabs"), y * 0.5
    exponent = _double_log2(size.converted("fpext", F64)) * y.converted("fpext", F64)
    result = _double_exp2(exponent).converted("fptrunc", F32)
    is_whole = y.intrinsic("rint").compare("==", y)
    result = (is_whole & half.intrinsic("rint").compare("!=", half)).choose(result.intrinsic("copysign", x), result)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).choose(math.nan, result)
    is_one = (
        x.compare("==", 1) | y.compare("==", 0) | (size.compare("==", 1) & y.intrinsic("fabs").compare("==", math.inf))
    )
    return is_one.choose(1, result)


def _double_log2(x: Value) -> Value:
    """As `log` does it, for a float32 that is not negative."""
    bits = x.bits_as(I64)
    biased = (bits + int(np.float64(1).view(I64) - np.sqrt(0.5).view(I64))) >> _DOUBLE_FRACTION_BITS
    m = (bits - ((biased - _DOUBLE_BIAS) << _DOUBLE_FRACTION_BITS)).bits_as(F64)
    n = (biased + int(np.float64(_DOUBLE_ROUNDER).view(I64))).bits_as(F64) - (_DOUBLE_ROUNDER + _DOUBLE_BIAS)
    z = (m - 1) / (m + 1)
    series = fit(lambda s: 2 / math.log(2) * np.arctanh(np.sqrt(s)) / np.sqrt(s), 0, 0.0295, 4)
    return x.compare("==", 0).choose(-math.inf, (x < math.inf).choose(z.times_plus(polynomial(z * z, series), n), x))


def _double_exp2(y: Value) -> Value:
    """For a result that becomes a float32."""
    y = y.at_least(-200).at_most(200)
    rounded = y + (_DOUBLE_ROUNDER + _DOUBLE_BIAS)
    fraction = y - (rounded - (_DOUBLE_ROUNDER + _DOUBLE_BIAS))
    power_of_two = (rounded.bits_as(I64) << _DOUBLE_FRACTION_BITS).bits_as(F64)
    return polynomial(fraction, fit(np.exp2, -0.5, 0.5, 7)) * power_of_two
