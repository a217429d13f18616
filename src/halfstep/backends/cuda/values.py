"""A thin typed layer over Triton's Python. Arithmetic on a `Value` builds an expression, which `Source` writes out.

Operands are values, numbers and types, and never strings, so no name from a model can reach a kernel.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from typing import Self, TypeVar

import numpy as np

from halfstep.layers.tensor import BF16, BOOL, BYTES, F8, F16, F32, FLOATS, I8, I16, I32, I64, U8

U32 = np.dtype(np.uint32)
_TYPES = {BOOL: "tl.int1", F8: "tl.float8e4nv"}
_TYPES |= {each: f"tl.{each}" for each in (F32, F16, BF16, I8, U8, I16, I32, U32, I64)}

Spread = tuple[slice | None, ...]
DOWN: Spread = np.s_[:, None]
ACROSS: Spread = np.s_[None, :]


class InputPrecision(Enum):
    """How `tl.dot` multiplies FP32 values."""

    IEEE = "ieee"
    TF32 = "tf32"
    TF32X3 = "tf32x3"


@dataclass(eq=False)
class Expression:
    text: str
    dtype: np.dtype

    def like(self, text: str) -> Self:
        return type(self)(text, self.dtype)


class Value(Expression):
    """A scalar or a block. A Python number takes the type of the value that it meets."""

    def _binary(self, symbol: str, other: Operand) -> Value:
        """The result has the wider of the two types."""
        wider = other if isinstance(other, Value) and other.dtype.itemsize > self.dtype.itemsize else self
        return Value(f"({self.text} {symbol} {_text(other)})", wider.dtype)

    def _compare(self, symbol: str, other: Operand) -> Value:
        return Value(self._binary(symbol, other).text, BOOL)

    def __add__(self, other: Operand) -> Value:
        return self._binary("+", other)

    def __radd__(self, other: float) -> Value:
        return self.like(_text(other))._binary("+", self)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("-", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(_text(other))._binary("-", self)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("*", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(_text(other))._binary("/", self)

    def __floordiv__(self, other: Operand) -> Value:
        return self._binary("//", other)

    def __mod__(self, other: Operand) -> Value:
        return self._binary("%", other)

    def __and__(self, other: Value) -> Value:
        return self._binary("&", other)

    def __or__(self, other: Value) -> Value:
        return self._binary("|", other)

    def __xor__(self, other: Value) -> Value:
        return self._binary("^", other)

    def __lshift__(self, bits: int) -> Value:
        return self._binary("<<", bits)

    def __neg__(self) -> Value:
        return self.like(f"(-{self.text})")

    def __invert__(self) -> Value:
        return self.like(f"(~{self.text})")

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("==", other)

    def differs_from(self, other: Operand) -> Value:
        return self._compare("!=", other)

    def __getitem__(self, index: Spread | int) -> Value:
        """The block with new axes, as in `x[:, None]`, or one of the results of a function that has several."""
        axes = index if isinstance(index, int) else ", ".join(":" if axis else "None" for axis in index)
        return self.like(f"{self.text}[{axes}]")

    @property
    def transposed(self) -> Value:
        return self.like(f"{self.text}.T")

    def to(self, dtype: np.dtype) -> Value:
        """Triton's own conversion."""
        return Value(call_text(f"{self.text}.to", dtype), dtype)

    def bits_as(self, dtype: np.dtype) -> Value:
        return Value(call_text(f"{self.text}.to", dtype, bitcast=True), dtype)

    def converted(self, dtype: np.dtype) -> Value:
        """ONNX's conversion, by the quickest route."""
        if self.dtype == dtype:
            return self
        if self.dtype in BYTES and dtype == F32:
            return call("hs.byte_to_float", self, 0, returns=F32)
        value = self.to(F32) if self.dtype in (F8, F16, BF16) and dtype != F32 else self
        return value.differs_from(0) if dtype == BOOL else value.to(dtype)


class Address(Expression):
    """A pointer to `dtype`, or a block of them. Offsets count elements, and booleans are stored as bytes."""

    def __add__(self, offset: Operand) -> Address:
        return self.like(f"({self.text} + {_text(offset)})")

    def load(self, mask: Mask = None, fill: Operand | None = None) -> Value:
        options: dict[str, Operand] = {"mask": mask} if mask else {}
        if mask and fill is not None:
            options["other"] = fill if isinstance(fill, Value) else number_of(fill, self.dtype)
        value = Value(call_text("tl.load", self, **options), self.dtype)
        return value.differs_from(0) if self.dtype == BOOL else value


Operand = Value | int | float
Mask = Value | None
"""None stands for a mask that is true in every lane."""
Term = Expression | int | float | np.dtype | InputPrecision | list[Value] | list[int] | tuple[int, ...] | None
E = TypeVar("E", bound=Expression)


def _text(term: Term) -> str:
    if isinstance(term, Expression):
        return term.text
    if term is None or isinstance(term, int):
        return str(term)
    if isinstance(term, float):
        return str(term) if math.isfinite(term) else f'float("{term}")'
    if isinstance(term, np.dtype):
        return _TYPES[term]
    if isinstance(term, InputPrecision):
        return repr(term.value)
    if isinstance(term, list | tuple):
        return f"[{', '.join(map(_text, term))}]"
    return str(operator.index(term))  # NumPy's integers. A string raises a TypeError.


def call_text(function: str, *arguments: Term, **options: Term) -> str:
    named = (f"{name}={_text(option)}" for name, option in options.items())
    return f"{function}({', '.join([*map(_text, arguments), *named])})"


def call(function: str, first: E, *others: Term, returns: np.dtype | None = None, **options: Term) -> E:
    """A function of Triton's (`tl`) or of `intrinsics` (`hs`). By default the result has the first argument's type."""
    return type(first)(call_text(function, first, *others, **options), first.dtype if returns is None else returns)


def number_of(number: float, dtype: np.dtype) -> float:
    return float(number) if dtype in (*FLOATS, F8) else int(number)


def literal(number: float) -> Value:
    return Value(_text(number), F32 if isinstance(number, float) else I32)


def arange(count: int) -> Value:
    return Value(call_text("tl.arange", 0, count), I32)


def cast(x: Value, dtype: np.dtype) -> Value:
    """Unlike `Value.to`, this also works on what Triton holds as a Python number, such as a literal."""
    return call("tl.cast", x, dtype, returns=dtype)


def where(mask: Mask, if_true: E, if_false: E | float) -> E:
    return if_true.like(call_text("tl.where", mask or True, if_true, if_false))


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return call("tl.fma", a, b, c)


def maximum(a: Value, b: Operand) -> Value:
    """NaN if either is NaN."""
    return call("hs.maximum", a, b)


def minimum(a: Value, b: Operand) -> Value:
    """NaN if either is NaN."""
    return call("hs.minimum", a, b)


def sum_of(terms: Iterable[Value]) -> Value:
    return reduce(operator.add, list(terms) or [literal(0)])


def all_of(masks: Iterable[Mask]) -> Mask:
    present = [mask for mask in masks if mask]
    return reduce(operator.and_, present) if present else None
