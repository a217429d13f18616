"""What a layer's constants allow on the way to bytes. Each saving is noted in its step's `number`."""

import math
from collections.abc import Sequence

import numpy as np

from halfstep.backends.cpu.codegen.activations import ROUGH_DEGREES, activation_at, rough_error
from halfstep.layers.expression import Formula
from halfstep.layers.tensor import F32

_STEPS_OF_ERROR = 0.05
_SURELY_FITS = 2.0**30


def relaxed_for_bytes(formula: Formula, constants: Sequence[np.ndarray | None]) -> Formula:
    """`constants` has the operands' values, where they are known.

    A `quantize` gets 1 if its argument is sure to fit an int32. An activation that is finite and only rounded to
    bytes gets the least degree whose error is a small part of a step.
    """
    if not formula.uses("quantize"):
        return formula
    steps, bounds = list(formula.steps), _bounds(formula, constants)
    for position, gain in enumerate(_gains(formula, bounds)):
        step = steps[position]
        if step.op == "quantize":
            steps[position] = step._replace(number=int(bounds[step.args[0]] < _SURELY_FITS))
        elif gain + bounds[position] < math.inf and (found := activation_at(formula, position)):
            close_enough = (each for each in ROUGH_DEGREES if rough_error(found[0], each) * gain <= _STEPS_OF_ERROR)
            steps[position] = step._replace(number=next(close_enough, 0))
    return Formula(tuple(steps), formula.results)


def _bounds(formula: Formula, constants: Sequence[np.ndarray | None]) -> list[float]:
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
        elif op == "load" and (values := constants[int(number)]) is not None:
            bound = float(np.abs(values).max(initial=0))
        elif op in ("add", "sub", "mul"):
            bound = math.prod(known) if op == "mul" else sum(known)
        elif op in ("cast", "at_least", "at_most"):
            bound = max(known)
        elif op in ("sigmoid", "erf", "tanh"):
            bound = 1
        bounds.append(bound if bound < np.finfo(F32).max / 2 else math.inf)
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
