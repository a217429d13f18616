"""What a layer's constants allow on the way to bytes. Each saving is noted in its step's `number`."""

import math
from collections.abc import Sequence

import numpy as np

from halfstep.backends.cpu.codegen.activations import ROUGH_DEGREES, activation_at, rough_error
from halfstep.backends.cpu.codegen.maths import ROUGH_SIGMOID_ERROR
from halfstep.backends.strided import Strided
from halfstep.layers.expression import Formula
from halfstep.layers.tensor import F32

_STEPS_OF_ERROR = 0.05
_SURELY_FITS = 2.0**30
_STEPS_IN_A_BYTE = 256


def relaxed_for_bytes(formula: Formula, operands: Sequence[Strided]) -> Formula:
    """A `quantize` gets 1 if its argument is sure to fit an int32, and a sigmoid if it may be rough.

    An activation that is finite and only rounded to bytes gets the least degree whose error is a small part of a step.
    """
    if not formula.uses("quantize"):
        return formula
    steps, bounds = list(formula.steps), _bounds(formula, operands)
    gains = _gains(formula, bounds)
    for position, (gain, share) in enumerate(zip(gains, _shares(formula, bounds, gains), strict=True)):
        step = steps[position]
        if step.op == "quantize":
            steps[position] = step._replace(number=int(bounds[step.args[0]] < _SURELY_FITS))
        elif step.op == "sigmoid":
            steps[position] = step._replace(number=int(share * ROUGH_SIGMOID_ERROR < 0.5))
        elif gain + bounds[position] < math.inf and (found := activation_at(formula, position)):
            close_enough = (each for each in ROUGH_DEGREES if rough_error(found[0], each) * gain <= _STEPS_OF_ERROR)
            steps[position] = step._replace(number=next(close_enough, 0))
    return Formula(tuple(steps), formula.results)


def _bounds(formula: Formula, operands: Sequence[Strided]) -> list[float]:
    """On each step's magnitude. One that may be NaN has none."""
    bounds: list[float] = []
    for op, args, dtype, number in formula.steps:
        known, bound = [bounds[arg] for arg in args], math.inf
        if dtype.kind in "iu":
            bound = -float(np.iinfo(dtype).min) or float(np.iinfo(dtype).max)
        elif dtype != F32 or math.inf in known:
            pass
        elif op == "literal":
            bound = abs(number)
        elif op == "load" and isinstance(values := operands[int(number)].buffer.data, np.ndarray):
            bound = float(np.abs(values).max(initial=0))
        elif op in ("add", "sub", "mul"):
            bound = math.prod(known) if op == "mul" else sum(known)
        elif op in ("cast", "at_least", "at_most"):
            bound = max(known)
        elif op in ("sigmoid", "erf", "tanh"):
            bound = 1
        bounds.append(bound if bound < float(np.finfo(F32).max) / 2 else math.inf)
    return bounds


def _gains(formula: Formula, bounds: Sequence[float]) -> list[float]:
    """By how many steps a byte can move for a change of 1 in each step. It is infinite if anything else can move."""
    gains = [math.inf if position in formula.results else 0.0 for position in range(len(formula.steps))]
    for position, (op, args, _, _) in reversed(list(enumerate(formula.steps))):
        for place, arg in enumerate(args):
            if op == "quantize":
                gains[arg] += 1
            elif op in ("add", "sub", "at_least", "at_most"):
                gains[arg] += gains[position]
            else:
                gains[arg] += gains[position] * bounds[args[1 - place]] if op == "mul" else math.inf
    return gains


def _shares(formula: Formula, bounds: Sequence[float], gains: Sequence[float]) -> list[float]:
    """How many of an unsaturated byte's steps each value can account for: more than all, if an addend cancels it."""
    shares = [math.inf if position in formula.results else 0.0 for position in range(len(formula.steps))]
    for position, (op, args, _, _) in reversed(list(enumerate(formula.steps))):
        for place, arg in enumerate(args):
            if op == "add":
                shares[arg] += shares[position] + gains[position] * bounds[args[1 - place]]
            else:
                shares[arg] += _STEPS_IN_A_BYTE if op == "quantize" else shares[position] if op == "mul" else math.inf
    return shares
