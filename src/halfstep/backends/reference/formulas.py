"""Formulas in NumPy. Arithmetic rounds at each step, as kernels do; smooth functions are computed in float64."""

from collections.abc import Callable, Sequence

import numpy as np

from halfstep.backends.overflow import is_overflow_ignored
from halfstep.layers.expression import Formula, Step
from halfstep.lowering.overflow import overflows


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf

    return erf(x)


def _at_least(x: np.ndarray, bound: np.ndarray) -> np.ndarray:
    return np.where(x < bound, bound, x)


def _at_most(x: np.ndarray, bound: np.ndarray) -> np.ndarray:
    return np.where(x > bound, bound, x)


def _in_float64(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda *args: function(*(arg.astype(np.float64) for arg in args))


_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "cast": lambda x: x,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "remainder": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "shift_right": np.right_shift,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sqrt": np.sqrt,
    "pow": _in_float64(np.power),
    "exp": _in_float64(np.exp),
    "log": _in_float64(np.log),
    "tanh": _in_float64(np.tanh),
    "erf": _in_float64(_erf),
    "sigmoid": _in_float64(lambda x: 1 / (1 + np.exp(-x))),
    "sin": _in_float64(np.sin),
    "cos": _in_float64(np.cos),
    "at_least": _at_least,
    "at_most": _at_most,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "is_nan": np.isnan,
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
    "not": np.logical_not,
    "where": np.where,
    "row_sum": lambda x: x.sum(axis=-1, keepdims=True, dtype=np.float64),
    "row_max": lambda x: x.max(axis=-1, keepdims=True),
    "row_min": lambda x: x.min(axis=-1, keepdims=True),
}


def _quantize(x: np.ndarray, zero: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = np.iinfo(dtype)
    return np.maximum(np.fmin(np.rint(x) + zero, limits.max), limits.min)


def evaluate(formula: Formula, operands: Sequence[np.ndarray], core: np.ndarray | None = None) -> list[np.ndarray]:
    """A watched cast that overflows raises OverflowError."""
    values: list[np.ndarray] = []

    def compute(step: Step) -> np.ndarray | float | None:
        args = [values[arg] for arg in step.args]
        if step.op == "core":
            return core
        if step.op == "load":
            return operands[int(step.number)]
        if step.op == "literal":
            return step.number
        if step.watch and not is_overflow_ignored() and overflows(args[0], step.watch):
            raise OverflowError
        return _quantize(args[0], args[1], step.dtype) if step.op == "quantize" else _FUNCTIONS[step.op](*args)

    with np.errstate(all="ignore"):
        for step in formula.steps:
            values.append(np.asarray(compute(step)).astype(step.dtype, copy=False))
    return [values[result] for result in formula.results]
