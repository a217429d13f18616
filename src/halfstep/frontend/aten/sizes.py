"""Symbolic sizes, as the nodes that compute them from the inputs' shapes."""

from collections.abc import Iterable
from functools import partial, reduce

import numpy as np
import sympy
from onnx import TensorProto

from halfstep.frontend.aten.values import Number, Size, Tensor, UntranslatableError
from halfstep.ir.writer import GraphWriter

_CHAINS = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "Mod": "Mod", "PythonMod": "Mod"}
_ON_FLOATS = {
    "IntTrueDiv": "Div",
    "FloatTrueDiv": "Div",
    "FloatPow": "Pow",
    "OpaqueUnaryFn_sqrt": "Sqrt",
    "ToFloat": "Identity",
}
_TO_INTEGERS = {"FloorToInt": "Floor", "CeilToInt": "Ceil", "RoundToInt": "Round", "TruncToInt": "Identity"}


class Sizes:
    """Each is a tensor of one element: int64, or float64 as in Python. Lowering makes terms of them."""

    def __init__(self, writer: GraphWriter, inputs: Iterable[Tensor]) -> None:
        self._writer = writer
        self._axes = {size: (tensor.name, axis) for tensor in inputs for axis, size in enumerate(tensor.shape)}
        self._written: dict[sympy.Expr, str] = {}
        self.symbols: dict[str, sympy.Symbol] = {}
        """The integers that are no input's size, by the names under which they must be fed."""

    def listed(self, sizes: Iterable[Size]) -> str:
        sizes = list(sizes)
        if all(isinstance(size, int) for size in sizes):
            return self._writer.constant("sizes", np.array(sizes, np.int64))
        return self._add("Concat", *map(self.single, sizes), axis=0)

    def single(self, value: Number) -> str:
        expression = sympy.sympify(value)
        if expression.is_Number:
            return self._writer.constant("size", np.array([int(value) if expression.is_integer else float(value)]))
        if expression not in self._written:
            self._written[expression] = self._write(expression)
        return self._written[expression]

    def _write(self, expression: sympy.Expr) -> str:
        kind, parts = type(expression).__name__, expression.args
        if expression in self._axes:
            name, axis = self._axes[expression]
            return self._add("Shape", name, start=axis, end=axis + 1)
        if expression.is_Symbol and expression.is_integer:
            self.symbols[name := self._writer.fresh(str(expression))] = expression
            return name
        if kind in _CHAINS:
            read = self.single if all(part.is_integer for part in parts) else self._real
            return reduce(partial(self._add, _CHAINS[kind]), map(read, parts))
        if kind in _ON_FLOATS:
            return self._add(_ON_FLOATS[kind], *map(self._real, parts))
        if kind in _TO_INTEGERS:
            return self._add("Cast", self._add(_TO_INTEGERS[kind], self._real(parts[0])), to=TensorProto.INT64)
        if kind in ("FloorDiv", "CleanDiv") and all(part.is_integer for part in parts):
            a, b = map(self.single, parts)
            if not all(part.is_nonnegative for part in parts):  # Div rounds towards zero.
                a = self._add("Sub", a, self._add("Mod", a, b))
            return self._add("Div", a, b)
        if kind in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] > 0:
            return reduce(partial(self._add, "Mul"), [self.single(parts[0])] * int(parts[1]))
        raise UntranslatableError(f"the symbolic value {expression}")

    def _real(self, expression: sympy.Expr) -> str:
        return self._add("Cast", self.single(expression), to=TensorProto.DOUBLE)

    def _add(self, op: str, *inputs: str, **attributes: int) -> str:
        return self._writer.insert(op, f"size/{op}", *inputs, **attributes)
