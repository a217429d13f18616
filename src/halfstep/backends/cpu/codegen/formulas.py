"""Renders a formula as vector code."""

import operator
from collections.abc import Callable

from halfstep.backends.cpu.codegen import maths
from halfstep.backends.cpu.codegen.activations import activated, activation_at
from halfstep.backends.cpu.codegen.code import Code, Value
from halfstep.backends.cpu.codegen.convert import convert, quantize
from halfstep.backends.cpu.launch import KernelCode
from halfstep.layers.expression import Formula
from halfstep.layers.tensor import F32


def maximum(a: Value, b: Value) -> Value:
    return b.is_nan().choose(b, a.at_least(b)) if a.dtype == F32 else a.at_least(b)


def minimum(a: Value, b: Value) -> Value:
    return b.is_nan().choose(b, a.at_most(b)) if a.dtype == F32 else a.at_most(b)


COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
}

_OPS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "quotient": Value.quotient,
    "remainder": Value.remainder,
    "neg": operator.neg,
    "shift_right": Value.shifted_right,
    "max": maximum,
    "min": minimum,
    "at_least": Value.at_least,
    "at_most": Value.at_most,
    "abs": lambda x: x.intrinsic("fabs") if x.dtype == F32 else x.at_least(-x),
    "round": lambda x: x.intrinsic("rint"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "sin": lambda x: maths.sine(x, "sin"),
    "cos": lambda x: maths.sine(x, "cos"),
    "pow": maths.power,
    "exp": maths.exp,
    "log": maths.log,
    "tanh": maths.tanh,
    "erf": maths.erf,
    "sigmoid": maths.sigmoid,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": lambda a, b: a.compare("==", b),
    "is_nan": Value.is_nan,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "where": Value.choose,
}


class Rendering:
    """The values of a formula's steps at one place in the code. Each is emitted when it is first asked for."""

    def __init__(
        self,
        code: Code,
        formula: Formula,
        operand: Callable[[int], Value],
        core: Value | None = None,
        real: Value | None = None,
    ) -> None:
        """Where some lanes hold no element, `real` marks the others."""
        self._code, self._formula, self._operand, self._core, self._real = code, formula, operand, core, real
        self.values: dict[int, Value] = {}

    def __getitem__(self, position: int) -> Value:
        if position not in self.values:
            self.values[position] = self._emit(position)
        return self.values[position]

    def results(self) -> list[Value]:
        return [self[result] for result in self._formula.results]

    def _emit(self, position: int) -> Value:
        steps = self._formula.steps
        op, args, dtype, number = steps[position]
        if op == "load":
            return self._operand(int(number))
        if op == "literal":
            return self._code.value(number, dtype)
        if watch := steps[position].watch:
            assert isinstance(self._code, KernelCode) and self._code.overflow
            self._code.overflow.see(self[args[0]], watch, self._real)
        if op == "core" or (op == "cast" and steps[args[0]].op == "core"):
            assert self._core is not None
            # A kernel may hold whole sums as floats, and then a cast to float is no work.
            is_whole_sum = self._core.dtype == F32 and dtype.kind == "i" and op == "core"
            return self._core.converted("fptosi", dtype) if is_whole_sum else convert(self._core, dtype)
        if op == "cast":
            return convert(self[args[0]], dtype)
        if op == "quantize":
            zero_point = None if steps[args[1]].op == "literal" else self[args[1]]
            return quantize(self[args[0]], zero_point, dtype, fits=bool(number))
        if op == "sigmoid" and number:
            return maths.rough_sigmoid(self[args[0]])
        found = activation_at(self._formula, position)
        if found and (value := activated(found[0], self[found[1]], int(number))):
            return value
        return _OPS[op](*(self[arg] for arg in args))
