"""GELU and SiLU, which are found among a formula's steps and computed in fewer. Each is x times a gate.

With AVX-512 that is a short polynomial for each of 32 pieces, as two registers hold a table of 32.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from halfstep.backends.cpu.codegen.code import Value
from halfstep.backends.cpu.codegen.convert import by_register
from halfstep.backends.cpu.codegen.maths import ROUNDER, fit, in_avx512, normal_distribution, polynomial
from halfstep.layers.expression import Expr, Formula, core, flatten
from halfstep.layers.tensor import F32, I32
from halfstep.ops.operators.elementwise import gelu, sigmoid

ROUGH_DEGREES = (2, 3)
_PIECES = 32
_MIDDLE = _PIECES // 2
_GELU_CLOSES = 5.4  # Further below zero, the gate is under 2**-24.
_WITHOUT_SIGN, _WITH_SIGN = 0b1010, 0b0010  # How vrangeps gives the lesser of two magnitudes.


class Activation(NamedTuple):
    formula: Formula
    gate: Callable[[np.ndarray], np.ndarray]
    rough_limits: tuple[float, ...]
    """For each rough degree, the size of x past which the gate counts as open or closed."""
    closes_early: bool = True
    """Whether the tables can also serve for FP32."""


def _formula(function: Callable[[Expr], Expr]) -> Formula:
    return flatten([function(core(F32, ()))])[0]


def _logistic(x: np.ndarray) -> np.ndarray:
    return 0.5 + np.tanh(x / 2) / 2


_GELU = Activation(_formula(gelu), np.vectorize(lambda x: math.erfc(-x * math.sqrt(0.5)) / 2), (4.2, 4.8))
_ACTIVATIONS = (
    _GELU,
    Activation(
        _formula(lambda x: gelu(x, "tanh")),
        lambda x: _logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
        (4.2, 4.8),
    ),
    Activation(_formula(lambda x: x * sigmoid(x)), _logistic, (9.9, 11.9), closes_early=False),
    Activation(_formula(lambda x: sigmoid(x) * x), _logistic, (9.9, 11.9), closes_early=False),
)


def activation_at(formula: Formula, position: int) -> tuple[Activation, int] | None:
    """The activation that ends with a step, and the step that it is applied to."""
    found = ((each, _argument_of(each.formula, formula, position)) for each in _ACTIVATIONS)
    return next(((each, argument) for each, argument in found if argument is not None), None)


def _argument_of(function: Formula, formula: Formula, position: int) -> int | None:
    arguments, pairs = set(), [(function.results[0], position)]
    while pairs:
        place, position = pairs.pop()
        wanted, found = function.steps[place], formula.steps[position]
        if wanted.op == "core":
            arguments.add(position)
        elif (wanted.op, wanted.dtype) == (found.op, found.dtype) and (wanted.args or wanted == found):
            pairs += zip(wanted.args, found.args, strict=True)
        else:
            return None
    return arguments.pop() if len(arguments) == 1 else None


def activated(activation: Activation, x: Value, rough_degree: int) -> Value | None:
    """None where its own steps are the quickest way. A degree of 0 asks for FP32's accuracy."""
    if not in_avx512(x):
        return x * normal_distribution(x) if activation is _GELU else None
    if rough_degree:
        return _roughly(activation, x, rough_degree)
    return _precisely(activation, x) if activation.closes_early else None


def _precisely(activation: Activation, x: Value) -> Value:
    """The gate is within 3e-7. The pieces cover its lower half, which mirrors the upper."""

    def register(x: Value) -> Value:
        size = _limited(x, _GELU_CLOSES, _WITHOUT_SIGN)
        piece = size.times_plus((_PIECES - 1) / _GELU_CLOSES, ROUNDER)
        lower = _piecewise(_gate_pieces(activation), piece, size)
        return x * (x < 0).choose(lower, x.code.value(1, F32) - lower)

    return by_register(register, x)


def _roughly(activation: Activation, x: Value, degree: int) -> Value:
    """Within `rough_error`. The pieces are those of the whole activation, and the outer ones are 0 and x."""
    width, pieces = _rough_width(activation, degree), _rough_pieces(activation, degree)

    def register(x: Value) -> Value:
        piece = _limited(x, (_MIDDLE - 1) * width, _WITH_SIGN).times_plus(1 / width, ROUNDER + _MIDDLE)
        return _piecewise(pieces, piece, x)

    return by_register(register, x)


@cache
def rough_error(activation: Activation, degree: int) -> float:
    width = _rough_width(activation, degree)
    x = np.linspace(1 - _MIDDLE, _MIDDLE - 1, 30 * _PIECES) * width
    coefficients = _rough_pieces(activation, degree)[np.rint(x / width).astype(int) + _MIDDLE]
    return np.abs((coefficients * np.vander(x, degree + 1, increasing=True)).sum(axis=1) - x * activation.gate(x)).max()


def _rough_width(activation: Activation, degree: int) -> float:
    return activation.rough_limits[ROUGH_DEGREES.index(degree)] / (_MIDDLE - 1.5)


@cache
def _rough_pieces(activation: Activation, degree: int) -> np.ndarray:
    edges = (np.arange(2, _PIECES) - _MIDDLE - 0.5) * _rough_width(activation, degree)
    closed, fully_open = np.zeros(degree + 1), np.eye(degree + 1)[1]
    return np.array(
        [closed, closed, *fit(lambda x: x * activation.gate(x), edges[:-1], edges[1:], degree), fully_open], F32
    )


@cache
def _gate_pieces(activation: Activation) -> np.ndarray:
    """The gate at -|x|, in terms of |x|. The last is zero."""
    edges = np.maximum(0, np.arange(_PIECES) - 0.5) * (_GELU_CLOSES / (_PIECES - 1))
    return np.array([*fit(lambda size: activation.gate(-size), edges[:-1], edges[1:], 3), np.zeros(4)], F32)


def _limited(x: Value, limit: float, mode: int) -> Value:
    bound, every_lane, rounding = x.code.value(limit, F32).spread(x.width), ir.IntType(16)(-1), ir.IntType(32)(4)
    arguments = x, bound, ir.IntType(32)(mode), x, every_lane, rounding
    return x.like(x.code.call("llvm.x86.avx512.mask.range.ps.512", x.raw.type, *arguments))


def _piecewise(pieces: np.ndarray, piece: Value, x: Value) -> Value:
    """`piece` has the number of each lane's piece in its five lowest bits."""

    def looked_up(table: np.ndarray) -> Value:
        low, high = (x.code.vector(half) for half in np.split(table, 2))
        return x.like(x.code.call("llvm.x86.avx512.vpermi2var.ps.512", x.raw.type, low, piece.bits_as(I32), high))

    return polynomial(x, [looked_up(table) for table in pieces.T])
